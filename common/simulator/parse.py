"""Turns PTX text into kernels, variables and instructions. Knows the syntax, and no instruction's meaning."""

import math
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from .faults import Location, UnsupportedInstruction
from .inline import GLOBAL_LABEL, STACK, Function, address_of, inline


class Register(NamedTuple):
    name: str  # unique in the kernel, although inline assembly reuses names in nested { } scopes
    type: str


@dataclass
class Variable:
    space: str  # param, shared, local, const or global
    name: str
    size: int  # in bytes; 0 for the dynamic shared array
    align: int
    initial: bytes
    # Where its initial value holds an address: at which byte, whose, with what added, and which bytes of the sum.
    pointers: list[tuple[int, str, int, slice]] = field(default_factory=list)


@dataclass
class Scope:
    """The names an instruction can see. A label is an instruction's index, or a jump table of labels."""

    number: int
    outer: "Scope | None" = None
    registers: dict[str, Register] = field(default_factory=dict)
    labels: dict[str, int | list[str]] = field(default_factory=dict)

    def register(self, name: str) -> Register | None:
        return self.registers.get(name) or (self.outer.register(name) if self.outer else None)

    def label(self, name: str) -> int | list[str]:
        return self.outer.label(name) if self.outer and name not in self.labels else self.labels[name]


@dataclass(slots=True)
class Instruction:
    guard: str | None  # the `%p1` or `!%p1` of `@%p1 add.s32 ...`
    name: str  # the opcode with its modifiers
    operands: list[str]
    where: Location
    scope: Scope
    in_cub: bool = False  # it comes from one of CUB's headers, which the line `where` has called


@dataclass
class Entry:
    name: str
    variables: list[Variable]  # the parameters in order, then every other variable the kernel mentions
    instructions: list[Instruction]
    cluster: int  # blocks
    functions: dict[str, int]  # the addresses of those that a pointer may name


CARRY = "%carry"  # the flag that add.cc sets, held as a register
COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.S)
CUB = re.compile(r"\bcub[/\\].*\.cuh$")
STATEMENT = re.compile(r"\s*([{}]|\.loc\b[^\n]*|[\w$]+\s*:(?!:)|[^;]*;)")
INSTRUCTION = re.compile(r"(?:@\s*(!?[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.S)
OPERAND = re.compile(r"(?:[^,{[(]+|\{[^}]*\}|\[[^\]]*\]|\([^)]*\))+")
DIRECTIVE = re.compile(r"\.(loc|branchtargets|reg|pragma|shared|local|param)\b")
DECLARATION = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.S)
FUNCTION = re.compile(r"\.func\s*(\([^)]*\))?\s*([\w$]+)\s*(\([^)]*\))?[^{;]*(?=\{)")
ADDRESS = re.compile(r"(?:0x(FF0*)\()?(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\+(\d+))?\)?")
# The headers of this package, of NVIDIA's libraries, and of the compiler itself.
HEADER = re.compile(
    re.escape((Path(__file__).resolve().parents[1] / "cuda").as_posix())
    + r"/|wgmma_forms|/(cu\d+|cuda_\w+|cuda[-.\d]*|v[.\d]+|targets/[^/]+|usr)/include/|builtin_header|<ptx>"
)
# The driver gives a cooperative launch some memory for the grid's barrier, and puts its address in two registers.
# It also sets aside shared memory, which cooperative groups use for tiles of several warps.
RESERVED_SHARED = "reserved_for_groups"
DRIVERS_MEMORY = f".global .align 8 .b8 grid_barrier[8]; .shared .align 16 .b8 {RESERVED_SHARED}[1024];"
VARIABLE = re.compile(
    r"\.(param|shared|local|const|global)\s+(?:\.attribute\(\.managed\)\s+)?"
    r"(?:\.align\s+(\d+)\s+)?\.([a-z]+)(\d+)\s+"
    r"(?:\.ptr\s*(?:\.\w+\s+)?\.align\s+\d+\s+)?([\w$]+)((?:\[\d*\])*)(?:\s*=\s*\{?([^;}]*))?"
)


