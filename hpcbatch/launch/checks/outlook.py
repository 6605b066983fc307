"""When a job would start and end, and what it would cost: as it is, and in the few other sizes worth knowing."""

import contextlib
import time
from dataclasses import replace
from typing import Any

from hpcbatch.errors import JobError
from hpcbatch.launch.checks.preflight import Checked, Findings, Placed, place
from hpcbatch.launch.planning import work_of
from hpcbatch.launch.resolving import Draft
from hpcbatch.report import forecast
from hpcbatch.report.status import Forecast
from hpcbatch.slurm import partitions
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.work import public_work
from hpcbatch.store.launches import gpu_hours
from hpcbatch.store.progress import ProgressReader


def forecasts(checked: Checked, draft: Draft, rows: int, shards: int) -> list[Forecast]:
    """`rows` and `shards` are the whole input's. Return nothing if no figure can be backed."""
    resolved, folder, plan = checked.resolved, checked.resolved.target.folder, draft.reader.plan
    if checked.here or resolved.without_engine or resolved.input.waits_for:
        return []
    work = public_work(work_of(resolved, plan, draft.model))
    speed = forecast.measured_speed(folder, work, resolved.job, has_begun=resolved.target.resumes)
    left: float = rows - ProgressReader(folder).read().rows_done if resolved.target.resumes else rows
    if not resolved.target.resumes and (reuse := plan.reuse):
        left *= reuse.samples_to_generate / max(1, reuse.samples_to_generate + reuse.samples_reused)
    used = gpu_hours(folder) if resolved.target.resumes else resolved.target.earlier_gpu_hours

    def of(size: str, jobs: list[Placed]) -> Forecast:
        jobs = sorted(jobs, key=lambda each: each.piece.lane if each.piece else 0)[:shards]
        pools = len({each.piece.pool for each in jobs if each.piece})
        starts = [max(0, each.start - time.time()) for each in jobs if each.start]
        sizes = forecast.Size(size, sum(each.gpus for each in jobs), jobs[0].resolved.job, pools)
        return forecast.before_the_start(sizes, min(starts, default=None), speed, left, used)

    found = [of("as it is", checked.jobs)]
    if not (found[0].start_seconds is not None or speed):
        return []
    for flags, changes in _other_sizes(checked).items():
        with contextlib.suppress(JobError):
            problems, other = Findings(), replace(checked.asked, job=change_job(checked.asked.job, changes))
            if (jobs := place(other, checked.shapes, problems)) and not problems.problems:
                found.append(of(flags, jobs))
    return found


def _other_sizes(checked: Checked) -> dict[str, dict[str, Any]]:
    """Return the changes to the job, by the flags that make them."""
    settings, gpus = checked.asked.job.slurm, sum(each.gpus for each in checked.jobs)
    if settings.pools or not gpus:
        return {}
    if not settings.max_gpus:
        nodes = checked.layout.nodes
        sizes = {f"--max-gpus {gpus}": {"slurm.max_gpus": gpus}} if checked.replicas > 1 else {}
        return sizes | {f"--nodes {count}": {"slurm.nodes": count} for count in (nodes // 2, nodes * 2) if count}
    sizes = {f"--max-gpus {2 * gpus}": {"slurm.max_gpus": 2 * gpus}}
    per_node = settings.gpus_per_node or max((kind.gpus for kind in partitions.fitting_kinds(settings, 1)), default=0)
    if per_node and gpus % per_node == 0:
        changes = {"slurm.nodes": gpus // per_node, "slurm.gpus_per_node": per_node}
        sizes[f"--nodes {gpus // per_node} --gpus-per-node {per_node}"] = changes
    return sizes
