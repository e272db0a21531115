"""Instructions that the lanes of a warp execute together: __syncwarp(), shuffles, votes and reductions."""

from collections.abc import Callable

import numpy as np

from . import garbage
from .decode import Offer, Op, Reader, Step, instruction
from .machine import WARP, Array, Machine, Meeting, first

LANES = np.arange(WARP, dtype=np.uint32)
ALL_LANES = "0xffffffff"
CLEAN = np.zeros((1, 1), np.int32)


def ballot(m: Machine, predicate: Array) -> Array:
    """For each thread, a word whose bit i is the predicate of lane i of its warp."""
    bits = np.ascontiguousarray(np.packbits(m.by_warp(predicate), axis=2, bitorder="little"))
    return m.by_thread(bits.view(np.uint32))


def lanes_with_same(m: Machine, value: Array) -> Array:
    """For each thread, a word with a bit for each lane of its warp that holds the same value."""
    value = m.by_warp(value)
    equal = np.packbits(value[..., :, None] == value[..., None, :], axis=3, bitorder="little")
    return m.by_thread(np.ascontiguousarray(equal).view(np.uint32)[..., 0])


def wait_for_lanes(op: Op, mask: str = ALL_LANES) -> Reader:
    """Makes `op` wait for the lanes named in its member mask, apart from those that have exited."""
    members = op.reader(mask, "b32")
    op.gate = lambda m, elsewhere: ballot(m, elsewhere) & members(m.registers) == 0
    return members


def exchange(op: Op, operand: str, type: str) -> tuple[Reader, Callable[[Machine], Meeting]]:
    """For an instruction whose last operand is its mask. Gives readers of that, and of what the lanes bring."""
    members, value = wait_for_lanes(op, op.operands[-1]), op.reader(operand, type)
    name = register.name if (register := op.source.scope.register(operand)) else ""
    op.offer = None if op.source.guard else Offer(members, value, name)
    return members, lambda m: m.meeting or Meeting(m.active, value(m.registers), m.garbage.get(name, CLEAN))


def require_whole_warps(m: Machine) -> None:
    if m.active.shape[1] > 1 and (short := m.active & (ballot(m, ~m.active) != 0)).any():
        explanation = "this instruction needs all 32 lanes of the warp, and some have exited or skip it."
        raise m.fault("divergent barrier", first(short), explanation)


@instruction("bar.warp.sync")
def syncwarp(op: Op) -> Step:
    members, _ = exchange(op, "0", "b32")

    def step(m: Machine) -> None:
        mask = members(m.registers)
        m.memory.shared.sync_warp(mask if (m.active & (~mask != 0)).any() else None)

    return step


@instruction("shfl.sync")
def shfl(op: Op) -> Step:
    """Each lane reads a register of another lane. One whose source is out of range keeps its own value."""
    mode, type = op.require("up", "down", "bfly", "idx"), op.require("b32")
    result, _, in_range = op.operands[0].partition("|")
    write, write_in_range = op.writer(result, type), op.writer(in_range or "_", "pred")
    read_b, read_c = (op.reader(operand, "s32") for operand in op.operands[2:4])
    members, meeting = exchange(op, op.operands[1], "s32")
    written = op.source.scope.register(result)

    def step(m: Machine) -> None:
        (taking_part, value, passed_on), b, c = meeting(m), read_b(m.registers) & 31, read_c(m.registers)
        segment = c >> 8 & 31  # the bits of a lane number that a shuffle of width < 32 leaves alone
        limit = m.lane & segment | c & 31 & ~segment
        if mode == "idx":
            source = m.lane & segment | b & ~segment
        else:
            source = m.lane ^ b if mode == "bfly" else m.lane + (b if mode == "down" else -b)
        valid = source >= limit if mode == "up" else source <= limit
        thread = np.where(valid, m.thread - m.lane + source, m.thread)
        value = _from_thread(value, thread)
        mask = members(m.registers)
        if m.active.shape[1] > 1 or m.garbage or (~mask).any():
            in_mask = mask >> thread % WARP & 1 == 1
            present = _from_thread(taking_part, thread) & in_mask
            if written and (m.garbage or (m.active & ~present).any()):
                missed = garbage.origin_of(m, op, thread % WARP, in_mask)
                garbage.mark(m, written.name, np.where(present, _from_thread(passed_on, thread), missed))
                value = np.where(present, value, -1)  # a NaN
        write(m.registers, value)
        write_in_range(m.registers, valid)

    return step


