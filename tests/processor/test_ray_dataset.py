"""Processor on a Ray Dataset. Each test's script runs under `hpcbatch exec`, on a Ray of its own."""

import json
import os
import re
import shutil
import sys

import pyarrow.parquet as pq
import pytest
from support import CPU_VLLM, MODEL, ROOT, VLLM_ARGS

pytestmark = pytest.mark.ray

PRELUDE = """
import json, os, time
import hpcbatch, psutil, ray, ray.data

ray.init()
ray.data.DataContext.get_current().enable_progress_bars = False

def processor(**settings):
    return hpcbatch.Processor(**{"model": "none", "engine": "fake_engine:FakeEngine", "prompt": "{{ q }}"} | settings)

def replicas():
    found = (each.info for each in psutil.process_iter(["cmdline", "environ"]))
    own = (each for each in found if (each["environ"] or {}).get("TEST_MARK") == os.environ["TEST_MARK"])
    return sum("replica_process" in " ".join(each["cmdline"] or ()) for each in own)

def wait_until_free():
    deadline = time.monotonic() + 60
    while replicas() or ray.available_resources().get("GPU") != ray.cluster_resources().get("GPU"):
        assert time.monotonic() < deadline, (replicas(), ray.available_resources())
        time.sleep(0.2)

def save(**values):
    with open("said.json", "w") as file:
        json.dump(values, file)
"""


def run_script(project, script, *flags):
    (project.path / "script.py").write_text(PRELUDE + script)
    if not project.prefix:
        project.env["PATH"] = os.path.dirname(sys.executable)  # No Slurm, so `exec` takes this machine.
        project.program_stub("lscpu", f'exec {shutil.which("lscpu")} "$@"')  # for vLLM's CPU build
    project.finish(project.start("exec", *flags, "--", "python", "script.py"))
    project.assert_nothing_is_left()
    return json.loads((project.path / "said.json").read_text())


TWO_IN_A_ROW = """
rows = ray.data.range(600, override_num_blocks=2).filter(lambda row: row["id"] != 7)
rows = rows.map(lambda row: row | {"q": "the same REFUSE" if row["id"] == 3 else "the same"})
first = processor(sampling={"n": 2}, shard_rows=50, postprocess=lambda row: row | {"twice": 2 * row["id"]})
second = processor(prompt="{{ generated_text }}", output_prefix="back_")
both = second(first(rows)).map(lambda row: row | {"size": len(row["back_generated_text"] or "")})
time.sleep(2)
idle = replicas(), ray.available_resources()["GPU"], os.listdir("trace")
both.write_parquet("written")
wait_until_free()
save(idle=idle)
"""


def test_two_processors_share_two_gpus_between_other_steps(project):
    project.env |= {"CUDA_VISIBLE_DEVICES": "0,1", "FAKE_TOGETHER": "2"}
    assert run_script(project, TWO_IN_A_ROW) == {"idle": [0, 2, []]}, "it is lazy"
    rows = {row["id"]: row for file in project.path.glob("written/*") for row in pq.read_table(file).to_pylist()}
    assert sum(pq.read_metadata(file).num_rows for file in project.path.glob("written/*")) == len(rows) == 599
    failed = rows.pop(3)
    assert (failed["error"]["kind"], failed["back_error"]["kind"]) == ("refused", "missing_column")
    assert all(row["twice"] == 2 * row["id"] and row["size"] and "row_index" not in row for row in rows.values())
    assert all(row["back_generated_text"].startswith(row["generated_text"][::-1]) for row in rows.values())
    assert len({sample["generated_text"] for row in rows.values() for sample in row["samples"]}) == 2 * 598
    assert {event["gpus"] for event in project.events("start")[:2]} == {"0", "1"}


FAULTS = """
def rows(count, **words):
    return ray.data.from_items([{"q": f"q{n} {words.get(f'at{n}', '')}"} for n in range(count)], override_num_blocks=1)

def failure(dataset):
    try:
        dataset.take_all()
    except Exception as error:
        return str(error)

with processor(engine={"name": "fake_engine:FakeEngine", "max_in_flight": 1}, shard_rows=2) as answer:
    texts = [answer(rows(1), prompt=prompt).take_all()[0]["generated_text"] for prompt in ("a{{ q }}", "b{{ q }}")]
    loads = len(os.listdir("trace"))
    errors = {row["q"]: row["error"] and row["error"]["kind"] for row in answer(rows(5, at2="CRASH")).take_all()}
    no_column = failure(answer(rows(1), prompt="{{ question }}"))
    too_many = failure(answer(rows(300), prompt="{{ q }} REFUSE", shard_rows=100))
    blank = ray.data.from_items([{"q": "a", "image": None}])
    [no_image] = answer(blank, prompt="Describe it.", engine={"name": "fake_engine:Echo"}).take_all()
    later = answer(rows(2))
wait_until_free()
after_the_block = len(later.take_all())
no_load = failure(processor(env={"FAKE_START_ERROR": "no room"})(rows(2)))
wait_until_free()
names = "texts loads errors no_column too_many after_the_block no_load no_image"
save(**{name: globals()[name] for name in names.split()})
"""


@pytest.mark.slow
def test_a_block_keeps_the_engine_and_faults_are_rows_or_clear_errors(project):
    said = run_script(project, FAULTS)
    assert [text[:4] for text in said["texts"]] == [" 0qa", " 0qb"] and said["loads"] == 1
    assert said["errors"] == {"q0 ": None, "q1 ": None, "q2 CRASH": "engine_crash", "q3 ": None, "q4 ": None}
    assert said["no_image"]["error"]["kind"] == "missing_column"
    assert "no row has that column" in said["no_column"] and "max_error_rate" in said["too_many"]
    assert said["after_the_block"] == 2 and "failed to start: MemoryError: no room" in said["no_load"]
    assert "chatter from the engine" in said["no_load"]


@pytest.mark.cluster
@pytest.mark.slow
def test_under_exec_on_two_nodes(project, cluster):
    project.env["FAKE_TOGETHER"] = "2"
    script = 'save(rows=processor(shard_rows=10)(ray.data.range(400).map(lambda row: {"q": row["id"]})).count())'
    assert run_script(project, script, "--nodes", 2, "--gpus-per-node", 1) == {"rows": 400}
    assert len({event["host"] for event in project.events("answer")}) == 2


@pytest.mark.model
@pytest.mark.slow
def test_the_manuals_example_on_real_vllm(project, vllm):
    project.env |= CPU_VLLM["env"]
    after = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/from-ray-data-llm.md").read_text())[1]
    script = f"MODEL, ENGINE_ARGS = {MODEL!r}, {VLLM_ARGS!r}\n"
    script += 'dataset = ray.data.from_items([{"country": "France"}, {"country": "Japan"}])\n'
    script += after + "save(**{row['country']: row for row in answers.take_all()})\nwait_until_free()"
    said = run_script(project, script)
    assert "Paris" in said["France"]["generated_text"] and "Tokyo" in said["Japan"]["generated_text"]
    assert said["Japan"]["words"] == len(said["Japan"]["generated_text"].split())
