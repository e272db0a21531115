"""13 Quantised weights: store each weight in 8 or 4 bits, and unpack it in registers.

Problem   y = x W^T + bias, for x [M, K] in fp32, fp16 or bf16, and W [N, K] stored in 8 or 4 bits. M is small,
          because a decode step has one row for each sequence. Unlike in recipe 06, x is not rounded.
Cost      Each weight takes part in 2 M FLOPs. For a few rows, the time is therefore that of reading W, and a
          quarter of the bytes should take a quarter of the time. But a fast card runs only about five
          instructions while four bits arrive, and both the unpacking and the product must fit in those.
Idea      Round each group of neighbouring weights to evenly spaced levels. An integer becomes a float when a
          constant is written over its upper bits, and the group's scale can be moved out of the sum:

              stored:  w[n, k] = scale[n, g] * (q[n, k] - zero[n, g])         g = k // group_size
              for each row n of W, in parallel:
                  for each stretch of k within one group g:
                      level = as_float(q | bits of C) - (C + zero)             C: a float whose last place is 1
                      y[:, n] += scale * (x[:, stretch] @ level)               on tensor cores, for 16 rows

Paper     [1] Kim, Henry, Fahim, Awadalla 2022, Who Says Elephants Can't Run   https://arxiv.org/abs/2211.10017
          [2] Frantar, Castro, Chen, Hoefler, Alistarh 2024, MARLIN            https://arxiv.org/abs/2408.11743

              symbol        variable   rungs 2 to 4          rungs 5 and 7
              q             values     global, registers     global, shared memory, registers
              scale, zero   scales     global, registers     global, shared memory, registers
              q - zero      level      registers only        registers only

          The conversion and the order of the weights within a word are from [1]. Unlike [2], we keep W in plain
          rows, which also serve recipes 08, 14 and 22. We scale the sums, so no weight is rounded twice.
Borrows   From recipe 04 or 10: the linear layer, for many rows and for group sizes that are not multiples of 32.
Limits    Those two cases first expand all of W to x's dtype, and are slower than unquantised weights. The rungs
          here also lose to unquantised weights from about 64 rows, where bytes no longer set the pace; on an
          H100, recipe 22 takes over before that. fp32 has no tensor cores here, and unpacks W again for each
          row. We round to the nearest level. GPTQ and AWQ choose the integers with the help of sample inputs
          and lose less; `pack_integers` stores their results.
Try       1. In `level_pair` for half, change `i / 2 * 8` to `i / 2 * 4`, and run with --check: lanes now hold the
             wrong nibbles for their inputs, and rungs 4 to 7 fail INT4 in fp16.
          2. In `Stage`, change the padding of `values` from 4 words to 0, and run with --simulate: the eight rows
             of an ldmatrix share their banks, and rung 5's conflicts grow more than tenfold.
          3. In `rounding_error`, raise the outlier from 30 to 300, and run with --check. With one group per row,
             INT4 rounds all other weights to 0, and the error of y is 100%.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook.bench import (
    Case,
    Finding,
    Ladder,
    Peer,
    Recipe,
    Rung,
    Session,
    Study,
    Unsupported,
    Work,
    close_to,
    compare,
    main,
)
from kernel_cookbook.bench.outside import four_bit_peers
from kernel_cookbook.inputs import (
    as_matrix,
    ceil_div,
    check_counts,
    check_dtype,
    check_extents,
    check_floats,
    check_shapes,
    check_tensors,
    dense,
    padded_rows,
)
from kernel_cookbook.kernel import Kernel, Snippet, card_of
from kernel_cookbook.memory import empty
from kernel_cookbook.ops import dispatch
from kernel_cookbook.ops.quantized_weight import QuantizedWeight

import torch
from torch import Tensor

THREADS = 256  # in a block of the kernels that give each thread its own output


class Linear(NamedTuple):
    """The arguments of every rung. x is contiguous [M, K], with zeros added to make K a multiple of 8."""

    x: Tensor
    w: QuantizedWeight
    bias: Tensor | None
    out_dtype: torch.dtype


# ---- Reference: the format, and the product in float64 ------------------------------------------------------
# A row is cut into groups, of which the last may be short. In a group, w = scale * (q - zero), where q is an
# unsigned integer. INT8 is symmetric: its zero point is 128. INT4 has too few levels to waste any, so each group
# has its own zero point. That replaces the four lowest bits of the fp32 scale, so one load brings both. A 32-bit
# word holds neighbouring weights:
#
#      bit    31      24      16       8       0
#      INT8    |   3   |   2   |   1   |   0   |      In INT4, weights 2i and 2i + 1 lie 16 bits apart, so one mask
#      INT4    | 7 | 5 | 3 | 1 | 6 | 4 | 2 | 0 |      leaves them where a pair of 16-bit floats needs them.
#
# A row is padded to whole chunks of 16 bytes, with weights of 0. A third format serves checkpoints that come in
# FP8: its bytes are e4m3 numbers (recipe 12), and w = scale * q.

PLACES = {8: (0, 8, 16, 24), 4: (0, 16, 4, 20, 8, 24, 12, 28)}  # the lowest bit of each weight of a word


def reference_weight(w: QuantizedWeight) -> Tensor:
    """The format in plain torch: float64 [N, K]."""
    q = torch.stack([w.values >> place & 2**w.bits - 1 for place in PLACES[w.bits]], -1).flatten(1)[:, : w.K]
    stored = w.scales[:, torch.arange(w.K, device=q.device) // w.group_size].view(torch.int32)
    if w.is_float:
        return stored.view(torch.float32).double().mul_(q.byte().view(torch.float8_e4m3fn).double())
    scale, zero = (stored, 128) if w.bits == 8 else (stored & ~15, stored & 15)
    return scale.view(torch.float32).double().mul_(q - zero)


def reference(a: Linear) -> Tensor:
    """Uses the weights as stored, so that the tables show the error of the kernels and not of the format."""
    y = a.x[:, : a.w.K].double() @ reference_weight(a.w).T
    return y if a.bias is None else y + a.bias


# ---- What all rungs share: unpacking, and the launch --------------------------------------------------------
# The instruction that converts an integer to a float has a fraction of the throughput of an addition. But the last
# place of the float 2^23 is worth 1, so writing q into its lowest bits makes 2^23 + q. One subtraction then
# removes both 2^23 and the zero point. If q lies four bits higher, 2^19 does the same job, which saves a shift.
#
# __byte_perm(a, b, 0x7650) makes a word of four bytes. Each digit picks one: 0 to 3 are those of a, 4 to 7 of b.

UNPACK: Snippet = Snippet(r"""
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

