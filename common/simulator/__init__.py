"""Runs CUDA kernels without a GPU: NumPy executes the PTX that NVRTC makes of them (docs/simulator.md).

parse      PTX text -> instructions          arithmetic, convert   what one thread computes
decode     an instruction -> a closure       access, async_copy    loads, stores, atomics, cp.async
flow       basic blocks and their order      warp, tensor          barriers, shuffles; ldmatrix, mma
schedule   which threads run next            memory, races         address spaces and their checks
machine    the state of a batch of blocks    counters, faults      what a run reports
addresses  one access by many threads        floats                formats and rounding
                                             calls                 printf and assert
"""

# Importing a family of instructions registers it with the decoder.
from . import access, arithmetic, async_copy, calls, convert, tensor, warp  # noqa: F401
from .counters import Counts, LineCounts, counting
from .faults import KernelFault, UnsupportedInstruction
from .memory import Buffer
from .schedule import launch

__all__ = ["Buffer", "Counts", "KernelFault", "LineCounts", "UnsupportedInstruction", "counting", "launch"]
