"""Tells the user what has changed since a run began, and what --reuse would keep."""

import contextlib
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from hpcbatch.errors import JobError, log
from hpcbatch.inputs.discover import find_input
from hpcbatch.inputs.planning.file_matching import match_files
from hpcbatch.launch.upstream import shards_of_run
from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import file_checksum
from hpcbatch.spec.work import answering_part
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.progress import ProgressReader

_AFTER_THE_MODEL = {"postprocess", "keep_columns", "output_prefix", "format"}
_REPEAT = "repeat the submit or run command with --reuse"
_MORE_OF_THE_SAME = {"sampling.n", "sampling.max_tokens"}


def refuse_changes(folder: RunFolder, differences: list[str], changed: Collection[str], more: str = "") -> None:
    """`changed` has the keys of the work that differ, and "input" if that does."""
    if differences:
        listed = "".join(f"\n  - {difference}" for difference in differences[:20])
        raise JobError(
            f"The job has changed since the run at {folder.path} began, so it cannot be resumed:{listed}\n"
            f"{_offer(folder, set(changed))}\n"
            f"Or undo the change, choose another output, or pass --restart to submit or run, which starts over.{more}"
        )


def changed_keys(before: dict[str, Any], now: dict[str, Any]) -> set[str]:
    deciding = answering_part(before).keys() | answering_part(now).keys()
    keys = {key for key in before | now if before.get(key) != now.get(key)}
    return keys if "engine.name" in deciding else keys - {"engine.name"}


def _offer(folder: RunFolder, changed: set[str]) -> str:
    count, is_program = ProgressReader(folder).read().samples_done, "program" in folder.manifest.work
    deciding = {*answering_part(dict.fromkeys(changed)), *(key for key in changed if key.startswith("sampling."))}
    if (deciding := deciding - _MORE_OF_THE_SAME) and not is_program:
        return f"--reuse would keep none of the {count:,} answers that depend on {' and '.join(sorted(deciding))}."
    if is_program:
        kept = f"the unchanged calls of the {count:,} finished samples"
    elif len(files.names_in(folder.answers)) < len(folder.committed()):
        kept = f"those of the {count:,} answers whose requests can be rebuilt and are unchanged"
    elif changed <= _AFTER_THE_MODEL:
        kept = f"all {count:,} answers, and asks the model for none of them again"
    elif changed <= _AFTER_THE_MODEL | _MORE_OF_THE_SAME:
        kept = f"the {count:,} answers where they fit the new limits, and generates only what is missing"
    else:
        kept = f"those of the {count:,} answers whose prompts are unchanged"
    return f"Add --reuse to submit, run or resume. That keeps {kept}. `hpcbatch check --reuse` counts them first."


def refuse_edited_hooks(folder: RunFolder, job: Job, overridden: Collection[str]) -> None:
    """For a resume or a retry, whose job names the run's own copies of the hooks."""
    manifest, differences, flags = folder.manifest, {}, []
    for key in sorted(manifest.hook_homes.keys() - set(overridden)):
        home = Path(manifest.hook_homes[key])
        with contextlib.suppress(OSError):  # The run needs only its copy.
            if home.read_bytes() != folder.hook_file(manifest.plan, key).read_bytes():
                differences[key] = f"{home}, the file of the {key} function, was edited"
                flags.append(f"--set {shlex.quote(f'{key}={getattr(job, key)}')}")
    more = f"\nTo continue with the code as it was, add: {' '.join(flags)}"
    refuse_changes(folder, list(differences.values()), differences.keys(), more)


def refuse_new_input(folder: RunFolder, job: Job) -> None:
    """For a finished run. Its input may be gone, but must not hold rows that the run lacks."""
    try:
        now = find_input(job, shards_of_run, folder.plan.hub_revisions, folder.began_in_format)
        found = match_files(folder.plan.files, now.sources)
    except JobError:
        return
    refuse_changes(folder, found.differences() if found.unplanned else [], {"input"})


def edited_files(folder: RunFolder) -> Iterator[str]:
    for path, checksum in (folder.manifest.watched_files or {}).items():
        with contextlib.suppress(OSError):
            if file_checksum(path) != checksum:
                yield path


def warn_of_edited_files(folder: RunFolder) -> None:
    for path in edited_files(folder):
        log.warning("Warning: %s was edited since this run began. To bring all rows up to date, %s.", path, _REPEAT)


def refuse_edited_settings(folder: RunFolder) -> None:
    """For `resume --reuse`, whose job has the old content of the files that settings named."""
    for path in (path for path in edited_files(folder) if not path.endswith(".py")):
        raise JobError(f"{path} was edited, and resume has only its old content. To use the new one, {_REPEAT}.")
    log.info("Note: resume takes the run's last settings. After editing the job file, %s.", _REPEAT)
