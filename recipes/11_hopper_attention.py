"""11 Hopper attention: keep the tensor cores multiplying while the softmax runs beside them.

Problem   O = softmax(scale * Q K^T) V, as in recipe 01, on an H100, in fp16 or bf16. Rungs 1 to 5 take the
          paper's case. Rung 6, which the library calls, also takes grouped heads and padded sequences.
Cost      A score takes 4 d FLOPs and one exponential. In one cycle an SM does 4096 FLOPs with wgmma, but only 16
          exponentials. So the exponentials take half as long as both products at d = 128, and just as long at
          d = 64. A kernel that does one after the other leaves the tensor cores idle for at least that time.
Idea      Put recipe 01's running softmax on recipe 10's ring. The softmax of a tile of keys needs nothing from the
          product with the previous tile's values, nor from other queries, so run it during those products.

              producer, one warp                  consumers, a warpgroup for each 64 queries
              for each tile Q_i of this block:    for each tile K_j of keys:
                  order Q_i                           wait for my turn
                  for each tile of keys:              start S = Q_i K_j^T, then O += P V_j-1
                      order K_j and V_j               pass the turn on
                                                      wait for S;  update m and l;  S = exp(S - m)
                                                      wait for O;  rescale it if m moved;  P = S

Paper     [1] Shah, Bikshandi, Zhang, Thakkar, Ramani, Dao 2024, FlashAttention-3, sections 3.1 and 3.2,
              Algorithms 1 and 2   https://arxiv.org/abs/2407.08608
          [2] FlashAttention-4, whose conditional rescaling is rung 5   https://github.com/Dao-AILab/flash-attention

              symbol          variable            memory
              Q_i, K_j, V_j   shared.Q, .K, .V    shared memory, two slots for each
              S_next, P_cur   S, P                the consumers' registers: S in fp32, P in 16 bits
              m, l, O_i       m, l, O             the consumers' registers

Borrows   From recipe 01: the reference, the benchmark's inputs and peers, and its best rung as a yardstick.
Limits    It needs compute capability 9.0, a head size that is a multiple of 8 up to 128, rows on 16-byte
          boundaries and a positive scale. Jobs are dealt out by shape, whatever kv_end makes of their cost.
          Recipe 23 adds wider heads, windows, pages, and splits for few queries. [1] also has FP8 and clusters.
Try       1. In `Job::has_padding`, return false, and run with --check: the NaNs beyond kv_end reach the output.
          2. In `Turns::begin`, delete the pass, and run with --simulate: it reports a deadlock. A GPU would hang.
          3. In `finish_values`, release the slot before the wait. A GPU is then wrong only now and then, if ever.
             From rung 4 on, --simulate says that a copy overwrites what a wgmma may still be reading.
"""

from functools import lru_cache, partial
from typing import Any

from kernel_cookbook import book
from kernel_cookbook.bench import Case, Ladder, Peer, Recipe, Rung, Unsupported, close_to, main
from kernel_cookbook.bench.lengths import against_length
from kernel_cookbook.inputs import ceil_div
from kernel_cookbook.inputs.attention import Attention
from kernel_cookbook.kernel import HOPPER, Kernel, Snippet, TensorMap, card_of, fits_tma, is_hopper
from kernel_cookbook.kernel.attention import MASK

import torch
from torch import Tensor

MAX_D = 128
PANEL = 64  # columns in a box of TMA: 128 bytes
STRIP = 16  # queries of a warp
Br = 64  # queries of a warpgroup
Bc = 128  # keys of a tile
WARPGROUP_SIZE = 128
BARRIER_BYTES = 1024  # what follows the tiles in shared memory

portable = book.flash_attention

# ---- Reference: the formula in float64, one head at a time --------------------------------------------------

reference = portable.reference

# ---- What all rungs share: tiles, and the two products ------------------------------------------------------
#
# A TensorMap holds all four sizes and strides, so any view with dense rows is read where it lies. TMA gives zeros
# outside the tensor, which pads N and d to the tile. D and DV are the sizes of keys and values, rounded up to 16.
# A tile lies in panels of 64 columns, swizzled as in recipe 10, and the products skip the spare end of the last.
# wgmma's steps of 16 cross K and V differently:
#
#      S = Q K^T sums over the columns of K              O += P V sums over the rows of V
#
#                  panel 0       panel 1                                panel 0       panel 1
#      key 0     | 0| 1| 2| 3| | 4| 5| 6| 7|             keys  0-15   [   step 0  ] [   step 0  ]
#       ...      |  |  |  |  | |  |  |  |  |             keys 16-31   [   step 1  ] [   step 1  ]
#      key Bc-1  |  |  |  |  | |  |  |  |  |              ...
#
# P never leaves the registers. A warp has a strip of 16 queries, and a lane has a share of two of them:
#
#      S, as wgmma leaves it                             P, as the next wgmma wants it
#                     keys 0-7       keys 8-15
#      rows 0-7    [ S[0] S[1] ]  [ S[4] S[5] ]  ...     [ P[0][0] ]  [ P[0][2] ]  ...     The same lanes: P is
#      rows 8-15   [ S[2] S[3] ]  [ S[6] S[7] ]          [ P[0][1] ]  [ P[0][3] ]          S, packed in pairs.

