"""20 RoPE and gates: the small kernels between a transformer's matrix products, fused into three.

Problem   A transformer block is four matrix products and attention, with a dozen small operations between them.
          For n tokens, with activations in fp32, fp16 or bf16 and a residual stream x in fp32:

              add_norm   x += branch + bias;  y = norm(x)                 LayerNorm or RMSNorm
                         Gemma passes the branch through a norm of its own first, and Granite multiplies it
              rope       q, k, v = qkv + bias;  q and k pass an RMSNorm over each head, and are then rotated
                         by their position;  k and v go to the token's slot in the KV cache
              gate       h = activation(gate + bias) * (up + bias)        or, with no gate, activation(up + bias)

Cost      Each operation does a few FLOPs per element, so its time is that of its reads and writes. Run one at a
          time, the four steps of `rope` move the data four times. With few tokens there are hardly any bytes to
          move, and the time is that of the launches instead.
Idea      Read each element once, apply every step to it in registers, and write it where it will be needed. That
          is easy if the elements that a step combines are neighbours in memory, so the loader reorders the rows
          of the weight matrices. RoPE (rotary position embedding) treats a head as pairs of numbers, and rotates
          pair i of the token at position m by the angle m theta_i:

              (a, b)  ->  (a cos - b sin, b cos + a sin)

          The dot product of a query and a key then depends on the distance between their positions only [1].
Paper     [1] Su et al. 2021, RoFormer, sections 3.2 and 3.4.2                https://arxiv.org/abs/2104.09864
          [2] Shazeer 2020, GLU Variants Improve Transformer                  https://arxiv.org/abs/2002.05202
          [3] Dehghani et al. 2023, Scaling Vision Transformers: QK norm      https://arxiv.org/abs/2302.05442

              symbol            here        type   memory
              m                 positions   int64  global
              cos, sin m theta  rotations   fp32   global: a table [context, R / 2, 2], computed in float64
              R                 R                  the leading elements of a head that are rotated

          Checkpoints pair element i of a head with element i + R / 2, and store the gate apart from the up
          projection. common/models/packing.py puts partners side by side, as [1] has them.
Borrows   From recipe 28: the rounding of a row, if the cache is FP8.
Limits    Forward only. The tuned rungs need widths and head sizes that are multiples of 8, and rung 2 takes the
          rest. The gate could also be applied by the product before it, which would save one more pass.
Try       1. In `rotated`, swap the two signs, and run with --check: every rung of `rope` fails. A model trained
             that way would work as well, since it only turns each pair in the other direction.
          2. Run with --simulate, and compare the bytes that `separate` and `fused` write in each ladder.
          3. In `add_norm_fused`, store `sum[i] = value` as `sum[i] = half(value)`, and run with --check. The
             residual stream no longer has the precision of fp32.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook import book
from kernel_cookbook.bench import BOUNDS, Case, Judge, Ladder, Recipe, Rung, Unsupported, Work, compare, main
from kernel_cookbook.bench.peers import eager_and_compiled
from kernel_cookbook.inputs import ceil_div, power_of_two_from, rows_aligned
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.memory import empty
from kernel_cookbook.models import PAGE_SIZE, CacheScales, Norm, Pages

import torch
import torch.nn.functional as F
from torch import Tensor

THREADS = 128  # in a block, unless the block is sized to a row
SPAN = 8  # neighbouring elements that a thread of rung 3 takes
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # in the order of the enum below
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
}


class AddNorm(NamedTuple):
    """The rungs return the new residual stream, and its norm in `dtype`. Biases and gains are always fp32."""

    x: Tensor  # fp32 [n, width]
    branch: Tensor | None  # the same; with None, x is only normalised
    bias: Tensor | None
    norm: Norm
    dtype: torch.dtype
    multiplier: float = 1.0  # of the branch with its bias
    branch_gamma: Tensor | None = None  # the gains of an RMSNorm of the same, with the eps of `norm`


class Rope(NamedTuple):
    """The rungs return the queries [n, Hq, d], and write the keys and values into the cache."""

    qkv: Tensor  # [n, Hq + 2 Hkv, d]: all heads' queries, then their keys, then their values. Rows may have gaps.
    bias: Tensor | None
    norm: Norm | None  # its gamma is [2, d]: for the queries, and for the keys
    rotations: Tensor | None  # [context, R / 2, 2]
    positions: Tensor  # [n]
    slots: Tensor  # [n]; a token whose slot is outside the cache, such as -1, is not stored
    keys: Tensor  # [slots, Hkv, d], with any strides between slots and between heads
    values: Tensor  # with the same strides
    scales: CacheScales | None = None  # if those two are FP8; otherwise they have the type of qkv

    @property
    def Hq(self) -> int:
        return self.qkv.shape[1] - 2 * self.keys.shape[1]

    @property
    def R(self) -> int:
        return 0 if self.rotations is None else 2 * self.rotations.shape[1]


class Gate(NamedTuple):
    """The rungs return [n, hidden]."""

    up: Tensor  # [n, hidden]; if `gated`, [n, 2 hidden] with each gate just before its partner
    bias: Tensor | None
    activation: str
    gated: bool


# ---- Reference: the formulas in torch, in float64 for the checks and in the inputs' type for the peers ------


def add_norm_in_torch(a: AddNorm, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
    x, (gamma, beta, eps) = a.x.to(dtype), a.norm
    if a.branch is not None:
        branch = a.branch.to(dtype) if a.bias is None else a.branch.to(dtype) + a.bias
        if a.branch_gamma is not None:
            branch = F.rms_norm(branch, gamma.shape, a.branch_gamma.to(dtype), eps)
        x = x + a.multiplier * branch
    if beta is None:
        return x, F.rms_norm(x, gamma.shape, gamma.to(dtype), eps)
    return x, F.layer_norm(x, gamma.shape, gamma.to(dtype), beta.to(dtype), eps)


def rope_in_torch(a: Rope, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, and the cache. Here the slots are a permutation of a cache of n rows."""
    qkv, Hkv = a.qkv.to(dtype), a.keys.shape[1]
    qkv = qkv if a.bias is None else qkv + a.bias.to(dtype).view(qkv.shape[1:])
    q, k, v = qkv.split([a.Hq, Hkv, Hkv], 1)
    if a.norm:
        q, k = (F.rms_norm(x, x.shape[2:], g.to(dtype), a.norm.eps) for x, g in zip((q, k), a.norm.gamma))
    if a.rotations is not None:
        cos, sin = a.rotations[a.positions, None].to(dtype).unbind(-1)

        def rotate(x: Tensor) -> Tensor:
            first, second = x[..., 0 : a.R : 2], x[..., 1 : a.R : 2]
            turned = torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(2)
            return turned if x.shape[2] == a.R else torch.cat([turned, x[..., a.R :]], -1)

        q, k = rotate(q), rotate(k)
    keys, values = (x.new_empty(x.shape).index_copy_(0, a.slots, x) for x in (k, v))
    return q, keys, values


