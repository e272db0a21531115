"""16 Megakernel: GPT-2's whole decode step in one kernel, with the weights streaming in ahead of the work.

Problem   Recipe 08's decode step, nearer to the time that it takes to read the weights.
Cost      A step is a chain of 5 links a layer, and each needs all the outputs of the one before. With a kernel a
          link, every link pays for the end of one grid and the start of the next, and memory idles meanwhile.
          On a GPU, this recipe first measures where recipe 08's time goes.
Idea      Start one block on each SM, once a token, and give it a share of the rows of every matrix. The weights
          depend on nothing, so they need not follow the chain: one thread fetches them as far ahead as shared
          memory allows. What is left of a link is to hand a few thousand floats from all blocks to all blocks.

              the fetcher, one thread                 the workers, all other warps
              for each matrix:                        for each matrix:
                  for each few rows of the block's:       move the block's rows from the ring to registers
                      wait for a free slot in the ring    read the input until all of it is new
                      start a copy into it                multiply, and write the block's outputs

Paper     Spector et al. 2025, Look Ma, No Bubbles! Designing a Low-Latency Megakernel for Llama-1B. That kernel
          interprets a list of instructions and signals with counters. Here the program is fixed, and the data is
          its own signal, as in the low-latency protocol of NCCL (https://github.com/NVIDIA/nccl).

              symbol   what                                    memory
              W        a block's rows of a matrix              global, then the ring in shared memory, then registers
              mail     the outputs of a link, in fp32          global; in practice L2
              x        a block's part of the residual stream   shared

Borrows   From 08: loading, prefill, and the device functions Span, gelu and warp_sum_rows. From 09: every draw
          but the greedy one, in kernels that follow this one.
Limits    Compute capability 9.0, for TMA. One sequence; fp32, fp16, bf16 or INT8. Width and MLP width up to 4096:
          larger models spend their time reading weights, and have little to gain. Attention has a block a head.
          The kernel needs the whole GPU to itself while it runs.
Try       1. In `Mailbox::send`, return at once if blockIdx.x is 1. The others give up waiting, and say why.
          2. In `multiply`, delete `turn ^= 1`, and run with --simulate: it names the race.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook.bench import Rung, Unsupported, main
from kernel_cookbook.cards import card_of
from kernel_cookbook.hopper import HOPPER, is_hopper
from kernel_cookbook.inputs import ceil_div
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.loader import load_recipe
from kernel_cookbook.memory import empty
from kernel_cookbook.models import Sampling, gpt2

import torch
from torch import Tensor

decode = load_recipe("08")

MAX_WIDTH = 4096
PASSES = 6  # slots of the ring that the workers take at once
MAX_SLOTS = 64  # of the ring
OTHER_SHARED_BYTES = 1024 * 10
BYTES_IN_FLIGHT = 24 * 1024  # for each SM
PATIENCE = {"cuda": 1 << 22, "cpu": 1 << 12}  # reads of one value before a thread gives up: a few seconds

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

// This block's and this worker's part of a matrix [N, K]. Every block has at least one row.
template <int N_, int K_>
struct Share {
    static constexpr int N = N_;
    static constexpr int K = K_;
    static constexpr int MOST_ROWS = ceil_div(N, BLOCKS);
    static constexpr int WARPS_A_ROW = ceil_div(K, SPAN * WARP_SIZE);
    static constexpr int ROWS_A_PASS = WARPS / WARPS_A_ROW;

    int first = blockIdx.x * N / BLOCKS;
    int rows = (blockIdx.x + 1) * N / BLOCKS - first;
    int row_in_pass = warp_id() / WARPS_A_ROW;
    int column = threadIdx.x % (WARPS_A_ROW * WARP_SIZE) * SPAN;
    bool has_span = row_in_pass < ROWS_A_PASS && column < K;
};

using Qkv = Share<3 * WIDTH, WIDTH>;
using Projection = Share<WIDTH, WIDTH>;
using Up = Share<HIDDEN, WIDTH>;
using Down = Share<WIDTH, HIDDEN>;
using Head = Share<VOCABULARY, WIDTH>;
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

// Four trips to L2, one after the other: the fence, the arrival, the last look, and then the data.
__device__ void sync_grid(State* state, int& passed) {
    passed++;
    sync_workers();  // the block's outputs are on their way
    if (threadIdx.x == 0) {
        __threadfence();
        atomicAdd(&state->arrivals, 1);
        for (int laps = 0; *static_cast<volatile u64*>(&state->arrivals) < passed * BLOCKS; laps++) {
            if (laps == PATIENCE) {
                give_up();
            }
        }
        __threadfence();
    }
    sync_workers();  // all blocks have arrived
}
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

constexpr int MAIL_WORDS = 6 * WIDTH + HIDDEN;

// N floats. The first halves of all spans lie together, then the second, so that a warp's loads have no gaps.
template <int N>
struct Mailbox {
    u32* words;
    u32 round;  // counts from 1 over all launches; the words start as zeros

    __device__ void send(u32 n, float value) const {
        u32* to = words + n % SPAN / 4 * (N / 2) + n / SPAN * 4 + n % 4;
        for (int copy = 0; copy < COPIES; copy++) {
            store_relaxed(to + copy * MAIL_WORDS, __float_as_uint(value) & ~1 | round & 1);
        }
    }

    // The span at `column` of each of the mailbox's PARTS equal parts.
    template <int PARTS>
    __device__ void receive(Span<float> (&spans)[PARTS], int column) const {
#pragma unroll 1
        for (int laps = 0; laps < PATIENCE; laps++) {
            u32 stale = 0;
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                const u32* from = words + blockIdx.x % COPIES * MAIL_WORDS + (part * N / PARTS + column) / 2;
                load_four_relaxed(spans[part].word, from);
                load_four_relaxed(spans[part].word + 4, from + N / 2);
            }
            for (auto& span : spans) {
                for (u32& word : span.word) {
                    asm("lop3.b32 %0, %0, %1, %2, 0xf6;" : "+r"(stale) : "r"(word), "r"(round));  // |= word ^ round
                    word &= ~1;
                }
            }
            if (stale % 2 == 0) {
                return;
            }
            if (NAP) __nanosleep(NAP);
        }
        give_up();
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
    Mbarrier filled[SLOTS], emptied[SLOTS];
};

struct Cursor {
    int slot, parity;  // the parity flips with each lap of the ring

    __device__ Cursor plus(int count) const {
        return slot + count < SLOTS ? Cursor{slot + count, parity} : Cursor{slot + count - SLOTS, parity ^ 1};
    }
};

struct Fetcher {
    Ring& ring;
    const W* matrix;
    Cursor next = {0, 0};
    Cursor oldest = {SLOTS - IN_FLIGHT, 1};  // starts in the lap before the first, for which no one waits

    template <class S>
    __device__ void fetch(S share) {
#pragma unroll 1
        for (int row = 0; row < share.rows; row += S::ROWS_A_PASS) {
            int bytes = min(S::ROWS_A_PASS, share.rows - row) * S::K * sizeof(W);
            ring.filled[oldest.slot].wait(oldest.parity);
            ring.emptied[next.slot].wait(next.parity ^ 1);
            ring.filled[next.slot].arrive_expecting(bytes);
            tma_stream(ring.slots[next.slot], matrix + i64(share.first + row) * S::K, bytes, ring.filled[next.slot]);
            oldest = oldest.plus(1);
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

MULTIPLY = Snippet(
    r"""
