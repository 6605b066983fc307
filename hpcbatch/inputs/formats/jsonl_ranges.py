"""Cuts plain JSON Lines into byte ranges, a block at a time. Python looks at few of the rows."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from hpcbatch.inputs.formats import text
from hpcbatch.inputs.formats.jsonl import clean, read_row
from hpcbatch.inputs.planning.sharder import Sharder
from hpcbatch.inputs.planning.stats import InputStats
from hpcbatch.inputs.rows import TOO_LARGE, Rows
from hpcbatch.spec.results import ProblemError

_BLOCK_BYTES = 1 << 18  # It stays in the CPU's cache for its several passes.


def cut_range(path: Path, encoding: str, sharder: Sharder, span: tuple[int, int]) -> int:
    """Add the lines that start within `span`, numbered from 1. Return their count."""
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
                sharder.add_spooled(Rows([b"{}"], [lines], problems={0: TOO_LARGE}))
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
