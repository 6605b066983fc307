"""The wrappers in slurm/ as they are shipped, `exec` and `doctor`, on real Slurm."""

import json
import signal

import pytest
from support import FAKE, ROOT, questions, sbatch, shell, unbroken, wait_until

pytestmark = pytest.mark.cluster
slow = pytest.mark.slow
RAY_SCRIPT = """
import json, os, socket, sys, ray
ray.init()

@ray.remote(num_gpus=1)
class Worker:
    def where(self):
        open("written-by-a-worker", "w").close()
        return socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["HOME"]

workers = [Worker.remote() for _ in range(int(ray.cluster_resources()["GPU"]))]
print("found", json.dumps([sorted(ray.get([each.where.remote() for each in workers])), sys.argv[1:]]))
sys.exit(3)
"""


def hosts_and_gpus(project):
    return sorted({(event["host"], event["gpus"]) for event in project.events("start")})


@pytest.mark.parametrize("site", ["cluster", pytest.param("awkward_cluster", marks=slow)])
def test_a_plain_script_gets_its_nodes_and_continues_without_restarting_again(project, request, site):
    site = request.getfixturevalue(site)
    rows = project.write_gated()
    (project.path / "hpcbatch.yaml").rename(project.path / "my job.yaml")
    job = sbatch(project, "run.sbatch", "my job.yaml", "--restart", options=["--time=90"])
    wait_until(lambda: len(project.events("loaded")) == 2 and project.rows_done() == 399, "both nodes")
    site.slurm("scancel", "--signal=USR2", job)
    project.wait_for_attempt(2)
    assert site.slurm("squeue", "-h", "-t", "running", "-o", "%l") == "1:30:00"
    project.let_finish(site, rows)
    assert project.stops() == ["time_limit", "done"] and not list(project.path.glob("out.old*"))
    assert hosts_and_gpus(project) == [("node1", "0"), ("node2", "0")]


@slow
def test_a_plain_script_sees_its_time_limit_coming_and_cancel_ends_it_in_the_queue(project, cluster):
    project.write_gated()
    job = sbatch(project, "run.sbatch", options=["--time=1", "--nodes=1"])
    project.wait_for_rows(399)
    cluster.slurm("scontrol", "update", "partition=low", "state=down")
    try:
        wait_until(lambda: cluster.jobs() == {job: "PENDING"}, "the job to requeue itself")
        assert project.stops() == ["time_limit"] and project.status()["state"] == "queued"
        assert "Cancelled" in project.cli("cancel", "out")
        cluster.wait_until_idle()
    finally:
        cluster.slurm("scontrol", "update", "partition=low", "state=up")


@slow
def test_a_plain_script_is_preempted(project, cluster):
    rows = project.write_gated()
    sbatch(project, "run.sbatch")
    project.wait_for_rows(399)
    blocker = cluster.occupy(4)
    wait_until(lambda: cluster.jobs()[blocker] == "RUNNING", "the preemption")
    assert project.status()["state"] == "queued"
    cluster.slurm("scancel", blocker)
    project.wait_for_attempt(2)
    project.let_finish(cluster, rows)


@slow
@pytest.mark.parametrize("warned", [False, True])
def test_a_script_that_calls_run_under_srun(project, cluster, warned):
    rows = project.write_gated(engine={"name": FAKE, "tp": 2})
    job = sbatch(project, "run-srun.sbatch")
    wait_until(lambda: len(project.events("loaded")) == 2 and project.rows_done() == 399, "both nodes")
    if warned:
        cluster.slurm("scancel", "--signal=USR2", job)
        project.wait_for_attempt(2)
    project.let_finish(cluster, rows)
    assert project.stops() == ["time_limit"] * warned + ["done"]
    assert hosts_and_gpus(project) == [("node1", "0,1"), ("node2", "0,1")]
    assert cluster.slurm("squeue", "-h", "-t", "all", "-j", job, "-o", "%T") == "COMPLETED"


@slow
@pytest.mark.parametrize(("site", "warned"), [("cluster", False), ("cluster", True), ("awkward_cluster", True)])
def test_a_job_array_whose_tasks_share_nodes_and_continue_alone(project, request, site, warned):
    site = request.getfixturevalue(site)
    project.env |= {"FAKE_TOGETHER": "3", "FAKE_DELAY": "0.2"}
    rows = project.write_gated(1200, shard_rows=50)
    array = sbatch(project, "array.sbatch")
    project.wait_for_rows(1199)
    assert hosts_and_gpus(project) == [("node1", "0"), ("node1", "1"), ("node2", "0")]
    launches = project.out.glob("launches/*/launch.json")
    parts = {int(path.parent.name): json.loads(path.read_text())["part"] for path in launches}
    assert sorted(parts.values()) == [[0, 3], [1, 3], [2, 3]]
    assert [parts[project.receipts()[shard]["owner"][0]][0] for shard in range(3)] == [0, 1, 2]

    if warned:  # The last task's id is also the array's.
        [last] = [each for each in project.processes("bin/hpcbatch run") if each.environ()["SLURM_JOB_ID"] == array]
        last.send_signal(signal.SIGUSR2)
        wait_until(lambda: len(project.events("loaded")) == 4, "that task's second start")
        assert project.stops().count("time_limit") == 1 and len(project.stops()) == 4
    project.let_finish(site, rows)


@slow
def test_an_arrays_restart_happens_once(project, cluster):
    project.write(questions(5))
    project.run_without_ray()
    rows = project.write(questions(50))
    sbatch(project, "array.sbatch", "--restart", options=["--array=0-2%1"])
    cluster.wait_until_idle(240)
    assert project.exported() == unbroken(rows) and len(project.events("start")) == 1
    assert [path.name for path in project.path.glob("out.old*")] == ["out.old-1"]


