"""Allocates the outputs and workspaces of kernels; under the checker, poisoned and between guard bytes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch

GUARD_BYTES = 512
GUARD = 0xA5
POISON = 0xFF  # NaN in every float format, -1 in every integer


class Guards:
    """The buffers handed out inside `guarded()`."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        buffer = torch.full((size + 2 * GUARD_BYTES,), GUARD, dtype=torch.uint8, device=device)
        self._buffers.append(buffer)
        return buffer[GUARD_BYTES:-GUARD_BYTES].fill_(POISON).view(dtype).view(tuple(shape))

    def intact(self) -> bool:
        """One comparison for each device: a model has thousands of buffers, and each answer is a wait."""
        edges: dict[torch.device, list[torch.Tensor]] = {}
        for buffer in self._buffers:
            edges.setdefault(buffer.device, []).extend((buffer[:GUARD_BYTES], buffer[-GUARD_BYTES:]))
        return all(bool((torch.cat(on_device) == GUARD).all()) for on_device in edges.values())


_guards: ContextVar[Guards | None] = ContextVar("guards", default=None)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """torch.empty for everything that a kernel writes."""
    guards = _guards.get()
    if guards is None:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    return guards.allocate(shape, dtype, device)


def is_guarded() -> bool:
    return _guards.get() is not None


@contextmanager
def guarded() -> Iterator[Guards]:
    guards = Guards()
    token = _guards.set(guards)
    try:
        yield guards
    finally:
        _guards.reset(token)
