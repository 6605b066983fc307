"""The driver's handles on its replicas' processes. They do what Ray does in a job: start, call and restart."""

import contextlib
import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hpcbatch.agent.protocol import SECONDS_BETWEEN_POLLS, Setup, ShardRequest
from hpcbatch.host import logs, rpc
from hpcbatch.worker.replica_host import LastingFiles
from hpcbatch.worker.resident import replica_process

_SECONDS_BETWEEN_CHECKS = 0.05


class ReplicaHandle:
    def __init__(self, driver: rpc.Address, scratch: Path) -> None:
        self._driver, self._scratch = driver, scratch
        self._cache = scratch / f"cache-{secrets.token_hex(4)}"
        self._process: subprocess.Popen[bytes] | None = None
        self._service: Any = None
        self._calls = ThreadPoolExecutor(2, "submit")
        self.name = ""
        self.has_joined = threading.Event()

    def keep_joined(self, setup: Setup, index: int, names: list[str], is_over: threading.Event) -> None:
        """Start a new process after each death. The agent decides whether that may load its engine."""
        self.name = names[index]
        while not is_over.is_set():
            process = self._process if self._process and self._process.poll() is None else self._start()
            with contextlib.suppress(*rpc.GONE):
                self._service.join(setup, index, names)
            self.has_joined.set()
            while process.poll() is None and not is_over.wait(_SECONDS_BETWEEN_CHECKS):
                pass

    def _start(self) -> "subprocess.Popen[bytes]":
        log = self._scratch / f"replica-{secrets.token_hex(4)}.log"
        start = replica_process.Arguments(rpc.new_address(), self._driver, LastingFiles(log, self._cache))
        command = [sys.executable, "-P", "-c", f"import {replica_process.__name__} as module; module.main()"]
        with log.open("ab") as output:
            self._process = process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
        assert process.stdin
        with process.stdin:
            pickle.dump(start, process.stdin)
        while process.poll() is None:
            with contextlib.suppress(*rpc.GONE):
                self._service = rpc.connect(start.address)
                return process
            time.sleep(_SECONDS_BETWEEN_CHECKS)
        raise ChildProcessError(f"a replica's process did not start: {logs.last_error(log)}")

    def submit(self, *offer: Any) -> "Future[ShardRequest | None]":
        return self._calls.submit(self._call, "submit", self.name, *offer)

    def exchange(self, name: str, message: Any) -> Any:
        return self._call("exchange", name, message)

    def _call(self, method: str, *arguments: Any) -> Any:
        """Return None if the process is dead, or has lost its agent."""
        with contextlib.suppress(*rpc.GONE, TimeoutError):
            if self._service:
                return getattr(self._service, method)(*arguments)
        time.sleep(SECONDS_BETWEEN_POLLS)
        return None

    def kill(self) -> None:
        if self._process and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
        self._calls.shutdown(wait=False)
