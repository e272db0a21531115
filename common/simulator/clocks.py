"""The race check for kernels whose warps play different roles: named barriers, mbarriers, TMA, wgmma.

There "since the last __syncthreads()" says too little, so this uses vector clocks (Fidge 1988, Mattern 1989).
Whatever touches shared memory is an *agent*: a warp, a warpgroup's wgmmas, a warp's TMA stores, or the TMA loads
that report to one mbarrier. A warp's clock says, for each agent of its cluster, up to what time that agent's
accesses are known to be over. Arriving on a barrier passes the clock on, and waiting takes it in. To touch
bytes that an agent touched later than the clock says is a race.

A warp has a second column, for the time up to which its stores are also *visible*. The two differ only after a
relaxed arrival on the cluster's barrier, which makes others wait but publishes nothing.

The copies and products themselves happen at once. Only the clocks say that they may still be running.
"""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

import numpy as np

from .faults import Kind
from .machine import WARP, Array, Machine

WARP_AGENT, WGMMA, TMA_STORE, TMA_LOAD = 0, 32, 64, 96  # where each kind's numbers begin
WARP_VISIBLE = TMA_LOAD + 64  # where the warps' second columns begin
AGENTS = WARP_VISIBLE + 32  # columns of one block
REMEMBERED_GROUPS = 16
CONFLICTS = {
    "reads": ("writes", "updates"),
    "tests": ("writes",),  # a read before an atomic: see Role.peeks
    "updates": ("reads", "writes"),
    "writes": ("reads", "tests", "writes", "updates"),
    "fills": ("reads", "tests", "writes", "updates"),  # the start of an asynchronous copy; its end is a write
}
PAST_TENSE = {"reads": "read", "tests": "read", "writes": "wrote", "updates": "atomically updated"}

CULPRITS: dict[int, tuple[Kind, str]] = {
    WARP_AGENT: (
        "shared-memory race",
        "Warp {number} {did} that byte at {line}, and no barrier orders the two. That warp must arrive on a "
        "barrier after its access, and this one wait on it before this line.",
    ),
    WGMMA: (
        "wgmma in flight",
        "The wgmma that warpgroup {number} started at {line} may still be reading it. That warpgroup must wait "
        "for its wgmma before it releases the slot, and this thread must wait for the release.",
    ),
    TMA_STORE: (
        "async copy in flight",
        "The TMA store that warp {number} started at {line} may still be reading it. The thread that started "
        "it must commit it and wait for it first; other warps need a barrier after that wait.",
    ),
    TMA_LOAD: (
        "async copy in flight",
        "The TMA load started at {line} may still be writing it. Wait on that load's mbarrier first, with the "
        "parity of the phase that expects its bytes.",
    ),
}
NOT_PUBLISHED = (
    "Warp {number} {did} that byte at {line}, and only a relaxed barrier, such as cluster_sync(), lies between. "
    "That makes no store visible: use cooperative groups' cluster.sync(), or put __threadfence() before it."
)


class Touches(NamedTuple):
    """A row for each order: the cells of shared memory it touches, and one thread and agent."""

    cell: Array  # numbered through the batch
    thread: Array  # who gave the order, numbered through the batch
    agent: Array  # who carries it out, numbered from the first agent of the block that owns the cell