def _from_thread(value: Array, thread: Array) -> Array:
    if value.shape[1] == 1:
        return value
    return value.take(thread[0], axis=1) if len(thread) == 1 else np.take_along_axis(value, thread, axis=1)


@instruction("activemask")
def activemask(op: Op) -> Step:
    write = op.writer(op.operands[0], op.require("b32"))
    return lambda m: write(m.registers, ballot(m, m.active))


@instruction("elect.sync")
def elect(op: Op) -> Step:
    """Picks the lowest member lane. Gives its number to all, and a predicate that is true in it alone."""
    number, chosen = op.operands[0].split("|")
    write_number, write_chosen = op.writer(number, "u32"), op.writer(chosen, "pred")
    members = wait_for_lanes(op, op.operands[1])

    def step(m: Machine) -> None:
        voters = ballot(m, m.active) & members(m.registers)
        lowest = np.bitwise_count(~voters & voters - 1).astype(np.uint32)
        write_number(m.registers, lowest)
        write_chosen(m.registers, lowest == m.lane)

    return step


@instruction("vote.sync")
def vote(op: Op) -> Step:
    mode = op.require("ballot", "any", "all", "uni")
    write, (members, meeting) = op.writer(op.operands[0], op.type()), exchange(op, op.operands[1], "pred")

    def step(m: Machine) -> None:
        taking_part, predicate, _ = meeting(m)
        voters = ballot(m, taking_part) & members(m.registers)
        yes = ballot(m, predicate) & voters
        results = {"ballot": yes, "any": yes != 0, "all": yes == voters, "uni": (yes == 0) | (yes == voters)}
        write(m.registers, results[mode])

    return step


@instruction("match.any.sync", "match.all.sync")
def match(op: Op) -> Step:
    """.any: the lanes that hold the same value as this one. .all: the same, or 0 unless that is everyone."""
    result, _, agreed = op.operands[0].partition("|")
    write, write_agreed = op.writer(result, "b32"), op.writer(agreed or "_", "pred")
    members, meeting = exchange(op, op.operands[1], op.type())

    def step(m: Machine) -> None:
        taking_part, value, _ = meeting(m)
        voters = ballot(m, taking_part) & members(m.registers)
        same = lanes_with_same(m, value) & voters
        write(m.registers, same if op.opcode == "match.any.sync" else same * (same == voters))
        write_agreed(m.registers, same == voters)

    return step


@instruction("redux.sync")
def redux(op: Op) -> Step:
    """Reduces an integer over the member lanes."""
    functions: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
    functions |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    name, type = op.require(*functions), op.require("s32", "u32", "b32")
    write, (members, meeting) = op.writer(op.operands[0], type), exchange(op, op.operands[1], type)

    def step(m: Machine) -> None:
        taking_part, value, _ = meeting(m)
        value, voters = m.by_warp(value), members(m.registers)
        limits = np.iinfo(value.dtype)
        neutral = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)
        if m.active.shape[1] > 1 or voters.size > 1:  # each lane reduces over its own set of lanes
            voters = ballot(m, taking_part) & voters
        sets = m.by_warp(voters)[..., None] if voters.size > 1 else voters
        terms = np.where(sets >> LANES & 1, value[:, :, None, :], neutral)
        write(m.registers, m.by_thread(functions[name].reduce(terms, axis=3, dtype=value.dtype)))

    return step
