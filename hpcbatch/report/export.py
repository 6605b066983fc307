"""Writes a run's rows to one file, in input order and in bounded memory."""

import csv
import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from hpcbatch.errors import HpcbatchError, JobError
from hpcbatch.inputs.convert import parse_json, to_json
from hpcbatch.report.batch_output import batch_lines
from hpcbatch.report.results import Results
from hpcbatch.store import files
from hpcbatch.store.commit import sound_receipts
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import all_launches

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".jsonl.zst": "jsonl.zst", ".parquet": "parquet", ".csv": "csv"}
_ROW_GROUP_BYTES = 64 << 20
_FORMULA = re.compile(r"[=@\t\r]|[-+](?!(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\Z)")


def export(folder: RunFolder, target: Path, file_format: str | None, partial: bool, raw: bool) -> int:
    """Returns the number of rows."""
    suffix = next((suffix for suffix in _SUFFIXES if target.name.lower().endswith(suffix)), "")
    file_format = file_format or _SUFFIXES.get(suffix, "")
    if file_format not in (*_SUFFIXES.values(), "openai"):
        raise JobError(
            f"Cannot export to {target}: end its name in jsonl, jsonl.zst, parquet or csv, or give one of those or "
            "openai as --format."
        )
    _refuse_precious(folder, target)
    shards = _checked_shards(folder, partial)
    source = Results(folder, shards, sort_in=target.parent)
    writers: dict[str, Callable[[BinaryIO], None]] = {
        "jsonl": lambda file: file.writelines(line + b"\n" for line in source.lines()),
        "openai": lambda file: file.writelines(to_json(line) + b"\n" for line in batch_lines(folder, source)),
        "jsonl.zst": lambda file: _write_zstd(source, file),
        "parquet": lambda file: _write_parquet(source, file),
        "csv": lambda file: _write_csv(source, file, raw),
    }
    staged = files.temporary_in(target.parent)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with staged.open("wb") as file:
            writers[file_format](file)
        os.replace(staged, target)
    except OSError as error:
        raise HpcbatchError(f"Cannot write {target}: {error.strerror or error}. Choose another place.") from None
    finally:
        files.remove(staged)
    return sum(folder.plan.shards[shard].rows for shard in shards)


def _refuse_precious(folder: RunFolder, target: Path) -> None:
    real = target.resolve()
    if real.is_relative_to(folder.data.resolve()):
        raise JobError(f"{target} would lie among the run's shards, and double its rows. Export elsewhere.")
    if any(real == Path(path).resolve() for launch in all_launches(folder)[-1:] for path in launch.record.inputs):
        raise JobError(f"{target} is this run's input. Export to another file.")


def _checked_shards(folder: RunFolder, partial: bool) -> list[int]:
    if folder.plan.is_draft:
        raise HpcbatchError(
            "The run has no rows yet, as its job is still to plan the input. Wait for it, or resume it."
        )
    done, total = len(folder.committed()), len(folder.plan.shards)
    if done < total and not partial:
        raise HpcbatchError(f"The run is not finished: {done} of {total} shards are. Resume it, or pass --partial.")
    return list(sound_receipts(folder))


def _write_zstd(source: Results, file: BinaryIO) -> None:
    with pa.CompressedOutputStream(file, "zstd") as stream:
        for line in source.lines():
            stream.write(line + b"\n")


def _write_parquet(source: Results, file: BinaryIO) -> None:
    schema = source.schema()
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        gathered, size = [], 0
        for table in source.tables(schema):
            gathered.append(table)
            if (size := size + table.nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(gathered))
                gathered, size = [], 0
        if gathered:
            writer.write_table(pa.concat_tables(gathered))


def _write_csv(source: Results, file: BinaryIO, raw: bool) -> None:
    def cell(value: Any) -> str:
        if not isinstance(value, str):
            text = "" if value is None else to_json(value).decode()
            return str(parse_json(text.encode())) if text.startswith('"') else text
        # A spreadsheet would run text that looks like a formula.
        return f"'{value}" if not raw and _FORMULA.match(value) else value

    names = source.schema().names
    with io.TextIOWrapper(file, "utf-8", "replace", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(map(cell, names))
        writer.writerows([cell(record.get(name)) for name in names] for record in source.records())
