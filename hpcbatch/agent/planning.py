"""Plans a very large input on the job's first node, while the other nodes wait."""

import os
import sys
import time

import msgspec

from hpcbatch.agent.context import Node
from hpcbatch.host import logs, machine
from hpcbatch.host.process_tree import ProcessTree
from hpcbatch.inputs.sources import Source
from hpcbatch.inputs.spool import sweep
from hpcbatch.spec.job import Job
from hpcbatch.store import files
from hpcbatch.store.attempts import Start, Stop

_MOST_BYTES_ON_A_LOGIN_NODE = 50 * 10**9
_SECONDS_BETWEEN_CHECKS = 1


def workers() -> int:
    """Outside a job, the machine is probably shared."""
    return min(machine.usable_cpus(), 32 if "SLURM_JOB_ID" in os.environ else 4)


def should_plan_in_job(job: Job, sources: list[Source]) -> bool:
    if any(source.media for source in sources):  # They are listed already, which is most of the work.
        return False
    if job.plan_in_job is not None:
        return job.plan_in_job
    return sum(source.path.stat().st_size for source in sources) > _MOST_BYTES_ON_A_LOGIN_NODE


def plan_for_all(node: Node) -> Start | Stop:
    """Plan the input. Updates of the start record show the other nodes that this one is alive."""
    launch, attempt, start, scratch = node.launch, node.attempt, node.start, node.scratch
    log, began = node.log("plan"), time.monotonic()
    arguments = [str(launch.folder.path), str(launch.number), str(scratch / "failure")]
    planner = ProcessTree(
        [sys.executable, "-P", "-m", "hpcbatch.launch.late_planning", *arguments], dict(os.environ), log, scratch
    )
    try:
        while planner.is_running() and launch.folder.plan.is_draft:
            if stop := node.outside_stop() or node.requested_stop():
                return stop
            time.sleep(_SECONDS_BETWEEN_CHECKS)
            attempt.amend(start := msgspec.structs.replace(start, planning_seconds=time.monotonic() - began))
    finally:
        planner.stop()
    if (plan := launch.folder.plan).is_draft:
        cause = (files.read(scratch / "failure") or b"").decode() or f"{logs.last_error(log)}. Log: {log}"
        return Stop("failed", f"The input cannot be planned: {cause}")
    sweep(launch.folder.spool(), plan)
    attempt.amend(start := msgspec.structs.replace(start, pending=list(range(len(plan.shards))), is_planning=False))
    return start


def wait_for_plan(node: Node) -> Start | Stop:
    start, changed_at, timeouts = node.start, node.clock(), node.job.timeouts
    while start.is_planning or node.launch.folder.plan.is_draft:
        if stop := node.outside_stop() or node.requested_stop():
            return stop
        time.sleep(_SECONDS_BETWEEN_CHECKS)
        if (latest := node.attempt.start() or start) != start:
            start, changed_at = latest, node.clock()
        if node.clock() - changed_at > (timeouts.silence + files.CACHE_SECONDS if start.is_planning else timeouts.join):
            return Stop("node_lost", "The node that planned the input was lost.")
    return start
