"""Wraps Slurm's commands. Nothing here needs sacct."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tenacity

from hpcbatch.errors import HpcbatchError
from hpcbatch.host.logs import say
from hpcbatch.store.launches import SlurmJob

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}

_TRIES_TO_SHRINK = 12
_NO_ANSWER = re.compile(r"Unable to contact|timed out|Zero Bytes|Socket|temporarily|in standby mode", re.I)
_TOO_MANY_JOBS = re.compile(r"(Max|Grp)Submit|too many jobs", re.I)
_EPOCH_TIMES = {"SLURM_TIME_FORMAT": "%s"}
_HELD_BY_SLURM = re.compile(r"requeued.held|JobHoldMaxRequeue")

# Sites word their own refusals, so these are only likely fixes.
_FIXES = {
    r"time ?limit is|MaxWall": "Set slurm.time within the partition's and QOS's limit: the run continues past it",
    _TOO_MANY_JOBS.pattern: "You have as many jobs queued as the site allows. Repeat this when one has ended",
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


class NoAnswerError(SlurmError):
    """The controller is down or busy. It may have done what was asked."""


class LimitError(SlurmError):
    """The user has as many jobs queued as the site allows."""


class UnreachableError(NoAnswerError):
    """The request was never sent."""


@dataclass(frozen=True)
class QueueEntry:
    state: str
    reason: str
    start: float | None = None  # when Slurm expects it to start, in seconds since the epoch


def is_installed(command: str = "sbatch") -> bool:
    return shutil.which(command) is not None


def is_held(reason: str | None) -> bool:
    """Whether this reason of a waiting job says that Slurm itself holds it, after a start that failed."""
    return bool(_HELD_BY_SLURM.search(reason or ""))


def is_held_by_user(reason: str | None) -> bool:
    return reason == "JobHeldUser"


def queue(jobs: Collection[SlurmJob]) -> dict[SlurmJob, QueueEntry]:
    """Return the jobs that have not ended, with one call of squeue for each cluster."""
    groups: dict[str | None, list[SlurmJob]] = {}
    for job in jobs:
        groups.setdefault(_other_cluster(job), []).append(job)
    return {job: entry for cluster, own in groups.items() for job, entry in _queue_of(cluster, own).items()}


def _queue_of(cluster: str | None, jobs: list[SlurmJob]) -> dict[SlurmJob, QueueEntry]:
    ids, users = sorted({job.id for job in jobs}), {job.user for job in jobs}
    options = ["--noheader", "--states=all", f"--jobs={','.join(ids)}", "--format=%A|%T %S|%r|%j|%o"]
    if len(ids) > 1 and None not in users:  # Else the controller sends every job of the cluster.
        options.append(f"--user={','.join(map(str, users))}")
    try:
        listing = _call("squeue", *options, env=os.environ | _EPOCH_TIMES, cluster=cluster)
    except SlurmError as error:
        if "Invalid job id" in str(error):  # Its answer for a single job that it has forgotten.
            return {}
        raise
    rows = (line.split("|", 3) for line in listing.splitlines() if line.count("|") >= 3)
    found = {}
    for id_, state_and_start, reason, name_and_script in rows:
        state, _, start = state_and_start.partition(" ")
        for job in jobs:
            if job.id == id_ and state not in _ENDED and _is_same_job(job, name_and_script):
                found[job] = QueueEntry(state, reason, int(start) if start.isdecimal() else None)
    return found


def jobs_with_script_in(folder: Path, clusters: list[str]) -> list[SlurmJob]:
    found = []
    for cluster in clusters or [""]:
        listing = _call("squeue", "--noheader", f"--user={os.getuid()}", "--format=%A|%j|%o", cluster=cluster)
        rows = (line.split("|", 2) for line in listing.splitlines() if f"|{folder}/" in line)
        found += [SlurmJob(id_, name, str(folder), user=os.getuid(), cluster=cluster) for id_, name, _ in rows]
    return found


def _is_same_job(job: SlurmJob, name_and_script: str) -> bool:
    """Slurm reuses ids, and users and sites rename jobs. So either the name or the script has to match."""
    return name_and_script.startswith(f"{job.name}|") or (job.folder is not None and job.folder in name_and_script)


def job_fields(job: SlurmJob, names: list[str]) -> dict[str, str]:
    """Return the job's fields, by squeue's names for --Format. An unset one is empty."""
    columns = ",".join(f"{name}:0\x1f" for name in names)
    options = ["--noheader", "--states=all", f"--jobs={job.handle}", f"--Format={columns}"]
    values = _call("squeue", *options, cluster=_other_cluster(job)).split("\x1f")
    if len(values) <= len(names):
        raise SlurmError(f"squeue does not list the job {job.handle}.")
    return {name: "" if value in ("N/A", "(null)") else value for name, value in zip(names, values, strict=False)}


def is_being_preempted(job: SlurmJob) -> bool:
    return bool(job_fields(job, ["PreemptTime"])["PreemptTime"].strip())


def has_timed_out(job: SlurmJob) -> bool:
    """Whether Slurm is ending it for its time limit, and it has not been requeued since."""
    state, reason = job_fields(job, ["State", "Reason"]).values()
    return state == "TIMEOUT" or (state == "COMPLETING" and reason == "TimeLimit")


def surrounding_job() -> SlurmJob | None:
    env = os.environ
    if not (job_id := env.get("SLURM_JOB_ID")):
        return None
    task = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if "SLURM_ARRAY_JOB_ID" in env else None
    cluster = env.get("SLURM_CLUSTER_NAME")
    return SlurmJob(job_id, env.get("SLURM_JOB_NAME", ""), array_task=task, user=os.getuid(), cluster=cluster)


def array_part() -> tuple[int, int] | None:
    if "SLURM_ARRAY_TASK_COUNT" not in os.environ:
        return None
    index, first, step, count = (int(os.environ[f"SLURM_ARRAY_TASK_{key}"]) for key in ("ID", "MIN", "STEP", "COUNT"))
    return (index - first) // max(1, step) % count, count


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def gpus_on_a_node() -> int:
    answer = _call("srun", "--nodes=1", "--ntasks=1", "--overlap", "sh", "-c", "echo ${SLURM_GPUS_ON_NODE:-0}")
    return int(answer.split()[-1])


def cancel(jobs: Collection[SlurmJob], only_pending: bool = False) -> None:
    options = ["--quiet", *(["--state=PENDING"] if only_pending else [])]
    for cluster in set(map(_other_cluster, jobs)):
        _call("scancel", *options, *(job.handle for job in jobs if _other_cluster(job) == cluster), cluster=cluster)


def update(job: SlurmJob, fields: Mapping[str, str]) -> None:
    """`fields` are by scontrol's names."""
    changes = (f"{name}={value}" for name, value in fields.items())
    _call("scontrol", "update", f"JobId={job.handle}", *changes, cluster=_other_cluster(job))


