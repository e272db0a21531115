"""16 Megakernel: GPT-2's whole decode step in one kernel, with the weights streaming in ahead of the work.

Problem   Recipe 08's decode step, nearer to the time that it takes to read the weights.
Cost      A step is a chain of operations, or links: 5 per layer, each of which needs all the outputs of the one
          before. With a kernel per link, every link waits for the end of one grid and the start of the next, and
          memory is idle meanwhile. On a GPU, this recipe first measures where recipe 08's time goes.
Idea      Start one block on each SM, once per token, and give it a share of the rows of every matrix. The weights
          depend on nothing, so they need not follow the chain: one thread fetches them as far ahead as shared
          memory allows. A link then only passes a few thousand floats, its "mail", from all blocks to all others.

              the fetcher, a thread        the workers, many warps            the finisher, a warp
              for each few rows:           for each matrix:                   for each matrix:
                  wait for a free slot         rows: ring -> registers            wait for the workers' sums
                  start a copy into it         read x until all of it is new      add norm, bias, GELU, residual
                                               multiply, and sum over a warp      write the block's outputs

Paper     [1] Spector et al. 2025, Look Ma, No Bubbles! Designing a Low-Latency Megakernel for Llama-1B
          [2] NCCL's low-latency protocol                                         https://github.com/NVIDIA/nccl

          [1] interprets a list of instructions and signals with counters. Here the program is fixed, and the data
          is its own signal, as in [2]. The tables start with recipe 08's last two rungs, followed by our three.

              symbol   what                                    memory
              W        a block's rows of a matrix              global, a ring in shared memory, registers
              mail     the outputs of a link, in fp32          global; in practice L2
              x        a block's part of the residual stream   the finisher's registers

Borrows   From recipe 08: the engine, Span and gelu. From recipe 09: every draw but the greedy one.
          From recipe 20: slot_of.
Limits    Compute capability 9.0, for TMA. One sequence; fp32, fp16, bf16 or INT8. Width and MLP width up to 4096:
          larger models spend their time reading weights, and have little to gain. Attention has a block per head.
          The kernel needs the whole GPU to itself while it runs.
Try       1. In `Mailbox::send`, return at once if blockIdx.x is 1, and run. The others give up, and say why.
          2. Delete both `turn ^= 1`, and run with --simulate: it names the race.
          3. On an H100, set IN_FLIGHT to 2, and the weights arrive too late. With 6, they delay the mail.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from kernel_cookbook import book
from kernel_cookbook.bench import Finding, Rung, Session, Study, Unsupported, ceilings, main
from kernel_cookbook.inputs import ceil_div, power_of_two_from
from kernel_cookbook.kernel import EARLY_LAUNCH_ARCH, HOPPER, Kernel, Snippet, card_of, is_hopper, precompile
from kernel_cookbook.memory import empty
from kernel_cookbook.models import PAGE_SIZE, Config, Matrix, SequenceEngine, Weights
from kernel_cookbook.studies import GPT2, Subject, demo, gpt2_config, trials

import torch
from torch import Tensor

decode = book.gpt2_decode

MAX_WIDTH, MAX_CONTEXT = 4096, 65536
MOST_PASSES = 6  # slots of the ring that the workers take at once
MAX_SLOTS = 64  # of the ring
LEAST_SHARE = 64 * 1024  # the fewest weights that justify a block
PATIENCE = {"cuda": 1 << 22, "cpu": 1 << 12}  # reads of one value before a thread gives up: a second or two

# ---- Loading: what the kernel reads beside the matrices -----------------------------------------------------
# The loader keeps all the matrices in one piece of memory, in the order in which a step uses them. So the fetcher
# needs only one address.


def constants_and_gains(weights: Weights) -> tuple[Tensor, Tensor]:
    """fp32 [all rows of all matrices, 4], and the gamma of each norm as [2 * layers + 1, width]."""
    layers = [*(layer for block in weights.blocks for layer in decode.layers_of(block)), decode.head_of(weights)]
    gains = torch.stack([layer.norm.gamma for layer in layers if layer.norm])
    return torch.cat(list(map(constants_of, layers))), gains


def constants_of(layer: Any) -> Tensor:
    """The `Constants` of each row of one of recipe 08's layers, padded to 16 bytes."""
    columns = empty((4, layer.weight.shape[0]), torch.float32, layer.weight.device).zero_()
    scale, bias, of_gamma, _ = columns
    scale[:] = 1.0 if isinstance(layer.weight, Tensor) else layer.weight.scales[:, 0]
    if layer.norm:
        decode.matvec(decode.Layer(layer.weight, layer.bias), layer.norm.beta, bias)
        decode.matvec(decode.Layer(layer.weight), layer.norm.gamma, of_gamma)
    else:
        bias[:] = layer.bias
    return columns.T


# ---- Who does what ------------------------------------------------------------------------------------------
# As in recipe 08, a worker holds a span of 8 columns. There are enough workers for the longest row, so they cover
# several shorter rows at once. That much is a *pass*, and fills a slot of the ring. In GPT-2, with 12 warps:
#
#                     K = 768                                      K = 3072
#      row n      [ warp 0 | warp 1  | warp 2  ]        row n  [ warp 0 | warp 1 | ... | warp 11 ]
#      ...
#      row n + 3  [ warp 9 | warp 10 | warp 11 ]