def gate_in_torch(a: Gate, dtype: torch.dtype = torch.float64) -> Tensor:
    up = a.up.to(dtype) if a.bias is None else a.up.to(dtype) + a.bias.to(dtype)
    activation = ACTIVATIONS[a.activation]
    return activation(up[:, 0::2]) * up[:, 1::2] if a.gated else activation(up)


# ---- What all rungs share: the activations, a rotation, and where a head goes -------------------------------

ACTIVATION: Snippet = Snippet(r"""
enum Activation { SILU, GELU_TANH, GELU_ERF, RELU };

// y * sigmoid(z). Where the exponential overflows, the quotient is a correct 0.
__device__ float times_sigmoid(float y, float z) {
    return __fdividef(y, 1.0f + fast_exp2(-LOG2_E * z));
}

__device__ float activation(float y) {
    if constexpr (KIND == SILU) {
        return times_sigmoid(y, y);
    } else if constexpr (KIND == GELU_TANH) {  // (1 + tanh(u)) / 2 is sigmoid(2 u)
        return times_sigmoid(y, 2.0f * 0.7978845608f * (y + 0.044715f * y * y * y));
    } else if constexpr (KIND == GELU_ERF) {
        return 0.5f * y * (1.0f + erff(0.7071067812f * y));
    } else {
        return y < 0.0f ? 0.0f : y;
    }
}
""")

HEADS = Snippet(r"""
struct Layout {
    int Hq, Hkv, d, R;
    int context;                  // rows in the table of rotations
    i64 slots;                    // of the cache
    i64 slot_stride, head_stride;
    i64 token_stride;             // of qkv
};

// Head h of token t, counting through the queries, the keys and the values.
struct Head {
    i64 t;
    int h;
    Layout s;

    __device__ bool exists() const {
        return h < s.Hq + 2 * s.Hkv;
    }
    __device__ bool is_value() const {
        return h >= s.Hq + s.Hkv;
    }
    __device__ i64 start() const {
        return t * s.token_stride + h * s.d;
    }
    __device__ const float* gains(const float* gamma) const {
        return h < s.Hq ? gamma : gamma + s.d;
    }
    __device__ const float* angles(const float* rotations, const i64* positions) const {
        return rotations + i64(clamp(positions[t], 0, s.context - 1)) * s.R;
    }
    __device__ int kv_head() const {
        return h - s.Hq - (is_value() ? s.Hkv : 0);
    }
    // For a key or a value. Null if its token has no slot.
    template <class E>
    __device__ E* row_in(E* keys, E* values, const i64* slots) const {
        i64 slot = slots[t];
        if (slot < 0 || slot >= s.slots) {
            return nullptr;
        }
        return (is_value() ? values : keys) + slot * s.slot_stride + kv_head() * s.head_stride;
    }
    __device__ T* destination(T* q, T* keys, T* values, const i64* slots) const {
        return h < s.Hq ? q + (t * s.Hq + h) * s.d : row_in(keys, values, slots);
    }
};

// For kernels with a warp for each head. The grid's x is the token.
__device__ Head head_of_warp(Layout s) {
    return {blockIdx.x, int(blockIdx.y * blockDim.x + threadIdx.x) / WARP_SIZE, s};
}

// Element i of a head after RoPE. Its partner is element i ^ 1, and `angles` has each pair's cosine and sine.
__device__ float rotated(float mine, float partner, int i, const float* angles) {
    float cosine = angles[i & ~1];
    float sine = angles[i | 1];
    return i % 2 == 0 ? mine * cosine - partner * sine : mine * cosine + partner * sine;
}
""")

FP8_ROWS = Snippet(
    r"""
// An FP8 cache holds (key - centre) / k_scale and value / v_scale. There may be no centre.
struct CacheScales {
    const float *k, *v, *centre;
};

// Where a head goes if the cache is FP8: a query to `query`, and a key or a value to `row`.
struct Fp8Destination {
    T* query = nullptr;
    e4m3* row = nullptr;
    float scale = 1.0f;
    const float* centre = nullptr;

    __device__ static Fp8Destination of(Head head, T* q, e4m3* keys, e4m3* values, const i64* slots,
                                        CacheScales c) {
        if (head.h < head.s.Hq) {
            return {head.destination(q, nullptr, nullptr, slots)};
        }
        const float* centre = c.centre && !head.is_value() ? c.centre + head.kv_head() * head.s.d : nullptr;
        return {nullptr, head.row_in(keys, values, slots), (head.is_value() ? c.v : c.k)[head.kv_head()], centre};
    }
};
""",
    uses=[HEADS, book.fp8_cache.ROUNDING],
)


def kind_of(activation: str) -> int:
    return list(ACTIVATIONS).index(activation)


def layout(a: Rope) -> tuple[int, ...]:
    """The `Layout` struct."""
    slots, Hkv, d = a.keys.shape
    context = 1 if a.rotations is None else len(a.rotations)
    return a.Hq, Hkv, d, a.R, context, slots, *a.keys.stride()[:2], a.qkv.stride(0)


