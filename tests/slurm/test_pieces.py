"""--max-gpus, pools and notices, on real Slurm."""

import json
import time

import pytest
from support import FAKE, STREAMING, questions, unbroken, wait_until
from testbed import most_at_once

pytestmark = pytest.mark.cluster
slow = pytest.mark.slow
NOTIFY = {"email": "me@example.org", "command": "cat >> notices"}


def notices(project):
    path = project.path / "notices"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def running(site, *options):
    return site.slurm("squeue", "-h", "-t", "running", "-o", "%i", *options).split()


def assert_one_notice(project, site, state):
    site.wait_until_idle()
    assert [each["state"] for each in notices(project)] == [state], project.logs()
    [mail] = wait_until(lambda: site.mails.read_text().splitlines(), "the mail", 30)
    assert f"Name=hpcbatch-out-{state} " in mail and mail.endswith("me@example.org")


def test_two_pools_through_a_time_limit_a_preemption_and_a_limit_on_jobs(project, limiting_cluster):
    site, began = limiting_cluster, int(time.time())
    site.limit(MaxSubmitJobs=5)
    theirs = [site.slurm("sbatch", "--parsable", "--hold", "--wrap=true") for _ in range(3)]
    project.env |= {"FAKE_DELAY": "1", "FAKE_HURRY": str(project.path / "hurry")}
    pools = [{"partition": "first", "max_gpus": 2}, {"partition": "second", "max_gpus": 1}]
    engine = {"name": FAKE, "max_in_flight": 4}
    rows = project.write(questions(3000), engine=engine, slurm={"pools": pools, "time": "4h"}, notify=NOTIFY)
    said = project.cli("submit")
    assert "Queued 2 of 3 pieces" in said and "limit on your jobs is reached" in said
    project.wait_until_ranks_hold_shards(2)

    # At the limit, the piece cannot have a successor, so it requeues itself. When it starts, it queues the third.
    [first] = running(site, "-p", "first")
    site.slurm("scancel", "--signal=USR2", first)
    wait_until(lambda: site.field(first, "RestartCnt") == "1", "the requeue")
    site.slurm("scancel", *theirs)
    wait_until(lambda: [each["gpus_running"] for each in project.status()["pools"]] == [2, 1], "all three pieces")
    wait_until(lambda: len(site.jobs()) == 4, "the one successor for which its share of the limit has room")

    site.limit(MaxSubmitJobs=-1)
    urgent = site.occupy("node[3-4]")
    wait_until(lambda: site.jobs()[urgent] == "RUNNING", "the preemption")
    site.slurm("scancel", urgent)
    wait_until(lambda: running(site, "-p", "second"), "the second pool to go on")
    site.slurm("scancel", "--signal=USR2", first)
    wait_until(lambda: first not in site.jobs() and len(running(site, "-p", "first")) == 2, "its successor")
    assert not notices(project) and not site.mails.read_text()

    (project.path / "hurry").touch()
    project.let_finish(site, rows)
    assert project.stops().count("time_limit") == 2 and project.stops().count("terminated") == 1
    assert most_at_once([span for span in site.spans("hpcbatch-out") if span[0] >= began]) == 3
    assert_one_notice(project, site, "done")


@slow
def test_pieces_share_the_last_shard_and_then_leave(project, cluster):
    project.env |= {"FAKE_STEP": "0.1", "FAKE_HURRY": str(project.path / "hurry")}
    given = questions(80, WAIT=[0], **{"TOKENS=300": range(1, 40)})
    rows = project.write(given, engine={"name": STREAMING, "max_in_flight": 4}, shard_rows=40)
    assert "Queued 2 of 4 pieces" in project.cli("submit", "--max-gpus", 4), "one for each shard"
    wait_until(lambda: len({event["pid"] for event in project.events("begin")}) == 2, "both to work on that shard")
    (project.path / "hurry").touch()
    wait_until(lambda: sorted(cluster.jobs().values()) == ["PENDING", "RUNNING"], "only one lane to be left")
    project.let_finish(cluster, rows)
    assert sorted(project.stops()) == ["done", "not_needed"]
    states = [cluster.field(each["job_id"], "State") for each in project.status()["attempts"]]
    assert states == ["COMPLETED", "COMPLETED"]


@slow
def test_pieces_leave_a_faulty_node_out(project, limiting_cluster):
    project.env["FAKE_START_ERROR_node1"] = "this GPU is broken"
    rows = project.write(questions(400), slurm={"partition": "first", "max_gpus": 2}, notify=NOTIFY)
    blocker = limiting_cluster.occupy("node2")
    project.cli("submit")
    wait_until(lambda: project.stops().count("failed") >= 2 and project.status()["state"] == "queued", "both to fail")
    assert project.status()["pools"][0]["failed_nodes"] == ["node1"]
    limiting_cluster.slurm("scancel", blocker)
    project.let_finish(limiting_cluster, rows)
    assert_one_notice(project, limiting_cluster, "done")


