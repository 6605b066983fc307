"""Changes some values of a row, and leaves the others exactly as they were."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from hpcbatch.inputs.convert import fits, to_column
from hpcbatch.json_text import to_json

_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Edit(NamedTuple):
    changed: dict[str, Any]
    dropped: Collection[str] = ()


def json_fields(text: bytes) -> dict[str, bytes]:
    try:
        return {name: bytes(raw) for name, raw in _split_object(text).items()}
    except (msgspec.DecodeError, UnicodeDecodeError):  # NaN, or half of a surrogate pair
        return {name: json.dumps(value).encode() for name, value in json.loads(text).items()}


def json_items(text: bytes) -> list[bytes]:
    try:
        return [bytes(raw) for raw in _split_array(text)]
    except (msgspec.DecodeError, UnicodeDecodeError):
        return [json.dumps(value).encode() for value in json.loads(text)]


def json_object(fields: Mapping[str, bytes]) -> bytes:
    return b"{%s}" % b",".join(to_json(name) + b":" + value for name, value in fields.items())


def edit_json(row: bytes, edit: Edit) -> bytes:
    kept = {name: value for name, value in json_fields(row).items() if name not in edit.dropped}
    return json_object(kept | {name: to_json(value) for name, value in edit.changed.items()})


def edit_table(table: pa.Table, edits: Mapping[int, Edit]) -> tuple[pa.Table, dict[int, dict[str, Any]]]:
    """Return the table, and by position the values that no column can hold. A dropped value becomes null."""
    rest = {position: dict(edit.changed) for position, edit in edits.items()}
    for index, field in enumerate(table.schema):
        values = {position: None for position, edit in edits.items() if field.name in edit.dropped}
        for position, changed in rest.items():
            if field.name in changed:
                values[position] = changed.pop(field.name) if fits(changed[field.name], field) else None
        if values:
            column = to_column([values.get(position) for position in range(len(table))], field)
            old = table[index].combine_chunks()
            cells = [(column if position in values else old)[position : position + 1] for position in range(len(table))]
            table = table.set_column(index, field, pa.concat_arrays(cells))
    return table, {position: changed for position, changed in rest.items() if changed}
