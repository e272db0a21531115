"""25 Mixture of experts: send each token through a few of many MLPs, and read each MLP's weights only once.

Problem   A layer has E gated MLPs, called experts. A router chooses k of them for each of T tokens, and weights
          their results. x is [T, H], and an expert has the matrices gate [I, H], up [I, H] and down [H, I]:

              ids[t], w[t] = the k best of softmax(logits[t]), and their probabilities
              out[t] = sum over j of w[t, j] * down[e] (silu(gate[e] x[t]) * up[e] x[t])      e = ids[t, j]

Cost      The FLOPs are 6 H I for each *pair* of a token and one of its experts. The bytes are 3 H I weights for
          each expert that any token touches, and with even routing there are E (1 - (1 - k/E)^T) of those. So a
          batch does not share its weights as it does in a dense model: until nearly all experts are touched, each
          further token brings new ones. Memory remains the limit until an expert has some 250 pairs.
Idea      Sort the pairs by expert, and cut each expert's pairs into tiles. Every tile is then an ordinary matrix
          product, and one launch does them all. The list of tiles stays on the device, so the host never waits:

              ids     [ 2 0 | 0 3 | 2 0 ]       pair p belongs to token p // k
              order   [ 1 2 5 | 0 4 | 3 ]       the pairs of experts 0, 2 and 3; expert 1 has none

              for each tile, in parallel:   h[tile] = silu(X gate^T) * (X up^T)       X = x[order[tile] // k]
              for each tile, in parallel:   y[order[tile]] = h[tile] down^T
              for each token, in parallel:  out[t] = sum over j of w[t, j] * y[t k + j]

Paper     [1] Shazeer et al. 2017, Outrageously Large Neural Networks          https://arxiv.org/abs/1701.06538
          [2] Gale, Narayanan, Young, Zaharia 2022, MegaBlocks                 https://arxiv.org/abs/2211.15841
          [3] Guo et al. 2025, SonicMoE                                        https://arxiv.org/abs/2512.14080
          [4] Rouhani et al. 2023, Microscaling Data Formats                   https://arxiv.org/abs/2310.10537

          As in [2], no token is dropped, however uneven the routing. As in [3], the gather is part of the loads,
          the activation is part of the stores, and a last kernel adds each token's results in a fixed order.
Borrows   From recipe 13: the INT8, INT4 and FP8 formats. From recipe 20: the activations. From recipe 30:
          rung 6, which is rung 5 for Hopper.
Limits    Forward only, on one GPU. h and y are rounded to x's dtype. Rungs 2 to 6 need H and I to be multiples of
          8, and groups that are multiples of 32; rung 1 takes the rest, slowly. Rung 6 needs compute capability
          9.0 and 16-bit inputs. With many tokens, packed experts are slower than unpacked ones.
          The rung depends on T, so a token's last bits depend on the size of its batch.
Try       1. In `source_of`, drop `/ p.share`, and run with --simulate. The fused rungs now take the number of a
             pair for the number of a token, and the simulator names the read past the end of x.
          2. In `level_of`, change `>> 6` to `>> 5`, and run with --check. The exponent of an MXFP4 weight lands
             one bit too high, and only the rung with the table still passes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook import book
from kernel_cookbook.bench import (
    BOUNDS,
    Case,
    Judge,
    Ladder,
    Peer,
    Recipe,
    Rung,
    Unsupported,
    Verdict,
    Work,
    close_to,
    compare,
    main,
)
from kernel_cookbook.bench.peers import eager_and_compiled
from kernel_cookbook.inputs import ceil_div
from kernel_cookbook.kernel import Kernel, Snippet, card_of, is_hopper
from kernel_cookbook.memory import empty
from kernel_cookbook.ops.expert_layer import Layer, Matrices, Router, checked_layer, checked_router, storage_of
from kernel_cookbook.ops.mxfp4 import BLOCK, MXFP4
from kernel_cookbook.ops.quantized_weight import QuantizedWeight

import torch
from torch import Tensor

quantized, gates = book.quantized_weights, book.rope_and_gates

THREADS = 256  # in a block of the small kernels


# ---- Reference: the router, the formats and the layer in float64 --------------------------------------------
# MXFP4 [4] stores two weights in a byte, the first in the low half. Each is a tiny float, with a sign, two bits of
# exponent and one of fraction. A block of 32 shares a byte s, which scales it by 2^(s - 127), or is 255 for NaN.

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def reference_expert(w: Matrices, e: int, N: int) -> Tensor:
    """The matrix of expert e, which has N rows, as it is stored."""
    if isinstance(w, Tensor):
        return w[e].double()
    if isinstance(w, QuantizedWeight):
        rows = slice(e * N, (e + 1) * N)
        return quantized.reference_weight(w._replace(values=w.values[rows], scales=w.scales[rows]))
    q = torch.stack([w.blocks[e] & 15, w.blocks[e] >> 4], -1).flatten(2)
    scales = (w.scales[e].double() - 127).exp2().masked_fill(w.scales[e] == 255, math.nan)
    return (scales.new_tensor(E2M1)[q.long()] * scales[..., None]).flatten(1)


def reference_route(r: Router, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
    z = r.logits.to(dtype) if r.bias is None else r.logits.to(dtype) + r.bias
    s = z.sigmoid() if r.sigmoid else z.softmax(1)
    c = s if r.correction is None else s + r.correction
    if r.kept_groups < r.groups:
        c = c.unflatten(1, (r.groups, -1))
        dropped = c.topk(2).values.sum(2).topk(r.groups - r.kept_groups, largest=False).indices
        c = c.scatter(1, dropped[..., None].expand(-1, -1, c.shape[2]), -math.inf).flatten(1)
    ids = c.topk(r.k).indices
    w = s.gather(1, ids)
    return ids, r.scale * (w / (w.sum(1, keepdim=True) + 1e-20) if r.normalize else w)


def gate_in_torch(a: Layer, gate: Tensor, up: Tensor) -> Tensor:
    if a.activation != "gpt_oss":
        return gates.ACTIVATIONS[a.activation](gate) * up
    gate = gate.clamp(max=a.limit)
    return gate * (a.alpha * gate).sigmoid() * (up.clamp(-a.limit, a.limit) + 1)


def reference(a: Layer) -> Tensor:
    """A loop over the experts, each of which picks out its own tokens."""
    E, H, I = a.sizes
    out = torch.zeros_like(a.x, dtype=torch.float64) if a.shared is None else a.shared.double()
    if a.shared_gate is not None:
        out *= a.shared_gate.double().sigmoid().view(-1, 1)
    for e in a.ids[(a.ids >= 0) & (a.ids < E)].unique().tolist():
        t, j = torch.where(a.ids == e)
        both = a.x[t].double() @ reference_expert(a.gate_up, e, 2 * I).T
        both += 0 if a.gate_up_bias is None else a.gate_up_bias[e]
        y = gate_in_torch(a, *both.chunk(2, 1)) @ reference_expert(a.down, e, H).T
        y += 0 if a.down_bias is None else a.down_bias[e]
        out.index_add_(0, t, y * a.weights[t, j, None])
    return out.masked_fill(((a.ids < 0) | (a.ids >= E)).any(1, keepdim=True), math.nan)


# ---- The router ---------------------------------------------------------------------------------------------
# A token's scores fit in the registers of one warp, and k is small. So we take the maximum k times.

ROUTE = Kernel(r"""
// A score and its index in one integer. The larger score has the larger key, and in a tie the lower index has.
// A NaN wins, so that it reaches the weights. No key is 0, which stands for "not a candidate".
__device__ u64 key_of(float score, int index) {
    u32 bits = __float_as_uint(score == score ? score + 0.0f : INFINITY);  // the sum turns -0 into +0
    return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | u32(~index);
}

