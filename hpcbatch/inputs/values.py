"""Restores what a Python value loses of its Arrow type: that it is a map, or a float with few digits."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

_Change = Callable[[Any], Any]


class Pairs(list[tuple[Any, Any]]):
    """The keys and values of a map. The ids of programs' steps hold this class's path, so moving it changes them."""

    is_map = True


def restore_types(records: list[dict[str, Any]], schema: pa.Schema) -> list[dict[str, Any]]:
    """Change the records in place. A float32 of 4.3 becomes 4.3, where Arrow gives 4.300000190734863."""
    for field in schema:
        if change := _change_for(field.type):
            for record in records:
                if (value := record.get(field.name)) is not None:
                    record[field.name] = change(value)
    return records


@functools.lru_cache(1024)
def _change_for(kind: pa.DataType) -> _Change | None:
    """Return None if values of this type need no change."""
    if pa.types.is_float16(kind) or pa.types.is_float32(kind):
        narrow = np.float16 if pa.types.is_float16(kind) else np.float32
        return lambda value: float(str(narrow(value)))
    if pa.types.is_map(kind):
        keys, items = _change_for(kind.key_type), _change_for(kind.item_type)
        return lambda pairs: Pairs((_apply(keys, key), _apply(items, item)) for key, item in pairs)
    if pa.types.is_struct(kind):
        inner = {field.name: change for field in kind if (change := _change_for(field.type))}
        return (lambda value: {name: _apply(inner.get(name), item) for name, item in value.items()}) if inner else None
    if isinstance(kind, pa.BaseExtensionType):
        return _change_for(kind.storage_type)
    if not (hasattr(kind, "value_type") and (each := _change_for(kind.value_type))):
        return None
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return each
    return _shortest_floats if pa.types.is_float32(kind.value_type) else lambda items: [_apply(each, i) for i in items]


def _apply(change: _Change | None, value: Any) -> Any:
    return value if change is None or value is None else change(value)


def _shortest_floats(items: list[float | None]) -> Any:
    """Such lists are embeddings or audio, so this has to be fast."""
    return pa.array(items, pa.float32()).cast(pa.string()).cast(pa.float64()).to_pylist()
