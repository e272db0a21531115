"""05 Softmax: from three reads of a row to one, at any width.

Problem   y_i = exp(x_i) / sum_j exp(x_j) along the last dimension of x, in fp32, fp16 or bf16.
Cost      A handful of FLOPs an element, against one read and one write at the least: memory is the limit. The
          textbook way reads the row three times, for its maximum m, for its sum d, and to divide.
Idea      exp overflows past 88, so work with exp(x_i - m). The sum need not wait for m: keep it relative to the
          maximum so far, and correct it when that moves.

              m = -inf, d = 0
              for each x_j:
                  m_new = max(m, x_j)
                  d = d * exp(m - m_new) + exp(x_j - m_new);  m = m_new
              for each x_i:
                  y_i = exp(x_i - m) / d

          Two pairs (m, d) merge by the same rule, so threads, warps and blocks can each take a part of the row.
          That makes three reads two. Only keeping the row on chip between the loops makes them one.
Paper     [1] Milakov, Gimelshein 2018, Online normalizer calculation for softmax  https://arxiv.org/abs/1805.02867
          Rungs 1, 2 and 3 are its Algorithms 1, 2 and 3. They agree in exact arithmetic, not bit for bit.

              symbol   variable   rungs 1 to 3     rung 4          rung 5      rung 6
              x        x          global memory    shared memory   registers   global memory
              m, d     m, d       registers        registers       registers   registers, then global memory

          We depart from it in letting m be -inf for a while, as it is in a masked row. Flash attention
          (recipe 01) is built on the same pair, and calls d by the name l.
Limits    The last dimension only, and no backward pass. A row that holds NaN or +inf, or only -inf, gives NaN, as
          in torch. What does not fit in one block's shared memory is read twice; on an H100, production kernels
          spread such a row over the shared memory of a cluster of blocks.
Try       1. In `safe`, set m to 0.0f after its loop, and run with --check: the ladder still passes, and the
             overflow study fails.
          2. In `shift_for`, return m, and run with --check. Rungs 3, 4 and 6, which keep a running m, give NaN
             where a thread has seen no finite value yet, as in the masked case.
          3. Run with --arch sm_75 --shape rows=2,width=64000. Half of such a row fits in a T4's shared memory, so
             rung 4 reads one and a half times what it writes.
"""

import math
from collections.abc import Iterator
from functools import partial

from kernel_cookbook.bench import Case, Ladder, Recipe, Rung, Session, Study, Unsupported, Work, main
from kernel_cookbook.bench.peers import eager_and_compiled
from kernel_cookbook.bench.results import Finding
from kernel_cookbook.bench.verify import Mismatch, close_to, compare
from kernel_cookbook.cards import card_of
from kernel_cookbook.inputs import VECTOR_BYTES, ceil_div, check_floats, dense
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.memory import empty

import torch
from torch import Tensor

MAX_WIDTH = 2**30
MAX_THREADS = 1024  # that CUDA allows a block
THREADS = 256  # in a block of rungs 1, 2, 3 and 6

# ---- Reference: the formula in float64 ----------------------------------------------------------------------


def reference(x: Tensor) -> Tensor:
    e = (x.double() - x.amax(-1, keepdim=True)).exp_()
    return e.div_(e.sum(-1, keepdim=True))


# ---- Rung 1: unsafe -----------------------------------------------------------------------------------------
# The formula as written. As in every rung, x is [rows, width], contiguous, and starts on a 16-byte boundary.
# Block b takes row b, and its thread t takes elements t, t + THREADS, ... So at any moment neighbouring threads
# read neighbouring addresses, which the memory serves in one go. A tree then adds up the threads' sums:
#
#      thread      0      1      2      3      4   5   6   7
#      left = 4    0+4    1+5    2+6    3+7                       At each level the upper half is added to the
#      left = 2    0+2    1+3                                     lower half. The tree lies in shared memory,
#      left = 1    0+1                                            which all threads of a block can see.
#
# docs/primer.md explains blocks, warps, shared memory and barriers.

