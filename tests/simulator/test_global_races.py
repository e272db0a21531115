# ruff: noqa: E501
"""Races in global memory, shuffles from missing lanes and endless loops: found where they are, and only there."""

import re

from kernel_cookbook.kernel import Kernel
from kernel_cookbook.simulator import KernelFault, loops, schedule
from kernel_cookbook.system.cards import simulating

import pytest
import torch

HEAD = r"""
__device__ void store_release(int* p, int v) { asm volatile("st.release.gpu.u32 [%0], %1;" :: "l"(p), "r"(v) : "memory"); }
__device__ void store_relaxed(int* p, int v) { asm volatile("st.relaxed.gpu.u32 [%0], %1;" :: "l"(p), "r"(v) : "memory"); }
__device__ int load_acquire(int* p) { int v; asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(v) : "l"(p) : "memory"); return v; }
__device__ void sync_part(int threads) { asm volatile("bar.sync 1, %0;" :: "r"(threads) : "memory"); }
extern "C" __global__ void tiny(int* x, int* y, int* z) {
    int t = threadIdx.x, b = blockIdx.x, i = b * blockDim.x + t, n = gridDim.x * blockDim.x;
    volatile int* flag = z;
    __shared__ bool last;
"""


def run(body, blocks=4, threads=64, alias=False):
    """`x` holds 1, 2, 3, ..., and `y` and `z` hold zeros."""
    x, y, z = torch.arange(1, 1025, dtype=torch.int32), *torch.zeros(2, 1024, dtype=torch.int32)
    with simulating("sm_90"):
        Kernel(HEAD + body + "\n}")(blocks, threads, (x, x if alias else y, z))
    return y


@pytest.fixture(params=["one batch", "a batch for each block"])
def batches(request, monkeypatch):
    if request.param != "one batch":
        monkeypatch.setattr(schedule, "BATCH_THREADS", 1)


