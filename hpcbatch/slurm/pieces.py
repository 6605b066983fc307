"""Keeps the pieces of a run with `max_gpus` queued, for as long as they can help.

The GPUs are divided into lanes. A lane's jobs depend on each other, so Slurm itself keeps the run within its limit.
Each lane has two jobs, so that a piece which takes a short gap leaves its place in the queue to the next. No process
stays on the login node: `submit` and each piece call `tend`, which asks Slurm only if it has to queue or cancel.
"""

import contextlib
import itertools
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from msgspec import structs

from hpcbatch.errors import HpcbatchError
from hpcbatch.host.logs import last_error, say
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm import executor, liveness
from hpcbatch.spec.job import Job
from hpcbatch.spec.loading import change_job
from hpcbatch.store.attempts import NOT_NEEDED, Attempt, Stop
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, Piece, SlurmJob, add_launch, all_launches, seconds_to_start, timestamp

_STARTUPS_PER_PIECE = 10  # The shortest piece lasts this many times its start-up.
_MOST_FALSE_STARTS = 3
_FAILED_NODES_PER_POOL = 3  # If so many have failed and none has worked, the cause is not the nodes'.


def shortest_time(startup: float, longest: int | None) -> int:
    """Return a piece's slurm.time_min, in minutes."""
    minutes = math.ceil(_STARTUPS_PER_PIECE * startup / 60)
    return min(minutes, longest or minutes)


@dataclass(eq=False)
class Lane:
    launches: list[Launch]  # those that have not ended, in order

    @property
    def last(self) -> Launch:
        return self.launches[-1]

    @property
    def piece(self) -> Piece:
        assert self.last.record.piece
        return self.last.record.piece

    @cached_property
    def is_working(self) -> bool:
        return bool(_open_attempts(self.launches))

    @property
    def pending_jobs(self) -> int:
        pending = itertools.takewhile(lambda each: each.slurm_job() and not each.attempts(), reversed(self.launches))
        return len(list(pending))

    @property
    def job_count(self) -> int:
        return self.is_working + self.pending_jobs

    def jobs(self) -> list[SlurmJob]:
        return [job for launch in self.launches if (job := launch.slurm_job())]

    @property
    def found_no_work(self) -> bool:
        return any(attempt.stop() == NOT_NEEDED for launch in self.launches[-2:] for attempt in launch.attempts()[-1:])

    def queue_next_job(self) -> None:
        """Do nothing if that is another process's task. Raise a SlurmError if Slurm refuses it for now."""
        if (self.last.slurm_job() and not self.add_successor()) or not (launch := self.last).claim_queueing():
            return
        try:
            job = executor.send(launch, self._next_settings(), after=self.jobs())
        except BaseException as error:
            if isinstance(error, slurm.NoAnswerError) and not isinstance(error, slurm.UnreachableError):
                self.add_successor()
                launch.mark_ended()  # If it has a job after all, that leaves as soon as it starts.
            launch.release_queueing()
            raise
        if launch.requested_stop() or launch.folder.is_finished():  # The others were cancelled just before.
            slurm.cancel([job])

    def _next_settings(self) -> Job:
        launch, piece, changes = self.last, self.piece, {}
        if piece.fits_time_min and (startup := seconds_to_start(launch.folder)):
            changes["slurm.time_min"] = str(shortest_time(startup, piece.longest))
        if hosts := launch.failed_nodes():
            changes["slurm.exclude"] = ",".join(filter(None, [launch.job.slurm.exclude, *hosts]))
        return change_job(launch.job, changes)

    def add_successor(self, false_starts: int = 0) -> bool:
        """Record the lane's next launch, without a job. Return False if another process does that."""
        if not (last := self.last).claim_successor():
            return False
        record = structs.replace(last.record, time=timestamp(), launcher=liveness.this_process(), origin=last.origin)
        self.launches.append(add_launch(last.folder, structs.replace(record, false_starts=false_starts)))
        return True

    def close(self) -> None:
        """Give the lane up. Its job in the queue is for the caller to cancel."""
        self.last.claim_successor()
        if self.last.slurm_job() is None:
            self.last.mark_ended()


def lanes_of(launches: Iterable[Launch]) -> list[Lane]:
    """The pools take turns, so that each gets its part of a limit on submitted jobs."""
    lanes: dict[tuple[int, int, int], Lane] = {}
    for launch in launches:
        if not launch.has_ended() and (piece := launch.record.piece) and not launch.is_a_copy():
            lanes.setdefault((launch.origin, piece.lane, piece.pool), Lane([])).launches.append(launch)
    return [lanes[key] for key in sorted(lanes)]


def lane_of(launch: Launch) -> Lane:
    lanes = (lane for lane in lanes_of(all_launches(launch.folder)) if lane.last.origin == launch.origin)
    return next((lane for lane in lanes if lane.piece == launch.record.piece), Lane([launch]))


@dataclass(frozen=True)
class _Need:
    free_shards: int  # that no running job holds, or will take once it has loaded
    can_use_more: bool  # A piece that starts now would still find work once it has loaded.


def _need(folder: RunFolder, launches: list[Launch], startup: float) -> _Need:
    if (plan := folder.plan).is_draft:
        return _Need(0, can_use_more=True)  # The first piece is queued in any case.
    pending = set(range(len(plan.shards))) - folder.committed()
    attempts = [attempt.heartbeats().values() for attempt in _open_attempts(launches)]
    beats = [beat for own in attempts for beat in own if beat.state not in ("failed", "left")]
    loading = sum(not any(beat.held for beat in own) for own in attempts)
    free = pending.difference(*(beat.held for beat in beats))
    rows_at_start = sum(plan.shards[shard].rows for shard in pending) - startup * sum(b.throughput.rows for b in beats)
    if rows_at_start <= 0:
        return _Need(0, can_use_more=False)
    return _Need(max(0, len(free) - loading), can_use_more=bool(free) or any(beat.lenders for beat in beats))


