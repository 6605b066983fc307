"""The Ray Data stage: it prepares each shard that is still free, and hands it to the first replica with room."""

import contextlib
import logging
import math
import os
import queue
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

import pyarrow as pa

from hpcbatch.agent.protocol import Setup, ShardRequest
from hpcbatch.agent.replicas.environment import cache_variables, enter_job_environment, tune_gc
from hpcbatch.agent.replicas.link import ReplicaLink
from hpcbatch.agent.server import AgentServer, connect, input_failure
from hpcbatch.host import machine
from hpcbatch.inputs.reader import InputChangedError
from hpcbatch.store.attempts import Stop
from hpcbatch.worker.prepared import Payload, PreparedShard
from hpcbatch.worker.preparer import Preparer

Submit = Callable[..., Future[ShardRequest | None]]  # calls a replica's `submit`
SHARDS_AHEAD = 3  # prepared shards that wait for each replica
_MOST_ROUNDS = 16
_LEAST_SHARDS_PER_BUNDLE = 8
_SECONDS_TO_SUBMIT = 5  # After that, the replica may be frozen, and must not hold up the others.


def bundles(own: list[int], others: list[int], calls: int) -> list[list[int]]:
    """Split the shards into bundles. Each is an item of the dataset, of which Ray Data moves only about 15 a second.

    `calls` bundles are worked on at once, so they take turns through the shards, which keeps their order. Most of the
    other ranks' shards will only be skipped, so one round holds them all.
    """
    size = max(calls * _LEAST_SHARDS_PER_BUNDLE, math.ceil(len(own) / _MOST_ROUNDS))
    rounds = [*(own[start : start + size] for start in range(0, len(own), size)), others]
    return [shards[call::calls] for shards in rounds for call in range(min(calls, len(shards)))]


def links_to_replicas(agent: AgentServer, setup: Setup) -> list[Submit]:
    return [ReplicaLink(agent.contact_of, index).submit for index in range(setup.replicas)]


class PrepareStage:
    """Several calls run at once. Ray may repeat a call."""

    def __init__(self, setup: Setup) -> None:
        launch, agent = setup.open_launch(), connect(setup)
        agent.note_pipeline()
        enter_job_environment(launch)
        os.environ.update(cache_variables(Path(tempfile.gettempdir(), f"cache-prepare-{os.getpid()}")))
        machine.lower_priority()
        hook_processes = math.ceil((launch.job.preprocess_cpus or 1) * setup.replicas / setup.preparers)
        preparer = Preparer(launch, hook_processes, agent.note_progress)
        self._feeder = ShardFeeder(agent, preparer.prepare, links_to_replicas(agent, setup))
        tune_gc()

    def __call__(self, batch: pa.Table) -> pa.Table:
        for shard in batch["shards"][0].as_py():
            self._feeder.feed(shard)
        return batch


class ShardFeeder:
    """Several threads may call `feed`. Each holds at most one prepared shard."""

    def __init__(self, agent: AgentServer, prepare: Callable[[int], PreparedShard], replicas: list[Submit]) -> None:
        self._agent, self._prepare_shard = agent, prepare
        self._preparing, self._next_in_line = threading.Lock(), threading.Lock()
        self._replies: queue.SimpleQueue[tuple[Submit, Future[ShardRequest | None]]] = queue.SimpleQueue()
        for replica in replicas:
            self._call(replica)

    def feed(self, shard: int) -> None:
        if payload := self._prepare(shard):
            self._hand_over(shard, payload)

    def _prepare(self, shard: int) -> Payload | None:
        """Return None if the shard is not free. If it cannot be prepared, also tell the agent to stop the node."""
        try:
            with self._preparing:
                if self._agent.is_free(shard):
                    return self._prepare_shard(shard).pack()
        except InputChangedError as error:
            self._agent.fail(Stop("failed", str(error)))
        except Exception as error:  # Raising would end the driver, and the replicas before they have saved.
            logging.getLogger(__name__).exception("Cannot prepare shard %d", shard)
            self._agent.fail(input_failure(error))
        return None

    def _hand_over(self, shard: int, payload: Payload) -> None:
        """Offer the shard until somebody holds it, or the node stops."""
        while self._agent.is_free(shard):
            with self._next_in_line:
                if (found := self._replica_with_room(shard)) is None:
                    return
            replica, request = found
            if request.orphan is None or request.orphan == shard:
                wait([self._call(replica, shard, payload)], _SECONDS_TO_SUBMIT)
            elif orphan := self._prepare(request.orphan):
                self._call(replica, request.orphan, orphan)
            else:
                self._call(replica)

    def _replica_with_room(self, shard: int) -> tuple[Submit, ShardRequest] | None:
        while True:
            with contextlib.suppress(queue.Empty):
                replica, reply = self._replies.get(timeout=1)
                if request := reply.result():
                    return replica, request
                self._call(replica)
            if not self._agent.is_free(shard):
                return None

    def _call(self, replica: Submit, *offer: int | Payload) -> Future[ShardRequest | None]:
        """Each replica has one call under way, or its reply in the queue."""
        reply = replica(*offer)
        reply.add_done_callback(lambda reply: self._replies.put((replica, reply)))
        return reply
