"""Whether this node can do its part, as far as that shows before anything starts."""

import os
from pathlib import Path

from hpcbatch.errors import HpcbatchError
from hpcbatch.host import gpus, network
from hpcbatch.spec.layout import Layout
from hpcbatch.store import files
from hpcbatch.store.launches import Launch


def unfitness(launch: Launch, layout: Layout, rank: int, peers: list[str]) -> str | None:
    seen, needed = len(gpus.visible_gpus(os.environ)), layout.replicas_on(rank) * layout.gpus_per_replica
    if seen < needed:
        return f"the job sees {seen} GPU(s), and needs {needed}."
    record = launch.record
    for what, path in [("input", record.inputs[0]), *[("model", record.model.location)] * record.model.has_files]:
        if not _can_see(Path(path)):
            return (
                f"it cannot see the {what} at {path}. Put it on a file system that the nodes share"
                f"{' (for a Hub model, set HF_HOME)' * bool(what == 'model' and record.model.revision)}."
            )
    try:
        network.own_address(peers, launch.job.node.interface)
    except HpcbatchError as error:
        return str(error)
    return None


def _can_see(path: Path) -> bool:
    try:
        return files.exists(path)
    except OSError:
        return False
