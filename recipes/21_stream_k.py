"""21 Stream-K: matrix products with too few tiles to fill the card.

Problem   y = x W^T + bias on an H100, for x [M, K] and W [N, K] in fp16 or bf16. This is a model's linear layer.
          M, the number of tokens, is anything from one to a few thousand.
Cost      Up to about 250 tokens, the limit is the time to read W once. Beyond that, it is the 2 M N K FLOPs. It
          takes nearly all of the 132 SMs to reach either limit, but at M = 128 and N = 4096 there are only 32
          tiles of 128 x 128. The blocks that run at one time are called a wave. A last wave that is nearly empty
          takes as long as a full one, so 140 tiles take as long as 264.
Idea      Cut the work to fit the card. First choose the size of the tiles. If they are still too few, cut along K:

                      fitted tiles        split K                 stream-K
              SM 0    [  tile 0  ]        [ tile 0, part 0 ]      [  tile 0  ][ 1 ]
              SM 1    [  tile 1  ]        [ tile 0, part 1 ]      [   1   ][  2   ]
              SM 2    [  tile 2  ]        [ tile 1, part 0 ]      [  2   ][   3   ]
              SM 3    [  tile 3  ]        [ tile 1, part 1 ]      [ 3 ][  tile 4  ]

          No single way is best for every shape, so the last rung estimates the time of each and takes the fastest.
Paper     [1] Osama, Merrill, Cecka, Garland, Owens 2023, Stream-K: Work-centric Parallel Decomposition for Dense
              Matrix-Matrix Multiplication on the GPU                    https://arxiv.org/abs/2301.03598
          [2] DeepSeek's DeepGEMM, which fits the width of its tiles to the wave
                                                                         https://github.com/deepseek-ai/DeepGEMM
Borrows   From recipe 10: the ring with its producer and consumers, its stores, and its last rung. From recipe 04:
          its choice of rung, to leave it the smallest products.
Limits    Compute capability 9.0 only, with W as [N, K] in rows that start on 16-byte boundaries. Partial sums are
          always added in the same order, so a call repeats exactly. But the plan depends on M, so the rounding of
          a token's result can depend on how many other tokens there are.
Try       1. In `split_k`, delete the line `received.wait(0)`, and run with --simulate: it names the read of a sum
             that has not arrived.
          2. In `stream_k`, delete the call to `collect`, and run with --check: the shared tiles lack part of K.
          3. On a GPU, run with --shape M=320,N=3584,K=18944. Unswapped tiles pad these 320 tokens to 384.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from kernel_cookbook import book
from kernel_cookbook.bench import Case, Ladder, Peer, Recipe, Rung, Unsupported, close_to, main
from kernel_cookbook.bench.peers import cublas
from kernel_cookbook.bench.products import flops, random_gemm
from kernel_cookbook.inputs import Gemm, ceil_div, power_of_two_from
from kernel_cookbook.kernel import Kernel, Snippet, TensorMap, card_of
from kernel_cookbook.memory import empty

import torch
from torch import Tensor

hopper = book.hopper_gemm

BK = 64  # the length of a slab along K
MAX_STAGES = 16  # small slabs need a long ring to keep enough bytes in flight

# ---- Reference: the formula in float64 ----------------------------------------------------------------------

reference = hopper.reference

# ---- What all rungs share: a plan ---------------------------------------------------------------------------


class Plan(NamedTuple):
    """A way to cut a product into blocks. Rungs 2 to 5 each add one choice."""

    BM: int  # rows of a tile: 64 for each consumer
    BN: int  # columns of a tile
    gang: int = 1  # neighbouring tiles that run on neighbouring SMs
    swapped: bool = False  # whether the rows of a tile are outputs, and its columns tokens
    splits: int = 1  # blocks that share a tile's K

    def tiles(self, M: int, N: int) -> tuple[int, int]:
        """How many tiles there are along the tokens, and along the outputs."""
        tokens, outputs = (self.BN, self.BM) if self.swapped else (self.BM, self.BN)
        return ceil_div(M, tokens), ceil_div(N, outputs)

    def blocks(self, M: int, N: int) -> int:
        """With one tile per block, in whole gangs."""
        along_tokens, along_outputs = self.tiles(M, N)
        return ceil_div(along_tokens * along_outputs, self.gang) * self.gang * self.splits


def why_not(g: Gemm) -> str | None:
    return hopper.why_not(g) or (None if g.transposed else "needs W as [N, K]")


def launch(
    kernel: Kernel, g: Gemm, plan: Plan, blocks: int, y_box: tuple[int, int] | None, *extra: object, **options: Any
) -> Tensor:
    """Every kernel here takes the maps of A, B and y, then y, the sizes, the bias and `extra`."""
    product = g._replace(a=g.b, b=g.a) if plan.swapped else g
    tile = hopper.Tile(plan.BM, plan.BN)
    y = empty(g.sizes[:2], g.out_dtype, g.a.device)
    y_map = TensorMap(y, y_box) if y_box else None
    arguments = (*hopper.slab_maps(product, tile), y_map, y, product.sizes, g.bias, *extra)

    # Swapped kernels keep their boxes behind the ring; recipe 10's boxes are a static array.
    slab_bytes = (plan.BM + plan.BN) * hopper.ROW_BYTES
    behind_ring = 2 * plan.BM * y_box[0] if plan.swapped and y_box else 0
    static_bytes = 1024 if plan.swapped else 2 * plan.BM * hopper.ROW_BYTES
    room = card_of(y.device).shared_limit - static_bytes - behind_ring - hopper.BARRIER_BYTES
    stages = min(MAX_STAGES, room // slab_bytes)
    threads = (1 + plan.BM // hopper.WGMMA_ROWS) * hopper.WARPGROUP_SIZE
    options |= hopper.slab_defines(g, tile) | {"CLUSTER": 1, "MULTICAST": False, "GANG": plan.gang}
    shared = stages * slab_bytes + hopper.BARRIER_BYTES + behind_ring
    kernel(blocks, threads, arguments, shared, THREADS=threads, STAGES=stages, **options)
    return y


def persistent_blocks(g: Gemm, plan: Plan) -> int:
    return min(plan.blocks(*g.sizes[:2]), card_of(g.a.device).sm_count // plan.gang * plan.gang)


# ---- Rungs 1 and 2: recipe 10's tiles; tiles fitted to the wave ---------------------------------------------
# Rung 1 is recipe 10's last rung, which chooses among a few tiles whose sides are powers of two. But wgmma takes
# any width that is a multiple of 8, so rung 2 only offers the same kernel more widths. At M = 512 and N = 4608:
#
#      tile         tiles    waves    time, as waves x width
#      128 x 128     144       2       256
#      128 x 256      72       1       256
#      128 x 144     128       1       144


def wave(g: Gemm, plan: Plan) -> Tensor:
    return hopper.fitted(g, hopper.Tile(plan.BM, plan.BN))


# ---- Rung 3: neighbouring SMs take neighbouring tiles -------------------------------------------------------
# Smaller tiles have less reuse, and soon the L2 cache cannot deliver their slabs fast enough. Recipe 10 reduced
# that traffic with multicast. There is a simpler way: launch the blocks as clusters of two, which puts each pair
# on neighbouring SMs, and give them neighbouring tiles. When both ask for the same slab at about the same time, it
# costs about as much as one request. NVIDIA does not document this, but the timings show it.
#
# What matters is which operand a pair shares. The one with few tiles is already wanted by many SMs nearby. So the
# pairs lie along the side of y with fewer tiles, and share the other operand:
#
#      0  3  4  7  8 ..        few tokens: each pair            0  1        few outputs: each pair
#      1  2  5  6  9           shares its rows of W             3  2        shares its rows of x
#                                                               4  5
#
# The order winds back and forth, so that the tiles of a pair are neighbours even if that side has an odd number.

ORDER = Snippet(
    r"""
