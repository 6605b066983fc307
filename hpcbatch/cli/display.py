"""What the commands print."""

import logging
import re
import shlex
import sys
import textwrap
import time
from collections import deque
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.filesize import decimal as file_size
from rich.progress import BarColumn, Progress, TextColumn

if TYPE_CHECKING:
    from hpcbatch import Estimate, Run, Status

# Messages quote rows and logs, whose control characters must not reach a terminal.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 30
_SECONDS_FOR_RATE = 120


def say(text: str) -> None:
    print(_CONTROL.sub("?", text), flush=True)


def complain(text: str) -> None:
    print(_CONTROL.sub("?", text), file=sys.stderr, flush=True)


class LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def describe_status(status: "Status") -> str:
    lines = [
        f"state   {status.state}" + (f" (Slurm job {status.job_id})" if status.job_id else ""),
        f"rows    {status.rows_done:,} of {status.rows_total:,} done{_failures(status)}",
        f"shards  {status.shards_done:,} of {status.shards_total:,} done",
    ]
    if status.cache_hit_rate is not None:
        lines.append(f"cache   held {status.cache_hit_rate:.0%} of the prompt tokens")
    return "\n".join([*lines, *filter(None, [status.message]), *(f"Warning: {each}" for each in status.warnings)])


def show_outcome(run: "Run") -> None:
    status = run.status()
    for warning in status.warnings:
        complain(f"Warning: {warning}")
    say(f"Done: {status.rows_done:,} rows{_failures(status)}, in {run.path}/data.")
    path = shlex.quote(str(run.path))
    if status.is_trial:
        say(describe_estimate(run.estimate()))
    elif status.rows_truncated:
        say(f"To give the truncated rows more room: hpcbatch retry {path} --truncated --max-tokens N")
    say(f"As one file: hpcbatch export {path} results.jsonl")


def describe_estimate(estimate: "Estimate") -> str:
    has_gpus = estimate.gpu_hours[1] > 0
    least, most = (
        f"{hours:,.0f}" if hours >= 100 else f"{hours:.2g}"
        for hours in (estimate.gpu_hours if has_gpus else estimate.replica_hours)
    )
    answers = [
        f"  row {row}: {textwrap.shorten(text[:2000], 300, placeholder=' ...')}"
        for row, text in estimate.answers.items()
    ]
    return "\n".join(
        [
            *(["Some answers:", *answers] if answers else []),
            f"Truncated: {estimate.truncated_share:.0%} of the rows reached max_tokens.",
            f"All {estimate.rows_total:,} rows would take {least} to {most} "
            f"{'GPU-hours' if has_gpus else 'hours of one replica (0 GPU-hours)'}, "
            f"and about {file_size(estimate.disk_bytes)} of disk.",
            "The high end is this trial's pace, and the low end a full engine's best. A larger --limit narrows it.",
        ]
    )


def _failures(status: "Status") -> str:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in status.errors.items())
    counts = {
        f"failed ({kinds})": status.rows_failed,
        "skipped": status.rows_skipped,
        "truncated": status.rows_truncated,
    }
    return "".join(f", {count:,} {what}" for what, count in counts.items() if count)


class ProgressBar:
    """A live bar on a terminal; elsewhere a line now and then."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = TextColumn("{task.description}"), BarColumn(20), TextColumn("{task.fields[figures]}")
        self._bar = Progress(*columns, console=console, redirect_stdout=False) if console.is_terminal else None
        self._history: deque[tuple[float, int]] = deque()
        self._last_line = (0.0, "")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar and self._bar.tasks:
            self._bar.stop()

    def update(self, status: "Status") -> None:
        now = time.monotonic()
        rate = self._rate(now, status.rows_done)
        figures = f"{status.rows_done:,}/{status.rows_total:,} rows"
        if status.rows_failed:
            figures += f", {status.rows_failed:,} failed"
        if rate:
            figures += f", {rate:,.1f} rows/s"
        if rate and status.state == "running":
            figures += f", ETA {timedelta(seconds=round((status.rows_total - status.rows_done) / rate))}"
        phase = "starting" if status.state == "running" and len(self._history) == 1 else status.state
        if self._bar:
            if not self._bar.tasks:
                self._bar.add_task(phase, total=status.rows_total, figures=figures)
                self._bar.start()
            task, done, total = self._bar.task_ids[0], status.rows_done, status.rows_total
            self._bar.update(task, description=phase, completed=done, total=total, figures=figures)
        elif phase != self._last_line[1] or now - self._last_line[0] > _SECONDS_BETWEEN_LINES:
            complain(f"{phase}: {figures}")
            self._last_line = (now, phase)

    def _rate(self, now: float, rows: int) -> float:
        """Over the last minutes. The wait for the first row is start-up, and does not count."""
        history = self._history
        if len(history) == 1 and history[0][1] == rows:
            history.clear()
        history.append((now, rows))
        while len(history) > 2 and now - history[0][0] > _SECONDS_FOR_RATE:
            history.popleft()
        return max(0, rows - history[0][1]) / (now - history[0][0]) if len(history) > 1 else 0