struct alignas(16) Constants {
    float scale;     // of a row of INT8
    float bias;      // b, and W beta where there is a norm
    float of_gamma;  // W gamma
};

__device__ constexpr int power_of_two_from(int n) {
    return n <= 1 ? 1 : 2 * power_of_two_from(ceil_div(n, 2));
}

struct Scratch {
    alignas(16) u32 input[2][(Down::ROWS_A_PASS > 1 && HIDDEN > WIDTH ? HIDDEN : WIDTH) / 2];  // in halves of spans, as in a Mailbox
    float partial[2][WARPS][power_of_two_from(PASSES + 2)];
    float residual[Down::MOST_ROWS];
    float m[WARPS], l[WARPS];  // of each warp's keys in attention
    alignas(16) float O[WARPS][D];
};

struct Worker {
    Ring& ring;
    Scratch& scratch;
    const Constants* constants;  // of the next matrix
    const float* gamma;          // of the next norm
    float eps;
    Cursor next = {0, 0};
    int turn = 0;  // which of the two `partial` to use: the other may still be being read

    // This worker's spans of the next slots, which hold up to `rows` rows. Gives the number of slots.
    template <int COUNT, class S>
    __device__ int take(float (&w)[COUNT][SPAN], S share, int rows) {
        int slots = min(ceil_div(rows, S::ROWS_A_PASS), COUNT);
        if (lane_id() < slots) {
            Cursor mine = next.plus(lane_id());
            ring.filled[mine.slot].wait(mine.parity);
        }
        __syncwarp();  // all the slots are filled
        Span<W> spans[COUNT];
#pragma unroll
        for (int pass = 0; pass < COUNT; pass++) {
            const W* from = ring.slots[next.plus(pass).slot] + share.row_in_pass * S::K + share.column;
            bool exists = share.has_span && pass * S::ROWS_A_PASS + share.row_in_pass < rows;
            spans[pass] = exists ? Span<W>::load(from) : Span<W>{};
        }
#pragma unroll
        for (int pass = 0; pass < COUNT; pass++) {
            for (int i = 0; i < SPAN; i++) {
                w[pass][i] = spans[pass][i];
            }
            wgmma_settle(w[pass]);  // converted now, not when they are used
        }
        return slots;
    }

