"""05 Softmax: from three reads of a row to one, at any width.

Problem   y_i = exp(x_i) / sum_j exp(x_j) along the last dimension of x, in fp32, fp16 or bf16.
Cost      There are only a few FLOPs per element, and at least one read and one write, so memory is the limit. The
          textbook method reads the row three times: for its maximum m, for its sum d, and to divide.
Idea      exp overflows above 88, so work with exp(x_i - m). The sum does not have to wait for m. Keep it relative
          to the maximum so far, and correct it whenever the maximum changes.

              m = -inf, d = 0
              for each x_j:
                  m_new = max(m, x_j)
                  d = d * exp(m - m_new) + exp(x_j - m_new);  m = m_new
              for each x_i:
                  y_i = exp(x_i - m) / d

          Two pairs (m, d) merge by the same rule, so threads, warps and blocks can each take a part of the row.
          The row is now read twice instead of three times. To read it once, keep it on chip between the loops.
Paper     [1] Milakov, Gimelshein 2018, Online normalizer calculation for softmax  https://arxiv.org/abs/1805.02867
          Rungs 1, 2 and 3 are its Algorithms 1, 2 and 3. They agree in exact arithmetic, but not bit for bit.
          Unlike the paper, we allow m to be -inf for a while, as it is in a masked row. Flash attention
          (recipe 01) is built on the same pair, and calls d by the name l.

              rungs     what they do                                      between the loops, x is in
              1 to 3    the paper's algorithms                            global memory
              4 to 6    load more bytes at a time                         global memory
              7, 8      read the row only once                            shared memory; registers
              9, 10     give a narrow row less than a warp                registers
              11, 12    give a wide row several blocks                    global memory; shared memory

          A first reading can stop after rung 8. The later rungs are for unusual shapes.
Limits    The last dimension only, and no backward pass. A row that holds NaN or +inf, or only -inf, gives NaN, as
          in torch. Rung 12 needs an H100; on other cards, whatever does not fit in shared memory is read twice.
Try       1. In `safe`, set m to 0.0f after its loop, and run with --check: the ladder still passes, and the
             overflow study fails.
          2. In `shift_for`, return m, and run with --check. The rungs that keep a running m give NaN where a
             thread has seen no finite value yet, as in the masked case.
          3. Run with --arch sm_75 --shape rows=2,width=64000. Half of such a row fits in a T4's shared memory, so
             rung 7 reads one and a half times as much as it writes.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

from kernel_cookbook.bench import (
    Case,
    Finding,
    Ladder,
    Mismatch,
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
from kernel_cookbook.bench.outside import quack_peers
from kernel_cookbook.bench.peers import eager_and_compiled
from kernel_cookbook.inputs import VECTOR_BYTES, ceil_div, check_floats, dense, power_of_two_from, rows_aligned
from kernel_cookbook.kernel import HOPPER, Kernel, Snippet, card_of, is_hopper
from kernel_cookbook.memory import empty

import torch
from torch import Tensor

MAX_WIDTH = 2**30
MAX_THREADS = 1024  # that CUDA allows in a block
THREADS = 256  # in a block, for most rungs

# ---- Reference: the formula in float64 ----------------------------------------------------------------------


def reference(x: Tensor) -> Tensor:
    e = (x.double() - x.amax(-1, keepdim=True)).exp_()
    return e.div_(e.sum(-1, keepdim=True))


# ---- Rung 1: unsafe -----------------------------------------------------------------------------------------
# This is the formula as written. In every rung, x is [rows, width], is contiguous, and starts on a 16-byte
# boundary. Block b takes row b, and its thread t takes elements t, t + THREADS, and so on. Neighbouring threads
# therefore read neighbouring addresses, which the memory serves together. A tree then adds up the threads' sums:
#
#      thread      0      1      2      3      4   5   6   7
#      left = 4    0+4    1+5    2+6    3+7                       At each level the upper half is added to the
#      left = 2    0+2    1+3                                     lower half. The tree lies in shared memory,
#      left = 1    0+1                                            which all threads of a block can see.
#
# docs/primer.md explains blocks, warps, shared memory and barriers.

TREE_SUM = Snippet(r"""
// Adds up one value from each thread of the block, and gives the total to all of them.
__device__ float tree_sum(float mine) {
    __shared__ float tree[THREADS];
    tree[threadIdx.x] = mine;
    for (int left = THREADS / 2; left > 0; left /= 2) {
        __syncthreads();  // the level below is written
        if (threadIdx.x < left) {
            tree[threadIdx.x] += tree[threadIdx.x + left];
        }
    }
    __syncthreads();  // the root is written
    return tree[0];
}
""")

UNSAFE = Kernel(
    r"""
