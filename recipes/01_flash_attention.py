"""01 Flash attention: exact attention without storing the N x N scores.

Problem   O = softmax(scale * Q K^T) V for each head, in fp32, fp16 or bf16. In the papers q, k and v are all
          [B, H, N, d], and the only mask is the causal one, under which token i sees the tokens 0 to i. Rungs 3
          and 6, which the library calls, also take what today's models need: see "Beyond the papers".
Cost      A head takes 4 N^2 d FLOPs. Its inputs and output are 8 N d bytes in 16 bits, but the textbook method
          also writes and reads the scores S and the probabilities P. That is 16 N^2 bytes in fp32, or d / 4 FLOPs
          per byte, and tensor cores need 200 or more to stay busy. Memory traffic is therefore the limit, and for
          a large N so is the amount of memory.
Idea      Softmax needs a whole row only for its maximum m and its sum l. Update both, one tile at a time:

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

          We depart from both papers in small ways. A row that sees no key gives zeros instead of 0 / 0. Tiles are
          sized to suit warps. Rungs 4 to 6 work in base 2, as the hardware does.
Limits    Head sizes go up to 256. There is no dropout and no additive bias, and the backward pass is recipe 17.
          The tensor-core rungs take 16-bit inputs whose head sizes are multiples of 8. Rung 3 takes all the rest,
          at a fraction of their speed. A single query leaves most of the GPU idle: that case is recipe 02. On an
          H100, cuDNN is well ahead, because it uses instructions (wgmma and TMA) that recipe 11 introduces.
Try       1. In `flash_2`, delete the barrier that follows the loads, and run with --simulate: it names the race.
          2. In `chunk_at`, change `row & 7` to `row & 3`, and run with --simulate --lines: half the rows of an
             ldmatrix collide again, and the bank conflicts return.
          3. In `TENSOR_CORE_TILES`, delete the first pair, which halves Br. Each tile of K and V then serves half
             as many queries, and with --simulate the bytes read nearly double.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kernel_cookbook.bench import Case, Ladder, Recipe, Rung, Unsupported, Work, close_to, main, outside
from kernel_cookbook.bench.lengths import against_length
from kernel_cookbook.bench.sdpa import sdpa, sdpa_peers
from kernel_cookbook.inputs import (
    MAX_EXTENT,
    ceil_div,
    check_floats,
    check_heads,
    check_indices,
    check_shapes,
    check_tensors,
    checked_scale,
    dense_rows,
    rows_aligned,
)
from kernel_cookbook.inputs.attention import Attention, Mask, check_offsets, checked_mask, of_one_dtype
from kernel_cookbook.kernel import Kernel, Snippet, card_of
from kernel_cookbook.kernel.attention import MASK
from kernel_cookbook.memory import empty

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

# ---- Reference: the formula in float64, one head at a time --------------------------------------------------


def formula(Q: Tensor, K: Tensor, V: Tensor, mask: Mask, scale: float, padding: int = 0) -> Tensor:
    """One sequence: Q is [Hq, Nq, d], and K and V [Hkv, Nk, d] are its valid keys, followed by `padding` rows."""
    (Hq, Nq, _), (Hkv, Nk, dv) = Q.shape, V.shape
    own = Nk + mask.padded_queries * padding - Nq  # the position of the first query among the keys
    visible = torch.ones(Nq, Nk, dtype=torch.bool, device=Q.device)
    visible = visible.tril(own) if mask.causal else visible
    visible = visible.triu(own - mask.window + 1) if mask.window else visible
    unseen = ~visible.any(0)[:, None]  # keys that no query sees may hold anything
    out = Q.new_zeros((Hq, Nq, dv), dtype=torch.float64)
    for h in range(Hq):
        keys, values = (x[h // (Hq // Hkv)].double().masked_fill(unseen, 0) for x in (K, V))
        S = scale * Q[h].double() @ keys.T
        S = mask.softcap * (S / mask.softcap).tanh() if mask.softcap else S
        sink = S.new_full((Nq, 1), -math.inf) if mask.sinks is None else mask.sinks[h].double().expand(Nq, 1)
        P = torch.cat([S.masked_fill(~visible, -math.inf), sink], -1).softmax(-1)[:, :-1]
        out[h] = P.masked_fill(~visible, 0) @ values
    return out


def sequences_of(a: Attention) -> Iterator[tuple[int, range, range]]:
    """For each sequence, its index in the tensors' batch, and the rows of its queries and of its valid keys."""
    for b in range(a.sequences):
        start = 0 if a.kv_start is None else max(int(a.kv_start[b]), 0)
        end = None if a.kv_end is None else max(int(a.kv_end[b]), 0)
        queries, keys = range(a.q.shape[2]), range(a.k.shape[2])[start:end]
        yield (b, queries, keys) if a.q_offsets is None else (0, queries[slice(*a.q_offsets[b : b + 2])], keys)


def reference(a: Attention) -> Tensor:
    out = a.q.new_zeros((*a.q.shape[:3], a.v.shape[3]), dtype=torch.float64)
    for b, queries, keys in sequences_of(a):
        K, V = (x[b, :, keys.start : keys.stop] for x in (a.k, a.v))
        rows = b, slice(None), slice(queries.start, queries.stop)
        out[rows] = formula(a.q[rows], K, V, a.mask, a.scale, padding=a.k.shape[2] - keys.stop)
    return out


def papers_case(a: Attention) -> tuple[int, int, int]:
    """B * H, N and d, for the rungs that take the papers' problem and nothing else."""
    same = all(x.shape == a.q.shape and x.is_contiguous() for x in (a.q, a.k, a.v))
    if not (same and a.mask.is_plain and a.kv_start is None and a.kv_end is None and a.lse is None):
        raise Unsupported("takes the paper's case only")
    B, H, N, d = a.q.shape
    return B * H, N, d


