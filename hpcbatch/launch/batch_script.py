"""Continuation for `run` in a batch script of the user's: Slurm starts that whole script again."""

import contextlib
import math
import os
import re
import signal
import threading
import time
from collections.abc import Iterator

import psutil

from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm import requeueing
from hpcbatch.slurm.request import inherited_job_variables, seconds_of_warning
from hpcbatch.spec.resources import seconds_in
from hpcbatch.store.attempts import Attempt, Stop
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, SlurmJob, all_launches

_PREDECESSORS = "HPCBATCH_CONTINUES"  # the ids of the jobs whose successor this one is
_SECONDS_BETWEEN_QUESTIONS = 300  # An administrator may change the limit.
_ASKED_FOR = {"nodes": "NumNodes", "time": "TimeLimit", "partition": "Partition", "account": "Account", "qos": "QOS"}
_ASKED_FOR |= {"constraint": "Feature", "reservation": "Reservation", "job-name": "Name", "chdir": "WorkDir"}
_IN_VARIABLES = {"gpus-per-node": "SLURM_GPUS_PER_NODE", "gpus": "SLURM_GPUS", "cpus-per-task": "SLURM_CPUS_PER_TASK"}
_IN_VARIABLES |= {"mem": "SLURM_MEM_PER_NODE"}


def earlier_launches(folder: RunFolder) -> list[Launch]:
    """Return the launches from this script's earlier starts, which have applied its --restart and --limit."""
    if (job := slurm.surrounding_job()) is None:
        return []
    predecessors = os.environ.get(_PREDECESSORS, "").split(",")
    return [
        launch
        for launch in all_launches(folder)
        if launch.record.kind == "here" and (own := launch.record.launcher.allocation)
        if own.id in predecessors or (own.id == job.id and launch.record.launcher.restarts < slurm.restart_count())
    ]


def is_begun_by_own_array(folder: RunFolder) -> bool:
    """An array's --restart or --limit is for its first task to start, and the later ones join in."""
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    jobs = (launch.record.launcher.allocation for launch in all_launches(folder)) if array else ()
    return any(job and (job.array_task or "").startswith(f"{array}_") for job in jobs)


class BatchScript:
    def __init__(self, job: SlurmJob) -> None:
        self._job = job
        self._warned = False
        self._deadline = self._ask_at = 0.0

    @classmethod
    def find(cls) -> "BatchScript | None":
        with contextlib.suppress(slurm.SlurmError):
            # BatchFlag goes up each time that Slurm itself requeues the job.
            if (job := slurm.surrounding_job()) and slurm.job_fields(job, ["BatchFlag"])["BatchFlag"] != "0":
                return cls(job)
        return None

    @contextlib.contextmanager
    def handling_warnings(self) -> Iterator[None]:
        """The script may have asked for USR2, which would otherwise kill this process."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "_warned", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGUSR2, before)

    def is_out_of_time(self) -> bool:
        now = time.monotonic()
        if now >= self._ask_at:
            self._ask_at = now + _SECONDS_BETWEEN_QUESTIONS
            self._deadline = self._deadline or math.inf
            with contextlib.suppress(slurm.SlurmError):
                left, limit = map(seconds_in, slurm.job_fields(self._job, ["TimeLeft", "TimeLimit"]).values())
                self._deadline = now + (left or 0) - seconds_of_warning(limit // 60) if limit else math.inf
            if now < self._deadline:
                self._ask_at = min(self._ask_at, self._deadline)
        return self._warned or now >= self._deadline

    def continue_after(self, launch: Launch, attempt: Attempt, stop: Stop) -> bool:
        """Return True if the launch continues as a queued job, which `status` and `cancel` then find."""
        if launch.is_cancelled() or stop.reason not in ("time_limit", "terminated", "interrupted"):
            return False

        def queue_successor() -> None:
            launch.set_slurm_job(self._queue_successor())

        try:
            is_preempted = stop.reason != "time_limit" and slurm.is_being_preempted(self._job)
            if stop.reason != "time_limit" and not is_preempted and not slurm.has_timed_out(self._job):
                return False
            attempt.mark_over()
            launch.set_slurm_job(self._job)
            try:
                if is_preempted:
                    requeueing.start_again_after_preemption(self._job, queue_successor)
                else:
                    requeueing.start_again(self._job, queue_successor, lambda: False)
            except KeyboardInterrupt:  # The TERM of our own requeue, or of a controller that is back too late.
                with contextlib.suppress(KeyboardInterrupt):
                    if slurm.has_timed_out(self._job):
                        requeueing.start_again(self._job, queue_successor, lambda: False)
        except slurm.SlurmError as error:
            attempt.overrule_stop(stop.not_continued(error))
            return False
        return True

    def _queue_successor(self) -> SlurmJob:
        fields = slurm.job_fields(self._job, [*_ASKED_FOR.values(), "tres-per-node"])
        asked = {option: fields[name] for option, name in _ASKED_FOR.items()}
        asked |= {option: os.environ.get(name, "") for option, name in _IN_VARIABLES.items()}
        if not asked["gpus-per-node"]:
            asked["gres"] = re.sub(r"gres[:/]", "", fields["tres-per-node"]).replace("=", ":")
        needed = [f"--dependency=afterany:{self._job.handle}", f"--chdir={asked.pop('chdir')}"]
        needed += [f"--array={index}" for index in [os.environ.get("SLURM_ARRAY_TASK_ID")] if index]
        repeated = [f"--{option}={value}" for option, value in asked.items() if value]
        env = {name: os.environ[name] for name in os.environ.keys() - inherited_job_variables()}
        env[_PREDECESSORS] = ",".join(filter(None, [env.get(_PREDECESSORS), self._job.id]))
        try:
            return slurm.submit([*needed, *repeated, *self._script_command()], env, self._job.name)
        except slurm.NoAnswerError:
            raise
        except slurm.SlurmError:  # Some sites choose the partition or the QOS themselves, and refuse to be told.
            plain = [each for each in repeated if not each.startswith(("--partition", "--qos", "--constraint"))]
            return slurm.submit([*needed, *plain, *self._script_command()], env, self._job.name)

    def _script_command(self) -> list[str]:
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or []
            for position, word in enumerate(words[:3]):
                if re.search(rf"/job0*{self._job.id}/slurm_script$", word):
                    return list(words[position:])
        raise slurm.SlurmError("Requeueing is off, and the batch script does not run on this node.")
