"""13 Quantised weights: store 8 or 4 bits a weight, and unpack them in registers.

Problem   y = x W^T + bias, for x [M, K] in fp32, fp16 or bf16, and W [N, K] stored in 8 or 4 bits. M is small:
          a decode step has one row for each sequence. Unlike in recipe 06, x is not rounded.
Cost      2 M FLOPs for each weight read, so for a few rows the time is that of reading W, and a quarter of the
          bytes should take a quarter of the time. But a fast card can run only about five instructions in the
          time that four bits take to arrive. Unpacking and multiplying must both fit in those.
Idea      Round each group of a row to evenly spaced levels. The integers become floats by having a constant
          written over their upper bits, and the scale comes out of the sum:

              stored:  w[n, k] = scale[n, g] * (q[n, k] - zero[n, g])         g = k // group_size
              for each row n of W, in parallel:
                  for each stretch of k within one group g:
                      level = as_float(q | bits of C) - (C + zero)             C: a float whose last place is 1
                      y[:, n] += scale * (x[:, stretch] @ level)               on tensor cores, for 16 rows

Paper     [1] Kim, Henry, Fahim, Awadalla 2022, Who Says Elephants Can't Run   https://arxiv.org/abs/2211.10017
          [2] Frantar, Castro, Chen, Hoefler, Alistarh 2024, MARLIN            https://arxiv.org/abs/2408.11743

              symbol        variable   rungs 2 to 4          rung 5
              q             values     global, registers     global, shared memory, registers
              scale, zero   scales     global, registers     global, shared memory, registers
              q - zero      level      registers only        registers only

          Rung 6 launches the kernel of rung 4 or 5. The conversion and the order within a word are from [1].
          Unlike [2], we keep W in plain rows, which also serve the dot products of recipes 08 and 14, and scale
          the sums, so no weight is rounded twice.
Borrows   From recipe 04 or 10: the linear layer, for many rows and for group sizes that are no multiple of 32.
Limits    Those two cases first unpack all of W into x's dtype, and are slower than unquantised weights. So is
          16-bit x from about 64 rows, where bytes no longer set the pace, and fp32 x beyond a few rows: it has
          no tensor cores, and unpacks W again for each row. We round to nearest; GPTQ and AWQ choose the
          integers with the help of sample inputs, and lose less.
Try       1. In `level_pair` for half, change `i / 2 * 8` to `i / 2 * 4`, and run with --check: lanes now hold the
             wrong nibbles for their inputs, and rungs 4 to 6 fail INT4 in fp16.
          2. In `Stage`, change the padding of `values` from 4 words to 0, and run with --simulate: the eight rows
             of an ldmatrix share their banks, and rung 5's conflicts grow more than tenfold.
          3. In `rounding_error`, raise the outlier from 30 to 300, and run with --check. With one group a row,
             INT4 rounds all other weights to 0, and the error of y is 100%.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook import dispatch
from kernel_cookbook.bench import Case, Ladder, Peer, Recipe, Rung, Session, Study, Unsupported, Work, main
from kernel_cookbook.bench.peers import torch_int4
from kernel_cookbook.bench.results import Finding
from kernel_cookbook.bench.verify import close_to, compare
from kernel_cookbook.cards import card_of
from kernel_cookbook.inputs import as_matrix, ceil_div, check_floats, check_tensors, dense, padded_rows
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.memory import empty
from kernel_cookbook.quantized_weight import QuantizedWeight, check_linear, empty_for

import torch
from torch import Tensor

THREADS = 256  # in a block of the kernels that give each thread its own output


class Linear(NamedTuple):
    """The arguments of every rung. x is contiguous [M, K], with zeros added to make K a multiple of 8."""

    x: Tensor
    w: QuantizedWeight
    bias: Tensor | None


# ---- Reference: the format, and the product in float64 ------------------------------------------------------
# A row is cut into groups, the last perhaps short. In a group w = scale * (q - zero), with q an unsigned integer.
# INT8 is symmetric: zero is 128. INT4 has too few levels to waste any, so each group has its own zero, which rides
# in the four lowest bits of its fp32 scale: one load brings both. Words hold neighbouring weights:
#
#      bit    31      24      16       8       0
#      INT8    |   3   |   2   |   1   |   0   |      In INT4, weights 2i and 2i + 1 lie 16 bits apart, so one mask
#      INT4    | 7 | 5 | 3 | 1 | 6 | 4 | 2 | 0 |      leaves them where a pair of 16-bit floats needs them.
#
# A row is padded to whole chunks of 16 bytes, with weights of 0.


def reference_weight(w: QuantizedWeight) -> Tensor:
    """The format in plain torch: float64 [N, K]."""
    shifts = [0, 8, 16, 24] if w.bits == 8 else [0, 16, 4, 20, 8, 24, 12, 28]
    q = torch.stack([w.values >> shift & 2**w.bits - 1 for shift in shifts], -1).flatten(1)[:, : w.K]
    scales = w.scales[:, torch.arange(w.K, device=q.device) // w.group_size]
    return scales.double().mul_(q - (128 if w.bits == 8 else scales.view(torch.int32) & 15))


def reference(a: Linear) -> Tensor:
    """On the weights as stored: so the tables show the kernels' error, and not that of the format."""
    y = a.x[:, : a.w.K].double() @ reference_weight(a.w).T
    return y if a.bias is None else y + a.bias


