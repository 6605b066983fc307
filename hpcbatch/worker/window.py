"""Limits the number of requests in an engine, and keeps their rows in the in-flight table."""

import asyncio
import time
from pathlib import Path

from hpcbatch.agent.replicas.in_flight import InFlightTable


class Window:
    def __init__(self, size: int, table: Path) -> None:
        self._table = InFlightTable(table, size)
        self._size = size
        self._free = list(range(size))
        self._limits: dict[int, int] = {}  # by slot: the highest concurrency that the suspect row there allows
        self._freed = asyncio.Event()
        self._changed_at = time.monotonic()
        self.busy_seconds = self.full_seconds = 0.0

    def has_room(self, max_concurrency: int | None = None) -> bool:
        held = self._size - len(self._free)
        if max_concurrency or self._limits:
            return held < min([self._size, max_concurrency or self._size, *self._limits.values()])
        return held < self._size

    @property
    def free_slots(self) -> int:
        return len(self._free) if self.has_room() else 0

    async def wait_for_room(self, max_concurrency: int | None = None) -> None:
        while not self.has_room(max_concurrency):
            self._freed.clear()
            await self._freed.wait()

    def enter(self, shard: int, row: int, max_concurrency: int | None = None) -> int:
        self._count_seconds()
        slot = self._free.pop()
        self._table.fill(slot, max_concurrency is not None, shard, row)
        if max_concurrency is not None:
            self._limits[slot] = max_concurrency
        return slot

    def leave(self, slot: int) -> None:
        self._count_seconds()
        self._table.clear(slot)
        self._limits.pop(slot, None)
        self._free.append(slot)
        self._freed.set()

    def _count_seconds(self) -> None:
        now = time.monotonic()
        seconds, self._changed_at = now - self._changed_at, now
        if held := self._size - len(self._free):
            self.busy_seconds += seconds
            self.full_seconds += seconds * held / self._size
