"""Turns PTX text into kernels, variables and instructions. Knows the syntax, and no instruction's meaning."""

import math
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import count
from typing import NamedTuple

from .faults import Location, UnsupportedInstruction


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


@dataclass
class Entry:
    name: str
    variables: list[Variable]  # the parameters in order, then every other variable the kernel mentions
    instructions: list[Instruction]
    cluster: int  # blocks


COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.S)
STATEMENT = re.compile(r"\s*([{}]|\.loc\b[^\n]*|[\w$]+\s*:(?!:)|[^;]*;)")
INSTRUCTION = re.compile(r"(?:@\s*(!?[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.S)
OPERAND = re.compile(r"(?:[^,{[(]+|\{[^}]*\}|\[[^\]]*\]|\([^)]*\))+")
DIRECTIVE = re.compile(r"\.(loc|branchtargets|reg|pragma|shared|local|param)\b")
DECLARATION = re.compile(r"\.(?:reg|param)\s*\.(?!align)(\w+)\s+(.*)", re.S)
VARIABLE = re.compile(
    r"\.(param|shared|local|const|global)\s+(?:\.align\s+(\d+)\s+)?\.([a-z]+)(\d+)\s+"
    r"(?:\.ptr\s*(?:\.\w+\s+)?\.align\s+\d+\s+)?([\w$]+)((?:\[\d*\])*)(?:\s*=\s*\{?([^;}]*))?"
)


def parse(ptx: str, entry: str) -> Entry:
    """Extracts the kernel called `entry` from a PTX module."""
    ptx = COMMENT.sub(lambda match: match[1] or "", ptx)
    header = re.search(rf"\.entry\s+{re.escape(entry)}\s*\(([^)]*)\)[^{{]*", ptx)
    if header is None:
        kernels = re.findall(r"\.entry\s+([\w$]+)", ptx)
        raise ValueError(f"entry: the PTX has no kernel {entry!r}; choose one of {kernels}")
    body = list(_statements(ptx, header.end()))
    files = {int(number): _path(text) for number, text in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx)}

    variables = [_variable(match) for match in VARIABLE.finditer(header[1])]
    code = " ".join(body)
    others = {match[5]: match for match in VARIABLE.finditer(ptx) if match[1] != "param"}
    variables += [_variable(match) for name, match in others.items() if re.search(rf"{re.escape(name)}\b", code)]
    cluster = re.search(r"\.reqnctapercluster\s+(\d+)([\s,\d]*)", header[0])
    if cluster and set(re.findall(r"\d+", cluster[2])) - {"1"}:
        raise UnsupportedInstruction("the simulator knows only clusters along x, not `.reqnctapercluster` y or z")
    return Entry(entry, variables, _instructions(body, files), int(cluster[1]) if cluster else 1)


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
    return os.fsdecode(text.encode().decode("unicode_escape").encode("latin-1"))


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


def _variable(match: re.Match[str]) -> Variable:
    space, align, _, bits, name, dimensions, values = match.groups()
    width = int(bits) // 8
    length = math.prod(int(n or 0) for n in re.findall(r"\[(\d*)\]", dimensions))
    initial = bytearray()
    for text in values.split(",") if values else []:
        value = literal(text.strip())
        if value is None:
            raise UnsupportedInstruction(f"the simulator cannot initialise {name} with `{text.strip()}`")
        if isinstance(value, float):
            initial += struct.pack("<f" if width == 4 else "<d", value)
        else:
            initial += (value % 256**width).to_bytes(width, "little")
    return Variable(space, name, width * length, int(align or width), bytes(initial))


def _instructions(body: list[str], files: dict[int, str]) -> list[Instruction]:
    instructions: list[Instruction] = []
    scopes, numbers = [Scope(0)], count(1)
    frames: dict[tuple[int, ...], Location] = {}
    where, label = Location("<ptx>", 0), ""
    for text in filter(None, body):
        scope = scopes[-1]
        if text == "{":
            scopes.append(Scope(next(numbers), scope))
        elif text == "}":
            scopes.pop()
        elif text.endswith(":"):
            label = text[:-1].strip()
            scope.labels[label] = len(instructions)
        elif not (directive := DIRECTIVE.match(text)):
            instructions.append(_instruction(text, where, scope))
        elif directive[1] == "loc":
            location = _locate(text, files, frames)
            where = location if location.line else where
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


def _instruction(text: str, where: Location, scope: Scope) -> Instruction:
    match = INSTRUCTION.match(text)
    if match is None:
        raise UnsupportedInstruction(f"{where}: the simulator cannot parse `{text}`")
    guard, name, rest = match.groups()
    operands = OPERAND.findall("".join(rest.split()))
    if name.partition(".")[0] == "call" and not {"vprintf", "__assertfail"} & set(operands):
        raise UnsupportedInstruction(
            f"{where}: the simulator does not know `call`; declare the function __forceinline__"
        )
    return _as_move(Instruction(guard, name, operands, where, scope))


def _as_move(instruction: Instruction) -> Instruction:
    """A call's arguments are treated as registers, so storing one is a move. printf's result is just 0."""
    if instruction.name.startswith("ld.param.") and instruction.operands[1].startswith("[retval"):
        instruction.name, instruction.operands[1] = instruction.name.replace("ld.param", "mov"), "0"
    if instruction.name.startswith("st.param."):
        target, value = instruction.operands
        instruction.name = instruction.name.replace("st.param", "mov")
        instruction.operands = [target.strip("[]").removesuffix("+0"), value]
    return instruction


def _locate(text: str, files: dict[int, str], frames: dict[tuple[int, ...], Location]) -> Location:
    """Resolves `.loc FILE LINE COLUMN [inlined_at FILE LINE COLUMN]` to the innermost line of a recipe."""
    here, *caller = _positions(text)
    location = Location(files.get(here[0], "<ptx>"), here[1])
    if caller and not location.file.endswith(".py"):
        location = frames.get(caller[0]) or Location(files.get(caller[0][0], "<ptx>"), caller[0][1])
    frames[here] = location
    return location


@lru_cache(maxsize=4096)
def _positions(text: str) -> list[tuple[int, ...]]:
    return [tuple(map(int, found)) for found in re.findall(r"\s(\d+)\s+(\d+)\s+(\d+)", text)]