__device__ float score_in(u64 key) {
    u32 bits = key >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

// The largest of the warp's keys that is less than `bound`.
template <int COUNT>
__device__ u64 best_below(u64 bound, const u64 (&keys)[COUNT]) {
    u64 best = 0;
    for (u64 key : keys) {
        best = max(best, key < bound ? key : 0);
    }
    return warp_max(best);
}

// Clears the keys of all experts outside the `kept` best groups. Lane g holds the score of group g.
__device__ void keep_best_groups(u64 (&keys)[OWN], int kept) {
    u64 of_group[1] = {};
    for (int g = 0; g < GROUPS; g++) {
        u64 members[OWN];
        for (int i = 0; i < OWN; i++) {
            members[i] = (i * WARP_SIZE + lane_id()) / (E / GROUPS) == g ? keys[i] : 0;
        }
        u64 first = best_below(~0ull, members);
        u64 second = best_below(first, members);
        of_group[0] = lane_id() == g ? key_of(score_in(first) + score_in(second), g) : of_group[0];
    }
    u64 last = ~0ull;
    for (int round = 0; round < kept; round++) {
        last = best_below(last, of_group);
    }
    for (int i = 0; i < OWN; i++) {
        u64 own_group = __shfl_sync(ALL_LANES, of_group[0], (i * WARP_SIZE + lane_id()) / (E / GROUPS));
        keys[i] = own_group >= last ? keys[i] : 0;
    }
}

// A warp for each token. A lane owns the experts lane, lane + 32, and so on.
extern "C" __global__ void route(const float* logits, const float* bias, const float* correction, int* ids,
                                 float* weights, int tokens, int k, int kept_groups, float scale) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    i64 t = i64(blockIdx.x) * (blockDim.x / WARP_SIZE) + uniform_warp_id();
    if (t >= tokens) {
        return;
    }
    float s[OWN];
    u64 keys[OWN];
    for (int i = 0; i < OWN; i++) {
        int e = i * WARP_SIZE + lane_id();
        float z = e < E ? logits[t * E + e] + (bias ? bias[e] : 0.0f) : -INFINITY;
        s[i] = SIGMOID ? 1.0f / (1.0f + expf(-z)) : z;  // a softmax keeps the order, so it can wait
        keys[i] = e < E ? key_of(s[i] + (correction ? correction[e] : 0.0f), e) : 0;
    }
    if constexpr (GROUPS > 1) {
        keep_best_groups(keys, kept_groups);
    }

    int place[OWN] = {};  // among the chosen, counted from 1
    u64 best = ~0ull;
    float largest = 0.0f;
    for (int j = 1; j <= k; j++) {
        best = best_below(best, keys);
        largest = j == 1 ? score_in(best) : largest;
        for (int i = 0; i < OWN; i++) {
            place[i] = keys[i] == best ? j : place[i];
        }
    }

    float total = 0.0f;
    for (int i = 0; i < OWN; i++) {
        s[i] = SIGMOID ? s[i] : expf(s[i] - largest);
        total += place[i] || !NORMALIZE ? s[i] : 0.0f;
    }
    total = SIGMOID && !NORMALIZE ? 1.0f : warp_sum(total) + 1e-20f;  // sigmoids can all be 0
    for (int i = 0; i < OWN; i++) {
        if (place[i]) {
            ids[t * k + place[i] - 1] = i * WARP_SIZE + lane_id();
            weights[t * k + place[i] - 1] = s[i] / total * scale;
        }
    }
}
""")


def choose(r: Router) -> tuple[Tensor, Tensor]:
    (T, E), device = r.logits.shape, r.logits.device
    ids, weights = empty((T, r.k), torch.int32, device), empty((T, r.k), torch.float32, device)
    arguments = r.logits, r.bias, r.correction, ids, weights, T, r.k, r.kept_groups, r.scale
    defines = {"E": E, "OWN": ceil_div(E, 32), "SIGMOID": r.sigmoid, "NORMALIZE": r.normalize}
    defines["GROUPS"] = r.groups if r.kept_groups < r.groups else 1
    ROUTE(ceil_div(T, 4), 4 * 32, arguments, early=True, **defines)
    return ids, weights


# ---- What all rungs share: one product for both matrices, and the sum over a token's experts ----------------
# Each rung is one kernel, launched twice. It takes an expert's matrix as two halves, and a thread always finishes
# rows n and middle + n together. In the first launch (GATED), those are the gate and the up of one element of h.
# In the second, they are simply two elements of y. Every kernel may start early, as recipe 14 explains.

PRODUCT = Snippet(
    r"""
struct Problem {
    int E, N, K;            // the matrices
    int middle;             // the first row of the second half
    int share;              // the pairs that share a row of x: k in the first product, and 1 in the second
    int row_bytes, groups;  // of a row of weights
    float limit, alpha;     // of gpt-oss's activation
};

// Counts through the rows of all experts. Past an expert's end we repeat its last row, whose sum is not stored.
__device__ i64 row_of(int expert, int side, int n, Problem p) {
    return i64(expert) * p.N + min(side * p.middle + n, p.N - 1);
}

__device__ float bias_of(const BIAS* bias, int expert, int side, int n, Problem p) {
    return bias ? float(bias[row_of(expert, side, n, p)]) : 0.0f;
}

__device__ float gated(float gate, float up, Problem p) {
#if CLAMPED
    gate = gate > p.limit ? p.limit : gate;  // unlike min and max, comparisons keep a NaN
    up = fabsf(up) > p.limit ? copysignf(p.limit, up) : up;
    return times_sigmoid(gate, p.alpha * gate) * (up + 1.0f);
#else
    return activation(gate) * up;
#endif
}