TILES: Snippet = Snippet(
    r"""
constexpr int Br = 64;  // rows of a wgmma
constexpr int STRIP = Br / 4;
constexpr int STEP = 16;
constexpr int CHUNK = 8;  // elements in 16 bytes
constexpr int ROW_BYTES = 128;
constexpr int PANEL = ROW_BYTES / sizeof(T);

template <int ROWS, int WIDTH = D>
struct alignas(1024) Tile {  // the swizzle repeats every 8 rows, counted from such a boundary
    T panels[ceil_div(WIDTH, PANEL)][ROWS * PANEL];

    // The address that this lane gives ldmatrix or stmatrix for the 16 x 16 square at (row, column).
    __device__ T* square_at(int row, int column) {
        int chunk = column % PANEL / CHUNK + lane_id() / 16;
        return panels[column / PANEL] + (row + lane_id() % 16) * PANEL + (chunk ^ (lane_id() % 8)) * CHUNK;
    }

    // A warp orders the rows from `row` on. That counts as one arrival on `done`.
    __device__ void load(const TensorMap& map, Mbarrier& done, int b, int h, int row) {
        if (elect_one()) {
            done.arrive_expecting(sizeof(panels));
            for (int column = 0; column < WIDTH; column += PANEL) {
                tma_load(panels[column / PANEL], map, done, column, row, h, b);
            }
        }
    }

    // A warp overwrites the rows from `first` up to `end`, by default with zeros.
    __device__ void fill_rows(int first, int end, u32 bits = 0) {
#pragma unroll 1
        for (int at = first * PANEL + lane_id() * CHUNK; at < end * PANEL; at += WARP_SIZE * CHUNK) {
            for (T* panel : panels) {
                Vec<T>{{bits, bits, bits, bits}}.store(panel + at);
            }
        }
        fence_for_async_units();
    }
};

using Scores = float[Bc / 2];
using Outputs = float[DV / 2];
using Weights = u32[Bc / STEP][4];

// Which of this lane's two rows holds value x of S or O, and in which column, counted from the lane's first.
__device__ constexpr int row_of(int x) {
    return x / 2 % 2;
}

__device__ constexpr int column_of(int x) {
    return x / 4 * 8 + x % 2;
}

// The descriptor of a step of Q or K: 32 bytes further along a panel's rows, and after four steps the next panel.
template <int ROWS>
__device__ u64 step_at(u64 tile, int column) {
    return wgmma_advance(tile, column / PANEL * ROWS * ROW_BYTES + column % PANEL * sizeof(T));
}

// Starts S = Q_i K_j^T, with the tile K[slot]. Q stays in shared memory. From registers it would be a little
// faster, but CUDA 13.0's assembler can give P the registers of a Q that the next tile still needs.
template <int Q_ROWS = Br>
__device__ void start_scores(Scores& S, u64 Q_i, const Tile<Bc>* K, u32 slot) {
    u64 K_j = wgmma_advance(wgmma_descriptor(K), slot * sizeof(*K));
    wgmma_fence();
#pragma unroll
    for (int column = 0; column < D; column += STEP) {
        wgmma<T>(S, step_at<Q_ROWS>(Q_i, column), step_at<Bc>(K_j, column), column > 0);
    }
    wgmma_commit();
}

// Starts O += P V, with the tile V[slot]. The first tile replaces O, so O needs no zeroing.
__device__ void start_values(Outputs& O, const Weights& P, const Tile<Bc, DV>* V, u32 slot, bool first) {
    u64 V_j = wgmma_advance(wgmma_descriptor(V, Bc * ROW_BYTES), slot * sizeof(*V));
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < Bc; key += STEP) {
        wgmma<T, true>(O, P[key / STEP], wgmma_advance(V_j, key * ROW_BYTES), key > 0 || !first);
    }
    wgmma_commit();
}

__device__ void round_weights(Weights& P, const Scores& S) {
#pragma unroll
    for (int x = 0; x < Bc / 2; x += 8) {
        for (int block = 0; block < 4; block++) {
            P[x / 8][block] = pack2<T>(S[x + 2 * block], S[x + 2 * block + 1]);
        }
        wgmma_settle(P[x / 8]);
    }
}
""",
    uses=[HOPPER, MASK],
)

# ---- What all rungs share: the mask, the softmax and the output ---------------------------------------------

