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
FALSE_START = 1  # the exit code of a process that failed before it could load, as in an import
_MOST_FALSE_STARTS = 3
_VARIABLES = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}  # so that a crash leaves its last words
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
        self._false_starts = 0
        self.has_joined = threading.Event()

    def keep_joined(self, setup: Setup, index: int, is_over: threading.Event) -> None:
        while not is_over.is_set():
            process = self._process if self._process and self._process.poll() is None else self._start()
            with contextlib.suppress(*rpc.GONE):
                self._connect(process).join(setup, index)
                self._false_starts = 0
            self.has_joined.set()
            while process.poll() is None and not is_over.wait(_SECONDS_BETWEEN_CHECKS):
                pass
            # The agent hears of any other death, and counts it.
            self._false_starts += process.returncode == FALSE_START
            if self._false_starts >= _MOST_FALSE_STARTS:
                raise ChildProcessError(f"a replica's process did not start: {logs.last_error(self._log)}")

    def _start(self) -> "subprocess.Popen[bytes]":
        self._log, self._address = self._scratch / f"replica-{secrets.token_hex(4)}.log", rpc.new_address()
        command, env = [sys.executable, "-P", "-c", _MAIN], os.environ | _VARIABLES
        with self._log.open("ab") as output:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env)
        self._process, lasting = process, LastingFiles(self._log, self._cache) if self._is_resident else None
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            pickle.dump((self._address, lasting), process.stdin)
        return process

    def _connect(self, process: "subprocess.Popen[bytes]") -> Any:
        while process.poll() is None:
            with contextlib.suppress(*rpc.GONE):
                return rpc.connect(self._address)
            time.sleep(_SECONDS_BETWEEN_CHECKS)
        raise ConnectionError

    def kill(self) -> None:
        if self._process and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