# ---- Rung 1: naive ------------------------------------------------------------------------------------------
# This is the formula as it is written. One kernel stores all of S, the next turns it into P, and the last
# multiplies by V. The heads lie one after another, so row number head * N + i belongs to query i of that head.

SCORES = Kernel(r"""
// One thread per score. Neighbouring threads read different rows of K, so no two share a memory sector.
extern "C" __global__ void scores(const T* q, const T* k, float* S, i64 rows, int N, int d, float scale,
                                  bool causal) {
    i64 row = global_thread_id() / N;
    if (row >= rows) {
        return;
    }
    i64 head = row / N;
    int i = row % N;
    int j = global_thread_id() % N;
    float dot = 0.0f;
    for (int c = 0; c < d; c++) {
        dot += q[row * d + c] * k[(head * N + j) * d + c];
    }
    S[row * N + j] = causal && j > i ? -INFINITY : scale * dot;
}
""")

PROBABILITIES = Kernel(r"""
// One block, of one warp, per row. P overwrites S.
extern "C" __global__ void probabilities(float* S, int N) {
    float* row = S + i64(blockIdx.x) * N;
    float m = -INFINITY;
    for (int j = lane_id(); j < N; j += WARP_SIZE) {
        m = max(m, row[j]);
    }
    m = warp_max(m);
    float l = 0.0f;
    for (int j = lane_id(); j < N; j += WARP_SIZE) {
        l += expf(row[j] - m);
    }
    l = warp_sum(l);
    for (int j = lane_id(); j < N; j += WARP_SIZE) {
        row[j] = expf(row[j] - m) / l;
    }
}
""")

WEIGHTED_VALUES = Kernel(r"""
// One thread per element of the output.
extern "C" __global__ void weighted_values(const float* P, const T* v, T* out, i64 rows, int N, int d) {
    i64 row = global_thread_id() / d;
    if (row >= rows) {
        return;
    }
    i64 head = row / N;
    int c = global_thread_id() % d;
    float sum = 0.0f;
    for (int j = 0; j < N; j++) {
        sum += P[row * N + j] * v[(head * N + j) * d + c];
    }
    out[row * d + c] = T(sum);
}
""")


def naive(a: Attention) -> Tensor:
    heads, N, d = papers_case(a)
    rows, threads, T = heads * N, 256, a.q.dtype
    S = empty((rows, N), torch.float32, a.q.device)
    out = empty(a.q.shape, T, a.q.device)
    SCORES(ceil_div(S.numel(), threads), threads, (a.q, a.k, S, rows, N, d, a.scale, a.mask.causal), T=T)
    PROBABILITIES(rows, 32, (S, N))
    WEIGHTED_VALUES(ceil_div(out.numel(), threads), threads, (S, a.v, out, rows, N, d), T=T)
    return out


# ---- Rung 2: FlashAttention-1 -------------------------------------------------------------------------------
# Rung 1 moves N x N numbers through global memory four times. Here a block copies tiles of Q, K and V into shared
# memory, and uses each tile of S where it is made. Warp w takes query w of the tile. Its lane j computes the score
# of key j, and then owns columns j, j + 32, ... of the output row:
#
#                    K_j^T                                 V_j                    D is d rounded up to 32
#                 lane 0 .. 31                      lane 0 .. 31 | 0 .. 31
#   Q_i  warp w  [ one score each ]  -> P ->  warp w  [  O[0]    |  O[1]  ]

TILES = Snippet(r"""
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

// The product of a query with this lane's key. The lanes read down a column of K_j, and a pitch of D + 1 puts
// those 32 words in 32 different banks.
__device__ float dot_with_key(const float* query, const float (&K_j)[Bc][D + 1]) {
    float dot = 0.0f;
#pragma unroll 32
    for (int c = 0; c < D; c++) {
        dot += query[c] * K_j[lane_id()][c];
    }
    return dot;
}

// The product is rounded here, and never fused into S - m, because the largest S must give exactly 0.
__device__ float scaled(float dot, float scale) {
    return __fmul_rn(scale, dot);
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
""")

FLASH_1 = Kernel(
    r"""
// One block per head. Line numbers are those of Algorithm 1 in [1]. O, l and m arrive as 0, 0 and -inf (line 2).
extern "C" __global__ void __launch_bounds__(Br * WARP_SIZE)
flash_1(const T* q, const T* k, const T* v, float* O, float* l, float* m, int N, int d, float scale, bool causal) {
    __shared__ float Q_i[Br][D], K_j[Bc][D + 1], V_j[Bc][D];
    i64 top = i64(blockIdx.x) * N;  // the head's first row

    for (int j = 0; j < N; j += Bc) {                                                   // line 5
        load_tile(K_j, k + (top + j) * d, d, N - j, d);                                 // line 6
        load_tile(V_j, v + (top + j) * d, d, N - j, d);
        for (int i = causal ? j : 0; i < N; i += Br) {                                  // line 7
            load_tile(Q_i, q + (top + i) * d, d, N - i, d);                             // line 8
            int query = i + warp_id();
            i64 row = top + query;
            float m_old = query < N ? m[row] : 0.0f;
            float l_old = query < N ? l[row] : 0.0f;
            __syncthreads();  // the tiles are whole, and every lane has read the old m and l

            if (query < N) {
                bool visible = lane_id() < Bc && j + lane_id() < (causal ? query + 1 : N);
                float S = visible ? scaled(dot_with_key(Q_i[warp_id()], K_j), scale) : -INFINITY;  // line 9
                float m_tile = warp_max(S);                                             // line 10
                float P = expf(S - m_tile);
                float m_new = max(m_old, m_tile);                                       // line 11
                float alpha = expf(m_old - m_new);
                float beta = expf(m_tile - m_new);
                float l_new = alpha * l_old + beta * warp_sum(P);
                float PV[COLUMNS] = {};
                add_values(PV, P, V_j);
                for (int t = 0; t < COLUMNS; t++) {                                     // line 12
                    float& o = O[row * D + t * WARP_SIZE + lane_id()];
                    o = (l_old * alpha * o + beta * PV[t]) / l_new;
                }
                if (lane_id() == 0) {                                                   // line 13
                    l[row] = l_new;
                    m[row] = m_new;
                }
            }
            __syncthreads();  // all warps are done with the tiles, and their O, l and m are written
        }
    }
}
""",
    uses=[TILES],
)


