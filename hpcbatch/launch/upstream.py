"""A finished run as another job's input."""

from pathlib import Path

from hpcbatch.errors import JobError, quoted
from hpcbatch.inputs.sources import Source
from hpcbatch.spec.job import InputFormat
from hpcbatch.store import verdict
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import all_launches
from hpcbatch.store.results import Results


def shards_of_run(path: Path) -> list[Source] | None:
    folder = RunFolder(path)
    if not folder.holds_a_run():
        return None
    plan = folder.plan
    if not folder.is_finished():
        raise JobError(
            f"The input {path} is a run that is not finished: {len(folder.committed())} of {len(plan.shards)} shards "
            f"are. `submit` would wait for it. Or export its finished rows: "
            f"hpcbatch export {quoted(path)} rows.jsonl --partial"
        )
    if odd := Results(folder, list(range(len(plan.shards)))).overflowing:
        raise JobError(
            f"In the run {path}, a hook's values for {', '.join(sorted(odd))} did not all fit one Parquet column. "
            f"Give the job this file instead: hpcbatch export {quoted(path)} rows.parquet"
        )
    # Its rows still name their images from where its own input lay.
    bases = {base for launch in all_launches(folder)[-1:] for base in launch.inputs.bases}
    base = Path(bases.pop()) if len(bases) == 1 else path
    kind: InputFormat = "parquet" if plan.output_format == "parquet" else "jsonl"
    paths = map(folder.shard_file, range(len(plan.shards)))
    prefix, is_grouped = plan.added.prefix, plan.grouping is not None
    return [Source(shard, kind, base, upstream_prefix=prefix, is_grouped=is_grouped) for shard in paths]


def refuse_failed_runs(sources: list[Source]) -> None:
    """A job that waited for such a run would not have started either."""
    shards = (each.path for each in sources if each.upstream_prefix is not None and not each.stands_for)
    for run in sorted({shard.parents[1] for shard in shards}):
        if failure := verdict.failure(RunFolder(run)):
            raise JobError(f"The input {run} is a run that has failed. {failure}")
