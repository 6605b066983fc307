"""The plan: how the input is cut into shards. It is fixed for the life of a run."""

from typing import Literal

import xxhash
from msgspec import Struct

from hpcbatch.spec.job import OutputFormat


class InputFile(Struct, frozen=True):
    name: str  # as error rows show it; moving the file does not change it
    size: int
    mtime_ns: int
    checksum: str
    encoding: str = "utf-8"


class Piece(Struct, frozen=True):
    """Consecutive rows of one input file.

    `start` and `end` are, by `kind`: byte offsets in a JSON Lines file, row groups of a Parquet file,
    or byte offsets in the run's spool, which holds the rows of files that cannot be read in slices.
    """

    kind: Literal["lines", "row_groups", "spool"]
    file: int
    start: int
    end: int
    first_row: int
    rows: int
    first_line: int
    checksum: str


class Shard(Struct, frozen=True):
    pieces: list[Piece]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def row_indexes(self) -> list[int]:
        return [piece.first_row + offset for piece in self.pieces for offset in range(piece.rows)]


class Plan(Struct, frozen=True):
    files: list[InputFile]
    shards: list[Shard]
    output_format: OutputFormat
    schema: bytes | None  # of the input columns, in Arrow's encoding; None from JSON Lines to JSON Lines

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)


def checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def file_checksum(path: str) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
