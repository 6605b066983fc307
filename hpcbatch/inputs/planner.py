"""Cuts the input into shards, and later checks that it is still the same input."""

import contextlib
import os
import random
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa

from hpcbatch.errors import JobError
from hpcbatch.inputs import arrow, contract, json_document, parquet, text, webdataset
from hpcbatch.inputs.convert import conform, is_encodable
from hpcbatch.inputs.cutter import Cutter, choose_shard_rows
from hpcbatch.inputs.delimited import cut_csv
from hpcbatch.inputs.jsonl import cut_jsonl
from hpcbatch.inputs.plain import cut_text
from hpcbatch.inputs.reader import read_piece
from hpcbatch.inputs.rows import numbered, spool_rows
from hpcbatch.inputs.sources import Source
from hpcbatch.inputs.survey import Survey
from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import InputFile, Plan, Whole
from hpcbatch.spec.results import Problem

# One job's input must be of one family, since their rows are typed in different ways.
_FAMILIES = {"jsonl": "JSON", "json": "JSON", "webdataset": "WebDataset", "images": "images", "text": "text"}
_TABLES = "Parquet, Arrow or CSV"


def make_plan(job: Job, sources: list[Source], spool: BinaryIO) -> Plan:
    wanted = contract.wanted_columns(job)
    family, *others = dict.fromkeys(_FAMILIES.get(source.format, _TABLES) for source in sources)
    if others:
        raise JobError(f"The input mixes {family} with {others[0]}. Narrow 'input' to one kind, as in data/*.jsonl.")
    output_format = job.format or ("jsonl" if family == "JSON" and job.task != "embed" else "parquet")
    finds_schema = output_format == "parquet" and family in ("JSON", "WebDataset")
    survey = Survey(job, sources, finds_schema)
    cutter = Cutter(job.shard_rows or choose_shard_rows(sum(map(_estimate_rows, sources))), spool, survey, job.explode)

    files = []
    root = os.path.commonpath([source.path.parent for source in sources])
    for cutter.file, source in enumerate(sources):
        with reading(source.path):
            stat = source.path.stat()
            cutter.upstream_prefix = source.upstream_prefix
            encoding = cut_source(job, source, cutter, wanted)
            name = os.path.relpath(source.path, root).encode(errors="replace").decode()
            stamp = stat.st_size, stat.st_mtime_ns, source.checksum()
            files.append(InputFile(name, *stamp, encoding, source.upstream_prefix, _partitions(source, survey)))

    where = sources[0].path if len(sources) == 1 else f"{len(sources)} files under {root}"
    if cutter.rows == 0:
        raise JobError(f"The input has no rows: {where}. Check that 'input' names the right files.")
    if family == "JSON" and not survey.columns:
        with text.open_text(sources[0].path, files[0].encoding, newline=None) as file:
            start = file.read(60).strip().partition("\n")[0]
        raise JobError(
            f"No row of {where} is a JSON object with a value, of at most 64 MB. It starts with {start!r}. "
            "Remove anything around the JSON. If it is CSV or text, set read.format."
        )
    if cutter.rows == 1 and ".json" in sources[0].path.suffixes and not job.explode and _is_by_column(survey.first_row):
        raise JobError(
            f"{where} holds a table column by column, which would be read as one row. Save it row by row, "
            "as pandas does with to_json(orient='records')."
        )
    plan = contract.settle(job, survey, output_format, files, cutter.finish())
    _prove_types(plan, survey, sources, spool)
    return plan


def _partitions(source: Source, survey: Survey) -> dict[str, str]:
    if partitions := source.partitions():
        own = parquet.column_names(source.path)
        partitions = {name: value for name, value in partitions.items() if name not in own}
        survey.see_schema(pa.schema([(name, pa.string()) for name in partitions]))
    return partitions


def _prove_types(plan: Plan, survey: Survey, sources: list[Source], spool: BinaryIO) -> None:
    """Where files differ in a column's type, only their values show whether the common type holds them."""
    schema = pa.ipc.read_schema(pa.py_buffer(plan.schema)) if plan.schema else pa.schema([])
    fields = (field for own in survey.schemas for field in own if field.name in schema.names)
    if not (differing := {field.name for field in fields if field.type != schema.field(field.name).type}):
        return
    spool.flush()
    paths, common = [source.path for source in sources], pa.schema([schema.field(name) for name in differing])
    for piece in (piece for shard in plan.shards for piece in shard.pieces):
        try:
            conform(read_piece(plan, piece, paths, Path(spool.name)).data, common)
        except pa.ArrowException as error:
            raise JobError(
                f"The input files differ in the types of {', '.join(sorted(differing))}, and no one type holds the "
                f"values of {paths[piece.file]}: {error}. Make them agree, or set format: jsonl."
            ) from None


