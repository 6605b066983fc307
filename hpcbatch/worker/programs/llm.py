"""The `llm` of a real run: it turns a call into a prompt with an id, and asks the replica."""

import asyncio
import functools
import json
import os
import pickle
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hpcbatch.engines.models.tokenizer import Encoder, make_encoder
from hpcbatch.engines.registry import engine_class, unsupported
from hpcbatch.errors import CallError
from hpcbatch.inputs.convert import to_json
from hpcbatch.inputs.prompts.builder import PromptBuilder
from hpcbatch.program import LLM, FunctionCall, ProgramRequest, Reply
from hpcbatch.spec import logprobs
from hpcbatch.spec.plan import checksum
from hpcbatch.spec.prompt import Image, Prompt
from hpcbatch.spec.results import Details, Problem, ProblemError, Sample
from hpcbatch.store import files
from hpcbatch.worker.images import image_loader
from hpcbatch.worker.programs import protocol
from hpcbatch.worker.programs.protocol import Answer, Ask, Done, Setup, Start
from hpcbatch.worker.programs.steps import Steps, step_hash
from hpcbatch.worker.programs.watchdog import line_among
from hpcbatch.worker.requests import RequestMaker


class Shared:
    """What all runs of a process use."""

    def __init__(self, setup: Setup, writer: asyncio.StreamWriter) -> None:
        job = setup.job
        self.setup, self.writer = setup, writer
        self.builder = PromptBuilder(job, setup.plan)
        self.requests = RequestMaker(job, setup.model, setup.plan, context=None)
        self.steps = Steps(setup)
        self.load_image = files.retrying(image_loader(job, setup.media).load)
        self.takes_token_ids = engine_class(job.engine.name, job.workdir).takes_token_ids
        self.refusal = functools.cache(lambda features: unsupported(job, features, setup.model))
        self.encode = self.encoder.encode if self.takes_token_ids and not setup.is_preview else list

    @functools.cached_property
    def encoder(self) -> Encoder:
        if not self.takes_token_ids:
            name = self.setup.job.engine.name
            raise ValueError(f"the {name} engine has no tokenizer. Load one at the top of the program's file")
        return make_encoder(self.setup.job, self.setup.model.location)


