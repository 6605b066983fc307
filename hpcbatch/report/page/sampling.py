"""The rows that a report measures and shows: all of a small run, and shards from all over a large one."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from hpcbatch.json_text import to_json
from hpcbatch.store import answers, shard_files
from hpcbatch.store.commit import read_receipt, receipt_names
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.results import Results

_MOST_ROWS, _MOST_BYTES = 200_000, 256 << 20
_ROWS_SHOWN, _FAILURES_SHOWN = 8, 4
_MOST_ITEMS = 16  # A longer list, such as an embedding, is cut.


@dataclass
class ResultSample:
    rows_measured: int = 0
    input_tokens: list[int] = field(default_factory=list)
    generated_tokens: list[int] = field(default_factory=list)
    rows: dict[int, dict[str, str]] = field(default_factory=dict)  # by index: each column as text
    damaged: list[int] = field(default_factory=list)


def sample_results(folder: RunFolder) -> ResultSample:
    shards, sample, failures = _spread(folder), ResultSample(), itertools.count()
    measured_rows = sum(folder.plan.shards[shard].rows for shard in shards)
    shown_positions = {n * measured_rows // _ROWS_SHOWN for n in range(_ROWS_SHOWN)}
    for shard in shards:
        try:
            content = shard_files.read_shard(folder, shard)
            outcomes = shard_files.read_outcomes(folder.shard_file(shard), folder.plan)
        except (OSError, ValueError, KeyError):  # A report is wanted most when something is wrong.
            sample.damaged.append(shard)
            continue
        for position, each in enumerate(outcomes):
            if sample.rows_measured + position in shown_positions or (each.error and next(failures) < _FAILURES_SHOWN):
                [record] = Results(folder, [shard]).records_of(content[position : position + 1])
                sample.rows[each.row] = {name: _as_text(value) for name, value in record.items() if value is not None}
            if not (each.error or each.skipped):
                sample.input_tokens.append(each.input_tokens)
                sample.generated_tokens.append(each.generated_tokens)
        if folder.plan.added.program_samples and (shown := sample.rows.keys() & {each.row for each in outcomes}):
            for row, calls in _calls_of(folder, shard, shown).items():
                sample.rows[row] |= calls
        sample.rows_measured += len(outcomes)
    return sample


def _calls_of(folder: RunFolder, shard: int, rows: set[int]) -> dict[int, dict[str, str]]:
    """Return the first calls and steps of each row's first sample, in the order in which they ended."""
    found: dict[int, dict[str, str]] = {row: {} for row in rows}
    receipt = read_receipt(folder, shard, receipt_names(folder)[shard])
    if receipt:
        for call in answers.read(folder.answers_file(shard, receipt.checksum)):
            if (
                call.row in rows
                and call.sample_index == 0
                and len(own := found[call.row]) < _MOST_ITEMS
                and call.details
            ):
                tools = _as_text(call.details.tool_calls) if call.details.tool_calls else ""
                own[f"call {len(own) + 1}"] = f"{call.details.label}\n-> {call.text or ''}{tools}"
    return found


def _spread(folder: RunFolder) -> list[int]:
    if not (shards := sorted(folder.committed())):
        return []
    rows = sum(folder.plan.shards[shard].rows for shard in shards)
    size = folder.shard_file(shards[0]).stat().st_size * len(shards)
    count = max(1, int(len(shards) * min(1, _MOST_ROWS / rows, _MOST_BYTES / max(1, size))))
    return [shards[n * len(shards) // count] for n in range(count)]


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return f"[{len(value):,} bytes]"
    if isinstance(value, list) and len(value) > _MOST_ITEMS:
        return f"{_as_text(value[:_MOST_ITEMS])} and {len(value) - _MOST_ITEMS:,} more"
    return value if isinstance(value, str) else to_json(value).decode()
