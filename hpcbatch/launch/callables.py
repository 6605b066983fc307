"""Turns a hook that is given as a callable into the source of a hook file, which holds its pickle."""

import base64
import collections
import contextlib
import dis
import functools
import importlib.util
import io
import random
import re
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
import importlib
import pickle
import sys

if sys.version_info[:2] != {version}:
    raise RuntimeError("it was saved by Python {version[0]}.{version[1]}, and needs that version. Put it in a file")
sys.path += {folders!r}
function, settings = pickle.loads(base64.b64decode({pickled!r}))
for module, values in settings.items():
    vars(importlib.import_module(module)).update(values)
"""
_CACHED = type(functools.cache(id))
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_PLAIN = (str, int, float, complex, bool, types.NoneType, types.EllipsisType)
# Python, cloudpickle and pydantic keep these in a class. They differ between processes, or follow from the rest.
_BOOKKEEPING = re.compile(r"__(dict|weakref|firstlineno|slotnames|signature|pydantic_(?!fields__)\w+)__|_abc_impl")


def as_source(function: Callable[..., Any]) -> tuple[bytes, list[Path]]:
    """Also return the files of the user's own modules, which the pickle names and does not hold."""
    _dumps(function)  # For its error, which is clearer than the hasher's.
    hasher = _Hasher()
    digest, settings = hasher.digest(function), hasher.module_settings()
    fingerprint, files = hasher.digest([digest, settings]), dict(sorted(hasher.own_modules.items()))
    folders = [str(file.parents[name.count(".") + (file.stem == "__init__")]) for name, file in files.items()]
    source = _SOURCE.format(
        fingerprint=FINGERPRINT_LINE.decode() + fingerprint,
        name=getattr(function, "__qualname__", type(function).__qualname__),
        version=tuple(sys.version_info[:2]),
        folders=list(dict.fromkeys(folders)),
        pickled=base64.b64encode(_dumps((function, settings))),
    )
    return source.encode(), list(files.values())


def _dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def _reduce_generator(generator: random.Random) -> Any:
    """With a copy of the one behind `random.choice`, every process would draw the same numbers."""
    if generator is vars(random)["_inst"]:
        return getattr, (random, "_inst")
    return generator.__reduce__()


def _reduce_cached(function: Any) -> Any:
    """pickle saves it by name, and no other process can import a notebook."""
    if function.__module__ != "__main__" and "<locals>" not in function.__qualname__:
        return function.__qualname__
    parts = function.cache_parameters(), function.__wrapped__
    return (lambda settings, inner: functools.lru_cache(**settings)(inner)), parts


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table: ClassVar = collections.ChainMap(
        {_CACHED: _reduce_cached, random.Random: _reduce_generator}, cloudpickle.Pickler.dispatch_table
    )


class _Hasher:
    """Hashes the user's own code and the values that it uses.

    A pickle's checksum would not do: it has file names, line numbers and the order of sets, which differ whenever a
    notebook's cell runs again.
    """

    def __init__(self) -> None:
        self.own_modules: dict[str, Path] = {}
        self._names: set[str] = set()  # the globals and attributes that the code names
        self._held: set[str] = set()  # the modules that the pickle names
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

    def module_settings(self) -> dict[str, dict[str, Any]]:
        """Return the plain values that the code may read in the user's modules, which may have been set at run time."""
        names = sorted(name for name in self._names if not name.startswith("__"))
        modules = {name: vars(sys.modules[name]) for name in sorted(self.own_modules.keys() & self._held)}
        found = {
            key: {name: own[name] for name in names if name in own and _is_plain(own[name])}
            for key, own in modules.items()
        }
        return {module: values for module, values in found.items() if values}

    def _parts(self, value: Any) -> Any:
        if type(value) in (list, tuple, set, frozenset):
            return value
        if type(value) is dict:
            return [part for item in value.items() for part in item]
        if isinstance(value, types.CodeType):
            self._names.update(value.co_names)
            for name in (each.argval for each in dis.get_instructions(value) if each.opname == "IMPORT_NAME"):
                with contextlib.suppress(ImportError, ValueError):
                    spec = importlib.util.find_spec(package := name.partition(".")[0])
                    self._note_module(package, spec.origin if spec and spec.has_location else None)
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if isinstance(value, types.ModuleType):
            self._is_own(value.__name__)
            return [value.__name__]
        if isinstance(value, types.FunctionType | type):
            if not (self._is_own(value.__module__) or "<locals>" in value.__qualname__):
                return value.__module__, value.__qualname__
            if isinstance(value, type):
                return value.__bases__, {
                    name: each for name, each in vars(value).items() if not _BOOKKEEPING.fullmatch(name)
                }
            used = {name: value.__globals__[name] for name in _globals_of(value.__code__) if name in value.__globals__}
            about = value.__name__, value.__doc__, value.__annotations__, value.__dict__
            return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, used, about
        if isinstance(value, types.CellType):
            return [] if value == types.CellType() else [value.cell_contents]
        if isinstance(value, _CACHED):
            return [value.__wrapped__]
        reduce = _Pickler.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        return [reduced] if isinstance(reduced, str) else [*reduced[:3], *(list(each or ()) for each in reduced[3:5])]

    def _is_own(self, module: str | None) -> bool:
        """Return whether it is a notebook, a script, or a module that is not installed."""
        if module == "__main__" or module not in sys.modules:
            return True
        self._held.add(module)
        return self._note_module(module, getattr(sys.modules[module], "__file__", None))

    def _note_module(self, name: str, file: str | None) -> bool:
        if not file or file.startswith(_INSTALLED) or name.partition(".")[0] == "hpcbatch":
            return False
        self.own_modules[name] = Path(file)
        return True


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in _PLAIN


def _globals_of(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_of(constant)
