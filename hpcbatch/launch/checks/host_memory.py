"""Checks that the job's host memory holds Ray, the replicas and the loading of the weights."""

import math
import os
import re
from dataclasses import dataclass

from hpcbatch.errors import JobError
from hpcbatch.launch.checks.sizing import GB
from hpcbatch.slurm import partitions
from hpcbatch.slurm.partitions import NodeKind
from hpcbatch.slurm.request import parse_sbatch_args, split_options
from hpcbatch.spec.job import Job
from hpcbatch.spec.layout import Layout, requested_cpus
from hpcbatch.spec.models import model_jobs
from hpcbatch.spec.resources import MEMORY_KEYS, SlurmSettings

_VARIABLES = {"mem": "SBATCH_MEM_PER_NODE", "mem_per_gpu": "SBATCH_MEM_PER_GPU", "mem_per_cpu": "SBATCH_MEM_PER_CPU"}


@dataclass(frozen=True)
class _Sizes:
    """In GB."""

    ray: float  # with hpcbatch's own processes
    replica: float
    worker: float  # an engine's process for one GPU
    loading: float  # the most of its weights that such a process holds on their way to the GPU


_LEAST = _Sizes(ray=0.75, replica=0.5, worker=1, loading=1)  # below what real jobs use, so none is refused wrongly
_AMPLE = _Sizes(ray=2, replica=1.5, worker=4, loading=5)  # with room for CUDA's libraries and for compiling


def check_memory(job: Job, layout: Layout, weight_bytes: dict[str, float]) -> tuple[str | None, str | None]:
    """Return the slurm.mem to ask for where the site's default is too small, and a note.

    Raises JobError if the job itself asks for too little.
    """
    least, ample = (_need(job, layout, weight_bytes, sizes) for sizes in (_LEAST, _AMPLE))
    if not any(each.engine.traits.is_local for each in model_jobs(job).values()):  # Their needs are unknown.
        ample = least
    kind = min(partitions.fitting_kinds(job.slurm, layout.gpus_per_node), key=lambda each: each.memory, default=None)
    counts = {"mem": 1, "mem_per_gpu": max(1, layout.gpus_per_node), "mem_per_cpu": _cpus(job, kind)}
    share = kind.memory_share(layout.gpus_per_node) if kind else 0
    advice = max(least, min(ample, share * GB or ample))
    if asked := asked_memory(job.slurm):
        key, text = asked
        if not (granted := (memory_bytes(text) or 0) * counts[key]):  # All of the node's, or for sbatch to refuse.
            return None, None
        what = f"slurm.{key} {text} gives each node {granted / GB:.2g} GB"
        fix = f"Set slurm.{key} to {math.ceil(advice / counts[key] / GB)}G or more."
        if text.isdecimal() and int(text) < 1024:
            fix += f" Without a unit Slurm reads MB, so you may mean {text}G."
        if granted < least:
            raise JobError(
                f"{what}. Ray, the replicas and the loading of the weights need at least {least / GB:.1f}. {fix}"
            )
        return None, f"{what}, which may be too little to load the model. {fix}" if granted < advice else None
    default = partitions.default_memory(job.slurm)
    if default is None or (granted := default[1] * counts[default[0]]) >= advice:
        return None, None
    mem = f"{math.ceil(advice / GB)}G"
    note = f"The site's default of {granted / GB:.2g} GB a node is too little, so the job asks for slurm.mem {mem}."
    return mem, note


def _need(job: Job, layout: Layout, weight_bytes: dict[str, float], sizes: _Sizes) -> float:
    """Return the bytes that the fullest node needs."""
    jobs = model_jobs(job)
    needs = (_need_of_model(jobs[name], own, weight_bytes.get(name, 0), sizes) for name, own in layout.by_model.items())
    return sizes.ray * GB + sum(needs)


def _need_of_model(job: Job, layout: Layout, weight_bytes: float, sizes: _Sizes) -> float:
    if not job.engine.traits.is_local:
        return 0
    weights = weight_bytes / job.engine.size
    offloaded = value if isinstance(value := job.engine.args.get("cpu_offload_gb"), int | float) else 0
    held = min(weights, sizes.loading * GB) + offloaded * GB if layout.gpus_per_replica else weights
    workers = job.engine.size // layout.nodes_per_rank
    return layout.replicas_on(0) * (sizes.replica * GB + workers * (sizes.worker * GB + held))


def _cpus(job: Job, kind: NodeKind | None) -> int:
    is_exclusive = "--exclusive" in split_options(job.slurm.sbatch_args)
    return kind.cpus if kind and is_exclusive else requested_cpus(job)


def asked_memory(settings: SlurmSettings) -> tuple[str, str] | None:
    given = [(key, getattr(each, key)) for each in (parse_sbatch_args(settings), settings) for key in MEMORY_KEYS]
    given += [(key, os.environ.get(name)) for key, name in _VARIABLES.items()]
    return next((each for each in given if each[1]), None)


def memory_bytes(text: str) -> int | None:
    match = re.fullmatch(r"(\d+)(?:([KMGT])(?:i?B)?)?", text, re.I)
    return int(match[1]) * 1024 ** " KMGT".index((match[2] or "M").upper()) if match else None
