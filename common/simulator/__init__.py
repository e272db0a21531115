"""Runs CUDA kernels without a GPU: NumPy executes the PTX that NVRTC makes of them (docs/simulator.md).

The engine                                   The instructions
parse      PTX text -> instructions          arithmetic, convert, floats   what one thread computes
decode     an instruction -> a closure       access, async_copy            loads, stores, atomics, cp.async
flow       basic blocks and their order      warp, barriers                shuffles and votes; barriers
schedule   which threads run next            tensor                        ldmatrix and mma
machine    the state of a batch of blocks    mbarrier, tma, wgmma          Hopper
memory     address spaces and their bounds   calls                         printf, assert, recursion
addresses  one access by many threads        wmma                          fragments of <mma.h>
inline     calls -> copies of the function
meetings   lanes in different branches
counters   sectors, bank conflicts, FLOPs
faults     the errors

The checks
races         races in shared memory, with `clocks` for Hopper's kernels, `remote` for the memory of another
              block, and `lanes` for barriers of part of a warp
global_races  races in global memory: `roles` says what an access is for, `shadow` who touched what, and
              `ordering` what barriers, fences and flags guarantee
garbage       values that a shuffle took from a missing lane, or a load from unwritten memory
loops         endless loops
"""

# Importing a family of instructions registers it with the decoder.
from . import access, arithmetic, async_copy, barriers, calls, convert, mbarrier, tensor, tma, warp, wgmma, wmma  # noqa: F401
from .counters import Counts, LineCounts, counting
from .faults import KernelFault, UnsupportedInstruction
from .memory import Buffer, Struct, TensorMap
from .schedule import launch

__all__ = [
    "Buffer",
    "Counts",
    "KernelFault",
    "LineCounts",
    "Struct",
    "TensorMap",
    "UnsupportedInstruction",
    "counting",
    "launch",
]
