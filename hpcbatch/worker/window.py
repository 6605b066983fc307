"""The requests that are in the engine, kept where the warden can read them after a crash."""

import asyncio
import mmap
import struct
import time
from pathlib import Path
from typing import NamedTuple

_ENTRY = struct.Struct("??qq")  # in use, suspect, shard, row


class InFlight(NamedTuple):
    suspect: bool
    shard: int
    row: int


class Window:
    def __init__(self, size: int, board: Path) -> None:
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
            self.full_seconds += seconds * held / self._size

    async def room(self, max_company: int | None = None) -> None:
        """One caller at a time."""
        while not self.has_room(max_company):
            self._freed.clear()
            await self._freed.wait()

    def has_room(self, max_company: int | None) -> bool:
        held = self._size - len(self._free)
        if (max_company or self._limits) and held >= min([max_company or self._size, *self._limits.values()]):
            return False
        return held < self._size

    def enter(self, shard: int, row: int, max_company: int | None) -> int:
        self._account()
        place = self._free.pop()
        _ENTRY.pack_into(self._board, place * _ENTRY.size, True, max_company is not None, shard, row)
        if max_company is not None:
            self._limits[place] = max_company
        return place

    def leave(self, place: int) -> None:
        self._account()
        self._board[place * _ENTRY.size] = 0
        self._limits.pop(place, None)
        self._free.append(place)
        self._freed.set()


def read_board(board: Path) -> list[InFlight]:
    data = board.read_bytes() if board.exists() else b""
    return [InFlight(*entry) for in_use, *entry in _ENTRY.iter_unpack(data) if in_use]
