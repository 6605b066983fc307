"""What a Slurm job asks for, in the words that its site wants."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from hpcbatch.spec.job import Job, Resources
from hpcbatch.spec.layout import requested_cpus, requested_gpus
from hpcbatch.spec.resources import MEMORY_KEYS

_LONGEST_WARNING = 120
_PLAIN_KEYS = ("time", "partition", "account", "qos", "constraint", "reservation", "exclude", *MEMORY_KEYS)
# What describes a surrounding job, and would break the new one.
_JOB_VARIABLES = re.compile(
    r"SLURM_(?!CONF$|CONF_SERVER$|JWT$)\w+|(SLURMD|SRUN|SUBMITIT|PMIX?)_\w+"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|TMPDIR"
)
_SBATCH_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}  # where the name is not the option's


def seconds_of_warning(minutes: int | None) -> int:
    return min(_LONGEST_WARNING, (minutes or 6) * 60 // 4)


def inherited_job_variables() -> list[str]:
    return [name for name in os.environ if "SLURM_JOB_ID" in os.environ and _JOB_VARIABLES.fullmatch(name)]


@dataclass(frozen=True)
class Request:
    resources: Resources
    gpus: int  # a node
    cpus: int
    name: str
    folder: Path  # for its script and Slurm's logs

    @classmethod
    def for_run(cls, job: Job, run: Path, folder: Path) -> "Request":
        name = "hpcbatch-" + re.sub(r"[^\w.-]", "_", run.name, flags=re.ASCII)[:60]
        return cls(job, requested_gpus(job), requested_cpus(job), name, folder)

    def options(self) -> dict[str, str | int]:
        """For sbatch, without the dashes."""
        settings = self.resources.slurm
        options: dict[str, str | int] = {"nodes": settings.nodes, "ntasks-per-node": 1, "cpus-per-task": self.cpus}
        if self.gpus and (how := settings.gpu_request) != "none":
            count = self.gpus * (settings.node_range[0] if how == "gpus" else 1)
            options[how] = ":".join(filter(None, ["gpu" * (how == "gres"), settings.gpu_type, str(count)]))
        return options | {key.replace("_", "-"): value for key in _PLAIN_KEYS if (value := getattr(settings, key))}

    def step_options(self) -> list[str]:
        # Some releases of srun do not inherit the CPU count, and SBATCH_EXPORT=NONE would drop what setup did.
        own = [f"--cpus-per-task={self.cpus}", "--export=ALL"]
        theirs = split_options(self.resources.slurm.srun_args)
        if not {"--exact", "--exclusive"}.intersection(theirs):
            own += ["--whole", "--cpu-bind=none"]  # An exclusive job has more CPUs than it asked for.
        return own + theirs

    def variables_to_unset(self) -> list[str]:
        """sbatch lets its variables beat a script's directives."""
        options = [*self.options(), "output", "signal"]
        rivals = {f"SBATCH_{_SBATCH_VARIABLES.get(key, key.upper().replace('-', '_'))}" for key in options}
        return inherited_job_variables() + sorted(rivals & os.environ.keys())

    def describe(self) -> str:
        settings = self.resources.slurm
        kind = f"{settings.gpu_type} " if settings.gpu_type and self.gpus else ""
        size = f"{settings.nodes} node(s), each with {self.gpus} {kind}GPU(s) and {self.cpus} CPU(s)"
        return ", ".join([size, *(f"{key} {value}" for key in _PLAIN_KEYS if (value := getattr(settings, key)))])


def split_options(options: list[str]) -> list[str]:
    return [word for option in options for word in shlex.split(option)]


def setup_lines(resources: Resources) -> list[str]:
    """For bash. A line that fails ends the job with its name, and not an hour later with a missing library."""
    complaints = {line: shlex.quote(f"SetupError: node.setup failed at: {line}") for line in resources.node.setup}
    return [f"{{ {line.rstrip()}\n}} || {{ echo {complaints[line]} >&2; exit 1; }}" for line in resources.node.setup]
