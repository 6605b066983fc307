"""Takes a claimed shard's samples to the postprocess hook, to the journal, and at last to the commit."""

import copy
import pickle
import threading
from concurrent.futures import Future

import msgspec

from hpcbatch.agent.protocol import Claim
from hpcbatch.inputs import convert
from hpcbatch.inputs.edits import Edit
from hpcbatch.spec.plan import checksum
from hpcbatch.spec.results import SKIPPED, Problem, Sample, row_error
from hpcbatch.spec.row import Row
from hpcbatch.store import epochs, journal, output
from hpcbatch.store.claims import Owner
from hpcbatch.store.commit import commit, make_receipt
from hpcbatch.store.launches import Launch
from hpcbatch.worker.assembly import Assembler
from hpcbatch.worker.client import PreparedShard
from hpcbatch.worker.hooks import HookPool, HookResult


class ShardWriter:
    """The constructor, `save` and `commit` use the disk, and belong off the event loop."""

    def __init__(
        self,
        launch: Launch,
        owner: Owner,
        claim: Claim,
        shard: PreparedShard,
        hook_records: list[journal.HookRecord],
        hook: HookPool | None = None,
    ) -> None:
        self._folder, self._owner, self.claim, self.shard = launch.folder, owner, claim, shard
        self.is_retry = shard.base is not None
        self._epoch = epochs.history(self._folder).number
        self._journal = journal.Journal(self._folder, shard.number, owner, self._epoch)
        self._unsaved: list[tuple[Sample, list[Sample] | None]] = []  # with its row's samples, if it was the last
        self._writing = threading.Lock()
        self._is_committed = False

        self._hook = hook
        self._saved_results = {(each.row, each.samples_checksum): each.pickled for each in hook_records}
        self._unsaved_results: list[journal.HookRecord] = []
        self.hook_calls: dict[int, Future[HookResult]] = {}  # by row index
        self._summary = journal.Summary()
        for row in (row for row in shard.rows if len(row.samples) == row.num_samples):
            self._summary.count(row.samples)
            self._postprocess(row)
        self._owes_a_summary = self._summary.rows > 0  # The previous owner's may be half written.
        self.unfinished_rows = len(shard.rows) - self._summary.rows

    def add(self, row: Row, sample: Sample) -> bool:
        """Return whether this was the row's last sample."""
        is_last = row.add(sample)
        self._unsaved.append((sample, row.samples if is_last else None))
        if is_last:
            self.unfinished_rows -= 1
            self._postprocess(row)
        return is_last

    def _postprocess(self, row: Row) -> None:
        """Send a finished row to the hook, unless the journal has its result for these very samples."""
        if self._hook is None or not _is_answered(row):
            return
        key, plan = checksum(msgspec.json.encode(row.samples)), self._folder.plan
        if saved := self._saved_results.get((row.index, key)):
            call = self.hook_calls[row.index] = Future()
            call.set_result(_unpickle(saved))
            return

        def note(call: Future[HookResult]) -> None:
            if not call.exception():  # `commit` raises it.
                self._unsaved_results.append(journal.HookRecord(row.index, key, _pickle(call.result())))

        added = output.added_values(row.samples, plan.added)
        if plan.task == "embed":
            added = convert.parse_json(convert.to_json(added))
        call = self.hook_calls[row.index] = self._hook.submit((row.values or {}) | (row.hook_columns or {}) | added)
        call.add_done_callback(note)

    def has_an_answer(self) -> bool:
        return any(map(_is_answered, self.shard.rows))

    def save(self) -> None:
        if not self._writing.acquire(blocking=False):  # It is being committed, and other shards' journals are due.
            return
        try:
            # Other threads append meanwhile, so only the part that was written is removed.
            results, unsaved = self._unsaved_results[:], self._unsaved[:]
            if self._is_committed or not (unsaved or results or self._owes_a_summary):
                return
            summary = copy.deepcopy(self._summary)
            for samples in filter(None, (samples for _, samples in unsaved)):
                summary.count(samples)
            self._journal.append((each for each, _ in unsaved), summary, results)
            self._summary, self._owes_a_summary = summary, False
            del self._unsaved[: len(unsaved)], self._unsaved_results[: len(results)]
        finally:
            self._writing.release()

    def commit(self, assembler: Assembler) -> list[Problem]:
        """Publish the shard. Return the problems that its rows got after their samples were finished."""
        hook_results = {index: call.result() for index, call in self.hook_calls.items()}
        data, outcomes, late_problems = assembler.assemble(self.shard, hook_results)
        receipt = make_receipt(data, outcomes, self._owner, self.claim.taken_over, self._epoch)
        with self._writing:
            self._journal.close()  # NFS cannot delete a folder with an open file.
            commit(self._folder, self.shard.number, data, receipt)
            self._is_committed = True
        if self.is_retry:
            epochs.drop_base(self._folder, self.shard.number, receipt.checksum)
        return late_problems


def _is_answered(row: Row) -> bool:
    return not row_error(row.samples) and row.samples[0].finish_reason != SKIPPED


def _pickle(result: HookResult) -> bytes:
    """Use only the standard library's types, so that a later release can read it."""
    plain = result.message if isinstance(result, Problem) else result and tuple(result)
    return pickle.dumps(plain, 5)


def _unpickle(saved: bytes) -> HookResult:
    plain = pickle.loads(saved)
    return Problem("postprocess_failed", plain) if isinstance(plain, str) else plain and Edit(*plain)
