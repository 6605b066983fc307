"""Starts a replica's process, and another after each death. The agent decides whether that may load its engine."""

import contextlib
import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from hpcbatch.agent.protocol import Setup
from hpcbatch.host import logs, rpc

_SECONDS_BETWEEN_CHECKS = 0.05
_START_TRIES = 3
_MAIN = "from hpcbatch.worker.replica_host import main; main()"  # With -m, an engine's children would import it again.


class LastingFiles(NamedTuple):
    """Where the log and the caches lie of an engine that stays loaded from one launch to the next."""

    log: Path
    cache: Path


class ReplicaProcess:
    def __init__(self, scratch: Path, is_resident: bool = False) -> None:
        """A resident replica joins one launch after another, with the same engine."""
        self._scratch, self._is_resident = scratch, is_resident
        self._cache = scratch / f"cache-{secrets.token_hex(4)}"
        self._process: subprocess.Popen[bytes] | None = None
        self._host: Any = None
        self.has_joined = threading.Event()

    def keep_joined(self, setup: Setup, index: int, is_over: threading.Event) -> None:
        while not is_over.is_set():
            process = self._process if self._process and self._process.poll() is None else self._start()
            with contextlib.suppress(*rpc.GONE):
                self._host.join(setup, index)
            self.has_joined.set()
            while process.poll() is None and not is_over.wait(_SECONDS_BETWEEN_CHECKS):
                pass

    def _start(self) -> "subprocess.Popen[bytes]":
        log = self._scratch / f"replica-{secrets.token_hex(4)}.log"
        command, env = [sys.executable, "-P", "-c", _MAIN], os.environ | {"PYTHONUNBUFFERED": "1"}
        for _ in range(_START_TRIES):
            address = rpc.new_address()
            with log.open("ab") as output:
                process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env)
            self._process = process
            assert process.stdin
            with contextlib.suppress(BrokenPipeError), process.stdin:
                pickle.dump((address, LastingFiles(log, self._cache) if self._is_resident else None), process.stdin)
            while process.poll() is None:
                with contextlib.suppress(*rpc.GONE):
                    self._host = rpc.connect(address)
                    return process
                time.sleep(_SECONDS_BETWEEN_CHECKS)
        raise ChildProcessError(f"a replica's process did not start: {logs.last_error(log)}")

    def kill(self) -> None:
        if self._process and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
