"""What from_pretrained settles before it allocates: the precision, the device, and whether the model fits."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

import torch

from ..cards import card_of, default_device
from ..diagnosis import unusable_gpu
from ..workload import admit
from .progress import working

# The dtype of the KV cache, of prefill's activations and, unless they are integers, of the weights.
PRECISIONS = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.float16,
    "int4": torch.float16,
}
WEIGHT_BITS = {"int8": 8, "int4": 4}
DEFAULT_CONTEXT = 8192


def check_precision(precision: object) -> None:
    choices = ", ".join(map(repr, PRECISIONS))
    if not isinstance(precision, str):
        raise TypeError(f"precision must be one of the strings {choices}, not {precision!r}")
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {choices}, not {precision!r}")


def choose_device(device: str | torch.device | None) -> torch.device:
    """By default the current GPU if there is one, and otherwise the CPU, which means the simulator."""
    if device is None:
        return default_device()
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if reason := unusable_gpu(chosen.index or (torch.cuda.current_device() if torch.cuda.is_initialized() else 0)):
        raise ValueError(reason)
    if (chosen.index or 0) >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise ValueError(f"device is {device!r}, but torch finds {found} GPUs: 'cpu' runs on the simulator")
    card_of(chosen)  # refuses a card that is too old
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def choose_context(context: int | None, trained: int) -> int:
    """The cache is allocated whole, and a model's own limit can be far more than most prompts need."""
    if context is None:
        return min(trained, DEFAULT_CONTEXT)
    if isinstance(context, bool) or not isinstance(context, Integral):
        raise TypeError(f"context must be an integer, not {type(context).__name__}")
    if not 0 < context <= trained:
        raise ValueError(f"context must be from 1 to the model's {trained}, not {context}")
    return int(context)


def check_size(name: str, size: int, multiple: int, limit: int) -> None:
    """`name` is the size as config.json has it."""
    if size % multiple or size > limit:
        raise ValueError(f"{name} is {size}, and the kernels need a multiple of {multiple} up to {limit}")


@contextmanager
def making_room(parameters: int, cache_elements: int, precision: str, device: torch.device) -> Iterator[None]:
    """Surrounds the building of an engine. Refuses at once a model that cannot fit, or be quantised in time."""
    size = PRECISIONS[precision].itemsize
    quantised = parameters if precision in WEIGHT_BITS else 0
    needed = parameters * WEIGHT_BITS.get(precision, 8 * size) // 8 + cache_elements * size
    if needed > (room := _room_on(device)):
        raise ValueError(
            f"the model needs at least {needed / 1e9:,.1f} GB in {precision} and {device} has room for"
            f" {room / 1e9:,.1f} GB: choose a smaller precision or model"
        )
    admit("quantising the model", device, elements=quantised)
    # Tensors made in inference mode could not be updated outside it.
    with torch.inference_mode(False), working("the quantisation of the weights", device, quantised):
        yield


def _room_on(device: torch.device) -> float:
    """The bytes that a GPU has free, or all of the host's where it says how many."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")
