"""Finds the old sample for each request of a new run, and copies it to the new shard that needs it.

It lists both sides' keys, pairs them, and then goes through the old shards again to hand their samples over.
"""

import contextlib
import functools
import gc
import itertools
import os
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec import structs

from hpcbatch.inputs.planning.pool import in_order
from hpcbatch.reuse.buckets import Buckets
from hpcbatch.reuse.old_run import OldRun
from hpcbatch.reuse.pairing import NEW, OLD, PAIR, Records, make_key, pair
from hpcbatch.reuse.replay import Replayer
from hpcbatch.reuse.rules import UNASKED, Rules
from hpcbatch.spec.plan import Plan, Reuse, checksum, short_key
from hpcbatch.spec.results import STEP, Sample
from hpcbatch.spec.row import Row
from hpcbatch.spec.work import answering_part, work_differences
from hpcbatch.store import answers, files, journal
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, all_launches
from hpcbatch.store.progress import ProgressReader
from hpcbatch.worker.preparer import Preparer

_ROWS_A_WORKER = 20_000
Handed = tuple[dict[int, bytes], Reuse]  # encoded samples by new shard, and their counts


def match(old: RunFolder, new: Launch, workers: int, is_dry: bool = False) -> Plan:
    """Return the new run's plan, with what it reuses. Unless `is_dry`, its folder gets the samples that it keeps."""
    old = run_with_answers(old)
    folder, plan = new.folder, new.folder.plan
    with tempfile.TemporaryDirectory(prefix=files.TEMPORARY_PREFIX, dir=folder.path) as scratch:
        with contextlib.closing(_Shards(old, new, Path(scratch))) as shards:
            counts = _match(shards, min(workers, max(plan.rows, old.plan.rows) // _ROWS_A_WORKER + 1), is_dry)
        if not is_dry:
            _publish(shards.kept, folder)
    # A kept sample may move to another row, whose own seed must not be the same.
    salt = checksum(f"{old.plan.seed_salt}/{plan.seed_salt}".encode())
    return structs.replace(plan, reuse=counts, seed_salt=salt)


def run_with_answers(run: RunFolder) -> RunFolder:
    """A run that --reuse has made, and that never started, leaves the answers with the run before it."""
    while (run.plan.is_draft or not all_launches(run)) and (older := run.reused_run()):
        run = older
    return run


def _match(shards: "_Shards", workers: int, is_dry: bool) -> Reuse:
    new, total, not_kept = shards.new, Reuse(), shards.not_kept.copy()
    old_numbers, new_numbers = range(shards.old_count), range(len(new.folder.plan.shards))
    is_program, olds_listed = bool(new.job.program), 0

    def olds() -> Iterator[Records]:
        nonlocal olds_listed
        for records, reasons in in_order(shards.old_keys, old_numbers, workers):
            not_kept.update(reasons)
            olds_listed += len(records)
            yield records

    def news() -> Iterator[Records]:
        for records in in_order(shards.new_keys, new_numbers, workers):
            total.samples_to_generate += len(records)
            yield records

    shards.pairs = pair(olds(), news(), shards.most_samples, is_program, shards.scratch)
    kept, paired = Buckets(shards.kept), 0
    for encoded, counts in in_order(shards.hand_over, old_numbers, workers):
        for number, data in encoded.items() if is_program or not is_dry else ():
            kept.add(number, data)
        total.samples_reused += counts.samples_reused
        total.samples_continued += counts.samples_continued
        total.steps_reused += counts.steps_reused
        total.dimensions = total.dimensions or counts.dimensions
        not_kept.update(counts.not_kept)
        paired += counts.samples_reused + counts.samples_continued + sum(counts.not_kept.values())
    kept.flush()
    not_kept[UNASKED] += olds_listed - paired
    if is_program:  # So far, each paired run has counted as continued.
        replayed = list(in_order(shards.replay, new_numbers, workers))
        total.samples_reused, total.samples_continued = map(sum, zip(*replayed, strict=True))
    total.samples_to_generate -= total.samples_reused
    total.not_kept = {reason: count for reason, count in not_kept.most_common() if count}
    return total


def _publish(kept: Path, folder: RunFolder) -> None:
    """Several jobs may match at once. They find the same, and the first one's files stay."""
    for path in kept.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    files.sync_folder(kept)
    try:
        kept.rename(folder.reused())
    except OSError:
        if not files.is_listed(folder.reused()):
            raise
        shutil.rmtree(kept)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A shard's rows hold no cycles, and looking through them would take a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Shards:
    """The work on one shard of either run. Each worker process gets a copy."""

    pairs: Buckets

    def __init__(self, old: RunFolder, new: Launch, scratch: Path) -> None:
        self.new, self.scratch, self.kept = new, scratch, scratch / "kept"
        self.old_count, self.most_samples = 0, new.folder.plan.rows * new.job.sampling.n
        self.not_kept = Counter[str]()
        for last in all_launches(old)[-1:]:
            if reason := _why_nothing_holds(last, new):
                self.not_kept[reason] = ProgressReader(old).read().samples_done
                continue
            self._old, self._rules = OldRun(last), Rules.between(last, new)
            self._was_program, self.old_count = bool(last.job.program), len(old.plan.shards)
            self.most_samples = max(self.most_samples, old.plan.rows * last.job.sampling.n)

    @functools.cached_property
    def _preparer(self) -> Preparer:
        return Preparer(self.new)

    @functools.cached_property
    def _replayer(self) -> Replayer:
        return Replayer(self.new)

    def close(self) -> None:
        for name in vars(self).keys() & {"_preparer", "_replayer"}:
            getattr(self, name).close()

    def _units(self, shard: int, not_kept: Counter[str]) -> list[list[Sample]]:
        """Return what is paired as one: a sample, or the calls of one run of a program. It is the same each time."""
        if (samples := self._old.whole(shard)) is None:
            if not (path := self.scratch / f"{shard}.zst").exists():
                path.write_bytes(b"".join(answers.encode(self._old.samples(shard, not_kept))))
            samples = list(answers.read(path))
        if not self._was_program:
            return [[sample] for sample in samples]
        runs = defaultdict(list)
        for call in samples:
            runs[call.row, call.number].append(call)
        return list(runs.values())

    @_without_garbage_collection()
    def old_keys(self, shard: int) -> tuple[Records, Counter[str]]:
        units = self._units(shard, not_kept := Counter[str]())
        keys = map(_keys_of_run if self._was_program else _keys_of_sample, units)
        return np.array([(*own, shard, position) for position, own in enumerate(keys)], OLD), not_kept

    def _program_rows(self, shard: int) -> list[Row]:
        return [row for row in self._preparer.read(shard)[0] if row.program_input is not None]

    @_without_garbage_collection()
    def new_keys(self, shard: int) -> Records:
        records = []
        if self.new.job.program:
            firsts = self._replayer.first_misses(rows := self._program_rows(shard), {})
            for row in rows:
                for number in range(row.num_samples):
                    keys = row.program_key, short_key(firsts.get((row.index, number), "").encode())
                    records.append((*(make_key(key, number) for key in keys), shard, row.index, row.num_samples, 0))
            return np.array(records, NEW)
        hash_of = self._preparer.media.hash_of
        for row in self._preparer.read(shard)[0]:
            for number, prompt in enumerate(row.prompts):
                if request := hash_of(prompt) if prompt.attachments else prompt.hash:
                    limit = min(prompt.max_tokens or 0, 2**63 - 1)
                    records.append((make_key(request, number), 0, shard, row.index, row.num_samples, limit))
        return np.array(records, NEW)

    @_without_garbage_collection()
    def hand_over(self, shard: int) -> Handed:
        pairs, counts = np.frombuffer(self.pairs.read(shard), PAIR).tolist(), Reuse()
        units, handed = self._units(shard, Counter()) if pairs else [], defaultdict(list)
        for _, position, (key, second_key, target, row, count, limit) in pairs:
            if self._was_program:
                counts.samples_continued += 1
                for call in filter(self._rules.keeps_call, units[position]):
                    counts.steps_reused += call.finish_reason == STEP
                    keys = make_key(key, -call.number), make_key(second_key, -call.number)
                    details = call.details and structs.replace(call.details, run_keys=keys)
                    handed[target].append(structs.replace(call, row=row, of=count, details=details))
            elif isinstance(sample := self._rules.judge(units[position][0], limit or None), str):
                counts.not_kept[sample] = counts.not_kept.get(sample, 0) + 1
            else:
                handed[target].append(structs.replace(sample, row=row, of=count, max_tokens=limit or None))
                if sample.is_unfinished:
                    counts.samples_continued += 1
                else:
                    counts.samples_reused += 1
                if sample.details and sample.details.embedding and not self.new.folder.plan.is_batch:
                    counts.dimensions = len(sample.details.embedding) // 4
        return {target: b"".join(map(journal.encode, samples)) for target, samples in handed.items()}, counts

    def replay(self, shard: int) -> tuple[int, int]:
        """Return how many runs of the program need no model, and how many others get some way without one."""
        saved = {(call.row, call.number, call.call): call for call in answers.read(self.kept / f"{shard}.zst")}
        misses = self._replayer.first_misses(rows := self._program_rows(shard), saved)
        with_calls = {key[:2] for key in saved}
        return sum(row.num_samples for row in rows) - len(misses), len(with_calls & misses.keys())


def _why_nothing_holds(old: Launch, new: Launch) -> str | None:
    if bool(old.job.program) != bool(new.job.program):
        return "only one of the two jobs has a program"
    differences = work_differences(*(answering_part(each.folder.manifest.work) for each in (old, new)))
    return None if new.job.models else "; ".join(differences)


def _keys_of_sample(unit: list[Sample]) -> tuple[int, int]:
    return make_key(unit[0].request or "", unit[0].number), 0


def _keys_of_run(calls: list[Sample]) -> tuple[int, ...]:
    """A run is known by its row's values, and else by its first call. An unfinished call does not carry those."""
    known = (call.details.run_keys for call in calls if call.details and call.details.run_keys)
    keys = next(itertools.chain(known, [(0, short_key(calls[0].call.encode()))]))
    return tuple(make_key(key, calls[0].number) for key in keys)
