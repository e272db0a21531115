"""24 Hopper backward: the gradients of attention with wgmma and TMA.

Problem   Find dQ, dK and dV as in recipe 17, on an H100, in fp16 or bf16. Rung 1 takes the paper's case. The other
          rungs take every mask and layout of recipe 17, and head sizes up to 256.
Cost      A score takes 10 d FLOPs in five products, and one exponential, so exponentials matter less than in the
          forward pass. Memory matters more. dK and dV fill half of the registers, which keeps the tiles small: the
          products read shared memory almost as fast as it can deliver, and every step adds a tile of fp32 to dQ.
Idea      Keep recipe 17's plan. A block owns 128 keys, 64 for each of two consumer warpgroups, and TMA streams the
          queries past them. Arrange the work so that one consumer multiplies while the other does anything else.

              producers, two warps           consumers
              order K_j and V_j              for each tile of queries:
              for each tile of queries:          S^T = K_j Q_i^T;   dP^T = V_j dO_i^T
                  order Q_i and L_i              P = exp(scale * S - L_i);   dS = P * (dP - Delta_i)
                  order dO_i and Delta_i         dV += P^T dO_i;   dK += dS^T Q_i
                                                 pool dS in shared memory;   dQ_i += dS K_j, half of it each

Paper     [1] Shah, Bikshandi, Zhang, Thakkar, Ramani, Dao 2024, FlashAttention-3, appendix B.1, Algorithm 3
              https://arxiv.org/abs/2407.08608

              symbol              variable                 memory
              K_j V_j Q_i dO_i    shared.K .V .Q .dO       shared memory
              L_i, D_i            the `terms` of a Feed    shared memory
              S, dP               S, dP                    registers, transposed, fp32
              P, dS               P, dS                    registers, transposed, 16 bits; dS also in shared memory
              dK_j dV_j dQ_i      dK, dV, dQ               registers, fp32; dQ is then added to dq_sums

          In [1], one more warp has TMA add dQ to global memory. After rung 3, plain atomics are just as fast.
Borrows   From recipe 17: the reference, the masks, the kernel that computes L and Delta, and the benchmark.
          From recipe 11: the widths of the tiles.
Limits    It needs compute capability 9.0, head sizes that are multiples of 8, and rows on 16-byte boundaries.
          Heads wider than 128 take two launches, and six products instead of five. The last bit of dQ may vary
          from run to run, as in recipe 17, unless torch.use_deterministic_algorithms(True) is set.
Try       1. In `store_dS`, delete the fence, and run with --simulate: it reports that wgmma may miss the stores.
          2. In `Feed::fetch`, set `clean` to true, and run with --check: the NaNs in the padding reach dQ.
          3. In `parts_for`, return 1, and run on a GPU with --shape B=1,Hkv=1: most SMs now have no block.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

from kernel_cookbook import book
from kernel_cookbook.bench import Case, Ladder, Peer, Recipe, Rung, Unsupported, main, outside
from kernel_cookbook.inputs import ceil_div
from kernel_cookbook.kernel import HOPPER, Kernel, Snippet, TensorMap, card_of, fits_tma, is_hopper
from kernel_cookbook.memory import empty

import torch
from torch import Tensor

PANEL = 64  # columns in a box of TMA: 128 bytes
Bc = 128  # keys of a block
WARPGROUP_SIZE = 128
BARRIER_BYTES = 256

portable = book.attention_backward
forward = book.hopper_attention
Backward = Any  # recipe 17's tuple of arguments
Gradients = tuple[Tensor, ...]

# ---- Reference: autograd on the formula in float64, one head at a time --------------------------------------

reference = portable.reference

# ---- What all rungs share: tiles, and the five products -----------------------------------------------------
# Tiles lie in swizzled panels of 64 columns, as in recipe 11. D and DV are the head sizes, rounded up to 32. As in
# recipe 17, the scores are transposed, so that P^T and dS^T are in registers as the left operands of dV and dK.
# Only dQ sums over the keys of both consumers. Its left operand comes from shared memory:
#
#                       S^T, dP^T              dS                K_j                   dQ_i
#                       Br queries        64 keys 64 keys     D columns              D columns
#      consumer 0     [  64 keys   ]  ->  [   0   |   1   ]  [          ]  =  [ consumer 0 | consumer 1 ]
#      consumer 1     [  64 keys   ]         Br queries      [ 128 keys ]
#
# Br is 64. At D = 64 there are registers for 128 queries, and the consumers then divide dQ by rows instead.

PRODUCTS = Snippet(
    r"""
constexpr int M = 64;         // rows of a wgmma
constexpr int STRIP = M / 4;  // those of a warp
constexpr int Bc = 2 * M;
constexpr int STEP = 16;
constexpr int CHUNK = 8;  // elements in 16 bytes
constexpr int ROW_BYTES = 128;
constexpr int PANEL = ROW_BYTES / sizeof(T);

template <int ROWS, int WIDTH>
struct alignas(1024) Tile {
    T panels[ceil_div(WIDTH, PANEL)][ROWS * PANEL];

    __device__ T* chunk_at(int panel, int row, int chunk) {
        return panels[panel] + row * PANEL + (chunk ^ row % 8) * CHUNK;
    }
    // One thread orders the rows from `row` on. That counts as one arrival on `done`.
    __device__ void load(const TensorMap& map, Mbarrier& done, int b, int h, int row) {
        done.arrive_expecting(sizeof(panels));
        for (int column = 0; column < WIDTH; column += PANEL) {
            tma_load(panels[column / PANEL], map, done, column, row, h, b);
        }
    }
    // The descriptor of the operand that starts at (row, column).
    __device__ u64 operand(int row = 0, int column = 0) const {
        return wgmma_descriptor(panels[column / PANEL] + row * PANEL + column % PANEL, ROWS * ROW_BYTES);
    }
};

