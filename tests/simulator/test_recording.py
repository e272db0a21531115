"""Holds the simulator to outputs recorded on a real GPU by tools/record_instructions.py."""

import base64
import json
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache, partial
from itertools import product
from pathlib import Path

from kernel_cookbook import book
from kernel_cookbook.bench import Unsupported, runner
from kernel_cookbook.book import recipe_paths
from kernel_cookbook.kernel import Kernel, planning
from kernel_cookbook.simulator.flow import load
from kernel_cookbook.simulator.parse import parse
from kernel_cookbook.system import compiler
from kernel_cookbook.system.cards import SIMULATED_CARDS, simulating

import numpy as np
import pytest
import torch
from simulator import recording
from simulator.probes import FLOATS

RECORDING = json.loads(recording.PATH.read_text())
WITH_KERNELS = [path for path in recipe_paths() if "__global__" in path.read_text("utf-8")]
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
    r"\b(?:shfl|vote|match|redux|elect|activemask|bar\.warp|barrier\.cluster|(?:ld|st|mov)matrix|mma|wgmma|dp[24]a"
    r"|prmt|lop3|cvt|cp|mbarrier|mapa)\.[\w.:]+"
)


def forms(programs, arch):
    """The instructions of this PTX that need a recording. Raises if the simulator does not know one."""
    names = set()
    for ptx in set(programs):
        (entry,) = re.findall(r"\.entry (\w+)", ptx)
        if arch == "sm_120":  # NVRTC has another code generator for it, whose output no other test runs
            load(ptx, entry)
        names |= {instruction.name for instruction in parse(ptx, entry).instructions}
    return set(filter(NEEDS_RECORDING.match, names))


def ptx_of(calls, arch):
    with simulating(arch), planning() as launches:
        for call in calls:
            with suppress(Unsupported):
                call()
    return [launch.compile().ptx for launch in launches]


@cache
def recorded_forms():
    runs = [partial(probe.run, CPU) for probe in recording.PROBES if probe.name in RECORDING["probes"]]
    return forms(ptx_of(runs, "sm_90"), "sm_90")


def recipe_ptx(path, arch, folder):
    """Of every rung on every check case; for a model, which has no ladder, what --emit-cuda writes."""
    recipe = book.load(path).RECIPE
    if recipe.ladders:
        work = [(ladder, *pair) for ladder in recipe.ladders for pair in product(ladder.rungs, ladder.checks)]
        return ptx_of((partial(rung.run, *ladder.draw(case, CPU)) for ladder, rung, case in work), arch)
    flags = ["--simulate", "--arch", arch, "--emit-cuda", str(folder)]
    if path.stem == "19_tensor_parallel":  # only its script starts the ranks
        subprocess.run([sys.executable, path, *flags, "--ranks", "1"], check=True)
    else:
        assert runner.run(recipe, path, "", flags) == 0
    # Without its two lines of heading, a file is the very source that other tests compile.
    sources = {file.read_text("utf-8").split("\n", 2)[2] for file in folder.glob("*.cu")}
    return [compiler.compile_cuda(source, SIMULATED_CARDS[arch].arch).ptx for source in sources]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize(
    "path", [pytest.param(path, id=path.stem, marks=pytest.mark.recipe(path.stem)) for path in WITH_KERNELS]
)
def test_every_form_that_a_recipe_uses_is_recorded(path, arch, tmp_path):
    programs = recipe_ptx(path, arch, tmp_path)
    assert programs or arch != "sm_90"
    assert not forms(programs, arch) - recorded_forms(), ADVICE


def test_inline_assembly_is_recorded_even_in_variants_that_no_check_compiles():
    written = set()
    for path in [*recipe_paths(), *Path(compiler.__file__).parent.with_name("cuda").glob("*.cuh")]:
        for strings in re.findall(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)', path.read_text("utf-8")):
            written |= set(NEEDS_RECORDING.findall(re.sub(r'"\s*"', "", strings)))
    assert "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" in written
    stems = {form for form in written if form.endswith(".")}  # a macro adds the types
    written |= {stem + types for stem in stems for types in ("f16.f16", "bf16.bf16")}
    assert not written - stems - recorded_forms(), ADVICE


def test_a_form_without_a_recording_would_be_noticed():
    kernel = Kernel('extern "C" __global__ void k(i64* x) { *x = __ll2float_ru(*x); }')
    programs = ptx_of([partial(kernel, 1, 1, (torch.zeros(1, dtype=torch.int64),))], "sm_90")
    assert forms(programs, "sm_90") - recorded_forms() == {"cvt.rp.f32.s64"}
