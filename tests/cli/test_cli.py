"""The commands, as far as they go without Ray or Slurm."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from fake_engine import Echo
from support import ECHO, questions, snapshot, write_model

import hpcbatch
from hpcbatch.launch.opening import opened
from hpcbatch.launch.output_folder import ConcurrentCommandError
from hpcbatch.launch.resolving import resolve
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.work import context_shrank


@pytest.mark.parametrize("command", [["run"], ["check"]])
@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({}, ["missing.yaml"], "Cannot read the job file missing.yaml"),
        ({}, ["--input", "nothing.jsonl"], "No input at"),
        ({"rows.jsonl": "\n\n"}, [], "The input has no rows"),
        ({"rows.csv": "q\n"}, ["--input", "rows.csv"], "The input has no rows"),
        ({"rows.jsonl": "a,b\n1,2\n"}, [], "If it is CSV or text, set read.format"),
        ({"rows.jsonl": '[\n{"q": 1}\n'}, [], "is incomplete: its array has no closing bracket"),
        ({"rows.parquet": "text"}, ["--input", "rows.parquet"], "Cannot read"),
        ({"rows.xyz": "text"}, ["--input", "rows.xyz"], "Set read.format"),
        ({"rows.csv": "q,q\n1,2"}, ["--input", "rows.csv"], "the column 'q' twice"),
        ({"rows.csv": "q\n1"}, ["--input", "rows.csv", "rows.jsonl"], "mixes Parquet, Arrow or CSV with JSON"),
        ({}, ["--set", "shard_row=5"], "Unknown key 'shard_row'. Did you mean 'shard_rows'?"),
        ({}, ["--nodez", "5"], "--nodez"),
        ({}, ["--prompt", "{{ qq }}"], "The template uses 'qq', but no row has that column. Did you mean 'q'?"),
        ({}, ["--prompt", "{{ q "], "'prompt' is not a valid template"),
        ({}, ["--prompt", "Solve {q}"], "The prompt uses no column"),
        ({}, ["--set", "prompt="], "no row has a 'messages' or 'prompt' column"),
        ({"rows.jsonl": '{"q": 1}\n{"q": 2, "error": 3}'}, [], "output_prefix"),
        ({"out/thesis.tex": "mine"}, [], "holds other files (thesis.tex)"),
        ({"out/manifest.json": "{}"}, ["--restart"], "holds other files (manifest.json)"),
        ({"out": "a file"}, [], "is a file"),
        ({}, ["--engine", "nowhere:Engine"], "Cannot load the engine"),
        ({}, ["--engine", "json:JSONDecoder"], "subclass of hpcbatch.engines.Engine"),
    ],
)
def test_bad_input_gets_one_message_and_touches_nothing(project, cli, command, files, arguments, message):
    project.write(questions(3))
    for name, content in files.items():
        (project.path / name).parent.mkdir(exist_ok=True)
        (project.path / name).write_text(content)
    before = snapshot(project.path)
    assert message in cli(*command, *arguments, code=2)
    assert {path: data for path, data in snapshot(project.path).items() if "__pycache__" not in path} == before


def test_submit_without_sbatch(project, cli):
    project.write(questions(3))
    assert "sbatch was not found" in cli("submit", code=2)
    assert "does not fit" in cli("submit", "--tp", 3, "--gpus-per-node", 2, code=2)
    assert "--limit takes" in cli("submit", "--limit", 0, code=2)
    assert not project.out.exists()


@pytest.mark.parametrize("command", ["status", "logs", "resume", "cancel", "verify", "export x.jsonl", "report x.html"])
def test_a_folder_that_is_no_run(project, cli, command):
    name, *more = command.split()
    assert "There is no run at" in cli(name, "trace", *more, code=2)


def test_a_run_that_a_rival_has_just_created_is_left_in_place(project):
    project.write(questions(3))
    late = resolve(project.job, has_gpus=False)
    project.run_without_ray()
    before = snapshot(project.out)
    with pytest.raises(ConcurrentCommandError), opened(late):
        pass
    assert snapshot(project.out) == before and not list(project.path.glob("out.old*"))


def test_a_run_nearby_is_suggested(project, cli):
    project.results(rows=questions(1), output="runs/answers")
    for wrong in ("runs", "runs/answer", "runs/answers/data"):
        assert f"Did you mean {project.path}/runs/answers?" in cli("status", wrong, code=2)


def test_the_sbatch_script_holds_what_was_asked_for_and_no_more(project, cli):
    project.write(questions(3), output="my runs/a", slurm={"mem": "64G"})
    script = cli("submit", "--dry-run", "--nodes", "2-8", "--tp", 2, "--time", "00:04:00", "--account", "my lab")
    assert script.startswith("#!/bin/bash\n")
    assert [line.removeprefix("#SBATCH --") for line in script.splitlines() if line.startswith("#SBATCH")] == [
        *["account='my lab'", "cpus-per-task=8", "gpus-per-node=2", "job-name=hpcbatch-a", "mem=64G", "no-kill"],
        *["nodes=2-8", "ntasks-per-node=1", "open-mode=append"],
        *[f"output='{project.path}/my runs/a/launches/0001/%j_0_log.out'", "signal=USR2@60", "time=00:04:00"],
    ]
    assert not (project.path / "my runs").exists()


def test_flags_alone_make_a_job(project, cli):
    project.write(questions(3))
    (project.path / "hpcbatch.yaml").unlink()
    assert "There is no hpcbatch.yaml here" in cli("run", code=2)
    flags = ["--input", "*.jsonl", "--output", "o", "--model", "m", "--engine", "openai", "--prompt", "- {{ q }}"]
    assert "gpus" not in cli("submit", "--dry-run", *flags, "--set", "engine.url=http://127.0.0.1:1/v1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "{{ q }}?"], "prompt was 'Q: {{ q }}', and is now '{{ q }}?'"),
        (["--temperature", "0.5"], "sampling.temperature was unset, and is now 0.5"),
        (["--set", "sampling.seed=1"], "sampling.seed was 0, and is now 1"),
        (["--model", "other"], "model was 'none', and is now 'other'"),
        (["--set", "engine.args.dtype=float16"], "engine.args.dtype was unset"),
        (["--set", "format=parquet"], "format was 'jsonl'"),
        (["--input", "other.jsonl"], "the input file rows.jsonl is gone"),
        (["--input", "rows.jsonl", "other.jsonl"], "the input has a new file"),
    ],
)
def test_changed_work_is_refused_with_what_differs(project, cli, arguments, message):
    project.write(questions(8))
    project.run_without_ray(shards=[0])
    (project.path / "other.jsonl").write_text((project.path / "rows.jsonl").read_text().replace("7", "9"))
    before = snapshot(project.out)
    for command in (["run"], ["resume", "out"]):
        said = cli(*command, *arguments, code=2)
        assert message in said and "--restart" in said
    assert snapshot(project.out) == before


def test_resources_may_change_and_files_may_move(project, cli):
    project.write(questions(8))
    project.run_without_ray(shards=[0])
    shutil.move(project.path / "rows.jsonl", project.path / "moved.jsonl")
    os.utime(project.path / "moved.jsonl", (1, 1))
    changes = ["engine.args.gpu_memory_utilization=0.5", "max_error_rate=1", "engine.max_in_flight=9"]
    flags = [word for change in changes for word in ("--set", change)]
    assert "launches/0002" in cli("submit", "--dry-run", "--input", "moved.jsonl", "--nodes", 3, "--tp", 2, *flags)


def test_the_context_may_shrink_only_until_a_row_is_done(project, cli):
    from hpcbatch.store.heartbeats import Counters, Heartbeat

    project.write(questions(8), engine={"name": "fake_engine:FakeEngine", "args": {"max_model_len": 100}})
    attempt = project.create_run().attempt(0)
    cli("submit", "--dry-run", "--set", "engine.args.max_model_len=50")
    attempt.path.mkdir()
    attempt.beat(0, Heartbeat(0, "host", "left", 1, 1, 1, [], Counters(1, 1), None, []))
    assert "may only grow" in cli("submit", "--dry-run", "--set", "engine.args.max_model_len=50", code=2)
    cli("submit", "--dry-run", "--set", "engine.args.max_model_len=200")
    assert context_shrank(*(change_job(project.job, {"engine.args.max_model_len": n}) for n in ("8K", "8k")))


def test_a_finished_run_is_left_alone_and_restart_moves_it_aside(project, cli):
    project.write(questions(8))
    project.run_without_ray()
    before = snapshot(project.out / "data")
    for command in (["run"], ["submit"], ["resume", "out"]):
        assert "Done: 8 rows" in cli(*command)
    assert snapshot(project.out / "data") == before

    project.write(questions(3))
    assert project.run_without_ray(restart=True).status().rows_total == 3
    assert hpcbatch.Run(project.path / "out.old-1").status().rows_done == 8


def test_a_run_in_which_every_row_fails_exits_1(project, cli):
    project.write([{"q": None}] * 3)
    project.run_without_ray()
    assert "Every row failed. The commonest error is missing_column (3 rows)" in cli("run", code=1)
    assert json.loads(cli("status", "out", "--json"))["state"] == "failed"


def test_the_advice_after_a_broken_hook_keeps_the_answers(project, quick_cli):
    hook = project.path / "grade.py"
    hook.write_text("def grade(row):\n    return {'ok': row['typo']}\n")
    project.write(questions(3), engine=ECHO, postprocess="grade.py:grade")
    assert "and repeat the trial." in quick_cli("run", "--limit", 2, code=1)
    assert "run with --reuse" in quick_cli("run", code=1)
    hook.write_text("def grade(row):\n    return {'ok': True}\n")
    assert "Done: 3 rows, in" in quick_cli("run", "--reuse") and not Echo.requests


def test_a_key_that_is_typed_as_a_flag(project, cli):
    assert "--set postprocess=VALUE" in cli("init", "--postprocess", "grade.py:grade", code=2)
    assert "--set sampling.top_p=VALUE" in cli("run", "--top-p=0.9", code=2)
    assert "Unknown option: --seed" in cli("status", "out", "--seed", 1, code=2)


def test_a_newer_format_is_refused(project, cli):
    project.write(questions(3))
    project.create_run()
    manifest = project.out / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"hpcbatch_format": 3', '"hpcbatch_format": 99'))
    assert "Upgrade hpcbatch" in cli("status", "out", code=2)


def test_verify_finds_damage_and_repair_makes_it_pending(project, cli):
    project.write(questions(16), shard_rows=4)
    project.run_without_ray(shards=[0, 1])
    assert "8 committed rows, of 16, are intact" in cli("verify", "out", code=75)
    expected = project.exported(project.run_without_ray().path)
    assert "All 16 rows are there exactly once" in cli("verify", "out")

    shutil.copy(project.out / "data/00000.jsonl", project.out / "data/00000 copy.jsonl")
    assert "00000 copy.jsonl does not belong to the run" in cli("verify", "out", code=1)
    (project.out / "data/00000 copy.jsonl").unlink()
    (project.out / "data/00001.jsonl").unlink()
    damaged = project.out / "data/00002.jsonl"
    damaged.write_text(damaged.read_text().replace("question", "quastion"))
    said = cli("verify", "out", code=1)
    assert "Shard 1: its file was deleted" in said and "Shard 2: its checksum" in said
    assert "--repair" in cli("export", "out", "a.jsonl", "--partial", code=1)

    cli("verify", "out", "--repair")
    status = json.loads(cli("status", "out", "--json"))
    assert (status["state"], status["shards_done"], project.folder.epoch()) == ("stopped", 2, 1)
    assert project.exported(project.run_without_ray().path) == expected
    assert [receipt["epoch"] for _, receipt in sorted(project.receipts().items())] == [0, 1, 1, 0]


@pytest.mark.lengthy
def test_the_login_node_imports_neither_ray_nor_torch(project, cli):
    project.write(questions(3), engine="transformers", model=str(write_model(project.path / "model")))
    code = (
        "import sys, hpcbatch; hpcbatch.check('hpcbatch.yaml')\n"
        "print(sorted({'ray', 'torch', 'vllm', 'transformers'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
