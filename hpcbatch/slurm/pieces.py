"""Keeps the pieces of a run with `max_gpus` queued, for as long as they can help.

The GPUs are divided into lanes. A lane's jobs depend on each other, so Slurm itself keeps the run within its limit.
A piece queues its successor when it starts, which so keeps a place in the queue. No process stays on the login node:
`submit` and each piece call `tend`, which asks Slurm only if there is something to queue or to cancel.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from msgspec import structs

from hpcbatch.errors import HpcbatchError
from hpcbatch.host.logs import say
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm import executor, liveness
from hpcbatch.spec.job import Job
from hpcbatch.spec.loading import change_job
from hpcbatch.store.attempts import Attempt
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, Piece, SlurmJob, add_launch, all_launches, seconds_to_start, timestamp

_STARTUPS_PER_PIECE = 10  # The shortest piece lasts this many times its start-up.
_MOST_FALSE_STARTS = 3
_FAILED_NODES_PER_POOL = 3  # If so many have failed and none has worked, the cause is not the nodes'.


def shortest_time(startup: float, longest: int | None) -> int:
    """Return a piece's --time-min, in minutes."""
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
    def has_next_job(self) -> bool:
        return self.last.slurm_job() is not None and not self.last.attempts()

    def jobs(self) -> list[SlurmJob]:
        return [job for launch in self.launches if (job := launch.slurm_job())]

    def queue_next_job(self) -> None:
        """Raise a SlurmError if Slurm refuses it. It may be tried again later."""
        if self.last.attempts() and not self.add_successor():
            return
        launch = self.last
        if not launch.claim_queueing():
            return
        try:
            job = executor.send(launch, self._next_settings(), after=self.jobs())
        except slurm.SlurmError as error:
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
    free_shards: int  # that no running job holds
    can_use_more: bool  # A piece that starts now would still find work once it has loaded.


def _need(folder: RunFolder, launches: list[Launch], startup: float) -> _Need:
    if (plan := folder.plan).is_draft:
        return _Need(1, can_use_more=True)
    pending = set(range(len(plan.shards))) - folder.committed()
    beats = [beat for attempt in _open_attempts(launches) for beat in attempt.heartbeats().values()]
    beats = [beat for beat in beats if beat.state not in ("failed", "left")]
    free = pending.difference(*(beat.held for beat in beats))
    rows_at_start = sum(plan.shards[shard].rows for shard in pending) - startup * sum(b.throughput.rows for b in beats)
    if rows_at_start <= 0:
        return _Need(0, can_use_more=False)
    return _Need(len(free), can_use_more=bool(free) or any(beat.lenders for beat in beats))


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
    """Void the claims of launches that are gone, so that nobody waits for them to expire.

    A piece may have ended before it could record its successor, as when Slurm could not open its log.
    """
    for launch in liveness.gone_launches(own.folder):
        if launch.number != own.number:
            if launch.record.piece and not launch.is_a_copy() and launch.record.false_starts < _MOST_FALSE_STARTS:
                Lane([launch]).add_successor(0 if launch.attempts() else launch.record.false_starts + 1)
            launch.mark_ended()


def withdraw(lanes: list[Lane]) -> None:
    """Cancel these lanes' jobs in the queue. `tend` may queue others."""
    jobs = [job for lane in lanes if lane.has_next_job and lane.add_successor() for job in lane.jobs()]
    slurm.cancel(jobs, only_pending=True)


def tend(folder: RunFolder) -> list[slurm.SlurmError]:
    """Queue the pieces that can help, and cancel those that cannot. Return Slurm's refusals, one for each pool."""
    launches = [each for each in all_launches(folder) if not each.has_ended()]
    if not (lanes := [lane for lane in lanes_of(launches) if not lane.last.requested_stop()]):
        return []
    pools = {(lane.last.origin, lane.piece.pool): lane for lane in lanes}
    failed = {pool for pool, lane in pools.items() if pool_has_failed(lane.last)}
    usable = [lane for lane in lanes if (lane.last.origin, lane.piece.pool) not in failed]
    working, waiting = ([lane for lane in usable if lane.is_working == each] for each in (True, False))
    need = _need(folder, launches, seconds_to_start(folder) or 0)
    withdraw([lane for lane in lanes if not lane.is_working and not (need.can_use_more and lane in usable)])

    # A lane without a job comes before a successor, in case the site's limit leaves room for only some.
    room = need.free_shards - sum(lane.has_next_job for lane in waiting) - (len(working) if folder.plan.is_draft else 0)
    due = [lane for lane in waiting if not lane.has_next_job][: max(0, room)]
    due += [lane for lane in working if not lane.has_next_job]
    refusals: dict[int, slurm.SlurmError] = {}
    for lane in due:
        try:
            if lane.piece.pool not in refusals:
                lane.queue_next_job()
        except slurm.SlurmError as error:
            refusals[lane.piece.pool] = error
    return list(refusals.values())


def tend_in_a_job(own: Launch, checks_queue: bool = False) -> None:
    """With `checks_queue`, the first of the running pieces also asks Slurm which have ended."""
    folder = own.folder
    try:
        running = (lane for lane in lanes_of(all_launches(folder)) if lane.is_working)
        if checks_queue and (first := next(running, None)) and first.piece == own.record.piece:
            mark_ended_launches(own)
        for refusal in tend(folder):
            say(f"A piece was not queued, and will be tried again. {refusal}")
    except (HpcbatchError, OSError) as error:  # The piece works on, and the next call may succeed.
        say(f"The pieces in the queue were left as they are. {error}")


def continue_lane(launch: Launch) -> None:
    """Make sure that a job will follow this one, or raise a SlurmError."""
    mark_ended_launches(launch)  # Its successor may have been cancelled.
    if not (lane := lane_of(launch)).has_next_job:
        lane.queue_next_job()
    if not lane.has_next_job:
        raise slurm.SlurmError("The piece has no successor.")
