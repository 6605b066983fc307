"""The replica's side of a program: it starts runs, answers their calls, and finds the run that kills a process."""

import asyncio
import functools
import itertools
import pickle
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from hpcbatch.spec.chunks import Chunk
from hpcbatch.spec.models import MAIN
from hpcbatch.spec.plan import short_key
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import STEP, Details, Problem, Sample
from hpcbatch.spec.row import Row
from hpcbatch.store.launches import Launch
from hpcbatch.store.suspects import retry_concurrency, suspects
from hpcbatch.worker.children.child import Child
from hpcbatch.worker.lending import Peers
from hpcbatch.worker.model.call import Call
from hpcbatch.worker.model.client import ModelClient
from hpcbatch.worker.model.window import Window
from hpcbatch.worker.programs.other_model import OtherModel
from hpcbatch.worker.programs.protocol import Answer, Ask, Beat, Done, Finished, Setup, Start
from hpcbatch.worker.writer import ShardWriter

_RUNS_A_SLOT = 8  # of the engine's window
_SECONDS_OF_GRACE = 3  # in which the process ends a blocking run itself
Loaded = tuple[Child, dict[str, Prompt | None]]  # with a harmless request for each model


@dataclass(eq=False)
class _Run:
    serial: int
    writer: ShardWriter
    row: Row
    sample_index: int
    values: bytes
    worker: "_Worker | None" = None
    calls: dict[str, tuple[Ask, Call]] = field(default_factory=dict)  # They outlast the process.
    steps: dict[str, str] = field(default_factory=dict)  # the labels of those that are running
    max_concurrency: int | None = None  # after a crash: the most runs that may be in a process with it
    slot: int = 0  # in the suspects' window
    first_call: str = ""  # its id

    def describe(self, details: Details | None, label: str) -> Details:
        keys = self.row.program_key, short_key(self.first_call.encode())
        return structs.replace(details or Details(), label=label, run_keys=keys)


@dataclass(eq=False)
class _Worker:
    process: Child | None = None  # while it is loaded
    runs: dict[int, _Run] = field(default_factory=dict)
    started: int = 0  # runs, in this process. One that is over may have left a thread.


async def load_processes(launch: Launch) -> list[Loaded]:
    """If one fails, the replica's process ends, and the others with it."""
    setup = Setup.of(launch)
    return await asyncio.gather(*(setup.start_child() for _ in range(launch.job.program_cpus or 1)))


