"""17 Attention backward: the gradients of attention, again without storing the N x N scores.

Problem   Given dO, the gradient of a loss with respect to recipe 01's output, find dQ, dK and dV. Shapes, dtypes
          and masks are those of recipe 01. A gradient dL may also arrive through L, the log-sum-exp.

              dV = P^T dO      dP = dO V^T      dS = P * (dP - Delta)      dQ = scale dS K      dK = scale dS^T Q

Cost      Autograd keeps P from the forward pass, and writes and reads dP and dS. That memory is quadratic in N,
          and its traffic is the limit. Computing P again adds a fifth product to these four, for 10 N^2 d FLOPs
          per head, but it is faster, because no N x N matrix leaves the chip.
Idea      Two numbers per query make every tile independent of the others. L gives P with no maximum and no sum.
          The gradient of softmax needs Delta = rowsum(P * dP), which equals rowsum(dO * O): d terms instead of N.

              Delta = rowsum(dO * O) - dL                         a score moves L by its P, so dS gains P * dL
              for each tile K_j, V_j of Bc keys, in parallel:
                  for each tile Q_i, dO_i of Br queries:
                      P = exp(scale * Q_i K_j^T - L_i);   dS = P * (dO_i V_j^T - Delta_i)
                      dV_j += P^T dO_i;   dK_j += scale * dS^T Q_i
                      dQ_i += scale * dS K_j                      a sum ACROSS the parallel loop

          The last line is the difficulty. Either a second pass, parallel over the queries, computes P and dS once
          more (rung 1), or all blocks add into one buffer with atomics (rungs 2 and 3).
Paper     [1] Dao 2023, FlashAttention-2, Algorithm 2 and section 3.2       https://arxiv.org/abs/2307.08691

              symbol               variable            where
              L, D                 L, Delta            global memory (in this book, D is the padded head size)
              Q_i dO_i K_j V_j     the same            shared memory
              S P dP dS            the same            registers, transposed; dS also in shared memory
              dK_j dV_j            dK, dV              registers, fp32
              dQ_i                 dQ; dq_sums         registers (rung 1); global memory, fp32 (rungs 2 and 3)

          "Line N" in a kernel refers to Algorithm 2. With grouped heads, [1] sums dK and dV over copies of K and
          V. Here a block visits all the query heads of its KV head. A second ladder times both passes together.
Borrows   From recipe 01: the arguments and their checks, the swizzle, and the forward pass.
Limits    Only first derivatives are computed. The tensor-core rungs take 16-bit inputs whose head sizes are
          multiples of 8, and rung 1 takes all the rest, slowly. Atomics land in any order, so the last bit of dQ
          may vary from run to run. Under torch.use_deterministic_algorithms(True) the key tiles take turns, which
          is slower. L is one fp32 number, so P is off by about |L| / 2^23, which shows once scores reach the
          thousands. On an H100, cuDNN is well ahead, because it uses the instructions that recipe 24 uses.
Try       1. In `gradients_mma`, delete the barrier before `add_to_dQ`, and run with --simulate: it names the race.
          2. Set DS_PITCH to Br, and run with --simulate: bank conflicts appear.
          3. In `row_terms`, store 0 for Delta, as if softmax had no denominator. --check fails every rung.
"""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

from kernel_cookbook import book
from kernel_cookbook.bench import (
    BOUNDS,
    Case,
    Judge,
    Ladder,
    Mismatch,
    Recipe,
    Rung,
    Unsupported,
    Verdict,
    Work,
    compare,
    main,
)
from kernel_cookbook.bench.sdpa import sdpa_peers
from kernel_cookbook.inputs import ceil_div, check_floats, check_shapes, check_tensors, dense_rows, rows_aligned
from kernel_cookbook.inputs.attention import Attention
from kernel_cookbook.kernel import Kernel, Snippet, card_of
from kernel_cookbook.kernel.attention import MASK
from kernel_cookbook.memory import empty
from kernel_cookbook.ops import dispatch

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

forward = book.flash_attention

Gradients = tuple[Tensor, ...]  # dq, dk, dv and, if there are sinks, d_sinks
NAMES = ("out", "dq", "dk", "dv", "d_sinks")


class Backward(NamedTuple):
    """The arguments of every rung: those of the forward pass, its two results, and their gradients."""

    a: Attention
    out: Tensor
    lse: Tensor
    d_out: Tensor
    d_lse: Tensor | None = None


# ---- Reference: autograd on the formula in float64, one head at a time --------------------------------------


