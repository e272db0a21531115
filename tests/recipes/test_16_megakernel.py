"""Recipe 16: the megakernel against the reference and recipe 08, and how it fails."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import kernel_cookbook as kc
from kernel_cookbook import book
from kernel_cookbook.bench import Unsupported, runner
from kernel_cookbook.book import RECIPES
from kernel_cookbook.kernel import planning
from kernel_cookbook.models import Model, Sampling, pack
from kernel_cookbook.models.answer import Answer, Request
from kernel_cookbook.simulator import KernelFault
from kernel_cookbook.studies import GPT2, gpt2_config, trials
from kernel_cookbook.studies.reference import forward
from kernel_cookbook.studies.subject import random_tensors
from kernel_cookbook.system.cards import simulating
from kernel_cookbook.system.compiler import nvrtc_version

import pytest
import torch
from models.tiny import check_steps, real_checkpoint, weights_of, write_checkpoint

pytestmark = pytest.mark.recipe("16")
recipe, decode = book.megakernel, book.gpt2_decode
CPU = torch.device("cpu")
SMALL = recipe.STUDIES.checked
IDS = [5, 40, 0, 17, 17, 9, 30]


def packed(device, precision="fp16", **sizes):
    return weights_of(replace(SMALL, **sizes), precision, device)


# ---- Results


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        (gpt2_config(8, 1, 1, 8, 2, 4), "fp32"),  # one block; one layer, so that tags flip from launch to launch
        (gpt2_config(272, 2, 1, 48, 67, 4), "int8"),  # the MLP is the narrower; a head takes 17 lanes of 32
        (gpt2_config(264, 3, 1, 520, 9, 4), "bf16"),  # a warp is left over in every pass but those of `down`
    ],
)
def test_odd_sizes(hopper, config, precision):
    check_steps(recipe.Engine, weights_of(config, precision, hopper), [1, 0, 1], 1)


def test_more_keys_than_the_workers_take_at_once(hopper):
    model = weights_of(gpt2_config(128, 1, 1, 8, 5, 20), "fp32", hopper)
    check_steps(recipe.Engine, model, torch.randint(5, (20,)).tolist(), 19)


def test_it_runs_on_the_pages_of_recipe_15(hopper):
    """The pages are out of order, and the steps cross from one to the next."""
    weights, prompt = packed(hopper, "fp32", layers=1), list(range(15))
    engine = book.continuous_batching.Engine(recipe.Engine(weights))
    worker = engine.make_pool(1, 4)
    engine.scheduler.free_pages.move_to_end(3, last=False)
    engine.run([answer := Answer(Request(prompt, 4))])
    assert answer.ids == forward(weights, prompt + answer.ids[:-1])[-4:].argmax(1).tolist()
    assert worker.history[[3, 0]].flatten()[:18].tolist() == prompt + answer.ids[:-1]


def test_a_large_mean_a_huge_value_and_large_activations(hopper):
    weights = packed(hopper)
    weights.places.add_(1000)
    weights.blocks[-1].down.bias[0] = 1e5  # beyond fp16, and the value that the norm takes off all others
    weights.blocks[0].up.bias[:2] = torch.tensor([100.0, -100.0])
    check_steps(recipe.Engine, weights, IDS[:2], 2)


def test_the_settings_of_attention(hopper):
    check_steps(recipe.Engine, packed(hopper, scale_by_head_size=False, scale_by_layer=True), IDS[:3], 3)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1.5, "top_k": 50, "seed": 1}])
def test_it_draws_what_recipe_08_draws_up_to_the_end_of_the_context(hopper, settings):
    model, prompt = packed(hopper), torch.randint(SMALL.vocabulary, (SMALL.context - 3,)).tolist()
    ours, theirs = (Model(build(model)) for build in (recipe.Engine, decode.Engine))
    assert ours.generate_ids(prompt, max_tokens=3, **settings) == theirs.generate_ids(
        prompt, max_tokens=3, **settings
    )


@pytest.mark.parametrize(
    ("biases", "winner"),
    [({9: 3.0, 60: 3.0}, 9), ({2: torch.nan, 50: -1.0}, -1), ({7: torch.inf}, -1), ({0: -torch.inf}, -1)],
)
def test_greedy_ties_go_to_the_lowest_id_and_a_failed_draw_is_survived(hopper, biases, winner):
    weights = packed(hopper, tied=False)
    bias = torch.full((SMALL.vocabulary,), -torch.inf)
    bias[list(biases)] = torch.tensor(list(biases.values()))
    weights.head.weight.zero_()
    engine = recipe.Engine(weights._replace(head=weights.head._replace(bias=bias.to(hopper))))
    engine.start([1], Sampling())
    engine.step()
    engine.step()
    assert engine.ids[:3].tolist() == [1, winner, winner]


def test_it_reports_no_precision_that_it_does_not_take(capsys):
    assert "int4" not in recipe.STUDIES._precisions(runner.make_parser(recipe.RECIPE, "").parse_args([]))
    assert runner.run(recipe.RECIPE, Path(recipe.__file__), "", ["--precision", "int4"]) == 2
    assert "takes no int4" in capsys.readouterr().err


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
from kernel_cookbook import book
from kernel_cookbook.studies import Subject
recipe = book.megakernel
launch = recipe.STEP
recipe.STEP = lambda grid, *rest, **options: launch(grid - 1, *rest, **options)
engine = recipe.Engine(Subject.random("", recipe.STUDIES.checked).pack("fp16", torch.device("cuda")))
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
    ("config", "precision"), [(GPT2.config, "fp16"), (gpt2_config(1024, 16, 1, 4096, 6000, 1024), "int8")]
)
def test_real_sizes_fit_in_registers_and_shared_memory(config, precision):
    with planning() as launches:
        recipe.Engine(weights_of(replace(config, layers=1, vocabulary=6000), precision)).step()
    assert launches[-1].cooperative and launches[-1].grid == (132, 1, 1)
    at_medium_size = 16 if nvrtc_version() == "13.0" else 32  # 13.5 spills four registers more
    assert launches[-1].compile().spilled_bytes <= (0 if config.width == 768 else at_medium_size)


# ---- Where it is used


@pytest.mark.parametrize("width", [64, 256])
def test_from_pretrained_uses_it_for_a_wide_model_on_an_h100_only(tmp_path, device, width):
    model = kc.from_pretrained(
        write_checkpoint(tmp_path, gpt2_config(width, 4, 1, 4 * width, 257, 8)), device=device
    )
    expected = width == 256 and device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    assert isinstance(model._engine, recipe.Engine) == expected


@pytest.mark.gpu
def test_a_thousand_steps_give_the_same_bits_twice():
    """A stale word of mail, or a slot refilled too soon, would show here."""
    model = pack(random_tensors(GPT2.config, torch.device("cuda")), "fp16", torch.device("cuda"))
    if reason := recipe.why_not(model):
        pytest.skip(reason)
    engine, ids = recipe.Engine(model), torch.randint(50257, (1023,)).tolist()
    logits = trials.decode_logits(engine, ids)
    assert torch.equal(logits, trials.decode_logits(engine, ids))
    trials.compare_logits(logits, model, ids)


@pytest.mark.gpu
def test_real_gpt2_meets_its_accuracy_targets():
    real_checkpoint("gpt2")
    (study,) = (study for study in recipe.RECIPE.studies if study.name == "accuracy")
    session = runner.Session(torch.device("cuda"), runner.make_parser(recipe.RECIPE, "").parse_args([]))
    with torch.no_grad():
        (finding,) = study.run(session)  # raises Mismatch if a target is missed
    assert finding.rows[0][2] < 1e-7 and finding.rows[0][-1] == "128 of 128"
