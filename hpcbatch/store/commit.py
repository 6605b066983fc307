"""Publishes a shard. The existence of its file in data/ is the commit."""

import os
from collections import Counter, defaultdict

from msgspec import Struct

from hpcbatch.spec.plan import checksum, file_checksum
from hpcbatch.spec.results import Sample
from hpcbatch.store import files
from hpcbatch.store.claims import Owner
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.output import row_error


class Receipt(Struct, frozen=True):
    checksum: str
    rows: int
    errors: dict[str, int]  # failed rows by kind
    examples: dict[str, str]  # a message of each kind
    truncated: int
    input_tokens: int
    generated_tokens: int
    owner: Owner
    taken_over: bool  # the shard was in another rank's share
    epoch: int


def make_receipt(data: bytes, results: list[list[Sample]], owner: Owner, taken_over: bool, epoch: int) -> Receipt:
    errors = [error for samples in results if (error := row_error(samples))]
    return Receipt(
        checksum=checksum(data),
        rows=len(results),
        errors=dict(Counter(error.kind for error in errors)),
        examples={error.kind: error.message for error in reversed(errors)},
        truncated=sum(any(s.finish_reason == "length" for s in samples) for samples in results),
        input_tokens=sum(samples[0].input_tokens or 0 for samples in results),
        generated_tokens=sum(s.generated_tokens or 0 for samples in results for s in samples),
        owner=owner,
        taken_over=taken_over,
        epoch=epoch,
    )


def commit(folder: RunFolder, shard: int, data: bytes, receipt: Receipt) -> None:
    """When owners overlap, one whole result is published, and it has a receipt."""
    target = folder.shard_file(shard)
    if not target.exists():
        staged = files.temporary_in(folder.work)
        try:
            with folder.excusing_overlap(shard):
                files.write(staged, data)
                name = f"{folder.shard_name(shard)}.{receipt.checksum}.json"
                files.replace(folder.receipts / name, files.encode(receipt))
                files.sync_folder(folder.receipts)
                if files.link(staged, target) is None and not target.exists():
                    os.rename(staged, target)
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
    """The receipt of a committed shard. An owner that lost the race, or died, may have left one too."""
    if check or len(names) > 1:
        digest = file_checksum(str(folder.shard_file(shard)))
        names = [name for name in names if name.split(".")[1] == digest]
    return files.read_record(folder.receipts / names[0], Receipt) if names else None


def tidy_finished(folder: RunFolder) -> None:
    """Removes what killed processes left behind. Only for a run whose shards are all committed."""
    for shard in folder.begun():
        folder.discard_work(shard)
    for subfolder in (folder.work, folder.receipts):
        for path in subfolder.glob(f"{files.TEMPORARY_PREFIX}*"):
            files.remove(path)
