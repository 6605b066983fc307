"""Cuts the input into shards, and later checks that it is still the same input."""

import contextlib
import os
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa

from hpcbatch.errors import JobError
from hpcbatch.inputs import text
from hpcbatch.inputs.convert import SchemaFinder
from hpcbatch.inputs.cutter import Cutter, choose_shard_rows
from hpcbatch.inputs.delimited import cut_csv
from hpcbatch.inputs.discover import format_of
from hpcbatch.inputs.jsonl import cut_jsonl
from hpcbatch.inputs.parquet import count_rows, cut_parquet
from hpcbatch.inputs.prompts import Prompter
from hpcbatch.inputs.reader import read_piece
from hpcbatch.inputs.rows import spool_rows
from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import InputFile, Plan, file_checksum
from hpcbatch.spec.results import added_columns


def make_plan(job: Job, paths: list[Path], spool: BinaryIO) -> Plan:
    prompter = Prompter(job)
    formats = [format_of(path, job.read.format) for path in paths]
    is_json = formats[0] == "jsonl"
    if any((kind == "jsonl") != is_json for kind in formats):
        raise JobError("The input mixes JSON Lines with Parquet or CSV files. Narrow 'input' to one kind.")
    output_format = job.format or ("jsonl" if is_json else "parquet")
    estimate = 0
    for path, kind in zip(paths, formats, strict=True):
        with _reading(path):
            estimate += count_rows(path) if kind == "parquet" else text.estimate_lines(path)
    cutter = Cutter(job.shard_rows or choose_shard_rows(estimate), spool)

    columns: dict[str, None] = {}
    finder = SchemaFinder()

    def inspect(row: dict[str, Any]) -> None:
        if not row.keys() <= columns.keys():
            columns.update(dict.fromkeys(row))
        if output_format == "parquet":
            finder.add(row)

    files, schemas = [], []
    root = os.path.commonpath([path.parent for path in paths])
    for number, (path, kind) in enumerate(zip(paths, formats, strict=True)):
        with _reading(path):
            stat = path.stat()
            encoding = "utf-8" if kind == "parquet" else job.read.encoding or text.detect_encoding(path)
            if kind == "jsonl":
                cut_jsonl(path, number, encoding, cutter, inspect)
            elif kind == "csv":
                schemas.append(cut_csv(path, number, encoding, cutter, job.read, prompter.wanted_columns))
            else:
                schemas.append(cut_parquet(path, number, cutter))
            name = os.path.relpath(path, root).encode(errors="replace").decode()
            files.append(InputFile(name, stat.st_size, stat.st_mtime_ns, file_checksum(str(path)), encoding))

    where = paths[0] if len(paths) == 1 else f"{len(paths)} files under {root}"
    if cutter.rows == 0:
        raise JobError(f"The input has no rows: {where}. Check that 'input' names the right files.")
    if is_json and not columns:
        raise JobError(f"No line of {where} is a JSON object with a value. If it is CSV, set read.format.")
    schema = _shared_schema(schemas) if schemas else finder.schema() if output_format == "parquet" else None
    names = list(columns) if schema is None else schema.names
    prompter.check_columns(names)
    _refuse_clash(job, names)
    return Plan(files, cutter.finish(), output_format, None if schema is None else bytes(schema.serialize()))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, FileNotFoundError) as error:
        raise JobError(f"Cannot read the input {path}: {error.strerror}.") from None
    except (OSError, pa.ArrowException, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # A fault of the storage, not of the file.
        raise JobError(
            f"Cannot read {path}: {error}\nIf the file is whole, set read.format or read.encoding to what it is."
        ) from None


def _shared_schema(schemas: list[pa.Schema]) -> pa.Schema:
    try:
        unified = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise JobError(f"The input files have no common columns and types: {error}. Make them agree.") from None
    for schema in schemas:
        for field in schema:
            if pa.types.is_integer(field.type) and pa.types.is_floating(unified.field(field.name).type):
                raise JobError(
                    f"The column '{field.name}' holds integers in one input file and floats in another, "
                    "and one type would round the other. Make them agree."
                )
    # The metadata goes: pandas' and datasets' would describe other columns than the output has.
    return pa.schema([field.with_nullable(True) for field in unified])


def _refuse_clash(job: Job, columns: list[str]) -> None:
    for name in added_columns(job.output_prefix, job.sampling.n):
        if name in columns:
            raise JobError(
                f"The input has a column '{name}', which the output would overwrite. Give the added "
                "columns other names with output_prefix, for example: --set output_prefix=new_"
            )


def make_trial_plan(job: Job, paths: list[Path], spool: BinaryIO, limit: int) -> Plan:
    """A plan of `limit` random rows, always the same ones. They keep their row indexes, and so their seeds."""
    with tempfile.NamedTemporaryFile() as whole_spool:
        whole = make_plan(job, paths, whole_spool.file)  # type: ignore[arg-type]
        whole_spool.flush()
        chosen = sorted(random.Random(0).sample(range(whole.rows), min(limit, whole.rows)), reverse=True)
        cutter = Cutter(job.shard_rows or choose_shard_rows(len(chosen)), spool)
        for piece in (piece for shard in whole.shards for piece in shard.pieces):
            rows = None
            while chosen and chosen[-1] < piece.first_row + piece.rows:
                rows = rows or read_piece(whole, piece, paths, Path(whole_spool.name))
                index = chosen.pop()
                cutter.add(spool_rows(spool, rows.one(index - piece.first_row), piece.file, index), 0)
    return msgspec.structs.replace(whole, shards=cutter.finish())


def match_files(planned: list[InputFile], paths: list[Path]) -> tuple[list[Path], list[str]]:
    """Finds each planned file among today's, by content. Returns them in the plan's order, and what differs."""
    unchanged = {_stamp(file): file for file in planned}
    # Files that cannot be told apart by name, size and time have to be hashed.
    ambiguous = {key for file in planned if unchanged[key := _stamp(file)].checksum != file.checksum}
    by_content: defaultdict[str, list[Path]] = defaultdict(list)
    for path in paths:
        with _reading(path):
            stat = path.stat()
            key = (path.name, stat.st_size, stat.st_mtime_ns)
            known = None if key in ambiguous else unchanged.get(key)
            by_content[known.checksum if known else file_checksum(str(path))].append(path)
    matched, differences = [], []
    for file in planned:
        if by_content[file.checksum]:
            matched.append(by_content[file.checksum].pop(0))
        else:
            differences.append(f"the input file {file.name} has other content, or is gone")
    if not differences:
        differences = [f"the input has a new file, {path}" for extra in by_content.values() for path in extra]
    return matched, differences


def _stamp(file: InputFile) -> tuple[str, int, int]:
    return os.path.basename(file.name), file.size, file.mtime_ns
