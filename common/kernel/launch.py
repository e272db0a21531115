"""Kernel: CUDA source that is compiled on first use, and launched on a GPU or the simulator."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from operator import index
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..inputs import check_tensors
from ..system.cards import Card, card_of, default_device, is_simulating
from ..system.compiler import Binary
from . import gpu, mistakes, simulated
from .signature import Argument, Table
from .tensor_map import TensorMap
from .variant import Define, Snippet, Variant, compiled_variant, deduced_types, device_code, simple_variant

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_THREADS, MAX_BLOCK_Z = 1024, 64

Dim = int | Sequence[int]
Dim3 = tuple[int, int, int]
Unpacked = Any  # to a type checker, a call with **defines might put one of them in any option


class Kernel(Snippet):
    """A `__global__` function, in a string or a .cu file. Of several, `name` chooses one. To launch it:

        KERNEL(grid, block, (x, y, n), shared=bytes_of_dynamic_shared_memory, T=x.dtype, TILE=64)

    The other keywords are template arguments or act as -D options, and each combination is compiled once.
    It runs where its tensors are, and a kernel without any runs on `device`. An empty grid launches nothing.
    `variables` maps __constant__ and __device__ variables to tensors, which are copied in before and out after.
    `early=True` lets it start before the kernel ahead of it ends: see wait_for_earlier_kernels in prelude.cuh.
    `cooperative=True` runs all its blocks at once, so that they may wait for each other, or fails to launch.
    """

    def __init__(
        self, text: str | os.PathLike[str], uses: Sequence[Snippet] = (), header: str = "", name: str | None = None
    ) -> None:
        super().__init__(text, uses, header)
        self._name = name
        del self._callers[0]  # this very function

    def __call__(
        self,
        grid: Dim,
        block: Dim,
        arguments: Sequence[object] = (),
        /,
        shared: int | Unpacked = None,
        early: bool | Unpacked = False,
        cooperative: bool | Unpacked = False,
        variables: Mapping[str, torch.Tensor] | Unpacked = None,
        device: torch.device | str | Unpacked = None,
        **defines: Define,
    ) -> None:
        if not isinstance(arguments, (tuple, list)):
            raise TypeError(
                "a kernel takes its arguments as one tuple, as in KERNEL(grid, block, (x, y, n)) or (x,)"
            )
        variant = (not variables and _simple_variant(self, **defines)) or self._ask_compiler(
            arguments, defines, variables or {}, device
        )
        converted = variant.signature.convert(arguments)
        devices = {x.device for x in converted if x is not None and type(x) is not bytes}  # type: ignore[union-attr]
        if len(devices) == 1 and device is None:
            device = devices.pop()
        else:
            device = _device_of(variant.name, arguments, device, variables)
        try:
            sizes = _dim3(grid), _dim3(block), index(shared) if shared else 0
        except TypeError:
            raise _not_whole(variant.name, grid=grid, block=block, shared=shared or 0) from None
        if 0 in sizes[0]:
            return
        card, copied = card_of(device), tuple(variables.items()) if variables else ()
        launch = Launch(variant, card, *sizes, early, cooperative, device, copied)
        if not self.in_recipe:  # a recipe's launcher has checked its tensors, and may pass a view for its address
            for x in mistakes.flattened(arguments):
                if isinstance(x, torch.Tensor):
                    check_tensors(**{f"each tensor of kernel {variant.name}": x})
            if device.type == "cuda":
                converted = [x.on_device() if isinstance(x, Table) else x for x in converted]
            mistakes.check_strides(variant, arguments, defines)
            mistakes.check_options(variant, card.arch, sizes[1], shared is not None, cooperative, *variables or ())
        _check_dimensions(variant, *sizes)
        if (instead := _instead.get()) is not None:
            instead(launch, converted)
        else:
            launch.run(converted)

    def _ask_compiler(
        self,
        arguments: Sequence[object],
        defines: dict[str, Define],
        variables: Mapping[str, torch.Tensor],
        device: torch.device | str | None,
    ) -> Variant:
        code = device_code(self, self._name)
        card = card_of(_device_of(code.name, arguments, device, variables))
        return _compiled_variant(self, tuple(variables), card.arch, **deduced_types(code, arguments) | defines)


class Launch(NamedTuple):
    variant: Variant
    card: Card
    grid: Dim3
    block: Dim3
    shared: int
    early: bool
    cooperative: bool
    device: torch.device
    variables: tuple[tuple[str, torch.Tensor], ...] = ()

    def run(self, arguments: list[Argument]) -> None:
        if self.variables:
            _run_with_variables(self, arguments)
        elif (gpu_index := self.device.index) is None:
            simulated.launch(self, arguments)
        else:
            gpu.launch(self, arguments, gpu_index)
            if "printf" in self.variant.code.mentioned:
                gpu.show_output(gpu_index)

    def compile(self) -> Binary:
        return _compile_to_fit(self.variant, self.card, self.shared)

    def entry(self) -> tuple[Path, str]:
        """The file of machine code, and the kernel's symbol in it."""
        binary = _compile_to_fit(self.variant, self.card, self.shared)
        return binary.cubin, self.variant.symbol_in(binary)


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


