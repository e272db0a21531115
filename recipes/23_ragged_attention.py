"""23 Ragged attention: one Hopper kernel for pages, packed sequences, windows and few queries.

Problem   Recipe 11's attention, for the batches that a server really has. Each sequence has its own number of
          queries and of keys, which only the device knows. Its keys lie in pages, or packed end to end. The mask
          may have a window, a soft cap and sinks (common/cuda/mask.cuh), and heads may be up to 256 wide.
Cost      With many queries the tensor cores are the limit, as in recipe 11. With few, reading the keys is, as in
          recipe 02. Either way, the danger is idle hardware: rows of a tile that hold no query, and SMs that have
          no job while another works through a long sequence.
Idea      Keep recipe 11's consumers as they are, and change what they are fed. A job is any set of rows that need
          the same keys, with any range of those keys. Producers assemble its tiles in shared memory.

              plan:   sort the sequences by the length of their jobs, and split the jobs that are too long
              each SM, until no job is left:
                  take the next job: some tokens of one sequence, times the query heads of one KV head
                  for each tile of keys that they can see:  fetch it page by page;  do a step of recipe 11
                  store O / l or, for a split job, O, m and l
              merge:  combine the splits of each query, in a fixed order

Paper     [1] Shah et al. 2024, FlashAttention-3, and the packing of heads in its code
              https://arxiv.org/abs/2407.08608
          [2] Ye et al. 2025, FlashInfer, section 3.3: load-balanced scheduling   https://arxiv.org/abs/2501.01005
          [3] Dao, Haziza, Massa, Sizov 2023, Flash-Decoding            https://pytorch.org/blog/flash-decoding

          [2] makes its plan on the host. Here a kernel makes it, so that one CUDA graph serves any batch.
Borrows   From recipe 11: the tiles, the softmax, the consumers, the store and the order of jobs. From recipe 03:
          the check of a block table. From recipes 01 and 03: the references, the inputs, and their best rungs as
          a yardstick.
Limits    It needs compute capability 9.0, 16-bit inputs, head sizes that are multiples of 8, a positive scale and
          a page size that is a multiple of 8. Recipes 01 and 03 take the rest. How a sequence is split depends on
          the rest of its batch, and so does the rounding of its output.
Try       1. In `Garbage::in`, return no rows, and run with --check. The NaNs in the unused end of a page reach the
             output, although their keys are hidden.
          2. Run with --simulate --shape Hkv=4. With no group to share a KV head, rung 3 reads as much as rung 2.
"""

import importlib.util
import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from kernel_cookbook import book
from kernel_cookbook.bench import Case, Ladder, Peer, Recipe, Rung, Unsupported, Work, close_to, main, outside
from kernel_cookbook.bench.sdpa import sdpa, sdpa_peers
from kernel_cookbook.inputs import ceil_div, check_counts
from kernel_cookbook.inputs.attention import Attention, checked_mask, of_one_dtype
from kernel_cookbook.kernel import Kernel, Snippet, TensorMap, card_of
from kernel_cookbook.kernel.attention import MASK
from kernel_cookbook.memory import empty

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

portable, paging, hopper = book.flash_attention, book.paged_attention, book.hopper_attention
PANEL, Br = hopper.PANEL, hopper.Br


# ---- Reference: the formula in float64, one sequence at a time ----------------------------------------------


def as_paged(a: Attention) -> Any:
    """The same problem as recipe 03 takes it."""
    assert a.block_table is not None and a.kv_end is not None
    pools = a.k.transpose(1, 2), a.v.transpose(1, 2)
    return paging.Paged(a.q, *pools, a.block_table, a.kv_end, a.scale, a.mask, a.q_offsets, a.token_major)


def reference(a: Attention) -> Tensor:
    return portable.reference(a) if a.block_table is None else paging.reference(as_paged(a))


# ---- What all rungs share: sequences and jobs ---------------------------------------------------------------
#
# A job has up to p.tokens consecutive tokens of one sequence, for HEADS query heads that share a KV head. Its keys
# start at the first that any of those tokens sees, so a window costs no more than its own width:
#
#      key       0        begin                      end              valid.end
#                | not read | tile 0 | tile 1 | tile 2 |   not read   |
#      token 0               x x x x x x x x x x . . .
#      token 1               . x x x x x x x x x x . .

SEQUENCES = Snippet(
    r"""
struct Problem {
    Strides out;
    i64 table_row, table_column;
    int B, Hq, Hkv, Nq, Nk, dv;  // for pages, Nk is the most keys that a row of the table can list
    int pages;
    int tokens;  // of a job
    Mask mask;
};

struct alignas(16) Sequence {
    int b;
    int first_query, queries;
    KeyRange valid;
    int splits = 1;
    int first_partial = 0;  // its token i leaves split s in place first_partial + i * splits + s
    int end_job = 0;        // under a plan: its jobs are the last before this number

    // Packed queries have two more sequences, for any tokens before and after the real ones: see PackedTile.
    __device__ static Sequence of(int n, const Index* q_offsets, const Index* kv_start, const Index* kv_end,
                                  const Problem& p) {
#if PACKED
        PackedTile at = PackedTile::of<1>(n, q_offsets, p.B, p.Nq, 0);
        bool real = 0 <= at.b && at.b < p.B;
        return {at.b, at.first, at.tokens, real ? KeyRange::of(at.b, kv_start, kv_end, p.Nk) : KeyRange{}};
#else
        return {n, 0, p.Nq, KeyRange::of(n, kv_start, kv_end, p.Nk)};
#endif
    }
    __device__ int tiles(const Problem& p) const {
        return ceil_div(u32(queries), p.tokens);
    }
};

// The index of sequence b in the batch of a tensor that is not a pool.
__device__ int batch_of(int b) {
    return PACKED ? 0 : b;
}
""",
    uses=[MASK],
)

JOBS = Snippet(
    r"""
struct Job {
    int tokens;      // 0 says that there are no more jobs
    int b, h;        // its sequence, and its first query head
    int query;       // its first row of q
    int key_zero;    // the row of k that holds the sequence's first valid key
    Band band;       // for tokens counted from the job's first
    int begin, end;  // of its tiles of keys. With no key to see, it still has one tile, which is all hidden.
    int split, splits, first_partial;
    int first_needed;  // the first key that any query of the whole sequence sees

    // `piece` counts the splits of the sequence's last tile of queries, then those of the one before, and so on.
    __device__ static Job of(const Sequence& s, int head, u32 piece, const Problem& p) {
        int i = (s.tiles(p) - 1 - piece / s.splits) * p.tokens;
        int tokens = min(p.tokens, s.queries - i);
        Band band = Band::of(p.mask, s.queries - i, s.valid.end - s.valid.start, p.Nk - s.valid.end);
        int first_key = band.first_key(0);
#if PAGED
        first_key -= first_key % BOX;  // a box must not run from one page into the next
#endif
        u32 steps = ceil_div(max(band.end_key(tokens - 1) - first_key, 0), Bc);
        u32 split = piece % s.splits;
        u32 span = ceil_div(steps, s.splits);
        u32 before = min(split * span, steps);
        int begin = first_key + before * Bc;
        int end = begin + max(min(span, steps - before), 1) * Bc;
        int first_partial = s.first_partial + i * s.splits + split;
        return {tokens, s.b, head * HEADS, s.first_query + i, s.valid.start, band, begin, end,
                int(split), s.splits, first_partial, band.first_key(-i)};
    }
};
""",
    uses=[SEQUENCES],
)

# ---- What all rungs share: loading a tile, the mask and the output ------------------------------------------
#
# To TMA, a pool is a tensor [pages, Hkv, page_size, d], and a page number is one more coordinate. A tile is made
# of boxes of BOX rows, where BOX divides both the page size and Bc. A box whose page is -1 lies outside the
# tensor, so TMA fills it with zeros. Keys that are not paged come in one box per tile.
#
#      table   [ 4 | 1 | 2 ]      page 4  [ k0  .. k15 ]  -->  rows  0 to 15  |
#                                 page 1  [ k16 .. k31 ]  -->  rows 16 to 31  |  K_j, in shared memory
#                                 page 2  [ k32 k33 ? ? ] -->  rows 32 to 47  |

