"""Turns each instruction, once, into a closure that executes it for all active threads.

A family of instructions is a file of decoders. A decoder takes the modifiers it understands, asks for
its operands, and returns the closure; a modifier that nobody took is an error.

    @instruction("brev")
    def brev(op: Op) -> Step:
        type = op.type()
        return op.compute(reverse_bits, type, type)
"""

import re
from collections.abc import Callable
from functools import cache
from operator import setitem
from typing import Any, NamedTuple

import numpy as np

from .addresses import Pointer
from .faults import UnsupportedInstruction
from .machine import Array, Machine, Registers, select
from .parse import Instruction, literal

Step = Callable[[Machine], None]
Reader = Callable[[Registers], Array]
Writer = Callable[[Registers, Array], None]
# For an instruction that waits for other threads: given the threads elsewhere, which ones here may go on?
Gate = Callable[[Machine, Array], Array]

# How each PTX type is held. Formats that NumPy lacks are held as their bits.
DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **dict.fromkeys(["f16", "bf16", "e4m3x2", "e5m2x2"], np.dtype("u2")),
    **dict.fromkeys(["f16x2", "bf16x2", "tf32", "u16x2", "s16x2"], np.dtype("u4")),
    **dict.fromkeys(["e4m3", "e5m2"], np.dtype("u1")),
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    "pred": np.dtype(bool),
}
SPECIAL_REGISTER = re.compile(
    r"%((n?(tid|ctaid|clusterid)|cluster_n?ctaid)\.[xyz]|cluster_n?ctarank"
    r"|laneid|warpid|lanemask_(eq|[lg][te])|dynamic_smem_size)"
)
# Registers that describe the hardware. The simulator has one multiprocessor.
STAND_INS = {"%smid": "0", "%nsmid": "1", "%nwarpid": "64", "%gridid": "1"}


class Offer(NamedTuple):
    """What a lane brings to a __syncwarp(), a shuffle or a vote."""

    members: Reader  # its mask
    value: Reader
    register: str  # that holds the value, if one does


class Op:
    """An instruction, and what decoding finds out about it."""

    step: Step
    last_uses: tuple[str, ...] = ()  # registers that nothing reads after this instruction
    gate: Gate | None = None
    offer: Offer | None = None
    # For an instruction that waits for a signal: what its threads do first, which of them have had the
    # signal, and what to tell the user if it never comes.
    on_arrival: Step | None = None
    signal: Callable[[Machine], Array] | None = None
    explain: Callable[[Machine, tuple[int, int]], str] | None = None
    needs_clocks = False  # races.py alone cannot judge a kernel that has it
    delivers_late = False  # its results may be used only after a wait
    polls = False  # it can read what another thread writes during the launch
    shared_width = 0  # the bytes a thread may touch in shared memory
    elements: tuple[str, ...] = ()  # of a load: the register that takes each
    flops = tensor_flops = 0  # for each thread

    def __init__(self, source: Instruction, symbols: dict[str, int]) -> None:
        self.source, self.symbols = source, symbols
        self.operands, self.where = source.operands, source.where
        self.opcode, *self.modifiers = _split(source.name)
        self.reads: dict[str, np.dtype[Any]] = {}
        self.writes: dict[str, np.dtype[Any]] = {}

    def unsupported(self, what: str) -> UnsupportedInstruction:
        return UnsupportedInstruction(f"{self.where}: the simulator does not know {what} `{self.source.name}`")

    def take(self, *choices: str) -> str | None:
        """Removes and returns the first modifier that is one of `choices`."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def require(self, *choices: str) -> str:
        found = self.take(*choices)
        if found is None:
            raise self.unsupported("this form of")
        return found

    def ignore(self, *choices: str) -> None:
        """Accepts modifiers that cannot change a result here, such as cache hints."""
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in choices]

    def type(self) -> str:
        return self.require(*DTYPES)

    def reader(self, operand: str, type: str) -> Reader:
        """A function that fetches a register, a number or a variable's address as `type`."""
        if operand.startswith("!"):
            positive = self.reader(operand[1:], type)
            return lambda registers: ~positive(registers)
        if register := self.source.scope.register(operand):
            name, held = register
        elif SPECIAL_REGISTER.fullmatch(operand):
            name, held = operand, "u32"
        else:
            constant = self.constant(operand, DTYPES[type])
            return lambda registers: constant
        self.reads[name] = DTYPES[held]
        return _reader(name, held, type)

    def constant(self, operand: str, dtype: np.dtype[Any]) -> Array:
        symbol, _, offset = STAND_INS.get(operand, operand).partition("+")
        value = _number(str(self.symbols[symbol] + int(offset or 0)) if symbol in self.symbols else symbol, dtype)
        if value is None:
            raise self.unsupported(f"the operand `{operand}` of")
        return value

    def writer(self, operand: str, type: str) -> Writer:
        """A function that puts a value of `type` in a register, extending it if the register is wider."""
        if operand == "_":
            return lambda registers, value: None
        register = self.source.scope.register(operand)
        if register is None:
            raise self.unsupported(f"the destination `{operand}` of")
        self.writes[register.name] = DTYPES[register.type]
        return _writer(*register, type)

    def readers(self, operand: str, type: str) -> list[Reader]:
        """One reader for each element of `{a, b, ...}`."""
        return [self.reader(part, type) for part in operand.strip("{}").split(",")]

    def writers(self, operand: str, type: str) -> list[Writer]:
        return [self.writer(part, type) for part in operand.strip("{}").split(",")]

    def pointer(self, operand: str) -> Callable[[Registers], Pointer]:
        """A function that fetches `[base+offset]`."""
        base, _, displacement = operand.strip("[]").partition("+")
        offset = int(displacement or "0", 0)
        if register := self.source.scope.register(base):
            name = register.name
            self.reads[name] = DTYPES[register.type]
            return lambda registers: (registers[name], offset)
        constant = self.constant(base, DTYPES["s64"]), offset
        return lambda registers: constant

    def address(self, operand: str, type: str) -> Reader:
        """A reader for `[base+offset]` as one number."""
        base, _, displacement = operand.strip("[]").partition("+")
        read, offset = self.reader(base, type), int(displacement or "0", 0)
        return lambda registers: read(registers) + offset

    def compute(self, function: Callable[..., Array], result: str, *arguments: str) -> Step:
        """The step `operand 0 = function(operand 1, operand 2, ...)`, given the operands' types."""
        if len(self.operands) != 1 + len(arguments):
            raise self.unsupported(f"a form with {len(self.operands)} operands of")
        write = self.writer(self.operands[0], result)
        reads = [self.reader(*typed) for typed in zip(self.operands[1:], arguments, strict=True)]
        match reads:  # the common cases spelled out: this is the simulator's innermost loop
            case [a]:
                return lambda m: write(m.registers, function(a(m.registers)))
            case [a, b]:
                return lambda m: write(m.registers, function(a(m.registers), b(m.registers)))
            case [a, b, c]:
                return lambda m: write(m.registers, function(a(m.registers), b(m.registers), c(m.registers)))
        return lambda m: write(m.registers, function(*[read(m.registers) for read in reads]))


