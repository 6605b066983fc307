"""Looks at the login node, the site and, with a short job, the compute nodes."""

import secrets
import shutil
from pathlib import Path

from msgspec import Struct

from hpcbatch.agent.exec_job.node_report import FolderReport, NodeReport, examine_folder
from hpcbatch.errors import JobError
from hpcbatch.host import disk
from hpcbatch.host.packages import versions
from hpcbatch.launch import exec_job
from hpcbatch.launch.checks.software import check_software
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm import partitions
from hpcbatch.spec.job import Resources, hub_cache
from hpcbatch.spec.loading import given_settings, tidy_settings
from hpcbatch.spec.site import find_site, uses_other_python, with_site
from hpcbatch.store import files

_COMMANDS = ("sbatch", "srun", "squeue", "scancel", "scontrol", "sinfo")
_SITE_FACTS = ("SLURM_VERSION", "ClusterName", "JobRequeue", "PreemptMode", "KillWait", "WaitTime", "ProctrackType")
_SHORT_JOB = "00:10:00"
_LEAST_MODEL_SPACE = 20 << 30


class Findings(Struct, kw_only=True):
    """The fields of `hpcbatch doctor --json`."""

    versions: dict[str, str]
    site: str | None
    slurm: dict[str, str] = {}
    model_cache: str
    model_cache_free_bytes: int
    folder: str
    folder_report: FolderReport | None = None
    nodes: list[NodeReport] = []
    problems: list[str] = []
    notes: list[str] = []


def examine(given: Resources, folder: Path, visits_nodes: bool) -> Findings:
    from huggingface_hub.constants import HF_HUB_CACHE

    resources, site, folder = with_site(given), find_site(given), disk.nearest_folder(folder)
    cache = hub_cache(resources) or Path(HF_HUB_CACHE)
    found = Findings(
        versions=versions(),
        site=str(site) if site else None,
        model_cache=str(cache),
        model_cache_free_bytes=shutil.disk_usage(disk.nearest_folder(cache)).free,
        folder=str(folder),
    )
    _check_slurm(found)
    try:
        notes = check_software(resources, "", [])
        found.notes += [] if visits_nodes else notes
    except JobError as error:
        found.problems.append(str(error))
    if not (found.versions.keys() & {"vllm", "sglang", "torch"} or uses_other_python(resources)):
        found.notes.append("No engine is installed, so only `--engine openai` will work: pip install '.[vllm]'")
    if found.model_cache_free_bytes < _LEAST_MODEL_SPACE or not disk.is_writable(cache):
        found.notes.append(
            f"Few models will fit in {cache}. Point HF_HOME at a large file system that the nodes share."
        )
    if not disk.is_writable(folder):
        found.problems.append(f"You cannot write to {folder}. Name the folder for your runs with --output.")
    else:
        found.folder_report = examine_folder(folder)
        if disk.looks_local(folder) and not visits_nodes:
            found.notes.append(f"{folder} may be this machine's own disk. `hpcbatch doctor --nodes 2` finds out.")
    if visits_nodes and not found.problems:
        _visit_nodes(found, given, folder)
    return found


def _check_slurm(found: Findings) -> None:
    missing = [command for command in _COMMANDS if not slurm.is_installed(command)]
    if missing == list(_COMMANDS):
        found.notes.append("There is no Slurm here, so `run` works and `submit` does not.")
        return
    if missing:
        found.problems.append(f"{', '.join(missing)} not found. Load the site's Slurm module, or correct PATH.")
        return
    try:
        config = slurm.configuration()
    except slurm.SlurmError as error:
        found.problems.append(f"Slurm does not answer. {error}")
        return
    found.slurm = {key: config[key] for key in _SITE_FACTS if key in config}
    if config.get("JobRequeue") == "0":
        found.notes.append("Requeueing is off, so a run will continue by submitting its successor from a node.")
    if "CANCEL" in config.get("PreemptMode", ""):
        found.notes.append("Preemption cancels jobs. On partitions where it gives no grace time, set slurm.standby.")
    if config.get("WaitTime", "0").split()[0] != "0":
        found.notes.append("srun ends a step soon after its first task does. Call `srun --wait=0 hpcbatch run`.")


def _visit_nodes(found: Findings, given: Resources, folder: Path) -> None:
    resources = with_site(given)
    short = Resources(**tidy_settings(given_settings(given), {"slurm.time": _SHORT_JOB}))
    has_gpus = any(kind.gpus for kind in partitions.kinds_for(resources.slurm))
    try:
        sent, waiting = exec_job.send(
            short, None, folder / f"hpcbatch-doctor-{secrets.token_hex(4)}", usual_gpus=int(has_gpus)
        )
    except (slurm.SlurmError, JobError) as error:
        found.problems.append(str(error))
        return
    waiting(lambda: None)
    found.nodes = [
        each for path in sorted(sent.path.glob("node-*.json")) if (each := files.read_record(path, NodeReport))
    ]
    for node in found.nodes:
        found.problems += [f"{node.host}: {problem}" for problem in node.problems]
        found.notes += [f"{node.host} {note}" for note in node.notes]
        if differing := [name for name, own in node.versions.items() if found.nodes[0].versions.get(name) != own]:
            found.problems.append(
                f"{node.host} has another {differing[0]} than {found.nodes[0].host}: set node.python."
            )
    if not found.nodes or sent.outcome():
        found.problems.append(exec_job.explain_failure(sent))
    elif (silent := resources.slurm.node_range[0] - len(found.nodes)) > 0:
        found.problems.append(f"{silent} node(s) did not report, or cannot see {folder}. Logs: {sent.path}")
    else:
        shutil.rmtree(sent.path, ignore_errors=True)
