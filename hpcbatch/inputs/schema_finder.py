"""Finds one Arrow schema for JSON rows that may differ in keys and types."""

from typing import Annotated, Any

import msgspec
import pyarrow as pa

from hpcbatch.inputs.convert import JSON_TEXT
from hpcbatch.inputs.scan import struct_of
from hpcbatch.json_text import is_encodable

_MIXED = "mixed"
_MAX_DEPTH = 30
_MAX_FIELDS = 1000
_SCALARS = {
    None: pa.string(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "big": pa.int64(),
    "float": pa.float64(),
    "str": pa.string(),
    "bytes": pa.binary(),
}

# None (only nulls so far), a key of _SCALARS, _MIXED, [shape of the items] or {key: shape}.
_Shape = Any
_EXACT = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]
_DECODED: dict[str | None, Any] = {
    None: None,
    "bool": bool | None,
    "int": _EXACT | None,
    "big": Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None,
    "float": float | _EXACT | None,
    "str": str | None,
    _MIXED: msgspec.Raw,
}


class SchemaFinder:
    def __init__(self) -> None:
        self._columns: dict[str, _Shape] = {}

    def add(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            self._columns[name] = _widen(self._columns.get(name), value, 0)

    def absorb(self, other: "SchemaFinder") -> None:
        for name, shape in other._columns.items():
            self._columns[name] = _unite(self._columns.get(name), shape)

    def types(self) -> dict[str, Any] | None:
        """Return, by column, a msgspec type for the values that fit the schema so far, or None if one has none."""
        try:
            return {name: _decoded_type(shape) for name, shape in self._columns.items()}
        except ValueError:
            return None

    def schema(self) -> pa.Schema:
        fields = []
        for name, shape in self._columns.items():
            kind = _arrow_type(shape)
            fields.append(pa.field(name, pa.string(), metadata=JSON_TEXT) if kind is None else (name, kind))
        return pa.schema(fields)


def _widen(shape: _Shape, value: Any, depth: int) -> _Shape:
    if value is None or shape == _MIXED:
        return shape
    if isinstance(value, dict):
        if depth > _MAX_DEPTH or not isinstance(shape, dict | None) or not is_encodable("".join(value)):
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
    return kind if shape == kind else _unite(shape, kind)


def _unite(first: _Shape, second: _Shape) -> _Shape:
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, list) and isinstance(second, list):
        return [_unite(first[0], second[0])]
    if isinstance(first, dict) and isinstance(second, dict):
        fields = {key: _unite(first.get(key), second.get(key)) for key in first | second}
        return fields if len(fields) <= _MAX_FIELDS else _MIXED
    if first == second or (first == "int" and second in ("big", "float")):
        return second
    return first if second == "int" and first in ("big", "float") else _MIXED


def _scalar_kind(value: Any) -> str:
    if type(value) is int and abs(value) > 2**53:  # past what a float holds exactly
        return "big" if -(2**63) <= value < 2**63 else _MIXED
    if isinstance(value, str) and not is_encodable(value):
        return _MIXED
    return type(value).__name__


def _arrow_type(shape: _Shape) -> pa.DataType | None:
    if isinstance(shape, list):
        items = _arrow_type(shape[0])
        return None if items is None else pa.list_(items)
    if isinstance(shape, dict):
        fields = {key: _arrow_type(item) for key, item in shape.items()}
        return pa.struct(fields) if fields and all(kind is not None for kind in fields.values()) else None
    return _SCALARS.get(shape)


def _decoded_type(shape: _Shape) -> Any:
    if isinstance(shape, list):
        return list[_decoded_type(shape[0])] | None  # type: ignore[misc]
    if isinstance(shape, dict):
        return struct_of({key: _decoded_type(inner) for key, inner in shape.items()}, closed=True) | None
    return _DECODED[shape]
