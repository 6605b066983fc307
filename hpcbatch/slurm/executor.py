"""Queues a request through submitit: N nodes, one task each."""

import contextlib
import os
import re
import shlex
import socket
import time
from collections.abc import Sequence
from typing import Any

import submitit
import tenacity
from submitit.slurm.slurm import _parse_node_list

from hpcbatch.errors import JobError
from hpcbatch.slurm import chains
from hpcbatch.slurm import commands as slurm
from hpcbatch.slurm.request import (
    FORGET_CPU_COUNT,
    Request,
    parse_sbatch_args,
    requested_clusters,
    seconds_of_warning,
    setup_lines,
    shortest_minutes,
)
from hpcbatch.slurm.steps import SURVIVAL_OPTIONS, SURVIVAL_VARIABLES
from hpcbatch.spec.job import Job
from hpcbatch.spec.site import host_python
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, SlurmJob, all_launches

_TRIES = 3
_SECONDS_TO_FIND_A_JOB = 120
_SECONDS_BETWEEN_CHECKS = 3


class Executor(submitit.SlurmExecutor):
    def __init__(
        self,
        request: Request,
        task: list[str],
        epilogue: list[str] | None = None,
        after: Sequence[SlurmJob] = (),
        is_held: bool = False,
        at_exit: list[str] | None = None,
        keeps_dependency: bool = False,
    ) -> None:
        """`task` and `epilogue` are Python's arguments: for each node, and for the batch script after the tasks.
        Those of `at_exit` run last, even if node.setup has failed. `after` replaces the user's own dependency, which
        has been met, unless `keeps_dependency`.

        submitit writes the script. Its runner is not used, because that dies at the first I/O error.
        """
        if odd := re.search(r"[%\\\n]", str(request.folder)):
            raise JobError(f"Slurm cannot write its logs under a path with {odd[0]!r} in it. Choose another output.")
        resources = request.resources
        # With -P, a file in the working folder cannot shadow a module.
        super().__init__(request.folder, python=f"{shlex.quote(host_python(resources))} -P")
        self._request, self._has_epilogue = request, epilogue is not None
        self._task, self._after = task, after
        # sbatch reads directives up to the first command, and of two the later wins.
        released = ("--hold", "-H") if after and not keeps_dependency else ()  # The user has let the run begin.
        setup = [f"#SBATCH {option}" for option in resources.slurm.sbatch_args if option not in released]
        if after:
            theirs = parse_sbatch_args(resources.slurm).dependency if keeps_dependency else None
            ours = ":".join(["afterany", *(job.id for job in after)])
            both = f"{theirs},{ours}" if theirs and "?" not in theirs else ours  # Slurm cannot mix "or" with "and".
            setup.append(f"#SBATCH --dependency={both}")
        setup += ["#SBATCH --hold"] if is_held else []
        setup += [f"trap {shlex.quote(f'{self.python} {shlex.join(at_exit)} 2>/dev/null')} EXIT"] if at_exit else []
        setup += ["ulimit -S -u hard  # Python's libraries start threads as they load.", *setup_lines(resources)]
        setup.append(FORGET_CPU_COUNT)
        options: dict[str, Any] = dict(request.options())
        parameters: dict[str, Any] = {"time": None, "wckey": None, "srun_args": request.step_options()}
        if epilogue:
            options["no-kill"] = True  # Without it on both sbatch and srun, one dead node ends the whole job.
            setup.append("trap : TERM  # The shell waits for the tasks to save their rows.")
            setup += [f"export {name}={value}" for name, value in SURVIVAL_VARIABLES.items()]
            parameters["srun_args"] += SURVIVAL_OPTIONS
            command = f"{self.python} {shlex.join(epilogue)}"
            parameters["teardown"] = [
                "step=$!",
                "wait $step; status=$?  # A signal ends the wait early.",
                f"kill -0 $step 2>/dev/null && {command} signalled",
                "while kill -0 $step 2>/dev/null; do wait $step; status=$?; done",
                f"{command} $status",
            ]
        self.update_parameters(
            job_name=request.name,
            signal_delay_s=seconds_of_warning(shortest_minutes(resources.slurm)),
            stderr_to_stdout=True,
            setup=setup,
            additional_parameters=options,
            **parameters,
        )

    @classmethod
    def affinity(cls) -> int:
        return 2  # Writing the script needs no Slurm.

    def script(self) -> str:
        command = f"{self.python} -u {shlex.join(self._task)}"
        if self._has_epilogue:  # In the background, so that the shell can act on a signal.
            return self._make_submission_file_text(f"{command} &", "")
        return re.sub(r"(?m)^#SBATCH --signal=.*\n", "", self._make_submission_file_text(command, ""))

    def queue(self) -> SlurmJob:
        """Queue exactly one job. After a NoAnswerError, it is not known whether there is one."""
        request, script = self._request, self._request.folder / "job_submission.sh"
        files.write(script, self.script().encode(errors="surrogateescape"), mode=files.PRIVATE)
        # A job's id means nothing on another cluster.
        where = [f"--clusters={job.cluster}" for job in self._after[:1] if job.cluster and self._clusters]
        for tries in range(1, _TRIES + 1):
            try:
                job = slurm.submit([*where, str(script)], request.environment(), request.name, request.folder)
            except slurm.NoAnswerError as error:
                if isinstance(error, slurm.UnreachableError) and tries == 1:
                    raise
                if not (found := self._find_jobs()) and tries == _TRIES:
                    raise slurm.NoAnswerError(str(error)) from None
                if not found:
                    continue
                job = found[0]
            except slurm.SlurmError as error:
                raise type(error)(slurm.explain_refusal(str(error))) from None
            break
        if tries > 1:  # A busy controller may have taken an earlier try after we had looked.
            with contextlib.suppress(slurm.SlurmError):
                slurm.cancel([each for each in self._find_jobs() if each.id != job.id])
        return job

    @property
    def _clusters(self) -> list[str]:
        return requested_clusters(self._request.resources.slurm)

    def _find_jobs(self) -> list[SlurmJob]:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(slurm.NoAnswerError),
            stop=tenacity.stop_after_delay(_SECONDS_TO_FIND_A_JOB),
            wait=tenacity.wait_fixed(_SECONDS_BETWEEN_CHECKS),
            reraise=True,
        )
        time.sleep(_SECONDS_BETWEEN_CHECKS)
        try:
            return retrying(slurm.jobs_with_script_in, self._request.folder, self._clusters)
        except slurm.SlurmError as error:
            raise slurm.NoAnswerError(f"sbatch gave no answer, and then {error}") from None


