"""The Ray actor around a replica's process. Ray gives it its GPUs, carries its calls, and restarts it."""

import contextlib
from typing import cast

import ray
from ray.exceptions import RayError

from hpcbatch.agent.protocol import Setup
from hpcbatch.worker.lending import SECONDS_TO_ANSWER, Exchange, LenderReply
from hpcbatch.worker.replica_host import ReplicaHost


class ReplicaActor(ReplicaHost):
    """Ray sends no call until the constructor has returned, so no shard waits for an engine that is loading.

    An actor that may not load stays alive and idle. Else Ray would give its GPUs, which may be faulty, to another.
    """

    def __init__(self, setup: Setup, index: int, names: list[str]) -> None:
        super().__init__(_call_actor)
        self.join(setup, index, names, [str(gpu).strip() for gpu in ray.get_gpu_ids()])


def _call_actor(name: str, message: Exchange) -> LenderReply | None:
    with contextlib.suppress(RayError, ValueError):  # ValueError: no actor has that name any more.
        # Not repeated after a restart: the new process knows nothing of the loans.
        call = ray.get_actor(name).exchange.options(max_task_retries=0).remote(message)
        if ray.wait([call], timeout=SECONDS_TO_ANSWER)[0]:
            return cast(LenderReply | None, ray.get(call))
        ray.cancel(call)  # Else such calls would pile up at an actor that is loading.
    return None
