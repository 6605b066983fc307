"""How replicas are laid over nodes and GPUs."""

import math
from dataclasses import dataclass

from hpcbatch.errors import JobError
from hpcbatch.spec.job import HOOKS, Job, Resources
from hpcbatch.spec.resources import EngineSettings


@dataclass(frozen=True)
class Layout:
    """A rank is a node, or the group of nodes that one replica spans."""

    nodes: int
    gpus_per_node: int
    gpus_per_replica: int  # on each of its nodes
    replicas: int
    nodes_per_rank: int = 1

    @property
    def ranks(self) -> int:
        return self.nodes // self.nodes_per_rank

    def replicas_on(self, rank: int) -> int:
        return self.replicas // self.ranks + (rank < self.replicas % self.ranks)


def requested_gpus(job: Job) -> int:
    engine = job.engine
    if job.slurm.gpus_per_node is not None:
        return job.slurm.gpus_per_node
    if engine.name == "openai":
        return 0
    if (engine.nodes or 1) > 1:
        return math.ceil(engine.size / (engine.nodes or 1))
    return engine.size * math.ceil((engine.dp or 1) / job.slurm.node_range[0])


def requested_cpus(job: Job) -> int:
    gpus = requested_gpus(job)
    for_hooks = max(1, gpus // job.engine.size) * sum(getattr(job, f"{key}_cpus") or 0 for key in HOOKS)
    return cpus_for(job, gpus, for_hooks)


def cpus_for(resources: Resources, gpus: int, more: int = 0) -> int:
    return resources.slurm.cpus_per_node or resources.slurm.cpus_per_gpu * max(1, gpus) + more


def fit_layout(engine: EngineSettings, nodes: int, gpus_per_node: int) -> Layout:
    """Return the layout on these nodes, or raise with the layouts that fit. Nodes that fill no group are spare."""
    size = engine.size
    if size > 1 and engine.name in ("transformers", "openai"):
        raise JobError(f"The {engine.name} engine cannot split a model: set tp and pp to 1, or use vllm.")
    gpus = gpus_per_node if engine.name != "openai" else 0
    group = engine.nodes or next(n for n in range(1, size + 1) if size % n == 0 and (not gpus or size // n <= gpus))
    if size % group:
        raise JobError(f"engine.nodes is {group}, which does not divide tp x pp = {size}. Change one of them.")
    ranks, own = nodes // group, size // group if gpus else 0
    if engine.dp and engine.dp < ranks:
        raise JobError(
            f"dp {engine.dp} would leave some of the {nodes} nodes idle: it counts the replicas of the "
            f"whole job. Raise it to {ranks} or more, leave it unset, or ask for fewer nodes."
        )
    if not gpus and group == 1:
        return Layout(nodes, gpus_per_node, 0, engine.dp or nodes)
    room = ranks * (gpus // own if group == 1 else own <= gpus)
    if (engine.dp or 1) > room:
        asked = f"tp {engine.tp} x pp {engine.pp}" + (f" x dp {engine.dp}" if engine.dp else "")
        fitting = [f"tp {tp} (dp {nodes * gpus // tp})" for tp in range(1, gpus + 1) if gpus % tp == 0]
        raise JobError(
            f"{asked} does not fit on {nodes} node(s) with {gpus} GPU(s) each: a replica takes "
            f"{f'{own} GPU(s) of ' if own else ''}{f'each of {group} nodes' if group > 1 else 'one node'}. "
            + (f"With pp 1 these fit: {', '.join(fitting)}. Or ask" if fitting else "Ask")
            + f" for more {'nodes' if group > 1 and own <= gpus else 'GPUs'}."
        )
    return Layout(nodes, gpus_per_node, own, engine.dp or room, group)
