"""How a row's values print in a template: as people see them in a table, and never in Python's own notation."""

import datetime
import decimal
import json
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import jinja2
import pyarrow as pa

from hpcbatch.spec.results import ProblemError


class _Null:
    """A null inside a list or an object. It may be tested, and not printed."""

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return other is None or other is self

    def __hash__(self) -> int:
        return hash(None)

    def __repr__(self) -> str:
        raise jinja2.UndefinedError("a list or an object has a null where the template prints it")


class _Binary(bytes):
    def __str__(self) -> str:
        raise ProblemError("bad_prompt", "the template prints bytes that are not UTF-8 text")

    __repr__ = __str__


class _Utf8(str):
    """Text that was stored as bytes. A template may decode it itself."""

    def decode(self, *arguments: str, **keywords: str) -> str:
        return self.encode().decode(*arguments, **keywords)

    def hex(self, *arguments: Any) -> str:
        return self.encode().hex(*arguments)


class _List(list[Any]):
    def __repr__(self) -> str:
        return as_json(self)


class _Object(dict[Any, Any]):
    def __repr__(self) -> str:
        return as_json(self)


class _Map(_List):
    """Arrow's map. It loops as pairs, and is looked up and printed as an object."""

    def __getitem__(self, key: Any) -> Any:
        is_a_key = isinstance(key, str) or any(type(own) is type(key) for own in self.keys())
        return dict(iter(self))[key] if is_a_key else super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        return key in self.keys() or (isinstance(key, tuple) and list(key) in self.items())

    def get(self, key: Any, default: Any = None) -> Any:
        return dict(iter(self)).get(key, default)

    def keys(self) -> list[Any]:
        return _List(key for key, _ in self)

    def values(self) -> list[Any]:
        return _List(item for _, item in self)

    def items(self) -> list[Any]:
        return _List(self)


class _Duration(datetime.timedelta):
    def __str__(self) -> str:
        return _duration_text(self)


class _Decimal(decimal.Decimal):
    def __str__(self) -> str:
        return format(self, "f")


NULL = _Null()


def printable(value: Any) -> Any:
    """Return a value that prints well, also when a template joins, formats or concatenates it."""
    if isinstance(value, str | int):
        return value
    if value is None or (isinstance(value, float) and value != value):
        return NULL
    if isinstance(value, dict):
        return _Object({_key(key): printable(item) for key, item in value.items()})
    if isinstance(value, _Map) or hasattr(type(value), "is_map"):
        return _Map(_List([_key(key), printable(item)]) for key, item in value)
    if isinstance(value, pa.MonthDayNano):
        return f"{value.months} months {value.days} days {value.nanoseconds / 1e9:.15g} seconds"
    if isinstance(value, list | tuple | Iterator | KeysView | ValuesView | ItemsView):
        return _List(map(printable, value))
    if isinstance(value, bytes):
        try:
            return _Utf8(value.decode())
        except UnicodeDecodeError:
            return _Binary(value)
    if type(value) is datetime.timedelta:  # One of pandas prints well already.
        return _Duration(value.days, value.seconds, value.microseconds)
    return _Decimal(value) if isinstance(value, decimal.Decimal) else value


def printable_result(value: Any) -> Any:
    """For what a filter, a slice or a sum gives. Its items are printable already."""
    if type(value) is list or isinstance(value, Iterator):
        return _List(value)
    return _Object(value) if type(value) is dict else value


def _key(key: Any) -> Any:
    return key if isinstance(key, str | int | float) else as_text(key)


def as_text(value: Any) -> str:
    return str(printable(value))


def as_json(value: Any, indent: int | None = None) -> str:
    """Unlike Jinja's own tojson, it escapes nothing for HTML."""
    return json.dumps(_for_json(printable(value)), ensure_ascii=False, indent=indent)


def _for_json(value: Any) -> Any:
    if isinstance(value, dict | _Map):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_for_json, value))
    if value is NULL:
        return None
    return value if isinstance(value, str | int | float) else str(value)


def _duration_text(value: datetime.timedelta) -> str:
    """As pandas prints it."""
    clock = (datetime.datetime.min + datetime.timedelta(0, value.seconds, value.microseconds)).time()
    return f"{value.days} days {'+' if value.days < 0 else ''}{clock}"