def parse(ptx: str, entry: str) -> Entry:
    """Extracts the kernel called `entry` from a PTX module."""
    ptx = COMMENT.sub(lambda match: match[1] or "", ptx)
    header = re.search(rf"\.entry\s+{re.escape(entry)}\s*\(([^)]*)\)[^{{]*", ptx)
    if header is None:
        kernels = re.findall(r"\.entry\s+([\w$]+)", ptx)
        raise ValueError(f"entry: the PTX has no kernel {entry!r}; choose one of {kernels}")
    functions = {match[2]: _function(match, ptx) for match in FUNCTION.finditer(ptx)}
    taken = [name for name in functions if re.search(rf"(mov\.|selp\.|= )[^;]*{re.escape(name)}(?![\w$])", ptx)]
    body = inline(list(_statements(ptx, header.end())), functions, taken)
    files = {int(number): _path(text) for number, text in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx)}

    variables = [_variable(match) for match in VARIABLE.finditer(header[1])]
    instructions = _instructions(body, files)
    declarations = ";".join([ptx, DRIVERS_MEMORY, *(text for text in body if STACK in text)])
    others = {match[5]: match for match in VARIABLE.finditer(declarations) if match[1] != "param"}
    words = set(re.findall(r"[\w$]+", " ".join(operand for each in instructions for operand in each.operands)))
    words -= {text.split()[-1] for text in body if text.startswith(".reg .b64 __local")}  # those are on the stack
    while mentioned := [others.pop(name) for name in list(others) if name in words]:
        variables += map(_variable, mentioned)
        words = {name for variable in variables for _, name, _, _ in variable.pointers}
    cluster = re.search(r"\.reqnctapercluster\s+(\d+)([\s,\d]*)", header[0])
    if cluster and set(re.findall(r"\d+", cluster[2])) - {"1"}:
        raise UnsupportedInstruction("the simulator knows only clusters along x, not `.reqnctapercluster` y or z")
    addresses = {name: address_of(name, functions) for name in taken}
    return Entry(entry, variables, instructions, int(cluster[1]) if cluster else 1, addresses)


def variable_called(ptx: str, name: str) -> Variable:
    return next(_variable(match) for match in VARIABLE.finditer(ptx) if match[5] == name)


def literal(text: str) -> int | float | None:
    """The value of a PTX number, or None if `text` is not one."""
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        return float(struct.unpack(">f" if len(text) == 10 else ">d", bytes.fromhex(text[2:]))[0])
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|[1-9]\d*|0)U?", text):
        return int(text.rstrip("U"), 0)
    if re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", text):
        return float(text)
    return 32 if text == "WARP_SZ" else None


def _path(text: str) -> str:
    """PTX spells each byte beyond ASCII as an escape in octal."""
    path = os.fsdecode(text.encode().decode("unicode_escape").encode("latin-1"))
    return re.sub(r".*[/\\](?=<[^/]*>$)", "", path)  # the compiler puts a folder before a name such as <source>


def _statements(ptx: str, position: int) -> Iterator[str]:
    """The statements, labels and braces from the opening brace at `position` to its partner."""
    depth = 0
    while match := STATEMENT.match(ptx, position):
        position = match.end()
        yield match[1].rstrip("; \t\n")
        depth += {"{": 1, "}": -1}.get(match[1], 0)
        if depth == 0:
            return
    raise ValueError("ptx: the text ends inside a kernel; pass the compiler's whole output")


def _function(header: re.Match[str], ptx: str) -> Function:
    """Every function calls its result func_retval0, so it gets a name of its own here."""
    result, name, parameters = header.groups()
    slots = [f"{name}_result"] * bool(result) + [match[5] for match in VARIABLE.finditer(parameters or "")]
    return Function(
        slots, [text.replace("func_retval0", f"{name}_result") for text in _statements(ptx, header.end())]
    )


def _variable(match: re.Match[str]) -> Variable:
    space, align, _, bits, name, dimensions, values = match.groups()
    width = int(bits) // 8
    length = math.prod(int(n or 0) for n in re.findall(r"\[(\d*)\]", dimensions))
    initial, pointers = bytearray(), []
    for text in values.split(",") if values else []:
        value = literal(text.strip())
        if value is None and (address := ADDRESS.fullmatch(text.strip())):
            byte = len(address[1] or "FF") // 2 - 1  # 0xFF00(name) is the second byte of its address
            pointers.append((len(initial), address[2], int(address[3] or 0), slice(byte, byte + width)))
            value = 0
        if value is None:
            raise UnsupportedInstruction(f"the simulator cannot initialise {name} with `{text.strip()}`")
        if isinstance(value, float):
            initial += struct.pack("<f" if width == 4 else "<d", value)
        else:
            initial += (value % 256**width).to_bytes(width, "little")
    return Variable(space, name, width * length, int(align or width), bytes(initial), pointers)


