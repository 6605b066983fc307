"""The commands that read a run."""

import contextlib
import dataclasses
import json as json_module
from collections.abc import Callable
from pathlib import Path

import hpcbatch
from hpcbatch.cli.display import ProgressBar, describe_estimate, describe_status, say
from hpcbatch.errors import HpcbatchError, RunFailedError, RunStoppedError


def status(run: Path, /, *, watch: bool = False, json: bool = False) -> None:
    """Show a run's state and progress.

    Args:
        run: The run folder.
        watch: Show progress until the run ends.
        json: Print one JSON object.
    """
    opened = hpcbatch.Run(run)
    if watch:
        with contextlib.suppress(RunFailedError, RunStoppedError, KeyboardInterrupt), ProgressBar() as bar:
            opened.wait(on_progress=bar.update)
    now = opened.status()
    say(json_module.dumps(dataclasses.asdict(now)) if json else describe_status(now))
    if now.is_trial and now.state == "done" and not json:
        say(describe_estimate(opened.estimate()))


def export(run: Path, file: Path, /, *, format: str | None = None, partial: bool = False, raw: bool = False) -> None:
    """Write all rows to one file, in input order.

    Args:
        run: The run folder.
        file: The file to write.
        format: jsonl, jsonl.zst, parquet, csv, or openai for its Batch output; by default the file's suffix.
        partial: Export the finished shards of an unfinished run.
        raw: In CSV, leave text that looks like a spreadsheet formula as it is.
    """
    rows = hpcbatch.Run(run).export(file, format=format, partial=partial, raw=raw)
    say(f"Wrote {rows:,} rows to {file}.")


def verify(run: Path, /, *, repair: bool = False) -> None:
    """Prove from the files that each row is there exactly once.

    Args:
        run: The run folder.
        repair: Make damaged or deleted shards pending again, for a resume to redo.
    """
    found = hpcbatch.Run(run).verify(repair=repair)
    faults = [f"Shard {shard}: {fault}." for shard, fault in found.damaged.items()]
    if found.stray_files:
        strays = [f"data/{name} is not the run's. Move it away." for name in found.stray_files]
        raise HpcbatchError("\n".join(strays + faults))
    if faults and not repair:
        raise HpcbatchError("\n".join([*faults, f"To redo them: hpcbatch verify {run} --repair, then resume."]))
    if faults:
        say("\n".join([*faults, f"They are pending again. To redo them: hpcbatch resume {run}"]))
    elif found.ok:
        say(f"All {found.rows_total:,} rows are there exactly once, and every checksum matches.")
    else:
        raise RunStoppedError(
            f"The run is not finished. Its {found.rows_verified:,} committed rows, of {found.rows_total:,}, are sound."
        )


COMMANDS: tuple[Callable[..., None], ...] = (status, export, verify)