def plain_tiles(d: int) -> dict[str, Any]:
    """The three tiles hold fp32, and must fit the 48 KB that every card gives a block."""
    D = 32 * ceil_div(d, 32)
    return {"D": D, "Br": 16, "Bc": 32} if D <= 128 else {"D": D, "Br": 8, "Bc": 16}


def flash_1(a: Attention) -> Tensor:
    heads, N, d = papers_case(a)
    tiles = plain_tiles(d)
    O = empty((*a.q.shape[:3], tiles["D"]), torch.float32, a.q.device).zero_()
    l = empty((heads, N), torch.float32, a.q.device).zero_()
    m = empty((heads, N), torch.float32, a.q.device).fill_(-math.inf)
    FLASH_1(heads, 32 * tiles["Br"], (a.q, a.k, a.v, O, l, m, N, d, a.scale, a.mask.causal), T=a.q.dtype, **tiles)
    return O[..., :d].to(a.q.dtype)  # line 16


# ---- Beyond the papers: where a head's data is, and which keys its queries see ------------------------------
# The rungs that the library calls take more: tensors with any strides, Nq queries on Nk keys, values of another
# size dv, Hq / Hkv query heads that share each KV head, and sequences that are padded or packed end to end. Their
# masks may have a sliding window, a soft cap and sinks. common/cuda/mask.cuh draws the masks and explains each of
# these terms. None of it changes the algorithm: a kernel only asks `Head` for its addresses and its range of keys.

HEAD = Snippet(
    r"""
struct Problem {
    Strides q, k, v, out;  // packed sequences share their tensors, so their batch strides are 0
    int B, Hq, Hkv, Nq, Nk, d, dv;
    Mask mask;
};

// One query head of one sequence, with that sequence's mask.
struct Head : Band {
    int h, queries;
    i64 q, k, v, out;  // offsets of its first query, its first valid key and value, and its first output
    i64 row;           // of its first query in the log-sum-exp

    __device__ Head(const Problem& p, int b, int h, int first, int queries, KeyRange valid, i64 row)
        : Band(Band::of(p.mask, queries, valid.end - valid.start, p.Nk - valid.end)), h(h), queries(queries),
          row(row) {
        int kv_h = h / (p.Hq / p.Hkv);
        q = b * p.q.batch + h * p.q.head + first * p.q.row;
        k = b * p.k.batch + kv_h * p.k.head + valid.start * p.k.row;
        v = b * p.v.batch + kv_h * p.v.head + valid.start * p.v.row;
        out = b * p.out.batch + h * p.out.head + first * p.out.row;
    }

    // Head number index = b * Hq + h of a dense batch.
    template <class Bound>
    __device__ Head(const Problem& p, int index, const Bound* kv_start, const Bound* kv_end)
        : Head(p, index / p.Hq, index % p.Hq, 0, p.Nq, KeyRange::of(index / p.Hq, kv_start, kv_end, p.Nk),
               i64(index) * p.Nq) {}
};
""",
    uses=[MASK],
)

BLOCKS = Snippet(
    r"""
// A block's work: the tile of a head that starts at query i. If i is negative, the block has nothing to do.
struct Work {
    Head head;
    int i;
};

// A head has `tiles` blocks. Its last tile goes first, because under a causal mask that one has the most keys.
__device__ Work work_of_block(const Problem& p, int tiles, const Index* q_offsets, const Index* kv_start,
                              const Index* kv_end) {
#if PACKED
    int h = blockIdx.x / tiles;
    PackedTile at = PackedTile::of<Br>(blockIdx.x % tiles, q_offsets, p.B, p.Nq);
    KeyRange valid = 0 <= at.b && at.b < p.B ? KeyRange::of(at.b, kv_start, kv_end, p.Nk) : KeyRange{};
    Head head(p, at.b, h, at.first, at.tokens, valid, i64(h) * p.Nq + at.first);
    return {head, (ceil_div(at.tokens, Br) - 1 - at.tile) * Br};
#else
    return {Head(p, blockIdx.x / tiles, kv_start, kv_end), (tiles - 1 - int(blockIdx.x % tiles)) * Br};
#endif
}
""",
    uses=[HEAD],
)


def empty_output(a: Attention) -> Tensor:
    (B, Hq, Nq, _), dv = a.q.shape, a.v.shape[3]
    if a.token_major:
        return empty((B, Nq, Hq, dv), a.q.dtype, a.q.device).transpose(1, 2)
    return empty((B, Hq, Nq, dv), a.q.dtype, a.q.device)


def problem(a: Attention, out: Tensor) -> tuple[object, ...]:
    """The `Problem` struct."""
    (_, Hq, Nq, d), (_, Hkv, Nk, dv) = a.q.shape, a.v.shape
    strides = tuple((x.stride(0) if a.q_offsets is None else 0, *x.stride()[1:3]) for x in (a.q, a.k, a.v, out))
    return strides, a.sequences, Hq, Hkv, Nq, Nk, d, dv, a.mask.struct(a.scale)


