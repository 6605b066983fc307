"""The process of one resident replica. It joins one launch after another, with the same engine."""

import os
import pickle
import queue
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from hpcbatch.agent.protocol import SECONDS_BETWEEN_POLLS, Grant, Setup, ShardRequest
from hpcbatch.agent.replicas.environment import cache_variables
from hpcbatch.engines import Engine
from hpcbatch.host import rpc
from hpcbatch.store.launches import Launch
from hpcbatch.worker.model.client import EngineLoader
from hpcbatch.worker.replica import Replica
from hpcbatch.worker.replica_actor import ReplicaActor


class Start(Struct):
    address: rpc.Address
    driver: rpc.Address
    log: Path
    cache: Path


class _KeptEngine(EngineLoader):
    engine: Engine | None = None

    async def load(self, launch: Launch, grant: Grant) -> Engine:
        self.engine = self.engine or await super().load(launch, grant)
        return self.engine

    async def unload(self, engine: Engine) -> None:
        pass


class _ResidentReplica(ReplicaActor):
    def __init__(self, start: Start) -> None:
        self._prepare_process(_KeptEngine())
        self._own, self._driver = start, rpc.connect(start.driver)
        self._cache_variables = cache_variables(start.cache)
        # Always the same thread, since an engine's children may die with the thread that started them.
        self._thread = ThreadPoolExecutor(1, "engine")

    def rejoin(self, setup: Setup, index: int, names: list[str]) -> None:
        if self._replica:
            self._closed.wait()
            self._loop.call_soon_threadsafe(self._loop.stop)
        if isinstance(self._replica, Replica):
            self._replica.close()
        self._join(setup, index, names, gpus=[])

    def _enter(self, grant: Grant) -> Grant:
        """The engine's log and caches must outlast the launch."""
        os.environ.update(grant.env | self._cache_variables)
        Path(grant.log).parent.mkdir(parents=True, exist_ok=True)
        Path(grant.log).symlink_to(self._own.log)
        return structs.replace(grant, cache=str(self._own.cache))

    def _on_engine_thread(self, work: Callable[[], None]) -> None:
        self._thread.submit(work)

    def _call_peer(self, name: str, message: Any) -> Any:
        return self._driver.exchange(name, message)


class _Service:
    """A call names the replica, which has a new name in each launch. So a late call cannot reach the wrong launch."""

    def __init__(self, replica: _ResidentReplica) -> None:
        self._replica, self._name = replica, ""
        self._joins: queue.SimpleQueue[tuple[Setup, int, list[str], Future[None]]] = queue.SimpleQueue()

    def join(self, setup: Setup, index: int, names: list[str]) -> None:
        """Return once the engine is loaded, or may not load."""
        self._joins.put((setup, index, names, joined := Future[None]()))
        joined.result()

    def submit(self, name: str, *offer: Any) -> ShardRequest | None:
        if name == self._name:
            return self._replica.submit(*offer)
        time.sleep(SECONDS_BETWEEN_POLLS)
        return None

    def exchange(self, name: str, message: Any) -> Any:
        return self._replica.exchange(message) if name == self._name else None

    def _keep_joining(self) -> None:
        while True:
            setup, index, names, joined = self._joins.get()
            self._name = ""
            self._replica.rejoin(setup, index, names)
            self._name = names[index]
            joined.set_result(None)


def main() -> None:
    start: Start = pickle.load(sys.stdin.buffer)
    service = _Service(_ResidentReplica(start))
    rpc.serve(service, start.address)
    service._keep_joining()
