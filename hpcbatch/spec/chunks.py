"""The saved tokens of an unfinished answer.

Each chunk names the one before it by checksum, and the first names the request. So tokens from two owners' different
answers, or from another prompt, are never joined.
"""

from array import array
from collections.abc import Sequence

import xxhash
from msgspec import Struct


class Chunk(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    row: int
    number: int  # of the sample
    start: int  # how many tokens come before it
    after: str
    token_ids: list[int]
    logprobs: bytes = b""  # packed
    call: str = ""  # its id, in a program

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def checksum(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.after.encode() + array("i", self.token_ids).tobytes())


def longest_chain(chunks: Sequence[Chunk], request: str) -> list[Chunk]:
    """Return the chunks, in order, of the longest unbroken start of an answer to this request."""
    reached: dict[str, Chunk] = {}  # by checksum
    for chunk in sorted(chunks, key=lambda chunk: chunk.start):
        if chunk.after == request or chunk.after in reached:
            reached[chunk.checksum] = chunk
    chain, last = [], max(reached.values(), key=lambda chunk: chunk.end, default=None)
    while last:
        chain.append(last)
        last = reached.get(last.after)
    return chain[::-1]
