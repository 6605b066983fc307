"""Slurm's commands. Nothing here needs sacct."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from hpcbatch.errors import HpcbatchError
from hpcbatch.store.launches import SlurmJob

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}

# Sites word their own refusals, so these are only likely fixes.
_FIXES = {
    r"time ?limit is|MaxWall": "Set slurm.time within the partition's and QOS's limit: the run continues past it",
    "accounting/QOS policy": "It is over a limit of your account or QOS: ask for fewer nodes, GPUs or hours",
    "wckey": "Add --wckey=NAME to slurm.sbatch_args",
    r"gres|--gpus": "Sites differ in how GPUs are asked for: see slurm.gpu_request and slurm.gpu_type",
    "account": "Set slurm.account, and a slurm.partition that it may use",
    "qos": "Set slurm.qos to one that you may use, or leave it out",
    r"invalid partition|no partition": "Set slurm.partition to one that sinfo lists",
    "memory": "Set one of slurm.mem, slurm.mem_per_gpu and slurm.mem_per_cpu to what the site allows",
    r"node configuration|cpu count|node count|more processors": (
        "No such nodes exist: compare slurm.nodes, gpus_per_node, cpus_per_node and gpu_type with sinfo. "
        "For a replica larger than a node, set slurm.gpus_per_node to what a node has"
    ),
}


class SlurmError(HpcbatchError):
    pass


@dataclass(frozen=True)
class QueueEntry:
    state: str
    reason: str


def is_installed(command: str = "sbatch") -> bool:
    return shutil.which(command) is not None


def queue(jobs: Collection[SlurmJob]) -> dict[SlurmJob, QueueEntry]:
    """Those of the jobs that have not ended."""
    ids = ",".join(sorted({job.id for job in jobs}))
    try:
        listing = _call("squeue", "--noheader", "--states=all", f"--jobs={ids}", "--format=%A|%T|%r|%j|%o")
    except SlurmError as error:
        if "Invalid job id" in str(error):  # Its answer for a single job that it has forgotten.
            return {}
        raise
    rows = (line.split("|", 3) for line in listing.splitlines() if line.count("|") >= 3)
    return {
        job: QueueEntry(state, reason)
        for id_, state, reason, name_and_script in rows
        for job in jobs
        if job.id == id_ and state not in _ENDED and _is_same_job(job, name_and_script)
    }


def _is_same_job(job: SlurmJob, name_and_script: str) -> bool:
    """The id may be another job's by now. Users and sites rename jobs, so either sign will do."""
    return name_and_script.startswith(f"{job.name}|") or (job.folder is not None and job.folder in name_and_script)


def job_fields(job: SlurmJob, names: list[str]) -> dict[str, str]:
    """By squeue's names for --Format. What is unset is empty."""
    columns = ",".join(f"{name}:0\x1f" for name in names)
    values = _call("squeue", "--noheader", f"--jobs={job.handle}", f"--Format={columns}").split("\x1f")
    if len(values) <= len(names):
        raise SlurmError(f"squeue does not list the job {job.handle}.")
    return {name: "" if value in ("N/A", "(null)") else value for name, value in zip(names, values, strict=False)}


def is_being_preempted(job: SlurmJob) -> bool:
    return _call("squeue", "--noheader", f"--jobs={job.handle}", "--Format=PreemptTime").strip() not in ("", "N/A")


def surrounding_job() -> SlurmJob | None:
    env = os.environ
    if not (job_id := env.get("SLURM_JOB_ID")):
        return None
    task = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if "SLURM_ARRAY_JOB_ID" in env else None
    return SlurmJob(job_id, env.get("SLURM_JOB_NAME", ""), array_task=task)


def array_part() -> tuple[int, int] | None:
    """This task's place in the surrounding job array, and the array's size."""
    if "SLURM_ARRAY_TASK_COUNT" not in os.environ:
        return None
    index, first, step, count = (int(os.environ[f"SLURM_ARRAY_TASK_{key}"]) for key in ("ID", "MIN", "STEP", "COUNT"))
    return (index - first) // max(1, step) % count, count


def restart_count() -> int:
    """Of the surrounding job. It numbers the attempt."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def gpus_on_a_node() -> int:
    """Of the surrounding allocation."""
    answer = _call("srun", "--nodes=1", "--ntasks=1", "--overlap", "sh", "-c", "echo ${SLURM_GPUS_ON_NODE:-0}")
    return int(answer.split()[-1])


def cancel(jobs: Collection[SlurmJob]) -> None:
    if jobs:
        _call("scancel", "--quiet", *(job.handle for job in jobs))


def requeue(job: SlurmJob) -> bool:
    """False where the site does not allow it."""
    try:
        _call("scontrol", "requeue", job.handle)
    except SlurmError as error:
        print(error, flush=True)
        return False
    return True


def submit(arguments: list[str], env: Mapping[str, str]) -> SlurmJob:
    """For a script that is not ours."""
    job_id = _call("sbatch", "--parsable", *arguments, env=env).split()[-1].partition(";")[0]
    task = next((f"{job_id}_{each[8:]}" for each in arguments if each.startswith("--array=")), None)
    return SlurmJob(job_id, os.environ.get("SLURM_JOB_NAME", ""), array_task=task)


def test_script(script: str, unset: Collection[str]) -> None:
    """Raises what sbatch would say to it, and queues nothing."""
    _call("sbatch", "--test-only", env={name: os.environ[name] for name in os.environ.keys() - unset}, script=script)


def explain_refusal(said: str) -> str:
    said = said.removeprefix("sbatch failed: ").strip()
    fix = next((fix for words, fix in _FIXES.items() if re.search(words, said, re.I)), "Check the job's slurm settings")
    return f"Slurm refused the job:\n{said}\n{fix}. submit --dry-run shows what the job asks for."


def sinfo(*options: str) -> str:
    return _call("sinfo", "--noheader", *options)


def show(*what: str) -> str:
    """Return what `scontrol show` prints, or nothing where Slurm does not answer."""
    try:
        return _call("scontrol", "show", *what)
    except SlurmError:
        return ""


def configuration() -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+) += (.*)$", _call("scontrol", "show", "config")))


def _call(*command: str, env: Mapping[str, str] = os.environ, script: str = "") -> str:
    # These hold the user's default filters, which would hide our jobs.
    env = {name: value for name, value in env.items() if not name.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))}
    try:
        result = subprocess.run(
            command, input=script, capture_output=True, text=True, errors="replace", env=env, timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"Cannot run {command[0]}: {error}. Try again on a login node of the cluster.") from None
    if result.returncode:
        raise SlurmError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
