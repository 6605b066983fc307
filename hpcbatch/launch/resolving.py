"""The first step of every command: a job, with all that it names read and found. Nothing is written yet."""

import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpcbatch.engines.registry import check_engine, default_engine, require_features
from hpcbatch.errors import JobError, log
from hpcbatch.host.user_code import Sources
from hpcbatch.inputs import discover
from hpcbatch.inputs.reader import Reader
from hpcbatch.launch import changes
from hpcbatch.launch import output_folder as output
from hpcbatch.launch.code.hook_files import HookFile, check_hook, read_hooks, require_variables
from hpcbatch.launch.code.imports import read_modules
from hpcbatch.launch.upstream import refuse_failed_runs, shards_of_run
from hpcbatch.reuse import lineage
from hpcbatch.spec.features import job_features
from hpcbatch.spec.job import Job, locate
from hpcbatch.spec.layout import without_gpus
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.loading.inlining import inline_files, settings_files
from hpcbatch.spec.mode import Mode
from hpcbatch.spec.models import model_jobs, naming
from hpcbatch.spec.plan import Plan, file_checksum
from hpcbatch.spec.site import uses_other_python, with_site
from hpcbatch.spec.work import Model
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, all_launches, gpu_hours

_RESUME = Mode()


@dataclass(frozen=True)
class Target:
    """The output folder, and what the command is to do with a run that it holds."""

    folder: RunFolder
    has_run: bool
    resumes: bool
    limit: int | None
    ignores_edits: bool
    plan_name: str  # what a new run's plan is to be called
    aside: Path  # where its run is to go. Two commands that restart it choose the same, and only one gets it.
    previous: RunFolder | None  # for --reuse: the latest run that the folder has held
    olds: list[Launch]  # for --reuse: the last launch of each run that may have answers, the latest first
    earlier_gpu_hours: float

    @property
    def is_finished(self) -> bool:
        return self.resumes and self.folder.is_finished()


@dataclass(frozen=True)
class Draft:
    """A plan that is not saved, with its model. The model's weights may be yet to be fetched."""

    reader: Reader
    model: Model


@dataclass(frozen=True)
class Resolved:
    target: Target
    job: Job  # as it runs: with the site profile, and the content of its settings' files
    given: Job  # without the site profile, which a resume applies afresh
    hooks: dict[str, HookFile]
    modules: dict[str, Sources]  # the user's modules, by the job key whose code imports them
    watched_files: dict[str, str]
    input: discover.Input
    matched: Draft | None = None  # once --reuse has planned the run and found its answers
    without_engine: bool = False

    def settled(self, key: str, value: Any) -> "Resolved":
        """Set a key for this launch alone. A resume on other nodes chooses again."""
        return replace(self, job=change_job(self.job, {key: value}))

    def for_plan(self, plan: Plan) -> "Resolved":
        """Drop the engine and the GPUs if --reuse has left nothing to generate."""
        if plan.reuse and not plan.reuse.samples_to_generate:
            return replace(self, job=without_gpus(self.job), without_engine=True)
        return self


def resolve(
    job: Job,
    mode: Mode = _RESUME,
    *,
    has_gpus: bool,
    continues: bool = False,
    open_run: discover.OpenRun = shards_of_run,
) -> Resolved:
    """With `continues`, the command has run before, and its restart or trial is under way."""
    target = _find_target(job, mode, continues)
    run_plan = target.folder.plan if target.resumes else None
    has_old_rules = bool(run_plan and run_plan.has_old_rules)
    hooks = read_hooks(job, has_old_rules)
    callables = {key: f"{hook.path}:{hook.function}" for key, hook in hooks.items() if callable(getattr(job, key))}
    job = change_job(
        job, {**callables, "engine.name": _engine_name(job, target, has_gpus), "output": target.folder.path}
    )
    watched_files = _watched_files(job, target, with_prompts=not has_old_rules)
    given = inline_files(job, with_prompts=not has_old_rules)
    job = with_site(given)

    for key, hook in hooks.items():
        if not target.resumes:
            check_hook(job, key, hook, sees_packages=not uses_other_python(job))
        if not target.is_finished:
            require_variables(job, key, hook)
    modules = read_modules(job, hooks)
    for key, root in [*(("media_roots", root) for root in job.media_roots), ("media_base", job.media_base)]:
        if root and not locate(job, root).is_dir():
            raise JobError(f"{key}: there is no folder at {locate(job, root)}.")
    found = discover.find_input(job, open_run, run_plan)
    if run_plan is None or run_plan.is_draft:
        refuse_failed_runs(found.sources)
    for name, each in model_jobs(job).items():
        with naming(name):  # Without a task in the job, the input may yet choose one.
            require_features(each, job_features(each, each.task))
            check_engine(each)

    resolved = Resolved(target, job, given, hooks, modules, watched_files, found)
    if run_plan and not target.folder.epoch() and not _has_failed_without_engine(target.folder):
        return resolved.for_plan(run_plan)
    return resolved


def _find_target(job: Job, mode: Mode, continues: bool) -> Target:
    folder, is_trial = output.output_folder(job, mode.limit), mode.limit is not None
    if not (is_trial and folder.sweep_file.exists()):
        output.refuse_foreign_files(folder)
    if is_trial and not continues:
        output.refuse_unless_trial(folder)
    aside, has_run = output.next_place_aside(folder), folder.holds_a_run()
    resumes, earlier = has_run and (continues or not mode.starts_afresh), []
    if mode.reuse and not resumes:  # A command that was killed may have moved the latest aside already.
        earlier = [RunFolder(folder.path)] * has_run + lineage.runs_aside(folder.place)
    return Target(
        folder=folder,
        has_run=has_run,
        resumes=resumes,
        limit=mode.limit,
        ignores_edits=mode.ignores_edits or continues,  # Nobody is there to answer a script that starts again.
        plan_name=f"plan-{secrets.token_hex(8)}",
        aside=aside,
        previous=earlier[0] if earlier else None,
        olds=[all_launches(run)[-1] for run in lineage.worth_reusing(earlier)],
        earlier_gpu_hours=gpu_hours(earlier[0]) if earlier else 0,
    )


def _engine_name(job: Job, target: Target, has_gpus: bool) -> str:
    """`auto` keeps the run's engine, unless a new run gets GPUs for the first time."""
    if job.engine.name != "auto":
        return job.engine.name
    if earlier := target.folder if target.resumes else target.previous:
        name = str(earlier.manifest.work["engine.name"])
        if target.resumes or not (has_gpus and name == default_engine(has_gpus=False)):
            return name
    name = default_engine(has_gpus)
    log.info("Engine: %s, as the job will get %s.", name, "GPUs" if has_gpus else "no GPU")
    return name


def _watched_files(job: Job, target: Target, with_prompts: bool) -> dict[str, str]:
    watched = {path: file_checksum(path) for path in settings_files(job, with_prompts)}
    if target.previous:  # After a resume, the job has the content of its settings' files, and no longer their names.
        before, edited = target.previous.manifest.watched_files, set(changes.edited_settings(target.previous))
        watched |= {path: before[path] for path in before.keys() - edited if not path.endswith(".py")}
    return watched


def _has_failed_without_engine(folder: RunFolder) -> bool:
    """A launch without an engine fails if it meets a request after all. The next one then gets an engine."""
    launches = (launch for launch in all_launches(folder) if launch.record.without_engine)
    stops = (attempt.stop() for launch in launches for attempt in launch.attempts())
    return any(stop and stop.reason == "failed" for stop in stops)
