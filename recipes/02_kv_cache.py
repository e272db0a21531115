"""02 KV cache: keep every key and value, so that a new token costs one pass over them.

Problem   o = softmax(scale * q K^T) V for the newest token of each sequence. q is [B, Hq, d]. K and V are the
          first lengths[b] rows of caches [B, Hkv, capacity, d], in fp32, fp16 or bf16. A group of G = Hq / Hkv
          query heads shares a KV head. From rung 3 on, the mask and the values may be any of recipe 01's.
Cost      Without a cache, token N repeats the attention of all N tokens, which takes 2 N^2 d FLOPs per head. But
          under a causal mask the old keys and values never change. If we keep them, it takes 4 N d. In 16 bits
          the cache holds 4 N d bytes per KV head, which makes G FLOPs per byte. Memory bandwidth is the limit, so
          the aim is to read each byte once, with enough reads in flight to keep the memory busy.
Idea      With only one query, the keys are all that can be shared out. The running softmax of recipe 01 lets us
          sum any range of keys by itself, and merge the sums afterwards:

              append the new token's k and v to the cache
              for each KV head and each split s of its keys, in parallel:
                  m_s = -inf, l_s = 0, O_s = 0                    for all G queries of the group at once
                  for each tile K_j, V_j of Bc keys in the split:
                      S = scale * Q K_j^T;  m_new = max(m_s, rowmax(S));  P = exp(S - m_new)
                      alpha = exp(m_s - m_new);  m_s = m_new
                      l_s = alpha * l_s + rowsum(P);  O_s = alpha * O_s + P V_j
              w_s = exp(m_s - max(m));  o = sum(w_s O_s) / sum(w_s l_s)

Paper     [1] Shazeer 2019, Fast Transformer Decoding, section 2.4          https://arxiv.org/abs/1911.02150
          [2] Ainslie et al. 2023, GQA                                      https://arxiv.org/abs/2305.13245
          [3] Dao, Haziza, Massa, Sizov 2023, Flash-Decoding        https://pytorch.org/blog/flash-decoding
          [4] Ye et al. 2025, FlashInfer: the group as rows of a tile       https://arxiv.org/abs/2501.01005

              symbol      variable     rungs 1 to 3     rungs 4 and 5
              K_j, V_j    K_j, V_j     registers        shared memory
              Q, S, P     Q, S, P      registers        registers, as mma fragments
              m, l, O     m, l, O      registers, and global memory on the way to the merge

          [3] merges by each split's log-sum-exp, m + log(l). We pass m and l separately, since a large m would
          round log(l) away, and we work in base 2, as the hardware does.
Borrows   From recipe 01: the formula in float64.
Limits    Head sizes go up to 256. Lengths are read on the device and clamped to 0..capacity, and a query with no
          keys gives zeros. A cache is never copied: the tensor-core rungs take 16-bit rows aligned to 16 bytes,
          and rung 3 takes all the rest. Every sequence gets the same number of splits, whereas recipe 23 plans
          the work from the lengths. Each sequence reserves its whole capacity, which recipe 03 avoids.
Try       1. Run with --simulate --shape Hq=8,Hkv=8. With no group to share a KV head, rung 3 reads no less than
             rung 2.
          2. In `decode_mma`, change `cp_async_wait<1>` to `cp_async_wait<2>`, and run with --simulate: it names
             the copy that has not arrived.
          3. In `copy_tile`, make `valid` true for every row, and run with --check. The keys past the end are
             still masked, yet the checks fail: their P is 0, and 0 * NaN is NaN.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook import book, simulator
from kernel_cookbook.bench import (
    Case,
    Finding,
    Ladder,
    Recipe,
    Rung,
    Session,
    Study,
    Unsupported,
    Work,
    close_to,
    compare,
    main,
)
from kernel_cookbook.bench.sdpa import sdpa_of_one_query, sdpa_peers
from kernel_cookbook.bench.timing import Race, bytes_in, input_sets_needed
from kernel_cookbook.inputs import (
    ceil_div,
    check_counts,
    check_floats,
    check_heads,
    check_indices,
    check_shapes,
    check_tensors,
    checked_scale,
    dense_rows,
    padded_head_size,
    rows_aligned,
)
from kernel_cookbook.inputs.attention import Attention, Mask, checked_mask
from kernel_cookbook.kernel import Kernel, Snippet, card_of
from kernel_cookbook.kernel.attention import MASK
from kernel_cookbook.memory import empty

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

MAX_CAPACITY = 2**30  # keys are counted in an int


class Decode(NamedTuple):
    """The arguments of every rung."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    lengths: Any  # a tensor [B]. From rung 3 on, None means that every cache is full.
    scale: float
    mask: Mask = Mask(causal=True)

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k_cache.shape[1]


# ---- Reference: the formula in float64, one sequence at a time ----------------------------------------------


def reference(a: Decode) -> Tensor:
    out = a.q.new_zeros((*a.q.shape[:2], a.v_cache.shape[3]), dtype=torch.float64)
    for b, length in enumerate(a.lengths.tolist()):
        K, V = (cache[b, :, : max(length, 0)] for cache in (a.k_cache, a.v_cache))
        out[b] = book.flash_attention.formula(a.q[b, :, None], K, V, a.mask, a.scale)[:, 0]
    return out