    // This worker's span of the input. Every block reads the same few lines of L2, so each reads them only once.
    // For a norm, `pivot` is taken off all values: that changes nothing, but keeps mean^2 from swamping the variance.
    template <bool NORM, class S>
    __device__ void receive(float (&x)[SPAN], S share, Mailbox<S::K> mail) {
        Span<float> span[1] = {};
        if (share.has_span && (share.row_in_pass == 0 || !STAGED)) {
            mail.receive(span, share.column);
        }
        float pivot = 0.0f;
        if constexpr (STAGED && (NORM || S::ROWS_A_PASS > 1)) {
            auto half_of = [&](int half) { return reinterpret_cast<uint4*>(&scratch.input[half][share.column / 2]); };
            uint4* halves = reinterpret_cast<uint4*>(span[0].word);
            if (share.has_span && share.row_in_pass == 0) {
                *half_of(0) = halves[0];
                *half_of(1) = halves[1];
            }
            sync_workers();  // the whole input is there
            if (share.has_span) {
                halves[0] = *half_of(0);
                halves[1] = *half_of(1);
                pivot = NORM ? __uint_as_float(scratch.input[0][0]) : 0.0f;
            }
        }
        for (int i = 0; i < SPAN; i++) {
            x[i] = span[0][i] - pivot;
        }
    }

