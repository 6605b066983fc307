"""A run's attempts, as their nodes last told of them."""

from dataclasses import dataclass
from pathlib import Path

from hpcbatch.report.status import AttemptStatus, NodeState, NodeStatus
from hpcbatch.store.attempts import Attempt, Start, Stop
from hpcbatch.store.beats import Heartbeat, Pace, Tally
from hpcbatch.store.launches import Launch
from hpcbatch.store.progress import Progress


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One attempt, read once."""

    number: int  # among all the run's attempts, from 1
    launch: Launch
    attempt: Attempt
    start: Start
    stop: Stop | None
    beats: dict[int, Heartbeat]
    tally: Tally
    job_id: str | None
    is_over: bool

    @property
    def logs(self) -> Path:
        return self.launch.logs(self.attempt.number)

    def summary(self, is_live: bool) -> AttemptStatus:
        seconds = self.start.duration(self.beats.values())
        return AttemptStatus(
            number=self.number,
            job_id=self.job_id,
            started=self.start.time,
            seconds=seconds,
            nodes=len(self.start.all_hosts),
            gpu_hours=self.start.gpus * seconds / 3600,
            rows=self.tally.finished,
            ended=self.stop.reason if self.stop else None if is_live else "killed",
            message=(self.stop and self.stop.message) or None,
            logs=str(self.logs),
        )

    def nodes(self, is_live: bool, progress: Progress) -> list[NodeStatus]:
        unheard, found = {rank for beat in self.beats.values() for rank in beat.unheard}, []
        for rank, host in enumerate(self.start.hosts):
            beat, key = self.beats.get(rank), (self.launch.number, self.attempt.number, rank)
            state = _node_state(beat, is_live and rank not in unheard, self.stop is not None and not self.beats)
            # What a lost node once did is no part of the pace now.
            pace = beat.pace if beat and (state in ("loading", "working") or not is_live) else Pace()
            node = NodeStatus(
                name=host,
                rank=rank,
                followers=self.start.followers_of(rank),
                attempt=self.number,
                state=state,
                seconds=beat.seconds if beat else self.start.planning_seconds,
                replicas=beat.replicas if beat else 0,
                rows_per_second=pace.rows,
                tokens_per_second=pace.tokens,
                shards_own=progress.commits[*key, False],
                shards_taken_over=progress.commits[*key, True],
            )
            found.append(node)
        return found


def _node_state(beat: Heartbeat | None, may_live: bool, stopped_before_any_beat: bool) -> NodeState:
    if beat is None:
        return "left" if stopped_before_any_beat else "starting" if may_live else "dead"
    if beat.failure:
        return "failed"
    if beat.state != "left" and not may_live:
        return "dead"
    return "loading" if beat.state == "working" and beat.is_reloading else beat.state


class History:
    """Remembers the attempts that will change no more, so that asking again is cheap."""

    def __init__(self) -> None:
        self._final: dict[tuple[Path, int], Snapshot] = {}

    def read(self, launches: list[Launch]) -> list[Snapshot]:
        found: list[Snapshot] = []
        for launch in launches:
            for attempt in launch.attempts():
                key = attempt.path, len(found) + 1
                found += filter(None, [self._final.get(key) or _read(len(found) + 1, launch, attempt)])
        # The latest one's last heartbeats and its stop may still change once it is over.
        self._final = {(each.attempt.path, each.number): each for each in found[:-1] if each.is_over}
        return found


def _read(number: int, launch: Launch, attempt: Attempt) -> Snapshot | None:
    is_over, stop = attempt.is_over(), attempt.stop()
    if (start := attempt.start()) is None:
        return None
    beats, job = attempt.heartbeats(), launch.slurm_job() or launch.record.launcher.allocation
    tally = sum((beat.tally for beat in beats.values()), Tally())
    return Snapshot(number, launch, attempt, start, stop, beats, tally, job.id if job else None, is_over)
