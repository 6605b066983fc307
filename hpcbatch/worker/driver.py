"""A rank's Ray driver: it starts the replicas, and runs the Ray Data pipeline that feeds them.

The agent runs this module with a Setup file, the cluster's address and this node's address.
"""

import math
import secrets
import sys
import time
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import ray
import ray.data

from hpcbatch.agent.protocol import SECONDS_BETWEEN_POLLS, Setup
from hpcbatch.agent.ray_node import RANK_LABEL
from hpcbatch.agent.server import connect
from hpcbatch.worker.prepare_stage import SHARDS_AHEAD, PrepareStage, bundles
from hpcbatch.worker.replica_actor import ReplicaActor

_PREPARER_CPUS = 0.02  # Ray only counts CPUs, and a job with one CPU must still place every actor.
_EXCHANGES_AT_ONCE = 2  # with replicas that borrow calls
_SECONDS_TO_CLOSE = 60


def drive(setup: Setup) -> None:
    this_node = {RANK_LABEL: f"r{setup.rank}"}
    context = ray.data.DataContext.get_current()
    context.execution_options.label_selector = this_node
    context.enable_progress_bars = False
    context.issue_detectors_config.detectors = []  # They would log warnings about a healthy run.
    context.execution_no_progress_timeout_s = -1  # It counts model loading. The agent has its own time-outs.

    actor = ray.remote(
        num_cpus=0,
        label_selector=this_node,
        max_concurrency=2 * setup.preparers + 1 + _EXCHANGES_AT_ONCE + len(setup.servers),
        max_restarts=-1,  # The agent decides whether a restarted actor may load its engine.
        max_task_retries=-1,
    )(ReplicaActor)
    # Ray may still know the names of an earlier driver's actors.
    gpus = [setup.gpus_per_replica] * setup.replicas + [0] * len(setup.servers)  # The agent gives servers theirs.
    names = [f"replica-{setup.rank}-{index}-{secrets.token_hex(4)}" for index in range(len(gpus))]
    actors = [actor.options(name=names[n], num_gpus=count).remote(setup, n, names) for n, count in enumerate(gpus)]
    replicas = actors[: setup.replicas]

    agent, is_first = connect(setup), True
    while free := agent.free_shards():
        # The first pipeline runs even without shards. The other ranks wait for the head's, see RayRuntime.
        if any(free) or is_first:
            _run_pipeline(setup, replicas, *free)
        is_first = False
        time.sleep(SECONDS_BETWEEN_POLLS)
    # Ray kills the replicas when this process ends.
    closing = [replica.wait_until_closed.remote(_SECONDS_TO_CLOSE) for replica in actors]
    ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)


def _run_pipeline(setup: Setup, replicas: list[Any], own: list[int], others: list[int]) -> None:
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
        fn_constructor_args=(setup, replicas),
        batch_size=1,
        batch_format="pyarrow",
        compute=pool,
        num_cpus=_PREPARER_CPUS,
    ).materialize()


if __name__ == "__main__":
    setup_file, cluster_address, own_address = sys.argv[1:]
    ray.init(address=cluster_address, _node_ip_address=own_address, namespace="hpcbatch", log_to_driver=False)
    drive(msgspec.json.decode(Path(setup_file).read_bytes(), type=Setup))