SHARES = Snippet(
    r"""
constexpr int WORKERS = WARPS * WARP_SIZE;

__device__ void sync_workers() {
    named_barrier_sync(1, WORKERS);
}

__device__ void sync_workers_and_finisher() {
    named_barrier_sync(2, WORKERS + WARP_SIZE);
}

__device__ constexpr int least(int a, int b) {
    return a < b ? a : b;
}

__device__ constexpr int power_of_two_from(int n) {
    return n <= 1 ? 1 : 2 * power_of_two_from(ceil_div(n, 2));
}

// This block's and this worker's part of a matrix [N, K]. Every block has at least one row.
template <int N_, int K_, bool NORM_>
struct Share {
    static constexpr int N = N_;
    static constexpr int K = K_;
    static constexpr bool NORM = NORM_;
    static constexpr int MOST_ROWS = ceil_div(N, BLOCKS);
    static constexpr int WARPS_PER_ROW = ceil_div(K, SPAN * WARP_SIZE);
    static constexpr int ROWS_PER_PASS = WARPS / WARPS_PER_ROW;
    static constexpr int FIT = least(MOST_PASSES, WARP_SIZE / ROWS_PER_PASS);  // the finisher has a lane per row
    static constexpr int PASSES = least(FIT, ceil_div(MOST_ROWS, ROWS_PER_PASS));
    static constexpr int TILE = PASSES * ROWS_PER_PASS;  // rows that are multiplied at once

    int first = blockIdx.x * N / BLOCKS;
    int rows = (blockIdx.x + 1) * N / BLOCKS - first;
    int row_in_pass = warp_id() / WARPS_PER_ROW;
    int column = threadIdx.x % (WARPS_PER_ROW * WARP_SIZE) * SPAN;
    bool has_span = (WARPS % WARPS_PER_ROW == 0 || row_in_pass < ROWS_PER_PASS) && column < K;

    // The slots that hold the tile which starts at `row`.
    __device__ int slots(int row) const {
        return min(ceil_div(u32(rows - row), ROWS_PER_PASS), PASSES);
    }
};

using Qkv = Share<3 * WIDTH, WIDTH, true>;
using Projection = Share<WIDTH, WIDTH, false>;
using Up = Share<HIDDEN, WIDTH, true>;
using Down = Share<WIDTH, HIDDEN, false>;
using Head = Share<VOCABULARY, WIDTH, true>;
""",
    uses=[HOPPER, decode.SPANS],
)

# ---- Rung 1: one kernel, with a barrier across the grid after each link -------------------------------------
# Blocks may wait for each other only if all of them are running, which a cooperative launch promises. If one still
# fails to arrive, the others must not hang the GPU, so every wait for another block gives up after a fixed count.

WAITING = Snippet(
    r"""
// What blocks and launches tell each other, apart from the mail. All but `launches` is zero between launches.
struct State {
    u64 launches, arrivals, finished, best;
};

[[noreturn]] __device__ void give_up() {
    assert(!"the megakernel gave up waiting for another block");
    __trap();
}

// Workers and finisher call `end_link` after each link. With a barrier, a link costs four trips to L2, one after
// the other: the fence, the arrival, the last read of the counter, and then the data.
struct Grid {
    State* state;
    int links = 0;

    __device__ void end_link() {
        if constexpr (GRID_BARRIERS) {
            links++;
            if (threadIdx.x >= WORKERS) {
                __syncwarp();  // the block's outputs are on their way
                if (lane_id() == 0) {
                    __threadfence();
                    atomicAdd(&state->arrivals, 1);
                    for (int laps = 0; *static_cast<volatile u64*>(&state->arrivals) < links * BLOCKS; laps++) {
                        if (laps == PATIENCE) {
                            give_up();
                        }
                    }
                    __threadfence();
                }
                __syncwarp();  // lane 0 has seen the last arrival
            }
            sync_workers_and_finisher();  // all blocks have arrived
        }
    }
};
""",
    uses=[SHARES],
)

# ---- Rung 2: mail instead of barriers -----------------------------------------------------------------------
# A barrier only says that the data is there, and the data can say so itself. Each float gives its lowest bit to a
# tag that flips whenever the mailbox is reused. A reader reads until all its words have the new tag: one trip to
# L2 for the writer and one for the reader, and no fence, as nothing else has to be seen in order.
#
# One bit is enough, because no writer can get two rounds ahead of a reader: its next write to this mailbox
# depends, through the links in between, on what every reader makes of this one.

