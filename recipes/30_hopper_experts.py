"""30 Hopper experts: a grouped product in which every tile has its own width of wgmma.

Problem   The layer of experts of recipe 25, for x in fp16 or bf16, from a few tokens to a long prompt.
          The weights are of the same type, or packed in 8 or 4 bits.
Cost      As in recipe 25. With many tokens the tensor cores are the limit, and mma.sync reaches only part of their
          rate. But the router decides how many pairs an expert gets, so its tiles are rarely full.
Idea      Compute y^T = W x^T. The weights fill the side of a wgmma that is fixed at 64, and the pairs lie along
          the side that has a choice of widths. A block stays for many tiles, and has warps of two kinds:

              producers, a warp for each stage                consumers, a warpgroup for 64 + 64 rows of W
              for each tile, and its share of the slabs:      for each tile:
                  wait until the stage is empty                   choose the narrowest wgmma for its pairs
                  copy the expert's weights by TMA                for each slab: wait for it, and multiply
                  gather the pairs' rows by cp.async              activate, transpose and store

Paper     [1] Guo et al. 2025, SonicMoE                                        https://arxiv.org/abs/2512.14080

          As in [1], cp.async gathers the rows of x, and the activation is applied before the store. [1] avoids
          partly filled tiles by changing the routing, which suits only training. We change the instruction.
Borrows   From recipe 25: the sort, the list of tiles, the activations, the final sum, and the reference.
          From recipe 22: the unpacking of INT4, INT8 and FP8.
Limits    Needs compute capability 9.0, H and I that are multiples of 8, and groups that are multiples of 32.
          The tensor cores are idle while the consumers store a tile, which costs most when the experts are
          narrow. Packed weights are unpacked again for every 64 pairs, so on long prompts they are the slower.
Try       1. In `produce`, delete the call of fence_for_async_units, and run with --simulate. It says that a
             wgmma reads rows of x which were written without a fence.
          2. In `width_of`, change `ceil_div(tile.rows, 16)` to `max(tile.rows / 16, 1)`, and run with --check.
             The last few pairs of a tile are not multiplied, and rung 2 fails.
"""

import math
from functools import partial
from typing import NamedTuple

from kernel_cookbook import book
from kernel_cookbook.bench import Case, Ladder, Peer, Recipe, Rung, Unsupported, close_to, main
from kernel_cookbook.inputs import ceil_div
from kernel_cookbook.kernel import HOPPER, Kernel, Snippet, TensorMap, card_of, is_hopper
from kernel_cookbook.ops.expert_layer import Layer, Matrices, storage_of
from kernel_cookbook.ops.mxfp4 import MXFP4

import torch
from torch import Tensor

experts = book.mixture_of_experts

ROW_BYTES = 128  # of every box that TMA copies
PANEL_K = 64  # values of x in such a row
BN = 128  # rows of each half of W in a tile


# ---- Reference: the layer in float64 ------------------------------------------------------------------------

reference = experts.reference


# ---- What all rungs share: the ring, its producers, and the store -------------------------------------------
# This is the pipeline of recipe 10, with the operands swapped. TMA brings the weights, but it cannot gather rows,
# so x comes by cp.async. That is the slower way, and the second product avoids it: h is stored in sorted order.
# Each producer warp owns one stage, and so can simply wait for its own copies.
#
# A slab is 128 bytes of each row of W. For packed weights (rung 3), that is as long as several panels of x.

