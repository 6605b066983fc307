"""Turns an engine's embeddings and scores into Samples, a batch at a time."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from msgspec import structs

from hpcbatch.engines import Embedding, EngineUnavailableError, Scores
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Details, Problem, Sample
from hpcbatch.spec.work import Activation, Head
from hpcbatch.worker.model.answers import prompt_details

_ACTIVATIONS: dict[Activation, Callable[[Any], Any]] = {
    "none": lambda logits: logits,
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)),
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "tanh": np.tanh,
}
_NOT_FINITE = Problem("bad_output", "the model's output is not finite; try another dtype in engine.args")


def embedded(
    answers: Sequence[Embedding],
    prompts: list[Prompt],
    empties: list[Sample],
    columns: Collection[str],
    dimensions: int | None,
    kept: int | None = None,
) -> list[Sample]:
    """The prompts all ask for the same size. `kept` is how many numbers the model's own files keep."""
    try:
        vectors = np.array([each.vector for each in answers], "<f4").reshape(len(answers), len(answers[0].vector))
        vectors = vectors[:, :kept]
        size = prompts[0].dimensions or dimensions or vectors.shape[1]
        is_sound = np.isfinite(vectors).all(axis=1) & (vectors.shape[1] >= size)
        if vectors.shape[1] > size:
            lengths = np.linalg.norm(vectors[:, :size], axis=1, keepdims=True)
            vectors = vectors[:, :size] / np.where(lengths > 0, lengths, 1)
        data, width = vectors.astype("<f4", copy=False).tobytes(), 4 * size
        details = [Details(embedding=data[at * width : (at + 1) * width]) for at in range(len(answers))]
        problem = Problem("bad_output", f"the embedding is not {size} finite numbers")
        return _samples(answers, prompts, empties, columns, details, is_sound, problem)
    except (AttributeError, TypeError, ValueError) as error:
        raise EngineUnavailableError(
            f"embed() must return an Embedding of numbers, not {answers[0]!r:.200} ({error})"
        ) from None


def classified(
    answers: Sequence[Scores], prompts: list[Prompt], empties: list[Sample], columns: Collection[str], head: Head | None
) -> list[Sample]:
    """Without a head, the engine has given finished scores."""
    labels, activation = (head.labels, head.activation) if head else (["score"], "none")
    try:
        logits = np.array([each.values for each in answers], "f8").reshape(len(answers), len(labels))
        is_sound = np.isfinite(logits).all(axis=1)
        values = _ACTIVATIONS[activation](np.nan_to_num(logits, posinf=0, neginf=0)).tolist()
        if len(labels) == 1:
            details = [Details(score=score) for [score] in values]
        else:
            details = [
                Details(predicted_label=labels[best], probabilities=dict(zip(labels, row, strict=True)))
                for best, row in zip(logits.argmax(axis=1).tolist(), values, strict=True)
            ]
        return _samples(answers, prompts, empties, columns, details, is_sound, _NOT_FINITE)
    except (AttributeError, TypeError, ValueError) as error:
        raise EngineUnavailableError(
            f"classify() must return Scores with {len(labels)} number(s), not {answers[0]!r:.200} ({error})"
        ) from None


def _samples(
    answers: Sequence[Embedding | Scores],
    prompts: list[Prompt],
    empties: list[Sample],
    columns: Collection[str],
    details: list[Details],
    is_sound: Any,
    problem: Problem,
) -> list[Sample]:
    if "input_token_ids" in columns or "prompt_truncated" in columns:
        given = zip(details, prompts, empties, strict=True)
        details = [structs.replace(each, **prompt_details(prompt, empty, columns)) for each, prompt, empty in given]
    counts = [None if (count := each.num_input_tokens) is None else operator.index(count) for each in answers]
    samples = [
        structs.replace(empty, finish_reason="stop", input_tokens=count, generated_tokens=0, details=each)
        for empty, count, each in zip(empties, counts, details, strict=True)
    ]
    for at in np.flatnonzero(~is_sound).tolist():
        samples[at] = structs.replace(empties[at], error=problem)
    return samples
