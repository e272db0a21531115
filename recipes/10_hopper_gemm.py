"""10 Hopper GEMM: the copy engine and the tensor cores run by themselves; threads only give the orders.

Problem   C = A B + bias on an H100. A is [M, K] in fp16 or bf16; sums are fp32. B is stored as [K, N] or, like the
          weight of a linear layer, as [N, K]. M, N and K need not be multiples of any tile.
Cost      2 M N K FLOPs, as in recipe 04. There every operand passes through the registers, and threads spend their
          time on addresses, copies and ldmatrix; mma.sync then tops out near 60% of this card's tensor cores.
Idea      TMA copies a whole tile on one thread's order; wgmma multiplies tiles where they lie in shared memory.
          Both work in the background. What is left is to keep both busy, so give each its own warps:

              producer, one thread                          consumers, a warpgroup for each 64 rows
              for each tile of C of this block:             for each tile of C of this block:
                  for each slab of 64 along K:                  for each slab of 64 along K:
                      wait until the next slot is empty             wait until the next slot is full
                      order A's and B's slab into it                start sums += A's slab x B's slab
                                                                    mark the slot before it empty
                                                                store the sums

Paper     [1] NVIDIA, PTX ISA: wgmma, cp.async.bulk.tensor, mbarrier
              https://docs.nvidia.com/cuda/parallel-thread-execution/
          [2] CUTLASS, whose warp-specialised, persistent design this is   https://github.com/NVIDIA/cutlass
          [3] Pranjal Shankhdhar's fast.cu, whose order of steps we follow   https://github.com/pranjalssh/fast.cu

              what            variable       memory
              BM x BN of C    sums           the consumers' registers, BN / 2 a thread
              slabs of A, B   ring.slots     shared memory, STAGES of each
              C on its way    ring.staging   shared memory, two boxes a warp; from rung 6 on, registers first

Limits    Compute capability 9.0 only: later cards dropped wgmma. The rows of A and B must start on 16-byte
          boundaries; kc.matmul and kc.linear send the rest, and a few rows, to recipe 04. K is never split between
          blocks. cuBLAS also has tiles for every size, and lets the consumers take turns on separate tiles.
Try       1. In `Cursor::advance`, delete the line that flips the parity, and run with --simulate. A GPU may hang;
             the simulator reports the deadlock, with the barrier and the phase that never ends.
          2. In `multiply_tile`, change wgmma_wait<1> to <2>, so that a slot is released too soon. A GPU is wrong
             only now and then; --simulate says that a copy overwrites what a wgmma may still be reading.
          3. Compare rungs 4 and 5 with --simulate: sharing B saves a third of the bytes read. Rung 7 reads the
             most, because on so small a C it trades reuse for more blocks.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from kernel_cookbook.bench import Case, Ladder, Peer, Recipe, Rung, Unsupported, close_to, main
from kernel_cookbook.bench.peers import cublas
from kernel_cookbook.bench.products import flops, random_gemm
from kernel_cookbook.cards import card_of
from kernel_cookbook.gemm import Gemm
from kernel_cookbook.hopper import HOPPER, TensorMap, fits_tma, is_hopper
from kernel_cookbook.inputs import ceil_div, rows_aligned
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.memory import empty

import torch
from torch import Tensor

ROW_BYTES = 128  # of every slab and box
WGMMA_ROWS, WARPGROUP_SIZE = 64, 128


# ---- Reference: the formula in float64 ----------------------------------------------------------------------


def reference(g: Gemm) -> Tensor:
    c = g.a.double() @ (g.b.T if g.transposed else g.b).double()
    return c if g.bias is None else c.add_(g.bias)


# ---- What all rungs share: a slab, from TMA to wgmma --------------------------------------------------------
#
# A slab is 128 bytes of K: four wgmma steps of 32. TMA writes it in rows of 128 bytes, swizzled as in recipe 04,
# and fills what lies outside the matrix with zeros, so ragged sizes need no test. wgmma undoes the same swizzle:
# a descriptor says where the first row starts, as if there were none.
#
#   A, and B stored as [N, K]: rows along k            B stored as [K, N]: rows along n, in panels of 64 columns
#
#           step 0  step 1  step 2  step 3                       panel 0        panel 1
#   row 0   [ 0 1 ] [ 2 3 ] [ 4 5 ] [ 6 7 ]            k  0-15   [ step 0 ]     [ step 0 ]
#   row 1   [ 1 0 ] [ 3 2 ] [ 5 4 ] [ 7 6 ]            k 16-31   [ step 1 ]     [ step 1 ]   ...
#   row 2   [ 2 3 ] [ 0 1 ] [ 6 7 ] [ 4 5 ]            k 32-47   [ step 2 ]     [ step 2 ]
#    ...    which 16-byte chunk lies where             k 48-63   [ step 3 ]     [ step 3 ]
#   a step: the descriptor moves by 32 bytes           a step: it moves by 16 rows, and holds the panels' distance

SLAB = Snippet(
    r"""
