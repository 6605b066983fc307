"""Tells the user what has changed since a run began, and what --reuse would keep."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from hpcbatch.errors import JobError, log, quoted
from hpcbatch.host.user_code import CodeCopy, Sources
from hpcbatch.inputs.discover import find_input
from hpcbatch.inputs.planning.file_matching import match_files
from hpcbatch.launch.code.callables import about
from hpcbatch.launch.code.hook_files import HookFile
from hpcbatch.launch.upstream import shards_of_run
from hpcbatch.reuse import identity
from hpcbatch.slurm import liveness
from hpcbatch.spec.job import ENGINE_CODE, Job
from hpcbatch.spec.models import model_jobs
from hpcbatch.spec.plan import file_checksum
from hpcbatch.spec.work import AFTER_THE_MODEL, MORE_OF_THE_SAME, Model, answering_part, public_work
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, all_launches
from hpcbatch.store.progress import ProgressReader

_REPEAT = "repeat the submit or run command with --reuse"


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
    before, now = public_work(before), public_work(now)
    deciding = answering_part(before).keys() | answering_part(now).keys()
    keys = {key for key in before | now if before.get(key) != now.get(key)}
    return keys if "engine.name" in deciding else keys - {"engine.name"}


def _offer(folder: RunFolder, changed: set[str]) -> str:
    count, is_program = ProgressReader(folder).read().samples_done, "program" in folder.manifest.work
    if ENGINE_CODE in changed:
        return (
            f"--reuse would keep none of the {count:,} answers. If the edit changes no answer, add --same-model to it."
        )
    deciding = {*answering_part(dict.fromkeys(changed)), *(key for key in changed if key.startswith("sampling."))}
    if (deciding := deciding - MORE_OF_THE_SAME) and not is_program:
        return f"--reuse would keep none of the {count:,} answers that depend on {' and '.join(sorted(deciding))}."
    if is_program:
        kept = f"the unchanged calls of the {count:,} finished samples"
    elif len(files.names_in(folder.answers)) < len(folder.committed()):
        kept = f"those of the {count:,} answers whose requests can be rebuilt and are unchanged"
    elif changed <= AFTER_THE_MODEL:
        kept = f"all {count:,} answers, and asks the model for none of them again"
    elif changed <= AFTER_THE_MODEL | MORE_OF_THE_SAME:
        kept = f"the {count:,} answers where they fit the new limits, and generates only what is missing"
    else:
        kept = f"those of the {count:,} answers whose prompts are unchanged"
    return f"Add --reuse to submit, run or resume. That keeps {kept}. `hpcbatch check --reuse` counts them first."


def refuse_edits(folder: RunFolder, overridden: Collection[str]) -> None:
    """For a resume or a retry, whose job has the run's own copy of every file."""
    manifest, differences = folder.manifest, {}
    for key in sorted(manifest.hook_homes.keys() - set(overridden)):
        home = Path(manifest.hook_homes[key])
        with contextlib.suppress(OSError):  # The run needs only its copy.
            if home.read_bytes() != folder.hook_file(manifest.plan, key).read_bytes():
                differences[f"{home}, the file of the {key} function, was edited"] = key
    differences |= {f"{path} was edited": key for path, key in _edited_modules(folder).items()}
    more = "\nTo continue with the files as they were, add: --ignore-edits"
    if settings := edited_settings(folder):
        raise JobError(f"{settings[0]} was edited since this run began. To use it, {_REPEAT}.{more}")
    refuse_changes(folder, list(differences), differences.values(), more)


def _copied_code(folder: RunFolder) -> dict[str, Sources]:
    try:
        return {key: CodeCopy(folder.code() / key).sources() for key in files.names_in(folder.code())}
    except PermissionError:
        raise others_run(folder) from None


def others_run(folder: RunFolder) -> JobError:
    return JobError(
        f"The run at {folder.path} is another user's. Its code and variables may hold keys, so only they can read "
        "those. To finish it yourself, submit your own job file for it with --reuse."
    )


def _edited_modules(folder: RunFolder) -> dict[Path, str]:
    """Return the key of the code that uses each. One that is gone does not count, as the run has its copy."""
    copies = sorted(_copied_code(folder).items(), key=lambda item: item[0] == ENGINE_CODE)
    found = ((path, source, key) for key, sources in copies for path, source in sources.items())
    return {path: key for path, source, key in found if files.read(path) not in (None, source)}


