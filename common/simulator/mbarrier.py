"""mbarrier: a barrier in shared memory on which arriving and waiting are separate acts.

A phase ends when all its arrivals have come, and all the bytes it was told to expect. A waiter names only the
parity of the phase it waits for. The state is kept here, not in the barrier's 8 bytes.
"""

from dataclasses import dataclass

import numpy as np

from .addresses import RANK_SHIFT
from .clocks import TMA_LOAD, WARP_VISIBLE
from .decode import Op, Reader, Step, instruction
from .machine import WARP, Array, Machine, value_of


@dataclass
class Mbarrier:
    arrivals: int  # that a phase takes
    missing: int
    agent: int  # of the TMA loads that report here: see clocks.py
    made: tuple[int, int]  # by which column of the clocks, and when
    clock: Array  # all that the arrivals so far have passed on
    ended_clock: Array  # the same, when the last phase ended
    phase: int = 0
    missing_bytes: int = 0

    def update(self, m: Machine, arrivals: int = 0, expected_bytes: int = 0) -> None:
        self.missing -= arrivals
        self.missing_bytes += expected_bytes
        if self.missing == 0 and self.missing_bytes == 0:
            self.phase, self.missing, self.ended_clock = self.phase + 1, self.arrivals, self.clock.copy()
            m.changes += 1


class Mbarriers(dict[tuple[int, int], Mbarrier]):
    """By block and address."""

    def __init__(self, m: Machine) -> None:
        self.made = [0] * m.blocks


def resolve(m: Machine, thread: int, address: int) -> tuple[int, int]:
    """The block and the address within it that a thread's shared::cluster address names."""
    block, (rank, offset) = thread // m.threads, divmod(address, 1 << RANK_SHIFT)
    if rank == 0:
        return block, offset
    target = block - block % m.cluster + rank - 1
    if rank > m.cluster or not m.alive[target].any():
        problem = "has exited: end the kernel with cluster_sync()" if rank <= m.cluster else "does not exist"
        explanation = f"it reaches into the shared memory of block {rank - 1} of its cluster, which {problem}."
        raise m.fault("out of bounds", divmod(thread, m.threads), explanation)
    return target, offset


def find(m: Machine, thread: int, address: int) -> Mbarrier:
    block, offset = resolve(m, thread, address)
    barrier, clocks, warp = m.unit(Mbarriers).get((block, offset)), m.memory.shared.clocks, thread // WARP
    if barrier:
        column, time = barrier.made
        if column == clocks.own[warp] or clocks.known[warp, column] >= time:
            return barrier
    raise m.fault(
        "shared-memory race" if barrier else "uninitialised read",
        divmod(thread, m.threads),
        f"it uses an mbarrier at {m.memory.shared.describe(offset)}, that may not be initialised yet. Put "
        "__syncthreads(), or in a cluster cluster_sync(), between its init and its first use.",
    )


def _operand(op: Op, index: int) -> Reader:
    """Takes the modifiers that all forms share, and returns a reader of the barrier's address."""
    op.require("shared", "shared::cta", "shared::cluster")
    op.require("b64")
    op.ignore("release", "acquire", "cta", "cluster")
    op.needs_clocks = True
    return op.address(op.operands[index], "s32")


@instruction("mbarrier.init")
def init(op: Op) -> Step:
    address, count = _operand(op, 0), op.reader(op.operands[1], "u32")

    def step(m: Machine) -> None:
        m.memory.check_alignment("shared", m.active, address(m.registers), 8, "writes")
        barriers, clocks = m.unit(Mbarriers), m.memory.shared.clocks
        clocks.lines.append(m.where)
        for threads, block, offset, arrivals in m.runs(address(m.registers), count(m.registers)):
            if not any(start <= offset <= start + size - 8 for _, start, size in m.memory.shared.arrays):
                explanation = f"it puts an mbarrier at {m.memory.shared.describe(offset)}."
                raise m.fault("out of bounds", divmod(threads[0], m.threads), explanation)
            agent = TMA_LOAD + barriers.made[block] % (WARP_VISIBLE - TMA_LOAD)
            made, nothing = (clocks.own[threads[0] // WARP], clocks.now), np.zeros_like(clocks.known[0])
            barriers[block, offset] = Mbarrier(arrivals, arrivals, agent, made, nothing, nothing.copy())
            barriers.made[block] += 1

    return step


@instruction("mbarrier.arrive", "mbarrier.expect_tx")
def arrive(op: Op) -> Step:
    """With expect_tx, the phase also stays open until TMA has delivered that many more bytes."""
    arrives = op.opcode == "mbarrier.arrive"
    expects = not arrives or op.take("expect_tx")
    write_state = op.writer(op.operands[0] if arrives else "_", "b64")  # here, the phase in which it arrived
    op.take("relaxed")
    address = _operand(op, arrives)
    amount = op.reader(op.operands[-1] if len(op.operands) > 1 + arrives else "1", "u32")

    def step(m: Machine) -> None:
        state = np.zeros((m.blocks, m.threads) if op.writes else (1, 1), np.uint64)
        for threads, _, at, number in m.runs(address(m.registers), amount(m.registers)):
            barrier = find(m, threads[0], at)
            if op.writes:
                state.flat[threads] = barrier.phase
            clock = m.memory.shared.clocks.release(threads // WARP)
            for thread in threads:
                np.maximum(barrier.clock, clock, out=barrier.clock)
                barrier.update(m, *((arrives, number) if expects else (number, 0)))
                if barrier.missing < 0:
                    explanation = f"this arrival is one more than the {barrier.arrivals} of the mbarrier's phase."
                    raise m.fault("divergent barrier", divmod(thread, m.threads), explanation)
        write_state(m.registers, state)

    return step


@instruction("mbarrier.inval")
def invalidate(op: Op) -> Step:
    """Frees the barrier's bytes for other uses. Its state is not kept in them here."""
    _operand(op, 0)
    return lambda m: None


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def try_wait(op: Op) -> Step:
    """The hardware gives up after a while, and a loop tries again. Here it waits for as long as it takes."""
    if op.source.guard:
        raise op.unsupported("a predicate on")
    op.take("parity")  # without it, the operand is the state that an arrival returned, whose last bit is the same
    write, address, parity = op.writer(op.operands[0], "pred"), _operand(op, 1), op.reader(op.operands[2], "u32")

    def signal(m: Machine) -> Array:
        ended = np.zeros((m.blocks, m.threads), bool)
        for threads, _, at, wanted in m.runs(address(m.registers), parity(m.registers)):
            ended.flat[threads] = find(m, threads[0], at).phase % 2 != wanted % 2
        return ended

    def step(m: Machine) -> None:
        for threads, _, at in m.runs(address(m.registers)):
            find(m, threads[-1], at)
            m.memory.shared.clocks.acquire(np.unique(threads // WARP), find(m, threads[0], at).ended_clock)
        m.memory.shared.sync_warp()
        write(m.registers, np.ones((1, 1), bool))

    def explain(m: Machine, thread: tuple[int, int]) -> str:
        at = int(value_of(address(m.registers), thread))
        barrier = find(m, thread[0] * m.threads + thread[1], at)
        return (
            f"it waits for phase {barrier.phase} (parity {barrier.phase % 2}) of the mbarrier at "
            f"{m.memory.shared.describe(at)}. That phase still lacks {barrier.missing} of its "
            f"{barrier.arrivals} arrivals, and {barrier.missing_bytes} bytes. Check the parity, which flips "
            "on each lap of a ring, and both counts."
        )

    op.signal, op.explain = signal, explain
    return step
