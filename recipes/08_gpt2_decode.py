"""08 GPT-2 decode: a whole model from our own kernels, one CUDA graph per token.

Problem   Continue a prompt with GPT-2, one sequence at a time, with weights in 32, 16, 8 or 4 bits. Prefill
          runs the prompt's tokens together and leaves their keys and values in a cache. Decode then makes one
          token per step, and no step can start before the last has ended.
Cost      A step reads every weight once and does 2 FLOPs with it, so memory sets the floor: the model's bytes
          divided by the bandwidth. But GPT-2's matrices are small, and a fast card reads one in about the time
          that it takes to start a kernel. So what counts is how many kernels a step has, and how they start.
Idea      Give every matrix one kernel that also does the work around it, and keep all that changes from token to
          token in device memory. Every step is then the same list of launches, which is recorded once:

              for each transformer block:
                  q, cache[position] = norm(x) W_qkv + b              each line is one kernel
                  a = attention(q, cache[0 .. position])
                  x += a W_projection + b
                  h = gelu(norm(x) W_up + b)
                  x += h W_down + b
              logits = norm(x) W_head
              token = sample(logits)
              position += 1;  x = tokens[token] + positions[position]

Paper     [1] Radford et al. 2019, Language Models are Unsupervised Multitask Learners, section 2.3
          [2] gpt-fast, for a decode loop without host syncs         https://github.com/pytorch-labs/gpt-fast

              symbol      what                       type                           memory
              W           a matrix [N, K]            W: the precision               global, then registers
              cache       keys and values            T: as W; 16 bits for integers  global
              x, logits   residual stream, output    fp32                           global

          GPT-2's residual stream reaches the thousands and its logits the hundreds, where 16 bits are too coarse.
Borrows   From recipe 09: sample. From recipe 13: the format of integer weights. From recipe 20: slot_of, which
          finds a token in a cache of pages (recipe 03). Prefill is the decoder of common/models.
Limits    One sequence. Width, MLP width and head size are multiples of 8, up to 8192, 8192 and 256; other models
          run the decoder in a graph. Attention has a block per head, which suits GPT-2's short context; for long
          ones, split the keys as recipe 02 does. Recipe 15 batches sequences, and recipe 16 makes one kernel of
          the whole step.
Try       1. Run with --prompt "The quick brown fox": greedy text is the same every time, and soon repeats itself.
             Add --temperature 0.8 --top-p 0.95, and each run differs, until you also add --seed 1.
          2. In `Engine.launch_step`, remove the call of `advance`, and run with --check. Every step now reads the
             same position from the device, and the rungs fail.
          3. In `matvec`, delete the barrier, and run with --simulate: it names the race.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook import book
from kernel_cookbook.bench import Rung, Unsupported, main
from kernel_cookbook.inputs import ceil_div, power_of_two_from
from kernel_cookbook.kernel import EARLY_LAUNCH_ARCH, Kernel, Snippet, card_of
from kernel_cookbook.memory import empty
from kernel_cookbook.models import PAGE_SIZE, Block, Decoder, Matrix, Norm, Pages, SequenceEngine, Weights
from kernel_cookbook.studies import GPT2, ModelRecipe, gpt2_config

import torch
from torch import Tensor

quantized = book.quantized_weights
small = book.rope_and_gates

SPAN = 8  # neighbouring elements that one thread takes
MAX_WIDTH = 1024 * SPAN
MAX_HEAD_SIZE = 32 * SPAN
ENOUGH_BLOCKS = 768  # of a matvec, to fill the SMs


class Then(enum.IntEnum):
    """What becomes of a layer's result."""

    STORE = 0
    APPEND = 1  # the queries are stored, and the keys and values go to the cache
    GELU = 2
    ADD = 3  # to the residual stream


class Layer(NamedTuple):
    """out = then(norm(x) @ weight^T + bias). All but the weight is fp32."""

    weight: Matrix  # INT8 has a scale for each row, and INT4 one for each group
    bias: Tensor | None = None
    then: Then = Then.STORE
    norm: Norm | None = None


