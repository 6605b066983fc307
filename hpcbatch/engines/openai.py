"""Any server with OpenAI's chat completions, completions, embeddings or transcriptions API."""

import asyncio
import contextlib
import email.utils
import functools
import itertools
import json
import math
import os
import random
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple, TypeVar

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
from hpcbatch.errors import JobError, describe, suggest
from hpcbatch.spec.job import Job
from hpcbatch.spec.plan import Plan

T = TypeVar("T")

_ARGS = ("timeout", "max_retries", "extra_body")
_ENDPOINTS = {"chat": "/chat/completions", "complete": "/completions", "embed": "/embeddings", "score": "/score"}
_TRANSCRIPTIONS = "/audio/transcriptions"
_ROW_STATUSES = (400, 422)
_SLOW_STATUSES = (408, 504, 524)
_BUSY_STATUSES = (*_SLOW_STATUSES, 409, 425, 429, 502, 503, 529)
_TIME_OUTS = 2  # After this many for one request, the server is tested. Each may take half an hour.
_SMALL_REQUEST: dict[str, Any] = {"messages": [{"role": "user", "content": "Hello"}]}
_SMALL_REQUEST |= dict.fromkeys(("prompt", "input", "text_1", "text_2"), "Hello")
_LONGEST_BACKOFF = 60
_LONGEST_RETRY_AFTER = 3600


class _Failure(NamedTuple):
    status: int
    text: str


class _Throttle:
    """Limits the requests at once, as TCP does: half as many when the server is busy, and slowly more again."""

    def __init__(self) -> None:
        self.answers = 0
        self._limit, self._taken, self._slowed_at = math.inf, 0, 0.0
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        while self._taken + 1 > self._limit:
            self._freed.clear()
            await self._freed.wait()
        self._taken += 1
        try:
            yield
        finally:
            self._taken -= 1
            self._freed.set()

    def slow_down(self, sent_at: float) -> None:
        if sent_at > self._slowed_at:  # Requests that were already on their way say nothing new.
            self._limit, self._slowed_at = max(1, min(self._limit, self._taken) / 2), time.monotonic()

    def speed_up(self) -> None:
        self.answers += 1
        self._limit += 1 / self._limit


