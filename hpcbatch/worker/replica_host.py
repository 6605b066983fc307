"""A replica's process, under Ray or under a resident driver: its process group, its log and its event loop."""

import asyncio
import contextlib
import functools
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from msgspec import structs

from hpcbatch.agent.protocol import SECONDS_BETWEEN_POLLS, Grant, Setup, ShardRequest
from hpcbatch.agent.replicas.environment import cache_variables, enter_job_environment, seed_cache, tune_gc
from hpcbatch.agent.server import connect
from hpcbatch.engines import EngineUnavailableError
from hpcbatch.errors import HpcbatchError, describe, print_traceback
from hpcbatch.host.process_tree import ignore_slurm_signals
from hpcbatch.spec.models import MAIN
from hpcbatch.store import files
from hpcbatch.worker.lending import SECONDS_TO_ANSWER, Exchange, LenderReply, OtherReplicas
from hpcbatch.worker.model.loader import EngineLoader
from hpcbatch.worker.prepared import Payload
from hpcbatch.worker.replica import SECONDS_PER_REQUEST, Replica

_sending = ThreadPoolExecutor(64, "exchange")  # A lender may hold a question for a second.


class LastingFiles(NamedTuple):
    """Where the log and the caches lie of an engine that stays loaded from one launch to the next."""

    log: Path
    cache: Path


class ReplicaHost:
    """No method may be async, or Ray would run its actor on an event loop of its own."""

    def __init__(
        self, call_peer: Callable[[str, Exchange], LenderReply | None], lasting: LastingFiles | None = None
    ) -> None:
        # The engine's children join this group, so the supervisor finds them even after their parent has died.
        with contextlib.suppress(PermissionError):  # It leads a session, and so a group, already.
            os.setpgid(0, 0)
        ignore_slurm_signals()
        self._call_peer, self._lasting = call_peer, lasting
        self._lasting_variables = cache_variables(lasting.cache) if lasting else {}
        self._loader, self._loop = EngineLoader(keeps=lasting is not None), asyncio.new_event_loop()
        self._replica: Replica | None = None
        self._loaded, self._closed = threading.Event(), threading.Event()
        # Always the same thread, since an engine's children may die with the thread that started them.
        self._grants: queue.SimpleQueue[tuple[Grant, int]] = queue.SimpleQueue()
        threading.Thread(target=self._keep_running, name="engine", daemon=True).start()

    def join(self, setup: Setup, index: int, names: list[str], gpus: list[str]) -> None:
        """Return once the engine is loaded, or may not load.

        `names` are those of all this node's replicas: first of the job's own model, and then of the others.
        """
        if self._replica:  # It has worked for an earlier launch.
            self._closed.wait()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._replica.close()
        models = [MAIN] * setup.replicas + setup.servers
        by_model = {model: [name for name, own in zip(names, models, strict=True) if own == model] for model in models}
        self._peers = OtherReplicas(names[index], functools.partial(_send, self._call_peer), by_model)
        self._launch, self._agent = setup.open_launch().for_model(models[index]), connect(setup)
        enter_job_environment(self._launch)
        self._replica, self._loaded, self._closed = None, threading.Event(), threading.Event()
        while (grant := self._agent.register(os.getpid(), index, gpus)) == "wait":
            time.sleep(SECONDS_BETWEEN_POLLS)
        if grant == "retired":
            return
        self._grants.put((self._enter(grant), max(1, setup.cpus // setup.replicas)))
        self._loaded.wait()  # The supervisor kills this process after timeouts.load.

    def _enter(self, grant: Grant) -> Grant:
        os.environ.update(grant.env | self._lasting_variables)
        if self._lasting:
            Path(grant.log).parent.mkdir(parents=True, exist_ok=True)
            Path(grant.log).symlink_to(self._lasting.log)
            return structs.replace(grant, cache=str(self._lasting.cache))
        with files.open_log(Path(grant.log)) as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        return grant

    def submit(self, shard: int | None = None, payload: Payload | None = None) -> ShardRequest | None:
        if self._replica is None:
            time.sleep(SECONDS_PER_REQUEST)
            return None
        return self._replica.submit_threadsafe(self._loop, shard, payload).result()

    def exchange(self, message: Exchange) -> LenderReply | None:
        """Another replica borrows calls, or brings their results."""
        if self._replica is None:
            return None
        return asyncio.run_coroutine_threadsafe(self._replica.exchange(message), self._loop).result(SECONDS_TO_ANSWER)

    def wait_until_closed(self, seconds: float) -> None:
        if self._replica:
            self._closed.wait(seconds)

    def _keep_running(self) -> None:
        while True:
            self._run(*self._grants.get())

    def _run(self, grant: Grant, cpus: int) -> None:
        save_cache = seed_cache(self._launch, self._launch.attempt(grant.owner.attempt), Path(grant.cache))
        try:
            starting = Replica.start(self._launch, self._agent, grant, cpus, self._peers, self._loader)
            replica = self._loop.run_until_complete(starting)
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

    def _die(self, grant: Grant, error: BaseException, is_final: bool) -> NoReturn:
        """Tell the agent why, and exit. The process is then started again."""
        try:
            with contextlib.suppress(OSError):  # The log is in the run folder, which may be failing.
                print_traceback(error)
            self._agent.report_death(grant.owner, describe(error), is_final)
        finally:
            os._exit(1)


async def _send(call: Callable[[str, Any], Any], name: str, message: Exchange) -> Any:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(_sending.submit(call, name, message)), SECONDS_TO_ANSWER)
    except TimeoutError:
        return None
