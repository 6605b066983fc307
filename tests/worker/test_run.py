"""`hpcbatch run`, with real Ray and the test engine."""

import contextlib
import os
import pty
import re
import shlex
import signal
import subprocess
import time

import psutil
import pytest
from conftest import unavailable
from fake_engine import answer_to
from support import FAKE, questions, unbroken, wait_until

import hpcbatch
from hpcbatch.spec.results import sample_seed

pytestmark = pytest.mark.ray


def test_a_run_on_a_terminal_with_samples_and_error_rows(project):
    project.env |= {"TERM": "xterm", "COLUMNS": "120"}
    project.write([{"q": "same"}] * 200 + [{"q": "REFUSE"}, {}, {"q": "WAIT"}], sampling={"n": 2, "seed": 5})
    terminal, other_end = pty.openpty()
    process = project.start("run", stdout=other_end, stderr=other_end)
    os.close(other_end)
    shown = b""
    with contextlib.suppress(OSError):
        while block := os.read(terminal, 4096):
            shown += block
            if b"ETA" in shown:
                project.open_gate()
    assert process.wait() == 0
    assert re.search(r"━.*rows/s, ETA \d", shown.decode()) and b"Done: 203 rows, 2 failed" in shown
    assert b"chatter" not in shown and b"Ray" not in shown and "chatter from the engine" in project.logs()

    *rows, refused, empty, _ = project.exported()
    for index, row in enumerate(rows):
        expected = [answer_to("Q: same", sample_seed(5, index, number)) for number in range(2)]
        assert [sample["generated_text"] for sample in row["samples"]] == expected
        assert row["generated_text"] == expected[0]
    assert refused["error"] == {"kind": "refused", "message": "rows.jsonl, line 201: not this one"}
    assert empty["error"]["kind"] == "missing_column"
    assert not project.processes() and not os.listdir(project.out / "work")


def test_the_python_api_with_one_cpu_and_two_gpus_a_replica(project, monkeypatch):
    for name, value in (project.env | {"SLURM_CPUS_ON_NODE": "1", "CUDA_VISIBLE_DEVICES": "7,GPU-b,2,3"}).items():
        monkeypatch.setenv(name, value)
    rows = project.write(questions(100, WAIT=[0]))
    job = hpcbatch.Job(
        input="rows.jsonl", output=project.out, model="m", prompt="Q: {{ q }}", engine={"name": FAKE, "tp": 2}
    )

    def watch(status):
        if len(project.events("loaded")) == 2:
            project.open_gate()

    run = hpcbatch.run(job, on_progress=watch)
    assert (run.status().state, run.job.engine.tp) == ("done", 2)
    assert project.exported() == unbroken(rows)
    assert sorted(event["gpus"] for event in project.events("start")) == ["2,3", "7,GPU-b"]


def test_kill_9_of_everything_then_the_same_command(project):
    project.env["FAKE_DELAY"] = "0.5"
    # A dead owner's silence would take this long to count: the resume must know better.
    rows = project.write(questions(1200), shard_rows=1200, timeouts={"silence": 3600})
    project.start("run")
    project.wait_for_rows(600)
    killed_at = time.time()
    project.kill_everything()
    recent = sum(event["time"] > killed_at - 5 for event in project.events("answer"))
    assert project.status()["state"] == "stopped" and not os.listdir(project.out / "data")

    project.env["FAKE_DELAY"] = "0"
    project.cli("run")
    assert project.exported() == unbroken(rows)
    assert len(project.events("answer")) - 1200 <= recent < 600


