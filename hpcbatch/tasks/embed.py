"""The task embed: each text becomes a vector."""

import base64
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from hpcbatch.engines import Embedding, EngineUnavailableError, Request
from hpcbatch.prompts import batch
from hpcbatch.spec.prompt import Prompt
from hpcbatch.spec.results import Columns, Details, Problem
from hpcbatch.tasks.base import BatchAnswer, Session, Values
from hpcbatch.tasks.pooled import Pooled, usage


class Embed(Pooled):
    name = "embed"
    columns: ClassVar = {"embedding": pa.list_(pa.float32())}
    takes_row_sampling = prefers_parquet = True
    always_probes = True  # Every Parquet shard needs the size of the embeddings, also one in which all rows fail.
    batch_urls, batch_key = ("/embeddings",), "input"

    def column_types(self, columns: Columns, dimensions: int | None) -> dict[str, pa.DataType]:
        return {"embedding": pa.list_(pa.float32(), dimensions)} if dimensions else self.columns

    async def ask_alone(self, session: Session, request: Request) -> Embedding:
        return await session.engine.embed(request)

    def expected(self, session: Session) -> str:
        return "embed() must return an Embedding of numbers"

    def read(
        self, session: Session, answers: Sequence[Any], prompts: list[Prompt]
    ) -> tuple[list[Details], Any, Problem]:
        """The prompts all ask for the same size."""
        vectors = np.array([each.vector for each in answers], "<f4").reshape(len(answers), len(answers[0].vector))
        vectors = vectors[:, : _kept_by_the_model(session)]
        size = prompts[0].dimensions or session.dimensions or vectors.shape[1]
        is_sound = np.isfinite(vectors).all(axis=1) & (vectors.shape[1] >= size)
        if vectors.shape[1] > size:
            lengths = np.linalg.norm(vectors[:, :size], axis=1, keepdims=True)
            vectors = vectors[:, :size] / np.where(lengths > 0, lengths, 1)
        data, width = vectors.astype("<f4", copy=False).tobytes(), 4 * size
        details = [Details(embedding=data[at * width : (at + 1) * width]) for at in range(len(answers))]
        return details, is_sound, Problem("bad_output", f"the embedding is not {size} finite numbers")

    async def probe(self, session: Session, request: Request) -> None:
        size = len((await session.engine.embed(request)).vector[: _kept_by_the_model(session)])
        if (session.dimensions or 0) > size:
            raise EngineUnavailableError(f"dimensions is {session.dimensions}, and the model has only {size}. Lower it")
        session.dimensions = session.dimensions or size

    def batch_requests(self, line: Values) -> list[Values]:
        return batch.text_requests(batch.body_of(line), "input", takes_sampling=False)

    def batch_reply(self, answer: BatchAnswer) -> Values:
        vectors = [sample["embedding"] for sample in answer.samples]
        if answer.line["body"].get("encoding_format") == "base64":
            vectors = [base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode() for vector in vectors]
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return {"object": "list", "data": data} | usage(answer)


def _kept_by_the_model(session: Session) -> int | None:
    """Return how many of a vector's numbers the model's own files keep."""
    return session.model.text.dimensions if session.model.text else None


TASK = Embed()
