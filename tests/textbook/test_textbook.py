"""Programs in the styles of books, blogs and courses run unchanged, on the simulator and on the GPU."""

import functools
from pathlib import Path

import kernel_cookbook as kc

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close


@functools.cache
def kernel(file, name):
    return kc.Kernel(Path(__file__).with_name(f"{file}.cu"), name=name)


@pytest.fixture(autouse=True)
def on(device):
    with device:
        yield


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums and products are exact in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


def test_vector_addition():
    a, b, c = torch.randn(3, 100)
    kernel("book", "vecAddKernel")(2, 64, (a, b, c, 100))
    assert_close(c, a + b)


def test_an_image_of_bytes():
    image, grey = torch.randint(256, (5, 7, 3), dtype=torch.uint8), torch.zeros(5, 7, dtype=torch.uint8)
    kernel("book", "toGrey")((2, 2), (4, 4), (grey, image, 7, 5))
    assert_close(grey, (image.double() @ torch.tensor([0.25, 0.5, 0.25]).double()).byte())


def test_a_filter_in_constant_memory():
    image, out = whole(9, 11), torch.zeros(9, 11)
    for weights in whole(2, 3, 3):
        kernel("book", "convolve")((2, 2), (8, 8), (image, out, 11, 9), variables={"F": weights})
        assert_close(out.cpu(), F.conv2d(image[None].cpu(), weights[None, None].cpu(), padding=1)[0])
    with pytest.raises(ValueError, match=r'variables=\{"F": tensor\}'):
        kernel("book", "convolve")(1, 1, (image, out, 11, 9))
    with pytest.raises(ValueError, match="F holds 36 bytes, not 40"):
        kernel("book", "convolve")(1, 1, (image, out, 11, 9), variables={"F": torch.zeros(10)})
    with pytest.raises(TypeError, match=r"F takes a tensor of torch\.float32"):
        kernel("book", "convolve")(1, 1, (image, out, 11, 9), variables={"F": torch.zeros(2).double()})


