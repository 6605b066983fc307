"""The task complete: the model continues a text, with no chat template."""

from typing import Any

from hpcbatch.prompts import batch
from hpcbatch.tasks.base import BatchAnswer, Values
from hpcbatch.tasks.generating import Generating, completions_reply


class Complete(Generating):
    name = "complete"
    batch_urls, batch_key = ("/completions",), "prompt"

    def batch_requests(self, line: Values) -> list[Values]:
        return batch.text_requests(batch.body_of(line), "prompt")

    def batch_reply(self, answer: BatchAnswer) -> Values:
        asked, choices = answer.line["body"], list(map(_text, answer.samples))
        return completions_reply(answer, "text_completion", choices, asked.get("n") or 1 if asked else len(choices))


def _text(sample: dict[str, Any]) -> dict[str, Any]:
    entries = sample.get("logprobs") or []
    logprobs = {
        "tokens": [entry["token"] or "" for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{other["token"]: other["logprob"] for other in entry["top_logprobs"]} for entry in entries],
    }
    return {"text": sample["generated_text"], "logprobs": logprobs if entries else None}


TASK = Complete()
