"""Hands a launch on CPU tensors to the simulator."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from .. import simulator
from ..simulator import flow, parse
from .signature import Argument, Struct, Table
from .tensor_map import TensorMap

if TYPE_CHECKING:
    from .launch import Launch


def launch(plan: Launch, arguments: list[Argument]) -> None:
    values: list[simulator.Buffer | simulator.TensorMap | simulator.Struct | bytes] = []
    for parameter, argument in zip(plan.variant.signature.parameters, arguments):
        if isinstance(argument, torch.Tensor):
            values.append(_buffer(parameter.name, argument))
        elif isinstance(argument, TensorMap):
            values.append(simulator.TensorMap(_buffer(parameter.name, argument.tensor), *argument.layout))
        elif isinstance(argument, Table):
            buffers = {at: _buffer(f"{parameter.name}[{at // 8}]", tensor) for at, tensor in argument.pointers}
            values.append(simulator.Buffer(parameter.name, np.zeros(len(argument.data), np.uint8), buffers))
        elif isinstance(argument, Struct):
            buffers = {at: _buffer(f"{parameter.name}'s pointer", tensor) for at, tensor in argument.pointers}
            values.append(simulator.Struct(argument.data, buffers))
        else:
            values.append(bytes(8) if argument is None else argument)
    simulator.launch(plan.compile().ptx, plan.entry()[1], plan.grid, plan.block, values, plan.shared)


def space_and_size(ptx: str, symbol: str) -> tuple[str, int]:
    """Whether a variable is "global" or "const", and its bytes."""
    found = parse.variable_called(ptx, symbol)
    return found.space, found.size


def variable(plan: Launch, symbol: str, size: int) -> torch.Tensor:
    """The bytes of a __device__ or __constant__ variable."""
    regions = flow.load(plan.compile().ptx, plan.entry()[1]).layout.regions.values()
    unused = np.zeros(size, np.uint8)
    return torch.from_numpy(next((region.data for region in regions if region.name == symbol), unused))


def _buffer(name: str, tensor: torch.Tensor) -> simulator.Buffer:
    """The tensor's own memory, from its first element to its last."""
    if tensor.numel() == 0:
        return simulator.Buffer(name, np.empty(0, np.uint8))
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return simulator.Buffer(name, tensor.detach().as_strided((span,), (1,)).view(torch.uint8).numpy())