MAIL = Snippet(
    r"""
// These two go to L2, which all SMs share, and the compiler may neither drop nor merge them.
__device__ void store_relaxed(u32* to, u32 word) {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

__device__ void load_four_relaxed(u32* word, const u32* from) {
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                 : "l"(from)
                 : "memory");
}

// N floats. The first halves of all spans lie together, then the second, so that a warp's loads have no gaps:
//
//      words    [ 0 1 2 3 | 8 9 10 11 | ...    4 5 6 7 | 12 13 14 15 | ... ]
template <int N>
struct Mailbox {
    u32* words;
    u32 round;  // counts from 1 over all launches; the words start as zeros

    __device__ void send(u32 n, float value) const {
        u32* to = words + (n % SPAN / 4 * (N / 2) + n / SPAN * 4 + n % 4);
        store_relaxed(to, __float_as_uint(value) & ~1 | round & 1);
    }

    // The span at `column` of each of the mailbox's PARTS equal parts. A whole warp calls it.
    template <int PARTS>
    __device__ void receive(Span<float> (&spans)[PARTS], int column) const {
#pragma unroll 1
        for (int laps = 0; laps < PATIENCE; laps++) {
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                const u32* from = words + column / 2 + part * N / PARTS / 2;
                load_four_relaxed(spans[part].word, from);
                load_four_relaxed(spans[part].word + 4, from + N / 2);
            }
            u32 stale = 0;
            for (auto& span : spans) {
                for (u32& word : span.word) {
                    // stale |= word ^ round. Written so, the compiler would test the words one by one.
                    asm("lop3.b32 %0, %0, %1, %2, 0xf6;" : "+r"(stale) : "r"(word), "r"(round));
                    word &= ~1;
                }
            }
            if (__all_sync(ALL_LANES, stale % 2 == 0)) {
                return;
            }
        }
        give_up();
    }
};

// The mailboxes of one layer. Its output is the next layer's `input`, so that one is used once more per launch.
struct Mail {
    Mailbox<WIDTH> input;
    Mailbox<3 * WIDTH> qkv;
    Mailbox<WIDTH> attended, halfway;
    Mailbox<HIDDEN> hidden;

    __device__ Mail(u32* words, u32 launches, int layers, int layer) {
        u32 round = launches * layers + layer + 1;
        input = {words, round + launches};
        qkv = {words + WIDTH, round};
        attended = {words + 4 * WIDTH, round};
        halfway = {words + 5 * WIDTH, round};
        hidden = {words + 6 * WIDTH, round};
    }
};
""",
    uses=[WAITING],
)

# ---- Rung 3: the weights stream far ahead -------------------------------------------------------------------
# So far the ring held one link's weights, and memory was idle while the workers waited for mail. With all of
# shared memory as the ring, it holds more than a layer of GPT-2, and the copies never stop:
#
#      memory    [qkv 1][p 1][up 1  ][down 1][qkv 2][p 2][up 2  ][down 2][qkv 3] ...
#      workers   .qkv 0..attend 0..p 0..up 0..down 0..qkv 1..attend 1..p 1..up 1 ...       . waiting for mail
#
# The fetcher keeps only enough bytes on their way to cover memory's latency. More would just stand in the queues
# of L2, with the mail behind them.

RING = Snippet(
    r"""
struct Ring {
    W slots[SLOTS][WORKERS * SPAN];
    Mbarrier full[SLOTS], empty[SLOTS];
};

struct Cursor {
    int slot, parity;  // the parity flips with each lap of the ring

    __device__ Cursor plus(int count) const {
        return slot + count < SLOTS ? Cursor{slot + count, parity} : Cursor{slot + count - SLOTS, parity ^ 1};
    }
};

constexpr int IN_FLIGHT = 3;       // slots
constexpr int HEAD_IN_FLIGHT = 6;  // once a whole ring of one matrix is fetched, no mail is left to hold up

struct Fetcher {
    Ring& ring;
    const W* matrix;
    Cursor next = {0, 0};

    template <class S>
    __device__ void fetch(S share) {
#pragma unroll 1
        for (int row = 0; row < share.rows; row += S::ROWS_PER_PASS) {
            int in_flight = row < SLOTS * S::ROWS_PER_PASS ? IN_FLIGHT : HEAD_IN_FLIGHT;
            Cursor oldest = next.plus(SLOTS - in_flight);  // that many slots back, and a lap ahead
            ring.full[oldest.slot].wait(oldest.parity ^ 1);  // in the first lap, this returns at once
            ring.empty[next.slot].wait(next.parity ^ 1);
            const W* from = matrix + i64(share.first + row) * S::K;
            int bytes = min(S::ROWS_PER_PASS, share.rows - row) * S::K * sizeof(W);
            ring.full[next.slot].arrive_expecting(bytes);
            tma_stream(ring.slots[next.slot], from, bytes, ring.full[next.slot]);
            next = next.plus(1);
        }
        matrix += i64(S::N) * S::K;
    }
};
""",
    uses=[SHARES],
)

# ---- The links ----------------------------------------------------------------------------------------------
# Whatever a worker does between receiving and sending delays the whole GPU, so all possible work comes earlier.
# The weights are already floats in registers. LayerNorm does not come first, with two sums of its own, but last:
#
#      W norm(x) + b = (W (gamma * x) - mean * W gamma) / deviation + W beta + b
#
# W gamma and W beta are known from loading, and the sums of x and x^2 are added up like two more rows.

