"""Adds a Processor to a Ray Dataset, as a stage that hands each batch to the first replica with room."""

import contextlib
import itertools
import math
import os
import queue
import secrets
import threading
import time
from collections import Counter
from concurrent.futures import Future
from typing import Any, NamedTuple

import pyarrow as pa
import ray
import ray.data
from ray.exceptions import RayActorError, RayTaskError

from hpcbatch.agent.error_rate import ROWS_BEFORE_JUDGING
from hpcbatch.errors import HpcbatchError, JobError, RunFailedError
from hpcbatch.launch.code.hook_files import read_hooks
from hpcbatch.processor import tables
from hpcbatch.processor.engine_host import EngineHost, Work
from hpcbatch.spec.job import Job
from hpcbatch.spec.layout import requested_gpus
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.loading.inlining import inline_files
from hpcbatch.store.verdict import commonest_error
from hpcbatch.tasks import task_of

_SAMPLES_PER_BATCH, _POOLED_ROWS_PER_BATCH = 256, 2048
# A batch is in flight until its longest answer ends, so it takes many to keep an engine full.
_BATCHES_PER_REPLICA, _MOST_BATCHES = 64, 1024
_BATCHES_AHEAD = 2  # that wait for each replica
_MOST_NODES = 10_000  # assumed for a node group that has no limit
_INDEXES_PER_BATCH = 1 << 32
_GPUS_UPSTREAM = "hpcbatch.gpus"  # in a dataset's context: those that its processors take
_SECONDS_BETWEEN_CHECKS = 1


class Demand(NamedTuple):
    replicas: int
    gpus: int  # for each


