"""Adds what hpcbatch needs beside a read-only image, in a virtual environment that also sees the image's packages."""

import importlib.metadata
import os
import subprocess
from pathlib import Path

from hpcbatch.container import runtime as container
from hpcbatch.errors import HpcbatchError, JobError, log
from hpcbatch.spec.job import Resources, job_variables

_SCRIPT = Path(__file__).with_name("install.py")


def extend_image(resources: Resources) -> Path:
    settings, folder = resources.container, container.packages_folder(resources)
    if not settings.image:
        raise JobError("There is no image to extend. Set container.image in the site profile, or in the job file.")
    if not container.runtime_program(resources):
        raise JobError(f"{settings.runtime} was not found. Load its module first, or correct container.runtime.")
    if folder.is_dir() and any(folder.iterdir()) and not (folder / "beside-an-image").exists():
        raise JobError(f"container.packages: {folder} holds other files. Choose a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "beside-an-image").write_text(f"{settings.image}\n")
    (folder / "complete").unlink(missing_ok=True)
    needs = [each for each in importlib.metadata.requires("hpcbatch") or () if "extra ==" not in each]
    log.info("Installing what %s lacks into %s.", settings.image, folder)
    inside = [settings.python, "-s", "-c", _SCRIPT.read_text(), str(folder), *needs]
    env = os.environ | job_variables(resources) | {"PYTHONNOUSERSITE": "1"}
    if subprocess.run(container.command(resources, inside, []), stdin=subprocess.DEVNULL, env=env).returncode:
        raise HpcbatchError(
            "The image could not be extended, for the reason above. This step needs a package index: set pip's "
            "variables in your shell, or in the site profile's env."
        )
    (folder / "complete").touch()
    return folder
