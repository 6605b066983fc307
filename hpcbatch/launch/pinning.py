"""Pins a job's models: their revisions, their parsers, and what tells each from another of the same name."""

from typing import Any

from msgspec import structs

from hpcbatch.engines.models.digests import digests, model_files
from hpcbatch.engines.models.resolve import resolve_model
from hpcbatch.engines.parsers import with_parsers
from hpcbatch.engines.registry import needs_files, require_features
from hpcbatch.launch import changes
from hpcbatch.launch.resolving import Resolved
from hpcbatch.reuse import identity
from hpcbatch.spec.features import job_features
from hpcbatch.spec.job import ENGINE_CODE, Job
from hpcbatch.spec.models import MAIN, key_of, model_job, model_jobs, naming
from hpcbatch.spec.plan import Plan
from hpcbatch.spec.work import Model, pinned_part, tuning_in, work_differences
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import all_launches
from hpcbatch.tasks import task_of


def pin_models(resolved: Resolved, plan: Plan, with_weights: bool, drafted: Model | None = None) -> Model:
    """`drafted` is what an earlier call returned. Its files are not read again, and its server is not asked again."""
    target, models = resolved.target, {}
    earlier = target.folder if target.resumes else target.olds[0].folder if target.olds else None
    for name, job in model_jobs(resolved.job).items():
        task, pinned = task_of(job if name else plan).name, earlier_model(resolved, name)
        with naming(name):
            model = (
                resolve_model(job, pinned, task, with_weights, target.resumes) if needs_files(job) else Model(job.model)
            )
            model = with_parsers(job, model, task, plan)
            if drafted and (known := drafted.named(name)).files is not None:
                model = structs.replace(model, files=known.files, served=known.served, hashed_args=known.hashed_args)
            elif with_weights or earlier:  # A mere check of a new job compares it with nothing.
                model = _identified(job, model, _hashed_args(earlier, name) if earlier else {})
            require_features(job, job_features(job, task) if name else plan.required_features, model)
        models[name] = model
    model = structs.replace(models.pop(MAIN), others=models)
    if target.olds:
        changes.refuse_doubtful_reuse(target.olds[0], resolved.job, model, resolved.modules.get(ENGINE_CODE, {}))
    return model


def earlier_model(resolved: Resolved, name: str) -> Model | None:
    """Return that model of the job as the run, or the run to reuse, has it."""
    job, target = model_job(resolved.job, name), resolved.target
    for old in target.olds:
        before = model_jobs(old.job).get(name)
        if before and all(getattr(before, key) == getattr(job, key) for key in ("model", "revision", "lora", "task")):
            return pinned_part(old.folder.manifest.model, name)
    if not target.resumes:
        return None
    manifest, key = target.folder.manifest, key_of(name, "model")
    pinned = pinned_part(manifest.model, name)
    if pinned and pinned.revision and manifest.work[key] != job.model:  # Said before it is fetched, as it may be large.
        changes.refuse_changes(target.folder, work_differences({key: manifest.work[key]}, {key: job.model}), {key})
    return pinned


def _identified(job: Job, model: Model, hashed_args: dict[str, Any]) -> Model:
    served = identity.ask_server(job) if job.engine.traits.is_server else None
    return structs.replace(model, files=digests(model_files(job, model)), served=served, hashed_args=hashed_args)


def _hashed_args(run: RunFolder, name: str) -> dict[str, Any]:
    """Only a launch has their secrets, if the run began in format 3."""
    for last in all_launches(run)[-1:]:
        if (model := pinned_part(last.record.model, name)) and model.hashed_args is not None:
            return model.hashed_args
    return tuning_in(run.manifest.work, name)
