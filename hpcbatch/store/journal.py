"""The finished samples of shards that are not committed yet. Each owner appends to its own file."""

import contextlib
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from hpcbatch.spec.results import SKIPPED, Sample, is_failure, row_error
from hpcbatch.store import files
from hpcbatch.store.claims import Owner
from hpcbatch.store.folder import RunFolder

_TAIL_BYTES = 1 << 12
_decode = msgspec.json.Decoder(Sample).decode
_HOOK_MARK = b"h"


class Summary(msgspec.Struct):
    """A shard's whole rows so far. It ends each append, so that counting them needs only a journal's tail."""

    rows: int = 0
    skipped: int = 0
    truncated: int = 0
    errors: dict[str, int] = {}
    examples: dict[str, str] = {}

    def count(self, samples: list[Sample]) -> None:
        self.rows += 1
        self.truncated += "length" in [sample.finish_reason for sample in samples]
        if (error := row_error(samples)) and is_failure(error):
            self.errors[error.kind] = self.errors.get(error.kind, 0) + 1
            self.examples.setdefault(error.kind, error.message)
        else:
            self.skipped += error is not None or samples[0].finish_reason == SKIPPED


class HookRecord(msgspec.Struct, frozen=True, array_like=True):
    """What the postprocess hook returned for a row."""

    row: int
    samples_checksum: str  # of the samples that the hook was given
    pickled: bytes


class Journal:
    """One owner's file. It stays open, since opening a file is work for the metadata server."""

    def __init__(self, folder: RunFolder, shard: int, owner: Owner, epoch: int) -> None:
        self._folder, self._shard = folder, shard
        self._path = folder.shard_work(shard) / f"{epoch}.{owner}.journal"
        self._descriptor: int | None = None

    def append(self, samples: Iterable[Sample], summary: Summary, hooked: Iterable[HookRecord] = ()) -> None:
        encode = msgspec.json.encode
        records = [*map(encode, samples), *(_HOOK_MARK + encode(each) for each in hooked), encode(summary)]
        # The newline comes first, so that a torn record cannot take the next one with it.
        data = b"".join([b"\n%08x %s" % (zlib.crc32(record), record) for record in records])
        with self._folder.ignoring_errors_if_committed(self._shard):
            self._write(data)

    @files.retrying
    def _write(self, data: bytes) -> None:
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            files.write_all(self._descriptor, data)
            os.fsync(self._descriptor)
        except OSError as error:
            self.close()
            error.filename = error.filename or str(self._path)
            raise

    def close(self) -> None:
        if (descriptor := self._descriptor) is not None:
            self._descriptor = None
            with contextlib.suppress(OSError):  # All that it holds was synced, or is written again.
                os.close(descriptor)


def recover(folder: RunFolder, shard: int, since_epoch: int = 0) -> tuple[list[Sample], list[HookRecord]]:
    """Return all owners' records, with one sample for each row and number."""
    samples: dict[tuple[int, int], Sample] = {}
    hooked: list[HookRecord] = []
    for data in map(files.read, _journals(folder, shard, since_epoch)):
        for sample in map(_decode, _whole_records(data, b"[")):
            samples.setdefault((sample.row, sample.number), sample)
        hooked += [msgspec.json.decode(each[1:], type=HookRecord) for each in _whole_records(data, _HOOK_MARK)]
    return list(samples.values()), hooked


def summarise(folder: RunFolder, shard: int, since_epoch: int) -> Summary:
    """Return the latest summary. Each owner counts on from what it recovered, so that is the largest."""
    found = [Summary()]
    for path in _journals(folder, shard, since_epoch):
        for size in (_TAIL_BYTES, 16 * _TAIL_BYTES, None):
            if records := list(_whole_records(files.read(path, size), b"{")):
                found.append(msgspec.json.decode(records[-1], type=Summary))
                break
    return max(found, key=lambda summary: summary.rows)


def _journals(folder: RunFolder, shard: int, since_epoch: int) -> list[Path]:
    work = folder.shard_work(shard)
    names = (name for name in sorted(files.names_in(work)) if name.endswith(".journal"))
    return [work / name for name in names if int(name.split(".")[0]) >= since_epoch]


def _whole_records(data: bytes | None, opening: bytes) -> Iterator[bytes]:
    for line in (data or b"").split(b"\n"):
        if line[9:10] == opening and line[:8] == b"%08x" % zlib.crc32(record := line[9:]):
            yield record
