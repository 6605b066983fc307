"""The one task of each node: from the start of an attempt to its close."""

import contextlib
import os
import shutil
import signal
import socket
import sys
import time
from types import FrameType

from hpcbatch.cluster import machine
from hpcbatch.errors import RunStoppedError
from hpcbatch.launch import continuation, executor, liveness, slurm
from hpcbatch.pipeline.rank import Rank
from hpcbatch.spec.layout import fit_layout
from hpcbatch.store.attempts import TERMINATED, Attempt, Start, Stop
from hpcbatch.store.files import explain_storage_fault
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, timestamp

_GOLDEN_RATIO = 0.618034


class _Signals:
    """Replaces submitit's handlers, which ignore TERM, and requeue before the other ranks have saved."""

    def __init__(self) -> None:
        self.stop: Stop | None = None
        for number in (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT):
            signal.signal(number, self._handle)
        signal.signal(signal.SIGCONT, signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGUSR2:
            self.stop = self.stop or Stop("time_limit", "The job reached its time limit.")
        else:
            # scancel, preemption and requeueing all send this, so it can only mean "save and leave".
            self.stop = TERMINATED

    def terminated(self) -> bool:
        return self.stop is not None and self.stop.reason == "terminated"


def run_task(run: str, launch_number: int, attempt_number: int, rank: int, in_allocation: bool) -> int:
    signals = _Signals()
    launch = Launch(RunFolder(run), launch_number)
    attempt = launch.attempt(attempt_number)
    os.environ.update(launch.job.env)
    hosts = executor.allocated_hosts() if in_allocation else [socket.gethostname()]
    try:
        stop = _work(launch, attempt, rank, hosts, signals)
    except OSError as error:
        stop = Stop("storage", explain_storage_fault(error))
        with contextlib.suppress(OSError):
            attempt.request_stop(stop)
    with contextlib.suppress(OSError):
        print(f"{socket.gethostname()} leaves ({stop.reason}). {stop.message}", flush=True)
    return {"done": 0, "failed": 1}.get(stop.reason, RunStoppedError.exit_code)


def _work(launch: Launch, attempt: Attempt, rank_number: int, hosts: list[str], signals: _Signals) -> Stop:
    layout = fit_layout(launch.job.engine, len(hosts), launch.record.gpus_per_node)
    if attempt.begin(Start(timestamp(), hosts, layout.nodes * layout.gpus_per_node, _pending(launch))):
        if launch.record.kind == "slurm" and launch.slurm_job() is None and (job := slurm.surrounding_job()):
            launch.set_slurm_job(job)  # The submitting command has not got that far, or was killed.
        continuation.open_attempt(launch, attempt)
    deadline = time.monotonic() + launch.job.timeouts.join
    while (start := attempt.start()) is None:  # A file server may show another node's file late.
        if time.monotonic() > deadline:
            raise OSError(f"{attempt.path}/start.json cannot be read")
        time.sleep(0.1)

    def outside_stop() -> Stop | None:
        if launch.record.kind == "here" and liveness.is_running(launch.record.launcher) is False:
            return Stop("interrupted", "The command that ran the job was killed.")
        return signals.stop

    scratch = machine.make_scratch()
    try:
        rank = Rank(launch, attempt, start, rank_number, layout, scratch)
        try:
            stop = rank.work(outside_stop)
            # A TERM for one worker node alone is that node's loss, which the others work through.
            is_shared = stop.reason != "terminated" or rank.speaks_for_all
            if is_shared:
                stop = attempt.request_stop(stop)
        finally:
            rank.leave()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if is_shared and attempt.take_closing():
        rank.wait_for_others()
        stop = continuation.close_attempt(launch, attempt, stop, signals.terminated, rank.all_have_left())
    return stop


def _pending(launch: Launch) -> list[int]:
    """Begun shards come first. Jobs that run side by side each start at another place in the rest."""
    folder = launch.folder
    pending = set(range(len(folder.plan.shards))) - folder.committed()
    begun = pending & folder.begun()
    rest = sorted(pending - begun)
    turn = int(len(rest) * (launch.origin * _GOLDEN_RATIO % 1)) if launch.record.alongside else 0
    return sorted(begun) + rest[turn:] + rest[:turn]


if __name__ == "__main__":
    _run, _launch, _attempt, _mode = sys.argv[1:]
    _rank = int(os.environ["SLURM_PROCID"]) if _mode == "srun" else 0
    sys.exit(run_task(_run, int(_launch), int(_attempt), _rank, in_allocation=_mode == "srun"))
