"""The Python API. It says what it does through the logger named "hpcbatch"."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcbatch.errors import HpcbatchError, JobError, RunFailedError, RunStoppedError
from hpcbatch.report.faults import is_known
from hpcbatch.report.status import Status
from hpcbatch.report.status_reader import StatusReader, read_several
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm import liveness, steps
from hpcbatch.spec.job import Job
from hpcbatch.spec.loading import change_job, load_job
from hpcbatch.store import epochs, recent
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import all_launches

# What needs Arrow, submitit or the engines is imported where it is used, so that `status` starts at once.
if TYPE_CHECKING:
    import pyarrow as pa

    from hpcbatch.launch.checks.preflight import Check
    from hpcbatch.report.estimate import Estimate
    from hpcbatch.store.verify import Verification

JobLike = Job | str | os.PathLike[str]
OnProgress = Callable[[Status], None]


def submit(
    job: JobLike, *, restart: bool = False, limit: int | None = None, alongside: bool = False, jobs: int = 1
) -> "Run":
    """Queue the job, or a job file, on Slurm. Repeating the call resumes the run."""
    from hpcbatch.launch import start

    folder = start.queue_job(_as_job(job), restart=restart, limit=limit, alongside=alongside, jobs=jobs)
    return Run(folder.path)


def check(job: JobLike, *, restart: bool = False, fetch: bool = False) -> "Check":
    """Raise JobError with what would go wrong. Create no run, and fetch the weights only with `fetch`."""
    from hpcbatch.launch import start

    return start.check_job(_as_job(job), restart=restart, limit=None, fetch=fetch)[0]


def sbatch_script(job: JobLike, *, restart: bool = False, limit: int | None = None) -> str:
    """Check the job, and return the script that `submit` would queue."""
    from hpcbatch.launch import start

    return start.check_job(_as_job(job), restart=restart, limit=limit, may_defer=True)[1]


def run(
    job: JobLike,
    *,
    restart: bool = False,
    limit: int | None = None,
    gpus: Sequence[int | str] | None = None,
    node_rank: int | None = None,
    num_nodes: int | None = None,
    requeue: bool = False,
    on_progress: OnProgress | None = None,
) -> "Run":
    """Run the job on this machine, or on the nodes of the surrounding allocation, until it is done.

    Raises RunFailedError or RunStoppedError if it is not. Repeating the call resumes the run. With `requeue`,
    a surrounding batch job starts again when its time is up. Under srun, every task but the first exits here.
    """
    from hpcbatch.launch import start

    if steps.is_extra_task():
        sys.exit(0)
    part = None if node_rank is None or num_nodes is None else (node_rank, num_nodes)
    if (node_rank, num_nodes) != (None, None) and not (part and 0 <= part[0] < part[1]):
        raise JobError("--node-rank and --num-nodes go together, and ranks count from 0: --node-rank 3 --num-nodes 4")

    def watch(folder: RunFolder) -> Callable[[], None]:
        reader, due = StatusReader(folder), 0.0

        def show() -> None:
            nonlocal due
            if on_progress and (began := time.monotonic()) >= due:
                try:
                    status = reader.read_folder() if due else reader.read()
                except OSError:  # The job itself waits for the file system to come back.
                    return
                due = began + 20 * (time.monotonic() - began)  # A large run's folder takes a while to read.
                on_progress(status)

        return show

    folder = start.run_job(
        _as_job(job), restart=restart, limit=limit, gpus=gpus, part=part, requeue=requeue, watch=watch
    )
    finished = Run(folder.path)
    status = finished.status()
    if on_progress:
        on_progress(status)
    finished._require_done(status)
    return finished


def recent_runs(count: int = 10) -> list[Status]:
    """Return the status of the runs that you started last, the latest first."""
    folders: list[RunFolder] = []
    for folder in recent.remembered():
        with contextlib.suppress(HpcbatchError, OSError):  # It is gone, or cannot be read from here.
            if len(folders) < count and folder.holds_a_run() and folder.plan:
                folders.append(folder)
    return read_several(folders)


def _as_job(job: JobLike) -> Job:
    return job if isinstance(job, Job) else load_job(job)


class Run:
    """A run folder: the `output` of a job."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(path)
        self._folder.manifest  # noqa: B018  Refuses what is no run, here rather than later.
        self._reader = StatusReader(self._folder)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def job(self) -> Job:
        """The job as it was last started, without its site profile. Its hooks are the run's own copies."""
        launches = all_launches(self._folder)
        if not launches:
            raise JobError(f"The run at {self.path} was never started. Repeat its `submit` or `run` command.")
        job, manifest = Job(**launches[-1].record.given), self._folder.manifest
        hooks = {
            key: f"{self._folder.hook_file(manifest.plan, key)}:{getattr(job, key).rpartition(':')[2]}"
            for key in manifest.hook_homes
        }
        return change_job(job, {"output": self.path, **hooks})

    def status(self) -> Status:
        return self._reader.read()

    def wait(self, *, timeout: float | None = None, on_progress: OnProgress | None = None) -> Status:
        """Wait until no job of the run is left. Raise RunFailedError or RunStoppedError unless it is done."""
        began = time.monotonic()
        for status in self._reader.watch():
            if on_progress:
                on_progress(status)
            if timeout is not None and self._reader.has_live_launch and time.monotonic() - began > timeout:
                raise TimeoutError(f"The run at {self.path} is still {status.state} after {timeout:g} s.")
        self._require_done(status)
        return status

    def resume(
        self,
        overrides: Mapping[str, Any] | None = None,
        *,
        alongside: bool = False,
        jobs: int = 1,
        on_progress: OnProgress | None = None,
    ) -> "Run":
        """Queue what is left. `overrides` maps dotted keys to values: `{"slurm.nodes": 2}`.

        A run that never used Slurm, on a machine without it, goes on here instead, as `run` does.
        """
        if not overrides and self.status().state == "done" and not epochs.outdated_shards(self._folder):
            return self
        job = change_job(self.job, overrides or {})
        if not slurm.is_installed() and all(each.record.kind == "here" for each in all_launches(self._folder)):
            return run(job, on_progress=on_progress)
        return submit(job, alongside=alongside, jobs=jobs)

    def retry(
        self,
        overrides: Mapping[str, Any] | None = None,
        *,
        failed: bool = False,
        truncated: bool = False,
        max_tokens: int | None = None,
        on_progress: OnProgress | None = None,
    ) -> "Run":
        """Redo those rows of a finished run. `max_tokens` holds for them alone.

        It starts as `resume` does, except that what last ran on this machine, outside Slurm, runs here again.
        """
        from hpcbatch.launch.retry import begin_retry

        job = change_job(self.job, overrides or {})
        if not begin_retry(self._folder, job, epochs.Retry(failed, truncated, max_tokens)):
            return self
        last = all_launches(self._folder)[-1].record
        ran_here = last.kind == "here" and last.launcher.host == socket.gethostname() and not last.launcher.allocation
        if ran_here and not any(key.startswith("slurm") for key in overrides or {}):
            return run(job, on_progress=on_progress)
        return self.resume(overrides, on_progress=on_progress)

    def estimate(self) -> "Estimate":
        """Estimate the whole job from this finished trial."""
        from hpcbatch.report.estimate import estimate

        return estimate(self._folder)

    def cancel(self) -> bool:
        """Stop the run, and keep it from continuing itself. False if nothing was queued or running."""
        from hpcbatch.launch import start

        return start.cancel_run(self._folder)

    def export(
        self, file: str | os.PathLike[str], *, format: str | None = None, partial: bool = False, raw: bool = False
    ) -> int:
        """Write all rows to one file, in input order, and return their number."""
        from hpcbatch.report.export import export

        return export(self._folder, Path(file).expanduser().absolute(), format, partial, raw)

    def to_arrow(self, columns: Sequence[str] | None = None, *, partial: bool = False) -> "pa.Table":
        """All rows, in input order and in memory, with the types that a Parquet export has."""
        from hpcbatch.store.results import read_table

        return read_table(self._folder, columns, partial)

    def to_pandas(self, columns: Sequence[str] | None = None, *, partial: bool = False) -> Any:
        """The same as a DataFrame."""
        from hpcbatch.store.results import as_frame

        return as_frame(self.to_arrow(columns, partial=partial))

    def report(self, file: str | os.PathLike[str]) -> None:
        """Write one HTML file about the run, which needs no network."""
        from hpcbatch.report.page import write_report

        write_report(self._folder, self.status(), Path(file).expanduser().absolute())

    def verify(self, *, repair: bool = False) -> "Verification":
        """Check every shard's checksum and rows. With `repair`, the damaged ones become pending again."""
        from hpcbatch.store import verify

        epoch = self._folder.epoch()
        if repair and liveness.confirmed_live_launches(self._folder):
            raise HpcbatchError(f"A live run cannot be repaired. Wait for it, or: hpcbatch cancel {self.path}")
        found = verify.verify(self._folder)
        if repair and found.damaged:
            verify.repair(self._folder, list(found.damaged), epoch)
        return found

    def _require_done(self, status: Status) -> None:
        if status.state == "failed":
            fixes = [f"{each.cause} {each.fix}\n{each.command or ''}" for each in status.diagnoses if is_known(each)]
            raise RunFailedError("\n".join([f"The run failed. {status.message}", *fixes]).rstrip())
        if status.state in ("queued", "running"):
            raise RunStoppedError(f"It stopped here with {status.rows_done:,} rows done, and goes on in another job.")
        if status.state != "done":
            raise RunStoppedError(
                f"The run stopped with {status.rows_done:,} of {status.rows_total:,} rows done. {status.message}\n"
                f"To go on, repeat the command, or: hpcbatch resume {self.path}"
            )
