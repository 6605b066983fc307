"""Reads an engine's source, since importing the engine needs a GPU node."""

import ast
import importlib.util
from pathlib import Path

from hpcbatch.spec.job import Job
from hpcbatch.spec.site import uses_other_python


def engine_source(job: Job, file: str) -> ast.Module:
    """Return an empty module if the nodes may have another release."""
    spec = None if uses_other_python(job) else importlib.util.find_spec(job.engine.name)
    path = Path(spec.origin).parent / file if spec and spec.origin else None
    return ast.parse(path.read_bytes() if path and path.exists() else "")
