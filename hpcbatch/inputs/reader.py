"""Reads a shard, checking it against the plan."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from hpcbatch.errors import JobError
from hpcbatch.inputs import convert
from hpcbatch.inputs.arrow import read_batches
from hpcbatch.inputs.edits import Edit, edit_json
from hpcbatch.inputs.jsonl import read_lines
from hpcbatch.inputs.overrides import PER_RUN_SETTINGS
from hpcbatch.inputs.parquet import read_row_groups
from hpcbatch.inputs.rows import Rows, unspool_rows
from hpcbatch.inputs.templates import plain_name
from hpcbatch.inputs.webdataset import read_members
from hpcbatch.spec.plan import Piece, Plan, checksum
from hpcbatch.spec.results import SKIPPED, Problem


class InputChangedError(JobError):
    pass


@dataclass
class ShardRows:
    indexes: list[int]
    files: list[int]
    values: list[dict[str, Any] | Problem | None]  # None: an earlier run skipped it
    places: list[str]  # "rows.jsonl, line 7"
    carried: list[bytes] | pa.Table  # the input columns, ready for the output's format


def read_piece(plan: Plan, piece: Piece, paths: Sequence[Path], spool: Path) -> Rows:
    path = spool if piece.kind == "spool" else paths[piece.file]
    if piece.kind == "row_groups":
        if rows := read_row_groups(path, piece):
            return rows
    else:
        with path.open("rb") as file:
            file.seek(piece.start)
            data = file.read(piece.end - piece.start)
        if checksum(data) == piece.checksum:
            if piece.kind == "spool":
                return unspool_rows(data)
            if piece.kind == "batches":
                return read_batches(path, piece, data)
            if piece.kind == "members":
                return read_members(piece, data)
            return read_lines(data.split(b"\n"), piece.first_line, plan.files[piece.file].encoding)
    raise InputChangedError(
        f"{path} has changed since the run was planned. Put the old content back and resume, "
        "or start again with --restart."
    )


def read_shard(
    plan: Plan, shard: int, paths: Sequence[Path], spool: Path, only: Collection[int] | None = None
) -> ShardRows:
    """`only` holds the indexes of the rows that are wanted."""
    schema = pa.ipc.read_schema(pa.py_buffer(plan.schema)) if plan.schema else None
    result = ShardRows([], [], [], [], [])
    tables = []
    for piece in plan.shards[shard].pieces:
        rows, file = read_piece(plan, piece, paths, spool), plan.files[piece.file]
        indexes = list(range(piece.first_row, piece.first_row + piece.rows))
        if only is not None:
            indexes = [index for index in indexes if index in only]
            rows = rows.take([index - piece.first_row for index in indexes])
        for name, text in file.partitions.items():
            rows.data = rows.data.append_column(name, pa.array([text] * len(rows), pa.string()))  # type: ignore[union-attr]
        is_json = isinstance(rows.data, list)
        values = [convert.parse_json(line) for line in rows.data] if is_json else convert.to_records(rows.data)
        for value, blobs in zip(values, rows.blobs, strict=False):
            value |= blobs
        if schema is not None:
            tables.append(convert.to_table(values, schema) if is_json else convert.conform(rows.data, schema))
        else:
            result.carried += _as_json(rows, values, set(plan.left_out))
        for position, value in enumerate(values):
            own = value if file.upstream_prefix is None else _from_upstream(value, file.upstream_prefix)
            result.values.append(rows.problems.get(position, own))
        result.indexes += indexes
        result.files += [piece.file] * len(rows)
        result.places += [f"{file.name}, {rows.unit} {line}" for line in rows.lines]
    if schema is not None:
        result.carried = pa.concat_tables(tables)
    return result


def _as_json(rows: Rows, values: list[dict[str, Any]], left_out: set[str]) -> list[bytes]:
    if not isinstance(rows.data, list):
        return [convert.to_json({key: row[key] for key in row if key not in left_out}) for row in values]
    if not (left_out or rows.blobs):
        return rows.data
    blobs = [{key: each[key] for key in each.keys() - left_out} for each in rows.blobs or [{}] * len(rows)]
    return [edit_json(row, Edit(kept, left_out)) for row, kept in zip(rows.data, blobs, strict=True)]


def _from_upstream(row: dict[str, Any], prefix: str) -> dict[str, Any] | Problem | None:
    if error := row.get(f"{prefix}error"):
        return Problem("upstream", f"the earlier run has no answer for this row ({error['kind']}): {error['message']}")
    if row.get(f"{prefix}finish_reason") == SKIPPED:
        return None
    return {key: row[key] for key in row if plain_name(key) not in PER_RUN_SETTINGS}
