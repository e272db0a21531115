"""Asks the compiler for the types of a kernel's parameters, through cuda/describe.cuh."""

import re
from collections.abc import Iterator, Sequence

import torch

from .signature import ADDRESSES, ByValue, Field, MapParameter, Parameter, Pointer, TableParameter

MOST_MEMBERS = 32
KINDS = "opaque bool signed unsigned char float bfloat e4m3 e5m2 pointer array struct".split()  # noqa: SIM905
# By kind and size: the struct module's code, and the dtypes that a pointer takes. torch has few operations on
# unsigned words, so those may live in signed tensors of the same width.
NUMBERS: dict[tuple[str, int], tuple[str, tuple[torch.dtype, ...]]] = {
    ("bool", 1): ("?", (torch.bool,)),
    ("char", 1): ("b", ()),  # like void*, char* is the way to point to any bytes
    ("signed", 1): ("b", (torch.int8,)),
    ("signed", 2): ("h", (torch.int16,)),
    ("signed", 4): ("i", (torch.int32,)),
    ("signed", 8): ("q", (torch.int64,)),
    ("unsigned", 1): ("B", (torch.uint8, torch.bool)),
    ("unsigned", 2): ("H", (torch.int16, torch.uint16)),
    ("unsigned", 4): ("I", (torch.int32, torch.uint32)),
    ("unsigned", 8): ("Q", (torch.int64, torch.uint64)),
    ("float", 2): ("e", (torch.float16,)),
    ("float", 4): ("f", (torch.float32,)),
    ("float", 8): ("d", (torch.float64,)),
    ("bfloat", 2): ("bfloat16", (torch.bfloat16,)),
    ("e4m3", 1): ("e4m3", (torch.float8_e4m3fn,)),
    ("e5m2", 1): ("e5m2", (torch.float8_e5m2,)),
}


def completed(header: str) -> str:
    """describe.cuh, with a function for each number of members: C++ cannot loop over a struct's."""
    overloads = []
    for count in range(1, MOST_MEMBERS + 1):
        names = [f"m{i}" for i in range(count)]
        overloads.append(
            f"template <class T> __device__ auto bound(T& x, List<{count}>) {{ auto& [{', '.join(names)}] = x;"
            f" return Members<{', '.join(f'decltype({name})' for name in names)}>(); }}"
            f" template <class T> __device__ List<{count}> count(T& x, Rank<{count}>,"
            f" decltype(void(T{{{', '.join(['{}'] * count)}}}), 0));"
        )
    return header.replace("MEMBER_OVERLOADS", " ".join(overloads)).replace("MOST_MEMBERS", str(MOST_MEMBERS))


def question(address: str, member_counts: Sequence[int | None], variables: Sequence[str]) -> str:
    """The expression whose mangled name describes the kernel's parameters, and the variables' elements.

    C++ cannot count the members of a struct with a constructor, so each parameter's count is given if it is known.
    """
    counts = ", ".join(str(-1 if count is None else count * (count <= MOST_MEMBERS)) for count in member_counts)
    types = [f"decltype({address})", f"cookbook_types::List<{counts}>", *(f"decltype(&{x})" for x in variables)]
    return f"&cookbook_types::description<cookbook_types::Parameters<{', '.join(types)}>::type>"


def read_answer(
    answer: str, names: Sequence[str], maps: Sequence[str]
) -> tuple[tuple[Parameter, ...], list[tuple[torch.dtype, ...]]]:
    """The parameters, and the dtypes that each variable takes.

    `names` are the parameters' names as far as they are known, and `maps` those that take a TensorMap.
    """
    numbers = map(int, re.findall(r"Li(\d+)E", answer))
    count = next(numbers)
    parameters: list[Parameter] = []
    for name in names if len(names) == count else [f"argument {i + 1}" for i in range(count)]:
        size, _, fields = _read_type(numbers)
        if name in maps:
            parameters.append(MapParameter(name))
        elif size == 8 and [field.code for field in fields] == ["P"] and not fields[0].is_member:
            entries = fields[0].entries
            parameters.append(
                Pointer(name, fields[0].dtypes) if entries is None else TableParameter(name, entries)
            )
        else:
            parameters.append(ByValue.of(name, size, fields))
    return tuple(parameters), [_read_type(numbers)[2][0].dtypes for _ in range(next(numbers))]


def _read_type(numbers: Iterator[int]) -> tuple[int, int, list[Field]]:
    """The size and the alignment of the next type, and the numbers and pointers in it."""
    kind, size, alignment = KINDS[next(numbers)], next(numbers), next(numbers)
    if kind == "pointer":
        pointee = _read_type(numbers)[2]
        if pointee[0].code == "P":
            return size, alignment, [Field(0, "P", ADDRESSES, entries=pointee[0].dtypes)]
        pairs = [
            dtype.to_complex() for dtype in pointee[0].dtypes if len(pointee) == 2 and pointee[0].code in "fd"
        ]
        return size, alignment, [Field(0, "P", (*pointee[0].dtypes, *pairs))]
    if kind not in ("array", "struct"):
        return size, alignment, [Field(0, *NUMBERS.get((kind, size), (f"{size}s", ())))]
    count = next(numbers)
    members = [_read_type(numbers)] * count if kind == "array" else [_read_type(numbers) for _ in range(count)]
    fields: list[Field] = []
    end = 0
    for member_size, member_alignment, inner in members:
        start = end + -end % member_alignment
        fields += [field._replace(offset=start + field.offset, is_member=True) for field in inner]
        end = start + member_size
    # Bit fields, or an alignas on a member, put members elsewhere than the usual rule says.
    is_usual = max(end + -end % alignment, 1) == size
    return size, alignment, fields if is_usual else [Field(0, f"{size}s", ())]