// A lane holds values of two rows of its warp's strip. Value x lies in row lane / 4 + 8 * half_of(x).
using Scores = float[Br / 2];
using Weights = u32[Br / STEP][4];  // the same, rounded and packed in pairs

__device__ constexpr int half_of(int x) {
    return x / 2 % 2;
}

__device__ int column_of(int x) {
    return x / 4 * 8 + x % 2 + lane_id() % 4 * 2;
}

// The descriptor of a step along the rows of a tile: 32 bytes further on, and after four steps the next panel.
template <int ROWS>
__device__ u64 step_at(u64 tile, int column) {
    return wgmma_advance(tile, column / PANEL * ROWS * ROW_BYTES + column % PANEL * sizeof(T));
}

// Starts S^T = K Q^T or dP^T = V dO^T, for this consumer's keys.
template <int WIDTH>
__device__ void start_scores(Scores& S, const Tile<Bc, WIDTH>& K, int consumer, const Tile<Br, WIDTH>& Q) {
    u64 keys = K.operand(consumer * M);
    u64 queries = Q.operand();
    wgmma_fence();
#pragma unroll
    for (int column = 0; column < WIDTH; column += STEP) {
        wgmma<T>(S, step_at<Bc>(keys, column), step_at<Br>(queries, column), column > 0);
    }
    wgmma_commit();
}

// Starts dV += P^T dO or dK += dS^T Q. The caller commits.
template <int WIDTH>
__device__ void start_sum(float (&dV)[WIDTH / 2], const Weights& P, const Tile<Br, WIDTH>& dO) {
    u64 queries = dO.operand();
    wgmma_fence();
#pragma unroll
    for (int query = 0; query < Br; query += STEP) {
        wgmma<T, true>(dV, P[query / STEP], wgmma_advance(queries, query * ROW_BYTES));
    }
}

// Starts dQ = dS K, for the 64 queries from `query` on and the 2 * HALF columns from `column` on.
template <int HALF>
__device__ void start_dQ(float (&dQ)[HALF], const Tile<Br, Bc>& dS, int query, const Tile<Bc, D>& K, int column) {
    u64 weights = dS.operand(query);
    u64 keys = K.operand(0, column);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < Bc; key += STEP) {
        wgmma<T, true>(dQ, step_at<Br>(weights, key), wgmma_advance(keys, key * ROW_BYTES), key > 0);
    }
}
""",
    uses=[HOPPER, portable.TILES],
)

# ---- What all rungs share: from S to dS, and the way out for the gradients ----------------------------------

WEIGHTS = Snippet(
    r"""
// P = exp(scale * S - L), for the warp's keys from `key` on and the queries from i on. S becomes the derivative of
// P, which is P itself unless there is a soft cap. Only tiles ON_AN_EDGE of the mask hide anything.
template <bool ON_AN_EDGE>
__device__ __forceinline__ void exponentiate(Weights& P, Scores& S, const float* L, const Mask& mask,
                                             const Sequence& s, int i, int key) {
    key += lane_id() / 4;
    Range visible[2] = {s.queries_seeing(key, key + 1), s.queries_seeing(key + 8, key + 9)};
#pragma unroll
    for (int x = Br / 2 - 2; x >= 0; x -= 2) {  // in this order, here and in find_dS, no register spills
        float2 both = *reinterpret_cast<const float2*>(L + column_of(x));
        float pair[2];
        for (int e = 0; e < 2; e++) {
            float score = capped(S[x + e], mask);
            pair[e] = fast_exp2(score * (mask.scale * LOG2_E) - (e ? both.y : both.x));
            if (ON_AN_EDGE && !visible[half_of(x)].holds(i + column_of(x + e))) {
                pair[e] = 0.0f;
            }
            S[x + e] = pair[e] * slope_at(score);
        }
        P[x / 8][x / 2 % 4] = pack2<T>(pair[0], pair[1]);
    }
}

__device__ __forceinline__ void find_P(Weights& P, Scores& S, const float* L, const Mask& mask, const Sequence& s,
                                       int i, int key) {
    wgmma_settle(S);
    if (key + STRIP > s.end_key(i) || key < s.first_key(i + Br - 1)) {
        exponentiate<true>(P, S, L, mask, s, i, key);
    } else {
        exponentiate<false>(P, S, L, mask, s, i, key);
    }
}

// dS = P * (dP - Delta), with the P that find_P left in S. Rounding P only now saves registers until dP is done.
__device__ void find_dS(Weights& dS, Weights& P, const Scores& S, Scores& dP, const float* Delta) {
    wgmma_settle(dP);
#pragma unroll
    for (int x = Br / 2 - 2; x >= 0; x -= 2) {
        float2 both = *reinterpret_cast<const float2*>(Delta + column_of(x));
        dS[x / 8][x / 2 % 4] = pack2<T>(S[x] * (dP[x] - both.x), S[x + 1] * (dP[x + 1] - both.y));
#if !CAPPED
        P[x / 8][x / 2 % 4] = pack2<T>(S[x], S[x + 1]);
#endif
    }
    for (int step = 0; step < Br / STEP; step++) {
        wgmma_settle(dS[step]);
#if WITH_DV
        wgmma_settle(P[step]);
#endif
    }
}

// A warp's strip of dS^T becomes 16 columns of the tile of dS.
__device__ void store_dS(Tile<Br, Bc>& tile, const Weights& dS, int warp) {
    T* row = tile.chunk_at(warp / 4, lane_id() / 16 * 8 + lane_id() % 8, warp % 4 * 2 + lane_id() / 8 % 2);
#pragma unroll
    for (int query = 0; query < Br; query += STEP) {
        stmatrix_transposed(row + query * PANEL, dS[query / STEP]);
    }
    fence_for_async_units();
}
""",
    uses=[PRODUCTS],
)

RESULTS = Snippet(
    r"""
// dQ travels in pieces of 16 queries and 32 columns, in the order in which the lanes hold them.
constexpr int PIECE = 32;
using Piece = float4[PIECE / 8][WARP_SIZE];

