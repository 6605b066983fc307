"""A sweep: one ordinary job for each combination of some keys' values."""

import itertools
import math
import os
import re
from collections.abc import Collection
from typing import Any

from hpcbatch.errors import JobError
from hpcbatch.spec.job import Job
from hpcbatch.spec.loading import change_job

SWEEP_FILE = "hpcbatch-sweep.json"
_MOST_RUNS = 256
_MOST_CHARACTERS = 40
_MOST_IN_A_LABEL = 150


def combinations(job: Job) -> list[dict[str, Any]]:
    if (count := math.prod(map(len, job.sweep.values()))) > _MOST_RUNS:
        raise JobError(f"The sweep has {count:,} combinations, and the limit is {_MOST_RUNS}. Split it.")
    return [dict(zip(job.sweep, values, strict=True)) for values in itertools.product(*job.sweep.values())]


def job_for(job: Job, values: dict[str, Any], output: os.PathLike[str]) -> Job:
    try:
        return change_job(job, {"sweep": None, **values, "output": output})
    except JobError as error:
        raise JobError(f"sweep: {error}") from None


def label_for(job: Job, values: dict[str, Any], taken: Collection[str]) -> str:
    """Return a folder's name, such as model-Qwen3-8B_temperature-0.7. A long value goes by its position."""
    parts = []
    for key, value in values.items():
        text = str(value).lower() if isinstance(value, bool | None) else str(value).rstrip("/").rpartition("/")[2]
        if not re.fullmatch(rf"[\w.+:-]{{1,{_MOST_CHARACTERS}}}", text, re.ASCII) or " " in str(value):
            text = str(job.sweep[key].index(value) + 1)
        parts.append(re.sub(r"[^\w.+-]", "-", f"{key.rpartition('.')[2]}-{text}", flags=re.ASCII))
    label = "_".join(parts)[:_MOST_IN_A_LABEL]
    return next(each for n in itertools.count(1) if (each := label if n == 1 else f"{label}_{n}") not in taken)
