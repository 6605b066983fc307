"""Site profiles, and the sbatch script that a job becomes."""

import shlex
import subprocess

import pytest
from support import ROOT, questions

import hpcbatch
from hpcbatch.slurm.executor import Executor
from hpcbatch.slurm.request import Request, setup_lines
from hpcbatch.spec.job import Resources, hub_cache, job_variables
from hpcbatch.spec.site import with_site
from hpcbatch.store.launches import SlurmJob

ALWAYS = ("job-name", "no-kill", "nodes=", "ntasks-per-node", "open-mode", "output", "signal", "cpus-per-task")


@pytest.fixture
def asked(project, cli):
    """The directives beyond those that every job has."""
    project.write(questions(3))

    def directives(*arguments):
        lines = cli("submit", "--dry-run", *arguments).splitlines()
        options = [line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")]
        return [option for option in options if not option.startswith(ALWAYS)]

    return directives


def test_flags_beat_the_job_file_which_beats_the_profile(project, asked):
    site = {
        "account": "site",
        "partition": "site",
        "qos": "site",
        "mem": "1G",
        "gpus_per_node": 2,
        "exclude": ["a", "b"],
    }
    project.write_site(slurm=site | {"sbatch_args": ["--licenses=one"]})
    project.write(slurm={"partition": "job", "qos": "job", "mem_per_gpu": "2G", "sbatch_args": "--comment 'a b'"})
    assert asked("--set", "slurm.qos=flag") == [
        *("account=site", "exclude=a,b", "gpus-per-node=2", "mem-per-gpu=2G", "partition=job", "qos=flag"),
        *("licenses=one", "comment 'a b'"),
    ]
    assert "account=site" not in asked("--site", "none")
    assert "exclude=a,b,slow" in asked("--set", "slurm.exclude=slow")


def test_a_default_that_the_job_states_beats_the_profile(project):
    project.write_site(slurm={"nodes": 4, "standby": True}, env={"A": "site", "B": "site"}, timeouts={"join": 9})
    job = with_site(hpcbatch.Job(input="a", output="b", model="c", slurm={"nodes": 1}, env={"B": "job"}))
    assert (job.slurm.nodes, job.slurm.standby, job.timeouts.join) == (1, True, 9)
    assert job.env == {"A": "site", "B": "job"}


def test_a_profile_by_name_by_path_and_by_variable(project, cli, asked, monkeypatch):
    named = project.write_site(slurm={"account": "default"}).with_name("sites") / "lumi.yaml"
    named.parent.mkdir()
    named.write_text("slurm: {account: named}")
    (project.path / "own.yaml").write_text("slurm: {account: file}")
    assert [asked(*flags)[0] for flags in ([], ["--site", "lumi"], ["--site", "own.yaml"])] == [
        f"account={name}" for name in ("default", "named", "file")
    ]
    monkeypatch.setenv("HPCBATCH_SITE", "lumi")
    assert asked()[0] == "account=named"
    assert "Did you mean 'lumi'?" in cli("check", "--site", "lumy", code=2)
    assert "Cannot read the site profile" in cli("check", "--site", "gone.yaml", code=2)


def test_a_resume_reads_the_profile_again(project, cli):
    project.write(questions(3), slurm={"qos": "job"})
    project.write_site(slurm={"account": "old", "reservation": "over"})
    assert project.create_run().job.slurm.reservation == "over"
    project.write_site(slurm={"account": "new"})
    script = hpcbatch.sbatch_script(hpcbatch.Run(project.out).job)
    assert "--account=new" in script and "--qos=job" in script and "reservation" not in script


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"account": "a"}, "Unknown key 'account'. Did you mean 'slurm.account'?"),
        ({"model": "a"}, "Unknown key 'model'. It belongs in the job file."),
        ({"slurm": {"mem": "1G", "mem_per_cpu": "1G"}}, "only one of mem and mem_per_cpu"),
        ({"slurm": {"sbatch_args": ["--nodes=3"]}}, "use the key 'slurm.nodes'"),
        ({"slurm": {"srun_args": ["-n4"]}}, "hpcbatch depends on how -n is set"),
        ({"slurm": {"sbatch_args": ["exclusive"]}}, "'exclusive' is not an option"),
        ({"slurm": {"sbatch_args": ["--comment=a\nrm b"]}}, "is not an option"),
        ({"slurm": {"gpu_request": "gpus", "nodes": "2-4"}}, "not a range"),
        ({"container": {"runtime": "docker"}}, "container.runtime"),
    ],
)
def test_a_wrong_profile_is_named(project, cli, settings, message):
    project.write(questions(3))
    path = project.write_site(**settings)
    said = cli("check", code=2)
    assert message in said and str(path) in said


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("gpus-per-node", ["gpus-per-node=h100:4"]),
        ("gres", ["gres=gpu:h100:4"]),
        ("gpus-per-task", ["gpus-per-task=h100:4"]),
        ("gpus", ["gpus=h100:12"]),
        ("none", []),
    ],
)
def test_the_ways_to_ask_for_gpus(project, asked, how, expected):
    project.write_site(slurm={"gpu_request": how, "gpu_type": "h100", "gpus_per_node": 4})
    assert asked("--nodes", 3) == expected