def demand_of(job: Job) -> Demand:
    nodes = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
    if is_scaled_to_zero := not any(nodes):
        nodes += _nodes_of_the_autoscaler()
    gpus = requested_gpus(change_job(job, {"engine.dp": 1, "engine.nodes": None})) if any(nodes) else 0
    if gpus > max(nodes) or (job.engine.nodes or 1) > 1:
        raise JobError(
            f"A replica takes {gpus} GPUs, and the largest node of this Ray cluster has {max(nodes)}. On a Ray "
            "Dataset, no replica spans nodes. Lower engine.tp or engine.pp, or save the rows and use hpcbatch.run."
        )
    room = sum(count // gpus for count in nodes) if gpus else math.inf
    if (job.engine.dp or 1) > room:
        raise JobError(f"engine.dp is {job.engine.dp}, and this Ray cluster has GPUs for {room} replica(s). Lower it.")
    return Demand(job.engine.dp or (int(room) if gpus and not is_scaled_to_zero else 1), gpus)


def _nodes_of_the_autoscaler() -> list[int]:
    """Return the GPUs of each node that it may start. An actor that asks for a GPU makes it do so."""
    config = ray._private.state.state.get_cluster_config()  # as Ray Data itself finds them
    groups = config.node_group_configs if config else ()
    counts = ((group, _MOST_NODES if group.max_count < 0 else group.max_count) for group in groups)
    return [int(group.resources.get("GPU", 0)) for group, count in counts for _ in range(min(count, _MOST_NODES))]


def _start_host(gpus: int) -> Any:
    options = {"num_cpus": 0, "num_gpus": gpus, "scheduling_strategy": "SPREAD"}
    return ray.remote(EngineHost).options(**options, max_concurrency=4 * _BATCHES_PER_REPLICA).remote(gpus)


class KeptHosts:
    """They belong to the caller's process, and so outlast a dataset."""

    def __init__(self, demand: Demand) -> None:
        self.demand, self.hosts = demand, [_start_host(demand.gpus) for _ in range(demand.replicas)]

    def close(self) -> None:
        if ray.is_initialized():
            for host in self.hosts:
                ray.kill(host)


def apply(job: Job, dataset: Any, demand: Demand, kept: KeptHosts | None) -> Any:
    hooks = {key: hook for key, hook in read_hooks(job).items() if callable(getattr(job, key))}
    callables = {key: hook.source for key, hook in hooks.items()}
    # The cluster's nodes need not have this shell's variables.
    job = change_job(job, {f"env.{name}": os.environ[name] for hook in hooks.values() for name in hook.about.variables})
    # The cluster is already inside the site's allocation and container.
    job = inline_files(change_job(job, dict.fromkeys(callables, "-.py:function") | {"site": job.site or "none"}))
    gpus, upstream = demand.replicas * demand.gpus, dataset.context.get_config(_GPUS_UPSTREAM)
    if upstream is not None and (kept or upstream + gpus > ray.cluster_resources().get("GPU", 0)):
        dataset, upstream = _after_all_rows(dataset), 0
    wanted = _BATCHES_PER_REPLICA * demand.replicas
    usual = _POOLED_ROWS_PER_BATCH if task_of(job).is_pooled else math.ceil(_SAMPLES_PER_BATCH / job.sampling.n)
    rows, batches = job.shard_rows or usual * math.ceil(wanted / _MOST_BATCHES), min(wanted, _MOST_BATCHES)
    # Ray Data passes the batches of one block one after another, so each block is one batch.
    dataset = dataset.repartition(target_num_rows_per_block=rows).map_batches(
        ProcessorStage,
        fn_constructor_args=(job, callables, demand, kept.hosts if kept else []),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=0,
        compute=ray.data.ActorPoolStrategy(
            size=1,
            max_tasks_in_flight_per_actor=batches,
            max_concurrent_calls_per_actor=batches,
            enable_true_multi_threading=True,
        ),
    )
    dataset.context.set_config(_GPUS_UPSTREAM, (upstream or 0) + gpus)
    dataset.context.execution_no_progress_timeout_s = -1  # It counts model loading. The replicas have time-outs.
    return dataset


def _after_all_rows(dataset: Any) -> Any:
    """Add a step that waits for all its input. So an earlier processor ends, and frees its GPUs, before the next."""
    if dataset.context.execution_options.preserve_order:
        return dataset.repartition(_MOST_BATCHES)
    return dataset.randomize_block_order(seed=0)


class ProcessorStage:
    """It takes its GPUs at the first batch. Ray frees them when the stage ends, since it owns their actors."""

    def __init__(self, job: Job, callables: dict[str, bytes], demand: Demand, kept: list[Any]) -> None:
        self._work, self._demand, self._kept = Work(secrets.token_hex(8), job, callables), demand, kept
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._hosts: list[Any] = []
        self._with_room: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._ready: set[Any] = set()
        self._failure: Exception | None = None
        self._rows, self._errors, self._examples = 0, Counter[str](), dict[str, str]()

    def __call__(self, batch: pa.Table) -> pa.Table:
        if not len(batch):
            return batch
        with self._lock:
            if not self._hosts:
                for host in self._kept or [None] * self._demand.replicas:
                    self._add(host)
        job, results = self._work.job, self._answer(batch, next(self._numbers) * _INDEXES_PER_BATCH)
        self._count_errors(results)
        return tables.join(job, batch, results).table.drop_columns(f"{job.output_prefix}row_index")

    def _add(self, kept: Any) -> None:
        def note(reply: "Future[bool]") -> None:
            if not reply.exception():
                self._ready.add(host)
                for _ in range(_BATCHES_AHEAD):
                    self._with_room.put(host)
            elif kept:  # The `with` block ended before the dataset was run.
                threading.Thread(target=self._add, args=(None,)).start()

        self._hosts.append(host := kept or _start_host(self._demand.gpus))
        host.is_ready.remote().future().add_done_callback(note)

    def _answer(self, batch: pa.Table, first_row: int) -> pa.Table:
        """If a replica is lost, its batches go to the others."""
        while True:
            host = self._host_with_room()
            try:
                result = host.process.remote(self._work, batch, first_row)
                ray.get(host.wait_until_admitted.remote(self._work.name, first_row))
                self._with_room.put(host)
                return ray.get(result)
            except RayActorError as error:
                self._lose(host, RunFailedError(f"Ray lost the actor of a replica: {error}"))
            except RayTaskError as error:
                if not isinstance(error.cause, RunFailedError):
                    raise error.cause if isinstance(error.cause, HpcbatchError) else error from None
                self._lose(host, error.cause)

    def _lose(self, host: Any, failure: Exception) -> None:
        self._failure = failure
        self._ready.discard(host)

    def _host_with_room(self) -> Any:
        seconds = self._work.job.timeouts.load
        deadline = time.monotonic() + seconds
        while True:
            with contextlib.suppress(queue.Empty):
                if (host := self._with_room.get(timeout=_SECONDS_BETWEEN_CHECKS)) in self._ready:
                    return host
            if self._failure and not self._ready:
                raise self._failure
            if not self._ready and time.monotonic() > deadline:
                raise RunFailedError(
                    f"Ray had no {self._demand.gpus} free GPU(s) on one node for {seconds:g} s (timeouts.load). "
                    "Leave some free: set engine.dp on each processor, and end the `with` blocks of the others."
                )

    def _count_errors(self, results: pa.Table) -> None:
        job = self._work.job
        with self._lock:
            self._rows += len(results)
            for error in results[f"{job.output_prefix}error"].drop_null().to_pylist():
                self._errors[error["kind"]] += 1
                self._examples.setdefault(error["kind"], error["message"])
            if self._rows >= ROWS_BEFORE_JUDGING and self._errors.total() > job.max_error_rate * self._rows:
                raise RunFailedError(
                    f"{self._errors.total()} of the first {self._rows} rows failed, which is more than max_error_rate "
                    f"({job.max_error_rate:g}). {commonest_error(self._errors, self._examples)}\nFix the processor or "
                    "its input, or accept such rows with max_error_rate=1."
                )