# ---- What all rungs share: unpacking, and the launch --------------------------------------------------------
# The instruction that turns an integer into a float has a fraction of the throughput of an addition. But in
# the float 2^23 the last place is worth 1, so writing q into its lowest bits makes 2^23 + q, and one subtraction
# then removes both the 2^23 and the zero. With q four bits higher up, 2^19 does the same, which saves shifting it.
#
# __byte_perm(a, b, 0x7650) makes a word of four bytes. Each digit picks one: 0 to 3 are those of a, 4 to 7 of b.

UNPACK = Snippet(r"""
template <int BITS>
constexpr int PER_WORD_OF = 32 / BITS;

// (a & mask) | b, whose truth table is 0xea, in one instruction. Given two constants, the compiler would use two.
__device__ inline u32 and_or(u32 a, u32 mask, u32 b) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
    return a;
}

template <int BITS>
__device__ inline u32 zero_point(float scale) {
    return BITS == 8 ? 128 : __float_as_uint(scale) & 15;
}

// q - zero for weight i of a word, exactly. i must be a constant.
template <int BITS>
__device__ inline float level(u32 word, int i, float scale) {
    int place = BITS == 8 ? 0 : i / 2 * 4;
    u32 power = (127 + 23 - place) << 23;  // the float in which bit `place` is worth 1
    u32 biased = BITS == 8 ? __byte_perm(word, power, 0x7650 + i)  // byte i, under three of `power`
                           : and_or(word >> (i % 2 * 16), 15 << place, power);
    return __uint_as_float(biased) - __uint_as_float(power + (zero_point<BITS>(scale) << place));
}

// 16 bytes of a row, all in one group.
template <int BITS>
struct PackedChunk {
    static constexpr int SIZE = 4 * PER_WORD_OF<BITS>;
    u32 word[4];

    // Weights are read once, so the load tells the caches to drop them first.
    __device__ static PackedChunk load(const u32* at) {
        uint4 bits = __ldcs(reinterpret_cast<const uint4*>(at));
        return {{bits.x, bits.y, bits.z, bits.w}};
    }
    __device__ float level(int i, float scale) const {
        return ::level<BITS>(word[i / PER_WORD_OF<BITS>], i % PER_WORD_OF<BITS>, scale);
    }
    // The dot product of the weights with SIZE inputs.
    __device__ float dot(const float* x, float scale) const {
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < SIZE; i++) {
            sum += level(i, scale) * x[i];
        }
        return scale * sum;
    }
};
""")

FORMAT = Snippet(
    r"""
constexpr int PER_WORD = PER_WORD_OF<W_BITS>;
constexpr int LARGEST = (1 << W_BITS) - 1;

struct Layout {
    int N, K;
    int words, groups;  // of a row
};

// The lowest bit of weight i of a word.
__device__ constexpr int place_of(int i) {
    return W_BITS == 8 ? 8 * i : i / 2 * 4 + i % 2 * 16;
}
""",
    uses=[UNPACK],
)


def layout(w: QuantizedWeight) -> tuple[int, ...]:
    return *w.shape, w.values.shape[1], w.scales.shape[1]  # the `Layout` struct


def launch(kernel: Kernel, a: Linear, blocks: int, threads: int, **options: Any) -> Tensor:
    x, w, bias = a
    y = empty((len(x), len(w.values)), x.dtype, x.device)
    arguments = (x, w.values, w.scales, bias, y, *x.shape, layout(w))
    kernel(blocks, threads, arguments, T=x.dtype, W_BITS=w.bits, GROUP=w.group_size, **options)
    return y


def why_not_groups_of(multiple: int, a: Linear) -> str | None:
    return f"needs a group size that is a multiple of {multiple}" if a.w.group_size % multiple else None


# ---- Into the format, and back ------------------------------------------------------------------------------

FIND_SCALES = Kernel(
    r"""
// A warp for each group. The range always takes in 0, so that a weight of 0 stays exactly 0.
extern "C" __global__ void find_scales(const T* weight, float* scales, float limit, Layout p) {
    i64 group = global_thread_id() / WARP_SIZE;
    if (group >= i64(p.N) * p.groups) {
        return;
    }
    int start = group % p.groups * GROUP;
    const T* from = weight + group / p.groups * p.K + start;
    float above = 0.0f;
    float below = 0.0f;
    for (int i = lane_id(); i < min(GROUP, p.K - start); i += WARP_SIZE) {
        float w = from[i];
        above = max(above, w == w ? w : INFINITY);  // max would hide a NaN; this spoils the whole group
        below = max(below, -w);
    }
    above = warp_max(above);
    below = warp_max(below);
    // Each part is divided alone, since above + below could overflow. 0 / 0 converts to 0.
    float scale = W_BITS == 8 ? max(above, below) / 127 : above / LARGEST + below / LARGEST;
    u32 zero = W_BITS == 8 ? 128 : min(__float2uint_rn(below / scale), LARGEST);
    if (scale < INFINITY) {
        scale = min(scale, limit / max(zero, LARGEST - zero));  // no level may overflow T
    }
    if (lane_id() == 0) {
        scales[group] = W_BITS == 8 ? scale : __uint_as_float(and_or(__float_as_uint(scale), ~LARGEST, zero));
    }
}
""",
    uses=[FORMAT],
)

