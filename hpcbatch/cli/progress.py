"""The one line of progress that a waiting command shows."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from hpcbatch.cli.display import complain
from hpcbatch.report.status import Status
from hpcbatch.report.wording import amount, duration, phase

_SECONDS_BETWEEN_LINES = 30


class ProgressBar:
    """A live bar on a terminal; elsewhere a line now and then."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = TextColumn("{task.description}"), BarColumn(20), TextColumn("{task.fields[figures]}", markup=False)
        self._bar = Progress(*columns, console=console, redirect_stdout=False) if console.is_terminal else None
        self._last_line = (0.0, "")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar and self._bar.tasks:
            self._bar.stop()

    def update(self, status: Status) -> None:
        now, stage, figures = time.monotonic(), phase(status), _figures(status)
        if stage == "done" and not (self._last_line[1] or (self._bar and self._bar.tasks)):
            return  # There was nothing to wait for.
        if self._bar:
            if not self._bar.tasks:
                self._bar.add_task(stage, total=status.rows_total, figures=figures)
                self._bar.start()
            task, done, total = self._bar.task_ids[0], status.rows_done, status.rows_total
            self._bar.update(task, description=stage, completed=done, total=total, figures=figures)
        elif stage != self._last_line[1] or now - self._last_line[0] > _SECONDS_BETWEEN_LINES:
            complain(f"{stage}: {figures}")
            self._last_line = (now, stage)


def _figures(status: Status) -> str:
    parts = [f"{status.rows_done:,}/{status.rows_total:,} rows"]
    if status.rows_failed:
        parts.append(f"{status.rows_failed:,} failed")
    if status.eta_seconds is not None:
        rows, tokens = status.rows_per_second, status.tokens_per_second or 0
        parts += [
            f"{amount(rows)} rows/s" if rows else f"{amount(tokens)} tokens/s",
            f"ETA {duration(status.eta_seconds)}",
        ]
    elif status.state == "running" and status.nodes and not status.rows_per_second:
        parts.append(f"for {duration(max(node.seconds for node in status.nodes))}")
    elif status.state == "queued" and status.message:
        parts.append(status.message)
    return ", ".join(parts)