class Slot(NamedTuple):
    """Where keys and values go. The cache is in pages, so that recipe 15 can lend the step its pool."""

    cache: Tensor  # a transformer block's part: [2, slots, heads, d]
    pages: Pages


def layers_of(block: Block) -> tuple[Layer, Layer, Layer, Layer]:
    return (
        Layer(*block.qkv.whole, Then.APPEND, block.attention_norm),
        Layer(*block.projection.whole, Then.ADD),
        Layer(*block.up.whole, Then.GELU, block.mlp_norm),
        Layer(*block.down.whole, Then.ADD),
    )


def head_of(weights: Weights) -> Layer:
    return Layer(*weights.head.whole, Then.STORE, weights.final_norm)


# The reference is the forward pass in plain torch and float64, on the weights as they are stored. It is the same
# for every family of models, and is in common/studies/reference.py.

# ---- What the kernels share: a thread's span of a row, the norm, and the epilogue ---------------------------

SPANS = Snippet(r"""
constexpr int SPAN = 8;

// STREAMED marks data that L2 should drop first. The weights are far larger than L2, and would otherwise push out
// all that does fit from one step to the next: biases, gains and the KV cache.
template <bool STREAMED, class Bits>
__device__ Bits read(const Bits* at) {
    return STREAMED ? __ldcs(at) : *at;
}

// Eight neighbouring elements as they lie in memory: 32, 16 or 8 bytes. They become floats only when used.
template <class E>
struct Span {
    u32 word[2 * sizeof(E)];

    template <bool STREAMED = false>
    __device__ static Span load(const E* from) {
        if constexpr (sizeof(E) == 1) {
            uint2 a = read<STREAMED>(reinterpret_cast<const uint2*>(from));
            return {{a.x, a.y}};
        } else if constexpr (sizeof(E) == 2) {
            uint4 a = read<STREAMED>(reinterpret_cast<const uint4*>(from));
            return {{a.x, a.y, a.z, a.w}};
        } else {
            uint4 a = read<STREAMED>(reinterpret_cast<const uint4*>(from));
            uint4 b = read<STREAMED>(reinterpret_cast<const uint4*>(from) + 1);
            return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
        }
    }

    __device__ float operator[](int i) const {
        constexpr int PER_WORD = 4 / sizeof(E);
        if constexpr (sizeof(E) == 1) {
            // The instruction that converts an integer is slow. A byte holds value + 128. Make it the lowest
            // byte of the float 2^23, whose last place is worth 1, and subtract 2^23 + 128.
            u32 bits = __byte_perm(word[i / 4], 0x4b000000, 0x7650 + i % 4);
            return __uint_as_float(bits) - 8388736.0f;
        } else {
            return unpack<E>(word[i / PER_WORD], i % PER_WORD);
        }
    }
};
""")

INPUT_ROW = Snippet(
    r"""
// A block holds one row of K inputs, one span per thread. Spare threads of the last warp hold zeros.
constexpr int WARPS = ceil_div(K, SPAN * WARP_SIZE);

__device__ bool has_columns() {
    return K == WARPS * WARP_SIZE * SPAN || threadIdx.x * SPAN < K;
}

__device__ int first_column() {
    return has_columns() ? threadIdx.x * SPAN : 0;
}

// The mean over the row, from each thread's sum. `sums` is used only once, so one barrier is enough.
__device__ float row_mean(float sum, float (&sums)[WARPS]) {
    sum = warp_sum(has_columns() ? sum : 0.0f);
    if (lane_id() == 0) {
        sums[warp_id()] = sum;
    }
    __syncthreads();  // every warp's sum is there
    float total = 0.0f;
    for (float part : sums) {
        total += part;
    }
    return total * (1.0f / K);
}

// This thread's span of a row, after LayerNorm if NORM.
struct Input {
    Span<float> gain, shift;

    __device__ Input(const float* gamma, const float* beta) {
        if constexpr (NORM) {
            gain = Span<float>::load(gamma + first_column());
            shift = Span<float>::load(beta + first_column());
        }
    }

    __device__ void values(float (&x)[SPAN], Span<float> raw, float eps) const {
        float sum = 0.0f;
        for (int i = 0; i < SPAN; i++) {
            x[i] = has_columns() ? raw[i] : 0.0f;
            sum += x[i];
        }
        if constexpr (NORM) {
            __shared__ float sums[2][WARPS];
            float mean = row_mean(sum, sums[0]);
            float squares = 0.0f;
            for (float& value : x) {
                value -= mean;
                squares += value * value;
            }
            float inverse_deviation = rsqrtf(row_mean(squares, sums[1]) + eps);
            for (int i = 0; i < SPAN; i++) {
                x[i] = has_columns() ? x[i] * inverse_deviation * gain[i] + shift[i] : 0.0f;
            }
        }
    }
};
""",
    uses=[SPANS],
)