PACK = Kernel(
    r"""
// A thread for each word.
extern "C" __global__ void pack(const T* weight, const float* scales, u32* values, Layout p) {
    i64 n = global_thread_id() / p.words;
    int first = global_thread_id() % p.words * PER_WORD;
    if (n >= p.N) {
        return;
    }
    u32 word = 0;
    for (int i = 0; i < PER_WORD; i++) {
        int k = first + i;
        float scale = scales[n * p.groups + min(k, p.K - 1) / GROUP];
        int steps = k < p.K ? __float2int_rn(weight[n * p.K + k] / scale) : 0;
        word |= u32(clamp(i64(steps) + zero_point<W_BITS>(scale), 0, LARGEST)) << place_of(i);
    }
    values[global_thread_id()] = word;
}
""",
    uses=[FORMAT],
)

DEQUANTIZE = Kernel(
    r"""
// A thread for each 8 weights. With WHOLE they are aligned, and within one row and one group.
extern "C" __global__ void dequantize(const u32* values, const float* scales, T* out, Layout p) {
    constexpr int SPAN = 8;
    int spans = ceil_div(p.K, SPAN);
    i64 n = global_thread_id() / spans;
    int first = (global_thread_id() - n * spans) * SPAN;
    if (n >= p.N) {
        return;
    }
    float w[SPAN];
#pragma unroll
    for (int i = 0; i < SPAN; i++) {
        float scale = scales[n * p.groups + (WHOLE ? first : min(first + i, p.K - 1)) / GROUP];
        w[i] = scale * level<W_BITS>(values[n * p.words + first / PER_WORD + i / PER_WORD], i % PER_WORD, scale);
    }
    out += n * p.K + first;
#pragma unroll
    for (int i = 0; i < SPAN; i += WHOLE ? Vec<T>::SIZE : 1) {
        if (WHOLE) {
            Vec<T>::pack(w + i).store(out + i);
        } else if (first + i < p.K) {
            out[i] = T(w[i]);
        }
    }
}
""",
    uses=[FORMAT],
)


def quantize_weight(weight: Tensor, *, bits: int, group_size: int | None = 128) -> QuantizedWeight:
    """kc.quantize_weight."""
    w = empty_for(weight, bits, group_size)
    weight = dense(weight)
    defines: dict[str, Any] = {"T": w.dtype, "W_BITS": w.bits, "GROUP": w.group_size}
    limit = 0.9999 * torch.finfo(w.dtype).max  # with room for the zero point in the scale's last bits
    FIND_SCALES(ceil_div(32 * w.scales.numel(), THREADS), THREADS, (weight, w.scales, limit, layout(w)), **defines)
    PACK(ceil_div(w.values.numel(), THREADS), THREADS, (weight, w.scales, w.values, layout(w)), **defines)
    return w


def dequantize_into(w: QuantizedWeight, out: Tensor) -> Tensor:
    """Fills and returns `out`, a contiguous [N, K]."""
    check_floats(out=out)
    check_tensors(weight=w.values, out=out)
    if out.shape != w.shape or not out.is_contiguous():
        raise ValueError(f"out must be contiguous and of shape {list(w.shape)}")
    whole = w.K % 8 == 0 and w.group_size % 8 == 0 and out.data_ptr() % 16 == 0
    blocks = ceil_div(len(out) * ceil_div(w.K, 8), THREADS)
    arguments = (w.values, w.scales, out, layout(w))
    DEQUANTIZE(blocks, THREADS, arguments, T=out.dtype, W_BITS=w.bits, GROUP=w.group_size, WHOLE=whole)
    return out


# ---- Rung 1: naive ------------------------------------------------------------------------------------------

NAIVE = Kernel(
    r"""
// A thread for each output. Neighbouring threads read different rows of W, so no two share a memory sector.
extern "C" __global__ void naive(const T* x, const u32* values, const float* scales, const T* bias, T* y, int M,
                                 int K, Layout p) {
    i64 m = global_thread_id() / p.N;
    i64 n = global_thread_id() % p.N;
    if (m >= M) {
        return;
    }
    float sum = bias ? float(bias[n]) : 0.0f;
    for (int k = 0; k < p.K; k++) {
        float scale = scales[n * p.groups + k / GROUP];
        int q = values[n * p.words + k / PER_WORD] >> place_of(k % PER_WORD) & LARGEST;
        sum += scale * (q - int(zero_point<W_BITS>(scale))) * x[m * K + k];
    }
    y[m * p.N + n] = T(sum);
}
""",
    uses=[FORMAT],
)


def naive(a: Linear) -> Tensor:
    return launch(NAIVE, a, ceil_div(len(a.x) * len(a.w.values), THREADS), THREADS)


# ---- Rungs 2 and 3: whole chunks, and bit tricks ------------------------------------------------------------
# Rung 2. Rung 1 uses a sliver of each memory sector. Here a block takes ROWS rows of W, and its threads lie along
# K, a chunk each. A thread loads the inputs of its chunk once for all the rows, and scales once for each chunk.
#
#                   thread 0   thread 1   thread 2  ...
#      x          [ 32 inputs | 32 inputs | 32 inputs |
#      W, row n   [ 16 bytes  | 16 bytes  | 16 bytes  |      -> sum over the block -> y[n]
#         row n+1 [ 16 bytes  | 16 bytes  | 16 bytes  |      -> sum over the block -> y[n + 1]
#
# Rung 3 (BIT_TRICKS). The bytes now arrive faster than shifts and conversions can turn them into floats.
# `level` does without most. This rung takes fp32 too, and any number of rows of x, one after the other.

