"""What a node runs. A queued job names this module and its functions, so they must keep their names and arguments.

The tasks' modules submit jobs, and so import this one.
"""

import sys
from pathlib import Path

from hpcbatch.slurm import commands as slurm
from hpcbatch.spec.resources import Timeouts
from hpcbatch.store import files


def run_slurm_task(run: str, launch: int) -> None:
    from hpcbatch.agent.main import run_task

    sys.exit(run_task(run, launch, slurm.restart_count(), in_step=True))


def run_slurm_errand(folder: str) -> None:
    from hpcbatch.agent.exec_job.main import run_errand

    sys.exit(run_errand(folder, in_step=True))


def main(pickled: str) -> None:
    """Stands in for submitit's runner, which dies at the first I/O error and needs the job's id in the file's name."""
    from submitit.core.utils import DelayedSubmission

    files.set_retry_seconds(Timeouts().storage)
    files.retrying(DelayedSubmission.load)(Path(pickled)).result()


if __name__ == "__main__":
    main(*sys.argv[1:])