ACTIVATION = Snippet(r"""
// The tanh form, rewritten as y * sigmoid(2 u). Where exp overflows, the quotient is a correct 0.
__device__ float gelu(float y) {
    float u = 0.7978845608f * (y + 0.044715f * y * y * y);
    return __fdividef(y, 1.0f + fast_exp2(-2.0f * LOG2_E * u));
}
""")

RESULT = Snippet(
    r"""
enum { STORE, APPEND, GELU, ADD };

struct Sizes {
    int N;      // outputs of the layer
    int slots;  // of the cache, for APPEND
};

// Output n. All that it needs from memory is loaded first, so that `finish` waits for nothing.
struct Result {
    float scale, bias, residual;
    float* to;
    T* to_cache;  // as if the slot were 0
    i64 at;       // the slot

    Result() = default;
    __device__ Result(int n, const float* scales, const float* biases, float* out, T* cache, Sizes s) {
        int width = THEN == APPEND ? s.N / 3 : s.N;
        to = out + n;
        to_cache = nullptr;
        scale = scales ? scales[n] : 1.0f;
        bias = biases ? biases[n] : 0.0f;
        if (THEN == APPEND && n >= width) {  // after the queries come all heads' keys, then their values
            to_cache = n < 2 * width ? cache + (n - width) : cache + i64(s.slots) * width + (n - 2 * width);
        }
    }

    // The part that earlier kernels write.
    __device__ void load_state(const i64* slot) {
        residual = THEN == ADD ? *to : 0.0f;
        at = THEN == APPEND ? *slot : 0;
    }

    __device__ void finish(float product, Sizes s) const {
        float y = product * scale + bias;
        if (to_cache) {
            to_cache[at * (s.N / 3)] = T(y);
        } else {
            *to = THEN == GELU ? gelu(y) : y + residual;
        }
    }
};
""",
    uses=[ACTIVATION],
)


def row_threads(K: int) -> int:
    return 32 * ceil_div(K, 32 * SPAN)


def result(layer: Layer, out: Tensor, slot: Slot | None) -> tuple[tuple[object, ...], dict[str, Any]]:
    """The arguments that a `Result` needs after its scales, and the defines."""
    cache, at, slots = (slot.cache, slot.pages.slots, slot.cache.shape[1]) if slot else (None, None, 0)
    arguments = (layer.bias, out, cache, at, (layer.weight.shape[0], slots))
    return arguments, {"THEN": layer.then, "T": (out if cache is None else cache).dtype}


# ---- Rung 1: separate kernels -------------------------------------------------------------------------------
# A kernel for each operation, as a framework would run it: norm, product, epilogue, attention. That is 11 per
# transformer block. `matvec` serves all rungs: for this one, read it with NORM false and THEN = STORE.
#
# The product of a matrix and one vector has no reuse to exploit. The only goal is to have the whole matrix in
# flight at once. A block takes ROWS rows, and each thread first loads its span (8 elements) of every one of them:
#
#                  thread 0   thread 1   thread 2
#      x          [ 8 values | 8 values | 8 values | ...       each value of x is read once per block
#      row n      [ 8        | 8        | 8        | ...   ->  sum over the threads  ->  out[n]
#      row n + 1  [ 8        | 8        | 8        | ...   ->  sum over the threads  ->  out[n + 1]

