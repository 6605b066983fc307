"""Converts between JSON rows and Arrow tables, without losing a value."""

import contextlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hpcbatch.json_text import to_json

# A column whose values no one Arrow type can hold exactly has their JSON text instead.
JSON_TEXT = {b"hpcbatch": b"json"}
_UNREPRESENTABLE = (ValueError, OverflowError, pa.ArrowException)


def to_table(rows: list[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    return pa.table([to_column([row.get(field.name) for row in rows], field) for field in schema], schema=schema)


def to_column(values: list[Any], field: pa.Field) -> pa.Array:
    store = _at_json_text(field, _json_text)
    return pa.array([store(value) for value in values] if store else values, field.type)


def _json_text(value: Any) -> str:
    try:
        return json.dumps(value)
    except TypeError:
        return to_json(value).decode()


def _at_json_text(field: pa.Field, change: Callable[[Any], Any]) -> Callable[[Any], Any] | None:
    """Return a function that applies `change` to the parts that the field holds as JSON text, if any."""
    if JSON_TEXT.items() <= (field.metadata or {}).items():
        return lambda value: None if value is None else change(value)
    if _is_list(field.type) and (each := _at_json_text(field.type.value_field, change)):
        return lambda items: items and [each(item) for item in items]
    if pa.types.is_struct(field.type) and (inner := _inside(field.type, change)):
        return lambda value: value and value | {name: apply(value.get(name)) for name, apply in inner.items()}
    return None


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def with_json_text(schema: pa.Schema) -> pa.Schema:
    """Mark Arrow's JSON type inside lists and structs as JSON text. `datasets` stores values of mixed types so."""

    def inner(field: pa.Field) -> pa.Field:
        if isinstance(field.type, pa.JsonType):
            return field.with_type(field.type.storage_type).with_metadata(JSON_TEXT)
        return outer(field)

    def outer(field: pa.Field) -> pa.Field:
        if "arrow.json" not in str(field.type):
            return field
        if pa.types.is_struct(field.type):
            return field.with_type(pa.struct(map(inner, field.type)))
        return field.with_type(pa.list_(inner(field.type.value_field))) if _is_list(field.type) else field

    return pa.schema(map(outer, schema))


def _inside(fields: Iterable[pa.Field], change: Callable[[Any], Any]) -> dict[str, Callable[[Any], Any]]:
    return {field.name: apply for field in fields if (apply := _at_json_text(field, change))}


def fits(value: Any, field: pa.Field, *, whole: bool = True) -> bool:
    """Return whether the value survives a round trip through the column. Unless `whole`, unknown keys may go."""
    try:
        [stored] = to_records(pa.table([to_column([value], field)], schema=pa.schema([field.with_nullable(True)])))
    except (*_UNREPRESENTABLE, TypeError, AttributeError):
        return False
    return not whole or _is_same(stored[field.name], value, rounds="fixed_size_list<item: float>" in str(field.type))


def _is_same(stored: Any, value: Any, rounds: bool) -> bool:
    if isinstance(value, dict):
        keys = value.keys() | stored.keys() if isinstance(stored, dict) else None
        return keys is not None and all(_is_same(stored.get(key), value.get(key), rounds) for key in keys)
    if isinstance(value, list):
        return isinstance(stored, list) and all(_is_same(a, b, rounds) for a, b in zip(stored, value, strict=True))
    if isinstance(value, float) and (rounds or value != value):
        return isinstance(stored, float)
    return bool(stored == value) and isinstance(stored, bool) == isinstance(value, bool)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    def column(field: pa.Field) -> pa.ChunkedArray | pa.Array:
        own = table[field.name] if field.name in present else None
        if own is None or (own.type != field.type and not has_values(own)):
            return pa.nulls(len(table), field.type)
        return own.cast(field.type)

    present = set(table.column_names)
    return pa.table([column(field) for field in schema], schema=schema)


def has_values(column: pa.ChunkedArray) -> bool:
    return not pc.all(pc.is_null(column, nan_is_null=True), min_count=0).as_py()


def to_records(table: pa.Table) -> list[dict[str, Any]]:
    try:
        records = list(table.to_pylist())
    except _UNREPRESENTABLE:
        columns = {name: [_cell(scalar) for scalar in table[name]] for name in table.column_names}
        records = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    for name, load in _inside(with_json_text(table.schema), json.loads).items():
        for record in records:
            record[name] = load(record[name])
    return records


def lift(record: dict[str, Any], overflow: str) -> dict[str, Any]:
    others = record.pop(overflow, None)
    return record | others if isinstance(others, dict) else record


def _cell(scalar: pa.Scalar) -> Any:
    """Arrow holds values that Python cannot, such as the year 0 or broken UTF-8. They become the nearest text."""
    with contextlib.suppress(*_UNREPRESENTABLE):
        return scalar.as_py()
    if pa.types.is_struct(scalar.type):
        return {name: _cell(item) for name, item in scalar.items()}
    if isinstance(scalar, pa.ListScalar):
        return [_cell(item) for item in scalar.values]
    with contextlib.suppress(*_UNREPRESENTABLE):
        return scalar.cast(pa.large_string()).as_buffer().to_pybytes().decode(errors="replace")
    return None
