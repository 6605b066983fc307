"""Runs a node's work in a container. Run as a module, this is the part inside the container."""

import os
import sys
from pathlib import Path

from hpcbatch.agent.context import Node, NodeExit
from hpcbatch.agent.node import run_node
from hpcbatch.agent.signals import Signals
from hpcbatch.container import runtime as container
from hpcbatch.errors import HpcbatchError
from hpcbatch.host import logs
from hpcbatch.spec.job import locate
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch


def run_node_in_container(node: Node) -> NodeExit:
    launch, attempt, scratch, log = node.launch, node.attempt, node.scratch, node.log("container")
    arguments = ["-m", __name__, *map(str, (launch.folder.path, launch.number, attempt.number, node.index, scratch))]
    container.run_inside(
        node.job, arguments, _needed_folders(launch), launch.record.gpus_per_node, scratch, log, node.outside_stop
    )
    if ending := files.read_record(scratch / "ending.json", NodeExit):
        return ending
    cause = logs.last_error(log)
    if not (scratch / "entered").exists():
        fix = " First: hpcbatch extend-image." if "No module named" in cause else ""
        return run_node(node, failure=f"the container did not start: {cause}.{fix} Log: {log}")
    if stop := node.outside_stop():  # Slurm's signal has ended the runtime too.
        return NodeExit(attempt.request_stop(stop), closes=attempt.claim_closing(), all_have_left=True)
    raise HpcbatchError(f"The container died: {cause}. Log: {log}")


def _needed_folders(launch: Launch) -> list[Path]:
    job, record, inputs = launch.job, launch.record, launch.inputs
    folders = [launch.folder.path, *map(Path, (*inputs.bases, *inputs.roots))]
    folders += [Path(os.path.realpath(path)).parent for path in inputs.paths]
    folders += [Path(path).parent for path in (*inputs.paths, *launch.folder.manifest.hook_homes.values())]
    folders += [locate(job, root) for root in job.media_roots]
    models = [part for each in (record.model, *record.model.others.values()) for part in (each, each.lora)]
    for model in (each for each in models if each and each.has_files):
        # A Hub snapshot is links into its cache, where a draft model or another tokenizer lies too.
        location = Path(model.location)
        folders += [location.parents[2] if model.revision else location]
        folders += [path.resolve().parent for path in location.glob("*") if path.is_symlink()]
    return folders


def _work_inside(run: str, launch_number: int, attempt_number: int, index: int, scratch: Path) -> None:
    signals = Signals()
    launch = Launch(RunFolder(run), launch_number)
    attempt, host_stop = launch.attempt(attempt_number), container.enter(launch.job, scratch)
    if (start := attempt.start()) is None:
        raise HpcbatchError(f"{attempt.path} cannot be read in the container.")
    (scratch / "entered").touch()
    ending = run_node(Node(launch, attempt, start, index, scratch, lambda: signals.stop or host_stop()))
    files.replace(scratch / "ending.json", files.encode(ending), sync=False)


if __name__ == "__main__":
    _work_inside(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
