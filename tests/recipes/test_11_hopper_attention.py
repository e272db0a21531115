import dataclasses
import math

import kernel_cookbook as kc
from kernel_cookbook import book
from kernel_cookbook.bench import Unsupported, compare
from kernel_cookbook.bench.verify import run_guarded
from kernel_cookbook.inputs.attention import Mask
from kernel_cookbook.kernel import planning, tensor_map
from kernel_cookbook.system.cards import card_of, simulating

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given
from support import as_view, captured, require_gpu_memory

pytestmark = pytest.mark.recipe("11")
recipe, portable = book.hopper_attention, book.flash_attention
every_rung = pytest.mark.parametrize("rung", recipe.LADDER.rungs, ids=lambda rung: rung.name)
both_widths = pytest.mark.parametrize("d", [64, 128])


def attention(device, dtype=torch.float16, B=1, H=1, Nq=33, Nk=33, d=64, Hkv=None, causal=False):
    shapes = [(B, H, Nq, d), *[(B, Hkv or H, Nk, d)] * 2]
    return portable.Attention(*(torch.randn(shape).to(device, dtype) for shape in shapes), Mask(causal), d**-0.5)


def check(a, run=recipe.flash_3):
    out = run_guarded(run, a)
    assert out.dtype == a.q.dtype
    compare(out, recipe.reference(a))
    return out


def with_lse(a):
    return a._replace(lse=torch.full(a.q.shape[:3], math.nan, device=a.q.device))


def counting_values(device, Nq, Nk, causal):
    """q = k = 0 and v[j] = j: each output is the mean of the visible keys' numbers."""
    a = attention(device, Nq=Nq, Nk=Nk, causal=causal)
    a.q.zero_(), a.k.zero_(), a.v.copy_(torch.arange(Nk)[:, None])
    return a


@pytest.fixture
def two_sms(monkeypatch):
    """So that a small problem gives each block many jobs, and all the consumers that it can have."""
    monkeypatch.setattr(recipe, "card_of", lambda device: dataclasses.replace(card_of(device), sm_count=2))


def test_sizes_off_the_tile(hopper):
    a = attention(hopper, Nq=1, Nk=1)
    assert torch.equal(recipe.flash_3(a), a.v)
    assert (recipe.flash_3(counting_values(hopper, 33, 33, False)) == 16).all()


@pytest.mark.parametrize(("Nq", "Nk", "expected"), [(1, 4, [1.5]), (2, 5, [1.5, 2.0]), (4, 2, [0, 0, 0, 0.5])])
def test_causal_aligns_the_last_query_with_the_last_key(hopper, Nq, Nk, expected):
    assert recipe.flash_3(counting_values(hopper, Nq, Nk, True))[0, 0, :, 0].tolist() == expected


lengths = st.integers(1, 400) | st.sampled_from([63, 64, 65, 127, 128, 129, 191, 192, 193, 256, 257])


@given(
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    view=st.sampled_from(["contiguous", "sliced"]),
    B=st.integers(1, 2),
    Hkv=st.integers(1, 2),
    group=st.integers(1, 3),
    Nq=lengths,
    Nk=lengths,
    d=st.sampled_from([8, 40, 64, 72, 128]),
    causal=st.booleans(),
)
def test_any_shape_layout_and_dtype(hopper, dtype, view, B, Hkv, group, Nq, Nk, d, causal):
    a = attention(hopper, dtype, B, Hkv * group, Nq, Nk, d, Hkv, causal)
    check(portable.Attention(*(as_view(x, view) for x in a[:3]), *a[3:]))


@both_widths
@pytest.mark.parametrize("causal", [False, True])
def test_a_block_takes_many_jobs_of_any_length(hopper, two_sms, d, causal):
    a = attention(hopper, B=5, Nq=350, Nk=300, d=d, causal=causal)
    assert recipe.fitted(5, 350, 3, causal, recipe.most_consumers(a), 2)[0] == recipe.most_consumers(a)
    check(a._replace(kv_end=torch.tensor([300, 0, 129, 1, 256], device=hopper)))


@pytest.mark.parametrize(("consumers", "section"), [(1, 2), (2, 3), (3, 1)])
def test_any_schedule_does_every_job(hopper, two_sms, monkeypatch, consumers, section):
    """The last section is short, and with 2 or 3 consumers a head's first job starts before query 0."""
    tiles = math.ceil(130 / (64 * consumers))
    monkeypatch.setattr(recipe, "fitted", lambda *_: (consumers, (5, tiles, section)))
    a = with_lse(attention(hopper, H=5, Nq=130, Nk=9))
    check(a)
    compare(a.lse, (a.q.double() @ a.k.double().mT / 8).logsumexp(-1))


def test_a_small_problem_is_spread_over_more_blocks():
    assert recipe.fitted(12, 512, 4, True, 3, 132)[0] == 1
    assert recipe.fitted(128, 4096, 32, True, 3, 132)[0] == 3


