"""Recipe 23's own cases. tests/test_attention_masks.py also reaches it, through the public functions."""

import dataclasses
import math

import kernel_cookbook as kc
from kernel_cookbook import book
from kernel_cookbook.bench import compare
from kernel_cookbook.bench.verify import run_guarded
from kernel_cookbook.inputs.attention import Mask
from kernel_cookbook.kernel import planning
from kernel_cookbook.ops import dispatch
from kernel_cookbook.system.cards import card_of

import pytest
import torch
from support import captured, require_gpu_memory
from test_attention_masks import Batch

pytestmark = pytest.mark.recipe("23")
recipe, portable = book.ragged_attention, book.flash_attention


def draw(device, dtype=torch.bfloat16, **sizes):
    (a,) = recipe.inputs(dtype, torch.device(device), **{"B": 1, "Hq": 3, "Hkv": 1, "d": 72, **sizes})
    return a


def check(a, cut=None):
    out = run_guarded(recipe.attend, a, cut or recipe.best_cut(a))
    compare(out, recipe.reference(a))
    return out


def kernels_of(call):
    with planning() as launches:
        call()
    return [launch.variant.name for launch in launches]


@pytest.fixture
def three_sms(monkeypatch):
    """So that a small problem gives each block many jobs."""
    monkeypatch.setattr(recipe, "card_of", lambda device: dataclasses.replace(card_of(device), sm_count=3))


def test_a_block_takes_many_jobs_of_any_length(hopper, three_sms):
    """Some jobs leave a consumer idle, and some splits have no keys."""
    check(draw(hopper, B=3, Nq=50, N=400, ragged=True), recipe.Cut(heads=3, tokens=42, splits=3))


def test_short_sequences_share_steps_and_are_stored_both_ways(hopper, three_sms):
    """Full strips leave by TMA, and the others must not run on into the next sequence."""
    lengths = [70, 3, 0, 21, 40, 16, 1]
    Batch(hopper, torch.bfloat16, lengths, lengths, Hq=4, Hkv=1, d=72).check("varlen")


def test_a_plan_splits_the_long_sequence_and_repeats_its_bits(hopper, three_sms):
    batch = Batch(hopper, torch.bfloat16, [1, 50, 0, 2], [1100, 60, 5, 130], Hq=3, Hkv=1, d=72, sinks=True)
    assert kernels_of(batch.mixed) == ["plan", "ragged", "merge"]
    batch.check("mixed")
    assert torch.equal(*batch.mixed(), *batch.mixed())


def test_splits_give_the_log_sum_exp_even_of_extreme_scores(hopper):
    a = draw(hopper, torch.float16, Nq=2, N=300, page_size=0)
    a = a._replace(mask=Mask(), lse=torch.empty(1, 3, 2, device=hopper))
    check(a, cut := recipe.Cut(3, 2, splits=2))
    compare(a.lse, (a.scale * a.q.double() @ a.k.double().mT).logsumexp(-1))
    for key in (128, 32768, -32768):  # powers of two, so that all scores are exactly equal
        a.q.fill_(32768), a.k.fill_(key)
        check(a, cut)


def test_a_page_outside_the_pool_reaches_every_split(hopper):
    a, cut = draw(hopper, B=2, Nq=5, N=330), recipe.Cut(3, 5, splits=3)
    expected = recipe.attend(a, cut)
    a.block_table[0, 20] = len(a.k)
    out = recipe.attend(a, cut)
    assert out[0].isnan().all() and torch.equal(out[1], expected[1])


def test_the_rows_after_a_sequence_do_not_change_its_bits(hopper):
    batch = Batch(hopper, torch.bfloat16, [3, 2], [1100, 9], Hq=3, Hkv=1, d=72, sinks=True)
    (before,) = batch.mixed()
    batch.q[1].fill_(math.nan)
    assert torch.equal(batch.mixed()[0][:3], before[:3])


