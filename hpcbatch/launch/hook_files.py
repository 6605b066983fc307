"""Reads and checks the files of a job's hooks, without running them."""

import ast
import importlib.util
from dataclasses import dataclass
from pathlib import Path

from hpcbatch.errors import JobError, suggest
from hpcbatch.spec.job import HOOKS, Job, locate
from hpcbatch.spec.plan import checksum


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
