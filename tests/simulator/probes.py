"""A few lines of PTX for each instruction form, with fixed inputs. tools/record_instructions.py runs them."""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from kernel_cookbook.kernel import Kernel

import numpy as np
import torch

THREADS, MAX_INPUTS, MAX_OUTPUTS = 64, 10, 4

FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
# Zeros, infinities, NaN, ties of each rounding, the ends of each format's range, subnormals.
FLOAT_EDGES = [
    *(0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, 1.5, -2.5, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, -1 - 3 * 2**-8),
    *(65519.0, 65520.0, 3.4e38, 2.0**31, -(2.0**31), 2.0**32, 1e19, 127.5, -128.5, 255.5, 3e-8, -1e-40),
]
INTEGER_EDGES = [0, 1, -1, 127, 128, -129, 255, 32768, 2**24 + 1, 2**31 - 1, 2**31, 2**32, 2**63 - 1, 2**63]


@dataclass(frozen=True)
class Probe:
    """PTX that computes the registers d0, d1, ... of type `result` from x0, x1, ... of the types `arguments`.

    It may also use `row` and `source`, the shared and the global address of 16 random bytes for each thread.
    """

    name: str
    ptx: str
    result: str
    arguments: tuple[str, ...] = ()
    outputs: int = 1
    tolerance: float | None = None  # None asks for the same bits, or for any NaN where the GPU gives one

    def inputs(self) -> np.ndarray:
        columns = [_values(type, f"{self.name} {i}", 5 * i) for i, type in enumerate(self.arguments)]
        return np.stack(columns + [np.zeros(THREADS, np.int64)] * (MAX_INPUTS - len(columns)), axis=1)

    def digest(self) -> str:
        """Changes when the probe does, and so shows that a recording is stale."""
        return hashlib.sha256(self.ptx.encode() + self.inputs().tobytes()).hexdigest()[:8]

    def run(self, device: torch.device) -> np.ndarray:
        """The bits of the probe's results, [THREADS, outputs], from the GPU or the simulator."""
        inputs = torch.from_numpy(self.inputs()).to(device)
        table = torch.from_numpy(random_bits("rows", 4 * THREADS).view(np.int32)).to(device)
        outputs = torch.zeros(THREADS, MAX_OUTPUTS, dtype=torch.int64, device=device)
        arguments = (PROBES.index(self), inputs, table, outputs)
        _kernel()(1, THREADS, arguments, THREADS=THREADS, MAX_INPUTS=MAX_INPUTS, MAX_OUTPUTS=MAX_OUTPUTS)
        return outputs[:, : self.outputs].cpu().numpy().astype(f"<u{max(bits_of(self.result), 16) // 8}")


def bits_of(type: str) -> int:
    """Besides PTX's types there are `small`, from 0 to 39, and `tame_f32` and so on, from -2 to 2."""
    return 32 if type == "small" or type.endswith("x2") else int(type.lstrip("tame_bfsu"))


def random_bits(seed: str, count: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(8 * count), "<i8").copy()


def _values(type: str, seed: str, shift: int) -> np.ndarray:
    """The bits of one operand for each thread. `shift` moves the edge cases, so that different ones meet."""
    if type.endswith("x2"):
        low, high = (_values(type[:-2], f"{seed} {half}", shift + 7 * half) for half in range(2))
        return low & 0xFFFF | high << 16
    random = random_bits(seed, THREADS)
    if type == "small":
        return random % 40
    if (dtype := FLOATS.get(type.removeprefix("tame_"))) is None:
        random[::2] >>= random[::2] & 63  # magnitudes of all sizes
        random[: len(INTEGER_EDGES)] = np.array([edge % 2**64 for edge in INTEGER_EDGES], np.uint64).view("i8")
        return np.roll(random, shift)
    numbers = random / 2.0**62
    if type in FLOATS:
        numbers = np.ldexp(numbers, (random % 16 - 6).astype(np.int32))
        numbers[: len(FLOAT_EDGES)] = FLOAT_EDGES
    rounded = torch.from_numpy(np.roll(numbers, shift)).to(dtype)
    bits = rounded.view(torch.uint8).numpy().view(f"<i{dtype.itemsize}").astype(np.int64)
    return np.where(rounded.isnan().numpy(), 2 ** (8 * dtype.itemsize - 1) - 1, bits)  # one NaN on every CPU


