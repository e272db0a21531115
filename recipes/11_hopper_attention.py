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

              symbol          variable            memory
              Q_i, K_j, V_j   shared.Q, .K, .V    shared memory, a ring of slots for each
              S_next, P_cur   S, P                the consumers' registers: S in fp32, P in 16 bits
              m, l, O_i       m, l, O             the consumers' registers

Limits    Compute capability 9.0 only.
Try       1. 
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kernel_cookbook.bench import Case, Ladder, Peer, Recipe, Rung, Unsupported, Work, close_to, main
from kernel_cookbook.cards import card_of
from kernel_cookbook.hopper import HOPPER, TensorMap, fits_tma, is_hopper
from kernel_cookbook.inputs import ceil_div
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.memory import empty

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

MAX_D = 128
PANEL = 64  # columns in a box of TMA: 128 bytes


class Attention(NamedTuple):
    """The arguments of every rung, as in recipe 01. If `lse` is given, it receives each query's log-sum-exp."""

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


# ---- What the producer and the consumers share --------------------------------------------------------------

SHARED = Snippet(
    r"""
constexpr int WGMMA_ROWS = 64;
constexpr int CONSUMERS = Br / WGMMA_ROWS;  // warpgroups
constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP_SIZE;
constexpr int ROW_BYTES = 128;
constexpr int PANEL = ROW_BYTES / sizeof(T);
constexpr int PANELS = D / PANEL;

struct Problem {
    int B, Hq, Hkv, Nq, Nk;
    int section;  // heads whose jobs are sorted together
    float scale;
    bool causal;
};

// Br queries of one head.
struct Job {
    int b, h;
    int i;      // its first query
    int keys;   // how many of the valid keys its last query sees
    int reach;  // its row r sees keys 0 to r + reach - 1 of those

    __device__ int keys_seen_by(int row) const {
        return min(row + reach, keys);
    }
};

template <int ROWS>
struct alignas(1024) Tile {
    T panels[PANELS][ROWS * PANEL];

    // The 16-byte chunk that starts at this column.
    __device__ T* chunk_at(int row, int column) {
        return panels[column / PANEL] + row * PANEL + (column % PANEL ^ row % 8 * 8);
    }
};

// The barriers of a ring, as in recipe 10. Tile number n, counted through all jobs of the block, uses slot
// n % SLOTS in lap n / SLOTS.
template <int SLOTS>
struct Ring {
    Mbarrier full[SLOTS], empty[SLOTS];

    __device__ void init() {
        for (int slot = 0; slot < SLOTS; slot++) {
            full[slot].init(1);
            empty[slot].init(4 * CONSUMERS);
        }
    }
    // Waits until the slot was emptied in the lap before, and gives the barrier that will announce tile n.
    __device__ Mbarrier& claim(u32 n) {
        empty[n % SLOTS].wait(n / SLOTS % 2 ^ 1);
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
    Tile<Br> Q[Q_SLOTS];
    Tile<Bc> K[STAGES], V[STAGES];
    T staging[4 * CONSUMERS][BOXES][16 * PANEL];
    Job jobs[Q_SLOTS];
    Ring<Q_SLOTS> Q_ring;
    Ring<STAGES> K_ring, V_ring;
    Mbarrier landed;
};

// The number of this block's job in a round. Odd rounds are dealt backwards.
__device__ u32 job_number(u32 round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

__device__ bool has_job(const Problem& p, u32 round) {
    return job_number(round) < p.B * p.Hq * ceil_div(p.Nq, Br);
}
""",
    uses=[HOPPER],
)

