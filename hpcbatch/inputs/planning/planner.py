"""Cuts the input into shards, and later checks that it is still the same input."""

import os
import random
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from hpcbatch.errors import JobError
from hpcbatch.inputs.convert import conform
from hpcbatch.inputs.formats import text
from hpcbatch.inputs.formats.dispatch import estimate_rows, reading
from hpcbatch.inputs.planning import output_schema
from hpcbatch.inputs.planning.head import cut_first_rows
from hpcbatch.inputs.planning.parts import cut_input, find_partitions
from hpcbatch.inputs.planning.sharder import Sharder, shard_sizes
from hpcbatch.inputs.planning.stats import InputStats
from hpcbatch.inputs.reader import Reader
from hpcbatch.inputs.sources import Source
from hpcbatch.inputs.spool import Spool, spooled_bytes
from hpcbatch.spec.job import Job, OutputFormat
from hpcbatch.spec.plan import FullJob, InputFile, Plan

# One job's input must be of one family, since their rows are typed in different ways.
_FAMILIES = {"jsonl": "JSON", "json": "JSON", "webdataset": "WebDataset", "text": "text"}
_FAMILIES |= {"images": "images", "audio": "audio"}
_TABLES = "Parquet, Arrow or CSV"
_ROWS_FOR_A_DRAFT = 10_000


def _begin(job: Job, sources: list[Source]) -> tuple[str, OutputFormat, InputStats]:
    family, *others = dict.fromkeys(_FAMILIES.get(source.format, _TABLES) for source in sources)
    if others:
        raise JobError(f"The input mixes {family} with {others[0]}. Narrow 'input' to one kind, as in data/*.jsonl.")
    output_format = job.format or ("jsonl" if family == "JSON" and job.task != "embed" else "parquet")
    finds_schema = output_format == "parquet" and family in ("JSON", "WebDataset")
    return family, output_format, InputStats(job, sources, finds_schema)


def draft_plan(job: Job, sources: list[Source], spool: Path) -> Plan:
    _, output_format, stats = _begin(job, sources)
    shards = cut_first_rows(job, sources, stats, _ROWS_FOR_A_DRAFT, spool)
    if not shards:
        raise JobError(f"The input has no rows: {sources[0].path}. Check that 'input' names the right files.")
    files = [
        InputFile(
            source.path.name,
            size=0,
            mtime_ns=0,
            checksum="",
            upstream_prefix=source.upstream_prefix,
            partitions=find_partitions(source, stats),
        )
        for source in sources[: shards[-1].pieces[-1].file + 1]
    ]
    try:
        return msgspec.structs.replace(output_schema.settle(job, stats, output_format, files, shards), is_draft=True)
    except JobError as error:
        if runs := [source.stands_for for source in sources if source.stands_for]:
            raise JobError(f"{error}\nThis goes by the columns that the run {runs[0]} will have.") from None
        raise JobError(f"{error}\nOnly the first rows were read. To read all, set plan_in_job: false.") from None


def make_plan(job: Job, sources: list[Source], spool: Path, workers: int) -> Plan:
    family, output_format, stats = _begin(job, sources)
    files, shards = cut_input(job, sources, stats, shard_sizes(job, estimate_rows(sources)), spool, workers)

    root = os.path.commonpath([source.path.parent for source in sources])
    where = sources[0].path if len(sources) == 1 else f"{len(sources)} files under {root}"
    if (rows := sum(shard.rows for shard in shards)) == 0:
        raise JobError(f"The input has no rows: {where}. Check that 'input' names the right files.")
    if family == "JSON" and not stats.columns:
        with text.open_text(sources[0].path, files[0].encoding, newline=None) as file:
            start = file.read(60).strip().partition("\n")[0]
        raise JobError(
            f"No row of {where} is a JSON object with a value, of at most 64 MB. It starts with {start!r}. "
            "Remove anything around the JSON. If it is CSV or text, set read.format."
        )
    if rows == 1 and ".json" in sources[0].path.suffixes and not job.explode and _is_by_column(stats.first_row):
        raise JobError(
            f"{where} holds a table column by column, which would be read as one row. Save it row by row, "
            "as pandas does with to_json(orient='records')."
        )
    plan = output_schema.settle(job, stats, output_format, files, shards)
    _prove_types(plan, stats, sources, spool)
    return plan


