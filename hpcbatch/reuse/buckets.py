"""Sorts more bytes than fit in memory into numbered files."""

from collections import defaultdict
from pathlib import Path

import pyarrow as pa

from hpcbatch.store import files

_MOST_BYTES_WAITING = 64 << 20


class Buckets:
    """Each bucket is a zstd file, named NUMBER.zst."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._waiting: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._size = 0

    def add(self, bucket: int, data: bytes) -> None:
        self._waiting[bucket] += data
        self._size += len(data)
        if self._size > _MOST_BYTES_WAITING:
            self.flush()

    def flush(self) -> None:
        for bucket, data in self._waiting.items():
            with self._path(bucket).open("ab") as file:
                file.write(pa.compress(data, "zstd"))
        self._waiting.clear()
        self._size = 0

    def read(self, bucket: int) -> bytes:
        """Call `flush` first."""
        with files.ignoring_absence(), self._path(bucket).open("rb") as file:
            return files.lines(file, is_compressed=True).read()
        return b""

    def _path(self, bucket: int) -> Path:
        return self._folder / f"{bucket}.zst"