// Stores what the sums of rows n and middle + n contribute to row `target` of y.
__device__ void finish(OUT* y, i64 target, int n, float first, float second, Problem p) {
    if (n >= p.middle) {
        return;
    }
#if GATED
    y[target * p.middle + n] = OUT(gated(first, second, p));
#else
    if (n < p.N) {
        y[target * p.N + n] = OUT(first);
    }
    if (p.middle + n < p.N) {
        y[target * p.N + p.middle + n] = OUT(second);
    }
#endif
}

// In every format, a weight is the scale of its group times a level. Unpacked weights are their own levels.
__device__ float scale_of(SCALE stored) {
#if MX
    return stored == 255 ? 0.0f * INFINITY : __uint_as_float(stored ? u32(stored) << 23 : 1u << 22);
#else
    return W_BITS > 8 ? 1.0f : pure_scale<W_BITS>(stored);
#endif
}

__device__ SCALE stored_scale(const SCALE* scales, i64 row, u32 k, Problem p) {
    return W_BITS > 8 ? SCALE() : scales[row * p.groups + min(k / GROUP, p.groups - 1)];
}
""",
    uses=[gates.ACTIVATION, quantized.UNPACK],
)

COMBINE = Kernel(r"""
template <class E>
struct alignas(SPAN * sizeof(E) < 16 ? SPAN * sizeof(E) : 16) Span {
    E at[SPAN];
};

// A thread for each SPAN neighbouring elements of `out`. Atomic additions in the second product would save this
// kernel, but their order, and so the last bits of the sum, would differ from run to run.
extern "C" __global__ void combine(const T* y, const ID* ids, const WEIGHT* weights, const float* shared,
                                   const float* shared_gate, OUT* out, int E, int H, int k) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    i64 t = blockIdx.x;
    int c = (blockIdx.y * blockDim.x + threadIdx.x) * SPAN;
    if (c >= H) {
        return;
    }
    Span<float> sums = shared ? *reinterpret_cast<const Span<float>*>(shared + t * H + c) : Span<float>{};
    for (float& sum : sums.at) {
        sum *= shared_gate ? 1.0f / (1.0f + expf(-shared_gate[t])) : 1.0f;
    }
#pragma unroll 4
    for (i64 pair = t * k; pair < (t + 1) * k; pair++) {
        float weight = weights[pair];
        weight = u64(ids[pair]) < E ? weight : 0.0f * INFINITY;  // nobody computed the y of a bad id
        Span<T> result = *reinterpret_cast<const Span<T>*>(y + pair * H + c);
        for (int i = 0; i < SPAN; i++) {
            sums.at[i] += weight * result.at[i];
        }
    }
    Span<OUT> rounded;
    for (int i = 0; i < SPAN; i++) {
        rounded.at[i] = OUT(sums.at[i]);
    }
    *reinterpret_cast<Span<OUT>*>(out + t * H + c) = rounded;
}
""")


class Product:
    """One of a layer's two products, from x to a new y that has a row for each pair."""

    def __init__(self, a: Layer, x: Tensor, first: bool, gated: bool = False) -> None:
        (E, H, I), pairs = a.sizes, a.ids.numel()
        w, bias, N, K = (a.gate_up, a.gate_up_bias, 2 * I, H) if first else (a.down, a.down_bias, H, I)
        self.values, scales, self.bits, group = storage_of(w)
        self.middle = I if gated else 8 * ceil_div(N, 16)
        y = empty((pairs, I if gated else N), torch.float32 if first and not gated else x.dtype, x.device)
        share, self.row_bytes = a.ids.shape[1] if first else 1, self.values.nbytes // (E * N)
        problem = E, N, K, self.middle, share, self.row_bytes, ceil_div(K, group), a.limit, a.alpha
        self.y, self.arguments = y, (x, self.values, scales, bias, y, problem)
        self.defines: dict[str, Any] = {"T": x.dtype, "OUT": y.dtype, "W_BITS": self.bits, "GROUP": group}
        self.defines |= {"MX": isinstance(w, MXFP4), "IS_FLOAT": isinstance(w, QuantizedWeight) and w.is_float}
        self.defines |= {"SCALE": torch.uint8 if isinstance(w, MXFP4) else torch.float32}
        self.defines |= {"BIAS": torch.float32 if bias is None else bias.dtype, "GATED": gated}
        self.defines |= activation_defines(a.activation if gated else "silu")

    def launch(self, kernel: Kernel, grid: Any, threads: int, *more: object, **options: Any) -> Tensor:
        kernel(grid, threads, (*self.arguments, *more), early=True, **self.defines, **options)
        return self.y


def activation_defines(name: str) -> dict[str, Any]:
    return {"CLAMPED": name == "gpt_oss", "KIND": gates.kind_of("silu" if name == "gpt_oss" else name)}


def combine(a: Layer, y: Tensor) -> Tensor:
    (E, H, _), (T, k) = a.sizes, a.ids.shape
    out, span = empty((T, H), a.out_dtype or y.dtype, y.device), 1 if H % 8 else 8
    arguments = y, a.ids, a.weights, a.shared, a.shared_gate, out, E, H, k
    types = {"T": y.dtype, "OUT": out.dtype, "ID": a.ids.dtype, "WEIGHT": a.weights.dtype}
    COMBINE((T, ceil_div(H, 128 * span)), 128, arguments, early=True, SPAN=span, **types)
    return out


def pair_by_pair(a: Layer, kernel: Kernel, columns: int, warps: int, **defines: Any) -> Tensor:
    """Runs the layer with a kernel in which a warp takes one pair, and `columns` values of n."""
    rows = a.x
    for first in (True, False):
        product = Product(a, rows, first, gated=first)
        grid = a.ids.numel(), ceil_div(product.middle, columns * warps)
        rows = product.launch(kernel, grid, 32 * warps, a.ids, ID=a.ids.dtype, **defines)
    return combine(a, rows)


# ---- Rung 1: naive ------------------------------------------------------------------------------------------
# The formula as it stands: each pair looks up its expert, and multiplies one row by that expert's matrices.