def attend(kernel: Kernel, a: Attention, threads: int, Br: int, **defines: Any) -> Tensor:
    """Launches one block per tile of Br queries of each head."""
    (B, Hq, Nq, _), out, packed = a.q.shape, empty_output(a), a.q_offsets is not None
    tiles = Nq // Br + a.sequences + 2 if packed and Nq else ceil_div(Nq, Br)
    arguments = (a.q, a.k, a.v, a.q_offsets, a.kv_start, a.kv_end, a.mask.sinks, out, a.lse, tiles)
    defines |= {"T": out.dtype, "Index": a.index_dtype, "PACKED": packed, **a.mask.defines()}
    kernel(B * Hq * tiles, threads, (*arguments, problem(a, out)), Br=Br, **defines)
    return out


# ---- Rung 3: FlashAttention-2's loop order ------------------------------------------------------------------
# Rung 2 reads and writes all of O for every tile of keys, and has only one block per head to fill the GPU with.
# Swap the loops, so that a block owns one tile of queries and streams the keys past it. Now O, l and m never leave
# the registers, the tiles of queries run in parallel, and the division by l waits until the end. This rung takes
# every input.

FLASH_2 = Kernel(
    r"""
// One block per tile of queries of each head. Line numbers are those of Algorithm 1 in [2].
extern "C" __global__ void __launch_bounds__(Br * WARP_SIZE)
flash_2(const T* q, const T* k, const T* v, const Index* q_offsets, const Index* kv_start, const Index* kv_end,
        const Sink* sinks, T* out, float* lse, int tiles, Problem p) {
    __shared__ float Q_i[Br][D], K_j[Bc][D + 1], V_j[Bc][D];
    auto [head, i] = work_of_block(p, tiles, q_offsets, kv_start, kv_end);              // line 3
    if (i < 0) {
        return;
    }
    int query = i + warp_id();

    load_tile(Q_i, q + head.q + i * p.q.row, p.q.row, head.queries - i, p.d);           // line 4
    float O[COLUMNS] = {};                                                              // line 5
    float l = 0.0f;
    float m = -INFINITY;

    // Keys that no query of the tile sees are skipped. Under a causal mask, that is half of all the work.
    for (int j = head.first_key(i); j < head.end_key(i + Br - 1); j += Bc) {            // line 6
        load_tile(K_j, k + head.k + j * p.k.row, p.k.row, head.keys - j, p.d);          // line 7
        load_tile(V_j, v + head.v + j * p.v.row, p.v.row, head.keys - j, p.dv);
        __syncthreads();  // the tiles are whole

        float S = -INFINITY;
        if (lane_id() < Bc && head.sees(query, j + lane_id())) {                        // line 8
            S = scaled(capped(dot_with_key(Q_i[warp_id()], K_j), p.mask), p.mask.scale);
        }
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

    if (query >= head.queries) {
        return;
    }
    Total total = Total::of(m, l, sinks, head.h);                                       // lines 12 and 13
    for (int t = 0; t < COLUMNS; t++) {                                                 // line 14
        int c = t * WARP_SIZE + lane_id();
        if (c < p.dv) {
            out[head.out + query * p.out.row + c] = T(O[t] * total.factor);
        }
    }
    if (lse && lane_id() == 0) {                                                        // line 15
        lse[head.row + query] = total.lse;
    }
}
""",
    uses=[TILES, BLOCKS],
)


def flash_2(a: Attention) -> Tensor:
    tiles = plain_tiles(max(a.q.shape[3], a.v.shape[3]))
    return attend(FLASH_2, a, 32 * tiles["Br"], **tiles)


# ---- Rungs 4 and 5: tensor cores, swizzled ------------------------------------------------------------------
# Rung 4. Rung 3 reads shared memory for every multiply-add, whereas one mma does 2048 of them on registers. As in
# section 3.3 of [2], the warps split the QUERIES and share K and V, so no warp ever needs another's m, l or O. A
# warp has SLICES slices of 16 queries. common/cuda/tensor_core.cuh draws the layouts. What matters here is that
#
#      S, two 16 x 8 results side by side       P, the 16 x 16 operand of the next mma
#      [ S[n][0,1] ] [ S[n+1][0,1] ]            [ a[0] ] [ a[2] ]     are the same values in the same lanes,
#      [ S[n][2,3] ] [ S[n+1][2,3] ]            [ a[1] ] [ a[3] ]     so P never leaves the registers.
#
# Rung 5 (SWIZZLED). ldmatrix reads the same 16-byte chunk of 8 rows. A row is a multiple of 128 bytes, the width
# of all the banks together, so those 8 reads queue for the same 4 banks. Store chunk c of row r at c ^ (r & 7):
#
#      row 0   0 1 2 3 4 5 6 7
#      row 1   1 0 3 2 5 4 7 6        each chunk number now appears in 8 different columns
#      row 2   2 3 0 1 6 7 4 5

SWIZZLE = Snippet(r"""
constexpr int CHUNK = 8;  // elements in 16 bytes

template <int WIDTH = D>
__device__ T* chunk_at(T* tile, int row, int chunk) {
#if SWIZZLED
    chunk ^= row & 7;
#endif
    return tile + row * WIDTH + chunk * CHUNK;
}

// The address that this lane gives ldmatrix for the 16 x 16 square at (row, column) of a tile. Its four 8 x 8
// blocks arrive column by column, or ROW_BY_ROW: whichever puts an mma's operands in adjacent registers.
// The layout repeats every 8 rows and 64 columns, so most of the address is a constant that costs nothing.
template <bool ROW_BY_ROW = false, int WIDTH = D>
__device__ T* square_at(T* tile, int row, int column, int lane = lane_id()) {
    int block = lane / 8;
    int down = ROW_BY_ROW ? block / 2 : block % 2;
    int right = ROW_BY_ROW ? block % 2 : block / 2;
    T* within_period = chunk_at<WIDTH>(tile, 8 * down + lane % 8, column % 64 / CHUNK + right);
    return within_period + (row * WIDTH + column / 64 * 64);
}
""")

