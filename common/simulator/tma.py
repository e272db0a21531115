"""TMA: one thread orders a copy between shared memory and a box of a tensor, or a plain span of bytes.

In shared memory a box lies in rows of 128 bytes, swizzled. Outside the tensor, loads give zeros and stores
are dropped. A load reports its bytes to an mbarrier; stores are committed and waited for in groups.
"""

from collections.abc import Callable

import numpy as np

from .addresses import RANK_SHIFT
from .clocks import TMA_STORE
from .counters import SECTOR_BYTES
from .decode import Op, Reader, Step, instruction
from .machine import WARP, Array, Machine
from .mbarrier import find, resolve
from .memory import NOWHERE, WINDOW_BITS, TensorMap

CHUNK_BYTES, ROW_BYTES = 16, 128


def swizzle(address: Array) -> Array:
    """Chunk c of row r lies at place c ^ (r % 8), where rows count from a multiple of 1024 bytes."""
    return address ^ address // ROW_BYTES % 8 * CHUNK_BYTES


class Copy:
    """The two ends of one copy."""

    in_global: Array  # the bytes in global memory
    in_chunks: Array  # the same bytes within `chunks`
    chunks: Array  # all that shared memory receives or gives, [1, n] of 16 bytes each
    addresses: Array  # of the chunks, in shared memory
    window: int  # of the buffer in global memory

    def traffic(self) -> int:
        """The bytes of the sectors that it touches in global memory."""
        *outer, width = self.in_global.shape
        rows = self.in_global.ctypes.data + np.tensordot(self.in_global.strides[:-1], np.indices(outer), 1)
        return int(((rows % SECTOR_BYTES + width - 1) // SECTOR_BYTES + 1).sum()) * SECTOR_BYTES * (width > 0)


class Span(Copy):
    """`size` bytes in a row, not swizzled."""

    def __init__(self, m: Machine, thread: int, shared: int, address: int, size: int) -> None:
        culprit = divmod(thread, m.threads)
        if (address | shared | size) % CHUNK_BYTES:
            explanation = (
                f"it copies {size} bytes in bulk between {m.memory.describe('global', address)}, and "
                f"{m.memory.describe('shared', shared)}. The size and both addresses must be multiples of 16."
            )
            raise m.fault("misaligned access", culprit, explanation)
        region = m.memory.regions.get(address >> WINDOW_BITS, NOWHERE)
        if not 0 <= (start := address - region.base) <= len(region.data) - size:
            place = m.memory.describe("global", address)
            raise m.fault("out of bounds", culprit, f"it copies {size} bytes in bulk at {place}. Check the size.")
        self.in_global, self.in_chunks = region.data[None, start : start + size], np.zeros((1, size), np.uint8)
        self.window = address >> WINDOW_BITS
        self.chunks = self.in_chunks.view(f"V{CHUNK_BYTES}")
        self.addresses = shared + np.arange(0, size, CHUNK_BYTES)[None]


class Box(Copy):
    """The box at `corner` of the tensor that a thread's descriptor describes."""

    def __init__(self, m: Machine, thread: int, shared: int, descriptor: int, *corner: int) -> None:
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
        box = np.zeros(side, np.uint8)
        self.in_global = whole[tuple(slice(low, high) for low, high in spans)]
        self.in_chunks = box[tuple(slice(low - at, high - at) for (low, high), at in zip(spans, start))]
        self.window = descriptor >> WINDOW_BITS
        self.chunks = box.reshape(1, -1).view(f"V{CHUNK_BYTES}")
        self.addresses = swizzle(shared + np.arange(0, box.size, CHUNK_BYTES))[None]


@instruction("cp.async.bulk", "cp.async.bulk.tensor")
def bulk_copy(op: Op) -> Step:
    """cp.async.bulk [to], [from], size; or with .tensor, [descriptor, {coordinates}] for the global end."""
    op.ignore("tile", "L2::cache_hint")
    op.require("global")
    op.require("shared::cluster", "shared::cta")
    op.needs_clocks, op.shared_width = True, CHUNK_BYTES
    stores = op.require("bulk_group", "mbarrier::complete_tx::bytes") == "bulk_group"
    in_shared, in_global = op.address(op.operands[stores], "s32"), op.operands[not stores]
    kind: Callable[..., Copy]
    if op.opcode.endswith("tensor"):
        op.require("1d", "2d", "3d", "4d", "5d")
        descriptor, *corner = in_global.strip("[]").replace("{", "").rstrip("}").split(",")
        kind, rest = Box, op.operands[2:]
        ends = [in_shared, op.reader(descriptor, "s64"), *(op.reader(at, "s32") for at in corner)]
    else:
        kind, rest = Span, op.operands[3:]
        ends = [in_shared, op.address(in_global, "s64"), op.reader(op.operands[2], "u32")]
    if stores:
        return _store(kind, ends)
    mask = op.reader(rest[1] if op.take("multicast::cluster") else "0", "u16")
    return _load(kind, [op.address(rest[0], "s32"), mask, *ends])


def _load(kind: Callable[..., Copy], operands: list[Reader]) -> Step:
    """With multicast, the data goes to the same address in each block of a mask, and counts on each's barrier."""

    def step(m: Machine) -> None:
        clocks = m.memory.shared.clocks
        for threads, _, done, blocks, to, *source in m.runs(*(read(m.registers) for read in operands)):
            ranks = [rank + 1 << RANK_SHIFT for rank in range(16) if blocks >> rank & 1]
            for thread in threads:
                copy = kind(m, thread, to % (1 << RANK_SHIFT), *source)
                m.memory.checker.check_copy("reads", thread, copy.window, copy.in_global, copy.in_chunks)
                copy.in_chunks[...] = copy.in_global
                for target in [rank | done % (1 << RANK_SHIFT) for rank in ranks] or [done]:
                    block, barrier = resolve(m, thread, target)[0], find(m, thread, target)
                    index = m.memory.locate_chunks("writes", thread, block, copy.addresses, barrier.agent)
                    m.memory.shared_data.view(copy.chunks.dtype)[index] = copy.chunks
                    barrier.clock[clocks.column(block, barrier.agent)] = clocks.now
                    barrier.update(m, expected_bytes=-copy.chunks.nbytes)
                if m.counts:
                    m.counts.global_read += copy.traffic()

    return step


def _store(kind: Callable[..., Copy], operands: list[Reader], verb: str = "writes") -> Step:
    def step(m: Machine) -> None:
        for threads, block, *ends in m.runs(*(read(m.registers) for read in operands)):
            for thread in threads:
                copy, agent = kind(m, thread, *ends), TMA_STORE + thread % m.threads // WARP
                index = m.memory.locate_chunks("reads", thread, block, copy.addresses, agent)
                copy.chunks[...] = m.memory.shared_data.view(copy.chunks.dtype)[index]
                m.memory.checker.check_copy(verb, thread, copy.window, copy.in_global, copy.in_chunks)
                if verb == "updates":
                    copy.in_global.view(np.float32)[...] += copy.in_chunks.view(np.float32)
                else:
                    copy.in_global[...] = copy.in_chunks
                if m.counts:
                    m.counts.global_written += copy.traffic()
        m.changes += 1

    return step


@instruction("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32")
def bulk_add(op: Op) -> Step:
    """Adds a span of floats to global memory, each atomically. It is committed and waited for like a store."""
    op.needs_clocks, op.shared_width = True, CHUNK_BYTES
    to, source, size = op.operands
    return _store(Span, [op.address(source, "s32"), op.address(to, "s64"), op.reader(size, "u32")], "updates")


@instruction("cp.async.bulk.prefetch.L2.global")
def bulk_prefetch(op: Op) -> Step:
    """There is no cache to fill here, so only the address is checked."""
    op.ignore("L2::cache_hint")
    address = op.address(op.operands[0], "s64")
    return lambda m: m.memory.check_alignment("global", m.active, address(m.registers), CHUNK_BYTES, "prefetches")


@instruction("cp.async.bulk.prefetch.tensor.2d.L2.global")
def box_prefetch(op: Op) -> Step:
    """There is no cache to fill here, and a box may lie anywhere."""
    op.ignore("tile", "L2::cache_hint")
    return lambda m: None


@instruction("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32")
def send(op: Op) -> Step:
    """Each thread stores 16 bytes in a block of its cluster. They report to an mbarrier, as a TMA load does."""
    to, done = op.address(op.operands[0], "s32"), op.address(op.operands[2], "s32")
    words = op.readers(op.operands[1], "f32")
    op.needs_clocks, op.shared_width = True, CHUNK_BYTES

    def step(m: Machine) -> None:
        clocks, shape = m.memory.shared.clocks, (m.blocks, m.threads)
        rank, offset = np.divmod(to(m.registers), 1 << RANK_SHIFT)
        m.memory.check_alignment("shared", m.active, offset, CHUNK_BYTES, "writes")
        addresses = np.broadcast_to(offset, shape).reshape(-1, 1).astype(np.int64)
        values = np.stack([np.broadcast_to(read(m.registers), shape).ravel() for read in words], axis=1)
        for threads, _, at, to_rank in m.runs(done(m.registers), rank):
            if to_rank != at >> RANK_SHIFT:
                explanation = "it sends data to one block of its cluster, and counts it on another's mbarrier."
                raise m.fault("out of bounds", divmod(threads[0], m.threads), explanation)
            block, barrier = resolve(m, threads[0], at)[0], find(m, threads[0], at)
            index = m.memory.locate_chunks("writes", threads, block, addresses[threads], barrier.agent)
            m.memory.shared_data.view(f"V{CHUNK_BYTES}")[index] = values[threads].view(f"V{CHUNK_BYTES}")
            barrier.clock[clocks.column(block, barrier.agent)] = clocks.now
            barrier.update(m, expected_bytes=-CHUNK_BYTES * len(threads))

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
