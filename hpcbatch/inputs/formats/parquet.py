"""Parquet. Row groups that fit a shard are read in place; larger ones go through the spool."""

import itertools
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from hpcbatch.inputs.formats.base import BinaryFormat
from hpcbatch.inputs.planning.sharder import MAX_SHARD_BYTES, Sharder
from hpcbatch.inputs.rows import Rows, numbered
from hpcbatch.inputs.sources import Source, joined_checksum
from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import Piece, checksum

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Parquet(BinaryFormat):
    name, suffixes, piece_kind = "parquet", (".parquet", ".pq"), "row_groups"

    def estimate_rows(self, source: Source) -> int:
        return int(pq.read_metadata(source.path).num_rows)

    def cut(self, job: Job, source: Source, encoding: str, sharder: Sharder) -> None:
        # Buffered, so that a huge row group is not loaded whole.
        with pq.ParquetFile(source.path, buffer_size=1 << 20, pre_buffer=False) as parquet:
            first = 1
            groups = range(parquet.num_row_groups)
            run: list[int] = []  # groups of the piece that is being gathered
            rows = size = 0

            def add_run() -> None:
                nonlocal run, rows, size
                if rows:
                    if watched := sharder.stats.see_schema(parquet.schema_arrow):
                        sharder.stats.see_values(parquet.read_row_groups(run, columns=watched))
                    span = (run[0], run[-1] + 1)
                    digest = _groups_checksum(source.path, parquet, *span)
                    sharder.add_in_place(
                        "row_groups", span, rows=rows, size=size, first_line=first - rows, checksum=digest
                    )
                run, rows, size = [], 0, 0

            for number in groups:
                group = parquet.metadata.row_group(number)
                is_large = group.num_rows > sharder.shard_rows or group.total_byte_size > 4 * MAX_SHARD_BYTES
                if is_large or not sharder.allows_in_place:
                    add_run()
                    _spool_group(parquet, number, first, sharder)
                else:
                    if rows + group.num_rows > sharder.room or sharder.is_full(rows, size):
                        add_run()
                    run.append(number)
                    rows, size = rows + group.num_rows, size + group.total_byte_size
                first += group.num_rows
            add_run()

    def read(self, path: Path, piece: Piece, encoding: str, positions: Sequence[int] | None) -> Rows | None:
        try:
            with pq.ParquetFile(path) as parquet:
                if _groups_checksum(path, parquet, piece.start, piece.end) != piece.checksum:
                    return None
                table = parquet.read_row_groups(range(piece.start, piece.end))
        except (pa.ArrowInvalid, IndexError):
            return None
        return numbered(table, piece.first_line).take(positions)

    def partitions(self, source: Source) -> dict[str, str]:
        """Spark and pyarrow keep columns in folder names, as in lang=en/part-0.parquet."""
        folders = list(itertools.takewhile(lambda name: "=" in name[1:], reversed(source.path.parent.parts)))
        if not folders or source.upstream_prefix is not None:
            return {}
        own, pairs = pq.read_schema(source.path).names, (name.split("=", 1) for name in reversed(folders))
        return {key: urllib.parse.unquote(value) for key, value in pairs if value != _HIVE_NULL and key not in own}


def _spool_group(parquet: pq.ParquetFile, number: int, first: int, sharder: Sharder) -> None:
    group = parquet.metadata.row_group(number)
    fitting = max(1, MAX_SHARD_BYTES * group.num_rows // max(1, group.total_byte_size))
    for batch in parquet.iter_batches(min(sharder.shard_rows, fitting), row_groups=[number]):
        sharder.add_spooled(numbered(pa.Table.from_batches([batch]), first))
        first += len(batch)


def _groups_checksum(path: Path, parquet: pq.ParquetFile, start: int, end: int) -> str:
    digests = []
    with path.open("rb") as file:
        for group in map(parquet.metadata.row_group, range(start, end)):
            for chunk in map(group.column, range(group.num_columns)):
                file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
                digests.append(checksum(file.read(chunk.total_compressed_size)))
    return joined_checksum(digests)
