"""The values that a callable reads in the user's modules. Another process would get them as the import leaves them."""

import ast
import enum
import importlib.util
import inspect
import os
import random
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from hpcbatch.errors import JobError


class Value(NamedTuple):
    holder: Any  # a module, or a class or function of one
    name: str
    value: Any


def values_in(holders: Iterable[Any], names: Collection[str]) -> Iterator[Value]:
    """Yield the holders' variables that have one of these names."""
    for holder in holders:
        for name, value in sorted(vars(holder).items()):
            if name in names and not name.startswith("__"):
                yield Value(holder, name, value)


def is_left_to_the_import(each: Value) -> bool:
    """Whether it is what `def`, `class` or `import` made. So is a random generator, or all rows would draw alike."""
    holder, name, value = each
    if isinstance(value, type | types.FunctionType):
        is_in_a_module = isinstance(holder, types.ModuleType)
        home = (holder.__name__, name) if is_in_a_module else (holder.__module__, f"{holder.__qualname__}.{name}")
        return (value.__module__, value.__qualname__) == home
    is_a_generator = isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random")
    is_a_method = hasattr(type(value), "__get__")
    return is_a_generator or is_a_method or isinstance(value, types.ModuleType) or isinstance(holder, enum.EnumType)


def is_as_written(each: Value) -> bool:
    """Whether the module's file gives this very value, as in `LIMIT = 5` or `from json import loads`."""
    is_module = isinstance(each.holder, types.ModuleType)
    module = each.holder if is_module else sys.modules[each.holder.__module__]
    try:
        nodes = list(ast.walk(tree := ast.parse(Path(module.__file__ or "").read_bytes())))
        stores = sum(_name_of(node) == each.name for node in nodes if isinstance(getattr(node, "ctx", 0), ast.Store))
        if is_module and inspect.isroutine(each.value) | inspect.isclass(each.value) and not stores:
            return any(_imports(node, each) for node in nodes if isinstance(node, ast.ImportFrom))
        classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
        [scope] = [tree] if is_module else [node for node in classes if node.name == each.holder.__qualname__]
        [written] = [node.value for node in scope.body if _assigns(node, each.name)]  # type: ignore[attr-defined]
        return stores == 1 and repr(ast.literal_eval(written)) == repr(each.value)
    except (OSError, SyntaxError, ValueError, TypeError, ImportError):
        return False


def _imports(node: ast.ImportFrom, each: Value) -> bool:
    source = sys.modules.get(
        importlib.util.resolve_name("." * node.level + (node.module or ""), each.holder.__package__)
    )
    names = (alias.name for alias in node.names if (alias.asname or alias.name) == each.name)
    return any(getattr(source, name, None) is each.value for name in names)


def _name_of(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _assigns(node: ast.stmt, name: str) -> bool:
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return name in map(_name_of, targets)


def refuse_stale(function: types.FunctionType) -> None:
    """The job would import the new code, and get the values of the old."""
    code, file = function.__code__, function.__globals__.get("__file__", "")
    if code.co_filename != file or not os.path.exists(file) or os.path.getmtime(file) < psutil.Process().create_time():
        return
    if _without_lines(code) not in map(_without_lines, _code_in(compile(Path(file).read_bytes(), file, "exec"))):
        raise JobError(
            f"{file} was edited after this program imported it. Import it again with importlib.reload, or restart."
        )


def _code_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _code_in(inner)


def _without_lines(code: types.CodeType) -> object:
    constants = [_without_lines(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    return code.co_qualname, code.co_code, code.co_names, constants
