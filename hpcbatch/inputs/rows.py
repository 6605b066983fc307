"""Rows in memory, and the spool that holds those of files that cannot be read in slices."""

from dataclasses import dataclass, field
from typing import BinaryIO

import msgspec
import pyarrow as pa

from hpcbatch.spec.plan import Piece, checksum


@dataclass
class Rows:
    """Consecutive rows of one file, as JSON text or as a table, never retyped."""

    data: list[bytes] | pa.Table
    lines: list[int]  # each row's line in its file; for Parquet, its number there
    unit: str = "line"
    malformed: dict[int, str] = field(default_factory=dict)  # position -> what is wrong

    def __len__(self) -> int:
        return len(self.lines)

    def one(self, position: int) -> "Rows":
        malformed = {0: self.malformed[position]} if position in self.malformed else {}
        return Rows(self.data[position : position + 1], [self.lines[position]], self.unit, malformed)


class _Stored(msgspec.Struct):
    data: list[bytes] | bytes
    lines: list[int]
    unit: str
    malformed: dict[int, str]


def spool_rows(spool: BinaryIO, rows: Rows, file: int, first_row: int) -> Piece:
    data = rows.data if isinstance(rows.data, list) else pack_table(rows.data, "zstd")
    blob = msgspec.msgpack.encode(_Stored(data, rows.lines, rows.unit, rows.malformed))
    start = spool.tell()
    spool.write(blob)
    return Piece("spool", file, start, start + len(blob), first_row, len(rows), rows.lines[0], checksum(blob))


def unspool_rows(blob: bytes) -> Rows:
    stored = msgspec.msgpack.decode(blob, type=_Stored)
    data = stored.data if isinstance(stored.data, list) else unpack_table(stored.data)
    return Rows(data, stored.lines, stored.unit, stored.malformed)


def pack_table(table: pa.Table, compression: str | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as out:
        out.write_table(table)
    return bytes(sink.getvalue())


def unpack_table(packed: bytes) -> pa.Table:
    return pa.ipc.open_stream(packed).read_all()
