"""The clock for the agent's time-outs."""

import threading
import time

_LONGEST_STEP = 3


class AwakeClock:
    """Pauses while this process is stopped, so that no time-out expires in a job that Slurm has suspended.

    It has to be read at least once a second, which the heartbeat sees to.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        with self._lock:
            now = time.monotonic()
            self._seconds += min(now - self._last, _LONGEST_STEP)
            self._last = now
            return self._seconds
