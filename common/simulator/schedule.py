"""Launches a kernel and decides which threads run next.

The threads that stand at the same instruction form a group, across warps and blocks. A branch on which they
disagree splits the group. The group earliest in the program runs first, so it catches up with the others, and
groups that meet are joined.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from . import garbage, remote
from .counters import current_counts
from .decode import Op
from .faults import KernelFault
from .flow import Node, Program, load
from .global_races import GlobalChecker
from .loops import MOST_COUNTED_ITERATIONS, MOST_ITERATIONS, SHORT_LOOP, loop_of
from .machine import Array, Dim3, Machine, Registers, first, select, simplify
from .meetings import find_meeting
from .memory import Argument, Memory
from .roles import roles_of
from .wgmma import track_undelivered

# A batch is large enough to hide the cost of a NumPy call, and small enough to stay in the CPU's cache.
BATCH_THREADS = 1 << 15
BATCH_SHARED_BYTES = 1 << 23
LONGEST_TIMEOUT = 1 << 40  # nanoseconds or cycles: some minutes
# Each byte of a variable that is read before it is set. That makes a huge number, where a zero would pass for the
# start of a sum, and a NaN for the start of a maximum.
UNSET_BYTE = 0x7E

UNCHANGING = (
    "nothing that this loop's condition depends on changes from one iteration to the next. Check the condition "
    "and the step. If the loop waits for another thread, it must read the flag as volatile or with an atomic."
)
RUNAWAY = (
    f"this loop's counter will not reach its bound in the next {MOST_COUNTED_ITERATIONS:,} iterations. Check the "
    "direction of the step, and whether the counter can jump over the bound."
)
TOO_LONG = (
    f"this loop has run {MOST_ITERATIONS:,} times and shows no sign of ending, so the simulator gives up. Check "
    "its condition. If the loop is meant to be this long, use a smaller input or a GPU."
)


def launch(ptx: str, entry: str, grid: Dim3, block: Dim3, args: Sequence[Argument], shared_bytes: int = 0) -> None:
    """Runs the kernel `entry` to completion. Raises KernelFault at the first bug it meets.

    An argument is a Buffer for a pointer, a TensorMap, or the packed bytes of anything passed by value.
    """
    if min(grid) < 1 or grid[0] >= 2**31 or max(grid[1:]) > 65535:
        raise ValueError(f"grid: {grid} cannot be launched; use sizes from 1 up to (2**31 - 1, 65535, 65535)")
    if min(block) < 1 or math.prod(block) > 1024 or block[2] > 64:
        raise ValueError(f"block: {block} cannot be launched; use 1 to 1024 threads, at most 64 along z")
    if shared_bytes < 0:
        raise ValueError(f"shared_bytes: {shared_bytes} is negative; pass 0 for no dynamic shared memory")
    program = load(ptx, entry)
    if grid[0] % program.cluster:
        raise ValueError(
            f"grid: {grid} cannot be launched; x must be a multiple of the cluster's {program.cluster}"
        )
    regions = program.layout.bind(args)
    if counts := current_counts():
        counts.launches += 1
    roles = roles_of(program.start)
    checker = GlobalChecker(roles, regions, program.layout.windows_behind(roles.written, regions))
    blocks = range(math.prod(grid))
    fits = min(BATCH_THREADS // math.prod(block), BATCH_SHARED_BYTES // program.layout.shared_size(shared_bytes))
    batches = 1 if program.polls else math.ceil(len(blocks) / max(fits, 1))
    size = math.ceil(len(blocks) / batches / program.cluster) * program.cluster
    with np.errstate(all="ignore"):  # overflow and NaN are ordinary results on a GPU
        for start in blocks[::size]:
            m = Machine(grid, block, program.cluster, blocks[start : start + size], counts)
            m.memory = Memory(m, program.layout, regions, shared_bytes, program.shared_grain, checker)
            if program.needs_clocks or roles.has_shared_flags:
                m.memory.shared.start_clocks()
            checker.begin_batch(m)
            Scheduler(m, program).run()
            remote.check_exits(m)
            del m.memory  # breaks a cycle of references, which would keep the tensors alive


@dataclass
class Group:
    threads: Array
    registers: Registers  # meaningful for the threads in the group only
    undelivered: dict[str, int] = field(default_factory=dict)  # see Machine
    held_at: int = -1  # m.changes when it last found that its signal had not come


class Scheduler:
    def __init__(self, m: Machine, program: Program) -> None:
        self.m = m
        registers = {
            name: _unset(dtype) if "#" in name else m.special_register(name)
            for name, dtype in program.inputs.items()
        }
        self.waiting = {program.start: Group(m.active, registers)}
        self.last_lap: dict[Node, tuple[int, Group]] = {}
        self.laps: dict[Node, int] = {}  # by a loop's head: the iterations since threads last entered it

    def run(self) -> None:
        while self.waiting:
            for node in sorted(self.waiting, key=self.priority):
                if group := self.release(node):
                    self.run_ops(node.ops, group, alone=not self.waiting)
                    self.leave(node, group)
                    break
            else:
                if not self.meet_across_branches():
                    self.let_time_pass()

    def meet_across_branches(self) -> bool:
        """All who meet execute their own instruction of the pair before any of them goes on."""
        if not (found := find_meeting(self.m, self.waiting)):
            return False
        self.m.meeting, parts = found
        groups = {node: group for node, ready in parts.items() if (group := self.take(node, ready))}
        for node, group in groups.items():
            self.run_ops(node.ops[:1], group, alone=False)
        self.m.meeting = None
        for node, group in groups.items():
            self.run_ops(node.ops[1:], group, alone=False)
            self.leave(node, group)
        return True

    def let_time_pass(self) -> None:
        """The timers stand still while any thread can run, so only a wait that is truly in vain times out."""
        if not 0 < self.m.time < LONGEST_TIMEOUT:
            raise self.stuck()
        self.m.time *= 2
        self.m.changes += 1

    def priority(self, node: Node) -> tuple[bool, int]:
        """Program order, except that threads that have just polled memory in vain let all others go first."""
        return node.polls and node in self.last_lap and self.last_lap[node][0] == self.m.changes, node.rank

    def release(self, node: Node) -> Group | None:
        """Takes the threads at `node` that can go on out of the waiting list."""
        group = self.waiting[node]
        if node.closes_loop and self.spins(node, group):
            return None
        op = node.ops[0] if node.ops else None
        if op and op.signal:
            if group.held_at == self.m.changes:
                return None
            ready = op.signal(self.enter(group, op))
        elif op and op.gate and len(self.waiting) > 1:
            ready = op.gate(self.enter(group, op), self.elsewhere(node))
        else:
            return self.waiting.pop(node)
        return self.take(node, ready)

    def take(self, node: Node, ready: Array) -> Group | None:
        group = self.waiting[node]
        if not (held := group.threads & ~ready).any():
            return self.waiting.pop(node)
        group.held_at = self.m.changes
        if not (going := group.threads & ready).any():
            return None
        group.threads = simplify(held)
        return Group(simplify(going), dict(group.registers), dict(group.undelivered))

    def enter(self, group: Group, op: Op) -> Machine:
        self.m.active, self.m.registers, self.m.where = group.threads, group.registers, op.where
        return self.m

    def elsewhere(self, node: Node) -> Array:
        """The threads that have not exited and are not at `node`."""
        return reduce(np.logical_or, (group.threads for at, group in self.waiting.items() if at is not node))

    def spins(self, node: Node, group: Group) -> bool:
        """Whether the last lap of a loop changed nothing: then only another thread's store can end it."""
        changes, before = self.last_lap.get(node, (-1, group))
        if self.laps.get(node.successors[0], 0) < SHORT_LOOP:
            unchanged = changes == self.m.changes and _same(before.threads, group.threads)
            if unchanged and all(_same(before.registers[name], now) for name, now in group.registers.items()):
                return True
        elif ((loop := loop_of(node)).is_private or changes == self.m.changes) and _same(
            before.threads, group.threads
        ):
            names = loop.steering & group.registers.keys()
            if all(_same(before.registers[name], group.registers[name], group.threads) for name in names):
                if loop.is_private:
                    raise self.endless(node, group.threads, UNCHANGING)
                return True
        self.last_lap[node] = self.m.changes, Group(group.threads, dict(group.registers))
        return False

    def count_lap(self, node: Node) -> None:
        m, (head,) = self.m, node.successors
        laps = self.laps[head] = self.laps.get(head, 0) + 1
        if laps <= SHORT_LOOP or laps & laps - 1:  # looks again each time that the count has doubled
            return
        left, only_counters = loop_of(node).iterations_left(m)
        if (far := m.active & (left > MOST_COUNTED_ITERATIONS)).any():
            if only_counters:
                raise self.endless(node, far, RUNAWAY)
            if laps >= MOST_ITERATIONS:
                raise self.endless(node, far, TOO_LONG)

    def endless(self, node: Node, threads: Array, explanation: str) -> KernelFault:
        self.m.where = loop_of(node).where
        return self.m.fault("endless loop", first(threads), explanation)

    def run_ops(self, ops: list[Op], group: Group, alone: bool) -> None:
        m, registers = self.m, group.registers
        m.active, m.registers, m.alone, m.undelivered = group.threads, registers, alone, group.undelivered
        if ops and ops[0].gate and ops[0].opcode != "bar.warp.sync":  # which orders only the lanes of its mask
            m.memory.order.meet_in_warp()
        for op in ops:
            m.op, m.where = op, op.where
            if m.garbage:
                garbage.follow(m, op)
            if m.undelivered or op.delivers_late:
                track_undelivered(m, op)
            op.step(m)
            for name in op.last_uses:
                del registers[name]

    def leave(self, node: Node, group: Group) -> None:
        """Sends the threads that have just run the node's instructions on to its successors."""
        m, registers = self.m, group.registers
        if node.closes_loop:
            self.count_lap(node)
        if m.garbage and node.jump:
            garbage.follow_branch(m, node.jump)
        if m.counts:
            m.counts.add_arithmetic(node.ops, m.population(group.threads))

        if node.choice is None:
            ways = [(0, group.threads)] if node.successors else []
        elif (choice := node.choice(registers)).size == 1:
            ways = [(int(choice.item()), group.threads)]
        else:
            split = [(way, group.threads & (choice == way)) for way in range(len(node.successors))]
            ways = [(way, threads) for way, threads in split if threads.any()]
            ways = [(way, simplify(threads) if len(ways) > 1 else group.threads) for way, threads in ways]
        for way, threads in ways:
            kept = dict(registers) if len(ways) > 1 else registers
            for name in node.dropped[way]:
                del kept[name]
            if not node.closes_loop:
                self.laps.pop(node.successors[way], None)
            self.arrive(node.successors[way], Group(threads, kept, dict(m.undelivered)))

    def arrive(self, node: Node, group: Group) -> None:
        if not node.successors:
            self.m.alive &= ~group.threads
            self.m.changes += 1
            return
        if node.ops and (on_arrival := node.ops[0].on_arrival):
            on_arrival(self.enter(group, node.ops[0]))
        if other := self.waiting.get(node):
            for name, value in other.registers.items():
                if value is not group.registers[name]:
                    group.registers[name] = select(other.threads, value, group.registers[name])
            group.threads = simplify(group.threads | other.threads)
            both = group.undelivered.keys() & other.undelivered.keys()
            group.undelivered = {name: max(group.undelivered[name], other.undelivered[name]) for name in both}
        self.waiting[node] = group

    def stuck(self) -> KernelFault:
        """Explains why no thread can go on."""
        nodes = sorted(self.waiting, key=lambda node: (not node.closes_loop, node.rank))
        node, m = nodes[0], self.m
        if signalled := [(at, explain) for at in nodes if at.ops and (explain := at.ops[0].explain)]:
            node, explain = max(signalled, key=lambda pair: pair[0].ops[0].opcode.startswith("mbarrier"))
            culprit = first(self.waiting[node].threads)
            explanation = explain(self.enter(self.waiting[node], node.ops[0]), culprit)
            others = ", ".join(dict.fromkeys(str(at.where) for at in nodes if at is not node))
            rest = f"The other threads are stuck too, at {others}." if others else "No other thread can run."
            return m.fault("deadlock", culprit, f"{explanation} {rest}")
        m.where, culprit = node.where, first(self.waiting[node].threads)
        if node.closes_loop and loop_of(node).is_private:
            return self.endless(node, self.waiting[node].threads, UNCHANGING)
        if node.closes_loop:
            return m.fault(
                "deadlock",
                culprit,
                "this loop waits for a value in memory to change, but every other thread has exited or is "
                "waiting too, so nothing will ever change it.",
            )
        in_block = np.arange(m.blocks)[:, None] == culprit[0]
        other = next(at for at in nodes[1:] if (self.waiting[at].threads & in_block).any())
        partner = m.thread_name(first(self.waiting[other].threads & in_block)[1])
        return m.fault(
            "divergent barrier",
            culprit,
            f"it waits here for threads that never come: thread {partner} is waiting at {other.where}. "
            "All threads of a block must reach the same __syncthreads(), and all lanes of a warp the same "
            "warp-wide instruction. Move it out of the branch or loop on which they disagree.",
        )


def _same(a: Array, b: Array, threads: Array | None = None) -> bool:
    if a is b:
        return True
    differs = a.view(f"u{a.itemsize}") != b.view(f"u{a.itemsize}")
    return not (differs if threads is None else differs & threads).any()


def _unset(dtype: np.dtype) -> Array:
    if dtype == np.bool_:
        return np.zeros((1, 1), dtype)
    return np.full((1, dtype.itemsize), UNSET_BYTE, np.uint8).view(dtype)