__device__ int count_tiles(const Problem& p) {
    return ceil_div(p.M, BM) * ceil_div(p.N, BN);
}

// The first row and column of a tile. As in recipe 10, tiles are numbered across bands, but the bands now run
// along the side that has more tiles.
__device__ int2 grid_corner(const Problem& p, int tile) {
    constexpr int BAND = 16;
    int down = ceil_div(p.M, BM);
    int across = ceil_div(p.N, BN);
    int length = max(down, across);
    int first = tile / (BAND * length) * BAND;
    int breadth = min(BAND, min(down, across) - first);
    int in_band = tile - first * length;
    int far = in_band / breadth;
    int near = first + (far % 2 ? breadth - 1 - in_band % breadth : in_band % breadth);
    return down <= across ? make_int2(near * BM, far * BN) : make_int2(far * BM, near * BN);
}

// TMA takes several times as long for a row outside the matrix as for a real one. So a tile that would hang over
// the edge is moved back. It repeats some of its neighbour's sums, in the same order, and stores the same values.
__device__ int2 tile_corner(const Problem& p, int tile) {
    auto [m, n] = grid_corner(p, tile);
    return make_int2(max(0, min(m, p.M - BM)), max(0, min(n, p.N - BN)));
}

__device__ void load_all_tiles(Producer producer, const Problem& p) {
    for (int tile = blockIdx.x; tile < count_tiles(p); tile += gridDim.x) {
        auto [m, n] = tile_corner(p, tile);
        for (int k = 0; k < p.K; k += BK) {
            producer.load(m, n, k);
        }
    }
}
""",
    uses=[hopper.RING],
)

PAIRED = Kernel(
    r"""
