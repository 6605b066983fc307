"""Estimates the whole job from a trial."""

from dataclasses import dataclass

import pyarrow as pa

from hpcbatch.errors import JobError
from hpcbatch.store import output
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.heartbeats import Counters
from hpcbatch.store.launches import all_launches
from hpcbatch.store.results import Results

_ANSWERS = 3
_BYTES_TO_MEASURE = 64 << 20


@dataclass(frozen=True)
class Estimate:
    """The hours leave out start-up. They are a range, because a trial seldom fills an engine."""

    rows_tried: int
    rows_total: int
    truncated_share: float
    replica_hours: tuple[float, float]
    gpu_hours: tuple[float, float]
    disk_bytes: int
    answers: dict[int, str]  # a few, by row index


def estimate(folder: RunFolder) -> Estimate:
    plan, shards = folder.plan, range(len(folder.plan.shards))
    if plan.whole is None or not folder.is_finished():
        raise JobError(f"{folder.path} is no finished trial. Make one with --limit.")
    truncated, size, measured = 0, 0, []
    for content in (output.read_shard(folder, shard) for shard in shards):
        truncated += sum(each.truncated for each in output.outcomes(content, plan))
        if size < _BYTES_TO_MEASURE:
            measured.append(content)
            size += sum(map(len, content)) if isinstance(content, list) else content.nbytes
    # Measured as one file without its header and footer, which dominate a trial's tiny Parquet shards.
    rows = pa.concat_tables(measured) if plan.output_format == "parquet" else [row for each in measured for row in each]
    frame, whole = (len(output.encode(content, plan.output_format)) for content in (rows[:0], rows))

    launches = all_launches(folder)
    counters = sum((attempt.counters() for launch in launches for attempt in launch.attempts()), Counters())
    least, most = (
        seconds / 3600 * plan.whole.rows / plan.rows for seconds in (counters.full_seconds, counters.busy_seconds)
    )
    gpus = launches[-1].job.engine.size if launches[-1].record.gpus_per_node else 0
    return Estimate(
        rows_tried=plan.rows,
        rows_total=plan.whole.rows,
        truncated_share=truncated / plan.rows,
        replica_hours=(least, most),
        gpu_hours=(least * gpus, most * gpus),
        disk_bytes=(whole - frame) * plan.whole.rows // len(rows) + plan.whole.spool_bytes,
        answers=_some_answers(folder),
    )


def _some_answers(folder: RunFolder) -> dict[int, str]:
    prefix, answers = folder.plan.added.prefix, {}
    for record in Results(folder, sorted(folder.committed())).records():
        shown = (record.get(prefix + name) for name in ("generated_text", "tool_calls", "embedding"))
        if answer := next(filter(None, shown), None):
            answers[record[f"{prefix}row_index"]] = str(answer)
        if len(answers) == _ANSWERS:
            break
    return answers
