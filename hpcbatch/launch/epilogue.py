"""Runs in the batch script after srun, for the two endings that the tasks cannot deal with themselves.

Queued jobs name this module, so it must keep its name and arguments.
"""

import sys

from hpcbatch.launch import continuation, slurm
from hpcbatch.store.attempts import TERMINATED, Stop
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch


def continue_if_due(launch: Launch, attempt_number: int) -> None:
    attempt, job = launch.attempt(attempt_number), launch.slurm_job()
    if job is None or launch.is_cancelled() or (attempt.is_over() and attempt.stop() != TERMINATED):
        return
    entry = slurm.queue([job]).get(job)
    if entry is None or entry.state != "RUNNING":  # Slurm is cancelling or requeueing it.
        return
    if slurm.is_being_preempted(job):
        # Slurm takes a job that ends within its grace time for finished, and does not requeue it.
        attempt.request_stop(TERMINATED)
        continuation.requeue_or_resubmit(launch, job, terminated=lambda: False)
    elif attempt.start() and not attempt.is_over():
        # srun kills every task when a node reboots before Slurm has missed it.
        message = f"The job's tasks were killed, as when a node reboots or runs out of memory. Logs: {launch.path}."
        stop = attempt.request_stop(Stop("node_lost", message))
        continuation.close_attempt(launch, attempt, stop, terminated=lambda: False, all_have_left=True)


if __name__ == "__main__":
    continue_if_due(Launch(RunFolder(sys.argv[1]), int(sys.argv[2])), slurm.restart_count())
