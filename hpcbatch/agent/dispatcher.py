"""Decides which shards this node's replicas may claim."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal

from hpcbatch.agent.peers import Peers
from hpcbatch.agent.protocol import Claim
from hpcbatch.store import claims
from hpcbatch.store.attempts import Start
from hpcbatch.store.claims import Owner
from hpcbatch.store.folder import RunFolder

_NAMES_LISTED_A_SECOND = 2000


class Dispatcher:
    def __init__(
        self,
        folder: RunFolder,
        start: Start,
        rank: int,
        peers: Peers,
        is_dead: Callable[[Owner], bool],
        rebalance: bool,
        section_of: Callable[[int], int],
    ) -> None:
        self._section_of = section_of
        self._folder = folder
        self._start = start
        self._rank = rank
        self._peers = peers
        self._is_dead = is_dead
        self._rebalance = rebalance
        self._own = set(start.share(rank))
        self._rows = [shard.rows for shard in folder.plan.shards]
        self._lock = threading.Lock()
        self._holders: dict[int, Owner] = {}  # as last seen, so that a living owner's claim is read once
        self._granted: dict[int, Owner] = {}
        self._held_elsewhere: set[int] = set()
        self._next_listing = 0.0
        self.pending = set(start.pending)
        self._fair_share = sum(self._rows)

    def refresh(self, own_replicas: int) -> None:
        pending = self.pending
        if time.monotonic() >= self._next_listing:
            pending = set(range(len(self._rows))) - (committed := self._folder.committed())
            self._next_listing = time.monotonic() + len(committed) / _NAMES_LISTED_A_SECOND
        mine = pending if self._rebalance else pending & self._own
        replicas = self._peers.active_replicas() if self._rebalance else own_replicas
        with self._lock:
            self.pending, self._held_elsewhere = pending, self._peers.held_by_others(self._rank)
            self._holders = {shard: owner for shard, owner in self._holders.items() if shard in pending}
            self._granted = {shard: owner for shard, owner in self._granted.items() if shard in pending}
            self._fair_share = math.ceil(sum(self._rows[shard] for shard in mine) / max(1, replicas))

    def claim(self, owner: Owner, held_rows: int, shard: int) -> Claim | Literal["skip", "wait"]:
        with self._lock:
            if not self._is_free(shard):
                return "skip"
            return "wait" if self._has_its_share(held_rows) else self._try(owner, shard) or "skip"

    def take_over(self, owner: Owner, held_rows: int, orphans_only: bool) -> Claim | None:
        with self._lock:
            if not orphans_only and self._has_its_share(held_rows):
                return None
            for shard in list(self._granted) if orphans_only else self._walk():
                if self._is_free(shard) and (claim := self._try(owner, shard)):
                    return claim
            return None

    def held(self) -> list[int]:
        # Without the lock, which a slow claim may hold for longer than the heartbeat can wait.
        return [shard for shard, owner in self._granted.copy().items() if not self._is_dead(owner)]

    def _has_its_share(self, held_rows: int) -> bool:
        return held_rows >= max(1, self._fair_share)

    def _walk(self) -> Iterator[int]:
        yield from self._start.share(self._rank)
        if self._rebalance:
            ranks = len(self._start.hosts)
            # Each rank starts at another neighbour, and from the end that its owner reaches last.
            for rank in ((self._rank + step) % ranks for step in range(1, ranks)):
                yield from reversed(self._start.share(rank))
        yield from self.pending.difference(self._start.pending)  # deleted from data/ meanwhile

    def _is_free(self, shard: int) -> bool:
        holder = self._holders.get(shard)
        is_open = shard in self.pending and shard not in self._held_elsewhere
        return is_open and (holder is None or self._is_dead(holder))

    def _try(self, owner: Owner, shard: int) -> Claim | None:
        if holder := claims.claim(self._folder, shard, owner, self._is_dead):
            self._holders[shard] = holder
        if holder != owner:
            return None
        self._granted[shard] = owner
        return Claim(shard, taken_over=shard not in self._own, section=self._section_of(shard))
