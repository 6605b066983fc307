"""Sorts more rows than fit in memory: a merge sort that reads and writes in long stretches.

Rows must keep their types. DuckDB 2.0 refuses float16 and 256-bit decimals, and changes durations, dictionaries and
time zones.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from hpcbatch.inputs.rows import pack_table, take_rows, unpack_table

RUN_BYTES = 32 << 20
RUNS_AT_ONCE = 32

_Run = list[tuple[int, int]]  # where its chunks lie, and their sizes


def sort_tables(tables: Iterable[pa.Table], scratch: Path) -> Iterator[pa.Table]:
    """Sort by the first column, whose values must be unique."""
    batches = map(_sorted, rebatch(tables, RUN_BYTES))
    return _merge_all(([batch] for batch in batches), scratch)


def _merge_all(streams: Iterable[Iterable[pa.Table]], scratch: Path) -> Iterator[pa.Table]:
    with tempfile.TemporaryFile(dir=scratch, prefix=".hpcbatch-") as file:
        runs = [_write(file, stream) for stream in streams]
        merged = (_merge(file, runs[start : start + RUNS_AT_ONCE]) for start in range(0, len(runs), RUNS_AT_ONCE))
        yield from next(merged, ()) if len(runs) <= RUNS_AT_ONCE else _merge_all(merged, scratch)


def _write(file: IO[bytes], tables: Iterable[pa.Table]) -> _Run:
    run, chunk_bytes = [], RUN_BYTES // RUNS_AT_ONCE
    for table in rebatch(tables, chunk_bytes):
        step = max(1, len(table) * chunk_bytes // table.nbytes)
        for start in range(0, len(table), step):
            packed = pack_table(table[start : start + step], "lz4")
            run.append((file.tell(), file.write(packed)))
    file.flush()
    return run


def _merge(file: IO[bytes], runs: list[_Run]) -> Iterator[pa.Table]:
    readers = [(unpack_table(os.pread(file.fileno(), size, start)) for start, size in run) for run in runs]
    heads = {reader: next(reader) for reader in readers}
    while heads:
        # No unread row comes before the least of the chunks' last keys.
        bound = min((head[0][-1] for head in heads.values()), key=lambda key: key.as_py())
        ready = []
        for reader, head in list(heads.items()):
            count = pc.sum(pc.less_equal(head[0], bound)).as_py()
            ready.append(head[:count])
            heads[reader] = head[count:] if count < len(head) else next(reader, None)
        heads = {reader: head for reader, head in heads.items() if head is not None}
        yield _sorted(pa.concat_tables(ready))


def rebatch(tables: Iterable[pa.Table], least_bytes: int) -> Iterator[pa.Table]:
    """Join tables until each has this size."""
    waiting, size = [], 0
    for table in filter(len, tables):
        waiting.append(table)
        if (size := size + table.nbytes) >= least_bytes:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def _sorted(table: pa.Table) -> pa.Table:
    return take_rows(table, pc.sort_indices(table[0]).to_numpy().astype("int64"))
