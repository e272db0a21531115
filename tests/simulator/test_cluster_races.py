"""Mistakes in the use of another block's shared memory: found where they are, and only there."""

import re

from kernel_cookbook.kernel import Kernel
from kernel_cookbook.simulator import KernelFault
from kernel_cookbook.system.cards import simulating

import pytest
import torch

HEAD = r"""
__device__ void meet() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
__device__ void hurry() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
__global__ void __cluster_dims__(2, 1, 1) tiny(int* y) {
    __shared__ int s[64];
    int t = threadIdx.x, rank = blockIdx.x % 2, i = blockIdx.x * 64 + t;
    auto of = [&](int block) { return (int*)__cluster_map_shared_rank(s, block); };
    s[t] = i;
"""
# Each has «right|wrong» in it, and words of the fault that the wrong one must raise.
MISTAKES = {
    "no barrier before a read": (
        "«meet|__syncthreads»(); y[i] = of(!rank)[t]; meet();",
        "Warp 0 of block . of the cluster wrote",
    ),
    "no barrier before the exit": ("meet(); y[i] = of(!rank)[t]; «meet|__syncthreads»();", "already have exited"),
    "no barrier after a write": (
        "meet(); of(!rank)[t] = t; «meet|__syncthreads»(); y[i] = s[t]; meet();",
        "wrote",
    ),
    "a relaxed barrier before a read": ("«meet|hurry»(); y[i] = of(!rank)[t]; hurry();", "only a relaxed barrier"),
    "the same within a block": ("«__threadfence();|» hurry(); y[i] = s[t ^ 32];", "only a relaxed barrier"),
    "the same after an atomic": (
        "meet(); atomicAdd(of(0) + t, 1); «meet|hurry»(); y[i] = s[t];",
        "atomically updated",
    ),
    "the same in global memory": ("y[i] = i; «meet|hurry»(); y[256 + i] = y[i ^ 64];", "global-memory race"),
    "a lost update": ("meet(); «atomicAdd(of(0) + t, 1)|of(0)[t] += 1»; meet(); y[i] = s[t];", "race"),
    "a sum that is read too early": (
        "meet(); atomicAdd(of(0) + t, 1); «meet|__syncthreads»(); y[i] = s[t]; meet();",
        "atomically updated",
    ),
    "no such block": ("meet(); y[i] = of(rank + «0|1»)[t]; meet();", "outside its cluster"),
    "before the array": ("meet(); y[i] = of(!rank)[t - «0|64»]; meet();", "byte -256 of the shared array `s`"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_found_and_its_fix_is_accepted(name):
    body, words = MISTAKES[name]
    right, wrong = (Kernel(HEAD + re.sub(r"«(.*?)\|(.*?)»", which, body) + "}") for which in (r"\1", r"\2"))
    with simulating("sm_90"):
        right(4, 64, (torch.zeros(512, dtype=torch.int32),))
        with pytest.raises(KernelFault, match=words):
            wrong(4, 64, (torch.zeros(512, dtype=torch.int32),))