def control(action: Literal["requeue", "release"], job: SlurmJob) -> bool:
    """Return False where the site does not allow it."""
    try:
        _call("scontrol", action, job.handle, cluster=_other_cluster(job))
    except NoAnswerError:
        raise
    except SlurmError as error:
        say(str(error))
        return False
    return True


@tenacity.retry(  # Slurm also refuses a list with a node that has just left.
    retry=tenacity.retry_if_exception_type(SlurmError),
    stop=tenacity.stop_after_attempt(_TRIES_TO_SHRINK),
    wait=tenacity.wait_random_exponential(max=_TRIES_TO_SHRINK),
    reraise=True,
)
def give_back(job: SlurmJob, hosts: Collection[str]) -> None:
    """Shrink a running job. Slurm kills the job's processes on these hosts."""
    held = _call("scontrol", "show", "hostnames", job_fields(job, ["NodeList"])["NodeList"].strip()).split()
    kept = ",".join(host for host in held if host not in hosts)
    with tempfile.TemporaryDirectory() as folder:  # scontrol leaves two scripts in its working folder.
        _call("scontrol", "update", f"JobId={job.id}", f"NodeList={kept}", cluster=_other_cluster(job), cwd=folder)


def submit(arguments: list[str], env: Mapping[str, str], name: str, folder: Path | None = None) -> SlurmJob:
    """Call sbatch. A site's wrapper may print more than it does."""
    said = _call("sbatch", *arguments, env=env)
    if not (found := re.search(r"job (\d+)(?: on cluster (\S+))?", said) or re.search(r"(?m)^(\d+)(?:;(\S+))?$", said)):
        raise NoAnswerError(f"sbatch named no job: {said.strip()}")
    task = next((f"{found[1]}_{each[8:]}" for each in arguments if each.startswith("--array=")), None)
    return SlurmJob(found[1], name, str(folder) if folder else None, task, os.getuid(), found[2] or "")


