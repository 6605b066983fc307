"""Turns a hook that is given as a callable into the source of a hook file, which holds its pickle."""

import base64
import collections
import dis
import functools
import io
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle

from hpcbatch.spec.plan import checksum

FINGERPRINT_LINE = b"# fingerprint: "
_SOURCE = """\
{fingerprint}
# hpcbatch wrote this file for the callable {name}.
import base64
import pickle
import sys

if sys.version_info[:2] != {version}:
    raise RuntimeError("it was saved by Python {version[0]}.{version[1]}, and needs that version. Put it in a file")
sys.path += {folders!r}
function = pickle.loads(base64.b64decode({pickled!r}))
"""
_CACHED = type(functools.cache(id))
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_PLAIN = (str, int, float, complex, bool, types.NoneType, types.EllipsisType)
# Python and cloudpickle keep these in a class. They differ between processes, or say nothing about its behaviour.
_BOOKKEEPING = {"__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl"}


def as_source(function: Callable[..., Any]) -> tuple[bytes, list[Path]]:
    """Also return the files of the user's own modules, which the pickle names and does not hold."""
    _Pickler(pickled := io.BytesIO(), protocol=5).dump(function)
    hasher = _Hasher()
    fingerprint = hasher.digest(function)
    files = {name: Path(str(sys.modules[name].__file__)) for name in sorted(hasher.own_modules)}
    folders = [str(file.parents[name.count(".") + (file.stem == "__init__")]) for name, file in files.items()]
    source = _SOURCE.format(
        fingerprint=FINGERPRINT_LINE.decode() + fingerprint,
        name=getattr(function, "__qualname__", type(function).__qualname__),
        version=tuple(sys.version_info[:2]),
        folders=list(dict.fromkeys(folders)),
        pickled=base64.b64encode(pickled.getbuffer()),
    )
    return source.encode(), list(files.values())


def _reduce_cached(function: Any) -> Any:
    """pickle saves it by name, and no other process can import a notebook."""
    if function.__module__ != "__main__" and "<locals>" not in function.__qualname__:
        return function.__qualname__
    parts = function.cache_parameters(), function.__wrapped__
    return (lambda settings, inner: functools.lru_cache(**settings)(inner)), parts


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table: ClassVar = collections.ChainMap({_CACHED: _reduce_cached}, cloudpickle.Pickler.dispatch_table)


class _Hasher:
    """Hashes the user's own code and the values that it uses.

    A pickle's checksum would not do: it has file names, line numbers and the order of sets, which differ whenever a
    notebook's cell runs again.
    """

    def __init__(self) -> None:
        self.own_modules: set[str] = set()
        self._seen: dict[int, tuple[Any, str]] = {}  # With the object, so that no other gets its id.

    def digest(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if type(value) in (bytes, bytearray):
            return checksum(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "a cycle"
            parts = [self.digest(part) for part in self._parts(value)]
            parts = sorted(parts) if isinstance(value, set | frozenset) else parts
            self._seen[id(value)] = value, checksum(repr([type(value).__name__, parts]).encode())
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Any:
        if type(value) in (list, tuple, set, frozenset):
            return value
        if type(value) is dict:
            return [part for item in value.items() for part in item]
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if isinstance(value, types.ModuleType):
            self._is_own(value.__name__)
            return [value.__name__]
        if isinstance(value, types.FunctionType | type):
            if not (self._is_own(value.__module__) or "<locals>" in value.__qualname__):
                return value.__module__, value.__qualname__
            if isinstance(value, type):
                return value.__bases__, {name: each for name, each in vars(value).items() if name not in _BOOKKEEPING}
            used = {name: value.__globals__[name] for name in _globals_of(value.__code__) if name in value.__globals__}
            return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, used
        if isinstance(value, types.CellType):
            return [] if value == types.CellType() else [value.cell_contents]
        if isinstance(value, _CACHED):
            return [value.__wrapped__]
        reduce = _Pickler.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        return [reduced] if isinstance(reduced, str) else [*reduced[:3], *(list(each or ()) for each in reduced[3:5])]

    def _is_own(self, module: str | None) -> bool:
        """Return whether it is a notebook, a script, or a module that is not installed."""
        file = getattr(sys.modules.get(module or ""), "__file__", None)
        if module == "__main__" or module not in sys.modules:
            return True
        if not file or file.startswith(_INSTALLED) or module.partition(".")[0] == "hpcbatch":
            return False
        self.own_modules.add(module)
        return True


def _globals_of(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_of(constant)
