"""Copies of the engines' compile caches. Each replica compiles on its own node, starting from such a copy."""

import contextlib
import os
import shutil
import zipfile
import zlib
from pathlib import Path

from hpcbatch.store import files

_LARGEST = 2 << 30
# vLLM's and Triton's indexes name their entries by absolute paths.
_INDEXES = (".py", ".json")


def seed(cache: Path, copy: Path) -> None:
    """Unpack the copy. A cache only saves time, so a failure is not an error."""
    if cache.exists() or not os.path.exists(copy):
        return
    try:
        with zipfile.ZipFile(copy) as archive:
            archive.extractall(cache)
            for path in (cache / name for name in archive.namelist() if name.endswith(_INDEXES)):
                path.write_bytes(path.read_bytes().replace(archive.comment, os.fsencode(cache)))
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        print(f"Starting without the compile cache {copy}: {error}", flush=True)
        shutil.rmtree(cache, ignore_errors=True)


def save(cache: Path, copy: Path, marker: Path) -> None:
    """Replace the copy if the cache has grown. Only the caller that creates `marker` does so."""
    temporary = files.temporary_in(copy.parent)
    with contextlib.suppress(OSError):
        paths = {str(path.relative_to(cache)): path for path in cache.rglob("*") if path.is_file()}
        size = sum(path.stat().st_size for path in paths.values())
        if paths.keys() <= _names(copy) or size > _LARGEST or not files.create(marker, b"\n", sync=False):
            return
        copy.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            archive.comment = os.fsencode(cache)
            for name, path in paths.items():
                archive.write(path, name)
        temporary.rename(copy)
    files.remove(temporary)


def _names(copy: Path) -> set[str]:
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(copy) as archive:
        return set(archive.namelist())
    return set()