def test_values_and_paths_are_never_read_by_the_shell(project, cli):
    odd = "a b'$(touch hit)\"`touch hit`;#"
    site = {"slurm": {"constraint": "a&b|c", "srun_args": [f"--comment={shlex.quote(odd)}"]}, "env": {"X": odd}}
    project.write_site(**site, node={"setup": ["true"], "python": f"/{odd}/python"})
    project.write(questions(3), output=odd)
    script = cli("submit", "--dry-run")
    project.program_stub("srun", 'printf "%s\\n" "$@"')
    words = subprocess.run(["/bin/bash", "-c", script], capture_output=True, text=True).stdout.splitlines()
    assert {f"--comment={odd}", f"/{odd}/python", f"{project.path}/{odd}"} <= set(words)
    assert "#SBATCH --constraint='a&b|c'" in script and not (project.path / "hit").exists()


def test_env_may_name_variables(monkeypatch):
    monkeypatch.setenv("PLACE", "/big")
    job = Resources(env={"HF_HOME": "$PLACE/hf", "PRICE": "5$ $UNSET"})
    assert (job_variables(job)["PRICE"], str(hub_cache(job))) == ("5$ $UNSET", "/big/hf/hub")
    with pytest.raises(hpcbatch.JobError, match="names a variable that is not set here"):
        hub_cache(Resources(env={"HF_HOME": "$UNSET/hf"}))


def test_a_successor_waits_for_its_predecessor_and_not_for_the_users_dependency(tmp_path):
    request = Request(Resources(slurm={"sbatch_args": "--dependency=afterok:1"}), 0, 1, "name", tmp_path)
    assert (
        Executor(request, [], [], [SlurmJob("2", "name")])
        .script()
        .rpartition("#SBATCH ")[2]
        .startswith("--dependency=afterany:2")
    )
    early = Executor(request, [], [], [SlurmJob("2", "name")], keeps_dependency=True)
    assert early.script().rpartition("#SBATCH ")[2].startswith("--dependency=afterok:1,afterany:2")


def test_a_setup_line_that_fails_ends_the_script_with_its_name():
    lines = setup_lines(Resources(node={"setup": ["export A=1  # a comment", "false\ntrue", "test $A = 2", "echo on"]}))
    result = subprocess.run(["bash", "-c", "\n".join(lines)], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "SetupError: node.setup failed at: test $A = 2\n"


@pytest.mark.parametrize("profile", sorted((ROOT / "slurm/sites").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_profiles(project, asked, profile, monkeypatch):
    monkeypatch.setenv("HOME", str(project.path))
    (project.path / "images").mkdir()
    for name in ("vllm.sif", "vllm.sqsh"):
        (project.path / "images" / name).touch()
    assert "account=my-lab" in asked("--site", profile)