# ---- What all rungs share: the running softmax, and the merge -----------------------------------------------
#
# A block is one warp, and takes one split of a sequence's keys. The host fixes the number of splits, and the
# device cuts them from the length that it finds, so one CUDA graph serves a sequence as it grows:
#
#      cache row   0                                            length                capacity
#                  | split 0    | split 1    | split 2    | 3   |  never read          |
#                    O, m, l      O, m, l      O, m, l     O, m, l    ->  merge  ->  o

SOFTMAX: Snippet = Snippet(
    r"""
constexpr float LN_2 = 1.0f / LOG2_E;

// Turns a query's scores into P, in place, and moves its l and O to the new maximum. SHARERS lanes share the
// scores, and each keeps only its own part of l.
template <int SHARERS, int KEYS, int COLUMNS>
__device__ void softmax_step(float (&S)[KEYS], float (&O)[COLUMNS], float& m, float& l) {
    float m_new = m;
    for (float score : S) {
        m_new = max(m_new, score);
    }
    m_new = warp_max<SHARERS>(m_new);
    float alpha = fast_exp2(m - shift_for(m_new));
    m = m_new;
    l *= alpha;
    for (float& P : S) {
        P = fast_exp2(P - shift_for(m));
        l += P;
    }
#pragma unroll
    for (float& o : O) {
        o *= alpha;
    }
}
""",
    uses=[MASK],
)

ROWS: Snippet = Snippet(
    r"""
// In base 2. The product is rounded here, and never fused into S - m, because the largest S must give exactly 0.
__device__ float score(float dot, bool visible, const Mask& mask) {
    return visible ? __fmul_rn(capped(dot, mask), mask.scale * LOG2_E) : -INFINITY;
}

// A row is spread over several lanes, and this lane's x-th value lies in this column. Each layout below defines
// this function to match.
__device__ int column_of(int x);

template <class Element, int COLUMNS>
__device__ void store_row(Element* to, const float (&row)[COLUMNS], float factor, int d) {
#pragma unroll
    for (int x = 0; x < COLUMNS; x++) {
        if (column_of(x) < d) {
            to[column_of(x)] = Element(row[x] * factor);
        }
    }
}

// Where the results go. The grid has one row of blocks for each split.
struct Results {
    T* out;          // [rows, dv]
    float* partial;  // [rows, splits, dv + 2]
    int dv;
    const Sink* sinks = nullptr;

    // A lone split holds the answer for its row, which belongs to head h. One of several leaves O, m and l to the
    // merge.
    template <int COLUMNS>
    __device__ void store(i64 row, const float (&O)[COLUMNS], float m, float l, int h = 0) const {
        if (gridDim.y == 1) {
            store_row(out + row * dv, O, Total::of(m * LN_2, l, sinks, h).factor, dv);
            return;
        }
        float* mine = partial + (row * gridDim.y + blockIdx.y) * (dv + 2);
        store_row(mine, O, 1.0f, dv);
        if (column_of(0) == 0) {
            mine[dv] = m;
            mine[dv + 1] = l;
        }
    }
};
""",
    uses=[SOFTMAX],
)

MERGE = Kernel(
    r"""
// The merge is attention again: split s has the score m_s and the value (O_s, l_s). LANES neighbouring threads
// take an element of the output. Each adds up every LANES-th split, and then they combine their sums.
extern "C" __global__ void merge(const float* partial, const Sink* sinks, T* out, i64 elements, int splits, int dv,
                                 int Hq, int rows_per_head) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    i64 element = min(global_thread_id() / LANES, elements - 1);  // spare threads stay for the shuffles
    i64 row = element / dv;
    int c = element % dv;
    partial += row * splits * (dv + 2);
    float sums[2] = {};  // O and l
    float m = -INFINITY;
    float unused = 0.0f;  // the sum of the weights alone
#pragma unroll 4
    for (int s = threadIdx.x % LANES; s < splits; s += LANES) {
        float w[1] = {partial[s * (dv + 2) + dv]};
        softmax_step<1>(w, sums, m, unused);
        sums[0] += w[0] * partial[s * (dv + 2) + c];
        sums[1] += w[0] * partial[s * (dv + 2) + dv + 1];
    }
    float m_all = warp_max<LANES>(m);
    float weight = fast_exp2(m - shift_for(m_all));
    float O = warp_sum<LANES>(weight * sums[0]);
    float l = warp_sum<LANES>(weight * sums[1]);
    if (global_thread_id() == element * LANES) {
        int h = sinks ? row / rows_per_head % Hq : 0;
        out[element] = T(O * Total::of(m_all * LN_2, l, sinks, h).factor);
    }
}
""",
    uses=[SOFTMAX],
)
WARPS_PER_SM = 16  # of the rungs without tensor cores


