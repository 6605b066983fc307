"""The end of a run: idle replicas borrow a busy one's calls, and idle nodes go back to Slurm."""

import asyncio
import pickle
from collections import Counter

import pytest
from fake_engine import long_answer_to
from support import STREAMING, questions, unbroken, wait_until

from hpcbatch.engines.registry import make_engine
from hpcbatch.spec.chunks import Chunk
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Problem, Sample, sample_seed
from hpcbatch.store.heartbeats import Counters
from hpcbatch.store.suspects import Suspect
from hpcbatch.worker import lending
from hpcbatch.worker.lending import Borrower, Exchange, OtherReplicas, SpareCalls
from hpcbatch.worker.model.call import Call
from hpcbatch.worker.model.client import ModelClient
from hpcbatch.worker.preparer import Preparer
from hpcbatch.worker.programs.other_model import OtherModel

pytestmark = pytest.mark.lengthy


class Pair:
    """A lender whose engine runs one of 24 answers at a time, and a borrower. Messages are copied."""

    async def start(self, project, monkeypatch, lender_slots=1, borrower_slots=100, **engine):
        project.write(questions(24, **{"TOKENS=60": range(24)}), engine={"name": STREAMING} | engine, shard_rows=24)
        launch = project.create_run()
        self.samples, self.chunks, self.clients, self.engines, self.is_reachable = [], [], [], [], True
        monkeypatch.setenv("FAKE_STEP", "0.004")
        for slots, on_result in ((lender_slots, self.take), (borrower_slots, self.bring)):
            monkeypatch.setenv("FAKE_SLOTS", str(slots))
            self.engines.append(engine := make_engine(launch.job, launch.record.model, "chat", 0))
            await engine.start()
            self.clients.append(
                ModelClient(launch, engine, project.path / f"{len(self.clients)}", Counters(), on_result)
            )
        self.lender = SpareCalls(self.clients[0], self.take)
        self.borrower = Borrower(self.clients[1], OtherReplicas("borrower", self.send))
        rows = Preparer(launch).prepare(0).rows
        self.clients[0].submit(Call(0, row.index, 0, 1, "", row.prompts[0], row.seeds[0], None, []) for row in rows)
        return self

    def take(self, call, result):
        (self.chunks if isinstance(result, Chunk) else self.samples).append(result)

    def bring(self, call, result):
        self.borrower.add_result(call.lender, call, result)

    async def send(self, name, message):
        reply = pickle.dumps(await self.lender.exchange(pickle.loads(pickle.dumps(message))))
        return pickle.loads(reply) if self.is_reachable else None

    async def run(self, until, exchanges=True):
        async with asyncio.timeout(60):
            while not until():
                await asyncio.sleep(0.02)
                for client in self.clients:
                    client.collect_tokens(save=True)
                self.lender.recall_overdue()
                if exchanges:
                    await self.borrower.exchange("lender")

    async def finish(self, exchanges=True):
        for engine in self.engines:
            engine.step = 0
        await self.run(lambda: len(self.samples) >= 24, exchanges)
        texts = {each.row: [*map(int, each.text.split())] for each in self.samples}
        assert texts == {n: long_answer_to(f"Q: question {n} TOKENS=60", sample_seed(0, n, 0)) for n in range(24)}
        assert len(self.samples) == 24
        return sum(engine.steps for engine in self.engines) - 24 * 60  # the tokens that were made twice

    def has_borrowed_tokens(self):
        return any(chunk.row == 23 for chunk in self.chunks)


def test_an_idle_replica_takes_the_calls_that_wait_inside_a_busy_engine(project, monkeypatch):
    async def scenario():
        pair = await Pair().start(project, monkeypatch)
        await pair.run(lambda: len(pair.samples) == 24)
        assert await pair.finish() == 0 and pair.engines[1].steps >= 18 * 60

    asyncio.run(scenario())


@pytest.mark.parametrize(("least_tokens", "moved"), [(100, 12), (100_000, 0)])
def test_running_answers_move_only_from_an_engine_with_many_tokens(project, monkeypatch, least_tokens, moved):
    monkeypatch.setattr(lending, "_LEAST_CONTEXT_TOKENS", least_tokens)

    async def scenario():
        pair = await Pair().start(project, monkeypatch, lender_slots=24)
        await pair.run(lambda: pair.clients[0].context_tokens() > 200, exchanges=False)
        await pair.borrower.exchange("lender")
        assert len(pair.borrower) == moved
        monkeypatch.setattr(lending, "_LEAST_CONTEXT_TOKENS", 100_000)
        assert await pair.finish() == moved, "each loses its latest token"

    asyncio.run(scenario())