WORKER = Snippet(
    r"""
struct Scratch {
    uint4 input[2][WIDTH / SPAN];  // in halves of spans, as in a Mailbox
    float partial[2][WARPS][power_of_two_from(MOST_PASSES + 2)];  // two, since the last may still be in use
    alignas(16) float m[WARPS];    // attention's state for each warp's keys
    alignas(16) float l[WARPS];
    alignas(16) float O[WARPS][D];
    int table[ceil_div(CONTEXT, PAGE_SIZE)];  // the sequence's pages: from L2, a lookup would delay the keys
};

struct Worker {
    Ring& ring;
    Scratch& scratch;
    const float* gamma;  // of the next norm
    Cursor next = {0, 0};
    int turn = 0;

    // This worker's spans of the tile that starts at `row`. Each wait ends in a vote: see uniform_warp_id.
    template <class S>
    __device__ void take(float (&w)[S::PASSES][SPAN], S share, int row) {
        Cursor mine = next.plus(min(lane_id(), share.slots(row) - 1));  // a lane for each slot
        while (!__all_sync(ALL_LANES, ring.full[mine.slot].has_ended(mine.parity))) {
        }
        __syncwarp();  // what one lane has seen arrive, all may read
        Span<W> spans[S::PASSES];
#pragma unroll
        for (int pass = 0; pass < S::PASSES; pass++) {
            const W* from = ring.slots[next.plus(pass).slot] + share.row_in_pass * S::K + share.column;
            bool exists = share.has_span && row + pass * S::ROWS_PER_PASS + share.row_in_pass < share.rows;
            spans[pass] = exists ? Span<W>::load(from) : Span<W>{};
        }
#pragma unroll
        for (int pass = 0; pass < S::PASSES; pass++) {
            for (int i = 0; i < SPAN; i++) {
                w[pass][i] = spans[pass][i];
            }
            wgmma_settle(w[pass]);  // no instruction: it makes the compiler convert now, not at their use
        }
        next = next.plus(share.slots(row));
    }

    // This worker's span of the input. All blocks read the same few lines of L2, so only one row of workers does.
    // Subtracting the first value from all leaves the norm unchanged, and keeps a large mean out of the variance.
    template <class S>
    __device__ void receive(float (&x)[SPAN], S share, Mailbox<S::K> mail) {
        Span<float> span[1];
        int column = share.has_span ? share.column : 0;
        bool reads = S::WARPS_PER_ROW == WARPS || uniform_warp_id() < S::WARPS_PER_ROW;
        if (reads) {
            mail.receive(span, column);
        }
        float first = 0.0f;
        if constexpr (S::NORM || S::WARPS_PER_ROW < WARPS) {
            uint4* halves = reinterpret_cast<uint4*>(span[0].word);
            if (reads && share.has_span) {
                scratch.input[0][column / SPAN] = halves[0];
                scratch.input[1][column / SPAN] = halves[1];
            }
            sync_workers();  // the whole input is there
            halves[0] = scratch.input[0][column / SPAN];
            halves[1] = scratch.input[1][column / SPAN];
            first = S::NORM ? __uint_as_float(scratch.input[0][0].x) : 0.0f;
        }
        for (int i = 0; i < SPAN; i++) {
            x[i] = share.has_span ? span[0][i] - first : 0.0f;
        }
    }

    // Multiplies the block's rows of the next matrix by the mail, and leaves each warp's sums for the finisher.
    template <class S>
    __device__ void multiply(S share, Mailbox<S::K> mail) {
        auto gain = S::NORM && share.has_span ? Span<float>::load(gamma + share.column) : Span<float>{};
        gamma += S::NORM * WIDTH;
        float x[SPAN];
        float total = 0.0f;
        float squares = 0.0f;
        int row = 0;
#pragma unroll 1
        do {
            float w[S::PASSES][SPAN];
            take(w, share, row);
            if (row == 0) {
                receive(x, share, mail);
                for (int i = 0; S::NORM && i < SPAN; i++) {
                    total += x[i];
                    squares += x[i] * x[i];
                    x[i] *= gain[i];
                }
            }
            float sum[power_of_two_from(S::PASSES + 2 * S::NORM)] = {};
#pragma unroll
            for (int pass = 0; pass < S::PASSES; pass++) {
                for (int i = 0; i < SPAN; i++) {
                    sum[pass] += w[pass][i] * x[i];
                }
            }
            if constexpr (S::NORM) {
                sum[S::PASSES] = total;
                sum[S::PASSES + 1] = squares;
            }
            float of_warp = warp_sum_rows(sum);
            if (lane_id() < S::PASSES + 2 * S::NORM) {
                scratch.partial[turn][warp_id()][lane_id()] = of_warp;
            }
            turn ^= 1;
            sync_workers_and_finisher();  // every warp's sums are there, and every warp is done with the slots
            row += S::TILE;
        } while (S::MOST_ROWS > S::TILE && row < share.rows);
    }
};
""",
    uses=[MAIL, RING],
)

FINISHER = Snippet(
    r"""
struct alignas(16) Constants {
    float scale;     // of a row of INT8
    float bias;      // b, and W beta where there is a norm
    float of_gamma;  // W gamma
};

struct Finisher {
    Ring& ring;
    Scratch& scratch;
    const Constants* constants;  // of the next matrix
    float eps;
    Cursor next = {0, 0};
    int turn = 0;

    // The other half of Worker::multiply. Lane l calls then(n, output n) for the block's rows l, l + 32, ...
    template <class S, class Then>
    __device__ void finish(S share, Then then) {
        int row = 0;
#pragma unroll 1
        do {
            u32 mine = u32(lane_id() - row) % WARP_SIZE;  // which row of the tile is this lane's
            bool has_row = mine < min(S::TILE, share.rows - row);
            u32 n = share.first + row + (has_row ? mine : 0);
            Constants of_row = constants[n];
            auto* partial = scratch.partial[turn] + mine % S::ROWS_PER_PASS * S::WARPS_PER_ROW;
            turn ^= 1;
            auto whole = [&](int which) {
                float result = partial[0][which];
                for (int warp = 1; warp < S::WARPS_PER_ROW; warp++) {
                    result += partial[warp][which];
                }
                return result;
            };
            sync_workers_and_finisher();  // every warp's sums are there, and every warp is done with the slots

            if (has_row) {
                float y = whole(mine / S::ROWS_PER_PASS) * of_row.scale;
                if constexpr (S::NORM) {
                    float mean = whole(S::PASSES) * (1.0f / S::K);
                    float variance = max(whole(S::PASSES + 1) * (1.0f / S::K) - mean * mean, 0.0f);
                    y = (y - mean * of_row.of_gamma) * rsqrtf(variance + eps);
                }
                then(n, y + of_row.bias);
            }
            if (lane_id() < share.slots(row)) {
                ring.empty[next.plus(lane_id()).slot].arrive();
            }
            next = next.plus(share.slots(row));
            row += S::TILE;
            __syncwarp();  // lanes with and without a row go on together
        } while (S::MOST_ROWS > S::TILE && row < share.rows);
        constants += S::N;
    }
};
""",
    uses=[WORKER],
)