PRODUCTS = Snippet(
    r"""
constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int SLICES = Br / WARPS / 16;  // of 16 queries, for each warp
using Scores = float[SLICES][Bc / 8][4];
using Outputs = float[SLICES][DV / 8][4];  // D and DV are d and dv, rounded up to 64

// threadIdx.x. When it is short of registers, the compiler computes every address anew for each tile. Narrow heads
// have registers to spare, so for them the origin of the number is hidden, and the addresses are kept.
__device__ u32 thread_id() {
    u32 id = threadIdx.x;
    if (D == 64) {
        asm("mov.u32 %0, %%tid.x;" : "=r"(id));
    }
    __builtin_assume(id < THREADS);
    return id;
}

// Starts to copy `rows` rows of d values into a tile, and zeros into the rest. Eight threads take a row.
template <int ROWS, int WIDTH>
__device__ void start_copy(T* tile, const T* from, i64 stride, int rows, int d) {
    constexpr int ROWS_AT_ONCE = THREADS / 8;
    int row = thread_id() / 8;
    int chunk = thread_id() % 8;
    from += row * stride + chunk * CHUNK;
#pragma unroll
    for (int r = 0; r < ROWS; r += ROWS_AT_ONCE) {
        for (int c = 0; c < WIDTH; c += 8 * CHUNK) {
            int rows_left = c + chunk * CHUNK < d ? rows - row : 0;
            cp_async(chunk_at<WIDTH>(tile, row, chunk) + r * WIDTH + c, from + c, r < rows_left);
        }
        from += ROWS_AT_ONCE * stride;
    }
    cp_async_commit();
}

// S = Q K^T for this warp's queries. K is stored with one key per row, which is how mma wants its B.
__device__ void multiply_keys(Scores& S, T* Q_warp, T* K_j) {
#pragma unroll
    for (int c = 0; c < D; c += 16) {
        u32 a[SLICES][4];
        for (int s = 0; s < SLICES; s++) {
            ldmatrix(a[s], square_at(Q_warp, 16 * s, c, thread_id() % WARP_SIZE));
        }
#pragma unroll
        for (int n = 0; n < Bc / 8; n += 2) {
            u32 b[4];
            ldmatrix(b, square_at<true>(K_j, 8 * n, c, thread_id() % WARP_SIZE));
            for (int s = 0; s < SLICES; s++) {
                mma<T>(S[s][n], a[s], b[0], b[1]);
                mma<T>(S[s][n + 1], a[s], b[2], b[3]);
            }
        }
    }
}

// O += P V. Here the sum runs over the keys, down the rows of V, so ldmatrix transposes.
__device__ void multiply_values(Outputs& O, const Scores& P, T* V_j) {
#pragma unroll
    for (int n = 0; n < Bc / 8; n += 2) {
        u32 a[SLICES][4];
        for (int s = 0; s < SLICES; s++) {
            a[s][0] = pack2<T>(P[s][n][0], P[s][n][1]);
            a[s][1] = pack2<T>(P[s][n][2], P[s][n][3]);
            a[s][2] = pack2<T>(P[s][n + 1][0], P[s][n + 1][1]);
            a[s][3] = pack2<T>(P[s][n + 1][2], P[s][n + 1][3]);
        }
#pragma unroll
        for (int c = 0; c < DV / 8; c += 2) {
            u32 b[4];
            ldmatrix_transposed(b, square_at<false, DV>(V_j, 8 * n, 8 * c, thread_id() % WARP_SIZE));
            for (int s = 0; s < SLICES; s++) {
                mma<T>(O[s][c], a[s], b[0], b[1]);
                mma<T>(O[s][c + 1], a[s], b[2], b[3]);
            }
        }
    }
}
""",
    uses=[SWIZZLE],
)