@slow
def test_machines_that_share_only_the_file_system(project, cluster):
    project.env |= {"FAKE_TOGETHER": "2", "FAKE_DELAY": "0.2", "CUDA_VISIBLE_DEVICES": ""}
    project.program_stub("remote", f'exec env TESTBED_DIR={cluster.folder} {ROOT}/slurm/testbed on "$1" bash -c "$2"')
    project.env["REMOTE"], project.prefix = "remote", []
    rows = project.write(questions(600))
    assert "Done: 600 rows" in project.finish(
        shell(project, ROOT / "slurm/machines.sh", "node2,node4", "--model", "a b")
    )
    assert project.exported() == unbroken(rows) and len(project.events("answer")) == 600
    assert {event["host"] for event in project.events("answer")} == {"node2", "node4"} and not cluster.jobs()


def found_by_the_script(said):
    return json.loads(said.partition("found ")[2].partition("\n")[0])


def test_exec_runs_a_ray_script_and_contacts_nothing_outside(project, cluster):
    (project.path / "script.py").write_text(RAY_SCRIPT)
    addresses = project.trace_connections()
    said = project.cli(
        "exec", "--nodes", 2, "--gpus-per-node", 2, "--", "python", "script.py", "--nodes", "a b", code=3
    )
    places = [[host, gpu, project.env["HOME"]] for host in ("node1", "node2") for gpu in "01"]
    assert found_by_the_script(said) == [places, ["--nodes", "a b"]]
    assert (project.path / "written-by-a-worker").exists()
    assert addresses() == {"10.77.0.1", "10.77.0.2"} and not cluster.jobs()
    project.assert_nothing_is_left()


@slow
def test_exec_in_a_script_and_ctrl_c_of_a_queued_one(project, cluster):
    (project.path / "script.py").write_text(RAY_SCRIPT)
    project.write_site(slurm={"gpus_per_node": 2, "nodes": 4})
    job = sbatch(project, "exec.sbatch", "python", "script.py")
    cluster.wait_until_idle(240)
    places, _ = found_by_the_script((project.path / f"slurm-{job}.out").read_text())
    assert [place[:2] for place in places] == [["node1", "0"], ["node2", "0"]]
    assert "ExitCode=3:0" in cluster.slurm("scontrol", "show", "job", job)

    project.start("exec", "--", "sh", "-c", "touch began; sleep 3600")
    wait_until((project.path / "began").exists, "the command")
    [waiting] = [each for each in project.processes("hpcbatch exec -- sh") if "python" in each.cmdline()[0]]
    waiting.send_signal(signal.SIGINT)
    cluster.wait_until_idle()
    project.assert_nothing_is_left()


def test_doctor_reports_on_each_node_and_names_what_is_wrong(project, cluster):
    assert "No problem found" in project.cli("doctor") and not list(project.path.glob("hpcbatch-doctor*"))
    doctor = project.start(
        "doctor",
        "--nodes",
        2,
        "--json",
        "--set",
        "node.scratch=/var/tmp/$SLURM_JOB_ID",
        "--set",
        "slurm.sbatch_args=--exclusive",
    )
    found = json.loads(doctor.communicate()[0])
    assert (doctor.returncode, found["problems"], found["slurm"]["ClusterName"]) == (0, [], "testbed")
    for node, other in zip(found["nodes"], ("node2", "node1"), strict=True):
        assert (node["gpus"], node["reaches"]) == (["0"], {other: True})
        assert node["address"] == node["interfaces"]["eth0"] and node["versions"] == found["versions"]
        assert node["cpus"] == 8, "it asked for 4, and an exclusive job has them all"
        toolchain = node["toolchain"]
        assert toolchain["driver_cuda"] is None and toolchain["torch_cuda"] and toolchain["c_compiler"].endswith("gcc")
        assert node["scratch"].startswith("/var/tmp/") and node["shared_memory_free_bytes"] > 0
        assert node["limits"]["open files"] >= 1024 and node["seconds_to_see_peers"] is not None
        assert node["folder"].items() >= {"hard_links": True, "exclusive_create": True}.items()
    assert not list(project.path.glob("hpcbatch-doctor*"))

    said = project.cli("doctor", "--nodes", 2, "--set", "node.interface=ib0", code=1)
    assert "node2: it has no interface 'ib0'. Set node.interface to one of: lo, eth0." in said
    said = project.cli("doctor", "--nodes", 1, "--set", "node.setup=module load nothing", code=1)
    assert "node.setup failed at: module load nothing" in said


RAY_DATA_SCRIPT = """
import glob, json, socket, time, ray.data

def meet(row):
    open(f"met-{row['id']}", "w").close()
    deadline = time.monotonic() + 90
    while len(glob.glob("met-*")) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    return {"host": socket.gethostname(), "met": len(glob.glob("met-*"))}

rows = ray.data.from_items([{"id": 0}, {"id": 1}]).map(meet, num_cpus=3).take_all()
print("found", json.dumps(sorted([row["host"], row["met"]] for row in rows)))
"""


@slow
def test_exec_gives_ray_data_all_its_nodes(project, cluster):
    (project.path / "script.py").write_text(RAY_DATA_SCRIPT)
    said = project.cli("exec", "--nodes", 2, "--", "python", "script.py")
    assert found_by_the_script(said) == [["node1", 2], ["node2", 2]]
