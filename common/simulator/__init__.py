"""Runs CUDA kernels without a GPU: NumPy executes the PTX that NVRTC makes of them (docs/simulator.md).

The engine                                   The instructions
parse      PTX text -> instructions          arithmetic, convert, floats   what one thread computes
decode     an instruction -> a closure       access, async_copy            loads, stores, atomics, cp.async
flow       basic blocks and their order      warp, barriers                shuffles and votes; barriers
schedule   which threads run next            tensor                        ldmatrix and mma
machine    the state of a batch of blocks    mbarrier, tma, wgmma          Hopper
memory     address spaces and their bounds   calls                         printf and assert
addresses  one access by many threads
races      the checks of shared memory, with `clocks` for Hopper's kernels
counters   sectors, bank conflicts, FLOPs
faults     the errors
"""

# Importing a family of instructions registers it with the decoder.
from . import access, arithmetic, async_copy, barriers, calls, convert, mbarrier, tensor, tma, warp, wgmma  # noqa: F401
from .counters import Counts, LineCounts, counting
from .faults import KernelFault, UnsupportedInstruction
from .memory import Buffer, TensorMap
from .schedule import launch

__all__ = [
    "Buffer",
    "Counts",
    "KernelFault",
    "LineCounts",
    "TensorMap",
    "UnsupportedInstruction",
    "counting",
    "launch",
]
