"""The conditions under which an attempt stops itself."""

import math
from collections import Counter

from hpcbatch.errors import some_of
from hpcbatch.store.attempts import Stop
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import gpu_hours


def without_log(cause: str) -> str:
    return cause.partition(". Log: ")[0]


def no_node_can_work(failures: dict[str, str], lost: list[str]) -> Stop:
    """`failures` has the cause for each host that gave up. Nodes that were only lost may come back."""
    if lost:
        return Stop("node_lost", f"The remaining work was with nodes that were lost: {', '.join(lost)}.")
    causes = Counter(map(without_log, failures.values()))
    [(commonest, _)] = causes.most_common(1)
    hosts = [host for host, cause in failures.items() if cause.startswith(commonest)]
    return Stop("failed", f"On {some_of(hosts)}, {failures[hosts[0]]}", scope="nodes")


def over_budget(folder: RunFolder, max_gpu_hours: float | None, without_engine: bool) -> Stop | None:
    if max_gpu_hours is None or without_engine or (spent := gpu_hours(folder)) < max_gpu_hours:
        return None
    reused = ", with the runs that it reuses" if folder.manifest.earlier_gpu_hours else ""
    return Stop(
        "budget",
        f"The run has used {spent:.3g} GPU-hours{reused}, and max_gpu_hours is {max_gpu_hours:g}. To continue, add a "
        f"higher limit to your submit, run or resume command, such as: {higher_budget(folder)}",
    )


def higher_budget(folder: RunFolder) -> str:
    return f"--set max_gpu_hours={math.ceil(2 * gpu_hours(folder))}"
