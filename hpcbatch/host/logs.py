"""Writes to a process's log, and finds the real cause of a failure in it."""

import contextlib
import re
from pathlib import Path

from hpcbatch.masking import without_secrets
from hpcbatch.store import files

_ERROR = re.compile(r"\b(?:\w+\.)*(\w*(?:Error|Exception)\b: .+)")
# What a parent says when its child has died of something else.
_SECONDARY_ERRORS = re.compile(
    r"See root cause|initialization failed|EngineDeadError|see logs above|gloo.*Connection (closed|reset) by peer", re.I
)
_HARMLESS = re.compile(r"\b(DEBUG|INFO|WARNING|\w+Warning)\b")
_NAME = re.compile(r"(.+)-(task|container|plan|ray|driver|replica-\d+)\.log")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def say(line: str) -> None:
    """Write to this process's own log, which may lie on a file system that fails."""
    with contextlib.suppress(OSError):
        print(line, flush=True)


def is_secondary(cause: str) -> bool:
    return bool(_SECONDARY_ERRORS.search(cause))


def is_harmless(found: re.Match[str]) -> bool:
    return bool(_HARMLESS.search(found.string, 0, found.start()))


def error_in(line: str) -> str | None:
    return found[1] if (found := _ERROR.search(line)) else None


def host_of(log: Path) -> str | None:
    return found[1] if (found := _NAME.fullmatch(log.name)) else None


def readable(data: bytes) -> str:
    return without_secrets(_COLOURS.sub("", data.decode(errors="replace")))


def cause_in(log: Path) -> str | None:
    """Return the last error that is not secondary, with the next line if its text starts there."""
    lines = tail(log).splitlines()
    for number in reversed(range(len(lines))):
        if (match := _ERROR.search(lines[number])) and not is_secondary(lines[number]) and not is_harmless(match):
            more = lines[number + 1 : number + 2] if "validation error" in match[1] else []
            return " ".join([match[1], *map(str.strip, more)])[:600]
    return None


def last_error(log: Path) -> str:
    return (cause_in(log) or next(reversed(tail(log).strip().splitlines()), "its log is empty")[:600]).rstrip(".")


def tail(log: Path, size: int = 1 << 17) -> str:
    try:
        return readable(files.read(log, size) or b"")
    except OSError:
        return ""
