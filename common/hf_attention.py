"""kc.flash_attention as an attention implementation of transformers.

Models make the same masks for it as for SDPA. Each mask is compared, entry by entry, with what the kernel would do
for a range of keys, so none is ever approximated.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from .api import flash_attention
from .nn import autocast

NAME = "kernel_cookbook"
# Options that some models pass, each of which would change the scores or the weights.
UNSUPPORTED = ("softcap", "s_aux", "sinks", "position_bias", "head_mask", "indices", "block_indices")
ADVICE = 'use attn_implementation="sdpa" or "eager"'


class Keys(NamedTuple):
    """A mask, as the kernel takes it."""

    causal: bool
    start: Tensor | None
    end: Tensor | None


def register() -> None:
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)


def make_mask(*arguments: Any, config: Any = None, **options: Any) -> Any:
    if config is not None and not _calls_attention(type(config.get_text_config()).__module__):
        raise ValueError(
            f"{config.model_type} models compute attention in their own way, which {NAME} cannot replace: use"
            ' attn_implementation="eager"'
        )
    mask = sdpa_mask(*arguments, config=config, **options)
    if mask is not None and not torch.compiler.is_compiling():
        mask.kernel_cookbook_keys = []  # it lives for one forward pass: the first layer reads it for all
    return mask


@torch.compiler.assume_constant_result
def _calls_attention(config_module: str) -> bool:
    """Whether a family's layers would call `attention` as they call SDPA.

    transformers lets any model take our name. One with attention of its own, like BLOOM, then gets masks that it
    misreads, and gives wrong results. Only the families that come with transformers can be recognised.
    """
    source = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    if source is None or not config_module.startswith("transformers.models."):
        return True
    classes = [value for value in vars(source).values() if isinstance(value, type)]
    return "ALL_ATTENTION_FUNCTIONS" in vars(source) and any(getattr(c, "_supports_sdpa", False) for c in classes)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if dropout:
        raise ValueError(f"{NAME} has no attention dropout: call model.eval(), or set it to 0 in the config")
    for name in UNSUPPORTED:
        if options.get(name) is not None:
            raise ValueError(f"{NAME} attention cannot apply this model's {name}: {ADVICE}")
    if options.get("output_attentions"):
        raise ValueError(f'{NAME} never stores the attention weights: use attn_implementation="eager"')

    Nq = query.shape[2]
    if attention_mask is not None:
        keys = _keys_of(attention_mask, len(query), Nq, key.shape[2])
    elif Nq > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        if key.shape[2] < Nq:
            raise ValueError(f"{NAME} attention cannot line up {Nq} causal queries with fewer keys: {ADVICE}")
        keys = Keys(True, None, None)
        key, value = key[:, :, :Nq], value[:, :, :Nq]  # any further rows are the unused part of a static cache
    else:
        keys = Keys(False, None, None)
    q, k, v = autocast(query, key, value)
    out = flash_attention(q, k, v, causal=keys.causal, scale=scaling, kv_start=keys.start, kv_end=keys.end)
    return out.transpose(1, 2).contiguous(), None


@torch.compiler.disable  # the host waits for the comparison
def _keys_of(mask: Tensor, B: int, Nq: int, Nk: int) -> Keys:
    known = getattr(mask, "kernel_cookbook_keys", [])
    if not known:
        known.append(_read(mask, B, Nq, Nk))
    return known[0]


def _read(mask: Tensor, B: int, Nq: int, Nk: int) -> Keys:
    """Guesses each sequence's range of keys from its last query, and then checks the guess on all the others."""
    if mask.dim() != 4 or len(mask) not in (1, B) or mask.shape[2] not in (1, Nq) or mask.shape[3] != Nk:
        raise ValueError(f"the attention mask must have shape [{B}, 1, {Nq}, {Nk}], not {list(mask.shape)}")
    if mask.is_floating_point():
        if mask.requires_grad or not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            raise ValueError(f"{NAME} attention cannot add this mask's biases to the scores: {ADVICE}")
        mask = mask == 0
    mask = mask.bool().expand(B, -1, Nq, Nk)
    last_row = mask[:, 0, -1].int()
    start = last_row.argmax(-1)
    end = start + last_row.sum(-1)
    columns = torch.arange(Nk, device=mask.device)
    behind = torch.arange(Nq - 1, -1, -1, device=mask.device)[:, None]  # how far each query is from the last
    for causal in (True, False):
        seen = (columns >= start.view(B, 1, 1, 1)) & (columns < end.view(B, 1, 1, 1) - causal * behind)
        if (seen == mask).all():
            return Keys(causal, start, end)
    raise ValueError(
        f"{NAME} attention cannot express this mask: it takes one unbroken range of keys a sequence, causal or"
        f" not. Pad on the left; for sliding windows or packed sequences {ADVICE}"
    )
