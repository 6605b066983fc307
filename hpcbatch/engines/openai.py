"""Any server with OpenAI's chat completions, completions, embeddings or transcriptions API."""

import asyncio
import contextlib
import email.utils
import json
import math
import os
import random
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import aiohttp

from hpcbatch.engines import openai_format
from hpcbatch.engines.base import (
    Completion,
    Embedding,
    Engine,
    EngineUnavailableError,
    Request,
    RowError,
    Scores,
    refusal,
)
from hpcbatch.errors import describe
from hpcbatch.spec.job import ENDPOINTS

T = TypeVar("T")

_TRANSCRIPTIONS = "/audio/transcriptions"
_ROW_STATUSES = (400, 413, 422)
_BUSY_STATUSES = (408, 409, 425, 429, 502, 503, 504)
_LONGEST_BACKOFF = 60
_LONGEST_RETRY_AFTER = 3600


class OpenAIEngine(Engine):
    max_in_flight = 64
    # Only what OpenAI's own API has, or rejects: a server may drop any other field in silence.
    features = frozenset(
        {"chat", "complete", "embed", "score", "transcribe", "images", "audio"}
        | {"json_schema", "logprobs", "logit_bias"}
        | {"tools", "tool_parser", "reasoning_parser", "chat_template_kwargs"}
    )

    async def start(self) -> None:
        config = self.config
        self._base_url = str(config.url).rstrip("/").removesuffix(ENDPOINTS.get(config.task, _TRANSCRIPTIONS))
        self._key = os.environ.get(config.api_key_env, "").strip()
        self._resume_at = 0.0
        self._dialect = openai_format.Dialect()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=config.args.get("timeout", 1800), sock_connect=30),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            trust_env=True,
        )

    async def generate(self, request: Request) -> Completion:
        url = self._base_url + ENDPOINTS["chat" if request.text is None else "complete"]
        return await self._post(url, openai_format.generation_body(request), openai_format.read_completion)

    async def embed(self, request: Request) -> Embedding:
        return await self._post(
            self._base_url + ENDPOINTS["embed"], {"input": request.text}, openai_format.read_embedding
        )

    async def classify(self, request: Request) -> Scores:
        """This is vLLM's endpoint. OpenAI's own API has none."""

        def read(reply: Any) -> Scores:
            return Scores([float(reply["data"][0]["score"])], (reply.get("usage") or {}).get("prompt_tokens"))

        return await self._post(
            self._base_url + ENDPOINTS["score"], {"text_1": request.text, "text_2": request.document}, read
        )

    async def transcribe(self, request: Request) -> Completion:
        fields = {"file": request.audio[0].wav(), "language": request.language, "response_format": "json"}
        fields |= {"prompt": request.text and request.text.strip(), "temperature": request.sampling.get("temperature")}
        fields["max_completion_tokens"] = request.sampling.get("max_tokens")  # This one is vLLM's.
        return await self._post(self._base_url + _TRANSCRIPTIONS, fields, openai_format.read_transcript)

    async def _post(self, url: str, fields: dict[str, Any], read: Callable[[Any], T]) -> T:
        args = self.config.args
        body = {"model": self.config.model, **fields, **args.get("extra_body", {})}
        # A null in extra_body takes out a field that the server rejects.
        body = {key: value for key, value in body.items() if value is not None}
        tries = args.get("max_retries", 8) + 1
        for attempt in range(tries):
            if attempt:
                await asyncio.sleep(min(_LONGEST_BACKOFF, 2 ** (attempt - 1)) * random.uniform(0.5, 1))
            while (pause := self._resume_at - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            sent = self._dialect.adapt(body)
            try:
                async with self._session.post(url, **_content_of(sent)) as response:
                    status, text = response.status, await response.text(errors="replace")
                    # It holds for all requests: the limit that it speaks of is the account's.
                    self._resume_at = max(self._resume_at, time.monotonic() + _retry_after(response.headers))
            except (aiohttp.ClientError, TimeoutError) as error:
                status, text = 503, describe(error)
                failure = self._without_key(text)
                continue
            if status == 200:
                with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                    return read(json.loads(text))
            failure = f"HTTP {status}: {self._without_key(text)[:500]}"
            if status in _ROW_STATUSES:
                if self._dialect.learn(sent, text):
                    return await self._post(url, fields, read)
                raise RowError(failure, "too_long") if status == 413 else refusal(failure)
            if 300 <= status < 500 and status not in _BUSY_STATUSES:
                raise EngineUnavailableError(
                    f"{url} answered {failure}. Check engine.url, the model's name, and the key "
                    f"in ${self.config.api_key_env}."
                )
        message = f"{url} gave no answer in {tries} tries. The last: {failure}"
        if status in _BUSY_STATUSES:
            raise EngineUnavailableError(f"{message}. Check that the server is up and has capacity, then resume.")
        raise RuntimeError(message)  # It may be this row that the server fails on.

    def _without_key(self, text: str) -> str:
        """Servers echo the key in their errors, and errors are saved with the run."""
        return text.replace(self._key, "[key]") if self._key else text

    def progress(self) -> float:
        return time.monotonic()  # Each request has a time-out of its own.

    async def close(self) -> None:
        await self._session.close()


def _content_of(body: dict[str, Any]) -> dict[str, Any]:
    """A file goes in a form, which can be sent only once."""
    if not isinstance(body.get("file"), bytes):
        return {"json": body}
    form = aiohttp.FormData({name: str(value) for name, value in body.items() if name != "file"})
    form.add_field("file", body["file"], filename="audio.wav", content_type="audio/wav")
    return {"data": form}


def _retry_after(headers: Mapping[str, str]) -> float:
    """Parse Retry-After: seconds, or a date, which is compared with the server's own Date header."""
    value = headers.get("Retry-After", "0")
    try:
        seconds = float(value)
    except ValueError:
        then, now = (email.utils.parsedate_tz(date) for date in (value, headers.get("Date", "")))
        seconds = email.utils.mktime_tz(then) - (email.utils.mktime_tz(now) if now else time.time()) if then else 0
    return min(seconds, _LONGEST_RETRY_AFTER) if math.isfinite(seconds) else 0
