"""Keeps one engine full. The rows of many shards share one window, so the end of a shard does not drain it."""

import asyncio
import contextlib
import functools
import pickle
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

from hpcbatch.agent.protocol import SECONDS_BETWEEN_POLLS, Claim, Grant, ReplicaState, Report, ShardRequest
from hpcbatch.agent.server import AgentServer, input_failure
from hpcbatch.engines import Engine
from hpcbatch.engines.registry import make_engine
from hpcbatch.errors import describe
from hpcbatch.spec.results import Sample, is_failure, row_error
from hpcbatch.spec.row import Row
from hpcbatch.store.attempts import Stop
from hpcbatch.store.heartbeats import Counters
from hpcbatch.store.launches import Launch
from hpcbatch.store.progress import ProgressReader
from hpcbatch.worker.assembly import Assembler
from hpcbatch.worker.client import ModelClient, replay
from hpcbatch.worker.hooks import HookPool
from hpcbatch.worker.images import ImageReadError
from hpcbatch.worker.writer import ShardWriter

T = TypeVar("T")

_SECONDS_BETWEEN_SAVES = 1.5
_SECONDS_BETWEEN_CHECKS = 0.01
_MAX_WAITING_COMMITS = 8
_MAX_DEFERRED_COMMITS = 64
_ANSWERS_SHOWN, _CHARACTERS_SHOWN = 3, 200


class _StopError(Exception):
    """Ends the replica's tasks. The agent knows the reason."""


