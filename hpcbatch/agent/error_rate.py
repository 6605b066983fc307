"""Decides when a run has too many error rows, without being misled by bad rows that lie together."""

import random
from collections import Counter

from hpcbatch.store import verdict
from hpcbatch.store.attempts import Stop
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.heartbeats import Counters

SECTIONS = 8
ROWS_BEFORE_JUDGING = 200
_ROWS_TO_JUDGE_A_SECTION = 10


class ErrorRate:
    """The pending shards are cut into sections, in input order, and each section's errors are counted apart."""

    def __init__(self, folder: RunFolder, pending: list[int], limit: float) -> None:
        self._folder, self._limit, plan = folder, limit, folder.plan
        self._sections = {shard: n * SECTIONS // len(pending) for n, shard in enumerate(sorted(pending))}
        self._rows: Counter[int] = Counter()
        for shard, section in self._sections.items():
            self._rows[section] += plan.shards[shard].rows

    def section_of(self, shard: int) -> int:
        return self._sections.get(shard, 0)

    def samples_first(self, share: list[int], rank: int) -> list[int]:
        """Return the share with one random shard of each section in front, so that all sections are seen early."""
        if len(share) <= SECTIONS or self._limit >= 1:
            return share
        chosen = {self.section_of(shard): shard for shard in random.Random(rank).sample(share, len(share))}
        samples = [chosen[section] for section in sorted(chosen, key=lambda section: (section - rank) % SECTIONS)]
        return samples + [shard for shard in share if shard not in samples]

    def is_high(self, counters: Counters) -> bool:
        return counters.started >= ROWS_BEFORE_JUDGING and counters.failed > self._limit * counters.started

    def check(self, counters: Counters, failed_in_run: int = 0) -> Stop | None:
        """Stop a run that has passed the limit, or is bound to: most sections are over it, and so is their sum."""
        if not self.is_high(counters):
            return None
        rates = {
            section: counters.failed_by_section.get(section, 0) / started
            for section, started in counters.started_by_section.items()
            if started >= min(_ROWS_TO_JUDGE_A_SECTION, max(1, self._rows[section]))
        }
        is_widespread = sum(rate > self._limit for rate in rates.values()) > SECTIONS / 2
        expected = sum(rate * self._rows[section] for section, rate in rates.items()) if is_widespread else 0
        if max(counters.failed, failed_in_run, expected) <= self._limit * self._folder.plan.rows:
            return None
        cause = verdict.explain_errors(
            self._folder, counters.failed, counters.started, self._limit, counters.errors, counters.examples
        )
        return Stop("failed", f"{cause}\n{verdict.how_to_accept(self._folder)}")
