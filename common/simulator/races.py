"""Finds the bugs of shared memory that running threads in lockstep would hide.

Two accesses to one byte race if they come from different threads, they are not both reads or both atomics,
and nothing orders them: neither __syncthreads() nor, for lanes of one warp, __syncwarp(), nor a flag or a lock.
Threads that store the same value do not race with each other.

Bytes are tracked in cells as wide as the kernel's narrowest access, which loses nothing. While all blocks
touch the same addresses with the same threads, as they mostly do, one block stands for the whole batch.
"""

import re

import numpy as np

from . import garbage
from .addresses import Access
from .clocks import CONFLICTS, PAST_TENSE, Clocks, Touches
from .faults import KernelFault, Kind
from .lanes import LaneClocks
from .machine import WARP, Array, Machine, compress, first, value_of
from .parse import RESERVED_SHARED
from .roles import Role, Roles, Use

READY, UNWRITTEN, IN_FLIGHT, UNOWNED = range(4)  # the state of a cell


class History:
    """The accesses of one kind since the last barrier. Most are never needed, so they wait in a backlog."""

    def __init__(self) -> None:
        self.backlog: list[tuple[int, Access]] = []
        self.spans: set[tuple[int, int]] = set()
        # For each cell: when it was last touched, and the lowest and highest thread that has touched it.
        self.time = self.lowest = self.highest = np.zeros(0, np.int32)

    def overlaps(self, access: Access) -> bool:
        return bool(self.spans) and any(low < access.high and access.low < high for low, high in self.spans)


