"""What a Slurm job asks for, as options of sbatch and srun."""

import argparse
import math
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from hpcbatch.masking import public_line
from hpcbatch.spec.job import Job, Resources
from hpcbatch.spec.layout import requested_cpus, requested_gpus
from hpcbatch.spec.resources import MEMORY_KEYS, SlurmSettings, seconds_in

FORGET_CPU_COUNT = "unset {SLURM,SRUN}_CPUS_PER_TASK SLURM_TRES_PER_TASK  # With these, srun ignores --whole."
_LONGEST_WARNING = 120
_PLAIN_KEYS = ("time", "time_min", "partition", "account", "qos", "constraint", "reservation", "exclude", *MEMORY_KEYS)
# What describes a surrounding job, and would break the new one.
_JOB_VARIABLES = re.compile(
    r"SLURM_(?!CONF$|CONF_SERVER$|JWT$)\w+|(SLURMD|SRUN|SUBMITIT|PMIX?)_\w+"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|TMPDIR"
)
_SBATCH_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}  # where the name is not the option's
# Each of these beats or contradicts the others of its group.
_GPU_VARIABLES = ("GPUS", "GPUS_PER_NODE", "GPUS_PER_SOCKET", "GPUS_PER_TASK")
_MEMORY_VARIABLES = ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU")
_GPU = re.compile(r"(gres[:/])?gpu\b")
_ALWAYS_OURS = ("OUTPUT", "ERROR", "OPEN_MODE", "SIGNAL", "NO_KILL", "WAIT", "ARRAY_INX", "CPUS_PER_GPU")


def seconds_of_warning(minutes: int | None) -> int:
    return min(_LONGEST_WARNING, (minutes or 6) * 60 // 4)


def shortest_minutes(settings: SlurmSettings) -> int | None:
    """Return the shortest time limit that the job may get."""
    seconds = seconds_in(parse_sbatch_args(settings).time_min or settings.time_min or "")
    return math.ceil(seconds / 60) if seconds else settings.minutes


def inherited_job_variables() -> list[str]:
    return [name for name in os.environ if "SLURM_JOB_ID" in os.environ and _JOB_VARIABLES.fullmatch(name)]


def parse_sbatch_args(settings: SlurmSettings) -> argparse.Namespace:
    """Return the options in slurm.sbatch_args that hpcbatch has to know of. None stands for an absent one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for names in (
        "--partition -p",
        "--clusters --cluster -M",
        "--mem",
        "--mem-per-gpu",
        "--mem-per-cpu",
        "--time-min",
        "--dependency -d",
    ):
        parser.add_argument(*names.split(), nargs="?")
    return parser.parse_known_args(split_options(settings.sbatch_args))[0]


def requested_clusters(settings: SlurmSettings) -> list[str]:
    named = (
        parse_sbatch_args(settings).clusters
        or os.environ.get("SLURM_CLUSTERS")
        or os.environ.get("SBATCH_CLUSTERS", "")
    )
    return [name for name in named.split(",") if name]


@dataclass(frozen=True)
class Request:
    resources: Resources
    gpus: int  # for each node
    cpus: int
    name: str
    folder: Path  # for its script and Slurm's logs

    @classmethod
    def for_run(cls, job: Job, run: Path, folder: Path) -> "Request":
        name = "hpcbatch-" + re.sub(r"[^\w.-]", "_", run.name, flags=re.ASCII)[:60]
        return cls(job, requested_gpus(job), requested_cpus(job), name, folder)

    def options(self) -> dict[str, str | int]:
        settings = self.resources.slurm
        options: dict[str, str | int] = {"nodes": settings.nodes, "ntasks-per-node": 1, "cpus-per-task": self.cpus}
        if self.gpus and (how := settings.gpu_request) != "none":
            count = self.gpus * (settings.node_range[0] if how == "gpus" else 1)
            options[how] = ":".join(filter(None, ["gpu" if how == "gres" else None, settings.gpu_type, str(count)]))
        return options | {key.replace("_", "-"): value for key in _PLAIN_KEYS if (value := getattr(settings, key))}

    def step_options(self) -> list[str]:
        """Return srun's options. They need FORGET_CPU_COUNT before them."""
        theirs = split_options(self.resources.slurm.srun_args)
        # An exclusive job has more CPUs than it asked for.
        is_exact = bool({"--exact", "--exclusive"}.intersection(theirs))
        cpus = [f"--cpus-per-task={self.cpus}"] if is_exact else ["--whole", "--cpu-bind=none"]
        # SBATCH_EXPORT=NONE would drop what setup did. The job's env may name the CPU count.
        return [*cpus, f"--export=ALL,SLURM_CPUS_PER_TASK={self.cpus}", *theirs]

    def environment(self) -> dict[str, str]:
        """Return sbatch's environment, without the variables that would override the script's directives."""
        settings, options = self.resources.slurm, self.options()
        ours = [*_ALWAYS_OURS, *(_SBATCH_VARIABLES.get(key, key.upper().replace("-", "_")) for key in options)]
        if any(getattr(settings, key) for key in MEMORY_KEYS):
            ours += _MEMORY_VARIABLES
        if settings.gpu_request != "none":
            ours += _GPU_VARIABLES
        unset = {*inherited_job_variables(), *(f"SBATCH_{name}" for name in ours), "SLURM_CLUSTERS"}
        env = {name: value for name, value in os.environ.items() if name not in unset}
        if clusters := requested_clusters(settings):
            env["SBATCH_CLUSTERS"] = ",".join(clusters)
        if settings.gpu_request != "none":
            for name in ("SBATCH_GRES", "SBATCH_TRES_PER_TASK"):
                # They may also ask for something else, such as a local disk.
                if others := [each for each in env.pop(name, "").split(",") if each and not _GPU.match(each)]:
                    env[name] = ",".join(others)
        return env

    def describe(self) -> str:
        settings = self.resources.slurm
        kind = f"{settings.gpu_type} " if settings.gpu_type and self.gpus else ""
        size = f"{settings.nodes} node(s), each with {self.gpus} {kind}GPU(s) and {self.cpus} CPU(s)"
        return ", ".join([size, *(f"{key} {value}" for key in _PLAIN_KEYS if (value := getattr(settings, key)))])


def split_options(options: list[str]) -> list[str]:
    return [word for option in options for word in shlex.split(option)]


def setup_lines(resources: Resources) -> list[str]:
    complaints = {
        line: shlex.quote(f"SetupError: node.setup failed at: {public_line(line)}") for line in resources.node.setup
    }
    return [f"{{ {line.rstrip()}\n}} || {{ echo {complaints[line]} >&2; exit 1; }}" for line in resources.node.setup]
