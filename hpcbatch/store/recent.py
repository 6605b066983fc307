"""The list of this user's recent runs. Each has its own file, since two login nodes may write at once."""

import contextlib
import os
from pathlib import Path

from hpcbatch.spec.plan import checksum
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder

_MOST_KEPT = 100


def remember(folder: RunFolder) -> None:
    """A home that is full or read-only must not stop a run."""
    with contextlib.suppress(OSError, RuntimeError):
        _home().mkdir(parents=True, exist_ok=True)
        files.replace(_home() / checksum(path := os.fsencode(folder.path)), path, sync=False)
        for old in _notes()[_MOST_KEPT:]:
            files.remove(old)


def forget(folder: RunFolder) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        files.remove(_home() / checksum(os.fsencode(folder.path)))


def remembered() -> list[RunFolder]:
    return [RunFolder(os.fsdecode(path)) for note in _notes() if (path := files.read(note))]


def _notes() -> list[Path]:
    times = {}
    for name in files.names_in(home := _home()):
        with contextlib.suppress(FileNotFoundError):
            times[home / name] = (home / name).stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def _home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "hpcbatch" / "runs"
