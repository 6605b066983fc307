"""What the model was asked in a committed shard, and its samples before any hook. A retry or --reuse starts here.

For a program, the samples are the results of its calls and steps. Replaying those gives the row's own sample again.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from hpcbatch import packs
from hpcbatch.json_text import parse_json, to_json
from hpcbatch.spec.prompt import Messages
from hpcbatch.spec.results import Sample
from hpcbatch.store import files, journal

_BLOCK_BYTES = 4 << 20
_SMALL_SAMPLES_PER_BLOCK = 512
_CONVERSATIONS = b"c"


class Conversation(NamedTuple):
    row: int
    messages: Messages
    tools: list[dict[str, Any]]
    template_kwargs: dict[str, Any]
    images: list[str | None]  # paths or URLs. None stands for bytes that the input holds.
    audio: Sequence[str | None] = ()  # likewise


def encode(samples: Iterable[Sample], are_small: bool = False) -> Iterator[bytes]:
    """Yield the file's content: zstd frames, each with a journal record that lists samples."""
    for block in _blocks_by_count(iter(samples)) if are_small else _blocks_by_size(samples):
        yield pa.compress(journal.encode(block), "zstd", asbytes=True)


def _blocks_by_count(samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    return iter(lambda: list(itertools.islice(samples, _SMALL_SAMPLES_PER_BLOCK)), [])


def _blocks_by_size(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    block, size = [], 0
    for sample in samples:
        block.append(sample)
        if (size := size + sample.size) > _BLOCK_BYTES:
            yield block
            block, size = [], 0
    yield block


def encode_conversations(conversations: Sequence[tuple[Any, ...]]) -> bytes:
    """Return one more frame of the file."""
    if not conversations:
        return b""
    return bytes(pa.compress(journal.frame(_CONVERSATIONS + to_json(conversations)), "zstd", asbytes=True))


def read(path: Path) -> Iterator[Sample]:
    """Yield what can be read. A sample that is lost is only generated again."""
    for line in _lines(path):
        if isinstance(found := journal.decode(line), list):
            yield from found
        elif isinstance(found, Sample):
            yield found


def read_conversations(path: Path) -> Iterator[Conversation]:
    for line in _lines(path):
        if text := journal.unframe(line, [_CONVERSATIONS]):
            yield from itertools.starmap(Conversation, parse_json(text[1:]))


def _lines(path: Path) -> Iterator[bytes]:
    with files.ignoring_absence(), _ignoring_damage(), packs.open_file(path) as file:
        yield from files.lines(file, is_compressed=True)


@contextlib.contextmanager
def _ignoring_damage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is not None:  # Arrow's error for bytes that are no zstd has no number.
            raise
