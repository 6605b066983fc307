"""The child that opens PDFs and TIFFs, and reads or renders one page at a time."""

import contextlib
import functools
import mmap
import pickle
import warnings
from collections import Counter
from typing import Any, Literal, NamedTuple

from hpcbatch.errors import describe
from hpcbatch.host import machine
from hpcbatch.prompts.pages import Pdf, Tiff, open_document
from hpcbatch.spec.results import ErrorKind, Problem, ProblemError
from hpcbatch.worker.children import channel, inside

_MOST_OPEN = 4
_PAGES_PER_OPENING = 50  # PDFium keeps all that it has parsed until the document is closed.


class Request(NamedTuple):
    digest: str
    source: str | bytes | None  # Content is sent only after the reply None, which says that it is not open here.
    error_kind: ErrorKind
    wanted: Literal["count", "text", "image"]
    page: int = 0
    pixels: int = 0


class _Documents:
    def __init__(self, shared: int) -> None:
        self._shared = shared
        self._open: dict[str, Pdf | Tiff] = {}  # by digest, the latest last
        self._uses: Counter[str] = Counter()

    @functools.cached_property
    def _canvas(self) -> mmap.mmap:
        return mmap.mmap(self._shared, 0)

    def answer(self, request: Request) -> Any:
        """Return a Problem, None, or a tuple with what was wanted. Of an image, that is its size."""
        try:
            if (document := self._document(request)) is None:
                return None
            if request.wanted == "image":
                return document.draw(request.page, request.pixels, self._canvas)
            return (document.count if request.wanted == "count" else document.text(request.page),)
        except ProblemError as error:
            return error.problem
        except Exception as error:  # Decoders raise many kinds.
            return Problem(request.error_kind, f"is corrupt: {describe(error)}")

    def _document(self, request: Request) -> Pdf | Tiff | None:
        if self._uses[digest := request.digest] == _PAGES_PER_OPENING:
            self._close(digest)
        if (document := self._open.pop(digest, None)) is None:
            if request.source is None:
                return None
            document = open_document(request.source)
        self._open[digest] = document
        self._uses[digest] += 1
        if len(self._open) > _MOST_OPEN:
            self._close(next(iter(self._open)))
        return document

    def _close(self, digest: str) -> None:
        self._open.pop(digest).close()
        del self._uses[digest]


def _serve(given: inside.Arguments) -> None:
    documents = _Documents(given.memory)
    with contextlib.suppress(ConnectionError), given.connection.makefile("rb") as requests:
        given.connection.sendall(channel.framed(channel.Ready(None)))
        while packed := channel.read(requests):
            given.connection.sendall(channel.framed([documents.answer(pickle.loads(packed))]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # Pillow warns of each odd tag.
    machine.lower_priority()
    _serve(inside.enter())
