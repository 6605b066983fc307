"""What this node, or the job's part of it, has: CPUs, memory, GPUs, scratch space and an address."""

import contextlib
import ipaddress
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil

_GPU_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# Ray puts about 70 characters after it, and a socket's path has room for 107.
_LONGEST_SCRATCH_PARENT = 22


def usable_cpus() -> int:
    return min(_cpus_in_reach(), allocated_cpus())


def allocated_cpus() -> int:
    granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    return int(granted) if granted else _cpus_in_reach()


def _cpus_in_reach() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allocated_memory() -> int:
    per_node, per_cpu = (int(os.environ.get(f"SLURM_MEM_PER_{unit}", 0)) for unit in ("NODE", "CPU"))
    return (per_node or per_cpu * allocated_cpus()) << 20 or psutil.virtual_memory().total


def visible_gpus(env: Mapping[str, str]) -> list[str]:
    """As the mask names them, so that UUIDs work as well as numbers."""
    if (mask := env.get(gpu_mask_name(env))) is not None:
        return [gpu.strip() for gpu in mask.split(",") if gpu.strip() not in ("", "-1", "NoDevFiles")]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def gpu_mask_name(env: Mapping[str, str]) -> str:
    return next((name for name in _GPU_MASKS if name in env), _GPU_MASKS[0])


def make_scratch() -> Path:
    """A private folder, whose name is unique even where nodes share /tmp."""
    parents = [os.environ.get("SLURM_TMPDIR"), os.environ.get("TMPDIR"), "/tmp", "/var/tmp"]
    for parent in parents:
        if parent and os.path.isabs(parent) and len(os.fsencode(parent)) <= _LONGEST_SCRATCH_PARENT:
            with contextlib.suppress(OSError):
                return Path(tempfile.mkdtemp(prefix="hb", dir=parent))
    return Path(tempfile.mkdtemp(prefix="hb", dir="/dev/shm"))


def own_address(peers: list[str]) -> str:
    """The address at which these hosts of the job see this one."""
    if not peers:
        return "127.0.0.1"
    for host in [*peers[:3], socket.gethostname()]:
        with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # Only looks up the route: nothing is sent.
            if not ipaddress.ip_address(address := probe.getsockname()[0]).is_loopback:
                return str(address)
    # Slurm's names for its nodes need not be in DNS.
    for addresses in psutil.net_if_addrs().values():
        for entry in addresses:
            if entry.family == socket.AF_INET and not ipaddress.ip_address(entry.address).is_loopback:
                return entry.address
    return "127.0.0.1"
