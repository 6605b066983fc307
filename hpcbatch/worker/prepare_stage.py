"""The Ray Data actor of the CPU stage."""

import logging
import math
import os
import pickle
import tempfile
import threading
from pathlib import Path

import pyarrow as pa

from hpcbatch.agent.protocol import Setup, call_desk, progress_reporter, report_preparation_fault
from hpcbatch.agent.replicas.environment import cache_variables, calm_the_collector, enter_job_environment
from hpcbatch.host import machine
from hpcbatch.store.launches import Launch
from hpcbatch.worker.preparer import Preparer

TAKE_OVER: list[int] = []  # in place of a bundle: the rank's own shards are used up
_ROWS_A_BUNDLE = 4096
_INPUT_BYTES_A_BUNDLE = 2 << 20
_LEAST_BUNDLES_A_REPLICA = 16


def bundles(share: list[int], replicas: int, launch: Launch) -> list[list[int]]:
    """Ray Data hands a replica about 15 items a second, which for quick rows is fewer shards than it can do."""
    plan = launch.folder.plan
    rows = min(_ROWS_A_BUNDLE, _INPUT_BYTES_A_BUNDLE * plan.rows // max(1, sum(file.size for file in plan.files)))
    count = min(rows // max(shard.rows for shard in plan.shards), len(share) // (replicas * _LEAST_BUNDLES_A_REPLICA))
    if count < 1 or "images" in plan.features or launch.job.preprocess:
        count = 1
    return [share[start : start + count] for start in range(0, len(share), count)]


class PrepareStage:
    """What it sends on is bytes, so that Arrow never guesses at a row's types."""

    def __init__(self, setup: Setup) -> None:
        self._launch = setup.open_launch()
        enter_job_environment(self._launch)
        os.environ.update(cache_variables(Path(tempfile.gettempdir(), f"cache-prepare-{os.getpid()}")))
        machine.lower_priority()
        hook_processes = math.ceil((self._launch.job.preprocess_cpus or 1) * setup.replicas / setup.preparers)
        self._desk = call_desk(setup)
        self._preparer = Preparer(self._launch, hook_processes, progress_reporter(self._desk))
        self._preparer.load_tokenizer()
        calm_the_collector()

    def __call__(self, batch: pa.Table) -> pa.Table:
        [shards], payloads = batch["shards"].to_pylist(), []
        for shard in shards:
            try:
                if self._desk.is_pending(shard):
                    payloads.append(pickle.dumps(self._preparer.prepare(shard), pickle.HIGHEST_PROTOCOL))
            except Exception as error:
                logging.getLogger(__name__).exception("Cannot prepare shard %d", shard)
                report_preparation_fault(self._desk, error)
                threading.Event().wait()  # Raising would kill the replicas before they have saved their results.
        return batch.append_column("prepared", pa.array([payloads], pa.list_(pa.large_binary())))
