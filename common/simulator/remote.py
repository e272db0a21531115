"""Distributed shared memory: loads, stores and atomics on the shared memory of another block of the cluster."""

import numpy as np

from .addresses import RANK_SHIFT, Access, Pointer
from .clocks import AGENTS, Touches
from .decode import Op, Step, instruction
from .faults import Location
from .machine import WARP, Array, Machine, compress, first

TAG = 0xFF << RANK_SHIFT
LOWEST_MAPPED = 1 << RANK_SHIFT - 1  # an index that is a little too low still names its block


def by_owner(m: Machine, access: Access, pointer: Pointer) -> list[tuple[Array, Pointer, Array | None]]:
    """Sorts the threads by the block whose memory they reach.

    Each part has its threads, their pointer within that memory, and the block's row, or None for their own.
    """
    row, tag = np.arange(m.blocks)[:, None], access.address + LOWEST_MAPPED >> RANK_SHIFT
    if (stray := access.threads & ((tag < 0) | (tag > m.cluster))).any():
        explanation = f"it {access.verb} shared memory outside its cluster. Check the index and the block's rank."
        raise m.fault("out of bounds", first(stray), explanation)
    parts: list[tuple[Array, Pointer, Array | None]] = []
    for each in range(m.cluster + 1):
        owner = row - row % m.cluster + each - 1 if each else row
        threads, inner = access.threads & (tag == each), (pointer[0], pointer[1] - (each << RANK_SHIFT))
        parts += [(threads & (owner == row), inner, None), (threads & (owner != row), inner, owner)]
    return [part for part in parts if part[0].any()]


class Visits(dict[tuple[int, int], tuple[int, Location]]):
    """The time and the line of the last visit, by the owner's row and the visiting warp's number in the batch."""

    def __init__(self, m: Machine) -> None:
        pass


def check_visit(m: Machine, access: Access, owner: Array) -> None:
    """To the owner's clocks, a visiting warp is an agent whose column lies in its own block's part of a clock."""
    shared, row = m.memory.shared, np.arange(m.blocks)[:, None]
    columns = access.address, row * m.threads + m.thread, owner, (row - owner) * AGENTS + m.thread // WARP
    address, thread, block, agent = (column[:, None] for column in compress(access.threads, *columns))
    cell = address // shared.grain + np.arange(access.width // shared.grain)
    shared.check_cells(access.verb, block, Touches(cell, thread, agent), access.width)
    for visit in np.unique(np.hstack([block, thread // WARP]), axis=0).tolist():
        m.unit(Visits)[visit[0], visit[1]] = shared.clocks.now, m.where


def check_exits(m: Machine) -> None:
    """Runs after the kernel. A block's memory goes when it exits, so it must have known that visits were over."""
    for (owner, warp), (time, where) in m.unit(Visits).items():
        clocks = m.memory.shared.clocks
        if clocks.known[owner * clocks.warps : (owner + 1) * clocks.warps, clocks.own[warp]].max() < time:
            m.where = where
            raise m.fault(
                "shared-memory race",
                divmod(warp * WARP, m.threads),
                f"its warp reaches into the shared memory of block {owner % m.cluster} of its cluster, which may "
                "already have exited. End the kernel with a barrier for the cluster, such as cluster.sync().",
            )


@instruction("mapa")
def mapa(op: Op) -> Step:
    """The address of the same place in the shared memory of another block of the cluster."""
    op.ignore("shared::cluster")
    type, op.needs_clocks = op.require("u32", "u64"), True

    def mapped(at: Array, rank: Array) -> Array:
        return at - (at & TAG) + ((rank + 1 << RANK_SHIFT) & TAG)

    return op.compute(mapped, type, type, "u32")


@instruction("getctarank")
def rank_of(op: Op) -> Step:
    """The rank of the block whose shared memory an address names."""
    op.ignore("shared::cluster")
    write, own = op.writer(op.operands[0], "u32"), op.reader("%cluster_ctarank", "u32")
    address = op.reader(op.operands[1], op.require("u32", "u64"))

    def step(m: Machine) -> None:
        tag = ((address(m.registers) & TAG) >> RANK_SHIFT).astype(np.uint32)
        write(m.registers, np.where(tag, tag - 1, own(m.registers)))

    return step
