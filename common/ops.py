"""The op behind each public tensor function: its schema, its shape rule, and the recipe that does its work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import dispatch
from .cards import card_of
from .custom_op import custom_op
from .inputs import check_tensors
from .loader import load_recipe
from .quantized_weight import QuantizedWeight
from .replay import replayed
from .workload import admit

Pair = tuple[Tensor, Tensor]
MASK = "bool causal, float? scale, Tensor? kv_start, Tensor? kv_end"


def _like_first(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _projected(x: Tensor, weight: Tensor, *_: object, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], *weight.shape[:1]), dtype=dtype)


def _with_row_values(dtype: torch.dtype | None) -> Callable[..., Pair]:
    """The shape rule for a result like the first argument, but of `dtype`, and an fp32 number for each row."""
    return lambda x, *_: (x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape[:-1], dtype=torch.float32))


# Attention


def _attend(q: Tensor, k: Tensor, v: Tensor, *mask: Any, return_lse: bool = False) -> Any:
    if _off_gpu(q):
        _admit("flash_attention", 2 * _size(k, -2), tensor_cores=_size(q, -1) <= 128, q=q, k=k, v=v)
    causal, scale, start, end = mask
    return dispatch.flash_attention(
        q, k, v, causal=causal, scale=scale, kv_start=start, kv_end=end, return_lse=return_lse
    )


attend = replayed(_attend)


@custom_op(
    f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {MASK})"
    " -> (Tensor, Tensor, Tensor)",
    lambda q, k, v, *_: (_like_first(q), _like_first(k), _like_first(v)),
)
def flash_attention_backward(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, causal, scale, kv_start, kv_end = arguments
    backward = load_recipe("17").backward
    return tuple(backward(*tensors, causal=causal, scale=scale, kv_start=kv_start, kv_end=kv_end))


def _remember_attention(ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
    q, k, v, ctx.causal, ctx.scale, kv_start, kv_end = inputs
    ctx.save_for_backward(q, k, v, *output, kv_start, kv_end)
    ctx.set_materialize_grads(False)  # most callers never use lse


def _attention_gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, kv_start, kv_end = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    gradients = flash_attention_backward(q, k, v, out, lse, d_out, d_lse, ctx.causal, ctx.scale, kv_start, kv_end)
    return *gradients, None, None, None, None


@custom_op(
    f"(Tensor q, Tensor k, Tensor v, {MASK}) -> (Tensor, Tensor)",
    _with_row_values(None),
    gradient=(_remember_attention, _attention_gradients),
)
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, start: Tensor | None, end: Tensor | None
) -> Pair:
    return _attend(q, k, v, causal, scale, start, end, return_lse=True)


@custom_op("(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, float? scale) -> Tensor", _like_first)
def decode_attention(q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, scale: float | None) -> Tensor:
    if _off_gpu(q):
        rows = 2 * _longest(lengths, _size(k_cache, -2))
        _admit("decode_attention", rows, also_reads=rows * _size(q, 0) * _size(k_cache, 1) * _size(q, -1), q=q)
    return load_recipe("02").decode_attention(q, k_cache, v_cache, lengths, scale=scale)


@custom_op(
    "(Tensor q, Tensor k_pages, Tensor v_pages, Tensor block_table, Tensor lengths, float? scale) -> Tensor",
    _like_first,
)
def paged_attention(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, block_table: Tensor, lengths: Tensor, scale: float | None
) -> Tensor:
    if _off_gpu(q):
        rows = 2 * _longest(lengths, _size(block_table, -1) * _size(k_pages, 1))
        _admit("paged_attention", rows, also_reads=rows * _size(q, 0) * _size(k_pages, 2) * _size(q, -1), q=q)
    return load_recipe("03").paged_attention(q, k_pages, v_pages, block_table, lengths, scale=scale)


# Products


@custom_op("(Tensor a, Tensor b) -> Tensor", lambda a, b: a.new_empty((*a.shape[:1], *b.shape[1:])))
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if _off_gpu(a):
        _admit("matmul", _size(b, -1), a=a, b=b)
    return dispatch.matmul(a, b)


@custom_op("(Tensor x, Tensor weight, Tensor? bias) -> Tensor", _projected)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _off_gpu(x):
        _admit("linear", _size(weight, 0), x=x, weight=weight)
    return dispatch.linear(x, weight, bias)


@custom_op(
    "(Tensor x_q, Tensor x_scale, Tensor w_q, Tensor w_scale, Tensor? bias, ScalarType out_dtype) -> Tensor",
    lambda x_q, x_scale, w_q, w_scale, bias, out_dtype: _projected(x_q, w_q, dtype=out_dtype),
)
def scaled_linear(
    x_q: Tensor, x_scale: Tensor, w_q: Tensor, w_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    if _off_gpu(x_q):
        _admit("scaled_linear", _size(w_q, 0), x_q=x_q, w_q=w_q)
    return dispatch.scaled_linear(x_q, x_scale, w_q, w_scale, bias, out_dtype)


@custom_op(
    "(Tensor x, Tensor values, Tensor scales, int bits, int group_size, SymInt K, ScalarType dtype, Tensor? bias)"
    " -> Tensor",
    _projected,
)
def quantized_linear(x: Tensor, *arguments: Any) -> Tensor:
    *fields, bias = arguments
    packed = QuantizedWeight(*fields)
    if _off_gpu(x):
        _admit("quantized_linear", packed.shape[0], also_reads=packed.shape[0] * _size(x, -1), x=x)
    return load_recipe("13").quantized_linear(x, packed, bias)


# Quantisation


@custom_op("(Tensor x) -> (Tensor, Tensor)", _with_row_values(torch.int8))
def quantize_int8(x: Tensor) -> Pair:
    if _off_gpu(x):
        _admit("quantize_int8", 0, x=x)
    return load_recipe("06").quantize_int8(x)


@custom_op("(Tensor x, float? scale) -> (Tensor, Tensor)", _with_row_values(torch.float8_e4m3fn))
def quantize_fp8(x: Tensor, scale: float | None) -> Pair:
    if _off_gpu(x):
        _admit("quantize_fp8", 0, x=x)
    return load_recipe("12").quantize_fp8(x, scale=scale)


def quantize_weight(weight: Tensor, bits: int, group_size: int | None) -> QuantizedWeight:
    """No op: it is called once for a model, and its result is a constant."""
    if _off_gpu(weight):
        _admit("quantize_weight", 0, weight=weight)
    return load_recipe("13").quantize_weight(weight, bits=bits, group_size=group_size)


# Rows


@custom_op("(Tensor x) -> Tensor", _like_first)
def softmax(x: Tensor) -> Tensor:
    if _off_gpu(x):
        _admit("softmax", 0, x=x)
    return load_recipe("05").softmax(x)


@custom_op("(Tensor x, Tensor gamma, Tensor beta, float eps) -> Tensor", _like_first)
def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, eps: float) -> Tensor:
    if _off_gpu(x):
        _admit("layer_norm", 0, x=x)
    return load_recipe("07").layer_norm(x, gamma, beta, eps=eps)


@custom_op("(Tensor x, Tensor gamma, float eps) -> Tensor", _like_first)
def rms_norm(x: Tensor, gamma: Tensor, eps: float) -> Tensor:
    if _off_gpu(x):
        _admit("rms_norm", 0, x=x)
    return load_recipe("07").rms_norm(x, gamma, eps=eps)


@custom_op(
    "(Tensor x, Tensor gamma, Tensor beta, Tensor weight, Tensor? bias, float eps) -> Tensor",
    lambda x, gamma, beta, weight, *_: _projected(x, weight),
)
def layer_norm_linear(
    x: Tensor, gamma: Tensor, beta: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    if _off_gpu(x):
        _admit("layer_norm_linear", _size(weight, 0), x=x, weight=weight)
    return dispatch.norm_linear(x, weight, bias, eps, gamma=gamma, beta=beta)


@custom_op(
    "(Tensor x, Tensor gamma, Tensor weight, Tensor? bias, float eps) -> Tensor",
    lambda x, gamma, weight, *_: _projected(x, weight),
)
def rms_norm_linear(x: Tensor, gamma: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if _off_gpu(x):
        _admit("rms_norm_linear", _size(weight, 0), x=x, weight=weight)
    return dispatch.norm_linear(x, weight, bias, eps, gamma=gamma)


# Sampling

SETTINGS = ("temperature", "top_k", "top_p", "seed", "offset")


@replayed
def draw(logits: Tensor, out: Tensor | None, *settings: Any) -> Tensor:
    if _off_gpu(logits):
        _admit("sample", 20, tensor_cores=False, logits=logits)
    return load_recipe("09").sample(logits, out=out, **dict(zip(SETTINGS, settings)))


@custom_op(
    "(Tensor logits, float temperature, SymInt top_k, float top_p, SymInt seed, SymInt offset,"
    " Tensor? temperatures, Tensor? top_ks, Tensor? top_ps, Tensor? seeds, Tensor? offsets) -> Tensor",
    lambda logits, *_: logits.new_empty(logits.shape[:1], dtype=torch.int64),
)
def sample(logits: Tensor, *settings: Any) -> Tensor:
    """A schema has no "number or tensor", so each setting comes as both. The tensor counts, if there is one."""
    both = zip(settings, settings[len(SETTINGS) :])
    return draw(logits, None, *[number if tensor is None else tensor for number, tensor in both])


def traced_draw(
    logits: Tensor, temperature: Any, top_k: Any, top_p: Any, seed: Any, offset: Any, out: Tensor | None
) -> Tensor:
    """`draw` through the op, which must be a pure function: a compiler merges calls with equal arguments."""
    if seed is None:
        seed = torch.randint(2**63 - 1, (1,), device=logits.device)
    elif not isinstance(seed, Tensor) and 2**63 <= seed < 2**64:
        seed -= 2**64  # the same bits, as the signed integer that a schema takes
    settings = temperature, top_k, top_p, seed, offset
    numbers = [0 if isinstance(setting, Tensor) else setting for setting in settings]
    ids = sample(logits, *numbers, *[setting if isinstance(setting, Tensor) else None for setting in settings])
    if out is None:
        return ids
    if out.dtype != ids.dtype or out.shape != ids.shape:
        raise ValueError(f"out must be int64 of shape {list(ids.shape)}, not {out.dtype} {list(out.shape)}")
    return out.copy_(ids)


# The simulator's limit


def _off_gpu(first: object) -> bool:
    return not (isinstance(first, Tensor) and first.is_cuda)


def _admit(
    name: str, multiply_adds_an_element: int, *, also_reads: int = 0, tensor_cores: bool = True, **tensors: Tensor
) -> None:
    """Refuses too much work for the simulator. The multiply-adds are for each element of the first tensor."""
    check_tensors(**tensors)
    first = next(iter(tensors.values()))
    admit(
        name,
        first.device,
        elements=also_reads + sum(tensor.numel() for tensor in tensors.values()),
        multiply_adds=first.numel() * multiply_adds_an_element,
        tensor_cores=tensor_cores and card_of(first.device).has_tensor_cores(first.dtype),
    )


def _size(tensor: object, dim: int) -> int:
    """0 for a malformed argument, which the recipe then names."""
    return tensor.shape[dim] if isinstance(tensor, Tensor) and -tensor.dim() <= dim < tensor.dim() else 0


def _longest(lengths: object, capacity: int) -> int:
    """The most keys that a sequence on the CPU has. Lengths on a GPU are never read by the host."""
    if isinstance(lengths, Tensor) and lengths.is_cpu and lengths.numel() and not lengths.is_floating_point():
        return min(int(lengths.max()), capacity)
    return 0
