import itertools
import math
from dataclasses import replace

import kernel_cookbook as kc
from kernel_cookbook import book
from kernel_cookbook.bench import compare
from kernel_cookbook.bench.verify import BOUNDS, run_guarded
from kernel_cookbook.kernel import planning
from kernel_cookbook.ops import dispatch
from kernel_cookbook.system.cards import SIMULATED_CARDS, card_of, simulating

import pytest
import torch
from support import as_view, captured, require_gpu_memory

pytestmark = pytest.mark.recipe("22")
recipe, quantized = book.hopper_4bit, book.quantized_weights
Tile = recipe.Tile
FP16, BF16 = torch.float16, torch.bfloat16


def problem(device, dtype, M, N, K, bits=4, group=64, out_dtype=None, size=1.0):
    x, bias = (torch.randn(shape, device=device).to(dtype) for shape in ((M, K), (N,)))
    packed = kc.quantize_weight(size * torch.randn(N, K, device=device), bits=bits, group_size=group)
    return quantized.arrange(x, packed, size * bias, out_dtype)


def blank(M, N, K, bits=4, group=128, dtype=BF16):
    """A problem that is only planned."""
    with planning():
        packed = kc.quantize_weight(torch.empty(N, K, dtype=dtype), bits=bits, group_size=group)
    return torch.empty(M, K, dtype=dtype), packed


def kernels_of(*arguments):
    with planning() as launches:
        kc.quantized_linear(*arguments)
    return [launch.variant.name for launch in launches]


@pytest.mark.parametrize(
    ("tile", "dtype", "M", "N", "K", "bits", "group"),
    [
        (Tile(8, 64, splits=8), BF16, 3, 70, 2100, 4, 128),  # more blocks than strips
        (Tile(48, 192, splits=3), FP16, 49, 195, 1100, 4, 96),  # uneven shares, and groups that span slabs
        (Tile(32, 64), FP16, 20, 9, 2300, 4, 32),  # several laps of all three rings
        (Tile(64, 64, splits=2), BF16, 50, 66, 300, 8, 32),
        (Tile(128, 64, splits=2), FP16, 130, 65, 264, 8, 64),
        (Tile(256, 128), BF16, 140, 24, 300, 4, None),
    ],
)
def test_every_kind_of_tile(hopper, tile, dtype, M, N, K, bits, group):
    a = problem(hopper, dtype, M, N, K, bits, group)
    compare(run_guarded(recipe.specialised, a, tile, tile.BM > 64, early=True), recipe.reference(a))


@pytest.mark.parametrize("stream_k", [False, True])
def test_a_block_takes_several_tiles(hopper, monkeypatch, stream_k):
    """Stream-K cuts three of the five tiles into runs. A tile ends in the middle of a slot of scales."""
    monkeypatch.setattr(recipe, "card_of", lambda device: replace(card_of(device), sm_count=2))
    a = problem(hopper, BF16, 40, 520, 600)
    compare(run_guarded(recipe.specialised, a, Tile(48, 128, 1, stream_k), True, early=True), recipe.reference(a))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_every_level_is_unpacked_exactly_in_every_place(hopper, bits, dtype):
    """A one-hot x picks out single weights, and an fp32 output shows them unrounded."""
    N, K = 2**bits, 32
    q = (torch.arange(N)[:, None] + torch.arange(K)).to(hopper) % N
    scales = torch.randn(N, 1, device=hopper).half()
    zeros = torch.arange(N, device=hopper)[:, None] if bits == 4 else None
    packed = quantized.pack_integers(q, scales, zeros, bits=bits, group_size=64)
    a = quantized.arrange(torch.eye(K, dtype=dtype, device=hopper), packed, None, torch.float32)
    y = recipe.specialised(a, Tile(32, 64), False, early=True)
    assert torch.equal(y.double(), (scales.double() * (q - (128 if zeros is None else zeros))).T)


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_every_fp8_number_is_unpacked_exactly_in_every_place(hopper, dtype):
    codes = (torch.arange(16)[:, None] * 15 + torch.arange(48)).to(hopper, torch.uint8)
    q = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(torch.float8_e4m3fn)
    packed = quantized.pack_floats(q, torch.full((16, 1), -0.375, device=hopper), group_size=64)
    exact = -0.375 * q.double()
    assert torch.equal(quantized.reference_weight(packed), exact)
    assert torch.equal(packed.dequantize().double(), exact)
    x = torch.eye(48, dtype=dtype, device=hopper)
    for run, rows in ((recipe.fitted, x), (recipe.wide, x), (quantized.batched, x), (quantized.chunks, x[-4:])):
        assert torch.equal(
            run(quantized.arrange(rows, packed, None, torch.float32)).double(), exact.T[-len(rows) :]
        )
    compare(kc.quantized_linear(x[:2], packed), exact.T[:2])
    out = torch.empty(1, 16, device=hopper)
    book.llama_decode.stream(book.llama_decode.Layer(packed), x[5:6], out)
    assert torch.equal(out.double(), exact.T[5:6])


