"""14 Llama decode: a step at the speed of memory, by starting each kernel before the last has ended.

Problem   Continue a prompt with a model of the Llama family, one sequence at a time, with weights in fp32, fp16,
          bf16, INT8 or INT4. From GPT-2 (recipe 08) it differs by RMSNorm, rotary positions (RoPE), groups of
          query heads that share their keys and values, and a gated MLP (SwiGLU).
Cost      A step reads every weight and the whole KV cache once, so the floor is their bytes over the bandwidth.
          But a step is a chain of 5 kernels a transformer block, and at every link the memory falls idle: the
          last blocks of one kernel drain, the next is launched, and its first loads are still on their way.
Idea      A kernel depends on the one before it only for a few kilobytes of activations. Its megabytes of weights
          never change. So let it start early, ask for its weights, and only then wait for its input:

              x = tokens[token]
              for each transformer block:
                  q, cache[position] = rotate(norm(x) W_qkv + b)          a line is a kernel
                  a = attention(q, cache[0 .. position])                  two, if the context is long
                  x += a W_projection
                  h = silu(norm(x) W_gate) * (norm(x) W_up)
                  x += h W_down
              token = sample(norm(x) W_head)

Paper     [1] Touvron et al. 2023, LLaMA, section 2.2                         https://arxiv.org/abs/2302.13971
          [2] Su et al. 2021, RoFormer, section 3.2                           https://arxiv.org/abs/2104.09864
          [3] CUDA C++ Programming Guide, Programmatic Dependent Launch and Synchronization

              symbol      what                       type                           memory
              W           a matrix [N, K]            the precision                  global, then registers
              cache, h    keys, values, activations  T: as W, but fp16 for integers global
              x, logits   residual stream, output    fp32                           global

          Checkpoints pair element i of a head with i + d / 2. We reorder the rows to pair neighbours, as [2] does.
Borrows   From recipes 01 or 11, and 04 or 10: flash_attention and linear, for prefill. From recipe 09: sample.
          From recipe 13: the integer weights.
Limits    One sequence. Widths are multiples of 16 up to 32768, and the head size a multiple of 8 up to 256. No
          sliding window, and of RoPE's scalings only Llama 3's. Production engines batch sequences (recipe 15),
          and quantise the cache too.
Try       1. Run with --chat --prompt "Why is the sky blue?", and again with --precision int4. The answers soon
             part ways: so small a model pays dearly for 4 bits.
          2. In `matvec`, move wait_for_earlier_kernels() above the loads of the weights. The result is the same,
             and on an H100 the overlapped rung of --compile slows down.
          3. In `pack`, leave out the index [qkv_rows]. The rungs still pass, since they are held to the weights
             as stored. But the wrong pairs are rotated, and the answer of --chat turns to nonsense.
"""

import enum
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from kernel_cookbook import dispatch
from kernel_cookbook.bench import Rung, Unsupported, main
from kernel_cookbook.cards import card_of
from kernel_cookbook.gpu import EARLY_LAUNCH_ARCH
from kernel_cookbook.inputs import ceil_div, power_of_two_from
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.loader import load_recipe
from kernel_cookbook.memory import empty
from kernel_cookbook.models import PRECISIONS, Model, llama, loading
from kernel_cookbook.models.checkpoint import Checkpoint
from kernel_cookbook.models.llama_studies import LlamaRecipe
from kernel_cookbook.models.sequence import SequenceEngine

import torch
from torch import Tensor

quantized = load_recipe("13")

MAX_WIDTH, MAX_HEAD_SIZE = 32768, 256
REGISTERS_AN_SM = 65536
SHORT_CONTEXT = 384  # up to this many keys, a split would not repay its merge
MAX_SPLITS = 32
GROUP_SIZE = 64  # of INT8 and INT4 weights that share a scale
Matrix = Any  # a tensor [N, K], or recipe 13's QuantizedWeight


class Then(enum.IntEnum):
    """What becomes of a layer's result."""

    STORE = 0
    ROTATE = 1  # queries and keys are rotated; given a cache, keys and values go there
    SWIGLU = 2
    ADD = 3  # to the residual stream


class Layer(NamedTuple):
    """out = then(norm(x) @ weight^T + bias). Without `gamma` there is no norm."""

    weight: Matrix
    then: Then = Then.STORE
    gamma: Tensor | None = None
    eps: float = 0.0
    bias: Tensor | None = None


class Block(NamedTuple):
    qkv: Layer
    projection: Layer
    gate_up: Layer
    down: Layer


class Packed(NamedTuple):
    """The model as the kernels read it."""

    config: llama.Config
    tokens: Tensor
    rotations: Tensor  # fp32 [context, d / 2, 2]: a cosine and a sine
    blocks: list[Block]
    head: Layer


