"""The Ray Data actor around one engine. It gives the feeder a process, a log and an event loop."""

import asyncio
import contextlib
import os
import pickle
import threading
import time
from pathlib import Path

import pyarrow as pa

from hpcbatch.agent.protocol import Setup, call_desk
from hpcbatch.agent.replicas.environment import calm_the_collector, enter_job_environment, seed_cache
from hpcbatch.host.process_tree import take_over_shielding
from hpcbatch.store import files
from hpcbatch.worker.prepare_stage import TAKE_OVER
from hpcbatch.worker.replica import Feeder


class ReplicaStage:
    def __init__(self, setup: Setup) -> None:
        launch = setup.open_launch()
        enter_job_environment(launch)
        # The engine's children join this group, so the warden finds them even after their parent died.
        with contextlib.suppress(PermissionError):  # It leads a session, and so a group, already.
            os.setpgid(0, 0)
        take_over_shielding()

        desk = call_desk(setup)
        while (grant := desk.enrol(os.getpid())) is None:
            time.sleep(0.2)
        os.environ.update(grant.env)
        with files.open_log(Path(grant.log)) as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        save_cache = seed_cache(launch, launch.attempt(grant.owner.attempt), Path(grant.cache))

        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="engine", daemon=True).start()
        self._feeder = Feeder(launch, desk, grant, setup.cpus_per_replica)
        # Ray Data sends nothing here until the constructor returns, so no shard waits on a loading engine.
        asyncio.run_coroutine_threadsafe(self._feeder.start(), self._loop).result()
        save_cache()
        calm_the_collector()

    def __call__(self, batch: pa.Table) -> pa.Table:
        if batch["shards"][0].as_py() == TAKE_OVER:
            self._loop.call_soon_threadsafe(self._feeder.begin_taking_over)
            threading.Event().wait()  # The node's task ends the pipeline, when the run folder says so.
        for payload in batch["prepared"][0].as_py():
            asyncio.run_coroutine_threadsafe(self._feeder.offer(pickle.loads(payload)), self._loop).result()
        return batch.select(["shards"])
