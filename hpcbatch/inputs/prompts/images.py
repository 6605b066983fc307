"""Checks and decodes images."""

import io

import PIL.Image
import PIL.ImageOps

from hpcbatch.errors import describe
from hpcbatch.spec.results import ProblemError

SUFFIXES = ("jpg", "jpeg", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif")
MAX_PIXELS = 100_000_000
# Not all that Pillow knows: some formats would run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def inspect(data: bytes) -> tuple[str, int]:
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
