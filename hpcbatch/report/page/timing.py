"""Puts all attempts on one axis of time, without the waits between them."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from hpcbatch.report.history import Snapshot
from hpcbatch.store.heartbeats import Timeline

Numbers: TypeAlias = npt.NDArray[np.float64]
_MOST_STEPS = 150
_LEAST_SECONDS_PER_STEP = 2


@dataclass(frozen=True)
class PlacedAttempt:
    snapshot: Snapshot
    begins: float
    ends: float
    timelines: dict[int, Timeline]

    @property
    def ranks_begin(self) -> float:
        return self.begins + self.snapshot.start.planning_seconds

    @property
    def versions(self) -> dict[str, str]:
        return next((each.versions for each in self.timelines.values()), {})


def lay_out(snapshots: list[Snapshot]) -> list[PlacedAttempt]:
    """Attempts that ran side by side overlap. A host's wrong clock would only shift the picture."""
    placed, waited, end = [], 0.0, 0.0
    for snapshot in snapshots:
        waited += max(0, snapshot.began_at - waited - end)
        timelines = {rank: each for rank in snapshot.beats if (each := snapshot.attempt.timeline(rank))}
        begins = snapshot.began_at - waited
        ends = begins + snapshot.seconds
        placed.append(PlacedAttempt(snapshot, begins, ends, timelines))
        end = max(end, ends)
    return placed


def total_seconds(attempts: list[PlacedAttempt]) -> float:
    return max([1, *(each.ends for each in attempts)])


def throughput(attempts: list[PlacedAttempt]) -> tuple[Numbers, dict[str, Numbers]]:
    """Return the edges of equal steps, and the rates within each."""
    total = total_seconds(attempts)
    edges = np.linspace(0, total, 1 + max(1, min(_MOST_STEPS, int(total / _LEAST_SECONDS_PER_STEP))))
    rows, tokens = np.zeros_like(edges), np.zeros_like(edges)
    for attempt in attempts:
        for timeline in attempt.timelines.values():
            seconds = [attempt.ranks_begin + point.seconds for point in timeline.points]
            rows += np.interp(edges, seconds, [point.rows for point in timeline.points])
            tokens += np.interp(edges, seconds, [point.tokens for point in timeline.points])
    step = np.diff(edges)
    return edges, {"Tokens a second": np.diff(tokens) / step, "Rows a second": np.diff(rows) / step}