def launch_rope(kernel: Kernel, a: Rope, lanes: int, **options: Any) -> Tensor:
    """A kernel that does all the steps, with `lanes` threads for each head."""
    n, heads, d = a.qkv.shape
    q = empty((n, a.Hq, d), a.qkv.dtype, a.qkv.device)
    gamma, _, eps = a.norm or (None, None, 0.0)
    arguments = (a.qkv, a.bias, gamma, eps, a.rotations, a.positions, a.slots, q, a.keys, a.values, layout(a))
    options |= {"T": q.dtype, "Cached": a.keys.dtype, "FP8": a.scales is not None}
    kernel((n, ceil_div(heads * lanes, THREADS)), THREADS, (*arguments, *(a.scales or (None,) * 3)), **options)
    return q


def launch_add_norm(kernel: Kernel, a: AddNorm, threads: int, **options: Any) -> tuple[Tensor, Tensor]:
    """A kernel with a block for each token."""
    (n, width), device = a.x.shape, a.x.device
    total = a.x if a.branch is None else empty((n, width), torch.float32, device)
    y = empty((n, width), a.dtype, device)
    arguments = (a.x, a.branch, a.bias, a.multiplier, a.branch_gamma, *a.norm, total, y, width)
    options |= {"CENTRED": a.norm.beta is not None, "BRANCH_NORM": a.branch_gamma is not None}
    kernel(n, threads, arguments, T=a.dtype, **options)
    return total, y


def launch_gate(kernel: Kernel, a: Gate, outputs_per_thread: int, **options: Any) -> Tensor:
    n, hidden = len(a.up), a.up.shape[1] // (1 + a.gated)
    h = empty((n, hidden), a.up.dtype, a.up.device)
    grid = n, ceil_div(hidden, outputs_per_thread * THREADS)
    kernel(
        grid, THREADS, (a.up, a.bias, h, hidden), T=h.dtype, KIND=kind_of(a.activation), GATED=a.gated, **options
    )
    return h


# ---- Rung 1: separate kernels -------------------------------------------------------------------------------
# A kernel for each operation, as a framework runs a model. Each one reads what the last one wrote.

ADD = Kernel(r"""
// y = x + more + bias, where either may be missing. A thread for each element; the grid's x is the token.
extern "C" __global__ void add(const T* x, const T* more, const float* bias, T* y, int width) {
    int c = blockIdx.y * blockDim.x + threadIdx.x;
    i64 at = i64(blockIdx.x) * width + c;
    if (c < width) {
        y[at] = T(x[at] + (more ? float(more[at]) : 0.0f) + (bias ? bias[c] : 0.0f));
    }
}
""")

HEAD_NORM = Kernel(
    r"""
extern "C" __global__ void head_norm(const T* qkv, const float* gamma, float eps, T* out, Layout s) {
    Head head = head_of_warp(s);
    if (!head.exists()) {
        return;
    }
    const T* x = qkv + head.start();
    float squares = 0.0f;
    for (int i = lane_id(); i < s.d; i += WARP_SIZE) {
        squares += x[i] * x[i];
    }
    float factor = rsqrtf(warp_sum(squares) / s.d + eps);
    for (int i = lane_id(); i < s.d; i += WARP_SIZE) {
        out[head.start() + i] = head.is_value() ? x[i] : T(x[i] * factor * head.gains(gamma)[i]);
    }
}
""",
    uses=[HEADS],
)

ROTATE = Kernel(
    r"""
extern "C" __global__ void rotate(const T* qkv, const float* rotations, const i64* positions, T* out, Layout s) {
    Head head = head_of_warp(s);
    if (!head.exists()) {
        return;
    }
    const T* x = qkv + head.start();
    for (int i = lane_id(); i < s.d; i += WARP_SIZE) {
        bool turns = !head.is_value() && i < s.R;
        out[head.start() + i] = turns ? T(rotated(x[i], x[i ^ 1], i, head.angles(rotations, positions))) : x[i];
    }
}
""",
    uses=[HEADS],
)

SCATTER = Kernel(
    r"""
extern "C" __global__ void scatter(const T* qkv, const i64* slots, T* q, T* keys, T* values, Layout s) {
    Head head = head_of_warp(s);
    T* to = head.exists() ? head.destination(q, keys, values, slots) : nullptr;
    for (int i = lane_id(); to && i < s.d; i += WARP_SIZE) {
        to[i] = qkv[head.start() + i];
    }
}
""",
    uses=[HEADS],
)

MULTIPLY = Kernel(r"""
// Multiplies the activated gates by their partners, which are the odd columns of `up`.
extern "C" __global__ void multiply(const T* activated, const T* up, T* h, int hidden) {
    int c = blockIdx.y * blockDim.x + threadIdx.x;
    i64 at = i64(blockIdx.x) * hidden + c;
    if (c < hidden) {
        h[at] = T(activated[at] * up[2 * at + 1]);
    }
}
""")

ACTIVATE = Kernel(
    r"""
// The activation of every column or, if GATED, of the even ones.
extern "C" __global__ void activate(const T* up, T* h, int hidden) {
    int c = blockIdx.y * blockDim.x + threadIdx.x;
    i64 at = i64(blockIdx.x) * hidden + c;
    if (c < hidden) {
        h[at] = T(activation(up[GATED ? 2 * at : at]));
    }
}
""",
    uses=[ACTIVATION],
)


def add(x: Tensor, more: Tensor | None, bias: Tensor | None) -> Tensor:
    if more is None and bias is None:
        return x
    y, width = empty(x.shape, x.dtype, x.device), math.prod(x.shape[1:])
    ADD((len(x), ceil_div(width, THREADS)), THREADS, (x, more, bias, y, width), T=x.dtype)
    return y


def add_norm_separate(a: AddNorm) -> tuple[Tensor, Tensor]:
    """With no branch to add, rung 2's kernel is a plain norm."""
    if a.branch is not None and (a.branch_gamma is not None or a.multiplier != 1):
        raise Unsupported("only adds a branch as it is")
    return add_norm_fused(a._replace(x=add(a.x, a.branch, a.bias), branch=None, bias=None))


