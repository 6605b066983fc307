"""Turns Slurm's signals into stop requests."""

import signal
from types import FrameType

from hpcbatch.store.attempts import TERMINATED, TIME_LIMIT, Stop


class Signals:
    def __init__(self) -> None:
        self.stop: Stop | None = None
        for number in (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT):
            signal.signal(number, self._handle)
        signal.signal(signal.SIGCONT, signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGUSR2:
            self.stop = self.stop or TIME_LIMIT
        else:
            # scancel, preemption and requeueing all send this, so it can only mean "save and leave".
            self.stop = TERMINATED

    def terminated(self) -> bool:
        return self.stop is not None and self.stop.reason == "terminated"
