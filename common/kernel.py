"""Kernel: CUDA source embedded in a recipe, compiled on first use, launched on a GPU or the simulator."""

import functools
import linecache
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from . import gpu
from .cards import Card, card_of
from .compiler import Binary, compile_cuda
from .signature import C_TYPES, Argument, Signature, read_signature
from .tensor_map import TensorMap

HEADERS = ("prelude.cuh", "reduce.cuh", "async_copy.cuh", "tensor_core.cuh")
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_THREADS = 1024

Define = int | float | torch.dtype
Dim = int | tuple[int, ...]
Dim3 = tuple[int, int, int]


class Snippet:
    """CUDA source that knows where it stands in its .py file. `uses` are the snippets that must precede it."""

    def __init__(self, text: str, uses: Sequence["Snippet"] = (), header: str = "") -> None:
        caller = sys._getframe(1)
        self.text, self.uses = text, tuple(uses)
        self.header = header  # a further header that the text needs
        self._file, self._near_line = caller.f_code.co_filename, caller.f_lineno

    def in_order(self) -> list["Snippet"]:
        return list(dict.fromkeys([*(earlier for used in self.uses for earlier in used.in_order()), self]))

    def located(self) -> str:
        """The text under a #line directive, so that compiler, sanitizer and profiler name the .py line."""
        rest = "".join(linecache.getlines(self._file)[self._near_line - 1 :])
        line = self._near_line + rest.count("\n", 0, max(rest.find(self.text), 0))
        return f'#line {line} "{Path(self._file).absolute().as_posix()}"\n{self.text}\n'


class Kernel(Snippet):
    """One `extern "C" __global__` function. Calling it launches it:

        KERNEL(grid, block, (x, y, n), shared=bytes_of_dynamic_shared_memory, T=x.dtype, TILE=64)

    The other keywords act as -D options, and each combination is compiled once. An empty grid launches nothing.
    `early=True` lets it start before the kernel ahead of it ends: see wait_for_earlier_kernels in prelude.cuh.
    `cooperative=True` runs all its blocks at once, so that they may wait for each other, or fails to launch.
    """

    def __call__(
        self,
        grid: Dim,
        block: Dim,
        arguments: Sequence[object],
        /,
        shared: int = 0,
        early: bool = False,
        cooperative: bool = False,
        **defines: Define,
    ) -> None:
        variant = _variant(self, **defines)
        converted = variant.signature.convert(arguments)
        devices = {x.device for x in converted if x is not None and not isinstance(x, bytes)}
        if len(devices) != 1:
            raise ValueError(f"kernel {variant.name} needs tensors on one device, not {len(devices)}")
        device = devices.pop()
        launch = Launch(variant, card_of(device), _dim3(grid), _dim3(block), shared, early, cooperative)
        if 0 in launch.grid:
            return
        launch.check_dimensions()
        if (instead := _instead.get()) is not None:
            instead(launch, converted)
        elif device.type == "cuda":
            gpu.launch(launch, converted, device.index)
        else:
            _launch_on_simulator(launch, converted)


@dataclass(frozen=True, eq=False)
class Variant:
    """A kernel with its defines fixed. `source` is complete: it also compiles as a .cu file."""

    source: str
    signature: Signature

    @property
    def name(self) -> str:
        return self.signature.name


class Launch(NamedTuple):
    variant: Variant
    card: Card
    grid: Dim3
    block: Dim3
    shared: int
    early: bool
    cooperative: bool

    def check_dimensions(self) -> None:
        x, y, z = self.grid
        if not (0 < x <= MAX_GRID[0] and 0 < y <= MAX_GRID[1] and 0 < z <= MAX_GRID[2]):
            raise ValueError(f"kernel {self.variant.name}: grid {self.grid} is outside CUDA's {MAX_GRID}")
        if not 0 < math.prod(self.block) <= MAX_THREADS:
            raise ValueError(f"kernel {self.variant.name}: block {self.block} is not 1 to 1024 threads")

    def compile(self) -> Binary:
        return _compile_to_fit(self.variant, self.card, self.shared)