    // Multiplies the block's rows of the next matrix by the mail, and calls finish(n, y) for each.
    template <bool NORM, class S, class Finish>
    __device__ void multiply(S share, Mailbox<S::K> mail, Finish finish) {
        constexpr int AT_ONCE = S::MOST_ROWS > PASSES * S::ROWS_A_PASS ? PASSES : ceil_div(S::MOST_ROWS, S::ROWS_A_PASS);
        constexpr int TILE = AT_ONCE * S::ROWS_A_PASS;
        constexpr int SUMS = power_of_two_from(AT_ONCE + 2 * NORM);
        auto gain = NORM && share.has_span ? Span<float>::load(gamma + share.column) : Span<float>{};
        float x[SPAN];
        float total = 0.0f;
        float squares = 0.0f;

#pragma unroll 1
        for (int tile = 0; tile < S::MOST_ROWS; tile += TILE) {
            int row = tile + threadIdx.x;  // the one that this worker finishes
            bool finishes = threadIdx.x < TILE && row < share.rows;
            Constants of_row = finishes ? constants[share.first + row] : Constants{};
            float w[AT_ONCE][SPAN];
            int slots = take(w, share, share.rows - tile);
            //TRACE
            if (tile == 0) {
                receive<NORM>(x, share, mail);
                for (int i = 0; NORM && i < SPAN; i++) {
                    total += x[i];
                    squares += x[i] * x[i];
                    x[i] *= gain[i];
                }
            }
            //TRACE

            float sum[SUMS] = {};
#pragma unroll
            for (int pass = 0; pass < AT_ONCE; pass++) {
                for (int i = 0; i < SPAN; i++) {
                    sum[pass] += w[pass][i] * x[i];
                }
            }
            if constexpr (NORM) {
                sum[AT_ONCE] = total;
                sum[AT_ONCE + 1] = squares;
            }
            auto& partial = scratch.partial[turn];
            turn ^= 1;
            float of_warp = warp_sum_rows(sum);
            if (lane_id() < SUMS) {
                partial[warp_id()][lane_id()] = of_warp;
            }
            sync_workers();  // every warp's sums are there, and every warp is done with the slots

            if (finishes) {
                auto whole = [&](int which) {
                    float result = 0.0f;
                    for (int warp = 0; warp < S::WARPS_A_ROW; warp++) {
                        result += partial[threadIdx.x % S::ROWS_A_PASS * S::WARPS_A_ROW + warp][which];
                    }
                    return result;
                };
                float y = whole(threadIdx.x / S::ROWS_A_PASS) * of_row.scale;
                if constexpr (NORM) {
                    float mean = whole(AT_ONCE) * (1.0f / S::K);
                    float variance = max(whole(AT_ONCE + 1) * (1.0f / S::K) - mean * mean, 0.0f);
                    y = (y - mean * of_row.of_gamma) * rsqrtf(variance + eps);
                }
                finish(share.first + row, y + of_row.bias);
            }
            if (warp_id() == WARPS - 1 && lane_id() < slots) {
                ring.emptied[next.plus(lane_id()).slot].arrive();
            }
            next = next.plus(slots);
            //TRACE
        }
        constants += S::N;
        gamma += NORM * WIDTH;
    }
};
""",
    uses=[MAIL, RING, decode.ROW_SUMS],
)

ATTENTION = Snippet(
    r"""
// Recipe 08's attention, for head blockIdx.x. The cached keys and values are asked for before the query comes.
// The new token's come by mail with it, and start the online softmax.
constexpr int LANES = power_of_two_from(D / SPAN);  // that share a key
constexpr int KEYS_A_PASS = WORKERS / LANES;
constexpr int KEY_PASSES = 4;

// Combines the lanes of a warp that hold the same span of different keys.
template <class Combine>
__device__ float over_keys(float x, Combine combine) {
#pragma unroll
    for (int distance = LANES; distance < WARP_SIZE; distance *= 2) {
        x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
    }
    return x;
}

template <class E>
__device__ float score(Span<float> q, Span<E> k, float scale) {
    float dot = 0.0f;
    for (int i = 0; i < SPAN; i++) {
        dot += q[i] * k[i];
    }
    return warp_sum<LANES>(dot * scale);
}

