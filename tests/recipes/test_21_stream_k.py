import dataclasses
from functools import partial

import kernel_cookbook as kc
from kernel_cookbook import book
from kernel_cookbook.bench import BOUNDS, Unsupported, compare
from kernel_cookbook.bench.verify import run_guarded
from kernel_cookbook.kernel import planning
from kernel_cookbook.ops import dispatch
from kernel_cookbook.system.cards import card_of, simulating

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given
from support import as_view, captured, require_gpu_memory

pytestmark = pytest.mark.recipe("21")
recipe = book.stream_k
Plan = recipe.Plan
CPU = torch.device("cpu")
every_rung = pytest.mark.parametrize("rung", recipe.LADDER.rungs, ids=lambda rung: rung.name)


def problem(device, M, N, K, dtype=torch.bfloat16, out_dtype=None):
    (g,) = recipe.LADDER.inputs(dtype, device, M, N, K, bias=True)
    return g._replace(out_dtype=out_dtype or dtype)


@pytest.fixture
def four_sms(hopper, monkeypatch):
    """As if the card were tiny, so that each block works through several tiles."""
    monkeypatch.setattr(recipe, "card_of", lambda device: dataclasses.replace(card_of(device), sm_count=4))
    return hopper


@pytest.mark.parametrize(
    ("plan", "N", "out_dtype"),
    [
        (Plan(64, 80, gang=2), 200, None),
        (Plan(128, 112, gang=2), 333, torch.float32),
        (Plan(64, 48, gang=2, swapped=True), 136, None),
        (Plan(128, 32, swapped=True), 131, None),
        (Plan(64, 96, gang=2, swapped=True, splits=2), 136, None),
        (Plan(128, 96, swapped=True, splits=3), 136, torch.float32),
        (Plan(64, 16, swapped=True, splits=4), 67, None),
    ],
    ids=str,
)
def test_each_kind_of_plan_on_ragged_tiles(four_sms, plan, N, out_dtype):
    """Several have an odd number of tiles, which leaves a gang incomplete. The last of five slabs is partial."""
    g = problem(four_sms, 70 if plan.splits > 1 else 133, N, 264, out_dtype=out_dtype)
    compare(run_guarded(recipe.run, g, plan), recipe.reference(g))


@pytest.mark.parametrize(("M", "N"), [(17, 17), (2, 40), (40, 3)])
def test_the_order_visits_every_tile_once(four_sms, M, N):
    """M and N count tiles here. Past 16 on both sides, there is a second band."""
    g = problem(four_sms, 8 * M, 64 * N, 8)
    compare(run_guarded(recipe.run, g, Plan(64, 8, swapped=True)), recipe.reference(g))


@pytest.mark.parametrize(("tiles", "K"), [(1, 1096), (3, 328), (5, 200), (9, 72), (8, 8)])
def test_stream_k_with_less_than_a_wave_and_with_several(four_sms, tiles, K):
    g = problem(four_sms, 9, 128 * tiles - 8, K)
    compare(run_guarded(recipe.stream_k, g), recipe.reference(g))


@every_rung
def test_ones_off_the_tile_with_nan_beyond_the_rows(hopper, rung):
    x, weight = (torch.ones(rows, 280, dtype=torch.float16, device=hopper) for rows in (35, 79))
    x[:, 275:] = weight[:, 275:] = torch.nan
    out = run_guarded(rung.run, recipe.Gemm(x[:, :275], weight[:, :275], True, None, torch.float16))
    assert torch.equal(out, x.new_full((35, 79), 275))


def test_nan_stays_with_its_token_when_k_is_split(hopper):
    g = problem(hopper, 5, 64, 1024)
    g.a[3, -1] = torch.nan
    assert recipe.run(g, Plan(64, 16, swapped=True, splits=4)).isnan().sum(1).tolist() == [0, 0, 0, 64, 0]


@given(M=st.integers(1, 100), N=st.integers(1, 150), vectors=st.integers(1, 150), fp32_out=st.booleans())
def test_any_shape_and_stride(hopper, M, N, vectors, fp32_out):
    g = problem(hopper, M, N, 8 * vectors, torch.float16, torch.float32 if fp32_out else None)
    g = g._replace(a=as_view(g.a, "sliced"), b=as_view(g.b, "sliced"))
    compare(run_guarded(recipe.planned, g), recipe.reference(g))


