"""Changes that no key of the job shows: in the model's files, on a server, and in the user's code."""

import asyncio
import json
import os
import shutil
import struct
import sys
import tracemalloc
import zipfile
from http.server import BaseHTTPRequestHandler

import pytest
from fake_engine import Echo
from support import ECHO, SEEDED, questions, serving, texts, work_through, write_model

import hpcbatch
from hpcbatch.engines import EngineUnavailableError
from hpcbatch.engines.models import digests
from hpcbatch.launch.late_planning import complete_draft
from hpcbatch.launch.opening import opened, reusing
from hpcbatch.launch.resolving import resolve
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.mode import Mode

pytestmark = pytest.mark.lengthy


def counts(cli, *flags):
    found = json.loads(cli("check", "--here", "--reuse", "--json", *flags))
    return found["samples_reused"], found["samples_to_generate"]


def write_files(project, files):
    for name, text in files.items():
        (project.path / name).parent.mkdir(parents=True, exist_ok=True)
        (project.path / name).write_text(text)


def write_tensors(path, sizes, changed=None):
    """A sparse safetensors file of zeros, with ones in one tensor."""
    starts = [sum(sizes[:position]) for position in range(len(sizes) + 1)]
    header = json.dumps({f"t{n}": {"data_offsets": starts[n : n + 2]} for n in range(len(sizes))}).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + starts[-1])
        if changed is not None:
            file.seek(8 + len(header) + starts[changed])
            file.write(b"\1" * sizes[changed])
    return path