PRODUCER = Snippet(
    r"""
// Sets b, h and i.
__device__ void locate(Job& job, const Problem& p, u32 number) {
    u32 tiles = ceil_div(p.Nq, Br);
    u32 heads = p.B * p.Hq;
    u32 section = number / (p.section * tiles);
    u32 first = section * p.section;
    u32 width = min(p.section, heads - first);
    u32 within = number - first * tiles;
    u32 head = first + within % width;
    bool longest_first = p.section == 1 || (heads - 1 - first) / p.section % 2 == 0;
    int from_end = longest_first ? within / width : tiles - 1 - within / width;
    job.b = head / p.Hq;
    job.h = head % p.Hq;
    job.i = ceil_div(p.Nq, WGMMA_ROWS) * WGMMA_ROWS - (from_end + 1) * Br;
}

template <int ROWS>
__device__ void load_tile(Tile<ROWS>& tile, const TensorMap& map, Mbarrier& done, int b, int h, int row) {
    if (elect_one()) {
        done.arrive_expecting(sizeof(tile));
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            tma_load(tile.panels[panel], map, done, panel * PANEL, row, h, b);
        }
    }
}

__device__ void zero_rows_from(Tile<Bc>& tile, int first) {
#pragma unroll 1
    for (int row = first + lane_id() / 8; row < Bc; row += WARP_SIZE / 8) {
        for (int panel = 0; panel < PANELS; panel++) {
            Vec<T>{}.store(tile.panels[panel] + row * PANEL + lane_id() % 8 * 8);
        }
    }
    fence_for_async_units();
    __syncwarp();  // every lane's zeros are written
}

__device__ void produce(Shared& shared, const TensorMap& q, const TensorMap& k, const TensorMap& v,
                        const i64* kv_start, const i64* kv_end, const Problem& p) {
    u32 n = 0;
    int landed_parity = 0;
    for (u32 round = 0; has_job(p, round); round++) {
        Job job;
        locate(job, p, job_number(round));
        int kv_h = u32(job.h) / (u32(p.Hq) / p.Hkv);
        int start = kv_start ? clamp(kv_start[job.b], 0, p.Nk) : 0;
        int end = kv_end ? clamp(kv_end[job.b], start, p.Nk) : p.Nk;
        job.reach = p.causal ? end - start - p.Nq + 1 + job.i : end - start;
        job.keys = min(Br - 1 + job.reach, end - start);

        Mbarrier& Q_full = shared.Q_ring.claim(round);
        if (lane_id() == 0) {
            shared.jobs[round % Q_SLOTS] = job;
        }
        __syncwarp();  // the job is written before any lane arrives
        load_tile(shared.Q[round % Q_SLOTS], q, Q_full, job.b, job.h, job.i);

        for (int key = start; key < start + max(job.keys, 1); key += Bc, n++) {
            load_tile(shared.K[n % STAGES], k, shared.K_ring.claim(n), job.b, kv_h, key);
            Mbarrier& V_full = shared.V_ring.claim(n);
            bool has_padding = end < min(key + Bc, p.Nk);
            load_tile(shared.V[n % STAGES], v, has_padding ? shared.landed : V_full, job.b, kv_h, key);
            if (has_padding) {
                shared.landed.wait(landed_parity);
                landed_parity ^= 1;
                zero_rows_from(shared.V[n % STAGES], end - key);
                if (lane_id() == 0) {
                    V_full.arrive();
                }
            }
            __syncwarp();  // no lane falls a lap behind the one that gives the orders
        }
    }
}
""",
    uses=[SHARED],
)

SOFTMAX = Snippet(
    r"""
constexpr float HEADROOM = 8.0f;
constexpr float MODEST = 1024.0f;

// Which of this lane's two rows holds value x of S or O.
__device__ constexpr int row_of(int x) {
    return x / 2 % 2;
}

struct Softmax {
    float m[2] = {-INFINITY, -INFINITY};
    float l[2] = {};
    float alpha[2], shift[2];
    bool moved;

    __device__ __forceinline__ void step(float (&S)[Bc / 2], float scale_log2) {
        float tops[4] = {S[0], S[1], S[2], S[3]};
#pragma unroll
        for (int x = 4; x < Bc / 2; x++) {
            tops[x % 4] = max(tops[x % 4], S[x]);
        }
        float top[2] = {max(tops[0], tops[1]), max(tops[2], tops[3])};
        shift[0] = m[0] * scale_log2; shift[1] = m[1] * scale_log2;
        bool fits = true;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            fits &= top[r] * scale_log2 - shift[r] <= HEADROOM & fabsf(shift[r]) <= MODEST;
        }
        moved = !LAZY || __any_sync(ALL_LANES, !fits);
        if (moved) {
#pragma unroll
            for (int r = 0; r < 2; r++) {
                float m_new = max(m[r], warp_max<4>(top[r]));
                top[r] = m_new == -INFINITY ? 0.0f : m_new;
                alpha[r] = fast_exp2((m[r] - top[r]) * scale_log2);
                l[r] *= alpha[r];
                m[r] = m_new;
                shift[r] = 0.0f;
            }
#pragma unroll
            for (int x = 0; x < Bc / 2; x++) {
                S[x] -= top[row_of(x)];
            }
        }
    }

    __device__ __forceinline__ void exps(float (&S)[Bc / 2], float scale_log2) {
#pragma unroll
        for (int x = 0; x < Bc / 2; x++) {
            S[x] = fast_exp2(S[x] * scale_log2 - shift[row_of(x)]);
            l[row_of(x)] += S[x];
        }
    }

    __device__ void rescale(float (&O)[D / 2]) const {
        if (moved) {
#pragma unroll
            for (int x = 0; x < D / 2; x++) {
                O[x] *= alpha[row_of(x)];
            }
        }
    }
};
""",
    uses=[SHARED],
)