# Attention is the one link with no weights. Only a block per head works; the others go on to wait for its result.

ATTENTION = Snippet(
    r"""
// Recipe 08's attention, for head blockIdx.x. The cached keys and values are asked for before the query comes.
// The new token's come by mail with it, and start the online softmax.
constexpr int LANES = power_of_two_from(D / SPAN);  // that share a key
constexpr int KEYS_PER_PASS = WARP_SIZE / LANES;
constexpr int KEY_PASSES = 4;
constexpr int KEYS_PER_WARP = KEY_PASSES * KEYS_PER_PASS;

// One layer's part of a pool of pages: the keys of all slots, and then their values.
struct Cache {
    T* keys;
    i64 part;  // elements in either
};

// Sums each value over the lanes that differ in the bits from LOW up to HIGH. A step's shuffles run side by side.
template <int LOW, int HIGH, int N>
__device__ void sum_each(float (&values)[N]) {
#pragma unroll
    for (int distance = LOW; distance < HIGH; distance *= 2) {
        for (float& value : values) {
            value += __shfl_xor_sync(ALL_LANES, value, distance);
        }
    }
}

__device__ void attend(Worker& worker, Cache cache, int position, float scale, Mailbox<3 * WIDTH> mail) {
    bool has_span = lane_id() % LANES * SPAN < D;
    int column = has_span ? lane_id() % LANES * SPAN : 0;
    const T* keys = cache.keys + blockIdx.x * D + column;
    const T* values = keys + cache.part;
    scale *= has_span ? LOG2_E : 0.0f;

    Span<float> fresh[3] = {};  // q, k and v
    auto& [q, new_key, new_value] = fresh;
    float m = -INFINITY;
    float O[SPAN + 1] = {};  // and l, as if each value ended in a 1
    int first = uniform_warp_id() * KEYS_PER_WARP;
#pragma unroll 1
    for (bool starts = true; first < max(position, 1); first += WARPS * KEYS_PER_WARP, starts = false) {
        int key = first + lane_id() / LANES;
        Span<T> k[KEY_PASSES], v[KEY_PASSES];
        int slot = 0;
#pragma unroll
        for (int pass = 0; pass < KEY_PASSES; pass++) {
            bool exists = key + pass * KEYS_PER_PASS < position;
            if (pass * KEYS_PER_PASS % PAGE_SIZE == 0) {  // the other passes stay in the page of the one before
                slot = slot_of(worker.scratch.table, min(key + pass * KEYS_PER_PASS, position));
            }
            i64 at = i64(slot) * WIDTH + pass * KEYS_PER_PASS % PAGE_SIZE * WIDTH;
            k[pass] = exists ? Span<T>::load(keys + at) : Span<T>{};
            v[pass] = exists ? Span<T>::load(values + at) : Span<T>{};
        }
        if (starts) {
            mail.receive(fresh, blockIdx.x * D + column);
        }

        float S[KEY_PASSES + 1] = {};  // the last is the new token's, and counts in one group of lanes only
        for (int i = 0; i < SPAN; i++) {
            for (int pass = 0; pass < KEY_PASSES; pass++) {
                S[pass] += q[i] * k[pass][i];
            }
            S[KEY_PASSES] += q[i] * new_key[i];
        }
        for (float& score : S) {
            score *= scale;
        }
        sum_each<1, LANES>(S);
        float m_new = m;
        for (int pass = 0; pass <= KEY_PASSES; pass++) {
            bool counts = pass < KEY_PASSES ? key + pass * KEYS_PER_PASS < position : key == 0;
            S[pass] = counts ? S[pass] : -INFINITY;
            m_new = max(m_new, S[pass]);
        }
        for (int distance = LANES; distance < WARP_SIZE; distance *= 2) {
            m_new = max(m_new, __shfl_xor_sync(ALL_LANES, m_new, distance));
        }
        float alpha = fast_exp2(m - m_new);
        m = m_new;
        for (int i = 0; i <= SPAN; i++) {
            O[i] = alpha * O[i] + fast_exp2(S[KEY_PASSES] - m) * (i < SPAN ? new_value[i] : 1.0f);
            for (int pass = 0; pass < KEY_PASSES; pass++) {
                O[i] += fast_exp2(S[pass] - m) * (i < SPAN ? v[pass][i] : 1.0f);
            }
        }
    }

    sum_each<LANES, WARP_SIZE>(O);
    if (lane_id() * SPAN < D) {
        for (int i = 0; i < SPAN; i++) {
            worker.scratch.O[warp_id()][column + i] = O[i];
        }
    }
    if (lane_id() == 0) {
        worker.scratch.m[warp_id()] = m;
        worker.scratch.l[warp_id()] = O[SPAN];
    }
    sync_workers_and_finisher();  // every warp's m, l and O are there
}

// The finisher's half: it merges the warps.
__device__ void merge(const Scratch& scratch, Mailbox<WIDTH> out) {
    sync_workers_and_finisher();  // every warp's m, l and O are there
    float m = -INFINITY;
    for (float m_warp : scratch.m) {
        m = max(m, m_warp);
    }
    float total = 0.0f;
    float weighted[ceil_div(D, WARP_SIZE)] = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
        float weight = fast_exp2(scratch.m[warp] - m);
        total += weight * scratch.l[warp];
        for (int c = 0; c < D; c += WARP_SIZE) {
            weighted[c / WARP_SIZE] += weight * scratch.O[warp][(c + lane_id()) % D];
        }
    }
#pragma unroll
    for (int c = 0; c < D; c += WARP_SIZE) {
        if (c + lane_id() < D) {
            out.send(blockIdx.x * D + c + lane_id(), __fdividef(weighted[c / WARP_SIZE], total));
        }
    }
}
""",
    uses=[FINISHER, book.rope_and_gates.PAGES],
)