struct Problem {
    int M, N, K;
};

constexpr int ROW_BYTES = 128;
constexpr int BK = ROW_BYTES / sizeof(T);
constexpr int STEPS = 4;                       // wgmmas along a slab
constexpr int STEP_BYTES = ROW_BYTES / STEPS;
constexpr int WGMMA_ROWS = 64;
constexpr int CONSUMERS = BM / WGMMA_ROWS;     // warpgroups
constexpr int PANEL = 64;                      // columns of B, when its rows run along n

struct alignas(1024) Slab {  // the swizzle repeats every 8 rows, counted from such a boundary
    T A[BM * BK];
    T B[BN * BK];
};

// Orders a box of B. In a cluster, every block gets it.
__device__ void load_b(T* to, const TensorMap& b, Mbarrier& full, int x, int y) {
    if (CLUSTER > 1) {
        tma_multicast(to, b, full, x, y, CLUSTER);
    } else {
        tma_load(to, b, full, x, y);
    }
}

// One thread orders the slab at (m, n, k). Each block of a cluster orders its share of the rows of B.
__device__ void load_slab(Slab& slab, Mbarrier& full, const TensorMap& a, const TensorMap& b, int m, int n,
                          int k) {
    int rank = CLUSTER > 1 ? cluster_rank() : 0;
    full.arrive_expecting(sizeof(Slab));
    tma_load(slab.A, a, full, k, m);
    if (TRANSPOSED) {
        int row = rank * (BN / CLUSTER);
        load_b(slab.B + row * BK, b, full, k, n + row);
    } else {
        int row = rank * (BK / CLUSTER);
#pragma unroll
        for (int column = 0; column < BN; column += PANEL) {
            load_b(slab.B + column * BK + row * PANEL, b, full, n + column, k + row);
        }
    }
}

__device__ u64 a_descriptor(const Slab& slab, int consumer, int step) {
    return wgmma_advance(wgmma_descriptor(slab.A), consumer * WGMMA_ROWS * ROW_BYTES + step * STEP_BYTES);
}

__device__ u64 b_descriptor(const Slab& slab, int step) {
    if (TRANSPOSED) {
        return wgmma_advance(wgmma_descriptor(slab.B), step * STEP_BYTES);
    }
    return wgmma_advance(wgmma_descriptor(slab.B, BK * ROW_BYTES), step * (BK / STEPS) * ROW_BYTES);
}

// Starts multiplying a consumer's 64 rows of the slab. The first slab replaces the sums, so they are never zeroed.
template <class Sum>
__device__ void start_slab(Sum (&sums)[BN / 2], const Slab& slab, int consumer, bool first) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        bool accumulate = step > 0 || !first;
        wgmma<T, !TRANSPOSED>(sums, a_descriptor(slab, consumer, step), b_descriptor(slab, step), accumulate);
    }
    wgmma_commit();
}

// Where sums[i] of this lane lies in its warp's 16 x BN strip of the tile (common/cuda/hopper.cuh draws it).
__device__ int row_of(int i) {
    return lane_id() / 4 + i / 2 % 2 * 8;
}

__device__ int column_of(int i) {
    return lane_id() % 4 * 2 + i / 4 * 8 + i % 2;
}

__device__ int strip_row(int consumer) {
    return consumer * WGMMA_ROWS + warp_id() % 4 * 16;
}

// Stores the strip at (m, n) straight from the registers: a request fills only a few bytes of each sector.
__device__ void store_directly(const float (&sums)[BN / 2], OUT* c, const Problem& p, int m, int n) {
#pragma unroll
    for (int i = 0; i < BN / 2; i++) {
        if (m + row_of(i) < p.M && n + column_of(i) < p.N) {
            c[i64(m + row_of(i)) * p.N + n + column_of(i)] = OUT(sums[i]);
        }
    }
}
""",
    uses=[HOPPER],
)

BIAS = Snippet(
    r"""
// The bias of a strip that starts at column n. It is loaded before the products, so that no one waits for it, and
// to cost few registers meanwhile it is spread over the warp: a lane holds two of every 64 columns.
struct Bias {
    T held[BN / 64][2];
    bool present;

    __device__ Bias(const T* bias, const Problem& p, int n) : present(bias) {
#pragma unroll
        for (int i = 0; i < BN / 32; i++) {
            int column = n + i / 2 * 64 + 2 * lane_id() + i % 2;
            held[i / 2][i % 2] = present && column < p.N ? bias[column] : T(0.0f);
        }
    }

