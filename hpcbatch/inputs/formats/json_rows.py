"""Rows of JSON, in any kind of file. A row stays the text that it was, so no value is ever rounded or retyped."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from hpcbatch.inputs.formats import text
from hpcbatch.inputs.planning.sharder import Sharder
from hpcbatch.inputs.rows import TOO_LARGE, JsonRows, Rows
from hpcbatch.json_text import is_encodable, parse_json
from hpcbatch.spec.results import Problem, ProblemError

MAX_NESTING = 200
_MOST_STRAY_LINES = 2
_BLANK = b" \t\r\n\x0b\x0c\x1a"  # 1a ends a file on DOS
_decode_object = msgspec.json.Decoder(dict).decode


def spool_rows(texts: Iterable[tuple[int, bytes | None]], sharder: Sharder) -> None:
    """`texts` has each row's line number and its JSON in UTF-8, or None if it is over the size limit."""
    for batch in sharder.batches(texts, lambda row: len(row[1] or b"")):
        rows = JsonRows([], [])
        for number, line in batch:
            if line is None:
                rows.problems[len(rows)] = TOO_LARGE
            append_row(rows, line or b"{}", number, "utf-8")
        sharder.add_spooled(rows)


def read_lines(data: bytes, first_line: int, encoding: str, positions: Sequence[int] | None) -> Rows:
    if positions is None and encoding == "utf-8" and (usual := _read_usual_lines(data, first_line)):
        return usual
    filled = [(line, number) for number, line in enumerate(map(clean, data.split(b"\n")), first_line) if line]
    rows = JsonRows([], [])
    for line, number in filled if positions is None else map(filled.__getitem__, positions):
        rows.parsed.append(append_row(rows, line, number, encoding))
    return rows


def _read_usual_lines(data: bytes, first_line: int) -> Rows | None:
    """Return None unless every line is an object that `read_row` would leave as it is."""
    if b"\r" in data or b"\\ud" in data or b"\\uD" in data:
        return None
    lines = [line.strip() for line in data.removesuffix(b"\n").split(b"\n")]
    if any(line.count(b"[") + line.count(b"{") > MAX_NESTING for line in lines if len(line) > 2 * MAX_NESTING):
        return None
    try:
        return JsonRows(
            lines, list(range(first_line, first_line + len(lines))), parsed=list(map(_decode_object, lines))
        )
    except (ValueError, msgspec.DecodeError):
        return None


def append_row(rows: Rows, line: bytes, number: int, encoding: str) -> dict[str, Any]:
    """Return the row's values."""
    try:
        line, values = read_row(line, encoding)
    except ProblemError as error:
        message = f"{error}. The row starts: {line[:120].decode(errors='replace')}"
        rows.problems[len(rows)] = Problem(error.problem.kind, message)
        line, values = b"{}", {}
    rows.data.append(line)
    rows.lines.append(number)
    return values


def lines_of(path: Path, encoding: str) -> Iterator[bytes | int]:
    """Yield each line in UTF-8, or its length if it is over the size limit."""
    with text.open_text(path, encoding, "\n", "surrogateescape") as file:
        for line in text.bounded_lines(file):
            yield line if isinstance(line, int) else line.encode(errors="surrogateescape")


def refuse_other_encoding(path: Path, encoding: str) -> None:
    """A stray bad line is one error row. If most of the first lines that are not ASCII are bad, the file is."""
    with text.open_text(path, encoding, "\n", "surrogateescape") as file:
        lines = [line for line in file.read(1 << 20).split("\n") if not line.isascii()]
    if (bad := sum(not is_encodable(line) for line in lines)) > _MOST_STRAY_LINES and 2 * bad > len(lines):
        raise text.wrong_encoding(path, encoding)


def clean(raw: bytes) -> bytes:
    # Files joined with `cat` have a BOM on later lines too.
    return raw.removeprefix(codecs.BOM_UTF8).strip(_BLANK)


def read_row(line: bytes, encoding: str) -> tuple[bytes, dict[str, Any]]:
    """Return the row as a JSON object on one line in UTF-8, and its values."""
    try:
        if encoding != "utf-8":
            line = line.decode(encoding).encode()
        value = parse_json(line)
        if len(line) > 2 * MAX_NESTING and line.count(b"[") + line.count(b"{") > MAX_NESTING and _is_too_deep(value):
            raise RecursionError
    except UnicodeDecodeError:
        raise ProblemError("malformed_row", text.undecodable(encoding).message) from None
    except RecursionError:
        raise ProblemError("too_large", f"nested more deeply than the limit of {MAX_NESTING} levels") from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise ProblemError("malformed_row", f"not valid JSON: {cause}, at column {error.colno}") from None
    except ValueError as error:  # an integer of thousands of digits
        raise ProblemError("too_large", str(error).partition(";")[0]) from None
    # Between values, a line break means nothing to JSON, but ends the row for many readers.
    if b"\r" in line or b"\n" in line:
        line = b"".join(part.strip() for part in line.splitlines())
    if isinstance(value, list) and value and all(map(_is_message, value)):
        return b'{"messages":' + line + b"}", {"messages": value}
    if not isinstance(value, dict):
        raise ProblemError("malformed_row", "neither a JSON object nor a list of messages")
    if (b"\\ud" in line or b"\\uD" in line) and not all(map(is_encodable, value)):
        raise ProblemError("malformed_row", "a key holds half of a Unicode surrogate pair")
    return line, value


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item and ("content" in item or "tool_calls" in item)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return False
    return True
