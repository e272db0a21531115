"""28 FP8 cache: keys and values in 8 bits, widened on their way into the tensor cores.

Problem   The attention of recipe 03, over pools of FP8 (e4m3) numbers. Each KV head h has two scales: a key is
          k_scale[h] times what is stored, and a value v_scale[h] times. q and the output are fp32, fp16 or bf16.
Cost      A KV head now has 2 N d bytes instead of 4 N d. Twice as many tokens fit in memory, and decoding, which
          is bound by reading them, can be up to twice as fast. But every byte has to be widened, and all other
          work on a key must be done in half the time. The price is accuracy: e4m3 has 3 bits of fraction.
Idea      Round once, when a row is written. Read bytes, and keep them as bytes until they are in registers. A
          scale is the same for all of a head's keys, so it moves out of the loop over them:

              write:   K8 = e4m3(K / k_scale);  V8 = e4m3(V / v_scale)         after RoPE, and held within 448
              attend:  S = (scale * k_scale) * Q widen(K8)^T                   widening is exact
                       O = v_scale * softmax(S) widen(V8)

Paper     [1] Micikevicius et al. 2022, FP8 Formats for Deep Learning        https://arxiv.org/abs/2209.05433
          [2] Kwon et al. 2023, PagedAttention                               https://arxiv.org/abs/2309.06180

              symbol             here               type   memory
              K8, V8             k_pages, v_pages   e4m3   global; from rung 3 on, shared memory too
              k_scale, v_scale   the same           fp32   global, [Hkv]
              Q, P               Q, P               fp16   registers, as mma fragments, from rung 3 on

          The products stay in 16 bits. FP8 tensor cores would need Q and P rounded to FP8 as well, which loses
          more accuracy, and decoding has no use for their speed.
Borrows   From recipe 02: the running softmax, and the fragments of rung 2. From recipe 03: the pages, a block's
          task, the launch, the reference and the inputs. From recipe 23: the attention of rung 6 on an H100.
Limits    As in recipe 03. The tensor-core rungs take 16-bit queries, and rows that are aligned to 16 bytes; rung 1
          takes all the rest. Rung 6 gives NaN if scale * k_scale * q overflows fp16. A scale for each token would
          need no knowledge of the model, but would have to be stored in the pages. Recipe 20 writes a model's
          rows, and common/models/cache_scales.py picks its scales.
Try       1. Run with --simulate, and compare the bytes that `pipelined` and `teams` write. Most of them are the
             sums of the splits, on their way to the merge.
          2. In `multiply_values`, change 0x3120 to 0x3210, so that no byte moves, and run with --check. Each
             pair then holds two columns of one key, where mma expects one column of two keys.
          3. In `start_copy`, replace `task.end - j` with `ROWS`, and run with --check. The bytes past the end of a
             sequence are NaN, and reach the output although their weights are 0.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook import book
from kernel_cookbook.bench import (
    Case,
    Finding,
    Ladder,
    Mismatch,
    Peer,
    Recipe,
    Rung,
    Session,
    Study,
    Unsupported,
    Work,
    close_to,
    main,
)
from kernel_cookbook.bench.sdpa import sdpa_peers
from kernel_cookbook.inputs import ceil_div, check_floats, check_tensors, padded_head_size, rows_aligned
from kernel_cookbook.kernel import Kernel, Snippet, card_of, is_hopper
from kernel_cookbook.kernel.attention import MASK
from kernel_cookbook.memory import empty
from kernel_cookbook.models import Decoder, SequenceEngine, pack
from kernel_cookbook.ops import dispatch
from kernel_cookbook.studies import SMOLLM2, Subject, accuracy
from kernel_cookbook.studies.reference import forward

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = 448.0

decode, paging = book.kv_cache, book.paged_attention


class Scaled(NamedTuple):
    """The arguments of every rung: those of recipe 03, and the scales. None is a scale of 1."""

    paged: paging.Paged
    k_scale: Tensor | None
    v_scale: Tensor | None


# ---- Reference: the rounding in torch, and recipe 03's formula on the rounded numbers -----------------------


def rounded(x: Tensor, scale: Tensor) -> Tensor:
    """Finite rows [..., Hkv, d] as the cache holds them. Without the clamp, torch would round 465 to NaN."""
    return (x.float() / scale[:, None]).clamp(-LARGEST, LARGEST).to(FP8)


def widened(a: Scaled, dtype: torch.dtype) -> paging.Paged:
    k, v = (
        (pool.double() * (1 if scale is None else scale[:, None])).to(dtype)
        for pool, scale in ((a.paged.k_pages, a.k_scale), (a.paged.v_pages, a.v_scale))
    )
    return a.paged._replace(k_pages=k, v_pages=v)


def reference(a: Scaled) -> Tensor:
    return paging.reference(widened(a, torch.float64))


# ---- The format: rounding a row, and widening it ------------------------------------------------------------
# e4m3 is a small fp16, with one bit less of exponent and seven fewer of fraction [1]:
#
#      e4m3    s   eeee mmm              normal from 2^-6 to 448, and below that in steps of 2^-9
#      fp16    s 0 eeee mmm 0000000      the same bits in these places: the same number, divided by 256
#
# So fp16 holds every e4m3 number exactly, and a card without the conversion instructions (before sm_89) only has
# to move bits. The one exception is s 1111 111, which is NaN. There is no infinity.
#
# Within the normal range, rounding changes a number by at most 1 / 16 of itself, whatever the scale is. The scale
# only has to put a head's numbers into that range, whose ends are a factor of 28,672 apart.

ROUNDING: Snippet = Snippet(r"""
// x / scale, to the nearest e4m3 number, or to 448 if it is beyond that. Infinity becomes NaN: it is the result of
// an overflow, which must not pass for a number.
__device__ u32 to_e4m3(float x, float scale) {
    x = isinf(x) ? x - x : x / scale;
#if __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
    return pair;
#else
    // Beside a number that is 2^20 times as large, a float keeps only 3 bits of fraction. So the adder rounds.
    float size = min(fabsf(x), 448.0f);
    float large = __uint_as_float(__float_as_uint(max(size, 0x1p-6f)) & 0x7f800000) * 0x1p20f;
    u32 bits = half((size + large - large) / 256.0f).bits >> 7;
    return x != x ? 0x7f : (__float_as_uint(x) >> 24 & 0x80) | bits;
#endif
}

