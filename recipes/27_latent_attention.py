"""27 Latent attention: absorb the projections, so that all heads share one cached row.

Problem   o = softmax(scale * q K^T) V, where all Hq heads have the same K, and V is the first dv columns of K. The
          rows of K lie in a pool [pages, page_size, d], and block_table lists each sequence's pages. q is
          [B, Hq, d], or [B, Hq, Nq, d] for the last Nq tokens under a causal mask, in fp32, fp16 or bf16.
Cost      DeepSeek-V3 has 128 heads, with keys of 192 and values of 128. Cached as they are, they take 81,920 bytes
          per token in each layer. One row of d = 576 takes 1,152. Each query spends 2 (576 + 512) FLOPs on that
          row, so there are about 2 Hq Nq FLOPs per byte, and an H100 can afford some 250. With 16 heads, memory
          bandwidth is the limit. With 128 heads and two tokens, the tensor cores are.
Idea      The model makes all keys and values from one small latent c per token, with two matrices for each head.
          Matrix products are associative, so move those matrices from the N keys to the one query:

              expanded   k_h = [ W_UK_h c, k_R ]    v_h = W_UV_h c          S = [ q_C, q_R ] . k_h;  o_h = P v_h
              absorbed   q_h = [ q_C W_UK_h, q_R ]  row = [ c, k_R ]        S = q_h . row;  o_h = W_UV_h (P c)

          RoPE would come between q_C and W_UK, and differs for every key. So it acts only on the extra columns q_R
          and k_R. What remains is attention with a single KV head, so wide that O hardly fits in the registers.

Paper     [1] DeepSeek-AI 2024, DeepSeek-V2, section 2.1 and appendix C      https://arxiv.org/abs/2405.04434
          [2] FlashMLA: equal shares of the pages for all SMs, and O in two halves
                                                                     https://github.com/deepseek-ai/FlashMLA

              in [1]        here          held in
              c^KV, k^R     a row, K_j    the pool; in rungs 3 to 5, a tile of Bc rows is in shared memory
              d_c           dv            value_size, to the caller
              d_c + d_h^R   d

          In [2] two warpgroups take turns to compute the scores. Here a third one computes them all.
Borrows   From recipe 01: the formula in float64. From recipe 02: the running softmax and the fragments. From
          recipe 03: the check of a block table. From recipe 11: the tiles and the lazy softmax. From
          recipe 13: the format of quantised weights.
Limits    Lengths are clamped to what the table can hold, a sequence with a page outside the pool gives NaN, and a
          query that sees no key gives zeros. A pool is never copied: the tensor-core rungs take 16-bit rows that
          are aligned to 16 bytes, with dv up to 512, and rung 2 takes all the rest. Where a sequence is cut
          depends on the rest of its batch, and so does the rounding of its output. The absorbed form has 3.4 times
          the FLOPs of the expanded one, so for long prompts production engines expand the keys after all.
Try       1. Run with --simulate --shape Hq=16, then 64. Rung 3 reads four times as much; rung 4, just more of q.
          2. In `score_keys`, remove the call to `fill_rows`, and run with --check. The NaNs in the unused end of a
             page reach the output, although their keys are hidden.
          3. In `absorbed`, take the scale from the width of `rows`, and run with --check. The study fails: these
             are still the scores of the expanded keys, so they keep the scale of those.
"""

import importlib.util
import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

from kernel_cookbook import book
from kernel_cookbook.bench import Case, Finding, Ladder, Peer, Recipe, Rung, Unsupported, Work, close_to, main
from kernel_cookbook.bench.ladder import Session, Study
from kernel_cookbook.bench.peers import eager_and_compiled
from kernel_cookbook.bench.sdpa import sdpa_peers
from kernel_cookbook.bench.verify import compare
from kernel_cookbook.inputs import ceil_div, check_counts, check_floats, check_shapes, dense_rows, rows_aligned
from kernel_cookbook.inputs.attention import Mask, check_offsets
from kernel_cookbook.inputs.checks import check_float32, check_indices, check_tensors
from kernel_cookbook.kernel import Kernel, Snippet, TensorMap, card_of, fits_tma, is_hopper
from kernel_cookbook.kernel.attention import MASK
from kernel_cookbook.memory import empty
from kernel_cookbook.ops.quantized_weight import QuantizedWeight

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

decode, paging, hopper = book.kv_cache, book.paged_attention, book.hopper_attention
CAUSAL = Mask(causal=True)

# ---- Reference: collect a sequence's rows, then the formula in float64 --------------------------------------


def reference(a: "Latents") -> Tensor:
    out = a.q.new_zeros((*a.q.shape[:3], a.dv), dtype=torch.float64)
    for b, length in enumerate(a.lengths.clamp(0, a.capacity).tolist()):
        K = a.pages[a.block_table[b, : ceil_div(length, a.page_size)]].flatten(0, 1)[None, :length]
        rows = (b,) if a.q_offsets is None else (0, slice(None), slice(*a.q_offsets[b : b + 2]))
        out[rows] = book.flash_attention.formula(a.q[rows], K, K[..., : a.dv], CAUSAL, a.scale)
    return out


# ---- What all rungs share: the problem ----------------------------------------------------------------------

PROBLEM = Snippet(
    r"""
struct Problem {
    Strides q, out;
    i64 pool_page, pool_row, pool_column, table_row, table_column, lengths_stride;
    u64 pages;  // unsigned, so that `page < pages` also turns away a negative page
    int B, Hq, Nq, capacity, d, dv;
    Mask mask;
};

__device__ i64 offset_in(const Strides& s, int b, int h, int token) {
    return b * s.batch + h * s.head + token * s.row;
}
""",
    uses=[MASK],
)

PAGES = Snippet(
    r"""
// The first `keys` rows of a sequence.
struct Keys {
    const Problem& p;
    const Page* table;  // its row of the block table
    int keys;

    // The page that holds key j. Past the end the table may hold anything, and is not read.
    __device__ i64 page_of(u32 j) const {
        return j < keys ? table[j / PAGE_SIZE * p.table_column] : -1;
    }
    // Key j, or null if it has no page.
    __device__ const T* row(const T* pool, u32 j) const {
        i64 page = page_of(j);
        return page < p.pages ? pool + page * p.pool_page + j % PAGE_SIZE * p.pool_row : nullptr;
    }
    // What l starts from: 0, or NaN if any key from `begin` up to `end` has a page outside the pool.
    __device__ float initial_sum(int begin, int end) const {
        return lacks_a_page(table, p.table_column, begin, end, 0, 1, p.pages) ? __int_as_float(0x7fffffff) : 0.0f;
    }
};
""",
    uses=[PROBLEM, paging.LOST_PAGES],
)

# ---- Rung 1: one warp per query -----------------------------------------------------------------------------
# A warp walks down its sequence's rows, Bc at a time, with the running softmax of recipe 02. Lane i takes columns
# i, i + 32, ... Each row serves twice: all of it as the key, and then, from the L1 cache, its front as the value.
# A warp's registers hold up to 512 columns of O. Any further columns get another row of blocks.

ONE_QUERY = Snippet(
    r"""
struct Sums {
    float O[PER_LANE] = {};
    float m = -INFINITY;
    float l;

    __device__ static int column_of(int x) {
        return (blockIdx.y * PER_LANE + x) * WARP_SIZE + lane_id();
    }

    __device__ void attend(const T* query, const T* pool, const Keys& keys, int begin, int end, const Problem& p) {
        for (int j = begin; j < end; j += Bc) {
            const T* rows[Bc];
            float S[Bc] = {};
#pragma unroll
            for (int n = 0; n < Bc; n++) {
                rows[n] = j + n < end ? keys.row(pool, j + n) : nullptr;
            }
            auto element = [&](int n, int c) { return rows[n] ? float(rows[n][c * p.pool_column]) : 0.0f; };
            for (int c = lane_id(); c < p.d; c += WARP_SIZE) {
                float q = query[c];
#pragma unroll
                for (int n = 0; n < Bc; n++) {
                    S[n] += q * element(n, c);
                }
            }
#pragma unroll
            for (int n = 0; n < Bc; n++) {
                S[n] = score(warp_sum(S[n]), j + n < end, p.mask);
            }
            softmax_step<1>(S, O, m, l);
#pragma unroll
            for (int x = 0; x < PER_LANE; x++) {
                for (int n = 0; n < Bc; n++) {
                    O[x] += column_of(x) < p.dv ? S[n] * element(n, column_of(x)) : 0.0f;
                }
            }
        }
    }
};
""",
    uses=[decode.ROWS, PAGES],
)