def test_a_histogram():
    text, counts = torch.randint(97, 123, (300,), dtype=torch.uint8), torch.zeros(7, dtype=torch.int32)
    kernel("book", "histogram")(2, 32, (text, 300, counts))
    assert counts.tolist() == torch.bincount((text - 97) // 4).tolist()


def test_a_scan():
    x, y = whole(50), torch.zeros(50)
    kernel("book", "scan")(1, 64, (x, y, 50))
    assert_close(y, x.cumsum(0))


def test_structs_that_hold_pointers():
    a, b, c = whole(20, 19), whole(19, 17), torch.zeros(20, 17)
    kernel("book", "matMul")((2, 2), (16, 16), ((19, 20, a), (17, 19, b), (17, 20, c)))
    assert_close(c, a @ b)


def test_device_variables_last_from_launch_to_launch():
    x, total = whole(96), torch.tensor(100.0)
    for launches in (1, 2):
        kernel("book", "lastBlockSum")(3, 32, (x, torch.zeros(3)), shared=128, variables={"grand_total": total})
        assert total == 100 + launches * x.sum()


def test_a_class_with_a_host_member():
    z = torch.randn(8, dtype=torch.complex64)
    expected = z * z
    kernel("book", "square")(1, 8, (z,))
    assert_close(z, expected)


def test_a_templated_reduction():
    x, out = whole(300, dtype=torch.float64), torch.zeros(2, dtype=torch.float64)
    kernel("samples", "reduce")(2, 64, (x, out, 300), shared=512, blockSize=64, nIsPow2=False)
    assert out.sum() == x.sum()


def test_a_transpose():
    x, y = torch.randn(2, 64, 64)
    kernel("samples", "transpose")((2, 2), (32, 8), (y, x))
    assert_close(y, x.T)


def test_coalesced_groups():
    x, (kept, count) = whole(128, dtype=torch.int32), torch.zeros(2, 128, dtype=torch.int32)
    kernel("samples", "keepPositive")(2, 64, (kept, count, x))
    assert sorted(kept[: count[0]].tolist()) == sorted(x[x > 0].tolist())


def test_a_barrier_for_the_grid():
    x, y = torch.zeros(2, 96, dtype=torch.int32)
    kernel("samples", "rotateThroughGrid")(3, 32, (x, y), cooperative=True)
    assert y.tolist() == [(i + 40) % 96 for i in range(96)]
    with pytest.raises(ValueError, match="cooperative=True"):
        kernel("samples", "rotateThroughGrid")(3, 32, (x, y))


def test_tiles_of_a_block():
    x, out = torch.randint(100, (64,), dtype=torch.int32), torch.zeros(4, 64, dtype=torch.int32)
    kernel("samples", "tiles")(1, 64, (x, out))
    assert out[0].tolist() == x.view(8, 8).sum(1).repeat_interleave(8).tolist()
    assert out[1].tolist() == x.view(2, 32).cumsum(1).flatten().tolist()
    assert out[2].tolist() == [
        max(v for v in warp if v % 2 == u % 2) for warp in x.view(2, 32).tolist() for u in warp
    ]
    assert (out[3] == x.sum()).all()


def test_cub():
    x = torch.randint(-999, 999, (128,), dtype=torch.int32)
    ordered, sums, largest = torch.zeros(3, 128, dtype=torch.int32)
    kernel("samples", "withCub<64, 2>")(1, 64, (x, ordered, sums, largest))
    assert ordered.tolist() == sorted(x.tolist())
    assert sums.tolist() == (x.cumsum(0) - x).tolist()
    assert largest[0] == x.max()


def test_cub_s_merge_may_read_one_key_too_many():
    x = torch.randint(-999, 999, (128,), dtype=torch.int32)
    expected = sorted(x.tolist(), reverse=True)
    kernel("samples", "mergeWithCub")(1, 64, (x,))
    assert x.tolist() == expected


def test_distributed_shared_memory(hopper):
    values = torch.randint(128, (700,), dtype=torch.int32)
    counts, owners = torch.zeros(128, dtype=torch.int32), torch.zeros_like(values)
    kernel("samples", "countInCluster")(8, 32, (values, 700, counts, owners))
    assert counts.tolist() == values.bincount(minlength=128).tolist()
    assert owners.tolist() == (values // 32 + torch.arange(700) // 128 % 2 * 10).tolist()


def test_lanes_meet_across_branches():
    x, out = whole(32, 2, dtype=torch.int32), torch.zeros(3, 32, 2, dtype=torch.int32)
    kernel("samples", "meetAcrossBranches")(1, 64, (x, out))
    assert out[0].tolist() == [[2 * odd, -even] for even, odd in x.tolist()]
    assert out[1].tolist() == [[3 * odd, 7] for _, odd in x.tolist()]
    votes = 16 + (x[:, 1] > 0).view(2, 16).sum(1).repeat_interleave(16)
    assert out[2].tolist() == [[-count, count] for count in votes.tolist()]


def test_a_list_of_tensors_stands_for_an_array_of_pointers():
    (a, b), out = whole(2, 40), [torch.ones(32) for _ in range(3)]
    kernel("samples", "addBatched")(3, 32, ([a, None, b], out, 8))
    assert_close(torch.stack(out), 1 + torch.stack([a[8:], torch.zeros(32), b[8:]]))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (lambda x, y: ([x], [y], 9), kc.KernelFault, r"byte 160 of `in\[0\]`"),
        (lambda x, y: ([None, x], [y.half()], 0), TypeError, r"out\[0\] points to torch.float32"),
        (lambda x, y: ([x], [x], 1), kc.KernelFault, "global-memory race"),
        (lambda x, y: ([x], y, 0), TypeError, "out points to pointers"),
        (lambda x, y: ([x], [], 0), ValueError, "at least one tensor"),
        (lambda x, y: ([x[::2]], [y], 0), ValueError, "not contiguous"),
    ],
)
def test_mistakes_with_an_array_of_pointers(arguments, error, words):
    with pytest.raises(error, match=words):
        kernel("samples", "addBatched")(1, 32, arguments(*torch.randn(2, 40, device="cpu")))


def test_a_wmma_product():
    a, b, c = whole(48, 32), whole(16, 48), whole(16, 32)  # column-major, so these are the transposes
    expected = 2 * b @ a + 3 * c
    kernel("samples", "wmmaGemm")(1, (96, 2), (a.half(), b.half(), c, 32, 16, 48, 2, 3))
    assert_close(c, expected)


