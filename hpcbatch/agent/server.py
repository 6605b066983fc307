"""Answers the calls of the processes under Ray, on a local socket that takes a key."""

import contextlib
import os
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.managers import BaseManager
from typing import Literal

from hpcbatch.agent.dispatcher import Dispatcher
from hpcbatch.agent.protocol import Claim, Grant, Report
from hpcbatch.agent.replicas.supervisor import Warden
from hpcbatch.store.attempts import Stop
from hpcbatch.store.claims import Owner


class NodeDesk:
    """Implements `setup.Desk`. Each caller has a thread of its own."""

    def __init__(self, warden: Warden, dispatcher: Dispatcher, judge_errors: Callable[[], Stop | None]) -> None:
        self._warden = warden
        self._dispatcher = dispatcher
        self._judge_errors = judge_errors
        self.is_fed = False  # a replica has asked for a shard
        self.failure: str | None = None
        self.stop: Stop | None = None
        self.storage_error: OSError | None = None

    def enrol(self, pid: int) -> Grant | None:
        with self._watching_storage():
            return self._warden.enrol(pid)
        return None

    def report(self, report: Report) -> bool:
        self._warden.note(report)
        # Judged at every claim, since error rows cost no time and a bad input would be through at once.
        if stop := self._judge_errors():
            self.stop_attempt(stop)
        return not self._warden.stopping

    def claim(self, report: Report, shard: int) -> Claim | Literal["skip", "wait"]:
        self.is_fed = True
        self._warden.note_feeding()
        if self.report(report):
            with self._watching_storage():
                return self._dispatcher.claim(report.owner, report.held_rows, shard)
        return "wait"

    def take_over(self, report: Report, orphans_only: bool) -> Claim | None:
        self.is_fed |= not orphans_only
        self._warden.note_feeding()
        if self.report(report):
            with self._watching_storage():
                return self._dispatcher.take_over(report.owner, report.held_rows, orphans_only)
        return None

    def is_pending(self, shard: int) -> bool:
        return shard in self._dispatcher.pending

    def preparing(self) -> None:
        self._warden.note_feeding()

    def dying(self, owner: Owner, cause: str, final: bool) -> None:
        self._warden.note_dying(owner, cause, final)

    def fail_rank(self, cause: str) -> None:
        self.failure = self.failure or cause
        self._warden.stopping = True

    def fail_storage(self, error: OSError) -> None:
        self.storage_error = self.storage_error or error
        self._warden.stopping = True

    def stop_attempt(self, stop: Stop) -> None:
        self.stop = self.stop or stop
        self._warden.stopping = True

    @contextlib.contextmanager
    def _watching_storage(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.fail_storage(error)


def serve(desk: NodeDesk) -> tuple[str, bytes]:
    """Returns the address and the key."""

    class Server(BaseManager):
        pass

    Server.register("desk", lambda: desk)
    # An abstract socket has no path, so TMPDIR cannot make it too long.
    address = f"\0hpcbatch-{secrets.token_hex(8)}" if sys.platform == "linux" else None
    key = secrets.token_bytes(32)
    server = Server(address, key).get_server()
    threading.Thread(target=server.serve_forever, name="desk", daemon=True).start()
    return os.fsdecode(server.address), key  # type: ignore[arg-type]
