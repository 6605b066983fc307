"""Runs a launch on this machine, or on the nodes of the allocation that this process is in."""

import contextlib
import itertools
import socket
import subprocess
from collections.abc import Callable

from hpcbatch.errors import RunFailedError, RunStoppedError, log
from hpcbatch.host import logs
from hpcbatch.launch.batch_script import BatchScript
from hpcbatch.slurm.steps import Allocation
from hpcbatch.store.attempts import TIME_LIMIT, Attempt, Stop
from hpcbatch.store.launches import Launch

_INTERRUPTED = Stop("interrupted", "The run was interrupted.")


def run_launch(
    launch: Launch, here: Allocation, env: dict[str, str], script: BatchScript | None, on_tick: Callable[[], None]
) -> None:
    """Return when the launch is over. A KeyboardInterrupt saves the results first."""
    goes_on = False
    try:
        for attempt in map(launch.attempt, itertools.count()):
            if (stop := _run_attempt(launch, attempt, here, env, script, on_tick)).reason != "node_lost":
                break
        goes_on = script is not None and script.continue_after(launch, attempt, stop)
    finally:
        if not goes_on:
            with contextlib.suppress(OSError):
                launch.mark_ended()


def _run_attempt(
    launch: Launch,
    attempt: Attempt,
    here: Allocation,
    env: dict[str, str],
    script: BatchScript | None,
    on_tick: Callable[[], None],
) -> Stop:
    arguments = ["-m", "hpcbatch.agent.main", str(launch.folder.path), str(launch.number), str(attempt.number)]
    task_log = launch.log(attempt.number, f"{socket.gethostname()}-task")
    task = here.start(launch.job, arguments, task_log, env)
    try:
        while not _has_ended(task):
            if script and script.is_out_of_time():
                attempt.request_stop(TIME_LIMIT)
            on_tick()
    except KeyboardInterrupt:
        log.info("Stopping, and saving the finished rows.")
    finally:
        if task.poll() is None:
            try:
                attempt.request_stop(_INTERRUPTED)
            except OSError:
                task.terminate()
            task.wait()
            if (stop := attempt.stop()) and stop.continues:
                attempt.overrule_stop(_INTERRUPTED)
    if stop := attempt.stop():
        return stop
    if task.returncode == RunStoppedError.exit_code:
        raise RunStoppedError(f"The run stopped, and could not write why: check for a full disk at {launch.path}.")
    raise RunFailedError(f"The run's task died: {logs.last_error(task_log)}. Log: {task_log}")


def _has_ended(task: "subprocess.Popen[bytes]") -> bool:
    try:
        task.wait(0.5)
    except subprocess.TimeoutExpired:
        return False
    return True
