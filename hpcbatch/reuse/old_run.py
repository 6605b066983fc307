"""Reads every answer that a run has saved, whether or not its shard is committed."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from hpcbatch.reuse.rebuilding import RequestRebuilder, samples_in_output
from hpcbatch.spec.chunks import Chunk, as_unfinished_sample
from hpcbatch.spec.plan import file_checksum
from hpcbatch.spec.results import SKIPPED, Sample
from hpcbatch.store import answers, epochs, files, journal
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch
from hpcbatch.worker.model.call import CallKey

_DAMAGED = "their file in data/ has changed since it was written"


class OldRun:
    def __init__(self, launch: Launch) -> None:
        """`launch` is the run's last."""
        self._launch, self._folder = launch, launch.folder
        self._past = epochs.history(self._folder)
        self._committed, self._begun = self._folder.committed(), self._folder.begun()
        self._checksums: defaultdict[int, list[str]] = defaultdict(list)  # of the files in answers/, by shard
        for name in files.names_in(self._folder.answers):
            self._checksums[int(name.split(".")[0])].append(name.split(".")[1])
        self._needs_output = self._folder.plan.task == "embed" and not launch.job.postprocess

    @functools.cached_property
    def _rebuilder(self) -> RequestRebuilder:
        return RequestRebuilder(self._launch)

    def whole(self, shard: int) -> list[Sample] | None:
        """Return the shard's file in answers/, if that has all its samples. This is the usual case."""
        if shard not in self._committed or len(self._checksums[shard]) != 1 or self._needs_output:
            return None
        samples = list(answers.read(self._folder.answers_file(shard, self._checksums[shard][0])))
        is_whole = (
            self._launch.job.program or len({each.row for each in samples}) == self._folder.plan.shards[shard].rows
        )
        if not is_whole or any(map(_lacks_its_request, samples)):
            return None
        return [each for each in samples if each.request or each.call]

    def samples(self, shard: int, not_kept: Counter[str]) -> list[Sample]:
        """Each has its request's hash, or is a program's call. The others are counted in `not_kept`, by reason."""
        found: dict[tuple[int, int, str], Sample] = {}
        for sample in self._all(shard, not_kept):
            key = sample.row, sample.number, sample.call
            if key not in found or (found[key].is_unfinished and _is_answered(sample)):
                found[key] = sample
        samples = [each for each in found.values() if each.request or each.call]
        if self._launch.job.program:  # A replay of the calls makes its samples again.
            return [each for each in samples if each.call]
        unknown = list(filter(_lacks_its_request, found.values()))
        return samples + (self._rebuilder.identify(shard, unknown, not_kept) if unknown else [])

    def _all(self, shard: int, not_kept: Counter[str]) -> Iterator[Sample]:
        """Yield the latest first."""
        folder = self._folder
        if shard in self._committed:
            yield from self._of_commit(shard, folder.shard_file(shard), not_kept)
            return
        if shard in self._begun:
            yield from _in_journals(folder, shard, self._past.since.get(shard, 0))
        retried = set(redo.rows) if (redo := self._past.redo.get(shard)) else set()
        # The errors that an unfinished retry was to redo are not kept.
        yield from (each for each in self._before_journals(shard, not_kept) if not (each.error and each.row in retried))

    def _before_journals(self, shard: int, not_kept: Counter[str]) -> Iterator[Sample]:
        folder = self._folder
        if self._past.redo.get(shard) and files.exists(base := epochs.base_file(folder, shard)):
            yield from self._of_commit(shard, base, not_kept)
        else:  # A repair takes a damaged file out of data/, and its answers may still be there.
            for checksum in self._checksums[shard][:1] if not self._needs_output else ():
                yield from answers.read(folder.answers_file(shard, checksum))
        if folder.plan.reuse:
            yield from answers.read(folder.reused_file(shard))

    def _of_commit(self, shard: int, path: Path, not_kept: Counter[str]) -> list[Sample]:
        folder, checksum = self._folder, file_checksum(str(path))
        saved = list(answers.read(folder.answers_file(shard, checksum)))
        if self._launch.job.program and checksum in self._checksums[shard]:
            return saved
        if not files.exists(folder.receipt_file(shard, checksum)):
            not_kept[_DAMAGED] += folder.plan.shards[shard].rows * self._launch.job.sampling.n
            return []
        if self._needs_output:
            return samples_in_output(self._launch, path, saved, (), not_kept)
        return saved + samples_in_output(self._launch, path, [], {each.row for each in saved}, not_kept)


def _lacks_its_request(sample: Sample) -> bool:
    """It is an answer from a journal of format 1, or was read back from the output."""
    return not (sample.request or sample.call) and sample.finish_reason not in (None, SKIPPED)


def _is_answered(sample: Sample) -> bool:
    return sample.finish_reason not in (None, "length")


def _in_journals(folder: RunFolder, shard: int, since_epoch: int) -> Iterator[Sample]:
    samples, chunks = [], defaultdict[CallKey, list[Chunk]](list)
    for record, _ in journal.recover(folder, shard, since_epoch):
        if isinstance(record, Sample):
            samples.append(record)
            chunks.pop((record.row, record.number, record.call), None)
        elif isinstance(record, Chunk):
            chunks[record.row, record.number, record.call].append(record)
    return itertools.chain(samples, filter(None, map(as_unfinished_sample, chunks.values())))