// The scale without the zero point that is stored in its last bits.
template <int BITS>
__device__ inline float pure_scale(float scale) {
    return BITS == 8 ? scale : __uint_as_float(__float_as_uint(scale) & ~15);
}

// q - zero for weight i of a word, exactly. i must be a constant.
template <int BITS, bool E4M3 = false>
__device__ inline float level(u32 word, int i, float scale) {
    if (E4M3) {  // the bits move to their places in a float, whose exponent has a bias that is larger by 120
        return __uint_as_float(int(word << (24 - 8 * i)) >> 4 & 0x87f00000) * 0x1p120f;
    }
    int place = BITS == 8 ? 0 : i / 2 * 4;
    u32 power = (127 + 23 - place) << 23;  // the float in which bit `place` is worth 1
    u32 biased = BITS == 8 ? __byte_perm(word, power, 0x7650 + i)  // byte i, under three of `power`
                           : and_or(word >> (i % 2 * 16), 15 << place, power);
    return __uint_as_float(biased) - __uint_as_float(power + (zero_point<BITS>(scale) << place));
}
""")

FORMAT = Snippet(
    r"""
constexpr int PER_WORD = PER_WORD_OF<W_BITS>;
constexpr int LARGEST = (1 << W_BITS) - 1;

struct Layout {
    int N, K;
    int words, groups;  // of a row
};

// Like `level`, for two e4m3 numbers in the upper bytes of the halves of `bytes`, but without the multiplication.
// The result is too small by a factor of 2^8 in fp16, and of 2^120 in bf16.
template <bool TO_FP16>
__device__ inline u32 widen_e4m3(u32 bytes) {
    return and_or(bytes, 0x80008000, (bytes & 0x7f007f00) >> (TO_FP16 ? 1 : 4));
}

// The lowest bit of weight i of a word.
__device__ constexpr int place_of(int i) {
    return W_BITS == 8 ? 8 * i : i / 2 * 4 + i % 2 * 16;
}
""",
    uses=[UNPACK],
)


def layout(w: QuantizedWeight) -> tuple[int, ...]:
    return *w.shape, w.values.shape[1], w.scales.shape[1]  # the `Layout` struct


def defines_of(w: QuantizedWeight) -> dict[str, Any]:
    return {"W_BITS": w.bits, "GROUP": w.group_size, "IS_FLOAT": w.is_float}


def launch(kernel: Kernel, a: Linear, blocks: int, threads: int, **options: Any) -> Tensor:
    x, w, bias, out_dtype = a
    y = empty((len(x), len(w.values)), out_dtype, x.device)
    arguments = (x, w.values, w.scales, bias, y, *x.shape, layout(w))
    kernel(blocks, threads, arguments, T=x.dtype, OUT=out_dtype, **defines_of(w), **options)
    return y


def why_not_groups_of(multiple: int, a: Linear) -> str | None:
    return f"needs a group size that is a multiple of {multiple}" if a.w.group_size % multiple else None


# ---- Rung 1: naive ------------------------------------------------------------------------------------------

NAIVE = Kernel(
    r"""
// One thread per output. Neighbouring threads read different rows of W, so no two share a memory sector.
extern "C" __global__ void naive(const T* x, const u32* values, const float* scales, const T* bias, OUT* y, int M,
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
        sum += pure_scale<W_BITS>(scale) * (q - int(zero_point<W_BITS>(scale))) * x[m * K + k];
    }
    y[m * p.N + n] = OUT(sum);
}
""",
    uses=[FORMAT],
)


def naive(a: Linear) -> Tensor:
    if a.w.is_float:
        raise Unsupported("takes only integer weights")
    return launch(NAIVE, a, ceil_div(len(a.x) * len(a.w.values), THREADS), THREADS)


# ---- Rungs 2 and 3: whole chunks, and bit tricks ------------------------------------------------------------
# Rung 2. A load of rung 1 uses only 4 of the 32 bytes of a memory sector. Here a block takes ROWS rows of W, and
# its threads lie along K with one 16-byte chunk each. A thread loads its chunk's inputs once for all those rows.
#
#                   thread 0   thread 1   thread 2  ...
#      x          [ 32 inputs | 32 inputs | 32 inputs |
#      W, row n   [ 16 bytes  | 16 bytes  | 16 bytes  |      -> sum over the block -> y[n]
#         row n+1 [ 16 bytes  | 16 bytes  | 16 bytes  |      -> sum over the block -> y[n + 1]
#
# Rung 3 (BIT_TRICKS). The bytes now arrive faster than shifts and conversions can turn them into floats. `level`
# needs no conversion and few shifts. The library uses this rung for the types that have no tensor cores.

CHUNKS = Kernel(
    r"""
