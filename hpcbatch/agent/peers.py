"""Watches the heartbeats of all ranks that work on the run. It never compares two hosts' clocks."""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from msgspec import structs

from hpcbatch.agent import heartbeat
from hpcbatch.agent.context import Node
from hpcbatch.agent.protocol import ReplicaName
from hpcbatch.store.attempts import Attempt
from hpcbatch.store.claims import Owner
from hpcbatch.store.heartbeats import Heartbeat, RankState
from hpcbatch.store.launches import all_launches

RankStatus = RankState | Literal["silent", "missing"]
ACTIVE = ("starting", "loading", "working")
SECONDS_TO_FLUSH = 12  # the time that a rank has to save its rows at a stop
_RANKS_PER_POLL = 16
_SECONDS_TO_LIST_A_LAUNCH = 2

Key = tuple[int, int, int]  # launch, attempt, rank


@dataclass(frozen=True)
class _Observation:
    beat: Heartbeat
    since: float  # when its counter was first seen at this value
    checked_at: float  # Silence is measured up to here, so that a pause of our own is not taken for theirs.
    is_reachable: bool  # It answered on its socket, and not only through the run folder.


def next_poll(age: float, began: float) -> float:
    """Return when to poll the run folder again, after a poll that `began` when the attempt was `age` seconds old.

    Polls are frequent at first, and take at most a twentieth of the time however slow the file system is.
    """
    return began + min(5, max(0.3, min(3, age / 40), 20 * (time.monotonic() - began)))


