"""The functions that a job queued by the first release has pickled. They must keep their names and arguments."""

import sys

from hpcbatch.agent import main
from hpcbatch.agent.exec_job.main import run_exec_task


def run_slurm_task(run: str, launch: int) -> None:
    sys.exit(main.main(run, str(launch)))


def run_slurm_errand(folder: str) -> None:
    sys.exit(run_exec_task(folder, in_step=True))
