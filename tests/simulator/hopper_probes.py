"""Small kernels for wgmma, TMA, mbarriers and clusters. tools/record_instructions.py runs them.

They dump shared memory and registers as they are, so they assume no layout. Every result must match bit for bit.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

from kernel_cookbook.kernel import HOPPER, Kernel, TensorMap
from kernel_cookbook.kernel.hopper import WGMMA_WIDTHS

import numpy as np
import torch
from simulator.probes import random_bits

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class KernelProbe:
    name: str
    kernel: Kernel
    launch: Callable[[torch.device], torch.Tensor]
    result, tolerance = "b8", None

    def digest(self) -> str:
        return hashlib.sha256((self.name + "".join(self.kernel.text.split())).encode()).hexdigest()[:8]

    def run(self, device: torch.device) -> np.ndarray:
        return self.launch(device).cpu().view(torch.uint8).numpy()


WGMMA = Kernel(
    r"""
template <int N, bool A_IN_REGISTERS, bool B_ALONG_N>
__device__ void product(const u32* memory, Sum* out) {
    Sum d[N / 2] = {};
    u32 a[4][4];
    for (int i = 0; i < 16; i++) {
        a[i / 4][i % 4] = memory[threadIdx.x * 16 + i];
    }
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; step++) {
        u64 b = wgmma_advance(wgmma_descriptor(memory + 2048, 8192), step * (B_ALONG_N ? 2048 : 32));
        if constexpr (A_IN_REGISTERS) {
            wgmma<T, B_ALONG_N>(d, a[step], b, step > 0);
        } else {
            wgmma<T, B_ALONG_N>(d, wgmma_advance(wgmma_descriptor(memory), step * 32), b, step > 0);
        }
    }
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_settle(d);
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
        out[i * WARPGROUP_SIZE + threadIdx.x] = d[i];
    }
}

template <int N>
__device__ void product_if(int width, int variant, const u32* memory, Sum* out) {
    if (width != N) return;
    if (variant == 0) product<N, false, false>(memory, out);
    if constexpr (sizeof(T) == 2) {
        if (variant == 1) product<N, true, false>(memory, out);
        if constexpr (N == 64 || N == 192) {
            if (variant == 2) product<N, false, true>(memory, out);
            if (variant == 3) product<N, true, true>(memory, out);
        }
    }
}

extern "C" __global__ void __launch_bounds__(WARPGROUP_SIZE)
probe(int width, int variant, const u32* data, Sum* out) {
    __shared__ __align__(1024) u32 memory[10240];
    for (int i = threadIdx.x; i < 10240; i += WARPGROUP_SIZE) {
        memory[i] = data[i];
    }
    fence_for_async_units();
    __syncthreads();
    WIDTHS
}
""".replace("WIDTHS", " ".join(f"product_if<{n}>(width, variant, memory, out);" for n in WGMMA_WIDTHS)),
    uses=[HOPPER],
)
VARIANTS = ("both in shared memory", "A in registers", "B along n", "A in registers, B along n")


def operands(dtype: torch.dtype, values: str) -> torch.Tensor:
    """40 KB. With small whole numbers no sum is rounded; the other values show how FP8 sums are."""
    random = random_bits(values, 40960 // dtype.itemsize)
    if dtype == torch.int8:
        return torch.from_numpy(random.astype(np.int8))
    numbers = {
        "whole": random % 7 - 3,
        "mixed": random / 2.0**63 * 448 / 2.0 ** (random % 17),
        "positive": 1 + random % 97 / 8,
        "sparse": np.where(random % 5, 0, random / 2.0**63 * 448 / 2.0 ** (random % 19)),
    }[values]
    return torch.from_numpy(numbers).float().to(dtype)


def wgmma(dtype: torch.dtype, width: int, variant: int, values: str, device: torch.device) -> torch.Tensor:
    out = torch.zeros(64 * width, dtype=torch.int32 if dtype == torch.int8 else torch.float32, device=device)
    data = operands(dtype, values).view(torch.int32).to(device)
    WGMMA(1, 128, (width, variant, data, out), T=dtype, Sum=out.dtype)
    return out + 0  # the sign of a zero sum is not modelled


TMA = Kernel(
    r"""
