"""22 Hopper 4-bit: quantised weights for a batch, unpacked in registers on their way into the tensor cores.

Problem   y = x W^T + bias, for x [M, K] in fp16 or bf16 with any number of rows, and W [N, K] in the 4- or 8-bit
          format of recipe 13. There is one copy of W, and it is never expanded in memory.
Cost      For a few dozen rows, the time is that of reading W and unpacking it once. With more rows, the 2 M N K
          FLOPs set the pace, and the best we can do is to hide the unpacking behind them. Recipe 13 unpacks all
          of W again for every 64 rows, and spends many instructions on copies and on loading x.
Idea      wgmma reads its second operand from shared memory, but the first may come from registers. So swap the
          operands, and compute y^T = W x^T. The weights are unpacked in registers and fill the fixed side of 64,
          and the rows of x take the side that can be anything from 8 to 256:

              producers                                   consumers, a warpgroup for each 64 rows of W
              for each slab along K:                      for each step of 64 along K:
                  wait for an empty slot                      A = q - zero        while the last product runs
                  copy packed W, x or scales into it          sums += scale * (the last product)
                                                              start the product A x^T
                                                          add the sums of the blocks that share the tile

Paper     [1] Frantar, Castro, Chen, Hoefler, Alistarh 2024, MARLIN            https://arxiv.org/abs/2408.11743
          [2] Machete, in vLLM, which swaps the operands in this way           https://github.com/vllm-project/vllm

              symbol        variable   memory
              q             weights    global, shared memory, registers
              scale, zero   scales     global, shared memory, registers
              x             inputs     global, shared memory
              q - zero      A          registers only

          Both [1] and [2] shuffle W into the order of the fragments when it is loaded. We keep plain rows.
Borrows   From recipe 13: the format, the reference, and the checks of the arguments.
Limits    Compute capability 9.0 only, and the group size must be a multiple of 32. From rung 3 on, many rows are
          multiplied by weights that are rounded to x's dtype, as by dequantize(). Split sums are added in a fixed
          order, but the split depends on M, so a row's last bits depend on the size of its batch. From about 256
          rows, 16-bit weights are as fast, and they are faster where our tiles do not fill the SMs evenly: with
          fewer than about 200 rows of x in a tile, the unpacking is no longer hidden behind the products.
Try       1. In `level_pair`, change `4 * t` to `4 * (3 - t)`, and run with --check. Each lane now holds the
             weights of another lane's inputs, and every rung fails for INT4.
          2. In `multiply`, change wgmma_wait<1> to <2>, and run with --simulate. A slot of x is released too
             soon, and the simulator says that a copy overwrites what a wgmma may still be reading.
"""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

from kernel_cookbook import book
from kernel_cookbook.bench import Case, Ladder, Peer, Recipe, Rung, Unsupported, close_to, main
from kernel_cookbook.bench.outside import four_bit_peers
from kernel_cookbook.inputs import ceil_div
from kernel_cookbook.kernel import HOPPER, Kernel, Snippet, TensorMap, card_of, fits_tma, is_hopper
from kernel_cookbook.memory import empty

import torch
from torch import Tensor

quantized = book.quantized_weights
Linear = Any  # recipe 13's arguments: x, w, bias and out_dtype

ROW_BYTES = 128  # of every box that TMA copies
PANEL_K = 64  # values of x in such a row
WGMMA_ROWS, WARPGROUP_SIZE = 64, 128
TILE_ROWS = (8, *range(16, 257, 16))  # of x
MOST_ROWS = {64: 128, 128: 256, 192: 144}  # of x, for a tile with so many rows of W: its sums fill the registers
SPLITS = (1, 2, 3, 4, 6)
MOST_SCALED_SUMS = 64  # up to this many rows of x, it is cheaper to scale the sums than the weights
MOST_STAGES = 5  # of a ring
HELD_SCALES = 16  # of each row of W, in one slot
REGISTERS_PER_SM = 65536


# ---- Reference: the product in float64, on the weights as they are stored -----------------------------------

reference = quantized.reference


# ---- Rung 1: wgmma, with the weights in registers -----------------------------------------------------------
# mma.sync reaches only about 60% of Hopper's tensor cores, and x must pass through the registers. wgmma reads x
# straight from shared memory. But x is then in its natural order, so we can no longer choose which k a lane holds:
# of every 8 weights, lane t of a quad must hold numbers 2t and 2t + 1. Recipe 13 stores just those two 16 bits
# apart. So all four lanes read the same word, which shared memory broadcasts, and each shifts it by 4t bits:
#
#      word            | 7 | 5 | 3 | 1 | 6 | 4 | 2 | 0 |
#      lane 0 keeps                  1               0          Two words make the 16 values of k of one wgmma.
#      lane 1 keeps              3               2
#
# We may still choose the rows. Quad j takes rows 2j and 2j + 1 of its warp's strip of 16, so that it ends up with
# two neighbouring elements of y. A slab of W is 128 bytes of each row. The same k of x make several panels:
#
#      W  [ BN rows of 256 INT4 weights ]          x  [ BM rows of 64 ][ panel 1 ][ panel 2 ][ panel 3 ]

