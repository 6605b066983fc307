"""Claims, journals and commits, under a fault at every file operation and under random interleavings."""

import contextlib
import errno
import itertools
import json
import os
import pickle
import random
import shutil
import threading

import pytest
from faults import Fault, Killed, before_each_operation
from hypothesis import given, settings
from hypothesis import strategies as st
from support import questions

from hpcbatch.agent.protocol import Claim
from hpcbatch.spec.results import Sample
from hpcbatch.store import claims, files, journal, verify
from hpcbatch.store.claims import Owner
from hpcbatch.store.commit import clean_up_finished
from hpcbatch.worker.preparer import Preparer
from hpcbatch.worker.writer import ShardWriter


class Bench:
    """One shard of four rows, and owners that work on it as a replica does."""

    def __init__(self, project):
        project.write(questions(4), shard_rows=4)
        self.launch = project.create_run()
        self.folder = self.launch.folder
        self.prepared = pickle.dumps(Preparer(self.launch).prepare(0))
        self.reset()

    def reset(self):
        for folder in (self.folder.data, self.folder.work, self.folder.receipts, self.folder.answers):
            shutil.rmtree(folder)
        self.folder.make_subfolders()
        self.saved, self.redone = set(), set()

    def work(self, serial):
        owner = Owner(1, 0, 0, serial)
        if claims.claim(self.folder, 0, owner, lambda other: True) != owner:
            return
        shard = pickle.loads(self.prepared)
        writer = ShardWriter(self.launch, owner, Claim(0, False), shard, hash_of=None)
        for row in shard.rows:
            if row.missing_samples():
                self.redone |= self.saved & {row.index}
                padding = "x" * 9000 * (row.index % 2)  # A large sample is read back from its journal.
                writer.add(Sample(row.index, 0, f"row {row.index} by {serial}{padding}", "stop", 1, 1))
                if row.index == 1:
                    writer.save()
                    self.saved |= {0, 1}
        writer.commit()

    def assert_absent_or_whole(self):
        assert os.listdir(self.folder.data) in ([], ["00000.jsonl"])
        if self.folder.committed():
            assert verify.verify(self.folder).ok
            rows = [json.loads(line) for line in self.folder.shard_file(0).read_text().splitlines()]
            assert [row["generated_text"].partition(" by")[0] for row in rows] == [f"row {i}" for i in range(4)]

    def work_with(self, fault, serial, hard_links):
        with before_each_operation(fault, hard_links), contextlib.suppress(Killed, OSError):
            self.work(serial)
        self.assert_absent_or_whole()


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("kill", [True, False])
@pytest.mark.lengthy
def test_a_fault_at_every_operation_and_again_during_recovery(project, monkeypatch, kill, hard_links):
    monkeypatch.setattr(files, "_retry_seconds", 0)
    bench = Bench(project)
    for first in itertools.count():
        for second in itertools.count():
            bench.reset()
            bench.work_with(fault := Fault(first, kill), 0, hard_links)
            bench.work_with(recovery_fault := Fault(second, kill), 1, hard_links)
            bench.work_with(Fault(10**6, kill), 2, hard_links)
            assert bench.folder.committed() == {0} and not bench.redone, (first, second)
            clean_up_finished(bench.folder)
            assert not os.listdir(bench.folder.work)
            if not recovery_fault.struck:
                break
        if not fault.struck:
            break
    assert first > 20, "the faults reached the whole path"


def test_one_io_error_at_any_operation_costs_the_owner_nothing(project):
    bench = Bench(project)
    for number in itertools.count():
        bench.reset()
        with before_each_operation(fault := Fault(number, kill=False)):
            bench.work(0)
        bench.assert_absent_or_whole()
        assert bench.folder.committed() == {0}, number
        if not fault.struck:
            break
    assert number > 20, "the faults reached the whole path"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EACCES])
def test_a_fault_that_will_not_pass_is_not_tried_again(code):
    tries = []

    def fail():
        tries.append(code)
        raise OSError(code, "injected")

    with pytest.raises(OSError, match="injected"):
        files.retrying(fail)()
    assert tries == [code]


