"""Loads the images that rows name, from where the job allows, and checks that they are sound."""

import base64
import binascii
import errno
import http.client
import io
import os
import re
import stat
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageOps
import tenacity

from hpcbatch.errors import describe
from hpcbatch.inputs.rows import MAX_ROW_BYTES
from hpcbatch.spec.prompt import Image
from hpcbatch.spec.results import ProblemError

SUFFIXES = ("jpg", "jpeg", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif")
MAX_PIXELS = 100_000_000
# Not all that Pillow knows: some formats would run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_INLINE = re.compile(
    r"data:(?:image/|application/octet-stream)[^,]{0,100},|(?=/9j/.{60}|iVBORw0KGgo|UklGR.{60}|R0lGOD)"
)
_URL = re.compile("https?://", re.IGNORECASE)
_ROWS_FAULT = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)

_SECONDS_TO_FETCH = 60


def looks_like_image(value: Any, strictly: bool = False) -> bool:
    """Unless `strictly`, any bytes and any URL count. That suits a column that is named like an image."""
    if isinstance(value, dict):
        value = [value.get(key) for key in ("bytes", "path", "url")]
    if isinstance(value, list):
        return any(looks_like_image(item, strictly) for item in value)
    if isinstance(value, bytes):
        return not strictly or value.startswith((b"\x89PNG", b"\xff\xd8\xff", b"GIF8")) or value[8:12] == b"WEBP"
    if not isinstance(value, str) or value.endswith(","):  # A run's output cuts data URIs off at the comma.
        return False
    if strictly:
        value = value.partition("?")[0].rpartition("://")[2]
    return bool(_INLINE.match(value) or _URL.match(value)) or value.rpartition(".")[2].strip().lower() in SUFFIXES


def sources_in(value: Any) -> list[str | bytes]:
    """Accept a path, a URL, bytes, the struct of `datasets` or of an image_url part, or a list of those."""
    if isinstance(value, list):
        return [source for item in value for source in sources_in(item)]
    if isinstance(value, dict):
        data = value.get("bytes")
        value = (
            f"data:image/*;base64,{data}" if isinstance(data, str) else data or value.get("path") or value.get("url")
        )
    if value is not None and not isinstance(value, str | bytes):
        raise ProblemError("bad_image", f"an image is a path, a URL or bytes, not {value!r:.80}")
    return [value] if value else []


def is_inline(source: str | bytes) -> bool:
    return isinstance(source, bytes) or bool(_INLINE.match(source))


def origin_of(source: str | bytes, base: str) -> str | None:
    """Return the image's URL or its whole path. None if the source is the image itself."""
    if isinstance(source, bytes) or is_inline(source):
        return None
    if source.startswith("file://"):
        source = urllib.parse.unquote(urllib.parse.urlsplit(source).path)
    return source if _URL.match(source) else os.path.join(base, source)


def without_image_bytes(value: Any) -> Any:
    """Bytes become null, and a data URI ends at its comma."""
    if isinstance(value, list):
        return [without_image_bytes(item) for item in value]
    if isinstance(value, dict):
        return {key: without_image_bytes(item) for key, item in value.items()}
    if isinstance(value, str):
        match = _INLINE.match(value)
        return match[0] if match else re.sub(r'("data:image/[^,"]{0,100},)[^"]*', r"\1", value)  # in JSON text
    return None if isinstance(value, bytes) else value


