"""The job file's sections on what runs the work: the engine, Slurm, the nodes, a container, time-outs."""

import math
import re
import shlex
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from hpcbatch.errors import suggest
from hpcbatch.spec.engine_traits import BUILT_IN_ENGINES, EngineTraits, traits_of
from hpcbatch.spec.section import Free, Section, Text, Texts

# Engine arguments that a key of the job file sets, so that the run can record and check them.
_RESERVED_ARGS = {
    "model": "model",
    "revision": "revision",
    "tensor_parallel_size": "engine.tp",
    "pipeline_parallel_size": "engine.pp",
    "data_parallel_size": "engine.dp",
    "model_path": "model",
    "tp_size": "engine.tp",
    "pp_size": "engine.pp",
    "dp_size": "engine.dp",
    "chat_template": "chat_template",
    "reasoning_parser": "reasoning_parser",
    "tool_call_parser": "tool_parser",
    "lora_paths": "lora",
    "allow_auto_truncate": "on_overflow",
    "api_key": "engine.api_key_env",
    **dict.fromkeys(("nnodes", "node_rank", "master_addr", "master_port", "dist_init_addr"), "engine.nodes"),
}
# Options of sbatch and srun that the launcher depends on, each with the key to use in its place, if any.
_RESERVED_OPTIONS = {
    **dict.fromkeys(("--nodes", "-N"), "slurm.nodes"),
    **dict.fromkeys(("--time", "-t"), "slurm.time"),
    **dict.fromkeys(("--cpus-per-task", "-c"), "slurm.cpus_per_node"),
    **dict.fromkeys(("--ntasks", "-n", "--ntasks-per-node", "--output", "-o", "--array", "-a", "--signal"), None),
    **dict.fromkeys(("--wrap", "--wait", "-W", "--parsable", "--quiet", "-Q", "--test-only"), None),
}
_TIME_WITH_UNIT = r"(\d+(?:\.\d+)?) ?(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?) ?"
_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
MEMORY_KEYS = ("mem", "mem_per_gpu", "mem_per_cpu")
SIZE_KEYS = ("nodes", "max_gpus", "pools")
# One line, so that it cannot add directives to the sbatch script. sbatch reads a backslash even within quotes.
_Word = Annotated[str, Field(pattern=r"^[^\n\r\\]+$")]


