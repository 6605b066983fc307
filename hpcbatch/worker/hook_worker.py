"""The process that runs a user's hook, so that a hook which crashes, hangs or leaks costs only its row."""

import contextlib
import datetime
import decimal
import os
import pickle
import signal
import sys
import traceback
import types
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec

from hpcbatch.errors import HpcbatchError, describe, print_traceback
from hpcbatch.host import machine
from hpcbatch.host.process_tree import SLURM_SIGNALS
from hpcbatch.host.user_code import HOOK_MODULE, CodeCopy, import_from
from hpcbatch.store import files

_KEPT_TYPES = (bytes, datetime.datetime, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
_MAX_DEPTH = 50  # Arrow reads no schema that is nested much deeper.
_MAX_BITS = 14_000
signalled: list[int] = []


def load(copy: Path, home: Path, name: str, modules: str) -> Callable[..., Any]:
    """Run the hook's copy with the original's path, so that it finds the files beside that.

    `modules` is the folder with the run's copy of what it imports. A check has none.
    """
    if modules:
        import_from(CodeCopy(Path(modules)))
    module = sys.modules[HOOK_MODULE] = types.ModuleType(HOOK_MODULE)
    module.__file__ = str(home)
    sys.path[:0] = [str(home.parent), str(Path.cwd())]
    exec(compile(files.retrying(copy.read_bytes)(), copy, "exec"), module.__dict__)
    function: Callable[..., Any] = getattr(module, name)
    return function


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and PyTorch
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    if type(value).__module__.startswith("PIL."):
        from hpcbatch.inputs.prompts.images import as_file  # It loads NumPy, which most hooks do without.

        return as_file(value)
    raise TypeError(f"a row cannot hold a {type(value).__name__}")


def _call(function: Callable[[Any], Any], packed: bytes) -> Any:
    """Return what the hook changed and dropped, None if it returned None, or a message if it failed."""
    try:
        if (result := function(pickle.loads(packed))) is None:
            return None
        if not isinstance(result, dict) or not all(isinstance(key, str) for key in result):
            return f"it must return the row, as a dict with text for keys, not {result!r:.80}"
        before = pickle.loads(packed)
        changed = {key: value for key, value in result.items() if key not in before or not _is_same(before[key], value)}
        return storable(changed), [key for key in before if key not in result]
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == sys.argv[2]]
        return describe(error) + (f" (line {frames[-1].lineno} of the hook's file)" if frames else "")


def storable(columns: dict[str, Any]) -> dict[str, Any]:
    """Return them with only the standard library's types, or raise if an output file could not hold them."""
    "".join(columns).encode()  # A key with half of a surrogate pair cannot name a column.
    plain: dict[str, Any] = msgspec.to_builtins(columns, builtin_types=_KEPT_TYPES, enc_hook=_plain, str_keys=True)
    for key, value in plain.items():
        try:
            _check_storable(value)
        except (ValueError, TypeError, OverflowError) as error:
            reason = str(error).partition(";")[0]
            raise HpcbatchError(f"the value of '{key}' cannot be stored: {reason}. Return it as text") from None
    return plain


def _check_storable(value: Any, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, dict):
        "".join(value).encode()
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_storable(item, depth + 1)
    elif isinstance(value, int):
        if value.bit_length() > _MAX_BITS:  # The hook may have lifted Python's own limit, which readers have.
            raise ValueError("it is an integer of more than 4,200 digits")
    elif not isinstance(value, str):
        msgspec.json.encode(value)


def _is_same(old: Any, new: Any) -> bool:
    """Compare by repr, since 1 equals True, and NaN does not equal itself."""
    with contextlib.suppress(ValueError, RecursionError):  # It is too large for repr.
        return type(old) is type(new) and bool(old == new if isinstance(old, str | bytes) else repr(old) == repr(new))
    return False


def _serve(connection: Connection, copy: str, home: str, name: str, modules: str) -> None:
    try:
        function = load(Path(copy), Path(home), name, modules)
    except (Exception, SystemExit) as error:
        print_traceback(error)
        return connection.send(describe(error))
    connection.send(None)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            packed = connection.recv_bytes()
            signalled.clear()
            reply = _call(function, packed)
            # Slurm's signal may have ended the hook's children too, and a grader would take that for a wrong answer.
            connection.send(_call(function, packed) if signalled else reply)
    return None


def outlive_signals() -> None:
    """Keep working through Slurm's signals. The hook's children get them as usual."""

    def set_handlers(handler: Any) -> None:
        for number in SLURM_SIGNALS:
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SLURM_SIGNALS)

    set_handlers(lambda number, _: signalled.append(number))
    # Blocked during a fork, so that a signal which comes at once finds the default handler.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, SLURM_SIGNALS),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, SLURM_SIGNALS),
        after_in_child=lambda: set_handlers(signal.SIG_DFL),
    )


if __name__ == "__main__":
    outlive_signals()
    machine.lower_priority()
    _serve(Connection(int(sys.argv[1])), *sys.argv[2:])