@functools.lru_cache(maxsize=None, typed=True)
def _simple_variant(kernel: Kernel, /, **defines: Define) -> Variant | None:
    return simple_variant(kernel, kernel._name, defines)


@functools.lru_cache(maxsize=None, typed=True)
def _compiled_variant(kernel: Kernel, variables: tuple[str, ...], arch: int, /, **defines: Define) -> Variant:
    return compiled_variant(kernel, kernel._name, defines, variables, arch)


def _device_of(
    name: str,
    arguments: Sequence[object],
    asked: torch.device | str | None,
    variables: Mapping[str, torch.Tensor] | None = None,
) -> torch.device:
    devices = {x.device for x in mistakes.flattened(arguments) if isinstance(x, (torch.Tensor, TensorMap))}
    if asked is not None:
        devices.add(torch.empty(0, device=asked).device)
    devices = devices or {x.device for x in (variables or {}).values() if isinstance(x, torch.Tensor)}
    if len(devices) > 1:
        raise ValueError(
            f"kernel {name} needs tensors on one device, not {' and '.join(sorted(map(str, devices)))}"
        )
    return devices.pop() if devices else torch.device("cpu") if is_simulating() else default_device()


def _dim3(size: Dim) -> Dim3:
    if type(size) is int:
        return size, 1, 1
    if not isinstance(size, (tuple, list)):
        return index(size), 1, 1  # type: ignore[arg-type]
    if not 0 < len(size) <= 3:
        raise TypeError
    x, y, z = (*size, 1, 1)[:3]
    return index(x), index(y), index(z)


@functools.lru_cache(maxsize=4096)
def _check_dimensions(variant: Variant, grid: Dim3, block: Dim3, shared: int) -> None:
    if not all(0 < size <= most for size, most in zip(grid, MAX_GRID)):
        raise ValueError(f"kernel {variant.name}: grid {grid} is outside CUDA's {MAX_GRID}")
    if min(block) < 1 or math.prod(block) > MAX_THREADS or block[2] > MAX_BLOCK_Z:
        raise ValueError(f"kernel {variant.name}: block {block} is not 1 to 1024 threads, with at most 64 along z")
    if shared < 0:
        raise ValueError(f"kernel {variant.name}: shared is {shared}, but must be a number of bytes")


def _not_whole(name: str, **sizes: Dim) -> TypeError:
    """Names the size that `_dim3` refused."""
    for label, size in sizes.items():
        try:
            _dim3(size)
        except TypeError:
            wanted = "an integer" if label == "shared" else "an integer, or up to three of them"
            advice = ". To round a division up, write (n + threads - 1) // threads" * (label == "grid")
            return TypeError(f"kernel {name}: {label} is {size!r}, but must be {wanted}{advice}")
    return TypeError(f"kernel {name}: shared must be an integer")


@functools.cache
def _compile_to_fit(variant: Variant, card: Card, dynamic_shared: int) -> Binary:
    binary = variant.compile(card.arch)
    needed = binary.static_shared_bytes + dynamic_shared
    if needed > card.shared_limit:
        raise ValueError(
            f"kernel {variant.name} needs {needed} bytes of shared memory per block,"
            f" and the {card.name} allows {card.shared_limit}"
        )
    return binary


def _run_with_variables(launch: Launch, arguments: list[Argument]) -> None:
    """Copies each tensor to the start of its variable, launches, and copies those back that can have changed."""
    binary, device, written = launch.compile(), launch.device, []
    for (name, tensor), symbol in zip(launch.variables, binary.symbols[1:]):
        space, size = simulated.space_and_size(binary.ptx, symbol)
        dtypes = launch.variant.variable_dtypes[name]
        if not isinstance(tensor, torch.Tensor) or (dtypes and tensor.dtype not in dtypes):
            raise TypeError(f"kernel {launch.variant.name}: {name} takes a tensor of {(*dtypes, 'any dtype')[0]}")
        if tensor.nbytes > size:
            raise ValueError(f"kernel {launch.variant.name}: {name} holds {size} bytes, not {tensor.nbytes}")
        if device.type == "cuda":
            memory = gpu.variable(binary.cubin, symbol, size, device.index)
        else:
            memory = simulated.variable(launch, symbol, size)
        own = memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        written += [(tensor, own)] * (space == "global")
    launch._replace(variables=()).run(arguments)
    for tensor, own in written:
        tensor.detach().copy_(own)
