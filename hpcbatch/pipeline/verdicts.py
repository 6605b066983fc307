"""The reasons for which a working attempt ends itself."""

from collections import Counter

from hpcbatch.errors import some_of
from hpcbatch.store.attempts import Stop
from hpcbatch.store.beats import Tally

_ROWS_BEFORE_JUDGING = 200


def too_many_errors(tally: Tally, max_error_rate: float) -> Stop | None:
    if tally.started < _ROWS_BEFORE_JUDGING or tally.failed <= max_error_rate * tally.started:
        return None
    return Stop(
        "failed",
        f"{tally.failed} of {tally.started} rows failed, which is more than max_error_rate ({max_error_rate:g}). "
        f"{commonest_error(tally.errors, tally.examples)}\nFix the job or its input and use --restart, or accept "
        "such rows and resume with --set max_error_rate=1.",
    )


def commonest_error(errors: dict[str, int], examples: dict[str, str]) -> str:
    [(kind, count)] = Counter(errors).most_common(1)
    return f"The commonest error is {kind} ({count} rows), as in: {examples[kind]}"


def without_log(cause: str) -> str:
    return cause.partition(". Log: ")[0]


def no_node_can_work(failures: dict[str, str], lost: list[str]) -> Stop:
    """`failures` has the cause for each host that gave up. Nodes that were only lost may come back."""
    if lost:
        return Stop("node_lost", f"The remaining work was with nodes that were lost: {', '.join(lost)}.")
    causes = Counter(map(without_log, failures.values()))
    [(commonest, _)] = causes.most_common(1)
    hosts = [host for host, cause in failures.items() if cause.startswith(commonest)]
    return Stop("failed", f"On {some_of(hosts)}, {failures[hosts[0]]}")


def over_budget(spent_gpu_hours: float, max_gpu_hours: float | None) -> Stop | None:
    if max_gpu_hours is None or spent_gpu_hours < max_gpu_hours:
        return None
    return Stop(
        "budget",
        f"The run has used {spent_gpu_hours:.3g} GPU-hours, and max_gpu_hours is {max_gpu_hours:g}. "
        "To go on, resume with a higher one: --set max_gpu_hours=N",
    )