// T is the type of x. Whatever it is, the arithmetic is in float.
extern "C" __global__ void unsafe(const T* x, T* y, int width) {
    x += i64(blockIdx.x) * width;
    y += i64(blockIdx.x) * width;
    float d = 0.0f;
    for (int j = threadIdx.x; j < width; j += THREADS) {
        d += expf(x[j]);
    }
    d = tree_sum(d);
    for (int i = threadIdx.x; i < width; i += THREADS) {
        y[i] = T(expf(x[i]) / d);
    }
}
""",
    uses=[TREE_SUM],
)


def block_per_row(kernel: Kernel, x: Tensor) -> Tensor:
    """Launches `rows` blocks of THREADS threads. Each keyword becomes a #define."""
    rows, width = x.shape
    y = empty(x.shape, x.dtype, x.device)
    kernel(rows, THREADS, (x, y, width), T=x.dtype, THREADS=THREADS)
    return y


# ---- Rung 2: safe -------------------------------------------------------------------------------------------
# Rung 1 gives inf / inf once a value passes 88, and 0 / 0 if all lie below -104, as GPT-2's logits can. Softmax
# does not change when a constant is subtracted, so subtract the maximum. Finding it costs a third read.

SAFE = Kernel(
    r"""
// The same tree, with max in place of +.
__device__ float tree_max(float mine) {
    __shared__ float tree[THREADS];
    tree[threadIdx.x] = mine;
    for (int left = THREADS / 2; left > 0; left /= 2) {
        __syncthreads();  // the level below is written
        if (threadIdx.x < left) {
            tree[threadIdx.x] = max(tree[threadIdx.x], tree[threadIdx.x + left]);
        }
    }
    __syncthreads();  // the root is written
    return tree[0];
}

extern "C" __global__ void safe(const T* x, T* y, int width) {
    x += i64(blockIdx.x) * width;
    y += i64(blockIdx.x) * width;
    float m = -INFINITY;
    for (int k = threadIdx.x; k < width; k += THREADS) {
        m = max(m, float(x[k]));
    }
    m = tree_max(m);
    float d = 0.0f;
    for (int j = threadIdx.x; j < width; j += THREADS) {
        d += expf(x[j] - m);
    }
    d = tree_sum(d);
    for (int i = threadIdx.x; i < width; i += THREADS) {
        y[i] = T(expf(x[i] - m) / d);
    }
}
""",
    uses=[TREE_SUM],
)

# ---- Rung 3: online -----------------------------------------------------------------------------------------
# One loop finds both m and d, as in the Idea above. The trees go too, because each has nine barriers. The 32
# threads of a warp can read each other's registers with "shuffles", so only each warp's result needs shared
# memory. That is how block_max and block_sum work; common/cuda/reduce.cuh has a drawing.

NORMALIZER = Snippet(r"""
// exp(x - m), by the hardware's 2^x. Subtract first: x * LOG2_E - m * LOG2_E would save an instruction, but lose
// the difference of large values.
__device__ float exp_below(float x, float m) {
    return fast_exp2((x - m) * LOG2_E);
}

// What to subtract before exp. Until a finite value comes, m is -inf, and -inf - -inf would be NaN.
__device__ float shift_for(float m) {
    return m == -INFINITY ? 0.0f : m;
}

// The maximum m of the values so far, and their sum d of exp(x - m).
struct Normalizer {
    float m = -INFINITY;
    float d = 0.0f;

    // Makes d relative to a maximum that is at least as large.
    __device__ void raise_to(float m_new) {
        d *= exp_below(m, shift_for(m_new));
        m = m_new;
    }

    __device__ void add(float x) {
        raise_to(max(m, x));
        d += exp_below(x, shift_for(m));
    }

    // Sums that are relative to the same maximum simply add. Afterwards every thread holds the block's pair.
    __device__ void merge_block() {
        raise_to(block_max(m));
        d = block_sum(d);
    }

    __device__ float probability(float x) const {
        return exp_below(x, m) * (1.0f / d);
    }
};
""")

ONLINE = Kernel(
    r"""
extern "C" __global__ void online(const T* x, T* y, int width) {
    x += i64(blockIdx.x) * width;
    y += i64(blockIdx.x) * width;
    Normalizer normalizer;
    for (int j = threadIdx.x; j < width; j += THREADS) {
        normalizer.add(x[j]);
    }
    normalizer.merge_block();
    for (int i = threadIdx.x; i < width; i += THREADS) {
        y[i] = T(normalizer.probability(x[i]));
    }
}
""",
    uses=[NORMALIZER],
)

# ---- Rung 4: vectors ----------------------------------------------------------------------------------------
# Rung 3 loads 2 or 4 bytes at a time. A load takes hundreds of cycles, and with so few bytes on their way, the
# memory is mostly idle. One instruction can load a "vector" of 16 bytes: Vec<T>, in common/cuda/prelude.cuh.

VECTOR_STEPS = Snippet(
    r"""
constexpr int SIZE = Vec<T>::SIZE;  // elements in a vector

// As Normalizer::add, but m moves only once for the whole vector.
__device__ void add_vector(Normalizer& normalizer, Vec<T> x) {
    float m = normalizer.m;
#pragma unroll
    for (int i = 0; i < SIZE; i++) {
        m = max(m, x[i]);
    }
    normalizer.raise_to(m);
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < SIZE; i++) {
        sum += exp_below(x[i], shift_for(m));
    }
    normalizer.d += sum;
}

__device__ Vec<T> probabilities(const Normalizer& normalizer, Vec<T> x) {
    float y[SIZE];
#pragma unroll
    for (int i = 0; i < SIZE; i++) {
        y[i] = normalizer.probability(x[i]);
    }
    return Vec<T>::pack(y);
}
""",
    uses=[NORMALIZER],
)

