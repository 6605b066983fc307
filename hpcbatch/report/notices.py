"""Tells the user, once, that a run is done, has failed or needs them.

Each job runs this module as it ends. Queued jobs name it, so it must keep its name and arguments.
"""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Callable, Collection

import tenacity

from hpcbatch.errors import HpcbatchError, describe, log
from hpcbatch.host.logs import say
from hpcbatch.masking import without_likely_secrets
from hpcbatch.report.status import Status
from hpcbatch.report.status_reader import StatusReader
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm.request import Request
from hpcbatch.spec.job import job_variables
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, SlurmJob, all_launches

_SECONDS_FOR_THE_COMMAND = 60
_MAIL_TYPES = "END,FAIL"  # Slurm sends one of the two.
_patiently = tenacity.Retrying(
    retry=tenacity.retry_if_exception_type(slurm.NoAnswerError),
    stop=tenacity.stop_after_delay(60),
    wait=tenacity.wait_fixed(5),
    reraise=True,
)


def after_a_job(launch: Launch, job: SlurmJob) -> None:
    """Call it in a job of `submit` that is about to end."""
    if not launch.adopt(job) or launch.is_cancelled():
        return
    is_running, will_restart, is_finished = True, False, launch.folder.is_finished()
    try:
        state, restarts, preempted = _patiently(slurm.job_fields, job, ["State", "RestartCnt", "PreemptTime"]).values()
        is_running = state == "RUNNING"
        will_restart = int(restarts) > slurm.restart_count() or (is_running and bool(preempted.strip()))
    except slurm.SlurmError:
        if not is_finished:
            raise
    if will_restart and not is_finished:
        return
    # Marked before the others are looked at. So of two jobs that end together, one finds that it is the last.
    files.create(launch.path / "leaving", b"\n")
    leaving = {each.slurm_job() for each in all_launches(launch.folder) if files.is_listed(each.path / "leaving")}

    def ask(jobs: Collection[SlurmJob]) -> dict[SlurmJob, slurm.QueueEntry]:
        return {each: entry for each, entry in _patiently(slurm.queue, jobs).items() if each not in leaving}

    _tell(launch, StatusReader(launch.folder).read(ask), job if is_running else None, say)


def after_a_run(launch: Launch) -> None:
    """Call it when `run` ends. Whoever interrupts that is there to see it."""
    if not (launch.job.notify.email or launch.job.notify.command):
        return
    try:
        stops = [attempt.stop() for attempt in launch.attempts()[-1:]]
        if not (launch.is_cancelled() or any(stop and stop.reason == "interrupted" for stop in stops)):
            _tell(launch, StatusReader(launch.folder).read(), None, log.warning)
    except (HpcbatchError, OSError) as error:
        log.warning("No notice was sent: %s", describe(error))


def _tell(launch: Launch, status: Status, ending_job: SlurmJob | None, complain: Callable[[str], None]) -> None:
    if status.state in ("queued", "running"):
        return
    # Each command of the user's starts a new lineage, and so earns a new notice.
    latest = max(each.origin for each in all_launches(launch.folder))
    if not files.create(Launch(launch.folder, latest).path / "notified", b"\n"):
        return
    settings = launch.job.notify
    if settings.email:
        try:
            _mail(launch, settings.email, status, ending_job)
        except slurm.SlurmError as error:
            complain(f"notify.email failed: {error}")
    if settings.command and (failure := _run_command(launch, settings.command, status)):
        complain(f"notify.command failed: {failure}")


def _mail(launch: Launch, address: str, status: Status, ending_job: SlurmJob | None) -> None:
    """Slurm mails only about a job's end, and the job's name is all that we can put into that mail."""
    request = Request.for_run(launch.job, launch.folder.path, launch.path)
    name = f"{request.name}-{status.state}"
    if ending_job:
        return slurm.update(ending_job, {"JobName": name, "MailUser": address, "MailType": _MAIL_TYPES})
    # No job is left to end, so one is queued on hold and cancelled.
    options = request.options() | {"job-name": name, "mail-user": address, "mail-type": _MAIL_TYPES, "wrap": "true"}
    arguments = ["--hold", *(f"--{option}={value}" for option, value in options.items())]
    return slurm.cancel([slurm.submit(arguments, request.environment(), name)])


def _run_command(launch: Launch, command: str, status: Status) -> str | None:
    """Return why it failed. Nothing of the run goes into the command line."""
    job = launch.job
    try:
        done = subprocess.run(
            ["bash", "-c", command],
            input=json.dumps(dataclasses.asdict(status)) + "\n",
            capture_output=True,
            text=True,
            errors="replace",
            cwd=job.workdir if job.workdir.is_dir() else None,
            env=os.environ | job_variables(job),
            timeout=_SECONDS_FOR_THE_COMMAND,
        )
    except subprocess.TimeoutExpired:
        return f"it took more than {_SECONDS_FOR_THE_COMMAND} s."
    except OSError as error:
        return describe(error)
    return (
        f"status {done.returncode}. {without_likely_secrets(done.stderr.strip()[-500:])}" if done.returncode else None
    )


if __name__ == "__main__":
    try:
        if own := slurm.surrounding_job():
            after_a_job(Launch(RunFolder(sys.argv[1]), int(sys.argv[2])), own)
    except (HpcbatchError, OSError) as failure:
        say(f"No notice was sent: {describe(failure)}")
