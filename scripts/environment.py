"""Builds .venv for the other scripts, with nothing but Python."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = ROOT / ".venv" / "bin"
_UV = "uv==0.13.15"


def call(*command: str | Path) -> None:
    """Runs the command in the checkout, with .venv first on the path. Its failure ends the script."""
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ.get('PATH', '')}"}
    if code := subprocess.call(command, cwd=ROOT, env=env):
        sys.exit(code)


def install(*requirements: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("hpcbatch needs Python 3.11 or later.")
    if not (BIN / "uv").exists():
        venv.create(BIN.parent, with_pip=True, symlinks=True)
        call(BIN / "python", "-m", "pip", "install", "--quiet", _UV)
        print("Installing into .venv. This fetches about 3 GB, most of it PyTorch.", flush=True)
    pins = ["--constraint", "scripts/constraints.txt", "--override", "scripts/overrides.txt"]
    _uv_install(BIN / "python", *pins, *requirements)
    call(BIN / "python", "-m", "compileall", "-q", "hpcbatch")  # uv does not compile an editable package.


def install_official_vllm(which: str) -> None:
    """Install hpcbatch as its users do, with the newest or the oldest supported vLLM. Call `install` first."""
    folder = ROOT / ".venvs" / f"vllm-{which}"
    if not folder.exists():
        venv.create(folder, symlinks=True)
        print(f"Installing the {which} vLLM into {folder.relative_to(ROOT)}. This takes 9 GB.", flush=True)
    _uv_install(folder / "bin/python", "--constraint", f"scripts/vllm-{which}.txt", "--editable", ".[vllm]")


def _uv_install(python: Path, *arguments: str) -> None:
    # Compiled now: every Ray worker would otherwise do it again where bytecode is not written.
    call(BIN / "uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *arguments)
