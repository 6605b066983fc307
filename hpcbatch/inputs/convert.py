"""Between JSON rows and Arrow tables, without losing a value."""

import contextlib
import json
from typing import Any

import msgspec
import pyarrow as pa

# A column whose values no one Arrow type can hold exactly has their JSON text instead.
_JSON_TEXT = {b"hpcbatch": b"json"}
_MIXED = "mixed"
_UNREPRESENTABLE = (ValueError, OverflowError, pa.ArrowException)
_MAX_DEPTH = 30
_MAX_FIELDS = 1000
_SCALARS = {
    None: pa.string(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "big": pa.int64(),
    "float": pa.float64(),
    "str": pa.string(),
}

# None (only nulls so far), a key of _SCALARS, _MIXED, [shape of the items] or {key: shape}.
_Shape = Any

_encode = msgspec.json.Encoder(enc_hook=str).encode


class SchemaFinder:
    """Finds one Arrow schema for JSON rows that may differ in keys and types."""

    def __init__(self) -> None:
        self._columns: dict[str, _Shape] = {}

    def add(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            self._columns[name] = _widen(self._columns.get(name), value, 0)

    def schema(self) -> pa.Schema:
        fields = []
        for name, shape in self._columns.items():
            kind = _arrow_type(shape)
            fields.append(pa.field(name, pa.string(), metadata=_JSON_TEXT) if kind is None else (name, kind))
        return pa.schema(fields)


def _widen(shape: _Shape, value: Any, depth: int) -> _Shape:
    if value is None or shape == _MIXED:
        return shape
    if isinstance(value, dict):
        if depth > _MAX_DEPTH or not isinstance(shape, dict | None):
            return _MIXED
        fields = shape or {}
        for key, item in value.items():
            fields[key] = _widen(fields.get(key), item, depth + 1)
        return fields if len(fields) <= _MAX_FIELDS else _MIXED
    if isinstance(value, list):
        if depth > _MAX_DEPTH or not isinstance(shape, list | None):
            return _MIXED
        items = shape[0] if shape else None
        for item in value:
            items = _widen(items, item, depth + 1)
        return [items]
    kind = _scalar_kind(value)
    if shape is None or shape == kind:
        return kind
    if shape == "int" and kind in ("big", "float"):
        return kind
    return shape if kind == "int" and shape in ("big", "float") else _MIXED


def _scalar_kind(value: Any) -> str:
    if type(value) is int and abs(value) > 2**53:  # past what a float holds exactly
        return "big" if -(2**63) <= value < 2**63 else _MIXED
    if isinstance(value, str) and not is_encodable(value):
        return _MIXED
    return type(value).__name__


def is_encodable(text: str) -> bool:
    """JSON can hold half of a surrogate pair. UTF-8, and so Arrow and the tokenizers, cannot."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _arrow_type(shape: _Shape) -> pa.DataType | None:
    if isinstance(shape, list):
        items = _arrow_type(shape[0])
        return None if items is None else pa.list_(items)
    if isinstance(shape, dict):
        fields = {key: _arrow_type(item) for key, item in shape.items()}
        return pa.struct(fields) if fields and all(kind is not None for kind in fields.values()) else None
    return _SCALARS.get(shape)


def to_table(rows: list[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    columns = []
    for field in schema:
        values = [row.get(field.name) for row in rows]
        if field.metadata == _JSON_TEXT:
            values = [None if value is None else json.dumps(value) for value in values]
        columns.append(pa.array(values, field.type))
    return pa.table(columns, schema=schema)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Gives one file's table the columns and types that all input files share."""
    present = set(table.column_names)
    columns = [
        table[field.name].cast(field.type) if field.name in present else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def to_records(table: pa.Table) -> list[dict[str, Any]]:
    try:
        return list(table.to_pylist())
    except _UNREPRESENTABLE:
        columns = {name: [_cell(scalar) for scalar in table[name]] for name in table.column_names}
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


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


def to_json(value: Any) -> bytes:
    """Times become ISO 8601, decimals text, bytes base64, and NaN null."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, default=str).encode()
