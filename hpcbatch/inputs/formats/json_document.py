"""JSON that is not a row a line: an array of rows, or indented objects one after another."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from hpcbatch.errors import JobError
from hpcbatch.inputs.formats import json_rows, text
from hpcbatch.inputs.formats.base import Format
from hpcbatch.inputs.planning.sharder import Sharder
from hpcbatch.inputs.sources import Source
from hpcbatch.spec.job import Job
from hpcbatch.spec.results import ProblemError
from hpcbatch.spec.row import MAX_ROW_BYTES

# A string also ends at a line break, which it cannot hold. So a stray quote spoils no more than its line.
# Before Python 3.11.5, `*+` keeps what its last, failed round has passed. The branch `(?!)` fails without passing any.
_IN_STRING = r'(?:[^"\\\n]++|\\.|(?!))*+'
_REST_OF_STRING = re.compile(_IN_STRING, re.DOTALL)
_UP_TO_A_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]++|"{_IN_STRING}["\n]|(?!))*+', re.DOTALL)
_GAP = re.compile("[\\s,\ufeff\x1a]*")
_WORD = re.compile(r'[^\s,"\[\]{}]*')
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content"}
_CHUNK = 1 << 20


class JsonDocument(Format):
    name, family, has_json_rows = "json", "JSON", True

    def cut(self, job: Job, source: Source, encoding: str, sharder: Sharder) -> None:
        with text.open_text(source.path, encoding, newline=None) as stream:
            json_rows.spool_rows(_Scanner(source.path, stream).rows(), sharder)


def is_document(path: Path, encoding: str) -> bool:
    """Decide by the first two lines, of which one may be a broken row of JSON Lines."""
    lines = (line if isinstance(line, int) else json_rows.clean(line) for line in json_rows.lines_of(path, encoding))
    first, second = itertools.islice(itertools.chain(filter(None, lines), [b"", b""]), 2)
    if isinstance(first, int):
        with text.open_text(path, encoding, newline="") as file:
            return file.read(4096).lstrip().startswith("[")
    if first in (b"[", b"{") or (first.startswith(b"[") and first.endswith(b",")):
        return True
    if first.startswith(b"[") and not second and _is_row(first):  # one conversation, or rows that have a `role`
        return any(item.keys() - _MESSAGE_KEYS for item in json_rows.read_row(first, "utf-8")[1]["messages"])
    if _is_row(first) or _is_row(second):
        return False
    return first.startswith(b"[") or b"}\r{" in first or (first.startswith(b"{") and ".json" in path.suffixes)


def _is_row(line: bytes | int) -> bool:
    try:
        return isinstance(line, bytes) and bool(json_rows.read_row(line, "utf-8"))
    except ProblemError:
        return False


class _Scanner:
    """Finds where each row ends by its brackets alone, so a row with a fault inside spoils only itself."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self._path, self._stream = path, stream
        self._chunk, self._at, self._line = "", 0, 1
        self._taken: list[str] = []
        self._size = 0

    def rows(self) -> Iterator[tuple[int, bytes | None]]:
        in_array = False
        while first := self._pass(_GAP):
            if first == "[]"[in_array]:
                in_array = not in_array
                self._advance(self._at + 1)
                continue
            line, self._taken, self._size = self._line, [], 0
            if not self._pass_value(first):
                raise self._cut_short(f"the row that starts on line {line} never ends")
            data = "".join(self._taken).encode()
            if first == '"':
                data = b'{"text":%s}' % data
            yield line, data if self._size <= MAX_ROW_BYTES else None
        if in_array:
            raise self._cut_short("its array has no closing bracket")

    def _cut_short(self, cause: str) -> JobError:
        return JobError(f"{self._path} is incomplete: {cause}. Check its brackets and quotes, or copy it again.")

    def _pass_value(self, first: str) -> bool:
        if first not in '"[]{}':
            self._pass(_WORD)
            return True
        depth, mark = 0, first
        while mark:
            self._advance(self._at + 1)
            if mark != '"':
                depth += 1 if mark in "[{" else -1
            elif self._pass(_REST_OF_STRING):
                self._advance(self._at + 1)
            if depth <= 0:
                return True
            mark = self._pass(_UP_TO_A_BRACKET)
        return False

    def _pass(self, pattern: re.Pattern[str]) -> str:
        """Skip all that matches. Return the next character, or "" at the end of the file."""
        while True:
            match = pattern.match(self._chunk, self._at)
            self._advance(match.end() if match else self._at)
            if self._at < len(self._chunk):
                return self._chunk[self._at]
            self._chunk, self._at = self._stream.read(_CHUNK), 0
            if (len(self._chunk) - len(self._chunk.rstrip("\\"))) % 2:  # An escape must not straddle two chunks.
                self._chunk += self._stream.read(1)
            if not self._chunk:
                return ""

    def _advance(self, to: int) -> None:
        part, self._at = self._chunk[self._at : to], to
        self._line += part.count("\n")
        self._size += len(part)
        if self._size <= MAX_ROW_BYTES:
            self._taken.append(part)
