"""The task of a node that holds part of another node's replica. It runs no Ray, and touches no rows."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from hpcbatch.agent.clock import AwakeClock
from hpcbatch.agent.heartbeat import Publisher
from hpcbatch.agent.peers import ACTIVE, SECONDS_TO_FLUSH, Peers, next_poll
from hpcbatch.agent.replicas import environment
from hpcbatch.host import gpus, logs, network
from hpcbatch.host.process_tree import ProcessTree
from hpcbatch.spec.layout import Layout
from hpcbatch.store.attempts import Attempt, Start, Stop
from hpcbatch.store.heartbeats import Endpoint, FollowerHeartbeat, FollowerStart
from hpcbatch.store.launches import Launch

_TICK = 0.5


class Follower:
    def __init__(
        self,
        launch: Launch,
        attempt: Attempt,
        start: Start,
        layout: Layout,
        node: int,
        scratch: Path,
        failure: str | None,
        warnings: list[str],
    ) -> None:
        self._launch, self._attempt, self._start, self._layout, self._scratch = launch, attempt, start, layout, scratch
        self._rank, self._node_rank = divmod(node, layout.nodes_per_rank)
        self._failure, self._warnings = failure, warnings
        self._clock = clock = AwakeClock()
        self._peers = Peers(launch.folder, attempt, launch.job.timeouts, clock)
        self._publisher = Publisher(launch, attempt, start, node, self._heartbeat, self._save_heartbeat, clock)
        self._next_poll = 0.0
        self._has_left = False
        self._started: FollowerStart | None = None
        self._engine: ProcessTree | None = None
        self._save_cache: Callable[[], None] | None = None
        self._death: str | None = None

    def work(self, outside_stop: Callable[[], Stop | None]) -> tuple[Stop, bool]:
        """Returns why it left, and whether no rank is there any more to close the attempt."""
        self._publisher.start()
        try:
            while not (stop := outside_stop()):
                if (began := time.monotonic()) >= self._next_poll:
                    if (stop := self._attempt.stop()) or not self._leader_is_active():
                        break
                    self._next_poll = next_poll(self._clock(), began)
                self._tend_engine()
                time.sleep(_TICK)
            # Were its part to go first, the leader would take that for a crash.
            deadline = time.monotonic() + SECONDS_TO_FLUSH
            while self._leader_is_active() and time.monotonic() < deadline:
                time.sleep(_TICK)
        finally:
            self._has_left = True
            with contextlib.suppress(OSError):
                self._publisher.finish()
            self._stop_engine()
        is_alone = all(self._peers.status(rank) in ("silent", "missing") for rank in range(self._layout.ranks))
        lost = Stop("node_lost", f"The replica's first node, {self._start.hosts[self._rank]}, was lost or gave up.")
        return stop or self._attempt.stop() or lost, is_alone

    def _leader_is_active(self) -> bool:
        self._peers.poll(always=self._rank)
        return self._peers.status(self._rank) in ACTIVE

    def _tend_engine(self) -> None:
        leader = self._peers.heartbeat(self._rank)
        if not self._failure and leader and (start := leader.follower_start) and start != self._started:
            self._stop_engine()
            self._death = None  # First, so that no heartbeat gives the new replica the old one's death.
            self._started = start
            self._start_engine(start)
        elif self._engine and not self._engine.is_running():
            cause = logs.cause_in(self._engine.log) or "its process died without a word"
            self._death = f"{cause.rstrip('.')} (see {self._engine.log})"
            self._stop_engine()
        elif self._engine and self._save_cache and self._peers.status(self._rank) == "working":
            self._save_cache()
            self._save_cache = None

    def _start_engine(self, start: FollowerStart) -> None:
        launch, layout, cache = self._launch, self._layout, self._scratch / "cache"
        address = network.own_address([start.address], launch.job.node.interface)
        own_gpus = gpus.visible_gpus(os.environ)[: layout.gpus_per_replica]
        processes = launch.job.engine.size // layout.nodes_per_rank
        env = os.environ | environment.engine_variables(own_gpus, cache, address, processes)
        env |= network.without_proxy([address, start.address], env) | {"TMPDIR": str(self._scratch)}
        self._save_cache = environment.seed_cache(launch, self._attempt, cache, self._node_rank)
        place = {
            "nodes": layout.nodes_per_rank,
            "node_rank": self._node_rank,
            "gpus": len(own_gpus),
            "more_args": start.args,
        }
        command = [sys.executable, "-P", "-m", "hpcbatch.worker.follower", str(launch.folder.path)]
        command += [str(launch.number), start.address, str(start.port), msgspec.json.encode(place).decode()]
        log = launch.log(self._attempt.number, f"{socket.gethostname()}-replica-{start.serial}")
        self._engine = ProcessTree(command, env, log, self._scratch)

    def _stop_engine(self) -> None:
        if self._engine:
            self._engine.stop()
        self._engine = None

    def _heartbeat(self, counter: int, endpoint: Endpoint) -> FollowerHeartbeat:
        serial = self._started.serial if self._started else None
        return FollowerHeartbeat(counter, serial, self._death, self._failure, self._has_left, self._warnings, endpoint)

    def _save_heartbeat(self, beat: FollowerHeartbeat) -> None:
        self._attempt.beat_as_follower(self._rank, self._node_rank, beat)
        if beat.has_left:
            self._attempt.mark_left(self._rank, self._node_rank)
