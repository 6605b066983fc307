"""Calls to one of this node's replicas, from the feeder, the agent and the other replicas."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hpcbatch.agent.protocol import SECONDS_BETWEEN_POLLS, Contact, ShardRequest
from hpcbatch.host import rpc

SECONDS_TO_ANSWER = 5  # for an exchange between a borrower and a lender


class ReplicaLink:
    """It outlasts the replica's restarts. A call gives None while no process is there."""

    def __init__(self, find: Callable[[int], Contact | None], index: int) -> None:
        self._find, self._index = find, index
        self._connection: tuple[Any, str] | None = None
        self._threads = ThreadPoolExecutor(2, "link")  # A frozen replica holds up no call but those to itself.

    def submit(self, *offer: Any) -> Future[ShardRequest | None]:
        return self._threads.submit(self._call, "submit", *offer)

    def exchange(self, message: bytes) -> bytes | None:
        reply = self._threads.submit(self._call, "exchange", message)
        try:
            return reply.result(SECONDS_TO_ANSWER)  # type: ignore[no-any-return]
        except TimeoutError:
            reply.cancel()
            return None

    def _call(self, method: str, *arguments: Any) -> Any:
        with contextlib.suppress(OSError, EOFError):  # It has died, perhaps in the middle of a reply.
            if not (connection := self._connection) and (contact := self._find(self._index)):
                connection = self._connection = rpc.connect(contact.address), contact.ticket
            if connection:
                return getattr(connection[0], method)(connection[1], *arguments)
        self._connection = None
        time.sleep(SECONDS_BETWEEN_POLLS)
        return None
