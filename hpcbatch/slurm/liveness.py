"""Which of a run's launches are queued or running."""

import os
import socket
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

import psutil

from hpcbatch.polling import wait_for
from hpcbatch.slurm import commands as slurm
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, Process, SlurmJob, all_launches

Ask = Callable[[Collection[SlurmJob]], dict[SlurmJob, slurm.QueueEntry]]  # stands in for a call of squeue

SUSPENDED = "SUSPENDED"  # Such a job counts as queued, but its attempt will go on.
_SECONDS_FOR_SLURM_TO_NOTICE = 8
_SECONDS_FOR_SLURM_TO_CLEAN_UP = 60


@dataclass(frozen=True)
class LiveLaunch:
    launch: Launch
    # "ending": Slurm is cleaning up, and may requeue it. "unsure": only its heartbeats could tell.
    state: Literal["queued", "running", "ending", "unsure"]
    job: SlurmJob | None = None
    reason: str | None = None
    start: float | None = None  # as in a QueueEntry
    is_pending: bool = False  # It has no process, which a queued job that is suspended has.


def this_process() -> Process:
    started = psutil.Process().create_time()
    return Process(socket.gethostname(), os.getpid(), started, slurm.surrounding_job(), slurm.restart_count())


def is_running(process: Process) -> bool | None:
    """None for a process on another host."""
    if process.host != socket.gethostname():
        return None
    try:
        found = psutil.Process(process.pid)
        # The start time tells a reused pid. It is derived from the clock, so it can drift a little.
        return abs(found.create_time() - process.started) < 5 and found.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def slurm_jobs(folder: RunFolder) -> list[SlurmJob]:
    launches = (launch for launch in all_launches(folder) if not (launch.has_ended() or launch.is_a_copy()))
    return [job for launch in launches if (job := launch.hosting_job())]


def live_launches(folder: RunFolder, just_cancelled: Collection[int] = (), ask: Ask | None = None) -> list[LiveLaunch]:
    """Call squeue at most once. A cancelled launch of unknown state counts as ended, unless `just_cancelled`."""
    return [
        each
        for each in live_and_gone(folder, ask)[0]
        if each.state != "unsure" or each.launch.number in just_cancelled or not each.launch.is_cancelled()
    ]


def live_and_gone(folder: RunFolder, ask: Ask | None = None) -> tuple[list[LiveLaunch], list[Launch]]:
    launches = [launch for launch in all_launches(folder) if not launch.has_ended()]
    gone = [launch for launch in launches if launch.is_a_copy()]
    jobs = {launch: launch.slurm_job() for launch in launches if launch not in gone}
    hosting = (job or launch.record.launcher.allocation for launch, job in jobs.items())
    queued = [job for job in hosting if job]
    entries = (ask or slurm.queue)(queued) if queued and slurm.is_installed("squeue") else None
    live = []
    for launch, job in jobs.items():
        if job is None and launch.record.piece and launch.record.origin:  # A piece that is yet to be queued.
            continue
        if job is None:  # It runs without Slurm, or is being submitted just now.
            launcher = launch.record.launcher
            if running := is_running(launcher):
                live.append(LiveLaunch(launch, _state_before_slurm(launch)))
            elif running is False or (entries is not None and launcher.allocation not in (None, *entries)):
                gone.append(launch)
            elif not _has_finished(launch):
                live.append(LiveLaunch(launch, "unsure"))
        elif entries is None:
            if not _has_finished(launch):
                live.append(LiveLaunch(launch, "unsure", job))
        elif entry := entries.get(job):
            reason = SUSPENDED if entry.state == SUSPENDED else entry.reason
            live.append(
                LiveLaunch(
                    launch, _STATES.get(entry.state, "queued"), job, reason, entry.start, entry.state == "PENDING"
                )
            )
        else:
            gone.append(launch)
    return live, gone


_STATES: dict[str, Literal["running", "ending"]] = {"RUNNING": "running", "COMPLETING": "ending"}


def _state_before_slurm(launch: Launch) -> Literal["queued", "running"]:
    return "queued" if launch.record.kind == "slurm" else "running"


def _has_finished(launch: Launch) -> bool:
    attempts = launch.attempts()
    return bool(attempts and attempts[-1].is_over())


def confirmed_live_launches(folder: RunFolder) -> list[LiveLaunch]:
    """Like `live_launches`, but wait until the answer is certain. Call it before starting a launch."""
    live = live_launches(folder)
    # Slurm takes a moment to notice that a job's processes were killed.
    running = [each for each in live if each.job and each.state == "running"]
    if running and not _beating(running, _SECONDS_FOR_SLURM_TO_NOTICE):
        live = live_launches(folder)
    deadline = time.monotonic() + _SECONDS_FOR_SLURM_TO_CLEAN_UP
    while any(each.state == "ending" for each in live) and time.monotonic() < deadline:
        time.sleep(2)
        live = live_launches(folder)
    if sure := [each for each in live if each.state in ("queued", "running")]:
        return sure
    unsure = [each for each in live if each.state == "unsure"]
    if beating := _beating(unsure, max((each.launch.job.timeouts.silence for each in unsure), default=0)):
        return beating
    for each in unsure:
        each.launch.mark_ended()
    return []


def _beating(live: list[LiveLaunch], seconds: float) -> list[LiveLaunch]:
    def counters(each: LiveLaunch) -> list[int]:
        return [beat.counter for attempt in each.launch.attempts() for beat in attempt.heartbeats().values()]

    first = [counters(each) for each in live]
    return wait_for(
        lambda: [each for each, before in zip(live, first, strict=True) if counters(each) != before], seconds, 0.3
    )
