"""The decisions of a rank, one at a time, with a clock that the test winds."""

import itertools
import os

import msgspec
import pytest
from msgspec import structs
from support import FAKE, questions

import hpcbatch
from hpcbatch.agent.clock import AwakeClock
from hpcbatch.agent.context import Node
from hpcbatch.agent.continuation import close_attempt, open_attempt
from hpcbatch.agent.dispatcher import Dispatcher
from hpcbatch.agent.peers import Peers
from hpcbatch.agent.protocol import Claim, ShardRequest
from hpcbatch.agent.replicas.followers import Followers
from hpcbatch.agent.replicas.restarts import RestartBudget
from hpcbatch.agent.replicas.supervisor import ReplicaSupervisor
from hpcbatch.slurm import liveness
from hpcbatch.store import claims
from hpcbatch.store.attempts import Attempt, Start, Stop
from hpcbatch.store.claims import Owner
from hpcbatch.store.heartbeats import Counters, Heartbeat
from hpcbatch.store.launches import Process, SlurmJob, add_launch
from hpcbatch.store.suspects import Death, record_death, suspects
from hpcbatch.worker.prepare_stage import bundles

ME = Owner(1, 0, 0, 0)


class ThreeRanks:
    """Nine shards of ten rows, as rank 0 sees them."""

    def __init__(self, project, rebalance=True):
        project.write(questions(90), shard_rows=10, rebalance=rebalance)
        launch = project.create_run()
        self.folder, self.attempt, self.now = launch.folder, launch.attempt(0), 0
        start = Start("", ["a", "b", "c"], 0, list(range(9)))
        self.attempt.begin(start)
        node = Node(launch, self.attempt, start, 0, project.path)
        node.clock = lambda: self.now
        self.peers = Peers(node)
        self.dispatcher = Dispatcher(node, self.peers.is_dead)

    def later(self, seconds, *states, alive=(0,)):
        self.now += seconds
        for rank, state in enumerate(states):
            if state:
                self.attempt.beat(rank, Heartbeat(self.now, "", state, 0, 1, 1, list(alive), Counters(), None, []))
        self.peers.poll()
        self.dispatcher.refresh(self.peers.active_replicas(), self.peers.held_by_others(0))

    def take_all(self):
        own, others = self.dispatcher.free_shards()
        return [shard for shard in own + others if self.dispatcher.claim(ME, shard)]


def test_take_over_starts_at_the_next_rank_from_the_back_even_if_it_still_loads(project):
    ranks = ThreeRanks(project)
    ranks.later(1, "working", "loading", "working")
    assert ranks.take_all() == [0, 3, 6, 7, 4, 1, 8, 5, 2]


def test_a_strict_split_takes_nothing_over(project):
    ranks = ThreeRanks(project, rebalance=False)
    ranks.later(1, "working", "failed", "working")
    assert ranks.take_all() == [0, 3, 6]


def test_a_claim_lapses_after_30_s_of_silence_on_the_readers_clock(project):
    ranks = ThreeRanks(project)
    claims.claim(ranks.folder, 1, Owner(1, 0, 1, 0), lambda owner: False)
    ranks.later(1, "working", "working", "working")
    assert 1 not in ranks.take_all()
    ranks.later(29, "working", None, "working")
    assert ranks.take_all() == []
    ranks.now += 1000  # This process was paused, and has not looked since.
    assert ranks.take_all() == []
    ranks.later(0, "working", None, "working")
    assert ranks.dispatcher.claim(ME, 1) == Claim(1, taken_over=True)


def test_a_replica_is_dead_as_soon_as_its_rank_says_so(project):
    ranks = ThreeRanks(project)
    ranks.later(1, "working", "working", "left", alive=())
    assert ranks.peers.is_dead(Owner(1, 0, 1, 0)) and ranks.peers.is_dead(Owner(1, 0, 2, 5))
    assert not ranks.peers.is_dead(Owner(1, 0, 1, 1)), "it started after that heartbeat"


def test_a_replica_holds_no_more_than_its_share_of_what_remains(project):
    ranks = ThreeRanks(project)
    ranks.later(1, "working", "loading", "working")
    assert ranks.dispatcher.request(ME, 29) == ShardRequest() and ranks.dispatcher.request(ME, 30) is None
    ranks.later(1, "working", "failed", "working")
    assert ranks.dispatcher.request(ME, 30) == ShardRequest()
    assert ranks.dispatcher.claim(ME, 3) == Claim(3, taken_over=False, section=2)
    assert ranks.dispatcher.claim(ME, 3) is None, "Ray may deliver a shard twice"