// 16 bytes of a row, all in one group.
struct Chunk {
    static constexpr int SIZE = 4 * PER_WORD;
    u32 word[4];

    // Weights are read once, so the load tells the caches to drop them first.
    __device__ static Chunk load(const u32* at) {
        uint4 bits = __ldcs(reinterpret_cast<const uint4*>(at));
        return {{bits.x, bits.y, bits.z, bits.w}};
    }
};

// The dot product of a chunk's weights with their inputs.
__device__ float dot(const Chunk& chunk, const float* x, float scale) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < Chunk::SIZE; i++) {
        u32 word = chunk.word[i / PER_WORD];
#if BIT_TRICKS
        sum += level<W_BITS, IS_FLOAT>(word, i % PER_WORD, scale) * x[i];
#else
        int q = word >> place_of(i % PER_WORD) & LARGEST;
        sum += float(q - int(zero_point<W_BITS>(scale))) * x[i];
#endif
    }
    return pure_scale<W_BITS>(scale) * sum;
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
chunks(const T* x, const u32* values, const float* scales, const T* bias, OUT* y, int M, int K, Layout p) {
    __shared__ float of_warp[WARPS][ROWS];
    i64 m = blockIdx.x % M;
    int first = blockIdx.x / M * ROWS;

    float sums[ROWS] = {};
    for (u32 k = threadIdx.x * Chunk::SIZE; k < K; k += WARPS * WARP_SIZE * Chunk::SIZE) {
        Chunk chunk[ROWS];
        float scale[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            i64 n = min(first + r, p.N - 1);  // past the end, repeating the last row avoids a branch
            chunk[r] = Chunk::load(values + n * p.words + k / PER_WORD);
            scale[r] = scales[n * p.groups + k / GROUP];
        }
        float inputs[Chunk::SIZE];
        load_inputs(inputs, x + m * K + k, K - k);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            sums[r] += dot(chunk[r], inputs, scale[r]);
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
        y[m * p.N + n] = OUT(sum);
    }
}
""",
    uses=[FORMAT],
)


def chunks(a: Linear, bit_tricks: bool = True) -> Tensor:
    if reason := why_not_groups_of(32, a) or (a.w.is_float and not bit_tricks and "takes only integer weights"):
        raise Unsupported(reason)
    rows = 8
    warps = 4 if a.w.values.shape[1] > 256 else 1  # short rows would leave most of four warps idle
    blocks = len(a.x) * ceil_div(len(a.w.values), rows)
    return launch(CHUNKS, a, blocks, 32 * warps, ROWS=rows, WARPS=warps, BIT_TRICKS=bit_tricks)


# ---- Rung 4: tensor cores -----------------------------------------------------------------------------------
# Rung 3 spends three instructions per weight, for every row of x. Here two instructions unpack two weights, and
# one mma multiplies 256 weights by 8 rows of x. W is the mma's A and x is its B, so the result is y transposed.
#
# Four lanes, called a quad, share a row. The mma expects its lane t to hold k = 2t, 2t + 1, 2t + 8 and 2t + 9.
# But the order of a sum is free: any four k will do, if the lane holds the same four of x. So it takes neighbours:
#
#                    lane 4j    lane 4j+1   lane 4j+2   lane 4j+3
#      W, row j    [ 16 bytes  | 16 bytes  | 16 bytes  | 16 bytes  ]      A tile is 16 rows of W. The quad's
#      W, row j+8  [ 16 bytes  | 16 bytes  | 16 bytes  | 16 bytes  ]      stretch of K lies within one group, so
#      x, row j    [ 32 inputs | 32 inputs | 32 inputs | 32 inputs ]      its sum is scaled once.
#
# The warps of a block share their tiles and split K. Otherwise there would be too few warps to fill the card.

FRAGMENTS = Snippet(
    r"""
// A block takes BN rows of W and BM rows of x. A warp multiplies TILES tiles, of 16 rows of W each.
constexpr int OCTETS = BM / 8;       // groups of eight rows of x, as one mma takes them
constexpr int PAIRS = PER_WORD / 2;  // pairs of weights in a word; a pair of inputs fills one register
constexpr int CHUNK = 4 * PER_WORD;  // weights in 16 bytes
constexpr u32 BOTH = 0x00010001;     // multiplying a 16-bit pattern by this puts it in both halves

using Sums = float[OCTETS][4];  // a lane's share of a tile of y

// Like `level`, but for weights 2i and 2i + 1 of a word at once. In fp16, the last place of 2^10 is worth 1.
__device__ u32 level_pair(half, u32 word, int i, float scale) {
    if (IS_FLOAT) {
        u32 pair = widen_e4m3<true>(__byte_perm(word, 0, 0x1404 + 0x2020 * i));
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(BOTH * ((15 + 8) << 10)));
        return pair;
    }
    int place = W_BITS == 8 ? 0 : i % 2 * 4;
    u32 powers = BOTH * ((15 + 10 - place) << 10);
    u32 pair = W_BITS == 8 ? __byte_perm(word, powers, 0x5150 + 0x0202 * i)  // bytes 2i and 2i + 1
                           : and_or(word >> (i / 2 * 8), (BOTH * 15) << place, powers);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(powers + (BOTH << place) * zero_point<W_BITS>(scale)));
    return pair;
}

