"""How `make` finds or sets up its Python."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[1] / "tools/bootstrap.py"


def test_a_python_with_the_packages_is_used_as_it_is():
    assert subprocess.check_output([sys.executable, SCRIPT], text=True).strip() == sys.executable


def test_a_python_without_them_is_not():
    assert subprocess.run([sys.executable, "-S", SCRIPT, "--probe"]).returncode == 1


@pytest.mark.parametrize(("torch_cuda", "cupy"), [("12.8", "cupy-cuda12x"), ("13.0", "cupy-cuda13x")])
def test_cupy_matches_torchs_cuda(torch_cuda, cupy):
    lines = runpy.run_path(str(SCRIPT))["requirements_for"](torch_cuda, tests=False)
    assert [line.split(">")[0] for line in lines if "cupy" in line] == [cupy]
    assert sum("nvrtc" in line for line in lines) == 1


@pytest.mark.parametrize(
    ("driver", "windows", "words"),
    [(None, True, ""), (13, False, ""), (12, False, "torch<2.11"), (12, True, "cu128"), (13, True, "cu130")],
)
def test_torch_matches_the_driver(driver, windows, words):
    arguments = runpy.run_path(str(SCRIPT))["torch_build_for"](driver, windows)
    assert "".join(arguments).rpartition("/")[2] == words
