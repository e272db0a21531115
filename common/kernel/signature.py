"""Checks Python arguments against a kernel's C parameters. RawKernel itself checks nothing."""

import functools
import re
import struct
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import torch

from .tensor_map import Layout, TensorMap

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.float8_e4m3fn: "e4m3",
    torch.bool: "bool",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "short",
    torch.uint16: "u16",
    torch.int32: "int",
    torch.uint32: "u32",
    torch.int64: "i64",
    torch.uint64: "u64",
}
# torch has few operations on unsigned words, so those may live in signed tensors of the same width.
POINTEES: dict[str, tuple[torch.dtype, ...]] = {name: (dtype,) for dtype, name in C_TYPES.items()} | {
    "void": (),
    "u8": (torch.uint8, torch.bool),
    "u16": (torch.int16, torch.uint16),
    "u32": (torch.int32, torch.uint32),
    "u64": (torch.int64, torch.uint64),
}
ADDRESSES = POINTEES["u64"]  # the dtypes that a pointer to pointers takes
SCALAR_CODES = {"bool": "?", "int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}
QUALIFIERS = ("const", "volatile", "__restrict__", "__restrict", "__grid_constant__")
# The formats that the struct module lacks.
NARROW_FLOATS = {"bfloat16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "?": (bool, np.bool_),
    "P": (torch.Tensor, type(None)),
    **dict.fromkeys("bBhHiIqQ", (int, Integral)),
    **dict.fromkeys(["e", "f", "d", *NARROW_FLOATS], (float, Real)),
}


@dataclass(frozen=True)
class Pointer:
    """Takes a tensor, or None for a null pointer. With no `dtypes`, as for a `void*`, it takes any tensor."""

    name: str
    dtypes: tuple[torch.dtype, ...]

    def convert(self, value: object) -> torch.Tensor | None:
        if value is None:
            return None
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{self.name} is a pointer: pass a tensor or None, not {type(value).__name__}")
        if value.dtype not in self.dtypes and self.dtypes:
            raise TypeError(f"{self.name} points to {self.dtypes[0]}, but the tensor holds {value.dtype}")
        return value


class Field(NamedTuple):
    """A number or a pointer in a parameter."""

    offset: int
    code: str  # the struct module's, or a key of NARROW_FLOATS. "P" is a pointer, and "12s" 12 opaque bytes.
    dtypes: tuple[torch.dtype, ...]
    is_member: bool = False
    entries: tuple[torch.dtype, ...] | None = None  # of a pointer to pointers: the dtypes that those take


class Struct(NamedTuple):
    """An argument that holds pointers. Their places in `data` are zero until the launch."""

    data: bytes
    pointers: tuple[tuple[int, torch.Tensor], ...]  # each with its offset

    @property
    def device(self) -> torch.device:
        return self.pointers[0][1].device

    def encode(self) -> bytes:
        data = bytearray(self.data)
        for offset, tensor in self.pointers:
            data[offset : offset + 8] = tensor.data_ptr().to_bytes(8, sys.byteorder)
        return bytes(data)


class Table(Struct):
    """An array of pointers, of which the kernel gets the address."""

    def on_device(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.encode()), dtype=torch.int64).to(self.device)


@dataclass(frozen=True)
class TableParameter:
    """A pointer to pointers. Takes a list of tensors, a tensor of addresses, or None."""

    name: str
    dtypes: tuple[torch.dtype, ...]

    def convert(self, value: object) -> Table | torch.Tensor | None:
        if not isinstance(value, (tuple, list)):
            if isinstance(value, torch.Tensor) and value.dtype not in ADDRESSES:
                raise TypeError(
                    f"{self.name} points to pointers: pass a list of tensors, not one of {value.dtype}"
                )
            return Pointer(self.name, ADDRESSES).convert(value)
        entries = (Pointer(f"{self.name}[{i}]", self.dtypes).convert(entry) for i, entry in enumerate(value))
        pointers = tuple((8 * i, tensor) for i, tensor in enumerate(entries) if tensor is not None)
        if len({tensor.device for _, tensor in pointers}) != 1:
            raise ValueError(f"{self.name} needs at least one tensor, and all on one device")
        return Table(bytes(8 * len(value)), pointers)


