"""14 Llama decode: a step at the speed of memory, by starting each kernel before the last has ended.

Problem   Continue a prompt with a model of the Llama family, one sequence at a time, with weights in fp32, fp16,
          bf16, INT8 or INT4. It differs from GPT-2 (recipe 08) in RMSNorm, rotary positions (RoPE), groups of
          query heads that share their keys and values, and a gated MLP (SwiGLU).
Cost      A step reads every weight and the whole KV cache once, so reading them sets the floor on its time.
          But a step is a chain of 5 kernels per transformer block, and between any two the memory is idle: the
          last blocks of one kernel finish, the next is launched, and its first loads are still on their way.
Idea      A kernel depends on the one before it only for a few kilobytes of activations. Its megabytes of weights
          never change. So let it start early, ask for its weights, and only then wait for its input:

              x = tokens[token]
              for each transformer block:
                  q, cache[position] = rotate(norm(x) W_qkv + b)          each line is one kernel
                  a = attention(q, cache[0 .. position])                  two, if the context is long
                  x += a W_projection
                  h = silu(norm(x) W_gate) * (norm(x) W_up)
                  x += h W_down
              token = sample(norm(x) W_head)

Paper     [1] Touvron et al. 2023, LLaMA, section 2.2                         https://arxiv.org/abs/2302.13971
          [2] Su et al. 2021, RoFormer, section 3.2                           https://arxiv.org/abs/2104.09864
          [3] CUDA C++ Programming Guide, Programmatic Dependent Launch and Synchronization

              symbol      what                       type                           memory
              W           a matrix [N, K]            the precision                  global, (shared,) registers
              cache, h    keys, values, activations  T: as W; 16 bits for integers  global
              x, logits   residual stream, output    fp32                           global

          Checkpoints pair element i of a head with i + d / 2. We reorder the rows to pair neighbours, as [2] does.
          The cache is in pages (recipe 03), so that the step can also run on the pool of recipe 15.
Borrows   From recipe 09: sample. From recipe 13: the integer weights. From recipe 20: the activations, the
          embedding, slot_of, and the kernel of Qwen3's norm on each head. From recipe 25: the experts.
          Prefill is the decoder of common/models.
Limits    One sequence, or a few for recipe 15. Widths are multiples of 16 up to 32768, and the head size a
          multiple of 8 up to 256; other models run the decoder in a graph, as do those with latent or linear
          attention. Production engines batch many sequences (recipe 15), and quantise the cache too.
Try       1. Run with --chat --prompt "Why is the sky blue?", and again with --precision int4. The answers soon
             differ, because such a small model loses much accuracy in 4 bits.
          2. In `matvec`, move wait_for_earlier_kernels() above the loads of the weights. The result is the same,
             and on an H100 the overlapped rung of --compile slows down.
          3. In `Result::finish`, swap `partner` and `-partner`, and run with --check. The step now rotates
             its pairs in the opposite direction to prefill, and every rung fails.
"""

import enum
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook import bench, book, models
from kernel_cookbook.bench import Finding, Mismatch, Row, Rung, Session, Table, Unsupported, ceilings, main
from kernel_cookbook.inputs import ceil_div, power_of_two_from
from kernel_cookbook.kernel import EARLY_LAUNCH_ARCH, HOPPER, Kernel, Snippet, card_of, is_hopper
from kernel_cookbook.memory import empty
from kernel_cookbook.models import Block, Config, Decoder, Linear, Matrix, Norm, Pages, SequenceEngine, Weights
from kernel_cookbook.models.formats import Scheme
from kernel_cookbook.ops.quantized_weight import QuantizedWeight
from kernel_cookbook.studies import SMOLLM2, ModelRecipe, Subject, demo, peers, trials
from kernel_cookbook.studies.subject import as_stored, random_tensors

import torch
from torch import Tensor

quantized = book.quantized_weights
small = book.rope_and_gates

MAX_WIDTH, MAX_HEAD_SIZE = 32768, 256
REGISTERS_PER_SM = 65536
SHORT_CONTEXT = 384  # up to this many keys, merging the splits would cost more than splitting saves
MAX_SPLITS = 32


class Then(enum.IntEnum):
    """What becomes of a layer's result."""

    STORE = 0
    ROTATE = 1  # queries and keys are rotated, and keys and values go to the cache
    GATE = 2
    ADD = 3  # to the residual stream


class Layer(NamedTuple):
    """out = then(norm(x) @ weight^T + bias)."""

    weight: Matrix
    bias: Tensor | None = None
    then: Then = Then.STORE
    norm: Norm | None = None
    activation: str = "silu"  # for Then.GATE
    multiplier: float = 1.0  # for Then.ADD


class Slot(NamedTuple):
    """What Then.ROTATE and attention need: the tokens' positions, and where their sequences' keys lie."""

    config: Config
    rotations: Tensor | None
    positions: Tensor
    pages: Pages
    cache: Tensor  # the block's part of the pool: [2, slots, Hkv, d]


# The reference is the forward pass in plain torch and float64, on the weights as they are stored. It is the same
# for every family of models, and is in common/studies/reference.py.
#
# RoPE mixes elements i and i + d / 2 of a head, and SwiGLU row i of the gate and of the up projection. The loader
# stores such rows side by side, so the two end up in neighbouring threads of one block:
#
#      a head of q or k   0 1 2 3 4 5 6 7  ->  0 4 1 5 2 6 3 7       q . k does not change if both are reordered
#      gate and up        g g g g u u u u  ->  g u g u g u g u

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

RESULT = Snippet(
    r"""
enum { STORE, ROTATE, GATE, ADD };

struct Sizes {
    float multiplier;  // for ADD
    // For ROTATE. It turns the first R elements of a head, by a table that has `angles` rows.
    int heads, kv_heads, d, R, angles, slots;
};

// Output n of token t. The constructor reads only what no overlapping kernel writes, so it can run early.
struct Result {
    float bias = 0.0f, multiplier = 1.0f;
    float2 turn = {1.0f, 0.0f};  // a cosine and a sine; values are not rotated
    OUT* to = nullptr;

    Result() = default;
    __device__ Result(int t, int n, const float* biases, const float* rotations, const i64* positions,
                      const i64* slots, OUT* cache, OUT* out, Sizes s) {
        to = out + (t * OUTPUTS + n) / (THEN == GATE ? 2 : 1);
        bias = HAS_BIAS ? biases[n] : 0.0f;
        multiplier = SCALED ? s.multiplier : 1.0f;
        if constexpr (THEN == ROTATE) {
            i64 position = clamp(positions[t], 0, s.angles - 1);
            i64 slot = slots[t];
            int width = s.kv_heads * s.d;
            int column = n - s.heads * s.d;  // after the queries come all heads' keys, then their values
            if (column < width && n % s.d < s.R) {
                turn = reinterpret_cast<const float2*>(rotations)[(position * s.R + n % s.d) / 2];
            }
            if (column >= 0) {
                i64 row = column < width ? slot : s.slots + slot;
                to = slot >= 0 ? cache + row * width + (column < width ? column : column - width) : nullptr;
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
        } else if constexpr (THEN == GATE) {
            y = activation(y) * __shfl_xor_sync(ALL_LANES, y, 1);
        }
        if (to && THEN == ADD) {  // no other thread adds here, but this way it need not wait for a load
            atomicAdd(reinterpret_cast<float*>(to), multiplier * y);
        } else if (to && !(THEN == GATE && is_second)) {
            *to = OUT(y);
        }
    }
};
""",
    uses=[small.ACTIVATION],
)