def plain(form: str, result: str, *arguments: str, tolerance: float | None = None) -> Probe:
    operands = ", ".join(f"x{i}" for i in range(len(arguments)))
    return Probe(form, f"{form} d0, {operands};", result, arguments, tolerance=tolerance)


def conversions() -> Iterator[Probe]:
    integers = [f"{sign}{bits}" for sign in "su" for bits in (8, 16, 32, 64)]
    forms = [f"{to}.{source}" for to, source in product(integers, integers) if to != source]
    forms += [f"sat.{to}.s32" for to in ("s8", "u8", "s16", "u32")]
    forms += [f"rn.{to}.{source}" for to, source in product(("f32", "f64", "f16"), integers)]
    forms += [f"{mode}.f32.{source}" for mode, source in product(("rz", "rm", "rp"), ("s32", "u32"))]
    forms += [f"{mode}.{to}.f32" for mode, to in product(("rni", "rzi"), integers)]
    forms += [f"{mode}.{to}.f32" for mode, to in product(("rmi", "rpi"), ("s32", "u32", "s64", "u64"))]
    forms += [f"{mode}.{to}.f64" for mode, to in product(("rni", "rzi"), ("s32", "u32", "s64", "u64"))]
    forms += [f"{mode}.{to}.{to}" for mode, to in product(("rni", "rzi", "rmi", "rpi"), ("f32", "f64"))]
    forms += [f"{mode}.{to}.f32" for mode, to in product(("rn", "rz", "rn.relu", "rn.satfinite"), ("f16", "bf16"))]
    forms += ["rni.sat.s8.f32", "rni.sat.u8.f32", "rzi.ftz.s32.f32", "sat.f32.f32", "ftz.sat.f32.f32"]
    forms += ["f32.f16", "f32.bf16", "f64.f32", "rn.f32.f64", "rz.f32.f64", "rn.f16.f64", "rm.f16.f32"]
    for form in forms:
        yield plain(f"cvt.{form}", *form.split(".")[-2:])
    for pair in ("f16x2", "bf16x2"):
        yield plain(f"cvt.rn.{pair}.f32", pair, "f32", "f32")
    yield plain("cvt.rn.satfinite.e4m3x2.f32", "b16", "f32", "f32")
    yield plain("cvt.rn.satfinite.e4m3x2.f16x2", "b16", "f16x2")
    yield plain("cvt.rn.f16x2.e4m3x2", "f16x2", "b16")
    ties = "cvt.rn.f32.u32 x0, x0; mul.f32 x1, x0, 0f3A800000; cvt.rn.satfinite.e4m3x2.f32 d0, x0, x1;"
    yield Probe("cvt.rn.satfinite.e4m3x2.f32 ties", ties, "b16", ("small", "small"))
    for byte in ("s8", "u8"):
        yield plain(f"cvt.pack.sat.{byte}.s32.b32", "b32", "s32", "s32", "b32")