Interceptor = Callable[[Launch, list[Argument]], None]
_instead: ContextVar[Interceptor | None] = ContextVar("instead", default=None)


@contextmanager
def intercepting(instead: Interceptor) -> Iterator[None]:
    """Inside, each launch is checked, and then handed to `instead` rather than compiled and run."""
    token = _instead.set(instead)
    try:
        yield
    finally:
        _instead.reset(token)


@contextmanager
def planning() -> Iterator[list[Launch]]:
    """Inside, launches are checked and listed but neither compiled nor run."""
    launches: list[Launch] = []
    with intercepting(lambda launch, _: launches.append(launch)):
        yield launches


def is_planning() -> bool:
    return _instead.get() is not None


def precompile(calls: Iterable[Callable[[], object]]) -> None:
    """Compiles on all cores what `calls` would launch. A call that fails here fails again when it is made."""
    with planning() as launches:
        for call in calls:
            with suppress(Exception):
                call()
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        wait([pool.submit(launch.compile) for launch in {launch.variant: launch for launch in launches}.values()])
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C waits only for those that have begun


@functools.cache
def read_header(name: str) -> str:
    """Headers are pasted rather than included, so that the cache's key covers them."""
    path = Path(__file__).resolve().parent / "cuda" / name
    return f'#line 1 "{path.as_posix()}"\n{path.read_text("utf-8")}\n'


@functools.lru_cache(maxsize=None, typed=True)
def _variant(kernel: Kernel, /, **defines: Define) -> Variant:
    # The defines follow the headers, so a short name such as T or D cannot disturb those.
    spelled = {name: _spell(value) for name, value in defines.items()}
    snippets = kernel.in_order()
    source = "".join([*map(read_header, HEADERS), *(snippet.header for snippet in snippets)])
    source += "".join(f"#define {name} {value}\n" for name, value in spelled.items())
    source += "".join(snippet.located() for snippet in snippets)
    return Variant(source, read_signature(source, spelled))


def _spell(value: Define) -> str:
    if isinstance(value, torch.dtype):
        return C_TYPES[value]
    return f"{value!r}f" if isinstance(value, float) else str(int(value))


def _dim3(size: Dim) -> Dim3:
    if not isinstance(size, tuple):
        return size, 1, 1
    x, y, z, *_ = *size, 1, 1
    return x, y, z


@functools.cache
def _compile_to_fit(variant: Variant, card: Card, dynamic_shared: int) -> Binary:
    binary = compile_cuda(variant.source, card.arch)
    needed = binary.static_shared_bytes + dynamic_shared
    if needed > card.shared_limit:
        raise ValueError(
            f"kernel {variant.name} needs {needed} bytes of shared memory a block,"
            f" and the {card.name} allows {card.shared_limit}"
        )
    return binary


def _launch_on_simulator(launch: Launch, arguments: list[Argument]) -> None:
    from . import simulator

    values: list[simulator.Buffer | simulator.TensorMap | bytes] = []
    for parameter, argument in zip(launch.variant.signature.parameters, arguments):
        if isinstance(argument, torch.Tensor):
            values.append(simulator.Buffer(parameter.name, _bytes_spanned(argument)))
        elif isinstance(argument, TensorMap):
            memory = simulator.Buffer(parameter.name, _bytes_spanned(argument.tensor))
            values.append(simulator.TensorMap(memory, *argument.layout))
        else:
            values.append(bytes(8) if argument is None else argument)
    simulator.launch(launch.compile().ptx, launch.variant.name, launch.grid, launch.block, values, launch.shared)


def _bytes_spanned(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's own memory, from its first element to its last."""
    if tensor.numel() == 0:
        return np.empty(0, np.uint8)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.detach().as_strided((span,), (1,)).view(torch.uint8).numpy()
