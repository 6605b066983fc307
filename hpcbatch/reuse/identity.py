"""Whether a job's model and code are those that gave a run's answers. What cannot be known counts as a change."""

import contextlib
import http.client
import json
import os
import re
import urllib.request
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from hpcbatch.engines.models.digests import digests, model_files
from hpcbatch.errors import some_of
from hpcbatch.host import network
from hpcbatch.host.user_code import CodeCopy, Sources
from hpcbatch.masking import is_a_credential
from hpcbatch.spec.job import ENGINE_CODE, Job
from hpcbatch.spec.plan import checksum
from hpcbatch.spec.work import Model
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch

_SECONDS_TO_ASK = 10


class Change(NamedTuple):
    what: str
    is_certain: bool = True


def ask_server(job: Job) -> str | None:
    """Return the model that the server has behind the job's name for it, if it shows that."""
    base = re.sub(r"/(chat/completions|completions|embeddings|score|audio/transcriptions)?/?$", "", str(job.engine.url))
    request = urllib.request.Request(f"{base}/models")
    if key := os.environ.get(job.engine.api_key_env, "").strip():
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    proxies = urllib.request.ProxyHandler({} if network.is_internal(urlsplit(base).hostname or "") else None)
    with contextlib.suppress(OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError):
        with urllib.request.build_opener(proxies).open(request, timeout=_SECONDS_TO_ASK) as reply:
            [card] = (each for each in json.load(reply)["data"] if each["id"] == job.model)
        # vLLM's root is the path or Hub name that it loaded. Other servers may only repeat the name.
        if card["root"] and (card["root"] != job.model or card.get("owned_by") == "vllm"):
            return str(card["root"])
    return None


def model_change(
    old: Launch, job: Job, model: Model, engine_code: Sources | None, is_vouched_for: bool
) -> Change | None:
    """Compare what the work does not show. `engine_code` is None for a resume, which uses the run's own copy."""
    before, resumes = old.record.model, engine_code is None
    doubts, files_before = [], before.files
    if files_before is None:  # It began before format 3. Its folders may still show what they held.
        paths = model_files(old.job, before)
        if bool(paths) == bool(model.files) and _are_untouched(paths.values(), old.folder):
            files_before = digests(paths)
        elif not resumes:
            doubts.append("the run does not record all of the model's files, and they have been moved or touched since")
    if files_before is not None and files_before != model.files:
        names = sorted({name for name, _ in files_before.items() ^ (model.files or {}).items()})
        return Change(f"the model's files differ from those that gave the run's answers: {some_of(names)}")
    if is_vouched_for:
        return None
    if (
        engine_code is not None
        and ":" in job.engine.name
        and (change := code_change(old, job, ENGINE_CODE, engine_code))
    ):
        if change.is_certain:
            return Change(f"the engine has changed: {change.what}")
        doubts.append(change.what)
    if before.served and model.served:
        doubts += [f"the server had {before.served}, and now has {model.served}"] * (before.served != model.served)
    elif (old.job.engine.url or "").rstrip("/") != (job.engine.url or "").rstrip("/"):
        doubts.append(f"engine.url was {old.job.engine.url}, and the servers do not show that they have the same model")
    return Change("; ".join(doubts), is_certain=False) if doubts else None


def code_change(old: Launch, job: Job, key: str, now: Sources, hook: bytes = b"") -> Change | None:
    """`now` has the modules that the code names today. The old run also knows those that it came to import."""
    if variables := variable_changes(old.job, job, [hook, *now.values()]):
        return Change(variables[0])
    if old.folder.plan.has_old_rules:
        return _change_without_copies(old.folder, now)
    try:
        before = CodeCopy(old.folder.code() / key).sources()
    except PermissionError:
        return Change("only the run's owner can read its copy of the code", is_certain=False)
    contents_before, contents_now = _contents(before), _contents(now)
    edited = [path for path in now if (path.name, now[path]) not in contents_before]
    for path, source in before.items():
        if path in now:
            edited += [path] * (now[path] != source)
        elif (path.name, source) not in contents_now and (old.job.workdir != job.workdir or files.read(path) != source):
            edited.append(path)
    if edited:
        if seen := [path for path in edited if os.path.exists(path)]:
            return Change(f"{seen[0]} was edited")
        return Change(f"{edited[0]}, which the run imported, is not on this machine", is_certain=False)
    return next((Change(each) for each in variable_changes(old.job, job, before.values())), None)


def _contents(sources: Sources) -> set[tuple[str, bytes]]:
    """Without their folders, so that a project can be moved."""
    return {(path.name, source) for path, source in sources.items()}


def _change_without_copies(run: RunFolder, now: Sources) -> Change | None:
    checksums = run.manifest.watched_files
    for path, source in now.items():
        if checksums.get(str(path), checksum(source)) != checksum(source):
            return Change(f"{path} was edited")
        if str(path) not in checksums and not _are_untouched([path], run):
            return Change(f"the run has no copy of {path}, which is newer than the run", is_certain=False)
    return None


def _are_untouched(paths: Iterable[Path], run: RunFolder) -> bool:
    created = datetime.fromisoformat(run.manifest.created).timestamp() + 1  # It has whole seconds.
    return all(path.exists() and path.stat().st_mtime < created for path in paths)


def variable_changes(before: Job, now: Job, sources: Iterable[bytes]) -> list[str]:
    """A variable in `env` counts as part of the code that names it. A key may be replaced."""
    old, new = before.env, now.env
    changed = sorted(name for name in old | new if old.get(name) != new.get(name))
    changed = [name for name in changed if not is_a_credential(name, new.get(name) or old.get(name, ""))]
    words = {word for source in sources for word in re.findall(rb"\w+", source)} if changed else set()
    return [f"env.{name}, which the code uses, has changed" for name in changed if name.encode() in words]
