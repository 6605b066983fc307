"""The values that a callable reads in the user's modules. Another process would get them as the import leaves them."""

import ast
import enum
import os
import sys
import types
from collections import Counter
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
    """Yield the holders' variables that have one of these names, without what `def`, `class` and `import` made."""
    for holder in holders:
        for name, value in sorted(vars(holder).items()):
            is_defined = isinstance(value, type | types.FunctionType) and value.__name__ == name
            is_structure = isinstance(value, types.ModuleType) or isinstance(holder, enum.EnumType)
            is_method = hasattr(type(value), "__get__") and not isinstance(value, types.FunctionType)
            if name in names and not (name.startswith("__") or is_defined or is_structure or is_method):
                yield Value(holder, name, value)


def is_as_written(each: Value) -> bool:
    """Whether the module's file gives this very value, as in `LIMIT = 5`."""
    is_module = isinstance(each.holder, types.ModuleType)
    module = each.holder if is_module else sys.modules[each.holder.__module__]
    try:
        tree = ast.parse(Path(module.__file__ or "").read_bytes())
        stores = Counter(_name_of(node) for node in ast.walk(tree) if isinstance(getattr(node, "ctx", 0), ast.Store))
        classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
        [scope] = [tree] if is_module else [node for node in classes if node.name == each.holder.__qualname__]
        [written] = [node.value for node in scope.body if _assigns(node, each.name)]  # type: ignore[attr-defined]
        return stores[each.name] == 1 and repr(ast.literal_eval(written)) == repr(each.value)
    except (OSError, SyntaxError, ValueError, TypeError):
        return False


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