NAIVE = Kernel(
    r"""
__device__ float weight_at(const void* values, const SCALE* scales, i64 row, int k, Problem p) {
    const u8* bytes = static_cast<const u8*>(values) + row * p.row_bytes;
    SCALE stored = stored_scale(scales, row, k, p);
#if MX
    const float MAGNITUDES[8] = {0.0f, 0.5f, 1.0f, 1.5f, 2.0f, 3.0f, 4.0f, 6.0f};
    int q = bytes[k / 2] >> k % 2 * 4;
    return scale_of(stored) * MAGNITUDES[q & 7] * (q & 8 ? -1.0f : 1.0f);
#elif W_BITS <= 8
    u32 word = reinterpret_cast<const u32*>(bytes)[k / (32 / W_BITS)];
    return scale_of(stored) * level<W_BITS, IS_FLOAT>(word, k % (32 / W_BITS), stored);
#else
    return reinterpret_cast<const T*>(bytes)[k];
#endif
}

// A warp for each pair and each n. Its lanes lie along K.
extern "C" __global__ void naive(const T* x, const void* values, const SCALE* scales, const BIAS* bias, OUT* y,
                                 Problem p, const ID* ids) {
    wait_for_earlier_kernels();
    i64 pair = blockIdx.x;
    int n = blockIdx.y * (blockDim.x / WARP_SIZE) + warp_id();
    ID expert = ids[pair];
    if (u64(expert) >= p.E) {
        return;
    }
    x += pair / p.share * p.K;
    float sums[2] = {};
    for (int side = 0; side < 2; side++) {
        for (int k = lane_id(); k < p.K; k += WARP_SIZE) {
            sums[side] += x[k] * weight_at(values, scales, row_of(expert, side, n, p), k, p);
        }
        sums[side] = warp_sum(sums[side]) + bias_of(bias, expert, side, n, p);
    }
    if (lane_id() == 0) {
        finish(y, pair, n, sums[0], sums[1], p);
    }
}
""",
    uses=[PRODUCT],
)


def naive(a: Layer) -> Tensor:
    return pair_by_pair(a, NAIVE, columns=1, warps=8)


# ---- Rung 2: chunks, and MXFP4 without a table --------------------------------------------------------------
# Rung 1 has too few bytes on their way to keep the memory busy. Here a lane loads 16 bytes from each of several
# rows before it uses any. This is the best rung for a few tokens, which rarely share an expert: it needs no sort.
#
# Packed weights arrive faster than a table can decode them. But the four bits of an MXFP4 weight are a float
# already, and need only be moved to their places in a larger one. Its exponent then has the wrong bias, which
# one multiplication corrects. That also holds for 0.5, which is a subnormal number in both formats:
#
#      e2m1   s e e m                     fp32   s 0 0 0 0 0 0 e e m 0 0 ... 0      times 2^(127 - 1)

LEVELS = Snippet(
    r"""
constexpr int SPAN = 8;  // neighbouring weights, which fill W_BITS bytes

// The level of weight i of those that start at `words`. i must be a constant.
__device__ float level_of(const u32* words, int i, SCALE stored) {
    u32 word = words[i / (32 / W_BITS)];
    i %= 32 / W_BITS;
#if MX
    return __uint_as_float(int(word << (28 - 4 * i)) >> 6 & 0x81c00000) * 0x1p126f;
#elif W_BITS <= 8
    return level<W_BITS, IS_FLOAT>(word, i, stored);
#else
    return unpack<T>(word, i);
#endif
}
""",
    uses=[PRODUCT],
)

CHUNKS = Kernel(
    r"""
constexpr int CHUNK = 128 / W_BITS;  // weights in 16 bytes
constexpr int ROWS = 2 * COLUMNS;  // of a warp: COLUMNS from the first half, and then as many from the second

extern "C" __global__ void __launch_bounds__(4 * WARP_SIZE)
chunks(const T* x, const void* values, const SCALE* scales, const BIAS* bias, OUT* y, Problem p, const ID* ids) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    u32 pair = blockIdx.x;
    int n = (blockIdx.y * 4 + warp_id()) * COLUMNS;
    ID expert = ids[pair];
    if (u64(expert) >= p.E) {
        return;
    }
    x += i64(pair / p.share) * p.K;
    float offset = bias_of(bias, expert, lane_id() / COLUMNS % 2, n + lane_id() % COLUMNS, p);

    float sums[ROWS] = {};
    for (int start = lane_id() * CHUNK; start < p.K; start += AHEAD * WARP_SIZE * CHUNK) {
        uint4 chunk[AHEAD][ROWS] = {};
        SCALE stored[AHEAD][ROWS] = {};
#pragma unroll
        for (int step = 0; step < AHEAD; step++) {
            int k = start + step * WARP_SIZE * CHUNK;
            for (int r = 0; r < ROWS && k < p.K; r++) {
                i64 row = row_of(expert, r / COLUMNS, n + r % COLUMNS, p);
                const uint4* from = static_cast<const uint4*>(values) + row * (p.row_bytes / 16);
                chunk[step][r] = __ldcs(from + k / CHUNK);
                stored[step][r] = stored_scale(scales, row, k, p);
            }
        }
#pragma unroll
        for (int step = 0; step < AHEAD; step++) {
            int k = start + step * WARP_SIZE * CHUNK;
            float unscaled[ROWS] = {};
#pragma unroll
            for (int i = 0; i < CHUNK; i += Vec<T>::SIZE) {
                Vec<T> inputs = k + i < p.K ? Vec<T>::load(x + k + i) : Vec<T>{};
#pragma unroll
                for (int j = 0; j < Vec<T>::SIZE; j++) {
                    for (int r = 0; r < ROWS; r++) {
                        unscaled[r] += inputs[j] * level_of(&chunk[step][r].x, i + j, stored[step][r]);
                    }
                }
            }
            for (int r = 0; r < ROWS; r++) {
                sums[r] += scale_of(stored[step][r]) * unscaled[r];
            }
        }
    }
    float sum = warp_sum_rows(sums) + offset;  // of row lane % ROWS
    float second = __shfl_xor_sync(ALL_LANES, sum, COLUMNS);
    if (lane_id() < COLUMNS) {
        finish(y, pair, n + lane_id(), sum, second, p);
    }
}
""",
    uses=[LEVELS],
)


def why_not_chunks(a: Layer) -> str | None:
    if a.sizes[1] % 8 or a.sizes[2] % 8:
        return "needs H and I to be multiples of 8"
    return "needs groups of a multiple of 32" if any(storage_of(w)[3] % 32 for w in (a.gate_up, a.down)) else None


def chunks(a: Layer) -> Tensor:
    if reason := why_not_chunks(a):
        raise Unsupported(reason)
    ahead = 2 if isinstance(a.gate_up, Tensor) else 1  # unpacking needs the registers
    return pair_by_pair(a, CHUNKS, columns=2, warps=4, COLUMNS=2, AHEAD=ahead)