NAIVE = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(WARP_SIZE)
naive(const T* q, const T* pool, const Page* table, const Length* lengths, T* out, Problem p) {
    int h = blockIdx.x % p.Hq;
    int token = blockIdx.x / p.Hq % p.Nq;
    int b = blockIdx.x / p.Hq / p.Nq;
    Band band = Band::of(p.mask, p.Nq, clamp(lengths[b * p.lengths_stride], 0, p.capacity));
    Keys keys = {p, table + b * p.table_row, band.keys};
    Sums sums;
    sums.l = keys.initial_sum(0, band.keys);
    sums.attend(q + offset_in(p.q, b, h, token), pool, keys, 0, band.end_key(token), p);
#pragma unroll
    for (int x = 0; x < PER_LANE; x++) {
        if (Sums::column_of(x) < p.dv) {
            out[offset_in(p.out, b, h, token) + Sums::column_of(x)] = T(sums.O[x] * reciprocal_or_zero(sums.l));
        }
    }
}
""",
    uses=[ONE_QUERY],
)

# ---- Rung 2: a plan gives every SM an equal share -----------------------------------------------------------
# Rung 1 lasts as long as its longest sequence, and a small batch leaves most SMs idle. Recipe 02 splits every
# sequence equally often. But here a split leaves 2 KB for each head, so there should be as few as possible.
#
# A job is a few consecutive tokens of one sequence, with all their heads: its row r is token r / Hq, head r % Hq.
# A team of blocks takes a job, Br rows for each block. They read the same keys at about the same time, so only one
# read reaches memory, and the others hit L2. Lay the jobs' steps of Bc keys end to end, and cut that line into one
# equal share for each team [2]. Every block finds its own share from the lengths, so the host never waits.
#
#      line    | job 0 | job 1                             | job 2 | job 3     |
#      teams   | 0             | 1             | 2             | 3             |
#                whole   piece   piece           piece       piece ...  whole
#
# A whole job writes its output. The pieces of a cut job leave O, m and l, and a second kernel merges them in a
# fixed order. Only a team's first and last jobs can be cut, so two places per team are always enough.
#
# The library calls the rungs from here on. This one takes every input, but loses to rung 1 on a large, even batch.

JOBS = Snippet(
    r"""
struct alignas(16) Job {
    int b, first_token, rows;
    int length;                 // of the whole sequence
    int keys, reach;            // the Band of the job's tokens, with only the keys that the last of them sees
    int first_team, last_team;  // for the merge

    __device__ i64 offset_of(int row, const Strides& s, const Problem& p) const {
        return offset_in(s, b, u32(row) % p.Hq, first_token + u32(row) / p.Hq);
    }
};

struct Plan {
    int jobs, jobs_per_sequence;
    int tokens;  // the most that a job has
    int teams, team_size;
    int gap, least_share;  // in steps. On the line, a gap before each job stands for the time to start it.
    int width;             // of a row that a piece leaves: O, and in the last 8 floats, l and m
};

__device__ i64 partial_of(int team, bool begins_job, int row, const Plan& plan, const Problem& p) {
    return (i64(2 * team + begins_job) * (plan.tokens * p.Hq) + row) * plan.width;
}
""",
    uses=[PROBLEM],
)

SHARE = Snippet(
    r"""
// Where the sums of one row go: to the output, or as they are to the merge.
struct Result {
    T* out;
    float* partial;  // null for a whole job
    float factor;
    int dv;  // 0 for a row that the job does not have

    __device__ void put(int column, float x) const {
        if (column < dv && partial) {
            partial[column] = x;
        } else if (column < dv) {
            out[column] = T(x * factor);
        }
    }
    // As in a fragment, pair i belongs 8 i columns further on. It lies at sums[STRIDE * i].
    template <int PAIRS, int STRIDE, class E = T>
    __device__ __forceinline__ void put_pairs(int column, const float* sums) const {
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            float2 pair = make_float2(sums[STRIDE * i], sums[STRIDE * i + 1]);
            if (8 * i < (partial ? dv - column : 0)) {
                reinterpret_cast<float2*>(partial + column)[4 * i] = pair;
            }
            if (8 * i < (partial ? 0 : dv - column)) {
                reinterpret_cast<u32*>(out + column)[4 * i] = pack2<E>(pair.x * factor, pair.y * factor);
            }
        }
    }
};

// What a block does of one job: the rows from first_row on, and the steps from key `begin` up to key `end`. A job
// that sees no key still has one step, which is all hidden.
struct Piece {
    const Problem& p;
    const Plan& plan;
    Job job;
    Keys keys;
    int team, first_row, begin, end;

    __device__ bool has_row(int r) const {
        return first_row + r < job.rows;
    }
    __device__ const T* query(const T* q, int r) const {
        return q + job.offset_of(first_row + r, p.q, p);
    }
    __device__ int end_key(int r) const {
        return Band{job.keys, job.reach}.end_key(u32(first_row + r) / p.Hq);
    }
    // Between them, the pieces of a job check all pages of its sequence.
    __device__ float initial_sum() const {
        return keys.initial_sum(begin, end < job.keys ? end : job.length);
    }
    // m is in base 2. The threads that share the row count from 0, and the first four fill a sector with l and m.
    __device__ Result result(int r, float m, float l, int thread, T* out, float* partial) const {
        if (!has_row(r)) {
            return {};
        }
        bool is_cut = begin > 0 || end < job.keys;
        partial = is_cut ? partial + partial_of(team, begin == 0, first_row + r, plan, p) : nullptr;
        if (partial && thread < 4) {
            reinterpret_cast<float2*>(partial + plan.width - 8)[thread] = make_float2(l, m);
        }
        return {out + job.offset_of(first_row + r, p.out, p), partial, reciprocal_or_zero(l), p.dv};
    }
};

// One end of a share: a step of job n, whose gap begins at `place` on the line.
struct Cut {
    Job job;
    int n, step;
    i64 place;
};

constexpr int PLANNERS = 4;  // warps
struct Planning {
    i64 costs[PLANNERS];  // of each warp's jobs
    Cut cuts[2];
};

struct Share {
    const Problem& p;
    const Plan& plan;
    const Page* table;
    const Length* lengths;
    const Offset* q_offsets;
    Planning& shared;
    int team = blockIdx.x / plan.team_size;
    int first_row = blockIdx.x % plan.team_size * Br;

    __device__ Job job_of(u32 n) const {
#if PACKED
        PackedTile at = PackedTile::of<PACKED_TOKENS>(n, q_offsets, p.B, p.Nq);  // see common/cuda/mask.cuh
#else
        PackedTile at = {int(n / plan.jobs_per_sequence), 0, p.Nq, int(n % plan.jobs_per_sequence)};
#endif
        int first = at.tile * plan.tokens;
        int tokens = min(max(at.tokens - first, 0), plan.tokens);
        int length = u32(at.b) < p.B ? clamp(lengths[at.b * p.lengths_stride], 0, p.capacity) : 0;
        Band band = Band::of(p.mask, at.tokens - first, length);
        return {at.b, at.first + first, tokens * p.Hq, length, band.end_key(tokens - 1), band.reach};
    }
    __device__ int cost_of(const Job& job) const {
        return job.rows ? plan.gap + max(ceil_div(job.keys, Bc), 1) : 0;
    }

    // Each planning thread lays a run of jobs on the line, and looks there for the two ends of this block's share.
    // The team tells the merge which job its second end cuts, if any.
    __device__ void find(int* cut_jobs) const {
        int run = ceil_div(plan.jobs, PLANNERS * WARP_SIZE);
        int first = min(threadIdx.x * i64(run), i64(plan.jobs));
        int end = first + min(run, plan.jobs - first);
        Job job;
        i64 own = 0;
#pragma unroll 1
        for (int n = end - 1; n >= first; n--) {
            job = job_of(n);
            own += cost_of(job);
        }
        i64 place = own;
        for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
            i64 earlier = __shfl_up_sync(ALL_LANES, place, distance);
            place += lane_id() >= distance ? earlier : 0;
        }
        if (lane_id() == WARP_SIZE - 1 && warp_id() < PLANNERS) {
            shared.costs[warp_id()] = place;
        }
        if (threadIdx.x < 2) {
            shared.cuts[threadIdx.x] = {{}, plan.jobs};  // unless a job holds that end
        }
        __syncthreads();  // every warp has added up its jobs
        i64 line = 0;
        place -= own;
        for (int warp = 0; warp < PLANNERS; warp++) {
            place += warp < warp_id() ? shared.costs[warp] : 0;
            line += shared.costs[warp];
        }
        line = max(line, i64(plan.teams) * plan.least_share);
#pragma unroll 1
        for (int n = first; n < end; n++) {
            job = n == first ? job : job_of(n);
#pragma unroll 1
            for (int side = 0; side < 2; side++) {
                i64 ahead = (team + side) * line - (place - 1) * plan.teams - 1;  // in steps, times plan.teams
                if (0 <= ahead && ahead < i64(cost_of(job)) * plan.teams) {
                    shared.cuts[side] = {job, n, max(int(ahead / plan.teams) - plan.gap, 0), place};
                }
            }
            place += cost_of(job);
        }
        __syncthreads();  // both ends are known
        if (threadIdx.x == blockDim.x - 1 && first_row + blockIdx.y == 0) {
            Cut cut = shared.cuts[1];
            cut.job.first_team = (cut.place + plan.gap) * plan.teams / line;
            cut.job.last_team = (cut.place + cost_of(cut.job) - 1) * plan.teams / line;
            reinterpret_cast<Job*>(cut_jobs)[team] = cut.step > 0 ? cut.job : Job{};
        }
    }

    // Calls work(piece) for each piece of this block, in order.
    template <class Work>
    __device__ __forceinline__ void for_each(Work work) const {
        const auto& [from, to] = shared.cuts;
        for (int n = from.n; n < to.n + (to.step > 0); n++) {
            Job job = n == from.n ? from.job : job_of(n);
            int begin = n == from.n ? from.step * Bc : 0;
            int end = n == to.n ? to.step * Bc : max(job.keys, 1);
            if (first_row < job.rows) {
                work(Piece{p, plan, job, {p, table + job.b * p.table_row, job.keys}, team, first_row, begin, end});
            }
        }
    }
};
""",
    uses=[PAGES, JOBS],
)

MERGE = Kernel(
    r"""
