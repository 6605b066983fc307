"""The nodes that this process may use without queueing, and the command that starts one task on each."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from hpcbatch.errors import JobError
from hpcbatch.host import gpus
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm.request import setup_lines, split_options
from hpcbatch.spec.job import Resources, job_variables
from hpcbatch.spec.site import host_python
from hpcbatch.store import files

SURVIVAL_OPTIONS = ["--no-kill", "--kill-on-bad-exit=0", "--wait=0"]  # A site's defaults may end a step early.
SURVIVAL_VARIABLES = {"SLURM_OOM_KILL_STEP": "0"}  # Older releases of srun would refuse it as an option.
# How the surrounding job or step lays out its tasks. srun would take them for its own options.
_LAYOUT_VARIABLES = re.compile(
    r"SLURM_(NTASKS\w*|NPROCS|NNODES|(CPU|MEM|GPU|TRES)_BIND\w*|DISTRIBUTION|\w+_PER_TASK|CPUS_PER_GPU"
    r"|GPUS|GPUS_PER_(NODE|SOCKET)|STEP_?ID|STEP_\w+|PROCID|LOCALID|NODEID|GTIDS|TASK\w+|SRUN_COMM_\w+|PTY_\w+"
    r"|EXPORT_ENV|MPI_TYPE)|SRUN_(CPUS_PER_TASK|GRES)|PMIX?_\w+"
)
_FIRST_SPECIAL_STEP = 1 << 31  # From here on: the batch script, or the shell that salloc opens.


@dataclass(frozen=True)
class Allocation:
    """This machine, the surrounding allocation, or the surrounding step of it."""

    nodes: int
    gpus: int  # for each node
    needs_srun: bool
    nodelist: str | None = None
    has_gres: bool = False  # Slurm hands out the GPUs
    is_among_them: bool = True  # this process is on one of the nodes

    def start(
        self, resources: Resources, arguments: list[str], log: Path, more_env: dict[str, str]
    ) -> "subprocess.Popen[bytes]":
        """Run Python with these arguments on each node. A last argument tells it whether it is in a step."""
        command = [host_python(resources), "-P", *arguments, "srun" if self.needs_srun else "alone"]
        if self.needs_srun:
            command = [*srun(resources, self.nodes, self.nodelist, self.gpus if self.has_gres else 0), *command]
        if lines := setup_lines(resources):
            command = ["bash", "-c", "\n".join(['command=("$@")', *lines, 'exec "${command[@]}"']), "-", *command]
        env = (step_environment() if self.needs_srun else dict(os.environ)) | more_env
        with files.open_log(log) as output:
            # In its own session, so that Ctrl-C reaches only this process, which stops the rest in order.
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, start_new_session=True
            )


def find_allocation(resources: Resources) -> Allocation:
    env = os.environ
    visible = len(gpus.visible_gpus(env | job_variables(resources)))
    is_pyxis = resources.container.image is not None and resources.container.runtime == "pyxis"
    if "SLURM_JOB_ID" not in env or not slurm.is_installed("srun"):
        if is_pyxis:
            raise JobError("Pyxis starts containers only inside an allocation. Use `submit`, or pass --site none.")
        return Allocation(1, visible, needs_srun=False)
    if "SLURMD_NODENAME" not in env:  # The shell that salloc opens is on the login node, at many sites.
        nodes, granted = int(env.get("SLURM_JOB_NUM_NODES", 1)), slurm.gpus_on_a_node()
        return Allocation(nodes, granted, needs_srun=True, has_gres=granted > 0, is_among_them=False)
    in_step = _is_in_step()
    nodes = int(env.get("SLURM_STEP_NUM_NODES" if in_step else "SLURM_JOB_NUM_NODES", 1))
    if nodes == 1 and not (in_step and int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1):
        return Allocation(1, visible, needs_srun=False)
    granted = int(env.get("SLURM_GPUS_ON_NODE", 0))
    nodelist = env.get("SLURM_STEP_NODELIST") if in_step else None
    return Allocation(nodes, granted or visible, needs_srun=True, nodelist=nodelist, has_gres=granted > 0)


def is_extra_task() -> bool:
    """Under srun, the first task does it all."""
    return _is_in_step() and os.environ.get("SLURM_PROCID", "0") != "0"


def _is_in_step() -> bool:
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def srun(resources: Resources, nodes: int, nodelist: str | None, gres: int) -> list[str]:
    command = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--overlap", "--whole"]
    # 0 is all of the job's. Slurm 22.05 does not let a step overlap another's memory per CPU.
    command += ["--mem=0", "--export=ALL"]
    if nodelist:
        command.append(f"--nodelist={nodelist}")
    if gres:
        command.append(f"--gres=gpu:{gres}")
    return command + SURVIVAL_OPTIONS + split_options(resources.slurm.srun_args)


def step_environment() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not _LAYOUT_VARIABLES.fullmatch(name)}
    return env | SURVIVAL_VARIABLES
