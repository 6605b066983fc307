"""Requeues a Slurm job, or queues a successor where the site forbids that."""

import contextlib
import re
from collections.abc import Callable

from hpcbatch.host.logs import say
from hpcbatch.polling import wait_for
from hpcbatch.slurm import commands as slurm
from hpcbatch.store.launches import SlurmJob

_SECONDS_BETWEEN_TRIES = (1, 2, 4, 8, 15, 30)
_SECONDS_BETWEEN_UNANSWERED_TRIES = 5
_FIRST_TO_REQUEUE_AFTER_GRACE = (24, 5)


def start_again(
    job: SlurmJob, queue_successor: Callable[[], None], terminated: Callable[[], bool], prefers_successor: bool = False
) -> bool:
    """Return True if no successor was queued. While the controller does not answer, try for as long as the job lives.

    A requeue that worked sends TERM, which can kill scontrol itself.
    """
    pauses = iter(_SECONDS_BETWEEN_TRIES)
    while True:
        try:
            if prefers_successor and _is_accepted(queue_successor):
                return False
            if slurm.control("requeue", job) or terminated():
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


def _is_accepted(queue_successor: Callable[[], None]) -> bool:
    try:
        queue_successor()
    except slurm.NoAnswerError:
        raise
    except slurm.SlurmError as error:
        say(str(error))
        return False
    return True


def start_again_after_preemption(
    job: SlurmJob, queue_successor: Callable[[], None], prefers_successor: bool = False
) -> None:
    """Continue a job that is in its preemption grace time.

    Up to 23.11, Slurm takes a job that ends now for finished. Later releases requeue it when its script ends, and if
    we requeue it first, they do so when it has finished the run instead.
    """
    requeues_left = _requeues_left_to_slurm(job)
    if requeues_left is None:
        start_again(job, queue_successor, lambda: False, prefers_successor)
    elif prefers_successor or requeues_left <= 0:  # In the second case, Slurm would hold it for an administrator.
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