def refuse_other_code(
    folder: RunFolder, job: Job, hooks: Mapping[str, HookFile], modules: Mapping[str, Sources] | None
) -> None:
    """For a run that is to go on. `modules` are those that the code names today, or None if edits are ignored."""
    manifest, copies = folder.manifest, _copied_code(folder)
    if not all(os.access(folder.hook_file(manifest.plan, key), os.R_OK) for key in manifest.hook_homes):
        raise others_run(folder)
    copied = {str(path) for sources in copies.values() for path in sources}
    lost = [path for path in _edited_among_watched(folder) if path.endswith(".py") and path not in copied]
    refuse_changes(
        folder, [f"{path} was edited, and this older run has no copy of it" for path in lost], {"preprocess"}
    )
    for last in all_launches(folder)[-1:]:
        for key in sorted({*copies, *hooks}):
            texts = [*copies.get(key, {}).values(), *([hooks[key].source] if key in hooks else [])]
            refuse_changes(folder, identity.variable_changes(last.job, job, texts), {key})
    if modules is None:
        return
    edited = _edited_modules(folder)
    has_moved = any(first.job.workdir != job.workdir for first in all_launches(folder)[:1])
    if has_moved and not folder.plan.has_old_rules:
        for key, sources in modules.items():
            edited = {path: key for path in sources if sources[path] not in copies.get(key, {}).values()} | edited
    more = f"\nTo continue with the code as it was: hpcbatch resume {quoted(folder.path)} --ignore-edits"
    refuse_changes(folder, [f"{path} was edited" for path in edited], edited.values(), more)


def _model_changes(old: Launch, job: Job, model: Model, engine_code: Sources | None) -> Iterator[identity.Change]:
    """Only for the models in which the work shows no change."""
    for name, now in model_jobs(job).items():
        own, before = model.named(name), model_jobs(old.job).get(name)
        if before is None or (now.model != before.model and not own.fingerprint):
            continue
        if answering_part({"engine.name": before.engine.name}) != answering_part({"engine.name": now.engine.name}):
            continue
        if change := identity.model_change(old.for_model(name), now, own, engine_code, now.engine.same_model):
            yield change._replace(what=f"models.{name}: {change.what}" if name else change.what)


def _refuse_doubt(folder: RunFolder, change: identity.Change) -> None:
    progress = ProgressReader(folder).read()
    has_answers = progress.samples_done or progress.tokens or progress.saved_tokens or folder.manifest.reuses
    if has_answers or liveness.confirmed_live_launches(folder):
        raise JobError(
            f"The run's answers may be another model's: {change.what}.\nIf it is the same model, add "
            "--same-model, or in Python set engine.same_model. If not, choose another output, or pass --restart."
        )


def refuse_other_model(folder: RunFolder, job: Job, model: Model) -> None:
    """For a run that is to go on."""
    for change in (change for last in all_launches(folder)[-1:] for change in _model_changes(last, job, model, None)):
        if change.is_certain:
            refuse_changes(folder, [change.what], {"model"})
        _refuse_doubt(folder, change)


def refuse_doubtful_reuse(old: Launch, job: Job, model: Model, engine_code: Sources) -> None:
    """Keeping its answers may be wrong, and dropping them may waste the whole run. Only the user can tell."""
    for change in _model_changes(old, job, model, engine_code):
        if not change.is_certain:
            _refuse_doubt(old.folder, change)


def refuse_new_input(folder: RunFolder, job: Job) -> None:
    """For a finished run. Its input may be gone, but must not hold rows that the run lacks."""
    try:
        now = find_input(job, shards_of_run, folder.plan)
        found = match_files(folder.plan.files, now.sources)
    except JobError:
        return
    refuse_changes(folder, found.differences() if found.unplanned else [], {"input"})


def _edited_among_watched(folder: RunFolder) -> Iterator[str]:
    for path, checksum in folder.manifest.watched_files.items():
        with contextlib.suppress(OSError):
            if file_checksum(path) != checksum:
                yield path


def edited_settings(folder: RunFolder) -> list[str]:
    """Return the files of prompts, templates, tools and schemas that were edited."""
    return [path for path in _edited_among_watched(folder) if not path.endswith(".py")]


def refuse_old_content(folder: RunFolder, overridden: Collection[str]) -> None:
    """For `resume --reuse`, whose job has the old content of the settings' files, and a callable's old values."""
    if edited := edited_settings(folder):
        raise JobError(f"{edited[0]} was edited, and resume has only its old content. To use the new one, {_REPEAT}.")
    manifest = folder.manifest
    for key in sorted(manifest.hook_homes.keys() - set(overridden)):
        if (pickled := about(files.read(folder.hook_file(manifest.plan, key)) or b"")) and pickled.holds_values:
            edited = [
                str(path) for path, source in _copied_code(folder).get(key, {}).items() if files.read(path) != source
            ]
            if edited := edited or list(_edited_among_watched(folder)):
                raise JobError(
                    f"{edited[0]} was edited, and the run's {key} function holds values from before that. "
                    "Repeat the call in Python, with reuse=True."
                )
    log.info("Note: resume takes the run's last settings. After editing the job file, %s.", _REPEAT)
