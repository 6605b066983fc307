"""Runs a launch on this machine, or on the nodes of the allocation that this process is in."""

import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable

from hpcbatch.cluster import logs, machine
from hpcbatch.errors import RunFailedError, RunStoppedError
from hpcbatch.launch import slurm
from hpcbatch.spec.job import Job
from hpcbatch.store.attempts import Attempt, Stop
from hpcbatch.store.launches import Launch

log = logging.getLogger("hpcbatch")
_INTERRUPTED = Stop("interrupted", "The run was interrupted.")


def nodes_here() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) if slurm.is_installed("srun") else 1


def _is_beside_allocation() -> bool:
    """The shell that salloc opens is on the login node, at many sites."""
    return "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" not in os.environ and slurm.is_installed("srun")


def gpus_here(job: Job) -> int:
    """Per node. slurm.gpus_per_node is a ceiling, so that 0 keeps a job off the GPUs."""
    if job.engine.name == "openai":
        return 0
    gpus = slurm.gpus_on_a_node() if _is_beside_allocation() else len(machine.visible_gpus(os.environ | job.env))
    return gpus if job.slurm.gpus_per_node is None else min(gpus, job.slurm.gpus_per_node)


def run_launch(launch: Launch, on_tick: Callable[[], None]) -> None:
    """Returns when the launch is over. A KeyboardInterrupt saves the results first."""
    try:
        for attempt in map(launch.attempt, itertools.count()):
            if _run_attempt(launch, attempt, on_tick).reason != "node_lost":
                return
    finally:
        with contextlib.suppress(OSError):
            launch.mark_ended()


def _run_attempt(launch: Launch, attempt: Attempt, on_tick: Callable[[], None]) -> Stop:
    nodes = nodes_here()
    needs_srun = nodes > 1 or _is_beside_allocation()
    command = [sys.executable, "-P", "-m", "hpcbatch.launch.task", str(launch.folder.path)]
    command += [str(launch.number), str(attempt.number), "srun" if needs_srun else "alone"]
    if needs_srun:
        placement = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--overlap", "--whole"]
        command = ["srun", *placement, "--no-kill", "--kill-on-bad-exit=0", "--wait=0", *command]
    task_log = launch.log(attempt.number, f"{socket.gethostname()}-task")
    with task_log.open("ab") as output:
        # In its own session, so that Ctrl-C reaches only this process, which stops the rest in order.
        task = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True)
    try:
        while not _has_ended(task):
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
    raise RunFailedError(f"The run's task died: {logs.last_words(task_log)}. Log: {task_log}")


def _has_ended(task: "subprocess.Popen[bytes]") -> bool:
    try:
        task.wait(0.5)
    except subprocess.TimeoutExpired:
        return False
    return True
