"""01 Flash attention: exact attention without storing the N x N scores.

Problem   O = softmax(scale * Q K^T) V for each head. q is [B, Hq, Nq, d], k and v are [B, Hkv, Nk, d], in fp32,
          fp16 or bf16. Hq / Hkv query heads share a KV head. Masks: causal, and a range of keys a sequence.
Cost      4 N^2 d FLOPs a head. Inputs and output are 8 N d bytes in 16 bits, but the textbook way also writes
          and reads the scores S and the probabilities P: 16 N^2 bytes in fp32, so d / 4 FLOPs a byte. Tensor
          cores need 200 or more to stay busy. Memory traffic is the limit, and at long N so is memory itself.
Idea      Softmax needs a whole row only for its maximum m and its sum l. Keep both running, a tile at a time:

              for each tile Q_i of Br queries, in parallel:
                  m = -inf, l = 0, O = 0
                  for each tile K_j, V_j of Bc keys:
                      S = scale * Q_i K_j^T                       Br x Bc: small enough to stay on chip
                      m_new = max(m, rowmax(S));  P = exp(S - m_new)
                      alpha = exp(m - m_new);     m = m_new       all sums so far were relative to the old m
                      l = alpha * l + rowsum(P);  O = alpha * O + P V_j
                  O_i = O / l

Paper     [1] Dao, Fu, Ermon, Rudra, Re 2022, FlashAttention, Algorithm 1   https://arxiv.org/abs/2205.14135
          [2] Dao 2023, FlashAttention-2, Algorithm 1 and section 3.3       https://arxiv.org/abs/2307.08691

              symbol      variable     rung 2 [1]       rung 3 [2]       rungs 4 to 6 [2]
              Q_i K_j V_j Q_i K_j V_j  shared memory    shared memory    shared memory
              S, P        S, P         registers        registers        registers, as mma fragments
              m, l, O     m, l, O      global memory    registers        registers, as mma fragments

          We depart from both in small ways. A row that sees no key gives zeros, not 0 / 0. Tiles are sized for
          warps, not by the paper's formula in the SRAM size. Rungs 4 to 6 work in base 2, as the hardware does.
Limits    d <= 256, no dropout or additive bias; the backward pass is recipe 17. The tensor-core rungs take 16-bit
          inputs with d a multiple of 8 up to 128; rung 3 takes all the rest, at a fraction of their speed. A
          single query leaves most of the GPU idle: that is recipe 02. On an H100, cuDNN uses instructions (wgmma,
          TMA) that these portable kernels do not, and is well ahead: recipe 11 uses them.
Try       1. Delete the barrier in rung 3 that follows the loads, and run with --simulate: it names the race.
          2. In `chunk_at`, change `row & 7` to `row & 3`, and run with --simulate --lines: half the rows of an
             ldmatrix collide again, and the bank conflicts return.
          3. In TENSOR_CORE_TILES, halve Br. Each K and V tile then serves half as many queries: with --simulate
             the bytes read nearly double.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook.bench import Case, Ladder, Recipe, Rung, Unsupported, Work, close_to, main
from kernel_cookbook.bench.lengths import against_length
from kernel_cookbook.bench.sdpa import sdpa, sdpa_peers
from kernel_cookbook.cards import card_of
from kernel_cookbook.heads import check_heads, checked_scale
from kernel_cookbook.inputs import (
    ceil_div,
    check_floats,
    check_indices,
    check_shapes,
    check_tensors,
    dense_rows,
    rows_aligned,
)
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.memory import empty

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend


class Attention(NamedTuple):
    """The arguments of every rung. If `lse` is given, it receives each query's log-sum-exp, m + log(l)."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool
    scale: float
    kv_start: Tensor | None = None
    kv_end: Tensor | None = None
    lse: Tensor | None = None


# ---- Reference: the formula in float64, a head at a time ----------------------------------------------------


