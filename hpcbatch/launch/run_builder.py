"""Checks a job against its input and its output folder, and creates the run or reopens it."""

import contextlib
import itertools
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from hpcbatch.agent import planning
from hpcbatch.engines.models.resolve import resolve_model
from hpcbatch.engines.registry import check_engine, engine_class, unsupported
from hpcbatch.errors import HpcbatchError, JobError, log, some_of
from hpcbatch.inputs.discover import find_input
from hpcbatch.inputs.planning.grouping import group_rows
from hpcbatch.inputs.planning.planner import draft_plan, make_plan, make_trial_plan, match_files
from hpcbatch.inputs.reader import Reader
from hpcbatch.inputs.sources import Source
from hpcbatch.inputs.spool import sweep
from hpcbatch.launch.hook_files import check_hook, read_hooks
from hpcbatch.launch.upstream import shards_of_run
from hpcbatch.slurm import liveness
from hpcbatch.spec.features import job_features
from hpcbatch.spec.job import HOOKS, Job, locate
from hpcbatch.spec.loading import change_job, given_settings, inline_files
from hpcbatch.spec.models import MAIN, key_of, model_jobs, naming
from hpcbatch.spec.plan import Plan
from hpcbatch.spec.site import uses_other_python, with_site
from hpcbatch.spec.work import Model, context_shrank, describe_work, pinned_part, work_differences
from hpcbatch.store import epochs, files, recent
from hpcbatch.store.folder import FORMAT_VERSION, Manifest, RunFolder
from hpcbatch.store.launches import Launch, LaunchRecord, Media, add_launch, all_launches, timestamp


class ConcurrentCommandError(HpcbatchError):
    """Another command created the run first."""


@dataclass(frozen=True)
class Draft:
    reader: Reader
    model: Model


@dataclass(frozen=True)
class OpenRun:
    folder: RunFolder
    job: Job
    given: Job
    sources: list[Source]
    roots: set[Path]
    model: Model

    def add_launch(self, kind: Literal["slurm", "here"], gpus_per_node: int, **more: Any) -> Launch:
        """`more` holds further fields of the record."""
        self.folder.make_subfolders()
        if self.folder.plan.is_draft:
            more["unplanned"] = [(source.format, source.upstream_prefix) for source in self.sources]
        record = LaunchRecord(
            kind=kind,
            time=timestamp(),
            job=self.job.model_dump(mode="json"),
            given=given_settings(self.given),
            inputs=[str(source.path) for source in self.sources],
            media=Media(bases=[str(source.base) for source in self.sources], roots=sorted(map(str, self.roots))),
            model=self.model,
            gpus_per_node=gpus_per_node,
            launcher=liveness.this_process(),
            **more,
        )
        recent.remember(self.folder)
        return add_launch(self.folder, record)


def needs_files(job: Job) -> bool:
    return engine_class(job.engine.name, job.workdir).takes_token_ids


def output_folder(job: Job, limit: int | None) -> RunFolder:
    output = os.path.abspath(locate(job, job.output))
    return RunFolder(output if limit is None else f"{output}.trial")


