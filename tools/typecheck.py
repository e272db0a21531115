"""Runs mypy on the source, or on the files named. mypy must see common/ under its installed name."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main(names: list[str]) -> int:
    files = [Path(name).resolve() for name in names] or [
        *ROOT.glob("common/**/*.py"),
        *ROOT.glob("recipes/[0-9]*.py"),
        *ROOT.glob("tools/*.py"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "kernel_cookbook")
        try:
            link.symlink_to(ROOT / "common")
        except OSError:  # on Windows, links need a privilege
            shutil.copytree(ROOT / "common", link)
        paths = [str(file).replace(str(ROOT / "common"), str(link)) for file in files]
        command = [sys.executable, "-m", "mypy", "--explicit-package-bases", *paths]
        roots = os.pathsep.join([folder, str(ROOT / "tools")])
        return subprocess.run(command, cwd=ROOT, env={**os.environ, "MYPYPATH": roots}).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