    __device__ void add_to(float (&sums)[BN / 2]) const {
        if (present) {
#pragma unroll
            for (int i = 0; i < BN / 2; i += 4) {  // two columns, in two rows
                u32 own = pack2<T>(held[i / 32][0], held[i / 32][1]);
                u32 pair = __shfl_sync(ALL_LANES, own, column_of(i % 32) / 2);
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    sums[i + j] += unpack<T>(pair, j % 2);
                }
            }
        }
    }
};
""",
    uses=[SLAB],
)


def why_not(g: Gemm) -> str | None:
    if not is_hopper(g.a.device):
        return "needs compute capability 9.0"
    if g.a.dtype == torch.float32:
        return "needs 16-bit inputs"
    if 0 in g.sizes:
        return "TMA takes no empty matrix"
    return None if fits_tma(g.a) and fits_tma(g.b) else "needs rows that start on 16-byte boundaries"


def slab_maps(g: Gemm, BM: int, BN: int, cluster: int) -> tuple[TensorMap, TensorMap]:
    """The boxes that `load_slab` orders."""
    if reason := why_not(g):
        raise Unsupported(reason)
    BK = ROW_BYTES // g.a.element_size()
    return TensorMap(g.a, (BM, BK)), TensorMap(g.b, (BN // cluster, BK) if g.transposed else (BK // cluster, 64))


# ---- Rung 1: TMA and wgmma ----------------------------------------------------------------------------------
# The two new instructions and nothing else: order a slab, wait for it, multiply it, wait for that. The tensor
# cores idle during each copy, unless another block on the same SM happens to be multiplying.

ONE_SLAB = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(CONSUMERS * WARPGROUP_SIZE)
one_slab(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const T* bias, OUT* c,
         Problem p) {
    __shared__ Slab slab;
    __shared__ Mbarrier full;
    int m = blockIdx.x % ceil_div(p.M, BM) * BM;
    int n = blockIdx.x / ceil_div(p.M, BM) * BN;
    if (threadIdx.x == 0) {
        full.init(1);
        fence_for_async_units();
    }

    Bias strip_bias(bias, p, n);
    float sums[BN / 2] = {};  // CUDA 12's assembler serialises wgmmas whose sums start undefined
    for (int k = 0; k < p.K; k += BK) {
        __syncthreads();  // the barrier is set up, and all warpgroups are done with the last slab
        if (threadIdx.x == 0) {
            load_slab(slab, full, a, b, m, n, k);
        }
        full.wait(k / BK % 2);
        start_slab(sums, slab, warpgroup_id(), k == 0);
        wgmma_wait<0>();
        wgmma_settle(sums);
    }
    strip_bias.add_to(sums);
    store_directly(sums, c, p, m + strip_row(warpgroup_id()), n);
}
""",
    uses=[BIAS],
)


def one_slab(g: Gemm) -> Tensor:
    (M, N, _), BM, BN = g.sizes, 128, 128
    maps = slab_maps(g, BM, BN, cluster=1)
    c = empty((M, N), g.out_dtype, g.a.device)
    types: dict[str, Any] = {"T": g.a.dtype, "OUT": c.dtype, "TRANSPOSED": g.transposed}
    blocks = ceil_div(M, BM) * ceil_div(N, BN)
    threads = BM // WGMMA_ROWS * WARPGROUP_SIZE
    ONE_SLAB(blocks, threads, (*maps, g.bias, c, g.sizes), **types, BM=BM, BN=BN, CLUSTER=1)
    return c


# ---- Rungs 2 to 6: a producer and consumers around a ring ---------------------------------------------------
# Rung 2. A ring of slots lets the copies run ahead. Each slot has two barriers, and no __syncthreads is left:
#
#                  full[s]: 1 arrival + the slab's bytes
#      producer  --------------------------------------->  consumers        The producer needs few registers and
#                <---------------------------------------                   gives the rest to the consumers, whose
#                  empty[s]: an arrival for each warp                       sums can then span 256 columns.
#
# Rung 3 (staged). Direct stores are narrow, and the tensor cores idle until they are all issued. Instead a warp
# writes its strip to shared memory a box at a time, and TMA stores the boxes in the background.
#
# Rung 4 (persistent). Every block starts with an empty ring and ends with idle copies. Launch a block for each
# SM and let it walk over many tiles: the producer fills the ring for the next tile while this one is stored.
#
# Rung 5 (cluster). Two blocks, one above the other in C, need the same slabs of B. As a cluster each fetches half
# of a slab and TMA delivers it to both. A slot is now empty only when the consumers of BOTH blocks say so.
#
# Rung 6 (deferred). All SMs finish a tile at the same moment, and then wait for memory to take all of their C at
# once. But a consumer has registers to spare for a strip rounded to 16 bits. Hold it there, and store it later:
#
#      staged      [ multiply tile 0 ][ store ][ multiply tile 1 ][ store ]
#      deferred    [ multiply tile 0 ][ multiply tile 1 ][ store ]
#                                       0   1   2   3              the boxes of tile 0

