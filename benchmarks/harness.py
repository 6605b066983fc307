"""What the benchmarks on the test cluster share. They borrow the tests' engine and helpers, and need root."""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from support import FAKE, STREAMING, Project, questions, unbroken, wait_until
from testbed import Testbed, most_at_once

__all__ = ["FAKE", "STREAMING", "most_at_once", "project_on_cluster", "questions", "unbroken", "wait_until"]


@contextlib.contextmanager
def project_on_cluster(nodes, **settings):
    folder = Path(tempfile.mkdtemp(prefix="bench-", dir="/tmp"))
    cluster = Testbed(folder / "testbed", nodes, settings)
    cluster.call("up", nodes)
    try:
        project = Project(folder)
        project.prefix = cluster.login
        yield project, cluster
    except BaseException:
        print(f"The run folder and its logs stay in {folder}", file=sys.stderr)
        raise
    finally:
        cluster.call("down")
    shutil.rmtree(folder)