LEVELS: Snippet = Snippet(
    r"""
constexpr u32 BOTH = 0x00010001;  // multiplying a 16-bit pattern by this puts it in both halves
constexpr u32 SIGN = 0x8000;

// a * b + c, on pairs of 16-bit floats.
__device__ u32 fma_pairs(u32 a, u32 b, u32 c) {
#if FP16
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
#else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
#endif
    return a;
}

// As in recipe 13, q is written into the last bits of a constant. In fp16 we count in steps of 1 / UNIT, and
// multiply the scale by UNIT instead. A scale is then as large as its weights, and does not underflow before them.
constexpr int UNIT_BITS = FP16 ? W_BITS - 1 : 0;
constexpr float UNIT = 1 << UNIT_BITS;
constexpr u32 ONE = FP16 ? 0x3c00 : 0x3f80;
constexpr u32 POWER = FP16 ? (15 + 10 - UNIT_BITS) << 10 : (127 + 7) << 7;  // its last place is worth 1 / UNIT

// What one group of one row needs for unpacking.
struct Group {
    float scale;
    u32 offset;  // -(POWER + zero), in both halves
#if SCALED_WEIGHTS
    u32 high, low;  // Their sum is the scale. Rounding it to 16 bits would add a second error to every weight.
#endif

    Group() = default;
    __device__ explicit Group(float stored) {
        scale = pure_scale<W_BITS>(stored) * UNIT;
        offset = BOTH * (SIGN + POWER + zero_point<W_BITS>(stored));
#if SCALED_WEIGHTS
        high = pack2<T>(scale, scale);
        float rest = scale - unpack<T>(high, 0);
        low = pack2<T>(rest, rest);
#endif
    }
};

// (q - zero) / UNIT, exactly, for this lane's two of the eight weights that start at `words`.
__device__ u32 level_pair(const u32* words, const Group& group) {
    int t = lane_id() % 4;
#if W_BITS == 4
    return fma_pairs(and_or(words[0] >> 4 * t, BOTH * 15, BOTH * POWER), BOTH * ONE, group.offset);
#elif IS_FLOAT
    u32 pair = widen_e4m3<FP16>(__byte_perm(words[0], words[1], 0x1000 + 0x2020 * t));
    return fma_pairs(pair, BOTH * (FP16 ? (15 + 8 - UNIT_BITS) << 10 : (127 + 120) << 7), BOTH * SIGN);
#else
    u32 bytes = __byte_perm(words[0], words[1], 0x0100 + 0x0202 * t);  // numbers 2t and 2t + 1, 16 bits apart
    // bf16 has room for only seven bits. The eighth then chooses whether 256 or 128 is subtracted.
    u32 offset = FP16 ? group.offset : group.offset ^ (bytes & BOTH * 128);
    return fma_pairs(and_or(bytes, BOTH * (FP16 ? 255 : 127), BOTH * POWER), BOTH * ONE, offset);
#endif
}
""",
    uses=[quantized.FORMAT],
)

OPERANDS = Snippet(
    r"""
constexpr int ROW_BYTES = 128;
constexpr int BK = ROW_BYTES * 8 / W_BITS;      // a slab's length along K
constexpr int PANEL_K = ROW_BYTES / sizeof(T);  // a panel's
constexpr int WGMMA_K = 16;
// A stretch of K lies within one group. A step is what a warp unpacks at once: at most two chunks of each row.
constexpr int STEP_K = STRETCH < BK / 4 ? STRETCH : BK / 4;
constexpr int WGMMAS = STEP_K / WGMMA_K;  // in a step
constexpr int STRIPS = BN / 16;           // of 16 rows of W, one for each warp that multiplies

struct alignas(1024) Weights {  // TMA's swizzle repeats every 8 rows, counted from such a boundary
    uint4 chunks[BN][ROW_BYTES / 16];
};

struct alignas(1024) Panel {
    T rows[BM][PANEL_K];
};

// The corner of a tile of y. Neighbouring tiles share x, since it is W that is cheap to read again.
struct Corner {
    int m, n;

    __device__ Corner(u32 tile, Layout p) : m(tile / ceil_div(p.N, BN) * BM), n(tile % ceil_div(p.N, BN) * BN) {}
};

// The first of this lane's two rows of W, within the tile.
__device__ int own_row() {
    return 16 * warp_id() + 2 * (lane_id() / 4);
}

// This lane's two rows as they are stored, for the step that starts at column k of a slab.
struct Packed {
    static constexpr int CHUNK = 4 * PER_WORD;
    alignas(16) u32 words[2][STEP_K / PER_WORD];

    __device__ Packed(const Weights& weights, int k) {
#pragma unroll
        for (int i = 0; i < STEP_K / CHUNK; i++) {
            for (int r = 0; r < 2; r++) {
                // The swizzle puts a chunk at chunk ^ (row % 8). In this form, four loads share one address.
                int chunk = k / CHUNK + i;
                int place = ((chunk ^ own_row()) & 6) + ((chunk ^ r) & 1);
                reinterpret_cast<uint4*>(words[r])[i] = weights.chunks[own_row() + r][place];
            }
        }
    }

    // A[i] is the first operand of the step's wgmma i: eight weights of both rows, and then the next eight.
    __device__ void unpack(u32 (&A)[WGMMAS][4], const Group (&groups)[2]) const {
#pragma unroll
        for (int i = 0; i < WGMMAS; i++) {
            for (int block = 0; block < 4; block++) {
                const Group& group = groups[block % 2];
                A[i][block] = level_pair(&words[block % 2][(i * WGMMA_K + block / 2 * 8) / PER_WORD], group);
#if SCALED_WEIGHTS
                A[i][block] = fma_pairs(A[i][block], group.high, fma_pairs(A[i][block], group.low, BOTH * SIGN));
#endif
            }
            wgmma_settle(A[i]);
        }
    }
};

// Starts d += A x^T, or d = A x^T, for the step that starts at column k of `panels`.
__device__ void start_step(float (&d)[BM / 2], u32 (&A)[WGMMAS][4], const Panel* panels, int k, bool accumulate) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < WGMMAS; i++) {
        int bytes = k / PANEL_K * sizeof(Panel) + (k % PANEL_K + i * WGMMA_K) * sizeof(T);
        wgmma<T>(d, A[i], wgmma_descriptor(panels) + bytes / 16, accumulate || i > 0);
    }
    wgmma_commit();
}

// Element i of the sums belongs to this lane's row i / 2 % 2 of W (common/cuda/hopper.cuh draws them).
__device__ void add_scaled(float (&sums)[BM / 2], float (&product)[BM / 2], const Group (&groups)[2]) {
    wgmma_settle(product);
#pragma unroll
    for (int i = 0; i < BM / 2; i++) {
        sums[i] += groups[i / 2 % 2].scale * product[i];
    }
    wgmma_settle(sums);
}

// This lane's part of a tile of y: two neighbouring columns, in a quarter of the rows.
struct Output {
    int row, column;
    T bias[2] = {};

    __device__ Output(const T* biases, Corner tile, int N)
        : row(tile.m + 2 * (lane_id() % 4)), column(tile.n + own_row()) {
        for (int c = 0; c < 2 && biases; c++) {
            bias[c] = biases[min(column + c, N - 1)];
        }
    }

    // Eight lanes write 16 neighbouring elements, which fill whole sectors.
    __device__ void store(const float (&sums)[BM / 2], OUT* y, int M, int N) const {
        struct alignas(EVEN_N ? 2 * sizeof(OUT) : sizeof(OUT)) Pair {
            OUT left, right;
        };
        y += i64(row) * N + column;
        int rows = column + 1 < N ? M - row : 0;  // in which both columns exist
#pragma unroll
        for (int i = 0; i < BM / 4; i++) {
            int down = i / 2 * 8 + i % 2;
            int at = i / 2 * 4 + i % 2;
            float left = sums[at] + bias[0];
            float right = sums[at + 2] + bias[1];
            if (down < rows) {
                *reinterpret_cast<Pair*>(y) = {OUT(left), OUT(right)};
            } else if (!EVEN_N && down < M - row && column < N) {
                *y = OUT(left);
            }
            y += i % 2 ? 7 * i64(N) : N;
            asm("" : "+l"(y));  // or the compiler works out each address from scratch, behind a branch
        }
    }
};
""",
    uses=[HOPPER, LEVELS],
)

