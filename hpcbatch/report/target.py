"""The file that an export or a report goes to."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hpcbatch.errors import HpcbatchError, JobError
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import all_launches


def refuse_protected_path(folder: RunFolder, target: Path) -> None:
    real = target.resolve()
    if folder.sweep_file.exists():
        if real == folder.sweep_file.resolve():
            raise JobError(f"{target} is the sweep's own record. Choose another place.")
        return
    if real.is_relative_to(folder.data.resolve()):
        raise JobError(f"{target} would be among the run's shards, and double its rows. Export elsewhere.")
    own = [folder.manifest_file, folder.receipts, folder.work, folder.epochs, folder.retry, folder.launches]
    own += [folder.answers, folder.waiting, *folder.path.glob(f"{folder.manifest.plan}.*")]
    if any(real.is_relative_to(path.resolve()) for path in own):
        raise JobError(f"{target} would overwrite or mix with the run's own records. Choose another place.")
    if any(real == Path(path).resolve() for launch in all_launches(folder)[-1:] for path in launch.inputs.paths):
        raise JobError(f"{target} is this run's input. Export to another file.")


def is_a_stream(target: Path) -> bool:
    return target.is_fifo() or target.is_char_device() or target == Path("/dev/stdout")


def standard_output() -> BinaryIO:
    """Closing it leaves the process's own open."""
    sys.stdout.flush()
    return open(1, "wb", closefd=False)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A file stays as it was unless the writing succeeds."""
    if is_a_stream(target):
        with target.open("ab") as stream:
            yield stream
        return
    staged = files.temporary_in(target.parent)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with staged.open("wb") as file:
            yield file
        os.replace(staged, target)
    except OSError as error:
        raise HpcbatchError(f"Cannot write {target}: {error.strerror or error}. Choose another place.") from None
    finally:
        files.remove(staged)
