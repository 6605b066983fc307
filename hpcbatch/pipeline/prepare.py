"""The Ray Data actor of the CPU stage."""

import logging
import math
import pickle
import threading

import pyarrow as pa

from hpcbatch.pipeline.environment import calm_the_collector, enter_job_environment
from hpcbatch.pipeline.preparer import Preparer
from hpcbatch.pipeline.setup import Setup, call_desk, progress_reporter, report_preparation_fault

TAKE_OVER = -1  # in place of a shard's number: the rank's own shards are used up


class PrepareStage:
    """What it sends on is bytes, so that Arrow never guesses at a row's types."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._launch = setup.open_launch()
        enter_job_environment(self._launch)
        hook_processes = math.ceil((self._launch.job.preprocess_cpus or 1) * setup.replicas / setup.preparers)
        self._preparer = Preparer(self._launch, hook_processes, progress_reporter(call_desk(setup)))
        calm_the_collector()

    def __call__(self, batch: pa.Table) -> pa.Table:
        [shard] = batch["shard"].to_pylist()
        payload = b""
        try:
            if shard != TAKE_OVER and not self._launch.folder.shard_file(shard).exists():
                payload = pickle.dumps(self._preparer.prepare(shard), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            logging.getLogger(__name__).exception("Cannot prepare shard %d", shard)
            report_preparation_fault(call_desk(self._setup), error)
            threading.Event().wait()  # Raising would kill the replicas before they have saved their results.
        return pa.table({"shard": [shard], "prepared": pa.array([payload], pa.large_binary())})