@pytest.mark.slow
def test_ctrl_c_saves_and_exits_75_and_a_killed_task_leaves_no_process(project):
    project.env["FAKE_CHILD"] = "1"
    rows = project.write(questions(100, WAIT=[50, 60]), shard_rows=100)
    process = project.start("run")
    wait_until(lambda: len(project.events("answer")) == 98, "all other rows")
    assert "already running" in project.cli("run", code=1)
    assert "running run cannot be repaired" in project.cli("verify", "out", "--repair", code=1)
    process.send_signal(signal.SIGINT)
    assert "98 of 100 rows done. The run was interrupted" in project.finish(process, code=75)
    assert not project.processes()

    process = project.start("run")
    wait_until(lambda: len(project.events("loaded")) == 2, "the second start")
    [task] = project.processes("hpcbatch.agent.main")
    task.kill()
    assert "task died" in project.finish(process, code=1)
    project.assert_nothing_is_left()

    project.open_gate()
    project.cli("run")
    assert project.exported() == unbroken(rows) and len(project.events("answer")) == 100


@pytest.mark.slow
def test_too_many_errors_stop_the_run_until_they_are_accepted(project):
    project.write(questions(5000, REFUSE=range(0, 5000, 2)))
    said = project.cli("run", code=1)
    assert "more than max_error_rate (0.1)" in said and "The commonest error is refused" in said
    status = project.status()
    assert status["state"] == "failed" and status["rows_done"] < 500
    advised = shlex.split(said.rpartition("failed rows: hpcbatch ")[2].splitlines()[0])
    assert "2,500 failed" in project.cli(*advised, "--here")


def test_a_failure_at_start_is_reported_once_with_its_cause(project):
    project.env["FAKE_START_ERROR"] = "the weights do not fit"
    project.write(questions(10))
    assert project.cli("run", code=1).count("the engine failed to start: MemoryError: the weights do not fit") == 1
    assert " ".join(project.cli("status", "out").split()).count("the weights do not fit") == 1
    assert len(project.events("start")) == 2 and project.status()["rows_failed"] == 0
    assert not project.processes()


def test_a_dead_replica_prepare_actor_and_driver_come_back(project):
    project.env |= {"FAKE_DELAY": "0.5", "FAKE_CHILD": "1"}
    rows = project.write(questions(1000, WAIT=range(500, 1000)), engine={"name": FAKE, "dp": 2})
    process = project.start("run")
    wait_until(lambda: len({event["pid"] for event in project.events("answer")}) == 2, "both replicas to work")
    victim, sibling = project.events("start")
    psutil.Process(victim["pid"]).kill()
    wait_until(lambda: len(project.events("start")) == 3, "the restart")
    assert not psutil.pid_exists(victim["child"]), "its whole tree went before the next engine came"
    assert psutil.pid_exists(sibling["pid"]) and psutil.pid_exists(sibling["child"])

    [preparer] = project.processes("ray::MapWorker")
    preparer.kill()
    wait_until(lambda: set(project.processes("ray::MapWorker")) - {preparer}, "the next prepare actor")
    assert len(project.events("start")) == 3, "the engines outlive the prepare stage"

    [driver] = [each for each in project.processes("worker.driver") if "process_tree" not in " ".join(each.cmdline())]
    driver.kill()
    wait_until(lambda: len(project.events("start")) >= 4, "the next pipeline")
    project.open_gate()
    project.finish(process)
    assert project.exported() == unbroken(rows) and not project.processes()


def test_one_row_that_kills_the_engine_and_one_that_hangs_it_among_1000(project):
    project.env["FAKE_DELAY"] = "0.01"
    # Row 900 takes longer than the watchdog's limit, but its engine keeps making steps.
    rows = questions(1000, CRASH=[123], HANG=[654], **{"STEPS=6": [900]})
    project.write(rows, timeouts={"stall": 4}, engine={"name": FAKE, "max_restarts": 1})
    project.cli("run")

    found, expected = project.exported(), unbroken(rows)
    assert {row["id"]: row["error"]["kind"] for row in found if row["error"]} == {
        123: "engine_crash",
        654: "engine_hang",
    }
    assert [row for row in found if not row["error"]] == [row for row in expected if row["id"] not in (123, 654)]
    assert found[123]["error"]["message"].startswith("rows.jsonl, line 124: the engine failed twice on this row alone")


