"""printf and assert inside a kernel: the two calls that the compiler cannot inline."""

import re

import numpy as np

from .access import load
from .decode import Op, Step, instruction
from .machine import Array, Machine, first

CONVERSION = re.compile(r"(%[-+ #0]*\d*(?:\.\d+)?)(h*|l*|z)([diuoxXcpsfFeEgG%])")


@instruction("call")
def call(op: Op) -> Step:
    op.ignore("uni")
    asserts = "__assertfail" in op.operands
    text, values, *_ = op.readers(op.operands[-1].strip("()"), "s64")

    def step(m: Machine) -> None:
        counts, m.counts = m.counts, None
        if asserts:
            condition = _string(m, m.active, text(m.registers))
            raise m.fault("trap", first(m.active), f"assert({condition}) failed.")
        for row, column in np.argwhere(np.broadcast_to(m.active, (m.blocks, m.threads))):
            thread = (np.arange(m.blocks)[:, None] == row) & (m.thread == column)
            print(_format(m, thread, _string(m, thread, text(m.registers)), values(m.registers)), end="")
        m.counts = counts

    return step


def _fetch(m: Machine, threads: Array, address: Array, offset: int, type: str) -> Array:
    """What the first of `threads` finds at its address."""
    value = load(m, "generic", threads, (address, offset), np.dtype(type).itemsize).view(type)
    return np.broadcast_to(value, (m.blocks, m.threads))[first(threads)][None, None]


def _string(m: Machine, threads: Array, address: Array) -> str:
    data = bytearray()
    while byte := _fetch(m, threads, address, len(data), "u1").item():
        data.append(byte)
    return data.decode(errors="replace")


def _format(m: Machine, thread: Array, template: str, values: Array) -> str:
    """The values lie in a buffer, each aligned to its size. A float arrives as a double."""
    end = 0

    def convert(match: re.Match[str]) -> str:
        nonlocal end
        flags, length, letter = match.groups()
        if letter == "%":
            return "%"
        kind = "f" if letter in "fFeEgG" else "i" if letter in "dis" else "u"
        size = 8 if kind == "f" or letter in "ps" or length.strip("h") else 4
        start = end + -end % size
        value, end = _fetch(m, thread, values, start, f"{kind}{size}"), start + size
        shown = _string(m, thread, value) if letter == "s" else value.item()
        return str((flags + letter).replace("%p", "%#x") % shown)

    return CONVERSION.sub(convert, template)