def result(layer: Layer, out: Tensor, slot: Slot | None) -> tuple[object, ...]:
    """The arguments that a `Result` needs."""
    if slot is None:
        return layer.bias, None, None, None, None, out, (layer.multiplier, 0, 0, 0, 0, 0, 0)
    angles, pairs = (1, 0) if slot.rotations is None else slot.rotations.shape[:2]
    _, slots, kv_heads, d = slot.cache.shape
    sizes = 1.0, slot.config.heads, kv_heads, d, 2 * pairs, angles, slots
    return layer.bias, slot.rotations, slot.positions, slot.pages.slots, slot.cache, out, sizes


def layer_defines(layer: Layer, x: Tensor, out: Tensor) -> dict[str, Any]:
    """What comes before and after the product. A constant is quicker than an argument, which has to be loaded."""
    defines: dict[str, Any] = {"IN": x.dtype, "NORM": layer.norm is not None, "HAS_BIAS": layer.bias is not None}
    defines |= {"THEN": layer.then, "KIND": small.kind_of(layer.activation), "OUT": out.dtype}
    defines |= {"OUTPUTS": layer.weight.shape[0]}  # the N of W [N, K]
    return defines | {"TOKENS": len(x), "SCALED": layer.multiplier != 1}


# ---- Rung 1: a kernel per matrix ----------------------------------------------------------------------------
# This is recipe 08's fused kernel, for longer rows. A span is a few neighbouring elements. A block takes ROWS
# rows, and each thread loads all of its spans, from all of those rows, before it uses any:
#
#                  thread 0   thread 1        thread 0   thread 1
#      x          [ span 0   | span 0   | .. | span 1   | span 1   | ..
#      row n      [          |          | .. |          |          | ..    ->  sum over the threads  ->  out[n]
#      row n + 1  [          |          | .. |          |          | ..    ->  sum over the threads  ->  out[n + 1]
#
# RMSNorm costs no pass of its own. It divides the whole row by one number, so that can wait until after the
# product: W norm(x) = W (gamma * x) / rms(x), and the sum of squares is one more sum over the threads.
#
# On a first reading, take TOKENS to be 1. Recipe 15 also passes a token from each of a few sequences, which then
# share every weight that is loaded.

WEIGHTS = Snippet(
    r"""
constexpr bool IS_INTEGER = W_BITS < 16;
constexpr int WORDS = SPAN * W_BITS / 32;                 // in a span of weights
constexpr int ROW_WORDS = 4 * ceil_div(K * W_BITS, 128);  // recipe 13 pads a row to 16 bytes

// A span of one row of the matrix. The loads are marked as streaming: each weight is used once per step, and
// must not push the activations out of the caches.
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
                sum += level<BITS, IS_FLOAT>(bits, i % PER_WORD, scale) * x[i];
            } else {
                sum += unpack<T>(bits, i % PER_WORD) * x[i];
            }
        }
        return sum * pure_scale<W_BITS == 4 ? 4 : 8>(scale);
    }
};
""",
    uses=[quantized.UNPACK],
)

MATVEC = Kernel(
    r"""
constexpr int THREADS = WARPS * WARP_SIZE;

// Whether this thread's span c lies inside the row. A span past the end reads column 0, and adds nothing.
__device__ bool has_span(int c) {
    return (c + 1) * THREADS * SPAN <= K || (c * THREADS + threadIdx.x) * SPAN < K;
}

__device__ int column_of(int c) {
    return has_span(c) ? (c * THREADS + threadIdx.x) * SPAN : 0;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
matvec(const void* matrix, const float* scales, const IN* input, const float* gamma, float eps,
       const float* biases, const float* rotations, const i64* positions, const i64* slots, OUT* cache, OUT* out,
       Sizes s) {
    __shared__ float sums_of[WARPS][TOKENS][ROWS], squares_of[WARPS][TOKENS];
    int first_row = blockIdx.x * ROWS;
    int own_token = lane_id() / ROWS % TOKENS;  // the first warp has a lane for each result
    int own_row = lane_id() % ROWS;

    // First load what does not depend on the kernel before. The two calls about other kernels are for rung 3.
    let_later_kernels_start();
    Weights w[SPANS][ROWS];
    Span<float> gain[SPANS];
#pragma unroll
    for (int c = 0; c < SPANS; c++) {
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            w[c][r].load(matrix, scales, min(first_row + r, OUTPUTS - 1), column_of(c));
        }
        if constexpr (NORM) {
            gain[c] = Span<float>::load(gamma + column_of(c));
        }
    }
    Result result;
    if (threadIdx.x < TOKENS * ROWS && first_row + own_row < OUTPUTS) {
        result = Result(own_token, first_row + own_row, biases, rotations, positions, slots, cache, out, s);
    }
    wait_for_earlier_kernels();

    float sum[TOKENS][ROWS] = {};
    float squares[TOKENS] = {};
#pragma unroll
    for (int c = 0; c < SPANS; c++) {
        float x[TOKENS][SPAN];
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            auto raw = Span<IN>::load(input + t * K + column_of(c));
#pragma unroll
            for (int i = 0; i < SPAN; i++) {
                x[t][i] = has_span(c) ? raw[i] : 0.0f;
                if constexpr (NORM) {
                    squares[t] += x[t][i] * x[t][i];
                    x[t][i] *= gain[c][i];
                }
            }
        }
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
#pragma unroll
            for (int t = 0; t < TOKENS; t++) {
                sum[t][r] += w[c][r].dot(x[t]);
            }
        }
    }
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        float of_warp = warp_sum_rows(sum[t]);
        float squares_of_warp = NORM ? warp_sum(squares[t]) : 0.0f;
        if (lane_id() < ROWS) {
            sums_of[warp_id()][t][lane_id()] = of_warp;
        }
        if (lane_id() == 0) {
            squares_of[warp_id()][t] = squares_of_warp;
        }
    }
    __syncthreads();  // every warp's sums are there

    if (warp_id() == 0) {
        float product = 0.0f;
        float all_squares = 0.0f;
        for (int warp = 0; warp < WARPS; warp++) {
            product += sums_of[warp][own_token][own_row];
            all_squares += squares_of[warp][own_token];
        }
        result.finish(NORM ? product * rsqrtf(all_squares * (1.0f / K) + eps) : product);
    }
}
""",
    uses=[SPANS, WEIGHTS, RESULT],
)