ONE_SLAB = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(STRIPS * WARP_SIZE)
one_slab(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap values, const float* scales,
         const T* bias, OUT* y, int M, Layout p) {
    __shared__ Weights weights;
    __shared__ Panel panels[BK / PANEL_K];
    __shared__ Mbarrier full;
    Corner tile(blockIdx.x, p);
    if (threadIdx.x == 0) {
        full.init(1);
        fence_for_async_units();
    }

    float sums[BM / 2] = {};
    float product[BM / 2] = {};
    for (int slab = 0; slab < ceil_div(p.K, BK); slab++) {
        __syncthreads();  // the barrier is set up, and all warps are done with the last slab
        if (threadIdx.x == 0) {
            full.arrive_expecting(sizeof(weights) + sizeof(panels));
            tma_load(&weights, values, full, slab * BK / PER_WORD, tile.n);
            for (int i = 0; i < BK / PANEL_K; i++) {
                tma_load(&panels[i], x, full, slab * BK + i * PANEL_K, tile.m);
            }
        }
        full.wait(slab % 2);
#pragma unroll
        for (int k = 0; k < BK; k += STEP_K) {
            // Past the end of W, we repeat the last scale. TMA fills x with zeros there.
            int group = min((slab * BK + k) / GROUP, p.groups - 1);
            Group groups[2];
            for (int r = 0; r < 2; r++) {
                groups[r] = Group(scales[i64(min(tile.n + own_row() + r, p.N - 1)) * p.groups + group]);
            }
            u32 A[WGMMAS][4];
            Packed(weights, k).unpack(A, groups);
            start_step(product, A, panels, k, false);
            wgmma_wait<0>();
            add_scaled(sums, product, groups);
        }
    }
    Output(bias, tile, p.N).store(sums, y, M, p.N);
}
""",
    uses=[OPERANDS],
)


def why_not(a: Linear) -> str | None:
    if not is_hopper(a.x.device):
        return "needs compute capability 9.0"
    if a.x.dtype == torch.float32:
        return "needs 16-bit inputs"
    if not (fits_tma(a.x) and fits_tma(a.w.values)):
        return "TMA takes no empty matrix"
    return quantized.why_not_groups_of(32, a)


def slab_length(a: Linear) -> int:
    return 8 * ROW_BYTES // a.w.bits


def count_tiles(a: Linear, BM: int, BN: int) -> int:
    return ceil_div(len(a.x), BM) * ceil_div(len(a.w.values), BN)


def launch(
    kernel: Kernel, a: Linear, BM: int, BN: int, blocks: int, threads: int, *extra: object, **options: Any
) -> Tensor:
    if reason := why_not(a):
        raise Unsupported(reason)
    x, w, bias, out_dtype = a
    M, N = len(x), len(w.values)
    y = empty((M, N), out_dtype, x.device)
    maps = TensorMap(x, (BM, PANEL_K)), TensorMap(w.values, (BN, ROW_BYTES // 4))
    options |= {"T": x.dtype, "FP16": x.dtype == torch.float16, "OUT": out_dtype, "EVEN_N": N % 2 == 0}
    options |= quantized.defines_of(w) | {"STRETCH": math.gcd(w.group_size, slab_length(a))}
    kernel(blocks, threads, (*maps, w.scales, bias, y, M, quantized.layout(w), *extra), BM=BM, BN=BN, **options)
    return y


def one_slab(a: Linear) -> Tensor:
    BM, BN = 32, 128
    return launch(ONE_SLAB, a, BM, BN, count_tiles(a, BM, BN), 2 * WARPGROUP_SIZE, SCALED_WEIGHTS=False)


# ---- Rungs 2 to 6: producers, and three rings ---------------------------------------------------------------
# Rung 2. Rung 1 waits for every copy and every product. As in recipe 10, producers now fill rings of slots ahead
# of the consumers. A slab of W is small beside its x, and its scales are tiny, so each of the three has a ring of
# its own. A consumer unpacks the next step while the tensor cores work on the last.
#
# Rung 3 (SCALED_WEIGHTS). Scaling the sums needs two sets of them, and one FMA per sum and group. With many rows
# of x it is cheaper to scale the weights. The registers then hold the sums of 256 rows, for one unpacking.
#
# Rung 4 (SPLIT). A narrow y has too few tiles for the card, so the blocks of a cluster split K. Their sums meet
# in shared memory, which needs neither the workspace nor the second kernel of recipe 13.
#
# Rung 5 (STREAM_K). No split helps where the tiles fill two thirds of the SMs, or a little more than all of them.
# As in recipe 21, we then lay the slabs of the last two waves end to end, and give every block an equal run of
# them. Other tiles stay whole, since blocks that work at the same k find each other's x in the L2 cache.
#
# Rung 6 (EARLY) chooses among those, and among tiles for one, two or three consumers. It keeps its blocks for many
# tiles, and starts early (recipe 13).

RINGS = Snippet(
    r"""