CONSUMER = Snippet(
    r"""
__device__ int uniform(int x) {
    return __shfl_sync(ALL_LANES, x, 0);
}

struct Consumer {
    Shared& shared;
    const Problem& p;
    int id;      // of the warpgroup, among the consumers
    int strip;   // the first of this warp's 16 rows
    u32 (&Q)[D / 16][4];
    float (&S)[Bc / 2];
    u32 (&P)[Bc / 16][4];
    float (&O)[D / 2];
    u32 round = 0;
    u32 n = 0;       // the number of the key tile that S is for
    Job job;
    Softmax softmax;

    __device__ void take_turn() {
        if (TURNS == 1 || TURNS == 3) {
            named_barrier_sync(1 + id, 2 * WARPGROUP_SIZE);
        }
    }

    __device__ void pass_turn(int when) {
        if (TURNS == when) {
            named_barrier_arrive(id + 1 == CONSUMERS ? 1 : id + 2, 2 * WARPGROUP_SIZE);
        }
    }

    __device__ void begin_job() {
        shared.Q_ring.await(round);
        const Job& posted = shared.jobs[round % Q_SLOTS];
        job = {uniform(posted.b), uniform(posted.h), uniform(posted.i), uniform(posted.keys), uniform(posted.reach)};
        softmax = Softmax();
        if (Q_REGS) {
#pragma unroll
            for (int c = 0; c < D; c += 16) {
                ldmatrix(Q[c / 16], shared.Q[round % Q_SLOTS].chunk_at(strip + lane_id() % 16, c + lane_id() / 16 * 8));
            }
            __syncwarp();  // every lane has read the job and its row of Q
            shared.Q_ring.release(round);
        }
    }

    // S = Q K^T
    __device__ void start_scores() {
        u64 Q_i = wgmma_advance(wgmma_descriptor(shared.Q), round % Q_SLOTS * sizeof(Tile<Br>) + id * WGMMA_ROWS * ROW_BYTES);
        u64 K_j = wgmma_advance(wgmma_descriptor(shared.K), n % STAGES * sizeof(Tile<Bc>));
        wgmma_fence();
#pragma unroll
        for (int c = 0; c < D; c += 16) {
            u64 b = wgmma_advance(K_j, c / PANEL * Bc * ROW_BYTES + c % PANEL * sizeof(T));
            if constexpr (Q_REGS) {
                wgmma<T>(S, Q[c / 16], b, c > 0);
            } else {
                wgmma<T>(S, wgmma_advance(Q_i, c / PANEL * Br * ROW_BYTES + c % PANEL * sizeof(T)), b, c > 0);
            }
        }
        wgmma_commit();
    }

    // O += P V, for the tile before S's.
    __device__ void start_values(bool accumulate) {
        u64 V_j = wgmma_advance(wgmma_descriptor(shared.V, Bc * ROW_BYTES), (n - 1) % STAGES * sizeof(Tile<Bc>));
        shared.V_ring.await(n - 1);
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < Bc; key += 16) {
            wgmma<T, true>(O, P[key / 16], wgmma_advance(V_j, key * ROW_BYTES), accumulate || key > 0);
        }
        wgmma_commit();
    }

    __device__ __forceinline__ void exponentiate(int j) {
        wgmma_settle(S);
        pass_turn(3);
        shared.K_ring.release(n);
        if (!Q_REGS && j + Bc >= job.keys) {
            __syncwarp();
            shared.Q_ring.release(round);
        }
        if (j + Bc > job.keys_seen_by(strip)) {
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
        softmax.step(S, p.scale * LOG2_E);
        if (SPLIT != 2) {
            softmax.exps(S, p.scale * LOG2_E);
            wgmma_settle(S);
        }
    }

    __device__ void finish_values() {
        if (SPLIT == 1) {
            shared.V_ring.await(n - 1);
        }
        wgmma_wait<0>();
        wgmma_settle(O);
        shared.V_ring.release(n - 1);
    }

    __device__ __forceinline__ void round_to_P() {
        if (SPLIT == 2) {
            softmax.exps(S, p.scale * LOG2_E);
        }
#pragma unroll
        for (int x = 0; x < Bc / 2; x += 2) {
            P[x / 8][x / 2 % 4] = pack2<T>(S[x], S[x + 1]);
        }
#pragma unroll
        for (auto& fragment : P) {
            wgmma_settle(fragment);
        }
        n++;
    }

    __device__ __forceinline__ void step(int j, bool accumulate) {
        shared.K_ring.await(n);
        take_turn();
        start_scores();
        start_values(accumulate);
        pass_turn(1);
        wgmma_wait<OVERLAP ? 1 : 0>();
        exponentiate(j);
        finish_values();
    }

    struct Result {
        int b, h, i;
        float inverse[2];
    };

    __device__ Result end_job(float* lse) {
        Result result{job.b, job.h, job.i + strip};
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float l = warp_sum<4>(softmax.l[r]);
            result.inverse[r] = l == 0.0f ? 0.0f : __fdividef(1.0f, l);
            int i = result.i + lane_id() / 4 + 8 * r;
            if (lse && lane_id() % 4 == 0 && 0 <= i && i < p.Nq) {
                lse[i64(job.b * p.Hq + job.h) * p.Nq + i] = softmax.m[r] * p.scale + __logf(l);
            }
        }
        return result;
    }

    __device__ void store(const Result& result, const TensorMap& out) {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            T* box = shared.staging[strip / 16][panel % BOXES];
            if (panel % BOXES == 0) {
                tma_store_wait<0>();
                __syncwarp();  // TMA has read what the boxes last held
            }
#pragma unroll
            for (int c = 0; c < PANEL; c += 16) {
                u32 blocks[4];
#pragma unroll
                for (int block = 0; block < 4; block++) {
                    int x = (panel * PANEL + c) / 2 + 2 * block;
                    blocks[block] = pack2<T>(O[x] * result.inverse[block % 2], O[x + 1] * result.inverse[block % 2]);
                }
                stmatrix(box + lane_id() % 16 * PANEL + (c + lane_id() / 16 * 8 ^ lane_id() % 8 * 8), blocks);
            }
            if (panel % BOXES == BOXES - 1) {
                fence_for_async_units();
                __syncwarp();  // the boxes are whole
                if (result.i >= 0 && elect_one()) {
                    for (int at = 0; at < BOXES; at++) {
                        tma_store(out, shared.staging[strip / 16][at], (panel + 1 - BOXES + at) * PANEL, result.i, result.h, result.b);
                    }
                    tma_store_commit();
                }
                __syncwarp();
            }
        }
    }

    __device__ __forceinline__ void run(const TensorMap& out, float* lse) {
        if (id == CONSUMERS - 1 && TURNS) {
            pass_turn(TURNS);
        }
        begin_job();
        shared.K_ring.await(n);
        take_turn();
        start_scores();
        pass_turn(1);
        wgmma_wait<0>();
        exponentiate(0);
        round_to_P();
        while (true) {
            for (int j = Bc; j < job.keys; j += Bc) {
                step(j, j > Bc);
                softmax.rescale(O);
                round_to_P();
            }
            bool accumulate = job.keys > Bc;
            Result result = end_job(lse);
            if (!has_job(p, ++round)) {
                start_values(accumulate);
                finish_values();
                store(result, out);
                break;
            }
            begin_job();
            step(0, accumulate);
            round_to_P();
            store(result, out);
        }
        if (id == 0 && TURNS) {
            named_barrier_sync(1, 2 * WARPGROUP_SIZE);
        }
        tma_store_wait<0>();
    }
};
""",
    uses=[SOFTMAX],
)