class RunBuilder:
    def __init__(self, job: Job, *, has_gpus: bool, restart: bool, limit: int | None, continues: bool = False) -> None:
        """Write nothing yet. With `continues`, the command has run before, and its restart or trial is under way."""
        if limit is not None and limit < 1:
            raise JobError(f"--limit takes a number of rows, at least 1, not {limit}.")
        self.folder = output_folder(job, limit)
        self._limit = limit
        self._refuse_foreign_files()
        # Chosen now, so that two commands that restart the same run choose the same name, and only one gets it.
        names = (Path(f"{self.folder.path}.old-{number}") for number in itertools.count(1))
        self._aside = next(name for name in names if not os.path.lexists(name))
        self._found_a_run = self.folder.holds_a_run()
        self.resumes = self._found_a_run and (continues or (not restart and limit is None))
        changes = {"engine.name": self._engine_name(job, has_gpus), "output": self.folder.path}
        self._given = inline_files(change_job(job, changes))
        self.job = job = with_site(self._given)
        self._hooks = read_hooks(job)
        for key, hook in {} if self.resumes else self._hooks.items():
            check_hook(job, key, hook, sees_packages=not uses_other_python(job))
        for root in job.media_roots:
            if not locate(job, root).is_dir():
                raise JobError(f"media_roots: there is no folder at {locate(job, root)}.")
        self._input = find_input(job, shards_of_run, self.folder.plan.hub_revisions if self.resumes else {})
        for name, each in model_jobs(job).items():
            with naming(name):
                if reason := unsupported(each, job_features(each, each.task or "chat") - {"chat"}):
                    raise JobError(reason)
                check_engine(each)
        self.needs_files = needs_files(job)

    def settle(self, key: str, value: Any) -> None:
        """Set a key for this launch alone. A resume on other nodes chooses again."""
        self.job = change_job(self.job, {key: value})

    def pinned_model(self) -> Model | None:
        if not self.resumes:
            return None
        manifest = self.folder.manifest
        # Named before any model is fetched, which could be a large one.
        for name, job in model_jobs(self.job).items():
            pinned, key = pinned_part(manifest.model, name), key_of(name, "model")
            if pinned and pinned.revision and manifest.work[key] != job.model:
                self._refuse_changes(work_differences({key: manifest.work[key]}, {key: job.model}))
        return manifest.model

    def require(self, features: Iterable[str], model: Model | None = None) -> None:
        if reason := unsupported(self.job, features, model):
            raise JobError(reason)

    def _refuse_foreign_files(self) -> None:
        path = self.folder.path
        with self._explaining():
            if path.exists() and not path.is_dir():
                raise JobError(f"The output {path} is a file. 'output' names a folder, which hpcbatch creates.")
            # In this order, since another command may make it a run at any moment.
            if path.is_dir() and (names := self.folder.foreign_files()) and not self.folder.holds_a_run():
                raise JobError(
                    f"The output folder {path} holds other files ({some_of(names, 3)}), and no run. "
                    "Choose a new or empty folder."
                )

    def _engine_name(self, job: Job, has_gpus: bool) -> str:
        if job.engine.name != "auto":
            return job.engine.name
        if self.resumes:
            return str(self.folder.manifest.work["engine.name"])
        name = "vllm" if has_gpus else "transformers"
        log.info("Engine: %s, as the job has %s.", name, "GPUs" if has_gpus else "no GPU")
        return name

    @contextlib.contextmanager
    def dry_run(self, may_defer: bool = False) -> Iterator[Draft]:
        if self.resumes:
            folder, run = self.folder, self._reopen(with_weights=False)
            if not folder.plan.is_draft:
                yield Draft(Reader(folder.plan, [each.path for each in run.sources], folder.spool()), run.model)
                return
        with tempfile.TemporaryDirectory() as spool:
            yield self._draft(self._plan(Path(spool), may_defer), Path(spool))

    def fetch_model(self, plan: Plan) -> None:
        self._model(plan, self.pinned_model())

    def _draft(self, plan: Plan, spool: Path) -> Draft:
        return Draft(self._reader(plan, spool), self._model(plan, None, with_weights=False))

    def _reader(self, plan: Plan, spool: Path) -> Reader:
        return Reader(plan, [each.path for each in self._input.sources], spool)

    @contextlib.contextmanager
    def opened(self, on_draft: Callable[[Draft], None] | None = None, may_defer: bool = False) -> Iterator[OpenRun]:
        """If the body fails before it has added a launch, the output folder is put back as it was.

        With `may_defer`, a very large input is left for the job to plan.
        """
        if self.resumes:
            with self._explaining():
                run = self._reopen()
                epochs.set_aside_outdated(self.folder)
                yield run
            return
        path = self.folder.path
        # A run that has appeared meanwhile is another command's, and must stay where it is.
        aside = self._move_aside() if self._found_a_run else None
        made = [folder for folder in (path, *path.parents) if not folder.exists()]
        name = f"plan-{secrets.token_hex(8)}"
        try:
            with self._explaining():
                yield self._create(name, on_draft, may_defer)
        except BaseException:
            if not all_launches(self.folder):
                self._undo(name, made, aside)
            raise
        if aside and self._limit is not None:
            shutil.rmtree(aside, ignore_errors=True)
        elif aside:
            log.info("The old run is now at %s.", aside)

    def _create(self, name: str, on_draft: Callable[[Draft], None] | None, may_defer: bool) -> OpenRun:
        folder = self.folder
        folder.path.mkdir(parents=True, exist_ok=True)
        plan = self._plan(spool := folder.spool(name), may_defer)
        if on_draft:
            on_draft(self._draft(plan, spool))
        model = self._model(plan, None)
        if plan.is_draft:
            plan = msgspec.structs.replace(plan, files=[], shards=[])
        else:
            plan = group_rows(self.job, self._reader(plan, spool), planning.workers())
        sweep(spool, plan)
        for key, hook in self._hooks.items():
            files.write(folder.hook_file(name, key), hook.source)
        homes = {key: str(hook.path) for key, hook in self._hooks.items()}
        manifest = Manifest(
            FORMAT_VERSION, timestamp(), plan=name, work=self._work(model, plan), model=model, hook_homes=homes
        )
        if not folder.create(manifest, plan):
            self._remove_plan(name)
            raise ConcurrentCommandError(f"Another command has just created a run at {folder.path}. Repeat this one.")
        return OpenRun(folder, self.job, self._given, self._input.sources, self._input.roots, model)

    def _plan(self, spool: Path, may_defer: bool) -> Plan:
        job, sources = self.job, self._input.sources
        if self._limit is not None:
            plan = make_trial_plan(job, sources, spool, planning.workers(), self._limit)
        elif may_defer and planning.should_plan_in_job(job, sources):
            plan = draft_plan(job, sources, spool)
        else:
            plan = make_plan(job, sources, spool, planning.workers())
        self.require(plan.features)
        if self.needs_files and "tools" in plan.features and not (job.tool_parser or job.tool_choice or job.program):
            log.info("Note: without tool_parser, the model's tool calls stay in generated_text.")
        return msgspec.structs.replace(plan, hub_revisions=self._input.hub_revisions)

    def _model(self, plan: Plan, pinned: Model | None, with_weights: bool = True) -> Model:
        models = {}
        for name, job in model_jobs(self.job).items():
            task = (job.task or "chat") if name else plan.task
            with naming(name):
                own = pinned_part(pinned, name)
                models[name] = resolve_model(job, own, task, with_weights) if needs_files(job) else Model(job.model)
        model = msgspec.structs.replace(models.pop(MAIN), others=models)
        self.require(plan.features, model)
        return model

    def _work(self, model: Model, plan: Plan) -> dict[str, Any]:
        return describe_work(self.job, model, plan, {key: hook.describe() for key, hook in self._hooks.items()})

    def _reopen(self, with_weights: bool = True) -> OpenRun:
        folder, job = self.folder, self.job
        manifest = folder.manifest
        model = self._model(folder.plan, self.pinned_model(), with_weights)
        sources, differences = self._input.sources, list[str]()
        if not folder.plan.is_draft:
            sources, differences = match_files(folder.plan.files, sources)
        differences += work_differences(manifest.work, self._work(model, folder.plan))
        worked = [each for each in all_launches(folder) if any(a.counters().has_progress for a in each.attempts())]
        if worked and (shrank := context_shrank(worked[-1].job, job)):
            differences.append(shrank)
        self._refuse_changes(differences)
        return OpenRun(folder, job, self._given, sources, self._input.roots, model)

    def _refuse_changes(self, differences: list[str]) -> None:
        if differences:
            listed = "".join(f"\n  - {difference}" for difference in differences[:20])
            raise JobError(
                f"{self.folder.path} holds a run of other work, and resuming would mix their results:{listed}\n"
                "Undo the change, choose another output, or pass --restart to move the old run aside."
            )

    def _move_aside(self) -> Path:
        path = self.folder.path
        conflict = ConcurrentCommandError(
            f"Another command has just restarted the run at {path}. This one changed nothing."
        )
        try:
            if liveness.confirmed_live_launches(self.folder):
                raise HpcbatchError(f"The run at {path} is queued or running. First: hpcbatch cancel {path}")
            with self._explaining():
                return path.rename(self._aside)  # It fails if that holds anything.
        except HpcbatchError:
            if os.path.lexists(self._aside):
                raise conflict from None
            raise

    def _undo(self, name: str, made: list[Path], aside: Path | None) -> None:
        folder = self.folder
        manifest = files.read_record(folder.manifest_file, Manifest)
        if manifest and manifest.plan == name:
            files.remove(folder.manifest_file)
            made = [folder.data, folder.receipts, folder.answers, folder.work, folder.launches, folder.logs, *made]
        self._remove_plan(name)
        for each in made:
            with contextlib.suppress(OSError):
                each.rmdir()
        if aside and not folder.path.exists():
            aside.rename(folder.path)

    def _remove_plan(self, name: str) -> None:
        for is_draft in (False, True):
            files.remove(self.folder.plan_file(name, is_draft))
        shutil.rmtree(self.folder.spool(name), ignore_errors=True)
        for key in HOOKS:
            files.remove(self.folder.hook_file(name, key))

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HpcbatchError(
                f"Cannot set up the run at {self.folder.path}: {error.strerror or error}"
                f"{f' ({error.filename})' if error.filename else ''}. Choose an output folder that you can "
                "write to, with free space."
            ) from None
