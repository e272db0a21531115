"""11 Hopper attention: keep the tensor cores multiplying while the softmax runs beside them.

Problem   O = softmax(scale * Q K^T) V, as in recipe 01, on an H100. q is [B, Hq, Nq, d], k and v are
          [B, Hkv, Nk, d], in fp16 or bf16. Masks: causal, and a range of keys a sequence.
Cost      4 d FLOPs and one exponential a score. In a cycle an SM does 4096 FLOPs with wgmma, but only 16
          exponentials. So at d = 128 they take half as long as both products, and at d = 64 just as long. A kernel
          that does one after the other leaves the tensor cores idle for a third to a half of the time, at best.
Idea      Recipe 01's running softmax, on recipe 10's ring. The softmax of one tile of keys needs nothing from the
          product with the values of the tile before, nor from other queries: run it during those products.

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

Borrows   From recipe 01: the arguments and their checks, the reference, the benchmark's inputs and peers, and its
          best rung as a yardstick.
Limits    Compute capability 9.0, forward only, d a multiple of 8 up to 128, rows on 16-byte boundaries, a positive
          scale: kc.flash_attention sends the rest to recipe 01. The keys are never split between blocks, so a few
          queries leave most SMs idle (see recipe 02). Jobs are dealt out by shape, whatever kv_end makes of their
          cost. [1] also has FP8, d = 256, and clusters that share K and V.
Try       1. In `Job::has_padding`, return false, and run with --check: the NaNs beyond kv_end reach the output.
          2. In `Consumer::run`, delete the pass with which consumer 0 begins, and run with --simulate (a GPU would
             hang): it reports the deadlock.
          3. In `finish_values`, release the slot before the wait. A GPU is then wrong only now and then, if ever;
             from rung 4 on, --simulate says that a copy overwrites what a wgmma may still be reading.
"""

from functools import lru_cache, partial
from typing import Any, NamedTuple

from kernel_cookbook.bench import Case, Ladder, Peer, Recipe, Rung, Unsupported, close_to, main
from kernel_cookbook.bench.lengths import against_length
from kernel_cookbook.cards import card_of
from kernel_cookbook.hopper import HOPPER, TensorMap, fits_tma, is_hopper
from kernel_cookbook.inputs import ceil_div
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.loader import load_recipe
from kernel_cookbook.memory import empty

import torch
from torch import Tensor

MAX_D = 128
PANEL = 64  # columns in a box of TMA: 128 bytes
STRIP, Br, Bc = 16, 64, 128  # queries of a warp, queries of a warpgroup, keys of a tile
WARPGROUP_SIZE = 128
BARRIER_BYTES = 1024  # what follows the tiles in shared memory

portable = load_recipe("01")
Attention = Any  # recipe 01's tuple: q, k, v, causal, scale, kv_start, kv_end, and an `lse` to fill if not None


# ---- Reference: the formula in float64, a head at a time ----------------------------------------------------

reference = portable.reference

# ---- What all rungs share: tiles, and the two products ------------------------------------------------------
#
# A TensorMap holds all four sizes and strides, so any view with dense rows is read where it lies. TMA gives zeros
# outside the tensor, which pads both N and d to the tile (D is d rounded up to 64). A tile lies in panels of 64
# columns, swizzled as in recipe 10. K and V lie alike, but wgmma's steps of 16 cross them in different directions:
#
#      S = Q K^T sums over the columns of K              O += P V sums over the rows of V
#
#                  panel 0       panel 1                                panel 0       panel 1
#      key 0     | 0| 1| 2| 3| | 4| 5| 6| 7|             keys  0-15   [   step 0  ] [   step 0  ]
#       ...      |  |  |  |  | |  |  |  |  |             keys 16-31   [   step 1  ] [   step 1  ]
#      key Bc-1  |  |  |  |  | |  |  |  |  |              ...
#
# P never leaves the registers. A warp has a strip of 16 queries, and a lane a share of two of them:
#
#      S, as wgmma leaves it                             P, as the next wgmma wants it
#                     keys 0-7       keys 8-15
#      rows 0-7    [ S[0] S[1] ]  [ S[4] S[5] ]  ...     [ P[0][0] ]  [ P[0][2] ]  ...     The same lanes: P is
#      rows 8-15   [ S[2] S[3] ]  [ S[6] S[7] ]          [ P[0][1] ]  [ P[0][3] ]          S, packed in pairs.

