"""The time that a run still needs."""

from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import Plan
from hpcbatch.store.heartbeats import Throughput
from hpcbatch.store.progress import Progress

_SECONDS_OF_A_BACKLOG = 2


def seconds_left(plan: Plan, job: Job, progress: Progress, rate: Throughput) -> float | None:
    """Count in tokens where there are any, since long answers finish no row for minutes."""
    rows_left = plan.rows - progress.rows_done
    if progress.awaiting_hook > 1 + _SECONDS_OF_A_BACKLOG * rate.rows:  # The hook sets the pace, and not the engine.
        return (rows_left + progress.awaiting_hook) / rate.rows if rate.rows else None
    if rate.tokens and (tokens := _tokens_left(rows_left, job, progress)) is not None:
        return tokens / rate.tokens
    return (rows_left + progress.awaiting_hook) / rate.rows if rate.rows else None


def _tokens_left(rows_left: int, job: Job, progress: Progress) -> float | None:
    if not (made := progress.tokens + progress.saved_tokens):
        return None
    whole_rows = progress.rows_done - progress.kept_rows
    samples_per_row = (progress.samples_done - progress.early_samples) / whole_rows if whole_rows else job.sampling.n
    samples_left = max(rows_left, rows_left * samples_per_row - progress.early_samples)
    # Short answers finish first. So the tokens of the unfinished ones count towards the mean too.
    estimates = [samples_left * made / progress.samples_done] if progress.samples_done else []
    # Rows and retries may allow more tokens than the job does.
    if (limit := job.sampling.max_tokens) and progress.tokens <= limit * progress.samples_done:
        estimates.append(samples_left * limit - progress.saved_tokens)
    return min((estimate for estimate in estimates if estimate > 0), default=None)
