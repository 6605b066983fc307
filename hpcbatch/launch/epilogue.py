"""Runs in the batch script after srun, and continues a run whose tasks were all killed without warning.

srun does that when a node reboots before Slurm has missed it. Queued jobs name this module: keep its name.
"""

import os
import sys

from hpcbatch.launch import continuation, slurm
from hpcbatch.store.attempts import Stop
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch


def close_if_killed(launch: Launch, attempt_number: int) -> None:
    attempt, job = launch.attempt(attempt_number), launch.slurm_job()
    if job is None or attempt.start() is None or attempt.is_over():
        return
    entry = slurm.queue([job]).get(job)
    if entry and entry.state == "RUNNING":  # Else it is being cancelled or requeued.
        message = f"The job's tasks were killed, as when a node reboots or runs out of memory. Logs: {launch.path}."
        stop = attempt.request_stop(Stop("node_lost", message))
        continuation.close_attempt(launch, attempt, stop, terminated=lambda: False, all_have_left=True)


if __name__ == "__main__":
    close_if_killed(Launch(RunFolder(sys.argv[1]), int(sys.argv[2])), int(os.environ.get("SLURM_RESTART_COUNT", 0)))