SOFTMAX: Snippet = Snippet(
    r"""
// A warp's queries, from `first` on, and the mask that they are under (common/cuda/mask.cuh).
struct Strip {
    Band band;
    int first;

    // Hides what they must not see of the tile that starts at key j.
    __device__ void adjust(Scores& S, int j) const {
        if (j + Bc > band.end_key(first)) {  // only in the last tiles
            int visible[2];
            for (int r = 0; r < 2; r++) {
                visible[r] = band.end_key(first + lane_id() / 4 + 8 * r) - j - lane_id() % 4 * 2;
            }
#pragma unroll
            for (int x = 0; x < Bc / 2; x++) {
                S[x] = column_of(x) < visible[row_of(x)] ? S[x] : -INFINITY;
            }
        }
    }
};

// The running softmax of this lane's two rows. S and m are not yet scaled, because the scale joins the change to
// base 2. Four lanes share a row. Each keeps its own part of l, and the parts meet at the end.
struct Softmax {
    float m[2] = {-INFINITY, -INFINITY};
    float l[2] = {};
    float alpha[2];      // what O must be multiplied by ...
    bool moved = true;   // ... if the last step moved m
    bool spare[2] = {};  // rows that will not be stored

    // Turns S into P, in place.
    __device__ __forceinline__ void step(Scores& S, float scale_log2) {
        float shift[2] = {m[0] * scale_log2, m[1] * scale_log2};
#if LAZY
        moved = __any_sync(ALL_LANES, !fits(S, shift, scale_log2));
#endif
        if (moved) {
            subtract_maxima(S, scale_log2);
            shift[0] = shift[1] = 0.0f;
        }
#pragma unroll
        for (int x = 0; x < Bc / 2; x++) {
            S[x] = fast_exp2(S[x] * scale_log2 - shift[row_of(x)]);
            l[row_of(x)] += S[x];
        }
    }

    // Raises m to the rows' maxima and subtracts it from S before any scaling, which is exact however large S is.
    __device__ __forceinline__ void subtract_maxima(Scores& S, float scale_log2) {
        float top[4] = {m[0], m[0], m[1], m[1]};  // four chains, which need not wait for each other
#pragma unroll
        for (int x = 0; x < Bc / 2; x++) {
            top[x % 4] = max(top[x % 4], S[x]);
        }
        for (int r = 0; r < 2; r++) {
            float m_new = warp_max<4>(max(top[2 * r], top[2 * r + 1]));
            alpha[r] = fast_exp2((m[r] - shift_for(m_new)) * scale_log2);
            l[r] *= alpha[r];
            m[r] = m_new;
        }
#pragma unroll
        for (int x = 0; x < Bc / 2; x++) {
            S[x] -= shift_for(m[row_of(x)]);
        }
    }
#if LAZY

    // Whether the old m will do for this lane's scores, as it will if none passes it by HEADROOM. To halve the
    // work, the maxima are taken on the scores' bits: positive floats are ordered as their bits are, and Hopper
    // has a maximum of THREE integers. Negative scores count as 0, which errs on the safe side.
    __device__ __forceinline__ bool fits(const Scores& S, const float (&shift)[2], float scale_log2) const {
        constexpr float HEADROOM = 8.0f;   // P stays below 2^8, far inside fp16's range
        constexpr float MODEST = 1024.0f;  // up to here, the rounding of scale * m is too small to show in P
        int top[4] = {};                   // two chains for each row: top[r] and top[r + 2]
#pragma unroll
        for (int x = 0; x < Bc / 2; x += 2) {
            top[x / 2 % 4] = __vimax3_s32(top[x / 2 % 4], __float_as_int(S[x]), __float_as_int(S[x + 1]));
        }
        bool both = true;
        for (int r = 0; r < 2; r++) {
            float excess = __int_as_float(max(top[r], top[r + 2])) * scale_log2 - shift[r];
            both &= spare[r] | (excess <= HEADROOM) & (fabsf(shift[r]) <= MODEST);
        }
        return both;
    }
#endif

    __device__ void rescale(Outputs& O) const {
        if (moved) {
#pragma unroll
            for (int x = 0; x < DV / 2; x++) {
                O[x] *= alpha[row_of(x)];
            }
        }
    }
};
""",
    uses=[TILES],
)

ENDING: Snippet = Snippet(
    r"""
// All that it takes to store the strip of O that starts at query i, once its last product is done.
struct Ending {
    int b, h, i;
    float inverse[2];  // 1 / l, or 0 for a row that saw no key

    __device__ static Ending of(const Softmax& softmax, int b, int h, int i) {
        Ending ending = {b, h, i};
        for (int r = 0; r < 2; r++) {
            float l = warp_sum<4>(softmax.l[r]);
            ending.inverse[r] = l == 0.0f ? 0.0f : __fdividef(1.0f, l);
        }
        return ending;
    }

    // O / l goes to shared memory, and TMA stores it in the background, dropping what lies past N or d.
    __device__ void store(const Outputs& O, Tile<STRIP, DV>& staging, const TensorMap& out) const {
        tma_store_wait<0>();
        __syncwarp();  // TMA has read what `staging` last held
#pragma unroll
        for (int column = 0; column < ceil_div(DV, PANEL) * PANEL; column += STEP) {
            u32 blocks[4] = {};
            for (int block = 0; block < 4 && column < DV; block++) {
                int x = column / 2 + 2 * block;
                blocks[block] = pack2<T>(O[x] * inverse[row_of(x)], O[x + 1] * inverse[row_of(x)]);
            }
            stmatrix(staging.square_at(0, column), blocks);
        }
        fence_for_async_units();
        __syncwarp();  // `staging` is whole
        if (i >= 0 && elect_one()) {
            for (int column = 0; column < DV; column += PANEL) {
                tma_store(out, staging.panels[column / PANEL], column, i, h, b);
            }
            tma_store_commit();
        }
        __syncwarp();  // the lanes go on together, as wgmma needs
    }
};
""",
    uses=[SOFTMAX],
)


def why_not_wgmma(a: Attention) -> str | None:
    if not is_hopper(a.q.device):
        return "needs compute capability 9.0"
    if a.q.dtype not in (torch.float16, torch.bfloat16):
        return "needs 16-bit inputs"
    if a.q.numel() == 0 or a.k.numel() == 0:
        return "needs at least one query and one key"
    if a.q.shape[3] % 8 or a.v.shape[3] % 8:
        return "needs the head size to be a multiple of 8"
    if not all(map(fits_tma, (a.q, a.k, a.v))):
        return "needs distinct rows that start on 16-byte boundaries"
    return "needs a positive scale, to take the maximum before scaling" if a.scale < 1e-30 else None