def test_a_borrower_returns_what_it_cannot_start(project, monkeypatch):
    async def scenario():
        pair = await Pair().start(project, monkeypatch, borrower_slots=1)
        await pair.run(lambda: len(pair.borrower) > 9)
        await pair.run(lambda: len(pair.borrower) <= 9)
        assert not any(sample.row > 11 for sample in pair.samples[3:])
        assert await pair.finish() == 0

    asyncio.run(scenario())


@pytest.mark.parametrize("fault", ["stops", "dies", "pauses", "loses a reply"])
def test_each_sample_comes_once_whatever_the_borrower_does(project, monkeypatch, fault):
    monkeypatch.setattr(lending, "_SECONDS_PER_LEASE", 0.1 if fault in ("dies", "pauses") else 100)

    async def scenario():
        pair = await Pair().start(project, monkeypatch)
        await pair.run(pair.has_borrowed_tokens)
        borrowed = len(pair.borrower)
        if fault == "loses a reply":
            pair.is_reachable = False
            await pair.borrower.exchange("lender")
            pair.is_reachable = True
        if fault in ("stops", "dies"):
            pair.clients[1].stop()
        if fault == "stops":
            await pair.borrower.stop()
            for _ in range(4):
                await asyncio.sleep(0.02)
                pair.clients[0].collect_tokens(save=False)
            assert 23 not in [call.row for call in pair.lender.spare_calls()], "it may have crashed the borrower"
        if fault == "pauses":
            await pair.run(lambda: not pair.lender.has_loans, exchanges=False)
        twice = await pair.finish(exchanges=fault not in ("stops", "dies"))
        assert fault != "stops" or 0 < twice <= borrowed

    asyncio.run(scenario())


@pytest.mark.cluster
@pytest.mark.slow
def test_other_nodes_share_the_last_shard_and_then_go_back_to_slurm(project, cluster):
    project.env |= {"FAKE_STEP": "0.1", "FAKE_SLOTS": "4", "FAKE_HURRY": str(project.path / "hurry")}
    given = questions(40, **{"TOKENS=100000": [0], "TOKENS=150": range(1, 40)})
    rows = project.write(given, engine=STREAMING, shard_rows=40, timeouts={"idle": 10}, slurm={"gpus_per_node": 1})
    project.cli("submit", "--nodes", 3)
    wait_until(lambda: len(project.events("answer")) == 39, "all other rows")
    assert len(Counter(event["host"] for event in project.events("answer"))) == 3
    job, needed = project.status()["job_id"], {"node1", project.events("begin")[0]["host"]}
    wait_until(lambda: cluster.field(job, "NumNodes") == str(len(needed)), "the job to shrink")
    assert cluster.field(job, "ReqNodes") == "", "after a requeue, any nodes will do"
    cluster.slurm("scancel", "--signal=USR2", job)  # A smaller job still continues.
    project.wait_for_attempt(2)
    (project.path / "hurry").touch()
    project.let_finish(cluster, rows)
    status = project.status()
    assert project.stops() == ["time_limit", "done"] and cluster.field(job, "State") == "COMPLETED"
    assert status["attempts"][0]["gpu_hours"] < 3 * status["attempts"][0]["seconds"] / 3600
    assert 0 < status["idle_gpu_hours"] < status["gpu_hours"] and not status["warnings"]
    assert project.exported() == unbroken(rows) and not list(project.path.glob("slurm_job_*"))


