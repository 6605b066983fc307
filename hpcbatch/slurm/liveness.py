"""Which of a run's launches are queued or running."""

import os
import socket
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

import psutil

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
    """Those that may hold a launch of the run."""
    launches = (launch for launch in all_launches(folder) if not (launch.has_ended() or launch.is_a_copy()))
    return [job for launch in launches if (job := launch.hosting_job())]


def live_launches(folder: RunFolder, just_cancelled: Collection[int] = (), ask: Ask | None = None) -> list[LiveLaunch]:
    """Calls squeue at most once. A cancelled launch that nobody can vouch for counts as over, from the next look."""
    return [
        life
        for life in _survey(folder, ask)[0]
        if life.state != "unsure" or life.launch.number in just_cancelled or not life.launch.is_cancelled()
    ]


def mark_ended_launches(own: Launch) -> None:
    """Voids the claims of launches that are known to be gone, so that nobody waits for them to lapse."""
    for launch in _survey(own.folder)[1]:
        if launch.number != own.number:
            launch.mark_ended()


def _survey(folder: RunFolder, ask: Ask | None = None) -> tuple[list[LiveLaunch], list[Launch]]:
    launches = [launch for launch in all_launches(folder) if not launch.has_ended()]
    gone = [launch for launch in launches if launch.is_a_copy()]
    jobs = {launch: launch.slurm_job() for launch in launches if launch not in gone}
    hosting = (job or launch.record.launcher.allocation for launch, job in jobs.items())
    queued = [job for job in hosting if job]
    entries = (ask or slurm.queue)(queued) if queued and slurm.is_installed("squeue") else None
    lives = []
    for launch, job in jobs.items():
        if job is None:  # It runs without Slurm, or is being submitted just now.
            launcher = launch.record.launcher
            if running := is_running(launcher):
                lives.append(LiveLaunch(launch, _state_before_slurm(launch)))
            elif running is False or (entries is not None and launcher.allocation not in (None, *entries)):
                gone.append(launch)
            elif not _has_finished(launch):
                lives.append(LiveLaunch(launch, "unsure"))
        elif entries is None:
            if not _has_finished(launch):
                lives.append(LiveLaunch(launch, "unsure", job))
        elif entry := entries.get(job):
            reason = SUSPENDED if entry.state == SUSPENDED else entry.reason
            lives.append(LiveLaunch(launch, _STATES.get(entry.state, "queued"), job, reason))
        else:
            gone.append(launch)
    return lives, gone


_STATES: dict[str, Literal["running", "ending"]] = {"RUNNING": "running", "COMPLETING": "ending"}


def _state_before_slurm(launch: Launch) -> Literal["queued", "running"]:
    return "queued" if launch.record.kind == "slurm" else "running"


def _has_finished(launch: Launch) -> bool:
    attempts = launch.attempts()
    return bool(attempts and attempts[-1].is_over())


def confirmed_live_launches(folder: RunFolder) -> list[LiveLaunch]:
    """Like `live_launches`, but waits until it can be sure. For those about to start a launch."""
    lives = live_launches(folder)
    # Slurm takes a moment to notice that a job's processes were killed.
    running = [life for life in lives if life.job and life.state == "running"]
    if running and not _beating(running, _SECONDS_FOR_SLURM_TO_NOTICE):
        lives = live_launches(folder)
    deadline = time.monotonic() + _SECONDS_FOR_SLURM_TO_CLEAN_UP
    while any(life.state == "ending" for life in lives) and time.monotonic() < deadline:
        time.sleep(2)
        lives = live_launches(folder)
    if sure := [life for life in lives if life.state in ("queued", "running")]:
        return sure
    unsure = [life for life in lives if life.state == "unsure"]
    if beating := _beating(unsure, max((life.launch.job.timeouts.silence for life in unsure), default=0)):
        return beating
    for life in unsure:
        life.launch.mark_ended()
    return []


def _beating(lives: list[LiveLaunch], seconds: float) -> list[LiveLaunch]:
    def counters(life: LiveLaunch) -> list[int]:
        return [beat.counter for attempt in life.launch.attempts() for beat in attempt.heartbeats().values()]

    first = [counters(life) for life in lives]
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(0.3)
        if moved := [life for life, before in zip(lives, first, strict=True) if counters(life) != before]:
            return moved
    return []