// Eight neighbours in a row, as one store.
__device__ void store_e4m3(const float (&x)[8], float scale, e4m3* to) {
    u32 words[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) {
        words[i / 4] |= to_e4m3(x[i], scale) << 8 * (i % 4);
    }
    *reinterpret_cast<uint2*>(to) = make_uint2(words[0], words[1]);
}
""")

WIDENING = Snippet(r"""
constexpr float LEFT_OUT = __CUDA_ARCH__ >= 890 ? 1.0f : 256.0f;  // a factor that `widen` leaves to the scale

struct Pairs {
    u32 low, high;
};

#if __CUDA_ARCH__ >= 890
// Four e4m3 numbers as two pairs of fp16: bytes 0 and 1, and bytes 2 and 3. Splitting the word with mov costs no
// instruction, since the conversion can read either half of a register.
__device__ Pairs widen(u32 bytes) {
    u16 low, high;
    Pairs pairs;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(bytes));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs.low) : "h"(low));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs.high) : "h"(high));
    return pairs;
}
#else
// A digit of prmt's selector picks a byte, and with 8 added, eight copies of that byte's sign.
__device__ u32 widen_pair(u32 bytes, u32 selector) {
    u32 pair, large;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "r"(selector));
    pair = pair << 7 & 0xbf80bf80;
    // NaN has become 1.875, and the largest number 1.75. Times 36000, only the first overflows. 0 * inf is NaN.
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(large) : "r"(pair), "r"(0x78657865));
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(pair) : "r"(large), "r"(0));
    return pair;
}

__device__ Pairs widen(u32 bytes) {
    return {widen_pair(bytes, 0x9180), widen_pair(bytes, 0xb3a2)};
}
#endif

// What turns the result of `widen` into a key, or a value, of this head.
__device__ float scale_of(const float* scales, int kv_h) {
    return LEFT_OUT * (scales ? scales[kv_h] : 1.0f);
}

// Eight neighbours in a row, times a factor, as 16 bytes of T.
template <class E>
__device__ Vec<E> widen_and_scale(uint2 bytes, float factor) {
    Pairs first = widen(bytes.x), second = widen(bytes.y);
    Vec<half> numbers = {{first.low, first.high, second.low, second.high}};
    float x[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        x[i] = numbers[i] * factor;
    }
    return Vec<E>::pack(x);
}
""")

APPEND = Kernel(
    r"""
// Recipe 03's append kernel, with the rounding. One block per head of each new token, and one thread per column.
extern "C" __global__ void append(const T* k, const T* v, const Slot* slots, e4m3* k_pages, e4m3* v_pages, Pools p,
                                  const float* k_scale, const float* v_scale) {
    i64 slot = slots[blockIdx.x / p.Hkv];
    int head = blockIdx.x % p.Hkv;
    if (slot < p.pages * PAGE_SIZE) {
        e4m3* key = k_pages + row_at(p.k, slot / PAGE_SIZE, slot % PAGE_SIZE, head);
        e4m3* value = v_pages + row_at(p.v, slot / PAGE_SIZE, slot % PAGE_SIZE, head);
        key[threadIdx.x * p.k.column].bits = to_e4m3(k[global_thread_id()], k_scale ? k_scale[head] : 1.0f);
        value[threadIdx.x * p.v.column].bits = to_e4m3(v[global_thread_id()], v_scale ? v_scale[head] : 1.0f);
    }
}
""",
    uses=[ROUNDING, paging.POOLS],
)


def write_slots(
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    """As in recipe 03, whose PagedKVCache calls this."""
    pages, page_size, Hkv, d = k_pages.shape
    pools = k_pages.stride(), v_pages.stride(), pages, Hkv, d
    arguments = k.contiguous(), v.contiguous(), slots.contiguous(), k_pages, v_pages, pools, k_scale, v_scale
    APPEND(len(slots) * Hkv, d, arguments, T=k.dtype, Slot=slots.dtype, PAGE_SIZE=page_size)


# ---- Rung 1: widen each byte as it is read ------------------------------------------------------------------
# Recipe 03's first rung, with three changes: a byte is widened when it is loaded, q is multiplied by the keys'
# scale before the loop, and O by the values' scale after it. This rung takes every input.

FP8_PLAIN = Kernel(
    r"""
__device__ void load_bytes(Row& row, const e4m3* from, i64 stride, int d) {
#pragma unroll
    for (int x = 0; x < COLUMNS; x++) {
        row[x] = unpack<half>(widen(column_of(x) < d ? from[column_of(x) * stride].bits : 0).low, 0);
    }
}

__device__ void multiply(Row& row, float factor) {
#pragma unroll
    for (float& x : row) {
        x *= factor;
    }
}

extern "C" __global__ void __launch_bounds__(WARP_SIZE)
fp8_plain(const T* q, const e4m3* k, const e4m3* v, const Page* table, const Length* lengths,
          const Offset* q_offsets, const Sink* sinks, T* out, float* partial, Problem p, const float* k_scale,
          const float* v_scale) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    Task task(p, table, lengths, q_offsets);
    if (task.first_query < 0) {
        return;
    }
    Row Q[Br];
    Row O[Br] = {};
    float m[Br], l[Br];
    float initial_sum = task.initial_sum();
#pragma unroll
    for (int r = 0; r < Br; r++) {
        load_row(Q[r], q + task.query(r).offset, 1, r < task.queries ? p.pools.d : 0);
        multiply(Q[r], scale_of(k_scale, task.kv_h));
        m[r] = -INFINITY;
        l[r] = initial_sum;
    }

    for (int j = task.begin; j < task.end; j++) {
        i64 page = task.page_of(j);
        bool in_pool = page < p.pools.pages;
        Row key[1], value[1];
        load_bytes(key[0], k + row_at(p.pools.k, page, j, task.kv_h), p.pools.k.column, in_pool ? p.pools.d : 0);
        load_bytes(value[0], v + row_at(p.pools.v, page, j, task.kv_h), p.pools.v.column, in_pool ? p.dv : 0);
#pragma unroll
        for (int r = 0; r < Br; r++) {
            attend_to_tile(Q[r], key, value, task.band.sees(task.query(r).token, j), p.mask, O[r], m[r], l[r]);
        }
    }

#pragma unroll
    for (int r = 0; r < Br; r++) {
        if (r < task.queries) {
            multiply(O[r], scale_of(v_scale, task.kv_h));
            Results{out, partial, p.dv, sinks}.store(task.query(r).row, O[r], m[r], l[r], task.query(r).h);
        }
    }
}
""",
    uses=[WIDENING, decode.LANE_COLUMNS, paging.TASK],
)


def plain(a: Scaled) -> Tensor:
    Br = min(a.paged.q.shape[2] * a.paged.group, 4)  # more would not fit the registers
    return paging.attend(FP8_PLAIN, a.paged, Br, 32, decode.WARPS_PER_SM, a.k_scale, a.v_scale, Bc=1)


# ---- Rung 2: widen on the way into shared memory ------------------------------------------------------------
# Rung 1 is bound by its shuffles, like the plain rungs before it. The shortest way to the tensor cores is to widen
# each tile as it is copied. From shared memory on, the kernel is then recipe 03's, unchanged:
#
#      pool --- 1 byte ---> registers: widen, scale --- 2 bytes ---> shared memory --- 2 bytes ---> mma

FP8_STAGED = Kernel(
    r"""
