"""Data sets on the Hugging Face Hub. They are fetched into its cache before the job is queued."""

import contextlib
import fnmatch
import glob
import posixpath
import re
import urllib.parse
from pathlib import Path
from typing import NamedTuple

from hpcbatch.errors import JobError, describe
from hpcbatch.inputs.sources import MEDIA_FORMATS, data_files, format_by_name
from hpcbatch.spec.job import Job, hub_cache

_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert/\w+|pr/\d+)|[^/]+))?/?(.*)")
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")


class Fetched(NamedTuple):
    snapshot: Path  # named after its commit
    files: list[Path]
    others: list[str]  # the names of those that are not read as rows


def is_on_hub(pattern: str) -> bool:
    return pattern.startswith("hf://")


def fetch(job: Job, address: str, pinned: str | None) -> Fetched:
    from huggingface_hub import HfApi, snapshot_download

    if not (match := _ADDRESS.fullmatch(address)):
        raise JobError(
            f"{address} names no data set. Write hf://datasets/OWNER/NAME, with a path or a glob if you like."
        )
    repository, path = match[1], match[3].rstrip("/")
    revision = pinned or (match[2] and urllib.parse.unquote(match[2]))

    def download(offline: bool) -> Path:
        snapshot = snapshot_download(
            repository,
            repo_type="dataset",
            revision=revision,
            cache_dir=hub_cache(job),
            allow_patterns=[path, f"{path}/*"] if path else None,
            local_files_only=offline,
        )
        return Path(str(snapshot))

    def fetched(snapshot: Path, names: list[str], chosen: list[str]) -> Fetched:
        others = (name for name in set(_under(path, names)) - set(chosen) if not re.search(r"(^|/)\.|^README.md", name))
        return Fetched(snapshot, [snapshot / name for name in chosen], sorted(others))

    def from_cache() -> Fetched:
        # The Hub's client refuses a cached copy that lacks one of these files.
        snapshot = download(offline=True)
        names = sorted(str(file.relative_to(snapshot)) for file in snapshot.rglob("*") if file.is_file())
        return fetched(snapshot, names, _choose(address, _under(path, names), path))

    if pinned:
        with contextlib.suppress(Exception):
            return from_cache()
    try:
        names = sorted(HfApi().list_repo_files(repository, repo_type="dataset", revision=revision))
        chosen = _choose(address, _under(path, names), path)
        snapshot = download(offline=False)
    except JobError:
        raise
    except Exception as error:  # The Hub's client, and its HTTP library, raise many kinds.
        with contextlib.suppress(Exception):
            return from_cache()
        raise JobError(
            f"Cannot get {address}: {' '.join(describe(error).split())[:300].rstrip('.')}. Check its name, and for a "
            f"gated one `hf auth login`. Without a network, run `hf download --repo-type dataset {repository}` where "
            "there is one."
        ) from None
    return fetched(snapshot, names, chosen)


def _under(path: str, names: list[str]) -> list[str]:
    return [
        name for name in names if not path or fnmatch.fnmatchcase(name, path) or fnmatch.fnmatchcase(name, f"{path}/*")
    ]


def _choose(address: str, names: list[str], path: str) -> list[str]:
    chosen = [path] if path in names else data_files([name for name in names if not re.search(r"(^|/)\.", name)])
    if not chosen:
        raise JobError(f"{address} has no data files. Check the path after the data set's name.")
    splits = {match[1]: name for name in reversed(chosen) if (match := _SPLIT.search(name.lower()))}
    folders = {posixpath.dirname(name) for name in chosen if format_by_name(name) not in MEDIA_FORMATS}
    if not glob.has_magic(path) and (len(splits) > 1 or (not path and len(folders) > 1)):
        parts = ", ".join(sorted(splits if len(splits) > 1 else folders)[:10])
        start = address.removesuffix("/").removesuffix(path).rstrip("/")
        example = re.sub(r"-\d+-of-\d+.*", "-*", chosen[0])
        raise JobError(f"{address} has several parts ({parts}). Name one, as in {start}/{example}, or all with /*.")
    return chosen
