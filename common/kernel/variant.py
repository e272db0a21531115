"""From source text to a Variant: one kernel with its defines and template arguments fixed, ready to compile."""

import functools
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ..system.compiler import Binary, CompileError, compile_cuda
from . import location, reflection
from .assembly import MATHS, assemble, helper_names, read_header
from .device_code import DeviceCode
from .outline import name_in, outline
from .signature import C_TYPES, POINTEES, Signature, simple_parameter

Define = int | float | str | torch.dtype
PACKAGE = Path(__file__).resolve().parents[1]
RECIPE_FOLDERS = (PACKAGE / "recipes", PACKAGE.parent / "recipes")  # when installed, and in a clone
BUILT_IN_FUNCTIONS = {*MATHS.split(), *"norm rsqrt saturate any all ballot clock memset memcpy sincos".split()}  # noqa: SIM905
ABSENT_LIBRARIES = {  # by the words that show a kernel to use them
    r"c10|PackedTensorAccessor\d*|Half|BFloat16": "A kernel cannot use torch's C++ types here."
    " Take plain pointers and sizes, with half or __nv_bfloat16 for 16 bits.",
    r"curand\w*": "cuRAND is not included. Draw the numbers with torch, and pass them in a tensor.",
    r"thrust|cutlass|cute": "Thrust and CUTLASS are not included.",
}


class Snippet:
    """CUDA source that knows where it was written: a string, or the path of a file.

    `uses` are the snippets that must precede it.
    """

    def __init__(self, text: str | os.PathLike[str], uses: Sequence["Snippet"] = (), header: str = "") -> None:
        self.uses = tuple(uses)
        self.header = header  # a further header that the text needs
        self._callers = location.callers(sys._getframe(1))
        self._path: Path | None = None
        if not isinstance(text, str) or re.fullmatch(r"[^\n;{]+\.\w+", text):
            self._path, self.text = Path(text), location.read_with_includes(Path(text), set())
        else:
            self.text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        # Web pages indent with no-break spaces, and notebooks open a cell with a line such as %%writefile.
        if not self.text.isascii() or "%%" in self.text[:80]:
            self.text = re.sub(r"\A(\s*)%%.*", r"\1", self.text).replace("\xa0", " ").replace("\u200b", "")

    def in_order(self) -> list["Snippet"]:
        return list(dict.fromkeys([*(earlier for used in self.uses for earlier in used.in_order()), self]))

    def located(self) -> str:
        """The text under a #line directive, so that compiler, sanitizer and profiler name its real line."""
        return f"{self._directive}{self.text}\n"

    @functools.cached_property
    def _directive(self) -> str:
        if self._path:
            return location.directive(str(self._path), 1)
        return location.line_directive(self.text, self._callers)

    @functools.cached_property
    def in_recipe(self) -> bool:
        return Path(self._callers[0][0]).resolve().parent in RECIPE_FOLDERS


@dataclass(frozen=True, eq=False)
class Variant:
    """A kernel with its defines fixed. `source` is complete: it also compiles as a .cu file."""

    source: str
    signature: Signature
    code: DeviceCode
    other_sources: tuple[str, ...] = ()  # see assemble
    # The expressions whose symbols are needed: the kernel (unless it is extern "C"), and then any variables.
    names: tuple[str, ...] = ()
    variable_dtypes: Mapping[str, tuple[torch.dtype, ...]] = field(default_factory=dict)
    defines: Mapping[str, str] = field(default_factory=dict)  # the launch's keywords, spelled in C

    @property
    def name(self) -> str:
        return self.signature.name

    def symbol_in(self, binary: Binary) -> str:
        return binary.symbols[0] if self.names else self.signature.name

    def compile(self, arch: int) -> Binary:
        errors = []
        for source in (self.source, *self.other_sources):
            try:
                return compile_cuda(source, arch, self.names) if self.names else compile_cuda(source, arch)
            except CompileError as error:
                errors.append(str(error))
        log = min(errors, key=lambda log: log.count("error"))
        own_part = log.partition("__nv_name_map")[0]  # the rest is about `names`, and mostly follows from it
        raise CompileError((own_part if "error" in own_part else log) + _advice(log, self.code)) from None