IN_VECTORS = Kernel(
    r"""
extern "C" __global__ void vectors(const T* x, T* y, int width) {
    x += i64(blockIdx.x) * width;
    y += i64(blockIdx.x) * width;
    Normalizer normalizer;
    for (int v = threadIdx.x; v < width / SIZE; v += THREADS) {
        add_vector(normalizer, Vec<T>::load(x + v * SIZE));
    }
    normalizer.merge_block();
    for (int v = threadIdx.x; v < width / SIZE; v += THREADS) {
        probabilities(normalizer, Vec<T>::load(x + v * SIZE)).store(y + v * SIZE);
    }
}
""",
    uses=[VECTOR_STEPS],
)


def vectors(x: Tensor) -> Tensor:
    if x.shape[1] * x.element_size() % VECTOR_BYTES:
        raise Unsupported("needs rows of whole 16-byte vectors")
    return block_per_row(IN_VECTORS, x)


# ---- Rung 5: vectors at any width ---------------------------------------------------------------------------
# A vector must start on a 16-byte boundary. With an odd width, such as GPT-2's 50257 logits, most rows do not. So
# treat a row as a body of whole vectors between two edges. The first few threads take one edge element each:
#
#      boundaries   |       |       |       |       |       |
#      row               e e [ v 0 ] [ v 1 ] [ v 2 ] e e e          y has the same layout, so the same edges
#      thread            0 1                         2 3 4

ROW = Snippet(
    r"""
// One row of x and of y, as seen by one of the threads that share it.
struct Row {
    const T* x;     // the start of the body
    T* y;
    int vectors;    // in the body
    bool has_edge;  // whether this thread has an element of the edges
    int edge;       // which one, counted from the start of the body: negative in the left edge

    // The row is the `width` elements from `start` on.
    __device__ Row(const T* all_x, T* all_y, i64 start, int width, int thread) {
        int to_boundary = -start & (SIZE - 1);  // from the row's start up to a multiple of SIZE
        int left_edge = min(to_boundary, width);
        x = all_x + start + left_edge;
        y = all_y + start + left_edge;
        vectors = (width - left_edge) / SIZE;
        has_edge = thread < width - vectors * SIZE;
        edge = thread - left_edge + (thread < left_edge ? 0 : vectors * SIZE);
    }

    // Outside the row, everything reads as -inf, which adds nothing to m or d.
    __device__ float load_edge() const {
        return has_edge ? float(x[edge]) : -INFINITY;
    }

    __device__ Vec<T> load(int v) const {
        float nothing[SIZE];
        for (float& value : nothing) {
            value = -INFINITY;
        }
        return v < vectors ? Vec<T>::load(x + v * SIZE) : Vec<T>::pack(nothing);
    }

    __device__ void store_edge(float value) const {
        if (has_edge) {
            y[edge] = T(value);
        }
    }

    __device__ void store(int v, Vec<T> values) const {
        if (v < vectors) {
            values.store(y + v * SIZE);
        }
    }
};
""",
    uses=[VECTOR_STEPS],
)

EDGES = Kernel(
    r"""
extern "C" __global__ void edges(const T* x, T* y, int width) {
    Row row(x, y, i64(blockIdx.x) * width, width, threadIdx.x);
    Normalizer normalizer;
    for (int v = threadIdx.x; v < row.vectors; v += THREADS) {
        add_vector(normalizer, row.load(v));
    }
    normalizer.add(row.load_edge());
    normalizer.merge_block();
    for (int v = threadIdx.x; v < row.vectors; v += THREADS) {
        row.store(v, probabilities(normalizer, row.load(v)));
    }
    row.store_edge(normalizer.probability(row.load_edge()));
}
""",
    uses=[ROW],
)

# ---- Rungs 6 and 7: several loads in flight; the row in shared memory ---------------------------------------
# Rung 6. A thread does not wait at a load, only at the first use of its value. Rung 5 uses each vector at once.
# Here a thread asks for VECTORS of them before it uses the first, and a wider row gets more threads.
#
# Rung 7 (CACHED). The second loop reads the row from global memory again. Instead, let the first loop keep it in
# shared memory, or as much of it as fits. A thread reads back only what it wrote itself, so no barrier is needed.

