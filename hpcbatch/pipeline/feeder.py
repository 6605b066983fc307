"""Keeps one engine full. Many shards share one window, so that no shard's end drains it."""

import asyncio
import contextlib
import os
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import msgspec

from hpcbatch.engines import EngineUnavailableError
from hpcbatch.engines.registry import make_engine
from hpcbatch.errors import HpcbatchError, describe
from hpcbatch.pipeline.answers import failed
from hpcbatch.pipeline.asker import Asker
from hpcbatch.pipeline.assembly import Assembler
from hpcbatch.pipeline.hooks import HookPool
from hpcbatch.pipeline.open_shard import OpenShard
from hpcbatch.pipeline.preparer import Prepared, Preparer
from hpcbatch.pipeline.setup import Claim, Desk, Grant, Report, progress_reporter, report_preparation_fault
from hpcbatch.pipeline.window import Window
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import SKIPPED, Problem, Sample
from hpcbatch.spec.work import effective_sampling
from hpcbatch.store.attempts import Stop, Tally
from hpcbatch.store.files import explain_storage_fault
from hpcbatch.store.launches import Launch
from hpcbatch.store.output import is_failure, row_error
from hpcbatch.store.progress import ProgressReader

T = TypeVar("T")

_SECONDS_BETWEEN_SAVES = 1.5
_SECONDS_BETWEEN_CALLS = 0.3
_MAX_WAITING_COMMITS = 8
_MAX_IN_FLIGHT_WITH_IMAGES = 256  # Each holds its images in memory.
_MAX_PARKED = 64


