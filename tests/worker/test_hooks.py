"""The preprocess and postprocess hooks, in their real processes."""

import asyncio
import itertools
import json
import os
import signal
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ECHO, questions, running_replica, texts, wait_until

import hpcbatch
from hpcbatch.agent.metrics import Metrics
from hpcbatch.report.eta import seconds_left
from hpcbatch.store.heartbeats import Throughput
from hpcbatch.store.progress import ProgressReader
from hpcbatch.worker.children.child import UserCode
from hpcbatch.worker.children.hooks import HookPool

HOOKS = """
import os, pathlib, time
import numpy
from beside import WORD

def before(row):
    if row["id"] == 1:
        return None
    if row["id"] == 2:
        raise KeyError("no such thing")
    if row["id"] == 3:
        os._exit(3)
    if row["id"] == 4:
        time.sleep(600)
    row["q"] = row["q"].upper()
    return row | {"word": WORD + pathlib.Path(__file__).name}

def after(row):
    if row["id"] == 5:
        return 1 / 0
    if row["id"] == 6:
        return row | {"row_index": 0}
    if row["id"] == 7:
        return {"generated_text": "tidied"}
    length = numpy.int32(len(row["generated_text"]))
    return row | {"length": length, "odd": [1, "a"] if row["id"] else 2, f"only_{row['id']}": True}
"""


def write_hooks(project, source):
    (project.path / "code").mkdir(exist_ok=True)
    (project.path / "code/hooks.py").write_text(source)
    (project.path / "code/beside.py").write_text("WORD = 'from '")


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
@pytest.mark.lengthy
def test_what_hooks_can_do_to_a_row(project, output_format):
    write_hooks(project, HOOKS)
    hooks = {"preprocess": "code/hooks.py:before", "postprocess": "code/hooks.py:after", "timeouts": {"hook": 1.5}}
    rows = project.results(rows=questions(9), prompt="{{ q }} {{ word }}", format=output_format, shard_rows=3, **hooks)
    assert texts(rows) == [
        *["QUESTION 0 from hooks.py", "skipped", *["preprocess_failed"] * 3, *["postprocess_failed"] * 2],
        *["tidied", "QUESTION 8 from hooks.py"],
    ]
    assert [row["error"]["message"] for row in rows[2:7]] == [
        "rows.jsonl, line 3: KeyError: 'no such thing' (line 10 of the hook's file)",
        "rows.jsonl, line 4: its process died, with status 3",
        "rows.jsonl, line 5: it took more than 1.5 s (timeouts.hook) (line 14 of the hook's file)",
        "rows.jsonl, line 6: ZeroDivisionError: division by zero (line 20 of the hook's file)",
        "rows.jsonl, line 7: it may not change 'row_index'; add a column of its own",
    ]
    assert rows[5]["generated_text"] == "QUESTION 5 from hooks.py"
    assert (rows[0]["q"], rows[0]["word"], rows[0]["length"]) == ("question 0", "from hooks.py", 24)
    assert (rows[7].get("q"), rows[7]["row_index"]) == (None, 7)
    assert (rows[0]["odd"], rows[8]["odd"], rows[8]["only_8"]) == (2, [1, "a"], True)
    run = hpcbatch.Run(project.out)
    assert (run.status().rows_failed, run.status().rows_skipped, run.verify().ok) == (5, 1, True)
    if output_format == "parquet":
        assert len({pq.read_schema(path) for path in project.out.glob("data/*")}) == 1
        assert pq.read_table(project.out / "data")["length"].to_pylist()[::8] == [24, 24]
        assert "did not all fit one Parquet column" in project.refusal(input="out", output="next", output_prefix="x")
    run.export("all.parquet")
    table = pq.read_table("all.parquet")
    assert table["odd"].to_pylist()[::8] == ["2", '[1, "a"]'] and table["only_8"].type == pa.bool_()