CHUNKS = Kernel(
    r"""
using Chunk = PackedChunk<W_BITS>;

__device__ float dot_by_conversion(const Chunk& chunk, const float* x, float scale) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < Chunk::SIZE; i++) {
        int q = chunk.word[i / PER_WORD] >> place_of(i % PER_WORD) & LARGEST;
        sum += float(q - int(zero_point<W_BITS>(scale))) * x[i];
    }
    return scale * sum;
}

// The inputs of one chunk. Only the first `count` exist.
__device__ void load_inputs(float (&inputs)[Chunk::SIZE], const T* from, int count) {
#pragma unroll
    for (int i = 0; i < Chunk::SIZE; i += Vec<T>::SIZE) {
        Vec<T> vector = i < count ? Vec<T>::load(from + i) : Vec<T>{};
#pragma unroll
        for (int j = 0; j < Vec<T>::SIZE; j++) {
            inputs[i + j] = vector[j];
        }
    }
}

// Blocks with the same weights are neighbours, so that all but the first find them in L2.
extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE, 1)
chunks(const T* x, const u32* values, const float* scales, const T* bias, T* y, int M, int K, Layout p) {
    __shared__ float of_warp[WARPS][ROWS];
    i64 m = blockIdx.x % M;
    int first = blockIdx.x / M * ROWS;

    float sums[ROWS] = {};
    for (u32 k = threadIdx.x * Chunk::SIZE; k < K; k += WARPS * WARP_SIZE * Chunk::SIZE) {
        Chunk chunk[ROWS];
        float scale[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            i64 n = min(first + r, p.N - 1);  // past the end, the last row again: simpler than a branch
            chunk[r] = Chunk::load(values + n * p.words + k / PER_WORD);
            scale[r] = scales[n * p.groups + k / GROUP];
        }
        float inputs[Chunk::SIZE];
        load_inputs(inputs, x + m * K + k, K - k);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            sums[r] += BIT_TRICKS ? chunk[r].dot(inputs, scale[r]) : dot_by_conversion(chunk[r], inputs, scale[r]);
        }
    }

#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        float sum = warp_sum(sums[r]);
        if (lane_id() == 0) {
            of_warp[warp_id()][r] = sum;
        }
    }
    __syncthreads();  // every warp's sums are there
    int n = first + threadIdx.x;
    if (threadIdx.x < ROWS && n < p.N) {
        float sum = bias ? float(bias[n]) : 0.0f;
        for (int warp = 0; warp < WARPS; warp++) {
            sum += of_warp[warp][threadIdx.x];
        }
        y[m * p.N + n] = T(sum);
    }
}
""",
    uses=[FORMAT],
)


def chunks(a: Linear, bit_tricks: bool = True) -> Tensor:
    if reason := why_not_groups_of(32, a):
        raise Unsupported(reason)
    rows = 8
    warps = 4 if a.w.values.shape[1] > 256 else 1  # short rows would leave most of four warps idle
    blocks = len(a.x) * ceil_div(len(a.w.values), rows)
    return launch(CHUNKS, a, blocks, 32 * warps, ROWS=rows, WARPS=warps, BIT_TRICKS=bit_tricks)


# ---- Rung 4: tensor cores -----------------------------------------------------------------------------------
# Rung 3 spends three instructions a weight, for every row of x. Here two instructions unpack two weights, and an
# mma multiplies 256 of them by 8 rows of x. W is the mma's A and x its B, so what comes out is y transposed.
#
# Four lanes, a quad, share a row. The mma expects lane t of them to hold k = 2t, 2t + 1, 2t + 8, 2t + 9. But a sum
# does not care about its order: any four k will do, if the lane holds the same four of x. So it takes neighbours:
#
#                    lane 4j    lane 4j+1   lane 4j+2   lane 4j+3
#      W, row j    [ 16 bytes  | 16 bytes  | 16 bytes  | 16 bytes  ]      A tile is 16 rows of W. The quad's
#      W, row j+8  [ 16 bytes  | 16 bytes  | 16 bytes  | 16 bytes  ]      stretch of K lies within one group, so
#      x, row j    [ 32 inputs | 32 inputs | 32 inputs | 32 inputs ]      its sum is scaled once.
#
# The warps of a block share their tiles and split K. Otherwise there would be too few warps to fill the card.