class EngineSettings(Section):
    """See [Engines](engines.md). `engine: vllm` is short for `engine.name`."""

    name: str = "auto"
    """`vllm`, `sglang`, `transformers`, `openai` or `package.module:Class`. `auto` is vLLM where the job has GPUs, else
    transformers."""
    tp: Free[PositiveInt | Literal["auto"]] = "auto"
    """Tensor-parallel GPUs. [`auto`](commands.md#tp-auto) fits it to the model. A replica takes tp x pp GPUs."""
    pp: Free[PositiveInt] = 1
    """Pipeline stages."""
    dp: Free[PositiveInt | None] = None
    """Replicas in the whole job. Default: as many as fit; one per node without GPUs."""
    attention_dp: Free[PositiveInt] = 1
    """For a mixture-of-experts model: splits a replica's tp GPUs into this many [attention
    groups](engines.md#data-parallel-attention), which share the experts."""
    nodes: Free[PositiveInt | None] = None
    """The nodes that [one replica spans](sites.md#replicas-larger-than-a-node). Default: as few as hold it."""
    max_in_flight: Free[int | None] = Field(None, ge=1, le=65536)
    """Requests that a replica holds at once. Default: the engine's choice."""
    max_restarts: Free[NonNegativeInt] = 3
    """How often a replica may die for reasons other than a row that crashes it."""
    url: Free[str | None] = None
    """The server of the `openai` engine, such as `http://host:8000/v1`."""
    api_key_env: Free[str] = "OPENAI_API_KEY"
    """The variable that holds its key."""
    same_model: Free[bool] = False
    """Says that another server, or an edited engine of your own, [gives the same answers](changing.md#the-same-model)
    as the run's. `resume` does not repeat it."""
    args: dict[str, JsonValue] = {}
    """Handed to the engine. Those that only tune speed or memory may change at a resume: `is_tuning` in
    `hpcbatch/spec/work.py` lists them."""

    @property
    def traits(self) -> EngineTraits:
        return traits_of(self.name)

    @property
    def tp_count(self) -> int:
        """`auto` counts as 1 until it is settled."""
        return 1 if self.tp == "auto" else self.tp

    @property
    def size(self) -> int:
        """A replica's GPUs, or its processes on a CPU."""
        return self.tp_count * self.pp

    @field_validator("tp", mode="before")
    @classmethod
    def _is_a_count_or_auto(cls, tp: Any) -> int | str:
        if not re.fullmatch(r"[1-9]\d*|auto", str(tp)):
            raise ValueError(f"'{tp}' is not a number of GPUs; write a number such as 2, or auto")
        return "auto" if tp == "auto" else int(tp)

    @field_validator("name")
    @classmethod
    def _is_an_engine(cls, name: str) -> str:
        if name not in ("auto", *BUILT_IN_ENGINES) and not re.fullmatch(r"[\w.]+:\w+", name):
            hint = suggest(name, ["auto", *BUILT_IN_ENGINES, "package.module:Class"])
            raise ValueError(f"there is no engine '{name}'. {hint}")
        return name

    @field_validator("args")
    @classmethod
    def _has_no_reserved_arg(cls, args: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if name := min(args.keys() & _RESERVED_ARGS.keys(), default=None):
            other = ", or 'engine.attention_dp' within one replica" if _RESERVED_ARGS[name] == "engine.dp" else ""
            raise ValueError(f"'{name}' cannot be set here; use the key '{_RESERVED_ARGS[name]}'{other}")
        return args

    @field_validator("url")
    @classmethod
    def _is_a_plain_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it should look like http://host:8000/v1")
            if parts.username or parts.password:
                raise ValueError("a password here would be saved with the run; export OPENAI_API_KEY instead")
        return url

    @model_validator(mode="after")
    def _attention_groups_divide_tp(self) -> Self:
        if self.tp != "auto" and self.tp % self.attention_dp:
            raise ValueError(
                f"attention_dp {self.attention_dp} does not divide tp {self.tp}. tp counts all the GPUs of a replica: "
                f"set it to {self.attention_dp} or a multiple of that"
            )
        return self

    @model_validator(mode="after")
    def _url_goes_with_a_server(self) -> Self:
        if self.traits.is_server and not self.url:
            raise ValueError(f"the {self.name} engine needs engine.url, such as http://host:8000/v1")
        if self.url and (self.name == "auto" or self.traits.is_local):
            raise ValueError("engine.url is for the openai engine; add --engine openai, or remove it")
        return self


class SlurmSettings(Section):
    """What each job asks for. What is unset is left to the site."""

    nodes: PositiveInt | str = 1
    """A number, or a range such as `2-8`."""
    max_gpus: PositiveInt | None = None
    """In place of `nodes`: at most this many GPUs at once, in [whatever pieces start
    soonest](running.md#taking-what-is-free)."""
    pools: "list[SlurmSettings]" = []
    """[Several partitions or GPU types](running.md#pools), each with its `max_gpus`. A pool takes any key of `slurm`
    but `nodes`, and those of `slurm` are its defaults."""
    gpus_per_job: PositiveInt | None = None
    """With `max_gpus`, the least GPUs of a piece. Default: one replica's, or what the site's limits call for."""
    gpus_per_node: NonNegativeInt | None = None
    """With `max_gpus`, what a node has. For `run`, it is a ceiling on the visible GPUs. Default: tp x pp, or its share
    of `engine.nodes`, or enough for dp; none for `openai`."""
    cpus_per_node: PositiveInt | None = None
    """One is enough to work. Default: `cpus_per_gpu` for each GPU, or once without GPUs, and the hooks'."""
    cpus_per_gpu: PositiveInt = 4
    """Used where `cpus_per_node` is unset."""
    gpu_type: _Word | None = None
    """As `sinfo -o %G` names it."""
    gpu_memory: PositiveFloat | None = None
    """In GB. It is for `check` and `tp: auto`, and is not sent to Slurm. Default: by the GPU's type."""
    gpu_request: Literal["gpus-per-node", "gres", "gpus-per-task", "gpus", "none"] = "gpus-per-node"
    """The sbatch option that asks for GPUs: also `gres`, `gpus-per-task`, `gpus` (a total, which Slurm may spread
    unevenly) or `none` (the partition gives whole nodes)."""
    mem: _Word | None = None
    """Memory for a node, such as `64G`. Without a unit it is in MB. Default: the site's, or [what the job
    needs](commands.md#host-memory) if that is more."""
    mem_per_gpu: _Word | None = None
    """Or for a GPU."""
    mem_per_cpu: _Word | None = None
    """Or for a CPU."""
    time: str | None = None
    """The limit of each job: `2h`, `90m`, `1d12h`, or any form that sbatch takes. The run continues past it."""
    time_min: str | None = None
    """Lets Slurm cut a job down to this time, where it then fits into a gap. Default: with `max_gpus`, 10 times the
    start-up; else none."""
    partition: _Word | None = None
    """As for sbatch."""
    account: _Word | None = None
    """As for sbatch."""
    qos: _Word | None = None
    """As for sbatch."""
    constraint: _Word | None = None
    """As for sbatch."""
    reservation: _Word | None = None
    """As for sbatch."""
    exclude: _Word | None = None
    """Nodes to leave out: a list, or as for sbatch."""
    sbatch_args: Texts = []
    """Further options, each as you would type it: `[--exclusive, "--comment='a b'"]`. Those that hpcbatch depends on
    are refused."""
    srun_args: Texts = []
    """Likewise for srun."""
    standby: bool = False
    """Keeps a dependent job queued, for sites whose preemption cancels instead of requeueing."""

    @field_validator("exclude", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _may_be_a_list(cls, hosts: Any) -> Any:
        return ",".join(map(str, hosts)) or None if isinstance(hosts, list) else hosts

    @field_validator("gpu_memory", mode="before", json_schema_input_type=PositiveFloat | str | None)
    @classmethod
    def _may_have_a_unit(cls, memory: Any) -> Any:
        return re.sub(r"(?i)\s*Gi?B?$", "", memory) if isinstance(memory, str) else memory

    @field_validator("sbatch_args", "srun_args")
    @classmethod
    def _are_free_options(cls, options: list[str]) -> list[str]:
        for option in options:
            if not re.fullmatch(r"-[^\n\r]+", option):
                raise ValueError(
                    f"{option!r} is not an option; write each on one line with its value, as in --licenses=a"
                )
            for word in shlex.split(option):
                name = word.partition("=")[0] if word.startswith("--") else word[:2]
                if name in _RESERVED_OPTIONS:
                    fix = f"use the key '{key}'" if (key := _RESERVED_OPTIONS[name]) else "remove it"
                    raise ValueError(f"hpcbatch depends on how {name} is set; {fix}")
        return options

    @model_validator(mode="after")
    def _asks_one_way(self) -> Self:
        if len(ways := [key for key in MEMORY_KEYS if getattr(self, key)]) > 1:
            raise ValueError(f"Slurm takes only one of {' and '.join(ways)}; remove the other")
        if self.gpu_request == "gpus" and isinstance(self.nodes, str):
            raise ValueError("gpu_request: gpus asks for a total, so it needs one number of nodes, not a range")
        return self

    @model_validator(mode="after")
    def _has_nodes_or_pools(self) -> Self:
        if self.nodes != 1 and self.takes_pieces:
            raise ValueError(f"nodes and {'pools' if self.pools else 'max_gpus'} exclude each other; keep one")
        if any(pool.nodes != 1 or pool.pools for pool in self.pools):
            raise ValueError("a pool has max_gpus, and no nodes or pools of its own")
        if self.time and self.time_min and _minutes(self.time_min) > _minutes(self.time):
            raise ValueError("time_min is longer than time; lower it")
        return self

    @field_validator("nodes", mode="before")
    @classmethod
    def _is_a_count_or_range(cls, nodes: Any) -> int | str:
        if match := re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", str(nodes)):
            least, most = int(match[1]), int(match[2] or match[1])
            if least <= most:
                return least if least == most else f"{least}-{most}"
        raise ValueError(f"'{nodes}' is not a node count; write a number such as 4, or a range such as 2-8")

    @field_validator("time", "time_min")
    @classmethod
    def _is_a_time_limit(cls, time: str | None) -> str | None:
        if time is not None:
            _minutes(time := _in_slurms_form(time))
        return time

    @property
    def node_range(self) -> tuple[int, int]:
        least, _, most = str(self.nodes).partition("-")
        return int(least), int(most or least)

    @property
    def takes_pieces(self) -> bool:
        return bool(self.max_gpus or self.pools)

    @property
    def minutes(self) -> int | None:
        return _minutes(self.time) if self.time else None


def seconds_in(time: str) -> int | None:
    """Read the forms that sbatch(1) lists for --time, which squeue and sinfo print too.

    No library reads them as Slurm does: a bare number means minutes, and 1:30 means 90 seconds.
    """
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(a * b for a, b in zip(parts, units, strict=False))


def _in_slurms_form(time: str) -> str:
    """Turn 2h, 1.5h or 1d12h into HH:MM:SS. Leave anything else as it is."""
    if not re.fullmatch(f"(?:{_TIME_WITH_UNIT})+", text := time.lower().strip()):
        return time
    parts = re.findall(_TIME_WITH_UNIT, text)
    seconds = round(sum(float(count) * _SECONDS_IN[unit[0]] for count, unit in parts))
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}" if seconds else time


def _minutes(time: str) -> int:
    if seconds := seconds_in(time):
        return math.ceil(seconds / 60)
    raise ValueError(f"'{time}' is not a time limit; write 2h, 90m, 1d12h, minutes, HH:MM:SS or DAYS-HH:MM:SS")


class NodeSettings(Section):
    """These usually go in a [site profile](sites.md). Paths may hold `~` and variables."""

    setup: Texts = []
    """Lines of bash that run before the job starts, such as `module load cuda`. One that fails ends the job."""
    python: Text | None = None
    """The nodes' Python, with the same version of hpcbatch. Default: the one that you submit with."""
    interface: Text | None = None
    """The network interface, or a pattern such as `ib*`. Default: the one that routes to the other nodes."""
    scratch: Text | None = None
    """A node-local folder for Ray and compile caches. Its variables are read on the node. Default: `$SLURM_TMPDIR` or
    `$TMPDIR` if short, else `/tmp`."""


class ContainerSettings(Section):
    """See [Containers](sites.md#containers). Paths may hold `~` and variables."""

    image: Text | None = None
    """A file, or what else the runtime takes."""
    runtime: Literal["apptainer", "singularity", "pyxis"] = "apptainer"
    """`apptainer`, `singularity` or `pyxis`."""
    python: Text = "python3"
    """The image's Python."""
    packages: Text | None = None
    """Where `extend-image` puts what the image lacks. Default: a folder in `~/.local/share/hpcbatch`."""
    binds: Texts = []
    """More folders, each as `/folder` or `/outside:/inside`."""
    args: Texts = []
    """Further options for the runtime."""

    @field_validator("args")
    @classmethod
    def _have_whole_quotes(cls, args: list[str]) -> list[str]:
        for arg in args:
            shlex.split(arg)
        return args


class NotifySettings(Section):
    """[Tells you once](watching.md#notices) when the run is done, has failed or needs you."""

    email: Annotated[str, Field(pattern=r"^\w[^\s\"'\\;|&<>()`$]*$")] | None = None
    """The address to which Slurm sends a mail."""
    command: Text | None = None
    """A line of bash. It runs on a node, and gets `status --json` on its standard input."""


class Timeouts(Section):
    """How long hpcbatch waits, in seconds."""

    join: PositiveFloat = 300
    """For a node to join, for its Ray to start, and for its pipeline to start a replica or deliver a shard."""
    load: PositiveFloat = 3600
    """For an engine, or a hook's or program's file, to load."""
    stall: PositiveFloat = 600
    """For an engine that holds requests to make any progress. A long answer is progress."""
    hook: PositiveFloat = 600
    """For a hook to return one row."""
    render: PositiveFloat = 60
    """For a PDF to open, and for a page to be rendered."""
    step: PositiveFloat = 600
    """For a program's step to return, and for a program to make its next call or step."""
    block: PositiveFloat = 60
    """For a program to reach its next `await`. Until then, the other rows of its process wait."""
    silence: float = Field(30, ge=5)
    """Until a node that does not answer, and whose heartbeat does not change, counts as dead."""
    idle: PositiveFloat = 120
    """Until a node for which no work is left is [given back](reliability.md#the-last-answers) to Slurm."""
    storage: PositiveFloat = 300
    """For a file system that fails or stalls to come back, before a node leaves its work to the others."""