class Peers:
    """`poll` runs on one thread. The other methods may run on any: they read whole snapshots."""

    def __init__(self, node: Node) -> None:
        self._folder, self._attempt, self._clock = node.launch.folder, node.attempt, node.clock
        self._own = (node.attempt.launch, node.attempt.number)
        self._timeouts = node.job.timeouts
        self._began = self._polled = node.clock()  # when the last whole round began
        self._round: tuple[Iterator[tuple[Attempt, int]], float] | None = None
        self._ended: set[int] = set()
        self._observations: dict[Key, _Observation] = {}
        self._over: set[tuple[int, int]] = set()
        self._unknown_since: dict[Owner, float] = {}
        self._elsewhere: list[tuple[Attempt, int]] = []  # the ranks of other attempts
        self._next_listing = 0.0
        self._tokens: dict[tuple[int, int], bytes | None] = {}
        self._threads = ThreadPoolExecutor(_RANKS_PER_POLL + 1, "peers")  # A dead node takes seconds not to answer.

    def poll(self, *, whole: bool = False, always: int | None = None) -> None:
        """Check the next few ranks in turn, so that a poll's cost does not grow with their number.

        The rank `always` is looked at each time.
        """
        if whole or self._round is None:
            self._round = self._all_ranks(), self._clock()
        ranks, began = self._round
        self._round = None  # A fault of the file system ends it.
        due = list(itertools.islice(ranks, None if whole else _RANKS_PER_POLL))
        is_complete = whole or len(due) < _RANKS_PER_POLL
        self._observe([*due, (self._attempt, always)] if always is not None else due, self._read)
        if is_complete:
            self._polled = began
        else:
            self._round = ranks, began

    def any_works_on(self, own_rank: int) -> bool:
        """Ask the ranks of our own attempt that were heard of, without the run folder."""
        ranks = [key[2] for key in self._observations if key[:2] == self._own and key[2] != own_rank]
        self._observe([(self._attempt, rank) for rank in ranks], lambda attempt, rank, last: None)
        return any(self.status(rank) in ACTIVE for rank in ranks)

    def _observe(
        self, ranks: list[tuple[Attempt, int]], read: Callable[[Attempt, int, Heartbeat | None], Heartbeat | None]
    ) -> None:
        """Ask each rank, and `read` the heartbeat of one that does not answer."""
        attempts = {(attempt.launch, attempt.number, rank): attempt for attempt, rank in ranks}

        def observe(key: Key) -> _Observation | None:
            last, now, beat = self._observations.get(key), self._clock(), None
            if last and last.beat.state == "left":
                return last
            if last and self._status(last) != "silent":
                beat = heartbeat.ask(last.beat, self._tokens.get(key[:2]))
            is_reachable = beat is not None
            beat = beat or read(attempts[key], key[2], last.beat if last else None)
            if beat and (last is None or beat.counter > last.beat.counter):
                return _Observation(beat, self._clock(), now, is_reachable)
            return last and _Observation(last.beat, last.since, now, is_reachable)

        found = self._observations | dict(zip(attempts, self._threads.map(observe, attempts), strict=True))
        self._observations = {key: seen for key, seen in found.items() if seen and key[:2] not in self._over}

    def _read(self, attempt: Attempt, rank: int, last: Heartbeat | None) -> Heartbeat | None:
        beat = attempt.heartbeat(rank)
        if beat and (key := (attempt.launch, attempt.number)) not in self._tokens:
            self._tokens[key] = attempt.existing_token()
        if last and not (beat and beat.counter > last.counter) and attempt.has_left(rank):
            return structs.replace(last, counter=last.counter + 1, state="left")
        return beat

    def _all_ranks(self) -> Iterator[tuple[Attempt, int]]:
        yield from ((self._attempt, rank) for rank in self._attempt.beating_ranks())
        if self._clock() >= self._next_listing:
            self._list_other_attempts()
        yield from self._elsewhere

    def _list_other_attempts(self) -> None:
        launches, ranks = [each for each in all_launches(self._folder) if each.number not in self._ended], []
        for launch in launches:
            has_ended = launch.has_ended()
            for attempt in launch.attempts():
                if (key := (attempt.launch, attempt.number)) == self._own or key in self._over:
                    continue
                if attempt.is_over():
                    self._over.add(key)
                else:
                    has_ended = False
                    ranks += [(attempt, rank) for rank in attempt.beating_ranks()]
            if has_ended:
                self._ended.add(launch.number)
        waiting = sum(launch.number not in self._ended for launch in launches)
        self._elsewhere, self._next_listing = ranks, self._clock() + _SECONDS_TO_LIST_A_LAUNCH * waiting

    def heartbeat(self, rank: int) -> Heartbeat | None:
        seen = self._observations.get((*self._own, rank))
        return seen.beat if seen else None

    def status(self, rank: int) -> RankStatus:
        if seen := self._observations.get((*self._own, rank)):
            return self._status(seen)
        return "missing" if self._polled - self._began > self._timeouts.join else "starting"

    def _status(self, seen: _Observation) -> RankStatus:
        is_still = seen.checked_at - seen.since > self._timeouts.silence
        return "silent" if is_still and seen.beat.state != "left" else seen.beat.state

    def is_dead(self, owner: Owner) -> bool:
        if owner[:2] in self._over:
            return True
        seen = self._observations.get(owner[:3])
        if seen is None:
            if owner not in self._unknown_since:
                self._unknown_since[owner], self._next_listing = self._clock(), 0
            return self._polled - self._unknown_since[owner] > self._timeouts.silence
        has_ended = owner.serial < seen.beat.serials_issued and owner.serial not in seen.beat.serials_alive
        return has_ended or self._status(seen) in ("silent", "left")

    def held_by_others(self, own_rank: int) -> set[int]:
        others = (seen for key, seen in self._observations.items() if key != (*self._own, own_rank))
        return {shard for seen in others if self._status(seen) in ACTIVE for shard in seen.beat.held}

    def lenders(self, own_rank: int) -> dict[str, int]:
        others = (seen for key, seen in self._observations.items() if key != (*self._own, own_rank))
        working = (seen for seen in others if seen.is_reachable and self._status(seen) == "working")
        return {name: count for seen in working for name, count in seen.beat.lenders.items()}

    def exchange(self, lender: ReplicaName, message: bytes) -> bytes | None:
        if seen := self._observations.get(lender[:3]):
            return heartbeat.exchange(seen.beat, self._tokens.get(lender[:2]), lender.position, message)
        return None

    def active_replicas(self) -> int:
        return sum(seen.beat.replicas for seen in self._observations.values() if self._status(seen) in ACTIVE)
