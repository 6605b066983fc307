"""Notices OOM kills, which leave no trace in the killed process's log."""

import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path

_COUNTERS = Path("/proc/vmstat")  # It counts kills at a job's own limit too, and other jobs' on this host.
_SECONDS_BETWEEN_CHECKS = 5
_SECONDS_TO_CONNECT_A_DEATH = 60


class OomWatch:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._kills, self._looked_at, self._killed_at = _kills(), clock(), -math.inf

    def poll(self) -> None:
        if self._clock() - self._looked_at > _SECONDS_BETWEEN_CHECKS:
            self.has_killed_lately()

    def has_killed_lately(self) -> bool:
        before, self._kills, self._looked_at = self._kills, _kills(), self._clock()
        if self._kills > before:
            self._killed_at = self._looked_at
        return self._looked_at - self._killed_at < _SECONDS_TO_CONNECT_A_DEATH


def _kills() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^oom_kill (\d+)", _COUNTERS.read_text()):
            return int(found[1])
    return 0