def tile_for(N: int, K: int, bits: int, tokens: int) -> tuple[int, int, int, int]:
    """A span's weights, a thread's spans of a row, a block's rows, and the registers that a thread may use."""
    span = 8
    if bits == 4:  # 8 would be a load of only 4 bytes
        span = 32 if K > 4096 and K % 32 == 0 else 16
    registers = 64 if bits in (8, 16) and tokens <= 2 else 128  # fp32 needs room for weights, the rest for inputs
    most_threads = REGISTERS_PER_SM // registers
    spans = ceil_div(K, most_threads * span)
    rows = 4 if N > 768 and N * K <= 2**22 else 8  # a small matrix is quicker in more blocks
    rows = max(2, rows // power_of_two_from(spans))  # all its spans of all rows must fit a thread's registers
    return span, spans, rows, registers


def matvec(layer: Layer, x: Tensor, out: Tensor, slot: Slot | None = None, early: bool = False) -> None:
    weight, (N, K) = layer.weight, layer.weight.shape
    if isinstance(weight, Tensor):
        matrix, scales, bits, group, T = weight, None, 8 * weight.element_size(), K, weight.dtype
    else:
        matrix, scales, bits, group, T = *weight[:4], torch.float16
    span, spans, rows, registers = tile_for(N, K, bits, len(x))
    warps = ceil_div(K, 32 * span * spans)
    defines: dict[str, Any] = {"T": T, "W_BITS": bits, "GROUP": group} | layer_defines(layer, x, out)
    defines |= {"K": K, "SPAN": span, "SPANS": spans, "ROWS": rows, "WARPS": warps}
    defines |= {"IS_FLOAT": isinstance(weight, QuantizedWeight) and weight.is_float}
    defines |= {"BLOCKS_PER_SM": min(16, REGISTERS_PER_SM // (32 * warps * registers))}
    gamma, _, eps = layer.norm or (None, None, 0.0)
    arguments = (matrix, scales, x, gamma, eps, *result(layer, out, slot))
    MATVEC(ceil_div(N, rows), 32 * warps, arguments, early=early, **defines)


# ---- Rung 2: a long context is split ------------------------------------------------------------------------
# Rung 1 gives attention a block per head. With few keys nothing is quicker, since only latency counts. With
# thousands, most SMs stand idle, and the heads of a group each read the same keys. Recipe 02 fixes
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
constexpr int LINES = ceil_div(D, LINE);
constexpr float LOWEST = -3e38f;       // m before the first key: with -inf, m - m_new would be NaN

// Sums over the lanes of a warp that hold the same span of different keys.
__device__ float sum_over_teams(float x) {
#pragma unroll
    for (int distance = LANES; distance < WARP_SIZE; distance *= 2) {
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    }
    return x;
}

// The grid's z is the token. Each has its own row of the table, and its own length. The bounds ask for one
// block per SM: to make room for a second, the compiler would save registers by delaying a load.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
attend(const T* queries, const T* keys, const T* values, const int* table, const int* lengths, const float* sinks,
       T* out, float* partial, int query_pitch, int pitch, int group, int pages, int window, float scale_log2,
       float cap_log2) {
    __shared__ float m_of[HEADS][WARPS], l_of[HEADS][WARPS], O_of[HEADS][WARPS][D];
    int first_head = (blockIdx.z * gridDim.x + blockIdx.x) * HEADS;  // counting through all tokens
    int length = lengths[blockIdx.z];
    int seen = min(length, window);  // the keys that the query sees end at its own
    int each = ceil_div(seen, gridDim.y);
    int start = length - seen + blockIdx.y * each;
    int end = min(start + each, length);
    table += blockIdx.z * pages;
    keys += blockIdx.x * HEADS / group * D;
    values += blockIdx.x * HEADS / group * D;

    // In rung 3 the cache's newest row is not written yet, so no key may be loaded. The table and a prefetch are
    // safe. A team looks up its slots one turn ahead, so that a load never waits for the table.
    let_later_kernels_start();
    int slot[KEYS];
    auto look_up = [&](int first) {  // slots past the end may hold even NaN, so the last key is repeated
        for (int j = 0; j < KEYS; j++) {
            slot[j] = slot_of(table, max(min(first + j * TEAMS + int(threadIdx.x) / LANES, end - 1), 0));
        }
    };
    look_up(start);
    for (int key = start + threadIdx.x / LINES; key < end; key += THREADS / LINES) {
        i64 at = i64(slot_of(table, key)) * pitch + threadIdx.x % LINES * LINE;
        prefetch_to_l2(keys + at);
        prefetch_to_l2(values + at);
    }
    // gpt-oss has a sink for each head: one more score, with no value. The first team starts from it.
    bool has_sink = sinks && blockIdx.y == 0 && threadIdx.x < LANES;
    float m[HEADS], l[HEADS], O[HEADS][SPAN] = {};
    for (int h = 0; h < HEADS; h++) {
        m[h] = has_sink ? sinks[blockIdx.x * HEADS + h] * LOG2_E : LOWEST;
        l[h] = has_sink;
    }
    wait_for_earlier_kernels();

    bool has_span = threadIdx.x % LANES * SPAN < D;
    int column = has_span ? threadIdx.x % LANES * SPAN : 0;
    Span<T> q[HEADS];
#pragma unroll
    for (int h = 0; h < HEADS; h++) {
        q[h] = Span<T>::load(queries + blockIdx.z * query_pitch + (blockIdx.x * HEADS + h) * D + column);
    }
    for (int first = start; first < end; first += KEYS * TEAMS) {
        int mine = first + threadIdx.x / LANES;
        if (__all_sync(ALL_LANES, mine >= end)) {
            break;
        }
        Span<T> k[KEYS], v[KEYS];
#pragma unroll
        for (int j = 0; j < KEYS; j++) {
            k[j] = Span<T>::load(keys + i64(slot[j]) * pitch + column);
            v[j] = Span<T>::load(values + i64(slot[j]) * pitch + column);
        }
        look_up(first + KEYS * TEAMS);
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
                S[j] = CAPPED ? __fmul_rn(cap_log2, tanhf(S[j] / cap_log2)) : S[j];  // Gemma 2 limits its scores
                S[j] = mine + j * TEAMS < end ? S[j] : -INFINITY;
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
        if (SPLIT) {  // `partial` is [tokens, heads, splits, D + 2]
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
    uses=[SPANS, PARTS, small.PAGES],
)

MERGE = Kernel(
    r"""
// A block for each head of each token, and a thread for each element.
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


def attend(
    q: Tensor, slot: Slot, scale: float, split: bool, early: bool, window: int | None, sinks: Tensor | None
) -> Tensor:
    config, (_, table, _, lengths), tokens, T = slot.config, slot.pages, len(q), q.dtype
    d, group = config.head_size, config.heads // config.kv_heads
    heads, splits = 1, 1
    if split := split and (window is None or window > SHORT_CONTEXT):
        # A block for each SM; more than 4 heads would not fit its registers
        heads = max(n for n in range(1, 5) if group % n == 0)
        splits = min(max(card_of(q.device).sm_count * heads // (tokens * config.heads), 1), MAX_SPLITS)
    warps = 16 if heads * d <= 512 else 8  # each leaves heads * d floats in shared memory
    keys = 4 if T.itemsize == 2 and (split or d > 64) else 2  # in flight in a team, if it will get that many
    out = empty((tokens, config.heads * d), T, q.device)
    parts = empty((tokens, config.heads, splits, d + 2), torch.float32, q.device) if split else None
    defines: dict[str, Any] = {"T": T, "D": d, "SPAN": 8, "LANES": power_of_two_from(d // 8), "HEADS": heads}
    defines |= {"WARPS": warps, "KEYS": keys, "SPLIT": split}
    defines |= {"CAPPED": config.softcap is not None, "PAGE_SIZE": models.PAGE_SIZE}
    sizes = q.stride(0), slot.cache.stride(1), group, table.shape[1], window or config.context
    scales = (x * math.log2(math.e) for x in (scale, config.softcap or 0))
    arguments = q, *slot.cache, table, lengths, sinks, out, parts, *sizes, *scales
    ATTEND((config.heads // heads, splits, tokens), 32 * warps, arguments, early=early, **defines)
    if split:
        MERGE(tokens * config.heads, d, (parts, out), early=early, T=T, D=d, SPLITS=splits)
    return out


# ---- Rung 3: overlapped -------------------------------------------------------------------------------------
# The same kernels, launched with early=True [3]. Once every block of a kernel has begun, the blocks of the next
# may start wherever an SM has room. They fill their registers with weights, and only then wait:
#
#      in turn      | load gate_up ...... | use |  launch  | load down ... | use |      memory is idle between
#      overlapped   | load gate_up ...... | use |
#                                       | load down ... | use |                        and here it never is
#
# A block may now be running while several earlier kernels still are. So before its wait it reads only what none
# of them writes: weights, gains, angles, the position and the table of pages. The last two change only between
# steps, and a step's first kernel, `embed`, is not launched early, which keeps one step from overlapping the next.


# ---- Rung 4: integer weights stream through shared memory ---------------------------------------------------
# INT4 weights arrive faster than `matvec` can use them, since it spends more than three instructions on each, and
# prepares x again for every few rows. This kernel has one block per SM, which prepares x once. Its rows lie
# together in memory, so TMA (recipe 10) brings them as plain runs of bytes. A team of warps lies along a row:
#
#      x            [ chunk 0 | chunk 1 | .. ]      each thread keeps the inputs of its chunk in registers
#      rows 0-3     [         |         | .. ]      team 0  \
#      rows 4-7     [         |         | .. ]      team 1  /  one stage of the ring
#
# The weights stay integers. Instead, the inputs of a chunk become 16-bit integers X that share a `step`, which
# rounds them less than a 16-bit float would round the largest. dp2a multiplies two of them by two bytes, and
#
#      sum of w x  =  scale * step * (sum of q X  -  zero * sum of X)

STREAM = Kernel(
    r"""
constexpr int CHUNK = 128 / W_BITS;  // weights in 16 bytes
constexpr int CHUNKS = ceil_div(K, CHUNK);
constexpr int GROUPS = ceil_div(K, GROUP);
constexpr int TEAM = TEAM_WARPS * WARP_SIZE;
constexpr int THREADS = TEAMS * TEAM;
constexpr int STAGE_ROWS = TEAMS * BATCH;
constexpr int OF_CHUNK = CHUNK / SPAN;  // spans of x

// To prepare x, the warps take turns at runs of 32 spans: first those of token 0, then those of token 1, ...
constexpr int WARPS = THREADS / WARP_SIZE;
constexpr int RUNS = ceil_div(CHUNKS * OF_CHUNK, WARP_SIZE);  // in a token
constexpr int SPANS = ceil_div(TOKENS * RUNS, WARPS);         // that a thread prepares

struct Stage {
    uint4 chunks[STAGE_ROWS][CHUNKS];
    float scales[STAGE_ROWS][GROUPS];
};

struct Shared {
    Stage stages[STAGES];
    uint4 X[TOKENS][OF_CHUNK][TEAM + 2];  // the padding spreads the spans of a chunk over the banks
    float steps[TOKENS][TEAM];
    float sums[TOKENS][TEAM_WARPS][ROWS];
};

// c + the dot product of four unsigned bytes with two pairs of 16-bit integers.
__device__ int dot_bytes(u32 bytes, u32 first, u32 second, int c) {
    asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(first), "r"(bytes));
    asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(second), "r"(bytes));
    return c;
}

// c + the sum of q X over a chunk.
__device__ int dot_chunk(uint4 chunk, const uint4 (&X)[OF_CHUNK], int c) {
#if W_BITS == 4
    u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    int upper = 0;  // The upper nibbles stay where they are, so their sum is 16 times too large.
#pragma unroll
    for (int i = 0; i < 4; i++) {
        c = dot_bytes(words[i] & 0x0f0f0f0f, X[i].x, X[i].y, c);
        upper = dot_bytes(words[i] & 0xf0f0f0f0, X[i].z, X[i].w, upper);
    }
    return c + (upper >> 4);
#else
    c = dot_bytes(chunk.y, X[0].z, X[0].w, dot_bytes(chunk.x, X[0].x, X[0].y, c));
    return dot_bytes(chunk.w, X[1].z, X[1].w, dot_bytes(chunk.z, X[1].x, X[1].y, c));
#endif
}

// Rounds span number `span` of token t's x to integers. Neighbouring lanes hold the other spans of its chunk.
__device__ void store_span(Shared& shared, int t, int span, const float (&x)[SPAN]) {
    constexpr float LARGEST_X = 32000;
    constexpr float ROUNDER = 0x1.8p23f;    // adding this leaves the nearest integer in the lowest bits
    u32 largest = __float_as_uint(1e-30f);  // never 0, and compared as bits, so that a NaN wins
    for (float value : x) {
        largest = max(largest, __float_as_uint(value) & 0x7fffffff);
    }
    float step = __uint_as_float(warp_max<OF_CHUNK>(largest)) * (1 / LARGEST_X);
    float per_step = __fdividef(1.0f, step);
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {  // INT4's lower nibbles are weights 0, 4, 1 and 5 of a word (recipe 13)
        u32 first = __float_as_uint(fmaf(x[W_BITS == 4 ? i : 2 * i], per_step, ROUNDER));
        u32 second = __float_as_uint(fmaf(x[W_BITS == 4 ? i + 4 : 2 * i + 1], per_step, ROUNDER));
        pairs[i] = __byte_perm(first, second, 0x5410);  // the lower half of each
    }
    if (t < TOKENS && span < CHUNKS * OF_CHUNK) {
        shared.X[t][span % OF_CHUNK][span / OF_CHUNK] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
        if (span % OF_CHUNK == 0) {
            shared.steps[t][span / OF_CHUNK] = step;
        }
    }
}

// The bounds leave half of the registers to the blocks of `attend`, so that they can start early. The inputs of
// more than two tokens would not fit in the other half.
extern "C" __global__ void __launch_bounds__(THREADS, THREADS <= 512 && TOKENS <= 2 ? 2 : 1)
stream(const u32* values, const float* scales, const IN* input, const float* gamma, float eps,
       const float* biases, const float* rotations, const i64* positions, const i64* slots, OUT* cache, OUT* out,
       Sizes s) {
    extern __shared__ __align__(128) Shared memory[];
    __shared__ Mbarrier full[STAGES];
    __shared__ float squares_of[SPANS * WARPS];  // of each run
    Shared& shared = memory[0];
    i64 first_row = blockIdx.x * ROWS;
    int rows = min(ROWS, OUTPUTS - int(first_row));
    values += first_row * CHUNKS * 4;
    scales += first_row * GROUPS;
    auto fill = [&](int stage, int top) {  // with the block's rows from `top`
        int count = min(STAGE_ROWS, rows - top);
        if (threadIdx.x == 0 && count > 0) {
            Stage& to = shared.stages[stage];
            full[stage].arrive_expecting(count * sizeof(Stage) / STAGE_ROWS);
            tma_stream(to.chunks, values + top * CHUNKS * 4, count * sizeof(to.chunks[0]), full[stage]);
            tma_stream(to.scales, scales + top * GROUPS, count * sizeof(to.scales[0]), full[stage]);
        }
    };

    auto token_of = [](int c) { return (c * WARPS + u32(warp_id())) / RUNS; };
    auto span_of = [](int c) { return int((c * THREADS + threadIdx.x) % (RUNS * WARP_SIZE)); };

    let_later_kernels_start();
    Span<float> gain[SPANS];
#pragma unroll
    for (int c = 0; c < SPANS && NORM; c++) {
        gain[c] = Span<float>::load(gamma + min(span_of(c) * SPAN, K - SPAN));
    }
    // Thread 0 both sets up a stage's barrier and orders its copies, so no other thread waits here.
    for (int stage = 0; stage < STAGES && threadIdx.x == 0; stage++) {
        full[stage].init(1);
        fence_for_async_units();
        fill(stage, stage * STAGE_ROWS);
    }
    Result result[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        if (threadIdx.x < rows) {
            result[t] = Result(t, first_row + threadIdx.x, biases, rotations, positions, slots, cache, out, s);
        }
    }
    wait_for_earlier_kernels();

    Span<IN> raw[SPANS];
#pragma unroll
    for (int c = 0; c < SPANS; c++) {
        bool exists = token_of(c) < TOKENS && span_of(c) * SPAN < K;
        raw[c] = exists ? Span<IN>::load(input + token_of(c) * K + span_of(c) * SPAN) : Span<IN>{};
    }
#pragma unroll
    for (int c = 0; c < SPANS; c++) {
        float x[SPAN];
        float squares = 0.0f;
        for (int i = 0; i < SPAN; i++) {
            squares += raw[c][i] * raw[c][i];
            x[i] = NORM ? raw[c][i] * gain[c][i] : raw[c][i];
        }
        store_span(shared, token_of(c), span_of(c), x);
        squares_of[c * WARPS + warp_id()] = NORM ? warp_sum(squares) : 0.0f;
    }
    __syncthreads();  // X is complete, and the barriers are set up

    // A thread past the end of the row repeats the last chunk, with a step of 0.
    constexpr u32 ONES = W_BITS == 4 ? 0x11111111 : 0x01010101;
    int chunk = min(threadIdx.x % TEAM, CHUNKS - 1);
    float step[TOKENS];
    uint4 X[TOKENS][OF_CHUNK];
    int sum_of_X[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        step[t] = threadIdx.x % TEAM < CHUNKS ? shared.steps[t][chunk] : 0.0f;
        for (int i = 0; i < OF_CHUNK; i++) {
            X[t][i] = shared.X[t][i][chunk];
        }
        sum_of_X[t] = dot_chunk(make_uint4(ONES, ONES, ONES, ONES), X[t], 0);
    }

    int own = uniform_warp_id() / TEAM_WARPS * BATCH;  // the first of this team's rows in a stage
    for (u32 turn = 0; turn < ceil_div(rows, STAGE_ROWS); turn++) {
        int top = turn * STAGE_ROWS;
        const Stage& stage = shared.stages[turn % STAGES];
        full[turn % STAGES].wait(turn / STAGES % 2);
        if (top + own < rows) {
            float sum[TOKENS][BATCH];
#pragma unroll
            for (int r = 0; r < BATCH; r++) {
                float scale = stage.scales[own + r][chunk * CHUNK / GROUP];
                uint4 weights = stage.chunks[own + r][chunk];
#pragma unroll
                for (int t = 0; t < TOKENS; t++) {
                    int offset = -int(zero_point<W_BITS>(scale)) * sum_of_X[t];
                    sum[t][r] = dot_chunk(weights, X[t], offset) * (pure_scale<W_BITS>(scale) * step[t]);
                }
            }
            float of_warp = 0.0f;  // lane t * BATCH + r gets row r of token t
#pragma unroll
            for (int t = 0; t < TOKENS; t++) {
                float of_token = warp_sum_rows(sum[t]);
                of_warp = lane_id() / BATCH == t ? of_token : of_warp;
            }
            if (lane_id() < TOKENS * BATCH) {
                shared.sums[lane_id() / BATCH][warp_id() % TEAM_WARPS][top + own + lane_id() % BATCH] = of_warp;
            }
        }
        __syncthreads();  // every warp is done with the stage, and its sums are there
        fill(turn % STAGES, top + STAGES * STAGE_ROWS);
    }

    if (warp_id() * WARP_SIZE < rows) {
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            float product = 0.0f;
            for (int warp = 0; warp < TEAM_WARPS; warp++) {
                product += shared.sums[t][warp][min(int(threadIdx.x), rows - 1)];
            }
            float squares = 0.0f;
            for (int run = 0; run < RUNS; run++) {
                squares += squares_of[t * RUNS + run];
            }
            result[t].finish(NORM ? product * rsqrtf(squares * (1.0f / K) + eps) : product);
        }
    }
}
""",
    uses=[HOPPER, SPANS, quantized.UNPACK, RESULT],
)

BATCH = 4  # rows that a team takes at once; their scales are then a whole number of 16-byte chunks


def stream(layer: Layer, x: Tensor, out: Tensor, slot: Slot | None = None, early: bool = False) -> None:
    """Leaves to `matvec` the floats, and the matrices that do not fit."""
    weight, (N, K), card = layer.weight, layer.weight.shape, card_of(x.device)
    if not isinstance(weight, QuantizedWeight) or weight.is_float or N % BATCH:
        return matvec(layer, x, out, slot, early)
    team_warps = ceil_div(K * weight.bits, 32 * 128)
    if team_warps > 32 or weight.group_size % 32 or (weight.values.data_ptr() | weight.scales.data_ptr()) % 16:
        return matvec(layer, x, out, slot, early)
    teams = max(1, 16 // team_warps)
    waves = ceil_div(N, card.sm_count * min(32 * team_warps * teams, 256 if team_warps > 16 else 512))
    rows = BATCH * ceil_div(N, BATCH * waves * card.sm_count)  # at most one for each thread
    teams = min(teams, rows // BATCH)
    stage_bytes = teams * BATCH * weight.nbytes // N
    other_bytes = len(x) * ((32 * team_warps + 2) * (256 // weight.bits + 4) + 4 * team_warps * rows)
    stages = min(
        3, ceil_div(rows, teams * BATCH), (card.shared_limit - 1024 * len(x) - other_bytes) // stage_bytes
    )
    if stages < 1:
        return matvec(layer, x, out, slot, early)
    # Ask for more than half of an SM's memory. Otherwise, blocks that start early crowd onto the first free SMs.
    shared = max(stages * stage_bytes + other_bytes, card.shared_limit // 2 + 1024)
    defines = layer_defines(layer, x, out) | {"W_BITS": weight.bits, "GROUP": weight.group_size, "K": K, "SPAN": 8}
    defines |= {"BATCH": BATCH, "TEAM_WARPS": team_warps, "TEAMS": teams, "ROWS": rows, "STAGES": stages}
    gamma, _, eps = layer.norm or (None, None, 0.0)
    arguments = (weight.values, weight.scales, x, gamma, eps, *result(layer, out, slot))
    STREAM(ceil_div(N, rows), 32 * team_warps * teams, arguments, shared=shared, early=early, **defines)


# ---- The recipe's function: the engine, and its step --------------------------------------------------------

NORM_AND_ADD = Kernel(
    r"""
// For Gemma: x += multiplier * norm(branch). A block for each token, and PASSES spans for each thread. Recipe 20's
// add_norm can do this too, but it also normalises the sum, which here is left to the next `matvec`.
extern "C" __global__ void __launch_bounds__(THREADS)
norm_and_add(const float* branch, const float* gamma, float eps, float multiplier, float* x) {
    auto column = [](int pass) { return int(pass * THREADS + threadIdx.x) * SPAN; };
    branch += blockIdx.x * K;
    x += blockIdx.x * K;

    let_later_kernels_start();
    Span<float> gain[PASSES], added[PASSES], residual[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES && column(pass) < K; pass++) {
        gain[pass] = Span<float>::load(gamma + column(pass));
    }
    wait_for_earlier_kernels();

    float squares = 0.0f;
#pragma unroll
    for (int pass = 0; pass < PASSES && column(pass) < K; pass++) {
        added[pass] = Span<float>::load(branch + column(pass));
        residual[pass] = Span<float>::load(x + column(pass));
        for (int i = 0; i < SPAN; i++) {
            squares += added[pass][i] * added[pass][i];
        }
    }
    float factor = multiplier * rsqrtf(block_sum(squares) * (1.0f / K) + eps);
#pragma unroll
    for (int pass = 0; pass < PASSES && column(pass) < K; pass++) {
        float sum[SPAN];
        for (int i = 0; i < SPAN; i++) {
            sum[i] = residual[pass][i] + factor * gain[pass][i] * added[pass][i];
        }
        Vec<float>::pack(sum).store(x + column(pass));
    }
}
""",
    uses=[SPANS],
)


def norm_and_add(x: Tensor, branch: Tensor, norm: Norm, multiplier: float, early: bool) -> None:
    tokens, K = x.shape
    span, most_threads = 4, 1024  # a span is one 16-byte load
    passes = ceil_div(K, span * most_threads)
    threads = 32 * ceil_div(K, 32 * span * passes)
    arguments = branch, norm.gamma, norm.eps, multiplier, x
    NORM_AND_ADD(tokens, threads, arguments, early=early, K=K, SPAN=span, PASSES=passes, THREADS=threads)


class Engine(SequenceEngine):
    """What the generation loop drives. As in recipe 08, the base class holds the state, and runs the prompt.

    Recipe 15 also calls `forward` by itself, with a row for each of a few requests.
    """

    most_keys = 12288  # with more, the tensor cores of recipe 03's attention make up for the decoder's kernels

    def __init__(
        self,
        weights: Weights,
        split: bool = False,
        early: bool = False,
        streamed: bool = False,
        graphs: bool = True,
    ) -> None:
        if reason := why_not(weights):
            raise Unsupported(reason)
        if early and card_of(weights.device).arch < EARLY_LAUNCH_ARCH:
            raise Unsupported("programmatic dependent launch needs compute capability 9.0")
        if streamed and not is_hopper(weights.device):
            raise Unsupported("these copies by TMA need compute capability 9.0")
        super().__init__(Decoder(weights), graphs and weights.device.type == "cuda")
        self._split, self._early = split, early
        self._apply = partial(stream if streamed else matvec, early=early)
        # Each row adds arithmetic, which the decoder leaves to tensor cores. That soon outweighs the kernels that
        # are saved if the matrices are large, and sooner still if `matvec` has to unpack them.
        up = weights.blocks[0].up.weight
        is_unpacked = isinstance(up, QuantizedWeight) and (up.is_float or not streamed)
        self.most_rows = (
            4 if weights.config.width * weights.config.hidden < (2**22 if is_unpacked else 2**25) else 2
        )

    def variant(self, length: int) -> tuple[bool]:
        return (self._split and length > SHORT_CONTEXT,)

    def launch_step(self, split: bool = False) -> None:
        self.forward(self.token, self.position, self.pages, self.step_logits, split)
        self.draw()
        self.advance()

    def forward(self, ids: Tensor, positions: Tensor, pages: Pages, logits: Tensor, split: bool = False) -> None:
        weights, config, apply = self.weights, self.weights.config, self._apply
        x = self.decoder.embed(ids, positions)
        hidden = empty((len(x), config.hidden), weights.precision.activations, self.device)
        for i, block in enumerate(weights.blocks):
            slot = Slot(config, weights.rotations[i], positions, pages, pages.storage[i])
            q, scale = self.queries(block, x, slot), config.attention_scale(i)
            heads = attend(q, slot, scale, split, self._early, config.window_of(i), block.sinks)
            self.add(x, block.projection, heads, block.attention_out_norm)
            if block.router:  # recipe 25 has the experts
                _, y = self.decoder.add_norm(x, block.mlp_norm)
                scores = empty((len(x), config.experts), x.dtype, x.device)
                apply(Layer(block.router.scores.whole[0]), y, scores)
                x = self.decoder.experts(y, scores, block, residual=x)
                continue
            apply(Layer(*block.up.whole, Then.GATE, block.mlp_norm, config.activation), x, hidden)
            self.add(x, block.down, hidden, block.mlp_out_norm)
        apply(Layer(*weights.head.whole, Then.STORE, weights.final_norm), x, logits)
        small.cap_logits(logits, config.final_softcap)

    def add(self, x: Tensor, last: Linear, inputs: Tensor, norm: Norm | None) -> None:
        """Adds a branch to x. Gemma normalises it first, which needs all of it, and so takes one more kernel."""
        multiplier = self.weights.config.residual_multiplier
        if norm is None:
            self._apply(Layer(*last.whole, Then.ADD, multiplier=multiplier), inputs, x)
        else:
            branch = empty(x.shape, x.dtype, x.device)
            self._apply(Layer(*last.whole), inputs, branch)
            norm_and_add(x, branch, norm, multiplier, self._early)

    def queries(self, block: Block, x: Tensor, slot: Slot) -> Tensor:
        """Stores the tokens' keys and values, and gives a row for each token that starts with its queries."""
        d, T = slot.config.head_size, self.weights.precision.activations
        qkv = empty((len(x), block.qkv.weight.shape[0] // d, d), T, self.device)
        if block.qk_norm is None:
            self._apply(Layer(*block.qkv.whole, Then.ROTATE, block.attention_norm), x, qkv, slot)
            return qkv
        # Qwen3 normalises each head before it is rotated. A head's rows are spread over many blocks of `matvec`,
        # so this takes one more kernel.
        self._apply(Layer(*block.qkv.whole, Then.STORE, block.attention_norm), x, qkv)
        keys, values = slot.cache
        rope = small.Rope(qkv, None, block.qk_norm, slot.rotations, slot.positions, slot.pages.slots, keys, values)
        return small.rope(rope, self._early)


def why_not(weights: Weights) -> str | None:
    config = weights.config
    if config.family.norm != "rms" or not config.gated or config.rope is None:
        return "this recipe's step is that of Llama and its relatives: RMSNorm, RoPE and a gated MLP"
    if weights.precision.cache != weights.precision.activations:
        return "this recipe's step has no FP8 cache"
    if config.kv_rank or config.delta_taps or config.shared_hidden:
        return "this recipe's step has no latent or linear attention, and no shared expert"
    widths = config.width, config.hidden, config.heads * config.head_size
    if any(width % 16 for width in widths) or max(widths) > MAX_WIDTH:
        return f"needs widths that are multiples of 16, up to {MAX_WIDTH}"
    if config.head_size % 8 or config.head_size > MAX_HEAD_SIZE:
        return f"needs a head size that is a multiple of 8, up to {MAX_HEAD_SIZE}"
    for weight, _ in (*weights.linears, *(block.router.scores for block in weights.blocks if block.router)):
        if isinstance(weight, models.Pieces) or (isinstance(weight, QuantizedWeight) and weight.group_size % 32):
            return "needs each matrix in one format, with its inputs in order and in groups of a multiple of 32"
    return None


def best_engine(weights: Weights) -> SequenceEngine:
    if why_not(weights):
        return SequenceEngine(Decoder(weights), graphs=weights.device.type == "cuda")
    early = card_of(weights.device).arch >= EARLY_LAUNCH_ARCH
    is_large = weights.config.width * weights.config.hidden >= 2**22  # in a smaller model, only latency counts
    return Engine(weights, split=True, early=early, streamed=is_large and is_hopper(weights.device))


# ---- Studies: a long context, and the shapes of models that are too large to fetch --------------------------


def llama3_rope(theta: float, factor: float, original_context: int) -> dict[str, Any]:
    stretch = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {
        "rope_type": "llama3",
        "rope_theta": theta,
        "original_max_position_embeddings": original_context,
    } | stretch


LLAMA_3_2_1B = Config("llama", 2048, 32, 8, 64, 16, 8192, 128256, 131072, rope=llama3_rope(5e5, 32.0, 8192))
LLAMA_3_8B = Config(
    "llama",
    4096,
    32,
    8,
    128,
    32,
    14336,
    128256,
    8192,
    rope={"rope_type": "default", "rope_theta": 5e5},
    tied=False,
)
PROMPT, LONG_CONTEXT = trials.PROMPT, 8192
FORCED_STEPS = 8  # whose logits are verified
LAPS = 3  # timings of each contender; few are needed, because a generation already averages many steps
CONTEXT = PROMPT + trials.NEW_TOKENS
ROPE = {"rope_type": "default", "rope_theta": 1e6}
OTHER_FAMILIES = {
    "Qwen3-8B": Config("qwen3", 4096, 32, 8, 128, 36, 12288, 151936, CONTEXT, rope=ROPE, tied=False),
    "Gemma-3-4B": replace(
        Config("gemma3_text", 2560, 8, 4, 256, 34, 10240, 262208, CONTEXT), activation="gelu_tanh", rope=ROPE
    ),
    "Qwen3-30B-A3B": replace(
        Config("qwen3_moe", 2048, 32, 4, 128, 48, 6144, 151936, CONTEXT, rope=ROPE, tied=False),
        experts=128,
        top_k=8,
        expert_hidden=768,
    ),
    "Qwen3.5-9B": replace(
        Config("qwen3_5_text", 4096, 16, 4, 256, 32, 12288, 248320, CONTEXT, tied=False),
        rope=ROPE | {"partial_rotary_factor": 0.25},
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 8,
        delta_key_heads=16,
        delta_value_heads=32,
        delta_key_size=128,
        delta_value_size=128,
        delta_taps=4,
    ),
}
Convert = Callable[[models.Tensors], models.Tensors]
STORED_FORMATS: dict[str, Convert] = {
    "bf16": lambda tensors: tensors,
    "4 bits in groups of 128, as in GPTQ and AWQ": partial(as_stored, scheme=Scheme("gptq", "int4", 128)),
    "the same with act-order": partial(as_stored, scheme=Scheme("gptq", "int4", 128), act_order=True),
    "8 bits, a scale per row": partial(as_stored, scheme=Scheme("compressed-tensors", "int8")),
    "FP8, a scale per block": partial(as_stored, scheme=Scheme("fp8", "fp8", 128, 128)),
}


class Studies(ModelRecipe):
    def checks(self, session: Session) -> Iterator[Table]:
        """Also across the end of a short context. Without --check, the simulator leaves that to the counts."""
        flags, config = session.flags, self.checked
        rungs, precisions = trials.chosen_rungs(self.rungs, flags), demo.precisions(flags)
        yield self.check(session, config, 5, rungs[:1] if session.simulated else rungs, precisions)
        if flags.check or not session.simulated:
            precisions = [demo.main_precision(flags)] if session.simulated else precisions
            config = replace(config, model_type="qwen3", context=SHORT_CONTEXT + 2)
            yield self.check(session, config, SHORT_CONTEXT, rungs, precisions)

    def speed(self, session: Session) -> Iterator[Any]:
        """The checkpoint; or, with --compile or --full and no --model, random weights of the larger shapes."""
        flags, count = session.flags, trials.NEW_TOKENS
        if flags.model is not None or not (flags.compile or flags.full):
            yield from super().speed(session)
        elif demo.is_timed(session):
            prompts = [PROMPT, LONG_CONTEXT] if flags.full else [PROMPT]
            yield from self.shape(session, "Llama-3.2-1B", LLAMA_3_2_1B, count, prompts)
            if flags.full:
                yield from self.shape(session, "Llama-3-8B", LLAMA_3_8B, count // 4, [PROMPT])
                yield other_families(session.device)
                yield stored_formats(session.device)

    def shape(
        self, session: Session, name: str, config: Config, count: int, prompts: Sequence[int]
    ) -> Iterator[Table | Finding]:
        device, chosen = session.device, demo.precisions(session.flags)
        precisions = chosen if len(chosen) == 1 else ["bf16", "int8", "int4"]
        config = replace(config, context=max(prompts) + count)
        self.precompile(session, config, prompts, precisions, torch.bfloat16)
        subject = Subject.random(f"RANDOM WEIGHTS of {name}'s shape", config, device, torch.bfloat16)
        for prompt in prompts:
            yield self.against_peers(session, subject, subject.pack(precisions[0], device), prompt, count)
        if not session.flags.rung:
            bandwidth = ceilings.measure_ceilings(device).read_gb_s
            rows = [self.rate(subject, subject.pack(each, device), count, bandwidth) for each in precisions]
            columns = ["precision", "tokens/s", "us per token", "matrices", "bandwidth used"]
            yield Finding(
                f"The best rung in each precision: {subject.label}",
                columns,
                rows,
                trials.bandwidth_note(bandwidth),
            )

    def against_peers(
        self, session: Session, subject: Subject, weights: Weights, prompt: int, count: int
    ) -> Table:
        ids, is_long = subject.ids[:prompt], prompt > PROMPT
        rows: list[Row] = []
        entries: list[tuple[Row, Callable[[], list[int]]]] = []
        for rung in trials.chosen_rungs(self.rungs, session.flags):
            with trials.reported(Row(rung.name, rung.idea), rows) as row:
                engine = rung.run(weights)
                generate = trials.verify(row, engine, subject.ids[: prompt + FORCED_STEPS], prompt, count)
                entries.append((row, without_prefill(engine, ids, generate()) if is_long else generate))
        floats = subject.in_floats(weights)
        for name, compiled in (("torch ops in a graph", False), ("torch.compile in a graph", True)):
            prepare = partial(peers.torch_in_a_graph, floats, ids, count, compiled, is_long)
            entries += peers.verified(name, prepare, floats, ids, rows)
        trials.time_rows(entries, count, LAPS)
        work = (
            f"{count} tokens after {prompt} in the cache"
            if is_long
            else f"{count} tokens after a prompt of {prompt}"
        )
        return trials.timed_table(subject.label, weights, work, rows, on_roofline=not is_long)

    def rate(self, subject: Subject, weights: Weights, count: int, bandwidth: float) -> list[str | float]:
        name, size = weights.precision.weights, trials.bytes_per_token(weights)
        generate = trials.verify(
            Row(name), self.best(weights), subject.ids[: PROMPT + FORCED_STEPS], PROMPT, count
        )
        microseconds = trials.race([generate], LAPS)[0].microseconds / count
        share = f"{size / microseconds / (1e3 * bandwidth):.0%}"
        return [name, 1e6 / microseconds, microseconds, bench.display.format_bytes(size), share]


def other_families(device: torch.device) -> Finding:
    bandwidth = ceilings.measure_ceilings(device).read_gb_s
    rows: list[list[str | float]] = []
    for name, config in OTHER_FAMILIES.items():
        gc.collect()
        torch.cuda.empty_cache()
        size = 2 * config.parameters
        if 2 * config.count_parameters(config.experts) > 0.9 * models.free_bytes(device):
            rows.append([name, "does not fit", "", "", ""])
            continue
        microseconds = microseconds_per_token(config, device)
        share = f"{size / microseconds / (1e3 * bandwidth):.0%}"
        rows.append([name, 1e6 / microseconds, microseconds, bench.display.format_bytes(size), share])
    columns = ["shape", "tokens/s", "us per token", "matrices that a token reads", "bandwidth used"]
    return Finding("Other families in bf16: RANDOM WEIGHTS", columns, rows, trials.bandwidth_note(bandwidth))


def stored_formats(device: torch.device) -> Finding:
    config = replace(LLAMA_3_8B, context=CONTEXT)
    times = {name: microseconds_per_token(config, device, convert) for name, convert in STORED_FORMATS.items()}
    rows: list[list[str | float]] = [[name, 1e6 / t, f"{times['bf16'] / t:.2f}x"] for name, t in times.items()]
    title = "Checkpoints that are already quantised: RANDOM WEIGHTS of Llama-3-8B's shape"
    return Finding(title, ["format", "tokens/s", "over bf16"], rows, "The head stays in bf16, as in most files.")


def microseconds_per_token(
    config: Config, device: torch.device, convert: Convert = STORED_FORMATS["bf16"]
) -> float:
    """The steps must first give the logits of prefill, which the tests hold to transformers.

    Random DeltaNet layers magnify each other's rounding, so such a model is checked on its first four.
    """

    def engine_of(config: Config) -> SequenceEngine:
        tensors = convert(random_tensors(config, device, torch.bfloat16, alike=True))
        return best_engine(models.pack(tensors, "bf16", device))

    gc.collect()  # an earlier engine's graphs hold its weights
    engine = checked = engine_of(config)
    if config.delta_taps and config.layer_types:
        checked = engine_of(replace(config, layers=4, layer_types=config.layer_types[:4]))
    ids, count = list(range(1, PROMPT + 4)), trials.NEW_TOKENS
    steps = trials.decode_logits(checked, ids, PROMPT)
    bench.compare(steps, checked.logits(ids)[PROMPT - 1 :], trials.bound_for(checked.weights))
    generate = partial(models.Model(engine).generate_ids, ids[:PROMPT], max_tokens=count, temperature=0)
    generate()  # records the graphs
    return trials.race([generate], LAPS)[0].microseconds / count


def without_prefill(engine: SequenceEngine, prompt: list[int], verified: list[int]) -> Callable[[], list[int]]:
    """A generation that only decodes. After a long prompt, prefill would be much of the time."""
    engine.start(prompt, models.Sampling())

    def generate() -> list[int]:
        engine.place(prompt[-1], len(prompt) - 1)
        for _ in verified:
            engine.step()
        return engine.ids[len(prompt) : len(prompt) + len(verified)].tolist()

    if generate() != verified:
        raise Mismatch("the same prompt gave other tokens the second time")
    return generate


# ---- The run ------------------------------------------------------------------------------------------------

RUNGS = [
    Rung("fused", "a kernel per matrix, in a graph", Engine),
    Rung("split", "a long context on all SMs", partial(Engine, split=True)),
    Rung("overlapped", "weights load before the input exists", partial(Engine, split=True, early=True)),
    Rung("streamed", "integer weights, by TMA and dp2a", partial(Engine, split=True, early=True, streamed=True)),
]
STUDIES = Studies(
    RUNGS,
    best_engine,
    SMOLLM2,
    most_kl={"int8": 0.01, "int4": 0.3},
    checked=Config("qwen2", 96, 4, 2, 24, 2, 288, 203, 40, rope=llama3_rope(1e5, 8.0, 16)),
    counted=replace(
        SMOLLM2.config, width=128, heads=4, kv_heads=1, layers=2, hidden=128, vocabulary=256, context=1024
    ),
    counted_ids=600,
    shown_in={"streamed": "int4"},
    counts_note="Splitting the keys adds a kernel to each block, and reads the cache once for a group of heads."
    " Starting kernels early changes no count: it shows only in a GPU's time.",
)
RECIPE = STUDIES.recipe()

if __name__ == "__main__":
    main(RECIPE)
