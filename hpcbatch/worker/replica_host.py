"""Inside a replica's process: its process group, its log, its event loop, and the calls that it answers."""

import asyncio
import contextlib
import functools
import os
import pickle
import queue
import secrets
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

from msgspec import structs

from hpcbatch.agent.protocol import SECONDS_BETWEEN_POLLS, Contact, Grant, Setup, ShardRequest
from hpcbatch.agent.replicas.environment import cache_variables, enter_job_environment, seed_cache, tune_gc
from hpcbatch.agent.replicas.link import SECONDS_TO_ANSWER, ReplicaLink
from hpcbatch.agent.server import AgentServer, connect
from hpcbatch.engines import EngineUnavailableError
from hpcbatch.errors import HpcbatchError, describe, print_traceback
from hpcbatch.host import rpc
from hpcbatch.host.logs import say
from hpcbatch.host.process_tree import ignore_slurm_signals
from hpcbatch.store import files
from hpcbatch.worker.lending import Exchange, OtherReplicas
from hpcbatch.worker.model.loader import EngineLoader
from hpcbatch.worker.prepared import Payload
from hpcbatch.worker.replica import SECONDS_PER_REQUEST, Replica
from hpcbatch.worker.replica_process import FALSE_START, LastingFiles

_DIED = 70  # an exit code
_sending = ThreadPoolExecutor(64, "exchange")  # A lender may hold a question for a second.


class ReplicaHost:
    """Its public methods are called over a socket, each caller on a thread of its own."""

    def __init__(self, address: rpc.Address, lasting: LastingFiles | None) -> None:
        self._address, self._lasting, self._ticket = address, lasting, ""
        self._lasting_variables = cache_variables(lasting.cache) if lasting else {}
        self._loader, self._loop = EngineLoader(keeps=lasting is not None), asyncio.new_event_loop()
        self._replica: Replica | None = None
        self._loaded, self._closed = threading.Event(), threading.Event()
        # Always the same thread, since an engine's children may die with the thread that started them.
        self._grants: queue.SimpleQueue[tuple[Grant, int]] = queue.SimpleQueue()
        threading.Thread(target=self._keep_running, name="engine", daemon=True).start()

    def join(self, setup: Setup, index: int) -> None:
        """Return once the engine is loaded, or may not load. In that case the process stays, and is not restarted."""
        try:
            self._join(setup, index)
        except Exception as error:
            print_traceback(error)
            os._exit(FALSE_START)

    def _join(self, setup: Setup, index: int) -> None:
        if self._replica:  # It has worked for an earlier launch.
            self._closed.wait()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._replica.close()
        self._replica, self._loaded, self._closed = None, threading.Event(), threading.Event()
        self._ticket = secrets.token_hex(8)
        self._launch, self._agent = setup.open_launch().for_model(setup.models[index]), connect(setup)
        self._peers = _other_replicas(setup, index, self._agent)
        while (grant := self._agent.register(os.getpid(), index, Contact(self._address, self._ticket))) == "wait":
            time.sleep(SECONDS_BETWEEN_POLLS)
        if grant == "retired":
            return
        self._grants.put((self._enter(grant), max(1, setup.cpus // setup.replicas)))
        self._loaded.wait()  # The supervisor kills this process after timeouts.load.

    def _enter(self, grant: Grant) -> Grant:
        os.environ.update(grant.env | self._lasting_variables)
        enter_job_environment(self._launch)
        if self._lasting:
            Path(grant.log).parent.mkdir(parents=True, exist_ok=True)
            Path(grant.log).symlink_to(self._lasting.log)
            return structs.replace(grant, cache=str(self._lasting.cache))
        with files.open_log(Path(grant.log)) as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        return grant

    def submit(self, ticket: str, shard: int | None = None, payload: Payload | None = None) -> ShardRequest | None:
        if ticket != self._ticket:
            raise ConnectionError
        if not (self._loaded.wait(SECONDS_PER_REQUEST) and self._replica):
            return None
        return self._replica.submit_threadsafe(self._loop, shard, payload).result()

    def exchange(self, ticket: str, message: bytes) -> bytes | None:
        """Another replica borrows calls, or brings their results."""
        if ticket != self._ticket or self._replica is None:
            return None
        reply = asyncio.run_coroutine_threadsafe(self._replica.exchange(pickle.loads(message)), self._loop)
        return pickle.dumps(reply.result(SECONDS_TO_ANSWER))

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
            os._exit(_DIED)


def _other_replicas(setup: Setup, own: int, agent: AgentServer) -> OtherReplicas:
    """This node's replicas are called directly, and the others through the two nodes' agents."""
    links = {setup.name_of(index): ReplicaLink(agent.contact_of, index) for index in range(len(setup.models))}
    by_model: dict[str, list[str]] = {}
    for name, model in zip(links, setup.models, strict=True):
        by_model.setdefault(model, []).append(name)

    def call(name: str, message: Exchange) -> Any:
        exchange = links[name].exchange if name in links else functools.partial(agent.exchange_with, name)
        reply = exchange(pickle.dumps(message))
        return pickle.loads(reply) if reply else None

    async def send(name: str, message: Exchange) -> Any:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(_sending.submit(call, name, message)), SECONDS_TO_ANSWER)
        except Exception as error:  # A lender's fault must not end the borrower, whose rows would be blamed.
            say(f"The replica {name} gave no answer: {describe(error)}")
            return None

    return OtherReplicas(setup.name_of(own), send, by_model)


def main() -> None:
    os.setpgid(0, 0)  # The engine's children join this group, so the supervisor finds them after their parent's death.
    ignore_slurm_signals()
    with contextlib.suppress(OSError):  # Without memory, the kernel is to kill what will be restarted.
        Path("/proc/self/oom_score_adj").write_text("1000")
    address, lasting = pickle.load(sys.stdin.buffer)
    rpc.serve(ReplicaHost(address, lasting), address)
    threading.Event().wait()
