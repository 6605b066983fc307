"""Runs a command so that none of its descendants can outlive the process that asked for it.

The keeper adopts orphans, and kills the whole tree when the command ends or its own stdin closes,
which the kernel sees to even after `kill -9`. Some of Slurm's process trackers lose daemons.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# Slurm may send these to every process of the job. Only the node's task is to act on them.
SHIELDED_SIGNALS = (signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)


class KeptProcess:
    def __init__(self, command: list[str], env: dict[str, str], log: Path, scratch: Path) -> None:
        self.log = log
        with log.open("ab") as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(scratch), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env,
                cwd=scratch,
                start_new_session=True,
            )

    def is_running(self) -> bool:
        return self._keeper.poll() is None

    def stop(self) -> None:
        # A process that is stuck in a GPU driver cannot be killed, and must not hold the job.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.communicate(b"stop" if self.is_running() else None, timeout=15)


def _keep(scratch: str, command: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED_SIGNALS)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    abandoned = False
    while child.pid not in _reap():
        if select.select([sys.stdin], [], [], 0.2)[0]:
            abandoned = not os.read(sys.stdin.fileno(), 16)
            break
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
        _reap()
    if abandoned:
        shutil.rmtree(scratch, ignore_errors=True)


def _reap() -> list[int]:
    ended = []
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.append(pid)
    return ended


if __name__ == "__main__":
    _keep(sys.argv[1], sys.argv[2:])
