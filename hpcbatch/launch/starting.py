"""The two ways to start a job: in Slurm's queue, or here."""

import logging
from collections.abc import Callable

from hpcbatch.errors import HpcbatchError, JobError, RunStoppedError
from hpcbatch.launch import executor, here, liveness, slurm
from hpcbatch.launch.opening import Opening, OpenRun
from hpcbatch.pipeline.verdicts import over_budget
from hpcbatch.spec.job import Job
from hpcbatch.spec.layout import Layout, fit_layout, requested_cpus, requested_gpus
from hpcbatch.store.commit import tidy_finished
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, all_launches, gpu_hours

log = logging.getLogger("hpcbatch")


def script_for(job: Job, *, restart: bool, limit: int | None) -> str:
    opening, _ = _open_for_slurm(job, restart, limit)
    opening.rehearse()
    earlier = all_launches(opening.folder) if opening.resumes else []
    return executor.sbatch_script(opening.job, Launch(opening.folder, earlier[-1].number + 1 if earlier else 1))


def queue_job(job: Job, *, restart: bool, limit: int | None, alongside: bool, jobs: int) -> RunFolder:
    if jobs < 1:
        raise JobError(f"--jobs takes a number of jobs, at least 1, not {jobs}.")
    opening, layout = _open_for_slurm(job, restart, limit)
    if not (opening.resumes and opening.folder.is_finished()):
        executor.check_sbatch()
        executor.sbatch_script(opening.job, Launch(opening.folder, 1))  # Refuses a bad path before any planning.
    with opening.opened() as run:
        if _has_nothing_to_do(run):
            return run.folder
        known = len(all_launches(run.folder))
        if not alongside and (lives := liveness.settled_lives(run.folder)):
            log.info("%s Nothing was queued. --alongside adds a job to it.", _already_live(lives))
            return run.folder
        _log_plan(run, layout)
        for _ in range(jobs):
            launch = run.add_launch("slurm", layout.gpus_per_node, alongside or jobs > 1)
            known += 1
            if not alongside and jobs == 1:
                _yield_to_rival(launch, known)
            log.info("Queued Slurm job %s: %s.", executor.queue_launch(launch).id, _describe_request(run.job))
    return run.folder


def run_job(
    job: Job, *, restart: bool, limit: int | None, watch: Callable[[RunFolder], Callable[[], None]]
) -> RunFolder:
    """`watch` gives the function to call while the job runs."""
    gpus = here.gpus_here(job)
    opening = Opening(job, has_gpus=gpus > 0, restart=restart, limit=limit)
    layout = fit_layout(opening.job.engine, here.nodes_here(), gpus)
    with opening.opened() as run:
        if _has_nothing_to_do(run):
            return run.folder
        known = len(all_launches(run.folder))
        if lives := liveness.settled_lives(run.folder):
            raise HpcbatchError(f"{_already_live(lives)} Wait for it, or: hpcbatch cancel {run.folder.path}")
        _log_plan(run, layout)
        launch = run.add_launch("here", gpus)
        _yield_to_rival(launch, known + 1)
    here.run_launch(launch, watch(run.folder))
    return run.folder


def cancel_run(folder: RunFolder) -> bool:
    """Whether anything was live. The markers come first: no job that starts later gets past them."""
    launches = [launch for launch in all_launches(folder) if not launch.has_ended()]
    fresh = {launch.number for launch in launches if not launch.is_cancelled()}
    for launch in launches:
        launch.cancel()
    lives = liveness.live_launches(folder, just_cancelled=fresh)
    if slurm.is_installed("scancel"):
        slurm.cancel([life.job for life in lives if life.job])
    return bool(lives)


def _open_for_slurm(job: Job, restart: bool, limit: int | None) -> tuple[Opening, Layout]:
    opening = Opening(job, has_gpus=requested_gpus(job) > 0, restart=restart, limit=limit)
    job = opening.job
    fewest, _ = (fit_layout(job.engine, nodes, requested_gpus(job)) for nodes in job.slurm.node_range)
    return opening, fewest


def _has_nothing_to_do(run: OpenRun) -> bool:
    if run.folder.is_finished():
        tidy_finished(run.folder)
        log.info("The run at %s is already finished.", run.folder.path)
        return True
    if stop := over_budget(gpu_hours(run.folder), run.job.max_gpu_hours):
        raise RunStoppedError(stop.message)
    return False


def _already_live(lives: list[liveness.Life]) -> str:
    life = lives[-1]
    process = life.launch.record.launcher
    where = f"as Slurm job {life.job.id}" if life.job else f"in process {process.pid} on {process.host}"
    return f"The run is already {'queued' if life.state == 'queued' else 'running'}, {where}."


def _yield_to_rival(launch: Launch, expected_count: int) -> None:
    """Two commands can find the run idle at the same moment. The first to record its launch goes on."""
    if sum(other.number <= launch.number for other in all_launches(launch.folder)) > expected_count:
        launch.remove()
        raise HpcbatchError(f"Another command has just started the run at {launch.folder.path}.")


def _log_plan(run: OpenRun, layout: Layout) -> None:
    plan, engine = run.folder.plan, run.job.engine
    done = len(run.folder.committed())
    log.info(
        "%s: %s rows in %s shards%s. %s replica(s) of %s, tp %s x pp %s.",
        *(run.folder.path, f"{plan.rows:,}", f"{len(plan.shards):,}", f", {done:,} of them done" if done else ""),
        *(layout.replicas, engine.name, engine.tp, engine.pp),
    )
    used = layout.replicas_on(0) * layout.gpus_per_replica
    if used < layout.gpus_per_node:
        log.info("Note: %s of each node's %s GPUs will be idle.", layout.gpus_per_node - used, layout.gpus_per_node)


def _describe_request(job: Job) -> str:
    asked = job.slurm.model_dump(include={"mem", "time", "partition", "account", "qos"}, exclude_none=True)
    parts = [f"{job.slurm.nodes} node(s), each with {requested_gpus(job)} GPU(s) and {requested_cpus(job)} CPU(s)"]
    return ", ".join(parts + [f"{key} {value}" for key, value in asked.items()])