FRAGMENTS = Snippet(
    r"""
constexpr int BN = 16 * TILES;       // rows of W for each block, which also takes BM rows of x
constexpr int OCTETS = BM / 8;       // of those rows of x: an mma takes eight
constexpr int PAIRS = PER_WORD / 2;  // of weights in a word; a pair of inputs fills one register
constexpr int CHUNK = 4 * PER_WORD;  // weights in 16 bytes
constexpr u32 BOTH = 0x00010001;     // times a 16-bit pattern: that pattern in both halves

// As `level`, for weights 2i and 2i + 1 of a word at once. In fp16 the last place of 2^10 is worth 1.
__device__ u32 level_pair(half, u32 word, int i, float scale) {
    int place = W_BITS == 8 ? 0 : i % 2 * 4;
    u32 powers = BOTH * ((15 + 10 - place) << 10);
    u32 pair = W_BITS == 8 ? __byte_perm(word, powers, 0x5150 + 0x0202 * i)  // bytes 2i and 2i + 1
                           : and_or(word >> (i / 2 * 8), (BOTH * 15) << place, powers);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(powers + (BOTH << place) * zero_point<W_BITS>(scale)));
    return pair;
}

// In bf16 it is 2^7, which leaves no room for a byte. Those go through fp32, whose upper half is a bf16.
__device__ u32 level_pair(bfloat16, u32 word, int i, float scale) {
    if (W_BITS == 8) {
        u32 low = __float_as_uint(level<8>(word, 2 * i, scale));
        u32 high = __float_as_uint(level<8>(word, 2 * i + 1, scale));
        return __byte_perm(low, high, 0x7632);  // the upper half of each
    }
    u32 powers = BOTH * ((127 + 7) << 7);
    u32 minus_ones = BOTH * 0xbf80;  // before sm_90, bf16 has a multiply-add but no subtraction
    u32 pair = and_or(word >> (4 * i), BOTH * 15, powers);
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(pair) : "r"(powers + BOTH * zero_point<4>(scale)), "r"(minus_ones));
    return pair;
}

// Adds a tile's product over one stretch. The lane has WORDS words of its two rows of W, and their inputs.
template <int WORDS>
__device__ void multiply(float (&sums)[OCTETS][4], const u32 (&words)[2][WORDS], const float (&scale)[2],
                         const u32 (&inputs)[OCTETS][WORDS * PAIRS]) {
    float unscaled[OCTETS][4] = {};
#pragma unroll
    for (int pair = 0; pair < WORDS * PAIRS; pair += 2) {
        u32 a[4];  // this pair of rows j and j + 8, then the next pair of both
#pragma unroll
        for (int i = 0; i < 4; i++) {
            a[i] = level_pair(T(), words[i % 2][pair / PAIRS], pair % PAIRS + i / 2, scale[i % 2]);
        }
#pragma unroll
        for (int o = 0; o < OCTETS; o++) {
            mma<T>(unscaled[o], a, inputs[o][pair], inputs[o][pair + 1]);
        }
    }
    for (int o = 0; o < OCTETS; o++) {
        for (int i = 0; i < 4; i++) {
            sums[o][i] += scale[i / 2] * unscaled[o][i];
        }
    }
}

// A block's part of y: `rows` rows from m, and BN columns from n.
struct Part {
    int m, n, rows;

    __device__ Part(int M)
        : m(blockIdx.x % ceil_div(M, BM) * BM), n(blockIdx.x / ceil_div(M, BM) * BN), rows(min(M - m, BM)) {}

    // For rung 6: asks L2 for the first LINES lines of each row. Safe even while an earlier kernel writes them.
    template <int LINES>
    __device__ void prefetch(const u32* values, const float* scales, Layout p) const {
        constexpr int LINE = 32;  // words
        i64 row = n + threadIdx.x;
        if (threadIdx.x < BN && row < p.N && p.K > 0) {
            prefetch_to_l2(scales + row * p.groups);
            for (int i = 0; i < LINES; i++) {
                prefetch_to_l2(values + row * p.words + min(i * LINE, p.words - 1));
            }
        }
    }

    // Adds up the sums of the first WARPS warps, and stores y. The pitch spreads a warp's stores over all banks.
    template <int THREADS>
    __device__ void finish(const float (&sums)[TILES][OCTETS][4], void* shared, const T* bias, T* y, int N) const {
        auto& of_warp = *static_cast<float(*)[WARPS][BM][BN + 4]>(shared);
        int column = threadIdx.x % BN;
        bool stores = threadIdx.x < THREADS / BN * BN && n + column < N;
        float offset = bias && stores ? float(bias[n + column]) : 0.0f;
#pragma unroll
        for (int tile = 0; tile < TILES && warp_id() < WARPS; tile++) {
            for (int o = 0; o < OCTETS; o++) {
                for (int i = 0; i < 4; i++) {  // a fragment holds y transposed
                    int row = 8 * o + 2 * (lane_id() % 4) + i % 2;
                    of_warp[warp_id()][row][16 * tile + i / 2 * 8 + lane_id() / 4] = sums[tile][o][i];
                }
            }
        }
        __syncthreads();  // every warp's sums are there
#pragma unroll
        for (int r = 0; r < BM; r += THREADS / BN) {
            int row = r + threadIdx.x / BN;
            if (stores && row < rows) {
                float sum = offset;
                for (int warp = 0; warp < WARPS; warp++) {
                    sum += of_warp[warp][row][column];
                }
                y[i64(m + row) * N + n + column] = T(sum);
            }
        }
    }
};
""",
    uses=[FORMAT],
)

