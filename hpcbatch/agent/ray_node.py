"""Starts Ray on this node: sized to the allocation, with authentication, and without telemetry."""

import os
import shutil
import sys
from pathlib import Path

from hpcbatch.host import machine, network
from hpcbatch.host.gpus import CUDA, HIP
from hpcbatch.host.process_tree import ProcessTree
from hpcbatch.spec.job import Resources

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
    "RAY_START_HOOK": "hpcbatch.worker.ray_start_hook.adjust_ray_start",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # It measures the whole host, and would kill our actors for another job's memory.
    "RAY_memory_monitor_refresh_ms": "0",
    # Python starts slowly from a busy parallel file system.
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
}
_PIPELINE_SETTINGS = {
    # The pipeline takes no GPU from Ray, which would then hide them from a preprocess hook.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1",
    "RAY_worker_niceness": "0",  # With Ray's 15, they would hardly start beside an engine that loads.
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
_MOST_THREADS_PER_POOL = 4
READY_MARKER = "ray_current_cluster"


def base_environment(scratch: Path) -> dict[str, str]:
    """Return the variables of Ray's processes, and of the replicas, that do not depend on the cluster."""
    inherited = {name: value for name, value in os.environ.items() if name not in _FOREIGN}
    pools = dict.fromkeys(_THREAD_POOLS, str(min(_MOST_THREADS_PER_POOL, machine.usable_cpus())))
    return pools | inherited | _SETTINGS | {"TMPDIR": str(scratch)}


class RayNode:
    def __init__(
        self,
        resources: Resources,
        *,
        hosts: list[str],
        rank: int,
        head: str | None,
        gpus: int,
        token: bytes,
        scratch: Path,
        log: Path,
        runs_user_script: bool = False,
    ) -> None:
        """`head` is the address of the cluster to join, or None to start a new one."""
        for_pipeline = not runs_user_script
        peers = [head.rpartition(":")[0]] if head else hosts[:rank] + hosts[rank + 1 :]
        self.address = address = network.own_address(peers, resources.node.interface)
        self.is_head = head is None
        self._folder = scratch / f"r{len(list(scratch.glob('r[0-9]*')))}"
        self._folder.mkdir()
        (self._folder / "token").touch(mode=0o600)
        (self._folder / "token").write_bytes(token)
        inherited = base_environment(scratch)
        self.env = inherited | (_PIPELINE_SETTINGS if for_pipeline else {})
        self.env["RAY_AUTH_TOKEN_PATH"] = str(self._folder / "token")
        if runs_user_script:
            self.env |= network.bound_to(address, inherited) | {"VLLM_NO_USAGE_STATS": "1"}
            if HIP in self.env:  # Ray narrows this mask for each actor, and vLLM refuses two that differ.
                self.env.pop(CUDA, None)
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
            "runtime-env-agent-port": network.free_port(),  # See worker/ray_start_hook.py.
            **self._memory_options(),
        }
        role = ["--head", "--port=0", "--include-dashboard=false", "--no-monitor", "--disable-usage-stats"]
        command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block"]
        command += role if self.is_head else [f"--address={head}"]
        command += [f"--{name}={value}" for name, value in options.items()]
        self.process = ProcessTree(command, self.env, log, scratch, resources.workdir if runs_user_script else None)

    def _memory_options(self) -> dict[str, object]:
        memory = machine.allocated_memory()
        store = max(_SMALLEST_STORE, min(_LARGEST_STORE, memory // 8))
        options: dict[str, object] = {"memory": memory, "object-store-memory": store}
        if machine.free_shared_memory() < 2 * store:
            options["plasma-directory"] = self._folder  # A full /dev/shm would be a SIGBUS.
        return options

    def cluster_address(self) -> str | None:
        """Return None until the node is ready. `ray start` writes this file last."""
        marker = self._folder / READY_MARKER
        return (marker.read_text().strip() or None) if marker.exists() else None

    def save_logs(self, target: Path) -> None:
        for log in (self._folder / "session_latest" / "logs").glob("*"):
            if log.is_file() and 0 < log.stat().st_size < 20 << 20:
                target.mkdir(exist_ok=True)
                shutil.copyfile(log, target / log.name)