// This is recipe 10's last kernel with the new order. The blocks of a cluster never communicate.
extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(GANG)
paired(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
       const __grid_constant__ TensorMap y_map, OUT* y, Problem p, const T* bias) {
    Ring& ring = set_up_ring(a, b);
    let_later_kernels_start();
    wait_for_earlier_kernels();
    if (warpgroup_id() == 0) {
        give_up_registers();
        if (warp_id() == 0 && elect_one()) {
            load_all_tiles(Producer{ring, a, b}, p);
        }
    } else {
        take_registers();
        Consumer consumer{ring, warpgroup_id() - 1};
        Output output{y_map, y, p};
        for (int tile = blockIdx.x; tile < count_tiles(p); tile += gridDim.x) {
            auto [m, n] = tile_corner(p, tile);
            Bias strip_bias(bias, p, n);
            float sums[BN / 2] = {};
            for (int k = 0; k < p.K; k += BK) {
                consumer.multiply(sums, k == 0);
                output.store_held(k / BK, ceil_div(p.K, BK));
            }
            consumer.finish(sums);
            strip_bias.add_to(sums);
            output.take(sums, m + strip_row(consumer.index), n);
        }
        output.finish();
    }
}
""",
    uses=[ORDER, hopper.BIAS, hopper.OUTPUT],
)


def paired(g: Gemm, plan: Plan) -> Tensor:
    blocks, aligned = persistent_blocks(g, plan), hopper.tma_can_store(g)
    y_box = (16, hopper.ROW_BYTES // g.out_dtype.itemsize) if aligned else None
    has_next_tile = blocks < plan.blocks(*g.sizes[:2])
    deferred = has_next_tile and aligned and g.out_dtype.itemsize == 2
    return launch(PAIRED, g, plan, blocks, y_box, early=True, ALIGNED=aligned, DEFERRED=deferred)


# ---- Rung 4: swapped operands -------------------------------------------------------------------------------
# The rows of a wgmma come in 64s, and its columns in 8s. With tokens as rows, 16 tokens are padded to 64, and 320
# to 384. So compute y^T = W x^T instead. The outputs, of which there are thousands, then fill the rows, and the
# width can follow the number of tokens. The price is that each tile must be transposed on its way out.

SWAP = Snippet(
    r"""
// From here on, A is W and B is x. So p.M counts outputs and p.N counts tokens, and y is [p.N, p.M].

// The bias of this lane's two outputs, in the strip that starts at output m.
__device__ float2 load_bias(const T* bias, const Problem& p, int m) {
    if (!bias) {
        return make_float2(0.0f, 0.0f);
    }
    return make_float2(bias[min(m + row_of(0), p.M - 1)], bias[min(m + row_of(2), p.M - 1)]);
}

// Stores a consumer's sums for TOKENS tokens, in the tile whose first output is m, from token n on.
__device__ void store_swapped(float (&sums)[TOKENS / 2], float2 bias, const Consumer& consumer,
                              const TensorMap& y_map, OUT* y, const Problem& p, int m, int n) {
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) {
        sums[i] += i / 2 % 2 ? bias.y : bias.x;
    }
#if STAGED
    // Each consumer has a box behind the ring, with one row of 64 outputs per token.
    u8* box = reinterpret_cast<u8*>(&consumer.ring + 1) + consumer.index * TOKENS * ROW_BYTES;
    tma_store_wait<0>();
    named_barrier_sync(1 + consumer.index, WARPGROUP_SIZE);  // TMA has read the previous tile out of the box
#pragma unroll
    for (int first = 0; first < TOKENS; first += 16) {
        u32 blocks[4];
#pragma unroll
        for (int block = 0; block < 4; block++) {
            blocks[block] = pack2<OUT>(sums[first / 2 + 2 * block], sums[first / 2 + 2 * block + 1]);
        }
        int token = first + lane_id() / 16 * 8 + lane_id() % 8;
        int output = strip_row(0) + lane_id() / 8 % 2 * 8;
        stmatrix_transposed(swizzled(box, token, output * sizeof(OUT)), blocks);
    }
    fence_for_async_units();
    named_barrier_sync(1 + consumer.index, WARPGROUP_SIZE);  // the box is complete
    if (uniform_warp_id() % 4 == 0 && elect_one()) {
        tma_store(y_map, box, m + consumer.index * WGMMA_ROWS, n);
        tma_store_commit();
    }
    __syncwarp();  // the lanes go on together, as wgmma needs
