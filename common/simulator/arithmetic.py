"""What one thread computes: integer and floating-point arithmetic, comparisons, bit operations, moves."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from . import floats
from .decode import DTYPES, Op, Step, instruction
from .machine import Array, Machine, first, interleave, select
from .parse import CARRY

Function = Callable[..., Array]

TIMERS = ("%globaltimer", "%globaltimer_lo", "%clock", "%clock64")

# ---- Floating point


def _fma(a: Array, b: Array, c: Array) -> Array:
    """The product of two fp32 numbers is exact in fp64, so it is not rounded before the sum."""
    return (np.multiply(a, b, dtype=np.float64) + c).astype(a.dtype, copy=False)


FLOAT_FUNCTIONS: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": _fma,
    "mad": _fma,
    "min": np.fmin,  # of a number and NaN, the number
    "max": np.fmax,
    "abs": np.abs,
    "neg": np.negative,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
FLOPS = {"add": 1, "sub": 1, "mul": 1, "fma": 2, "mad": 2}


def _then(function: Function, after: Function) -> Function:
    return lambda *values: after(function(*values))


def _flushing(function: Function) -> Function:
    return lambda *values: function(*map(floats.flush, values))


def _in_fp64(name: str, rounding: str) -> Function:
    """NumPy has no wider type, so an exact fma says on which side of the nearest result the true one lies."""
    function, fma = FLOAT_FUNCTIONS[name], partial(floats.fma64, rounding=rounding)
    if name in ("fma", "mad"):
        return fma
    directed: dict[str, Function] = {
        "add": lambda a, b: fma(a, np.ones_like(a), b),
        "sub": lambda a, b: fma(a, np.ones_like(a), -b),
        "mul": lambda a, b: fma(a, b, np.copysign(0.0, a * b)),
        "div": lambda a, b: floats.nudged(a / b, floats.fma64(-a / b, b, a) * np.sign(b), rounding),
        "rcp": lambda a: directed["div"](np.ones_like(a), a),
        "sqrt": lambda a: floats.nudged(np.sqrt(a), floats.fma64(-np.sqrt(a), np.sqrt(a), a), rounding),
    }
    return function if rounding == "rn" else directed[name]


def _float_arithmetic(op: Op, type: str) -> Step:
    function = FLOAT_FUNCTIONS[op.opcode]
    op.ignore("approx", "full")  # computed to full precision, which is within what they promise
    op.flops = FLOPS.get(op.opcode, 0) * (2 if type.endswith("x2") else 1)
    rounding = op.take(*floats.ROUNDINGS) or "rn"
    if type == "f64":
        op.ignore("ftz")
        function, rounding = _in_fp64(op.opcode, rounding), "rn"
    if op.opcode in ("min", "max"):
        pairwise = {"min": np.minimum, "max": np.maximum}[op.opcode] if op.take("NaN") else function
        function = pairwise if len(op.operands) == 3 else lambda *values: reduce(pairwise, values)
    if op.take("sat"):
        function = _then(function, floats.saturate)
    if op.take("relu"):
        function = _then(function, lambda x: np.maximum(x, 0))
    if not type.startswith("f16") and op.take("ftz"):
        function = _then(_flushing(function), floats.flush)
    if type in floats.HALVES or rounding != "rn":
        function = floats.lifted(function, type, rounding)
    return op.compute(function, *[type] * len(op.operands))


# ---- Integers. They wrap around, in NumPy as on the GPU.


def _quotient(a: Array, b: Array) -> Array:
    """C rounds a quotient toward zero; NumPy's // rounds down."""
    return a // b if a.dtype.kind == "u" or (a.min() >= 0 and b.min() > 0) else (a - np.fmod(a, b)) // b


def _high_product(a: Array, b: Array) -> Array:
    bits = 8 * a.itemsize
    if bits < 64:
        return (np.multiply(a, b, dtype=f"{a.dtype.kind}8") >> bits).astype(a.dtype)
    # Long multiplication with 32-bit digits.
    (a1, a0), (b1, b0) = (np.divmod(x.view(np.uint64), 1 << 32) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = (a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)).view(a.dtype)
    return high - b * (a < 0) - a * (b < 0)


INTEGER_FUNCTIONS: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "div": _quotient,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "cnot": lambda a: (a == 0).astype(a.dtype),
}


def _multiply(op: Op, type: str) -> Step:
    part = op.require("lo", "hi", "wide")
    result = f"{type[0]}{2 * int(type[1:])}" if part == "wide" else type
    products: dict[str, Function] = {
        "lo": np.multiply,
        "hi": _high_product,
        "wide": lambda a, b: np.multiply(a, b, dtype=DTYPES[result]),
    }
    product = products[part]
    if op.opcode == "mul":
        return op.compute(product, result, type, type)
    return op.compute(lambda a, b, c: product(a, b) + c, result, type, type, result)