class Replica:
    def __init__(self, launch: Launch, agent: AgentServer, grant: Grant, engine: Engine, hook: HookPool | None) -> None:
        self._launch, self._agent, self._grant, self._engine, self._hook = launch, agent, grant, engine, hook
        self._counters = Counters()
        self._client = ModelClient(launch, engine, Path(grant.in_flight_table), self._counters)
        self._tasks = asyncio.TaskGroup()
        self._claiming = asyncio.Lock()
        self._claimed: asyncio.Queue[tuple[Claim, bytes]] = asyncio.Queue()
        self._queued: dict[int, int] = {}  # the rows of each claimed shard that is not yet wholly in the window
        self._writers: dict[int, ShardWriter] = {}
        self._latest: deque[Sample] = deque(maxlen=_ANSWERS_SHOWN)
        self._deferred = 0  # commits that wait for another shard to settle the hooks' columns
        self._deferring = asyncio.Lock()
        # Separate threads, so that slow commits delay neither the reports nor the journals.
        self._agent_thread, self._journal_thread = ThreadPoolExecutor(1, "agent"), ThreadPoolExecutor(1, "journal")
        self._shard_threads = ThreadPoolExecutor(_MAX_WAITING_COMMITS, "shard")

    @classmethod
    async def start(cls, launch: Launch, agent: AgentServer, grant: Grant, cpus: int) -> Self:
        job, hook = launch.job, None
        if job.postprocess:
            processes = job.postprocess_cpus or cpus
            hook = HookPool(launch, "postprocess", processes, agent.note_progress, grows=not job.postprocess_cpus)
            hook.check()
        model, task = launch.record.model, launch.folder.plan.task
        engine = make_engine(job, model, task, grant.gpus, grant.args, nodes=grant.nodes, leader=grant.leader)
        await engine.start()
        return cls(launch, agent, grant, engine, hook)

    async def run(self) -> None:
        """Work until the agent says stop, and save the results. If the engine crashed, raise its error after that."""
        crash = None
        try:
            async with self._tasks:
                for work in (self._keep_reporting(), self._keep_saving(), self._client.raise_on_crash()):
                    self._tasks.create_task(work)
                while True:
                    await self._step()
        except BaseExceptionGroup as errors:
            crash = next((error for error in errors.exceptions if not isinstance(error, _StopError)), None)
        await self._flush()
        if isinstance(crash, ImageReadError):  # Neither the engine nor the row is at fault.
            await self._call(self._agent.fail, input_failure(crash.args[0]))
        elif crash:
            raise crash
        try:
            await self._engine.close()
        except Exception:
            traceback.print_exc()
        await self._call(self._agent.report, self._report("closed"))

    async def _step(self) -> None:
        """Take one claimed shard, and return when all of its rows are in the window."""
        claim, payload = await self._claimed.get()
        writer = self._writers[claim.shard] = await self._store(self._shard_threads, self._open, claim, payload)
        await self._client.check_engine(writer.shard)
        self._commit_if_finished(writer)
        on_sample = functools.partial(self._finish, writer)
        for row in writer.shard.rows:
            if missing := row.missing_samples():
                self._count_start(writer, row)
            for number in missing:
                await self._client.submit(writer.shard, row, number, on_sample)
            row.prompts = []  # They may hold images, and the row stays in memory until the commit.
        del self._queued[claim.shard]

    async def submit(self, offer: tuple[int, bytes] | None, seconds: float) -> ShardRequest | None:
        """Claim the offered shard, if there is room. Then wait up to `seconds` for room, and ask for the next.

        An offer is a shard's number and its pickled PreparedShard.
        """
        async with self._claiming:
            if offer and self._has_room() and (claim := await self._call(self._agent.claim, self._report(), offer[0])):
                self._queued[claim.shard] = self._launch.folder.plan.shards[claim.shard].rows
                self._claimed.put_nowait((claim, offer[1]))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    if not self._has_room():
                        await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
                    elif request := await self._call(self._agent.request_shard, self._grant.owner, self._held_rows()):
                        return request
                    else:
                        await asyncio.sleep(SECONDS_BETWEEN_POLLS)
        return None

    def _has_room(self) -> bool:
        if self._client.window.free_slots <= sum(self._queued.values()) * self._launch.job.sampling.n:
            return False
        return sum(not each.unfinished_rows for each in self._writers.values()) - self._deferred < _MAX_WAITING_COMMITS

    def _open(self, claim: Claim, payload: bytes) -> ShardWriter:
        shard = pickle.loads(payload)
        return ShardWriter(self._launch, self._grant.owner, claim, shard, replay(self._launch, shard), self._hook)

    def _count_start(self, writer: ShardWriter, row: Row) -> None:
        """Skipped rows, and the rows of a retry, say nothing about the job's error rate."""
        if not writer.is_retry and (is_failure(row.problem) if row.problem else row.prompts):
            self._counters.count_start(writer.claim.section)

    def _finish(self, writer: ShardWriter, row: Row, sample: Sample) -> None:
        if sample.text:
            self._latest.append(sample)
        if writer.add(row, sample):
            self._counters.finished += 1
            if (error := row_error(row.samples)) and is_failure(error) and not writer.is_retry:
                self._counters.count_failure(error, writer.claim.section)
            self._commit_if_finished(writer)

    def _commit_if_finished(self, writer: ShardWriter) -> None:
        if writer.unfinished_rows == 0:
            commit = self._commit(writer)
            try:
                self._tasks.create_task(commit)
            except RuntimeError:  # The replica is stopping. The journal keeps the shard's rows.
                commit.close()

    async def _commit(self, writer: ShardWriter) -> None:
        for call in writer.hook_calls.values():
            if not call.done():
                await asyncio.wait([asyncio.wrap_future(call)])
        assembler = Assembler(self._launch, self._client.dimensions)
        if not writer.has_an_answer() and self._deferred < _MAX_DEFERRED_COMMITS:
            await self._wait_for_hook_columns(assembler)
        for problem in await self._store(self._shard_threads, writer.commit, assembler):
            if not writer.is_retry:
                self._counters.count_failure(problem, writer.claim.section)
        del self._writers[writer.claim.shard]

    async def _wait_for_hook_columns(self, assembler: Assembler) -> None:
        """In Parquet, the first commit settles the hooks' columns. A shard without an answer has none of them."""
        self._deferred += 1
        folder, rows_done, deadline = self._launch.folder, -1, 0.0
        async with self._deferring:  # One commit reads the run's journals for all.
            while not await self._store(self._shard_threads, assembler.knows_its_columns):
                progress = await self._store(self._shard_threads, ProgressReader(folder).read)
                if progress.rows_done != rows_done:
                    rows_done, deadline = progress.rows_done, time.monotonic() + self._launch.job.timeouts.load
                # Give up if no row has an answer, or if the nodes with the other shards seem to be gone.
                if progress.rows_skipped + progress.errors.total() == folder.plan.rows or time.monotonic() > deadline:
                    break
                await asyncio.sleep(_SECONDS_BETWEEN_SAVES)
        self._deferred -= 1

    async def _keep_reporting(self) -> None:
        while await self._call(self._agent.report, self._report()):
            await asyncio.sleep(SECONDS_BETWEEN_POLLS)
        raise _StopError

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_SAVES)
            await self._save()

    async def _save(self) -> None:
        writers = list(self._writers.values())
        await self._store(self._journal_thread, lambda: [each.save() for each in writers])  # type: ignore[func-returns-value]

    async def _flush(self) -> None:
        self._client.cancel()
        with contextlib.suppress(_StopError):
            await self._save()
        await asyncio.to_thread(self._shard_threads.shutdown)  # Commits that have begun go to their end.
        await self._call(self._agent.report, self._report("flushed"))

    async def _call(self, method: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._agent_thread, method, *args)

    async def _store(self, threads: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> T:
        """Use the run folder, off the event loop. A failure here is never the engine's or a row's."""
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, function, *args)
        except Exception as error:
            stop = Stop("failed", f"Cannot save the results: {describe(error)}. See {self._grant.log}.")
            await self._call(self._agent.fail, error if isinstance(error, OSError) else stop)
            with contextlib.suppress(OSError):  # The log is on the same disk.
                traceback.print_exc()
            raise _StopError from error

    def _held_rows(self) -> int:
        unfinished = {shard: writer.unfinished_rows for shard, writer in self._writers.items()}
        return sum((self._queued | unfinished).values())

    def _report(self, state: ReplicaState = "working") -> Report:
        window = self._client.window
        seconds = Counters(busy_seconds=window.busy_seconds, full_seconds=window.full_seconds)
        seconds.hook_seconds = self._hook.seconds if self._hook else 0
        return Report(
            owner=self._grant.owner,
            state=state,
            activity=self._client.answers + self._engine.progress(),
            held_rows=self._held_rows(),
            counters=self._counters + seconds,
            answers=[(each.row, (each.text or "")[:_CHARACTERS_SHOWN]) for each in reversed(self._latest)],
        )
