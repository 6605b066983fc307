"""Runs on an image's own Python, which has nothing of ours. Its arguments are a folder and requirements."""

import importlib.util
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

if __name__ == "__main__":
    folder, *needs = sys.argv[1:]
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("The image's Python is older than 3.11. Choose a newer image, or set container.python.")
    # The image may have been replaced, and what was added for the old one would shadow the new one's own.
    for stale in ("lib", "bin"):
        shutil.rmtree(Path(folder, stale), ignore_errors=True)
    venv.create(folder, symlinks=True)
    # --system-site-packages would miss an image whose Python is itself a virtual environment.
    own = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (own / "image.pth").write_text("".join(f"import site; site.addsitedir({p!r})\n" for p in site.getsitepackages()))
    python = f"{folder}/bin/python"
    if importlib.util.find_spec("pip") is None and subprocess.call([python, "-m", "ensurepip"]):
        sys.exit("The image's Python has neither pip nor ensurepip. Choose another with container.python.")
    sys.exit(subprocess.call([python, "-m", "pip", "install", "--disable-pip-version-check", "--quiet", *needs]))
