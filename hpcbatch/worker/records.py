"""A claimed shard's samples and saved tokens: in its rows, and in its journal."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from msgspec import structs

from hpcbatch.spec.chunks import Chunk, as_chunk
from hpcbatch.spec.plan import checksum
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import CallKey, Details, Sample, is_answered
from hpcbatch.spec.row import Row
from hpcbatch.store import answers, epochs, files, journal
from hpcbatch.store.claims import Owner
from hpcbatch.store.journal import HookRecord, Location
from hpcbatch.store.launches import Launch
from hpcbatch.worker.prepared import PreparedShard

HashOf = Callable[[Prompt], str | None]  # Returns the hash of the request that a prompt would make.

_LARGE_SAMPLE_BYTES = 8 << 10
_MOST_UNSAVED_BYTES = 32 << 20


class LargeSamples:
    """A large sample stays in memory only until it is saved. Its row holds a stand-in.

    The results of a program's calls and steps count as large, since they add up.
    """

    def __init__(self) -> None:
        self.places: dict[CallKey, Sample | Location] = {}
        self.row_bytes = 0  # roughly the most that a row takes in the output
        self.reader = journal.SampleReader()

    def put(self, sample: Sample, where: Sample | Location) -> Sample:
        """Return the stand-in. Its checksum keeps a hook's saved result from being taken for another answer's."""
        self.places[sample.key] = where
        self.row_bytes = max(self.row_bytes, sample.size * sample.num_samples)
        digest = checksum(msgspec.json.encode(sample))
        if sample.is_cut_in_reasoning:  # It is counted by its lack of text.
            return structs.replace(sample, details=Details(reasoning=digest), token_ids=None)
        return structs.replace(sample, text=digest, details=None, token_ids=None)

    def samples_of(self, row: Row) -> list[Sample]:
        """Return the row's real samples. It may read the disk."""
        if not self.places:
            return row.samples
        found = (self.places.get((row.index, sample.sample_index, ""), sample) for sample in row.samples)
        return [self.reader.read(each) if isinstance(each, Location) else each for each in found]

    def calls(self) -> Iterator[Sample]:
        """Yield the results of all calls and steps, in the order in which they ended."""
        for (_, _, call), each in self.places.items():
            if call:
                yield self.reader.read(each) if isinstance(each, Location) else each


def _is_large(sample: Sample) -> bool:
    """In memory, an embedding takes a quarter of its size in the output."""
    embedding = sample.details and sample.details.embedding
    return (sample.size - 3 * len(embedding) if embedding else sample.size) > _LARGE_SAMPLE_BYTES


def _for_a_retry(retry: epochs.Retry | None, sample: Sample) -> Sample | None:
    """Good samples stay. Truncated ones go on from their tokens, unless only the failed ones are to be redone."""
    wants_more = retry is None or retry.truncated or retry.max_tokens or sample.error
    if sample.finish_reason == "length" and wants_more and not sample.call:
        return sample.unfinished() if sample.token_ids else None
    return None if sample.error else sample


