"""A run's state, from its folder and one call of squeue."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hpcbatch.cluster.logs import last_words
from hpcbatch.launch import liveness, slurm
from hpcbatch.pipeline.verdicts import commonest_error
from hpcbatch.store.attempts import Attempt, Tally
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, all_launches
from hpcbatch.store.progress import Progress, ProgressReader

State = Literal["queued", "running", "stopped", "failed", "done"]


@dataclass(frozen=True)
class Status:
    """The fields of `hpcbatch status --json`."""

    state: State
    job_id: str | None  # the latest Slurm job
    rows_total: int
    rows_done: int  # failed ones included
    rows_failed: int
    shards_total: int
    shards_done: int
    errors: dict[str, int]  # failed rows by kind
    message: str | None  # why it is queued, stopped or failed
    warnings: list[str]  # nodes and replicas that the latest attempt did without
    rows_skipped: int = 0  # by a hook, or for an earlier run's error; they count as done, and not as failed
    rows_truncated: int = 0  # with an answer that reached max_tokens
    is_trial: bool = False
    cache_hit_rate: float | None = None  # the share of prompt tokens that the prefix cache held, if the engine says


class StatusReader:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._progress = ProgressReader(folder)
        self._asked_at: float | None = None
        self._lives: list[liveness.Life] = []
        self._unreachable: list[str] = []
        self._final_tallies: dict[Path, Tally] = {}

    @property
    def has_live_launch(self) -> bool:
        return bool(self._lives or self._unreachable)

    def read(self, queue_max_age: float = 0) -> Status:
        """Slurm is asked again only when its last answer is older than `queue_max_age` seconds."""
        folder = self._folder
        # Slurm first: what a job wrote before it ended is then sure to be seen.
        if self._asked_at is None or time.monotonic() - self._asked_at >= queue_max_age:
            try:
                self._lives, self._unreachable = liveness.live_launches(folder), []
            except slurm.SlurmError as error:
                self._unreachable = [f"Slurm does not answer, so the state may be out of date. {error}"]
            self._asked_at = time.monotonic()
        progress = self._progress.read()
        launches = all_launches(folder)
        # A job that was cancelled in the queue, such as a standby, says nothing about the run.
        last = next((launch for launch in reversed(launches) if _has_a_story(launch)), None)
        attempt = last.attempts()[-1] if last and last.attempts() else None
        beats = attempt.heartbeats().values() if attempt else []
        state, message = self._state(progress, last, attempt)
        shown = [life.launch for life in self._lives if life.state == "running"] or [
            life.launch for life in self._lives
        ]
        job = next((each.slurm_job() for each in shown or ([last] if last else [])), None)
        warnings = [warning for beat in beats for warning in beat.warnings]
        # The cause that ended the run is told once, and not again for every node.
        warnings = [each for each in warnings if not (message and _cause_in(each) in message)]
        return Status(
            state=state,
            job_id=job.id if job else None,
            rows_total=folder.plan.rows,
            rows_done=progress.rows_done,
            rows_failed=progress.errors.total(),
            shards_total=len(folder.plan.shards),
            shards_done=progress.shards_done,
            errors=dict(progress.errors.most_common()),
            message=message,
            warnings=self._unreachable + warnings,
            rows_skipped=progress.rows_skipped,
            rows_truncated=progress.rows_truncated,
            is_trial=folder.plan.whole is not None,
            cache_hit_rate=self._cache_hit_rate(launches),
        )

    def _cache_hit_rate(self, launches: list[Launch]) -> float | None:
        tally = Tally()
        for attempt in (attempt for launch in launches for attempt in launch.attempts()):
            if attempt.path not in self._final_tallies and attempt.is_over():
                self._final_tallies[attempt.path] = attempt.tally()
            tally += self._final_tallies.get(attempt.path) or attempt.tally()
        return tally.cached_tokens / tally.prompt_tokens if tally.prompt_tokens else None

    def _state(self, progress: Progress, last: Launch | None, attempt: Attempt | None) -> tuple[State, str | None]:
        plan = self._folder.plan
        if progress.shards_done == len(plan.shards) and not plan.is_draft:
            if progress.errors.total() < max(1, plan.rows - progress.rows_skipped):
                return "done", None
            cause = commonest_error(progress.errors, progress.examples)
            return "failed", f"Every row failed. {cause}\nFix the job or its input, and use --restart."
        lives = [life for life in self._lives if not (life.state == "ending" and life.launch.is_cancelled())]
        if any(life.state != "queued" for life in lives) or (self._unreachable and not lives):
            return "running", "The job is planning the input." if plan.is_draft else None
        if lives:
            reason = lives[0].reason
            return "queued", f"Slurm's reason: {reason}" if reason not in (None, "None") else None
        if last is None:
            return "stopped", "It has not been started."
        stop = attempt.stop() if attempt else None
        if stop and stop.reason == "failed":
            return "failed", stop.message
        if last.is_cancelled():
            return "stopped", "The run was cancelled."
        if attempt is None:
            if log := next(last.path.glob("*_0_log.out"), None):
                return (
                    "failed",
                    f"The job ended before hpcbatch could start on its nodes: {last_words(log)}. Log: {log}",
                )
            return ("stopped", "The job left the queue without starting, or its nodes cannot see the output folder.")
        if stop and stop.reason == "done":
            return "stopped", "Shards are missing from data/."
        return "stopped", stop.message if stop else f"The job was killed. Logs: {last.logs(attempt.number)}"


def _cause_in(warning: str) -> str:
    return warning.split(": ", 1)[-1].partition(". Log: ")[0]


def _has_a_story(launch: Launch) -> bool:
    is_extra = launch.record.origin is not None or (launch.record.alongside and launch.number > 1)
    return not is_extra or bool(launch.attempts())
