"""Recipe 14: the Llama family through our kernels, against plain torch and transformers."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import kernel_cookbook as kc
from kernel_cookbook import book
from kernel_cookbook.bench import Unsupported, compare, runner
from kernel_cookbook.kernel import is_hopper, planning
from kernel_cookbook.models import PAGE_SIZE, PRECISIONS, Model, Norm, Pages, Sampling, pack, read_tensors
from kernel_cookbook.models.checkpoint import Checkpoint, HubUnreachable
from kernel_cookbook.models.placement import FLOATS
from kernel_cookbook.models.rope import rotations
from kernel_cookbook.studies import SMOLLM2, accuracy, peers, reference, trials
from kernel_cookbook.studies.subject import random_tensors
from kernel_cookbook.system.cards import SIMULATED_CARDS, card_of, simulating
from kernel_cookbook.system.terminal import printable

import pytest
import torch
from models.tiny import TINY as TINY_GPT2
from models.tiny import check_steps, weights_of, write_checkpoint
from models.tiny_llama import KINDS, TINY, edit_config, transformers_llama, transformers_logits, write_llama

pytestmark = pytest.mark.recipe("14")
recipe = book.llama_decode
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
IDS = [5, 202, 0, 17, 17, 99, 130]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("tiny"))


def run(*arguments):
    return runner.run(recipe.RECIPE, Path(recipe.__file__), recipe.__doc__, list(map(str, arguments)))


PLAINLY = partial(recipe.Engine, split=True, graphs=False)


def slot_of(config, dtype, positions, device):
    """A sequence for each position, in shuffled pages of a pool of NaN."""
    width = -(-config.context // PAGE_SIZE)
    table = torch.randperm(len(positions) * width, dtype=torch.int32, device=device).view(-1, width)
    shape = 1, 2, table.numel() * PAGE_SIZE, config.kv_heads, config.head_size
    pool = torch.full(shape, torch.nan, dtype=dtype, device=device)
    at = torch.tensor(positions, device=device)
    pages = Pages(pool, table, slots_of(table).gather(1, at[:, None])[:, 0], at.int() + 1)
    angles = rotations(config.rope, config.head_size, config.context).to(device)
    return recipe.Slot(config, angles, at, pages, pool[0])


def slots_of(table):
    return (table[:, :, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=table.device)).flatten(1)


# ---- Results


@pytest.mark.parametrize("kind", KINDS)
def test_prefill_and_steps_follow_transformers(tmp_path, device, kind):
    expected = transformers_logits(write_llama(tmp_path, **KINDS[kind]), IDS)
    engine = kc.from_pretrained(tmp_path, "fp32", device=device)._engine
    assert isinstance(engine, recipe.Engine)
    torch.testing.assert_close(engine.logits(IDS).cpu(), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(trials.decode_logits(engine, IDS, 6).cpu(), expected[5:], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("precision", "most"), [("fp16", 1e-5), ("bf16", 1e-3), ("int8", 1e-3), ("int4", 0.1)])
def test_each_precision_stays_near_transformers(folder, device, precision, most):
    expected = transformers_logits(folder, IDS[:5])
    engine = kc.from_pretrained(folder, precision, device=device)._engine
    logits = trials.decode_logits(engine, IDS[:5], 5)
    assert accuracy.mean_kl(expected[4:], logits) < most
    trials.compare_logits(logits, engine.weights, IDS[:5])


def test_greedy_tokens_are_those_of_transformers_to_the_end_of_the_context(folder, device):
    expected = transformers_llama(folder).generate(torch.tensor([IDS]), do_sample=False, max_new_tokens=4)
    model = kc.from_pretrained(folder, "fp32", device=device, context=len(IDS) + 4)
    with pytest.warns(UserWarning, match="stopped after 4 of 9"):
        assert model.generate_ids(IDS, max_tokens=9, temperature=0) == expected[0, len(IDS) :].tolist()


@pytest.mark.parametrize("name", list(recipe.STORED_FORMATS)[1:])
def test_the_timed_formats_are_the_same_model_in_fewer_bits(device, name):
    tensors = random_tensors(replace(TINY, layers=1, width=256, hidden=256), device, torch.bfloat16)
    exact, weights = (pack(x, "bf16", device) for x in (tensors, recipe.STORED_FORMATS[name](tensors)))
    assert trials.bytes_per_token(weights) < 0.7 * trials.bytes_per_token(exact)
    assert (recipe.why_not(weights) is not None) == ("act-order" in name)
    logits = trials.decode_logits(recipe.best_engine(weights), IDS[:2], 2)
    trials.compare_logits(logits, weights, IDS[:2])
    assert torch.cosine_similarity(logits, reference.forward(exact, IDS[:2], torch.float32, 1)) > 0.85


def test_a_t4_decodes_but_cannot_overlap():
    weights = weights_of(replace(TINY, layers=1), "bf16")
    with simulating("sm_75"):
        check_steps(PLAINLY, weights, IDS[:2], 1)
        with pytest.raises(Unsupported, match="compute capability 9"):
            recipe.RUNGS[-1].run(weights)


def test_the_step_that_first_splits_the_keys(device, monkeypatch):
    monkeypatch.setattr(recipe, "SHORT_CONTEXT", 6)
    engine = recipe.best_engine(weights_of(TINY, "fp32", device))
    trials.compare_logits(trials.decode_logits(engine, IDS, 6), engine.weights, IDS)
    for position, merges in ((5, 0), (6, TINY.layers)):
        engine = recipe.Engine(engine.weights, split=True, graphs=False)
        engine.place(0, position)
        with planning() as launches:
            engine.step()
        assert [launch.variant.name for launch in launches].count("merge") == merges


def test_rope_in_bf16_at_position_257(device):
    """257 is no bf16 number: an angle in bf16 would be a whole radian off."""
    config = replace(TINY, context=300, rope=SMOLLM2.config.rope)
    slot = slot_of(config, torch.bfloat16, [257], device)
    weight = torch.zeros(
        (config.heads + 2 * config.kv_heads) * config.head_size, config.width, dtype=torch.bfloat16, device=device
    )
    weight[:: config.head_size, 0] = 1  # the first pair of every head is (1, 0)
    x = torch.ones(1, config.width, device=device)
    q = torch.empty(1, len(weight), dtype=torch.bfloat16, device=device)
    recipe.matvec(recipe.Layer(weight, then=recipe.Then.ROTATE), x, q, slot)
    pairs = torch.stack([q[0, :2], *slot.cache[:, int(slot.pages.slots), 1, :2]]).float().cpu()
    torch.testing.assert_close(pairs, torch.tensor([[0.819, -0.573]] * 2 + [[1, 0]]), atol=3e-3, rtol=0)
    assert slot.cache.isnan().sum() == slot.cache[:, 1:].numel(), "one row of the cache is written"


def test_a_huge_residual_stream_and_a_saturated_gate(device):
    weights = weights_of(replace(TINY, tied=False), "fp16", device)
    weights.tokens[:, 7] = 6e4
    weights.blocks[0].down.weight[7] *= 1e3  # takes it beyond fp16
    weights.blocks[0].up.weight[0:4:2, 7] = torch.tensor([30.0, -30.0])  # where the exp inside SiLU overflows
    check_steps(PLAINLY, weights, IDS[:5], 5)


@pytest.mark.parametrize(("heads", "kv_heads", "d"), [(4, 2, 24), (7, 1, 256), (8, 1, 64)])
@pytest.mark.parametrize("split", [False, True])
def test_attention_reads_only_the_filled_slots(device, heads, kv_heads, d, split):
    config = replace(TINY, heads=heads, kv_heads=kv_heads, head_size=d, context=8192)
    for lengths in [(1, 33), (257,)] + [(4099, 1, 8192)] * (device.type == "cuda"):
        slot = slot_of(config, torch.float16, [length - 1 for length in lengths], device)
        q, expected = (3 * torch.randn(len(lengths), heads * d, device=device)).half(), []
        for row, slots, length in zip(q.double(), slots_of(slot.pages.table), lengths):
            slot.cache[:, slots[:length]] = filled = torch.randn(2, length, kv_heads, d, device=device).half()
            k, v = filled.double().transpose(1, 2)
            expected.append((row.view(kv_heads, -1, d) @ k.mT / d**0.5).softmax(-1) @ v)
        compare(recipe.attend(q, slot, d**-0.5, split, False, None, None), torch.stack(expected).flatten(1))


@pytest.mark.parametrize(
    ("K", "precision", "tokens"), [(16, "fp32", 4), (4864, "int4", 3), (14336, "bf16", 2), (32768, "int8", 1)]
)
def test_rows_of_any_length(device, K, precision, tokens):
    weight = torch.randn(5, K, device=device).to(FLOATS.get(precision, torch.float16))
    x = torch.randn(tokens, K, device=device).to(weight.dtype)
    if precision.startswith("int"):
        weight = kc.quantize_weight(weight, bits=int(precision[-1]), group_size=64)
    exact = weight if isinstance(weight, torch.Tensor) else weight.dequantize(torch.float32)
    out = torch.ones(tokens + 1, 5, device=device)
    recipe.matvec(recipe.Layer(weight, then=recipe.Then.ADD), x, out[:-1])
    compare(out, torch.nn.functional.pad(x.double() @ exact.double().T, (0, 0, 0, 1)) + 1)


@pytest.mark.parametrize(("K", "tokens"), [(16, 1), (2560, 3), (5392, 2)])
def test_a_normalised_branch_is_added_in_place(device, K, tokens):
    (x, branch), gamma = torch.randn(2, tokens + 1, K, device=device), torch.rand(K, device=device)
    expected = x.double() + 0.5 * torch.nn.functional.rms_norm(branch.double(), (K,), gamma.double(), 0.1)
    expected[-1] = x[-1]
    recipe.norm_and_add(x[:-1], branch[:-1], Norm(gamma, None, 0.1), 0.5, early=False)
    compare(x, expected)


@pytest.mark.parametrize(
    ("N", "K", "bits", "group", "tokens"),
    [(1060, 48, 4, 64, 1), (52, 4880, 4, 64, 2), (60, 2064, 8, None, 3), (8, 16384, 8, 64, 1)],
)
def test_streamed_rows(hopper, monkeypatch, N, K, bits, group, tokens):
    """With an outlier, a chunk of zeros and a chunk of tiny values in x, each of which gets its own step."""
    if N < 100:  # one block takes all rows, in several laps of its ring
        monkeypatch.setattr(recipe, "card_of", lambda device: replace(card_of(device), sm_count=1))
    weight = kc.quantize_weight(torch.randn(N, K, device=hopper), bits=bits, group_size=group)
    x, gamma = torch.randn(tokens, K, device=hopper), torch.rand(K, device=hopper)
    x[0, -1], x[0, :32], x[0, 32:-16] = 300, 0, x[0, 32:-16] * 1e-3
    layer, out = recipe.Layer(weight, norm=Norm(gamma, None, 0.0)), torch.full((tokens + 1, N), 7.0, device=hopper)
    with planning() as launches:
        recipe.stream(layer, x, out[:-1])
    assert [launch.variant.name for launch in launches] == ["stream"]
    recipe.stream(layer, x, out[:-1])
    normed = x.double() * gamma / x.double().square().mean(1, keepdim=True).sqrt()
    compare(out[:-1], normed @ weight.dequantize(torch.float32).double().T, 2.0**-11)
    assert (out[-1] == 7).all()
    x[0, 40] = torch.nan
    recipe.stream(layer._replace(norm=None), x, out[:-1])
    assert out[0].isnan().all() and out[1:].isfinite().all()


def test_sampling_is_that_of_kc_sample_numbered_by_position(folder, device):
    model = kc.from_pretrained(folder, "fp32", device=device)
    settings = {"temperature": 1.5, "top_k": 50, "top_p": 0.95, "seed": 2}
    tokens = model.generate_ids(IDS[:5], max_tokens=2, **settings)
    logits = model.logits(IDS[:5] + tokens)
    assert tokens == [int(kc.sample(logits[at, None], offset=at, **settings)) for at in (4, 5)]


# ---- On a GPU


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "precision"), [("qwen3", "bf16"), *(("llama", p) for p in PRECISIONS)])
def test_overlapping_changes_no_bit(model_type, precision):
    """The simulator runs one kernel at a time, so only a GPU can show a load that comes too early."""
    config = replace(SMOLLM2.config, model_type=model_type, layers=4, vocabulary=1000, context=700)
    packed = pack(random_tensors(config, CUDA), precision, CUDA)
    if card_of(CUDA).arch < 90:
        pytest.skip("needs compute capability 9.0")
    ids = torch.randint(1000, (recipe.SHORT_CONTEXT + 40,)).tolist()
    engines = [recipe.Engine(packed, split=True, early=early, streamed=is_hopper(CUDA)) for early in (False, True)]
    plain, overlapped = (trials.decode_logits(engine, ids, len(ids) - 80) for engine in engines)
    assert torch.equal(plain, overlapped)
    trials.compare_logits(overlapped, packed, ids)


@pytest.mark.gpu
def test_graphs_follow_new_prompts_settings_and_streams():
    engine = recipe.best_engine(weights_of(replace(TINY, context=100), "fp32", CUDA))
    graphed, plain = Model(engine), Model(recipe.Engine(engine.weights, graphs=False))
    for turn in range(8):
        prompt = torch.randint(TINY.vocabulary, (1 + 11 * turn,)).tolist()
        settings = {"max_tokens": 10, "temperature": turn % 3 / 2, "seed": turn}
        with torch.cuda.stream(torch.cuda.Stream()):
            tokens = graphed.generate_ids(prompt, **settings)
        assert tokens == plain.generate_ids(prompt, **settings)


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    engine = recipe.best_engine(weights_of(TINY, "fp16", CUDA))
    engine.start(IDS, Sampling(temperature=1.0, top_p=0.9))
    engine.step()
    torch.cuda._sleep(10**8)
    for _ in range(10):
        engine.step()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("prefilled", [False, True])
@pytest.mark.parametrize("config", [TINY, replace(TINY, model_type="qwen3"), TINY_GPT2])
def test_the_torch_peer_makes_the_same_tokens(config, prefilled):
    weights = weights_of(config, "fp32", CUDA)
    generate = peers.torch_in_a_graph(weights, IDS, 10, prefilled=prefilled)
    expected = Model(recipe.best_engine(weights)).generate_ids(IDS, max_tokens=10, temperature=0)
    assert generate() == generate() == expected


@pytest.mark.gpu
def test_real_smollm2_meets_its_accuracy_targets():
    try:
        read_tensors(Checkpoint(SMOLLM2.checkpoint))
    except HubUnreachable as error:
        pytest.skip(str(error))
    (study,) = (study for study in recipe.RECIPE.studies if study.name == "accuracy")
    session = runner.Session(CUDA, runner.make_parser(recipe.RECIPE, "").parse_args([]))
    with torch.no_grad():
        (finding,) = study.run(session)  # raises Mismatch if a target is missed
    assert [row[0] for row in finding.rows] == list(PRECISIONS)
    assert finding.rows[0][2] < 1e-7 and finding.rows[0][-1] == "128 of 128"


# ---- Compilation


@pytest.mark.parametrize("arch", SIMULATED_CARDS)
def test_llama_3_8b_s_kernels_compile_without_spills(arch):
    """The longest row and the largest attention; every other card is held to the same source."""
    config = replace(recipe.LLAMA_3_8B, context=8)
    with simulating(arch), planning() as launches:
        weight = torch.empty(8, config.hidden, dtype=torch.bfloat16)
        recipe.matvec(recipe.Layer(weight, then=recipe.Then.ADD), weight[:1], torch.empty(1, 8))
        recipe.attend(weight[:1], slot_of(config, torch.bfloat16, [0], CPU), 1.0, True, False, None, None)
    assert [launch.compile().spilled_bytes for launch in launches] == [0, 0, 0]


# ---- Bad input, and the command line


def test_the_context_is_capped_unless_asked_for(tmp_path):
    edit_config(write_llama(tmp_path), max_position_embeddings=131072)
    assert [kc.from_pretrained(tmp_path, context=n).context for n in (None, 9000)] == [8192, 9000]
    for context, error in ((0, ValueError), (131073, ValueError), (5.0, TypeError), (True, TypeError)):
        with pytest.raises(error, match="context must be"):
            kc.from_pretrained(tmp_path, context=context)
    assert kc.from_pretrained(write_checkpoint(tmp_path / "gpt2"), context=8).context == 8


@pytest.fixture
def split_early(monkeypatch):
    """The checks then reach a long context within a few tokens."""
    monkeypatch.setattr(recipe, "SHORT_CONTEXT", 5)


def test_check_passes(device, tmp_path, split_early):
    where = ["--simulate", "--dtype", "fp32", "--rung", "overlapped"] if device.type == "cpu" else []
    assert run("--check", "--json", tmp_path / "out.json", *where) == 0
    statuses = re.findall(r'"status": "(\w+)"', json.dumps(json.loads((tmp_path / "out.json").read_text())))
    assert len(statuses) == (2 if where else 40) and set(statuses[:2]) == {"ok"}


def test_a_wrong_split_fails_the_check(monkeypatch, capsys, split_early):
    attend = recipe.attend
    monkeypatch.setattr(
        recipe, "attend", lambda q, slot, scale, split, *rest: attend(q + split, slot, scale, split, *rest)
    )
    assert run("--simulate", "--check", "--rung", "split", "--dtype", "fp32") == 1
    assert "split fp32 FAILED" in capsys.readouterr().out


def test_chat_writes_only_the_answer(tmp_path, capsys):
    (write_llama(tmp_path) / "chat_template.jinja").write_text("<|user|>{{ messages[0].content }}<|assistant|>")
    capsys.readouterr()
    assert run("--model", tmp_path, "--chat", "--prompt", "abc", "--max-tokens", 2, "--precision", "fp32") == 0
    model = kc.from_pretrained(tmp_path, "fp32")
    answer = model.generate_ids([257, 64, 65, 66, 258], max_tokens=2, temperature=0)
    assert capsys.readouterr().out == printable(model.tokenizer.decode(answer)) + "\n"


def test_chat_without_a_template_is_an_error(folder, capsys):
    assert run("--model", folder, "--chat") == 2
    assert "has no chat template" in capsys.readouterr().err
