"""Keeps one engine full. Many shards share one window, so that no shard's end drains it."""

import asyncio
import contextlib
import os
import traceback
from pathlib import Path
from typing import Literal, NoReturn

import msgspec

from hpcbatch.agent.protocol import Claim, Desk, Grant, Report, progress_reporter, report_preparation_fault
from hpcbatch.engines import Completion, EngineUnavailableError
from hpcbatch.engines.registry import make_engine
from hpcbatch.errors import HpcbatchError, describe
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import SKIPPED, Problem, Sample, is_failure
from hpcbatch.spec.work import effective_sampling
from hpcbatch.store.heartbeats import Tally
from hpcbatch.store.launches import Launch
from hpcbatch.worker.answers import failed
from hpcbatch.worker.assembly import Assembler
from hpcbatch.worker.chores import Chores
from hpcbatch.worker.client import Asker
from hpcbatch.worker.hooks import HookPool
from hpcbatch.worker.postprocess import Postprocessor
from hpcbatch.worker.preparer import Prepared, Preparer
from hpcbatch.worker.saver import Saver
from hpcbatch.worker.window import Window
from hpcbatch.worker.writer import OpenShard

_SECONDS_BETWEEN_CALLS = 0.3
_MAX_IN_FLIGHT_WITH_IMAGES = 256  # Each holds its images in memory.