def rope_separate(a: Rope) -> Tensor:
    if a.scales:
        raise Unsupported("writes no FP8 cache")
    a = a._replace(qkv=a.qkv.contiguous())
    (n, heads, d), T, device = a.qkv.shape, a.qkv.dtype, a.qkv.device
    grid = n, ceil_div(32 * heads, THREADS)
    qkv = add(a.qkv, None, a.bias)
    if a.norm:
        before, qkv = qkv, empty(qkv.shape, T, device)
        HEAD_NORM(grid, THREADS, (before, a.norm.gamma, a.norm.eps, qkv, layout(a)), T=T)
    if a.rotations is not None:
        before, qkv = qkv, empty(qkv.shape, T, device)
        ROTATE(grid, THREADS, (before, a.rotations, a.positions, qkv, layout(a)), T=T)
    q = empty((n, a.Hq, d), T, device)
    SCATTER(grid, THREADS, (qkv, a.slots, q, a.keys, a.values, layout(a)), T=T)
    return q


def gate_separate(a: Gate) -> Tensor:
    up = add(a.up, None, a.bias)
    n, hidden, T = len(up), up.shape[1] // (1 + a.gated), up.dtype
    grid, h = (n, ceil_div(hidden, THREADS)), empty((n, hidden), T, up.device)
    ACTIVATE(grid, THREADS, (up, h, hidden), T=T, KIND=kind_of(a.activation), GATED=a.gated)
    if a.gated:
        activated, h = h, empty(h.shape, T, up.device)
        MULTIPLY(grid, THREADS, (activated, up, h, hidden), T=T)
    return h


# ---- Rung 2: fused ------------------------------------------------------------------------------------------
# Rung 1 sends every intermediate result to memory and back, and rounds it to T on the way. Here one kernel does
# all the steps. A norm needs a sum over its row before it can write anything, so these kernels read the row again,
# but they find it in the L1 cache. They take any size.

ADD_NORM_FUSED = Kernel(r"""
// A block for each token. CENTRED makes it LayerNorm. If there is no branch, `sum` is x.
extern "C" __global__ void add_norm_fused(const float* x, const float* branch, const float* bias, float multiplier,
                                          const float* branch_gamma, const float* gamma, const float* beta,
                                          float eps, float* sum, T* y, int width) {
    i64 row = i64(blockIdx.x) * width;
    auto biased = [&](int i) { return branch[row + i] + (bias ? bias[i] : 0.0f); };
#if BRANCH_NORM
    float branch_squares = 0.0f;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        branch_squares += biased(i) * biased(i);
    }
    multiplier *= rsqrtf(block_sum(branch_squares) / width + eps);
#endif

    sum += row;
    float total = 0.0f;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        float value = x[row + i];
        if (branch) {
            value += multiplier * biased(i) * (BRANCH_NORM ? branch_gamma[i] : 1.0f);
            sum[i] = value;  // only this thread reads it again
        }
        total += value;
    }
    float mean = CENTRED ? block_sum(total) / width : 0.0f;

    float squares = 0.0f;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        squares += (sum[i] - mean) * (sum[i] - mean);
    }
    float factor = rsqrtf(block_sum(squares) / width + eps);
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        y[row + i] = T((sum[i] - mean) * factor * gamma[i] + (CENTRED ? beta[i] : 0.0f));
    }
}
""")

ROPE_FUSED = Kernel(
    r"""
// A warp for each head.
extern "C" __global__ void rope_fused(const T* qkv, const float* bias, const float* gamma, float eps,
                                      const float* rotations, const i64* positions, const i64* slots, T* q,
                                      Cached* keys, Cached* values, Layout s, const float* k_scale,
                                      const float* v_scale, const float* centres) {
    Head head = head_of_warp(s);
    if (!head.exists()) {
        return;
    }
    auto biased = [&](int i) { return qkv[head.start() + i] + (bias ? bias[head.h * s.d + i] : 0.0f); };

    bool has_norm = gamma && !head.is_value();
    float squares = 0.0f;
    for (int i = lane_id(); has_norm && i < s.d; i += WARP_SIZE) {
        squares += biased(i) * biased(i);
    }
    float factor = rsqrtf(warp_sum(squares) / s.d + eps);
    auto normed = [&](int i) { return has_norm ? biased(i) * factor * head.gains(gamma)[i] : biased(i); };
    auto result = [&](int i) {
        bool turns = !head.is_value() && i < s.R;
        return turns ? rotated(normed(i), normed(i ^ 1), i, head.angles(rotations, positions)) : normed(i);
    };

#if FP8
    Fp8Destination fp8 = Fp8Destination::of(head, q, keys, values, slots, {k_scale, v_scale, centres});
    for (int i = lane_id(); fp8.row && i < s.d; i += WARP_SIZE) {
        fp8.row[i].bits = to_e4m3(result(i) - (fp8.centre ? fp8.centre[i] : 0.0f), fp8.scale);
    }
    T* to = fp8.query;
#else
    T* to = head.destination(q, keys, values, slots);
#endif
    for (int i = lane_id(); to && i < s.d; i += WARP_SIZE) {
        to[i] = T(result(i));
    }
}
""",
    uses=[FP8_ROWS],
)

GATE_FUSED = Kernel(
    r"""
// A thread for each output.
extern "C" __global__ void gate_fused(const T* up, const float* bias, T* h, int hidden) {
    constexpr int INPUTS = GATED ? 2 : 1;  // for each output
    int c = blockIdx.y * blockDim.x + threadIdx.x;
    i64 at = i64(blockIdx.x) * hidden + c;
    auto input = [&](int i) { return up[INPUTS * at + i] + (bias ? bias[INPUTS * c + i] : 0.0f); };
    if (c < hidden) {
        h[at] = T(GATED ? activation(input(0)) * input(1) : activation(input(0)));
    }
}
""",
    uses=[ACTIVATION],
)


def add_norm_fused(a: AddNorm) -> tuple[Tensor, Tensor]:
    return launch_add_norm(ADD_NORM_FUSED, a, min(32 * ceil_div(a.x.shape[1], 32), 256))


def rope_fused(a: Rope) -> Tensor:
    return launch_rope(ROPE_FUSED, a, lanes=32)


def gate_fused(a: Gate) -> Tensor:
    return launch_gate(GATE_FUSED, a, outputs_per_thread=1)


