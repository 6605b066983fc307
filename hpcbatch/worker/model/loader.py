"""Starts a replica's engine, and closes it."""

from datetime import datetime
from typing import NoReturn

from msgspec import Struct

from hpcbatch.agent.protocol import Grant
from hpcbatch.engines import Engine, EngineConfig, EngineUnavailableError, Request
from hpcbatch.engines.models.digests import changed_files
from hpcbatch.engines.registry import make_engine
from hpcbatch.errors import print_traceback
from hpcbatch.store import files
from hpcbatch.store.launches import Launch, Piece
from hpcbatch.tasks import task_of


class _NoEngine(Engine):
    """For a launch whose answers all exist already."""

    async def generate(self, request: Request) -> NoReturn:
        raise EngineUnavailableError(
            "a request differs from the one that --reuse saw, and this job has no model. Resume the run to generate it"
        )

    embed = classify = transcribe = generate


class _Settings(Struct):
    """What an engine has chosen for its GPUs, and what changes its answers."""

    pool: str
    context: int | None
    dtype: str | None


def _match_other_pools(launch: Launch, piece: Piece, model: str, engine: Engine) -> None:
    """The first engine to load decides. A longer context is cut to its one, and any other difference is refused."""
    file, own = (
        launch.first.path / f"engine-{model}.json",
        _Settings(piece.pool_name, engine.context_length, engine.dtype),
    )
    files.create(file, files.encode(own))
    if (first := files.read_if_listed(file, _Settings) or own).dtype != own.dtype:
        raise EngineUnavailableError(
            f"it computes in {own.dtype}, and the first piece, in {first.pool}, in {first.dtype}. Their answers would "
            "differ. Leave out one of these GPU types, or set engine.args.dtype and use --restart"
        )
    if first.pool != own.pool and first.context and own.context:
        if own.context < first.context:
            raise EngineUnavailableError(
                f"its context is {own.context:,} tokens, and that in {first.pool} {first.context:,}. Their answers "
                f"would differ. Raise engine.tp, or leave out the pool {own.pool}"
            )
        engine.context_length = first.context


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
        if piece := launch.record.piece:
            _match_other_pools(launch, piece, grant.model, engine)
        self._kept = engine if self._keeps else None
        return engine

    async def unload(self, engine: Engine) -> None:
        try:
            if not self._keeps:
                await engine.close()
        except Exception as error:
            print_traceback(error)