FLASH_3 = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(THREADS, 1)
flash_3(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
        const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap out, const i64* kv_start,
        const i64* kv_end, float* lse, const __grid_constant__ Problem p) {
    extern __shared__ __align__(1024) u8 bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    if (threadIdx.x == 0) {
        tma_prefetch_map(q);
        tma_prefetch_map(k);
        tma_prefetch_map(v);
        tma_prefetch_map(out);
        shared.Q_ring.init();
        shared.K_ring.init();
        shared.V_ring.init();
        shared.landed.init(1);
        fence_for_async_units();
    }
    __syncthreads();  // the barriers are set up

    if (warpgroup_id() == 0) {
        if constexpr (CONSUMERS > 1) {
            shrink_registers<CONSUMERS == 2 ? (Bc > 128 ? 24 : 40) : CONSUMERS == 3 ? 32 : 24>();
        }
        if (uniform(warp_id()) == 0) {
            produce(shared, q, k, v, kv_start, kv_end, p);
        }
    } else {
        if constexpr (CONSUMERS > 1) {
            grow_registers<CONSUMERS == 2 ? (Bc > 128 ? 240 : 232) : CONSUMERS == 3 ? 160 : 112>();
        }
        u32 Q[D / 16][4], P[Bc / 16][4];
        float S[Bc / 2], O[D / 2];
        int warp = uniform(warp_id() - 4);
        Consumer{shared, p, warp / 4, 16 * warp, Q, S, P, O}.run(out, lse);
    }
}
""",
    uses=[PRODUCER, CONSUMER],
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


def flash_3(a: Attention, turns=1, overlap=True, lazy=True, persistent=True, Br=128, Bc=128, stages=2, q_regs=False, split=True, section=None) -> Tensor:
    if reason := why_not(a):
        raise Unsupported(reason)
    (B, Hq, Nq, d), (_, Hkv, Nk, _), card = a.q.shape, a.k.shape, card_of(a.q.device)
    D = PANEL * ceil_div(d, PANEL)
    out = empty(a.q.shape, a.q.dtype, a.q.device)
    maps = [TensorMap(x, (1, 1, rows, PANEL)) for x, rows in ((a.q, Br), (a.k, Bc), (a.v, Bc), (out, 16))]
    tiles = ceil_div(Nq, Br)
    jobs = B * Hq * tiles
    for q_slots, boxes in ((2 - q_regs, D // 64), (2 - q_regs, 1), (1, D // 64), (1, 1)):
        shared = 2 * (D * (q_slots * Br + 2 * stages * Bc) + Br * boxes * PANEL) + 1024
        if shared <= card.shared_limit:
            break
    section = section or (ceil_div(B * Hq, max(1, jobs // (4 * card.sm_count))) if a.causal and not (tiles <= 8 and jobs >= 8 * card.sm_count) else 1)
    FLASH_3(
        min(jobs, card.sm_count) if persistent else jobs,
        128 + 2 * Br,
        (*maps, a.kv_start, a.kv_end, a.lse, (B, Hq, Hkv, Nq, Nk, section, a.scale, a.causal)),
        shared=shared,
        T=a.q.dtype,
        D=D,
        Br=Br,
        Bc=Bc,
        STAGES=stages,
        Q_SLOTS=q_slots,
        BOXES=boxes,
        Q_REGS=q_regs,
        TURNS=turns,
        OVERLAP=overlap,
        LAZY=lazy,
        SPLIT=split,
    )
    return out


def pays(a: Attention) -> bool:
    return why_not(a) is None


def flash_attention(a: Attention) -> Tensor:
    return flash_3(a)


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
    Hkv, Nk = Hkv or H, N if Nk is None else Nk
    if H % Hkv or not 1 <= d <= MAX_D:
        raise ValueError(f"H must be a multiple of Hkv, and d from 1 to {MAX_D}")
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


def sdpa(backend: SDPBackend, a: Attention) -> Callable[[], Tensor]:
    def call() -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                a.q, a.k, a.v, is_causal=a.causal, enable_gqa=a.q.shape[1] != a.k.shape[1]
            )

    return call


LADDER = Ladder(
    name="attention",
    inputs=inputs,
    verifier=close_to(reference),
    work=work,
    rungs=[
        Rung("producer", "wgmma, fed by TMA", partial(flash_3, turns=0, overlap=False, lazy=False, persistent=False)),
        Rung("ping-pong", "warpgroups take turns", partial(flash_3, overlap=False, lazy=False, persistent=False)),
        Rung("overlap", "softmax during P V", partial(flash_3, lazy=False, persistent=False)),
        Rung("lazy", "m moves only when it must", partial(flash_3, persistent=False)),
        Rung("persistent", "a block an SM, many jobs", flash_3),
    ],
    peers=[
        Peer("SDPA flash", partial(sdpa, SDPBackend.FLASH_ATTENTION)),
        Peer("SDPA cuDNN", partial(sdpa, SDPBackend.CUDNN_ATTENTION)),
    ],
    checks=[
        Case(torch.float16, B=1, H=1, N=200, d=40, causal=True, Nk=170),
        Case(torch.bfloat16, B=2, H=2, N=33, d=128, causal=True, Hkv=1, Nk=300, padded=True),
    ],
    counted=[Case(torch.bfloat16, B=1, H=1, N=128, d=128, Nk=512)],
    timed=[Case(torch.bfloat16, B=2, H=16, N=2048, d=d, causal=causal) for d, causal in ((64, False), (128, True))],
    full=[
        Case(torch.bfloat16, B=B, H=H, N=N, d=d, causal=causal)
        for B, H, N, d in ((4, 16, 4096, 128), (4, 32, 4096, 64), (32, 16, 512, 128))
        for causal in (False, True)
    ],
)
RECIPE = Recipe([LADDER])

if __name__ == "__main__":
    main(RECIPE)
