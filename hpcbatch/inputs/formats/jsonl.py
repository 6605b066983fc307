"""JSON Lines. A plain file is cut into byte ranges, a block at a time, so that Python looks at few of the rows."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from hpcbatch.inputs.formats import compression, text
from hpcbatch.inputs.formats.base import Format
from hpcbatch.inputs.formats.json_document import JsonDocument, is_document
from hpcbatch.inputs.formats.json_rows import clean, lines_of, read_lines, read_row, refuse_other_encoding, spool_rows
from hpcbatch.inputs.planning.sharder import Sharder
from hpcbatch.inputs.planning.stats import InputStats
from hpcbatch.inputs.rows import TOO_LARGE, JsonRows, Rows
from hpcbatch.inputs.sources import Source
from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import Piece
from hpcbatch.spec.results import ProblemError

_BLOCK_BYTES = 1 << 18  # It stays in the CPU's cache for its several passes.


class JsonLines(Format):
    """A file of this name may also be a JSON document, which its first lines show."""

    name, suffixes, piece_kind = "jsonl", (".jsonl", ".ndjson", ".json"), "lines"
    family, has_json_rows = "JSON", True

    def encoding(self, job: Job, source: Source) -> str:
        refuse_other_encoding(source.path, encoding := super().encoding(job, source))
        return encoding

    def cut(self, job: Job, source: Source, encoding: str, sharder: Sharder) -> None:
        if job.read.format is None and is_document(source.path, encoding):
            JsonDocument().cut(job, source, encoding, sharder)
        elif sharder.allows_in_place and _has_plain_lines(source.path, encoding):
            _cut_range(source.path, encoding, sharder, (0, source.path.stat().st_size))
        else:
            lines = (None if isinstance(raw, int) else clean(raw) for raw in lines_of(source.path, encoding))
            spool_rows(((number, line) for number, line in enumerate(lines, 1) if line != b""), sharder)

    def is_read_in_place(self, job: Job, source: Source) -> bool:
        return not is_document(source.path, job.read.encoding or "utf-8")

    def is_divisible(self, job: Job, source: Source, encoding: str) -> bool:
        is_lines = job.read.format is not None or not is_document(source.path, encoding)
        return is_lines and _has_plain_lines(source.path, encoding)

    def cut_range(self, source: Source, encoding: str, sharder: Sharder, span: tuple[int, int]) -> int:
        return _cut_range(source.path, encoding, sharder, span)

    def read(self, path: Path, piece: Piece, encoding: str, positions: Sequence[int] | None) -> Rows | None:
        data = piece.read_from(path)
        return None if data is None else read_lines(data, piece.first_line, encoding, positions)


def _has_plain_lines(path: Path, encoding: str) -> bool:
    return not compression.codec_of(path) and "\n".encode(encoding) == b"\n"


def _cut_range(path: Path, encoding: str, sharder: Sharder, span: tuple[int, int]) -> int:
    with path.open("rb") as file:
        start, end = (_next_line_start(file, offset) for offset in span)
        digest, first_line = xxhash.xxh3_128(), 1
        lines = rows = size = 0

        def add_piece(next_line: int, gap: int = 0) -> None:
            nonlocal start, first_line, rows, size
            if rows:
                piece, whole = (start, start + size), digest.hexdigest()
                sharder.add_in_place("lines", piece, rows=rows, size=size, first_line=first_line, checksum=whole)
            start, first_line, rows, size = start + size + gap, next_line, 0, 0
            digest.reset()

        for block in _blocks(file, start, end):
            if isinstance(block, int):
                add_piece((lines := lines + 1) + 1, gap=block)
                sharder.add_spooled(JsonRows([b"{}"], [lines], problems={0: TOO_LARGE}))
                continue
            ends, filled = _scan_block(block, encoding, sharder.stats)
            view, at, taken = memoryview(block), 0, 0
            while taken < len(filled):
                count = min(sharder.room - rows, len(filled) - taken)
                line = int(filled[(taken := taken + count) - 1])
                digest.update(view[at : ends[line]])
                rows, size, at = rows + count, size + int(ends[line]) - at, int(ends[line])
                if sharder.is_full(rows, size):
                    add_piece(lines + line + 2)
            digest.update(view[at:])
            size, lines = size + len(block) - at, lines + len(ends)
        add_piece(lines + 1)
    return lines


def _next_line_start(file: BinaryIO, offset: int) -> int:
    file.seek(max(0, offset - 1))
    if offset:
        next(text.bounded_lines(file), None)
    return file.tell()


def _blocks(file: BinaryIO, start: int, end: int) -> Iterator[bytes | int]:
    """Yield blocks of whole lines, or a line's length if it is over the size limit."""
    while start < end:
        data = os.pread(file.fileno(), min(_BLOCK_BYTES, end - start), start)
        block: bytes | int = data[: data.rfind(b"\n") + 1]
        if not block:
            file.seek(start)
            block = next(text.bounded_lines(file), b"")
        if not block:
            raise OSError("it became shorter while it was read")
        yield block
        start += block if isinstance(block, int) else len(block)


def _scan_block(block: bytes, encoding: str, stats: InputStats) -> tuple[np.ndarray, np.ndarray]:
    """Return where each line ends, and which lines are not blank."""
    array = np.frombuffer(block, np.uint8)
    starts = _newlines(array[:-1]) + 1
    ends = np.append(starts, len(block))
    if not stats.columns:  # The first row usually shows all that the others could.
        _see(clean(block[: ends[0]]), encoding, stats)
    if encoding == "utf-8" and block[0] == ord("{") and (array[starts] == ord("{")).all() and stats.scan(block):
        return ends, np.arange(len(ends))
    lines = [clean(raw) for raw in block.split(b"\n")[: len(ends)]]
    for line in lines:
        _see(line, encoding, stats)
    return ends, np.flatnonzero([bool(line) for line in lines])


def _newlines(array: np.ndarray) -> np.ndarray:
    """Search eight bytes at a time, which halves the time of `flatnonzero`."""
    found = np.zeros(len(array) + -len(array) % 8, bool)
    np.equal(array, ord("\n"), out=found[: len(array)])
    words = np.flatnonzero(found.view(np.uint64) != 0)
    within = np.flatnonzero(found.view(np.uint64)[words].view(bool))
    return np.asarray(words[within // 8] * 8 + within % 8)


def _see(line: bytes, encoding: str, stats: InputStats) -> None:
    try:
        stats.see(read_row(line, encoding)[1])
    except ProblemError:
        return  # An error row, when its shard is read.
