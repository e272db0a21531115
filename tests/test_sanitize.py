"""What `make sanitize` runs and reports, with a script in place of compute-sanitizer."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kernel_cookbook.bench import Unsupported, sanitize
from kernel_cookbook.kernel import planning
from kernel_cookbook.loader import find_recipes, load_recipe, recipe_paths
from kernel_cookbook.models import trials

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
        "16_megakernel memcheck ran memcheck --check --rung barriers,mail,stream",
        "18_attention_variants memcheck skipped: it has no kernel of its own",
        "19_tensor_parallel memcheck ran memcheck --check --ranks 1",
    } < lines


def test_a_finding_fails_the_run(tool, tmp_path, capsys):
    assert sanitize.sanitize(find_recipes("05"), tmp_path) == 1
    assert capsys.readouterr().out.count("FAILED") == 1


@pytest.mark.parametrize("number", ["08", "14", "16"])
def test_the_rungs_that_are_left_out_add_no_kernel(number):
    recipe = load_recipe(number)
    studies, chosen = recipe.RECIPE.demo.__self__, sanitize.RUNGS_WITH_EVERY_KERNEL[Path(recipe.__file__).stem]
    long_prompt = getattr(studies, "short_context", 5)
    weights = studies.family.model.random_weights(replace(studies.family.checked, context=long_prompt + 2))

    def variants(rungs):
        with planning() as launches:
            for rung in rungs:
                with suppress(Unsupported):  # graphs, which record the kernels of another rung
                    engine = rung.run(studies.pack(weights, "fp16", torch.device("cpu")))
                    trials.decode_logits(engine, [0] * (long_prompt + 1), long_prompt)
        return {launch.variant for launch in launches}

    own = [rung for rung in recipe.RUNGS if not rung.idea.startswith("recipe 08")]
    assert variants(rung for rung in own if rung.name in chosen.split(",")) == variants(own) != set()


def test_few_recipes_are_left_out():
    left_out = {
        (path.stem[:2], tool) for path in recipe_paths() for tool in sanitize.TOOLS if sanitize.why_not(path, tool)
    }
    assert left_out == {("16", "racecheck"), ("18", "memcheck"), ("18", "racecheck")}
