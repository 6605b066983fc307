"""Checks a job against its input and its output folder, and creates the run or reopens it."""

import contextlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from msgspec import structs

from hpcbatch.agent import planning
from hpcbatch.engines.models.digests import digests, model_files
from hpcbatch.engines.models.resolve import resolve_model
from hpcbatch.engines.parsers import with_parsers
from hpcbatch.engines.registry import check_answer_limit, check_engine, engine_class, unsupported
from hpcbatch.errors import JobError, log, some_of
from hpcbatch.host.user_code import CodeCopy
from hpcbatch.inputs import discover
from hpcbatch.inputs.planning.file_matching import match_files
from hpcbatch.inputs.planning.grouping import group_rows
from hpcbatch.inputs.planning.output_schema import with_model
from hpcbatch.inputs.planning.planner import (
    draft_plan,
    is_too_large_for_a_look,
    make_plan,
    make_trial_plan,
)
from hpcbatch.inputs.reader import Reader
from hpcbatch.inputs.spool import sweep
from hpcbatch.launch import changes
from hpcbatch.launch import output_folder as output
from hpcbatch.launch.code.hook_files import HookFile, check_hook, read_hooks, require_variables
from hpcbatch.launch.code.imports import read_modules
from hpcbatch.launch.upstream import refuse_failed_runs, shards_of_run
from hpcbatch.reuse import identity, lineage
from hpcbatch.reuse.matching import match
from hpcbatch.slurm import chains, liveness
from hpcbatch.spec.features import job_features
from hpcbatch.spec.job import ENGINE_CODE, Job, locate
from hpcbatch.spec.layout import without_gpus
from hpcbatch.spec.loading import change_job, given_settings
from hpcbatch.spec.loading.inlining import inline_files, settings_files
from hpcbatch.spec.mode import Mode
from hpcbatch.spec.models import MAIN, key_of, model_job, model_jobs, naming
from hpcbatch.spec.plan import FORMAT_VERSION, Plan, file_checksum
from hpcbatch.spec.site import uses_other_python, with_site
from hpcbatch.spec.work import (
    Model,
    context_shrank,
    describe_work,
    pinned_part,
    public_work,
    tuning_in,
    work_differences,
)
from hpcbatch.store import epochs, files, recent
from hpcbatch.store.folder import Manifest, RunFolder
from hpcbatch.store.launches import Launch, LaunchRecord, Media, add_launch, all_launches, gpu_hours, timestamp

_RESUME = Mode()


@dataclass(frozen=True)
class Draft:
    reader: Reader
    model: Model
    hooks: dict[str, HookFile]


@dataclass(frozen=True)
class OpenRun:
    folder: RunFolder
    job: Job
    given: Job
    input: discover.Input
    model: Model
    without_engine: bool

    def record(self, kind: Literal["slurm", "here"], gpus_per_node: int, **more: Any) -> LaunchRecord:
        """`more` holds further fields of it."""
        waits_for = self.input.waits_for
        found = (discover.Input() if waits_for else self.input).locations()
        if self.folder.plan.is_draft and not waits_for:
            more["unplanned"] = [(source.format, source.upstream_prefix) for source in self.input.sources]
        return LaunchRecord(
            kind=kind,
            time=timestamp(),
            job=self.job.model_dump(mode="json"),
            given=given_settings(self.given),
            inputs=found.paths,
            media=Media(bases=found.bases, roots=found.roots),
            model=self.model,
            gpus_per_node=gpus_per_node,
            launcher=liveness.this_process(),
            waits_for=list(map(str, waits_for)),
            without_engine=self.without_engine,
            **more,
        )

    def add_launch(self, kind: Literal["slurm", "here"], gpus_per_node: int, **more: Any) -> Launch:
        self.folder.make_subfolders()
        chains.register(self.folder, self.input.waits_for)
        recent.remember(self.folder)
        return add_launch(self.folder, self.record(kind, gpus_per_node, **more))


def needs_files(job: Job) -> bool:
    return engine_class(job.engine.name, job.workdir).takes_token_ids


