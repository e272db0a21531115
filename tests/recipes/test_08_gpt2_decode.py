"""Recipe 08: GPT-2 through our kernels, against plain torch and transformers."""

import json
import re
from dataclasses import replace
from pathlib import Path

import kernel_cookbook as kc
from kernel_cookbook import book
from kernel_cookbook.bench import Mismatch, Unsupported, runner
from kernel_cookbook.kernel import Kernel, planning
from kernel_cookbook.kernel.graphs import Graphs
from kernel_cookbook.models import (
    PAGE_SIZE,
    PRECISIONS,
    Key,
    Model,
    Pages,
    Sampling,
    SequenceEngine,
    checkpoint,
    pack,
)
from kernel_cookbook.studies import GPT2, Subject, accuracy, gpt2_config, trials
from kernel_cookbook.studies.reference import forward
from kernel_cookbook.studies.subject import random_tensors
from kernel_cookbook.system.cards import SIMULATED_CARDS, simulating
from kernel_cookbook.system.terminal import printable

import pytest
import torch
from models.tiny import TINY, check_steps, real_checkpoint, transformers_model, weights_of, write_checkpoint

pytestmark = pytest.mark.recipe("08")
recipe = book.gpt2_decode
CPU = torch.device("cpu")
IDS = [5, 256, 0, 17, 17, 99, 130]
XL = gpt2_config(width=1600, heads=25, layers=1, hidden=6400, vocabulary=257, context=40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), eos_token_id=None)


def run(*arguments):
    return runner.run(recipe.RECIPE, Path(recipe.__file__), recipe.__doc__, list(map(str, arguments)))


# ---- Results


@pytest.mark.parametrize(("precision", "most"), [("fp32", 1e-4), ("fp16", 0.02), ("bf16", 0.2), ("int8", 0.2)])
def test_prefill_and_steps_follow_transformers(folder, device, precision, most):
    expected = transformers_model(folder)(torch.tensor([IDS])).logits[0]
    logits = kc.from_pretrained(folder, precision, device=device).logits(IDS)
    assert logits.dtype == torch.float32 and logits.device.type == device.type
    torch.testing.assert_close(logits.cpu(), expected, atol=most, rtol=0)

    engine = recipe.best_engine(weights_of(TINY, precision, device))
    steps = trials.decode_logits(engine, IDS, 6).cpu()
    torch.testing.assert_close(steps.log_softmax(1), expected[5:].log_softmax(1), atol=most, rtol=0)


def test_a_t4_has_no_bfloat16_instructions_and_gets_the_same():
    with simulating("sm_75"):
        check_steps(recipe.Engine, weights_of(TINY, "bf16"), IDS[:3], 3)


def test_int4_is_near_the_original_weights(device):
    """The widths, 48 and 264, end in short groups. Rounding to 16 levels costs a tenth of a weight's size."""
    engine = check_steps(recipe.Engine, weights_of(TINY, "int4", device), IDS[:4], 3)
    assert 1e-3 < accuracy.mean_kl(forward(weights_of(TINY), IDS), engine.logits(IDS).cpu()) < 0.2
    assert {(W.bits, W.group_size) for W in engine.weights.matrices[:-1]} == {(4, 64)}


def test_greedy_tokens_are_those_of_transformers(folder, device):
    expected = transformers_model(folder).generate(torch.tensor([IDS]), do_sample=False, max_new_tokens=6)
    model = kc.from_pretrained(folder, "fp32", device=device)
    assert model.generate_ids(IDS, max_tokens=6, temperature=0) == expected[0, len(IDS) :].tolist()


def test_real_gpt2_continues_the_quick_brown_fox(device):
    peer = transformers_model(real_checkpoint("gpt2").folder)
    model = kc.from_pretrained("gpt2", device=device)
    prompt, count = model.tokenizer.encode("The quick brown fox"), 1 if device.type == "cpu" else 12
    expected = peer.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count)[0, len(prompt) :]
    text = model.generate("The quick brown fox", max_tokens=count, temperature=0)
    assert text == model.tokenizer.decode(expected.tolist())


