"""Makes the added columns a column at a time, for pooled rows of one small sample and no hook."""

import functools
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import structs

from hpcbatch.json_text import to_json
from hpcbatch.spec.plan import Plan
from hpcbatch.spec.results import STANDARD_COLUMNS, Columns, Outcome, Sample
from hpcbatch.store.output import added_values, outcome
from hpcbatch.tasks import task_of

_COLON = ord(":")


def takes(plan: Plan) -> bool:
    """Whether each added column is a plain field of a row's one sample."""
    task = task_of(plan)
    return task.is_pooled and {*task.column_types(plan.added, None), "prompt_truncated"}.issuperset(plan.added.optional)


def by_column(samples: list[Sample], columns: Columns) -> dict[str, list[Any]]:
    """Return what `added_values` does, by column, for rows of one sample. Embeddings stay bytes."""
    rows, _, texts, reasons, inputs, generated, errors, _, details, *_ = zip(
        *map(structs.astuple, samples), strict=True
    )
    problems = [error and msgspec.to_builtins(error) for error in errors]
    values = dict(zip(STANDARD_COLUMNS, map(list, (rows, texts, reasons, inputs, generated, problems)), strict=True))
    values |= {name: [each and getattr(each, name) for each in details] for name in columns.optional}
    if "prompt_truncated" in values:
        values["prompt_truncated"] = list(map(bool, values["prompt_truncated"]))
    return {columns.prefix + name: column for name, column in values.items()}


def outcomes(samples: list[Sample], plan: Plan) -> list[Outcome]:
    return [
        Outcome(each.row, None, False, False, each.input_tokens or 0, each.generated_tokens or 0, 1)
        if each.finish_reason == "stop" and not each.error
        else outcome(added_values([each], plan), plan.added)
        for each in samples
    ]


def as_lines(rows: list[bytes], values: dict[str, list[Any]], columns: Columns) -> list[bytes]:
    """Return what `join_json` does for each row."""
    if "embedding" in columns.optional:
        name = f"{columns.prefix}embedding"
        values = values | {name: [each and np.frombuffer(each, "<f4") for each in values[name]]}
    added = map(to_json, map(_record_type(tuple(values)), *values.values()))
    return [row[:-1] + (b"," if _COLON in row else b"") + each[1:] for row, each in zip(rows, added, strict=True)]


@functools.cache
def _record_type(names: tuple[str, ...]) -> type:
    fields = {f"field{number}": name for number, name in enumerate(names)}
    return msgspec.defstruct("Record", list(fields), rename=fields, gc=False)


def as_table(values: dict[str, list[Any]], schema: pa.Schema, prefix: str) -> pa.Table:
    arrays = [
        _embedding_array(values[field.name], field.type)
        if field.name == f"{prefix}embedding"
        else pa.array(values[field.name], field.type)
        for field in schema
    ]
    return pa.table(arrays, schema=schema)


def _embedding_array(vectors: list[bytes | None], kind: pa.DataType) -> pa.Array:
    if None in vectors or not pa.types.is_fixed_size_list(kind):
        return pa.array([each and np.frombuffer(each, "<f4") for each in vectors], kind)
    return pa.FixedSizeListArray.from_arrays(pa.array(np.frombuffer(b"".join(vectors), "<f4")), type=kind)  # type: ignore[arg-type]
