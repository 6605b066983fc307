"""What a rank's processes under Ray are told, and how they call the node's task."""

import time
from collections.abc import Callable
from multiprocessing.managers import BaseManager
from typing import Any, Literal, Protocol, cast

from msgspec import Struct

from hpcbatch.errors import describe
from hpcbatch.inputs.reader import InputChangedError
from hpcbatch.store import files
from hpcbatch.store.attempts import Stop
from hpcbatch.store.claims import Owner
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.heartbeats import Tally
from hpcbatch.store.launches import Launch


class Setup(Struct, frozen=True):
    run: str
    launch: int
    rank: int
    share: list[int]
    replicas: int
    gpus_per_replica: int
    cpus: int
    desk_address: str
    desk_key: bytes

    @property
    def preparers(self) -> int:
        return max(1, min(self.replicas, self.cpus // 4))

    @property
    def cpus_per_replica(self) -> int:
        return max(1, self.cpus // self.replicas)

    def open_launch(self) -> Launch:
        return Launch(RunFolder(self.run), self.launch)


class Grant(Struct, frozen=True):
    """A replica's permission to start."""

    owner: Owner
    env: dict[str, str]
    gpus: int
    log: str
    board: str
    cache: str
    nodes: int = 1
    leader: tuple[str, int] | None = None
    args: dict[str, Any] = {}  # for the engine, beside the job's


class Report(Struct, frozen=True):
    owner: Owner
    state: Literal["working", "flushed", "closed"]
    activity: float  # changes while the engine makes progress
    held_rows: int
    tally: Tally
    answers: list[tuple[int, str]] = []


class Claim(Struct, frozen=True):
    shard: int
    taken_over: bool
    section: int = 0  # of the input, as the error rate is judged


class Desk(Protocol):
    """The node's task, as the processes under Ray see it."""

    def enrol(self, pid: int) -> Grant | None:
        """None: ask again later."""

    def report(self, report: Report) -> bool:
        """False: save the results and stop."""

    def claim(self, report: Report, shard: int) -> Claim | Literal["skip", "wait"]: ...

    def take_over(self, report: Report, orphans_only: bool) -> Claim | None:
        """Claims a shard that nobody works on. Orphans are those of this node's dead replicas."""

    def is_pending(self, shard: int) -> bool: ...

    def preparing(self) -> None:
        """A slow hook or download is under way, and the pipeline is not stuck."""

    def dying(self, owner: Owner, cause: str, final: bool) -> None: ...

    def fail_rank(self, cause: str) -> None: ...

    def fail_storage(self, error: OSError) -> None:
        """An operation has failed after all its tries."""

    def stop_attempt(self, stop: Stop) -> None: ...


class _Client(BaseManager):
    pass


_Client.register("desk")


def call_desk(setup: Setup) -> Desk:
    client = _Client(setup.desk_address, setup.desk_key)
    client.connect()
    return cast(Desk, client.desk())  # type: ignore[attr-defined]


def progress_reporter(desk: Desk) -> Callable[[], None]:
    due = 0.0

    def report() -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + 1
            desk.preparing()

    return report


def report_preparation_fault(desk: Desk, error: Exception) -> None:
    """A changed input is the whole run's fault. Anything else may be this node's alone."""
    if isinstance(error, InputChangedError):
        desk.stop_attempt(Stop("failed", str(error)))
    elif isinstance(error, OSError) and files.is_passing(error):
        desk.fail_storage(error)
    else:
        desk.fail_rank(f"cannot prepare the input: {describe(error)}")
