"""Arrow IPC, as a stream (which `datasets` writes) or as a file (Feather)."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from hpcbatch.inputs.formats import compression
from hpcbatch.inputs.formats.base import BinaryFormat
from hpcbatch.inputs.planning.sharder import MAX_SHARD_BYTES, Sharder
from hpcbatch.inputs.rows import Rows, numbered
from hpcbatch.inputs.sources import Source
from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import Piece, file_checksum

_MOST_READS_OF_A_BATCH = 8


class Arrow(BinaryFormat):
    name, suffixes, piece_kind = "arrow", (".arrow", ".arrows", ".feather", ".ipc"), "batches"

    def estimate_rows(self, source: Source) -> int:
        return sum(len(batch) for batch, _ in _batches(source.path))

    def cut(self, job: Job, source: Source, encoding: str, sharder: Sharder) -> None:
        first = 1  # the number of the next row
        start = end = skip = rows = 0  # These describe the piece that is being gathered.

        def add_piece() -> None:
            nonlocal rows
            if rows:
                digest = file_checksum(str(source.path), start, end - start)
                sharder.add_in_place(
                    "batches",
                    (start, end),
                    rows=rows,
                    size=end - start,
                    first_line=first - rows,
                    checksum=digest,
                    skip=skip,
                )
            rows = 0

        for batch, span in _batches(source.path):
            table = pa.Table.from_batches([batch])
            is_large = len(table) > _MOST_READS_OF_A_BATCH * sharder.shard_rows or table.nbytes > MAX_SHARD_BYTES
            if span is None or is_large or not sharder.allows_in_place:
                add_piece()
                step = max(1, min(sharder.shard_rows, MAX_SHARD_BYTES * len(table) // max(1, table.nbytes)))
                for offset in range(0, len(table), step):
                    sharder.add_spooled(numbered(table[offset : offset + step], first + offset))
                first += len(table)
                continue
            sharder.stats.see_values(table.select(sharder.stats.see_schema(table.schema)))
            offset = 0
            while offset < len(table):
                if not rows:
                    start, skip = span[0], offset
                taken = min(len(table) - offset, sharder.room - rows)
                end, rows, offset, first = span[1], rows + taken, offset + taken, first + taken
                if sharder.is_full(rows, end - start):
                    add_piece()
        add_piece()

    def read(self, path: Path, piece: Piece, encoding: str, positions: Sequence[int] | None) -> Rows | None:
        if (data := piece.read_from(path)) is None:
            return None
        with path.open("rb") as file:
            schema = pa.ipc.open_stream(file).schema
        batches = (pa.ipc.read_record_batch(message, schema) for message in pa.ipc.MessageReader.open_stream(data))
        table = pa.Table.from_batches(batches, schema)[piece.skip : piece.skip + piece.rows]
        return numbered(table, piece.first_line).take(positions)


def _batches(path: Path) -> Iterator[tuple[pa.RecordBatch, tuple[int, int] | None]]:
    """Yield each batch with its byte range, or with None if it cannot be read from that range alone."""
    if compression.codec_of(path):
        with compression.open_bytes(path) as stream:
            yield from ((batch, None) for batch in pa.ipc.open_stream(stream))
        return
    with pa.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            yield from ((reader.get_batch(number), None) for number in range(reader.num_record_batches))
            return
        file.seek(0)
        reader = pa.ipc.open_stream(file)
        start = file.tell()
        for batch in reader:
            yield batch, None if reader.stats.num_dictionary_batches else (start, file.tell())
            start = file.tell()
