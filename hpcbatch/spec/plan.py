"""The plan: how the input is cut into shards. It is fixed for the life of a run."""

from typing import Literal

import xxhash
from msgspec import Struct

from hpcbatch.spec.job import OutputFormat, Task
from hpcbatch.spec.results import Columns

PieceKind = Literal["lines", "row_groups", "batches", "members", "spool"]


class InputFile(Struct, frozen=True):
    name: str  # as error rows show it; moving the file does not change it
    size: int
    mtime_ns: int
    checksum: str
    encoding: str = "utf-8"
    upstream_prefix: str | None = None  # set for a shard of another run: that run's output_prefix
    partitions: dict[str, str] = {}  # columns that its folders' names give


class Piece(Struct, frozen=True, omit_defaults=True):
    """Consecutive rows of one input file.

    `start` and `end` are row groups of a Parquet file, or else byte offsets: in a JSON Lines, Arrow or
    tar file, or in the run's spool, which holds the rows of files that cannot be read in slices.
    """

    kind: PieceKind
    file: int
    start: int
    end: int
    first_row: int
    rows: int
    first_line: int
    checksum: str
    skip: int = 0  # rows at the start of the span that belong to an earlier piece


class Shard(Struct, frozen=True):
    pieces: list[Piece]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def row_indexes(self) -> list[int]:
        return [piece.first_row + offset for piece in self.pieces for offset in range(piece.rows)]


class Whole(Struct, frozen=True):
    """The job that a trial is a sample of."""

    rows: int
    spool_bytes: int


class Plan(Struct, frozen=True, kw_only=True):
    task: Task
    output_format: OutputFormat
    added: Columns
    schema: bytes | None  # of the carried columns, in Arrow's encoding; None for JSON Lines output
    left_out: list[str]  # input columns that the output does not carry
    image_columns: list[str]
    features: list[str]  # what the job and its rows need of the engine
    text_is_prompt: bool
    is_batch: bool  # the input is in OpenAI's Batch format
    hub_revisions: dict[str, str] = {}  # the commit of each hf:// input
    whole: Whole | None = None
    files: list[InputFile]
    shards: list[Shard]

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
