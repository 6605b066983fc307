"""Turns a hook that is given as a callable into the source of a hook file, which holds its pickle."""

import base64
import collections
import contextlib
import dis
import functools
import importlib.util
import io
import operator
import random
import re
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
import msgspec
from msgspec import Struct

from hpcbatch.host.user_code import is_own
from hpcbatch.launch.code.module_values import Value, is_as_written, is_left_to_the_import, refuse_stale, values_in
from hpcbatch.masking import is_a_credential, secret_variables
from hpcbatch.spec.plan import checksum

FINGERPRINT_LINE = b"# fingerprint: "
ABOUT_LINE = b"# about: "
_SOURCE = """\
{fingerprint}
{about}
# hpcbatch wrote this file for the callable {name}.
import base64
import contextlib
import io
import os
import pickle
import sys

if sys.version_info[:2] != {version}:
    raise RuntimeError("it was saved by Python {version[0]}.{version[1]}, and needs that version. Put it in a file")
sys.path += {folders!r}


class Unpickler(pickle.Unpickler):
    def persistent_load(self, pieces):
        return "".join(os.environ[piece] if position % 2 else piece for position, piece in enumerate(pieces))


function, values = Unpickler(io.BytesIO(base64.b64decode({pickled!r}))).load()
for holder, name, value in values:
    with contextlib.suppress(Exception):  # An equal object stays, since other objects may refer to it.
        if pickle.dumps(getattr(holder, name)) == pickle.dumps(value):
            continue
    setattr(holder, name, value)
"""
_CACHED = type(functools.cache(id))
_PLAIN = (str, int, float, complex, bool, types.NoneType, types.EllipsisType)
# Python, cloudpickle and pydantic keep these in a class. They differ between processes, or follow from the rest.
_BOOKKEEPING = re.compile(r"__(dict|weakref|firstlineno|slotnames|signature|pydantic_(?!fields__)\w+)__|_abc_impl")


class About(Struct, frozen=True):
    """What can be known of a callable without unpickling it."""

    modules: list[str] = []  # the files of the user's own modules that it uses
    folders: list[str] = []  # where those are found
    variables: list[str] = []  # It holds their names in place of their secret values.
    holds_values: bool = True  # False: importing its module gives all of it.


def as_source(function: Callable[..., Any], has_old_rules: bool = False) -> bytes:
    """A run that began before format 3 knows its callable by a fingerprint of fewer values."""
    credentials = {name: value for name, value in secret_variables().items() if is_a_credential(name, value)}
    secrets = _Secrets({} if has_old_rules else credentials)
    _dumps(function, secrets)  # For its error, which is clearer than the hasher's.
    hasher = _Hasher(secrets)
    digest = hasher.digest(function)
    fingerprint = hasher.digest([digest, hasher.plain_settings()])
    sent = [each for each in hasher.module_values() if not is_as_written(each)]
    if not has_old_rules:
        fingerprint = hasher.digest([fingerprint, [each[1:] for each in sent]])
    for each in hasher.imported:
        if isinstance(each, types.FunctionType):
            refuse_stale(each)
    pickled, files = _dumps((function, [*map(tuple, sent)]), secrets), dict(sorted(hasher.own_modules.items()))
    roots = (str(file.parents[name.count(".") + (file.stem == "__init__")]) for name, file in files.items())
    about = About(
        modules=list(map(str, files.values())),
        folders=list(dict.fromkeys(roots)),
        variables=sorted(secrets.used),
        holds_values=bool(sent) or not _is_importable(function),
    )
    return _SOURCE.format(
        fingerprint=FINGERPRINT_LINE.decode() + fingerprint,
        about=(ABOUT_LINE + msgspec.json.encode(about)).decode(),
        name=getattr(function, "__qualname__", type(function).__qualname__),
        version=tuple(sys.version_info[:2]),
        folders=about.folders,
        pickled=base64.b64encode(pickled),
    ).encode()


