"""A claimed shard, from its recovered journals to its commit."""

from hpcbatch.inputs.rows import unpack_table
from hpcbatch.pipeline.prepare import Prepared
from hpcbatch.pipeline.setup import Claim
from hpcbatch.spec.results import Sample
from hpcbatch.store import journal
from hpcbatch.store.claims import Owner
from hpcbatch.store.commit import commit, make_receipt
from hpcbatch.store.launches import Launch
from hpcbatch.store.output import encode_shard
from hpcbatch.store.suspects import suspects


class OpenShard:
    """The constructor, `save` and `commit` use the disk, and belong off the event loop."""

    def __init__(self, launch: Launch, owner: Owner, claim: Claim, prepared: Prepared) -> None:
        self._folder = folder = launch.folder
        self._job = launch.job
        self._owner = owner
        self._claim = claim
        self._epoch = folder.epoch()
        self._unsaved: list[Sample] = []
        self.number = claim.shard
        self.prepared = prepared
        self.rows = folder.plan.shards[self.number].row_indexes()
        self.suspects = suspects(folder, self.number)
        recovered = journal.recover(folder, self.number, folder.shard_epochs().get(self.number, 0))
        self._n = launch.job.sampling.n
        self._samples: dict[int, dict[int, Sample]] = {row: {} for row in self.rows}
        for (row, number), sample in recovered.items():
            self._samples[row][number] = sample
        self.unfinished_rows = sum(len(samples) < self._n for samples in self._samples.values())

    def missing_samples(self, row: int) -> list[int]:
        return [number for number in range(self._n) if number not in self._samples[row]]

    def add(self, sample: Sample) -> list[Sample] | None:
        """Returns the row's samples, if this was its last."""
        self._unsaved.append(sample)
        samples = self._samples[sample.row]
        samples[sample.number] = sample
        if len(samples) < self._n:
            return None
        self.unfinished_rows -= 1
        return list(samples.values())

    def save(self) -> None:
        # The event loop appends meanwhile, so only the part that was written is taken off.
        if count := len(self._unsaved):
            journal.append(self._folder, self.number, self._owner, self._epoch, self._unsaved[:count])
            del self._unsaved[:count]

    def commit(self) -> None:
        results = [[samples[number] for number in range(self._n)] for samples in self._samples.values()]
        carried = self.prepared.carried
        rows = carried if isinstance(carried, list) else unpack_table(carried)
        data = encode_shard(rows, results, self._folder.plan.output_format, self._job.output_prefix)
        receipt = make_receipt(data, results, self._owner, self._claim.taken_over, self._epoch)
        commit(self._folder, self.number, data, receipt)
