"""Sends a replica's calls to the servers of one other model on its node."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any

from hpcbatch.spec.chunks import Chunk
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Sample
from hpcbatch.store.suspects import Suspect
from hpcbatch.worker.lending import Peers
from hpcbatch.worker.model.call import Call, CallKey
from hpcbatch.worker.model.client import OnResult
from hpcbatch.worker.programs.model_server import Delivery, Order

_SECONDS_BETWEEN_ORDERS = 0.04
_CALLS_AN_ORDER = 128  # With their images, more might not arrive in time.
_SECONDS_BETWEEN_TRIES = 0.3
_SECONDS_WHILE_IDLE = 10


@dataclass(eq=False)
class _Link:
    server: str
    session: int = 0  # 0: there is none
    calls: dict[CallKey, Call] = field(default_factory=dict)
    unsent: dict[CallKey, Call] = field(default_factory=dict)
    cancelled: list[CallKey] = field(default_factory=list)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    sending: asyncio.Task[None] | None = None


class RemoteModel:
    """A call stays with its server through a crash, so that a poison row takes no second server down."""

    def __init__(
        self,
        servers: list[str],
        peers: Peers,
        probe: Prompt | None,
        on_result: OnResult,
        suspects_of: Callable[[int], Awaitable[dict[int, Suspect]]],
    ) -> None:
        self._links = [_Link(server) for server in servers]
        self._peers, self._probe, self._on_result, self._suspects_of = peers, probe, on_result, suspects_of

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        return [self._keep_ordering(link) for link in self._links]

    def submit(self, calls: Iterable[Call]) -> None:
        """A row's calls go to one server, for its prefix cache."""
        links = [link for link in self._links if link.session] or self._links
        for call in calls:
            link = links[hash((call.row, "spread")) % len(links)]
            link.calls[call.full_key] = link.unsent[call.full_key] = call
            link.has_news.set()

    def withdraw(self, calls: Iterable[Call]) -> None:
        for key in [call.full_key for call in calls]:
            for link in self._links:
                if link.calls.pop(key, None) and not link.unsent.pop(key, None):
                    link.cancelled.append(key)

    async def close(self) -> None:
        """Fetch the last results, and the tokens of unfinished answers."""

        async def close(link: _Link) -> None:
            if link.sending:
                await asyncio.wait([link.sending])
            if link.session and link.calls:
                await self._order(link, Order(self._peers.own_name, link.session, is_last=True))

        await asyncio.gather(*map(close, self._links))

    async def _keep_ordering(self, link: _Link) -> None:
        while link.session or await self._connect(link):
            if not (link.calls or link.cancelled):
                link.has_news.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(link.has_news.wait(), _SECONDS_WHILE_IDLE)
            calls = [link.unsent.pop(key) for key in list(itertools.islice(link.unsent, _CALLS_AN_ORDER))]
            cancelled, link.cancelled = link.cancelled, []
            probe = self._probe if any(call.max_concurrency for call in calls) else None
            order = Order(self._peers.own_name, link.session, calls, cancelled, probe)
            link.sending = asyncio.create_task(self._order(link, order))
            await asyncio.shield(link.sending)  # A stop must not lose the reply.
            await asyncio.sleep(_SECONDS_BETWEEN_ORDERS)

    async def _order(self, link: _Link, order: Order) -> None:
        delivery = await self._peers.send(link.server, order)
        if not isinstance(delivery, Delivery) or delivery.is_retired:
            link.session = 0
            return
        for key, result in delivery.results:
            if call := link.calls.get(key):
                if isinstance(result, Chunk):
                    call.chunks.append(result)
                else:
                    del link.calls[key]
                self._on_result(call, result)

    async def _connect(self, link: _Link) -> bool:
        """Wait for the server. Return False if it is retired, and its calls have gone to the others."""
        while True:
            session = time.monotonic_ns()
            delivery = await self._peers.send(link.server, Order(self._peers.own_name, session, is_first=True))
            # Without any server, the agent gives the node up.
            if delivery and not (delivery.is_retired and len(self._links) == 1):
                break
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
        await self._note_suspects(link)  # The agent has recorded them before it let the server start again.
        if delivery.is_retired and len(self._links) > 1:
            self._links.remove(link)
            self.submit(link.calls.values())
            return False
        link.session, link.unsent, link.cancelled = session, dict(link.calls), []
        return True

    async def _note_suspects(self, link: _Link) -> None:
        for shard in {call.shard for call in link.calls.values()}:
            suspects = await self._suspects_of(shard)
            for key, call in list(link.calls.items()):
                if call.shard == shard and (suspect := suspects.get(call.row)):
                    call.max_concurrency = suspect.max_concurrency
                    if suspect.problem:
                        del link.calls[key]
                        self._on_result(call, Sample(call.row, call.number, error=suspect.problem))
