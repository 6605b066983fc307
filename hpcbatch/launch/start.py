"""Checks a job, and starts it: in Slurm's queue, or in the foreground."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence

from hpcbatch.agent.stop_conditions import over_budget
from hpcbatch.errors import HpcbatchError, JobError, RunStoppedError, log
from hpcbatch.host import gpus as node_gpus
from hpcbatch.inputs.planning.grouping import choose_grouping, describe_grouping
from hpcbatch.launch import foreground
from hpcbatch.launch.batch_script import BatchScript, earlier_launches, is_begun_by_own_array
from hpcbatch.launch.checks.preflight import Check, Preflight
from hpcbatch.launch.run_builder import ConcurrentCommandError, Draft, OpenRun, RunBuilder, output_folder
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm import executor, liveness, steps
from hpcbatch.slurm.request import Request
from hpcbatch.spec.job import Job
from hpcbatch.spec.layout import requested_gpus
from hpcbatch.spec.site import with_site
from hpcbatch.store.commit import clean_up_finished
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, all_launches, gpu_hours


def check_job(
    job: Job, *, restart: bool, limit: int | None, fetch: bool = False, may_defer: bool = False
) -> tuple[Check, str]:
    """Return the check's result, and the sbatch script."""
    builder = _open_for_slurm(job, restart, limit)
    preflight = Preflight(builder)
    with builder.dry_run(may_defer) as draft:
        found = preflight.check_input(draft)
        if grouping := draft.reader.plan.grouping or (
            not builder.resumes and choose_grouping(builder.job, draft.reader)
        ):
            found.notes.append(f"{describe_grouping(grouping)} The run folder holds a copy of the input for that.")
    if fetch:
        builder.fetch_model(draft.reader.plan)
    return found, preflight.script()


def queue_job(job: Job, *, restart: bool, limit: int | None, alongside: bool, jobs: int) -> RunFolder:
    if jobs < 1:
        raise JobError(f"--jobs takes a number of jobs, at least 1, not {jobs}.")
    builder = _open_for_slurm(job, restart, limit)
    if _is_finished(builder):
        return builder.folder
    preflight = Preflight(builder)
    executor.check_sbatch()
    with builder.opened(lambda draft: _log_prompts(preflight, draft), may_defer=True) as run:
        if _has_nothing_to_do(run):
            return run.folder
        known = len(all_launches(run.folder))
        if not alongside:
            if live := _release_held(liveness.confirmed_live_launches(run.folder)):
                if not any(slurm.is_held(each.reason) for each in live):
                    log.info("%s Nothing was queued. --alongside adds a job to it.", _already_live(live))
                return run.folder
            executor.cancel_unrecorded_jobs(run.folder)
        _log_plan(run, preflight)
        for _ in range(jobs):
            launch = run.add_launch("slurm", preflight.layout.gpus_per_node, alongside=alongside or jobs > 1)
            known += 1
            if not alongside and jobs == 1:
                _refuse_concurrent_launch(launch, known)
            request = Request.for_run(run.job, run.folder.path, launch.path)
            log.info("Queued Slurm job %s: %s.", executor.queue_launch(launch).id, request.describe())
    return run.folder


def run_job(
    job: Job,
    *,
    restart: bool,
    limit: int | None,
    gpus: Sequence[int | str] | None,
    part: tuple[int, int] | None,
    requeue: bool,
    watch: Callable[[RunFolder], Callable[[], None]],
    lost_a_race: bool = False,
) -> RunFolder:
    """`watch` gives the function to call while the job runs."""
    if part and not lost_a_race and (restart or limit is not None or not job.rebalance):
        raise JobError(
            "--node-rank does not go with --restart, --limit or rebalance: false, since the machines start at "
            "different times. Move the old run aside, or make the trial, with a command of its own."
        )
    part = part or (slurm.array_part() if job.rebalance else None)
    allocation, mask = _allocation_here(with_site(job), gpus)
    folder = output_folder(job, limit)
    earlier = earlier_launches(folder)
    for launch in earlier:
        launch.mark_ended()
    continues = lost_a_race or bool(earlier) or is_begun_by_own_array(folder)
    builder = RunBuilder(job, has_gpus=allocation.gpus > 0, restart=restart, limit=limit, continues=continues)
    if _is_finished(builder):
        return builder.folder
    preflight = Preflight(builder, allocation, [str(gpu) for gpu in gpus or ()])
    try:
        # A hook's prompts cannot be previewed, and without a queue that needs no warning.
        has_preview = not (job.preprocess or job.program)
        with builder.opened((lambda draft: _log_prompts(preflight, draft)) if has_preview else None) as run:
            if _has_nothing_to_do(run):
                return run.folder
            known = len(all_launches(run.folder))
            if not part and (live := liveness.confirmed_live_launches(run.folder)):
                raise HpcbatchError(f"{_already_live(live)} Wait for it, or: hpcbatch cancel {run.folder.path}")
            _log_plan(run, preflight)
            origin = earlier[-1].origin if earlier else None
            launch = run.add_launch("here", allocation.gpus, alongside=bool(part), origin=origin, part=part)
            if not part:
                _refuse_concurrent_launch(launch, known + 1)
    except ConcurrentCommandError:
        if not part:
            raise
        return run_job(
            job, restart=False, limit=limit, gpus=gpus, part=part, requeue=requeue, watch=watch, lost_a_race=True
        )
    script = BatchScript.find() if requeue else None
    with script.handling_warnings() if script else contextlib.nullcontext():
        foreground.run_launch(launch, allocation, mask, script, watch(run.folder))
    return run.folder