def test_keep_columns_chooses_what_is_carried_and_postprocess_still_sees_all(project):
    write_hooks(project, "def grade(row):\n    return row | {'right': row['key'] in row['generated_text']}")
    line = '{"id": 1.10, "q": "a", "key": "a", "error": "not carried, so no clash"}'
    [row] = project.results("rows.jsonl", line, keep_columns=["ID"], postprocess="code/hooks.py:grade")
    assert row["right"] is True and row["error"] is None and not row.keys() & {"q", "key"}
    assert (project.out / "data/00000.jsonl").read_text().startswith('{"id":1.10,')


def test_a_hook_may_build_the_whole_request(project):
    write_hooks(
        project,
        "from PIL import Image\n"
        "def build(row):\n"
        "    own = {'max_tokens': 2, 'n': row['id'] + 1}\n"
        "    return {'prompt': row['q'], 'image': Image.new('RGB', (9, 9), 'blue'), 'sampling_params': own}",
    )
    rows = project.results(rows=questions(2), prompt=None, preprocess="code/hooks.py:build", engine=ECHO)
    assert texts(rows) == ["[blue] question", "refused"] and "image" not in rows[0] and rows[0]["id"] == 0
    assert "need the column 'samples'; ask for the same in the job" in rows[1]["error"]["message"]


@pytest.mark.parametrize(
    ("hook", "source", "message"),
    [
        ("code/hooks.py", "", "names no function; write it as hooks.py:clean"),
        ("gone.py:f", "", "cannot read"),
        ("code/hooks.py:f", "def f(:", "is not valid Python"),
        ("code/hooks.py:clean", "def cleans(row): ...", "no plain function 'clean'. Did you mean 'cleans'?"),
        (
            "code/hooks.py:f",
            "import no_such_package.x\ndef f(row): ...",
            "imports no_such_package, which is not installed",
        ),
    ],
)
def test_a_wrong_hook_is_refused_before_queueing(project, hook, source, message):
    write_hooks(project, source)
    assert message in project.refusal(rows=questions(1), preprocess=hook)


@pytest.mark.ray
def test_a_run_keeps_its_own_copy_of_its_hooks(project):
    source = """
import os, time
def before(row):
    time.sleep(4 if row["id"] == 6 else 0)
    return None if row["id"] < 6 else row | {"pid": os.getpid()}
def after(row):
    return row | {"shout": row["q"].upper()}
"""
    write_hooks(project, source)
    hooks = {"preprocess": "code/hooks.py:before", "postprocess": "code/hooks.py:after", "preprocess_cpus": 2}
    project.write(questions(12), format="parquet", shard_rows=4, **hooks)
    project.create_run()
    write_hooks(project, source.replace("upper", "lower"))
    assert "the file of the postprocess function was edited" in project.cli("run", code=2)

    script = "import hpcbatch; hpcbatch.run(hpcbatch.Run('out').job)"
    project.program = [sys.executable]
    project.finish(project.start("-c", script))
    table = pq.read_table(project.out / "data").to_pydict()
    assert table["shout"] == [None] * 6 + [f"QUESTION {n}" for n in range(6, 12)]
    assert len(set(table["pid"][6:8])) == 2 and project.stops() == ["done"]
    project.assert_nothing_is_left()


@pytest.mark.ray
@pytest.mark.slow
def test_a_slow_preprocess_is_not_taken_for_a_stuck_pipeline(project):
    write_hooks(project, "import time\ndef before(row):\n    time.sleep(15)\n    return row")
    project.write(questions(4), preprocess="code/hooks.py:before", timeouts={"join": 40})
    project.cli("run")
    assert project.status()["rows_done"] == 4 and len(project.events("start")) == 1


@pytest.mark.ray
def test_a_postprocess_that_cannot_load_fails_the_run_before_the_engine_starts(project):
    write_hooks(project, "open('gone.txt')\ndef after(row): ...")
    project.write(questions(4), postprocess="code/hooks.py:after")
    assert "the postprocess hook cannot be loaded: FileNotFoundError" in project.cli("run", code=1)
    assert not project.events("start") and project.status()["rows_done"] == 0


