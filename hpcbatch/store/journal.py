"""The finished samples and saved tokens of shards that are not committed yet. Each owner appends to its own file.

A record is a newline, its CRC-32 in hex, a space, a letter for some kinds, and JSON. It is dropped if its CRC is wrong.
"""

import contextlib
import errno
import os
import threading
import zlib
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hpcbatch.spec.chunks import Chunk
from hpcbatch.spec.results import Sample, is_failure, is_skipped, row_error
from hpcbatch.store import files, migrate
from hpcbatch.store.claims import Owner
from hpcbatch.store.folder import RunFolder

_TAIL_BYTES = 1 << 12


class Summary(msgspec.Struct):
    """A shard's progress. It ends each append, so that counting needs only a journal's tail."""

    # These count only the finished rows.
    rows: int = 0
    skipped: int = 0
    truncated: int = 0
    cut_in_reasoning: int = 0
    looped: int = 0
    errors: dict[str, int] = {}
    examples: dict[str, str] = {}
    samples: int = 0
    awaiting_hook: int = 0  # those for which postprocess has not returned yet

    early_samples: int = 0  # finished ones, of rows that are not whole
    tokens: int = 0  # the tokens in all finished samples
    saved_tokens: int = 0  # the tokens in unfinished samples

    def count_sample(self, sample: Sample) -> None:
        self.early_samples += not sample.call
        if not (sample.details and sample.details.num_calls):  # A program's tokens were counted with its calls.
            self.tokens += sample.generated_tokens or 0

    def count_row(self, samples: list[Sample]) -> None:
        """Call it after `count_sample` for each of them."""
        self.rows += 1
        self.samples += len(samples)
        self.early_samples -= len(samples)
        if "length" in (reasons := [sample.finish_reason for sample in samples]):
            self.truncated += 1
            self.cut_in_reasoning += any(sample.is_cut_in_reasoning for sample in samples)
        elif "repetition" in reasons:
            self.looped += 1
        if (error := row_error(samples)) and is_failure(error):
            self.errors[error.kind] = self.errors.get(error.kind, 0) + 1
            self.examples.setdefault(error.kind, error.message)
        else:
            self.skipped += error is not None or is_skipped(samples)


class HookRecord(msgspec.Struct, frozen=True, array_like=True):
    """What the postprocess hook returned for a row."""

    row: int
    samples_checksum: str  # identifies the samples that the hook was given
    pickled: bytes


class Location(NamedTuple):
    path: Path
    offset: int
    size: int


Record = Sample | Chunk | HookRecord | Summary | list[Sample]
_MARKS: dict[type, bytes] = {Chunk: b"p", HookRecord: b"h", list: b"s"}
# By a record's first byte.
_KINDS: dict[bytes, Any] = {b"[": Sample, b"{": Summary, b"p": Chunk, b"h": HookRecord, b"s": list[Sample]}
_to_json = msgspec.json.Encoder().encode


def frame(text: bytes) -> bytes:
    """The newline comes first, so that a torn record cannot take the next one with it."""
    return b"\n%08x %s" % (zlib.crc32(text), text)


def unframe(line: bytes, marks: Container[bytes]) -> bytes | None:
    """Return None for a torn record, and for one whose first byte is not among `marks`."""
    line = line.strip(b"\n")
    return text if line[9:10] in marks and line[:8] == b"%08x" % zlib.crc32(text := line[9:]) else None


def encode(record: Record) -> bytes:
    return frame(_MARKS.get(type(record), b"") + _to_json(record))


def decode(line: bytes) -> Record | None:
    if (text := unframe(line, _KINDS)) is None:
        return None
    record: Record = migrate.decode(text[1:] if text[:1].isalpha() else text, _KINDS[text[:1]])
    return record


class Journal:
    """One owner's file. Files stay open, since opening one is work for the metadata server."""

    def __init__(self, folder: RunFolder, shard: int, owner: Owner, epoch: int) -> None:
        self.path = folder.shard_work(shard) / f"{epoch}.{owner}.journal"
        self._descriptor: int | None = None
        self.is_synced = True

    @files.retrying
    def append(self, records: Sequence[bytes], sync: bool = True) -> int:
        """Write encoded records, and return the offset of the first."""
        data = b"".join(records)
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            files.write_all(self._descriptor, data)
            if sync:
                os.fsync(self._descriptor)
            self.is_synced = sync
            return os.lseek(self._descriptor, 0, os.SEEK_CUR) - len(data)
        except OSError as error:
            self.close()
            error.filename = error.filename or str(self.path)
            raise

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):  # Finished samples were synced, or are written again.
                os.close(descriptor)


class SampleReader:
    """Reads samples back from any owner's journal, and keeps those files open."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}
        self._reading = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SampleReader, ()

    @files.retrying
    def read(self, location: Location) -> Sample:
        with self._reading:
            descriptor = self._descriptors.pop(location.path, None) or os.open(location.path, os.O_RDONLY)
            try:
                if not isinstance(sample := decode(os.pread(descriptor, location.size, location.offset)), Sample):
                    raise OSError(errno.EIO, "a saved answer cannot be read back", str(location.path))
            except OSError:
                os.close(descriptor)
                raise
            self._descriptors[location.path] = descriptor
            return sample

    def close(self) -> None:
        with self._reading, contextlib.suppress(OSError):
            while self._descriptors:
                os.close(self._descriptors.popitem()[1])


def recover(folder: RunFolder, shard: int, since_epoch: int = 0) -> Iterator[tuple[Record, Location]]:
    """Yield all owners' whole records. Several owners may have finished the same sample."""
    for path in _journals(folder, shard, since_epoch):
        with files.ignoring_absence(), path.open("rb") as file:
            offset = 0
            for line in file:
                if (record := decode(line)) is not None:
                    yield record, Location(path, offset, len(line))
                offset += len(line)


def summarise(folder: RunFolder, shard: int, since_epoch: int) -> Summary:
    """Return the latest summary. Each owner counts on from what it recovered, so that is the largest."""
    found = [Summary()]
    for path in _journals(folder, shard, since_epoch):
        for size in (_TAIL_BYTES, 16 * _TAIL_BYTES, None):
            lines = (line for line in reversed((files.read(path, size) or b"").split(b"\n")) if line[9:10] == b"{")
            if isinstance(summary := next(filter(None, map(decode, lines)), None), Summary):
                found.append(summary)
                break
    return max(found, key=lambda summary: (summary.rows, summary.early_samples, summary.saved_tokens))


def _journals(folder: RunFolder, shard: int, since_epoch: int) -> list[Path]:
    work = folder.shard_work(shard)
    names = (name for name in sorted(files.names_in(work)) if name.endswith(".journal"))
    return [work / name for name in names if int(name.split(".")[0]) >= since_epoch]
