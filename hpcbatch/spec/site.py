"""Site profiles: what a cluster asks of every job, kept apart from the portable job file."""

import os
import sys
from pathlib import Path
from typing import Any, TypeVar

from hpcbatch.errors import JobError, suggest
from hpcbatch.spec.job import Job, Resources, locate
from hpcbatch.spec.loading import change_job, given_settings, tidy_settings
from hpcbatch.spec.loading.yaml_files import read_settings
from hpcbatch.spec.resources import MEMORY_KEYS, SIZE_KEYS

R = TypeVar("R", bound=Resources)

SITE_VARIABLE = "HPCBATCH_SITE"
_SECTIONS = ("slurm", "node", "container", "env", "timeouts", "notify")
_PATHS = {"node": ("python",), "container": ("image", "packages", "binds")}


def config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "hpcbatch"


def is_path(name: str) -> bool:
    return "/" in name or name.endswith((".yaml", ".yml"))


def find_site(resources: Resources) -> Path | None:
    name = resources.site or os.environ.get(SITE_VARIABLE)
    if not name:
        return default if (default := config_folder() / "site.yaml").exists() else None
    if name == "none":
        return None
    if is_path(name):
        return locate(resources, name)
    named = config_folder() / "sites"
    if not (file := named / f"{name}.yaml").exists():
        known = sorted(each.stem for each in named.glob("*.yaml"))
        raise JobError(f"There is no site profile {file}. Name a file, or one of those there. {suggest(name, known)}")
    return file


def read_site(file: Path) -> dict[str, Any]:
    settings = tidy_settings(read_settings(file, "site profile", "slurm, node and container"))
    try:
        if key := min(settings.keys() & {"site", "workdir"}, default=None):
            raise JobError(f"Unknown key '{key}'.")
        return _anchored(given_settings(Resources(**settings)), file.parent)
    except JobError as error:
        raise JobError(f"{file}: {error}\nA site profile holds the sections {', '.join(_SECTIONS)}.") from None


def with_site(own: R) -> R:
    """Apply the site profile. The job's own keys win. Lists are joined, the profile's items first."""
    settings = _anchored(given_settings(own), own.workdir)
    file = find_site(own)
    site = read_site(file) if file else {}
    for section in site.keys() & set(_SECTIONS):
        settings[section] = _overlaid(site[section], settings.get(section, {}), is_slurm=section == "slurm")
    return type(own)(**settings)


def pool_jobs(job: Job) -> list[Job]:
    """Return the job as each of its pools runs it. A job without pools stands for itself."""
    own = given_settings(job).get("slurm", {})
    pools = [_overlaid(own, tidy_settings(pool), is_slurm=True) for pool in own.pop("pools", [])]
    if job.slurm.max_gpus and pools and all(pool.max_gpus for pool in job.slurm.pools):
        raise JobError("slurm.max_gpus is only the pools' default, and each has its own. Remove it.")
    if not all(pool.get("max_gpus") for pool in pools):
        raise JobError("slurm.pools: give each pool its max_gpus, as in {partition: h100, max_gpus: 16}.")
    return [change_job(job, {"slurm": pool}) for pool in pools] or [job]


def _overlaid(under: dict[str, Any], over: dict[str, Any], is_slurm: bool) -> dict[str, Any]:
    for alternatives in (MEMORY_KEYS, SIZE_KEYS) if is_slurm else ():
        if over.keys() & set(alternatives):
            under = {key: value for key, value in under.items() if key not in alternatives}
    joined = {key: under[key] + over[key] for key in under.keys() & over.keys() if isinstance(under[key], list)}
    if is_slurm and "exclude" in under.keys() & over.keys():
        joined["exclude"] = [under["exclude"], over["exclude"]]
    return under | over | joined


def host_python(resources: Resources) -> str:
    return resources.node.python or sys.executable


def uses_other_python(resources: Resources) -> bool:
    return bool(resources.container.image or resources.node.python or resources.node.setup)


def _anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    for section, keys in _PATHS.items():
        values = settings.get(section, {})
        for key in (key for key in keys if values.get(key)):
            value = values[key]
            values[key] = [_path(each, folder) for each in value] if isinstance(value, list) else _path(value, folder)
    return settings


def _path(text: str, folder: Path) -> str:
    """Make a local path absolute. A command's name, or an image in a registry, stays as it is."""
    text = os.path.expanduser(os.path.expandvars(text))
    is_here = text.startswith(".") or (folder / text.partition(":")[0]).exists()
    return os.path.normpath(folder / text) if is_here and "://" not in text else text
