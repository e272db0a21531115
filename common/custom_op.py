"""Makes a function that launches kernels known to torch.compile and to autograd.

A call takes the cheapest of three routes that serves it:

    something traces it      torch.ops.kernel_cookbook.NAME, a torch.library op with a shape rule
    it may need a gradient   an autograd.Function with the op's backward pass
    neither                  the function itself: torch's dispatcher would cost more than the launch
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .replay import replayed

NAMESPACE = "kernel_cookbook"
# torch notes the caller's file, and fails if the locale cannot decode its path. Under eval there is no file.
_library = eval('torch.library.Library(NAMESPACE, "DEF")')

Function = Callable[..., Any]


def is_traced(first: object) -> bool:
    """Whether torch records or transforms the call. The tensors may then have no memory behind them."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or isinstance(first, torch._subclasses.FakeTensor)
    )


def needs_gradient(*arguments: object) -> bool:
    return _requires_grad(arguments) or _has_tangent(arguments)


def custom_op(
    schema: str, shapes: Function, gradient: tuple[Function, Function] | None = None
) -> Callable[[Function], Function]:
    """Decorates a function of positional arguments that returns new tensors.

    `shapes` takes the same arguments and returns empty results. It checks nothing: the function does, when it
    runs. `gradient` is (setup_context, backward), as for an autograd.Function; without it, backward raises.
    """

    def decorate(function: Function) -> Function:
        name = function.__name__
        remember, backward = gradient or _no_gradient(name)

        @replayed
        def kernel(*arguments: object) -> Any:
            results = function(*arguments)
            return _no_view(results) if isinstance(results, Tensor) else tuple(map(_no_view, results))

        def forward(ctx: Any, *arguments: object) -> Any:
            results = kernel(*arguments)
            remember(ctx, arguments, results)
            return results

        op = _define(name, schema, kernel, shapes)
        torch.library.register_autograd(op, backward, setup_context=remember, lib=_library)
        # Function.apply itself only adds what torch.func needs, at the cost of a launch.
        with_gradient = super(torch.autograd.Function, _function(name, forward, backward)).apply
        transformed = _function(name, lambda *arguments: op(*arguments), backward, setup_context=remember)

        def call(*arguments: object) -> Any:
            if _has_tangent(arguments):
                raise NotImplementedError(f"kc.{name} has no forward-mode derivative")
            if is_traced(arguments[0]):
                return (transformed.apply if _is_transformed() else op)(*arguments)
            return with_gradient(*arguments) if _requires_grad(arguments) else kernel(*arguments)

        return call

    return decorate


def _define(name: str, schema: str, kernel: Function, shapes: Function) -> Any:
    """torch.library.custom_op would do this too, but its ops import the whole compiler at their first call."""
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", shapes, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _function(name: str, forward: Function, backward: Function, **more: Function) -> Any:
    methods = {key: staticmethod(f) for key, f in {"forward": forward, "backward": backward, **more}.items()}
    return type(name, (torch.autograd.Function,), {**methods, "generate_vmap_rule": True})


def _is_transformed() -> bool:
    """By torch.func, which cannot differentiate a torch.library op."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def _no_view(result: Tensor) -> Tensor:
    """Autograd forbids changing in place a result that is a view, as `y += residual` would."""
    return result if result._base is None and result.is_contiguous() else result.contiguous().detach()


def _requires_grad(arguments: tuple[object, ...]) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if getattr(argument, "requires_grad", False):
                return True
    return False


def _has_tangent(arguments: tuple[object, ...]) -> bool:
    return forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments
    )


def _refuse(name: str, *_: object) -> Tensor:
    what = (
        "kc.flash_attention has no second derivative" if "backward" in name else f"kc.{name} has no backward pass"
    )
    raise NotImplementedError(f"{what}: detach its inputs, or use torch's own function for training")


# torch.compile traces the backward pass even if nobody will run it. So the refusal is an op, and waits until then.
_missing_gradient = _define(
    "missing_gradient",
    "(str name, Tensor incoming, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse,
    lambda name, incoming, shape, dtype: incoming.new_empty(shape, dtype=dtype),
)


def _no_gradient(name: str) -> tuple[Function, Function]:
    def remember(ctx: Any, inputs: tuple[object, ...], output: object) -> None:
        ctx.kinds = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            _missing_gradient(name, incoming[-1].detach(), *kind) if needed else None
            for needed, kind in zip(ctx.needs_input_grad, ctx.kinds)
        )

    return remember, backward
