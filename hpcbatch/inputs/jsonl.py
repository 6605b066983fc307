"""JSON Lines. A row stays the text that it was, so no value is ever rounded or retyped."""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from hpcbatch.errors import JobError
from hpcbatch.inputs import text
from hpcbatch.inputs.cutter import Cutter
from hpcbatch.inputs.rows import Rows
from hpcbatch.spec.plan import checksum

_BLANK = b" \t\r\n\x0b\x0c\x1a"  # 1a ends a file on DOS


def parse_json(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # Python's own writer puts NaN and lone surrogates in its output, and only its reader takes them.
        return json.loads(line.decode())


def cut_jsonl(path: Path, file: int, encoding: str, cutter: Cutter, inspect: Callable[[dict[str, Any]], None]) -> None:
    """Calls `inspect` with each row that can be read."""
    sliceable = not text.compression(path) and "\n".encode(encoding) == b"\n"
    raw_lines: list[bytes] = []
    count = size = start = 0
    first_line = 1

    def add_piece() -> None:
        if sliceable:
            digest = checksum(b"".join(raw_lines))
            span = (start, start + size)
            cutter.add_in_place("lines", file, span, rows=count, size=size, first_line=first_line, checksum=digest)
        else:
            cutter.add_spooled(file, read_lines(raw_lines, first_line, "utf-8"))

    for number, raw in enumerate(_lines(path, encoding, sliceable), 1):
        raw_lines.append(raw)
        size += len(raw)
        if not (line := _clean(raw)):
            continue
        if first_line == 1 and not count:
            _refuse_one_document(path, number, line)
        count += 1
        try:
            _, row = _read_row(line, encoding if sliceable else "utf-8")
        except ValueError:
            row = {}  # An error row, when its shard is read.
        inspect(row)
        if cutter.is_full(count, size):
            add_piece()
            raw_lines, start, count, size, first_line = [], start + size, 0, 0, number + 1
    if count:
        add_piece()


def read_lines(raw_lines: Iterable[bytes], first_line: int, encoding: str) -> Rows:
    data: list[bytes] = []
    rows = Rows(data, [])
    for number, raw in enumerate(raw_lines, first_line):
        if line := _clean(raw):
            try:
                data.append(_read_row(line, encoding)[0])
            except ValueError as error:
                rows.malformed[len(data)] = f"{error}. The line starts: {line[:120].decode(errors='replace')}"
                data.append(b"{}")
            rows.lines.append(number)
    return rows


def _lines(path: Path, encoding: str, sliceable: bool) -> Iterator[bytes]:
    if sliceable:
        with text.open_bytes(path) as raw:
            yield from raw
    else:
        with text.open_text(path, encoding, newline="\n") as file:
            yield from (line.encode(errors="surrogateescape") for line in file)


def _clean(raw: bytes) -> bytes:
    # Files joined with `cat` have a BOM on later lines too.
    return raw.removeprefix(codecs.BOM_UTF8).strip(_BLANK)


def _read_row(line: bytes, encoding: str) -> tuple[bytes, dict[str, Any]]:
    """The row as a JSON object in UTF-8, and its values."""
    try:
        if encoding != "utf-8":
            line = line.decode(encoding).encode()
        value = parse_json(line)
    except UnicodeDecodeError:
        raise ValueError(f"not {encoding} text (read.encoding sets another encoding)") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error.msg}, at column {error.colno}") from None
    # Between values, a carriage return means nothing to JSON, but ends the line for many readers.
    line = line.replace(b"\r", b" ")
    if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
        return b'{"messages":' + line + b"}", {"messages": value}
    if not isinstance(value, dict):
        raise ValueError("neither a JSON object nor a list of messages")
    return line, value


def _refuse_one_document(path: Path, number: int, line: bytes) -> None:
    is_array = line.startswith(b"[") and not (line.endswith(b"]") and b'"role"' in line)
    if is_array or line == b"{":
        flat = "jq -c '.[]'" if is_array else "jq -c ."
        raise JobError(
            f"{path} is not JSON Lines: line {number} starts a JSON document, where each line should "
            f"hold one row. Convert it, for example with: {flat} FILE > rows.jsonl"
        )
    if b"}\r{" in line:
        raise JobError(f"{path} ends its lines with CR alone. Convert it, for example with: tr '\\r' '\\n'")