def test_the_int8_head_survives_a_large_common_part(device):
    """Like GPT-2's, these rows share a large mean, and one input has a large gain."""
    tensors = random_tensors(TINY)
    tensors.of[Key("head")] = tensors.of[Key("tokens")] + 20 * torch.randn(TINY.width)
    tensors.of[Key("final_norm")][3] = 4
    expected = forward(pack(tensors, "fp32", CPU), IDS)
    logits = recipe.best_engine(pack(tensors, "int8", device)).logits(IDS).cpu()
    assert accuracy.mean_kl(expected, logits) < 5e-3
    assert (logits - expected).abs().max() < 0.02 * expected.abs().max(), "logits keep the common part"


def test_int8_keeps_no_16_bit_copy_of_a_matrix():
    with planning():
        weights = weights_of(TINY, "int8")
    assert {W.bits for W in weights.matrices} == {8}


@pytest.mark.parametrize(
    ("heads", "head_size", "hidden", "vocabulary", "precision", "prompt"),
    [(1, 8, 8, 2, "int4", 1), (2, 136, 520, 67, "int8", 3), (1, 256, 8, 9, "fp32", 1)],
)
def test_odd_sizes(device, heads, head_size, hidden, vocabulary, precision, prompt):
    config = gpt2_config(heads * head_size, heads, 1, hidden, vocabulary, context=4)
    ids = torch.randint(vocabulary, (4,)).tolist()
    check_steps(recipe.Engine, weights_of(config, precision, device), ids, prompt)


def test_the_shape_of_gpt2_xl(device):
    for precision in PRECISIONS if device.type == "cuda" else ["fp16"]:
        check_steps(recipe.Engine, weights_of(XL, precision, device), IDS[:2], 1 if device.type == "cpu" else 2)


def test_a_huge_residual_stream_and_the_settings_of_attention(device):
    weights = weights_of(replace(TINY, scale_by_head_size=False, scale_by_layer=True), "fp16", device)
    weights.blocks[0].down.bias[7] = 1e5  # beyond fp16
    weights.blocks[0].up.bias[:2] = torch.tensor([100.0, -100.0])  # where the exp inside GELU overflows
    check_steps(recipe.Engine, weights, IDS[:3], 2)


