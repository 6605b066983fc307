"""A run folder that each host sees through its own caching mount, which stalls and fails. Settings are the defaults."""

import json
import shutil
import sys
import time

import pytest
from support import FAKE, questions, unbroken, wait_until

pytestmark = pytest.mark.cluster
slow = pytest.mark.slow
NODES = ["node1", "node2"]
KNOCK = """
import json, multiprocessing.connection, multiprocessing.managers, sys
head, beat, desk, token = json.loads(sys.argv[1])
endpoint = beat["endpoint"]["address"], beat["endpoint"]["port"]
for key in (b"wrong", token.encode()):  # The token alone is not that socket's key either.
    try:
        multiprocessing.connection.Client(endpoint, authkey=key)
    except multiprocessing.AuthenticationError:
        print("heartbeat refused")
try:
    multiprocessing.managers.BaseManager(desk, b"wrong").connect()
except multiprocessing.AuthenticationError:
    print("desk refused")

import grpc
from ray.core.generated import gcs_service_pb2 as messages, gcs_service_pb2_grpc as services
nodes = services.NodeInfoGcsServiceStub(grpc.insecure_channel(head, [("grpc.enable_http_proxy", 0)]))
for key in (None, "0" * 64, token):
    try:
        nodes.GetClusterId(messages.GetClusterIdRequest(), 30, [("authorization", f"Bearer {key}")] if key else [])
        print("ray admitted")
    except grpc.RpcError as error:
        print("ray", error.code().name)
"""


@pytest.fixture
def mounted(project, cluster):
    project.out.mkdir()
    cluster.call("mount", project.out)
    project.env |= {"FAKE_DELAY": "1", "FAKE_HURRY": str(project.path / "hurry")}
    return cluster


def start_slowly(project, count=4000, **settings):
    """Each node answers 4 rows a second, until `finish`."""
    rows = project.write_gated(count, engine={"name": FAKE, "max_in_flight": 4}, **{"shard_rows": 8} | settings)
    project.cli("submit", "--nodes", 2)
    wait_until(lambda: {event["host"] for event in project.events("answer")} == set(NODES), "both nodes to work")
    return rows


def finish(project, cluster, rows, redone=0):
    (project.path / "hurry").touch()
    project.let_finish(cluster, rows, redone=redone)


def assert_undisturbed(project, cluster):
    status = project.status()
    assert (project.stops(), len(project.events("start")), status["warnings"]) == (["done"], 2, [])
    assert cluster.field(status["job_id"], "State") == "COMPLETED"


def test_single_io_errors_cost_nothing_and_strangers_are_refused(project, mounted):
    rows = start_slowly(project, 1000)
    for operation in ("rename", "sync", "list", "open", "write", "link", "mkdir", "stat"):
        for node in NODES:
            mounted.call("fail", node, operation)
        wait_until(lambda: all(map(mounted.has_injected, NODES)), f"a failed {operation} on each node")
    mounted.call("mend")

    [attempt] = project.out.glob("launches/*/attempt-*")
    head, beat = (json.loads((attempt / name).read_text()) for name in ("head.json", "rank-0.json"))
    sockets = mounted.call("on", "node1", "cat", "/proc/net/unix").stdout.split()
    desk = next("\0" + word[1:] for word in sockets if word.startswith("@hpcbatch-"))
    known = json.dumps([head["address"], beat, desk, (attempt / "token").read_text()])
    said = mounted.call("on", "node1", sys.executable, "-c", KNOCK, known).stdout.splitlines()
    assert said == [*["heartbeat refused"] * 2, "desk refused", *["ray UNAUTHENTICATED"] * 2, "ray admitted"]

    finish(project, mounted, rows)
    assert_undisturbed(project, mounted)


@slow
@pytest.mark.parametrize("hosts", [["node1"], ["node2"], []], ids=["head", "worker", "all"])
def test_a_stall_of_a_minute(project, mounted, hosts):
    rows = start_slowly(project)
    mounted.call("stall", *hosts)
    time.sleep(65)
    mounted.call("mend")
    project.wait_for_rows(project.rows_done() + 50)
    finish(project, mounted, rows)
    assert_undisturbed(project, mounted)


@slow
def test_a_minute_of_io_errors_on_every_node(project, mounted):
    rows = start_slowly(project)
    for node in NODES:
        mounted.call("break", node, "any")
    time.sleep(65)
    mounted.call("mend")
    finish(project, mounted, rows)
    assert_undisturbed(project, mounted)


@slow
@pytest.mark.parametrize("node", NODES)
@pytest.mark.parametrize("fault", [["break", "any"], ["stall"]], ids=["errors", "stall"])
def test_one_nodes_broken_mount_costs_that_node_alone(project, mounted, node, fault):
    rows = start_slowly(project, timeouts={"storage": 10})
    mounted.call(fault[0], node, *fault[1:])
    warning = f"{node} cannot use the output folder, so the other nodes do its work."
    wait_until(lambda: any(warning in path.read_text() for path in project.out.glob("launches/*/*/rank-*")), warning)
    project.open_gate()
    (project.path / "hurry").touch()
    wait_until(lambda: project.stops() == ["done"], "the other node to finish the run")
    mounted.call("mend")
    finish(project, mounted, rows, redone=200)


@slow
def test_a_file_system_that_is_away_for_too_long_restarts_the_job(project, mounted):
    rows = start_slowly(project, timeouts={"storage": 5})
    job = project.status()["job_id"]
    for node in NODES:
        mounted.call("break", node, "rename")
    wait_until(lambda: mounted.field(job, "RestartCnt") == "1", "the requeue")
    mounted.call("mend")
    finish(project, mounted, rows, redone=200)
    assert project.stops() == ["node_lost", "done"]


@slow
def test_io_errors_as_the_tasks_start(project, cluster):
    """The first node's task never begins. The second cannot read the launch's record at first."""
    faulty = f"strace -qq -o {project.path}/calls -P {project.out}/launches/0001/launch.json"
    faulty += " -e inject=openat:error=EIO:when=1..3"
    project.program_stub("task", f'[[ $(hostname) != node1 ]] && exec {faulty} "$@"')
    flags = 'while [[ $1 != */python* ]]; do flags+=("$1"); shift; done\n'
    project.program_stub("srun", f'{flags}exec {shutil.which("srun")} "${{flags[@]}}" task "$@"')
    rows = project.write(questions(50), timeouts={"join": 3600, "silence": 5})
    project.cli("submit", "--nodes", 2, "--wait")
    assert project.exported() == unbroken(rows) and project.stops() == ["done"]
    assert (project.path / "calls").read_text().count("INJECTED") == 3


@slow
def test_a_full_disk_waits_for_a_person(project, mounted):
    rows = start_slowly(project)
    mounted.call("fail", "node2", "sync", "EDQUOT")
    mounted.wait_until_idle()
    assert project.stops() == ["storage"] and "quota is used up" in project.status()["message"]
    project.cli("resume", "out")
    finish(project, mounted, rows, redone=50)
