"""The one task of each node of an exec_job. Run as a module, it is also the side within a container."""

import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from hpcbatch.agent.exec_job.cluster import ExecNode
from hpcbatch.agent.exec_job.node_report import examine_node
from hpcbatch.agent.signals import Signals
from hpcbatch.container import runtime as container
from hpcbatch.errors import HpcbatchError, describe
from hpcbatch.host import gpus, logs, machine
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm.executor import hosts_and_index
from hpcbatch.spec.job import job_variables
from hpcbatch.store import files
from hpcbatch.store.attempts import TERMINATED
from hpcbatch.store.exec_job import ExecJob, Outcome

_INSIDE = "inside"


def run_exec_task(folder: str, in_step: bool) -> int:
    signals, exec_job = Signals(), ExecJob(Path(folder))
    resources, (hosts, node) = exec_job.resources, hosts_and_index(in_step)
    os.environ.update(job_variables(resources))
    machine.raise_limits()
    with machine.scratch_folder(resources.node.scratch) as scratch:
        if not resources.container.image:
            _serve(exec_job, hosts, node, scratch, signals.terminated)
        else:
            log = exec_job.path / f"{socket.gethostname()}-container.log"
            arguments = ["-m", "hpcbatch.agent.exec_job.main", folder, str(scratch), str(node), *hosts, _INSIDE]
            container.run_inside(
                resources, arguments, [exec_job.path], exec_job.record.gpus, scratch, log, lambda: signals.stop
            )
            if not (scratch / "served").exists() and not signals.terminated():
                exec_job.finish(Outcome(1, f"On {hosts[node]}, the container failed: {logs.last_error(log)}"))
    return outcome.exit_code if (outcome := exec_job.outcome()) else 0


def _serve(exec_job: ExecJob, hosts: list[str], node: int, scratch: Path, stopped: Callable[[], bool]) -> None:
    gpus.settle_masks(os.environ)
    attempt = exec_job.attempt(slurm.restart_count())
    try:
        if exec_job.record.command is None:
            report = examine_node(exec_job, attempt.path, hosts, node, scratch)
            files.replace(exec_job.path / f"node-{node:05}.json", files.encode(report))
        else:
            ExecNode(exec_job, attempt, hosts, node, scratch, stopped).serve()
    except (HpcbatchError, OSError) as error:
        exec_job.finish(Outcome(1, f"On {hosts[node]}, {describe(error)}"))


def _serve_inside(folder: str, scratch: Path, node: int, hosts: list[str]) -> None:
    signals, exec_job = Signals(), ExecJob(Path(folder))
    host_stop = container.enter(exec_job.resources, scratch)
    _serve(exec_job, hosts, node, scratch, lambda: signals.terminated() or host_stop() == TERMINATED)
    (scratch / "served").touch()


if __name__ == "__main__":
    _folder, *_more, _mode = sys.argv[1:]
    if _mode == _INSIDE:
        _serve_inside(_folder, Path(_more[0]), int(_more[1]), _more[2:])
    else:
        sys.exit(run_exec_task(_folder, in_step=_mode == "srun"))
