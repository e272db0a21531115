"""What `make sanitize` runs and reports, with a script in place of compute-sanitizer."""

import sys

from kernel_cookbook.bench import sanitize
from kernel_cookbook.loader import find_recipes, recipe_paths

import pytest
import torch

STAND_IN = f"""#!{sys.executable}
import sys
print("ran", sys.argv[2], *sys.argv[sys.argv.index("--check") :])
sys.exit("05_softmax" in " ".join(sys.argv) and "racecheck" in sys.argv)
"""


@pytest.fixture
def tool(tmp_path, monkeypatch):
    program = tmp_path / "compute-sanitizer"
    program.write_text(STAND_IN)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def test_each_recipe_gets_both_tools_or_a_reason(tool, tmp_path, capsys):
    assert sanitize.sanitize(find_recipes("09,16,18,19"), tmp_path) == 0
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert {
        "09_sampling memcheck ran memcheck --check",
        "09_sampling racecheck ran racecheck --check --rung bisect,radix,reject,heats",
        "16_megakernel memcheck ran memcheck --check",
        "18_attention_variants memcheck skipped: it has no kernel of its own",
        "19_tensor_parallel memcheck ran memcheck --check --ranks 1",
    } < lines


def test_a_finding_fails_the_run(tool, tmp_path, capsys):
    assert sanitize.sanitize(find_recipes("05"), tmp_path) == 1
    assert capsys.readouterr().out.count("FAILED") == 1


def test_few_recipes_are_left_out():
    left_out = {
        (path.stem[:2], tool) for path in recipe_paths() for tool in sanitize.TOOLS if sanitize.why_not(path, tool)
    }
    assert left_out == {("16", "racecheck"), ("18", "memcheck"), ("18", "racecheck")}
