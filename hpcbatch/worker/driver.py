"""One rank's Ray Data pipeline, pinned to its node. Run as a module, with a Setup file and two addresses."""

import sys
from pathlib import Path

import msgspec
import pyarrow as pa
import ray
import ray.data

from hpcbatch.agent.protocol import Setup
from hpcbatch.agent.ray_node import RANK_LABEL
from hpcbatch.worker.prepare_stage import TAKE_OVER, PrepareStage, bundles
from hpcbatch.worker.replica_actor import ReplicaStage

# Prepared bundles that wait at each replica. A call returns once its rows are in the window.
_BUNDLES_AHEAD = 3
# Ray's CPUs are only bookkeeping, and a job with one CPU must still place every actor.
_TOKEN_CPU = 0.01


def drive(setup: Setup) -> None:
    context = ray.data.DataContext.get_current()
    context.execution_options.label_selector = {RANK_LABEL: f"r{setup.rank}"}
    context.enable_progress_bars = False
    context.issue_detectors_config.detectors = []  # They would log warnings about a healthy run.
    context.execution_no_progress_timeout_s = -1  # It counts model loading. The warden has its own limits.

    # A take-over item stays with its replica to the end, which also keeps Ray from retiring that replica.
    # With this many, each replica gets one.
    items = bundles(setup.share, setup.replicas, setup.open_launch()) + [TAKE_OVER] * (
        (setup.replicas - 1) * _BUNDLES_AHEAD + 1
    )
    common = {
        "fn_constructor_args": (setup,),
        "batch_size": 1,
        "batch_format": "pyarrow",
        # The warden decides whether a restarted replica may load its engine.
        "max_restarts": -1,
        "max_task_retries": -1,
    }
    dataset = (
        ray.data.from_blocks([pa.table({"shards": pa.array([item], pa.list_(pa.int64()))}) for item in items])
        .map_batches(
            PrepareStage,
            compute=ray.data.ActorPoolStrategy(size=setup.preparers, max_tasks_in_flight_per_actor=4),
            num_cpus=2 * _TOKEN_CPU,
            **common,
        )
        .map_batches(
            ReplicaStage,
            compute=ray.data.ActorPoolStrategy(
                size=setup.replicas,
                max_tasks_in_flight_per_actor=_BUNDLES_AHEAD,
                max_concurrent_calls_per_actor=_BUNDLES_AHEAD,
                enable_true_multi_threading=True,
            ),
            num_cpus=_TOKEN_CPU,
            num_gpus=setup.gpus_per_replica,
            **common,
        )
    )
    for _ in dataset.iter_internal_ref_bundles():
        pass


if __name__ == "__main__":
    setup_file, cluster_address, own_address = sys.argv[1:]
    ray.init(address=cluster_address, _node_ip_address=own_address, log_to_driver=False)
    drive(msgspec.json.decode(Path(setup_file).read_bytes(), type=Setup))