constexpr int INPUTS_K = PANELS * PANEL_K;  // a slot of x along K
constexpr int SCALE_COPIERS = 2 * WARP_SIZE;

struct Work {
    int tiles, slabs;   // slabs per tile
    int streamed, run;  // in rung 5: the number of tiles that are cut into runs, and the slabs in a run
};

struct Inputs {
    Panel panels[PANELS];
};

// One scale for each stretch of each row. A slot lasts for several slabs.
struct Scales {
    float2 of_rows[BN / 2][HELD_SCALES + 1];  // a lane's two rows; the padding spreads the quads over the banks
};

struct Barriers {
    Mbarrier full[MOST_STAGES];
    Mbarrier empty[MOST_STAGES];
};

// One thread's place in a ring. Producers and consumers visit the slots in the same order.
template <class Slot>
struct Ring {
    Slot* slots;
    Barriers& barriers;
    int stages;
    int slot = 0;
    int parity = 0;  // of the lap
    int previous = -1;

    __device__ void set_up(int producers) {
        for (int stage = 0; stage < stages; stage++) {
            barriers.full[stage].init(producers);
            barriers.empty[stage].init(STRIPS);
        }
        fence_for_async_units();
    }
    // For a producer: waits until the slot is empty, and returns the barrier that will say that it is full.
    __device__ Mbarrier& claim() {
        barriers.empty[slot].wait(parity ^ 1);  // this passes in the first lap
        return barriers.full[slot];
    }
    __device__ void wait_until_full() {
        barriers.full[slot].wait(parity);
    }
    __device__ Slot& current() {
        return slots[slot];
    }
    __device__ void advance() {
        previous = slot;
        if (++slot == stages) {
            slot = 0;
            parity ^= 1;
        }
    }
    // Tells the producer that this warp is done with the slot before the current one.
    __device__ void release_previous() {
        if (previous >= 0 && lane_id() == 0) {
            barriers.empty[previous].arrive();
        }
    }
};

// Each producer brings its part of a tile, from k = `start` to `end`.
__device__ void produce(Ring<Weights>& ring, const TensorMap& values, int n, int start, int end) {
    for (int k = start; k < end; k += BK) {
        Mbarrier& full = ring.claim();
        full.arrive_expecting(sizeof(Weights));
        tma_load(&ring.current(), values, full, k / PER_WORD, n);
        ring.advance();
    }
}

__device__ void produce(Ring<Inputs>& ring, const TensorMap& x, int m, int start, int end) {
    for (int k = start; k < end; k += INPUTS_K) {
        Mbarrier& full = ring.claim();
        full.arrive_expecting(sizeof(Inputs));
        for (int i = 0; i < PANELS; i++) {
            tma_load(&ring.current().panels[i], x, full, k + i * PANEL_K, m);
        }
        ring.advance();
    }
}

// TMA cannot take the scales, whose rows start anywhere. Two warps copy them, with zeros past the edges of W.
__device__ void produce(Ring<Scales>& ring, const float* scales, Layout p, int n, int start, int end) {
    constexpr int ROWS_AT_ONCE = SCALE_COPIERS / HELD_SCALES;
    int stretch = threadIdx.x % HELD_SCALES;
    int row = threadIdx.x % SCALE_COPIERS / HELD_SCALES;
    for (int k = start; k < end; k += HELD_SCALES * STRETCH) {
        Mbarrier& full = ring.claim();
        Scales& to = ring.current();
        u32 group = u32(k + stretch * STRETCH) / GROUP;
        const float* from = scales + i64(n + row) * p.groups + group;
        int rows_left = group < p.groups ? p.N - n - row : 0;
#pragma unroll 8
        for (int down = 0; down < BN; down += ROWS_AT_ONCE) {
            cp_async_word(&to.of_rows[row / 2 + down / 2][stretch].x + row % 2, from, down < rows_left);
            from += ROWS_AT_ONCE * p.groups;
        }
        cp_async_commit();
        cp_async_wait<0>();
        full.arrive();
        ring.advance();
    }
}