def check_sbatch() -> None:
    if not slurm.is_installed():
        raise JobError(
            "sbatch was not found. Submit from a login node of the cluster, or use `hpcbatch run` "
            "to run the job on this machine."
        )


def sbatch_script(job: Job, launch: Launch, is_held: bool) -> str:
    return _for_launch(job, launch, (), is_held).script()


def send(launch: Launch, job: Job, after: Sequence[SlurmJob]) -> SlurmJob:
    """Queue the launch with this job's settings. It starts once the jobs `after` have ended."""
    if (number := launch.record.planner) and launch.folder.plan.is_draft:
        after = [*after, *filter(None, [Launch(launch.folder, number).slurm_job()])]
    is_held = not launch.record.planner and bool(chains.unfinished_inputs(launch))
    queued = _for_launch(job, launch, after, is_held).queue()
    launch.adopt(queued)
    return queued


def queue_launch(launch: Launch, after: Sequence[SlurmJob] = ()) -> SlurmJob:
    """If Slurm refuses it, the launch is removed."""
    try:
        return send(launch, launch.job, after)
    except slurm.NoAnswerError as error:
        if isinstance(error, slurm.UnreachableError):
            launch.remove()
        else:
            launch.mark_ended()  # If it has a job after all, that leaves as soon as it starts.
        raise slurm.NoAnswerError(f"Slurm does not answer: {error}\nRepeat the command later.") from None
    except slurm.SlurmError:
        launch.remove()
        raise


def cancel_unrecorded_jobs(folder: RunFolder) -> None:
    """For a run that is not live. A command that was killed, or got no answer, may have queued a job all the same."""
    launches = all_launches(folder)
    for launch in launches:
        if launch.record.piece and not launch.has_ended():  # Those that were never queued must not be now.
            launch.mark_ended()
    for launch in launches[-1:]:
        if launch.record.kind == "slurm" and launch.slurm_job() is None and not launch.is_a_copy():
            launch.mark_ended()
            slurm.cancel(slurm.jobs_with_script_in(launch.path, requested_clusters(launch.job.slurm)))


def _for_launch(job: Job, launch: Launch, after: Sequence[SlurmJob], is_held: bool) -> Executor:
    arguments = [str(launch.folder.path), str(launch.number)]
    task, epilogue = (["-m", f"hpcbatch.agent.{module}", *arguments] for module in ("main", "epilogue"))
    request = Request.for_run(job, launch.folder.path, launch.path)
    is_early = bool(after) and not any(each.attempts() for each in launch.lineage())
    return Executor(request, task, epilogue, after, is_held, notice_command(job, launch), keeps_dependency=is_early)


def notice_command(job: Job, launch: Launch) -> list[str] | None:
    """Return Python's arguments with which a job that is ending tells the user, if it is the last."""
    arguments = ["-m", "hpcbatch.report.notices", str(launch.folder.path), str(launch.number)]
    return arguments if job.notify.email or job.notify.command else None


def hosts_and_index(in_step: bool) -> tuple[list[str], int]:
    if not in_step:
        return [socket.gethostname()], 0
    return list(_parse_node_list(os.environ["SLURM_STEP_NODELIST"])), int(os.environ["SLURM_NODEID"])