LOOPS = Snippet(
    r"""
#if CACHED
extern __shared__ __align__(16) T cache[];  // its size is given at the launch
#endif

// `threads` threads share each loop. The first `kept` vectors of the row fit in the cache.
__device__ Normalizer first_loop(const Row& row, int thread, int threads, int kept) {
    Normalizer normalizer;
    float edge = row.load_edge();
    for (int first = thread; first < row.vectors; first += VECTORS * threads) {
        Vec<T> x[VECTORS];
#pragma unroll
        for (int n = 0; n < VECTORS; n++) {
            x[n] = row.load(first + n * threads);
        }
#pragma unroll
        for (int n = 0; n < VECTORS; n++) {
#if CACHED
            int v = first + n * threads;
            if (v < kept) {
                x[n].store(cache + v * SIZE);
            }
#endif
            add_vector(normalizer, x[n]);
        }
    }
    normalizer.add(edge);
    return normalizer;
}

// This loop runs backwards, because what was read last is the most likely to be in the L2 cache still.
__device__ void second_loop(const Row& row, int thread, int threads, int kept, Normalizer normalizer) {
    float edge = row.load_edge();
    int step = VECTORS * threads;
    int last_step = (ceil_div(row.vectors, step) - 1) * step;
    for (int first = last_step + thread; first >= 0; first -= step) {
        Vec<T> x[VECTORS];
#pragma unroll
        for (int n = 0; n < VECTORS; n++) {
            int v = first + n * threads;
#if CACHED
            x[n] = v < min(kept, row.vectors) ? Vec<T>::load(cache + v * SIZE) : row.load(v);
#else
            x[n] = row.load(v);
#endif
        }
#pragma unroll
        for (int n = 0; n < VECTORS; n++) {
            row.store(first + n * threads, probabilities(normalizer, x[n]));
        }
    }
    row.store_edge(normalizer.probability(edge));
}
""",
    uses=[ROW],
)

IN_SHARED = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(1024) in_shared(const T* x, T* y, int width, int kept) {
    Row row(x, y, i64(blockIdx.x) * width, width, threadIdx.x);
    Normalizer normalizer = first_loop(row, threadIdx.x, blockDim.x, kept);
    normalizer.merge_block();
    second_loop(row, threadIdx.x, blockDim.x, kept, normalizer);
}
""",
    uses=[LOOPS],
)

VECTORS = 4  # that a thread has in flight
RESERVED_BYTES = 1024  # of shared memory, for the reductions


def vectors_in_row(x: Tensor) -> int:
    return x.shape[1] * x.element_size() // VECTOR_BYTES


def vectors_that_fit(x: Tensor) -> int:
    """In one block's shared memory."""
    return (card_of(x.device).shared_limit - RESERVED_BYTES) // VECTOR_BYTES


def threads_to_hold(x: Tensor) -> int:
    """How many threads, in whole warps, hold the body of a row at VECTORS each."""
    return 32 * max(1, ceil_div(vectors_in_row(x), 32 * VECTORS))


def in_shared(x: Tensor, cached: bool = True) -> Tensor:
    rows, width = x.shape
    kept = min(vectors_in_row(x), vectors_that_fit(x)) if cached else 0
    threads = min(threads_to_hold(x), MAX_THREADS)
    y = empty(x.shape, x.dtype, x.device)
    IN_SHARED(rows, threads, (x, y, width, kept), kept * VECTOR_BYTES, T=x.dtype, VECTORS=VECTORS, CACHED=cached)
    return y


# ---- Rung 8: the row in registers ---------------------------------------------------------------------------
# Rung 7 computes exp of every element twice. A row of moderate width fits in a block's registers, and passes over
# registers cause no traffic. So go back to the three passes of rung 2, and keep each exp for the last pass.

IN_REGISTERS = Kernel(
    r"""
// Registers have no addresses. An array stays in them only if every index is a constant, so unroll the loops.
extern "C" __global__ void __launch_bounds__(1024) in_registers(const T* x, T* y, int width) {
    Row row(x, y, i64(blockIdx.x) * width, width, threadIdx.x);
    Vec<T> loaded[VECTORS];
#pragma unroll
    for (int n = 0; n < VECTORS; n++) {
        loaded[n] = row.load(threadIdx.x + n * blockDim.x);
    }
    float edge = row.load_edge();

    float m = edge;
#pragma unroll
    for (int n = 0; n < VECTORS; n++) {
#pragma unroll
        for (int i = 0; i < SIZE; i++) {
            m = max(m, loaded[n][i]);
        }
    }
    m = block_max(m);

    float e[VECTORS][SIZE];
    float d = exp_below(edge, m);
#pragma unroll
    for (int n = 0; n < VECTORS; n++) {
#pragma unroll
        for (int i = 0; i < SIZE; i++) {
            e[n][i] = exp_below(loaded[n][i], m);
            d += e[n][i];
        }
    }
    float inverse = 1.0f / block_sum(d);

#pragma unroll
    for (int n = 0; n < VECTORS; n++) {
#pragma unroll
        for (float& value : e[n]) {
            value *= inverse;
        }
        row.store(threadIdx.x + n * blockDim.x, Vec<T>::pack(e[n]));
    }
    row.store_edge(exp_below(edge, m) * inverse);
}
""",
    uses=[ROW],
)


def in_registers(x: Tensor) -> Tensor:
    if threads_to_hold(x) > MAX_THREADS:
        raise Unsupported("the row does not fit in a block's registers")
    y = empty(x.shape, x.dtype, x.device)
    IN_REGISTERS(len(x), threads_to_hold(x), (x, y, x.shape[1]), T=x.dtype, VECTORS=VECTORS)
    return y


