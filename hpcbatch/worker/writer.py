"""A claimed shard, from its recovered journals to its commit."""

import copy
import pickle
import threading
from concurrent.futures import Future

import msgspec

from hpcbatch.agent.protocol import Claim
from hpcbatch.inputs.edits import Edit
from hpcbatch.spec.plan import checksum
from hpcbatch.spec.results import Problem, Sample
from hpcbatch.store import epochs, journal
from hpcbatch.store.claims import Owner
from hpcbatch.store.commit import commit, make_receipt
from hpcbatch.store.launches import Launch
from hpcbatch.store.suspects import suspects
from hpcbatch.worker.assembly import Assembler
from hpcbatch.worker.hooks import HookResult
from hpcbatch.worker.postprocess import Postprocessor, is_answered
from hpcbatch.worker.preparer import Prepared


class OpenShard:
    """The constructor, `save` and `commit` use the disk, and belong off the event loop."""

    def __init__(
        self, launch: Launch, owner: Owner, claim: Claim, prepared: Prepared, postprocessor: Postprocessor | None = None
    ) -> None:
        self._folder = folder = launch.folder
        self._owner = owner
        self._claim = claim
        self._prepared = prepared
        self._unsaved: list[tuple[Sample, list[Sample] | None]] = []  # with its row's samples, if it was the last
        self.number = claim.shard
        self.section = claim.section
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
        recovered, hooked = journal.recover(folder, self.number, past.since.get(self.number, 0))
        for sample in recovered:
            if sample.of == self._counts.get(sample.row):  # A hook may have given the row another n then.
                self._samples[sample.row][sample.number] = sample
        self._journal = journal.Journal(folder, self.number, owner, self._epoch)
        self._writing = threading.Lock()
        self._is_committed = False

        self._postprocessor = postprocessor
        self._positions = {row: position for position, row in enumerate(self.rows)} if postprocessor else {}
        self._saved_results = {(each.row, each.samples): each.pickled for each in hooked}
        self._hooked: dict[int, HookResult] = {}  # by position
        self._unsaved_results: list[journal.HookRecord] = []
        self.hook_calls: list[Future[HookResult]] = []
        self._summary = journal.Summary()
        for row, samples in self._samples.items():
            if len(samples) == self._counts[row]:
                self._summary.count(list(samples.values()))
                self._postprocess(row)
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
        if whole:
            self.unfinished_rows -= 1
            self._postprocess(sample.row)
        return whole

    def _in_order(self, row: int) -> list[Sample]:
        samples = self._samples[row]
        return [samples[number] for number in range(len(samples))]

    def _postprocess(self, row: int) -> None:
        """Send a finished row to the hook, unless the journal has its result for these very samples."""
        if self._postprocessor is None or not is_answered(samples := self._in_order(row)):
            return
        position, key = self._positions[row], checksum(msgspec.json.encode(samples))
        if saved := self._saved_results.get((row, key)):
            self._hooked[position] = _unpickle(saved)
            return
        noted: Future[HookResult] = Future()  # done once the result is noted here
        noted.set_running_or_notify_cancel()

        def note(call: Future[HookResult]) -> None:
            if error := call.exception():
                return noted.set_exception(error)
            self._hooked[position] = call.result()
            self._unsaved_results.append(journal.HookRecord(row, key, _pickle(call.result())))
            return noted.set_result(None)

        self.hook_calls.append(noted)
        self._postprocessor.submit(self._prepared, position, samples).add_done_callback(note)

    def has_an_answer(self) -> bool:
        return any(is_answered(list(samples.values())) for samples in self._samples.values())

    def save(self) -> None:
        if not self._writing.acquire(blocking=False):  # It is being committed, and other shards' journals are due.
            return
        try:
            # Other threads append meanwhile, so only the part that was written is taken off.
            results, unsaved = self._unsaved_results[:], self._unsaved[:]
            if self._is_committed or not (unsaved or results or self._owes_a_summary):
                return
            summary = copy.deepcopy(self._summary)
            for whole in filter(None, (whole for _, whole in unsaved)):
                summary.count(whole)
            self._journal.append((each for each, _ in unsaved), summary, results)
            self._summary, self._owes_a_summary = summary, False
            del self._unsaved[: len(unsaved)], self._unsaved_results[: len(results)]
        finally:
            self._writing.release()

    def commit(self, assembler: Assembler) -> list[Problem]:
        """Wait for the hook, and publish the shard. Return the problems that rows got only now."""
        for call in self.hook_calls:
            call.result()
        results = [self._in_order(row) for row in self.rows]
        data, outcomes, late_problems = assembler.assemble(self._prepared, results, self._hooked)
        receipt = make_receipt(data, outcomes, self._owner, self._claim.taken_over, self._epoch)
        with self._writing:
            self._journal.close()  # NFS cannot delete a folder with an open file.
            commit(self._folder, self.number, data, receipt)
            self._is_committed = True
        if self.is_retry:
            epochs.drop_base(self._folder, self.number, receipt.checksum)
        return late_problems


def _pickle(result: HookResult) -> bytes:
    """Only the standard library's types, so that a later release can read it."""
    plain = result.message if isinstance(result, Problem) else result and tuple(result)
    return pickle.dumps(plain, 5)


def _unpickle(saved: bytes) -> HookResult:
    plain = pickle.loads(saved)
    return Problem("postprocess_failed", plain) if isinstance(plain, str) else plain and Edit(*plain)