// Bc rows from key j on, 8 bytes per lane at a time. Zeros stand in for those that have no page.
__device__ void copy_widened(T* tile, const e4m3* pool, const PoolStrides& strides, int d, float scale, int j,
                             const Task& task) {
    constexpr int CHUNKS = D / CHUNK;  // in a row
#pragma unroll 8
    for (int i = lane_id(); i < Bc * CHUNKS; i += WARP_SIZE) {
        int row = i / CHUNKS, chunk = i % CHUNKS;
        i64 page = task.page_of(j + row);
        uint2 bytes = make_uint2(0, 0);
        if (page < task.p.pools.pages && chunk * CHUNK < d) {
            bytes = reinterpret_cast<const uint2*>(pool + row_at(strides, page, j + row, task.kv_h))[chunk];
        }
        widen_and_scale<T>(bytes, scale).store(chunk_at(tile, row, chunk));
    }
}

extern "C" __global__ void __launch_bounds__(WARP_SIZE)
fp8_staged(const T* q, const e4m3* k, const e4m3* v, const Page* table, const Length* lengths,
           const Offset* q_offsets, const Sink* sinks, T* out, float* partial, Problem p, const float* k_scale,
           const float* v_scale) {
    __shared__ __align__(128) T K_j[TILE], V_j[TILE];
    wait_for_earlier_kernels();
    Task task(p, table, lengths, q_offsets);
    if (task.first_query < 0) {
        return;
    }
    Query mine[2] = {task.query(row_of(0)), task.query(row_of(1))};
    u32 Q[D / 16][4];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        load_query(Q, r, q + mine[r].offset, row_of(r) < task.queries ? p.pools.d : 0);
    }
    float O[2][D / 4] = {};
    float m[2] = {-INFINITY, -INFINITY};
    float l[2];
    l[0] = l[1] = task.initial_sum();

    for (int j = task.begin; j < task.end; j += Bc) {
        copy_widened(K_j, k, p.pools.k, p.pools.d, scale_of(k_scale, task.kv_h), j, task);
        copy_widened(V_j, v, p.pools.v, p.dv, scale_of(v_scale, task.kv_h), j, task);
        __syncthreads();  // every lane's part of K_j and V_j is written

        float S[2][4] = {};
        multiply_keys(S, Q, K_j);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            for (int x = 0; x < 4; x++) {
                S[r][x] = score(S[r][x], task.band.sees(mine[r].token, j + column_of(x)), p.mask);
            }
            softmax_step<4>(S[r], O[r], m[r], l[r]);
        }
        multiply_values(O, S, V_j);
        __syncthreads();  // every lane is done with the tiles, which the next copy overwrites
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        l[r] = warp_sum<4>(l[r]);
        if (row_of(r) < task.queries) {
            Results{out, partial, p.dv, sinks}.store(mine[r].row, O[r], m[r], l[r], mine[r].h);
        }
    }
}
""",
    uses=[WIDENING, decode.FRAGMENTS, paging.TASK],
)


def staged(a: Scaled) -> Tensor:
    if reason := decode.why_not_tensor_cores(*a.paged[:3]):
        raise Unsupported(reason)
    scales = a.k_scale, a.v_scale
    return paging.attend(
        FP8_STAGED, a.paged, decode.MMA_ROWS, 32, decode.WARPS_PER_SM, *scales, Bc=decode.MMA_KEYS
    )


# ---- Rungs 3 to 5: widen in registers, pipelined, teams of warps --------------------------------------------
# Rung 3. Rung 2 moves as many bytes through shared memory as recipe 03, and cannot use cp.async, which changes
# nothing on the way. So copy the bytes as they are, and widen what ldmatrix returns. That instruction knows only
# 16-bit elements, and gives lane t of a row four bytes where mma expects two numbers. No shuffle is needed:
#
#      K    a lane gets one key's columns 4t to 4t + 3,      and mma expects 2t, 2t + 1, 2t + 8 and 2t + 9.
#           A dot product may take its columns in any order. So load Q in the order that K happens to have.
#
#      V    transposed, a lane gets two keys of two columns,  [ k0 c0 | k0 c1 | k1 c0 | k1 c1 ]
#           and mma expects two keys of one. Swap two bytes:  [ k0 c0 | k1 c0 | k0 c1 | k1 c1 ]
#           One mma now takes the even columns, and another the odd ones. Together they leave lane t with the
#           columns 4t to 4t + 3 of O: the same order as Q's.
#
# The hardware widens only to fp16. Rather than convert every key again for a bf16 model, convert Q, once.
#
# Rung 4 (STAGES). A second stage keeps a copy in flight while the warp computes, as in recipe 03. The page numbers
# of a copy are fetched before the arithmetic that precedes it, so that the copy never waits for the table.
#
# Rung 5 (WARPS). At half the bytes, the merge of a lone sequence's many splits weighs twice as much. So four warps
# form a block, and add up their sums in shared memory, which leaves a quarter of the splits. A block takes up to
# 64 queries, and divides its work by how many it finds. That serves prompts and new tokens in one launch:
#
#                     up to 16 queries       up to 32 queries       up to 64 queries
#      keys of a tile    0   1   2   3          0   1   2   3          0   1   2   3      in four parts
#      queries 0-15   [ w0  w1  w2  w3 ]     [ w0  w1  w0  w1 ]     [ w0  w0  w0  w0 ]
#             16-31                          [ w2  w3  w2  w3 ]     [ w1  w1  w1  w1 ]    and so on

BYTE_FRAGMENTS = Snippet(
    r"""
constexpr int CHUNKS = D / 16;     // of 16 bytes, in a row
constexpr int TILE = Bc * D;       // bytes in K_j, and in V_j
constexpr int PART = Bc / WARPS;   // keys that a warp takes at a time
constexpr int SCORES = PART / 4;   // that a lane holds of them, for each of its two queries