# ---- Rungs 9 and 10: narrow rows ----------------------------------------------------------------------------
# Rung 9. A row of 64 elements is only 8 vectors, so most of a warp would be idle. Give each row a group of LANES
# lanes instead. Shuffles then do all the reducing, with no barrier. Edges would be a large part of such a row, so
# there are none: a lane loads "runs" of RUN elements, the longest that divide both a vector and the width.
#
#      width 24, RUN 4, LANES 4      row 0   [ L0 ][ L1 ][ L2 ][ L3 ][ L0 ][ L1 ]       To keep enough bytes in
#                                    row 1   [ L4 ][ L5 ][ L6 ][ L7 ][ L4 ][ L5 ]       flight, each group takes
#                                     ...                                               TURNS rows.
#
# Rung 10 (PACKED). At an odd width, a run is a single element, and a warp's accesses are scattered. But a block's
# rows lie end to end. So copy them to shared memory as one stretch of whole vectors, and work on them there.

NARROW_ROWS = Snippet(
    r"""
constexpr int RUN_BYTES = RUN * sizeof(T);
constexpr int ROWS = THREADS / LANES * TURNS;  // per block; if PACKED, a multiple of 8

// The row, within the block, that this lane works on in a turn.
__device__ int row_of(int turn) {
    return (turn * THREADS + threadIdx.x) / LANES;
}

// Which run of the row is this lane's run r, and whether it lies inside the row.
__device__ int place_of(int r) {
    return r * LANES + threadIdx.x % LANES;
}

__device__ bool in_row(int r, int width) {
    return place_of(r) * RUN < width;
}

// A run is one load or store of 2, 4, 8 or 16 bytes. It lies at the start of a Vec, whose rest is never used.
__device__ Vec<T> load_run(const T* row, int place) {
    if constexpr (RUN_BYTES == 16) {
        uint4 words = reinterpret_cast<const uint4*>(row)[place];
        return {{words.x, words.y, words.z, words.w}};
    } else if constexpr (RUN_BYTES == 8) {
        uint2 words = reinterpret_cast<const uint2*>(row)[place];
        return {{words.x, words.y}};
    } else if constexpr (RUN_BYTES == 4) {
        return {{reinterpret_cast<const u32*>(row)[place]}};
    } else {
        return {{reinterpret_cast<const u16*>(row)[place]}};
    }
}

__device__ void store_run(Vec<T> run, T* row, int place) {
    if constexpr (RUN_BYTES == 16) {
        reinterpret_cast<uint4*>(row)[place] = make_uint4(run.word[0], run.word[1], run.word[2], run.word[3]);
    } else if constexpr (RUN_BYTES == 8) {
        reinterpret_cast<uint2*>(row)[place] = make_uint2(run.word[0], run.word[1]);
    } else if constexpr (RUN_BYTES == 4) {
        reinterpret_cast<u32*>(row)[place] = run.word[0];
    } else {
        reinterpret_cast<u16*>(row)[place] = run.word[0];
    }
}

// This lane's HELD elements of a row.
struct Share {
    Vec<T> runs[HELD / RUN];

    // Past the row's end, every element is `outside`.
    __device__ void load(const T* row, int width, float outside) {
        float nothing[Vec<T>::SIZE];
        for (float& value : nothing) {
            value = outside;
        }
#pragma unroll
        for (int r = 0; r < HELD / RUN; r++) {
            runs[r] = in_row(r, width) ? load_run(row, place_of(r)) : Vec<T>::pack(nothing);
        }
    }

    __device__ float operator[](int i) const {
        return runs[i / RUN][i % RUN];
    }
};

__device__ void store_share(const float (&values)[HELD], T* row, int width) {
#pragma unroll
    for (int r = 0; r < HELD / RUN; r++) {
        float run[Vec<T>::SIZE] = {};
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            run[i] = values[r * RUN + i];
        }
        if (in_row(r, width)) {
            store_run(Vec<T>::pack(run), row, place_of(r));
        }
    }
}

#if PACKED
// The whole block copies its rows, which have `count` elements in all. Any 8 rows are a whole number of vectors.
__device__ void copy_rows(T* to, const T* from, int count) {
    constexpr int SIZE = Vec<T>::SIZE;
    constexpr int VECTORS = ceil_div(TURNS * HELD, SIZE);
    Vec<T> vectors[VECTORS] = {};
#pragma unroll
    for (int n = 0; n < VECTORS; n++) {
        int v = n * THREADS + threadIdx.x;
        if (v < count / SIZE) {
            vectors[n] = Vec<T>::load(from + v * SIZE);
        }
    }
#pragma unroll
    for (int n = 0; n < VECTORS; n++) {
        int v = n * THREADS + threadIdx.x;
        if (v < count / SIZE) {
            vectors[n].store(to + v * SIZE);
        }
    }
    int rest = count / SIZE * SIZE + threadIdx.x;  // only the last block can have any
    if (rest < count) {
        to[rest] = from[rest];
    }
}
#endif
""",
)

