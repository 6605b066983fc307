"""The job's output folder: whether it may be used, moving its old run aside, and undoing a creation."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hpcbatch.errors import HpcbatchError, JobError, log, quoted, some_of
from hpcbatch.host import disk
from hpcbatch.reuse.lineage import places_aside
from hpcbatch.slurm import liveness
from hpcbatch.spec.job import HOOKS, Job, locate
from hpcbatch.store import files
from hpcbatch.store.folder import Manifest, RunFolder, is_own_name
from hpcbatch.store.sweeps import read_sweep


class ConcurrentCommandError(HpcbatchError):
    """Another command created the run first."""


def output_folder(job: Job, limit: int | None) -> RunFolder:
    output = os.path.abspath(locate(job, job.output))
    return RunFolder(output if limit is None else f"{output}.trial")


@contextlib.contextmanager
def explaining(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HpcbatchError(
            f"Cannot set up the run at {folder.path}: {error.strerror or error}"
            f"{f' ({error.filename})' if error.filename else ''}. Choose an output folder that you can "
            "write to, with free space."
        ) from None


def refuse_foreign_files(folder: RunFolder) -> None:
    path = folder.path
    with explaining(folder):
        if path.exists() and not path.is_dir():
            raise JobError(f"The output {path} is a file. 'output' names a folder, which hpcbatch creates.")
        if folder.sweep_file.exists():
            raise JobError(f"The output folder {path} holds a sweep, and this job has none. Choose another output.")
        # In this order, since another command may make it a run at any moment.
        if path.is_dir() and (names := folder.foreign_files()) and not folder.holds_a_run():
            raise JobError(
                f"The output folder {path} holds other files ({some_of(names, 3)}), and no run. "
                "Choose a new or empty folder."
            )


def refuse_if_live(folder: RunFolder) -> None:
    if liveness.confirmed_live_launches(folder):
        raise HpcbatchError(
            f"The run at {folder.path} is queued or running. First: hpcbatch cancel {quoted(folder.path)}"
        )


def refuse_unless_trial(folder: RunFolder) -> None:
    """A new trial replaces the last one. Any full run may have a name that ends in .trial too."""
    if (sweep := read_sweep(folder)) and not sweep.is_trial:
        raise JobError(f"{folder.path} holds a full sweep, not a trial. Move it away, or choose another output.")
    for run in _runs_in(folder):
        if run.plan.whole is None:
            raise JobError(f"{run.path} holds a full run, not a trial. Move it away, or choose another output.")


def _runs_in(folder: RunFolder) -> list[RunFolder]:
    if sweep := read_sweep(folder):
        return [run for _, run in sweep.runs(folder, all_members=True)]
    return [RunFolder(folder.path)] if folder.holds_a_run() else []  # The caller's own would remember this run.


def remove_trial(folder: RunFolder) -> None:
    """Delete a single trial or a sweep of them. What the user has put there stays, and so does the folder."""
    refuse_unless_trial(folder)
    for run in (runs := _runs_in(folder)):
        refuse_if_live(run)
    for run in runs:
        _remove_own_files(run)
        if run.path != folder.path:
            with contextlib.suppress(OSError):
                run.path.rmdir()
    files.remove(folder.sweep_file)


def _remove_own_files(run: RunFolder) -> None:
    for shard in run.committed():
        files.remove(run.shard_file(shard))
    with contextlib.suppress(OSError):
        run.data.rmdir()
    for path in run.path.iterdir():
        if is_own_name(path.name) and path != run.data:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else files.remove(path)


def replace_trial(old: RunFolder, new: RunFolder) -> None:
    """Delete the trial that was moved aside, and give the user's files in it back to the new one."""
    _remove_own_files(old)
    with contextlib.suppress(OSError):
        for path in old.path.iterdir():
            if not os.path.lexists(new.path / path.name):
                path.rename(new.path / path.name)
        return old.path.rmdir()
    return log.info("Note: your own files from the last trial are in %s.", old.path)


def next_place_aside(folder: RunFolder) -> Path:
    return Path(f"{folder.place}.old-{max(places_aside(folder.place), default=0) + 1}")


def move_aside(folder: RunFolder, aside: Path) -> Path:
    try:
        refuse_if_live(folder)
        with explaining(folder):
            return folder.place.rename(aside)  # It fails if that holds anything.
    except HpcbatchError:
        if os.path.lexists(aside):
            raise ConcurrentCommandError(
                f"Another command has just restarted the run at {folder.path}. This one changed nothing."
            ) from None
        raise


@contextlib.contextmanager
def staging_beside(folder: RunFolder) -> Iterator[RunFolder]:
    """Yield a folder on the same file system. Those that killed commands have left go once this one has succeeded."""
    place = folder.place
    prefix = f"{place.name}.new-"
    with explaining(folder):
        (path := place.with_name(prefix + secrets.token_hex(4))).mkdir()
    try:
        yield RunFolder(path)
    finally:
        shutil.rmtree(path, ignore_errors=True)
    for name in files.names_in(place.parent):
        if name.startswith(prefix) and len(name) == len(path.name):
            with contextlib.suppress(OSError):
                if not (left := RunFolder(path.with_name(name))).foreign_files():
                    shutil.rmtree(left.path)


def scratch_beside(folder: RunFolder) -> tempfile.TemporaryDirectory[str]:
    """For a check's copies of the input. A login node's own disk is small, and shared by all its users."""
    place = disk.nearest_folder(folder.place.parent)
    return tempfile.TemporaryDirectory(prefix=".hpcbatch-", dir=place if disk.is_writable(place) else None)


def undo_creation(folder: RunFolder, plan: str, made: list[Path], aside: Path | None) -> None:
    """`made` are the folders that did not exist before."""
    manifest = files.read_record(folder.manifest_file, Manifest)
    if manifest and manifest.plan == plan:
        files.remove(folder.manifest_file)
        made = [folder.data, folder.receipts, folder.answers, folder.work, folder.launches, folder.logs, *made]
    remove_plan(folder, plan)
    for each in made:
        with contextlib.suppress(OSError):
            each.rmdir()
    if aside and not folder.path.exists():
        aside.rename(folder.place)


def remove_plan(folder: RunFolder, name: str) -> None:
    for is_draft in (False, True):
        files.remove(folder.plan_file(name, is_draft))
    for tree in (folder.spool(name), folder.reused(name), folder.code(name)):
        shutil.rmtree(tree, ignore_errors=True)
    for key in HOOKS:
        files.remove(folder.hook_file(name, key))
