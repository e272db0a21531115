"""What `make sweep` times: each public function as a ladder of one rung, on real and random shapes."""

import functools
import importlib.util
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import kernel_cookbook as kc
from kernel_cookbook.bench import BOUNDS, Case, Judge, Ladder, Peer, Rung, Work, close_to, compare, outside
from kernel_cookbook.bench.peers import eager_and_compiled
from kernel_cookbook.bench.sdpa import BACKENDS, sdpa
from kernel_cookbook.inputs import Unsupported, ceil_div

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention

BF16 = torch.bfloat16
RANDOM = ", random shapes"  # ends the name of a ladder whose cases form no grid
ROWS = (1, 8, 32, 64, 128, 256, 512, 1024, 4096)
PAGE_SIZE = 16

# Each is [outputs, inputs]: the queries, keys and values; the projection; the gate and up; and down.
MATRICES = {
    "Qwen2.5-0.5B": [(1152, 896), (896, 896), (9728, 896), (896, 4864)],
    "Llama-3.2-1B": [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)],
    "Qwen3-4B": [(6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728)],
    "Llama-3-8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
}
LARGE = 16_000_000  # weights: a smaller matrix is read in about the time that a launch takes


def ladders(seed: int) -> list[Ladder]:
    draw = random.Random(seed)
    return [*_products(draw), *_attention(draw), *_rows(draw)]


def _pair(
    name: str,
    inputs: Callable[..., tuple[Any, ...]],
    verifier: Callable[..., Judge],
    work: Callable[..., Work],
    ours: Callable[..., Any],
    peers: Sequence[Peer],
    grid: Sequence[dict[str, float]],
    others: Sequence[dict[str, float]] = (),
) -> list[Ladder]:
    """A ladder for the grid, whose first size is the heat map's columns, and one for the random shapes."""
    return [
        Ladder(label, inputs, verifier, work, [Rung("ours", "", ours)], peers, [], [], [], cases)
        for label, sizes in ((name, grid), (name + RANDOM, others))
        if (cases := [Case(BF16, **one) for one in sizes])
    ]


def _between(draw: random.Random, low: int, high: int, multiple: int = 1) -> int:
    """Evenly spread on a logarithmic scale."""
    return multiple * ceil_div(round(math.exp(draw.uniform(math.log(low), math.log(high)))), multiple)


# ---- Products


def _linear_inputs(dtype: torch.dtype, device: torch.device, M: int, N: int, K: int) -> tuple[Tensor, Tensor]:
    weight = torch.empty(N, K, dtype=dtype, device=device).normal_(std=K**-0.5)
    return torch.randn(M, K, dtype=dtype, device=device), weight


