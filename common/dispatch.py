"""The one place that chooses between recipes: Hopper's where they can take a problem and pay, else the portable.

The portable recipe checks and arranges the arguments. The Hopper recipe takes the same tuple.
"""

from typing import Any

import torch
from torch import Tensor

from .eight_bit import checked_linear
from .hopper import is_hopper
from .loader import load_recipe


def flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    portable = load_recipe("01")
    a = portable.arrange(q, k, v, **options)
    if is_hopper(q.device) and load_recipe("11").pays(a):
        out = load_recipe("11").flash_3(a)
    else:
        out = portable.best_rung(a)(a)
    return out if a.lse is None else (out, a.lse)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return _gemm(load_recipe("04").checked_matmul(a, b))


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """With out_dtype=torch.float32, the sums of 16-bit inputs come back unrounded."""
    g = load_recipe("04").checked_linear(x, weight, bias, out_dtype)
    return _gemm(g).view(*x.shape[:-1], len(weight))


def norm_linear(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, **parameters: Tensor) -> Tensor:
    """`parameters` are gamma and, for LayerNorm, beta."""
    norms = load_recipe("07")
    n, g = norms.checked_layer(x, weight, bias, eps, **parameters)
    fused = norms.fusion_that_pays(n, g)
    if n.beta is None and _suits_hopper(g) and load_recipe("10").norm_pays(g):
        fused = norms.hopper_fused
    out = fused(n, g) if fused else _gemm(g._replace(a=norms.normalise(n)))
    return out.view(*x.shape[:-1], len(weight))


def scaled_linear(
    x_q: Tensor, x_scale: Tensor, w_q: Tensor, w_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    eight_bit = load_recipe("12")  # it has FP8 for every card
    a = checked_linear(x_q, x_scale, w_q, w_scale, bias, out_dtype)
    recipe = eight_bit if eight_bit.pays(a) else load_recipe("06")
    return recipe.best_rung(a)(a).view(*x_q.shape[:-1], len(w_q))


def _suits_hopper(g: Any) -> bool:
    """Recipe 10 replaces recipe 04's tensor-core rung, and not those for fp32 or for a few rows."""
    portable = load_recipe("04")
    return (
        is_hopper(g.a.device)
        and portable.best_rung(g) is portable.tensor_cores
        and not load_recipe("10").why_not(g)
    )


def _gemm(g: Any) -> Tensor:
    return load_recipe("10").fitted(g) if _suits_hopper(g) else load_recipe("04").best_rung(g)(g)
