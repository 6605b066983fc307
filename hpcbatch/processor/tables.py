"""Hands an Arrow table to a run, and lines the run's results up with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hpcbatch.inputs.convert import to_records
from hpcbatch.inputs.python_rows import to_line
from hpcbatch.inputs.rows import take_rows
from hpcbatch.json_text import to_json
from hpcbatch.prompts.media import without_media_bytes
from hpcbatch.spec.job import Job

_ROWS_PER_BATCH = 1024


def write_input(table: pa.Table, folder: Path) -> Path:
    """Equal tables give equal files, however they are chunked, so that a resume knows its input again."""
    table = table.replace_schema_metadata()
    with pa.ipc.new_stream(str(path := folder / "rows.arrow"), table.schema) as file:
        for start in range(0, len(table), _ROWS_PER_BATCH):
            file.write_table(table[start : start + _ROWS_PER_BATCH].combine_chunks())
    return path


def write_rows(rows: list[dict[str, Any]], folder: Path) -> Path:
    """The file is compressed, since only rows that are copied into the run get their marked values back."""
    with pa.CompressedOutputStream(str(path := folder / "rows.jsonl.zst"), "zstd") as file:
        for row in rows:
            file.write(to_line(row) + b"\n")
    return path


@dataclass(frozen=True)
class Joined:
    """The result. Where a column is unchanged, the caller's own stands in, with the type that it had."""

    table: pa.Table
    unchanged: list[str]
    positions: list[int] | None  # with `explode`: each row's position in the input

    @property
    def new(self) -> pa.Table:
        return self.table.drop_columns(self.unchanged)


def join(job: Job, source: pa.Table, results: pa.Table) -> Joined:
    positions = None
    if job.explode:  # A row without items becomes one error row.
        lists = (row[job.explode] for row in to_records(source.select([job.explode])))
        counts = [max(1, len(items)) if isinstance(items, list) else 1 for items in lists]
        positions = np.repeat(np.arange(len(source)), counts).tolist()
        source = take_rows(source, positions)
        source = source.drop_columns(job.explode) if job.explode not in results.column_names else source
    # A run leaves the bytes of images out of its files. The caller still has them.
    kept = [name for name in source.column_names if name in results.column_names or job.keep_columns is None]
    may_differ = results.column_names if job.postprocess or job.explode else ()
    unchanged = [name for name in kept if name not in may_differ or _is_same(source, results, name)]
    owners = {name: source if name in unchanged else results for name in (*kept, *results.column_names)}
    schema = pa.schema([owner.field(name) for name, owner in owners.items()])
    return Joined(pa.table([owner[name] for name, owner in owners.items()], schema=schema), unchanged, positions)


def _is_same(source: pa.Table, results: pa.Table, name: str) -> bool:
    """Compare them as JSON, since Parquet gives some types back as others, and NaN does not equal itself."""
    pairs = zip(*(to_records(each.select([name])) for each in (source, results)), strict=True)
    return all(
        (text := to_json(new)) == to_json(old) or text == to_json(without_media_bytes(old)) for old, new in pairs
    )
