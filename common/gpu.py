"""Loads a compiled kernel as a cupy.RawKernel, and launches it on torch's current stream."""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .environment import load_cupy
from .signature import Argument
from .tensor_map import TensorMap

if TYPE_CHECKING:
    from .kernel import Dim3, Launch

EARLY_LAUNCH_ARCH = 90


def launch(plan: Launch, arguments: list[Argument], device_index: int) -> None:
    if device_index != torch.cuda.current_device():
        with torch.cuda.device(device_index):
            return launch(plan, arguments, device_index)
    kernel = _raw_kernel(plan.compile().cubin, plan.variant.name, plan.card.shared_limit, device_index)
    # Torch's stream orders the kernel with torch's own work, and lets a graph capture it.
    stream = torch._C._cuda_getCurrentRawStream(device_index)
    early = plan.early and plan.card.arch >= EARLY_LAUNCH_ARCH
    if early or plan.cooperative:
        config = _config(plan.grid, plan.block, plan.shared, stream, early, plan.cooperative)
        _launch_with(config, kernel, plan, arguments)
    else:
        values = tuple(map(_for_cupy, arguments))
        kernel(plan.grid, plan.block, values, shared_mem=plan.shared, stream=SimpleNamespace(ptr=stream))


@functools.cache
def _raw_kernel(cubin: Path, name: str, shared_limit: int, device_index: int) -> Any:
    """Loaded on one GPU, and allowed all of its shared memory (the default is 48 KB)."""
    kernel = load_cupy().RawModule(path=str(cubin)).get_function(name)
    kernel.max_dynamic_shared_size_bytes = shared_limit - kernel.shared_size_bytes
    return kernel


def _for_cupy(argument: Argument) -> object:
    if isinstance(argument, bytes):
        return _by_value(argument)
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else _by_value(_as_bytes(argument))


@functools.lru_cache(maxsize=4096)
def _by_value(raw: bytes) -> np.ndarray:
    return np.frombuffer(raw, f"V{len(raw)}")  # CuPy passes a one-element array by value


def _as_bytes(argument: Argument) -> bytes:
    if isinstance(argument, bytes):
        return argument
    if isinstance(argument, TensorMap):
        return argument.encode()
    return (0 if argument is None else argument.data_ptr()).to_bytes(8, sys.byteorder)


def _launch_with(config: Any, kernel: Any, plan: Launch, arguments: list[Argument]) -> None:
    """CuPy has no way to pass a launch attribute, so its function goes to the driver directly."""
    from cuda.bindings import driver

    addresses = (ctypes.c_char_p * len(arguments))(*map(_as_bytes, arguments))
    (status,) = driver.cuLaunchKernelEx(config, kernel.kernel.ptr, ctypes.addressof(addresses), 0)
    if status == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:  # a new thread, such as autograd's, has none yet
        torch.cuda.set_device(torch.cuda.current_device())
        (status,) = driver.cuLaunchKernelEx(config, kernel.kernel.ptr, ctypes.addressof(addresses), 0)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the driver refused to launch {plan.variant.name}: {status.name}")


@functools.lru_cache(maxsize=1024)
def _config(grid: Dim3, block: Dim3, shared: int, stream: int, early: bool, cooperative: bool) -> Any:
    from cuda.bindings import driver

    attributes = []
    if early:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    if cooperative:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attributes[-1].value.cooperative = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes, config.hStream = shared, driver.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
