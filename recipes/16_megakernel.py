"""16 Megakernel: GPT-2's whole decode step in one kernel, with the weights streaming in ahead of the work.

Problem   Recipe 08's decode step, nearer to the time that it takes to read the weights.
Cost      A step is a chain of 5 links a layer (a transformer block), and each needs all the outputs of the one
          before. With a kernel a link, every link pays for the end of one grid and the start of the next, and
          memory idles meanwhile. On a GPU, this recipe first measures where recipe 08's time goes.
Idea      Start one block on each SM, once a token, and give it a share of the rows of every matrix. The weights
          depend on nothing, so they need not follow the chain: one thread fetches them as far ahead as shared
          memory allows. What is left of a link is to hand a few thousand floats from all blocks to all blocks.

              the fetcher, a thread        the workers, many warps            the finisher, a warp
              for each few rows:           for each matrix:                   for each matrix:
                  wait for a free slot         rows: ring -> registers            wait for the workers' sums
                  start a copy into it         read x until all of it is new      add norm, bias, GELU, residual
                                               multiply, and sum over a warp      write the block's outputs

Paper     [1] Spector et al. 2025, Look Ma, No Bubbles! Designing a Low-Latency Megakernel for Llama-1B
          [2] NCCL's low-latency protocol                                         https://github.com/NVIDIA/nccl

          [1] interprets a list of instructions and signals with counters. Here the program is fixed, and the data
          is its own signal, as in [2]. The tables start with recipe 08's last two rungs, and then come our three.

              symbol   what                                    memory
              W        a block's rows of a matrix              global, a ring in shared memory, registers
              mail     the outputs of a link, in fp32          global; in practice L2
              x        a block's part of the residual stream   the finisher's registers

Borrows   From recipe 08: loading, prefill, Span and gelu. From recipe 09: every draw but the greedy one.
Limits    Compute capability 9.0, for TMA. One sequence; fp32, fp16, bf16 or INT8. Width and MLP width up to 4096:
          larger models spend their time reading weights, and have little to gain. Attention has a block a head.
          The kernel needs the whole GPU to itself while it runs.
Try       1. In `Mailbox::send`, return at once if blockIdx.x is 1, and run. The others give up, and say why.
          2. Delete both `turn ^= 1`, and run with --simulate: it names the race.
          3. On an H100, set IN_FLIGHT to 2, and memory falls behind the chain. Set it to 6, and mail is slower.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook.bench import Rung, Study, Unsupported, main
from kernel_cookbook.cards import card_of
from kernel_cookbook.hopper import HOPPER, is_hopper
from kernel_cookbook.inputs import ceil_div, power_of_two_from
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.loader import load_recipe
from kernel_cookbook.memory import empty
from kernel_cookbook.models import families, gpt2
from kernel_cookbook.models.breakdown import where_the_time_goes
from kernel_cookbook.models.studies import ModelRecipe

import torch
from torch import Tensor

decode = load_recipe("08")

MAX_WIDTH = 4096
MOST_PASSES = 6  # slots of the ring that the workers take at once
MAX_SLOTS = 64  # of the ring
LEAST_SHARE = 64 * 1024  # weights that are worth a block
PATIENCE = {"cuda": 1 << 22, "cpu": 1 << 12}  # reads of one value before a thread gives up: a second or two

# ---- Loading: all the matrices in one tensor, in the order in which they are used ---------------------------


class Stream(NamedTuple):
    """The model as the megakernel reads it."""

    model: Any  # recipe 08's Packed, whose matrices are views of `weights`
    weights: Tensor
    constants: Tensor  # [all rows of all matrices, 4]: see `Constants`
    gains: Tensor  # [2 * layers + 1, width]: the gamma of each norm


def lay_out(model: Any) -> Stream:
    layers = [*(layer for block in model.blocks for layer in block), model.head]
    weights = torch.cat([layer.weight.flatten() for layer in layers])
    views = weights.split([layer.weight.numel() for layer in layers])
    layers = [layer._replace(weight=view.view_as(layer.weight)) for layer, view in zip(layers, views)]
    blocks = [decode.Block(*layers[i : i + 4]) for i in range(0, len(layers) - 1, 4)]
    tokens = layers[-1].weight if model.tokens is model.head.weight else model.tokens
    gains = torch.stack([layer.norm.gamma for layer in layers if layer.norm])
    model = model._replace(tokens=tokens, blocks=blocks, head=layers[-1])
    return Stream(model, weights, torch.cat(list(map(constants_of, layers))), gains)


def constants_of(layer: Any) -> Tensor:
    """The `Constants` of each row, padded to 16 bytes."""
    columns = empty((4, len(layer.weight)), torch.float32, layer.weight.device).zero_()
    scale, bias, of_gamma, _ = columns
    scale[:] = 1.0 if layer.scale is None else layer.scale
    if layer.norm:
        decode.matvec(decode.Layer(layer.weight, layer.scale, layer.bias), layer.norm.beta, bias)
        decode.matvec(decode.Layer(layer.weight, layer.scale), layer.norm.gamma, of_gamma)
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
    static constexpr int WARPS_A_ROW = ceil_div(K, SPAN * WARP_SIZE);
    static constexpr int ROWS_A_PASS = WARPS / WARPS_A_ROW;
    static constexpr int FIT = least(MOST_PASSES, WARP_SIZE / ROWS_A_PASS);  // the finisher has a lane a row
    static constexpr int PASSES = least(FIT, ceil_div(MOST_ROWS, ROWS_A_PASS));
    static constexpr int TILE = PASSES * ROWS_A_PASS;  // rows that are multiplied at once

    int first = blockIdx.x * N / BLOCKS;
    int rows = (blockIdx.x + 1) * N / BLOCKS - first;
    int row_in_pass = warp_id() / WARPS_A_ROW;
    int column = threadIdx.x % (WARPS_A_ROW * WARP_SIZE) * SPAN;
    bool has_span = (WARPS % WARPS_A_ROW == 0 || row_in_pass < ROWS_A_PASS) && column < K;

    // The slots that hold the tile which starts at `row`.
    __device__ int slots(int row) const {
        return min(ceil_div(u32(rows - row), ROWS_A_PASS), PASSES);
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
# Blocks may wait for each other only if all of them are running, which a cooperative launch promises. Should one
# never come all the same, the others must not hang the GPU: every wait for another block counts its laps.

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
// the other: the fence, the arrival, the last look, and then the data.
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

// The mailboxes of one layer. Its output is the next layer's `input`, so that one is used once more a launch.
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
# So far the ring held one link's weights, and memory stood still while the workers waited for mail. With all of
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
        for (int row = 0; row < share.rows; row += S::ROWS_A_PASS) {
            int in_flight = row < SLOTS * S::ROWS_A_PASS ? IN_FLIGHT : HEAD_IN_FLIGHT;
            Cursor oldest = next.plus(SLOTS - in_flight);  // that many slots back, and a lap ahead
            ring.full[oldest.slot].wait(oldest.parity ^ 1);  // waits for the lap before pass at once in the first
            ring.empty[next.slot].wait(next.parity ^ 1);
            const W* from = matrix + i64(share.first + row) * S::K;
            int bytes = min(S::ROWS_A_PASS, share.rows - row) * S::K * sizeof(W);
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
# Whatever a worker does between receiving and sending delays the whole GPU, so all that can be done before is.
# The weights are already floats in registers. LayerNorm does not come first, with two sums of its own, but last:
#
#      W norm(x) + b = (W (gamma * x) - mean * W gamma) / deviation + W beta + b
#
# W gamma and W beta are known from loading, and the sums of x and x^2 are added up like two more rows.

WORKER = Snippet(
    r"""
