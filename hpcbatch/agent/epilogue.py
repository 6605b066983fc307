"""Runs in the batch script, for the endings that the tasks cannot deal with themselves.

It continues a job that has passed its time limit or is preempted, or whose agents were killed or lost the run folder.

Queued jobs name this module, so it must keep its name and arguments: the run, the launch, and optionally srun's
exit code, or "signalled" while srun still runs.
"""

import contextlib
import sys
import time

from hpcbatch.agent import continuation
from hpcbatch.errors import HpcbatchError, RunFailedError, RunStoppedError
from hpcbatch.host.logs import say
from hpcbatch.slurm import chains, requeueing
from hpcbatch.slurm import commands as slurm
from hpcbatch.store import files, verdict
from hpcbatch.store.attempts import TERMINATED, Attempt, Stop
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, SlurmJob

_SECONDS_BETWEEN_TRIES = 5


def continue_if_due(launch: Launch, attempt: Attempt, job: SlurmJob, tasks_run: bool) -> None:
    stop = attempt.stop()
    if not launch.adopt(job) or launch.is_cancelled() or (stop and stop.reason == "done" and attempt.is_over()):
        return
    if slurm.has_timed_out(job):
        continuation.continue_after_timeout(launch, attempt, job)
    elif tasks_run or (attempt.is_over() and stop != TERMINATED) or not _is_running(job):
        return
    elif slurm.is_being_preempted(job):
        attempt.request_stop(TERMINATED)
        continuation.continue_after_preemption(launch, job)
    elif attempt.start() and not attempt.is_over():
        # srun kills every task when a node reboots before Slurm has missed it.
        message = f"The job's tasks were killed, as when a node reboots or runs out of memory. Logs: {launch.path}."
        stop = attempt.request_stop(Stop("node_lost", message))
        continuation.close_attempt(launch, attempt, stop, terminated=lambda: False, all_have_left=True)


def _has_done_its_part(launch: Launch) -> bool:
    """The planner and the pieces end before the run does, and have not failed for that."""
    reason = stop.reason if (stop := launch.attempt(slurm.restart_count()).stop()) else None
    return reason in ("planned", "not_needed") or (reason == "time_limit" and launch.record.piece is not None)


def _is_running(job: SlurmJob) -> bool:
    return (entry := slurm.queue([job]).get(job)) is not None and entry.state == "RUNNING"


def _give_up() -> None:
    raise slurm.SlurmError("Requeueing is off, and a successor needs the output folder.")


def main(run: str, number: str, status: str = "0") -> int:
    launch, job, tasks_run = Launch(RunFolder(run), int(number)), slurm.surrounding_job(), status == "signalled"
    code = 0 if tasks_run else int(status)
    while job:
        try:
            files.set_retry_seconds(launch.job.timeouts.storage)
            continue_if_due(launch, launch.attempt(slurm.restart_count()), job, tasks_run)
            # Slurm takes the job's state from this, and not from the tasks, of which one may have been lost.
            if launch.folder.is_finished():
                code = RunFailedError.exit_code if verdict.failure(launch.folder) else 0
            elif _has_done_its_part(launch):
                code = 0
            else:
                code = code or RunStoppedError.exit_code
            chains.start_waiting_runs(launch.folder)
            return code
        except slurm.NoAnswerError:
            if tasks_run:
                break
            time.sleep(_SECONDS_BETWEEN_TRIES)
        except HpcbatchError as error:
            say(str(error))
            break
        except OSError as error:
            # The tasks have lost the run folder too. The next start may have it again.
            if code == RunStoppedError.exit_code and not files.is_full(error):
                with contextlib.suppress(slurm.SlurmError):
                    if _is_running(job):
                        requeueing.start_again(job, _give_up, lambda: False)
            break
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