@pytest.mark.parametrize(
    ("sizes", "kernel"),
    [
        ({"H": 12, "Nq": 16, "Nk": 16}, "flash_pipelined"),
        ({"H": 12, "Nq": 512, "Nk": 512}, "persistent"),
        ({"B": 11, "H": 12, "Nq": 2, "Nk": 512}, "persistent"),
        ({"B": 64, "H": 12, "Nq": 16, "Nk": 16}, "persistent"),
        ({"Nq": 512, "Nk": 512, "H": 64, "d": 256}, "ragged"),
    ],
)
def test_the_public_function_comes_here_where_it_pays(sizes, kernel):
    a = attention("cpu", causal=True, **sizes)
    with planning() as launches:
        kc.flash_attention(a.q, a.k, a.v, causal=True)
    assert [launch.variant.name for launch in launches] == [kernel]


def test_the_public_function_reads_packed_inputs_where_they_lie(hopper, monkeypatch):
    packed = torch.randn(2, 140, 3, 2, 64).to(hopper, torch.float16)
    mapped, make_map = [], recipe.TensorMap
    monkeypatch.setattr(recipe, "TensorMap", lambda x, box: mapped.append(x.data_ptr()) or make_map(x, box))
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    out, lse = kc.flash_attention(q, k, v, return_lse=True)
    assert mapped[:3] == [q.data_ptr(), k.data_ptr(), v.data_ptr()]
    compare(out, recipe.reference(portable.Attention(q, k, v, Mask(), 0.125)))
    compare(lse, (q.double() @ k.double().mT / 8).logsumexp(-1))


@both_widths
@pytest.mark.parametrize("causal", [False, True])
def test_key_ranges_hide_garbage_and_are_clamped(hopper, d, causal):
    a = with_lse(attention(hopper, B=7, Nq=4, Nk=270, d=d, causal=causal))
    start = torch.tensor([0, 0, 266, -9, 50, 2**40, 5], device=hopper)
    end = torch.tensor([0, 3, 2**63 - 1, 270, 20, 270, 134], device=hopper)
    for x in (a.k, a.v):
        x[0] = x[4] = x[5] = x[1, :, 3:] = x[2, :, :266] = math.nan
        x[6, :, :5] = x[6, :, 134:] = math.inf
    out = check(a._replace(kv_start=start, kv_end=end))
    assert not out[[0, 4, 5]].any()
    assert (a.lse[[0, 4, 5]] == -math.inf).all()
    assert a.lse[[2, 3, 6]].isfinite().all()


@every_rung
def test_every_rung_survives_extreme_scores(hopper, rung):
    a = attention(hopper, Nq=200, Nk=200)
    for q_value, k_value in ((9, 9), (100, 100), (60000, 60000), (60000, -60000)):  # scores of 648 to -3e10
        a.q.fill_(q_value), a.k.fill_(k_value), a.v.fill_(1)
        assert (rung.run(a) == 1).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rise", [-40, 2, 5, 6, 40, 1000])
def test_scores_that_climb_from_tile_to_tile(hopper, dtype, rise):
    """m lags behind a small rise, and must follow a large one. Only every third query sees the rise."""
    a = with_lse(attention(hopper, dtype, Nq=20, Nk=600))
    a.q[..., 0] = 8 * (torch.arange(20) % 3 == 0)
    a.k[..., 0] = rise * (torch.arange(600) // 128)
    check(a)
    compare(a.lse, (a.q.double() @ a.k.double().mT / 8).logsumexp(-1))


def test_scores_that_are_all_far_below_zero(hopper):
    """The test for leaving m alone sees no negative score, and must not miss that they rise."""
    a = attention(hopper, Nq=20, Nk=400)
    a.q[..., 0] = 8
    a.k[..., 0] = -90 + 20 * (torch.arange(400) // 128)
    check(a)


@pytest.mark.parametrize("scale", [1e-30, 0.05, 30.0])
def test_any_positive_scale(hopper, scale):
    check(attention(hopper, Nq=70, Nk=200, causal=True)._replace(scale=scale))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda a: attention("cpu", torch.float32, Nk=99), "16-bit"),
        (lambda a: attention("cpu", Nk=99, d=136), "up to 128"),
        (lambda a: attention("cpu", Nq=1, Nk=1, d=12), "multiple of 8"),
        (lambda a: attention("cpu", B=0), "at least one"),
        (lambda a: attention("cpu", Nq=0), "at least one"),
        (lambda a: attention("cpu", Nk=0), "at least one"),
        (lambda a: a._replace(q=as_view(a.q, "odd start")), "16-byte"),
        (lambda a: a._replace(v=as_view(a.v, "strided")), "16-byte"),
        (lambda a: a._replace(k=a.k[:, :, :1].expand_as(a.k)), "distinct rows"),
        (lambda a: a._replace(mask=Mask(True, window=5)), "plain masks"),
        (lambda a: a._replace(scale=0.0), "positive scale"),
        (lambda a: a._replace(scale=-1.0), "positive scale"),
    ],
)
def test_says_why_it_cannot_take_an_input(change, reason):
    a = attention("cpu", Nk=99)
    assert recipe.pays(a)
    assert reason in recipe.why_not(change(a))
    assert not recipe.pays(change(a))
    with pytest.raises(Unsupported, match=reason):
        recipe.flash_3(change(a))


