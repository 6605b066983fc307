"""Starts Ray on this node: sized to the job, closed to others, and silent towards the outside."""

import importlib
import inspect
import os
import shutil
import site
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from hpcbatch.host import machine, network
from hpcbatch.host.process_tree import KeptProcess

RANK_LABEL = "ray-subcluster"
_SMALLEST_STORE = 80 << 20  # Ray refuses less than 75 MiB.
_LARGEST_STORE = 4 << 30

# Settings for some other cluster of the user's.
_FOREIGN = (
    "RAY_ADDRESS",
    "RAY_REDIS_ADDRESS",
    "RAY_AUTH_TOKEN",
    "RAY_TMPDIR",
    "RAY_NAMESPACE",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
)
_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off, Ray still reports that they are off, unless this is no URL.
    "RAY_USAGE_STATS_REPORT_URL": "off",
    # Else, even when told its address, Ray asks for a route to a public DNS server to find it.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_START_HOOK": f"{__name__}.adjust_ray_start",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # It judges by the whole host, and would kill our replicas for another job's memory.
    "RAY_memory_monitor_refresh_ms": "0",
    # Python starts slowly from a busy parallel file system.
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
}
_PIPELINE_SETTINGS = {
    # Each replica is given its GPUs by the node's warden, which keeps neighbours together.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1",
    "RAY_worker_niceness": "0",  # The engines would inherit Ray's 15. Helper processes lower their own priority.
    # Only actors run here, so an idle worker for every CPU would be waste.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_task_events_report_interval_ms": "0",  # Else the head keeps a record of every task, which nobody reads.
}
# By default these pools grow with the host's cores in every process, and together they pass `ulimit -u`.
_THREAD_POOLS = (
    *("OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS", "RAY_num_server_call_thread"),
    *("RAY_worker_num_grpc_internal_threads", "RAY_gcs_server_rpc_server_thread_num"),
    "RAY_gcs_server_rpc_client_thread_num",
)
_MOST_THREADS_A_POOL = 4
_UNUSED_PORT = -1  # as in an install without the dashboard
_READY_MARKER = "ray_current_cluster"


class RayNode:
    def __init__(
        self,
        *,
        rank: int,
        address: str,
        head: str | None,
        gpus: int,
        token: bytes,
        scratch: Path,
        log: Path,
        users_folder: Path | None = None,
    ) -> None:
        """`head` is the cluster to join, or None to found one. `users_folder` is for a Ray that runs their script."""
        for_pipeline = users_folder is None
        self.address = address
        self.is_head = head is None
        self._folder = _new_folder(scratch)
        (self._folder / "token").touch(mode=0o600)
        (self._folder / "token").write_bytes(token)
        inherited = {name: value for name, value in os.environ.items() if name not in _FOREIGN}
        pools = dict.fromkeys(_THREAD_POOLS, str(min(_MOST_THREADS_A_POOL, machine.usable_cpus())))
        self.env = pools | inherited | _SETTINGS | (_PIPELINE_SETTINGS if for_pipeline else {})
        self.env |= {"RAY_AUTH_TOKEN_PATH": str(self._folder / "token"), "TMPDIR": str(scratch)}
        self.env |= network.without_proxy([address, (head or address).partition(":")[0]], inherited)

        options: dict[str, object] = {
            "node-ip-address": address,
            "temp-dir": self._folder,
            # Ray Data gives a labelled node to no dataset that does not ask for it, as a user's would not.
            **({"labels": f"{RANK_LABEL}=r{rank}"} if for_pipeline else {}),
            "num-cpus": machine.allocated_cpus(),
            "num-gpus": gpus,
            "include-log-monitor": not for_pipeline,
            # 0 lets the system choose, so that two jobs on one node cannot collide.
            "min-worker-port": 0,
            "max-worker-port": 0,
            "dashboard-agent-listen-port": 0,
            "runtime-env-agent-port": network.free_port(),  # See _guard_raylet_start.
            **self._memory_options(),
        }
        role = ["--head", "--port=0", "--include-dashboard=false", "--no-monitor", "--disable-usage-stats"]
        command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block"]
        command += role if self.is_head else [f"--address={head}"]
        command += [f"--{name}={value}" for name, value in options.items()]
        self.process = KeptProcess(command, self.env, log, scratch, users_folder)

    def _memory_options(self) -> dict[str, object]:
        memory = machine.allocated_memory()
        store = max(_SMALLEST_STORE, min(_LARGEST_STORE, memory // 8))
        options: dict[str, object] = {"memory": memory, "object-store-memory": store}
        if machine.free_shared_memory() < 2 * store:
            options["plasma-directory"] = self._folder  # A full /dev/shm would be a SIGBUS.
        return options

    def cluster_address(self) -> str | None:
        """None until the node is ready: `ray start` writes this file last."""
        marker = self._folder / _READY_MARKER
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
    _guard_raylet_start(Path(ray_params.temp_dir), services)
    if head:
        _hide_home(Path(ray_params.temp_dir), services)


def _guard_raylet_start(folder: Path, services: Any) -> None:
    """Keep the raylet from waiting for its agents' ports, and end `ray start` if it dies before the node is ready.

    The raylet dies unless the agents report their ports within 15 s, which no setting changes and a slow file system
    can miss. `ray start` does not notice that death, and waits for its whole time limit.
    """
    core = importlib.import_module("ray._raylet")  # Its type stubs lack these names.
    start_raylet = services.start_raylet

    def watch(raylet: "subprocess.Popen[bytes]") -> None:
        while not (folder / _READY_MARKER).exists():
            if raylet.poll() is not None:
                print(f"RuntimeError: the raylet died, with status {raylet.returncode}", flush=True)
                os._exit(1)
            time.sleep(0.2)

    def start_and_watch(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(start_raylet).bind(*args, **kwargs).arguments
        for name in (
            core.METRICS_AGENT_PORT_NAME,
            core.METRICS_EXPORT_PORT_NAME,
            core.DASHBOARD_AGENT_LISTEN_PORT_NAME,
        ):
            core.persist_port(given["session_dir"], given["node_id"], name, _UNUSED_PORT)
        started = start_raylet(*args, **kwargs)
        threading.Thread(target=watch, args=(started.process,), daemon=True).start()
        return started

    services.start_raylet = start_and_watch


def _hide_home(private_home: Path, services: Any) -> None:
    """Without this file in its home, the head asks the cloud metadata addresses where it runs."""
    (private_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    real = {"HOME": os.path.expanduser("~")}
    hidden = {"HOME": str(private_home), "PYTHONUSERBASE": site.getuserbase()}
    start_raylet = services.start_raylet

    def start_raylet_at_home(*args: Any, **kwargs: Any) -> Any:
        """The workers are its children, and need the user's caches and settings."""
        os.environ.update(real)
        try:
            return start_raylet(*args, **kwargs)
        finally:
            os.environ.update(hidden)

    services.start_raylet = start_raylet_at_home
    os.environ.update(hidden)


def _new_folder(scratch: Path) -> Path:
    folder = scratch / f"r{len(list(scratch.glob('r[0-9]*')))}"
    folder.mkdir()
    return folder