MATVEC = Kernel(
    r"""
// A span of INT4 is one word, with the scale of its group. Rows of integers are padded to 16 bytes.
struct Nibbles {
    u32 word;
    float scale;

    __device__ float operator[](int i) const {
        return pure_scale<4>(scale) * level<4>(word, i, scale);
    }
};

__device__ Nibbles load_weights(const int* words, const float* group_scales, i64 n) {
    u32 word = read<true>(words + n * ceil_div(K, 32) * 4 + first_column() / SPAN);
    return {word, read<true>(group_scales + n * ceil_div(K, GROUP) + first_column() / GROUP)};
}

template <class E>
__device__ Span<E> load_weights(const E* weight, const float*, i64 n) {
    constexpr int PITCH = sizeof(E) == 1 ? ceil_div(K, 16) * 16 : K;
    return Span<E>::template load<true>(weight + n * PITCH + first_column());
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE)
matvec(const W* weight, const float* group_scales, const float* input, const float* gamma, const float* beta,
       float eps, const float* scales, const float* biases, float* out, T* cache, const i64* slot, Sizes s) {
    __shared__ float partial[WARPS][ROWS];
    int first_row = blockIdx.x * ROWS;

    // All loads are issued before any is used, starting with the weights. Rows past the end repeat the
    // last. The two calls about other kernels matter only in rung 4.
    let_later_kernels_start();
    Input mine(gamma, beta);
    decltype(load_weights(weight, group_scales, 0)) w[ROWS];  // a Span, or Nibbles
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        w[r] = load_weights(weight, group_scales, min(first_row + r, s.N - 1));
    }
    bool finishes = threadIdx.x < min(ROWS, s.N - first_row);
    Result result;
    if (finishes) {
        result = Result(first_row + threadIdx.x, scales, biases, out, cache, s);
    }
    wait_for_earlier_kernels();
    auto raw = Span<float>::load(input + first_column());
    if (finishes) {
        result.load_state(slot);
    }
    float x[SPAN];
    mine.values(x, raw, eps);

    float sum[ROWS] = {};
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
            sum[r] += w[r][i] * x[i];
        }
    }
    float of_warp = warp_sum_rows(sum);
    if (lane_id() < ROWS) {
        partial[warp_id()][lane_id()] = of_warp;
    }
    __syncthreads();  // every warp's sums are there

    if (finishes) {
        float product = 0.0f;
        for (int warp = 0; warp < WARPS; warp++) {
            product += partial[warp][threadIdx.x];
        }
        result.finish(product, s);
    }
}
""",
    uses=[INPUT_ROW, RESULT, quantized.UNPACK],
)

LAYER_NORM = Kernel(
    r"""
// One block.
extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE)
layer_norm(const float* input, const float* gamma, const float* beta, float eps, float* out) {
    float x[SPAN];
    Input(gamma, beta).values(x, Span<float>::load(input + first_column()), eps);
    if (has_columns()) {
        for (int i = 0; i < SPAN; i += Vec<float>::SIZE) {
            Vec<float>::pack(x + i).store(out + first_column() + i);
        }
    }
}
""",
    uses=[INPUT_ROW],
)

EPILOGUE = Kernel(
    r"""
// A thread for each output.
extern "C" __global__ void epilogue(const float* products, const float* biases, float* out, T* cache,
                                    const i64* slot, Sizes s) {
    int n = global_thread_id();
    if (n < s.N) {
        Result result(n, nullptr, biases, out, cache, s);
        result.load_state(slot);
        result.finish(products[n], s);
    }
}
""",
    uses=[RESULT],
)

