"""What a busy or broken Slurm does to a run, on the real one."""

import shutil
import signal

import pytest
from support import questions, sbatch, unbroken, wait_until

pytestmark = pytest.mark.cluster
slow = pytest.mark.slow
TIMED_OUT = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"


def preempt(cluster):
    urgent = cluster.occupy(cluster.nodes)
    wait_until(lambda: cluster.jobs()[urgent] == "RUNNING", "the preemption")
    cluster.slurm("scancel", urgent)


@slow
@pytest.mark.parametrize("way", ["unwarned", "warned", "own-script"])
def test_the_controller_is_down_while_the_time_limit_passes(project, cluster, way):
    rows = project.write_gated()
    if way == "own-script":
        job = sbatch(project, "run.sbatch", options=["--time=2", "--nodes=1"])
    else:
        project.cli("submit", "--time", 2)
        [job] = cluster.jobs()
    project.wait_for_rows(399)
    end = cluster.slurm("date", "+%s", "-d", cluster.field(job, "EndTime"))
    cluster.call("stop-controller")
    if way == "warned":
        [task] = [each for each in project.processes("hpcbatch.agent.main") if each.name() != "srun"]
        task.send_signal(signal.SIGUSR2)
    wait_until(lambda: int(cluster.slurm("date", "+%s")) > int(end) + 5, "the time limit")
    cluster.call("start-controller")
    project.wait_for_attempt(2)
    project.let_finish(cluster, rows)
    assert project.stops() == ["time_limit", "done"]


@pytest.fixture(scope="module")
def site_with_a_prolog(start_testbed, public_folder):
    prolog = public_folder / "prolog"
    prolog.write_text(f"#!/bin/sh\n! rm {public_folder}/fail-once\n")
    prolog.chmod(0o755)
    return start_testbed(2, TESTBED_ACCT="0", TESTBED_CONF=f"Prolog={prolog}\nMaxBatchRequeue=2")


@pytest.fixture
def prolog_cluster(project, site_with_a_prolog):
    project.prefix = site_with_a_prolog.login
    yield site_with_a_prolog
    site_with_a_prolog.slurm("sh", "-c", "scontrol update node=ALL state=resume 2>&1 || true")
    site_with_a_prolog.reset()


@slow
@pytest.mark.parametrize("own_script", [False, True])
def test_a_job_that_a_failed_prolog_left_held(project, prolog_cluster, public_folder, own_script):
    cluster, rows = prolog_cluster, project.write_gated()
    (public_folder / "fail-once").touch()
    if own_script:
        job = sbatch(project, "run.sbatch", options=["--nodes=1"])
    else:
        project.cli("submit")
        [job] = cluster.jobs()
    wait_until(lambda: "held" in cluster.field(job, "Reason") and cluster.jobs()[job] == "PENDING", "the hold")
    if own_script:  # Its BatchFlag is now 2.
        cluster.slurm("scontrol", "release", job)
        project.wait_for_rows(399)
        [command] = project.processes("bin/hpcbatch run")
        command.send_signal(signal.SIGUSR2)
        project.wait_for_attempt(2)
    else:
        [held] = project.status()["diagnoses"]
        assert (held["kind"], held["command"]) == ("held", f"hpcbatch resume {project.out}")
        assert f"Released Slurm job {job}" in project.cli("resume", "out")
    project.let_finish(cluster, rows)
    assert project.status()["attempts"][-1]["job_id"] == job


@slow
def test_more_preemptions_than_slurm_requeues_for(project, prolog_cluster):
    rows = project.write_gated()
    project.cli("submit")
    for attempt in (1, 2):
        wait_until(lambda attempt=attempt: len(project.events("loaded")) == attempt, "the engine")
        preempt(prolog_cluster)
    project.wait_for_attempt(3)
    project.let_finish(prolog_cluster, rows, redone=400)
    assert project.stops() == ["terminated", "terminated", "done"]