TICKET = "if (t == 0) last = atomicInc((u32*)z, 99) == gridDim.x - 1; __syncthreads();"
SUM = "if (last) { y[512 + t] = y[t] + y[n - 1 - t]; if (t == 0) *z = 0; }"
WAIT = "if (b == 0) { y[t] = x[t]; __syncthreads(); if (t == 0) { %s } } else { if (t == 0) { %s } __syncthreads(); y[i] = y[t]; }"
GRID_SYNC = (
    "__syncthreads(); if (t == 0) { __threadfence(); atomicAdd(z, 1); while (*flag < goal) {} __threadfence(); }"
    "__syncthreads(); goal += gridDim.x;"
)
# Each has «right|wrong» in it, and words of the fault that the wrong one must raise.
RACES = {
    "lost update": ("«atomicAdd(y, x[i])|*y += x[i]»;", "values differ"),
    "lost count": ("«atomicAdd(y, 1)|*y += 1»;", "use an atomic"),
    "lost volatile update": ("«atomicAdd(z, 1)|*flag += 1»;", "use an atomic"),
    "volatile maximum": (
        "volatile float* top = (float*)z + «i|0»; if (x[i] > *top) *top = x[i];",
        "values differ",
    ),
    "lost update between blocks": ("if (t == 0) «atomicAdd(y, 1)|*y += 1»;", "of block"),
    "index without the block": ("y[«i|t»] = x[i];", "of block"),
    "transpose in place": ("«y|x»[i % 16 * 16 + i / 16] = x[i];", "separate output"),
    "shift in place": ("int v = x[i + 1]; __syncthreads(); «y|x»[i] = v;", "of block"),
    "reversal in a block": ("int v = x[i ^ 63]; «__syncthreads();|» x[i] = v;", "__syncthreads"),
    "exchange in a warp": ("y[i] = i; «__syncwarp();|» z[i] = y[i ^ 1];", "the same block"),
    "exchange between halves of a warp": (
        "y[i] = i; __syncwarp(t & 16 ? ~0xffffu : 0xffff); z[i] = y[i ^ «8|16»];",
        "the same block",
    ),
    "reversal in half a warp": (
        "int v = x[i ^ «15|31»]; __syncwarp(t & 16 ? ~0xffffu : 0xffff); x[i] = v;",
        "read that",
    ),
    "members of a vector": ("int4 v = ((int4*)x)[i ^ 64]; x[4 * i + «3|2»] = v.x + v.y + v.z;", "of block"),
    "exchange between warps": ("y[i] = i; «__syncthreads|__syncwarp»(); z[i] = y[i ^ 32];", "the same block"),
    "named barrier": ("y[i] = i; sync_part(«64|32»); z[i] = y[i ^ 32];", "the same block"),
    "everybody reads what one writes": ("int v = x[b * 64 + 7]; «__syncthreads();|» x[i] = v + 1;", "read that"),
    "bytes of a word": ("((char*)y)[i] = t; «__syncthreads();|» z[i] = y[i / 4];", "wrote that"),
    "vectors that overlap": ("((int4*)y)[i] = make_int4(i, i, i, i); y[4 * (i ^ «0|1») + 2] = -1;", "differ"),
    "zeroing a sum": (
        "if (t == 0) y[«b|0»] = 0; __syncthreads(); atomicAdd(y + «b|0», 1);",
        "other atomics|values differ",
    ),
    "reading a sum too early": ("atomicAdd(y + b, t); «__syncthreads();|» z[i] = y[b];", "updated"),
    "comparing with a maximum too early": (
        "atomicMax(y + b, x[i]); «__syncthreads();|» if (x[i] == y[b]) atomicMax(z, i);",
        "updated",
    ),
    "block scope": ("atomicAdd_block(y + «b|0», 1);", "block scope"),
    "last block": (f"y[i] = x[i]; «__threadfence();|» __syncthreads(); {TICKET} {SUM}", "no fence"),
    "last block, barrier": (
        f"y[i] = x[i]; «__syncthreads();|» __threadfence(); {TICKET} {SUM}",
        "of block|same block",
    ),
    "last block, fence for the block": (
        f"y[i] = x[i]; __threadfence«|_block»(); __syncthreads(); {TICKET} {SUM}",
        "no fence",
    ),
    "last block, volatile data": (
        f"volatile int* v = y; if (t == 0) {{ v[b] = x[b]; «__threadfence();|» }} {TICKET} if (last) x[512 + t] = v[t];",
        "no fence",
    ),
    "last block, volatile data into shared memory": (
        f"volatile int* v = y; __shared__ int s[64]; if (t == 0) {{ v[b] = x[b]; «__threadfence();|» }} {TICKET}"
        "if (last) { s[t] = v[t]; __syncthreads(); x[512 + t] = s[t ^ 1]; }",
        "no fence",
    ),
    "last block, named barrier": (
        f"y[i] = x[i]; sync_part(«64|32»); if (t == 0) __threadfence(); {TICKET} {SUM}",
        "of block",
    ),
    "flag": (WAIT % ("«__threadfence();|» *flag = 1;", "while (!*flag) {} __threadfence();"), "no fence"),
    "flag, reader": (WAIT % ("__threadfence(); *flag = 1;", "while (!*flag) {} «__threadfence();|»"), "old value"),
    "release": (WAIT % ("store_«release|relaxed»(z, 1);", "while (!load_acquire(z)) {}"), "no fence"),
    "lock": (
        "if (t % 32 == 0) { while (atomicCAS(z, 0, 1)) {} *y += x[i]; «__threadfence();|» atomicExch(z, 0); }",
        "no fence",
    ),
    "chain of blocks": (
        "if (t == 0) { while (b && !atomicAdd(z + b, 0)) {} y[b + 1] = y[b] + y[b / 2] + 1;"
        "«__threadfence();|» atomicAdd(z + b + 1, 1); }",
        "no fence",
    ),
    "grid barriers": (
        f"int goal = gridDim.x; for (int k = 0; k < 3; k++) {{ int v = x[n - 1 - i]; «{GRID_SYNC}|» x[i] = v + k; {GRID_SYNC} }}",
        "of block",
    ),
}


def variant(body, which):
    return re.sub(r"«(.*?)\|(.*?)»", rf"\{which}", body)


@pytest.mark.parametrize("name", RACES)
def test_a_race_is_found_and_its_fix_is_accepted(name, batches):
    body, words = RACES[name]
    run(variant(body, 1))
    with pytest.raises(KernelFault, match=words) as caught:
        run(variant(body, 2))
    assert caught.value.kind == "global-memory race"