@slow
def test_a_lane_whose_jobs_were_all_cancelled_by_hand_comes_back(project, cluster):
    project.env |= {"FAKE_DELAY": "1", "FAKE_HURRY": str(project.path / "hurry")}
    rows = project.write(questions(6000), engine={"name": FAKE, "max_in_flight": 4})
    blocker = cluster.occupy("node[2-4]")
    project.cli("submit", "--max-gpus", 3)
    wait_until(lambda: len(running(cluster, "-n", "hpcbatch-out")) == 2, "two of the three pieces")
    cluster.slurm("scancel", "--state=PENDING", "--name=hpcbatch-out")
    cluster.slurm("scancel", blocker)
    cluster.slurm("scancel", "--signal=USR2", running(cluster, "-n", "hpcbatch-out")[0])
    wait_until(lambda: len(running(cluster, "-n", "hpcbatch-out")) == 3, "all three pieces")
    (project.path / "hurry").touch()
    project.let_finish(cluster, rows)


@slow
def test_a_job_that_fails_on_every_node_ends_with_one_notice(project, limiting_cluster):
    project.env["FAKE_START_ERROR"] = "the weights do not fit"
    project.write(questions(400), notify=NOTIFY)
    assert "the weights do not fit" in project.cli("submit", "--max-gpus", 3, "--wait", code=1)
    assert len(project.stops()) <= 9
    assert_one_notice(project, limiting_cluster, "failed")


@slow
def test_a_failed_setup_and_a_plain_scancel_are_told(project, limiting_cluster):
    site = limiting_cluster
    project.write_gated(node={"setup": ["test -e ready"]}, notify=NOTIFY)
    assert "node.setup failed" in project.cli("submit", "--max-gpus", 3, "--wait", code=1)
    assert_one_notice(project, site, "failed")

    for path in (site.mails, project.path / "notices", project.path / "ready"):
        path.write_text("")
    project.cli("resume", "out", "--nodes", 1)
    project.wait_for_rows(100)
    site.slurm("scancel", project.status()["job_id"])
    assert_one_notice(project, site, "stopped")


@slow
def test_cancel_resume_and_the_budget_take_all_pieces_as_one_run(project, limiting_cluster):
    site = limiting_cluster
    project.env |= {"FAKE_DELAY": "1", "FAKE_HURRY": str(project.path / "hurry")}
    # A forecast needs most of the begun rows to be finished, and a shard's rows are all begun at once.
    rows = project.write(questions(3000), engine={"name": FAKE, "max_in_flight": 4}, notify=NOTIFY, shard_rows=10)
    project.cli("submit", "--max-gpus", 2)
    wait_until(lambda: len(site.jobs()) == 4 and project.rows_done() > 250, "two pieces, and their successors")
    assert "already running" in project.cli("submit", "--max-gpus", 2)
    project.cli("cancel", "out")
    site.wait_until_idle()
    assert project.status()["message"] == "The run was cancelled." and not notices(project)

    budget = project.status()["gpu_hours"] + 50 / 3600
    assert "will not be enough" in project.cli("check", "--max-gpus", 2, "--set", f"max_gpu_hours={budget}")
    assert "max_gpu_hours is" in project.cli("resume", "out", "--wait", "--set", f"max_gpu_hours={budget}", code=75)
    assert project.stops()[2:] == ["budget", "budget"]
    assert_one_notice(project, site, "stopped")

    (project.path / "hurry").touch()
    project.cli("resume", "out", "--set", "max_gpu_hours=9")
    project.let_finish(site, rows)
    assert [each["state"] for each in notices(project)] == ["stopped", "done"]


@slow
def test_a_limit_on_running_jobs_makes_the_pieces_larger(project, limiting_cluster):
    limiting_cluster.limit(MaxJobs=2)
    project.write(questions(400))
    found = json.loads(project.cli("check", "--max-gpus", 7, "--json"))
    assert found["request"].startswith("1 x 2 node(s), each with 2 GPU(s) and 8 CPU(s), time_min 20; 1 x 1 node(s)")
    own = found["forecasts"][0]
    assert (own["size"], own["gpus"], own["gpu_hours"]) == ("as it is", 6, None) and own["start_seconds"] < 5
    assert "{partition: first, max_gpus: 4}" in project.cli("init", "other.yaml", "--input", "rows.jsonl")


@slow
def test_a_job_without_gpus_plans_for_the_pieces(project, cluster):
    rows = project.write_gated(plan_in_job=True)
    assert "which plans the input: 1 node(s), each with 0 GPU(s)" in project.cli("submit", "--max-gpus", 2)
    wait_until(lambda: len(project.stops()) == 3, "both pieces to start")
    project.let_finish(cluster, rows)
    planner = project.status()["attempts"][0]
    assert (planner["ended"], planner["gpu_hours"]) == ("planned", 0)
    assert cluster.field(planner["job_id"], "State") == "COMPLETED"


@slow
def test_a_job_that_lost_a_node_gets_it_back(project, cluster):
    rows = project.write_gated(timeouts={"silence": 10})
    project.cli("submit", "--nodes", 3)
    project.wait_for_rows(399)
    job, lost = project.status()["job_id"], project.status()["nodes"][2]["name"]
    cluster.call("kill-node", lost)
    wait_until(lambda: cluster.field(job, "NumNodes") == "2", "Slurm to notice")
    cluster.slurm("scancel", "--signal=USR2", job)
    project.wait_for_attempt(2)
    project.let_finish(cluster, rows, redone=64)
    assert [each["nodes"] for each in project.status()["attempts"]] == [3, 3]
    assert project.exported() == unbroken(rows)
