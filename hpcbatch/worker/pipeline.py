"""The Ray Data pipeline that feeds a rank's replicas."""

import math
import time

import pyarrow as pa
import ray
import ray.data

from hpcbatch.agent.protocol import SECONDS_BETWEEN_POLLS, RayCluster, Setup
from hpcbatch.agent.ray_node import RANK_LABEL
from hpcbatch.agent.server import connect
from hpcbatch.worker.prepare_stage import SHARDS_AHEAD, PrepareStage, bundles

_PREPARER_CPUS = 0.02  # Ray only counts CPUs, and a job with one CPU must still place every actor.


def feed_replicas(setup: Setup, cluster: RayCluster) -> None:
    """Return when the node stops."""
    ray.init(address=cluster.address, _node_ip_address=cluster.own_address, namespace="hpcbatch", log_to_driver=False)
    context = ray.data.DataContext.get_current()
    context.execution_options.label_selector = {RANK_LABEL: f"r{setup.rank}"}
    context.enable_progress_bars = False
    context.issue_detectors_config.detectors = []  # They would log warnings about a healthy run.
    context.execution_no_progress_timeout_s = -1  # It counts model loading. The agent has its own time-outs.

    agent, is_first = connect(setup), True
    while free := agent.free_shards():
        # The first pipeline runs even without shards. The other ranks wait for the head's, see RayRuntime.
        if any(free) or is_first:
            _run_pipeline(setup, *free)
        is_first = False
        time.sleep(SECONDS_BETWEEN_POLLS)


def _run_pipeline(setup: Setup, own: list[int], others: list[int]) -> None:
    """Return once every one of these shards is done or held, here or on another node."""
    calls = math.ceil(SHARDS_AHEAD * setup.replicas / setup.preparers)
    pool = ray.data.ActorPoolStrategy(
        size=setup.preparers,
        max_tasks_in_flight_per_actor=calls,
        max_concurrent_calls_per_actor=calls,
        enable_true_multi_threading=True,
    )
    items = bundles(own, others, calls * setup.preparers) or [[]]
    dataset = ray.data.from_blocks([pa.table({"shards": pa.array([item], pa.list_(pa.int64()))}) for item in items])
    dataset.map_batches(
        PrepareStage,
        fn_constructor_args=(setup,),
        batch_size=1,
        batch_format="pyarrow",
        compute=pool,
        num_cpus=_PREPARER_CPUS,
    ).materialize()
