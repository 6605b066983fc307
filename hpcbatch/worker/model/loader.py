"""Starts a replica's engine, and closes it."""

from datetime import datetime
from typing import NoReturn

from hpcbatch.agent.protocol import Grant
from hpcbatch.engines import Engine, EngineConfig, EngineUnavailableError, Request
from hpcbatch.engines.models.digests import changed_files
from hpcbatch.engines.registry import make_engine
from hpcbatch.errors import print_traceback
from hpcbatch.store.launches import Launch
from hpcbatch.tasks import task_of


class _NoEngine(Engine):
    """For a launch whose answers all exist already."""

    async def generate(self, request: Request) -> NoReturn:
        raise EngineUnavailableError(
            "a request differs from the one that --reuse saw, and this job has no model. Resume the run to generate it"
        )

    embed = classify = transcribe = generate


class EngineLoader:
    def __init__(self, keeps: bool = False) -> None:
        """With `keeps`, the first launch's engine stays loaded, and serves the later ones too."""
        self._keeps = keeps
        self._kept: Engine | None = None

    async def load(self, launch: Launch, grant: Grant) -> Engine:
        job, model = launch.job, launch.record.model
        if self._kept:
            return self._kept
        if launch.record.without_engine:
            return _NoEngine(EngineConfig(model=job.model))
        if changed := changed_files(job, model, datetime.fromisoformat(launch.record.time).timestamp()):
            raise EngineUnavailableError(
                f"{changed[0]} has changed since the job was submitted. Put it back and resume, or use --reuse"
            )
        task = task_of(job).name if grant.model else launch.folder.plan.task
        engine = make_engine(job, model, task, grant.gpus, grant.args, nodes=grant.nodes, leader=grant.leader)
        await engine.start()
        self._kept = engine if self._keeps else None
        return engine

    async def unload(self, engine: Engine) -> None:
        try:
            if not self._keeps:
                await engine.close()
        except Exception as error:
            print_traceback(error)
