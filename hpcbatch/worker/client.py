"""The one way to call a model: tokenizing, replay from the journal, the window, and the search for poison rows.

`Tokenizer` runs in the prepare stage, so that it takes no time from the engine. The rest runs in the replica.
"""

import asyncio
import contextlib
import itertools
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from hpcbatch.agent.replicas.in_flight import NO_ROW
from hpcbatch.engines import Engine, EngineUnavailableError, Request, RowError
from hpcbatch.engines.base import TransientRowError
from hpcbatch.engines.models import truncation
from hpcbatch.engines.models.tokenizer import make_encoder
from hpcbatch.engines.registry import engine_class
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import SKIPPED, Problem, ProblemError, Sample, sample_seed
from hpcbatch.spec.row import Row
from hpcbatch.spec.sampling import overridden
from hpcbatch.spec.work import effective_sampling
from hpcbatch.store import epochs, journal
from hpcbatch.store.heartbeats import Counters
from hpcbatch.store.launches import Launch
from hpcbatch.store.suspects import suspects
from hpcbatch.worker import answers
from hpcbatch.worker.images import ImageFeed
from hpcbatch.worker.window import Window

_TRIES = 3  # for a request that a healthy engine ends with an error
_MAX_IN_FLIGHT_WITH_IMAGES = 256  # Each request holds its images in memory.
_PROBE = "Count from one to twenty, in words."

OnSample = Callable[[Row, Sample], None]


@dataclass
class PreparedShard:
    number: int
    rows: list[Row]
    carried: list[bytes] | bytes  # the input columns for the output: JSON rows, or a packed table
    base: epochs.Base | None  # in a retry: the shard's earlier output
    probe: Prompt | None  # a harmless request, to check the engine with

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"rows": list(map(structs.astuple, self.rows))}  # Tuples pickle twice as fast.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, rows=list(itertools.starmap(Row, state["rows"])))


class Tokenizer:
    """Tokenizes whole shards at once. For an engine that takes text, it leaves the prompts as they are."""

    def __init__(self, launch: Launch) -> None:
        job = launch.job
        takes_token_ids = engine_class(job.engine.name, job.workdir).takes_token_ids
        self._encoder = make_encoder(job, launch.record.model.location) if takes_token_ids else None
        is_chat = launch.folder.plan.task == "chat"
        probe = Prompt(messages=[{"role": "user", "content": _PROBE}]) if is_chat else Prompt(text=_PROBE)
        [encoded] = self._encoder.encode([probe]) if self._encoder else [probe]
        self.probe = encoded if isinstance(encoded, Prompt) else None

    def tokenize(self, rows: list[Row]) -> None:
        if self._encoder is None:
            return
        distinct = {id(prompt): prompt for row in rows for prompt in row.prompts}
        encoded = dict(zip(distinct, self._encoder.encode(list(distinct.values())), strict=True))
        for row in (row for row in rows if row.prompts):
            results = [encoded[id(prompt)] for prompt in row.prompts]
            row.problem = next((each for each in results if isinstance(each, Problem)), None)
            row.prompts = [each for each in results if isinstance(each, Prompt) and not row.problem]


def replay(launch: Launch, shard: PreparedShard) -> list[journal.HookRecord]:
    """Give the rows the samples that earlier owners saved, and mark those that were in flight at a crash.

    Return the saved results of the postprocess hook.
    """
    folder, rows = launch.folder, {row.index: row for row in shard.rows}
    samples, hook_records = journal.recover(folder, shard.number, epochs.history(folder).since.get(shard.number, 0))
    for sample in samples:
        if (row := rows.get(sample.row)) and sample.of == row.num_samples:  # A hook may have set another n then.
            row.add(sample)
    for index, suspect in suspects(folder, shard.number).items():
        if (row := rows.get(index)) and row.prompts:
            row.problem, row.max_concurrency = suspect.problem, suspect.max_concurrency
    return hook_records


