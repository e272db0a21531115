"""Loads, stores and atomics."""

from collections.abc import Callable

import numpy as np

from . import floats
from .addresses import Pointer
from .decode import DTYPES, Op, Step, instruction
from .machine import Array, Machine, compress, first, interleave, select
from .memory import LOCAL_WINDOW, SHARED_WINDOW, WINDOW_BITS, Place, cell_type

# There are no caches here and every store is seen at once, so hints, orderings and scopes change no value. They
# matter only to the check for races: see roles.py.
CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L1::no_allocate", "L2::cache_hint"),
    *(f"L{n}::evict_{policy}" for n in (1, 2) for policy in ("normal", "first", "last", "unchanged")),
    *(f"L2::{size}B" for size in (64, 128, 256)),
)
ORDERINGS = ("volatile", "relaxed", "acquire", "release", "acq_rel", "sc")
SCOPES = ("weak", "cta", "cluster", "gpu", "gl", "sys")
SHARED = ("shared", "shared::cta", "shared::cluster")


def state_space(op: Op, width: int) -> str:
    """Takes the modifiers that all accesses share, and returns the address space."""
    op.polls = op.take(*ORDERINGS) is not None
    op.ignore(*CACHE_HINTS, *SCOPES)
    space = (op.take("global", *SHARED, "local", "const", "param") or "generic").split(":")[0]
    if space in ("shared", "generic"):
        op.shared_width = width
    return space


def load(m: Machine, space: str, threads: Array, pointer: Pointer, width: int) -> Array:
    """The `width` bytes at each thread's address, as one cell."""
    place, *others = m.memory.locate(space, threads, pointer, width, "reads")
    value = place.cells.take(place.indices)
    for place in others:
        value = select(place.access.threads, place.cells.take(place.indices), value)
    return value


def store(m: Machine, places: list[Place], value: Array) -> None:
    m.changes += 1
    for place in places:
        m.memory.check_global_races(place, value)
        index, values = compress(place.access.threads, place.indices, value)
        place.cells[index] = values
        if place.cells.base is m.memory.shared_data and place.cells.take(index).tobytes() != values.tobytes():
            raise m.fault(
                "shared-memory race",
                first(place.access.threads & (place.cells.take(place.indices) != value)),
                "it and another thread write different values to the same bytes of shared memory on this "
                "line, and on a GPU either may win. Give each thread its own element, or use an atomic.",
            )


@instruction("ld", "ldu")
def ld(op: Op) -> Step:
    op.take("v2", "v4", "v8")
    type = op.type()
    dtype, writes, address = DTYPES[type], op.writers(op.operands[0], type), op.pointer(op.operands[1])
    width = dtype.itemsize * len(writes)
    registers = map(op.source.scope.register, op.operands[0].strip("{}").split(","))
    op.elements = tuple(register.name if register else "" for register in registers)
    space = state_space(op, width)

    def step(m: Machine) -> None:
        elements = load(m, space, m.active, address(m.registers), width)[:, :, None].view(dtype)
        for i, write in enumerate(writes):
            write(m.registers, elements[:, :, i])

    return step


@instruction("st")
def st(op: Op) -> Step:
    op.take("v2", "v4", "v8")
    type = op.type()
    address, reads = op.pointer(op.operands[0]), op.readers(op.operands[1], type)
    width = DTYPES[type].itemsize * len(reads)
    space = state_space(op, width)

    def step(m: Machine) -> None:
        value = interleave([read(m.registers) for read in reads]).view(cell_type(width))[:, :, 0]
        store(m, m.memory.locate(space, m.active, address(m.registers), width, "writes", value), value)

    return step


