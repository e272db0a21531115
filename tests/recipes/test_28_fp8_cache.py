"""kc.paged_attention and kc.PagedKVCache over FP8 pools, and the rows that recipe 20 writes to them."""

import math

import kernel_cookbook as kc
from kernel_cookbook import book
from kernel_cookbook.bench import compare
from kernel_cookbook.bench.verify import run_guarded
from kernel_cookbook.inputs.attention import Mask
from kernel_cookbook.kernel import planning
from kernel_cookbook.models import CacheScales
from kernel_cookbook.system.cards import SIMULATED_CARDS, simulating

import pytest
import torch
from support import captured, require_gpu_memory

pytestmark = pytest.mark.recipe("28")
recipe, FP8 = book.fp8_cache, torch.float8_e4m3fn
CPU = torch.device("cpu")
EVERY_BYTE = torch.arange(256, dtype=torch.uint8).view(FP8)


def draw(device, dtype=torch.float16, **sizes):
    (a,) = recipe.inputs(dtype, device, **{"B": 2, "Hq": 4, "Hkv": 2, "N": 40, "d": 64, "ragged": True} | sizes)
    return a


def changed(a, **changes):
    return a._replace(paged=a.paged._replace(**changes))


def public(a):
    _, window, softcap, sinks, _ = a.paged.mask
    options = {"window": window, "softcap": softcap, "sinks": sinks, "k_scale": a.k_scale, "v_scale": a.v_scale}
    return kc.paged_attention(*a.paged[:5], **options)


def check(a, rung=public):
    out = run_guarded(rung, a)
    compare(out, recipe.reference(a))
    return out


# ---- The format ---------------------------------------------------------------------------------------------


@pytest.mark.parametrize("rung", [recipe.plain, recipe.in_registers])
def test_every_byte_is_widened_exactly(any_card, rung):
    """With one key, the output is its value. The two NaNs stay NaN."""
    a = draw(any_card, B=1, Hq=16, Hkv=4, N=1, ragged=False)._replace(v_scale=None)
    a.paged.v_pages[0, 0] = EVERY_BYTE.view(4, 64)
    torch.testing.assert_close(rung(a)[0, ::4].flatten().cpu(), EVERY_BYTE.half(), atol=0, rtol=0, equal_nan=True)


def test_rows_are_rounded_to_nearest_and_saturate(any_card):
    """Every number of the format, every tie between two, and the floats on both sides of each tie."""
    numbers = EVERY_BYTE[:127].float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    x = torch.cat([numbers, ties, ties.nextafter(numbers[1:]), ties.nextafter(numbers[:-1])])
    x = torch.cat([x, torch.tensor([1e-40, 464, 465, 1000, 3e38, math.inf, math.nan])]).view(4, 2, 64)
    scale = torch.tensor([1.0, 1.0], device=any_card)
    cache = kc.PagedKVCache(1, 16, 2, 64, dtype=FP8, device=any_card, v_scale=scale / 4)
    cache.add(x.to(any_card), -x.to(any_card) / 4)
    expected = x.clamp(max=448).where(x.isfinite(), math.nan).to(FP8).float()
    for pool, sign in ((cache.k_pages, 1), (cache.v_pages, -1)):
        torch.testing.assert_close(pool[0, :4].float().cpu(), sign * expected, atol=0, rtol=0, equal_nan=True)


def test_a_cache_with_scales_and_a_fork(device):
    k, v = 100 * torch.randn(2, 21, 2, 64, device=device)
    k_scale, v_scale = torch.tensor(
        [[0.7, 3], [5, 0.01]], device=device
    )  # the last is so small that rows saturate
    cache = kc.PagedKVCache(3, 16, 2, 64, dtype=FP8, device=device, k_scale=k_scale, v_scale=v_scale)
    second = cache.fork(cache.add(k[:20], v[:20]))
    cache.append([second], k[20:], v[20:])
    q = (torch.randn(1, 4, 64, device=device) / 100).half()
    K, V = (recipe.rounded(x, s).double() * s[:, None] for x, s in ((k, k_scale), (v, v_scale)))
    K, V = (x.repeat_interleave(2, 1) for x in (K, V))
    expected = (((K * q).sum(-1, keepdim=True) / 8).softmax(0) * V).sum(0, keepdim=True)
    compare(kc.paged_attention(q, *cache.arguments([second]), **cache.scales), expected)


