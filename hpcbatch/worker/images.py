"""Attaches images to a request just before it enters the engine, within a limit on their memory."""

import asyncio
import base64
import contextlib
import errno
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpcbatch.engines import Request
from hpcbatch.inputs.prompts.images import ImageLoader, decode
from hpcbatch.spec.job import Job, locate
from hpcbatch.spec.plan import Inputs
from hpcbatch.spec.prompt import Image, Messages, Prompt
from hpcbatch.spec.results import ProblemError
from hpcbatch.store import files
from hpcbatch.store.launches import Launch

_PIXELS_IN_FLIGHT = 1_000_000_000  # 4 GB, decoded


class ImageReadError(Exception):
    """Wraps the file system's error, so that it is not taken for the engine's."""


def image_loader(job: Job, inputs: Inputs) -> ImageLoader:
    roots: list[str | Path] = [*inputs.roots, *(locate(job, root) for root in job.media_roots)]
    return ImageLoader(roots, job.allow_media_urls)


class ImageFeed:
    def __init__(self, launch: Launch) -> None:
        self._load = files.retrying(image_loader(launch.job, launch.inputs).load)
        self._seconds_to_load, self._loads = launch.job.timeouts.storage, 0
        self._pixels = 0
        self._freed = asyncio.Event()

    async def load(self, images: Sequence[Image]) -> list[Image]:
        """Give up only if no image at all is loaded for timeouts.storage, since many rows may be in line."""
        loading, loads = asyncio.create_task(asyncio.to_thread(lambda: list(map(self.load_one, images)))), None
        while not loading.done():
            if loads == (loads := self._loads):
                raise ImageReadError(OSError(errno.ETIMEDOUT, "no image could be read within timeouts.storage"))
            await asyncio.wait([loading], timeout=self._seconds_to_load)
        try:
            return loading.result()
        except OSError as error:
            raise ImageReadError(error) from error

    def hash_of(self, prompt: Prompt) -> str | None:
        """Return the hash of its request, or None if an image is bad. It may read the disk."""
        try:
            return prompt.request_hash([self.load_one(image) for image in prompt.images])
        except ProblemError:
            return None

    def load_one(self, image: Image) -> Image:
        try:
            return self._load(image)
        finally:
            self._loads += 1

    @contextlib.asynccontextmanager
    async def attached(self, request: Request, loaded: Sequence[Image]) -> AsyncIterator[Request]:
        if not request.token_ids:
            yield replace(request, messages=await asyncio.to_thread(_with_data_uris, request.messages, loaded))
            return
        pixels = sum(image.pixels for image in loaded)
        if pixels > _PIXELS_IN_FLIGHT:
            raise ProblemError("too_large", f"the row's images have more than {_PIXELS_IN_FLIGHT:,} pixels together")
        while self._pixels + pixels > _PIXELS_IN_FLIGHT:
            self._freed.clear()
            await self._freed.wait()
        self._pixels += pixels
        try:
            yield replace(request, images=await asyncio.to_thread(lambda: [decode(each.data) for each in loaded]))
        finally:
            self._pixels -= pixels
            self._freed.set()


def _with_data_uris(messages: Any, images: Sequence[Image]) -> Messages:
    uris = (f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}" for image in images)

    def fill(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image":
            return part
        return {"type": "image_url", "image_url": {"url": next(uris)} | {k: part[k] for k in part.keys() - {"type"}}}

    return [m | {"content": [*map(fill, m["content"])]} if isinstance(m.get("content"), list) else m for m in messages]
