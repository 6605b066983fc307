"""Decides which shards this node's replicas may claim, and in which order."""

import math
import threading
import time
from collections.abc import Callable

from hpcbatch.agent.context import Node
from hpcbatch.agent.error_rate import ErrorRate
from hpcbatch.agent.protocol import Claim, ShardRequest
from hpcbatch.store import claims
from hpcbatch.store.claims import Owner

_NAMES_LISTED_PER_SECOND = 2000


class Dispatcher:
    def __init__(self, node: Node, is_dead: Callable[[Owner], bool]) -> None:
        launch, start, rank = node.launch, node.start, node.rank
        self._folder, self._rebalance = launch.folder, launch.job.rebalance
        self._is_dead = is_dead
        self.error_rate = ErrorRate(launch.folder, start.pending, launch.job.max_error_rate)
        self._own = dict.fromkeys(self.error_rate.samples_first(start.share(rank), rank))
        # Each rank starts with the next rank's share, and from the back, which its owner reaches last.
        ranks = len(start.hosts) if self._rebalance else 1
        self._others = [shard for step in range(1, ranks) for shard in reversed(start.share((rank + step) % ranks))]
        self._pending_at_start = set(start.pending)
        self._rows = [shard.rows for shard in launch.folder.plan.shards]
        self._lock = threading.Lock()
        self._holders: dict[int, Owner] = {}  # cached, so that a live owner's claim is read once
        self._granted: dict[int, Owner] = {}  # the claims of this node's replicas
        self._past_orphans: set[Owner] = set()  # replicas that have found no orphan left
        self._taken: set[int] = set()  # by other ranks, as far as is known since the last refresh
        self._next_listing = 0.0
        self.pending = set(start.pending)
        self._fair_share: float = sum(self._rows)
        self.replicas = 1

    def refresh(self, replicas: int, held_elsewhere: set[int]) -> None:
        """`replicas` counts all that may work on this rank's shards."""
        pending = self.pending
        if time.monotonic() >= self._next_listing:
            pending = set(range(len(self._rows))) - (committed := self._folder.committed())
            self._next_listing = time.monotonic() + len(committed) / _NAMES_LISTED_PER_SECOND
        shared = pending if self._rebalance else pending.intersection(self._own)
        with self._lock:
            self.pending, self._taken, self.replicas = pending, held_elsewhere, replicas
            self._holders = {shard: owner for shard, owner in self._holders.items() if shard in pending}
            self._granted = {shard: owner for shard, owner in self._granted.items() if shard in pending}
            self._fair_share = math.ceil(sum(self._rows[shard] for shard in shared) / max(1, replicas))

    def free_shards(self) -> tuple[list[int], list[int]]:
        """Return this rank's own free shards and the others', each in the order in which to take them."""
        deleted = self.pending - self._pending_at_start  # from data/, during this attempt
        return list(filter(self.is_free, self._own)), list(filter(self.is_free, [*self._others, *deleted]))

    def has_free_shards(self) -> bool:
        return any(map(self.is_free, self.pending if self._rebalance else self._own))

    def is_free(self, shard: int) -> bool:
        holder = self._holders.get(shard)
        return shard in self.pending and shard not in self._taken and (holder is None or self._is_dead(holder))

    def request(self, owner: Owner, held_rows: int) -> ShardRequest | None:
        """Return None while the replica holds its share of the remaining rows.

        A new replica first takes the shards of this node's dead replicas, which may hold the row that killed them.
        """
        if owner not in self._past_orphans:
            for shard in filter(self.is_free, list(self._granted)):
                return ShardRequest(orphan=shard)
            self._past_orphans.add(owner)
        return ShardRequest() if held_rows < max(1, self._fair_share) else None

    def claim(self, owner: Owner, shard: int) -> Claim | None:
        with self._lock:
            if not self.is_free(shard):
                return None
            if holder := claims.claim(self._folder, shard, owner, self._is_dead):
                self._holders[shard] = holder
            else:
                self._taken.add(shard)
            if holder != owner:
                return None
            self._granted[shard] = owner
            return Claim(shard, taken_over=shard not in self._own, section=self.error_rate.section_of(shard))

    def held(self) -> list[int]:
        # Without the lock, which a slow claim may hold for longer than the heartbeat can wait.
        return [shard for shard, owner in self._granted.copy().items() if not self._is_dead(owner)]

    def add(self, shard: int) -> None:
        """For a Ray Dataset, whose shards come and go, and which no plan lists."""
        self._fair_share = math.inf
        self.pending.add(shard)

    def remove(self, shard: int) -> None:
        with self._lock:
            self.pending.discard(shard)
            self._taken.discard(shard)
            self._holders.pop(shard, None)
            self._granted.pop(shard, None)
