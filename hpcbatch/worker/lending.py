"""The one way to run a call on another replica: that replica borrows it.

Near the end of a run, a replica with room borrows from a busy one, in any job. A replica of a program's other model
has no shards, and borrows all of its calls from the replicas on its node.

The lender keeps the shard's claim, journal and commit. The borrower asks, and brings back tokens and samples. If
either dies, the other only has to forget: the lender takes the calls back, or the shard's next owner makes them anew.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from hpcbatch.spec.chunks import Chunk
from hpcbatch.spec.models import MAIN
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import CallKey, Sample
from hpcbatch.worker.model.call import Call
from hpcbatch.worker.model.client import ModelClient, OnResult

_SECONDS_PER_LEASE = 15
_SECONDS_BETWEEN_SERVINGS = 0.04
_CALLS_PER_EXCHANGE = 128  # With their images, more might not arrive in time.
_MOST_QUEUED = 8  # borrowed calls that may wait at the borrower
_LEAST_CONTEXT_TOKENS = 64_000  # Below this, an engine's steps would hardly be faster with fewer answers.


class Exchange(Struct):
    borrower: str
    model: str
    results: list[Sample | Chunk]
    held: list[CallKey]  # Any other loan is given back.
    wanted: int = 0
    context_tokens: int = 0  # in the borrower's engine
    has_stopped: bool = False


class LenderReply(Struct):
    calls: list[Call]
    recalled: list[CallKey]  # The borrower is to stop work on these.
    probe: Prompt | None = None  # a harmless request, to be answered before these calls


class OtherReplicas(NamedTuple):
    """How a replica reaches the others."""

    own_name: str
    send: Callable[[str, Any], Awaitable[Any]]  # a message to a name. It returns None if there is no reply.
    names: Mapping[str, list[str]] = {}  # the names of this node's replicas, by model


@dataclass
class _Lease:
    calls: dict[CallKey, Call] = field(default_factory=dict)
    ends: float = 0


class Lender:
    """Keeps track of the loans of one model's calls. A subclass says which calls there are to lend."""

    probe: Prompt | None = None

    def __init__(self, on_result: OnResult) -> None:
        self._on_result = on_result
        self._leases: dict[str, _Lease] = {}  # by borrower
        self.is_open = True

    async def _lend(self, message: Exchange) -> list[Call]:
        """Take up to `message.wanted` calls from where they wait."""
        raise NotImplementedError

    def _take_back(self, borrower: str, calls: list[Call], has_stopped: bool) -> None:
        raise NotImplementedError

    @property
    def has_loans(self) -> bool:
        return any(lease.calls for lease in self._leases.values())

    async def exchange(self, message: Exchange) -> LenderReply:
        lease = self._leases.setdefault(message.borrower, _Lease())
        lent, held, lease.ends = lease.calls, set(message.held), time.monotonic() + _SECONDS_PER_LEASE
        for result in message.results:
            if call := lent.get(result.key):
                if isinstance(result, Chunk):
                    call.chunks.append(result)
                else:
                    del lent[result.key]
                self._on_result(call, result)
        if (returned := [lent.pop(key) for key in list(lent) if key not in held]) or message.has_stopped:
            self._take_back(message.borrower, returned, message.has_stopped)
        # A lender that is stopping recalls all, so that the next exchange brings their latest tokens.
        recalled = [key for key in held if key not in lent or not self.is_open]
        calls = await self._lend(message) if message.wanted and self.is_open else []
        lent |= {call.key: call for call in calls}
        return LenderReply(calls, recalled, self.probe if any(call.max_concurrency for call in calls) else None)

    def recall_overdue(self) -> None:
        for borrower, lease in self._leases.items():
            if time.monotonic() > lease.ends:
                calls = list(lease.calls.values())
                lease.calls.clear()
                self._take_back(borrower, calls, has_stopped=True)