@instruction(*FLOAT_FUNCTIONS, *INTEGER_FUNCTIONS)
def arithmetic(op: Op) -> Step:
    type = op.type()
    if "cc" in op.modifiers:
        return _with_carry(op, type)
    if type in floats.FLOATS and op.opcode in FLOAT_FUNCTIONS:
        return _float_arithmetic(op, type)
    if op.opcode in ("mul", "mad"):
        return _multiply(op, type)
    if op.opcode not in INTEGER_FUNCTIONS:
        raise op.unsupported("this form of")
    function = INTEGER_FUNCTIONS[op.opcode]
    if op.take("relu"):
        function = _then(function, lambda x: np.maximum(x, 0))
    if type.endswith("x2"):
        function = _on_pairs(function, DTYPES[type[:-2]])
    return op.compute(function, *[type] * len(op.operands))


def _on_pairs(function: Function, half: np.dtype[Any]) -> Function:
    return lambda *words: function(*(word[:, :, None].view(half) for word in words)).view(np.uint32)[:, :, 0]


@instruction("vabsdiff4.u32.u32.u32")
def byte_differences(op: Op) -> Step:
    """|a - b| for each of the four bytes. With .add, c plus their sum."""
    adds = op.take("add")

    def function(a: Array, b: Array, c: Array) -> Array:
        a, b = a[:, :, None].view(np.uint8), b[:, :, None].view(np.uint8)
        apart = np.maximum(a, b) - np.minimum(a, b)
        return c + apart.sum(axis=2, dtype=np.uint32) if adds else apart.view(np.uint32)[:, :, 0]

    return op.compute(function, "u32", "u32", "u32", "u32")


@instruction("addc", "subc", "madc")
def with_carry(op: Op) -> Step:
    return _with_carry(op, op.type())


def _with_carry(op: Op, type: str) -> Step:
    """One word of a longer sum. addc, subc and madc take in the carry, and .cc passes it on.

    a - b is a + ~b + 1, so its carry is set if it does not borrow. The compiler's 128-bit division relies on that.
    """
    word, name = f"u{type[1:]}", op.opcode.removesuffix("c")
    products: dict[str, Function] = {"lo": np.multiply, "hi": _high_product}
    product = products[op.require(*products)] if name == "mad" else None
    reads = [op.reader(operand, type) for operand in op.operands[1:]]
    read_carry = op.reader(CARRY if op.opcode.endswith("c") else str(int(name == "sub")), "u32")
    write, write_carry = op.writer(op.operands[0], word), op.writer(CARRY if op.take("cc") else "_", "u32")

    def step(m: Machine) -> None:
        *factors, last = (read(m.registers) for read in reads)
        a, b = (product(*factors) if product else factors[0]).view(DTYPES[word]), last.view(DTYPES[word])
        b, carry = ~b if name == "sub" else b, read_carry(m.registers).astype(a.dtype)
        total = a + b + carry
        wrapped = (a + b < a) | (total < carry)
        write(m.registers, total)
        write_carry(m.registers, wrapped.astype(np.uint32))

    return step


@instruction("mul24", "mad24")
def multiply_24_bits(op: Op) -> Step:
    shift, type = 16 * (op.require("lo", "hi") == "hi"), op.require("s32", "u32")

    def function(a: Array, b: Array, *c: Array) -> Array:
        product = np.multiply(a << 8 >> 8, b << 8 >> 8, dtype=f"{a.dtype.kind}8")
        return sum(c, (product >> shift).astype(a.dtype))

    return op.compute(function, *[type] * len(op.operands))


@instruction("sad")
def sum_of_absolute_difference(op: Op) -> Step:
    type = op.type()
    return op.compute(lambda a, b, c: c + np.maximum(a, b) - np.minimum(a, b), type, type, type, type)