TILES = Snippet(
    r"""
constexpr int Br = 64;  // rows of a wgmma
constexpr int STRIP = Br / 4;
constexpr int STEP = 16;
constexpr int CHUNK = 8;  // elements in 16 bytes
constexpr int ROW_BYTES = 128;
constexpr int PANEL = ROW_BYTES / sizeof(T);

template <int ROWS>
struct alignas(1024) Tile {  // the swizzle repeats every 8 rows, counted from such a boundary
    T panels[D / PANEL][ROWS * PANEL];

    // The address that this lane gives ldmatrix or stmatrix for the 16 x 16 square at (row, column).
    __device__ T* square_at(int row, int column) {
        int chunk = column % PANEL / CHUNK + lane_id() / 16;
        return panels[column / PANEL] + (row + lane_id() % 16) * PANEL + (chunk ^ (lane_id() % 8)) * CHUNK;
    }

    // A warp orders the rows from `row` on. That is one arrival on `done`.
    __device__ void load(const TensorMap& map, Mbarrier& done, int b, int h, int row) {
        if (elect_one()) {
            done.arrive_expecting(sizeof(panels));
#pragma unroll
            for (int column = 0; column < D; column += PANEL) {
                tma_load(panels[column / PANEL], map, done, column, row, h, b);
            }
        }
    }

    // TMA knows nothing of kv_end. Keys beyond it get a weight of 0, but 0 x NaN is NaN: a warp wipes their rows.
    __device__ void zero_rows_from(int first) {
#pragma unroll 1
        for (int at = first * PANEL + lane_id() * CHUNK; at < ROWS * PANEL; at += WARP_SIZE * CHUNK) {
            for (T* panel : panels) {
                Vec<T>{}.store(panel + at);
            }
        }
        fence_for_async_units();
    }
};

using Scores = float[Bc / 2];
using Outputs = float[D / 2];
using Weights = u32[Bc / STEP][4];

// Which of this lane's two rows holds value x of S or O.
__device__ constexpr int row_of(int x) {
    return x / 2 % 2;
}

// The descriptor of a step of Q or K: 32 bytes further along a panel's rows, and after four steps the next panel.
template <int ROWS>
__device__ u64 step_at(u64 tile, int column) {
    return wgmma_advance(tile, column / PANEL * ROWS * ROW_BYTES + column % PANEL * sizeof(T));
}

// The descriptor of a warpgroup's queries, Q[slot]. They stay in shared memory. From registers they would be a
// little faster, but CUDA 13.0's assembler can give P the registers of a Q that the next tile still needs.
__device__ u64 queries_at(const Tile<Br>* Q, u32 slot) {
    return wgmma_advance(wgmma_descriptor(Q), slot * sizeof(*Q));
}

// Starts S = Q_i K_j^T, with the tile K[slot].
__device__ void start_scores(Scores& S, u64 Q_i, const Tile<Bc>* K, u32 slot) {
    u64 K_j = wgmma_advance(wgmma_descriptor(K), slot * sizeof(*K));
    wgmma_fence();
#pragma unroll
    for (int column = 0; column < D; column += STEP) {
        wgmma<T>(S, step_at<Br>(Q_i, column), step_at<Bc>(K_j, column), column > 0);
    }
    wgmma_commit();
}

// Starts O += P V, with the tile V[slot]. A job's first tile replaces O, so it needs no zeroing.
__device__ void start_values(Outputs& O, const Weights& P, const Tile<Bc>* V, u32 slot, bool first) {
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
    uses=[HOPPER],
)

# ---- What all rungs share: the mask, the softmax and the output ---------------------------------------------
#
# Keys are numbered from kv_start, and a causal mask lines the last query up with the last valid key, as recipe 01
# draws it. So each query sees a prefix of the keys, one longer than that of the query before.

SOFTMAX = Snippet(
    r"""
struct Problem {
    int heads;  // B * Hq
    int Hq, Hkv, Nq, Nk;
    float scale;
    bool causal;
};

// Some consecutive queries of one head, and the keys that they see.
struct Job {
    int b, h, kv_h;
    int i;           // the first query
    int start, end;  // of the valid keys
    int keys;        // how many of those the last query sees
    int reach;       // query i + row sees no more than row + reach

    // `rows` queries from `first` on, of head number b * Hq + h.
    __device__ static Job of(u32 head, int first, int rows, const i64* kv_start, const i64* kv_end, Problem p) {
        int b = head / p.Hq;
        int h = head % p.Hq;
        int start = kv_start ? clamp(kv_start[b], 0, p.Nk) : 0;
        int end = kv_end ? clamp(kv_end[b], start, p.Nk) : p.Nk;
        int reach = p.causal ? end - start - p.Nq + 1 + first : end - start;
        return {b, h, h / (p.Hq / p.Hkv), first, start, end, min(rows - 1 + reach, end - start), reach};
    }
    __device__ int keys_seen_by(int row) const {
        return min(row + reach, keys);
    }
    // Whether the tile that starts at `key` runs from the valid keys into others that TMA will fetch.
    __device__ bool has_padding(int key, const Problem& p) const {
        return end < min(key + Bc, p.Nk);
    }
};

// Hides what the strip that starts at row `strip` of the job must not see of the tile that starts at key j.
__device__ void mask(Scores& S, const Job& job, int strip, int j) {
    if (j + Bc > job.keys_seen_by(strip)) {  // only in the last tiles
        int visible[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            visible[r] = job.keys_seen_by(strip + lane_id() / 4 + 8 * r) - j - lane_id() % 4 * 2;
        }
#pragma unroll
        for (int x = 0; x < Bc / 2; x++) {
            S[x] = x / 4 * 8 + x % 2 < visible[row_of(x)] ? S[x] : -INFINITY;
        }
    }
}

constexpr float HEADROOM = 8.0f;   // P stays below 2^8, far inside fp16's range
constexpr float MODEST = 1024.0f;  // up to here, the rounding of scale * m is too small to show in P

// The running softmax of this lane's two rows. S and m are not yet scaled: the scale joins the change to base 2.
// Four lanes share a row. Each keeps its own part of l, and the parts meet at the end.
struct Softmax {
    float m[2] = {-INFINITY, -INFINITY};
    float l[2] = {};
    float alpha[2];  // what O must be multiplied by ...
    bool moved;      // ... if the last step moved m

    // Turns S into P, in place.
    __device__ __forceinline__ void step(Scores& S, float scale_log2) {
        float shift[2] = {m[0] * scale_log2, m[1] * scale_log2};
        moved = !LAZY || __any_sync(ALL_LANES, !fits(S, shift, scale_log2));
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

    // Raises m to the rows' maxima and subtracts it from S, before any scaling: that is exact however large S is.
    __device__ __forceinline__ void subtract_maxima(Scores& S, float scale_log2) {
        float top[4] = {m[0], m[0], m[1], m[1]};  // four chains, which need not wait for each other
#pragma unroll
        for (int x = 0; x < Bc / 2; x++) {
            top[x % 4] = max(top[x % 4], S[x]);
        }
        float base[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float m_new = warp_max<4>(max(top[2 * r], top[2 * r + 1]));
            base[r] = m_new == -INFINITY ? 0.0f : m_new;  // no key yet, and -inf - -inf would be NaN
            alpha[r] = fast_exp2((m[r] - base[r]) * scale_log2);
            l[r] *= alpha[r];
            m[r] = m_new;
        }
#pragma unroll
        for (int x = 0; x < Bc / 2; x++) {
            S[x] -= base[row_of(x)];
        }
    }

    // Rung 5: whether this lane's scores can do with the old m, which they can if none passes it by HEADROOM. To
    // halve the work, the maxima are taken on the scores' bits: positive floats are ordered as their bits are, and
    // Hopper has a maximum of THREE integers. Negative scores count as 0, which errs on the safe side.
    __device__ __forceinline__ static bool fits(const Scores& S, const float (&shift)[2], float scale_log2) {
        int top[4] = {};  // two chains for each row: top[r] and top[r + 2]
#pragma unroll
        for (int x = 0; x < Bc / 2; x += 2) {
            top[x / 2 % 4] = __vimax3_s32(top[x / 2 % 4], __float_as_int(S[x]), __float_as_int(S[x + 1]));
        }
        bool both = true;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float excess = __int_as_float(max(top[r], top[r + 2])) * scale_log2 - shift[r];
            both &= (excess <= HEADROOM) & (fabsf(shift[r]) <= MODEST);
        }
        return both;
    }

    __device__ void rescale(Outputs& O) const {
        if (moved) {
#pragma unroll
            for (int x = 0; x < D / 2; x++) {
                O[x] *= alpha[row_of(x)];
            }
        }
    }
};

// All that it takes to store a strip of O once its last product is done. Making it writes the log-sum-exp.
struct Ending {
    int b, h, i;
    float inverse[2];  // 1 / l, or 0 for a row that saw no key

    __device__ Ending(const Softmax& softmax, const Job& job, int strip, float* lse, const Problem& p)
        : b(job.b), h(job.h), i(job.i + strip) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float l = warp_sum<4>(softmax.l[r]);
            inverse[r] = l == 0.0f ? 0.0f : __fdividef(1.0f, l);
            int query = i + lane_id() / 4 + 8 * r;
            if (lse && lane_id() % 4 == 0 && 0 <= query && query < p.Nq) {
                lse[i64(b * p.Hq + h) * p.Nq + query] = softmax.m[r] * p.scale + __logf(l);
            }
        }
    }

    // O / l goes to shared memory, and TMA stores it in the background, dropping what lies past Nq or d.
    __device__ void store(const Outputs& O, Tile<STRIP>& staging, const TensorMap& out) const {
        tma_store_wait<0>();
        __syncwarp();  // TMA has read what `staging` last held
#pragma unroll
        for (int column = 0; column < D; column += STEP) {
            u32 blocks[4];
#pragma unroll
            for (int block = 0; block < 4; block++) {
                int x = column / 2 + 2 * block;
                blocks[block] = pack2<T>(O[x] * inverse[row_of(x)], O[x + 1] * inverse[row_of(x)]);
            }
            stmatrix(staging.square_at(0, column), blocks);
        }
        fence_for_async_units();
        __syncwarp();  // `staging` is whole
        if (i >= 0 && elect_one()) {
#pragma unroll
            for (int column = 0; column < D; column += PANEL) {
                tma_store(out, staging.panels[column / PANEL], column, i, h, b);
            }
            tma_store_commit();
        }
        __syncwarp();  // the lanes go on together, as wgmma needs
    }
};
""",
    uses=[TILES],
)


def why_not(a: Attention) -> str | None:
    if not is_hopper(a.q.device):
        return "needs compute capability 9.0"
    if a.q.dtype not in (torch.float16, torch.bfloat16):
        return "needs 16-bit inputs"
    if a.q.numel() == 0 or a.k.numel() == 0:
        return "needs at least one query and one key"
    if a.q.shape[-1] > MAX_D or a.q.shape[-1] % 8:
        return f"needs d to be a multiple of 8, up to {MAX_D}"
    if not all(map(fits_tma, (a.q, a.k, a.v))):
        return "needs distinct rows that start on 16-byte boundaries"
    if a.scale < 1e-30:
        return "needs a positive scale, to take the maximum before scaling"
    return None


def prepare(a: Attention) -> tuple[Tensor, int, tuple[object, ...]]:
    """The output, D, and the arguments with which both kernels start."""
    if reason := why_not(a):
        raise Unsupported(reason)
    (B, Hq, Nq, d), (_, Hkv, Nk, _) = a.q.shape, a.k.shape
    out = empty(a.q.shape, a.q.dtype, a.q.device)
    maps = [TensorMap(x, (1, 1, rows, PANEL)) for x, rows in ((a.q, Br), (a.k, Bc), (a.v, Bc), (out, STRIP))]
    problem = (B * Hq, Hq, Hkv, Nq, Nk, a.scale, a.causal)
    return out, PANEL * ceil_div(d, PANEL), (*maps, a.kv_start, a.kv_end, a.lse, problem)


# ---- Rung 1: TMA and wgmma ----------------------------------------------------------------------------------
# Recipe 01's loop with the new instructions. A block is one warpgroup, which waits for each thing that it starts.
# Copies, products and exponentials overlap only by luck, between the blocks that share an SM.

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
         const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap out, const i64* kv_start,
         const i64* kv_end, float* lse, Problem p) {
    extern __shared__ __align__(1024) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    int tiles = ceil_div(p.Nq, Br);
    int strip = warp_id() * STRIP;
    Job job = Job::of(blockIdx.x / tiles, (tiles - 1 - blockIdx.x % tiles) * Br, Br, kv_start, kv_end, p);
    if (threadIdx.x == 0) {
        shared.Q_full.init(1);
        shared.KV_full.init(2);
        fence_for_async_units();
    }
    __syncthreads();  // the barriers are set up
    if (warp_id() == 0) {
        shared.Q.load(q, shared.Q_full, job.b, job.h, job.i);
    }

    Scores S;
    Weights P;
    Outputs O = {};  // CUDA 12's assembler serialises wgmmas whose sums start undefined
    Softmax softmax;
    shared.Q_full.wait(0);
    u64 Q_i = queries_at(&shared.Q, 0);
    for (int j = 0; j < max(job.keys, 1); j += Bc) {  // with no key, one masked tile makes O zero
        int key = job.start + j;
        if (warp_id() == 0) {
            shared.K.load(k, shared.KV_full, job.b, job.kv_h, key);
            shared.V.load(v, shared.KV_full, job.b, job.kv_h, key);
        }
        shared.KV_full.wait(j / Bc % 2);
        if (job.has_padding(key, p)) {
            if (warp_id() == 0) {
                shared.V.zero_rows_from(job.end - key);
            }
            __syncthreads();  // the zeros are written
        }
        start_scores(S, Q_i, &shared.K, 0);
        wgmma_wait<0>();
        wgmma_settle(S);

        mask(S, job, strip, j);
        softmax.step(S, p.scale * LOG2_E);
        softmax.rescale(O);
        round_weights(P, S);

        wgmma_settle(O);
        start_values(O, P, &shared.V, 0, j == 0);
        wgmma_wait<0>();
        wgmma_settle(O);
        __syncthreads();  // all warps are done with K and V
    }
    Ending(softmax, job, strip, lse, p).store(O, shared.staging[warp_id()], out);
    tma_store_wait<0>();
}
""",
    uses=[SOFTMAX],
)