// In bf16 that number is 2^7, which leaves no room for a byte. Bytes go through fp32, whose upper half is a bf16.
__device__ u32 level_pair(bfloat16, u32 word, int i, float scale) {
    if (W_BITS == 8) {
        u32 low = __float_as_uint(level<8, IS_FLOAT>(word, 2 * i, scale));
        u32 high = __float_as_uint(level<8, IS_FLOAT>(word, 2 * i + 1, scale));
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
__device__ void multiply(Sums& sums, const u32 (&words)[2][WORDS], const float (&scale)[2],
                         const u32 (&inputs)[OCTETS][WORDS * PAIRS]) {
    Sums unscaled = {};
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
            sums[o][i] += pure_scale<W_BITS>(scale[i / 2]) * unscaled[o][i];
        }
    }
}
""",
    uses=[FORMAT],
)

PART = Snippet(
    r"""
// A block's part of y: `rows` rows from m, and BN columns from n.
struct Part {
    int m, n, rows;

    __device__ Part(int M)
        : m(blockIdx.x % ceil_div(M, BM) * BM), n(blockIdx.x / ceil_div(M, BM) * BN), rows(min(M - m, BM)) {}

#if EARLY
    // Asks L2 for the first LINES lines of each row. That is safe even while an earlier kernel writes them.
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
#endif

    // Adds up the sums of the first WARPS warps, and stores y. The pitch spreads a warp's stores over all banks.
    template <int THREADS>
    __device__ void finish(const Sums (&sums)[TILES], void* shared, const T* bias, OUT* y, int N) const {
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
                y[i64(m + row) * N + n + column] = OUT(sum);
            }
        }
    }
};
""",
    uses=[FRAGMENTS],
)

DIRECT = Kernel(
    r"""
constexpr int STRIDE = WARPS * 4 * CHUNK;  // from one stretch of a warp to its next
constexpr int AHEAD = W_BITS / 4;           // stretches that are loaded before any is used

// Loads a chunk that is used once: it bypasses L1, and L2 fetches the 256 bytes around it. This must not be the
// non-coherent load (ld.global.nc, which `const __restrict__` also gives). That one requires memory that nobody
// writes while the kernel runs, and in rung 6 the kernel is already running while earlier kernels write.
__device__ void load_once(u32 (&words)[4], const u32* from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from));
#else
    Vec<u32> chunk = Vec<u32>::load(from);
    memcpy(words, &chunk, sizeof(chunk));
#endif
}

