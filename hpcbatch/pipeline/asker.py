"""Puts one sample's request to the engine, and turns whatever the row deserves into a Sample."""

from array import array
from typing import Any

import msgspec

from hpcbatch.engines import Completion, Engine, EngineUnavailableError, Request, RowError
from hpcbatch.inputs.prompts import Messages
from hpcbatch.spec.results import Problem, Sample, sample_seed


class Asker:
    def __init__(self, engine: Engine, sampling: dict[str, Any]) -> None:
        self._engine = engine
        self._seed = sampling["seed"]
        self._sampling = {key: value for key, value in sampling.items() if key not in ("n", "seed")}

    def too_long(self, prompt: "Messages | array[int]") -> Problem | None:
        context = self._engine.context_length
        if isinstance(prompt, list) or context is None or len(prompt) < context:
            return None
        return Problem(
            "too_long",
            f"the prompt has {len(prompt)} tokens, which leaves no room for an answer in a context of {context}",
        )

    async def ask(self, prompt: "Messages | array[int]", row: int, number: int, place: str) -> Sample:
        try:
            answer = await self._engine.generate(self._request(prompt, sample_seed(self._seed, row, number)))
        except RowError as error:
            return Sample(row, number, error=Problem(error.kind, str(error)).at(place))
        return self._checked(answer, row, number)

    async def prove_health(self, harmless: "Messages | array[int]") -> None:
        """A death on a suspect proves nothing unless the engine could answer something else, in several steps."""
        length = {"max_tokens": 16} if isinstance(harmless, list) else {"max_tokens": 16, "ignore_eos": True}
        try:
            await self._engine.generate(self._request(harmless, 0, **length))
        except RowError:
            return  # A refusal is an answer too.

    def _request(self, prompt: "Messages | array[int]", seed: int, **overrides: Any) -> Request:
        sampling = self._sampling | overrides
        if isinstance(prompt, list):
            return Request(sampling=sampling, seed=seed, messages=prompt)
        if context := self._engine.context_length:
            sampling["max_tokens"] = min(sampling.get("max_tokens", context), context - len(prompt))
        return Request(sampling=sampling, seed=seed, token_ids=prompt)

    def _checked(self, answer: Completion, row: int, number: int) -> Sample:
        """A value of the wrong type must not reach the journal, where it would break every resume."""
        try:
            text = answer.text if answer.text.isascii() else answer.text.encode(errors="replace").decode()
            fields = [row, number, text, answer.finish_reason, answer.num_input_tokens, answer.num_generated_tokens]
            return msgspec.convert(fields, Sample)
        except (AttributeError, msgspec.ValidationError):
            raise EngineUnavailableError(
                f"generate() must return a Completion of text and integers, not {answer!r:.200}"
            ) from None