# ---- The kernel: three programs that walk through the same links --------------------------------------------

STEP = Kernel(
    r"""
// Orders tokens as recipe 09 does: by logit, then the lower id first. The low half of the highest rank, inverted,
// is the winner. That is -1, a failed draw, if any logit is NaN or +inf, or if all are -inf.
__device__ u64 rank_of(u32 id, float logit) {
    u32 bits = __float_as_uint(logit + 0.0f);  // -0 becomes 0
    u32 ordered = bits >> 31 ? ~bits : bits | 0x80000000;
    u64 rank = logit > -INFINITY ? u64(ordered) << 32 | ~id : 0;
    return logit < INFINITY ? rank : u64(0xffffffff) << 32;
}

struct Settings {
    int layers, slots;
    float eps, scale;  // of the norms, and of attention
    bool scale_by_layer, greedy;
};

extern "C" __global__ void __launch_bounds__(WORKERS + 2 * WARP_SIZE, 1)
step(const W* weights, const void* constants, const float* gains, const T* tokens, const float* positions,
     T* pool, const int* table, i64* history, u32* mail, void* state, i64* token, i64* position, i64* ids,
     float* logits, Settings s) {
    extern __shared__ __align__(128) u8 shared[];
    // The shuffle keeps the address in a register. Otherwise it is made afresh, and slowly, for each use.
    Ring& ring = *static_cast<Ring*>(__cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(shared), 0)));
    Scratch& scratch = *reinterpret_cast<Scratch*>(&ring + 1);
    Grid grid{static_cast<State*>(state)};
    for (int slot = threadIdx.x; slot < SLOTS; slot += blockDim.x) {
        ring.full[slot].init(1);
        ring.empty[slot].init(1);
    }
    fence_for_async_units();
    __syncthreads();  // the ring's barriers are ready
    u32 launches = grid.state->launches;
    int at = *position;
    bool has_head = blockIdx.x < WIDTH / D;
    Cache cache = {pool, i64(s.slots) * WIDTH};

    if (uniform_warp_id() < WARPS) {
        Worker worker{ring, scratch, gains};
        for (int page = threadIdx.x; has_head && page < ceil_div(CONTEXT, PAGE_SIZE); page += WORKERS) {
            scratch.table[page] = table[page];  // the first link has a barrier, before attention reads this
        }
        at = __shfl_sync(ALL_LANES, at, 0);
        grid.end_link();
#pragma unroll 1
        for (int layer = 0; layer < s.layers; layer++, cache.keys += 2 * cache.part) {
            Mail in(mail, launches, s.layers, layer);
            worker.multiply(Qkv(), in.input);
            grid.end_link();
            if (has_head) {
                attend(worker, cache, at, s.scale_by_layer ? __fdividef(s.scale, layer + 1) : s.scale, in.qkv);
            }
            grid.end_link();
            worker.multiply(Projection(), in.attended);
            grid.end_link();
            worker.multiply(Up(), in.halfway);
            grid.end_link();
            worker.multiply(Down(), in.hidden);
            grid.end_link();
        }
        worker.multiply(Head(), Mail(mail, launches, s.layers, s.layers).input);

    } else if (uniform_warp_id() == WARPS) {
        Finisher finisher{ring, scratch, static_cast<const Constants*>(constants), s.eps};
        float x = 0.0f;  // this lane's value of the residual stream
        auto add_to_x = [&](float y) { return x += y; };
        if (lane_id() < Down().rows) {
            int n = Down().first + lane_id();
            x = tokens[max(*token, i64(0)) * WIDTH + n] + positions[at * WIDTH + n];
            Mail(mail, launches, s.layers, 0).input.send(n, x);
        }
        int next_at = min(at + 1, CONTEXT - 1);
        int next_slot = slot_of(table, next_at);
        cache.keys += i64(slot_of(table, at)) * WIDTH;
        grid.end_link();
#pragma unroll 1
        for (int layer = 0; layer < s.layers; layer++, cache.keys += 2 * cache.part) {
            Mail out(mail, launches, s.layers, layer);
            auto next = Mail(mail, launches, s.layers, layer + 1).input;
            finisher.finish(Qkv(), [&](u32 n, float y) {
                out.qkv.send(n, y);
                if (n >= WIDTH) {  // for later launches: all heads' keys, then their values
                    cache.keys[(n < 2 * WIDTH ? 0 : cache.part) + n % WIDTH] = T(y);
                }
            });
            grid.end_link();
            if (has_head) {
                merge(scratch, out.attended);
            }
            grid.end_link();
            finisher.finish(Projection(), [&](u32 n, float y) { out.halfway.send(n, add_to_x(y)); });
            grid.end_link();
            finisher.finish(Up(), [&](u32 n, float y) { out.hidden.send(n, gelu(y)); });
            grid.end_link();
            finisher.finish(Down(), [&](u32 n, float y) { next.send(n, add_to_x(y)); });
            grid.end_link();
        }
        u64 best = 0;
        finisher.finish(Head(), [&](u32 n, float y) {
            logits[n] = y;
            best = max(best, rank_of(n, y));
        });
        best = warp_max(best);
        if (lane_id() == 0) {  // the last block to get here ends the step
            atomicMax(&grid.state->best, best);
            __threadfence();
            if (atomicAdd(&grid.state->finished, 1) == BLOCKS - 1) {
                __threadfence();
                int winner = ~atomicExch(&grid.state->best, 0);
                *grid.state = {launches + 1};
                if (s.greedy) {
                    *position = next_at;
                    *token = ids[next_at] = winner;
                    if (next_slot >= 0) {
                        history[next_slot] = winner;
                    }
                }
            }
        }

    } else if (elect_one()) {
        Fetcher fetcher{ring, weights};
        for (int layer = 0; layer < s.layers; layer++) {
            fetcher.fetch(Qkv());
            fetcher.fetch(Projection());
            fetcher.fetch(Up());
            fetcher.fetch(Down());
        }
        fetcher.fetch(Head());
    }
}
""",
    uses=[ATTENTION, decode.ACTIVATION],
)