def arithmetic() -> Iterator[Probe]:
    for type in ("s32", "u32", "s64", "u64"):
        yield plain(f"mul.hi.{type}", type, type, type)
        yield plain(f"shr.{type}", type, type, "small")
        yield plain(f"bfe.{type}", type, type, "small", "small")
        yield plain(f"bfind.{type}", "u32", type)
        for name in ("div", "rem"):  # the result of dividing by zero is not defined
            ptx = f"or.b{type[1:]} x1, x1, 2; {name}.{type} d0, x0, x1;"
            yield Probe(f"{name}.{type}", ptx, type, (type, type))
    for type in ("b32", "b64"):
        yield from (plain(f"{name}.{type}", "u32", type) for name in ("popc", "clz"))
        yield plain(f"brev.{type}", type, type)
        yield plain(f"shl.{type}", type, type, "small")
        yield plain(f"bfi.{type}", type, type, type, "small", "small")
    for direction, mode in product("lr", ("wrap", "clamp")):
        yield plain(f"shf.{direction}.{mode}.b32", "b32", "b32", "b32", "small")
    for name, a, b in product(("dp4a", "dp2a.lo", "dp2a.hi"), ("s32", "u32"), ("s32", "u32")):
        yield plain(f"{name}.{a}.{b}", "s32", "b32", "b32", "s32")
    yield plain("bfind.shiftamt.u32", "u32", "u32")
    yield plain("mad.wide.s32", "s64", "s32", "s32", "s64")
    yield plain("prmt.b32", "b32", "b32", "b32", "b32")
    for table in ("0x6a", "0xea", "0xf6"):
        yield Probe(f"lop3.b32 {table}", f"lop3.b32 d0, x0, x1, x2, {table};", "b32", ("b32",) * 3)
    for type in ("f32", "f16", "f16x2", "bf16x2"):
        yield from (plain(f"{name}.rn.{type}", type, type, type) for name in ("add", "sub", "mul"))
        yield from (plain(f"{name}.{type}", type, type, type, tolerance=0) for name in ("min", "max"))
        yield plain(f"fma.rn.{type}", type, type, type, type)
    yield from (plain(f"fma.{mode}.f32", "f32", *["tame_f32"] * 3) for mode in ("rz", "rm", "rp"))
    yield from (plain(form, "f32", "f32", "f32") for form in ("div.rn.f32", "copysign.f32", "mul.ftz.f32"))
    yield from (plain(form, "f32", "f32") for form in ("sqrt.rn.f32", "rcp.rn.f32"))
    for name in ("ex2", "lg2", "rcp", "rsqrt", "sqrt"):
        yield plain(f"{name}.approx.ftz.f32", "f32", "f32", tolerance=1e-6)
    yield plain("tanh.approx.f32", "f32", "f32", tolerance=2**-11)
    for test in ("ne", "lt", "equ", "neu", "geu", "nan"):
        ptx = f"setp.lt.u32 p, x2, 10; @p mov.b32 x1, x0; set.{test}.u32.f32 d0, x0, x1;"  # some are equal
        yield Probe(f"set.{test}.u32.f32", ptx, "u32", ("f32", "f32", "small"))


