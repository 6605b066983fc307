"""File operations that are atomic on NFS and Lustre too: no locks, and no file with two writers."""

import contextlib
import errno
import os
import secrets
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")

TEMPORARY_PREFIX = ".hpcbatch-"
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_ABSENT = (errno.ENOENT, errno.ESTALE, errno.ENOTDIR)


def temporary_in(folder: Path) -> Path:
    return folder / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}"


def write(path: Path, data: bytes, *, flags: int = os.O_EXCL, sync: bool = True, mode: int = 0o666) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, mode)
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        if sync:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems have no such operation.
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """For tidying up, which must never be the reason for a failure."""
    with contextlib.suppress(OSError):
        os.unlink(path)


def replace(path: Path, data: bytes, *, sync: bool = True) -> None:
    """Readers see the old content or the new."""
    temporary = temporary_in(path.parent)
    try:
        write(temporary, data, sync=sync)
        os.rename(temporary, path)
    except OSError:
        remove(temporary)
        raise


def create(path: Path, data: bytes, *, sync: bool = True, mode: int = 0o666) -> bool:
    """Creates the file, whole, unless it exists. Of any number of callers, one gets True."""
    temporary = temporary_in(path.parent)
    try:
        write(temporary, data, sync=sync, mode=mode)
        if (linked := link(temporary, path)) is not None:
            return linked
        # An empty file holds the name until the content arrives. `read_record` takes it for absent.
        try:
            write(path, b"", sync=False, mode=mode)
        except FileExistsError:
            return False
        os.rename(temporary, path)
        return True
    finally:
        remove(temporary)


def link(source: Path, target: Path) -> bool | None:
    """Whether this call made `target`. None where the file system has no hard links."""
    try:
        os.link(source, target)
    except FileExistsError:
        # NFS repeats a request whose reply was lost, and then reports our own link as an error.
        return os.path.samefile(source, target)
    except OSError as error:
        if error.errno in _NO_HARD_LINKS:
            return None
        raise
    return True


def read(path: Path, last_bytes: int | None = None) -> bytes | None:
    """None if it is not there: another process may remove or replace it at any moment."""
    try:
        with open(path, "rb", buffering=0) as file:
            if last_bytes is not None:
                file.seek(max(0, file.seek(0, os.SEEK_END) - last_bytes))
            return file.readall()
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise


def names_in(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except OSError as error:
        if error.errno in _ABSENT:
            return []
        raise


def encode(record: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def read_record(path: Path, kind: type[T]) -> T | None:
    """None also for a record that a power cut left incomplete."""
    try:
        return msgspec.json.decode(read(path) or b"", type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def explain_storage_fault(error: OSError) -> str:
    cause, fix = {
        errno.ENOSPC: ("The disk is full", "Free some space"),
        errno.EDQUOT: ("The disk quota is used up", "Free some space or files"),
    }.get(error.errno or 0, (f"The storage failed: {error.strerror or error}", "Check the file system"))
    place = f" (at {os.path.dirname(error.filename)})" if error.filename else ""
    return f"{cause}{place}. Nothing that was saved is lost. {fix}, then resume."