#else
    // Eight lanes store neighbouring outputs, which fill a whole sector if they are fp32.
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) {
        int output = m + strip_row(consumer.index) + row_of(i);
        int token = n + column_of(i);
        if (output < p.M && token < p.N) {
            y[i64(token) * p.M + output] = OUT(sums[i]);
        }
    }
#endif
}
""",
    uses=[ORDER, hopper.BOXES],
)

SWAPPED = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(GANG)
swapped(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
        const __grid_constant__ TensorMap y_map, OUT* y, Problem p, const T* bias) {
    Ring& ring = set_up_ring(a, b);
    let_later_kernels_start();
    wait_for_earlier_kernels();
    if (warpgroup_id() == 0) {
        give_up_registers();
        if (warp_id() == 0 && elect_one()) {
            load_all_tiles(Producer{ring, a, b}, p);
        }
    } else {
        take_registers();
        Consumer consumer{ring, warpgroup_id() - 1};
        for (int tile = blockIdx.x; tile < count_tiles(p); tile += gridDim.x) {
            auto [m, n] = tile_corner(p, tile);
            float2 own_bias = load_bias(bias, p, m + strip_row(consumer.index));
            float sums[BN / 2] = {};
            for (int k = 0; k < p.K; k += BK) {
                consumer.multiply(sums, k == 0);
            }
            consumer.finish(sums);
            store_swapped(sums, own_bias, consumer, y_map, y, p, m, n);
        }
        tma_store_wait<0>();  // shared memory is given up when the block ends
    }
}
""",
    uses=[SWAP],
)


def launch_swapped(
    kernel: Kernel, g: Gemm, plan: Plan, blocks: int, tokens: int, *extra: object, **options: Any
) -> Tensor:
    """A consumer stores `tokens` tokens at a time. stmatrix takes them in 16s, and moves only 16-bit values."""
    staged = tokens % 16 == 0 and g.out_dtype.itemsize == 2 and hopper.tma_can_store(g)
    y_box = (tokens, hopper.WGMMA_ROWS) if staged else None
    return launch(kernel, g, plan, blocks, y_box, *extra, TOKENS=tokens, STAGED=staged, **options)


def swapped(g: Gemm, plan: Plan) -> Tensor:
    return launch_swapped(SWAPPED, g, plan, persistent_blocks(g, plan), plan.BN, early=True)


# ---- Rung 5: a cluster splits K -----------------------------------------------------------------------------
# With few tokens and N = 1024, even the smallest tiles make only 16 blocks, too few to keep the memory busy. So
# let SPLITS blocks share each tile, and give each a part of K. They form a cluster, so they can add up their sums
# through shared memory, with no second kernel and no buffer. Each owns some tokens, and sends the others away:
#
#                     tokens 0 to 31    tokens 32 to 63
#      first half     block 0 keeps     block 0 sends
#      of K                 ^                 |
#      second half          |                 v
#      of K           block 1 sends     block 1 keeps

FOURS = Snippet(r"""
__device__ float4 four_at(const float* sums) {
    return make_float4(sums[0], sums[1], sums[2], sums[3]);
}

__device__ void add_four(float* sums, float4 four) {
    sums[0] += four.x;
    sums[1] += four.y;
    sums[2] += four.z;
    sums[3] += four.w;
}
""")

