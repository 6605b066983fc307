"""What a row turns into."""

import hashlib
from typing import Literal

from msgspec import Struct

ErrorKind = Literal[
    "malformed_row", "missing_column", "bad_prompt", "too_long", "refused", "engine_crash", "engine_hang"
]


class Problem(Struct, frozen=True):
    kind: ErrorKind
    message: str

    def at(self, place: str) -> "Problem":
        # The message may quote a broken row, and must stay short and encodable.
        return Problem(self.kind, f"{place}: {self.message[:1000]}".encode(errors="replace").decode())


class Sample(Struct, frozen=True, array_like=True):
    """One of a row's n answers, or the reason that there is none."""

    row: int
    number: int
    text: str | None = None
    finish_reason: str | None = None
    input_tokens: int | None = None
    generated_tokens: int | None = None
    error: Problem | None = None


def added_columns(prefix: str, n: int) -> list[str]:
    names = ["row_index", "generated_text", "finish_reason", "num_input_tokens", "num_generated_tokens"]
    return [prefix + name for name in [*names, "error", *["samples"] * (n > 1)]]


def sample_seed(job_seed: int, row: int, number: int) -> int:
    """63 bits, which every engine takes. Part of the run format: a resume must get the same seeds."""
    digest = hashlib.blake2b(f"{job_seed}/{row}/{number}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