@functools.cache
def device_code(snippet: Snippet, name: str | None) -> DeviceCode:
    return DeviceCode([each.text for each in snippet.in_order()], name)


def simple_variant(snippet: Snippet, name: str | None, defines: Mapping[str, Define]) -> Variant | None:
    """The variant, if its parameters can be read without the compiler."""
    code = device_code(snippet, name)
    kernel = code.kernel
    if not kernel or len(code.definitions) > 1 or kernel.template is not None:
        return None
    if code.is_program and any(isinstance(value, str) for value in defines.values()):
        return None
    first, body = (
        kernel.tokens[0],
        next((token for token in kernel.tokens if token.text == "{"), kernel.tokens[-1]),
    )
    text = next(text for text in code.texts if kernel in outline(text).declarations)
    spelled = {key: _spell(value) for key, value in defines.items()}
    words = {spelled.get(word, word) for parameter in code.parameters for word in parameter}
    redefined = code.macros.keys() | (code.declared & (POINTEES.keys() | helper_names()))
    if "#" in text[first.start : body.start] or words & redefined:
        return None
    structs = "".join([read_header("prelude.cuh"), *(each.header for each in snippet.in_order()), *code.texts])
    parameters = [simple_parameter(words, spelled, structs) for words in code.parameters]
    if None in parameters:
        return None
    signature = Signature(code.name, tuple(filter(None, parameters)))
    source, *others = _sources(snippet, code, spelled, reflects=False)
    is_own_symbol = '"C"' in kernel.head and not kernel.namespace
    return Variant(
        source,
        signature,
        code,
        tuple(others),
        () if is_own_symbol else (_address(code, code.name),),
        defines=spelled,
    )


def compiled_variant(
    snippet: Snippet, name: str | None, defines: Mapping[str, Define], variables: Sequence[str], arch: int
) -> Variant:
    """The variant, with the parameters that the compiler reports. That same compilation gives its machine code."""
    code = device_code(snippet, name)
    spelled = {key: _spell(value) for key, value in defines.items()}
    if named := [value for value in defines.values() if isinstance(value, str)] + list(variables):
        code = DeviceCode(code.texts, name, named)
    arguments = _template_arguments(code, spelled)
    instance = f"{code.name}<{', '.join(arguments)}>" if code.template_parameters else code.name
    macros = {key: value for key, value in spelled.items() if key not in code.template_parameters}
    macros |= {"COOKBOOK_KERNEL": instance}  # so that the headers which its arguments need are included
    source, *others = _sources(snippet, code, macros, reflects=True)
    counts = [code.member_count([spelled.get(word, word) for word in words]) for words in code.parameters]
    names = (
        address := _address(code, instance),
        *(f"&{variable}" for variable in variables),
        reflection.question(address, counts, variables),
    )
    variant = Variant(source, Signature(code.name, ()), code, tuple(others), names, defines=spelled)
    declared = code.parameters
    labels = [name_in(words) for words in declared]
    maps = [name_in(words) for words in declared if {"TensorMap", "CUtensorMap"} & set(words) and "*" not in words]
    parameters, dtypes = reflection.read_answer(variant.compile(arch).symbols[-1], labels, maps)
    return replace(
        variant, signature=Signature(code.name, parameters), variable_dtypes=dict(zip(variables, dtypes))
    )


def deduced_types(code: DeviceCode, arguments: Sequence[object]) -> dict[str, Define]:
    """As in C++, a template's type T is that of the tensor which is passed for a `T*`, or in a `T**`."""
    types: dict[str, Define] = {}
    if code.template_parameters:
        for words, argument in zip(code.parameters, arguments):
            stem = words[words[0] in ("const", "volatile")]
            is_table = words.count("*") + words.count("[") > 1
            entries = argument if is_table and isinstance(argument, (tuple, list)) else [argument]
            for entry in entries:
                if stem in code.template_parameters and isinstance(entry, torch.Tensor):
                    types.setdefault(stem, entry.dtype)
    return types


