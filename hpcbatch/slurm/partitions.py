"""What sinfo says of the cluster's partitions and their GPUs."""

import getpass
import os
import re
from dataclasses import dataclass

from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm.request import parse_sbatch_args, requested_clusters, split_options
from hpcbatch.spec.resources import SlurmSettings, seconds_in

# In GB, as sold. Cards that come in two sizes are left out, unless the name tells.
_GPU_MEMORY = {"t4": 16, "p100": 16, "a10": 24, "a10g": 24, "a30": 24, "l4": 24, "a5000": 24, "3090": 24, "4090": 24}
_GPU_MEMORY |= {"a40": 48, "a6000": 48, "l40": 48, "l40s": 48, "h100": 80, "h800": 80, "h20": 96, "gh200": 96}
_GPU_MEMORY |= {"h200": 141, "b200": 180, "mi100": 32, "mi210": 64, "mi250": 64, "mi250x": 64, "mi300x": 192}
_WITHOUT_BFLOAT16 = re.compile(r"(?i)(?<![a-z\d])(v100s?|t4|p100|p40)(?![a-z\d])|[12]080")
_USABLE_MEMORY = 0.9
_DEFAULT_MEMORY_KEYS = {"GPU": "mem_per_gpu", "CPU": "mem_per_cpu", "Node": "mem"}


@dataclass(frozen=True)
class NodeKind:
    partition: str
    is_default: bool
    seconds: int | None  # the time limit
    nodes: int
    cpus: int
    gpus: int
    gpu_type: str | None
    is_up: bool
    memory: int = 0  # in MB; 0 if it is not known
    nodelist: str = ""
    is_exclusive: bool = False  # The partition gives only whole nodes.
    default_seconds: int | None = None  # the time limit of a job that names none

    def memory_share(self, gpus: int) -> int:
        """Return the GB that go with this many of a node's GPUs. Sites hold some memory back for the system."""
        return int(self.memory * _USABLE_MEMORY / 1024 * (min(1, gpus / self.gpus) if gpus and self.gpus else 1))


def _cluster(settings: SlurmSettings) -> str | None:
    return next(iter(requested_clusters(settings)), None)


def node_kinds(settings: SlurmSettings) -> list[NodeKind]:
    """Return an empty list where Slurm does not answer."""
    try:
        listing = slurm.sinfo("--exact", "--format=%P|%l|%D|%c|%G|%a|%T|%m|%N|%h|%L", cluster=_cluster(settings))
    except slurm.SlurmError:
        return []
    kinds = []
    for row in (row for line in listing.splitlines() if len(row := line.split("|")) >= 7):
        name, limit, nodes, cpus, gres, available, state, memory, nodelist, sharing, default, *_ = *row, "", "", "", ""
        is_up = available == "up" and not re.search(r"down|drain|fail|maint|reserved|unknown|\*", state)
        # As in gpu:4 or gpu:a100:4(S:0-1).
        for gpu_type, count in re.findall(r"\bgpu:(?:([^:,(]+):)?(?:no_consume:)?(\d+)(?=[,(]|$)", gres) or [("", "0")]:
            kind = NodeKind(
                partition=name.rstrip("*"),
                is_default="*" in name,
                seconds=seconds_in(limit),
                nodes=int(nodes),
                cpus=int(cpus.rstrip("+")),
                gpus=int(count),
                gpu_type=gpu_type or None,
                is_up=is_up,
                memory=int(memory.rstrip("+") or 0),
                nodelist=nodelist,
                is_exclusive=sharing == "EXCLUSIVE",
                default_seconds=seconds_in(default) or seconds_in(limit),
            )
            kinds.append(kind)
    return kinds


def kinds_for(settings: SlurmSettings) -> list[NodeKind]:
    named = (parse_sbatch_args(settings).partition or settings.partition or os.getenv("SBATCH_PARTITION", "")).split(
        ","
    )
    return [kind for kind in node_kinds(settings) if (kind.partition in named if any(named) else kind.is_default)]


def fitting_kinds(settings: SlurmSettings, gpus: int) -> list[NodeKind]:
    return [kind for kind in kinds_for(settings) if settings.gpu_type in (None, kind.gpu_type) and kind.gpus >= gpus]


