"""The runs that an output folder has held, which now lie beside it as OUTPUT.old-N."""

import contextlib
import re
from pathlib import Path

from hpcbatch.errors import HpcbatchError
from hpcbatch.spec.work import AFTER_THE_MODEL, MORE_OF_THE_SAME
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import all_launches


def places_aside(output: Path) -> dict[int, Path]:
    found = (re.fullmatch(rf"{re.escape(output.name)}\.old-(\d+)", name) for name in files.names_in(output.parent))
    return {int(each[1]): output.with_name(each[0]) for each in found if each}


def runs_aside(output: Path) -> list[RunFolder]:
    """Return the latest first, without those that cannot be read."""
    found = {}
    for number, path in places_aside(output).items():
        with contextlib.suppress(HpcbatchError, OSError):
            if (run := RunFolder(path)).plan:
                found[run.manifest.created, number] = run
    return [found[key] for key in sorted(found, reverse=True)]


def worth_reusing(runs: list[RunFolder]) -> list[RunFolder]:
    """Take them the latest first. Return those that may have answers, back to the last start from nothing.

    Someone who started again with the same model and prompts did not trust the answers before that.
    """
    found = []
    for position, run in enumerate(runs, 1):
        if not run.plan.is_draft and all_launches(run):
            found.append(run)
        if not run.manifest.reuses and any(_ask_alike(run, older) for older in runs[position:]):
            break
    return found


def _ask_alike(first: RunFolder, second: RunFolder) -> bool:
    one, other = first.manifest.work, second.manifest.work
    return all(one.get(key) == other.get(key) for key in (one | other).keys() - AFTER_THE_MODEL - MORE_OF_THE_SAME)
