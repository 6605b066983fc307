"""Puts a shard's output together: the carried input, the results, and what the hooks made."""

from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from hpcbatch.inputs import convert
from hpcbatch.inputs.edits import Edit, edit_json, edit_table
from hpcbatch.inputs.rows import take_rows, unpack_table
from hpcbatch.inputs.schema_finder import SchemaFinder
from hpcbatch.spec.results import Outcome, Problem
from hpcbatch.spec.row import Row
from hpcbatch.store import files, output
from hpcbatch.store.epochs import Base
from hpcbatch.store.launches import Launch
from hpcbatch.worker.client import PreparedShard
from hpcbatch.worker.hooks import HookResult

Values = dict[str, Any]

# Receipts and retries depend on these columns, so a hook may not change them.
_PROTECTED = ("row_index", "error", "finish_reason", "num_input_tokens", "num_generated_tokens", "samples")


class Assembled(NamedTuple):
    data: bytes
    outcomes: list[Outcome]
    late_problems: list[Problem]  # of rows whose samples were fine


class Assembler:
    def __init__(self, launch: Launch, dimensions: int | None = None) -> None:
        self._folder, self._plan = launch.folder, launch.folder.plan
        self._prefix = self._plan.added.prefix
        self._is_parquet = self._plan.output_format == "parquet"
        self._has_hooks = bool(launch.job.preprocess or launch.job.postprocess)
        # The lines of a batch file each choose the size of their embeddings.
        self._added = output.added_schema(self._plan.added, None if self._plan.is_batch else dimensions)

    def knows_its_columns(self) -> bool:
        """In Parquet, the first shard to be assembled settles the hooks' columns for all."""
        return not (self._is_parquet and self._has_hooks) or files.is_listed(self._folder.hook_schema)

    def assemble(self, shard: PreparedShard, hook_results: dict[int, HookResult]) -> Assembled:
        """`hook_results` has what the postprocess hook returned, by row index."""
        added = [output.added_values(row.samples, self._plan.added) for row in shard.rows]
        edits = {position: Edit(row.hook_columns) for position, row in enumerate(shard.rows) if row.hook_columns}
        late = self._apply_postprocess(hook_results, shard.rows, added, edits) if hook_results else {}
        if self._is_parquet:
            late = self._drop_misfits(added) | late
        for position, problem in late.items():
            late[position] = problem.at(shard.rows[position].location)
            added[position][f"{self._prefix}error"] = msgspec.to_builtins(late[position])

        content: output.Content
        if isinstance(carried := shard.carried, list):
            rows = [edit_json(row, edits[n]) if n in edits else row for n, row in enumerate(carried)]
            content = [output.join_json(row, values) for row, values in zip(rows, added, strict=True)]
        else:
            content = self._table(unpack_table(carried), added, edits)
        outcomes = [output.outcome(values, self._prefix) for values in added]
        if shard.base is not None:
            content = self._splice(shard.base, content)
            outcomes = output.outcomes(content, self._plan)
        return Assembled(output.encode(content, self._plan.output_format), outcomes, list(late.values()))

    def _apply_postprocess(
        self, results: dict[int, HookResult], rows: list[Row], added: list[Values], edits: dict[int, Edit]
    ) -> dict[int, Problem]:
        """Put the hook's changes into `added` and `edits`. Return the rows that it failed on, by position."""
        problems = {}
        for position, row in enumerate(rows):
            if row.index not in results:
                continue
            edit = results[row.index]
            if not isinstance(edit, Edit):
                problems[position] = edit or Problem("postprocess_failed", "it returned None, and must return the row")
            elif problem := self._refusal(edit):
                problems[position] = problem
            else:
                added[position] |= {key: value for key, value in edit.changed.items() if key in added[position]}
                made = {key: value for key, value in (row.hook_columns or {}).items() if key not in edit.dropped}
                own = {key: value for key, value in edit.changed.items() if key not in added[position]}
                edits[position] = Edit(made | own, edit.dropped)
        return problems

    def _refusal(self, edit: Edit) -> Problem | None:
        for field in self._added:
            if field.name in edit.changed and field.name.removeprefix(self._prefix) in _PROTECTED:
                return Problem("postprocess_failed", f"it may not change '{field.name}'; add a column of its own")
            if field.name in edit.changed and not convert.fits(edit.changed[field.name], field):
                return Problem("postprocess_failed", f"'{field.name}' holds {field.type}; add a column of its own")
        return None

    def _drop_misfits(self, added: list[Values]) -> dict[int, Problem]:
        """An answer can suit its JSON Schema and not the column made from that, as a 30-digit integer does."""
        name, problems = f"{self._prefix}parsed", {}
        for position, values in enumerate(added if name in self._added.names else ()):
            holders: list[tuple[Values, str]] = [(values, name)]
            for holder, key in holders + [(sample, "parsed") for sample in values.get(f"{self._prefix}samples", ())]:
                if holder[key] is not None and not convert.fits(holder[key], self._added.field(name), whole=False):
                    holder[key] = None
                    problems[position] = Problem("bad_output", "the answer does not fit the column 'parsed'")
        return problems

    def _table(self, carried: pa.Table, added: list[Values], edits: dict[int, Edit]) -> pa.Table:
        carried, rest = edit_table(carried, edits)
        tables = [carried, convert.to_table(added, self._added)]
        if self._has_hooks:
            schema = self._hook_schema(list(rest.values()), carried.column_names)
            empty = convert.to_table([{}] * len(added), schema)
            typed, rest = edit_table(empty, {position: Edit(values) for position, values in rest.items()})
            overflow = pa.schema([pa.field(self._plan.added.overflow, pa.string(), metadata=convert.JSON_TEXT)])
            others = [{self._plan.added.overflow: rest.get(position)} for position in range(len(added))]
            tables += [typed, convert.to_table(others, overflow)]
        fields = [field for table in tables for field in table.schema]
        return pa.table([column for table in tables for column in table.columns], pa.schema(fields))

    def _hook_schema(self, rows: list[Values], taken: list[str]) -> pa.Schema:
        path = self._folder.hook_schema
        if not (packed := files.is_listed(path) and files.read(path)):
            finder = SchemaFinder()
            for row in rows:
                finder.add({key: row[key] for key in row if key not in (*taken, self._plan.added.overflow)})
            packed = bytes(finder.schema().serialize())
            if not files.create(path, packed):
                packed = files.read(path) or packed
            files.sync_folder(path.parent)
        return pa.ipc.read_schema(pa.py_buffer(packed))

    def _splice(self, base: Base, new: output.Content) -> output.Content:
        old = output.decode(base.data, self._plan.output_format)
        fresh = {position: index for index, position in enumerate(base.positions, len(old))}
        order = [fresh.get(position, position) for position in range(len(old))]
        if isinstance(old, list):
            both = [*old, *new]
            return [both[position] for position in order]
        # Through Parquet and back, so that both have the same names for the items of their lists.
        return take_rows(pa.concat_tables([old, output.decode(output.encode(new, "parquet"), "parquet")]), order)