class Feeder:
    def __init__(self, launch: Launch, desk: Desk, grant: Grant, cpus: int) -> None:
        self._cpus = cpus
        self._postprocessor: Postprocessor | None = None
        self._launch = launch
        self._desk = desk
        self._grant = grant
        self._preparer = Preparer(launch, launch.job.preprocess_cpus or 1, progress_reporter(desk))
        self._chores = Chores(desk, grant.log)
        self._tally = Tally()
        self._answers = 0
        self._requests: dict[int, asyncio.Task[None]] = {}  # the latest in each seat of the window
        self._admission = asyncio.Lock()  # one shard at a time enters the window, in order of arrival
        self._own_shards_used_up = asyncio.Event()
        self._proven = False

    async def start(self) -> None:
        job, model, plan = self._launch.job, self._launch.record.model, self._launch.folder.plan
        try:
            if job.postprocess:
                processes, on_progress = job.postprocess_cpus or self._cpus, progress_reporter(self._desk)
                hook = HookPool(self._launch, "postprocess", processes, on_progress, grows=not job.postprocess_cpus)
                hook.check()
                self._postprocessor = Postprocessor(plan, hook)
            grant = self._grant
            self._engine = make_engine(
                job, model, plan.task, grant.gpus, grant.args, nodes=grant.nodes, leader=grant.leader
            )
            await self._engine.start()
            self._window = self._make_window()
            sampling, images = effective_sampling(job, model), self._preparer.images
            self._asker = Asker(self._engine, sampling, plan.added, images, job.dimensions, self._note_completion)
            if plan.task == "embed" and (harmless := self._preparer.harmless_prompt()):
                await self._asker.measure_embeddings(harmless)
        except BaseException as error:  # Engines call sys.exit too.
            self._die(error, final=isinstance(error, HpcbatchError))
        assembler = Assembler(self._launch, self._asker.dimensions)
        self._saver = Saver(self._launch.folder, assembler, self._chores, self._tally)
        for chore in (self._keep_reporting(), self._saver.keep_saving(), self._keep_taking_over()):
            self._chores.feed(chore)
        self._end = asyncio.create_task(self._wind_down())

    def _make_window(self) -> Window:
        engine, plan, board = self._engine, self._launch.folder.plan, Path(self._grant.board)
        if chosen := self._launch.job.engine.max_in_flight:
            return Window(chosen, board)
        size = min(engine.max_in_flight, _MAX_IN_FLIGHT_WITH_IMAGES if "images" in plan.features else 1 << 30)
        return Window(size, board)

    def _note_completion(self, answer: Completion) -> None:
        prompt, cached = answer.num_input_tokens or 0, answer.num_cached_tokens
        if isinstance(cached, int):
            self._tally.cached_tokens += cached
            self._tally.prompt_tokens += prompt

    async def offer(self, prepared: Prepared) -> None:
        """Returns when the shard's rows are all in the window, or it is somebody else's."""
        await asyncio.wait([self._chores.feed(self._claim_and_admit(prepared))])
        if self._chores.ending.is_set():
            await asyncio.Event().wait()  # Returning would draw every remaining shard here.

    def begin_taking_over(self) -> None:
        self._own_shards_used_up.set()

    async def _claim_and_admit(self, prepared: Prepared) -> None:
        async with self._admission:
            await self._room_for_a_shard()
            while (claim := await self._chores.call(self._desk.claim, self._report(), prepared.shard)) == "wait":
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
        if (claim := await self._chores.call(self._desk.take_over, self._report(), orphans_only)) is None:
            return False
        try:
            prepared = await asyncio.to_thread(self._preparer.prepare, claim.shard)
        except Exception as error:
            traceback.print_exc()
            await self._chores.call(report_preparation_fault, self._desk, error)
            return False
        await self._admit(claim, prepared)
        return True

    async def _room_for_a_shard(self) -> None:
        await self._window.room()
        await self._saver.room()

    async def _admit(self, claim: Claim, prepared: Prepared) -> None:
        shard = await self._chores.store(
            OpenShard, self._launch, self._grant.owner, claim, prepared, self._postprocessor
        )
        self._saver.take(shard)
        # The shard keeps `prepared` until its commit, but needs the prompts and their images no more.
        waiting, prepared.prompts = prepared.prompts[::-1], []
        for row, place in zip(shard.rows, prepared.places, strict=True):
            prompts = waiting.pop()
            blanks = shard.missing_samples(row)
            # Rows that pass through, and those of a retry, say nothing of the job's error rate.
            if blanks and not shard.is_retry and (is_failure(prompts) if isinstance(prompts, Problem) else prompts):
                self._tally.count_start(shard.section)
            for blank in blanks:
                if isinstance(prompts, Problem):
                    self._saver.finish(shard, failed(blank, prompts.at(place)))
                elif prompts:
                    await self._admit_sample(shard, prompts[blank.number], blank, place)
                else:
                    self._saver.finish(shard, msgspec.structs.replace(blank, finish_reason=SKIPPED))

    async def _admit_sample(self, shard: OpenShard, given: Prompt, blank: Sample, place: str) -> None:
        suspicion = shard.suspects.get(blank.row)
        prompt = (suspicion and suspicion.verdict) or self._asker.fit(given)
        if isinstance(prompt, Problem):
            return self._saver.finish(shard, failed(blank, prompt.at(place)))
        if suspicion and not self._proven:
            await self._prove_health(shard)
        max_company = suspicion.max_company if suspicion else None
        if not self._window.has_room(max_company):
            await self._window.room(max_company)
        seat = self._window.enter(shard.number, blank.row, max_company)
        # Not a chore, whose callback would cost a second turn of the event loop for every request.
        self._requests[seat] = asyncio.create_task(self._answer(shard, prompt, blank, place, seat))
        return None

    async def _answer(self, shard: OpenShard, prompt: Prompt, blank: Sample, place: str, seat: int) -> None:
        try:
            sample = await self._asker.ask(prompt, blank, place)
            self._window.leave(seat)  # Not after a crash: the warden reads who was in the engine.
            self._answers += 1
            self._saver.finish(shard, sample)
        except Exception as error:
            self._chores.fail(error)

    async def _prove_health(self, shard: OpenShard) -> None:
        harmless = await asyncio.to_thread(self._preparer.harmless_prompt)
        await self._window.room()
        seat = self._window.enter(shard.number, -1, None)  # On the board, so that a hang here is noticed.
        if harmless:
            await self._asker.prove_health(harmless)
        self._window.leave(seat)
        self._proven = True

    async def _keep_reporting(self) -> None:
        while await self._chores.call(self._desk.report, self._report()):
            await asyncio.sleep(_SECONDS_BETWEEN_CALLS)
        self._chores.ending.set()

    async def _wind_down(self) -> None:
        await self._chores.ending.wait()
        self._chores.stop_feeding()
        for request in self._requests.values():
            request.cancel()
        await self._saver.flush()
        await self._chores.call(self._desk.report, self._report("flushed"))
        if crash := self._chores.crash:
            self._die(crash, final=isinstance(crash, EngineUnavailableError))
        try:
            await self._engine.close()
        except Exception:
            traceback.print_exc()
        await self._chores.call(self._desk.report, self._report("closed"))

    def _die(self, error: BaseException, final: bool) -> NoReturn:
        """Ray starts another process in this one's place, and the warden decides what that may do."""
        try:
            with contextlib.suppress(OSError):  # The log lies in the run folder.
                traceback.print_exception(error)
            self._desk.dying(self._grant.owner, describe(error), final)
        finally:
            os._exit(1)

    def _report(self, state: Literal["working", "flushed", "closed"] = "working") -> Report:
        activity = self._answers + self._engine.progress()
        seconds = Tally(busy_seconds=self._window.busy_seconds, full_seconds=self._window.full_seconds)
        seconds.hook_seconds = self._postprocessor.seconds if self._postprocessor else 0
        saver = self._saver
        return Report(
            self._grant.owner, state, activity, saver.held_rows, self._tally + seconds, saver.latest_answers()
        )