@dataclass(frozen=True)
class ByValue:
    """Takes a number or, for a struct or a vector, a tuple of its members (a member struct or array nests)."""

    name: str
    codes: tuple[str, ...]  # one for each number
    layout: struct.Struct
    special: tuple[tuple[int, Field], ...] = ()  # the fields that `layout` cannot pack unaided, by index

    @classmethod
    def of(cls, name: str, size: int, fields: Sequence[Field]) -> "ByValue":
        layout = "<"
        for offset, code, *_ in fields:
            packed = f"{NARROW_FLOATS[code].itemsize}s" if code in NARROW_FLOATS else code.replace("P", "Q")
            layout += f"{offset - struct.calcsize(layout)}x{packed}"
        special = tuple((i, field) for i, field in enumerate(fields) if field.code == "P" or len(field.code) > 1)
        padding = f"{size - struct.calcsize(layout)}x"
        return cls(name, tuple(field.code for field in fields), struct.Struct(layout + padding), special)

    def convert(self, value: object) -> bytes | Struct:
        if isinstance(value, (tuple, list)):
            numbers = _flatten(value)
            _check_types(self.name, self.codes, *map(type, numbers))
        else:
            numbers = [value]
            _check_types(self.name, self.codes, type(value))  # type: ignore[arg-type]
        try:
            return self._pack_special(numbers) if self.special else self.layout.pack(*numbers)
        except (struct.error, OverflowError):
            raise ValueError(f"{self.name} = {value} is too large for its C type, or has the wrong sign") from None

    def _pack_special(self, members: list[object]) -> bytes | Struct:
        pointers = []
        for i, (offset, code, dtypes, *_) in self.special:
            member = members[i]
            if code == "P":
                if (tensor := Pointer(f"{self.name}[{i}]", dtypes).convert(member)) is not None:
                    pointers.append((offset, tensor))
                members[i] = 0
            elif code in NARROW_FLOATS:
                members[i] = bytes(torch.tensor([member]).to(NARROW_FLOATS[code]).view(torch.uint8).tolist())
            elif isinstance(member, bytes) and len(member) != struct.calcsize(code):
                raise ValueError(f"{self.name} takes {struct.calcsize(code)} bytes, not {len(member)}")
        if len({tensor.device for _, tensor in pointers}) > 1:
            raise ValueError(f"{self.name} needs tensors on one device")
        data = self.layout.pack(*members)
        return Struct(data, tuple(pointers)) if pointers else data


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


Parameter = Pointer | TableParameter | ByValue | MapParameter
Argument = torch.Tensor | TensorMap | Struct | bytes | None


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


def simple_parameter(words: Sequence[str], defines: Mapping[str, str], source: str) -> Parameter | None:
    """The parameter that these words declare, if its type is one of the few that the recipes use.

    Such a kernel's launches can be checked and listed without compiling it. For all other types, and to be sure of
    anything unusual, the compiler is asked: see reflection.py.
    """
    *type_words, name = (word for word in words if word not in QUALIFIERS)
    match [defines.get(word, word) for word in type_words]:
        case ["TensorMap"]:
            return MapParameter(name)
        case [c_type, "*"] if c_type in POINTEES and name.isidentifier():
            return Pointer(name, POINTEES[c_type])
        case [c_type] if name.isidentifier() and (layout := _layout(c_type, source)):
            return ByValue(name, tuple(re.sub(r"0.", "", layout)), struct.Struct(layout))
    return None


def _layout(c_type: str, source: str) -> str | None:
    """The struct module's format for a C type. "0q" pads to a multiple of 8, as C does around a struct."""
    if c_type in SCALAR_CODES:
        return SCALAR_CODES[c_type]
    bodies = re.findall(rf"struct {re.escape(c_type)} \{{([^}}]*)\}}(;?)", source)
    if len(bodies) != 1 or not bodies[0][1] or "#pragma pack" in source:
        return None
    layout = ""
    for member in filter(str.strip, re.sub(r"//[^\n]*", "", bodies[0][0]).split(";")):
        declared = re.fullmatch(r"\s*(\w+)\s+\w+((?:\s*,\s*\w+)*)\s*", member)
        if not declared or not (inner := _layout(declared[1], source)):
            return None
        layout += inner * (declared[2].count(",") + 1)
    widest = max(layout.replace("0", ""), key=struct.calcsize, default="")
    return f"0{widest}{layout}0{widest}" if layout else None


@functools.cache
def _check_types(name: str, codes: tuple[str, ...], *types: type) -> None:
    if len(codes) == 1 and codes[0] not in PYTHON_TYPES and types != (bytes,):
        raise TypeError(f"{name} is a union or a class with a layout of its own: pass its {codes[0][:-1]} bytes")
    if len(types) != len(codes):
        raise TypeError(f"{name} holds {len(codes)} numbers, but {len(types)} were passed")
    for code, kind in zip(codes, types):
        expected = PYTHON_TYPES.get(code, (bytes,))
        if not issubclass(kind, expected):
            raise TypeError(f"{name} takes {expected[0].__name__}, not {kind.__name__}")


def _flatten(members: Sequence[object]) -> list[object]:
    numbers: list[object] = []
    for member in members:
        if isinstance(member, (tuple, list)):
            numbers += _flatten(member)
        else:
            numbers.append(member)
    return numbers