class ShardRecords:
    """The constructor replays what earlier owners saved. It and `save` belong off the event loop."""

    def __init__(self, launch: Launch, owner: Owner, shard: PreparedShard, hash_of: HashOf) -> None:
        folder = self._folder = launch.folder
        self._shard, self._hash_of = shard, hash_of
        self._may_vary = bool(launch.job.preprocess)
        self.epoch = epochs.history(folder).number
        self._journal = journal.Journal(folder, shard.number, owner, self.epoch)
        self.rows = {row.index: row for row in shard.rows}
        self.large = LargeSamples()
        self._unsaved: list[tuple[Sample | Chunk | HookRecord, Row | None]] = []  # with the row, if it was its last
        self._summary = journal.Summary()
        self._saved_tokens: dict[CallKey, int] = {}
        self.chunks: defaultdict[CallKey, list[Chunk]] = defaultdict(list)  # from earlier owners
        self.hook_results: dict[tuple[int, str], bytes] = {}  # likewise, by row and the checksum of its samples
        self._has_postprocess = bool(launch.job.postprocess)
        self._answered: set[int] = set()  # the rows that go to postprocess
        self._postprocessed: set[int] = set()
        self._recovered: set[CallKey] = set()
        self._replay()
        self._owes_a_summary = self._summary != journal.Summary()  # The previous owner's may be half written.
        self.kept_rows = 0  # that earlier answers made whole
        if shard.base:
            past = epochs.history(folder)
            choose = functools.partial(_for_a_retry, past.epochs[past.since[shard.number] - 1].retry)
            self._keep(folder.answers_file(shard.number, shard.base.checksum), choose)
        elif folder.plan.reuse:
            self._keep(folder.reused_file(shard.number), lambda sample: sample)

    def _takes(self, sample: Sample) -> bool:
        """Return True once for each of the shard's samples. A hook may have set another n when one was made."""
        row, key = self.rows.get(sample.row), sample.key
        if row is None or sample.num_samples != row.num_samples or key in self._recovered:
            return False
        self._recovered.add(key)
        return True

    def _answers_its_prompt(self, sample: Sample) -> bool:
        prompt = self.rows[sample.row].prompt_of(sample.sample_index)
        return prompt is not None and sample.request == self._hash_of(prompt) is not None

    def _is_outdated(self, sample: Sample) -> bool:
        """A preprocess hook that shuffles, say, has made another prompt, which is the one that the run will record."""
        if not self._may_vary or sample.call or sample.row not in self.rows:
            return False
        if not sample.request:  # A program's replay costs nothing, if its calls are the same.
            return self.rows[sample.row].program_input is not None
        return not self._answers_its_prompt(sample)

    @files.retrying
    def _replay(self) -> None:
        since = epochs.history(self._folder).since.get(self._shard.number, 0)
        for record, location in journal.recover(self._folder, self._shard.number, since):
            if isinstance(record, HookRecord):
                self.hook_results[record.row, record.samples_checksum] = record.pickled
                self._postprocessed.add(record.row)
            elif isinstance(record, Chunk) and record.key not in self._recovered:
                self.chunks[record.key].append(record)
                self._count(self._summary, record, None)
            elif isinstance(record, Sample) and not self._is_outdated(record) and self._takes(record):
                self._count(self._summary, record, self._put(record, location))

    @files.retrying
    def _keep(self, path: Path, choose: Callable[[Sample], Sample | None]) -> None:
        """Take the samples from before a retry or --reuse that the journals lack, if their prompts are the same."""
        unsaved_bytes = 0
        for sample in filter(None, map(choose, filter(self._takes, answers.read(path)))):
            row = self.rows[sample.row]
            if not (sample.call or self._answers_its_prompt(sample)):
                continue
            if sample.is_unfinished:
                self.chunks[sample.key].append(as_chunk(sample))
                if sample.seed is not None and not sample.call:
                    row.seeds[sample.sample_index] = sample.seed
                continue
            if sample.error and not sample.call:
                sample = structs.replace(sample, error=sample.error.moved_to(row.location))
            self.kept_rows += self.add(sample) is not None
            if (unsaved_bytes := unsaved_bytes + sample.size) > _MOST_UNSAVED_BYTES:
                self.save()
                unsaved_bytes = 0

    def add(self, record: Sample | Chunk | HookRecord) -> Row | None:
        """Return the row, if this was its last sample."""
        row = self._put(record, record) if isinstance(record, Sample) else None
        self._unsaved.append((record, row))
        return row

    def add_whole_rows(self, samples: list[Sample]) -> list[Row]:
        rows = [self.rows[sample.row] for sample in samples]
        for row, sample in zip(rows, samples, strict=True):
            row.samples = [self.large.put(sample, sample) if _is_large(sample) else sample]
        self._unsaved += list(zip(samples, rows, strict=True))
        return rows

    def _put(self, sample: Sample, where: Sample | Location) -> Row | None:
        if self.chunks:
            self.chunks.pop(sample.key, None)
        if sample.call:
            self.large.places[sample.key] = where
            return None
        if _is_large(sample):
            sample = self.large.put(sample, where)
        row = self.rows[sample.row]
        return row if row.add(sample) else None

    def _count(self, summary: journal.Summary, record: Sample | Chunk | HookRecord, whole: Row | None) -> None:
        if isinstance(record, Sample):
            summary.count_sample(record)
            if self._saved_tokens:
                self._saved_tokens.pop(record.key, None)
        elif isinstance(record, Chunk):
            key = record.key
            self._saved_tokens[key] = max(record.end, self._saved_tokens.get(key, 0))
        else:
            self._postprocessed.add(record.row)
        if whole:
            summary.count_row(whole.samples)
            if self._has_postprocess and is_answered(whole.samples):
                self._answered.add(whole.index)

    def save(self, is_last: bool = False) -> None:
        """Tokens alone are not synced until the last save: only a dead node would lose them."""
        unsaved = self._unsaved[:]  # Other threads append meanwhile.
        start = size = 0
        for end, (record, _) in enumerate(unsaved if self.large.places else (), 1):
            size += record.size if isinstance(record, Sample) else 0
            if size > _MOST_UNSAVED_BYTES:
                self._append(unsaved[start:end], is_last)
                start, size = end, 0
        if start < len(unsaved) or self._owes_a_summary or (is_last and not self._journal.is_synced):
            self._append(unsaved[start:], is_last)

    def _append(self, unsaved: list[tuple[Sample | Chunk | HookRecord, Row | None]], is_last: bool) -> None:
        summary = copy.deepcopy(self._summary)
        for record, whole in unsaved:
            self._count(summary, record, whole)
        summary.saved_tokens = sum(self._saved_tokens.values())
        summary.awaiting_hook = len(self._answered - self._postprocessed)
        records = [record for record, _ in unsaved]
        encoded = [*map(journal.encode, records), journal.encode(summary)]
        with self._folder.ignoring_errors_if_committed(self._shard.number):
            offset = self._journal.append(encoded, sync=is_last or not all(isinstance(each, Chunk) for each in records))
            if self.large.places:
                for record, line in zip(records, encoded, strict=False):
                    if isinstance(record, Sample) and record.key in self.large.places:
                        self.large.places[record.key] = Location(self._journal.path, offset, len(line))
                    offset += len(line)
        self._summary, self._owes_a_summary = summary, False
        del self._unsaved[: len(unsaved)]

    def close(self) -> None:
        self._journal.close()
        self.large.reader.close()
