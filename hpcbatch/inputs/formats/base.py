"""What an input format is: how its files are known, cut into pieces, and read back."""

import contextlib
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import pyarrow as pa

from hpcbatch.errors import JobError
from hpcbatch.inputs.formats import compression, text
from hpcbatch.inputs.planning.sharder import Sharder
from hpcbatch.inputs.rows import Rows
from hpcbatch.inputs.sources import Source
from hpcbatch.spec.job import InputFormat, Job
from hpcbatch.spec.plan import Piece
from hpcbatch.spec.prompt import MediaKind


class Format:
    """The defaults are for a text file whose rows are copied into the run's spool."""

    name: ClassVar[InputFormat]
    suffixes: ClassVar[tuple[str, ...]] = ()
    family: ClassVar[str] = "Parquet, Arrow or CSV"  # One job's files are of one family, which types its rows alike.
    has_json_rows: ClassVar[bool] = False  # Else its rows are Arrow tables.
    rank: ClassVar[int] = 0  # In a folder, the files with the lowest rank hold the rows.
    media: ClassVar[MediaKind | None] = None  # If set, each file is a row, with its path in this column.
    piece_kind: ClassVar[str | None] = None  # `Piece.kind` for the rows that are read in place

    def encoding(self, job: Job, source: Source) -> str:
        return job.read.encoding or text.encoding_of(source.path)

    def estimate_rows(self, source: Source) -> int:
        return text.estimate_lines(source.path)

    def cut(self, job: Job, source: Source, encoding: str, sharder: Sharder) -> None:
        """Pass all of the file's rows to the sharder."""
        raise NotImplementedError

    def is_read_in_place(self, job: Job, source: Source) -> bool:
        """Whether planning is sure to copy none of the file, if that is not compressed."""
        return False

    def is_divisible(self, job: Job, source: Source, encoding: str) -> bool:
        """Whether several processes can each plan a range of the file's bytes, with `cut_range`."""
        return False

    def cut_range(self, source: Source, encoding: str, sharder: Sharder, span: tuple[int, int]) -> int:
        """Add the rows whose lines start within `span`, numbered from 1. Return the number of lines."""
        raise NotImplementedError

    def read(self, path: Path, piece: Piece, encoding: str, positions: Sequence[int] | None) -> Rows | None:
        """Return those of the rows of a piece in its file, or None if the file has changed since it was planned."""
        raise NotImplementedError

    def partitions(self, source: Source) -> dict[str, str]:
        """Return the columns that the file's path gives to all of its rows."""
        return {}


class BinaryFormat(Format):
    def encoding(self, job: Job, source: Source) -> str:
        return "utf-8"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, FileNotFoundError) as error:
        raise JobError(f"Cannot read the input {path}: {error.strerror}.") from None
    except (OSError, pa.ArrowException, UnicodeError, tarfile.TarError, *compression.ERRORS) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # A fault of the storage, not of the file.
        raise JobError(
            f"Cannot read {path}: {error}\nIf it is damaged or cut short, copy it again. Otherwise, set "
            "read.format or read.encoding to what it is."
        ) from None