// One tile per block. The second bound limits the registers, since it takes many warps to hide memory's latency.
extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE, ceil_div(RESIDENT / OCTETS, WARPS))
direct(const T* x, const u32* values, const float* scales, const T* bias, OUT* y, int M, int K, Layout p) {
    __shared__ float shared[WARPS * BM * (BN + 4)];
    Part part(M);
#if EARLY
    part.prefetch<AHEAD * WARPS / 2>(values, scales, p);
    wait_for_earlier_kernels();
#endif

    Sums sums[1] = {};
    for (int start = warp_id() * 4 * CHUNK; start < K; start += AHEAD * STRIDE) {
        int k = start + lane_id() % 4 * CHUNK;
        u32 words[AHEAD][2][4];
        float scale[AHEAD][2];
#pragma unroll
        for (int s = 0; s < AHEAD; s++) {
            for (int r = 0; r < 2; r++) {
                // Past the end, we repeat the last row, whose sums are not stored, or the last chunk, with x = 0.
                u64 n = u32(min(part.n + 8 * r + lane_id() / 4, p.N - 1));
                u32 word = min(u32(k + s * STRIDE) / PER_WORD, p.words - 4);
                load_once(words[s][r], values + n * u32(p.words) + word);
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
#if EARLY
    let_later_kernels_start();  // any sooner, their blocks would crowd onto whichever SMs had room
#endif
    part.finish<WARPS * WARP_SIZE>(sums, shared, bias, y, p.N);
}
""",
    uses=[PART],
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
    # Use as many warps as fit on the card at once, provided that each has about a stretch of K to work on.
    warps = next((count for count in (16, 8) if blocks * count <= room and 64 * count < a.w.K), 4)
    sizes = {"BM": BM, "BN": 16, "TILES": 1, "WARPS": warps, "RESIDENT": resident}
    return launch(DIRECT, a, blocks, 32 * warps, early=early, EARLY=early, **sizes)


# ---- Rungs 5 and 6: a pipeline, and an early start ----------------------------------------------------------
# Rung 5. Every tile of rung 4 reads all of x, which at 16 rows is four times as many bytes as an INT4 tile. Here
# there is one block per SM, with several tiles, and a warp uses its inputs for all of them. One block has too few
# warps to hide memory's latency, so four more warps do nothing but copy into a ring of stages in shared memory:
#
#      copying warps       | stage 2 | stage 0 | stage 1 |          ldmatrix gives lane t of a quad word t of a
#      multiplying warps   | stage 0 | stage 1 | stage 2 |          chunk, so a stretch can be as short as 32
#
# Rung 6 (EARLY, from sm_90 on). These kernels are so short that memory is idle for a good part of the time, while
# one ends and the next starts. So the next starts sooner, and has L2 fetch its first weights. It may not load
# anything yet, not even the weights: `quantize_weight` may be the kernel that is still running.

STAGE = Snippet(
    r"""
constexpr int WORDS = STRETCH / CHUNK;  // a lane's words of one stretch, which lies within one group

// A slab of BK along K. The padding puts the rows that one instruction reads in different banks.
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

// The block's COPIERS copying threads start to fill a stage with the slab at k = `start`.
__device__ void fill(Stage& stage, const T* x, const u32* values, const float* scales, int m, int n, u32 start,
                     int M, int K, Layout p) {
    copy_slab<PER_WORD, CHUNK>(stage.values, values, p.words, n, p.N, start, K);
    copy_slab<GROUP, SHARING>(stage.scales, scales, p.groups, n, p.N, start, K);
    copy_slab<1, 8>(stage.x, x, K, m, M, start, K);
}

// Adds a slice of a stage to a warp's sums: SLICE chunks from column k, of the tiles from row `top`.
__device__ void multiply_slice(Sums (&sums)[TILES], const Stage& stage, int top, int k) {
    struct alignas(4 * PAIRS) InputsOfWord {
        u32 pairs[PAIRS];
    };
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
            int row = top + 16 * tile + lane_id() % 16;
            ldmatrix(r, &stage.values[row][k / PER_WORD + 4 * (c + lane_id() / 16)]);
            for (int i = 0; i < 4; i++) {
                words[(c + i / 2) / WORDS][i % 2][(c + i / 2) % WORDS] = r[i];
            }
        }
#pragma unroll
        for (int s = 0; s < SLICE / WORDS; s++) {
            int n = top + 16 * tile + lane_id() / 4;
            int column = (k + s * STRETCH) / SHARING;
            multiply(sums[tile], words[s], {stage.scales[n][column], stage.scales[n + 8][column]}, inputs[s]);
        }
    }
}
""",
    uses=[FRAGMENTS],
)

PIPELINED = Kernel(
    r"""
constexpr int THREADS = WARPS * WARP_SIZE + COPIERS;

// __syncthreads() for warps that arrive from different places in the program.
__device__ void hand_over() {
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

extern "C" __global__ void __launch_bounds__(THREADS)
pipelined(const T* x, const u32* values, const float* scales, const T* bias, OUT* y, int M, int K, Layout p) {
    extern __shared__ __align__(16) Stage stages[];
    Part part(M);
#if EARLY
    part.prefetch<4>(values, scales, p);
    let_later_kernels_start();
    wait_for_earlier_kernels();
#endif

    Sums sums[TILES] = {};
    int steps = ceil_div(K, BK);
    if (uniform_warp_id() < WARPS) {
        for (u32 step = 0; step < steps; step++) {
            hand_over();  // this step's stage is complete
            multiply_slice(sums, stages[step % STAGES], 0, warp_id() * SLICE * CHUNK);
        }
    } else {
#pragma unroll 1
        for (u32 step = 0; step < steps + STAGES - 1; step++) {
            if (step >= STAGES - 1) {
                cp_async_wait<STAGES - 2>();
                hand_over();  // the stage that is filled next has been used
            }
            if (step < steps) {
                fill(stages[step % STAGES], x, values, scales, part.m, part.n, step * BK, M, K, p);
            }
            cp_async_commit();
        }
    }
    __syncthreads();  // all warps are done with the stages, whose memory `finish` reuses
    part.finish<THREADS>(sums, stages, bias, y, p.N);
}
""",
    uses=[STAGE, PART],
)


def stage_bytes(w: QuantizedWeight, BM: int, BN: int, chunks: int) -> int:
    """The size of a `Stage` that has `chunks` chunks of each row of W."""
    chunk = 128 // w.bits
    BK = chunks * chunk
    row_of_w = 16 * (chunks + 1) + 4 * (BK // math.gcd(w.group_size, BK) + 1)
    return BN * row_of_w + 2 * BM * (BK + chunk)


def stage_defines(w: QuantizedWeight, BM: int, BN: int, chunks: int, in_slice: int) -> dict[str, int]:
    """The defines of such a stage, of which a warp multiplies `in_slice` chunks at a time."""
    chunk = 128 // w.bits
    stretch, sharing = (math.gcd(w.group_size, count * chunk) for count in (in_slice, chunks))
    return {"BM": BM, "BN": BN, "BK": chunks * chunk, "SLICE": in_slice, "STRETCH": stretch, "SHARING": sharing}


def pipelined(a: Linear, early: bool = False) -> Tensor:
    if reason := why_not_tensor_cores(a) or why_not_groups_of(32, a):
        raise Unsupported(reason)
    M, N, card = len(a.x), len(a.w.values), card_of(a.x.device)
    warps, copying_warps = 8, 4
    BM = 8 if M <= 8 else 16
    stages = 3 if card.arch >= 80 else 2

    def ring_bytes(tiles: int, chunks: int) -> int:
        return stages * stage_bytes(a.w, BM, 16 * tiles, warps * chunks)

    most_tiles = max(tiles for tiles in range(1, 9) if ring_bytes(tiles, 2) <= card.shared_limit)
    tiles_per_sm = max(1, ceil_div(ceil_div(M, BM) * ceil_div(N, 16), card.sm_count))
    waves = ceil_div(tiles_per_sm, most_tiles)  # of blocks, one after the other
    tiles = ceil_div(tiles_per_sm, waves)
    chunks = 4 if tiles <= 4 and ring_bytes(tiles, 4) <= card.shared_limit else 2  # in a warp's slice
    sums_bytes = 4 * warps * BM * (16 * tiles + 4)  # for `finish`
    # Ask for half of an SM's memory or more. Otherwise, blocks that start early crowd onto the first free SMs.
    shared = max(ring_bytes(tiles, chunks), sums_bytes, card.shared_limit // 2)
    sizes = stage_defines(a.w, BM, 16 * tiles, warps * chunks, chunks)
    sizes |= {"TILES": tiles, "WARPS": warps, "COPIERS": 32 * copying_warps, "STAGES": stages, "EARLY": early}
    blocks = ceil_div(M, BM) * ceil_div(N, 16 * tiles)
    return launch(PIPELINED, a, blocks, 32 * (warps + copying_warps), shared=shared, early=early, **sizes)


def early(a: Linear) -> Tensor:
    """Rung 4 starts faster, and wins while x is small."""
    return (direct if len(a.x) <= 2 and not why_not_direct(a) else pipelined)(a, early=True)


# ---- Rung 7: a batch ----------------------------------------------------------------------------------------
# In rung 5, a block's warps work on the same rows of W and on different k, so its tile of y is small.
# Here the warps lie along N, as in recipe 04, and each weight that a warp unpacks meets up to 64 rows of x.
#
# A narrow y then has too few tiles to fill the card. So several blocks split K between them, and leave their sums
# in a workspace. A second kernel adds those in a fixed order; atomic additions would differ from run to run.

BATCHED = Kernel(
    r"""
// The second bound tells the compiler to use all registers. It then keeps many more mmas in flight.
extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE, 1)
batched(const T* x, const u32* values, const float* scales, const T* bias, OUT* y, int M, int K, Layout p) {
    extern __shared__ __align__(16) Stage stages[];
    int m = blockIdx.x % ceil_div(M, BM) * BM;
    int n = blockIdx.x / ceil_div(M, BM) * BN;
    int top = warp_id() * TILES * 16;                      // this warp's first row of W, within the block's
    int first = ceil_div(K, BK) * blockIdx.y / gridDim.y;  // this block's slabs
    int count = ceil_div(K, BK) * (blockIdx.y + 1) / gridDim.y - first;

    Sums sums[TILES] = {};
    for (int slab = 1 - STAGES; slab < count; slab++) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();  // this slab has arrived, and all warps are done with the stage that is filled next
        int ahead = slab + STAGES - 1;
        if (ahead < count) {
            fill(stages[ahead % STAGES], x, values, scales, m, n, (first + ahead) * BK, M, K, p);
        }
        cp_async_commit();
        if (slab >= 0) {
#pragma unroll
            for (int k = 0; k < BK; k += SLICE * CHUNK) {
                multiply_slice(sums, stages[slab % STAGES], top, k);
            }
        }
    }

    m += 2 * (lane_id() % 4);  // this lane's first element of y
    n += top + lane_id() / 4;
    y += (i64(blockIdx.y) * M + m) * p.N + n;
    float offsets[2 * TILES];  // for each strip of 8 rows of W, which are columns of y
    for (int strip = 0; strip < 2 * TILES; strip++) {
        offsets[strip] = bias ? float(bias[min(n + 8 * strip, p.N - 1)]) : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
        int down = i / 2 * 8 + i % 2;
        int columns = down < M - m ? p.N - n : 0;
        OUT* row = y + i64(down) * p.N;
#pragma unroll
        for (int strip = 0; strip < 2 * TILES; strip++) {
            OUT value = OUT(sums[strip / 2][i / 2][strip % 2 * 2 + i % 2] + offsets[strip]);
            if (8 * strip < columns) {
                row[8 * strip] = value;
            }
        }
    }
}
""",
    uses=[STAGE],
)

ADD_PARTS = Kernel(r"""
// One thread per element of y. `parts` is [splits, M, N].
extern "C" __global__ void add_parts(const float* parts, const T* bias, OUT* y, i64 size, int N, int splits) {
    i64 i = global_thread_id();
    if (i < size) {
        float sum = bias ? float(bias[i % N]) : 0.0f;
        for (int split = 0; split < splits; split++) {
            sum += parts[split * size + i];
        }
        y[i] = OUT(sum);
    }
}
""")


def why_not_batched(a: Linear) -> str | None:
    return why_not_tensor_cores(a) or why_not_groups_of(32, a)


def batched(a: Linear) -> Tensor:
    if reason := why_not_batched(a):
        raise Unsupported(reason)
    x, w, bias, out_dtype = a
    (M, K), N, card = x.shape, len(w.values), card_of(x.device)
    warps, tiles, stages = 4, 2, 2  # a warp takes two tiles of 16 rows
    BN = 16 * tiles * warps
    BM = 64 if M > 32 and stages * stage_bytes(w, 64, BN, 4) <= card.shared_limit else 32
    # A slab has a whole line of each row of W, if an SM still has room for two blocks. CUDA takes 1 KB per block.
    chunks = 8 if 2 * stages * stage_bytes(w, BM, BN, 8) + 1024 <= card.shared_limit else 4
    blocks = ceil_div(M, BM) * ceil_div(N, BN)
    splits = max(1, min(2 * card.sm_count // max(blocks, 1), K // 512, 8))

    y = empty((M, N), out_dtype, x.device)
    out = y if splits == 1 else empty((splits, M, N), torch.float32, x.device)
    defines = stage_defines(w, BM, BN, chunks, 4)
    defines |= {"TILES": tiles, "WARPS": warps, "COPIERS": 32 * warps, "STAGES": stages}
    BATCHED(
        (blocks, splits),
        32 * warps,
        (x, w.values, w.scales, bias if splits == 1 else None, out, M, K, layout(w)),
        shared=stages * stage_bytes(w, BM, BN, chunks),
        T=x.dtype,
        OUT=out.dtype,
        **defines_of(w),
        **defines,
    )
    if splits > 1:
        ADD_PARTS(ceil_div(M * N, 256), 256, (out, bias, y, M * N, N, splits), T=x.dtype, OUT=out_dtype)
    return y


# ---- The recipe's function ----------------------------------------------------------------------------------


def arrange(
    x: Tensor, packed: QuantizedWeight, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Linear:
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
    if out_dtype not in (None, x.dtype, torch.float32):
        raise TypeError(f"out_dtype must be x's {x.dtype} or torch.float32, not {out_dtype!r}")
    return Linear(
        padded_rows(as_matrix(x), 8), packed, None if bias is None else dense(bias), out_dtype or x.dtype
    )


def dequantized(a: Linear) -> Tensor:
    """With many rows, arithmetic sets the pace, and it is cheaper to unpack each weight only once."""
    return dispatch.linear(a.x[:, : a.w.K], a.w.dequantize(a.x.dtype), a.bias, out_dtype=a.out_dtype)


def best_rung(a: Linear) -> Callable[[Linear], Tensor]:
    M = len(a.x)
    if why_not_groups_of(32, a):
        return dequantized
    if why_not_tensor_cores(a):
        return chunks if M <= 16 else dequantized
    return early if M <= 32 else batched if M <= 256 else dequantized


def quantized_linear(x: Tensor, packed: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """kc.quantized_linear."""
    a = arrange(x, packed, bias)
    return best_rung(a)(a).view(*x.shape[:-1], len(packed.values))


# ---- The recipe's functions: into the format, and back ------------------------------------------------------

FIND_SCALES = Kernel(
    r"""
