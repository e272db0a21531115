"""Holds the simulator to outputs recorded on a real GPU by tools/record_instructions.py."""

import base64
import functools
import json
import re
from contextlib import suppress
from itertools import product

from kernel_cookbook.bench import Unsupported
from kernel_cookbook.cards import simulating
from kernel_cookbook.kernel import Kernel, planning
from kernel_cookbook.loader import load_recipe, recipe_paths
from kernel_cookbook.models import PRECISIONS, Sampling, gpt2
from kernel_cookbook.models.families import GPT2
from kernel_cookbook.simulator.parse import parse

import numpy as np
import pytest
import torch
from simulator import recording
from simulator.probes import FLOATS

RECORDING = json.loads(recording.PATH.read_text())
CPU = torch.device("cpu")
ADVICE = "add a probe to tests/simulator/ if there is none, and run tools/record_instructions.py on a GPU"


def numbers(bits, type):
    dtype = FLOATS[type.removesuffix("x2")]
    return torch.from_numpy(bits.copy().view(np.uint8)).view(dtype).double().numpy()


@pytest.mark.parametrize("probe", recording.PROBES, ids=lambda probe: probe.name)
def test_the_simulator_computes_what_the_gpu_did(probe):
    digest, _, data = RECORDING["probes"].get(probe.name, "").partition(" ")
    assert (RECORDING["version"], digest) == (recording.VERSION, probe.digest()), ADVICE
    with simulating("sm_90"):
        got = probe.run(CPU).ravel()
    if got.nbytes > recording.LARGEST_STORED:
        assert recording.encode(got) == data
        return
    recorded = np.frombuffer(base64.b64decode(data), got.dtype)
    if probe.result.removesuffix("x2") not in FLOATS:
        np.testing.assert_array_equal(got, recorded)
        return
    got, recorded = numbers(got, probe.result), numbers(recorded, probe.result)
    np.testing.assert_allclose(got, recorded, rtol=probe.tolerance or 0, atol=probe.tolerance or 0)
    if probe.tolerance is None:
        assert (np.signbit(got) == np.signbit(recorded))[~np.isnan(recorded)].all()


NEEDS_RECORDING = re.compile(
    r"(shfl|vote|match|redux|elect|activemask|bar\.warp|(ld|st|mov)matrix|mma|wgmma|dp4a|cvt|cp|mbarrier|mapa)\."
)


def forms(launches):
    """The instructions of these kernels that need a recording, with all their modifiers."""
    kernels = {launch.variant: launch for launch in launches}.values()
    names = {op.name for k in kernels for op in parse(k.compile().ptx, k.variant.name).instructions}
    return set(filter(NEEDS_RECORDING.match, names))


@functools.cache
def recorded_forms():
    with simulating("sm_90"), planning() as launches:
        for probe in recording.PROBES:
            if probe.name in RECORDING["probes"]:
                probe.run(CPU)
    return forms(launches)


def launch_everything(recipe):
    """Every rung on every check case; for a model, which has no ladder, a prefill and a step."""
    for ladder in recipe.RECIPE.ladders:
        for case, rung in product(ladder.checks, ladder.rungs):
            with suppress(Unsupported):
                rung.run(*ladder.draw(case, CPU))
    if not recipe.RECIPE.ladders:
        for precision in PRECISIONS:
            engine = recipe.Engine(recipe.pack(gpt2.random_weights(GPT2.checked), precision, CPU))
            engine.start([0] * 5, Sampling())
            engine.step()


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.parametrize(
    "name", [pytest.param(path.stem, marks=pytest.mark.recipe(path.stem)) for path in recipe_paths()]
)
def test_every_form_that_a_recipe_uses_is_recorded(name, arch):
    with simulating(arch), planning() as launches:
        launch_everything(load_recipe(name))
    assert launches or ("hopper" in name and arch != "sm_90")
    assert not forms(launches) - recorded_forms(), ADVICE


def test_a_form_without_a_recording_would_be_noticed():
    kernel = Kernel('extern "C" __global__ void k(i64* x) { *x = __ll2float_ru(*x); }')
    with planning() as launches:
        kernel(1, 1, (torch.zeros(1, dtype=torch.int64),))
    assert forms(launches) - recorded_forms() == {"cvt.rp.f32.s64"}
