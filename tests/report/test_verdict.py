"""`status`, the exit code, Slurm's job state and a waiting run agree on whether a run is done."""

import json
import re
import shlex

import pytest
from support import ECHO, questions, wait_until

import hpcbatch
from hpcbatch.store.attempts import Attempt

JUDGE = {"input": "out", "output": "judged", "prompt": "Judge {{ generated_text }}", "output_prefix": "j_"}


def advised(message, start):
    """Return the arguments of the command that follows these words."""
    return shlex.split(re.search(rf"{start}: hpcbatch (.+)", message)[1])


def test_a_short_run_over_the_limit_has_failed_until_its_rows_are_accepted(project, quick_cli):
    project.write(questions(60, REFUSE=range(30)), engine=ECHO)
    said = quick_cli("run", code=1)
    assert "30 of 60 rows failed" in said and hpcbatch.Run("out").status().state == "failed"
    assert "30 of 60" in quick_cli("run", code=1) and "30 of 60" in quick_cli("resume", "out", code=1)
    assert len(project.exported()) == 60, "its rows can still be read"
    judge = [f"--set={key}={value}" for key, value in JUDGE.items() if key != "output"] + ["--output", "judged"]
    assert "is a run that has failed" in quick_cli("run", *judge, code=2)

    assert "Done: 60 rows, 30 failed" in quick_cli(*advised(said, "accept the failed rows"))
    assert hpcbatch.Run("out").status().state == "done" and len(hpcbatch.Run("out").status().attempts) == 0
    quick_cli("run")
    quick_cli("run", *judge)


def test_the_advised_retry_mends_a_failed_run(project, quick_cli, monkeypatch):
    project.write(questions(4, REFUSE=range(4)), engine=ECHO, max_error_rate=1)
    said = quick_cli("run", code=1)
    assert "Every row failed" in said and "max_error_rate" not in said
    monkeypatch.setenv("FAKE_LENIENT", "1")
    assert "Done: 4 rows, in" in quick_cli(*advised(said, "If the cause lay elsewhere"))


@pytest.mark.parametrize(("failed", "code"), [(3, 0), (4, 1)])
def test_the_limit_is_a_share_of_the_rows_that_were_not_skipped(project, quick_cli, failed, code):
    (project.path / "hooks.py").write_text("def before(row):\n    return row if row['id'] < 30 else None")
    project.write(questions(100, REFUSE=range(failed)), engine=ECHO, preprocess="hooks.py:before")
    quick_cli("run", code=code)


@pytest.mark.parametrize("command", [["check"], ["run"], ["submit", "--dry-run"]])
@pytest.mark.parametrize(("bad", "limit", "code"), [(120, 0.1, 2), (120, 1, 2), (13, 0.1, 2), (12, 0.1, 0), (60, 1, 0)])
def test_a_job_that_is_sure_to_fail_is_refused(project, quick_cli, command, bad, limit, code):
    rows = [{"q": "a", "sampling_params": {"top_p": 7 if number < bad else 1}} for number in range(120)]
    project.write(rows, engine=ECHO, max_error_rate=limit)
    said = quick_cli(*command, code=code)
    assert not code or (f"{bad} of 120 sampled rows will be error rows" in said and not project.out.exists())


def test_a_programs_truncated_calls_are_counted(project, quick_cli):
    code = "async def ask(row, llm):\n    return {'a': (await llm.chat(row['q'], max_tokens=2)).text}"
    (project.path / "program.py").write_text(code)
    project.write(questions(4, long=[0]), engine=ECHO, prompt=None, program="program.py:ask")
    said = quick_cli("run")
    assert hpcbatch.Run("out").status().rows_truncated == 1
    assert "25% of rows have a call" in said and "--truncated" not in said, "a program takes no such retry"
    quick_cli("run", "--limit", "4")
    assert hpcbatch.Run("out.trial").estimate().truncated_share == 0.25


def test_the_gpu_hours_of_reused_runs_count(project, quick_cli, monkeypatch):
    project.write(questions(2), engine=ECHO, max_gpu_hours=5)
    monkeypatch.setattr(Attempt, "gpu_hours", lambda attempt: 3)
    for prompt in ("A {{ q }}", "B {{ q }}"):
        quick_cli("run", "--reuse", "--prompt", prompt)
        (project.out / "launches/0001/attempt-0").mkdir(exist_ok=True)
    said = quick_cli("run", "--reuse", code=75)
    assert "has used 6 GPU-hours, with the runs that it reuses" in said
    quick_cli("run", "--reuse", *shlex.split(said.rpartition("such as: ")[2]))
    assert hpcbatch.Run("out").status().gpu_hours == 6
    quick_cli("run", "--restart")
    assert hpcbatch.Run("out").status().gpu_hours == 0


@pytest.mark.ray
def test_an_engine_that_raises_for_every_request_fails_soon(project):
    (project.path / "broken.py").write_text(
        "from fake_engine import FakeEngine\n"
        "class Broken(FakeEngine):\n"
        "    async def generate(self, request):\n"
        "        raise KeyError('no such field')\n"
    )
    project.write(questions(200), engine="broken:Broken")
    assert "KeyError: 'no such field'" in project.cli("run", code=1)
    assert len(project.events("start")) <= 2 and project.status()["errors"] == {}


@pytest.mark.cluster
def test_slurm_and_a_waiting_run_share_the_verdict(project, cluster):
    def state_of(job):
        return re.search(r"JobState=(\w+)", cluster.slurm("scontrol", "show", "job", job))[1]

    slurm = {"gpus_per_node": 0, "cpus_per_node": 1}
    project.write(**JUDGE, slurm=slurm)
    (project.path / "hpcbatch.yaml").rename(project.path / "judge.yaml")
    project.write(questions(60, REFUSE=range(30)), slurm=slurm | {"nodes": 2})
    project.cli("submit", "hpcbatch.yaml", "judge.yaml")
    said = project.cli("status", "out", "--watch")
    status = project.status()
    wait_until(lambda: state_of(status["job_id"]) == "FAILED", "Slurm to see that the job has failed")
    assert (status["state"], project.stops()) == ("failed", ["failed"]) and "30 of 60 rows failed" in said
    waiting = json.loads(project.cli("status", "judged", "--json"))
    assert waiting["state"] == "queued" and waiting["diagnoses"][0]["kind"] == "input_stopped"

    project.cli(*advised(status["message"], "accept the failed rows"))
    project.cli("status", "judged", "--watch")
    wait_until(lambda: state_of(waiting["job_id"]) == "COMPLETED", "the second job to complete")
    assert project.status()["state"] == "done"
