"""Makes a row of each item in a list column. An item that is an object spreads its keys over the row."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from hpcbatch.errors import JobError, suggest
from hpcbatch.inputs.edits import json_fields, json_items, json_object
from hpcbatch.inputs.rows import JsonRows, Rows, TableRows
from hpcbatch.spec.results import Problem

_HOOK_FAILED = "postprocess_failed"  # This error is the row's and no sample's, so each of its samples keeps it.


def index_column(column: str) -> str:
    return f"{column.removesuffix('s')}_index"


def explode(rows: Rows, column: str, upstream_prefix: str | None, most_bytes: int) -> Iterator[Rows]:
    """Yield batches, since every item gets a copy of the rest of its row."""
    is_samples = upstream_prefix is not None and column == f"{upstream_prefix}samples"
    prefix = upstream_prefix if is_samples else None
    if isinstance(rows, JsonRows):
        yield from _explode_json(rows, column, prefix, most_bytes)
    else:
        yield from _explode_table(rows, column, prefix, most_bytes)


def _no_items(column: str) -> Problem:
    return Problem("missing_column", f"'{column}' holds no list of items to explode")


def _explode_json(rows: Rows, column: str, prefix: str | None, most_bytes: int) -> Iterator[Rows]:
    data: list[bytes] = []
    batch, size = JsonRows(data, [], rows.unit), 0
    for position, row in enumerate(rows.data):
        fields = json_fields(row)
        listed = fields.pop(column, b"" if prefix is None else b"[{}]")  # A run with n = 1 lists no samples.
        items = json_items(listed) if listed.startswith(b"[") else []
        for index, item in enumerate(items or [b""]):
            if not item:
                batch.problems[len(data)] = rows.problems.get(position, _no_items(column))
                data.append(row)
            else:
                own = json_fields(item) if item.startswith(b"{") else {column: item}
                own = {(prefix or "") + name: value for name, value in own.items()}
                if prefix is not None and _HOOK_FAILED in fields.get(f"{prefix}error", b"")[:40].decode(
                    errors="ignore"
                ):
                    own.pop(f"{prefix}error", None)
                shadowed = {f"parent_{name}": fields[name] for name in own if name in fields and prefix is None}
                data.append(json_object(fields | shadowed | own | {index_column(column): b"%d" % index}))
            batch.lines.append(rows.lines[position])
            batch.blobs += rows.blobs[position : position + 1]
            size += len(data[-1]) + sum(len(blob) for blobs in batch.blobs[-1:] for blob in blobs.values())
            if size >= most_bytes:
                yield batch
                data = []
                batch, size = JsonRows(data, [], rows.unit), 0
    yield batch


def _explode_table(rows: Rows, column: str, prefix: str | None, most_bytes: int) -> Iterator[Rows]:
    table: pa.Table = rows.data
    if column not in table.column_names:
        if prefix is None:
            raise JobError(f"explode: the input has no column '{column}'. {suggest(column, table.column_names)}")
        yield TableRows(
            _with(table, pa.field(index_column(column), pa.int64()), [0] * len(table)), rows.lines, rows.unit
        )
        return
    if not hasattr(kind := table[column].type, "value_field"):
        raise JobError(f"explode: the column '{column}' holds {kind}, and not lists. Name a column of lists.")
    lists = table[column].combine_chunks()
    items, rest = pc.list_flatten(lists), TableRows(table.drop_columns(column), rows.lines, rows.unit, rows.problems)
    origins: list[tuple[int, int | None, int | None]] = []  # the row, the index in its list, and that among all items
    seen = 0
    for position, count in enumerate(pc.list_value_length(lists).to_pylist()):
        origins += [(position, index, seen + index) for index in range(count)] if count else [(position, None, None)]
        seen += count or 0
    step = max(1, most_bytes * len(rows) // max(1, rest.size))
    for start in range(0, len(origins), step):
        parents, indexes, picks = zip(*origins[start : start + step], strict=True)
        batch, picked = rest.take(parents), items.take(pa.array(picks, pa.int64()))
        is_struct = pa.types.is_struct(picked.type)
        fields = list(picked.type) if is_struct else [kind.value_field.with_name(column)]
        for field, values in zip(fields, picked.flatten() if is_struct else [picked], strict=True):
            if prefix is None and field.name in table.column_names and field.name != column:
                batch.data = batch.data.rename_columns({field.name: f"parent_{field.name}"})
            if prefix is not None and field.name == "error":
                of_row = batch.data[f"{prefix}error"].combine_chunks()
                values = pc.if_else(
                    pc.equal(pc.struct_field(of_row, "kind"), _HOOK_FAILED).fill_null(False), of_row, values
                )
            batch.data = _with(batch.data, field.with_name((prefix or "") + field.name).with_nullable(True), values)
        batch.data = _with(batch.data, pa.field(index_column(column), pa.int64()), indexes)
        batch.problems = {n: _no_items(column) for n, pick in enumerate(picks) if pick is None} | batch.problems
        yield batch


def _with(table: pa.Table, field: pa.Field, values: object) -> pa.Table:
    column = values if isinstance(values, pa.Array) else pa.array(values, field.type)
    if field.name in table.column_names:
        return table.set_column(table.column_names.index(field.name), field, column)
    return table.append_column(field, column) if table.num_columns else pa.table([column], pa.schema([field]))