TREE = Snippet(r"""
// Combines one value from each thread of the block, and gives the result to all of them.
template <class Combine>
__device__ float tree_reduce(float mine, Combine combine) {
    __shared__ float tree[THREADS];
    tree[threadIdx.x] = mine;
    for (int left = THREADS / 2; left > 0; left /= 2) {
        __syncthreads();  // the level below is written
        if (threadIdx.x < left) {
            tree[threadIdx.x] = combine(tree[threadIdx.x], tree[threadIdx.x + left]);
        }
    }
    __syncthreads();  // the root is written
    float root = tree[0];
    __syncthreads();  // every thread has read it, so the next reduction may overwrite
    return root;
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
    d = tree_reduce(d, [](float a, float b) { return a + b; });
    for (int i = threadIdx.x; i < width; i += THREADS) {
        y[i] = T(expf(x[i]) / d);
    }
}
""",
    uses=[TREE],
)


def block_a_row(kernel: Kernel, x: Tensor) -> Tensor:
    """Launches rung 1, 2 or 3: `rows` blocks of THREADS threads. Each keyword becomes a #define."""
    rows, width = x.shape
    y = empty(x.shape, x.dtype, x.device)
    kernel(rows, THREADS, (x, y, width), T=x.dtype, THREADS=THREADS)
    return y


# ---- Rung 2: safe -------------------------------------------------------------------------------------------
# Rung 1 gives inf / inf once a value passes 88, and 0 / 0 if all lie below -104, as GPT-2's logits can. Softmax
# does not change when a constant is subtracted, so subtract the maximum. Finding it costs a third read.

SAFE = Kernel(
    r"""
extern "C" __global__ void safe(const T* x, T* y, int width) {
    x += i64(blockIdx.x) * width;
    y += i64(blockIdx.x) * width;
    float m = -INFINITY;
    for (int k = threadIdx.x; k < width; k += THREADS) {
        m = max(m, float(x[k]));
    }
    m = tree_reduce(m, [](float a, float b) { return max(a, b); });
    float d = 0.0f;
    for (int j = threadIdx.x; j < width; j += THREADS) {
        d += expf(x[j] - m);
    }
    d = tree_reduce(d, [](float a, float b) { return a + b; });
    for (int i = threadIdx.x; i < width; i += THREADS) {
        y[i] = T(expf(x[i] - m) / d);
    }
}
""",
    uses=[TREE],
)

# ---- Rung 3: online -----------------------------------------------------------------------------------------
# One loop finds both m and d, as in the Idea above. The trees go too, with their ten barriers each. The 32 threads
# of a warp can read each other's registers, by shuffles, so only each warp's result needs shared memory: that is
# how block_max and block_sum work, and common/cuda/reduce.cuh draws it.

