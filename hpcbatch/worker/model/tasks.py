"""For each task: which of the engine's methods a request goes to, and how the answer becomes a sample."""

import asyncio
import contextlib
from typing import Any

from msgspec import structs

from hpcbatch.engines import Completion, Engine, EngineUnavailableError, Request, RowError
from hpcbatch.spec.job import Task
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Problem, Sample
from hpcbatch.store.heartbeats import Counters
from hpcbatch.store.launches import Launch
from hpcbatch.worker.model import answers, pooling
from hpcbatch.worker.model.call import ChunkedAnswer
from hpcbatch.worker.model.requests import RequestMaker

_DETAILS_OF_A_REPLY = frozenset({"reasoning", "tool_calls", "parsed", "logprobs", "prompt_logprobs"})


class TaskHandler:
    counts_input = True  # The task's throughput is in input tokens, and not in generated ones.
    always_probes = False

    def __init__(self, launch: Launch, engine: Engine, requests: RequestMaker, counters: Counters) -> None:
        job, plan = launch.job, launch.folder.plan
        self._engine, self._requests, self._counters, self._head = engine, requests, counters, launch.record.model.head
        self._columns = _DETAILS_OF_A_REPLY if job.program else frozenset(plan.added.optional)
        self._kept = text.dimensions if (text := launch.record.model.text) else None  # of the engine's embeddings
        self.dimensions = job.dimensions or (plan.reuse.dimensions if plan.reuse else None)  # of the embeddings

    async def ask(self, request: Request, prompt: Prompt, empty: Sample) -> Sample:
        """`empty` has all of the sample but the answer."""
        raise NotImplementedError

    async def probe(self, prompt: Prompt) -> None:
        """Send a harmless request. A refusal is an answer too."""
        if not isinstance(self._requests.fit(prompt), Problem):
            length = {"max_tokens": 16, "min_tokens": None} | ({"ignore_eos": True} if prompt.token_ids else {})
            with contextlib.suppress(RowError):
                await self._engine.generate(self._requests.request(structs.replace(prompt, sampling=length), 0))


class _Generating(TaskHandler):
    counts_input = False

    async def ask(self, request: Request, prompt: Prompt, empty: Sample) -> Sample:
        completion = await self._engine.generate(request)
        logprobs = request.partial.whole_logprobs(completion) if isinstance(request.partial, ChunkedAnswer) else None
        given = completion, prompt, request, empty, self._columns, logprobs
        is_slow = answers.takes_long(request)
        sample = await asyncio.to_thread(answers.generated, *given) if is_slow else answers.generated(*given)
        if isinstance(completion.num_cached_tokens, int):
            self._counters.cached_tokens += completion.num_cached_tokens
            self._counters.prompt_tokens += completion.num_input_tokens or 0
        return sample


class PoolingHandler(TaskHandler):
    def samples(self, given: list[Any], prompts: list[Prompt], empties: list[Sample]) -> list[Sample]:
        raise NotImplementedError


class _Embedding(PoolingHandler):
    always_probes = True  # Every Parquet shard needs the size of the embeddings, also one in which all rows fail.

    async def ask(self, request: Request, prompt: Prompt, empty: Sample) -> Sample:
        return self.samples([await self._engine.embed(request)], [prompt], [empty])[0]

    def samples(self, given: list[Any], prompts: list[Prompt], empties: list[Sample]) -> list[Sample]:
        return pooling.embedded(given, prompts, empties, self._columns, self.dimensions, self._kept)

    async def probe(self, prompt: Prompt) -> None:
        size = len((await self._engine.embed(self._requests.request(prompt, 0))).vector[: self._kept])
        if (self.dimensions or 0) > size:
            raise EngineUnavailableError(f"dimensions is {self.dimensions}, and the model has only {size}. Lower it")
        self.dimensions = self.dimensions or size


class _Classifying(PoolingHandler):
    async def ask(self, request: Request, prompt: Prompt, empty: Sample) -> Sample:
        return self.samples([await self._engine.classify(request)], [prompt], [empty])[0]

    def samples(self, given: list[Any], prompts: list[Prompt], empties: list[Sample]) -> list[Sample]:
        return pooling.classified(given, prompts, empties, self._columns, self._head)

    async def probe(self, prompt: Prompt) -> None:
        with contextlib.suppress(RowError):
            await self._engine.classify(self._requests.request(prompt, 0))


class _ScoringChoices(TaskHandler):
    async def ask(self, request: Request, prompt: Prompt, empty: Sample) -> Sample:
        return answers.scored_choice(await self._engine.generate(request), prompt, empty)


class _Transcribing(TaskHandler):
    counts_input = False

    async def ask(self, request: Request, prompt: Prompt, empty: Sample) -> Sample:
        if any(
            each.recording and each.recording.is_silent for each in prompt.attachments
        ):  # Whisper would invent words.
            return answers.transcribed(Completion("", "stop", 0, 0), prompt, empty)
        return answers.transcribed(await self._engine.transcribe(request), prompt, empty)

    async def probe(self, prompt: Prompt) -> None:
        with contextlib.suppress(RowError):
            await self._engine.transcribe(self._requests.silence())


HANDLERS: dict[Task, type[TaskHandler]] = {
    "chat": _Generating,
    "complete": _Generating,
    "embed": _Embedding,
    "classify": _Classifying,
    "score": _Classifying,
    "loglikelihood": _ScoringChoices,
    "transcribe": _Transcribing,
}
