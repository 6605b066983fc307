"""Queues an open run's Slurm jobs: one, several alike, or its pieces; and before them one that plans without GPUs."""

import contextlib
from typing import Any

from hpcbatch.errors import HpcbatchError, log
from hpcbatch.launch.checks.preflight import Checked, Placed, describe_jobs
from hpcbatch.launch.opening import OpenRun
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm import executor, pieces
from hpcbatch.slurm.request import Request
from hpcbatch.spec.job import Job
from hpcbatch.spec.layout import requested_cpus, without_gpus
from hpcbatch.spec.loading import change_job
from hpcbatch.store.launches import Launch, all_launches


class Submission:
    def __init__(self, run: OpenRun, known_launches: int | None) -> None:
        """`known_launches` is how many the run had when it was found idle. None if other jobs may join it."""
        self._run, self._known = run, known_launches
        self._planner: Launch | None = None

    def queue(self, checked: Checked, copies: int, alongside: bool) -> None:
        if self._run.folder.plan.is_draft and checked.jobs[0].gpus:
            self._queue_planner(checked.resolved.job)
        try:
            self._queue_workers(checked, copies, alongside)
        except slurm.SlurmError as error:
            if not (planner := self._planner) or all_launches(planner.folder)[-1].number != planner.number:
                raise
            slurm.cancel([*filter(None, [planner.slurm_job()])])
            planner.remove()
            self._planner = None
            if not isinstance(error, slurm.LimitError):
                raise
            log.info("Cancelled it, since the site's limit leaves room for only one job. That plans the input too.")
            self._queue_workers(checked, copies, alongside)

    def _queue_workers(self, checked: Checked, copies: int, alongside: bool) -> None:
        if checked.jobs[0].piece:
            self._queue_pieces(checked)
        else:
            for _ in range(copies):
                self._queue(self._add_placed(checked.jobs[0], alongside=alongside or copies > 1))

    def _add(self, job: Job, gpus_per_node: int, **more: Any) -> Launch:
        launch = self._run.add_launch("slurm", gpus_per_node, job=job.model_dump(mode="json"), **more)
        if self._known is not None:
            refuse_concurrent_launch(launch, self._known + 1)
        self._known = None
        return launch

    def _add_placed(self, placed: Placed, **more: Any) -> Launch:
        planner = self._planner.number if self._planner else None
        return self._add(placed.resolved.job, placed.layout.gpus_per_node, planner=planner, piece=placed.piece, **more)

    def _queue(self, launch: Launch, purpose: str = "") -> None:
        request = Request.for_run(launch.job, launch.folder.path, launch.path)
        log.info("Queued Slurm job %s%s: %s.", executor.queue_launch(launch).id, purpose, request.describe())

    def _queue_planner(self, job: Job) -> None:
        """Where the site takes no job without GPUs, the first job with them plans."""
        unset = dict.fromkeys(("slurm.time_min", "slurm.gpu_type", "slurm.standby"))
        same_place = change_job(without_gpus(job), unset | {"slurm.cpus_per_node": requested_cpus(job)})
        unset = dict.fromkeys(f"slurm.{key}" for key in ("partition", "qos", "constraint", "reservation"))
        folder = self._run.folder
        for each in (same_place, change_job(same_place, unset)):
            with contextlib.suppress(slurm.SlurmError):
                request = Request.for_run(each, folder.path, folder.path)
                slurm.test_script(executor.sbatch_script(each, Launch(folder, 0), False), request.environment())
                break
        else:
            return
        self._planner = self._add(each, 0, only_plans=True)
        self._queue(self._planner, ", which plans the input")

    def _queue_pieces(self, checked: Checked) -> None:
        first, origin = self._queue_first_piece(checked.jobs)
        for placed in checked.jobs:
            if placed is not first:
                self._add_placed(placed, alongside=True, origin=origin.number)
        pieces.mark_ended_launches(origin)  # The shards that they held are free.
        refusals = pieces.tend(origin)
        lanes = [lane for lane in pieces.lanes_of(origin.lineage()) if lane.jobs()]
        log.info("Queued %s of %s pieces: %s.", len(lanes), len(checked.jobs), describe_jobs(checked))
        for refusal in refusals:
            said = "The site's limit on your jobs is reached." if isinstance(refusal, slurm.LimitError) else refusal
            log.info("Note: %s The running pieces queue the others when they can.", said)

    def _queue_first_piece(self, jobs: list[Placed]) -> tuple[Placed, Launch]:
        """A limit on submitted jobs may hold for one pool alone."""
        *others, last = (each for each in jobs if each.piece and each.piece.lane == 0)
        for placed in others:
            with contextlib.suppress(slurm.LimitError):
                return placed, self._queue_piece(placed)
        return last, self._queue_piece(last)

    def _queue_piece(self, placed: Placed) -> Launch:
        (launch := self._add_placed(placed, alongside=True)).claim_queueing()
        executor.queue_launch(launch)
        return launch


def refuse_concurrent_launch(launch: Launch, expected_count: int) -> None:
    """Two commands can find the run idle at the same moment. The first to record its launch goes on."""
    if sum(other.number <= launch.number for other in all_launches(launch.folder)) > expected_count:
        launch.remove()
        raise HpcbatchError(f"Another command has just started the run at {launch.folder.path}.")
