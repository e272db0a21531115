"""The kinds of KV cache. Each gives every token of a forward pass its slot, and attends.

The storage outlives a pass. A `Cache` is the storage together with what one pass needs to know about its tokens.
Only layers with attention have rows in it, and `layer` is their `Config.index_in_kind`. A token has two parts
there, its key and its value, except in latent attention, where it has one row that all heads share.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .. import book
from ..inputs.attention import MAX_D, Mask
from ..memory import empty
from ..ops import dispatch
from .placement import FP8
from .recurrent import States
from .weights import Delta, Weights

PAGE_SIZE = 16  # tokens


class LatentCache(NamedTuple):
    """One layer of latent attention in either of the caches below. A flat cache is a pool of one long page."""

    pages: Tensor  # [pages, page size, d]
    table: Tensor
    lengths: Tensor
    offsets: Tensor | None = None

    @property
    def width(self) -> int:
        return self.pages.shape[2]

    def attend(self, q: Tensor, value_size: int, scale: float) -> Tensor:
        """Causal attention, from q [n, Hq, d] to a contiguous [n, Hq, value_size]."""
        attend = partial(book.latent_attention.latent_attention, value_size=value_size, scale=scale)
        if self.offsets is not None:
            return attend(q, *self)
        by_sequence = q.unflatten(0, (len(self.lengths), -1)).transpose(1, 2)
        return attend(by_sequence, *self, token_major=True).transpose(1, 2).flatten(0, 1)


class Cache(Protocol):
    @property
    def slots(self) -> Tensor:
        """int64 [n], on the device: where each token's key and value go. -1 is nowhere, for padding."""

    def rows(self, layer: int) -> tuple[Tensor, Tensor]:
        """The layer's keys and values, each as a view [slots, Hkv, d]."""

    def attend(self, layer: int, q: Tensor, scale: float, **options: Any) -> Tensor:
        """Causal attention, from q [n, Hq, d] to a contiguous [n, Hq, d]. The tokens' own keys are stored.

        `options` holds the layer's window, softcap and sinks and, for an FP8 cache, its k_scale and v_scale.
        """

    def latents(self, layer: int) -> LatentCache:
        """What a layer of latent attention uses in place of `rows` and `attend`."""

    def mix(self, layer: int, x: Tensor, delta: Delta, positions: Tensor) -> Tensor:
        """What a recurrent layer does in place of attention, from its projected tokens to [n, Hv dv]."""


class FlatCache(NamedTuple):
    """One sequence, in which a token's slot is its position. A pass takes consecutive tokens from anywhere."""

    storage: Tensor  # [layers, parts, Hkv, context, d]; in memory it lies token by token, as a pool of pages does
    slots: Tensor
    # The length of the sequence with these tokens. It may be a tensor [1] on the device, so that one CUDA graph
    # serves every position. If the cache `needs_pages`, it must be.
    length: int | Tensor
    states: States | None = None  # with one seat
    zero: Tensor | None = None  # int64 [1], on the device: the table of a pool of one long page

    @staticmethod
    def needs_pages(storage: Tensor) -> bool:
        """Only the kernels for pages take FP8, latents, and heads wider than MAX_D."""
        return storage.dtype == FP8 or storage.shape[1] == 1 or storage.shape[-1] > MAX_D

    @staticmethod
    def allocate(weights: Weights) -> Tensor:
        config, (parts, heads, d) = weights.config, weights.config.cached_shape
        shape = config.attention_layers, parts, config.context, heads, d
        return empty(shape, weights.precision.cache, weights.device).transpose(2, 3)

    def rows(self, layer: int) -> tuple[Tensor, Tensor]:
        keys, values = self.storage[layer].transpose(1, 2)
        return keys, values

    def attend(self, layer: int, q: Tensor, scale: float, **options: Any) -> Tensor:
        keys, values = self.storage[layer, :, None]
        if not isinstance(self.length, Tensor):
            inputs = q.transpose(0, 1)[None], keys[:, :, : self.length], values[:, :, : self.length]
            out = dispatch.flash_attention(*inputs, causal=True, scale=scale, token_major=True, **options)
            return out[0].transpose(0, 1)
        if len(q) == 1 and not self.needs_pages(self.storage):
            return book.kv_cache.decode_attention(q, keys, values, self.length, scale=scale, **options)
        assert self.zero is not None
        paging = keys.transpose(1, 2), values.transpose(1, 2), self.zero[None], self.length
        return _over_pages(q[None], paging, None, scale, **options)

    def latents(self, layer: int) -> LatentCache:
        assert self.zero is not None and isinstance(self.length, Tensor)
        return LatentCache(self.storage[layer, 0, 0][None], self.zero[None], self.length)

    def mix(self, layer: int, x: Tensor, delta: Delta, positions: Tensor) -> Tensor:
        assert self.states is not None
        return self.states.mix(layer, x, delta, positions, None, None)


