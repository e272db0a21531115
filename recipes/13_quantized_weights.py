"""13 Quantized weights: store 8 or 4 bits a weight, and unpack them in registers.

Problem   y = x W^T + bias, for a few rows x [M, K] in fp32, fp16 or bf16, and W [N, K] stored in 8 or 4 bits.
Cost      With few rows, the time is that of reading W.
Idea      Round each group of a row to 16 or 255 evenly spaced levels: w = scale * (q - zero).
Paper     Frantar, Castro, Chen, Hoefler, Alistarh 2024, MARLIN   https://arxiv.org/abs/2408.11743
Limits    Rounds to nearest, with no calibration.
Try       1. Change the group size.
"""

from typing import NamedTuple

from kernel_cookbook.bench import Recipe, main
from kernel_cookbook.inputs import ceil_div, check_counts, check_floats, check_shapes, check_tensors, dense
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.memory import empty

import torch
from torch import Tensor

THREADS = 256

# ---- The format ---------------------------------------------------------------------------------------------
# A row is cut into groups, the last perhaps short. In a group w = scale * (q - zero), with q an unsigned integer.
# INT8 is symmetric: zero is 128. INT4 has too few levels to waste any, so each group has its own zero, which rides
# in the four lowest bits of its fp32 scale: one load brings both. Words hold neighbouring weights:
#
#      bit    31      24      16       8       0
#      INT8    |   3   |   2   |   1   |   0   |      In INT4, weights 2i and 2i + 1 lie 16 bits apart, so one mask
#      INT4    | 7 | 5 | 3 | 1 | 6 | 4 | 2 | 0 |      leaves them where a pair of 16-bit floats needs them.
#
# A row is padded to whole chunks of 16 bytes, with weights of 0.


class QuantizedWeight(NamedTuple):
    """What kc.quantize_weight returns."""

    values: Tensor  # int32 [N, words]
    scales: Tensor  # fp32 [N, groups]
    bits: int
    group_size: int
    K: int
    dtype: torch.dtype  # of the weight that it was made from

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.K

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weights as stored, [N, K], rounded to `dtype`: by default that of the original."""
        return dequantize_into(self, empty(self.shape, dtype or self.dtype, self.values.device))

    def to(self, device: str | int | torch.device) -> "QuantizedWeight":
        """The same weight on another device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"a quantized weight moves to a device, not to {device}: it serves x of any dtype")
        return self._replace(values=self.values.to(device), scales=self.scales.to(device))


def layout(w: QuantizedWeight) -> tuple[int, ...]:
    """The `Layout` struct."""
    return *w.shape, w.values.shape[1], w.scales.shape[1]