@pytest.mark.parametrize(("dtype", "bits", "size"), [(FP16, 8, 2e-4), (BF16, 4, 1.0)])
def test_scaled_weights_are_as_exact_as_dequantized_ones(hopper, dtype, bits, size):
    """Neither a scale that is rounded to 16 bits nor one that underflows in fp16 may add to the error."""
    packed = problem(hopper, dtype, 1, 64, 128, bits, size=size).w
    a = quantized.arrange(torch.eye(128, dtype=dtype, device=hopper), packed, None, torch.float32)
    exact = recipe.reference(a)
    error = (recipe.specialised(a, Tile(128, 64), True, early=True) - exact).norm()
    assert error < 1.25 * (packed.dequantize(dtype).T - exact).norm()


@pytest.mark.parametrize("run", [recipe.streamed, recipe.fitted])
def test_nan_stays_in_its_row_or_column(hopper, run):
    x, weight = torch.randn(3, 600, device=hopper).half(), torch.randn(6, 600, device=hopper)
    x[1, -1], weight[2, 0] = math.nan, math.inf
    a = quantized.arrange(x, kc.quantize_weight(weight, bits=4))
    assert torch.equal(run(a).isnan(), recipe.reference(a).isnan())


def test_a_batch_on_any_card(any_card):
    out_dtype = torch.float32
    x, packed, bias, _ = a = problem(any_card, FP16, 40, 13, 1030, out_dtype=out_dtype)
    y = run_guarded(dispatch.quantized_linear, as_view(x[:, :1030], "sliced"), packed, bias, out_dtype=out_dtype)
    assert y.dtype == out_dtype
    compare(y, recipe.reference(a))


@pytest.mark.parametrize("arch", SIMULATED_CARDS)
def test_a_batch_never_expands_the_weights(arch):
    with simulating(arch):
        for M in (17, 64, 256):
            names = kernels_of(*blank(M, 4096, 4096, dtype=FP16))
            assert "dequantize" not in names
            assert (names[-1] == "specialised") == (arch == "sm_90")


def test_the_inboxes_of_every_candidate_fit_in_its_rings():
    a = quantized.arrange(*blank(4096, 4096, 4096))  # with so many blocks that each has the least shared memory
    for tile in {tile for M in recipe.TILE_ROWS for tile in recipe.candidates(M, 64, 16, 132)}:
        with planning() as launches:
            recipe.specialised(a, tile, tile.BM > 64)
        inboxes = math.ceil(tile.BN / 16 / tile.splits) * (tile.splits - 1)
        assert inboxes * 16 * tile.BM * 4 <= launches[-1].shared


@pytest.mark.parametrize("arch", SIMULATED_CARDS)
def test_every_choice_fits_in_shared_memory(arch):
    sizes = itertools.product((9, 24, 60, 100, 200, 5000), (64, 4096, 30000), (64, 4096), (4, 8), (32, 128))
    problems = [blank(*size, dtype=FP16) for size in sizes]
    with simulating(arch), planning() as launches:
        for arguments in problems:
            dispatch.quantized_linear(*arguments)
    assert 0 < max(launch.shared for launch in launches) <= SIMULATED_CARDS[arch].shared_limit


# ---- Only on a GPU


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "bits", "group", "N", "K"),
    [(BF16, 4, 128, 18944, 3584), (FP16, 4, 64, 896, 4864), (BF16, 8, 64, 50257, 768), (FP16, 8, 128, 4096, 4096)],
)
def test_layers_of_real_models(dtype, bits, group, N, K):
    for M in (30, 100, 1500):
        a = problem(torch.device("cuda"), dtype, M, N, K, bits, group)
        expected = recipe.reference(a)
        compare(run_guarded(kc.quantized_linear, *a[:3]), expected)
        compare(run_guarded(quantized.batched, a), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("M", "stream_k"), [(24, False), (200, False), (201, True)])
def test_results_repeat_in_a_graph_and_on_several_streams(monkeypatch, M, stream_k):
    """Each product starts before the last has ended, and the first one while its weights are being written."""
    if stream_k:
        monkeypatch.setattr(recipe, "fastest_tile", lambda *problem: Tile(128, 128, stream_k=True))
    x, weight = torch.randn(M, 2048, device="cuda").bfloat16(), torch.randn(2048, 2048, device="cuda") / 45

    def chain(pause=lambda: None):
        y, packed = x, kc.quantize_weight(weight, bits=4)
        for _ in range(6):
            pause()
            y = kc.quantized_linear(y, packed)
        return y

    replay = captured(chain)
    for _ in range(3):
        x.normal_(), weight.normal_(0, 1 / 45)
        expected = chain(torch.cuda.synchronize)
        torch.cuda.synchronize()
        results = [replay()]
        for stream in (torch.cuda.Stream() for _ in range(3)):
            with torch.cuda.stream(stream):
                results.append(chain())
        torch.cuda.synchronize()
        assert all(torch.equal(y, expected) for y in results)


@pytest.mark.gpu
def test_outputs_past_2_to_the_31():
    require_gpu_memory(8)
    a = problem(torch.device("cuda"), BF16, 2**16 + 8, 2**15, 64)
    expected = recipe.reference(a._replace(x=a.x[-8:]))
    for run in (lambda: kc.quantized_linear(*a[:3]), lambda: quantized.batched(a)):
        compare(run()[-8:], expected, BOUNDS[BF16])