LOADS = Snippet(
    r"""
// Lane x looks up the page of box x of the tile at key j.
__device__ int page_of_box(const Page* table, const Job& job, int j, const Problem& p) {
#if PAGED
    u32 key = j + lane_id() * BOX;
    if (lane_id() < Bc / BOX && key < job.band.keys) {
        return clamp(table[job.b * p.table_row + key / PAGE_SIZE * p.table_column], -1, p.pages);
    }
#endif
    return -1;
}

// A warp orders the tile at key j. That counts as one arrival on `done`.
template <int WIDTH>
__device__ void load_keys(Tile<Bc, WIDTH>& tile, const TensorMap& map, Mbarrier& done, const Job& job, int kv_h,
                          int j, int pages) {
#if PAGED
    if (elect_one()) {
        done.arrive_expecting(sizeof(tile));
    }
#pragma unroll
    for (int row = 0; row < Bc; row += BOX) {
        int page = __shfl_sync(ALL_LANES, pages, row / BOX);
        if (elect_one()) {
            for (int column = 0; column < WIDTH; column += PANEL) {
                tma_load(&tile.panels[column / PANEL][row * PANEL], map, done, column, u32(j + row) % PAGE_SIZE,
                         kv_h, page);
            }
        }
    }
#else
    tile.load(map, done, batch_of(job.b), kv_h, job.key_zero + j);
#endif
}

// One box brings p.tokens tokens of HEADS heads, so row r of the tile is token r / HEADS of head r % HEADS.
__device__ void load_queries(Tile<JOB_ROWS>& tile, const TensorMap& map, Mbarrier& done, const Job& job,
                             const Problem& p) {
    if (elect_one()) {
        done.arrive_expecting(p.tokens * HEADS * (sizeof(tile) / JOB_ROWS));
        for (int column = 0; column < D; column += PANEL) {
            tma_load(tile.panels[column / PANEL], map, done, column, job.h, job.query, batch_of(job.b));
        }
    }
}

// Whether the sequence has a page outside the pool.
__device__ bool is_lost(const Page* table, const Job& job, const Problem& p) {
#if PAGED
    const Page* row = table + job.b * p.table_row;
    return lacks_a_page(row, p.table_column, job.first_needed, job.band.keys, job.split, job.splits, p.pages);
#else
    return false;
#endif
}

// TMA fetches whole boxes, so a tile of V may have rows that hold anything: the first `before`, and those from
// `first` up to `end`. Their weight is 0, but 0 * NaN is NaN, so they must be wiped.
struct Garbage {
    int before, first, end;
    bool lost;  // then one row becomes NaN on purpose, and that reaches every output

    __device__ static Garbage in(const Job& job, int j, bool lost, const Problem& p) {
#if PAGED
        int fetched = ceil_div(job.band.keys, BOX) * BOX;
#else
        int fetched = p.Nk - job.key_zero;
#endif
        return {min(job.band.first_key(0) - j, Bc), max(job.band.keys - j, 0), min(fetched - j, Bc), lost};
    }
    __device__ bool any() const {
        return before > 0 || first < end || lost;
    }
    __device__ void wipe(Tile<Bc, DV>& V_j) const {
        V_j.fill_rows(0, max(before, 0));
        V_j.fill_rows(min(first, Bc), max(end, 0));
        __syncwarp();  // the zeros are written before NaN replaces any
        V_j.fill_rows(0, lost ? 1 : 0, 0xffffffff);
        __syncwarp();  // every lane's rows are written
    }
};
""",
    uses=[hopper.TILES, paging.LOST_PAGES, JOBS],
)

STRIPS = Snippet(
    r"""
// A warp's 16 rows of a job, from `first` on. It replaces recipe 11's Strip.
struct Rows {
    Mask mask;
    Band band;
    int first;

    __device__ u32 row(int r) const {
        return first + lane_id() / 4 + 8 * r;
    }

    __device__ void adjust(Scores& S, int j) const {
#if CAPPED
#pragma unroll
        for (float& score : S) {
            score = capped(score, mask);
        }
#endif
        int lane_key = j + lane_id() % 4 * 2;
        if (j + Bc > band.end_key(u32(first) / HEADS)) {  // only in the last tiles
            int end[2] = {band.end_key(row(0) / HEADS) - lane_key, band.end_key(row(1) / HEADS) - lane_key};
#pragma unroll
            for (int x = 0; x < Bc / 2; x++) {
                S[x] = column_of(x) < end[row_of(x)] ? S[x] : -INFINITY;
            }
        }
#if WINDOWED
        if (j < band.first_key(u32(first + STRIP - 1) / HEADS)) {  // only in the first tiles
            int begin[2] = {band.first_key(row(0) / HEADS) - lane_key, band.first_key(row(1) / HEADS) - lane_key};
#pragma unroll
            for (int x = 0; x < Bc / 2; x++) {
                S[x] = column_of(x) < begin[row_of(x)] ? -INFINITY : S[x];
            }
        }
#endif
    }

    // The rows past a job's tokens hold other sequences' queries, which must have no say in when m moves.
    __device__ Softmax new_softmax(int tokens) const {
        Softmax softmax;
        softmax.spare[0] = row(0) >= tokens * HEADS;
        softmax.spare[1] = row(1) >= tokens * HEADS;
        return softmax;
    }
};

// The lane `distance` away holds the same two words of other columns. The first of the two lanes ends up with both
// `left` words, and the second with both `right` words.
__device__ void trade(u32& left, u32& right, int distance) {
    bool second = lane_id() & distance;
    u32 received = __shfl_xor_sync(ALL_LANES, second ? left : right, distance);
    left = second ? received : left;
    right = second ? right : received;
}

// Stores this lane's row r of O times `factor`, or nothing if `to` is null. Four lanes first trade their scattered
// pairs for whole chunks.
__device__ void store_row(T* to, const Outputs& O, int r, float factor, int dv) {
#pragma unroll
    for (int first = 0; first < DV; first += 4 * CHUNK) {
        Vec<T> chunk;
        for (int n = 0; n < 4; n++) {
            int x = first / 2 + 4 * n + 2 * r;
            chunk.word[n] = pack2<T>(O[x] * factor, O[x + 1] * factor);
        }
        trade(chunk.word[0], chunk.word[1], 1);
        trade(chunk.word[2], chunk.word[3], 1);
        trade(chunk.word[0], chunk.word[2], 2);
        trade(chunk.word[1], chunk.word[3], 2);
        if (int column = first + lane_id() % 4 * CHUNK; to && column < dv) {
            chunk.store(to + column);
        }
    }
}

struct Results {
    const Sink* sinks;
    T* out;
    float *lse, *partial;
    const TensorMap* map;      // of `out`, with a box of STRIP / HEADS tokens of HEADS heads
    Tile<STRIP, DV>* staging;  // this warp's, if there is room for one (STAGED)
};

// The end of a job, for one warp. TMA stores a full strip in the background, as in recipe 11. From any other it
// would run on into the next sequence, so the lanes store that themselves.
__device__ void store(const Outputs& O, const Softmax& softmax, const Rows& rows, const Job& job,
                      const Results& results, const Problem& p) {
    int b = batch_of(job.b);
    bool split = SPLIT && uniform(job.splits) > 1;
    bool by_tma = STAGED && !split && rows.first + STRIP <= uniform(job.tokens) * HEADS;
    Ending ending = {b, job.query + rows.first / HEADS, job.h};  // in the order of the map
#pragma unroll
    for (int r = 0; r < 2; r++) {
        int token = rows.row(r) / HEADS;
        int h = job.h + rows.row(r) % HEADS;
        bool valid = token < job.tokens;
        float l = warp_sum<4>(softmax.l[r]);
#if SPLIT
        if (split) {
            i64 place = job.first_partial + token * job.splits;
            float2* pairs = reinterpret_cast<float2*>(results.partial + (place * p.Hq + h) * (DV + PARTIAL_PAD));
            if (valid) {
#pragma unroll
                for (int n = 0; n < DV / 8; n++) {
                    pairs[4 * n + lane_id() % 4] = make_float2(O[4 * n + 2 * r], O[4 * n + 2 * r + 1]);
                }
                pairs[DV / 2 + lane_id() % 4] = make_float2(softmax.m[r], l);
            }
            continue;
        }
#endif
        Total total = Total::of(softmax.m[r] * p.mask.scale, l, results.sinks, h);
        ending.inverse[r] = total.factor;
        int query = job.query + token;
        if (valid && results.lse && lane_id() % 4 == 0) {
            results.lse[i64(b * p.Hq + h) * p.Nq + query] = total.lse;
        }
        if (!by_tma) {
            T* to = results.out + b * p.out.batch + h * p.out.head + query * p.out.row;
            store_row(valid ? to : nullptr, O, r, total.factor, p.dv);
        }
    }
    if (by_tma) {
        ending.store(O, *results.staging, *results.map);
    }
}
""",
    uses=[hopper.ENDING, hopper.SCHEDULE, JOBS],
)


