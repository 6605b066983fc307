"""Whether a run whose rows have all ended is done or has failed.

`status`, exit codes, Slurm's job state and waiting runs all ask here, so that they agree.
"""

from collections import Counter

from hpcbatch.errors import quoted
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import all_launches
from hpcbatch.store.progress import Progress, ProgressReader


def failure(folder: RunFolder, progress: Progress | None = None) -> str | None:
    """Return why this finished run has failed, or None if it is done. Its latest launch sets the limit."""
    progress = progress or ProgressReader(folder).read()
    if not (failed := progress.errors.total()):
        return None
    tried, launches = folder.plan.rows - progress.rows_skipped, all_launches(folder)
    limit = launches[-1].job.max_error_rate if launches else 1  # Someone may have deleted launches/.
    if failed < tried and failed / tried <= limit:
        return None
    lines = [explain_errors(folder, failed, tried, limit, progress.errors, progress.examples)]
    if not folder.plan.whole:
        lines.append(f"If the cause lay elsewhere: hpcbatch retry {quoted(folder.path)} --failed")
    return "\n".join([*lines, how_to_accept(folder)] if failed < tried else lines)


def is_done(folder: RunFolder) -> bool:
    return folder.holds_a_run() and folder.is_finished() and failure(folder) is None


def explain_errors(
    folder: RunFolder, failed: int, tried: int, limit: float, errors: dict[str, int], examples: dict[str, str]
) -> str:
    share = f"{failed:,} of {tried:,} rows failed, which is more than max_error_rate ({limit:g})."
    again = "the trial" if folder.plan.whole else "submit or run with --reuse, which keeps the answers so far"
    return (
        f"{'Every row failed.' if failed >= tried else share} {commonest_error(errors, examples)}\n"
        f"Fix the job, its code or its input, and repeat {again}."
    )


def how_to_accept(folder: RunFolder) -> str:
    return f"To accept the failed rows: hpcbatch resume {quoted(folder.path)} --set max_error_rate=1"


def commonest_error(errors: dict[str, int], examples: dict[str, str]) -> str:
    [(kind, count)] = Counter(errors).most_common(1)
    return f"The commonest error is {kind} ({count} rows), as in: {examples[kind]}"