class OpenAIEngine(Engine):
    max_in_flight = 64
    # Only what OpenAI's own API has, or rejects: a server may drop any other field in silence.
    features = frozenset(
        {"chat", "complete", "embed", "score", "transcribe", "images", "audio"}
        | {"json_schema", "logprobs", "logit_bias"}
        | {"tools", "tool_parser", "reasoning_parser", "chat_template_kwargs"}
    )

    @classmethod
    def check_job(cls, job: Job, plan: Plan | None) -> None:
        if arg := min(job.engine.args.keys() - _ARGS, default=None):
            raise JobError(f"The openai engine has no argument '{arg}'. {suggest(arg, _ARGS)}")
        if plan is None or plan.task != "complete":
            return
        if not (job.sampling.max_tokens or plan.is_batch or job.program or "sampling_params" in plan.columns):
            raise JobError(
                "Without max_tokens, a server's completions API ends each answer after 16 tokens. Set a limit that "
                "fits its context, as with --max-tokens 1024."
            )

    async def start(self) -> None:
        config = self.config
        self._base_url = str(config.url).rstrip("/").removesuffix(_ENDPOINTS.get(config.task, _TRANSCRIPTIONS))
        self._key = os.environ.get(config.api_key_env, "").strip()
        self._resume_at, self._throttle = 0.0, _Throttle()
        self._dialect = openai_format.Dialect()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=config.args.get("timeout", 1800), sock_connect=30),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            trust_env=True,
        )

    async def generate(self, request: Request) -> Completion:
        url = self._base_url + _ENDPOINTS["chat" if request.text is None else "complete"]
        read = functools.partial(openai_format.read_completion, finds_reasoning=bool(self.config.reasoning_parser))
        return await self._post(url, openai_format.generation_body(request), read)

    async def embed(self, request: Request) -> Embedding:
        return await self._post(
            self._base_url + _ENDPOINTS["embed"], {"input": request.text}, openai_format.read_embedding
        )

    async def classify(self, request: Request) -> Scores:
        """This is vLLM's endpoint. OpenAI's own API has none."""

        def read(reply: Any) -> Scores:
            return Scores([float(reply["data"][0]["score"])], (reply.get("usage") or {}).get("prompt_tokens"))

        return await self._post(
            self._base_url + _ENDPOINTS["score"], {"text_1": request.text, "text_2": request.document}, read
        )

    async def transcribe(self, request: Request) -> Completion:
        fields = {"file": request.audio[0].wav(), "language": request.language, "response_format": "json"}
        fields |= {"prompt": request.text and request.text.strip(), "temperature": request.sampling.get("temperature")}
        fields["max_completion_tokens"] = request.sampling.get("max_tokens")  # This one is vLLM's.
        return await self._post(self._base_url + _TRANSCRIPTIONS, fields, openai_format.read_transcript)

    async def _post(self, url: str, fields: dict[str, Any], read: Callable[[Any], T]) -> T:
        """A busy server slows the requests down. A try counts only if it has answered no other meanwhile."""
        tries, counted, time_outs = self.config.args.get("max_retries", 8) + 1, 0, 0
        async with self._throttle.slot():
            for attempt in itertools.count():
                answers, began = self._throttle.answers, time.monotonic()
                if not isinstance(result := await self._try(url, fields, read), _Failure):
                    return result
                failure, is_busy = result, result.status in _BUSY_STATUSES
                if is_busy and not attempt:  # Later tries say more about the row than about the server.
                    self._throttle.slow_down(began)
                if (time_outs := time_outs + (failure.status in _SLOW_STATUSES)) == _TIME_OUTS:
                    break
                if counted + 1 < tries:
                    await asyncio.sleep(min(_LONGEST_BACKOFF, 2**attempt) * random.uniform(0.5, 1))
                if (counted := 0 if is_busy and self._throttle.answers > answers else counted + 1) == tries:
                    break
            # Only this row is to blame if it fails again, just after a small request has had an answer.
            if failure.status in (*_SLOW_STATUSES, 429) and await self._answers_a_small_request(url, fields, read):
                if not isinstance(result := await self._try(url, fields, read), _Failure):
                    return result
                if result.status in (*_SLOW_STATUSES, 429):
                    raise RowError(f"the server answers other requests, and not this one: {result.text}")
        message = f"{url} gave no answer in {attempt + 1} tries. The last: {failure.text}"
        if is_busy:
            raise EngineUnavailableError(f"{message}. Check that the server is up and has capacity, then resume.")
        raise RuntimeError(message)  # It may be this row that the server fails on.

    async def _answers_a_small_request(self, url: str, fields: dict[str, Any], read: Callable[[Any], object]) -> bool:
        small = {key: value for key, value in _SMALL_REQUEST.items() if key in fields}
        small |= {"max_tokens": 16} if small.keys() & {"messages", "prompt"} else {}
        try:
            return "file" not in fields and not isinstance(await self._try(url, small, read), _Failure)
        except RowError:  # A refusal is an answer too.
            return True

    async def _try(self, url: str, fields: dict[str, Any], read: Callable[[Any], T]) -> T | _Failure:
        body = {"model": self.config.model, **fields, **self.config.args.get("extra_body", {})}
        # A null in extra_body takes out a field that the server rejects.
        sent = self._dialect.adapt({key: value for key, value in body.items() if value is not None})
        status, text = await self._send(url, sent)
        if status == 200:
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                return read(json.loads(text))
        failure = f"HTTP {status}: {self._without_key(text)[:500]}"
        if status == 413 or (status == 429 and "request too large" in text.lower()):  # OpenAI's, for a minute's tokens
            raise RowError(failure, "too_long")
        if status in _ROW_STATUSES:
            if self._dialect.learn(sent, text):
                return await self._try(url, fields, read)
            raise refusal(failure)
        if 300 <= status < 500 and status not in _BUSY_STATUSES:
            raise EngineUnavailableError(
                f"{url} answered {failure}. Check engine.url, the model's name, and the key "
                f"in ${self.config.api_key_env}."
            )
        return _Failure(status, failure)

    async def _send(self, url: str, body: dict[str, Any]) -> tuple[int, str]:
        """Return the status and the text of the reply, or those that stand for having none."""
        while (pause := self._resume_at - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        try:
            async with self._session.post(url, **_content_of(body)) as response:
                text = await response.text(errors="replace")
                status = _status_within(text) if response.status == 200 else response.status
                # It holds for all requests: the limit that it speaks of is the account's.
                self._resume_at = max(self._resume_at, time.monotonic() + _retry_after(response.headers))
        except aiohttp.ClientError as error:
            status, text = 503, describe(error)
        except TimeoutError:
            status, text = 408, "no reply within engine.args.timeout"
        if status == 200:
            self._throttle.speed_up()
        return status, text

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


def _status_within(text: str) -> int:
    """A router that has already answered 200 puts its provider's failure into the body."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if '"error"' in text[:200] and 400 <= (code := int(json.loads(text)["error"]["code"])) < 600:
            return code
    return 200


def _retry_after(headers: Mapping[str, str]) -> float:
    """Parse Retry-After: seconds, or a date, which is compared with the server's own Date header."""
    value = headers.get("Retry-After", "0")
    try:
        seconds = float(value)
    except ValueError:
        then, now = (email.utils.parsedate_tz(date) for date in (value, headers.get("Date", "")))
        seconds = email.utils.mktime_tz(then) - (email.utils.mktime_tz(now) if now else time.time()) if then else 0
    return min(seconds, _LONGEST_RETRY_AFTER) if math.isfinite(seconds) else 0
