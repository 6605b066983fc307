"""Rows in memory, and the spool that holds those of files that cannot be read in slices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

import msgspec
import pyarrow as pa

from hpcbatch.spec.plan import Piece, checksum
from hpcbatch.spec.results import Problem

MAX_ROW_BYTES = 64 << 20
TOO_LARGE = Problem("too_large", f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MB")


@dataclass
class Rows:
    """Consecutive rows of one file, as JSON text or as a table, never retyped."""

    data: list[bytes] | pa.Table
    lines: list[int]  # each row's line in its file, or else its number there
    unit: str = "line"
    problems: dict[int, Problem] = field(default_factory=dict)  # by position
    blobs: list[dict[str, bytes]] = field(default_factory=list)  # beside JSON text: each row's binary columns

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def size(self) -> int:
        if isinstance(self.data, list):
            return sum(map(len, self.data)) + sum(len(blob) for blobs in self.blobs for blob in blobs.values())
        return int(self.data.nbytes)

    def take(self, positions: Sequence[int]) -> "Rows":
        if isinstance(self.data, list):
            data = [self.data[position] for position in positions]
        elif isinstance(positions, range):
            data = self.data[positions.start : positions.stop]
        else:
            data = take_rows(self.data, positions)
        problems = {new: self.problems[old] for new, old in enumerate(positions) if old in self.problems}
        blobs = [self.blobs[position] for position in positions] if self.blobs else []
        return Rows(data, [self.lines[position] for position in positions], self.unit, problems, blobs)


def numbered(table: pa.Table, first: int) -> Rows:
    return Rows(table, list(range(first, first + len(table))), unit="row")


def take_rows(table: pa.Table, positions: Sequence[int]) -> pa.Table:
    """Not `table.take`, which fails on some types, such as string views."""
    return pa.concat_tables([table[:0], *(table[position : position + 1] for position in positions)]).combine_chunks()


class _Stored(msgspec.Struct):
    data: list[bytes] | bytes
    lines: list[int]
    unit: str
    problems: dict[int, Problem]
    blobs: list[dict[str, bytes]]


def spool_rows(spool: BinaryIO, rows: Rows, file: int, first_row: int) -> Piece:
    data = rows.data if isinstance(rows.data, list) else pack_table(rows.data, "zstd")
    blob = msgspec.msgpack.encode(_Stored(data, rows.lines, rows.unit, rows.problems, rows.blobs))
    start = spool.tell()
    spool.write(blob)
    return Piece("spool", file, start, start + len(blob), first_row, len(rows), rows.lines[0], checksum(blob))


def unspool_rows(blob: bytes) -> Rows:
    stored = msgspec.msgpack.decode(blob, type=_Stored)
    data = stored.data if isinstance(stored.data, list) else unpack_table(stored.data)
    return Rows(data, stored.lines, stored.unit, stored.problems, stored.blobs)


def pack_table(table: pa.Table, compression: str | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as out:
        out.write_table(table)
    return bytes(sink.getvalue())


def unpack_table(packed: bytes) -> pa.Table:
    return pa.ipc.open_stream(packed).read_all()
