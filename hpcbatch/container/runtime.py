"""Runs a node's work in the job's image. The task stays outside, where Slurm's signals and commands are."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from hpcbatch.host import gpus
from hpcbatch.host.process_tree import ProcessTree
from hpcbatch.slurm import steps
from hpcbatch.slurm.request import split_options
from hpcbatch.spec.job import Resources, job_variables
from hpcbatch.spec.plan import checksum
from hpcbatch.store import files
from hpcbatch.store.attempts import TERMINATED, Stop

_PACKAGE = Path(__file__).parents[1]
_MOST_BINDS = 32
# They describe the host's Python and compilers, which the image does not have.
_HOST_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX", "CC", "CXX", "LD_PRELOAD")
_WITH_OUR_CODE = 'PYTHONPATH=$0${PYTHONPATH:+:$PYTHONPATH} PYTHONNOUSERSITE=1 exec "$@"'


def packages_folder(resources: Resources) -> Path:
    settings = resources.container
    if settings.packages:
        return resources.workdir / settings.packages
    home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    name = re.sub(r"[^\w.-]", "_", os.path.basename(str(settings.image)))
    return home / "hpcbatch" / f"{name}-{checksum(os.fsencode(str(settings.image)))[:8]}"


def is_extended(resources: Resources) -> bool:
    return (packages_folder(resources) / "complete").exists()


def python_inside(resources: Resources) -> str:
    return str(packages_folder(resources) / "bin/python") if is_extended(resources) else resources.container.python


def runtime_program(resources: Resources) -> str | None:
    """Apptainer and Singularity stand in for each other."""
    runtime = resources.container.runtime
    names = ["srun"] if runtime == "pyxis" else [runtime, "apptainer", "singularity"]
    return next(filter(shutil.which, names), None)


def command(resources: Resources, inside: list[str], folders: Iterable[Path], gpu_count: int = 0) -> list[str]:
    return _unsetting(resources) + _runtime_command(resources, inside, folders, gpu_count)


def _runtime_command(resources: Resources, inside: list[str], folders: Iterable[Path], gpu_count: int) -> list[str]:
    settings = resources.container
    binds = [f"{folder}:{folder}" for folder in _outermost([*folders, packages_folder(resources)])]
    binds += [bind if ":" in bind else f"{bind}:{bind}" for bind in settings.binds]
    own = split_options(settings.args)
    if settings.runtime == "pyxis":
        if "SLURM_JOB_ID" in os.environ:
            gres = gpu_count if "SLURM_GPUS_ON_NODE" in os.environ else 0
            start = steps.srun(resources, 1, os.environ.get("SLURMD_NODENAME"), gres)
        else:
            asked = resources.slurm.model_dump(include={"partition", "account", "qos"}, exclude_none=True)
            start = ["srun", *(f"--{key}={value}" for key, value in asked.items())]
        mounts = [f"--container-mounts={','.join(binds)}"] if binds else []
        return [*start, f"--container-image={settings.image}", *mounts, "--no-container-entrypoint", *own, *inside]
    drivers = ["--rocm" if gpus.is_amd(os.environ) else "--nv"] if gpu_count else []
    options = [*drivers, *(f"--bind={bind}" for bind in binds), *own]
    return [runtime_program(resources) or settings.runtime, "exec", *options, str(settings.image), *inside]


def _unsetting(resources: Resources) -> list[str]:
    """Unset the host's variables for the runtime only. The reaper above it runs on the host's Python."""
    kept = steps.step_environment() if resources.container.runtime == "pyxis" else os.environ
    return ["/usr/bin/env", *(f"--unset={name}" for name in os.environ if name in _HOST_VARIABLES or name not in kept)]


def run_inside(
    resources: Resources,
    arguments: list[str],
    folders: Iterable[Path],
    gpu_count: int,
    scratch: Path,
    log: Path,
    outside_stop: Callable[[], Stop | None],
) -> None:
    """Run Python with these arguments in the image. It uses this copy of hpcbatch, so the versions match."""
    (scratch / "code").mkdir()
    (scratch / "code/hpcbatch").symlink_to(_PACKAGE)
    inside = ["/bin/sh", "-c", _WITH_OUR_CODE, str(scratch / "code"), python_inside(resources), "-P", *arguments]
    whole = command(resources, inside, [*folders, resources.workdir, scratch, _PACKAGE], gpu_count)
    process, passed_on = ProcessTree(whole, dict(os.environ), log, scratch), None
    try:
        while process.is_running():
            if (stop := outside_stop()) != passed_on:
                files.replace(scratch / "stop.json", files.encode(passed_on := stop), sync=False)
            time.sleep(0.1)
    finally:
        process.stop()


def enter(resources: Resources, scratch: Path) -> Callable[[], Stop | None]:
    """Set up the process inside. Return a callable that polls for the host's stop request."""
    inherited = os.environ.get("PYTHONPATH")
    os.environ.update(own := job_variables(resources))  # Again, since the image's own variables have won.
    os.environ["PYTHONPATH"] = ":".join(filter(None, [own.get("PYTHONPATH"), inherited]))
    return lambda: files.read_record(scratch / "stop.json", Stop) if (scratch / "code").exists() else TERMINATED


def _outermost(folders: list[Path]) -> list[Path]:
    """Return the folders to bind, by given and by real path. The runtimes refuse a comma or a colon in one."""
    named = {
        next(each for each in (path, *path.parents) if not re.search("[,:]", str(each)))
        for folder in folders
        if folder.exists()
        for path in (Path(os.path.abspath(folder)), folder.resolve())
    } - {Path("/")}
    while len(found := sorted(path for path in named if named.isdisjoint(path.parents))) > _MOST_BINDS:
        if (deepest := max(len(path.parts) for path in found)) == 2:
            break
        named = {path.parent if len(path.parts) == deepest else path for path in found}
    return found
