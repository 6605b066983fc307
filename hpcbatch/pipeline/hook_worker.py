"""The process that runs a user's hook, so that a hook which crashes, hangs or leaks costs only its row."""

import contextlib
import datetime
import decimal
import io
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

from hpcbatch.cluster import machine
from hpcbatch.cluster.keeper import SHIELDED_SIGNALS
from hpcbatch.errors import describe

_KEPT_TYPES = (bytes, datetime.datetime, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)


def _load(copy: Path, home: Path, name: str) -> Callable[[Any], Any]:
    """Runs the copy as if it lay at home."""
    module = sys.modules["hpcbatch_hook"] = types.ModuleType("hpcbatch_hook")
    module.__file__ = str(home)
    sys.path[:0] = [str(home.parent), str(Path.cwd())]
    exec(compile(copy.read_bytes(), copy, "exec"), module.__dict__)
    function: Callable[[Any], Any] = getattr(module, name)
    return function


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and PyTorch
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    if type(value).__module__.startswith("PIL."):
        value.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()
    raise TypeError(f"a row cannot hold a {type(value).__name__}")


def _call(function: Callable[[Any], Any], packed: bytes) -> Any:
    """What the hook changed and dropped. None if it returned that, and text if it failed."""
    try:
        if (result := function(pickle.loads(packed))) is None:
            return None
        if not isinstance(result, dict) or not all(isinstance(key, str) for key in result):
            return f"it must return the row, as a dict with text for keys, not {result!r:.80}"
        "".join(result).encode()  # A key with half of a surrogate pair cannot name a column.
        before = pickle.loads(packed)
        changed = {key: value for key, value in result.items() if key not in before or not _is_same(before[key], value)}
        plain = msgspec.to_builtins(changed, builtin_types=_KEPT_TYPES, enc_hook=_plain, str_keys=True)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == sys.argv[2]]
        return describe(error) + (f" (line {frames[-1].lineno} of the hook's file)" if frames else "")
    return plain, [key for key in before if key not in result]


def _is_same(old: Any, new: Any) -> bool:
    """By their spelling, since 1 equals True, and NaN does not equal itself."""
    return type(old) is type(new) and bool(old == new if isinstance(old, str | bytes) else repr(old) == repr(new))


def _serve(connection: Connection, copy: str, home: str, name: str) -> None:
    try:
        function = _load(Path(copy), Path(home), name)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return connection.send(describe(error))
    connection.send(None)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send(_call(function, connection.recv_bytes()))
    return None


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED_SIGNALS)
    machine.lower_priority()
    _serve(Connection(int(sys.argv[1])), *sys.argv[2:])
