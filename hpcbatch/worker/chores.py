"""A replica's tasks and threads. Whatever goes wrong in one of them ends the replica's work."""

import asyncio
import contextlib
import functools
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from hpcbatch.agent.protocol import Desk
from hpcbatch.errors import describe
from hpcbatch.store.attempts import Stop

T = TypeVar("T")


class StorageFaultError(Exception):
    """Already reported."""


class Chores:
    def __init__(self, desk: Desk, log: str) -> None:
        self._desk = desk
        self._log = log
        self._caller = ThreadPoolExecutor(1, "desk")  # its own, so that slow commits do not delay the reports
        self._feeding: set[asyncio.Task[None]] = set()
        self.ending = asyncio.Event()
        self.crash: BaseException | None = None

    def feed(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """For work that is dropped at a stop."""
        task = self.start(work, self._feeding)
        if self.ending.is_set():
            task.cancel()
        return task

    def stop_feeding(self) -> None:
        for task in self._feeding:
            task.cancel()

    def start(self, work: Coroutine[Any, Any, None], group: set[asyncio.Task[None]]) -> asyncio.Task[None]:
        """The task is in `group` until it ends."""
        group.add(task := asyncio.create_task(work))
        task.add_done_callback(functools.partial(self._note_end, group))
        return task

    def _note_end(self, group: set[asyncio.Task[None]], task: asyncio.Task[None]) -> None:
        group.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if not (self.ending.is_set() or isinstance(error, StorageFaultError)):
            self.crash = error
        self.ending.set()

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """For calls to the desk."""
        return await asyncio.get_running_loop().run_in_executor(self._caller, function, *args)

    async def store(self, function: Callable[..., T], *args: Any, thread: ThreadPoolExecutor | None = None) -> T:
        """For the run folder. A fault here is never the engine's or a row's."""
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, function, *args)
        except Exception as error:
            if isinstance(error, OSError):
                await self.call(self._desk.fail_storage, error)
            else:
                stop = Stop("failed", f"Cannot save the results: {describe(error)}. See {self._log}.")
                await self.call(self._desk.stop_attempt, stop)
            with contextlib.suppress(OSError):  # The log lies on the same disk.
                traceback.print_exc()
            raise StorageFaultError from error
