"""Checks a block of JSON Lines against known columns and types, without making Python objects of the values."""

from typing import Any

import msgspec


def struct_of(types: dict[str, Any], *, closed: bool) -> Any:
    """Return a Struct type whose keys are all optional. A closed one refuses other keys."""
    fields = [(f"f{n}", kind, msgspec.field(default=None, name=key)) for n, (key, kind) in enumerate(types.items())]
    return msgspec.defstruct("Row", fields, forbid_unknown_fields=closed, gc=False)


class BlockScanner:
    def __init__(self, types: dict[str, Any] | None) -> None:
        """Without types, no block passes."""
        self._types = types
        self._decoders: dict[tuple[str, ...], Any] = {}

    def read(self, block: bytes, wanted: list[str]) -> list[dict[str, Any]] | None:
        """Return the rows' wanted columns, or None unless every row conforms."""
        if self._types is None:
            return None
        try:
            self._decoder((), self._types).decode_lines(block)
            rows = self._decoder(tuple(wanted), dict.fromkeys(wanted, Any)).decode_lines(block) if wanted else []
        except (ValueError, RecursionError, msgspec.DecodeError):  # also for a key that a Struct cannot have
            return None
        return [dict(zip(wanted, msgspec.structs.astuple(row), strict=True)) for row in rows]

    def _decoder(self, wanted: tuple[str, ...], types: dict[str, Any]) -> Any:
        if wanted not in self._decoders:
            self._decoders[wanted] = msgspec.json.Decoder(struct_of(types, closed=not wanted))
        return self._decoders[wanted]