__device__ void attend(Scratch& scratch, const T* cache, int position, float scale, Mailbox<3 * WIDTH> in, Mailbox<WIDTH> out) {
    auto &m_of = scratch.m, &l_of = scratch.l;
    auto& O_of = scratch.O;
    bool has_span = threadIdx.x % LANES * SPAN < D;
    int column = has_span ? threadIdx.x % LANES * SPAN : 0;
    const T* keys = cache + i64(blockIdx.x) * CONTEXT * D + column;
    const T* values = keys + i64(CONTEXT) * WIDTH;

    int key = threadIdx.x / LANES;
    Span<T> k[KEY_PASSES], v[KEY_PASSES];
    auto load_keys = [&] {
#pragma unroll
        for (int pass = 0; pass < KEY_PASSES; pass++) {
            i64 mine = key + pass * KEYS_A_PASS;
            k[pass] = mine < position ? Span<T>::load(keys + mine * D) : Span<T>{};
            v[pass] = mine < position ? Span<T>::load(values + mine * D) : Span<T>{};
        }
    };
    load_keys();
    scale *= has_span ? LOG2_E : 0.0f;
    Span<float> fresh[3];  // q, k and v
    //TRACE
    in.receive(fresh, blockIdx.x * D + column);
    //TRACE

    float m = score(fresh[0], fresh[1], scale);
    float l = key == 0 ? 1.0f : 0.0f;  // the new token counts once
    float O[SPAN];
    for (int i = 0; i < SPAN; i++) {
        O[i] = l * fresh[2][i];
    }
    for (int done = 0;;) {
        float S[KEY_PASSES];
        float m_new = m;
#pragma unroll
        for (int pass = 0; pass < KEY_PASSES; pass++) {
            S[pass] = score(fresh[0], k[pass], scale);
            S[pass] = key + pass * KEYS_A_PASS < position ? S[pass] : -INFINITY;
            m_new = max(m_new, S[pass]);
        }
        m_new = over_keys(m_new, [](float a, float b) { return max(a, b); });
        float alpha = fast_exp2(m - m_new);
        m = m_new;
        l *= alpha;
        for (float& o : O) {
            o *= alpha;
        }
#pragma unroll
        for (int pass = 0; pass < KEY_PASSES; pass++) {
            float P = fast_exp2(S[pass] - m);
            l += P;
            for (int i = 0; i < SPAN; i++) {
                O[i] += P * v[pass][i];
            }
        }
        key += KEY_PASSES * KEYS_A_PASS;
        done += KEY_PASSES * KEYS_A_PASS;
        if (done >= position) {
            break;
        }
        load_keys();
    }

    auto add = [](float a, float b) { return a + b; };
    l = over_keys(l, add);
    for (float& o : O) {
        o = over_keys(o, add);
    }
    if (lane_id() * SPAN < D) {
        for (int i = 0; i < SPAN; i++) {
            O_of[warp_id()][column + i] = O[i];
        }
    }
    if (lane_id() == 0) {
        m_of[warp_id()] = m;
        l_of[warp_id()] = l;
    }
    sync_workers();  // every warp's m, l and O are there

    for (int c = threadIdx.x; c < D; c += WORKERS) {
        for (float m_warp : m_of) {
            m = max(m, m_warp);
        }
        float total = 0.0f;
        float weighted = 0.0f;
        for (int warp = 0; warp < WARPS; warp++) {
            float weight = fast_exp2(m_of[warp] - m);
            total += weight * l_of[warp];
            weighted += weight * O_of[warp][c];
        }
        out.send(blockIdx.x * D + c, __fdividef(weighted, total));
    }
    //TRACE
}
""",
    uses=[MULTIPLY],
)

# ---- The kernel ---------------------------------------------------------------------------------------------

STEP = Kernel(
    r"""
// Orders tokens as recipe 09 does: by logit, then the lower id first. NaN and -inf rank as id 0 does at worst.
__device__ u64 rank_of(int id, float logit) {
    u32 bits = __float_as_uint(logit + 0.0f);  // -0 becomes 0
    u32 ordered = bits >> 31 ? ~bits : bits | 0x80000000;
    return logit > -INFINITY ? u64(ordered) << 32 | u32(~id) : u32(~0);
}

// True in one thread of the last block to get here, by when `state->best` is the best of all blocks.
__device__ bool is_last(State* state, u64 best) {
    best = warp_max(best);
    if (lane_id() == 0 && best) {
        atomicMax(&state->best, best);
        __threadfence();
    }
    sync_workers();  // the block's best is in
    return threadIdx.x == 0 && atomicAdd(&state->finished, 1) == BLOCKS - 1;
}

struct Settings {
    int layers;
    float eps, scale;  // of the norms, and of attention
    bool scale_by_layer, greedy;
};

