"""Lets the lanes of a warp meet although they have taken different branches.

Since Volta, a __syncwarp(), a shuffle or a vote in an `if` pairs up with one of the same kind and mask in the
`else`. Lanes that have merely skipped such an instruction, and wait at a later one, are left stuck: a GPU would
pair those too, but the author hardly meant it.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Protocol

import numpy as np

from .flow import Node
from .machine import Array, Machine, Meeting, Registers, select, simplify
from .warp import ballot, lanes_with_same


class Waiting(Protocol):
    threads: Array
    registers: Registers


def find_meeting(m: Machine, waiting: Mapping[Node, Waiting]) -> tuple[Meeting, dict[Node, Array]] | None:
    """A meeting that can take place, and the threads at each node that take part in it."""
    offers = {node: offer for node in waiting if node.ops and (offer := node.ops[0].offer)}
    for node in offers:
        sites = [node]
        for other in offers:
            if other.ops[0].source.name == node.ops[0].source.name and all(_exclusive(other, s) for s in sites):
                sites.append(other)
        if len(sites) == 1:
            continue
        masks, value, garbage = np.zeros((3, 1, 1), np.uint32)
        for site in sites:
            offer, threads, registers = offers[site], waiting[site].threads, waiting[site].registers
            masks = np.where(threads, offer.members(registers), masks)
            offered = offer.value(registers)
            value = select(threads, offered, offered if site is node else value)
            garbage = np.where(threads, m.garbage.get(offer.register, 0), garbage).astype(np.int32)
        ready = (masks != 0) & (masks & ballot(m, m.alive) & ~lanes_with_same(m, masks) == 0)
        if ready.any():
            parts = {site: simplify(waiting[site].threads & ready) for site in sites}
            return Meeting(ready, value, garbage), {site: part for site, part in parts.items() if part.any()}
    return None


@lru_cache(maxsize=256)
def _exclusive(a: Node, b: Node) -> bool:
    """Whether neither leads to the other, within one iteration of the loops that hold both."""
    early, late = sorted((a, b), key=lambda node: node.rank)
    onward = {
        node
        for node in early.reachable()
        if not (node.closes_loop and node.successors[0].rank <= early.rank and late.rank < node.rank)
    }
    return a is not b and late not in early.reachable(onward)