def _address(code: DeviceCode, instance: str) -> str:
    """The kernel's address. One that shares its name with a function of CUDA's is told apart by its parameters."""
    if instance not in BUILT_IN_FUNCTIONS:
        return f"&{instance}"
    parameters = (" ".join(words).partition("=")[0].replace("__grid_constant__", "") for words in code.parameters)
    return f"static_cast<void (*)({', '.join(parameters)})>(&{instance})"


def _template_arguments(code: DeviceCode, spelled: Mapping[str, str]) -> list[str]:
    values: dict[str, str] = {}
    for name, words in code.template_parameters.items():
        if name in spelled:
            values[name] = f"bool({spelled[name]})" if "bool" in words else spelled[name]
        elif "=" not in words:
            example = "torch.float32" if words[0] in ("class", "typename") else "..."
            raise TypeError(
                f"kernel {code.name} is a template: pass its {name} as a keyword, as in {name}={example}"
            )
        elif spelled.keys() & code.template_parameters.keys() <= values.keys():
            break  # the compiler fills in the remaining defaults
        else:
            values[name] = " ".join(values.get(word, word) for word in words[words.index("=") + 1 :])
    return list(values.values())


def _sources(snippet: Snippet, code: DeviceCode, macros: Mapping[str, str], reflects: bool) -> list[str]:
    for name, value in code.fixed_macros().items():
        if macros.get(name, value) != value:
            raise ValueError(
                f"kernel {code.name}: the launch sets {name} to {macros[name]}, and the source defines it as"
                f" {value}. Put that #define between `#ifndef {name}` and `#endif`"
            )
    snippets = snippet.in_order()
    texts = code.pruned() if code.is_program else code.texts
    body = "".join(f"{each._directive}{text}\n" for each, text in zip(snippets, texts))
    return assemble(code, "".join(each.header for each in snippets), macros, body, reflects)


def _spell(value: Define) -> str:
    if isinstance(value, torch.dtype):
        if value not in C_TYPES:
            raise TypeError(f'{value} has no C type here: pass the name of one as a string, such as "float2"')
        return C_TYPES[value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
    if isinstance(value, str):
        return value
    if not hasattr(value, "__int__"):
        raise TypeError(f"a keyword of a launch is a number, a string or a dtype, not {type(value).__name__}")
    return f"{float(value)!r}f" if isinstance(value, float) else str(int(value))


def _advice(log: str, code: DeviceCode) -> str:
    """What to do about the names that the compiler does not know."""
    lines = []
    host_functions = {name for found in code.host_functions for name in found.names}
    types = {word for words in code.parameters for word in words[:-1] if "[" not in words}
    for name in dict.fromkeys(re.findall(r'identifier "(\w+)" is undefined', log)):
        if name in host_functions:
            lines.append(f"{name} is a host function. Declare it __device__ to call it from a kernel.")
        elif "<<<" in log and any(name in found.names for found in code.kernels):
            lines.append(
                f"{name} is a kernel, and one kernel cannot launch another here. Launch each from Python."
            )
        elif any(name in found.names for found in code.declarations if found not in code.kept):
            lines.append(f"{name} is in the host's memory. Make it a parameter, constexpr or __constant__.")
        elif name.isupper() or name in types:
            example = "x.dtype" if name in types or name == "T" else "..."
            lines.append(
                f"{name} is not defined. Define it in the source, or pass it to the launch: {name}={example}"
            )
    for pattern, advice in ABSENT_LIBRARIES.items():
        lines += [advice] * any(
            re.fullmatch(pattern, word) and word in log for word in code.mentioned - code.declared
        )
    if "missing closing quote" in log:
        lines.append('Python turns \\n into a line break. Write the source as a raw string: r"""...""".')
    if "__nv_name_map" in log:
        lines += [f"Several kernels are called {code.name}. Give each its own name."] * (len(code.definitions) > 1)
    absent = [name for text in code.texts for name in re.findall(r'#\s*include\s*"([^"]+)"', text)]
    if absent and "is undefined" in log:
        lines.append(f"To use {absent[0]}, pass Kernel the path of a .cu file beside it, or paste in its text.")
    return "".join(f"\n{line}" for line in lines)
