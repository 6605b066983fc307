"""The variables, folders and compile cache that an engine's process starts with."""

import contextlib
import gc
import os
import threading
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from hpcbatch.agent.replicas import caches
from hpcbatch.host import gpus, machine, network
from hpcbatch.host.user_code import CodeCopy, import_from
from hpcbatch.spec.job import ENGINE_CODE, Job, own_engines
from hpcbatch.spec.plan import checksum
from hpcbatch.store import files
from hpcbatch.store.attempts import Attempt
from hpcbatch.store.launches import Launch

# Replicas that compile into one folder, as these do by default, corrupt each other's files.
_CACHE_VARIABLES = (
    *("VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"),
    *("FLASHINFER_WORKSPACE_BASE", "TILELANG_CACHE_DIR", "CUDA_CACHE_PATH", "HF_MODULES_CACHE"),
)


def enter_job_environment(launch: Launch) -> None:
    """Call it before the engine or tokenizer is imported: they read these once."""
    job = launch.job
    files.set_retry_seconds(job.timeouts.storage)
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if launch.record.model.has_files:  # Fetched before queueing. A Hub answers many nodes with 429.
        os.environ["HF_HUB_OFFLINE"] = job.env.get("HF_HUB_OFFLINE", "1")
    if (server := urlsplit(job.engine.url or "").hostname) and network.is_internal(server):
        os.environ.update(network.without_proxy([server], os.environ))
    if os.path.isdir(job.workdir):
        os.chdir(job.workdir)
    use_copy_of_engine(launch)


def use_copy_of_engine(launch: Launch) -> None:
    if own_engines(launch.job):
        import_from(CodeCopy(launch.folder.code() / ENGINE_CODE))


def tune_gc() -> None:
    """Call it once the libraries are loaded. Else their objects are searched for cycles again and again."""
    gc.freeze()
    gc.set_threshold(10_000)


def cache_variables(cache: Path) -> dict[str, str]:
    """Point the libraries' caches to this folder in the node's scratch space, except those that the user has set."""
    env = {name: str(cache / name.lower()) for name in _CACHE_VARIABLES if name not in os.environ}
    home = Path(os.path.expanduser("~"))
    if not os.access(home, os.W_OK):  # As under Pyxis. Some libraries have no variable, and write there anyway.
        private = cache.with_name("home")
        for folder in (".cache", "."):
            _link_entries(home / folder, private / folder)
        env["HOME"] = str(private)
    return env


def _link_entries(source: Path, target: Path) -> None:
    """Make a folder that can be written to, and in which all that the source holds can still be read."""
    target.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # There may be no source.
        for entry in source.iterdir():
            with contextlib.suppress(FileExistsError):
                (target / entry.name).symlink_to(entry)


def engine_variables(own_gpus: list[str], cache: Path, address: str, processes_on_node: int) -> dict[str, str]:
    env = gpus.mask_for(own_gpus, os.environ) | network.bound_to(address, os.environ)
    env |= cache_variables(cache) | network.without_proxy([address], os.environ)
    # By default vLLM forks, which can hang in a process that has threads, as a replica has.
    env["VLLM_WORKER_MULTIPROC_METHOD"] = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    if own_gpus and "OMP_NUM_THREADS" not in os.environ:
        # vLLM then uses these threads only to load the weights. Later they would take the CPU from its loop.
        env["VLLM_OMP_NUM_THREADS_SET_BY_VLLM"] = "1"
    env["PYTHONFAULTHANDLER"] = "1"  # Else a worker that dies of SIGBUS logs nothing.
    # The libraries would each count the host's cores.
    share = str(max(1, machine.usable_cpus() // processes_on_node))
    return env | {name: os.environ.get(name, share) for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")}


def seed_cache(launch: Launch, attempt: Attempt, cache: Path, node_rank: int = 0) -> Callable[[], None]:
    """Fill the cache from the run's copy. Return the function that saves it once the engine has compiled."""
    name = _cache_name(launch.job, node_rank)
    copy = launch.folder.caches / f"{name}.zip"
    caches.seed(cache, copy)
    return threading.Thread(target=caches.save, args=(cache, copy, attempt.path / f"cache-{name}"), daemon=True).start


def _cache_name(job: Job, node_rank: int) -> str:
    """Name the cache after the model and the engine's settings. The engines key it by GPU and version themselves."""
    settings = job.engine.model_dump(include={"tp", "pp", "attention_dp", "args"}) | {"model": job.model}
    return f"{checksum(msgspec.json.encode(settings, order='sorted'))[:12]}-{node_rank}"