class Clocks:
    def __init__(self, m: Machine, cells: int, describe: Callable[[int], str]) -> None:
        self.m, self.cells, self.describe, self.warps = m, cells, describe, m.threads // WARP
        self.lines = [m.where]  # the source line of each access so far; an index into it is a time
        # Warps are numbered through the batch. `own` is each one's column in `known`.
        self.known = np.zeros((m.blocks * self.warps, m.cluster * AGENTS), np.int32)
        block, warp = np.divmod(np.arange(len(self.known)), self.warps)
        self.own = self.column(block, warp)
        self.fenced = np.zeros(len(self.known), np.int32)  # the time of its last fence.proxy.async
        self.published = np.zeros(len(self.known), np.int32)  # and of its last fence for the cluster or more
        self.has_relaxed = False
        self.commits = {
            kind: np.zeros((len(self.known), REMEMBERED_GROUPS), np.int32) for kind in (WGMMA, TMA_STORE)
        }
        # For each cell: its last write, and each agent's last access of every other kind.
        self.writer, self.write_time = np.zeros((2, m.blocks * cells), np.int32)
        self.times: dict[str, dict[int, Array]] = {verb: {} for verb in PAST_TENSE}

    @property
    def now(self) -> int:
        return len(self.lines) - 1

    def column(self, block: Array | int, agent: Array | int) -> Array:
        return np.asarray(block % self.m.cluster * AGENTS + agent)

    def active_warps(self) -> Array:
        shape = self.m.blocks, self.warps
        return np.flatnonzero(np.broadcast_to(self.m.by_warp(self.m.active).any(axis=2), shape))

    def _know_themselves(self, warps: Array) -> None:
        own = self.own[warps]
        self.known[warps, own] = self.known[warps, own + WARP_VISIBLE] = self.now

    def release(self, warps: Array, relaxed: bool = False) -> Array:
        """The clock that these warps pass on together."""
        self._know_themselves(warps)
        clocks = self.known[warps]
        if relaxed:
            self.has_relaxed = True
            visible = clocks.reshape(len(warps), -1, AGENTS)[:, :, WARP_VISIBLE:]
            np.minimum(visible, self.published[warps, None, None], out=visible)
        return clocks.max(axis=0)

    def acquire(self, warps: Array, clock: Array) -> None:
        self.known[warps] = np.maximum(self.known[warps], clock)

    def sync_block(self) -> None:
        for block in np.unique(self.active_warps() // self.warps):
            warps = block * self.warps + np.arange(self.warps)
            self.acquire(warps, self.release(warps))

    def commit(self, kind: int) -> None:
        """The active warps close a group of wgmmas or of TMA stores."""
        commits, warps = self.commits[kind], self.active_warps()
        commits[warps, 1:], commits[warps, 0] = commits[warps, :-1], self.now

    def wait(self, kind: int, unfinished: int) -> None:
        """All but their newest `unfinished` groups are over."""
        warps = self.active_warps()
        block, warp = np.divmod(warps, self.warps)
        column = self.column(block, kind + (warp // 4 if kind == WGMMA else warp))
        over = self.commits[kind][warps, min(unfinished, REMEMBERED_GROUPS - 1)]
        self.known[warps, column] = np.maximum(self.known[warps, column], over)

    def check(self, touches: Touches, verb: str) -> None:
        cell, warp = touches.cell, touches.thread // WARP
        self._know_themselves(warp)
        first_column = warp * self.known.shape[1] + self.column(cell[..., :1] // self.cells, 0)
        for earlier in CONFLICTS[verb]:
            for agent, times in self.times[earlier].items():
                # A visitor from another block may have no column for this cell, and then never touched it.
                column = first_column + agent + WARP_VISIBLE * (earlier == "updates")
                if (racing := times.take(cell) > self.known.take(column, mode="clip")).any():
                    self._report(touches, verb, racing, np.array(agent), times[cell], PAST_TENSE[earlier])
        writer, written = self.writer.take(cell), self.write_time.take(cell)
        if (racing := written > self.known.take(first_column + writer)).any():
            self._report(touches, verb, racing, writer, written, "wrote")
        if self.has_relaxed and verb != "fills":
            column = first_column + writer + WARP_VISIBLE * (writer % AGENTS < WGMMA)
            if (unseen := written > self.known.take(column)).any():
                self._report(touches, verb, unseen, writer, written, "wrote", NOT_PUBLISHED)
        if (
            verb == "reads"
            and touches.agent.min() % AGENTS >= WGMMA
            and (by_thread := writer % AGENTS < WGMMA).any()
        ):
            writing_warp = (cell // self.cells + writer // AGENTS) * self.warps + writer % AGENTS * by_thread
            unfenced = by_thread & (written > np.maximum(self.fenced[writing_warp], self.fenced[warp]))
            if unfenced.any():
                advice = (
                    "Warp {number} wrote that byte at {line}, and TMA and wgmma may not see ordinary stores. "
                    "The writers must call fence_for_async_units() before the barrier that hands it over."
                )
                self._report(touches, verb, unfenced, writer, written, "wrote", advice)

    def record(self, touches: Touches, verb: str) -> None:
        self.lines.append(self.m.where)
        if verb == "writes":
            self.writer[touches.cell], self.write_time[touches.cell] = touches.agent, self.now
        elif verb != "fills":
            for agent in np.unique(touches.agent).tolist():
                if agent not in self.times[verb]:
                    self.times[verb][agent] = np.zeros(self.m.blocks * self.cells, np.int32)
                self.times[verb][agent][touches.cell[touches.agent[:, 0] == agent]] = self.now

    def _report(
        self, touches: Touches, verb: str, racing: Array, agent: Array, time: Array, did: str, advice: str = ""
    ) -> NoReturn:
        cell, thread, other, when = (
            int(np.broadcast_to(value, racing.shape)[racing][0]) for value in (*touches[:2], agent, time)
        )
        block, other = divmod(cell // self.cells * AGENTS + other, AGENTS)
        base = max(kind for kind in CULPRITS if kind <= other)
        whose = f" of block {block % self.m.cluster} of the cluster" * (block != thread // self.m.threads)
        kind, explanation = CULPRITS[base]
        explanation = (advice or explanation).format(
            number=f"{other - base}{whose}", did=did, line=self.lines[when]
        )
        actor = ("it", "its wgmma", "its TMA copy")[min(touches.agent.min() % AGENTS // WGMMA, 2)]
        culprit = divmod(thread, self.m.threads)
        raise self.m.fault(kind, culprit, f"{actor} {verb} {self.describe(cell)}. {explanation}")