def test_a_new_replica_takes_its_predecessors_shards_first_and_its_siblings_do_not(project):
    ranks, sibling, successor = ThreeRanks(project), ME._replace(serial=1), ME._replace(serial=2)
    assert ranks.dispatcher.request(sibling, 0) == ShardRequest()
    assert ranks.dispatcher.claim(ME, 3) and ranks.dispatcher.claim(ME, 6)
    ranks.later(1, "working", "working", "working", alive=(1,))
    assert ranks.dispatcher.request(sibling, 0) == ShardRequest()
    for shard in (3, 6):
        assert ranks.dispatcher.request(successor, 1000) == ShardRequest(orphan=shard)
        assert ranks.dispatcher.claim(successor, shard)
    assert ranks.dispatcher.request(successor, 0) == ShardRequest()


def test_a_shard_that_was_committed_since_the_last_listing_is_offered_once(project):
    ranks = ThreeRanks(project)
    ranks.folder.shard_file(4).touch()
    assert ranks.dispatcher.is_free(4) and ranks.dispatcher.claim(ME, 4) is None and not ranks.dispatcher.is_free(4)


def test_a_row_is_convicted_only_after_failing_alone_twice_in_a_healthy_engine(project):
    ranks = ThreeRanks(project)
    claims.claim(ranks.folder, 0, ME, lambda owner: False)
    steps = [([1, 2], 1536, False, 192), ([1], 190, True, 23), ([1], 1, False, 1), ([1], 1, True, 1)]
    for serial, (rows, concurrency, probing, allowed) in enumerate(steps):
        record_death(
            ranks.folder, 0, ME._replace(serial=serial), Death(rows, concurrency, probing, "engine_crash", "x")
        )
        assert (suspects(ranks.folder, 0)[1].max_concurrency, suspects(ranks.folder, 0)[1].problem) == (allowed, None)
    record_death(ranks.folder, 0, ME._replace(serial=9), Death([1], 1, True, "engine_hang", "x"))
    assert suspects(ranks.folder, 0)[1].problem.kind == "engine_hang" and not suspects(ranks.folder, 0)[2].problem


def test_poison_rows_cost_no_restarts_but_other_deaths_do():
    budget = RestartBudget(max_restarts=1)
    for poison in range(50):
        for probing in (False, True, True, True):
            budget.died({poison, 999}, probing=probing, answered=not probing, seconds_worked=1)
            assert not budget.is_spent
        budget.excuse(poison)
    budget.died({1}, probing=False, answered=True, seconds_worked=1)
    budget.died({2}, probing=False, answered=True, seconds_worked=7200)
    assert not budget.is_spent, "a long healthy spell wipes the slate"
    budget.died({3}, probing=False, answered=True, seconds_worked=1)
    assert budget.is_spent


@pytest.mark.parametrize(
    ("history", "fails"),
    [
        (["time_limit", None, "node_lost"], True),
        (["time_limit", "terminated", "terminated", "time_limit"], False),
        (["time_limit", "terminated", "time_limit", "time_limit"], True),
        (["time_limit", "time_limit", "progress", "time_limit", "time_limit"], False),
    ],
)
def test_three_fruitless_attempts_not_counting_preemptions(project, history, fails):
    project.write(questions(5))
    launch = project.create_run()
    for number, ending in enumerate([*history, None]):
        attempt = launch.attempt(number)
        attempt.begin(Start("", ["a"], 0, [0, 1]))
        attempt.beat(0, Heartbeat(0, "a", "left", 1, 1, 1, [], Counters(1, int(ending == "progress")), None, []))
        if ending:
            attempt.request_stop(Stop(ending.replace("progress", "time_limit")))
    open_attempt(launch, attempt)
    assert (attempt.stop() and attempt.stop().reason) == ("failed" if fails else None)


def test_a_suspended_job_finds_nobody_overdue(monkeypatch):
    times = iter([0, 1, 2, 7200, 7201])
    monkeypatch.setattr("hpcbatch.agent.clock.time.monotonic", lambda: next(times, 7201))
    clock = AwakeClock()
    assert [clock() for _ in range(4)] == [1, 2, 5, 6]


