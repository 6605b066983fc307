"""Starts a job: in Slurm's queue, or in the foreground."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence

from msgspec import structs

from hpcbatch.agent.stop_conditions import over_budget
from hpcbatch.errors import HpcbatchError, JobError, RunStoppedError, log, quoted
from hpcbatch.host import gpus as node_gpus
from hpcbatch.launch import foreground
from hpcbatch.launch.batch_script import BatchScript, earlier_launches, is_begun_by_own_array
from hpcbatch.launch.chain import Chain, open_chain
from hpcbatch.launch.checks.preflight import Checked, preflight
from hpcbatch.launch.checks.summary import check_draft, check_limits, notes_on_reuse
from hpcbatch.launch.opening import OpenRun, opened, reusing
from hpcbatch.launch.output_folder import ConcurrentCommandError, output_folder
from hpcbatch.launch.queueing import Submission, refuse_concurrent_launch
from hpcbatch.launch.resolving import Draft, Resolved, resolve
from hpcbatch.report import notices
from hpcbatch.slurm import chains, executor, liveness, steps
from hpcbatch.slurm import commands as slurm
from hpcbatch.spec.job import Job
from hpcbatch.spec.layout import requested_gpus
from hpcbatch.spec.mode import Mode
from hpcbatch.spec.site import with_site
from hpcbatch.store.commit import clean_up_finished
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import add_launch, all_launches
from hpcbatch.worker.resident.handle import Resident


def queue_job(job: Job, mode: Mode, *, alongside: bool, jobs: int) -> RunFolder:
    if jobs < 1:
        raise JobError(f"--jobs takes a number of jobs, at least 1, not {jobs}.")
    with open_chain() as chain:
        resolved = resolve_for_slurm(job, mode, chain)
        if jobs > 1 and resolved.job.slurm.takes_pieces:
            raise JobError("--jobs queues copies of one job, and max_gpus pieces of its own choice. Remove one.")
        if not _is_finished(resolved):
            with reusing(resolved, may_defer=True) as matched:
                _queue(preflight(matched), alongside, jobs)
    return resolved.target.folder


def _queue(checked: Checked, alongside: bool, jobs: int) -> None:
    executor.check_sbatch()
    with opened(checked.resolved, functools.partial(_check_rows, checked), may_defer=True) as run:
        if _has_nothing_to_do(run):
            return
        known = len(all_launches(run.folder))
        if not alongside:
            if live := _release_held(liveness.confirmed_live_launches(run.folder)):
                chains.register(run.folder, run.resolved.input.waits_for)
                if released := chains.release(run.folder):
                    log.info("Released Slurm job %s, whose input is done.", ", ".join(released))
                elif not any(slurm.is_held(each.reason) for each in live):
                    log.info("%s Nothing was queued. --alongside adds a job to it.", _already_live(live))
                return
            executor.cancel_unrecorded_jobs(run.folder)
        _log_plan(run, checked)
        Submission(run, None if alongside or jobs > 1 else known).queue(checked, jobs, alongside)
    chains.release(run.folder)  # Its input may have finished meanwhile.


def run_job(
    job: Job,
    mode: Mode,
    *,
    gpus: Sequence[int | str] | None,
    part: tuple[int, int] | None,
    requeue: bool,
    watch: Callable[[RunFolder], Callable[[], None]],
    lost_a_race: bool = False,
    resident: Resident | None = None,
) -> RunFolder:
    """`watch` gives the function to call while the job runs. With `resident`, that takes the place of Ray."""
    if part and not lost_a_race and (mode.starts_afresh or not job.rebalance):
        raise JobError(
            "--node-rank does not go with --restart, --reuse, --limit or rebalance: false, since the machines start "
            "at different times. Begin the new run, or make the trial, with a command of its own."
        )
    part = part or (slurm.array_part() if job.rebalance else None)
    allocation, mask = allocation_here(with_site(job), gpus)
    folder = output_folder(job, mode.limit)
    continues, earlier = lost_a_race or continues_here(folder), earlier_launches(folder)
    for launch in earlier:
        launch.mark_ended()
    resolved = resolve(job, mode, has_gpus=allocation.gpus > 0, continues=continues)
    if _is_finished(resolved):
        return resolved.target.folder
    try:
        with reusing(resolved) as matched:
            allocation = dataclasses.replace(allocation, gpus=0) if matched.without_engine else allocation
            checked = preflight(matched, allocation, [str(gpu) for gpu in gpus or ()])
            # A hook's prompts cannot be previewed, and without a queue that needs no warning.
            has_preview = not (job.preprocess or job.program or (resident and resident.has_loaded))
            with opened(checked.resolved, functools.partial(_check_rows, checked, has_preview=has_preview)) as run:
                if _has_nothing_to_do(run):
                    return run.folder
                known = len(all_launches(run.folder))
                if not part and (live := liveness.confirmed_live_launches(run.folder)):
                    raise HpcbatchError(
                        f"{_already_live(live)} Wait for it, or: hpcbatch cancel {quoted(run.folder.path)}"
                    )
                _log_plan(run, checked)
                origin = earlier[-1].origin if earlier else None
                launch = run.add_launch("here", allocation.gpus, alongside=bool(part), origin=origin, part=part)
                if not part:
                    refuse_concurrent_launch(launch, known + 1)
    except ConcurrentCommandError:
        if not part:
            raise
        again = Mode(limit=mode.limit)
        return run_job(job, again, gpus=gpus, part=part, requeue=requeue, watch=watch, lost_a_race=True)
    if resident and not run.resolved.without_engine:
        resident.connect()
        mask, resident.has_loaded = mask | resident.variables, True
    script = BatchScript.find() if requeue else None
    with script.handling_warnings() if script else contextlib.nullcontext():
        try:
            foreground.run_launch(launch, allocation, mask, script, watch(run.folder))
        finally:
            if not resident:
                notices.after_a_run(launch)
    return run.folder


def continues_here(folder: RunFolder) -> bool:
    """Whether this very command has begun the run, in an earlier start of its batch script or in its job array."""
    return bool(earlier_launches(folder)) or is_begun_by_own_array(folder)


def allocation_here(job: Job, chosen: Sequence[int | str] | None) -> tuple[steps.Allocation, dict[str, str]]:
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
    return dataclasses.replace(allocation, gpus=0 if job.engine.traits.is_server else count), mask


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


def resolve_for_slurm(job: Job, mode: Mode, chain: Chain) -> Resolved:
    resolved = resolve(job, mode, has_gpus=requested_gpus(with_site(job)) > 0, open_run=chain.opener(job))
    if (waits_for := resolved.input.waits_for) and mode.limit is not None:
        raise JobError(
            f"--limit needs the input's rows, and the run {waits_for[0]} is not finished. To try a whole chain, use "
            "`hpcbatch run` with all its job files."
        )
    return resolved


def _is_finished(resolved: Resolved) -> bool:
    """A finished run needs neither Slurm nor an engine, but a change to its work is still refused."""
    if not resolved.target.is_finished:
        return False
    with opened(resolved) as run:
        return _has_nothing_to_do(run)


def _has_nothing_to_do(run: OpenRun) -> bool:
    if run.folder.is_finished():
        clean_up_finished(run.folder)
        _record_error_limit(run)
        chains.start_waiting_runs(run.folder)
        log.info("The run at %s is already finished.", run.folder.path)
        return True
    if stop := over_budget(run.folder, run.resolved.job.max_gpu_hours, run.resolved.without_engine):
        raise RunStoppedError(stop.message)
    return False


def _record_error_limit(run: OpenRun) -> None:
    """The latest launch sets the limit for the verdict. So a higher one gets a launch, which has nothing to do."""
    last, limit = all_launches(run.folder)[-1], {"max_error_rate": run.resolved.job.max_error_rate}
    if run.resolved.job.max_error_rate > last.job.max_error_rate:
        job, given = last.record.job | limit, last.record.given | limit
        add_launch(run.folder, structs.replace(last.record, job=job, given=given, origin=last.origin)).mark_ended()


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
    each = max(reversed(live), key=lambda each: each.state != "queued")
    process = each.launch.record.launcher
    where = f"as Slurm job {each.job.id}" if each.job else f"in process {process.pid} on {process.host}"
    return f"The run is already {'queued' if each.state == 'queued' else 'running'}, {where}."


def _check_rows(checked: Checked, draft: Draft, has_preview: bool = True) -> list[str]:
    if not has_preview:
        check_limits(checked, draft)
        return []
    found = check_draft(checked, draft)
    if tokens := found.prompt_tokens:
        log.info("Prompts in a sample: median %s tokens, longest %s.", f"{tokens['p50']:,}", f"{tokens['max']:,}")
    return found.notes


def _log_plan(run: OpenRun, checked: Checked) -> None:
    plan, engine, layout = run.folder.plan, run.resolved.job.engine, checked.layout
    reuse = None if run.resolved.target.resumes else plan.reuse
    done = len(run.folder.committed())
    size = "the job will plan the input" if plan.is_draft else f"{plan.rows:,} rows in {len(plan.shards):,} shards"
    spread = f", each on {layout.nodes_per_rank} nodes" if layout.nodes_per_rank > 1 else ""
    replicas = f"{checked.replicas} replica(s) of {engine.name}, tp {engine.tp} x pp {engine.pp}{spread}"
    log.info(
        "%s: %s%s. %s.",
        *(run.folder.path, size, f", {done:,} of them done" if done else ""),
        "No engine" if run.resolved.without_engine else replicas,
    )
    if reuse:
        log.info(
            "%s samples are kept, and %s are to be generated.",
            f"{reuse.samples_reused:,}",
            f"{reuse.samples_to_generate:,}",
        )
    for note in dict.fromkeys([*checked.notes, *run.notes, *(notes_on_reuse(reuse) if reuse else ())]):
        log.info("Note: %s", note)
