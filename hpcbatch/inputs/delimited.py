"""CSV and TSV. Every cell stays text."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from hpcbatch.errors import JobError
from hpcbatch.inputs import text
from hpcbatch.inputs.cutter import Cutter
from hpcbatch.inputs.rows import MAX_ROW_BYTES, TOO_LARGE, Rows
from hpcbatch.inputs.templates import plain_name
from hpcbatch.spec.job import ReadSettings
from hpcbatch.spec.results import Problem

_DELIMITERS = ",;\t|"
_RECORDS_TO_SNIFF = 50
_OVER_THE_LIMIT = "\ud800"  # stands for such a line: decoding never gives it


@dataclass(frozen=True)
class _Record:
    line: int
    cells: list[str]
    problem: Problem | None = None


def cut_csv(path: Path, encoding: str, cutter: Cutter, settings: ReadSettings, wanted: set[str]) -> None:
    """`wanted` holds the plain names of the columns that the prompt uses: they mark the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with text.open_text(path, encoding, newline="") as stream:
        lines = (f"{_OVER_THE_LIMIT}\n" if isinstance(line, int) else line for line in text.bounded_lines(stream))
        head, size = [], 0
        for line in itertools.islice(lines, 2000 + (settings.header_line or 0)):
            head.append(line)
            if (size := size + len(line)) > MAX_ROW_BYTES:
                break
        delimiter, header = _find_header(path, head, settings, wanted)
        if header is None:
            return
        batch: list[_Record] = []
        size = 0
        # Typed as "a, b, c": there the space belongs to the delimiter, and not to the value.
        spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
        records = _records(itertools.chain(head, lines), delimiter, header.line, spaced)
        schema = pa.schema([(name, pa.string()) for name in _column_names(path, next(records).cells)])
        for record in records:
            batch.append(record)
            size += sum(map(len, record.cells))
            if cutter.is_full(len(batch), size):
                cutter.add_spooled(_to_rows(batch, schema, encoding))
                batch, size = [], 0
        cutter.add_spooled(_to_rows(batch, schema, encoding))


def _records(lines: Iterable[str], delimiter: str, first_line: int, spaced: bool = False) -> Iterator[_Record]:
    """Skips empty records. A stray quote spoils its own line only, not all lines up to the next quote."""
    source = enumerate(itertools.islice(lines, first_line - 1, None), first_line)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while item := again.popleft() if again else next(source, None):
            taken.append(item)
            yield item[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
                if _OVER_THE_LIMIT in (joined := "".join(cells)) or len(joined) > MAX_ROW_BYTES:
                    yield _Record(taken[0][0], [], TOO_LARGE)
                elif joined.strip(" \t\x1a"):
                    yield _Record(taken[0][0], cells)
                taken.clear()
            return
        except csv.Error:
            number, line = taken[0]
            problem = "a cell's quotes do not pair up; put the cell in quotes, and double each quote in it"
            start = line[:120].strip().encode(errors="replace").decode()
            yield _Record(number, [], Problem("malformed_row", f"{problem}. The line starts: {start}"))
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _find_header(path: Path, head: list[str], settings: ReadSettings, wanted: set[str]) -> tuple[str, _Record | None]:
    """The delimiter and first record that name the most wanted columns, and fit the rows below best."""
    first_line = settings.header_line or 1
    delimiters = settings.delimiter or ("\t,;|" if ".tsv" in path.name.lower() else _DELIMITERS)
    if head and (hint := re.fullmatch(r'"?sep=(.)"?[\r\n]*', head[0], re.IGNORECASE)):  # Excel's
        delimiters, first_line = settings.delimiter or hint[1], max(2, first_line)

    best: tuple[tuple[int, bool, bool], str, _Record | None] = ((-1, False, False), delimiters[0], None)
    for delimiter in delimiters:
        records = list(itertools.islice(_records(head, delimiter, first_line), _RECORDS_TO_SNIFF))
        widths = Counter(len(record.cells) for record in records if record.cells)
        for position, record in enumerate(records[: 1 if settings.header_line else None]):
            named = len(wanted & {plain_name(cell) for cell in record.cells})
            if record.cells and (named or position == 0):
                # A title can be a column's name too, but it fills one cell of a wider table.
                filled = sum(bool(cell.strip()) for cell in record.cells)
                score = (min(named, 1), filled > 1, len(record.cells) >= widths.most_common(1)[0][0])
                if score > best[0]:
                    best = (score, delimiter, record)
    return best[1], best[2]


def _column_names(path: Path, cells: list[str]) -> list[str]:
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        name = cell.encode(errors="replace").decode().strip() or f"column_{number}"
        if name in names:
            raise JobError(f"The header of {path} has the column '{name}' twice. Rename one of them.")
        names.append(name)
    return names


def _to_rows(batch: list[_Record], schema: pa.Schema, encoding: str) -> Rows:
    width = len(schema)
    problems: dict[int, Problem] = {}
    table: list[list[str | None]] = []
    for position, record in enumerate(batch):
        cells, problem = record.cells, record.problem
        if any(map(text.is_undecodable, cells)):
            cells, problem = [], text.undecodable(encoding)
        elif any(cell.strip() for cell in cells[width:]):
            problem = Problem(
                "malformed_row",
                f"{len(cells)} cells, where the header has {width}; put quotes around a cell that holds "
                "the delimiter, or set read.delimiter",
            )
        if problem:
            problems[position] = problem
        table.append([*cells[:width], *[None] * (width - len(cells))])
    columns = [pa.array([row[index] for row in table], pa.string()) for index in range(width)]
    return Rows(pa.table(columns, schema=schema), [record.line for record in batch], problems=problems)