FRAGMENTS = Snippet(
    r"""
// A lane works on QUERIES queries that lie 8 rows apart, and shares each with three neighbours. Its query r is row
// row_of(r) of the tile, and its x-th value of that row lies in column 2 * (lane % 4) + x / 2 * 8 + x % 2:
//
//      column    0 1  2 3  4 5  6 7  |  8 9  10 11  12 13  14 15  | ...
//      lane % 4   0    1    2    3   |   0     1      2      3
//      x         0 1  0 1  0 1  0 1  |  2 3   2 3    2 3    2 3
constexpr int QUERIES = 2 * SLICES;

__device__ int row_of(int r) {
    return warp_id() * SLICES * 16 + lane_id() / 4 + 8 * r;
}

template <int BLOCKS>
__device__ float& value_of(float (&fragments)[SLICES][BLOCKS][4], int r, int x) {
    return fragments[r / 2][x / 2][r % 2 * 2 + x % 2];
}

// Hides query r's scores from column `edge` on or, with BEFORE, those before it.
template <bool BEFORE = false>
__device__ void hide(Scores& S, int r, int edge) {
    edge -= 2 * (lane_id() % 4);  // now counted from this lane's first column
#pragma unroll
    for (int x = 0; x < Bc / 4; x++) {
        bool before = x / 2 * 8 + x % 2 < edge;
        value_of(S, r, x) = before == BEFORE ? -INFINITY : value_of(S, r, x);
    }
}

// The running softmax of one query. S and m are not yet scaled, because the scale joins the change to base 2.
// Each lane keeps only its own part of l, and the four parts meet at the end.
struct Softmax {
    float m = -INFINITY;
    float l = 0.0f;

    // Turns query r's scores into P, in place, and moves l and O to the new maximum.
    __device__ void step(Scores& S, Outputs& O, int r, float scale_log2) {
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
        for (int x = 0; x < DV / 4; x++) {
            value_of(O, r, x) *= alpha;
        }
    }
};

// A lane holds O in scattered pairs. They go through a free tile, so that they can be stored as whole rows.
__device__ void store_output(T* out, i64 stride, int rows, int dv, Outputs& O, const float* factors, T* tile) {
#pragma unroll
    for (int r = 0; r < QUERIES; r++) {
#pragma unroll
        for (int x = 0; x < DV / 4; x += 2) {
            u32* pairs = reinterpret_cast<u32*>(chunk_at<DV>(tile, row_of(r), x / 2));
            pairs[lane_id() % 4] = pack2<T>(value_of(O, r, x) * factors[r], value_of(O, r, x + 1) * factors[r]);
        }
    }
    __syncthreads();  // all of O is in the tile
#pragma unroll
    for (int r = 0; r < Br; r += THREADS / 8) {
        for (int c = 0; c < DV / CHUNK; c += 8) {
            int row = r + threadIdx.x / 8;
            int chunk = c + threadIdx.x % 8;
            if (row < rows && chunk * CHUNK < dv) {
                Vec<T>::load(chunk_at<DV>(tile, row, chunk)).store(out + row * stride + chunk * CHUNK);
            }
        }
    }
}
""",
    uses=[MASK, PRODUCTS],
)

FLASH_MMA = Kernel(
    r"""
// One block per tile of queries of each head. Line numbers are those of Algorithm 1 in [2].
extern "C" __global__ void __launch_bounds__(THREADS)
flash_mma(const T* q, const T* k, const T* v, T* out, int N, int d, float scale, bool causal) {
    extern __shared__ __align__(128) T Q_i[];
    T* K_j = Q_i + Br * D;
    T* V_j = K_j + Bc * D;
    int tiles = ceil_div(N, Br);
    i64 top = i64(blockIdx.x / tiles) * N;  // the head's first row
    int i = (tiles - 1 - blockIdx.x % tiles) * Br;                                      // line 3
    int warp_row = uniform_warp_id() * SLICES * 16;
    start_copy<Br, D>(Q_i, q + (top + i) * d, d, N - i, d);                             // line 4
    Outputs O = {};                                                                     // line 5
    Softmax softmax[QUERIES];

    for (int j = 0; j < (causal ? min(i + Br, N) : N); j += Bc) {                       // line 6
        start_copy<Bc, D>(K_j, k + (top + j) * d, d, N - j, d);                         // line 7
        start_copy<Bc, D>(V_j, v + (top + j) * d, d, N - j, d);
        cp_async_wait<0>();
        __syncthreads();  // Q_i, K_j and V_j are whole
        Scores S = {};
        multiply_keys(S, Q_i + warp_row * D, K_j);                                      // line 8
#pragma unroll
        for (int r = 0; r < QUERIES; r++) {                                             // line 9
            if (j + Bc > (causal ? i : N)) {  // only the last tiles hide any key
                hide(S, r, (causal ? i + row_of(r) + 1 : N) - j);
            }
            softmax[r].step(S, O, r, scale * LOG2_E);
        }
        multiply_values(O, S, V_j);                                                     // line 10
        __syncthreads();  // all warps are done with the tiles
    }

    float factors[QUERIES];
    for (int r = 0; r < QUERIES; r++) {                                                 // line 12
        factors[r] = 1.0f / warp_sum<4>(softmax[r].l);
    }
    store_output(out + (top + i) * d, d, N - i, d, O, factors, Q_i);                    // line 14
}
""",
    uses=[FRAGMENTS],
)

WARPS = 4
TENSOR_CORE_TILES = [(128, 64), (64, 64), (64, 32)]  # Br and Bc, best first
MOST_OUTPUTS = 128  # per thread: with S, they fill most of its 255 registers


def why_not_tensor_cores(a: Attention) -> str | None:
    if not card_of(a.q.device).has_tensor_cores(a.q.dtype):
        return f"no tensor cores for {a.q.dtype} here"
    if not all(map(rows_aligned, (a.q, a.k, a.v))):
        return "needs rows aligned to 16 bytes"
    if a.scale < 1e-30:
        return "needs a positive scale, to take the maximum before scaling"
    return None


def tensor_core_tiles(a: Attention) -> dict[str, Any]:
    """The largest tiles that fit both the registers and the card's shared memory."""
    if reason := why_not_tensor_cores(a):
        raise Unsupported(reason)
    DV = 64 * ceil_div(a.v.shape[3], 64)
    D = max(64 * ceil_div(a.q.shape[3], 64), DV)  # the output passes through Q's tile
    for Br, Bc in TENSOR_CORE_TILES:
        shared = ((Br + Bc) * D + Bc * DV) * a.q.element_size()
        if Br * DV <= MOST_OUTPUTS * 32 * WARPS and shared <= card_of(a.q.device).shared_limit:
            break
    return {"shared": shared, "D": D, "DV": DV, "Br": Br, "Bc": Bc, "WARPS": WARPS}


