"""Writes and reads the file of a finished shard, a batch of rows at a time."""

import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from hpcbatch.inputs.convert import lift, to_records
from hpcbatch.inputs.edits import json_fields
from hpcbatch.json_text import parse_json
from hpcbatch.spec.job import OutputFormat
from hpcbatch.spec.plan import Plan
from hpcbatch.spec.results import Outcome
from hpcbatch.store import files, output
from hpcbatch.store.folder import RunFolder

Content: TypeAlias = list[bytes] | pa.Table  # rows of a shard
# Rows to be written. A JSON row with logprobs comes in pieces, since it can take hundreds of MB.
Batch: TypeAlias = list[bytes | Iterator[bytes]] | Content

BATCH_BYTES = 32 << 20
_BLOCK_BYTES = 4 << 20


def encode(batches: Iterable[Batch], output_format: OutputFormat) -> Iterator[bytes]:
    if output_format == "parquet":
        return _parquet_blocks(iter(batches))
    blocks = (block for batch in batches for block in _json_blocks(batch))
    return blocks if output_format == "jsonl" else (pa.compress(block, "zstd", asbytes=True) for block in blocks)


def _json_blocks(rows: Batch) -> Iterator[bytes]:
    for kind, run in itertools.groupby(rows, type):
        if kind is bytes:
            yield b"\n".join([*run, b""])  # type: ignore[list-item]
            continue
        block = bytearray()
        for piece in (piece for row in run for piece in itertools.chain(row, [b"\n"])):
            block += piece  # type: ignore[arg-type]
            if len(block) > _BLOCK_BYTES:
                yield bytes(block)
                block.clear()
        yield bytes(block)


def _parquet_blocks(tables: Iterator[pa.Table]) -> Iterator[bytes]:
    """Each table becomes a row group."""
    sink, table = io.BytesIO(), next(tables)
    with pq.ParquetWriter(sink, table.schema, **_parquet_options(table.schema)) as writer:
        while table is not None:
            writer.write_table(table)
            yield sink.getvalue()
            sink.seek(0)  # Arrow counts the position itself.
            sink.truncate()
            del table  # Before the next is made.
            table = next(tables, None)
    yield sink.getvalue()


@functools.lru_cache(16)
def _parquet_options(schema: pa.Schema) -> dict[str, Any]:
    """Embeddings hardly compress, and trying would take most of a commit's time."""
    vectors = [f"{field.name}.list.element" for field in schema if _holds_vectors(field.type)]
    if not vectors:
        return {"compression": "zstd"}
    pq.ParquetWriter(sink := io.BytesIO(), schema).close()
    others = [column.path for column in pq.ParquetFile(sink).schema if column.path not in vectors]
    return {"compression": dict.fromkeys(others, "zstd"), "use_dictionary": others, "write_statistics": others}


def _holds_vectors(kind: pa.DataType) -> bool:
    return bool(pa.types.is_fixed_size_list(kind) and pa.types.is_float32(kind.value_type))


def _read_parquet(file: Any, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """Yield the row groups, without Arrow's threads.

    Such a thread may be the last to hold a buffer of Python's. If it frees that while Python exits, the process aborts.
    """
    parquet = pq.ParquetFile(file, pre_buffer=False)
    for group in range(parquet.num_row_groups):
        yield parquet.read_row_group(group, columns, use_threads=False)


def as_read(table: pa.Table) -> pa.Table:
    """Take the table through Parquet and back, which renames the items of its lists."""
    return pa.concat_tables(_read_parquet(pa.BufferReader(b"".join(encode([table], "parquet")))))


def read_shard(folder: RunFolder, shard: int) -> Content:
    batches = list(read_batches(folder.shard_file(shard), folder.plan.output_format))
    return pa.concat_tables(batches) if folder.plan.output_format == "parquet" else [*itertools.chain(*batches)]


def read_batches(path: Path, output_format: OutputFormat) -> Iterator[Content]:
    with path.open("rb") as file:
        if output_format == "parquet":
            yield from _read_parquet(file)
            return
        lines = files.lines(file, is_compressed=output_format == "jsonl.zst")
        while batch := lines.readlines(BATCH_BYTES):
            yield [line[:-1] for line in batch if line.endswith(b"\n")]


def read_outcomes(path: Path, plan: Plan) -> list[Outcome]:
    """Parse no more than the outcomes need, since a row's logprobs can take gigabytes as objects."""
    prefix = plan.added.prefix
    text = ["generated_text"] if "reasoning" in plan.added.optional else []  # It is null if the model never got there.
    names, samples = [prefix + name for name in (*output.OUTCOME_COLUMNS, *text)], f"{prefix}samples"
    of_samples = ["finish_reason", "num_generated_tokens", *text] if "samples" in plan.added.optional else []
    records: Iterable[dict[str, Any]]
    if plan.output_format == "parquet":
        columns = names + [f"{samples}.list.element.{name}" for name in of_samples]
        with path.open("rb") as file:
            records = pa.concat_tables(_read_parquet(file, columns)).to_pylist()
    else:
        rows = itertools.chain.from_iterable(read_batches(path, plan.output_format))
        records = (_parse_some(row, names, samples if of_samples else None, of_samples) for row in rows)
    return [output.outcome(record, plan.added) for record in records]


def read_columns(path: Path, plan: Plan, names: list[str]) -> Iterator[dict[str, Any]]:
    """Yield each row's values in those of the hooks' columns that it has."""
    if plan.output_format == "parquet":
        with path.open("rb") as file:
            table = pa.concat_tables(_read_parquet(file, [*names, plan.added.overflow]))
        records = (lift(record, plan.added.overflow) for record in to_records(table))
        yield from ({name: record[name] for name in names if name in record} for record in records)
        return
    for fields in map(json_fields, itertools.chain.from_iterable(read_batches(path, plan.output_format))):
        yield {name: parse_json(fields[name]) for name in names if name in fields}


_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_split_each = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode


def _parse_some(row: bytes, names: list[str], samples: str | None, of_samples: list[str]) -> dict[str, Any]:
    try:
        fields = _split(row)
        record = {name: msgspec.json.decode(fields[name]) for name in names}
        if samples:
            each = _split_each(fields[samples])
            record[samples] = [{name: msgspec.json.decode(one[name]) for name in of_samples} for one in each]
    except (msgspec.DecodeError, UnicodeDecodeError):  # The input's NaN, or half of a surrogate pair.
        whole = parse_json(row)
        return {name: whole[name] for name in filter(None, [*names, samples])}
    return record
