"""Each kind of bug is found, and named well: in mutants of a real recipe, and in the smallest kernels."""

import re

from kernel_cookbook import book
from kernel_cookbook.bench import Case
from kernel_cookbook.kernel import Kernel
from kernel_cookbook.simulator import KernelFault
from kernel_cookbook.system.cards import simulating

import pytest
import torch
from simulator.mutants import assert_mutant_stops

CPU = torch.device("cpu")
CASE = Case(torch.float16, B=1, H=1, N=70, d=64, Nk=150)


def run_rung(module, name):
    (ladder,) = module.RECIPE.ladders
    rung = next(rung for rung in ladder.rungs if rung.name == name)
    with simulating("sm_90"):
        rung.run(*ladder.draw(CASE, CPU))


# The kind of bug, the rung, a text in recipe 01 and its replacement, and the code that must be blamed.
MUTANTS = {
    "no barrier after the loads": (
        "shared-memory race",
        "flash-2",
        ("__syncthreads();  // the tiles are whole\n", "\n"),
        "dot += query[c]",
    ),
    "no barrier before the next loads": (
        "shared-memory race",
        "flash-2",
        ("__syncthreads();  // all warps are done with K_j and V_j", ""),
        "tile[r][c] =",
    ),
    "a wait but no barrier": (
        "shared-memory race",
        "pipelined",
        ("__syncthreads();  // Q_i and the first K_j are whole", ""),
        "ldmatrix(",
    ),
    "a barrier but no wait": (
        "async copy in flight",
        "pipelined",
        ("cp_async_wait<0>();\n        __syncthreads();  // V_j", "\n        __syncthreads();  // V_j"),
        "ldmatrix_transposed(",
    ),
    "no bounds guard": ("out of bounds", "flash-2", ("r < rows && c < d ?", "c < d ?"), "tile[r][c] ="),
    "padding left unwritten": (
        "uninitialised read",
        "flash-2",
        ("at < ROWS * D;", "at < min(rows, ROWS) * D;"),
        "dot += query[c]",
    ),
    "a chunk off by one element": (
        "misaligned access",
        "pipelined",
        ("from += row * stride + chunk * CHUNK;", "from += row * stride + chunk * CHUNK + 1;"),
        "cp_async(",
    ),
    "a barrier that one warp takes alone": (
        "divergent barrier",
        "flash-2",
        ("__syncthreads();  // the tiles are whole\n", "if (warp_id() == 0) __syncthreads(); __syncthreads();\n"),
        "if (warp_id() == 0) __syncthreads()",
    ),
    "a barrier made of a flag that nobody sets": (
        "deadlock",
        "flash-2",
        ("__syncthreads();  // the tiles are whole\n", "while (*(volatile u32*)q != 1) {}\n"),
        "while (",
    ),
}


@pytest.mark.recipe("01")
@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutated_recipe_stops_at_the_right_line(name, tmp_path):
    kind, rung, edit, blamed = MUTANTS[name]
    assert_mutant_stops("01", edit, lambda mutant: run_rung(mutant, rung), tmp_path, kind, blamed)


@pytest.mark.recipe("01")
@pytest.mark.parametrize("rung", sorted({mutant[1] for mutant in MUTANTS.values()}))
def test_the_recipe_itself_is_clean(rung):
    run_rung(book.flash_attention, rung)


def run(body, blocks=1, threads=64):
    """Runs a kernel with `t` = threadIdx.x, 64 shared ints `s`, and 256 global ones `g` holding 0, 1, 2, ..."""
    kernel = Kernel(
        'extern "C" __global__ void tiny(int* g) {'
        "__shared__ __align__(16) int storage[64]; volatile int* s = storage; int t = threadIdx.x;" + body + "}"
    )
    g = torch.arange(256, dtype=torch.int32)
    with simulating("sm_90"):
        kernel(blocks, threads, (g,))
    return g.tolist()