// One consumer's half of dQ_i.
struct HalfOfDq {
    static constexpr int PANELS = ceil_div(D, PANEL);
    static constexpr int COLUMNS = Br * PANELS * PANEL / (2 * M);
    static constexpr int PIECES = COLUMNS / PIECE;
    float values[COLUMNS / 2];

    __device__ static int first_query(int consumer) {
        return Br > M ? consumer * M : 0;
    }
    // An operand that spans panels must start on one. So of three panels, each takes one and half the last.
    __device__ static int first_column(int consumer, int piece) {
        if (PANELS == 3) {
            return piece < 2 ? consumer * PANEL + piece * PIECE : 2 * PANEL + consumer * PIECE;
        }
        return (Br > M ? 0 : consumer * COLUMNS) + piece * PIECE;
    }
    __device__ void start(const Tile<Br, Bc>& dS, const Tile<Bc, D>& K, int consumer) {
#if D == 160 || D == 192
        start_dQ(reinterpret_cast<float(&)[32]>(values[0]), dS, 0, K, first_column(consumer, 0));
        start_dQ(reinterpret_cast<float(&)[16]>(values[32]), dS, 0, K, first_column(consumer, 2));
#else
        start_dQ(values, dS, first_query(consumer), K, first_column(consumer, 0));
#endif
        wgmma_commit();
    }
    __device__ float4 block(int piece, int n) const {
        int x = piece * PIECE / 2 + 4 * n;
        return make_float4(values[x], values[x + 1], values[x + 2], values[x + 3]);
    }
    // Where a warp's piece belongs, in the sums of the tile Q_i.
    __device__ static Piece& place(float* sums, int warp, int piece) {
        int query = first_query(warp / 4) + warp % 4 * STRIP;
        return *reinterpret_cast<Piece*>(sums + query * D + first_column(warp / 4, piece) * STRIP);
    }
    // Hopper has an atomic addition of four floats.
    __device__ void add_to(float* sums, int warp) const {
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++) {
            bool spare = D % PANEL && piece == PIECES - 1 && warp >= 4;  // it lies past column D
            for (int n = 0; n < PIECE / 8 && !spare; n++) {
                atomicAdd(&place(sums, warp, piece)[n][lane_id()], block(piece, n));
            }
        }
    }
};

// A warp stores its strip of dK or dV. The pairs go through K's tile, so that they leave as whole rows.
template <int HALF>
__device__ void store_strip(T* to, i64 stride, int rows, int columns, const float (&sums)[HALF], float factor,
                            Tile<Bc, D>& K, int warp) {
    auto& staging = reinterpret_cast<Tile<STRIP, PANEL>*>(&K)[warp];
#pragma unroll
    for (int first = 0; first < 2 * HALF; first += PANEL) {
        __syncwarp();  // all lanes have read what `staging` last held
#pragma unroll
        for (int column = 0; column < PANEL && first + column < 2 * HALF; column += STEP) {
            u32 blocks[4];
            for (int block = 0; block < 4; block++) {
                int x = (first + column) / 2 + 2 * block;
                blocks[block] = pack2<T>(factor * sums[x], factor * sums[x + 1]);
            }
            stmatrix(staging.chunk_at(0, lane_id() % 16, column / CHUNK + lane_id() / 16), blocks);
        }
        __syncwarp();  // `staging` is whole
        int chunk = lane_id() % 8;
#pragma unroll
        for (int top = 0; top < STRIP; top += 4) {
            if (int row = top + lane_id() / 8; row < rows && first + chunk * CHUNK < columns) {
                Vec<T>::load(staging.chunk_at(0, row, chunk)).store(to + row * stride + first + chunk * CHUNK);
            }
        }
    }
}
""",
    uses=[WEIGHTS],
)

ROUND_DQ = Kernel(
    r"""
