"""Saves an answer's tokens as they come."""

from collections.abc import Sequence

from hpcbatch.engines.base import Completion, EngineUnavailableError, PartialAnswer
from hpcbatch.spec import logprobs as packed
from hpcbatch.spec.chunks import Chunk, longest_chain
from hpcbatch.spec.results import CallKey, TokenLogprobs

_MOST_UNPACKED = 32  # logprobs of an answer


class ChunkedAnswer(PartialAnswer):
    """Starts from a call's saved tokens, and cuts the new ones into chunks.

    The latest token is never saved. It may have ended the answer, and an engine looks for that only in new tokens.
    """

    def __init__(
        self, key: CallKey, chunks: list[Chunk], request: str, max_tokens: int | None, has_logprobs: bool
    ) -> None:
        """`chunks` are the saved ones, and the new ones are appended to that list."""
        self._key, self._chunks, self._request, self._has_logprobs = key, chunks, request, has_logprobs
        self._chain = longest_chain(chunks, request) if chunks else []
        super().__init__([token for chunk in self._chain for token in chunk.token_ids])
        self._furthest = max((chunk.end for chunk in chunks), default=0)
        self._packed: list[bytes] = []  # the logprobs that follow the chain's
        self._unpacked: list[TokenLogprobs] = []  # and those that follow these
        self._resumed = self._counted = self._scored = len(self.token_ids)
        if max_tokens:
            self.rewind(max_tokens - 1)

    def rewind(self, count: int) -> None:
        if count >= len(self.token_ids):
            return
        super().rewind(count)
        logprobs = b"".join(self._packed)
        while self._chain and self._chain[-1].end > count:
            logprobs = self._chain.pop().logprobs
        self._packed = [packed.head(logprobs, count - self._chain_end)]
        self._resumed = self._counted = self._scored = count

    def extend(self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs] | None = None) -> None:
        if self._has_logprobs and self._scored == len(self.token_ids) and len(logprobs or ()) == len(token_ids):
            self._unpacked += logprobs or ()
            self._scored += len(token_ids)
            if len(self._unpacked) > _MOST_UNPACKED:
                self._pack()
        elif self._has_logprobs:
            self.can_continue = False
        super().extend(token_ids)

    def _pack(self) -> None:
        self._packed.append(packed.pack(self._unpacked[:-1]))
        del self._unpacked[:-1]

    @property
    def _chain_end(self) -> int:
        return self._chain[-1].end if self._chain else 0

    @property
    def has_advanced(self) -> bool:
        return len(self.token_ids) > self._resumed

    def count_new_tokens(self, total: int | None = None) -> int:
        """Return how many came since the last call. `total` is the finished answer's length."""
        before, self._counted = self._counted, len(self.token_ids) if total is None else total
        return max(0, self._counted - before)

    def take_chunk(self) -> tuple[Chunk, int] | None:
        """Return the unsaved tokens, and how far they go beyond all that was ever saved for this sample."""
        start, (row, sample_index, call) = self._chain_end, self._key
        if not (self.can_continue and self.has_advanced and start < len(self.token_ids) - 1):
            return None
        self._pack()
        after = self._chain[-1].checksum if self._chain else self._request
        chunk = Chunk(row, sample_index, start, after, self.token_ids[start:-1], b"".join(self._packed), call)
        self._packed = []
        self._chain.append(chunk)
        self._chunks.append(chunk)
        before, self._furthest = self._furthest, max(self._furthest, chunk.end)
        return chunk, self._furthest - before

    def whole_logprobs(self, completion: Completion) -> bytes | None:
        """The completion needs to have only those that came after the last `extend`."""
        if not (self._has_logprobs and self._scored):
            return None
        rest, missing = completion.logprobs or [], (completion.num_generated_tokens or 0) - self._scored
        if not 0 <= missing <= len(rest):
            raise EngineUnavailableError(
                f"generate() says that the whole answer has {completion.num_generated_tokens} tokens, "
                f"and gave logprobs for {self._scored} and {len(rest)}"
            )
        last = packed.pack(self._unpacked + rest[len(rest) - missing :])
        return b"".join([*(chunk.logprobs for chunk in self._chain), *self._packed, last])