class Slot(NamedTuple):
    """What Then.ROTATE needs: a position for each token, and perhaps a cache [2, Hkv, context, d]."""

    model: Packed
    positions: Tensor
    cache: Tensor | None = None


# ---- Reference: the plain forward pass in float64, on the weights as they are stored ------------------------


def reference(model: Packed, ids: Sequence[int], last: int = 0, dtype: torch.dtype = torch.float64) -> Tensor:
    """The logits after each id, or after the `last` of them."""
    config = model.config

    def plain(layer: Layer) -> Tensor:
        return layer.weight if isinstance(layer.weight, Tensor) else quantized.reference_weight(layer.weight)

    def unpacked(block: Block) -> llama.Block:
        qkv, projection, gate_up, down = map(plain, block)
        qkv_rows, mlp_rows = (order.argsort() for order in row_orders(config, qkv.device))
        bias = None if block.qkv.bias is None else block.qkv.bias[qkv_rows]
        parts: Any = block.qkv.gamma, qkv[qkv_rows], bias, projection, block.gate_up.gamma, gate_up[mlp_rows], down
        return llama.Block(*parts)

    blocks: Any = map(unpacked, model.blocks)  # one at a time: a large model would not fit twice
    weights = llama.Weights(config, model.tokens, blocks, cast(Tensor, model.head.gamma), plain(model.head))
    return llama.forward(weights, ids, dtype, last)


# ---- Loading: rows that meet in an epilogue become neighbours -----------------------------------------------
#
# RoPE mixes elements i and i + d / 2 of a head, and SwiGLU row i of the gate and of the up projection. Stored side
# by side, the two end up in neighbouring threads of one block:
#
#      a head of q or k   0 1 2 3 4 5 6 7  ->  0 4 1 5 2 6 3 7       q . k does not change if both are reordered
#      gate and up        g g g g u u u u  ->  g u g u g u g u


