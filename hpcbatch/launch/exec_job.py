"""Starts an exec job, in the current allocation or through the queue, and waits for it."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from hpcbatch.agent.exec_job.folder import CommandResult, ExecJob, ExecRecord
from hpcbatch.errors import HpcbatchError, JobError, log
from hpcbatch.host import logs
from hpcbatch.launch.checks.software import check_software
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm import executor, steps
from hpcbatch.slurm.request import Request
from hpcbatch.spec.job import Resources
from hpcbatch.spec.layout import cpus_for
from hpcbatch.spec.loading import given_settings
from hpcbatch.spec.resources import SlurmSettings
from hpcbatch.spec.site import with_site
from hpcbatch.store.launches import SlurmJob

_TASK = "hpcbatch.agent.exec_job.main"


def exec_command(resources: Resources, command: list[str], parent: Path, output: BinaryIO | None) -> int:
    """Return the command's exit code. Without `output` to copy its output to, return once it is queued."""
    if not command:
        raise JobError("Name the command after --, as in: hpcbatch exec --nodes 2 -- python script.py")
    check_software(with_site(resources), "", [])
    exec_job, waiting = send(
        resources, command, parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}", output is None
    )
    log.info("Its output is kept in %s.", exec_job.output)
    if output is None:
        return 0
    copied = 0

    def copy() -> None:
        nonlocal copied
        with contextlib.suppress(FileNotFoundError), exec_job.output.open("rb") as file:
            file.seek(copied)
            copied += output.write(file.read())
            output.flush()

    waiting(copy)
    copy()
    if (outcome := exec_job.outcome()) is None or outcome.failure:
        raise HpcbatchError(explain_failure(exec_job))
    return outcome.exit_code


def send(
    given: Resources, command: list[str] | None, folder: Path, must_queue: bool = False, usual_gpus: int = 0
) -> tuple[ExecJob, Callable[[Callable[[], None]], None]]:
    """Return the job, and a function that waits for its end while calling its argument."""
    resources = with_site(given)
    settings, allocation = resources.slurm, None if must_queue else _current_allocation(resources, given.slurm)
    asked = usual_gpus if settings.gpus_per_node is None else settings.gpus_per_node
    record = ExecRecord(given_settings(resources), allocation.gpus if allocation else asked, command)
    if allocation:
        exec_job = ExecJob.create(folder, record)
        return exec_job, lambda on_tick: _run_here(exec_job, allocation, on_tick)
    executor.check_sbatch()
    request = Request(
        resources, asked, cpus_for(resources, asked), f"hpcbatch-{'exec' if command else 'doctor'}", folder
    )
    sender = executor.Executor(request, ["-m", _TASK, str(folder), "srun"])
    exec_job = ExecJob.create(folder, record)
    try:
        job = sender.queue()
    except slurm.SlurmError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    log.info("Queued Slurm job %s: %s.", job.id, request.describe())
    return exec_job, lambda on_tick: _follow(exec_job, job, on_tick)


def _current_allocation(resources: Resources, settings: SlurmSettings) -> steps.Allocation | None:
    """`settings` are without the site profile's, whose sizes are for jobs that are queued."""
    if slurm.is_installed() and "SLURM_JOB_ID" not in os.environ:
        return None
    allocation = steps.find_allocation(resources)
    least, most = settings.node_range if "nodes" in settings.model_fields_set else (1, allocation.nodes)
    gpus = allocation.gpus if settings.gpus_per_node is None else settings.gpus_per_node
    if least > allocation.nodes or gpus > allocation.gpus:
        return None
    nodes = min(most, allocation.nodes)
    return dataclasses.replace(
        allocation, nodes=nodes, gpus=gpus, nodelist=allocation.nodelist if nodes == allocation.nodes else None
    )


def _run_here(exec_job: ExecJob, allocation: steps.Allocation, on_tick: Callable[[], None]) -> None:
    arguments = ["-m", _TASK, str(exec_job.path)]
    task = allocation.start(exec_job.resources, arguments, exec_job.path / "here_0_log.out", {})
    try:
        while task.poll() is None:
            on_tick()
            time.sleep(0.2)
    finally:
        if task.poll() is None:
            exec_job.finish(CommandResult(1, "It was interrupted."))
            task.wait()


def _follow(exec_job: ExecJob, job: SlurmJob, on_tick: Callable[[], None]) -> None:
    began = asked_at = time.monotonic()
    try:
        while True:
            on_tick()
            time.sleep(0.2)
            now = time.monotonic()
            # The controller serves the whole cluster.
            if now - asked_at > (1 if exec_job.outcome() else min(30, 1 + (now - began) / 20)):
                asked_at = now
                with contextlib.suppress(slurm.SlurmError):
                    if not slurm.queue([job]):
                        return
    except BaseException:
        slurm.cancel([job])
        raise


def explain_failure(exec_job: ExecJob) -> str:
    if (outcome := exec_job.outcome()) and outcome.failure:
        return f"{outcome.failure.rstrip('.')}. Logs: {exec_job.path}"
    if first := next(exec_job.path.glob("*_0_log.out"), None):
        return f"The job ended early: {logs.last_error(first)}. Logs: {exec_job.path}"
    return f"The job was cancelled, or its nodes cannot see {exec_job.path}. Choose a shared folder with --output."
