"""17 Attention backward: the gradients of attention, again without storing the N x N scores.

Problem   Given dO, a loss's gradient with respect to recipe 01's output, find dQ, dK and dV. Shapes, dtypes and
          masks are recipe 01's. A gradient dL may also arrive through L, the forward pass's log-sum-exp.

              dV = P^T dO      dP = dO V^T      dS = P * (dP - Delta)      dQ = scale dS K      dK = scale dS^T Q

Cost      Autograd keeps P from the forward pass, and writes and reads dP and dS: memory quadratic in N, and its
          traffic is the limit. Building P again adds a fifth product to these four, for 10 N^2 d FLOPs a head,
          yet is faster, as nothing of N x N leaves the chip.
Idea      Two numbers a query make every tile independent of the others. L gives P with no maximum and no sum. And
          softmax's gradient needs Delta = rowsum(P * dP), which equals rowsum(dO * O): d terms in place of N.

              Delta = rowsum(dO * O) - dL                         a score moves L by its P, so dS gains P * dL
              for each tile K_j, V_j of Bc keys, in parallel:
                  for each tile Q_i, dO_i of Br queries:
                      P = exp(scale * Q_i K_j^T - L_i);   dS = P * (dO_i V_j^T - Delta_i)
                      dV_j += P^T dO_i;   dK_j += scale * dS^T Q_i
                      dQ_i += scale * dS K_j                      a sum ACROSS the parallel loop

          The last line is the difficulty. Either a second pass, parallel over the queries, builds P and dS once
          more (rung 1), or all blocks add into one buffer with atomics (rungs 2 and 3).
Paper     [1] Dao 2023, FlashAttention-2, Algorithm 2 and section 3.2       https://arxiv.org/abs/2307.08691

              symbol               variable            where
              L, D                 lse, delta          global memory, side by side in a Row (D is our head size)
              Q_i dO_i K_j V_j     the same            shared memory
              S P dP dS            the same            registers, transposed; dS also in shared memory
              dK_j dV_j            dK, dV              registers, fp32
              dQ_i                 dQ; dq_sums         registers (rung 1); global memory, fp32 (rungs 2 and 3)

          "Line N" in a kernel is that of Algorithm 2. With grouped heads [1] sums dK and dV over copies of K and
          V; here a block visits all the query heads of its KV head. A second ladder times both passes together.
Borrows   From recipe 01: the arguments and their checks, `Head` (the masks), the swizzle, the forward pass.
Limits    First derivatives only. Tensor cores take 16-bit inputs with d a multiple of 8 up to 128; rung 1 takes
          all the rest, slowly. Atomics land in any order, so the last bit of dQ may vary from run to run: under
          torch.use_deterministic_algorithms(True) the key tiles take turns, which is slower. Few KV heads and
          short sequences make too few blocks. L is one fp32 number, so P is off by about |L| / 2^23, which shows
          once scores reach the thousands. On an H100, cuDNN uses wgmma and TMA, and is well ahead.
Try       1. In `gradients_mma`, delete the barrier before `add_to_dQ`, and run with --simulate: it names the race.
          2. Set DS_PITCH to Br, and run with --simulate: bank conflicts appear.
          3. In `row_terms`, store 0 for delta, as if softmax had no denominator. --check fails every rung.
"""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

from kernel_cookbook import dispatch
from kernel_cookbook.bench import Case, Ladder, Recipe, Rung, Unsupported, Work, main
from kernel_cookbook.bench.sdpa import sdpa, sdpa_peers
from kernel_cookbook.bench.verify import BOUNDS, Judge, Mismatch, Verdict, compare
from kernel_cookbook.cards import card_of
from kernel_cookbook.inputs import ceil_div, check_floats, check_shapes, check_tensors, dense_rows, rows_aligned
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.loader import load_recipe
from kernel_cookbook.memory import empty

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

forward = load_recipe("01")

Gradients = tuple[Tensor, Tensor, Tensor]  # dq, dk, dv
NAMES = ("dq", "dk", "dv", "out")


class Backward(NamedTuple):
    """The arguments of every rung: recipe 01's `Attention`, its two results, and their gradients."""

    a: Any
    out: Tensor
    lse: Tensor
    d_out: Tensor
    d_lse: Tensor | None = None


# ---- Reference: autograd on the formula in float64, a head at a time ----------------------------------------


