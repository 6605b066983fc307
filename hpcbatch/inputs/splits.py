"""Finds a data set's splits and subsets, by the rules of the `datasets` library, so that none are merged."""

import contextlib
import fnmatch
import posixpath
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from hpcbatch.inputs.file_names import MEDIA_FORMATS, format_by_name

_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})(?:\D.*)?")
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_NO_SPLIT = "the other files"


def splits_of(names: list[str], card: Path) -> dict[str, list[str]]:
    """`names` are paths in the data set, and `card` is its README.md. Return the files by their split."""
    by_card = {name: own for name, each in declared_files(card).items() if (own := matching(names, each))}
    if len(set(map(tuple, by_card.values()))) > 1:
        return by_card
    found = defaultdict(list)
    for name in names:
        found[_split_of(name)].append(name)
    if all(format_by_name(name) in MEDIA_FORMATS for name in found.get(_NO_SPLIT, ())):
        found.pop(_NO_SPLIT, None)  # A folder of pictures of trains, beside one of buses, is no split.
    return found


def _split_of(name: str) -> str:
    folder, base = posixpath.split(name)
    is_media = format_by_name(name) in MEDIA_FORMATS
    for text in [folder] if is_media else [folder, base]:
        if text == base and (shard := _SHARD.fullmatch(base)):
            return shard[1]
        for split, words in _KEYWORDS.items():
            if re.search(rf"(?<![a-z])({words})(?![a-z])", text.lower()):
                return split
    return _NO_SPLIT


def declared_files(card: Path) -> dict[str, list[str]]:
    """Return the patterns that the card's header lists, by subset and split."""
    found = {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        header = re.match(r"(?s)\s*---\n(.*?)\n---", card.read_text("utf-8-sig"))
        if header:
            for config in yaml.safe_load(header[1])["configs"]:
                name, folder = config.get("config_name", "default"), config.get("data_dir", "")
                for split, patterns in _by_split(config.get("data_files", "*")).items():
                    label = split if name == "default" else f"{name} {split}"
                    found[label] = [posixpath.normpath(posixpath.join(folder, each)) for each in _listed(patterns)]
    return found


def _by_split(files: Any) -> dict[str, Any]:
    if isinstance(files, dict):
        return files
    is_by_split = isinstance(files, list) and all(isinstance(each, dict) for each in files)
    return {each["split"]: each["path"] for each in files} if is_by_split else {"train": files}


def _listed(patterns: Any) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def matching(names: list[str], patterns: list[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, each.replace("**/", "*")) for each in patterns)]


def pattern_for(names: list[str]) -> str:
    """Return a path or a glob for one split's files."""
    if len(names) == 1:
        return names[0]
    start, suffix = posixpath.commonprefix(names), posixpath.splitext(names[0])[1]
    if format_by_name(names[0]) in MEDIA_FORMATS or len({posixpath.dirname(name) for name in names}) > 1:
        return posixpath.dirname(start) or names[0]
    return f"{start.rstrip('0123456789')}*{suffix}"


def missing_shard(names: list[str]) -> str | None:
    """For files named like train-00000-of-00004: describe a set that lacks some."""
    sets = defaultdict(set)
    for match in filter(None, map(_SHARD.fullmatch, names)):
        sets[match[1], int(match[3])].add(match[2])
    lacking = (f"{len(own)} of the {count} files of {name}" for (name, count), own in sets.items() if len(own) < count)
    return next(lacking, None)