class PagedCache(NamedTuple):
    """Many sequences in one pool of pages. A pass takes the last tokens of each, one sequence after another.

    Recipe 15's engine knows of the storage only what `sizes` and `allocate` say. A length of 0 is padding.
    """

    storage: Tensor  # [layers, parts, pages, page size, Hkv, d]
    slots: Tensor
    table: Tensor  # int32 [B, width]: each sequence's pages
    lengths: Tensor  # int32 [B]: with the tokens of this pass
    offsets: Tensor | None  # int32 [B + 1]: where each sequence's tokens begin. None if each has one.
    seats: Tensor  # int32 [B]: a number that a sequence keeps while it runs, for any state outside the pages
    states: States | None = None

    @staticmethod
    def sizes(weights: Weights) -> tuple[int, int]:
        """The bytes for each token, and those for each seat."""
        config, precision = weights.config, weights.precision
        per_seat = config.state_bytes(precision.activations.itemsize)
        return config.cached_per_token * precision.cache.itemsize, per_seat

    @staticmethod
    def allocate(weights: Weights, pages: int, page_size: int) -> Tensor:
        config, (parts, heads, d) = weights.config, weights.config.cached_shape
        shape = config.attention_layers, parts, pages, page_size, heads, d
        return empty(shape, weights.precision.cache, weights.device)

    def rows(self, layer: int) -> tuple[Tensor, Tensor]:
        keys, values = self.storage[layer].flatten(1, 2)
        return keys, values

    def attend(self, layer: int, q: Tensor, scale: float, **options: Any) -> Tensor:
        keys, values = self.storage[layer]
        queries = q[:, None] if self.offsets is None else q[None]
        return _over_pages(queries, (keys, values, self.table, self.lengths), self.offsets, scale, **options)

    def latents(self, layer: int) -> LatentCache:
        return LatentCache(self.storage[layer, 0, :, :, 0], self.table, self.lengths, self.offsets)

    def mix(self, layer: int, x: Tensor, delta: Delta, positions: Tensor) -> Tensor:
        assert self.states is not None
        return self.states.mix(layer, x, delta, positions, self.offsets, self.seats)


class Pages(NamedTuple):
    """A cache as the fused steps read it, with their own kernels. A step takes one token from each sequence."""

    storage: Tensor  # [layers, 2, slots, Hkv, d]
    table: Tensor  # int32 [B, width]: each sequence's pages, of PAGE_SIZE slots each
    slots: Tensor  # int64 [B]: of the step's tokens. A negative one is nowhere, for padding.
    lengths: Tensor  # int32 [B]: with those tokens


def _over_pages(
    q: Tensor,
    paging: tuple[Tensor, Tensor, Tensor, Tensor],
    offsets: Tensor | None,
    scale: float,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    **mask: Any,
) -> Tensor:
    """From q [sequences, tokens of each, Hq, d], or with offsets [1, all tokens, Hq, d], to [all tokens, Hq, d].

    `paging` is the keys, the values, the table and the lengths.
    """
    if q.shape[-1] <= MAX_D:
        options = {"scale": scale, "k_scale": k_scale, "v_scale": v_scale, **mask}
        if offsets is not None:
            return dispatch.mixed_attention(q[0], *paging, offsets, **options)
        out = dispatch.paged_attention(q.transpose(1, 2), *paging, token_major=True, **options)
    else:  # beyond the public functions, but not beyond the plain rungs
        recipe, fp8 = book.paged_attention, book.fp8_cache
        a = recipe.Paged(q.transpose(1, 2), *paging, scale, Mask(causal=True, **mask), offsets, token_major=True)
        out = fp8.plain(fp8.Scaled(a, k_scale, v_scale)) if a.k_pages.dtype == FP8 else recipe.paged_plain(a)
    return out.transpose(1, 2).flatten(0, 1)