def reference(g: Backward) -> Gradients:
    a, mask, (Hq, Hkv) = g.a, g.a.mask, (g.a.q.shape[1], g.a.k.shape[1])
    dq, dk, dv = (torch.zeros_like(x, dtype=torch.float64) for x in (a.q, a.k, a.v))
    sinks = dq.new_full((Hq,), -math.inf) if mask.sinks is None else mask.sinks
    d_lse = dq.new_zeros(dq.shape[:3]) if g.d_lse is None else g.d_lse
    d_sinks = d_lse.to(torch.float64, copy=True)  # for each query: if it sees no key, its L is just the sink
    for b, queries, keys in forward.sequences_of(a):
        own = (a.k.shape[2] - keys.start if mask.padded_queries else len(keys)) - len(queries)
        visible = torch.ones(len(queries), len(keys), dtype=torch.bool, device=dq.device)
        visible = visible.tril(own) if mask.causal else visible
        visible = visible.triu(own - mask.window + 1) if mask.window else visible
        seeing, seen = visible.any(1).nonzero()[:, 0], visible.any(0).nonzero()[:, 0]  # all others add nothing
        hidden = ~visible[seeing][:, seen]
        for h in range(Hq):
            i, j = (b, h, queries.start + seeing), (b, h // (Hq // Hkv), keys.start + seen)
            leaves = a.q[i], a.k[j], a.v[j], sinks[h].repeat(len(seeing))
            with torch.enable_grad():
                Q, K, V, sink = (x.detach().double().requires_grad_() for x in leaves)
                S = a.scale * Q @ K.T
                S = mask.softcap * (S / mask.softcap).tanh() if mask.softcap else S
                S = torch.cat([S.masked_fill(hidden, -math.inf), sink[:, None]], -1)
                loss = (S.softmax(-1)[:, :-1] @ V * g.d_out[i]).sum() + (S.logsumexp(-1) * d_lse[i]).sum()
                dq[i], dK, dV, d_sinks[i] = torch.autograd.grad(loss, (Q, K, V, sink))
            dk[j] += dK
            dv[j] += dV
    return (dq, dk, dv) if mask.sinks is None else (dq, dk, dv, d_sinks.sum((0, 2)))


# ---- What all rungs share: who sees whom, and two numbers per query -----------------------------------------
# The library calls every rung here, so all of them take the masks and layouts of recipe 01's "Beyond the papers".
# A kernel asks for its tile of keys or of queries, and gets the sequence that the tile lies in. For the paper's
# case, read `queries_seeing(j, ...)` as "all queries", or under a causal mask as "the queries from j on".

TILES = Snippet(
    r"""
struct Problem {
    Strides q, k, v, out, d_out, dq, dk, dv;  // packed sequences share their tensors, so their batch strides are 0
    int B, Hq, Hkv, Nq, Nk, d, value_size;
    int query_tiles;  // of a head
    Mask mask;
};

struct Range {
    int first, end;

    __device__ bool holds(int x) const {
        return u32(x - first) < u32(end - first);
    }
};

// Queries and keys are numbered within their sequence, as in common/cuda/mask.cuh.
struct Sequence : Band {
    int b, queries;
    int query_row, key_row;  // where query 0 and key 0 lie in the tensors
    i64 first_tile;          // of L, Delta and dq_sums, in which each sequence is padded to whole tiles

    __device__ Sequence(const Problem& p, int b, KeyRange rows, KeyRange valid)
        : Band(Band::of(p.mask, rows.end - rows.start, valid.end - valid.start, p.Nk - valid.end)), b(b),
          queries(rows.end - rows.start), query_row(rows.start), key_row(valid.start),
          first_tile(PACKED ? rows.start / Br + b + 1 : i64(b) * p.Hq * p.query_tiles) {}

    __device__ i64 query_at(const Strides& x, int h, int i = 0) const {
        return b * x.batch + h * x.head + (query_row + i) * x.row;
    }
    __device__ i64 key_at(const Strides& x, int h, int j = 0) const {
        return b * x.batch + h * x.head + (key_row + j) * x.row;
    }
    __device__ i64 term_at(const Problem& p, int h, int i) const {
        return (first_tile + i64(h) * p.query_tiles) * Br + i;
    }
    // The keys that any of the queries from i up to `end` sees.
    __device__ Range keys_seen(int i, int end) const {
        int first = first_key(i);
        return {first, i < min(end, queries) ? max(first, end_key(min(end, queries) - 1)) : first};
    }
    // The same mask the other way round: the queries that see any of the keys from j up to `end`.
    __device__ Range queries_seeing(int j, int end) const {
        j = max(j, 0);
        end = min(end, keys);
        int first = clamp(j + 1 - reach, 0, queries);
        return {first, j < end ? clamp(i64(end) - reach + window, first, queries) : first};
    }
};

// Tile number `tile` of the queries of head number `index`. In a dense batch, index = b * Hq + h. Packed sequences
// have index = h, and are numbered by PackedTile, so i may lie past the sequence's end.
struct QueryTile {
    Sequence s;
    int h, i;

    __device__ static QueryTile of(const Problem& p, int index, int tile, const Index* q_offsets,
                                   const Index* kv_start, const Index* kv_end) {
#if PACKED
        PackedTile at = PackedTile::of<Br>(tile, q_offsets, p.B, p.Nq);
        KeyRange valid = 0 <= at.b && at.b < p.B ? KeyRange::of(at.b, kv_start, kv_end, p.Nk) : KeyRange{};
        return {Sequence(p, at.b, {at.first, at.first + at.tokens}, valid), index, at.tile * Br};
#else
        int b = index / p.Hq;
        return {Sequence(p, b, {0, p.Nq}, KeyRange::of(b, kv_start, kv_end, p.Nk)), index % p.Hq, tile * Br};
#endif
    }
};

// The same for keys and KV heads. These tiles cover the padding too, so j may be negative. No query sees the
// padding, and it gets its zeros like any other sum.
struct KeyTile {
    Sequence s;
    int h, j;
    int rows;  // from the tile's first to the end of the tensor or of the packed sequence

    template <int KEYS>
    __device__ static KeyTile of(const Problem& p, int index, int tile, const Index* q_offsets,
                                 const Index* kv_start, const Index* kv_end) {
#if PACKED
        PackedTile at = PackedTile::of<KEYS>(tile, kv_start, p.B, p.Nk);
        KeyRange rows = 0 <= at.b && at.b < p.B ? KeyRange::of(at.b, q_offsets, q_offsets + 1, p.Nq) : KeyRange{};
        Sequence s(p, at.b, rows, {at.first, at.first + at.tokens});
        return {s, index, at.tile * KEYS, at.tokens - at.tile * KEYS};
#else
        int b = index / p.Hkv;
        Sequence s(p, b, {0, p.Nq}, KeyRange::of(b, kv_start, kv_end, p.Nk));
        return {s, index % p.Hkv, tile * KEYS - s.key_row, p.Nk - tile * KEYS};
#endif
    }
};

// A score is mask.scale * capped(q . k). Its derivative by q . k is scale_of(mask) * slope_at(capped(q . k)).
__device__ float slope_at(float tanh) {
    return CAPPED ? 1.0f - tanh * tanh : 1.0f;
}

__device__ float scale_of(const Mask& mask) {
    return CAPPED ? mask.scale * mask.squeeze : mask.scale;
}

// Rows that are not `valid` may hold anything, and 0 * NaN is NaN, so tiles get zeros there.
struct Matrix {
    const T* data;
    i64 stride;
    Range valid;
    int columns;
};
""",
    uses=[MASK],
)

ROW_TERMS = Kernel(
    r"""
// Line 4. One block per tile of queries, and eight threads per query. L is multiplied by `unit`, which is log2(e)
// for kernels that work in base 2. The block also clears its tile of dq_sums, if there is one.
extern "C" __global__ void __launch_bounds__(8 * Br)
row_terms(const Index* q_offsets, const Index* kv_start, const Index* kv_end, Problem p, float* L, float* Delta,
          const T* out, const T* d_out, const float* lse, const float* d_lse, float* dq_sums, float unit) {
    int index = blockIdx.x / p.query_tiles;
    auto [s, h, i] = QueryTile::of(p, index, blockIdx.x % p.query_tiles, q_offsets, kv_start, kv_end);
    int query = i + threadIdx.x / 8;
    int part = threadIdx.x % 8;
    out += s.query_at(p.out, h, query);
    d_out += s.query_at(p.d_out, h, query);
    int columns = s.queries_seeing(0, s.keys).holds(query) ? p.value_size : 0;
    float sum = 0.0f;
#pragma unroll
    for (int c = 0; c < D; c += 64) {
#if VECTORS
        if (c + 8 * part < columns) {
            Vec<T> O = Vec<T>::load(out + c + 8 * part);
            Vec<T> dO = Vec<T>::load(d_out + c + 8 * part);
            for (int e = 0; e < 8; e++) {
                sum += O[e] * dO[e];
            }
        }
#else
        for (int x = c + part; x < min(c + 64, columns); x += 8) {
            sum += out[x] * d_out[x];
        }
#endif
    }
    sum = warp_sum<8>(sum);
    if (part == 0) {
        i64 row = i64(index) * p.Nq + s.query_row + query;
        bool counts = query < s.queries && lse[row] != -INFINITY;  // if not, these values make P and dS zero
        L[global_thread_id() / 8] = counts ? unit * lse[row] : INFINITY;
        Delta[global_thread_id() / 8] = counts ? sum - (d_lse ? d_lse[row] : 0.0f) : 0.0f;
    }
    for (int at = 4 * threadIdx.x; dq_sums && at < Br * D; at += 4 * 8 * Br) {
        Vec<float>{}.store(dq_sums + i64(blockIdx.x) * Br * D + at);
    }
}
""",
    uses=[TILES],
)

SINK_GRADIENTS = Kernel(r"""
// A sink is a score with no value, so its dP is 0, and its dS is -P * Delta. One block per head adds those up.
extern "C" __global__ void sink_gradients(const float* L, const float* Delta, const Sink* sinks, Sink* d_sinks,
                                          int batch, int rows, float unit) {
    float sink = __fmul_rn(unit, sinks[blockIdx.x]);
    float sum = 0.0f;
    for (i64 x = threadIdx.x; x < i64(batch) * rows; x += blockDim.x) {
        i64 at = (x / rows * gridDim.x + blockIdx.x) * rows + x % rows;
        sum -= expf((sink - L[at]) / unit) * Delta[at];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) {
        d_sinks[blockIdx.x] = Sink(sum);
    }
}
""")


class Start(NamedTuple):
    """What every rung starts from."""

    gradients: Gradients  # only d_sinks is filled in
    dq_sums: Tensor | None  # zeros
    arguments: tuple[object, ...]  # the first six of each kernel
    defines: dict[str, Any]
    query_blocks: int


def tiles_of(a: Attention, rows: int, tile: int) -> int:
    """Of one head. PackedTile explains the spare ones."""
    return ceil_div(rows, tile) if a.q_offsets is None else rows // tile + a.sequences + 2


def start(g: Backward, D: int, Br: int, tensor_cores: bool) -> Start:
    """Allocates the gradients, and computes L and Delta. For tensor cores, L is in base 2 and dq_sums is made."""
    a, T, device, packed = g.a, g.out.dtype, g.out.device, g.a.q_offsets is not None
    (B, Hq, Nq, d), (_, Hkv, Nk, dv) = a.q.shape, a.v.shape
    gradients = [forward.empty_output(a._replace(q=x, v=x)) for x in (a.q, a.k, a.v)]
    tensors = a.q, a.k, a.v, g.out, g.d_out, *gradients
    strides = tuple((0 if packed else x.stride(0), *x.stride()[1:3]) for x in tensors)
    tiles = tiles_of(a, Nq, Br)
    problem = strides, a.sequences, Hq, Hkv, Nq, Nk, d, dv, tiles, a.mask.struct(a.scale)
    L, Delta = (empty((B, Hq, tiles * Br), torch.float32, device) for _ in range(2))
    dq_sums = empty((*L.shape, D), torch.float32, device) if tensor_cores else None
    # For packed sequences, kv_start is a view of all the keys' offsets but the last, which PackedTile needs too.
    kv_start = a.kv_start.as_strided((a.sequences + 1,), (1,)) if packed and a.kv_start is not None else a.kv_start
    arguments = a.q_offsets, kv_start, a.kv_end, problem, L, Delta
    defines: dict[str, Any] = {"T": T, "Index": a.index_dtype, "PACKED": packed, "CAPPED": bool(a.mask.softcap)}
    defines |= {"D": D, "Br": Br}
    unit, vectors = math.log2(math.e) if tensor_cores else 1.0, tensor_cores and rows_aligned(g.out)
    results = g.out, g.d_out, g.lse, g.d_lse
    ROW_TERMS(B * Hq * tiles, 8 * Br, (*arguments, *results, dq_sums, unit), VECTORS=vectors, **defines)
    if (sinks := a.mask.sinks) is not None:
        gradients.append(empty(sinks.shape, sinks.dtype, device))
        SINK_GRADIENTS(Hq, 1024, (L, Delta, sinks, gradients[3], B, tiles * Br, unit), Sink=sinks.dtype)
    return Start(tuple(gradients), dq_sums, arguments, defines, B * Hq * tiles)


# ---- Rung 1: two passes in fp32 -----------------------------------------------------------------------------
# dK and dV are sums down the columns of dS and P, and dQ is a sum along the rows. So each gets a kernel in which
# that sum stays in registers. The two kernels mirror each other, and recipe 01's rung 3. A warp owns one of the
# block's Br keys (or queries), and tiles of the others are STREAMED past it. Lane x computes P and dS for the
# x-th of them, and then owns columns x, x + 32, ... of the sums. This rung takes every input.

PLAIN = Snippet(
    r"""
constexpr int COLUMNS = D / WARP_SIZE;  // of a gradient's row, for each lane
using TileRow = float[D + 1];           // the odd pitch puts a column's 32 words in 32 different banks

__device__ void load_tile(TileRow* tile, int rows, const Matrix& from, int top) {
    for (int at = threadIdx.x; at < rows * D; at += blockDim.x) {
        int r = top + at / D;
        int c = at % D;
        tile[at / D][c] = from.valid.holds(r) && c < from.columns ? float(from.data[r * from.stride + c]) : 0.0f;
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
__device__ Weights weigh(const float* q, const float* d_o, const float* k, const float* v, float L, float Delta,
                         const Mask& mask) {
    float S = capped(dot(q, k), mask);
    float P = expf(__fmul_rn(mask.scale, S) - L);
    return {P, P * (dot(d_o, v) - Delta) * slope_at(S)};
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
    uses=[TILES],
)

KEY_GRADIENTS = Kernel(
    r"""
// One block per tile of keys of each KV head.
extern "C" __global__ void __launch_bounds__(Br * WARP_SIZE)
key_gradients(const Index* q_offsets, const Index* kv_start, const Index* kv_end, Problem p, const float* L,
              const float* Delta, const T* q, const T* k, const T* v, const T* d_out, T* dk, T* dv, int tiles) {
    __shared__ TileRow K_j[Br], V_j[Br], Q_i[STREAMED], dO_i[STREAMED];
    int index = blockIdx.x / tiles;
    auto [s, kv_h, j, rows] = KeyTile::of<Br>(p, index, blockIdx.x % tiles, q_offsets, kv_start, kv_end);
    int key = j + warp_id();                                                            // line 5
    Range seen = s.keys_seen(0, s.queries);
    Range seeing = s.queries_seeing(j, j + Br);
    load_tile(K_j, Br, {k + s.key_at(p.k, kv_h), p.k.row, seen, p.d}, j);               // line 6
    load_tile(V_j, Br, {v + s.key_at(p.v, kv_h), p.v.row, seen, p.value_size}, j);
    float dK[COLUMNS] = {};                                                             // line 7
    float dV[COLUMNS] = {};

    int group = p.Hq / p.Hkv;
    for (int h = kv_h * group; h < (kv_h + 1) * group; h++) {
        for (int i = seeing.first; i < seeing.end; i += STREAMED) {                     // lines 8 and 9
            load_tile(Q_i, STREAMED, {q + s.query_at(p.q, h), p.q.row, seeing, p.d}, i);
            load_tile(dO_i, STREAMED, {d_out + s.query_at(p.d_out, h), p.d_out.row, seeing, p.value_size}, i);
            __syncthreads();  // the tiles are whole

            int x = lane_id();
            Weights w = {};
            if (x < STREAMED && i + x < s.queries && s.sees(i + x, key)) {
                i64 at = s.term_at(p, h, i + x);
                w = weigh(Q_i[x], dO_i[x], K_j[warp_id()], V_j[warp_id()], L[at], Delta[at], p.mask);
            }
            add_rows(dV, w.P, dO_i);                                                    // line 12
            add_rows(dK, w.dS, Q_i);                                                    // line 16
            __syncthreads();  // all warps are done with Q_i and dO_i
        }
    }
    if (warp_id() < rows) {                                                             // line 18
        store_row(dk + s.key_at(p.dk, kv_h, key), dK, scale_of(p.mask), p.d);
        store_row(dv + s.key_at(p.dv, kv_h, key), dV, 1.0f, p.value_size);
    }
}
""",
    uses=[PLAIN],
)

QUERY_GRADIENTS = Kernel(
    r"""
// One block per tile of queries of each head.
extern "C" __global__ void __launch_bounds__(Br * WARP_SIZE)
query_gradients(const Index* q_offsets, const Index* kv_start, const Index* kv_end, Problem p, const float* L,
                const float* Delta, const T* q, const T* k, const T* v, const T* d_out, T* dq) {
    __shared__ TileRow Q_i[Br], dO_i[Br], K_j[STREAMED], V_j[STREAMED];
    int tiles = p.query_tiles;
    auto [s, h, i] = QueryTile::of(p, blockIdx.x / tiles, blockIdx.x % tiles, q_offsets, kv_start, kv_end);
    int query = i + warp_id();
    int kv_h = h / (p.Hq / p.Hkv);
    i64 at = global_thread_id() / WARP_SIZE;
    Range seen = s.keys_seen(i, i + Br);
    load_tile(Q_i, Br, {q + s.query_at(p.q, h), p.q.row, {0, s.queries}, p.d}, i);
    load_tile(dO_i, Br, {d_out + s.query_at(p.d_out, h), p.d_out.row, {0, s.queries}, p.value_size}, i);
    float dQ[COLUMNS] = {};

    for (int j = seen.first; j < seen.end; j += STREAMED) {
        load_tile(K_j, STREAMED, {k + s.key_at(p.k, kv_h), p.k.row, seen, p.d}, j);
        load_tile(V_j, STREAMED, {v + s.key_at(p.v, kv_h), p.v.row, seen, p.value_size}, j);
        __syncthreads();  // the tiles are whole

        int x = lane_id();
        Weights w = {};
        if (x < STREAMED && s.sees(query, j + x)) {
            w = weigh(Q_i[warp_id()], dO_i[warp_id()], K_j[x], V_j[x], L[at], Delta[at], p.mask);
        }
        add_rows(dQ, w.dS, K_j);                                                        // line 15
        __syncthreads();  // all warps are done with K_j and V_j
    }
    if (query < s.queries) {
        store_row(dq + s.query_at(p.dq, h, query), dQ, scale_of(p.mask), p.d);
    }
}
""",
    uses=[PLAIN],
)


def plain(g: Backward) -> Gradients:
    a, (B, Hkv, Nk, d), Br = g.a, g.a.k.shape, 8
    D = 32 * ceil_div(max(d, a.v.shape[3]), 32)
    s, tiles = start(g, D, Br, tensor_cores=False), tiles_of(a, Nk, Br)
    arguments, (dq, dk, dv) = (*s.arguments, a.q, a.k, a.v, g.d_out), s.gradients[:3]
    streamed = 32 if D <= 128 else 8  # four tiles of fp32 must fit the 48 KB that every card gives a block
    KEY_GRADIENTS(B * Hkv * tiles, 32 * Br, (*arguments, dk, dv, tiles), STREAMED=streamed, **s.defines)
    QUERY_GRADIENTS(s.query_blocks, 32 * Br, (*arguments, dq), STREAMED=streamed, **s.defines)
    return s.gradients


# ---- Rungs 2 and 3: one pass on tensor cores, pipelined -----------------------------------------------------
# Rung 2. Rung 1 reads shared memory for every multiply-add, whereas an mma works on registers. A warp owns SLICES
# slices of 16 keys. As in recipe 01, the result of an mma is laid out as the next one's left operand. dV = P^T dO
# needs P^T there, so the warp computes S^T instead of S, and four products need no exchange between warps:
#
#      multiply_tiles    S^T = K Q^T    dP^T = V dO^T          add_product    dV += P^T dO    dK += dS^T Q
#
# A second pass for dQ would repeat two of them, and every exponential. This block has dS already, but it is spread
# over the warps by key, and dQ = dS K sums over the keys. So the warps pool dS in shared memory, divide that
# product among themselves in another way, and add the result to global memory with atomics:
#
#                   dS^T: Br queries                       dQ_i: D columns
#        warp 0   [ 16 keys          ]                   [ warp 0 | warp 1 | warp 2 | warp 3 ]   32 queries
#        warp 1   [ 16 keys          ]    ->  barrier -> [ warp 4 | warp 5 | warp 6 | warp 7 ]   32 queries
#
# Beyond D = 128, the registers cannot hold both dK and dV. The kernel is then launched twice, WITH_DV and then
# WITH_DK (which includes dQ). Only S is computed twice.
#
# Rung 3 (PIPELINED). dK and dV take half of all registers, so an SM holds too few warps to hide a wait. Rung 2
# copies the next tiles during dQ's product. With two of each buffer, a copy has a whole step to land, and a step
# needs only one barrier. Expect a small gain, as both rungs still need an ldmatrix for every two to four mmas.
#
#      copy       | Q, dO of step 1     | of step 2                  | of step 3
#      compute    | dS, dV, dK of 0     | dQ of 0; dS, dV, dK of 1   | dQ of 1; dS, dV, dK of 2

FRAGMENTS = Snippet(
    r"""
constexpr int THREADS = WARPS * WARP_SIZE;

// Starts to copy ROWS rows of a matrix, from `top` on, into a tile. Eight threads take a row.
template <int ROWS>
__device__ void copy_tile(T* tile, const Matrix& from, int top) {
    constexpr int ROWS_AT_ONCE = THREADS / 8;
    int row = threadIdx.x / 8;
    int chunk = threadIdx.x % 8;
    const T* source = from.data + (top + row) * from.stride + chunk * CHUNK;
#pragma unroll
    for (int r = 0; r < ROWS; r += ROWS_AT_ONCE) {
        for (int c = 0; c < D; c += 8 * CHUNK) {
            bool valid = from.valid.holds(top + row + r) && c + chunk * CHUNK < from.columns;
            cp_async(chunk_at(tile, row, chunk) + r * D + c, source + c, valid);
        }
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
    uses=[TILES, forward.SWIZZLE],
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
    constexpr int SLICES = Br == 16 ? 1 : 2;
    constexpr int ACROSS = WARPS / (Br / 16 / SLICES);  // warps side by side
    constexpr int BLOCKS = D / 8 / ACROSS;
    static_assert(BLOCKS % 2 == 0, "a warp takes whole squares of K_j");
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
constexpr int STAGES = 1 + PIPELINED;
constexpr int TOGETHER = 4;  // KV heads that share the GPU

struct alignas(16) Stage {
    T Q_i[Br * D], dO_i[Br * D], dS[Bc * DS_PITCH];
    float L[Br], Delta[Br];
};

// One block for each of `tiles` tiles of keys of each KV head. S, P and dS are transposed: a row is a key.
extern "C" __global__ void __launch_bounds__(THREADS)
gradients_mma(const Index* q_offsets, const Index* kv_start, const Index* kv_end, Problem p, const float* L,
              const float* Delta, const T* q, const T* k, const T* v, const T* d_out, float* dq_sums, T* dk, T* dv,
              int first_tile, int tiles) {
    extern __shared__ __align__(128) T K_j[];
    T* V_j = K_j + Bc * D;
    Stage* stages = reinterpret_cast<Stage*>(V_j + Bc * D);

    // Under a causal mask the first tiles have the most work, and one that starts late would end alone. So
    // TOGETHER heads at a time, few enough to stay in L2, start with their first tiles.
    //
    //      block      0 1 2 3   4 5 6 7   8 9 ...        with two tiles per head
    //      KV head    0 1 2 3   0 1 2 3   4 5
    //      tile       0 0 0 0   1 1 1 1   0 0
    int earlier_heads = blockIdx.x / (TOGETHER * tiles) * TOGETHER;
    int heads = min(TOGETHER, gridDim.x / tiles - earlier_heads);
    int turn = blockIdx.x - earlier_heads * tiles;
    KeyTile tile = KeyTile::of<Bc>(p, earlier_heads + turn % heads, first_tile + turn / heads, q_offsets, kv_start,
                                   kv_end);                                             // line 5
    const Sequence& sequence = tile.s;
    int warp_row = warp_id() * 16 * SLICES;
    int key = tile.j + warp_row;  // this warp's first

    // A step takes one tile of queries of one head: the group's heads in turn, and then the next tile.
    int group = p.Hq / p.Hkv;
    int first_h = tile.h * group;
    Range seeing = sequence.queries_seeing(tile.j, tile.j + Bc);
    int steps = seeing.first < seeing.end ? (ceil_div(seeing.end, Br) - seeing.first / Br) * group : 0;
    auto first_query = [&](int step) { return (seeing.first / Br + step / group) * Br; };
    auto first_term = [&](int step) { return sequence.term_at(p, first_h + step % group, first_query(step)); };
    q += sequence.query_at(p.q, first_h);
    d_out += sequence.query_at(p.d_out, first_h);
    auto copy_queries = [&](int step) {                                                 // line 9
        if (step < steps) {
            Stage& to = stages[step % STAGES];
            int h = step % group;
            int i = first_query(step);
            copy_tile<Br>(to.Q_i, {q + h * p.q.head, p.q.row, seeing, p.d}, i);
            copy_tile<Br>(to.dO_i, {d_out + h * p.d_out.head, p.d_out.row, seeing, p.value_size}, i);
            if (int r = 4 * threadIdx.x; r < Br) {
                cp_async(to.L + r, L + first_term(step) + r);
                cp_async(to.Delta + r, Delta + first_term(step) + r);
            }
        }
        cp_async_commit();
    };

    if (steps > 0) {                                                                    // line 6
        Range seen = sequence.keys_seen(0, sequence.queries);
        copy_tile<Bc>(K_j, {k + sequence.key_at(p.k, tile.h), p.k.row, seen, p.d}, tile.j);
        copy_tile<Bc>(V_j, {v + sequence.key_at(p.v, tile.h), p.v.row, seen, p.value_size}, tile.j);
    }
    for (int step = 0; step < STAGES; step++) {
        copy_queries(step);
    }
    Fragments<SLICES, D / 8> dK = {}, dV = {};                                          // line 7
#if PIPELINED
    cp_async_wait<1>();
    __syncthreads();  // the first step's tiles are whole
#endif

    for (int step = 0; step < steps; step++) {                                          // line 8
#if !PIPELINED
        cp_async_wait<0>();
        __syncthreads();  // this step's tiles are whole, and all warps are done with the last dS
#endif
        Stage& stage = stages[step % STAGES];
        int i = first_query(step);
        Fragments<SLICES, Br / 8> P = {}, dS, slope;
        multiply_tiles(P, K_j + warp_row * D, stage.Q_i);                               // line 10: S so far
        for_each_value(P, [&](int s, int n, int e) {
            float S = capped(P[s][n][e], p.mask);
            slope[s][n][e] = slope_at(S);
            P[s][n][e] = S * (p.mask.scale * LOG2_E) - stage.L[column_of(n, e)];
            dS[s][n][e] = -stage.Delta[column_of(n, e)];  // the sum for dP starts here, so subtracting is free
        });
        if (key + 16 * SLICES > sequence.end_key(i) || key < sequence.first_key(i + Br - 1)) {  // on an edge
            for_each_value(P, [&](int s, int n, int e) {
                Range visible = sequence.queries_seeing(key + row_of(s, e), key + row_of(s, e) + 1);
                P[s][n][e] = visible.holds(i + column_of(n, e)) ? P[s][n][e] : -INFINITY;
            });
        }
#if WITH_DK
        multiply_tiles(dS, V_j + warp_row * D, stage.dO_i);                             // line 13
#endif
        for_each_value(P, [&](int s, int n, int e) {                                    // lines 11 and 14
            P[s][n][e] = fast_exp2(P[s][n][e]);
            dS[s][n][e] *= P[s][n][e] * slope[s][n][e];
        });
#if WITH_DK
        store_dS(stage.dS + warp_row * DS_PITCH, dS);
        add_product(dK, dS, stage.Q_i);                                                 // line 16
#endif
#if WITH_DV
        add_product(dV, P, stage.dO_i);                                                 // line 12
#endif
        cp_async_wait<0>();
        __syncthreads();  // dS is whole, all warps are done with Q_i and dO_i, and any other stage is whole

        copy_queries(step + STAGES);
#if WITH_DK
        add_to_dQ(dq_sums + first_term(step) * D, stage.dS, K_j);                       // line 15
#endif
    }

    dk += sequence.key_at(p.dk, tile.h, key);                                           // line 18
    dv += sequence.key_at(p.dv, tile.h, key);
    float scale = scale_of(p.mask);
    for_each_value(dK, [&](int s, int n, int e) {
        int row = row_of(s, e);
        bool stored = e % 2 == 0 && warp_row + row < tile.rows;
        if (WITH_DK && stored && 8 * n < p.d) {
            store_pair(dk + row * p.dk.row + column_of(n, e), scale * dK[s][n][e], scale * dK[s][n][e + 1]);
        }
        if (WITH_DV && stored && 8 * n < p.value_size) {
            store_pair(dv + row * p.dv.row + column_of(n, e), dV[s][n][e], dV[s][n][e + 1]);
        }
    });
}
""",
    uses=[ADD_TO_DQ],
)

ROUND_DQ = Kernel(
    r"""
// Puts the sums in order. One block per 16 queries, and one thread per 8 columns of a query.
extern "C" __global__ void round_dq(const Index* q_offsets, const Index* kv_start, const Index* kv_end, Problem p,
                                    const float* dq_sums, T* dq) {
    int tile = blockIdx.x / (Br / 16);
    auto [s, h, i] = QueryTile::of(p, tile / p.query_tiles, tile % p.query_tiles, q_offsets, kv_start, kv_end);
    int row = threadIdx.x / (D / 8);
    int column = threadIdx.x % (D / 8) * 8;
    int query = i + blockIdx.x % (Br / 16) * 16 + row;
    if (query >= s.queries || column >= p.d) {
        return;
    }
    const float* sums = dq_sums + i64(blockIdx.x) * 16 * D;
    float values[8];
#pragma unroll
    for (int c = 0; c < 8; c++) {
        values[c] = scale_of(p.mask) * sums[place_in_sums(0, column, row % 8 * 4 + c / 2, row / 8 * 2 + c % 2)];
    }
    Vec<T>::pack(values).store(dq + s.query_at(p.dq, h, query) + column);
}
""",
    uses=[TILES, SUMS],
)


class Tiles(NamedTuple):
    Br: int
    Bc: int
    warps: int

    def shared_bytes(self, D: int, stages: int) -> int:
        """K_j and V_j, and in each Stage Q_i, dO_i, dS, L and Delta."""
        return 4 * self.Bc * D + stages * (4 * self.Br * D + 2 * self.Bc * (self.Br + 8) + 8 * self.Br)


# By D, best first. More keys per block mean fewer atomics, but also fewer blocks.
TENSOR_CORE_TILES = {
    64: [Tiles(32, 128, 4), Tiles(64, 64, 4)],
    128: [Tiles(64, 128, 8), Tiles(32, 64, 4)],
    192: [Tiles(64, 128, 8), Tiles(32, 64, 4), Tiles(16, 64, 4), Tiles(16, 32, 2)],
    256: [Tiles(32, 128, 8), Tiles(32, 64, 4), Tiles(16, 64, 4), Tiles(16, 32, 2)],
}


def why_not_tensor_cores(g: Backward) -> str | None:
    if not card_of(g.out.device).has_tensor_cores(g.out.dtype):
        return f"no tensor cores for {g.out.dtype} here"
    return None if all(map(rows_aligned, (g.a.q, g.a.k, g.a.v, g.d_out))) else "needs rows aligned to 16 bytes"


def launches(D: int, key_tiles: int) -> list[tuple[int, int, dict[str, Any]]]:
    """The first tile, the number of tiles and the defines of each launch. Within a launch, only the key tiles of
    one head add to the same sums, so with one tile per launch the order of the additions is fixed."""
    count = 1 if torch.are_deterministic_algorithms_enabled() else max(key_tiles, 1)
    with_dk = [(first, count, {"WITH_DV": D <= 128, "WITH_DK": True}) for first in range(0, key_tiles, count)]
    return with_dk if D <= 128 else [(0, key_tiles, {"WITH_DV": True, "WITH_DK": False}), *with_dk]


def gradients_mma(g: Backward, pipelined: bool = True) -> Gradients:
    if reason := why_not_tensor_cores(g):
        raise Unsupported(reason)
    a, (B, Hkv, Nk, d), card = g.a, g.a.k.shape, card_of(g.out.device)
    D = 64 * ceil_div(max(d, a.v.shape[3]), 64)
    pipelined &= card.arch >= 80  # before sm_80, a copy stalls its thread anyway
    fitting = [x for x in TENSOR_CORE_TILES[D] if x.shared_bytes(D, 1 + pipelined) <= card.shared_limit]
    too_few_blocks = fitting[0].Bc > 64 and B * Hkv * ceil_div(Nk, fitting[0].Bc) < card.sm_count
    Br, Bc, warps = tiles = fitting[too_few_blocks]
    s = start(g, D, Br, tensor_cores=True)
    arguments = (*s.arguments, a.q, a.k, a.v, g.d_out, s.dq_sums, *s.gradients[1:3])
    shape = {"shared": tiles.shared_bytes(D, 1 + pipelined), "Bc": Bc, "WARPS": warps, "PIPELINED": pipelined}
    for first, count, sums in launches(D, tiles_of(a, Nk, Bc)):
        defines = s.defines | shape | sums
        GRADIENTS_MMA(B * Hkv * count, 32 * warps, (*arguments, first, count), SWIZZLED=True, **defines)
    ROUND_DQ(s.query_blocks * Br // 16, 2 * D, (*s.arguments[:4], s.dq_sums, s.gradients[0]), **s.defines)
    return s.gradients


# ---- The recipe's functions ---------------------------------------------------------------------------------


def arrange(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None = None,
    *cu_seqlens: Tensor,
    **options: Any,
) -> Backward:
    """Checks the arguments of `backward`, and brings them into the form that the rungs take."""
    if cu_seqlens:
        a, rows, lse_rows = forward.arrange_packed(q, k, v, *cu_seqlens, **options), "tokens Hq", "Hq tokens"
    else:
        a, rows, lse_rows = forward.arrange(q, k, v, **options), "B Hq Nq", "B Hq Nq"
    check_floats(q=q, out=out, d_out=d_out)
    values = v, "keys Hkv dv" if cu_seqlens else "B Hkv Nk dv"
    check_shapes(q=(q, f"{rows} d"), v=values, out=(out, f"{rows} dv"), d_out=(d_out, f"{rows} dv"))
    for name, x in ({"lse": lse} if d_lse is None else {"lse": lse, "d_lse": d_lse}).items():
        check_tensors(q=q, **{name: x})
        check_shapes(q=(q, f"{rows} d"), **{name: (x, lse_rows)})
        if x.dtype != torch.float32:
            raise TypeError(f"{name} is {x.dtype}: it must be float32, as the forward pass returns it")
    out, d_out = (dense_rows(x).transpose(0, 1)[None] if cu_seqlens else dense_rows(x) for x in (out, d_out))
    d_lse = None if d_lse is None else d_lse.contiguous().view(out.shape[:3])
    return Backward(a, out, lse.contiguous().view(out.shape[:3]), d_out, d_lse)


def results(g: Backward, gradients: Gradients) -> Gradients:
    """A rung's gradients, in the shapes of the arguments of the public functions."""
    return gradients if g.a.q_offsets is None else (*(x[0].transpose(0, 1) for x in gradients[:3]), *gradients[3:])


def best_rung(g: Backward) -> Callable[[Backward], Gradients]:
    return plain if why_not_tensor_cores(g) else gradients_mma


def backward(*arguments: Any, **options: Any) -> Gradients:
    """The gradients, new and contiguous, on this recipe's rungs alone. On an H100 the library prefers recipe 24.

    The arguments are those of `arrange`. `out` and `lse` are the results of kc.flash_attention or, with the two
    cu_seqlens, of kc.varlen_attention.
    """
    g = arrange(*arguments, **options)
    return results(g, best_rung(g)(g))


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def options_of(a: Attention) -> dict[str, Any]:
    return {"scale": a.scale, "kv_start": a.kv_start, "kv_end": a.kv_end, **a.mask._asdict()}


def forward_and_backward(g: Backward, rung: Callable[[Backward], Gradients] | None = None) -> Gradients:
    """What a training step asks of attention. The forward pass is the library's: on an H100, recipe 11."""
    out, lse = dispatch.flash_attention(*g.a[:3], return_lse=True, **options_of(g.a))
    return (rung or best_rung(g))(g._replace(out=out, lse=lse))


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

    Measured by their norms, dQ, dK and dV must match plain autograd. Element by element they cannot, and neither
    do SDPA's: Delta comes from the ROUNDED O, and for a query with few keys that alone moves dQ and dK past the
    bound. But O is an input, which a reference must share. An error in Delta acts just as a gradient through L
    does, so for the check of each element, autograd is given that gradient too.
    """
    exact = forward.reference(g.a)
    shift = ((exact - g.out) * g.d_out).sum(-1).nan_to_num()  # d_out may be NaN for a query that sees no key
    autograd, given_out = reference(g), reference(g._replace(d_lse=shift if g.d_lse is None else shift + g.d_lse))

    def judge(gradients: Gradients, slack: float) -> Verdict:
        bound, verdicts = slack * BOUNDS[g.out.dtype], []
        if len(gradients) != len(autograd):
            raise Mismatch(f"there are {len(gradients)} gradients instead of {len(autograd)}")
        for name, got, want in zip(NAMES, (g.out, *gradients), (exact, *given_out)):
            try:
                verdicts.append(compare(got, want, bound))
            except Mismatch as mismatch:
                raise Mismatch(f"{name}: {mismatch}") from None
        for name, got, want in zip(NAMES[1:4], gradients, autograd):
            if (error := (got - want).norm()) > bound * want.norm():
                raise Mismatch(f"{name} is off by {error / want.norm():.1e} of its norm, bound {bound:.1e}")
        return max(verdicts[1:], key=lambda verdict: verdict.error)

    return judge


def work(products: int, g: Backward) -> Work:
    """The forward pass is two products and the backward pass five, however many a rung spends."""
    return Work(forward.work(g.a).amount * products / 2, "TFLOP/s")


def sdpa_both(backend: SDPBackend, g: Backward) -> Callable[[], tuple[Tensor, ...]]:
    def call() -> tuple[Tensor, ...]:
        q, k, v = (x.detach().requires_grad_() for x in (g.a.q, g.a.k, g.a.v))
        with torch.enable_grad():
            out = forward.peer(backend, g.a._replace(q=q, k=k, v=v))()
        return torch.autograd.grad(out, (q, k, v), g.d_out)

    return call


def sdpa_backward(backend: SDPBackend, g: Backward) -> Callable[[], tuple[Tensor, ...]]:
    """Calls SDPA's autograd node itself: the engine would run it on the forward pass's stream, outside a graph."""
    q, k, v = (x.detach().requires_grad_() for x in (g.a.q, g.a.k, g.a.v))
    with torch.enable_grad():
        node: Any = forward.peer(backend, g.a._replace(q=q, k=k, v=v))().grad_fn
    return torch.no_grad()(lambda: node(g.d_out)[:3])


TIMED = [Case(torch.float16, B=2, H=16, N=1024, d=d, causal=causal) for d, causal in ((64, False), (128, True))]
WIDE = Case(torch.bfloat16, B=2, H=8, N=2048, d=256, causal=True)
LARGE = Case(torch.bfloat16, B=4, H=16, N=4096, d=128, causal=True)

LADDER = Ladder(
    name="backward",
    inputs=inputs,
    verifier=verifier,
    work=partial(work, 5),
    rungs=[
        Rung("plain", "recompute P from L, in two passes", plain),
        Rung("mma", "tensor cores; one pass, dQ by atomics", partial(gradients_mma, pipelined=False)),
        Rung("pipelined", "two stages, one barrier per step", gradients_mma),
    ],
    peers=sdpa_peers(sdpa_backward),
    checks=[
        Case(torch.float16, B=1, H=1, N=140, d=64, causal=True),
        Case(torch.bfloat16, B=2, H=2, N=33, d=128, causal=True, Hkv=1, Nk=77, padded=True),
        Case(torch.float16, B=1, H=1, N=40, d=40, causal=True, Nk=31),
        Case(torch.float16, B=1, H=2, N=40, d=136, dv=40, causal=True, window=9, softcap=2.0, sinks=True),
        Case(torch.float32, B=1, H=2, N=11, d=201, Hkv=1, Nk=19),
    ],
    counted=[Case(torch.float16, B=1, H=1, N=256, d=64)],
    timed=TIMED,
    full=[LARGE, Case(torch.bfloat16, B=4, H=32, N=2048, d=64), WIDE],
)
BOTH_PASSES = Ladder(
    name="both-passes",
    inputs=inputs,
    verifier=verifier,
    work=partial(work, 7),
    rungs=[Rung("library", "the best forward rung, then rung 3", forward_and_backward)],
    peers=sdpa_peers(sdpa_both),
    checks=LADDER.checks[2:3],
    counted=[],
    timed=TIMED[1:],
    full=[LARGE],
)
RECIPE = Recipe([LADDER, BOTH_PASSES])

if __name__ == "__main__":
    main(RECIPE)