ATTEND = Kernel(
    r"""
// A block for each head. LANES neighbouring lanes share a key, a span each, so a warp takes several keys at once.
// Each warp runs an online softmax (recipe 01) over its own keys, and the warps are merged at the end.
constexpr int KEYS_PER_WARP = WARP_SIZE / LANES;

// Sums over the lanes of a warp that hold the same span of different keys.
__device__ float sum_over_keys(float x) {
#pragma unroll
    for (int distance = LANES; distance < WARP_SIZE; distance *= 2) {
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    }
    return x;
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE)
attend(const float* queries, const T* keys, const T* values, const int* table, const int* lengths, float* out,
       float scale) {
    __shared__ float m_of[WARPS], l_of[WARPS], O_of[WARPS][D];
    let_later_kernels_start();
    int length = *lengths;
    bool has_span = threadIdx.x % LANES * SPAN < D;
    int column = has_span ? threadIdx.x % LANES * SPAN : 0;
    // Slots past the end may hold anything, even NaN, so the last key is repeated.
    int slot = slot_of(table, min(int(threadIdx.x) / LANES, length - 1));
    wait_for_earlier_kernels();
    auto q = Span<float>::load(queries + blockIdx.x * D + column);

    float m = -INFINITY;
    float l = 0.0f;
    float O[SPAN] = {};
    for (int first = warp_id() * KEYS_PER_WARP; first < length; first += WARPS * KEYS_PER_WARP) {
        i64 at = (i64(slot) * gridDim.x + blockIdx.x) * D + column;
        auto k = Span<T>::load(keys + at);
        auto v = Span<T>::load(values + at);
        int key = first + lane_id() / LANES;
        slot = slot_of(table, min(key + WARPS * KEYS_PER_WARP, length - 1));  // for the next turn
        float dot = 0.0f;
        for (int i = 0; i < SPAN; i++) {
            dot += q[i] * k[i];
        }
        dot = warp_sum<LANES>(has_span ? dot : 0.0f);
        float S = key < length ? dot * scale * LOG2_E : -INFINITY;
        float m_new = max(m, warp_max(S));
        float alpha = fast_exp2(m - m_new);
        float P = fast_exp2(S - m_new);
        m = m_new;
        l = alpha * l + P;
        for (int i = 0; i < SPAN; i++) {
            O[i] = alpha * O[i] + P * v[i];
        }
    }

    l = sum_over_keys(l);
    for (float& o : O) {
        o = sum_over_keys(o);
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
    __syncthreads();  // every warp's m, l and O are there

    if (threadIdx.x < D) {
        for (float m_warp : m_of) {
            m = max(m, m_warp);
        }
        float total = 0.0f;
        float weighted = 0.0f;
        for (int warp = 0; warp < WARPS; warp++) {
            float weight = fast_exp2(m_of[warp] - m);
            total += weight * l_of[warp];
            weighted += weight * O_of[warp][threadIdx.x];
        }
        out[blockIdx.x * D + threadIdx.x] = __fdividef(weighted, total);
    }
}
""",
    uses=[SPANS, small.PAGES],
)


def matvec(layer: Layer, x: Tensor, out: Tensor, slot: Slot | None = None, early: bool = False) -> None:
    N, K = layer.weight.shape
    row_scales, group_scales, group = None, None, SPAN
    if isinstance(layer.weight, Tensor):
        weight = layer.weight
    elif layer.weight.bits == 8:
        weight, row_scales = layer.weight.values.view(torch.uint8), layer.weight.scales
    else:
        weight, group_scales, group = layer.weight.values, layer.weight.scales, layer.weight.group_size
    # A block with few rows finishes sooner, but there is no gain from more blocks than can run at once.
    # Long rows leave a thread few registers.
    most_rows = 8 if K <= 2048 else 4
    rows = min(max(power_of_two_from(ceil_div(N, ENOUGH_BLOCKS)), 2), most_rows)
    arguments, defines = result(layer, out, slot)
    MATVEC(
        ceil_div(N, rows),
        row_threads(K),
        (weight, group_scales, x, *(layer.norm or (None, None, 0.0)), row_scales, *arguments),
        early=early,
        W=weight.dtype,
        GROUP=group,
        K=K,
        ROWS=rows,
        NORM=layer.norm is not None,
        **defines,
    )


