"""Data sets on the Hugging Face Hub. They are fetched into its cache before the job is queued."""

import fnmatch
import glob
import itertools
import posixpath
import re
import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple

from hpcbatch.errors import JobError, describe, some_of
from hpcbatch.inputs import splits
from hpcbatch.inputs.file_names import MEDIA_FORMATS, data_files, format_by_name
from hpcbatch.spec.job import Job, hub_cache

_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert/\w+|pr/\d+)|[^/]+))?/?(.*)")
_CARD = "README.md"


class Fetched(NamedTuple):
    snapshot: Path  # named after its commit
    files: list[Path]
    others: list[str]  # the names of those that are not read as rows


def is_on_hub(pattern: str) -> bool:
    return pattern.startswith("hf://")


def fetch(job: Job, address: str, pinned: str | None) -> Fetched:
    """With `pinned`, the run has begun with these files, and their splits are not judged again."""
    from huggingface_hub import HfApi, snapshot_download

    if not (match := _ADDRESS.fullmatch(address)):
        raise JobError(
            f"{address} names no data set. Write hf://datasets/OWNER/NAME, with a path or a glob if you like."
        )
    repository, path = match[1], match[3].rstrip("/")
    revision = pinned or (match[2] and urllib.parse.unquote(match[2]))
    wanted = [path, f"{path}/*"] if path else None
    download_fix = f"Without a network, run `hf download --repo-type dataset {repository}` where there is one."

    def download(patterns: list[str] | None, offline: bool) -> Path:
        options: dict[str, Any] = {"cache_dir": hub_cache(job), "allow_patterns": patterns, "local_files_only": offline}
        return Path(str(snapshot_download(repository, repo_type="dataset", revision=revision, **options)))

    def choose(snapshot: Path, names: list[str]) -> Fetched:
        chosen = _choose(address, _under(path, names), path)
        if not (pinned or glob.has_magic(path)):
            _refuse_several_splits(address, chosen, path, snapshot / _CARD)
        others = (name for name in set(_under(path, names)) - set(chosen) if not re.search(r"(^|/)\.|^README.md", name))
        return Fetched(snapshot, [snapshot / name for name in chosen], sorted(others))

    def from_cache() -> Fetched | None:
        try:  # The Hub's client refuses a copy that lacks a file, if the cache has the list of all files.
            snapshot = download(wanted, offline=True)
        except Exception:
            return None
        names = sorted(str(file.relative_to(snapshot)) for file in snapshot.rglob("*") if file.is_file())
        if not pinned and (lack := _lack(snapshot, names, path)):
            raise JobError(f"The cache has only part of {address}: {lack}, and the Hub does not answer. {download_fix}")
        return choose(snapshot, names) if _under(path, names) else None

    if pinned and (found := from_cache()):
        return found
    try:
        names = sorted(HfApi().list_repo_files(repository, repo_type="dataset", revision=revision))
        found = choose(download([_CARD], offline=False), names)  # The card may list the splits.
        revision = found.snapshot.name
        download(wanted, offline=False)
    except JobError:
        raise
    except Exception as error:  # The Hub's client, and its HTTP library, raise many kinds.
        if not (found := from_cache()):
            raise JobError(
                f"Cannot get {address}: {' '.join(describe(error).split())[:300].rstrip('.')}. Check its name, and for "
                f"a gated one `hf auth login`. {download_fix}"
            ) from None
    return found


def _lack(snapshot: Path, names: list[str], path: str) -> str | None:
    """Describe what the files' names and the card show to be missing from the cache."""
    chosen = _under(path, names)
    # A path that names single shards asks for no others.
    if not re.search(r"-\d", posixpath.basename(path)) and (shards := splits.missing_shard(chosen)):
        return f"it has {shards}"
    patterns = (each for listed in splits.declared_files(snapshot / _CARD).values() for each in listed)
    absent = (each for each in _under(path, list(patterns)) if not splits.matching(names, [each]))
    return next((f"it lacks {each}" for each in absent), None)


def _under(path: str, names: list[str]) -> list[str]:
    return [
        name for name in names if not path or fnmatch.fnmatchcase(name, path) or fnmatch.fnmatchcase(name, f"{path}/*")
    ]


def _choose(address: str, names: list[str], path: str) -> list[str]:
    chosen = [path] if path in names else data_files([name for name in names if not re.search(r"(^|/)\.", name)])
    if not chosen:
        raise JobError(f"{address} has no data files. Check the path after the data set's name.")
    return chosen


def _refuse_several_splits(address: str, chosen: list[str], path: str, card: Path) -> None:
    parts = splits.splits_of(chosen, card)
    if len(parts) < 2 and not path:  # On the Hub, folders are subsets.
        tables = [name for name in chosen if format_by_name(name) not in MEDIA_FORMATS]
        parts = {folder: list(own) for folder, own in itertools.groupby(tables, posixpath.dirname)}
    if len(parts) > 1:
        start = address.removesuffix("/").removesuffix(path).rstrip("/")
        raise JobError(
            f"{address} has several splits or subsets: {some_of(sorted(parts), 10)}. Name one, as in "
            f"{start}/{splits.pattern_for(parts[min(parts)])}, or all of them: {address.rstrip('/')}/*"
        )
