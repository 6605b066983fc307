"""Programs in their real processes, beside a real replica."""

import asyncio
import dataclasses
import functools
import json
import re
import threading
from collections import Counter

import pytest
from fake_engine import Echo, Streaming, describe, long_answer_to
from support import ECHO, MODEL, STREAMING, data_uri, picture, questions, running_replica

import hpcbatch
from hpcbatch.launch.retry import begin_retry
from hpcbatch.store.epochs import Retry
from hpcbatch.worker.programs.steps import StepIdentities

pytestmark = pytest.mark.lengthy
HEAD = """import asyncio, ctypes, json, os, re, sys, time, hpcbatch
def tool(*words):
    with open("steps.log", "a") as log:
        log.write(json.dumps(words) + "\\n")
    return {"words": words}
"""


def write(project, source, rows, **settings):
    (project.path / "solve.py").write_text(HEAD + source)
    project.write(rows, **{"program": "solve.py:solve", "prompt": None, "engine": ECHO, "shard_rows": 100} | settings)


def results(project, source, rows, **settings):
    write(project, source, rows, **settings)
    return project.exported(project.run_without_ray(restart=True).path)


def steps_run(project):
    return Counter((project.path / "steps.log").read_text().splitlines())


def line_of(project, text):
    lines = (project.path / "solve.py").read_text().splitlines()
    return f"line {next(number for number, line in enumerate(lines, 1) if text in line)} of the program's file"


def stop_when(project, condition):
    async def scenario():
        async with running_replica(project.create_run(), [0]) as (replica, hand_over):
            await hand_over(0)
            while not condition(replica):
                await asyncio.sleep(0.005)

    asyncio.run(scenario())


KINDS = """
async def slow(word):
    await asyncio.sleep(0)
    return word.upper()

async def solve(row, llm):
    if row["id"] == 1:
        return None
    messages = [{"role": "user", "content": row["q"]}]
    reply = await llm.chat(messages, tools=[{"name": "look"}], max_tokens=1)
    [call] = reply.tool_calls
    result = await llm.step(tool, call.name, call.arguments)
    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    try:
        await llm.chat("REFUSE")
    except hpcbatch.CallError as error:
        kind = error.kind
    parts = [{"type": "image", "image": source} for source in (row["picture"], "red.png")]
    return {
        "last": (await llm.chat(messages)).text,
        "cut": [reply.finish_reason, kind, await llm.step(slow, "a"), (await llm.complete("raw")).text],
        "verdict": (await llm.chat("SAY=no", choice=["yes", "no"])).parsed,
        "seen": (await llm.chat([{"role": "user", "content": parts}], logprobs=0)).logprobs[1]["token"],
    }
"""


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
def test_what_a_program_can_do_with_hooks_around_it(project, output_format):
    (project.path / "red.png").write_bytes(picture("red"))
    (project.path / "hooks.py").write_text(
        "def pre(row):\n    return row | {'q': row['q'].title()}\n"
        "def post(row):\n    return row | {'score': row['num_calls'] + len(row['verdict'])}\n"
    )
    rows = [row | {"picture": data_uri("blue")} for row in questions(2)]
    hooks = {"preprocess": "hooks.py:pre", "postprocess": "hooks.py:post", "keep_columns": ["id"]}
    done, skipped = results(project, KINDS, rows, format=output_format, system="Be {{ id }}.", **hooks)
    assert done == {
        "id": 0,
        "last": 'Be 0. | Question 0 | Be | {"words": ["look", "{}"]}',
        "cut": ["length", "refused", "A", "raw"],
        "verdict": "no",
        "seen": "0.",
        "score": 8,
        "row_index": 0,
        "finish_reason": "length",
        "num_input_tokens": 5,
        "num_generated_tokens": 19,
        "error": None,
        "num_calls": 6,
    }
    assert (skipped["finish_reason"], skipped["error"], skipped["num_calls"]) == ("skipped", None, 0)
    assert describe(Echo.requests[-1].messages[-1]["content"]) == "[blue] [red]"
    status = hpcbatch.Run(project.out).status()
    assert (status.rows_done, status.generated_tokens) == (2, 19) and hpcbatch.Run(project.out).verify().ok
    hpcbatch.Run(project.out).report(project.path / "report.html")
    assert re.search(
        r"(?s)call 1.*llm: Question 0.*call 2.*step tool.*call 3", (project.path / "report.html").read_text()
    )


