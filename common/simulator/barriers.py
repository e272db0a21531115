"""Barriers across warps: __syncthreads(), named barriers for part of a block, and the cluster's barrier."""

from dataclasses import dataclass, field

import numpy as np

from .decode import Op, Step, instruction
from .machine import WARP, Array, Machine, value_of


@instruction("bar", "barrier")
def barrier(op: Op) -> Step:
    """__syncthreads(), and __syncthreads_count, _and and _or, which also combine a predicate."""
    op.ignore("cta", "aligned")
    action = op.require("sync", "arrive", "red")
    if len(op.operands) == 2:
        return _named_barrier(op, waits=action == "sync")
    if len(op.operands) == 4:
        raise op.unsupported("a thread count on")
    op.gate = lambda m, elsewhere: ~elsewhere.max(axis=1, keepdims=True)
    if action == "sync":
        return lambda m: m.memory.shared.sync_block()
    mode = op.require("popc", "and", "or")
    write, predicate = op.writer(op.operands[0], op.type()), op.reader(op.operands[2], "pred")

    def step(m: Machine) -> None:
        m.memory.shared.sync_block()
        votes = m.active & (~predicate(m.registers) if mode == "and" else predicate(m.registers))
        count = np.broadcast_to(votes, (len(votes), m.threads)).sum(axis=1, keepdims=True, dtype=np.uint32)
        write(m.registers, {"popc": count, "and": count == 0, "or": count > 0}[mode])

    return step


@dataclass
class Gathering:
    """The threads that have arrived on a named barrier since it last opened."""

    arrived: list[Array] = field(default_factory=list)
    held: list[Array] = field(default_factory=list)
    clocks: list[Array] = field(default_factory=list)


class NamedBarriers:
    def __init__(self, m: Machine) -> None:
        self.gatherings: dict[tuple[int, int], Gathering] = {}  # by block and barrier number
        self.free = np.ones((m.blocks, m.threads), bool)


def _named_barrier(op: Op, waits: bool) -> Step:
    """bar.sync number, count opens once `count` threads have arrived. bar.arrive counts but does not wait."""
    number, count = (op.reader(operand, "u32") for operand in op.operands)
    op.needs_clocks = True

    def arrive(m: Machine) -> None:
        state, clocks = m.unit(NamedBarriers), m.memory.shared.clocks
        for threads, block, which, needed, _ in m.runs(number(m.registers), count(m.registers), m.thread // WARP):
            if which > 15 or needed % WARP or not needed:
                explanation = f"barrier {which} for {needed} threads: use 0 to 15, and a multiple of 32 threads."
                raise m.fault("divergent barrier", divmod(threads[0], m.threads), explanation)
            gathering = state.gatherings.setdefault((block, which), Gathering())
            gathering.arrived.append(threads)
            gathering.clocks.append(clocks.release(threads[:1] // WARP))
            if waits:
                gathering.held.append(threads)
                state.free.flat[threads] = False
            if sum(map(len, gathering.arrived)) >= needed:
                del state.gatherings[block, which]
                clock = np.max(gathering.clocks, axis=0)
                for held in gathering.held:
                    state.free.flat[held] = True
                    clocks.acquire(held[:1] // WARP, clock)
                m.changes += 1

    def explain(m: Machine, thread: tuple[int, int]) -> str:
        which, needed = (int(value_of(read(m.registers), thread)) for read in (number, count))
        arrived = sum(map(len, m.unit(NamedBarriers).gatherings[thread[0], which].arrived))
        return f"it waits on named barrier {which}, where only {arrived} of {needed} threads have arrived."

    if not waits:
        return arrive
    if op.source.guard:
        guard = op.reader(op.source.guard, "pred")
        op.on_arrival = lambda m: m.run_only(guard(m.registers), arrive)
    else:
        op.on_arrival = arrive
    op.signal, op.explain = lambda m: m.unit(NamedBarriers).free, explain
    return lambda m: m.memory.shared.sync_warp()


class ClusterBarrier:
    def __init__(self, m: Machine) -> None:
        self.arrivals = np.zeros((m.blocks, m.threads), np.int32)  # how often each thread has arrived
        self.clock = np.zeros((m.blocks // m.cluster, m.memory.shared.clocks.known.shape[1]), np.int32)


@instruction("barrier.cluster.arrive", "barrier.cluster.wait")
def cluster_barrier(op: Op) -> Step:
    """A thread that has arrived may wait until all others of its cluster have arrived too, or exited."""
    op.ignore("aligned", "release", "acquire")
    relaxed = bool(op.take("relaxed"))
    op.needs_clocks = True

    def arrive(m: Machine) -> None:
        state = m.unit(ClusterBarrier)
        state.arrivals += m.active
        for threads, block in m.runs():
            clock = state.clock[block // m.cluster]
            np.maximum(clock, m.memory.shared.clocks.release(threads // WARP, relaxed), out=clock)
        m.changes += 1

    def signal(m: Machine) -> Array:
        arrivals = m.unit(ClusterBarrier).arrivals
        slowest = np.where(m.alive, arrivals, arrivals.max()).reshape(m.blocks // m.cluster, -1).min(axis=1)
        return arrivals <= slowest.repeat(m.cluster)[:, None]

    def wait(m: Machine) -> None:
        for threads, block in m.runs():
            m.memory.shared.clocks.acquire(threads // WARP, m.unit(ClusterBarrier).clock[block // m.cluster])
        m.memory.shared.sync_warp()

    if op.opcode.endswith("arrive"):
        return arrive
    op.signal, op.explain = signal, lambda m, thread: "it waits for all threads of its cluster to arrive."
    return wait
