"""Reads a shard, checking it against the plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from hpcbatch.errors import JobError
from hpcbatch.inputs import convert
from hpcbatch.inputs.edits import Edit, edit_json
from hpcbatch.inputs.formats.arrow import read_batches
from hpcbatch.inputs.formats.jsonl import read_lines
from hpcbatch.inputs.formats.parquet import read_row_groups
from hpcbatch.inputs.formats.webdataset import read_members
from hpcbatch.inputs.prompts.overrides import PER_RUN_SETTINGS
from hpcbatch.inputs.prompts.templates import plain_name
from hpcbatch.inputs.rows import Rows
from hpcbatch.inputs.spool import unspool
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


def read_piece(
    plan: Plan, piece: Piece, paths: Sequence[Path], spool: Path, positions: Sequence[int] | None = None
) -> Rows:
    """With each row's index and file."""
    path = spool / piece.spool if piece.spool else paths[piece.file]
    if (rows := _read(plan, piece, path, positions)) is None:
        raise InputChangedError(
            f"{path} has changed since the run was planned. Put the old content back and resume, "
            "or start again with --restart."
        )
    if not rows.indexes:
        rows.indexes = [piece.first_row + at for at in (range(piece.rows) if positions is None else positions)]
        rows.files = [piece.file] * len(rows)
        for name, text in plan.files[piece.file].partitions.items():
            rows.data = rows.data.append_column(name, pa.array([text] * len(rows), pa.string()))  # type: ignore[union-attr]
    return rows


def _read(plan: Plan, piece: Piece, path: Path, positions: Sequence[int] | None) -> Rows | None:
    if piece.kind == "row_groups":
        rows = read_row_groups(path, piece)
    else:
        with path.open("rb") as file:
            file.seek(piece.start)
            data = file.read(piece.end - piece.start)
        if checksum(data) != piece.checksum:
            return None
        if piece.kind == "lines":
            return read_lines(data, piece.first_line, plan.files[piece.file].encoding, positions)
        if piece.kind == "batches":
            rows = read_batches(path, piece, data)
        else:
            rows = unspool(piece, data) if piece.kind == "spool" else read_members(piece, data)
    return rows if rows is None or positions is None else rows.take(positions)


def read_pieces(
    plan: Plan, shard: int, paths: Sequence[Path], spool: Path, positions: Sequence[int] | None = None
) -> Iterator[Rows]:
    """`positions` are those of the wanted rows in the shard, rising."""
    start = 0
    for piece in plan.shards[shard].pieces:
        own = positions and [at - start for at in positions if start <= at < start + piece.rows]
        if own is None or own:
            yield read_piece(plan, piece, paths, spool, own)
        start += piece.rows


def values_of(rows: Rows) -> list[dict[str, Any]]:
    if not isinstance(rows.data, list):
        return convert.to_records(rows.data)
    values = rows.parsed or [convert.parse_json(line) for line in rows.data]
    for value, blobs in zip(values, rows.blobs, strict=False):
        value |= blobs
    return values


def read_shard(
    plan: Plan, shard: int, paths: Sequence[Path], spool: Path, positions: Sequence[int] | None = None
) -> ShardRows:
    schema = pa.ipc.read_schema(pa.py_buffer(plan.schema)) if plan.schema else None
    result = ShardRows([], [], [], [], [])
    tables = []
    for rows in read_pieces(plan, shard, paths, spool, positions):
        values, files = values_of(rows), [plan.files[file] for file in rows.files]
        is_json = isinstance(rows.data, list)
        if schema is not None:
            tables.append(convert.to_table(values, schema) if is_json else convert.conform(rows.data, schema))
        else:
            result.carried += _as_json(rows, values, set(plan.left_out))
        for position, (value, file) in enumerate(zip(values, files, strict=True)):
            own = value if file.upstream_prefix is None else _from_upstream(value, file.upstream_prefix)
            result.values.append(rows.problems.get(position, own))
        result.indexes += rows.indexes
        result.files += rows.files
        result.places += [f"{file.name}, {rows.unit} {line}" for file, line in zip(files, rows.lines, strict=True)]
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