def test_samples_and_repeated_calls_get_their_own_seeds(project):
    source = """
async def solve(row, llm):
    replies = await asyncio.gather(*(llm.chat("same") for _ in range(3)))
    return {"count": len(replies)}
"""
    for output_format in ("jsonl", "parquet"):
        rows = results(project, source, questions(2), sampling={"n": 2}, output_prefix="a_", format=output_format)
        assert [(row["a_samples"], row["a_num_calls"]) for row in rows] == [([{"count": 3}] * 2, 6)] * 2
        assert len({request.seed for request in Echo.requests}) == 12
        assert hpcbatch.Run(project.out).status().samples_done == 4
        assert hpcbatch.Run(project.out).to_arrow().to_pylist() == rows


REPLAY = """
async def branch(llm, word):
    await asyncio.sleep(0.05 * (word == os.environ["LATE"]))
    reply = await llm.chat(word)
    return [reply.text, await llm.step(lambda: tool(word))]

async def solve(row, llm):
    branches = await asyncio.gather(*(branch(llm, word) for word in ("a", "b", "c", "c")))
    short = await llm.chat("TOKENS=30", max_tokens=2)
    changing = await llm.chat(os.environ["LATE"] + " is late")
    long = await llm.chat("TOKENS=30", seed=5)
    return {"branches": branches[:2], "same": sorted(each[0] for each in branches[2:]), "short": short.text,
            "changing": changing.text, "long": long.text}
"""


def test_a_replay_pays_only_for_what_changed_and_continues_the_unfinished_call(project, monkeypatch):
    monkeypatch.setenv("FAKE_TRACE", project.env["FAKE_TRACE"])
    monkeypatch.setenv("LATE", "a")
    write(project, REPLAY, questions(1), engine=STREAMING)
    generate, held = Streaming.generate, []

    async def pausing(self, request):
        if request.seed != 5:
            return await generate(self, request)
        request.sampling = request.sampling | {"max_tokens": 20}
        held.append(await generate(self, request))
        return await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(Streaming, "generate", pausing)
        stop_when(project, lambda _: held)
    status = hpcbatch.Run(project.out).status()
    assert (status.rows_done, status.samples_done, status.generated_tokens) == (0, 0, 5 * 3 + 2 + 19)
    before = len(project.events("answer"))
    monkeypatch.setenv("LATE", "b")
    project.run_without_ray()
    [resumed] = project.exported()
    assert [event["prompt"] for event in project.events("answer")[before:]] == ["b is late", "TOKENS=30"]
    assert project.events("begin")[-1]["saved"] == 19
    assert steps_run(project) == {'["a"]': 1, '["b"]': 1, '["c"]': 2}
    assert resumed["long"] == " ".join(map(str, long_answer_to("TOKENS=30", 5))) and len(set(resumed["same"])) == 2
    assert [resumed] == results(project, REPLAY, questions(1), engine=STREAMING)


FAULTS = """
def stuck():
    while True: pass  # in a step
def crash():
    ctypes.string_at(0)
async def leave():
    sys.exit(4)

async def solve(row, llm):
    first = await llm.chat(row["q"])
    fault = row["q"].split()[-1]
    if fault == "raises":
        1 / 0
    if fault == "mute":
        raise type("Mute", (Exception,), {"__str__": lambda self: 0})()
    if fault == "loops":
        while True: pass  # on the loop
    if fault == "blocks":
        time.sleep(600)
    if fault == "waits":
        await asyncio.Event().wait()
    if fault == "chatters":
        while True: await llm.chat("again")
    if fault == "exits":
        await asyncio.gather(leave())
    if fault == "dies":
        os._exit(3)
    if fault == "strays":
        await asyncio.to_thread(os._exit, 5)
    if fault == "freezes":
        await llm.step(lambda: 9 ** 9 ** (9 + row["id"]))
    if fault == "misspells":
        await llm.chat("x", temprature=1)
    if fault in ("stuck", "crash"):
        await llm.step(globals()[fault])
    await llm.step(time.sleep, 0.2)
    if fault == "opaque":
        await llm.step(object)
    return {"odd": {"text": first}} if fault == "list" else {"error": 1} if fault == "clashes" else {"done": first.text}
"""


