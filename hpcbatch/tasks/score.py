"""The task score: a reranker scores a document against a query."""

from typing import Any, ClassVar

import pyarrow as pa

from hpcbatch.prompts import batch
from hpcbatch.prompts.builder import PromptBuilder
from hpcbatch.prompts.templates import look_up_text, plain_name
from hpcbatch.spec.job import Job
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import ErrorKind, ProblemError
from hpcbatch.tasks.base import PROBE, BatchAnswer, Entry, Values
from hpcbatch.tasks.classify import WithHead
from hpcbatch.tasks.pooled import usage

_RERANK = "/rerank"  # Both of the task's urls are vLLM's.
_QUERY_KEYS, _DOCUMENT_KEYS = ("query", "queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2")


class Score(WithHead):
    name = "score"
    example_model = "BAAI/bge-reranker-v2-m3"
    columns: ClassVar = {"score": pa.float64()}
    batch_urls = "/score", _RERANK

    def needed_columns(self, job: Job) -> dict[str, str]:
        return {"document": "Set 'document' to a template"} if job.document is None else {}

    def starter_keys(self, columns: Values, spare_texts: list[str]) -> dict[str, Entry]:
        if "document" in map(plain_name, columns):
            return {}
        column = plain_name(next(iter(spare_texts), "document"))
        return {"document": (f"{{{{ {column} }}}}", "EDIT: what is scored against the prompt")}

    def document(self, builder: PromptBuilder, fields: Values) -> tuple[str, list[str]]:
        if builder.document:
            return builder.document.render(fields)
        if not isinstance(text := look_up_text(fields, "document"), str):
            kind: ErrorKind = "missing_column" if text is None else "bad_prompt"
            raise ProblemError(kind, f"'document' should be text, not {text!r:.80}")
        return text, [text]

    def probe_prompt(self) -> Prompt:
        return Prompt(text=PROBE, document=PROBE)

    def batch_requests(self, line: Values) -> list[Values]:
        return _pairs(batch.body_of(line))

    def batch_reply(self, answer: BatchAnswer) -> Values:
        reply, asked = {"id": f"score-{answer.id}", "created": answer.created}, answer.line["body"]
        scores = [sample["score"] for sample in answer.samples]
        if not batch.has_url(answer.line, _RERANK):
            data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
            return reply | {"object": "list", "data": data} | usage(answer)
        results = [{"index": index, "relevance_score": score} for index, score in enumerate(scores)]
        if asked and asked.get("return_documents") is not False:
            pairs = _pairs({key: asked[key] for key in (*_QUERY_KEYS, *_DOCUMENT_KEYS) if asked.get(key)})
            for result, pair in zip(results, pairs, strict=False):
                result["document"] = {"text": pair["document"]}
        results.sort(key=lambda result: -result["relevance_score"])
        return reply | {"results": results[: asked.get("top_n") or None]} | usage(answer)


def _pairs(body: dict[str, Any]) -> list[dict[str, Any]]:
    """One query goes with each document. Several go with as many documents, one by one."""
    sides: list[Any] = [
        next((body.pop(key) for key in keys if key in body), None) for keys in (_QUERY_KEYS, _DOCUMENT_KEYS)
    ]
    queries, documents = ([side] if isinstance(side, str) else side for side in sides)
    if key := min(body.keys() - {"top_n", "return_documents"}, default=None):  # Those two are for the export.
        raise ProblemError("bad_prompt", f"the parameter '{key}' cannot be honoured")
    if not all(
        isinstance(side, list) and side and all(isinstance(text, str) for text in side) for side in (queries, documents)
    ):
        raise ProblemError("bad_prompt", "the body needs a query and documents, each a text or a list of texts")
    if len(queries) not in (1, len(documents)):
        raise ProblemError("bad_prompt", f"the body has {len(queries)} queries for {len(documents)} documents")
    return [{"prompt": queries[n % len(queries)], "document": text} for n, text in enumerate(documents)]


TASK = Score()
