"""Finds the input files and tells their formats."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from hpcbatch.errors import JobError
from hpcbatch.spec.job import InputFormat, Job, locate

_FORMATS: dict[str, InputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
}


def find_files(job: Job) -> list[Path]:
    """In the order given; a glob's or a folder's files are sorted by name. Each file counts once."""
    # A wide glob must not pick up this job's own output, its trial, or a run that --restart moved aside.
    output = os.path.realpath(locate(job, job.output)).removesuffix(".trial")
    own = re.compile(re.escape(output) + r"(\.trial)?(\.old-\d+)?/")
    found: dict[str, Path] = {}
    for pattern in job.input:
        files = {os.path.realpath(file): file for file in _expand(job, pattern)}
        files = {real: file for real, file in files.items() if not own.match(real)}
        if not files:
            raise JobError(
                f"No input at {locate(job, pattern)}. 'input' takes JSON Lines, Parquet or CSV files, "
                "globs or folders, outside the output folder."
            )
        for real, file in files.items():
            found.setdefault(real, file)
    return list(found.values())


def _expand(job: Job, pattern: str) -> Iterator[Path]:
    if locate(job, pattern).exists():
        matches = [locate(job, pattern)]
    else:
        names = glob.glob(os.path.expanduser(pattern), root_dir=job.workdir, recursive=True)
        matches = [job.workdir / name for name in sorted(names) if not _is_marker(name)]
    for match in matches:
        if match.is_dir():
            yield from _walk(match, job.read.format)
        elif match.is_file():
            yield Path(os.path.abspath(match))


def _walk(folder: Path, forced: InputFormat | None) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(os.path.abspath(folder)):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        for name in names:
            # Beside data files, a .json is nearly always a description of them.
            is_data = _suffix(name) != ".json" and _suffix(name) in _FORMATS
            if (forced or is_data) and not name.startswith((".", "_", "~$")):
                files.append(Path(parent, name))
    return sorted(files)


def _is_marker(name: str) -> bool:
    base = os.path.basename(name)
    return base.startswith("~$") or (base.startswith("_") and _suffix(base) not in _FORMATS)


def _suffix(name: str) -> str:
    return os.path.splitext(name.lower().removesuffix(".gz").removesuffix(".zst"))[1]


def format_of(path: Path, forced: InputFormat | None) -> InputFormat:
    if known := forced or _FORMATS.get(_suffix(path.name)):
        return known
    raise JobError(f"Cannot tell the format of {path} from its name. Set read.format to jsonl, csv or parquet.")
