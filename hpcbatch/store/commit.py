"""Publishes a shard. The existence of its file in data/ is the commit."""

import shutil
from collections import Counter, defaultdict

from msgspec import Struct

from hpcbatch.errors import HpcbatchError
from hpcbatch.spec.plan import checksum, file_checksum
from hpcbatch.spec.results import Outcome
from hpcbatch.store import files
from hpcbatch.store.claims import Owner
from hpcbatch.store.folder import RunFolder


class Receipt(Struct, frozen=True):
    checksum: str
    rows: int
    errors: dict[str, int]  # failed rows by kind
    examples: dict[str, str]  # a message of each kind
    skipped: int
    truncated: int
    input_tokens: int
    generated_tokens: int
    owner: Owner
    taken_over: bool  # the shard was in another rank's share
    epoch: int


def make_receipt(data: bytes, rows: list[Outcome], owner: Owner, taken_over: bool, epoch: int) -> Receipt:
    errors = [row.error for row in rows if row.error]
    return Receipt(
        checksum=checksum(data),
        rows=len(rows),
        errors=dict(Counter(error.kind for error in errors)),
        examples={error.kind: error.message for error in reversed(errors)},
        skipped=sum(row.skipped for row in rows),
        truncated=sum(row.truncated for row in rows),
        input_tokens=sum(row.input_tokens for row in rows),
        generated_tokens=sum(row.generated_tokens for row in rows),
        owner=owner,
        taken_over=taken_over,
        epoch=epoch,
    )


def commit(folder: RunFolder, shard: int, data: bytes, receipt: Receipt) -> None:
    """Publish the shard and its receipt. Of concurrent owners, exactly one's file is published."""
    target = folder.shard_file(shard)
    if not files.exists(target):
        staged = files.temporary_in(folder.work)
        try:
            with folder.ignoring_errors_if_committed(shard):
                files.write(staged, data)
                name = f"{folder.shard_name(shard)}.{receipt.checksum}.json"
                files.replace(folder.receipts / name, files.encode(receipt))
                files.sync_folder(folder.receipts)
                if files.link(staged, target) is None and not files.exists(target):
                    files.rename(staged, target)
        finally:
            files.remove(staged)
    # The journals may go only once the commit would outlast a power cut.
    files.sync_folder(folder.data)
    folder.discard_work(shard)


def receipt_names(folder: RunFolder) -> dict[int, list[str]]:
    names = defaultdict(list)
    for name in files.names_in(folder.receipts):
        if (shard := name.partition(".")[0]).isdecimal():
            names[int(shard)].append(name)
    return names


def read_receipt(folder: RunFolder, shard: int, names: list[str], *, check: bool = False) -> Receipt | None:
    """Return a committed shard's receipt. An owner that lost the race, or died, may have left one too."""
    if check or len(names) > 1:
        digest = files.retrying(file_checksum)(str(folder.shard_file(shard)))
        names = [name for name in names if name.split(".")[1] == digest]
    return files.read_record(folder.receipts / names[0], Receipt) if names else None


def verified_receipts(folder: RunFolder) -> dict[int, Receipt]:
    """Return the committed shards' receipts, in order. Raise if a file does not match its checksum."""
    shards, names, receipts = sorted(folder.committed()), receipt_names(folder), {}
    for shard in shards:
        if (receipt := read_receipt(folder, shard, names[shard], check=True)) is None:
            raise HpcbatchError(
                f"{folder.shard_file(shard)} is not as it was written. To redo it: "
                f"hpcbatch verify {folder.path} --repair, and resume."
            )
        receipts[shard] = receipt
    return receipts


def clean_up_finished(folder: RunFolder) -> None:
    """Remove what killed processes left behind. Only for a run whose shards are all committed."""
    for shard in folder.begun():
        folder.discard_work(shard)
    for spent in (folder.retry, folder.caches):
        shutil.rmtree(spent, ignore_errors=True)
    for subfolder in (folder.work, folder.receipts):
        for path in subfolder.glob(f"{files.TEMPORARY_PREFIX}*"):
            files.remove(path)