def about(source: bytes) -> About | None:
    """Return None for a hook file that the user wrote."""
    if not source.startswith(FINGERPRINT_LINE):
        return None
    line = source.split(b"\n", 2)[1]
    return msgspec.json.decode(line.removeprefix(ABOUT_LINE), type=About) if line.startswith(ABOUT_LINE) else About()


class _Secrets:
    """A key that came from the environment is saved as its variable's name, and read again where the hook runs."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._names = {value: name for name, value in sorted(variables.items(), reverse=True)}
        self._pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self._names, key=len, reverse=True)))})")
        self.used: set[str] = set()

    def pieces(self, value: Any) -> tuple[str, ...] | None:
        """Return plain text and variables' names by turns, if this is text with a secret in it."""
        if not (type(value) is str and self._names and len(pieces := self._pattern.split(value)) > 1):
            return None
        pieces[1::2] = [self._names[secret] for secret in pieces[1::2]]
        self.used.update(pieces[1::2])
        return tuple(pieces)


def _dumps(value: Any, secrets: _Secrets) -> bytes:
    class Pickler(_Pickler):
        persistent_id = staticmethod(secrets.pieces)

    Pickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def _is_importable(value: Any) -> bool:
    """Whether a pickle holds only its name."""
    with contextlib.suppress(KeyError, AttributeError):
        found = operator.attrgetter(value.__qualname__)(sys.modules[value.__module__])
        return found is value and value.__module__ != "__main__"
    return False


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

    def __init__(self, secrets: _Secrets) -> None:
        self._secrets = secrets
        self.own_modules: dict[str, Path] = {}
        self.imported: list[Any] = []  # the functions and classes of those modules
        self._names: set[str] = set()  # the globals and attributes that the code names
        self._imports: set[str] = set()  # the modules that the code imports as it runs
        self._held: set[str] = set()  # the modules that the pickle names
        self._seen: dict[int, tuple[Any, str]] = {}  # With the object, so that no other gets its id.

    def digest(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(self._secrets.pieces(value) or value)
        if type(value) in (bytes, bytearray):
            return checksum(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "a cycle"
            parts = [self.digest(part) for part in self._parts(value)]
            parts = sorted(parts) if isinstance(value, set | frozenset) else parts
            self._seen[id(value)] = value, checksum(repr([type(value).__name__, parts]).encode())
        return self._seen[id(value)][1]

    def module_values(self) -> list[Value]:
        """Return what the code may read in the user's modules and their classes. It may have been set at run time."""
        found: dict[tuple[int, str], Value | None] = {}
        while True:  # A value may hold more code.
            for name in self._imports & sys.modules.keys():
                self._is_own(name)
            holders = [*(sys.modules[name] for name in sorted(self.own_modules.keys() & self._held)), *self.imported]
            new = [each for each in values_in(holders, self._names) if (id(each.holder), each.name) not in found]
            if not new:
                return [each for each in found.values() if each]
            for each in new:
                found[id(each.holder), each.name] = None
                self.digest(each.value)
                with contextlib.suppress(Exception):  # The import makes a client or a lock again.
                    if not is_left_to_the_import(each):
                        _dumps(each.value, self._secrets)
                        found[id(each.holder), each.name] = each

    def plain_settings(self) -> dict[str, dict[str, Any]]:
        """Return the modules' plain values. The fingerprints in older run folders cover only those."""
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
                self._imports |= {name, name.partition(".")[0]}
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
            if _is_importable(value):
                self.imported.append(value)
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
        try:
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # It lies in a module, whose import makes it again.
            return []
        return [reduced] if isinstance(reduced, str) else [*reduced[:3], *(list(each or ()) for each in reduced[3:5])]

    def _is_own(self, module: str | None) -> bool:
        """Return whether it is a notebook, a script, or a module that is not installed."""
        if module == "__main__" or module not in sys.modules:
            return True
        self._held.add(module)
        return self._note_module(module, getattr(sys.modules[module], "__file__", None))

    def _note_module(self, name: str, file: str | None) -> bool:
        if not (file and is_own(file)):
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