def reference(a: Attention) -> Tensor:
    (B, Hq, Nq, _), (_, Hkv, Nk, _) = a.q.shape, a.k.shape
    out = torch.zeros_like(a.q, dtype=torch.float64)
    for b in range(B):
        start = 0 if a.kv_start is None else max(int(a.kv_start[b]), 0)
        end = Nk if a.kv_end is None else max(int(a.kv_end[b]), 0)
        for h in range(Hq):
            K, V = (x[b, h // (Hq // Hkv), start:end].double() for x in (a.k, a.v))
            visible = torch.ones(Nq, len(K), dtype=torch.bool, device=K.device)
            visible = visible.tril(len(K) - Nq) if a.causal else visible
            S = (a.scale * a.q[b, h].double() @ K.T).masked_fill(~visible, -math.inf)
            out[b, h] = S.softmax(-1).masked_fill(~visible, 0) @ V
    return out


# ---- What all rungs share: where a head's data is, and which keys a query sees ------------------------------
#
# Keys are numbered from kv_start, so padding on either side is never read. With Nq = 3 and 5 valid keys:
#
#       key   pad | 0 1 2 3 4 | pad
#   query 0       | x x x . . |         A causal mask lines the LAST query up with the last valid key: the
#   query 1       | x x x x . |         queries are the newest tokens. Each sees a prefix of the keys, so
#   query 2       | x x x x x |         the whole mask is one number a query.

HEAD = Snippet(r"""
struct Problem {
    Strides q, k, v;
    int Hq, Hkv, Nq, Nk, d;
    float scale;
    bool causal;
};

// One query head of one sequence. Heads are numbered through the batch: index = b * Hq + h.
struct Head {
    i64 q, k, v;  // offsets of its first query, and of its first valid key and value
    i64 row;      // of its first query in the output, [B * Hq * Nq, d]
    int keys;     // how many are valid
    int reach;    // query i sees keys 0 to i + reach - 1

    __device__ Head(const Problem& p, int index, const i64* kv_start, const i64* kv_end) {
        int b = index / p.Hq;
        int h = index % p.Hq;
        int kv_h = h / (p.Hq / p.Hkv);
        int start = kv_start ? clamp(kv_start[b], 0, p.Nk) : 0;
        int end = kv_end ? clamp(kv_end[b], start, p.Nk) : p.Nk;
        q = b * p.q.batch + h * p.q.head;
        k = b * p.k.batch + kv_h * p.k.head + start * p.k.row;
        v = b * p.v.batch + kv_h * p.v.head + start * p.v.row;
        row = i64(index) * p.Nq;
        keys = end - start;
        reach = p.causal ? keys - p.Nq + 1 : keys;
    }

    __device__ int keys_seen_by(int i) const {
        return max(0, min(i + reach, keys));
    }
};

// What to subtract before exp. Until a row meets its first key m is -inf, and -inf - -inf would be NaN.
__device__ float shift_for(float m) {
    return m == -INFINITY ? 0.0f : m;
}

__device__ float reciprocal_or_zero(float l) {
    return l == 0.0f ? 0.0f : 1.0f / l;
}
""")


def problem(a: Attention) -> tuple[object, ...]:
    """The `Problem` struct."""
    (_, Hq, Nq, d), (_, Hkv, Nk, _) = a.q.shape, a.k.shape
    return a.q.stride()[:3], a.k.stride()[:3], a.v.stride()[:3], Hq, Hkv, Nq, Nk, d, a.scale, a.causal


# ---- Rung 1: naive ------------------------------------------------------------------------------------------
# The formula as written: one kernel stores all of S, the next turns it into P, the last multiplies by V.

SCORES = Kernel(
    r"""
// A thread for each score. Neighbouring threads read different rows of K, so no two share a memory sector.
extern "C" __global__ void scores(const T* q, const T* k, const i64* kv_start, const i64* kv_end, float* S,
                                  i64 rows, Problem p) {
    i64 row = global_thread_id() / p.Nk;
    int j = global_thread_id() % p.Nk;
    if (row >= rows) {
        return;
    }
    Head head(p, row / p.Nq, kv_start, kv_end);
    int i = row % p.Nq;
    float score = -INFINITY;
    if (j < head.keys_seen_by(i)) {
        float dot = 0.0f;
        for (int c = 0; c < p.d; c++) {
            dot += q[head.q + i * p.q.row + c] * k[head.k + j * p.k.row + c];
        }
        score = p.scale * dot;
    }
    S[row * p.Nk + j] = score;
}
""",
    uses=[HEAD],
)

PROBABILITIES = Kernel(
    r"""
// A block of one warp for each row. P overwrites S.
extern "C" __global__ void probabilities(float* S, float* lse, int Nk) {
    float* row = S + i64(blockIdx.x) * Nk;
    float m = -INFINITY;
    for (int j = lane_id(); j < Nk; j += WARP_SIZE) {
        m = max(m, row[j]);
    }
    m = shift_for(warp_max(m));
    float l = 0.0f;
    for (int j = lane_id(); j < Nk; j += WARP_SIZE) {
        l += expf(row[j] - m);
    }
    l = warp_sum(l);
    for (int j = lane_id(); j < Nk; j += WARP_SIZE) {
        row[j] = expf(row[j] - m) * reciprocal_or_zero(l);
    }
    if (lse && lane_id() == 0) {
        lse[blockIdx.x] = m + logf(l);
    }
}
""",
    uses=[HEAD],
)

WEIGHTED_VALUES = Kernel(
    r"""
// A thread for each element of the output.
extern "C" __global__ void weighted_values(const float* P, const T* v, const i64* kv_start, const i64* kv_end,
                                           T* out, i64 rows, Problem p) {
    i64 row = global_thread_id() / p.d;
    int c = global_thread_id() % p.d;
    if (row >= rows) {
        return;
    }
    Head head(p, row / p.Nq, kv_start, kv_end);
    float sum = 0.0f;
    for (int j = 0; j < head.keys_seen_by(row % p.Nq); j++) {
        sum += P[row * p.Nk + j] * v[head.v + j * p.v.row + c];
    }
    out[row * p.d + c] = T(sum);
}
""",
    uses=[HEAD],
)


def naive(a: Attention) -> Tensor:
    rows, Nk, threads, T = math.prod(a.q.shape[:3]), a.k.shape[2], 256, a.q.dtype
    S = empty((rows, Nk), torch.float32, a.q.device)
    out = empty(a.q.shape, T, a.q.device)
    SCORES(ceil_div(S.numel(), threads), threads, (a.q, a.k, a.kv_start, a.kv_end, S, rows, problem(a)), T=T)
    PROBABILITIES(rows, 32, (S, a.lse, Nk))
    arguments = (S, a.v, a.kv_start, a.kv_end, out, rows, problem(a))
    WEIGHTED_VALUES(ceil_div(out.numel(), threads), threads, arguments, T=T)
    return out


# ---- Rung 2: FlashAttention-1 -------------------------------------------------------------------------------
# Rung 1 moves N x N numbers through global memory four times. Here a block copies tiles of Q, K and V into
# shared memory and uses each tile of S where it is made. Warp w takes query w of the tile. Its lane j works out
# the score of key j, and then owns columns j, j + 32, ... of the output row:
#
#                    K_j^T                                 V_j                    D is d rounded up to 32
#                 lane 0 .. 31                      lane 0 .. 31 | 0 .. 31
#   Q_i  warp w  [ one score each ]  -> P ->  warp w  [  O[0]    |  O[1]  ]

TILES = Snippet(
    r"""
constexpr int COLUMNS = D / WARP_SIZE;  // of the output row, for each lane

// Copies `rows` rows of d values into a tile, and fills the rest of it with zeros.
template <int ROWS, int PITCH>
__device__ void load_tile(float (&tile)[ROWS][PITCH], const T* from, i64 stride, int rows, int d) {
    for (int at = threadIdx.x; at < ROWS * D; at += blockDim.x) {
        int r = at / D;
        int c = at % D;
        tile[r][c] = r < rows && c < d ? float(from[r * stride + c]) : 0.0f;
    }
}

// The score of this lane's key, or -inf if it is not among the first `visible`. The lanes read down a column of
// K_j; a pitch of D + 1 puts those 32 words in 32 different banks.
__device__ float score(const float* query, const float (&K_j)[Bc][D + 1], int visible, float scale) {
    if (lane_id() >= min(visible, Bc)) {
        return -INFINITY;
    }
    float dot = 0.0f;
#pragma unroll 32
    for (int c = 0; c < D; c++) {
        dot += query[c] * K_j[lane_id()][c];
    }
    return __fmul_rn(scale, dot);  // rounded here, never fused into S - m: the largest S must give exactly 0
}

// O += P V_j, where lane j holds P for key j.
__device__ void add_values(float (&O)[COLUMNS], float P, const float (&V_j)[Bc][D]) {
#pragma unroll
    for (int j = 0; j < Bc; j++) {
        float weight = __shfl_sync(ALL_LANES, P, j);
#pragma unroll
        for (int t = 0; t < COLUMNS; t++) {
            O[t] += weight * V_j[j][t * WARP_SIZE + lane_id()];
        }
    }
}
""",
    uses=[HEAD],
)

FLASH_1 = Kernel(
    r"""
// A block for each head; line numbers are those of Algorithm 1 in [1]. O, l and m arrive as 0, 0, -inf (line 2).
extern "C" __global__ void __launch_bounds__(Br * WARP_SIZE)
flash_1(const T* q, const T* k, const T* v, const i64* kv_start, const i64* kv_end, float* O, float* l, float* m,
        T* out, float* lse, Problem p) {
    __shared__ float Q_i[Br][D], K_j[Bc][D + 1], V_j[Bc][D];
    Head head(p, blockIdx.x, kv_start, kv_end);

    for (int j = 0; j < head.keys; j += Bc) {                                           // line 5
        load_tile(K_j, k + head.k + j * p.k.row, p.k.row, head.keys - j, p.d);          // line 6
        load_tile(V_j, v + head.v + j * p.v.row, p.v.row, head.keys - j, p.d);
        for (int i = max(0, j + 1 - head.reach); i < p.Nq; i += Br) {                   // line 7
            load_tile(Q_i, q + head.q + i * p.q.row, p.q.row, p.Nq - i, p.d);           // line 8
            int query = i + warp_id();
            i64 row = head.row + query;
            float m_old = query < p.Nq ? m[row] : 0.0f;
            float l_old = query < p.Nq ? l[row] : 0.0f;
            __syncthreads();  // the tiles are whole, and every lane has read the old m and l

            if (query < p.Nq) {
                float S = score(Q_i[warp_id()], K_j, head.keys_seen_by(query) - j, p.scale);  // line 9
                float m_tile = warp_max(S);                                                   // line 10
                float P = expf(S - shift_for(m_tile));
                float m_new = max(m_old, m_tile);                                             // line 11
                float alpha = expf(m_old - shift_for(m_new));
                float beta = expf(m_tile - shift_for(m_new));
                float l_new = alpha * l_old + beta * warp_sum(P);
                float PV[COLUMNS] = {};
                add_values(PV, P, V_j);
                for (int t = 0; t < COLUMNS; t++) {                                           // line 12
                    float& o = O[row * D + t * WARP_SIZE + lane_id()];
                    o = (l_old * alpha * o + beta * PV[t]) * reciprocal_or_zero(l_new);
                }
                if (lane_id() == 0) {                                                         // line 13
                    l[row] = l_new;
                    m[row] = m_new;
                }
            }
            __syncthreads();  // all warps are done with the tiles, and their O, l and m are written
        }
    }

    for (i64 row = head.row + warp_id(); row < head.row + p.Nq; row += Br) {            // line 16
        for (int c = lane_id(); c < p.d; c += WARP_SIZE) {
            out[row * p.d + c] = T(O[row * D + c]);
        }
        if (lse && lane_id() == 0) {
            lse[row] = m[row] + logf(l[row]);
        }
    }
}
""",
    uses=[TILES],
)


def plain_tiles(d: int) -> tuple[int, int, int]:
    """Br, Bc and D. The three tiles hold fp32, and must fit the 48 KB that every card gives a block."""
    D = 32 * ceil_div(d, 32)
    return (16, 32, D) if D <= 128 else (8, 16, D)


def flash_1(a: Attention) -> Tensor:
    B, Hq, Nq, d = a.q.shape
    Br, Bc, D = plain_tiles(d)
    O = empty((B, Hq, Nq, D), torch.float32, a.q.device).zero_()
    l = empty((B, Hq, Nq), torch.float32, a.q.device).zero_()
    m = empty((B, Hq, Nq), torch.float32, a.q.device).fill_(-math.inf)
    out = empty(a.q.shape, a.q.dtype, a.q.device)
    arguments = (a.q, a.k, a.v, a.kv_start, a.kv_end, O, l, m, out, a.lse, problem(a))
    FLASH_1(B * Hq, 32 * Br, arguments, T=a.q.dtype, Br=Br, Bc=Bc, D=D)
    return out


# ---- Rung 3: FlashAttention-2's loop order ------------------------------------------------------------------
# Rung 2 reads and writes all of O for every key tile, and has only a block a head to fill the GPU with. Swap the
# loops: a block owns one tile of queries and streams the keys past it. O, l and m never leave the registers, the
# query tiles run in parallel, and the division by l waits until the end. This rung takes every input.

FLASH_2 = Kernel(
    r"""
// A block for each tile of queries of each head; line numbers are those of Algorithm 1 in [2].
extern "C" __global__ void __launch_bounds__(Br * WARP_SIZE)
flash_2(const T* q, const T* k, const T* v, const i64* kv_start, const i64* kv_end, T* out, float* lse,
        Problem p) {
    __shared__ float Q_i[Br][D], K_j[Bc][D + 1], V_j[Bc][D];
    int tiles = ceil_div(p.Nq, Br);
    Head head(p, blockIdx.x / tiles, kv_start, kv_end);
    int i = blockIdx.x % tiles * Br;                                                    // line 3
    int query = i + warp_id();

    load_tile(Q_i, q + head.q + i * p.q.row, p.q.row, p.Nq - i, p.d);                   // line 4
    float O[COLUMNS] = {};                                                              // line 5
    float l = 0.0f;
    float m = -INFINITY;

    // Key tiles that not even the last query sees are skipped: half of them, under a causal mask.
    for (int j = 0; j < head.keys_seen_by(i + Br - 1); j += Bc) {                       // line 6
        load_tile(K_j, k + head.k + j * p.k.row, p.k.row, head.keys - j, p.d);          // line 7
        load_tile(V_j, v + head.v + j * p.v.row, p.v.row, head.keys - j, p.d);
        __syncthreads();  // the tiles are whole

        float S = score(Q_i[warp_id()], K_j, head.keys_seen_by(query) - j, p.scale);    // line 8
        float m_new = max(m, warp_max(S));                                              // line 9
        float P = expf(S - shift_for(m_new));
        float alpha = expf(m - shift_for(m_new));
        l = alpha * l + warp_sum(P);
        m = m_new;
        for (int t = 0; t < COLUMNS; t++) {                                             // line 10
            O[t] *= alpha;
        }
        add_values(O, P, V_j);
        __syncthreads();  // all warps are done with K_j and V_j
    }

    if (query >= p.Nq) {
        return;
    }
    for (int t = 0; t < COLUMNS; t++) {                                                 // lines 12 and 14
        int c = t * WARP_SIZE + lane_id();
        if (c < p.d) {
            out[(head.row + query) * p.d + c] = T(O[t] * reciprocal_or_zero(l));
        }
    }
    if (lse && lane_id() == 0) {                                                        // lines 13 and 15
        lse[head.row + query] = m + logf(l);
    }
}
""",
    uses=[TILES],
)


def flash_2(a: Attention) -> Tensor:
    B, Hq, Nq, d = a.q.shape
    Br, Bc, D = plain_tiles(d)
    out = empty(a.q.shape, a.q.dtype, a.q.device)
    arguments = (a.q, a.k, a.v, a.kv_start, a.kv_end, out, a.lse, problem(a))
    FLASH_2(B * Hq * ceil_div(Nq, Br), 32 * Br, arguments, T=a.q.dtype, Br=Br, Bc=Bc, D=D)
    return out


# ---- Rungs 4, 5 and 6: tensor cores, swizzled, pipelined ----------------------------------------------------
# Rung 4. Rung 3 reads shared memory for every multiply-add. One mma does 2048 of them on registers. As in section
# 3.3 of [2], warps split the QUERIES and share K and V, so no warp ever needs another's m, l or O. A warp has
# SLICES slices of 16 queries. common/cuda/tensor_core.cuh draws the layouts; what matters here is that
#
#      S, two 16 x 8 results side by side       P, the 16 x 16 operand of the next mma
#      [ S[n][0,1] ] [ S[n+1][0,1] ]            [ a[0] ] [ a[2] ]     are the same values in the same lanes,
#      [ S[n][2,3] ] [ S[n+1][2,3] ]            [ a[1] ] [ a[3] ]     so P never leaves the registers.
#
# Rung 5 (SWIZZLED). ldmatrix reads the same 16-byte chunk of 8 rows. Rows are a multiple of 128 bytes long, the
# width of all the banks, so those 8 reads queue for the same 4 banks. Store chunk c of row r at place c ^ (r & 7):
#
#      row 0   0 1 2 3 4 5 6 7
#      row 1   1 0 3 2 5 4 7 6        each chunk number now appears in 8 different columns
#      row 2   2 3 0 1 6 7 4 5
#
# Rung 6 (PIPELINED). So far the warps idle while a tile arrives. But V's buffer is free while S is computed, and
# K's while P V is. Start each copy and wait for it only when it is needed; it costs no more shared memory:
#
#      copy       | V_j             | K_j+1                  | V_j+1
#      compute    | S = Q K_j^T     | softmax, O += P V_j    | S = Q K_j+1^T

SWIZZLE = Snippet(r"""
constexpr int CHUNK = 8;           // elements in 16 bytes
constexpr int CHUNKS = D / CHUNK;  // in a row

__device__ T* chunk_at(T* tile, int row, int chunk) {
    int place = SWIZZLED ? chunk ^ (row & 7) : chunk;
    return tile + row * D + place * CHUNK;
}

// The address that this lane gives ldmatrix for the 16 x 16 square at (row, column) of a tile. Its four 8 x 8
// blocks arrive column by column, or ROW_BY_ROW: whichever puts an mma's operands in adjacent registers.
// The swizzle repeats every 8 rows and 64 columns, so most of the address is a constant that costs nothing.
template <bool ROW_BY_ROW = false>
__device__ T* square_at(T* tile, int row, int column) {
    int block = lane_id() / 8;
    int down = ROW_BY_ROW ? block / 2 : block % 2;
    int right = ROW_BY_ROW ? block % 2 : block / 2;
    T* within_period = chunk_at(tile, 8 * down + lane_id() % 8, column % 64 / CHUNK + right);
    return within_period + (row * D + column / 64 * 64);
}
""")

FLASH_MMA = Kernel(
    r"""
constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int SLICES = Br / WARPS / 16;  // of 16 queries, for each warp
static_assert(THREADS / CHUNKS % 8 == 0, "copy_tile steps by whole periods of the swizzle");

// Starts copying `rows` rows of d values into a tile; zeros fill the rest. Without a pipeline, waits at once.
template <int ROWS>
__device__ void copy_tile(T* tile, const T* from, i64 stride, int rows, int d) {
    constexpr int ROWS_AT_ONCE = THREADS / CHUNKS;
    int row = threadIdx.x / CHUNKS;
    int chunk = threadIdx.x % CHUNKS;
    int rows_left = chunk * CHUNK < d ? rows - row : 0;
    from += row * stride + chunk * CHUNK;
#pragma unroll
    for (int r = 0; r < ROWS; r += ROWS_AT_ONCE) {
        cp_async(chunk_at(tile, row, chunk) + r * D, from, r < rows_left);
        from += ROWS_AT_ONCE * stride;
    }
    cp_async_commit();
    if (!PIPELINED) {
        cp_async_wait<0>();
    }
}

// S = Q K^T for this warp's queries. K is stored a key a row, which is how mma wants its B.
__device__ void multiply_keys(float (&S)[SLICES][Bc / 8][4], T* Q_warp, T* K_j) {
#pragma unroll
    for (int c = 0; c < D; c += 16) {
        u32 a[SLICES][4];
#pragma unroll
        for (int s = 0; s < SLICES; s++) {
            ldmatrix(a[s], square_at(Q_warp, 16 * s, c));
        }
#pragma unroll
        for (int n = 0; n < Bc / 8; n += 2) {
            u32 b[4];
            ldmatrix(b, square_at<true>(K_j, 8 * n, c));
#pragma unroll
            for (int s = 0; s < SLICES; s++) {
                mma<T>(S[s][n], a[s], b[0], b[1]);
                mma<T>(S[s][n + 1], a[s], b[2], b[3]);
            }
        }
    }
}

// O += P V. Here the sum runs over the keys, down the rows of V, so ldmatrix transposes.
__device__ void multiply_values(float (&O)[SLICES][D / 8][4], const float (&P)[SLICES][Bc / 8][4], T* V_j) {
#pragma unroll
    for (int n = 0; n < Bc / 8; n += 2) {
        u32 a[SLICES][4];
#pragma unroll
        for (int s = 0; s < SLICES; s++) {
            a[s][0] = pack2<T>(P[s][n][0], P[s][n][1]);
            a[s][1] = pack2<T>(P[s][n][2], P[s][n][3]);
            a[s][2] = pack2<T>(P[s][n + 1][0], P[s][n + 1][1]);
            a[s][3] = pack2<T>(P[s][n + 1][2], P[s][n + 1][3]);
        }
#pragma unroll
        for (int c = 0; c < D / 8; c += 2) {
            u32 b[4];
            ldmatrix_transposed(b, square_at(V_j, 8 * n, 8 * c));
#pragma unroll
            for (int s = 0; s < SLICES; s++) {
                mma<T>(O[s][c], a[s], b[0], b[1]);
                mma<T>(O[s][c + 1], a[s], b[2], b[3]);
            }
        }
    }
}

// A lane works on 2 * SLICES queries, 8 rows apart, and shares each with three neighbours. This gives its part
// of query r: its x-th value lies in column 2 * (lane % 4) + x / 2 * 8 + x % 2.
//
//      column    0 1  2 3  4 5  6 7  |  8 9  10 11  12 13  14 15  | ...
//      lane % 4   0    1    2    3   |   0     1      2      3
//      x         0 1  0 1  0 1  0 1  |  2 3   2 3    2 3    2 3
template <int BLOCKS>
__device__ float& value_of(float (&fragments)[SLICES][BLOCKS][4], int r, int x) {
    return fragments[r / 2][x / 2][r % 2 * 2 + x % 2];
}

// Turns query r's scores into P, in place, and moves its l and O to the new maximum. S and m are not yet scaled:
// the scale joins the change to base 2. Each lane keeps only its own part of l; the four parts meet at the end.
__device__ void softmax_step(float (&S)[SLICES][Bc / 8][4], float (&O)[SLICES][D / 8][4], float& m, float& l,
                             int r, float scale_log2) {
    float m_new = m;
#pragma unroll
    for (int x = 0; x < Bc / 4; x++) {
        m_new = max(m_new, value_of(S, r, x));
    }
    m_new = warp_max<4>(m_new);
    float shift = shift_for(m_new);
    float alpha = fast_exp2((m - shift) * scale_log2);
    m = m_new;
    l *= alpha;
#pragma unroll
    for (int x = 0; x < Bc / 4; x++) {
        float& P = value_of(S, r, x);
        P = fast_exp2((P - shift) * scale_log2);
        l += P;
    }
#pragma unroll
    for (int x = 0; x < D / 4; x++) {
        value_of(O, r, x) *= alpha;
    }
}

// Line numbers are those of Algorithm 1 in [2].
extern "C" __global__ void __launch_bounds__(THREADS)
flash_mma(const T* q, const T* k, const T* v, const i64* kv_start, const i64* kv_end, T* out, float* lse,
          Problem p) {
    extern __shared__ __align__(128) T Q_i[];
    T* K_j = Q_i + Br * D;
    T* V_j = K_j + Bc * D;
    int tiles = ceil_div(p.Nq, Br);
    Head head(p, blockIdx.x / tiles, kv_start, kv_end);
    int i = (tiles - 1 - blockIdx.x % tiles) * Br;  // last tile first: under a causal mask it has the most work
    int warp_row = warp_id() * 16 * SLICES;
    int lane_row = warp_row + lane_id() / 4;        // this lane's query r is row lane_row + 8 * r of the tile
    int keys = head.keys_seen_by(i + Br - 1);
    k += head.k;
    v += head.v;

    float O[SLICES][D / 8][4] = {};                                                     // line 5
    float l[2 * SLICES] = {};
    float m[2 * SLICES];
    for (float& maximum : m) {
        maximum = -INFINITY;
    }
    copy_tile<Br>(Q_i, q + head.q + i * p.q.row, p.q.row, p.Nq - i, p.d);               // line 4
    copy_tile<Bc>(K_j, k, p.k.row, keys, p.d);
    cp_async_wait<0>();
    __syncthreads();  // Q_i and the first K_j are whole

    for (int j = 0; j < keys; j += Bc) {                                                // line 6
        copy_tile<Bc>(V_j, v + j * p.v.row, p.v.row, keys - j, p.d);                    // line 7
        float S[SLICES][Bc / 8][4] = {};
        multiply_keys(S, Q_i + warp_row * D, K_j);                                      // line 8
        cp_async_wait<0>();
        __syncthreads();  // V_j is whole, and all warps are done with K_j

        copy_tile<Bc>(K_j, k + (j + Bc) * p.k.row, p.k.row, keys - j - Bc, p.d);
        if (j + Bc > head.keys_seen_by(i + warp_row)) {  // only the last tiles hide any key from this warp
#pragma unroll
            for (int r = 0; r < 2 * SLICES; r++) {
                int visible = head.keys_seen_by(i + lane_row + 8 * r) - j - 2 * (lane_id() % 4);
#pragma unroll
                for (int x = 0; x < Bc / 4; x++) {
                    int column = x / 2 * 8 + x % 2;  // counted, like `visible`, from this lane's first
                    value_of(S, r, x) = column < visible ? value_of(S, r, x) : -INFINITY;
                }
            }
        }
#pragma unroll
        for (int r = 0; r < 2 * SLICES; r++) {                                          // line 9
            softmax_step(S, O, m[r], l[r], r, p.scale * LOG2_E);
        }
        multiply_values(O, S, V_j);                                                     // line 10
        cp_async_wait<0>();
        __syncthreads();  // the next K_j is whole, and all warps are done with V_j
    }

    // A lane holds O in scattered pairs. They go through Q_i, now free, to be stored as whole rows.
#pragma unroll
    for (int r = 0; r < 2 * SLICES; r++) {
        int row = lane_row + 8 * r;
        float total = warp_sum<4>(l[r]);
        float inverse = reciprocal_or_zero(total);                                      // line 12
#pragma unroll
        for (int x = 0; x < D / 4; x += 2) {
            u32* pairs = reinterpret_cast<u32*>(chunk_at(Q_i, row, x / 2));
            pairs[lane_id() % 4] = pack2<T>(value_of(O, r, x) * inverse, value_of(O, r, x + 1) * inverse);
        }
        if (lse && lane_id() % 4 == 0 && i + row < p.Nq) {                              // lines 13 and 15
            lse[head.row + i + row] = m[r] * p.scale + logf(total);
        }
    }
    __syncthreads();  // all of O is in Q_i
    int chunk = threadIdx.x % CHUNKS;
    for (int row = threadIdx.x / CHUNKS; row < Br; row += THREADS / CHUNKS) {           // line 14
        if (i + row < p.Nq && chunk * CHUNK < p.d) {
            Vec<T>::load(chunk_at(Q_i, row, chunk)).store(out + (head.row + i + row) * p.d + chunk * CHUNK);
        }
    }
}
""",
    uses=[HEAD, SWIZZLE],
)

# D -> Br, Bc, warps. S and O fill most of a thread's 255 registers; the tiles fit the T4's 64 KB.
TENSOR_CORE_TILES = {64: (128, 64, 4), 128: (128, 64, 4)}


def why_not_tensor_cores(a: Attention) -> str | None:
    if not card_of(a.q.device).has_tensor_cores(a.q.dtype):
        return f"no tensor cores for {a.q.dtype} here"
    if a.q.shape[-1] > 128 or not all(map(rows_aligned, (a.q, a.k, a.v))):
        return "needs d <= 128, in rows aligned to 16 bytes"
    if a.scale < 1e-30:
        return "needs a positive scale, to take the maximum before scaling"
    return None


def flash_mma(a: Attention, swizzled: bool = True, pipelined: bool = True) -> Tensor:
    if reason := why_not_tensor_cores(a):
        raise Unsupported(reason)
    B, Hq, Nq, d = a.q.shape
    D = 64 if d <= 64 else 128
    Br, Bc, warps = TENSOR_CORE_TILES[D]
    out = empty(a.q.shape, a.q.dtype, a.q.device)
    FLASH_MMA(
        B * Hq * ceil_div(Nq, Br),
        32 * warps,
        (a.q, a.k, a.v, a.kv_start, a.kv_end, out, a.lse, problem(a)),
        shared=(Br + 2 * Bc) * D * a.q.element_size(),
        T=a.q.dtype,
        D=D,
        Br=Br,
        Bc=Bc,
        WARPS=warps,
        SWIZZLED=swizzled,
        PIPELINED=pipelined,
    )
    return out


# ---- The recipe's function ----------------------------------------------------------------------------------


def arrange(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    kv_start: Tensor | None = None,
    kv_end: Tensor | None = None,
    return_lse: bool = False,
) -> Attention:
    """Checks the arguments of kc.flash_attention, and brings them into the form that the rungs take."""
    check_floats(q=q, k=k, v=v)
    size = check_shapes(q=(q, "B Hq Nq d"), k=(k, "B Hkv Nk d"), v=(v, "B Hkv Nk d"))
    check_heads(size["Hq"], size["Hkv"], size["d"])
    for name, bound in (("kv_start", kv_start), ("kv_end", kv_end)):
        if bound is not None:
            check_tensors(q=q, **{name: bound})
            check_indices(**{name: bound})
            check_shapes(q=(q, "B Hq Nq d"), **{name: (bound, "B")})
    scale = checked_scale(scale, size["d"])

    start, end = (None if bound is None else bound.long().contiguous() for bound in (kv_start, kv_end))
    lse = empty(q.shape[:3], torch.float32, q.device) if return_lse else None
    return Attention(dense_rows(q), dense_rows(k), dense_rows(v), bool(causal), scale, start, end, lse)


def best_rung(a: Attention) -> Callable[[Attention], Tensor]:
    return flash_2 if why_not_tensor_cores(a) else flash_mma


def flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
    """kc.flash_attention on this recipe's rungs alone. On an H100 that function prefers recipe 11."""
    a = arrange(q, k, v, **options)
    out = best_rung(a)(a)
    return out if a.lse is None else (out, a.lse)


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def inputs(
    dtype: torch.dtype,
    device: torch.device,
    B: int,
    H: int,
    N: int,
    d: int,
    causal: bool = False,
    Hkv: int | None = None,
    Nk: int | None = None,
    padded: bool = False,
) -> tuple[Attention]:
    Hkv = Hkv or H
    Nk = N if Nk is None else Nk
    check_heads(H, Hkv, d)
    q = torch.randn(B, H, N, d, dtype=dtype, device=device)
    k, v = (torch.randn(B, Hkv, Nk, d, dtype=dtype, device=device) for _ in range(2))
    if not padded:
        return (Attention(q, k, v, bool(causal), d**-0.5),)
    start, end = 3 + torch.arange(B, device=device), Nk - 5 * torch.arange(B, device=device)
    for b in range(B):  # a kernel that touches the padding turns out NaN
        for x in (k, v):
            x[b, :, : start[b]] = x[b, :, end[b] :] = math.nan
    return (Attention(q, k, v, bool(causal), d**-0.5, start, end),)


def work(a: Attention) -> Work:
    """Only the scores that the causal mask leaves count."""
    (B, H, Nq, d), Nk = a.q.shape, a.k.shape[2]
    scores = sum(max(0, Nk - back) for back in range(Nq)) if a.causal else Nq * Nk
    return Work(4 * B * H * scores * d, "TFLOP/s")


def peer(backend: SDPBackend, a: Attention) -> Callable[[], Tensor]:
    return partial(sdpa, backend, a.q, a.k, a.v, a.causal)


LADDER = Ladder(
    name="attention",
    inputs=inputs,
    verifier=close_to(reference),
    work=work,
    rungs=[
        Rung("naive", "store all N x N scores", naive),
        Rung("flash-1", "tiles and a running softmax", flash_1),
        Rung("flash-2", "a block owns its queries", flash_2),
        Rung("mma", "tensor cores, P in registers", partial(flash_mma, swizzled=False, pipelined=False)),
        Rung("swizzled", "no bank conflicts", partial(flash_mma, pipelined=False)),
        Rung("pipelined", "copy while computing", flash_mma),
    ],
    peers=sdpa_peers(peer),
    checks=[
        Case(torch.float16, B=1, H=2, N=130, d=64, causal=True),
        Case(torch.bfloat16, B=2, H=4, N=33, d=128, causal=True, Hkv=2, Nk=77, padded=True),
        Case(torch.float16, B=1, H=1, N=40, d=40, causal=True, Nk=31),
        Case(torch.float32, B=1, H=2, N=19, d=201, Hkv=1, Nk=35),
    ],
    counted=[Case(torch.float16, B=1, H=1, N=256, d=64)],
    timed=[Case(torch.float16, B=2, H=16, N=1024, d=d, causal=causal) for d, causal in ((64, False), (128, True))],
    full=[
        Case(torch.bfloat16, B=B, H=H, N=N, d=d, causal=causal)
        for B, H, N, d in ((4, 16, 4096, 128), (4, 32, 4096, 64), (32, 16, 512, 128))
        for causal in (False, True)
    ],
)
RECIPE = Recipe([LADDER], [against_length(LADDER)])

if __name__ == "__main__":
    main(RECIPE)
