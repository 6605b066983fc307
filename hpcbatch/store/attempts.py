"""An attempt is one start of a launch on its nodes. Its ranks communicate through its folder."""

import contextlib
import secrets
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from hpcbatch.store import files
from hpcbatch.store.heartbeats import Counters, FollowerHeartbeat, Heartbeat, Timeline

StopReason = Literal[
    "done",
    "planned",  # That was all that the job had to do.
    "not_needed",  # The run's other pieces do the rest.
    "time_limit",
    "node_lost",
    "terminated",  # by scancel or preemption, which look alike from inside
    "interrupted",
    "cancelled",
    "budget",
    "storage",
    "failed",
]


class Start(Struct, frozen=True):
    time: str
    hosts: list[str]  # by rank
    gpus: int
    pending: list[int]
    followers: list[list[str]] = []  # by rank: its other nodes, where a replica spans several
    is_planning: bool = False  # one node plans the input, and then fills in `pending`
    planning_seconds: float = 0
    log_offset: int = 0  # where its part of Slurm's log begins, which a requeued job's attempts share

    def share(self, rank: int) -> list[int]:
        return self.pending[rank :: len(self.hosts)]

    def followers_of(self, rank: int) -> list[str]:
        return self.followers[rank] if self.followers else []

    def duration(self, beats: Iterable[Heartbeat]) -> float:
        return self.planning_seconds + max((beat.seconds for beat in beats), default=0)

    def gpu_hours(self, beats: Collection[Heartbeat]) -> float:
        seconds = self.duration(beats)
        saved = sum(seconds - self.duration([beat]) for beat in beats if beat.is_given_back) / len(self.hosts)
        return self.gpus * (seconds - saved) / 3600

    @property
    def all_hosts(self) -> list[str]:
        return [host for rank, leader in enumerate(self.hosts) for host in (leader, *self.followers_of(rank))]


class RayHead(Struct, frozen=True):
    rank: int
    address: str


class Stop(Struct, frozen=True):
    reason: StopReason
    message: str = ""
    scope: Literal["run", "job", "nodes"] = "run"  # where the cause of a failure lies, as far as is known

    @property
    def continues(self) -> bool:
        return self.reason in ("time_limit", "node_lost")

    def not_continued(self, error: Exception) -> "Stop":
        return Stop("interrupted", f"{self.message} It could not requeue itself. {error}")


TERMINATED = Stop("terminated", "The job was cancelled or preempted.")
IDLE = Stop("done", "It has no work left.")  # for one node alone
NOT_NEEDED = Stop("not_needed", "The other pieces hold all the work that is left.")
TIME_LIMIT = Stop("time_limit", "The job reached its time limit.")


class Attempt:
    def __init__(self, launch_folder: Path, launch: int, number: int) -> None:
        self.launch = launch
        self.number = number
        self.path = launch_folder / f"attempt-{number}"
        self._token = self.path / "token"
        self._reserve = self.path / "reserve"

    def begin(self, start: Start) -> bool:
        """Record the start. Return True for the first caller, whose record holds for all ranks."""
        files.make_folder(self.path)
        if first := files.create(self.path / "start.json", msgspec.json.encode(start)):
            # Deleted when the disk is full, to make room for the stop record.
            files.create(self._reserve, secrets.token_bytes(1 << 16))
        return first

    def amend(self, start: Start) -> None:
        files.replace(self.path / "start.json", msgspec.json.encode(start), sync=False)

    def start(self) -> Start | None:
        return files.read_if_listed(self.path / "start.json", Start)

    def token(self) -> bytes | None:
        """The secret that admits a process to this attempt's Ray cluster, and to its nodes' heartbeats and replicas."""
        if not files.is_listed(self._token):
            files.create(self._token, secrets.token_hex(32).encode(), mode=0o600)
        return self.existing_token()

    def existing_token(self) -> bytes | None:
        with contextlib.suppress(PermissionError):  # It is another user's job.
            return files.read(self._token) or None
        return None

    def announce_head(self, head: RayHead) -> bool:
        return files.create(self.path / "head.json", files.encode(head))

    def head(self) -> RayHead | None:
        return files.read_if_listed(self.path / "head.json", RayHead)

    def beat(self, rank: int, heartbeat: Heartbeat) -> None:
        files.replace(self.path / f"rank-{rank}.json", msgspec.json.encode(heartbeat), sync=False)

    def beating_ranks(self) -> list[int]:
        return sorted(int(name[5:-5]) for name in files.names_in(self.path) if name.startswith("rank-"))

    def heartbeats(self) -> dict[int, Heartbeat]:
        return {rank: beat for rank in self.beating_ranks() if (beat := self.heartbeat(rank))}

    def heartbeat(self, rank: int) -> Heartbeat | None:
        return files.read_record(self.path / f"rank-{rank}.json", Heartbeat)

    def save_timeline(self, rank: int, timeline: Timeline) -> None:
        files.replace(self.path / f"timeline-{rank}.json", msgspec.json.encode(timeline), sync=False)

    def timeline(self, rank: int) -> Timeline | None:
        return files.read_record(self.path / f"timeline-{rank}.json", Timeline)

    def beat_as_follower(self, rank: int, node_rank: int, beat: FollowerHeartbeat) -> None:
        files.replace(self.path / f"follower-{rank}-{node_rank}.json", msgspec.json.encode(beat), sync=False)

    def follower_beat(self, rank: int, node_rank: int) -> FollowerHeartbeat | None:
        return files.read_if_listed(self.path / f"follower-{rank}-{node_rank}.json", FollowerHeartbeat)

    def mark_left(self, rank: int, node_rank: int = 0) -> None:
        """A new name shows on other hosts at once, while a replaced heartbeat may not."""
        files.create(self.path / f"left-{rank}-{node_rank}", b"\n", sync=False)

    def has_left(self, rank: int, node_rank: int = 0) -> bool:
        return files.is_listed(self.path / f"left-{rank}-{node_rank}")

    def request_stop(self, stop: Stop) -> Stop:
        """Return the stop that holds for all ranks, which is the first one requested."""
        if stop.reason == "storage":
            files.remove(self._reserve)
        files.make_folder(self.path)
        files.create(self.path / "stop.json", files.encode(stop))
        return self.stop() or stop

    def overrule_stop(self, stop: Stop) -> None:
        files.replace(self.path / "stop.json", files.encode(stop))

    def stop(self) -> Stop | None:
        return files.read_if_listed(self.path / "stop.json", Stop)

    def claim_closing(self) -> bool:
        """Return True for one rank, which then continues the run or releases the nodes."""
        return files.create(self.path / "closer", b"\n")

    def mark_timed_out(self) -> bool:
        """Return True for the first caller, which continues a job that has passed its time limit."""
        files.make_folder(self.path)
        return files.create(self.path / "timed-out", b"\n")

    def has_timed_out(self) -> bool:
        return files.is_listed(self.path / "timed-out")

    def mark_over(self) -> None:
        """Record that no process of this attempt works any more, which voids its claims."""
        files.remove(self._token)
        files.remove(self._reserve)
        if not self.is_over():
            files.create(self.path / "over", b"\n")

    def is_over(self) -> bool:
        return files.is_listed(self.path / "over")

    def counters(self) -> Counters:
        return sum((beat.counters for beat in self.heartbeats().values()), Counters())

    def gpu_hours(self) -> float:
        start = self.start()
        return start.gpu_hours(self.heartbeats().values()) if start else 0
