"""Runs a hook over rows, in a pool of processes."""

import contextlib
import math
import os
import pickle
import queue
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import psutil

from hpcbatch.errors import JobError
from hpcbatch.host.gpus import mask_for
from hpcbatch.inputs.edits import Edit
from hpcbatch.spec.job import Job, job_variables
from hpcbatch.spec.plan import Plan
from hpcbatch.spec.results import Problem
from hpcbatch.store.launches import Launch

HookResult = Edit | Problem | None  # None: the hook returned None
_TRIES = 2  # A single crash may not be the row's fault.
_SECONDS_BEFORE_GROWING = 2


@dataclass(frozen=True)
class Hook:
    job: Job
    key: Literal["preprocess", "postprocess"]
    copy: Path
    home: str  # where the original file lay
    is_in_job: bool
    modules: str = ""  # the folder with the run's copy of those that it imports

    @classmethod
    def of(cls, launch: Launch, key: Literal["preprocess", "postprocess"]) -> "Hook":
        manifest = launch.folder.manifest
        copy = launch.folder.hook_file(manifest.plan, key)
        return cls(
            launch.job, key, copy, manifest.hook_homes[key], not launch.is_unsaved, str(launch.folder.code() / key)
        )


def surroundings(job: Job, is_in_job: bool) -> tuple[dict[str, str], Path | None]:
    """Return the variables and the working folder for a user's code. It gets no GPU, and counts as one CPU."""
    env = os.environ | ({} if is_in_job else job_variables(job))
    return env | mask_for([], env) | {"OMP_NUM_THREADS": "1"}, job.workdir if job.workdir.is_dir() else None


def kill_with_children(process: "subprocess.Popen[bytes]") -> int:
    if process.returncode is None:  # Else its id may be another's by now.
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
    process.kill()
    return process.wait()


class HookLoadError(JobError):
    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause}. Fix it, and start the job with --reuse"


class _Worker:
    def __init__(self, hook: Hook, on_progress: Callable[[], None]) -> None:
        job = hook.job
        arguments = [str(hook.copy), hook.home, getattr(job, hook.key).rpartition(":")[2], hook.modules]
        ours, theirs = socket.socketpair()
        hook_seconds = job.timeouts.hook
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # A frozen process would block a large row for ever.
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(min(hook_seconds, 1e9)), 0))
        self._connection = Connection(ours.detach())
        self._on_progress = on_progress
        command = [sys.executable, "-P", "-m", "hpcbatch.worker.hook_worker", str(theirs.fileno()), *arguments]
        env, folder = surroundings(job, hook.is_in_job)
        output = None if hook.is_in_job else 2  # A command's own output may be JSON, so the hook prints to stderr.
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, pass_fds=[theirs.fileno()], env=env, cwd=folder
            )

    def exchange(self, packed: bytes | None, seconds: float) -> Any:
        """Send a row, and return the reply. After a TimeoutError or ChildProcessError, the worker is gone."""
        deadline = time.monotonic() + seconds
        try:
            if packed is not None:
                self._connection.send_bytes(packed)
            while time.monotonic() < deadline:
                if self._connection.poll(1):
                    return self._connection.recv()
                self._on_progress()
        except (EOFError, ConnectionError):
            raise ChildProcessError(f"its process died, with status {self.end()}") from None
        except BlockingIOError:  # The socket's time-out.
            pass
        self.end()
        raise TimeoutError(f"it took more than {seconds:g} s")

    def end(self) -> int:
        status = kill_with_children(self._process)
        self._connection.close()
        return status


def preprocessed(values: dict[str, Any], edit: HookResult, job: Job, plan: Plan) -> dict[str, Any] | Problem | None:
    """Return the row that the preprocess hook has made of these values, or None if it skips it."""
    if not isinstance(edit, Edit):
        return edit
    if clashes := sorted((edit.changed.keys() - values.keys()) & set(plan.added.names)):
        return Problem("preprocess_failed", f"'{clashes[0]}' is an output column; rename it")
    kept = {key: values[key] for key in values if key not in edit.dropped}
    if "prompt" in edit.changed and not job.prompt:
        kept.pop("messages", None)  # They would win over the prompt that the hook made of them.
    return kept | edit.changed


class HookPool:
    def __init__(self, hook: Hook, processes: int, on_progress: Callable[[], None], grows: bool = False) -> None:
        """With `grows`, it starts with one process, and adds more when rows pile up."""
        self._hook, self._key, self._timeouts = hook, hook.key, hook.job.timeouts
        self._on_progress = on_progress
        self._processes = processes
        self._threads = ThreadPoolExecutor(processes, hook.key)
        self._idle: queue.LifoQueue[_Worker | None] = queue.LifoQueue()  # None: a process that is yet to be started
        for _ in range(1 if grows else processes):
            self._idle.put(None)
        self._spare = threading.Semaphore(processes - self._idle.qsize())
        self._mean_seconds = self._reported_at = 0.0
        self._waiting: set[Future[HookResult]] = set()
        self.seconds = 0.0  # time spent in the hook, divided by the pool's size

    @property
    def backlog(self) -> int:
        return len(self._waiting)

    def check(self) -> None:
        self._idle.put(self._idle.get() or self._start_worker())

    def submit(self, make_row: Callable[[], dict[str, Any]]) -> "Future[HookResult]":
        """The row is made when its turn comes, so that a backlog takes no memory."""
        self._waiting.add(future := self._threads.submit(lambda: self._call(make_row())))
        future.add_done_callback(self._waiting.discard)
        return future

    def map(self, rows: list[dict[str, Any]]) -> list[HookResult]:
        return [future.result() for future in [self.submit(row.copy) for row in rows]]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            if worker := self._idle.get():
                worker.end()

    def _start_worker(self) -> _Worker:
        worker = _Worker(self._hook, self._on_progress)
        try:
            failure = worker.exchange(None, self._timeouts.load)
        except (TimeoutError, ChildProcessError) as error:
            failure = str(error)
        if failure:
            raise HookLoadError(f"the {self._key} hook cannot be loaded: {failure}")
        return worker

    def _take_worker(self) -> _Worker | None:
        while True:
            has_a_backlog = len(self._waiting) * self._mean_seconds > _SECONDS_BEFORE_GROWING
            if has_a_backlog and self._idle.empty() and self._spare.acquire(blocking=False):
                return None
            try:
                return self._idle.get(timeout=_SECONDS_BEFORE_GROWING)
            except queue.Empty:
                if self._spare.acquire(blocking=False):
                    return None

    def _call(self, row: dict[str, Any]) -> HookResult:
        worker, packed = self._take_worker(), pickle.dumps(row, pickle.HIGHEST_PROTOCOL)
        try:
            for _ in range(_TRIES):
                worker, began = worker or self._start_worker(), time.monotonic()
                try:
                    reply = worker.exchange(packed, self._timeouts.hook)
                except TimeoutError as error:
                    worker, reply = None, f"{error} (timeouts.hook)"
                except ChildProcessError as error:
                    worker, reply = None, str(error)
                    continue
                break
        finally:
            self._idle.put(worker)
        now = time.monotonic()
        if now - self._reported_at > 1:
            self._reported_at = now
            self._on_progress()
        seconds = now - began
        self.seconds += seconds / self._processes
        self._mean_seconds += (seconds - self._mean_seconds) / 10
        if isinstance(reply, str):
            return Problem("preprocess_failed" if self._key == "preprocess" else "postprocess_failed", reply)
        return None if reply is None else Edit(*reply)
