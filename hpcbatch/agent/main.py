"""The agent's entry point: a node's one task, from the start of an attempt to its close.

Queued jobs name this module, so it must keep its name and arguments.
"""

import contextlib
import dataclasses
import os
import socket
import sys

from hpcbatch.agent import continuation, planning
from hpcbatch.agent.context import Node, NodeExit
from hpcbatch.agent.in_container import run_node_in_container
from hpcbatch.agent.node import run_node
from hpcbatch.agent.signals import Signals
from hpcbatch.errors import HpcbatchError, RunStoppedError
from hpcbatch.host import logs, machine
from hpcbatch.polling import wait_for
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm import executor, liveness
from hpcbatch.spec.job import job_variables
from hpcbatch.spec.layout import Layout, fit_job
from hpcbatch.spec.resources import Timeouts
from hpcbatch.store import files
from hpcbatch.store.attempts import IDLE, Attempt, Start, Stop
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, timestamp

_GOLDEN_RATIO = 0.618034


def main(run: str, launch_number: str, attempt_number: str | None = None, mode: str = "srun") -> int:
    """Return the exit code. In a queued job, Slurm's count of restarts numbers the attempt."""
    signals, in_step = Signals(), mode == "srun"
    launch = Launch(RunFolder(run), int(launch_number))
    files.set_retry_seconds(Timeouts().storage)  # until the job's own value can be read
    if not wait_for(lambda: files.exists(launch.path) or signals.stop, files.CACHE_SECONDS):
        print(f"{socket.gethostname()} cannot see {run}. Choose an output folder that the nodes share.", flush=True)
        return 1
    files.set_retry_seconds(launch.job.timeouts.storage)
    if launch.record.kind == "slurm" and (job := slurm.surrounding_job()) and not launch.adopt(job):
        logs.say(f"Job {job.id} does not belong to {launch.path}, and leaves.")
        return RunStoppedError.exit_code
    attempt = launch.attempt(int(attempt_number or slurm.restart_count()))
    os.environ.update(job_variables(launch.job))
    machine.raise_limits()
    try:
        stop = _work(launch, attempt, *executor.hosts_and_index(in_step), signals)
    except OSError as error:
        stop = Stop("storage", files.explain_storage_fault(error))
        if files.is_full(error) or not in_step:  # Else the other nodes go on, or the batch script starts again.
            with contextlib.suppress(OSError):
                attempt.request_stop(stop)
    except HpcbatchError as error:
        stop = Stop("failed", str(error))
    logs.say(f"{socket.gethostname()} leaves ({stop.reason}). {stop.message}")
    return {"done": 0, "planned": 0, "not_needed": 0, "failed": 1}.get(stop.reason, RunStoppedError.exit_code)


def _work(launch: Launch, attempt: Attempt, hosts: list[str], index: int, signals: Signals) -> Stop:
    layout = fit_job(launch.job, len(hosts), launch.record.gpus_per_node)
    if index >= layout.ranks * layout.nodes_per_rank:
        return Stop("done", "It is not used, as too few nodes are left for another replica.")
    if is_first := attempt.begin(_start(launch, hosts, layout)):
        continuation.open_attempt(launch, attempt)
    if (start := wait_for(attempt.start, launch.job.timeouts.join)) is None:
        raise OSError(f"{attempt.path}/start.json cannot be read")

    def outside_stop() -> Stop | None:
        if launch.record.kind == "here" and liveness.is_running(launch.record.launcher) is False:
            return Stop("interrupted", "The command that ran the job was killed.")
        return signals.stop

    work = run_node_in_container if launch.job.container.image else run_node
    tending = continuation.tending_pieces(launch) if is_first else contextlib.nullcontext()
    with machine.scratch_folder(launch.job.node.scratch) as scratch:
        node = Node(launch, attempt, start, index, scratch, outside_stop)
        ready = planning.plan_for_all(node) if start.is_planning and is_first else planning.wait_for_plan(node)
        if not isinstance(ready, Stop):
            ready = attempt.stop() or (Stop("planned") if launch.record.only_plans else ready)
        if isinstance(ready, Stop):
            stop = attempt.request_stop(ready)
            ending = NodeExit(stop, closes=attempt.claim_closing(), all_have_left=stop.reason != "node_lost")
        else:
            with tending:
                ending = work(dataclasses.replace(node, start=ready))
    if ending.stop == IDLE and not node.node_rank:
        continuation.give_back(launch, attempt, start, node.rank)
    if ending.closes:
        return continuation.close_attempt(launch, attempt, ending.stop, signals.terminated, ending.all_have_left)
    return ending.stop


def _start(launch: Launch, hosts: list[str], layout: Layout) -> Start:
    size = layout.nodes_per_rank
    groups = [hosts[rank * size : (rank + 1) * size] for rank in range(layout.ranks)]
    log = launch.batch_log()
    return Start(
        time=timestamp(),
        hosts=[group[0] for group in groups],
        gpus=layout.nodes * layout.gpus_per_node,
        pending=_pending(launch),
        followers=[group[1:] for group in groups if size > 1],
        is_planning=launch.folder.plan.is_draft,
        log_offset=files.retrying(log.stat)().st_size if log else 0,
    )


def _pending(launch: Launch) -> list[int]:
    """Return the pending shards, begun ones first. Concurrent jobs each start at another offset in the rest."""
    folder = launch.folder
    pending = set(range(len(folder.plan.shards))) - folder.committed()
    if part := launch.record.part:
        # Its own share, then each neighbour's from the end that its owner reaches last.
        own, count = part
        return sorted(pending, key=lambda shard: ((shard - own) % count, shard if shard % count == own else -shard))
    begun = pending & folder.begun()
    rest = sorted(pending - begun)
    place = launch.origin + (piece.lane + 100 * piece.pool if (piece := launch.record.piece) else 0)
    turn = int(len(rest) * (place * _GOLDEN_RATIO % 1)) if launch.record.alongside else 0
    return sorted(begun) + rest[turn:] + rest[:turn]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
