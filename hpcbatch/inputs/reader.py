"""Reads a shard, checking it against the plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from hpcbatch.errors import JobError
from hpcbatch.inputs import convert
from hpcbatch.inputs.jsonl import parse_json, read_lines
from hpcbatch.inputs.parquet import read_row_groups
from hpcbatch.inputs.rows import Rows, unspool_rows
from hpcbatch.spec.plan import Piece, Plan, checksum
from hpcbatch.spec.results import Problem


class InputChangedError(JobError):
    pass


@dataclass
class ShardRows:
    values: list[dict[str, Any] | Problem]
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
            return read_lines(data.split(b"\n"), piece.first_line, plan.files[piece.file].encoding)
    raise InputChangedError(
        f"{path} has changed since the run was planned. Put the old content back and resume, "
        "or start again with --restart."
    )


def read_shard(plan: Plan, shard: int, paths: Sequence[Path], spool: Path) -> ShardRows:
    schema = pa.ipc.read_schema(pa.py_buffer(plan.schema)) if plan.schema else None
    to_parquet = plan.output_format == "parquet"
    result = ShardRows([], [], [])
    tables = []
    for piece in plan.shards[shard].pieces:
        rows = read_piece(plan, piece, paths, spool)
        if isinstance(rows.data, list):
            values = [parse_json(line) for line in rows.data]
            if to_parquet:
                tables.append(convert.to_table(values, schema))
            else:
                result.carried += rows.data
        else:
            values = convert.to_records(rows.data)
            if to_parquet:
                tables.append(convert.conform(rows.data, schema))
            else:
                result.carried += [convert.to_json(row) for row in values]
        for position, problem in rows.malformed.items():
            values[position] = Problem("malformed_row", problem)
        result.values += values
        result.places += [f"{plan.files[piece.file].name}, {rows.unit} {line}" for line in rows.lines]
    if to_parquet:
        result.carried = pa.concat_tables(tables)
    return result