def textbook_instructions() -> Iterator[Probe]:
    """What NVIDIA's headers and maths functions are made of."""
    for mode in ("rn", "rz", "rm", "rp"):
        yield plain(f"fma.{mode}.f64", "f64", *["f64" if mode == "rn" else "tame_f64"] * 3)
        for name in ("add", "sub", "mul", "div"):
            yield plain(f"{name}.{mode}.f64", "f64", "tame_f64", "tame_f64")
        yield from (plain(f"{name}.{mode}.f64", "f64", "tame_f64") for name in ("sqrt", "rcp"))
    residue = "mul.rn.f64 x2, x0, x1; neg.f64 x2, x2; fma.rn.f64 d0, x0, x1, x2;"
    yield Probe("fma.rn.f64 of a product's own error", residue, "f64", ("tame_f64",) * 3)
    for type in ("u32", "u64"):
        for first, second in (("add", "addc"), ("sub", "subc")):
            ptx = f"{first}.cc.{type} d0, x0, x1; {second}.cc.{type} d1, x2, x3; {second}.{type} x0, 0, 0;"
            yield Probe(f"{second}.cc.{type}", f"{ptx} xor.b{type[1:]} d0, d0, x0;", type, (type,) * 4, outputs=2)
        for first, second in (("sub", "addc"), ("add", "subc")):  # 128-bit division mixes them
            ptx = f"{first}.cc.{type} d0, x0, x1; {second}.{type} d1, x2, x3;"
            yield Probe(f"{second}.{type} after {first}.cc", ptx, type, (type,) * 4, outputs=2)
    ptx = "mad.lo.cc.u32 d0, x0, x1, x2; madc.hi.cc.u32 d1, x0, x1, x3; madc.lo.u32 d2, x2, x3, x0;"
    yield Probe("madc.u32", ptx, "u32", ("u32",) * 4, outputs=3)
    for type in ("s32", "u32"):
        yield from (plain(f"mul24.{part}.{type}", type, type, type) for part in ("lo", "hi"))
        yield from (plain(f"{name}.{type}", type, type, type, type) for name in ("sad", "mad24.lo"))
    yield from (plain(f"bmsk.{mode}.b32", "b32", "small", "small") for mode in ("clamp", "wrap"))
    ptx = "and.b32 x1, x1, 31; shr.u32 x2, x2, 2; sub.s32 x2, x2, 4; fns.b32 d0, x0, x1, x2;"
    yield Probe("fns.b32", ptx, "b32", ("b32", "small", "small"))
    for mode in ("rna", "rn", "rz"):  # compared as floats, since the last 13 bits mean nothing
        yield Probe(
            f"cvt.{mode}.tf32.f32", f"cvt.{mode}.tf32.f32 d0, x0; and.b32 d0, d0, 0xffffe000;", "f32", ("f32",)
        )
    yield plain("cvt.rn.satfinite.e5m2x2.f32", "b16", "f32", "f32")
    yield plain("cvt.rn.f16x2.e5m2x2", "f16x2", "b16")
    for form in (
        "rzi.s32.f16",
        "rni.s32.f16",
        "rzi.s32.bf16",
        "rn.bf16.s32",
        "rni.f16.f16",
        "f64.f16",
        "rn.bf16.f64",
    ):
        yield plain(f"cvt.{form}", *form.split(".")[-2:])
    for type in ("f16", "bf16"):
        pair = f"{type}x2"
        yield from (plain(f"{name}.{each}", each, each) for name, each in product(("neg", "abs"), (type, pair)))
        yield plain(f"fma.rn.relu.{pair}", pair, *[f"tame_{pair}"] * 3, tolerance=0)
        yield plain(f"tanh.approx.{pair}", pair, f"tame_{pair}", tolerance=2**-7)
        yield plain(f"ex2.approx{'.ftz' * (type == 'bf16')}.{pair}", pair, f"tame_{pair}", tolerance=2**-7)
        yield from (plain(f"set.{test}.{pair}.{pair}", "b32", pair, pair) for test in ("lt", "geu"))
        yield plain(f"set.gt.u32.{pair}", "b32", pair, pair)
        ptx = f".reg .pred q; setp.lt.{pair} p|q, x0, x1; selp.b32 d0, 1, 0, p; selp.b32 d1, 1, 0, q;"
        yield Probe(f"setp.lt.{pair}", ptx, "b32", (pair, pair), outputs=2)
    # There is no such probe for f16. Assembled by CUDA 13.0, it gives the integer 1 where the manual says 1.0.
    ptx = ".reg .b16 truth; set.le.bf16.bf16 truth, x0, x1; cvt.f32.bf16 d0, truth;"
    yield Probe("set.le.bf16.bf16", ptx, "f32", ("bf16", "bf16"))
    yield from (plain(form, "b32", "b32", "b32") for form in ("add.u16x2", "max.s16x2", "min.u16x2"))
    yield from (plain(f"vabsdiff4.u32.u32.u32{end}", "b32", "b32", "b32", "b32") for end in ("", ".add"))
    yield plain("fma.rn.bf16", "bf16", "bf16", "bf16", "bf16")
    yield plain("add.sat.f16x2", "f16x2", "f16x2", "f16x2", tolerance=0)
    for test in ("normal", "subnormal", "number"):
        yield Probe(f"testp.{test}.f32", f"testp.{test}.f32 p, x0; selp.b32 d0, 1, 0, p;", "b32", ("f32",))
    for k in (4, 8):
        form, a, b = f"mma.sync.aligned.m16n8k{k}.row.col.f32.tf32.tf32.f32", k // 2, k // 4
        ptx = f"{form} {_vector('d', 0, 4)}, {_vector('x', 0, a)}, {_vector('x', a, b)}, {_vector('x', a + b, 4)};"
        yield Probe(form, ptx, "f32", ("tame_f32",) * (a + b + 4), 4, 4e-6)
        form = f"mma.sync.aligned.m16n8k{2 * k}.row.col.f16.f16.f16.f16"
        ptx = f"{form} {_vector('d', 0, 2)}, {_vector('x', 0, a)}, {_vector('x', a, b)}, {_vector('x', a + b, 2)};"
        yield Probe(form, ptx, "f16x2", ("tame_f16x2",) * (a + b + 2), 2, 2**-10)