def _estimate_rows(source: Source) -> int:
    counters = {"parquet": parquet.count_rows, "arrow": arrow.count_rows, "webdataset": webdataset.estimate_rows}
    with reading(source.path):
        return len(source.images) or counters.get(source.format, text.estimate_lines)(source.path)


def cut_source(job: Job, source: Source, cutter: Cutter, wanted: set[str]) -> str:
    """Returns the file's encoding."""
    path, kind = source.path, source.format
    binary = {"parquet": parquet.cut_parquet, "arrow": arrow.cut_arrow, "webdataset": webdataset.cut_tar}
    if kind in (*binary, "images"):
        binary[kind](path, cutter) if kind in binary else _cut_images(source.images, cutter)
        return "utf-8"
    encoding = job.read.encoding or text.detect_encoding(path)
    if kind == "csv":
        cut_csv(path, encoding, cutter, job.read, wanted)
    elif kind == "text":
        cut_text(path, encoding, cutter)
    elif kind == "json" or (job.read.format is None and json_document.is_document(path, encoding)):
        json_document.cut_document(path, encoding, cutter)
    else:
        cut_jsonl(path, encoding, cutter)
    return encoding


def _cut_images(names: list[str], cutter: Cutter) -> None:
    cutter.survey.image_columns.add("image")
    for start in range(0, len(names), cutter.shard_rows):
        some = names[start : start + cutter.shard_rows]
        rows = numbered(pa.table({"image": [name.encode(errors="replace").decode() for name in some]}), start + 1)
        odd = Problem("bad_image", "the file's name is not UTF-8; rename it")
        rows.problems = {position: odd for position, name in enumerate(some) if not is_encodable(name)}
        cutter.add_spooled(rows)


def _is_by_column(row: dict[str, Any]) -> bool:
    """As pandas and `Dataset.to_dict` write a table."""
    if all(isinstance(value, dict) and len(value) > 1 for value in row.values()):
        return len({tuple(value) for value in row.values()}) == 1
    is_lists = all(
        isinstance(value, list) and len(value) > 1 and not isinstance(value[0], dict) for value in row.values()
    )
    return is_lists and len({len(value) for value in row.values()}) == 1 and "prompt_token_ids" not in row


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, FileNotFoundError) as error:
        raise JobError(f"Cannot read the input {path}: {error.strerror}.") from None
    except (OSError, pa.ArrowException, UnicodeError, tarfile.TarError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # A fault of the storage, not of the file.
        raise JobError(
            f"Cannot read {path}: {error}\nIf the file is whole, set read.format or read.encoding to what it is."
        ) from None


def make_trial_plan(job: Job, sources: list[Source], spool: BinaryIO, limit: int) -> Plan:
    """A plan of `limit` random rows, always the same ones. They keep their row indexes, and so their seeds."""
    paths = [source.path for source in sources]
    with tempfile.NamedTemporaryFile() as whole_spool:
        whole = make_plan(job, sources, whole_spool)  # type: ignore[arg-type]
        whole_spool.flush()
        chosen = sorted(random.Random(0).sample(range(whole.rows), min(limit, whole.rows)), reverse=True)
        cutter = Cutter(job.shard_rows or choose_shard_rows(len(chosen)), spool, Survey(job, sources))
        for piece in (piece for shard in whole.shards for piece in shard.pieces):
            rows = None
            while chosen and chosen[-1] < piece.first_row + piece.rows:
                rows = rows or read_piece(whole, piece, paths, Path(whole_spool.name))
                index = chosen.pop()
                cutter.add(spool_rows(spool, rows.take([index - piece.first_row]), piece.file, index), 0)
        return msgspec.structs.replace(whole, shards=cutter.finish(), whole=Whole(whole.rows, whole_spool.tell()))


def match_files(planned: list[InputFile], sources: list[Source]) -> tuple[list[Source], list[str]]:
    """Finds each planned file among today's, by content. Returns them in the plan's order, and what differs."""
    unchanged = {_stamp(file): file for file in planned}
    # Files that cannot be told apart by name, size and time have to be hashed.
    ambiguous = {key for file in planned if unchanged[key := _stamp(file)].checksum != file.checksum}
    by_content: defaultdict[str, list[Source]] = defaultdict(list)
    for source in sources:
        with reading(source.path):
            stat = source.path.stat()
            key = (source.path.name, stat.st_size, stat.st_mtime_ns)
            known = None if key in ambiguous or source.images else unchanged.get(key)
            by_content[known.checksum if known else source.checksum()].append(source)
    matched, differences = [], []
    for file in planned:
        if by_content[file.checksum]:
            matched.append(by_content[file.checksum].pop(0))
        else:
            differences.append(f"the input file {file.name} has other content, or is gone")
    if not differences:
        differences = [f"the input has a new file, {new.path}" for extra in by_content.values() for new in extra]
    return matched, differences


def _stamp(file: InputFile) -> tuple[str, int, int]:
    return os.path.basename(file.name), file.size, file.mtime_ns
