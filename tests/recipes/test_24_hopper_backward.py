"""Windows, caps, sinks and packed sequences reach this recipe in test_attention_gradients.py."""

import math

import kernel_cookbook as kc
from kernel_cookbook import book
from kernel_cookbook.bench import Unsupported, compare
from kernel_cookbook.bench.verify import run_guarded
from kernel_cookbook.kernel import planning
from kernel_cookbook.ops import dispatch
from kernel_cookbook.system.cards import SIMULATED_CARDS, simulating

import pytest
import torch
from support import captured, require_gpu_memory

pytestmark = pytest.mark.recipe("24")
recipe, portable = book.hopper_backward, book.attention_backward


def draw(device, dtype=torch.float16, B=1, H=1, N=70, d=64, **sizes):
    return portable.inputs(dtype, torch.device(device), B=B, H=H, N=N, d=d, **sizes)[0]


def after_forward(q, k, v, **options):
    out, lse = kc.flash_attention(q, k, v, return_lse=True, **options)
    return portable.arrange(q, k, v, out, lse, torch.randn_like(out), torch.randn_like(lse), **options)


def check(g, run=recipe.specialised):
    gradients = run_guarded(run, g)
    assert all(x.dtype == g.out.dtype and x.is_contiguous() for x in gradients[:3])
    portable.verifier(g)(gradients, 1.0)
    return gradients


def launches_of(q, k, v, **options):
    out = q.new_empty(*q.shape[:3], v.shape[3])
    with planning() as launches:
        dispatch.attention_backward(q, k, v, out, torch.empty(q.shape[:3]), out, **options)
    return [launch for launch in launches if launch.variant.name == "specialised"]


def in_parts(monkeypatch, parts):
    monkeypatch.setattr(recipe, "parts_for", lambda *_: parts)


@pytest.mark.parametrize("parts", [1, 4])
def test_grouped_heads_whole_and_in_parts(hopper, monkeypatch, parts):
    """The last tile of keys has three steps, which leaves one of the four parts with nothing to do."""
    in_parts(monkeypatch, parts)
    check(draw(hopper, H=3, Hkv=1, N=150, causal=True))


def test_both_orders_of_blocks_and_both_directions(hopper, monkeypatch):
    """The first wave ends between the two parts of one tile, which must still go the same way."""
    monkeypatch.setattr(recipe, "schedule_for", lambda heads, first, tiles, *_: (heads, 2, first, tiles, 2, 5))
    in_parts(monkeypatch, 2)
    check(draw(hopper, H=3, N=140, causal=True))


@pytest.mark.parametrize("d", [96, 256])
def test_half_a_panel_and_the_widest_heads(hopper, d):
    check(draw(hopper, N=140, Nk=130, d=d))


def test_garbage_in_hidden_keys_and_blind_queries_gets_zeros_and_harms_nothing(hopper):
    q, k, v = (torch.randn(4, 1, n, 64).to(hopper, torch.float16) for n in (6, 140, 140))
    start, end = torch.tensor([[0, 0, 136, -9], [0, 3, 2**31 - 1, 140]], device=hopper)
    for x in (k, v):
        x[0] = x[1, :, 3:] = x[2, :, :136] = math.nan
    g = after_forward(q, k, v, causal=True, kv_start=start, kv_end=end)
    blind = g.lse == -math.inf
    q[blind] = g.d_out[blind] = g.d_lse[blind] = math.nan
    dq, dk, dv = check(g)
    assert not (dq[blind].any() or dk[k.isnan()].any() or dv[v.isnan()].any())


def test_scores_far_below_zero_do_not_overflow_in_the_padding(hopper):
    q, k, v = torch.randn(3, 1, 1, 20, 64).to(hopper, torch.float16)
    q[..., :32], k[..., :32] = 25, -1
    check(after_forward(q, k, v))