def why_not(a: Attention) -> str | None:
    if not a.v.shape[3] == a.q.shape[3] <= MAX_D:
        return f"needs one head size, up to {MAX_D}"
    return why_not_wgmma(a) if a.mask.is_plain and a.q_offsets is None else "takes dense, plain masks only"


def width_for(d: int, multiple: int = 16) -> int:
    """D or DV. Below one panel, the exponentials leave nothing to gain."""
    return max(PANEL, multiple * ceil_div(d, multiple))


def row_bytes(width: int) -> int:
    """Of a tile, in all its panels."""
    return 2 * PANEL * ceil_div(width, PANEL)


def prepare(a: Attention) -> tuple[Tensor, list[TensorMap], dict[str, Any]]:
    """The output, the maps of q, k, v and the output, and the defines that every rung needs."""
    if reason := why_not(a):
        raise Unsupported(reason)
    out, D = portable.empty_output(a), width_for(a.q.shape[3])
    maps = [TensorMap(x, (1, 1, rows, PANEL)) for x, rows in ((a.q, Br), (a.k, Bc), (a.v, Bc), (out, STRIP))]
    return out, maps, {"T": out.dtype, "D": D, "DV": D, "Bc": Bc}


def launch_papers_case(kernel: Kernel, a: Attention, producers: int, consumers: int, **defines: Any) -> Tensor:
    """One block per `consumers` * Br queries. A block with a producer has two slots for K and V."""
    (out, maps, common), (B, H, N, _) = prepare(a), a.q.shape
    portable.papers_case(a)
    shared = (2 * consumers * Br + 2 * (1 + producers) * Bc) * row_bytes(common["D"]) + BARRIER_BYTES
    grid, threads = B * H * ceil_div(N, consumers * Br), (producers + consumers) * WARPGROUP_SIZE
    kernel(grid, threads, (*maps, H, N, a.mask.struct(a.scale)), shared, CONSUMERS=consumers, **common, **defines)
    return out


# ---- Rung 1: TMA and wgmma ----------------------------------------------------------------------------------
# This is recipe 01's loop with the new instructions. A block is one warpgroup, which waits for each thing that it
# starts. Copies, products and exponentials overlap only by luck, between the blocks that share an SM.

IN_ORDER = Kernel(
    r"""
struct Shared {
    Tile<Br> Q;
    Tile<Bc> K, V;
    Tile<STRIP> staging[4];
    Mbarrier Q_full, KV_full;
};

extern "C" __global__ void __launch_bounds__(WARPGROUP_SIZE)
in_order(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
         const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap out, int H, int N, Mask mask) {
    extern __shared__ __align__(1024) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    int tiles = ceil_div(N, Br);
    int b = blockIdx.x / tiles / H;
    int h = blockIdx.x / tiles % H;
    int i = (tiles - 1 - blockIdx.x % tiles) * Br;
    Strip strip = {Band::of(mask, N, N), i + warp_id() * STRIP};
    if (threadIdx.x == 0) {
        shared.Q_full.init(1);
        shared.KV_full.init(2);
        fence_for_async_units();
    }
    __syncthreads();  // the barriers are set up
    if (warp_id() == 0) {
        shared.Q.load(q, shared.Q_full, b, h, i);
    }

    Scores S;
    Weights P;
    Outputs O = {};  // CUDA 12's assembler serialises wgmmas whose sums start undefined
    Softmax softmax;
    shared.Q_full.wait(0);
    for (int j = 0; j < strip.band.end_key(i + Br - 1); j += Bc) {
        if (warp_id() == 0) {
            shared.K.load(k, shared.KV_full, b, h, j);
            shared.V.load(v, shared.KV_full, b, h, j);
        }
        shared.KV_full.wait(j / Bc % 2);
        start_scores(S, wgmma_descriptor(&shared.Q), &shared.K, 0);
        wgmma_wait<0>();
        wgmma_settle(S);

        strip.adjust(S, j);
        softmax.step(S, mask.scale * LOG2_E);
        softmax.rescale(O);
        round_weights(P, S);

        wgmma_settle(O);
        start_values(O, P, &shared.V, 0, j == 0);
        wgmma_wait<0>();
        wgmma_settle(O);
        __syncthreads();  // all warps are done with K and V
    }
    Ending::of(softmax, b, h, strip.first).store(O, shared.staging[warp_id()], out);
    tma_store_wait<0>();
}
""",
    uses=[ENDING],
)


def in_order(a: Attention) -> Tensor:
    return launch_papers_case(IN_ORDER, a, producers=0, consumers=1, LAZY=False)


# ---- Rungs 2 to 5: a producer and consumers -----------------------------------------------------------------
# Rung 2. A producer warp keeps rings of K and V full, as in recipe 10, and two or three consumers share each tile.
# A consumer starts two products at once: S for one tile of keys, and P V for the tile before.
#
# Rung 3 (PING_PONG), section 3.1 of [1]. Consumers that wait for the same tiles fall into step, and then they all
# want the tensor cores, or they all want the exponentials. Make them take turns to start their products:
#
#      consumer 0    | Q K_j   P V_j-1 |    softmax j    | Q K_j+1   P V_j |   softmax j+1   |
#      consumer 1    |   softmax j-1   | Q K_j   P V_j-1 |    softmax j    | Q K_j+1   P V_j |
#
# Rung 4 (OVERLAPPED), section 3.2. The softmax needs only the first of the two products, so wait only for that.
# (The assembler hoists the second wait to where the exponentials begin. Forcing it past them is slower.)
# Rungs 3 and 4 gain little by themselves. They gain more once rung 5 has shortened the softmax.
#
#      tensor cores  | Q K_j | P V_j-1 |                 | Q K_j+1 | P V_j |
#      this consumer         | softmax j       | rescale |         | softmax j+1 ...
#
# Rung 5 (LAZY). m need not be the maximum: any number will do that keeps exp(S - m) in range. So leave it alone
# until a score passes it by HEADROOM, which is rare after the first tile. Most tiles then need no shuffle and no
# rescaling of O, and one multiply-add both scales and shifts a score.