# ---- The engine ---------------------------------------------------------------------------------------------


def why_not(weights: Weights) -> str | None:
    config, device = weights.config, weights.device
    if not is_hopper(device):
        return "the megakernel needs compute capability 9.0"
    if weights.precision.bits == 4:
        return "the megakernel does not read INT4"
    if max(config.width, config.hidden) > MAX_WIDTH:
        return f"the megakernel takes widths up to {MAX_WIDTH}"
    if config.context > MAX_CONTEXT or config.vocabulary * card_of(device).sm_count >= 2**31:
        return "the context is too long for the megakernel's table, or the vocabulary for its 32-bit indices"
    if any(size * element_of(weights).itemsize % 16 for size in (config.width, config.hidden)):
        return "the megakernel needs rows of a multiple of 16 bytes"
    if fewest_blocks(config) > min(card_of(device).sm_count, config.hidden, config.vocabulary):
        return "the megakernel needs a block per head and per 32 columns, and a row of each matrix per block"
    return decode.why_not(weights)


def element_of(weights: Weights) -> torch.dtype:
    return torch.uint8 if weights.precision.bits else weights.precision.activations


def fewest_blocks(config: Config) -> int:
    """Each head needs a block, and each value of the residual stream needs a lane of a finisher."""
    return max(config.heads, ceil_div(config.width, 32))


