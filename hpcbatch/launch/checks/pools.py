"""Cuts a pool's `max_gpus` into pieces, and checks that the pools would give the same answers."""

import math
from collections import Counter
from typing import Any

from hpcbatch.errors import JobError
from hpcbatch.launch.checks.host_memory import asked_memory, memory_bytes
from hpcbatch.slurm import partitions
from hpcbatch.slurm.partitions import NodeKind
from hpcbatch.spec.job import Job
from hpcbatch.spec.layout import fit_job, requested_gpus
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.models import key_of, model_jobs
from hpcbatch.spec.work import context_key, token_count

_SHARE_OF_SUBMITTED_JOBS = 0.8
_MOST_PIECES = 32  # in a pool. More would burden the controller, and start no sooner.


def pool_name(job: Job) -> str:
    settings = job.slurm
    return " ".join(
        filter(None, [settings.partition or "the default partition", settings.gpu_type, settings.constraint])
    )


def check_pools(pools: list[Job]) -> None:
    job = pools[0]
    if not all(requested_gpus(pool) for pool in pools):
        raise JobError("max_gpus is for a job that takes GPUs, and this one takes none. Use --nodes, or --jobs.")
    if not job.rebalance:
        raise JobError("The pieces of max_gpus share all of the shards. Remove rebalance: false, or use --nodes.")
    old_gpus = [pool_name(pool) for pool in pools if len(pools) > 1 and partitions.lacks_bfloat16(pool.slurm)]
    for name, each in model_jobs(job).items():
        engine, key = each.engine, key_of(name, "engine")
        if engine.dp and not engine.traits.is_server:
            raise JobError(f"{key}.dp counts one job's replicas, and max_gpus decides how many there are. Remove it.")
        if not engine.traits.is_local or len(pools) == 1:
            continue
        if (context := engine.args.get(context_key(each))) is not None and not token_count(context):
            raise JobError(
                f"With {key}.args.{context_key(each)}: {context}, each pool would fit the context to its own GPUs, "
                "and so give other answers. Set it to a number."
            )
        if 0 < len(old_gpus) < len(pools) and engine.args.get("dtype", "auto") == "auto":
            raise JobError(
                f"The GPUs of {old_gpus[0]} lack bfloat16, so they would compute in another dtype than the other "
                f"pools, and give other answers. Leave that pool out, or add --set {key}.args.dtype=float16."
            )


def cut_into_pieces(job: Job, sharers: int) -> tuple[list[Job], int | None]:
    """Return the job of each lane, and how many jobs the pool may have queued.

    The pieces are as small as the site allows, since those start soonest. `sharers` pools share the site's limits.
    """
    settings, left = job.slurm, job.slurm.max_gpus or 0
    kinds = [kind for kind in partitions.fitting_kinds(settings, 1) if kind.gpus]
    sizes = _sizes(job, kinds)
    if sizes[0][0] * sizes[0][1] > left:
        raise JobError(
            f"max_gpus is {left}, and the smallest job here takes {sizes[0][0] * sizes[0][1]} GPUs: one replica, or "
            "whole nodes where the partition gives only those. Raise it."
        )
    running, submitted = partitions.job_limits(settings, kinds)
    # The rest is for the user's other jobs, and for the successor of a piece that is ending.
    most_jobs = submitted and max(1, int(submitted * _SHARE_OF_SUBMITTED_JOBS) // sharers)
    most = min(filter(None, [_MOST_PIECES, most_jobs, running and max(1, running // sharers)]))
    pieces: list[Job] = []
    while len(pieces) < most and (fitting := [(nodes, gpus) for nodes, gpus in sizes if nodes * gpus <= left]):
        wanted = max(settings.gpus_per_job or 1, left / (most - len(pieces)))
        if pieces and fitting[-1][0] * fitting[-1][1] < (settings.gpus_per_job or 1):
            break
        nodes, gpus = next(((nodes, gpus) for nodes, gpus in fitting if nodes * gpus >= wanted), fitting[-1])
        pieces.append(_piece(job, nodes, gpus))
        left -= nodes * gpus
    return pieces, most_jobs


def _sizes(job: Job, kinds: list[NodeKind]) -> list[tuple[int, int]]:
    """Return the nodes, and the GPUs on each, that a piece may have. The smallest comes first."""
    replica = requested_gpus(change_job(job, {"slurm.gpus_per_node": None}))
    nodes_by_size = Counter[int]()
    for kind in kinds:
        nodes_by_size[kind.gpus] += kind.nodes
    commonest = (gpus for gpus, _ in nodes_by_size.most_common() if gpus >= min(replica, max(nodes_by_size)))
    per_node = job.slurm.gpus_per_node or next(commonest, replica)
    layout = fit_job(job, job.engine.size, per_node)
    group, step = layout.nodes_per_rank, replica if layout.nodes_per_rank == 1 else layout.gpus_per_replica
    if partitions.gives_whole_nodes(job.slurm, kinds):
        on_a_node = [per_node]
    else:
        on_a_node = list(range(step, per_node + 1, step)) if group == 1 else [step]
    most_nodes = (job.slurm.max_gpus or 0) // on_a_node[-1]
    return [(group, gpus) for gpus in on_a_node] + [(n, on_a_node[-1]) for n in range(2 * group, most_nodes + 1, group)]


def _piece(job: Job, nodes: int, gpus: int) -> Job:
    """`mem` and `cpus_per_node` go with `gpus_per_node`, so a piece gets its share of them."""
    settings, share = job.slurm, gpus / requested_gpus(job)
    changes: dict[str, Any] = {"max_gpus": None, "nodes": nodes, "gpus_per_node": gpus}
    if settings.cpus_per_node:
        changes["cpus_per_node"] = max(1, int(settings.cpus_per_node * share))
    if settings.mem and share != 1 and (size := memory_bytes(settings.mem)) is not None:
        changes["mem"] = f"{math.ceil(size * share) >> 20}M" if size else None  # 0 is all of a node's.
    return change_job(job, {f"slurm.{key}": value for key, value in changes.items()})


def share_of_memory(piece: Job) -> str | None:
    """Return the slurm.mem to ask for where Slurm would give a piece all of a node's memory, and so the node."""
    gpus = requested_gpus(piece)
    kinds = [kind for kind in partitions.fitting_kinds(piece.slurm, gpus) if kind.gpus > gpus]
    if not kinds or asked_memory(piece.slurm) or partitions.default_memory(piece.slurm):
        return None
    return f"{share}G" if (share := min(kind.memory_share(gpus) for kind in kinds)) else None