# ---- Rung 1: one box per page -------------------------------------------------------------------------------
# This is recipe 11's first rung, on pages. A block is one warpgroup, and takes one job of 64 tokens of one head.

IN_ORDER = Kernel(
    r"""
struct Shared {
    Tile<JOB_ROWS> Q;
    Tile<Bc> K;
    Tile<Bc, DV> V;
    Mbarrier Q_full, KV_full;
};

extern "C" __global__ void __launch_bounds__(WARPGROUP_SIZE)
in_order(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
         const __grid_constant__ TensorMap v, const Page* table, const Index* kv_start, const Index* kv_end,
         const Sink* sinks, T* out, float* lse, Problem p) {
    extern __shared__ __align__(1024) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    int tiles = ceil_div(p.Nq, p.tokens);
    Sequence sequence = Sequence::of(blockIdx.x / tiles / p.Hq, nullptr, kv_start, kv_end, p);
    Job job = Job::of(sequence, blockIdx.x / tiles % p.Hq, blockIdx.x % tiles, p);
    int kv_h = job.h / (p.Hq / p.Hkv);
    bool lost = is_lost(table, job, p);
    if (threadIdx.x == 0) {
        shared.Q_full.init(1);
        shared.KV_full.init(2);
        fence_for_async_units();
    }
    __syncthreads();  // the barriers are set up
    if (uniform_warp_id() == 0) {
        load_queries(shared.Q, q, shared.Q_full, job, p);
    }

    Scores S;
    Weights P;
    Outputs O = {};
    Rows rows = {p.mask, job.band, warp_id() * STRIP};
    Softmax softmax;
    shared.Q_full.wait(0);
    for (int j = job.begin; j < job.end; j += Bc) {
        if (uniform_warp_id() == 0) {
            int pages = page_of_box(table, job, j, p);
            load_keys(shared.K, k, shared.KV_full, job, kv_h, j, pages);
            load_keys(shared.V, v, shared.KV_full, job, kv_h, j, pages);
        }
        shared.KV_full.wait((j - job.begin) / Bc % 2);
        if (uniform_warp_id() == 0) {
            Garbage::in(job, j, lost, p).wipe(shared.V);
        }
        __syncthreads();  // V is wiped
        start_scores(S, wgmma_descriptor(&shared.Q), &shared.K, 0);
        wgmma_wait<0>();
        wgmma_settle(S);

        rows.adjust(S, j);
        softmax.step(S, p.mask.scale * LOG2_E);
        softmax.rescale(O);
        round_weights(P, S);

        wgmma_settle(O);
        start_values(O, P, &shared.V, 0, j == job.begin);
        wgmma_wait<0>();
        wgmma_settle(O);
        __syncthreads();  // all warps are done with K and V
    }
    store(O, softmax, rows, job, {sinks, out, lse}, p);
}
""",
    uses=[LOADS, STRIPS],
)


# ---- Rungs 2 to 5: producers, grouped heads, splits and a plan ----------------------------------------------
# Rung 2. Rung 1 waits for each page number and for each tile. Use recipe 11's persistent blocks and its consumers.
# Pages give the producer much more to do, so four warps share its work. The first chooses the jobs, and announces
# them to all other warps through a ring. The second fetches Q, the third K, and the fourth fetches and wipes V.
#
# Rung 3 (HEADS). With 8 new tokens, only 8 of a job's 128 rows hold a query, and each of the G heads of a group
# reads the same keys again. Fill the rows with all G heads of each token [1]. Long prompts gain too, since a job
# then spans fewer tokens, and so has fewer hidden scores on the edges of its mask.
#
# Rung 4 (SPLIT). Now one sequence with 8 KV heads is 8 jobs, for 132 SMs. Split each job's keys, as recipe 02 does
# [3]. A split leaves its O, m and l in global memory, and a second kernel merges them.
#
# Rung 5 (PLANNED). The host cannot see the lengths, so rung 4 splits a short sequence as often as a long one, and
# deals the jobs out blindly. Let a small kernel go first [2]. It splits only the jobs that are longer than an SM's
# fair share of all the work, and sorts the sequences so that the longest jobs come first. Each block then takes
# the next job from a counter whenever it is ready, and the short jobs at the end even out the finish. For
# sequences that are all alike a plan only costs time, so the recipe's function then stays with rung 4.

PLANS = Snippet(
    r"""
struct Counts {
    u32 jobs, next_job, split_tokens;
};

struct alignas(16) SplitToken {
    int b, query, splits, first_partial;
};
""",
    uses=[SEQUENCES],
)

PLAN = Kernel(
    r"""
// The tiles of keys in the longest job of a sequence, before any splitting.
__device__ int steps_of(const Sequence& s, const Problem& p) {
    int keys = min(u32(s.valid.end - s.valid.start), u32(p.mask.window) + p.tokens - 1);
    return max(ceil_div(keys, Bc), 1);
}

// One block. A thread takes a sequence, and finds its place by comparing it with the others of its turn.
extern "C" __global__ void __launch_bounds__(THREADS)
plan(const Index* q_offsets, const Index* kv_start, const Index* kv_end, int* counts, int* sorted, int* tokens,
     int sequences, int heads, int blocks, int sms, int most_splits, Problem p) {
    __shared__ __align__(16) int2 urgency_and_jobs[THREADS];
    __shared__ u32 all_jobs, all_partials, all_tokens;
    if (threadIdx.x == 0) {
        all_jobs = all_partials = all_tokens = 0;
    }
    wait_for_earlier_kernels();
    let_later_kernels_start();

    i64 work = 0;
    for (int n = threadIdx.x; n < sequences; n += THREADS) {
        Sequence s = Sequence::of(n, q_offsets, kv_start, kv_end, p);
        work += i64(heads * s.tiles(p)) * steps_of(s, p);
    }
    u32 share = min(ceil_div(block_sum(work), sms), i64(1) << 30);

    for (int top = 0; top < sequences; top += THREADS) {
        int n = top + threadIdx.x;
        Sequence s = Sequence::of(min(n, sequences - 1), q_offsets, kv_start, kv_end, p);
        // A job with few rows leaves little to merge, so it is cut finer. Either way, all splits together leave
        // no more than JOB_ROWS rows for each SM.
        bool thin = s.queries * i64(p.Hq / heads) * THIN <= JOB_ROWS;
        u32 piece = max(thin ? ceil_div(share, THIN) : share, LEAST_STEPS);
        s.splits = clamp(steps_of(s, p) / piece, 1, most_splits);
        int urgency = min(steps_of(s, p) / s.splits, 1 << 20) * THREADS - threadIdx.x;  // no two are equal
        int jobs = heads * s.tiles(p) * s.splits;
        urgency_and_jobs[threadIdx.x] = make_int2(urgency, jobs);
        __syncthreads();  // all of those are written, and the turn before is counted

        int place = top;
        s.end_job = all_jobs + jobs;
#pragma unroll 16
        for (int other = 0; other < min(sequences - top, THREADS); other++) {
            if (int2 its = urgency_and_jobs[other]; its.x > urgency) {
                s.end_job += its.y;
                place++;
            }
        }
        __syncthreads();  // all of them are read
        if (n < sequences) {
            atomicAdd(&all_jobs, jobs);
            if (s.splits > 1) {  // where its partial sums lie may vary, since that changes no result
                s.first_partial = atomicAdd(&all_partials, s.queries * s.splits);
                SplitToken* to = reinterpret_cast<SplitToken*>(tokens) + atomicAdd(&all_tokens, s.queries);
                for (int i = 0; i < s.queries; i++) {
                    to[i] = {s.b, s.first_query + i, s.splits, s.first_partial + i * s.splits};
                }
            }
            reinterpret_cast<Sequence*>(sorted)[place] = s;
        }
    }
    __syncthreads();  // the last turn is counted
    if (threadIdx.x == 0) {
        *reinterpret_cast<Counts*>(counts) = {all_jobs, u32(blocks), all_tokens};
    }
}
""",
    uses=[PLANS],
)