def warp_instructions() -> Iterator[Probe]:
    for mode, width in product(("up", "down", "bfly", "idx"), (32, 8)):
        clamp = (32 - width) << 8 | (0 if mode == "up" else 31)
        ptx = f"shfl.sync.{mode}.b32 d0|p, x0, x1, {clamp}, -1; selp.b32 d1, 1, 0, p;"
        yield Probe(f"shfl.sync.{mode}.b32 width {width}", ptx, "b32", ("b32", "small"), outputs=2)
    # `mask` names the lanes of this thread's half of the warp.
    halves = "mov.u32 mask, %laneid; and.b32 mask, mask, 16; shl.b32 mask, 0xffff, mask;"
    # x0 becomes 0 in all but the last 16 threads, so that one warp, and half of the other, is unanimous.
    agree = "mov.u32 d0, %tid.x; setp.lt.u32 p, d0, 48; @p mov.b32 x0, 0;"
    for scope, setup in (("", "mov.b32 mask, -1;"), (" by halves", halves)):
        vote = f"{setup} {agree} setp.gt.u32 p, x0, 20; vote.sync"
        yield Probe(f"vote.sync.ballot.b32{scope}", f"{vote}.ballot.b32 d0, !p, mask;", "b32", ("small",))
        for mode in ("any", "all", "uni"):
            ptx = f"{vote}.{mode}.pred p, {'!p' if mode == 'all' else 'p'}, mask; selp.b32 d0, 1, 0, p;"
            yield Probe(f"vote.sync.{mode}.pred{scope}", ptx, "b32", ("small",))
        for name, type in product(("add", "min", "max"), ("s32", "u32")):
            form = f"redux.sync.{name}.{type}"
            yield Probe(form + scope, f"{setup} {form} d0, x0, mask;", "b32", ("b32",))
        for name, word in (("and", -2), ("or", 1), ("xor", 1)):  # each lane's word has one odd bit
            form = f"redux.sync.{name}.b32"
            ptx = f"{setup} shf.l.wrap.b32 x0, {word}, {word}, x0; {form} d0, x0, mask;"
            yield Probe(form + scope, ptx, "b32", ("small",))
        for form in ("match.any.sync.b32", "match.all.sync.b32"):
            yield Probe(form + scope, f"{setup} {agree} {form} d0, x0, mask;", "b32", ("small",))
    ptx = "setp.lt.u32 p, x0, 20; mov.b32 d0, 0; @p bra skip; activemask.b32 d0; skip:"
    yield Probe("activemask.b32", ptx, "b32", ("small",))
    yield Probe("elect.sync", "elect.sync d0|p, -1; selp.b32 d1, 1, 0, p;", "b32", outputs=2)
    ptx = "st.shared.b32 [row], x0; bar.warp.sync -1; xor.b32 mask, row, 16; ld.shared.b32 d0, [mask];"
    yield Probe("bar.warp.sync", ptx, "b32", ("b32",))


def _vector(letter: str, start: int, count: int) -> str:
    return "{" + ", ".join(f"{letter}{start + i}" for i in range(count)) + "}"


READ_ROW = "ld.shared.v4.b32 {d0, d1, d2, d3}, [row];"


def tensor_instructions() -> Iterator[Probe]:
    for count, trans in product((1, 2, 4), ("", ".trans")):
        form = f"matrix.sync.aligned.m8n8.x{count}{trans}.shared.b16"
        yield Probe(f"ld{form}", f"ld{form} {_vector('d', 0, count)}, [row];", "b32", outputs=count)
        ptx = f"st{form} [row], {_vector('x', 0, count)}; bar.sync 0; {READ_ROW}"
        yield Probe(f"st{form}", ptx, "b32", ("b32",) * count, outputs=4)
    yield plain("movmatrix.sync.aligned.m8n8.trans.b16", "b32", "b32")
    shapes = [(16, k, f"f32.{type}.{type}.f32") for k, type in product((8, 16), ("f16", "bf16"))]
    for (m, k), types in product(((16, 32), (16, 16), (8, 16)), ("s8.s8", "u8.s8")):
        shapes += [(m, k, f"s32.{types}.s32"), (m, k, f"satfinite.s32.{types}.s32")]
    for m, k, types in shapes:
        *_, element, total = types.split(".")
        a, b, c = m * k * bits_of(element) // 1024, k * bits_of(element) // 128, m // 4
        form = f"mma.sync.aligned.m{m}n8k{k}.row.col.{types}"
        ptx = f"{form} {_vector('d', 0, c)}, {_vector('x', 0, a)}, {_vector('x', a, b)}, {_vector('x', a + b, c)};"
        if total == "f32":  # the tensor cores truncate their partial sums
            yield Probe(form, ptx, total, (f"tame_{element}x2",) * (a + b) + ("tame_f32",) * c, c, 4e-6)
        else:
            yield Probe(form, ptx, total, ("b32",) * (a + b + c), c)
    form = "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
    below_two = " ".join(f"and.b32 x{i}, x{i}, 0xbfbfbfbf;" for i in range(6))
    operands = _vector("d", 0, 4), _vector("x", 0, 4), _vector("x", 4, 2), _vector("x", 6, 4)
    ptx = f"{below_two} {form} {', '.join(operands)};"
    yield Probe(form, ptx, "f32", ("b32",) * 6 + ("tame_f32",) * 4, 4, 4e-6)


