"""The task classify: the model's head gives a text, a pair or a conversation its labels, or one score."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import structs

from hpcbatch.engines import Request, RowError, Scores
from hpcbatch.json_text import is_encodable
from hpcbatch.prompts.builder import PromptBuilder
from hpcbatch.spec.job import Job
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Columns, Details, Problem, ProblemError
from hpcbatch.spec.work import Activation, ClassifierHead, Model
from hpcbatch.tasks.base import Session, Values
from hpcbatch.tasks.pooled import Pooled

_ACTIVATIONS: dict[Activation, Callable[[Any], Any]] = {
    "none": lambda logits: logits,
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)),
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "tanh": np.tanh,
}
_NO_HEAD = ClassifierHead(["score"], "none")  # The engine gives finished scores.
_NOT_FINITE = Problem("bad_output", "the model's output is not finite; try another dtype in engine.args")


class WithHead(Pooled):
    """What classify and score share."""

    def document(self, builder: PromptBuilder, fields: Values) -> tuple[str, list[str]] | None:
        """Return the second text of a pair, and the row's values in it."""
        return builder.document.render(fields) if builder.document else None

    def prompt(self, builder: PromptBuilder, row: Values, fields: Values) -> Prompt:
        job = builder.job
        prompt = builder.prompt(row, fields, takes_messages=self.takes_messages(job))
        prompt.sampling = {}
        if prompt.messages is not None:  # A reward model reads a finished conversation.
            prompt.template_kwargs = {"add_generation_prompt": False} | prompt.template_kwargs
        elif job.system is not None or job.chat_template or job.chat_template_kwargs:
            raise ProblemError("bad_prompt", "the job has settings for messages, and the row's prompt is plain text")
        if document := self.document(builder, fields):
            prompt.document, prompt.row_texts = document[0], [*prompt.row_texts, *document[1]]
            if prompt.text is None or not is_encodable(prompt.document):
                raise ProblemError(
                    "bad_prompt", "the prompt and the document of a pair must both be plain Unicode text"
                )
        builder.refuse_if_empty(prompt)
        return prompt

    async def ask_alone(self, session: Session, request: Request) -> Scores:
        return await session.engine.classify(request)

    def expected(self, session: Session) -> str:
        return f"classify() must return Scores with {len((session.model.head or _NO_HEAD).labels)} number(s)"

    def read(
        self, session: Session, answers: Sequence[Any], prompts: list[Prompt]
    ) -> tuple[list[Details], Any, Problem]:
        head = session.model.head or _NO_HEAD
        labels = head.labels
        logits = np.array([each.values for each in answers], "f8").reshape(len(answers), len(labels))
        values = _ACTIVATIONS[head.activation](np.nan_to_num(logits, posinf=0, neginf=0)).tolist()
        if len(labels) == 1:
            details = [Details(score=score) for [score] in values]
        else:
            details = [
                Details(predicted_label=labels[best], probabilities=dict(zip(labels, row, strict=True)))
                for best, row in zip(logits.argmax(axis=1).tolist(), values, strict=True)
            ]
        return details, np.isfinite(logits).all(axis=1), _NOT_FINITE

    async def probe(self, session: Session, request: Request) -> None:
        with contextlib.suppress(RowError):
            await session.engine.classify(request)


class Classify(WithHead):
    name = "classify"
    example_model = "HuggingFaceFW/fineweb-edu-classifier"

    def takes_messages(self, job: Job) -> bool:
        return job.document is None

    def columns_with(self, model: Model, columns: Columns) -> Columns:
        labels = model.head.labels if model.head and len(model.head.labels) > 1 else []
        names = ["predicted_label", "probabilities"] if labels else ["score"]
        return structs.replace(columns, optional=[*names, *columns.optional], labels=labels)

    def column_types(self, columns: Columns, dimensions: int | None) -> dict[str, pa.DataType]:
        probabilities = pa.struct(dict.fromkeys(columns.labels, pa.float64()))
        return {"predicted_label": pa.string(), "probabilities": probabilities, "score": pa.float64()}


TASK = Classify()