// Loads a box to 384 bytes past a swizzle boundary, dumps shared memory, and stores the box elsewhere.
extern "C" __global__ void probe(const __grid_constant__ TensorMap from, const __grid_constant__ TensorMap to,
                                 u32* dump, int x, int y) {
    __shared__ __align__(1024) u32 memory[96 + 384];
    __shared__ Mbarrier done;
    if (threadIdx.x == 0) {
        tma_prefetch_map(from);
        done.init(1);
        fence_for_async_units();
    }
    __syncthreads();
    if (warp_id() == 0 && elect_one()) {
        done.arrive_expecting(384 * 4);
        RANK == 2 ? tma_load(memory + 96, from, done, x, y) : tma_load(memory + 96, from, done, x, y, 1, 1);
    }
    done.wait(0);
    dump[threadIdx.x] = memory[96 + threadIdx.x];
    if (threadIdx.x == 0) {
        RANK == 2 ? tma_store(to, memory + 96, 16, 3) : tma_store(to, memory + 96, 16, 3, 0, 1);
        tma_store_commit();
        tma_store_wait<0>();
    }
}
""",
    uses=[HOPPER],
)


def tensor(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.from_numpy(random_bits("tensor", int(np.prod(shape))).astype(np.int16)).view(shape).to(device)


def tma(rank: int, x: int, y: int, device: torch.device) -> torch.Tensor:
    """The tensors use only part of their rows, so that a load or a store past the edge would show."""
    shape, box = ((14, 80), (12, 64)) if rank == 2 else ((2, 2, 7, 80), (1, 2, 6, 64))
    source, target = tensor(device, *shape), torch.full(shape, -1, dtype=torch.int16, device=device)
    dump = torch.zeros(384, dtype=torch.int32, device=device)
    TMA(1, 384, (TensorMap(source[..., :69], box), TensorMap(target[..., :72], box), dump, x, y), RANK=rank)
    return torch.cat([dump.view(torch.int16), target.flatten()])


CLUSTER = Kernel(
    r"""
// For three laps, each of two blocks fetches half of a slot for both. Warp 0 produces, and warp 1 consumes.
extern "C" __global__ void __cluster_dims__(2) probe(const __grid_constant__ TensorMap from, u32* dump) {
    __shared__ __align__(1024) u32 slot[2][32];
    __shared__ Mbarrier full, empty;
    if (threadIdx.x == 0) {
        full.init(1);
        empty.init(2);
        fence_for_async_units();
    }
    cluster_sync();
    for (int lap = 0; lap < 3; lap++) {
        if (threadIdx.x == 0) {
            empty.wait(lap % 2 ^ 1);
            full.arrive_expecting(sizeof(slot));
            tma_multicast(slot[cluster_rank()], from, full, 0, 3 * blockIdx.x + lap, 2);
        } else if (warp_id() == 1) {
            full.wait(lap % 2);
            dump[(blockIdx.x * 3 + lap) * 32 + lane_id()] = slot[0][lane_id()] - slot[1][lane_id()];
            __syncwarp();
            if (lane_id() < 2) {
                empty.arrive_in_block(lane_id());
            }
        }
    }
    cluster_sync();
}
""",
    uses=[HOPPER],
)


def cluster(device: torch.device) -> torch.Tensor:
    dump = torch.zeros(4 * 3 * 32, dtype=torch.int32, device=device)
    CLUSTER(4, 64, (TensorMap(tensor(device, 12, 64), (1, 64)), dump))
    return dump


EXCHANGE = Kernel(
    r"""
// Each of three blocks sends a row to every block, itself included. The prefetches must change nothing.
extern "C" __global__ void __cluster_dims__(3) probe(const __grid_constant__ TensorMap unused, float* dump) {
    __shared__ float4 inbox[3][32];
    __shared__ Mbarrier received;
    if (threadIdx.x == 0) {
        tma_prefetch(unused, 0, 0);
        tma_prefetch(unused, 64, 100);
        received.init(1);
        received.arrive_expecting(sizeof(inbox));
    }
    cluster_sync();
    for (int rank = 0; rank < 3; rank++) {
        float4 value = make_float4(blockIdx.x, rank, lane_id(), -1.0f);
        send_to_block(rank, &inbox[cluster_rank()][31 - lane_id()], value, received);
    }
    received.wait(0);
    for (int rank = 0; rank < 3; rank++) {
        reinterpret_cast<float4*>(dump)[(blockIdx.x * 3 + rank) * 32 + lane_id()] = inbox[rank][lane_id()];
    }
}
""",
    uses=[HOPPER],
)


def exchange(device: torch.device) -> torch.Tensor:
    dump = torch.zeros(6 * 3 * 32 * 4, device=device)
    EXCHANGE(6, 32, (TensorMap(tensor(device, 12, 64), (8, 64)), dump))
    return dump


TURNS = Kernel(
    r"""