CONSUMER: Snippet = Snippet(
    r"""
// An SM has 512 registers for each thread of a warpgroup. The producer gives up what it can.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;

// The barriers of a ring. Tile n uses slot n % SIZE, in lap n / SIZE.
template <int SIZE = SLOTS>
struct Ring {
    Mbarrier full[SIZE], empty[SIZE];

    __device__ void init(int loads, int reading_warps) {
        for (int slot = 0; slot < SIZE; slot++) {
            full[slot].init(loads);
            empty[slot].init(reading_warps);
        }
    }
    // Waits until the slot was emptied in the lap before, and returns the barrier that will announce tile n.
    __device__ Mbarrier& claim(u32 n) {
        empty[n % SIZE].wait((n / SIZE % 2) ^ 1);
        return full[n % SIZE];
    }
    __device__ void await(u32 n) {
        full[n % SIZE].wait(n / SIZE % 2);
    }
    __device__ void release(u32 n) {
        if (lane_id() == 0) {
            empty[n % SIZE].arrive();
        }
    }
};

// Consumer c waits at named barrier 1 + c, which opens when the consumer before it arrives there too.
struct Turns {
    int id, consumers;

    __device__ void take() const {
#if PING_PONG
        if (consumers > 1) {
            named_barrier_sync(1 + id, 2 * WARPGROUP_SIZE);
        }
#endif
    }
    __device__ void pass() const {
#if PING_PONG
        if (consumers > 1) {
            named_barrier_arrive(id + 1 == consumers ? 1 : id + 2, 2 * WARPGROUP_SIZE);
        }
#endif
    }
    __device__ void begin() const {
        if (id == consumers - 1) {
            pass();  // consumer 0 goes first
        }
    }
    __device__ void end() const {
        if (id == 0) {
            take();  // no barrier is left half open
        }
    }
};

// `Shared` has the slots K and V, and their rings. `Rows` is a Strip, or anything else that can adjust scores.
template <class Shared, class Rows = Strip, int Q_ROWS = Br>
struct Consumer {
    Shared& shared;
    float scale_log2;
    Turns turns;
    Scores& S;
    Weights& P;
    Outputs& O;
    u64 Q_i;
    Rows rows;
    Softmax softmax;
    u32 n = 0;  // the number of the tile of keys that S is for. P is for the one before.

    // Once S has come, for the tile that starts at key j.
    __device__ __forceinline__ void exponentiate(int j) {
        wgmma_settle(S);
        shared.K_ring.release(n);
        rows.adjust(S, j);
        softmax.step(S, scale_log2);
        wgmma_settle(S);
    }
    __device__ void begin_values(bool first) {
        shared.V_ring.await(n - 1);
        start_values(O, P, shared.V, (n - 1) % SLOTS, first);
    }
    __device__ void finish_values() {
        wgmma_wait<0>();
        wgmma_settle(O);
        shared.V_ring.release(n - 1);
    }
    __device__ void advance() {
        round_weights(P, S);
        n++;
    }

    // The scores of the tile at key j, which has no tile before it.
    __device__ __forceinline__ void first_step(int j) {
        shared.K_ring.await(n);
        turns.take();
        start_scores<Q_ROWS>(S, Q_i, shared.K, n % SLOTS);
        turns.pass();
        wgmma_wait<0>();
        exponentiate(j);
        advance();
    }
    // The scores of the tile at key j, and the values of the tile before, which may be the `first`.
    __device__ __forceinline__ void step(int j, bool first) {
        shared.K_ring.await(n);
        turns.take();
        start_scores<Q_ROWS>(S, Q_i, shared.K, n % SLOTS);
        begin_values(first);
        turns.pass();
#if OVERLAPPED
        wgmma_wait<1>();
#else
        wgmma_wait<0>();
#endif
        exponentiate(j);
        finish_values();
    }
    // All the tiles after the one at key `begin`. The product with the last tile's values is still to come.
    __device__ __forceinline__ void later_steps(int begin, int end) {
        for (int j = begin + Bc; j < end; j += Bc) {
            step(j, j == begin + Bc);
            softmax.rescale(O);
            advance();
        }
    }
};
""",
    uses=[SOFTMAX],
)

