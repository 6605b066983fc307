"""A batch of raw input rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pyarrow as pa

from hpcbatch.spec.results import Problem

T = TypeVar("T")

MAX_ROW_BYTES = 64 << 20
TOO_LARGE = Problem("too_large", f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MB")


@dataclass
class Rows:
    data: list[bytes] | pa.Table
    lines: list[int]  # each row's line in its file, or else its number there
    unit: str = "line"
    problems: dict[int, Problem] = field(default_factory=dict)  # by position
    blobs: list[dict[str, bytes]] = field(default_factory=list)  # beside JSON text: each row's binary columns
    # Where each row is from. Empty for consecutive rows of one file.
    indexes: list[int] = field(default_factory=list)
    files: list[int] = field(default_factory=list)
    parsed: list[dict[str, Any]] = field(default_factory=list)  # the JSON text's values, if they are at hand

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def size(self) -> int:
        if isinstance(self.data, list):
            return sum(map(len, self.data)) + sum(len(blob) for blobs in self.blobs for blob in blobs.values())
        return int(self.data.nbytes)

    def take(self, positions: Sequence[int] | None) -> "Rows":
        """None takes them all."""
        if positions is None:
            return self
        if isinstance(self.data, list):
            data = [self.data[position] for position in positions]
        elif isinstance(positions, range):
            data = self.data[positions.start : positions.stop]
        else:
            data = take_rows(self.data, positions)
        problems = {new: self.problems[old] for new, old in enumerate(positions) if old in self.problems}

        def picked(values: list[T]) -> list[T]:
            return [values[position] for position in positions] if values else []

        origins = picked(self.indexes), picked(self.files)
        return Rows(data, picked(self.lines), self.unit, problems, picked(self.blobs), *origins)


def numbered(table: pa.Table, first: int) -> Rows:
    return Rows(table, list(range(first, first + len(table))), unit="row")


def take_rows(table: pa.Table, positions: Sequence[int]) -> pa.Table:
    try:
        return table.take(pa.array(positions, pa.int64()))
    except pa.ArrowNotImplementedError:  # for some types, such as string views
        return pa.concat_tables([table[:0], *(table[at : at + 1] for at in positions)]).combine_chunks()


def pack_table(table: pa.Table, compression: str | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as out:
        out.write_table(table)
    return bytes(sink.getvalue())


def unpack_table(packed: bytes) -> pa.Table:
    # A thread of Arrow's that frees Python's bytes while Python exits would abort the process.
    return pa.ipc.open_stream(packed, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
