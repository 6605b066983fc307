"""Puts one sample's request to the engine, and turns whatever the row deserves into a Sample."""

import asyncio
import base64
import contextlib
from array import array
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any

from msgspec import structs

from hpcbatch.engines import Completion, Engine, EngineUnavailableError, Request, RowError
from hpcbatch.engines.base import TransientRowError
from hpcbatch.engines.models import truncation
from hpcbatch.inputs.prompts.images import ImageLoader, decode
from hpcbatch.spec.prompt import Image, Messages, Prompt
from hpcbatch.spec.results import Columns, Problem, ProblemError, Sample, sample_seed
from hpcbatch.spec.sampling import overridden
from hpcbatch.store import files
from hpcbatch.worker import answers

_PIXELS_IN_FLIGHT = 1_000_000_000  # 4 GB, decoded
_TRIES = 3  # for a request that a healthy engine ends with an error


class Asker:
    def __init__(
        self,
        engine: Engine,
        sampling: dict[str, Any],
        columns: Columns,
        images: ImageLoader,
        dimensions: int | None = None,
        on_completion: Callable[[Completion], None] = lambda completion: None,
    ) -> None:
        self._engine = engine
        self._on_completion = on_completion
        self._seed = sampling["seed"]
        self._sampling = {key: value for key, value in sampling.items() if key not in ("n", "seed")}
        self._columns = frozenset(columns.optional)
        self._embeds = engine.config.task == "embed"
        self._images = images
        self._pixels = 0
        self._pixels_freed = asyncio.Event()
        self.dimensions = dimensions

    def fit(self, prompt: Prompt) -> Prompt | Problem:
        """The prompt, shortened if the job allows it, or why it is too long."""
        context, tokens = self._engine.context_length, prompt.token_ids
        if tokens is None or context is None:
            return prompt
        if "prompt_truncated" in self._columns:
            wanted = prompt.sampling.get("max_tokens") or self._sampling.get("max_tokens") or context // 4
            limit = context if self._embeds else context - max(1, min(wanted, context // 2))
            if len(tokens) > limit and (parts := truncation.keep(len(tokens), prompt.spans, limit)):
                kept = sum((tokens[start:end] for start, end in parts), array("i"))
                return structs.replace(prompt, token_ids=kept, truncated=True)
        if len(tokens) < context + self._embeds:
            return prompt
        if "prompt_truncated" in self._columns:
            fix = "the templates alone are too long"
        else:
            fix = "on_overflow: truncate would shorten it"
        room = "is more than" if self._embeds else "leaves no room for an answer in"
        return Problem("too_long", f"the prompt has {len(tokens)} tokens, which {room} a context of {context}; {fix}")

    async def ask(self, prompt: Prompt, blank: Sample, place: str) -> Sample:
        """`blank` says which sample this is."""
        try:
            request = self._request(prompt, self._seed_for(prompt, blank))
            for tries_left in reversed(range(_TRIES)):
                try:
                    sample = await self._answer(request, prompt, blank)
                    break
                except TransientRowError:
                    if not tries_left:
                        raise
        except RowError as error:
            sample = answers.failed(blank, Problem(error.kind, str(error)))
        except ProblemError as error:
            sample = answers.failed(blank, error.problem)
        return answers.failed(sample, sample.error.at(place)) if sample.error else sample

    def _seed_for(self, prompt: Prompt, blank: Sample) -> int | None:
        own = prompt.sampling.get("seed")
        if (self._seed if own is None else own) == "random":
            return None
        return sample_seed(self._seed, blank.row, blank.number) if own is None else (own + blank.number) % 2**63

    async def _answer(self, request: Request, prompt: Prompt, blank: Sample) -> Sample:
        if self._embeds:
            return answers.embedded(await self._engine.embed(request), prompt, blank, self._columns, self.dimensions)
        if prompt.images:
            async with self._with_images(request, prompt.images) as whole:
                completion = await self._engine.generate(whole)
        else:
            completion = await self._engine.generate(request)
        given = completion, prompt, request, blank, self._columns
        is_slow = answers.takes_long(request)
        sample = await asyncio.to_thread(answers.generated, *given) if is_slow else answers.generated(*given)
        self._on_completion(completion)
        return sample

    async def prove_health(self, harmless: Prompt) -> None:
        """A death on a suspect proves nothing unless the engine could answer something else, in several steps."""
        if isinstance(self.fit(harmless), Problem):
            return
        length = {"max_tokens": 16, "min_tokens": None} | ({"ignore_eos": True} if harmless.token_ids else {})
        request = self._request(structs.replace(harmless, sampling=length), 0)
        with contextlib.suppress(RowError):  # A refusal is an answer too.
            await (self._engine.embed if self._embeds else self._engine.generate)(request)

    async def measure_embeddings(self, harmless: Prompt) -> None:
        """Every Parquet shard needs their size, also one in which all rows fail."""
        size = len((await self._engine.embed(self._request(harmless, 0))).vector)
        if (self.dimensions or 0) > size:
            raise EngineUnavailableError(f"dimensions is {self.dimensions}, and the model has only {size}. Lower it")
        self.dimensions = self.dimensions or size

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

    @contextlib.asynccontextmanager
    async def _with_images(self, request: Request, images: list[Image]) -> AsyncIterator[Request]:
        loaded = await asyncio.to_thread(lambda: list(map(files.retrying(self._images.load), images)))
        if not request.token_ids:
            yield replace(request, messages=await asyncio.to_thread(_with_data_uris, request.messages, loaded))
            return
        pixels = sum(image.pixels for image in loaded)
        if pixels > _PIXELS_IN_FLIGHT:
            raise ProblemError("too_large", f"the row's images have more than {_PIXELS_IN_FLIGHT:,} pixels together")
        while self._pixels + pixels > _PIXELS_IN_FLIGHT:
            self._pixels_freed.clear()
            await self._pixels_freed.wait()
        self._pixels += pixels
        try:
            yield replace(request, images=await asyncio.to_thread(lambda: [decode(each.data) for each in loaded]))
        finally:
            self._pixels -= pixels
            self._pixels_freed.set()


def _with_data_uris(messages: Any, images: list[Image]) -> Messages:
    uris = (f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}" for image in images)

    def fill(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image":
            return part
        return {"type": "image_url", "image_url": {"url": next(uris)} | {k: part[k] for k in part.keys() - {"type"}}}

    return [m | {"content": [*map(fill, m["content"])]} if isinstance(m.get("content"), list) else m for m in messages]
