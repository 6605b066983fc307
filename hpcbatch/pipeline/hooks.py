"""Runs a hook over rows, in a pool of processes."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from hpcbatch.cluster.gpus import mask_for
from hpcbatch.errors import JobError
from hpcbatch.inputs.edits import Edit
from hpcbatch.spec.results import Problem
from hpcbatch.store.launches import Launch


class _Worker:
    def __init__(self, arguments: list[str], on_progress: Callable[[], None]) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._on_progress = on_progress
        command = [sys.executable, "-P", "-m", "hpcbatch.pipeline.hook_worker", str(theirs.fileno()), *arguments]
        # The GPUs are the engine's, and each process counts as one CPU.
        env = os.environ | mask_for([], os.environ) | {"OMP_NUM_THREADS": "1"}
        with theirs:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=env)

    def exchange(self, packed: bytes | None, seconds: float) -> Any:
        """Raises TimeoutError or ChildProcessError, and the worker is then gone."""
        deadline = time.monotonic() + seconds
        try:
            if packed is not None:
                self._connection.send_bytes(packed)
            while time.monotonic() < deadline:
                self._on_progress()
                if self._connection.poll(1):
                    return self._connection.recv()
        except (EOFError, ConnectionError):
            raise ChildProcessError(f"its process died, with status {self.end()}") from None
        self.end()
        raise TimeoutError(f"it took more than {seconds:g} s")

    def end(self) -> int:
        self._process.kill()
        self._connection.close()
        return self._process.wait()


class HookPool:
    def __init__(
        self, launch: Launch, key: Literal["preprocess", "postprocess"], processes: int, on_progress: Callable[[], None]
    ) -> None:
        manifest, self._key, self._timeouts = launch.folder.manifest, key, launch.job.timeouts
        self._copy = launch.folder.hook_file(manifest.plan, key)
        self._arguments = [str(self._copy), manifest.hook_homes[key], getattr(launch.job, key).rpartition(":")[2]]
        self._on_progress = on_progress
        self._threads = ThreadPoolExecutor(processes, key)
        self._own = threading.local()

    def check(self) -> None:
        """Raises JobError if the hook cannot be loaded."""
        self._threads.submit(self._worker).result()

    def map(self, rows: list[dict[str, Any]]) -> list[Edit | Problem | None]:
        """None where the hook returned that."""
        return list(self._threads.map(self._call, rows))

    def _worker(self) -> _Worker:
        if (worker := getattr(self._own, "worker", None)) is None:
            worker = _Worker(self._arguments, self._on_progress)
            try:
                failure = worker.exchange(None, self._timeouts.load)
            except (TimeoutError, ChildProcessError) as error:
                failure = str(error)
            if failure:
                raise JobError(f"the {self._key} hook cannot be loaded: {failure}. Fix it, and use --restart")
            self._own.worker = worker
        return worker

    def _call(self, row: dict[str, Any], is_last_try: bool = False) -> Edit | Problem | None:
        try:
            reply = self._worker().exchange(pickle.dumps(row, pickle.HIGHEST_PROTOCOL), self._timeouts.hook)
        except (TimeoutError, ChildProcessError) as error:
            self._own.worker = None
            if isinstance(error, ChildProcessError) and not is_last_try:  # One death may not be the row's doing.
                return self._call(row, is_last_try=True)
            reply = f"{error} (timeouts.hook)" if isinstance(error, TimeoutError) else str(error)
        if isinstance(reply, str):
            return Problem("preprocess_failed" if self._key == "preprocess" else "postprocess_failed", reply)
        return None if reply is None else Edit(*reply)
