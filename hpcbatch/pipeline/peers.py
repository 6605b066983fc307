"""Watches the heartbeats of all ranks that work on the run, by this process's clock alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from hpcbatch.spec.resources import Timeouts
from hpcbatch.store.attempts import Attempt, Heartbeat, RankState
from hpcbatch.store.claims import Owner
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import all_launches

Standing = RankState | Literal["silent", "missing"]
ACTIVE = ("starting", "loading", "working")


@dataclass(frozen=True)
class _Sighting:
    beat: Heartbeat
    since: float  # when its counter was first seen at this value


class Peers:
    """`survey` runs on one thread. The other methods may run on any: they read whole snapshots."""

    def __init__(self, folder: RunFolder, attempt: Attempt, timeouts: Timeouts, clock: Callable[[], float]) -> None:
        self._folder = folder
        self._own = (attempt.launch, attempt.number)
        self._timeouts = timeouts
        self._clock = clock
        self._began = self._surveyed = clock()
        self._sightings: dict[tuple[int, int, int], _Sighting] = {}
        self._over: set[tuple[int, int]] = set()
        self._unheard_since: dict[Owner, float] = {}

    def survey(self) -> None:
        now = self._clock()
        sightings = dict(self._sightings)
        for attempt in (attempt for launch in all_launches(self._folder) for attempt in launch.attempts()):
            key = (attempt.launch, attempt.number)
            if key != self._own and (key in self._over or attempt.is_over()):
                self._over.add(key)
                continue
            for rank, beat in attempt.heartbeats().items():
                last = sightings.get((*key, rank))
                if last is None or last.beat.counter != beat.counter:
                    sightings[*key, rank] = _Sighting(beat, self._clock())
        self._sightings = {key: seen for key, seen in sightings.items() if key[:2] not in self._over}
        # Silence is measured up to the last look, so that a pause of our own is not taken for theirs.
        self._surveyed = now

    def heartbeat(self, rank: int) -> Heartbeat | None:
        seen = self._sightings.get((*self._own, rank))
        return seen.beat if seen else None

    def standing(self, rank: int) -> Standing:
        """Of a rank of our own attempt."""
        if seen := self._sightings.get((*self._own, rank)):
            return self._standing(seen)
        return "missing" if self._surveyed - self._began > self._timeouts.join else "starting"

    def _standing(self, seen: _Sighting) -> Standing:
        is_still = self._surveyed - seen.since > self._timeouts.silence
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

    def active_replicas(self) -> int:
        """In all jobs on the run."""
        return sum(seen.beat.replicas for seen in self._sightings.values() if self._standing(seen) in ACTIVE)