// Two warps take turns through named barriers, and an mbarrier that counts every lane lets the third one in.
extern "C" __global__ void probe(u32* dump) {
    __shared__ u32 word[32];
    __shared__ Mbarrier finished;
    if (threadIdx.x == 0) {
        finished.init(64);
    }
    if (warp_id() == 2) {
        word[lane_id()] = lane_id();
    }
    __syncthreads();
    if (warp_id() == 2) {
        finished.wait(0);
        dump[lane_id()] = word[31 - lane_id()];
        return;
    }
    if (warp_id() == 0) {
        named_barrier_arrive(2, 64);
    }
    for (int turn = 0; turn < 3; turn++) {
        named_barrier_sync(1 + warp_id(), 64);
        word[lane_id()] = word[lane_id()] * (3 + 2 * warp_id()) + turn;
        if (warp_id() == 1 || turn < 2) {
            named_barrier_arrive(2 - warp_id(), 64);
        }
    }
    finished.arrive();
}
""",
    uses=[HOPPER],
)


def turns(device: torch.device) -> torch.Tensor:
    dump = torch.zeros(32, dtype=torch.int32, device=device)
    TURNS(1, 96, (dump,))
    return dump


BULK = Kernel(
    r"""
// Loads two spans of bytes on one mbarrier, dumps shared memory, and stores a part of it.
extern "C" __global__ void probe(const u8* from, u8* to, u32* dump) {
    __shared__ __align__(128) u32 memory[96];
    __shared__ Mbarrier done;
    u32 at = shared_address(memory), barrier = shared_address(&done);
    if (threadIdx.x == 0) {
        done.init(1);
        fence_for_async_units();
        u64 policy;
        asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], 64;" ::"l"(from + 16));
        asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], 64, %1;" ::"l"(from), "l"(policy));
        done.arrive_expecting(384);
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1+16], 48, [%2];"
                     ::"r"(at), "l"(from), "r"(barrier) : "memory");
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0+48], [%1], 336, [%2], %3;"
                     ::"r"(at), "l"(from + 160), "r"(barrier), "l"(policy) : "memory");
    }
    __syncthreads();
    done.wait(0);
    dump[threadIdx.x] = memory[threadIdx.x];
    if (threadIdx.x == 0) {
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0+32], [%1+16], 80;"
                     ::"l"(to), "r"(at) : "memory");
        tma_store_commit();
        tma_store_wait<0>();
    }
}
""",
    uses=[HOPPER],
)


def bulk(device: torch.device) -> torch.Tensor:
    target = torch.zeros(128, dtype=torch.uint8, device=device)
    dump = torch.zeros(96, dtype=torch.int32, device=device)
    BULK(1, 96, (tensor(device, 256).view(torch.uint8), target, dump))
    return torch.cat([dump.view(torch.uint8), target])


BULK_ADD = Kernel(
    r"""
// Each block adds the same 20 floats to a place of its own, and the places overlap.
extern "C" __global__ void probe(float* sums) {
    __shared__ __align__(16) float terms[WARP_SIZE];
    terms[threadIdx.x] = 0.25f * threadIdx.x - 3.0f;
    fence_for_async_units();
    __syncthreads();
    if (threadIdx.x == 0) {
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 80;"
                     ::"l"(sums + 4 * blockIdx.x), "r"(shared_address(terms + 8)) : "memory");
        tma_store_commit();
        tma_store_wait<0>();
    }
}
""",
    uses=[HOPPER],
)


def bulk_add(device: torch.device) -> torch.Tensor:
    sums = torch.arange(32.0, device=device)
    BULK_ADD(3, 32, (sums,))
    return sums


STREAMED_A = Kernel(
    r"""
// Streams A and B in as boxes, and multiplies them with A transposed.
extern "C" __global__ void probe(const __grid_constant__ TensorMap from, float* out) {
    __shared__ __align__(1024) T tiles[2][64 * 64];
    __shared__ Mbarrier done;
    if (threadIdx.x == 0) {
        done.init(1);
        fence_for_async_units();
        done.arrive_expecting(sizeof(tiles));
        tma_stream(tiles[0], from, done, 0, 8, 1, 0);
        tma_stream(tiles[1], from, done, 0, 0, 0, 1);
    }
    __syncthreads();
    done.wait(0);
    float d[32] = {};
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; step++) {
        u64 a = wgmma_advance(wgmma_descriptor(tiles[0]), step * 2048);
        wgmma_a_along_m(T(), d, a, wgmma_advance(wgmma_descriptor(tiles[1]), step * 32));
    }
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_settle(d);
#pragma unroll
    for (int i = 0; i < 32; i++) {
        out[i * WARPGROUP_SIZE + threadIdx.x] = d[i];
    }
}
""",
    uses=[HOPPER],
)


def streamed_a(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    source, out = operands(dtype, "whole").view(2, 2, 80, 64).to(device), torch.zeros(64 * 64, device=device)
    STREAMED_A(1, 128, (TensorMap(source, (1, 1, 64, 64)), out), T=dtype)
    return out + 0


REMOTE = Kernel(
    r"""
