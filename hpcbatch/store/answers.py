"""The samples of a committed shard as the model gave them, before any hook. A retry starts from them."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from hpcbatch.spec.results import Sample
from hpcbatch.store import files, journal

_BLOCK_BYTES = 4 << 20


def encode(samples: Iterable[Sample]) -> Iterator[bytes]:
    """Yield the file's content: zstd frames, each with a journal record that lists samples."""
    block, size = [], 0
    for sample in samples:
        block.append(sample)
        if (size := size + sample.size) > _BLOCK_BYTES:
            yield pa.compress(journal.encode(block), "zstd", asbytes=True)
            block, size = [], 0
    yield pa.compress(journal.encode(block), "zstd", asbytes=True)


def read(path: Path) -> Iterator[Sample]:
    """Yield what can be read. Without a sample, a retry only generates it again."""
    with files.ignoring_absence(), path.open("rb") as file, _ignoring_damage():
        for line in files.lines(file, is_compressed=True):
            if isinstance(samples := journal.decode(line), list):
                yield from samples


@contextlib.contextmanager
def _ignoring_damage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is not None:  # Arrow's error for bytes that are no zstd has no number.
            raise
