"""One sample of one row on its way through an engine, and the saving of its tokens as they come."""

from collections.abc import Sequence

from msgspec import Struct

from hpcbatch.engines import Completion, EngineUnavailableError, PartialAnswer, TokenLogprobs
from hpcbatch.spec import logprobs as packed
from hpcbatch.spec.chunks import Chunk, longest_chain
from hpcbatch.spec.prompt import Prompt
from hpcbatch.worker.model.answers import pack_logprobs

Key = tuple[int, int]  # a row's index, and a sample's number
CallKey = tuple[int, int, str]  # the same, and a call's id. That is empty for the sample itself.
_MOST_UNPACKED = 32  # logprobs of an answer


class Call(Struct, gc=False):
    """It holds all that any replica needs to finish the sample."""

    shard: int
    row: int
    number: int
    of: int  # how many samples the row has
    location: str
    prompt: Prompt
    seed: int | None
    max_concurrency: int | None  # after a crash: the most requests that may be in the engine with it
    chunks: list[Chunk]  # its saved tokens
    id: str = ""  # among the calls of the sample's program
    lender: str | None = None  # the replica whose shard it is, if that is another
    may_be_lent: bool = True

    @property
    def key(self) -> Key:
        return self.row, self.number

    @property
    def full_key(self) -> CallKey:
        return self.row, self.number, self.id


class ChunkedAnswer(PartialAnswer):
    """Starts from a call's saved tokens, and cuts the new ones into chunks.

    The latest token is never saved. It may have ended the answer, and an engine looks for that only in new tokens.
    """

    def __init__(self, call: Call, request: str, max_tokens: int | None, has_logprobs: bool) -> None:
        self._call, self._request, self._has_logprobs = call, request, has_logprobs
        self._chain = longest_chain(call.chunks, request) if call.chunks else []
        super().__init__([token for chunk in self._chain for token in chunk.token_ids])
        self._furthest = max((chunk.end for chunk in call.chunks), default=0)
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
        self._packed.append(pack_logprobs(self._unpacked[:-1]))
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
        start, call = self._chain_end, self._call
        if not (self.can_continue and self.has_advanced and start < len(self.token_ids) - 1):
            return None
        self._pack()
        after = self._chain[-1].checksum if self._chain else self._request
        chunk = Chunk(call.row, call.number, start, after, self.token_ids[start:-1], b"".join(self._packed), call.id)
        self._packed = []
        self._chain.append(chunk)
        call.chunks.append(chunk)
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
        last = pack_logprobs(self._unpacked + rest[len(rest) - missing :])
        return b"".join([*(chunk.logprobs for chunk in self._chain), *self._packed, last])