def reference(g: Backward) -> Gradients:
    a = g.a
    (B, Hq, Nq, _), (_, Hkv, Nk, _) = a.q.shape, a.k.shape
    dq, dk, dv = (torch.zeros_like(x, dtype=torch.float64) for x in (a.q, a.k, a.v))
    for b in range(B):
        start = 0 if a.kv_start is None else max(int(a.kv_start[b]), 0)
        end = Nk if a.kv_end is None else max(int(a.kv_end[b]), 0)
        keys = len(range(Nk)[start:end])
        visible = torch.ones(Nq, keys, dtype=torch.bool, device=a.q.device)
        visible = visible.tril(keys - Nq) if a.causal else visible
        blind = Nq - int(visible.any(-1).sum())  # the first queries may see no key; they add nothing
        for h in range(Hq):
            queries, valid = (b, h, slice(blind, None)), (b, h // (Hq // Hkv), slice(start, end))
            with torch.enable_grad():
                Q, K, V = (x.detach().double().requires_grad_() for x in (a.q[queries], a.k[valid], a.v[valid]))
                S = (a.scale * Q @ K.T).masked_fill(~visible[blind:], -math.inf)
                loss = (S.softmax(-1) @ V * g.d_out[queries]).sum()
                if g.d_lse is not None:
                    loss = loss + (S.logsumexp(-1) * g.d_lse[queries]).sum()
                dq[queries], dK, dV = torch.autograd.grad(loss, (Q, K, V))
            dk[valid] += dK
            dv[valid] += dV
    return dq, dk, dv


# ---- What all rungs share: two numbers a query, and who sees whom -------------------------------------------

ROWS = Snippet(
    r"""
// All that a tile needs to know of the rest of a query's row. Each head's Rows are padded to whole tiles.
struct alignas(8) Row {
    float lse, delta;
};

// Head::keys_seen_by the other way round: key j is seen by this query and all later ones.
__device__ int first_query_seeing(const Head& head, int j, const Problem& p) {
    return j < head.keys ? max(0, j + 1 - head.reach) : p.Nq;
}

// Rows `first` to `end` - 1 of a matrix. The others may hold anything, and 0 * NaN is NaN: tiles get zeros there.
struct Matrix {
    const T* data;
    i64 stride;
    int first, end;
};

__device__ Matrix query_rows(const T* data, i64 stride, const Head& head, const Problem& p) {
    return {data, stride, first_query_seeing(head, 0, p), p.Nq};
}

__device__ Matrix key_rows(const T* data, i64 stride, const Head& head) {
    return {data, stride, 0, head.keys};
}

__device__ i64 offset_of_head(int index, const Strides& strides, const Problem& p) {
    return index / p.Hq * strides.batch + index % p.Hq * strides.head;
}

// Where key j's gradient goes. Keys are numbered from kv_start, and run on around the end of the sequence, so the
// padding on both sides comes last. No query sees it, and it gets its zeros like any other sum.
//
//      row of dk   0 1 | 2 3 4 | 5        with kv_start = 2 and kv_end = 5
//      j           4 5 | 0 1 2 | 3
struct KeyOrder {
    i64 first_row;
    int start;

    __device__ KeyOrder(const Problem& p, int kv_index, const i64* kv_start) {
        first_row = i64(kv_index) * p.Nk;
        start = kv_start ? clamp(kv_start[kv_index / p.Hkv], 0, p.Nk) : 0;
    }

    __device__ i64 offset_of(int j, const Problem& p) const {
        return (first_row + start + j - (start + j < p.Nk ? 0 : p.Nk)) * p.d;
    }
};
""",
    uses=[forward.HEAD],
)

ROW_TERMS = Kernel(
    r"""
// Line 4. A warp for each query, the padding included.
extern "C" __global__ void row_terms(const T* out, Strides o, const T* d_out, Strides d_o, const float* lse,
                                     const float* d_lse, float* terms, int padded_Nq, Problem p) {
    int blocks_a_head = padded_Nq / WARPS;
    int index = blockIdx.x / blocks_a_head;
    int i = blockIdx.x % blocks_a_head * WARPS + warp_id();
    i64 row = i64(index) * p.Nq + i;
    out += offset_of_head(index, o, p) + i * o.row;
    d_out += offset_of_head(index, d_o, p) + i * d_o.row;

    Row result = {INFINITY, 0.0f};  // makes P and dS zero: for padding, and for a query that sees no key
    if (i < p.Nq) {
        float sum = 0.0f;
#pragma unroll
        for (int t = 0; t < D / WARP_SIZE; t++) {
            int c = t * WARP_SIZE + lane_id();
            sum += c < p.d ? out[c] * d_out[c] : 0.0f;
        }
        float delta = warp_sum(sum) - (d_lse ? d_lse[row] : 0.0f);
        if (lse[row] != -INFINITY) {
            result = {lse[row], delta};
        }
    }
    if (lane_id() == 0) {
        reinterpret_cast<Row*>(terms)[i64(index) * padded_Nq + i] = result;
    }
}
""",
    uses=[ROWS],
)


def row_terms(g: Backward, D: int, tile: int) -> Tensor:
    """[B, Hq, Nq rounded up to whole tiles] Rows."""
    (B, Hq, Nq, _), warps = g.out.shape, 8
    padded_Nq = tile * ceil_div(Nq, tile)
    terms = empty((B, Hq, padded_Nq, 2), torch.float32, g.out.device)
    arguments = (g.out, g.out.stride()[:3], g.d_out, g.d_out.stride()[:3], g.lse, g.d_lse, terms, padded_Nq)
    grid = B * Hq * padded_Nq // warps
    ROW_TERMS(grid, 32 * warps, (*arguments, forward.problem(g.a)), T=g.out.dtype, D=D, WARPS=warps)
    return terms


def common_arguments(g: Backward, terms: Tensor) -> tuple[object, ...]:
    """What the parameters of each kernel below begin with."""
    a = g.a
    of_forward = a.q, a.k, a.v, a.kv_start, a.kv_end, forward.problem(a)
    return *of_forward, g.d_out, g.d_out.stride()[:3], terms, terms.shape[2]


# ---- Rung 1: two passes in fp32 -----------------------------------------------------------------------------
# dK and dV are sums down the columns of dS and P, and dQ along the rows. So each gets a kernel in which that sum
# stays in registers. The two mirror each other, and recipe 01's rung 3: a warp OWNS a key (or a query), and tiles
# of the others are STREAMED past it. Lane x works out P and dS for the x-th of them, and then owns columns x,
# x + 32, ... of the sums. This rung takes every input.

PLAIN = Snippet(
    r"""
constexpr int COLUMNS = D / WARP_SIZE;  // of a gradient's row, for each lane
using TileRow = float[D + 1];           // the odd pitch puts a column's 32 words in 32 different banks

__device__ void load_tile(TileRow* tile, int rows, const Matrix& from, int top, int d) {
    for (int at = threadIdx.x; at < rows * D; at += blockDim.x) {
        int r = top + at / D;
        int c = at % D;
        tile[at / D][c] = from.first <= r && r < from.end && c < d ? float(from.data[r * from.stride + c]) : 0.0f;
    }
}

__device__ float dot(const float* x, const float* y) {
    float sum = 0.0f;
#pragma unroll 16
    for (int c = 0; c < D; c++) {
        sum += x[c] * y[c];
    }
    return sum;
}

struct Weights {
    float P, dS;
};

// Lines 10, 11, 13 and 14, for one query and one key. The score is rounded as the forward pass rounded it.
__device__ Weights weigh(const float* q, const float* d_o, const float* k, const float* v, Row row, float scale) {
    float P = expf(__fmul_rn(scale, dot(q, k)) - row.lse);
    return {P, P * (dot(d_o, v) - row.delta)};
}

// Adds the rows of a streamed tile to `sum`, row x times lane x's weight.
__device__ void add_rows(float (&sum)[COLUMNS], float weight, const TileRow* tile) {
#pragma unroll 8
    for (int x = 0; x < STREAMED; x++) {
        float weight_x = __shfl_sync(ALL_LANES, weight, x);
#pragma unroll
        for (int t = 0; t < COLUMNS; t++) {
            sum[t] += weight_x * tile[x][t * WARP_SIZE + lane_id()];
        }
    }
}

__device__ void store_row(T* to, const float (&sum)[COLUMNS], float factor, int d) {
#pragma unroll
    for (int t = 0; t < COLUMNS; t++) {
        int c = t * WARP_SIZE + lane_id();
        if (c < d) {
            to[c] = T(factor * sum[t]);
        }
    }
}
""",
    uses=[ROWS],
)

KEY_GRADIENTS = Kernel(
    r"""
// A block for each tile of keys of each KV head.
extern "C" __global__ void __launch_bounds__(OWNED * WARP_SIZE)
key_gradients(const T* q, const T* k, const T* v, const i64* kv_start, const i64* kv_end, Problem p,
              const T* d_out, Strides d_o, const float* terms, int padded_Nq, T* dk, T* dv) {
    __shared__ TileRow K_j[OWNED], V_j[OWNED], Q_i[STREAMED], dO_i[STREAMED];
    int tiles = ceil_div(p.Nk, OWNED);
    int group = p.Hq / p.Hkv;
    int kv_index = blockIdx.x / tiles;
    int j = blockIdx.x % tiles * OWNED;                                                 // line 5
    int key = j + warp_id();
    float dK[COLUMNS] = {};                                                             // line 7
    float dV[COLUMNS] = {};

    for (int index = kv_index * group; index < (kv_index + 1) * group; index++) {
        Head head(p, index, kv_start, kv_end);
        const Row* rows = reinterpret_cast<const Row*>(terms) + i64(index) * padded_Nq;
        if (index % group == 0) {                                                       // line 6
            load_tile(K_j, OWNED, key_rows(k + head.k, p.k.row, head), j, p.d);
            load_tile(V_j, OWNED, key_rows(v + head.v, p.v.row, head), j, p.d);
        }
        for (int i = first_query_seeing(head, j, p); i < p.Nq; i += STREAMED) {         // lines 8 and 9
            load_tile(Q_i, STREAMED, query_rows(q + head.q, p.q.row, head, p), i, p.d);
            load_tile(dO_i, STREAMED, query_rows(d_out + offset_of_head(index, d_o, p), d_o.row, head, p), i, p.d);
            __syncthreads();  // the tiles are whole

            int x = lane_id();
            Weights w = {};
            if (x < STREAMED && i + x < p.Nq && key < head.keys_seen_by(i + x)) {
                w = weigh(Q_i[x], dO_i[x], K_j[warp_id()], V_j[warp_id()], rows[i + x], p.scale);
            }
            add_rows(dV, w.P, dO_i);                                                    // line 12
            add_rows(dK, w.dS, Q_i);                                                    // line 16
            __syncthreads();  // all warps are done with Q_i and dO_i
        }
    }
    if (key < p.Nk) {                                                                   // line 18
        i64 at = KeyOrder(p, kv_index, kv_start).offset_of(key, p);
        store_row(dk + at, dK, p.scale, p.d);
        store_row(dv + at, dV, 1.0f, p.d);
    }
}
""",
    uses=[PLAIN],
)

QUERY_GRADIENTS = Kernel(
    r"""
// A block for each tile of queries of each head.
extern "C" __global__ void __launch_bounds__(OWNED * WARP_SIZE)
query_gradients(const T* q, const T* k, const T* v, const i64* kv_start, const i64* kv_end, Problem p,
                const T* d_out, Strides d_o, const float* terms, int padded_Nq, T* dq) {
    __shared__ TileRow Q_i[OWNED], dO_i[OWNED], K_j[STREAMED], V_j[STREAMED];
    int tiles = ceil_div(p.Nq, OWNED);
    int index = blockIdx.x / tiles;
    Head head(p, index, kv_start, kv_end);
    int i = blockIdx.x % tiles * OWNED;
    int query = i + warp_id();
    Row row = reinterpret_cast<const Row*>(terms)[i64(index) * padded_Nq + query];
    float dQ[COLUMNS] = {};
    load_tile(Q_i, OWNED, query_rows(q + head.q, p.q.row, head, p), i, p.d);
    load_tile(dO_i, OWNED, query_rows(d_out + offset_of_head(index, d_o, p), d_o.row, head, p), i, p.d);

    for (int j = 0; j < head.keys_seen_by(i + OWNED - 1); j += STREAMED) {
        load_tile(K_j, STREAMED, key_rows(k + head.k, p.k.row, head), j, p.d);
        load_tile(V_j, STREAMED, key_rows(v + head.v, p.v.row, head), j, p.d);
        __syncthreads();  // the tiles are whole

        int x = lane_id();
        Weights w = {};
        if (x < STREAMED && j + x < head.keys_seen_by(query)) {
            w = weigh(Q_i[warp_id()], dO_i[warp_id()], K_j[x], V_j[x], row, p.scale);
        }
        add_rows(dQ, w.dS, K_j);                                                        // line 15
        __syncthreads();  // all warps are done with K_j and V_j
    }
    if (query < p.Nq) {
        store_row(dq + (head.row + query) * p.d, dQ, p.scale, p.d);
    }
}
""",
    uses=[PLAIN],
)


def plain(g: Backward) -> Gradients:
    (B, Hq, Nq, d), (_, Hkv, Nk, _) = g.a.q.shape, g.a.k.shape
    D = 32 * ceil_div(d, 32)
    owned, streamed = (8, 32) if D <= 128 else (8, 8)  # four tiles of fp32 in the 48 KB that every card gives
    shape: dict[str, Any] = {"T": g.out.dtype, "D": D, "OWNED": owned, "STREAMED": streamed}
    arguments = common_arguments(g, row_terms(g, D, owned))
    dq, dk, dv = (empty(x.shape, x.dtype, x.device) for x in (g.a.q, g.a.k, g.a.v))
    KEY_GRADIENTS(B * Hkv * ceil_div(Nk, owned), 32 * owned, (*arguments, dk, dv), **shape)
    QUERY_GRADIENTS(B * Hq * ceil_div(Nq, owned), 32 * owned, (*arguments, dq), **shape)
    return dq, dk, dv


# ---- Rungs 2 and 3: one pass on tensor cores, pipelined -----------------------------------------------------
# Rung 2. Rung 1 reads shared memory for every multiply-add; an mma works on registers. A warp owns SLICES slices
# of 16 keys. As in recipe 01, an mma's result is laid out as the next one's left operand. dV = P^T dO wants P^T
# there, so the warp works out S^T rather than S, and four of the products need no exchange between warps:
#
#      multiply_tiles    S^T = K Q^T    dP^T = V dO^T          add_product    dV += P^T dO    dK += dS^T Q
#
# A second pass for dQ would repeat two of them, and every exp. This block has dS already, but spread over its
# warps by key, and dQ = dS K sums over the keys. So the warps pool dS in shared memory, divide that product up
# anew, and add the result to global memory with atomics:
#
#                   dS^T: Br queries                       dQ_i: D columns
#        warp 0   [ 16 keys          ]                   [ warp 0 | warp 1 | warp 2 | warp 3 ]   32 queries
#        warp 1   [ 16 keys          ]    ->  barrier -> [ warp 4 | warp 5 | warp 6 | warp 7 ]   32 queries
#         ...
#
# Rung 3 (STAGES = 2). dK and dV take half of all registers, so an SM holds too few warps to hide a wait. Rung 2
# copies the next tiles during dQ's product. With two of each buffer a copy has a whole step to land, and a step
# needs only one barrier. Expect a small gain: both rungs still need an ldmatrix for every two to four mmas.
#
#      copy       | Q, dO of step 1     | of step 2                  | of step 3
#      compute    | dS, dV, dK of 0     | dQ of 0; dS, dV, dK of 1   | dQ of 1; dS, dV, dK of 2

FRAGMENTS = Snippet(
    r"""
constexpr int THREADS = WARPS * WARP_SIZE;

// Starts copying ROWS rows of a matrix, from `top` on, into a tile.
template <int ROWS>
__device__ void copy_tile(T* tile, const Matrix& from, int top, int d) {
    constexpr int ROWS_AT_ONCE = THREADS / CHUNKS;
    static_assert(ROWS_AT_ONCE % 8 == 0 && ROWS % ROWS_AT_ONCE == 0, "steps are whole periods of the swizzle");
    int row = threadIdx.x / CHUNKS;
    int chunk = threadIdx.x % CHUNKS;
    u32 valid_rows = chunk * CHUNK < d ? from.end - from.first : 0;
    const T* source = from.data + (top + row) * from.stride + chunk * CHUNK;
#pragma unroll
    for (int r = 0; r < ROWS; r += ROWS_AT_ONCE) {
        cp_async(chunk_at(tile, row, chunk) + r * D, source, u32(top + row + r - from.first) < valid_rows);
        source += ROWS_AT_ONCE * from.stride;
    }
}

// A warp's 16 * SLICES rows of 8 * BLOCKS columns. Value e of block [s][n] is at row_of(s, e), column_of(n, e).
template <int SLICES, int BLOCKS>
using Fragments = float[SLICES][BLOCKS][4];

__device__ int row_of(int s, int e) {
    return 16 * s + e / 2 * 8 + lane_id() / 4;
}

__device__ int column_of(int n, int e) {
    return 8 * n + lane_id() % 4 * 2 + e % 2;
}

// Calls visit(s, n, e) for each value that a lane holds, unrolled so that the values stay in registers.
template <int SLICES, int BLOCKS, class Visit>
__device__ void for_each_value(const Fragments<SLICES, BLOCKS>&, Visit visit) {
#pragma unroll
    for (int at = 0; at < SLICES * BLOCKS * 4; at++) {
        visit(at / 4 % SLICES, at / 4 / SLICES, at % 4);
    }
}

// C += A B^T, for two tiles.
template <int SLICES, int BLOCKS>
__device__ void multiply_tiles(Fragments<SLICES, BLOCKS>& C, T* A, T* B) {
#pragma unroll
    for (int c = 0; c < D; c += 16) {
        u32 a[SLICES][4];
#pragma unroll
        for (int s = 0; s < SLICES; s++) {
            ldmatrix(a[s], square_at(A, 16 * s, c));
        }
#pragma unroll
        for (int n = 0; n < BLOCKS; n += 2) {
            u32 b[4];
            ldmatrix(b, square_at<true>(B, 8 * n, c));
#pragma unroll
            for (int s = 0; s < SLICES; s++) {
                mma<T>(C[s][n], a[s], b[0], b[1]);
                mma<T>(C[s][n + 1], a[s], b[2], b[3]);
            }
        }
    }
}

// C += a B[row : row + 16], from `column` on: one step of a sum that runs down the rows of a tile.
template <int SLICES, int BLOCKS>
__device__ void add_step(Fragments<SLICES, BLOCKS>& C, const u32 (&a)[SLICES][4], T* B, int row, int column) {
#pragma unroll
    for (int n = 0; n < BLOCKS; n += 2) {
        u32 b[4];
        ldmatrix_transposed(b, square_at(B, row, column + 8 * n));
#pragma unroll
        for (int s = 0; s < SLICES; s++) {
            mma<T>(C[s][n], a[s], b[0], b[1]);
            mma<T>(C[s][n + 1], a[s], b[2], b[3]);
        }
    }
}

// C += A B, where A is an earlier result, rounded here to 16 bits.
template <int SLICES, int BLOCKS>
__device__ void add_product(Fragments<SLICES, D / 8>& C, const Fragments<SLICES, BLOCKS>& A, T* B) {
#pragma unroll
    for (int n = 0; n < BLOCKS; n += 2) {
        u32 a[SLICES][4];
#pragma unroll
        for (int s = 0; s < SLICES; s++) {
            a[s][0] = pack2<T>(A[s][n][0], A[s][n][1]);
            a[s][1] = pack2<T>(A[s][n][2], A[s][n][3]);
            a[s][2] = pack2<T>(A[s][n + 1][0], A[s][n + 1][1]);
            a[s][3] = pack2<T>(A[s][n + 1][2], A[s][n + 1][3]);
        }
        add_step(C, a, B, 8 * n, 0);
    }
}
""",
    uses=[ROWS, forward.SWIZZLE],
)

SUMS = Snippet(r"""
// dQ's sums lie in the order of the fragments, so that a warp's atomic covers adjacent bytes. This is where a
// lane's value e goes, in the block of 16 queries and 8 columns that starts at (query, column).
__device__ int place_in_sums(int query, int column, int lane, int e) {
    return query * D + column * 16 + e * WARP_SIZE + lane;
}
""")

ADD_TO_DQ = Snippet(
    r"""
constexpr int DS_PITCH = Br + CHUNK;  // an odd number of chunks: 8 rows start in 8 different groups of banks

__device__ void store_pair(T* to, float first, float second) {
    *reinterpret_cast<u32*>(to) = pack2<T>(first, second);
}

template <int SLICES>
__device__ void store_dS(T* dS_warp, const Fragments<SLICES, Br / 8>& dS) {
    for_each_value(dS, [&](int s, int n, int e) {
        if (e % 2 == 0) {
            store_pair(dS_warp + row_of(s, e) * DS_PITCH + column_of(n, e), dS[s][n][e], dS[s][n][e + 1]);
        }
    });
}

// sums += dS K_j. The tile holds dS^T, so ldmatrix transposes this operand too.
__device__ void add_to_dQ(float* sums, T* dS_tile, T* K_j) {
    constexpr int SLICES = 2;
    constexpr int ACROSS = WARPS / (Br / 16 / SLICES);  // warps side by side
    constexpr int BLOCKS = D / 8 / ACROSS;
    static_assert(BLOCKS >= 2, "a warp takes whole squares of K_j");
    int row = warp_id() / ACROSS * 16 * SLICES;
    int column = warp_id() % ACROSS * 8 * BLOCKS;
    T* lane_dS = dS_tile + (lane_id() / 16 * 8 + lane_id() % 8) * DS_PITCH + row + lane_id() / 8 % 2 * 8;

    Fragments<SLICES, BLOCKS> dQ = {};
#pragma unroll
    for (int key = 0; key < Bc; key += 16) {
        u32 a[SLICES][4];
#pragma unroll
        for (int s = 0; s < SLICES; s++) {
            ldmatrix_transposed(a[s], lane_dS + key * DS_PITCH + 16 * s);
        }
        add_step(dQ, a, K_j, key, column);
    }
    for_each_value(dQ, [&](int s, int n, int e) {
        float* to = sums + place_in_sums(row, column, lane_id(), 0) + place_in_sums(16 * s, 8 * n, 0, e);
        atomicAdd(to, dQ[s][n][e]);
    });
}
""",
    uses=[FRAGMENTS, SUMS],
)

GRADIENTS_MMA = Kernel(
    r"""
constexpr int SLICES = Bc / WARPS / 16;  // of 16 keys, for each warp
constexpr int TOGETHER = 4;              // KV heads that share the GPU

struct Stage {
    T Q_i[Br * D], dO_i[Br * D], dS[Bc * DS_PITCH];
    Row rows[Br];
};

// A block for each of `tiles` tiles of keys of each KV head. S, P and dS are transposed: a row is a key.
extern "C" __global__ void __launch_bounds__(THREADS)
gradients_mma(const T* q, const T* k, const T* v, const i64* kv_start, const i64* kv_end, Problem p,
              const T* d_out, Strides d_o, const float* terms, int padded_Nq, float* dq_sums, T* dk, T* dv,
              int first_tile, int tiles) {
    extern __shared__ __align__(128) T K_j[];
    T* V_j = K_j + Bc * D;
    Stage* stages = reinterpret_cast<Stage*>(V_j + Bc * D);

    // Under a causal mask the first tiles have the most work, and one that starts late ends alone. So TOGETHER
    // heads at a time, few enough to stay in L2, start with their first tiles.
    //
    //      block      0 1 2 3   4 5 6 7   8 9 ...        with two tiles a head
    //      KV head    0 1 2 3   0 1 2 3   4 5
    //      tile       0 0 0 0   1 1 1 1   0 0
    int earlier_heads = blockIdx.x / (TOGETHER * tiles) * TOGETHER;
    int heads = min(TOGETHER, gridDim.x / tiles - earlier_heads);
    int turn = blockIdx.x - earlier_heads * tiles;
    int kv_index = earlier_heads + turn % heads;
    int group = p.Hq / p.Hkv;
    int first_head = kv_index * group;
    Head head(p, first_head, kv_start, kv_end);  // the masks are the same for the whole group
    int j = (first_tile + turn / heads) * Bc;                                           // line 5
    int warp_row = warp_id() * 16 * SLICES;
    int key = j + warp_row;  // this warp's first
    q += head.q;
    d_out += offset_of_head(first_head, d_o, p);

    // A step takes one tile of queries of one head: the group's heads in turn, and then the next tile.
    int first_i = first_query_seeing(head, j, p) / Br * Br;
    int steps = j < head.keys ? (padded_Nq - first_i) / Br * group : 0;
    auto first_query = [&](int step) { return first_i + step / group * Br; };
    auto first_row = [&](int step) { return i64(first_head + step % group) * padded_Nq + first_query(step); };
    auto copy_queries = [&](int step) {                                                 // line 9
        if (step < steps) {
            Stage& to = stages[step % STAGES];
            int h = step % group;
            copy_tile<Br>(to.Q_i, query_rows(q + h * p.q.head, p.q.row, head, p), first_query(step), p.d);
            copy_tile<Br>(to.dO_i, query_rows(d_out + h * d_o.head, d_o.row, head, p), first_query(step), p.d);
            if (int r = 2 * threadIdx.x; r < Br) {
                cp_async(to.rows + r, reinterpret_cast<const Row*>(terms) + first_row(step) + r);
            }
        }
        cp_async_commit();
    };

    if (steps > 0) {                                                                    // line 6
        copy_tile<Bc>(K_j, key_rows(k + head.k, p.k.row, head), j, p.d);
        copy_tile<Bc>(V_j, key_rows(v + head.v, p.v.row, head), j, p.d);
    }
    for (int step = 0; step < STAGES; step++) {
        copy_queries(step);
    }
    Fragments<SLICES, D / 8> dK = {}, dV = {};                                          // line 7

    for (int step = 0; step < steps; step++) {                                          // line 8
        if (STAGES == 1 || step == 0) {
            cp_async_wait<STAGES - 1>();
            __syncthreads();  // this step's tiles are whole, and all warps are done with its stage's dS
        }
        Stage& stage = stages[step % STAGES];
        int i = first_query(step);
        Fragments<SLICES, Br / 8> P = {}, dS;
        multiply_tiles(P, K_j + warp_row * D, stage.Q_i);                               // line 10: S so far
        for_each_value(P, [&](int s, int n, int e) {
            Row row = stage.rows[column_of(n, e)];
            P[s][n][e] = P[s][n][e] * (p.scale * LOG2_E) - row.lse * LOG2_E;
            dS[s][n][e] = -row.delta;  // where the sum for dP starts, so that the subtraction is free
        });
        if (key + 16 * SLICES > head.keys_seen_by(i)) {  // only tiles on an edge hide any key of this warp
            for_each_value(P, [&](int s, int n, int e) {
                bool visible = key + row_of(s, e) < head.keys_seen_by(i + column_of(n, e));
                P[s][n][e] = visible ? P[s][n][e] : -INFINITY;
            });
        }
        multiply_tiles(dS, V_j + warp_row * D, stage.dO_i);                             // line 13
        for_each_value(P, [&](int s, int n, int e) {                                    // lines 11 and 14
            P[s][n][e] = fast_exp2(P[s][n][e]);
            dS[s][n][e] *= P[s][n][e];
        });
        store_dS(stage.dS + warp_row * DS_PITCH, dS);
        add_product(dV, P, stage.dO_i);                                                 // line 12
        add_product(dK, dS, stage.Q_i);                                                 // line 16
        cp_async_wait<0>();
        __syncthreads();  // dS is whole, all warps are done with Q_i and dO_i, and any other stage is whole

        copy_queries(step + STAGES);
        add_to_dQ(dq_sums + first_row(step) * D, stage.dS, K_j);                        // line 15
    }

    KeyOrder order(p, kv_index, kv_start);
    for_each_value(dK, [&](int s, int n, int e) {                                       // line 18
        if (e % 2 == 0 && key + row_of(s, e) < p.Nk && 8 * n < p.d) {
            i64 at = order.offset_of(key + row_of(s, e), p) + column_of(n, e);
            store_pair(dk + at, p.scale * dK[s][n][e], p.scale * dK[s][n][e + 1]);
            store_pair(dv + at, dV[s][n][e], dV[s][n][e + 1]);
        }
    });
}
""",
    uses=[ADD_TO_DQ],
)

ROUND_DQ = Kernel(
    r"""
// Puts the sums in order. A block for each 16 queries of each head, and a thread for each 8 columns of a query.
extern "C" __global__ void round_dq(const float* dq_sums, T* dq, int padded_Nq, int Nq, int d, float scale) {
    int slices = padded_Nq / 16;
    int row = threadIdx.x / (D / 8);
    int column = threadIdx.x % (D / 8) * 8;
    int query = blockIdx.x % slices * 16 + row;
    if (query >= Nq || column >= d) {
        return;
    }
    const float* sums = dq_sums + i64(blockIdx.x) * 16 * D;
    float values[8];
#pragma unroll
    for (int c = 0; c < 8; c++) {
        values[c] = scale * sums[place_in_sums(0, column, row % 8 * 4 + c / 2, row / 8 * 2 + c % 2)];
    }
    Vec<T>::pack(values).store(dq + (i64(blockIdx.x / slices) * Nq + query) * d + column);
}
""",
    uses=[SUMS],
)


class Tiles(NamedTuple):
    Br: int
    Bc: int
    warps: int

    def shared_bytes(self, D: int, stages: int) -> int:
        """K_j and V_j, and in each Stage Q_i, dO_i, dS and the Rows."""
        return 4 * self.Bc * D + stages * (4 * self.Br * D + 2 * self.Bc * (self.Br + 8) + 8 * self.Br)


# By D. More keys a block mean fewer atomics; the smaller tiles fit every card, and make more blocks.
LARGE_TILES = {64: Tiles(32, 128, 4), 128: Tiles(64, 128, 8)}
SMALL_TILES = {64: Tiles(64, 64, 4), 128: Tiles(32, 64, 4)}


def why_not_tensor_cores(g: Backward) -> str | None:
    if not card_of(g.out.device).has_tensor_cores(g.out.dtype):
        return f"no tensor cores for {g.out.dtype} here"
    if g.out.shape[-1] > 128 or not all(map(rows_aligned, (g.a.q, g.a.k, g.a.v, g.d_out))):
        return "needs d <= 128, in rows aligned to 16 bytes"
    return None


def gradients_mma(g: Backward, pipelined: bool = True, deterministic: bool = False) -> Gradients:
    if reason := why_not_tensor_cores(g):
        raise Unsupported(reason)
    (B, Hq, Nq, d), (_, Hkv, Nk, _) = g.a.q.shape, g.a.k.shape
    T, card = g.out.dtype, card_of(g.out.device)
    D = 64 if d <= 64 else 128
    stages = 2 if pipelined and card.arch >= 80 else 1  # before sm_80 a copy stalls its thread anyway
    tiles = LARGE_TILES[D]
    if tiles.shared_bytes(D, stages) > card.shared_limit or B * Hkv * ceil_div(Nk, tiles.Bc) < card.sm_count:
        tiles = SMALL_TILES[D]
    Br, Bc, warps = tiles
    terms = row_terms(g, D, Br)
    padded_Nq = terms.shape[2]
    dq, dk, dv = (empty(x.shape, x.dtype, x.device) for x in (g.a.q, g.a.k, g.a.v))
    dq_sums = empty((B, Hq, padded_Nq, D), torch.float32, dq.device).zero_()

    # Within a launch only the key tiles of one head add to the same sums. With one tile a launch, nothing races.
    key_tiles = ceil_div(Nk, Bc)
    count = 1 if deterministic else max(key_tiles, 1)
    for first in range(0, key_tiles, count):
        GRADIENTS_MMA(
            B * Hkv * count,
            32 * warps,
            (*common_arguments(g, terms), dq_sums, dk, dv, first, count),
            shared=tiles.shared_bytes(D, stages),
            T=T,
            D=D,
            Br=Br,
            Bc=Bc,
            WARPS=warps,
            STAGES=stages,
            SWIZZLED=True,
        )
    ROUND_DQ(B * Hq * padded_Nq // 16, 2 * D, (dq_sums, dq, padded_Nq, Nq, d, g.a.scale), T=T, D=D)
    return dq, dk, dv


# ---- The recipe's function ----------------------------------------------------------------------------------


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    kv_start: Tensor | None = None,
    kv_end: Tensor | None = None,
) -> Gradients:
    """dq, dk and dv, new and contiguous. `out` and `lse` are kc.flash_attention's for the same arguments."""
    a = forward.arrange(q, k, v, causal=causal, scale=scale, kv_start=kv_start, kv_end=kv_end)
    check_floats(q=q, out=out, d_out=d_out)
    check_shapes(q=(q, "B Hq Nq d"), out=(out, "B Hq Nq d"), d_out=(d_out, "B Hq Nq d"))
    for name, x in ({"lse": lse} if d_lse is None else {"lse": lse, "d_lse": d_lse}).items():
        check_tensors(q=q, **{name: x})
        check_shapes(q=(q, "B Hq Nq d"), **{name: (x, "B Hq Nq")})
        if x.dtype != torch.float32:
            raise TypeError(f"{name} is {x.dtype}: it must be float32, as the forward pass returns it")
    d_lse = None if d_lse is None else d_lse.contiguous()
    g = Backward(a, dense_rows(out), lse.contiguous(), dense_rows(d_out), d_lse)
    if why_not_tensor_cores(g):
        return plain(g)
    return gradients_mma(g, deterministic=torch.are_deterministic_algorithms_enabled())


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def options_of(a: Any) -> dict[str, Any]:
    return {"causal": a.causal, "scale": a.scale, "kv_start": a.kv_start, "kv_end": a.kv_end}


def forward_and_backward(g: Backward) -> Gradients:
    """What a training step asks of attention. The forward pass is the library's: on an H100, recipe 11."""
    out, lse = dispatch.flash_attention(*g.a[:3], return_lse=True, **options_of(g.a))
    return backward(g.a.q, g.a.k, g.a.v, out, lse, g.d_out, g.d_lse, **options_of(g.a))


@wraps(forward.inputs, assigned=())  # the sizes are recipe 01's
def inputs(dtype: torch.dtype, device: torch.device, **sizes: Any) -> tuple[Backward]:
    """A padded case, which no peer takes anyway, also gets a gradient through L."""
    (a,) = forward.inputs(dtype, device, **sizes)
    if a.k.shape[2] == 1:
        raise ValueError("with one key dq and dk are zero, and have no relative error: choose at least two")
    out, lse = dispatch.flash_attention(*a[:3], return_lse=True, **options_of(a))
    return (Backward(a, out, lse, torch.randn_like(out), torch.randn_like(lse) if sizes.get("padded") else None),)


def verifier(g: Backward) -> Judge:
    """Holds the gradients to float64 autograd in two ways, and O to the formula, each at the dtype's own bound.

    As a whole, by its norm, a gradient must match plain autograd. Element by element it cannot, nor does SDPA's:
    Delta comes from the ROUNDED O, and for a query with few keys that alone moves dQ and dK past the bound. But O
    is an input, which a reference must share. An error in Delta acts as a gradient through L does, so for the
    check of each element autograd is given that gradient too.
    """
    exact = forward.reference(g.a)
    shift = ((exact - g.out) * g.d_out).sum(-1)
    autograd, given_out = reference(g), reference(g._replace(d_lse=shift if g.d_lse is None else shift + g.d_lse))

    def judge(gradients: Gradients, slack: float) -> Verdict:
        bound, verdicts = slack * BOUNDS[g.out.dtype], []
        for name, got, want in zip(NAMES, (*gradients, g.out), (*given_out, exact), strict=True):
            try:
                verdicts.append(compare(got, want, bound))
            except Mismatch as mismatch:
                raise Mismatch(f"{name}: {mismatch}") from None
        for name, got, want in zip(NAMES, gradients, autograd):
            if (error := (got - want).norm()) > bound * want.norm():
                raise Mismatch(f"{name} is off by {error / want.norm():.1e} of its norm, bound {bound:.1e}")
        return max(verdicts[:3], key=lambda verdict: verdict.error)

    return judge


def work(products: int, g: Backward) -> Work:
    """The forward pass is two products and the backward pass five, however many a rung spends."""
    return Work(forward.work(g.a).amount * products / 2, "TFLOP/s")


def sdpa_both(backend: SDPBackend, g: Backward) -> Callable[[], tuple[Tensor, ...]]:
    def call() -> tuple[Tensor, ...]:
        q, k, v = (x.detach().requires_grad_() for x in (g.a.q, g.a.k, g.a.v))
        with torch.enable_grad():
            out = sdpa(backend, q, k, v, g.a.causal)
        return torch.autograd.grad(out, (q, k, v), g.d_out)

    return call


def sdpa_backward(backend: SDPBackend, g: Backward) -> Callable[[], tuple[Tensor, ...]]:
    """Calls SDPA's autograd node itself: the engine would run it on the forward pass's stream, outside a graph."""
    q, k, v = (x.detach().requires_grad_() for x in (g.a.q, g.a.k, g.a.v))
    with torch.enable_grad():
        node: Any = sdpa(backend, q, k, v, g.a.causal).grad_fn
    return torch.no_grad()(lambda: node(g.d_out)[:3])


TIMED = [Case(torch.float16, B=2, H=16, N=1024, d=d, causal=causal) for d, causal in ((64, False), (128, True))]
LARGE = Case(torch.bfloat16, B=4, H=16, N=4096, d=128, causal=True)

LADDER = Ladder(
    name="backward",
    inputs=inputs,
    verifier=verifier,
    work=partial(work, 5),
    rungs=[
        Rung("plain", "rebuild P from L, in two passes", plain),
        Rung("mma", "tensor cores; one pass, dQ by atomics", partial(gradients_mma, pipelined=False)),
        Rung("pipelined", "two stages, one barrier a step", gradients_mma),
    ],
    peers=sdpa_peers(sdpa_backward),
    checks=[
        Case(torch.float16, B=1, H=1, N=140, d=64, causal=True),
        Case(torch.bfloat16, B=2, H=2, N=33, d=128, causal=True, Hkv=1, Nk=77, padded=True),
        Case(torch.float16, B=1, H=1, N=40, d=40, causal=True, Nk=31),
        Case(torch.float32, B=1, H=2, N=11, d=201, Hkv=1, Nk=19),
    ],
    counted=[Case(torch.float16, B=1, H=1, N=256, d=64)],
    timed=TIMED,
    full=[LARGE, Case(torch.bfloat16, B=4, H=32, N=2048, d=64)],
)
BOTH_PASSES = Ladder(
    name="both-passes",
    inputs=inputs,
    verifier=verifier,
    work=partial(work, 7),
    rungs=[Rung("library", "the best forward and backward rungs", forward_and_backward)],
    peers=sdpa_peers(sdpa_both),
    checks=LADDER.checks[2:3],
    counted=[],
    timed=TIMED[1:],
    full=[LARGE],
)
RECIPE = Recipe([LADDER, BOTH_PASSES])

if __name__ == "__main__":
    main(RECIPE)
