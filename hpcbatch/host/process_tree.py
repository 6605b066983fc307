"""Runs a command so that none of its descendants can outlive the process that asked for it.

A reaper process adopts orphans, and kills the whole tree when the command ends or its own stdin closes,
which the kernel sees to even after `kill -9`. Some of Slurm's process trackers lose daemons.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from hpcbatch.host.machine import remove_scratch
from hpcbatch.store import files

_PR_SET_CHILD_SUBREAPER = 36
# Slurm may send these to every process of the job. Only the node's task is to act on them.
SLURM_SIGNALS = (signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)


class ProcessTree:
    def __init__(
        self, command: list[str], env: dict[str, str], log: Path, scratch: Path, users_folder: Path | None = None
    ) -> None:
        """A command with `users_folder` runs the user's code: in that folder, and with signals as usual."""
        self.log = log
        with files.open_log(log) as output:
            self._reaper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(scratch), "open" if users_folder else "shielded", *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env,
                cwd=users_folder or scratch,
                start_new_session=True,
            )

    def is_running(self) -> bool:
        return self._reaper.poll() is None

    @property
    def exit_code(self) -> int | None:
        return self._reaper.poll()

    def stop(self) -> None:
        # A process that is stuck in a GPU driver cannot be killed, and must not hold the job.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.communicate(b"stop" if self.is_running() else None, timeout=15)


def ignore_slurm_signals() -> None:
    """Ignore Slurm's signals without blocking them, so that an engine can still send them to its children."""
    for shielded in SLURM_SIGNALS:
        signal.signal(shielded, lambda *_: None)
    _unshield()


def _unshield() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SLURM_SIGNALS)


def _run_reaper(scratch: str, shielded: bool, command: list[str]) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, SLURM_SIGNALS)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=None if shielded else _unshield)
    abandoned = False
    while (code := _reap().get(child.pid)) is None:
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
        remove_scratch(Path(scratch))
    return 128 + signal.SIGKILL if code is None else code


def _reap() -> dict[int, int]:
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(child[1])
            ended[child[0]] = code if code >= 0 else 128 - code
    return ended


if __name__ == "__main__":
    sys.exit(_run_reaper(sys.argv[1], sys.argv[2] == "shielded", sys.argv[3:]))
