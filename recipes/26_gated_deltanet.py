"""26 Gated DeltaNet: replace the KV cache with a state of fixed size, and still use the tensor cores.

Problem   Each head keeps a matrix S [dk, dv], which maps keys to values. For each token, in order:

              S = exp(g) S                forget a little: g <= 0 is the logarithm of the decay
              d = beta (v - S^T k)        the delta: what S gets wrong about this key, times a step size
              S = S + k d^T               correct it
              o = scale S^T q             look up the query

          Three of every four layers of Qwen3.5 use this in place of attention.
Cost      About 6 dk dv FLOPs per token and head, however long the sequence is. But each token needs the state that
          the one before it left, and its products are with vectors, which tensor cores cannot use. A decode step
          reads and writes all of S, 64 KB per head at a size of 128, so memory is its limit.
Idea      Without a softmax, the sum over past tokens can be taken before the query is known, and that sum is S.
          For a prompt, move S on by a chunk of 64 tokens at a time. The deltas of a chunk depend on each other
          through a triangular system that does not involve S, so all chunks solve theirs at once. The serial work
          that remains is four matrix products per chunk. For a step, read S once, and fuse the rest around it.
Paper     [1] Yang, Kautz, Hatamizadeh 2024, Gated Delta Networks, section 3   https://arxiv.org/abs/2412.06464
          [2] Yang, Wang, Zhang, Shen, Kim 2024, Parallelizing Linear Transformers with the Delta Rule over
              Sequence Length   https://arxiv.org/abs/2406.06484
          [3] flash-linear-attention, the authors' kernels   https://github.com/fla-org/flash-linear-attention
Limits    Forward only. The chunked rungs need 16 bits, head sizes that are multiples of 8, and dk <= 128. They
          round S to 16 bits where it enters a product, so in fp16 it must stay below 65504. One long sequence
          with few heads leaves SMs idle. A state cannot be rewound, so it serves no shared prefix and no draft.
Try       1. In `recurrent`, leave the decay out of `predicted`, and run with --check: the order matters.
          2. In `solve`, scale P by fast_exp2(c[i]) * fast_exp2(-c[j]). It is the same on paper, and
             gives NaN in the case with strong decays.
          3. Run with --shape N=512, then 1024. The time of the cache grows fourfold, and that of a state twofold.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook.bench import BOUNDS, Case, Judge, Ladder, Peer, Recipe, Rung, Unsupported, Work, compare, main
from kernel_cookbook.bench.outside import delta_rule_peers
from kernel_cookbook.bench.peers import eager_and_compiled
from kernel_cookbook.inputs import (
    MAX_EXTENT,
    ceil_div,
    check_floats,
    check_shapes,
    check_tensors,
    checked_scale,
    dense,
    rows_aligned,
)
from kernel_cookbook.kernel import HOPPER, Kernel, Snippet, card_of, is_hopper
from kernel_cookbook.kernel.sequences import SEQUENCES, Sequences
from kernel_cookbook.memory import empty

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

THREADS, WARP_SIZE, GROUP = 256, 32, 128  # threads in a block, a warp, and a group of four warps
C = 64  # tokens in a chunk
PANEL = 64  # columns in 128 bytes


class Rule(NamedTuple):
    """Value head h uses key head h // (Hv / Hk). A token's heads are contiguous."""

    q: Tensor  # [tokens, Hk, dk]
    k: Tensor
    v: Tensor  # [tokens, Hv, dv]
    g: Tensor  # [tokens, Hv]
    beta: Tensor
    scale: float
    sequences: Sequences
    old: Tensor | None = None  # fp32 [seats, Hv, dk, dv]: the states before these tokens. None is zeros.
    new: Tensor | None = None  # where the states after them go, which may be `old`. None is a new tensor.


# ---- Reference: the recurrence in float64 -------------------------------------------------------------------


