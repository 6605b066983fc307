"""Turns each kind of in-memory data into an Arrow table, and a result back into that kind."""

import contextlib
import re
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from hpcbatch.errors import HpcbatchError, JobError
from hpcbatch.inputs.convert import to_records, to_table
from hpcbatch.inputs.python_rows import to_line
from hpcbatch.inputs.rows import numbered
from hpcbatch.inputs.schema_finder import SchemaFinder
from hpcbatch.processor.tables import Joined
from hpcbatch.prompts.media import without_media_bytes
from hpcbatch.prompts.templates import plain_name
from hpcbatch.store.results import as_frame
from hpcbatch.worker.children.storable import storable

Restore = Callable[[Any, Joined], Any]  # from the caller's data and the result
_Column: TypeAlias = pa.Table | list[Any]


@dataclass(frozen=True)
class Converted:
    """The data as a table. Where that changes a value to suit the other rows, `exact_rows` has the true ones."""

    table: pa.Table
    restore: Restore
    given: dict[str, Sequence[Any]]  # the columns that were Python objects
    keys: Sequence[Collection[Any]] = ()  # each row's keys, if the rows were dicts

    def exact_rows(self, exploded: str | None) -> list[dict[str, Any]] | None:
        """Return None if the table gives each row what it would have alone."""
        has_same_keys = len({tuple(row) for row in self.keys}) <= 1
        has_mixed_items = exploded in self.given and self.table.field(exploded).metadata
        if has_same_keys and not has_mixed_items and all(map(self._is_exact, self.given)):
            return None
        columns = {name: self._values_of(name) for name in self.table.column_names}
        keys = self.keys or [self.table.column_names] * len(self.table)
        return [{str(key): columns[str(key)][position] for key in row} for position, row in enumerate(keys)]

    def _stored(self, name: str) -> list[Any]:
        return [row[name] for row in numbered(self.table.select([name]), 1).values()]

    def _values_of(self, name: str) -> list[Any]:
        return _plain_values(name, self.given[name]) if name in self.given else self._stored(name)

    def _is_exact(self, name: str) -> bool:
        kinds = set(map(type, self.given[name])) - {type(None)}
        if len(kinds) <= 1 and kinds <= {str, bytes, int, float, bool}:
            return True
        return all(to_line(a) == to_line(b) for a, b in zip(self._values_of(name), self._stored(name), strict=True))


def convert(data: Any) -> Converted:
    table = (converted := _convert(data)).table
    if repeated := [name for name, count in Counter(table.column_names).items() if count > 1]:
        raise JobError(f"The data has several columns named '{repeated[0]}'. Rename all but one.")
    if not (len(table) and table.num_columns):
        raise JobError("The data has no rows, or no columns.")
    return converted


def table_of(rows: list[dict[str, Any]]) -> pa.Table:
    finder = SchemaFinder()
    for row in rows:
        finder.add(row)
    return to_table(rows, finder.schema())


def blame_the_index(data: Any, needed: set[str]) -> None:
    """For a job that was refused: raise a clearer error if it takes a DataFrame's index for a column."""
    if isinstance(data, pd.DataFrame):
        missing = set(map(plain_name, needed)) - {plain_name(str(name)) for name in data.columns}
        if names := [name for name in data.index.names if name is not None and plain_name(str(name)) in missing]:
            advice = "Pass frame.reset_index()."
            raise JobError(f"'{names[0]}' is the DataFrame's index, and not a column. {advice}") from None


def _convert(data: Any) -> Converted:
    if isinstance(data, pa.Table):
        return Converted(data, lambda _, joined: joined.table, {})
    if isinstance(data, pd.DataFrame):
        return _side_by_side([(str(name), _from_series(str(name), each)) for name, each in data.items()], _to_frame)
    if "datasets" in sys.modules and isinstance(data, sys.modules["datasets"].Dataset):
        return _from_dataset(data)
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        return _from_rows(data, _to_list)
    kind = "a list with other items than dicts" if isinstance(data, list) else f"a {type(data).__name__}"
    raise JobError(
        "A Processor takes a Ray Dataset, a pandas DataFrame, an Arrow table, one split of a `datasets` Dataset or "
        f"a list of dicts, and not {kind}. For texts, pass [{{'prompt': text}} for text in texts]."
    )


def _from_rows(rows: Sequence[Mapping[Any, Any]], restore: Restore) -> Converted:
    names = dict.fromkeys(name for row in rows for name in row)
    return replace(_side_by_side([(str(name), [row.get(name) for row in rows]) for name in names], restore), keys=rows)


