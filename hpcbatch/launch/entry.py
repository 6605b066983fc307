"""What a node runs. A queued job's pickle names this function, so it must keep its name and arguments."""

import os
import sys

from hpcbatch.launch import slurm


def run_slurm_task(run: str, launch: int) -> None:
    from hpcbatch.launch.task import run_task  # That module submits successors, so it imports this one.

    sys.exit(run_task(run, launch, slurm.restart_count(), int(os.environ["SLURM_PROCID"]), in_allocation=True))