// A consumer's loop over `count` slabs of one tile.
__device__ void multiply(float (&sums)[BM / 2], Ring<Weights>& weights, Ring<Inputs>& inputs, Ring<Scales>& scales,
                         u32 count) {
#if !SCALED_WEIGHTS
    float product[BM / 2] = {};  // of the stretch that the tensor cores are working on ...
    Group of_product[2] = {};    // ... and its scales
#endif
    for (u32 slab = 0; slab < count; slab++) {
        int stretch = slab * (BK / STRETCH) % HELD_SCALES;
        if (stretch == 0) {
            scales.wait_until_full();
        }
        weights.wait_until_full();
        const float2* stored = &scales.current().of_rows[own_row() / 2][stretch];
        float2 next_scales = stored[0];
        Packed next(weights.current(), 0);
        Group groups[2];
#pragma unroll
        for (int k = 0; k < BK; k += STEP_K) {
            if (k % STRETCH == 0) {
                groups[0] = Group(next_scales.x);
                groups[1] = Group(next_scales.y);
            }
            u32 A[WGMMAS][4];
            next.unpack(A, groups);
            if (k + STEP_K < BK) {
                next_scales = stored[(k + STEP_K) / STRETCH];
                next = Packed(weights.current(), k + STEP_K);
            }
            if (k % INPUTS_K == 0) {
                inputs.wait_until_full();
            }
#if SCALED_WEIGHTS
            start_step(sums, A, inputs.current().panels, k % INPUTS_K, true);
            wgmma_wait<1>();  // for the step before this one
#else
            wgmma_wait<0>();  // for the step before this one
            if (k % STRETCH == 0) {
                add_scaled(sums, product, of_product);
                of_product[0] = groups[0];
                of_product[1] = groups[1];
            }
            start_step(product, A, inputs.current().panels, k % INPUTS_K, k % STRETCH > 0);
#endif
            if (k % INPUTS_K == 0) {
                inputs.release_previous();
            }
            if ((k + STEP_K) % INPUTS_K == 0) {
                inputs.advance();
            }
        }
        __syncwarp();  // every lane has read its weights and scales
        weights.advance();
        weights.release_previous();
        if (stretch + BK / STRETCH == HELD_SCALES || slab + 1 == count) {
            scales.advance();
            scales.release_previous();
        }
    }
    wgmma_wait<0>();
#if SCALED_WEIGHTS
    wgmma_settle(sums);
#else
    add_scaled(sums, product, of_product);
#endif
}

// Between blocks, a warp's strip of sums travels as [BM / 8][WARP_SIZE] groups of four.
__device__ float4 four_of(const float (&sums)[BM / 2], int i) {
    return make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
}

__device__ void add_strip(float (&sums)[BM / 2], const float4* of_lane) {
#pragma unroll
    for (int i = 0; i < BM / 8; i++) {
        float4 four = of_lane[i * WARP_SIZE];
        sums[4 * i] += four.x;
        sums[4 * i + 1] += four.y;
        sums[4 * i + 2] += four.z;
        sums[4 * i + 3] += four.w;
        if (i == 15) {
            __syncwarp();  // only keeps the compiler from starting more loads than it has registers for
        }
    }
}

#if SPLIT
// Strip s of the tile belongs to block s % SPLITS of the cluster, and the others send it their sums. Returns
// whether this warp's strip belongs to this block, in which case `sums` is now the total.
__device__ bool add_splits(float (&sums)[BM / 2], u8* shared, Mbarrier& received, int strip) {
    using Strip = float4[BM / 8][WARP_SIZE];
    int owner = strip % SPLITS;
    Strip* inbox = reinterpret_cast<Strip*>(shared) + strip / SPLITS * (SPLITS - 1);
    cluster_sync();  // all blocks are done with their rings, whose memory now holds the inboxes
    if (cluster_rank() != owner) {
        int sender = cluster_rank() - (cluster_rank() > owner);
#pragma unroll
        for (int i = 0; i < BM / 8; i++) {
            send_to_block(owner, &inbox[sender][i][lane_id()], four_of(sums, i), received);
        }
        return false;
    }
    received.wait(0);
#pragma unroll 1
    for (int sender = 0; sender < SPLITS - 1; sender++) {
        add_strip(sums, &inbox[sender][0][lane_id()]);
    }
    return true;
}
#endif

// The part of one tile that a block multiplies, from k = `start` to `end`.
struct Piece {
    int tile, start, end;
    bool exists;
};

#if STREAM_K
// Runs are numbered backwards. A block then waits only for earlier blocks, which are sure to have started.
__device__ int own_run() {
    return gridDim.x - 1 - blockIdx.x;
}

__device__ Piece piece_at(u32 at, Work w) {
    u32 stop = min((own_run() + 1) * w.run, w.streamed * w.slabs);
    int first = at % w.slabs;
    return {int(at / w.slabs), first * BK, min(first + int(stop - at), w.slabs) * BK, at < stop};
}

// A block takes its whole tiles first, and then its run.
__device__ Piece whole_tile_or_run(int tile, Work w) {
    return tile < w.tiles ? Piece{tile, 0, w.slabs * BK, true} : piece_at(own_run() * w.run, w);
}

// A run that begins within a tile leaves those sums in global memory. The run that began the tile adds them, in
// order. Returns whether `sums` is now the total. Each warp has its own flag, so no warp waits for its neighbours.
__device__ bool add_runs(float (&sums)[BM / 2], Piece piece, Work w, float4* partials, int* flags) {
    auto strip = [&](int run) { return partials + (run * STRIPS + warp_id()) * (BM / 8) * WARP_SIZE + lane_id(); };
    flags += warp_id();
    if (piece.start > 0) {
#pragma unroll
        for (int i = 0; i < BM / 8; i++) {
            strip(own_run())[i * WARP_SIZE] = four_of(sums, i);
        }
        __syncwarp();  // every lane has written its sums, which the "release" store makes visible with the flag
        if (lane_id() == 0) {
            asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flags + own_run() * STRIPS) : "memory");
        }
        return false;
    }
    for (int run = own_run() + 1, k = piece.end; k < w.slabs * BK; run++, k += w.run * BK) {
        const int* flag = flags + run * STRIPS;
        for (int raised = 0; !raised;) {
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
        }
        add_strip(sums, strip(run));
    }
    return true;
}
#endif