// There is a row of blocks for each cut, with a thread for every 16 bytes of the job's output. A job with many
// cuts has threads to spare. So, as in recipe 02, several neighbouring lanes then divide its pieces between them.
extern "C" __global__ void merge(const float* partial, const int* cut_jobs, T* out, Plan plan, Problem p) {
    constexpr int COLUMNS = Vec<T>::SIZE;
    wait_for_earlier_kernels();
    let_later_kernels_start();
    Job job = reinterpret_cast<const Job*>(cut_jobs)[blockIdx.y];
    int cuts = job.last_team - job.first_team;
    int doublings = min(32 - __clz(cuts / 2), 5);  // until a lane has at most two pieces
    int lanes = 1 << doublings, lane = threadIdx.x & (lanes - 1);
    u32 turn = blockIdx.y - job.first_team;
    if (cuts == 0 || turn >= lanes) {
        return;
    }
    u32 place = (i64(turn * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x) >> doublings;
    u32 places_per_row = ceil_div(p.dv, COLUMNS);
    int row = min(place / places_per_row, job.rows - 1);  // spare threads stay for the shuffles
    int column = place % places_per_row * COLUMNS;
    float sums[COLUMNS + 1] = {};  // of O, and l
    float m = -INFINITY;
    float unused = 0.0f;  // the sum of the weights alone
#pragma unroll 2
    for (int i = 0; i < (cuts + lanes - lane) >> doublings; i++) {
        const float* from = partial + partial_of(job.first_team + lane + i * lanes, lane + i == 0, row, plan, p);
        Vec<float> O[] = {Vec<float>::load(from + column), Vec<float>::load(from + column + COLUMNS - 4)};
        float2 l_and_m = *reinterpret_cast<const float2*>(from + plan.width - 8);
        float w[1] = {l_and_m.y};
        softmax_step<1>(w, sums, m, unused);
        for (int x = 0; x <= COLUMNS; x++) {
            sums[x] += w[0] * (x < COLUMNS ? O[x / 4][x % 4] : l_and_m.x);
        }
    }
    for (int distance = 1; distance < lanes; distance *= 2) {
        float w[1] = {__shfl_xor_sync(ALL_LANES, m, distance)};
        softmax_step<1>(w, sums, m, unused);
        for (float& sum : sums) {
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        }
    }
    float factor = reciprocal_or_zero(sums[COLUMNS]);
    for (float& sum : sums) {
        sum *= factor;
    }
    if (lane == 0 && place / places_per_row < job.rows) {
        T* to = out + job.offset_of(row, p.out, p) + column;
        if (p.dv % COLUMNS == 0) {
            return Vec<T>::pack(sums).store(to);
        }
        for (int x = 0; x < COLUMNS && column + x < p.dv; x++) {
            to[x] = T(sums[x]);
        }
    }
}
""",
    uses=[decode.SOFTMAX, JOBS],
)

PLAIN = Kernel(
    r"""
// A block has Br warps, which are those of rung 1. It does not let the merge start early: all the merge's blocks
// would crowd onto the first SMs that fall idle.
extern "C" __global__ void __launch_bounds__(Br * WARP_SIZE)
plain(const T* q, const T* pool, const Page* table, const Length* lengths, const Offset* q_offsets,
      int* cut_jobs, T* out, float* partial, Plan plan, Problem p) {
    __shared__ Planning planning;
    wait_for_earlier_kernels();
    int r = uniform_warp_id();
    Share share = {p, plan, table, lengths, q_offsets, planning};
    share.find(cut_jobs);
    share.for_each([&](const Piece& piece) {
        if (piece.has_row(r)) {
            Sums sums;
            sums.l = piece.initial_sum();
            sums.attend(piece.query(q, r), pool, piece.keys, piece.begin, min(piece.end, piece.end_key(r)), p);
            Result result = piece.result(r, sums.m, sums.l, Sums::column_of(0), out, partial);
#pragma unroll
            for (int x = 0; x < PER_LANE; x++) {
                result.put(Sums::column_of(x), sums.O[x]);
            }
        }
    });
}
""",
    uses=[ONE_QUERY, SHARE],
)

# ---- Rung 3: the heads are the rows of an mma ---------------------------------------------------------------
# In rung 2 every head reads each row again, and pays five shuffles per score. As in recipe 02, make 16 queries the
# rows of an mma, and bring the keys through a ring of stages in shared memory. One tile is both K_j and V_j.
#
# But O [16, 512] would take 256 registers in each lane of a warp, and Q 144 more. So four warps split the columns.
# Each sums its quarter of every score, they add those up through shared memory, and each updates a quarter of O:
#
#      column   0                                    dv      d
#      S        | warp 0    | warp 1    | warp 2    | warp 3 |   ->  S = S_0 + S_1 + S_2 + S_3, in every warp
#      O        | warp 0 | warp 1 | warp 2 | warp 3 |

SHARED_TILE = Kernel(
    r"""
constexpr int WARPS = 4;

struct Shared {
    T stages[STAGES][TILE];
    float4 S[WARPS][2][WARP_SIZE];
    Planning planning;
};

// Starts to copy keys j to j + 15, unless the piece ends before them. Eight threads take a row, and zeros stand in
// for a row that has no page.
__device__ void start_copy(T* K_j, const T* pool, int j, const Piece& piece) {
    if (j < piece.end) {
        const T* key = piece.keys.row(pool, j + threadIdx.x / 8);
        int columns = key ? piece.p.d : 0;
        key = key ? key : pool;
#pragma unroll
        for (int c = 0; c < D / CHUNK; c += 8) {
            int chunk = c + threadIdx.x % 8;
            cp_async(chunk_at(K_j, threadIdx.x / 8, chunk), key + chunk * CHUNK, chunk * CHUNK < columns);
        }
    }
    cp_async_commit();  // even an empty group, because the waits count groups
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE)
shared_tile(const T* q, const T* pool, const Page* table, const Length* lengths, const Offset* q_offsets,
            int* cut_jobs, T* out, float* partial, Plan plan, Problem p) {
    extern __shared__ __align__(128) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    wait_for_earlier_kernels();
    int key_columns = warp_id() * (D / WARPS);  // where this warp's quarters begin
    int value_columns = warp_id() * (DV / WARPS);

    Share share = {p, plan, table, lengths, q_offsets, shared.planning};
    share.find(cut_jobs);
    share.for_each([&](const Piece& piece) {
        for (int stage = 0; stage < STAGES - 1; stage++) {
            start_copy(shared.stages[stage], pool, piece.begin + stage * Bc, piece);
        }
        u32 Q[D / WARPS / 16][4];  // laid out as in recipe 02's load_query
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const u32* pairs = reinterpret_cast<const u32*>(piece.query(q, row_of(r)));
#pragma unroll
            for (int x = 0; x < D / WARPS / 4; x += 2) {
                int column = key_columns + column_of(x);
                Q[x / 4][x % 4 + r] = piece.has_row(row_of(r)) && column < p.d ? pairs[column / 2] : 0;
            }
        }
        float O[2][DV / WARPS / 4] = {};
        float m[2] = {-INFINITY, -INFINITY};
        float l[2];
        l[0] = l[1] = piece.initial_sum();
        int end_key[2] = {piece.end_key(row_of(0)), piece.end_key(row_of(1))};

        for (u32 j = piece.begin, n = 0; j < piece.end; j += Bc, n++) {
            cp_async_wait<STAGES - 2>();
            __syncthreads();  // K_j has arrived, and all warps are done with the last step's tile and scores
            start_copy(shared.stages[(n + STAGES - 1) % STAGES], pool, j + (STAGES - 1) * Bc, piece);
            T* K_j = shared.stages[n % STAGES];

            float S[2][4] = {};
#pragma unroll
            for (int c = 0; c < D / WARPS / 16; c++) {
                u32 b[4];
                ldmatrix(b, square_at(K_j, key_columns + 16 * c));
                multiply_add(S, 0, Q[c], b[0], b[2]);
                multiply_add(S, 1, Q[c], b[1], b[3]);
            }
            for (int r = 0; r < 2; r++) {
                shared.S[warp_id()][r][lane_id()] = make_float4(S[r][0], S[r][1], S[r][2], S[r][3]);
            }
            __syncthreads();  // all four parts of the scores are written

#pragma unroll
            for (int r = 0; r < 2; r++) {
                float dots[4] = {};
                for (int warp = 0; warp < WARPS; warp++) {
                    auto part = Vec<float>::load(&shared.S[warp][r][lane_id()].x);
                    for (int x = 0; x < 4; x++) {
                        dots[x] += part[x];
                    }
                }
                for (int x = 0; x < 4; x++) {
                    S[r][x] = score(dots[x], j + column_of(x) < end_key[r], p.mask);
                }
                softmax_step<4>(S[r], O[r], m[r], l[r]);
            }
            u32 P[4] = {pack2<T>(S[0][0], S[0][1]), pack2<T>(S[1][0], S[1][1]),
                        pack2<T>(S[0][2], S[0][3]), pack2<T>(S[1][2], S[1][3])};
#pragma unroll
            for (int c = 0; c < DV / WARPS / 16; c++) {
                u32 b[4];
                ldmatrix_transposed(b, square_at(K_j, value_columns + 16 * c));
                multiply_add(O, 2 * c, P, b[0], b[1]);
                multiply_add(O, 2 * c + 1, P, b[2], b[3]);
            }
        }

#pragma unroll
        for (int r = 0; r < 2; r++) {
            int column = value_columns + column_of(0);
            Result result = piece.result(row_of(r), m[r], warp_sum<4>(l[r]), column / 2, out, partial);
            result.put_pairs<DV / WARPS / 8, 2>(column, O[r]);
        }
        __syncthreads();  // all warps are done with the stages, which the next piece fills
    });
}
""",
    uses=[decode.FRAGMENTS, SHARE],
)

# ---- Rungs 4 and 5: one warpgroup scores, and two sum the values --------------------------------------------
# Rung 4. With many heads, mma is the limit, and so is reading each tile from L2 for every 16 rows. wgmma takes 64
# rows, but then O [64, 512] is half of an SM's registers. So two warpgroups hold 256 columns each, and a third
# computes the scores and the softmax for both. With 16 heads, memory already limits rung 3, so this gains little.
#
# Shared memory holds three tiles of 64 keys and little else, so nearly all of Q stays in the scorer's registers.
# Its last 80 columns do not fit there. They lie transposed, since 80 columns would take two panels. P overwrites
# the panel of k_R, which only the scores need. No registers are left for a producer either: the scorer orders the
# first three tiles of a piece, and half 0 orders each later one as soon as a slot is free.
#
#      panel    0   1   2   3 | 4   5   6   7 | 8
#               half 0 of V   | half 1 of V   | k_R, then P
#
# Rung 5 (STAGGERED). In rung 4 all three warpgroups start their products as soon as P is ready, and the tensor
# cores idle during the next softmax. So hold P V back until the next scores are nearly done. This too gains little
# when memory is the limit.
#
#      tensor cores   | Q K_j | P V_j-1   | Q K_j+1 | P V_j       |
#      scorer         | waits | softmax j | waits   | softmax j+1 |

SPECIALISED = Kernel(
    r"""
