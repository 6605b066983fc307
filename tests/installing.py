"""Copies of hpcbatch and container images, as a user would have them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT

SYSTEM_PYTHON = Path("/usr/bin/python3")  # Any user can run it, unlike one in root's home.
APPTAINER = shutil.which("apptainer", path=f"{os.environ['PATH']}:/opt/hpcbatch-apptainer/bin")


def install_copy(place, python, from_git=False):
    """Returns a new environment with the base install. The source is gone afterwards."""
    uv = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    copy = place / "source"
    shutil.copytree(ROOT / "hpcbatch", copy / "hpcbatch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)

    def call(*command):
        subprocess.run(command, cwd=copy, check=True)

    if from_git:
        call("git", "init", "--quiet")
        call("git", "add", ".")
        call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--quiet", "-m", "Copy")
        requirement = f"git+file://{copy}"
    else:
        call(uv, "build", "--quiet", "--wheel", "--out-dir", place)
        [requirement] = place.glob("*.whl")
    call(uv, "venv", "--quiet", "--python", python, place / "env")
    pins = ["--constraint", ROOT / "scripts/constraints.txt"]
    call(uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", place / "env", *pins, requirement)
    shutil.rmtree(copy)
    assert not list(place.glob("env/lib/*/site-packages/torch")), "the base install needs no PyTorch"
    return place / "env"


def build_image(root):
    """A folder with the system's Python, pip, a shell and a module `in_image`, and no Slurm or Ray."""
    import pip

    python = SYSTEM_PYTHON.resolve()
    for folder in ("usr/bin", "usr/lib", "usr/lib64", "etc", "tmp", "var/tmp", "proc", "sys", "dev"):
        (root / folder).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group", "hosts", "resolv.conf"):
        (root / "etc" / name).touch()
    library = Path("/usr/lib", python.name)
    shutil.copytree(library, root / f"usr/lib/{python.name}", ignore=shutil.ignore_patterns("test", "config-*"))
    packages = root / f"usr/local/lib/{python.name}/dist-packages"
    shutil.copytree(Path(pip.__file__).parent, packages / "pip")
    (packages / "in_image.py").touch()
    programs = [python, *map(Path, ("/bin/sh", "/bin/bash", "/usr/bin/env", "/usr/bin/basename"))]
    listing = subprocess.run(
        ["ldd", *programs, "/usr/bin/apt-get", *library.glob("lib-dynload/*.so")], capture_output=True, text=True
    )
    needed = {Path(path) for path in re.findall(r"(/\S+) \(0x", listing.stdout)}
    [libc] = {path.parent for path in needed if path.name == "libc.so.6"}
    for path in {
        *programs,
        *needed,
        *(libc / name for name in ("librt.so.1", "libdl.so.2", "libpthread.so.0", "libutil.so.1")),
    }:
        (target := root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    (root / "usr/bin/python3").symlink_to(python.name)
    return root


def pack_image(folder, file):
    env = os.environ | {"PATH": f"{Path(APPTAINER).parent}:{os.environ['PATH']}"}
    subprocess.run([APPTAINER, "--quiet", "build", file, folder], check=True, env=env)
    return file
