"""Shared and odd nodes, and users."""

import os
import shlex
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
from support import FAKE, Project, questions, serving, unbroken, wait_until

slow = pytest.mark.slow


@pytest.mark.cluster
@pytest.mark.slow
def test_a_user_who_is_not_root_on_a_cramped_site(guest, usual_site):
    """From init to export. The nodes have a small /dev/shm, and the login shell low limits and a long TMPDIR."""
    rows = guest.write_gated(1000)
    (guest.path / "hpcbatch.yaml").unlink()
    long = guest.path / ("t" * 120)
    long.mkdir()
    long.chmod(0o777)
    guest.env |= {"TMPDIR": str(long), "FAKE_COMPILE": "1", "SBATCH_PARTITION": "nowhere"}
    unlimited, guest.prefix = guest.prefix, [*guest.prefix, "prlimit", "--nofile=128:1024", "--nproc=64:2048", "--"]
    setup = ["export FROM_SETUP=$SLURM_JOB_ID"]
    guest.write_site(
        node={"setup": setup}, env={"FROM_SITE": "$a 'b"}, slurm={"partition": "low", "gpu_request": "gres"}
    )
    assert "You cannot write to /usr" in guest.cli(
        "check", *["--input", "rows.jsonl", "--output", "/usr/o", "--model", "m"], code=2
    )

    guest.cli("init", "--engine", FAKE, "--output", "out")
    job_file = guest.path / "hpcbatch.yaml"
    job_file.write_text(job_file.read_text().replace('"{{ q }}"', '"Q: {{ q }}"'))
    for node in ("node1", "node2"):
        usual_site.call("on", node, "mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm")
    try:
        guest.cli("submit", "--nodes", 2, "--tp", 2)
        guest.prefix = unlimited  # The test cluster's hosts share one kernel, and so one count of the user's threads.
        wait_until(lambda: len(guest.events("loaded")) == 2 and list(guest.out.glob("caches/*.zip")), "both nodes")
        status = guest.status()
        assert "node2 has 64 MB free in /dev/shm" in " ".join(status["warnings"])
        usual_site.slurm("scancel", "--signal=USR2", status["job_id"])
        wait_until(lambda: len(guest.events("loaded")) == 4, "the second attempt")
        guest.let_finish(usual_site, rows)
    finally:
        for node in ("node1", "node2"):
            usual_site.call("on", node, "umount", "--lazy", "/dev/shm")

    starts = guest.events("start")
    assert all(event["uid"] == 65534 and event["open_files"] >= 1024 for event in starts)
    assert {(each["env"]["FROM_SETUP"], each["env"]["FROM_SITE"]) for each in starts} == {(status["job_id"], "$a 'b")}
    first, _, *restarted = (event["cache"][1] for event in starts)  # The second may already find the first one's.
    assert not first and restarted == [True, True], "the restart finds the kernels"
    assert len({event["cache"][0] for event in starts}) == 4 and not (guest.out / "caches").exists()
    assert not any(os.path.exists(event["env"]["TMPDIR"]) for event in starts)


@pytest.mark.cluster
def test_a_job_submits_another_which_shares_its_node(project, cluster, tmp_path_factory):
    inner = Project(tmp_path_factory.mktemp("inner"))
    inner.prefix, inner.env["TEST_MARK"] = project.prefix, project.env["TEST_MARK"]
    outer_rows, inner_rows = project.write_gated(), inner.write_gated(300)
    variables = [f"{name}={inner.env[name]}" for name in ("FAKE_TRACE", "FAKE_GATE")]
    submit = shlex.join(
        ["env", "-C", str(inner.path), *variables, *inner.program, "submit", "--set=slurm.cpus_per_node=2"]
    )
    # From within a step, whose CPUs, memory and GPU mask are not the new job's.
    project.write(node={"setup": [f"srun {submit}"], "scratch": f"/var/tmp/{'long' * 20}"}, slurm={"mem": "3G"})
    project.cli("submit")
    project.wait_for_rows(399)
    inner.wait_for_rows(299)
    starts = [*project.events("start"), *inner.events("start")]
    assert [(event["host"], event["gpus"]) for event in starts] == [("node1", "0"), ("node1", "1")]
    assert starts[0]["cache"][0].startswith("/var/tmp/longlong")

    inner.open_gate()
    inner.cli("status", "out", "--watch")
    assert inner.exported() == unbroken(inner_rows)
    project.let_finish(cluster, outer_rows)
    assert len(project.events("start")) == 1, "one job's end leaves the other alone"