def interleave(seed, works, hard_links, kill_chance=0.0):
    """Runs the functions on threads, one file operation at a time, in a seeded order."""
    chance = random.Random(seed)
    turns = {index: threading.Semaphore(0) for index in range(len(works))}
    paused, local, errors = threading.Semaphore(0), threading.local(), []

    def hook(name, real, args):
        if hasattr(local, "index"):
            paused.release()
            turns[local.index].acquire()
            local.dead = local.dead or (local.index > 0 and chance.random() < kill_chance)
            if local.dead:
                raise Killed

    def run(index):
        turns[index].acquire()
        local.index, local.dead = index, False
        try:
            works[index]()
        except Killed:
            pass
        except Exception as error:
            errors.append(error)
        del turns[index]
        paused.release()

    with before_each_operation(hook, hard_links):
        for index in list(turns):
            threading.Thread(target=run, args=(index,), daemon=True).start()
        current = None
        while turns:
            if current not in turns or chance.random() < 0.3:
                current = chance.choice(sorted(turns))
            turns[current].release()
            paused.acquire()
    assert errors == []


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.lengthy
def test_overlapping_owners_publish_one_whole_result(project, hard_links):
    bench = Bench(project)
    for seed in range(200):
        bench.reset()
        interleave(seed, [lambda serial=serial: bench.work(serial) for serial in range(3)], hard_links, 0.01)
        bench.assert_absent_or_whole()
        published = files.read(bench.folder.shard_file(0))
        bench.work_with(Fault(10**6, False), 3, hard_links)
        assert bench.folder.committed() == {0}
        assert published in (None, bench.folder.shard_file(0).read_bytes()), "a commit is final"


@pytest.mark.parametrize("abandoned", [False, True])
def test_one_of_several_claimants_gets_the_shard(project, abandoned):
    bench = Bench(project)
    dead = Owner(0, 0, 0, 0)
    for seed in range(100):
        bench.reset()
        if abandoned:
            claims.claim(bench.folder, 0, dead, lambda other: False)
        won = []

        def claim(owner, won=won):
            won.append(claims.claim(bench.folder, 0, owner, dead.__eq__) == owner)

        interleave(seed, [lambda rank=rank: claim(Owner(1, 0, rank, 0)) for rank in range(3)], hard_links=True)
        assert sorted(won) == [False, False, True]


def test_a_commit_syncs_in_the_order_that_a_power_cut_needs(project):
    bench = Bench(project)
    steps = []

    def note(name, real, args):
        if name in ("fsync", "link", "rename", "unlink"):
            path = os.readlink(f"/proc/self/fd/{args[0]}") if name == "fsync" else str(args[-1])
            steps.append(f"{name} {os.path.relpath(path, project.out).partition('.')[0]}")

    with before_each_operation(note):
        bench.work(0)
    wanted = [
        "fsync work/",
        "fsync answers/",
        "rename answers/00000",
        "fsync receipts/",
        "rename receipts/00000",
        "fsync answers",
        "fsync receipts",
        "link data/00000",
        "fsync data",
    ]
    assert [step for step in steps if step in wanted] == wanted
    assert steps.index("fsync data") < max(index for index, step in enumerate(steps) if step.startswith("unlink"))


def test_a_damaged_journal_gives_back_only_whole_records(project):
    bench = Bench(project)
    owner = Owner(1, 0, 0, 0)

    @settings(derandomize=True, database=None, deadline=None, max_examples=150)
    @given(st.lists(st.text(), min_size=1, max_size=5), st.data())
    def check(texts, data):
        bench.reset()
        claims.claim(bench.folder, 0, owner, lambda other: True)
        samples = [Sample(row, 0, text) for row, text in enumerate(texts)]
        own = journal.Journal(bench.folder, 0, owner, 0)
        own.append([*map(journal.encode, [*samples, journal.Summary(len(samples))])])
        [path] = bench.folder.shard_work(0).glob("*.journal")
        whole = path.read_bytes()
        cut = data.draw(st.integers(0, len(whole)))
        path.write_bytes(whole[:cut] + bytes(data.draw(st.integers(0, 3))))
        assert journal.summarise(bench.folder, 0, 0).rows in (0, len(samples))
        own.append([*map(journal.encode, [Sample(99, 0, "after the tear"), journal.Summary(99)])])
        own.close()
        with path.open("ab") as file:
            file.write(b"\n" + b"a long torn record" * data.draw(st.sampled_from([0, 5000])))
        assert journal.summarise(bench.folder, 0, 0).rows == 99

        *kept, last = (each for each, _ in journal.recover(bench.folder, 0) if isinstance(each, Sample))
        assert kept == samples[: len(kept)] and len(kept) >= whole[:cut].count(b"\n") - 1
        assert last.text == "after the tear"
        assert not list(journal.recover(bench.folder, 0, since_epoch=1))

    check()


def test_a_link_whose_reply_was_lost_still_counts_as_ours(tmp_path, monkeypatch):
    def link_twice(source, target, real=os.link):
        real(source, target)
        real(source, target)

    monkeypatch.setattr(os, "link", link_twice)
    assert files.create(tmp_path / "claim", b"a") and not files.create(tmp_path / "claim", b"b")
    assert os.listdir(tmp_path) == ["claim"] and (tmp_path / "claim").read_bytes() == b"a"
