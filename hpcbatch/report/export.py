"""Writes a run's rows to one file, in input order and in bounded memory."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from hpcbatch.errors import JobError
from hpcbatch.inputs.convert import parse_json, to_json
from hpcbatch.inputs.sorting import rebatch
from hpcbatch.report.batch_output import batch_lines
from hpcbatch.report.target import refuse_protected_path, replacing
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.results import Results, checked_shards

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".jsonl.zst": "jsonl.zst", ".parquet": "parquet", ".csv": "csv"}
_ROW_GROUP_BYTES = 64 << 20
_FORMULA = re.compile(r"[\t\r]|\s*([=@]|[-+](?!(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?\Z))")


def export(folder: RunFolder, target: Path, file_format: str | None, partial: bool, raw: bool) -> int:
    """Return the number of rows."""
    suffix = next((suffix for suffix in _SUFFIXES if target.name.lower().endswith(suffix)), "")
    file_format = file_format or _SUFFIXES.get(suffix, "")
    if file_format not in (*_SUFFIXES.values(), "openai"):
        raise JobError(
            f"Cannot export to {target}: end its name in jsonl, jsonl.zst, parquet or csv, or give one of those or "
            "openai as --format."
        )
    refuse_protected_path(folder, target)
    shards = checked_shards(folder, partial)
    source = Results(folder, shards, sort_in=target.parent)
    writers: dict[str, Callable[[BinaryIO], None]] = {
        "jsonl": lambda file: file.writelines(line + b"\n" for line in source.lines()),
        "openai": lambda file: file.writelines(to_json(line) + b"\n" for line in batch_lines(folder, source)),
        "jsonl.zst": lambda file: _write_zstd(source, file),
        "parquet": lambda file: _write_parquet(source, file),
        "csv": lambda file: _write_csv(source, file, raw),
    }
    with replacing(target) as file:
        writers[file_format](file)
    return sum(folder.plan.shards[shard].rows for shard in shards)


def _write_zstd(source: Results, file: BinaryIO) -> None:
    with pa.CompressedOutputStream(file, "zstd") as stream:
        for line in source.lines():
            stream.write(line + b"\n")


def _write_parquet(source: Results, file: BinaryIO) -> None:
    schema = source.schema()
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for table in rebatch(source.tables(schema), _ROW_GROUP_BYTES):
            writer.write_table(table)
            del table  # Else it stays in memory while the next is gathered.


def _write_csv(source: Results, file: BinaryIO, raw: bool) -> None:
    def cell(value: Any) -> str:
        if not isinstance(value, str):
            text = "" if value is None else to_json(value).decode()
            if not text.startswith('"'):
                return text
            value = parse_json(text.encode())  # as of a time, or of bytes
        # A spreadsheet would run text that looks like a formula.
        return f"'{value}" if not raw and _FORMULA.match(value) else value

    names = source.schema().names
    with io.TextIOWrapper(file, "utf-8", "replace", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(map(cell, names))
        writer.writerows([cell(record.get(name)) for name in names] for record in source.records())