def _from_dataset(dataset: Any) -> Converted:
    """Return what iterating over it gives. A column stays as it is stored if that means the same."""
    from datasets.table import embed_table_storage

    if dataset.format["type"] == "custom":  # It has a transform.
        return _from_rows(list(dataset), _to_dataset)
    names = dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
    columns: list[tuple[str, _Column]] = []
    for name in names:
        own, feature = dataset.with_format(None).select_columns(name), repr(dataset.features[name])
        if re.search(r"\bJson\(|Image\(mode='|Array\dD\(", feature):
            columns.append((name, list(own[name])))
            continue
        stored = own.with_format("arrow")[:]
        is_in_archives = re.search(r"\b(Image|Audio)\(", feature) and "://" in str(
            without_media_bytes(stored[:1].to_pylist())
        )
        columns.append((name, embed_table_storage(stored) if is_in_archives else stored))
    return _side_by_side(columns, _to_dataset)


def _side_by_side(columns: list[tuple[str, _Column]], restore: Restore) -> Converted:
    tables = [_from_values(name, each) if isinstance(each, list) else each for name, each in columns]
    table = pa.table([each[0] for each in tables], schema=pa.schema([each.field(0) for each in tables]))
    return Converted(table, restore, {name: each for name, each in columns if isinstance(each, list)})


def _from_series(name: str, series: Any) -> _Column:
    if not pd.api.types.is_object_dtype(series):
        with contextlib.suppress(pa.ArrowException, TypeError):
            return pa.table({name: pa.array(series, from_pandas=True)})
    return [None if is_null else each for each, is_null in zip(series, series.isna(), strict=True)]


def _from_values(name: str, values: Sequence[Any]) -> pa.Table:
    """Arrow's own guess would turn text beside bytes into bytes, so it only gets scalars of one type."""
    kinds = {type(value) for value in values if value is not None}
    if len(kinds) == 1 and pd.api.types.is_scalar(next(value for value in values if value is not None)):
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.table({name: pa.array(values)})
    return table_of([{name: value} for value in _plain_values(name, values)])


def _plain_values(name: str, values: Sequence[Any]) -> list[Any]:
    """Return them with the standard library's types. A time with nanoseconds stays as pandas has it."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.datetime64 | np.timedelta64):
            value = pd.Series([value])[0]
        if value is pd.NA or value is pd.NaT:
            return None
        if isinstance(value, uuid.UUID):
            return value
        if isinstance(value, pd.Timestamp):
            return value if value.nanosecond else value.to_pydatetime()
        if isinstance(value, pd.Timedelta):
            return value if value.nanoseconds else value.to_pytimedelta()
        return float(str(value)) if isinstance(value, np.floating) else storable({name: value})[name]

    try:
        return list(map(plain, values))
    except (HpcbatchError, TypeError, ValueError, RecursionError) as error:
        raise JobError(f"The column '{name}' cannot be sent to the model: {error}. Drop it, or convert it.") from None


def _to_frame(frame: Any, joined: Joined) -> Any:
    source = frame if joined.positions is None else frame.iloc[joined.positions]
    labels, new = {str(label): label for label in frame.columns}, as_frame(joined.new.replace_schema_metadata())
    for field in joined.new.schema:
        if field.metadata:  # It holds JSON text.
            new[field.name] = pd.Series(
                [row[field.name] for row in to_records(joined.new.select([field.name]))], dtype=object
            )
    own = source.reset_index(drop=True)
    columns = [own[labels[name]] if name in joined.unchanged else new[name] for name in joined.table.column_names]
    result = pd.concat(columns, axis=1).set_axis(source.index)
    result.attrs = frame.attrs
    return result


def _to_list(rows: Sequence[Mapping[Any, Any]], joined: Joined) -> list[dict[Any, Any]]:
    sources = rows if joined.positions is None else [rows[position] for position in joined.positions]
    unchanged = set(joined.unchanged)
    return [
        {key: value for key, value in row.items() if str(key) in unchanged} | new
        for row, new in zip(sources, to_records(joined.new), strict=True)
    ]


def _to_dataset(dataset: Any, joined: Joined) -> Any:
    import datasets

    table, is_transformed = joined.table, dataset.format["type"] == "custom"
    features = datasets.Features.from_arrow_schema(table.schema.remove_metadata())
    stored = dataset.with_format("arrow")[slice(None) if joined.positions is None else joined.positions]
    if not is_transformed:
        for name in joined.unchanged:
            table = table.set_column(table.schema.get_field_index(name), stored.field(name), stored[name])
            features[name] = dataset.features[name]
    return datasets.Dataset(table, datasets.DatasetInfo(features=features), dataset.split)
