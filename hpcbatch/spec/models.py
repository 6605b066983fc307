"""A program's other models. Each is treated as a job of its own, so that all code for one model serves them too."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hpcbatch.errors import JobError
from hpcbatch.spec.job import Job, ModelSettings

MAIN = ""  # the name of the job's own model
_NOT_INHERITED = {*ModelSettings.model_fields, "models", "sweep", "system", "tools", "tool_choice"}


def model_job(job: Job, name: str) -> Job:
    """It takes only the engine's name, `same_model` and the seed from the job's own model."""
    if name == MAIN:
        return job
    own: dict[str, Any] = job.models[name].model_dump(exclude_defaults=True)
    own["engine"] = job.engine.model_dump(include={"name", "same_model"}) | own.get("engine", {})
    own["sampling"] = {"seed": job.sampling.seed} | own.get("sampling", {})
    with naming(name):
        return Job(**job.model_dump(exclude=_NOT_INHERITED, exclude_unset=True) | {"workdir": job.workdir} | own)


def model_jobs(job: Job) -> dict[str, Job]:
    return {name: model_job(job, name) for name in (MAIN, *job.models)}


def key_of(name: str, key: str) -> str:
    return f"models.{name}.{key}" if name else key


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Let an error say which model it is about."""
    try:
        yield
    except JobError as error:
        if name == MAIN:
            raise
        raise JobError(f"models.{name}: {error}") from None
