"""Recipe 16: the megakernel against the reference and recipe 08, and how it fails."""

import subprocess
import sys
from dataclasses import replace

import kernel_cookbook as kc
from kernel_cookbook.bench import Unsupported, runner
from kernel_cookbook.bench.timing import tensors_in
from kernel_cookbook.cards import simulating
from kernel_cookbook.compiler import nvrtc_version
from kernel_cookbook.kernel import planning
from kernel_cookbook.loader import RECIPES, load_recipe
from kernel_cookbook.memory import guarded
from kernel_cookbook.models import Model, Sampling, gpt2, trials
from kernel_cookbook.simulator import KernelFault

import pytest
import torch
from models.tiny import real_checkpoint, write_checkpoint

pytestmark = pytest.mark.recipe("16")
recipe, decode = load_recipe("16"), load_recipe("08")
CPU = torch.device("cpu")
SMALL = recipe.FAMILY.checked
IDS = [5, 40, 0, 17, 17, 9, 30]


def packed(device, precision="fp16", weights=None, **sizes):
    return decode.pack(weights or gpt2.random_weights(replace(SMALL, **sizes)), precision, device)


def check_steps(model, precision, ids, prompt):
    """With the cache and the logits full of NaN to begin with."""
    with guarded() as guards:
        engine = recipe.Engine(model)
        logits = trials.decode_logits(engine, ids, prompt)
        if logits.is_cuda:  # the guards of a graph's temporaries are written only when it is replayed
            assert torch.equal(logits, trials.decode_logits(engine, ids, prompt))
    assert guards.intact()
    trials.compare_logits(logits, decode.reference(model, ids)[prompt - 1 :], precision)


# ---- Results


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        (gpt2.Config(8, 1, 1, 8, 2, 4), "fp32"),  # one block; one layer, so that tags flip from launch to launch
        (gpt2.Config(272, 2, 1, 48, 67, 4), "int8"),  # the MLP is the narrower; a head takes 17 lanes of 32
        (gpt2.Config(264, 3, 1, 520, 9, 4), "bf16"),  # a warp is left over in every pass but those of `down`
    ],
)
def test_odd_sizes(hopper, config, precision):
    check_steps(packed(hopper, precision, gpt2.random_weights(config)), precision, [1, 0, 1], 1)


def test_more_keys_than_the_workers_take_at_once(hopper):
    model = packed(hopper, "fp32", gpt2.random_weights(gpt2.Config(128, 1, 1, 8, 5, 20)))
    check_steps(model, "fp32", torch.randint(5, (20,)).tolist(), 19)


def test_a_large_mean_a_huge_value_and_large_activations(hopper):
    weights = gpt2.random_weights(SMALL)
    weights.positions.add_(1000)
    weights.blocks[-1].down.bias[0] = 1e5  # beyond fp16, and the value that the norm takes off all others
    weights.blocks[0].up.bias[:2] = torch.tensor([100.0, -100.0])
    check_steps(packed(hopper, "fp16", weights), "fp16", IDS[:2], 2)


def test_the_settings_of_attention(hopper):
    check_steps(packed(hopper, scale_by_head_size=False, scale_by_layer=True), "fp16", IDS[:3], 3)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1.5, "top_k": 50, "seed": 1}])
def test_it_draws_what_recipe_08_draws_up_to_the_end_of_the_context(hopper, settings):
    model, prompt = packed(hopper), torch.randint(SMALL.vocabulary, (SMALL.context - 3,)).tolist()
    ours, theirs = (Model(build(model)) for build in (recipe.Engine, decode.Engine))
    assert ours.generate_ids(prompt, max_tokens=3, **settings) == theirs.generate_ids(
        prompt, max_tokens=3, **settings
    )


@pytest.mark.parametrize(
    ("biases", "winner"), [({9: 3.0, 60: 3.0}, 9), ({2: torch.nan, 50: -1.0}, 50), ({0: torch.nan}, 0)]
)
def test_greedy_ties_go_to_the_lowest_id_and_nan_never_wins(hopper, biases, winner):
    model = packed(hopper)
    bias = torch.full((SMALL.vocabulary,), -torch.inf)
    bias[list(biases)] = torch.tensor(list(biases.values()))
    head = model.head._replace(weight=torch.zeros_like(model.head.weight), bias=bias.to(hopper))
    assert Model(recipe.Engine(model._replace(head=head))).generate_ids([1], max_tokens=1, temperature=0) == [
        winner
    ]