RING = Snippet(
    r"""
constexpr int BK = 128 * 8 / W_BITS;
constexpr int PANEL_K = 64;
constexpr int CONSUMERS = BN / 64;  // warpgroups; each takes 64 rows of both halves of W

struct alignas(1024) Stage {  // rows of eight chunks, swizzled: chunk c of row r lies at c ^ (r % 8)
    uint4 weights[2][BN][8];
    uint4 inputs[BK / PANEL_K][BM][8];
#if PACKED
    u32 scales[2][BN][SCALE_WORDS];
#endif
};

struct Shared {
    Stage stages[STAGES];
    uint4 outputs[CONSUMERS][BM][8];
    Mbarrier full[STAGES], empty[STAGES];
};

struct Maps {
    const TensorMap &x, &values;
};

using Sums = float[2][BM / 2];  // a lane's share of a tile, for both halves

__device__ int width_of(const Tile& tile) {
#if FITTED
    return ceil_div(tile.rows, 16) * 16;
#else
    return BM;
#endif
}

// Eight lanes copy a row of a panel. Lane l knows where in x the tile's rows l, l + 32, and so on are.
__device__ void gather_rows(Stage& stage, const T* x, const int* sources, int width, int k, Problem p) {
    int chunk = lane_id() % 8;
#pragma unroll
    for (int top = 0; top < BM; top += 16) {
        for (int i = 0; i < 4 && top < width; i++) {
            int row = top + 4 * i + lane_id() / 8;
            const T* from = x + i64(__shfl_sync(ALL_LANES, sources[top / WARP_SIZE], row)) * p.K;
            for (int panel = 0; panel < BK / PANEL_K; panel++) {
                int column = k + panel * PANEL_K + 8 * chunk;
                cp_async(&stage.inputs[panel][row][chunk ^ row % 8], from + column, column < p.K);
            }
        }
    }
}

#if PACKED
// A row's scales start anywhere, so TMA cannot take them. Those of MXFP4 are bytes, and we copy the aligned words
// that hold them. The others are words, and we copy one for each stretch of the slab that lies within one group.
__device__ void copy_scales(Stage& stage, const SCALE* scales, const Tile& tile, u32 k, Problem p) {
#pragma unroll 4
    for (int i = lane_id(); i < 2 * BN * SCALE_WORDS; i += WARP_SIZE) {
        int row = i / SCALE_WORDS;
        int word = i % SCALE_WORDS;
        u32 group = MX ? k / GROUP + 4 * word : (k + word * (BK / SCALE_WORDS)) / GROUP;
        i64 at = row_of(tile.expert, row / BN, tile.n + row % BN, p) * p.groups + min(group, p.groups - 1);
        cp_async_word(&stage.scales[row / BN][row % BN][word], scales + (MX ? at & ~3 : at));
    }
}
#endif

// Of all the slabs of this block's `count` tiles, the warp brings those that pass through its own stage.
__device__ void produce(Shared& shared, int slot, const T* x, const Maps& maps, const SCALE* scales, Problem p,
                        const int4* tiles, int count, const int* gather) {
    Stage& stage = shared.stages[slot];
    int across = ceil_div(p.middle, BN);
    int parity = 1;  // the first wait passes
    int k = slot * BK;
    for (int index = blockIdx.x; index < count; index += gridDim.x, k -= ceil_div(p.K, BK) * BK) {
        Tile tile(tiles, index, across);
#if GATED
        int sources[ceil_div(BM, WARP_SIZE)];
        for (int i = 0; i < ceil_div(BM, WARP_SIZE); i++) {
            sources[i] = tile.source_of(i * WARP_SIZE + lane_id(), gather, p);
        }
#endif
        for (; k < p.K; k += STAGES * BK, parity ^= 1) {
            shared.empty[slot].wait(parity);
            if (elect_one()) {
                int boxed_rows = GATED ? 0 : width_of(tile);
                shared.full[slot].arrive_expecting(sizeof(stage.weights) + boxed_rows * BK * sizeof(T));
                for (int side = 0; side < 2; side++) {
                    int top = row_of(tile.expert, side, tile.n, p);
                    tma_load(stage.weights[side], maps.values, shared.full[slot], k * W_BITS / 8, top);
                }
                for (int top = 0; top < boxed_rows; top += 16) {
                    for (int i = 0; i < BK / PANEL_K; i++) {
                        int column = k + i * PANEL_K;
                        tma_load(stage.inputs[i][top], maps.x, shared.full[slot], column, tile.first + top);
                    }
                }
            }
#if PACKED
            copy_scales(stage, scales, tile, k, p);
#endif
#if GATED
            gather_rows(stage, x, sources, width_of(tile), k, p);
#endif
            cp_async_commit();
            cp_async_wait<0>();
            fence_for_async_units();
            shared.full[slot].arrive();
        }
    }
}

// Multiplies a tile with the narrowest wgmma that covers `width`. `used` counts this block's slabs so far.
template <class Rung, int WIDTH = BM>
__device__ void multiply(Sums& sums, Shared& shared, int width, u32 used, Problem p) {
    if constexpr (FITTED && WIDTH > 16) {
        if (width < WIDTH) {
            return multiply<Rung, WIDTH - 16>(sums, shared, width, used, p);
        }
    }
    float narrow[2][WIDTH / 2];
    Rung::multiply(narrow, shared, used, p);
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
        sums[i % 2][i / 2] = narrow[i % 2][i / 2];
    }
}

// Tells the producer that this warp is done with a slab.
__device__ void release(Shared& shared, u32 slab) {
    if (lane_id() == 0) {
        shared.empty[slab % STAGES].arrive();
    }
}

// The sums are y transposed. They are turned in shared memory, so that a row of y is stored in whole lines.
template <class Rung>
__device__ void consume(Shared& shared, const BIAS* bias, T* y, Problem p, const int4* tiles, int count,
                        const int* scatter) {
    auto& outputs = shared.outputs[warpgroup_id()];
    int across = ceil_div(p.middle, BN);
    int own_row = threadIdx.x % WARPGROUP_SIZE / 8;  // of each 16 that the warpgroup stores
    int chunk = threadIdx.x % 8;
    Tile next(tiles, blockIdx.x, across);
    for (u32 index = blockIdx.x, used = 0; index < count; index += gridDim.x, used += ceil_div(p.K, BK)) {
        // What the store and the next tile need is loaded now, and arrives during the product.
        Tile tile = next;
        next = Tile(tiles, min(index + gridDim.x, count - 1), across);
        int targets[BM / 16];
        for (int i = 0; i < BM / 16; i++) {
            targets[i] = tile.target_of(16 * i + own_row, scatter);
        }
        float offsets[2][2];
        for (int i = 0; i < 4; i++) {
            int n = tile.n + 16 * warp_id() + i % 2 * 8 + lane_id() / 4;
            offsets[i / 2][i % 2] = bias_of(bias, tile.expert, i / 2, n, p);
        }
        Sums sums;
        int width = __shfl_sync(ALL_LANES, width_of(tile), 0);  // shows the compiler that a warp branches alike
        multiply<Rung>(sums, shared, width, used, p);

        int n = tile.n + 64 * warpgroup_id() + 8 * chunk;
#pragma unroll
        for (int side = 0; side < (GATED ? 1 : 2); side++) {
            auto result = [&](int i) {
                float sum = sums[side][i] + offsets[side][i / 2 % 2];
                return GATED ? gated(sum, sums[1][i] + offsets[1][i / 2 % 2], p) : sum;
            };
            named_barrier_sync(1 + warpgroup_id(), WARPGROUP_SIZE);  // the last outputs have been read
#pragma unroll
            for (int top = 0; top < BM; top += 16) {
                if (top < width) {
                    u32 blocks[4];
                    for (int i = 0; i < 4; i++) {
                        blocks[i] = pack2<T>(result(top / 2 + 2 * i), result(top / 2 + 2 * i + 1));
                    }
                    int place = (2 * (warp_id() % 4) + lane_id() / 8 % 2) ^ chunk;
                    stmatrix_transposed(&outputs[top + lane_id() / 16 * 8 + lane_id() % 8][place], blocks);
                }
            }
            named_barrier_sync(1 + warpgroup_id(), WARPGROUP_SIZE);  // all four warps have written theirs
            int columns = GATED ? p.middle : p.N;
#pragma unroll
            for (int i = 0; i < BM / 16; i++) {
                if (int row = 16 * i + own_row; row < tile.rows && n < p.middle && side * p.middle + n < columns) {
                    T* to = y + i64(targets[i]) * columns + side * p.middle + n;
                    *reinterpret_cast<uint4*>(to) = outputs[row][chunk ^ row % 8];
                }
            }
        }
    }
}

// The whole life of a block. `Rung::multiply` is a consumer's loop over the slabs of one tile.
template <class Rung>
__device__ void run_block(const T* x, const Maps& maps, const SCALE* scales, const BIAS* bias, T* y,
                          Problem p, const int4* tiles, const int* first_tiles, const int* gather,
                          const int* scatter) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(1 + WARP_SIZE);
        shared.empty[threadIdx.x].init(4 * CONSUMERS);
        fence_for_async_units();
        tma_prefetch_map(maps.values);
        tma_prefetch_map(maps.x);
    }
    __syncthreads();  // the barriers are set up
    wait_for_earlier_kernels();
    let_later_kernels_start();
    int count = __shfl_sync(ALL_LANES, first_tiles[p.E], 0) * ceil_div(p.middle, BN);
    if (blockIdx.x >= count) {
        return;
    }
    if (warpgroup_id() == CONSUMERS) {
        shrink_registers<72>();
        if (int slot = uniform_warp_id() % 4; slot < STAGES) {
            produce(shared, slot, x, maps, scales, p, tiles, count, gather);
        }
    } else {
        grow_registers<216>();
        consume<Rung>(shared, bias, y, p, tiles, count, scatter);
    }
}
""",
    uses=[HOPPER, experts.TILES],
)