def flash_mma(a: Attention, swizzled: bool = True) -> Tensor:
    tiles, (heads, N, d), out = tensor_core_tiles(a), papers_case(a), empty_output(a)
    arguments = (a.q, a.k, a.v, out, N, d, a.scale, a.mask.causal)
    FLASH_MMA(heads * ceil_div(N, tiles["Br"]), 32 * WARPS, arguments, T=out.dtype, SWIZZLED=swizzled, **tiles)
    return out


# ---- Rung 6: pipelined --------------------------------------------------------------------------------------
# In rung 5 the warps are idle while a tile arrives. But V's buffer is free while S is computed, and K's buffer is
# free while P V is computed. Start each copy then, and wait for it only when it is needed. This costs no more
# shared memory. The library calls this rung, so it takes its addresses and its mask from `Head`, as rung 3 does.
#
#      copy       | V_j             | K_j+1                  | V_j+1
#      compute    | S = Q K_j^T     | softmax, O += P V_j    | S = Q K_j+1^T

FLASH_PIPELINED = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(THREADS)
flash_pipelined(const T* q, const T* k, const T* v, const Index* q_offsets, const Index* kv_start,
                const Index* kv_end, const Sink* sinks, T* out, float* lse, int tiles, Problem p) {
    extern __shared__ __align__(128) T Q_i[];
    T* K_j = Q_i + Br * D;
    T* V_j = K_j + Bc * D;
    auto [head, i] = work_of_block(p, tiles, q_offsets, kv_start, kv_end);              // line 3
    if (i < 0) {
        return;
    }
    int warp_row = uniform_warp_id() * SLICES * 16;
    int begin = WINDOWED ? head.first_key(i) : 0;
    int end = head.end_key(i + Br - 1);
    k += head.k;
    v += head.v;
    start_copy<Br, D>(Q_i, q + head.q + i * p.q.row, p.q.row, head.queries - i, p.d);   // line 4
    start_copy<Bc, D>(K_j, k + begin * p.k.row, p.k.row, end - begin, p.d);
    Outputs O = {};                                                                     // line 5
    Softmax softmax[QUERIES];
    cp_async_wait<0>();
    __syncthreads();  // Q_i and the first K_j are whole

    for (int j = begin; j < end; j += Bc) {                                             // line 6
        start_copy<Bc, DV>(V_j, v + j * p.v.row, p.v.row, end - j, p.dv);               // line 7
        Scores S = {};
        multiply_keys(S, Q_i + warp_row * D, K_j);                                      // line 8
        cp_async_wait<0>();
        __syncthreads();  // V_j is whole, and all warps are done with K_j

        start_copy<Bc, D>(K_j, k + (j + Bc) * p.k.row, p.k.row, end - j - Bc, p.d);
#if CAPPED
#pragma unroll
        for (int x = 0; x < QUERIES * Bc / 4; x++) {
            value_of(S, x % QUERIES, x / QUERIES) = capped(value_of(S, x % QUERIES, x / QUERIES), p.mask);
        }
#endif
        if (j + Bc > head.end_key(i + warp_row)) {  // only the last tiles reach past a query
#pragma unroll
            for (int r = 0; r < QUERIES; r++) {
                hide(S, r, head.end_key(i + row_of(r)) - j);
            }
        }
#if WINDOWED
        if (j < head.first_key(i + Br - 1)) {  // and only the first tiles start behind a window
#pragma unroll
            for (int r = 0; r < QUERIES; r++) {
                hide<true>(S, r, head.first_key(i + row_of(r)) - j);
            }
        }
#endif
#pragma unroll
        for (int r = 0; r < QUERIES; r++) {                                             // line 9
            softmax[r].step(S, O, r, p.mask.scale * LOG2_E);
        }
        multiply_values(O, S, V_j);                                                     // line 10
        cp_async_wait<0>();
        __syncthreads();  // the next K_j is whole, and all warps are done with V_j
    }

    float factors[QUERIES];
#pragma unroll
    for (int r = 0; r < QUERIES; r++) {                                                 // lines 12 and 13
        Total total = Total::of(softmax[r].m * p.mask.scale, warp_sum<4>(softmax[r].l), sinks, head.h);
        factors[r] = total.factor;
        if (lse && lane_id() % 4 == 0 && i + row_of(r) < head.queries) {                // line 15
            lse[head.row + i + row_of(r)] = total.lse;
        }
    }
    store_output(out + head.out + i * p.out.row, p.out.row, head.queries - i, p.dv, O, factors, Q_i);
}
""",
    uses=[FRAGMENTS, BLOCKS],
)


def flash_pipelined(a: Attention) -> Tensor:
    windowed = a.mask.window is not None
    return attend(FLASH_PIPELINED, a, 32 * WARPS, SWIZZLED=True, WINDOWED=windowed, **tensor_core_tiles(a))


# ---- The recipe's functions ---------------------------------------------------------------------------------


def arrange(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    kv_start: Tensor | None = None,
    kv_end: Tensor | None = None,
    return_lse: bool = False,
    token_major: bool = False,
    **mask: Any,
) -> Attention:
    """Checks the arguments of kc.flash_attention, and brings them into the form that the rungs take."""
    check_floats(q=q, k=k, v=v)
    size = check_shapes(q=(q, "B Hq Nq d"), k=(k, "B Hkv Nk d"), v=(v, "B Hkv Nk dv"))
    check_heads(size["Hq"], size["Hkv"], size["d"], dv=size["dv"])
    if size["Nq"] + size["Nk"] > MAX_EXTENT:
        raise ValueError(f"q and k have more than {MAX_EXTENT} rows between them: split the sequence")
    for name, bound in (("kv_start", kv_start), ("kv_end", kv_end)):
        if bound is not None:
            check_tensors(q=q, **{name: bound})
            check_indices(**{name: bound})
            check_shapes(q=(q, "B Hq Nq d"), **{name: (bound, "B")})
    scale = checked_scale(scale, size["d"])

    start, end = (None if bound is None else bound.long().contiguous() for bound in (kv_start, kv_end))
    lse = empty(q.shape[:3], torch.float32, q.device) if return_lse else None
    q, k, v = map(dense_rows, (q, k, v))
    return Attention(q, k, v, checked_mask(q, scale, **mask), scale, start, end, lse, token_major=token_major)


def arrange_packed(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **options: Any
) -> Attention:
    """The same for kc.varlen_attention. Packed sequences are ranges of the rows of a batch of one."""
    check_floats(q=q, k=k, v=v)
    check_shapes(q=(q, "tokens Hq d"), k=(k, "keys Hkv d"), v=(v, "keys Hkv dv"))
    check_offsets(q, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    q_offsets, k_offsets = of_one_dtype(cu_seqlens_q, cu_seqlens_k)
    a = arrange(*(dense_rows(x).transpose(0, 1)[None] for x in (q, k, v)), token_major=True, **options)
    return a._replace(kv_start=k_offsets[:-1], kv_end=k_offsets[1:], q_offsets=q_offsets)


def results(a: Attention, out: Tensor) -> Any:
    """A rung's output, with the log-sum-exp if that was asked for, in the shapes of the public functions."""
    if a.q_offsets is None:
        return out if a.lse is None else (out, a.lse)
    return out[0].transpose(0, 1) if a.lse is None else (out[0].transpose(0, 1), a.lse[0])


