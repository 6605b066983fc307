"""Reads and checks the files of a job's hooks, without running them."""

import ast
import contextlib
import importlib.util
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hpcbatch.errors import JobError, suggest
from hpcbatch.spec.job import HOOKS, Job, locate
from hpcbatch.spec.models import model_jobs
from hpcbatch.spec.plan import checksum, file_checksum


@dataclass(frozen=True)
class HookFile:
    path: Path
    function: str
    source: bytes

    def describe(self) -> str:
        return f"{self.function} in a file with checksum {checksum(self.source)}"


def read_hooks(job: Job) -> dict[str, HookFile]:
    hooks = {}
    for key in HOOKS:
        if named := getattr(job, key):
            file, _, function = named.rpartition(":")
            try:
                hooks[key] = HookFile(locate(job, file), function, locate(job, file).read_bytes())
            except OSError as error:
                raise JobError(f"{key}: cannot read {locate(job, file)}: {error.strerror}.") from None
        elif getattr(job, f"{key}_cpus"):
            raise JobError(f"{key}_cpus is set, and the job has no '{key}'. Add the hook, or remove the key.")
    return hooks


def watched_files(job: Job) -> dict[str, str]:
    """Return the checksums of the files that the job names for its settings, and of the modules beside its hooks."""
    jobs = model_jobs(job).values()
    named = [value for each in jobs for value in (each.chat_template, each.tools, each.sampling.json_schema)]
    paths = {locate(job, value) for value in named if isinstance(value, str) and os.path.isfile(locate(job, value))}
    for hook in read_hooks(job).values():
        unread, folders = [hook.path], (hook.path.parent, job.workdir)
        while unread:
            found = set(_imported_files(unread.pop(), folders)) - paths - {hook.path}
            paths |= found
            unread += found
    return {str(path): file_checksum(str(path)) for path in sorted(paths)}


def _imported_files(path: Path, folders: tuple[Path, ...]) -> Iterator[Path]:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            names = [package, *(f"{package}.{alias.name}".lstrip(".") for alias in node.names)]
            for folder, name in itertools.product(path.parents[level - 1 : level] if level else folders, names):
                stem = folder / name.replace(".", "/")
                yield from filter(Path.is_file, [Path(f"{stem}.py"), stem / "__init__.py"] if name else [])


def check_hook(job: Job, key: str, hook: HookFile, sees_packages: bool) -> None:
    try:
        module = ast.parse(hook.source)
    except (SyntaxError, ValueError) as error:
        raise JobError(f"{key}: {hook.path} is not valid Python: {error}.") from None
    nodes = list(ast.walk(module))
    kind, adjective = (ast.AsyncFunctionDef, "async") if key == "program" else (ast.FunctionDef, "plain")
    functions = [getattr(node, "name", "") for node in nodes if isinstance(node, kind)]
    assigned = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    imported = [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
    if hook.function not in functions + assigned + imported and "*" not in imported:
        raise JobError(
            f"{key}: {hook.path} has no {adjective} function '{hook.function}'. {suggest(hook.function, functions)}"
        )
    if b"sys.path" in hook.source or "PYTHONPATH" in job.env or not sees_packages:
        return
    for node in module.body:
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in [node.module or ""] if isinstance(node, ast.ImportFrom) and not node.level else names:
            package = name.partition(".")[0]
            beside = (
                folder / each for folder in (hook.path.parent, job.workdir) for each in (package, f"{package}.py")
            )
            if importlib.util.find_spec(package) is None and not any(path.exists() for path in beside):
                raise JobError(f"{key}: {hook.path} imports {package}, which is not installed. Install it.")