CHILDREN = """
import multiprocessing, os, signal, subprocess, time

def after(row):
    if row["id"] == 0:
        return row | {"code": subprocess.run(["timeout", "0.2", "sleep", "100"]).returncode}
    if row["id"] == 1:
        (child := subprocess.Popen(["sleep", "100"])).terminate()
        return row | {"code": child.wait()}
    if row["id"] == 2:
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))).start()
        child.terminate()
        child.join()
        return row | {"code": child.exitcode}
    # Slurm signals every process of the job, once.
    script = "test -e signalled || { touch signalled; kill -TERM $PPID $$; }"
    return row | {"code": subprocess.run(["sh", "-c", script]).returncode}
"""


def test_a_hooks_children_get_signals_and_slurms_signal_spoils_no_grade(project):
    write_hooks(project, CHILDREN)
    rows = project.results(rows=questions(4), postprocess="code/hooks.py:after", timeouts={"hook": 20})
    assert [row.get("code") for row in rows] == [124, -signal.SIGTERM, -signal.SIGTERM, 0]
    assert (project.path / "signalled").exists()


ODD_VALUES = """
import datetime, decimal, functools, sys
sys.set_int_max_str_digits(0)
circle = []
circle.append(circle)
UNSTORABLE = [7**9000, [{"a": -(7**9000)}], functools.reduce(lambda a, _: [a], range(500), 1), circle, {"\\ud800": 1}]
UNSTORABLE += [object(), 1j]
STORABLE = [7**4000, 2**64, "\\ud800", float("nan"), b"\\xff", decimal.Decimal("NaN"), decimal.Decimal("1e999")]
STORABLE += [datetime.datetime.max, datetime.timedelta.max, {}, [[]], {1: 2}, {3}, (1, "a"), [b"a", "\\ud800"], "\\0"]
STORABLE += [functools.reduce(lambda a, _: [a], range(45), 1), functools.reduce(lambda a, _: {"a": a}, range(45), 1)]

def hook(row):
    value = [*UNSTORABLE, *STORABLE][row["id"]]
    return row | {"shared": value, f"own_{row['id']}": value}
"""


@pytest.mark.parametrize("output_format", ["jsonl", "parquet"])
@pytest.mark.parametrize("key", ["preprocess", "postprocess"])
def test_a_value_that_cannot_be_stored_is_one_error_row(project, output_format, key):
    write_hooks(project, ODD_VALUES)
    rows = project.results(rows=questions(25), format=output_format, shard_rows=25, **{key: "code/hooks.py:hook"})
    assert texts(rows) == [f"{key}_failed"] * 7 + [f"Q: question {n}" for n in range(7, 25)]
    assert "the value of 'shared' cannot be stored: it is an integer of more than" in rows[0]["error"]["message"]
    assert rows[7]["shared"] == rows[7]["own_7"] == 7**4000
    run = hpcbatch.Run(project.out)
    assert run.verify().ok and run.export("all.parquet") == len(pq.read_table("all.parquet")) == 25


LATE_COLUMN = """
import time
def before(row):
    return row if row["id"] >= 2 else None
def after(row):
    time.sleep(0.5)
    return row | {"grade": 1}
"""


@pytest.mark.lengthy
def test_shards_without_an_answer_wait_for_the_hooks_columns_but_not_for_ever(project):
    write_hooks(project, LATE_COLUMN)
    job = {"preprocess": "code/hooks.py:before", "postprocess": "code/hooks.py:after", "format": "parquet"}
    project.results(rows=questions(4), shard_rows=2, **job)
    assert pq.read_table("out/data")["grade"].to_pylist() == [None, None, 1, 1]

    assert texts(project.results(rows=questions(2), shard_rows=1, **job)) == ["skipped"] * 2

    project.write(rows=questions(4), shard_rows=2, timeouts={"load": 3}, **job)
    assert project.run_without_ray([0], restart=True).status().rows_done == 2, "nobody works on the other shard"
    project.run_without_ray()
    assert [row.get("grade") for row in project.exported()] == [None, None, 1, 1]