def best_rung(a: Attention) -> Callable[[Attention], Tensor]:
    return flash_2 if why_not_tensor_cores(a) else flash_pipelined


def flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """kc.flash_attention on this recipe's rungs alone. On an H100 that function prefers recipes 11 and 23."""
    a = arrange(q, k, v, **options)
    return results(a, best_rung(a)(a))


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
    dv: int | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: bool = False,
) -> tuple[Attention]:
    Hkv = Hkv or H
    Nk = N if Nk is None else Nk
    check_heads(H, Hkv, d, dv=dv)
    q = torch.randn(B, H, N, d, dtype=dtype, device=device)
    k, v = (torch.randn(B, Hkv, Nk, width, dtype=dtype, device=device) for width in (d, dv or d))
    logits = torch.randn(H, device=device) if sinks else None
    mask = checked_mask(q, d**-0.5, causal=causal, window=window, softcap=softcap, sinks=logits)
    if not padded:
        return (Attention(q, k, v, mask, d**-0.5),)
    start, end = 3 + torch.arange(B, device=device), Nk - 5 * torch.arange(B, device=device)
    for b in range(B):  # a kernel that touches the padding produces NaN
        for x in (k, v):
            x[b, :, : start[b]] = x[b, :, end[b] :] = math.nan
    return (Attention(q, k, v, mask, d**-0.5, start, end),)


def visible_scores(mask: Mask, queries: int, keys: int) -> int:
    """Of one head of one sequence."""
    return sum(mask.most_keys(max(0, keys - back)) for back in range(queries)) if mask.causal else queries * keys


def work(a: Attention) -> Work:
    """Only the scores that the mask leaves count."""
    (B, H, Nq, d), (_, _, Nk, dv) = a.q.shape, a.v.shape
    return Work(2 * B * H * visible_scores(a.mask, Nq, Nk) * (d + dv), "TFLOP/s")


def plain_arguments(a: Attention) -> tuple[Tensor, Tensor, Tensor, bool]:
    if not a.mask.is_plain or a.kv_start is not None or a.kv_end is not None:
        raise Unsupported("is given no padding, windows, caps or sinks")
    return a.q, a.k, a.v, a.mask.causal


def peer(backend: SDPBackend, a: Attention) -> Callable[[], Tensor]:
    return partial(sdpa, backend, *plain_arguments(a))


LADDER = Ladder(
    name="attention",
    inputs=inputs,
    verifier=close_to(reference),
    work=work,
    rungs=[
        Rung("naive", "store all N x N scores", naive),
        Rung("flash-1", "tiles and a running softmax", flash_1),
        Rung("flash-2", "a block owns its queries", flash_2),
        Rung("mma", "tensor cores, P in registers", partial(flash_mma, swizzled=False)),
        Rung("swizzled", "no bank conflicts", flash_mma),
        Rung("pipelined", "copy while computing", flash_pipelined),
    ],
    peers=[*sdpa_peers(peer), *outside.flash_attention_peers(plain_arguments)],
    checks=[
        Case(torch.float16, B=1, H=2, N=130, d=64, causal=True),
        Case(torch.bfloat16, B=2, H=4, N=33, d=128, causal=True, Hkv=2, Nk=77, padded=True),
        Case(torch.float16, B=1, H=2, N=40, d=136, dv=40, causal=True, window=9, softcap=2.0, sinks=True),
        Case(torch.float32, B=1, H=2, N=19, d=201),
    ],
    counted=[Case(torch.float16, B=1, H=1, N=256, d=64)],
    timed=[Case(torch.float16, B=2, H=16, N=1024, d=d, causal=causal) for d, causal in ((64, False), (128, True))],
    full=[
        *(
            Case(torch.bfloat16, B=B, H=H, N=N, d=d, causal=causal)
            for B, H, N, d in ((4, 16, 4096, 128), (4, 32, 4096, 64), (32, 16, 512, 128))
            for causal in (False, True)
        ),
        Case(torch.bfloat16, B=2, H=16, N=2048, d=256, causal=True),
    ],
)
RECIPE = Recipe([LADDER], [against_length(LADDER)])

if __name__ == "__main__":
    main(RECIPE)
