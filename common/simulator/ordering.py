"""Decides whether one thread's access to global memory is certain to come before another thread's.

Within a block, barriers order accesses. Between blocks, only a signal does:

    writer    data = ...;  __threadfence();  flag = 1;
    reader                                   while (flag == 0) {}  __threadfence();  ... = data;

Time counts the events of one launch. A *clock* says, for every warp of the grid, up to what time its accesses are
known to be over, and up to what time a fence has made them visible. Writing a flag leaves the writer's clock on
the flag, and reading the flag takes that clock in. Most kernels never need a clock, so fences and signals are only
logged, and the log is replayed when a question first depends on it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Generic, TypeVar

import numpy as np

from .clocks import WARP_VISIBLE
from .faults import Location
from .lanes import LaneClocks
from .machine import WARP, Array, Machine, select
from .roles import Role

OVER, VISIBLE_IN_BLOCK, VISIBLE = range(3)  # the rows of a clock
ORDERED, NO_SIGNAL, NO_FENCE_BEFORE, NO_FENCE_AFTER = range(4)  # the answers of Order.judge
ALWAYS = 2**31 - 1
REMEMBERED_ENTRIES = 16

Entry = TypeVar("Entry")


class Timelines(Generic[Entry]):
    """For each warp, the latest things that it did or learned, and when."""

    def __init__(self, peers: int) -> None:
        self.peers = peers
        self.groups: dict[int, dict[int, list[tuple[int, Entry]]]] = defaultdict(dict)

    def add(self, warp: int, time: int, entry: Entry) -> None:
        line = self.groups[warp // self.peers].setdefault(warp % self.peers, [])
        line.append((time, entry))
        if len(line) > REMEMBERED_ENTRIES:  # forgetting must never make a warp know less
            line[:2] = [(line[0][0], line[1][1])]

    def latest(self, warp: int) -> Entry | None:
        line = self.groups[warp // self.peers].get(warp % self.peers)
        return line[-1][1] if line else None

    def known_to(self, warp: int, barriers: Array) -> list[tuple[int, Entry]]:
        """Each peer's latest entry from before the barriers that order that peer before `warp`."""
        found = []
        for peer, line in self.groups[warp // self.peers].items():
            until = int(barriers[peer])
            for entry in reversed(line):
                if entry[0] <= until:
                    found.append(entry)
                    break
        return found


class Signals:
    """The clocks. `barriers` is a warp's row of Order.barriers."""

    def __init__(self, warps: int) -> None:
        self.nothing = np.zeros((3, warps), np.int32)
        self.flags: dict[int, Array] = {}  # by address
        self.begin_batch(1)

    def begin_batch(self, peers: int) -> None:
        self.peers = peers
        self.heard: Timelines[Array] = Timelines(peers)
        self.acquired: Timelines[Array] = Timelines(peers)  # the part of that which needs no fence
        self.fences: dict[int, Timelines[Array]] = {row: Timelines(peers) for row in (VISIBLE_IN_BLOCK, VISIBLE)}

    def join(self, clocks: Iterable[Array], joined: dict[tuple[int, ...], tuple[Array, object]]) -> Array:
        """Clocks never change, and many warps join the same ones, so `joined` remembers the results."""
        distinct = {id(clock): clock for clock in clocks if clock is not self.nothing}
        if len(distinct) < 2:
            return next(iter(distinct.values()), self.nothing)
        if (key := tuple(distinct)) not in joined:
            joined[key] = reduce(np.maximum, distinct.values()), distinct
        return joined[key][0]

    def fence(self, time: int, warps: Array, barriers: Array, block_only: bool) -> None:
        for warp, row in zip(warps.tolist(), np.minimum(barriers, time)):
            for scope in (VISIBLE_IN_BLOCK,) if block_only else self.fences:
                self.fences[scope].add(warp, time, row)

    def exchange(self, time: int, role: Role, warps: Array, barriers: Array, starts: Array, flags: Array) -> None:
        """Warp i touches flags[starts[i] : starts[i + 1]]. Atomics take effect in the order of the warps."""
        joined: dict[tuple[int, ...], tuple[Array, object]] = {}
        for warp, row, its_flags in zip(warps.tolist(), barriers, np.split(flags, starts[1:])):
            addresses = set(its_flags.ravel().tolist())
            if role.signals:
                clock, joined = self._clock_to_send(time, warp, row), {}
                for address in addresses:
                    self.flags[address] = self.join((self.flags.get(address, self.nothing), clock), joined)
            if role.listens:
                news = self.join((self.flags[address] for address in addresses if address in self.flags), joined)
                for timelines in (self.heard, self.acquired)[: 1 + role.acquires]:
                    old = timelines.latest(warp)
                    timelines.add(warp, time, news if old is None else self.join((old, news), joined))

    def _clock_to_send(self, time: int, warp: int, barriers: Array) -> Array:
        clock = self.join((clock for _, clock in self.heard.known_to(warp, barriers)), {}).copy()
        first = warp - warp % self.peers
        own = clock[:, first : first + self.peers]
        own[OVER] = np.maximum(own[OVER], np.minimum(barriers, time))
        for scope, fences in self.fences.items():
            own[scope] = reduce(np.maximum, (row for _, row in fences.known_to(warp, barriers)), own[scope])
        return clock

    def views(self, warps: Array, barriers: Array) -> list[tuple[int, Array, Array]]:
        """What these warps have heard, and the part of it that their cached reads are sure to see.

        Neighbours mostly know the same, so there is one entry for each run of warps, with the run's first warp.
        """
        joined: dict[tuple[int, ...], tuple[Array, object]] = {}
        runs: list[tuple[int, Array, Array]] = []
        for warp, row in zip(warps.tolist(), barriers):
            heard = self.join((clock for _, clock in self.heard.known_to(warp, row)), joined)
            fenced = max((time for time, _ in self.fences[VISIBLE].known_to(warp, row)), default=0)
            entries = self.heard.known_to(warp, np.minimum(row, fenced)) + self.acquired.known_to(warp, row)
            acquired = self.join((clock for _, clock in entries), joined)
            if not (runs and runs[-1][1] is heard and runs[-1][2] is acquired):
                runs.append((warp, heard, acquired))
        return runs


class Order:
    """Threads and warps are numbered through the whole grid here."""

    def __init__(self, communicates: bool) -> None:
        self.communicates = communicates
        self.lines = [Location("", 0)]  # the source line of each event; an index into it is a time
        self._log: list[Callable[[Signals], None]] = []
        self._signals: Signals | None = None
        self._views: tuple[bytes, list[tuple[int, Array, Array]]] = b"", []

    @property
    def now(self) -> int:
        return len(self.lines) - 1

    def begin_batch(self, m: Machine) -> None:
        self.m, self.clocked, self.start = m, m.memory.shared.clocked, self.now
        self.first_thread = m.block_ids.start * m.threads
        self.peers = m.threads // WARP * (m.cluster if self.clocked else 1)  # warps that barriers can order
        # For each thread, the time of its last __syncthreads(); of that or a __syncwarp(); of any warp-wide
        # instruction. The last orders only earlier reads, since it has to wait for their values.
        self._block_synced = self._warp_synced = self._warp_met = np.zeros((1, 1), np.int32)
        self._lanes: LaneClocks | None = None
        self._ticks: list[int] = []  # the time of clocks.py at each event of this batch
        self._log.append(partial(Signals.begin_batch, peers=self.peers))

    def tick(self) -> int:
        self.lines.append(self.m.where)
        if self.clocked:
            clocks = self.m.memory.shared.clocks
            clocks.lines.append(self.m.where)
            self._ticks.append(clocks.now)
        return self.now

    def sync_block(self) -> None:
        self._block_synced = self._stamped(self._block_synced)

    def sync_warp(self, members: Array | None) -> None:
        if members is None:
            self._warp_synced = self._stamped(self._warp_synced)
        else:
            self._lanes = self._lanes or LaneClocks(self.m)
            self._lanes.sync(members, self.now)

    def meet_in_warp(self) -> None:
        self._warp_met = self._stamped(self._warp_met)

    def _stamped(self, times: Array) -> Array:
        if self.now == self.start:
            return times
        now = np.full((1, 1), self.now, np.int32)
        return now if self.m.alone else select(self.m.active, now, times)

    def barriers(self, warps: Array) -> Array:
        """For each warp and each of its peers, the time up to which barriers order the peer before it."""
        m, in_batch = self.m, warps - self.first_thread // WARP
        if self.clocked:
            known = m.memory.shared.clocks.known[in_batch].reshape(len(warps), m.cluster, -1)
            visible = known[:, :, WARP_VISIBLE : WARP_VISIBLE + m.threads // WARP]
            rows = self.start + np.searchsorted(self._ticks, visible, "right")
            rows = rows.reshape(len(warps), -1).astype(np.int32)
        else:
            synced = np.broadcast_to(m.by_warp(self._block_synced).max(axis=2), (m.blocks, self.peers))
            rows = synced.ravel()[in_batch, None].repeat(self.peers, axis=1)
        rows[np.arange(len(warps)), warps % self.peers] = ALWAYS
        return rows

    def fence(self, block_only: bool) -> None:
        if self.communicates:
            active = np.broadcast_to(self.m.active, (self.m.blocks, self.m.threads)).reshape(-1, WARP)
            warps = self.first_thread // WARP + np.flatnonzero(active.any(axis=1))
            time, barriers = self.tick(), self.barriers(warps)
            self._log.append(lambda signals: signals.fence(time, warps, barriers, block_only))

    def exchange(self, role: Role, thread: Array, flags: Array) -> None:
        """The threads, in ascending order, have just read or written a row of `flags` each."""
        warps, starts = _runs(thread // WARP)
        time, barriers = self.now, self.barriers(warps)
        self._log.append(lambda signals: signals.exchange(time, role, warps, barriers, starts, flags))

    def judge(
        self, thread: Array, other: Array, time: Array, earlier_reads: bool, needs: int, cached: bool
    ) -> Array:
        """What, if anything, fails to order each access by `other` at `time` before this one by `thread`.

        The threads are in ascending order. `needs` is OVER or VISIBLE.
        """
        threads, in_batch = self.m.threads, thread - self.first_thread

        def since(times: Array) -> Array:
            return time > (times.item() if times.size == 1 else times[_place(in_batch, threads, times.shape)])

        same_block, same_warp = thread // threads == other // threads, thread // WARP == other // WARP
        unordered = ~same_block | since(self._block_synced)
        if same_warp.any():
            unordered &= ~same_warp | since(self._warp_synced) & (since(self._warp_met) | (not earlier_reads))
            if self._lanes:
                unordered &= ~(same_warp & self._lanes.orders(in_batch, other, time))
        answer = np.where(unordered, NO_SIGNAL, ORDERED)
        if not ((self.clocked or self.communicates) and unordered.any()):
            return answer
        warp, other_warp = thread // WARP, other // WARP
        warps, _ = _runs(warp)
        barriers = self.barriers(warps)
        if self.clocked:
            is_peer = (warp // self.peers == other_warp // self.peers) & ~same_warp
            answer[is_peer & (time <= barriers[warps.searchsorted(warp), other_warp % self.peers])] = ORDERED
        if not (self.communicates and answer.any()):
            return answer
        runs = self._replayed_views(warps, barriers)
        starts = warp.searchsorted([first for first, _, _ in runs]).tolist()
        over, visible, acquired = np.empty((3, len(warp)), np.int32)
        row = np.where(same_block, min(needs, VISIBLE_IN_BLOCK), needs)
        for (_, heard, firm), part in zip(runs, map(slice, starts, [*starts[1:], None])):
            over[part], visible[part] = heard[OVER, other_warp[part]], heard[row[part], other_warp[part]]
            acquired[part] = firm[VISIBLE, other_warp[part]]
        lacks = [answer == ORDERED, time > over, time > visible, cached & ~same_block & (time > acquired)]
        return np.select(lacks, [ORDERED, NO_SIGNAL, NO_FENCE_BEFORE, NO_FENCE_AFTER], ORDERED)

    def _replayed_views(self, warps: Array, barriers: Array) -> list[tuple[int, Array, Array]]:
        if self._signals is None:
            self._signals = Signals(int(np.prod(self.m.grid)) * self.m.threads // WARP)
        question = warps.tobytes() + barriers.tobytes()
        if self._log or question != self._views[0]:
            for event in self._log:
                event(self._signals)
            self._log.clear()
            self._views = question, self._signals.views(warps, barriers)
        return self._views[1]


def _runs(ascending: Array) -> tuple[Array, Array]:
    """The distinct values, and where each begins."""
    starts = np.flatnonzero(np.diff(ascending, prepend=-1))
    return ascending[starts], starts


def _place(in_batch: Array, threads: int, shape: tuple[int, ...]) -> tuple[Array, Array]:
    return in_batch // threads % shape[0], in_batch % threads % shape[1]
