"""The first rows of an input, without reading the rest."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa

from hpcbatch.inputs.convert import to_records
from hpcbatch.inputs.formats.dispatch import cut_source, reading
from hpcbatch.inputs.planning.sharder import Sharder, ShardSizes
from hpcbatch.inputs.planning.stats import InputStats
from hpcbatch.inputs.sources import Source
from hpcbatch.inputs.spool import Spool
from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import Piece, Shard

_ROWS = 100


class _EnoughError(Exception):
    pass


class _FirstRows(Sharder):
    def add(self, piece: Piece, size: int) -> None:
        super().add(piece, size)
        if self._shards:
            raise _EnoughError


def cut_first_rows(job: Job, sources: list[Source], stats: InputStats, count: int, spool: Path) -> list[Shard]:
    with Spool(spool) as writer, contextlib.suppress(_EnoughError):
        sharder = _FirstRows(ShardSizes(count, count), writer, stats, job.explode)
        sharder.allows_in_place = False
        for sharder.file, source in enumerate(sources):
            sharder.upstream_prefix = source.upstream_prefix
            with reading(source.path):
                cut_source(job, source, sharder)
    return sharder.finish()


class InputHead(InputStats):
    """The stats of a file's first rows, with the length of the text in each column."""

    def __init__(self, job: Job, source: Source) -> None:
        super().__init__(job, [source])
        self.text_lengths: dict[str, int] = {}
        with tempfile.TemporaryDirectory() as spool:
            cut_first_rows(job, [source], self, _ROWS, Path(spool))

    def see(self, row: dict[str, Any]) -> None:
        super().see(row)
        self._measure(row)

    def see_schema(self, schema: pa.Schema) -> list[str]:
        texts = [field.name for field in schema if str(field.type).removeprefix("large_").startswith("string")]
        self.text_lengths = dict.fromkeys(texts, 0) | self.text_lengths
        return list(dict.fromkeys([*super().see_schema(schema), *texts]))

    def see_values(self, table: pa.Table) -> None:
        super().see_values(first := table.slice(0, _ROWS))
        for row in to_records(first) if table.num_columns else ():
            self._measure(row)

    def _measure(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if isinstance(value, str) and name not in self.image_columns:
                self.text_lengths[name] = self.text_lengths.get(name, 0) + len(value)