def _int4_inputs(dtype: torch.dtype, device: torch.device, M: int, N: int, K: int) -> tuple[Tensor, Any]:
    """Every group spans -8 to 7, so that its zero point is 8, which suits Marlin and Machete best."""
    levels = torch.randint(-8, 8, (N, K // 128, 128), dtype=dtype, device=device)
    levels[..., 0], levels[..., 1] = -8, 7
    packed = kc.quantize_weight(levels.view(N, K).mul_(2.0**-8), bits=4)
    return torch.randn(M, K, dtype=dtype, device=device), packed


def _products(draw: random.Random) -> list[Ladder]:
    def work(x: Tensor, weight: Any) -> Work:
        return Work(2 * x.numel() * weight.shape[0], "TFLOP/s")

    def random_shape(least: int, multiple: int) -> dict[str, float]:
        N, K = (_between(draw, least, 16384, multiple) for _ in "NK")
        return {"M": _between(draw, 1, 4096), "N": N, "K": K}

    grid: list[dict[str, float]] = [
        {"M": M, "N": N, "K": K} for matrices in MATRICES.values() for N, K in matrices for M in ROWS
    ]
    linear = _pair(
        "linear",
        _linear_inputs,
        close_to(lambda x, weight: x.double() @ weight.double().T),
        work,
        kc.linear,
        [Peer("cuBLAS", lambda x, weight: partial(F.linear, x, weight))],
        grid,
        [random_shape(768, 64) for _ in range(24)],
    )
    unpacked = Peer("cuBLAS, 16 bits", lambda x, packed: partial(F.linear, x, packed.dequantize()))
    return linear + _pair(
        "quantized_linear, INT4",
        _int4_inputs,
        close_to(lambda x, packed: x.double() @ packed.dequantize(torch.float32).double().T),
        work,
        kc.quantized_linear,
        [unpacked, *outside.four_bit_peers(lambda x, packed: (x, packed, None))],
        [sizes for sizes in grid if sizes["N"] * sizes["K"] >= LARGE],
        [random_shape(4096, 128) for _ in range(12)],
    )


# ---- Attention


class Heads(NamedTuple):
    """q, k and v are [B, H, N, d]."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool
    window: int | None
    softcap: float | None


def _heads(
    dtype: torch.dtype,
    device: torch.device,
    *,
    B: int,
    Hq: int,
    Hkv: int,
    Nk: int,
    d: int,
    Nq: int | None = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
) -> tuple[Heads]:
    q = torch.randn(B, Hq, Nq or Nk, d, dtype=dtype, device=device)
    k, v = torch.randn(2, B, Hkv, Nk, d, dtype=dtype, device=device)
    return (Heads(q, k, v, causal, window, softcap),)


def _seen(a: Heads) -> Tensor:
    Nq, Nk = a.q.shape[2], a.k.shape[2]
    behind = torch.arange(Nk - Nq, Nk, device=a.q.device)[:, None] - torch.arange(Nk, device=a.q.device)
    return ((behind >= 0) & (behind < (a.window or Nk))) | (not a.causal)


def _scores(a: Heads, q: Tensor, k: Tensor, seen: Tensor) -> Tensor:
    scores = q @ k.T * q.shape[-1] ** -0.5
    scores = a.softcap * (scores / a.softcap).tanh() if a.softcap else scores
    return scores.masked_fill(~seen, -torch.inf)


def _groups(a: Heads, *like_q: Tensor) -> Any:
    """For each KV head of each sequence, in float64: its keys and values, and its part of each tensor."""
    grouped = (x.unflatten(1, (a.k.shape[1], -1)) for x in like_q)
    return zip(*(x.flatten(0, 1).double() for x in (a.k, a.v, *grouped)))


def _exact(a: Heads, *_: object) -> Tensor:
    seen = _seen(a)
    return torch.stack([_scores(a, q, k, seen).softmax(-1) @ v for k, v, q in _groups(a, a.q)]).view(a.q.shape)


def _flops(a: Heads, *_: object, passes: float = 1) -> Work:
    return Work(passes * 4 * a.q[:, :, 0].numel() * int(_seen(a).sum()), "TFLOP/s")


def _sdpa(backend: SDPBackend, a: Heads, *_: object) -> Callable[[], Tensor]:
    if a.window or a.softcap or (a.causal and a.q.shape[2] != a.k.shape[2]):
        raise Unsupported("it has no such mask")
    return partial(sdpa, backend, a.q, a.k, a.v, a.causal)


@functools.lru_cache(maxsize=1)
def _compiled_flex(Nq: int, Nk: int, d: int, window: int | None, softcap: float | None) -> Callable[..., Tensor]:
    def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i + Nk - Nq) & (j > i + Nk - Nq - (window or Nk))

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return softcap * (score / softcap).tanh() if softcap else score

    torch.compiler.reset()
    blocks = flex_attention.create_block_mask(sees, None, None, Nq, Nk)
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)
    return partial(compiled, score_mod=capped, block_mask=blocks, enable_gqa=True)


def _flex(a: Heads) -> Callable[[], Tensor]:
    return partial(_compiled_flex(a.q.shape[2], *a.k.shape[2:], a.window, a.softcap), a.q, a.k, a.v)


def _paged_inputs(dtype: torch.dtype, device: torch.device, **sizes: Any) -> tuple[Any, ...]:
    (a,) = _heads(dtype, device, causal=True, **sizes)
    B, _, Nk, _ = a.k.shape
    table = torch.randperm(B * Nk // PAGE_SIZE, device=device)
    pools = [x.transpose(1, 2).flatten(0, 1).unflatten(0, (-1, PAGE_SIZE))[table.argsort()] for x in (a.k, a.v)]
    return a, *pools, table.view(B, -1).int(), torch.full((B,), Nk, dtype=torch.int32, device=device)


def _packed_inputs(
    dtype: torch.dtype, device: torch.device, sequences: int, tokens: int, d: int
) -> tuple[Any, ...]:
    cuts = sorted(random.Random(sequences).sample(range(1, tokens), sequences - 1))
    offsets = torch.tensor([0, *cuts, tokens], dtype=torch.int32, device=device)
    q, k, v = (torch.randn(tokens, heads, d, dtype=dtype, device=device) for heads in (16, 4, 4))
    return q, k, v, offsets, int(offsets.diff().max())


def _sequences(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, _: int) -> list[Heads]:
    parts = (x.transpose(0, 1)[None].split(offsets.diff().tolist(), 2) for x in (q, k, v))
    return [Heads(q, k, v, True, None, None) for q, k, v in zip(*parts)]


def _packed_flash_3(
    splits: int, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int
) -> Callable[[], Tensor]:
    """With splits=0 it chooses the number itself."""
    lengths = {"max_seqlen_q": longest, "max_seqlen_k": longest, "num_splits": splits}
    return outside.flash_3(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, causal=True, **lengths)


def _packed_torch(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int) -> Callable[[], Tensor]:
    attend = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    return partial(attend, q, k, v, offsets, offsets, longest, longest, window_size=(-1, 0))


def _training_inputs(dtype: torch.dtype, device: torch.device, **sizes: Any) -> tuple[Heads, Tensor]:
    (a,) = _heads(dtype, device, **sizes)
    return a, torch.randn_like(a.q)


def _gradients(attend: Callable[..., Tensor], tensors: Sequence[Tensor], d_out: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(attend(*leaves), leaves, d_out)


def _gradients_verifier(a: Heads, d_out: Tensor) -> Judge:
    """The backward pass starts from the rounded output, so its reference does too, as in recipe 17."""
    seen, groups, ours = _seen(a), [], kc.flash_attention(a.q, a.k, a.v, causal=a.causal)
    compare(ours, _exact(a))
    for k, v, q, d, rounded in _groups(a, a.q, d_out, ours):

        def loss(q: Tensor, k: Tensor, v: Tensor, d: Tensor = d, rounded: Tensor = rounded) -> Tensor:
            scores = _scores(a, q, k, seen)
            out = scores.softmax(-1) @ v
            return (out * d).sum(-1) + scores.logsumexp(-1) * ((out.detach() - rounded) * d).sum(-1)

        groups.append(_gradients(loss, (q, k, v), q.new_ones(q.shape[:-1])))
    expected = [torch.stack(parts).view(x.shape) for parts, x in zip(zip(*groups), a[:3])]

    def judge(found: Sequence[Tensor], slack: float) -> Any:
        verdicts = [compare(x, exact, slack * BOUNDS[x.dtype]) for x, exact in zip(found, expected)]
        return max(verdicts, key=lambda verdict: verdict.error)

    return judge


def _both_passes(attend: Callable[..., Tensor], a: Heads, d_out: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    return partial(_gradients, partial(attend, causal=a.causal), a[:3], d_out)


def _attention(draw: random.Random) -> list[Ladder]:
    def ours(a: Heads) -> Tensor:
        return kc.flash_attention(a.q, a.k, a.v, causal=a.causal, window=a.window, softcap=a.softcap)

    def random_shape() -> dict[str, float]:
        Hkv, N, d = draw.choice([1, 2, 4, 8]), _between(draw, 300, 4000), draw.choice([64, 80, 96, 128, 192, 256])
        heads = {"Hq": Hkv * draw.choice([2, 3, 4, 7]), "Hkv": Hkv}
        return {"B": draw.randint(1, 6), **heads, "Nk": N, "d": d, "causal": draw.random() < 0.5}

    def paged_ours(a: Heads, *pages: Tensor) -> Tensor:
        return kc.paged_attention(a.q, *pages)

    backends = {name: backend for name, backend in BACKENDS.items() if backend != SDPBackend.EFFICIENT_ATTENTION}
    dense = [Peer(name, partial(_sdpa, backend)) for name, backend in backends.items()]
    dense += outside.flash_attention_peers(lambda a, *_: a[:4])
    training = [Peer(name, partial(_both_passes, partial(sdpa, backend))) for name, backend in backends.items()]
    packed = [Peer("torch varlen_attn", _packed_torch)]
    if importlib.util.find_spec("flash_attn"):
        training.append(Peer("FlashAttention-4", partial(_both_passes, outside.flash_4), compiled=True))
    if importlib.util.find_spec("vllm"):
        packed.append(Peer("FlashAttention-3", partial(_packed_flash_3, 0), compiled=True))
        packed.append(Peer("FlashAttention-3, unsplit", partial(_packed_flash_3, 1), compiled=True))

    shared = _heads, close_to(_exact), _flops, ours
    grouped, sizes = {"Hq": 16, "Hkv": 4}, (64, 128, 192, 256)
    prefills: list[dict[str, float]] = [
        {"d": d, "B": 8192 // N, **grouped, "Nk": N, "causal": causal}
        for N in (1024, 4096)
        for causal in (False, True)
        for d in sizes
    ]
    masks = [{"window": 1024}, {"softcap": 50}, {"window": 1024, "softcap": 50}]
    return [
        *_pair("flash_attention", *shared, dense, prefills, [random_shape() for _ in range(10)]),
        *_pair(
            "flash_attention, few queries",
            *shared,
            dense,
            [
                {"Nq": Nq, "B": B, "Hq": 32, "Hkv": 8, "Nk": Nk, "d": 128}
                for B, Nk in ((1, 32768), (8, 4096))
                for Nq in (1, 4, 16, 64)
            ],
        ),
        *_pair(
            "flash_attention, windows and caps",
            *shared,
            [Peer("flex_attention", _flex)],
            [{"d": d, "B": 2, **grouped, "Nk": 4096, "causal": True, **m} for m in masks for d in (128, 256)],
        ),
        *_pair(
            "paged_attention, against contiguous keys",
            _paged_inputs,
            close_to(_exact),
            _flops,
            paged_ours,
            dense,
            [{"Nk": N, "B": 8192 // N, **grouped, "d": d} for d in (64, 128) for N in (256, 1024, 4096)],
        ),
        *_pair(
            "varlen_attention",
            _packed_inputs,
            close_to(lambda *inputs: torch.cat(list(map(_exact, _sequences(*inputs))), 2)[0].transpose(0, 1)),
            lambda *inputs: Work(sum(_flops(a).amount for a in _sequences(*inputs)), "TFLOP/s"),
            lambda q, k, v, offsets, n: kc.varlen_attention(q, k, v, offsets, offsets, n, n, causal=True),
            packed,
            [{"sequences": n, "tokens": 16384, "d": d} for d in (64, 128) for n in (8, 32, 128)],
        ),
        *_pair(
            "flash_attention, forward and backward",
            _training_inputs,
            _gradients_verifier,
            partial(_flops, passes=3.5),
            lambda a, d_out: _both_passes(kc.flash_attention, a, d_out)(),
            training,
            [case for case in prefills if case["Nk"] == 4096 or case["causal"]],
        ),
    ]


# ---- Rows


def _row_inputs(
    parameters: int, dtype: torch.dtype, device: torch.device, width: int, rows: int
) -> tuple[Any, ...]:
    return torch.randn(rows, width, dtype=dtype, device=device), *torch.randn(parameters, width, device=device).to(
        dtype
    )


def _rows(draw: random.Random) -> list[Ladder]:
    functions: dict[str, tuple[int, Callable[..., Tensor], list[Peer]]] = {
        "softmax": (0, lambda x: x.softmax(-1), outside.quack_peers("softmax", lambda *x: x)),
        "rms_norm": (
            1,
            lambda x, gamma: F.rms_norm(x, gamma.shape, gamma, 1e-6),
            outside.quack_peers("rmsnorm", lambda *x: x),
        ),
        "layer_norm": (2, lambda x, gamma, beta: F.layer_norm(x, gamma.shape, gamma, beta), []),
    }

    def shapes(*widths: int) -> list[dict[str, float]]:
        return [{"width": width, "rows": max(2**24 // width, 1024)} for width in widths]

    return [
        ladder
        for name, (parameters, plain, others) in functions.items()
        for ladder in _pair(
            name,
            partial(_row_inputs, parameters),
            close_to(partial(lambda plain, *tensors: plain(*(x.double() for x in tensors)), plain)),
            lambda x, *_: Work(2 * x.nbytes, "GB/s"),
            getattr(kc, name),
            [*eager_and_compiled(plain), *others],
            shapes(8, 32, 128, 576, 4096, *[131072] * (name == "softmax")),
            shapes(*(_between(draw, 8, 8192) for _ in range(3))),
        )
    ]