// One warp per group. The range always includes 0, so that a weight of 0 stays exactly 0.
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
// One thread per word.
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
        int steps = k < p.K ? __float2int_rn(weight[n * p.K + k] / pure_scale<W_BITS>(scale)) : 0;
        word |= u32(clamp(i64(steps) + zero_point<W_BITS>(scale), 0, LARGEST)) << place_of(i);
    }
    values[global_thread_id()] = word;
}
""",
    uses=[FORMAT],
)

DEQUANTIZE = Kernel(
    r"""
// One thread per 8 weights. With WHOLE they are aligned, and lie within one row and one group.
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
        u32 word = values[n * p.words + first / PER_WORD + i / PER_WORD];
        w[i] = pure_scale<W_BITS>(scale) * level<W_BITS, IS_FLOAT>(word, i % PER_WORD, scale);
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


def empty_for(weight: Tensor, bits: int, group_size: int | None, dtype: torch.dtype) -> QuantizedWeight:
    check_counts(1, bits=bits, **({} if group_size is None else {"group_size": group_size}))
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    N, K = weight.shape
    whole_row = 128 * max(1, ceil_div(K, 128))  # a size that the fast rungs take
    bits, group_size = int(bits), whole_row if group_size is None else min(int(group_size), whole_row)
    values = empty((N, 4 * ceil_div(K * bits, 128)), torch.int32, weight.device)  # rows of whole 16-byte chunks
    scales = empty((N, ceil_div(K, group_size)), torch.float32, weight.device)
    return QuantizedWeight(values, scales, bits, group_size, K, dtype)


