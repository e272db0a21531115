"""13 Quantized weights: store 8 or 4 bits a weight, and unpack them in registers.

Problem   y = x W^T + bias, for a few rows x [M, K] in fp32, fp16 or bf16, and W [N, K] stored in 8 or 4 bits.
Cost      With few rows, the time is that of reading W.
Idea      Round each group of a row to 16 or 255 evenly spaced levels: w = scale * (q - zero).
Paper     Frantar, Castro, Chen, Hoefler, Alistarh 2024, MARLIN   https://arxiv.org/abs/2408.11743
Limits    Rounds to nearest, with no calibration.
Try       1. Change the group size.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook import dispatch
from kernel_cookbook.bench import Case, Ladder, Peer, Recipe, Rung, Session, Study, Unsupported, Work, main
from kernel_cookbook.bench.results import Finding
from kernel_cookbook.bench.verify import close_to, compare
from kernel_cookbook.cards import card_of
from kernel_cookbook.inputs import FLOAT_DTYPES, ceil_div, check_counts, check_floats, check_shapes, check_tensors, dense
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.memory import empty
from kernel_cookbook.quantized_weight import QuantizedWeight

import torch
from torch import Tensor

THREADS = 256

# ---- The format ---------------------------------------------------------------------------------------------
# A row is cut into groups, the last perhaps short. In a group w = scale * (q - zero), with q an unsigned integer.
# INT8 is symmetric: zero is 128. INT4 has too few levels to waste any, so each group has its own zero, which rides
# in the four lowest bits of its fp32 scale: one load brings both. Words hold neighbouring weights:
#
#      bit    31      24      16       8       0
#      INT8    |   3   |   2   |   1   |   0   |      In INT4, weights 2i and 2i + 1 lie 16 bits apart, so one mask
#      INT4    | 7 | 5 | 3 | 1 | 6 | 4 | 2 | 0 |      leaves them where a pair of 16-bit floats needs them.
#
# A row is padded to whole chunks of 16 bytes, with weights of 0.


def layout(w: QuantizedWeight) -> tuple[int, ...]:
    """The `Layout` struct."""
    return *w.shape, w.values.shape[1], w.scales.shape[1]


def reference_weight(w: QuantizedWeight) -> Tensor:
    """The format in plain torch: float64 [N, K]."""
    shifts = [0, 8, 16, 24] if w.bits == 8 else [0, 16, 4, 20, 8, 24, 12, 28]
    q = torch.stack([w.values >> shift & 2**w.bits - 1 for shift in shifts], -1).flatten(1)[:, : w.K]
    scales = w.scales[:, torch.arange(w.K, device=q.device) // w.group_size]
    return scales.double().mul_(q - (128 if w.bits == 8 else scales.view(torch.int32) & 15))


# The instruction that turns an integer into a float runs at an eighth of the speed of an addition. But in the
# float 2^23 the last place is worth 1, so writing q into its lowest bits makes 2^23 + q, and one subtraction then
# removes both the 2^23 and the zero. With q four bits higher up, 2^19 does the same, which saves shifting it.

UNPACK = Snippet(r"""
template <int BITS>
constexpr int PER_WORD_OF = 32 / BITS;

// (a & mask) | b in one instruction. Given two constants, the compiler would use two.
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
    u32 biased = BITS == 8 ? __byte_perm(word, power, 0x7650 + i) : and_or(word >> i % 2 * 16, 15 << place, power);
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
constexpr int PER_WORD = PER_WORD_OF<WIDTH>;
constexpr int LARGEST = (1 << WIDTH) - 1;

struct Layout {
    int N, K;
    int words, groups;  // of a row
};

