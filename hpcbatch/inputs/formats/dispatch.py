"""Hands each input file to the reader of its format."""

import contextlib
import tarfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from hpcbatch.errors import JobError
from hpcbatch.inputs.convert import is_encodable
from hpcbatch.inputs.formats import arrow, compression, json_document, parquet, text, webdataset
from hpcbatch.inputs.formats.delimited import cut_csv
from hpcbatch.inputs.formats.jsonl import refuse_other_encoding, spool_jsonl
from hpcbatch.inputs.formats.jsonl_ranges import cut_range
from hpcbatch.inputs.formats.plain import cut_text
from hpcbatch.inputs.planning import output_schema
from hpcbatch.inputs.planning.sharder import Sharder
from hpcbatch.inputs.prompts.media import ERROR_KINDS
from hpcbatch.inputs.rows import numbered
from hpcbatch.inputs.sources import MEDIA_FORMATS, Source
from hpcbatch.spec.job import Job
from hpcbatch.spec.prompt import MediaKind
from hpcbatch.spec.results import Problem

_FILES_TO_ESTIMATE_BY = 32


def estimate_rows(sources: list[Source]) -> int:
    counters = {"parquet": parquet.count_rows, "arrow": arrow.count_rows, "webdataset": webdataset.estimate_rows}
    sizes = []
    for source in sources:
        with reading(source.path):
            sizes.append(len(source.media) or source.path.stat().st_size)
    by_size = sorted(range(len(sources)), key=sizes.__getitem__, reverse=True)
    step = -(-len(sources) // _FILES_TO_ESTIMATE_BY)
    rows = 0
    for peers in (by_size[start : start + step] for start in range(0, len(sources), step)):
        source = sources[peers[0]]
        with reading(source.path):
            own = len(source.media) or counters.get(source.format, text.estimate_lines)(source.path)
        rows += own * sum(sizes[peer] for peer in peers) // max(1, sizes[peers[0]])
    return rows


def cut_source(job: Job, source: Source, sharder: Sharder) -> str:
    """Return the file's encoding."""
    path, kind = source.path, source.format
    if kind == "webdataset":
        webdataset.cut_tar(path, encoding := job.read.encoding or "utf-8", sharder)
        return encoding
    binary = {"parquet": parquet.cut_parquet, "arrow": arrow.cut_arrow}
    if kind in (*binary, *MEDIA_FORMATS):
        binary[kind](path, sharder) if kind in binary else _cut_listing(source.media, MEDIA_FORMATS[kind], sharder)
        return "utf-8"
    encoding = _encoding(job, source)
    if kind == "csv":
        cut_csv(path, encoding, sharder, job.read, output_schema.wanted_columns(job))
    elif kind == "text":
        cut_text(path, encoding, sharder)
    elif _is_document(job, source, encoding):
        json_document.cut_document(path, encoding, sharder)
    elif sharder.allows_in_place and _has_plain_lines(source, encoding):
        cut_range(path, encoding, sharder, (0, path.stat().st_size))
    else:
        spool_jsonl(path, encoding, sharder)
    return encoding


def encoding_if_divisible(job: Job, source: Source) -> str | None:
    """Return None unless the file can be split at any line."""
    if source.format != "jsonl" or job.explode:
        return None
    encoding = _encoding(job, source)
    return encoding if _has_plain_lines(source, encoding) and not _is_document(job, source, encoding) else None


def would_copy_more_than(limit: int, job: Job, sources: list[Source]) -> bool:
    """Of planning. Only plain JSON Lines and tars are sure to be read in place."""
    total = 0
    for source in (source for source in sources if not source.media):
        with reading(path := source.path):
            is_lines = source.format == "jsonl" and not json_document.is_document(path, job.read.encoding or "utf-8")
            is_plain = not (job.explode or source.is_grouped or compression.codec_of(path))
            total += 0 if is_plain and (is_lines or source.format == "webdataset") else compression.estimate_bytes(path)
        if total > limit:
            return True
    return False


def _encoding(job: Job, source: Source) -> str:
    encoding = job.read.encoding or text.encoding_of(source.path)
    if source.format == "jsonl":
        refuse_other_encoding(source.path, encoding)
    return encoding


def _is_document(job: Job, source: Source, encoding: str) -> bool:
    return source.format == "json" or (job.read.format is None and json_document.is_document(source.path, encoding))


def _has_plain_lines(source: Source, encoding: str) -> bool:
    return not compression.codec_of(source.path) and "\n".encode(encoding) == b"\n"


def _cut_listing(names: list[str], column: MediaKind, sharder: Sharder) -> None:
    if column == "image":
        sharder.stats.image_columns.add(column)
    step = sharder.shard_rows
    for start in range(0, len(names), step):
        some = names[start : start + step]
        rows = numbered(pa.table({column: [name.encode(errors="replace").decode() for name in some]}), start + 1)
        odd = Problem(ERROR_KINDS[column], "the file's name is not UTF-8; rename it")
        rows.problems = {position: odd for position, name in enumerate(some) if not is_encodable(name)}
        sharder.add_spooled(rows)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, FileNotFoundError) as error:
        raise JobError(f"Cannot read the input {path}: {error.strerror}.") from None
    except (OSError, pa.ArrowException, UnicodeError, tarfile.TarError, *compression.ERRORS) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # A fault of the storage, not of the file.
        raise JobError(
            f"Cannot read {path}: {error}\nIf it is damaged or cut short, copy it again. Otherwise, set "
            "read.format or read.encoding to what it is."
        ) from None