NARROW = Kernel(
    r"""
__device__ void softmax_row(const Share& x, T* y, int width) {
    float m = x[0];
#pragma unroll
    for (int i = 1; i < HELD; i++) {
        m = max(m, x[i]);
    }
    m = warp_max<LANES>(m);
    float e[HELD];
    float d = 0.0f;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        e[i] = exp_below(x[i], m);
        d += e[i];
    }
    float inverse = __fdividef(1.0f, warp_sum<LANES>(d));
#pragma unroll
    for (float& value : e) {
        value *= inverse;
    }
    store_share(e, y, width);
}

extern "C" __global__ void __launch_bounds__(THREADS) narrow(const T* x, T* y, i64 all_rows, int width) {
    // On an H100, these two let the launch of each kernel overlap the one before it: see common/cuda/prelude.cuh.
    let_later_kernels_start();
    wait_for_earlier_kernels();
    x += i64(blockIdx.x) * ROWS * width;
    y += i64(blockIdx.x) * ROWS * width;
    int rows = min(all_rows - i64(blockIdx.x) * ROWS, i64(ROWS));
#if PACKED
    __shared__ __align__(16) T staged[ROWS * LANES * HELD];
    copy_rows(staged, x, rows * width);
    __syncthreads();  // the rows of x are complete
    const T* from = staged;
    T* to = staged;
#else
    const T* from = x;
    T* to = y;
#endif
    Share shares[TURNS];  // past the last row, lanes get a width of 0: they must still take part in the shuffles
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        shares[turn].load(from + row_of(turn) * width, row_of(turn) < rows ? width : 0, -INFINITY);
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        softmax_row(shares[turn], to + row_of(turn) * width, row_of(turn) < rows ? width : 0);
    }
#if PACKED
    __syncthreads();  // the rows of y are complete
    copy_rows(y, staged, rows * width);
#endif
}
""",
    uses=[NORMALIZER, NARROW_ROWS],
)

NARROW_WIDTH = 32 * 32  # a whole warp, at 32 elements per lane
NARROW_THREADS = 128