// One warp per piece. A lane gathers 8 columns of two queries, which four lanes held.
extern "C" __global__ void round_dq(const Index* q_offsets, const Index* kv_start, const Index* kv_end, Problem p,
                                    const float* dq_sums, T* dq) {
    constexpr int ACROSS = D / PIECE;
    int tile = blockIdx.x / (Br / M);
    auto [s, h, i] = QueryTile::of(p, tile / p.query_tiles, tile % p.query_tiles, q_offsets, kv_start, kv_end);
    int query = i + blockIdx.x % (Br / M) * M + warp_id() / ACROSS * STRIP + lane_id() / 4;
    int column = warp_id() % ACROSS * PIECE + lane_id() % 4 * 8;
    if (query >= s.queries || column >= p.d) {
        return;
    }
    const Piece& piece = reinterpret_cast<const Piece*>(dq_sums)[global_thread_id() / WARP_SIZE];
    float scale = scale_of(p.mask);
    Vec<T> upper, lower;
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
        float4 sums = piece[lane_id() % 4][lane_id() / 4 * 4 + pair];
        upper.word[pair] = pack2<T>(scale * sums.x, scale * sums.y);
        lower.word[pair] = pack2<T>(scale * sums.z, scale * sums.w);
    }
    upper.store(dq + s.query_at(p.dq, h, query) + column);
    if (query + 8 < s.queries) {
        lower.store(dq + s.query_at(p.dq, h, query + 8) + column);
    }
}
""",
    uses=[RESULTS],
)


def why_not(g: Backward) -> str | None:
    a = g.a
    if not is_hopper(a.q.device):
        return "needs compute capability 9.0"
    if a.q.dtype not in (torch.float16, torch.bfloat16):
        return "needs 16-bit inputs"
    if a.q.numel() == 0 or a.k.numel() == 0:
        return "needs at least one query and one key"
    if a.q.shape[3] % 8 or a.v.shape[3] % 8:
        return "needs the head sizes to be multiples of 8"
    return None if all(map(fits_tma, (a.q, a.k, a.v, g.d_out))) else "needs distinct rows on 16-byte boundaries"


def sizes_of(g: Backward) -> tuple[int, int, int]:
    """D, DV and Br."""
    if reason := why_not(g):
        raise Unsupported(reason)
    DV = forward.width_for(g.a.v.shape[3], 32)
    D = max(forward.width_for(g.a.q.shape[3], 32), DV)
    return D, D if DV > 128 else DV, 128 if D == 64 else 64  # Q and dO need one width to trade slots


def maps_of(g: Backward, Br: int) -> list[TensorMap]:
    return [
        TensorMap(x, (1, 1, rows, PANEL)) for x, rows in ((g.a.q, Br), (g.a.k, Bc), (g.a.v, Bc), (g.d_out, Br))
    ]


def finish(s: Any) -> Gradients:
    """Rounds dQ. `s` is recipe 17's `Start`."""
    D, Br = s.defines["D"], s.defines["Br"]
    ROUND_DQ(s.query_blocks * Br // 64, 4 * D, (*s.arguments[:4], s.dq_sums, s.gradients[0]), **s.defines)
    return s.gradients


# ---- Rung 1: TMA and wgmma ----------------------------------------------------------------------------------
# This is recipe 17's loop with the new instructions. The block waits for each thing that it starts, so the tensor
# cores are idle during the copies, the exponentials and the atomics.

IN_ORDER = Kernel(
    r"""
struct Shared {
    Tile<Bc, D> K, V;
    Tile<Br, D> Q, dO;
    Tile<Br, Bc> dS;
    Mbarrier keys_full, queries_full;
};

// One block per tile of keys of each head.
extern "C" __global__ void __launch_bounds__(2 * WARPGROUP_SIZE)
in_order(Problem p, const float* L, const float* Delta, const __grid_constant__ TensorMap q,
         const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
         const __grid_constant__ TensorMap d_out, float* dq_sums, T* dk, T* dv) {
    extern __shared__ __align__(1024) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    int tiles = ceil_div(p.Nk, Bc);
    auto [s, h, j, rows] = KeyTile::of<Bc>(p, blockIdx.x / tiles, blockIdx.x % tiles, nullptr, nullptr, nullptr);
    int warp = uniform_warp_id();
    int key = j + warp * STRIP;
    if (threadIdx.x == 0) {
        shared.keys_full.init(2);
        shared.queries_full.init(2);
        fence_for_async_units();
        shared.K.load(k, shared.keys_full, s.b, h, j);
        shared.V.load(v, shared.keys_full, s.b, h, j);
    }
    __syncthreads();  // the barriers are set up
    shared.keys_full.wait(0);
    float dK[D / 2] = {};
    float dV[D / 2] = {};

    for (int i = p.mask.causal ? j : 0, n = 0; i < p.Nq; i += Br, n++) {
        if (threadIdx.x == 0) {
            shared.Q.load(q, shared.queries_full, s.b, h, i);
            shared.dO.load(d_out, shared.queries_full, s.b, h, i);
        }
        shared.queries_full.wait(n % 2);
        Scores S, dP;
        start_scores(S, shared.K, warp / 4, shared.Q);
        start_scores(dP, shared.V, warp / 4, shared.dO);
        wgmma_wait<0>();

        Weights P, dS;
        find_P(P, S, L + s.term_at(p, h, i), p.mask, s, i, key);
        find_dS(dS, P, S, dP, Delta + s.term_at(p, h, i));
        store_dS(shared.dS, dS, warp);
        __syncthreads();  // dS is whole

        HalfOfDq dQ;
        start_sum<D>(dV, P, shared.dO);
        start_sum<D>(dK, dS, shared.Q);
        dQ.start(shared.dS, shared.K, warp / 4);
        wgmma_wait<0>();
        wgmma_settle(dQ.values);
        wgmma_settle(dK);
        wgmma_settle(dV);
        dQ.add_to(dq_sums + s.term_at(p, h, i) * D, warp);
        __syncthreads();  // all warps are done with Q, dO and dS
    }
    store_strip(dk + s.key_at(p.dk, h, key), p.d, p.Nk - key, p.d, dK, p.mask.scale, shared.K, warp);
    store_strip(dv + s.key_at(p.dv, h, key), p.d, p.Nk - key, p.d, dV, 1.0f, shared.K, warp);
}
""",
    uses=[RESULTS],
)


def in_order(g: Backward) -> Gradients:
    (D, _, Br), (heads, N, _) = sizes_of(g), portable.forward.papers_case(g.a)
    if D > 128:
        raise Unsupported("needs d <= 128")
    s = portable.start(g, D, Br, tensor_cores=True)
    arguments = (*s.arguments[3:], *maps_of(g, Br), s.dq_sums, *s.gradients[1:])
    shared = 2 * (Bc + Br) * forward.row_bytes(D) + 2 * Br * Bc + BARRIER_BYTES
    IN_ORDER(heads * ceil_div(N, Bc), 2 * WARPGROUP_SIZE, arguments, shared, WITH_DV=True, **s.defines)
    return finish(s)


# ---- Beyond the paper: a block's job ------------------------------------------------------------------------
# A block takes a tile of keys, and visits the queries of all the heads in its group, so dK and dV need no sum
# across blocks. With few KV heads, that makes too few blocks to fill the GPU. The visits are then divided into
# parts, each part stores its sums in fp32, and `add_parts` adds them in a fixed order.
#
# The GPU starts blocks in the order of their numbers. The tiles of a head should run together, so that its Q, dO
# and dQ stay in L2. But under a causal mask the first tiles are the longest, and one that starts late would end
# alone. So the last few heads are `sorted`, with their longest jobs first:
#
#      head    0 0 0   1 1 1   2 3 4   2 3 4   2 3 4        five heads, of which three are sorted
#      tile    0 1 2   0 1 2   0 0 0   1 1 1   2 2 2

JOB = Snippet(
    r"""
struct Schedule {
    int heads, sorted;      // KV heads, of all sequences
    int first_tile, tiles;  // of each head, in this launch
    int parts;
    int first_wave;  // blocks that start together
};

struct Job : KeyTile {
    int part, steps;
    int first_head, group;
    int i, head;  // of the next step: the group's heads in turn, and then the next tile of queries
    int stride;   // from one tile of queries to the next

    __device__ Job(const Problem& p, const Schedule& schedule, const Index* q_offsets, const Index* kv_start,
                   const Index* kv_end) : KeyTile(tile_of_block(p, schedule, q_offsets, kv_start, kv_end)) {
        part = blockIdx.x % schedule.parts;
        group = p.Hq / p.Hkv;
        first_head = h * group;
        Range seeing = s.queries_seeing(j, j + Bc);
        int first = seeing.first / Br;
        int end = ceil_div(seeing.end, Br);
        u32 all_steps = seeing.first < seeing.end ? (end - first) * group : 0;
        u32 share = ceil_div(all_steps, schedule.parts);
        u32 done = min(part * share, all_steps);
        steps = min(share, all_steps - done);
        // Blocks that start together begin at the last queries, which all tiles of a head need, and so read the
        // same queries at the same time. The later blocks finish together instead, so they end there.
        bool downwards = blockIdx.x - part < schedule.first_wave;
        stride = downwards ? -Br : Br;
        i = (downwards ? end - 1 : first) * Br + int(done / group) * stride;
        head = first_head + done % group;
    }

    __device__ static KeyTile tile_of_block(const Problem& p, const Schedule& schedule, const Index* q_offsets,
                                            const Index* kv_start, const Index* kv_end) {
        u32 number = blockIdx.x / schedule.parts;
        int unsorted = schedule.heads - schedule.sorted;
        int place = number - unsorted * schedule.tiles;  // among the sorted jobs
        int index = place < 0 ? number / schedule.tiles : unsorted + u32(place) % schedule.sorted;
        int tile = place < 0 ? number % schedule.tiles : u32(place) / schedule.sorted;
        return KeyTile::of<Bc>(p, index, schedule.first_tile + tile, q_offsets, kv_start, kv_end);
    }

    __device__ void advance() {
        if (++head == first_head + group) {
            head = first_head;
            i += stride;
        }
    }
};

// A part's strip of dK or dV, in fp32.
template <int HALF>
__device__ void store_strip(float* to, i64 stride, int rows, int columns, const float (&sums)[HALF], float factor,
                            Tile<Bc, D>&, int) {
#pragma unroll
    for (int x = 0; x < HALF; x += 2) {
        if (int row = lane_id() / 4 + 8 * half_of(x); row < rows && x / 4 * 8 < columns) {
            float2 pair = make_float2(factor * sums[x], factor * sums[x + 1]);
            *reinterpret_cast<float2*>(to + row * stride + column_of(x)) = pair;
        }
    }
}
""",
    uses=[RESULTS],
)

ADD_PARTS = Kernel(r"""
// One thread per four elements of dK (blockIdx.y = 0) or of dV.
extern "C" __global__ void add_parts(const float* dk_parts, const float* dv_parts, T* dk, T* dv, i64 dk_size,
                                     i64 dv_size, int parts) {
    i64 size = blockIdx.y ? dv_size : dk_size;
    i64 at = 4 * global_thread_id();
    if (at >= size) {
        return;
    }
    float sum[4] = {};
    for (int part = 0; part < parts; part++) {
        Vec<float> terms = Vec<float>::load((blockIdx.y ? dv_parts : dk_parts) + part * size + at);
        for (int e = 0; e < 4; e++) {
            sum[e] += terms[e];
        }
    }
    uint2 rounded = make_uint2(pack2<T>(sum[0], sum[1]), pack2<T>(sum[2], sum[3]));
    *reinterpret_cast<uint2*>((blockIdx.y ? dv : dk) + at) = rounded;
}
""")

# ---- Rungs 2 to 4: producers and consumers ------------------------------------------------------------------
# Rung 2. Two producer warps keep rings of Q and dO full, as in recipe 11. The consumers no longer meet at a
# barrier of the whole block. dS has a ring too, so each waits only for what it needs, and as late as it can.
#
# Rung 3 (DELAYED). dQ needs the dS of both consumers, which holds them in step, so they leave the tensor cores
# idle at the same times. Compute the dQ of the step BEFORE instead. Its dS has long been whole, and the consumers
# may now drift apart. That dQ can also go ahead of dV and dK (DQ_FIRST), so that its atomics are issued while
# those two run, and so is the pooling of the new dS (POOL_LAST). Strict turns, as in recipe 11, gain nothing here.
#
#      tensor cores   | S, dP of 0 | dQ, dV, dK of 1 | dQ, dV, dK of 0 | S, dP of 1 | S, dP of 0 |
#      consumer 0            | P, dS        |              | atomics |
#      consumer 1                       | atomics |                            | P, dS        |
#
# Rung 4 is the same kernel, with the `Schedule` above put to use: parts, sorted heads, and a first wave that goes
# downwards. It matters under a causal mask, and when there are few KV heads.
#
# As in recipe 17, heads wider than 128 take one launch WITH_DV, and another WITH_DK that includes dQ. The
# widest leave the second only one slot for Q and one for dO. Q is needed first and freed last, so the two are
# TRADING slots: the next Q replaces this dO, which is freed early, and the next dO replaces this Q.

FEEDS = Snippet(
    r"""
// The barriers of a ring, as in recipe 11. Step n uses slot n % SLOTS, in lap n / SLOTS.
template <int SLOTS>
struct Ring {
    Mbarrier full[SLOTS], empty[SLOTS];

    __device__ void init(int writers) {
        for (int slot = 0; slot < SLOTS; slot++) {
            full[slot].init(writers);
            empty[slot].init(2 * WARPGROUP_SIZE);  // every consumer thread, since each reads L and Delta itself
        }
    }
    __device__ Mbarrier& claim(u32 n) {
        empty[n % SLOTS].wait((n / SLOTS % 2) ^ 1);
        return full[n % SLOTS];
    }
    __device__ void await(u32 n) {
        full[n % SLOTS].wait(n / SLOTS % 2);
    }
    __device__ void release(u32 n) {
        empty[n % SLOTS].arrive();
    }
};

constexpr int SLOTS = TRADING ? 1 : 2;

// One producer warp brings K, and then the tiles of Q with their L. The other brings V, and then dO with Delta.
struct alignas(16) Feed : Ring<SLOTS> {
    float terms[SLOTS][Br];
    Mbarrier keys_full;
    Mbarrier landed;  // a tile is here, but not yet wiped

    __device__ void init() {
        Ring<SLOTS>::init(2);
        keys_full.init(1);
        landed.init(1);
    }

    // Loads the tile that starts at row `top` of a tensor with `rows` rows. TMA gives zeros past its end, but
    // knows nothing of masks. Rows that are not `valid` may hold anything, and 0 * NaN is NaN, so they are wiped.
    template <int ROWS, int WIDTH>
    __device__ void fetch(Tile<ROWS, WIDTH>& tile, Mbarrier& full, const TensorMap& map, int b, int h, int top,
                          int rows, Range valid, int& wiped) {
        bool clean = valid.first <= top && min(top + ROWS, rows) <= valid.end;
        if (elect_one()) {
            tile.load(map, clean ? full : landed, PACKED ? 0 : b, h, top);
        }
        if (!clean) {
            landed.wait(wiped++ % 2);
#pragma unroll 1
            for (int row = lane_id() / 8; row < ROWS; row += 4) {
                for (int panel = 0; panel * PANEL < WIDTH && !valid.holds(top + row); panel++) {
                    Vec<T>{}.store(tile.chunk_at(panel, row, lane_id() % 8));
                }
            }
            fence_for_async_units();
            __syncwarp();  // every lane's zeros are written
            if (lane_id() == 0) {
                full.arrive();
            }
        }
        __syncwarp();  // no lane falls a lap behind the one that gives the orders
    }

    // Step n goes to the tile Q[(n + first) % 2].
    template <int WIDTH>
    __device__ void produce(Tile<Bc, WIDTH>* K, const TensorMap& k, Tile<Br, WIDTH>* Q, int first,
                            const TensorMap& q, const float* L, Job job, const Problem& p) {
        const Sequence& s = job.s;
        int wiped = 0;
        if (K && job.steps > 0) {
            Range seen = s.keys_seen(0, s.queries);
            Range valid = {s.key_row + seen.first, s.key_row + seen.end};
            fetch(*K, keys_full, k, s.b, job.h, s.key_row + job.j, p.Nk, valid, wiped);
        }
        Range seeing = s.queries_seeing(0, s.keys);
        Range valid = {s.query_row + seeing.first, s.query_row + seeing.end};
#pragma unroll 1
        for (u32 n = 0; n < job.steps; n++, job.advance()) {
            Mbarrier& full = claim(n);
            if (elect_one()) {
                full.arrive_expecting(sizeof(terms[0]));
                asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                             " [%0], [%1], %2, [%3];"
                             ::"r"(shared_address(terms[n % SLOTS])), "l"(L + s.term_at(p, job.head, job.i)),
                               "n"(4 * Br), "r"(shared_address(&full)) : "memory");
            }
            fetch(Q[(n + first) % 2], full, q, s.b, job.head, s.query_row + job.i, p.Nq, valid, wiped);
        }
    }
};

struct Shared {
    Tile<Bc, D> K;
#if TRADING
    union {
        Tile<Br, D> Q[2], dO[2];
    };
#else
    Tile<Br, D> Q[2];
    Tile<Br, DV> dO[2];
#endif
#if WITH_DK
    Tile<Bc, DV> V;
    Tile<Br, Bc> dS[2];
#endif
    Feed Q_feed, dO_feed;
    Ring<2> dS_ring;
};
""",
    uses=[JOB],
)

CONSUMER = Snippet(
    r"""
struct Consumer {
    Shared& shared;
    const Problem& p;
    int warp;  // 0 to 3 in consumer 0, and 4 to 7 in consumer 1

    // The first half of step n: from Q_i and dO_i to P and dS.
    __device__ __forceinline__ void weigh(Weights& P, Weights& dS, u32 n, const Job& job) const {
        Scores S, dP;
        shared.Q_feed.await(n);
        start_scores(S, shared.K, warp / 4, shared.Q[n % 2]);
        shared.dO_feed.await(n);
#if WITH_DK
        start_scores(dP, shared.V, warp / 4, shared.dO[(n + 1) % 2]);
#endif
        wgmma_wait<WITH_DK>();  // for S alone
        find_P(P, S, shared.Q_feed.terms[n % SLOTS], p.mask, job.s, job.i, job.j + warp * STRIP);
#if WITH_DK
        wgmma_wait<0>();
        find_dS(dS, P, S, dP, shared.dO_feed.terms[n % SLOTS]);
#endif
#if !(WITH_DK && WITH_DV)
        fence_for_async_units();  // or the next copy may overtake the loads of L or Delta
        (WITH_DK && !TRADING ? shared.dO_feed : shared.Q_feed).release(n);  // the tile that no sum needs
#endif
    }

    __device__ void start_sums(float (&dK)[D / 2], float (&dV)[DV / 2], Weights& P, Weights& dS, u32 n) const {
#if WITH_DV
        start_sum<DV>(dV, P, shared.dO[(n + 1) % 2]);
#endif
#if WITH_DK
        start_sum<D>(dK, dS, shared.Q[n % 2]);
#endif
        wgmma_commit();
    }
    // Once they are done.
    __device__ void finish_sums(float (&dK)[D / 2], float (&dV)[DV / 2], u32 n) const {
#if WITH_DK
        wgmma_settle(dK);
        (TRADING ? shared.dO_feed : shared.Q_feed).release(n);  // the tile of Q
#endif
#if WITH_DV
        wgmma_settle(dV);
        shared.dO_feed.release(n);
#endif
    }

#if WITH_DK
    __device__ void pool(const Weights& dS, u32 n) const {
        Mbarrier& full = shared.dS_ring.claim(n);
        store_dS(shared.dS[n % 2], dS, warp);
        __syncwarp();  // this warp's dS is written
        if (lane_id() == 0) {
            full.arrive();
        }
    }

    // Starts dQ for the dS that was pooled n-th.
    __device__ void start_queries(HalfOfDq& dQ, u32 n) const {
        shared.dS_ring.await(n);
        dQ.start(shared.dS[n % 2], shared.K, warp / 4);
    }
    // Once it is done.
    __device__ void finish_queries(HalfOfDq& dQ, float* sums, u32 n) const {
        wgmma_settle(dQ.values);
        shared.dS_ring.release(n);
        dQ.add_to(sums, warp);
    }
#endif

    __device__ __forceinline__ void run(float (&dK)[D / 2], float (&dV)[DV / 2], float* dq_sums, Job job) const {
        auto sums_of_step = [&] { return dq_sums + job.s.term_at(p, job.head, job.i) * D; };
#if DELAYED
        pool({}, 0);  // the step before the first has a dS of zeros, so its dQ may be added anywhere
        float* sums = sums_of_step();
#endif
        for (u32 n = 0; n < job.steps; n++, job.advance()) {
            Weights P, dS;
            weigh(P, dS, n, job);
#if WITH_DK
            HalfOfDq dQ;
#if !POOL_LAST
            pool(dS, n + DELAYED);
#endif
#if !DELAYED
            float* sums = sums_of_step();
#endif
#if DQ_FIRST
            start_queries(dQ, n);
            start_sums(dK, dV, P, dS, n);
#if POOL_LAST
            pool(dS, n + 1);
#endif
            wgmma_wait<1>();
            finish_queries(dQ, sums, n);
            wgmma_wait<0>();
            finish_sums(dK, dV, n);
#else
            start_sums(dK, dV, P, dS, n);
            start_queries(dQ, n);
            wgmma_wait<1>();
            finish_sums(dK, dV, n);
            wgmma_wait<0>();
            finish_queries(dQ, sums, n);
#endif
#if DELAYED
            sums = sums_of_step();
#endif
#else
            start_sums(dK, dV, P, dS, n);
            wgmma_wait<0>();
            finish_sums(dK, dV, n);
#endif
        }
#if DELAYED
        HalfOfDq dQ;
        start_queries(dQ, job.steps);
        wgmma_wait<0>();
        finish_queries(dQ, sums, job.steps);
#endif
    }
};
""",
    uses=[FEEDS],
)

SPECIALISED = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(3 * WARPGROUP_SIZE, 1)
specialised(const Index* q_offsets, const Index* kv_start, const Index* kv_end, Problem p, const float* L,
            const float* Delta, const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
            const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap d_out, float* dq_sums, OUT* dk,
            OUT* dv, i64 dk_size, i64 dv_size, Schedule schedule) {
    extern __shared__ __align__(1024) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    if (threadIdx.x == 0) {
        shared.Q_feed.init();
        shared.dO_feed.init();
        shared.dS_ring.init(8);
        fence_for_async_units();
    }
    __syncthreads();  // the barriers are set up

    if (warpgroup_id() == 0) {
        Job job(p, schedule, q_offsets, kv_start, kv_end);
        shrink_registers<24>();
        if (int warp = uniform_warp_id(); warp == 0) {
            shared.Q_feed.produce(&shared.K, k, shared.Q, 0, q, L, job, p);
        } else if (warp == 1) {
#if WITH_DK
            shared.dO_feed.produce(&shared.V, v, shared.dO, 1, d_out, Delta, job, p);
#else
            shared.dO_feed.produce<DV>(nullptr, v, shared.dO, 1, d_out, Delta, job, p);
#endif
        }
    } else {
        grow_registers<240>();
        Job job(p, schedule, q_offsets, kv_start, kv_end);
        int warp = uniform_warp_id() - 4;
        Consumer consumer = {shared, p, warp};
        float dK[D / 2] = {};
        float dV[DV / 2] = {};
        if (job.steps > 0) {
            shared.Q_feed.keys_full.wait(0);
#if WITH_DK
            shared.dO_feed.keys_full.wait(0);
#endif
            consumer.run(dK, dV, dq_sums, job);
        }

        named_barrier_sync(1, 2 * WARPGROUP_SIZE);  // both consumers are done with K
        int key = job.j + warp * STRIP;
        int rows = job.rows - warp * STRIP;
#if WITH_DK
        dk += job.part * dk_size + job.s.key_at(p.dk, job.h, key);
        store_strip(dk, p.dk.row, rows, p.d, dK, scale_of(p.mask), shared.K, warp);
#endif
#if WITH_DV
        dv += job.part * dv_size + job.s.key_at(p.dv, job.h, key);
        store_strip(dv, p.dv.row, rows, p.value_size, dV, 1.0f, shared.K, warp);
#endif
    }
}
""",
    uses=[CONSUMER],
)

# ---- The recipe's function: the last rung, with slots and a schedule that fit the shape ---------------------

BLOCK_COST, PART_COST = 3, 5  # counted in steps: starting and ending a block, and the fp32 sums of a part
MOST_PARTS = 16
SORTED_WAVES = 2  # of blocks


def layout_for(D: int, DV: int, Br: int, with_dk: bool, limit: int) -> dict[str, Any]:
    """Q and dO have two slots each if those fit. If not, they trade two between them."""
    key, value = forward.row_bytes(D), forward.row_bytes(DV)
    resident = Bc * (key + with_dk * (value + 2 * 2 * Br)) + BARRIER_BYTES  # K, V and two slots of dS
    step = Br * (key + value + 8)  # Q, dO, L and Delta
    trading = resident + 2 * step > limit
    return {"TRADING": trading, "shared": resident + (1 if trading else 2) * step}


@lru_cache(maxsize=4096)
def parts_for(tiles: int, steps: int, triangle: bool, sms: int) -> int:
    """The number of parts that should be the fastest, for that many tiles of keys. The longest has `steps`."""

    def time(parts: int) -> float:
        longest, overhead = ceil_div(steps, parts), BLOCK_COST + PART_COST * (parts > 1)
        if triangle:  # long and short jobs even out
            return max(longest + overhead, tiles * parts / sms * (longest / 2 + overhead))
        return ceil_div(tiles * parts, sms) * (longest + overhead)

    return min(range(1, MOST_PARTS + 1), key=time)


def schedule_for(heads: int, first: int, tiles: int, parts: int, triangle: bool, sms: int) -> tuple[int, ...]:
    """The `Schedule` struct. With sms = 0, all blocks go in the plain order."""
    last_heads = round(SORTED_WAVES * sms / (tiles * parts)) if triangle else 1
    return heads, min(max(last_heads, 1), heads), first, tiles, parts, sms


def specialised(g: Backward, delayed: bool = True, scheduled: bool = True) -> Gradients:
    (D, DV, Br), a, card = sizes_of(g), g.a, card_of(g.out.device)
    (B, Hq, Nq, _), (_, Hkv, Nk, _) = a.q.shape, a.k.shape
    queries = ceil_div(B * Nq, max(a.sequences, 1))  # of an average sequence
    triangle = a.mask.causal and Nk < 2 * Nq and a.mask.most_keys(queries) == queries
    steps = ceil_div(a.mask.most_keys(queries, Bc), Br) * (Hq // Hkv)
    heads, tiles = B * Hkv, portable.tiles_of(a, Nk, Bc)
    sms = card.sm_count if scheduled else 0
    parts = parts_for(heads * ceil_div(Nk, Bc), steps, triangle, sms) if scheduled else 1

    s = portable.start(g, D, Br, tensor_cores=True)
    dk, dv = outputs = s.gradients[1:3]
    if parts > 1:
        outputs = tuple(empty((parts, x.numel()), torch.float32, x.device) for x in outputs)
    arguments = (*s.arguments, *maps_of(g, Br), s.dq_sums, *outputs, dk.numel(), dv.numel())
    for first, count, sums in portable.launches(D, tiles):
        schedule = schedule_for(heads, first, count, parts, triangle, sms)
        layout, late = layout_for(D, DV, Br, sums["WITH_DK"], card.shared_limit), delayed and sums["WITH_DK"]
        order = {
            "DELAYED": late,
            "DQ_FIRST": late and not layout["TRADING"],  # a traded slot must be freed early
            "POOL_LAST": late and sums["WITH_DV"] and Br == 64,  # with more queries, registers would spill
        }
        defines: dict[str, Any] = s.defines | sums | layout | order | {"DV": DV, "OUT": outputs[0].dtype}
        SPECIALISED(heads * count * parts, 3 * WARPGROUP_SIZE, (*arguments, schedule), **defines)
    if parts > 1:
        grid = ceil_div(max(dk.numel(), dv.numel()), 4 * 256), 2
        ADD_PARTS(grid, 256, (*outputs, dk, dv, dk.numel(), dv.numel(), parts), T=dk.dtype)
    return finish(s)


def pays(g: Backward) -> bool:
    """Whether to call `specialised`. Recipe 17 wins if narrow heads have at most half a tile of keys."""
    tiny = g.a.k.shape[2] <= Bc // 2 and g.a.k.shape[3] <= 64
    return not tiny and why_not(g) is None


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def flash_4_both(g: Backward) -> Callable[[], Gradients]:
    if not g.a.mask.is_plain:
        raise Unsupported("is timed without windows, caps or sinks")

    def call() -> Gradients:
        q, k, v = (x.detach().requires_grad_() for x in g.a[:3])
        with torch.enable_grad():
            out = outside.flash_4(q, k, v, g.a.mask.causal)
        return torch.autograd.grad(out, (q, k, v), g.d_out)

    return call


LADDER = Ladder(
    name="backward",
    inputs=portable.inputs,
    verifier=portable.verifier,
    work=portable.LADDER.work,
    rungs=[
        Rung("wgmma", "TMA and wgmma, one thing at a time", in_order),
        Rung("producers", "producers and consumers", partial(specialised, delayed=False, scheduled=False)),
        Rung("delayed", "dQ comes one step late", partial(specialised, scheduled=False)),
        Rung("scheduled", "long jobs first; parts if too few", specialised),
    ],
    peers=[
        Peer("recipe 17", lambda g: partial(portable.best_rung(g), g), same_result=False),
        *portable.LADDER.peers,
    ],
    checks=[
        Case(torch.float16, B=1, H=1, N=200, d=40, causal=True),
        Case(torch.bfloat16, B=2, H=2, N=70, d=128, causal=True, Hkv=1, Nk=150, padded=True),
    ],
    counted=[Case(torch.bfloat16, B=1, H=1, N=256, d=128)],
    timed=[
        Case(torch.bfloat16, B=2, H=16, N=2048, d=d, causal=causal) for d, causal in ((64, False), (128, True))
    ],
    full=portable.LADDER.full,
)
both_passes = partial(portable.forward_and_backward, rung=specialised)
BOTH_PASSES = replace(
    portable.BOTH_PASSES,
    rungs=[Rung("library", "the best forward rung, then rung 4", both_passes)],
    peers=[
        *portable.BOTH_PASSES.peers,
        *([Peer("FlashAttention-4", flash_4_both, compiled=True)] if find_spec("flash_attn") else []),
    ],
)
RECIPE = Recipe([LADDER, BOTH_PASSES])

if __name__ == "__main__":
    main(RECIPE)
