"""A classifier's, reward model's or reranker's head: its labels, and how its outputs become scores."""

from collections import Counter
from pathlib import Path
from typing import Any

from hpcbatch.engines.models.fetching import read_json
from hpcbatch.errors import JobError
from hpcbatch.spec.job import Job
from hpcbatch.spec.section import TaskName
from hpcbatch.spec.work import Activation, ClassifierHead

_BY_CLASS: dict[str, Activation] = {"Identity": "none", "Sigmoid": "sigmoid", "Tanh": "tanh"}


def read_head(job: Job, folder: Path, task: TaskName) -> ClassifierHead:
    overrides = job.engine.args.get("hf_overrides")
    config: dict[str, Any] = read_json(folder / "config.json") | (overrides if isinstance(overrides, dict) else {})
    named = {int(index): str(label) for index, label in (config.get("id2label") or {}).items()}
    # vLLM makes one output of two tokens' logits, for rerankers that are language models.
    if config.get("method") == "from_2_way_softmax" or config.get("is_original_qwen3_reranker"):
        named = {0: named.get(0, "LABEL_0")}
    elif config.get("method") == "no_post_processing":  # Or it gives each token's logit.
        named = dict(enumerate(map(str, config.get("classifier_from_token") or ())))
    count = len(named) or config.get("num_labels", 2)
    labels = [named.get(index, f"LABEL_{index}") for index in range(count)]
    labels = [f"{label}_{index}" if Counter(labels)[label] > 1 else label for index, label in enumerate(labels)]
    pad_token = (config.get("text_config") or {}).get("pad_token_id", config.get("pad_token_id"))
    if task == "classify":
        by_problem: dict[str, Activation] = {"regression": "none", "multi_label_classification": "sigmoid"}
        return ClassifierHead(
            labels, "none" if count == 1 else by_problem.get(config.get("problem_type", ""), "softmax"), pad_token
        )
    if count != 1:
        raise JobError(
            f"{job.model} has {count} outputs ({', '.join(labels[:5])}), and the task score takes a model with one. "
            "Set task: classify, which takes a `document` too."
        )
    # These are the places where sentence-transformers has saved it, the newest first.
    name = (
        read_json(folder / "config_sentence_transformers.json").get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (activation := _BY_CLASS.get(str(name).rpartition(".")[2])) is None:
        raise JobError(
            f"{job.model} ends in the function {name}, which is not known here. task: classify gives its raw output."
        )
    return ClassifierHead(labels, activation, pad_token)