def test_tf32_keeps_ten_bits():
    a, b, c = torch.randn(16, 8), torch.randn(8, 16), torch.zeros(16, 16)
    kernel("samples", "tf32Tile")(1, 32, (a, b, c))
    a, b = ((x.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32).double() for x in (a, b))
    assert_close(c, (a @ b).float())


@pytest.mark.parametrize("way", ["Primitives", "Group", "Barrier", "Pipeline", "Assembly"])
def test_asynchronous_copies(way):
    x, y = torch.randn(2, 64)
    kernel("samples", f"copyWith{way}")(1, 64, (x, y))
    assert_close(y, x.flip(0))


def test_atomic_ref():
    count = torch.zeros(1, dtype=torch.int32)
    kernel("samples", "countWithAtomicRef")(2, 32, (count,))
    assert count == 192


def test_packed_bf16_and_a_local_header():
    x, y = torch.randn(2, 256).bfloat16()
    kernel("training", "gelu")(1, 64, (y, x, 256))
    assert_close(y, F.gelu(x.float(), approximate="tanh").bfloat16())


def test_names_that_our_helpers_have_too():
    x, y = torch.randn(2, 3, 100).bfloat16()
    kernel("training", "rmsnorm")(3, 64, (y, x, 100))
    assert_close(y, F.rms_norm(x.float(), (100,)).bfloat16())


def test_types_are_deduced_from_the_tensors():
    weights, gradients = whole(20), whole(20, dtype=torch.bfloat16)
    expected = 0.75 * weights - 0.25 * gradients
    kernel("training", "momentum")(1, 32, (weights, gradients, 20, 0.75, True, 2**64 - 1))
    assert_close(weights, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_default_template_arguments_and_namespace_std(dtype):
    x, y = torch.randn(2, 3, 20).to(dtype)
    kernel("extension", "softmax")(3, 32, (x, y, 20))
    assert_close(y, x.softmax(1))


def test_half_arithmetic():
    x, y = torch.randn(2, 64).half()
    kernel("extension", "half_arithmetic")(1, 32, (x, y, 0.5))
    x = x.float()
    expected = (x > 0.5) * x.maximum(x.sigmoid()) + x.abs() + torch.where(x < 0.5, x.abs().sqrt(), x.log())
    assert_close(y.float(), expected, atol=4e-3, rtol=2e-3)


def test_bf16_arithmetic():
    a, b, out = whole(64, dtype=torch.bfloat16), whole(64, dtype=torch.bfloat16), torch.ones(2).bfloat16()
    kernel("extension", "bf16_dot")(1, 32, (a, b, out))
    assert out.tolist() == [1 + (a.float() @ b.float()).item(), 1]


def test_fp8():
    x, wide, y = torch.randn(32).to(torch.float8_e4m3fn), torch.zeros(32).to(torch.float8_e5m2), torch.zeros(32)
    kernel("extension", "fp8_round_trip")(1, 32, (x.view(torch.uint8), wide, y))
    assert_close(y, x.float().to(torch.float8_e5m2).float())


def test_mma_with_half_sums():
    a, b, c = whole(16, 16), whole(16, 8), torch.zeros(16, 8).half()
    kernel("extension", "hgemm_tile")(1, 32, (a.half(), b.half(), c))
    assert_close(c.float(), a @ b)


def test_a_template_in_a_namespace():
    a, b, c = whole(32, 16), whole(16, 32), whole(32, 32)
    expected = 0.5 * a @ b + 2 * c
    kernel("extension", "sgemm")((2, 2), 64, (32, 32, 16, 0.5, a, b, 2.0, c), BM=16, BN=16, BK=8, TM=4)
    assert_close(c, expected)


def test_attention_with_a_local_array():
    q, k, v, o = torch.randn(4, 32, 5)
    kernel("extension", "attention")(2, 16, (q, k, v, 32, 5, 0.5, o), shared=2 * 16 * 5 * 4)
    assert_close(o, (q @ k.T * 0.5).softmax(1) @ v)


def test_a_kernel_that_a_macro_writes():
    x = torch.ones(4)
    kernel("extension", "scale_thrice")(1, 4, (x,))
    assert x.tolist() == [3] * 4


def nested(outer, depth):
    own = [outer[(i + depth) % 4] + 1 for i in range(4)]
    return nested(own, depth - 1) + own[depth % 4] if depth else own[0]


def test_calls():
    out = torch.zeros(8, 32)
    kernel("language", "calls")(1, 32, (out,))
    fibonacci = [0, 1, 1, 2, 3, 5, 8, 13, 21]
    for t, column in enumerate(out.T.tolist()):
        assert column[:5] == [2 + t % 3, t / 2, fibonacci[t % 9], t % 2, nested([0, 10, 20, 30], t % 3)]
        assert column[5:] == [t * (t ^ 1), 3 * t + ord("b") if t % 2 else t + 3 + ord("a"), 0 if t % 3 else 4]


def test_recursion_that_outgrows_the_stack_is_a_fault():
    with pytest.raises(kc.KernelFault, match=r"language\.cu:\d+.* too deep"):
        kernel("language", "endless")(1, 1, (torch.tensor([999], dtype=torch.int32, device="cpu"),))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-14), (torch.float32, 2e-6)])
