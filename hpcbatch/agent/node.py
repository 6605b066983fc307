"""One node's work in one attempt, as a rank or as a follower. It calls no Slurm command: an image has none."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from hpcbatch.agent.node_agent import NodeAgent
from hpcbatch.agent.replicas.follower import Follower
from hpcbatch.errors import HpcbatchError
from hpcbatch.host import gpus, machine, network
from hpcbatch.spec.layout import Layout, fit_layout
from hpcbatch.store import files
from hpcbatch.store.attempts import Attempt, Start, Stop
from hpcbatch.store.launches import Launch

_SECONDS_FOR_FOLLOWERS_TO_LEAVE = 5


class NodeExit(Struct, frozen=True):
    stop: Stop
    closes: bool = False  # this node is to close the attempt
    all_have_left: bool = False


def run_node(
    launch: Launch,
    attempt: Attempt,
    start: Start,
    node: int,
    scratch: Path,
    outside_stop: Callable[[], Stop | None],
    failure: str | None = None,
) -> NodeExit:
    """With `failure`, the node only says that it cannot work."""
    gpus.settle_masks(os.environ)
    files.set_retry_seconds(launch.job.timeouts.storage)
    job, hosts = launch.job, start.all_hosts
    layout = fit_layout(job.engine, len(hosts), launch.record.gpus_per_node)
    rank_number, place = divmod(node, layout.nodes_per_rank)
    failure = failure or _why_unusable(launch, layout, rank_number, hosts[:node] + hosts[node + 1 :])
    warnings = [
        f"{hosts[node]} {each}" for each in machine.find_warnings(scratch, job.node.scratch, job.engine.size > 1)
    ]
    if place:
        stop, is_alone = Follower(launch, attempt, start, layout, node, scratch, failure, warnings).work(outside_stop)
        return NodeExit(attempt.request_stop(stop), attempt.claim_closing()) if is_alone else NodeExit(stop)

    rank = NodeAgent(launch, attempt, start, rank_number, layout, scratch, failure, warnings)
    try:
        stop = rank.work(outside_stop)
        # A TERM for one worker node alone is that node's loss, which the others work through.
        is_shared = stop.reason != "terminated" or rank.may_stop_all
        if is_shared:
            stop = attempt.request_stop(stop)
    finally:
        rank.leave()
    if not (is_shared and attempt.claim_closing()):
        return NodeExit(stop)
    rank.wait_for_others()
    return NodeExit(stop, True, rank.all_have_left() and _followers_leave(attempt, start))


def _followers_leave(attempt: Attempt, start: Start) -> bool:
    staying = [(rank, place) for rank, hosts in enumerate(start.followers) for place in range(1, len(hosts) + 1)]
    deadline = time.monotonic() + _SECONDS_FOR_FOLLOWERS_TO_LEAVE
    while staying and time.monotonic() < deadline:
        time.sleep(0.2)
        staying = [each for each in staying if not attempt.has_left(*each)]
    return not staying


def _why_unusable(launch: Launch, layout: Layout, rank: int, peers: list[str]) -> str | None:
    """Return why this node cannot do its part, as far as that shows before anything starts."""
    seen, needed = len(gpus.visible_gpus(os.environ)), layout.replicas_on(rank) * layout.gpus_per_replica
    if seen < needed:
        return f"the job sees {seen} GPU(s), and needs {needed}."
    record, fix = launch.record, "Put it on a file system that the nodes share"
    if not _can_see(record.inputs[0]):
        return f"it cannot see the input at {record.inputs[0]}. {fix}."
    if record.model.has_files and not _can_see(record.model.location):
        hint = " (for a Hub model, set HF_HOME)" if record.model.revision else ""
        return f"it cannot see the model at {record.model.location}. {fix}{hint}."
    try:
        network.own_address(peers, launch.job.node.interface)
    except HpcbatchError as error:
        return str(error)
    return None


def _can_see(path: str) -> bool:
    try:
        return files.exists(Path(path))
    except OSError:
        return False