def in_order(a: Attention) -> Tensor:
    out, D, arguments = prepare(a)
    B, Hq, Nq, _ = a.q.shape
    shared = (2 * Br + 2 * Bc) * D * out.element_size() + BARRIER_BYTES
    blocks, T = B * Hq * ceil_div(Nq, Br), out.dtype
    IN_ORDER(blocks, WARPGROUP_SIZE, arguments, shared, T=T, D=D, Bc=Bc, LAZY=False)
    return out


# ---- Rungs 2 to 6: a producer and consumers -----------------------------------------------------------------
# Rung 2. A producer warp keeps rings of Q, K and V full, as in recipe 10, and two or three consumers share each K
# and V. A consumer starts two products at once: S for one tile of keys, and P V for the tile before.
#
# Rung 3 (PING_PONG), section 3.1 of [1]. Consumers that wait for the same tiles fall into step, and then all want
# the tensor cores, or all the exponentials. Make them take turns to start their products:
#
#      consumer 0    | Q K_j   P V_j-1 |    softmax j    | Q K_j+1   P V_j |   softmax j+1   |
#      consumer 1    |   softmax j-1   | Q K_j   P V_j-1 |    softmax j    | Q K_j+1   P V_j |
#
# Rung 4 (OVERLAPPED), section 3.2. The softmax needs only the first of the two products, so wait only for that.
# (The assembler hoists the second wait to where the exponentials begin. Forcing it past them is slower.)
# Rungs 3 and 4 gain little by themselves, least at d = 128; they gain more once rung 5 has shortened the softmax.
#
#      tensor cores  | Q K_j | P V_j-1 |                 | Q K_j+1 | P V_j |
#      this consumer         | softmax j       | rescale |         | softmax j+1 ...
#
# Rung 5 (LAZY). m need not be the maximum: any number will do that keeps exp(S - m) in range. So leave it alone
# until a score passes it by HEADROOM, which after the first tile is rare. Most tiles then need no shuffle and no
# rescaling of O, and one multiply-add both scales and shifts a score.
#
# Rung 6 (persistent). A block for each SM takes one job a round, and one job's last product shares a step with the
# next job's first. A small problem gets fewer consumers a block, and so more blocks. Causal jobs differ in length,
# so they are sorted, and dealt there and back. Sorting all of them would part the jobs of a head, whose K and V
# should meet in L2: only a section of heads is sorted together, up and down by turns, ending on the shortest.
#
#      length of job    1 1 2 2 3 3 4 4 | 4 4 3 3 2 2 1 1        two sections of two heads, on four SMs:
#      block            0 1 2 3 3 2 1 0 | 0 1 2 3 3 2 1 0        each gets a length of 10

