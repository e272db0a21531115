"""Reads a kernel's C signature and checks Python arguments against it. RawKernel itself checks nothing."""

import functools
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import torch

from .tensor_map import Layout, TensorMap

C_TYPES = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.float8_e4m3fn: "e4m3",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "int",
    torch.int64: "i64",
}
# torch has few operations on unsigned words, so those live in signed tensors of the same width.
POINTEES = {name: dtype for dtype, name in C_TYPES.items()} | {"u32": torch.int32, "u64": torch.int64}
SCALAR_CODES = {"bool": "?", "int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f"}
QUALIFIERS = ("const", "volatile", "__restrict__", "__grid_constant__")
PYTHON_TYPES = {"?": (bool,), "f": (float, Real)}  # every other code takes an integer


@dataclass(frozen=True)
class Pointer:
    """Takes a tensor, or None for a null pointer. A `void*` has no dtype and takes any."""

    name: str
    dtype: torch.dtype | None

    def convert(self, value: object) -> torch.Tensor | None:
        if value is None:
            return None
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{self.name} is a pointer: pass a tensor or None, not {type(value).__name__}")
        if self.dtype is not None and value.dtype != self.dtype:
            raise TypeError(f"{self.name} points to {self.dtype}, but the tensor holds {value.dtype}")
        return value


@dataclass(frozen=True)
class ByValue:
    """Takes a number or, for a struct of numbers, a tuple of its members (a member struct nests)."""

    name: str
    codes: str  # one code of the struct module for each number
    layout: struct.Struct

    def convert(self, value: object) -> bytes:
        numbers = _flatten(value) if isinstance(value, tuple) else [value]
        _check_types(self.name, self.codes, *map(type, numbers))
        try:
            return self.layout.pack(*numbers)
        except (struct.error, OverflowError):
            raise ValueError(f"{self.name} = {value} is too large for its C type") from None


@dataclass(frozen=True)
class MapParameter:
    """Takes a TensorMap, or None for one that the kernel will not use."""

    name: str

    def convert(self, value: object) -> TensorMap | bytes:
        if value is None:
            return bytes(TensorMap.BYTES)
        if not isinstance(value, TensorMap):
            raise TypeError(f"{self.name} takes a TensorMap, not {type(value).__name__}")
        return value


class Place(NamedTuple):
    """Stands for a pointer in a launch that will be repeated on other tensors; with a layout, for a TensorMap."""

    slot: int  # which tensor
    offset: int  # in bytes
    layout: Layout | None = None


Parameter = Pointer | ByValue | MapParameter
Argument = torch.Tensor | TensorMap | bytes | None


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]

    def convert(self, arguments: Sequence[object]) -> list[Argument]:
        if len(arguments) != len(self.parameters):
            names = ", ".join(parameter.name for parameter in self.parameters)
            raise TypeError(f"{self.name}({names}) was passed {len(arguments)} arguments")
        try:
            return [parameter.convert(value) for parameter, value in zip(self.parameters, arguments)]
        except (TypeError, ValueError) as error:
            raise type(error)(f"kernel {self.name}: {error}") from None


def read_signature(source: str, defines: Mapping[str, str]) -> Signature:
    """The signature of the one `__global__` function in `source`."""
    source = re.sub(r"//[^\n]*", "", source)
    source = re.sub(r"__(?:launch_bounds|cluster_dims)__\s*\((?:[^()]|\([^()]*\))*\)", "", source)
    found = re.findall(r'extern "C" __global__\s+void\s+(\w+)\s*\(([^)]*)\)', source)
    if len(found) != 1:
        raise ValueError(f'a Kernel holds one `extern "C" __global__ void` function, not {len(found)}')
    name, declarations = found[0]
    parameters: list[Parameter] = []
    for declaration in filter(str.strip, declarations.split(",")):
        words = re.findall(r"\w+", declaration)
        *type_words, label = (word for word in words if word not in QUALIFIERS)
        c_type = " ".join(defines.get(word, word) for word in type_words)
        if c_type == "TensorMap":
            parameters.append(MapParameter(label))
        elif "*" not in declaration:
            layout = _layout(c_type, source)
            parameters.append(ByValue(label, re.sub(r"0.", "", layout), struct.Struct(layout)))
        elif c_type == "void" or c_type in POINTEES:
            parameters.append(Pointer(label, POINTEES.get(c_type)))
        else:
            raise TypeError(f"kernel {name}: {label} must point to void or {', '.join(POINTEES)}")
    return Signature(name, tuple(parameters))


def _layout(c_type: str, source: str) -> str:
    """The struct module's format for a C type. "0q" pads to a multiple of 8, as C does around a struct."""
    if c_type in SCALAR_CODES:
        return SCALAR_CODES[c_type]
    body = re.search(rf"struct {c_type} \{{([\w\s,;]*)\}};", source)
    if body is None:
        raise TypeError(f"cannot pass a {c_type} by value: use {', '.join(SCALAR_CODES)} or a struct of them")
    members = [member.split(maxsplit=1) for member in body[1].split(";") if member.strip()]
    layout = "".join(_layout(kind, source) * (names.count(",") + 1) for kind, names in members)
    widest = max(layout.replace("0", ""), key=struct.calcsize)
    return f"0{widest}{layout}0{widest}"


@functools.cache
def _check_types(name: str, codes: str, *types: type) -> None:
    if len(types) != len(codes):
        raise TypeError(f"{name} holds {len(codes)} numbers, but {len(types)} were passed")
    for code, kind in zip(codes, types):
        expected = PYTHON_TYPES.get(code, (int, Integral))
        if not issubclass(kind, expected):
            raise TypeError(f"{name} takes {expected[0].__name__}, not {kind.__name__}")


def _flatten(members: tuple[object, ...]) -> list[object]:
    numbers: list[object] = []
    for member in members:
        if isinstance(member, tuple):
            numbers += _flatten(member)
        else:
            numbers.append(member)
    return numbers