def test_the_maths_library(dtype, tolerance):
    x = torch.cat([3 * torch.randn(28), torch.tensor([1e3, -1e5, 3e6, -1e7])]).to(dtype)
    out = torch.zeros(32, 32, dtype=dtype)
    kernel("language", "maths")(1, 32, (x, out))
    x, small, size = (v.double().cpu() for v in (x, x / (1 + x.abs()), x.abs()))
    expected = [x.sin(), x.cos(), small.tan(), small.exp(), size.log(), size**small, size.sqrt()]
    expected += [x.sign() * size ** (1 / 3), x.tanh(), x.erf(), small.erfc(), x.atan2(small + 2), small.asin()]
    expected += [small.acos(), small.sinh(), size.log1p(), small.expm1(), size.log2(), small.exp2(), x.fmod(3)]
    expected += [x.hypot(small), size.lgamma(), x.round(), x.floor(), size.rsqrt(), 1 / x, (small / 2).erfinv()]
    expected += [torch.special.ndtr(small), (small * torch.pi).sin(), 8 * x, size.log10(), 0 * x]
    assert_close(out.double().cpu(), torch.stack(expected), atol=tolerance, rtol=tolerance)


def test_atomics():
    dtypes = torch.int32, torch.int64, torch.float32, torch.float64, torch.float16
    i, u, f, d, h = (torch.zeros(13, dtype=dtype) for dtype in dtypes)
    kernel("language", "atomics")(1, 64, (i, u, f, d, h))
    assert i.tolist() == [2016, -2016, -63, 63, 63, 0, 64, 5, 9, 4, 6, 64, 64]
    assert u[:2].tolist() == [64 << 33, 63 << 32]
    assert [*f[:4].tolist(), d[0].item(), *h[:4].tolist()] == [32, 63, 64, 128, 16, 64, 0, 64, 128]


def test_values_of_every_kind():
    out = torch.zeros(15, dtype=torch.float64)
    structs = (1, 2, 3.5), [4, -5], (6, 7, 8), (-9, (10, 0.1), (12, 13), 1.5)
    kernel("language", "by_value")(1, 1, (out, *structs, 1, ord("A"), 65535, -(2**40), 0.3, True, (1, 2)))
    assert out.tolist() == [3.5, -5, 8, -9, 10, 0.1, 13, 1.5, 1, 65, 65535, -(2**40), 0.3, 1, 2]


def test_division_of_128_bits():
    a, b = torch.randint(1, 256, (2, 32, 16), dtype=torch.uint8)
    b, out = b * (torch.arange(16) <= torch.arange(32)[:, None] // 2), torch.zeros(64, 16, dtype=torch.uint8)
    kernel("language", "divide")(1, 32, (a, b, out))
    a, b, out = ([int.from_bytes(row, "little") for row in x.tolist()] for x in (a, b, out))
    assert out == [part for pair in zip(a, b) for part in divmod(*pair)]


def test_functors():
    x = torch.ones(2)
    kernel("language", "apply")(1, 2, (x, (2.5,)), Op="Add")
    kernel("language", "apply")(1, 2, (x, ()), Op="Negate")
    assert x.tolist() == [-3.5, -3.5]