@pytest.mark.parametrize("length", [1, 5, 64, 65, 257, 1024])
def test_attention_reads_only_the_filled_slots(device, length):
    table = torch.randperm(1024 // PAGE_SIZE, dtype=torch.int32, device=device)
    slots = (table[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)).flatten()
    cache = torch.randn(2, 1024, 2, 64, device=device).half()
    cache[:, slots[length:]] = torch.nan
    pages = Pages(cache[None], table[None], slots[length - 1, None], table.new_tensor([length]))
    q = 3 * torch.randn(1, 128, device=device)
    out = recipe.attend(q, recipe.Slot(cache, pages), 0.125)
    k, v = cache[:, slots[:length]].double().transpose(1, 2)
    expected = (0.125 * q.double().view(2, 1, 64) @ k.mT).softmax(-1) @ v
    torch.testing.assert_close(out.double(), expected.view(1, 128), atol=1e-5, rtol=1e-5)


def test_sampling_is_that_of_kc_sample_numbered_by_position(folder, device):
    model = kc.from_pretrained(folder, "fp32", device=device)
    settings = {"temperature": 1.5, "top_k": 50, "top_p": 0.95}
    runs = [model.generate_ids(IDS[:2], max_tokens=3, seed=seed, **settings) for seed in (1, 2)]
    assert runs[0] != runs[1]
    logits = model.logits(IDS[:2] + runs[1])
    assert runs[1] == [int(kc.sample(logits[at, None], seed=2, offset=at, **settings)) for at in (1, 2, 3)]


def test_the_last_slot_of_the_context(folder, device):
    model = kc.from_pretrained(folder, "fp32", device=device)
    prompt = torch.randint(257, (38,)).tolist()
    with pytest.warns(UserWarning, match="stopped after 2 of 5"):
        tokens = model.generate_ids(prompt, max_tokens=5, temperature=0)
    assert tokens == forward(weights_of(TINY), prompt + tokens[:1])[-2:].argmax(1).tolist()


def test_torch_s_modes_make_no_difference(folder, device):
    with torch.inference_mode():
        model = kc.from_pretrained(folder, "fp32", device=device)
        inside = model.generate_ids([1], max_tokens=2, temperature=0)
    assert model.generate_ids([1], max_tokens=2, temperature=0) == inside


# ---- On a GPU


@pytest.mark.gpu
def test_graphs_follow_new_prompts_settings_and_streams():
    packed = weights_of(replace(TINY, context=100), "fp32", "cuda")
    graphed, plain = Model(recipe.best_engine(packed)), Model(recipe.Engine(packed))
    for turn in range(2 * Graphs.KEPT):
        prompt = torch.randint(257, (1 + 7 * turn % 80,)).tolist()
        settings = {"max_tokens": 10, "temperature": turn % 20 / 10, "seed": turn}
        with torch.cuda.stream(torch.cuda.Stream()):
            tokens = graphed.generate_ids(prompt, **settings)
        assert tokens == plain.generate_ids(prompt, **settings)


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    engine = recipe.best_engine(weights_of(TINY, "fp16", "cuda"))
    engine.start(IDS, Sampling(temperature=1.0, top_p=0.9))
    engine.step()
    torch.cuda._sleep(10**9)
    for _ in range(10):
        engine.step()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_real_gpt2_meets_its_accuracy_targets():
    real_checkpoint("gpt2")
    (study,) = (study for study in recipe.RECIPE.studies if study.name == "accuracy")
    session = runner.Session(torch.device("cuda"), runner.make_parser(recipe.RECIPE, "").parse_args([]))
    with torch.no_grad():
        (finding,) = study.run(session)  # raises Mismatch if a target is missed
    assert [row[0] for row in finding.rows] == list(PRECISIONS)
    assert finding.rows[0][2] < 1e-7 and finding.rows[0][-1] == "128 of 128"


# ---- Compilation


@pytest.mark.parametrize("arch", SIMULATED_CARDS)
def test_every_kernel_compiles_and_fits_in_registers(arch):
    """One variant of each kernel at GPT-2's sizes, and matvec with each kind of conversion."""
    config = replace(GPT2.config, layers=1, vocabulary=64, context=32)
    chosen = {}
    for precision in ("int8", "int4", "bf16"):
        with simulating(arch), planning() as launches:
            for apply in (recipe.fused, recipe.separate):
                recipe.Engine(weights_of(config, precision), apply).step()
        for launch in launches:
            if recipe.__file__ in launch.variant.source:
                name = launch.variant.name
                chosen.setdefault((name, precision if name == "matvec" else ""), launch)
    kernels = [kernel for kernel in vars(recipe).values() if isinstance(kernel, Kernel)]
    assert len({name for name, _ in chosen}) == len(kernels)
    # The assembler may spill one register by choice, to fit more blocks on an SM.
    assert [key for key, launch in chosen.items() if launch.compile().spilled_bytes > 4] == []


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_gpt2_xl_in_fp32_compiles_without_spills(arch):
    """It has the largest blocks and the most bytes a thread."""
    with simulating(arch), planning() as launches:
        for layer in recipe.layers_of(weights_of(XL).blocks[0])[2:]:
            recipe.fused(layer, torch.empty(1, layer.weight.shape[1]), torch.empty(1, len(layer.weight)))
    assert [launch.compile().spilled_bytes for launch in launches] == [0, 0]


# ---- Bad input, and the command line


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"precision": "half"}, ValueError, "precision must be one of"),
        ({"precision": torch.float16}, TypeError, "precision must be one of the strings"),
        ({"device": "meta"}, ValueError, "device must be"),
        ({"device": "gpu"}, ValueError, "device must be"),
        ({"device": "cuda:99"}, ValueError, "torch finds"),
    ],
)
def test_bad_arguments(folder, arguments, error, message):
    with pytest.raises(error, match=message):
        kc.from_pretrained(folder, **arguments)