SPLIT_K = Kernel(
    r"""
constexpr int OWNERS = BN / TOKENS;  // all SPLITS blocks, unless the tile is too narrow for that
constexpr int SHARE = TOKENS / 2;    // of each thread's sums, for each owner

// By sender, then four sums at a time, then by thread. Each thread talks only to its twins in the other blocks.
using Inbox = float4[SPLITS][SHARE / 4][CONSUMERS * WARPGROUP_SIZE];
static_assert(sizeof(Inbox) <= sizeof(Ring::slots));

// A cluster is a gang of tiles for each part of K.
extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(GANG * SPLITS)
split_k(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
        const __grid_constant__ TensorMap y_map, OUT* y, Problem p, const T* bias) {
    __shared__ Mbarrier received;
    if (threadIdx.x == 0) {
        received.init(1);
    }
    Ring& ring = set_up_ring(a, b);
    // `received` opens once the sums of the other SPLITS - 1 parts are in this block's inbox.
    if (threadIdx.x == 0) {
        received.arrive_expecting(sizeof(Inbox) / SPLITS * (SPLITS - 1));
    }
    int member = blockIdx.x % GANG;
    int part = blockIdx.x / GANG % SPLITS;
    int tile = blockIdx.x / (GANG * SPLITS) * GANG + member;
    int first = ceil_div(p.K, BK) * part / SPLITS * BK;
    int end = ceil_div(p.K, BK) * (part + 1) / SPLITS * BK;
    __builtin_assume(first < end);  // the launcher ensures it; without this, the assembler serialises the wgmmas
    let_later_kernels_start();
    wait_for_earlier_kernels();
    if (tile >= count_tiles(p)) {  // the last gang may be incomplete
        return;
    }
    auto [m, n] = tile_corner(p, tile);
    if (warpgroup_id() == 0) {
        give_up_registers();
        if (warp_id() == 0 && elect_one()) {
            Producer producer{ring, a, b};
            for (int k = first; k < end; k += BK) {
                producer.load(m, n, k);
            }
        }
        cluster_sync();  // every thread must take part in the consumers' barrier below
        return;
    }

    take_registers();
    Consumer consumer{ring, warpgroup_id() - 1};
    float2 own_bias = load_bias(bias, p, m + strip_row(consumer.index));
    float sums[BN / 2] = {};
    for (int k = first; k < end; k += BK) {
        consumer.multiply(sums, k == first);
    }
    consumer.finish(sums);

    cluster_sync();  // every block is done with its ring, which now becomes its inbox
    Inbox& inbox = *reinterpret_cast<Inbox*>(ring.slots);
    int thread = threadIdx.x - WARPGROUP_SIZE;
    float own[SHARE] = {};
#pragma unroll
    for (int i = 0; i < BN / 2; i += 4) {
        int owner = i / SHARE;
        if (owner == part) {
            add_four(own + i % SHARE, four_at(sums + i));
        } else {
            send_to_block(owner * GANG + member, &inbox[part][i % SHARE / 4][thread], four_at(sums + i), received);
        }
    }
    if (part >= OWNERS) {
        return;
    }
    received.wait(0);
    float total[SHARE] = {};
#pragma unroll
    for (int i = 0; i < SHARE; i += 4) {
#pragma unroll
        for (int sender = 0; sender < SPLITS; sender++) {  // in one order, whoever adds, for the same rounding
            add_four(total + i, sender == part ? four_at(own + i) : inbox[sender][i / 4][thread]);
        }
    }
    store_swapped(total, own_bias, consumer, y_map, y, p, m, n + part * TOKENS);
    tma_store_wait<0>();  // shared memory is given up when the block ends
}
""",
    uses=[SWAP, FOURS],
)


def split_k(g: Gemm, plan: Plan) -> Tensor:
    """The plan gives every block at least one slab."""
    tokens = plan.BN // math.gcd(plan.BN // 8, plan.splits)
    return launch_swapped(SPLIT_K, g, plan, plan.blocks(*g.sizes[:2]), tokens, early=True, SPLITS=plan.splits)


# ---- Rung 6: stream-K ---------------------------------------------------------------------------------------
# Rungs 2 to 5 need a tile and a split that happen to fit the card. Stream-K [1] fits any number of tiles of one
# size. It lays their slabs end to end, and gives every block an equal run of them, wherever tiles begin and end.
# A block that starts in the middle of a tile leaves its partial sums in global memory, and raises a flag. The
# block that began the tile reaches it last, so it adds them up, usually without waiting. As in [1], only the
# last two waves are streamed; the tiles before them are dealt out whole.
#
# On an H100, this usually loses to the rungs above. Blocks are no longer at the same k, so neighbours cannot share
# slabs; the partial sums are a large part of the traffic; and the flags must be cleared first, by another kernel.
# Its strength is that one compiled kernel serves every shape.