// The swizzle of recipe 02. Two rows of 64 bytes fill the banks: r and r + 4, which are copied together.
__device__ e4m3* chunk_at(e4m3* tile, u32 row, int chunk) {
    if constexpr (D == 64) {
        return tile + (row / 8 * 8 + row % 4 * 2 + row / 4 % 2) * D + (chunk ^ row % 4) * 16;
    }
    return tile + row * D + (chunk ^ row % 8) * 16;
}

// The address that this lane gives ldmatrix for 16 keys and two chunks. Blocks 0 and 1 are the first chunk.
__device__ e4m3* square_at(e4m3* tile, int key, int chunk) {
    return chunk_at(tile + key * D, lane_id() % 16, chunk + lane_id() / 16);
}

// Of Q and O, a lane has four neighbouring columns in every 16. Of S, it has two neighbouring keys in every 8.
__device__ int column_of(int x) {
    return x / 4 * 16 + 4 * (lane_id() % 4) + x % 4;
}

__device__ int key_of(int x) {
    return x / 2 * 8 + 2 * (lane_id() % 4) + x % 2;
}

// Q[c] is an mma's A for 16 columns. Query r has its registers r and r + 2.
__device__ void load_query(u32 (&Q)[CHUNKS][4], int r, const T* query, int d) {
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
        uint2 four = 16 * c < d ? *reinterpret_cast<const uint2*>(query + column_of(4 * c)) : make_uint2(0, 0);
        Q[c][r] = four.x;
        Q[c][r + 2] = four.y;
    }
}

// A bf16 query may lie outside fp16's range. So it is divided by a power of two, which the function returns, that
// brings its largest element to between 2^14 and 2^15. All elements that matter beside that one stay exact.
__device__ float convert_query(u32 (&Q)[CHUNKS][4], int r) {
    float largest = 0x1p-100f;
#pragma unroll
    for (int x = 0; x < D / 4; x++) {
        largest = max(largest, fabsf(unpack<bfloat16>(Q[x / 4][r + (x & 2)], x % 2)));
    }
    float power = __uint_as_float(__float_as_uint(warp_max<4>(largest)) & 0x7f800000) * 0x1p-14f;
    float inverse = 1.0f / power;
#pragma unroll
    for (int x = 0; x < D / 4; x += 2) {
        u32& pair = Q[x / 4][r + (x & 2)];
        pair = pack2<half>(unpack<bfloat16>(pair, 0) * inverse, unpack<bfloat16>(pair, 1) * inverse);
    }
    return power;
}

// C += A B, for the 8 columns of C of which this lane holds elements x0 and x1.
template <int N>
__device__ void multiply_add(float (&C)[2][N], int x0, int x1, const u32 (&a)[4], u32 b0, u32 b1) {
    float c[4] = {C[0][x0], C[0][x1], C[1][x0], C[1][x1]};
    mma<half>(c, a, b0, b1);
    C[0][x0] = c[0];
    C[0][x1] = c[1];
    C[1][x0] = c[2];
    C[1][x1] = c[3];
}

// S = Q K^T. Four bytes of a key are both registers of an mma's B.
__device__ void multiply_keys(float (&S)[2][SCORES], const u32 (&Q)[CHUNKS][4], e4m3* keys) {
#pragma unroll
    for (int c = 0; c < CHUNKS; c += 2) {
#pragma unroll
        for (int x = 0; x < SCORES; x += 4) {
            u32 bytes[4];
            ldmatrix(bytes, square_at(keys, 4 * x, c));
#pragma unroll
            for (int i = 0; i < 4; i++) {
                Pairs b = widen(bytes[i]);
                multiply_add(S, x + i % 2 * 2, x + i % 2 * 2 + 1, Q[c + i / 2], b.low, b.high);
            }
        }
    }
}

// O += P V
__device__ void multiply_values(float (&O)[2][D / 4], const float (&P)[2][SCORES], e4m3* values) {
#pragma unroll
    for (int x = 0; x < SCORES; x += 4) {
        u32 a[4] = {pack2<half>(P[0][x], P[0][x + 1]), pack2<half>(P[1][x], P[1][x + 1]),
                    pack2<half>(P[0][x + 2], P[0][x + 3]), pack2<half>(P[1][x + 2], P[1][x + 3])};
#pragma unroll
        for (int c = 0; c < CHUNKS; c += 2) {
            u32 bytes[4];
            ldmatrix_transposed(bytes, square_at(values, 4 * x, c));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                Pairs b0 = widen(__byte_perm(bytes[2 * i], 0, 0x3120));      // keys 0 to 7
                Pairs b1 = widen(__byte_perm(bytes[2 * i + 1], 0, 0x3120));  // keys 8 to 15
                multiply_add(O, 4 * (c + i), 4 * (c + i) + 2, a, b0.low, b1.low);
                multiply_add(O, 4 * (c + i) + 1, 4 * (c + i) + 3, a, b0.high, b1.high);
            }
        }
    }
}
""",
    uses=[WIDENING, decode.ROWS],
)

FP8_MMA = Kernel(
    r"""
constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int LANES = CHUNKS < 8 ? CHUNKS : 8;  // that copy a row together
constexpr int ROWS = Bc * LANES / THREADS;      // of a tile, one after another, that a thread helps to copy
// Tiles start at a multiple of RUN, so that many rows always lie in one page, and share a lookup.
constexpr int RUN = PAGE_SIZE % ROWS == 0 ? ROWS : PAGE_SIZE & -PAGE_SIZE;

struct Lookups {
    Page pages[ROWS / RUN];
};

// The pages of this thread's rows, in the tile that starts at key j. Nothing here uses them, so nothing waits.
__device__ Lookups look_up(int j, const Task& task) {
    Lookups found = {};
#pragma unroll
    for (int i = 0; i < ROWS; i += RUN) {
        if (u32 key = j + threadIdx.x / LANES * ROWS + i; key < task.end) {
            found.pages[i / RUN] = task.table[key / PAGE_SIZE * task.p.table_column];
        }
    }
    return found;
}

// Memory is slow to deliver scattered rows of 64 bytes. So have L2 fetch those of the neighbouring heads too.
__device__ void copy_chunk(e4m3* to, const e4m3* from, bool valid) {
#if D == 64 && __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
                 ::"r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
#else
    cp_async(to, from, valid);
#endif
}