DIRECT = Kernel(
    r"""
constexpr int STRIDE = WARPS * 4 * CHUNK;  // from a warp's stretch to its next
constexpr int AHEAD = W_BITS / 4;           // stretches that are loaded before any is used

// One tile a block. The second bound limits the registers: it takes many warps to hide the wait for memory.
extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE, ceil_div(RESIDENT / OCTETS, WARPS))
direct(const T* x, const u32* values, const float* scales, const T* bias, T* y, int M, int K, Layout p) {
    __shared__ float shared[WARPS * BM * (BN + 4)];
    Part part(M);
    part.prefetch<AHEAD * WARPS / 2>(values, scales, p);
    wait_for_earlier_kernels();

    float sums[1][OCTETS][4] = {};
    for (int start = warp_id() * 4 * CHUNK; start < K; start += AHEAD * STRIDE) {
        int k = start + lane_id() % 4 * CHUNK;
        u32 words[AHEAD][2][4];
        float scale[AHEAD][2];
#pragma unroll
        for (int s = 0; s < AHEAD; s++) {
            for (int r = 0; r < 2; r++) {
                // Past the end, the last row or chunk again: its sums are not stored, or its inputs are zeros.
                u64 n = u32(min(part.n + 8 * r + lane_id() / 4, p.N - 1));
                u32 word = min(u32(k + s * STRIDE) / PER_WORD, p.words - 4);
                Vec<u32> chunk = Vec<u32>::load_streaming(values + n * u32(p.words) + word);
                memcpy(words[s][r], &chunk, sizeof(chunk));
                scale[s][r] = scales[n * u32(p.groups) + word / (GROUP / PER_WORD)];
            }
        }
#pragma unroll
        for (int s = 0; s < AHEAD; s++) {
            u32 inputs[OCTETS][4 * PAIRS];
#pragma unroll
            for (int at = 0; at < OCTETS * PAIRS; at++) {
                int o = at / PAIRS;
                int v = at % PAIRS;  // a chunk's inputs are PAIRS vectors of eight
                int row = 8 * o + lane_id() / 4;
                int offset = s * STRIDE + 8 * v;
                const T* from = x + i64(part.m + row) * K + k;
                Vec<T> eight = row < part.rows && offset < K - k ? Vec<T>::load(from + offset) : Vec<T>{};
                memcpy(&inputs[o][4 * v], &eight, sizeof(eight));
            }
            multiply(sums[0], words[s], scale[s], inputs);
        }
    }
    let_later_kernels_start();  // not sooner: their blocks would crowd onto whichever SMs had room
    part.finish<WARPS * WARP_SIZE>(sums, shared, bias, y, p.N);
}
""",
    uses=[FRAGMENTS],
)


def why_not_tensor_cores(a: Linear) -> str | None:
    return None if card_of(a.x.device).has_tensor_cores(a.x.dtype) else f"no tensor cores for {a.x.dtype} here"