RAGGED = Kernel(
    r"""
constexpr int JOB_SLOTS = 4;

struct Shared {
    Tile<JOB_ROWS> Q[Q_SLOTS];
    Tile<Bc> K[SLOTS];
    Tile<Bc, DV> V[SLOTS];
#if STAGED
    Tile<STRIP, DV> staging[4 * CONSUMERS];
#endif
    Job jobs[JOB_SLOTS];
    Ring<JOB_SLOTS> job_ring;
    Ring<Q_SLOTS> Q_ring;
    Ring<> K_ring, V_ring;
    Mbarrier landed;       // a tile of V with garbage is here, but not yet wiped
    Mbarrier nearly_done;  // the last tiles of a job are about to be ordered

    // A producer calls work(job, round) for each job that the first warp announces.
    template <class Work>
    __device__ __forceinline__ void follow(Work work) {
        for (u32 round = 0;; round++) {
            job_ring.await(round);
            if (uniform(jobs[round % JOB_SLOTS].tokens) == 0) {
                return;
            }
            work(jobs[round % JOB_SLOTS], round);
            leave(round);
        }
    }
    __device__ void leave(u32 round) {
        __syncwarp();  // every lane is done with the job
        job_ring.release(round);
        __syncwarp();  // the lanes go on together, so the compiler keeps wgmma's descriptors in uniform registers
    }
};

// Chooses this block's jobs.
struct Dealer {
    const Index *kv_start, *kv_end;
    Counts* counts;
    const Sequence* sorted;
    int place = 0;  // of the last job's sequence, in `sorted`

    __device__ Job deal(u32 round, const Schedule& schedule, int splits, const Problem& p) {
        int heads = p.Hq / HEADS;
#if PLANNED
        u32 number = blockIdx.x;
        if (round > 0) {
            number = uniform(lane_id() == 0 ? atomicAdd(&counts->next_job, 1) : 0);
        }
        if (number >= counts->jobs) {
            return {};
        }
        for (int passed = WARP_SIZE; passed == WARP_SIZE; place += passed) {
            u32 end_job = sorted[min(place + lane_id(), p.B + 2 * PACKED - 1)].end_job;
            passed = __popc(__ballot_sync(ALL_LANES, end_job <= number));
        }
        Sequence s = sorted[place];
        int pieces = s.tiles(p) * s.splits;
        int sections = max(heads * pieces / (2 * gridDim.x), 1);  // a section's K and V should stay in L2
        Schedule own = {heads, pieces, int(ceil_div(u32(heads), sections))};
        int2 at = place_of(number - (s.end_job - heads * pieces), own);
        return Job::of(s, at.x, at.y, p);
#else
        if (job_number(round) >= schedule.heads * schedule.tiles) {
            return {};
        }
        int2 at = place_of(job_number(round), schedule);
        int b = u32(at.x) / heads;
        Sequence s = Sequence::of(b, nullptr, kv_start, kv_end, p);
#if SPLIT
        s.splits = splits;
        s.first_partial = b * p.Nq * splits;
#endif
        return Job::of(s, at.x - b * heads, at.y, p);
#endif
    }
};

__device__ void announce(Shared& shared, Dealer dealer, const Schedule& schedule, int splits, const Problem& p) {
    for (u32 round = 0;; round++) {
        Job job = dealer.deal(round, schedule, splits, p);
        Mbarrier& announced = shared.job_ring.claim(round);
        if (lane_id() == 0) {
            shared.jobs[round % JOB_SLOTS] = job;
            announced.arrive();
        }
        if (job.tokens == 0) {
            return;
        }
        shared.nearly_done.wait(round % 2);  // a block must not take a job that another could start sooner
        __syncwarp();                        // no lane falls a lap behind
    }
}

__device__ void produce_keys(Shared& shared, const TensorMap& k, const Page* table, const Problem& p) {
    u32 n = 0;
    shared.follow([&](const Job& job, u32) {
        int kv_h = job.h / (p.Hq / p.Hkv);
        for (int j = uniform(job.begin), end = uniform(job.end); j < end; j += Bc, n++) {
            if (j == max(job.begin, end - 2 * Bc) && lane_id() == 0) {
                shared.nearly_done.arrive();
            }
            int pages = page_of_box(table, job, j, p);  // before the wait for a slot, which hides its latency
            load_keys(shared.K[n % SLOTS], k, shared.K_ring.claim(n), job, kv_h, j, pages);
            __syncwarp();  // no lane falls a lap behind the one that gives the orders
        }
    });
}

__device__ void produce_values(Shared& shared, const TensorMap& v, const Page* table, const Problem& p) {
    u32 n = 0;
    int wiped = 0;
    shared.follow([&](const Job& job, u32) {
        int kv_h = job.h / (p.Hq / p.Hkv);
        bool lost = is_lost(table, job, p);
        for (int j = uniform(job.begin), end = uniform(job.end); j < end; j += Bc, n++) {
            int pages = page_of_box(table, job, j, p);
            Garbage garbage = Garbage::in(job, j, lost, p);
            bool dirty = uniform(garbage.any());
            Mbarrier& V_full = shared.V_ring.claim(n);
            load_keys(shared.V[n % SLOTS], v, dirty ? shared.landed : V_full, job, kv_h, j, pages);
            if (dirty) {
                shared.landed.wait(wiped++ % 2);
                garbage.wipe(shared.V[n % SLOTS]);
                if (lane_id() == 0) {
                    V_full.arrive();
                }
            }
            __syncwarp();  // no lane falls a lap behind the one that gives the orders
        }
    });
}

// Rows that also free Q's slot as soon as the job's last scores have come. Wide heads leave room for only one.
struct ReleasingRows : Rows {
    Ring<Q_SLOTS>* Q_ring;
    u32 round;
    int end;

    __device__ void adjust(Scores& S, int j) const {
        if (j + Bc >= end) {
            Q_ring->release(round);
        }
        Rows::adjust(S, j);
    }
};

__device__ void consume(Shared& shared, Results results, const Problem& p) {
    Scores S;
    Weights P;
    Outputs O = {};
    int warp = uniform_warp_id() - 4;
#if STAGED
    results.staging = &shared.staging[warp];
#endif
    Turns all = {warp / 4, CONSUMERS};
    Consumer<Shared, ReleasingRows, JOB_ROWS> consumer{shared, p.mask.scale * LOG2_E, all, S, P, O};
    int begin, end;  // of the job's keys
    auto busy_in = [&](u32 round) {  // the number of consumers that have rows in a job
        shared.job_ring.await(round);
        return ceil_div(uniform(shared.jobs[round % JOB_SLOTS].tokens) * HEADS, Br);
    };
    auto begin_job = [&](u32 round) {
        const Job& job = shared.jobs[round % JOB_SLOTS];
        int tokens = uniform(job.tokens);
        begin = uniform(job.begin);
        end = uniform(job.end);
        Band band = {uniform(job.band.keys), uniform(job.band.reach), p.mask.window};
        consumer.rows = {{p.mask, band, warp * STRIP}, &shared.Q_ring, round, end};
        consumer.softmax = consumer.rows.new_softmax(tokens);
        consumer.turns.consumers = ceil_div(tokens * HEADS, Br);  // between jobs, the turn is consumer 0's
        u32 offset = round % Q_SLOTS * sizeof(Tile<JOB_ROWS>) + all.id * Br * ROW_BYTES;
        consumer.Q_i = wgmma_advance(wgmma_descriptor(shared.Q), offset);
        shared.Q_ring.await(round);
    };
    auto end_job = [&](u32 round, const Softmax& softmax) {
        if (const Job& job = shared.jobs[round % JOB_SLOTS]; warp * STRIP < uniform(job.tokens) * HEADS) {
            store(O, softmax, consumer.rows, job, results, p);
        }
        shared.leave(round);
    };

    all.begin();
    for (u32 round = 0; int busy = busy_in(round); round++) {
        begin_job(round);
        if (all.id >= busy) {  // this one has no rows, and only passes the slots on
            shared.Q_ring.release(round);
            for (int j = begin; j < end; j += Bc, consumer.n++) {
                shared.K_ring.await(consumer.n);
                shared.K_ring.release(consumer.n);
                shared.V_ring.await(consumer.n);
                shared.V_ring.release(consumer.n);
            }
            shared.leave(round);
            continue;
        }
        consumer.first_step(begin);
        for (;; round++) {  // as in recipe 11, while the next job has a slot for its Q, and rows for this consumer
            consumer.later_steps(begin, end);
            if (Q_SLOTS == 1 || all.id >= busy_in(round + 1)) {
                break;
            }
            Softmax finished = consumer.softmax;
            bool first = end - begin == Bc;
            begin_job(round + 1);
            consumer.step(begin, first);  // the new job's first scores, and the old job's last values
            consumer.advance();
            end_job(round, finished);
        }
        consumer.begin_values(end - begin == Bc);
        consumer.finish_values();
        end_job(round, consumer.softmax);
    }
    all.end();
    tma_store_wait<0>();
}

extern "C" __global__ void __launch_bounds__((1 + CONSUMERS) * WARPGROUP_SIZE, 1)
ragged(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
       const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap out_map, const Page* table,
       const Index* kv_start, const Index* kv_end, const Sink* sinks, T* out, float* lse, float* partial,
       int* counts, const int* sorted, Schedule schedule, int splits, Problem p) {
    extern __shared__ __align__(1024) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    if (threadIdx.x == 0) {
        tma_prefetch_map(q);
        tma_prefetch_map(k);
        tma_prefetch_map(v);
        shared.job_ring.init(1, 3 + 4 * CONSUMERS);
        shared.Q_ring.init(1, 4 * CONSUMERS);
        shared.K_ring.init(1, 4 * CONSUMERS);
        shared.V_ring.init(1, 4 * CONSUMERS);
        shared.landed.init(1);
        shared.nearly_done.init(1);
        fence_for_async_units();
    }
    if (int rows = p.tokens * HEADS; warp_id() >= 1 && warp_id() <= Q_SLOTS) {  // the rows that no box fills
        shared.Q[warp_id() - 1].fill_rows(rows, ceil_div(rows, Br) * Br);
    }
    __syncthreads();  // the barriers and those rows are set up
    wait_for_earlier_kernels();
    let_later_kernels_start();

    if (warpgroup_id() == 0) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (int warp = uniform_warp_id(); warp == 0) {
            Dealer dealer = {kv_start, kv_end, (Counts*)counts, (const Sequence*)sorted};
            announce(shared, dealer, schedule, splits, p);
        } else if (warp == 1) {
            shared.follow([&](const Job& job, u32 round) {
                load_queries(shared.Q[round % Q_SLOTS], q, shared.Q_ring.claim(round), job, p);
            });
        } else if (warp == 2) {
            produce_keys(shared, k, table, p);
        } else {
            produce_values(shared, v, table, p);
        }
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        consume(shared, {sinks, out, lse, partial, &out_map}, p);
    }
}
""",
    uses=[hopper.CONSUMER, LOADS, STRIPS, PLANS],
)

