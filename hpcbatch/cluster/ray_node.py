"""Starts Ray on this node: sized to the job, closed to others, and silent towards the outside."""

import os
import shutil
import site
import sys
from pathlib import Path
from typing import Any

from hpcbatch.cluster import machine
from hpcbatch.cluster.keeper import KeptProcess

RANK_LABEL = "ray-subcluster"
_SMALLEST_STORE = 80 << 20  # Ray refuses less than 75 MiB.
_LARGEST_STORE = 4 << 30

# Settings for some other cluster of the user's.
_FOREIGN = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_AUTH_TOKEN", "RAY_TMPDIR")
_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off, Ray still reports that they are off, unless this is no URL.
    "RAY_USAGE_STATS_REPORT_URL": "off",
    # Else, even when told its address, Ray asks for a route to a public DNS server to find it.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_START_HOOK": f"{__name__}.adjust_ray_start",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Each replica is given its GPUs by the node's warden, which keeps neighbours together.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1",
    # Only actors run here, so an idle worker for every CPU would be waste.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # It judges by the whole host, and would kill our replicas for another job's memory.
    "RAY_memory_monitor_refresh_ms": "0",
    # Python starts slowly from a busy parallel file system.
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
}


class RayNode:
    def __init__(
        self, *, rank: int, address: str, head: str | None, gpus: int, token: bytes, scratch: Path, log: Path
    ) -> None:
        """`head` is the cluster to join, or None to found one."""
        self.address = address
        self.is_head = head is None
        self._folder = _new_folder(scratch)
        (self._folder / "token").touch(mode=0o600)
        (self._folder / "token").write_bytes(token)
        inherited = {name: value for name, value in os.environ.items() if name not in _FOREIGN}
        self.env = inherited | _SETTINGS | {"RAY_AUTH_TOKEN_PATH": str(self._folder / "token")}
        self.env["TMPDIR"] = str(scratch)

        options: dict[str, object] = {
            "node-ip-address": address,
            "temp-dir": self._folder,
            "labels": f"{RANK_LABEL}=r{rank}",
            "num-cpus": machine.allocated_cpus(),
            "num-gpus": gpus,
            "include-log-monitor": False,
            # 0 lets the system choose, so that two jobs on one node cannot collide.
            "min-worker-port": 0,
            "max-worker-port": 0,
            "dashboard-agent-listen-port": 0,
            **self._memory_options(),
        }
        role = ["--head", "--port=0", "--include-dashboard=false", "--no-monitor", "--disable-usage-stats"]
        command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block"]
        command += role if self.is_head else [f"--address={head}"]
        command += [f"--{name}={value}" for name, value in options.items()]
        self.process = KeptProcess(command, self.env | self._private_home(), log, scratch)

    def _memory_options(self) -> dict[str, object]:
        memory = machine.allocated_memory()
        store = max(_SMALLEST_STORE, min(_LARGEST_STORE, memory // 8))
        options: dict[str, object] = {"memory": memory, "object-store-memory": store}
        if not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").free < 2 * store:
            options["plasma-directory"] = self._folder  # A full /dev/shm would be a SIGBUS.
        return options

    def _private_home(self) -> dict[str, str]:
        """Without this file in its home, the head asks the cloud metadata addresses where it runs.

        Ray's workers inherit the variable, and ours put the real one back.
        """
        if not self.is_head:
            return {}
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        return {"HOME": str(self._folder), "PYTHONUSERBASE": site.getuserbase()}

    def cluster_address(self) -> str | None:
        """None until the node is ready: `ray start` writes this file last."""
        marker = self._folder / "ray_current_cluster"
        return (marker.read_text().strip() or None) if marker.exists() else None

    def save_logs(self, target: Path) -> None:
        for log in (self._folder / "session_latest" / "logs").glob("*"):
            if log.is_file() and 0 < log.stat().st_size < 20 << 20:
                target.mkdir(exist_ok=True)
                shutil.copyfile(log, target / log.name)


def adjust_ray_start(ray_params: Any, head: bool) -> None:
    """Runs inside `ray start`, for what it has no flags."""
    from ray._private import ray_constants, services

    ray_params.ray_client_server_port = None  # It would listen on a fixed port.
    # The setting that stops the look-up of a route also forbids joining a cluster.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = lambda address=None: ray_params.node_ip_address


def _new_folder(scratch: Path) -> Path:
    folder = scratch / f"r{len(list(scratch.glob('r[0-9]*')))}"
    folder.mkdir()
    return folder
