"""Queues a launch through submitit: N nodes, one task each."""

import contextlib
import io
import os
import re
import shlex
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import SlurmJobEnvironment

from hpcbatch.errors import JobError
from hpcbatch.launch import slurm
from hpcbatch.launch.entry import run_slurm_task
from hpcbatch.spec.job import Job
from hpcbatch.spec.layout import requested_cpus, requested_gpus
from hpcbatch.store.launches import Launch, SlurmJob

_LONGEST_WARNING = 120
# What describes a surrounding job, and would break the new one.
_JOB_VARIABLES = re.compile(
    r"SLURM_(?!CONF$|CONF_SERVER$|JWT$)\w+|(SLURMD|SRUN|SUBMITIT|PMIX?)_\w+"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|TMPDIR"
)


class _Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 2  # Writing the script needs no Slurm.

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")

    def _num_tasks(self) -> int:
        return 1  # Only for submitit's own Job object, which cannot count a range of nodes.

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        inside_a_job = "SLURM_JOB_ID" in os.environ
        stale = [f"--unset={name}" for name in os.environ if inside_a_job and _JOB_VARIABLES.fullmatch(name)]
        return ["env", *stale, *super()._make_submission_command(submission_file_path)]


def check_sbatch() -> None:
    if not slurm.is_installed():
        raise JobError(
            "sbatch was not found. Submit from a login node of the cluster, or use `hpcbatch run` "
            "to run the job on this machine."
        )


def sbatch_script(job: Job, launch: Launch) -> str:
    return _executor(job, launch, after=None).script()


def queue_launch(launch: Launch, after: SlurmJob | None = None) -> SlurmJob:
    """If Slurm refuses it, the launch is removed."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # submitit prints what it also raises.
            queued = _executor(launch.job, launch, after).submit(run_slurm_task, str(launch.folder.path), launch.number)
    except (FailedJobError, FailedSubmissionError) as error:
        launch.remove()
        raise slurm.SlurmError(
            f"Slurm refused the job:\n{error}\nCheck the job's slurm settings. --dry-run shows what it asks for."
        ) from None
    job = SlurmJob(queued.job_id, job_name(launch), str(launch.path))
    launch.set_slurm_job(job)
    return job


def job_name(launch: Launch) -> str:
    return "hpcbatch-" + re.sub(r"[^\w.-]", "_", launch.folder.path.name, flags=re.ASCII)[:60]


def _executor(job: Job, launch: Launch, after: SlurmJob | None) -> _Executor:
    if odd := re.search(r"[%\\\n]", str(launch.path)):
        raise JobError(f"Slurm cannot write its logs under a path with {odd[0]!r} in it. Choose another output.")
    settings, cpus = job.slurm, requested_cpus(job)
    # Without --no-kill on both sbatch and srun, one dead node ends the whole job.
    parameters: dict[str, Any] = {
        "job_name": job_name(launch),
        "nodes": settings.nodes,
        "ntasks_per_node": 1,
        "cpus_per_task": cpus,
        "gpus_per_node": requested_gpus(job) or None,
        "time": settings.time,
        "signal_delay_s": min(_LONGEST_WARNING, (settings.minutes or 6) * 60 // 4),
        "dependency": f"afterany:{after.id}" if after else None,
        "wckey": None,
        "setup": ["trap : TERM  # The shell waits for the tasks to save their rows."],
        "stderr_to_stdout": True,
        "additional_parameters": {"no-kill": True},
        # Some releases of srun do not inherit the CPU count. A site's defaults may end a step early.
        "srun_args": [f"--cpus-per-task={cpus}", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"],
        **settings.model_dump(include={"mem", "partition", "account", "qos", "constraint"}),
    }
    executor = _Executor(launch.path)
    executor.python += " -P"  # A file in the working folder must not shadow a module.
    epilogue = shlex.join(["-m", "hpcbatch.launch.epilogue", str(launch.folder.path), str(launch.number)])
    executor.update_parameters(**parameters, teardown=["status=$?", f"{executor.python} {epilogue}", "exit $status"])
    return executor


def allocated_hosts() -> list[str]:
    return list(SlurmJobEnvironment().hostnames)