RACE = "shared-memory race"
COPY = "if (t < 16) cp_async(storage + 4 * t, g + 4 * t);"
ZEROED = "s[t] = 0; __syncthreads();"
LOCK = "while (atomicCAS(storage, 0, 1)) {}"
# A correct kernel with its essential part in « », and the fault that leaving the part out causes.
ESSENTIAL = [
    ("s[t] = t; «__syncwarp();» g[t] = s[t ^ 1];", RACE),
    ("s[t] = t; __syncwarp(); «__syncthreads();» g[t] = s[t ^ 32];", RACE),
    ("s[t] = t; __syncwarp(); g[t] = s[t ^ 1]; «__syncwarp();» s[t] = 0;", RACE),
    ("s[t] = t; __syncthreads(); g[t] = s[0]; __syncwarp(); «__syncthreads();» s[t] = 0;", RACE),
    ("s[t] = t; __syncwarp(); g[t] = s[t ^ 1]; «__syncwarp();» g[t] += s[t]; s[t] = 0;", RACE),
    ("s[t] = t; if (t < 16) { «__syncwarp(0xffff);» g[t] = s[t ^ 1]; }", RACE),
    ("s[t] = t; __syncwarp(t & 16 ? ~0xffffu : 0xffff); g[t] = s[t ^ 16« ^ 24»];", RACE),
    (  # lane 1 hears of lane 2 through lane 0
        "s[t] = t; «if (t == 0 || t == 2) __syncwarp(5);» if (t < 2) { __syncwarp(3); g[t] = s[2 * t]; }",
        RACE,
    ),
    (
        "if (t & 1) { «s[t] = 1;» __syncwarp(); g[t] = s[t] * s[t ^ 1]; }"
        "else { storage[t] = g[t]; __syncwarp(); g[t] = s[t ^ 1]; }",
        "uninitialised read",
    ),
    (
        "s[t] = t; __syncthreads(); if (t & 1) { __syncwarp(); «if (t > 99)» s[t] = g[t]; }"
        "else { g[t]++; __syncwarp(); g[t] += s[t ^ 1]; }",
        RACE,
    ),
    (
        "s[t] = t; __syncthreads(); int4 v = ((int4*)storage)[t % 16]; g[t] = v.x + v.y + v.z;"
        "if (t % 4 == 2« + 1») s[t] = 0;",
        RACE,
    ),
    ("s[t] = t; if (blockIdx.x < 2) __syncthreads(); «else return;» g[t] = s[t ^ 32];", RACE),
    ("«if (t == 0)» s[0] = t;", RACE),
    ("s[t] = 0; «__syncthreads();» atomicAdd(storage, 1);", RACE),
    ("s[t] = 0; __syncthreads(); atomicAdd(storage, 1); «__syncthreads();» g[t] = s[0];", RACE),
    (f"{ZEROED} if (t > *storage) atomicMax(storage, t); «__syncthreads();» if (t == *storage) g[0] = t;", RACE),
    (
        "s[t] = 0; «__syncthreads();» int old = *storage, guess;"
        "do { guess = old; old = atomicCAS(storage, guess, guess + t); } while (old != guess);",
        RACE,
    ),
    (f"{ZEROED} {LOCK} storage[1] += t; «__threadfence_block();» atomicExch(storage, 0);", RACE),
    (
        f"{ZEROED} if (t == 0) {{ storage[1] = g[0]; __threadfence_block(); s[0] = 1; }}"
        "if (t >= 32) { while (s[2]) {} «while (!s[0]) {}» __threadfence_block(); g[t] = storage[1]; }",
        RACE,
    ),
    (  # the compiler loads all four elements first
        "if (t < 2) storage[t] = g[t]; __syncthreads(); int sum = 0;"
        "for (int k = 0; k < 4; k++) if (k < blockDim.x / 16« / 2») sum += storage[k]; g[t] = sum;",
        "uninitialised read",
    ),
    (
        "s[t] = 0; __syncthreads(); if (t == 0) s[0] = 1; __syncwarp(); if (t == 40) s[0] = 2 «- 1»;"
        "__syncthreads(); g[t] = s[0];",
        RACE,
    ),
    (
        "if (t < 63) s[t] = t; __syncthreads(); int4 v = ((int4*)storage)[t % 16];"
        "g[t] = v.x + v.y + v.z + («t % 16 == 15 ? 0 :» v.w);",
        "uninitialised read",
    ),
    ("volatile u8* b = (u8*)storage; b[t] = t; g[t] = b[t]; «__syncthreads();» g[t] += s[t / 4];", RACE),
    (f"{COPY} cp_async_commit(); «cp_async_wait<0>();» if (t < 16) g[t + 64] = s[4 * t];", "async copy in flight"),
    (f"{COPY} «cp_async_commit();» cp_async_wait<0>(); __syncthreads(); g[t] = s[t];", "async copy in flight"),
    (f"{COPY} cp_async_commit(); «cp_async_commit();» cp_async_wait<1>(); {COPY}", "async copy in flight"),
    (f"{COPY} cp_async_commit(); cp_async_wait<0>(); «__syncthreads();» g[t] = s[t];", RACE),
    ("if (t < 63«+ 1») s[t] = t; __syncthreads(); g[t] = s[63 - t];", "uninitialised read"),
    ("«if (t < 63)» s[t + 1] = t;", "out of bounds"),
    ("«if (t > 0)» g[t - 1] = t;", "out of bounds"),
    ("«if (t < 63)» g[t + 193] = t;", "out of bounds"),
    ("volatile int mine[8]; for (int i = 0; i < 8; i++) mine[i] = i; g[t] = mine[g[t]«% 8»];", "out of bounds"),
    ("*(int2*)(g + 2 * t + 1«+ 1») = make_int2(t, t);", "misaligned access"),
    ("«if (t < 0)» __trap();", "trap"),
    ("if (t < 16) g[t] = __shfl_xor_sync(~0u«>> 16», t, 1); __syncthreads(); g[t] += 1;", "divergent barrier"),
    (
        "int v = g[t]; if (t < 16«+ 48») v += __shfl_xor_sync(~0u, v, 1); g[t] = __shfl_xor_sync(~0u, v, 2);",
        "divergent barrier",
    ),
    (
        "if (t & 1) g[t] = __shfl_sync(~0u, g[t], 0); else g[t] = 2 * __shfl_sync(~0u >> 1« | ~0u», t, 0);",
        "divergent barrier",
    ),
    ("s[t] = t; __syncthreads(); if (t < 63«+ 1») { u32 r[4]; ldmatrix(r, storage); }", "divergent barrier"),
    ("volatile int* flag = g; if (t < 32) while (*flag == 0) {} «else *flag = 1;»", "deadlock"),
]