@pytest.mark.parametrize("scale", [0, -0.2])
def test_any_scale_and_slices_of_a_packed_projection(hopper, scale):
    q, k, v = torch.randn(1, 20, 3, 2, 64).to(hopper, torch.float16).permute(2, 0, 3, 1, 4)
    check(after_forward(q, k, v, causal=True, scale=scale))


def test_deterministic_mode_launches_one_tile_of_keys_at_a_time(hopper, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    g = draw(hopper, Nk=300)
    with planning() as launches:
        recipe.specialised(g)
    assert [launch.variant.name for launch in launches].count("specialised") == 3
    check(g)


def test_the_library_uses_it_where_it_can():
    x = torch.empty(2, 4, 256, 64, dtype=torch.bfloat16)
    with simulating("sm_90"):
        assert launches_of(x, x, x)
        assert not launches_of(x.float(), x.float(), x.float())
        assert not launches_of(x, x[:1].expand_as(x), x)
        assert not launches_of(x[..., :60], x[..., :60], x)
    with simulating("sm_89"):
        assert not launches_of(x, x, x)
        with pytest.raises(Unsupported, match="compute capability"):
            recipe.specialised(portable.arrange(x, x, x, x, x[..., 0].float(), x))


def test_every_pair_of_head_sizes_fits_shared_memory():
    sizes = [torch.empty(1, 1, 256, d, dtype=torch.bfloat16) for d in (64, 128, 192, 256)]
    with simulating("sm_90"):
        shared = [launch.shared for x in sizes for v in sizes for launch in launches_of(x, x, v)]
    assert 0 < max(shared) <= SIMULATED_CARDS["sm_90"].shared_limit


def test_only_too_few_tiles_are_divided_into_parts():
    assert recipe.parts_for(2048, 64, False, 132) == recipe.parts_for(2048, 64, True, 132) == 1
    assert recipe.parts_for(32, 256, False, 132) == 4
    assert recipe.parts_for(32, 256, True, 132) > 4


@pytest.mark.parametrize(("d", "dv"), [(64, 64), (96, 96), (128, 40), (160, 160), (192, 128), (256, 256)])
def test_many_blocks(h100, d, dv):
    check(draw(h100, torch.bfloat16, B=3, H=12, Hkv=6, N=1100, d=d, dv=dv, causal=True))


def test_deterministic_mode_gives_the_same_bits_every_time(h100, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    g = draw(h100, torch.bfloat16, H=8, Hkv=2, N=2048)
    assert all(map(torch.equal, recipe.specialised(g), recipe.specialised(g)))


def test_graph_replay_follows_new_inputs_and_lengths(h100):
    end = torch.tensor([300], device=h100)
    g = after_forward(*torch.randn(3, 1, 2, 300, 64, device=h100).bfloat16(), kv_end=end)
    replay = captured(lambda: portable.forward_and_backward(g, recipe.specialised))
    g.d_out.normal_()
    end.fill_(77)
    shorter = after_forward(*g.a[:3], kv_end=end)
    check(g._replace(out=shorter.out, lse=shorter.lse), lambda _: replay())


def test_several_streams_at_once(h100):
    problems, results = [draw(h100, torch.bfloat16, H=4, N=700) for _ in range(3)], []
    torch.cuda.synchronize()
    for g in problems:
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(recipe.specialised(g))
    torch.cuda.synchronize()
    for g, gradients in zip(problems, results):
        portable.verifier(g)(gradients, 1.0)


def test_past_two_to_the_31_elements(h100):
    require_gpu_memory(40)
    x = torch.randn(2**18 + 1, 1, 64, 128, dtype=torch.float16, device=h100)
    out, lse = kc.flash_attention(x, x, x, scale=0.02, return_lse=True)
    gradients = recipe.specialised(portable.arrange(x, x, x, out, lse, x, scale=0.02))
    last = portable.arrange(*(each[-2:] for each in (x, x, x, out, lse, x)), scale=0.02)
    for got, expected in zip(gradients, portable.reference(last)):
        compare(got[-2:], expected, 4e-3)