def quantize_weight(weight: Tensor, *, bits: int, group_size: int | None = 128) -> QuantizedWeight:
    """kc.quantize_weight."""
    check_floats(weight=weight)
    check_shapes(weight=(weight, "N K"))
    check_extents(weight=weight)
    w = empty_for(weight, bits, group_size, weight.dtype)
    weight = dense(weight)
    defines = defines_of(w) | {"T": w.dtype}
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
    DEQUANTIZE(blocks, THREADS, arguments, T=out.dtype, WHOLE=whole, **defines_of(w))
    return out


def empty_for_integers(
    q: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int | None, dtype: torch.dtype | None
) -> QuantizedWeight:
    """Checks the arguments of `pack_integers`, and allocates its result."""
    integers = {"q": q} if zeros is None else {"q": q, "zeros": zeros}
    check_floats(scales=scales)
    check_tensors(scales=scales, **integers)
    check_shapes(q=(q, "N K"))
    check_extents(q=q)
    check_dtype("dtype", dtype or scales.dtype)
    w = empty_for(q, bits, group_size, dtype or scales.dtype)
    for name, table in (("scales", scales), ("zeros", zeros)):
        if table is not None and table.shape != w.scales.shape:
            raise ValueError(
                f"{name} must have shape {list(w.scales.shape)}, for q of shape {list(q.shape)} in groups of"
                f" {group_size}, not {list(table.shape)}"
            )
    for name, levels in integers.items():
        if levels.is_floating_point() or levels.is_complex():
            raise TypeError(f"{name} must hold integers, not {levels.dtype}")
        if levels.numel() and not 0 <= int(levels.min()) <= int(levels.max()) < 2**bits:
            raise ValueError(
                f"{name} must lie between 0 and {2**bits - 1}: add {2 ** (bits - 1)} to signed values"
            )
    if bits == 8 and zeros is not None and (zeros.int() != 128).any():
        raise ValueError("8-bit weights must be symmetric, with every zero point equal to 128")
    if bits == 4 and (scales.float().view(torch.int32) & 15).any():
        raise ValueError("these fp32 scales cannot be stored exactly: INT4 keeps 20 significant bits of a scale")
    return w