@pytest.mark.parametrize("sms", [114, 132])
@pytest.mark.parametrize(("N", "K"), [(896, 4864), (4608, 3584), (151936, 896), (64, 64), (2304, 128)])
def test_every_chosen_plan_can_run_and_a_new_m_seldom_compiles(sms, N, K):
    plans = {M: recipe.fastest_plan(M, N, K, sms) for M in range(2, 4097, 13)}
    for M, plan in plans.items():
        assert plan.splits <= recipe.ceil_div(K, recipe.BK)
        assert plan.splits == 1 or plan.blocks(M, N) <= sms
    assert len(set(plans.values())) <= 40


@pytest.mark.parametrize(
    ("M", "N", "K"), [(16, 1024, 3072), (128, 2048, 8192), (320, 3584, 18944), (512, 4608, 3584)]
)
def test_a_layer_with_few_large_tiles_still_fills_the_card(M, N, K):
    blocks = recipe.fastest_plan(M, N, K, 132).blocks(M, N)
    assert 48 <= blocks <= 132


@pytest.mark.parametrize(("M", "K"), [(8, 8192), (64, 8192), (32, 11008)])
def test_a_narrow_layer_leaves_room_for_the_next_kernel(M, K):
    """64 blocks in clusters of four do not fit twice, and took a third longer than in clusters of two."""
    plan = recipe.fastest_plan(M, 2048, K, 132)
    assert (plan.blocks(M, 2048), plan.gang * plan.splits) == (64, 2)


@pytest.mark.parametrize(
    "plan", [Plan(128, 256, gang=2), Plan(128, 256, swapped=True), Plan(128, 256, swapped=True, splits=2)], ids=str
)
def test_the_widest_tiles_neither_spill_nor_serialise(plan):
    x = torch.empty(4096, 128, dtype=torch.bfloat16)
    with planning() as launches:
        recipe.run(recipe.Gemm(x, x, True, None, x.dtype), plan)
    assert (launches[0].compile().spilled_bytes, launches[0].compile().slowdowns) == (0, [])


@pytest.mark.parametrize(
    ("M", "N", "K", "kernel"),
    [(1, 4096, 4096, "gemv"), (8, 64, 64, "gemv"), (16, 1024, 3072, "split_k"), (4096, 4096, 64, "paired")],
)
def test_linear_comes_here_on_an_h100(M, N, K, kernel):
    x, weight = (torch.empty(rows, K, dtype=torch.bfloat16) for rows in (M, N))
    with planning() as launches:
        dispatch.linear(x, weight)
    assert [launch.variant.name for launch in launches] == [kernel]


@every_rung
def test_what_it_cannot_take_is_refused_with_the_reason(rung):
    g = problem(CPU, 32, 32, 256)
    with simulating("sm_120"), pytest.raises(Unsupported, match=r"compute capability 9\.0"):
        rung.run(g)
    with pytest.raises(Unsupported, match=r"\[N, K\]"):
        rung.run(g._replace(b=g.b.T.contiguous(), transposed=False))
    with pytest.raises(Unsupported, match="empty"):
        rung.run(g._replace(a=g.a[:0]))


@pytest.mark.parametrize(("M", "N", "K"), [(5, 896, 4864), (100, 2304, 9216), (700, 896, 4864), (321, 50257, 768)])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_real_layers_repeat_exactly_on_several_streams_and_in_a_graph(h100, M, N, K, out_dtype):
    g = problem(h100, M, N, K, out_dtype=out_dtype)
    bound = max(BOUNDS[out_dtype], K / 16 * 2**-23)  # tensor cores truncate a sum after every 16 products
    for call in (partial(dispatch.linear, g.a, g.b, g.bias, out_dtype=out_dtype), partial(recipe.stream_k, g)):
        replay = captured(call)
        g.a.normal_()
        first = run_guarded(call)
        compare(first, recipe.reference(g), bound)
        torch.cuda.synchronize()
        results = []
        for stream in [torch.cuda.Stream() for _ in range(3)] * 4:
            with torch.cuda.stream(stream):
                results.append(call())
        torch.cuda.synchronize()
        assert all(torch.equal(first, y) for y in [*results, replay(), replay()])


def test_a_repeated_call_is_replayed_to_the_same_result(h100):
    g = problem(h100, 40, 1024, 3072)
    first, *others = (kc.linear(g.a, g.b, g.bias) for _ in range(4))
    compare(first, recipe.reference(g))
    assert all(torch.equal(first, y) for y in others)


@pytest.mark.parametrize(("M", "N", "K"), [(8, 2**19 + 64, 4096), (72, 2**25 + 5, 8)])
def test_past_two_to_the_31_elements(h100, M, N, K):
    require_gpu_memory(8)
    g = problem(h100, M, N, K)
    y = recipe.run(g, Plan(128, 80, swapped=True))
    compare(y[:, -300:], recipe.reference(g._replace(b=g.b[-300:], bias=g.bias[-300:])))
