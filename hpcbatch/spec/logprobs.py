"""An answer's logprobs, packed: one JSON line for each token, in gzip. As objects they take many times the memory.

Packed logprobs may be joined with +.
"""

import gzip
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from hpcbatch.json_text import encodable
from hpcbatch.spec.results import Logprob, TokenLogprobs

_LEAST_LOGPROB = -9999.0  # JSON has no infinity. OpenAI's API uses this too.
_encode_lines = msgspec.json.Encoder().encode_lines


def pack(entries: Sequence[TokenLogprobs]) -> bytes:
    lines = [TokenLogprobs(*storable(each), [Logprob(*storable(top)) for top in each.top_logprobs]) for each in entries]
    return gzip.compress(_encode_lines(lines), 1, mtime=0) if entries else b""


def storable(entry: Logprob) -> tuple[int | None, str | None, float | None]:
    logprob = None if entry.logprob is None or math.isnan(entry.logprob) else max(float(entry.logprob), _LEAST_LOGPROB)
    token_id = None if entry.token_id is None else operator.index(entry.token_id)
    return token_id, entry.token and encodable(entry.token), logprob


def head(packed: bytes, count: int) -> bytes:
    """Keep the first `count` tokens."""
    lines = gzip.decompress(packed).splitlines(keepends=True)[:count]
    return gzip.compress(b"".join(lines), 1, mtime=0) if lines else b""


def unpack(packed: bytes) -> list[Any]:
    return msgspec.json.Decoder().decode_lines(gzip.decompress(packed))


@dataclass(frozen=True, slots=True)
class PackedLogprobs:
    """Stands for the list among a row's output values."""

    data: bytes

    def __len__(self) -> int:
        return gzip.decompress(self.data).count(b"\n")

    def json(self) -> bytes:
        return b"[%s]" % gzip.decompress(self.data)[:-1].replace(b"\n", b",")

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, (self.data,)  # A hook's process gets the list.