def layer_norm(layer: Layer, x: Tensor) -> Tensor:
    if layer.norm is None:
        return x
    K, out = x.shape[1], empty(x.shape, x.dtype, x.device)
    LAYER_NORM(1, row_threads(K), (x, *layer.norm, out), K=K, NORM=True)
    return out


def epilogue(layer: Layer, products: Tensor, out: Tensor, slot: Slot | None) -> None:
    threads = 256
    arguments, defines = result(layer, out, slot)
    EPILOGUE(ceil_div(products.numel(), threads), threads, (products, *arguments), **defines)


def attend(q: Tensor, slot: Slot, scale: float, early: bool = False) -> Tensor:
    _, _, heads, d = slot.cache.shape
    out, warps = empty(q.shape, torch.float32, q.device), 32
    arguments = (q, *slot.cache, slot.pages.table, slot.pages.lengths, out, scale)
    sizes: dict[str, Any] = {"D": d, "LANES": power_of_two_from(d // SPAN), "WARPS": warps, "PAGE_SIZE": PAGE_SIZE}
    ATTEND(heads, 32 * warps, arguments, early=early, T=slot.cache.dtype, **sizes)
    return out


def separate(layer: Layer, x: Tensor, out: Tensor, slot: Slot | None = None, early: bool = False) -> None:
    products = empty((1, layer.weight.shape[0]), torch.float32, x.device)
    matvec(Layer(layer.weight), layer_norm(layer, x), products, early=early)
    epilogue(layer, products, out, slot)


# ---- Rung 2: fused ------------------------------------------------------------------------------------------
# Rung 1's norms and epilogues do almost nothing, yet each costs a launch and a trip to memory. `matvec` can do
# both itself. Every block then repeats the whole norm, which is free: it has to wait for its weights anyway.
# That leaves 5 kernels per transformer block. No more can be merged: each needs all outputs of the one before.

fused = matvec
Apply = Callable[..., None]  # `separate` or `fused`


# ---- Rung 3: one CUDA graph per token -----------------------------------------------------------------------
# Python needs several times longer to launch one of these kernels than the GPU to run it. A CUDA graph records
# the launches once and replays them all with one call. It replays the same arguments too, so the position, the
# token and the seed must be read from device memory, and the step itself must move them on. The host then never
# waits for a token before it starts the next step [2]: common/models/generation.py reads them a little behind.

ADVANCE = Kernel(
    r"""
// One block. Appends `token` to the sequence, and embeds it as the next step's input. `history` has the id in each
// slot of the cache, for recipe 15.
extern "C" __global__ void advance(const i64* token, i64* position, i64* ids, const int* table, i64* slot,
                                   int* length, i64* history, const T* tokens, const float* positions, float* x,
                                   int width, int context) {
    i64 id = *token;
    i64 row = max(id, i64(0));  // a failed draw gives -1, which the host sees only some steps later
    i64 next = clamp(*position + 1, 0, context - 1);
    int next_slot = slot_of(table, next);
    for (int c = threadIdx.x; c < width; c += blockDim.x) {
        x[c] = tokens[row * width + c] + positions[next * width + c];
    }
    __syncthreads();  // every thread has read the old position
    if (threadIdx.x == 0) {
        *position = next;
        *slot = next_slot;
        *length = next + 1;
        ids[next] = id;
        if (next_slot >= 0) {
            history[next_slot] = id;
        }
    }
}
""",
    uses=[small.PAGES],
)


# ---- Rung 4: overlap ----------------------------------------------------------------------------------------
# In rung 3 a kernel starts once the last has ended, and only then asks for its weights: memory idles most of the
# time. But weights depend on nothing. From compute capability 9.0 on, a kernel can be launched `early`:
#
#      rung 3     [start, weights, x, sum][start, weights, x, sum][start, weights, x, sum]
#      rung 4     [start, weights, x, sum]
#                     [start, weights ... |x, sum]                 | is wait_for_earlier_kernels
#                         [start, weights ........|x, sum]
#
# A step's first kernel is not early, so the length and the table, which change only between steps, need no wait.


def overlapped(weights: Weights) -> "Engine":
    if card_of(weights.device).arch < EARLY_LAUNCH_ARCH:
        raise Unsupported("programmatic dependent launch needs compute capability 9.0")
    return Engine(weights, graphs=True, early=True)


# ---- The engine: the step -----------------------------------------------------------------------------------


def why_not(weights: Weights) -> str | None:
    config = weights.config
    if weights.precision.cache != weights.precision.activations:
        return "this recipe's step has no FP8 cache"
    if config.model_type != "gpt2" or config.activation != "gelu_tanh":
        return "this recipe's step is that of GPT-2, with the tanh GELU"
    sizes = config.width, config.hidden, config.head_size
    if any(size % SPAN for size in sizes) or max(sizes) > MAX_WIDTH or config.head_size > MAX_HEAD_SIZE:
        return f"needs widths and a head size that are multiples of {SPAN}, up to {MAX_WIDTH} and {MAX_HEAD_SIZE}"
    return None


class Engine(SequenceEngine):
    """What the generation loop drives. Its base class holds the ids, position, seed and cache, and records graphs.

    It also runs the prompt. With many tokens each weight is used many times, so there the products are GEMMs.
    """

    def __init__(self, weights: Weights, apply: Apply = fused, graphs: bool = False, early: bool = False) -> None:
        if reason := why_not(weights):
            raise Unsupported(reason)
        super().__init__(Decoder(weights), graphs)
        self._apply, self.attend, self._early = apply, attend, early
        self.longest_prefill_graph = self.context  # without a graph, such small kernels would wait for Python
        self._x = empty((1, weights.config.width), torch.float32, self.device)  # the embedding of ids[position]

    def launch_step(self) -> None:
        config, x, apply = self.weights.config, self._x, partial(self._apply, early=self._early)
        q, hidden = (empty((1, size), torch.float32, self.device) for size in (config.width, config.hidden))
        for i, (qkv, projection, up, down) in enumerate(map(layers_of, self.weights.blocks)):
            slot = Slot(self.pool.storage[i], self.pages)
            apply(qkv, x, q, slot, early=self._early and i > 0)
            apply(projection, self.attend(q, slot, config.attention_scale(i), self._early), x)
            apply(up, x, hidden)
            apply(down, hidden, x)
        apply(head_of(self.weights), x, self.step_logits)
        self.draw()
        self.advance()

    def advance(self) -> None:
        tokens, width = self.weights.tokens, self.weights.config.width
        sequence = self.token, self.position, self.ids, *self.pages[1:], self.pool.history
        arguments = *sequence, tokens, self.weights.places, self._x, width, self.context
        ADVANCE(1, min(32 * ceil_div(width, 32), 1024), arguments, T=tokens.dtype, PAGE_SIZE=PAGE_SIZE)


# ---- The recipe's function, and the run ---------------------------------------------------------------------


def best_engine(weights: Weights) -> SequenceEngine:
    graphs = weights.device.type == "cuda"
    if why_not(weights):
        return SequenceEngine(Decoder(weights), graphs)
    return Engine(weights, graphs=graphs, early=True)  # older cards ignore `early`


RUNGS = [
    Rung("separate", "a kernel for each operation", partial(Engine, apply=separate)),
    Rung("fused", "norm and epilogue in the matvec", Engine),
    Rung("graph", "one launch per token", partial(Engine, graphs=True)),
    Rung("overlap", "weights load before the last kernel ends", overlapped),
]
STUDIES = ModelRecipe(
    RUNGS,
    best_engine,
    GPT2,
    most_kl={"int8": 5e-3, "int4": 0.1},
    checked=gpt2_config(width=48, heads=2, layers=2, hidden=264, vocabulary=203, context=40),
    counted=gpt2_config(width=256, heads=4, layers=2, hidden=1024, vocabulary=512, context=32),
    counts_note="Fusion saves launches. It adds reads, as every block repeats the norm, but a GPU's caches serve"
    " those.",
)
RECIPE = STUDIES.recipe()

if __name__ == "__main__":
    main(RECIPE)