def count_splits(tasks: int, keys: int, blocks: int) -> int:
    """Enough splits to make that many blocks, though none so short that merging it costs more than it saves.

    If a sequence may have very many keys, it gets up to eight times as many splits. One long sequence among short
    ones must not be left to a few warps, and the host cannot see the lengths.
    """
    to_fill = blocks // max(tasks, 1)
    for_long_sequences = min(keys // 1024, 8 * blocks // max(tasks, 1))
    return max(1, min(to_fill, keys // 32), for_long_sequences)


def starts_early(blocks: int, out: Tensor) -> bool:
    """Whether to launch while the kernel before still runs (see common/cuda/prelude.cuh). That saves a short
    kernel some time. But many blocks would crowd onto the SMs that happen to be free first."""
    return blocks <= 2 * card_of(out.device).sm_count


def empty_partial(out: Tensor, splits: int) -> Tensor | None:
    """Room for each split's O, m and l."""
    return empty((*out.shape[:-1], splits, out.shape[-1] + 2), torch.float32, out.device) if splits > 1 else None


def merge(partial: Tensor | None, out: Tensor, mask: Mask, Hq: int, rows_per_head: int = 1) -> Tensor:
    if partial is not None:
        splits, threads = partial.shape[-2], 256
        lanes = 1 if splits <= 8 else 8
        arguments = (partial, mask.sinks, out, out.numel(), splits, out.shape[-1], Hq, rows_per_head)
        blocks = ceil_div(out.numel() * lanes, threads)
        MERGE(blocks, threads, arguments, early=True, T=out.dtype, Sink=mask.defines()["Sink"], LANES=lanes)
    return out


# ---- Rungs 1 and 2: one warp per head, split keys -----------------------------------------------------------
# Rung 1. A warp walks down the cache for one query head. Lane i owns columns i, i + 32, ... of q, k, v and O, so
# a row is read in whole sectors, and a score is a sum across the warp. It loads Bc keys before it uses any.
#
# Rung 2 (SPLIT). One sequence of 32 heads makes 32 warps, on a GPU that has room for thousands, and each of them
# spends its time waiting for memory. Split the keys until the GPU is full [3].

LANE_COLUMNS: Snippet = Snippet(
    r"""
constexpr int COLUMNS = D / WARP_SIZE;  // of a row, for each lane. D is the head size, rounded up.
using Row = float[COLUMNS];

__device__ int column_of(int x) {
    return x * WARP_SIZE + lane_id();
}

// This lane's columns of a row of d values. Zeros fill the rest.
__device__ void load_row(Row& row, const T* from, i64 stride, int d) {
#pragma unroll
    for (int x = 0; x < COLUMNS; x++) {
        row[x] = column_of(x) < d ? from[column_of(x) * stride] : T(0.0f);
    }
}

// One step of the running softmax, for one query and a tile of which the first `keys` are valid.
__device__ void attend_to_tile(const Row& Q, const Row (&K_j)[Bc], const Row (&V_j)[Bc], int keys,
                               const Mask& mask, Row& O, float& m, float& l) {
    float S[Bc] = {};
#pragma unroll
    for (int n = 0; n < Bc; n++) {
        for (int x = 0; x < COLUMNS; x++) {
            S[n] += Q[x] * K_j[n][x];
        }
        S[n] = score(warp_sum(S[n]), n < keys, mask);
    }
    softmax_step<1>(S, O, m, l);
#pragma unroll
    for (int n = 0; n < Bc; n++) {
        for (int x = 0; x < COLUMNS; x++) {
            O[x] += S[n] * V_j[n][x];
        }
    }
}
""",
    uses=[ROWS],
)

PER_HEAD = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(WARP_SIZE)
per_head(const T* q, const T* k, const T* v, const Length* lengths, T* out, float* partial, int Hq, int group,
         int capacity, int d, Mask mask) {
    i64 head = blockIdx.x;              // b * Hq + h
    i64 top = head / group * capacity;  // the first row of its KV head
    int begin = 0;
    int end = clamp(lengths[head / Hq], 0, capacity);
#if SPLIT
    int span = ceil_div(end, gridDim.y);
    begin = blockIdx.y * span;
    end = min(begin + span, end);
#endif
    Row Q;
    load_row(Q, q + head * d, 1, d);
    Row O = {};
    float l = 0.0f;
    float m = -INFINITY;

    for (int j = begin; j < end; j += Bc) {
        Row K_j[Bc], V_j[Bc];
#pragma unroll
        for (int n = 0; n < Bc; n++) {
            load_row(K_j[n], k + (top + j + n) * d, 1, j + n < end ? d : 0);
            load_row(V_j[n], v + (top + j + n) * d, 1, j + n < end ? d : 0);
        }
        attend_to_tile(Q, K_j, V_j, end - j, mask, O, m, l);
    }
    Results{out, partial, d}.store(head, O, m, l);
}
""",
    uses=[LANE_COLUMNS],
)


def per_head(a: Decode, split: bool = True) -> Tensor:
    tensors = a.q, a.k_cache, a.v_cache, a.lengths
    if not (a.mask.is_plain and a.k_cache.shape == a.v_cache.shape and all(x.is_contiguous() for x in tensors)):
        raise Unsupported("takes the paper's case only")
    (B, Hq, d), capacity = a.q.shape, a.k_cache.shape[2]
    splits = count_splits(B * Hq, capacity, WARPS_PER_SM * card_of(a.q.device).sm_count) if split else 1
    out = empty(a.q.shape, a.q.dtype, a.q.device)
    partial = empty_partial(out, splits)
    arguments = (*tensors, out, partial, Hq, a.group, capacity, d, a.mask.struct(a.scale))
    defines: dict[str, Any] = {"T": out.dtype, "Length": a.lengths.dtype, "D": padded_head_size(d), "Bc": 4}
    PER_HEAD((B * Hq, splits), 32, arguments, SPLIT=split, **defines, **a.mask.defines())
    return merge(partial, out, a.mask, Hq)


# ---- Rung 3: a KV head is read once for its group -----------------------------------------------------------
# The G warps of a group all read the same keys and values. Let one warp hold up to HEADS of the group's queries,
# and use each row for all of them. Reading fewer bytes is the reason why heads are grouped at all [1, 2].
#
# The library calls the rungs from here on, so `Task` finds a block's data in tensors of any strides, and starts
# at the first key of the window, if there is one. This rung takes every input.

CACHE = Snippet(r"""
struct CacheStrides {
    i64 batch, head, row, column;
};
""")

TASK = Snippet(
    r"""
struct Problem {
    CacheStrides k, v;
    i64 q_batch, q_head, lengths_stride;
    int Hkv, group, capacity, d, dv;
    Mask mask;
};

struct Task {
    i64 q, k, v;    // offsets of its first query, key and value
    i64 first_row;  // of the output, [B * Hq, dv]
    int h;          // its first query head
    int heads;      // how many queries it has
    int keys;       // and how many keys: 0 or less for a split that lies past the end

    __device__ Task(const Problem& p, const Length* lengths) {
        int parts = ceil_div(p.group, HEADS);  // of a group too large for one block
        int in_group = blockIdx.x % parts * HEADS;
        int kv_h = blockIdx.x / parts % p.Hkv;
        int b = blockIdx.x / parts / p.Hkv;
        int length = lengths ? clamp(lengths[b * p.lengths_stride], 0, p.capacity) : p.capacity;
        int first_key = Band::of(p.mask, 1, length).first_key(0);
        int span = ceil_div(ceil_div(length - first_key, gridDim.y), Bc) * Bc;  // whole tiles
        int begin = first_key + blockIdx.y * span;
        h = kv_h * p.group + in_group;
        q = b * p.q_batch + h * p.q_head;
        k = b * p.k.batch + kv_h * p.k.head + begin * p.k.row;
        v = b * p.v.batch + kv_h * p.v.head + begin * p.v.row;
        first_row = i64(b) * p.Hkv * p.group + h;
        heads = min(HEADS, p.group - in_group);
        keys = min(span, length - begin);
    }
};
""",
    uses=[CACHE, MASK],
)


def attend(kernel: Kernel, a: Decode, heads: int, blocks_per_sm: int, **defines: Any) -> Tensor:
    """Launches a rung's kernel, with enough splits to give each SM that many blocks, and then the merge."""
    (B, Hq, d), (_, Hkv, capacity, dv) = a.q.shape, a.v_cache.shape
    tasks = B * Hkv * ceil_div(a.group, heads)
    keys, blocks = a.mask.most_keys(capacity), blocks_per_sm * card_of(a.q.device).sm_count
    splits, more = count_splits(tasks, keys, blocks), count_splits(tasks, keys, 3 * blocks // 2)
    if tasks * splits < 0.8 * blocks and keys >= 256 * more:  # rounding down left too few bytes in flight
        splits = more
    out = empty((B, Hq, dv), a.q.dtype, a.q.device)
    partial = empty_partial(out, splits)
    Length, lengths_stride = (torch.int64, 0) if a.lengths is None else (a.lengths.dtype, a.lengths.stride(0))
    strides = a.k_cache.stride(), a.v_cache.stride(), a.q.stride()[:2], lengths_stride
    problem = strides, Hkv, a.group, capacity, d, dv, a.mask.struct(a.scale)
    arguments = (a.q, a.k_cache, a.v_cache, a.lengths, a.mask.sinks, out, partial, problem)
    defines |= {"T": out.dtype, "Length": Length, "D": padded_head_size(max(d, dv)), "HEADS": heads}
    kernel((tasks, splits), 32, arguments, early=starts_early(tasks * splits, out), **defines, **a.mask.defines())
    return merge(partial, out, a.mask, Hq)


DECODE_PLAIN = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(WARP_SIZE, D <= 128 ? 16 : 8)
decode_plain(const T* q, const T* k, const T* v, const Length* lengths, const Sink* sinks, T* out, float* partial,
             Problem p) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    Task task(p, lengths);
    Row Q[HEADS];
    Row O[HEADS] = {};
    float l[HEADS] = {};
    float m[HEADS];
#pragma unroll
    for (int r = 0; r < HEADS; r++) {
        load_row(Q[r], q + task.q + r * p.q_head, 1, r < task.heads ? p.d : 0);
        m[r] = -INFINITY;
    }

    for (int j = 0; j < task.keys; j += Bc) {
        Row K_j[Bc], V_j[Bc];
#pragma unroll
        for (int n = 0; n < Bc; n++) {
            load_row(K_j[n], k + task.k + (j + n) * p.k.row, p.k.column, j + n < task.keys ? p.d : 0);
            load_row(V_j[n], v + task.v + (j + n) * p.v.row, p.v.column, j + n < task.keys ? p.dv : 0);
        }
#pragma unroll
        for (int r = 0; r < HEADS; r++) {
            attend_to_tile(Q[r], K_j, V_j, task.keys - j, p.mask, O[r], m[r], l[r]);
        }
    }

#pragma unroll
    for (int r = 0; r < HEADS; r++) {
        if (r < task.heads) {
            Results{out, partial, p.dv, sinks}.store(task.first_row + r, O[r], m[r], l[r], task.h + r);
        }
    }
}
""",
    uses=[LANE_COLUMNS, TASK],
)


def decode_plain(a: Decode) -> Tensor:
    heads = min(a.group, 4)  # more would not fit the registers
    return attend(DECODE_PLAIN, a, heads, WARPS_PER_SM, Bc=4)


# ---- Rungs 4 and 5: tensor cores, pipelined -----------------------------------------------------------------
# Rung 4. Rung 3 pays five shuffles for every score, and runs out of instructions before it runs out of memory
# bandwidth. But a group's queries are a matrix, so make them the 16 rows of an mma [4]. With G = 4, three quarters
# of each mma multiply zeros, and it does not matter. The fragments and the swizzle are those of recipe 01.
#
#                     d                   Bc keys
#      head 0    [ q q q q q ]          [ s s s s ]
#      head G-1  [ q q q q q ]  K_j^T = [ s s s s ]  -> P;   O += P V_j
#      to 15     [ 0 0 0 0 0 ]          [ 0 0 0 0 ]
#
# Rung 5 (PIPELINED). Bandwidth is the bytes in flight divided by the latency, and while a warp of rung 4 computes,
# it has none in flight. Keep two stages in shared memory, and start each copy one turn before it is needed:
#
#      stage 0   | copy 0 ........| use 0 | copy 2 ........| use 2 |
#      stage 1   | copy 1 ................| use 1 | copy 3 ........| use 3 |
#
# The SM's other warps already cover for one that computes, so the gain is small. It is largest for one sequence:
# half as many warps now keep as many bytes in flight, which leaves half as many splits to merge.

FRAGMENTS: Snippet = Snippet(
    r"""
constexpr int CHUNK = 8;      // elements in 16 bytes
constexpr int TILE = Bc * D;  // elements in K_j, and in V_j
static_assert(Bc == 16, "a tile is as many keys as one mma sums over");

// Chunk c of row r is stored at place c ^ (r & 7), so that ldmatrix meets no bank conflict.
__device__ T* chunk_at(T* tile, int row, int chunk) {
    return tile + row * D + (chunk ^ (row & 7)) * CHUNK;
}

// The address that this lane gives ldmatrix for the 16 x 16 square that starts at a column of a tile.
__device__ T* square_at(T* tile, int column) {
    return chunk_at(tile, lane_id() % 16, column / CHUNK + lane_id() / 16);
}

// A lane works on two of its warp's 16 queries, r = 0 and 1, and shares each with three neighbours.
__device__ int row_of(int r) {
    return lane_id() / 4 + 8 * r;
}

__device__ int column_of(int x) {
    return 2 * (lane_id() % 4) + x / 2 * 8 + x % 2;
}

// Q is read only once, so each lane fetches its own pairs of query r straight from global memory. Q[c] is an mma's
// A for 16 columns. Its four pairs are rows r = 0 and 1 of the first 8 columns, and then of the second 8.
__device__ void load_query(u32 (&Q)[D / 16][4], int r, const T* query, int d) {
    const u32* pairs = reinterpret_cast<const u32*>(query);
#pragma unroll
    for (int x = 0; x < D / 4; x += 2) {
        Q[x / 4][x % 4 + r] = column_of(x) < d ? pairs[column_of(x) / 2] : 0;
    }
}

// C += A B for the n-th 8 columns of C, which is kept with one query per row.
template <int COLUMNS>
__device__ void multiply_add(float (&C)[2][COLUMNS], int n, const u32 (&a)[4], u32 b0, u32 b1) {
    float c[4] = {C[0][2 * n], C[0][2 * n + 1], C[1][2 * n], C[1][2 * n + 1]};
    mma<T>(c, a, b0, b1);
    for (int i = 0; i < 4; i++) {
        C[i / 2][2 * n + i % 2] = c[i];
    }
}

// S = Q K^T. K is stored with one key per row, which is how mma wants its B.
__device__ void multiply_keys(float (&S)[2][4], const u32 (&Q)[D / 16][4], T* K_j) {
#pragma unroll
    for (int c = 0; c < D / 16; c++) {
        u32 b[4];
        ldmatrix(b, square_at(K_j, 16 * c));
        multiply_add(S, 0, Q[c], b[0], b[2]);
        multiply_add(S, 1, Q[c], b[1], b[3]);
    }
}

// O += P V. Here the sum runs over the keys, down the rows of V, so ldmatrix transposes.
__device__ void multiply_values(float (&O)[2][D / 4], const float (&P)[2][4], T* V_j) {
    u32 a[4] = {pack2<T>(P[0][0], P[0][1]), pack2<T>(P[1][0], P[1][1]),
                pack2<T>(P[0][2], P[0][3]), pack2<T>(P[1][2], P[1][3])};
#pragma unroll
    for (int n = 0; n < D / 8; n += 2) {
        u32 b[4];
        ldmatrix_transposed(b, square_at(V_j, 8 * n));
        multiply_add(O, n, a, b[0], b[1]);
        multiply_add(O, n + 1, a, b[2], b[3]);
    }
}
""",
    uses=[ROWS],
)

DECODE_MMA = Kernel(
    r"""
// Starts to copy `rows` rows of d values into a tile, and zeros into the rest. Eight lanes take a row.
__device__ void copy_tile(T* tile, const T* from, i64 stride, int rows, int d) {
#pragma unroll
    for (int r = 0; r < Bc; r += WARP_SIZE / 8) {
#pragma unroll
        for (int c = 0; c < D / CHUNK; c += 8) {
            int row = r + lane_id() / 8;
            int chunk = c + lane_id() % 8;
            bool valid = row < rows && chunk * CHUNK < d;
            cp_async(chunk_at(tile, row, chunk), from + row * stride + chunk * CHUNK, valid);
        }
    }
}

// Starts to copy the task's keys from j on to K_j, and their values to the tile after it.
__device__ void start_copy(T* K_j, const T* k, const T* v, int j, const Task& task, const Problem& p) {
    if (j < task.keys) {
        copy_tile(K_j, k + task.k + j * p.k.row, p.k.row, task.keys - j, p.d);
        copy_tile(K_j + TILE, v + task.v + j * p.v.row, p.v.row, task.keys - j, p.dv);
    }
    cp_async_commit();  // even an empty group, because the waits count groups
}

extern "C" __global__ void __launch_bounds__(WARP_SIZE)
decode_mma(const T* q, const T* k, const T* v, const Length* lengths, const Sink* sinks, T* out, float* partial,
           Problem p) {
    extern __shared__ __align__(128) T stages[];  // each holds a K_j and a V_j
    wait_for_earlier_kernels();
    let_later_kernels_start();
    Task task(p, lengths);
#if PIPELINED
    start_copy(stages, k, v, 0, task, p);
#endif
    u32 Q[D / 16][4];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        load_query(Q, r, q + task.q + row_of(r) * p.q_head, row_of(r) < task.heads ? p.d : 0);
    }
    float O[2][D / 4] = {};
    float l[2] = {};
    float m[2] = {-INFINITY, -INFINITY};

    for (int j = 0; j < task.keys; j += Bc) {
#if PIPELINED
        int stage = j / Bc % 2;
        T* K_j = stages + stage * 2 * TILE;
        start_copy(stages + (1 - stage) * 2 * TILE, k, v, j + Bc, task, p);
        cp_async_wait<1>();
#else
        T* K_j = stages;
        start_copy(K_j, k, v, j, task, p);
        cp_async_wait<0>();
#endif
        __syncthreads();  // every lane's part of K_j and V_j has arrived

        float S[2][4] = {};
        multiply_keys(S, Q, K_j);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            for (int x = 0; x < 4; x++) {
                S[r][x] = score(S[r][x], j + column_of(x) < task.keys, p.mask);
            }
            softmax_step<4>(S[r], O[r], m[r], l[r]);
        }
        multiply_values(O, S, K_j + TILE);
        __syncthreads();  // every lane is done with this stage, which the next copy overwrites
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        l[r] = warp_sum<4>(l[r]);
        if (int row = row_of(r); row < task.heads) {
            Results{out, partial, p.dv, sinks}.store(task.first_row + row, O[r], m[r], l[r], task.h + row);
        }
    }
}
""",
    uses=[FRAGMENTS, TASK],
)

MMA_ROWS = MMA_KEYS = 16
BYTES_IN_FLIGHT = 65536  # per SM: that many keep the memory busy, and more blocks only lengthen the merge


def why_not_tensor_cores(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if not card_of(q.device).has_tensor_cores(q.dtype):
        return f"no tensor cores for {q.dtype} here"
    return None if all(map(rows_aligned, (q, k, v))) else "needs rows aligned to 16 bytes"


def stages_for(q: Tensor, k: Tensor, v: Tensor, pipelined: bool) -> tuple[dict[str, Any], int]:
    """The options of a tensor-core rung's launch, and the number of its blocks that an SM should get."""
    if reason := why_not_tensor_cores(q, k, v):
        raise Unsupported(reason)
    pipelined = pipelined and card_of(q.device).arch >= 80  # sm_75 has no cp.async
    shared = (1 + pipelined) * 2 * MMA_KEYS * padded_head_size(max(k.shape[3], v.shape[3])) * q.element_size()
    blocks = min(max(BYTES_IN_FLIGHT // shared, 4), 8)  # at least one for each of the SM's four schedulers
    return {"shared": shared, "Bc": MMA_KEYS, "PIPELINED": pipelined}, blocks


def decode_mma(a: Decode, pipelined: bool = True) -> Tensor:
    options, blocks = stages_for(a.q, a.k_cache, a.v_cache, pipelined)
    return attend(DECODE_MMA, a, MMA_ROWS, blocks, **options)


# ---- The recipe's functions ---------------------------------------------------------------------------------


def best_rung(a: Decode) -> Tensor:
    return decode_plain(a) if why_not_tensor_cores(a.q, a.k_cache, a.v_cache) else decode_mma(a)


def takes(a: Attention) -> bool:
    """Whether this call of kc.flash_attention is a decode step, as each of transformers' later calls is."""
    plain_layout = a.kv_start is None and a.q_offsets is None and a.lse is None and not a.mask.padded_queries
    return a.q.shape[2] == 1 and plain_layout and a.q.numel() > 0 and a.k.shape[2] <= MAX_CAPACITY


def one_query(a: Attention) -> Tensor:
    return best_rung(Decode(a.q[:, :, 0], a.k, a.v, a.kv_end, a.scale, a.mask))[:, :, None]


def decode_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, *, scale: float | None = None, **mask: Any
) -> Tensor:
    """kc.decode_attention: checks the arguments and calls the best rung that takes them."""
    check_floats(q=q, k_cache=k_cache, v_cache=v_cache)
    check_tensors(q=q, lengths=lengths)
    check_indices(lengths=lengths)
    caches = {"k_cache": (k_cache, "B Hkv capacity d"), "v_cache": (v_cache, "B Hkv capacity dv")}
    size = check_shapes(q=(q, "B Hq d"), **caches, lengths=(lengths, "B"))
    check_heads(size["Hq"], size["Hkv"], size["d"], "k_cache", size["dv"])
    if size["capacity"] > MAX_CAPACITY:
        raise ValueError(f"k_cache has {size['capacity']} rows per head: pass a slice of {MAX_CAPACITY} at most")
    scale = checked_scale(scale, size["d"])
    a = Decode(dense_rows(q), k_cache, v_cache, lengths, scale, checked_mask(q, scale, causal=True, **mask))
    if q.numel() == 0:
        return empty((*q.shape[:2], size["dv"]), q.dtype, q.device)
    return best_rung(a)


# ---- Study: prefill, then decode, and what the cache saves --------------------------------------------------
# A decode step writes one row of each cache and attends. Prefill, which fills the cache from a prompt, is the
# same call: give each of the N tokens a view of the one cache, and the lengths 1 to N. (That reads the cache once
# for every token. Recipe 01 shares those reads among a tile of queries, and is the kernel for long prompts.)

APPEND = Kernel(
    r"""
// One block per head of each new token, and one thread per column. k and v are contiguous.
extern "C" __global__ void append(const T* k, const T* v, T* k_cache, T* v_cache, const Length* lengths,
                                  CacheStrides ks, CacheStrides vs, int Hkv, int capacity) {
    int b = blockIdx.x / Hkv;
    int h = blockIdx.x % Hkv;
    i64 length = lengths[b];
    if (length < 1 || length > capacity) {
        return;
    }
    i64 row = length - 1;
    k_cache[b * ks.batch + h * ks.head + row * ks.row + threadIdx.x * ks.column] = k[global_thread_id()];
    v_cache[b * vs.batch + h * vs.head + row * vs.row + threadIdx.x * vs.column] = v[global_thread_id()];
}
""",
    uses=[CACHE],
)


def append_and_attend(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor
) -> Tensor:
    """A decode step. k and v are [B, Hkv, d], and lengths count the new token. A full cache drops it."""
    B, Hkv, capacity, d = k_cache.shape
    tensors = k.contiguous(), v.contiguous(), k_cache, v_cache, lengths.contiguous()
    arguments = (*tensors, k_cache.stride(), v_cache.stride(), Hkv, capacity)
    APPEND(B * Hkv, d, arguments, T=k.dtype, Length=lengths.dtype)
    return decode_attention(q, k_cache, v_cache, lengths)


def prefill(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
    """Causal attention over one sequence, q [N, Hq, d], which leaves k and v in caches [1, Hkv, capacity, d]."""
    k_views, v_views = (cache.expand(len(q), -1, -1, -1) for cache in (k_cache, v_cache))
    return append_and_attend(q, k, v, k_views, v_views, torch.arange(1, len(q) + 1, device=q.device))


def cost_of_token(N: int, session: Session) -> list[float]:
    """Verifies both ways of attending for token N. Gives their microseconds, or the kB that the simulator read."""
    T, device = torch.float16, session.device
    Hq, Hkv, d = (4, 1, 64) if session.simulated else (32, 8, 128)
    q, k, v = (torch.randn(N, H, d, dtype=T, device=device) for H in (Hq, Hkv, Hkv))
    length = torch.tensor([N], device=device)
    expected = reference(Decode(q[-1:], k.transpose(0, 1)[None], v.transpose(0, 1)[None], length, d**-0.5))
    caches = empty((2, 1, Hkv, N, d), T, device).fill_(math.nan)
    prefill(q[:-1], k[:-1], v[:-1], *caches)

    def recompute() -> Tensor:
        return prefill(q, k, v, *empty(caches.shape, T, device))[-1:]

    def step(caches: Tensor) -> Tensor:
        return append_and_attend(q[-1:], k[-1:], v[-1:], caches[0], caches[1], length)

    read = []
    for way in (recompute, partial(step, caches)):
        with simulator.counting() as counts:
            compare(way(), expected)
        read.append(counts.global_read / 1000)
    if session.simulated or session.flags.check:
        return read
    Q, K, V = (x.repeat_interleave(Hq // x.shape[1], 1).transpose(0, 1)[None] for x in (q, k, v))
    race = Race()
    race.enter([recompute])
    race.enter([partial(scaled_dot_product_attention, Q, K, V, is_causal=True)])
    # A model's other layers push a cache out of L2 between two steps. Here its copies do.
    race.enter([partial(step, caches.clone()) for _ in range(input_sets_needed(bytes_in(caches), device))])
    return [timing.microseconds for timing in race.run()]


def what_the_cache_saves(session: Session) -> Iterator[Finding]:
    if session.flags.check:
        cost_of_token(64, session)  # for its checks alone
        return
    if session.simulated:
        sizes, unit, ways = [16, 32, 64], "kB read, in the simulator's model", ["recompute"]
    else:
        sizes, unit, ways = [256, 1024, 4096], "microseconds", ["recompute", "recompute by SDPA"]
    yield Finding(
        f"Attention for token N, in {unit}",
        ["N", *ways, "append and attend"],
        [[N, *cost_of_token(N, session)] for N in sizes],
        "Recomputing grows as N^2 and a cached step as N. With no cache a model would also repeat every linear"
        " layer for all N tokens, which is not counted here.",
    )


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def inputs(
    dtype: torch.dtype,
    device: torch.device,
    B: int,
    Hq: int,
    Hkv: int,
    N: int,
    d: int,
    ragged: bool = False,
    window: int | None = None,
) -> tuple[Decode]:
    check_counts(1, Hq=Hq, Hkv=Hkv)
    check_heads(Hq, Hkv, d)
    q = torch.randn(B, Hq, d, dtype=dtype, device=device)
    k_cache, v_cache = (torch.randn(B, Hkv, N, d, dtype=dtype, device=device) for _ in range(2))
    lengths = [max(N - 3, 0) // (1 + b * b) if ragged else N for b in range(B)]
    for b, length in enumerate(lengths if ragged else ()):  # a kernel that reads too far produces NaN
        k_cache[b, :, length:] = v_cache[b, :, length:] = math.nan
    mask = checked_mask(q, d**-0.5, causal=True, window=window)
    return (Decode(q, k_cache, v_cache, torch.tensor(lengths, dtype=torch.int32, device=device), d**-0.5, mask),)


def work(a: Decode) -> Work:
    """Each visible key and value is read once, q is read, and the output is written."""
    keys, (_, Hkv, _, d) = sum(map(a.mask.most_keys, a.lengths.tolist())), a.k_cache.shape
    return Work(2 * keys * Hkv * d * a.q.element_size() + 2 * a.q.nbytes, "GB/s", 4 * keys * a.q[:1].numel())


def peer(backend: SDPBackend, a: Decode) -> Callable[[], Tensor]:
    if a.mask.window or bool((a.lengths != a.k_cache.shape[2]).any()):
        raise Unsupported("takes no lengths or windows")
    return sdpa_of_one_query(backend, a.q, a.k_cache, a.v_cache)


LADDER = Ladder(
    name="decode attention",
    inputs=inputs,
    verifier=close_to(reference),
    work=work,
    rungs=[
        Rung("per-head", "one warp per query head", partial(per_head, split=False)),
        Rung("split", "split the keys to fill the GPU", per_head),
        Rung("grouped", "a KV head read once for its group", decode_plain),
        Rung("mma", "the group as the rows of an mma", partial(decode_mma, pipelined=False)),
        Rung("pipelined", "the next tile is in flight", decode_mma),
    ],
    peers=sdpa_peers(peer),
    checks=[
        Case(torch.float16, B=3, Hq=8, Hkv=2, N=200, d=64, ragged=True),
        Case(torch.bfloat16, B=2, Hq=19, Hkv=1, N=77, d=104, ragged=True, window=70),
        Case(torch.float32, B=2, Hq=6, Hkv=2, N=131, d=201, ragged=True),
    ],
    counted=[Case(torch.float16, B=1, Hq=8, Hkv=2, N=512, d=64)],
    timed=[Case(torch.float16, B=B, Hq=32, Hkv=8, N=N, d=128) for B, N in ((1, 8192), (16, 2048))],
    full=[Case(torch.bfloat16, B=B, Hq=32, Hkv=8, N=N, d=128) for B, N in ((1, 32768), (32, 4096), (1, 1024))],
)
RECIPE = Recipe([LADDER], [Study("what the cache saves", what_the_cache_saves)])

if __name__ == "__main__":
    main(RECIPE)