def test_script(script: str, env: Mapping[str, str]) -> float | None:
    """Raise if Slurm would refuse it. Return when Slurm expects that it would start, in seconds since the epoch."""
    said = _call("sbatch", "--test-only", env={**env, **_EPOCH_TIMES}, script=script, reads_stderr=True)
    return int(found[1]) if (found := re.search(r"to start at (\d{9,})", said)) else None


def explain_refusal(said: str) -> str:
    said = said.removeprefix("sbatch failed: ").strip()
    fix = next((fix for words, fix in _FIXES.items() if re.search(words, said, re.I)), "Check the job's slurm settings")
    return f"Slurm refused the job:\n{said}\n{fix}. submit --dry-run shows what the job asks for."


def sinfo(*options: str, cluster: str | None = None) -> str:
    return _call("sinfo", "--noheader", *options, cluster=cluster)


def show(*what: str, cluster: str | None = None) -> str:
    """Return what `scontrol show` prints, or nothing where Slurm does not answer."""
    try:
        return _call("scontrol", "show", *what, cluster=cluster)
    except SlurmError:
        return ""


def configuration(cluster: str | None = None) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+) += (.*)$", _call("scontrol", "show", "config", cluster=cluster)))


def accounting(*what: str) -> list[list[str]]:
    """Return the rows that `sacctmgr show` prints, or none where the site has no accounting."""
    try:
        return [line.split("|") for line in _call("sacctmgr", "--noheader", "--parsable2", "show", *what).splitlines()]
    except SlurmError:
        return []


def preempt_mode_of_qos(name: str) -> str:
    return _call("sacctmgr", "--noheader", "--parsable2", "show", "qos", name, "format=PreemptMode").strip()


def _other_cluster(job: SlurmJob) -> str | None:
    """Return "" for this host's own, since naming a cluster takes the accounting database."""
    if not job.cluster:
        return job.cluster
    try:
        return "" if job.cluster == (os.environ.get("SLURM_CLUSTER_NAME") or _own_cluster()) else job.cluster
    except SlurmError:
        return job.cluster


@functools.cache
def _own_cluster() -> str | None:
    return configuration(cluster="").get("ClusterName")


def _call(
    *command: str,
    env: Mapping[str, str] = os.environ,
    script: str = "",
    cluster: str | None = None,
    cwd: str | None = None,
    reads_stderr: bool = False,
) -> str:
    """`cluster` is as in a SlurmJob."""
    # These hold the user's default filters, which would hide our jobs.
    env = {name: value for name, value in env.items() if not name.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))}
    if cluster is not None:
        env.pop("SLURM_CLUSTERS", None)
        env |= {"SLURM_CLUSTERS": cluster} if cluster else {}
    try:
        result = subprocess.run(
            command, input=script, capture_output=True, text=True, errors="replace", env=env, cwd=cwd, timeout=120
        )
    except subprocess.TimeoutExpired as error:
        raise NoAnswerError(f"{command[0]} timed out after {error.timeout:g} s.") from None
    except OSError as error:
        raise SlurmError(f"Cannot run {command[0]}: {error}. Try again on a login node of the cluster.") from None
    if result.returncode:
        message = f"{command[0]} failed: {result.stderr.strip()}"
        if "connect failure" in message:
            raise UnreachableError(message)
        if _TOO_MANY_JOBS.search(message):
            raise LimitError(message)
        raise NoAnswerError(message) if result.returncode < 0 or _NO_ANSWER.search(message) else SlurmError(message)
    return re.sub(r"(?m)^CLUSTER: .*\n", "", result.stderr if reads_stderr else result.stdout)