MERGE = Kernel(
    r"""
// As in recipe 02, LANES neighbouring threads take a place in the output, here of four columns. Each adds up every
// LANES-th split, and then they combine their sums.
extern "C" __global__ void merge(const float* partial, const int* counts, const int* tokens, const Sink* sinks,
                                 T* out, float* lse, int splits, Problem p) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    float scale_log2 = p.mask.scale * LOG2_E;
#if PLANNED
    u32 rows = reinterpret_cast<const Counts*>(counts)->split_tokens * p.Hq;
#else
    u32 rows = p.B * p.Nq * p.Hq;
#endif
    constexpr int THREADS_PER_ROW = DV / 4 * LANES;
    for (u32 at = global_thread_id(); at - lane_id() < rows * THREADS_PER_ROW; at += gridDim.x * blockDim.x) {
        u32 row = min(at / THREADS_PER_ROW, rows - 1);  // spare threads stay for the shuffles
        int column = at % THREADS_PER_ROW / LANES * 4;
        int h = row % p.Hq;
        int t = row / p.Hq;
#if PLANNED
        SplitToken token = reinterpret_cast<const SplitToken*>(tokens)[t];
#else
        SplitToken token = {t / p.Nq, t % p.Nq, splits, t * splits};
#endif
        float m = -INFINITY;
        float sums[5] = {};  // four of O, and l
#pragma unroll 4
        for (int s = at % LANES; s < token.splits; s += LANES) {
            const float* from = partial + (i64(token.first_partial + s) * p.Hq + h) * (DV + PARTIAL_PAD);
            float4 O_s = *reinterpret_cast<const float4*>(from + column);
            float2 m_and_l = *reinterpret_cast<const float2*>(from + DV);
            float values[5] = {O_s.x, O_s.y, O_s.z, O_s.w, m_and_l.y};
            float m_new = max(m, m_and_l.x);
            float alpha = fast_exp2((m - shift_for(m_new)) * scale_log2);
            float weight = fast_exp2((m_and_l.x - shift_for(m_new)) * scale_log2);
            m = m_new;
            for (int x = 0; x < 5; x++) {
                sums[x] = alpha * sums[x] + weight * values[x];
            }
        }
        float m_all = warp_max<LANES>(m);
        for (float& sum : sums) {
            sum = warp_sum<LANES>(sum * fast_exp2((m - shift_for(m_all)) * scale_log2));
        }
        if (at % LANES == 0 && at < rows * THREADS_PER_ROW && column < p.dv) {
            Total total = Total::of(m_all * p.mask.scale, sums[4], sinks, h);
            T* to = out + batch_of(token.b) * p.out.batch + h * p.out.head + token.query * p.out.row + column;
            u32 left = pack2<T>(sums[0] * total.factor, sums[1] * total.factor);
            u32 right = pack2<T>(sums[2] * total.factor, sums[3] * total.factor);
            *reinterpret_cast<uint2*>(to) = make_uint2(left, right);
            if (lse && column == 0) {
                lse[i64(batch_of(token.b) * p.Hq + h) * p.Nq + token.query] = total.lse;
            }
        }
    }
}
""",
    uses=[PLANS],
)


