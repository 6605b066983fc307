"""Starts Ray and the driver on this node, and restarts them when they die."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from hpcbatch.agent.context import Node
from hpcbatch.agent.peers import ACTIVE, Peers
from hpcbatch.agent.protocol import RayCluster
from hpcbatch.agent.ray_node import RayNode, base_environment
from hpcbatch.agent.replicas.supervisor import ReplicaSupervisor
from hpcbatch.errors import HpcbatchError
from hpcbatch.host import logs
from hpcbatch.host.process_tree import ProcessTree
from hpcbatch.host.rpc import Address
from hpcbatch.store import files
from hpcbatch.store.attempts import RayHead

_START_TRIES = 2
_MAX_RESTARTS = 3
_SECONDS_TO_RESET_RESTARTS = 1800


class NodeFailedError(HpcbatchError):
    """This node cannot work. The others may."""


class HeadLostError(HpcbatchError):
    """No node can work until the job starts again."""


class RayRuntime:
    def __init__(self, node: Node, agent: Address, peers: Peers, supervisor: ReplicaSupervisor) -> None:
        self._node, self._peers, self._supervisor, self._clock = node, peers, supervisor, node.clock
        self._setup = node.setup(agent)
        self._ray: RayNode | None = None
        self._driver: ProcessTree | None = None
        self._ray_started = self._pipeline_started = 0.0
        self._cluster_file = node.scratch / "cluster.json"
        self._failed_starts = 0
        self._restarts: list[float] = []
        self.head: RayHead | None = None

    @property
    def is_head(self) -> bool:
        return self.head is not None and self.head.rank == self._node.rank

    def check_head(self) -> None:
        self.head = self.head or self._node.attempt.head()
        if self.head is None:
            return
        host = self._node.start.hosts[self.head.rank]
        if not self.is_head and self._peers.status(self.head.rank) in ("silent", "left"):
            raise HeadLostError(f"The head node, {host}, was lost.")
        if self.is_head and self._ray and not self._ray.process.is_running():
            self._note_failure("Ray's head died", self._ray.process.log)
            raise HeadLostError(f"Ray's head on {host} died. Log: {self._ray.process.log}")

    def advance(self) -> None:
        if self._supervisor.stopping:
            return
        self._driver = driver = self._driver or self._start_driver()
        has_ray_died = self._ray and self._ray.cluster_address() and not self._ray.process.is_running()
        if not (driver.is_running() or has_ray_died):
            self._restart("the Ray Data pipeline", driver.log, self._stop_driver)
        elif self._ray is None:
            if self.head or not any(map(self._may_become_head, range(self._node.rank))):
                self._start_ray()
        elif (cluster := self._ray.cluster_address()) is None:
            self._check_ray_start(self._ray)
        elif self._ray.is_head and not self.is_head:
            if self._node.attempt.announce_head(RayHead(self._node.rank, cluster)):
                self.head = RayHead(self._node.rank, cluster)
            else:
                self._stop_ray()
        elif not self._ray.process.is_running():
            if not self.is_head:
                self._restart("Ray", self._ray.process.log, self.stop)
        elif not self._cluster_file.exists():
            # Ray Data puts its cluster-wide helpers on the first driver's node, which must be the head.
            if self.is_head or (self.head and self._peers.status(self.head.rank) != "starting"):
                self._start_pipeline(self._ray, cluster)
        elif (
            self._clock() - max(self._pipeline_started, self._supervisor.driver_worked_at)
            > self._node.job.timeouts.join
        ):
            cause = "it started no replica, or delivered no shard, in time (timeouts.join)"
            self._restart("the Ray Data pipeline", driver.log, self._stop_driver, cause)

    def _may_become_head(self, rank: int) -> bool:
        """The lowest rank that has not failed becomes the head. One that is late joins as a worker."""
        is_late = self._peers.heartbeat(rank) is None and self._clock() > self._node.job.timeouts.silence
        return self._peers.status(rank) in ACTIVE and not is_late

    def _start_ray(self) -> None:
        if (token := self._node.attempt.token()) is None:
            return
        setup, head = self._setup, self.head
        self._ray = RayNode(
            self._node.job,
            hosts=self._node.start.hosts,
            rank=setup.rank,
            head=head.address if head else None,
            gpus=0,
            token=token,
            scratch=self._node.scratch,
            log=self._node.log("ray"),
        )
        self._ray_started = self._clock()

    def _check_ray_start(self, ray: RayNode) -> None:
        limit = self._node.job.timeouts.join
        if is_late := self._clock() - self._ray_started > limit:
            cause = f"Ray was not ready after {limit:g} s (timeouts.join)"
        elif not ray.process.is_running():
            cause = f"Ray failed to start: {logs.last_error(ray.process.log)}"
        else:
            return
        self._note_failure(cause, ray.process.log)
        self._stop_ray()
        self._failed_starts += 1
        if is_late or self._failed_starts >= _START_TRIES:
            raise NodeFailedError(f"{cause}. Log: {ray.process.log}")

    def _start_driver(self) -> ProcessTree:
        scratch, setup_file = self._node.scratch, self._node.scratch / "setup.json"
        setup_file.write_bytes(msgspec.json.encode(self._setup))
        self._cluster_file.unlink(missing_ok=True)
        command = [sys.executable, "-P", "-m", "hpcbatch.worker.driver", str(setup_file), str(self._cluster_file)]
        return ProcessTree(command, base_environment(scratch), self._node.log("driver"), scratch)

    def _start_pipeline(self, ray: RayNode, cluster: str) -> None:
        env = dict(ray.env.items() - base_environment(self._node.scratch).items())
        files.replace(self._cluster_file, msgspec.json.encode(RayCluster(cluster, ray.address, env)), sync=False)
        self._pipeline_started = self._clock()

    def _restart(self, what: str, log: Path, clear: Callable[[], None], cause: str | None = None) -> None:
        now = self._clock()
        if self._restarts and self._supervisor.driver_worked_at - self._restarts[-1] > _SECONDS_TO_RESET_RESTARTS:
            self._restarts.clear()
        self._restarts.append(now)
        cause = cause or logs.last_error(log)
        self._note_failure(f"{what} failed: {cause}", log)
        clear()
        if len(self._restarts) > _MAX_RESTARTS:
            raise NodeFailedError(f"{what} kept failing: {cause}. Log: {log}")
        logs.say(f"Restarting {what}, which failed: {cause}")

    def _note_failure(self, cause: str, log: Path) -> None:
        self._supervisor.metrics.note_incident(cause, log)
        self.save_logs()

    def save_logs(self) -> None:
        if self._ray:
            with contextlib.suppress(OSError):
                self._ray.save_logs(self._node.log("ray").with_suffix(""))

    def _stop_driver(self) -> None:
        self._supervisor.clear_blame()
        if self._driver:
            self._driver.stop()
        self._driver = None

    def give_up(self) -> None:
        """Stop working. The head's Ray stays up for the other nodes."""
        self._stop_driver() if self.is_head else self.stop()

    def stop(self) -> None:
        self._stop_driver()
        self._stop_ray()

    def _stop_ray(self) -> None:
        if self._ray:
            self._ray.process.stop()
        self._ray = None
