"""Processor on data in memory: what comes back, what stays loaded, and what a fault costs."""

import datetime
import decimal
import functools
import json
import os
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from support import ECHO, FAKE, MODEL, VLLM_ARGS, data_uri, picture, questions, texts, unbroken, wait_until

import hpcbatch

pytestmark = pytest.mark.lengthy
ADDED = ["row_index", "generated_text", "finish_reason", "num_input_tokens", "num_generated_tokens", "error"]


@pytest.fixture(autouse=True)
def _inside(project, monkeypatch):
    for name in ("TEST_MARK", "SPT_NOENV", "FAKE_TRACE", "FAKE_GATE"):
        monkeypatch.setenv(name, project.env[name])
    monkeypatch.setattr("tempfile.tempdir", str(project.path))


def processor(**settings):
    return hpcbatch.Processor(**{"model": "none", "engine": ECHO, "prompt": "Q: {{ q }}"} | settings)


def test_each_kind_comes_back_as_that_kind(project):
    import datasets

    frame = pd.DataFrame(
        {
            "q": ["a", None, "c"],
            "kind": pd.Categorical(["x", "y", "x"], ordered=True),
            "big": pd.array([2**60 + 1, None, 3], "Int64"),
            "when": pd.to_datetime(["2020-01-01"] * 3).tz_localize("Europe/Oslo").as_unit("s"),
            "mixed": [1, "one", {"a": np.arange(2)}],
            "small": np.float32([0.1, np.nan, 3]),
            7: [decimal.Decimal("1.10"), None, decimal.Decimal("2")],
        },
        index=pd.MultiIndex.from_tuples([("z", 1), ("z", 1), ("a", 0)], names=["outer", "inner"]),
    )
    before = frame.copy()
    with processor() as answer:
        result = answer(frame)
        pd.testing.assert_frame_equal(frame, before)
        pd.testing.assert_frame_equal(result[list(frame.columns)], frame)
        assert list(result.columns) == [*frame.columns, *ADDED]
        assert texts(result.to_dict("records")) == ["Q: a", "missing_column", "Q: c"]

        def grade(row):
            return row | {"q": row["q"].upper(), "seen": row["mixed"], "day": row["when"].date()}

        graded = answer(frame, postprocess=grade)
        pd.testing.assert_frame_equal(graded[list(frame.columns[1:])], frame.iloc[:, 1:])
        assert graded["q"].dropna().tolist() == ["A", "C"]
        assert graded["seen"].tolist() == [1, None, {"a": [0, 1]}]

        table = pa.table({"q": pa.array(["a", "b"]).dictionary_encode(), "at": pa.array([1, 2], pa.timestamp("s"))})
        result = answer(table, sampling={"n": 2})
        assert result.select(["q", "at"]).equals(table)
        assert [len(samples) for samples in result["samples"].to_pylist()] == [2, 2]

        features = {"q": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
        features = datasets.Features(features | {"image": datasets.Image()})
        images = [{"bytes": picture(colour), "path": None} for colour in ("red", "green", "blue")]
        dataset = datasets.Dataset.from_dict({"q": [*"abc"], "label": [0, 1, 1], "image": images}, features)
        result = answer(dataset.select([2, 0]))
        assert list(result["generated_text"]) == ["[blue] Q: c", "[red] Q: a"]
        assert result.features["label"] == features["label"] and result[0]["image"].getpixel((0, 0)) == (0, 0, 255)

        (project.path / "red.png").write_bytes(picture("red"))
        green = Image.new("RGB", (8, 8), "green")
        assert answer([{"q": "a", "image": green}])[0]["image"] is green
        assert answer([{"q": "a", "image": data_uri("red")}], postprocess=dict)[0]["image"] == data_uri("red")
        rows = [{"q": "a", "image": "red.png", "on": datetime.date(2020, 1, 2)}, {"q": "b", "image": "/etc/x.png"}]
        result = answer(rows, prompt="{{ q }} {{ on }}")
        assert texts(result) == ["[red] a 2020-01-02", "missing_column"] and "on" not in result[1]

        lists = pd.DataFrame({"q": [["a", "b"], [], ["c"]], "id": [1, 2, 3]}, index=[*"xyz"])
        result = answer(lists, explode="q")
        assert result.index.tolist() == [*"xxyz"] and result["id"].tolist() == [1, 1, 2, 3]
        assert texts(result.to_dict("records")) == ["Q: a", "Q: b", "missing_column", "Q: c"]
    project.assert_nothing_is_left()
    assert hpcbatch.recent_runs() == [] and not list(project.path.glob("hpcbatch-*"))


def test_a_dataset_is_seen_as_iterating_over_it_gives_it(project):
    import datasets

    plain = datasets.Dataset.from_dict({"q": ["a", "b", "c"], "system": ["hidden"] * 3})
    nested = datasets.Dataset.from_list([{"q": {"x": 1}}, {"q": {"y": "z"}}], datasets.Features(q=datasets.Json()))
    views = {
        "Q: A": plain.with_transform(lambda batch: {"q": [text.upper() for text in batch["q"]]}),
        "Q: c": plain.select([2, 0]).with_format(None, columns=["q"]),
        "Q: 1": nested,
    }
    with processor() as answer:
        for expected, dataset in views.items():
            prompt = "Q: {{ q.x or 0 }}" if dataset is nested else "Q: {{ q }}"
            assert answer(dataset, prompt=prompt)[0]["generated_text"] == expected
        clear = Image.new("RGBA", (8, 8), (0, 0, 255, 0))
        assert answer([{"q": "a", "image": clear}])[0]["generated_text"] == "[red] Q: a", "white counts as red"


def test_engines_stay_loaded_through_prompts_runs_and_programs_and_restart_after_a_crash(project, capsys):
    rows, suffix = questions(40), "!"

    async def twice(row, llm):
        first = await llm.chat(row["q"])
        return {"second": (await llm.chat(await llm.step(lambda text: text + suffix, first.text))).text}

    with processor(engine={"name": FAKE, "dp": 2}) as answer:
        assert answer(rows) == unbroken(rows)
        assert "40/40" in capsys.readouterr().err
        with pytest.raises(hpcbatch.JobError, match="no row has that column"):
            answer(rows, prompt="{{ question }}")
        assert answer(rows[:1], prompt="{{ q }}?")[0]["generated_text"].startswith("?0 noitseuq")
        assert answer(rows, output="out") == unbroken(rows) == project.exported()
        assert answer(rows[:2], prompt=None, program=twice)[1]["second"].startswith("!")
        assert len(project.events("start")) == 2

        poisoned = questions(3, CRASH=[1])
        result = answer(poisoned, engine={"dp": 1, "max_in_flight": 1})
        assert [row["error"] and row["error"]["kind"] for row in result] == [None, "engine_crash", None]
    project.assert_nothing_is_left()
    assert project.status()["state"] == "done"
    assert "chatter from the engine" in project.logs()


def test_with_output_it_is_a_run_that_resumes_and_notices_changes(project, cli):
    rows, limit = questions(12, WAIT=[11]), 20

    def make():
        return processor(engine=FAKE, shard_rows=4, postprocess=lambda row: row | {"long": len(row["q"]) > limit})

    def interrupt(status):
        if status.rows_done >= 11 and status.state == "running":
            raise KeyboardInterrupt

    with pytest.raises(hpcbatch.RunStoppedError, match="11 of 12 rows"):
        make()(rows, output="out", on_progress=interrupt)
    project.assert_nothing_is_left()
    project.open_gate()
    with pytest.raises(hpcbatch.JobError, match=r"rows\.arrow was edited"):
        make()(rows[1:], output="out")
    assert len(os.listdir("out.input")) == 1

    assert make()(rows, output="out") == [row | {"long": False} for row in unbroken(rows)]
    assert len(project.events("answer")) == 12
    assert cli("resume", "out") is not None, "the run has its own copy of the lambda"

    limit = 10
    with pytest.raises(hpcbatch.JobError, match="the postprocess function, or a value that it uses, has changed"):
        make()(rows, output="out")


def test_a_failed_call_keeps_its_log_and_frees_everything(project, monkeypatch):
    monkeypatch.setenv("FAKE_START_ERROR", "no room")
    with processor(engine=FAKE) as answer:
        with pytest.raises(hpcbatch.RunFailedError, match=r"failed to start: MemoryError: no room") as caught:
            answer(questions(2))
        project.assert_nothing_is_left()
        with open(str(caught.value).partition("Log: ")[2].split()[0].rstrip(".")) as log:
            assert "chatter from the engine" in log.read()
        monkeypatch.delenv("FAKE_START_ERROR")
        kept = str(caught.value).rpartition("output='")[2].rstrip("'.")
        assert answer(questions(2), output=kept) == unbroken(questions(2))


@pytest.mark.parametrize(
    ("settings", "data", "said"),
    [
        ({"slurm": {"nodes": 2}}, [], "takes no 'slurm'"),
        ({"promt": "a"}, [], "Did you mean 'prompt'"),
        ({}, ["a text"], "a list with other items than dicts"),
        ({}, [], "no rows"),
        ({}, pd.DataFrame([[1, 2]], columns=["q", "q"]), "several columns named 'q'"),
        ({}, pd.DataFrame({"q": ["a"], "qq": ["b"]}).set_index("q"), "'q' is the DataFrame's index"),
        ({}, [{"q": threading.Lock()}], "The column 'q' cannot be sent"),
        ({"preprocess": functools.partial(print, threading.Lock())}, [{"q": "a"}], "cannot be sent there"),
    ],
)
def test_what_is_refused(project, settings, data, said):
    with pytest.raises(hpcbatch.JobError, match=said):
        processor(**settings)(data)
    project.assert_nothing_is_left()


def test_a_hook_may_make_a_column_with_the_name_of_the_index(project):
    frame = pd.DataFrame({"q": ["label"], "text": ["a"]}).set_index("q")
    assert list(processor(preprocess=lambda row: row | {"q": row["text"]})(frame)["generated_text"]) == ["Q: a"]


@pytest.fixture
def kernel(project):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=project.path, env=project.env | {"TMPDIR": "/tmp"})
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def run_cell(client, code):
    said = []
    reply = client.execute_interactive(code, timeout=600, output_hook=lambda message: said.append(message["content"]))
    assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    return {name: "".join(each["text"] for each in said if each.get("name") == name) for name in ("stdout", "stderr")}


