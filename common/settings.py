"""Checks a setting that may be a number, or a tensor that holds a value for each row of `logits`."""

from numbers import Integral

from torch import Tensor

from .inputs import check_indices, check_number, check_tensors


def real_setting(name: str, value: float | Tensor, logits: Tensor, most: float) -> float | Tensor:
    """A float from 0 to `most`, or a contiguous fp32 [B]."""
    if isinstance(value, Tensor):
        check_tensors(logits=logits, **{name: value})
        if not value.is_floating_point():
            raise TypeError(f"{name} is {value.dtype}: convert it to float32")
        return for_each_row(name, value.float(), len(logits))
    if not 0 <= check_number(name, value) <= most:
        raise ValueError(f"{name} must be from 0 to {most:g}, not {value}")
    return float(value)


def integer_setting(name: str, value: int | Tensor, logits: Tensor, least: int) -> int | Tensor:
    """An int as 64 unsigned bits, a tensor of one value, or a contiguous [B]."""
    if isinstance(value, Tensor):
        check_tensors(logits=logits, **{name: value})
        check_indices(**{name: value})
        return value if value.numel() == 1 else for_each_row(name, value, len(logits))
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int or an integer tensor, not {type(value).__name__}")
    if not least <= int(value) < 2**64:
        raise ValueError(f"{name} must be from {least} to 2**64 - 1, not {value}")
    return int(value) % 2**64


def for_each_row(name: str, value: Tensor, B: int) -> Tensor:
    if value.shape not in ((), (1,), (B,)):
        raise ValueError(f"{name} must hold one value, or have shape [B] = [{B}], not {list(value.shape)}")
    return value.expand(B).contiguous()
