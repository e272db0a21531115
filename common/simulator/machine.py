"""The state of a batch of thread blocks that run side by side.

A register is an array with a row for each block and a column for each thread. An axis along which the value
does not vary has length 1 and NumPy broadcasts it: a loop counter is [1, 1], threadIdx.x is [1, threads] and
blockIdx.x is [blocks, 1]. The arrays are never changed in place, so copying a register costs nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from .faults import KernelFault, Kind, Location

if TYPE_CHECKING:
    from .counters import Counts
    from .decode import Op
    from .memory import Memory

Array = NDArray[Any]
Registers = dict[str, Array]
Dim3 = tuple[int, int, int]
Unit = TypeVar("Unit")

WARP = 32


class Meeting(NamedTuple):
    """The threads that take part in a shuffle or a vote, the value that each brings, and the garbage in it."""

    threads: Array
    value: Array
    garbage: Array


class Machine:
    """What an instruction can see and change."""

    memory: Memory
    op: Op  # the current instruction

    def __init__(self, grid: Dim3, block: Dim3, cluster: int, block_ids: range, counts: Counts | None) -> None:
        self.grid, self.block, self.cluster, self.block_ids = grid, block, cluster, block_ids
        self.blocks = len(block_ids)
        self.threads = math.ceil(math.prod(block) / WARP) * WARP  # the last warp is padded with idle lanes
        self.thread = np.arange(self.threads)[None, :]
        self.lane = self.thread % WARP
        self.counts = counts
        self.changes = 0  # counts the writes to memory: a loop that waits for one may then go on
        self.time = 0  # what the timers show: 0 until one is read. See Scheduler.let_time_pass
        self.alive = np.tile(self.thread < math.prod(block), (self.blocks, 1))  # has not exited
        self.garbage: dict[str, Array] = {}  # the registers that hold some, in any thread: see garbage.py
        self._units: dict[object, Any] = {}

        # The threads that execute the current instruction, their registers, and the instruction's line.
        self.active = simplify(self.thread < math.prod(block))
        self.registers: Registers = {}
        self.where = Location("<ptx>", 0)
        self.alone = True  # every thread that has not exited is active
        self.undelivered: dict[str, int] = {}  # their registers that a wgmma has yet to write
        self.meeting: Meeting | None = None  # if they meet lanes in another branch: see meetings.py

    def unit(self, kind: Callable[[Machine], Unit]) -> Unit:
        """The private state of a family of instructions, made on first use."""
        if kind not in self._units:
            self._units[kind] = kind(self)
        return cast(Unit, self._units[kind])

    def run_only(self, enabled: Array, step: Callable[[Machine], None]) -> None:
        """Runs `step` for those of the active threads that are `enabled`."""
        active, alone = self.active, self.alone
        if (both := active & enabled).any():
            self.active, self.alone = both, False
            step(self)
            self.active, self.alone = active, alone

    def runs(self, *values: Array) -> Iterator[tuple[Any, ...]]:
        """Cuts the active threads into runs of one block that agree on `values`.

        Yields each run's threads (numbered through the batch), its block, and its values as Python integers.
        """
        block = np.arange(self.blocks)[:, None]
        threads, *columns = compress(self.active, block * self.threads + self.thread, block, *values)
        table = np.array(columns, np.int64)
        starts = [0, *(np.flatnonzero((table[:, 1:] != table[:, :-1]).any(axis=0)) + 1).tolist()]
        for start, end, row in zip(starts, [*starts[1:], None], table[:, starts].T.tolist()):
            yield threads[start:end], *row

    def special_register(self, name: str) -> Array:
        """The value of %tid.x and its relatives."""
        stem, _, axis = name[1:].partition(".")
        if axis:
            x, y, z = coordinates(np.array(self.block_ids)[:, None], self.grid)
            vectors = {
                "tid": coordinates(self.thread, self.block),
                "ctaid": (x, y, z),
                "cluster_ctaid": (x % self.cluster, 0, 0),
                "cluster_nctaid": (self.cluster, 1, 1),
                "clusterid": (x // self.cluster, y, z),
                "nclusterid": (self.grid[0] // self.cluster, *self.grid[1:]),
                "ntid": self.block,
                "nctaid": self.grid,
            }
            value = vectors[stem]["xyz".index(axis)]
        else:
            bit = 1 << self.lane
            value = {
                "laneid": self.lane,
                "warpid": self.thread // WARP,
                "lanemask_eq": bit,
                "lanemask_lt": bit - 1,
                "lanemask_le": 2 * bit - 1,
                "lanemask_gt": ~(2 * bit - 1),
                "lanemask_ge": ~(bit - 1),
                "cluster_ctarank": np.arange(self.blocks)[:, None] % self.cluster,
                "cluster_nctarank": self.cluster,
                "dynamic_smem_size": self.memory.shared.dynamic_bytes,
            }[stem]
        return simplify(np.atleast_2d(value).astype(np.uint32))

    def by_warp(self, value: Array) -> Array:
        """Views a register as [blocks or 1, warps, 32 lanes]."""
        if value.shape[1] == 1:
            value = value.repeat(self.threads, axis=1)
        return value.reshape(len(value), -1, WARP, *value.shape[2:])

    def by_thread(self, value: Array) -> Array:
        """The inverse of `by_warp`. One value for a warp goes to all of its lanes."""
        if value.shape[2] == 1:
            value = value.repeat(WARP, axis=2)
        return value.reshape(len(value), self.threads, *value.shape[3:])

    def population(self, mask: Array) -> int:
        return int(np.count_nonzero(mask)) * (self.blocks * self.threads // mask.size)

    def thread_name(self, thread: int) -> tuple[int, ...]:
        return tuple(int(i) for i in coordinates(thread % self.threads, self.block))

    def fault(self, kind: Kind, culprit: tuple[int, int], explanation: str) -> KernelFault:
        """The error for the current instruction, blamed on the (row, column) `culprit`."""
        block = coordinates(self.block_ids[culprit[0]], self.grid)
        return KernelFault(kind, self.where, block, self.thread_name(culprit[1]), explanation)


def coordinates(index: Any, extent: Dim3) -> tuple[Any, Any, Any]:
    return index % extent[0], index // extent[0] % extent[1], index // (extent[0] * extent[1])


def simplify(value: Array) -> Array:
    """Drops the axes along which `value` does not vary."""
    if value.shape[0] > 1 and (value == value[:1]).all():
        value = value[:1]
    if value.shape[1] > 1 and (value == value[:, :1]).all():
        value = value[:, :1]
    return value


def first(mask: Array) -> tuple[int, int]:
    """The (row, column) of the first thread in `mask`."""
    return divmod(int(mask.argmax()), mask.shape[1])


def value_of(value: Array, thread: tuple[int, int]) -> Any:
    """What one thread holds in a register."""
    return value[thread[0] % value.shape[0], thread[1] % value.shape[1]]


def select(mask: Array, chosen: Array, other: Array) -> Array:
    """The bits of `chosen` for the threads in `mask`, and those of `other` for the rest."""
    if mask.size == 1:
        return chosen if mask.item() else other
    return np.where(mask, chosen, other.view(chosen.dtype))


def compress(mask: Array, *values: Array) -> list[Array]:
    """Each value as a flat list over the threads in `mask`."""
    shape = np.broadcast(mask, *values).shape
    if mask.all():
        return [_spread(value, shape).ravel() for value in values]
    mask = _spread(mask, shape)
    return [_spread(value, shape)[mask] for value in values]


def _spread(value: Array, shape: tuple[int, ...]) -> Array:
    if value.shape == shape:
        return value
    result = np.empty(shape, value.dtype)
    result[...] = value
    return result


def interleave(values: list[Array]) -> Array:
    """Several registers as one array [blocks, threads, len(values)]."""
    rows = max(value.shape[0] for value in values)
    columns = max(value.shape[1] for value in values)
    result = np.empty((rows, columns, len(values)), values[0].dtype)
    for i, value in enumerate(values):
        result[:, :, i] = value
    return result
