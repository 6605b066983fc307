"""Queues a request through submitit: N nodes, one task each."""

import contextlib
import io
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import _parse_node_list

from hpcbatch.errors import JobError
from hpcbatch.launch import slurm
from hpcbatch.launch.entry import run_slurm_task
from hpcbatch.launch.request import Request, seconds_of_warning, setup_lines
from hpcbatch.launch.steps import SURVIVAL_OPTIONS
from hpcbatch.spec.job import Job
from hpcbatch.spec.site import host_python
from hpcbatch.store.launches import Launch, SlurmJob


class Executor(submitit.SlurmExecutor):
    def __init__(self, request: Request, epilogue: list[str] | None = None, after: SlurmJob | None = None) -> None:
        """A job with an `epilogue`, the arguments for a Python on the batch node, looks after its own ending."""
        if odd := re.search(r"[%\\\n]", str(request.folder)):
            raise JobError(f"Slurm cannot write its logs under a path with {odd[0]!r} in it. Choose another output.")
        resources = request.resources
        # With -P, a file in the working folder cannot shadow a module.
        super().__init__(request.folder, python=f"{shlex.quote(host_python(resources))} -P")
        self._request, self._wants_warning = request, epilogue is not None
        # sbatch reads directives up to the first command, and of two the later wins.
        setup = [f"#SBATCH {option}" for option in resources.slurm.sbatch_args]
        setup += [f"#SBATCH --dependency=afterany:{after.id}"] if after else []  # The user's own has been met.
        setup += ["ulimit -S -u hard  # Python's libraries start threads as they load.", *setup_lines(resources)]
        options: dict[str, Any] = dict(request.options())
        parameters: dict[str, Any] = {"time": None, "wckey": None, "srun_args": request.step_options()}
        if epilogue:
            options["no-kill"] = True  # Without it on both sbatch and srun, one dead node ends the whole job.
            setup.append("trap : TERM  # The shell waits for the tasks to save their rows.")
            parameters["srun_args"] += SURVIVAL_OPTIONS
            parameters["teardown"] = ["status=$?", f"{self.python} {shlex.join(epilogue)}", "exit $status"]
        self.update_parameters(
            job_name=request.name,
            signal_delay_s=seconds_of_warning(resources.slurm.minutes),
            stderr_to_stdout=True,
            setup=setup,
            additional_parameters=options,
            **parameters,
        )

    @classmethod
    def affinity(cls) -> int:
        return 2  # Writing the script needs no Slurm.

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")

    def queue(self, function: Callable[..., None], *arguments: Any) -> SlurmJob:
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # submitit prints what it also raises.
                queued = self.submit(function, *arguments)
        except (FailedJobError, FailedSubmissionError) as error:
            raise slurm.SlurmError(slurm.explain_refusal(str(error))) from None
        return SlurmJob(queued.job_id, self._request.name, str(self._request.folder))

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        text = super()._make_submission_file_text(command, uid)
        return text if self._wants_warning else re.sub(r"(?m)^#SBATCH --signal=.*\n", "", text)

    def _num_tasks(self) -> int:
        return 1  # Only for submitit's own Job object, which cannot count a range of nodes.

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        unset = [f"--unset={name}" for name in self._request.variables_to_unset()]
        return ["env", *unset, *super()._make_submission_command(submission_file_path)]


def check_sbatch() -> None:
    if not slurm.is_installed():
        raise JobError(
            "sbatch was not found. Submit from a login node of the cluster, or use `hpcbatch run` "
            "to run the job on this machine."
        )


def sbatch_script(job: Job, launch: Launch) -> str:
    return _for_launch(job, launch, after=None).script()


def queue_launch(launch: Launch, after: SlurmJob | None = None) -> SlurmJob:
    """If Slurm refuses it, the launch is removed."""
    try:
        job = _for_launch(launch.job, launch, after).queue(run_slurm_task, str(launch.folder.path), launch.number)
    except slurm.SlurmError:
        launch.remove()
        raise
    launch.set_slurm_job(job)
    return job


def _for_launch(job: Job, launch: Launch, after: SlurmJob | None) -> Executor:
    epilogue = ["-m", "hpcbatch.launch.epilogue", str(launch.folder.path), str(launch.number)]
    return Executor(Request.for_run(job, launch.folder.path, launch.path), epilogue, after)


def expand_hosts(nodelist: str) -> list[str]:
    return list(_parse_node_list(nodelist))