extern "C" __global__ void __launch_bounds__(WORKERS + WARP_SIZE, 1)
step(const W* weights, const void* constants, const float* gains, const T* tokens, const float* positions, T* cache,
     u32* mail, void* shared_state, i64* token, i64* position, i64* ids, float* logits, Settings s) {
    extern __shared__ __align__(128) u8 shared[];
    // The shuffle keeps the address in a register. Otherwise it is made afresh, and slowly, for each use.
    void* base = __cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(shared), 0));
    Ring& ring = *static_cast<Ring*>(base);
    Scratch& scratch = *reinterpret_cast<Scratch*>(&ring + 1);
    auto& residual = scratch.residual;
    State* state = static_cast<State*>(shared_state);
    u32 launches = state->launches;
    i64 id = *token;
    int at = *position;
    for (int slot = threadIdx.x; slot < SLOTS; slot += blockDim.x) {
        ring.filled[slot].init(1);
        ring.emptied[slot].init(1);
    }
    fence_for_async_units();
    __syncthreads();  // the ring's barriers are ready

    if (threadIdx.x >= WORKERS) {
        if (elect_one()) {
            Fetcher fetcher{ring, weights};
            for (int layer = 0; layer < s.layers; layer++) {
                fetcher.fetch(Qkv());
                fetcher.fetch(Projection());
                fetcher.fetch(Up());
                fetcher.fetch(Down());
            }
            fetcher.fetch(Head());
        }
        return;
    }

    Worker worker{ring, scratch, static_cast<const Constants*>(constants), gains, s.eps};
    int barriers = 0;
    auto end_link = [&] {
        if constexpr (GRID_BARRIERS) {
            sync_grid(state, barriers);
        }
    };
    auto add_and_send = [&](Mailbox<WIDTH> to) {
        return [&, to](int n, float y) { to.send(n, residual[n - Down().first] += y); };
    };

    //TRACE
    Mailbox<WIDTH> x{mail, launches * (s.layers + 1) + 1};
    for (int row = threadIdx.x; row < Down().rows; row += WORKERS) {
        int n = Down().first + row;
        x.send(n, residual[row] = tokens[id * WIDTH + n] + positions[i64(at) * WIDTH + n]);
    }
    end_link();

    for (int layer = 0; layer < s.layers; layer++, cache += 2 * i64(CONTEXT) * WIDTH) {
        u32 round = launches * s.layers + layer + 1;
        Mailbox<3 * WIDTH> qkv{mail + WIDTH, round};
        Mailbox<WIDTH> attended{mail + 4 * WIDTH, round};
        Mailbox<WIDTH> halfway{mail + 5 * WIDTH, round};
        Mailbox<HIDDEN> hidden{mail + 6 * WIDTH, round};

        worker.multiply<true>(Qkv(), x, [&](u32 n, float y) {
            qkv.send(n, y);
            if (n >= WIDTH) {  // for later launches: all heads' keys, then their values
                cache[((n - WIDTH) / D * CONTEXT + at) * D + n % D] = T(y);
            }
        });
        end_link();
        if (blockIdx.x < WIDTH / D) {
            attend(scratch, cache, at, s.scale_by_layer ? __fdividef(s.scale, layer + 1) : s.scale, qkv, attended);
        }
        end_link();
        worker.multiply<false>(Projection(), attended, add_and_send(halfway));
        end_link();
        worker.multiply<true>(Up(), halfway, [&](int n, float y) { hidden.send(n, gelu(y)); });
        end_link();
        x.round++;
        worker.multiply<false>(Down(), hidden, add_and_send(x));
        end_link();
    }

    u64 best = 0;
    worker.multiply<true>(Head(), x, [&](int n, float y) {
        logits[n] = y;
        best = max(best, rank_of(n, y));
    });
    if (is_last(state, best)) {
        __threadfence();
        i64 winner = u32(~atomicExch(&state->best, 0));
        *state = {launches + 1};
        if (s.greedy) {
            *position = at = min(at + 1, CONTEXT - 1);
            *token = ids[at] = winner;
        }
    }
    //TRACE
}
""",
    uses=[ATTENTION, decode.ACTIVATION],
)


def why_not(model: Any) -> str:
    """Empty if the kernel can take this model, a Packed of recipe 08."""
    config, device = model.config, model.tokens.device
    if not is_hopper(device):
        return "the megakernel needs compute capability 9.0"
    if not isinstance(model.blocks[0].qkv.weight, Tensor):
        return "the megakernel does not read INT4"
    if max(config.width, config.hidden) > MAX_WIDTH:
        return f"the megakernel takes widths up to {MAX_WIDTH}"
    if any(size * model.head.weight.itemsize % 16 for size in (config.width, config.hidden)):
        return "the megakernel needs rows of a multiple of 16 bytes"
    if config.heads > block_count(config, device):
        return f"the megakernel needs a block for each of the {config.heads} heads"
    return ""


def block_count(config: gpt2.Config, device: torch.device) -> int:
    return min(card_of(device).sm_count, config.width // 4, config.hidden, config.vocabulary)


class Engine(decode.Engine):  # type: ignore[name-defined]
    """Recipe 08's engine with another step."""

    def __init__(self, model: Any, grid_barriers: bool = False, far_ahead: bool = True, **knobs: int) -> None:
        if reason := why_not(model):
            raise Unsupported(reason)
        self._stream = lay_out(model)
        super().__init__(self._stream.model, graphs=model.tokens.is_cuda)
        config = model.config
        self._mail = empty((16 * (6 * config.width + config.hidden),), torch.int32, self.device).zero_()
        self._state = empty((4 + 1024 * 132,), torch.int64, self.device).zero_()

        workers = decode.row_threads(max(config.width, config.hidden))
        slot_bytes = workers * decode.SPAN * self._stream.weights.itemsize
        other_bytes = 4 * (config.width + workers // 32 * (config.head_size + 18)) + 1024
        room = (card_of(self.device).shared_limit - other_bytes - 256) // (slot_bytes + 16)
        slots = knobs.get("SLOTS", min(room, MAX_SLOTS) if far_ahead else PASSES)
        self._shared = slots * (slot_bytes + 16) + other_bytes
        self._defines = {
            "W": self._stream.weights.dtype,
            "T": self.cache.dtype,
            "WIDTH": config.width,
            "HIDDEN": config.hidden,
            "D": config.head_size,
            "VOCABULARY": config.vocabulary,
            "CONTEXT": config.context,
            "BLOCKS": block_count(config, self.device),
            "WARPS": workers // 32,
            "PASSES": PASSES,
            "SLOTS": slots,
            "IN_FLIGHT": min(ceil_div(BYTES_IN_FLIGHT, slot_bytes), slots),
            "GRID_BARRIERS": grid_barriers,
            "PATIENCE": PATIENCE[self.device.type],
            "COPIES": 1,
            "NAP": 0,
            "STAGED": 1,
        } | knobs

    def _step(self) -> None:
        model, config, greedy = self.model, self.model.config, self._sampling.temperature == 0
        settings = (config.layers, config.eps, config.attention_scale(0), config.scale_by_layer, greedy)
        arguments = (*self._stream[1:], model.tokens, model.positions, self.cache, self._mail, self._state)
        arguments += (self._token, self._position, self.ids, self.step_logits, settings)
        grid, block = self._defines["BLOCKS"], 32 * (self._defines["WARPS"] + 1)
        STEP(grid, block, arguments, shared=self._shared, cooperative=True, **self._defines)
        if not greedy:
            self._draw()


RUNGS = [
    Rung("barriers", "one kernel; a grid barrier a link", partial(Engine, grid_barriers=True, far_ahead=False)),
    Rung("mail", "tagged values instead of barriers", partial(Engine, far_ahead=False)),
    Rung("stream", "weights a layer ahead", Engine),
]
RECIPE = decode.ModelRecipe(RUNGS, decode.pack, decode.reference, decode.check_sizes, decode.from_pretrained).recipe()

if __name__ == "__main__":
    main(RECIPE)
