"""The verdict on random kernels of accesses and barriers is that of comparing every pair of accesses."""

import random

from kernel_cookbook.kernel import Kernel
from kernel_cookbook.simulator import KernelFault

import numpy as np
import pytest
import torch

THREADS = 64
# These mean the same in C and in Python.
INDICES = ["t", "t", "t", "t ^ 1", "t ^ 8", "t ^ 16", "t ^ 32", "t & ~7", "t & ~31", "(t + 1) % 64"]
GUARDS = ["1", "1", "t < 32", "t % 2 == 0", "t == 0", "t % 32 == 9", "t >= 48"]
ACCESSES = {
    "load": 'int v; asm volatile("ld.u32 %0, [%1];" : "=r"(v) : "l"(at) : "memory"); sum += v;',
    "store": 'asm volatile("st.u32 [%0], %1;" :: "l"(at), "r"(1000 * step + t) : "memory");',
    "atomic": "atomicAdd(at, 100000);",
}
STARTS = {
    "global": "int* p = g + 64 * blockIdx.x;",
    "shared": "int* p = s;",
    "shared, by clocks": 'int* p = s; asm volatile("bar.sync 1, 64;");',
}


def random_steps(draw):
    """For each: how many neighbouring threads meet first, and then the kind of access, its guard and its index."""
    choices = [1, 2, 8, 16, 32, 32, 64, 64], ["load", "load", "store", "store", "atomic"], GUARDS, INDICES
    return [tuple(map(draw.choice, choices)) for _ in range(draw.randint(2, 5))]


def has_race(steps):
    known, earlier = np.zeros((THREADS, THREADS), int), []
    for now, (group, kind, guard, index) in enumerate(steps):
        for part in (slice(first, first + group) for first in range(0, THREADS, group)):
            known[part] = known[part].max(axis=0)
            known[part, part] = now
        for t, cell in ((t, eval(index, {"t": t})) for t in range(THREADS) if eval(guard, {"t": t})):
            for other_kind, other, other_cell, then in earlier:
                conflict = cell == other_cell and t != other and (kind != other_kind or kind == "store")
                if conflict and known[t, other] <= then:
                    return True
            earlier.append((kind, t, cell, now))
    return False


def is_stopped(start, steps):
    body = f"__shared__ int s[64]; int t = threadIdx.x, sum = 0, step = 0; {start} p[t] = 0; __syncthreads();"
    for group, kind, guard, index in steps:
        mask = f"{2**group - 1}u << (t % 32 & -{group})"
        body += {1: "", THREADS: "__syncthreads();"}.get(group, f"__syncwarp({mask});")
        body += f"step++; if ({guard}) {{ int* at = p + ({index}); {ACCESSES[kind]} }}\n"
    kernel = Kernel(f"__global__ void random(int* g, int* out) {{ {body} out[64 * blockIdx.x + t] = sum; }}")
    try:
        kernel(2, THREADS, tuple(torch.zeros(2, 2 * THREADS, dtype=torch.int32)))
    except KernelFault as fault:
        if not fault.kind.endswith("race"):
            raise
        return True
    return False


@pytest.mark.parametrize("space", STARTS)
def test_a_kernel_is_stopped_exactly_if_it_has_a_race(space):
    draw = random.Random(space)
    programs = [random_steps(draw) for _ in range(30)]
    assert {has_race(steps) for steps in programs} == {False, True}
    assert [steps for steps in programs if is_stopped(STARTS[space], steps) != has_race(steps)] == []
