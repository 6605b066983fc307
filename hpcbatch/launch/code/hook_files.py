"""Reads and checks the files of a job's hooks, without running them."""

import ast
import importlib.util
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcbatch.errors import JobError, describe, suggest
from hpcbatch.launch.code.callables import FINGERPRINT_LINE, About, about, as_source
from hpcbatch.spec.job import HOOKS, Job, locate
from hpcbatch.spec.plan import checksum


@dataclass(frozen=True)
class HookFile:
    path: Path  # A callable's does not exist.
    function: str
    source: bytes

    @property
    def about(self) -> About:
        return about(self.source) or About(holds_values=False)

    def describe(self) -> str:
        if self.source.startswith(FINGERPRINT_LINE):
            return f"{self.function} with the fingerprint {self.source.split(maxsplit=3)[2].decode()}"
        return f"{self.function} in a file with checksum {checksum(self.source)}"


def read_hooks(job: Job, has_old_rules: bool = False) -> dict[str, HookFile]:
    hooks = {}
    for key in HOOKS:
        if callable(named := getattr(job, key)):
            hooks[key] = _from_a_callable(job, key, named, has_old_rules)
        elif named:
            file, _, function = named.rpartition(":")
            try:
                hooks[key] = HookFile(locate(job, file), function, locate(job, file).read_bytes())
            except OSError as error:
                raise JobError(f"{key}: cannot read {locate(job, file)}: {error.strerror}.") from None
        elif getattr(job, f"{key}_cpus"):
            raise JobError(f"{key}_cpus is set, and the job has no '{key}'. Add the hook, or remove the key.")
    return hooks


def _from_a_callable(job: Job, key: str, function: Callable[..., Any], has_old_rules: bool) -> HookFile:
    if key != "program" and inspect.iscoroutinefunction(function):
        raise JobError(f"{key}: a hook is a plain function, and this one is async. Remove `async`, or use `program`.")
    try:
        return HookFile(job.workdir / f"<{key}>.py", "function", as_source(function, has_old_rules))
    except JobError:
        raise
    except Exception as error:  # Pickling runs the objects' own code.
        raise JobError(
            f"{key}: the function runs in other processes, and it uses a value that cannot be sent there: "
            f"{describe(error)}. Create that value inside the function, or in a helper with @functools.cache."
        ) from None


def require_variables(job: Job, key: str, hook: HookFile) -> None:
    if unset := [name for name in hook.about.variables if name not in os.environ | job.env]:
        raise JobError(f"{key}: the function uses the key in ${unset[0]}, which is not saved with the run. Export it.")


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