# ---- The recipe's function: the launches, and the choice of a cut -------------------------------------------

MOST_SUMS = 190  # the registers that a consumer's thread has for S, P and O
LEAST_KEYS = 80  # of a tile, for which a second slot for Q is still worth its memory
SHORT = 256  # keys of a prompt, on average. Up to here, half tiles gain more on the mask than they cost.
LEAST_BOX = 8  # rows. Smaller boxes would need more TMA instructions than a step has time for.
PARTIAL_PAD = 8  # a split leaves a row of O, then m and l, padded to a whole sector
LEAST_STEPS = 4  # of a split under a plan
THIN = 4  # a plan cuts a job this much finer if it fills no more than 1 / THIN of its rows
SMALL_BLOCK = 256  # threads of the plan and of the merge


class Cut(NamedTuple):
    """How a problem is cut into jobs."""

    heads: int  # of a job
    tokens: int  # of a job
    splits: int = 1  # of every sequence. Under a plan: the most that any can get.
    planned: bool = False


def why_not(a: Attention) -> str | None:
    if a.block_table is not None and (a.k.shape[2] % LEAST_BOX or a.block_table.numel() == 0):
        return f"needs at least one page, of a size that is a multiple of {LEAST_BOX}"
    return hopper.why_not_wgmma(a)


def capacity_of(a: Attention) -> int:
    """The most keys that a sequence can have."""
    return a.k.shape[2] * (1 if a.block_table is None else a.block_table.shape[1])