SPECIALISED = Kernel(
    r"""
struct Shared {
    Tile<Br> Q[CONSUMERS];
    Tile<Bc> K[SLOTS], V[SLOTS];
    Tile<STRIP> staging[4 * CONSUMERS];
    Ring<> K_ring, V_ring;
    Mbarrier Q_full;
};

extern "C" __global__ void __launch_bounds__((1 + CONSUMERS) * WARPGROUP_SIZE, 1)
specialised(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
            const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap out, int H, int N, Mask mask) {
    extern __shared__ __align__(1024) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    int tiles = ceil_div(N, CONSUMERS * Br);
    int b = blockIdx.x / tiles / H;
    int h = blockIdx.x / tiles % H;
    int i = (tiles - 1 - blockIdx.x % tiles) * CONSUMERS * Br;
    Band band = Band::of(mask, N, N);
    int keys = band.end_key(i + CONSUMERS * Br - 1);
    if (threadIdx.x == 0) {
        shared.Q_full.init(CONSUMERS);
        shared.K_ring.init(1, 4 * CONSUMERS);
        shared.V_ring.init(1, 4 * CONSUMERS);
        fence_for_async_units();
    }
    __syncthreads();  // the barriers are set up

    if (warpgroup_id() == 0) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (uniform_warp_id() == 0) {
            for (int consumer = 0; consumer < CONSUMERS; consumer++) {
                shared.Q[consumer].load(q, shared.Q_full, b, h, i + consumer * Br);
            }
            for (int n = 0; n * Bc < keys; n++) {
                shared.K[n % SLOTS].load(k, shared.K_ring.claim(n), b, h, n * Bc);
                shared.V[n % SLOTS].load(v, shared.V_ring.claim(n), b, h, n * Bc);
                __syncwarp();  // no lane falls a lap behind the one that gives the orders
            }
        }
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        Scores S;
        Weights P;
        Outputs O = {};
        int warp = uniform_warp_id() - 4;
        Consumer<Shared> consumer{shared, mask.scale * LOG2_E, {warp / 4, CONSUMERS}, S, P, O};
        consumer.Q_i = wgmma_descriptor(&shared.Q[warp / 4]);
        consumer.rows = {band, i + warp * STRIP};
        shared.Q_full.wait(0);
        consumer.turns.begin();
        consumer.first_step(0);
        consumer.later_steps(0, keys);
        consumer.begin_values(keys <= Bc);
        consumer.finish_values();
        consumer.turns.end();
        Ending::of(consumer.softmax, b, h, i + warp * STRIP).store(O, shared.staging[warp], out);
        tma_store_wait<0>();
    }
}
""",
    uses=[CONSUMER, ENDING],
)
BEST: dict[str, Any] = {"PING_PONG": True, "OVERLAPPED": True, "LAZY": True}


def most_consumers(a: Attention) -> int:
    """As many as have room in the registers for S, P and O."""
    return 3 if max(a.q.shape[3], a.v.shape[3]) <= 64 else 2


def specialised(a: Attention, **changes: bool) -> Tensor:
    return launch_papers_case(SPECIALISED, a, 1, most_consumers(a), SLOTS=2, **BEST | changes)


# ---- Rung 6: persistent -------------------------------------------------------------------------------------
# A block of rung 5 leaves the tensor cores idle while it starts and while it ends. Launch one block per SM, which
# takes one job (a tile of queries) in each round, and let a job's last product share a step with the next job's
# first. A small problem gets fewer consumers per block, and so more blocks. Causal jobs differ in length, so they
# are sorted, and dealt there and back. Sorting all of them would separate the jobs of a head, whose K and V should
# meet in L2. So only a section of heads is sorted together, up and down by turns, ending on the shortest:
#
#      length of job    1 1 2 2 3 3 4 4 | 4 4 3 3 2 2 1 1        two sections of two heads, on four SMs:
#      block            0 1 2 3 3 2 1 0 | 0 1 2 3 3 2 1 0        each gets a length of 10

SCHEDULE: Snippet = Snippet(r"""
struct Schedule {
    int heads, tiles;  // there are heads * tiles jobs
    int section;       // heads whose jobs are sorted together
};

// The number of this block's job in a round. Odd rounds are dealt backwards.
__device__ u32 job_number(u32 round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// A job's head, and its tile, counted from the head's last, which is the longest job.
__device__ int2 place_of(u32 number, const Schedule& s) {
    u32 first_head = number / (s.section * s.tiles) * s.section;  // of this job's section
    u32 heads_left = s.heads - first_head;
    u32 heads = min(s.section, heads_left);     // only the last section can be short
    u32 place = number - first_head * s.tiles;  // within the section: the head varies fastest
    // The last section runs from long jobs to short, the one before it from short to long, and so on.
    bool longest_first = s.section == 1 || (heads_left - 1) / s.section % 2 == 0;
    return make_int2(first_head + place % heads, longest_first ? place / heads : s.tiles - 1 - place / heads);
}

// As warpgroup_id does, this shows the compiler that x is the same in all lanes.
__device__ int uniform(int x) {
    return __shfl_sync(ALL_LANES, x, 0);
}
""")