@pytest.mark.parametrize(
    "body",
    [
        "x[i] = 2 * x[i]; x[i] += 1;",
        "if (x[i] % 3) *y = 1;",
        "y[b] = x[b]; z[i] = y[b];",
        "int v = warp_sum(x[i / 32 * 32 + (t + 1) % 32]); x[i] = v;",
        "if (x[i] > *y) atomicMax(y, x[i]);",
        "int old = *y, guess; do { guess = old; old = atomicCAS(y, guess, guess + x[i]); } while (old != guess);",
        "if (y[x[i] % 7] == 0) y[x[i] % 7] = 5;",
        "y[atomicAdd(z, 1)] = i;",
        "y[i] = i; __threadfence(); if (atomicAdd(z, 1) == n - 1) for (int k = 0; k < n; k++) x[k] = y[k];",
    ],
)
def test_harmless_sharing_is_accepted(body, batches):
    run(body)


def test_arguments_that_overlap_are_named():
    run("y[i] = x[i];", alias=True)
    with pytest.raises(KernelFault, match="`y` and `x` overlap"):
        run("y[i] = x[i + 1];", alias=True)


REDUCE = "int v = x[t]; for (int d = %d; d; d /= 2) v += __shfl_down_sync(%s, v, d); if (t == 0) *y = v;"


@pytest.mark.parametrize(
    ("body", "threads", "words"),
    [
        (REDUCE % (16, "~0u"), 20, "does not exist"),
        ("if (t >= 20) return;" + REDUCE % (16, "~0u"), 32, "takes no part"),
        ("if (t < 16) {" + REDUCE % (16, "0xffff") + "}", 32, "takes no part"),
        ("y[t] = __any_sync(~0u, __shfl_down_sync(~0u, x[t], 1) > 99) * (t == 0);", 20, "does not exist"),
        ("float v = warp_max(float(x[t])); y[t] = v;", 20, "does not exist"),
    ],
)
def test_a_value_from_a_missing_lane_is_a_fault(body, threads, words):
    with pytest.raises(KernelFault, match=words) as caught:
        run(body, 1, threads)
    assert caught.value.kind == "missing lane"


def test_a_value_from_a_missing_lane_may_be_thrown_away():
    assert run("if (t < 16) {" + REDUCE % (8, "0xffff") + "}", 1, 32)[0] == 136
    guarded = "int v = x[t]; for (int d = 16; d; d /= 2) { int o = __shfl_down_sync(0xfffff, v, d); if (t + d < 20) v += o; } y[t] = v;"
    assert run(guarded, 1, 20)[0] == 210


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        ("for (int s = x[31]; s >= 0; s /= 2) { y[i] += s; __syncthreads(); }", "nothing that"),
        ("int m = x[99]; for (int k = t; k < m; k += blockIdx.y) y[i] += k;", "nothing that"),
        ("for (u32 k = 0; k != x[2]; k += 2) atomicAdd(y, 1);", "no sign|will not reach"),
        ("int m = x[9]; for (int k = t; k < m; k--) atomicAdd(y, 1);", "will not reach"),
        ("while (*flag == 0) atomicAdd(y, 1);", "no sign"),
    ],
)
def test_an_endless_loop_names_its_line(loop, words, monkeypatch):
    monkeypatch.setattr(schedule, "MOST_ITERATIONS", 4 * loops.SHORT_LOOP)
    with pytest.raises(KernelFault, match=words) as caught:
        run(loop)
    assert caught.value.kind == "endless loop"


def test_a_wait_that_counts_in_vain_is_a_deadlock():
    with pytest.raises(KernelFault, match="deadlock"):
        run("int laps = 0; while (*flag == 0) laps++; y[i] = laps;")


def test_long_loops_that_end_are_left_alone(monkeypatch):
    monkeypatch.setattr(schedule, "MOST_ITERATIONS", 2 * loops.SHORT_LOOP)
    body = """
    int m = x[299], two = x[1];
    _Pragma("unroll 1") for (int k = m; k != t % 2; k--) {
        _Pragma("unroll 1") for (int j = 0; j < two; j++) y[i] += 1;
        if (x[k] < 0) break;
    }"""
    assert run(body, 1)[:2].tolist() == [600, 598]
