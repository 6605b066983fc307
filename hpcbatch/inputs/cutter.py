"""Gathers the pieces that the readers cut into shards."""

import math
from typing import BinaryIO

from hpcbatch.inputs.explode import explode
from hpcbatch.inputs.rows import Rows, spool_rows
from hpcbatch.inputs.survey import Survey
from hpcbatch.spec.plan import Piece, PieceKind, Shard

MAX_SHARD_BYTES = 64 << 20


def choose_shard_rows(total_rows: int) -> int:
    """Small enough to spread a small job over many replicas; at most about 10,000 shards."""
    return max(4, round(math.sqrt(total_rows) / 2), math.ceil(total_rows / 10_000))


class Cutter:
    def __init__(self, shard_rows: int, spool: BinaryIO, survey: Survey, exploded: str | None = None) -> None:
        """Readers show `survey` the rows that they leave in place. It sees the spooled ones here."""
        self.shard_rows = shard_rows
        self.survey = survey
        self.allows_in_place = exploded is None
        self.file = 0  # the one that is being cut
        self.upstream_prefix: str | None = None
        self._exploded = exploded
        self.rows = 0
        self._spool = spool
        self._shards: list[Shard] = []
        self._open: list[Piece] = []
        self._open_rows = self._open_bytes = 0

    def is_full(self, rows: int, size: int) -> bool:
        """Would a piece of this size fill the open shard?"""
        return self._open_rows + rows >= self.shard_rows or self._open_bytes + size >= MAX_SHARD_BYTES

    @property
    def room(self) -> int:
        return self.shard_rows - self._open_rows

    def add_in_place(
        self,
        kind: PieceKind,
        span: tuple[int, int],
        *,
        rows: int,
        size: int,
        first_line: int,
        checksum: str,
        skip: int = 0,
    ) -> None:
        self.add(Piece(kind, self.file, *span, self.rows, rows, first_line, checksum, skip), size)

    def add_spooled(self, rows: Rows) -> None:
        for batch in explode(rows, self._exploded, self.upstream_prefix, MAX_SHARD_BYTES) if self._exploded else [rows]:
            self.survey.see_rows(batch)
            start = 0
            while start < len(batch):
                part = batch.take(range(start, min(len(batch), start + self.room)))
                self.add(spool_rows(self._spool, part, self.file, self.rows), part.size)
                start += len(part)

    def add(self, piece: Piece, size: int) -> None:
        if piece.rows > self.room:
            self._close()
        full = self.is_full(piece.rows, size)
        self._open.append(piece)
        self._open_rows += piece.rows
        self._open_bytes += size
        self.rows += piece.rows
        if full:
            self._close()

    def finish(self) -> list[Shard]:
        self._close()
        return self._shards

    def _close(self) -> None:
        if self._open:
            self._shards.append(Shard(self._open))
        self._open, self._open_rows, self._open_bytes = [], 0, 0