// The lowest bit of weight i of a word.
__device__ constexpr int place_of(int i) {
    return WIDTH == 8 ? 8 * i : i / 2 * 4 + i % 2 * 16;
}
""",
    uses=[UNPACK],
)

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
    float scale = WIDTH == 8 ? max(above, below) / 127 : above / LARGEST + below / LARGEST;
    u32 zero = WIDTH == 8 ? 128 : min(__float2uint_rn(below / scale), LARGEST);
    if (scale < INFINITY) {
        scale = min(scale, limit / max(zero, LARGEST - zero));  // no level may overflow T
    }
    if (lane_id() == 0) {
        scales[group] = WIDTH == 8 ? scale : __uint_as_float(and_or(__float_as_uint(scale), ~LARGEST, zero));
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
        word |= u32(clamp(i64(steps) + zero_point<WIDTH>(scale), 0, LARGEST)) << place_of(i);
    }
    values[global_thread_id()] = word;
}
""",
    uses=[FORMAT],
)

DEQUANTIZE = Kernel(
    r"""
// A thread for each 16 bytes of the output. With WHOLE they are aligned, and within one row and one group.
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
        w[i] = scale * level<WIDTH>(values[n * p.words + first / PER_WORD + i / PER_WORD], i % PER_WORD, scale);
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
    check_floats(weight=weight)
    check_shapes(weight=(weight, "N K"))
    N, K = weight.shape
    check_counts(1, bits=bits, **({} if group_size is None else {"group_size": group_size}))
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    whole_row = 128 * max(1, ceil_div(K, 128))
    bits, group_size = int(bits), whole_row if group_size is None else min(int(group_size), whole_row)
    values = empty((N, 4 * ceil_div(K * bits, 128)), torch.int32, weight.device)
    scales = empty((N, ceil_div(K, group_size)), torch.float32, weight.device)
    w, weight = QuantizedWeight(values, scales, bits, group_size, K, weight.dtype), dense(weight)
    blocks = ceil_div(32 * scales.numel(), THREADS)
    limit = 0.9999 * torch.finfo(w.dtype).max  # with room for the zero point in the scale's last bits
    FIND_SCALES(blocks, THREADS, (weight, scales, limit, layout(w)), T=w.dtype, WIDTH=bits, GROUP=group_size)
    blocks = ceil_div(values.numel(), THREADS)
    PACK(blocks, THREADS, (weight, scales, values, layout(w)), T=w.dtype, WIDTH=bits, GROUP=group_size)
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
    DEQUANTIZE(blocks, THREADS, arguments, T=out.dtype, WIDTH=w.bits, GROUP=w.group_size, WHOLE=whole)
    return out


def dequantize(w: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be torch.float32, float16 or bfloat16, not {dtype!r}")
    return dequantize_into(w, empty(w.shape, dtype, w.device))


# ---- What all rungs share -----------------------------------------------------------------------------------


class Linear(NamedTuple):
    """The arguments of every rung. x is contiguous [M, K], with zeros added to make K a multiple of 8."""

    x: Tensor
    w: QuantizedWeight
    bias: Tensor | None


def reference(a: Linear) -> Tensor:
    """In float64, on the weights as stored: so the tables show the kernels' error, and not that of the format."""
    y = a.x[:, : a.w.K].double() @ reference_weight(a.w).T
    return y if a.bias is None else y + a.bias


def launch(kernel: Kernel, a: Linear, blocks: int, threads: int, **options: Any) -> Tensor:
    x, w, bias = a
    y = empty((len(x), len(w.values)), x.dtype, x.device)
    arguments = (x, w.values, w.scales, bias, y, *x.shape, layout(w))
    kernel(blocks, threads, arguments, T=x.dtype, WIDTH=w.bits, GROUP=w.group_size, **options)
    return y


def require_whole_chunks(w: QuantizedWeight) -> None:
    if w.group_size % 32:
        raise Unsupported("needs a group size that is a multiple of 32")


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
        sum += scale * (q - int(zero_point<WIDTH>(scale))) * x[m * K + k];
    }
    y[m * p.N + n] = T(sum);
}
""",
    uses=[FORMAT],
)


def naive(a: Linear) -> Tensor:
    return launch(NAIVE, a, ceil_div(len(a.x) * len(a.w.values), THREADS), THREADS)


# ---- Rungs 2 and 3: whole chunks, and bit tricks ------------------------------------------------------------
# Rung 2. A block takes ROWS rows of W, and its threads lie along K, a chunk each: a warp reads 512 neighbouring
# bytes at once. A thread loads the inputs of its chunk once for all the rows, and scales once for each chunk.
#
#                   thread 0   thread 1   thread 2  ...
#      x          [ 32 inputs | 32 inputs | 32 inputs |
#      W, row n   [ 16 bytes  | 16 bytes  | 16 bytes  |      -> sum over the block -> y[n]
#         row n+1 [ 16 bytes  | 16 bytes  | 16 bytes  |      -> sum over the block -> y[n + 1]
#
# Rung 3 (BIT_TRICKS). The bytes now arrive faster than the conversion instruction can turn them into floats.
# `level` does without it. This rung takes fp32 too, and any number of rows of x, one after the other.

CHUNKS = Kernel(
    r"""
