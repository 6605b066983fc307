"""The Ray actor that holds one replica's GPUs on the caller's cluster, and has a resident driver use them."""

import collections
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from hpcbatch.errors import RunFailedError
from hpcbatch.host import rpc
from hpcbatch.launch.checks.preflight import preflight
from hpcbatch.launch.opening import opened
from hpcbatch.launch.resolving import resolve
from hpcbatch.processor import tables
from hpcbatch.slurm.steps import Allocation
from hpcbatch.spec.job import Job
from hpcbatch.spec.loading import change_job
from hpcbatch.store import recent
from hpcbatch.store.launches import Launch
from hpcbatch.worker.resident.handle import Resident
from hpcbatch.worker.resident.stream import for_batch

_LINES_OF_A_LOG = 60
_ROWS_PER_SHARD = 1 << 30  # So that a batch is one shard, unless it passes a shard's limit in bytes.


class Work(NamedTuple):
    """One execution of one dataset."""

    name: str
    job: Job
    callables: dict[str, bytes]  # the source of each hook that was given as one


class EngineHost:
    def __init__(self, gpus: int) -> None:
        self._gpus = gpus
        self._resident: Resident | None = None
        self._launch: Launch | None = None
        self._name, self._batches = "", 0  # the current work's name, and how many of its batches are here
        self._changed = threading.Condition()
        self._admitted: dict[tuple[str, int], threading.Event] = collections.defaultdict(threading.Event)

    def is_ready(self) -> bool:
        return True

    def wait_until_admitted(self, name: str, first_row: int) -> None:
        """Return once the replica has taken that batch, or it has failed."""
        with self._changed:
            admitted = self._admitted[name, first_row]
        admitted.wait()
        del self._admitted[name, first_row]

    def process(self, work: Work, batch: pa.Table, first_row: int) -> pa.Table:
        with self._changed:
            admitted = self._admitted[work.name, first_row]
            self._changed.wait_for(lambda: work.name == self._name or not self._batches)
            try:
                driver, launch, scratch = self._enter(work, batch)
            except BaseException:
                admitted.set()
                raise
            self._batches += 1
        try:
            file = tables.write_input(batch, Path(tempfile.mkdtemp(dir=scratch)))
            shards = driver.start_batch(file, first_row)
            admitted.set()
            return pa.concat_tables(map(driver.result_of, shards), promote_options="permissive")
        except (RunFailedError, *rpc.GONE) as error:
            raise self._give_up(launch, error) from None
        finally:
            admitted.set()
            with self._changed:
                self._batches -= 1
                self._changed.notify_all()

    def _enter(self, work: Work, batch: pa.Table) -> tuple[Any, Launch, Path]:
        """The first batch of a work gets the checks of any run, and settles the added columns."""
        resident = self._resident = self._resident or Resident(work.job.node.scratch)
        if work.name != self._name or not self._launch:
            folder = Path(tempfile.mkdtemp(dir=resident.scratch))
            changes = {"input": tables.write_input(batch, folder), "output": folder / "run", "engine.dp": 1}
            changes |= {"format": "parquet", "shard_rows": _ROWS_PER_SHARD, "order": "input", "group_by": None}
            for key, source in work.callables.items():
                (folder / f"{key}.py").write_bytes(source)
                changes[key] = f"{folder / key}.py:function"
            resolved = resolve(change_job(for_batch(work.job, batch), changes), has_gpus=self._gpus > 0)
            checked = preflight(resolved, Allocation(1, self._gpus, needs_srun=False))
            with opened(checked.resolved) as run:
                launch = run.add_launch("here", checked.layout.gpus_per_node)
            recent.forget(launch.folder)
            self._driver = resident.connect()
            if self._launch:
                self._driver.end()
                shutil.rmtree(self._launch.folder.path.parent, ignore_errors=True)
            self._driver.begin_stream(str(launch.folder.path), launch.number)
            self._name, self._launch = work.name, launch
        return self._driver, self._launch, resident.scratch

    def _give_up(self, launch: Launch, error: Exception) -> RunFailedError:
        """Free the GPUs. The log goes with the scratch folder, so the error quotes its end."""
        with self._changed:
            if self._resident and self._launch is launch:
                cause = str(error) if isinstance(error, RunFailedError) else "The process that feeds the engine died."
                cause, _, log = cause.partition(" Log: ")
                lines = Path(log).read_text(errors="replace").splitlines()[-_LINES_OF_A_LOG:] if log else []
                self._failure = RunFailedError("\n".join([cause + (" Its log ends with:" if lines else ""), *lines]))
                self._resident.close()
                self._resident = self._launch = None
            return self._failure