def why_not(a: Layer) -> str | None:
    if not is_hopper(a.x.device):
        return "needs compute capability 9.0"
    return "needs 16-bit inputs" if a.x.dtype == torch.float32 else experts.why_not_chunks(a)


class Ring(NamedTuple):
    """The sizes of the `Shared` struct, for one format of weights."""

    BK: int
    scale_words: int  # for a row of a slab

    @classmethod
    def of(cls, w: Matrices) -> "Ring":
        bits, group = storage_of(w)[2:]
        BK = 8 * ROW_BYTES // bits
        # Eight bytes that start anywhere lie in three words.
        return cls(BK, 0 if bits == 16 else 3 if isinstance(w, MXFP4) else BK // math.gcd(group, BK))

    def bytes(self, BM: int, stages: int) -> int:
        stage = 2 * BN * (ROW_BYTES + 4 * self.scale_words) + 2 * BM * self.BK
        return stages * (stage + 16) + 2 * BM * ROW_BYTES


def run(a: Layer, fitted: bool) -> Tensor:
    if reason := why_not(a):
        raise Unsupported(reason)
    card, rings = card_of(a.x.device), (Ring.of(a.gate_up), Ring.of(a.down))
    widths = (64, 48) if any(ring.scale_words for ring in rings) else (128,)  # rung 3 has two sets of sums
    BM = next(BM for BM in widths if all(ring.bytes(BM, 3) <= card.shared_limit for ring in rings))
    s, rows = experts.sort(a, BM), a.x
    for first, ring in zip((True, False), rings):
        product = experts.Product(a, rows, first, gated=first)
        values = TensorMap(product.values.view(torch.uint8).view(-1, product.row_bytes), (BN, ROW_BYTES))
        indices = (s.order, None) if first else (None, s.order)  # to gather by, and to scatter by
        blocks = min(len(s.tiles) * ceil_div(product.middle, BN), card.sm_count)
        stages = 4 if ring.bytes(BM, 4) <= card.shared_limit else 3
        options = {"BM": BM, "BN": BN, "STAGES": stages, "FITTED": fitted, "shared": ring.bytes(BM, stages)}
        options |= {"PACKED": ring.scale_words > 0, "SCALE_WORDS": ring.scale_words}
        options |= {"FP16": a.x.dtype == torch.float16}
        options |= {"SCALED_WEIGHTS": product.defines["MX"] and a.x.dtype == torch.bfloat16}
        kernel = UNPACKING if ring.scale_words else PLAIN
        maps = TensorMap(rows, (16, PANEL_K)), values
        rows = product.launch(kernel, blocks, 3 * 128, *maps, s.tiles, s.first_tiles, *indices, **options)
    return experts.combine(a, rows)


# ---- Rungs 1 and 2: wgmma, and a width for each tile --------------------------------------------------------
# Rung 1. Both operands come from shared memory, and every tile is multiplied as if it were full.
#
# Rung 2 (FITTED). With few tokens, most of that work is on padding. Here a tile takes the narrowest wgmma that
# covers it, and the producers copy only so many rows.

PLAIN = Kernel(
    r"""
struct Plain {
    template <int COUNT>
    __device__ static void multiply(float (&sums)[2][COUNT], Shared& shared, u32 used, Problem p) {
        for (int i = 0; i < COUNT; i++) {
            sums[0][i] = sums[1][i] = 0;  // undefined sums make CUDA 12's assembler serialise the wgmmas
        }
        for (int k = 0; k < p.K; k += BK, used++) {
            Stage& stage = shared.stages[used % STAGES];
            u64 A = wgmma_descriptor(stage.weights[0][64 * warpgroup_id()]);
            u64 B = wgmma_descriptor(stage.inputs);
            shared.full[used % STAGES].wait(used / STAGES % 2);
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < BK / 16; step++) {
                for (int side = 0; side < 2; side++) {
                    u64 rows = wgmma_advance(A, side * sizeof(stage.weights[0]) + 32 * step);
                    wgmma<T>(sums[side], rows, wgmma_advance(B, 32 * step), k > 0 || step > 0);
                }
            }
            wgmma_commit();
            wgmma_wait<1>();  // for the slab before this one
            if (k > 0) {
                release(shared, used - 1);
            }
        }
        wgmma_wait<0>();
        release(shared, used - 1);
        wgmma_settle(sums[0]);
        wgmma_settle(sums[1]);
    }
};

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP_SIZE, 1)
plain(const T* x, const void*, const SCALE* scales, const BIAS* bias, T* y, Problem p,
      const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap values, const int4* tiles,
      const int* first_tiles, const int* gather, const int* scatter) {
    run_block<Plain>(x, {x_map, values}, scales, bias, y, p, tiles, first_tiles, gather, scatter);
}
""",
    uses=[RING],
)


# ---- Rung 3: packed weights ---------------------------------------------------------------------------------
# The first operand of a wgmma may also come from registers, so the consumers can unpack the weights there, as in
# recipe 22. While the tensor cores multiply one half's weights, a warpgroup unpacks those of the other half.
#
# We multiply the exact levels and scale the sums, so no weight is rounded. But an MXFP4 scale is a power of two,
# and bf16 has all the exponents of fp32. There, scaling the weights is exact too, and cheaper (SCALED_WEIGHTS).

UNPACKING = Kernel(
    r"""
constexpr int STEP_K = SCALED_WEIGHTS || GROUP % PANEL_K == 0 ? PANEL_K : 32;
constexpr int CHUNK = 128 / W_BITS;  // weights in 16 bytes

#if MX
// Weights 2t and 2t + 1 of a word, for lane t of a quad. Recipe 25 draws where their bits must go. A product with
// two powers of two makes two shifted copies of their byte, so that each half of the register gets one weight.
__device__ u32 float4_pair(u32 word) {
    constexpr int MAGNITUDE = FP16 ? 9 : 6;  // the place of a weight's lowest bit
    constexpr u32 TWO_COPIES = 1 + (1 << 12);
    constexpr u32 BIAS_FIX = FP16 ? (15 + 14) << 10 : (127 + 126) << 7;
    u32 byte = __byte_perm(word, 0, 0x4440 + lane_id() % 4);
    u32 signs = byte * (TWO_COPIES << 12);
    u32 magnitudes = byte * (TWO_COPIES << MAGNITUDE);
    u32 pair = and_or(signs, BOTH * SIGN, magnitudes & BOTH * (7 << MAGNITUDE));
    return fma_pairs(pair, BOTH * BIAS_FIX, BOTH * SIGN);
}
#endif

// Unpacks this lane's share of one row, for the step at column k of a slab, into A[i][r] and A[i][r + 2]. Only
// the slab's first `length` columns exist. Returns the factor that the row's sums still lack.
__device__ float unpack_row(u32 (&A)[STEP_K / 16][4], const Stage& stage, int side, int r, int k, int length,
                            Problem p) {
    int row = 16 * warp_id() + 8 * r + lane_id() / 4;
    alignas(16) u32 words[STEP_K / PER_WORD];
    for (int i = 0; i < STEP_K / CHUNK; i++) {
        reinterpret_cast<uint4*>(words)[i] = stage.weights[side][row][(k / CHUNK + i) ^ row % 8];
    }
#if MX
    const u8* stored = reinterpret_cast<const u8*>(stage.scales[side][row]) + lane_id() / 4 * u32(p.groups) % 4;
    float scales[2] = {scale_of(stored[k / GROUP]), scale_of(stored[min(k + GROUP, length - 1) / GROUP])};
#pragma unroll
    for (int i = 0; i < STEP_K / 8; i++) {
        u32 pair = float4_pair(words[i]);
#if SCALED_WEIGHTS
        pair = fma_pairs(pair, pack2<T>(scales[i / 4], scales[i / 4]), BOTH * SIGN);
#endif
        A[i / 2][r + i % 2 * 2] = pair;
    }
    return scales[0];
#else
    Group group(__uint_as_float(stage.scales[side][row][k / (BK / SCALE_WORDS)]));
#pragma unroll
    for (int i = 0; i < STEP_K / 8; i++) {
        A[i / 2][r + i % 2 * 2] = level_pair(&words[8 * i / PER_WORD], group);
    }
    return group.scale;
#endif
}

// Element i of the sums belongs to this lane's row i / 2 % 2 (common/cuda/hopper.cuh draws them).
template <int COUNT>
__device__ void add_scaled(float (&sums)[COUNT], float (&product)[COUNT], const float (&scales)[2]) {
#if !SCALED_WEIGHTS
    wgmma_settle(product);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        sums[i] += scales[i / 2 % 2] * product[i];
    }
#endif
    wgmma_settle(sums);
}

struct Unpacking {
    template <int COUNT>
    __device__ static void multiply(float (&sums)[2][COUNT], Shared& shared, u32 used, Problem p) {
#pragma unroll
        for (int i = 0; i < 2 * COUNT; i++) {
            sums[i % 2][i / 2] = 0.0f;
        }
        float product[COUNT] = {};  // of the half and the step that the tensor cores are working on
        float scales[2][2] = {};    // of each half's last step
        for (int start = 0; start < p.K; start += BK, used++) {
            const Stage& stage = shared.stages[used % STAGES];
            int length = min(BK, p.K - start);
            shared.full[used % STAGES].wait(used / STAGES % 2);
#pragma unroll 1
            for (u32 k = 0; k < length; k += STEP_K) {
                u64 B = wgmma_advance(wgmma_descriptor(stage.inputs[k / PANEL_K]), k % PANEL_K * sizeof(T));
#pragma unroll
                for (int side = 0; side < 2; side++) {
                    u32 A[STEP_K / 16][4];
                    for (int r = 0; r < 2; r++) {
                        scales[side][r] = unpack_row(A, stage, side, r, k, length, p);
                    }
                    for (auto& fragment : A) {
                        wgmma_settle(fragment);
                    }
                    wgmma_wait<0>();  // for the other half
                    add_scaled(sums[1 - side], product, scales[1 - side]);
                    wgmma_fence();
                    for (int i = 0; i < STEP_K / 16; i++) {
#if SCALED_WEIGHTS
                        wgmma<T>(sums[side], A[i], wgmma_advance(B, 32 * i));
#else
                        wgmma<T>(product, A[i], wgmma_advance(B, 32 * i), i > 0);
#endif
                    }
                    wgmma_commit();
                }
                if (k == 0 && start > 0) {
                    release(shared, used - 1);
                }
            }
            __syncwarp();  // every lane has read this slab's weights and scales
        }
        wgmma_wait<0>();
        release(shared, used - 1);
        add_scaled(sums[1], product, scales[1]);
        wgmma_settle(sums[0]);
    }
};

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP_SIZE, 1)
unpacking(const T* x, const void*, const SCALE* scales, const BIAS* bias, T* y, Problem p,
          const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap values, const int4* tiles,
          const int* first_tiles, const int* gather, const int* scatter) {
    run_block<Unpacking>(x, {x_map, values}, scales, bias, y, p, tiles, first_tiles, gather, scatter);
}
""",
    uses=[RING, book.hopper_4bit.LEVELS],
)


# ---- The recipe's function ----------------------------------------------------------------------------------


def fitted(a: Layer) -> Tensor:
    """Recipe 25 calls this where `why_not` allows it, for all but the smallest batches."""
    return run(a, fitted=True)


# ---- Peers, cases, and the run ------------------------------------------------------------------------------

LADDER = Ladder(
    name="hopper experts",
    inputs=experts.inputs,
    verifier=close_to(reference),
    work=experts.work,
    rungs=[
        Rung("wgmma", "producers and consumers", partial(run, fitted=False)),
        Rung("fitted", "the wgmma is as wide as its tile", fitted),
    ],
    peers=experts.PEERS,
    checks=[Case(torch.float16, T=21, H=72, I=40, E=2, k=2)],
    counted=[Case(torch.float16, T=40, H=128, I=128, E=4, k=2)],
    timed=[Case(torch.bfloat16, T=T, **experts.GRANITE_1B) for T in (16, 512, 8192)],
    full=[
        *(Case(torch.bfloat16, T=T, **experts.QWEN3_30B) for T in (8, 64, 1024, 4096, 16384)),
        *(Case(torch.bfloat16, T=T, **experts.GRANITE_1B) for T in (4096, 16384)),
    ],
)
PACKED = Ladder(
    name="hopper packed experts",
    inputs=experts.inputs,
    verifier=close_to(reference),
    work=experts.work,
    rungs=[Rung("packed", "unpack the weights in registers", fitted)],
    peers=[Peer("mma.sync, recipe 25", lambda a: partial(experts.fused, a))],
    checks=[Case(torch.bfloat16, T=19, H=96, I=32, E=2, k=2, gpt_oss=True, mx=True)],
    counted=[Case(torch.bfloat16, T=8, H=256, I=128, E=2, k=2, gpt_oss=True, mx=True)],
    timed=[Case(torch.bfloat16, T=T, **experts.GPT_OSS_20B) for T in (32, 2048)],
    full=[Case(torch.bfloat16, T=T, **experts.QWEN3_30B, bits=bits) for bits in (4, 8) for T in (64, 2048)],
)
RECIPE = Recipe([LADDER, PACKED])

if __name__ == "__main__":
    main(RECIPE)