def reference(a: Rule, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
    """The outputs and the last states, for sequences of one length."""
    B, (tokens, Hv, dv), (Hk, dk) = a.sequences.number, a.v.shape, a.k.shape[1:]
    q, k, v, g, beta = (x.to(dtype).unflatten(0, (B, tokens // B)) for x in a[:5])
    q, k = q.repeat_interleave(Hv // Hk, 2), k.repeat_interleave(Hv // Hk, 2)
    S, o = v.new_zeros(B, Hv, dk, dv) if a.old is None else a.old.to(dtype), torch.empty_like(v)
    for t in range(tokens // B):
        S = g[:, t, :, None, None].exp() * S
        d = beta[:, t, :, None] * (v[:, t] - (S * k[:, t, :, :, None]).sum(2))
        S = S + k[:, t, :, :, None] * d[:, :, None]
        o[:, t] = a.scale * (S * q[:, t, :, :, None]).sum(2)
    return o.flatten(0, 1), S


# ---- What all rungs share: one head of one sequence ---------------------------------------------------------

HEAD = Snippet(
    r"""
struct Rule {
    const T *q, *k, *v;
    const G_TYPE* g;
    const BETA_TYPE* beta;
    T* o;
    const float* old_state;
    float* new_state;
    i64 q_stride, k_stride, v_stride;  // from one token to the next
    int Hk, Hv, dk, dv;
    float scale;

    // The same, with every pointer moved to value head h of this sequence. A null old_state stands for zeros.
    __device__ Rule head(Sequence s, int h) const {
        Rule a = *this;
        i64 gate = i64(s.first) * Hv + h;
        i64 state = (i64(s.seat) * Hv + h) * dk * dv;
        a.q += s.first * q_stride + i64(h / (Hv / Hk)) * dk;
        a.k += s.first * k_stride + i64(h / (Hv / Hk)) * dk;
        a.v += s.first * v_stride + i64(h) * dv;
        a.g += gate;
        a.beta += gate;
        a.o += gate * dv;
        a.old_state = old_state && s.position > 0 ? old_state + state : nullptr;
        a.new_state += state;
        return a;
    }
};
""",
    uses=[SEQUENCES],
)


def prepare(a: Rule) -> tuple[tuple[Tensor, Tensor], tuple[Any, ...], dict[str, Any]]:
    """The results, and the arguments and defines that every rung's kernels take."""
    (tokens, Hv, dv), (Hk, dk) = a.v.shape, a.k.shape[1:]
    o = empty(a.v.shape, a.v.dtype, a.v.device)
    new = empty((a.sequences.number, Hv, dk, dv), torch.float32, o.device) if a.new is None else a.new
    rule = *a[:5], o, a.old, new, a.q.stride(0), a.k.stride(0), a.v.stride(0), Hk, Hv, dk, dv, a.scale
    types = {"T": o.dtype, "G_TYPE": a.g.dtype, "BETA_TYPE": a.beta.dtype}
    return (o, new), (rule, a.sequences.struct(tokens, len(new))), types


# ---- Rung 1: a cache ----------------------------------------------------------------------------------------
# Unrolled, the recurrence says that S is the sum of w_j k_j d_j^T over the tokens so far, where w_j is the
# product of the decays since token j. So S^T q is the sum of w_j (q . k_j) d_j. That is attention without a
# softmax, and it can be computed from a cache of every k_j and d_j. A block takes one head of one sequence.

CACHE = Kernel(
    r"""
extern "C" __global__ void cache(Rule rule, Sequences sequences, float* deltas) {
    __shared__ float w[LONGEST], k_score[LONGEST], q_score[LONGEST];
    Sequence s = sequences.at(blockIdx.x / rule.Hv);
    Rule a = rule.head(s, blockIdx.x % rule.Hv);
    float* d = deltas + i64(blockIdx.x) * s.n * a.dv;
    for (i64 t = 0; t < s.n; t++) {
        for (int j = threadIdx.x; j <= t; j += blockDim.x) {
            w[j] = j == t ? 1.0f : w[j] * expf(a.g[t * a.Hv]);
            k_score[j] = q_score[j] = 0.0f;
            for (int i = 0; i < a.dk; i++) {
                k_score[j] += w[j] * a.k[t * a.k_stride + i] * a.k[j * a.k_stride + i];
                q_score[j] += w[j] * a.q[t * a.q_stride + i] * a.k[j * a.k_stride + i];
            }
        }
        __syncthreads();  // the scores are whole
        for (int column = threadIdx.x; column < a.dv; column += blockDim.x) {
            float predicted = 0.0f;
            float found = 0.0f;
            for (i64 j = 0; j < t; j++) {
                predicted += k_score[j] * d[j * a.dv + column];
                found += q_score[j] * d[j * a.dv + column];
            }
            float delta = a.beta[t * a.Hv] * (a.v[t * a.v_stride + column] - predicted);
            d[t * a.dv + column] = delta;
            a.o[t * a.Hv * a.dv + column] = T(a.scale * (found + q_score[t] * delta));
        }
        __syncthreads();  // the scores have been read, and the deltas written
    }
    for (int at = threadIdx.x; at < a.dk * a.dv; at += blockDim.x) {
        float sum = 0.0f;
        for (i64 j = 0; j < s.n; j++) {
            sum += w[j] * a.k[j * a.k_stride + at / a.dv] * d[j * a.dv + at % a.dv];
        }
        a.new_state[at] = sum;
    }
}
""",
    uses=[HEAD],
)
LONGEST_CACHE = 1024


def cache(a: Rule) -> tuple[Tensor, Tensor]:
    if a.old is not None or a.sequences.offsets is not None or len(a.v) > LONGEST_CACHE * a.sequences.number:
        raise Unsupported(f"takes whole sequences of one length, up to {LONGEST_CACHE}")
    results, arguments, types = prepare(a)
    deltas = empty(a.v.shape, torch.float32, a.v.device)
    CACHE(a.sequences.number * a.v.shape[1], THREADS, (*arguments, deltas), LONGEST=LONGEST_CACHE, **types)
    return results


# ---- Rung 2: a state ----------------------------------------------------------------------------------------
# Rung 1's work and memory grow with every token. Keep the sum S itself, and neither does. Column c of S meets only
# element c of v and of o, so the columns are independent, and each gets a thread. This rung takes any size.

RECURRENT = Kernel(
    r"""
extern "C" __global__ void recurrent(Rule rule, Sequences sequences) {
    Sequence s = sequences.at(blockIdx.x / rule.Hv);
    if (s.seat < 0) {
        return;
    }
    Rule a = rule.head(s, blockIdx.x % rule.Hv);
    for (int column = threadIdx.x; column < a.dv; column += blockDim.x) {
        float* S = a.new_state + column;
        for (i64 i = 0; i < a.dk; i++) {
            S[i * a.dv] = a.old_state ? a.old_state[i * a.dv + column] : 0.0f;
        }
        for (i64 t = 0; t < s.n; t++) {
            float decay = expf(a.g[t * a.Hv]);
            float predicted = 0.0f;
            for (i64 i = 0; i < a.dk; i++) {
                predicted += decay * S[i * a.dv] * a.k[t * a.k_stride + i];
            }
            float delta = a.beta[t * a.Hv] * (a.v[t * a.v_stride + column] - predicted);
            float found = 0.0f;
            for (i64 i = 0; i < a.dk; i++) {
                S[i * a.dv] = decay * S[i * a.dv] + a.k[t * a.k_stride + i] * delta;
                found += S[i * a.dv] * a.q[t * a.q_stride + i];
            }
            a.o[t * a.Hv * a.dv + column] = T(a.scale * found);
        }
    }
}
""",
    uses=[HEAD],
)


def recurrent(a: Rule) -> tuple[Tensor, Tensor]:
    results, arguments, types = prepare(a)
    RECURRENT(a.sequences.number * a.v.shape[1], THREADS, arguments, **types)
    return results


# ---- Rung 3: the state in registers -------------------------------------------------------------------------
# Rung 2 reads S twice and writes it once for every token. Here S stays in registers from the first token to the
# last. Eight lanes share a column, and a block takes 32 columns, so a head spreads over several SMs. The tokens
# come through shared memory 16 at a time, so that only one in 16 waits for global memory.

REGISTERS = Kernel(
    r"""
constexpr int LANES = 8;
constexpr int COLUMNS = THREADS / LANES;
constexpr int TOKENS = 16;

// The row of a lane's x-th value. Runs of four let it read k and q 16 bytes at a time.
__device__ int row_of(int x) {
    return (x / 4 * LANES + threadIdx.x % LANES) * 4 + x % 4;
}

extern "C" __global__ void __launch_bounds__(THREADS) in_registers(Rule rule, Sequences sequences) {
    __shared__ __align__(16) float q[TOKENS][DK], k[TOKENS][DK], v[TOKENS][COLUMNS], decay[TOKENS], beta[TOKENS];
    int parts = ceil_div(rule.dv, COLUMNS);
    Sequence s = sequences.at(blockIdx.x / parts / rule.Hv);
    if (s.seat < 0) {
        return;
    }
    Rule a = rule.head(s, blockIdx.x / parts % rule.Hv);
    int own = threadIdx.x / LANES;
    int column = blockIdx.x % parts * COLUMNS + own;
    float S[DK / LANES];
#pragma unroll
    for (int x = 0; x < DK / LANES; x++) {
        bool is_stored = a.old_state && row_of(x) < a.dk && column < a.dv;
        S[x] = is_stored ? a.old_state[i64(row_of(x)) * a.dv + column] : 0.0f;
    }
    for (i64 first = 0; first < s.n; first += TOKENS) {
        int count = min(s.n - first, i64(TOKENS));
        __syncthreads();  // the last tokens have been used
        auto token = [&](int t) { return first + min(t, count - 1); };  // loads without a condition overlap
#pragma unroll
        for (int at = 0; at < TOKENS * DK; at += THREADS) {
            int t = (at + threadIdx.x) / DK;
            int i = (at + threadIdx.x) % DK;
            float query = a.q[token(t) * a.q_stride + min(i, a.dk - 1)];
            float key = a.k[token(t) * a.k_stride + min(i, a.dk - 1)];
            q[t][i] = i < a.dk ? query : 0.0f;
            k[t][i] = i < a.dk ? key : 0.0f;
        }
#pragma unroll
        for (int t = 0; t < TOKENS; t += LANES) {
            int mine = t + threadIdx.x % LANES;
            v[mine][own] = a.v[token(mine) * a.v_stride + min(column, a.dv - 1)];
        }
        if (threadIdx.x < TOKENS) {
            decay[threadIdx.x] = expf(a.g[token(threadIdx.x) * a.Hv]);
            beta[threadIdx.x] = a.beta[token(threadIdx.x) * a.Hv];
        }
        __syncthreads();  // these tokens are in shared memory
        for (int t = 0; t < count; t++) {
            float predicted = 0.0f;
#pragma unroll
            for (int x = 0; x < DK / LANES; x++) {
                S[x] *= decay[t];
                predicted += S[x] * k[t][row_of(x)];
            }
            float delta = beta[t] * (v[t][own] - warp_sum<LANES>(predicted));
            float found = 0.0f;
#pragma unroll
            for (int x = 0; x < DK / LANES; x++) {
                S[x] += k[t][row_of(x)] * delta;
                found += S[x] * q[t][row_of(x)];
            }
            found = warp_sum<LANES>(found);
            if (threadIdx.x % LANES == 0 && column < a.dv) {
                a.o[(first + t) * a.Hv * a.dv + column] = T(a.scale * found);
            }
        }
    }
#pragma unroll
    for (int x = 0; x < DK / LANES; x++) {
        if (row_of(x) < a.dk && column < a.dv) {
            a.new_state[i64(row_of(x)) * a.dv + column] = S[x];
        }
    }
}
""",
    uses=[HEAD],
)
MOST_ROWS_IN_REGISTERS = 256


def in_registers(a: Rule) -> tuple[Tensor, Tensor]:
    (_, Hv, dv), dk = a.v.shape, a.k.shape[2]
    if dk > MOST_ROWS_IN_REGISTERS:
        raise Unsupported(f"needs dk <= {MOST_ROWS_IN_REGISTERS}")
    results, arguments, types = prepare(a)
    blocks = a.sequences.number * Hv * ceil_div(dv, THREADS // 8)
    REGISTERS(blocks, THREADS, arguments, THREADS=THREADS, DK=32 * ceil_div(dk, 32), **types)
    return results


# ---- Rungs 4 and 5: chunks on tensor cores ------------------------------------------------------------------
# Rung 3 still takes one token at a time. Combine the first two rungs: use the state for all that came before a
# chunk, and rung 1's attention within it. Let the rows of Q, K and V be the chunk's tokens, c the running sum of g
# over them, and G[i, j] = exp(c_i - c_j) the decay from token j to token i >= j, or 0 if i < j. Below, a vector
# scales rows, and * multiplies element by element.
#
#      R = V - exp(c) K S               what the old state gets wrong
#      D = (G * A) (beta R)             the deltas. Each depends on the ones before it, which is a triangular
#                                       system: A = (I + M)^-1, where M[i, j] = beta_i (k_i . k_j) for j < i.
#      O = exp(c) Q S + (G * Q K^T) D
#      S = exp(c_last) S + K^T (exp(c_last - c) D)
#
# Only R involves S. So substitute D, and collect all that multiplies R in two matrices:
#
#      O = exp(c) Q S + P R             P[i, j] = G[i, j] beta_j (lower(Q K^T) A)[i, j]
#      S = exp(c_last) S + W^T R        W = exp(c_last - c) beta A^T K
#
# `solve` finds P and W for all chunks in parallel, and then `scan` takes the chunks in order. This grouping is
# also the accurate one. Where keys are alike, later deltas undo earlier ones, and the sums over D cancel. That
# cancellation now happens in `solve`, before anything is rounded to 16 bits. Where an operand needs more than 16
# bits, it is split into its rounded value and what that lost, and both parts are multiplied.
#
# `scan` works on the TRANSPOSE of each line. A warp holds 16 columns of S as the 16 rows of an accumulator. Then
# each result is the left operand of the next product, as P is in recipe 01, and never leaves the warp's registers:
#
#                     128 keys              64 tokens             128 keys
#      16 values   [    S^T    ]  -K^T->  [   R^T   ]  ---W-->  [    S^T    ]
#                        |                     | P^T
#                        `--------Q^T-->  [   O^T   ]
#
# Rung 4 multiplies with mma, and each warp loads every right operand for itself. Rung 5 (WGMMA) uses Hopper's
# wgmma, which reads them from shared memory once for four warps. It also adds four warps that only copy tiles.

TILES = Snippet(
    r"""
constexpr int C = 64;  // tokens in a chunk
constexpr int PANEL = 64;
constexpr int STEP = 16;
constexpr int GROUP = 4 * WARP_SIZE;  // the threads that copy a tile, or multiply by one

// C rows, in panels of 64 columns that are swizzled as in recipe 10.
template <int WIDTH>
struct alignas(1024) Tile {
    T panels[WIDTH / PANEL][C * PANEL];

    __device__ T* at(u32 row, u32 column) {
        return panels[column / PANEL] + row * PANEL + (column % PANEL ^ row % 8 * 8);
    }
    // This lane's address for ldmatrix: of a 16 x 16 square whose second block is below its first, or beside it.
    __device__ T* down(int row, int column) {
        return at(row + lane_id() % 16, column + lane_id() / 16 * 8);
    }
    __device__ T* across(int row, int column) {
        return at(row + lane_id() / 16 * 8 + lane_id() % 8, column + lane_id() / 8 % 2 * 8);
    }
    // A group starts to copy a matrix, and zeros fill the rest of the tile.
    __device__ void load(const T* from, i64 stride, int rows, int columns) {
        constexpr int PER_ROW = WIDTH / 8;
        constexpr int ROWS_AT_ONCE = GROUP / PER_ROW;
        int row = threadIdx.x % GROUP / PER_ROW;
        int column = threadIdx.x % PER_ROW * 8;
        from += row * stride + column;
        T* to = at(row, column);
#pragma unroll
        for (int down = 0; down < C; down += ROWS_AT_ONCE) {
            cp_async(to + down * PANEL, from + down * stride, row + down < rows && column < columns);
        }
    }
};

// What `solve` leaves for `scan`. Sequence b has these from first_slot(b) on, one for each chunk and head.
struct alignas(16) Solved {
    T P[C * C], W[C * DK];
    float decay[C];  // exp(c)
};

__device__ int first_slot(const Sequences& sequences, int b) {
    return sequences.first_token(b) / C + b;
}

// Where value x of this lane's accumulator lies, among the block's rows (common/cuda/tensor_core.cuh).
__device__ int row_of(int x) {
    return warp_id() * 16 + lane_id() / 4 + x / 2 % 2 * 8;
}

__device__ int column_of(int x) {
    return x / 4 * 8 + lane_id() % 4 * 2 + x % 2;
}

template <int STEPS>
__device__ __forceinline__ void round_to_operand(u32 (&A)[STEPS][4], const float* sums) {
#pragma unroll
    for (int x = 0; x < STEPS * 8; x += 2) {
        A[x / 8][x / 2 % 4] = pack2<T>(sums[x], sums[x + 1]);
    }
}

// The first half of A gets the rounded sums, and the second what the rounding lost. That doubles their precision.
template <int STEPS>
__device__ __forceinline__ void split_to_operand(u32 (&A)[STEPS][4], const float* sums) {
#pragma unroll
    for (int x = 0; x < STEPS * 4; x += 2) {
        u32 pair = A[x / 8][x / 2 % 4] = pack2<T>(sums[x], sums[x + 1]);
        A[STEPS / 2 + x / 8][x / 2 % 4] = pack2<T>(sums[x] - unpack<T>(pair, 0), sums[x + 1] - unpack<T>(pair, 1));
    }
}

// A 16 x 16 square of a right operand, whose tile has rows along n or else along k; and a product with it.
template <bool ALONG_N, int WIDTH>
__device__ __forceinline__ void load_square(u32 (&b)[4], Tile<WIDTH>& B, int k, int n) {
    ALONG_N ? ldmatrix_transposed(b, B.down(k, n)) : ldmatrix(b, B.across(n, k));
}

__device__ __forceinline__ void add_squares(float* sums, const u32 (&a)[4], const u32 (&b)[4]) {
    mma<T>(*reinterpret_cast<float (*)[4]>(sums), a, b[0], b[1]);
    mma<T>(*reinterpret_cast<float (*)[4]>(sums + 4), a, b[2], b[3]);
}

enum Sums { REPLACE, ADD };

// Starts the product A B^T, or A B if B_ALONG_N. A may be split. Until `finish`, nothing may touch the sums.
template <Sums SUMS, bool B_ALONG_N = false, int HALF_N, int STEPS, int WIDTH>
__device__ __forceinline__ void multiply(float (&sums)[HALF_N], u32 (&A)[STEPS][4], Tile<WIDTH>& B) {
    constexpr int DEPTH = B_ALONG_N ? C : WIDTH;
#if WGMMA
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        wgmma_settle(A[step]);
    }
    wgmma_settle(sums);
    wgmma_fence();
    u64 tile = wgmma_descriptor(&B, sizeof(B.panels[0]));
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        int k = step * STEP % DEPTH;
        int element = B_ALONG_N ? k * PANEL : k / PANEL * C * PANEL + k % PANEL;
        wgmma<T, B_ALONG_N>(sums, A[step], wgmma_advance(tile, element * sizeof(T)), SUMS == ADD || step > 0);
    }
    wgmma_commit();
#else
#pragma unroll
    for (float& sum : sums) {
        sum = SUMS == ADD ? sum : 0.0f;
    }
#pragma unroll
    for (int k = 0; k < DEPTH; k += STEP) {
#pragma unroll
        for (int n = 0; n < 2 * HALF_N; n += STEP) {
            u32 square[4];
            load_square<B_ALONG_N>(square, B, k, n);
#pragma unroll
            for (int step = k / STEP; step < STEPS; step += DEPTH / STEP) {
                add_squares(sums + n / 2, A[step], square);
            }
        }
    }
#endif
}

// Waits for these sums. LATER products were started after theirs, and may run on.
template <int LATER, int HALF_N>
__device__ __forceinline__ void finish(float (&sums)[HALF_N]) {
#if WGMMA
    wgmma_wait<LATER>();
#pragma unroll
    for (int x = 0; x < HALF_N; x += 8) {  // in pieces: given all of them, the compiler may keep a loop, and spill
        wgmma_settle(*reinterpret_cast<float (*)[8]>(sums + x));
    }
#endif
}

__device__ void wait_for_tiles() {
    cp_async_wait<0>();
#if WGMMA
    fence_for_async_units();
#endif
    __syncthreads();  // every thread's copies have landed, and every warp has left the tiles before these
}
""",
    uses=[HEAD, HOPPER],
)

SOLVE = Kernel(
    r"""
struct Shared {
    Tile<DK> Q, K;
    Tile<C> M[2];               // rounded, and what that lost. It holds -M, and inverses on the diagonal.
    float diagonal[4][16][16];  // [w][j][i] is row i of column j, in the w-th 16 x 16 square on M's diagonal
    float c[C], beta[C];        // c is in base 2
};

// Z = Z A if BACKWARD, or else Z = Z A^T, for a warp's 16 rows of Z. This is substitution, 16 columns at a
// time: multiply them by the inverse on the diagonal, and then take their effect out of the columns that remain.
template <bool BACKWARD>
__device__ __forceinline__ void substitute(float (&Z)[C / 2], Tile<C> (&M)[2]) {
    auto add_product = [&](float* square, const u32 (&left)[2][4], int k, int n) {
#pragma unroll
        for (int part = 0; part < 2; part++) {
            u32 right[4];
            load_square<BACKWARD>(right, M[part], k * STEP, n * STEP);
            add_squares(square, left[0], right);
            if (part == 0) {  // the product of the two lost parts is too small to matter
                add_squares(square, left[1], right);
            }
        }
    };
#pragma unroll
    for (int step = 0; step < 4; step++) {
        int k = BACKWARD ? 3 - step : step;
        u32 left[2][4];
        split_to_operand(left, Z + 8 * k);
#pragma unroll
        for (int x = 0; x < 8; x++) {
            Z[8 * k + x] = 0.0f;
        }
        add_product(Z + 8 * k, left, k, k);
        split_to_operand(left, Z + 8 * k);
#pragma unroll
        for (int later = step + 1; later < 4; later++) {
            int n = BACKWARD ? 3 - later : later;
            add_product(Z + 8 * n, left, k, n);
        }
    }
}

__device__ __forceinline__ void times_keys(float (&sums)[C / 2], Tile<DK>& left, Tile<DK>& K) {
    u32 rows[DK / STEP][4];
#pragma unroll
    for (int k = 0; k < DK; k += STEP) {
        ldmatrix(rows[k / STEP], left.down(warp_id() * 16, k));
    }
    multiply<REPLACE>(sums, rows, K);
    finish<0>(sums);
}

// A warp passes its 16 rows of a result through its own rows of a tile, and stores them 16 bytes at a time.
template <int HALF_N>
__device__ __forceinline__ void store_rows(const float (&sums)[HALF_N], Tile<DK>& staging, T* to) {
    constexpr int WIDTH = 2 * HALF_N;
    __syncwarp();  // every lane has read what these rows held
#pragma unroll
    for (int x = 0; x < HALF_N; x += 2) {
        *reinterpret_cast<u32*>(staging.at(row_of(x), column_of(x))) = pack2<T>(sums[x], sums[x + 1]);
    }
    __syncwarp();  // the rows are whole
#pragma unroll
    for (int first = 0; first < 16 * WIDTH; first += 8 * WARP_SIZE) {
        u32 at = warp_id() * 16 * WIDTH + first + 8 * lane_id();
        Vec<T>::load(staging.at(at / WIDTH, at % WIDTH)).store(to + at);
    }
}

// A block takes one head of one chunk. The tokens past the end have k = beta = g = 0, and so change nothing.
extern "C" __global__ void __launch_bounds__(GROUP, DK > PANEL ? 4 : 3)
solve(Rule rule, Sequences sequences, u8* workspace) {
    extern __shared__ __align__(1024) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    Solved& solved = reinterpret_cast<Solved*>(workspace)[blockIdx.x];
    int slot = blockIdx.x / rule.Hv;
    int b = sequences.find(slot, [&](int b) { return first_slot(sequences, b); });
    Sequence s = sequences.at(b);
    i64 first = i64(slot - first_slot(sequences, b)) * C;
    if (first < 0 || first >= s.n) {
        return;
    }
    Rule a = rule.head(s, blockIdx.x % rule.Hv);
    shared.K.load(a.k + first * a.k_stride, a.k_stride, s.n - first, a.dk);
    shared.Q.load(a.q + first * a.q_stride, a.q_stride, s.n - first, a.dk);
    cp_async_commit();

    float *c = shared.c, *beta = shared.beta;
    if (warp_id() == 0) {  // each lane takes two tokens
        constexpr float FORGOTTEN = -127.0f;  // any g below this gives a decay of 0, and would only spoil the sum
        int i = 2 * lane_id();
        float g[2];
        for (int e = 0; e < 2; e++) {
            i64 token = min(first + i + e, i64(s.n - 1));
            float log_decay = a.g[token * a.Hv] * LOG2_E;
            float step_size = a.beta[token * a.Hv];
            log_decay = log_decay < FORGOTTEN ? FORGOTTEN : log_decay;  // unlike max, this keeps a NaN
            g[e] = first + i + e >= s.n ? 0.0f : log_decay;
            beta[i + e] = first + i + e >= s.n ? 0.0f : step_size;
        }
        float sum = g[0] + g[1];
        for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
            float earlier = __shfl_up_sync(ALL_LANES, sum, distance);
            sum += lane_id() >= distance ? earlier : 0.0f;
        }
        c[i] = sum - g[1];
        c[i + 1] = sum;
        solved.decay[i] = fast_exp2(sum - g[1]);
        solved.decay[i + 1] = fast_exp2(sum);
    }
    wait_for_tiles();

    float M[C / 2] = {};  // its diagonal and what lies above it are computed, but never used
    u32 parts[2 * C / STEP][4];
    auto& diagonal = shared.diagonal[warp_id()];
    times_keys(M, shared.K, shared.K);
#pragma unroll
    for (int x = 0; x < C / 2; x++) {
        M[x] *= -beta[row_of(x)];
        if (x / 8 == warp_id()) {
            diagonal[column_of(x) % 16][row_of(x) % 16] = M[x];
        }
    }
    split_to_operand(parts, M);
#pragma unroll
    for (int x = 0; x < C; x += 2) {
        *reinterpret_cast<u32*>(shared.M[x / 32].at(row_of(x), column_of(x % 32))) = parts[x / 8][x / 2 % 4];
    }
    __syncwarp();  // the warp's square is whole, and its place in the tiles may be overwritten
    if (int j = lane_id(); j < 16) {  // solves (I + M) y = column j of I in fp32, for this square alone
        float y[16];
#pragma unroll
        for (int i = 0; i < 16; i++) {
            y[i] = i == j;
        }
#pragma unroll
        for (int m = 0; m < 16; m++) {
#pragma unroll
            for (int i = m + 1; i < 16; i++) {
                y[i] += diagonal[m][i] * y[m];
            }
        }
#pragma unroll
        for (int i = 0; i < 16; i++) {
            *shared.M[0].at(warp_id() * 16 + i, warp_id() * 16 + j) = T(y[i]);
            *shared.M[1].at(warp_id() * 16 + i, warp_id() * 16 + j) = T(y[i] - T(y[i]));
        }
    }
    __syncthreads();  // the tiles of M are whole

    float P[C / 2] = {};
    times_keys(P, shared.Q, shared.K);
#pragma unroll
    for (int x = 0; x < C / 2; x++) {
        P[x] = column_of(x) <= row_of(x) ? P[x] : 0.0f;
    }
    substitute<true>(P, shared.M);
#pragma unroll
    for (int x = 0; x < C / 2; x++) {
        int i = row_of(x);
        int j = column_of(x);
        P[x] *= beta[j] * fast_exp2(j <= i ? c[i] - c[j] : -INFINITY);
    }
    store_rows(P, shared.Q, solved.P);

    float AT[C / 2], W[DK / 2] = {};
#pragma unroll
    for (int x = 0; x < C / 2; x++) {
        AT[x] = column_of(x) == row_of(x);
    }
    substitute<false>(AT, shared.M);
    split_to_operand(parts, AT);
    multiply<REPLACE, true>(W, parts, shared.K);
    finish<0>(W);
#pragma unroll
    for (int x = 0; x < DK / 2; x++) {
        W[x] *= beta[row_of(x)] * fast_exp2(c[C - 1] - c[row_of(x)]);
    }
    store_rows(W, shared.Q, solved.W);
}
""",
    uses=[TILES],
)

SCAN = Kernel(
    r"""
constexpr int THREADS = WGMMA ? 2 * GROUP : GROUP;

struct Stage {
    Tile<DK> Q, K, W;
    Tile<C> P;
    Tile<PANEL> V;
};

// A warp transposes its part of O through its own 16 columns of V, which it has used, and stores whole sectors.
__device__ __forceinline__ void store(float (&O)[C / 2], Tile<PANEL>& V, T* o, i64 stride, int rows, int width) {
    __syncwarp();  // every lane has read V
#if WGMMA
    u32 rounded[C / STEP][4];
    round_to_operand(rounded, O);
#pragma unroll
    for (int t = 0; t < C; t += STEP) {
        stmatrix_transposed(V.across(t, warp_id() * 16), rounded[t / STEP]);
    }
#else
#pragma unroll
    for (int x = 0; x < C / 2; x++) {
        *V.at(column_of(x), row_of(x)) = T(O[x]);
    }
#endif
    __syncwarp();  // the warp's columns are whole
    int column = warp_id() * 16 + lane_id() % 2 * 8;
#pragma unroll
    for (int first = 0; first < C; first += 16) {
        if (int t = first + lane_id() / 2; t < rows && column < width) {
            Vec<T>::load(V.at(t, column)).store(o + t * stride + column);
        }
    }
}

// Calls visit(x, place) for each value S[x] of this lane that has a place in the stored state.
template <class Visit>
__device__ __forceinline__ void for_state(const Rule& a, int left, Visit visit) {
    bool has_row[2] = {left + row_of(0) < a.dv, left + row_of(2) < a.dv};
    i64 corner = i64(column_of(0)) * a.dv + left + row_of(0);
#pragma unroll
    for (int x = 0; x < DK / 2; x++) {
        if (has_row[x / 2 % 2] & (x / 4 * 8 < a.dk)) {
            visit(x, corner + i64(x / 4 * 8 + x % 2) * a.dv + x / 2 % 2 * 8);
        }
    }
}

// A block takes 64 columns of the state of one head. All its matrices in registers are transposed.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
scan(Rule rule, Sequences sequences, const u8* workspace) {
    extern __shared__ __align__(1024) u8 bytes[];
    Stage* stages = reinterpret_cast<Stage*>(bytes);
    int parts = ceil_div(rule.dv, PANEL);
    int b = blockIdx.x / parts / rule.Hv;
    int h = blockIdx.x / parts % rule.Hv;
    int left = blockIdx.x % parts * PANEL;
    Sequence s = sequences.at(b);
    if (s.seat < 0) {
        return;
    }
    Rule a = rule.head(s, h);
    const Solved* solved = reinterpret_cast<const Solved*>(workspace) + i64(first_slot(sequences, b)) * a.Hv + h;

    auto load_tiles = [&](i64 chunk) {
        if (int rows = s.n - chunk * C; rows > 0) {
            Stage& stage = stages[u32(chunk) % STAGES];
            stage.K.load(a.k + chunk * C * a.k_stride, a.k_stride, rows, a.dk);
            stage.Q.load(a.q + chunk * C * a.q_stride, a.q_stride, rows, a.dk);
            stage.V.load(a.v + chunk * C * a.v_stride + left, a.v_stride, rows, a.dv - left);
            stage.P.load(solved[chunk * a.Hv].P, C, C, C);
            stage.W.load(solved[chunk * a.Hv].W, DK, C, DK);
        }
        cp_async_commit();
    };
    float decay[C / 8][2] = {}, last_decay = 0.0f;  // exp(c) for this lane's 16 tokens, and exp(c_last)
    auto load_decays = [&](i64 chunk) {
        if (chunk * C < s.n) {
#pragma unroll
            for (int x = 0; x < C / 2; x += 4) {
                decay[x / 4][0] = solved[chunk * a.Hv].decay[column_of(x)];
                decay[x / 4][1] = solved[chunk * a.Hv].decay[column_of(x) + 1];
            }
            last_decay = solved[chunk * a.Hv].decay[C - 1];
        }
    };
#if WGMMA
    if (warpgroup_id() == 1) {  // the producer. Starting so many copies would hold up the products.
        load_tiles(0);
        for (int chunk = 0; chunk * C < s.n; chunk++) {
            cp_async_wait<0>();
            fence_for_async_units();
            named_barrier_sync(1, THREADS);  // this chunk has landed, and the one before it has been used
            load_tiles(chunk + 1);
        }
        return;
    }
#elif STAGES == 2
    load_tiles(0);
#endif
    load_decays(0);
    float S[DK / 2] = {}, R[C / 2] = {}, O[C / 2] = {};
    if (a.old_state) {
        for_state(a, left, [&](int x, i64 place) { S[x] = a.old_state[place]; });
    }

    for (int chunk = 0; chunk * C < s.n; chunk++) {
        Stage& stage = stages[chunk % STAGES];
        u32 S_16[DK / STEP][4], R_16[2 * C / STEP][4];
        round_to_operand(S_16, S);
#if WGMMA
        named_barrier_sync(1, THREADS);  // as above
#elif STAGES == 1
        __syncthreads();  // every warp has left the only stage
        load_tiles(chunk);
        wait_for_tiles();
#else
        wait_for_tiles();
        load_tiles(chunk + 1);
#endif
        multiply<REPLACE>(R, S_16, stage.K);
        multiply<REPLACE>(O, S_16, stage.Q);
#pragma unroll
        for (int x = 0; x < DK / 2; x++) {
            S[x] *= last_decay;
        }
        finish<1>(R);
#pragma unroll
        for (int t = 0; t < C; t += STEP) {
            u32 V[4];
            ldmatrix_transposed(V, stage.V.across(t, warp_id() * 16));
#pragma unroll
            for (int x = t / 2; x < t / 2 + 8; x++) {
                R[x] = unpack<T>(V[x / 2 % 4], x % 2) - decay[x / 4][x % 2] * R[x];
            }
        }
        finish<0>(O);
        split_to_operand(R_16, R);
#pragma unroll
        for (int x = 0; x < C / 2; x++) {
            O[x] *= decay[x / 4][x % 2];
        }
        multiply<ADD>(O, R_16, stage.P);
        multiply<ADD, true>(S, R_16, stage.W);
        load_decays(chunk + 1);

        finish<1>(O);
        float scaled[C / 2];
#pragma unroll
        for (int x = 0; x < C / 2; x++) {
            scaled[x] = a.scale * O[x];
        }
        i64 stride = i64(a.Hv) * a.dv;
        store(scaled, stage.V, a.o + chunk * C * stride + left, stride, s.n - chunk * C, a.dv - left);
        finish<0>(S);
    }
    for_state(a, left, [&](int x, i64 place) { a.new_state[place] = S[x]; });
}
""",
    uses=[TILES],
)
REST_OF_SOLVE = 5 * 1024  # bytes of shared memory after its tiles


def why_not_chunks(dtype: torch.dtype, device: torch.device, dk: int, dv: int) -> str | None:
    if not card_of(device).has_tensor_cores(dtype):
        return "needs fp16, or bf16 and compute capability 8.0"
    return "needs head sizes that are multiples of 8, and dk <= 128" if dk % 8 or dv % 8 or dk > 128 else None


def chunked(a: Rule, wgmma: bool = False) -> tuple[Tensor, Tensor]:
    (tokens, Hv, dv), dk, B, device = a.v.shape, a.k.shape[2], a.sequences.number, a.v.device
    if wgmma and not is_hopper(device):
        raise Unsupported("needs compute capability 9.0")
    if reason := why_not_chunks(a.v.dtype, device, dk, dv):
        raise Unsupported(reason)
    if not all(map(rows_aligned, a[:3])):
        raise Unsupported("needs rows that start on 16-byte boundaries")
    results, arguments, defines = prepare(a)
    DK, column = PANEL * ceil_div(dk, PANEL), C * a.v.element_size()  # the bytes of a column of a tile
    workspace = empty(((tokens // C + B) * Hv, (C + DK) * column + C * 4), torch.uint8, device)
    arguments, defines = (*arguments, workspace), defines | {"DK": DK, "WGMMA": wgmma}
    SOLVE(len(workspace), GROUP, arguments, 2 * (DK + C) * column + REST_OF_SOLVE, **defines)
    stage = (3 * DK + C + PANEL) * column
    stages, blocks = min(2, card_of(device).shared_limit // stage), B * Hv * ceil_div(dv, PANEL)
    SCAN(blocks, (1 + wgmma) * GROUP, arguments, stages * stage, STAGES=stages, **defines)
    return results


# ---- The recipe's function: the rule ------------------------------------------------------------------------

SHORTEST_CHUNKED = 16  # tokens: with fewer, most of a chunk would be padding


def is_long(tokens: int, sequences: Sequences) -> bool:
    """Whether a sequence may be worth a chunk. Offsets are on the device, so all but one might have one token."""
    longest = tokens // max(sequences.number, 1) if sequences.offsets is None else tokens - sequences.number + 1
    return longest >= SHORTEST_CHUNKED


def best(a: Rule) -> tuple[Tensor, Tensor]:
    (tokens, _, dv), dk, device = a.v.shape, a.k.shape[2], a.v.device
    if is_long(tokens, a.sequences) and not why_not_chunks(a.v.dtype, device, dk, dv):
        return chunked(a, wgmma=is_hopper(device))
    return in_registers(a) if dk <= MOST_ROWS_IN_REGISTERS else recurrent(a)


def packed(x: Tensor) -> Tensor:
    """[B, N, H, d] as [tokens, H, d]. A slice of a wider projection is read where it lies."""
    x = x.flatten(0, 1)
    return x if x[:1].is_contiguous() and rows_aligned(x) else dense(x)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    others = {"g": (g, "B N Hv"), "beta": (beta, "B N Hv")}
    if initial_state is not None:
        others["initial_state"] = initial_state, "B Hv dk dv"
    check_floats(q=q, k=k, v=v)
    for name, (tensor, _) in others.items():
        check_tensors(q=q, **{name: tensor})
        check_floats(**{name: tensor})
    size = check_shapes(q=(q, "B N Hk dk"), k=(k, "B N Hk dk"), v=(v, "B N Hv dv"), **others)
    if not size["Hk"] or not size["dk"]:
        raise ValueError(f"q and k need at least one head of at least one element, not shape {list(q.shape)}")
    if size["Hv"] % size["Hk"]:
        raise ValueError(f"v has {size['Hv']} heads, which is not a multiple of the {size['Hk']} of q and k")
    if size["B"] * size["N"] > MAX_EXTENT:
        raise ValueError(f"q {list(q.shape)} has more than {MAX_EXTENT} tokens: split it")
    old = None if initial_state is None else dense(initial_state.float())
    gates = dense(g).flatten(0, 1), dense(beta).flatten(0, 1)
    scale = checked_scale(scale, size["dk"])
    a = Rule(packed(q), packed(k), packed(v), *gates, scale, Sequences(size["B"]), old)
    if not size["B"] * size["Hv"] * size["dv"]:
        o, state = prepare(a)[0]
    else:
        o, state = best(a)
    return o.view(v.shape), state


# ---- The recipe's function: a whole mixer, as separate kernels ----------------------------------------------
# Qwen3.5 projects each token to q, k, v, a gate z, and two numbers b and a for each value head. Then:
#
#      before the rule     q, k, v = silu(a convolution of each channel with its last few inputs)
#                          q and k are scaled to length 1
#                          beta = sigmoid(b),  g = -exp(log_rate) softplus(a + step_bias)
#      after it            y = rms_norm(o) silu(z), for each head
#
# So a sequence also keeps its last inputs. They lie in a ring, position p in row p % TAPS. A step reads the other
# rows and writes this one, so blocks that share a key head need not wait for each other.


class Memory(NamedTuple):
    """What one layer keeps of each sequence."""

    states: Tensor  # fp32 [seats, Hv, dk, dv]
    recent: Tensor  # [seats, taps, channels]: the ring


class Mixer(NamedTuple):
    x: Tensor  # [tokens, all heads' q, then k, v, z, b and a]
    taps: Tensor  # fp32 [taps, channels of q, k and v]. The last tap is that of the token itself.
    log_rate: Tensor  # fp32 [Hv]
    step_bias: Tensor  # fp32 [Hv]
    gamma: Tensor  # fp32 [dv]
    eps: float
    sequences: Sequences  # with their positions
    old: Memory
    new: Memory  # a model passes the same memory twice


MIXER = Snippet(
    r"""
constexpr int CHANNELS = 2 * HK * DK + HV * DV;
constexpr int WIDTH = CHANNELS + HV * DV + 2 * HV;
constexpr int RUN = DK % 4 == 0 && DV % 4 == 0 && WIDTH % 4 == 0 ? 4 : 1;

template <class E>
struct alignas(RUN * sizeof(E)) Run {
    E at[RUN];
};

// A warp's copy of one head. A lane holds runs of neighbouring elements, which take one load each. Lanes past the
// end repeat the last run, so that no load has a condition and all of them overlap.
template <int SIZE>
struct Head {
    static constexpr int COUNT = RUN * ceil_div(SIZE, RUN * WARP_SIZE);
    float at[COUNT] = {};

    __device__ static int start(int x) {
        return (x / RUN * WARP_SIZE + lane_id()) * RUN;
    }
    __device__ static int index(int x) {
        return min(start(x), SIZE - RUN) + x % RUN;
    }
    template <class E>
    __device__ static Head load(const E* from) {
        Head head;
#pragma unroll
        for (int x = 0; x < COUNT; x += RUN) {
            Run<E> run = *reinterpret_cast<const Run<E>*>(from + index(x));
            for (int e = 0; e < RUN; e++) {
                head.at[x + e] = run.at[e];
            }
        }
        return head;
    }
    template <class E>
    __device__ void store(E* to, float factor = 1.0f) const {
#pragma unroll
        for (int x = 0; x < COUNT; x += RUN) {
            Run<E> run;
            for (int e = 0; e < RUN; e++) {
                run.at[e] = E(at[x + e] * factor);
            }
            if (start(x) < SIZE) {
                *reinterpret_cast<Run<E>*>(to + start(x)) = run;
            }
        }
    }
    __device__ float sum_of_squares() const {
        float sum = 0.0f;
#pragma unroll
        for (int x = 0; x < COUNT; x++) {
            sum += start(x) < SIZE ? at[x] * at[x] : 0.0f;
        }
        return warp_sum(sum);
    }
};

__device__ float sigmoid(float x) {
    return __fdividef(1.0f, 1.0f + __expf(-x));
}

struct Mixer {
    const T* inputs;
    const float *taps, *log_rate, *step_bias, *gamma;
    const float* old_states;
    const T* old_recent;
    float* new_states;
    T* new_recent;
    float eps;

    __device__ const T* row(i64 token) const {
        return inputs + token * WIDTH;
    }
    __device__ static i64 ring_row(Sequence s, int t) {
        return (i64(s.seat) * TAPS + u32(s.position + t) % TAPS) * CHANNELS;
    }
    __device__ float beta(int token, int h) const {
        return sigmoid(row(token)[WIDTH - 2 * HV + h]);
    }
    __device__ float g(int token, int h) const {
        float a = row(token)[WIDTH - HV + h] + step_bias[h];
        return -expf(log_rate[h]) * (fmaxf(a, 0.0f) + log1pf(expf(-fabsf(a))));
    }

    // A warp convolves one head of token t of the sequence: SIZE channels, from `first` on.
    template <int SIZE, class Out>
    __device__ void convolve(Sequence s, int t, int first, bool to_length_1, Out* out) const {
        Head<SIZE> y;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) {
            int u = t - (TAPS - 1 - tap);
            auto earlier = Head<SIZE>::load((u >= 0 ? row(s.first + u) : old_recent + ring_row(s, u)) + first);
            auto weights = Head<SIZE>::load(taps + tap * CHANNELS + first);
#pragma unroll
            for (int x = 0; x < y.COUNT; x++) {
                y.at[x] += weights.at[x] * (s.position + u >= 0 ? earlier.at[x] : 0.0f);
            }
        }
#pragma unroll
        for (int x = 0; x < y.COUNT; x++) {
            y.at[x] *= sigmoid(y.at[x]);
        }
        y.store(out, to_length_1 ? rsqrtf(y.sum_of_squares() + 1e-6f) : 1.0f);
    }

    // The warps of a token's HV heads each put a share of its inputs in the ring. The last shares may overlap.
    __device__ void remember(Sequence s, int t, int h) const {
        constexpr int SHARE = RUN * ceil_div(CHANNELS, RUN * HV);
        int first = min(h * SHARE, CHANNELS - SHARE);
        Head<SHARE>::load(row(s.first + t) + first).store(new_recent + ring_row(s, t) + first);
    }

    // What a head's output is multiplied by, after its norm.
    __device__ Head<DV> gate(int token, int h) const {
        auto z = Head<DV>::load(row(token) + CHANNELS + h * DV);
#pragma unroll
        for (int x = 0; x < z.COUNT; x++) {
            z.at[x] *= sigmoid(z.at[x]) * gamma[z.index(x)];
        }
        return z;
    }

    __device__ void norm_and_gate(Head<DV> o, Head<DV> gate, T* y) const {
        float factor = rsqrtf(o.sum_of_squares() / DV + eps);
#pragma unroll
        for (int x = 0; x < o.COUNT; x++) {
            o.at[x] *= gate.at[x];
        }
        o.store(y, factor);
    }
};
""",
    uses=[SEQUENCES],
)

BEFORE = Kernel(
    r"""
// A warp for each token and head. The heads of q, k and v are counted one after the other.
extern "C" __global__ void before(Mixer m, Sequences sequences, MID* qkv, float* g, float* beta) {
    i64 token = blockIdx.x;
    int head = blockIdx.y * (blockDim.x / WARP_SIZE) + warp_id();
    Sequence s = sequences.around(token);
    int t = token - s.first;
    if (t < 0 || t >= s.n) {
        return;
    }
    if (int h = head - 2 * HK; h < 0) {
        m.convolve<DK>(s, t, head * DK, true, qkv + token * CHANNELS + head * DK);
    } else if (h < HV) {
        int first = 2 * HK * DK + h * DV;
        m.convolve<DV>(s, t, first, false, qkv + token * CHANNELS + first);
        if (lane_id() == 0) {
            g[token * HV + h] = m.g(token, h);
            beta[token * HV + h] = m.beta(token, h);
        }
    }
}
""",
    uses=[MIXER],
)

AFTER = Kernel(
    r"""
// The ring is written here, because in `before` the first tokens of the sequence are still reading it.
extern "C" __global__ void after(Mixer m, Sequences sequences, const MID* o, T* y) {
    i64 token = blockIdx.x;
    int h = blockIdx.y * (blockDim.x / WARP_SIZE) + warp_id();
    Sequence s = sequences.around(token);
    int t = token - s.first;
    i64 head = (token * HV + h) * DV;
    if (h >= HV) {
        return;
    }
    if (t < 0 || t >= s.n) {
        return Head<DV>().store(y + head);  // padding gets zeros
    }
    m.norm_and_gate(Head<DV>::load(o + head), m.gate(token, h), y + head);
    if (s.n - t < TAPS) {
        m.remember(s, t, h);
    }
}
""",
    uses=[MIXER],
)


def prepare_mixer(m: Mixer) -> tuple[Tensor, tuple[Any, ...], dict[str, Any]]:
    """The output, and the arguments and defines that the mixer's kernels take."""
    (seats, Hv, dk, dv), (taps, channels) = m.old.states.shape, m.taps.shape
    sizes = {"HK": (channels - Hv * dv) // (2 * dk), "HV": Hv, "DK": dk, "DV": dv, "TAPS": taps}
    arguments = (dense(m.x), *m[1:5], *m.old, *m.new, m.eps), m.sequences.struct(len(m.x), seats)
    return empty((len(m.x), Hv * dv), m.x.dtype, m.x.device), arguments, {"T": m.x.dtype, **sizes}


def separate(m: Mixer) -> Tensor:
    y, arguments, defines = prepare_mixer(m)
    n, (Hk, Hv, dk, dv) = len(y), (defines[name] for name in ("HK", "HV", "DK", "DV"))
    in_chunks = is_long(n, m.sequences) and not why_not_chunks(y.dtype, y.device, dk, dv)
    qkv = empty((n, m.taps.shape[1]), y.dtype if in_chunks else torch.float32, y.device)
    g, beta = empty((2, n, Hv), torch.float32, y.device)
    warps = THREADS // WARP_SIZE
    BEFORE((n, ceil_div(2 * Hk + Hv, warps)), THREADS, (*arguments, qkv, g, beta), MID=qkv.dtype, **defines)
    q, k, v = qkv.split([Hk * dk, Hk * dk, Hv * dv], 1)
    heads = q.view(n, Hk, dk), k.view(n, Hk, dk), v.view(n, Hv, dv)
    o, _ = best(Rule(*heads, g, beta, dk**-0.5, m.sequences, m.old.states, m.new.states))
    AFTER((n, ceil_div(Hv, warps)), THREADS, (*arguments, o, y), MID=qkv.dtype, **defines)
    return y


# ---- The recipe's function: a whole mixer, as one fused step ------------------------------------------------
# With one token per sequence, the state is nearly all of the traffic, and `separate` reads it 4 bytes at a time
# between two other launches. Here a block takes one head. It asks for all of S at once, 16 bytes per load, and
# works out q, k and v while S is on its way. A thread holds four columns of every GROUPS-th row.

STEP = Kernel(
    r"""
constexpr int GROUPS = THREADS / (DV / 4);
constexpr int ROWS = ceil_div(DK, GROUPS);

extern "C" __global__ void __launch_bounds__(THREADS, 2) step(Mixer m, Sequences sequences, T* y) {
    __shared__ __align__(16) float q[DK], k[DK], v[DV], gate[DV], predicted[GROUPS][DV], found[GROUPS][DV];
    __shared__ float decay, beta;
    int token = blockIdx.x / HV;
    int h = blockIdx.x % HV;
    y += i64(blockIdx.x) * DV;
    let_later_kernels_start();
    wait_for_earlier_kernels();
    Sequence s = sequences.at(token);
    if (s.seat < 0) {
        if (warp_id() == 0) {
            Head<DV>().store(y);
        }
        return;
    }
    int group = threadIdx.x / (DV / 4);
    int column = threadIdx.x % (DV / 4) * 4;
    i64 place = ((i64(s.seat) * HV + h) * DK + group) * DV + column;
    auto has_row = [&](int r) { return DK % GROUPS == 0 || group + r * GROUPS < DK; };
    Vec<float> S[ROWS] = {};
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        if (has_row(r) && s.position > 0) {
            S[r] = Vec<float>::load(m.old_states + place + r * GROUPS * DV);
        }
    }
    if (int key_head = h / (HV / HK); warp_id() < 2) {
        m.convolve<DK>(s, 0, (warp_id() * HK + key_head) * DK, true, warp_id() == 0 ? q : k);
    } else if (warp_id() == 2) {
        m.convolve<DV>(s, 0, 2 * HK * DK + h * DV, false, v);
    } else if (warp_id() == 3) {
        m.remember(s, 0, h);
    } else if (warp_id() == 4) {
        m.gate(token, h).store(gate);
    } else if (threadIdx.x == THREADS - 1) {
        decay = expf(m.g(token, h));
        beta = m.beta(token, h);
    }
    __syncthreads();  // q, k, v and the gates are there

    // This thread's share of S^T times a vector.
    auto look_up = [&](const float* vector) {
        float sums[4] = {};
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            for (int e = 0; e < 4; e++) {
                sums[e] += has_row(r) ? S[r][e] * vector[group + r * GROUPS] : 0.0f;
            }
        }
        return Vec<float>::pack(sums);
    };
    auto total = [&](float (&shares)[GROUPS][DV], int i) {
        float sum = 0.0f;
        for (int other = 0; other < GROUPS; other++) {
            sum += shares[other][i];
        }
        return sum;
    };
    look_up(k).store(&predicted[group][column]);
    __syncthreads();  // all shares of S^T k are there
    float delta[4];
    for (int e = 0; e < 4; e++) {
        delta[e] = beta * (v[column + e] - decay * total(predicted, column + e));
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        if (has_row(r)) {
            float row[4];
            for (int e = 0; e < 4; e++) {
                row[e] = decay * S[r][e] + k[group + r * GROUPS] * delta[e];
            }
            S[r] = Vec<float>::pack(row);
            S[r].store(m.new_states + place + r * GROUPS * DV);
        }
    }
    look_up(q).store(&found[group][column]);
    __syncthreads();  // all shares of S^T q are there
    if (warp_id() == 0) {
        Head<DV> o;
#pragma unroll
        for (int x = 0; x < o.COUNT; x++) {
            o.at[x] = total(found, o.index(x)) * rsqrtf(DK);
        }
        m.norm_and_gate(o, Head<DV>::load(gate), y);
    }
}
""",
    uses=[MIXER],
)


def why_not_step(m: Mixer) -> str | None:
    dk, dv = m.old.states.shape[2:]
    if m.sequences.offsets is not None or len(m.x) != m.sequences.number:
        return "needs one token per sequence"
    fits = dv in (16, 32, 64, 128, 256) and dk * dv <= 64 * THREADS
    return None if fits else "needs dv to be a power of two from 16 to 256, and a state that fits in registers"


def step(m: Mixer) -> Tensor:
    if reason := why_not_step(m):
        raise Unsupported(reason)
    y, arguments, defines = prepare_mixer(m)
    STEP(len(y) * defines["HV"], THREADS, (*arguments, y), early=True, THREADS=THREADS, **defines)
    return y


def mix(m: Mixer) -> Tensor:
    """A whole mixer between its two projections, for the decoder. It only launches kernels."""
    return separate(m) if why_not_step(m) else step(m)


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def rule_inputs(
    dtype: torch.dtype,
    device: torch.device,
    N: int,
    B: int = 1,
    Hk: int = 16,
    Hv: int = 32,
    dk: int = 128,
    dv: int = 128,
    state: bool = False,
    strong: bool = False,
) -> tuple[Rule]:
    """Some heads remember for hundreds of tokens, and others for a few. With `strong`, decays underflow."""
    q, k = torch.nn.functional.normalize(torch.randn(2, B * N, Hk, dk, device=device), dim=-1).to(dtype)
    v = torch.randn(B * N, Hv, dv, device=device).to(dtype)
    g, beta = torch.rand(2, B * N, Hv, device=device)
    g = -g * torch.logspace(-2, 0, Hv, device=device)
    if strong:
        g[3::7] = -200.0
    old = 0.3 * torch.randn(B, Hv, dk, dv, device=device) if state else None
    return (Rule(q, k, v, g, beta, dk**-0.5, Sequences(B), old),)


def step_inputs(
    dtype: torch.dtype, device: torch.device, B: int, Hk: int = 16, Hv: int = 32, dk: int = 128, dv: int = 128
) -> tuple[Mixer]:
    channels, normal = 2 * Hk * dk + Hv * dv, partial(torch.randn, device=device)
    x = normal(B, channels + Hv * dv + 2 * Hv).to(dtype)
    weights = 0.5 * normal(4, channels), normal(Hv) - 2, normal(Hv), 1 + 0.1 * normal(dv)
    memory = Memory(0.3 * normal(B, Hv, dk, dv), normal(B, 4, channels).to(dtype))
    sequences = Sequences(B, positions=torch.full((B,), 7, device=device))  # the ring is then in order
    return (Mixer(x, *weights, 1e-6, sequences, memory, memory),)


def step_in_torch(m: Mixer, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
    (B, Hv, dk, dv), channels = m.old.states.shape, m.taps.shape[1]
    x, z, b, a = m.x.to(dtype).split([channels, Hv * dv, Hv, Hv], 1)
    window = torch.cat([m.old.recent[:, :-1].to(dtype), x[:, None]], 1)
    qk, v = silu((window * m.taps).sum(1)).split([channels - Hv * dv, Hv * dv], 1)
    qk = qk.reshape(B, -1, dk)
    q, k = (qk * (qk.square().sum(2, keepdim=True) + 1e-6).rsqrt()).chunk(2, 1)
    g = -m.log_rate.exp() * softplus(a + m.step_bias)
    o, S = reference(Rule(q, k, v.reshape(B, Hv, dv), g, b.sigmoid(), dk**-0.5, Sequences(B), m.old.states), dtype)
    return (o * (o.square().mean(2, keepdim=True) + m.eps).rsqrt() * m.gamma).flatten(1) * silu(z), S


def step_peer(m: Mixer) -> tuple[Tensor, Tensor]:
    y, S = step_in_torch(m, torch.float32)
    return y.to(m.x.dtype), S


def into_new_memory(rung: Callable[[Mixer], Tensor], m: Mixer) -> tuple[Tensor, Tensor]:
    """Leaves the inputs as they are, so that every rung gets the same."""
    new = Memory(*(empty(x.shape, x.dtype, x.device) for x in m.old))
    return rung(m._replace(new=new)), new.states


def output_and_state(formula: Callable[[Any], tuple[Tensor, Tensor]]) -> Callable[[Any], Judge]:
    """A verifier. The state is fp32, but may come from 16-bit products, so both have the output's bound."""

    def verifier(a: Any) -> Judge:
        expected = formula(a)
        return lambda results, slack: max(
            (compare(got, want, slack * BOUNDS[results[0].dtype]) for got, want in zip(results, expected)),
            key=lambda verdict: verdict.error,
        )

    return verifier


def batched(a: Rule) -> tuple[Any, ...]:
    return *(x.unflatten(0, (a.sequences.number, -1)) for x in a[:5]), a.scale, a.old


def chunks_in_torch(a: Rule) -> tuple[Tensor, Tensor]:
    """The formulas of rung 4 in fp32, with batched products."""
    B, (tokens, Hv, dv), (Hk, dk) = a.sequences.number, a.v.shape, a.k.shape[1:]
    if tokens // B % C:
        raise Unsupported(f"takes whole chunks of {C} tokens")
    heads = a.q.repeat_interleave(Hv // Hk, 1), a.k.repeat_interleave(Hv // Hk, 1), a.v
    split = (x.float().view(B, -1, C, Hv, x.shape[2]) for x in (*heads, a.g[..., None], a.beta[..., None]))
    Q, K, V, g, beta = (x.permute(1, 0, 3, 2, 4).contiguous() for x in split)
    c, identity = g.cumsum(3), torch.eye(C, device=g.device)
    G = (c - c.mT).clamp(max=0).exp().tril()
    inverse = torch.linalg.solve_triangular(beta * G * (K @ K.mT), identity, upper=False, unitriangular=True)
    P, decay, faded = G * (Q @ K.mT), c.exp(), (c[..., -1:, :] - c).exp() * K
    S, outputs = V.new_zeros(B, Hv, dk, dv) if a.old is None else a.old, []
    for i in range(len(c)):
        D = inverse[i] @ (beta[i] * (V[i] - decay[i] * (K[i] @ S)))
        outputs.append(decay[i] * (Q[i] @ S) + P[i] @ D)
        S = decay[i, :, :, -1:] * S + faded[i].mT @ D
    return (a.scale * torch.cat(outputs, 2)).transpose(1, 2).flatten(0, 1).to(a.v.dtype), S


RULE = Ladder(
    name="delta rule",
    inputs=rule_inputs,
    verifier=output_and_state(reference),
    work=lambda a: Work(6 * a.v.numel() * a.k.shape[2], "TFLOP/s"),
    rungs=[
        Rung("cache", "attention without a softmax", cache),
        Rung("state", "keep the sum, not its terms", recurrent),
        Rung("registers", "the state stays on chip", in_registers),
        Rung("chunks", "64 tokens at a time, with mma", chunked),
        Rung("wgmma", "the same with Hopper's wgmma", partial(chunked, wgmma=True)),
    ],
    peers=[Peer("torch, in chunks", lambda a: partial(chunks_in_torch, a)), *delta_rule_peers(batched)],
    checks=[
        Case(torch.float16, N=67, Hk=1, Hv=2, dk=8, dv=24, state=True, strong=True),
        Case(torch.float16, B=2, N=5, Hk=2, Hv=2, dk=5, dv=3),
    ],
    counted=[Case(torch.float16, N=32, Hk=1, Hv=2, dk=16, dv=64)],
    timed=[Case(torch.bfloat16, N=8192), Case(torch.bfloat16, B=8, N=1024)],
    full=[Case(torch.bfloat16, N=8192, Hk=32), Case(torch.bfloat16, N=2048), Case(torch.float16, N=8192, Hv=16)],
)
DECODE = Ladder(
    name="step",
    inputs=step_inputs,
    verifier=output_and_state(step_in_torch),
    work=lambda m: Work(2 * m.old.states.nbytes + m.old.recent.nbytes, "GB/s", 6 * m.old.states.numel()),
    rungs=[
        Rung("separate", "three kernels", partial(into_new_memory, separate)),
        Rung("fused", "one kernel, 16 bytes per load", partial(into_new_memory, step)),
    ],
    peers=eager_and_compiled(step_peer),
    checks=[Case(torch.float16, B=2, Hk=2, Hv=4, dk=24, dv=16)],
    counted=[Case(torch.float16, B=4, Hk=2, Hv=4, dk=24, dv=16)],
    timed=[Case(torch.bfloat16, B=64), Case(torch.bfloat16, B=1)],
    full=[Case(torch.bfloat16, B=size) for size in (8, 64, 256)],
)
RECIPE = Recipe([RULE, DECODE])

if __name__ == "__main__":
    main(RECIPE)