class SpareCalls(Lender):
    """Lends calls that this replica's own engine could answer, but not soon."""

    def __init__(self, client: ModelClient, on_result: OnResult) -> None:
        super().__init__(on_result)
        self._client = client

    def spare_calls(self, borrowers_tokens: int = 0) -> list[Call]:
        """Return the later half of the waiting calls. Without any, return running ones that would even out the load."""
        if waiting := self._lendable(self._client.queued_calls()):
            return waiting[len(waiting) // 2 :]
        if (own_tokens := self._client.context_tokens()) < max(_LEAST_CONTEXT_TOKENS, 2 * borrowers_tokens):
            return []
        running = self._lendable(self._client.running_calls())
        step = round(2 * own_tokens / (own_tokens - borrowers_tokens))
        return running[step - 1 :: step]

    def _lendable(self, calls: list[Call]) -> list[Call]:
        """A suspect stays, since the search for poison rows must not crash other engines."""
        return [
            call for call in calls if self.is_open and call.may_be_lent and not (call.lender or call.max_concurrency)
        ]

    async def _lend(self, message: Exchange) -> list[Call]:
        calls = self.spare_calls(message.context_tokens)[-message.wanted :]
        self._client.withdraw(calls)
        return calls

    def _take_back(self, borrower: str, calls: list[Call], has_stopped: bool) -> None:
        """Any call of a borrower that has stopped may be what crashed it, and must not crash the next one."""
        for call in calls:
            call.may_be_lent = not has_stopped
        self._client.submit(calls)


class Borrower:
    def __init__(self, client: ModelClient, peers: OtherReplicas, model: str = MAIN) -> None:
        self._client, self._name, self._send, self._model = client, peers.own_name, peers.send, model
        # Both by lender.
        self._calls: defaultdict[str, dict[CallKey, Call]] = defaultdict(dict)
        self._results: defaultdict[str, list[Sample | Chunk]] = defaultdict(list)

    def __len__(self) -> int:
        return sum(map(len, self._calls.values()))

    def add_result(self, lender: str, call: Call, result: Sample | Chunk) -> None:
        self._results[lender].append(result)
        if isinstance(result, Sample):
            self._calls[lender].pop(call.key, None)

    async def exchange(self, source: str | None) -> None:
        """Bring all lenders their results, and ask `source` for more calls."""
        if surplus := [call for call in self._client.queued_calls() if call.lender][_MOST_QUEUED:]:
            self._client.withdraw(surplus)
            for call in surplus:
                del self._calls[str(call.lender)][call.key]
        lenders = {*self._calls, *self._results, *filter(None, [source])}
        wanted = self._client.room_for_more()
        await asyncio.gather(*(self._exchange(each, wanted if each == source else 0) for each in lenders))

    async def keep_serving(self, lender: str) -> None:
        """For a program's other model: take all of its calls that this lender has."""
        while True:
            await self._exchange(lender, _CALLS_PER_EXCHANGE)
            await asyncio.sleep(_SECONDS_BETWEEN_SERVINGS)

    async def stop(self) -> None:
        """Give all calls back. Call it once the client has stopped."""
        lenders = {*self._calls, *self._results}
        self._calls.clear()
        await asyncio.gather(
            *(
                self._send(name, Exchange(self._name, self._model, self._results[name], [], has_stopped=True))
                for name in lenders
            )
        )

    async def _exchange(self, lender: str, wanted: int) -> None:
        held, results = self._calls[lender], self._results[lender]
        sent = len(results)
        reply = await self._send(
            lender, Exchange(self._name, self._model, results[:sent], list(held), wanted, self._client.context_tokens())
        )
        del results[:sent]  # Not before: if this is cancelled, `stop` sends them.
        self._client.withdraw([held.pop(key) for key in (reply.recalled if reply else list(held)) if key in held])
        if reply:
            for call in reply.calls:
                call.lender, held[call.key] = lender, call
            if reply.probe:
                await self._client.check_engine(reply.probe, reply.calls[0].shard, is_in_doubt=True)
            self._client.submit(reply.calls)
        if not (held or results):
            del self._calls[lender], self._results[lender]