ATOMICS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: select(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


@instruction("atom", "red")
def atom(op: Op) -> Step:
    """Atomics on one address take effect in thread order. `red` is `atom` without a result."""
    name, type = op.require(*ATOMICS), op.type()
    function, dtype = ATOMICS[name], DTYPES[type]
    if type in floats.HALVES:
        op.take("noftz")
        function = floats.lifted(function, type)
    space = state_space(op, dtype.itemsize)
    op.polls = True
    result, pointer, *rest = op.operands if op.opcode == "atom" else ["_", *op.operands]
    write, address = op.writer(result, type), op.pointer(pointer)
    reads = [op.reader(operand, type) for operand in rest[: 2 if name == "cas" else 1]]

    def step(m: Machine) -> None:
        result = np.zeros((m.blocks, m.threads), dtype)
        wanted = not set(op.writes) <= set(op.last_uses)
        for place in m.memory.locate(space, m.active, address(m.registers), dtype.itemsize, "updates"):
            threads = np.broadcast_to(place.access.threads, result.shape)
            index, *operands = compress(threads, place.indices, *(read(m.registers) for read in reads))
            before = place.cells[index]
            if isinstance(function, np.ufunc) and not wanted:
                function.at(place.cells.view(dtype), index, *operands)
            else:
                result[threads] = _in_turn(function, place.cells.view(dtype), index, operands)
            m.changes += bool((before != place.cells[index]).any())
        write(m.registers, result)

    return step


def _in_turn(function: Callable[..., Array], cells: Array, index: Array, operands: list[Array]) -> Array:
    """Applies an atomic for each index, and returns the values that the threads found there."""
    order = index.argsort(kind="stable")
    head = index[order].searchsorted(index[order])  # where each thread's queue begins in `order`
    found = np.empty(len(index), cells.dtype)
    if function is np.add and cells.dtype.kind != "f":  # a counter needs no turns, only a prefix sum
        earlier = operands[0][order].cumsum(dtype=cells.dtype) - operands[0][order]
        found[order] = cells[index[order]] + earlier - earlier[head]
        np.add.at(cells, index, operands[0])
        return found
    turn = np.arange(len(index)) - head
    for now in np.split(order[turn.argsort(kind="stable")], np.bincount(turn).cumsum()[:-1]):
        found[now] = cells[index[now]]
        cells[index[now]] = function(found[now], *(operand[now] for operand in operands))
    return found


@instruction("cvta")
def cvta(op: Op) -> Step:
    """Converts between an address within one space and a generic address, which says which space."""
    sign = -1 if op.take("to") else 1
    space = op.require("global", "const", "param", *SHARED, "local").split(":")[0]
    op.require("u64")
    offset = sign * {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}.get(space, 0) << WINDOW_BITS
    return op.compute(lambda address: address + offset if offset else address, "s64", "s64")


@instruction("isspacep")
def is_in_space(op: Op) -> Step:
    """Whether a generic address lies in a space, as __isShared and its relatives ask."""
    space = op.require("global", *SHARED, "local").split(":")[0]
    windows = {"shared": [SHARED_WINDOW], "local": [LOCAL_WINDOW], "global": [SHARED_WINDOW, LOCAL_WINDOW]}[space]
    return op.compute(lambda at: np.isin(at >> WINDOW_BITS, windows, invert=space == "global"), "pred", "s64")


@instruction("fence", "membar")
def fence(op: Op) -> Step:
    """__threadfence() and its relatives. Every store is seen at once here, so only the race check takes note."""
    block_only = "cta" in op.modifiers
    orders_data = not op.take("tensormap", "mbarrier_init")
    op.ignore(*ORDERINGS, *SCOPES)

    def step(m: Machine) -> None:
        m.memory.order.fence(block_only)
        if m.memory.shared.clocked and not block_only:
            clocks = m.memory.shared.clocks
            clocks.published[clocks.active_warps()] = clocks.now

    return step if orders_data else lambda m: None


@instruction("prefetch", "prefetchu", "nanosleep", "griddepcontrol", "setmaxnreg")
def timing_only(op: Op) -> Step:
    """These decide when things happen. Here stores are seen at once and kernels run one after another."""
    op.ignore(*ORDERINGS, *SCOPES, *CACHE_HINTS, "global", "L1", "L2", "u32", "wait", "launch_dependents")
    op.ignore("tensormap", "param", "inc", "dec", "sync", "aligned")
    return lambda m: None


@instruction("createpolicy")
def createpolicy(op: Op) -> Step:
    """Makes the operand of a cache hint."""
    op.ignore("fractional", *CACHE_HINTS)
    write = op.writer(op.operands[0], op.require("b64"))
    return lambda m: write(m.registers, np.zeros((1, 1), np.uint64))