// Starts to copy that tile to K_j, and its values to the tile after it. Zeros stand in for the rows that are not
// the task's, which may hold anything.
__device__ void start_copy(e4m3* K_j, const e4m3* k, const e4m3* v, int j, Lookups found, const Task& task) {
    const Pools& pools = task.p.pools;
    if (j < task.end) {
        u32 first_row = threadIdx.x / LANES * ROWS;
        j += first_row;
        auto bits_below = [](int row) { return (1u << min(max(row, 0), ROWS)) - 1; };
        u32 wanted = bits_below(task.end - j) & ~bits_below(task.begin - j);  // a bit for each row
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            u64 page = sizeof(Page) == 4 ? u32(found.pages[i / RUN]) : u64(found.pages[i / RUN]);
            const e4m3* key = k + row_at(pools.k, page, j + i / RUN * RUN, task.kv_h) + i % RUN * pools.k.offset;
            const e4m3* value = v + row_at(pools.v, page, j + i / RUN * RUN, task.kv_h) + i % RUN * pools.v.offset;
            u32 rows = page < pools.pages ? wanted : 0;
#pragma unroll
            for (int c = 0; c < CHUNKS; c += LANES) {
                int chunk = c + threadIdx.x % LANES;
                e4m3* to = chunk_at(K_j + first_row / 8 * 8 * D, first_row % 8 + i, chunk);
                copy_chunk(to, key + 16 * chunk, (16 * chunk < pools.d ? rows : 0) & 1 << i);
                copy_chunk(to + TILE, value + 16 * chunk, (16 * chunk < task.p.dv ? rows : 0) & 1 << i);
            }
        }
    }
    cp_async_commit();  // even an empty group, because the waits count groups
}