@pytest.mark.parametrize(
    ("sizes", "kernels"),
    [
        ({"Nq": 1, "N": 4096}, ["paged_mma", "merge"]),
        ({"Nq": 16, "N": 4096}, ["ragged", "merge"]),
        ({"Nq": 16, "N": 4096, "page_size": 5}, ["paged_mma", "merge"]),
        ({"B": 80, "Nq": 100, "N": 256}, ["ragged"]),
        ({"B": 80, "Nq": 400, "N": 1024}, ["plan", "ragged", "merge"]),
        ({"Nq": 1, "N": 4096, "page_size": 0}, ["decode_mma", "merge"]),
        ({"Nq": 2, "N": 4096, "page_size": 0}, ["ragged", "merge"]),
        ({"B": 16, "Nq": 512, "N": 512, "page_size": 0}, ["persistent"]),
        ({"B": 16, "Nq": 512, "N": 512, "page_size": 0, "window": 9}, ["ragged"]),
    ],
)
def test_the_public_functions_come_here_where_it_pays(sizes, kernels):
    a = draw("cpu", **sizes)
    if a.block_table is None:
        assert kernels_of(lambda: kc.flash_attention(*a[:3], causal=True, window=a.mask.window)) == kernels
    else:
        assert kernels_of(lambda: kc.paged_attention(*recipe.as_paged(a)[:5])) == kernels


def test_the_widest_heads(hopper):
    Batch(hopper, torch.bfloat16, [70], [170], Hq=1, Hkv=1, d=256).check("paged")


@pytest.mark.parametrize(
    ("way", "d", "dv"), [("mixed", 64, 64), ("mixed", 128, 128), ("mixed", 192, 128), ("dense", 256, 256)]
)
def test_nothing_spills_or_is_serialised(h100, way, d, dv):
    batch = Batch(h100, torch.bfloat16, [9], [2000], d=d, dv=dv, window=1500, softcap=9.0, sinks=True)
    with planning() as launches:
        getattr(batch, way)()
    for binary in (launch.compile() for launch in launches):
        assert (binary.spilled_bytes, binary.slowdowns) == (0, [])


@pytest.mark.parametrize(
    "sizes",
    [
        {"B": 5, "Hq": 28, "Hkv": 4, "Nq": 300, "N": 3000, "d": 128, "ragged": True},
        {
            "B": 300,
            "Hq": 8,
            "Hkv": 2,
            "Nq": 200,
            "N": 9000,
            "d": 64,
            "ragged": True,
            "mixed": True,
            "page_size": 8,
        },
        {"B": 3, "Hq": 16, "Hkv": 16, "Nq": 900, "N": 900, "d": 256, "page_size": 0},
        {"B": 2, "Hq": 71, "Hkv": 1, "Nq": 7, "N": 30000, "d": 192, "page_size": 256, "window": 20000},
        {"B": 1, "Hq": 256, "Hkv": 1, "Nq": 1, "N": 5000, "d": 128, "page_size": 24},
    ],
    ids=str,
)
def test_a_full_card_gives_the_same_bits_on_every_stream(h100, sizes):
    a = draw(h100, **sizes)
    first, outs = check(a), []
    for stream in [torch.cuda.Stream() for _ in range(4)] * 3:
        with torch.cuda.stream(stream):
            outs.append(recipe.ragged_attention(a))
    torch.cuda.synchronize()
    assert all(torch.equal(out, first) for out in outs)


def test_early_launches_wait_for_the_kernels_that_write_their_inputs(h100):
    a = draw(h100, B=6, Hq=8, Hkv=2, Nq=40, N=9000, d=128, ragged=True, mixed=True)
    paging = recipe.as_paged(a)[1:5]

    def chain(between):
        out = a.q[0].transpose(0, 1)
        for _ in range(6):
            out = dispatch.mixed_attention(out, *paging, a.q_offsets, scale=3.0)
            between()
        return out

    assert torch.equal(captured(lambda: chain(lambda: None))(), chain(torch.cuda.synchronize))


def test_65536_packed_sequences(h100):
    q, k, v = torch.randn(3, 65536, 3, 1, 8, dtype=torch.float16, device=h100)
    offsets = 3 * torch.arange(65537, device=h100)
    out = kc.varlen_attention(*(x.flatten(0, 1) for x in (q, k, v)), offsets, offsets, 3, 3)
    Q, K, V = (x[:, :, 0].double() for x in (q, k, v))
    compare(out.view(Q.shape), (Q @ K.mT * 8**-0.5).softmax(-1) @ V)


def test_past_two_to_the_31_elements(h100):
    require_gpu_memory(12)
    x = torch.randn(2**17 + 1, 1, 64, 256, dtype=torch.float16, device=h100)
    out = recipe.ragged_attention(portable.Attention(x, x, x, Mask(), 0.01))
    compare(out[-2:], portable.reference(portable.Attention(x[-2:], x[-2:], x[-2:], Mask(), 0.01)))