class ProgramPool:
    """After a crash, the suspects are replayed in a process of their own, so that the others keep the engine full."""

    def __init__(
        self,
        launch: Launch,
        processes: list[Loaded],
        client: ModelClient,
        peers: Peers,
        on_result: Callable[[ShardWriter, Sample | Chunk], None],
        read: Callable[..., Awaitable[Any]],
    ) -> None:
        """`read` calls a function that reads the run folder."""
        self._setup, self._client, self._on_result, self._read = Setup.of(launch), client, on_result, read
        suspects_of = functools.partial(read, suspects, launch.folder)
        self.other_models = {
            name: OtherModel(peers.names[name], processes[0][1][name], self.take_result, suspects_of)
            for name in peers.names.keys() - {MAIN}
        }
        self._models: dict[str, ModelClient | OtherModel] = {MAIN: client, **self.other_models}
        self._job = launch.job
        rows = self._job.max_rows_in_flight
        self._most_runs = rows * self._job.sampling.n if rows else _RUNS_A_SLOT * client.window.size
        self._serials = itertools.count(1)
        self._workers, self._isolated = [_Worker(process) for process, _ in processes], _Worker()
        self._runs: dict[tuple[int, int], _Run] = {}  # that have begun, by row and sample
        self._waiting: deque[_Run] = deque()
        self._starting: set[_Run] = set()  # They have not asked for anything yet.
        self._steps = 0
        self._admitted, self._has_suspects = asyncio.Event(), asyncio.Event()
        self._suspects: deque[_Run] = deque()
        self._suspects_window = Window(self._most_runs, None)
        self.seconds = 0.0  # for which the processes were busy, divided by their number

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        return [self._keep_serving(worker) for worker in (*self._workers, self._isolated)]

    def submit(self, writer: ShardWriter, row: Row) -> None:
        values, row.program_input = pickle.dumps(row.program_input, pickle.HIGHEST_PROTOCOL), None
        self._waiting += (_Run(next(self._serials), writer, row, number, values) for number in row.missing_samples())
        self._admit()

    async def wait_until_admitted(self) -> None:
        while self._waiting:
            self._admitted.clear()
            await self._admitted.wait()

    def take_result(self, call: Call, result: Sample | Chunk) -> None:
        """An error that took no tokens is not saved, so a replay asks again."""
        run = self._runs[call.row, call.sample_index]
        if isinstance(result, Chunk):
            return self._on_result(run.writer, result)
        ask, _ = run.calls.pop(call.id)
        if result.finish_reason:
            self._on_result(run.writer, structs.replace(result, details=run.describe(result.details, ask.label)))
        return self._answer(run, call.id, result)

    def stop(self) -> None:
        for worker in (*self._workers, self._isolated):
            if process := worker.process:
                worker.process = None
                process.close()

    def _admit(self) -> None:
        """Start a new run only for a slot that no begun run wants. So their number grows with the time in steps."""
        while self._waiting and len(self._runs) < self._most_runs and self._steps < self._job.max_steps_in_flight:
            loaded = [worker for worker in self._workers if worker.process]
            if not loaded or self._client.spare_slots <= len(self._starting):
                break
            run = self._waiting.popleft()
            self._runs[run.row.index, run.sample_index] = run
            self._starting.add(run)
            self._start(run, min(loaded, key=lambda worker: len(worker.runs)))
        if not self._waiting:
            self._admitted.set()
        window = self._suspects_window
        while self._suspects and self._isolated.process and window.has_room(self._suspects[0].max_concurrency):
            run = self._suspects.popleft()
            run.slot = window.enter(run.writer.claim.shard, run.row.index, run.max_concurrency)
            self._start(run, self._isolated)

    def _start(self, run: _Run, worker: _Worker) -> None:
        run.worker, worker.runs[run.serial] = worker, run
        if worker.process:
            worker.started += 1
            worker.process.send(Start(run.serial, run.row.index, run.sample_index, run.row.file, run.values))

    def _leave(self, run: _Run) -> None:
        """Take the run out of its process."""
        if run.worker is self._isolated:
            self._suspects_window.leave(run.slot)
        if run.worker:
            del run.worker.runs[run.serial]
        self._starting.discard(run)
        self._steps -= len(run.steps)
        run.worker, run.steps = None, {}

    def _answer(self, run: _Run, call: str, sample: Sample | None) -> None:
        if run.worker and run.worker.process:
            run.worker.process.send(Answer(run.serial, call, sample))

    async def _keep_serving(self, worker: _Worker) -> None:
        while True:
            process = worker.process or await self._load(worker)
            while message := await process.receive(self._job.timeouts.block + _SECONDS_OF_GRACE):
                await self._take(worker, message)
                self._admit()
                if worker is self._isolated and not (worker.runs or self._suspects):
                    break
            worker.process = None
            try:
                if worker.runs:
                    cause = await process.explain_end("block")
                    self._note_death(worker, worker.runs.get(process.marked), cause)
            finally:
                process.close()

    async def _load(self, worker: _Worker) -> Child:
        while worker is self._isolated and not self._suspects:
            self._has_suspects.clear()
            await self._has_suspects.wait()
        process, _ = await self._setup.start_child()
        worker.process, worker.started = process, 0
        for run in list(worker.runs.values()):
            self._start(run, worker)
        self._admit()
        return process

    async def _take(self, worker: _Worker, message: Ask | Done | Finished | Beat) -> None:
        if isinstance(message, Beat):
            self.seconds += message.busy_seconds / len(self._workers)
        elif (run := worker.runs.get(message.run)) is None:
            return
        elif isinstance(message, Ask):
            await self._take_ask(run, message)
        elif isinstance(message, Finished):
            self._finish(run, message.sample)
        elif message.call in run.steps:
            details = run.describe(None, run.steps.pop(message.call))
            self._steps -= 1
            if message.result is not None:
                row, text = run.row, message.result
                step = Sample(
                    row.index,
                    run.sample_index,
                    text,
                    STEP,
                    num_samples=row.num_samples,
                    details=details,
                    call=message.call,
                )
                self._on_result(run.writer, step)
        elif message.call in run.calls:
            self._withdraw(run, message.call)

    async def _take_ask(self, run: _Run, ask: Ask) -> None:
        self._starting.discard(run)
        run.first_call = run.first_call or ask.call
        writer, row, key = run.writer, run.row, (run.row.index, run.sample_index, ask.call)
        if saved := writer.saved_call(key):
            self._answer(
                run, ask.call, saved if isinstance(saved, Sample) else await self._read(writer.read_saved, saved)
            )
        elif ask.prompt is None:
            self._steps += ask.call not in run.steps
            run.steps[ask.call] = ask.label
            self._answer(run, ask.call, None)
        elif ask.call not in run.calls:
            call = writer.call(row, run.sample_index, ask.prompt, ask.seed, ask.call)
            call.may_be_lent = False  # The prefix cache here has the row's earlier turns.
            run.calls[ask.call] = ask, call
            self._models[ask.model].submit([call])

    def _withdraw(self, run: _Run, call_id: str) -> None:
        ask, call = run.calls.pop(call_id)
        self._models[ask.model].withdraw([call])

    def _finish(self, run: _Run, sample: Sample) -> None:
        for call_id in list(run.calls):
            self._withdraw(run, call_id)
        self._leave(run)
        del self._runs[run.row.index, run.sample_index]
        error = sample.error and sample.error.at(run.row.location)
        self._on_result(run.writer, structs.replace(sample, num_samples=run.row.num_samples, error=error))

    def _note_death(self, worker: _Worker, marked: _Run | None, cause: str) -> None:
        """A run fails only once it has killed a process that it had to itself."""
        runs = list(worker.runs.values())
        print(f"A program stopped: {cause}. It held {len(runs)} sample(s).", flush=True)
        if worker is self._isolated and worker.started == 1:
            return self._finish(
                runs[0], Sample(runs[0].row.index, runs[0].sample_index, error=Problem("program_failed", cause))
            )
        found = [marked] if marked else [run for run in runs if run.steps or not run.calls] or runs
        for run in found:
            run.max_concurrency = retry_concurrency(len(found))
        for run in runs:
            self._leave(run)
            if run.max_concurrency:
                self._suspects.appendleft(run)
                self._has_suspects.set()
            else:
                self._start(run, worker)
        return self._admit()
