"""The finished samples of shards that are not committed yet. Each owner appends to its own file."""

import os
import zlib
from collections.abc import Iterable, Iterator

import msgspec

from hpcbatch.spec.results import Sample
from hpcbatch.store import files
from hpcbatch.store.claims import Owner
from hpcbatch.store.folder import RunFolder

_decode = msgspec.json.Decoder(Sample).decode


def append(folder: RunFolder, shard: int, owner: Owner, epoch: int, samples: Iterable[Sample]) -> None:
    records = map(msgspec.json.encode, samples)
    # The newline comes first, so that a torn record cannot take the next one with it.
    data = b"".join(b"\n%08x %s" % (zlib.crc32(record), record) for record in records)
    with folder.excusing_overlap(shard):
        files.write(folder.shard_work(shard) / f"{epoch}.{owner}.journal", data, flags=os.O_APPEND)


def recover(folder: RunFolder, shard: int, since_epoch: int = 0) -> dict[tuple[int, int], Sample]:
    """All owners' samples, by row and number."""
    samples: dict[tuple[int, int], Sample] = {}
    work = folder.shard_work(shard)
    for name in sorted(files.names_in(work)):
        if name.endswith(".journal") and int(name.split(".")[0]) >= since_epoch:
            for sample in _whole_records(files.read(work / name) or b""):
                samples.setdefault((sample.row, sample.number), sample)
    return samples


def _whole_records(data: bytes) -> Iterator[Sample]:
    for line in data.split(b"\n"):
        if len(line) > 9 and line[:8] == b"%08x" % zlib.crc32(line[9:]):
            yield _decode(line[9:])
