"""Slurm's commands. Nothing here needs sacct."""

import os
import shutil
import subprocess
from collections.abc import Collection
from dataclasses import dataclass

from hpcbatch.errors import HpcbatchError
from hpcbatch.store.launches import SlurmJob

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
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


def is_being_preempted(job: SlurmJob) -> bool:
    return _call("squeue", "--noheader", f"--jobs={job.id}", "--Format=PreemptTime").strip() not in ("", "N/A")


def surrounding_job() -> SlurmJob | None:
    job_id = os.environ.get("SLURM_JOB_ID")
    return SlurmJob(job_id, os.environ.get("SLURM_JOB_NAME", "")) if job_id else None


def restart_count() -> int:
    """Of the surrounding job. It numbers the attempt."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def gpus_on_a_node() -> int:
    """Of the surrounding allocation."""
    answer = _call("srun", "--nodes=1", "--ntasks=1", "--overlap", "sh", "-c", "echo ${SLURM_GPUS_ON_NODE:-0}")
    return int(answer.split()[-1])


def cancel(jobs: Collection[SlurmJob]) -> None:
    if jobs:
        _call("scancel", "--quiet", *(job.id for job in jobs))


def requeue(job: SlurmJob) -> bool:
    """False where the site does not allow it."""
    try:
        _call("scontrol", "requeue", job.id)
    except SlurmError as error:
        print(error, flush=True)
        return False
    return True


def _call(*command: str) -> str:
    # These hold the user's default filters, which would hide our jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"Cannot run {command[0]}: {error}. Try again on a login node of the cluster.") from None
    if result.returncode:
        raise SlurmError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