@lru_cache(maxsize=256)
def tiles_for(d: int, dv: int, rows: int, most_keys: int, shared_limit: int) -> dict[str, Any]:
    """The most keys per tile that fit the registers and two slots. Q gets a second slot unless that would make
    the tiles too small, and any memory that is left buys more slots for keys."""
    D, DV = hopper.width_for(d), hopper.width_for(dv, 32)
    queries, key = rows * hopper.row_bytes(D), hopper.row_bytes(D) + hopper.row_bytes(DV)  # in bytes
    Q_slots = 2 if 2 * queries + 2 * LEAST_KEYS * key + hopper.BARRIER_BYTES <= shared_limit else 1
    keys = (shared_limit - hopper.BARRIER_BYTES - Q_slots * queries) // key  # in all slots together
    Bc = max(n for n in range(16, most_keys + 1, 16) if DV // 2 + 3 * n // 4 <= MOST_SUMS and 2 * n <= keys)
    return {"D": D, "DV": DV, "Bc": Bc, "JOB_ROWS": rows, "Q_SLOTS": Q_slots, "SLOTS": min(keys // Bc, 4)}


def shared_bytes(D: int, DV: int, Bc: int, rows: int, Q_slots: int, slots: int) -> int:
    tiles = (Q_slots * rows + slots * Bc) * hopper.row_bytes(D) + slots * Bc * hopper.row_bytes(DV)
    return tiles + hopper.BARRIER_BYTES


def tiles_of(a: Attention, rows: int | None = None) -> dict[str, Any]:
    if reason := why_not(a):
        raise Unsupported(reason)
    rows = rows or hopper.most_consumers(a) * Br
    if a.block_table is None:
        short = a.q_offsets is not None and capacity_of(a) <= SHORT * a.sequences
    else:
        short = is_triangle(a) and capacity_of(a) <= SHORT
    most_keys = hopper.Bc // 2 if short else hopper.Bc
    return tiles_for(a.q.shape[3], a.v.shape[3], rows, most_keys, card_of(a.q.device).shared_limit)


class Prepared(NamedTuple):
    """What every kernel of this recipe is launched with."""

    out: Tensor
    maps: list[TensorMap]
    problem: tuple[object, ...]
    common: dict[str, Any]  # the defines of SEQUENCES and MASK
    defines: dict[str, Any]  # those and all the others


def prepare(a: Attention, cut: Cut, tiles: dict[str, Any]) -> Prepared:
    (_, Hq, Nq, _), (pages, Hkv, page_size, dv), table = a.q.shape, a.v.shape, a.block_table
    if a.q_offsets is not None and not cut.planned:
        raise Unsupported("packed queries need a plan")
    out, box = portable.empty_output(a), tiles["Bc"] if table is None else math.gcd(page_size, tiles["Bc"])
    maps = [TensorMap(a.q.transpose(1, 2), (1, cut.tokens, cut.heads, PANEL))]
    maps += [TensorMap(x, (1, 1, box, PANEL)) for x in (a.k, a.v)]
    strides = out.stride()[:3], (0, 0) if table is None else table.stride()
    problem = strides, a.sequences, Hq, Hkv, Nq, capacity_of(a), dv, pages, cut.tokens, a.mask.struct(a.scale)
    common = {"T": out.dtype, "Index": a.index_dtype, "PACKED": a.q_offsets is not None, **a.mask.defines()}
    paged = {"PAGED": False, "Page": torch.int32, "PAGE_SIZE": 1}
    if table is not None:
        paged = {"PAGED": True, "Page": table.dtype, "PAGE_SIZE": page_size, "BOX": box}
    defines = {**common, **paged, **tiles, "HEADS": cut.heads, "WINDOWED": a.mask.window is not None}
    return Prepared(out, maps, problem, common, defines | {"SPLIT": cut.splits > 1})


def in_order(a: Attention) -> Tensor:
    tiles, (B, Hq, Nq, _) = tiles_of(a, Br), a.q.shape
    out, maps, problem, _, defines = prepare(a, Cut(heads=1, tokens=Br), tiles)
    shared = shared_bytes(tiles["D"], tiles["DV"], tiles["Bc"], Br, 1, 1)
    arguments = (*maps, a.block_table, a.kv_start, a.kv_end, a.mask.sinks, out, a.lse, problem)
    IN_ORDER(B * Hq * ceil_div(Nq, Br), hopper.WARPGROUP_SIZE, arguments, shared, STAGED=False, **defines)
    return out


def attend(a: Attention, cut: Cut) -> Tensor:
    tiles, device, sms = tiles_of(a), a.q.device, card_of(a.q.device).sm_count
    out, maps, problem, common, defines = prepare(a, cut, tiles)
    (batch, Hq, Nq, _), (D, DV, Bc, rows, Q_slots, slots) = a.q.shape, tiles.values()
    sequences, heads = a.sequences + 2 * (a.q_offsets is not None), Hq // cut.heads
    pieces = ceil_div(Nq, cut.tokens) * cut.splits
    schedule = hopper.schedule_for(batch * heads, pieces, is_triangle(a) and cut.splits == 1, sms)
    blocks = min(heads * (batch * pieces + (sequences - batch) * cut.splits), sms)
    partials = batch * Nq * cut.splits  # places, each of Hq rows
    counts = ordered = tokens = partial_sums = None
    if cut.planned:
        partials = min(partials, sms * rows // Hq)
        counts, ordered, tokens = (empty((n,), torch.int32, device) for n in (4, 8 * sequences, 2 * partials))
        plan = (a.q_offsets, a.kv_start, a.kv_end, counts, ordered, tokens, sequences, heads, blocks, sms)
        sizes = {"THREADS": SMALL_BLOCK, "Bc": Bc, "JOB_ROWS": rows, "THIN": THIN, "LEAST_STEPS": LEAST_STEPS}
        PLAN(1, SMALL_BLOCK, (*plan, cut.splits, problem), early=True, **common | sizes)
    if cut.splits > 1:
        partial_sums = empty((partials, Hq, DV + PARTIAL_PAD), torch.float32, device)

    shared, staging = shared_bytes(D, DV, Bc, rows, Q_slots, slots), rows * hopper.row_bytes(DV)
    staged = hopper.STRIP % cut.heads == 0 and shared + staging <= card_of(device).shared_limit
    out_map = TensorMap(out.transpose(1, 2), (1, ceil_div(hopper.STRIP, cut.heads), cut.heads, PANEL))
    sources = (*maps, out_map, a.block_table, a.kv_start, a.kv_end, a.mask.sinks)
    RAGGED(
        blocks,
        (1 + rows // Br) * hopper.WARPGROUP_SIZE,
        (*sources, out, a.lse, partial_sums, counts, ordered, schedule, cut.splits, problem),
        shared=shared + staged * staging,
        early=True,
        STAGED=staged,
        CONSUMERS=rows // Br,
        PLANNED=cut.planned,
        PARTIAL_PAD=PARTIAL_PAD,
        **defines | hopper.BEST,
    )
    if cut.splits > 1:
        lanes = 4 if cut.planned else 1 if cut.splits <= 4 else 4 if cut.splits <= 32 else 16
        blocks = min(ceil_div(min(batch * Nq, partials // 2) * Hq * DV // 4 * lanes, SMALL_BLOCK), 8 * sms)
        arguments = (partial_sums, counts, tokens, a.mask.sinks, out, a.lse, cut.splits, problem)
        sizes = {"DV": DV, "LANES": lanes, "PLANNED": cut.planned, "PARTIAL_PAD": PARTIAL_PAD}
        MERGE(blocks, SMALL_BLOCK, arguments, early=True, **common | sizes)
    return out


def is_triangle(a: Attention) -> bool:
    """Whether the jobs of a head differ much in length."""
    return a.mask.causal and a.mask.window is None and capacity_of(a) < 2 * a.q.shape[2]


def heads_per_job(group: int, rows: int, tiles_with: Callable[[int], int]) -> int:
    """The divisor of the group that makes the fewest jobs, and of those the largest. tiles_with(tokens) counts the
    tiles of queries of one head."""
    divisors = [heads for heads in range(min(group, rows), 0, -1) if group % heads == 0]
    return min(divisors, key=lambda heads: group // heads * tiles_with(rows // heads) * (1 - heads / 1000))


# Times, in units of what one more consumer adds to a step
JOB_OVERHEAD = 4.0  # to start a job and to end it
MERGE_OVERHEAD = 6.0  # to launch the merge
PARTIAL_ROW = 1 / 1000  # to write a row of partial sums and to read it again
JOBS_WORTH_A_PLAN, STEPS_WORTH_A_PLAN = 2, 40  # per SM


@lru_cache(maxsize=4096)
def fitted_cut(B: int, Hq: int, group: int, Nq: int, steps: int, triangle: bool, most: int, sms: int) -> Cut:
    """The cut that should be the fastest, if every sequence has `steps` tiles of keys."""

    def time(cut: Cut) -> float:
        pieces, span = ceil_div(Nq, cut.tokens) * cut.splits, ceil_div(steps, cut.splits)
        step = hopper.STEP_OVERHEAD + ceil_div(cut.heads * cut.tokens, Br)
        rounds = hopper.rounds_of(B * Hq // cut.heads, pieces, triangle and cut.splits == 1, sms)
        merging = MERGE_OVERHEAD + B * Hq * Nq * cut.splits * PARTIAL_ROW if cut.splits > 1 else 0
        return rounds * (span * step + JOB_OVERHEAD) + merging

    cuts = []
    for rows in range(most * Br, 0, -Br):
        heads = heads_per_job(group, rows, partial(ceil_div, Nq))
        tokens = min(rows // heads, Nq)
        jobs = B * Hq // heads * ceil_div(Nq, tokens)
        cuts += [Cut(heads, tokens, splits) for splits in range(1, max(min(steps, 4 * sms // jobs), 1) + 1)]
    return min(cuts, key=time)


def steps_of(a: Attention, tokens: int) -> int:
    """The most tiles of keys that a job can have."""
    return ceil_div(a.mask.most_keys(capacity_of(a), tokens), tiles_of(a)["Bc"])


def cut_by_shape(a: Attention) -> Cut:
    (B, Hq, Nq, _), most, sms = a.q.shape, hopper.most_consumers(a), card_of(a.q.device).sm_count
    group = Hq // a.k.shape[1]
    steps = steps_of(a, min(Nq, ceil_div(most * Br, group)))
    return fitted_cut(B, Hq, group, Nq, steps, is_triangle(a), most, sms)


def cut_for_a_plan(a: Attention) -> Cut:
    (_, Hq, Nq, _), rows = a.q.shape, hopper.most_consumers(a) * Br
    unfilled = 0 if a.q_offsets is None else a.sequences - 1  # each sequence may end in a tile that is not full
    heads = heads_per_job(Hq // a.k.shape[1], rows, lambda tokens: ceil_div(Nq, tokens) + unfilled)
    tokens = min(rows // heads, Nq)
    prompts_only = capacity_of(a) <= Nq and a.block_table is None  # long keys then come with many queries
    return Cut(heads, tokens, 1 if prompts_only else max(steps_of(a, tokens) // LEAST_STEPS, 1), planned=True)


def best_cut(a: Attention) -> Cut:
    """A plan costs a few microseconds. It wins them back if the sequences may differ, and there is much to do."""
    if a.q_offsets is None:
        cut, (B, Hq, Nq, _) = cut_by_shape(a), a.q.shape
        jobs = B * Hq // cut.heads * ceil_div(Nq, cut.tokens) / card_of(a.q.device).sm_count
        alike = B == 1 or (a.kv_start is None and a.kv_end is None)
        if alike or jobs < JOBS_WORTH_A_PLAN or jobs * steps_of(a, cut.tokens) < STEPS_WORTH_A_PLAN:
            return cut
    return cut_for_a_plan(a)


def ragged_attention(a: Attention) -> Tensor:
    return attend(a, best_cut(a))


def from_pages(paged: Any) -> Attention:
    """Recipe 03's arguments, in the form that the rungs here take."""
    lengths, *offsets = of_one_dtype(*(x for x in (paged.lengths, paged.q_offsets) if x is not None))
    k, v = paged.k_pages.transpose(1, 2), paged.v_pages.transpose(1, 2)
    a = Attention(paged.q, k, v, paged.mask, paged.scale, kv_end=lengths, block_table=paged.block_table)
    return a._replace(q_offsets=next(iter(offsets), None), token_major=paged.token_major)


def pays_for_pages(paged: Any) -> bool:
    """Recipe 03 starts sooner, and keeps up with the memory while a KV head's queries fit one mma. It falls behind
    in a large batch, for lack of a plan. But narrow heads make the steps of this recipe too short."""
    (B, Hq, Nq, d), Hkv = paged.q.shape, paged.k_pages.shape[2]
    large_batch = d > PANEL and B * Hkv >= 2 * card_of(paged.q.device).sm_count
    return (paged.q_offsets is not None or Nq * Hq > 16 * Hkv or large_batch) and not why_not(from_pages(paged))


def pays_for_one_query(a: Attention) -> bool:
    """Recipe 02 starts sooner and splits more cheaply. This one wins if whole jobs fill the SMs evenly."""
    jobs, sms = len(a.q) * a.k.shape[1], card_of(a.q.device).sm_count
    return jobs >= 0.9 * sms * ceil_div(jobs, sms) and why_not(a) is None


def pays(a: Attention) -> bool:
    """Whether to call `ragged_attention` in place of recipes 01 and 11."""
    if why_not(a):
        return False
    if hopper.why_not(a):
        return True
    cut = cut_by_shape(a)
    return cut.splits > 1 or (cut.heads > 1 and a.q.shape[2] <= Br < a.k.shape[2])


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def inputs(
    dtype: torch.dtype,
    device: torch.device,
    B: int,
    Hq: int,
    Hkv: int,
    Nq: int,
    N: int,
    d: int,
    page_size: int = 16,
    ragged: bool = False,
    mixed: bool = False,
    window: int | None = None,
    softcap: float | None = None,
) -> tuple[Attention]:
    """Recipe 03's inputs; with a page size of 0, recipe 01's. In a `mixed` step, only the first sequence has Nq
    queries, and all the others have one."""
    check_counts(0, page_size=page_size)
    if page_size:
        a = from_pages(*paging.inputs(dtype, device, B, Hq, Hkv, N, d, page_size, Nq, ragged))
    elif mixed:
        raise ValueError("a mixed step needs pages")
    else:
        (a,) = portable.inputs(dtype, device, B, Hq, Nq, d, True, Hkv, N, padded=ragged)
    a = a._replace(mask=checked_mask(a.q, a.scale, causal=True, window=window, softcap=softcap))
    if mixed:
        q = torch.randn(1, Nq + B - 1, Hq, d, dtype=dtype, device=device).transpose(1, 2)
        offsets = torch.tensor([0, *range(Nq, Nq + B)], dtype=torch.int32, device=device)
        a = a._replace(q=q, q_offsets=offsets, token_major=True)
    return (a,)


def lengths_of(a: Attention) -> list[tuple[int, int]]:
    """The queries and the keys of each sequence."""
    queries = [a.q.shape[2]] * a.sequences if a.q_offsets is None else a.q_offsets.diff().tolist()
    if a.kv_end is None:
        return [(n, a.k.shape[2]) for n in queries]
    return list(zip(queries, (a.kv_end if a.kv_start is None else a.kv_end - a.kv_start).tolist()))


def work(a: Attention) -> Work:
    scores = sum(portable.visible_scores(a.mask, *lengths) for lengths in lengths_of(a))
    return Work(2 * a.q.shape[1] * scores * (a.q.shape[3] + a.v.shape[3]), "TFLOP/s")


def contiguous_keys(a: Attention) -> list[Tensor]:
    """The peers get a copy that was made before the clock starts."""
    if set(lengths_of(a)) != {(a.q.shape[2], capacity_of(a))}:
        raise Unsupported("takes no lengths")
    table = a.block_table
    return [x if table is None else x[table].transpose(1, 2).flatten(2, 3).contiguous() for x in (a.k, a.v)]


def sdpa_peer(backend: SDPBackend, a: Attention) -> Callable[[], Tensor]:
    if not a.mask.is_plain or a.q.shape[2] not in (1, capacity_of(a)):
        raise Unsupported("cannot express this mask")
    k, v = contiguous_keys(a)
    return partial(sdpa, backend, a.q, k, v, a.q.shape[2] > 1)


def unmasked_peer(a: Attention) -> Callable[[], Tensor]:
    """SDPA lines the first query up with the first key. For a few new tokens, no mask is nearly the same work."""
    if not a.mask.is_plain or not 1 < a.q.shape[2] <= capacity_of(a) // 8:
        raise Unsupported("would do other work")
    k, v = contiguous_keys(a)
    return partial(sdpa, SDPBackend.CUDNN_ATTENTION, a.q, k, v)


def flex_peer(a: Attention) -> Callable[[], Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    (k, v), (Nq, Nk), cap = contiguous_keys(a), lengths_of(a)[0], a.mask.softcap
    own, window = Nk - Nq, a.mask.window or Nk

    def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i + own) & (j > i + own - window)

    def capped(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return cap * (score / cap).tanh() if cap else score

    mask = create_block_mask(sees, None, None, Nq, Nk, a.q.device.type)
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, a.q, k, v, capped, mask, enable_gqa=True)


def flash_3_peer(a: Attention) -> Callable[[], Tensor]:
    """vLLM's build, on the same pages. It may read their unused slots, so its copy has zeros there."""
    (B, _, Nq, _), lengths = a.q.shape, lengths_of(a)
    sequences = torch.arange(B + 1, dtype=torch.int32, device=a.q.device)
    options: dict[str, Any] = {
        "cu_seqlens_q": Nq * sequences if a.q_offsets is None else a.q_offsets,
        "max_seqlen_q": max(queries for queries, _ in lengths),
        "max_seqlen_k": max(keys for _, keys in lengths),
        "window_size": (a.mask.window - 1, 0) if a.mask.window else (-1, -1),
        "softcap": a.mask.softcap or 0.0,
    }
    if a.block_table is None:
        k, v = (x.transpose(1, 2).flatten(0, 1) for x in contiguous_keys(a))
        options["cu_seqlens_k"] = capacity_of(a) * sequences
    else:
        k, v = (x.transpose(1, 2).nan_to_num() for x in (a.k, a.v))
        options |= {"block_table": a.block_table.clamp(min=0), "seqused_k": a.kv_end}
    call = outside.flash_3(a.q.transpose(1, 2).flatten(0, 1), k, v, causal=True, **options)
    return lambda: call().unflatten(0, (B, Nq)).transpose(1, 2)


def portable_peer(a: Attention) -> Callable[[], Tensor]:
    return partial(portable.best_rung(a), a) if a.block_table is None else partial(paging.best_rung, as_paged(a))


def unsplit(a: Attention, grouped: bool = True) -> Tensor:
    rows, Nq = hopper.most_consumers(a) * Br, a.q.shape[2]
    heads = heads_per_job(a.q.shape[1] // a.k.shape[1], rows, partial(ceil_div, Nq)) if grouped else 1
    return attend(a, Cut(heads, min(rows // heads, Nq)))


LLAMA = {"Hq": 32, "Hkv": 8, "d": 128}
LADDER = Ladder(
    name="ragged attention",
    inputs=inputs,
    verifier=close_to(reference),
    work=work,
    rungs=[
        Rung("pages", "one TMA box per page", in_order),
        Rung("producers", "four producer warps", partial(unsplit, grouped=False)),
        Rung("grouped", "a group's heads share a tile", unsplit),
        Rung("split", "split the keys to fill the GPU", lambda a: attend(a, cut_by_shape(a))),
        Rung("planned", "the device plans the jobs", lambda a: attend(a, cut_for_a_plan(a))),
    ],
    peers=[
        Peer("recipe 01 or 03", portable_peer, same_result=False),
        Peer("SDPA cuDNN, no mask", unmasked_peer, same_result=False),
        *sdpa_peers(sdpa_peer),
        Peer("flex_attention", flex_peer, compiled=True),
        *([Peer("FlashAttention-3", flash_3_peer, compiled=True)] if importlib.util.find_spec("vllm") else []),
    ],
    checks=[
        Case(torch.bfloat16, B=2, Hq=3, Hkv=1, Nq=5, N=700, d=72, ragged=True),
        Case(torch.float16, B=3, Hq=2, Hkv=1, Nq=70, N=300, d=40, ragged=True, mixed=True, window=99, softcap=2.0),
    ],
    counted=[Case(torch.bfloat16, B=1, Hq=4, Hkv=1, Nq=8, N=1024, d=128)],
    timed=[
        Case(torch.bfloat16, B=1, Nq=8, N=16384, **LLAMA),
        Case(torch.bfloat16, B=8, Nq=256, N=8192, **LLAMA, ragged=True),
        Case(torch.bfloat16, B=1, Nq=4096, N=4096, **LLAMA),
    ],
    full=[
        Case(torch.bfloat16, B=4, Nq=512, N=8192, **LLAMA),
        Case(torch.bfloat16, B=8, Nq=16, N=8192, **LLAMA),
        Case(torch.bfloat16, B=64, Nq=1024, N=16384, **LLAMA, ragged=True, mixed=True),
        Case(torch.bfloat16, B=4, Hq=8, Hkv=8, Nq=4096, N=4096, d=256, page_size=0),
        Case(torch.bfloat16, B=2, Hq=16, Hkv=8, Nq=8192, N=8192, d=256, page_size=0, window=4096, softcap=50.0),
    ],
)
RECIPE = Recipe([LADDER])

if __name__ == "__main__":
    main(RECIPE)
