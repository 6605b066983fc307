"""Makes some rows of a finished run pending again."""

from hpcbatch.engines.registry import engine_packages
from hpcbatch.errors import HpcbatchError, JobError, log, quoted
from hpcbatch.launch.checks.software import check_software
from hpcbatch.launch.opening import drafted
from hpcbatch.launch.resolving import resolve
from hpcbatch.slurm import liveness
from hpcbatch.spec.job import Job
from hpcbatch.spec.mode import Mode
from hpcbatch.store import epochs, shard_files
from hpcbatch.store.commit import RowCounts, verified_receipts
from hpcbatch.store.epochs import Epoch, Redo, Retry
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import timestamp
from hpcbatch.tasks import task_of


def begin_retry(folder: RunFolder, job: Job, retry: Retry) -> bool:
    """Return whether there is anything to redo."""
    if not (retry.failed or retry.truncated):
        raise JobError("Say which rows to redo: --failed, --truncated or both.")
    if retry.max_tokens is not None and (retry.max_tokens < 1 or not task_of(folder.plan).generates):
        raise JobError("--max-tokens takes a number of tokens, at least 1, for a run that generates text.")
    if job.program and (retry.truncated or retry.max_tokens):
        raise JobError("A program deals with its truncated calls itself, by reply.finish_reason. Use --failed alone.")
    epoch = folder.epoch()
    if liveness.confirmed_live_launches(folder):
        raise HpcbatchError(
            f"A queued or running run cannot be retried. Wait for it, or: hpcbatch cancel {quoted(folder.path)}"
        )
    if not folder.is_finished() or epochs.outdated_shards(folder):
        epochs.refuse_if_changed(folder, epoch)
        latest = epochs.history(folder).latest
        if latest and latest.retry == retry:
            log.info("Continuing the earlier retry.")
            return True
        raise HpcbatchError(f"The run is not finished. First: hpcbatch resume {quoted(folder.path)}")
    resolved = resolve(job, Mode(ignores_edits=True), has_gpus=False)
    with drafted(resolved):  # A job that cannot start must undo nothing.
        check_software(resolved.job, resolved.job.engine.name, engine_packages(resolved.job))

    try:
        shards = _rows_to_redo(folder, retry)
    finally:  # Another retry takes shards away under this one.
        epochs.refuse_if_changed(folder, epoch)
    if not shards:
        log.info("No rows need to be redone.")
        return False
    epochs.begin(folder, Epoch(timestamp(), dict(shards), retry), after=epoch)
    count = sum(len(redo.rows) for redo in shards.values())
    log.info("Redoing %s rows%s.", f"{count:,}", f", with max_tokens {retry.max_tokens}" if retry.max_tokens else "")
    if retry.truncated and not retry.max_tokens:
        log.info("Note: without --max-tokens or a larger context, truncated rows will be truncated again.")
    epochs.set_aside_outdated(folder)
    return True


def _rows_to_redo(folder: RunFolder, retry: Retry) -> dict[int, Redo]:
    shards = {}
    for shard, receipt in verified_receipts(folder).items():
        if (retry.failed and receipt.errors) or (retry.truncated and receipt.truncated):
            outcomes = shard_files.read_outcomes(folder.shard_file(shard), folder.plan)
            rows, kept = [], []
            for each in outcomes:
                is_redone = (retry.failed and each.error) or (retry.truncated and each.truncated)
                rows.append(each.row) if is_redone else kept.append(each)
            shards[shard] = Redo(rows, receipt.checksum, RowCounts.of(kept))
    return shards
