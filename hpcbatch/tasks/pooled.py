"""What the tasks share whose result is one forward pass. Their answers become samples a batch at a time."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import structs

from hpcbatch.engines import Embedding, EngineUnavailableError, Request, Scores
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Details, Problem, Sample
from hpcbatch.tasks.base import BatchAnswer, Session, Task, Values
from hpcbatch.tasks.generating import prompt_details


class Pooled(Task):
    is_pooled = fills_context = True

    async def ask_alone(self, session: Session, request: Request) -> Embedding | Scores:
        raise NotImplementedError

    def read(
        self, session: Session, answers: Sequence[Any], prompts: list[Prompt]
    ) -> tuple[list[Details], Any, Problem]:
        """Return each answer's details, an array that says which are sound, and the problem of the others."""
        raise NotImplementedError

    async def ask(self, session: Session, request: Request, prompt: Prompt, blank: Sample) -> Sample:
        return self.samples(session, [await self.ask_alone(session, request)], [prompt], [blank])[0]

    def samples(
        self, session: Session, answers: Sequence[Embedding | Scores], prompts: list[Prompt], blanks: list[Sample]
    ) -> list[Sample]:
        try:
            details, is_sound, problem = self.read(session, answers, prompts)
            counts = [None if (count := each.num_input_tokens) is None else operator.index(count) for each in answers]
        except (AttributeError, TypeError, ValueError) as error:
            raise EngineUnavailableError(f"{self.expected(session)}, not {answers[0]!r:.200} ({error})") from None
        if "input_token_ids" in session.columns or "prompt_truncated" in session.columns:
            details = [
                structs.replace(each, **prompt_details(prompt, blank, session.columns))
                for each, prompt, blank in zip(details, prompts, blanks, strict=True)
            ]
        samples = [
            structs.replace(blank, finish_reason="stop", input_tokens=count, generated_tokens=0, details=each)
            for blank, count, each in zip(blanks, counts, details, strict=True)
        ]
        for at in np.flatnonzero(~is_sound).tolist():
            samples[at] = structs.replace(blanks[at], error=problem)
        return samples

    def expected(self, session: Session) -> str:
        """Say what the engine must return."""
        raise NotImplementedError


def usage(answer: BatchAnswer) -> Values:
    tokens = sum(sample["num_input_tokens"] or 0 for sample in answer.samples)
    return {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