# ---- Rungs 3 to 5: sort the pairs, and multiply them in tiles -----------------------------------------------
# Rung 3. Rung 2 reads an expert again for each of its pairs. After a sort, an expert's pairs are neighbours, and
# form a matrix for the tensor cores. This rung copies their rows of x together, and loops over the experts.
#
# Rung 4. One expert has too few tiles to fill the card, and the loop costs 2 E launches. So one launch takes the
# tiles of all experts: a *grouped* product. The host does not know their number, and launches for the worst case.
#
# Rung 5. The copy of x is k times as large as x, and the gate and up results make a round trip through memory.
# But cp.async can fetch each row from wherever it is, and the activation can be applied before the store.
#
# As in recipe 13, the weights are the first operand, so the tokens lie along the side of the mma that is only 8.

SORT = Kernel(r"""
// A counting sort. Each block counts all the pairs, which is cheaper than a second kernel, and places its own
// share. Bad ids count as expert E, which gets no tiles. The order within an expert is left to the atomics: it
// changes which tile computes a pair, but not a bit of the result.
extern "C" __global__ void __launch_bounds__(1024)
sort(const ID* ids, int* order, int4* tiles, int* first_tiles, int pairs, int E, int BM) {
    extern __shared__ int counts[];
    int* places = counts + E + 1;  // where this block's next pair of each expert goes
    for (int e = threadIdx.x; e < 2 * (E + 1); e += blockDim.x) {
        counts[e] = 0;
    }
    wait_for_earlier_kernels();
    let_later_kernels_start();
    __syncthreads();  // the counts are zero
    int start = i64(pairs) * blockIdx.x / gridDim.x;
    int end = i64(pairs) * (blockIdx.x + 1) / gridDim.x;
    for (int first = threadIdx.x; first < pairs; first += AHEAD * blockDim.x) {
        int experts[AHEAD];
        for (int i = 0; i < AHEAD; i++) {
            experts[i] = min(u64(ids[min(first + i * blockDim.x, pairs - 1)]), u64(E));
        }
        for (int i = 0, pair = first; i < AHEAD; i++, pair += blockDim.x) {
            if (pair < pairs) {
                atomicAdd((pair < start ? places : counts) + experts[i], 1);
            }
        }
    }
    __syncthreads();  // every pair is counted: in `places` if it comes before this block's, else in `counts`

    // The first warp turns the counts into running sums, 32 experts at a time.
    int2 carried = {};
    for (int e = lane_id(); warp_id() == 0 && e - lane_id() <= E; e += WARP_SIZE) {
        int count = e <= E ? counts[e] + places[e] : 0;
        int own_tiles = e < E ? ceil_div(count, BM) : 0;
        int2 sums = {count, own_tiles};
        for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
            int2 left = {__shfl_up_sync(ALL_LANES, sums.x, distance), __shfl_up_sync(ALL_LANES, sums.y, distance)};
            sums = lane_id() >= distance ? int2{sums.x + left.x, sums.y + left.y} : sums;
        }
        int first_pair = carried.x + sums.x - count;
        int first_tile = carried.y + sums.y - own_tiles;
        carried.x += __shfl_sync(ALL_LANES, sums.x, WARP_SIZE - 1);
        carried.y += __shfl_sync(ALL_LANES, sums.y, WARP_SIZE - 1);
        if (e <= E) {
            places[e] += first_pair;
        }
        if (e <= E && blockIdx.x == 0) {
            first_tiles[e] = first_tile;
        }
        // An expert's tiles are nearly equal, so that none reads all its weights for just a few pairs.
        int size = ceil_div(ceil_div(count, max(own_tiles, 1)), 16) * 16;
        for (int i = blockIdx.x; i < own_tiles; i += gridDim.x) {
            tiles[first_tile + i] = {e, first_pair + i * size, min(size, count - i * size), 0};
        }
    }
    __syncthreads();  // the places are known
    for (int pair = start + threadIdx.x; pair < end; pair += blockDim.x) {
        order[atomicAdd(&places[min(u64(ids[pair]), u64(E))], 1)] = pair;
    }
}
""")

TILES = Snippet(
    r"""
// Up to BM sorted pairs of one expert, and BN values of n. Neighbouring tiles share their pairs.
struct Tile {
    int expert, first, rows, n;

    __device__ Tile(const int4* tiles, int index, int across) {
        int4 listed = tiles[index / across];
        expert = listed.x;
        first = listed.y;
        rows = listed.z;
        n = index % across * BN;
    }
    // The row of x for one of the tile's rows. Past the end we repeat the last one, whose sums are not stored.
    __device__ int source_of(int row, const int* gather, Problem p) const {
        int place = first + min(row, rows - 1);
        return gather ? gather[place] / p.share : place;
    }
    __device__ int target_of(int row, const int* scatter) const {
        int place = first + min(row, rows - 1);
        return scatter ? scatter[place] : place;
    }
};
""",
    uses=[PRODUCT],
)

