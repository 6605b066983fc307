"""When a run will end, and what it will cost. Every figure rests on Slurm's estimate or on a measured speed."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

from hpcbatch.errors import HpcbatchError
from hpcbatch.report.history import last_layout, seconds_by_model
from hpcbatch.report.status import Forecast
from hpcbatch.report.wording import amount, span
from hpcbatch.spec.job import Job
from hpcbatch.store import launches
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.heartbeats import Counters
from hpcbatch.store.launches import Launch, all_launches

_ROWS_TO_JUDGE = 20
_LEAST_SHARE_FINISHED = 0.75  # of the rows that were begun. Until then, it is the short answers that have finished.


@dataclass(frozen=True)
class Speed:
    gpu_seconds: tuple[float, float]  # for a row: with full batches, and as it was measured
    startup: float
    source: str


@dataclass(frozen=True)
class Size:
    name: str
    gpus: int
    job: Job
    pools: int  # 0 without max_gpus


def replica_seconds(launch: Launch, counters: Counters) -> tuple[float, float]:
    """Return the time that the counted rows would take with full batches, and that they took."""
    # The slowest of a program's models decides.
    least = max(seconds_by_model(launch, counters.full_seconds, counters.full_by_model).values())
    most = max(seconds_by_model(launch, counters.busy_seconds, counters.busy_by_model).values())
    return max(least, counters.program_seconds), max(most, counters.program_seconds)


def gpus_per_replica(launch: Launch) -> float:
    if launch.job.models and (layout := last_layout(launch)):
        return len(layout.gpus_used(0)) / layout.replicas_on(0)
    return launch.job.engine.size if launch.record.gpus_per_node else 0


def is_telling(counters: Counters) -> bool:
    return counters.finished - counters.failed >= max(_ROWS_TO_JUDGE, _LEAST_SHARE_FINISHED * counters.started)


def _trial_of(folder: RunFolder) -> RunFolder:
    if (sweep := RunFolder(folder.path.parent)).sweep_file.exists() or RunFolder(
        f"{sweep.path}.trial"
    ).sweep_file.exists():
        return RunFolder(f"{sweep.path}.trial/{folder.path.name}")
    return RunFolder(f"{folder.path}.trial")


def seconds_to_start(folder: RunFolder) -> float | None:
    """Return the start-up that the run, or else its trial, has measured."""
    return launches.seconds_to_start(folder) or launches.seconds_to_start(_trial_of(folder))


def measured_speed(folder: RunFolder, work: dict[str, Any], job: Job, has_begun: bool) -> Speed | None:
    """Take the run's own speed, or else that of a trial of the same work. Both must have had replicas of this size."""
    sources = {"the run's": folder} if has_begun else {}
    for name, run in (sources | {"a trial of": _trial_of(folder)}).items():
        with contextlib.suppress(HpcbatchError, OSError):  # There may be no trial.
            if run.manifest.work == work and (speed := _speed_of(run, name, job)):
                return speed
    return None


def _speed_of(run: RunFolder, name: str, job: Job) -> Speed | None:
    started = (each for each in all_launches(run) if each.attempts() and each.record.gpus_per_node)
    alike = [each for each in started if each.job.engine.size == job.engine.size]
    counters = sum((attempt.counters() for each in alike for attempt in each.attempts()), Counters())
    if not is_telling(counters):
        return None
    least, most = (
        each * gpus_per_replica(alike[-1]) / counters.finished for each in replica_seconds(alike[-1], counters)
    )
    source = f"{name} {counters.finished:,} rows"
    if {_place(each.job) if each.record.kind == "slurm" else None for each in alike} != {_place(job)}:
        source += ", whose GPUs may be of another type"
    return Speed((least, most), launches.seconds_to_start(run) or 0, source)


def _place(job: Job) -> tuple[str | None, ...]:
    return job.slurm.partition, job.slurm.gpu_type, job.slurm.constraint


def before_the_start(size: Size, start: float | None, speed: Speed | None, rows: float, used: float) -> Forecast:
    """`start` is in seconds from now, `rows` are those left, and `used` is in GPU-hours."""
    basis = ["Slurm gives no estimate of the start."]
    if start is not None:
        whose = "The first piece's start" if size.pools else "The start"
        basis = [f"{whose} is Slurm's estimate. Jobs that end early bring it closer, and more urgent ones put it off."]
    if not (speed and size.gpus):
        basis += ["For the time and the cost, make a trial with --limit."] if size.gpus else []
        return Forecast(size=size.name, gpus=size.gpus, start_seconds=start, basis=basis)
    usable = max(1, 60 * minutes - speed.startup) if (minutes := size.job.slurm.minutes) else math.inf
    work = [rows * seconds / size.gpus for seconds in speed.gpu_seconds]
    least, most = (seconds + speed.startup * max(1, math.ceil(seconds / usable)) for seconds in work)
    basis.append(f"The speed is that of {speed.source}. The lower figures assume full batches.")
    if size.pools:
        basis.append("With pieces, the end assumes that all start with the first, so it is the earliest.")
    if size.pools > 1:
        basis.append("All pools are taken to be as fast as that for each GPU, which they may not be.")
    if work[1] > usable:
        basis.append("The end leaves out the waits in the queue after a time limit.")
    return Forecast(
        size=size.name,
        gpus=size.gpus,
        start_seconds=start,
        run_seconds=(least, most),
        end_seconds=None if start is None else (start + least, start + most),
        gpu_hours=(used + least * size.gpus / 3600, used + most * size.gpus / 3600),
        basis=basis,
    )


def at_work(gpus: int, seconds: float, used: float, seconds_to_limit: float | None) -> Forecast:
    basis = [f"That is at its present speed{f', on {gpus} GPU(s)' if gpus else ''}."]
    if seconds_to_limit is not None and seconds > seconds_to_limit:
        basis.append("The end leaves out the waits in the queue after a time limit.")
    hours = used + seconds * gpus / 3600
    return Forecast(
        size="as it is",
        gpus=gpus,
        run_seconds=(seconds, seconds),
        end_seconds=(seconds, seconds),
        gpu_hours=(hours, hours) if gpus else None,
        basis=basis,
    )


def over_the_budget(forecast: Forecast, job: Job) -> str | None:
    if not (forecast.gpu_hours and job.max_gpu_hours and forecast.gpu_hours[1] > job.max_gpu_hours):
        return None
    verdict = "will not" if forecast.gpu_hours[0] > job.max_gpu_hours else "may not"
    needed = span(forecast.gpu_hours, amount)
    return f"max_gpu_hours is {job.max_gpu_hours:g}, which {verdict} be enough: the run needs about {needed} in all."
