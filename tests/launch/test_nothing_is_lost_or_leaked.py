"""Commands delete only what is their own, and show a secret to nobody."""

import json
import os
import pickle
import shutil
import stat
from pathlib import Path

import pytest
from fake_engine import Echo
from support import ECHO, questions, snapshot, texts

import hpcbatch
from hpcbatch.engines import Completion, RowError
from hpcbatch.slurm import executor
from hpcbatch.spec.loading import change_job
from hpcbatch.spec.results import Details, Sample
from hpcbatch.store import journal
from hpcbatch.store.launches import SlurmJob


def test_a_trial_replaces_only_a_trial_and_keeps_the_users_files(project, quick_cli):
    project.write(questions(4), engine=ECHO)
    quick_cli("run", "--output", "out.trial")
    before = snapshot("out.trial")
    for flags in ([], ["--sweep", "temperature=0,1"]):
        assert "holds a full run, not a trial" in quick_cli("run", "--limit", "1", *flags, code=2)
    assert snapshot("out.trial") == before

    shutil.rmtree("out.trial")
    quick_cli("run", "--limit", "1")
    quick_cli("export", "out.trial", "out.trial/mine.jsonl")
    for flags in ([], ["--sweep", "temperature=0,1"], []):
        quick_cli("run", "--limit", "2", *flags)
        assert Path("out.trial/mine.jsonl").read_text().count("\n") == 1
    assert len(project.exported("out.trial")) == 2 and not list(project.path.glob("*.old-*"))


def test_an_output_that_is_a_link_stays_where_it_points(project, quick_cli):
    (project.path / "scratch/run").mkdir(parents=True)
    os.symlink("scratch/run", "out")
    project.write(questions(2), engine=ECHO)
    for flags in ([], ["--reuse", "--prompt", "{{ q }}"], ["--reuse"]):
        quick_cli("run", *flags)
    assert not Echo.requests and len(project.exported()) == 2
    assert [path.name for path in project.path.glob("out*")] == ["out"] and project.out.is_symlink()
    assert sorted(os.listdir("scratch")) == ["run", "run.old-1", "run.old-2"]


def test_export_follows_a_link_keeps_a_files_mode_and_spares_every_run(project, quick_cli):
    project.write(questions(2), engine=ECHO)
    quick_cli("run")
    quick_cli("run", "--output", "other")
    Path("private.jsonl").touch(0o600)
    os.symlink("private.jsonl", "link.jsonl")
    quick_cli("export", "out", "link.jsonl")
    assert Path("link.jsonl").is_symlink() and Path("private.jsonl").read_text().count("\n") == 2
    assert stat.S_IMODE(os.stat("private.jsonl").st_mode) == 0o600

    before = snapshot(project.path)
    os.symlink("other/data/00000.jsonl", "shard.jsonl")
    for target in ("other/data/00000.jsonl", "shard.jsonl", "other/manifest.json", "other/logs/a", "new/", "other"):
        quick_cli("export", "out", target, "--format", "jsonl", code=2)
    os.unlink("shard.jsonl")
    assert snapshot(project.path) == before


def test_lost_receipts_are_named_and_cost_no_answer(project, quick_cli):
    rows = project.results(rows=questions(3), engine=ECHO)
    shutil.rmtree(project.folder.receipts)
    for command in (["verify", "out"], ["export", "out", "a.jsonl"]):
        said = quick_cli(*command, code=1)
        assert "receipts is missing" in said and "has changed" not in said
    quick_cli(*said.rpartition(": hpcbatch ")[2].split())
    assert project.exported() == rows and not Echo.requests


