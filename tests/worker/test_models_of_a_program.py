"""A program with a second model: its GPUs, its faults, and stops, under real Ray and on the test cluster."""

import json

import pytest
from fake_engine import long_answer_to
from support import FAKE, STREAMING, questions, wait_until

import hpcbatch
from hpcbatch.spec.layout import fit_job, requested_gpus

PROGRAM = """
import asyncio, os, hpcbatch

async def solve(row, llm):
    while "TOKENS" in row["q"] and not os.path.exists("gate"):
        await asyncio.sleep(0.1)
    answer = await llm.chat(f"row {row['id']}")
    try:
        verdict = (await llm["judge"].chat(row["q"], seed=1)).text
    except hpcbatch.CallError as error:
        verdict = error.kind
    return {"answer": answer.text.partition(" #")[0], "verdict": verdict}
"""


def write(project, rows, judge=None, **settings):
    (project.path / "solve.py").write_text(PROGRAM)
    models = {"judge": {"model": "other"} | (judge or {})}
    return project.write(rows, prompt=None, program="solve.py:solve", models=models, **settings)


def expected(rows):
    def verdict(prompt):
        tokens = " ".join(map(str, long_answer_to(prompt, 1)))
        return "engine_crash" if "CRASH" in prompt else tokens or f"{prompt[::-1]} #1"

    return [(row["id"], f"row {row['id']}"[::-1], verdict(row["q"]), 2, None) for row in rows]


def found(project):
    return [(row["id"], row["answer"], row["verdict"], row["num_calls"], row["error"]) for row in project.exported()]


def job(engine, **others):
    models = {name: {"model": name, "engine": each} for name, each in others.items()}
    return hpcbatch.Job(input="a", output="b", model="m", program="a.py:f", engine=engine, models=models)


def share(part):
    return {"name": "vllm", "args": {"gpu_memory_utilization": part}}


SERVER = {"name": "openai", "url": "http://localhost/v1"}


@pytest.mark.parametrize(
    ("engine", "others", "least", "division"),
    [
        ({}, {"judge": {}}, 2, "0 1 2 3 judge:4 judge:5 judge:6 judge:7"),
        ({}, {"judge": {"tp": 2, "dp": 2}}, 5, "0 1 2 3 4 5 judge:67"),
        ({"tp": 4}, {"judge": {"tp": 2}, "far": SERVER}, 6, "0123 judge:45 judge:67 far:"),
        (SERVER, {"judge": {"name": "vllm", "tp": 4}}, 4, " judge:0123 judge:4567"),
        (share(0.4) | {"tp": 4}, {"judge": share(0.5) | {"tp": 4}}, 4, "0123 4567 judge:0123 judge:4567"),
        (share(0.9) | {"tp": 4}, {"judge": share(0.5) | {"tp": 4}}, 8, "0123 judge:4567"),
        ({"tp": 4, "dp": 2}, {"a": share(0.4) | {"tp": 4}, "b": share(0.4) | {"tp": 4}}, 12, "0123 a:4567 b:4567"),
    ],
)
def test_how_a_nodes_gpus_are_divided(engine, others, least, division):
    placements = fit_job(job(engine, **others), 2, 8).placements(1)
    words = [(each.model and f"{each.model}:") + "".join(map(str, each.gpus)) for each in placements]
    assert " ".join(words) == division and requested_gpus(job(engine, **others)) == least


def test_every_model_is_checked_and_is_part_of_the_work(project):
    with pytest.raises(hpcbatch.JobError, match=r"take 6 GPUs \(m 4, judge 2\), and it has 4"):
        fit_job(job({"tp": 4}, judge={"tp": 2}), 2, 4)
    for judge, message in [
        ({"samplng": {}}, "Unknown key 'models.judge.samplng'. Did you mean 'sampling'"),
        ({"sampling": {"regex": "a"}}, "models.judge: The fake_engine:FakeEngine engine cannot do 'regex'"),
        ({"engine": "transformers", "model": "./absent"}, "models.judge: .*absent"),
    ]:
        write(project, questions(2), judge)
        with pytest.raises(hpcbatch.JobError, match=message):
            project.create_run()
    write(project, questions(2), {"sampling": {"temperature": 0}}, sampling={"seed": 3, "top_k": 5})
    own = project.create_run().for_model("judge").job
    assert (own.model, own.engine.name, own.sampling.seed, own.sampling.top_k) == ("other", FAKE, 3, None)
    write(project, questions(2), {"sampling": {"temperature": 1}}, sampling={"seed": 3, "top_k": 5})
    with pytest.raises(hpcbatch.JobError, match=r"models\.judge\.sampling\.temperature was 0\.0, and is now 1\.0"):
        project.create_run()


@pytest.mark.ray
@pytest.mark.slow
def test_a_judge_on_its_own_gpus_outlasts_a_poison_row_and_a_stop(project):
    project.env |= {"CUDA_VISIBLE_DEVICES": "4,5,6", "FAKE_STEP": "0.05", "FAKE_HURRY": str(project.path / "hurry")}
    judge = {"engine": {"name": STREAMING, "tp": 2, "max_in_flight": 2}}
    rows = write(project, questions(12, CRASH=[1], **{"TOKENS=9000": [11]}), judge, shard_rows=12)
    checked = json.loads(project.cli("check", "--json", "--gpus-per-node", 3))["models"]
    assert checked == {
        "judge": {"model": "other", "engine": STREAMING, "replicas": 1, "tp": 2, "pp": 1, "gpus": [1, 2]}
    }
    process = project.start("run")
    project.wait_for_rows(11)
    project.open_gate()  # Suspects would have waited for the long answer to leave the engine.
    wait_until(lambda: project.status()["generated_tokens"] > 100, "saved tokens")
    wait_until(lambda: "'judge' is the bottleneck" in project.cli("status", "out"), "the bottleneck to be named")
    process.terminate()
    project.finish(process, code=75)
    (project.path / "hurry").touch()
    project.cli("run")
    assert found(project) == expected(rows)
    assert {event["gpus"] for event in project.events("start")} == {"4", "5,6"}
    assert sum(event["prompt"].startswith("row") for event in project.events("answer")) == 12
    assert project.events("begin")[-1]["saved"] > 30
    project.assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.cluster
def test_two_models_through_a_time_limit_and_a_dead_node(project, cluster):
    project.env |= {"FAKE_DELAY": "2", "FAKE_HURRY": str(project.path / "hurry")}
    engine = {"name": FAKE, "max_in_flight": 4}
    rows = write(project, questions(1500), {"engine": engine}, engine=engine, timeouts={"silence": 10})
    project.cli("submit", "--nodes", 2, "--time", 2)
    project.wait_for_attempt(2)
    wait_until(lambda: any(project.out.glob("work/*/*.1-1-1-*.journal")), "a journal of the second node's")
    # A requeued job may get other nodes, and then node2 may be the head.
    cluster.call(
        "kill-node", json.loads(next(project.out.glob("launches/*/attempt-*1/start.json")).read_text())["hosts"][1]
    )
    (project.path / "hurry").touch()
    project.cli("status", "out", "--watch")
    assert project.stops()[0] == "time_limit" and project.stops()[-1] == "done", project.logs()
    assert found(project) == expected(rows) and "exactly once" in project.cli("verify", "out")
    assert len(project.events("answer")) < 2 * len(rows) + 30
    cluster.wait_until_idle()
    project.assert_nothing_is_left()