PRODUCER = Snippet(
    r"""
constexpr int SLOTS = 2;

// The barriers of a ring. Tile n, counted through all jobs of the block, uses slot n % SLOTS in lap n / SLOTS.
struct Ring {
    Mbarrier full[SLOTS], empty[SLOTS];

    __device__ void init(int loads, int reading_warps) {
        for (int slot = 0; slot < SLOTS; slot++) {
            full[slot].init(loads);
            empty[slot].init(reading_warps);
        }
    }
    // Waits until the slot was emptied in the lap before, and gives the barrier that will announce tile n.
    __device__ Mbarrier& claim(u32 n) {
        empty[n % SLOTS].wait((n / SLOTS % 2) ^ 1);
        return full[n % SLOTS];
    }
    __device__ void await(u32 n) {
        full[n % SLOTS].wait(n / SLOTS % 2);
    }
    __device__ void release(u32 n) {
        if (lane_id() == 0) {
            empty[n % SLOTS].arrive();
        }
    }
};

struct Shared {
    Tile<Br> Q[MAX_CONSUMERS * SLOTS];
    Tile<Bc> K[SLOTS], V[SLOTS];
    Tile<STRIP> staging[4 * MAX_CONSUMERS];
    Job jobs[SLOTS];  // they travel with Q
    Ring Q_ring, K_ring, V_ring;
    Mbarrier landed;  // a tile of V with padding is here, but not yet wiped
};

struct Schedule {
    int consumers;  // a job has Br queries for each
    int tiles;      // jobs of a head
    int section;    // heads whose jobs are sorted together
    u32 jobs;
};

// The number of this block's job in a round. Odd rounds are dealt backwards.
__device__ u32 job_number(u32 round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// As warpgroup_id does, shows the compiler that x is the same in all lanes.
__device__ int uniform(int x) {
    return __shfl_sync(ALL_LANES, x, 0);
}

// Jobs are cut from the end of a head, so the one that is not full is the first, which a causal mask makes the
// cheapest. It may start before query 0.
__device__ Job numbered_job(u32 number, Schedule schedule, const i64* kv_start, const i64* kv_end, Problem p) {
    u32 first_head = number / (schedule.section * schedule.tiles) * schedule.section;  // of this job's section
    u32 heads_left = p.heads - first_head;
    u32 heads = min(schedule.section, heads_left);     // only the last section can be short
    u32 place = number - first_head * schedule.tiles;  // within the section: the head varies fastest
    // The last section runs from long jobs to short, the one before it from short to long, and so on.
    bool longest_first = schedule.section == 1 || (heads_left - 1) / schedule.section % 2 == 0;
    int from_end = longest_first ? place / heads : schedule.tiles - 1 - place / heads;  // 0: a head's longest job
    int i = (ceil_div(p.Nq, Br) - (from_end + 1) * schedule.consumers) * Br;
    return Job::of(first_head + place % heads, i, schedule.consumers * Br, kv_start, kv_end, p);
}

__device__ void produce(Shared& shared, const TensorMap& q, const TensorMap& k, const TensorMap& v,
                        const i64* kv_start, const i64* kv_end, const Schedule& schedule, const Problem& p) {
    u32 n = 0;
    int landed_parity = 0;
    for (u32 round = 0; job_number(round) < schedule.jobs; round++) {
        Job job = numbered_job(job_number(round), schedule, kv_start, kv_end, p);
        Mbarrier& Q_full = shared.Q_ring.claim(round);
        if (lane_id() == 0) {
            shared.jobs[round % SLOTS] = job;
        }
        __syncwarp();  // the job is written before any lane arrives
#pragma unroll 1
        for (int consumer = 0; consumer < schedule.consumers; consumer++) {
            shared.Q[consumer * SLOTS + round % SLOTS].load(q, Q_full, job.b, job.h, job.i + consumer * Br);
        }

        for (int key = job.start; key < job.start + max(job.keys, 1); key += Bc, n++) {
            shared.K[n % SLOTS].load(k, shared.K_ring.claim(n), job.b, job.kv_h, key);
            Mbarrier& V_full = shared.V_ring.claim(n);
            bool has_padding = job.has_padding(key, p);
            shared.V[n % SLOTS].load(v, has_padding ? shared.landed : V_full, job.b, job.kv_h, key);
            if (has_padding) {
                shared.landed.wait(landed_parity);
                landed_parity ^= 1;
                shared.V[n % SLOTS].zero_rows_from(job.end - key);
                __syncwarp();  // every lane's zeros are written
                if (lane_id() == 0) {
                    V_full.arrive();
                }
            }
            __syncwarp();  // no lane falls a lap behind the one that gives the orders
        }
    }
}
""",
    uses=[SOFTMAX],
)

