"""Turns the records of earlier formats into today's, as they are read.

No file is rewritten. So a folder that we may not write opens too, and a crash cannot leave a migration half done.

Format 2 lacks plan-ID.code/, private.json, began_in_format, the plan's system_column, the model's text settings, parser
formats and file digests, the GPU-hours of reused runs, the count of answers cut off while thinking, and all of a
receipt's sums but the total and the count. Format 1 also lacks answers/, chunks and a sample's last five fields.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from hpcbatch.spec.logprobs import pack
from hpcbatch.spec.results import TokenLogprobs

T = TypeVar("T")
Record = dict[str, Any]


def decode(text: bytes, kind: type[T]) -> T:
    """Parse a record of any format. Each old record that differs lacks a field of today's, or has another type."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        if (migration := _MIGRATIONS.get(kind.__name__)) is None:
            raise
        try:
            return msgspec.json.decode(msgspec.json.encode(migration(msgspec.json.decode(text))), type=kind)
        except (LookupError, TypeError, AttributeError):  # It is damaged, and not old.
            raise error from None


def count_samples(samples: int, rows: int, work: Mapping[str, Any]) -> int:
    """Format 1's receipts and journals count only rows."""
    return samples or rows * int(work.get("sampling.n", 1))


def _manifest(old: Record) -> Record:
    """A run of format 1 says that it has format 2 once that release has worked on it, and still lists no files."""
    watched = old.get("watched_files")
    began_in = {1: 1, 2: 1 if watched is None else 2}[old["hpcbatch_format"]]
    return old | {"watched_files": watched or {}, "began_in_format": began_in}


def _renamed(old: Record, **names: str) -> Record:
    return {names.get(name, name): value for name, value in old.items()}


def _sample(old: list[Any]) -> list[Any]:
    """Format 1 has logprobs as lists."""
    for details in (field for field in old if isinstance(field, dict)):
        for name in ("logprobs", "prompt_logprobs"):
            if isinstance(details.get(name), list):
                details[name] = pack(msgspec.convert(details[name], list[TokenLogprobs]))
    return old


# By the name of the record's type.
_MIGRATIONS: dict[str, Callable[[Any], Any]] = {
    "Manifest": _manifest,
    "Heartbeat": lambda old: _renamed(old, tally="counters", pace="throughput", call="follower_start"),
    "Timeline": lambda old: old | {"spans": [_renamed(span, place="slot") for span in old["spans"]]},
    "Death": lambda old: _renamed(old, company="concurrency"),
    "Sample": _sample,
    "list": lambda samples: list(map(_sample, samples)),  # a block of a file in answers/
}
