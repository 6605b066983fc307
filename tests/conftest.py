import asyncio
import contextlib
import importlib.util
import logging
import os
import pwd
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from fake_engine import Echo
from installing import SYSTEM_PYTHON, install_copy
from support import EMBEDDING_MODEL, GPU, MODEL, ROOT, Project, work_through
from testbed import Testbed

from hpcbatch import Job
from hpcbatch.cli import execute
from hpcbatch.engines.models.resolve import resolve_model

# By default PyTorch's threads spin while they wait for each other. On busy cores that takes most of an engine's time.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def project(tmp_path, monkeypatch):
    # The machine that runs the tests may have GPUs, or be a node of a real cluster.
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GPU)
    monkeypatch.delenv("HPCBATCH_SITE", raising=False)
    for kind in ("config", "data", "state"):
        monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", str(tmp_path / f".{kind}"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # Loading a custom engine adds the project to it.
    made = Project(tmp_path)
    yield made
    made.kill_everything()


@pytest.fixture
def cli(project, capsys, monkeypatch):
    """Calls the command line in this process, where the only programs are those that `project.program_stub` makes."""
    monkeypatch.setenv("PATH", str(project.path / "bin"))

    def call(*arguments, code=0):
        capsys.readouterr()
        returned = execute([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert returned == code, printed
        return printed.err if code else printed.out

    return call


@pytest.fixture
def quick_cli(cli, monkeypatch, caplog):
    """Like `cli`, with the notes too. A run takes the real path from its input to its commits, without Ray."""

    def run_launch(launch, *_):
        asyncio.run(work_through(launch))
        launch.mark_ended()

    def call(*arguments, code=0):
        caplog.clear()
        Echo.requests.clear()
        printed = cli(*arguments, code=code)
        return printed if "--json" in arguments else "\n".join([*caplog.messages, printed])

    caplog.set_level(logging.INFO, "hpcbatch")
    monkeypatch.setattr("hpcbatch.launch.foreground.run_launch", run_launch)
    return call


@pytest.fixture(scope="session")
def start_testbed():
    if os.geteuid() != 0:
        unavailable("the test cluster needs root")
    if not shutil.which("slurmctld", path="/usr/sbin:/sbin"):
        unavailable("Slurm is not installed: python3 scripts/test.py --install-slurm")
    started = []

    def start(nodes, **settings):
        testbed = Testbed(Path(tempfile.mkdtemp(prefix="testbed-", dir="/tmp")), nodes, settings)
        testbed.folder.chmod(0o755)  # for users other than root
        started.append(testbed)
        if (result := testbed.call("up", nodes, check=False)).returncode:
            unavailable(f"the test cluster does not start here: {result.stderr}")
        return testbed

    yield start
    for testbed in started:
        testbed.call("down")
        shutil.rmtree(testbed.folder)


@pytest.fixture(scope="session")
def usual_site(start_testbed):
    return start_testbed(4)


@pytest.fixture(scope="session")
def awkward_site(start_testbed):
    """No requeueing and no sacct; preemption cancels; signals reach every process, and daemons are not tracked."""
    conf = "JobRequeue=0\nPartitionName=scavenge Nodes=ALL PriorityTier=1 PreemptMode=CANCEL GraceTime=10"
    conf += "\nPartitionName=abrupt Nodes=ALL PriorityTier=1 PreemptMode=CANCEL"
    return start_testbed(2, TESTBED_ACCT="0", TESTBED_PROCTRACK="linuxproc", TESTBED_CONF=conf)


@pytest.fixture(scope="session")
def limiting_site(start_testbed, public_folder):
    """Two more partitions of two nodes each, limits that are enforced, and mail that goes to a file."""
    (mailer := public_folder / "mail").write_text('#!/bin/sh\necho "$@" >> "$0.log"\n')
    mailer.chmod(0o755)
    conf = f"AccountingStorageEnforce=limits\nMailProg={mailer}"
    for name, nodes in (("first", "1-2"), ("second", "3-4")):
        conf += f"\nPartitionName={name} Nodes=node[{nodes}] PriorityTier=1 PreemptMode=REQUEUE GraceTime=10"
    site = start_testbed(4, TESTBED_CONF=conf)
    site.mails = mailer.with_suffix(".log")
    return site


def on_site(project, site):
    project.prefix = site.login
    project.env.pop("CUDA_VISIBLE_DEVICES")
    yield site
    site.reset()


@pytest.fixture
def cluster(project, usual_site):
    yield from on_site(project, usual_site)


@pytest.fixture
def awkward_cluster(project, awkward_site):
    yield from on_site(project, awkward_site)


@pytest.fixture
def limiting_cluster(project, limiting_site):
    limiting_site.mails.write_text("")
    yield from on_site(project, limiting_site)
    limiting_site.limit(MaxSubmitJobs=-1, MaxJobs=-1)


@pytest.fixture(scope="session")
def public_folder():
    """pytest's own folders are for their owner alone."""
    folder = Path(tempfile.mkdtemp(prefix="hpcbatch-tests-", dir="/tmp"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def installed_copy(usual_site, public_folder):
    return install_copy(public_folder, SYSTEM_PYTHON)


@pytest.fixture
def guest(project, usual_site, public_folder, installed_copy, monkeypatch):
    """A project on the cluster whose user is not root, and has hpcbatch from a wheel."""
    home = Path(tempfile.mkdtemp(dir=public_folder))
    monkeypatch.chdir(home)
    made = Project(home)
    user = pwd.getpwnam("nobody")
    for folder in (home, home / "trace"):
        os.chown(folder, user.pw_uid, user.pw_gid)
    made.env = {name: value for name, value in made.env.items() if name.startswith(("FAKE_", "TEST_", "SPT_"))}
    made.env |= {"HOME": str(home), "XDG_CONFIG_HOME": f"{home}/.config", "PATH": "/usr/bin:/bin", "USER": "nobody"}
    made.prefix = [*usual_site.login, "setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
    made.program = [str(installed_copy / "bin/hpcbatch")]
    yield made
    print(made.logs())  # Shown if the test failed. The folder will be gone.
    made.kill_everything()
    usual_site.reset()


def fetch(name, task="chat"):
    """The model's folder. Fetched here, as the test cluster has no network."""
    return Path(resolve_model(Job(input="-", output="-", model=name), task=task).location)


@pytest.fixture(scope="session")
def model():
    return fetch(MODEL)


@pytest.fixture(scope="session")
def embedding_model():
    return fetch(EMBEDDING_MODEL, "embed")


@pytest.fixture(scope="session")
def adapter(model, tmp_path_factory):
    """A LoRA adapter with random weights, and a function that gives a model's logprobs with it, or without."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=1, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype="float32"), config).eval()
    tuned.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))

    def logprobs(tokens, adapted=True):
        with torch.no_grad(), contextlib.nullcontext() if adapted else tuned.disable_adapter():
            scores = tuned(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        return [float(score[token]) for score, token in zip(scores, tokens[1:], strict=True)]

    return SimpleNamespace(folder=str(folder), logprobs=logprobs)


@pytest.fixture(scope="session")
def vllm(model):
    if importlib.util.find_spec("vllm") is None:
        unavailable("vLLM is not installed")


@pytest.fixture(scope="session", params=["newest", pytest.param("oldest", marks=pytest.mark.slow)])
def vllm_python(request):
    """The Python of an environment with an official vLLM wheel. scripts/test.py makes them."""
    if not (python := ROOT / f".venvs/vllm-{request.param}/bin/python").exists():
        unavailable(f"the {request.param} vLLM is not installed: python3 scripts/test.py")
    return python


@pytest.fixture(scope="session")
def sglang(model):
    if importlib.util.find_spec("sglang") is None:
        unavailable("SGLang is not installed")


@pytest.fixture
def examples(project):
    shutil.copytree(ROOT / "examples", project.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