PERSISTENT = Kernel(
    r"""
struct Problem {
    int Hq, Hkv, Nq, Nk, consumers;
    Mask mask;
};

// Jobs are cut from the end of a head, so the one that is not full is the first, which a causal mask makes the
// cheapest. Its first query i may be negative.
struct Job {
    int b, h, i;
    KeyRange valid;
    Band band;  // for queries counted from i, and with only the keys that the job's last query sees

    __device__ static Job of(int2 place, const i64* kv_start, const i64* kv_end, const Problem& p) {
        int b = u32(place.x) / p.Hq;
        int i = (ceil_div(p.Nq, Br) - (place.y + 1) * p.consumers) * Br;
        KeyRange valid = KeyRange::of(b, kv_start, kv_end, p.Nk);
        Band band = Band::of(p.mask, p.Nq - i, valid.end - valid.start, p.Nk - valid.end);
        band.keys = band.end_key(p.consumers * Br - 1);
        return {b, place.x - b * p.Hq, i, valid, band};
    }
    // TMA knows nothing of kv_end. Keys beyond it get a weight of 0, but 0 * NaN is NaN, so their rows are wiped.
    __device__ bool has_padding(int key, const Problem& p) const {
        return valid.end < min(key + Bc, p.Nk);
    }
};

struct Shared {
    Tile<Br> Q[CONSUMERS * SLOTS];
    Tile<Bc> K[SLOTS], V[SLOTS];
    Tile<STRIP> staging[4 * CONSUMERS];
    Job jobs[SLOTS];  // they travel with Q
    Ring<> Q_ring, K_ring, V_ring;
    Mbarrier landed;  // a tile of V with padding is here, but not yet wiped
};

__device__ void produce(Shared& shared, const TensorMap& q, const TensorMap& k, const TensorMap& v,
                        const i64* kv_start, const i64* kv_end, const Schedule& schedule, const Problem& p) {
    u32 n = 0;
    int wiped = 0;
    for (u32 round = 0; job_number(round) < schedule.heads * schedule.tiles; round++) {
        Job job = Job::of(place_of(job_number(round), schedule), kv_start, kv_end, p);
        Mbarrier& Q_full = shared.Q_ring.claim(round);
        if (lane_id() == 0) {
            shared.jobs[round % SLOTS] = job;
        }
        __syncwarp();  // the job is written before any lane arrives
#pragma unroll 1
        for (int consumer = 0; consumer < p.consumers; consumer++) {
            shared.Q[consumer * SLOTS + round % SLOTS].load(q, Q_full, job.b, job.h, job.i + consumer * Br);
        }

        int kv_h = job.h / (p.Hq / p.Hkv);
        int end = job.valid.start + max(job.band.keys, 1);  // with no key, one hidden tile makes O zero
        for (int key = job.valid.start; key < end; key += Bc, n++) {
            shared.K[n % SLOTS].load(k, shared.K_ring.claim(n), job.b, kv_h, key);
            Mbarrier& V_full = shared.V_ring.claim(n);
            shared.V[n % SLOTS].load(v, job.has_padding(key, p) ? shared.landed : V_full, job.b, kv_h, key);
            if (job.has_padding(key, p)) {
                shared.landed.wait(wiped++ % 2);
                shared.V[n % SLOTS].fill_rows(job.valid.end - key, Bc);
                __syncwarp();  // every lane's zeros are written
                if (lane_id() == 0) {
                    V_full.arrive();
                }
            }
            __syncwarp();  // no lane falls a lap behind the one that gives the orders
        }
    }
}

__device__ void consume(Shared& shared, const TensorMap& out, float* lse, u32 jobs, const Problem& p) {
    Scores S;
    Weights P;
    Outputs O = {};
    int warp = uniform_warp_id() - 4;
    Consumer<Shared> consumer{shared, p.mask.scale * LOG2_E, {warp / 4, p.consumers}, S, P, O};
    Job job;
    auto begin_job = [&](u32 round) {
        shared.Q_ring.await(round);
        job = shared.jobs[round % SLOTS];
        consumer.rows = {{uniform(job.band.keys), uniform(job.band.reach)}, warp * STRIP};
        u32 slot = warp / 4 * SLOTS + round % SLOTS;
        consumer.Q_i = wgmma_advance(wgmma_descriptor(shared.Q), slot * sizeof(Tile<Br>));
        consumer.softmax = Softmax();
    };
    consumer.turns.begin();
    begin_job(0);
    consumer.first_step(0);

    for (u32 round = 1;; round++) {
        consumer.later_steps(0, consumer.rows.band.keys);
        bool first = consumer.rows.band.keys <= Bc;
        Ending ending = Ending::of(consumer.softmax, job.b, job.h, job.i + warp * STRIP);
        for (int r = 0; r < 2; r++) {
            if (int query = ending.i + lane_id() / 4 + 8 * r; lse && lane_id() % 4 == 0 && u32(query) < p.Nq) {
                float m = consumer.softmax.m[r] * p.mask.scale;  // -inf if the row saw no key
                float log_l = ending.inverse[r] == 0.0f ? 0.0f : -__logf(ending.inverse[r]);
                lse[i64(job.b * p.Hq + job.h) * p.Nq + query] = m + log_l;
            }
        }
        if (job_number(round) >= jobs) {
            consumer.begin_values(first);
            consumer.finish_values();
            ending.store(O, shared.staging[warp], out);
            break;
        }
        __syncwarp();  // every lane has read the last job and its share of Q
        shared.Q_ring.release(round - 1);
        begin_job(round);
        consumer.step(0, first);  // the new job's first scores, and the old job's last values
        consumer.advance();
        ending.store(O, shared.staging[warp], out);
    }
    consumer.turns.end();
    tma_store_wait<0>();
}

extern "C" __global__ void __launch_bounds__((1 + CONSUMERS) * WARPGROUP_SIZE, 1)
persistent(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
           const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap out, const i64* kv_start,
           const i64* kv_end, float* lse, Problem p, Schedule schedule) {
    extern __shared__ __align__(1024) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    if (threadIdx.x == 0) {
        tma_prefetch_map(q);
        tma_prefetch_map(k);
        tma_prefetch_map(v);
        tma_prefetch_map(out);
        shared.Q_ring.init(p.consumers, 4 * p.consumers);
        shared.K_ring.init(1, 4 * p.consumers);
        shared.V_ring.init(1, 4 * p.consumers);
        shared.landed.init(1);
        fence_for_async_units();
    }
    __syncthreads();  // the barriers are set up
    wait_for_earlier_kernels();
    let_later_kernels_start();

    if (warpgroup_id() == 0) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (uniform_warp_id() == 0) {
            produce(shared, q, k, v, kv_start, kv_end, schedule, p);
        }
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        consume(shared, out, lse, schedule.heads * schedule.tiles, p);
    }
}
""",
    uses=[CONSUMER, ENDING, SCHEDULE],
)


