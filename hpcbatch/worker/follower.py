"""The process that holds a follower's part of the engine. Run as a module."""

import asyncio
import json
import sys

from hpcbatch.agent.replicas.environment import enter_job_environment
from hpcbatch.engines.registry import make_engine
from hpcbatch.host.process_tree import ignore_slurm_signals
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch

if __name__ == "__main__":
    run, number, address, port, config = sys.argv[1:]
    launch = Launch(RunFolder(run), int(number))
    enter_job_environment(launch)
    ignore_slurm_signals()
    model, task = launch.record.model, launch.folder.plan.task
    asyncio.run(make_engine(launch.job, model, task, leader=(address, int(port)), **json.loads(config)).follow())
