"""Describes one access to memory by many threads."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .faults import Location
from .machine import Array, first, value_of

if TYPE_CHECKING:
    from .decode import Op

Pointer = tuple[Array, int]  # the operand [register + offset]
RANK_SHIFT = 24  # mapa puts 1 + the rank of a block of the cluster in these bits of a shared address


class Pattern:
    """The addresses in a register, relative to the lowest of them.

    An unrolled loop uses one register with many constant offsets, and they can all share this work.
    """

    def __init__(self, register: Array, threads: Array) -> None:
        self.register, self.threads = register, threads
        address = register.view(f"i{register.itemsize}").astype(np.int64, copy=False)
        if threads.size > 1 and address.size > 1:  # idle threads hold garbage: lend them a real address
            address = np.where(threads, address, value_of(address, first(threads)))
        self.lowest = int(address.min())
        self.relative = address - self.lowest
        self.extent = int(address.max()) - self.lowest
        self.bits = int(np.bitwise_or.reduce(self.relative, axis=None))  # its low zeros give the alignment
        self._indices: dict[tuple[int, int, int], Array] = {}

    def indices(self, width: int, rows: int = 1, row_bytes: int = 0) -> Array:
        """The addresses in units of `width`, if each of `rows` blocks has its own `row_bytes` of memory."""
        if (key := (width, rows, row_bytes)) not in self._indices:
            index = self.relative >> (width.bit_length() - 1)
            self._indices[key] = index + np.arange(rows)[:, None] * (row_bytes // width) if rows > 1 else index
        return self._indices[key]


class Access(NamedTuple):
    verb: str  # reads, writes, updates (an atomic) or fills (the start of an asynchronous copy)
    threads: Array
    pattern: Pattern
    width: int  # bytes for each thread
    low: int  # all of them lie in [low, high)
    high: int
    where: Location
    value: Array | None = None  # what a plain store writes

    @property
    def address(self) -> Array:
        return self.pattern.relative + self.low

    def needed(self, op: Op, finest: int = 1) -> list[Access]:
        """The parts of a load that can race. The compiler may fetch a whole vector for some of its members."""
        if len(op.elements) < 2 or (width := self.width // len(op.elements)) < finest:
            return [self]
        starts = [i * width for i, name in enumerate(op.elements) if name and name not in op.last_uses]
        if len(starts) in (0, len(op.elements)):
            return [self]
        last = self.high - self.width
        return [self._replace(width=width, low=self.low + at, high=last + at + width) for at in starts]