def _open_attempts(launches: list[Launch]) -> list[Attempt]:
    return [attempt for launch in launches for attempt in launch.attempts()[-1:] if not attempt.is_over()]


def can_help(launch: Launch) -> bool:
    launches = [each for each in all_launches(launch.folder) if not each.has_ended()]
    return _need(launch.folder, launches, seconds_to_start(launch.folder) or 0).can_use_more


def pool_has_failed(launch: Launch) -> bool:
    if not (piece := launch.record.piece) or len(launch.failed_nodes()) < _FAILED_NODES_PER_POOL:
        return False
    pool = (each for each in launch.lineage() if each.record.piece and each.record.piece.pool == piece.pool)
    return not any(attempt.counters().has_progress for each in pool for attempt in each.attempts())


def mark_ended_launches(own: Launch) -> None:
    """Void the claims of jobs that are gone or back in the queue, so that nobody waits for them to expire."""
    others = (each for each in all_launches(own.folder) if each.number != own.number and not each.has_ended())
    attempts = _open_attempts(list(others))  # Listed first, since a job may start after squeue has answered.
    live, gone = liveness.live_and_gone(own.folder)
    for attempt in attempts:
        if any(each.is_pending and each.launch.number == attempt.launch for each in live):
            attempt.mark_over()
    for launch in (each for each in gone if each.number != own.number):
        if launch.record.piece and launch.origin == own.origin and not launch.requested_stop():
            _keep_lane(launch)
        launch.mark_ended()


def _keep_lane(launch: Launch) -> None:
    """A piece may end before it can record its successor, as when node.setup fails or Slurm cannot open its log."""
    false_starts = 0 if launch.attempts() else launch.record.false_starts + 1
    if false_starts and (log := launch.batch_log()) and (job := launch.slurm_job()):
        with contextlib.suppress(slurm.SlurmError):
            state, host = slurm.job_fields(job, ["State", "BatchHost"]).values()
            if state == "FAILED" and host:
                cause = f"On {host}, the job ended before hpcbatch could start: {last_error(log)}. Log: {log}"
                launch.note_failed_nodes([host], Stop("failed", cause, scope="nodes"))
    if false_starts <= _MOST_FALSE_STARTS:
        Lane([launch]).add_successor(false_starts)


def withdraw(lanes: list[Lane]) -> None:
    """Cancel these lanes' jobs in the queue. `tend` may queue others."""
    jobs = [job for lane in lanes if lane.pending_jobs and lane.add_successor() for job in lane.jobs()]
    slurm.cancel(jobs, only_pending=True)


def tend(own: Launch) -> list[slurm.SlurmError]:
    """Queue the pieces that can help, and cancel those that cannot. Return Slurm's refusals, one for each pool.

    `own` is one of the pieces, or the launch that has planned for them.
    """
    launches = [each for each in all_launches(own.folder) if not each.has_ended()]
    lanes = lanes_of(each for each in launches if own.origin in (each.origin, each.record.planner))
    if not lanes or lanes[0].last.requested_stop():
        return []
    failed = {pool for pool, lane in {each.piece.pool: each for each in lanes}.items() if pool_has_failed(lane.last)}
    need = _need(own.folder, launches, seconds_to_start(own.folder) or 0)
    # After a piece that found no work, only free shards count: it may not be able to reach the lenders.
    useful = [lane for lane in lanes if need.can_use_more and (need.free_shards or not lane.found_no_work)]
    waiting = [lane for lane in useful if not lane.is_working and lane.piece.pool not in failed]
    withdraw([lane for lane in lanes if not lane.is_working and lane not in waiting])

    refusals: dict[int, slurm.SlurmError] = {}

    def queue_job(lane: Lane) -> None:
        piece = lane.piece
        in_pool = (each.job_count for each in lanes if each.piece.pool == piece.pool)
        try:
            if piece.pool not in refusals and not (piece.most_jobs and sum(in_pool) >= piece.most_jobs):
                lane.queue_next_job()
        except slurm.SlurmError as error:
            refusals[piece.pool] = error

    # First jobs come before second ones, in case the site's limit leaves room for only some.
    room = need.free_shards - sum(lane.job_count > 0 for lane in waiting)
    for lane in waiting:
        if room > 0 and not lane.job_count:
            queue_job(lane)
            room -= lane.job_count > 0
    for lane in (*(lane for lane in lanes if lane.is_working), *(waiting if need.free_shards else ())):
        if lane.job_count == 1:
            queue_job(lane)
    return list(refusals.values())


def tend_in_a_job(own: Launch, checks_queue: bool = False) -> None:
    """With `checks_queue`, about one of the running pieces also asks Slurm which have ended."""
    try:
        if checks_queue and random.random() * sum(lane.is_working for lane in lanes_of(all_launches(own.folder))) < 1:
            mark_ended_launches(own)
        for refusal in tend(own):
            say(f"A piece was not queued, and will be tried again. {refusal}")
    except (HpcbatchError, OSError) as error:  # The piece works on, and the next call may succeed.
        say(f"The pieces in the queue were left as they are. {error}")


def continue_lane(launch: Launch) -> None:
    """Make sure that a job will follow this one, or raise a SlurmError."""
    mark_ended_launches(launch)  # Its successor may have been cancelled.
    if not (lane := lane_of(launch)).pending_jobs:
        lane.queue_next_job()
    if not lane.pending_jobs:
        raise slurm.SlurmError("The piece has no successor.")
