import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support import MODEL, Project
from testbed import Testbed


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def project(tmp_path, monkeypatch):
    # The machine that runs the tests may have GPUs, or be a node of a real cluster.
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    made = Project(tmp_path)
    yield made
    made.kill_everything()


@pytest.fixture(scope="session")
def start_testbed():
    if os.geteuid() != 0:
        unavailable("the test cluster needs root")
    if not shutil.which("slurmctld", path="/usr/sbin:/sbin"):
        unavailable("Slurm is not installed: python3 scripts/test.py --install-slurm")
    started = []

    def start(nodes, **settings):
        testbed = Testbed(Path(tempfile.mkdtemp(prefix="testbed-", dir="/tmp")), nodes, settings)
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


@pytest.fixture(scope="session")
def model():
    """The model's folder. Fetched here, as the test cluster has no network."""
    from hpcbatch import Job
    from hpcbatch.engines.model import resolve_model

    return Path(resolve_model(Job(input="-", output="-", model=MODEL)).location)


@pytest.fixture(scope="session")
def vllm(model):
    if importlib.util.find_spec("vllm") is None:
        unavailable("vLLM is not installed")