@pytest.mark.parametrize("change", [{"hidden": 8200}, {"hidden": 100}, {"activation": "relu"}])
def test_a_model_that_the_kernels_cannot_take_gets_the_decoder_s_step(change):
    weights = weights_of(replace(TINY, layers=1, **change))
    assert type(recipe.best_engine(weights)) is SequenceEngine
    with pytest.raises(Unsupported):
        recipe.Engine(weights)


@pytest.mark.gpu
def test_check_passes_every_rung_and_precision(tmp_path):
    assert run("--check", "--json", tmp_path / "out.json") == 0
    statuses = re.findall(r'"status": "(\w+)"', json.dumps(json.loads((tmp_path / "out.json").read_text())))
    assert len(statuses) == 20 and statuses.count("ok") >= 15, "only `overlap` may be skipped"


def test_a_wrong_rung_fails_the_check(monkeypatch, capsys):
    attend = recipe.attend
    monkeypatch.setattr(recipe, "attend", lambda q, slot, scale, early: attend(q, slot, 1.2 * scale))
    assert run("--simulate", "--check", "--rung", "fused", "--dtype", "fp16") == 1
    assert "fused fp16 FAILED" in capsys.readouterr().out


def test_wrong_tokens_are_caught():
    expected = torch.randn(2, 300)
    trials.check_greedy(expected.argmax(1).tolist(), expected, 0.0)
    for tokens in (expected.argmin(1).tolist(), [0]):
        with pytest.raises(Mismatch):
            trials.check_greedy(tokens, expected, 0.125)


def test_prompt_writes_only_the_text(folder, capsys):
    typed = "\x1b\udcc3\udca9"  # as Python gives a UTF-8 argument in an ASCII locale
    assert run("--model", folder, "--prompt", typed, "--max-tokens", 2, "--precision", "fp32") == 0
    new = kc.from_pretrained(folder, "fp32").generate("\x1b\xe9", max_tokens=2, temperature=0)
    assert capsys.readouterr().out == f"\\x1b\xe9{printable(new)}\n"


def test_emit_cuda(tmp_path):
    assert run("--simulate", "--emit-cuda", tmp_path, "--rung", "fused") == 0
    sources = {path.name.split(".")[1]: path.read_text() for path in tmp_path.glob("fused.*.cu")}
    assert {"matvec", "attend", "advance"} <= set(sources) and "#define D 64" in sources["attend"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "N=4"], "--shape does not apply"),
        (["--rung", "fast"], "choose from separate, fused, graph, overlap"),
        (["--precision", "int2"], "precision must be one of"),
        (["--precision", "int8", "--dtype", "fp16"], "disagree"),
        (["--prompt", "a", "--check"], "leave one out"),
        (["--model", "/no/such/folder", "--check"], "--model does not apply"),
        (["--model", "/no/such/folder"], "neither a folder nor a hub name"),
    ],
)
def test_bad_flags(capsys, arguments, message):
    assert run(*arguments) == 2
    assert message in capsys.readouterr().err


def test_offline_only_the_default_model_becomes_random_weights(monkeypatch, capsys):
    def unreachable(self, *arguments):
        raise checkpoint.HubUnreachable("no network")

    monkeypatch.setattr(checkpoint.Hub, "__init__", unreachable)
    load = Subject.load.__wrapped__
    subject = load(None, replace(GPT2, config=TINY))
    assert "RANDOM" in subject.label and subject.config == TINY
    assert "no network" in capsys.readouterr().err
    with pytest.raises(checkpoint.HubUnreachable):
        load("gpt2", GPT2)
    assert run("--model", "gpt2", "--prompt", "a") == 2
    assert capsys.readouterr().err.splitlines()[-1] == "error: no network"
