"""Near the end of a run, a replica with room borrows calls from a busy one.

The lender keeps the shard's claim, journal and commit. The borrower asks, and brings back tokens and samples. If
either dies, the other only has to forget: the lender runs the calls itself, or the shard's next owner does.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct

from hpcbatch.spec.chunks import Chunk
from hpcbatch.spec.results import Sample
from hpcbatch.worker.model.call import Call, Key
from hpcbatch.worker.model.client import ModelClient, OnResult

SECONDS_TO_ANSWER = 5
_SECONDS_A_LEASE = 15
_MOST_QUEUED = 8  # borrowed calls that may wait at the borrower
_LEAST_CONTEXT_TOKENS = 64_000  # Below this, an engine's steps would hardly be faster with fewer answers.


class Exchange(Struct):
    borrower: str
    results: list[Sample | Chunk]
    held: list[Key]  # Any other loan is given back.
    wanted: int = 0
    context_tokens: int = 0  # in the borrower's engine
    has_stopped: bool = False


class Reply(Struct):
    calls: list[Call]
    recalled: list[Key]  # They are no longer lent to this borrower.


class Peers(NamedTuple):
    """How a replica reaches the others."""

    own_name: str
    send: Callable[[str, Any], Awaitable[Any]]  # a message to a name. It returns None if there is no reply.
    servers: Mapping[str, list[str]] = {}  # the names of this node's replicas of a program's other models


@dataclass
class _Lease:
    calls: dict[Key, Call]
    ends: float


class Lender:
    def __init__(self, client: ModelClient, on_result: OnResult) -> None:
        self._client, self._on_result = client, on_result
        self._leases: dict[str, _Lease] = {}  # by borrower
        self.is_open = True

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

    @property
    def has_loans(self) -> bool:
        return bool(self._leases)

    def exchange(self, message: Exchange) -> Reply:
        lease = self._leases.pop(message.borrower, None)
        lent, held = lease.calls if lease else {}, set(message.held)
        for result in message.results:
            if call := lent.get(key := (result.row, result.number)):
                if isinstance(result, Chunk):
                    call.chunks.append(result)
                else:
                    del lent[key]
                self._on_result(call, result)
        returned = [lent.pop(key) for key in list(lent) if key not in held]
        recalled = [key for key in held if key not in lent]

        calls = self.spare_calls(message.context_tokens)[-message.wanted :] if message.wanted else []
        self._client.withdraw(calls)
        self._take_back(returned, may_be_lent=not message.has_stopped)
        if lent := lent | {call.key: call for call in calls}:
            self._leases[message.borrower] = _Lease(lent, time.monotonic() + _SECONDS_A_LEASE)
        return Reply(calls, recalled)

    def recall_overdue(self) -> None:
        for borrower in [name for name, lease in self._leases.items() if time.monotonic() > lease.ends]:
            self._take_back(list(self._leases.pop(borrower).calls.values()), may_be_lent=False)

    def _take_back(self, calls: list[Call], may_be_lent: bool) -> None:
        """Any call of a borrower that has stopped may be what crashed it, and must not crash the next one."""
        for call in calls:
            call.may_be_lent = may_be_lent
        self._client.submit(calls)


class Borrower:
    def __init__(self, client: ModelClient, peers: Peers) -> None:
        self._client, self._name, self._send = client, peers.own_name, peers.send
        # Both by lender.
        self._calls: defaultdict[str, dict[Key, Call]] = defaultdict(dict)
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

    async def stop(self) -> None:
        """Give all calls back. Call it once the client has stopped."""
        lenders = {*self._calls, *self._results}
        self._calls.clear()
        await asyncio.gather(
            *(self._send(name, Exchange(self._name, self._results[name], [], has_stopped=True)) for name in lenders)
        )

    async def _exchange(self, lender: str, wanted: int) -> None:
        held, results = self._calls[lender], self._results[lender]
        sent = len(results)
        reply = await self._send(
            lender, Exchange(self._name, results[:sent], list(held), wanted, self._client.context_tokens())
        )
        del results[:sent]  # Not before: if this is cancelled, `stop` sends them.
        self._client.withdraw([held.pop(key) for key in (reply.recalled if reply else list(held)) if key in held])
        for call in reply.calls if reply else ():
            call.lender, held[call.key] = lender, call
        self._client.submit(reply.calls if reply else ())
        if not (held or results):
            del self._calls[lender], self._results[lender]