SPECIALISED = Kernel(
    r"""
// Consumer c waits at named barrier 1 + c, which opens when the consumer before it arrives there too.
struct Turns {
    int id, consumers;

    __device__ void take() const {
        if (PING_PONG && consumers > 1) {
            named_barrier_sync(1 + id, 2 * WARPGROUP_SIZE);
        }
    }
    __device__ void pass() const {
        if (PING_PONG && consumers > 1) {
            named_barrier_arrive(id + 1 == consumers ? 1 : id + 2, 2 * WARPGROUP_SIZE);
        }
    }
};

struct Consumer {
    Shared& shared;
    float scale_log2;
    int strip;  // the first of this warp's rows in a job
    Turns turns;
    Scores& S;
    Weights& P;
    Outputs& O;
    u32 n = 0;  // the number of the tile of keys that S is for; P is for the one before
    Job job;
    u64 Q_i;
    Softmax softmax;

    __device__ void begin_job(u32 round) {
        shared.Q_ring.await(round);
        job = shared.jobs[round % SLOTS];
        job.keys = uniform(job.keys);
        job.reach = uniform(job.reach);
        Q_i = queries_at(shared.Q, turns.id * SLOTS + round % SLOTS);
        softmax = Softmax();
    }

    // Once S has come, for the tile that starts at key j.
    __device__ __forceinline__ void exponentiate(int j) {
        wgmma_settle(S);
        shared.K_ring.release(n);
        mask(S, job, strip, j);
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

    // The scores of the tile at key j, and the values of the tile before, which may be a job's `first`.
    __device__ __forceinline__ void step(int j, bool first) {
        shared.K_ring.await(n);
        turns.take();
        start_scores(S, Q_i, shared.K, n % SLOTS);
        begin_values(first);
        turns.pass();
        wgmma_wait<OVERLAPPED ? 1 : 0>();
        exponentiate(j);
        finish_values();
    }

    __device__ __forceinline__ void run(const TensorMap& out, float* lse, const Schedule& schedule,
                                        const Problem& p) {
        if (turns.id == turns.consumers - 1) {
            turns.pass();  // consumer 0 begins
        }
        begin_job(0);
        shared.K_ring.await(0);
        turns.take();
        start_scores(S, Q_i, shared.K, 0);  // the block's first step has no tile before it
        turns.pass();
        wgmma_wait<0>();
        exponentiate(0);
        advance();

        for (u32 round = 1;; round++) {
            for (int j = Bc; j < job.keys; j += Bc) {
                step(j, j == Bc);
                softmax.rescale(O);
                advance();
            }
            // The product with this job's last values is still to come. It shares a step with the next job.
            bool first = job.keys <= Bc;
            Ending ending(softmax, job, strip, lse, p);
            if (job_number(round) >= schedule.jobs) {
                begin_values(first);
                finish_values();
                ending.store(O, shared.staging[strip / STRIP], out);
                break;
            }
            __syncwarp();  // every lane has read the last job and its share of Q
            shared.Q_ring.release(round - 1);
            begin_job(round);
            step(0, first);
            advance();
            ending.store(O, shared.staging[strip / STRIP], out);
        }

        if (turns.id == 0) {
            turns.take();  // no barrier is left half open
        }
        tma_store_wait<0>();
    }
};

// An SM has 512 registers for each thread of a warpgroup. The producer gives up what it can.
constexpr int PRODUCER_REGISTERS = MAX_CONSUMERS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = MAX_CONSUMERS == 2 ? 232 : 160;

extern "C" __global__ void __launch_bounds__((1 + MAX_CONSUMERS) * WARPGROUP_SIZE, 1)
specialised(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
            const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap out, const i64* kv_start,
            const i64* kv_end, float* lse, Problem p, Schedule schedule) {
    extern __shared__ __align__(1024) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    if (threadIdx.x == 0) {
        tma_prefetch_map(q);
        tma_prefetch_map(k);
        tma_prefetch_map(v);
        tma_prefetch_map(out);
        shared.Q_ring.init(schedule.consumers, 4 * schedule.consumers);
        shared.K_ring.init(1, 4 * schedule.consumers);
        shared.V_ring.init(1, 4 * schedule.consumers);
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
        Scores S;
        Weights P;
        Outputs O = {};  // as in rung 1
        int warp = uniform(warp_id() - 4);
        Turns turns{warp / 4, schedule.consumers};
        float scale_log2 = p.scale * LOG2_E;
        int strip = warp * STRIP;
        Consumer{shared, scale_log2, strip, turns, S, P, O}.run(out, lse, schedule, p);
    }
}
""",
    uses=[PRODUCER],
)

