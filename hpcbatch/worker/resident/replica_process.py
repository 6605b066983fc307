"""The process of one resident replica. It joins one launch after another, with the same engine."""

import pickle
import queue
import sys
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

from hpcbatch.agent.protocol import SECONDS_BETWEEN_POLLS, Setup, ShardRequest
from hpcbatch.host import rpc
from hpcbatch.worker.lending import Exchange, LenderReply
from hpcbatch.worker.replica_host import LastingFiles, ReplicaHost


class Arguments(NamedTuple):
    address: rpc.Address
    driver: rpc.Address
    files: LastingFiles


class _Service:
    """A call names the replica, which has a new name in each launch. So a late call cannot reach the wrong launch."""

    def __init__(self, host: ReplicaHost) -> None:
        self._host, self._name = host, ""
        self._joins: queue.SimpleQueue[tuple[Setup, int, list[str], Future[None]]] = queue.SimpleQueue()

    def join(self, setup: Setup, index: int, names: list[str]) -> None:
        """Return once the engine is loaded, or may not load."""
        self._joins.put((setup, index, names, joined := Future[None]()))
        joined.result()

    def submit(self, name: str, *offer: Any) -> ShardRequest | None:
        if name == self._name:
            return self._host.submit(*offer)
        time.sleep(SECONDS_BETWEEN_POLLS)
        return None

    def exchange(self, name: str, message: Exchange) -> LenderReply | None:
        return self._host.exchange(message) if name == self._name else None

    def _keep_joining(self) -> None:
        while True:
            setup, index, names, joined = self._joins.get()
            self._name = ""
            self._host.join(setup, index, names, gpus=[])
            self._name = names[index]
            joined.set_result(None)


def main() -> None:
    given: Arguments = pickle.load(sys.stdin.buffer)
    service = _Service(ReplicaHost(rpc.connect(given.driver).exchange, given.files))
    rpc.serve(service, given.address)
    service._keep_joining()
