"""What this node, or the job's part of it, has: CPUs, memory, limits and scratch space."""

import contextlib
import os
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

# Ray puts about 70 characters after it, and a socket's path has room for 107.
_LONGEST_SCRATCH_PARENT = 22
# By their flags for `ulimit`: each with its name, and a value below which jobs are known to fail.
_LIMITS = {
    "-n": (resource.RLIMIT_NOFILE, "open files", 1024),
    "-u": (resource.RLIMIT_NPROC, "processes and threads", 2048),
    "-v": (resource.RLIMIT_AS, "bytes of address space", 1 << 40),
    "-d": (resource.RLIMIT_DATA, "bytes of data", 0),
    "-t": (resource.RLIMIT_CPU, "seconds of CPU time", 86400),
    "-l": (resource.RLIMIT_MEMLOCK, "bytes of locked memory", 0),
}
_HELPER_NICENESS = 10
_MOST_OPEN_FILES = 1 << 17  # Some programs close every possible descriptor, one by one.
_SHARED_MEMORY_FOR_PARALLELISM = 1 << 30


def usable_cpus() -> int:
    return min(_cpus_in_reach(), allocated_cpus())


def allocated_cpus() -> int:
    """Our one task on a node has all the job's CPUs there. With --exclusive, that is more than it asked for."""
    granted = os.environ.get("SLURM_CPUS_ON_NODE") or os.environ.get("SLURM_CPUS_PER_TASK")
    return int(granted) if granted else _cpus_in_reach()


def _cpus_in_reach() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def lower_priority() -> None:
    """Let the engines have the CPU before this process. On Linux, each thread has a priority of its own."""
    niceness = max(_HELPER_NICENESS, os.getpriority(os.PRIO_PROCESS, 0))
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError):  # The thread has ended.
            os.setpriority(os.PRIO_PROCESS, thread.id, niceness)


def lower_thread_priority() -> None:
    """The same for this thread alone, in a process that also starts engines. Only Linux can do that."""
    if sys.platform == "linux":
        os.nice(_HELPER_NICENESS)


def allocated_memory() -> int:
    per_node, per_cpu = (int(os.environ.get(f"SLURM_MEM_PER_{unit}", 0)) for unit in ("NODE", "CPU"))
    return (per_node or per_cpu * allocated_cpus()) << 20 or psutil.virtual_memory().total


def free_shared_memory() -> int:
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0


def raise_limits() -> None:
    """Slurm hands a job the login node's soft limits, which are meant for a login node."""
    for kind, _, _ in _LIMITS.values():
        soft, hard = resource.getrlimit(kind)
        if kind == resource.RLIMIT_NOFILE and not 0 <= hard <= _MOST_OPEN_FILES:
            soft = max(soft, _MOST_OPEN_FILES)
        else:
            soft = hard
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(kind, (soft, hard))


def limits() -> dict[str, int | None]:
    """None is unlimited."""
    values = {name: resource.getrlimit(kind)[0] for kind, name, _ in _LIMITS.values()}
    return {name: None if value == resource.RLIM_INFINITY else value for name, value in values.items()}


def find_warnings(scratch: Path, wanted_scratch: str | None, splits_a_model: bool) -> list[str]:
    found = [
        f"allows only {value:,} {name}: ask the site to raise ulimit {flag}, or for PropagateResourceLimits=NONE."
        for flag, (_, name, least) in _LIMITS.items()
        if (value := limits()[name]) is not None and value < least
    ]
    if splits_a_model and (free := free_shared_memory()) < _SHARED_MEMORY_FOR_PARALLELISM:
        found.append(
            f"has {free >> 20} MB free in /dev/shm, so a replica with tp or pp may die of SIGBUS: "
            "bind the host's /dev/shm into the container, or ask the site for 1 GB or more."
        )
    if wanted_scratch and not scratch.resolve().is_relative_to(_expanded(wanted_scratch).resolve()):
        found.append(f"cannot write to {_expanded(wanted_scratch)}, and uses {scratch.parent}: correct node.scratch.")
    return found


@contextlib.contextmanager
def scratch_folder(wanted: str | None) -> Iterator[Path]:
    """Make a private folder with a short path. Its name is unique even where nodes share /tmp."""
    parents = [os.environ.get("SLURM_TMPDIR"), os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm"]
    real = _make_in(_expanded(wanted)) if wanted and _expanded(wanted).is_absolute() else None
    if real and _is_short(real.parent):
        scratch = real
    else:
        made = (_make_in(Path(parent)) for parent in parents if parent and _is_short(Path(parent)))
        if (found := next(filter(None, made), None)) is None:
            raise OSError("neither /tmp nor /var/tmp can be written to; set node.scratch")
        scratch = found
        if real:
            scratch.rmdir()
            scratch.symlink_to(real)
    try:
        yield scratch
    finally:
        remove_scratch(scratch)


def remove_scratch(scratch: Path) -> None:
    shutil.rmtree(scratch.resolve(), ignore_errors=True)
    with contextlib.suppress(OSError):
        scratch.unlink()


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(os.path.expandvars(path)))


def _is_short(parent: Path) -> bool:
    return parent.is_absolute() and len(os.fsencode(parent)) <= _LONGEST_SCRATCH_PARENT


def _make_in(parent: Path) -> Path | None:
    if "$" in str(parent):  # The variable is unset here.
        return None
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="hb", dir=parent))
    except OSError:
        return None