# ---- Rungs 3 and 4: vectors, and an early start -------------------------------------------------------------
# Rung 3. A thread of rung 2 has two or four bytes on their way at a time, too few to keep the memory busy. Here a
# thread takes a *span* of eight neighbouring elements in 16-byte loads, and keeps it in registers until it is
# finished. Both members of a pair lie in one span, so only the sum of a norm crosses threads:
#
#                   lane 0              lane 1
#      a head     [ a b a b a b a b   | a b a b a b a b   | ...      four rotations for each lane
#      an MLP     [ g u g u ... g u   | g u g u ... g u   | ...      two spans in and one span out
#
# Rung 4 (`early`, from sm_90 on). For a few tokens, these kernels spend most of their time being launched. So each
# may start while the kernel before it still runs. It loads its biases and gains, which never change, and only then
# waits for its input. Recipe 14 explains the mechanism.

SPANS = Snippet(r"""
constexpr int SPAN = 8;

template <int N, class E>
__device__ void load(float (&x)[N], const E* from) {
#pragma unroll
    for (int first = 0; first < N; first += Vec<E>::SIZE) {
        Vec<E> vector = Vec<E>::load(from + first);
#pragma unroll
        for (int i = 0; i < Vec<E>::SIZE; i++) {
            x[first + i] = vector[i];
        }
    }
}

template <int N, class E>
__device__ void load_and_add(float (&x)[N], const E* from) {
    float more[N];
    load(more, from);
#pragma unroll
    for (int i = 0; i < N; i++) {
        x[i] += more[i];
    }
}

template <class E>
__device__ void store(const float (&x)[SPAN], E* to) {
#pragma unroll
    for (int first = 0; first < SPAN; first += Vec<E>::SIZE) {
        Vec<E>::pack(x + first).store(to + first);
    }
}
""")

ADD_NORM_VECTORS = Kernel(
    r"""
// A block for each token, and PASSES spans for each thread.
extern "C" __global__ void __launch_bounds__(MOST_THREADS)
add_norm_vectors(const float* x, const float* branch, const float* bias, float multiplier,
                 const float* branch_gamma, const float* gamma, const float* beta, float eps, float* sum, T* y,
                 int width) {
    i64 row = i64(blockIdx.x) * width;
    auto column = [&](int pass) { return int(pass * blockDim.x + threadIdx.x) * SPAN; };

    let_later_kernels_start();
    float value[PASSES][SPAN] = {}, gain[PASSES][SPAN], shift[PASSES][SPAN] = {}, branch_gain[PASSES][SPAN];
#pragma unroll
    for (int pass = 0; pass < PASSES && column(pass) < width; pass++) {
        load(gain[pass], gamma + column(pass));
        if (CENTRED) {
            load(shift[pass], beta + column(pass));
        }
        if (bias) {
            load(value[pass], bias + column(pass));
        }
        if (BRANCH_NORM) {
            load(branch_gain[pass], branch_gamma + column(pass));
        }
    }
    wait_for_earlier_kernels();

#if BRANCH_NORM
    float branch_squares = 0.0f;
#pragma unroll
    for (int pass = 0; pass < PASSES && column(pass) < width; pass++) {
        load_and_add(value[pass], branch + row + column(pass));
        for (int i = 0; i < SPAN; i++) {
            branch_squares += value[pass][i] * value[pass][i];
            value[pass][i] *= branch_gain[pass][i];
        }
    }
    multiplier *= rsqrtf(block_sum(branch_squares) / width + eps);
#endif

    float total = 0.0f;
#pragma unroll
    for (int pass = 0; pass < PASSES && column(pass) < width; pass++) {
        float residual[SPAN];
        load(residual, x + row + column(pass));
        if (branch && !BRANCH_NORM) {
            load_and_add(value[pass], branch + row + column(pass));
        }
        for (int i = 0; i < SPAN; i++) {
            value[pass][i] = residual[i] + multiplier * value[pass][i];
            total += value[pass][i];
        }
        if (branch) {
            store(value[pass], sum + row + column(pass));
        }
    }
    float mean = CENTRED ? block_sum(total) / width : 0.0f;

    float squares = 0.0f;
#pragma unroll
    for (int pass = 0; pass < PASSES && column(pass) < width; pass++) {
        for (float& v : value[pass]) {
            v -= mean;
            squares += v * v;
        }
    }
    float factor = rsqrtf(block_sum(squares) / width + eps);
#pragma unroll
    for (int pass = 0; pass < PASSES && column(pass) < width; pass++) {
        for (int i = 0; i < SPAN; i++) {
            value[pass][i] = value[pass][i] * factor * gain[pass][i] + shift[pass][i];
        }
        store(value[pass], y + row + column(pass));
    }
}
""",
    uses=[SPANS],
)

ROPE_VECTORS = Kernel(
    r"""
// LANES neighbouring lanes share a head, a span each. Those that have no span still take part in the sum.
extern "C" __global__ void rope_vectors(const T* qkv, const float* bias, const float* gamma, float eps,
                                        const float* rotations, const i64* positions, const i64* slots, T* q,
                                        Cached* keys, Cached* values, Layout s, const float* k_scale,
                                        const float* v_scale, const float* centres) {
    Head head = {blockIdx.x, int(blockIdx.y * blockDim.x + threadIdx.x) / LANES, s};
    int column = threadIdx.x % LANES * SPAN;
    bool has_span = head.exists() && column < s.d;
    bool has_norm = has_span && gamma && !head.is_value();
    bool turns = has_span && !head.is_value() && column < s.R;

    let_later_kernels_start();
    float x[SPAN] = {}, gain[SPAN];
    if (has_span && bias) {
        load(x, bias + head.h * s.d + column);
    }
    if (has_norm) {
        load(gain, head.gains(gamma) + column);
    }
    wait_for_earlier_kernels();

    // The angles wait for the position, so they are asked for before anything waits for the head.
    float input[SPAN] = {}, angles[SPAN];
    T* to = nullptr;
#if FP8
    Fp8Destination fp8;
    float centre[SPAN] = {};
#endif
    if (has_span) {
        load(input, qkv + head.start() + column);
#if FP8
        fp8 = Fp8Destination::of(head, q, keys, values, slots, {k_scale, v_scale, centres});
        to = fp8.query;
        if (fp8.centre) {
            load(centre, fp8.centre + column);
        }
#else
        to = head.destination(q, keys, values, slots);
#endif
    }
    if (turns) {
        load(angles, head.angles(rotations, positions) + column);
    }
    float squares = 0.0f;
    for (int i = 0; i < SPAN; i++) {
        x[i] += input[i];
        squares += x[i] * x[i];
    }
    if (gamma) {
        float factor = rsqrtf(warp_sum<LANES>(squares) / s.d + eps);
        for (int i = 0; i < SPAN; i++) {
            x[i] *= has_norm ? factor * gain[i] : 1.0f;
        }
    }

    float y[SPAN];
#pragma unroll
    for (int i = 0; i < SPAN; i++) {
        y[i] = turns ? rotated(x[i], x[i ^ 1], i, angles) : x[i];
    }
    if (to) {
        store(y, to + column);
    }
#if FP8
    if (fp8.row) {
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
            y[i] -= centre[i];
        }
        store_e4m3(y, fp8.scale, fp8.row + column);
    }
#endif
}
""",
    uses=[FP8_ROWS, SPANS],
)