class RunBuilder:
    def __init__(
        self,
        job: Job,
        mode: Mode = _RESUME,
        *,
        has_gpus: bool,
        continues: bool = False,
        open_run: discover.OpenRun = shards_of_run,
    ) -> None:
        """Write nothing yet. With `continues`, the command has run before, and its restart or trial is under way."""
        limit = mode.limit
        self.folder = output.output_folder(job, limit)
        self._limit, self._name = limit, f"plan-{secrets.token_hex(8)}"
        if limit is None or not self.folder.sweep_file.exists():
            output.refuse_foreign_files(self.folder)
        if limit is not None and not continues:
            output.refuse_unless_trial(self.folder)
        # Chosen now, so that two commands that restart the same run choose the same name, and only one gets it.
        self._aside = output.next_place_aside(self.folder)
        self._found_a_run = self.folder.holds_a_run()
        self.resumes = self._found_a_run and (continues or not mode.starts_afresh)
        self._ignores_edits = mode.ignores_edits or continues  # Nobody is there to answer a script that starts again.
        self._format = self.folder.plan.began_in_format if self.resumes else FORMAT_VERSION
        earlier = []
        if mode.reuse and not self.resumes:  # A command that was killed may have moved the latest aside already.
            earlier = [RunFolder(self.folder.path)] * self._found_a_run + lineage.runs_aside(self.folder.place)
        self._latest = next(iter(earlier), None)
        self._olds = lineage.worth_reusing(earlier)  # whose answers are to be reused
        self._old_launches = [all_launches(run)[-1] for run in self._olds]
        self._earlier_gpu_hours = gpu_hours(self._latest) if self._latest else 0
        self._staged: RunFolder | None = None  # holds the plan's files once they are matched
        self._evidence: dict[str, dict[str, Any]] = {}  # by model
        self.hooks = read_hooks(job, self._format < 3)
        job = change_job(
            job,
            {key: f"{each.path}:{each.function}" for key, each in self.hooks.items() if callable(getattr(job, key))},
        )
        with_prompts = self._format >= 3
        self._watched = {path: file_checksum(path) for path in settings_files(job, with_prompts)}
        if self._latest:  # After a resume, the job has the content of its settings' files, and no longer their names.
            before, edited = self._latest.manifest.watched_files, set(changes.edited_settings(self._latest))
            self._watched |= {path: before[path] for path in before.keys() - edited if not path.endswith(".py")}
        self._given = inline_files(
            change_job(job, {"engine.name": self._engine_name(job, has_gpus), "output": self.folder.path}),
            with_prompts,
        )
        self.job = job = with_site(self._given)
        for key, hook in {} if self.resumes else self.hooks.items():
            check_hook(job, key, hook, sees_packages=not uses_other_python(job))
        for key, hook in {} if self.is_finished() else self.hooks.items():
            require_variables(job, key, hook)
        self._modules = read_modules(job, self.hooks)
        for key, root in [*(("media_roots", root) for root in job.media_roots), ("media_base", job.media_base)]:
            if root and not locate(job, root).is_dir():
                raise JobError(f"{key}: there is no folder at {locate(job, root)}.")
        revisions = self.folder.plan.hub_revisions if self.resumes else {}
        self._input = discover.find_input(job, open_run, revisions, self._format)
        if not self.resumes or self.folder.plan.is_draft:
            refuse_failed_runs(self._input.sources)
        self.notes = self._input.notes
        for name, each in model_jobs(job).items():
            with naming(name):
                if reason := unsupported(each, job_features(each, each.task or "chat") - {"chat"}):
                    raise JobError(reason)
                check_engine(each)
        self.without_engine = False
        if self.resumes and not self.folder.epoch() and not _has_failed(self.folder):
            self._drop_engine_if_unused(self.folder.plan)

    @property
    def waits_for(self) -> list[Path]:
        return self._input.waits_for

    @property
    def replaces_a_run(self) -> bool:
        return self._found_a_run and not self.resumes

    def is_finished(self) -> bool:
        return self.resumes and self.folder.is_finished()

    def settle(self, key: str, value: Any) -> None:
        """Set a key for this launch alone. A resume on other nodes chooses again."""
        self.job = change_job(self.job, {key: value})

    def _drop_engine_if_unused(self, plan: Plan) -> None:
        if plan.reuse and not plan.reuse.samples_to_generate:
            self.without_engine, self.job = True, without_gpus(self.job)

    def pinned_model(self, name: str) -> Model | None:
        """Return that model of the job as the run, or the run to reuse, has it."""
        job = model_job(self.job, name)
        for old in self._old_launches:
            before = model_jobs(old.job).get(name)
            if before and all(
                getattr(before, key) == getattr(job, key) for key in ("model", "revision", "lora", "task")
            ):
                return pinned_part(old.folder.manifest.model, name)
        if not self.resumes:
            return None
        work, pinned, key = (
            self.folder.manifest.work,
            pinned_part(self.folder.manifest.model, name),
            key_of(name, "model"),
        )
        if pinned and pinned.revision and work[key] != job.model:  # Named before it is fetched, as it could be large.
            changes.refuse_changes(self.folder, work_differences({key: work[key]}, {key: job.model}), {key})
        return pinned

    def require(self, features: Iterable[str], model: Model | None = None) -> None:
        if reason := unsupported(self.job, features, model):
            raise JobError(reason)

    def _engine_name(self, job: Job, has_gpus: bool) -> str:
        if job.engine.name != "auto":
            return job.engine.name
        if earlier := self.folder if self.resumes else self._latest:
            name = str(earlier.manifest.work["engine.name"])
            if self.resumes or not (has_gpus and name == "transformers"):
                return name
        name = "vllm" if has_gpus else "transformers"
        log.info("Engine: %s, as the job will get %s.", name, "GPUs" if has_gpus else "no GPU")
        return name

    @contextlib.contextmanager
    def matched(self, may_defer: bool = False, is_dry: bool = False) -> Iterator[None]:
        """With --reuse, plan the new run and find its answers, beside the old run, which stays in its place.

        That decides whether the job needs GPUs, so it comes before the other checks.
        """
        if not self._olds or self._defers(may_defer):
            yield
            return
        with contextlib.ExitStack() as stack:
            if is_dry:
                stage = RunFolder(stack.enter_context(output.scratch_beside(self.folder)))
            else:
                output.refuse_if_live(self._latest or self._olds[0])
                stage = stack.enter_context(output.staging_beside(self.folder))
            with output.explaining(self.folder):
                plan = self._plan(stage.spool(self._name), may_defer=False)
                model = self._model(plan, with_weights=False)
                stage = stage.as_if(self._manifest(plan, model), self._write_plan_files(stage, plan))
                log.info(
                    "Looking for answers in %s that this job can reuse.", some_of([str(run.path) for run in self._olds])
                )
                launch = Launch.unsaved(stage, self._open_run(stage, model).record("here", 0))
                plan = match(self._olds, launch, planning.workers(), is_dry)
            self._staged = stage.as_if(stage.manifest, plan)
            self._drop_engine_if_unused(plan)
            yield

    @contextlib.contextmanager
    def dry_run(self, may_defer: bool = False) -> Iterator[Draft]:
        if stage := self._staged:
            yield self._draft(stage.plan, stage.spool())
            return
        if self.resumes:
            folder, run = self.folder, self._reopen(with_weights=False)
            if not folder.plan.is_draft:
                paths = [each.path for each in run.input.sources]
                yield Draft(Reader(folder.plan, paths, folder.spool()), run.model, self.hooks)
                return
        with output.scratch_beside(self.folder) as scratch:
            spool = Path(scratch, "spool")
            yield self._draft(self._plan(spool, may_defer, is_a_look=True), spool)

    def fetch_model(self, plan: Plan) -> None:
        self._model(plan)

    def _draft(self, plan: Plan, spool: Path) -> Draft:
        return Draft(self._reader(plan, spool), self._model(plan, with_weights=False), self.hooks)

    def _reader(self, plan: Plan, spool: Path) -> Reader:
        return Reader(plan, [each.path for each in self._input.sources], spool)

    def _open_run(self, folder: RunFolder, model: Model, found: discover.Input | None = None) -> OpenRun:
        return OpenRun(folder, self.job, self._given, found or self._input, model, self.without_engine)

    @contextlib.contextmanager
    def opened(self, on_draft: Callable[[Draft], None] | None = None, may_defer: bool = False) -> Iterator[OpenRun]:
        """If the body fails before it has added a launch, the output folder is put back as it was.

        With `may_defer`, a very large input is left for the job to plan.
        """
        folder = self.folder
        if self.resumes:
            with output.explaining(folder):
                run = self._reopen()
                if folder.plan.has_old_rules and not folder.is_finished():
                    self._copy_modules(folder, folder.manifest.plan)
                epochs.set_aside_outdated(folder)
                yield run
            return
        if self._limit is not None and folder.sweep_file.exists():
            output.remove_trial(folder)
        # A run that has appeared meanwhile is another command's, and must stay where it is.
        aside = output.move_aside(folder, self._aside) if self._found_a_run else None
        if aside and self._olds and self._olds[0].path == folder.path:
            self._old_launches[0] = all_launches(RunFolder(aside))[-1]
        made = [each for each in (folder.place, *folder.place.parents) if not each.exists()]
        try:
            with output.explaining(folder):
                yield self._create(on_draft, may_defer)
        except BaseException:
            if not all_launches(folder):
                output.undo_creation(folder, self._name, made, aside)
            raise
        for old in [RunFolder(aside)] if aside else lineage.runs_aside(folder.place)[:1]:
            chains.hand_over_notes(old, folder)
        if aside and self._limit is not None:
            output.replace_trial(RunFolder(aside), folder)
        elif aside:
            log.info("The old run is now at %s.", aside)

    def _create(self, on_draft: Callable[[Draft], None] | None, may_defer: bool) -> OpenRun:
        folder, spool = self.folder, self.folder.spool(self._name)
        folder.place.mkdir(parents=True, exist_ok=True)
        for path in self._staged.path.iterdir() if self._staged else ():
            path.rename(folder.path / path.name)
        plan = self._staged.plan if self._staged else self._plan(spool, may_defer)
        if on_draft:
            on_draft(self._draft(plan, spool))
        model = self._model(plan, with_weights=not self.without_engine)
        plan = plan if self._staged else self._write_plan_files(folder, plan)
        if not folder.create(self._manifest(plan, model), plan):
            output.remove_plan(folder, self._name)
            raise output.ConcurrentCommandError(
                f"Another command has just created a run at {folder.path}. Repeat this one."
            )
        return self._open_run(folder, model)

    def _write_plan_files(self, folder: RunFolder, plan: Plan) -> Plan:
        """Write the spool and the copies of the user's code. Return the plan as it is to be saved."""
        spool = folder.spool(self._name)
        if plan.is_draft:
            plan = structs.replace(plan, files=[], shards=[])
        else:
            plan = group_rows(self.job, self._reader(plan, spool), planning.workers())
        sweep(spool, plan)
        for key, hook in self.hooks.items():
            files.write(folder.hook_file(self._name, key), hook.source, mode=files.PRIVATE)
        self._copy_modules(folder, self._name)
        return plan

    def _copy_modules(self, folder: RunFolder, plan_name: str) -> None:
        for key, sources in self._modules.items():
            for path, source in sources.items():
                CodeCopy(folder.code(plan_name) / key).keep(path, source)

    def _manifest(self, plan: Plan, model: Model) -> Manifest:
        return Manifest(
            FORMAT_VERSION,
            timestamp(),
            began_in_format=FORMAT_VERSION,
            plan=self._name,
            work=public_work(self._work(model, plan)),
            model=model.public(),
            hook_homes={key: str(hook.path) for key, hook in self.hooks.items()},
            watched_files=self._watched,
            reuses=next(((self._aside if run.path == self.folder.path else run.path).name for run in self._olds), None),
            earlier_gpu_hours=self._earlier_gpu_hours,
        )

    def _defers(self, may_defer: bool) -> bool:
        return bool(self.waits_for) or (may_defer and planning.should_plan_in_job(self.job, self._input.sources))

    def _plan(self, spool: Path, may_defer: bool, is_a_look: bool = False) -> Plan:
        job, sources = self.job, self._input.sources
        if self._limit is not None and not self.waits_for:
            plan = make_trial_plan(job, sources, spool, planning.workers(), self._limit)
        elif self._defers(may_defer) or (is_a_look and is_too_large_for_a_look(job, sources)):
            plan = draft_plan(job, sources, spool)
        else:
            plan = make_plan(job, sources, spool, planning.workers())
        self.require(_required_features(plan))
        check_answer_limit(job, plan)
        if plan.task in ("chat", "complete", "classify"):
            plan = with_model(plan, self._model(plan, with_weights=False))
        return structs.replace(plan, hub_revisions=self._input.hub_revisions)

    def _model(self, plan: Plan, with_weights: bool = True) -> Model:
        models, pinned = {}, {name: self.pinned_model(name) for name in model_jobs(self.job)}
        for name, job in model_jobs(self.job).items():
            task = (job.task or "chat") if name else plan.task
            with naming(name):
                model = Model(job.model)
                if needs_files(job):
                    model = resolve_model(job, pinned[name], task, with_weights, self.resumes)
                models[name] = self._identified(name, job, with_parsers(job, model, task, plan), with_weights)
                if name and (reason := unsupported(job, job_features(job, task), models[name])):
                    raise JobError(reason)
        model = structs.replace(models.pop(MAIN), others=models)
        self.require(_required_features(plan), model)
        if self._old_launches:
            changes.refuse_doubtful_reuse(self._old_launches[0], self.job, model, self._modules.get(ENGINE_CODE, {}))
        return model

    def _identified(self, name: str, job: Job, model: Model, is_to_run: bool) -> Model:
        """Add what tells the model from another of the same name. A mere check of a new job needs none of that."""
        earlier = self.folder if self.resumes else next(iter(self._olds), None)
        if name not in self._evidence and (is_to_run or earlier):
            self._evidence[name] = {
                "files": digests(model_files(job, model)),
                "served": identity.ask_server(job) if job.engine.name == "openai" else None,
                "hashed_args": _hashed_args(earlier, name) if earlier else {},
            }
        return structs.replace(model, **self._evidence.get(name, {}))

    def _work(self, model: Model, plan: Plan) -> dict[str, Any]:
        return describe_work(self.job, model, plan, {key: hook.describe() for key, hook in self.hooks.items()})

    def _reopen(self, with_weights: bool = True) -> OpenRun:
        folder, found = self.folder, self._input
        model = self._model(folder.plan, with_weights and not self.without_engine)
        before, now, differences = folder.manifest.work, self._work(model, folder.plan), list[str]()
        if self.waits_for and not folder.plan.is_draft:
            differences = [f"its input, the run {self.waits_for[0]}, is no longer finished"]
        elif not folder.plan.is_draft:
            files_now = match_files(folder.plan.files, found.sources)
            found, differences = discover.Input(files_now.matched, found.roots), files_now.differences()
        changed = changes.changed_keys(before, now) | ({"input"} if differences else set())
        differences += work_differences(before, now)
        worked = [each for each in all_launches(folder) if any(a.counters().has_progress for a in each.attempts())]
        if not worked and (folder.committed() or (folder.plan.reuse and folder.plan.reuse.samples_reused)):
            worked = all_launches(folder)[:1]  # No heartbeat counts those answers.
        if worked and (shrank := context_shrank(worked[-1].job, self.job)):
            differences.append(shrank)
        changes.refuse_changes(folder, differences, changed)
        changes.refuse_other_model(folder, self.job, model)
        changes.refuse_other_code(folder, self.job, self.hooks, None if self._ignores_edits else self._modules)
        return self._open_run(folder, model, found)


def _hashed_args(run: RunFolder, name: str) -> dict[str, Any]:
    """Only a launch has their secrets, if the run began in format 3."""
    for last in all_launches(run)[-1:]:
        if (model := pinned_part(last.record.model, name)) and model.hashed_args is not None:
            return model.hashed_args
    return tuning_in(run.manifest.work, name)


def _required_features(plan: Plan) -> set[str]:
    """Audio in some rows' messages does not stop a job. Where the model takes none, they become error rows."""
    return set(plan.features) - (set() if plan.audio_columns else {"audio"})


def _has_failed(folder: RunFolder) -> bool:
    """A launch without an engine fails if it meets a request after all. The next one then gets an engine."""
    stops = (
        attempt.stop() for each in all_launches(folder) if each.record.without_engine for attempt in each.attempts()
    )
    return any(stop and stop.reason == "failed" for stop in stops)
