"""The pages of a PDF or a TIFF. PDFium can crash or hang on a bad file, so only the renderer's process opens one."""

import ctypes
import functools
import io
import math
import mmap
from typing import Any

import PIL.Image

from hpcbatch.prompts import images
from hpcbatch.spec.results import ProblemError
from hpcbatch.spec.row import MAX_PARTS

_TOO_MANY_PIXELS = f"has an image of more than the limit of {images.MAX_PIXELS:,} pixels"


def canvas_bytes(pixels: int) -> int:
    """A page is drawn on a canvas as RGBX, which is how Pillow holds RGB. So it takes just one plain copy."""
    return 4 * pixels**2


def image_on(canvas: mmap.mmap, size: tuple[int, int]) -> PIL.Image.Image:
    return PIL.Image.frombytes("RGB", size, memoryview(canvas), "raw", "RGBX")


def open_document(source: str | bytes) -> "Pdf | Tiff":
    """`source` is a path or the content."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        is_a_tiff = images.is_tiff(file.read(4))
    document = Tiff(source) if is_a_tiff else Pdf(source)
    if document.count > MAX_PARTS:
        raise ProblemError("too_large", f"has more than the limit of {MAX_PARTS:,} pages. Split it")
    return document


class Pdf:
    def __init__(self, source: str | bytes) -> None:
        import pypdfium2

        self._raw = raw = pypdfium2.raw
        self._new_bitmap = pypdfium2.PdfBitmap.new_native
        try:
            self._pdf = pypdfium2.PdfDocument(source)
        except pypdfium2.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                fix = "qpdf --decrypt --password=PASSWORD FILE out.pdf"
                raise ProblemError("bad_pdf", f"is encrypted. Save a plain copy, as with: {fix}") from None
            raise ProblemError("bad_pdf", "is corrupt, has no pages, or is no PDF") from None
        if self._pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:  # Its pages only say that another viewer is needed.
            raise ProblemError("bad_pdf", "is an XFA form. Print it to a PDF in Adobe Reader")
        self._pdf.init_forms()
        if self._pdf.formenv:
            raw.FPDF_RemoveFormFieldHighlight(self._pdf.formenv)
        self.count = len(self._pdf)

    def text(self, number: int) -> str:
        page = self._pdf[number]
        if self._pdf.formenv:  # What was filled in becomes text of the page, once that is loaded again.
            page.flatten()
            page.close()
            page = self._pdf[number]
        text: str = page.get_textpage().get_text_bounded()
        page.close()
        # PDFium puts a mark for a hyphen at the end of a line.
        return text.replace("\r\n", "\n").replace("\x02", "-\n").replace("\ufffe", "-\n")

    def draw(self, number: int, pixels: int, canvas: mmap.mmap) -> tuple[int, int]:
        page = self._pdf[number]
        for picture in page.get_objects([self._raw.FPDF_PAGEOBJ_IMAGE]):
            if math.prod(picture.get_px_size()) > images.MAX_PIXELS:
                raise ProblemError("too_large", _TOO_MANY_PIXELS)
        maker = functools.partial(self._new_bitmap, buffer=(ctypes.c_ubyte * len(canvas)).from_buffer(canvas))
        scale = (pixels - 0.01) / max(page.get_size())  # It rounds the size up.
        bitmap = page.render(scale, bitmap_maker=maker, rev_byteorder=True, prefer_bgrx=True)
        page.close()
        return bitmap.width, bitmap.height

    def close(self) -> None:
        self._pdf.close()


class Tiff:
    def __init__(self, source: str | bytes) -> None:
        self._file: Any = PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=["TIFF"])
        self._frames = images.pages_of_tiff(self._file, MAX_PARTS + 1)
        self.count = len(self._frames)

    def text(self, number: int) -> str:
        return ""

    def draw(self, number: int, pixels: int, canvas: mmap.mmap) -> tuple[int, int]:
        """A scan is never enlarged. A fax's pixels are not square."""
        file = self._file
        file.seek(self._frames[number])
        if file.width * file.height > images.MAX_PIXELS:
            raise ProblemError("too_large", _TOO_MANY_PIXELS)
        across, down = map(float, file.info.get("dpi", (1, 1)))
        image = images.as_seen(file)
        height = image.height * (across / down if down > 0 and 0.25 < across / down < 4 else 1)
        scale = min(1, pixels / max(image.width, height))
        image = image.resize((max(1, round(image.width * scale)), max(1, round(height * scale))), reducing_gap=2)
        drawn = image.convert("RGB").tobytes("raw", "RGBX")
        canvas[: len(drawn)] = drawn
        return image.size

    def close(self) -> None:
        self._file.close()