#if WARPS > 1
// The warps of a team have the same queries. The first of them merges their sums, as in recipe 02.
__device__ void add_up(float (&O)[D / 4], float& m, float& l, int warp, int rank, int team_size, float* shared) {
    auto place = [&](int of, int x) -> float& { return shared[x * THREADS + of * WARP_SIZE + lane_id()]; };
    __syncthreads();  // every warp is done with what the shared memory held
    if (rank > 0) {
#pragma unroll
        for (int x = 0; x < D / 4; x++) {
            place(warp, x) = O[x];
        }
        place(warp, D / 4) = m;
        place(warp, D / 4 + 1) = l;
    }
    __syncthreads();  // the sums are written
    for (int other = warp + 1; rank == 0 && other < warp + team_size; other++) {
        float m_new = max(m, place(other, D / 4));
        float alpha = fast_exp2(m - shift_for(m_new));
        float beta = fast_exp2(place(other, D / 4) - shift_for(m_new));
        m = m_new;
        l = alpha * l + beta * place(other, D / 4 + 1);
#pragma unroll
        for (int x = 0; x < D / 4; x++) {
            O[x] = alpha * O[x] + beta * place(other, x);
        }
    }
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, D <= 128 ? 3 : 2)
fp8_mma(const T* q, const e4m3* k, const e4m3* v, const Page* table, const Length* lengths,
        const Offset* q_offsets, const Sink* sinks, T* out, float* partial, Problem p, const float* k_scale,
        const float* v_scale) {
    extern __shared__ __align__(128) e4m3 stages[];  // each holds a K_j and a V_j
    // The first copy waits for a length, and then for the table. A prefetch is safe even before they are written.
    u32 at = (threadIdx.x * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    if (p.B > 0 && at / p.B < p.capacity / PAGE_SIZE / 16) {
        prefetch_to_l2(lengths + at % p.B * p.lengths_stride);
        prefetch_to_l2(table + at % p.B * p.table_row + at / p.B * 16 * p.table_column);
    }
    wait_for_earlier_kernels();
    let_later_kernels_start();
    Task task(p, table, lengths, q_offsets);
    if (task.first_query < 0) {
        return;
    }
    int start = task.begin / RUN * RUN;
    Lookups first[STAGES];
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) {
        first[stage] = look_up(start + stage * Bc, task);
    }
    start_copy(stages, k, v, start, first[0], task);

#if WARPS > 1
    int warp = uniform_warp_id();
    int team_size = task.queries <= 16 ? WARPS : task.queries <= 32 ? WARPS / 2 : 1;  // warps for each 16 queries
#else
    constexpr int warp = 0, team_size = 1;
#endif
    int rank = warp & (team_size - 1);  // in its team
    int top = warp / team_size * 16;    // its team's first query
    float key_factor = scale_of(k_scale, task.kv_h);
    float value_factor = scale_of(v_scale, task.kv_h);
    u32 Q[CHUNKS][4];
    int first_key[2], end_key[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        int row = top + 8 * r + lane_id() / 4;
        Query query = task.query(min(row, task.queries - 1));
        load_query(Q, r, q + query.offset, row < task.queries ? p.pools.d : 0);
        first_key[r] = max(task.band.first_key(query.token), task.begin);
        end_key[r] = min(task.band.end_key(query.token), task.end);
    }
    float O[2][D / 4] = {};
    float m[2] = {-INFINITY, -INFINITY};
    float l[2];
    l[0] = l[1] = task.initial_sum();
    // The other copies come last, since any load that followed them would queue behind them.
#pragma unroll
    for (int stage = 1; stage < STAGES; stage++) {
        start_copy(stages + stage * 2 * TILE, k, v, start + stage * Bc, first[stage], task);
    }
    float factor[2];  // from a sum of the mma to q . k
#pragma unroll
    for (int r = 0; r < 2; r++) {
        factor[r] = IS_BF16 ? key_factor * convert_query(Q, r) : key_factor;
    }

    // A warp copies one part of each tile. If it also reads only that part, it need not wait for the other warps.
    auto meet = [&] { team_size == WARPS ? __syncwarp() : __syncthreads(); };

    // Each turn uses one tile, and then starts the copy that takes its place.
    for (int j = start, stage = 0; j < task.end; j += Bc, stage = (stage + 1) % STAGES) {
        e4m3* K_j = stages + stage * 2 * TILE;
        Lookups next = look_up(j + STAGES * Bc, task);
        cp_async_wait<STAGES - 1>();
        meet();  // every thread's part of K_j and V_j has arrived

#pragma unroll 1
        for (int key = rank * PART; key < min(Bc, task.end - j); key += team_size * PART) {
            float S[2][SCORES] = {};
            multiply_keys(S, Q, K_j + key * D);
#pragma unroll
            for (int r = 0; r < 2; r++) {
                if (r == 1 && top + 8 >= task.queries) {
                    break;  // with few queries, the lower half of the mma is all padding
                }
#pragma unroll
                for (int x = 0; x < SCORES; x++) {
                    int at = j + key + key_of(x);
                    S[r][x] = score(S[r][x] * factor[r], first_key[r] <= at && at < end_key[r], p.mask);
                }
                softmax_step<4>(S[r], O[r], m[r], l[r]);
            }
            multiply_values(O, S, K_j + TILE + key * D);
        }
        meet();  // every thread is done with this stage, which the copy overwrites
        start_copy(K_j, k, v, j + STAGES * Bc, next, task);
    }
    cp_async_wait<0>();

#pragma unroll
    for (int r = 0; r < 2; r++) {
#if WARPS > 1
        if (team_size > 1 && 8 * r < task.queries) {
            add_up(O[r], m[r], l[r], warp, rank, team_size, reinterpret_cast<float*>(stages));
        }
#endif
        l[r] = warp_sum<4>(l[r]);
        if (int row = top + 8 * r + lane_id() / 4; rank == 0 && row < task.queries) {
#pragma unroll
            for (float& o : O[r]) {
                o *= value_factor;
            }
            Results{out, partial, p.dv, sinks}.store(task.query(row).row, O[r], m[r], l[r], task.query(row).h);
        }
    }
}
""",
    uses=[BYTE_FRAGMENTS, paging.TASK],
)
PART_BYTES = 4096  # of the keys that a warp takes at a time
STAGES, WARPS_PER_SM = 2, 8  # which keeps 128 KB on their way to each SM


def why_not_tensor_cores(a: Scaled) -> str | None:
    if a.paged.q.element_size() != 2:
        return "needs 16-bit queries"
    return None if all(map(rows_aligned, a.paged[:3])) else "needs rows aligned to 16 bytes"


def count_splits(tasks: int, keys: int, Bc: int, warps: int, wave: int) -> int:
    """Recipe 02's rule, rounded to whole waves of blocks, and then to splits that all get a tile."""
    splits = decode.count_splits(tasks, keys // warps, wave)
    if tasks * splits > wave:
        splits = max(round(tasks * splits / wave) * wave // tasks, 1)
    tiles = max(ceil_div(keys, Bc), 1)
    return ceil_div(tiles, ceil_div(tiles, splits))


def in_registers(a: Scaled, stages: int = STAGES, warps: int = 4) -> Tensor:
    if reason := why_not_tensor_cores(a):
        raise Unsupported(reason)
    p, card, Br = a.paged, card_of(a.paged.q.device), decode.MMA_ROWS * warps
    D, tasks = padded_head_size(max(p.q.shape[3], p.v_pages.shape[3])), paging.count_tasks(p, Br)
    Bc, blocks = warps * PART_BYTES // D, WARPS_PER_SM * STAGES // (stages * warps)  # per SM
    stages = stages if card.arch >= 80 else 1
    shared = max(stages * 2 * Bc * D, 4 * (D // 4 + 2) * 32 * warps)  # for the stages, and later for `add_up`
    if warps > 1:
        # A third block per SM helps only if two would leave many places empty. Otherwise keep it out, by asking
        # for more shared memory: blocks that start early would crowd three to an SM, and leave other SMs with one.
        two, three = (n * card.sm_count // max(tasks, 1) * tasks / (n * card.sm_count) for n in (2, 3))
        if D <= 128 and (two == 0 or two < min(three, 0.85)):  # wider heads lack the registers
            blocks = 3
        else:
            shared = max(shared, card.shared_limit // 3)
    keys = p.mask.most_keys(p.capacity, min(p.q.shape[2], Br))
    splits = count_splits(tasks, keys, Bc, warps, blocks * card.sm_count)
    defines = {"Bc": Bc, "STAGES": stages, "WARPS": warps, "IS_BF16": p.q.dtype == torch.bfloat16}
    launch = Br, 32 * warps, blocks, a.k_scale, a.v_scale
    return paging.attend(FP8_MMA, p, *launch, splits=splits, shared=shared, **defines)


# ---- Rung 6: for a prompt, widen once -----------------------------------------------------------------------
# A prompt is bound by arithmetic, and rung 5 widens each key again for every 16 queries. On an H100 it also misses
# wgmma, which reads its keys from shared memory. So widen the rows that the batch needs into a temporary 16-bit
# pool, and call the 16-bit kernels. That costs one more pass over the keys, which many queries share.
#
# Those kernels take no scales. Multiplying the new pool by them would round every key and value a second time, so
# the pool holds the exact numbers, in fp16. As in the Idea, the scales go into the queries and the output instead.

SCALE_HEADS = Kernel(r"""
// y = factor * (the scale of the KV head) * x, for x and y of shape [B, Hq, Nq, d]. A thread takes 8 elements.
extern "C" __global__ void scale_heads(const IN* x, OUT* y, Strides of_x, Strides of_y, const float* scales,
                                       float factor, int Hq, int group, int Nq, int d) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    int b = blockIdx.x / Hq;
    int h = blockIdx.x % Hq;
    factor *= scales ? scales[h / group] : 1.0f;
    for (u32 at = blockIdx.y * blockDim.x + threadIdx.x; at < Nq * (d / 8); at += gridDim.y * blockDim.x) {
        u32 row = at / (d / 8);
        auto place = [&](const Strides& s) { return b * s.batch + h * s.head + row * s.row + at % (d / 8) * 8; };
        Vec<IN> loaded = Vec<IN>::load(x + place(of_x));
        float scaled[8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            scaled[i] = loaded[i] * factor;
        }
        Vec<OUT>::pack(scaled).store(y + place(of_y));
    }
}
""")

WIDEN_PAGES = Kernel(
    r"""
// A block for each head of each new page. Sequence b gets `width` of them in a row, but only those that it needs
// are filled. The new table has -1 for the others, and for those whose rows are not all in the old pool.
extern "C" __global__ void widen_pages(const e4m3* k, const e4m3* v, const Page* table, const Length* lengths,
                                       const Offset* q_offsets, T* new_k, T* new_v, int* new_table, Pools pools,
                                       i64 table_row, i64 table_column, i64 lengths_stride, int Nq, int capacity,
                                       int width, int dv, Mask mask) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    int kv_h = blockIdx.x % pools.Hkv;
    int new_page = blockIdx.x / pools.Hkv;
    int b = new_page / width;
    int top = new_page % width * NEW_PAGE_SIZE;  // its first key
    int end = clamp(lengths[b * lengths_stride], 0, capacity);
    int queries = q_offsets ? clamp(i64(q_offsets[b + 1]) - q_offsets[b], 0, Nq) : Nq;
    int begin = Band::of(mask, queries, end).first_key(0);
    bool is_needed = top < end && begin < top + NEW_PAGE_SIZE;

    // Sixteen threads take a row. Each makes all of its lookups, then all of its loads, so that they overlap.
    constexpr int ROWS = NEW_PAGE_SIZE * 16 / THREADS;
    int first = top + threadIdx.x / 16 * ROWS;
    i64 pages[ROWS];
    bool lost = false;
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        bool wanted = begin <= first + i && first + i < end;
        pages[i] = wanted ? table[b * table_row + (first + i) / PAGE_SIZE * table_column] : -1;
        lost |= wanted && pages[i] >= pools.pages;
    }
    auto copy = [&](const e4m3* pool, const PoolStrides& strides, T* to, int d) {
        to += ((i64(new_page) * NEW_PAGE_SIZE + first - top) * pools.Hkv + kv_h) * d;
        for (int c = threadIdx.x % 16 * 8; is_needed && c < d; c += 128) {
            uint2 bytes[ROWS];
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                const e4m3* from = pool + row_at(strides, pages[i], first + i, kv_h) + c;
                bytes[i] = pages[i] < pools.pages ? *reinterpret_cast<const uint2*>(from) : make_uint2(0, 0);
            }
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                widen_and_scale<T>(bytes[i], LEFT_OUT).store(to + i64(i) * pools.Hkv * d + c);
            }
        }
    };
    copy(k, pools.k, new_k, pools.d);
    copy(v, pools.v, new_v, dv);
    lost = __syncthreads_or(lost);  // every thread has looked up its rows
    if (kv_h == 0 && threadIdx.x == 0) {
        new_table[new_page] = is_needed && !lost ? new_page : -1;
    }
}
""",
    uses=[WIDENING, paging.POOLS, MASK],
)
NEW_PAGE_SIZE, THREADS = 128, 256


def scale_heads(a: Scaled, x: Tensor, scales: Tensor | None, factor: float, dtype: torch.dtype) -> Tensor:
    (B, Hq, Nq, d), token_major = x.shape, a.paged.token_major
    y = empty((B, Nq, Hq, d), dtype, x.device).transpose(1, 2) if token_major else empty(x.shape, dtype, x.device)
    grid = B * Hq, min(ceil_div(Nq * d // 8, 2 * THREADS), 1024)
    arguments = x, y, x.stride()[:3], y.stride()[:3], scales, factor, Hq, a.paged.group, Nq, d
    SCALE_HEADS(grid, THREADS, arguments, early=True, IN=x.dtype, OUT=dtype)
    return y


def widened_once(a: Scaled) -> Tensor:
    if reason := why_not_tensor_cores(a):
        raise Unsupported(reason)
    p = a.paged
    (_, _, Nq, d), (pages, page_size, Hkv, dv), T, device = p.q.shape, p.v_pages.shape, torch.half, p.q.device
    B, width, table = len(p.lengths), ceil_div(p.capacity, NEW_PAGE_SIZE), p.block_table
    k, v = (empty((B * width, NEW_PAGE_SIZE, Hkv, size), T, device) for size in (d, dv))
    new_table = empty((B, width), torch.int32, device)
    tensors = p.k_pages, p.v_pages, table, p.lengths, p.q_offsets, k, v, new_table
    pools = p.k_pages.stride(), p.v_pages.stride(), pages, Hkv, d
    sizes = pools, *table.stride(), p.lengths.stride(0), Nq, p.capacity, width, dv, p.mask.struct(p.scale)
    Offset = torch.int32 if p.q_offsets is None else p.q_offsets.dtype
    defines: dict[str, Any] = {"T": T, "Page": table.dtype, "Length": p.lengths.dtype, "Offset": Offset}
    defines |= {"PAGE_SIZE": max(page_size, 1), "NEW_PAGE_SIZE": NEW_PAGE_SIZE, "CAPPED": False}
    WIDEN_PAGES(B * width * Hkv, THREADS, (*tensors, *sizes), early=True, THREADS=THREADS, **defines)
    q = scale_heads(a, p.q, a.k_scale, p.scale, T)
    out = dispatch.over_pages(p._replace(q=q, k_pages=k, v_pages=v, block_table=new_table, scale=1.0))
    return scale_heads(a, out, a.v_scale, 1.0, p.q.dtype)


# ---- The recipe's functions ---------------------------------------------------------------------------------

ROWS_WORTH_WIDENING = 160  # queries of a KV head, on average over the sequences
MOST_WIDENED_BYTES = 2**31


def checked_scales(pool: Tensor, **scales: Tensor | None) -> dict[str, Tensor | None]:
    """Only the device reads their values."""
    if pool.dtype != FP8:
        raise TypeError(f"k_scale and v_scale are for pools of {FP8}, and these are {pool.dtype}")
    for name, scale in scales.items():
        if scale is not None:
            check_tensors(k_pages=pool, **{name: scale})
            if scale.dtype != torch.float32:
                raise TypeError(f"{name} is {scale.dtype}: convert it to float32")
            if scale.shape != pool.shape[2:3]:
                raise ValueError(f"{name} must have shape [Hkv] = [{pool.shape[2]}], not {list(scale.shape)}")
    return {name: None if scale is None else scale.contiguous() for name, scale in scales.items()}


def arrange(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    *tables: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    **options: Any,
) -> Scaled:
    """Checks the arguments of kc.paged_attention, if a pool is FP8 or a scale is given."""
    check_floats(q=q)
    check_tensors(q=q, k_pages=k_pages, v_pages=v_pages)
    if k_pages.dtype != v_pages.dtype:
        raise TypeError(f"v_pages is {v_pages.dtype} and k_pages {k_pages.dtype}: the pools must have one dtype")
    paged = paging.arrange_any_pools(q, k_pages, v_pages, *tables, **options)
    return Scaled(paged, **checked_scales(k_pages, k_scale=k_scale, v_scale=v_scale))


def widening_pays(a: Scaled) -> bool:
    """The host does not know the lengths, so the temporary pool has room for all that the table can hold.

    A mixed step needs twice as many queries, since its sequences that only decode would be widened for nothing.
    """
    p, B = a.paged, len(a.paged.lengths)
    size = 2 * B * p.capacity * p.k_pages.shape[2] * (p.k_pages.shape[3] + p.v_pages.shape[3])
    many_queries = len(p.q) * p.q.shape[2] * p.group >= ROWS_WORTH_WIDENING * B * (1 if p.q_offsets is None else 2)
    return is_hopper(p.q.device) and many_queries and 0 < size <= MOST_WIDENED_BYTES


def best_rung(a: Scaled) -> Tensor:
    q, _, v_pages = a.paged[:3]
    if q.numel() == 0:
        return empty((*q.shape[:3], v_pages.shape[3]), q.dtype, q.device)
    if why_not_tensor_cores(a):
        return plain(a)
    return widened_once(a) if widening_pays(a) else in_registers(a)


def paged_attention(q: Tensor, *pools_and_tables: Tensor, **options: Any) -> Tensor:
    """kc.paged_attention over FP8 pools."""
    a = arrange(q, *pools_and_tables, **options)
    return paging.shaped_like(q, a.paged, best_rung(a))


# ---- Study: what it costs in accuracy -----------------------------------------------------------------------
# A real model reads the same prose with each cache. A prompt attends to the rows that it has just stored, so one
# pass gives the predictions that decoding would, up to the order of its sums.

MOST_KL = 0.02


def cost_in_accuracy(session: Session) -> Iterator[Finding]:
    flags = session.flags
    if flags.tokens is None and (session.simulated or flags.check or flags.rung or flags.shape):
        return
    subject = Subject.load(None, SMOLLM2)
    if subject.checkpoint is None:
        raise Unsupported("it needs real weights")
    if flags.tokens is not None and not 2 <= flags.tokens <= len(subject.ids):
        raise ValueError(f"--tokens must be from 2 to {len(subject.ids)}, not {flags.tokens}")
    ids = subject.ids[: flags.tokens]
    exact = forward(subject.pack("fp32", session.device), ids, torch.float32)
    rows: list[list[str | float]] = []
    for kv_cache in ("auto", "fp8"):
        weights = pack(subject.tensors, "auto", session.device, kv_cache)
        engine = SequenceEngine(Decoder(weights), graphs=False)
        logits = engine.logits(ids)
        if kv_cache == "auto":
            in_16_bits = logits
        kl, same = accuracy.mean_kl(in_16_bits, logits), (logits.argmax(1) == in_16_bits.argmax(1)).float().mean()
        name, size = str(engine.cache.dtype).removeprefix("torch."), engine.cache.nbytes // engine.context
        perplexity = f"{accuracy.perplexity(logits, ids):.2f}"
        rows.append([name, size, kl, accuracy.mean_kl(exact, logits), perplexity, f"{same:.1%}"])
    largest = float(engine.cache[:, :, :, : len(ids)].float().abs().max())
    yield Finding(
        f"{subject.label} over {len(ids)} tokens of prose",
        ["cache", "bytes per token", "KL from 16 bits", "KL from fp32", "perplexity", "same likeliest token"],
        rows,
        f"fp32 is the whole model in torch, with a perplexity of {accuracy.perplexity(exact, ids):.2f}."
        f" The largest number in the FP8 cache is {largest:g}, of a possible {LARGEST:g}.",
    )
    if not (kl <= MOST_KL and largest < LARGEST):
        raise Mismatch(f"the FP8 cache must not saturate, and its KL must be at most {MOST_KL}")


def add_flags(parser: argparse.ArgumentParser) -> None:
    summary = "of prose in the study of accuracy (default: 1024 on a GPU; the simulator skips it)"
    parser.add_argument("--tokens", type=int, metavar="N", help=summary)


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def inputs(
    dtype: torch.dtype,
    device: torch.device,
    B: int,
    Hq: int,
    Hkv: int,
    N: int,
    d: int,
    page_size: int = 16,
    Nq: int = 1,
    ragged: bool = False,
) -> tuple[Scaled]:
    """Recipe 03's inputs, rounded. Unused slots hold NaN."""
    (a,) = paging.inputs(dtype, device, B, Hq, Hkv, N, d, page_size, Nq, ragged)
    k_scale, v_scale = 0.01 + 0.1 * torch.rand(2, Hkv, device=device)
    return (
        Scaled(
            a._replace(k_pages=rounded(a.k_pages, k_scale), v_pages=rounded(a.v_pages, v_scale)), k_scale, v_scale
        ),
    )


def our_16_bit_kernels(a: Scaled) -> Callable[[], Tensor]:
    """On pools that were widened before the clock starts."""
    return partial(dispatch.over_pages, widened(a, a.paged.q.dtype))


def prompt_work(a: Scaled) -> Work:
    (_, Hq, Nq, d), lengths = a.paged.q.shape, a.paged.lengths.tolist()
    pairs = sum(n * (n + 1) - max(n - Nq, 0) * (max(n - Nq, 0) + 1) for n in lengths) // 2
    return Work(4 * pairs * Hq * d, "TFLOP/s")


OURS = Peer("our 16-bit kernels", our_16_bit_kernels)
TEAMS = Rung("teams", "four warps share the keys or the queries", in_registers)
DECODE = Ladder(
    name="decode",
    inputs=inputs,
    verifier=close_to(reference),
    work=lambda a: paging.work(a.paged),
    rungs=[
        Rung("plain", "widen each byte as it is read", plain),
        Rung("staged", "widen on the way into shared memory", staged),
        Rung(
            "registers", "bytes in shared memory, widened in registers", partial(in_registers, stages=1, warps=1)
        ),
        Rung("pipelined", "the next tile is in flight", partial(in_registers, warps=1)),
        TEAMS,
    ],
    peers=[OURS, *sdpa_peers(lambda backend, a: paging.peer(backend, widened(a, a.paged.q.dtype)))],
    checks=[
        Case(torch.float16, B=3, Hq=8, Hkv=2, N=200, d=64, ragged=True),
        Case(torch.float16, B=2, Hq=3, Hkv=1, N=77, d=48, Nq=9, ragged=True),
    ],
    counted=[Case(torch.float16, B=1, Hq=8, Hkv=2, N=512, d=64)],
    timed=[Case(torch.bfloat16, B=B, Hq=32, Hkv=8, N=N, d=128) for B, N in ((1, 8192), (16, 2048))],
    full=[
        Case(torch.bfloat16, B=B, Hq=32, Hkv=8, N=N, d=128)
        for B, N in ((1, 32768), (32, 4096), (1, 131072), (8, 32768))
    ],
)
PREFILL = Ladder(
    name="prefill",
    inputs=inputs,
    verifier=close_to(reference),
    work=prompt_work,
    rungs=[TEAMS, Rung("once", "widen once, then the 16-bit kernels", widened_once)],
    peers=[OURS],
    checks=[Case(torch.float16, B=2, Hq=4, Hkv=2, N=150, d=64, Nq=37, ragged=True)],
    counted=[Case(torch.float16, B=1, Hq=4, Hkv=1, N=128, d=64, Nq=128)],
    timed=[Case(torch.bfloat16, B=1, Hq=32, Hkv=8, N=2048, d=128, Nq=2048)],
    full=[
        Case(torch.bfloat16, B=B, Hq=32, Hkv=8, N=8192, d=128, Nq=Nq) for B, Nq in ((1, 8192), (1, 512), (8, 64))
    ],
)
RECIPE = Recipe([DECODE, PREFILL], [Study("accuracy", cost_in_accuracy)], add_flags)

if __name__ == "__main__":
    main(RECIPE)