STREAM_K = Kernel(
    r"""
// Slabs `first` to `end` - 1 of a tile. Tiles are cut at different k and so round differently: none may overlap.
struct Piece {
    int tile, first, end;
};

// This block's work: its run of the slabs of the first `streamed` tiles, and then whole tiles.
struct Schedule {
    int slabs;  // per tile
    int streamed;
    int at = start_of(blockIdx.x);
    int whole_tile = streamed + blockIdx.x;

    __device__ int start_of(int block) const {
        return i64(block) * streamed * slabs / gridDim.x;
    }

    __device__ Piece next() {
        int left = start_of(blockIdx.x + 1) - at;
        if (left > 0) {
            Piece piece{at / slabs, at % slabs, min(at % slabs + left, slabs)};
            at += piece.end - piece.first;
            return piece;
        }
        Piece piece{whole_tile, 0, slabs};
        whole_tile += gridDim.x;
        return piece;
    }
};

// Each consumer warp has its own sums and its own flag, so the warps of a block need not wait for each other.
__device__ int warp_of(int block) {
    return block * CONSUMER_WARPS + warp_id() - 4;
}

__device__ float4& partial_sums(float* partials, int block, int i) {
    return reinterpret_cast<float4*>(partials)[(warp_of(block) * (BN / 8) + i / 4) * WARP_SIZE + lane_id()];
}

// Whoever sees the flag with an "acquire" load also sees all that was written before this "release" store.
__device__ void publish(const float (&sums)[BN / 2], float* partials, int* flags) {
#pragma unroll
    for (int i = 0; i < BN / 2; i += 4) {
        partial_sums(partials, blockIdx.x, i) = four_at(sums + i);
    }
    __syncwarp();  // every lane has written its sums
    if (lane_id() == 0) {
        asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flags + warp_of(blockIdx.x)) : "memory");
    }
    __syncwarp();  // the lanes go on together, as wgmma needs
}

__device__ void collect(float (&sums)[BN / 2], float* partials, const int* flags, int block) {
    const int* flag = flags + warp_of(block);
    int raised;
    do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
    } while (!raised);
    __syncwarp();  // the lanes may have left the loop apart
#pragma unroll
    for (int i = 0; i < BN / 2; i += 4) {
        add_four(sums + i, partial_sums(partials, block, i));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
stream_k(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
         const __grid_constant__ TensorMap y_map, OUT* y, Problem p, const T* bias, int streamed, float* partials,
         int* flags) {
    Ring& ring = set_up_ring(a, b);
    Schedule schedule{ceil_div(p.K, BK), streamed};
    if (warpgroup_id() == 0) {
        give_up_registers();
        if (warp_id() == 0 && elect_one()) {
            Producer producer{ring, a, b};
            for (Piece piece = schedule.next(); piece.tile < count_tiles(p); piece = schedule.next()) {
                auto [m, n] = grid_corner(p, piece.tile);
                for (int slab = piece.first; slab < piece.end; slab++) {
                    producer.load(m, n, slab * BK);
                }
            }
        }
    } else {
        take_registers();
        Consumer consumer{ring, warpgroup_id() - 1};
        for (Piece piece = schedule.next(); piece.tile < count_tiles(p); piece = schedule.next()) {
            auto [m, n] = grid_corner(p, piece.tile);
            float2 own_bias = load_bias(bias, p, m + strip_row(consumer.index));
            float sums[BN / 2] = {};
            wgmma_settle(sums);  // or the zeros are written too late, and the assembler serialises the wgmmas
            for (int slab = piece.first; slab < piece.end; slab++) {
                consumer.multiply(sums, slab == piece.first);
            }
            consumer.finish(sums);
            if (piece.first > 0) {
                publish(sums, partials, flags);
                continue;
            }
            if (piece.end < schedule.slabs) {  // the next blocks have the rest of this tile
                int tile_end = (piece.tile + 1) * schedule.slabs;
                for (int block = blockIdx.x + 1; schedule.start_of(block) < tile_end; block++) {
                    collect(sums, partials, flags, block);
                }
            }
            store_swapped(sums, own_bias, consumer, y_map, y, p, m, n);
        }
        tma_store_wait<0>();  // shared memory is given up when the block ends
    }
}
""",
    uses=[SWAP, FOURS],
)

FEWEST_SLABS = 4  # in a block's run, or adding up the parts would take longer than computing them


