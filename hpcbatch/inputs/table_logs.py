"""Delta, Iceberg and Hudi tables keep replaced files beside the current ones. Reading all would double rows.

The log is read here, since deltalake 1.7 takes 144 MB and cannot open a table whose path holds %20.
"""

import functools
import itertools
import json
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hpcbatch.errors import JobError

_ADVICE = "Write its rows to plain Parquet files with the tool that made it, and use those as the input."


def refuse_other_tables(folder: Path) -> None:
    is_iceberg = any(folder.glob("metadata/*.metadata.json"))
    if kind := "an Iceberg" if is_iceberg else "a Hudi" if (folder / ".hoodie").is_dir() else None:
        raise JobError(
            f"{folder} is {kind} table, whose files may hold deleted or replaced rows. {_ADVICE} If it was only "
            f"ever appended to, set input to '{folder}/**/*.parquet'."
        )


def removed_from_delta_tables(files: list[Path]) -> set[Path]:
    """Return those of the Parquet files that lie in a Delta table and are no part of its current version."""

    @functools.cache
    def live_around(folder: Path) -> set[Path] | None:
        if (folder / "_delta_log").is_dir():
            return _live_files(folder)
        return None if folder == folder.parent else live_around(folder.parent)

    return {file for file in files if (live := live_around(file.parent)) is not None and file not in live}


def _live_files(table: Path) -> set[Path]:
    log, live = table / "_delta_log", dict[str, Any]()
    try:
        for action in _actions(log):
            settings = dict((action.get("metaData") or {}).get("configuration") or {})
            if action.get("sidecar") or settings.get("delta.columnMapping.mode", "none") != "none":
                raise ValueError("it uses column mapping or sidecar files")
            if added := action.get("add"):
                live[added["path"]] = added.get("deletionVector")
            elif (gone := action.get("remove")) and live.get(gone["path"]) == gone.get("deletionVector"):
                live.pop(gone["path"], None)
        if any(live.values()):
            raise ValueError("it marks deleted rows with deletion vectors")
        files = {table / urllib.parse.unquote(path) for path in live}
        if missing := [file for file in files if not file.exists()]:
            raise ValueError(f"it lists {min(missing)}, which is missing")
    except (ValueError, LookupError, AttributeError, pa.ArrowException) as error:
        raise JobError(f"Cannot read the Delta table by its log, {log}: {error}. {_ADVICE}") from None
    return files


def _actions(log: Path) -> Iterator[dict[str, Any]]:
    """Yield those of the latest checkpoint, and of the commits after it."""
    names = sorted(path.name for path in log.iterdir())
    checkpoints = [name for name in names if re.fullmatch(r"\d{20}\.checkpoint\.parquet", name)]
    first = int(checkpoints[-1][:20]) + 1 if checkpoints else 0
    commits = [name for name in names if re.fullmatch(r"\d{20}\.json", name) and int(name[:20]) >= first]
    if not (checkpoints or commits) or any(int(name[:20]) != n for name, n in zip(commits, itertools.count(first))):
        raise ValueError("a commit is missing, or its checkpoint has several parts")
    for name in checkpoints[-1:]:
        yield from (each for each in pq.read_table(log / name).to_pylist() if not each.get("remove"))
    for name in commits:
        yield from (json.loads(line) for line in (log / name).read_bytes().splitlines() if line.strip())