@pytest.mark.parametrize("rung", ["rope_fused", "rope_vectors"])
def test_rope_writes_rounded_rows(device, rung):
    small = book.rope_and_gates
    (a,) = small.rope_inputs(torch.float32, device, n=3, Hq=2, Hkv=2, d=32, R=16, bias=True)
    q, k, v = small.rope_in_torch(a)
    scales = CacheScales(
        *torch.tensor([[0.3, 0.001], [0.02, 7]], device=device), torch.randn(2, 32, device=device)
    )
    cache = torch.zeros(2, 3, 2, 32, dtype=FP8, device=device)
    slots = a.slots.masked_fill(a.slots == 2, -1)
    compare(getattr(small, rung)(a._replace(keys=cache[0], values=cache[1], slots=slots, scales=scales)), q)
    expected = torch.stack([recipe.rounded(k - scales.centre, scales.k), recipe.rounded(v, scales.v)]).float()
    assert torch.equal(cache[:, :2].float(), expected[:, :2]) and not cache[:, 2].float().any()
    assert expected.abs().max() == 448


# ---- Attention ----------------------------------------------------------------------------------------------


def with_all_options(a, window):
    """Values are narrower than keys. The pages behind the window are gone, and its other rows hold NaN."""
    p = a.paged
    page_size, behind = p.k_pages.shape[1], max(int(p.lengths[0]) - p.q.shape[2] + 1 - window, 0)
    j = torch.arange(behind, device=p.q.device)
    sinks = torch.randn(p.q.shape[1], device=p.q.device)
    a = changed(a, v_pages=p.v_pages[..., :32], mask=Mask(True, window, 3.0, sinks))
    expected = recipe.reference(a)
    for pool in (p.k_pages, p.v_pages):
        pool.view(torch.uint8)[p.block_table[0, j // page_size], j % page_size] = 0x7F
    p.block_table[0, : behind // page_size] = -1
    return a, expected


@pytest.mark.parametrize("rung", [public, recipe.plain])
def test_a_window_a_cap_sinks_and_narrow_values(device, rung):
    for Nq, window in ((1, 141), (5, 3), (19, 30)) if rung is public else ((3, 20),):
        a, expected = with_all_options(draw(device, torch.bfloat16, N=170, d=112, Nq=Nq, page_size=12), window)
        compare(run_guarded(rung, a), expected)


@pytest.mark.parametrize("Nq", [1, 4, 5, 9, 16, 17, 37])
def test_each_way_to_divide_a_block_with_one_split_and_several(device, Nq):
    check(draw(device, B=3, N=600 if Nq in (1, 9) else 100, Nq=Nq))


def test_splits_fill_whole_waves_and_all_get_a_tile():
    assert recipe.count_splits(8, 32768, Bc=128, warps=4, wave=264) == 32
    assert recipe.count_splits(8, 200_000, Bc=128, warps=4, wave=264) == 33
    assert recipe.count_splits(64, 32768, Bc=128, warps=4, wave=264) == 8
    assert recipe.count_splits(1000, 0, Bc=128, warps=4, wave=396) == 1


def test_a_split_of_more_tiles_than_stages(device, monkeypatch):
    monkeypatch.setattr(recipe, "count_splits", lambda *_: 1)
    check(draw(device, B=1, N=900))


def test_the_widest_heads_and_pages_of_one_token(device):
    check(draw(device, B=1, Hkv=1, N=70, d=256, page_size=1))


def test_no_keys_no_queries_and_no_scales(device):
    a = draw(device, B=3)._replace(k_scale=None, v_scale=None)
    a.paged.q.div_(64)
    a.paged.lengths[1] = 0
    assert not check(a)[1].any()
    assert public(changed(a, q=a.paged.q[:, :, :0])).shape == (3, 4, 0, 64)


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_bf16_queries_and_values_beyond_fp16(device, size):
    a = draw(device, torch.bfloat16, d=112, page_size=12)
    a = changed(a, q=a.paged.q * size, mask=Mask(True, softcap=3.0))
    check(a._replace(k_scale=a.k_scale / size, v_scale=a.v_scale * size))


def test_pools_that_are_views(device):
    a = draw(device)
    head_major = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in a.paged[1:3]]
    check(changed(a, k_pages=head_major[0], v_pages=head_major[1])._replace(k_scale=a.k_scale.repeat(2)[::2]))
    check(changed(a, q=a.paged.q[..., :21], k_pages=a.paged.k_pages[..., 1::3]), recipe.best_rung)


@pytest.mark.parametrize("rung", [recipe.plain, recipe.in_registers, recipe.widened_once])
def test_a_page_outside_the_pool_spoils_only_its_sequence(device, rung):
    a = draw(device, N=150, Nq=37) if rung is recipe.widened_once else draw(device, Nq=2)
    expected = recipe.reference(a)
    a.paged.block_table[0, 2] = len(a.paged.k_pages)
    out = run_guarded(rung, a)
    assert out[0].isnan().all()
    compare(out[1], expected[1])


@pytest.mark.parametrize("rung", [recipe.in_registers, recipe.widened_once])
def test_a_mixed_step(device, monkeypatch, rung):
    """A prompt, a sequence with no queries, a new token, a draft, and two rows of padding."""
    if device.type == "cpu":  # which spares it the compiling of recipe 23
        monkeypatch.setattr(recipe.dispatch, "over_pages", recipe.paging.paged_plain)
    a = draw(device, B=4, N=140)
    offsets = torch.tensor([0, 37, 37, 38, 48], dtype=torch.int32, device=device)
    q = torch.randn(50, 4, 64, device=device).half()
    a = recipe.arrange(q, *a.paged[1:5], offsets, k_scale=a.k_scale, v_scale=a.v_scale, window=60)
    assert not check(a, rung)[0, :, 48:].any()


def test_only_the_rows_that_a_step_can_see_are_widened(device, monkeypatch):
    def over_pages(new):
        assert new.block_table.tolist() == [[-1, 1, 2], [3, 4, -1]]
        new.block_table[0, 0] = 3  # the reference gathers every page
        for pool in (new.k_pages, new.v_pages):
            assert torch.equal(pool[1], pool[1].to(FP8).half()), "the numbers are not rounded again"
        return recipe.paging.reference(new).half()

    monkeypatch.setattr(recipe.dispatch, "over_pages", over_pages)
    a, expected = with_all_options(draw(device, N=300, Nq=3), window=100)
    compare(run_guarded(recipe.widened_once, a), expected)


def test_which_rung_runs():
    def kernels(arch, dtype=torch.bfloat16, **sizes):
        with simulating(arch), planning() as launches:
            public(draw(CPU, dtype, B=1, N=256, **sizes))
        assert launches[0].shared <= SIMULATED_CARDS[arch].shared_limit
        return launches[0].variant.source

    assert all("\nfp8_mma(" in kernels(arch, d=d) for arch in SIMULATED_CARDS for d in (128, 256))
    assert "\nfp8_plain(" in kernels("sm_90", torch.float32)
    assert "\nfp8_mma(" in kernels("sm_80", Nq=256)
    assert "void widen_pages(" in kernels("sm_90", Nq=256)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: changed(a, v_pages=a.paged.v_pages.half()), TypeError, "the pools must have one dtype"),
        (lambda a: a._replace(paged=recipe.widened(a, torch.float16)), TypeError, "are for pools of torch.float8"),
        (lambda a: changed(a, q=a.paged.q.to(FP8)), TypeError, "q is torch.float8_e4m3fn"),
        (lambda a: a._replace(k_scale=a.k_scale.half()), TypeError, "k_scale is torch.float16"),
        (lambda a: a._replace(k_scale=0.5), TypeError, "k_scale must be a torch.Tensor"),
        (lambda a: a._replace(v_scale=a.v_scale[:1]), ValueError, r"v_scale must have shape \[Hkv\] = \[2\]"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        public(change(draw(CPU)))


def test_a_16_bit_cache_takes_no_scales():
    with pytest.raises(TypeError, match=r"are for pools of torch\.float8"):
        kc.PagedKVCache(1, 16, 2, 64, device="cpu", k_scale=torch.ones(2))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("d", "page_size"), [(64, 16), (80, 7), (128, 16), (128, 256), (256, 4)])
@pytest.mark.parametrize(
    ("B", "N", "Nq"), [(1, 33000, 1), (40, 3000, 1), (3, 5000, 7), (3, 2100, 30), (2, 900, 700)]
)
def test_large_problems(dtype, d, page_size, B, N, Nq):
    a = draw(torch.device("cuda"), dtype, B=B, Hq=16, Hkv=4, N=N, d=d, page_size=page_size, Nq=Nq)
    check(a)
    check(a, recipe.in_registers)
    a, expected = with_all_options(a, window=777)
    for rung in (recipe.in_registers, recipe.widened_once):
        compare(run_guarded(rung, a), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rung", [recipe.plain, recipe.in_registers, recipe.widened_once])
def test_offsets_past_32_bits(rung):
    require_gpu_memory(10)
    a = draw(torch.device("cuda"))
    small, first = a.paged, 2**32 // a.paged.k_pages.stride(0)
    pools = torch.empty(2, first + len(small.k_pages), *small.k_pages.shape[1:], dtype=FP8, device="cuda")
    pools[0, first:], pools[1, first:] = small.k_pages, small.v_pages
    large = changed(a, k_pages=pools[0], v_pages=pools[1], block_table=small.block_table + first)
    compare(rung(large), recipe.reference(a))


@pytest.mark.gpu
def test_a_graph_follows_the_scales_and_the_lengths():
    a = draw(torch.device("cuda"), N=3000)
    replay = captured(lambda: public(a))
    a.paged.lengths.sub_(777)
    a.v_scale.mul_(3)
    compare(replay(), recipe.reference(a))
