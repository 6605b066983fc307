"""Finds the user's own modules that the job's code imports by name."""

import ast
import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from hpcbatch.engines.registry import engine_class
from hpcbatch.host.user_code import Sources, is_own
from hpcbatch.launch.code.hook_files import HookFile
from hpcbatch.spec.job import ENGINE_CODE, Job, job_variables, own_engines


def read_modules(job: Job, hooks: Mapping[str, HookFile]) -> dict[str, Sources]:
    """Return the modules of each hook, of the program, and of the user's own engines."""
    search_path = (os.environ | job_variables(job)).get("PYTHONPATH", "").split(":")
    folders = [job.workdir, *(job.workdir / each for each in search_path if each)]
    found: dict[str, Sources] = {}
    for key, hook in hooks.items():
        own = [hook.path.parent, *folders, *map(Path, hook.about.folders)]
        found[key] = _with_imports([*map(Path, hook.about.modules), *_imported_files(hook.path, hook.source, own)], own)
    if names := own_engines(job):
        found[ENGINE_CODE] = _with_imports([file for name in names for file in _engine_files(job, name)], folders)
        if "program" in found:  # Its processes import the engine too.
            found["program"] = {**found["program"], **found[ENGINE_CODE]}
    return found


def _engine_files(job: Job, name: str) -> Iterator[Path]:
    """The engine's own module counts even if it is installed."""
    engine_class(name, job.workdir)
    module = name.partition(":")[0]
    yield from _files_of(module, job.workdir)
    if (file := getattr(sys.modules[module], "__file__", None) or "").endswith(".py"):
        yield Path(file)


def _with_imports(files: Iterable[Path], folders: list[Path]) -> Sources:
    sources, unread = dict[Path, bytes](), list(files)
    while unread:
        with contextlib.suppress(FileNotFoundError):
            if (path := Path(os.path.abspath(unread.pop()))) not in sources and path.suffix == ".py":
                sources[path] = path.read_bytes()
                unread += _imported_files(path, sources[path], folders)
    return sources


def _imported_files(path: Path, source: bytes, folders: list[Path]) -> Iterator[Path]:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
                names = [f"{package}.{alias.name}".lstrip(".") for alias in node.names]
                for folder, name in itertools.product(path.parents[level - 1 : level] if level else folders, names):
                    yield from (file for file in _files_of(name, folder) if is_own(os.path.abspath(file)))


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """Importing a.b runs a/__init__.py too."""
    for stem in itertools.islice(itertools.accumulate(module.split("."), Path.joinpath, initial=folder), 1, None):
        yield from filter(os.path.isfile, [Path(f"{stem}.py"), stem / "__init__.py"])
