"""Kernel Cookbook: the recipes' kernels as functions on torch tensors. Only these names are public."""

import importlib
from typing import TYPE_CHECKING

from .environment import require_packages, started_as_command

__version__ = "0.1.0"

# The command imports torch only when it needs it: `kernel-cookbook doctor` must work when torch does not.
if TYPE_CHECKING or not started_as_command():
    require_packages("torch", "numpy", "rich")

    from . import nn
    from .api import (
        decode_attention,
        flash_attention,
        from_pretrained,
        layer_norm,
        layer_norm_linear,
        linear,
        matmul,
        paged_attention,
        quantize_fp8,
        quantize_int8,
        quantize_weight,
        quantized_linear,
        register_with_transformers,
        rms_norm,
        rms_norm_linear,
        sample,
        scaled_linear,
        softmax,
    )

if TYPE_CHECKING:
    from .paged_kv_cache import PagedKVCache
else:

    def __getattr__(name: str) -> object:
        """PagedKVCache comes from its recipe, on first use. In the command, so does every name."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "nn":
            return importlib.import_module(".nn", __name__)
        return getattr(importlib.import_module(".api", __name__), name)


__all__ = [
    "PagedKVCache",
    "decode_attention",
    "flash_attention",
    "from_pretrained",
    "layer_norm",
    "layer_norm_linear",
    "linear",
    "matmul",
    "nn",
    "paged_attention",
    "quantize_fp8",
    "quantize_int8",
    "quantize_weight",
    "quantized_linear",
    "register_with_transformers",
    "rms_norm",
    "rms_norm_linear",
    "sample",
    "scaled_linear",
    "softmax",
]