# ---- The recipe's function: rung 6, with a schedule that fits the shape -------------------------------------

STEP_OVERHEAD = 1.25  # a step takes this long, plus 1 for each consumer: two take far less than twice one's time
JOB_OVERHEAD = 1.5  # in the same unit
SECTION_ROUNDS = 4  # the jobs that a block takes from one section
SHORT_HEAD = 8  # jobs. Such a head is limited by memory, and does best with all its jobs side by side.
MANY_ROUNDS = 8  # enough for the blocks' loads to even out unsorted


def rounds_of(heads: int, tiles: int, triangle: bool, sms: int) -> float:
    """The time that the jobs take, as a multiple of the longest. A causal mask makes them a `triangle`."""
    return max(1, ceil_div(heads * tiles, sms) * ((tiles + 1) / (2 * tiles) if triangle else 1))


def schedule_for(heads: int, tiles: int, triangle: bool, sms: int) -> tuple[int, int, int]:
    """The `Schedule` struct."""
    jobs = heads * tiles
    evens_out = jobs >= MANY_ROUNDS * sms or 2 * sms % tiles == 0  # or there and back pairs long with short
    if not triangle or (tiles <= SHORT_HEAD and evens_out):
        return heads, tiles, 1
    return heads, tiles, ceil_div(heads, max(1, jobs // (SECTION_ROUNDS * sms)))


@lru_cache(maxsize=4096)
def fitted(heads: int, Nq: int, steps: int, triangle: bool, most: int, sms: int) -> tuple[int, tuple[int, ...]]:
    """The number of consumers per block that should be the fastest, and its schedule."""

    def time(consumers: int) -> float:
        tiles = ceil_div(Nq, consumers * Br)
        all_steps = rounds_of(heads, tiles, triangle, sms) * steps
        return all_steps * (STEP_OVERHEAD + consumers) + ceil_div(heads * tiles, sms) * JOB_OVERHEAD

    consumers = min(range(1, most + 1), key=time)
    return consumers, schedule_for(heads, ceil_div(Nq, consumers * Br), triangle, sms)


def flash_3(a: Attention) -> Tensor:
    out, maps, defines = prepare(a)
    (B, Hq, Nq, _), (_, Hkv, Nk, _) = a.q.shape, a.k.shape
    most, sms = most_consumers(a), card_of(a.q.device).sm_count
    consumers, schedule = fitted(B * Hq, Nq, ceil_div(Nk, Bc), a.mask.causal and Nk < 2 * Nq, most, sms)
    problem = (Hq, Hkv, Nq, Nk, consumers, a.mask.struct(a.scale))
    PERSISTENT(
        min(B * Hq * schedule[1], sms),
        (1 + consumers) * WARPGROUP_SIZE,
        (*maps, a.kv_start, a.kv_end, a.lse, problem, schedule),
        shared=(3 * most * Br + 4 * Bc) * row_bytes(defines["D"]) + BARRIER_BYTES,
        early=True,
        CONSUMERS=most,
        SLOTS=2,
        **defines | BEST,
    )
    return out


def pays(a: Attention) -> bool:
    """Whether to call `flash_3`. Recipe 01 wins with half a tile of keys, if its blocks all run at once."""
    B, Hq, Nq, _ = a.q.shape
    tiny = a.k.shape[2] <= Bc // 2 and B * Hq * ceil_div(Nq, 2 * Br) <= 2 * card_of(a.q.device).sm_count
    return not tiny and why_not(a) is None


# ---- Peers, cases, and the run ------------------------------------------------------------------------------

LADDER = Ladder(
    name="attention",
    inputs=portable.inputs,
    verifier=close_to(reference),
    work=portable.work,
    rungs=[
        Rung("wgmma", "TMA and wgmma, one thing at a time", in_order),
        Rung("producer", "a producer and consumers", lambda a: specialised(a, **dict.fromkeys(BEST, False))),
        Rung("ping-pong", "the consumers take turns", partial(specialised, OVERLAPPED=False, LAZY=False)),
        Rung("overlapped", "softmax starts during P V", partial(specialised, LAZY=False)),
        Rung("lazy", "m moves only when it must", specialised),
        Rung("persistent", "one block per SM, many jobs", flash_3),
    ],
    peers=[
        Peer("recipe 01", lambda a: partial(portable.best_rung(a), a), same_result=False),
        *portable.LADDER.peers,
    ],
    checks=[
        Case(torch.float16, B=1, H=1, N=200, d=40, causal=True),
        Case(torch.bfloat16, B=2, H=2, N=33, d=128, causal=True, Hkv=1, Nk=300, padded=True),
    ],
    counted=[Case(torch.bfloat16, B=1, H=1, N=256, d=128)],
    timed=[
        Case(torch.bfloat16, B=2, H=16, N=2048, d=d, causal=causal) for d, causal in ((64, False), (128, True))
    ],
    full=[case for case in portable.LADDER.full if case.sizes["d"] <= MAX_D],
)
RECIPE = Recipe([LADDER], [against_length(LADDER, textbook=False)])

if __name__ == "__main__":
    main(RECIPE)
