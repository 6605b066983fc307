"""Opens text files, which may be compressed. Their encoding is the job's, else their BOM's, else UTF-8."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, AnyStr, TextIO

from hpcbatch.errors import JobError
from hpcbatch.inputs.formats.compression import estimate_bytes, open_bytes
from hpcbatch.spec.results import Problem
from hpcbatch.spec.row import MAX_ROW_BYTES

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_FIX = "Set read.encoding to what it is, such as cp1252 for Excel's plain CSV, or cp1250, cp1251, cp932, gbk or utf-16"


@contextlib.contextmanager
def open_text(path: Path, encoding: str, newline: str | None, errors: str = "strict") -> Iterator[TextIO]:
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, "utf-8-sig" if is_utf8 else encoding, errors, newline)
        except UnicodeDecodeError:
            raise wrong_encoding(path, encoding) from None


def bounded_lines(stream: IO[AnyStr]) -> Iterator[AnyStr | int]:
    """Yield each line, or its length if it is over the size limit."""
    while line := stream.readline(MAX_ROW_BYTES + 1):
        if (length := len(line)) <= MAX_ROW_BYTES:
            yield line
            continue
        while line and line[-1] not in (10, "\n", "\r"):
            length += len(line := stream.readline(1 << 20))
        yield length


def wrong_encoding(path: Path, encoding: str) -> JobError:
    return JobError(f"{path} is not {encoding} text. {_FIX}.")


def undecodable(encoding: str) -> Problem:
    return Problem("malformed_row", f"not {encoding} text. {_FIX}")


def encoding_by_bom(data: bytes) -> str:
    return next((encoding for bom, encoding in _BOMS.items() if data.startswith(bom)), "utf-8")


def encoding_of(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.readline(64)
    if (encoding := encoding_by_bom(head)) == "utf-8" and 0 in head.rstrip(b"\0"):  # UTF-16 can be valid UTF-8.
        raise wrong_encoding(path, encoding)
    return encoding


def estimate_lines(path: Path) -> int:
    with open_bytes(path) as file:
        head = file.read(1 << 20)
        if not file.read(1):
            return head.count(b"\n") + 1
    return max(1, estimate_bytes(path) * head.count(b"\n") // len(head))