def readable_by_others(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return b"".join(
        path.read_bytes() for path in paths if all(each.stat().st_mode & 0o044 for each in (path, *path.parents[:-1]))
    )


def test_no_secret_is_in_a_file_that_others_can_read(project, quick_cli, monkeypatch):
    monkeypatch.setenv("SHELL_API_KEY", "sesame-from-the-shell")
    hook = "import os, keys\ndef grade(row): raise ValueError(os.environ['SHELL_API_KEY'] + keys.KEY[:0])"
    Path("hooks.py").write_text(f"{hook}  # sesame-in-a-hook")
    Path("keys.py").write_text("KEY = 'sesame-in-a-module'")
    args = {"hf_token": "sesame-hub-token", "headers": {"Authorization": "sesame-header"}}
    job = {"env": {"ODD": "sesame-in-env"}, "node": {"setup": ["export A=sesame-in-setup"]}}
    project.write(questions(2), engine={"name": ECHO, "args": args}, postprocess="hooks.py:grade", **job)
    project.run_without_ray()
    launch = project.create_run()
    monkeypatch.setattr(executor.slurm, "submit", lambda *_: SlurmJob("1", "a"))
    executor.queue_launch(launch)
    assert b"postprocess_failed" in (public := readable_by_others("out")) and b"sesame" not in public
    assert hpcbatch.Run("out").job.env == job["env"] == launch.job.env

    said = quick_cli("run", "--set", "engine.args.headers.Authorization=sesame-rotated", code=2)
    assert "engine.args.headers" in said and "sesame" not in said

    for path in project.out.glob("launches/*/private.json"):  # as after a colleague's copy
        path.unlink()
    assert json.loads(quick_cli("status", "out", "--json"))["rows_done"] == 2
    assert "another user's" in quick_cli("resume", "out", code=2)


def test_a_rows_escape_codes_reach_no_terminal_through_the_api(project, quick_cli, monkeypatch, caplog):
    async def generate(self, request):
        if "\x1b" in (text := request.messages[-1]["content"]):
            raise RowError(text)
        return Completion(text)

    monkeypatch.setattr(Echo, "generate", generate)
    monkeypatch.setattr("hpcbatch.processor.in_memory.uses_other_python", lambda _: True)
    processor = hpcbatch.Processor(model="none", engine=ECHO, prompt="{{ q }}")
    processor([{"q": "\x1b[2J"}, {"q": "fine"}])
    assert "1 row(s) failed" in caplog.messages[-1] and caplog.messages[-1].endswith("?[2J")
    with pytest.raises(hpcbatch.RunFailedError, match=r"\?\[2J"):
        processor([{"q": "\x1b[2J"}])


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.lengthy
@pytest.mark.parametrize("key", ["preprocess", "postprocess", "program"])
def test_reading_a_colleagues_run_runs_none_of_its_code(project, quick_cli, key):
    Path("own.py").write_text(
        "def hook(row): return row\nasync def solve(row, llm): return {'a': (await llm.chat('a')).text}"
    )
    own = {"program": "own.py:solve", "prompt": None} if key == "program" else {key: "own.py:hook"}
    project.write(questions(4), engine=ECHO, shard_rows=2, **own)
    project.run_without_ray(shards=[0])
    folder, trap = project.folder, pickle.dumps(Trap())
    folder.hook_file(folder.manifest.plan, key).write_text("import os\nos.mkdir('sprung')")
    folder.shard_work(1).mkdir()
    sample = Sample(2, 0, "", "stop", details=Details(returned=trap))
    records = [journal.HookRecord(2, "", trap), sample]
    (folder.shard_work(1) / "0.1-0-0-1.journal").write_bytes(b"".join(map(journal.encode, records)))

    quick_cli("status", "out")
    quick_cli("report", "out", "a.html")
    quick_cli("verify", "out", code=75)
    quick_cli("export", "out", "a.parquet", "--partial")
    judge = {"input": "out", "output": "judge", "output_prefix": "j_", "prompt": "{{ q }}", key: None}
    hpcbatch.check(change_job(project.job, judge))
    shutil.rmtree(folder.answers)
    quick_cli("run", "--reuse")
    hpcbatch.run(change_job(project.job, judge))
    assert len(texts(project.exported("judge"), "j_")) == 4 and not os.path.exists("sprung")
