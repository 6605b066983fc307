"""The in-flight table: a memory-mapped file with the rows that are in an engine. It outlasts the engine's crash."""

import mmap
import struct
from pathlib import Path
from typing import NamedTuple

_ENTRY = struct.Struct("??qq")  # in use, suspect, shard, row
NO_ROW = -1  # for a request of our own


class InFlight(NamedTuple):
    is_suspect: bool
    shard: int
    row: int


class InFlightTable:
    def __init__(self, path: Path | None, slots: int) -> None:
        if path is None:  # No other process reads it.
            self._memory = mmap.mmap(-1, slots * _ENTRY.size)
            return
        path.write_bytes(bytes(slots * _ENTRY.size))
        with path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)

    def fill(self, slot: int, is_suspect: bool, shard: int, row: int) -> None:
        _ENTRY.pack_into(self._memory, slot * _ENTRY.size, True, is_suspect, shard, row)

    def clear(self, slot: int) -> None:
        self._memory[slot * _ENTRY.size] = 0


def read_in_flight(path: Path) -> list[InFlight]:
    data = path.read_bytes() if path.exists() else b""
    return [InFlight(*entry) for in_use, *entry in _ENTRY.iter_unpack(data) if in_use]
