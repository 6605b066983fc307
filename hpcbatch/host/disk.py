"""Inspects the file system under a folder, which need not exist yet."""

import os
import re
from pathlib import Path

import psutil

_LOCAL = re.compile(r"ext\d|xfs|btrfs|zfs|f2fs|tmpfs|ramfs|overlay|apfs")


def nearest_folder(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def is_writable(path: Path) -> bool:
    return os.path.isdir(existing := nearest_folder(path)) and os.access(existing, os.W_OK | os.X_OK)


def file_system(path: Path) -> str:
    real = nearest_folder(path).resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)]
    # An automounter leaves two mounts at one path. The later one is visible.
    return max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else "unknown"


def looks_local(path: Path) -> bool:
    return bool(_LOCAL.fullmatch(file_system(path)))
