import re

import pytest
from staging import Stage

from hpcbatch.store.heartbeats import Incident


def names(said):
    return re.findall(r"(?m)^==> out/\w+/[\d-]+/(.+) <==$", said)


def test_logs_are_chosen_by_node_and_attempt(project, cli):
    stage = Stage(project).begin()
    stage.log("node1-replica-0", "the first attempt\n")
    stage.end("time_limit", then="RUNNING").begin(11)
    stage.beat(1, host="second.cluster")
    for name in ("node1-ray", "node1-replica-0", "node10-ray", "second.cluster-replica-0"):
        stage.log(name, f"from {name}\n")
    for task in (0, 1):
        (stage.launch.path / f"7_{task}_log.out").write_text(f"task {task}\n")

    assert len(names(cli("logs", "out"))) == 4 and len(names(cli("logs", "out", "--all"))) == 6
    stage.beat(0, incidents=[Incident(1, "Ray failed", "node1-ray.log")])
    assert names(cli("logs", "out", "--node", "node1")) == ["7_0_log.out", "node1-ray.log", "node1-replica-0.log"]
    assert names(cli("logs", "out", "--node", 1)) == ["7_1_log.out", "second.cluster-replica-0.log"]
    assert "the first attempt" in cli("logs", "out", "--attempt", 1) and "first attempt" not in cli("logs", "out")
    assert "one of: node1, node2" in cli("logs", "out", "--node", 11, code=2)
    assert "The run has made 2" in cli("logs", "out", "--attempt", 3, code=2)
    assert stage.calls == 0


def test_a_log_is_cut_to_its_last_lines_and_made_harmless(project, cli):
    log = Stage(project).begin().log("node1-replica-0", "".join(f"line {n}\n" for n in range(100_000)))
    with log.open("ab") as file:
        file.write(b"\x1b[36mloading\x1b[0m 1%\rloading 100%\r\n\x1b]0;title\x07 \xff no end")
    assert cli("logs", "out", "-n", 3).splitlines()[1:] == [
        "line 99999",
        "loading 100%",
        "?]0;title? \ufffd no end",
    ]
    assert len(cli("logs", "out").splitlines()) == 41
    assert cli("logs", "out", "--lines", 0).splitlines()[1:-2] == [f"line {n}" for n in range(100_000)]


def test_a_job_that_ended_before_it_began_has_slurms_log(project, cli):
    stage = Stage(project)
    assert cli("logs", "out") == ""
    (stage.launch.path / "7_0_log.out").write_text("module: command not found\n")
    assert "module: command not found" in cli("logs", "out", "--node", 0)


@pytest.mark.lengthy
def test_following_goes_through_attempts_and_ends_with_the_run(project):
    stage = Stage(project).begin()
    stage.log("node1-replica-0", "one\nhalf a")
    process = project.start("logs", "out", "--follow", "--node", "node1")

    def next_line():
        return next(line for line in map(str.strip, process.stdout) if line and not line.startswith("==>"))

    assert next_line() == "one"
    stage.log("node1-replica-0", " line\n")
    assert next_line() == "half a line"
    stage.end("time_limit", then="RUNNING").begin()
    stage.log("node2-replica-0", "elsewhere\n")
    stage.log("node1-replica-0", "again\nlast words")
    assert next_line() == "again"
    stage.end("failed")
    assert project.finish(process) == "last words\n"