@instruction("dp4a", "dp2a.lo", "dp2a.hi")
def dot_product(op: Op) -> Step:
    """dp4a: c plus the dot product of the four bytes of a and of b. dp2a: of a's two halves and two bytes of b."""
    terms, skipped = 4 if op.opcode == "dp4a" else 2, 2 if op.opcode == "dp2a.hi" else 0
    a_part, b_byte = (DTYPES[op.require("s32", "u32")[0] + str(bits)] for bits in (32 // terms, 8))
    op.flops = 2 * terms

    def dot(a: Array, b: Array, c: Array) -> Array:
        a, b = a[:, :, None].view(a_part), b[:, :, None].view(b_byte)[:, :, skipped:]
        return sum((np.multiply(a[:, :, i], b[:, :, i], dtype=np.int32) for i in range(terms)), c)

    return op.compute(dot, "s32", "b32", "b32", "s32")


# ---- Comparisons

COMPARISONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
}
# Every comparison with NaN is false, except those that end in u for "or unordered".
FLOAT_COMPARISONS: dict[str, Function] = {
    **COMPARISONS,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


@instruction("setp", "set")
def compare(op: Op) -> Step:
    """setp gives a predicate. set gives 1.0 or all ones for true, and for a pair of halves a pair of those."""
    result = "pred" if op.opcode == "setp" else op.type()
    type = op.type()
    table = FLOAT_COMPARISONS if type in floats.FLOATS else COMPARISONS
    test = table[op.require(*table)]
    if op.take("ftz") and type == "f32":
        test = _flushing(test)
    logic = op.take("and", "or", "xor")
    reads = [op.reader(*typed) for typed in zip(op.operands[1:], [type, type, "pred"], strict=False)]
    writes = [op.writer(operand, result) for operand in op.operands[0].split("|")]
    if type not in floats.HALVES and result == "pred" and not logic and len(writes) == 1:
        return op.compute(test, result, type, type)
    element, paired = type.removesuffix("x2"), type.endswith("x2")
    one = {"f32": "1.0", "f16": "0x3C00", "bf16": "0x3F80", "pred": "1"}.get(result.removesuffix("x2"), "-1")
    true = op.constant(one, DTYPES["u16" if paired and result != "pred" else result])

    def step(m: Machine) -> None:
        a, b, *c = (read(m.registers) for read in reads)
        sides = zip(floats.halves(a), floats.halves(b), strict=True) if paired else [(a, b)]
        holds = [test(floats.widen(x, element), floats.widen(y, element)) for x, y in sides]
        holds += [] if paired else [~holds[0]]  # for the second predicate of `p|q`
        values = [(INTEGER_FUNCTIONS[logic](each, *c) if logic else each) * true for each in holds]
        for write, value in zip(writes, [floats.join(*values)] if paired and result != "pred" else values):
            write(m.registers, value)

    return step


@instruction("testp")
def testp(op: Op) -> Step:
    tests: dict[str, Function] = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}
    tests["number"] = lambda x: ~np.isnan(x)
    tests["subnormal"] = lambda x: (x != 0) & (abs(x) < np.finfo(x.dtype).tiny)
    tests["normal"] = lambda x: np.isfinite(x) & ~tests["subnormal"](x)
    return op.compute(tests[op.require(*tests)], "pred", op.require("f32", "f64"))


@instruction("selp")
def selp(op: Op) -> Step:
    type = op.type()
    return op.compute(lambda a, b, condition: select(condition, a, b), type, type, type, "pred")


@instruction("trap")
def trap(op: Op) -> Step:
    def step(m: Machine) -> None:
        raise m.fault("trap", first(m.active), "the kernel called __trap(): one of its own checks failed.")

    return step


# ---- Bits


@instruction("mov")
def mov(op: Op) -> Step:
    """Copies a register, packs `{a, b}` into a wider one, or unpacks it. The first element is the lowest."""
    type = op.type()
    destination, source = op.operands
    if source in TIMERS:
        return _read_timer(op, type)
    if "{" not in destination + source:
        return op.compute(lambda value: value, type, type)
    part = f"b{8 * DTYPES[type].itemsize // (1 + (destination + source).count(','))}"
    if "{" in source:
        write, reads = op.writer(destination, type), op.readers(source, part)
        return lambda m: write(
            m.registers, interleave([read(m.registers) for read in reads]).view(DTYPES[type])[:, :, 0]
        )
    writes, read = op.writers(destination, part), op.reader(source, type)

    def unpack(m: Machine) -> None:
        parts = read(m.registers)[:, :, None].view(DTYPES[part])
        for i, write in enumerate(writes):
            write(m.registers, parts[:, :, i])

    return unpack


def _read_timer(op: Op, type: str) -> Step:
    write = op.writer(op.operands[0], type)

    def step(m: Machine) -> None:
        m.time = m.time or 1
        write(m.registers, np.array([[m.time]]).astype(DTYPES[type]))

    return step


@instruction("shl", "shr")
def shift(op: Op) -> Step:
    type = op.type()
    function = np.left_shift if op.opcode == "shl" else np.right_shift
    if type in ("b32", "u32"):
        return op.compute(function, type, type, "u32")
    return op.compute(lambda a, n: function(a, np.minimum(n, 64).astype(a.dtype)), type, type, "u32")


def _concatenate(low: Array, high: Array) -> Array:
    return high.astype(np.uint64) << 32 | low


@instruction("shf")
def funnel_shift(op: Op) -> Step:
    """Shifts the 64 bits high:low, and keeps the half toward which they moved."""
    left, wrap = op.require("l", "r") == "l", op.require("wrap", "clamp") == "wrap"

    def function(low: Array, high: Array, amount: Array) -> Array:
        amount = amount & 31 if wrap else np.minimum(amount, 32)
        return (_concatenate(low, high) >> (32 - amount if left else amount)).astype(np.uint32)

    return op.compute(function, op.require("b32"), "b32", "b32", "u32")


@instruction("prmt")
def prmt(op: Op) -> Step:
    """Each hex digit of the selector picks one of the 8 bytes of b:a. Adding 8 picks its sign instead."""

    def function(a: Array, b: Array, selector: Array) -> Array:
        source = _concatenate(a, b)
        result: Array = np.zeros((1, 1), np.uint32)
        for i in range(4):
            digit = selector >> 4 * i & 15
            byte = (source >> 8 * (digit & 7)).astype(np.uint8)
            if (digit >= 8).any():
                byte = np.where(digit >= 8, (byte >> 7) * 0xFF, byte)
            result = result | byte.astype(np.uint32) << 8 * i
        return result

    return op.compute(function, op.require("b32"), "b32", "b32", "b32")


@instruction("lop3")
def lop3(op: Op) -> Step:
    """Any bitwise function of three inputs, given as its truth table."""
    rows = [row for row in range(8) if int(op.constant(op.operands[4], DTYPES["u32"]).item()) >> row & 1]

    def function(a: Array, b: Array, c: Array, table: Array) -> Array:
        terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
        return reduce(np.bitwise_or, terms, np.zeros((1, 1), np.uint32))

    return op.compute(function, op.require("b32"), "b32", "b32", "b32", "b32")


@instruction("bfe")
def bit_field_extract(op: Op) -> Step:
    type = op.type()

    def function(a: Array, start: Array, length: Array) -> Array:
        spare = (8 * a.itemsize - np.minimum(length & 0xFF, 8 * a.itemsize)).astype(a.dtype)
        field = a >> (start & 0xFF).astype(a.dtype) << spare
        return field >> spare  # extends the sign if the type has one

    return op.compute(function, type, type, "u32", "u32")


@instruction("bfi")
def bit_field_insert(op: Op) -> Step:
    type = op.type()

    def function(field: Array, base: Array, start: Array, length: Array) -> Array:
        start, length = (start & 0xFF).astype(base.dtype), (length & 0xFF).astype(base.dtype)
        mask = (1 << length) - 1 << start
        return base & ~mask | field << start & mask

    return op.compute(function, type, type, type, "u32", "u32")


def bit_length(a: Array) -> Array:
    for distance in (1, 2, 4, 8, 16, 32):
        a = a | a >> distance
    return np.bitwise_count(a).astype(np.uint32)


@instruction("popc")
def popc(op: Op) -> Step:
    return op.compute(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", op.require("b32", "b64"))


@instruction("clz")
def clz(op: Op) -> Step:
    return op.compute(lambda a: 8 * a.itemsize - bit_length(a), "u32", op.require("b32", "b64"))


@instruction("bfind")
def bfind(op: Op) -> Step:
    """The position of the highest bit that differs from the sign, or all ones if there is none."""
    from_top = op.take("shiftamt")

    def function(a: Array) -> Array:
        length = bit_length(np.where(a < 0, ~a, a))
        return np.where(length > 0, 8 * a.itemsize - length, length - 1) if from_top else length - 1

    return op.compute(function, "u32", op.type())


@instruction("bmsk")
def bit_mask(op: Op) -> Step:
    wraps = op.require("wrap", "clamp") == "wrap"

    def function(start: Array, length: Array) -> Array:
        start, length = (x & 31 if wraps else np.minimum(x, 32) for x in (start, length))
        return ((1 << length.astype(np.uint64)) - 1 << start).astype(np.uint32)

    return op.compute(function, op.require("b32"), "u32", "u32")


@instruction("fns")
def find_nth_set(op: Op) -> Step:
    """The position of the n-th set bit from `base` up, or down if n is negative; all ones if there is none."""

    def function(mask: Array, base: Array, n: Array) -> Array:
        found, left = np.full((1, 1), -1, np.int32), abs(n)
        for distance in range(32):
            position = base + distance * np.sign(n)
            is_set = (position >= 0) & (position < 32) & (mask >> (position & 31).view(np.uint32) & 1 == 1)
            left = left - is_set
            found = np.where(is_set & (left <= 0) & (found < 0), position, found)
        return found

    return op.compute(function, op.require("b32"), "u32", "s32", "s32")


@instruction("brev")
def brev(op: Op) -> Step:
    def function(a: Array) -> Array:
        bits = np.unpackbits(a[:, :, None].view(np.uint8), axis=2, bitorder="little")
        return np.packbits(bits[:, :, ::-1], axis=2, bitorder="little").view(a.dtype)[:, :, 0]

    type = op.require("b32", "b64")
    return op.compute(function, type, type)
