"""Opens text files however they were saved: compressed, with a BOM, in UTF-16 or in Windows-1252."""

import codecs
import contextlib
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, AnyStr, TextIO

from hpcbatch.errors import JobError
from hpcbatch.inputs.formats.compression import estimate_bytes, open_bytes
from hpcbatch.inputs.rows import MAX_ROW_BYTES
from hpcbatch.spec.results import Problem

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]+")
_CHARACTERS_TO_JUDGE = 100


@contextlib.contextmanager
def open_text(path: Path, encoding: str, newline: str | None) -> Iterator[TextIO]:
    """Undecodable bytes become surrogates, so that `is_undecodable` finds them row by row."""
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, "utf-8-sig" if is_utf8 else encoding, "surrogateescape", newline)


def bounded_lines(stream: IO[AnyStr]) -> Iterator[AnyStr | int]:
    """Yield each line, or its length if it is over the size limit."""
    while line := stream.readline(MAX_ROW_BYTES + 1):
        if (length := len(line)) <= MAX_ROW_BYTES:
            yield line
            continue
        while line and line[-1] not in (10, "\n", "\r"):
            length += len(line := stream.readline(1 << 20))
        yield length


def undecodable(encoding: str) -> Problem:
    return Problem("malformed_row", f"not {encoding} text (read.encoding sets another encoding)")


def is_undecodable(text: str) -> bool:
    return not text.isascii() and bool(_UNDECODED.search(text))


def declared_encoding(path: Path) -> str | None:
    with open_bytes(path) as file:
        head = file.read(4096)
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 8, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def detect_encoding(path: Path, megabytes: int | None = None) -> str:
    """Return UTF-8, unless nearly all of the first non-ASCII characters are invalid in it."""
    if declared := declared_encoding(path):
        return declared
    broken = whole = in_words = 0
    with open_bytes(path) as file:
        for block in itertools.islice(iter(lambda: file.read(1 << 20) + file.readline(1 << 20), b""), megabytes):
            if not block.isascii():
                text = block.decode(errors="surrogateescape")
                runs = [len(run) for run in _UNDECODED.findall(text)]
                broken, in_words = broken + sum(runs), in_words + sum(run for run in runs if run > 3)
                whole += len(text) - len(text.encode("ascii", "ignore")) - sum(runs)
                if broken + whole >= _CHARACTERS_TO_JUDGE:
                    break
    if broken <= 4 * whole:
        return "utf-8"
    if 2 * in_words > broken:  # Western languages have their accented letters one or two at a time.
        raise JobError(
            f"{path} is neither UTF-8 nor Windows-1252. Set read.encoding to what it is, such as cp1251, gbk or cp932."
        )
    return "cp1252"


def estimate_lines(path: Path) -> int:
    with open_bytes(path) as file:
        head = file.read(1 << 20)
        if not file.read(1):
            return head.count(b"\n") + 1
    return max(1, estimate_bytes(path) * head.count(b"\n") // len(head))
