"""Rows of Python values as JSON Lines, for a Processor's data that no Arrow table holds exactly.

A value that JSON lacks, such as a time, is a string with a mark at its start. This is part of the run format.
"""

import base64
import contextlib
import datetime
import decimal
import importlib
import json
import uuid
import zoneinfo
from typing import Any

from hpcbatch.inputs.values import Pairs
from hpcbatch.json_text import parse_json

_MARK = "\0hpcbatch"
_MARK_IN_JSON = json.dumps(_MARK)[:-1].encode()


def to_line(value: Any) -> bytes:
    return json.dumps(_marked(value), default=str).encode()


def has_marks(line: bytes) -> bool:
    return _MARK_IN_JSON in line


def parse_line(line: bytes) -> Any:
    """Parse any JSON row."""
    return _restored(parse_json(line)) if has_marks(line) else parse_json(line)


def _marked(value: Any) -> Any:
    if parts := _parts(value):
        return _MARK + json.dumps(parts)
    if isinstance(value, dict):
        return {key: _marked(item) for key, item in value.items()}
    return list(map(_marked, value)) if isinstance(value, list | tuple) else value


def _parts(value: Any) -> list[Any] | None:
    is_of_pandas = type(value).__module__.startswith("pandas")
    if isinstance(value, datetime.datetime):
        zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
        return ["Timestamp" if is_of_pandas else "datetime", value.isoformat(), None if zone == "UTC" else zone]
    if isinstance(value, datetime.date | datetime.time):
        return ["date" if isinstance(value, datetime.date) else "time", value.isoformat()]
    if isinstance(value, datetime.timedelta):
        return (
            ["Timedelta", str(value)] if is_of_pandas else ["timedelta", value.days, value.seconds, value.microseconds]
        )
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return ["UUID" if isinstance(value, uuid.UUID) else "Decimal", str(value)]
    if isinstance(value, Pairs):
        return ["map", _marked(list(value))]
    return ["text", value] if isinstance(value, str) and value.startswith(_MARK) else None


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _restored(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_restored, value))
    if isinstance(value, str) and value.startswith(_MARK):
        with contextlib.suppress(ValueError, LookupError, TypeError, ArithmeticError):  # Then it is ordinary text.
            kind, *parts = json.loads(value.removeprefix(_MARK))
            return _MAKERS[kind](*parts)
    return value


def _in_zone(time: datetime.datetime, zone: str | None) -> datetime.datetime:
    return time.astimezone(zoneinfo.ZoneInfo(zone)) if zone else time


_MAKERS: dict[str, Any] = {
    "datetime": lambda text, zone: _in_zone(datetime.datetime.fromisoformat(text), zone),
    "Timestamp": lambda text, zone: _in_zone(importlib.import_module("pandas").Timestamp(text), zone),
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": datetime.timedelta,
    "Timedelta": lambda text: importlib.import_module("pandas").Timedelta(text),
    "bytes": base64.b64decode,
    "Decimal": decimal.Decimal,
    "UUID": uuid.UUID,
    "map": lambda pairs: Pairs(map(tuple, _restored(pairs))),
    "text": str,
}