def pack_integers(
    q: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int,
    group_size: int | None,
    dtype: torch.dtype | None = None,
) -> QuantizedWeight:
    """Stores w = scales * (q - zeros) exactly, for weights that were quantised elsewhere, as by GPTQ or AWQ.

    q [N, K] and zeros [N, groups] are unsigned integers of `bits` bits; the default zero is the middle level.
    scales [N, groups] are fp16 or bf16, of either sign. Scales in fp32 must leave room for INT4's zero point.
    `dtype` is the default of dequantize(), and is otherwise that of the scales. This runs once, when a model is
    loaded, so it is plain torch.
    """
    w = empty_for_integers(q, scales, zeros, bits, group_size, dtype)
    if zeros is None:
        zeros = torch.full_like(scales, 2 ** (w.bits - 1), dtype=torch.int32)
    stored = scales.float().view(torch.int32)
    w.scales.view(torch.int32).copy_(stored | zeros.int() if w.bits == 4 else stored)
    places = PLACES[w.bits]
    padding = zeros[:, -1:].expand(-1, w.values.shape[1] * len(places) - w.K if w.K else 0)
    levels = torch.cat([q.to(torch.uint8), padding.to(torch.uint8)], 1)
    w.values.zero_()
    for i, place in enumerate(places):
        w.values.bitwise_or_(levels[:, i :: len(places)].int() << place)
    return w


def pack_floats(
    q: Tensor, scales: Tensor, *, group_size: int | None, dtype: torch.dtype | None = None
) -> QuantizedWeight:
    """Like `pack_integers`, for w = scales * q with q [N, K] in float8_e4m3fn. The scales may be any floats."""
    check_tensors(q=q)
    if q.dtype != torch.float8_e4m3fn:
        raise TypeError(f"q must be torch.float8_e4m3fn, not {q.dtype}")
    if (q.view(torch.uint8) & 0x7F == 0x7F).any():
        raise ValueError("q holds NaN")
    # The padding is then the byte 128, which is -0.
    return pack_integers(q.view(torch.uint8), scales, bits=8, group_size=group_size, dtype=dtype)._replace(
        is_float=True
    )


# ---- Study: what the rounding costs -------------------------------------------------------------------------


def rounding_error(session: Session) -> Iterator[Finding]:
    x, normal = torch.randn(2, 16, 1024, generator=torch.Generator().manual_seed(0)).half().to(session.device)
    spiked = normal.clone()
    spiked[:, 0] = 30
    x[:, 0] = 0  # so that the outlier adds nothing to y, and cannot dwarf the error that it causes
    exact, rows = x.double() @ normal.double().T, []
    for bits, size in ((8, 128), (4, 32), (4, 128), (4, None)):
        plain, hard = (arrange(x, quantize_weight(W, bits=bits, group_size=size)) for W in (normal, spiked))
        errors = [f"{(reference(a) - exact).norm() / exact.norm():.1%}" for a in (plain, hard)]
        own = compare(best_rung(plain)(plain), reference(plain)).error
        rows.append(
            (bits, size or "whole row", f"{8 * plain.w.nbytes / normal.numel():.2f}", *errors, f"{own:.0e}")
        )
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


def torch_int4(a: Linear) -> Callable[[], Tensor]:
    """The same 4-bit values in torch's layout, which holds w = scale * (q - 8) + offset."""
    x, w, bias = a[:3]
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
        Rung("naive", "one thread per output", naive),
        Rung("chunks", "16-byte loads along K", partial(chunks, bit_tricks=False)),
        Rung("bit-tricks", "no conversion instruction", chunks),
        Rung("mma", "tensor cores", direct),
        Rung("pipelined", "x reused, warps that copy", pipelined),
        Rung("early", "mma or pipelined, started early", early),
        Rung("batched", "64 rows per unpacking", batched),
    ],
    peers=[
        Peer("cuBLAS, unpacked", cublas),
        Peer("torch int4pack_mm", torch_int4),
        *four_bit_peers(lambda a: a[:3]),
    ],
    checks=[
        Case(torch.float16, M=1, N=37, K=576, bits=4, bias=True),
        Case(torch.bfloat16, M=19, N=50, K=1099, bits=4, group=32),
        Case(torch.float16, M=35, N=20, K=330, bits=8, group=64, bias=True),
        Case(torch.float32, M=2, N=9, K=75, bits=4, group=64, bias=True),
    ],
    counted=[Case(torch.float16, M=8, N=64, K=1024, bits=4)],
    timed=[Case(torch.float16, M=M, N=4096, K=4096, bits=bits) for M, bits in ((1, 8), (1, 4), (16, 4), (256, 4))],
    full=[
        Case(dtype, M=M, N=14336, K=4096, bits=bits)
        for dtype, bits in ((torch.float16, 8), (torch.bfloat16, 4))
        for M in (1, 16, 128, 1024)
    ],
)
RECIPE = Recipe([LADDER], [Study("rounding", rounding_error)])

if __name__ == "__main__":
    main(RECIPE)
