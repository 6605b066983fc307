"""A claimed shard's samples and saved tokens: in its rows, and in its journal."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator

import msgspec
from msgspec import structs

from hpcbatch.spec import logprobs
from hpcbatch.spec.chunks import Chunk
from hpcbatch.spec.plan import checksum
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Sample
from hpcbatch.spec.row import Row
from hpcbatch.store import answers, epochs, files, journal
from hpcbatch.store.claims import Owner
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.journal import HookRecord, Location
from hpcbatch.worker.call import CallKey
from hpcbatch.worker.preparer import PreparedShard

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
        self.places[sample.row, sample.number, sample.call] = where
        self.row_bytes = max(self.row_bytes, sample.size * sample.of)
        return structs.replace(sample, text=checksum(msgspec.json.encode(sample)), details=None, token_ids=None)

    def samples_of(self, row: Row) -> list[Sample]:
        """Return the row's real samples. It may read the disk."""
        if not self.places:
            return row.samples
        found = (self.places.get((row.index, sample.number, ""), sample) for sample in row.samples)
        return [self.reader.read(each) if isinstance(each, Location) else each for each in found]

    def calls(self) -> Iterator[Sample]:
        """Yield the results of all calls and steps, in the order in which they ended."""
        for (_, _, call), each in self.places.items():
            if call:
                yield self.reader.read(each) if isinstance(each, Location) else each


class ShardRecords:
    """The constructor replays what earlier owners saved. It and `save` belong off the event loop."""

    def __init__(self, folder: RunFolder, owner: Owner, shard: PreparedShard, hash_of: HashOf) -> None:
        self._folder, self._shard = folder, shard
        self.epoch = epochs.history(folder).number
        self._journal = journal.Journal(folder, shard.number, owner, self.epoch)
        self._rows = {row.index: row for row in shard.rows}
        self.large = LargeSamples()
        self._unsaved: list[tuple[Sample | Chunk | HookRecord, Row | None]] = []  # with the row, if it was its last
        self._summary = journal.Summary()
        self._saved_tokens: dict[CallKey, int] = {}
        self.chunks: defaultdict[CallKey, list[Chunk]] = defaultdict(list)  # from earlier owners
        self.hook_results: dict[tuple[int, str], bytes] = {}  # likewise, by row and the checksum of its samples
        self._recovered: set[CallKey] = set()
        self._replay(hash_of)
        self._owes_a_summary = self._summary != journal.Summary()  # The previous owner's may be half written.
        if shard.base:
            self._keep_old_answers(shard.base, hash_of)

    def _takes(self, sample: Sample) -> bool:
        """Return True once for each of the shard's samples. A hook may have set another n when one was made."""
        row, key = self._rows.get(sample.row), (sample.row, sample.number, sample.call)
        if row is None or sample.of != row.num_samples or key in self._recovered:
            return False
        self._recovered.add(key)
        return True

    def _is_outdated(self, sample: Sample, hash_of: HashOf) -> bool:
        """A preprocess hook that shuffles, say, has made another prompt, and the row's columns belong to that one."""
        row = self._rows.get(sample.row)
        if not (row and row.hook_columns) or sample.call:
            return False
        if not sample.request:
            return row.program_input is not None  # Its replay costs nothing, if its calls are the same.
        return sample.number >= len(row.prompts) or sample.request != hash_of(row.prompts[sample.number])

    @files.retrying
    def _replay(self, hash_of: HashOf) -> None:
        since = epochs.history(self._folder).since.get(self._shard.number, 0)
        for record, location in journal.recover(self._folder, self._shard.number, since):
            if isinstance(record, HookRecord):
                self.hook_results[record.row, record.samples_checksum] = record.pickled
            elif isinstance(record, Chunk) and (record.row, record.number, record.call) not in self._recovered:
                self.chunks[record.row, record.number, record.call].append(record)
                self._count(self._summary, record, None)
            elif isinstance(record, Sample) and not self._is_outdated(record, hash_of) and self._takes(record):
                self._count(self._summary, record, self._put(record, location))

    @files.retrying
    def _keep_old_answers(self, base: epochs.Base, hash_of: HashOf) -> None:
        """In a retry, good samples stay if their prompt is still the same. Truncated ones go on from their tokens."""
        unsaved_bytes = 0
        for sample in filter(self._takes, answers.read(self._folder.answers_file(self._shard.number, base.checksum))):
            if sample.token_ids and sample.request and not sample.call:
                scores, count = sample.details and sample.details.logprobs, len(sample.token_ids) - 1
                scores = logprobs.head(scores, count) if isinstance(scores, bytes) else b""
                chunk = Chunk(sample.row, sample.number, 0, sample.request, sample.token_ids[:count], scores)
                self.chunks[sample.row, sample.number, sample.call].append(chunk)
            elif not sample.error and (sample.call or self._is_good(sample, hash_of)):
                self.add(sample)
                if (unsaved_bytes := unsaved_bytes + sample.size) > _MOST_UNSAVED_BYTES:
                    self.save()
                    unsaved_bytes = 0

    def _is_good(self, sample: Sample, hash_of: HashOf) -> bool:
        prompts = self._rows[sample.row].prompts
        if sample.finish_reason == "length" or not (prompts and sample.request):
            return False
        return sample.request == hash_of(prompts[sample.number])

    def add(self, record: Sample | Chunk | HookRecord) -> Row | None:
        """Return the row, if this was its last sample."""
        row = self._put(record, record) if isinstance(record, Sample) else None
        self._unsaved.append((record, row))
        return row

    def _put(self, sample: Sample, where: Sample | Location) -> Row | None:
        if self.chunks:
            self.chunks.pop((sample.row, sample.number, sample.call), None)
        if sample.call:
            self.large.places[sample.row, sample.number, sample.call] = where
            return None
        if sample.size > _LARGE_SAMPLE_BYTES:
            sample = self.large.put(sample, where)
        row = self._rows[sample.row]
        return row if row.add(sample) else None

    def _count(self, summary: journal.Summary, record: Sample | Chunk | HookRecord, whole: Row | None) -> None:
        if isinstance(record, Sample):
            summary.count_sample(record)
            if self._saved_tokens:
                self._saved_tokens.pop((record.row, record.number, record.call), None)
        elif isinstance(record, Chunk):
            key = record.row, record.number, record.call
            self._saved_tokens[key] = max(record.end, self._saved_tokens.get(key, 0))
        if whole:
            summary.count_row(whole.samples)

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
        records = [record for record, _ in unsaved]
        encoded = [*map(journal.encode, records), journal.encode(summary)]
        with self._folder.ignoring_errors_if_committed(self._shard.number):
            offset = self._journal.append(encoded, sync=is_last or not all(isinstance(each, Chunk) for each in records))
            for record, line in zip(records, encoded, strict=False) if self.large.places else ():
                if isinstance(record, Sample) and (record.row, record.number, record.call) in self.large.places:
                    self.large.places[record.row, record.number, record.call] = Location(
                        self._journal.path, offset, len(line)
                    )
                offset += len(line)
        self._summary, self._owes_a_summary = summary, False
        del self._unsaved[: len(unsaved)]

    def close(self) -> None:
        self._journal.close()
        self.large.reader.close()
