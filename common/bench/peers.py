"""Sets torch's own functions up to do the work of a ladder, as its peers."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..gemm import Gemm
from ..quantized_weight import QuantizedWeight
from .ladder import Peer, Unsupported


def eager_and_compiled(function: Callable[..., Any]) -> list[Peer]:
    """function(*inputs), written in torch: as it is, and through torch.compile."""

    @lru_cache(maxsize=1)
    def compiled_for(*layout: object) -> Callable[..., Any]:
        torch.compiler.reset()  # it compiles one function for eight layouts, and no more
        return torch.compile(function, dynamic=False, fullgraph=True)

    def compiled(*inputs: Any) -> Callable[[], Any]:
        layout = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in tree_leaves(inputs)]
        return partial(compiled_for(*layout), *inputs)

    eager = Peer("torch", lambda *inputs: partial(function, *inputs))
    return [eager, Peer("torch.compile", compiled, compiled=True)]


def cublas(g: Gemm) -> Callable[[], torch.Tensor]:
    torch.set_float32_matmul_precision("highest")  # no TF32
    return partial(torch.nn.functional.linear, g.a, g.b if g.transposed else g.b.T, g.bias)


def torch_int4(x: torch.Tensor, w: QuantizedWeight, bias: torch.Tensor | None) -> Callable[[], torch.Tensor]:
    """The same 4-bit values in torch's layout, which holds w = scale * (q - 8) + offset."""
    if w.bits != 4 or x.dtype != torch.bfloat16 or bias is not None:
        raise Unsupported("takes only INT4 weights and bf16 inputs, with no bias")
    pairs = [(w.values >> 4 * i & 15) << 4 | w.values >> 16 + 4 * i & 15 for i in range(4)]
    values = torch._convert_weight_to_int4pack(torch.stack(pairs, -1).flatten(1).to(torch.uint8), 8)
    offsets = (8 - (w.scales.view(torch.int32) & 15)) * w.scales
    table = torch.stack([w.scales.T, offsets.T], -1).to(x.dtype).contiguous()
    return partial(torch._weight_int4pack_mm, x, values, w.group_size, table)
