"""What a node runs. A queued job's pickle names these functions, so they must keep their names and arguments.

Their modules submit jobs, and so import this one.
"""

import sys

from hpcbatch.launch import slurm


def run_slurm_task(run: str, launch: int) -> None:
    from hpcbatch.launch.task import run_task

    sys.exit(run_task(run, launch, slurm.restart_count(), in_step=True))


def run_slurm_errand(folder: str) -> None:
    from hpcbatch.launch.errand_task import run_errand

    sys.exit(run_errand(folder, in_step=True))
