"""Proves from the files that each row is there exactly once, and makes damaged shards pending again."""

import os
from dataclasses import dataclass

import pyarrow as pa

from hpcbatch.store import epochs, files, shard_files
from hpcbatch.store.commit import Receipt, read_receipt, receipt_names
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import timestamp

NO_RECEIPT = "it has no receipt"


@dataclass(frozen=True)
class Verification:
    rows_total: int
    rows_verified: int
    damaged: dict[int, str]  # shard -> what is wrong with it
    stray_files: list[str]  # in data/, where a reader would take them for results

    @property
    def ok(self) -> bool:
        return 0 < self.rows_verified == self.rows_total and not self.stray_files


def verify(folder: RunFolder) -> Verification:
    plan = folder.plan
    # In this order, so that a shard which a live run commits meanwhile does not look deleted.
    receipted, begun, committed = set(receipt_names(folder)), folder.begun(), folder.committed()
    names = receipt_names(folder)
    absent = (shard for shard in receipted - committed - begun if not epochs.base_file(folder, shard).exists())
    damaged = dict.fromkeys(absent, "its file was deleted")
    for shard in committed:
        if fault := _fault(folder, shard, names[shard]):
            damaged[shard] = fault
    expected = {folder.shard_file(shard).name for shard in range(len(plan.shards))}
    return Verification(
        rows_total=plan.rows,
        rows_verified=sum(plan.shards[shard].rows for shard in committed - damaged.keys()),
        damaged=dict(sorted(damaged.items())),
        stray_files=sorted(set(files.names_in(folder.data)) - expected),
    )


def _fault(folder: RunFolder, shard: int, receipts: list[str]) -> str | None:
    if not any(files.read_record(folder.receipts / name, Receipt) for name in receipts):
        return NO_RECEIPT
    if read_receipt(folder, shard, receipts, check=True) is None:
        return "its checksum differs from the recorded one"
    try:
        found = [each.row for each in shard_files.read_outcomes(folder.shard_file(shard), folder.plan)]
    except (ValueError, KeyError, pa.ArrowException) as error:
        return f"it cannot be read: {error}"
    return None if folder.plan.shards[shard].holds(found) else "its rows differ from the planned ones"


def repair(folder: RunFolder, shards: list[int], epoch: int) -> None:
    """Make the shards pending again, and move their files to damaged/. The run must not be live."""
    epochs.set_aside_outdated(folder)  # Only the latest epoch is looked at for these.
    epochs.begin(folder, epochs.Epoch(timestamp(), dict.fromkeys(shards)), after=epoch)
    names = receipt_names(folder)
    for shard in shards:
        if (path := folder.shard_file(shard)).exists():
            (folder.path / "damaged").mkdir(exist_ok=True)
            os.rename(path, folder.path / "damaged" / f"{folder.epoch()}.{path.name}")
        folder.discard_work(shard)
        for name in names[shard]:
            os.unlink(folder.receipts / name)
            files.remove(folder.answers_file(shard, name.split(".")[1]))