def _allocation_here(job: Job, chosen: Sequence[int | str] | None) -> tuple[steps.Allocation, dict[str, str]]:
    """Return the allocation, and the tasks' GPU mask. slurm.gpus_per_node is a ceiling, so 0 means no GPUs."""
    allocation, mask = steps.find_allocation(job), {}
    count = allocation.gpus
    if chosen is not None:
        if allocation.needs_srun:
            raise JobError("--gpus chooses among one machine's GPUs. In an allocation, use --gpus-per-node.")
        if masked := sorted(job.env.keys() & node_gpus.MASKS):
            raise JobError(f"--gpus and env.{masked[0]} both choose the GPUs. Remove one.")
        mask, count = node_gpus.chosen_mask(chosen, os.environ), len(chosen)
    elif job.slurm.gpus_per_node is not None:
        count = min(count, job.slurm.gpus_per_node)
    return dataclasses.replace(allocation, gpus=0 if job.engine.name == "openai" else count), mask


def cancel_run(folder: RunFolder) -> bool:
    """Return whether anything was live. The markers come first, so that a job which starts later sees them."""
    launches = [launch for launch in all_launches(folder) if not (launch.has_ended() or launch.is_a_copy())]
    fresh = {launch.number for launch in launches if not launch.is_cancelled()}
    for launch in launches:
        launch.cancel()
    live = liveness.live_launches(folder, just_cancelled=fresh)
    if slurm.is_installed("scancel"):
        slurm.cancel([each.job for each in live if each.job])
    return bool(live)


def _open_for_slurm(job: Job, restart: bool, limit: int | None) -> RunBuilder:
    return RunBuilder(job, has_gpus=requested_gpus(with_site(job)) > 0, restart=restart, limit=limit)


def _is_finished(builder: RunBuilder) -> bool:
    """A finished run needs neither Slurm nor an engine, but a change to its work is still refused."""
    if not (builder.resumes and builder.folder.is_finished()):
        return False
    with builder.opened() as run:
        return _has_nothing_to_do(run)


def _has_nothing_to_do(run: OpenRun) -> bool:
    if run.folder.is_finished():
        clean_up_finished(run.folder)
        log.info("The run at %s is already finished.", run.folder.path)
        return True
    if stop := over_budget(gpu_hours(run.folder), run.job.max_gpu_hours):
        raise RunStoppedError(stop.message)
    return False


def _release_held(live: list[liveness.LiveLaunch]) -> list[liveness.LiveLaunch]:
    """Release the jobs that Slurm holds after a failed start, and cancel those that a user may not release."""
    kept = []
    for each in live:
        if each.job and slurm.is_held(each.reason):
            if not slurm.control("release", each.job):
                slurm.cancel([each.job])
                each.launch.mark_ended()
                log.info("Cancelled Slurm job %s, which only an administrator could release.", each.job.id)
                continue
            log.info("Released Slurm job %s, which was held: %s.", each.job.id, each.reason)
        kept.append(each)
    return kept


def _already_live(live: list[liveness.LiveLaunch]) -> str:
    each = live[-1]
    process = each.launch.record.launcher
    where = f"as Slurm job {each.job.id}" if each.job else f"in process {process.pid} on {process.host}"
    return f"The run is already {'queued' if each.state == 'queued' else 'running'}, {where}."


def _refuse_concurrent_launch(launch: Launch, expected_count: int) -> None:
    """Two commands can find the run idle at the same moment. The first to record its launch goes on."""
    if sum(other.number <= launch.number for other in all_launches(launch.folder)) > expected_count:
        launch.remove()
        raise HpcbatchError(f"Another command has just started the run at {launch.folder.path}.")


def _log_prompts(preflight: Preflight, draft: Draft) -> None:
    if tokens := preflight.check_input(draft).prompt_tokens:
        log.info("Prompts in a sample: median %s tokens, longest %s.", f"{tokens['p50']:,}", f"{tokens['max']:,}")


def _log_plan(run: OpenRun, preflight: Preflight) -> None:
    plan, engine, layout = run.folder.plan, run.job.engine, preflight.layout
    done = len(run.folder.committed())
    size = "the job will plan the input" if plan.is_draft else f"{plan.rows:,} rows in {len(plan.shards):,} shards"
    log.info(
        "%s: %s%s. %s replica(s) of %s, tp %s x pp %s%s.",
        *(run.folder.path, size, f", {done:,} of them done" if done else ""),
        *(layout.replicas, engine.name, engine.tp, engine.pp),
        f", each on {layout.nodes_per_rank} nodes" if layout.nodes_per_rank > 1 else "",
    )
    for note in preflight.notes:
        log.info("Note: %s", note)
