"""Publishes a node's heartbeat twice: in the run folder, and on a socket for the other nodes.

A file system may stall, or show an old file for a minute. The socket then still tells that the node lives.
It also takes the messages of other nodes' replicas that borrow calls here.
"""

import contextlib
import errno
import hmac
import itertools
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import msgspec

from hpcbatch.agent.context import Node
from hpcbatch.agent.replicas.link import SECONDS_TO_ANSWER, ReplicaLink
from hpcbatch.errors import HpcbatchError
from hpcbatch.host import network, rpc
from hpcbatch.polling import wait_for
from hpcbatch.store.heartbeats import Endpoint, FollowerHeartbeat, Heartbeat

Beat = TypeVar("Beat", Heartbeat, FollowerHeartbeat)

_SECONDS_BETWEEN_BEATS = 0.5
_SECONDS_BETWEEN_SAVES = 2
_SECONDS_FOR_A_BEAT = 2


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


class Publisher(Generic[Beat]):
    def __init__(
        self,
        node: Node,
        make: Callable[[int, Endpoint], Beat],
        save: Callable[[Beat], None],
        replicas: Sequence[ReplicaLink] = (),
    ) -> None:
        """`make` gets a counter, and must not touch the run folder."""
        self._replicas = replicas
        self._make: Callable[[int, Endpoint], Beat] = make
        self._save: Callable[[Beat], None] = save
        self._clock, self._saved_at = node.clock, node.clock()
        self._counters = itertools.count()
        self._making, self._saving = threading.Lock(), threading.Lock()
        self._is_finished = False
        self.error: OSError | None = None  # why a save failed, after all its tries
        if (token := wait_for(node.attempt.token, node.job.timeouts.storage)) is None:
            raise OSError(errno.ETIMEDOUT, "its token stays empty", str(node.attempt.path))
        self._server = _Server((_address(node), 0), self._answer)  # type: ignore[arg-type]
        address, port = self._server.socket.getsockname()
        self._endpoint = Endpoint(socket.gethostname(), address, port)
        self._key = _key(token, self._endpoint)

    def start(self) -> None:
        self._beat()
        for target in (self._server.serve_forever, self._keep_beating, self._keep_saving):
            threading.Thread(target=target, name="heartbeat", daemon=True).start()

    @property
    def seconds_unsaved(self) -> float:
        return self._clock() - self._saved_at

    def finish(self) -> None:
        """Publish the last heartbeat. The socket gives it until this process ends."""
        self._is_finished = True
        self._beat()
        with self._saving:
            self._save(self._latest)

    def _beat(self) -> None:
        with self._making:
            self._clock()
            self._latest: Beat = self._make(next(self._counters), self._endpoint)

    def _keep_beating(self) -> None:
        while not self._is_finished:
            self._beat()
            time.sleep(_SECONDS_BETWEEN_BEATS)

    def _keep_saving(self) -> None:
        while not self._is_finished:
            try:
                with self._saving:
                    self._save(self._latest)
                self._saved_at = self._clock()
            except OSError as error:
                self.error = error
            time.sleep(_SECONDS_BETWEEN_SAVES)

    def _answer(self, connection: socket.socket, *_: object) -> None:
        rpc.answer(connection, self._key, self._reply_to, SECONDS_TO_ANSWER)

    def _reply_to(self, request: bytes) -> bytes:
        if not request:
            return msgspec.json.encode(self._latest)
        position, _, message = request.partition(b" ")
        return self._replicas[int(position)].exchange(message) or b""


def ask(last: Beat, token: bytes | None) -> Beat | None:
    """Ask the node that sent `last` for its heartbeat. None if it does not answer."""
    with contextlib.suppress(msgspec.DecodeError):
        beat = msgspec.json.decode(_send(last.endpoint, token, b"", _SECONDS_FOR_A_BEAT) or b"", type=type(last))
        return beat if beat.endpoint == last.endpoint else None
    return None


def exchange(last: Heartbeat, token: bytes | None, position: int, message: bytes) -> bytes | None:
    """Send a borrower's message to a replica of the node that sent `last`."""
    return _send(last.endpoint, token, b"%d %b" % (position, message), SECONDS_TO_ANSWER) or None


def _send(endpoint: Endpoint | None, token: bytes | None, request: bytes, seconds: float) -> bytes | None:
    if not (token and endpoint) or (endpoint.address == network.LOOPBACK and endpoint.host != socket.gethostname()):
        return None
    return rpc.ask(endpoint.address, endpoint.port, _key(token, endpoint), request, seconds)


def _key(token: bytes, endpoint: Endpoint) -> bytes:
    """Each endpoint has its own. Else whoever gets a dead node's port could pass its callers' proofs on to another."""
    return hmac.digest(token, f"{endpoint.address}:{endpoint.port}".encode(), "sha256")


def _address(node: Node) -> str:
    """In a Slurm job, other jobs on the run may ask too. Machines without Slurm may share nothing but the folder."""
    peers = node.other_hosts or ([socket.gethostname()] if node.launch.hosting_job() else [])
    try:
        return network.own_address(peers, node.job.node.interface)
    except HpcbatchError:  # The node lacks that interface, and must still be able to report it.
        return network.own_address(peers)