class Feeder:
    def __init__(self, launch: Launch, desk: Desk, grant: Grant) -> None:
        self._launch = launch
        self._desk = desk
        self._grant = grant
        self._preparer = Preparer(launch, launch.job.preprocess_cpus or 1, progress_reporter(desk))
        self._open: dict[int, OpenShard] = {}
        self._tally = Tally()
        self._answers = 0
        self._admission = asyncio.Lock()  # one shard at a time enters the window, in order of arrival
        self._feeding: set[asyncio.Task[None]] = set()  # cancelled at a stop
        self._commits: set[asyncio.Task[None]] = set()  # awaited at a stop
        self._own_shards_used_up = asyncio.Event()
        self._ending = asyncio.Event()
        self._crash: Exception | None = None
        self._proven = False
        self._parked = 0  # commits that wait for another shard's
        self._parking = asyncio.Lock()  # one of them reads the run's journals for all
        # Threads of their own, so that slow commits delay neither the journal nor the reports.
        self._caller = ThreadPoolExecutor(1, "desk")
        self._saver = ThreadPoolExecutor(1, "journal")

    async def start(self) -> None:
        job, model, plan = self._launch.job, self._launch.record.model, self._launch.folder.plan
        try:
            postprocess = None
            if job.postprocess:
                postprocess = HookPool(self._launch, "postprocess", job.postprocess_cpus or 1, lambda: None)
                postprocess.check()
            grant = self._grant
            self._engine = make_engine(job, model, plan.task, grant.gpus, nodes=grant.nodes, leader=grant.leader)
            await self._engine.start()
            most = _MAX_IN_FLIGHT_WITH_IMAGES if "images" in plan.features else self._engine.max_in_flight
            size = job.engine.max_in_flight or min(most, self._engine.max_in_flight)
            self._window = Window(size, Path(self._grant.board))
            sampling = effective_sampling(job, model)
            self._asker = Asker(self._engine, sampling, plan.added, self._preparer.images, job.dimensions)
            if plan.task == "embed" and (harmless := self._preparer.harmless_prompt()):
                await self._asker.measure_embeddings(harmless)
        except BaseException as error:  # Engines call sys.exit too.
            self._die(error, final=isinstance(error, HpcbatchError))
        self._assembler = Assembler(self._launch, postprocess, self._asker.dimensions)
        for chore in (self._keep_reporting(), self._keep_saving(), self._keep_taking_over()):
            self._spawn(chore, self._feeding)
        self._end = asyncio.create_task(self._wind_down())

    async def offer(self, prepared: Prepared) -> None:
        """Returns when the shard's rows are all in the window, or it is somebody else's."""
        await asyncio.wait([self._spawn(self._claim_and_admit(prepared), self._feeding)])
        if self._ending.is_set():
            await asyncio.Event().wait()  # Returning would draw every remaining shard here.

    def begin_taking_over(self) -> None:
        self._own_shards_used_up.set()

    async def _claim_and_admit(self, prepared: Prepared) -> None:
        async with self._admission:
            await self._room_for_a_shard()
            while (claim := await self._call(self._desk.claim, self._report(), prepared.shard)) == "wait":
                await asyncio.sleep(_SECONDS_BETWEEN_CALLS)
            if isinstance(claim, Claim):
                await self._admit(claim, prepared)

    async def _keep_taking_over(self) -> None:
        # A predecessor's shards come first: they may hold the row that killed it.
        async with self._admission:
            while await self._take_over_one(orphans_only=True):
                pass
        await self._own_shards_used_up.wait()
        while True:
            async with self._admission:
                found = await self._take_over_one(orphans_only=False)
            if not found:
                await asyncio.sleep(_SECONDS_BETWEEN_CALLS)

    async def _take_over_one(self, orphans_only: bool) -> bool:
        await self._room_for_a_shard()
        if (claim := await self._call(self._desk.take_over, self._report(), orphans_only)) is None:
            return False
        try:
            prepared = await asyncio.to_thread(self._preparer.prepare, claim.shard)
        except Exception as error:
            traceback.print_exc()
            await self._call(report_preparation_fault, self._desk, error)
            return False
        await self._admit(claim, prepared)
        return True

    async def _room_for_a_shard(self) -> None:
        await self._window.room()
        while len(self._commits) - self._parked >= _MAX_WAITING_COMMITS:
            await asyncio.wait(self._commits, timeout=1, return_when=asyncio.FIRST_COMPLETED)

    async def _admit(self, claim: Claim, prepared: Prepared) -> None:
        shard = await self._store(OpenShard, self._launch, self._grant.owner, claim, prepared)
        self._open[shard.number] = shard
        if shard.unfinished_rows == 0:
            self._spawn(self._commit(shard), self._commits)
        # The shard keeps `prepared` until its commit, but needs the prompts and their images no more.
        waiting, prepared.prompts = prepared.prompts[::-1], []
        for row, place in zip(shard.rows, prepared.places, strict=True):
            prompts = waiting.pop()
            blanks = shard.missing_samples(row)
            # Rows that pass through, and those of a retry, say nothing of the job's error rate.
            if blanks and not shard.is_retry and (is_failure(prompts) if isinstance(prompts, Problem) else prompts):
                self._tally.started += 1
            for blank in blanks:
                if isinstance(prompts, Problem):
                    self._finish(shard, failed(blank, prompts.at(place)))
                elif prompts:
                    await self._admit_sample(shard, prompts[blank.number], blank, place)
                else:
                    self._finish(shard, msgspec.structs.replace(blank, finish_reason=SKIPPED))

    async def _admit_sample(self, shard: OpenShard, given: Prompt, blank: Sample, place: str) -> None:
        suspicion = shard.suspects.get(blank.row)
        prompt = (suspicion and suspicion.verdict) or self._asker.fit(given)
        if isinstance(prompt, Problem):
            return self._finish(shard, failed(blank, prompt.at(place)))
        if suspicion and not self._proven:
            await self._prove_health(shard)
        max_company = suspicion.max_company if suspicion else None
        await self._window.room(max_company)
        seat = self._window.enter(shard.number, blank.row, max_company)

        async def answer() -> None:
            sample = await self._asker.ask(prompt, blank, place)
            self._window.leave(seat)  # Not after a crash: the warden reads who was in the engine.
            self._answers += 1
            self._finish(shard, sample)

        self._spawn(answer(), self._feeding)
        return None

    async def _prove_health(self, shard: OpenShard) -> None:
        harmless = await asyncio.to_thread(self._preparer.harmless_prompt)
        await self._window.room()
        seat = self._window.enter(shard.number, -1, None)  # On the board, so that a hang here is noticed.
        if harmless:
            await self._asker.prove_health(harmless)
        self._window.leave(seat)
        self._proven = True

    def _finish(self, shard: OpenShard, sample: Sample) -> None:
        if samples := shard.add(sample):
            self._tally.finished += 1
            if (error := row_error(samples)) and is_failure(error) and not shard.is_retry:
                self._tally.count(error)
            if shard.unfinished_rows == 0:
                self._spawn(self._commit(shard), self._commits)

    async def _commit(self, shard: OpenShard) -> None:
        if not shard.has_an_answer():
            await self._let_another_shard_go_first()
            if self._ending.is_set():
                return  # Its journal has it all.
        for problem in await self._store(shard.commit, self._assembler):
            if not shard.is_retry:
                self._tally.count(problem)
        del self._open[shard.number]

    async def _let_another_shard_go_first(self) -> None:
        """The first shard settles the hooks' columns in Parquet, and one without an answer shows none of them."""
        if self._parked >= _MAX_PARKED:
            return
        self._parked += 1
        is_last_round = False
        async with self._parking:
            while not (await self._store(self._assembler.knows_its_columns) or is_last_round or self._ending.is_set()):
                rows_done = (await self._store(ProgressReader(self._launch.folder).read)).rows_done
                is_last_round = rows_done == self._launch.folder.plan.rows
                await asyncio.sleep(_SECONDS_BETWEEN_SAVES)
        self._parked -= 1

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_SAVES)
            await self._save()

    async def _save(self) -> None:
        shards = list(self._open.values())
        await self._store(lambda: [shard.save() for shard in shards], thread=self._saver)  # type: ignore[func-returns-value]

    async def _keep_reporting(self) -> None:
        while await self._call(self._desk.report, self._report()):
            await asyncio.sleep(_SECONDS_BETWEEN_CALLS)
        self._ending.set()

    async def _wind_down(self) -> None:
        await self._ending.wait()
        for task in self._feeding:
            task.cancel()
        with contextlib.suppress(_StorageFaultError):
            await self._save()
        await asyncio.gather(*self._commits)
        await self._call(self._desk.report, self._report("flushed"))
        if self._crash:
            self._die(self._crash, final=isinstance(self._crash, EngineUnavailableError))
        try:
            await self._engine.close()
        except Exception:
            traceback.print_exc()
        await self._call(self._desk.report, self._report("closed"))

    def _die(self, error: BaseException, final: bool) -> NoReturn:
        """Ray starts another process in this one's place, and the warden decides what that may do."""
        try:
            traceback.print_exception(error)
            self._desk.dying(self._grant.owner, describe(error), final)
        finally:
            os._exit(1)

    def _report(self, state: Literal["working", "flushed", "closed"] = "working") -> Report:
        held = sum(shard.unfinished_rows for shard in self._open.values())
        activity = self._answers + self._engine.progress()
        seconds = Tally(busy_seconds=self._window.busy_seconds, full_seconds=self._window.full_seconds)
        return Report(self._grant.owner, state, activity, held, self._tally + seconds)

    def _spawn(self, work: Coroutine[Any, Any, None], group: set[asyncio.Task[None]]) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                await work
            except _StorageFaultError:
                self._ending.set()
            except Exception as error:
                if not self._ending.is_set():
                    self._crash = error
                self._ending.set()

        task = asyncio.create_task(guarded())
        group.add(task)
        task.add_done_callback(group.discard)
        if self._ending.is_set() and group is self._feeding:
            work.close()
            task.cancel()
        return task

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._caller, function, *args)

    async def _store(self, function: Callable[..., T], *args: Any, thread: ThreadPoolExecutor | None = None) -> T:
        """A fault here is never the engine's or a row's."""
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, function, *args)
        except Exception as error:
            if isinstance(error, OSError):
                stop = Stop("storage", explain_storage_fault(error))
            else:
                stop = Stop("failed", f"Cannot save the results: {describe(error)}. See {self._grant.log}.")
            await self._call(self._desk.stop_attempt, stop)
            with contextlib.suppress(OSError):  # The log lies on the same disk.
                traceback.print_exc()
            raise _StorageFaultError from error


class _StorageFaultError(Exception):
    """Already reported."""
