"""The columns that a run adds, and the bytes of a finished shard."""

import functools
import json
import operator
from typing import Any, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hpcbatch.inputs.convert import JSON_TEXT, parse_json, to_json
from hpcbatch.spec.job import OutputFormat
from hpcbatch.spec.plan import Plan
from hpcbatch.spec.results import (
    SKIPPED,
    STANDARD_COLUMNS,
    Columns,
    Details,
    Outcome,
    Problem,
    Sample,
    is_failure,
    row_error,
)
from hpcbatch.store.folder import RunFolder

Content: TypeAlias = list[bytes] | pa.Table  # a shard's rows

_LOGPROB = {"token_id": pa.int32(), "token": pa.string(), "logprob": pa.float64()}
_LOGPROBS = pa.list_(pa.struct(_LOGPROB | {"top_logprobs": pa.list_(pa.struct(_LOGPROB))}))
_TYPES = {
    **dict.fromkeys(("row_index", "num_input_tokens", "num_generated_tokens"), pa.int64()),
    **dict.fromkeys(("generated_text", "finish_reason", "reasoning"), pa.string()),
    **dict.fromkeys(("logprobs", "prompt_logprobs"), _LOGPROBS),
    **dict.fromkeys(("input_token_ids", "generated_token_ids"), pa.list_(pa.int32())),
    "error": pa.struct({"kind": pa.string(), "message": pa.string()}),
    "tool_calls": pa.list_(pa.struct({"name": pa.string(), "arguments": pa.string()})),
    "prompt_truncated": pa.bool_(),
}
_NOT_IN_SAMPLES = ("row_index", "prompt_logprobs", "input_token_ids", "prompt_truncated", "samples")
_JSON_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_NO_DETAILS = Details()


def added_schema(columns: Columns, dimensions: int | None) -> pa.Schema:
    """Embeddings of unknown `dimensions` are lists of any length."""
    types = _TYPES | {"embedding": pa.list_(pa.float32(), dimensions or -1), "parsed": _type_of(columns.parsed_schema)}
    fields = [
        pa.field(name, pa.string(), metadata=JSON_TEXT) if types[name] is None else pa.field(name, types[name])
        for name in (*STANDARD_COLUMNS, *columns.optional)
        if name != "samples"
    ]
    if "samples" in columns.optional:
        fields.append(pa.field("samples", pa.list_(pa.struct([f for f in fields if f.name not in _NOT_IN_SAMPLES]))))
    return pa.schema([field.with_name(columns.prefix + field.name) for field in fields])


def _type_of(schema: Any) -> pa.DataType | None:
    kind = schema.get("type") if isinstance(schema, dict) else None
    if kind is None and isinstance(schema, dict) and all(isinstance(each, str) for each in schema.get("enum", [None])):
        kind = "string"
    if kind == "array" and "prefixItems" not in schema:
        return None if (items := _type_of(schema.get("items"))) is None else pa.list_(items)
    if kind == "object" and not schema.get("additionalProperties") and "patternProperties" not in schema:
        fields = {name: _type_of(inner) for name, inner in schema.get("properties", {}).items()}
        return pa.struct(fields) if fields and all(each is not None for each in fields.values()) else None
    return _JSON_SCALARS.get(kind) if isinstance(kind, str) else None


def added_values(samples: list[Sample], columns: Columns) -> dict[str, Any]:
    if len(samples) == 1 and not (columns.optional or columns.prefix):
        return _sample_values(samples[0], [])
    each = [_sample_values(sample, columns.optional) for sample in samples]
    values = each[0] | {"error": msgspec.to_builtins(row_error(samples))}
    if "samples" in columns.optional:
        values["samples"] = [{key: one[key] for key in one if key not in _NOT_IN_SAMPLES} for one in each]
    if "prompt_truncated" in values:
        values["prompt_truncated"] = any(one["prompt_truncated"] for one in each)
    return {columns.prefix + name: value for name, value in values.items()} if columns.prefix else values


def _sample_values(sample: Sample, optional: list[str]) -> dict[str, Any]:
    error = sample.error and msgspec.to_builtins(sample.error)
    standard = sample.row, sample.text, sample.finish_reason, sample.input_tokens, sample.generated_tokens, error
    values = dict(zip(STANDARD_COLUMNS, standard, strict=True))
    for name in optional:
        value = getattr(sample.details or _NO_DETAILS, name, None)
        if value is not None and name == "parsed":
            values[name] = json.loads(value)
        elif value is not None and name == "embedding":
            values[name] = np.frombuffer(value, "<f4")
        else:
            values[name] = msgspec.to_builtins(value)
    return values


@functools.cache
def _standard_getter(prefix: str) -> "operator.itemgetter[Any]":
    return operator.itemgetter(*(prefix + name for name in STANDARD_COLUMNS))


def outcome(record: dict[str, Any], prefix: str) -> Outcome:
    row, _, reason, input_tokens, generated_tokens, error = _standard_getter(prefix)(record)
    if not ((samples := record.get(f"{prefix}samples")) or error):
        return Outcome(row, None, reason == SKIPPED, reason == "length", input_tokens or 0, generated_tokens or 0)
    samples = samples or [{"finish_reason": reason, "num_generated_tokens": generated_tokens}]
    problem = Problem(**error) if error else None
    return Outcome(
        row=row,
        error=problem if is_failure(problem) else None,
        skipped=reason == SKIPPED or (problem is not None and not is_failure(problem)),
        truncated=any(sample["finish_reason"] == "length" for sample in samples),
        input_tokens=input_tokens or 0,
        generated_tokens=sum(sample["num_generated_tokens"] or 0 for sample in samples),
    )


def outcomes(content: Content, plan: Plan) -> list[Outcome]:
    prefix = plan.added.prefix
    names = [name for name in plan.added.names if name.removeprefix(prefix) in (*STANDARD_COLUMNS, "samples")]
    if isinstance(content, list):
        records = [{name: row[name] for name in names} for row in map(parse_json, content)]
    else:
        records = content.select(names).to_pylist()
    return [outcome(record, prefix) for record in records]


def join_json(row: bytes, added: dict[str, Any]) -> bytes:
    """Join them as text, so that the input's values stay as they were written."""
    return row[:-1] + (b"," if row[1:-1].strip() else b"") + to_json(added)[1:]


def encode(content: Content, output_format: OutputFormat) -> bytes:
    if isinstance(content, list):
        lines = b"\n".join([*content, b""])
        return lines if output_format == "jsonl" else bytes(pa.compress(lines, "zstd", asbytes=True))
    sink = pa.BufferOutputStream()
    pq.write_table(content, sink, compression="zstd")
    return bytes(sink.getvalue())


def read_shard(folder: RunFolder, shard: int) -> Content:
    return decode(folder.shard_file(shard).read_bytes(), folder.plan.output_format)


def decode(data: bytes, output_format: OutputFormat) -> Content:
    if output_format == "parquet":
        return pq.ParquetFile(pa.BufferReader(data)).read()
    with pa.input_stream(pa.py_buffer(data), compression="zstd" if output_format == "jsonl.zst" else None) as stream:
        return list(stream.read().split(b"\n")[:-1])
