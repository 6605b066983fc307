"""Plain text. Each line that is not blank is a row, in the column `text`."""

from pathlib import Path

import pyarrow as pa

from hpcbatch.inputs.formats import text
from hpcbatch.inputs.planning.sharder import Sharder
from hpcbatch.inputs.rows import TOO_LARGE, Rows
from hpcbatch.spec.results import Problem


def cut_text(path: Path, encoding: str, sharder: Sharder) -> None:
    batch: dict[int, str | Problem] = {}
    size = 0
    with text.open_text(path, encoding, newline=None) as stream:
        for number, raw in enumerate(text.bounded_lines(stream), 1):
            if isinstance(raw, int):
                batch[number] = TOO_LARGE
            elif (line := raw.removeprefix("\ufeff").rstrip("\n\x1a")).strip():
                batch[number] = text.undecodable(encoding) if text.is_undecodable(line) else line
                size += len(line)
            if sharder.is_full(len(batch), size):
                sharder.add_spooled(_to_rows(batch))
                batch, size = {}, 0
    sharder.add_spooled(_to_rows(batch))


def _to_rows(batch: dict[int, str | Problem]) -> Rows:
    column = pa.array([line if isinstance(line, str) else None for line in batch.values()], pa.string())
    problems = {position: line for position, line in enumerate(batch.values()) if isinstance(line, Problem)}
    return Rows(pa.table({"text": column}), list(batch), problems=problems)