GROUPED = Kernel(
    r"""
constexpr int THREADS = BN / 16 * WARP_SIZE;  // a warp takes 16 rows of each half
constexpr int STEP = 4 * SPAN;                // of k: one span for each lane of a quad
constexpr int STRETCH = GROUP % BK ? STEP : BK;  // of k, within one group

struct alignas(W_BITS < 16 ? W_BITS : 16) Weights {
    u32 words[W_BITS / 4];
};

struct alignas(16) Inputs {
    T at[SPAN];
};

// A warp reads eight whole rows of a step at once. The spare row spreads the copies over the banks.
struct Stage {
    Weights weights[BK / STEP][2 * BN + 1][4];
    Inputs inputs[BK / STEP][BM + 1][4];
};

// Starts to copy the slab from k on. `address(i, row)` is the start of the i-th row that this thread copies.
template <class Span, int ROWS, class Address>
__device__ void fill(Span (&to)[BK / STEP][ROWS][4], int k, int row_bytes, Address address) {
    constexpr int ACROSS = BK / SPAN * sizeof(Span) / 16;  // chunks in a row of the slab
    constexpr int STEP_BYTES = 4 * sizeof(Span);
    int byte = threadIdx.x % ACROSS * 16;
    int from = k / SPAN * sizeof(Span) + byte;
#pragma unroll
    for (int i = 0; i < (ROWS - 1) * ACROSS / THREADS; i++) {
        int row = (i * THREADS + threadIdx.x) / ACROSS;
        u8* step = reinterpret_cast<u8*>(to[byte / STEP_BYTES][row]);
        cp_async(step + byte % STEP_BYTES, address(i, row) + from, from < row_bytes);
    }
}

// A lane has four rows of weights: r = 0 and 1 in the first half, and 2 and 3 in the second.
#if TENSOR_CORES
using Sums = float[2][BM / 8][4];  // [half][octet of tokens], as tensor_core.cuh draws them

// An mma expects a lane to hold other k than a span's. Any will do, as long as both operands hold the same ones.
__device__ void multiply(Sums& sums, const Weights (&w)[4], const SCALE (&stored)[4], const Inputs (*x)[4]) {
    u32 A[2][2][4];  // [half][the first four weights of the span, or the last four]
#pragma unroll
    for (int r = 0; r < 4; r++) {
        for (int k = 0; k < SPAN; k += 2) {
            u32 pair = pack2<T>(level_of(w[r].words, k, stored[r]), level_of(w[r].words, k + 1, stored[r]));
            A[r / 2][k / 4][k % 4 + r % 2] = W_BITS == 16 ? w[r].words[k * W_BITS / 32] : pair;
        }
    }
#pragma unroll
    for (int octet = 0; octet < BM / 8; octet++) {
        Vec<T> B = Vec<T>::load(x[8 * octet + lane_id() / 4][lane_id() % 4].at);
        for (int i = 0; i < 4; i++) {
            mma<T>(sums[i % 2][octet], A[i % 2][i / 2], B.word[i / 2 * 2], B.word[i / 2 * 2 + 1]);
        }
    }
}

// The sum of the lane's row r and the i-th of its tokens.
__device__ float& sum_at(Sums& sums, int r, int i) {
    return sums[r / 2][i / 2][r % 2 * 2 + i % 2];
}
#else
using Sums = float[4][BM];  // without tensor cores, a lane multiplies its own spans by those of every token

__device__ void multiply(Sums& sums, const Weights (&w)[4], const SCALE (&stored)[4], const Inputs (*x)[4]) {
#pragma unroll
    for (int m = 0; m < BM; m++) {
        Inputs inputs = x[m][lane_id() % 4];
#pragma unroll
        for (int i = 0; i < 4 * SPAN; i++) {
            sums[i % 4][m] += inputs.at[i / 4] * level_of(w[i % 4].words, i / 4, stored[i % 4]);
        }
    }
}

__device__ float& sum_at(Sums& sums, int r, int i) {
    return sums[r][i];
}
#endif

constexpr int TOKENS = sizeof(Sums) / sizeof(float) / 4;  // for which a lane has sums

// Takes the tiles of `experts` experts, of which the first has the tiles from first_tiles[0] on.
extern "C" __global__ void __launch_bounds__(THREADS)
grouped(const T* x, const void* values, const SCALE* scales, const BIAS* bias, OUT* y, Problem p,
        const int4* tiles, const int* first_tiles, int experts, const int* gather, const int* scatter) {
    extern __shared__ __align__(16) Stage stages[];
    wait_for_earlier_kernels();
    int across = ceil_div(p.middle, BN);
    int own = 16 * warp_id() + lane_id() / 4;  // this lane's first row of weights, within the tile
    int end = first_tiles[experts] * across;
    for (int index = first_tiles[0] * across + blockIdx.x; index < end; index += gridDim.x) {
        Tile tile(tiles, index, across);
        constexpr int ACROSS = BK * sizeof(T) / 16;
        int sources[BM * ACROSS / THREADS];
        for (int i = 0; i < BM * ACROSS / THREADS; i++) {
            sources[i] = tile.source_of((i * THREADS + threadIdx.x) / ACROSS, gather, p);
        }
        auto input_row = [&](int i, int) { return reinterpret_cast<const u8*>(x + i64(sources[i]) * p.K); };
        auto weight_row = [&](int, int row) {
            i64 start = row_of(tile.expert, row / BN, tile.n + row % BN, p) * p.row_bytes;
            return static_cast<const u8*>(values) + start;
        };

        Sums sums = {};
        for (int slab = 1 - STAGES; slab < ceil_div(p.K, BK); slab++) {
            SCALE stored[BK / STRETCH][4];
            for (int i = 0; i < BK / STRETCH * 4; i++) {
                i64 row = row_of(tile.expert, i % 4 / 2, tile.n + own + i % 2 * 8, p);
                stored[i / 4][i % 4] = stored_scale(scales, row, max(slab, 0) * BK + i / 4 * STRETCH, p);
            }
            cp_async_wait<STAGES - 2>();
            __syncthreads();  // this slab has arrived, and all warps are done with the stage that is filled next
            if (int ahead = slab + STAGES - 1; ahead * BK < p.K) {
                fill(stages[ahead % STAGES].weights, ahead * BK, p.row_bytes, weight_row);
                fill(stages[ahead % STAGES].inputs, ahead * BK, p.K * sizeof(T), input_row);
            }
            cp_async_commit();
            if (slab < 0) {
                continue;
            }
            const Stage& stage = stages[slab % STAGES];
#pragma unroll
            for (int s = 0; s < BK / STRETCH; s++) {
                Sums unscaled = {};  // as in recipe 13, the sums are scaled, so that no weight is rounded
#pragma unroll
                for (int step = s * STRETCH / STEP; step < (s + 1) * STRETCH / STEP; step++) {
                    Weights w[4];
                    for (int r = 0; r < 4; r++) {
                        w[r] = stage.weights[step][r / 2 * BN + own + r % 2 * 8][lane_id() % 4];
                    }
                    multiply(W_BITS > 8 ? sums : unscaled, w, stored[s], stage.inputs[step]);
                }
#pragma unroll
                for (int i = 0; i < 4 * TOKENS && W_BITS <= 8; i++) {
                    sum_at(sums, i % 4, i / 4) += scale_of(stored[s][i % 4]) * sum_at(unscaled, i % 4, i / 4);
                }
            }
        }

        // Without tensor cores, the four lanes of a quad still have to add their sums.
#pragma unroll
        for (int i = 0; i < 2 * TOKENS; i++) {
            int n = tile.n + own + i % 2 * 8;
            float both[2];
            for (int side = 0; side < 2; side++) {
                float sum = sum_at(sums, 2 * side + i % 2, i / 2);
                both[side] = (TENSOR_CORES ? sum : warp_sum<4>(sum)) + bias_of(bias, tile.expert, side, n, p);
            }
            int row = TENSOR_CORES ? i / 4 * 8 + 2 * (lane_id() % 4) + i / 2 % 2 : i / 2;
            if (row < tile.rows && (TENSOR_CORES || lane_id() % 4 == 0)) {
                finish(y, tile.target_of(row, scatter), n, both[0], both[1], p);
            }
        }
    }
}
""",
    uses=[TILES, LEVELS],
)

GATHER = Kernel(r"""
// A block for each sorted pair.
extern "C" __global__ void gather(const T* x, const int* order, T* rows, int H, int k) {
    i64 token = order[blockIdx.x] / k;
    for (int c = threadIdx.x * Vec<T>::SIZE; c < H; c += blockDim.x * Vec<T>::SIZE) {
        Vec<T>::load(x + token * H + c).store(rows + i64(blockIdx.x) * H + c);
    }
}
""")