def row_orders(config: llama.Config, device: torch.device) -> tuple[Tensor, Tensor]:
    """The checkpoint's number of each row of a packed qkv, and of a packed gate_up."""
    heads = torch.arange(config.qkv_rows, device=device).view(-1, 2, config.head_size // 2)
    rotated, values = heads.split([config.heads + config.kv_heads, config.kv_heads])
    gate_up = torch.arange(2 * config.hidden, device=device).view(2, -1)
    return torch.cat([rotated.mT.flatten(), values.flatten()]), gate_up.T.flatten()


def pack(weights: llama.Weights, precision: str, device: torch.device) -> Packed:
    config, T = weights.config, PRECISIONS[precision]
    qkv_rows, mlp_rows = row_orders(config, device)
    bits = loading.WEIGHT_BITS.get(precision)

    def move(x: Tensor, dtype: torch.dtype = T) -> Tensor:
        return x.to(device).to(dtype, copy=x.is_cpu).contiguous()  # in its file, it may be unaligned

    def layer(weight: Tensor, then: Then, gamma: Tensor | None = None, bits: int | None = bits) -> Layer:
        if bits:
            matrix = quantized.quantize_weight(weight.to(device), bits=bits, group_size=GROUP_SIZE)
        else:
            matrix = tokens if weight is weights.tokens else move(weight)
        return Layer(matrix, then, None if gamma is None else move(gamma, torch.float32), config.eps)

    tokens, blocks = move(weights.tokens), []
    for block in weights.blocks:
        qkv = layer(block.qkv.to(device)[qkv_rows], Then.ROTATE, block.attention_norm)
        if block.qkv_bias is not None:
            qkv = qkv._replace(bias=move(block.qkv_bias, torch.float32)[qkv_rows])
        gate_up = layer(block.gate_up.to(device)[mlp_rows], Then.SWIGLU, block.mlp_norm)
        blocks.append(Block(qkv, layer(block.projection, Then.ADD), gate_up, layer(block.down, Then.ADD)))
    # No later layer averages out the head's rounding, so it never has fewer than 8 bits.
    head = layer(weights.head, Then.STORE, weights.final_norm, 8 if bits else None)
    return Packed(config, tokens, move(llama.rotations(config), torch.float32), blocks, head)


# ---- What the kernels share: a span of a row, and the epilogue ----------------------------------------------

SPANS = Snippet(r"""
// SPAN neighbouring elements as they lie in memory. They become floats only when used.
template <class E>
struct Span {
    static constexpr int SIZE = Vec<E>::SIZE;
    Vec<E> part[SPAN / SIZE];

    __device__ static Span load(const E* from) {
        Span span;
#pragma unroll
        for (int i = 0; i < SPAN / SIZE; i++) {
            span.part[i] = Vec<E>::load(from + i * SIZE);
        }
        return span;
    }

    __device__ float operator[](int i) const {
        return part[i / SIZE][i % SIZE];
    }
};
""")

RESULT = Snippet(r"""
enum { STORE, ROTATE, SWIGLU, ADD };

struct Sizes {
    int N;                            // outputs of the layer
    int heads, kv_heads, d, context;  // for ROTATE
};

// Output n of token t. The constructor reads only what no overlapping kernel writes, so it can run early.
struct Result {
    float bias = 0.0f;
    float2 turn = {1.0f, 0.0f};  // a cosine and a sine; values are not rotated
    OUT* to = nullptr;

    Result() = default;
    __device__ Result(int t, int n, const float* biases, const float* rotations, const i64* positions, OUT* cache,
                      OUT* out, Sizes s) {
        i64 at = i64(t) * s.N + n;
        to = out + (THEN == SWIGLU ? at / 2 : at);
        if constexpr (THEN == ROTATE) {
            i64 position = clamp(positions[t], 0, s.context - 1);
            int kv_head = n / s.d - s.heads;  // after the queries come all heads' keys, then their values
            bias = biases ? biases[n] : 0.0f;
            if (kv_head < s.kv_heads) {
                turn = reinterpret_cast<const float2*>(rotations)[(position * s.d + n % s.d) / 2];
            }
            if (cache && kv_head >= 0) {
                to = cache + (i64(kv_head) * s.context + position) * s.d + n % s.d;
            }
        }
    }

    // The whole warp calls this. Even lanes hold the first of a pair, and odd lanes the second.
    __device__ void finish(float product) const {
        float y = product + bias;
        bool is_second = lane_id() % 2;
        if constexpr (THEN == ROTATE) {
            float partner = __shfl_xor_sync(ALL_LANES, y, 1);
            y = y * turn.x + (is_second ? partner : -partner) * turn.y;
        } else if constexpr (THEN == SWIGLU) {
            y = y / (1.0f + expf(-y)) * __shfl_xor_sync(ALL_LANES, y, 1);
        }
        if (to && THEN == ADD) {  // no other thread adds here, but this way it need not wait for a load
            atomicAdd(reinterpret_cast<float*>(to), y);
        } else if (to && !(THEN == SWIGLU && is_second)) {
            *to = OUT(y);
        }
    }
};
""")


def result(layer: Layer, out: Tensor, slot: Slot | None) -> tuple[object, ...]:
    """The arguments that a `Result` needs."""
    N = layer.weight.shape[0]
    if slot is None:
        return None, None, None, None, out, (N, 0, 0, 0, 0)
    config = slot.model.config
    sizes = N, config.heads, config.kv_heads, config.head_size, config.context
    return layer.bias, slot.model.rotations, slot.positions, slot.cache, out, sizes


# ---- Rung 1: a kernel a matrix ------------------------------------------------------------------------------
# Where recipe 08 ends, with longer rows. A block takes ROWS rows, and each thread asks for all its spans of all of
# them before it uses any:
#
#                  thread 0   thread 1        thread 0   thread 1
#      x          [ span 0   | span 0   | .. | span 1   | span 1   | ..
#      row n      [          |          | .. |          |          | ..    ->  sum over the threads  ->  out[n]
#      row n + 1  [          |          | .. |          |          | ..    ->  sum over the threads  ->  out[n + 1]
#
# RMSNorm costs no pass of its own. It divides the whole row by one number, so that can wait until after the
# product: W norm(x) = W (gamma * x) / rms(x), and the sum of squares is one more sum over the threads.

WEIGHTS = Snippet(
    r"""
constexpr bool IS_INTEGER = W_BITS < 16;
constexpr int WORDS = SPAN * W_BITS / 32;                 // in a span of weights
constexpr int ROW_WORDS = 4 * ceil_div(K * W_BITS, 128);  // recipe 13 pads a row to 16 bytes

// A span of one row of the matrix. The loads are marked as streaming: each weight is used once a step, and must
// not push the activations out of the caches.
struct Weights {
    alignas(16) u32 word[WORDS];
    float scale;

    __device__ void load(const void* matrix, const float* scales, i64 row, int column) {
        const u32* from = static_cast<const u32*>(matrix) + row * ROW_WORDS + column / SPAN * WORDS;
        if constexpr (WORDS == 2) {
            *reinterpret_cast<uint2*>(word) = __ldcs(reinterpret_cast<const uint2*>(from));
        }
#pragma unroll
        for (int i = 0; i < WORDS / 4; i++) {
            reinterpret_cast<uint4*>(word)[i] = __ldcs(reinterpret_cast<const uint4*>(from) + i);
        }
        scale = IS_INTEGER ? scales[row * ceil_div(K, GROUP) + column / GROUP] : 1.0f;
    }

    __device__ float dot(const float (&x)[SPAN]) const {
        constexpr int PER_WORD = 32 / W_BITS;
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
            u32 bits = word[i / PER_WORD];
            if constexpr (IS_INTEGER) {
                constexpr int BITS = IS_INTEGER ? W_BITS : 8;  // a branch that is left out must still compile
                sum += level<BITS>(bits, i % PER_WORD, scale) * x[i];
            } else {
                sum += unpack<T>(bits, i % PER_WORD) * x[i];
            }
        }
        return sum * scale;
    }
};
""",
    uses=[quantized.UNPACK],
)

MATVEC = Kernel(
    r"""
constexpr int THREADS = WARPS * WARP_SIZE;

// Of this thread's span c. One that lies past the end of the row reads column 0, and counts for nothing.
__device__ bool has_span(int c) {
    return (c + 1) * THREADS * SPAN <= K || (c * THREADS + threadIdx.x) * SPAN < K;
}

__device__ int column_of(int c) {
    return has_span(c) ? (c * THREADS + threadIdx.x) * SPAN : 0;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_AN_SM)
matvec(const void* matrix, const float* scales, const IN* input, const float* gamma, float eps,
       const float* biases, const float* rotations, const i64* positions, OUT* cache, OUT* out, Sizes s) {
    __shared__ float sums_of[WARPS][ROWS], squares_of[WARPS];
    int first_row = blockIdx.x * ROWS;

    // First all that does not depend on the kernel before. The two calls about other kernels are for rung 3.
    let_later_kernels_start();
    Weights w[SPANS][ROWS];
    Span<float> gain[SPANS];
#pragma unroll
    for (int c = 0; c < SPANS; c++) {
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            w[c][r].load(matrix, scales, min(first_row + r, s.N - 1), column_of(c));
        }
        if constexpr (NORM) {
            gain[c] = Span<float>::load(gamma + column_of(c));
        }
    }
    Result result;
    if (threadIdx.x < min(ROWS, s.N - first_row)) {
        result = Result(0, first_row + threadIdx.x, biases, rotations, positions, cache, out, s);
    }
    wait_for_earlier_kernels();

    float sum[ROWS] = {};
    float squares = 0.0f;
#pragma unroll
    for (int c = 0; c < SPANS; c++) {
        auto raw = Span<IN>::load(input + column_of(c));
        float x[SPAN];
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
            x[i] = has_span(c) ? raw[i] : 0.0f;
            if constexpr (NORM) {
                squares += x[i] * x[i];
                x[i] *= gain[c][i];
            }
        }
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            sum[r] += w[c][r].dot(x);
        }
    }
    float of_warp = warp_sum_rows(sum);
    squares = NORM ? warp_sum(squares) : 0.0f;
    if (lane_id() < ROWS) {
        sums_of[warp_id()][lane_id()] = of_warp;
    }
    if (lane_id() == 0) {
        squares_of[warp_id()] = squares;
    }
    __syncthreads();  // every warp's sums are there

    if (warp_id() == 0) {
        float product = 0.0f;
        squares = 0.0f;
        for (int warp = 0; warp < WARPS; warp++) {
            product += sums_of[warp][lane_id() % ROWS];
            squares += squares_of[warp];
        }
        result.finish(NORM ? product * rsqrtf(squares * (1.0f / K) + eps) : product);
    }
}
""",
    uses=[SPANS, WEIGHTS, RESULT],
)


def tile_for(N: int, K: int, bits: int) -> tuple[int, int, int, int]:
    """A span's weights, a thread's spans of a row, a block's rows, and the registers that a thread may use."""
    span = 8
    if bits == 4:  # 8 would be a load of only 4 bytes
        span = 32 if K > 4096 and K % 32 == 0 else 16
    registers = 64 if bits in (8, 16) else 128  # fp32 needs room for its weights, and INT4 for its inputs
    most_threads = REGISTERS_AN_SM // registers
    spans = ceil_div(K, most_threads * span)
    rows = 4 if N > 768 and N * K <= 2**22 else 8  # a small matrix is quicker in more blocks
    rows = max(2, rows // power_of_two_from(spans))  # all its spans of all rows must fit a thread's registers
    return span, spans, rows, registers


def matvec(layer: Layer, x: Tensor, out: Tensor, slot: Slot | None = None, early: bool = False) -> None:
    weight, (N, K) = layer.weight, layer.weight.shape
    if isinstance(weight, Tensor):
        matrix, scales, bits, T = weight, None, 8 * weight.element_size(), weight.dtype
    else:
        matrix, scales, bits, T = weight.values, weight.scales, weight.bits, torch.float16
    span, spans, rows, registers = tile_for(N, K, bits)
    warps = ceil_div(K, 32 * span * spans)
    defines: dict[str, Any] = {"T": T, "W_BITS": bits, "GROUP": GROUP_SIZE, "IN": x.dtype, "OUT": out.dtype}
    defines |= {"K": K, "SPAN": span, "SPANS": spans, "ROWS": rows, "WARPS": warps}
    defines |= {"NORM": layer.gamma is not None, "THEN": layer.then}
    defines |= {"BLOCKS_AN_SM": min(16, REGISTERS_AN_SM // (32 * warps * registers))}
    arguments = (matrix, scales, x, layer.gamma, layer.eps, *result(layer, out, slot))
    MATVEC(ceil_div(N, rows), 32 * warps, arguments, early=early, **defines)


# ---- Rung 2: a long context is split ------------------------------------------------------------------------
# Rung 1 gives attention a block a head. With few keys nothing is quicker, since only latency counts. With
# thousands, most SMs stand idle, and the heads of a group each read the same keys. Recipe 02 has the cure for
# both: a block takes several heads of a group through one split of the keys, and a second kernel merges.
#
#      short    head 0  [ keys 0 .. position ] -> a          long    heads 0-3  [ split 0 | split 1 | .. ] -> merge
#               head 1  [ keys 0 .. position ] -> a                  heads 4-7  [ split 0 | split 1 | .. ] -> merge
#
# The host counts the steps that it has queued, so it can choose between two graphs without asking the GPU.

PARTS = Snippet(r"""
struct Merged {
    float m, l, O;
};

// One element of the output, from COUNT softmaxes over different keys.
template <int COUNT>
__device__ Merged merge_parts(const float* m, const float* l, const float* O, int stride, int O_stride) {
    Merged all = {m[0], 0.0f, 0.0f};
#pragma unroll
    for (int part = 1; part < COUNT; part++) {
        all.m = max(all.m, m[part * stride]);
    }
#pragma unroll
    for (int part = 0; part < COUNT; part++) {
        float weight = fast_exp2(m[part * stride] - all.m);
        all.l += weight * l[part * stride];
        all.O += weight * O[part * O_stride];
    }
    return all;
}
""")

ATTEND = Kernel(
    r"""
// A block takes HEADS query heads through one split of their keys. A team of LANES neighbouring lanes shares a
// key, a span each, and runs an online softmax (recipe 01) over its own keys, KEYS at a time.
constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int TEAMS = THREADS / LANES;
constexpr int LINE = 128 / sizeof(T);  // elements in a cache line
constexpr float LOWEST = -3e38f;       // m before the first key: with -inf, m - m_new would be NaN

// Over the lanes of a warp that hold the same span of different keys.
__device__ float sum_over_teams(float x) {
#pragma unroll
    for (int distance = LANES; distance < WARP_SIZE; distance *= 2) {
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    }
    return x;
}

extern "C" __global__ void __launch_bounds__(THREADS)
attend(const T* queries, const T* cache, const i64* position, T* out, float* partial, int group, int context,
       float scale_log2) {
    __shared__ float m_of[HEADS][WARPS], l_of[HEADS][WARPS], O_of[HEADS][WARPS][D];
    int first_head = blockIdx.x * HEADS;
    int length = *position + 1;
    int each = ceil_div(length, gridDim.y);
    int count = min(each, length - int(blockIdx.y) * each);
    const T* keys = cache + (i64(first_head / group) * context + blockIdx.y * each) * D;
    const T* values = keys + i64(gridDim.x * HEADS / group) * context * D;

    // In rung 3 the cache's newest row is not written yet, so no load may start. A prefetch is safe.
    let_later_kernels_start();
    for (int i = threadIdx.x * LINE; i < count * D; i += THREADS * LINE) {
        prefetch_to_l2(keys + i);
        prefetch_to_l2(values + i);
    }
    wait_for_earlier_kernels();

    bool has_span = threadIdx.x % LANES * SPAN < D;
    int column = has_span ? threadIdx.x % LANES * SPAN : 0;
    Span<T> q[HEADS];
    float m[HEADS], l[HEADS] = {}, O[HEADS][SPAN] = {};
#pragma unroll
    for (int h = 0; h < HEADS; h++) {
        q[h] = Span<T>::load(queries + (first_head + h) * D + column);
        m[h] = LOWEST;
    }
    for (int first = 0; first < count; first += KEYS * TEAMS) {
        int mine = first + threadIdx.x / LANES;
        if (__all_sync(ALL_LANES, mine >= count)) {
            break;
        }
        Span<T> k[KEYS], v[KEYS];
#pragma unroll
        for (int j = 0; j < KEYS; j++) {
            int at = min(mine + j * TEAMS, count - 1) * D + column;  // rows past the end may hold even NaN
            k[j] = Span<T>::load(keys + at);
            v[j] = Span<T>::load(values + at);
        }
#pragma unroll
        for (int h = 0; h < HEADS; h++) {
            float S[KEYS] = {};
            float m_new = m[h];
#pragma unroll
            for (int j = 0; j < KEYS; j++) {
                for (int i = 0; i < SPAN; i++) {
                    S[j] += q[h][i] * k[j][i];
                }
                S[j] = __fmul_rn(warp_sum<LANES>(has_span ? S[j] : 0.0f), scale_log2);
                S[j] = mine + j * TEAMS < count ? S[j] : -INFINITY;
                m_new = max(m_new, S[j]);
            }
            float alpha = fast_exp2(m[h] - m_new);
            m[h] = m_new;
            l[h] *= alpha;
            for (float& o : O[h]) {
                o *= alpha;
            }
#pragma unroll
            for (int j = 0; j < KEYS; j++) {
                float P = fast_exp2(S[j] - m_new);
                l[h] += P;
                for (int i = 0; i < SPAN; i++) {
                    O[h][i] += P * v[j][i];
                }
            }
        }
    }

    // Merge the teams of each warp, and then the warps.
#pragma unroll
    for (int h = 0; h < HEADS; h++) {
        float m_warp = warp_max(m[h]);
        float weight = fast_exp2(m[h] - m_warp);
        float l_warp = sum_over_teams(weight * l[h]);
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
            float O_warp = sum_over_teams(weight * O[h][i]);
            if (lane_id() * SPAN < D) {
                O_of[h][warp_id()][column + i] = O_warp;
            }
        }
        if (lane_id() == 0) {
            m_of[h][warp_id()] = m_warp;
            l_of[h][warp_id()] = l_warp;
        }
    }
    __syncthreads();  // every warp's m, l and O are there

    for (int i = threadIdx.x; i < HEADS * D; i += THREADS) {
        int h = i / D;
        Merged merged = merge_parts<WARPS>(m_of[h], l_of[h], &O_of[h][0][i % D], 1, D);
        if (partial) {  // [heads, splits, D + 2]
            float* to = partial + ((first_head + h) * gridDim.y + blockIdx.y) * (D + 2);
            to[i % D] = merged.O;
            if (i % D == 0) {
                to[D] = merged.m;
                to[D + 1] = merged.l;
            }
        } else {
            out[first_head * D + i] = T(merged.O / merged.l);
        }
    }
}
""",
    uses=[SPANS, PARTS],
)

MERGE = Kernel(
    r"""
// A block for each head, and a thread for each element.
extern "C" __global__ void __launch_bounds__(D, 1) merge(const float* partial, T* out) {
    let_later_kernels_start();
    wait_for_earlier_kernels();
    partial += blockIdx.x * SPLITS * (D + 2);
    Merged merged = merge_parts<SPLITS>(partial + D, partial + D + 1, partial + threadIdx.x, D + 2, D + 2);
    out[blockIdx.x * D + threadIdx.x] = T(merged.O / merged.l);
}
""",
    uses=[PARTS],
)


def attend(qkv: Tensor, slot: Slot, split: bool, early: bool) -> Tensor:
    config, T, device = slot.model.config, qkv.dtype, qkv.device
    d, group = config.head_size, config.heads // config.kv_heads
    heads, splits = 1, 1
    if split:  # a block for each SM; more than 4 heads would not fit its registers
        heads = max(n for n in range(1, 5) if group % n == 0)
        splits = min(max(card_of(device).sm_count * heads // config.heads, 1), MAX_SPLITS)
    warps = 16 if d <= 128 else 8  # each leaves heads * d floats in shared memory
    keys = 4 if T.itemsize == 2 and (split or d > 64) else 2  # in flight in a team, if it will get that many
    out = empty((1, config.heads * d), T, device)
    parts = empty((config.heads, splits, d + 2), torch.float32, device) if split else None
    lanes = power_of_two_from(d // 8)
    sizes: dict[str, Any] = {"D": d, "SPAN": 8, "LANES": lanes, "HEADS": heads, "WARPS": warps, "KEYS": keys}
    arguments = (qkv, slot.cache, slot.positions, out, parts, group, config.context, math.log2(math.e) / d**0.5)
    ATTEND((config.heads // heads, splits), 32 * warps, arguments, early=early, T=T, **sizes)
    if split:
        MERGE(config.heads, d, (parts, out), early=early, T=T, D=d, SPLITS=splits)
    return out


# ---- Rung 3: overlapped -------------------------------------------------------------------------------------
# The same kernels, launched with early=True [3]. Once every block of a kernel has begun, the blocks of the next
# may take each place on an SM that falls free. They fill its registers with weights, and only then wait:
#
#      in turn      | load gate_up ...... | use |  launch  | load down ... | use |      memory is idle between
#      overlapped   | load gate_up ...... | use |
#                                       | load down ... | use |                        and here it never is
#
# A block may now be running while several earlier kernels still are. So before its wait it reads only what none
# of them writes: weights, gains, angles and the position. Only `advance` changes the position, and it and
# `embed` are launched plainly, which fences one step from the next.


# ---- Prefill: the same layers on many tokens ----------------------------------------------------------------
# With many tokens each weight is used many times, so the product is a GEMM. Recipe 15 runs its batches this way.

EMBED = Kernel(r"""
// A thread for each element of each token.
extern "C" __global__ void embed(const i64* ids, const T* tokens, float* x, int width) {
    let_later_kernels_start();
    int c = blockIdx.y * blockDim.x + threadIdx.x;
    if (c < width) {
        x[i64(blockIdx.x) * width + c] = tokens[ids[blockIdx.x] * width + c];
    }
}
""")

RMS_NORM = Kernel(r"""
// A block for each token. Unlike recipe 07's, it reads the fp32 residual stream and writes the GEMM's type.
extern "C" __global__ void rms_norm(const float* x, const float* gamma, float eps, T* out, int width) {
    i64 row = i64(blockIdx.x) * width;
    float squares = 0.0f;
    for (int c = threadIdx.x; c < width; c += blockDim.x) {
        squares += x[row + c] * x[row + c];
    }
    float factor = rsqrtf(block_sum(squares) / width + eps);
    for (int c = threadIdx.x; c < width; c += blockDim.x) {
        out[row + c] = T(x[row + c] * factor * gamma[c]);
    }
}
""")

EPILOGUE = Kernel(
    r"""
// A thread for each output of each token.
extern "C" __global__ void epilogue(const float* products, const float* biases, const float* rotations,
                                    const i64* positions, OUT* cache, OUT* out, Sizes s) {
    int t = blockIdx.x;
    int n = blockIdx.y * blockDim.x + threadIdx.x;
    Result result = n < s.N ? Result(t, n, biases, rotations, positions, cache, out, s) : Result();
    result.finish(n < s.N ? products[i64(t) * s.N + n] : 0.0f);
}
""",
    uses=[RESULT],
)

THREADS = 256  # of these three


def embed(model: Packed, ids: Tensor) -> Tensor:
    n, width = len(ids), model.config.width
    x = empty((n, width), torch.float32, ids.device)
    EMBED((n, ceil_div(width, THREADS)), THREADS, (ids, model.tokens, x, width), T=model.tokens.dtype)
    return x


def gemm(layer: Layer, x: Tensor) -> Tensor:
    weight = layer.weight
    if not isinstance(weight, Tensor):  # into scratch memory, which the next layer reuses
        weight = quantized.dequantize_into(weight, empty(weight.shape, torch.float16, x.device))
    if layer.gamma is not None:
        x, raw = empty(x.shape, weight.dtype, x.device), x
        RMS_NORM(len(x), THREADS, (raw, layer.gamma, layer.eps, x, x.shape[1]), T=x.dtype)
    return dispatch.linear(x, weight, out_dtype=torch.float32)


def batched(layer: Layer, x: Tensor, out: Tensor, slot: Slot | None = None) -> None:
    grid = len(x), ceil_div(layer.weight.shape[0], THREADS)
    EPILOGUE(grid, THREADS, (gemm(layer, x), *result(layer, out, slot)), THEN=layer.then, OUT=out.dtype)


def attend_batched(qkv: Tensor, slot: Slot) -> Tensor:
    assert slot.cache is not None
    n, config = len(qkv), slot.model.config
    q = qkv.view(1, n, -1, config.head_size)[:, :, : config.heads].transpose(1, 2)
    k, v = slot.cache[:, None, :, :n]
    return dispatch.flash_attention(q, k, v, causal=True).transpose(1, 2).reshape(n, -1)


Apply = Callable[..., None]  # `matvec` or `batched`
Attend = Callable[[Tensor, Slot], Tensor]  # `attend` or `attend_batched`


def transform(
    model: Packed,
    x: Tensor,
    slots: Sequence[Slot],
    attention: Callable[[int, Tensor], Tensor],
    apply: Apply = batched,
) -> None:
    """All the transformer blocks, in place on x. attention(the block's number, qkv) gives [n, heads * d]."""
    config, T = model.config, model.tokens.dtype
    qkv, hidden = (empty((len(x), width), T, x.device) for width in (config.qkv_rows, config.hidden))
    for i, block in enumerate(model.blocks):
        apply(block.qkv, x, qkv, slots[i])
        apply(block.projection, attention(i, qkv), x)
        apply(block.gate_up, x, hidden)
        apply(block.down, hidden, x)


def run_blocks(model: Packed, x: Tensor, positions: Tensor, attention: Callable[..., Tensor]) -> None:
    """For a caller with its own cache: attention(the block's number, q, k, v) takes and gives [n, heads, d]."""
    config, n = model.config, len(x)

    def on_heads(i: int, qkv: Tensor) -> Tensor:
        q, k, v = qkv.view(n, -1, config.head_size).split([config.heads, config.kv_heads, config.kv_heads], 1)
        return attention(i, q, k, v).reshape(n, -1)

    transform(model, x, [Slot(model, positions)] * config.layers, on_heads)


def head_logits(model: Packed, x: Tensor) -> Tensor:
    return gemm(model.head, x)


# ---- The engine: one sequence's state, and the step ---------------------------------------------------------

ADVANCE = Kernel(r"""
// One thread. Appends `token` to the sequence.
extern "C" __global__ void advance(const i64* token, i64* position, i64* ids, int context) {
    *position = clamp(*position + 1, 0, context - 1);
    ids[*position] = *token;
}
""")


class Engine(SequenceEngine):
    """What the generation loop drives. As in recipe 08, all that changes between steps lives on the device."""

    def __init__(self, model: Packed, split: bool = False, early: bool = False, graphs: bool = True) -> None:
        config, device = model.config, model.tokens.device
        if early and card_of(device).arch < EARLY_LAUNCH_ARCH:
            raise Unsupported("programmatic dependent launch needs compute capability 9.0")
        super().__init__(device, config.vocabulary, config.context, graphs and device.type == "cuda")
        self.model, self._split, self._early = model, split, early
        cache_shape = (config.layers, 2, config.kv_heads, config.context, config.head_size)
        self.cache = empty(cache_shape, model.tokens.dtype, device)
        self._all_positions = torch.arange(config.context, device=device)
        self.multiply_adds_a_token = config.parameters
        self.bytes_a_token = sum(layer.weight.nbytes for block in [*model.blocks, [model.head]] for layer in block)

    def blocks(self, ids: Tensor, positions: Tensor, attend: Attend, apply: Apply) -> Tensor:
        """From some ids to their residual stream after the last transformer block."""
        x = embed(self.model, ids)
        slots = [Slot(self.model, positions, cache) for cache in self.cache]
        transform(self.model, x, slots, lambda i, qkv: attend(qkv, slots[i]), apply)
        return x

    def prefill(self, n: int) -> Tensor:
        return self.blocks(self.ids[:n], self._all_positions, attend_batched, batched)

    def logits(self, ids: Sequence[int]) -> Tensor:
        return head_logits(self.model, self.prefill(self.load(ids)))

    def step(self) -> None:
        self.queue_step(self.launch_step, self._split and self.length > SHORT_CONTEXT)

    def launch_step(self, split: bool) -> None:
        attention, apply = partial(attend, split=split, early=self._early), partial(matvec, early=self._early)
        self.head(self.blocks(self.token, self.position, attention, apply))
        self.draw()
        self.advance()

    def head(self, x: Tensor) -> None:
        matvec(self.model.head, x, self.step_logits, early=self._early)

    def advance(self) -> None:
        ADVANCE(1, 1, (self.token, self.position, self.ids, self.context))


# ---- The recipe's function, and the run ---------------------------------------------------------------------


def check_sizes(config: llama.Config) -> None:
    loading.check_size("hidden_size", config.width, 16, MAX_WIDTH)
    loading.check_size("intermediate_size", config.hidden, 16, MAX_WIDTH)
    loading.check_size("head_dim", config.head_size, 8, MAX_HEAD_SIZE)
    loading.check_size("num_attention_heads * head_dim", config.heads * config.head_size, 16, MAX_WIDTH)


def from_pretrained(
    name: str | os.PathLike[str],
    precision: str = "fp16",
    *,
    device: str | torch.device | None = None,
    context: int | None = None,
) -> Model:
    """kc.from_pretrained: checks the arguments and the checkpoint, and builds the best rung for the device."""
    loading.check_precision(precision)
    device = loading.choose_device(device)
    checkpoint = Checkpoint(name)
    config = llama.read_config(checkpoint)
    config = replace(config, context=loading.choose_context(context, config.context))
    check_sizes(config)
    with loading.making_room(config.parameters, config.cache_elements, precision, device):
        model = pack(llama.read_weights(checkpoint, config), precision, device)
        engine = Engine(model, split=True, early=card_of(device).arch >= EARLY_LAUNCH_ARCH)
    return Model(engine, checkpoint)


RUNGS = [
    Rung("fused", "a kernel a matrix, in a graph", Engine),
    Rung("split", "a long context on all SMs", partial(Engine, split=True)),
    Rung("overlapped", "weights load before the input exists", partial(Engine, split=True, early=True)),
]
RECIPE = LlamaRecipe(RUNGS, pack, reference, check_sizes, from_pretrained, short_context=SHORT_CONTEXT).recipe()

if __name__ == "__main__":
    main(RECIPE)
