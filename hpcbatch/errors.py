"""The errors and notes that reach users. Each error names the cause and the fix."""

import difflib
import logging
import shlex
import sys
import traceback
from collections.abc import Iterable

from hpcbatch.masking import harmless, without_secrets


def _make_harmless(record: logging.LogRecord) -> bool:
    record.msg, record.args = harmless(record.getMessage()), ()
    return True


log = logging.getLogger("hpcbatch")
log.addFilter(_make_harmless)


class HpcbatchError(Exception):
    """The base of every error that hpcbatch raises on purpose."""

    exit_code = 1

    def __str__(self) -> str:
        return harmless(super().__str__())


class JobError(HpcbatchError):
    """The job or its input is wrong."""

    exit_code = 2


class RunFailedError(HpcbatchError):
    """The run ended on a fault that would come back if it were only resumed."""


class RunStoppedError(HpcbatchError):
    """The run ended early, and can be resumed as it is."""

    exit_code = 75


class CallError(HpcbatchError):
    """A program's call has no answer. `kind` is an error kind, such as too_long, refused or bad_output."""

    def __init__(self, kind: str, message: str = "") -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return f"a call failed ({self.kind}): {self.message}"


def suggest(name: str, known: Iterable[str]) -> str:
    names = list(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"There are: {', '.join(names[:30]) or 'none'}{', ...' if len(names) > 30 else ''}."


def quoted(path: object) -> str:
    """For a path in a command that a message suggests."""
    return shlex.quote(str(path))


def some_of(names: list[str], most: int = 4) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def describe(error: BaseException) -> str:
    if isinstance(error, HpcbatchError):
        return str(error)
    return without_secrets(f"{type(error).__name__}: {error}".removesuffix(": "))


def print_traceback(error: BaseException) -> None:
    print(without_secrets("".join(traceback.format_exception(error))), end="", file=sys.stderr, flush=True)