@pytest.mark.parametrize("empty", ["B", "Nq", "Nk"])
def test_the_public_function_takes_empty_inputs(hopper, empty):
    a = attention(hopper, **{empty: 0})
    out, lse = kc.flash_attention(a.q, a.k, a.v, return_lse=True)
    assert out.shape == a.q.shape
    assert not out.any()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("arch", ["sm_75", "sm_89", "sm_120"])
def test_other_cards_are_refused(arch):
    with simulating(arch), pytest.raises(Unsupported, match=r"compute capability 9\.0"):
        recipe.flash_3(attention("cpu"))


@both_widths
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_lengths_do_not_recompile_and_nothing_spills_or_is_serialised(dtype, d):
    with planning() as launches:
        for Nq, Nk, causal in ((1, 700, False), (150, 90, True), (1000, 1000, True), (3000, 9, False)):
            recipe.flash_3(attention("cpu", dtype, H=8, Nq=Nq, Nk=Nk, d=d, causal=causal))
    assert len({launch.block for launch in launches}) > 1
    (launch,) = {launch.variant: launch for launch in launches}.values()
    binary = launch.compile()
    assert (binary.spilled_bytes, binary.stack_bytes, binary.slowdowns) == (0, 0, [])


@both_widths
def test_a_full_card_of_ragged_sequences_gives_the_same_bits_every_time(h100, d):
    a = attention(h100, B=24, H=8, Hkv=2, Nq=700, Nk=900, d=d, causal=True)
    start, end = torch.randint(0, 200, (24,), device=h100), torch.randint(100, 901, (24,), device=h100)
    keys = torch.arange(900, device=h100)
    for x in (a.k, a.v):
        x.masked_fill_(((keys < start[:, None]) | (keys >= end[:, None]))[:, None, :, None], math.nan)
    a = a._replace(kv_start=start, kv_end=end)
    first = check(a)
    assert all(torch.equal(recipe.flash_3(a), first) for _ in range(20))


@every_rung
@both_widths
def test_many_jobs_of_many_tiles(h100, rung, d):
    """Also a check of the assembler's use of registers, which the simulator, running PTX, cannot see."""
    check(attention(h100, torch.bfloat16, H=70, Nq=700, Nk=700, d=d), rung.run)


def test_an_early_launch_waits_for_the_kernel_that_writes_its_input(h100):
    a = attention(h100, H=4, Nq=64, Nk=4096)

    def chain(between):
        out = a.q
        for _ in range(6):
            out = recipe.flash_3(a._replace(q=out, scale=3.0))
            between()
        return out

    assert torch.equal(captured(lambda: chain(lambda: None))(), chain(torch.cuda.synchronize))


def test_descriptors_are_cached(h100, monkeypatch):
    a = attention(h100)
    out = torch.empty_like(a.q)
    monkeypatch.setattr(portable, "empty", lambda *_: out)
    recipe.flash_3(a)
    encoded = tensor_map.encode_map.cache_info().misses
    recipe.flash_3(a)
    assert tensor_map.encode_map.cache_info().misses == encoded


def test_graph_replay_follows_new_inputs_and_lengths(h100):
    a = attention(h100, Nq=200, Nk=200)._replace(kv_end=torch.tensor([200], device=h100))
    replay = captured(lambda: recipe.flash_3(a))
    a.v.normal_()
    a.kv_end.fill_(77)
    compare(replay(), recipe.reference(a))


@pytest.mark.parametrize(("B", "H"), [(65536, 1), (1, 65536)])
def test_more_sequences_or_heads_than_a_grid_has_rows(h100, B, H):
    a = attention(h100, B=B, H=H, Nq=2, Nk=3, d=8)
    compare(recipe.flash_3(a), (a.q.double() @ a.k.double().mT * a.scale).softmax(-1) @ a.v.double())


def test_past_two_to_the_31_elements(h100):
    require_gpu_memory(12)
    x = torch.randn(2**18 + 1, 1, 64, 128, dtype=torch.float16, device=h100)
    out = recipe.flash_3(portable.Attention(x, x, x, Mask(), 0.01))
    compare(out[-2:], recipe.reference(portable.Attention(x[-2:], x[-2:], x[-2:], Mask(), 0.01)))
