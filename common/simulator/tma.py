"""TMA: one thread orders a copy between a box of a tensor and shared memory.

In shared memory the box lies in rows of 128 bytes, swizzled. Outside the tensor, loads give zeros and stores
are dropped. A load reports its bytes to an mbarrier; stores are committed and waited for in groups.
"""

import numpy as np

from .clocks import TMA_STORE
from .counters import SECTOR_BYTES
from .decode import Op, Reader, Step, instruction
from .machine import WARP, Array, Machine
from .mbarrier import RANK_SHIFT, find, resolve
from .memory import WINDOW_BITS, TensorMap

CHUNK_BYTES, ROW_BYTES = 16, 128


def swizzle(address: Array) -> Array:
    """Chunk c of row r lies at place c ^ (r % 8), where rows count from a multiple of 1024 bytes."""
    return address ^ address // ROW_BYTES % 8 * CHUNK_BYTES


class Box:
    """The box at `corner` of the tensor that a thread's descriptor describes."""

    def __init__(self, m: Machine, thread: int, descriptor: int, corner: list[int], shared: int) -> None:
        region, culprit = m.memory.regions.get(descriptor >> WINDOW_BITS), divmod(thread, m.threads)
        if not (region and region.tensor_map and descriptor == region.base):
            raise m.fault("out of bounds", culprit, "its TMA copy is given no TensorMap argument.")
        tensor: TensorMap = region.tensor_map
        if len(corner) != len(tensor.sizes):
            explanation = (
                f"it gives {len(corner)} coordinates, and `{tensor.memory.name}` has {len(tensor.sizes)}."
            )
            raise m.fault("out of bounds", culprit, explanation)
        # From here on the innermost dimension counts bytes, and comes last as in NumPy.
        start, size, side = (
            [*values[:0:-1], values[0] * tensor.element_bytes] for values in (corner, tensor.sizes, tensor.box)
        )
        if start[-1] % CHUNK_BYTES or shared % ROW_BYTES:
            explanation = (
                f"its TMA box starts {start[-1]} bytes into a row of `{tensor.memory.name}`, which must be a "
                f"multiple of 16, and {shared % ROW_BYTES} bytes past a 128-byte boundary of shared memory."
            )
            raise m.fault("misaligned access", culprit, explanation)
        whole = np.ndarray(size, np.uint8, tensor.memory.data, strides=(*tensor.strides[::-1], 1))
        spans = [(max(at, 0), max(min(at + n, end), at, 0)) for at, n, end in zip(start, side, size)]
        self.data = np.zeros(side, np.uint8)
        self.in_tensor = whole[tuple(slice(low, high) for low, high in spans)]
        self.in_box = self.data[tuple(slice(low - at, high - at) for (low, high), at in zip(spans, start))]
        self.chunks = self.data.reshape(1, -1).view(f"V{CHUNK_BYTES}")
        self.addresses = swizzle(shared + CHUNK_BYTES * np.arange(self.chunks.size))[None]

    def traffic(self) -> int:
        """The bytes of the sectors that hold the part inside the tensor."""
        *outer, width = self.in_tensor.shape
        rows = self.in_tensor.ctypes.data + np.tensordot(self.in_tensor.strides[:-1], np.indices(outer), 1)
        return int(((rows % SECTOR_BYTES + width - 1) // SECTOR_BYTES + 1).sum()) * SECTOR_BYTES * (width > 0)


@instruction("cp.async.bulk.tensor")
def tensor_copy(op: Op) -> Step:
    op.require("1d", "2d", "3d", "4d", "5d")
    op.ignore("tile", "L2::cache_hint")
    op.require("global")
    op.require("shared::cluster", "shared::cta")
    op.needs_clocks, op.shared_width = True, CHUNK_BYTES
    stores = op.require("bulk_group", "mbarrier::complete_tx::bytes") == "bulk_group"
    descriptor, *corner = op.operands[not stores].strip("[]").replace("{", "").rstrip("}").split(",")
    box = [op.shared_address(op.operands[stores]), op.reader(descriptor, "s64")]
    box += [op.reader(coordinate, "s32") for coordinate in corner]
    return _store(box) if stores else _load(op, box)


def _load(op: Op, box_operands: list[Reader]) -> Step:
    """With multicast, the box goes to the same address in each block of a mask, and counts on each's barrier."""
    mask = op.reader(op.operands[3] if op.take("multicast::cluster") else "0", "u16")
    operands = [op.shared_address(op.operands[2]), mask, *box_operands]

    def step(m: Machine) -> None:
        clocks = m.memory.shared.clocks
        for threads, _, done, blocks, to, descriptor, *corner in m.runs(*(read(m.registers) for read in operands)):
            ranks = [rank + 1 << RANK_SHIFT for rank in range(16) if blocks >> rank & 1]
            for thread in threads:
                box = Box(m, thread, descriptor, corner, to % (1 << RANK_SHIFT))
                box.in_box[...] = box.in_tensor
                for target in [rank | done % (1 << RANK_SHIFT) for rank in ranks] or [done]:
                    block, barrier = resolve(m, thread, target)[0], find(m, thread, target)
                    index = m.memory.locate_chunks("writes", thread, block, box.addresses, barrier.agent)
                    m.memory.shared_data.view(box.chunks.dtype)[index] = box.chunks
                    barrier.clock[clocks.column(block, barrier.agent)] = clocks.now
                    barrier.update(m, expected_bytes=-box.data.size)
                if m.counts:
                    m.counts.global_read += box.traffic()

    return step


def _store(box_operands: list[Reader]) -> Step:
    def step(m: Machine) -> None:
        for threads, block, source, descriptor, *corner in m.runs(*(read(m.registers) for read in box_operands)):
            for thread in threads:
                box, agent = Box(m, thread, descriptor, corner, source), TMA_STORE + thread % m.threads // WARP
                index = m.memory.locate_chunks("reads", thread, block, box.addresses, agent)
                box.chunks[...] = m.memory.shared_data.view(box.chunks.dtype)[index]
                box.in_tensor[...] = box.in_box
                if m.counts:
                    m.counts.global_written += box.traffic()
        m.changes += 1

    return step


@instruction("cp.async.bulk.commit_group")
def commit_group(op: Op) -> Step:
    op.needs_clocks = True
    return lambda m: m.memory.shared.clocks.commit(TMA_STORE)


@instruction("cp.async.bulk.wait_group")
def wait_group(op: Op) -> Step:
    op.take("read")
    op.needs_clocks, unfinished = True, int(op.operands[0], 0)
    return lambda m: m.memory.shared.clocks.wait(TMA_STORE, unfinished)


@instruction("fence.proxy.async")
def proxy_fence(op: Op) -> Step:
    """Lets TMA and wgmma see the ordinary stores so far."""
    op.take("shared::cta", "shared::cluster", "global")
    op.needs_clocks = True

    def step(m: Machine) -> None:
        clocks = m.memory.shared.clocks
        clocks.fenced[clocks.active_warps()] = clocks.now

    return step
