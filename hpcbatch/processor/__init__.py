"""Runs a model over data that a Python program already holds."""

import contextlib
import os
import sys
import threading
from collections.abc import Mapping
from typing import Any, Self, TypeVar, cast

from hpcbatch.api.runs import OnProgress
from hpcbatch.errors import JobError
from hpcbatch.processor.in_memory import LocalEngines
from hpcbatch.spec.job import Job
from hpcbatch.spec.loading import build_job, change_job
from hpcbatch.spec.mode import Mode

T = TypeVar("T")

_NOT_HERE = {
    "input": "Call the processor with the data.",
    "output": "Pass it with the data: processor(data, output=...).",
    "slurm": "It runs where you call it. To queue a job, use hpcbatch.submit or `hpcbatch exec`.",
    "sweep": "Call it once for each value, as in processor(data, prompt=...).",
}
_MERGED_SECTIONS = ("sampling", "engine", "timeouts")


class Processor:
    """It takes the keys of a job file, without `input`, `output`, `slurm` and `sweep`.

    In a `with` block, or from `open` to `close`, the engines stay loaded between calls.
    """

    def __init__(self, **settings: Any) -> None:
        _refuse_job_keys(settings)
        self._job = build_job({"input": "-", "output": "-", "media_base": "."} | settings, {})
        self._has_workdir, self._is_open = "workdir" in settings, False
        self._local = LocalEngines()
        self._on_ray: Any = None
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"Processor(model={self._job.model!r})"

    def open(self) -> Self:
        self._is_open = True
        return self

    def close(self) -> None:
        self._is_open = False
        self._local.close()
        self._release_ray()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __call__(
        self,
        data: T,
        /,
        *,
        output: str | os.PathLike[str] | None = None,
        restart: bool = False,
        reuse: bool = False,
        on_progress: OnProgress | None = None,
        **settings: Any,
    ) -> T:
        """Return the data with the results as more columns. `settings` change the processor's for this call.

        The data is a Ray Dataset, a pandas DataFrame, an Arrow table, a `datasets` Dataset or a list of dicts. With
        `output`, any but the first becomes a run, which the same call resumes.
        """
        job = self._job_with(settings)
        if (restart or reuse) and output is None:
            raise JobError("restart and reuse act on a run, so they need `output`.")
        with self._lock:
            if "ray.data" in sys.modules and isinstance(data, sys.modules["ray.data"].Dataset):
                if output is not None or on_progress:
                    raise JobError(
                        "A Ray Dataset is not checkpointed, and takes neither `output` nor `on_progress`. For a run "
                        "that can be resumed, save it with write_parquet, and give that folder to hpcbatch.run."
                    )
                return cast(T, self._apply_on_ray(job, data))
            self._release_ray()  # Both would want the same GPUs.
            with contextlib.nullcontext() if self._is_open else contextlib.closing(self._local):
                return cast(T, self._local.process(job, data, output, Mode(restart, reuse), on_progress))

    def _job_with(self, settings: Mapping[str, Any]) -> Job:
        _refuse_job_keys(settings)
        changes: dict[str, Any] = ({} if self._has_workdir else {"workdir": os.getcwd()}) | dict(settings)
        for section in (each for each in _MERGED_SECTIONS if isinstance(changes.get(each), Mapping)):
            changes |= {f"{section}.{key}": value for key, value in changes.pop(section).items()}
        return change_job(self._job, changes)

    def _apply_on_ray(self, job: Job, dataset: Any) -> Any:
        from hpcbatch.processor import ray_dataset

        self._local.close()
        demand = ray_dataset.demand_of(job)
        if self._on_ray and self._on_ray.demand != demand:
            self._release_ray()
        if self._is_open and not self._on_ray:
            self._on_ray = ray_dataset.KeptHosts(demand)
        return ray_dataset.apply(job, dataset, demand, self._on_ray)

    def _release_ray(self) -> None:
        if self._on_ray:
            self._on_ray.close()
        self._on_ray = None


def _refuse_job_keys(settings: Mapping[str, Any]) -> None:
    for key in settings:
        if advice := _NOT_HERE.get(key.partition(".")[0]):
            raise JobError(f"A Processor takes no '{key}'. {advice}")