class ReplicaLLM(LLM):
    def __init__(self, shared: Shared, start: Start) -> None:
        self._shared, self._start, self._job = shared, start, shared.setup.job
        self._occurrences: Counter[str] = Counter()
        self._answers: dict[str, asyncio.Future[Sample | None]] = {}
        self._pending, self._idle_since = 0, time.monotonic()
        self._made, self._is_closed = 0, False
        self.task: asyncio.Task[Any] | None = None
        self.aborted: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.calls = self.input_tokens = self.generated_tokens = 0

    @property
    def tokenizer(self) -> Any:
        return self._shared.encoder.tokenizer

    @functools.cached_property
    def _row(self) -> dict[str, Any]:
        return dict(pickle.loads(self._start.values))

    async def _ask(self, request: ProgramRequest) -> Reply:
        self._count()
        try:
            prompt = await self._prompt(request)
        except ProblemError as error:
            await asyncio.sleep(0)  # A program may try again and again.
            raise CallError(error.problem.kind, error.problem.message) from None
        # The request's hash leaves out these two, and they make another call.
        call = self._identify(to_json([prompt.hash, prompt.sampling.get("max_tokens"), prompt.sampling.get("seed")]))
        seed = self._shared.requests.seed(prompt, self._start.row, self._start.number, call)
        sample = await self._exchange(Ask(self._start.run, call, prompt, seed))
        assert sample
        self.calls += 1
        self.input_tokens += sample.input_tokens or 0
        self.generated_tokens += sample.generated_tokens or 0
        if sample.error:
            raise CallError(sample.error.kind, sample.error.message)
        return _reply(sample)

    async def _step(self, work: Callable[[], str], identity: object) -> str:
        self._count()
        call, result = self._identify(step_hash(identity).encode()), None
        if saved := await self._exchange(Ask(self._start.run, call)):
            return str(saved.text)
        self._pending += 1
        try:
            result = await self._shared.steps.run(work)
            return result
        finally:
            self._end_wait()
            self._send(Done(self._start.run, call, result))

    async def _prompt(self, request: ProgramRequest) -> Prompt:
        shared = self._shared
        row = self._row if self._job.system else {}
        prompt = shared.builder.for_call(request.messages, request.prompt, request.settings, row)
        if reason := shared.refusal(frozenset(prompt.features() | {"complete" if prompt.messages is None else "chat"})):
            raise ValueError(reason)  # No CallError: it would be the same for every row, and must not be caught.
        if prompt.tools and prompt.tool_choice == "auto" and shared.takes_token_ids and not self._job.tool_parser:
            raise ValueError("no tool call would be found. Set the job's tool_parser, or pass tool_choice='required'")
        if prompt.images and not shared.setup.is_preview:
            prompt.images = await asyncio.to_thread(lambda: list(map(self._load, prompt.images)))
        [encoded] = shared.encode([prompt])
        if isinstance(encoded, Problem):
            raise ProblemError(encoded.kind, encoded.message)
        encoded.hash, encoded.row_texts = shared.requests.hash(encoded, encoded.images), ()
        return encoded

    def _load(self, image: Image) -> Image:
        """The rows of a folder of images are our own listing, which may follow links to anywhere."""
        setup, file = self._shared.setup, self._start.file
        is_listed = image.source == self._row.get("image") and os.path.isdir(setup.inputs[file])
        return self._shared.load_image(replace(image, base=setup.media.bases[file], trusted=is_listed))

    def _identify(self, request: bytes) -> str:
        """Return the call's id. A counter would not do, since the order under `gather` varies. It is in the format."""
        self._occurrences[digest := checksum(request)] += 1
        return f"{digest}.{self._occurrences[digest]}"

    def _count(self) -> None:
        self._made += 1
        if self._made > self._job.max_calls:
            self.abort(f"it made more than {self._job.max_calls:,} calls and steps (max_calls)")
        if self._is_closed or self.aborted.done():
            raise asyncio.CancelledError

    async def _exchange(self, ask: Ask) -> Sample | None:
        answer = self._answers[ask.call] = asyncio.Future[Sample | None]()
        self._send(ask)
        self._pending += 1
        try:
            return await answer
        except asyncio.CancelledError:
            self._send(Done(ask.run, ask.call))
            raise
        finally:
            del self._answers[ask.call]
            self._end_wait()

    def _send(self, message: Ask | Done) -> None:
        if not self._is_closed:
            protocol.send(self._shared.writer, message)

    def _end_wait(self) -> None:
        self._pending, self._idle_since = self._pending - 1, time.monotonic()

    def take(self, answer: Answer) -> None:
        if (waiting := self._answers.get(answer.call)) and not waiting.done():
            waiting.set_result(answer.sample)

    def idle_seconds(self) -> float:
        return 0 if self._pending else time.monotonic() - self._idle_since

    def abort(self, reason: str) -> None:
        """Fail the run, in a way that the program cannot catch."""
        if not self.aborted.done():
            frames, coroutine = [], self.task and self.task.get_coro()
            while frame := getattr(coroutine, "cr_frame", None):
                frames.append((frame.f_code.co_filename, frame.f_lineno))
                coroutine = getattr(coroutine, "cr_await", None)
            if self.task is asyncio.current_task():  # A running coroutine awaits nothing.
                frames = [(each.filename, each.lineno) for each in traceback.extract_stack()]
            self.aborted.set_result(reason + line_among(frames, self._shared.setup))

    def close(self) -> None:
        self._is_closed = True
        for each in filter(None, [self.task, *self._answers.values()]):
            each.cancel()


def _reply(sample: Sample) -> Reply:
    details = sample.details or Details()
    calls = [
        # Mistral's templates take only ids of nine letters and digits.
        FunctionCall(call.name, call.arguments, checksum(f"{sample.call}/{position}".encode())[:9])
        for position, call in enumerate(details.tool_calls or ())
    ]
    return Reply(
        sample.text or "",
        reasoning=details.reasoning,
        tool_calls=calls,
        parsed=details.parsed and json.loads(details.parsed),
        finish_reason=sample.finish_reason or "stop",
        num_input_tokens=sample.input_tokens or 0,
        num_generated_tokens=sample.generated_tokens or 0,
        logprobs=logprobs.unpack(details.logprobs) if isinstance(details.logprobs, bytes) else None,
        prompt_logprobs=logprobs.unpack(details.prompt_logprobs)
        if isinstance(details.prompt_logprobs, bytes)
        else None,
    )