@pytest.mark.lengthy
def test_a_frozen_hook_costs_one_row_however_large_that_is(project):
    write_hooks(project, "import os\ndef hook(row):\n    return {'pid': os.getpid()}")
    project.write(rows=questions(1), preprocess="code/hooks.py:hook", timeouts={"hook": 1})
    pool = HookPool(UserCode.of(project.create_run(), "preprocess"), 1, lambda: None)
    os.kill(pool.submit(dict).result().changed["pid"], signal.SIGSTOP)
    frozen, fine = pool.map([{"text": "x" * 10_000_000}] * 2)
    assert "timeouts.hook" in frozen.message and "pid" in fine.changed


SLOW_GRADER = """
import os, time
def after(row):
    time.sleep(0.1)
    while row["id"] >= 300 and not os.path.exists(os.environ["FAKE_GATE"]):
        time.sleep(0.1)
    with open("graded", "a") as file:
        file.write(f"{row['id']} {os.getpid()}\\n")
    return row | {"grade": row["generated_text"].encode()}
"""


@pytest.mark.ray
@pytest.mark.slow
def test_a_slow_grader_gets_rows_as_they_finish_and_its_results_survive_a_stop(project):
    def graded():
        path = project.path / "graded"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def saved_grades():
        return sum(path.read_bytes().count(b" h[") for path in project.out.glob("work/*/*.journal"))

    write_hooks(project, SLOW_GRADER)
    project.env["SLURM_CPUS_ON_NODE"] = "2"
    project.write_gated(320, postprocess="code/hooks.py:after", shard_rows=320, format="parquet")
    job = project.start("run")
    wait_until(lambda: saved_grades() == 300, "the grades of an unfinished shard")
    assert len({pid for _, pid in graded()}) == 2, "it takes the CPUs that there are"
    assert [each["kind"] for each in project.status()["diagnoses"]] == ["slow_postprocess"]
    job.send_signal(signal.SIGINT)
    project.finish(job, code=75)

    project.open_gate()
    project.cli("run")
    assert sorted(int(row) for row, _ in graded()) == list(range(320))
    assert all(row["grade"] == row["generated_text"].encode() for row in pq.read_table("out/data").to_pylist())


NOISY = """
def before(row):
    print("looking at", row["id"], flush=True)
    return None if row["id"] == 0 else row | {"q": f"{row['q'].upper()} {6 // (row['id'] - 2)}"}
"""


def test_check_runs_the_preprocess_hook_on_its_sample(project):
    write_hooks(project, NOISY)
    project.write(questions(4), preprocess="code/hooks.py:before", max_error_rate=0.5)
    check = json.loads(project.start("check", "--json").communicate()[0])
    assert check["first_prompt"] == "user: Q: QUESTION 1 -6" and "1 of 3 sampled rows" in str(check["notes"])
    assert "ZeroDivisionError" in str(check["notes"])
    write_hooks(project, f"open('only-on-the-nodes')\n{NOISY}")
    assert "cannot be loaded: FileNotFoundError" in str(hpcbatch.check(project.job).notes)


GATED = """
import os, time
def after(row):
    while row["id"] >= 3 and not os.path.exists("gate"):
        time.sleep(0.02)
    return row
"""


def test_a_row_counts_as_done_once_postprocess_has_returned(project):
    write_hooks(project, GATED)
    project.write(questions(40), postprocess="code/hooks.py:after", shard_rows=40)
    launch = project.create_run()

    async def watch():
        async with running_replica(launch, [0]) as (replica, hand_over):
            await hand_over(0)
            try:
                await asyncio.to_thread(wait_until, lambda: read().awaiting_hook == 37, "three rows", 30)
                assert hpcbatch.Run("out").status().rows_done == 3
                metrics = Metrics(itertools.count().__next__)
                metrics.note_totals(replica._report().counters)
                assert metrics.throughput(overall=False).rows == 3
                assert seconds_left(launch.folder.plan, launch.job, read(), Throughput(0.5, 1000)) == 74
            finally:
                project.open_gate()
            await asyncio.to_thread(wait_until, launch.folder.is_finished, "the commit")

    read = ProgressReader(launch.folder).read
    asyncio.run(watch())
    assert hpcbatch.Run("out").status().rows_done == 40