@pytest.mark.cluster
@slow
@pytest.mark.parametrize("command", ["submit", "run"])
def test_a_node_that_cannot_see_the_run_is_named_and_left_out(project, cluster, command):
    (project.path / "place").mkdir()
    project.out = project.path / "place/out"
    rows = project.write_gated(output="place/out", timeouts={"join": 40})
    cluster.call("on", "node2", "mount", "-t", "tmpfs", "tmpfs", project.path / "place")
    try:
        if command == "run":
            project.prefix = [*cluster.login, "salloc", "--nodes=2"]
        job = project.start(*(["run"] if command == "run" else ["submit", "--nodes", 2, "--wait"]))
        project.prefix = cluster.login
        project.wait_for_rows(399)  # The first node does not wait for the second.
        wait_until(lambda: project.status()["warnings"], "timeouts.join to pass")
        project.open_gate()
        assert "node2 did not join in time (timeouts.join): it is stuck, or cannot see" in job.communicate()[1]
    finally:
        cluster.call("on", "node2", "umount", "--lazy", project.path / "place")
    assert project.exported() == unbroken(rows)


@pytest.mark.ray
def test_chosen_amd_gpus_on_a_workstation_with_low_limits_behind_a_proxy(project):
    if os.path.exists("/dev/nvidiactl"):
        pytest.skip("this machine has NVIDIA's driver")
    caught = []

    class Proxy(BaseHTTPRequestHandler):
        def parse_request(self):
            caught.append(self.raw_requestline)
            return False

    rows = project.write_gated(100, engine={"name": FAKE, "url": "http://gpu17:8000/v1"})
    project.prefix = ["prlimit", "--nofile=64:1024", "--"]
    with serving(Proxy) as url:
        project.env = {name: value for name, value in project.env.items() if name.lower() != "no_proxy"}
        project.env |= {
            name: url
            for kind in ("http", "https", "all", "grpc")
            for name in (f"{kind}_proxy", f"{kind.upper()}_PROXY")
        }
        project.env |= {"ROCR_VISIBLE_DEVICES": "1,2,3", "CUDA_VISIBLE_DEVICES": "1,2,3"}
        job = project.start("run", "--gpus", "2,3")
        wait_until(lambda: len(project.events("loaded")) == 2, "a replica on each GPU")
        project.open_gate()
        project.finish(job)
    assert project.exported() == unbroken(rows) and not caught
    masks = [
        (e["env"]["ROCR_VISIBLE_DEVICES"], e["env"]["HIP_VISIBLE_DEVICES"], e["gpus"]) for e in project.events("start")
    ]
    assert sorted(masks) == [("2,3", "0", "0"), ("2,3", "1", "1")]
    assert all("gpu17" in event["env"]["no_proxy"] for event in project.events("start"))


TWICE_BESIDE_RAY = """
import os, threading, ray, hpcbatch
ray.init()
ask = ray.remote(lambda: "mine")
before = dict(os.environ)
hpcbatch.run("hpcbatch.yaml")
again = threading.Thread(target=hpcbatch.run, args=[hpcbatch.load_job("hpcbatch.yaml", {"output": "again"})])
again.start()
again.join()
assert dict(os.environ) == before
print(ray.get(ask.remote()), len(ray.nodes()))
"""


@pytest.mark.ray
@pytest.mark.slow
def test_the_python_api_twice_in_a_program_that_has_a_ray_of_its_own(project):
    rows = project.write(questions(50))
    (project.path / "program.py").write_text(TWICE_BESIDE_RAY)
    project.env["PATH"] = os.path.dirname(sys.executable)  # No Slurm, so `exec` takes this machine.
    result = subprocess.run(
        [*project.program, "exec", "--", "python", "program.py"], env=project.env, capture_output=True, text=True
    )
    assert result.returncode == 0 and "mine 1" in result.stdout, result
    assert project.exported() == project.exported(project.path / "again") == unbroken(rows)
    project.assert_nothing_is_left()