def test_the_matrices_are_kept_once():
    with planning():
        model = recipe.Engine(packed(CPU)).model
    matrices = [x for x in tensors_in(model) if x.dtype == torch.float16]
    assert len({x.untyped_storage().data_ptr() for x in matrices}) == 1


# ---- Failure


def test_a_wait_that_cannot_end_is_an_error(monkeypatch):
    """The last block is never launched."""
    engine = recipe.Engine(packed(CPU))
    engine.start([1], Sampling())
    launch = recipe.STEP
    monkeypatch.setattr(recipe, "STEP", lambda grid, *rest, **options: launch(grid - 1, *rest, **options))
    with pytest.raises(KernelFault, match="gave up waiting for another block"):
        engine.step()


@pytest.mark.gpu
def test_on_a_gpu_too_a_missing_block_is_an_error():
    """In a process of its own, as the error ends the CUDA context."""
    if recipe.why_not(packed(torch.device("cuda"))):
        pytest.skip("needs an H100")
    script = """
import torch
from kernel_cookbook.loader import load_recipe
from kernel_cookbook.models import gpt2
recipe = load_recipe("16")
launch = recipe.STEP
recipe.STEP = lambda grid, *rest, **options: launch(grid - 1, *rest, **options)
weights = gpt2.random_weights(recipe.FAMILY.checked)
engine = recipe.Engine(recipe.decode.pack(weights, "fp16", torch.device("cuda")))
engine.place(0, 0)
engine.step()
torch.cuda.synchronize()
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=RECIPES, capture_output=True, text=True, timeout=120)
    assert run.returncode and "gave up waiting for another block" in run.stdout + run.stderr


@pytest.mark.parametrize(
    ("arch", "precision", "sizes", "reason"),
    [
        ("sm_89", "fp16", {}, "compute capability 9.0"),
        ("sm_90", "int4", {}, "INT4"),
        ("sm_90", "int8", {"hidden": 264}, "16 bytes"),
        ("sm_90", "fp16", {"hidden": 4104}, "widths up to 4096"),
        ("sm_90", "fp16", {"vocabulary": 1}, "a row of each matrix"),
    ],
)
def test_what_it_refuses(arch, precision, sizes, reason):
    with simulating(arch), planning(), pytest.raises(Unsupported, match=reason):
        recipe.Engine(packed(CPU, precision, **sizes))


@pytest.mark.parametrize(
    ("config", "precision"), [(gpt2.Config(), "fp16"), (gpt2.Config(1024, 16, hidden=4096), "int8")]
)
def test_real_sizes_fit_in_registers_and_shared_memory(config, precision):
    with planning() as launches:
        weights = gpt2.random_weights(replace(config, layers=1, vocabulary=6000))
        recipe.Engine(decode.pack(weights, precision, CPU)).step()
    assert launches[-1].cooperative and launches[-1].grid == (132, 1, 1)
    at_medium_size = 16 if nvrtc_version() == "13.0" else 32  # 13.5 spills four registers more
    assert launches[-1].compile().spilled_bytes <= (0 if config.width == 768 else at_medium_size)


# ---- Where it is used


@pytest.mark.parametrize("width", [64, 256])
def test_from_pretrained_uses_it_for_a_wide_model_on_an_h100_only(tmp_path, device, width):
    model = kc.from_pretrained(
        write_checkpoint(tmp_path, gpt2.Config(width, 4, 1, 4 * width, 257, 8)), device=device
    )
    expected = width == 256 and device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    assert isinstance(model._engine, recipe.Engine) == expected


@pytest.mark.gpu
def test_a_thousand_steps_give_the_same_bits_twice():
    """A stale word of mail, or a slot refilled too soon, would show here."""
    model = decode.pack(gpt2.random_weights(gpt2.Config(), "cuda"), "fp16", torch.device("cuda"))
    if reason := recipe.why_not(model):
        pytest.skip(reason)
    engine, ids = recipe.Engine(model), torch.randint(50257, (1023,)).tolist()
    logits = trials.decode_logits(engine, ids)
    assert torch.equal(logits, trials.decode_logits(engine, ids))
    trials.compare_logits(logits, decode.reference(model, ids), "fp16")


@pytest.mark.gpu
def test_real_gpt2_meets_its_accuracy_targets():
    real_checkpoint("gpt2")
    (study,) = (study for study in recipe.RECIPE.studies if study.name == "accuracy")
    session = runner.Session(torch.device("cuda"), runner.make_parser(recipe.RECIPE, "").parse_args([]))
    with torch.no_grad():
        (finding,) = study.run(session)  # raises Mismatch if a target is missed
    assert finding.rows[0][2] < 1e-7 and finding.rows[0][-1] == "128 of 128"
