"""Every rung of the model recipes gives the same logits on the GPU as on the simulator."""

from kernel_cookbook.bench import Unsupported
from kernel_cookbook.bench.verify import BOUNDS, compare
from kernel_cookbook.cards import SIMULATED_CARDS, card_of, simulating
from kernel_cookbook.loader import load_recipe
from kernel_cookbook.models import families, trials

import pytest
import torch

# The recipe of the rungs, the recipe that packs their weights, and the family.
RECIPES = [("08", "08", families.GPT2), ("14", "14", families.LLAMA), ("16", "08", load_recipe("16").FAMILY)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rung", "packer", "family"),
    [
        pytest.param(rung, packer, family, id=f"{number}-{rung.name}", marks=pytest.mark.recipe(number))
        for number, packer, family in RECIPES
        for rung in load_recipe(number).RUNGS
    ],
)
def test_simulator_agrees_with_the_gpu(rung, packer, family):
    arch = f"sm_{card_of(torch.device('cuda')).arch}"
    if arch not in SIMULATED_CARDS:
        pytest.skip(f"{arch} is not simulated")
    weights = family.model.random_weights(family.checked)

    def logits(rung, device):
        engine = rung.run(load_recipe(packer).pack(weights, "fp32", torch.device(device)))
        return trials.decode_logits(engine, [5, 9, 2, 7], prompt=3).cpu()

    try:
        real = logits(rung, "cuda")
    except Unsupported as reason:
        pytest.skip(str(reason))
    with simulating(arch):
        try:
            simulated = logits(rung, "cpu")
        except Unsupported:  # a CUDA graph of the fused rung's kernels
            simulated = logits(next(rung for rung in load_recipe(packer).RUNGS if rung.name == "fused"), "cpu")
    compare(simulated, real.double(), BOUNDS[torch.float32])