constexpr int PANELS = D / PANEL;
constexpr int HELD = D - Q_END;  // the columns of Q that are in registers
constexpr int SCORER = 1;        // a named barrier

// Tile n uses slot n % SLOTS, and passes through these stages there. Each has a barrier for every slot.
struct Stage {
    Mbarrier slots[SLOTS];

    __device__ void await(u32 n) {
        slots[n % SLOTS].wait(n / SLOTS % 2);
    }
    __device__ void announce(u32 n) {
        slots[n % SLOTS].arrive();
    }
};

struct Shared {
    Tile<Bc> K[SLOTS];
    union {
        Tile<Q_END, Br> Q_end;
        float4 totals[Br / 2];  // m and l, after a piece's last scores
    };
    float2 alpha[SLOTS][Br / 2];  // like the totals, for each pair of rows that four lanes share
    Planning planning;
    Stage loaded, scored, weighed, summed;

    __device__ Tile<Br, PANEL>& P(u32 n) {
        return reinterpret_cast<Tile<Br, PANEL>*>(&K[n % SLOTS])[PANELS - 1];
    }
    // Waits for the tile that had the slot before tile n. A new barrier lets the first lap pass.
    __device__ Tile<Bc>& claim(u32 n) {
        summed.await(n + SLOTS);
        return K[n % SLOTS];
    }
};

// A warpgroup orders the tile from key j on, if the piece has it. A tile is made of boxes of BOX rows, as in
// recipe 23, and each warp takes every fourth box.
__device__ void order(Shared& shared, const TensorMap& map, const Piece& piece, u32 j, u32 n, u32 warp) {
    constexpr int BOXES = Bc / BOX;  // in a panel
    int pages[ceil_div(BOXES, 4)];
    for (int i = 0; i < BOXES; i += 4) {
        pages[i / 4] = clamp(piece.keys.page_of(j + (i + warp) % BOXES * BOX), -1, piece.p.pages);
    }
    T* first = shared.claim(n).panels[0] + warp * BOX * PANEL;
    Mbarrier& loaded = shared.loaded.slots[n % SLOTS];
    if (j < piece.end && elect_one()) {
        if (warp == 0) {
            loaded.arrive_expecting(sizeof(Tile<Bc>));
        }
#pragma unroll 2
        for (int i = 0; i < PANELS * BOXES; i += 4) {
            if (int panel = i / BOXES + warp / BOXES; panel < PANELS) {
                int row = (j + (i % BOXES + warp) % BOXES * BOX) % PAGE_SIZE;
                tma_stream(first + i * BOX * PANEL, map, loaded, panel * PANEL, row, 0, pages[i % BOXES / 4]);
            }
        }
    }
    __syncwarp();  // the lanes go on together, as wgmma needs
}

// Any number of heads may share a tile, which no box of TMA could describe. Eight lanes copy each row of a strip.
__device__ void start_queries(Tile<Br>& Q, const T* q, const Piece& piece, int strip) {
    i64 offset = piece.has_row(strip + lane_id()) ? piece.query(q, strip + lane_id()) - q : 0;
#pragma unroll 1
    for (int row = strip + lane_id() / 8; row < strip + STRIP; row += 4) {
        const T* query = q + __shfl_sync(ALL_LANES, offset, row - strip);
        int columns = piece.has_row(row) ? piece.p.d : 0;
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            int c = panel * PANEL + lane_id() % 8 * CHUNK;
            cp_async(Q.panels[panel] + row * PANEL + (lane_id() ^ row) % 8 * CHUNK, query + c, c < columns);
        }
    }
    cp_async_commit();
}

__device__ void score_keys(Shared& shared, const Share& share, const TensorMap& map, const T* q, int warp) {
    float scale_log2 = share.p.mask.scale * LOG2_E;
    int strip = warp * STRIP;
    u32 n = 0;
    share.for_each([&](const Piece& piece) {
        prefetch_to_l2(piece.keys.table + piece.begin / PAGE_SIZE * share.p.table_column);
        Tile<Br>& staging = shared.claim(n + 2);  // Q passes through the third slot
        start_queries(staging, q, piece, strip);
        order(shared, map, piece, piece.begin, n, warp);
        order(shared, map, piece, piece.begin + Bc, n + 1, warp);
        Softmax softmax;
        softmax.l[0] = softmax.l[1] = piece.initial_sum();
        int end_key[2] = {piece.end_key(strip + lane_id() / 4), piece.end_key(strip + lane_id() / 4 + 8)};
        cp_async_wait<0>();
        __syncwarp();  // this warp's queries have arrived
        u32 Q[D / STEP][4];
#pragma unroll
        for (int c = 0; c < D; c += STEP) {
            ldmatrix(Q[c / STEP], staging.square_at(strip, c));
            wgmma_settle(Q[c / STEP]);
            if (auto& a = Q[c / STEP]; c >= HELD) {
                stmatrix_transposed(shared.Q_end.square_at(c - HELD, strip), {a[0], a[2], a[1], a[3]});
            }
        }
        fence_for_async_units();
        named_barrier_sync(SCORER, WARPGROUP_SIZE);  // Q_end is whole, and the third slot is free
        order(shared, map, piece, piece.begin + 2 * Bc, n + 2, warp);

        for (int j = piece.begin; j < piece.end; j += Bc, n++) {
            Scores S;
            u64 K_j = wgmma_descriptor(&shared.K[n % SLOTS]);
            shared.loaded.await(n);
            wgmma_fence();
#pragma unroll
            for (int c = 0; c < D; c += STEP) {
                if (c < HELD) {
                    wgmma<T>(S, Q[c / STEP], step_at<Bc>(K_j, c), c > 0);
                } else {
                    u64 Q_c = wgmma_advance(wgmma_descriptor(&shared.Q_end), (c - HELD) * ROW_BYTES);
                    wgmma_a_along_m(T(), S, Q_c, step_at<Bc>(K_j, c));
                }
            }
            wgmma_commit();
#if STAGGERED
            shared.scored.announce(n);
#endif
            wgmma_wait<0>();
            wgmma_settle(S);
            named_barrier_sync(SCORER, WARPGROUP_SIZE);  // all four warps are done with the keys

            if (j + Bc > end_key[0]) {  // only in the last tiles
#pragma unroll
                for (int x = 0; x < Bc / 2; x++) {
                    S[x] = column_of(x) < end_key[row_of(x)] - j - lane_id() % 4 * 2 ? S[x] : -INFINITY;
                }
            }
            softmax.alpha[0] = softmax.alpha[1] = 1.0f;
            softmax.step(S, scale_log2);
            Weights P;
            round_weights(P, S);
#pragma unroll
            for (int key = 0; key < Bc; key += STEP) {
                stmatrix(shared.P(n).square_at(strip, key), P[key / STEP]);
            }
            shared.alpha[n % SLOTS][threadIdx.x / 4] = make_float2(softmax.alpha[0], softmax.alpha[1]);
            if (j + Bc >= piece.end) {
                shared.totals[threadIdx.x / 4] = {softmax.m[0] * scale_log2, softmax.m[1] * scale_log2,
                                                  warp_sum<4>(softmax.l[0]), warp_sum<4>(softmax.l[1])};
                auto& V_j = reinterpret_cast<Tile<Bc, 2 * DV>&>(shared.K[n % SLOTS]);  // TMA fetches whole boxes,
                V_j.fill_rows(clamp(piece.job.keys - j, strip, Bc), strip + STRIP);    // and 0 * NaN is NaN
            }
            fence_for_async_units();
            shared.weighed.announce(n);
        }
    });
}

