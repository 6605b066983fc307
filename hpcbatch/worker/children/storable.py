"""Checks the values that a user's code returns for the output."""

import datetime
import decimal
from pathlib import Path
from typing import Any

import msgspec

from hpcbatch.errors import HpcbatchError

_KEPT_TYPES = (bytes, datetime.datetime, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
_MAX_DEPTH = 50  # Arrow reads no schema that is nested much deeper.
_MAX_BITS = 14_000


def storable(columns: dict[str, Any]) -> dict[str, Any]:
    """Return them with only the standard library's types, or raise if an output file could not hold them."""
    "".join(columns).encode()  # A key with half of a surrogate pair cannot name a column.
    plain: dict[str, Any] = msgspec.to_builtins(columns, builtin_types=_KEPT_TYPES, enc_hook=_plain, str_keys=True)
    for key, value in plain.items():
        try:
            _check_storable(value)
        except (ValueError, TypeError, OverflowError) as error:
            reason = str(error).partition(";")[0]
            raise HpcbatchError(f"the value of '{key}' cannot be stored: {reason}. Return it as text") from None
    return plain


def _check_storable(value: Any, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, dict):
        "".join(value).encode()
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_storable(item, depth + 1)
    elif isinstance(value, int):
        if value.bit_length() > _MAX_BITS:  # The hook may have lifted Python's own limit, which readers have.
            raise ValueError("it is an integer of more than 4,200 digits")
    elif not isinstance(value, str):
        msgspec.json.encode(value)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and PyTorch
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    if type(value).__module__.startswith("PIL."):
        from hpcbatch.prompts.images import as_file  # It loads NumPy, which most hooks do without.

        return as_file(value)
    raise TypeError(f"a row cannot hold a {type(value).__name__}")
