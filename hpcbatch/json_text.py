"""JSON text, with the values that Python's own writer and people's data have beyond the standard."""

import datetime
import json
from typing import Any

import msgspec


def _plain(value: Any) -> Any:
    """For the types that msgspec lacks. Those of pandas hold nanoseconds, and are written like Python's own."""
    if isinstance(value, datetime.datetime):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, datetime.timedelta):
        return value.isoformat() if value.nanoseconds else value.to_pytimedelta()  # type: ignore[attr-defined]
    return value.tolist() if hasattr(value, "tolist") else str(value)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def parse_json(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # Python's own writer puts NaN and lone surrogates in its output, and only its reader takes them.
        return json.loads(text.decode())


def is_encodable(text: str) -> bool:
    """JSON can hold half of a surrogate pair. UTF-8, and so Arrow and the tokenizers, cannot."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def to_json(value: Any) -> bytes:
    """Times become ISO 8601, decimals text, bytes base64, and NaN null."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, default=lambda other: json.loads(_encode(other))).encode()


def encodable(text: str) -> str:
    """Replace any half of a surrogate pair."""
    return text if text.isascii() else text.encode(errors="replace").decode()
