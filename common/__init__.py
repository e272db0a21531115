"""Kernel Cookbook: the recipes' kernels as functions on torch tensors. Only these names are public."""

from .environment import require_packages

require_packages("torch", "numpy", "rich")

from . import nn  # noqa: E402
from .api import (  # noqa: E402
    __getattr__,  # noqa: F401 (it gives PagedKVCache, which is defined in its recipe)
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