def block_count(config: Config, device: torch.device) -> int:
    """One on each SM, unless the model is too small to give them all some work."""
    wanted = max(config.parameters // LEAST_SHARE, fewest_blocks(config))
    return min(wanted, card_of(device).sm_count, config.width, config.hidden, config.vocabulary)


class Engine(decode.Engine):
    """Recipe 08's engine with another step."""

    def __init__(self, weights: Weights, grid_barriers: bool = False, far_ahead: bool = True) -> None:
        if reason := why_not(weights):
            raise Unsupported(reason)
        super().__init__(weights, graphs=weights.device.type == "cuda")
        config, W = weights.config, element_of(weights)
        assert weights.memory is not None
        self._stream = weights.memory.view(W), *constants_and_gains(weights)
        self._mail = empty((6 * config.width + config.hidden,), torch.int32, self.device).zero_()
        self._state = empty((4,), torch.int64, self.device).zero_()

        warps = decode.row_threads(max(config.width, config.hidden)) // 32
        slot_bytes = 32 * warps * decode.SPAN * W.itemsize + 16  # with its two barriers
        floats_per_warp = 2 * power_of_two_from(MOST_PASSES + 2) + 2 + config.head_size  # partial, m, l and O
        pages = ceil_div(config.context, PAGE_SIZE)
        scratch_bytes = 4 * (config.width + warps * floats_per_warp + pages) + 48  # a `Scratch`, with its padding
        room = (card_of(self.device).shared_limit - scratch_bytes) // slot_bytes
        slots = min(room, MAX_SLOTS) if far_ahead else MOST_PASSES
        self._shared = slots * slot_bytes + scratch_bytes
        self._defines: dict[str, Any] = {
            "W": W,
            "T": self.cache.dtype,
            "WIDTH": config.width,
            "HIDDEN": config.hidden,
            "D": config.head_size,
            "VOCABULARY": config.vocabulary,
            "CONTEXT": config.context,
            "PAGE_SIZE": PAGE_SIZE,
            "BLOCKS": block_count(config, self.device),
            "WARPS": warps,
            "MOST_PASSES": MOST_PASSES,
            "SLOTS": slots,
            "GRID_BARRIERS": grid_barriers,
            "PATIENCE": PATIENCE[self.device.type],
        }

    def launch_step(self) -> None:
        weights, config = self.weights, self.weights.config
        greedy = self.sampling.temperature == 0 and not self.sampling.is_penalized
        (cache, table, history, _), scale = self.pool, config.attention_scale(0)
        settings = (config.layers, cache.shape[2], config.eps, scale, config.scale_by_layer, greedy)
        sequence = (self.token, self.position, self.ids, self.step_logits)
        state = (cache, table, history, self._mail, self._state, *sequence)
        arguments = (*self._stream, weights.tokens, weights.places, *state, settings)
        grid, block = self._defines["BLOCKS"], 32 * (self._defines["WARPS"] + 2)
        STEP(grid, block, arguments, shared=self._shared, cooperative=True, **self._defines)
        if not greedy:
            self.draw()
            self.advance()


# ---- The recipe's function ----------------------------------------------------------------------------------


def best_engine(weights: Weights) -> SequenceEngine:
    """Recipe 08's is faster on the simulator, and for a model so narrow that it gives a block few workers."""
    is_wide = weights.config.width >= 256 and weights.config.hidden >= 1024
    if weights.device.type == "cuda" and is_wide and not why_not(weights):
        return Engine(weights)
    return decode.best_engine(weights)


# ---- Study: where the time of recipe 08's step goes ---------------------------------------------------------
# The step is timed whole, and then with each part left out.

PARTS = ("qkv", "attention", "projection", "up", "down", "head", "sampling")
STEPS, POSITION = 32, 64  # the middle of a timed generation


def matrices_of(weights: Weights, part: str) -> list[Matrix]:
    if part == "head":
        return [weights.head.whole[0]]
    return [getattr(block, part).weight for block in weights.blocks if part in block._fields]


def steps_without(part: str, weights: Weights, early: bool) -> Any:
    """A function that runs some steps with a part left out. Their results mean nothing."""
    left_out = set(map(id, matrices_of(weights, part)))

    def apply(layer: Any, *arguments: Any, **options: Any) -> None:
        if id(layer.weight) not in left_out:
            decode.fused(layer, *arguments, **options)

    engine: Any = decode.Engine(weights, apply, graphs=True, early=early)
    engine.cache.zero_()
    engine.step_logits.zero_()
    if part == "attention":
        engine.attend = lambda q, *rest: q
    if part == "sampling":
        engine.draw = lambda: None

    def steps() -> None:
        engine.place(0, POSITION)
        for _ in range(STEPS):
            engine.step()

    return steps


def where_the_time_goes(session: Session) -> Iterator[Finding]:
    if not demo.is_timed(session) or session.flags.rung:
        return
    subject = Subject.load(session.flags.model, GPT2)
    weights = subject.pack(demo.main_precision(session.flags), session.device)
    bytes_per_microsecond = 1e3 * ceilings.measure_ceilings(session.device).read_gb_s
    reading = [sum(W.nbytes for W in matrices_of(weights, part)) / bytes_per_microsecond for part in PARTS]
    columns = {"reading its weights": [*reading, sum(reading)]}

    for rung in ("graph", "overlap") if session.card.arch >= EARLY_LAUNCH_ARCH else ("graph",):
        runs = [steps_without(part, weights, early=rung == "overlap") for part in ("", *PARTS)]
        precompile(runs[:1])
        for run in runs:
            run()
        whole, *rest = (timing.microseconds / STEPS for timing in trials.race(runs))
        columns[f"{rung} rung"] = [*(whole - time for time in rest), whole]

    names = (*PARTS, "the whole step")
    yield Finding(
        f"Microseconds in a step of recipe 08: {subject.label}",
        ["part", *columns],
        [[name, *(f"{time:.1f}" for time in times)] for name, *times in zip(names, *columns.values())],
        "A part's time is what a step saves without it, so parts that overlap need not add up. The head is one"
        " large read, and runs at the speed of memory. The other matrices are a small kernel per layer, and cost"
        " far more than their bytes; attention reads no weights at all. That excess is the price of a link in the"
        " chain.",
    )


# ---- The run ------------------------------------------------------------------------------------------------

RUNGS = [
    *(replace(rung, idea=f"recipe 08: {rung.idea}") for rung in decode.RUNGS[-2:]),
    Rung("barriers", "one kernel; a grid barrier per link", partial(Engine, grid_barriers=True, far_ahead=False)),
    Rung("mail", "tagged values instead of barriers", partial(Engine, far_ahead=False)),
    Rung("stream", "all shared memory for weights", Engine),
]
STUDIES = replace(
    decode.STUDIES,
    rungs=RUNGS,
    best_engine=best_engine,
    checked=gpt2_config(width=48, heads=6, layers=2, hidden=80, vocabulary=67, context=40),
    counted=gpt2_config(width=128, heads=16, layers=2, hidden=512, vocabulary=256, context=32),
    counts_note="The rungs read the same weights. They differ in how blocks wait, which only a GPU's time shows.",
    takes=("fp32", "fp16", "bf16", "int8"),
    slow_to_simulate=True,
)
RECIPE = STUDIES.recipe(Study("where the time goes", where_the_time_goes))

if __name__ == "__main__":
    main(RECIPE)