ACTIVATE = Kernel(
    r"""
extern "C" __global__ void activate(const float* both, T* h, Problem p) {
    i64 row = i64(blockIdx.x) * p.N;
    for (int n = threadIdx.x; n < p.N / 2; n += blockDim.x) {
        h[row / 2 + n] = T(gated(both[row + n], both[row + p.N / 2 + n], p));
    }
}
""",
    uses=[PRODUCT],
)


class Sorted(NamedTuple):
    BM: int  # the most pairs in a tile
    order: Tensor  # the pairs, by expert
    tiles: Tensor  # for each: its expert, its first place in `order`, and its number of pairs
    first_tiles: Tensor  # of each expert, and then the number of tiles


def sort(a: Layer, BM: int) -> Sorted:
    pairs, E = a.ids.numel(), a.sizes[0]
    most_tiles = min(pairs, pairs // BM + E)  # each expert has at most one that is not needed in full
    lists = [empty(shape, torch.int32, a.x.device) for shape in ((pairs,), (most_tiles, 4), (E + 1,))]
    blocks, threads = min(ceil_div(pairs, 2048), 32), 256 if pairs <= 512 else 1024
    SORT(blocks, threads, (a.ids, *lists, pairs, E, BM), shared=8 * (E + 1), early=True, ID=a.ids.dtype, AHEAD=8)
    return Sorted(BM, *lists)


def rows_per_tile(a: Layer) -> int:
    """Enough for nearly every expert under even routing, since a second tile reads the weights again."""
    mean = a.ids.numel() / a.sizes[0]
    busiest = min(mean + 2.5 * math.sqrt(mean), len(a.x))
    if busiest <= 16 or not card_of(a.x.device).has_tensor_cores(a.x.dtype):
        return 16
    return 32 if busiest <= 32 else 64


def grouped_product(
    product: Product, s: Sorted, gather: Tensor | None, scatter: Tensor | None, loop: bool = False
) -> Tensor:
    x, E = product.arguments[0], len(s.first_tiles) - 1
    card, BN, BK = card_of(x.device), 64, {4: 128, 8: 64, 16: 64, 32: 32}[product.bits]
    stage_bytes = (2 * BN + 1) * BK * product.bits // 8 + (s.BM + 1) * BK * x.element_size()
    stages = max(2, min(4, card.shared_limit // (3 * stage_bytes)))  # three blocks per SM, where they fit
    options = {"BM": s.BM, "BN": BN, "BK": BK, "STAGES": stages, "shared": stages * stage_bytes}
    options |= {"TENSOR_CORES": card.has_tensor_cores(x.dtype)}
    experts = 1 if loop else E
    blocks = ceil_div(len(s.tiles) * experts, E) * ceil_div(product.middle, BN)
    for e in range(0, E, experts):
        product.launch(GROUPED, blocks, 2 * BN, s.tiles, s.first_tiles[e:], experts, gather, scatter, **options)
    return product.y


def unfused(a: Layer, loop: bool = False) -> Tensor:
    if reason := why_not_chunks(a):
        raise Unsupported(reason)
    (_, H, I), s, x = a.sizes, sort(a, rows_per_tile(a)), a.x
    rows, h = empty((len(s.order), H), x.dtype, x.device), empty((len(s.order), I), x.dtype, x.device)
    GATHER(len(rows), THREADS, (x, s.order, rows, H, a.ids.shape[1]), T=x.dtype)
    first = Product(a, rows, first=True)
    both = grouped_product(first, s, None, None, loop)
    ACTIVATE(len(h), THREADS, (both, h, first.arguments[-1]), **first.defines | activation_defines(a.activation))
    return combine(a, grouped_product(Product(a, h, first=False), s, None, s.order, loop))


def fused(a: Layer) -> Tensor:
    if reason := why_not_chunks(a):
        raise Unsupported(reason)
    s = sort(a, rows_per_tile(a))
    h = grouped_product(Product(a, a.x, first=True, gated=True), s, s.order, None)
    return combine(a, grouped_product(Product(a, h, first=False), s, None, s.order))


# ---- The recipe's functions ---------------------------------------------------------------------------------


def best_rung(a: Layer) -> Callable[[Layer], Tensor]:
    if why_not_chunks(a):
        return naive
    # While few pairs share an expert, a sort does not pay. It pays sooner if it also saves unpacking.
    if len(a.x) == 1 or a.ids.numel() <= a.sizes[0] // (1 if isinstance(a.gate_up, Tensor) else 2):
        return chunks
    return fused if book.hopper_experts.why_not(a) else book.hopper_experts.fitted


def route(
    logits: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    normalize: bool = True,
    correction: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """int32 ids and fp32 weights [T, k], the best expert first. `Router` describes the arguments."""
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring must be 'softmax' or 'sigmoid', not {scoring!r}")
    options = scoring == "sigmoid", bool(normalize), correction, groups, kept_groups, scale
    return choose(checked_router(Router(logits, k, bias, *options)))


def run_layer(a: Layer) -> Tensor:
    return best_rung(a)(a) if a.ids.numel() else combine(a, a.x)  # with no pairs, its y is never read


def moe(x: Tensor, gate_up: Matrices, down: Matrices, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
    """kc.moe, with all the other fields of `Layer` as options."""
    return run_layer(checked_layer(Layer(x, gate_up, down, ids, weights, **options)))


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def random_matrices(
    E: int,
    N: int,
    K: int,
    dtype: torch.dtype,
    device: torch.device,
    bits: int = 0,
    group: int = 128,
    mx: bool = False,
) -> Matrices:
    if mx:
        blocks = torch.randint(256, (E, N, K // BLOCK, BLOCK // 2), dtype=torch.uint8, device=device)
        typical = 127 - round(math.log2(3 * math.sqrt(K)))
        return MXFP4(
            blocks, torch.randint(typical - 1, typical + 2, blocks.shape[:3], dtype=torch.uint8, device=device)
        )
    w = torch.randn(E, N, K, dtype=dtype, device=device).mul_(K**-0.5)
    return quantized.quantize_weight(w.flatten(0, 1), bits=bits, group_size=group) if bits else w


def inputs(
    dtype: torch.dtype,
    device: torch.device,
    T: int,
    H: int,
    I: int,
    E: int,
    k: int,
    gpt_oss: bool = False,
    bits: int = 0,
    group: int = 128,
    mx: bool = False,
) -> tuple[Layer]:
    """Every expert is as likely as any other. The weights are in `dtype`, unless `bits` or `mx` packs them."""
    gate_up, down = (random_matrices(E, N, K, dtype, device, bits, group, mx) for N, K in ((2 * I, H), (H, I)))
    ids, weights = reference_route(Router(torch.randn(T, E, device=device), k), torch.float32)
    a = Layer(torch.randn(T, H, dtype=dtype, device=device), gate_up, down, ids, weights)
    if gpt_oss:
        biases = torch.randn(E, 2 * I, device=device), torch.randn(E, H, device=device)
        a = a._replace(activation="gpt_oss", gate_up_bias=biases[0], down_bias=biases[1], limit=1.5)
    return (a,)


def work(a: Layer) -> Work:
    E, H, I = a.sizes
    operations = 6 * a.ids.numel() * H * I
    touched = len(a.ids.unique()) / E * (a.gate_up.nbytes + a.down.nbytes) + 2 * a.x.nbytes
    return Work(operations, "TFLOP/s") if operations > 200 * touched else Work(touched, "GB/s", operations)


def grouped_mm(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """A sort, two grouped products, and the glue between them."""
    experts, order = ids.flatten().sort()
    all_experts = torch.arange(len(down), dtype=ids.dtype, device=x.device)
    ends = torch.searchsorted(experts, all_experts, right=True, out_int32=True)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs=ends).chunk(2, 1)
    y = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, offs=ends)
    return (y[places.view(ids.shape)] * weights[..., None]).sum(1).to(y.dtype)


def prepare_in_torch(peer: Peer, a: Layer) -> Callable[[], Tensor]:
    if not (isinstance(a.gate_up, Tensor) and isinstance(a.down, Tensor)) or a.activation != "silu":
        raise Unsupported("is timed on plain experts only")
    if a.x.dtype != torch.bfloat16 or not is_hopper(a.x.device) or not hasattr(torch, "_grouped_mm"):
        raise Unsupported("needs bf16, an H100 and torch 2.8")
    return peer.prepare(a.x, a.gate_up, a.down, a.ids, a.weights)


def unpacked_in_torch(a: Layer) -> Callable[[], Tensor]:
    """A yardstick: plain experts of the same shape, with the same routing."""
    E, H, I = a.sizes
    gate_up, down = (random_matrices(E, N, K, a.x.dtype, a.x.device) for N, K in ((2 * I, H), (H, I)))
    return PEERS[0].prepare(Layer(a.x, gate_up, down, a.ids, a.weights))


def router_inputs(
    dtype: torch.dtype, device: torch.device, T: int, E: int, k: int, groups: int = 1
) -> tuple[Router]:
    """The logits are far enough apart that rounding cannot change the choice."""
    logits = (torch.rand(T, E, device=device).argsort(1) / E * 4 - 2).to(dtype)
    return (Router(logits, k, sigmoid=groups > 1, groups=groups, kept_groups=ceil_div(groups, 2)),)


def route_verifier(r: Router) -> Judge:
    ids, weights = reference_route(r)

    def judge(out: tuple[Tensor, Tensor], slack: float) -> Verdict:
        compare(out[0], ids)
        return compare(out[1], weights, slack * BOUNDS[torch.float32])

    return judge


PEERS = [
    Peer(peer.name, partial(prepare_in_torch, peer), peer.compiled) for peer in eager_and_compiled(grouped_mm)
]
QWEN3_30B = {"H": 2048, "I": 768, "E": 128, "k": 8}
GRANITE_1B = {"H": 1024, "I": 512, "E": 32, "k": 8}
GPT_OSS_20B = {"H": 2880, "I": 2880, "E": 32, "k": 4, "gpt_oss": True, "mx": True}

LADDER = Ladder(
    name="experts",
    inputs=inputs,
    verifier=close_to(reference),
    work=work,
    rungs=[
        Rung("naive", "each pair reads its expert", naive),
        Rung("chunks", "16 bytes per load", chunks),
        Rung("loop", "sort, then a launch per expert", partial(unfused, loop=True)),
        Rung("grouped", "one launch for all experts", unfused),
        Rung("fused", "the gather and the activation", fused),
        Rung("hopper", "the wgmma kernel of recipe 30", lambda a: book.hopper_experts.fitted(a)),
    ],
    peers=PEERS,
    checks=[
        Case(torch.float16, T=9, H=72, I=40, E=5, k=2),
        Case(torch.float16, T=3, H=40, I=24, E=4, k=1),
    ],
    counted=[Case(torch.float16, T=16, H=128, I=128, E=4, k=2)],
    timed=[Case(torch.bfloat16, T=T, **GRANITE_1B) for T in (1, 64, 2048)],
    full=[
        *(Case(torch.bfloat16, T=T, **QWEN3_30B) for T in (1, 8, 64, 512, 8192)),
        *(Case(torch.bfloat16, T=T, **GRANITE_1B) for T in (1, 8, 64, 512)),
        Case(torch.bfloat16, T=1, **GPT_OSS_20B | {"mx": False}),
    ],
)
PACKED = Ladder(
    name="packed experts",
    inputs=inputs,
    verifier=close_to(reference),
    work=work,
    rungs=[
        Rung("table", "rung 1: look up each weight", naive),
        Rung("bits", "rung 2: move its bits into a float", chunks),
        Rung("tiles", "rung 5: unpack once for many pairs", fused),
    ],
    peers=[Peer("torch, unpacked", unpacked_in_torch, same_result=False)],
    checks=[
        Case(torch.float16, T=3, H=96, I=32, E=3, k=2, gpt_oss=True, mx=True),
    ],
    counted=[Case(torch.float16, T=8, H=128, I=64, E=2, k=2, gpt_oss=True, mx=True)],
    timed=[Case(torch.bfloat16, T=T, **GPT_OSS_20B) for T in (1, 32)],
    full=[
        *(Case(torch.bfloat16, T=T, **QWEN3_30B, bits=4) for T in (1, 64, 2048)),
        Case(torch.bfloat16, T=1, **GPT_OSS_20B),
    ],
)
ROUTING = Ladder(
    name="routing",
    inputs=router_inputs,
    verifier=route_verifier,
    work=lambda r: Work(r.logits.nbytes + 8 * len(r.logits) * r.k, "GB/s", operations=r.k * r.logits.numel()),
    rungs=[Rung("warp", "k maxima, in a warp's registers", choose)],
    peers=[Peer("torch", lambda r: lambda: reference_route(r, torch.float32))],
    checks=[Case(torch.float32, T=5, E=40, k=3), Case(torch.float32, T=3, E=48, k=4, groups=4)],
    counted=[Case(torch.float32, T=8, E=40, k=3)],
    timed=[Case(torch.float32, T=T, E=128, k=8) for T in (1, 8192)],
    full=[Case(torch.float32, T=64, E=256, k=8, groups=8)],
)
RECIPE = Recipe([LADDER, PACKED, ROUTING])

if __name__ == "__main__":
    main(RECIPE)