RING = Snippet(
    r"""
constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP_SIZE;
constexpr int CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int BOX_COLUMNS = ROW_BYTES / sizeof(OUT);  // of C; a box has the 16 rows of a strip
constexpr int BOXES = BN / BOX_COLUMNS;               // in a strip

struct Ring {
    Slab slots[STAGES];
    OUT staging[CONSUMER_WARPS][2][16 * BOX_COLUMNS];
    T gains[STAGES][BK];  // only for the RMSNorm option below: a slab's part of gamma
    Mbarrier full[STAGES];
    Mbarrier empty[STAGES];
};

// A place in the ring. Producer and consumers each keep their own, and visit the slots in the same order.
struct Cursor {
    int slot = 0;
    int parity = 0;  // of the lap, and so of the phase of the slot's barriers

    __device__ void advance() {
        if (++slot == STAGES) {
            slot = 0;
            parity ^= 1;
        }
    }
};

// Calls visit(m, n) with the corner of each tile of this block. A cluster's tiles lie one above the other.
// Numbering them down bands makes those in progress cover a near-square patch of C, whose inputs stay in L2.
template <class Visit>
__device__ void for_each_tile(const Problem& p, Visit visit) {
    constexpr int BAND = 2048 / (BM * CLUSTER);
    int down = ceil_div(p.M, BM * CLUSTER);
    int across = ceil_div(p.N, BN);
    for (int number = blockIdx.x / CLUSTER; number < down * across; number += gridDim.x / CLUSTER) {
        int top = number / (BAND * across) * BAND;
        int height = min(BAND, down - top);
        int in_band = number - top * across;
        visit(((top + in_band % height) * CLUSTER + blockIdx.x % CLUSTER) * BM, in_band / height * BN);
    }
}

__device__ void produce(Ring& ring, const TensorMap& a, const TensorMap& b, const TensorMap* gamma,
                        const Problem& p) {
    Cursor cursor;
    for_each_tile(p, [&](int m, int n) {
        for (int k = 0; k < p.K; k += BK) {
            ring.empty[cursor.slot].wait(cursor.parity ^ 1);  // emptied in the last lap; passes in the first
            load_slab(ring.slots[cursor.slot], ring.full[cursor.slot], a, b, m, n, k);
            if (gamma) {
                ring.full[cursor.slot].arrive_expecting(ROW_BYTES);
                tma_load(ring.gains[cursor.slot], *gamma, ring.full[cursor.slot], k, 0);
            }
            cursor.advance();
        }
    });
}

// Tells the producers that this warp is done with a slot.
__device__ void release(Ring& ring, int slot) {
    if (CLUSTER == 1 && lane_id() == 0) {
        ring.empty[slot].arrive();
    } else if (lane_id() < CLUSTER) {
        ring.empty[slot].arrive_in_block(lane_id());
    }
}

// Each slab is started before the one before it is waited for, so the tensor cores always have the next in hand.
// While they work on slab s, the warp is free to call meanwhile(s).
template <class Sum, class Chore>
__device__ void multiply_tile(Sum (&sums)[BN / 2], Ring& ring, Cursor& cursor, int consumer, const Problem& p,
                              Chore meanwhile) {
    int previous = 0;
    for (int k = 0; k < p.K; k += BK) {
        ring.full[cursor.slot].wait(cursor.parity);
        start_slab(sums, ring.slots[cursor.slot], consumer, k == 0);
        wgmma_wait<1>();
        if (k > 0) {
            release(ring, previous);
        }
        meanwhile(k / BK);
        previous = cursor.slot;
        cursor.advance();
    }
    wgmma_wait<0>();
    wgmma_settle(sums);
    release(ring, previous);
}

// Where the byte at (row, column) of a swizzled box or slab lies.
__device__ u8* swizzled(void* box, u32 row, int column_byte) {
    return static_cast<u8*>(box) + row * ROW_BYTES + (column_byte ^ (row % 8 * 16));
}

// Where this lane points stmatrix for the 16 x 16 square that starts at `column` of a box.
__device__ u8* square_at(OUT* box, int column) {
    return swizzled(box, lane_id() % 16, (column + lane_id() / 16 * 8) * sizeof(OUT));
}

// Writes BOX_COLUMNS columns of a strip into a box.
__device__ void fill_box(OUT* box, const float* sums) {
#pragma unroll
    for (int i = 0; i < BOX_COLUMNS / 2; i += 8) {  // a square at a time
        if constexpr (sizeof(OUT) == 2) {
            u32 blocks[4];
#pragma unroll
            for (int block = 0; block < 4; block++) {
                blocks[block] = pack2<OUT>(sums[i + 2 * block], sums[i + 2 * block + 1]);
            }
            stmatrix(square_at(box, 2 * i), blocks);
        } else {
#pragma unroll
            for (int j = i; j < i + 8; j += 2) {
                u8* pair = swizzled(box, row_of(j), column_of(j) * sizeof(OUT));
                *reinterpret_cast<float2*>(pair) = make_float2(sums[j], sums[j + 1]);
            }
        }
    }
}

// Stores box i of the strip at (m, n). The warp's two boxes take turns: fill(box) writes one while TMA reads the
// other. A strip starts with the first, which the strip before may have used last.
template <class Fill>
__device__ void store_box(Ring& ring, const TensorMap& c, int i, int m, int n, Fill fill) {
    OUT* box = ring.staging[uniform_warp_id() - 4][i % 2];
    if (i == 0) {
        tma_store_wait<0>();
    } else {
        tma_store_wait<1>();
    }
    __syncwarp();  // TMA has read what the box last held
    fill(box);
    fence_for_async_units();
    __syncwarp();  // the box is whole
    if (elect_one()) {
        tma_store(c, box, n + i * BOX_COLUMNS, m);
        tma_store_commit();
    }
    __syncwarp();  // the lanes go on together, as wgmma needs
}

// TMA cannot store rows that start off 16-byte boundaries, as those of GPT-2's 50257 logits do. A box still helps:
// it lets the warp store neighbouring columns of one row together.
__device__ void store_unaligned(const float (&sums)[BN / 2], Ring& ring, OUT* c, const Problem& p, int m, int n) {
    OUT* box = ring.staging[warp_id() - 4][0];
#pragma unroll
    for (int left = 0; left < BN; left += BOX_COLUMNS) {
        __syncwarp();  // every lane has read what the box last held
        fill_box(box, sums + left / 2);
        __syncwarp();  // the box is whole
#pragma unroll 8
        for (int i = 0; i < 16 * BOX_COLUMNS; i += WARP_SIZE) {
            int row = i / BOX_COLUMNS;
            int column = i % BOX_COLUMNS + lane_id();
            OUT value = *reinterpret_cast<OUT*>(swizzled(box, row, column * sizeof(OUT)));
            if (m + row < p.M && n + left + column < p.N) {
                c[i64(m + row) * p.N + n + left + column] = value;
            }
        }
    }
}

// A warp's way out to C.
struct Output {
    const TensorMap& map;
    OUT* c;
    const Problem& p;
    u32 held[BN / 16][4];  // rung 6: the last strip, rounded, in squares as stmatrix takes them ...
    int m = -1, n;         // ... and its corner, once there is one

    // Takes the finished strip at (row, column).
    __device__ void take(const float (&sums)[BN / 2], Ring& ring, int row, int column) {
        m = row;
        n = column;
        if constexpr (DEFERRED) {
#pragma unroll
            for (int i = 0; i < BN / 4; i++) {
                held[i / 4][i % 4] = pack2<OUT>(sums[2 * i], sums[2 * i + 1]);
            }
        } else if constexpr (STAGED && ALIGNED) {
#pragma unroll
            for (int i = 0; i < BOXES; i++) {
                store_box(ring, map, i, m, n, [&](OUT* box) { fill_box(box, sums + i * BOX_COLUMNS / 2); });
            }
        } else if constexpr (STAGED) {
            store_unaligned(sums, ring, c, p, m, n);
        } else {
            store_directly(sums, c, p, m, n);
        }
    }

    // Stores share number `share` of the held boxes, which are spread evenly over `shares`.
    __device__ void store_held(Ring& ring, int share, int shares) const {
#pragma unroll
        for (int i = 0; i < BOXES; i++) {
            if (DEFERRED && m >= 0 && share == i * shares / BOXES) {
                store_box(ring, map, i, m, n, [&](OUT* box) {
#pragma unroll
                    for (int column = 0; column < BOX_COLUMNS; column += 16) {
                        stmatrix(square_at(box, column), held[(i * BOX_COLUMNS + column) / 16]);
                    }
                });
            }
        }
    }
};

// Sets up the ring and hands out the roles. Consumers call consume(ring, cursor, consumer, m, n) for each tile.
template <class Consume>
__device__ void run_roles(const TensorMap& a, const TensorMap& b, const Output& output, const Problem& p,
                          Consume consume, const TensorMap* gamma = nullptr) {
    extern __shared__ __align__(1024) u8 shared[];
    Ring& ring = *reinterpret_cast<Ring*>(shared);
    if (threadIdx.x == 0) {
        tma_prefetch_map(a);
        tma_prefetch_map(b);
        for (int slot = 0; slot < STAGES; slot++) {
            ring.full[slot].init(gamma ? 2 : 1);
            ring.empty[slot].init(CONSUMER_WARPS * CLUSTER);
        }
        fence_for_async_units();
    }
    if (CLUSTER > 1) {
        cluster_sync();  // the barriers of both blocks are set up
    } else {
        __syncthreads();  // the barriers are set up
    }
    let_later_kernels_start();
    wait_for_earlier_kernels();  // rung 7 gets this far while the kernel before it is still running

    // Three warpgroups start with 168 registers a thread; two already have all that a thread can use.
    if (warpgroup_id() == 0) {
        if constexpr (CONSUMERS == 2) {
            shrink_registers<40>();
        }
        if (warp_id() == 0 && elect_one()) {
            produce(ring, a, b, gamma, p);
        }
    } else {
        if constexpr (CONSUMERS == 2) {
            grow_registers<232>();
        }
        Cursor cursor;
        int consumer = warpgroup_id() - 1;
        for_each_tile(p, [&](int m, int n) { consume(ring, cursor, consumer, m + strip_row(consumer), n); });
        output.store_held(ring, 0, 1);  // no tile follows the last
        tma_store_wait<0>();
    }
    if (CLUSTER > 1) {
        cluster_sync();  // no block leaves while the other may still arrive on its barriers
    }
}
""",
    uses=[SLAB],
)