__device__ Piece first_piece(Work w) {
#if STREAM_K
    return whole_tile_or_run(w.streamed + blockIdx.x, w);
#else
    int rank = blockIdx.x % SPLITS;
    return {int(blockIdx.x / SPLITS), w.slabs * rank / SPLITS * BK, w.slabs * (rank + 1) / SPLITS * BK, true};
#endif
}

__device__ Piece next_piece(Piece last, Work w) {
#if STREAM_K
    if (last.tile >= w.streamed) {
        return whole_tile_or_run(last.tile + gridDim.x, w);
    }
    return piece_at(last.tile * w.slabs + last.end / BK, w);
#else
    return {last.tile + int(gridDim.x), last.start, last.end, PERSISTENT && last.tile + gridDim.x < w.tiles};
#endif
}
""",
    uses=[OPERANDS],
)

SPECIALISED = Kernel(
    r"""
constexpr int THREADS = STRIPS * WARP_SIZE + WARPGROUP_SIZE;

// The first warps multiply. Of the last four, one brings W, one brings x, and two bring the scales.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) __cluster_dims__(SPLITS)
specialised(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap values, const float* all_scales,
            const T* bias, OUT* y, int M, Layout p, Work work, int w_stages, int x_stages, float* partials,
            int* flags) {
    extern __shared__ __align__(1024) u8 shared[];
    __shared__ Barriers barriers[3];
    Ring<Weights> weights{reinterpret_cast<Weights*>(shared), barriers[0], w_stages};
    Ring<Inputs> inputs{reinterpret_cast<Inputs*>(weights.slots + w_stages), barriers[1], x_stages};
    Ring<Scales> scales{reinterpret_cast<Scales*>(inputs.slots + x_stages), barriers[2], 2};
    int warp = uniform_warp_id();

    if (warp == STRIPS && elect_one()) {
        tma_prefetch_map(values);
        weights.set_up(1);
    } else if (warp == STRIPS + 1 && elect_one()) {
        tma_prefetch_map(x);
        inputs.set_up(1);
    } else if (warp == STRIPS + 2 && elect_one()) {
        scales.set_up(SCALE_COPIERS);
    }
#if SPLIT
    __shared__ Mbarrier received;
    if (warp == STRIPS + 3 && elect_one()) {
        received.init(1);
    }
#endif
#if EARLY
    // Until the wait, earlier kernels may still be writing any of our inputs. Only a prefetch is safe.
    let_later_kernels_start();
    Piece first = first_piece(work);
    int top = Corner(first.tile, p).n;
    if (threadIdx.x < min(BN, p.N - top)) {
        prefetch_to_l2(all_scales + i64(top + threadIdx.x) * p.groups + first.start / GROUP);
    }
    if (warp < 2 && first.start + warp * BK < first.end && elect_one()) {
        tma_prefetch(values, (first.start + warp * BK) / PER_WORD, top);
    }
#endif
    __syncthreads();  // the barriers are set up

    if (warp >= STRIPS) {
        shrink_registers<PRODUCER_REGISTERS>();
#if SPLIT
        // `received` opens once the other SPLITS - 1 blocks have sent their sums for this block's strips.
        if (warp == STRIPS + 3 && elect_one()) {
            int own_strips = ceil_div(STRIPS - int(blockIdx.x % SPLITS), SPLITS);
            received.arrive_expecting(own_strips * (SPLITS - 1) * 16 * BM * sizeof(float));
        }
#endif
#if EARLY
        wait_for_earlier_kernels();
#endif
        if (warp >= STRIPS + 2) {
            for (Piece piece = first_piece(work); piece.exists; piece = next_piece(piece, work)) {
                produce(scales, all_scales, p, Corner(piece.tile, p).n, piece.start, piece.end);
            }
        } else if (warp == STRIPS && elect_one()) {
            for (Piece piece = first_piece(work); piece.exists; piece = next_piece(piece, work)) {
                produce(weights, values, Corner(piece.tile, p).n, piece.start, piece.end);
            }
        } else if (warp == STRIPS + 1 && elect_one()) {
            for (Piece piece = first_piece(work); piece.exists; piece = next_piece(piece, work)) {
                produce(inputs, x, Corner(piece.tile, p).m, piece.start, piece.end);
            }
        }
#if SPLIT
        cluster_sync();  // every thread takes part in the barrier of add_splits
#endif
    } else {
        grow_registers<CONSUMER_REGISTERS>();
#if EARLY
        wait_for_earlier_kernels();
#endif
        for (Piece piece = first_piece(work); piece.exists; piece = next_piece(piece, work)) {
            Output output(bias, Corner(piece.tile, p), p.N);
            float sums[BM / 2] = {};
            multiply(sums, weights, inputs, scales, (piece.end - piece.start) / BK);
#if SPLIT
            bool is_total = add_splits(sums, shared, received, warp);
#elif STREAM_K
            bool is_total = add_runs(sums, piece, work, reinterpret_cast<float4*>(partials), flags);
#else
            bool is_total = true;
#endif
            if (is_total) {
                output.store(sums, y, M, p.N);
            }
            __syncwarp();  // the lanes go on together, as wgmma needs
        }
    }
}
""",
    uses=[RINGS],
)


CLEAR_FLAGS = Kernel(r"""
// One thread per flag. Unlike torch's zero_(), this kernel lets the next one start early.
extern "C" __global__ void clear_flags(int* flags) {
    let_later_kernels_start();
    wait_for_earlier_kernels();
    flags[global_thread_id()] = 0;
}
""")


class Tile(NamedTuple):
    BM: int  # rows of x
    BN: int  # rows of W
    splits: int = 1
    stream_k: bool = False  # only for tiles of which an SM holds one

    @property
    def resident(self) -> int:
        """The number of blocks whose registers fit on one SM."""
        return (2 if self.BN == WGMMA_ROWS else 1) + (self.BM <= 32 and self.BN <= 128)


def blocks_per_sm(tile: Tile, tiles: int, sms: int) -> int:
    """On the busiest SM. A cluster cannot span two groups of SMs, so those of three or more leave gaps."""
    return ceil_div(tiles * tile.splits, sms if tile.splits <= 2 else sms - 5 * tile.splits)


def streamed_tiles(tiles: int, sms: int) -> int:
    """Those of the last wave, which may be nearly empty, and of the wave before it."""
    return min(tiles, tiles % sms + sms)


def specialised(a: Linear, tile: Tile, scaled_weights: bool, early: bool = False) -> Tensor:
    (BM, BN, splits, stream_k), card = tile, card_of(a.x.device)
    tiles, consumers = count_tiles(a, BM, BN), BN // WGMMA_ROWS
    # Leave no room for more blocks than an SM must take, or those that start early crowd onto the first free SMs.
    sharing = max(1, min(tile.resident, blocks_per_sm(tile, tiles, card.sm_count)))
    shared = (card.shared_limit + 1024) // sharing - 2048  # CUDA takes 1 KB per block, and so do our barriers

    room = shared - 2 * BN * (HELD_SCALES + 1) * 4
    w_bytes, panel_bytes, panels_in_slab = BN * ROW_BYTES, BM * ROW_BYTES, slab_length(a) // PANEL_K
    w_stages = 3 if 3 * (w_bytes + panels_in_slab * panel_bytes) <= room else 2
    held = (room - w_stages * w_bytes) // panel_bytes
    # Each slot of x costs the consumers a wait and a release, so slots are as long as a ring of three allows.
    panels = min(panels_in_slab, 4 if held >= 12 else 2 if held >= 6 else 1)
    x_stages = min(3 * panels_in_slab, held) // panels

    at_launch = REGISTERS_PER_SM // ((consumers + 1) * WARPGROUP_SIZE * tile.resident) // 8 * 8
    to_produce = 32 if BM <= 32 or consumers > 2 else 40
    to_consume = ((consumers + 1) * at_launch - to_produce) // consumers // 8 * 8
    persistent = early and splits == 1 and tile.resident == 1 and not stream_k
    blocks = min(tiles, card.sm_count) if persistent else tiles * splits
    slabs, streamed, run, partials, flags = ceil_div(a.w.K, slab_length(a)), 0, 0, None, None
    if stream_k and not why_not(a):
        streamed = streamed_tiles(tiles, card.sm_count)
        run = max(2, ceil_div(streamed * slabs, card.sm_count))
        blocks = card.sm_count if streamed < tiles else ceil_div(tiles * slabs, run)
        partials = empty((blocks, BM * BN), torch.float32, a.x.device)
        flags = empty((blocks, BN // 16), torch.int32, a.x.device)  # each call has its own, so streams do not meet
        CLEAR_FLAGS(blocks, BN // 16, (flags,), early=early)

    options = {
        "RESIDENT": tile.resident,
        "PRODUCER_REGISTERS": to_produce,
        "CONSUMER_REGISTERS": to_consume,
    }
    options |= {"PANELS": panels, "HELD_SCALES": HELD_SCALES, "MOST_STAGES": MOST_STAGES, "SPLITS": splits}
    options |= {"SCALED_WEIGHTS": scaled_weights, "SPLIT": splits > 1, "STREAM_K": stream_k}
    options |= {"PERSISTENT": persistent, "EARLY": early, "early": early, "shared": shared}
    extra = (tiles, slabs, streamed, run), w_stages, x_stages, partials, flags
    return launch(SPECIALISED, a, BM, BN, blocks, (consumers + 1) * WARPGROUP_SIZE, *extra, **options)


def rows_for(M: int, tiles: int = 1) -> int:
    """The smallest BM with which so many tiles cover M rows, or else the largest."""
    return next((BM for BM in TILE_ROWS if BM * tiles >= M), TILE_ROWS[-1])


def rings(a: Linear) -> Tensor:
    return specialised(a, Tile(min(rows_for(len(a.x)), MOST_SCALED_SUMS), 128), scaled_weights=False)


def wide(a: Linear, split: bool = False) -> Tensor:
    BM = max(48, rows_for(len(a.x)))
    room = card_of(a.x.device).sm_count // max(1, count_tiles(a, BM, 128))
    splits = max(1, min(room, ceil_div(a.w.K, slab_length(a)), 3)) if split else 1
    return specialised(a, Tile(BM, 128, splits), scaled_weights=True)


def streamed(a: Linear) -> Tensor:
    return specialised(a, Tile(max(48, rows_for(len(a.x))), 128, stream_k=True), scaled_weights=True)


# ---- The recipe's function ----------------------------------------------------------------------------------


def nanoseconds(tile: Tile, M: int, N: int, slabs: int, sms: int) -> float:
    """An estimate of the time of the busiest SM. The constants are fitted to a sweep over shapes and tiles."""
    BM, BN, splits, stream_k = tile
    tiles, consumers = ceil_div(M, BM) * ceil_div(N, BN), BN // WGMMA_ROWS
    blocks = blocks_per_sm(tile, tiles, sms)
    slab = consumers * max(175 + 2.85 * BM, 3.75 * BM)  # for a block to unpack and multiply, or just to multiply
    slab *= 1 + 0.25 * (1 if stream_k else tiles * splits / (blocks * sms))  # the clock drops as more SMs are busy
    slab += 0.05 * max(0, BM - 64)  # to copy x, which counts only for many rows
    stall = 210  # per slab; the blocks that share an SM stall at the same time
    start, between_tiles = 2400, 950
    if not stream_k:
        waves = ceil_div(blocks, tile.resident)
        exchange = 12.5 * BM * consumers * (1 - 1 / splits)
        loop = ceil_div(slabs, splits) * (blocks * slab + waves * stall)
        return start + loop + (waves - 1) * between_tiles + blocks * exchange

    streamed = streamed_tiles(tiles, sms)
    whole, run = (tiles - streamed) // sms, ceil_div(streamed * slabs, sms)
    # Runs work at all k at once, so the L2 cache must hold whole rows of x. A slab has up to 512 bytes of each.
    x_bytes = min(M, ceil_div(streamed, ceil_div(N, BN)) * BM) * slabs * 512
    loop = (whole * slabs + run * (1 + x_bytes / 2e8)) * (slab + stall)
    exchange = 2300 + 3.1 * BM * consumers * (1 + slabs / run)  # through global memory, after clearing the flags
    return start + loop + whole * between_tiles + exchange


def candidates(M: int, N: int, slabs: int, sms: int) -> Iterator[Tile]:
    """Tiles that cover M in the fewest parts, or in a few more, and that an SM has the room for."""
    fewest = ceil_div(M, TILE_ROWS[-1])
    for BM in sorted({rows_for(M, parts) for parts in range(fewest, fewest + 5) if parts == 1 or 24 * parts < M}):
        for BN, most_rows in MOST_ROWS.items():
            whole, tiles = Tile(BM, BN), ceil_div(M, BM) * ceil_div(N, BN)
            if most_rows < BM or (BM <= 32 and BN > 128):
                continue
            yield whole
            if whole.resident == 1 and BN == 128:  # three consumers have no registers to spare for it
                yield Tile(BM, BN, stream_k=True)
            if whole.resident == 1 or BN == 64:
                split = (Tile(BM, BN, splits) for splits in SPLITS if 1 < splits <= slabs)
                yield from (tile for tile in split if blocks_per_sm(tile, tiles, sms) <= tile.resident)  # one wave


@lru_cache(maxsize=4096)
def fastest_tile(M: int, N: int, slabs: int, sms: int) -> Tile:
    return min(candidates(M, N, slabs, sms), key=lambda tile: nanoseconds(tile, M, N, slabs, sms))


def problem_of(a: Linear) -> tuple[int, int, int, int]:
    return len(a.x), len(a.w.values), max(1, ceil_div(a.w.K, slab_length(a))), card_of(a.x.device).sm_count


def fitted(a: Linear) -> Tensor:
    tile = fastest_tile(*problem_of(a))
    return specialised(a, tile, scaled_weights=tile.BM > MOST_SCALED_SUMS, early=True)


def pays(a: Linear) -> bool:
    """Recipe 13 keeps the smallest batches. Its tiles of 16 rows spread more evenly over the SMs."""
    M, N, slabs, sms = problem = problem_of(a)
    if why_not(a) or M <= 8 or (M <= 16 and a.w.bits == 8):
        return False
    tiles = ceil_div(N, 16 * sms)
    pipelined = 750 + ceil_div(tiles, 8) * (1700 + 66 * slabs) + 89 * slabs * tiles  # nanoseconds, as above
    return M > 16 or nanoseconds(fastest_tile(*problem), *problem) < pipelined


# ---- Peers, cases, and the run ------------------------------------------------------------------------------

LADDER = Ladder(
    name="quantized batch",
    inputs=quantized.inputs,
    verifier=close_to(reference),
    work=quantized.work,
    rungs=[
        Rung("wgmma", "the weights as the register operand", one_slab),
        Rung("rings", "producers and consumers", rings),
        Rung("wide", "scaled weights, up to 256 rows", wide),
        Rung("split", "a cluster splits K", partial(wide, split=True)),
        Rung("stream-k", "an equal run of slabs per SM", streamed),
        Rung("fitted", "the tile suits the problem", fitted),
    ],
    peers=[Peer("cuBLAS, unpacked", quantized.cublas), *four_bit_peers(lambda a: a[:3])],
    checks=[
        Case(torch.bfloat16, M=19, N=71, K=1099, bits=4, group=64, bias=True),
        Case(torch.float16, M=70, N=20, K=330, bits=8, group=32),
    ],
    counted=[Case(torch.float16, M=96, N=128, K=1024, bits=4)],
    timed=[Case(torch.bfloat16, M=M, N=4096, K=4096, bits=4) for M in (32, 128, 1024)],
    full=[
        *(Case(torch.bfloat16, M=M, N=14336, K=4096, bits=4) for M in (32, 128, 512, 2048)),
        *(Case(torch.bfloat16, M=M, N=6144, K=4096, bits=4) for M in (128, 256)),
        Case(torch.bfloat16, M=32, N=2048, K=2048, bits=4, group=64),
        Case(torch.float16, M=64, N=4096, K=14336, bits=8),
    ],
)
RECIPE = Recipe([LADDER])

if __name__ == "__main__":
    main(RECIPE)