def run_length(x: Tensor) -> int:
    return math.gcd(x.shape[1], VECTOR_BYTES // x.element_size())


def plan_narrow(x: Tensor, packed: bool) -> tuple[int, dict[str, int]]:
    """The number of blocks, and the defines of NARROW_ROWS. Turns bring a lane's load up to 32 bytes or more."""
    rows, width = x.shape
    if not 0 < width <= NARROW_WIDTH:
        raise Unsupported(f"needs a width of 1 to {NARROW_WIDTH}")
    # Fewer lanes need fewer shuffles, but in global memory their accesses are more scattered.
    lanes, run = min(32, power_of_two_from(ceil_div(width, 32 if packed else 24))), run_length(x)
    step = max(run, 4)  # each count of elements is compiled separately, so not every count is offered
    held = ceil_div(width, lanes * step) * step
    held_bytes = held * x.element_size()
    turns = 2 if held_bytes <= 16 else 1
    if packed:  # a block that waits at barriers needs twice as much on its way
        turns *= 2 if held_bytes <= 32 or lanes == 32 else 1
    defines = {"LANES": lanes, "RUN": run, "HELD": held, "TURNS": turns, "PACKED": packed}
    return ceil_div(rows, NARROW_THREADS // lanes * turns), defines | {"THREADS": NARROW_THREADS}


def narrow(x: Tensor, packed: bool = False) -> Tensor:
    blocks, defines = plan_narrow(x, packed)
    y = empty(x.shape, x.dtype, x.device)
    NARROW(blocks, NARROW_THREADS, (x, y, *x.shape), early=True, T=x.dtype, **defines)
    return y


def packed(x: Tensor) -> Tensor:
    return narrow(x, packed=True)


# ---- Rung 11: several blocks per row ------------------------------------------------------------------------
# A block runs on one SM, so a few wide rows leave most SMs idle. Give each row many blocks. They cannot wait for
# each other, so the two loops become two kernels. The first leaves a pair (m, d) for each block, and in the second
# every block merges the pairs of its row. The row is read twice again, but a few rows stay in the L2 cache.

PAIRS = Kernel(
    r"""
// The grid is (rows, blocks per row). The threads of all of a row's blocks share the loop, and keep nothing.
extern "C" __global__ void pairs(const T* x, T* y, float* m, float* d, int width) {
    int thread = blockIdx.y * blockDim.x + threadIdx.x;
    Row row(x, y, i64(blockIdx.x) * width, width, thread);
    Normalizer normalizer = first_loop(row, thread, gridDim.y * blockDim.x, 0);
    normalizer.merge_block();
    if (threadIdx.x == 0) {
        m[i64(blockIdx.x) * gridDim.y + blockIdx.y] = normalizer.m;
        d[i64(blockIdx.x) * gridDim.y + blockIdx.y] = normalizer.d;
    }
}
""",
    uses=[LOOPS],
)

NORMALIZE = Kernel(
    r"""
// The grid is the same. A block has at least as many threads as its row has pairs.
extern "C" __global__ void normalize(const T* x, T* y, const float* m, const float* d, int width) {
    Normalizer normalizer;
    if (threadIdx.x < gridDim.y) {
        normalizer.m = m[i64(blockIdx.x) * gridDim.y + threadIdx.x];
        normalizer.d = d[i64(blockIdx.x) * gridDim.y + threadIdx.x];
    }
    normalizer.merge_block();
    int thread = blockIdx.y * blockDim.x + threadIdx.x;
    Row row(x, y, i64(blockIdx.x) * width, width, thread);
    second_loop(row, thread, gridDim.y * blockDim.x, 0, normalizer);
}
""",
    uses=[LOOPS],
)

BLOCKS_TO_FILL_AN_SM = 4


def split(x: Tensor) -> Tensor:
    rows, width = x.shape
    to_fill_the_gpu = ceil_div(card_of(x.device).sm_count * BLOCKS_TO_FILL_AN_SM, max(rows, 1))
    to_hold_the_row = ceil_div(threads_to_hold(x), THREADS)
    blocks = min(to_fill_the_gpu, to_hold_the_row, THREADS)
    m, d = empty((2, rows, blocks), torch.float32, x.device)
    y = empty(x.shape, x.dtype, x.device)
    for kernel in (PAIRS, NORMALIZE):
        kernel((rows, blocks), THREADS, (x, y, m, d, width), T=x.dtype, VECTORS=VECTORS, CACHED=False)
    return y


# ---- Rung 12: a cluster per row -----------------------------------------------------------------------------
# In rungs 7 and 8, a very wide row takes a whole SM, or does not fit at all. The SM then runs only one block,
# which either reads or writes at any moment. On an H100, up to 8 blocks can form a "cluster": they run at the same
# time, and can write to each other's shared memory. So each block keeps a slice of the row, and sends its pair
# (m, d) to all the others.

IN_CLUSTER = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(THREADS) __cluster_dims__(CLUSTER)
in_cluster(const T* x, T* y, int width, int slice) {
    extern __shared__ __align__(128) T cache[];  // cp_async is slower if a line of 128 bytes straddles two here
    __shared__ float4 pairs[CLUSTER];  // m and d from each block, padded to the 16 bytes that are sent at a time
    __shared__ Mbarrier received;      // a barrier that can wait for bytes: see common/cuda/hopper.cuh
    if (threadIdx.x == 0) {
        received.init(1);
    }
    let_later_kernels_start();
    wait_for_earlier_kernels();

    // cp_async copies to shared memory without passing through registers, so the whole slice can be in flight.
    int first = min(cluster_rank() * slice, width);
    Row row(x, y, i64(blockIdx.x / CLUSTER) * width + first, min(slice, width - first), threadIdx.x);
    for (int v = threadIdx.x; v < row.vectors; v += THREADS) {
        cp_async(cache + v * SIZE, row.x + v * SIZE);
    }
    cp_async_commit();
    float edge = row.load_edge();
    cluster_sync();  // every block is ready to receive
    // A pair may land before this arrival, but the barrier cannot open without it.
    if (threadIdx.x == 0) {
        received.arrive_expecting(sizeof(pairs));
    }
    cp_async_wait<0>();

    Normalizer own;
    for (int v = threadIdx.x; v < row.vectors; v += THREADS) {
        add_vector(own, Vec<T>::load(cache + v * SIZE));
    }
    own.add(edge);
    own.merge_block();
    if (threadIdx.x < CLUSTER) {
        send_to_block(threadIdx.x, &pairs[cluster_rank()], make_float4(own.m, own.d, 0.0f, 0.0f), received);
    }
    received.wait(0);

    float4 pair = pairs[lane_id() % CLUSTER];
    Normalizer normalizer{pair.x, pair.y};
    normalizer.raise_to(warp_max<CLUSTER>(normalizer.m));
    normalizer.d = warp_sum<CLUSTER>(normalizer.d);
    for (int v = threadIdx.x; v < row.vectors; v += THREADS) {
        row.store(v, probabilities(normalizer, Vec<T>::load(cache + v * SIZE)));
    }
    row.store_edge(normalizer.probability(edge));
}
""",
    uses=[HOPPER, ROW],
)

MAX_CLUSTER = 8
CLUSTER_WIDTH = 16384  # above this, a row takes more than half of an SM's registers in rung 8
SLICE_BYTES = 56 * 1024  # small enough for several blocks to share an SM


def why_not_cluster(x: Tensor) -> str | None:
    if not is_hopper(x.device):
        return "needs compute capability 9.0"
    fits = vectors_in_row(x) < MAX_CLUSTER * vectors_that_fit(x)
    return None if fits else "the row does not fit in a cluster's shared memory"


def in_cluster(x: Tensor) -> Tensor:
    if reason := why_not_cluster(x):
        raise Unsupported(reason)
    rows, width = x.shape
    cluster = min(max(power_of_two_from(ceil_div(x[0].nbytes, SLICE_BYTES)), 2), MAX_CLUSTER)
    slice_bytes = ceil_div(width * x.element_size(), cluster * VECTOR_BYTES) * VECTOR_BYTES
    threads = THREADS if slice_bytes <= SLICE_BYTES else 2 * THREADS
    y = empty(x.shape, x.dtype, x.device)
    arguments = (x, y, width, slice_bytes // x.element_size())
    IN_CLUSTER(
        rows * cluster, threads, arguments, slice_bytes, early=True, T=x.dtype, THREADS=threads, CLUSTER=cluster
    )
    return y


# ---- The recipe's function ----------------------------------------------------------------------------------


def best_rung(x: Tensor) -> Callable[[Tensor], Tensor]:
    rows, width = x.shape
    if width <= NARROW_WIDTH:
        return narrow if rows_aligned(x) else packed
    many_rows = 2 * rows > card_of(x.device).sm_count
    if many_rows and width > CLUSTER_WIDTH and not why_not_cluster(x):
        return in_cluster
    if threads_to_hold(x) <= MAX_THREADS:
        return in_registers
    return in_shared if many_rows else split


def softmax(x: Tensor) -> Tensor:
    """kc.softmax: checks the argument and calls the best rung for its shape."""
    check_floats(x=x)
    width = x.shape[-1] if x.dim() else 1
    if width > MAX_WIDTH:
        raise ValueError(f"the last dimension of x must be at most {MAX_WIDTH}, not {width}")
    if x.numel() == 0:
        return empty(x.shape, x.dtype, x.device)
    rows = dense(x).view(-1, width)
    return best_rung(rows)(rows).view(x.shape)


# ---- Study: where rung 1 breaks -----------------------------------------------------------------------------


def overflow(session: Session) -> Iterator[Finding]:
    x = torch.randn(4, 100, generator=torch.Generator().manual_seed(0)).to(session.device)
    rows: list[list[str | int | float]] = []
    for shift in (0, 80, 90, 10000, -120):
        broken = int(block_per_row(UNSAFE, x + shift).isfinite().logical_not().sum())
        if bool(broken) != (abs(shift) > 88):
            raise Mismatch(f"with {shift} added, the unsafe rung gave {broken} values that are not finite")
        portable = [rung for rung in LADDER.rungs[1:] if rung.run is not in_cluster]
        error = max(compare(rung.run(x + shift), reference(x + shift)).error for rung in portable)
        rows.append([shift, f"{broken} of {x.numel()}", f"{error:.1e}"])
    yield Finding(
        "The same fp32 rows with a constant added",
        ["constant", "unsafe: NaN or inf", "other rungs: worst error"],
        rows,
        "The answer should not change. But exp gives inf above 88, and 0 below -104.",
    )


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def inputs(dtype: torch.dtype, device: torch.device, rows: int, width: int, masked: bool = False) -> tuple[Tensor]:
    if not 1 <= width <= MAX_WIDTH:
        raise ValueError(f"width must be from 1 to {MAX_WIDTH}")
    x = torch.randn(rows, width, dtype=dtype, device=device)
    if masked:
        x[:, : width // 2] = -math.inf
    return (x,)


LADDER = Ladder(
    name="softmax",
    inputs=inputs,
    verifier=close_to(reference),
    work=lambda x: Work(2 * x.nbytes, "GB/s", operations=5 * x.numel()),  # maximum, subtract, exp, sum, divide
    rungs=[
        Rung("unsafe", "the formula as written", partial(block_per_row, UNSAFE)),
        Rung("safe", "subtract the maximum", partial(block_per_row, SAFE)),
        Rung("online", "m and d in one loop; shuffles", partial(block_per_row, ONLINE)),
        Rung("vectors", "16 bytes per load", vectors),
        Rung("edges", "vectors at any width", partial(block_per_row, EDGES)),
        Rung("batched", "several loads in flight", partial(in_shared, cached=False)),
        Rung("shared", "the row stays in shared memory", in_shared),
        Rung("registers", "the row stays in registers; one exp", in_registers),
        Rung("narrow", "a few lanes per row", narrow),
        Rung("packed", "narrow rows are copied together", packed),
        Rung("split", "many blocks, for few wide rows", split),
        Rung("cluster", "several blocks keep one row on chip", in_cluster),
    ],
    peers=[*eager_and_compiled(lambda x: x.softmax(-1)), *quack_peers("softmax", lambda x: (x,))],
    checks=[
        Case(torch.float32, rows=5, width=3),
        Case(torch.float16, rows=9, width=1001),
        Case(torch.bfloat16, rows=37, width=72, masked=True),
        Case(torch.bfloat16, rows=3, width=9001, masked=True),
        Case(torch.float32, rows=2, width=60001),
    ],
    counted=[Case(torch.float16, rows=16, width=4096), Case(torch.float16, rows=256, width=33)],
    timed=[
        Case(torch.float16, rows=rows, width=width)
        for rows, width in ((4096, 4096), (65536, 197), (512, 50257), (4, 262144))
    ],
    full=[
        Case(dtype, rows=rows, width=width)
        for dtype in (torch.float32, torch.bfloat16)
        for rows, width in ((1024, 1024), (4096, 4096), (4096, 50257), (1024, 131072), (262144, 64), (65536, 197))
    ],
)
RECIPE = Recipe([LADDER], [Study("overflow", overflow)])

if __name__ == "__main__":
    main(RECIPE)