def why_not_direct(a: Linear) -> str | None:
    return why_not_tensor_cores(a) or why_not_groups_of(512 // a.w.bits, a)  # a quad's 64 bytes


def direct(a: Linear, early: bool = False) -> Tensor:
    if reason := why_not_direct(a):
        raise Unsupported(reason)
    BM = 8 if len(a.x) <= 8 else 16
    resident = 32  # warps on an SM
    blocks = ceil_div(len(a.x), BM) * ceil_div(len(a.w.values), 16)
    room = resident * card_of(a.x.device).sm_count
    # As many warps as fit on the card at once, and have a stretch or so each.
    warps = next((count for count in (16, 8) if blocks * count <= room and 64 * count < a.w.K), 4)
    return launch(DIRECT, a, blocks, 32 * warps, early=early, BM=BM, TILES=1, WARPS=warps, RESIDENT=resident)


# ---- Rungs 5 and 6: a pipeline, and an early start ----------------------------------------------------------
# Rung 5. Every tile of rung 4 reads all of x, which at 16 rows is four times the bytes of an INT4 tile. Here a
# block has as many tiles as leave one block for each SM, and a warp uses its inputs for them all. One block is too
# few warps to hide the wait for memory, so four more warps do nothing but copy, into a ring of stages:
#
#      copying warps       | stage 2 | stage 0 | stage 1 |          ldmatrix gives lane t of a quad word t of a
#      multiplying warps   | stage 0 | stage 1 | stage 2 |          chunk, so a stretch can be as short as 32
#
# Rung 6 (`early`, from sm_90 on). These kernels are so short that memory idles for a good part of them, while one
# ends and the next starts. So the next starts sooner, and asks for its first weights before it waits for its x.

PIPELINED = Kernel(
    r"""
constexpr int COPIERS = 4 * WARP_SIZE;
constexpr int THREADS = WARPS * WARP_SIZE + COPIERS;
constexpr int BK = WARPS * SLICE * CHUNK;  // of K, in a stage: each multiplying warp takes SLICE chunks
constexpr int WORDS = STRETCH / CHUNK;     // that a lane has of a stretch, which lies within one group

// The padding puts the rows that one instruction reads in different banks.
struct Stage {
    u32 values[BN][BK / PER_WORD + 4];
    T x[BM][BK + CHUNK];
    float scales[BN][BK / SHARING + 1];  // one for each SHARING weights
};

// Starts copying the slab at row `top` and k = `start` of a matrix whose elements each stand for PER_ELEMENT of K.
// One copy covers PER_COPY of K. What lies past `rows` or K becomes zeros.
template <int PER_ELEMENT, int PER_COPY, class E, int ROWS, int PITCH>
__device__ void copy_slab(E (&slab)[ROWS][PITCH], const E* from, u32 stride, int top, int rows, u32 start, int K) {
    constexpr int COLUMNS = BK / PER_COPY;
    constexpr int SIZE = ceil_div(PER_COPY, PER_ELEMENT);  // elements in a copy
    int row = threadIdx.x % COPIERS / COLUMNS;
    int column = threadIdx.x % COLUMNS;
    u32 k = start + column * PER_COPY;
    int rows_left = k < K ? rows - top - row : 0;
    from += u64(top + row) * stride + k / PER_ELEMENT;
#pragma unroll
    for (int r = 0; r < ROWS; r += COPIERS / COLUMNS) {
        if (row < ROWS - r) {
            (SIZE == 1 ? cp_async_word : cp_async)(&slab[row + r][column * SIZE], from, r < rows_left);
        }
        from += COPIERS / COLUMNS * stride;
    }
}

// Adds this warp's slice of a stage to its sums.
__device__ void multiply_slice(float (&sums)[TILES][OCTETS][4], const Stage& stage) {
    struct alignas(4 * PAIRS) InputsOfWord {
        u32 pairs[PAIRS];
    };
    int k = warp_id() * SLICE * CHUNK;
    u32 inputs[SLICE / WORDS][OCTETS][WORDS * PAIRS];
#pragma unroll
    for (int c = 0; c < SLICE; c++) {  // chunk c is word c % WORDS of stretch c / WORDS
        for (int o = 0; o < OCTETS; o++) {
            const T& from = stage.x[8 * o + lane_id() / 4][k + c * CHUNK + lane_id() % 4 * PER_WORD];
            InputsOfWord loaded = reinterpret_cast<const InputsOfWord&>(from);
            memcpy(&inputs[c / WORDS][o][c % WORDS * PAIRS], &loaded, sizeof(loaded));
        }
    }
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        u32 words[SLICE / WORDS][2][WORDS];
#pragma unroll
        for (int c = 0; c < SLICE; c += 2) {
            u32 r[4];  // rows j and j + 8 of chunk c, and then of chunk c + 1
            ldmatrix(r, &stage.values[16 * tile + lane_id() % 16][k / PER_WORD + 4 * (c + lane_id() / 16)]);
            for (int i = 0; i < 4; i++) {
                words[(c + i / 2) / WORDS][i % 2][(c + i / 2) % WORDS] = r[i];
            }
        }
#pragma unroll
        for (int s = 0; s < SLICE / WORDS; s++) {
            int n = 16 * tile + lane_id() / 4;
            int column = (k + s * STRETCH) / SHARING;
            multiply(sums[tile], words[s], {stage.scales[n][column], stage.scales[n + 8][column]}, inputs[s]);
        }
    }
}

// __syncthreads() for warps that arrive from different places in the program.
__device__ void hand_over() {
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

extern "C" __global__ void __launch_bounds__(THREADS)
pipelined(const T* x, const u32* values, const float* scales, const T* bias, T* y, int M, int K, Layout p) {
    extern __shared__ __align__(16) Stage stages[];
    Part part(M);
    part.prefetch<4>(values, scales, p);
    let_later_kernels_start();
    wait_for_earlier_kernels();

    float sums[TILES][OCTETS][4] = {};
    int steps = ceil_div(K, BK);
    if (uniform_warp_id() < WARPS) {
        for (u32 step = 0; step < steps; step++) {
            hand_over();  // this step's stage is whole
            multiply_slice(sums, stages[step % STAGES]);
        }
    } else {
#pragma unroll 1
        for (u32 step = 0; step < steps + STAGES - 1; step++) {
            if (step >= STAGES - 1) {
                cp_async_wait<STAGES - 2>();
                hand_over();  // the stage that is filled next has been used
            }
            if (step < steps) {
                Stage& to = stages[step % STAGES];
                copy_slab<PER_WORD, CHUNK>(to.values, values, p.words, part.n, p.N, step * BK, K);
                copy_slab<GROUP, SHARING>(to.scales, scales, p.groups, part.n, p.N, step * BK, K);
                copy_slab<1, 8>(to.x, x, K, part.m, M, step * BK, K);
            }
            cp_async_commit();
        }
    }
    __syncthreads();  // all warps are done with the stages, whose memory `finish` reuses
    part.finish<THREADS>(sums, stages, bias, y, p.N);
}
""",
    uses=[FRAGMENTS],
)


def pipelined(a: Linear, early: bool = False) -> Tensor:
    if reason := why_not_tensor_cores(a) or why_not_groups_of(32, a):
        raise Unsupported(reason)
    M, N, card = len(a.x), len(a.w.values), card_of(a.x.device)
    warps, chunk, group = 8, 128 // a.w.bits, a.w.group_size
    BM = 8 if M <= 8 else 16
    stages = 3 if card.arch >= 80 else 2

    def ring_bytes(tiles: int, chunks: int) -> int:
        BK = warps * chunks * chunk
        row_of_w = 16 * (BK // chunk + 1) + 4 * (BK // math.gcd(group, BK) + 1)  # values and scales, as in Stage
        return stages * (16 * tiles * row_of_w + 2 * BM * (BK + chunk))

    most_tiles = max(tiles for tiles in range(1, 9) if ring_bytes(tiles, 2) <= card.shared_limit)
    tiles_an_sm = max(1, ceil_div(ceil_div(M, BM) * ceil_div(N, 16), card.sm_count))
    waves = ceil_div(tiles_an_sm, most_tiles)  # of blocks, one after the other
    tiles = ceil_div(tiles_an_sm, waves)
    chunks = 4 if tiles <= 4 and ring_bytes(tiles, 4) <= card.shared_limit else 2  # in a warp's slice
    sums_bytes = 4 * warps * BM * (16 * tiles + 4)  # for `finish`
    # Half of an SM's memory at least, or blocks that start early crowd onto the first SMs to have room.
    shared = max(ring_bytes(tiles, chunks), sums_bytes, card.shared_limit // 2)
    sizes = {"BM": BM, "TILES": tiles, "WARPS": warps, "SLICE": chunks, "STAGES": stages}
    sizes |= {"STRETCH": math.gcd(group, chunks * chunk), "SHARING": math.gcd(group, warps * chunks * chunk)}
    blocks = ceil_div(M, BM) * ceil_div(N, 16 * tiles)
    return launch(PIPELINED, a, blocks, 32 * (warps + 4), shared=shared, early=early, **sizes)


def early(a: Linear) -> Tensor:
    """Rung 4 starts faster, and wins while x is small."""
    return (direct if len(a.x) <= 2 and not why_not_direct(a) else pipelined)(a, early=True)


def dequantized(a: Linear) -> Tensor:
    """With many rows the arithmetic is the limit, and it is cheaper to unpack each weight only once."""
    return dispatch.linear(a.x[:, : a.w.K], a.w.dequantize(a.x.dtype), a.bias)


# ---- The recipe's function ----------------------------------------------------------------------------------


def arrange(x: Tensor, packed: QuantizedWeight, bias: Tensor | None) -> Linear:
    """Checks the arguments of kc.quantized_linear, and brings them into the form that the rungs take."""
    check_linear(x, packed, bias)
    return Linear(padded_rows(as_matrix(x), 8), packed, None if bias is None else dense(bias))


def best_rung(a: Linear) -> Callable[[Linear], Tensor]:
    rung, most_rows = (chunks, 16) if why_not_tensor_cores(a) else (early, 128)
    return dequantized if len(a.x) > most_rows or why_not_groups_of(32, a) else rung


def quantized_linear(x: Tensor, packed: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """kc.quantized_linear."""
    a = arrange(x, packed, bias)
    return best_rung(a)(a).view(*x.shape[:-1], len(packed.values))


# ---- Study: what the rounding costs -------------------------------------------------------------------------


def rounding_error(session: Session) -> Iterator[Finding]:
    x, normal = torch.randn(2, 16, 1024, generator=torch.Generator().manual_seed(0)).half().to(session.device)
    spiked = normal.clone()
    spiked[:, 0] = 30
    x[:, 0] = 0  # so that the outlier adds nothing to y, and cannot dwarf the error that it causes
    exact, rows = x.double() @ normal.double().T, []
    for bits, size in ((8, 128), (4, 32), (4, 128), (4, None)):
        plain, hard = (Linear(x, quantize_weight(W, bits=bits, group_size=size), None) for W in (normal, spiked))
        errors = [f"{(reference(a) - exact).norm() / exact.norm():.1%}" for a in (plain, hard)]
        own = compare(best_rung(plain)(plain), reference(plain)).error
        rows.append((bits, size or "a row", f"{8 * plain.w.nbytes / normal.numel():.2f}", *errors, f"{own:.0e}"))
    columns = ["bits", "group", "bits with scales", "error of y", "with an outlier", "kernel error"]
    note = "Errors of y are against the unrounded W. One large weight in each row coarsens its whole group."
    yield Finding("Quantisation error, on normal weights of size 1", columns, rows, note)


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def inputs(
    dtype: torch.dtype,
    device: torch.device,
    M: int,
    N: int,
    K: int,
    bits: int,
    group: int = 128,
    bias: bool = False,
) -> tuple[Linear]:
    x, weight, offsets = (torch.randn(shape, dtype=dtype, device=device) for shape in ((M, K), (N, K), (N,)))
    packed = quantize_weight(weight, bits=bits, group_size=group)
    return (arrange(x, packed, offsets if bias else None),)


def work(a: Linear) -> Work:
    outputs = len(a.x) * len(a.w.values)
    return Work(a.w.nbytes + a.x.nbytes + outputs * a.x.element_size(), "GB/s", operations=2 * outputs * a.w.K)


def cublas(a: Linear) -> Callable[[], Tensor]:
    """The same weights, held in x's dtype."""
    return partial(torch.nn.functional.linear, a.x[:, : a.w.K], a.w.dequantize(a.x.dtype), a.bias)


LADDER = Ladder(
    name="quantized linear",
    inputs=inputs,
    verifier=close_to(reference),
    work=work,
    rungs=[
        Rung("naive", "a thread for each output", naive),
        Rung("chunks", "16-byte loads along K", partial(chunks, bit_tricks=False)),
        Rung("bit-tricks", "no conversion instruction", chunks),
        Rung("mma", "tensor cores", direct),
        Rung("pipelined", "x reused, warps that copy", pipelined),
        Rung("early", "mma or pipelined, started early", early),
    ],
    peers=[Peer("cuBLAS, unpacked", cublas), Peer("torch int4pack_mm", lambda a: torch_int4(*a))],
    checks=[
        Case(torch.float16, M=1, N=37, K=576, bits=4, bias=True),
        Case(torch.bfloat16, M=19, N=50, K=1099, bits=4, group=32),
        Case(torch.float16, M=25, N=20, K=330, bits=8, group=64, bias=True),
        Case(torch.float32, M=2, N=9, K=75, bits=4, group=64, bias=True),
    ],
    counted=[Case(torch.float16, M=8, N=64, K=1024, bits=4)],
    timed=[Case(torch.float16, M=M, N=4096, K=4096, bits=bits) for M, bits in ((1, 8), (1, 4), (16, 4))],
    full=[
        Case(dtype, M=M, N=14336, K=4096, bits=bits)
        for dtype, bits in ((torch.float16, 8), (torch.bfloat16, 4))
        for M in (1, 16)
    ],
)
RECIPE = Recipe([LADDER], [Study("rounding", rounding_error)])

if __name__ == "__main__":
    main(RECIPE)