NORMALIZER = Snippet(r"""
// exp(x - m), by the hardware's 2^x. Subtract first: x * LOG2_E - m * LOG2_E would save an instruction, but lose
// the difference of large values.
__device__ float exp_below(float x, float m) {
    return fast_exp2((x - m) * LOG2_E);
}

// What to subtract before exp. Until a finite value comes m is -inf, and -inf - -inf would be NaN.
__device__ float shift_for(float m) {
    return m == -INFINITY ? 0.0f : m;
}

// Of the values so far: their maximum m, and the sum d of exp(x - m).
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

# ---- Rung 4: the row in shared memory -----------------------------------------------------------------------
# Rung 3 reads the row twice, 2 or 4 bytes at a time: too few bytes are in flight to keep the memory busy. Here a
# thread asks for several vectors of 16 bytes at once, and keeps what it read in shared memory for the second loop.
#
# A vector must start on a 16-byte boundary, and with an odd width most rows do not. So a row is a body of whole
# vectors between two edges, and the first few threads take one element of the edges each:
#
#      boundaries   |       |       |       |       |       |
#      row               e e [ v 0 ] [ v 1 ] [ v 2 ] e e e          y has the same layout, so the same edges
#      thread            0 1                         2 3 4

ROW = Snippet(
    r"""
constexpr int SIZE = Vec<T>::SIZE;  // elements in a vector

// One row of x and of y, as one of the threads that share it sees it.
struct Row {
    const T* x;     // the start of the body
    T* y;
    int vectors;    // in the body
    bool has_edge;  // whether an element of the edges falls to this thread
    int edge;       // which one, counted from the start of the body: negative in the left edge

    __device__ Row(const T* all_x, T* all_y, i64 row, int width, int thread) {
        int to_boundary = -row * width & (SIZE - 1);  // from the row's start up to a multiple of SIZE
        int left_edge = min(to_boundary, width);
        x = all_x + row * width + left_edge;
        y = all_y + row * width + left_edge;
        vectors = (width - left_edge) / SIZE;
        has_edge = thread < width - vectors * SIZE;
        edge = thread - left_edge + (thread < left_edge ? 0 : vectors * SIZE);
    }

    // Outside the row everything is -inf, which adds nothing to m or d.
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

    __device__ void store(int v, const float (&values)[SIZE]) const {
        if (v < vectors) {
            Vec<T>::pack(values).store(y + v * SIZE);
        }
    }
};
""",
    uses=[NORMALIZER],
)

LOOPS = Snippet(
    r"""
// As Normalizer::add, but m moves once a vector, not once an element.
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

// The two loops, shared by `threads` threads. The first `kept` vectors wait in `cache` in between. A thread reads
// back only what it wrote itself, so they need no barrier.
__device__ Normalizer first_loop(const Row& row, int thread, int threads, T* cache, int kept) {
    Normalizer normalizer;
    float edge = row.load_edge();
    for (int first = thread; first < row.vectors; first += VECTORS * threads) {
        Vec<T> x[VECTORS];
#pragma unroll
        for (int n = 0; n < VECTORS; n++) {  // a load does not wait: only the first use of its value does
            x[n] = row.load(first + n * threads);
        }
#pragma unroll
        for (int n = 0; n < VECTORS; n++) {
            int v = first + n * threads;
            if (v < kept) {
                x[n].store(cache + v * SIZE);
            }
            add_vector(normalizer, x[n]);
        }
    }
    normalizer.add(edge);
    return normalizer;
}

// Backwards: what was not kept was read last, and is the likeliest to be in the L2 cache still.
__device__ void second_loop(const Row& row, int thread, int threads, const T* cache, int kept,
                            Normalizer normalizer) {
    float edge = row.load_edge();
    int step = VECTORS * threads;
    int last_step = (ceil_div(row.vectors, step) - 1) * step;
    for (int first = last_step + thread; first >= 0; first -= step) {
        Vec<T> x[VECTORS];
#pragma unroll
        for (int n = 0; n < VECTORS; n++) {
            int v = first + n * threads;
            x[n] = v < min(kept, row.vectors) ? Vec<T>::load(cache + v * SIZE) : row.load(v);
        }
#pragma unroll
        for (int n = 0; n < VECTORS; n++) {
            float y[SIZE];
#pragma unroll
            for (int i = 0; i < SIZE; i++) {
                y[i] = normalizer.probability(x[n][i]);
            }
            row.store(first + n * threads, y);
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
    extern __shared__ __align__(16) T cache[];  // its size is given at the launch
    Row row(x, y, blockIdx.x, width, threadIdx.x);
    Normalizer normalizer = first_loop(row, threadIdx.x, blockDim.x, cache, kept);
    normalizer.merge_block();
    second_loop(row, threadIdx.x, blockDim.x, cache, kept, normalizer);
}
""",
    uses=[LOOPS],
)

VECTORS = 4  # that a thread has in flight
RESERVED_BYTES = 1024  # of shared memory, for the reductions


def vectors_in_row(x: Tensor) -> int:
    return x.shape[1] * x.element_size() // VECTOR_BYTES


def threads_to_hold(x: Tensor) -> int:
    """How many threads hold the body of a row, at VECTORS each."""
    return ceil_div(vectors_in_row(x), VECTORS)


def in_shared(x: Tensor) -> Tensor:
    rows, width = x.shape
    room = (card_of(x.device).shared_limit - RESERVED_BYTES) // VECTOR_BYTES
    kept = min(vectors_in_row(x), room)
    warps = max(1, ceil_div(threads_to_hold(x), 32))
    threads = min(32 * warps, MAX_THREADS)
    y = empty(x.shape, x.dtype, x.device)
    IN_SHARED(rows, threads, (x, y, width, kept), shared=kept * VECTOR_BYTES, T=x.dtype, VECTORS=VECTORS)
    return y


# ---- Rung 5: the row in registers ---------------------------------------------------------------------------
# Rung 4 takes exp of every element twice, and gives even a short row a block. A row of moderate width fits in the
# registers. All its loads then start at once, and as passes over registers cost no traffic, rung 2's three are the
# best: exp is taken once and kept. A short row gets LANES threads of one warp, and so needs no barrier at all.

IN_REGISTERS = Kernel(
    r"""
constexpr bool BLOCK_A_ROW = LANES == 0;

__device__ float row_max(float m) {
    return BLOCK_A_ROW ? block_max(m) : warp_max<LANES>(m);
}

__device__ float row_sum(float d) {
    return BLOCK_A_ROW ? block_sum(d) : warp_sum<LANES>(d);
}

// Registers have no addresses. An array stays in them only if every index is a constant: hence the unrolling.
extern "C" __global__ void __launch_bounds__(1024) in_registers(const T* x, T* y, i64 rows, int width) {
    int threads = BLOCK_A_ROW ? blockDim.x : LANES;
    int thread = BLOCK_A_ROW ? threadIdx.x : threadIdx.x % threads;
    i64 index = BLOCK_A_ROW ? blockIdx.x : global_thread_id() / threads;
    Row row(x, y, index, index < rows ? width : 0, thread);  // spare lanes get an empty row: shuffles need them

    Vec<T> loaded[VECTORS];
#pragma unroll
    for (int n = 0; n < VECTORS; n++) {
        loaded[n] = row.load(thread + n * threads);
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
    m = row_max(m);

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
    float inverse = 1.0f / row_sum(d);

#pragma unroll
    for (int n = 0; n < VECTORS; n++) {
#pragma unroll
        for (float& value : e[n]) {
            value *= inverse;
        }
        row.store(thread + n * threads, e[n]);
    }
    row.store_edge(exp_below(edge, m) * inverse);
}
""",
    uses=[ROW],
)


def in_registers(x: Tensor) -> Tensor:
    rows, width = x.shape
    needed = threads_to_hold(x)
    if needed > MAX_THREADS:
        raise Unsupported("the row does not fit in a block's registers")
    if width * x.element_size() % VECTOR_BYTES:
        needed = max(needed, 16)  # the edges have up to 14 elements
    if needed <= 32:
        lanes = min(count for count in (4, 16, 32) if count >= needed)
        blocks, threads = ceil_div(rows * lanes, 128), 128
    else:
        lanes = 0
        blocks, threads = rows, 32 * ceil_div(needed, 32)
    y = empty(x.shape, x.dtype, x.device)
    IN_REGISTERS(blocks, threads, (x, y, rows, width), T=x.dtype, VECTORS=VECTORS, LANES=lanes)
    return y


# ---- Rung 6: several blocks a row ---------------------------------------------------------------------------
# A block runs on one SM, so a few wide rows leave most SMs idle. Give each row many blocks. They cannot wait for
# each other, so the two loops become two kernels: one leaves a pair (m, d) for each block, and in the next every
# block merges the pairs of its row. The row is read twice again, but a few rows stay in the L2 cache.

PAIRS = Kernel(
    r"""
// The grid is (rows, blocks a row). The threads of all a row's blocks share the loop, and keep nothing.
extern "C" __global__ void pairs(const T* x, T* y, float* m, float* d, int width) {
    int thread = blockIdx.y * blockDim.x + threadIdx.x;
    Row row(x, y, blockIdx.x, width, thread);
    Normalizer normalizer = first_loop(row, thread, gridDim.y * blockDim.x, nullptr, 0);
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
// The same grid. A block has at least as many threads as its row has pairs.
extern "C" __global__ void normalize(const T* x, T* y, const float* m, const float* d, int width) {
    Normalizer normalizer;
    if (threadIdx.x < gridDim.y) {
        normalizer.m = m[i64(blockIdx.x) * gridDim.y + threadIdx.x];
        normalizer.d = d[i64(blockIdx.x) * gridDim.y + threadIdx.x];
    }
    normalizer.merge_block();
    int thread = blockIdx.y * blockDim.x + threadIdx.x;
    second_loop(Row(x, y, blockIdx.x, width, thread), thread, gridDim.y * blockDim.x, nullptr, 0, normalizer);
}
""",
    uses=[LOOPS],
)

BLOCKS_TO_FILL_AN_SM = 4


def split(x: Tensor) -> Tensor:
    rows, width = x.shape
    to_fill_the_gpu = ceil_div(card_of(x.device).sm_count * BLOCKS_TO_FILL_AN_SM, max(rows, 1))
    to_hold_the_row = ceil_div(threads_to_hold(x), THREADS)
    blocks = max(1, min(to_fill_the_gpu, to_hold_the_row, THREADS))
    m, d = empty((2, rows, blocks), torch.float32, x.device)
    y = empty(x.shape, x.dtype, x.device)
    for kernel in (PAIRS, NORMALIZE):
        kernel((rows, blocks), THREADS, (x, y, m, d, width), T=x.dtype, VECTORS=VECTORS)
    return y


# ---- The recipe's function ----------------------------------------------------------------------------------


def softmax(x: Tensor) -> Tensor:
    """kc.softmax: checks the argument and calls the best rung for its shape."""
    check_floats(x=x)
    width = x.shape[-1] if x.dim() else 1
    if width > MAX_WIDTH:
        raise ValueError(f"the last dimension of x must be at most {MAX_WIDTH}, not {width}")
    if x.numel() == 0:
        return empty(x.shape, x.dtype, x.device)
    rows = dense(x).view(-1, width)
    if threads_to_hold(rows) <= MAX_THREADS:
        return in_registers(rows).view(x.shape)
    fills_half_the_gpu = 2 * len(rows) > card_of(x.device).sm_count
    return (in_shared(rows) if fills_half_the_gpu else split(rows)).view(x.shape)


# ---- Study: where rung 1 breaks -----------------------------------------------------------------------------


def overflow(session: Session) -> Iterator[Finding]:
    x = torch.randn(4, 100, generator=torch.Generator().manual_seed(0)).to(session.device)
    rows: list[list[str | int | float]] = []
    for shift in (0, 80, 90, 10000, -120):
        broken = int(block_a_row(UNSAFE, x + shift).isfinite().logical_not().sum())
        if bool(broken) != (abs(shift) > 88):
            raise Mismatch(f"with {shift} added, the unsafe rung gave {broken} values that are not finite")
        error = max(compare(rung.run(x + shift), reference(x + shift)).error for rung in LADDER.rungs[1:])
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
        Rung("unsafe", "the formula as written", partial(block_a_row, UNSAFE)),
        Rung("safe", "subtract the maximum", partial(block_a_row, SAFE)),
        Rung("online", "m and d in one loop; shuffles", partial(block_a_row, ONLINE)),
        Rung("shared", "16-byte loads, row kept on chip", in_shared),
        Rung("registers", "one exp; a warp for a short row", in_registers),
        Rung("split", "many blocks, for few wide rows", split),
    ],
    peers=eager_and_compiled(lambda x: x.softmax(-1)),
    checks=[
        Case(torch.float32, rows=5, width=3),
        Case(torch.float16, rows=9, width=1001),
        Case(torch.bfloat16, rows=3, width=9001, masked=True),
        Case(torch.float32, rows=2, width=60001),
    ],
    counted=[Case(torch.float16, rows=16, width=4096)],
    timed=[
        Case(torch.float16, rows=rows, width=width) for rows, width in ((4096, 4096), (512, 50257), (4, 262144))
    ],
    full=[
        Case(dtype, rows=rows, width=width)
        for dtype in (torch.float32, torch.bfloat16)
        for rows, width in ((1024, 1024), (4096, 4096), (4096, 50257), (1024, 131072))
    ],
)
RECIPE = Recipe([LADDER], [Study("overflow", overflow)])

if __name__ == "__main__":
    main(RECIPE)
