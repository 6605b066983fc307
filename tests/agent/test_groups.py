"""Replicas that span nodes, on real Slurm."""

import pytest
from support import CPU_VLLM, FAKE, QUESTIONS, VLLM_ARGS, questions, wait_until

pytestmark = pytest.mark.cluster
slow = pytest.mark.slow
TWO_NODES = {"engine": {"name": FAKE, "tp": 2, "pp": 2}, "slurm": {"gpus_per_node": 2}, "timeouts": {"silence": 10}}


def on(project, host, word):
    found = (each for each in project.processes(word) if each.environ()["SLURMD_NODENAME"] == host)
    return [each for each in found if "process_tree" not in " ".join(each.cmdline())]


def test_two_groups_work_and_one_restarts_as_one(project, cluster):
    rows = project.write_gated(**TWO_NODES, node={"interface": "eth*"})
    assert "2 replica(s) of fake_engine:FakeEngine, tp 2 x pp 2, each on 2 nodes" in project.cli("submit", "--nodes", 4)
    wait_until(lambda: len(project.events("loaded")) == 2 and project.rows_done() == 399, "both groups")
    for kind, hosts in [("start", ["node1", "node3"]), ("follow", ["node2", "node4"])]:
        assert sorted(event["host"] for event in project.events(kind)) == hosts
        for event in project.events(kind):
            used = [event["env"][name] for name in ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")]
            assert (used, event["gpus"]) == ([f"10.77.0.{event['host'][-1]}", "eth0", "=eth0"], "0,1")

    [follower] = on(project, "node4", "worker.follower")
    follower.kill()
    wait_until(lambda: len(project.events("loaded")) == 3, "the group's second start")
    assert [project.events(kind)[-1]["host"] for kind in ("start", "follow")] == ["node3", "node4"]
    project.let_finish(cluster, rows, redone=1)  # The new engine may have to prove its health.
    assert project.stops() == ["done"] and len(project.events("follow")) == 3


@slow
def test_a_group_continues_past_the_time_limit(project, cluster):
    rows = project.write_gated(**TWO_NODES)
    project.cli("submit", "--nodes", 2)
    project.wait_for_rows(399)
    cluster.slurm("scancel", "--signal=USR2", project.status()["job_id"])
    project.wait_for_attempt(2)
    project.let_finish(cluster, rows)
    assert project.stops() == ["time_limit", "done"]


@slow
def test_a_node_that_makes_no_group_leaves(project, cluster):
    project.write(questions(50), **TWO_NODES)
    project.prefix = [*cluster.login, "salloc", "--nodes=3", "--gpus-per-node=2"]
    said = project.cli("run")
    assert (
        "left over will be idle" in said
        and "Done: 50 rows" in said
        and "node3 leaves (done). It is not used" in project.logs()
    )


@slow
@pytest.mark.parametrize("node", ["node1", "node2"])
def test_the_only_group_loses_a_node(project, cluster, node):
    rows = project.write_gated(**TWO_NODES)
    project.cli("submit", "--nodes", 2)
    project.wait_for_rows(399)
    cluster.call("kill-node", node)
    project.wait_for_attempt(2)
    project.let_finish(cluster, rows)
    assert project.stops() == ["node_lost", "done"]


@slow
@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("FAKE_START_ERROR_node2", "no room", "the engine failed to start: on node2, MemoryError: no room"),
        ("FAKE_LOAD", "3600", "it did not load in 8 s (timeouts.load)"),
    ],
)
def test_a_group_that_cannot_start_fails_with_the_cause(project, cluster, variable, value, message):
    project.env[variable] = value
    project.write(questions(10), **TWO_NODES)
    assert message in project.cli("submit", "--nodes", 2, "--wait", "--set", "timeouts.load=8", code=1)
    project.assert_nothing_is_left()


SGLANG_ARGS = {"dtype": "float32", "attention_backend": "torch_native", "max_total_tokens": 2048, "context_length": 256}


@slow
@pytest.mark.model
@pytest.mark.parametrize(("name", "args"), [("vllm", VLLM_ARGS), ("sglang", SGLANG_ARGS)], ids=["vllm", "sglang"])
def test_one_real_replica_spans_three_nodes(project, cluster, request, name, args):
    request.getfixturevalue(name)
    project.env |= {"SGLANG_CPU_OMP_THREADS_BIND": "0|0|0", "SGLANG_NCCL_SO_PATH": str(project.path / "none")}
    too_long = {"question": "word " * 300, "expected": None}
    engine = {"name": name, "tp": 3, "nodes": 3, "args": args}
    project.write([*QUESTIONS[:4], too_long], engine=engine, max_error_rate=0.5, **CPU_VLLM)
    job = project.start("submit", "--nodes", 3, "--gpus-per-node", 0, "--wait")
    title = {"vllm": "Worker_TP", "sglang": "scheduler_TP"}[name]
    places = [(f"node{rank + 1}", f"{title}{rank}") for rank in range(3)]
    wait_until(lambda: job.poll() or all(on(project, *place) for place in places), "a worker on each node", 600)
    assert "1 of 5 sampled prompts are too long" in project.finish(job)

    *answers, refused = project.exported()
    assert all(row["expected"] in row["generated_text"] for row in answers), answers
    assert refused["error"]["kind"] == "too_long"
    project.assert_nothing_is_left()