MAX_CONSUMERS = {64: 3, 128: 2}  # by D: as many as have room in the registers for S, P and O
STEP_OVERHEAD = 1.25  # a step takes this long, plus 1 for each consumer: two take far less than twice one's time
SECTION_ROUNDS = 4  # the jobs that a block takes from one section
SHORT_HEAD = 8  # jobs. Such a head is limited by memory, and does best with all its jobs side by side.
MANY_ROUNDS = 8  # enough for the blocks' loads to even out unsorted


class Schedule(NamedTuple):
    consumers: int
    tiles: int
    section: int
    jobs: int


@lru_cache(maxsize=4096)
def fitted_schedule(heads: int, Nq: int, triangle: bool, D: int, sms: int) -> Schedule:
    def time(consumers: int) -> float:
        tiles = ceil_div(Nq, consumers * Br)
        mean_length = (tiles + 1) / (2 * tiles) if triangle else 1  # of a job, against the longest
        return max(1, ceil_div(heads * tiles, sms) * mean_length) * (STEP_OVERHEAD + consumers)

    consumers = min(range(1, MAX_CONSUMERS[D] + 1), key=time)
    tiles = ceil_div(Nq, consumers * Br)
    jobs = heads * tiles
    evens_out = jobs >= MANY_ROUNDS * sms or 2 * sms % tiles == 0  # or there and back pairs long with short
    if not triangle or (tiles <= SHORT_HEAD and evens_out):
        return Schedule(consumers, tiles, 1, jobs)
    section = ceil_div(heads, max(1, jobs // (SECTION_ROUNDS * sms)))
    return Schedule(consumers, tiles, section, jobs)


def flash_3(
    a: Attention, ping_pong: bool = True, overlapped: bool = True, lazy: bool = True, persistent: bool = True
) -> Tensor:
    out, D, arguments = prepare(a)
    (B, Hq, Nq, _), most, sms = a.q.shape, MAX_CONSUMERS[D], card_of(a.q.device).sm_count
    if persistent:
        schedule = fitted_schedule(B * Hq, Nq, a.causal and a.k.shape[2] < 2 * Nq, D, sms)
    else:
        schedule = Schedule(most, ceil_div(Nq, most * Br), 1, B * Hq * ceil_div(Nq, most * Br))
    SPECIALISED(
        min(schedule.jobs, sms) if persistent else schedule.jobs,
        (1 + schedule.consumers) * WARPGROUP_SIZE,
        (*arguments, schedule),
        shared=(3 * most * Br + 4 * Bc) * D * out.element_size() + BARRIER_BYTES,
        early=persistent,
        T=out.dtype,
        D=D,
        Bc=Bc,
        MAX_CONSUMERS=most,
        PING_PONG=ping_pong,
        OVERLAPPED=overlapped,
        LAZY=lazy,
    )
    return out


# ---- The recipe's function ----------------------------------------------------------------------------------


def pays(a: Attention) -> bool:
    """Whether to call `flash_3`. Recipe 01 wins with half a tile of keys, if its blocks all run at once."""
    B, Hq, Nq, _ = a.q.shape
    tiny = a.k.shape[2] <= Bc // 2 and B * Hq * ceil_div(Nq, 2 * Br) <= 2 * card_of(a.q.device).sm_count
    return not tiny and why_not(a) is None


# ---- Peers, cases, and the run ------------------------------------------------------------------------------

one_job = partial(flash_3, persistent=False)
LADDER = Ladder(
    name="attention",
    inputs=portable.inputs,
    verifier=close_to(reference),
    work=portable.work,
    rungs=[
        Rung("wgmma", "TMA and wgmma, one thing at a time", in_order),
        Rung(
            "producer", "a producer and consumers", partial(one_job, ping_pong=False, overlapped=False, lazy=False)
        ),
        Rung("ping-pong", "the consumers take turns", partial(one_job, overlapped=False, lazy=False)),
        Rung("overlapped", "softmax starts during P V", partial(one_job, lazy=False)),
        Rung("lazy", "m moves only when it must", one_job),
        Rung("persistent", "a block an SM, many jobs", flash_3),
    ],
    peers=[
        Peer("recipe 01", lambda a: partial(portable.best_rung(a), a), same_result=False),
        *portable.LADDER.peers,
    ],
    checks=[
        Case(torch.float16, B=1, H=1, N=200, d=40, causal=True, Nk=170),
        Case(torch.bfloat16, B=2, H=2, N=33, d=128, causal=True, Hkv=1, Nk=300, padded=True),
    ],
    counted=[Case(torch.bfloat16, B=1, H=1, N=128, d=128, Nk=512)],
    timed=[
        Case(torch.bfloat16, B=2, H=16, N=2048, d=d, causal=causal) for d, causal in ((64, False), (128, True))
    ],
    full=portable.LADDER.full,
)
RECIPE = Recipe([LADDER], [against_length(LADDER, textbook=False)])

if __name__ == "__main__":
    main(RECIPE)
