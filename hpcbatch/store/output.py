"""The bytes of a finished shard: the input rows with the results added."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from hpcbatch.spec.job import OutputFormat
from hpcbatch.spec.results import Problem, Sample, added_columns

_ERROR = pa.struct({"kind": pa.string(), "message": pa.string()})
_SAMPLE = {
    "generated_text": pa.string(),
    "finish_reason": pa.string(),
    "num_generated_tokens": pa.int64(),
    "error": _ERROR,
}
# In the order of `added_columns`.
_TYPES = [pa.int64(), pa.string(), pa.string(), pa.int64(), pa.int64(), _ERROR, pa.list_(pa.struct(_SAMPLE))]


def added_schema(prefix: str, n: int) -> pa.Schema:
    return pa.schema(list(zip(added_columns(prefix, n), _TYPES, strict=False)))


def row_error(samples: list[Sample]) -> Problem | None:
    return next((sample.error for sample in samples if sample.error), None)


def encode_shard(
    carried: list[bytes] | pa.Table, results: list[list[Sample]], output_format: OutputFormat, prefix: str
) -> bytes:
    schema = added_schema(prefix, len(results[0]))
    names = schema.names
    added = [dict(zip(names, _values(samples), strict=False)) for samples in results]
    sink = pa.BufferOutputStream()
    if isinstance(carried, list):
        # Joined as text, so that the input's values stay as they were written.
        lines = b"".join(
            row[:-1] + b"," * bool(row[1:-1].strip()) + msgspec.json.encode(extra)[1:] + b"\n"
            for row, extra in zip(carried, added, strict=True)
        )
        return lines if output_format == "jsonl" else bytes(pa.compress(lines, "zstd", asbytes=True))
    columns = [*carried.columns, *pa.Table.from_pylist(added, schema).columns]
    pq.write_table(pa.table(columns, pa.schema([*carried.schema, *schema])), sink, compression="zstd")
    return bytes(sink.getvalue())


def _values(samples: list[Sample]) -> list[Any]:
    first = samples[0]
    each = [
        dict(zip(_SAMPLE, (s.text, s.finish_reason, s.generated_tokens, _as_dict(s.error)), strict=True))
        for s in samples
    ]
    error = _as_dict(row_error(samples))
    return [first.row, first.text, first.finish_reason, first.input_tokens, first.generated_tokens, error, each]


def _as_dict(problem: Problem | None) -> dict[str, str] | None:
    return {"kind": problem.kind, "message": problem.message} if problem else None


def read_lines(path: Path) -> Iterator[bytes]:
    """The rows of a JSON Lines shard."""
    with pa.input_stream(str(path), compression="zstd" if path.suffix == ".zst" else None) as stream:
        yield from stream.read().split(b"\n")[:-1]
