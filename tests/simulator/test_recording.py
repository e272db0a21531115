"""Holds the simulator to outputs recorded on a real GPU by tools/record_instructions.py."""

import base64
import json
import re
import runpy
from contextlib import suppress
from itertools import product
from pathlib import Path
from types import SimpleNamespace

from kernel_cookbook.bench import Unsupported
from kernel_cookbook.cards import simulating
from kernel_cookbook.kernel import planning
from kernel_cookbook.loader import load_recipe, recipe_paths
from kernel_cookbook.models import PRECISIONS, Sampling, gpt2
from kernel_cookbook.models.studies import CHECKED
from kernel_cookbook.simulator.parse import parse

import numpy as np
import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
tool = SimpleNamespace(**runpy.run_path(str(ROOT / "tools" / "record_instructions.py")))
RECORDING = json.loads(tool.RECORDING.read_text())
CPU = torch.device("cpu")
ADVICE = "add a probe to tools/record_instructions.py if there is none, and run that on a GPU"


def numbers(bits, type):
    dtype = tool.FLOATS[type.removesuffix("x2")]
    return torch.from_numpy(bits.copy().view(np.uint8)).view(dtype).double().numpy()


@pytest.mark.parametrize("probe", tool.PROBES, ids=lambda probe: probe.name)
def test_the_simulator_computes_what_the_gpu_did(probe):
    digest, _, data = RECORDING["probes"].get(probe.name, "").partition(" ")
    assert (RECORDING["version"], digest) == (tool.VERSION, probe.digest()), ADVICE
    with simulating("sm_90"):
        got = tool.run(probe, CPU).ravel()
    recorded = np.frombuffer(base64.b64decode(data), got.dtype)
    if probe.result.removesuffix("x2") not in tool.FLOATS:
        return np.testing.assert_array_equal(got, recorded)
    got, recorded = numbers(got, probe.result), numbers(recorded, probe.result)
    np.testing.assert_allclose(got, recorded, rtol=probe.tolerance or 0, atol=probe.tolerance or 0)
    if probe.tolerance is None:
        assert (np.signbit(got) == np.signbit(recorded))[~np.isnan(recorded)].all()


NEEDS_RECORDING = (
    r"(?:shfl|vote|match|redux|activemask|bar\.warp|(?:ld|st|mov)matrix|w?g?mma|dp4a|cvt|cp)\.[\w.:]+"
)


def forms(text):
    return set(re.findall(rf"(?<![\w.]){NEEDS_RECORDING}", text))


RECORDED = forms(" ".join(probe.ptx for probe in tool.PROBES if probe.name in RECORDING["probes"]))


def test_all_inline_assembly_is_recorded():
    sources = "".join(path.read_text() for path in [*recipe_paths(), *ROOT.glob("common/cuda/*.cuh")])
    written = forms(" ".join(re.findall(r'asm\b[^"]*((?:"[^"]*"\s*)+)', sources)))
    assert "cp.async.commit_group" in written
    assert not written - RECORDED, ADVICE


def launch_everything(recipe):
    """Every rung on every check case; for a model, which has no ladder, a prefill and a step."""
    for ladder in recipe.RECIPE.ladders:
        for case, rung in product(ladder.checks, ladder.rungs):
            with suppress(Unsupported):
                rung.run(*ladder.draw(case, CPU))
    if not recipe.RECIPE.ladders:
        for precision in PRECISIONS:
            engine = recipe.Engine(recipe.pack(gpt2.random_weights(CHECKED), precision, CPU))
            engine.start([0] * 5, Sampling())
            engine.step()


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.parametrize(
    "name", [pytest.param(path.stem, marks=pytest.mark.recipe(path.stem)) for path in recipe_paths()]
)
def test_all_that_the_compiler_emits_is_recorded(name, arch):
    with simulating(arch), planning() as launches:
        launch_everything(load_recipe(name))
    kernels = {launch.variant: launch for launch in launches}.values()
    emitted = {op.name for k in kernels for op in parse(k.compile().ptx, k.variant.name).instructions}
    assert emitted
    assert not forms(" ".join(emitted)) - RECORDED, ADVICE
