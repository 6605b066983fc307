"""The requests that are in the engine, kept where the warden can read them after a crash."""

import asyncio
import mmap
import struct
import time
from pathlib import Path
from typing import NamedTuple

from hpcbatch.pipeline.cache_budget import CacheBudget

_ENTRY = struct.Struct("??qq")  # in use, suspect, shard, row


class InFlight(NamedTuple):
    suspect: bool
    shard: int
    row: int


class Window:
    def __init__(self, size: int, board: Path, budget: CacheBudget | None = None) -> None:
        self.budget = budget
        self._sizes = [(0, 0)] * size  # by place, as the budget was told
        board.write_bytes(bytes(size * _ENTRY.size))
        with board.open("r+b") as file:
            self._board = mmap.mmap(file.fileno(), 0)
        self._size = size
        self._free = list(range(size))
        self._limits: dict[int, int] = {}  # by place: the most company that the suspect there may have
        self._freed = asyncio.Event()
        self._changed_at = time.monotonic()
        self.busy_seconds = self.full_seconds = 0.0

    def _account(self) -> None:
        now = time.monotonic()
        seconds, self._changed_at = now - self._changed_at, now
        if held := self._size - len(self._free):
            self.busy_seconds += seconds
            share = held / self._size
            self.full_seconds += seconds * (min(1, max(share, self.budget.fullness())) if self.budget else share)

    async def room(self, max_company: int | None = None) -> None:
        """One caller at a time."""
        while not self.has_room(max_company):
            self._freed.clear()
            await self._freed.wait()

    def has_room(self, max_company: int | None) -> bool:
        held = self._size - len(self._free)
        if (max_company or self._limits) and held >= min([max_company or self._size, *self._limits.values()]):
            return False
        return held < self._size and (self.budget is None or self.budget.has_room())

    def enter(self, shard: int, row: int, max_company: int | None, sizes: tuple[int, int] | None = None) -> int:
        """`sizes` are the tokens of the prompt, and the most that the answer may have."""
        self._account()
        place = self._free.pop()
        _ENTRY.pack_into(self._board, place * _ENTRY.size, True, max_company is not None, shard, row)
        if max_company is not None:
            self._limits[place] = max_company
        if self.budget:
            self._sizes[place] = sizes or (0, 0)
            self.budget.enter(*self._sizes[place])
        return place

    def leave(self, place: int) -> None:
        self._account()
        self._board[place * _ENTRY.size] = 0
        self._limits.pop(place, None)
        self._free.append(place)
        if self.budget:
            self.budget.leave(*self._sizes[place])
        self._freed.set()


def read_board(board: Path) -> list[InFlight]:
    data = board.read_bytes() if board.exists() else b""
    return [InFlight(*entry) for in_use, *entry in _ENTRY.iter_unpack(data) if in_use]