@pytest.mark.slow
def test_slow_loading_is_no_hang_but_a_frozen_process_is(project):
    project.env["FAKE_LOAD"] = "5"
    rows = questions(20, RAISE=[3], FREEZE=[15])
    project.write(rows, timeouts={"stall": 3}, engine={"name": FAKE, "max_in_flight": 4})
    project.cli("run")
    errors = {row["id"]: row["error"] for row in project.exported() if row["error"]}
    assert {index: error["kind"] for index, error in errors.items()} == {3: "engine_crash", 15: "engine_hang"}
    assert "ZeroDivisionError: this row" in errors[3]["message"]


@pytest.mark.slow
def test_an_engine_that_dies_on_everything_blames_no_row(project):
    project.env["FAKE_BROKEN"] = "1"
    rows = project.write(questions(3), engine={"name": FAKE, "max_in_flight": 1})
    assert "the engine kept failing" in project.cli("run", code=1)
    assert len(project.events("start")) == 2
    del project.env["FAKE_BROKEN"]
    project.cli("run")
    assert project.exported() == unbroken(rows)


@pytest.mark.slow
def test_a_full_disk_stops_the_run_resumably(project):
    project.out.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", project.out]).returncode:
        unavailable("mounting a small disk needs root")
    try:
        rows = project.write(questions(5000))
        assert "The disk is full" in project.cli("run", code=75)
        assert project.status()["rows_failed"] == 0 and not project.processes()
        subprocess.run(["mount", "-o", "remount,size=20m", project.out], check=True)
        project.cli("run")
        assert project.exported() == unbroken(rows)
    finally:
        subprocess.run(["umount", "--lazy", project.out], check=True)


@pytest.mark.slow
def test_a_pipeline_that_never_brings_a_replica_is_given_up(project):
    (project.path / "site").mkdir()
    (project.path / "site/sitecustomize.py").write_text(
        "import sys, time\nif sys.orig_argv[3:4] == ['hpcbatch.worker.driver']: time.sleep(3600)\n"
    )
    project.env["PYTHONPATH"] = str(project.path / "site")
    project.write(questions(3), timeouts={"join": 30})
    assert "it started no replica, or delivered no shard, in time" in project.cli("run", code=1)
    assert not project.processes()


SLOW_RAY = """
import os, subprocess, sys, time
if sys.orig_argv[2:3] and sys.orig_argv[2].endswith(("dashboard/agent.py", "agent/main.py")):
    open("slow-agent", "w").close()
    time.sleep(17)
command = " ".join(sys.orig_argv)
if "ray.scripts" in command and "process_tree" not in command and not os.path.exists("dead-raylet"):
    open("dead-raylet", "w").close()
    start = subprocess.Popen.__init__
    def fail_raylet(self, command, *args, **kwargs):
        start(self, ["false"] if str(command[0]).endswith("/raylet") else command, *args, **kwargs)
    subprocess.Popen.__init__ = fail_raylet
"""


@pytest.mark.slow
def test_ray_starts_after_a_dead_raylet_and_with_slow_agents(project):
    (site := project.path / "site").mkdir()
    (site / "sitecustomize.py").write_text(re.sub(r'"(slow-agent|dead-raylet)"', rf'"{site}/\1"', SLOW_RAY))
    project.env["PYTHONPATH"] = str(site)
    rows = project.write(questions(10), timeouts={"join": 200})
    project.cli("run")
    assert project.exported() == unbroken(rows) and (site / "slow-agent").exists()
    assert "the raylet died" in next(project.out.glob("logs/*/*-ray.log")).read_text()


def test_the_prefix_caches_hit_rate_is_recorded(project):
    project.write(questions(30), engine="fake_engine:Cached")
    project.cli("run")
    assert project.status()["cache_hit_rate"] == 0.25 and "held 25% of the prompt" in project.cli("status", "out")
