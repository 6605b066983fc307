"""Checks that the nodes have the job's packages, as far as the login node can tell."""

import importlib.util
import os
import subprocess
import sys

from hpcbatch.container import runtime as container
from hpcbatch.errors import JobError
from hpcbatch.spec.job import Resources

_OUR_NEEDS = ["ray", "msgspec", "submitit", "pyarrow", "tenacity", "xxhash"]
_ASK_THE_NODES = "`hpcbatch doctor --nodes 1` asks a node."
_PROBE = "import sys, importlib.util as u; print('lacks', *(n for n in sys.argv[1:] if not u.find_spec(n)))"


def check_software(resources: Resources, engine: str, packages: list[str]) -> list[str]:
    """Return notes on what it could not see."""
    if resources.container.image:
        return _check_image(resources, engine, packages)
    python = resources.node.python
    if python and not resources.node.setup:
        if os.path.isabs(python) and not os.path.lexists(python):
            raise JobError(f"node.python: there is no {python}. Name the Python that has hpcbatch on the nodes.")
        missing = _missing([python, "-P"], ["hpcbatch", *packages])
    elif python:
        missing = None
    else:
        missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if missing is None or (missing and resources.node.setup):
        return [f"The nodes' packages cannot be seen from here. {_ASK_THE_NODES}"]
    if missing == ["hpcbatch", *missing[1:]]:
        raise JobError(f"node.python: {python} does not have hpcbatch. Install the same version there.")
    if missing:
        raise JobError(
            f"The {engine} engine needs the package {missing[0]}, which is not installed for "
            f"{python or sys.executable}. Install hpcbatch with its extra, as in pip install '.[{engine}]', "
            "or choose another engine with --engine."
        )
    return []


def _check_image(resources: Resources, engine: str, packages: list[str]) -> list[str]:
    settings = resources.container
    image = str(settings.image)
    if (os.path.isabs(image) or image.endswith((".sif", ".sqsh"))) and not os.path.exists(image):
        raise JobError(f"container.image: there is no {image}. Name an image that the nodes can read.")
    for source in (bind.partition(":")[0] for bind in settings.binds):
        if not os.path.isabs(source):
            raise JobError(f"container.binds: there is no {source}. Write each as /folder, or /outside:/inside.")
    notes = []
    if not os.path.exists(image):
        notes.append(f"Each node will pull {image}. Without a network there, pull it into a file first.")
    missing = None
    if settings.runtime != "pyxis" and not notes and container.runtime_program(resources):
        python = container.command(resources, [container.python_inside(resources), "-s"], [])
        missing = _missing(python, packages + _OUR_NEEDS)
    if missing is None:
        first = "" if container.is_extended(resources) else "If it lacks Ray, first: hpcbatch extend-image. "
        return [*notes, f"The image's packages cannot be seen from here. {first}{_ASK_THE_NODES}"]
    if missing and missing[0] in packages:
        raise JobError(
            f"The {engine} engine needs the package {missing[0]}, and {settings.python} in {image} does not have it. "
            "Choose another image, or set container.python."
        )
    if missing:
        raise JobError(f"The image lacks {', '.join(missing)}. Add them beside it, once: hpcbatch extend-image")
    return []


def _missing(python: list[str], packages: list[str]) -> list[str] | None:
    """Return None if that Python does not run here."""
    try:
        command = [*python, "-c", _PROBE, *packages]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.rpartition("lacks")[2].split() if result.returncode == 0 else None