class ModelClient:
    def __init__(self, launch: Launch, engine: Engine, in_flight_table: Path, counters: Counters) -> None:
        job, plan = launch.job, launch.folder.plan
        self._engine, self._counters = engine, counters
        self._sampling = effective_sampling(job, launch.record.model)
        self._seed, _ = self._sampling.pop("seed"), self._sampling.pop("n")
        self._columns = frozenset(plan.added.optional)
        self._embeds = plan.task == "embed"
        self._images = ImageFeed(launch)
        size = min(engine.max_in_flight, _MAX_IN_FLIGHT_WITH_IMAGES) if "images" in plan.features else None
        self.window = Window(job.engine.max_in_flight or size or engine.max_in_flight, in_flight_table)
        self._requests: dict[int, asyncio.Task[None]] = {}  # the latest in each slot of the window
        self._crashes: asyncio.Queue[Exception] = asyncio.Queue()
        self._is_checked = False
        self.dimensions = job.dimensions
        self.answers = 0

    async def submit(self, shard: PreparedShard, row: Row, number: int, on_sample: OnSample) -> None:
        """Return once the row's sample of this number is in the window. `on_sample` gets it when it is finished."""
        empty = Sample(row.index, number, of=row.num_samples)  # The answer, or an error, is filled in below.
        if not (row.problem or row.prompts):
            return on_sample(row, structs.replace(empty, finish_reason=SKIPPED))
        prompt = row.problem or self._fit(row.prompts[number])
        if isinstance(prompt, Problem):
            return on_sample(row, structs.replace(empty, error=prompt.at(row.location)))
        if not self.window.has_room(row.max_concurrency):
            await self.window.wait_for_room(row.max_concurrency)
        slot = self.window.enter(shard.number, row.index, row.max_concurrency)
        # Not in a TaskGroup, whose callback would cost a second turn of the event loop for every request.
        self._requests[slot] = asyncio.create_task(self._serve(row, prompt, empty, slot, on_sample))
        return None

    async def raise_on_crash(self) -> None:
        """Wait for a request to fail in a way that is not its row's fault, and raise that error."""
        raise await self._crashes.get()

    def cancel(self) -> None:
        for request in self._requests.values():
            request.cancel()

    async def check_engine(self, shard: PreparedShard) -> None:
        """Send the harmless request once, before the first suspect row or the first embedding.

        A crash on a suspect proves nothing unless the engine could answer something else, in several steps. And every
        Parquet shard needs the size of the embeddings, also one in which all rows fail.
        """
        probe = shard.probe
        if self._is_checked or not (probe and (self._embeds or any(row.max_concurrency for row in shard.rows))):
            return
        await self.window.wait_for_room()
        slot = self.window.enter(shard.number, NO_ROW)  # So that the supervisor notices a hang.
        if self._embeds:
            size = len((await self._engine.embed(self._request(probe, 0))).vector)
            if (self.dimensions or 0) > size:
                raise EngineUnavailableError(
                    f"dimensions is {self.dimensions}, and the model has only {size}. Lower it"
                )
            self.dimensions = self.dimensions or size
        elif not isinstance(self._fit(probe), Problem):
            length = {"max_tokens": 16, "min_tokens": None} | ({"ignore_eos": True} if probe.token_ids else {})
            with contextlib.suppress(RowError):  # A refusal is an answer too.
                await self._engine.generate(self._request(structs.replace(probe, sampling=length), 0))
        self.window.leave(slot)
        self._is_checked = True

    async def _serve(self, row: Row, prompt: Prompt, empty: Sample, slot: int, on_sample: OnSample) -> None:
        try:
            sample = await self._sample(prompt, empty)
            self.window.leave(slot)  # Not after a crash: the supervisor reads which rows were in the engine.
            self.answers += 1
            self._counters.tokens += (sample.input_tokens if self._embeds else sample.generated_tokens) or 0
            on_sample(row, structs.replace(sample, error=sample.error.at(row.location)) if sample.error else sample)
        except Exception as error:
            self._crashes.put_nowait(error)

    async def _sample(self, prompt: Prompt, empty: Sample) -> Sample:
        request, tries = self._request(prompt, self._seed_for(prompt, empty)), 0
        while True:
            try:
                return await self._ask(request, prompt, empty)
            except ProblemError as error:
                return structs.replace(empty, error=error.problem)
            except RowError as error:
                tries += 1
                if tries == _TRIES or not isinstance(error, TransientRowError):
                    return structs.replace(empty, error=Problem(error.kind, str(error)))

    async def _ask(self, request: Request, prompt: Prompt, empty: Sample) -> Sample:
        if self._embeds:
            return answers.embedded(await self._engine.embed(request), prompt, empty, self._columns, self.dimensions)
        if prompt.images:
            async with self._images.attached(request, prompt.images) as with_images:
                completion = await self._engine.generate(with_images)
        else:
            completion = await self._engine.generate(request)
        given = completion, prompt, request, empty, self._columns
        is_slow = answers.takes_long(request)
        sample = await asyncio.to_thread(answers.generated, *given) if is_slow else answers.generated(*given)
        if isinstance(completion.num_cached_tokens, int):
            self._counters.cached_tokens += completion.num_cached_tokens
            self._counters.prompt_tokens += completion.num_input_tokens or 0
        return sample

    def _fit(self, prompt: Prompt) -> Prompt | Problem:
        """Return the prompt, shortened if the job allows that, or why it is too long for the engine's context."""
        context, tokens = self._engine.context_length, prompt.token_ids
        if tokens is None or context is None:
            return prompt
        may_truncate = "prompt_truncated" in self._columns
        if may_truncate:
            wanted = prompt.sampling.get("max_tokens") or self._sampling.get("max_tokens") or context // 4
            limit = context if self._embeds else context - max(1, min(wanted, context // 2))
            if len(tokens) > limit and (parts := truncation.keep(len(tokens), prompt.spans, limit)):
                kept = sum((tokens[start:end] for start, end in parts), array("i"))
                return structs.replace(prompt, token_ids=kept, truncated=True)
        if len(tokens) <= (context if self._embeds else context - 1):  # An answer needs at least one token.
            return prompt
        fix = "the templates alone are too long" if may_truncate else "on_overflow: truncate would shorten it"
        room = "is more than" if self._embeds else "leaves no room for an answer in"
        return Problem("too_long", f"the prompt has {len(tokens)} tokens, which {room} a context of {context}; {fix}")

    def _seed_for(self, prompt: Prompt, sample: Sample) -> int | None:
        own = prompt.sampling.get("seed")
        if (self._seed if own is None else own) == "random":
            return None
        return sample_seed(self._seed, sample.row, sample.number) if own is None else (own + sample.number) % 2**63

    def _request(self, prompt: Prompt, seed: int | None) -> Request:
        own = dict(prompt.sampling)
        own.pop("n", None)
        own.pop("seed", None)
        if prompt.token_ids and prompt.forces_a_call:
            own["json_schema"] = answers.schema_of_call(prompt)
        sampling = overridden(self._sampling, own) if own else dict(self._sampling)
        if (context := self._engine.context_length) and prompt.token_ids and not self._embeds:
            sampling["max_tokens"] = min(sampling.get("max_tokens", context), context - len(prompt.token_ids))
        if sampling.get("min_tokens", 0) > sampling.get("max_tokens", 2**63):
            sampling["min_tokens"] = sampling["max_tokens"]
        return Request(
            sampling=sampling,
            seed=seed,
            messages=prompt.messages or (),
            text=prompt.text,
            token_ids=prompt.token_ids or (),
            tools=prompt.tools,
            tool_choice=prompt.tool_choice,
            parallel_tool_calls=prompt.parallel_tool_calls,
            chat_template_kwargs=prompt.template_kwargs,
        )
