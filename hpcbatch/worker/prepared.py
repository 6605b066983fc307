"""A prepared shard, and its form on the way to a replica."""

import itertools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct, structs

from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.row import Row
from hpcbatch.store import epochs

S = TypeVar("S", bound=Struct)


class Payload(NamedTuple):
    """A replica unpickles a shard only once it has claimed it, and off its event loop."""

    rows: int
    pickled: bytes


@dataclass
class PreparedShard:
    number: int
    rows: list[Row]
    carried: list[bytes] | bytes  # the input columns for the output: JSON rows, or a packed table
    base: epochs.Base | None  # in a retry: the shard's earlier output
    probe: Prompt | None  # a harmless request, to check the engine with
    conversations: bytes  # the rows' messages, encoded for the shard's file in answers/
    has_own_columns: bool = False  # Its hooks' columns need not be those of the other shards.

    def pack(self) -> Payload:
        return Payload(len(self.rows), pickle.dumps(self, pickle.HIGHEST_PROTOCOL))

    def __getstate__(self) -> dict[str, Any]:
        prompts = [prompt for row in self.rows for prompt in row.prompts]
        rows = _by_field(_blank_row(), self.rows)
        rows["prompts"] = list(map(len, rows.get("prompts", ())))
        return vars(self) | {"rows": (rows, _by_field(Prompt(), prompts), len(prompts))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rows, fields, count = state["rows"]
        prompts, ends = _from_fields(Prompt(), fields, count), list(itertools.accumulate(rows["prompts"], initial=0))
        rows["prompts"] = [prompts[start:end] for start, end in itertools.pairwise(ends)] or [[]] * len(rows["index"])
        rows.setdefault("samples", [[] for _ in rows["index"]])
        vars(self).update(state, rows=_from_fields(_blank_row(), rows, len(rows["index"])))


def _blank_row() -> Row:
    return Row(-1, -1, "", None)


def _by_field(blank: S, objects: list[S]) -> dict[str, Sequence[Any]]:
    """Pickled so, and without the fields that all leave blank, they take a third of the time."""
    columns = zip(structs.asdict(blank).items(), zip(*map(structs.astuple, objects), strict=True), strict=False)
    return {name: column for (name, default), column in columns if column.count(default) < len(column)}


def _from_fields(blank: S, fields: dict[str, Sequence[Any]], count: int) -> list[S]:
    """The objects share their empty lists and dicts, which must not be changed in place."""
    columns = (fields.get(name) or [default] * count for name, default in structs.asdict(blank).items())
    return list(map(type(blank), *columns))
