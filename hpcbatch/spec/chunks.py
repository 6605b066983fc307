"""The saved tokens of an unfinished answer.

Each chunk names the one before it by checksum, and the first names the request. So tokens from two owners' different
answers, or from another prompt, are never joined.
"""

from array import array
from collections.abc import Sequence

import xxhash
from msgspec import Struct

from hpcbatch.spec import logprobs
from hpcbatch.spec.results import CallKey, Details, Sample


class Chunk(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    row: int
    sample_index: int
    start: int  # how many tokens come before it
    after: str
    token_ids: list[int]
    logprobs: bytes = b""  # packed
    call: str = ""  # its id, in a program

    @property
    def key(self) -> CallKey:
        return self.row, self.sample_index, self.call

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def checksum(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.after.encode() + array("i", self.token_ids).tobytes())


def as_chunk(unfinished: Sample) -> Chunk:
    """Leave out the last token. It may have ended the answer, and an engine looks for that only in new tokens."""
    tokens, scores = (unfinished.token_ids or [])[:-1], unfinished.details and unfinished.details.logprobs
    scores = logprobs.head(scores, len(tokens)) if scores else b""
    return Chunk(unfinished.row, unfinished.sample_index, 0, unfinished.request or "", tokens, scores, unfinished.call)


def as_unfinished_sample(chunks: Sequence[Chunk]) -> Sample | None:
    """Join the chunks of one sample or call."""
    requests = sorted({chunk.after for chunk in chunks if chunk.start == 0})
    chain = max((longest_chain(chunks, request) for request in requests), key=lambda each: each[-1].end, default=None)
    if not chain:
        return None
    first, tokens = chain[0], [token for chunk in chain for token in chunk.token_ids]
    details = Details(logprobs=b"".join(chunk.logprobs for chunk in chain) or None)
    return Sample(
        first.row, first.sample_index, details=details, request=first.after, token_ids=tokens, call=first.call
    )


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