def test_an_engine_that_cannot_be_killed_gives_up_its_claims_and_its_gpus(project, monkeypatch):
    monkeypatch.setattr("hpcbatch.agent.replicas.supervisor._kill_group", lambda group: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,GPU-b,2,3")
    project.write(questions(5), timeouts={"load": 10}, engine={"name": FAKE, "tp": 2, "dp": 2})
    launch, now = project.create_run(), 0
    launch.record = structs.replace(launch.record, gpus_per_node=4)
    node = Node(launch, launch.attempt(0), Start("", ["a"], 4, []), 0, project.path)
    node.clock = lambda: now
    supervisor = ReplicaSupervisor(node, Followers(node))
    assert supervisor.register(os.getpid(), 1).env["CUDA_VISIBLE_DEVICES"] == "2,3"
    for now, alive in [(11, [0]), (60, [0]), (72, [])]:  # noqa: B007
        assert supervisor.register(os.getpid(), 1) == "wait"
        supervisor.poll()
        assert supervisor.serials() == (1, alive)
    assert "cannot be killed" in supervisor.retirements[0]
    assert supervisor.register(os.getpid(), 1) == "retired"
    assert supervisor.register(os.getpid(), 0).owner.serial == 1


def stand_in(project, monkeypatch, **commands):
    for name, script in commands.items():
        (project.path / name).write_text(f"#!/bin/sh\n{script}\n")
        (project.path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.path}:{os.environ['PATH']}")


@pytest.mark.lengthy
def test_continuation_outlasts_a_controller_that_fails_to_answer(project, monkeypatch):
    busy = "echo 'Socket timed out' >&2; exit 1"
    stand_in(project, monkeypatch, sbatch=busy, scontrol=f"[ -e tried ] && exit; touch tried; {busy}")
    project.write(questions(5))
    launch = project.create_run()
    launch.set_slurm_job(SlurmJob("7", "name"))
    stop = launch.attempt(0).request_stop(Stop("time_limit"))
    assert close_attempt(launch, launch.attempt(0), stop, lambda: False, True) == stop
    assert os.listdir(launch.folder.launches) == ["0001"]


@pytest.mark.parametrize(
    ("listed", "state"), [("7|RUNNING|None|mine|x", "running"), ("7|RUNNING|None|other|x", "stopped"), ("", "stopped")]
)
def test_a_run_on_another_host_ends_with_its_allocation(project, monkeypatch, listed, state):
    stand_in(project, monkeypatch, squeue=f"echo '{listed}'", scancel="exit 1")
    project.write(questions(5))
    first = project.create_run()
    elsewhere = Process("elsewhere", 1, 0, SlurmJob("7", "mine"))
    add_launch(first.folder, msgspec.structs.replace(first.record, launcher=elsewhere))
    run = hpcbatch.Run(project.out)
    assert run.status().state == state
    assert run.cancel() == (state == "running") and not liveness.live_launches(first.folder)


def test_cancel_writes_its_marker_before_it_asks_slurm(project, monkeypatch):
    project.write(questions(5))
    first = project.create_run()
    launch = add_launch(first.folder, first.record)
    launch.set_slurm_job(SlurmJob("7", "mine"))
    stand_in(
        project, monkeypatch, squeue=f"[ -e '{launch.path}/cancelled' ] && echo marked >> asked || echo not >> asked"
    )
    hpcbatch.Run(project.out).cancel()
    assert (project.path / "asked").read_text() == "marked\n"


def test_a_poll_costs_the_same_among_many_ranks_and_still_finds_the_silent(project, monkeypatch):
    ranks, looks, heartbeat = ThreeRanks(project), [], Attempt.heartbeat
    monkeypatch.setattr(Attempt, "heartbeat", lambda self, rank: looks.append(rank) or heartbeat(self, rank))
    ranks.later(1, *["working"] * 200)
    assert len(looks) == 16
    for _ in range(40):
        ranks.later(10, *["working"] * 150, None, *["working"] * 49)
        assert all(ranks.peers.status(rank) in ("starting", "working") for rank in range(200) if rank != 150)
        assert not ranks.peers.is_dead(Owner(1, 0, 199, 0))
    assert len(looks) <= 41 * 16 and ranks.peers.is_dead(Owner(1, 0, 150, 0))


def test_shards_that_a_heartbeat_lists_are_passed_over_until_it_falls_silent(project):
    ranks = ThreeRanks(project)
    ranks.attempt.beat(1, Heartbeat(0, "", "working", 0, 1, 1, [0], Counters(), None, [], held=[1, 7]))
    ranks.later(1, "working", None, "working")
    assert sorted(ranks.take_all()) == sorted(ranks.dispatcher.held()) == [0, 2, 3, 4, 5, 6, 8]
    assert ranks.folder.begun().isdisjoint({1, 7})
    ranks.later(31, "working", None, "working")
    assert ranks.take_all() == [7, 1]


@pytest.mark.parametrize("count", [0, 2, 100, 9000])
def test_bundles_are_few_and_keep_the_shards_order(count):
    own, others = list(range(count)), list(range(-1, -5000, -1))
    rows = bundles(own, others, calls=3)
    assert len(rows) <= 17 * 3 and sorted(itertools.chain(*rows)) == sorted(own + others)
    assert [row[0] for row in rows[:3]] == [*own, *others][:3] and [row[0] for row in rows[-3:]] == others[:3]