def reference_weight(w: QuantizedWeight) -> Tensor:
    """The format in plain torch: float64 [N, K]."""
    shifts = [0, 8, 16, 24] if w.bits == 8 else [0, 16, 4, 20, 8, 24, 12, 28]
    q = torch.stack([w.values >> shift & 2**w.bits - 1 for shift in shifts], -1).flatten(1)[:, : w.K]
    scales = w.scales[:, torch.arange(w.K, device=q.device) // w.group_size]
    return scales.double().mul_(q - (128 if w.bits == 8 else scales.view(torch.int32) & 15))


# The instruction that turns an integer into a float runs at an eighth of the speed of an addition. But in the
# float 2^23 the last place is worth 1, so writing q into its lowest bits makes 2^23 + q, and one subtraction then
# removes both the 2^23 and the zero. With q four bits higher up, 2^19 does the same, which saves shifting it.

UNPACK = Snippet(r"""
template <int BITS>
constexpr int PER_WORD_OF = 32 / BITS;

// (a & mask) | b in one instruction. Given two constants, the compiler would use two.
__device__ inline u32 and_or(u32 a, u32 mask, u32 b) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
    return a;
}

template <int BITS>
__device__ inline u32 zero_point(float scale) {
    return BITS == 8 ? 128 : __float_as_uint(scale) & 15;
}

// q - zero for weight i of a word, exactly. i must be a constant.
template <int BITS>
__device__ inline float level(u32 word, int i, float scale) {
    int place = BITS == 8 ? 0 : i / 2 * 4;
    u32 power = (127 + 23 - place) << 23;  // the float in which bit `place` is worth 1
    u32 biased = BITS == 8 ? __byte_perm(word, power, 0x7650 + i) : and_or(word >> i % 2 * 16, 15 << place, power);
    return __uint_as_float(biased) - __uint_as_float(power + (zero_point<BITS>(scale) << place));
}

// 16 bytes of a row, all in one group.
template <int BITS>
struct PackedChunk {
    static constexpr int SIZE = 4 * PER_WORD_OF<BITS>;
    u32 word[4];

    // Weights are read once, so the load tells the caches to drop them first.
    __device__ static PackedChunk load(const u32* at) {
        uint4 bits = __ldcs(reinterpret_cast<const uint4*>(at));
        return {{bits.x, bits.y, bits.z, bits.w}};
    }
    __device__ float level(int i, float scale) const {
        return ::level<BITS>(word[i / PER_WORD_OF<BITS>], i % PER_WORD_OF<BITS>, scale);
    }
    // The dot product of the weights with SIZE inputs.
    __device__ float dot(const float* x, float scale) const {
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < SIZE; i++) {
            sum += level(i, scale) * x[i];
        }
        return scale * sum;
    }
};
""")

FORMAT = Snippet(
    r"""
constexpr int PER_WORD = PER_WORD_OF<WIDTH>;
constexpr int LARGEST = (1 << WIDTH) - 1;

struct Layout {
    int N, K;
    int words, groups;  // of a row
};

// The lowest bit of weight i of a word.
__device__ constexpr int place_of(int i) {
    return WIDTH == 8 ? 8 * i : i / 2 * 4 + i % 2 * 16;
}
""",
    uses=[UNPACK],
)

# ---- Into the format, and back ------------------------------------------------------------------------------

FIND_SCALES = Kernel(
    r"""
// A warp for each group. The range always takes in 0, so that a weight of 0 stays exactly 0.
extern "C" __global__ void find_scales(const T* weight, float* scales, Layout p) {
    i64 group = global_thread_id() / WARP_SIZE;
    if (group >= i64(p.N) * p.groups) {
        return;
    }
    int start = group % p.groups * GROUP;
    const T* from = weight + group / p.groups * p.K + start;
    float above = 0.0f;
    float below = 0.0f;
    for (int i = lane_id(); i < min(GROUP, p.K - start); i += WARP_SIZE) {
        float w = from[i];
        above = max(above, w == w ? w : INFINITY);  // max would hide a NaN; this spoils the whole group
        below = max(below, -w);
    }
    above = warp_max(above);
    below = warp_max(below);
    float scale = max(above, below) / 127;
    if (WIDTH == 4) {
        scale = above / LARGEST + below / LARGEST;  // above + below could overflow
        u32 zero = min(__float2uint_rn(below / scale), LARGEST);  // 0 / 0 converts to 0
        scale = __uint_as_float(and_or(__float_as_uint(scale), ~LARGEST, zero));
    }
    if (lane_id() == 0) {
        scales[group] = scale;
    }
}
""",
    uses=[FORMAT],
)

PACK = Kernel(
    r"""
// A thread for each word.
extern "C" __global__ void pack(const T* weight, const float* scales, u32* values, Layout p) {
    i64 n = global_thread_id() / p.words;
    int first = global_thread_id() % p.words * PER_WORD;
    if (n >= p.N) {
        return;
    }
    u32 word = 0;
    for (int i = 0; i < PER_WORD; i++) {
        int k = first + i;
        float scale = scales[n * p.groups + min(k, p.K - 1) / GROUP];
        int steps = k < p.K ? __float2int_rn(weight[n * p.K + k] / scale) : 0;
        word |= u32(clamp(i64(steps) + zero_point<WIDTH>(scale), 0, LARGEST)) << place_of(i);
    }
    values[global_thread_id()] = word;
}
""",
    uses=[FORMAT],
)

DEQUANTIZE = Kernel(
    r"""
// A thread for each 16 bytes of the output. With WHOLE they are aligned, and within one row and one group.
extern "C" __global__ void dequantize(const u32* values, const float* scales, T* out, Layout p) {
    constexpr int SPAN = 8;
    int spans = ceil_div(p.K, SPAN);
    i64 n = global_thread_id() / spans;
    int first = (global_thread_id() - n * spans) * SPAN;
    if (n >= p.N) {
        return;
    }
    float w[SPAN];
#pragma unroll
    for (int i = 0; i < SPAN; i++) {
        float scale = scales[n * p.groups + (WHOLE ? first : min(first + i, p.K - 1)) / GROUP];
        w[i] = scale * level<WIDTH>(values[n * p.words + first / PER_WORD + i / PER_WORD], i % PER_WORD, scale);
    }
    out += n * p.K + first;
#pragma unroll
    for (int i = 0; i < SPAN; i += WHOLE ? Vec<T>::SIZE : 1) {
        if (WHOLE) {
            Vec<T>::pack(w + i).store(out + i);
        } else if (first + i < p.K) {
            out[i] = T(w[i]);
        }
    }
}
""",
    uses=[FORMAT],
)


def quantize_weight(weight: Tensor, *, bits: int, group_size: int | None = 128) -> QuantizedWeight:
    """kc.quantize_weight."""
    check_floats(weight=weight)
    check_shapes(weight=(weight, "N K"))
    N, K = weight.shape
    check_counts(1, bits=bits, **({} if group_size is None else {"group_size": group_size}))
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    whole_row = 128 * max(1, ceil_div(K, 128))
    bits, group_size = int(bits), whole_row if group_size is None else min(int(group_size), whole_row)
    values = empty((N, 4 * ceil_div(K * bits, 128)), torch.int32, weight.device)
    scales = empty((N, ceil_div(K, group_size)), torch.float32, weight.device)
    w, weight = QuantizedWeight(values, scales, bits, group_size, K, weight.dtype), dense(weight)
    blocks = ceil_div(32 * scales.numel(), THREADS)
    FIND_SCALES(blocks, THREADS, (weight, scales, layout(w)), T=w.dtype, WIDTH=bits, GROUP=group_size)
    blocks = ceil_div(values.numel(), THREADS)
    PACK(blocks, THREADS, (weight, scales, values, layout(w)), T=w.dtype, WIDTH=bits, GROUP=group_size)
    return w


def dequantize_into(w: QuantizedWeight, out: Tensor) -> Tensor:
    """Fills and returns `out`, a contiguous [N, K]."""
    check_floats(out=out)
    check_tensors(weight=w.values, out=out)
    if out.shape != w.shape or not out.is_contiguous():
        raise ValueError(f"out must be contiguous and of shape {list(w.shape)}")
    whole = w.K % 8 == 0 and w.group_size % 8 == 0 and out.data_ptr() % 16 == 0
    blocks = ceil_div(len(out) * ceil_div(w.K, 8), THREADS)
    arguments = (w.values, w.scales, out, layout(w))
    DEQUANTIZE(blocks, THREADS, arguments, T=out.dtype, WIDTH=w.bits, GROUP=w.group_size, WHOLE=whole)
    return out


RECIPE = Recipe([])

if __name__ == "__main__":
    main(RECIPE)
