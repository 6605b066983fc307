"""How replicas are laid over nodes and GPUs."""

import math
from dataclasses import dataclass

from hpcbatch.errors import JobError
from hpcbatch.spec.job import Job
from hpcbatch.spec.resources import EngineSettings


@dataclass(frozen=True)
class Layout:
    nodes: int
    gpus_per_node: int
    gpus_per_replica: int
    replicas: int

    def replicas_on(self, rank: int) -> int:
        return self.replicas // self.nodes + (rank < self.replicas % self.nodes)


def requested_gpus(job: Job) -> int:
    """The GPUs a node that `submit` asks for."""
    engine = job.engine
    if job.slurm.gpus_per_node is not None:
        return job.slurm.gpus_per_node
    if engine.name == "openai":
        return 0
    return engine.tp * engine.pp * math.ceil((engine.dp or 1) / job.slurm.node_range[0])


def requested_cpus(job: Job) -> int:
    gpus = requested_gpus(job)
    replicas = max(1, gpus // (job.engine.tp * job.engine.pp))
    for_hooks = replicas * ((job.preprocess_cpus or 0) + (job.postprocess_cpus or 0))
    return job.slurm.cpus_per_node or 4 * max(1, gpus) + for_hooks


def gpus_per_replica(engine: EngineSettings, gpus_per_node: int) -> int:
    return engine.tp * engine.pp if gpus_per_node and engine.name != "openai" else 0


def fit_layout(engine: EngineSettings, nodes: int, gpus_per_node: int) -> Layout:
    """The layout on these nodes, or an error with the layouts that do fit."""
    size = engine.tp * engine.pp
    if size > 1 and engine.name in ("transformers", "openai"):
        raise JobError(f"The {engine.name} engine cannot split a model: set tp and pp to 1, or use vllm.")
    if engine.dp and engine.dp < nodes:
        raise JobError(
            f"dp {engine.dp} would leave some of the {nodes} nodes idle: it counts the replicas of the "
            f"whole job. Raise it to {nodes} or more, leave it unset, or ask for fewer nodes."
        )
    if not gpus_per_replica(engine, gpus_per_node):
        return Layout(nodes, gpus_per_node, 0, engine.dp or nodes)
    room = nodes * (gpus_per_node // size)
    if (engine.dp or 1) > room:
        asked = f"tp {engine.tp} x pp {engine.pp}" + (f" x dp {engine.dp}" if engine.dp else "")
        fitting = [
            f"tp {tp} (dp {nodes * gpus_per_node // tp})"
            for tp in range(1, gpus_per_node + 1)
            if gpus_per_node % tp == 0
        ]
        raise JobError(
            f"{asked} does not fit on {nodes} node(s) with {gpus_per_node} GPU(s) each: a replica takes "
            f"{size} GPU(s) of one node. With pp 1 these fit: {', '.join(fitting)}. Or ask for more GPUs."
        )
    return Layout(nodes, gpus_per_node, size, engine.dp or room)
