"""Follows the garbage that a shuffle gets from a lane which takes no part in it.

Reading such a lane is harmless in itself: most reductions compute values in their upper lanes that nobody wants.
It becomes a fault when the value reaches memory, an address, a branch or a vote. The same goes for unwritten
shared memory that is loaded early, as part of a vector, or by CUB.
"""

from typing import NoReturn

import numpy as np

from .decode import Op
from .faults import KernelFault
from .machine import WARP, Array, Machine, first, value_of


def mark(m: Machine, name: str, origin: Array) -> None:
    """Sets, for the active threads, where the garbage in a register came from: see `origin_of`, and 0 for none."""
    origin = np.where(m.active, origin, m.garbage.get(name, 0))
    if origin.any():
        m.garbage[name] = origin
    else:
        m.garbage.pop(name, None)


class Sources(list[Op | KernelFault]):
    """The shuffles that have read a missing lane, and the faults of loads that are put off."""

    def __init__(self, m: Machine) -> None:
        pass


def origin_of(m: Machine, shuffle: Op | KernelFault, lane: Array, in_mask: Array) -> Array:
    """One number that names a shuffle, the lane that it missed, and whether its mask promised that lane."""
    if shuffle not in (shuffles := m.unit(Sources)):
        shuffles.append(shuffle)
    return ((2 * shuffles.index(shuffle) + 2 + in_mask) * WARP + lane).astype(np.int32)


def mark_unwritten(m: Machine, unwritten: Array, fault: KernelFault) -> None:
    """Marks the results of the current load. `unwritten` has a flag for each cell that each thread reads."""
    origin, elements = origin_of(m, fault, m.lane, np.ones(1, bool)), m.op.elements
    parts = np.split(unwritten.repeat(len(elements), axis=2), len(elements), axis=2)
    for name, part in zip(elements, parts):
        if name:
            mark(m, name, origin * part.any(axis=2))


def follow(m: Machine, op: Op) -> None:
    """Passes garbage from an instruction's operands on to its results. This runs before the instruction does."""
    if m.garbage.keys().isdisjoint(op.reads) and m.garbage.keys().isdisjoint(op.writes):
        return
    clean, enabled = np.zeros((1, 1), np.int32), np.ones((1, 1), bool)

    def origin(operand: str) -> Array:
        register = op.source.scope.register(operand.lstrip("!"))
        return m.garbage.get(register.name, clean) if register else clean

    def truth(operand: str) -> Array:
        return op.reader(operand, "pred")(m.registers)

    if op.opcode != "shfl.sync":  # which moves garbage between lanes, and does its own marking
        found = clean
        for name in op.reads.keys() & m.garbage.keys():
            found = np.maximum(found, m.garbage[name])
        if op.opcode == "selp":
            _, a, b, condition = op.operands
            found = np.maximum(origin(condition), np.where(truth(condition), origin(a), origin(b)))
        elif op.source.name in ("and.pred", "or.pred"):  # one sound operand may decide the result alone
            for operand in op.operands[1:]:
                found = found * ~((origin(operand) == 0) & (truth(operand) == (op.opcode == "or")))
        if guard := op.source.guard:
            enabled = truth(guard) | (origin(guard) != 0)
        if not op.writes or op.gate or op.opcode in ("ld", "atom"):
            _require_sound(m, op, found * enabled)
        for name in op.writes:
            mark(m, name, np.where(enabled, found, m.garbage.get(name, clean)))
    for name in m.garbage.keys() & op.last_uses:
        if op.opcode != "shfl.sync":
            mark(m, name, clean)


def follow_branch(m: Machine, jump: Op) -> None:
    """A branch on garbage may only be how an unwanted lane computes a maximum, so the shuffle's mask decides."""
    for name in m.garbage.keys() & jump.reads:
        origin = m.garbage[name]
        _require_sound(m, jump, origin * ((origin // WARP % 2 == 1) | (m.lane == 0)))


def _require_sound(m: Machine, op: Op, origin: Array) -> None:
    if (using := m.active & (origin != 0)).any():
        _report(m, op, first(using), int(value_of(origin, first(using))))


def _report(m: Machine, user: Op, culprit: tuple[int, int], origin: int) -> NoReturn:
    number, lane = divmod(origin, WARP)
    if isinstance(source := m.unit(Sources)[number // 2 - 1], KernelFault):
        raise source
    thread = culprit[1] - culprit[1] % WARP + lane
    if thread >= np.prod(m.block):
        why = f"does not exist, since the block has {np.prod(m.block)} threads. Use whole warps"
    elif not m.alive[culprit[0], thread]:
        why = "takes no part, and exits. Do not return or branch away before a shuffle"
    else:
        why = "takes no part, because of a branch or the shuffle's mask. Let the whole warp reach the shuffle"
    m.where = source.where
    raise m.fault(
        "missing lane",
        culprit,
        f"at {user.where} it uses a value that this shuffle took from lane {lane}, and that value is undefined. "
        f"Lane {lane} {why}, and give the lanes without data a neutral value, such as 0 for a sum.",
    )
