"""Keeps the public functions from starting, unannounced, what the simulator would take hours to finish."""

import functools
import os
import warnings

import torch

LIMIT_VARIABLE = "KERNEL_COOKBOOK_SIMULATE_MINUTES"
DEFAULT_MINUTES = 10.0

# Rough speeds of the simulator on one core. They need only be right to a factor of a few.
MULTIPLY_ADDS_A_SECOND = 5e7
TENSOR_CORE_MULTIPLY_ADDS_A_SECOND = 5e8
ELEMENTS_A_SECOND = 5e6  # read, worked on and written


def admit(
    name: str,
    device: torch.device,
    *,
    elements: float = 0,
    multiply_adds: float = 0,
    tensor_cores: bool = False,
) -> None:
    """Raises ValueError if this much work on `device` means too long on the simulator."""
    if device.type != "cpu":
        return
    _warn_of_idle_gpu()
    rate = TENSOR_CORE_MULTIPLY_ADDS_A_SECOND if tensor_cores else MULTIPLY_ADDS_A_SECOND
    minutes = (elements / ELEMENTS_A_SECOND + multiply_adds / rate) / 60
    limit = _limit_in_minutes()
    if minutes > limit:
        raise ValueError(
            f"{name} runs on the simulator, since its tensors are on the CPU, and would take about"
            f" {minutes:,.0f} minutes there; the limit is {limit:g}. Use a GPU or a smaller input,"
            f" or set {LIMIT_VARIABLE}=inf"
        )


def _limit_in_minutes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_MINUTES)
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{LIMIT_VARIABLE} must be a number of minutes or inf, not {text!r}") from None


@functools.cache
def _warn_of_idle_gpu() -> None:
    if torch.cuda.is_available():
        warnings.warn("CPU tensors run on the simulator, slowly: use .cuda() to run on the GPU", stacklevel=5)