struct Scratch {
    uint4 input[2][WIDTH / SPAN];  // in halves of spans, as in a Mailbox
    float partial[2][WARPS][power_of_two_from(MOST_PASSES + 2)];  // taken in turn: one may still be being read
    alignas(16) float m[WARPS];    // attention's state for each warp's keys
    alignas(16) float l[WARPS];
    alignas(16) float O[WARPS][D];
};

struct Worker {
    Ring& ring;
    Scratch& scratch;
    const float* gamma;  // of the next norm
    Cursor next = {0, 0};
    int turn = 0;

    // This worker's spans of the tile that starts at `row`. Waits end on a vote, for uniform_warp_id's reason.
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
            bool exists = share.has_span && row + pass * S::ROWS_A_PASS + share.row_in_pass < share.rows;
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
    // Taking the first value off all changes no norm, and keeps a large mean from swamping the variance.
    template <class S>
    __device__ void receive(float (&x)[SPAN], S share, Mailbox<S::K> mail) {
        Span<float> span[1];
        int column = share.has_span ? share.column : 0;
        bool reads = S::WARPS_A_ROW == WARPS || uniform_warp_id() < S::WARPS_A_ROW;
        if (reads) {
            mail.receive(span, column);
        }
        float first = 0.0f;
        if constexpr (S::NORM || S::WARPS_A_ROW < WARPS) {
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
            auto* partial = scratch.partial[turn] + mine % S::ROWS_A_PASS * S::WARPS_A_ROW;
            turn ^= 1;
            auto whole = [&](int which) {
                float result = partial[0][which];
                for (int warp = 1; warp < S::WARPS_A_ROW; warp++) {
                    result += partial[warp][which];
                }
                return result;
            };
            sync_workers_and_finisher();  // every warp's sums are there, and every warp is done with the slots

            if (has_row) {
                float y = whole(mine / S::ROWS_A_PASS) * of_row.scale;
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

# Attention is the one link with no weights. Only a block a head works; the others go on to wait for its result.

ATTENTION = Snippet(
    r"""
// Recipe 08's attention, for head blockIdx.x. The cached keys and values are asked for before the query comes.
// The new token's come by mail with it, and start the online softmax.
constexpr int LANES = power_of_two_from(D / SPAN);  // that share a key
constexpr int KEYS_A_PASS = WARP_SIZE / LANES;
constexpr int KEY_PASSES = 4;
constexpr int KEYS_A_WARP = KEY_PASSES * KEYS_A_PASS;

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

__device__ void attend(Worker& worker, const T* cache, int position, float scale, Mailbox<3 * WIDTH> mail) {
    bool has_span = lane_id() % LANES * SPAN < D;
    int column = has_span ? lane_id() % LANES * SPAN : 0;
    const T* keys = cache + blockIdx.x * CONTEXT * D + column;
    const T* values = keys + CONTEXT * WIDTH;
    scale *= has_span ? LOG2_E : 0.0f;

    Span<float> fresh[3] = {};  // q, k and v
    auto& [q, new_key, new_value] = fresh;
    float m = -INFINITY;
    float O[SPAN + 1] = {};  // and l, as if each value ended in a 1
    int first = uniform_warp_id() * KEYS_A_WARP;
#pragma unroll 1
    for (bool starts = true; first < max(position, 1); first += WARPS * KEYS_A_WARP, starts = false) {
        int key = first + lane_id() / LANES;
        Span<T> k[KEY_PASSES], v[KEY_PASSES];
#pragma unroll
        for (int pass = 0; pass < KEY_PASSES; pass++) {
            bool exists = key + pass * KEYS_A_PASS < position;
            k[pass] = exists ? Span<T>::load(keys + key * D + pass * KEYS_A_PASS * D) : Span<T>{};
            v[pass] = exists ? Span<T>::load(values + key * D + pass * KEYS_A_PASS * D) : Span<T>{};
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
            bool counts = pass < KEY_PASSES ? key + pass * KEYS_A_PASS < position : key == 0;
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
    uses=[FINISHER],
)

# ---- The kernel: three programs that walk through the same links --------------------------------------------

STEP = Kernel(
    r"""
// Orders tokens as recipe 09 does: by logit, then the lower id first. If all are NaN or -inf, id 0 wins.
__device__ u64 rank_of(u32 id, float logit) {
    u32 bits = __float_as_uint(logit + 0.0f);  // -0 becomes 0
    u32 ordered = bits >> 31 ? ~bits : bits | 0x80000000;
    return u64(logit > -INFINITY ? ordered : 0) << 32 | ~id;
}

struct Settings {
    int layers;
    float eps, scale;  // of the norms, and of attention
    bool scale_by_layer, greedy;
};

extern "C" __global__ void __launch_bounds__(WORKERS + 2 * WARP_SIZE, 1)
step(const W* weights, const void* constants, const float* gains, const T* tokens, const float* positions,
     T* cache, u32* mail, void* state, i64* token, i64* position, i64* ids, float* logits, Settings s) {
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

    if (uniform_warp_id() < WARPS) {
        Worker worker{ring, scratch, gains};
        at = __shfl_sync(ALL_LANES, at, 0);
        grid.end_link();
#pragma unroll 1
        for (int layer = 0; layer < s.layers; layer++, cache += 2 * CONTEXT * WIDTH) {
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
            x = tokens[*token * WIDTH + n] + positions[at * WIDTH + n];
            Mail(mail, launches, s.layers, 0).input.send(n, x);
        }
        grid.end_link();
#pragma unroll 1
        for (int layer = 0; layer < s.layers; layer++, cache += 2 * CONTEXT * WIDTH) {
            Mail out(mail, launches, s.layers, layer);
            auto next = Mail(mail, launches, s.layers, layer + 1).input;
            finisher.finish(Qkv(), [&](u32 n, float y) {
                out.qkv.send(n, y);
                if (n >= WIDTH) {  // for later launches: all heads' keys, then their values
                    cache[((n - WIDTH) / D * CONTEXT + at) * D + n % D] = T(y);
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
                u32 winner = ~atomicExch(&grid.state->best, 0);
                *grid.state = {launches + 1};
                if (s.greedy) {
                    at = min(at + 1, CONTEXT - 1);
                    *position = at;
                    *token = ids[at] = winner;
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


def why_not(model: Any) -> str | None:
    """`model` is a Packed of recipe 08."""
    config, device = model.config, model.tokens.device
    if not is_hopper(device):
        return "the megakernel needs compute capability 9.0"
    if not isinstance(model.blocks[0].qkv.weight, Tensor):
        return "the megakernel does not read INT4"
    if max(config.width, config.hidden) > MAX_WIDTH:
        return f"the megakernel takes widths up to {MAX_WIDTH}"
    if max(2 * config.context * config.width, config.vocabulary * card_of(device).sm_count) >= 2**31:
        return "the context or the vocabulary is too large for the megakernel's 32-bit indices"
    if any(size * model.head.weight.itemsize % 16 for size in (config.width, config.hidden)):
        return "the megakernel needs rows of a multiple of 16 bytes"
    if fewest_blocks(config) > min(card_of(device).sm_count, config.hidden, config.vocabulary):
        return "the megakernel needs a block for each head and each 32 columns, and a row of each matrix a block"
    return None


def fewest_blocks(config: gpt2.Config) -> int:
    """A head needs a block, and a value of the residual stream a lane of a finisher."""
    return max(config.heads, ceil_div(config.width, 32))


def block_count(config: gpt2.Config, device: torch.device) -> int:
    """One on each SM, unless the model is too small to give them all some work."""
    wanted = max(config.parameters // LEAST_SHARE, fewest_blocks(config))
    return min(wanted, card_of(device).sm_count, config.width, config.hidden, config.vocabulary)


class Engine(decode.Engine):  # type: ignore[name-defined]
    """Recipe 08's engine with another step."""

    def __init__(self, model: Any, grid_barriers: bool = False, far_ahead: bool = True) -> None:
        if reason := why_not(model):
            raise Unsupported(reason)
        self._stream, config = lay_out(model), model.config
        super().__init__(self._stream.model, graphs=model.tokens.is_cuda)
        self._mail = empty((6 * config.width + config.hidden,), torch.int32, self.device).zero_()
        self._state = empty((4,), torch.int64, self.device).zero_()

        warps = decode.row_threads(max(config.width, config.hidden)) // 32
        slot_bytes = 32 * warps * decode.SPAN * self._stream.weights.itemsize + 16  # with its two barriers
        floats_a_warp = 2 * power_of_two_from(MOST_PASSES + 2) + 2 + config.head_size  # partial, m, l and O
        scratch_bytes = 4 * (config.width + warps * floats_a_warp) + 32  # a `Scratch`, with its padding
        room = (card_of(self.device).shared_limit - scratch_bytes) // slot_bytes
        slots = min(room, MAX_SLOTS) if far_ahead else MOST_PASSES
        self._shared = slots * slot_bytes + scratch_bytes
        self._defines = {
            "W": self._stream.weights.dtype,
            "T": self.cache.dtype,
            "WIDTH": config.width,
            "HIDDEN": config.hidden,
            "D": config.head_size,
            "VOCABULARY": config.vocabulary,
            "CONTEXT": config.context,
            "BLOCKS": block_count(config, self.device),
            "WARPS": warps,
            "MOST_PASSES": MOST_PASSES,
            "SLOTS": slots,
            "GRID_BARRIERS": grid_barriers,
            "PATIENCE": PATIENCE[self.device.type],
        }

    def launch_step(self) -> None:
        model, config, greedy = self.model, self.model.config, self.sampling.temperature == 0
        settings = (config.layers, config.eps, config.attention_scale(0), config.scale_by_layer, greedy)
        state = (self.cache, self._mail, self._state, self.token, self.position, self.ids, self.step_logits)
        arguments = (*self._stream[1:], model.tokens, model.positions, *state, settings)
        grid, block = self._defines["BLOCKS"], 32 * (self._defines["WARPS"] + 2)
        STEP(grid, block, arguments, shared=self._shared, cooperative=True, **self._defines)
        if not greedy:
            self.draw()
            self.advance()


# ---- The recipe's function, and the run ---------------------------------------------------------------------


def best_engine(model: Any) -> Any:
    """Recipe 08's is faster on the simulator, and for a model so narrow that it gives a block few workers."""
    if model.tokens.is_cuda and model.config.width >= 256 and model.config.hidden >= 1024:
        with suppress(Unsupported, torch.OutOfMemoryError):  # `lay_out` holds the matrices twice for a moment
            return Engine(model)
    return decode.best_rung(model)


from_pretrained = partial(decode.from_pretrained, build=best_engine)

FAMILY = replace(
    families.GPT2,
    checked=gpt2.Config(width=48, heads=6, layers=2, hidden=80, vocabulary=67, context=40),
    counted=gpt2.Config(width=128, heads=16, layers=2, hidden=512, vocabulary=256, context=32),
    counts_note="The rungs read the same weights. They differ in how blocks wait, which only a GPU's time shows.",
)
RUNGS = [
    *(replace(rung, idea=f"recipe 08: {rung.idea}") for rung in decode.RUNGS[-2:]),
    Rung("barriers", "one kernel; a grid barrier a link", partial(Engine, grid_barriers=True, far_ahead=False)),
    Rung("mail", "tagged values instead of barriers", partial(Engine, far_ahead=False)),
    Rung("stream", "all shared memory for weights", Engine),
]
SHARED = ModelRecipe(
    RUNGS, decode.pack, decode.reference, decode.check_sizes, from_pretrained, FAMILY, slow_to_simulate=True
).recipe()
BREAKDOWN = Study("where the time goes", partial(where_the_time_goes, decode, FAMILY))
RECIPE = replace(SHARED, studies=[BREAKDOWN, *SHARED.studies])

if __name__ == "__main__":
    main(RECIPE)