@pytest.mark.slow
@pytest.mark.cluster
def test_a_node_stays_while_its_hook_works_and_where_slurm_refuses_to_shrink(project, cluster):
    hook = (
        "import os, time\ndef post(row):\n    while row['id'] == 1 and not os.path.exists(os.environ['FAKE_GATE']):\n"
    )
    (project.path / "hooks.py").write_text(hook + "        time.sleep(0.1)\n    return row")
    refuse = 'if [ "$1" = update ]; then echo Requested operation is presently disabled >&2; exit 1; fi'
    project.program_stub("scontrol", f'{refuse}; exec {cluster.slurm("which", "scontrol")} "$@"')
    job = {"postprocess": "hooks.py:post", "shard_rows": 1, "rebalance": False, "timeouts": {"idle": 5}}
    rows = project.write(questions(3), slurm={"gpus_per_node": 1}, **job)
    project.cli("submit", "--nodes", 3)
    wait_until(lambda: "The job has to keep node3" in project.logs(), "node3 to leave", 400)
    assert [node["state"] for node in project.status()["nodes"]] == ["working", "working", "left"]
    project.let_finish(cluster, rows)
    [attempt] = project.status()["attempts"]
    assert attempt["gpu_hours"] == pytest.approx(3 * attempt["seconds"] / 3600)


def test_another_models_calls_stay_with_their_borrower_until_it_is_retired():
    async def scenario():
        suspects, results = {}, []

        async def suspects_of(shard):
            return suspects

        async def borrow(name):
            reply = await model.exchange(Exchange(name, "judge", [], [], wanted=100))
            return {call.row: call.max_concurrency for call in reply.calls}

        model = OtherModel(["a", "b"], None, lambda call, result: results.append(result), suspects_of)
        model.submit(Call(0, row, 0, 1, "", Prompt(), None, None, [], "call") for row in range(40))
        of_a, of_b = await borrow("a"), await borrow("b")
        assert len(of_a) > 2 and of_b and sorted([*of_a, *of_b]) == list(range(40))

        # "a" crashes, and comes back holding nothing. The other borrower is not given what may have crashed it.
        poison, suspect, *others = of_a
        suspects |= {poison: Suspect(1, Problem("engine_crash", "it crashed")), suspect: Suspect(2, None)}
        assert await borrow("a") == {suspect: 2} | dict.fromkeys(others)
        assert [(each.row, each.error.kind) for each in results] == [(poison, "engine_crash")]

        await model.retire("a")
        assert await borrow("b") == of_b | {suspect: 2} | dict.fromkeys(others)
        assert await borrow("a") == {}

    asyncio.run(scenario())


def test_no_call_goes_to_a_borrower_that_has_stopped_or_is_being_retired():
    async def scenario():
        storage_answers = asyncio.Event()

        async def suspects_of(shard):
            await storage_answers.wait()
            return {}

        def submit(rows):
            model.submit(Call(0, row, 0, 1, "", Prompt(), None, None, [], "call") for row in rows)

        async def borrow(name):
            return sorted(call.row for call in (await model.exchange(Exchange(name, "judge", [], [], 100))).calls)

        model = OtherModel(["a", "b", "c"], None, lambda call, result: None, suspects_of)
        submit(range(30))
        late, retiring = asyncio.create_task(borrow("a")), asyncio.create_task(model.retire("a"))
        await asyncio.sleep(0)
        storage_answers.set()
        await retiring
        of_c = await borrow("c")
        assert await late == [] and sorted(await borrow("b") + of_c) == list(range(30))

        done = [Sample(row, 0, call="call") for row in of_c]
        await model.exchange(Exchange("c", "judge", done, [], has_stopped=True))
        await borrow("b")
        submit(range(30, 60))
        assert set(await borrow("b")) >= set(range(30, 60))

    asyncio.run(scenario())


def test_a_lender_that_stops_gets_the_borrowers_latest_tokens(project, monkeypatch):
    async def scenario():
        pair = await Pair().start(project, monkeypatch)
        await pair.run(lambda: len(pair.borrower))
        async with asyncio.timeout(60):
            while pair.engines[1].steps < 10 * len(pair.borrower):
                await asyncio.sleep(0.001)
        pair.clients[1].collect_tokens(save=False)
        pair.clients[0].stop()
        pair.lender.is_open = False
        for _ in range(2):
            await pair.borrower.exchange(None)
        assert pair.has_borrowed_tokens() and not pair.lender.has_loans

    asyncio.run(scenario())


def test_a_probe_goes_before_the_calls_that_wait(project, monkeypatch):
    async def scenario():
        pair = await Pair().start(project, monkeypatch, max_in_flight=2)
        await pair.clients[0].check_engine(Prompt([{"role": "user", "content": "hello"}]), 0, is_in_doubt=True)
        assert len(pair.samples) <= 2
        assert await pair.finish(exchanges=False) == 0

    asyncio.run(scenario())