def default_memory(settings: SlurmSettings) -> tuple[str, int] | None:
    """Return what a job gets that asks for no memory: a key of the job file, and bytes. None if there is no limit."""
    for kind in kinds_for(settings)[:1]:
        for what in (["partition", kind.partition], ["config"]):
            listing = slurm.show(*what, cluster=_cluster(settings))
            for unit, key in _DEFAULT_MEMORY_KEYS.items():
                if found := re.search(rf"\bDefMemPer{unit} *= *([1-9]\d*)", listing):
                    return key, int(found[1]) << 20
    return None


def gives_whole_nodes(settings: SlurmSettings, kinds: list[NodeKind]) -> bool:
    if settings.gpu_request == "none" or "--exclusive" in split_options(settings.sbatch_args):
        return True
    return any(kind.is_exclusive for kind in kinds) or "select/linear" in slurm.show(
        "config", cluster=_cluster(settings)
    )


def job_limits(settings: SlurmSettings, kinds: list[NodeKind]) -> tuple[int | None, int | None]:
    """Return the site's lowest limits on the user's running jobs, and on their submitted jobs."""
    names = {kind.partition for kind in kinds}
    columns = "format=Account,Partition,DefaultQOS,MaxJobs,MaxSubmit"
    rows = [
        row
        for row in slurm.accounting("assoc", f"user={getpass.getuser()}", columns)
        if len(row) == 5 and settings.account in (None, row[0]) and row[1] in ("", *names)
    ]
    pairs = [row[3:] for row in rows]
    if rows:
        listings = (slurm.show("partition", name, cluster=_cluster(settings)) for name in names)
        qos = {settings.qos or row[2] or "normal" for row in rows} | {*re.findall(r" QoS=(\S+)", " ".join(listings))}
        columns = "format=MaxJobsPU,MaxSubmitPU,MaxJobsPA,MaxSubmitPA"
        for row in slurm.accounting("qos", ",".join(sorted(qos - {"N/A"})), columns):
            pairs += [row[:2], row[2:]] if len(row) == 4 else []
    running, submitted = ([int(pair[n]) for pair in pairs if pair[n].isdecimal() and int(pair[n])] for n in (0, 1))
    return min(running, default=None), min(submitted, default=None)


def usable_cpus(settings: SlurmSettings, kind: NodeKind) -> int:
    first = re.sub(r"\[(\d+)[^]]*\]", r"\1", kind.nodelist).partition(",")[0]
    found = first and re.search(r"\bCPUEfctv=(\d+)", slurm.show("node", first, cluster=_cluster(settings)))
    return int(found[1]) if found else kind.cpus


def memory_by_name(gpu_type: str) -> float | None:
    """Return the GPU's memory in GB."""
    if sized := re.search(r"(?<![a-z\d])(\d+)gb?(?![a-z\d.])", gpu_type.lower()):
        return int(sized[1])
    words = re.split(r"[^a-z\d]+", gpu_type.lower())
    return None if "nvl" in words else next((_GPU_MEMORY[word] for word in words if word in _GPU_MEMORY), None)


def lacks_bfloat16(settings: SlurmSettings) -> bool:
    types = [settings.gpu_type] if settings.gpu_type else [kind.gpu_type for kind in kinds_for(settings)]
    return any(_WITHOUT_BFLOAT16.search(name or "") for name in (*types, settings.constraint))


def gpu_memory(settings: SlurmSettings) -> float | None:
    """Return the GB that the job states, or those of its GPU type, or of the partition's only type."""
    if settings.gpu_memory:
        return settings.gpu_memory
    if settings.gpu_type:
        return memory_by_name(settings.gpu_type)
    if re.fullmatch(r"[\w.-]+", feature := settings.constraint or "") and (memory := memory_by_name(feature)):
        return memory if re.search(r"[a-z]\d{1,4}|gpu|vram", feature.lower()) else None  # Else it is the host's.
    sizes = {memory_by_name(kind.gpu_type or "") for kind in kinds_for(settings) if kind.gpus}
    return sizes.pop() if len(sizes) == 1 else None
