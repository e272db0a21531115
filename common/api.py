"""The public functions. Each loads, on first use, the recipe that does its work and checks its arguments."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from . import ops
from .custom_op import is_traced, needs_gradient
from .loader import load_recipe
from .quantized_weight import QuantizedWeight

if TYPE_CHECKING:
    from .models import Model


@overload
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    kv_start: Tensor | None = ...,
    kv_end: Tensor | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    kv_start: Tensor | None = ...,
    kv_end: Tensor | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    kv_start: Tensor | None = None,
    kv_end: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * q k^T) v, for q [B, Hq, Nq, d] and k, v [B, Hkv, Nk, d]. scale defaults to d ** -0.5.

    kv_start and kv_end, integer [B], give each sequence's valid keys, and are clamped to 0..Nk. `causal` aligns
    the last query with the last valid key. A query that sees no key gives zeros, and -inf in the fp32
    [B, Hq, Nq] log-sum-exp that `return_lse` adds. Both results can be differentiated, once.
    """
    if isinstance(causal, Tensor) and causal.dim():
        raise TypeError("causal must be True or False, not a mask: for padding, pass kv_start and kv_end")
    if not (return_lse or needs_gradient(q, k, v) or is_traced(q)):  # the op would also write the log-sum-exp
        return ops.attend(q, k, v, causal, scale, kv_start, kv_end)
    out, lse = ops.flash_attention(q, k, v, bool(causal), scale, kv_start, kv_end)
    return (out, lse) if return_lse else out


def decode_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, *, scale: float | None = None
) -> Tensor:
    """One query a sequence, q [B, Hq, d], over the first lengths[b] rows of caches [B, Hkv, capacity, d]."""
    return ops.decode_attention(q, k_cache, v_cache, lengths, scale)


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
) -> Tensor:
    """As decode_attention, over pages [pages, page_size, Hkv, d] listed in block_table [B, max_pages].

    q is [B, Hq, d], or [B, Hq, Nq, d] for each sequence's last Nq tokens, under a causal mask.
    """
    return ops.paged_attention(q, k_pages, v_pages, block_table, lengths, scale)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a [M, K] @ b [K, N]. fp32 means true fp32, never TF32."""
    return ops.matmul(a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., K] @ weight [N, K]^T + bias [N], as torch.nn.functional.linear."""
    return ops.linear(x, weight, bias)


def softmax(x: Tensor) -> Tensor:
    """Softmax over the last dimension. A row of only -inf gives NaN, as in torch."""
    return ops.softmax(x)


def quantize_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """int8 values and fp32 scales of shape x.shape[:-1], symmetric and per row: x is about values * scales."""
    return ops.quantize_int8(x)


def quantize_fp8(x: Tensor, *, scale: float | None = None) -> tuple[Tensor, Tensor]:
    """As quantize_int8, to float8_e4m3fn. With one `scale` for all rows, values beyond 448 of it saturate."""
    return ops.quantize_fp8(x, scale)


def scaled_linear(
    x_q: Tensor,
    x_scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.float16,
) -> Tensor:
    """(x_q [..., K] @ w_q [N, K]^T) * x_scale [...] * w_scale [N] + bias [N], both INT8 or both FP8."""
    return ops.scaled_linear(x_q, x_scale, w_q, w_scale, bias, out_dtype)


def quantize_weight(weight: Tensor, *, bits: int, group_size: int | None = 128) -> QuantizedWeight:
    """Rounds weight [N, K] to 8 or 4 bits, with a scale for each `group_size` neighbours in a row (None: the row).

    The last group may be short. A group that holds a NaN or an infinity comes back as NaN. The result has
    .dequantize() and .to(device). Products are fast if group_size is a multiple of 32. It is a constant: no
    gradient leads back to `weight`.
    """
    return ops.quantize_weight(weight, bits, group_size)


def quantized_linear(x: Tensor, packed: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """linear(x, packed.dequantize(x.dtype), bias). For a few rows of x, the weights are unpacked in registers."""
    if not isinstance(packed, QuantizedWeight):
        raise TypeError(f"packed must come from quantize_weight, not be a {type(packed).__name__}")
    return ops.quantized_linear(x, *packed, bias)


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, *, eps: float = 1e-5) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * gamma + beta, over the last dimension."""
    return ops.layer_norm(x, gamma, beta, eps)


def rms_norm(x: Tensor, gamma: Tensor, *, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * gamma, over the last dimension."""
    return ops.rms_norm(x, gamma, eps)


def layer_norm_linear(
    x: Tensor, gamma: Tensor, beta: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """linear(layer_norm(x, gamma, beta), weight, bias), fused where that pays."""
    return ops.layer_norm_linear(x, gamma, beta, weight, bias, eps)


def rms_norm_linear(
    x: Tensor, gamma: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-6
) -> Tensor:
    """linear(rms_norm(x, gamma), weight, bias), fused where that pays."""
    return ops.rms_norm_linear(x, gamma, weight, bias, eps)


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Draws an int64 id for each row of logits [B, V]: top-k first, then top-p. Temperature 0 is greedy.

    Of equal logits the lower id comes first. -inf and NaN are never drawn; a row with nothing else gives id 0.
    `offset` numbers the draws of one seed. With seed=None every call, and every replay of a CUDA graph, draws
    afresh. The settings, `seed` and `offset` may be [B] tensors: those are read on the device, where a setting
    out of range acts as the nearest in range. A row with a seed of its own draws what it would in a batch of one.
    """
    if is_traced(logits):
        return ops.traced_draw(logits, temperature, top_k, top_p, seed, offset, out)
    return ops.draw(logits, out, temperature, top_k, top_p, seed, offset)


def from_pretrained(
    name: str | os.PathLike[str],
    precision: str = "fp16",
    *,
    device: str | torch.device | None = None,
    context: int | None = None,
) -> Model:
    """Loads GPT-2, Llama or Qwen2 from a hub name or a folder; on the GPU if there is one.

    precision is "fp32", "fp16", "bf16", "int8" or "int4". `context` is how many tokens the cache of a Llama or
    Qwen2 holds: by default the model's own limit, but at most 8192.
    """
    from .models import families, loading
    from .models.checkpoint import Checkpoint

    loading.check_precision(precision)  # before anything is downloaded
    device = loading.choose_device(device)
    family = families.family_of(Checkpoint(name))
    if context is not None and family is families.GPT2:
        raise ValueError("context cannot be chosen for GPT-2, whose cache is small: leave it out")
    options = {} if context is None else {"context": context}
    model = load_recipe(family.recipe).from_pretrained(name, precision, device=device, **options)
    model.batch_with(lambda engine: load_recipe("15").Server(engine.model))
    return model


def register_with_transformers() -> None:
    """Lets a transformers 5 model that supports SDPA take attn_implementation="kernel_cookbook".

    It serves causal and full attention, and left padding. Any other mask raises a ValueError.
    """
    from . import hf_attention

    hf_attention.register()


def __getattr__(name: str) -> Any:
    if name == "PagedKVCache":
        return load_recipe("03").PagedKVCache
    raise AttributeError(f"module 'kernel_cookbook' has no attribute {name!r}")
