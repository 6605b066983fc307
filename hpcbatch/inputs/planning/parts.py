"""Splits the input into parts that are planned in parallel, and joins the results."""

import copy
import functools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace

from hpcbatch.inputs.formats import FORMATS
from hpcbatch.inputs.formats.base import reading
from hpcbatch.inputs.planning.pool import in_order
from hpcbatch.inputs.planning.sharder import Sharder, ShardSizes
from hpcbatch.inputs.planning.stats import InputStats
from hpcbatch.inputs.sources import SEGMENT_BYTES, Source, joined_checksum
from hpcbatch.inputs.spool import Spool
from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import InputFile, Shard

PART_BYTES = 2 * SEGMENT_BYTES
_MOST_PARTS = 512  # Each ends in a short shard, and may have a file in the spool.
_BYTES_TO_OPEN_A_FILE = 1 << 16  # the cost of opening a file, as bytes read


@dataclass
class _Stretch:
    """A whole file, or the lines that start in a range of one."""

    file: int
    source: Source
    span: tuple[int, int] | None = None
    encoding: str = "utf-8"
    # Cutting fills in the rest.
    digests: list[str] = field(default_factory=list)
    partitions: dict[str, str] = field(default_factory=dict)
    lines: int = 0


@dataclass
class _Part:
    stretches: list[_Stretch]
    share_before: float = 0  # the share of the input that comes before this part
    shards: list[Shard] = field(default_factory=list)
    stats: InputStats | None = None


def cut_input(
    job: Job, sources: list[Source], stats: InputStats, sizes: ShardSizes, spool: Path, workers: int
) -> tuple[list[InputFile], list[Shard]]:
    """The result does not depend on the number of workers."""
    file_stats = []
    for source in sources:
        with reading(source.path):
            file_stats.append(source.path.stat())
    parts = list(_divide(job, sources, [stat.st_size for stat in file_stats]))
    cut = functools.partial(_cut_part, job, copy.deepcopy(stats), sizes, spool)

    shards: list[Shard] = []
    by_file: list[list[_Stretch]] = [[] for _ in sources]
    rows = 0
    for part in in_order(cut, parts, workers if len(parts) > 2 else 1):
        lines = sum(earlier.lines for earlier in by_file[part.stretches[0].file])
        for shard in part.shards:
            moved = (replace(p, first_row=p.first_row + rows, first_line=p.first_line + lines) for p in shard.pieces)
            shards.append(Shard(list(moved)))
        rows += sum(shard.rows for shard in part.shards)
        stats.absorb(part.stats or stats)
        for stretch in part.stretches:
            by_file[stretch.file].append(stretch)

    root = os.path.commonpath([source.path.parent for source in sources])
    files = []
    for source, stat, own in zip(sources, file_stats, by_file, strict=True):
        name = os.path.relpath(source.path, root).encode(errors="replace").decode()
        file = InputFile(
            name,
            size=stat.st_size,
            mtime_ns=stat.st_mtime_ns,
            checksum=joined_checksum(digest for each in own for digest in each.digests),
            encoding=own[0].encoding,
            upstream_prefix=source.upstream_prefix,
            partitions=own[0].partitions,
        )
        files.append(file)
    return files, shards


def _divide(job: Job, sources: list[Source], sizes: list[int]) -> Iterator[_Part]:
    """A part is several whole files, or one range."""
    total = sum(sizes) + _BYTES_TO_OPEN_A_FILE * len(sizes)
    step = PART_BYTES * math.ceil(total / (PART_BYTES * _MOST_PARTS))
    gathered: list[_Stretch] = []
    begun = passed = 0
    for file, (source, size) in enumerate(zip(sources, sizes, strict=True)):
        with reading(source.path):
            encoding = _encoding_if_divisible(job, source) if size > step else None
        if gathered and (encoding or passed - begun + size > step):
            yield _Part(gathered, begun / total)
            gathered = []
        if encoding:
            for start in range(0, size, step):
                yield _Part(
                    [_Stretch(file, source, (start, min(size, start + step)), encoding)], (passed + start) / total
                )
        else:
            begun = begun if gathered else passed
            gathered.append(_Stretch(file, source))
        passed += size + _BYTES_TO_OPEN_A_FILE
    if gathered:
        yield _Part(gathered, begun / total)


def _encoding_if_divisible(job: Job, source: Source) -> str | None:
    encoding = (kind := FORMATS[source.format]).encoding(job, source)
    return encoding if not job.explode and kind.is_divisible(job, source, encoding) else None


def _cut_part(job: Job, blank: InputStats, sizes: ShardSizes, spool_folder: Path, part: _Part) -> _Part:
    """Rows and lines count from the part's own start."""
    part.stats = stats = copy.deepcopy(blank)
    with Spool(spool_folder) as spool:
        sharder = Sharder(sizes.after(part.share_before), spool, stats, job.explode)
        for stretch in part.stretches:
            source, kind = stretch.source, FORMATS[stretch.source.format]
            sharder.file, sharder.upstream_prefix = stretch.file, source.upstream_prefix
            with reading(source.path):
                if stretch.span:
                    stretch.lines = kind.cut_range(source, stretch.encoding, sharder, stretch.span)
                else:
                    stretch.encoding = kind.encoding(job, source)
                    kind.cut(job, source, stretch.encoding, sharder)
                stretch.digests, stretch.partitions = source.digests(stretch.span), find_partitions(source, stats)
        part.shards = sharder.finish()
    return part


def find_partitions(source: Source, stats: InputStats) -> dict[str, str]:
    if partitions := FORMATS[source.format].partitions(source):
        stats.see_schema(pa.schema([(name, pa.string()) for name in partitions]))
    return partitions
