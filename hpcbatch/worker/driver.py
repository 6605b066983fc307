"""A rank's driver. It starts the replicas at once, so that they load while Ray starts. Then it runs the pipeline.

The agent runs this module with a Setup file, and the name of a RayCluster file that it writes once Ray is up.
"""

import os
import sys
import threading
from pathlib import Path

import msgspec

from hpcbatch.agent.protocol import SECONDS_BETWEEN_POLLS, RayCluster, Setup
from hpcbatch.errors import print_traceback
from hpcbatch.polling import wait_for
from hpcbatch.worker.replica_process import ReplicaProcess


def _keep_replica(setup: Setup, index: int, scratch: Path) -> None:
    try:
        ReplicaProcess(scratch).keep_joined(setup, index, is_over=threading.Event())
    except Exception as error:
        print_traceback(error)
        os._exit(1)


def main(setup_file: Path, cluster_file: Path) -> None:
    setup = msgspec.json.decode(setup_file.read_bytes(), type=Setup)
    for index in range(len(setup.models)):
        threading.Thread(target=_keep_replica, args=(setup, index, setup_file.parent), daemon=True).start()
    wait_for(cluster_file.exists, float("inf"), SECONDS_BETWEEN_POLLS / 3)
    cluster = msgspec.json.decode(cluster_file.read_bytes(), type=RayCluster)
    os.environ.update(cluster.env)
    from hpcbatch.worker import pipeline  # Ray reads its variables as it is imported.

    pipeline.feed_replicas(setup, cluster)
    threading.Event().wait()  # The replicas end with this process, so the agent stops it once they have saved.


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
