"""The samples of a committed shard as the model gave them, before any hook. A retry starts from them."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from hpcbatch.spec.results import Sample
from hpcbatch.store import files, journal

_BLOCK_BYTES = 4 << 20


def encode(samples: Iterable[Sample]) -> Iterator[bytes]:
    """Yield the file's content: journal records, in zstd frames."""
    records, size = [], 0
    for record in map(journal.encode, samples):
        records.append(record)
        if (size := size + len(record)) > _BLOCK_BYTES:
            yield pa.compress(b"".join(records), "zstd", asbytes=True)
            records, size = [], 0
    yield pa.compress(b"".join(records), "zstd", asbytes=True)


def read(path: Path) -> Iterator[Sample]:
    """Yield what can be read. Without a sample, a retry only generates it again."""
    with files.ignoring_absence(), path.open("rb") as file, _ignoring_damage():
        for line in files.lines(file, is_compressed=True):
            if isinstance(sample := journal.decode(line), Sample):
                yield sample


@contextlib.contextmanager
def _ignoring_damage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is not None:  # Arrow's error for bytes that are no zstd has no number.
            raise
