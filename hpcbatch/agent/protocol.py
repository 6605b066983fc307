"""The messages between a node's agent and its processes under Ray."""

from typing import Any, Literal

from msgspec import Struct

from hpcbatch.host.rpc import Address
from hpcbatch.store.claims import Owner
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.heartbeats import Counters
from hpcbatch.store.launches import Launch

SECONDS_BETWEEN_POLLS = 0.3
DRIVER_VARIABLE = "HPCBATCH_DRIVER"  # the address of a resident driver
ReplicaState = Literal["loading", "working", "flushed", "closed"]


class Setup(Struct, frozen=True, kw_only=True):
    run: str
    launch: int
    rank: int
    replicas: int
    gpus_per_replica: int
    cpus: int
    agent: Address
    servers: list[str] = []  # the model of each replica that serves one of a program's other models

    @property
    def preparers(self) -> int:
        return max(1, min(self.replicas, self.cpus // 4))

    def open_launch(self) -> Launch:
        return Launch(RunFolder(self.run), self.launch)


class Grant(Struct, frozen=True, kw_only=True):
    """A replica's permission to load its engine."""

    owner: Owner
    env: dict[str, str]
    gpus: int
    log: str
    in_flight_table: str
    cache: str
    nodes: int
    leader: tuple[str, int] | None
    args: dict[str, Any]  # added to the job's engine.args
    model: str = ""  # one of a program's other models
    is_in_doubt: bool = False  # The replica before it died without any answer, so it starts with a harmless request.


class Report(Struct, frozen=True, kw_only=True):
    owner: Owner
    state: ReplicaState
    activity: float  # changes while the engine makes progress
    held_rows: int  # the unfinished rows of its shards, and the calls that it has borrowed
    lending: dict[str, int] = {}  # its name in Ray, and how many calls it could lend, if any
    counters: Counters
    answers: list[tuple[int, str]]


class ShardRequest(Struct, frozen=True):
    """A replica may claim another shard."""

    orphan: int | None = None  # a dead replica's shard, which it must take first


class Claim(Struct, frozen=True):
    shard: int
    taken_over: bool  # the shard is in another rank's share
    section: int = 0  # the section of the input whose error rate it counts towards
