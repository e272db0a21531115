"""The object that kc.quantize_weight returns. Recipe 13 draws its layout, which is internal."""

from typing import NamedTuple

import torch
from torch import Tensor

from .loader import load_recipe


class QuantizedWeight(NamedTuple):
    """A matrix [N, K] in 8 or 4 bits a weight, with a scale for each group of a row."""

    values: Tensor  # int32 [N, words]
    scales: Tensor  # fp32 [N, groups]
    bits: int
    group_size: int
    K: int
    dtype: torch.dtype  # of the matrix that it was made from

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.K

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weights as stored, [N, K], rounded to `dtype`: by default that of the original."""
        return load_recipe("13").dequantize(self, self.dtype if dtype is None else dtype)

    def to(self, device: str | int | torch.device) -> "QuantizedWeight":
        """The same weights on another device."""
        if not isinstance(device, str | int | torch.device):
            raise TypeError(f"to() takes a device, not {device!r}: quantized weights serve x of any dtype")
        return self._replace(values=self.values.to(device), scales=self.scales.to(device))

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight({list(self.shape)}, bits={self.bits}, group_size={self.group_size}, {self.device})"
        )