def _prove_types(plan: Plan, stats: InputStats, sources: list[Source], spool: Path) -> None:
    """Where files differ in a column's type, only their values show whether the common type holds them."""
    schema = pa.ipc.read_schema(pa.py_buffer(plan.schema)) if plan.schema else pa.schema([])
    fields = (each for own in stats.schemas for each in own if each.name in schema.names)
    if not (differing := {each.name for each in fields if each.type != schema.field(each.name).type}):
        return
    paths, common = [source.path for source in sources], pa.schema([schema.field(name) for name in differing])
    for piece in (piece for shard in plan.shards for piece in shard.pieces):
        try:
            conform(Reader(plan, paths, spool).read_piece(piece).data, common)
        except pa.ArrowException as error:
            raise JobError(
                f"The input files differ in the types of {', '.join(sorted(differing))}, and no one type holds the "
                f"values of {paths[piece.file]}: {error}. Make them agree, or set format: jsonl."
            ) from None


def _is_by_column(row: dict[str, Any]) -> bool:
    if all(isinstance(value, dict) and len(value) > 1 for value in row.values()):
        return len({tuple(value) for value in row.values()}) == 1
    is_lists = all(
        isinstance(value, list) and len(value) > 1 and not isinstance(value[0], dict) for value in row.values()
    )
    return is_lists and len({len(value) for value in row.values()}) == 1 and "prompt_token_ids" not in row


def make_trial_plan(job: Job, sources: list[Source], spool: Path, workers: int, limit: int) -> Plan:
    """Plan `limit` random rows, always the same ones. They keep their row indexes, and so their seeds."""
    paths = [source.path for source in sources]
    with tempfile.TemporaryDirectory() as whole_spool, Spool(spool) as own_spool:
        whole = make_plan(job, sources, Path(whole_spool), workers)
        chosen = sorted(random.Random(0).sample(range(whole.rows), min(limit, whole.rows)), reverse=True)
        sharder = Sharder(shard_sizes(job, len(chosen)), own_spool, InputStats(job, sources))
        for number, shard in enumerate(whole.shards):
            first, positions = shard.pieces[0].first_row, []
            while chosen and chosen[-1] < first + shard.rows:
                positions.append(chosen.pop() - first)
            for rows in Reader(whole, paths, Path(whole_spool)).read_pieces(number, positions):
                for position, (file, index) in enumerate(zip(rows.files, rows.indexes, strict=True)):
                    sharder.add(own_spool.add(rows.take([position]), file, index), 0)
        return msgspec.structs.replace(whole, shards=sharder.finish(), whole=FullJob(whole.rows, spooled_bytes(whole)))


@dataclass
class MatchedFiles:
    matched: list[Source] = field(default_factory=list)  # in plan order
    missing: list[str] = field(default_factory=list)  # the names of planned files whose content is not there
    unplanned: list[Source] = field(default_factory=list)

    def differences(self) -> list[str]:
        old, new = set(map(os.path.basename, self.missing)), {source.path.name for source in self.unplanned}
        return [
            *(f"the input file {n} {'was edited' if os.path.basename(n) in new else 'is gone'}" for n in self.missing),
            *(f"the input has a new file, {each.path}" for each in self.unplanned if each.path.name not in old),
        ]


def match_files(planned: list[InputFile], sources: list[Source]) -> MatchedFiles:
    """Match the planned files to the current ones by content."""
    unchanged = {_stamp(file): file for file in planned}
    # Files that cannot be told apart by name, size and time have to be hashed.
    ambiguous = {key for file in planned if unchanged[key := _stamp(file)].checksum != file.checksum}
    by_content: defaultdict[str, list[Source]] = defaultdict(list)
    for source in sources:
        with reading(source.path):
            stat = source.path.stat()
            key = (source.path.name, stat.st_size, stat.st_mtime_ns)
            known = None if key in ambiguous or source.media else unchanged.get(key)
            by_content[known.checksum if known else source.checksum()].append(source)
    found = MatchedFiles()
    for file in planned:
        if by_content[file.checksum]:
            found.matched.append(by_content[file.checksum].pop(0))
        else:
            found.missing.append(file.name)
    found.unplanned = [source for rest in by_content.values() for source in rest]
    return found


def _stamp(file: InputFile) -> tuple[str, int, int]:
    return os.path.basename(file.name), file.size, file.mtime_ns