def stream_k(g: Gemm) -> Tensor:
    if reason := why_not(g):
        raise Unsupported(reason)
    (M, N, K), sms = g.sizes, card_of(g.a.device).sm_count
    plan = Plan(128, min(power_of_two_from(max(M, 16)), 256), swapped=True)
    tiles = plan.blocks(M, N)
    streamed = tiles if tiles < sms else tiles % sms + sms
    blocks = min(sms, max(tiles, tiles * ceil_div(K, BK) // FEWEST_SLABS))
    # Each call has its own flags, so calls on different streams cannot disturb each other.
    partials = empty((blocks, plan.BM * plan.BN), torch.float32, g.a.device)
    flags = empty((blocks, plan.BM // 16), torch.int32, g.a.device).zero_()
    # Blocks wait for each other, so all of them must run at once: that is what a cooperative launch guarantees.
    return launch_swapped(STREAM_K, g, plan, blocks, plan.BN, streamed, partials, flags, cooperative=True)


# ---- Rung 7: the plan with the shortest estimate ------------------------------------------------------------
# A block's loop has four limits: its tensor cores, its TMA, the L2 cache and the memory. The slowest one decides,
# but those that come close slow it down as well, so they are combined by a 4-norm instead of a maximum. The
# constants are fitted to the timings of about a thousand shapes on an H200, whose SMs are those of an H100.

MULTIPLY_NS = 0.0182  # per element of a tile and per slab: 64 multiply-adds, at 2048 per cycle
POWER_ROW_NS = 0.062  # each row that is copied takes power from the tensor cores, which lowers their clock
ROW_NS = 0.71  # for TMA to copy one row of a slab
OUTSIDE_ROW_NS = 4.3  # more, if the row lies outside the matrix
L2_ROW_NS = 0.0126  # for the L2 cache, which serves all SMs, to deliver a row
MEMORY_BYTES_PER_NS = 4560
TILE_NS = 260  # between two tiles, while the tensor cores are idle
TRANSPOSE_NS = 0.0075  # per element of a swapped tile
STORE_NS = 0.062  # per element of the last tile
SEND_NS = 0.144  # per element that goes to another block


def usable_sms(plan: Plan, sms: int) -> float:
    """A cluster lies within one group of SMs, so large clusters leave some SMs unused."""
    return sms if plan.gang * plan.splits <= 2 else 0.9 * sms


def nanoseconds(plan: Plan, M: int, N: int, K: int, sms: int) -> float:
    """An estimate that is good for comparing plans. It leaves out the time to launch, which all of them share."""
    BM, BN, gang, swapped, splits = plan
    tokens, outputs = (BN, BM) if swapped else (BM, BN)
    blocks, (along_tokens, along_outputs) = plan.blocks(M, N), plan.tiles(M, N)
    waves, busy = ceil_div(blocks, sms), min(blocks, sms)
    slabs = waves * ceil_div(ceil_div(K, BK), splits)  # that the busiest SM multiplies
    idle = 1 - blocks / (waves * sms)

    # Idle SMs leave some power to the others.
    multiply = slabs * (MULTIPLY_NS * BM * BN + POWER_ROW_NS * (BM + BN)) * (1 - 0.19 * idle)
    copy = slabs * (ROW_NS * (BM + BN) + OUTSIDE_ROW_NS * max(tokens - M, 0))

    # Most requests for the operand with few tiles are shared by nearby SMs, and more so if it has very few.
    # For the other operand, only pairs share.
    few, near_rows, far_rows = min((along_tokens, tokens, outputs), (along_outputs, outputs, tokens))
    near_unshared = (0.44 if gang == 1 else 0.375) + 0.026 * min(few, 16)
    far_unshared = 1 if gang == 1 or few == 1 else 0.66 if few % 2 else 0.46
    l2 = slabs * L2_ROW_NS * busy * (near_unshared * near_rows + far_unshared * far_rows)

    # Idle SMs ask for no data. But if two or three such grids fit on the card, the next kernel starts on them.
    # `loss` is the share of the idle SMs' bandwidth that goes unused. Its four fitted values are for several
    # waves, and for room for one, two, and three or more grids. `usable_sms` is a little low, so 2.9 grids count
    # as three.
    grids = usable_sms(plan, sms) / busy
    loss = 0.36 if waves > 1 else 0.58 if grids < 2 else 0.26 if grids < 2.9 else 0.1
    memory = 2 * (M + N) * K / MEMORY_BYTES_PER_NS * (1 + loss * idle)

    loop = (multiply**4 + copy**4 + l2**4 + memory**4) ** (1 / 4)
    between = waves * (TILE_NS + swapped * TRANSPOSE_NS * BM * BN)
    return loop + between + BM * BN * (STORE_NS + SEND_NS * (splits - 1)) / splits


HEIGHTS, WIDTHS = (64, 128), range(64, 257, 16)
TOKEN_WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 208, 256)
# The plans that each rung brings. Each is compiled when it is first chosen.
WAVE_PLANS = tuple(Plan(BM, BN) for BM in HEIGHTS for BN in WIDTHS)
PAIRED_PLANS = tuple(plan._replace(gang=2) for plan in WAVE_PLANS)
SWAPPED_PLANS = tuple(Plan(BM, BN, 2, swapped=True) for BM in HEIGHTS for BN in TOKEN_WIDTHS)
SPLIT_PLANS = tuple(
    plan._replace(gang=gang, splits=splits)
    for plan in SWAPPED_PLANS
    for gang, splits in ((1, 2), (2, 2), (1, 3), (1, 4))
    if plan.BN <= 32 or plan.BN % (16 * splits) == 0
)
ALL_PLANS = PAIRED_PLANS + SWAPPED_PLANS + SPLIT_PLANS


def fits(plan: Plan, M: int, N: int, K: int, sms: int) -> bool:
    blocks = plan.blocks(M, N)
    if plan.splits == 1:  # over several waves of a large y, 64 rows have less reuse than the estimate assumes
        return plan.swapped or plan.BM > 64 or blocks <= sms or M <= 1024
    return blocks <= usable_sms(plan, sms) and plan.splits <= ceil_div(K, BK)  # a split must be one wave


def fastest_among(plans: Sequence[Plan], M: int, N: int, K: int, sms: int) -> Plan:
    if not (fitting := [plan for plan in plans if fits(plan, M, N, K, sms)]):
        raise Unsupported("has too many tiles, or too short a K, to split")
    return min(fitting, key=lambda plan: nanoseconds(plan, M, N, K, sms))


@lru_cache(maxsize=4096)
def fastest_plan(M: int, N: int, K: int, sms: int) -> Plan:
    return fastest_among(ALL_PLANS, M, N, K, sms)


def sizes_of(g: Gemm) -> tuple[int, int, int, int]:
    """M, N, K and the number of SMs, if this recipe can take the product."""
    if reason := why_not(g):
        raise Unsupported(reason)
    return *g.sizes, card_of(g.a.device).sm_count


def run(g: Gemm, plan: Plan) -> Tensor:
    return (split_k if plan.splits > 1 else swapped if plan.swapped else paired)(g, plan)


# ---- The recipe's functions ---------------------------------------------------------------------------------


def planned(g: Gemm) -> Tensor:
    return run(g, fastest_plan(*sizes_of(g)))


def pays(g: Gemm) -> bool:
    """Recipe 04's GEMV, which has nothing to set up, is as fast for one token, and for a few if W is small."""
    small = g.b.numel() < 2**19 and book.gemm.best_rung(g) is not book.gemm.tensor_cores
    return not (why_not(g) or len(g.a) == 1 or small)


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def inputs(dtype: torch.dtype, device: torch.device, M: int, N: int, K: int, bias: bool = False) -> tuple[Gemm]:
    return random_gemm(dtype, device, M, N, K, transposed=True, bias=bias)


def fixed_tiles(g: Gemm) -> Tensor:
    sizes_of(g)
    return hopper.fitted(g)


def at_its_best(launcher: Callable[[Gemm, Plan], Tensor], plans: Sequence[Plan], g: Gemm) -> Tensor:
    return launcher(g, fastest_among(plans, *sizes_of(g)))


# M, N and K: layers of Qwen2.5-0.5B, Llama-3.2-1B, Qwen2.5-7B and Llama-3-8B.
LAYERS = [(16, 896, 4864), (128, 2048, 8192), (320, 3584, 18944), (512, 4608, 3584)]
MORE_LAYERS = [(64, 1152, 896), (2048, 896, 4864), (200, 4096, 4096), (32, 28672, 4096), (768, 4096, 14336)]
LADDER = Ladder(
    name="linear",
    inputs=inputs,
    verifier=close_to(reference),
    work=flops,
    rungs=[
        Rung("tiles", "recipe 10's best", fixed_tiles),
        Rung("wave", "a width that fills the wave", partial(at_its_best, wave, WAVE_PLANS)),
        Rung("paired", "neighbouring SMs share slabs", partial(at_its_best, paired, PAIRED_PLANS)),
        Rung("swapped", "tokens as the tile's width", partial(at_its_best, swapped, SWAPPED_PLANS)),
        Rung("split", "a cluster splits K", partial(at_its_best, split_k, SPLIT_PLANS)),
        Rung("stream-k", "equal runs of slabs", stream_k),
        Rung("planned", "the best of rungs 3 to 5", planned),
    ],
    peers=[Peer("cuBLAS", cublas)],
    checks=[
        Case(torch.float16, M=35, N=79, K=584, bias=True),
        Case(torch.bfloat16, M=70, N=136, K=520),
    ],
    counted=[Case(torch.bfloat16, M=16, N=256, K=1024)],
    timed=[Case(torch.bfloat16, M=M, N=N, K=K) for M, N, K in LAYERS],
    full=[Case(torch.bfloat16, M=M, N=N, K=K) for M, N, K in LAYERS + MORE_LAYERS],
)
RECIPE = Recipe([LADDER])

if __name__ == "__main__":
    main(RECIPE)