GATE_VECTORS = Kernel(
    r"""
// A thread for each span of outputs.
extern "C" __global__ void gate_vectors(const T* up, const float* bias, T* h, int hidden) {
    constexpr int INPUTS = GATED ? 2 : 1;  // for each output
    int column = (blockIdx.y * blockDim.x + threadIdx.x) * SPAN;
    i64 at = i64(blockIdx.x) * hidden + column;

    let_later_kernels_start();
    float x[INPUTS * SPAN] = {};
    if (bias && column < hidden) {
        load(x, bias + INPUTS * column);
    }
    wait_for_earlier_kernels();

    if (column < hidden) {
        load_and_add(x, up + INPUTS * at);
        float y[SPAN];
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
            y[i] = activation(x[INPUTS * i]) * (GATED ? x[INPUTS * i + INPUTS - 1] : 1.0f);
        }
        store(y, h + at);
    }
}
""",
    uses=[ACTIVATION, SPANS],
)

MOST_THREADS, MOST_PASSES = 512, 4  # of add_norm_vectors, which holds three floats in registers for each element


def why_not_vectors(size: int, limit: int, *tensors: Tensor | None) -> str | None:
    if size % SPAN or size > limit:
        return f"needs a size that is a multiple of {SPAN}, up to {limit}"
    return None if all(x is None or rows_aligned(x) for x in tensors) else "needs rows aligned to 16 bytes"


def why_not_add_norm(a: AddNorm) -> str | None:
    tensors = a.x, a.branch, a.bias, a.branch_gamma, *a.norm[:2]
    return why_not_vectors(a.x.shape[1], SPAN * MOST_THREADS * MOST_PASSES, *tensors)


def why_not_rope(a: Rope) -> str | None:
    tensors = (
        a.qkv,
        a.bias,
        a.norm.gamma if a.norm else None,
        a.keys,
        a.values,
        a.scales.centre if a.scales else None,
    )
    return why_not_vectors(a.qkv.shape[2], 32 * SPAN, *tensors) or why_not_vectors(a.R, 32 * SPAN)


