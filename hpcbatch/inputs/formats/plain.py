"""Plain text. Each line that is not blank is a row, in the column `text`."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from hpcbatch.inputs.formats import text
from hpcbatch.inputs.formats.base import Format
from hpcbatch.inputs.planning.sharder import Sharder
from hpcbatch.inputs.rows import TOO_LARGE, TableRows
from hpcbatch.inputs.sources import Source
from hpcbatch.spec.job import Job
from hpcbatch.spec.results import Problem


class Text(Format):
    name, suffixes, family, rank = "text", (".txt", ".text"), "text", 3

    def cut(self, job: Job, source: Source, encoding: str, sharder: Sharder) -> None:
        lines = _lines(source.path, encoding)
        for batch in sharder.batches(lines, lambda row: len(row[1]) if isinstance(row[1], str) else 0):
            column = pa.array([line if isinstance(line, str) else None for _, line in batch], pa.string())
            problems = {position: line for position, (_, line) in enumerate(batch) if isinstance(line, Problem)}
            sharder.add_spooled(
                TableRows(pa.table({"text": column}), [number for number, _ in batch], problems=problems)
            )


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, str | Problem]]:
    with text.open_text(path, encoding, newline=None) as stream:
        for number, raw in enumerate(text.bounded_lines(stream), 1):
            if isinstance(raw, int):
                yield number, TOO_LARGE
            elif (line := raw.removeprefix("\ufeff").rstrip("\n\x1a")).strip():
                yield number, line
