"""Counts what a run has finished, from its receipts and journals."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from hpcbatch.spec.results import Sample
from hpcbatch.store import journal
from hpcbatch.store.commit import Receipt, read_receipt, receipt_names
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.output import row_error


@dataclass
class Progress:
    shards_done: int = 0
    rows_done: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)


class ProgressReader:
    """Remembers the receipts, so that asking again is cheap."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._receipts: dict[int, Receipt] = {}
        self._epoch = 0

    def read(self) -> Progress:
        folder = self._folder
        if (epoch := folder.epoch()) != self._epoch:
            self._receipts, self._epoch = {}, epoch
        # Journals first: a shard that is committed meanwhile then still counts.
        since = folder.shard_epochs()
        journals = {shard: journal.recover(folder, shard, since.get(shard, 0)) for shard in folder.begun()}
        committed = folder.committed()
        if unread := committed - self._receipts.keys():
            names = receipt_names(folder)
            for shard in unread:
                if receipt := read_receipt(folder, shard, names[shard]):
                    self._receipts[shard] = receipt

        progress = Progress(len(committed), sum(folder.plan.shards[shard].rows for shard in committed))
        for shard in sorted(committed & self._receipts.keys(), reverse=True):
            progress.errors.update(self._receipts[shard].errors)
            progress.examples |= self._receipts[shard].examples
        rows: defaultdict[int, list[Sample]] = defaultdict(list)
        for shard in journals.keys() - committed:
            for sample in journals[shard].values():
                rows[sample.row].append(sample)
        for samples in rows.values():
            if len(samples) == folder.manifest.work["sampling.n"]:
                progress.rows_done += 1
                if error := row_error(samples):
                    progress.errors[error.kind] += 1
                    progress.examples.setdefault(error.kind, error.message)
        return progress