@pytest.mark.parametrize(("body", "kind"), ESSENTIAL)
def test_the_part_that_prevents_a_bug(body, kind):
    blocks = 1 if kind in ("out of bounds", "misaligned access") else 3
    body = "g += 80 * blockIdx.x;" + body
    run(re.sub("[«»]", "", body), blocks)
    with pytest.raises(KernelFault) as caught:
        run(re.sub("«.*»", "", body), blocks)
    assert caught.value.kind == kind


def test_a_fault_names_the_block_the_thread_and_the_argument():
    message = r"block \(1, 1, 0\), thread \(2, 3, 0\): it writes 4 bytes at byte 1024 of `g`, which holds 1024"
    with pytest.raises(KernelFault, match=message):
        run("g[blockIdx.x * blockIdx.y * (t == 2) * (threadIdx.y == 3) * 256] = 0;", (2, 2), (4, 8))


def test_a_race_in_one_block_of_many_names_both_threads():
    message = (
        r"block \(4, 0, 0\), thread \(7, 0, 0\): it reads byte 160 of .*`storage`.* Thread \(40, 0, 0\) wrote"
    )
    with pytest.raises(KernelFault, match=message):
        run("s[t] = t; g[t] = s[blockIdx.x == 4 && t == 7 ? 40 : t];", blocks=6)


def test_a_null_pointer_is_out_of_bounds():
    with pytest.raises(KernelFault, match="null"):
        run("*(volatile int*)(i64)g[0] = 1;")


def test_threads_may_store_the_same_value_together():
    assert run("s[0] = 5; __syncthreads(); g[t] = s[0];")[:64] == [5] * 64
