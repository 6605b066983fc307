"""The conditions under which an attempt stops itself."""

from collections import Counter

from hpcbatch.errors import some_of
from hpcbatch.store.attempts import Stop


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
        "To continue, resume with a higher one: --set max_gpu_hours=N",
    )
