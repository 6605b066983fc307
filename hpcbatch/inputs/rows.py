"""A batch of raw input rows. They stay JSON text or an Arrow table, so that the output can repeat them exactly."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import pyarrow as pa

from hpcbatch.inputs import convert
from hpcbatch.inputs.edits import Edit, edit_json
from hpcbatch.inputs.python_rows import has_marks, parse_line
from hpcbatch.inputs.values import restore_types
from hpcbatch.json_text import to_json
from hpcbatch.spec.results import Problem
from hpcbatch.spec.row import MAX_ROW_BYTES

T = TypeVar("T")

TOO_LARGE = Problem("too_large", f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MB")


@dataclass
class Rows(ABC):
    data: Any
    lines: list[int]  # each row's line in its file, or else its number there
    unit: str = "line"
    problems: dict[int, Problem] = field(default_factory=dict)  # by position
    blobs: list[dict[str, bytes]] = field(default_factory=list)  # each row's binary columns, which JSON cannot hold
    # Where each row is from. Empty for consecutive rows of one file.
    indexes: list[int] = field(default_factory=list)
    files: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def values(self) -> list[dict[str, Any]]: ...

    @abstractmethod
    def as_table(self, values: list[dict[str, Any]], schema: pa.Schema) -> pa.Table:
        """Return the rows for Parquet output. `values` is what `values()` gave."""

    def as_lines(self, values: list[dict[str, Any]], left_out: set[str]) -> list[bytes]:
        """Return the rows for JSON Lines output."""
        return [to_json({key: row[key] for key in row if key not in left_out}) for row in values]

    @abstractmethod
    def packed(self) -> list[bytes] | bytes:
        """Return the data as the spool stores it."""

    @abstractmethod
    def _with_data_at(self, positions: Sequence[int]) -> Self: ...

    def take(self, positions: Sequence[int] | None) -> Self:
        """None takes them all."""
        if positions is None:
            return self
        return replace(
            self._with_data_at(positions),
            lines=_picked(self.lines, positions),
            problems={new: self.problems[old] for new, old in enumerate(positions) if old in self.problems},
            blobs=_picked(self.blobs, positions),
            indexes=_picked(self.indexes, positions),
            files=_picked(self.files, positions),
        )


@dataclass
class JsonRows(Rows):
    data: list[bytes]
    parsed: list[dict[str, Any]] = field(default_factory=list)  # the rows' values, if the format's reader has them

    @property
    def size(self) -> int:
        return sum(map(len, self.data)) + sum(len(blob) for blobs in self.blobs for blob in blobs.values())

    def values(self) -> list[dict[str, Any]]:
        values = self.parsed or [parse_line(line) for line in self.data]
        for value, blobs in zip(values, self.blobs, strict=False):
            value |= blobs
        return values

    def as_table(self, values: list[dict[str, Any]], schema: pa.Schema) -> pa.Table:
        return convert.to_table(values, schema)

    def as_lines(self, values: list[dict[str, Any]], left_out: set[str]) -> list[bytes]:
        if not self.parsed and any(map(has_marks, self.data)):
            return super().as_lines(values, left_out)
        if not (left_out or self.blobs):
            return self.data
        blobs = [{key: each[key] for key in each.keys() - left_out} for each in self.blobs or [{}] * len(self)]
        return [edit_json(row, Edit(kept, left_out)) for row, kept in zip(self.data, blobs, strict=True)]

    def packed(self) -> list[bytes]:
        return self.data

    def _with_data_at(self, positions: Sequence[int]) -> Self:
        return replace(self, data=_picked(self.data, positions), parsed=[])


@dataclass
class TableRows(Rows):
    data: pa.Table

    @property
    def size(self) -> int:
        return int(self.data.nbytes)

    def values(self) -> list[dict[str, Any]]:
        return restore_types(convert.to_records(self.data), self.data.schema)

    def as_table(self, values: list[dict[str, Any]], schema: pa.Schema) -> pa.Table:
        return convert.conform(self.data, schema)

    def packed(self) -> bytes:
        return pack_table(self.data, "zstd")

    def _with_data_at(self, positions: Sequence[int]) -> Self:
        if isinstance(positions, range):
            return replace(self, data=self.data[positions.start : positions.stop])
        return replace(self, data=take_rows(self.data, positions))


def _picked(values: list[T], positions: Sequence[int]) -> list[T]:
    return [values[position] for position in positions] if values else []


def numbered(table: pa.Table, first: int) -> TableRows:
    return TableRows(table, list(range(first, first + len(table))), unit="row")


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