def why_not_gate(a: Gate) -> str | None:
    return why_not_vectors(a.up.shape[1] // (1 + a.gated), 2**24, a.up, a.bias)


def add_norm_vectors(a: AddNorm, early: bool = False) -> tuple[Tensor, Tensor]:
    if reason := why_not_add_norm(a):
        raise Unsupported(reason)
    spans = a.x.shape[1] // SPAN
    passes = ceil_div(spans, MOST_THREADS)
    threads = 32 * ceil_div(spans, 32 * passes)
    return launch_add_norm(ADD_NORM_VECTORS, a, threads, early=early, PASSES=passes, MOST_THREADS=MOST_THREADS)


def rope_vectors(a: Rope, early: bool = False) -> Tensor:
    if reason := why_not_rope(a):
        raise Unsupported(reason)
    lanes = power_of_two_from(a.qkv.shape[2] // SPAN)
    return launch_rope(ROPE_VECTORS, a, lanes, early=early, LANES=lanes)


def gate_vectors(a: Gate, early: bool = False) -> Tensor:
    if reason := why_not_gate(a):
        raise Unsupported(reason)
    return launch_gate(GATE_VECTORS, a, outputs_per_thread=SPAN, early=early)


# ---- The recipe's functions: what common/models/decoder.py calls --------------------------------------------


def add_norm(a: AddNorm) -> tuple[Tensor, Tensor]:
    return add_norm_fused(a) if why_not_add_norm(a) else add_norm_vectors(a, early=True)


def rope(a: Rope, early: bool = True) -> Tensor:
    return rope_fused(a) if why_not_rope(a) else rope_vectors(a, early)


def gate(a: Gate) -> Tensor:
    return gate_fused(a) if why_not_gate(a) else gate_vectors(a, early=True)


# The other small kernels of a forward pass only move data, and have no ladder.

EMBED = Kernel(r"""
// A thread for each element of each token. The table has `rows` rows, from token `first` on. Any other id gives
// zeros: -1 stands for padding or for a failed draw, and in recipe 19 other ranks hold the rest of the table.
extern "C" __global__ void embed(const i64* ids, const T* tokens, const i64* positions, const float* places,
                                 float* x, float scale, int width, int first, int rows, int context) {
    let_later_kernels_start();
    int c = blockIdx.y * blockDim.x + threadIdx.x;
    i64 row = ids[blockIdx.x] - first;
    if (c < width) {
        float token = 0 <= row && row < rows ? float(tokens[row * width + c]) : 0.0f;
        float place = places ? places[i64(clamp(positions[blockIdx.x], 0, context - 1)) * width + c] : 0.0f;
        x[i64(blockIdx.x) * width + c] = scale * token + place;
    }
}
""")

SHIFT_LOGITS = Kernel(r"""
// Adds a bias for each entry of the vocabulary, and a term for each token. A thread for each logit.
extern "C" __global__ void shift_logits(float* logits, const float* bias, const float* common, int vocabulary) {
    int c = blockIdx.y * blockDim.x + threadIdx.x;
    if (c < vocabulary) {
        logits[i64(blockIdx.x) * vocabulary + c] += bias[c] + common[blockIdx.x];
    }
}
""")

CAP_LOGITS = Kernel(r"""
// A thread for each logit.
extern "C" __global__ void cap_logits(float* logits, float cap, i64 count) {
    i64 i = global_thread_id();
    if (i < count) {
        logits[i] = cap * tanhf(logits[i] / cap);
    }
}
""")

TIMES_GATE = Kernel(r"""
// A thread for each element of x.
extern "C" __global__ void times_gate(T* x, const T* gates, const float* bias, int width, i64 stride) {
    let_later_kernels_start();
    wait_for_earlier_kernels();
    int c = blockIdx.y * blockDim.x + threadIdx.x;
    i64 at = i64(blockIdx.x) * width + c;
    if (c < width) {
        float z = gates[blockIdx.x * stride + c] + (bias ? bias[c] : 0.0f);
        x[at] = T(x[at] / (1.0f + expf(-z)));
    }
}
""")

MOVE_COLUMNS = Kernel(r"""
// y[token, to[c]] = x[token, from[c]], where a missing list is 0, 1, 2 and so on. A thread for each c.
extern "C" __global__ void move_columns(const T* x, const int* from, T* y, const int* to, int count, int x_width,
                                        int y_width) {
    let_later_kernels_start();
    int c = blockIdx.y * blockDim.x + threadIdx.x;
    if (c < count) {
        i64 source = i64(blockIdx.x) * x_width + (from ? from[c] : c);
        i64 target = i64(blockIdx.x) * y_width + (to ? to[c] : c);
        wait_for_earlier_kernels();
        y[target] = x[source];
    }
}
""")

PAGES = Snippet(r"""
// Where the token at `position` lies in a pool of pages (recipe 03). The slot is negative if its page is -1.
__device__ int slot_of(const int* table, u32 position) {
    return table[position / PAGE_SIZE] * PAGE_SIZE + int(position % PAGE_SIZE);
}
""")

ADVANCE = Kernel(
    r"""
// One thread. Appends `token` to a sequence, between two decode steps. `history` has the id in each slot.
extern "C" __global__ void advance(const i64* token, i64* position, i64* ids, const int* table, i64* slot,
                                   int* length, i64* history, int context) {
    i64 id = *token;
    int next = clamp(*position + 1, 0, context - 1);
    int next_slot = slot_of(table, next);
    *position = next;
    *slot = next_slot;
    *length = next + 1;
    ids[next] = id;
    if (next_slot >= 0) {
        history[next_slot] = id;
    }
}
""",
    uses=[PAGES],
)


def embed(
    ids: Tensor, tokens: Tensor, positions: Tensor, places: Tensor | None, scale: float = 1.0, first: int = 0
) -> Tensor:
    """The fp32 residual stream [n, width]. `places` are learned embeddings of the positions, as in GPT-2."""
    (rows, width), context = tokens.shape, 0 if places is None else len(places)
    x = empty((len(ids), width), torch.float32, ids.device)
    arguments = (ids, tokens, positions, places, x, scale, width, first, rows, context)
    EMBED((len(ids), ceil_div(width, THREADS)), THREADS, arguments, T=tokens.dtype)
    return x


def shift_logits(logits: Tensor, bias: Tensor, common: Tensor) -> None:
    n, vocabulary = logits.shape
    SHIFT_LOGITS((n, ceil_div(vocabulary, THREADS)), THREADS, (logits, bias, common, vocabulary))


def cap_logits(logits: Tensor, cap: float | None) -> None:
    if cap is not None:
        CAP_LOGITS(ceil_div(logits.numel(), THREADS), THREADS, (logits, cap, logits.numel()))


def times_gate(x: Tensor, gates: Tensor, bias: Tensor | None = None) -> None:
    """Multiplies x [n, width] by sigmoid(gates + bias), in place. Qwen3.5 gates attention so."""
    n, width = x.shape
    TIMES_GATE(
        (n, ceil_div(width, THREADS)), THREADS, (x, gates, bias, width, gates.stride(0)), early=True, T=x.dtype
    )


def move_columns(x: Tensor, sources: Tensor | None, y: Tensor, targets: Tensor | None) -> Tensor:
    """y[:, targets] = x[:, sources], where a missing list means all columns. Gives y."""
    count = x.shape[1] if sources is None else len(sources)
    arguments = (x, sources, y, targets, count, x.shape[1], y.shape[1])
    MOVE_COLUMNS((len(x), ceil_div(count, THREADS)), THREADS, arguments, early=True, T=x.dtype)
    return y


def advance(token: Tensor, position: Tensor, ids: Tensor, pages: Pages, history: Tensor) -> None:
    arguments = token, position, ids, pages.table, pages.slots, pages.lengths, history, len(ids)
    ADVANCE(1, 1, arguments, PAGE_SIZE=PAGE_SIZE)


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def around(mean: float, device: torch.device, *shape: int) -> Tensor:
    return mean + 0.3 * torch.randn(shape, device=device)


def add_norm_inputs(
    dtype: torch.dtype, device: torch.device, n: int, width: int, centred: bool = False, scaled: bool = False
) -> tuple[AddNorm]:
    """`centred` asks for LayerNorm and a bias, as in GPT-2. `scaled` normalises and scales the branch."""
    x, branch = torch.randn(2, n, width, device=device)
    bias, beta = (around(0, device, width) if centred else None for _ in range(2))
    norm, scales = (
        Norm(around(1, device, width), beta, 1e-5),
        (0.3, around(1, device, width)) if scaled else (1.0, None),
    )
    return (AddNorm(x + centred, 3 * branch, bias, norm, dtype, *scales),)


def rope_inputs(
    dtype: torch.dtype,
    device: torch.device,
    n: int,
    Hq: int,
    Hkv: int,
    d: int,
    R: int | None = None,
    bias: bool = False,
    norm: bool = False,
) -> tuple[Rope]:
    qkv = torch.randn(n, Hq + 2 * Hkv, d, device=device).to(dtype)
    R = d if R is None else R
    theta = 10000 ** (-torch.arange(0, R, 2, dtype=torch.float64, device=device) / R)
    angles = torch.outer(torch.arange(n + 300, dtype=torch.float64, device=device), theta)
    rotations = torch.stack([angles.cos(), angles.sin()], -1).float() if R else None
    positions, slots = torch.arange(300, n + 300, device=device), torch.randperm(n, device=device)
    biases = around(0, device, qkv[0].numel()) if bias else None
    gains = Norm(around(1, device, 2, d), None, 1e-6) if norm else None
    cache = qkv.new_empty(()).expand(n, Hkv, d)  # only its shape: see with_new_cache
    return (Rope(qkv, biases, gains, rotations, positions, slots, cache, cache),)


def gate_inputs(dtype: torch.dtype, device: torch.device, n: int, hidden: int, gelu: bool = False) -> tuple[Gate]:
    """`gelu` asks for GPT-2's MLP, with a bias and no gate. The default is Llama's."""
    up = 2 * torch.randn(n, hidden * (1 if gelu else 2), device=device).to(dtype)
    return (Gate(up, around(0, device, hidden), "gelu_tanh", False) if gelu else Gate(up, None, "silu", True),)


def with_new_cache(rung: Callable[[Rope], Tensor], a: Rope) -> tuple[Tensor, Tensor, Tensor]:
    """Otherwise a rung that stored nothing would pass, on what the rung before it had stored."""
    keys, values = empty((2, *a.keys.shape), a.qkv.dtype, a.qkv.device)
    return rung(a._replace(keys=keys, values=values)), keys, values


def each_close_to(reference: Callable[[Any], Any]) -> Callable[[Any], Judge]:
    """A verifier of one output or several. It reports the error that is nearest to its bound."""

    def as_tuple(outputs: Any) -> tuple[Tensor, ...]:
        return (outputs,) if isinstance(outputs, Tensor) else outputs

    def verifier(a: Any) -> Judge:
        expected = as_tuple(reference(a))
        return lambda outputs, slack: max(
            (compare(out, want, slack * BOUNDS[out.dtype]) for out, want in zip(as_tuple(outputs), expected)),
            key=lambda verdict: verdict.error / verdict.bound,
        )

    return verifier


def rungs_of(separate: Callable[..., Any], fused: Callable[..., Any], vectors: Callable[..., Any]) -> list[Rung]:
    return [
        Rung("separate", "a kernel for each operation", separate),
        Rung("fused", "one kernel", fused),
        Rung("vectors", "16-byte loads, kept in registers", vectors),
        Rung("early", "starts before the last kernel ends", partial(vectors, early=True)),
    ]


def add_norm_peer(a: AddNorm) -> tuple[Tensor, Tensor]:
    x, y = add_norm_in_torch(a, torch.float32)
    return x, y.to(a.dtype)


ADD_NORM = Ladder(
    name="add and norm",
    inputs=add_norm_inputs,
    verifier=each_close_to(add_norm_in_torch),
    work=lambda a: Work(a.x.numel() * (12 + a.dtype.itemsize), "GB/s", operations=5 * a.x.numel()),
    rungs=rungs_of(add_norm_separate, add_norm_fused, add_norm_vectors),
    peers=eager_and_compiled(add_norm_peer),
    checks=[
        Case(torch.float16, n=3, width=4104, centred=True),
        Case(torch.float32, n=2, width=75),
        Case(torch.float32, n=2, width=96, centred=True, scaled=True),
    ],
    counted=[Case(torch.float16, n=4, width=1024, centred=True)],
    timed=[Case(torch.bfloat16, n=4096, width=4096), Case(torch.bfloat16, n=32, width=4096)],
    full=[Case(torch.float16, n=8192, width=768, centred=True)],
)
ROPE = Ladder(
    name="rope",
    inputs=rope_inputs,
    verifier=each_close_to(rope_in_torch),
    work=lambda a: Work(2 * a.qkv.nbytes, "GB/s", operations=3 * a.qkv.numel()),
    rungs=[
        Rung(rung.name, rung.idea, partial(with_new_cache, rung.run))
        for rung in rungs_of(rope_separate, rope_fused, rope_vectors)
    ],
    peers=eager_and_compiled(lambda a: rope_in_torch(a, a.qkv.dtype)),
    checks=[
        Case(torch.float16, n=5, Hq=3, Hkv=1, d=40, R=16, bias=True, norm=True),
        Case(torch.float32, n=2, Hq=4, Hkv=2, d=6),
    ],
    counted=[Case(torch.float16, n=8, Hq=4, Hkv=2, d=64, bias=True, norm=True)],
    timed=[Case(torch.bfloat16, n=n, Hq=32, Hkv=8, d=128, norm=True) for n in (4096, 32)],
    full=[
        Case(torch.bfloat16, n=4096, Hq=32, Hkv=8, d=64),
        Case(torch.float16, n=4096, Hq=28, Hkv=4, d=128, bias=True),
    ],
)
GATE = Ladder(
    name="gate",
    inputs=gate_inputs,
    verifier=each_close_to(gate_in_torch),
    work=lambda a: Work(a.up.nbytes * (1.5 if a.gated else 2), "GB/s", operations=4 * a.up.numel()),
    rungs=rungs_of(gate_separate, gate_fused, gate_vectors),
    peers=eager_and_compiled(lambda a: gate_in_torch(a, a.up.dtype)),
    checks=[Case(torch.float16, n=3, hidden=1032), Case(torch.float32, n=2, hidden=37, gelu=True)],
    counted=[Case(torch.float16, n=4, hidden=1024)],
    timed=[Case(torch.bfloat16, n=4096, hidden=14336), Case(torch.bfloat16, n=32, hidden=14336)],
    full=[Case(torch.float16, n=8192, hidden=3072, gelu=True)],
)
RECIPE = Recipe([ADD_NORM, ROPE, GATE])

if __name__ == "__main__":
    main(RECIPE)