def _instructions(body: list[str], files: dict[int, str]) -> list[Instruction]:
    instructions: list[Instruction] = []
    scopes, numbers = [Scope(0, registers={CARRY: _register(CARRY, 0, "u32")})], count(1)
    frames: dict[tuple[int, ...], Location] = {}
    where, label, in_cub = Location("<ptx>", 0), "", False
    for text in filter(None, body):
        scope = scopes[-1]
        if text == "{":
            scopes.append(Scope(next(numbers), scope))
        elif text == "}":
            scopes.pop()
        elif text.endswith(":"):
            label = text[:-1].strip()
            scopes[0 if label.startswith(GLOBAL_LABEL) else -1].labels[label] = len(instructions)
        elif not (directive := DIRECTIVE.match(text)):
            instructions += _simplified(_instruction(text, where, scope, in_cub))
        elif directive[1] == "loc":
            location = _locate(text, files, frames)
            in_cub = bool(CUB.search(files.get(_positions(text)[0][0], "")))
            where = location if location.line and not HEADER.search(location.file) else where
        elif directive[1] == "branchtargets":
            scope.labels[label] = re.findall(r"[\w$]+", text)[1:]
        elif declaration := DECLARATION.match(text):
            for stem, many in re.findall(r"([%\w$]+)(?:<(\d+)>)?", declaration[2]):
                for name in [f"{stem}{i}" for i in range(int(many))] if many else [stem]:
                    scope.registers[name] = _register(name, scope.number, declaration[1])
    return instructions


@cache
def _register(name: str, scope: int, type: str) -> Register:
    return Register(f"{name}#{scope}", type)


def _instruction(text: str, where: Location, scope: Scope, in_cub: bool) -> Instruction:
    match = INSTRUCTION.match(text)
    if match is None:
        raise UnsupportedInstruction(f"{where}: the simulator cannot parse `{text}`")
    guard, name, rest = match.groups()
    operands = OPERAND.findall("".join(rest.split()))
    return Instruction(guard, name, operands, where, scope, in_cub)


def _simplified(instruction: Instruction) -> list[Instruction]:
    """Other instructions that do the same, for those that are special cases of them."""
    name, operands = instruction.name, instruction.operands
    if operands[1:] in (["%envreg1"], ["%envreg2"]):
        halves = f"{{_,{operands[0]}}}" if operands[1] == "%envreg1" else f"{{{operands[0]},_}}"
        return [replace(instruction, name="mov.b64", operands=[halves, "grid_barrier"])]
    if operands[1:] == ["%reserved_smem_offset_1"]:
        return [replace(instruction, operands=[operands[0], RESERVED_SHARED])]
    if ".arrive.noinc" in name and name.startswith("cp.async"):  # it also counts as the thread's arrival
        landing = replace(instruction, name=name.replace(".noinc", ""))
        return [landing, replace(landing, name=landing.name.removeprefix("cp.async."), operands=["_", *operands])]
    if name.startswith(("atom", "red.")) and (vector := re.search(r"\.v(\d)", name)):  # atomic element by element
        size = 2 if re.search(r"f16(?!x2)", name) else 4
        scalars = ([_element(operand, i, size) for operand in operands] for i in range(int(vector[1])))
        return [replace(instruction, name=name.replace(vector[0], ""), operands=each) for each in scalars]
    return [instruction]


def _element(operand: str, i: int, size: int) -> str:
    if operand.startswith("["):
        base, _, offset = operand.strip("[]").partition("+")
        return f"[{base}+{int(offset or '0', 0) + i * size}]"
    return operand.strip("{}").split(",")[i] if operand.startswith("{") else operand


def _locate(text: str, files: dict[int, str], frames: dict[tuple[int, ...], Location]) -> Location:
    """Resolves `.loc FILE LINE COLUMN [inlined_at FILE LINE COLUMN]` to the innermost line outside any header."""
    here, *caller = _positions(text)
    location = Location(files.get(here[0], "<ptx>"), here[1])
    if caller and HEADER.search(location.file):
        location = frames.get(caller[0]) or Location(files.get(caller[0][0], "<ptx>"), caller[0][1])
    frames[here] = location
    return location


@lru_cache(maxsize=4096)
def _positions(text: str) -> list[tuple[int, ...]]:
    return [tuple(map(int, found)) for found in re.findall(r"\s(\d+)\s+(\d+)\s+(\d+)", text)]