// Each of three blocks loads from the next block's shared memory, stores to it, and adds to the first block's.
extern "C" __global__ void __cluster_dims__(3) probe(u32* dump) {
    __shared__ u32 own[32], inbox[32], sums[32];
    auto of = [](u32* array, int rank) { return static_cast<u32*>(__cluster_map_shared_rank(array, rank)); };
    auto meet = [] { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); };
    int t = threadIdx.x, next = (cluster_rank() + 1) % 3;
    own[t] = 100 * blockIdx.x + t;
    sums[t] = t;
    meet();
    of(inbox, next)[31 - t] = 3 * of(own, next)[t];
    atomicAdd(of(sums, 0) + t / 2, own[t]);
    meet();
    dump[blockIdx.x * 32 + t] = inbox[t] + (sums[t] << 12) + (__cluster_query_shared_rank(of(own, t % 3)) << 28);
}
""",
    uses=[HOPPER],
)

MEETINGS = Kernel(
    r"""
// Odd and even lanes meet in different branches. A copy's arrival is one of the 32 that the mbarrier expects.
extern "C" __global__ void probe(u32* dump) {
    __shared__ u32 copied[32], sent[32];
    __shared__ Mbarrier landed;
    int t = threadIdx.x;
    dump += blockIdx.x * 32;
    if (t == 0) {
        landed.init(32);
    }
    __syncthreads();
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                 ::"r"(shared_address(copied + t)), "l"(dump + t) : "memory");
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&landed)) : "memory");
    landed.wait(0);
    u32 x = copied[31 - t];
    if (t % 2) {
        sent[t] = x;
        __syncwarp();
        x = sent[t - 1] + __shfl_xor_sync(ALL_LANES, x, 1);
        x ^= __ballot_sync(ALL_LANES, x % 3);
    } else {
        sent[t] = ~x;
        __syncwarp();
        x = sent[t + 1] - 3 * __shfl_xor_sync(ALL_LANES, x + 7, 1);
        x += __ballot_sync(ALL_LANES, x % 5);
    }
    dump[t] = x;
}
""",
    uses=[HOPPER],
)


def in_place(kernel: Kernel, device: torch.device) -> torch.Tensor:
    words = tensor(device, 6 * 32 * 2).view(torch.int32)
    kernel(6, 32, (words,))
    return words


def _wgmma_probe(dtype: torch.dtype, width: int, variant: int, values: str = "whole") -> KernelProbe:
    name = f"wgmma {str(dtype).removeprefix('torch.')} n{width}, {VARIANTS[variant]}, {values} numbers"
    return KernelProbe(name, WGMMA, partial(wgmma, dtype, width, variant, values))


HALVES = (torch.float16, torch.bfloat16)
PROBES = [
    *(_wgmma_probe(*form) for form in product(HALVES, WGMMA_WIDTHS, (0, 1))),
    *(_wgmma_probe(*form) for form in product(HALVES, (64, 192), (2, 3))),
    *(_wgmma_probe(*form) for form in product((E4M3, torch.int8), WGMMA_WIDTHS, (0,))),
    *(_wgmma_probe(E4M3, 64, 0, values) for values in ("mixed", "positive", "sparse")),
    *(
        KernelProbe(f"TMA {rank}d from ({x}, {y})", TMA, partial(tma, rank, x, y))
        for rank, (x, y) in product((2, 4), ((0, 0), (24, 4), (-8, -2), (80, 0)))
    ),
    *(KernelProbe(f"streamed boxes, A along m, {T}", STREAMED_A, partial(streamed_a, T)) for T in HALVES),
    KernelProbe("multicast and remote arrivals", CLUSTER, cluster),
    KernelProbe("stores to other blocks, and prefetched boxes", EXCHANGE, exchange),
    KernelProbe("bulk copies", BULK, bulk),
    KernelProbe("bulk additions", BULK_ADD, bulk_add),
    KernelProbe("named barriers", TURNS, turns),
    KernelProbe("another block's shared memory", REMOTE, partial(in_place, REMOTE)),
    KernelProbe("meetings across branches, and a copy's arrival", MEETINGS, partial(in_place, MEETINGS)),
]
