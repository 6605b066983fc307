"""The resident driver. It works on one launch after another, and restarts its replicas only for another engine."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import psutil
import pyarrow as pa

from hpcbatch.agent.protocol import DRIVER_VARIABLE, Setup
from hpcbatch.agent.replicas.environment import enter_job_environment
from hpcbatch.agent.server import connect
from hpcbatch.engines.registry import engine_config
from hpcbatch.errors import describe, print_traceback
from hpcbatch.host import gpus, machine, rpc
from hpcbatch.host.user_code import CodeCopy, Sources
from hpcbatch.spec.job import ENGINE_CODE, job_variables
from hpcbatch.spec.models import model_jobs
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch
from hpcbatch.worker.prepare_stage import SHARDS_AHEAD, ShardFeeder, links_to_replicas
from hpcbatch.worker.preparer import Preparer
from hpcbatch.worker.replica_process import ReplicaProcess
from hpcbatch.worker.resident.stream import Stream

_SECONDS_BETWEEN_CHECKS = 0.1


class Driver:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._variables = scratch, dict(os.environ)
        self._replicas: list[ReplicaProcess] = []
        self._engines: Any = None  # what the replicas have loaded
        self._code: Sources = {}  # and the user's modules among that
        self._is_over = threading.Event()
        self._failure: str | None = None
        self._threads: list[threading.Thread] = []
        self._stream: Stream | None = None

    def begin(self, setup: Setup) -> None:
        """Work on a launch whose agent is running."""
        self._enter(setup.open_launch())
        self._join_replicas(setup)
        self._in_background(self._feed, setup)

    def begin_stream(self, run: str, number: int) -> None:
        """Work on batches that are yet to come, with the settings of this launch."""
        self._enter(launch := Launch(RunFolder(run), number))
        self._stream = stream = Stream(launch, self._scratch, self.failure)
        self._join_replicas(stream.setup)
        self._in_background(stream.supervise, self._is_over)

    def start_batch(self, file: Path, first_row: int) -> list[int]:
        assert self._stream
        return self._stream.start_batch(file, first_row)

    def result_of(self, shard: int) -> pa.Table:
        assert self._stream
        return self._stream.result_of(shard)

    def failure(self) -> str | None:
        return self._failure

    def end(self) -> None:
        """Leave the engines loaded, and put copies of their logs into the run folder."""
        if self._stream:
            self._stream.close()
        self._stream = None
        self._is_over.set()
        self._code = self._copy.sources()  # The engine may have imported more.
        for link in filter(Path.is_symlink, self._logs.glob("*/*.log")):
            with contextlib.suppress(OSError):
                log = link.readlink()
                link.unlink()
                shutil.copyfile(log, link)

    def _enter(self, launch: Launch) -> None:
        for thread in self._threads:
            thread.join()
        self._threads, self._failure, self._is_over, self._logs = [], None, threading.Event(), launch.folder.logs
        self._copy = CodeCopy(launch.folder.code() / ENGINE_CODE)
        os.environ.clear()
        os.environ.update(self._variables)
        os.environ.update(job_variables(launch.job))
        gpus.settle_masks(os.environ)
        enter_job_environment(launch)

    def _join_replicas(self, setup: Setup) -> None:
        engines, is_edited = _engines_of(setup), any(files.read(path) != each for path, each in self._code.items())
        self._code = self._copy.sources()
        if engines != self._engines or is_edited:
            for replica in self._replicas:
                replica.kill()
            self._replicas = [ReplicaProcess(self._scratch, is_resident=True) for _ in setup.models]
            self._engines = engines
        for index, replica in enumerate(self._replicas):
            replica.has_joined.clear()
            self._in_background(replica.keep_joined, setup, index, self._is_over)

    def _feed(self, setup: Setup) -> None:
        launch, agent = setup.open_launch(), connect(setup)
        agent.note_pipeline()
        with contextlib.closing(Preparer(launch, (launch.job.preprocess_cpus or 1) * setup.replicas)) as preparer:
            # If a short launch ended while an engine was loading, that load would be lost.
            for replica in self._replicas:
                replica.has_joined.wait()
            feeder = ShardFeeder(agent, preparer.prepare, links_to_replicas(agent, setup))
            threads = ThreadPoolExecutor(SHARDS_AHEAD * setup.replicas, "feed", machine.lower_thread_priority)
            with threads, contextlib.suppress(*rpc.GONE):
                while not self._is_over.is_set() and (free := agent.free_shards()):
                    list(threads.map(feeder.feed, [*free[0], *free[1]]))
                    self._is_over.wait(_SECONDS_BETWEEN_CHECKS)

    def _in_background(self, work: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            try:
                work(*arguments)
            except Exception as error:
                print_traceback(error)
                self._failure = self._failure or describe(error)

        self._threads.append(thread := threading.Thread(target=run, daemon=True))
        thread.start()


def _engines_of(setup: Setup) -> Any:
    """Return all that decides what the replicas load."""
    launch = setup.open_launch()
    job, model, task = launch.job, launch.record.model, launch.folder.plan.task
    engines = [
        (each.engine.name, engine_config(each, model.named(name), (each.task or "chat") if name else task, gpus=0))
        for name, each in model_jobs(job).items()
    ]
    weights = [part.files for part in (model, *model.others.values())]
    return engines, weights, job.env, job.workdir, setup.replicas, setup.gpus_per_replica, setup.servers


def _exit_with_parent(scratch: Path) -> NoReturn:
    """The parent is a ProcessTree's reaper. Ray kills a worker's children, and so that one, when the worker ends."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
    machine.remove_scratch(scratch)
    os._exit(1)


if __name__ == "__main__":
    own, folder = msgspec.json.decode(os.environ.pop(DRIVER_VARIABLE), type=rpc.Address), Path(os.environ["TMPDIR"])
    machine.raise_limits()
    rpc.serve(Driver(folder), own)
    _exit_with_parent(folder)
