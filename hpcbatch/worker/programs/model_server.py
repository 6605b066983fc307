"""A replica of one of a program's other models. It holds no shard, and answers the calls of its node's replicas.

A caller begins a new session after any failure, and sends its calls again. So neither side has to remember the other.
"""

import asyncio
import contextlib
import itertools
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from msgspec import Struct

from hpcbatch.agent.protocol import SECONDS_BETWEEN_POLLS, Grant, ReplicaState, Report
from hpcbatch.agent.server import AgentServer
from hpcbatch.engines import Engine
from hpcbatch.spec.chunks import Chunk
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Sample
from hpcbatch.store.heartbeats import Counters
from hpcbatch.store.launches import Launch
from hpcbatch.worker.model.call import Call, CallKey
from hpcbatch.worker.model.client import LOOKS_BETWEEN_SAVES, SECONDS_BETWEEN_LOOKS, EngineLoader, ModelClient

_SECONDS_OF_SILENCE = 60  # after which a caller's calls are dropped


class Order(Struct):
    caller: str
    session: int  # It rises. The first order of a session is empty.
    calls: list[Call] = []
    cancelled: list[CallKey] = []
    probe: Prompt | None = None  # a harmless request, to be answered before these calls
    is_first: bool = False
    is_last: bool = False


class Delivery(Struct):
    results: list[tuple[CallKey, Sample | Chunk]] = []
    is_retired: bool = False  # The actor will never load an engine.


@dataclass
class _Session:
    number: int
    heard_at: float = 0
    calls: dict[CallKey, Call] = field(default_factory=dict)
    results: list[tuple[CallKey, Sample | Chunk]] = field(default_factory=list)


class ModelServer:
    def __init__(self, launch: Launch, agent: AgentServer, grant: Grant, engine: Engine) -> None:
        self._agent, self._grant, self._engine = agent, grant, engine
        self._counters = Counters()
        self._client = ModelClient(launch, engine, Path(grant.in_flight_table), self._counters, self._take_result)
        self._sessions: dict[str, _Session] = {}  # by caller
        self._orders: asyncio.Queue[tuple[_Session, Order]] = asyncio.Queue()

    @classmethod
    async def start(cls, launch: Launch, agent: AgentServer, grant: Grant, loader: EngineLoader) -> Self:
        return cls(launch, agent, grant, await loader.load(launch, grant))

    async def run(self, loader: EngineLoader) -> None:
        """Work until the agent says stop. The callers can still fetch their results after that."""
        works = self._keep_reporting, self._keep_collecting, self._keep_admitting, self._client.raise_on_crash
        tasks = [asyncio.create_task(work()) for work in works]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        self._client.stop()
        await asyncio.to_thread(self._agent.report, self._report("flushed"))
        for task in done:
            task.result()
        await loader.unload(self._engine)
        await asyncio.to_thread(self._agent.report, self._report("closed"))

    async def exchange(self, order: Order) -> Delivery | None:
        """Return None if the session is not known."""
        session = self._sessions.get(order.caller)
        if order.is_first and (session is None or session.number < order.session):
            self._drop(order.caller)
            session = self._sessions[order.caller] = _Session(order.session)
        if session is None or session.number != order.session:
            return None
        session.heard_at = time.monotonic()
        self._client.withdraw([session.calls.pop(key) for key in order.cancelled if key in session.calls])
        for call in order.calls:
            call.lender, session.calls[call.full_key] = order.caller, call
        if order.calls:
            self._orders.put_nowait((session, order))
        if order.is_last:
            with contextlib.suppress(Exception):  # The engine may be closed.
                self._client.collect_tokens(save=True)
            self._drop(order.caller)
        results, session.results = session.results, []
        return Delivery(results)

    def _drop(self, caller: str) -> None:
        if session := self._sessions.pop(caller, None):
            self._client.withdraw(session.calls.values())
            session.calls.clear()

    def _take_result(self, call: Call, result: Sample | Chunk) -> None:
        session = self._sessions.get(str(call.lender))
        if session and session.calls.get(call.full_key) is call:
            session.results.append((call.full_key, result))
            if isinstance(result, Sample):
                del session.calls[call.full_key]
                self._counters.answered += not result.error

    async def _keep_admitting(self) -> None:
        while True:
            session, order = await self._orders.get()
            await self._client.check_engine(order.probe, order.calls[0].shard, is_in_doubt=True)
            self._client.submit([call for call in order.calls if session.calls.get(call.full_key) is call])

    async def _keep_collecting(self) -> None:
        for count in itertools.count(1):
            await asyncio.sleep(SECONDS_BETWEEN_LOOKS)
            self._client.collect_tokens(save=count % LOOKS_BETWEEN_SAVES == 0)
            for caller, session in list(self._sessions.items()):
                if time.monotonic() - session.heard_at > _SECONDS_OF_SILENCE:
                    self._drop(caller)

    async def _keep_reporting(self) -> None:
        while await asyncio.to_thread(self._agent.report, self._report("working")):
            await asyncio.sleep(SECONDS_BETWEEN_POLLS)

    def _report(self, state: ReplicaState) -> Report:
        own, name = self._client.window.seconds(), self._grant.model
        seconds = Counters(busy_by_model={name: own.busy_seconds}, full_by_model={name: own.full_seconds})
        return Report(
            owner=self._grant.owner,
            state=state,
            activity=self._client.answers + self._engine.progress(),
            held_rows=sum(len(session.calls) for session in self._sessions.values()),
            counters=self._counters + seconds,
            answers=[],
        )