class ImageLoader:
    def __init__(self, roots: Iterable[str | Path], allows_urls: bool) -> None:
        self._roots = tuple({os.path.join(os.path.realpath(root), "") for root in roots})
        self._allows_urls = allows_urls

    def load(self, image: Image) -> Image:
        if image.data:
            return image
        source = image.source
        name = "the image" if isinstance(source, bytes) or is_inline(source) else f"the image {source[:200]}"
        try:
            data = source if isinstance(source, bytes) else self._read(source, image)
            if len(data) > MAX_ROW_BYTES:
                raise ProblemError("too_large", f"is larger than the limit of {MAX_ROW_BYTES >> 20} MB")
            media_type, pixels = _inspect(data)
        except ProblemError as error:
            raise ProblemError(error.problem.kind, f"{name} {error}") from None
        return replace(image, source="", data=data, media_type=media_type, pixels=pixels)

    def _read(self, source: str, image: Image) -> bytes:
        if header := _INLINE.match(source):
            try:
                return base64.b64decode(source[header.end() :] + "==")
            except (binascii.Error, ValueError):
                raise ProblemError("bad_image", "is not valid base64") from None
        if _URL.match(source):
            if not self._allows_urls:
                raise ProblemError("bad_image", "is a URL; to let rows name URLs, set allow_media_urls: true")
            try:
                return _fetch(source)
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise ProblemError("bad_image", f"cannot be fetched: {describe(error)}") from None
        try:
            return self._read_file(str(origin_of(source, image.base)), image.trusted)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno not in _ROWS_FAULT:
                raise
            cause = error.strerror if isinstance(error, OSError) else error
            raise ProblemError("bad_image", f"cannot be read: {cause} (paths start at {image.base})") from None

    def _read_file(self, path: str, trusted: bool) -> bytes:
        real = os.path.realpath(path)
        if not (trusted or real.startswith(self._roots)):
            raise ProblemError(
                "bad_image", f"lies outside the input's folder, at {real}; add its folder to media_roots"
            )
        if not stat.S_ISREG(os.stat(real).st_mode):
            raise ProblemError("bad_image", "is no file")
        with open(real, "rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, MAX_ROW_BYTES + 1))


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code >= 500 or error.code == 429
    return isinstance(error, OSError | http.client.HTTPException) and not isinstance(error, ValueError)


@tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_exponential(exp_base=4),
    reraise=True,
)
def _fetch(url: str) -> bytes:
    quoted = urllib.parse.quote(url, safe="%/:?&=#+@!$,;~*'()[]", errors="replace")
    request = urllib.request.Request(quoted, headers={"User-Agent": "hpcbatch"})
    deadline, data = time.monotonic() + _SECONDS_TO_FETCH, bytearray()
    with urllib.request.urlopen(request, timeout=_SECONDS_TO_FETCH / 4) as response:
        while len(data) <= MAX_ROW_BYTES and (block := response.read1(1 << 20)):
            data += block
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took more than {_SECONDS_TO_FETCH} s")
    return bytes(data)


def _inspect(data: bytes) -> tuple[str, int]:
    """Return the media type and the pixel count. Only decoding reveals a truncated file."""
    try:
        with _open(data) as image:
            if (pixels := image.width * image.height) > MAX_PIXELS:
                raise PIL.Image.DecompressionBombError
            image.draft(None, (1, 1))  # For a JPEG, an eighth of the size will do.
            image.load()
            return "image/jpeg" if image.format == "MPO" else f"image/{str(image.format).lower()}", pixels
    except PIL.Image.DecompressionBombError:
        raise ProblemError("too_large", f"has more than the limit of {MAX_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise ProblemError("bad_image", f"is corrupt, or none of: {', '.join(_FORMATS)}") from None
    except Exception as error:  # Decoders raise many kinds.
        raise ProblemError("bad_image", f"is corrupt: {describe(error)}") from None


def _open(data: bytes) -> PIL.Image.Image:
    PIL.Image.init()
    return PIL.Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in PIL.Image.OPEN])


def decode(data: bytes) -> PIL.Image.Image:
    """Return it upright and in RGB, with a white background."""
    try:
        image = PIL.ImageOps.exif_transpose(_open(data))
        if image.mode.startswith("I;16"):  # Converting would clip, and nearly all would be white.
            image = image.point(lambda value: value * (1 / 256))
        if image.has_transparency_data:
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:
        raise ProblemError("bad_image", f"the image is corrupt: {describe(error)}") from None