# ---- An option: RMSNorm inside the GEMM ---------------------------------------------------------------------
# RMSNorm(x) W^T = (x * gamma) W^T / rms(x): the division commutes with the product, so it can wait for the end.
# wgmma also takes A from registers. On the way there a consumer adds up the squares and multiplies by gamma, and
# the normalised x never exists. That is work for the threads in every tile, against one kernel and one round trip
# saved: recipe 07 times both. Only bf16 has the range to hold x * gamma before the division.
# A first reading may skip to SPECIALISED, the kernel of rungs 2 to 7.

NORM = Snippet(
    r"""
// A slab of this warp's rows of x, as wgmma takes A, and the gains of the same columns.
struct Rows {
    u32 x[STEPS][4];          // blocks 0 and 2 lie in this lane's upper row, 0 and 1 in a step's first 8 columns
    u32 gains[STEPS / 2][4];  // a block for each 8 columns, alike in all its rows

    __device__ void load(Ring& ring, int slot, int consumer) {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            int column_byte = step * STEP_BYTES + lane_id() / 16 * 16;
            ldmatrix(x[step], swizzled(ring.slots[slot].A, strip_row(consumer) + lane_id() % 16, column_byte));
        }
#pragma unroll
        for (int pair = 0; pair < STEPS / 2; pair++) {
            ldmatrix(gains[pair], swizzled(ring.gains, slot, 2 * pair * STEP_BYTES + lane_id() / 8 * 16));
        }
    }

    __device__ void add_squares(float (&squares)[4]) const {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            for (int block = 0; block < 4; block++) {
                float low = unpack<T>(x[step][block], 0);
                float high = unpack<T>(x[step][block], 1);
                squares[block] = fmaf(low, low, fmaf(high, high, squares[block]));
            }
        }
    }

    __device__ void times_gamma(u32 (&A)[STEPS][4]) {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            wgmma_settle(x[step]);  // not before the wait that frees A
            for (int block = 0; block < 4; block++) {
                u32 gain = gains[step / 2][step % 2 * 2 + block / 2];
                A[step][block] = multiply_bfloat16_pairs(x[step][block], gain);
            }
            wgmma_settle(A[step]);
        }
    }
};

// A slab is loaded and squared while the tensor cores work on the one before.
template <class Chore>
__device__ void multiply_normed_tile(float (&sums)[BN / 2], Ring& ring, Cursor& cursor, int consumer, float eps,
                                     const Problem& p, Chore meanwhile) {
    float squares[4] = {};  // this lane's share, by block
    int previous = 0;
    for (int k = 0; k < p.K; k += BK) {
        Rows rows;
        u32 A[STEPS][4];
        ring.full[cursor.slot].wait(cursor.parity);
        rows.load(ring, cursor.slot, consumer);
        rows.add_squares(squares);
        wgmma_settle(squares);
        wgmma_wait<0>();
        if (k > 0) {
            release(ring, previous);
        }
        rows.times_gamma(A);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            wgmma<T, !TRANSPOSED>(sums, A[step], b_descriptor(ring.slots[cursor.slot], step));
        }
        wgmma_commit();
        meanwhile(k / BK);
        __syncwarp();  // every lane has read its rows of the slot
        previous = cursor.slot;
        cursor.advance();
    }
    wgmma_wait<0>();
    release(ring, previous);
    wgmma_settle(sums);
    float inverse_rms[2];
    for (int row = 0; row < 2; row++) {
        inverse_rms[row] = rsqrtf(warp_sum<4>(squares[row] + squares[row + 2]) / p.K + eps);
    }
#pragma unroll
    for (int i = 0; i < BN / 2; i++) {
        sums[i] *= inverse_rms[i / 2 % 2];
    }
}
""",
    uses=[RING],
)