using Chunk = PackedChunk<WIDTH>;

__device__ float dot_by_conversion(const Chunk& chunk, const float* x, float scale) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < Chunk::SIZE; i++) {
        int q = chunk.word[i / PER_WORD] >> place_of(i % PER_WORD) & LARGEST;
        sum += float(q - int(zero_point<WIDTH>(scale))) * x[i];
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


def chunks(a: Linear, bit_tricks: bool = True, rows: int = 8, most: int = 4) -> Tensor:
    require_whole_chunks(a.w)
    warps = min(max(1, ceil_div(a.w.values.shape[1], 4 * 32)), most)
    blocks = len(a.x) * ceil_div(len(a.w.values), rows)
    return launch(CHUNKS, a, blocks, 32 * warps, ROWS=rows, WARPS=warps, BIT_TRICKS=bit_tricks)


# ---- Rung 4: tensor cores -----------------------------------------------------------------------------------

FRAGMENTS = Snippet(
    r"""
constexpr int BLOCK_THREADS = (WARPS + COPIERS) * WARP_SIZE;
constexpr int Bn = 16 * TILES;  // rows of W for each block
constexpr int OCTETS = Bm / 8;  // of rows of x
constexpr int PAIRS = PER_WORD / 2;

// a - b, for two pairs of 16-bit floats.
__device__ u32 subtract_pairs(half, u32 a, u32 b) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

__device__ u32 subtract_pairs(bfloat16, u32 a, u32 b) {
    constexpr u32 MINUS_ONES = 0xbf80bf80;  // before sm_90 there is only the multiply-add
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(MINUS_ONES));
    return a;
}

constexpr u32 BOTH = 0x00010001;  // times a 16-bit pattern: that pattern in both halves

// q - zero for weights 2i and 2i + 1 of a word. fp16 has 10 fraction bits: its last place is worth 1 in 1024.
__device__ u32 level_pair(half type, u32 word, int i, float scale) {
    int place = WIDTH == 8 ? 0 : i % 2 * 4;
    u32 powers = BOTH * ((15 + 10 - place) << 10);
    u32 biased = WIDTH == 8 ? __byte_perm(word, powers, 0x5150 + 0x0202 * i)
                            : and_or(word >> i / 2 * 8, BOTH * 15 << place, powers);
    return subtract_pairs(type, biased, powers + (BOTH << place) * zero_point<WIDTH>(scale));
}

// bf16 has 7: room for one nibble, in 128. A byte goes through fp32, whose upper half is a bf16.
__device__ u32 level_pair(bfloat16 type, u32 word, int i, float scale) {
    if (WIDTH == 8) {
        u32 low = __float_as_uint(level<8>(word, 2 * i, scale));
        u32 high = __float_as_uint(level<8>(word, 2 * i + 1, scale));
        return __byte_perm(low, high, 0x7632);
    }
    u32 powers = BOTH * ((127 + 7) << 7);
    return subtract_pairs(type, and_or(word >> 4 * i, BOTH * 15, powers), powers + BOTH * zero_point<4>(scale));
}

// Adds one tile's product over a stretch of K that lies in one group. The lane has WORDS words of each of its two
// rows of W, and the inputs for those same weights.
template <int WORDS>
__device__ void multiply(float (&sums)[OCTETS][4], const u32 (&words)[2][WORDS], const float (&scale)[2],
                         const u32 (&inputs)[OCTETS][WORDS * PAIRS]) {
    float unscaled[OCTETS][4] = {};
#pragma unroll
    for (int pair = 0; pair < WORDS * PAIRS; pair += 2) {
        u32 a[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            a[i] = level_pair(T(), words[i % 2][pair / PAIRS], pair % PAIRS + i / 2, scale[i % 2]);
        }
#pragma unroll
        for (int o = 0; o < OCTETS; o++) {
            mma<T>(unscaled[o], a, inputs[o][pair], inputs[o][pair + 1]);
        }
    }
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; i++) {
        sums[i / 4][i % 4] += scale[i % 4 / 2] * unscaled[i / 4][i % 4];
    }
}

// Each warp has summed its own part of K. They meet in shared memory, whose pitch spreads a store over all banks.
using Meeting = float[WARPS][Bm][Bn + 4];

__device__ void finish(const float (&sums)[TILES][OCTETS][4], Meeting& of_warp, const T* bias, T* y, int rows,
                       int first, int N) {
    constexpr int AT_ONCE = BLOCK_THREADS / Bn;
    int column = threadIdx.x % Bn;
    bool stores = threadIdx.x < AT_ONCE * Bn && first + column < N;
    float offset = bias && stores ? float(bias[first + column]) : 0.0f;
    if (warp_id() < WARPS) {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
            for (int i = 0; i < 4 * OCTETS; i++) {
                int m = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
                int n = tile * 16 + i % 4 / 2 * 8 + lane_id() / 4;
                of_warp[warp_id()][m][n] = sums[tile][i / 4][i % 4];
            }
        }
    }
    __syncthreads();  // every warp's sums are there
#pragma unroll
    for (int i = 0; i < Bm; i += AT_ONCE) {
        int m = i + threadIdx.x / Bn;
        if (stores && m < rows) {
            float sum = offset;
            for (int warp = 0; warp < WARPS; warp++) {
                sum += of_warp[warp][m][column];
            }
            y[i64(m) * N + first + column] = T(sum);
        }
    }
}

__device__ void prefetch(const void* at) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

__device__ void start(const u32* values, const float* scales, int first, Layout p) {
    if (EARLY) {
        let_later_kernels_start();
        i64 n = first + threadIdx.x;
        if (EARLY > 1 && threadIdx.x < Bn && n < p.N) {
            prefetch(scales + n * p.groups);
            for (int line = 0; line < EARLY - 1; line++) {
                if (32 * line < p.words) {
                    prefetch(values + n * p.words + 32 * line);
                }
            }
        }
        wait_for_earlier_kernels();
    }
}
""",
    uses=[FORMAT],
)

DIRECT = Kernel(
    r"""
constexpr int WORDS = STRETCH / 4 / PER_WORD;

template <int COUNT>
struct alignas(4 * COUNT) Words {
    u32 word[COUNT];
};

__device__ void load_words(u32 (&to)[4], const u32* from) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
}
template <int COUNT>
__device__ void load_words(u32 (&to)[COUNT], const u32* from) {
    Words<COUNT> words = *reinterpret_cast<const Words<COUNT>*>(from);
    for (int i = 0; i < COUNT; i++) {
        to[i] = words.word[i];
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, MINB)
direct(const T* x, const u32* values, const float* scales, const T* bias, T* y, int M, int K, Layout p) {
    extern __shared__ __align__(16) float memory[];
    i64 m = blockIdx.x % ceil_div(M, Bm) * Bm;
    int first = blockIdx.x / ceil_div(M, Bm) * Bn;
    int rows = min(M - int(m), Bm);
    start(values, scales, first, p);

    float sums[TILES][OCTETS][4] = {};
    for (int step = warp_id() * STRETCH; step < K; step += UNROLL * WARPS * STRETCH) {
        u32 words[UNROLL][TILES][2][WORDS];
        float scale[UNROLL][TILES][2];
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            u32 k = step + u * WARPS * STRETCH + lane_id() % 4 * (STRETCH / 4);
#pragma unroll
            for (int r = 0; r < 2 * TILES; r++) {
                i64 n = min(first + 8 * r + lane_id() / 4, p.N - 1);
                load_words(words[u][r / 2][r % 2], values + n * p.words + min(k / PER_WORD, p.words - WORDS));
                scale[u][r / 2][r % 2] = scales[n * p.groups + min(k / GROUP, p.groups - 1)];
            }
        }
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            u32 k = step + u * WARPS * STRETCH + lane_id() % 4 * (STRETCH / 4);
            u32 inputs[OCTETS][WORDS * PAIRS];
#pragma unroll
            for (int o = 0; o < OCTETS; o++) {
                int row = 8 * o + lane_id() / 4;
#pragma unroll
                for (int i = 0; i < STRETCH / 4; i += 8) {
                    Vec<T> vector = row < rows && k + i < K ? Vec<T>::load(x + (m + row) * K + k + i) : Vec<T>{};
                    for (int j = 0; j < 4; j++) {
                        inputs[o][i / 2 + j] = vector.word[j];
                    }
                }
            }
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                multiply(sums[tile], words[u][tile], scale[u][tile], inputs);
            }
        }
    }
    finish(sums, *reinterpret_cast<Meeting*>(memory), bias, y + m * p.N, rows, first, p.N);
}
""",
    uses=[FRAGMENTS],
)


def require_tensor_cores(a: Linear) -> None:
    require_whole_chunks(a.w)
    if not card_of(a.x.device).has_tensor_cores(a.x.dtype):
        raise Unsupported(f"no tensor cores for {a.x.dtype} here")


def direct(a: Linear, tiles: int = 2, warps: int = 4, unroll: int = 1, early: int = 0, minb: int = 1) -> Tensor:
    require_tensor_cores(a)
    Bm = 8 if len(a.x) <= 8 else 16
    blocks = ceil_div(len(a.x), Bm) * ceil_div(len(a.w.values), 16 * tiles)
    stretch = math.gcd(a.w.group_size, 512 // a.w.bits)
    shared = warps * Bm * (16 * tiles + 4) * 4
    return launch(DIRECT, a, blocks, 32 * warps, shared=shared, early=early > 0, EARLY=early, Bm=Bm, TILES=tiles, WARPS=warps, UNROLL=unroll, MINB=minb, COPIERS=0, STRETCH=stretch)


PIPELINED = Kernel(
    r"""
constexpr int CHUNK = 4 * PER_WORD;         // weights in 16 bytes
constexpr int SLICE_K = SLICE * CHUNK;      // of K, for each warp
constexpr int Bk = WARPS * SLICE_K;         // of K, in a stage
constexpr int WORDS = STRETCH / CHUNK;      // that a lane has of a stretch

constexpr int COPY_THREADS = (COPIERS ? COPIERS : WARPS) * WARP_SIZE;
__device__ u32 copier_id() { return COPIERS ? threadIdx.x - WARPS * WARP_SIZE : threadIdx.x; }
struct Stage {
    u32 values[Bn][Bk / PER_WORD + 4];
    T x[Bm][Bk + CHUNK];
    float scales[Bn][Bk / SHARING + 1];
};

__device__ void copy_word(void* to_shared, const void* from_global, bool valid) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :
                 : "r"(shared_address(to_shared)), "l"(from_global), "r"(valid ? 4 : 0)
                 : "memory");
#else
    *static_cast<u32*>(to_shared) = valid ? *static_cast<const u32*>(from_global) : 0;
#endif
}

// Starts copying one column of a tile, SIZE elements wide. Rows past the first `rows` become zeros.
template <int COLUMNS, int SIZE, class E, int ROWS, int PITCH>
__device__ void copy_column(E (&tile)[ROWS][PITCH], const E* from, u32 stride, int rows) {
    constexpr int AT_ONCE = COPY_THREADS / COLUMNS;
    int row = copier_id() / COLUMNS;
    from += u64(row) * stride;
#pragma unroll
    for (int r = 0; r < ROWS; r += AT_ONCE) {
        if (r + AT_ONCE <= ROWS || row < ROWS - r) {
            E* to = &tile[row + r][copier_id() % COLUMNS * SIZE];
            if (SIZE == 1) {
                copy_word(to, from, r < rows - row);
            } else {
                cp_async(to, from, r < rows - row);
            }
        }
        from += AT_ONCE * stride;
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, MINB)
pipelined(const T* x, const u32* values, const float* scales, const T* bias, T* y, int M, int K, Layout p) {
    extern __shared__ __align__(16) Stage stages[];
    i64 m = blockIdx.x % ceil_div(M, Bm) * Bm;
    int first = blockIdx.x / ceil_div(M, Bm) * Bn;
    int rows = min(M - int(m), Bm);
    start(values, scales, first, p);
    x += m * K;
    values += i64(first) * p.words;
    scales += i64(first) * p.groups;

    auto fetch = [&](u32 step) {
        Stage& stage = stages[step % STAGES];
        int start = step * Bk;
        if (start < K) {
            u32 k = start + copier_id() % (Bk / CHUNK) * CHUNK;
            copy_column<Bk / CHUNK, 4>(stage.values, values + k / PER_WORD, p.words, k < K ? p.N - first : 0);
            k = start + copier_id() % (Bk / SHARING) * SHARING;
            copy_column<Bk / SHARING, 1>(stage.scales, scales + k / GROUP, p.groups, k < K ? p.N - first : 0);
            k = start + copier_id() % (Bk / 8) * 8;
            copy_column<Bk / 8, 8>(stage.x, x + k, K, k < K ? rows : 0);
        }
        cp_async_commit();
    };
    float sums[TILES][OCTETS][4] = {};
    if (__shfl_sync(ALL_LANES, warp_id(), 0) >= WARPS) {
#pragma unroll 1
        for (int step = 1 - STAGES; step * Bk < K; step++) {
            if (step >= 0) {
                cp_async_wait<STAGES - 2>();
                asm volatile("bar.sync 1, %0;" ::"n"(BLOCK_THREADS) : "memory");
            }
            fetch(step + STAGES - 1);
        }
    } else for (u32 step = 0; step * Bk < K; step++) {
        asm volatile("bar.sync 1, %0;" ::"n"(BLOCK_THREADS) : "memory");
        const Stage& stage = stages[step % STAGES];
        int k = warp_id() * SLICE_K;

        u32 inputs[SLICE / WORDS][OCTETS][WORDS * PAIRS];
#pragma unroll
        for (int c = 0; c < SLICE; c++) {
#pragma unroll
            for (int o = 0; o < OCTETS; o++) {
                struct alignas(4 * PAIRS) Pairs { u32 pair[PAIRS]; };
                const T* from = &stage.x[8 * o + lane_id() / 4][k + c * CHUNK + lane_id() % 4 * PER_WORD];
                Pairs pairs = *reinterpret_cast<const Pairs*>(from);
                for (int i = 0; i < PAIRS; i++) {
                    inputs[c / WORDS][o][c % WORDS * PAIRS + i] = pairs.pair[i];
                }
            }
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            u32 words[SLICE / WORDS][2][WORDS];
#pragma unroll
            for (int c = 0; c < SLICE; c += 2) {
                u32 r[4];
                ldmatrix(r, &stage.values[16 * tile + lane_id() % 16][k / PER_WORD + 4 * (c + lane_id() / 16)]);
                for (int i = 0; i < 4; i++) {
                    words[(c + i / 2) / WORDS][i % 2][(c + i / 2) % WORDS] = r[i];
                }
            }
#pragma unroll
            for (int s = 0; s < SLICE / WORDS; s++) {
                int n = 16 * tile + lane_id() / 4;
                int column = (k + s * STRETCH) / SHARING;
                float scale[2] = {stage.scales[n][column], stage.scales[n + 8][column]};
                multiply(sums[tile], words[s], scale, inputs[s]);
            }
        }
    }
    __syncthreads();  // all warps are done with the stages
    finish(sums, *reinterpret_cast<Meeting*>(stages), bias, y + m * p.N, rows, first, p.N);
}
""",
    uses=[FRAGMENTS],
)


def pipelined(a: Linear, tiles: int = 2, warps: int = 4, slice: int = 2, stages: int = 3, early: int = 0, copiers: int = 4, minb: int = 0) -> Tensor:
    require_tensor_cores(a)
    Bm, Bn, chunk = 8 if len(a.x) <= 8 else 16, 16 * tiles, 128 // a.w.bits
    Bk = warps * slice * chunk
    blocks = ceil_div(len(a.x), Bm) * ceil_div(len(a.w.values), Bn)
    stretch, sharing = math.gcd(a.w.group_size, slice * chunk), math.gcd(a.w.group_size, Bk)
    stage = Bn * 16 * (Bk // chunk + 1) + Bm * (Bk + chunk) * 2 + Bn * (Bk // sharing + 1) * 4
    shared = max(stages * stage, warps * Bm * (Bn + 4) * 4)
    if shared > card_of(a.x.device).shared_limit:
        raise Unsupported("too large")
    return launch(PIPELINED, a, blocks, 32 * (warps + copiers), COPIERS=copiers, MINB=minb, shared=shared, early=early > 0, EARLY=early, Bm=Bm, TILES=tiles, WARPS=warps, SLICE=slice, STAGES=stages, STRETCH=stretch, SHARING=sharing)


def dequantized(a: Linear) -> Tensor:
    return dispatch.linear(a.x[:, : a.w.K], dequantize(a.w, a.x.dtype), a.bias)


# ---- The recipe's function ----------------------------------------------------------------------------------


def arrange(x: Tensor, packed: QuantizedWeight, bias: Tensor | None) -> Linear:
    """Checks the arguments of kc.quantized_linear, and brings them into the form that the rungs take."""
    if not isinstance(packed, QuantizedWeight):
        raise TypeError(f"packed must come from quantize_weight, not be a {type(packed).__name__}")
    check_floats(x=x, **({} if bias is None else {"bias": bias}))
    check_tensors(x=x, packed=packed.values)
    N, K = packed.shape
    if check_shapes(x=(x, "... K"))["K"] != K:
        raise ValueError(f"x [..., K] has K = {x.shape[-1]}, but packed has K = {K}")
    if bias is not None and bias.shape != (N,):
        raise ValueError(f"bias must have shape [{N}], as packed has N = {N}, not {list(bias.shape)}")
    rows = x.reshape(math.prod(x.shape[:-1]), K)
    if K % 8:
        rows = torch.nn.functional.pad(rows, (0, -K % 8))
    return Linear(dense(rows), packed, None if bias is None else dense(bias))


def best_rung(a: Linear) -> Callable[[Linear], Tensor]:
    if a.w.group_size % 32 or len(a.x) > 16:
        return dequantized
    return direct if card_of(a.x.device).has_tensor_cores(a.x.dtype) else chunks


def quantized_linear(x: Tensor, packed: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """kc.quantized_linear."""
    a = arrange(x, packed, bias)
    return best_rung(a)(a).view(*x.shape[:-1], len(packed.values))


# ---- What the rounding costs --------------------------------------------------------------------------------


def rounding_error(session: Session) -> Iterator[Finding]:
    x, normal = torch.randn(2, 16, 1024, generator=torch.Generator().manual_seed(0)).half().to(session.device)
    spiked = normal.clone()
    spiked[:, 0] = 30
    x[:, 0] = 0  # so that the outlier adds nothing to y, and cannot dwarf the error that it causes
    exact, rows = x.double() @ normal.double().T, []
    for bits, group_size in ((8, 128), (4, 32), (4, 128), (4, None)):
        plain, hard = (Linear(x, quantize_weight(W, bits=bits, group_size=group_size), None) for W in (normal, spiked))
        errors = [f"{(reference(a) - exact).norm() / exact.norm():.1%}" for a in (plain, hard)]
        own = compare(best_rung(plain)(plain), reference(plain)).error
        rows.append((bits, group_size or "a row", f"{8 * plain.w.nbytes / normal.numel():.2f}", *errors, f"{own:.0e}"))
    columns = ["bits", "group", "bits with scales", "error of y", "with an outlier", "kernel error"]
    note = "The first two are against the unrounded W. An outlier of 30 in each row coarsens its whole group."
    yield Finding("Quantisation error, on normal weights of size 1", columns, rows, note)


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def inputs(
    dtype: torch.dtype, device: torch.device, M: int, N: int, K: int, bits: int, group: int = 128, bias: bool = False
) -> tuple[Linear]:
    x, weight, offsets = (torch.randn(shape, dtype=dtype, device=device) for shape in ((M, K), (N, K), (N,)))
    packed = quantize_weight(weight, bits=bits, group_size=group)
    return (arrange(x, packed, offsets if bias else None),)


def work(a: Linear) -> Work:
    return Work(a.w.nbytes + a.x.nbytes + len(a.x) * len(a.w.values) * a.x.element_size(), "GB/s")


def cublas(a: Linear) -> Callable[[], Tensor]:
    """The same weights, held in x's dtype."""
    return partial(torch.nn.functional.linear, a.x[:, : a.w.K], dequantize(a.w, a.x.dtype), a.bias)


def torch_int4(a: Linear) -> Callable[[], Tensor]:
    """The same 4-bit values in torch's layout, which holds w = scale * (q - 8) + offset."""
    x, w, bias = a
    if w.bits != 4 or x.dtype != torch.bfloat16 or bias is not None:
        raise Unsupported("takes only INT4 weights and bf16 inputs, with no bias")
    pairs = [(w.values >> 4 * i & 15) << 4 | w.values >> 16 + 4 * i & 15 for i in range(4)]
    values = torch._convert_weight_to_int4pack(torch.stack(pairs, -1).flatten(1).to(torch.uint8), 8)
    offsets = (8 - (w.scales.view(torch.int32) & 15)) * w.scales
    table = torch.stack([w.scales.T, offsets.T], -1).to(x.dtype).contiguous()
    return partial(torch._weight_int4pack_mm, x, values, w.group_size, table)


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
        Rung("pipelined", "copy while computing", pipelined),
    ],
    peers=[Peer("cuBLAS, unpacked", cublas), Peer("torch int4pack_mm", torch_int4)],
    checks=[
        Case(torch.float16, M=1, N=37, K=576, bits=4, bias=True),
        Case(torch.bfloat16, M=19, N=50, K=1099, bits=4, group=32),
        Case(torch.float16, M=9, N=20, K=200, bits=8, group=64),
        Case(torch.bfloat16, M=3, N=17, K=330, bits=8, bias=True),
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