__device__ void sum_values(Shared& shared, const Share& share, const TensorMap& map, T* out, float* partial,
                           int side, int warp) {
    int pair = threadIdx.x % WARPGROUP_SIZE / 4;
    u32 n = 0;
    Outputs O = {};
    share.for_each([&](const Piece& piece) {
        for (int j = piece.begin;; j += Bc, n++) {
            shared.weighed.await(n);
            float2 alpha = shared.alpha[n % SLOTS][pair];
            if (__any_sync(ALL_LANES, alpha.x != 1.0f || alpha.y != 1.0f)) {
#pragma unroll
                for (int x = 0; x < DV / 2; x++) {
                    O[x] *= row_of(x) ? alpha.y : alpha.x;
                }
            }
            u64 P = wgmma_descriptor(&shared.P(n));
            u64 V_j = wgmma_descriptor(shared.K[n % SLOTS].panels[side * DV / PANEL], Bc * ROW_BYTES);
#if STAGGERED
            if (j + Bc < piece.end) {
                shared.scored.await(n + 1);
            }
#endif
            wgmma_settle(O);
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < Bc; k += STEP) {
                wgmma<T, true>(O, step_at<Br>(P, k), wgmma_advance(V_j, k * ROW_BYTES), k > 0 || j > piece.begin);
            }
            wgmma_commit();
            wgmma_wait<0>();
            wgmma_settle(O);
            if (j + Bc >= piece.end) {
                break;
            }
            shared.summed.announce(n);
            if (side == 0) {
                order(shared, map, piece, j + SLOTS * Bc, n + SLOTS, warp);
            }
        }
        auto totals = Vec<float>::load(&shared.totals[pair].x);
        shared.summed.announce(n++);  // only now may the next piece's Q overwrite the totals
        int column = side * DV + lane_id() % 4 * 2;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int row = warp * STRIP + lane_id() / 4 + 8 * r;
            Result result = piece.result(row, totals[r], totals[2 + r], column / 2, out, partial);
            result.put_pairs<DV / 8, 4>(column, O + 2 * r);
        }
    });
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP_SIZE, 1)
specialised(const __grid_constant__ TensorMap map, const T* q, const Page* table, const Length* lengths,
            const Offset* q_offsets, int* cut_jobs, T* out, float* partial, Plan plan, Problem p) {
    extern __shared__ __align__(1024) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    if (threadIdx.x == WARPGROUP_SIZE) {  // beside the planning, whose barriers publish this
        tma_prefetch_map(map);
        for (int slot = 0; slot < SLOTS; slot++) {
            shared.loaded.slots[slot].init(1);
            shared.scored.slots[slot].init(WARPGROUP_SIZE);
            shared.weighed.slots[slot].init(WARPGROUP_SIZE);
            shared.summed.slots[slot].init(2 * WARPGROUP_SIZE);
        }
        fence_for_async_units();
    }
    Share share = {p, plan, table, lengths, q_offsets, shared.planning};
    wait_for_earlier_kernels();
    share.find(cut_jobs);

    int warp = u32(uniform_warp_id()) % 4;
    if (int group = warpgroup_id(); group == 0) {  // each group starts with 168 registers per thread
        grow_registers<184>();
        score_keys(shared, share, map, q, warp);
    } else {
        shrink_registers<160>();
        sum_values(shared, share, map, out, partial, group - 1, warp);
    }
}
""",
    uses=[hopper.SOFTMAX, SHARE],
)

# ---- The recipe's function: the launches, and the choice of a rung ------------------------------------------


class Latents(NamedTuple):
    """The arguments of every rung. q is [B, Hq, Nq, d].

    In a server's step, the sequences have different numbers of queries. Then q is [1, Hq, tokens, d], and the
    queries of sequence b are its rows from q_offsets[b] up to q_offsets[b + 1].
    """

    q: Tensor
    pages: Tensor
    block_table: Tensor
    lengths: Tensor
    dv: int
    scale: float
    q_offsets: Tensor | None = None
    token_major: bool = False  # the output lies in memory as [B, Nq, Hq, dv]

    @property
    def capacity(self) -> int:
        return self.block_table.shape[1] * self.pages.shape[1]

    @property
    def page_size(self) -> int:
        """As the kernels see it. A sequence's only page might as well be endless, which saves compiling."""
        return max(self.pages.shape[1], 1) if self.block_table.shape[1] > 1 else paging.MAX_KEYS


def prepare(a: Latents) -> tuple[Tensor, tuple[object, ...], dict[str, Any]]:
    """The output, the `Problem`, and the defines of the two snippets above."""
    batch, Hq, Nq, d = a.q.shape
    out = empty((batch, Nq, Hq, a.dv) if a.token_major else (batch, Hq, Nq, a.dv), a.q.dtype, a.q.device)
    out = out.transpose(1, 2) if a.token_major else out
    strides = [(x.stride(0) if a.q_offsets is None else 0, *x.stride()[1:3]) for x in (a.q, out)]
    layout = *strides, a.pages.stride(), a.block_table.stride(), a.lengths.stride()
    problem = layout, len(a.pages), len(a.lengths), Hq, Nq, a.capacity, d, a.dv, CAUSAL.struct(a.scale)
    return (
        out,
        problem,
        {"T": out.dtype, "Page": a.block_table.dtype, "PAGE_SIZE": a.page_size, **CAUSAL.defines()},
    )


PLAIN_KEYS = 4


def columns_per_lane(dv: int) -> int:
    return min(ceil_div(dv, 32), 16)


def naive(a: Latents) -> Tensor:
    if a.q_offsets is not None:
        raise Unsupported("takes the same number of queries from every sequence")
    (out, problem, defines), columns = prepare(a), columns_per_lane(a.dv)
    grid = math.prod(a.q.shape[:3]), ceil_div(a.dv, 32 * columns)
    arguments = a.q, a.pages, a.block_table, a.lengths, out, problem
    NAIVE(grid, 32, arguments, Length=a.lengths.dtype, PER_LANE=columns, Bc=PLAIN_KEYS, **defines)
    return out


SMALL_BLOCK = 256  # threads of the merge
TEAM = 4  # the most blocks in a team, unless one token's heads need more
GAP_STEPS = 3  # starting a job takes about as long as this many steps
LEAST_KEYS = 64  # of a share: a shorter one costs more in the merge than it saves
SPARE_TEAMS = 1 / 32  # the fraction that may stay idle, so that sequences of equal length are all cut alike


