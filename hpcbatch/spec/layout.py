"""How replicas are laid over nodes and GPUs."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hpcbatch.errors import JobError
from hpcbatch.spec.job import HOOKS, Job, Resources
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.models import MAIN, key_of, model_jobs, naming
from hpcbatch.spec.resources import EngineSettings
from hpcbatch.spec.site import pool_jobs

_MEMORY_SHARES = ("gpu_memory_utilization", "mem_fraction_static")  # in vLLM and in SGLang
_MOST_SHARED = 0.9  # the share of a GPU's memory. Each engine's CUDA context takes some of the rest.


class Placement(NamedTuple):
    """One replica on a node."""

    model: str
    gpus: range  # positions among the node's


@dataclass(frozen=True)
class Layout:
    """A rank is a node, or the group of nodes that one replica spans."""

    nodes: int
    gpus_per_node: int
    gpus_per_replica: int  # on each of its nodes
    replicas: int
    nodes_per_rank: int = 1
    first_gpu: int = 0
    others: "dict[str, Layout]" = field(default_factory=dict)  # the layouts of a program's other models

    @property
    def ranks(self) -> int:
        return self.nodes // self.nodes_per_rank

    def replicas_on(self, rank: int) -> int:
        return self.replicas // self.ranks + (rank < self.replicas % self.ranks)

    @property
    def by_model(self) -> "dict[str, Layout]":
        return {MAIN: self} | self.others

    def placements(self, rank: int) -> list[Placement]:
        """The job's own model comes first, and has the first GPUs."""
        return [
            Placement(name, range(start := each.first_gpu + n * each.gpus_per_replica, start + each.gpus_per_replica))
            for name, each in self.by_model.items()
            for n in range(each.replicas_on(rank))
        ]

    def gpus_used(self, rank: int) -> set[int]:
        return {gpu for placement in self.placements(rank) for gpu in placement.gpus}


@dataclass(eq=False)
class _Share:
    """A node's GPUs for one model, or for several that fit on them together."""

    engines: dict[str, EngineSettings]
    gpus: int = 0

    @property
    def step(self) -> int:
        return math.lcm(*(engine.size for engine in self.engines.values()))

    def least(self, nodes: int) -> int:
        most = max(engine.size * math.ceil((engine.dp or 1) / nodes) for engine in self.engines.values())
        return self.step * math.ceil(most / self.step)


def _asked_share(engine: EngineSettings) -> float:
    return next((value for key in _MEMORY_SHARES if isinstance(value := engine.args.get(key), int | float)), 0)


def memory_share(
    engine: EngineSettings, others: Mapping[str, EngineSettings], loaded: Collection[str]
) -> dict[str, float]:
    """Return the argument that gives an engine its part of the GPUs that it shares with the `others`, by name."""
    if not others:
        return {}
    scale = min(1, _MOST_SHARED / sum(map(_asked_share, (engine, *others.values()))))
    share = scale * _asked_share(engine)
    if "mem_fraction_static" in engine.args:  # It is a share of the memory that is free at the start.
        return {"mem_fraction_static": round(share / (1 - scale * sum(_asked_share(others[n]) for n in loaded)), 4)}
    return {"gpu_memory_utilization": round(share, 4)}


def _shares(job: Job) -> list[_Share]:
    engines = {name: each.engine for name, each in model_jobs(job).items() if not each.engine.traits.is_server}
    memory = {name: share for name, engine in engines.items() if (share := _asked_share(engine))}
    together = {name: engines[name] for name in memory} if round(sum(memory.values()), 6) <= 1 else {}
    shares = [_Share({name: engine}) for name, engine in engines.items() if name not in together]
    if together:
        shares.insert(0 if MAIN in together else len(shares), _Share(together))
    return shares


def requested_gpus(job: Job) -> int:
    engine = job.engine
    if job.slurm.gpus_per_node is not None:
        return job.slurm.gpus_per_node
    if (engine.nodes or 1) > 1 and not engine.traits.is_server:
        return math.ceil(engine.size / (engine.nodes or 1))
    return sum(share.least(job.slurm.node_range[0]) for share in _shares(job))


def without_gpus(job: Job) -> Job:
    """Return the job as it runs when no engine is needed: on one node, with one replica of each model."""
    changes: dict[str, Any] = {"slurm.nodes": 1, "slurm.gpus_per_node": 0, "slurm.mem_per_gpu": None}
    job = pool_jobs(job)[0]  # Its nodes replace its max_gpus.
    for name, key in itertools.product(model_jobs(job), ("tp", "pp", "dp", "attention_dp", "nodes")):
        changes[key_of(name, f"engine.{key}")] = None
    return change_job(job, changes)


def requested_cpus(job: Job) -> int:
    gpus = requested_gpus(job)
    for_hooks = max(1, gpus // job.engine.size) * sum(getattr(job, f"{key}_cpus") or 0 for key in HOOKS)
    return cpus_for(job, gpus, for_hooks)


def cpus_for(resources: Resources, gpus: int, more: int = 0) -> int:
    return resources.slurm.cpus_per_node or resources.slurm.cpus_per_gpu * max(1, gpus) + more


def fit_job(job: Job, nodes: int, gpus_per_node: int) -> Layout:
    """Every node gets each model. Those without a dp get as equal a number of the remaining GPUs as their tp allows."""
    shares = _shares(job)
    if not gpus_per_node or all(set(share.engines) == {MAIN} for share in shares):  # There is nothing to divide.
        shares = []
    for share in shares:
        share.gpus = share.least(nodes)
    if (spare := gpus_per_node - sum(share.gpus for share in shares)) < 0:
        needs = ", ".join(f"{' and '.join(name or job.model for name in s.engines)} {s.gpus}" for s in shares)
        raise JobError(
            f"Each node holds all the models, which take {gpus_per_node - spare} GPUs ({needs}), and it has "
            f"{gpus_per_node}. Ask for more GPUs, or lower a tp or dp. Small models can share GPUs: give each its "
            "part of the memory in engine.args.gpu_memory_utilization (mem_fraction_static for SGLang)."
        )
    while able := [s for s in shares if s.step <= spare and not all(engine.dp for engine in s.engines.values())]:
        share = min(able, key=lambda share: share.gpus)
        share.gpus, spare = share.gpus + share.step, spare - share.step

    layouts: dict[str, Layout] = {}
    for name, each in model_jobs(job).items():
        own = next((position for position, share in enumerate(shares) if name in share.engines), None)
        with naming(name):
            ranks = layouts[MAIN].ranks if name else nodes
            layout = fit_layout(each.engine, ranks, gpus_per_node if own is None else shares[own].gpus)
            if layout.nodes_per_rank > 1 and (name or shares):
                raise JobError(
                    "With more models on the nodes, no replica can span nodes. Serve one of them by `openai`."
                )
        first = sum(share.gpus for share in shares[: own or 0])
        layouts[name] = replace(layout, gpus_per_node=gpus_per_node, first_gpu=first)
    return replace(layouts.pop(MAIN), others=layouts)


def fit_layout(engine: EngineSettings, nodes: int, gpus_per_node: int) -> Layout:
    """Return the layout on these nodes, or raise with the layouts that fit. Nodes that fill no group are spare."""
    size = engine.size
    if size > 1 and not engine.traits.can_split:
        raise JobError(f"The {engine.name} engine cannot split a model: set tp and pp to 1, or use vllm.")
    gpus = 0 if engine.traits.is_server else gpus_per_node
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
