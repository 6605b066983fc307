"""A claimed shard, from its recovered journals to its commit."""

import copy

from hpcbatch.pipeline.assembly import Assembler
from hpcbatch.pipeline.preparer import Prepared
from hpcbatch.pipeline.setup import Claim
from hpcbatch.spec.results import SKIPPED, Problem, Sample
from hpcbatch.store import epochs, journal
from hpcbatch.store.claims import Owner
from hpcbatch.store.commit import commit, make_receipt
from hpcbatch.store.launches import Launch
from hpcbatch.store.suspects import suspects


class OpenShard:
    """The constructor, `save` and `commit` use the disk, and belong off the event loop."""

    def __init__(self, launch: Launch, owner: Owner, claim: Claim, prepared: Prepared) -> None:
        self._folder = folder = launch.folder
        self._owner = owner
        self._claim = claim
        self._prepared = prepared
        self._unsaved: list[tuple[Sample, list[Sample] | None]] = []  # with its row's samples, if it was the last
        self.number = claim.shard
        self.rows = prepared.rows
        self.is_retry = prepared.base is not None
        self.suspects = suspects(folder, self.number)
        past = epochs.history(folder)
        self._epoch = past.number
        self._counts = {
            row: launch.job.sampling.n if isinstance(prompts, Problem) else len(prompts) or 1
            for row, prompts in zip(self.rows, prepared.prompts, strict=True)
        }
        self._samples: dict[int, dict[int, Sample]] = {row: {} for row in self.rows}
        for (row, number), sample in journal.recover(folder, self.number, past.since.get(self.number, 0)).items():
            if sample.of == self._counts.get(row):  # A hook may have given the row another n then.
                self._samples[row][number] = sample
        self._summary = journal.Summary()
        for row, samples in self._samples.items():
            if len(samples) == self._counts[row]:
                self._summary.count(list(samples.values()))
        self._owes_a_summary = self._summary.rows > 0  # The last owner's may be torn.
        self.unfinished_rows = len(self.rows) - self._summary.rows

    def missing_samples(self, row: int) -> list[Sample]:
        """Blank ones."""
        count = self._counts[row]
        return [Sample(row, number, of=count) for number in range(count) if number not in self._samples[row]]

    def add(self, sample: Sample) -> list[Sample] | None:
        """Returns the row's samples, if this was its last."""
        samples = self._samples[sample.row]
        samples[sample.number] = sample
        whole = list(samples.values()) if len(samples) == sample.of else None
        self._unsaved.append((sample, whole))
        self.unfinished_rows -= whole is not None
        return whole

    def has_an_answer(self) -> bool:
        rows = (samples.values() for samples in self._samples.values())
        return any(all(not each.error and each.finish_reason != SKIPPED for each in samples) for samples in rows)

    def save(self) -> None:
        # The event loop appends meanwhile, so only the part that was written is taken off.
        if (unsaved := self._unsaved[:]) or self._owes_a_summary:
            summary = copy.deepcopy(self._summary)
            for whole in filter(None, (whole for _, whole in unsaved)):
                summary.count(whole)
            journal.append(self._folder, self.number, self._owner, self._epoch, (each for each, _ in unsaved), summary)
            self._summary, self._owes_a_summary = summary, False
            del self._unsaved[: len(unsaved)]

    def commit(self, assembler: Assembler) -> list[Problem]:
        """Returns the problems that rows got only now."""
        results = [[samples[number] for number in range(len(samples))] for samples in self._samples.values()]
        data, outcomes, late_problems = assembler.assemble(self._prepared, results)
        receipt = make_receipt(data, outcomes, self._owner, self._claim.taken_over, self._epoch)
        commit(self._folder, self.number, data, receipt)
        if self.is_retry:
            epochs.drop_base(self._folder, self.number, receipt.checksum)
        return late_problems