@pytest.mark.slow
def test_an_sbatch_that_times_out_leaves_exactly_one_job(project, cluster):
    real, rows = shutil.which("sbatch"), project.write(questions(10), slurm={"sbatch_args": "--hold"})
    plain = f'[[ $1 != --test-only ]] || exec {real} "$@"'
    # The first request is lost, and then the reply to the second.
    project.program_stub("sbatch", f'{plain}\n[[ -e tried ]] && {real} "$@" >/dev/null; touch tried; {TIMED_OUT}')
    said = project.cli("submit")
    [job] = cluster.jobs()
    assert f"Queued Slurm job {job}" in said and project.status()["job_id"] == job

    # A copy of the run has nothing to do with that job.
    shutil.copytree(project.out, project.path / "copy", symlinks=True)
    project.cli("cancel", "copy")
    assert "copied or moved from" in project.cli("status", "copy") and list(cluster.jobs()) == [job]
    project.cli("cancel", "out")

    # The command is killed before it has recorded the job.
    project.program_stub("sbatch", f'{plain}\n{real} "$@"; kill -KILL $PPID')
    project.cli("submit", code=-signal.SIGKILL)
    [stray] = cluster.jobs()
    project.program_stub("sbatch", f'{plain}\n{real} "$@" >/dev/null; {TIMED_OUT}')
    project.cli("submit")
    [job] = cluster.jobs()
    assert job != stray
    cluster.slurm("scontrol", "release", job)
    project.cli("status", "out", "--watch")
    assert project.exported() == unbroken(rows)


def test_sbatchs_variables_do_not_beat_the_job(project, cluster):
    project.write(questions(10), slurm={"sbatch_args": "--hold", "mem": "9G"})
    project.env |= {"SBATCH_GRES": "gpu:2", "SBATCH_GPUS": "2", "SBATCH_MEM_PER_CPU": "100", "SBATCH_ARRAY_INX": "0-3"}
    project.cli("submit", "--gpus-per-node", 1)
    [job] = cluster.jobs()
    assert {"gres/gpu=1", "mem=9G"} <= set(cluster.field(job, "tres-alloc").split(","))
    assert "export SLURM_OOM_KILL_STEP=0" in cluster.slurm("scontrol", "write", "batch_script", job, "-")

    project.cli("resume", "out", "--alongside")
    project.program_stub("squeue", f'echo "$@" >> asked; exec {shutil.which("squeue")} "$@"')
    assert project.status()["state"] == "queued" and "--user=0" in (project.path / "asked").read_text()


@slow
@pytest.mark.parametrize("way", ["variable", "option"])
def test_a_job_on_another_cluster(project, cluster, way):
    """The login node belongs to a cluster that has no working node."""
    state = project.path / "front"
    state.mkdir()
    port = {"variable": 6827, "option": 6837}[way]  # The other case's controller may still be ending.
    changes = f"ClusterName={way}\nSlurmctldPort={port}\nStateSaveLocation={state}\nSlurmctldPidFile={state}/pid\n"
    conf = (cluster.folder / "state/etc/slurm.conf").read_text()
    conf = "".join(line for line in conf.splitlines(True) if not line.startswith(("NodeName", "PartitionName")))
    (state / "slurm.conf").write_text(
        f"{conf}{changes}NodeName=login CPUs=1\nPartitionName=none Nodes=ALL Default=YES\n"
    )
    front = ["env", f"SLURM_CONF={state}/slurm.conf"]
    cluster.slurm(*front, "/usr/sbin/slurmctld")
    try:
        wait_until(lambda: cluster.call("exec", *front, "sinfo", check=False).returncode == 0, "the second controller")
        project.prefix = [*cluster.login, *front]
        # The nodes have their own configuration.
        settings = {"node": {"setup": [f"export SLURM_CONF={cluster.folder}/state/etc/slurm.conf"]}}
        if way == "variable":
            project.env["SBATCH_CLUSTERS"] = "testbed"
        else:
            settings["slurm"] = {"sbatch_args": "--clusters=testbed"}
        project.write_gated(**settings)
        project.cli("submit")
        project.wait_for_rows(399)
        assert "already running" in project.cli("submit")
        project.env.pop("SBATCH_CLUSTERS", None)
        assert project.status()["state"] == "running"
        assert "Cancelled" in project.cli("cancel", "out")
        cluster.wait_until_idle()
    finally:
        cluster.slurm("kill", (state / "pid").read_text().strip())