SPECIALISED = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER)
specialised(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
            const __grid_constant__ TensorMap c_map, OUT* c, Problem p, const T* bias,
            const __grid_constant__ TensorMap gamma, float eps) {
    Output output{c_map, c, p};
    auto consume = [&](Ring& ring, Cursor& cursor, int consumer, int m, int n) {
        auto store_held = [&](int slab) { output.store_held(ring, slab, ceil_div(p.K, BK)); };
        Bias strip_bias(bias, p, n);
        float sums[BN / 2] = {};
        if constexpr (NORMED) {
            multiply_normed_tile(sums, ring, cursor, consumer, eps, p, store_held);
        } else {
            multiply_tile(sums, ring, cursor, consumer, p, store_held);
        }
        strip_bias.add_to(sums);
        output.take(sums, ring, m, n);
    };
    run_roles(a, b, output, p, consume, NORMED ? &gamma : nullptr);
}
""",
    uses=[NORM, BIAS],
)


class Tile(NamedTuple):
    BM: int
    BN: int
    cluster: int


MAX_STAGES = 8


def launch_ring(
    kernel: Kernel,
    g: Gemm,
    tile: Tile,
    extra: tuple[object, ...],
    staged: bool = True,
    persistent: bool = True,
    early: bool = True,
    deferred: bool = False,
    **defines: Any,
) -> Tensor:
    """Launches a kernel made from RING. Its parameters are the three maps, C, the sizes, and then `extra`."""
    (M, N, _), (BM, BN, cluster), card = g.sizes, tile, card_of(g.a.device)
    maps = slab_maps(g, BM, BN, cluster)
    c = empty((M, N), g.out_dtype, g.a.device)
    c_map = TensorMap(c, (16, ROW_BYTES // c.element_size())) if rows_aligned(c) else None

    slot_bytes = (BM + BN + 1) * ROW_BYTES + 16  # with its gains and its two barriers
    staging_bytes = 2 * BM * ROW_BYTES
    stages = min(MAX_STAGES, (card.shared_limit - staging_bytes) // slot_bytes)
    blocks = ceil_div(M, BM * cluster) * ceil_div(N, BN) * cluster
    kernel(
        min(blocks, card.sm_count // cluster * cluster) if persistent else blocks,
        (1 + BM // WGMMA_ROWS) * WARPGROUP_SIZE,
        (*maps, c_map, c, g.sizes, *extra),
        shared=stages * slot_bytes + staging_bytes,
        early=early,
        T=g.a.dtype,
        OUT=c.dtype,
        TRANSPOSED=g.transposed,
        BM=BM,
        BN=BN,
        STAGES=stages,
        STAGED=staged,
        ALIGNED=c_map is not None,
        CLUSTER=cluster,
        DEFERRED=deferred and c_map is not None and c.element_size() == 2,
        **defines,
    )
    return c


def specialised(
    g: Gemm, tile: Tile, staged: bool = True, persistent: bool = True, early: bool = False, deferred: bool = False
) -> Tensor:
    """Only a 16-bit C that TMA can store is ever deferred."""
    return launch_ring(
        SPECIALISED, g, tile, (g.bias, None, 0.0), staged, persistent, early, deferred, NORMED=False
    )


# ---- Rung 7: a tile to fit the problem ----------------------------------------------------------------------
# The largest tile reuses the most, but a small C has too few of them for the SMs. Estimate the time of each tile,
# and take the best. In a kernel this short, setting up counts too: launched early, it overlaps the one before.

L2_BYTES = 50_000_000
L2_BYTES_A_CYCLE = 6000  # to all SMs together
CLUSTER_CYCLES = 1000  # to start and end a cluster
TILES = [
    Tile(128, 256, 1),
    Tile(128, 256, 2),
    Tile(128, 128, 2),
    Tile(64, 128, 1),
    Tile(128, 64, 1),
    Tile(64, 64, 1),
]


def choose_tile(g: Gemm, tiles: Sequence[Tile] = TILES) -> Tile:
    (M, N, K), sms = g.sizes, card_of(g.a.device).sm_count
    return fastest_tile(tuple(tiles), M, N, ceil_div(K * g.a.element_size(), ROW_BYTES), sms)


@lru_cache(maxsize=4096)
def fastest_tile(tiles: tuple[Tile, ...], M: int, N: int, slabs: int, sms: int) -> Tile:
    def cycles(tile: Tile) -> float:
        BM, BN, cluster = tile
        blocks = ceil_div(M, BM * cluster) * ceil_div(N, BN) * cluster
        multiply = BM * BN / 32  # a slab: an SM does 2048 multiply-adds a cycle
        b_cost = 2 if N * slabs * ROW_BYTES > L2_BYTES else 1  # a B that L2 cannot hold is dearer to read again
        copy = min(blocks, sms) * (BM + b_cost * BN / cluster) * ROW_BYTES / L2_BYTES_A_CYCLE
        store = 3 * multiply
        return ceil_div(blocks, sms) * (slabs * max(multiply, copy) + store) + (cluster - 1) * CLUSTER_CYCLES

    return min(tiles, key=cycles)


# ---- The recipe's functions ---------------------------------------------------------------------------------


def fitted(g: Gemm) -> Tensor:
    tile = choose_tile(g)  # small ones go to small problems, where no next tile follows to hide a store behind
    return specialised(g, tile, early=True, deferred=tile.BN == 256)


def norm_pays(g: Gemm) -> bool:
    """Fusing RMSNorm slows each slab and saves one kernel. It pays over few slabs, or where B is the wait."""
    (M, N, K), (BM, BN, _) = g.sizes, choose_tile(g)
    waves = ceil_div(ceil_div(M, BM) * ceil_div(N, BN), card_of(g.a.device).sm_count)
    few_slabs = waves * ceil_div(K * g.a.element_size(), ROW_BYTES) <= 40
    return g.a.dtype == torch.bfloat16 and (few_slabs or (M <= BM and g.b.nbytes > L2_BYTES))


def rms_normed(g: Gemm, gamma: Tensor, eps: float, tile: Tile | None = None) -> Tensor:
    """RMSNorm(a) B + bias. gamma is dense, and starts on a 16-byte boundary."""
    if reason := why_not(g) or (g.a.dtype != torch.bfloat16 and "needs bf16"):
        raise Unsupported(reason)
    gains = TensorMap(gamma[None], (1, ROW_BYTES // gamma.element_size()))
    return launch_ring(SPECIALISED, g, tile or choose_tile(g), (g.bias, gains, eps), NORMED=True)


# ---- Peers, cases, and the run ------------------------------------------------------------------------------

LARGE, PAIRED = Tile(128, 256, 1), Tile(128, 256, 2)
LINEAR_LAYERS = [(4096, 3072, 768), (512, 4096, 4096), (128, 8192, 8192), (1024, 2048, 2048)]
LADDER = Ladder(
    name="16-bit",
    inputs=random_gemm,
    verifier=close_to(reference),
    work=flops,
    rungs=[
        Rung("wgmma", "TMA and wgmma, a slab at a time", one_slab),
        Rung("ring", "a producer and consumers", partial(specialised, tile=LARGE, staged=False, persistent=False)),
        Rung("staged", "C leaves through TMA", partial(specialised, tile=LARGE, persistent=False)),
        Rung("persistent", "a block an SM, many tiles", partial(specialised, tile=LARGE)),
        Rung("cluster", "two blocks share B", partial(specialised, tile=PAIRED)),
        Rung("deferred", "C leaves during the next tile", partial(specialised, tile=PAIRED, deferred=True)),
        Rung("fitted", "the tile suits the problem", fitted),
    ],
    peers=[Peer("cuBLAS", cublas)],
    checks=[
        Case(torch.float16, M=135, N=79, K=584, transposed=True, bias=True),
        Case(torch.bfloat16, M=70, N=264, K=72, bias=True),
    ],
    counted=[Case(torch.float16, M=256, N=256, K=256, transposed=True)],
    timed=[Case(torch.bfloat16, M=side, N=side, K=side) for side in (1024, 4096)],
    full=[
        *(Case(torch.bfloat16, M=side, N=side, K=side) for side in (1024, 4096, 8192)),
        *(Case(torch.bfloat16, M=side, N=side, K=side, transposed=True) for side in (4096, 8192)),
        Case(torch.float16, M=4096, N=4096, K=4096),
        *(Case(torch.bfloat16, M=M, N=N, K=K, transposed=True) for M, N, K in LINEAR_LAYERS),
    ],
)
RECIPE = Recipe([LADDER])

if __name__ == "__main__":
    main(RECIPE)
