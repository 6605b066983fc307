"""The Parquet types of the input columns that the output carries. Each input file may have its own."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from hpcbatch.errors import JobError
from hpcbatch.inputs.convert import conform, has_values, with_json_text
from hpcbatch.inputs.planning.stats import InputStats
from hpcbatch.inputs.reader import Reader

_FIX = "Set format: jsonl, which keeps each file's own values, or leave the column out of keep_columns."


def carried_schema(stats: InputStats, reader: Reader) -> bytes:
    """Where files differ in a column's type, this reads them to see whether one type holds all values."""
    variants: defaultdict[str, list[pa.Field]] = defaultdict(list)
    for schema in [stats.finder.schema()] if stats.finder else stats.schemas:
        for field in with_json_text(schema):
            if field.name not in reader.plan.left_out and all(field.type != each.type for each in variants[field.name]):
                variants[field.name].append(field.with_nullable(True))
    if differing := [name for name, fields in variants.items() if len(fields) > 1]:
        variants |= _with_values(reader, differing)
    fields = {name: _unite(each) for name, each in variants.items()}
    if lossy := [fields[name] for name in differing if len(variants[name]) > 1]:
        _prove_types(reader, lossy)
    for field in fields.values():
        try:
            pq.write_table(pa.Table.from_batches([], pa.schema([field])), pa.BufferOutputStream())
        except pa.ArrowException:
            raise JobError(f"Parquet cannot hold the column '{field.name}', of the type {field.type}. {_FIX}") from None
    # The schema's own metadata has gone: pandas' and datasets' would describe other columns than the output has.
    return bytes(pa.schema(fields.values()).serialize())


def _tables(reader: Reader) -> Iterator[tuple[Path, pa.Table]]:
    for piece in (piece for shard in reader.plan.shards for piece in shard.pieces):
        yield reader.paths[piece.file], reader.read_piece(piece).data


def _with_values(reader: Reader, names: list[str]) -> dict[str, list[pa.Field]]:
    """A column without values says nothing of its type: pandas writes it as floats, and DuckDB as integers."""
    found: defaultdict[str, dict[pa.DataType, pa.Field]] = defaultdict(dict)
    for _, table in _tables(reader):
        for field in (field for field in with_json_text(table.schema) if field.name in names):
            if has_values(table[field.name]):
                found[field.name].setdefault(field.type, field.with_nullable(True))
    return {name: list(found[name].values()) or [pa.field(name, pa.string())] for name in names}


def _unite(fields: list[pa.Field]) -> pa.Field:
    if len(fields) == 1:
        return fields[0]
    names = " ".join(str(field.type) for field in fields)
    if not ("decimal" in names and re.search("float|double", names)):  # Arrow would round the decimals.
        with contextlib.suppress(pa.ArrowException):
            return pa.unify_schemas([pa.schema([_plain(field)]) for field in fields], promote_options="permissive")[0]
    kinds = " in one input file, and ".join(str(field.type) for field in fields[:2])
    raise JobError(f"The column '{fields[0].name}' holds {kinds} in another. {_FIX}")


def _plain(field: pa.Field) -> pa.Field:
    """Categories and views are only other ways to store the same values."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if pa.types.is_struct(kind):
        kind = pa.struct(map(_plain, kind))
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = (pa.list_ if pa.types.is_list(kind) else pa.large_list)(_plain(kind.value_field))
    return field.with_type({pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind))


def _prove_types(reader: Reader, fields: list[pa.Field]) -> None:
    for path, table in _tables(reader):
        for field in fields:
            try:
                conform(table, pa.schema([field]))
            except pa.ArrowException as error:
                raise JobError(
                    f"The input files differ in the type of '{field.name}', and no one type holds the values of "
                    f"{path}: {error}. {_FIX}"
                ) from None