def async_copies() -> Iterator[Probe]:
    sizes = ("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)
    for (cache, width), hint in product(sizes, ("", ".L2::128B", ".L2::256B")):
        form = f"cp.async.{cache}.shared.global{hint}"
        ptx = f"rem.u32 x0, x0, {width + 1}; {form} [row], [source], {width}, x0; cp.async.wait_all; {READ_ROW}"
        yield Probe(f"{form} {width} bytes", ptx, "b32", ("small",), outputs=4)
    form = "cp.async.cg.shared.global.L2::cache_hint"
    policy = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
    ptx = f"{policy} {form} [row], [source], 16, policy; cp.async.wait_all; {READ_ROW}"
    yield Probe(form, ptx, "b32", outputs=4)
    copy = "cp.async.ca.shared.global [row+{0}], [source+{0}], 8, p; cp.async.commit_group;"
    ptx = f"setp.lt.u32 p, x0, 9; {copy.format(0)} {copy.format(8)}"
    ptx += " cp.async.wait_group 1; ld.shared.b32 d0, [row]; cp.async.wait_group 0; ld.shared.b32 d1, [row+8];"
    yield Probe("cp.async.wait_group", ptx, "b32", ("small",), outputs=2)


PROBES = [*conversions(), *arithmetic(), *warp_instructions(), *tensor_instructions(), *async_copies()]
PROBES += textbook_instructions()

HARNESS = r"""
extern "C" __global__ void probe(int which, const u64* inputs, const u32* bytes, u64* outputs) {
    __shared__ __align__(128) uint4 rows[THREADS];
    const uint4* table = reinterpret_cast<const uint4*>(bytes);
    rows[threadIdx.x] = table[THREADS + threadIdx.x];
    __syncthreads();
    u32 row = shared_address(rows + (threadIdx.x ^ threadIdx.x % 4 * 8));  // shuffled within each warp
    u64 x[MAX_INPUTS], d[MAX_OUTPUTS] = {};
    for (int i = 0; i < MAX_INPUTS; i++) {
        x[i] = inputs[threadIdx.x * MAX_INPUTS + i];
    }
    switch (which) {
CASES
    }
    for (int i = 0; i < MAX_OUTPUTS; i++) {
        outputs[threadIdx.x * MAX_OUTPUTS + i] = d[i];
    }
}
"""


def _case(number: int, probe: Probe) -> str:
    """Inline assembly that declares the probe's registers, fills them, runs it and hands back its results."""
    n, width = probe.outputs, max(bits_of(probe.result), 16)
    lines = [f".reg .pred p; .reg .b32 row, mask; .reg .b64 source; .reg .b{width} d<{n}>;"]
    lines += [f"mov.b32 row, %{n}; mov.b64 source, %{n + 1};"]
    for i, type in enumerate(probe.arguments):
        bits = max(bits_of(type), 16)
        lines += [f".reg .b{bits} x{i}; cvt.u{bits}.u64 x{i}, %{n + 2 + i};"]
    lines += [probe.ptx.replace("%", "%%"), *(f"cvt.u64.u{width} %{i}, d{i};" for i in range(n))]
    outputs = ", ".join(f'"=l"(d[{i}])' for i in range(n))
    inputs = "".join(f', "l"(x[{i}])' for i in range(len(probe.arguments)))
    operands = f'{outputs} : "r"(row), "l"(table + threadIdx.x){inputs} : "memory"'
    return f'case {number}: asm volatile("{{ {" ".join(lines)} }}" : {operands}); break;'


@functools.cache
def _kernel() -> Kernel:
    return Kernel(HARNESS.replace("CASES", "\n".join(_case(i, probe) for i, probe in enumerate(PROBES))))
