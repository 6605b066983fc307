"""Limits the number of requests in an engine, and keeps their rows in the in-flight table."""

from pathlib import Path
from time import monotonic

from hpcbatch.agent.replicas.in_flight import InFlightTable
from hpcbatch.store.heartbeats import Counters


class Window:
    def __init__(self, size: int, table: Path | None) -> None:
        self._table = InFlightTable(table, size)
        self.size = size
        self._free = list(range(size))
        self._limits: dict[int, int] = {}  # by slot: the highest concurrency that the suspect row there allows
        # Each start of a span is subtracted, and its end added.
        self._slot_seconds = self._busy_seconds = 0.0

    def has_room(self, max_concurrency: int | None = None) -> bool:
        held = self.size - len(self._free)
        if max_concurrency or self._limits:
            return held < min([self.size, max_concurrency or self.size, *self._limits.values()])
        return held < self.size

    @property
    def free_slots(self) -> int:
        return len(self._free) if self.has_room() else 0

    def enter(self, shard: int, row: int, max_concurrency: int | None = None) -> int:
        self._slot_seconds -= (now := monotonic())
        if len(self._free) == self.size:
            self._busy_seconds -= now
        slot = self._free.pop()
        self._table.fill(slot, max_concurrency is not None, shard, row)
        if max_concurrency is not None:
            self._limits[slot] = max_concurrency
        return slot

    def leave(self, slot: int) -> None:
        self._table.clear(slot)
        if self._limits:
            self._limits.pop(slot, None)
        self._free.append(slot)
        self._slot_seconds += (now := monotonic())
        if len(self._free) == self.size:
            self._busy_seconds += now

    @property
    def has_suspects(self) -> bool:
        return bool(self._limits)

    def enter_all(self, shard: int, rows: list[int]) -> list[int]:
        """For rows that are no suspects. There must be at least one."""
        self._slot_seconds -= len(rows) * (now := monotonic())
        if len(self._free) == self.size:
            self._busy_seconds -= now
        slots, self._free = self._free[-len(rows) :], self._free[: -len(rows)]
        for slot, row in zip(slots, rows, strict=True):
            self._table.fill(slot, False, shard, row)
        return slots

    def leave_all(self, slots: list[int]) -> None:
        for slot in slots:
            self._table.clear(slot)
        self._free += slots
        self._slot_seconds += len(slots) * (now := monotonic())
        if slots and len(self._free) == self.size:
            self._busy_seconds += now

    def seconds(self) -> Counters:
        """Return how long the window has held any request, and the same weighted by how full it was."""
        held, now = self.size - len(self._free), monotonic()
        return Counters(
            busy_seconds=self._busy_seconds + (now if held else 0),
            full_seconds=(self._slot_seconds + held * now) / self.size,
        )
