"""The Ray actor around a Replica. It gives the replica its GPUs, a process group, a log and an event loop."""

import asyncio
import contextlib
import functools
import os
import threading
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError

from hpcbatch.agent.protocol import SECONDS_BETWEEN_POLLS, Grant, Setup, ShardRequest
from hpcbatch.agent.replicas.environment import enter_job_environment, seed_cache, tune_gc
from hpcbatch.agent.server import connect
from hpcbatch.engines import EngineUnavailableError
from hpcbatch.errors import HpcbatchError, describe, print_traceback
from hpcbatch.host.process_tree import ignore_slurm_signals
from hpcbatch.spec.models import MAIN
from hpcbatch.store import files
from hpcbatch.worker.lending import SECONDS_TO_ANSWER, Exchange, Peers
from hpcbatch.worker.model.client import EngineLoader
from hpcbatch.worker.prepared import Payload
from hpcbatch.worker.programs.model_server import Delivery, ModelServer, Order
from hpcbatch.worker.replica import Replica

_SECONDS_A_REQUEST = 1


class ReplicaActor:
    """Ray sends no call until the constructor has returned, so no shard waits for an engine that is loading.

    An actor that may not load stays alive and idle. Else Ray would give its GPUs, which may be faulty, to another.
    """

    def __init__(self, setup: Setup, index: int, names: list[str]) -> None:
        """`names` are those of all this node's replicas in Ray: first of the job's own model, and then the servers."""
        self._prepare_process(EngineLoader())
        self._join(setup, index, names, [str(gpu).strip() for gpu in ray.get_gpu_ids()])

    def _prepare_process(self, loader: EngineLoader) -> None:
        # The engine's children join this group, so the supervisor finds them even after their parent has died.
        with contextlib.suppress(PermissionError):  # It leads a session, and so a group, already.
            os.setpgid(0, 0)
        ignore_slurm_signals()
        self._loader, self._loop = loader, asyncio.new_event_loop()
        self._replica: Replica | ModelServer | None = None

    def _join(self, setup: Setup, index: int, names: list[str], gpus: list[str]) -> None:
        models = [MAIN] * setup.replicas + setup.servers
        servers = {
            model: [name for name, own in zip(names, models, strict=True) if own == model] for model in setup.servers
        }
        self._peers = Peers(names[index], functools.partial(_send, self._call_peer), servers)
        self._launch, self._agent = setup.open_launch().for_model(models[index]), connect(setup)
        enter_job_environment(self._launch)
        self._replica, self._loaded, self._closed = None, threading.Event(), threading.Event()
        while (grant := self._agent.register(os.getpid(), index, gpus)) == "wait":
            time.sleep(SECONDS_BETWEEN_POLLS)
        if grant == "retired":
            return
        self._on_engine_thread(functools.partial(self._run, self._enter(grant), max(1, setup.cpus // setup.replicas)))
        self._loaded.wait()  # The supervisor kills this process after timeouts.load.

    def _enter(self, grant: Grant) -> Grant:
        os.environ.update(grant.env)
        with files.open_log(Path(grant.log)) as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        return grant

    def _on_engine_thread(self, work: Callable[[], None]) -> None:
        threading.Thread(target=work, name="engine", daemon=True).start()

    def _call_peer(self, name: str, message: Exchange | Order) -> Any:
        # Not repeated after a restart: the new process knows nothing of the loans.
        method = ray.get_actor(name).exchange.options(max_task_retries=0)
        return ray.get(method.remote(message), timeout=SECONDS_TO_ANSWER)

    def submit(self, shard: int | None = None, payload: Payload | None = None) -> ShardRequest | None:
        """Offer a prepared shard, or none. Return within a few seconds, with a request if the replica has room."""
        if not isinstance(self._replica, Replica):
            time.sleep(_SECONDS_A_REQUEST)
            return None
        call = self._replica.submit(None if shard is None or payload is None else (shard, payload), _SECONDS_A_REQUEST)
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()

    def exchange(self, message: Any) -> Any:
        """Another replica borrows calls or brings their results. To a model's server, it brings calls."""
        if self._replica is None:
            return Delivery(is_retired=True) if isinstance(message, Order) else None
        return asyncio.run_coroutine_threadsafe(self._replica.exchange(message), self._loop).result(SECONDS_TO_ANSWER)

    def wait_until_closed(self, seconds: float) -> None:
        if self._replica:
            self._closed.wait(seconds)

    def _run(self, grant: Grant, cpus: int) -> None:
        save_cache = seed_cache(self._launch, self._launch.attempt(grant.owner.attempt), Path(grant.cache))
        try:
            replica = self._loop.run_until_complete(self._start(grant, cpus))
        except BaseException as error:  # Engines call sys.exit too.
            self._die(grant, error, is_final=isinstance(error, HpcbatchError))
        save_cache()
        tune_gc()
        self._replica = replica
        self._loaded.set()
        try:
            self._loop.run_until_complete(replica.run(self._loader))
        except BaseException as error:
            self._die(grant, error, is_final=isinstance(error, EngineUnavailableError))
        self._closed.set()
        self._loop.run_forever()  # The prepare stage may still be waiting for an answer.

    def _start(self, grant: Grant, cpus: int) -> Awaitable[Replica | ModelServer]:
        """No method here may be async, or Ray would run the actor on an event loop of its own."""
        if grant.model:
            return ModelServer.start(self._launch, self._agent, grant, self._loader)
        return Replica.start(self._launch, self._agent, grant, cpus, self._peers, self._loader)

    def _die(self, grant: Grant, error: BaseException, is_final: bool) -> NoReturn:
        """Tell the agent why, and exit. Ray then restarts the actor."""
        try:
            with contextlib.suppress(OSError):  # The log is in the run folder, which may be failing.
                print_traceback(error)
            self._agent.report_death(grant.owner, describe(error), is_final)
        finally:
            os._exit(1)


async def _send(call: Callable[[str, Any], Any], name: str, message: Exchange | Order) -> Any:
    try:
        return await asyncio.wait_for(asyncio.to_thread(call, name, message), SECONDS_TO_ANSWER)
    except (RayError, ValueError, TimeoutError):  # ValueError: no actor has that name any more.
        return None
