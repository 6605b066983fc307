"""Writes a run's rows to one file, in input order, a shard at a time."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from hpcbatch.errors import HpcbatchError, JobError
from hpcbatch.inputs.convert import SchemaFinder, to_json, to_records, to_table
from hpcbatch.inputs.jsonl import parse_json
from hpcbatch.store import files, output
from hpcbatch.store.commit import read_receipt, receipt_names
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import all_launches

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".jsonl.zst": "jsonl.zst", ".parquet": "parquet", ".csv": "csv"}
_ROW_GROUP_BYTES = 64 << 20
_FORMULA = re.compile(r"[=@\t\r]|[-+](?!(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\Z)")


def export(folder: RunFolder, target: Path, file_format: str | None, partial: bool, raw: bool) -> int:
    """Returns the number of rows."""
    suffix = next((suffix for suffix in _SUFFIXES if target.name.lower().endswith(suffix)), "")
    file_format = file_format or _SUFFIXES.get(suffix, "")
    if file_format not in _SUFFIXES.values():
        raise JobError(f"Cannot export to {target}: end its name, or --format, in jsonl, jsonl.zst, parquet or csv.")
    _refuse_precious(folder, target)
    shards = _checked_shards(folder, partial)
    source = _Source(folder, shards)
    writers: dict[str, Callable[[BinaryIO], None]] = {
        "jsonl": lambda file: file.writelines(line + b"\n" for line in source.lines()),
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
    shards, total = sorted(folder.committed()), len(folder.plan.shards)
    if len(shards) < total and not partial:
        raise HpcbatchError(
            f"The run is not finished: {len(shards)} of {total} shards are. Resume it, or pass --partial."
        )
    names = receipt_names(folder)
    for shard in shards:
        if read_receipt(folder, shard, names[shard], check=True) is None:
            raise HpcbatchError(
                f"{folder.shard_file(shard)} is not as it was written. To redo it: "
                f"hpcbatch verify {folder.path} --repair, and resume."
            )
    return shards


class _Source:
    def __init__(self, folder: RunFolder, shards: list[int]) -> None:
        self._folder = folder
        self._paths = [folder.shard_file(shard) for shard in shards]
        self._is_parquet = folder.plan.output_format == "parquet"

    def _records_of(self, path: Path) -> list[dict[str, Any]]:
        if self._is_parquet:
            return to_records(pq.ParquetFile(path).read())
        return [parse_json(line) for line in output.read_lines(path)]

    def records(self) -> Iterator[dict[str, Any]]:
        for path in self._paths:
            yield from self._records_of(path)

    def lines(self) -> Iterator[bytes]:
        for path in self._paths:
            yield from map(to_json, self._records_of(path)) if self._is_parquet else output.read_lines(path)

    def tables(self, schema: pa.Schema) -> Iterator[pa.Table]:
        for path in self._paths:
            yield (pq.ParquetFile(path).read() if self._is_parquet else to_table(self._records_of(path), schema))

    def schema(self) -> pa.Schema:
        if self._is_parquet and self._paths:
            return pq.read_schema(self._paths[0])
        work = self._folder.manifest.work
        added = output.added_schema(work.get("output_prefix", ""), work["sampling.n"])
        finder, skipped = SchemaFinder(), set(added.names)
        for record in self.records():
            finder.add({name: value for name, value in record.items() if name not in skipped})
        return pa.schema([*finder.schema(), *added])


def _write_zstd(source: _Source, file: BinaryIO) -> None:
    with pa.CompressedOutputStream(file, "zstd") as stream:
        for line in source.lines():
            stream.write(line + b"\n")


def _write_parquet(source: _Source, file: BinaryIO) -> None:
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


def _write_csv(source: _Source, file: BinaryIO, raw: bool) -> None:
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
