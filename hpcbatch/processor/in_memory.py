"""Makes a run of in-memory data, and runs it with this machine's resident engines."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hpcbatch.api.runs import OnProgress, run_here
from hpcbatch.errors import JobError, RunFailedError, RunStoppedError, log
from hpcbatch.inputs.planning.output_schema import named_columns
from hpcbatch.launch.output_folder import explaining, output_folder
from hpcbatch.processor import kinds, tables
from hpcbatch.report.status import Status
from hpcbatch.report.wording import phase
from hpcbatch.slurm.steps import find_allocation
from hpcbatch.spec.job import Job
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.mode import Mode
from hpcbatch.spec.plan import file_checksum
from hpcbatch.spec.site import uses_other_python, with_site
from hpcbatch.store import recent
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.progress import ProgressReader
from hpcbatch.store.results import read_table
from hpcbatch.store.verdict import commonest_error
from hpcbatch.worker.resident.handle import Resident


class LocalEngines:
    def __init__(self) -> None:
        self._resident: Resident | None = None

    def close(self) -> None:
        if self._resident:
            self._resident.close()
        self._resident = None

    def process(
        self, job: Job, data: Any, output: str | os.PathLike[str] | None, mode: Mode, on_progress: OnProgress | None
    ) -> Any:
        table = (converted := kinds.convert(data)).table
        if not (output or "max_error_rate" in job.model_fields_set):  # One bad row does not fail a try on a few.
            job = change_job(job, {"max_error_rate": max(job.max_error_rate, 1 / len(table))})
        site = with_site(job)
        # On other nodes or in a container, each call is a job of its own, in a folder that those can see.
        is_here = not (uses_other_python(site) or find_allocation(site).needs_srun)
        if is_here and not self._resident:
            self._resident = Resident(site.node.scratch)
        with contextlib.ExitStack() as stack:
            output = output or stack.enter_context(_scratch_output(None if is_here else job.workdir))
            job = change_job(job, {"output": output})
            folder = output_folder(job, None)
            write = functools.partial(tables.write_input, table)
            keeps_old_rules = not mode.starts_afresh and folder.holds_a_run() and folder.plan.has_old_rules
            if not keeps_old_rules and (rows := converted.exact_rows(job.explode)):
                table, write = kinds.table_of(rows), functools.partial(tables.write_rows, rows)
                job = change_job(job, {"format": job.format or "parquet"})
            job = change_job(job, {"input": stack.enter_context(_saved_input(write, folder))})
            try:
                run_here(job, mode, on_progress or stack.enter_context(_progress_bar()), resident=self._resident)
            except JobError:  # It was refused before it began, so the engines are as they were.
                kinds.blame_the_index(data, named_columns(job))
                raise
            except BaseException:
                self.close()
                raise
            if errors := (progress := ProgressReader(folder).read()).errors:
                cause = commonest_error(errors, progress.examples)
                log.warning("Warning: %s row(s) failed, and have an error. %s", f"{errors.total():,}", cause)
            return converted.restore(data, tables.join(job, table, read_table(folder, None, partial=False)))


@contextlib.contextmanager
def _scratch_output(parent: Path | None) -> Iterator[Path]:
    """After a failure it stays, with the logs and the answers so far."""
    scratch, stays = Path(tempfile.mkdtemp(prefix="hpcbatch-", dir=parent)), False
    try:
        yield scratch / "run"
    except (RunFailedError, RunStoppedError) as error:
        if stays := isinstance(error, RunFailedError):
            raise RunFailedError(
                f"{error}\nTo keep the answers so far, repeat the call with output='{scratch}/run'."
            ) from None
        raise RunStoppedError("The run was stopped. With `output`, repeating the call would resume it.") from None
    finally:
        if not stays:
            recent.forget(RunFolder(scratch / "run"))
            shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _saved_input(write: Callable[[Path], Path], folder: RunFolder) -> Iterator[Path]:
    """Save the data beside the run, under its checksum. So other data cannot overwrite what the run began with."""
    parent = Path(f"{folder.path}.input")
    with explaining(folder):
        parent.mkdir(parents=True, exist_ok=True)
        staged = Path(tempfile.mkdtemp(dir=parent))
        home = parent / file_checksum(str(file := write(staged)))[:12]
        is_new = not home.exists()
        staged.rename(home) if is_new else shutil.rmtree(staged)
    try:
        yield home / file.name
    except JobError:
        if is_new:
            shutil.rmtree(home)
        with contextlib.suppress(OSError):
            parent.rmdir()
        raise


@contextlib.contextmanager
def _progress_bar() -> Iterator[OnProgress]:
    """tqdm's text bar needs no widgets in a notebook."""
    with contextlib.ExitStack() as stack:
        bars: list[Any] = []

        def show(status: Status) -> None:
            if not bars:
                bars.append(stack.enter_context(tqdm(total=status.rows_total, initial=status.rows_done, unit="row")))
            bars[0].n = status.rows_done
            bars[0].set_postfix_str(f"{status.rows_failed:,} failed" if status.rows_failed else "", refresh=False)
            bars[0].set_description(phase(status))

        yield show
