"""Notes which rollout's code is on the event loop, and interrupts it if it never gives the loop back."""

import asyncio
import mmap
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from typing import Any

from hpcbatch.worker.children.channel import NUMBER
from hpcbatch.worker.programs.protocol import SECONDS_BETWEEN_BEATS, ProgramSetup

current_rollout: ContextVar[int] = ContextVar("current_rollout", default=0)
_INTERRUPT = signal.SIGPROF  # Graders use SIGALRM themselves.


class Blocked(BaseException):
    """Not an Exception, which an endless loop might catch."""


class Watchdog:
    def __init__(self, marker: int, limit: float, beat: Callable[[], None]) -> None:
        """`marker` is a file that the replica reads after a crash. `beat` tells it that this process is alive."""
        self._marker, self._limit = mmap.mmap(marker, NUMBER.size), limit
        self._beat, self._next_beat = beat, 0.0
        self._since: float | None = None
        self.seconds = 0.0  # for which rollouts held the loop
        asyncio.get_running_loop().set_task_factory(self._make_task)
        signal.signal(_INTERRUPT, self._interrupt)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def _make_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        rollout = current_rollout.get()
        return asyncio.Task(_Watched(coroutine, rollout, self) if rollout else coroutine, loop=loop, **options)

    def call(self, rollout: int, resume: Callable[..., Any], *args: Any) -> Any:
        NUMBER.pack_into(self._marker, 0, rollout)
        self._since = since = time.monotonic()
        try:
            return resume(*args)
        except (SystemExit, KeyboardInterrupt) as error:  # These would end the event loop.
            raise RuntimeError(f"it called exit({error})").with_traceback(error.__traceback__) from None
        finally:
            self._since = None
            self.seconds += time.monotonic() - since
            NUMBER.pack_into(self._marker, 0, 0)
            if self.seconds > self._next_beat:  # Many slow rollouts can share one turn of the loop.
                self._next_beat = self.seconds + SECONDS_BETWEEN_BEATS
                self._beat()

    def _is_overdue(self) -> bool:
        return (since := self._since) is not None and time.monotonic() - since > self._limit

    def _watch(self) -> None:
        while True:
            time.sleep(SECONDS_BETWEEN_BEATS)
            if self._is_overdue():
                signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _interrupt(self, *_: object) -> None:
        if self._is_overdue():
            raise Blocked(f"no await for {self._limit:g} s (timeouts.block). Slow work belongs in llm.step")


class _Watched(Coroutine[Any, Any, Any]):
    def __init__(self, inner: Coroutine[Any, Any, Any], rollout: int, watchdog: Watchdog) -> None:
        self._inner, self._rollout, self._watchdog = inner, rollout, watchdog

    def send(self, value: Any) -> Any:
        return self._watchdog.call(self._rollout, self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._watchdog.call(self._rollout, self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._inner.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # anyio reads a task's frame.


def line_among(frames: list[tuple[str, int]], setup: ProgramSetup) -> str:
    """Name the innermost line of the user's file. Frames are files and lines, outermost first."""
    lines = [line for file, line in frames if file == setup.code.source]
    return f" (line {lines[-1]} of the program's file)" if lines else ""
