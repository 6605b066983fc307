"""Requeues a Slurm job, or queues a successor where the site forbids that."""

import contextlib
import re
from collections.abc import Callable

from hpcbatch.polling import wait_for
from hpcbatch.slurm import commands as slurm
from hpcbatch.store.launches import SlurmJob

_SECONDS_BETWEEN_TRIES = (1, 2, 4, 8, 15, 30)
_SECONDS_BETWEEN_UNANSWERED_TRIES = 5
_FIRST_TO_REQUEUE_AFTER_GRACE = (24, 5)


def start_again(
    job: SlurmJob, queue_successor: Callable[[], None], terminated: Callable[[], bool], may_requeue: bool = True
) -> bool:
    """Return True if no successor was queued. While the controller does not answer, try for as long as the job lives.

    A requeue that worked sends TERM, which can kill scontrol itself.
    """
    pauses = iter(_SECONDS_BETWEEN_TRIES)
    while True:
        try:
            if may_requeue and (slurm.control("requeue", job) or terminated()):
                return True
            queue_successor()
        except slurm.SlurmError as error:
            is_unanswered = isinstance(error, slurm.NoAnswerError)
            if (pause := _SECONDS_BETWEEN_UNANSWERED_TRIES if is_unanswered else next(pauses, None)) is None:
                raise
            if wait_for(terminated, pause):
                return True
        else:
            return False


def start_again_after_preemption(job: SlurmJob, queue_successor: Callable[[], None], may_requeue: bool = True) -> None:
    """Continue a job that is in its preemption grace time.

    Up to 23.11, Slurm takes a job that ends now for finished. Later releases requeue it when its script ends, and if
    we requeue it first, they do so when it has finished the run instead.
    """
    requeues_left = _requeues_left_to_slurm(job)
    if requeues_left is None:
        start_again(job, queue_successor, lambda: False, may_requeue)
    elif requeues_left <= 0:  # Slurm would hold it, for an administrator to release.
        queue_successor()
        slurm.cancel([job])


def _requeues_left_to_slurm(job: SlurmJob) -> int | None:
    """Return None unless Slurm is sure to requeue this preempted job."""
    with contextlib.suppress(slurm.SlurmError, KeyError, ValueError):
        config, fields = slurm.configuration(""), slurm.job_fields(job, ["Requeue", "BatchFlag", "Partition", "QOS"])
        release = tuple(map(int, config["SLURM_VERSION"].split(".")[:2]))
        if release < _FIRST_TO_REQUEUE_AFTER_GRACE or fields["Requeue"] != "1":
            return None
        if config["PreemptType"].endswith("qos"):
            mode = slurm.preempt_mode_of_qos(fields["QOS"]).upper()
            mode = config["PreemptMode"] if "CLUSTER" in mode else mode
        else:
            mode = "".join(re.findall(r"\bPreemptMode=(\S+)", slurm.show("partition", fields["Partition"], cluster="")))
        if "REQUEUE" in mode:
            return int(config["MaxBatchRequeue"]) - int(fields["BatchFlag"])
    return None
