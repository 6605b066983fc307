"""Watches the heartbeats of all ranks that work on the run, by this process's clock alone."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from hpcbatch.spec.resources import Timeouts
from hpcbatch.store.attempts import Attempt
from hpcbatch.store.beats import Heartbeat, RankState
from hpcbatch.store.claims import Owner
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import all_launches

Standing = RankState | Literal["silent", "missing"]
ACTIVE = ("starting", "loading", "working")
SECONDS_TO_FLUSH = 12  # that a rank has for saving its rows at a stop
_LOOKS_A_SURVEY = 16


@dataclass(frozen=True)
class _Sighting:
    beat: Heartbeat
    since: float  # when its counter was first seen at this value
    looked_at: float  # Silence is measured up to here, so that a pause of our own is not taken for theirs.


class Peers:
    """`survey` runs on one thread. The other methods may run on any: they read whole snapshots."""

    def __init__(self, folder: RunFolder, attempt: Attempt, timeouts: Timeouts, clock: Callable[[], float]) -> None:
        self._folder = folder
        self._attempt = attempt
        self._own = (attempt.launch, attempt.number)
        self._timeouts = timeouts
        self._clock = clock
        self._began = self._surveyed = clock()  # when the last whole round began
        self._round: tuple[Iterator[tuple[Attempt, int] | None], float] | None = None
        self._ended: set[int] = set()
        self._sightings: dict[tuple[int, int, int], _Sighting] = {}
        self._over: set[tuple[int, int]] = set()
        self._unheard_since: dict[Owner, float] = {}

    def survey(self, *, whole: bool = False, always: int | None = None) -> None:
        """Goes on round the ranks where the last survey stopped, so that its cost does not grow with their number.

        The rank `always` is looked at each time.
        """
        sightings = dict(self._sightings)
        if whole or self._round is None:
            self._round = self._go_round(), self._clock()
        places, began = self._round
        due = list(itertools.islice(places, None if whole else _LOOKS_A_SURVEY))
        is_complete = whole or len(due) < _LOOKS_A_SURVEY
        for attempt, rank in filter(None, [*due, None if always is None else (self._attempt, always)]):
            key, now = (attempt.launch, attempt.number, rank), self._clock()
            last = sightings.get(key)
            beat = last.beat if last and last.beat.state == "left" else attempt.heartbeat(rank)
            if beat and (last is None or last.beat.counter != beat.counter):
                sightings[key] = _Sighting(beat, self._clock(), now)
            elif last:
                sightings[key] = _Sighting(last.beat, last.since, now)
        self._sightings = {key: seen for key, seen in sightings.items() if key[:2] not in self._over}
        if is_complete:
            self._round, self._surveyed = None, began

    def _go_round(self) -> Iterator[tuple[Attempt, int] | None]:
        """Each rank that may be at work. None stands for a look at a launch."""
        yield from ((self._attempt, rank) for rank in self._attempt.beating_ranks())
        for launch in all_launches(self._folder):
            if launch.number in self._ended:
                continue
            has_ended = launch.has_ended()
            for attempt in launch.attempts():
                if (key := (attempt.launch, attempt.number)) == self._own or key in self._over:
                    continue
                if attempt.is_over():
                    self._over.add(key)
                else:
                    has_ended = False
                    yield from ((attempt, rank) for rank in attempt.beating_ranks())
            if has_ended:
                self._ended.add(launch.number)
            yield None

    @property
    def count(self) -> int:
        """Of the ranks that were heard of, in all jobs on the run."""
        return len(self._sightings)

    def heartbeat(self, rank: int) -> Heartbeat | None:
        seen = self._sightings.get((*self._own, rank))
        return seen.beat if seen else None

    def standing(self, rank: int) -> Standing:
        """Of a rank of our own attempt."""
        if seen := self._sightings.get((*self._own, rank)):
            return self._standing(seen)
        return "missing" if self._surveyed - self._began > self._timeouts.join else "starting"

    def _standing(self, seen: _Sighting) -> Standing:
        is_still = seen.looked_at - seen.since > self._timeouts.silence
        return "silent" if is_still and seen.beat.state != "left" else seen.beat.state

    def is_getting_ready(self, rank: int) -> bool:
        """Its share is left alone meanwhile."""
        in_time = self._surveyed - self._began < self._timeouts.join + self._timeouts.load
        return in_time and self.standing(rank) in ("starting", "loading")

    def is_dead(self, owner: Owner) -> bool:
        if owner[:2] in self._over:
            return True
        seen = self._sightings.get(owner[:3])
        if seen is None:
            return self._surveyed - self._unheard_since.setdefault(owner, self._clock()) > self._timeouts.silence
        has_ended = owner.serial < seen.beat.serials_issued and owner.serial not in seen.beat.serials_alive
        return has_ended or self._standing(seen) in ("silent", "left")

    def held_by_others(self, own_rank: int) -> set[int]:
        """As their heartbeats say, which spares a look at each claim."""
        others = (seen for key, seen in self._sightings.items() if key != (*self._own, own_rank))
        return {shard for seen in others if self._standing(seen) in ACTIVE for shard in seen.beat.held}

    def active_replicas(self) -> int:
        """In all jobs on the run."""
        return sum(seen.beat.replicas for seen in self._sightings.values() if self._standing(seen) in ACTIVE)
