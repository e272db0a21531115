"""torch's scaled_dot_product_attention as a peer, held to one backend at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .ladder import Peer

BACKENDS = {
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
}


def sdpa_peers(prepare: Callable[..., Callable[[], Any]]) -> list[Peer]:
    """A peer for each backend. prepare(backend, *inputs) returns the call to time."""
    return [Peer(name, partial(prepare, backend)) for name, backend in BACKENDS.items()]


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def sdpa_of_one_query(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    """For q [B, Hq, d] or [B, Hq, 1, d]. The efficient backend has no grouped heads, so it gets each group as the
    queries of one head. That reads K and V once, as the others do."""
    (B, Hq), d = q.shape[:2], q.shape[-1]
    heads = k.shape[1] if backend == SDPBackend.EFFICIENT_ATTENTION else Hq
    queries = q.view(B, heads, Hq // heads, d)
    return lambda: sdpa(backend, queries, k, v).reshape(q.shape)
