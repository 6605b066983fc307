"""Each node's task in an exec job. In a container, this module runs a second time inside it."""

import os
import socket
import sys
from pathlib import Path

from hpcbatch.agent.exec_job.cluster import ExecNode
from hpcbatch.agent.exec_job.folder import CommandResult, ExecJob
from hpcbatch.agent.exec_job.node_report import examine_node
from hpcbatch.agent.signals import Signals
from hpcbatch.container import runtime as container
from hpcbatch.errors import HpcbatchError, describe
from hpcbatch.host import gpus, logs, machine
from hpcbatch.slurm.executor import hosts_and_index
from hpcbatch.spec.job import job_variables
from hpcbatch.store import files
from hpcbatch.store.attempts import TERMINATED

_INSIDE = "inside"


def run_exec_task(folder: str, in_step: bool) -> int:
    signals, exec_job = Signals(), ExecJob(Path(folder))
    resources, (hosts, node) = exec_job.resources, hosts_and_index(in_step)
    os.environ.update(job_variables(resources))
    machine.raise_limits()
    with machine.scratch_folder(resources.node.scratch) as scratch:
        if not resources.container.image:
            _serve(ExecNode(exec_job, hosts, node, scratch, signals.terminated))
        else:
            log = exec_job.path / f"{socket.gethostname()}-container.log"
            arguments = ["-m", "hpcbatch.agent.exec_job.main", folder, str(scratch), str(node), *hosts, _INSIDE]
            container.run_inside(
                resources, arguments, [exec_job.path], exec_job.record.gpus, scratch, log, lambda: signals.stop
            )
            if not (scratch / "served").exists() and not signals.terminated():
                exec_job.finish(CommandResult(1, f"On {hosts[node]}, the container failed: {logs.last_error(log)}"))
    return outcome.exit_code if (outcome := exec_job.outcome()) else 0


def _serve(node: ExecNode) -> None:
    gpus.settle_masks(os.environ)
    try:
        if node.job.record.command is None:
            files.replace(node.job.path / f"node-{node.index:05}.json", files.encode(examine_node(node)))
        else:
            node.serve()
    except (HpcbatchError, OSError) as error:
        node.job.finish(CommandResult(1, f"On {node.hosts[node.index]}, {describe(error)}"))


def _serve_inside(folder: str, scratch: Path, node: int, hosts: list[str]) -> None:
    signals, exec_job = Signals(), ExecJob(Path(folder))
    host_stop = container.enter(exec_job.resources, scratch)
    _serve(ExecNode(exec_job, hosts, node, scratch, lambda: signals.terminated() or host_stop() == TERMINATED))
    (scratch / "served").touch()


if __name__ == "__main__":
    _folder, *_more, _mode = sys.argv[1:]
    if _mode == _INSIDE:
        _serve_inside(_folder, Path(_more[0]), int(_more[1]), _more[2:])
    else:
        sys.exit(run_exec_task(_folder, in_step=_mode == "srun"))