@pytest.mark.parametrize(
    "faults",
    [
        {
            "raises": ("ZeroDivisionError", "1 / 0"),
            "mute": ("Mute", '"Mute"'),
            "loops": ("timeouts.block", "on the loop"),
            "waits": ("timeouts.step", "Event()"),
            "chatters": ("max_calls", '"again"'),
            "exits": ("exit(4)", "sys.exit"),
            "stuck": ("timeouts.step", "in a step"),
            "misspells": ("Did you mean 'temperature'", "temprature"),
            "opaque": ("must fit JSON", "step(object)"),
            "clashes": ("output column", None),
            "dies": ("status 3", None),
            "crash": ("status -11", "string_at"),
        },
        pytest.param(
            {
                "blocks": ("timeouts.block", "sleep(600)"),
                "strays": ("status 5", None),
                "freezes": ("process froze", "9 ** 9"),
            },
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_fault_in_the_program_costs_its_row_and_no_tokens(project, faults):
    rows = questions(30, **{fault: [2 * number] for number, fault in enumerate(faults)})
    limits = {"timeouts": {"block": 2, "step": 8}, "max_calls": 20, "max_error_rate": 1}
    found = {row["q"].split()[-1]: row for row in results(project, FAULTS, rows, **limits)}
    for fault, (cause, code) in faults.items():
        error = found.pop(fault)["error"]
        assert error["kind"] == "program_failed" and cause in error["message"], (fault, error)
        assert not code or line_of(project, code) in error["message"], (fault, error)
    assert [row["done"] for row in found.values()] == [row["q"] for row in found.values()]
    assert set(Counter(request.seed for request in Echo.requests).values()) == {1}


def test_a_retry_replays_the_saved_calls_and_steps(project):
    source = """
async def solve(row, llm):
    texts = [(await llm.chat(row["q"], max_tokens=1)).text, await llm.step(tool, row["id"])]
    return {"text": texts[0] + (await llm.chat(" more")).text if row["id"] else texts[0]}
"""
    assert [bool(row["error"]) for row in results(project, source, questions(2), max_calls=2)] == [False, True]
    write(project, source, questions(2), max_calls=3)
    run = hpcbatch.Run(project.out)
    with pytest.raises(hpcbatch.JobError, match="Use --failed alone"):
        begin_retry(run._folder, project.job, Retry(failed=False, truncated=True, max_tokens=None))
    assert begin_retry(run._folder, project.job, Retry(failed=True, truncated=False, max_tokens=None))
    project.run_without_ray()
    assert [(row["text"], row["num_calls"]) for row in project.exported()] == [("question", 1), ("question more", 2)]
    assert len(Echo.requests) == 1 and set(steps_run(project).values()) == {1}


def test_more_rows_begin_while_steps_wait_up_to_the_limit(project):
    source = """
import threading
together, seen = threading.Barrier(12), []

async def solve(row, llm):
    seen.append(row["id"])
    await llm.chat("first")
    await llm.step(lambda: together.wait(60))
    await llm.chat("second")
    most = len(seen)
    seen.remove(row["id"])
    return {"in_flight": most}
"""
    engine = {"name": ECHO, "max_in_flight": 2}
    rows = results(project, source, questions(36), engine=engine, max_rows_in_flight=12)
    assert max(row["in_flight"] for row in rows) == 12


@dataclasses.dataclass
class Added:
    amount: int


class Taken(Added):
    pass


def test_a_calls_tools_are_sent_as_given_and_slow_runs_are_not_taken_for_a_freeze(project, capfd):
    source = """
import enum
class Unit(str, enum.Enum):
    KM = "km"
everyone = asyncio.Barrier(12)

async def solve(row, llm):
    await llm.chat(Unit.KM, tools=[])
    await llm.chat("own", tools=[{"name": "own", "parameters": {"enum": list(Unit), "default": None}}])
    await everyone.wait()
    time.sleep(0.5)
    return {}
"""
    rows = results(project, source, questions(12), tools=[{"name": "usual"}], timeouts={"block": 2})
    assert [row["finish_reason"] for row in rows] == ["stop"] * 12 and "did not answer" not in capfd.readouterr().out
    sent = {request.messages[0]["content"]: request.tools for request in Echo.requests}
    assert sent["km"] == [] and sent["own"][0]["function"]["parameters"] == {"enum": ["km"], "default": None}


def test_steps_that_differ_in_anything_have_different_hashes():
    def wrapped(value):
        return functools.wraps(json.dumps)(lambda: value)

    def each(value):
        return [lambda: value, lambda: [value], functools.partial(str, value), str(value).upper, wrapped(value)]

    step_hash = StepIdentities(each, has_old_rules=False).hash
    hashes = [[step_hash(function) for function in each(value)] for value in (1, 1, 2)]
    assert hashes[0] == hashes[1] and len({*hashes[0], *hashes[2]}) == 10
    assert step_hash(Added(1)) != step_hash(Taken(1)) and step_hash({"a", "b"}) == step_hash({"b", "a"})
    with pytest.raises(TypeError, match="module-level"):
        step_hash([print, threading.Lock()])


@pytest.mark.ray
@pytest.mark.model
@pytest.mark.slow
def test_a_trial_on_a_real_model_with_a_slow_program(project, model):
    source = """
async def solve(row, llm):
    time.sleep(3)
    reply = await llm.chat("What is the capital of France?")
    more = await llm.complete(llm.tokenizer.encode("One, two, three,"), max_tokens=1)
    try:
        await llm.chat("word " * 9000)
    except hpcbatch.CallError as error:
        return {"said": [reply.text, more.text, error.kind]}
"""
    write(
        project, source, questions(40), model=MODEL, engine="transformers", sampling={"temperature": 0, "max_tokens": 8}
    )
    project.cli("run", "--limit", 4)
    trial = hpcbatch.Run(project.path / "out.trial")
    assert {tuple(row["said"]) for row in project.exported(trial.path)} == {
        ("The capital of France is Paris.", " four", "too_long")
    }
    estimate = trial.estimate()
    assert estimate.replica_hours[0] * 3600 > 100 and all("Paris" in each for each in estimate.answers.values())


def test_a_cancelled_call_leaves_the_engine(project, monkeypatch):
    source = """
async def solve(row, llm):
    never = asyncio.create_task(llm.chat("HANG"))
    await llm.step(time.sleep, 0)
    never.cancel()
    return {"text": (await llm.chat("next")).text}
"""
    [row] = results(project, source, questions(1), engine={"name": STREAMING, "max_in_flight": 1})
    assert row["text"].startswith("txen") and row["num_calls"] == 1


def test_check_shows_the_first_request_and_refuses_what_cannot_work(project):
    source = "async def solve(row, llm):\n    await llm.chat('Solve ' + row['q'])\n    tool('never')\n"
    write(project, source, questions(3))
    assert json.loads(project.cli("check", "--json"))["first_prompt"] == "user: Solve question 0"
    assert not (project.path / "steps.log").exists()
    write(project, "raise OSError('no key')\n" + source, questions(3))
    assert "cannot be loaded: OSError: no key" in project.cli("check", code=2)
    for wrong, settings, message in [
        (source.removeprefix("async ").replace("await ", ""), {}, "no async function 'solve'"),
        (source, {"prompt": "{{ q }}"}, "with a program does not use 'prompt'"),
        (
            source,
            {"program": None, "prompt": "{{ q }}", "max_calls": 3},
            "without a program does not use 'max_calls'",
        ),
        (source, {"task": "embed"}, "task is embed"),
    ]:
        write(project, wrong, questions(3), **settings)
        with pytest.raises(hpcbatch.JobError, match=message):
            project.create_run()
