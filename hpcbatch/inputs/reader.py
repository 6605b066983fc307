"""Reads a shard, checking it against the plan."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from hpcbatch.errors import JobError
from hpcbatch.inputs.formats import FORMATS
from hpcbatch.inputs.rows import Rows
from hpcbatch.inputs.spool import unspool
from hpcbatch.prompts.overrides import PER_RUN_SETTINGS
from hpcbatch.prompts.templates import plain_name
from hpcbatch.spec.plan import Piece, Plan
from hpcbatch.spec.results import SKIPPED, Problem
from hpcbatch.spec.row import Row


class InputChangedError(JobError):
    pass


@dataclass(frozen=True)
class Reader:
    plan: Plan
    paths: Sequence[Path]  # where the plan's files lie now
    spool: Path

    def read_shard(
        self, shard: int, positions: Sequence[int] | None = None
    ) -> tuple[list[Row], list[bytes] | pa.Table]:
        """Return the rows, and the input columns that the output carries, ready for its format."""
        schema = pa.ipc.read_schema(pa.py_buffer(self.plan.schema)) if self.plan.schema else None
        rows, lines, tables = list[Row](), [], []
        for raw in self.read_pieces(shard, positions):
            values = raw.values()
            if schema is not None:
                tables.append(raw.as_table(values, schema))
            else:
                lines += raw.as_lines(values, set(self.plan.left_out))
            starts = {number: f"{self.plan.files[number].name}, {raw.unit} " for number in set(raw.files)}
            locations = [f"{starts[number]}{line}" for number, line in zip(raw.files, raw.lines, strict=True)]
            rows += (made := list(map(Row, raw.indexes, raw.files, locations, values)))
            for position, problem in raw.problems.items():
                made[position].values, made[position].problem = None, problem
            if any(self.plan.files[number].upstream_prefix is not None for number in starts):
                for row in made:
                    if row.values is not None and (prefix := self.plan.files[row.file].upstream_prefix) is not None:
                        apply_upstream(row, row.values, prefix)
        return rows, lines if schema is None else pa.concat_tables(tables)

    def read_pieces(self, shard: int, positions: Sequence[int] | None = None) -> Iterator[Rows]:
        """`positions` are those of the wanted rows in the shard, rising."""
        start = 0
        for piece in self.plan.shards[shard].pieces:
            own = positions and [at - start for at in positions if start <= at < start + piece.rows]
            if own is None or own:
                yield self.read_piece(piece, own)
            start += piece.rows

    def read_piece(self, piece: Piece, positions: Sequence[int] | None = None) -> Rows:
        path = self.spool / piece.spool if piece.spool else self.paths[piece.file]
        if (rows := _read(self.plan, piece, path, positions)) is None:
            raise InputChangedError(
                f"{path} has changed since the run was planned. Put the old content back and resume, "
                "or start the job with --reuse, which keeps the answers of the unchanged rows."
            )
        if not rows.indexes:
            rows.indexes = [piece.first_row + at for at in (range(piece.rows) if positions is None else positions)]
            rows.files = [piece.file] * len(rows)
            for name, text in self.plan.files[piece.file].partitions.items():
                rows.data = rows.data.append_column(name, pa.array([text] * len(rows), pa.string()))
        return rows

    def sample(self, shards: float, rows: float, rng: random.Random) -> Iterator[tuple[int, list[int]]]:
        """Choose about this many random rows, from this many shards all over the input. Yield shards and positions."""
        total, count = len(self.plan.shards), min(len(self.plan.shards), math.ceil(shards))
        chosen = [rng.randrange(step * total // count, (step + 1) * total // count) for step in range(count)]
        share = min(1, rows / sum(self.plan.shards[shard].rows for shard in chosen))
        for shard in chosen:
            size = self.plan.shards[shard].rows
            yield shard, sorted(rng.sample(range(size), math.ceil(size * share)))


def _read(plan: Plan, piece: Piece, path: Path, positions: Sequence[int] | None) -> Rows | None:
    if piece.spool:
        data = piece.read_from(path)
        return None if data is None else unspool(piece, data).take(positions)
    [own] = (each for each in FORMATS.values() if each.piece_kind == piece.kind)
    return own.read(path, piece, plan.files[piece.file].encoding, positions)


def apply_upstream(row: Row, values: dict[str, Any], prefix: str) -> None:
    """For another run's output: its failed and skipped rows stay so, and its settings do not apply again."""
    row.values = None
    if error := values.get(f"{prefix}error"):
        message = f"the earlier run has no answer for this row ({error['kind']}): {error['message']}"
        row.problem = Problem("upstream", message)
    elif values.get(f"{prefix}finish_reason") != SKIPPED:
        row.values = {key: values[key] for key in values if plain_name(key) not in PER_RUN_SETTINGS}