def test_the_digest_sees_each_tensor_and_reads_little(tmp_path, monkeypatch):
    sizes, read, pread = [1 << 30, 8, 1 << 20, 1 << 30, 1024, 1 << 30], [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, offset: read.append(size) or pread(file, size, offset))
    files = {str(n): write_tensors(tmp_path / f"{n}.safetensors", sizes, n) for n in (None, 1, 2, 4)}
    assert len(set(digests.digests(files).values())) == 4 and sum(read) < 4 * (8 << 20)

    monkeypatch.setattr(digests, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(digests, "_BLOCKS_PER_FILE", 1)
    for name in "ab":
        with zipfile.ZipFile(tmp_path / f"{name}.bin", "w") as archive:
            for member, content in enumerate([bytes(1 << 20), name.encode(), bytes(1 << 20), b"last"]):
                archive.writestr(zipfile.ZipInfo(str(member)), content)
    assert len(set(digests.digests({name: tmp_path / f"{name}.bin" for name in "ab"}).values())) == 2


def test_a_checkpoint_with_another_head_is_another_model(project, quick_cli):
    for name, changed in (("first", None), ("second", 1)):
        write_tensors(write_model(project.path / name) / "model.safetensors", [99 << 20, 8, 7 << 20], changed)
    write_files(project, {"first/modules.json": '[{"type": "x", "path": "1_Pooling"}]', "first/1_Pooling/a.json": "1"})
    shutil.copytree("first", "second", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    project.write(questions(2), engine=ECHO, model="first")
    quick_cli("run")
    write_files(project, {"first/README.md": "notes", "first/eval_results.json": "{}", "first/runs/log": ""})
    assert "already finished" in quick_cli("run")

    for name in ("model.safetensors", "1_Pooling/a.json"):
        os.rename(f"first/{name}", "kept")
        shutil.copy("second/model.safetensors", f"first/{name}")
        assert f"model/{name}" in quick_cli("run", code=2) and counts(quick_cli) == (0, 2)
        os.rename("kept", f"first/{name}")
    assert counts(quick_cli) == (2, 0)


def server(answer, card=None):
    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def send(self, value):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def do_GET(self):
            self.send({"data": [{"id": "none"} | (card or {})]})

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send({"choices": [{"finish_reason": "stop", "message": {"content": answer}}]})

    return serving(Handler)


@pytest.mark.parametrize(
    ("first", "second", "is_shown"),
    [
        ({}, {}, False),
        ({"root": "none", "owned_by": "sglang"}, {"root": "none", "owned_by": "sglang"}, False),
        ({"root": "/models/base"}, {"root": "/models/tuned"}, False),
        ({"root": "/models/base"}, {"root": "/models/base"}, True),
        ({"root": "none", "owned_by": "vllm"}, {"root": "none", "owned_by": "vllm"}, True),
    ],
)
def test_another_server_must_show_that_it_has_the_same_model(project, quick_cli, first, second, is_shown):
    with server("old", first) as old, server("new", second) as new:
        project.write(questions(2), engine={"name": "openai", "url": f"{old}/v1"}, shard_rows=1)
        project.run_without_ray(shards=[0])
        flags = ["--set", f"engine.url={new}/v1"]
        if not is_shown:
            for command in (["run"], ["run", "--reuse"], ["resume", "out", "--here"]):
                assert "add --same-model" in quick_cli(*command, *flags, code=2)
            flags.append("--same-model")
        assert counts(quick_cli, *flags) == (1, 1)
        quick_cli("resume", "out", "--here", *flags)
        assert texts(project.exported()) == ["old", "new"]
        quick_cli("resume", "out", "--reuse", "--set", f"engine.url={old}/v1", code=0 if is_shown else 2)


def test_a_wrong_url_can_be_put_right_before_any_answer(project, quick_cli):
    with server("old") as old, server("new") as new:
        project.write(questions(1), engine={"name": "openai", "url": old})
        project.create_run()
        quick_cli("run", "--set", f"engine.url={new}")
    assert texts(project.exported()) == ["new"]


HOOK = """
import importlib, pathlib, sys
sys.path.append(str(pathlib.Path(__file__).parent / "far"))
import helper, tools.calc, distant

def grade(row):
    late = importlib.import_module("la" + "te")
    data = pathlib.Path(helper.__file__).with_name("data.txt").read_text()
    return row | {"seen": [helper.V, tools.V, distant.V, late.V, data]}
"""
MODULES = ["helper.py", "tools/__init__.py", "far/distant.py", "late.py"]


def test_a_run_uses_its_own_copy_of_every_module(project, quick_cli):
    write_files(project, dict.fromkeys(MODULES, "V = 'old'") | {"hooks.py": HOOK, "tools/calc.py": "", "data.txt": "x"})
    project.write(questions(3), engine=ECHO, postprocess="hooks.py:grade", shard_rows=1)
    project.run_without_ray(shards=[0])
    for name in MODULES:
        write_files(project, {name: "V = 'new'"})
        for command in (["run"], ["resume", "out"], ["retry", "out", "--failed"]):
            said = quick_cli(*command, code=2)
            assert f"{name} was edited" in said and "--reuse" in said and "--ignore-edits" in said
    os.unlink("helper.py")
    quick_cli("resume", "out", "--ignore-edits")
    assert [row["seen"] for row in project.exported()] == [["old"] * 4 + ["x"]] * 3

    write_files(project, {"helper.py": "V = 'new'"})
    quick_cli("run", "--reuse")
    assert [row["seen"] for row in project.exported()] == [["new"] * 4 + ["x"]] * 3 and not Echo.requests


@pytest.mark.parametrize("write", ['open("solution.py", "w").write(text)', 'os.system(f"echo {text} > solution.py")'])
def test_a_module_that_a_grader_writes_for_each_row_is_not_copied(project, quick_cli, write):
    hook = f"""
import importlib, os, sys
sys.dont_write_bytecode = True
def grade(row):
    text = f"VALUE={{row['id']}}"
    {write}
    importlib.invalidate_caches()
    import solution
    return row | {{"value": sys.modules.pop("solution").VALUE}}
"""
    write_files(project, {"hooks.py": hook} | ({"solution.py": "VALUE=99"} if "open" in write else {}))
    project.write(questions(4), engine=ECHO, postprocess="hooks.py:grade", postprocess_cpus=1, shard_rows=2)
    project.run_without_ray(shards=[0])
    quick_cli("run")
    assert [row["value"] for row in project.exported()] == [0, 1, 2, 3]


def test_same_model_speaks_only_of_the_latest_run(project, quick_cli):
    with server("first") as first, server("second") as second, server("second") as moved:
        for url, mode, rows in ((first, {}, 2), (second, {"restart": True}, 1)):
            project.write(questions(2), engine={"name": "openai", "url": url}, prompt=f"{{{{ q }}}} {rows}")
            project.run_without_ray(**mode)
        project.write(engine={"name": "openai", "url": moved}, prompt="{{ q }} 2")
        quick_cli("run", "--reuse", "--same-model")
    assert texts(project.exported()) == ["second"] * 2


def test_a_job_does_not_load_a_model_that_was_overwritten_while_it_waited(project, quick_cli):
    write_files(project, {"weights.gguf": "old"})
    project.write(questions(1), engine=ECHO, model="weights.gguf")
    launch = project.create_run()
    write_files(project, {"weights.gguf": "new"})
    with pytest.raises(EngineUnavailableError, match="has changed since the job was submitted"):
        asyncio.run(work_through(launch))
    assert "the model's files differ" in quick_cli("run", code=2)


ENGINE = """
from hpcbatch.engines import Completion, Engine
class Own(Engine):
    async def generate(self, request):
        return Completion("old")
"""


@pytest.mark.ray
def test_a_queued_job_and_a_processor_use_the_engine_that_their_run_has(project, monkeypatch):
    write_files(project, {"own_engine.py": ENGINE})
    project.write(questions(2), engine="own_engine:Own")
    monkeypatch.delitem(sys.modules, "own_engine", raising=False)
    project.create_run()
    write_files(project, {"own_engine.py": ENGINE.replace("old", "newer")})
    assert "add --same-model" in project.cli("run", code=2)
    project.cli("resume", "out", "--here", "--ignore-edits")
    assert texts(project.exported()) == ["old"] * 2
    assert hpcbatch.check(project.job, reuse=True, here=True).samples_reused == 0
    assert (
        hpcbatch.check(change_job(project.job, {"engine.same_model": True}), reuse=True, here=True).samples_reused == 2
    )

    with hpcbatch.Processor(model="none", engine="own_engine:Own", prompt="{{ q }}") as answer:
        assert texts(answer(questions(1), output="kept")) == ["newer"]
        write_files(project, {"own_engine.py": ENGINE.replace("old", "newest")})
        assert texts(answer(questions(2), output="kept", reuse=True)) == ["newest"] * 2


def test_a_variable_that_the_code_names_is_part_of_it(project, quick_cli):
    write_files(
        project, {"hooks.py": "import os\ndef grade(row): return row | {'at': os.getenv('LABEL_KEY', 'MY_API_KEY')}"}
    )
    project.write(questions(2), engine=ECHO, postprocess="hooks.py:grade", shard_rows=1)
    project.run_without_ray(shards=[0])
    assert "env.LABEL_KEY, which the code uses" in quick_cli("run", "--set", "env.LABEL_KEY=column_a", code=2)
    quick_cli("run", "--set", "env.NCCL_DEBUG=INFO", "--set", "env.MY_API_KEY=rotated")


def test_tuning_keeps_the_answers(project, quick_cli):
    project.write(questions(2), engine=ECHO, shard_rows=1)
    project.run_without_ray(shards=[0])
    flags = ["--set=engine.args.speculative_config={method: ngram}", "--set=engine.args.performance_mode=throughput"]
    quick_cli("run", *flags)
    assert counts(quick_cli) == counts(quick_cli, *flags) == (2, 0)
    assert counts(quick_cli, "--set=engine.args.speculative_config={rejection_sample_method: synthetic}") == (0, 2)


def test_undoing_a_change_is_free_and_equal_rows_still_differ(project, quick_cli):
    def reuse(rows, *flags):
        project.write([{"q": q} for q in rows], engine=SEEDED)
        quick_cli("run", "--reuse", *flags)
        return len(Echo.requests), texts(project.exported())

    _, first = reuse("aab")
    assert reuse("aab", "--prompt", "typo {{ q }}")[0] == reuse("aab", "--model", "other")[0] == 3
    assert reuse("a") == (0, first[:1]) and reuse("aab") == (0, first)
    paid, more = reuse("aaaab")
    assert paid == 2 and len(set(more)) == 5

    project.write([{"q": "a"}], engine=SEEDED)
    quick_cli("run", "--restart")
    assert reuse("ab")[0] == 1, "who starts again without a change does not want the older answers"


def test_the_whole_answer_in_an_older_run_wins_over_a_cut_one(project, quick_cli):
    project.write([{"q": "SAY=a b c"}], engine=ECHO)
    for limit, paid in ((9, 1), (2, 1), (9, 0), (2, 0)):
        quick_cli("run", "--reuse", "--max-tokens", limit)
        assert (texts(project.exported()), len(Echo.requests)) == (["a b c"[: 2 * limit - 1]], paid)


def test_a_waiting_run_never_reuses_itself(project, quick_cli):
    def queue(prompt):
        project.write(questions(2), engine=ECHO, prompt=prompt, plan_in_job=True)
        resolved = resolve(project.job, Mode(reuse=True), has_gpus=False)
        with reusing(resolved, may_defer=True) as matched, opened(matched, may_defer=True) as run:
            (launch := run.add_launch("here", 0)).mark_ended()
        return launch

    project.results(rows=questions(2), engine=ECHO)
    queue("second {{ q }}")
    shutil.rmtree("out.old-1")
    complete_draft(queue("third {{ q }}"))
    quick_cli("run")
    assert texts(project.exported()) == ["third question 0", "third question 1"]
    queue("fourth {{ q }}")
    complete_draft(queue("third {{ q }}"))
    assert project.folder.plan.reuse.samples_reused == 2


def write_program(project, body, head="", **settings):
    write_files(project, {"solve.py": f"{head}\nasync def solve(row, llm):\n{body}"})
    project.write(program="solve.py:solve", prompt=None, max_error_rate=1, **{"engine": ECHO} | settings)


@pytest.mark.parametrize("step", ["random.choice", "numpy.random.choice", "own.choice", "pick, own"])
def test_a_step_that_draws_from_a_shared_generator_is_replayed(project, quick_cli, step):
    head = "import random, numpy\nown = random.Random()\ndef pick(generator, items): return generator.choice(items)"
    body = f"    return {{'said': (await llm.chat(str(await llm.step({step}, list(range(9999)))))).text}}"
    write_program(project, body, head, rows=questions(3))
    quick_cli("run")
    before = project.exported()
    quick_cli("run", "--reuse")
    assert project.exported() == before and not Echo.requests and not before[0]["error"]


def test_a_retry_loop_that_catches_everything_holds_nothing_up(project, quick_cli):
    body = "    while True:\n        try: return {'a': (await llm.chat(row['q'])).text}\n        except: pass"
    rows = questions(70, REFUSE=[0])
    write_program(project, body, rows=rows, max_calls=3, timeouts={"block": 9999})
    quick_cli("run")
    assert "max_calls" in project.exported()[0]["error"]["message"] and counts(quick_cli) == (69, 1)


def test_matching_does_not_hold_a_shards_steps_in_memory(project, quick_cli, monkeypatch):
    body = "    return {'size': len(await llm.step(lambda: row['q'] + 'x' * 1_000_000))}"
    write_program(project, body, rows=questions(60), shard_rows=60)
    quick_cli("run")
    monkeypatch.setattr("hpcbatch.reuse.matching._MOST_BYTES_AT_ONCE", 2 << 20)
    monkeypatch.setattr("hpcbatch.reuse.buckets._MOST_BYTES_WAITING", 2 << 20)
    monkeypatch.setattr("hpcbatch.reuse.replay._RUNS_AT_ONCE", 2)
    tracemalloc.start()
    try:
        assert counts(quick_cli) == (60, 0)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.model
def test_a_programs_calls_that_the_context_cut_are_redone(project, quick_cli, model):
    engine = {"name": "fake_engine:TokenEcho", "args": {"max_model_len": 64}}
    body = "    return {'said': (await llm.chat(row['q'])).text}"
    write_program(project, body, rows=[{"q": "SAY=whole"}, {"q": "SAY=CUT"}], engine=engine, model=str(model))
    quick_cli("run")
    assert counts(quick_cli) == (2, 0) and counts(quick_cli, "--set", "engine.args.max_model_len=99") == (1, 1)