# Kernels have thousands of instructions, and all use the same register names. So they share these closures.


@cache
def _reader(name: str, held: str, type: str) -> Reader:
    dtype, size = DTYPES[type], DTYPES[held].itemsize
    if size == dtype.itemsize:
        return lambda registers: registers[name].view(dtype)
    wide, narrow = np.dtype(f"u{size}"), np.dtype(f"u{dtype.itemsize}")
    return lambda registers: registers[name].view(wide).astype(narrow).view(dtype)


@cache
def _writer(name: str, held: str, type: str) -> Writer:
    dtype, size = DTYPES[type], DTYPES[held].itemsize
    if size == dtype.itemsize:
        return lambda registers, value: setitem(registers, name, value)
    kind = "i" if dtype.kind == "i" else "u"
    narrow, wide = np.dtype(f"{kind}{dtype.itemsize}"), np.dtype(f"{kind}{size}")
    return lambda registers, value: setitem(registers, name, value.view(narrow).astype(wide))


@cache
def _number(text: str, dtype: np.dtype[Any]) -> Array | None:
    if (value := literal(text)) is None:
        return None
    if isinstance(value, float) or dtype.kind == "f":
        number = np.array([[value]], f"f{dtype.itemsize}").view(dtype)
    else:
        number = np.array([[value % 2**64]], np.uint64).astype(dtype)
    number.flags.writeable = False
    return number


Decoder = Callable[[Op], Step]
DECODERS: dict[str, Decoder] = {}


def instruction(*names: str) -> Callable[[Decoder], Decoder]:
    """Registers a decoder for the instructions that begin with one of `names`."""

    def register(decoder: Decoder) -> Decoder:
        DECODERS.update(dict.fromkeys(names, decoder))
        return decoder

    return register


@cache
def _split(name: str) -> tuple[str, ...]:
    """The opcode, which is the longest beginning that has a decoder, and then the modifiers."""
    parts = name.split(".")
    length = next((n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in DECODERS), 1)
    return ".".join(parts[:length]), *parts[length:]


def decode(op: Op) -> None:
    """Fills in `op.step`."""
    if op.opcode not in DECODERS:
        raise op.unsupported("the instruction")
    step = DECODERS[op.opcode](op)
    if op.modifiers:
        raise op.unsupported(f"the modifier `.{op.modifiers[0]}` of")
    op.step = _guarded(op, step, op.source.guard) if op.source.guard else step


def _guarded(op: Op, step: Step, guard: str) -> Step:
    """`@p instruction`: the threads whose predicate is false sit it out and keep their registers."""
    predicate = op.reader(guard, "pred")
    op.reads.update(op.writes)

    def guarded(m: Machine) -> None:
        enabled = predicate(m.registers)
        if enabled.all():
            step(m)
        else:
            before = {name: m.registers[name] for name in op.writes}
            m.run_only(enabled, step)
            for name, value in before.items():
                m.registers[name] = select(enabled, m.registers[name], value)

    return guarded