@lru_cache(maxsize=4096)
def tokens_per_job(Hq: int, Nq: int, Br: int) -> int:
    """The number that leaves the fewest blocks idle, and among those the largest."""
    most = min(max(TEAM * Br // Hq, 1), Nq)
    return min(range(most, 0, -1), key=lambda tokens: ceil_div(Nq, tokens) * ceil_div(tokens * Hq, Br))


def job_rows(a: Latents, Br: int) -> int:
    """Most sequences in a packed step have one token, so there a job has only as many as fill one block."""
    _, Hq, Nq, _ = a.q.shape
    return Hq * (tokens_per_job(Hq, Nq, Br) if a.q_offsets is None else max(Br // Hq, 1))


def attend(a: Latents, launch: Callable[..., None], Br: int, Bc: int, blocks_per_sm: int) -> Tensor:
    """launch(blocks, arguments from the table on, **defines), and then the merge."""
    (out, problem, defines), device, packed = prepare(a), a.q.device, a.q_offsets is not None
    (_, Hq, Nq, _), B, rows = a.q.shape, len(a.lengths), job_rows(a, Br)
    tokens, team_size, least = rows // Hq, ceil_div(rows, Br), GAP_STEPS + LEAST_KEYS // Bc
    jobs = Nq // tokens + B + 2 if packed else B * ceil_div(Nq, tokens)
    longest_line = jobs * (GAP_STEPS + max(ceil_div(a.capacity, Bc), 1))
    teams = max(min(blocks_per_sm * card_of(device).sm_count // team_size, longest_line // least), 1)
    if not packed and teams % jobs <= SPARE_TEAMS * teams:
        teams -= teams % jobs
    width = 8 * ceil_div(a.dv, 8) + 8  # whole sectors of 32 bytes
    plan = jobs, ceil_div(Nq, tokens), tokens, teams, team_size, GAP_STEPS, least, width
    cut_jobs = empty((teams, 8), torch.int32, device)
    partials = empty((teams, 2, rows, width), torch.float32, device) if teams > 1 else None

    defines |= {"Length": a.lengths.dtype, "Offset": torch.int32 if a.q_offsets is None else a.q_offsets.dtype}
    rest = a.block_table, a.lengths, a.q_offsets, cut_jobs, out, partials, plan, problem
    launch(teams * team_size, rest, Bc=Bc, PACKED=packed, PACKED_TOKENS=packed * tokens, **defines)
    if teams > 1:
        grid = ceil_div(rows * ceil_div(a.dv * out.element_size(), 16), SMALL_BLOCK), teams - 1
        MERGE(grid, SMALL_BLOCK, (partials, cut_jobs, out, plan, problem), early=True, T=out.dtype, CAPPED=False)
    return out


def plain(a: Latents) -> Tensor:
    columns, Br = columns_per_lane(a.dv), 4

    def launch(blocks: int, rest: tuple[object, ...], **defines: Any) -> None:
        grid = blocks, ceil_div(a.dv, 32 * columns)
        PLAIN(grid, 32 * Br, (a.q, a.pages, *rest), PER_LANE=columns, Br=Br, **defines)

    return attend(a, launch, Br, PLAIN_KEYS, decode.WARPS_PER_SM // Br)


MOST_VALUES = 512  # columns of O that the registers hold
MMA_WIDEST, MMA_STAGES, MMA_BLOCKS_PER_SM = 768, 3, 3
SCORE_BYTES = 4096 + 128  # in which the four warps add up S, and plan


def why_not_mma(a: Latents, widest: int = MMA_WIDEST) -> str | None:
    if not card_of(a.q.device).has_tensor_cores(a.q.dtype):
        return f"no tensor cores for {a.q.dtype} here"
    if a.q.shape[3] > widest or a.dv > MOST_VALUES or a.dv % 2:
        return f"needs d up to {widest}, and an even value size up to {MOST_VALUES}"
    return None if rows_aligned(a.q) and rows_aligned(a.pages) else "needs rows aligned to 16 bytes"


def shared_tile(a: Latents) -> Tensor:
    if reason := why_not_mma(a):
        raise Unsupported(reason)
    (D, DV), limit = (64 * ceil_div(size, 64) for size in (a.q.shape[3], a.dv)), card_of(a.q.device).shared_limit
    tile = decode.MMA_KEYS * D * a.q.element_size()
    stages = min(MMA_STAGES, (limit - SCORE_BYTES) // tile)
    shared = stages * tile + SCORE_BYTES

    def launch(blocks: int, rest: tuple[object, ...], **defines: Any) -> None:
        sizes = {"D": D, "DV": DV, "Br": decode.MMA_ROWS, "STAGES": stages}
        SHARED_TILE(blocks, 128, (a.q, a.pages, *rest), shared, early=True, **sizes | defines)

    return attend(a, launch, decode.MMA_ROWS, decode.MMA_KEYS, min(MMA_BLOCKS_PER_SM, limit // shared))


WGMMA_WIDEST, WGMMA_KEYS, SLOTS = 576, 64, 3
Q_END = 80  # columns of Q that the scorer has no registers for
LEAST_BOX = 8  # rows: the swizzle's period


def why_not_wgmma(a: Latents) -> str | None:
    if not is_hopper(a.q.device):
        return "needs compute capability 9.0"
    if reason := why_not_mma(a, WGMMA_WIDEST):
        return reason
    if a.page_size % LEAST_BOX or not fits_tma(a.pages):
        return f"needs distinct rows, in pages whose size is a multiple of {LEAST_BOX}"
    return "needs a positive scale, to take the maximum before scaling" if a.scale < 1e-30 else None


def specialised(a: Latents, staggered: bool) -> Tensor:
    if reason := why_not_wgmma(a):
        raise Unsupported(reason)
    box = math.gcd(a.page_size, hopper.STRIP) if a.page_size % WGMMA_KEYS else WGMMA_KEYS
    DV = hopper.PANEL * ceil_div(a.dv, 2 * hopper.PANEL)
    D = max(hopper.PANEL * ceil_div(a.q.shape[3], hopper.PANEL), 2 * DV + hopper.PANEL)  # P needs a panel after V
    shared = (SLOTS * WGMMA_KEYS * D + hopper.Br * Q_END) * a.q.element_size() + hopper.BARRIER_BYTES

    def launch(blocks: int, rest: tuple[object, ...], **defines: Any) -> None:
        arguments = TensorMap(a.pages[:, None], (1, 1, box, hopper.PANEL)), a.q, *rest
        defines |= {"D": D, "DV": DV, "Q_END": Q_END, "BOX": box, "SLOTS": SLOTS, "STAGGERED": staggered}
        SPECIALISED(blocks, 3 * hopper.WARPGROUP_SIZE, arguments, shared, early=True, LAZY=True, **defines)

    return attend(a, launch, hopper.Br, WGMMA_KEYS, blocks_per_sm=1)


def arrange(
    q: Tensor,
    pages: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    value_size: int,
    scale: float,
    token_major: bool = False,
) -> Latents:
    """Checks the arguments of kc.latent_attention. With cu_seqlens_q [B + 1], q is packed: [tokens, Hq, d]."""
    check_floats(q=q, pages=pages)
    check_tensors(q=q, block_table=block_table, lengths=lengths)
    check_indices(block_table=block_table, lengths=lengths)
    q_shape = "tokens Hq d" if cu_seqlens_q is not None else "B Hq Nq d" if q.dim() > 3 else "B Hq d"
    paged = {"pages": (pages, "pages page_size d"), "block_table": (block_table, "B max_pages")}
    size = check_shapes(q=(q, q_shape), **paged, lengths=(lengths, "B"))
    check_counts(1, value_size=value_size)
    if value_size > size["d"]:
        raise ValueError(
            f"value_size is {value_size}, but a value is the front of a row, and a row has {size['d']}"
        )
    if size["max_pages"] * size["page_size"] > paging.MAX_KEYS:
        raise ValueError(f"block_table spans more than {paging.MAX_KEYS} keys per sequence: pass fewer columns")
    rest = pages, block_table, lengths, int(value_size), check_float32("scale", scale)
    if cu_seqlens_q is None:
        return Latents(dense_rows(q if q.dim() == 4 else q[:, :, None]), *rest, token_major=token_major)
    check_offsets(q, cu_seqlens_q=cu_seqlens_q)
    if len(cu_seqlens_q) != len(lengths) + 1:
        raise ValueError(f"cu_seqlens_q must hold B + 1 = {len(lengths) + 1} offsets, not {len(cu_seqlens_q)}")
    return Latents(dense_rows(q).transpose(0, 1)[None], *rest, cu_seqlens_q.contiguous(), token_major=True)


def best_rung(a: Latents) -> Tensor:
    if a.q.numel() == 0:
        return prepare(a)[0]
    if not why_not_wgmma(a):
        return specialised(a, staggered=True)
    return plain(a) if why_not_mma(a) else shared_tile(a)


def latent_attention(q: Tensor, *paged: Any, **options: Any) -> Tensor:
    """kc.latent_attention. The arguments are those of `arrange`, and the output has the dimensions of q."""
    a = arrange(q, *paged, **options)
    out = best_rung(a)
    return out[0].transpose(0, 1) if a.q_offsets is not None else out if q.dim() == 4 else out[:, :, 0]


# ---- The recipe's functions: a model's layer, before and after attention ------------------------------------
# A checkpoint has one matrix W for the latent, with d_h rows of W_UK and then d_v rows of W_UV for each head. The
# decoder calls `absorb`, then attention, then `expand_values`. Both read W as it is stored, quantised or not:
#
#      kv   [ latent | k_R ]  --- norm | RoPE --->  [ c        | k_R ]   the token's row of the cache
#      q    [ q_C    | q_R ]  --- W_UK | RoPE --->  [ q_C W_UK | q_R ]   for each head
#      sums [ P c ]           --- W_UV          ->  [ o ]                for each head


class Projections(NamedTuple):
    """W, and the norm that comes before it."""

    W: Tensor | QuantizedWeight  # [H (d_h + d_v), d_c]. With 2 d_c columns, each weight is the sum of two.
    d_h: int
    gamma: Tensor  # fp32 [d_c]
    eps: float
    order: Tensor | None = None  # int32: column i of W multiplies element order[i], so the cache holds that there


class Tokens(NamedTuple):
    q: Tensor  # [n, H, d_h + d_R]
    kv: Tensor  # [n, d_c + d_R]. In both, rows may have gaps.
    positions: Tensor  # [n]
    rotations: Tensor  # [context, d_R / 2, 2]: cosines and sines
    interleaved: bool  # RoPE's pairs are neighbours, and not d_R / 2 apart


STORE_ROW = Kernel(r"""
// The grid's x is the token. Its first block normalises the latent. The others have a thread for each pair of
// every head's q_R, and of k_R, which counts as head H. A token whose slot is outside the cache is not stored.
extern "C" __global__ void store_row(const T* q, const T* kv, const float* gamma, const int* order, float eps,
                                     const float* rotations, const i64* positions, const i64* slots, T* absorbed,
                                     T* rows, i64 q_stride, i64 kv_stride, i64 slot_count, int context, int H,
                                     int d_h, int d_c, int d_R, bool interleaved) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    i64 t = blockIdx.x;
    kv += t * kv_stride;
    T* row = 0 <= slots[t] && slots[t] < slot_count ? rows + slots[t] * (d_c + d_R) : nullptr;
    if (blockIdx.y == 0) {
        float squares = 0.0f;
        for (int c = threadIdx.x; c < d_c; c += blockDim.x) {
            squares += kv[c] * kv[c];
        }
        float factor = rsqrtf(block_sum(squares) / d_c + eps);
        for (int c = threadIdx.x; row && c < d_c; c += blockDim.x) {
            int from = order ? order[c] : c;
            row[c] = T(kv[from] * factor * gamma[from]);
        }
        return;
    }
    int at = (blockIdx.y - 1) * blockDim.x + threadIdx.x;
    int h = at / (d_R / 2);
    int pair = at % (d_R / 2);
    if (h < H || (h == H && row)) {
        const T* x = h < H ? q + t * q_stride + h * (d_h + d_R) + d_h : kv + d_c;
        T* to = (h < H ? absorbed + (t * H + h) * (d_c + d_R) : row) + d_c + 2 * pair;
        const float* angle = rotations + i64(clamp(positions[t], 0, context - 1)) * d_R + 2 * pair;
        float first = x[interleaved ? 2 * pair : pair];
        float second = x[interleaved ? 2 * pair + 1 : pair + d_R / 2];
        to[0] = T(first * angle[0] - second * angle[1]);
        to[1] = T(second * angle[0] + first * angle[1]);
    }
}
""")

HEAD_PRODUCTS = Snippet(
    r"""
// Each head multiplies its x by its own rows of W: y = x W if the sum runs DOWN those rows, and else y = x W^T.
struct Product {
    i64 x_token, x_head, y_token, y_head;
    int tokens, H, inputs, outputs;
    int first_row, head_rows;  // head h starts at row first_row + h * head_rows
    int d_c, width, groups;    // a row of W is stored as `width` elements or words, with `groups` scales
};

// One weight, or eight that start at a multiple of 8 and share their scale.
template <int COUNT>
__device__ void load_weights(float (&weights)[COUNT], const Stored* W, const float* scales, i64 row, u32 column,
                             const Product& p) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
#if W_BITS
        constexpr int PER_WORD = PER_WORD_OF<W_BITS>;
        weights[i] = 0.0f;
        for (u32 term = 0, k = column; term < TERMS; term++, k += p.d_c) {
            float scale = scales[row * p.groups + k / GROUP];
            u32 word = W[row * p.width + k / PER_WORD + i / PER_WORD];
            int place = (COUNT == 1 ? k : i) % PER_WORD;
            weights[i] += pure_scale<W_BITS>(scale) * level<W_BITS, IS_FLOAT>(word, place, scale);
        }
#else
        weights[i] = W[row * p.width + column + i];
#endif
    }
}
""",
    uses=[book.quantized_weights.UNPACK],
)

BY_HEAD = Kernel(
    r"""
// A thread for each element of y. This takes every input.
extern "C" __global__ void by_head(const T* x, const Stored* W, const float* scales, T* y, Product p) {
    int o = global_thread_id() % p.outputs;
    int h = global_thread_id() / p.outputs % p.H;
    i64 t = global_thread_id() / p.outputs / p.H;
    if (t < p.tokens) {
        i64 top = p.first_row + h * p.head_rows;
        float sum = 0.0f;
        for (int i = 0; i < p.inputs; i++) {
            float weight[1];
            load_weights(weight, W, scales, top + (DOWN ? i : o), DOWN ? o : i, p);
            sum += x[t * p.x_token + h * p.x_head + i] * weight[0];
        }
        y[t * p.y_token + h * p.y_head + o] = T(sum);
    }
}
""",
    uses=[HEAD_PRODUCTS],
)

BY_HEAD_MMA = Kernel(
    r"""
constexpr int CHUNK = 8;  // elements in 16 bytes. One more chunk pads each row, against bank conflicts.
constexpr int ROWS = DOWN ? BK : BN, COLUMNS = DOWN ? BN : BK;  // of a slab of W, as it is stored
constexpr int PARTS = W_BITS ? 2 : 1;  // 16 bits cannot hold a quantised weight, so a second number holds the rest

struct Slabs {
    T x[BM][BK + CHUNK];
    T W[PARTS][ROWS][COLUMNS + CHUNK];
};

// A block takes BM tokens and BN outputs of one head, and each of its warps takes 16 of the tokens.
extern "C" __global__ void __launch_bounds__(2 * BM, 4)
by_head_mma(const T* x, const Stored* W, const float* scales, T* y, Product p) {
    extern __shared__ __align__(16) Slabs slabs[];
    wait_for_earlier_kernels();
    let_later_kernels_start();
    int h = blockIdx.x % p.H;
    i64 m = blockIdx.x / p.H * BM;
    int n = blockIdx.y * BN;
    float sums[BN / 8][4] = {};
    for (int k = 0; k < p.inputs; k += BK) {
        for (int at = threadIdx.x * CHUNK; at < BM * BK; at += 2 * BM * CHUNK) {
            bool valid = m + at / BK < p.tokens && k + at % BK < p.inputs;
            const T* from = x + (m + at / BK) * p.x_token + h * p.x_head + k + at % BK;
            cp_async(&slabs->x[at / BK][at % BK], valid ? from : x, valid);
        }
#pragma unroll
        for (u32 first = 0; first < ROWS * COLUMNS; first += 2 * BM * CHUNK) {
            u32 r = first / COLUMNS + threadIdx.x * CHUNK / COLUMNS, c = threadIdx.x * CHUNK % COLUMNS;
            bool valid = k + (DOWN ? r : c) < p.inputs && n + (DOWN ? c : r) < p.outputs;
            i64 row = valid ? p.first_row + h * p.head_rows + (DOWN ? k : n) + r : 0;
            u32 column = valid ? (DOWN ? n : k) + c : 0;
#if W_BITS
            float weights[CHUNK], rests[CHUNK];
            load_weights(weights, W, scales, row, column, p);
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                weights[i] = valid ? weights[i] : 0.0f;
                rests[i] = weights[i] - T(weights[i]);
            }
            Vec<T>::pack(weights).store(&slabs->W[0][r][c]);
            Vec<T>::pack(rests).store(&slabs->W[1][r][c]);
#else
            cp_async(&slabs->W[0][r][c], W + row * p.width + column, valid);
#endif
        }
        cp_async_commit();
        cp_async_wait<0>();
        __syncthreads();  // both slabs have arrived

        int row = lane_id() % 16, column = lane_id() / 16 * CHUNK;  // what this lane gives ldmatrix, in a square
        for (int i = 0; i < min(BK, p.inputs - k) && m + 16 * warp_id() < p.tokens; i += 16) {
            u32 a[4], b[4];
            ldmatrix(a, &slabs->x[16 * warp_id() + row][i + column]);
#pragma unroll
            for (int square = 0; square < PARTS * BN / 16; square++) {
                int o = square / PARTS * 16;
                if (DOWN) {
                    ldmatrix_transposed(b, &slabs->W[square % PARTS][i + row][o + column]);
                } else {
                    ldmatrix(b, &slabs->W[square % PARTS][o + row][i + column]);
                }
                mma<T>(sums[o / 8], a, b[0], b[DOWN ? 1 : 2]);
                mma<T>(sums[o / 8 + 1], a, b[DOWN ? 2 : 1], b[3]);
            }
        }
        __syncthreads();  // all warps are done with the slabs
    }
#pragma unroll
    for (int pair = 0; pair < BN / 4; pair++) {
        i64 t = m + 16 * warp_id() + lane_id() / 4 + pair % 2 * 8;
        int o = n + pair / 2 * 8 + lane_id() % 4 * 2;
        if (t < p.tokens && o < p.outputs) {
            const float* two = &sums[pair / 2][pair % 2 * 2];
            *reinterpret_cast<u32*>(y + t * p.y_token + h * p.y_head + o) = pack2<T>(two[0], two[1]);
        }
    }
}
""",
    uses=[HEAD_PRODUCTS],
)
BM, BN, BK = 64, 64, 128


def by_head(x: Tensor, w: Projections, y: Tensor, down: bool) -> None:
    """From x [n, H, inputs] to y [n, H, outputs]: by W_UK if `down`, and else by W_UV."""
    (n, H, inputs), outputs, d_c, W = x.shape, y.shape[2], len(w.gamma), w.W
    stored, scales, defines = W, None, {"W_BITS": 0}
    if isinstance(W, QuantizedWeight):
        stored, scales, defines = W.values, W.scales, book.quantized_weights.defines_of(W) | {"TERMS": W.K // d_c}
    assert isinstance(stored, Tensor)
    rows = 0 if down else w.d_h, len(stored) // H
    layout = d_c, stored.stride(0), 0 if scales is None else scales.shape[1]
    arguments = x, stored, scales, y, (x.stride()[:2], y.stride()[:2], n, H, inputs, outputs, *rows, *layout)
    options: dict[str, Any] = {"T": x.dtype, "Stored": stored.dtype, "DOWN": down, **defines}
    in_chunks = all(map(rows_aligned, (x, y, stored))) and defines.get("GROUP", 8) % 8 == 0
    if in_chunks and card_of(x.device).has_tensor_cores(x.dtype):
        slab = BK * (BN + 8) if down else BN * (BK + 8)
        shared = (BM * (BK + 8) + (1 if scales is None else 2) * slab) * x.element_size()
        grid = ceil_div(n, BM) * H, ceil_div(outputs, BN)
        BY_HEAD_MMA(grid, 2 * BM, arguments, shared, early=True, BM=BM, BN=BN, BK=BK, **options)
    else:
        BY_HEAD(ceil_div(y.numel(), SMALL_BLOCK), SMALL_BLOCK, arguments, **options)


def absorb(x: Tokens, w: Projections, slots: Tensor, rows: Tensor) -> Tensor:
    """Stores the tokens in their slots of `rows`, a contiguous [slots, d]. Gives the queries, [n, H, d]."""
    (n, H, _), d_c, d_R = x.q.shape, len(w.gamma), x.q.shape[2] - w.d_h
    q = empty((n, H, d_c + d_R), x.q.dtype, x.q.device)
    tensors = x.q, x.kv, w.gamma, w.order, w.eps, x.rotations, x.positions, slots, q, rows
    sizes = x.q.stride(0), x.kv.stride(0), len(rows), len(x.rotations), H, w.d_h, d_c, d_R, x.interleaved
    grid = n, 1 + ceil_div((H + 1) * d_R // 2, SMALL_BLOCK)
    STORE_ROW(grid, SMALL_BLOCK, (*tensors, *sizes), early=True, T=q.dtype)
    by_head(x.q[..., : w.d_h], w, q[..., :d_c], down=True)
    return q


def expand_values(sums: Tensor, w: Projections) -> Tensor:
    """From attention's output [n, H, d_c] to all heads' values, [n, H d_v]."""
    n, H, _ = sums.shape
    out = empty((n, H, w.W.shape[0] // H - w.d_h), sums.dtype, sums.device)
    by_head(sums, w, out, down=False)
    return out.flatten(1)


# ---- Study: the absorbed form equals the expanded one, in a fraction of the bytes ---------------------------


class Layer(NamedTuple):
    """One decode step of one sequence, in the symbols of [1]. RoPE has been applied to q_R and k_R."""

    q_C: Tensor  # [H, d_h]
    q_R: Tensor  # [H, d_R]
    c: Tensor  # [N, d_c]
    k_R: Tensor  # [N, d_R]
    W_UK: Tensor  # [H, d_h, d_c]
    W_UV: Tensor


def expanded(x: Layer) -> Tensor:
    """Ordinary attention on every head's own keys and values, in float64."""
    q_C, q_R, c, k_R, W_UK, W_UV = (tensor.double() for tensor in x)
    q, K = torch.cat([q_C, q_R], 1), torch.cat([c @ W_UK.mT, k_R.expand(len(q_C), -1, -1)], 2)
    return book.flash_attention.formula(q[:, None], K, c @ W_UV.mT, CAUSAL, q.shape[1] ** -0.5)[:, 0]


def absorbed(x: Layer) -> Tensor:
    """No key or value is ever formed."""
    q, rows = torch.cat([(x.q_C[:, None] @ x.W_UK)[:, 0], x.q_R], 1), torch.cat([x.c, x.k_R], 1)
    table, lengths = (torch.tensor(numbers, device=q.device) for numbers in ([[0]], [len(rows)]))
    scale = (x.q_C.shape[1] + x.q_R.shape[1]) ** -0.5
    latents = latent_attention(q[None], rows[None], table, lengths, value_size=x.c.shape[1], scale=scale)[0]
    return (x.W_UV @ latents[:, :, None])[:, :, 0]


def absorption(session: Session) -> Iterator[Finding]:
    H, N, d_h, d_R, d_c = 4, 20, 16, 8, 32
    shapes = (H, d_h), (H, d_R), (N, d_c), (N, d_R), (H, d_h, d_c), (H, d_h, d_c)
    layer = Layer(*(torch.randn(shape, device=session.device) / (6 if len(shape) == 3 else 1) for shape in shapes))
    error = compare(absorbed(layer), expanded(layer)).error

    H, d_h, d_R, d_c, layers = 128, 128, 64, 512, 61
    forms = {  # the elements cached, and the multiply-adds of a query, for one token in one layer
        "expanded, and cached so": (H * (2 * d_h + d_R), H * (2 * d_h + d_R)),
        "expanded again at every step": (d_c + d_R, H * (2 * d_h + d_R + 2 * d_h * d_c)),
        "absorbed": (d_c + d_R, H * (2 * d_c + d_R)),
    }
    yield Finding(
        "Three ways to run DeepSeek-V3's attention in 16 bits",
        ["form", "bytes per token and layer", "GB for 32,768 tokens", "FLOPs per key and layer"],
        [[name, 2 * size, 2 * size * layers * 32768 / 1e9, 2 * work] for name, (size, work) in forms.items()],
        f"These are counts. On a small layer in fp32, the absorbed and expanded forms differed by {error:.0e}.",
    )


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def inputs(
    dtype: torch.dtype,
    device: torch.device,
    B: int,
    Hq: int,
    N: int,
    Nq: int = 1,
    d: int = 576,
    dv: int = 512,
    page_size: int = 64,
    ragged: bool = False,
) -> tuple[Latents]:
    """Recipe 03's: shuffled pages, NaN in unused rows, and -1 in unused entries of the table."""
    check_counts(1, Hq=Hq, Nq=Nq, page_size=page_size)
    width = ceil_div(N, page_size)
    q = torch.randn(B, Hq, Nq, d, dtype=dtype, device=device)
    pages = torch.randn(B * width, page_size, d, dtype=dtype, device=device)
    table = torch.randperm(B * width, dtype=torch.int32, device=device).view(B, width)
    lengths = torch.tensor([N // (1 + b * b) if ragged else N for b in range(B)], device=device).int()
    unused = torch.arange(width * page_size, device=device).view(width, page_size) >= lengths[:, None, None]
    b, entry, offset = unused.nonzero().T
    pages[table[b, entry], offset] = math.nan
    return (arrange(q, pages, table.masked_fill(unused[:, :, 0], -1), lengths, value_size=dv, scale=d**-0.5),)


RIDGE = 200  # FLOPs per byte. Above about this, a case is rated by its arithmetic, and below by its bytes.


def work(a: Latents) -> Work:
    """Each valid row is read once, q is read, and the output is written. Hidden scores do not count."""
    (_, Hq, Nq, d), lengths = a.q.shape, a.lengths.tolist()
    flops = 2 * Hq * (d + a.dv) * sum(book.flash_attention.visible_scores(CAUSAL, Nq, n) for n in lengths)
    moved = (sum(lengths) * d + len(lengths) * Hq * Nq * (d + a.dv)) * a.q.element_size()
    return Work(flops, "TFLOP/s") if flops > RIDGE * moved else Work(moved, "GB/s", flops)


def gathered(a: Latents) -> tuple[Tensor, Tensor, Tensor | None]:
    """What the peers get, made before the clock starts: all heads' queries as the rows of one head, the keys in a
    contiguous copy with zeros for padding, and which of them each row sees, unless it sees all."""
    (B, Hq, Nq, _), N = a.q.shape, int(a.lengths.max())
    K = a.pages[a.block_table].flatten(1, 2)[:, :N].contiguous()
    j, i = (torch.arange(n, device=a.q.device) for n in (N, Nq))
    visible = j <= (a.lengths[:, None] - Nq + i.repeat(Hq))[:, :, None]
    if Nq > int(a.lengths.min()):
        raise Unsupported("gives NaN for a query that sees no key")
    K.masked_fill_(j[:, None] >= a.lengths[:, None, None], 0)
    return a.q.reshape(B, Hq * Nq, -1), K, None if bool(visible.all()) else visible


def two_products(Q: Tensor, K: Tensor, visible: Tensor | None, dv: int, scale: float) -> Tensor:
    S = scale * (Q @ K.mT).float()
    P = (S if visible is None else S.masked_fill(~visible, -math.inf)).softmax(-1)
    return P.to(K.dtype) @ K[..., :dv]


def torch_peer(peer: Peer) -> Peer:
    def prepare_peer(a: Latents) -> Callable[[], Tensor]:
        call = peer.prepare(*gathered(a), a.dv, a.scale)
        return lambda: call().view(*a.q.shape[:3], a.dv)

    return Peer(peer.name, prepare_peer, peer.compiled)


def sdpa_peer(backend: SDPBackend, a: Latents) -> Callable[[], Tensor]:
    Q, K, visible = gathered(a)
    bias = None if visible is None else Q.new_zeros(visible.shape).masked_fill(~visible, -math.inf)[:, None]

    def call() -> Tensor:
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(Q[:, None], K[:, None], K[:, None, :, : a.dv], bias, scale=a.scale)
        return out.reshape(*a.q.shape[:3], a.dv)

    return call


FLASH_MLA = [  # its own package, or the build that comes with vLLM
    name
    for name in ("flash_mla", "vllm.v1.attention.ops.flashmla")
    if importlib.util.find_spec(name.split(".")[0])
]


def flash_mla_peer(a: Latents) -> Callable[[], Tensor]:
    """Its plan is made before the clock starts. It gets a copy of the pool with zeros in the unused rows."""
    if (*a.pages.shape[1:], a.dv) != (64, 576, 512):
        raise Unsupported("takes only pages of 64 rows of 576, with values of 512")
    library = importlib.import_module(FLASH_MLA[0])
    plan = library.get_mla_metadata(a.lengths, a.q.shape[1] * a.q.shape[2], 1)
    q, pool, table = a.q.transpose(1, 2).contiguous(), a.pages.nan_to_num()[:, :, None], a.block_table.clamp(min=0)
    call = partial(library.flash_mla_with_kvcache, q, pool, table, a.lengths, a.dv, *plan)
    return lambda: call(softmax_scale=a.scale, causal=True)[0].transpose(1, 2)


LADDER = Ladder(
    name="latent attention",
    inputs=inputs,
    verifier=close_to(reference),
    work=work,
    rungs=[
        Rung("naive", "one warp per query", naive),
        Rung("planned", "equal shares of all the keys", plain),
        Rung("mma", "16 heads share a tile", shared_tile),
        Rung("wgmma", "a scorer, and two halves of O", partial(specialised, staggered=False)),
        Rung("staggered", "P V covers the softmax", partial(specialised, staggered=True)),
    ],
    peers=[
        *map(torch_peer, eager_and_compiled(two_products)),
        *sdpa_peers(sdpa_peer),
        *([Peer("FlashMLA", flash_mla_peer, compiled=True)] if FLASH_MLA else []),
    ],
    checks=[Case(torch.float16, B=3, Hq=5, Nq=2, N=150, ragged=True)],
    counted=[Case(torch.float16, B=1, Hq=16, N=128)],
    timed=[
        Case(torch.bfloat16, B=32, Hq=16, N=4096),
        Case(torch.bfloat16, B=16, Hq=128, Nq=2, N=4096),
        Case(torch.bfloat16, B=16, Hq=16, N=32768, ragged=True),
    ],
    full=[
        Case(torch.bfloat16, B=128, Hq=16, N=8192),
        Case(torch.bfloat16, B=128, Hq=128, N=8192),
        Case(torch.bfloat16, B=128, Hq=128, Nq=2, N=8192),
        Case(torch.bfloat16, B=128, Hq=16, N=8192, page_size=16),
        Case(torch.bfloat16, B=1, Hq=16, N=32768),
    ],
)
RECIPE = Recipe([LADDER], [Study("absorption", absorption)])

if __name__ == "__main__":
    main(RECIPE)