class SharedChecker:
    clocks: Clocks  # only after start_clocks()

    def __init__(
        self,
        m: Machine,
        arrays: list[tuple[str, int, int]],
        size: int,
        dynamic_bytes: int,
        grain: int,
        roles: Roles,
    ) -> None:
        self.roles = roles
        self.flags: dict[tuple[int, int], Array] = {}  # the clock on each, by block and address
        self.m, self.arrays, self.dynamic_bytes, self.grain = m, arrays, dynamic_bytes, grain
        # Cooperative groups order their own use of this in ways that the checks here do not follow.
        self.reserved = next(
            (range(at, at + size) for name, at, size in arrays if name == RESERVED_SHARED), range(0)
        )
        self.row = np.zeros((1, 1), np.int64)  # the blocks that are tracked: the first, or all
        self.cells = size // grain
        self.state: Array = np.full(self.cells, UNOWNED, np.uint8)
        for _, start, length in arrays:
            self.state[start // grain : (start + length) // grain] = UNWRITTEN
        self.histories = {verb: History() for verb in PAST_TENSE}
        self.lines = [m.where]  # the source line of each access so far; an index into it is a time
        # For each thread: the time of its last __syncthreads(), and of its last barrier of either kind.
        self.block_synced: Array = np.zeros(m.threads, np.int32)
        self.warp_synced: Array = np.zeros(m.threads, np.int32)
        self.lanes: LaneClocks | None = None
        self.clocked = False

    def start_clocks(self) -> None:
        """From now on clocks.py judges accesses by different warps, and this file those within a warp."""
        self._track(np.arange(self.m.blocks))
        self.clocks = Clocks(self.m, self.cells, lambda cell: self.describe(cell % self.cells * self.grain))
        self.clocked = True

    def check(self, access: Access) -> None:
        """Raises if the access is a bug, and remembers it."""
        self._track(access.threads)
        self._track(access.pattern.relative)
        role = self.roles.of.get(self.m.op)
        if role and self.roles.has_shared_flags and (role.signals or role.listens):
            self._exchange(access, role)
            if role.use is Use.POLL:
                return
            access = access._replace(verb="updates") if self._is_set(access) else access
        elif role and role.peeks:
            access = access._replace(verb="tests")
        if access.low in self.reserved:
            return
        self._check_state(access)
        for part in access.needed(self.m.op, self.grain):
            for verb in CONFLICTS[part.verb]:
                if self.histories[verb].overlaps(part):
                    self._check_order(part, verb)
            if self.clocked:
                self.clocks.check(self._by_warps(part), part.verb)
            self.record(part)

    def _exchange(self, access: Access, role: Role) -> None:
        """Writing a flag leaves the warp's clock on it, and reading the flag takes that clock in."""
        for threads, block, address, _ in self.m.runs(access.address, self.m.thread // WARP):
            warp, clock = threads[:1] // WARP, self.flags.get((block, address))
            if role.listens and clock is not None:
                self.clocks.acquire(warp, clock)
            if role.signals:
                self.flags[block, address] = np.maximum(self.clocks.release(warp), 0 if clock is None else clock)
        if role.listens:
            self.sync_warp()

    def _is_set(self, access: Access) -> bool:
        """A volatile store to a flag is as good as an atomic, except for the one that gives it its first value."""
        states, index = self._states(access)
        return not states.take(index, axis=0).any()

    def check_chunks(self, verb: str, thread: Array, block: Array, addresses: Array, agent: Array) -> None:
        """As `check`, for the 16-byte chunks that TMA or wgmma touches: see Memory.locate_chunks."""
        cell = (addresses[:, :, None] // self.grain + np.arange(16 // self.grain)).reshape(len(addresses), -1)
        self.check_cells(verb, block, Touches(cell, thread, agent), 16)

    def check_cells(self, verb: str, block: Array, touches: Touches, width: int) -> None:
        """As `check`, by the clocks alone. Each row's cells are numbered within the memory of its `block`."""
        cell, thread, agent = touches
        outside = (cell < 0) | (cell >= self.cells)
        state = np.where(outside, UNOWNED, self.state.take(cell + block * self.cells, mode="clip"))
        if (bad := state > (UNWRITTEN if verb == "writes" else READY)).any():
            row, _ = at = first(bad)
            culprit = divmod(int(thread[row, 0]), self.m.threads)
            raise self._bad_state(state[at], culprit, f"{verb} {width} bytes", int(cell[at]) * self.grain)
        touches = Touches(cell + block * self.cells, thread, agent)
        self.clocks.check(touches, verb)
        self.clocks.record(touches, verb)
        if verb == "writes":
            self.state[touches.cell] = READY

    def record(self, access: Access) -> None:
        self._track(access.threads)
        if access.verb in ("writes", "fills"):
            states, index = self._states(access)
            states[compress(access.threads, index)[0]] = READY if access.verb == "writes" else IN_FLIGHT
        if history := self.histories.get(access.verb):
            history.backlog.append((len(self.lines), access._replace(value=None)))
            history.spans.add((access.low, access.high))
            self.lines.append(access.where)
        if self.clocked:
            self.clocks.record(self._by_warps(access), access.verb)

    def sync_block(self) -> None:
        """The active threads have passed __syncthreads()."""
        self.m.memory.order.sync_block()
        if self.clocked:
            self.clocks.sync_block()
        if self.m.alone:
            for history in self.histories.values():
                history.backlog.clear()
                history.spans.clear()
            self.block_synced[:] = self.warp_synced[:] = len(self.lines) - 1
        else:
            self.sync_warp()
            self.block_synced[self._active()] = len(self.lines) - 1

    def sync_warp(self, members: Array | None = None) -> None:
        """The active threads have passed __syncwarp(). `members` are their masks, if those leave lanes out."""
        self.m.memory.order.sync_warp(members)
        self._track(self.m.active if members is None else self.m.alive)
        for history in self.histories.values():
            self._catch_up(history)
        if members is None:
            self.warp_synced[self._active()] = len(self.lines) - 1
        else:
            self.lanes = self.lanes or LaneClocks(self.m)
            self.lanes.sync(members, len(self.lines) - 1)

    def describe(self, address: int) -> str:
        if not self.arrays:
            return f"byte {address} of shared memory, of which the kernel has none"
        name, start, length = min(self.arrays, key=lambda a: max(a[1] - address, address - a[1] - a[2]))
        return f"byte {address - start} of the shared array `{_demangle(name)}`, which holds {length} bytes"

    def _track(self, value: Array) -> None:
        """Starts to track every block on its own if `value` differs between blocks."""
        if len(self.row) < (blocks := len(value)):
            self.row = np.arange(blocks)[:, None]
            self.state, self.block_synced, self.warp_synced = (
                np.tile(table, blocks) for table in (self.state, self.block_synced, self.warp_synced)
            )
            for h in self.histories.values():
                h.time, h.lowest, h.highest = (np.tile(t, blocks) for t in (h.time, h.lowest, h.highest))

    def _active(self) -> Array:
        return compress(self.m.active, self.row * self.m.threads + self.m.thread)[0]

    def _states(self, access: Access) -> tuple[Array, Array]:
        """The states in rows as wide as the access, and each thread's row. Tracked blocks lie end to end."""
        index = access.pattern.indices(access.width, len(self.row), self.cells * self.grain)
        return self.state[access.low // self.grain :].reshape(-1, access.width // self.grain), index

    def _touches(self, access: Access) -> tuple[Array, Array, Array]:
        """A list of every cell touched, the thread that touches it, and that thread's number in the batch."""
        index, thread, row = compress(access.threads, self._states(access)[1], self.m.thread, self.row)
        span = access.width // self.grain
        cell = (index * span + (np.arange(span)[:, None] + access.low // self.grain)).ravel()
        thread, number = thread.astype(np.int32), row * self.m.threads + thread
        return (cell, thread, number) if span == 1 else (cell, np.tile(thread, span), np.tile(number, span))

    def _by_warps(self, access: Access) -> Touches:
        cell, thread, number = self._touches(access)
        return Touches(cell[:, None], number[:, None], thread[:, None] // WARP)

    def _check_state(self, access: Access) -> None:
        states, index = self._states(access)
        state = states.take(index, axis=0)
        allowed = UNWRITTEN if access.verb in ("writes", "fills") else READY
        if not np.count_nonzero(state) or state.max() <= allowed:
            return
        if not (bad := access.threads & (state.max(axis=2) > allowed)).any():
            return
        culprit = first(bad)
        worst, address = value_of(state, culprit).max(), int(value_of(access.address, culprit))
        fault = self._bad_state(worst, culprit, f"{access.verb} {access.width} bytes", address)
        # The compiler loads from a fixed address before the test that says whether the value is needed, a vector
        # may have members that are never needed, and CUB's merge reads one key too many.
        op, is_partial = self.m.op, not (bad & (state.min(axis=2) > READY)).any()
        may_be_spare = not op.reads or (len(op.writes) > 1 and is_partial) or op.source.in_cub
        if op.opcode != "ld" or op.source.guard or not may_be_spare or state.max() > UNWRITTEN:
            raise fault
        garbage.mark_unwritten(self.m, state != READY, fault)

    def _bad_state(self, state: int, culprit: tuple[int, int], action: str, address: int) -> KernelFault:
        problems: dict[int, tuple[Kind, str]] = {
            UNWRITTEN: (
                "uninitialised read",
                "No thread has written there yet, and shared memory starts as garbage. Write it first "
                "(zeros, for padding), with a barrier between the write and this read.",
            ),
            IN_FLIGHT: (
                "async copy in flight",
                "An asynchronous copy to there may still be under way. The thread that started it must "
                "commit it and wait for it first; other threads need a barrier after that wait.",
            ),
            UNOWNED: ("out of bounds", "Check the index and the array's size."),
        }
        kind, advice = problems[state]
        return self.m.fault(kind, culprit, f"it {action} at {self.describe(address)}. {advice}")

    def _unordered(self, history: History, cell: Array, thread: Array, number: Array) -> Array:
        """Whether no barrier separates each touch from the earlier ones of its cell in `history`."""
        time = history.time[cell]
        unordered = time > self.block_synced[number]
        if unordered.any():
            same_warp = (history.lowest[cell] ^ thread) | (history.highest[cell] ^ thread) < WARP
            unordered &= ~same_warp | (time > self.warp_synced[number])
            if self.lanes:
                low, high = (
                    self.lanes.orders(number, end[cell], time) for end in (history.lowest, history.highest)
                )
                unordered &= ~(same_warp & low & high)
        return unordered

    def _catch_up(self, history: History) -> None:
        """Enters the backlog in the tables."""
        if history.backlog and not history.time.size:
            history.time, history.lowest, history.highest = np.zeros((3, self.state.size), np.int32)
        for time, access in history.backlog:
            cell, thread, number = self._touches(access)
            settled = ~self._unordered(history, cell, thread, number)
            history.lowest[cell[settled]] = history.highest[cell[settled]] = thread[settled]
            np.minimum.at(history.lowest, cell, thread)
            np.maximum.at(history.highest, cell, thread)
            history.time[cell] = time
        history.backlog.clear()

    def _changes_nothing(self, store: Access) -> Array:
        """For each of its touches, whether the bytes already hold what it writes."""
        if store.value is None:
            return np.zeros(1, bool)
        _, cells, indices = self.m.memory.in_shared(store)
        same = cells.take(indices) == store.value
        same = same.all(axis=0, keepdims=True) if len(self.row) == 1 else same
        return np.tile(compress(store.threads, same, self.m.thread, self.row)[0], store.width // self.grain)

    def _check_order(self, access: Access, verb: str) -> None:
        history = self.histories[verb]
        self._catch_up(history)
        cell, thread, number = self._touches(access)
        racing = self._unordered(history, cell, thread, number)
        if not racing.any():
            return
        # 0: the thread itself; below 32: a lane of its warp. The farthest pair is the one to report.
        distance = racing * ((history.lowest[cell] ^ thread) | (history.highest[cell] ^ thread))
        if self.clocked:
            distance *= distance < WARP
        if verb == "writes" and access.verb == "writes" and distance.any():
            distance *= ~self._changes_nothing(access)
        if distance.any():
            i = (distance >= min(distance.max(), WARP)).argmax()
            ends = int(history.lowest[cell[i]]), int(history.highest[cell[i]])
            other = max(ends, key=lambda end: end ^ int(thread[i]))
            in_warp = "a __syncwarp() whose mask has both lanes" if self.lanes else "__syncwarp()"
            barrier = f"{in_warp} or __syncthreads()" if other ^ thread[i] < WARP else "__syncthreads()"
            is_update = access.verb == "writes" and int((cell == cell[i]).sum()) > 1
            raise self.m.fault(
                "shared-memory race",
                divmod(int(number[i]), self.m.threads),
                f"it {access.verb} {self.describe(int(cell[i]) % self.cells * self.grain)}. Thread "
                f"{self.m.thread_name(other)} {PAST_TENSE[verb]} that byte at "
                f"{self.lines[history.time[cell[i]]]}, and on a GPU either may come first. "
                f"Put {barrier} between the two."
                + " If several threads update one element, use an atomic such as atomicAdd."
                * is_update,
            )


def _demangle(name: str) -> str:
    """`tile` from `_ZZ6kernelE4tile`, the name the compiler gives an array declared in a function."""
    for match in reversed(list(re.finditer(r"E(\d+)", name))):
        rest, length = name[match.end() :], int(match[1])
        if re.fullmatch(rf"\w{{{length}}}(_+\d+_?)?", rest):
            return rest[:length]
    return name
