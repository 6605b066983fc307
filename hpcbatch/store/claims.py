"""Claims keep two replicas from doing the same shard. They only save work: the commit decides."""

from collections.abc import Callable
from typing import NamedTuple

from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder


class Owner(NamedTuple):
    """One start of one replica."""

    launch: int
    attempt: int
    rank: int
    serial: int

    def __str__(self) -> str:
        return "-".join(map(str, self))


def claim(folder: RunFolder, shard: int, owner: Owner, is_dead: Callable[[Owner], bool]) -> Owner | None:
    """Try to claim the shard. Return its holder, or None if it is committed or has just changed hands."""
    work = folder.shard_work(shard)
    with folder.ignoring_errors_if_committed(shard):
        files.make_folder(work)
        names = files.names_in(work)
        last = max((int(name[6:]) for name in names if name.startswith("claim.")), default=-1)
        holder = files.read_record(work / f"claim.{last}", Owner) if last >= 0 else None
        if holder is not None and not is_dead(holder):
            return holder
        if not files.create(work / f"claim.{last + 1}", files.encode(owner), sync=False):
            return None
        # Asked only now: a host that has asked before may remember that the file was absent.
        if not files.exists(folder.shard_file(shard)):
            return owner
        folder.discard_work(shard)
    return None