CELL = """
import functools, re
import hpcbatch, pandas as pd
WORDS = {"zero", "one", "two"}

@functools.cache
def pattern():
    return re.compile(r"\\d+")

class Grader:
    def __call__(self, row):
        return row | {"number": int(pattern().search(row["q"])[0]), "words": len(WORDS)}

frame = pd.DataFrame({"q": ["question 0", "question 1 WAIT"]})
processor = hpcbatch.Processor(model="none", engine="fake_engine:FakeEngine", prompt="{{ q }}", postprocess=Grader())
"""


def test_in_jupyter_an_interrupt_leaves_nothing_and_a_new_kernel_resumes(project, kernel):
    manager, client = kernel
    run_cell(client, CELL + "processor.open()")
    client.execute("processor(frame, output='out')")
    wait_until(lambda: project.events("answer"), "the first answer")
    manager.interrupt_kernel()
    assert client.get_shell_msg(timeout=120)["content"]["ename"] == "RunStoppedError"
    wait_until(lambda: [each.pid for each in project.processes()] == [manager.provisioner.pid], "the kernel alone", 20)

    project.open_gate()
    manager.restart_kernel(now=True)
    client.wait_for_ready(timeout=120)
    run_cell(client, f"# Other line numbers, another file name and another order in the set.\n{CELL}")
    said = run_cell(client, "print(processor.open()(frame, output='out')[['number', 'words']].values.tolist())")
    assert json.loads(said["stdout"]) == [[0, 3], [1, 3]] and "2/2" in said["stderr"]
    assert len(project.events("answer")) == 2
    manager.shutdown_kernel(now=True)
    project.assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.model
def test_each_kind_with_real_vllm_in_one_load(project, vllm):
    import datasets

    env = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    engine, sampling = {"name": "vllm", "args": VLLM_ARGS}, {"temperature": 0, "max_tokens": 12}
    rows = [{"country": "France"}, {"country": "Japan"}]
    with hpcbatch.Processor(model=MODEL, engine=engine, env=env, sampling=sampling) as answer:
        prompt, pids = "What is the capital of {{ country }}?", set()
        for data in (rows, pd.DataFrame(rows), pa.Table.from_pylist(rows), datasets.Dataset.from_list(rows)):
            result = answer(data, prompt=prompt)
            answers = [row["generated_text"] for row in result] if data is rows else list(result["generated_text"])
            assert type(result) is type(data) and "Paris" in str(answers[0]) and "Tokyo" in str(answers[1])
            pids |= {each.pid for each in project.processes("EngineCore")}
        assert len(pids) == 1
    project.assert_nothing_is_left()
