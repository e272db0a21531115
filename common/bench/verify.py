"""Decides whether a kernel's output is right."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..memory import guarded

# The error of an element is |out - ref| / (|ref| + typical size), where the typical size is the root mean square
# of its row or of the whole reference, whichever is larger. The worst element must stay within:
#   16 bits  four unit roundoffs (2^-11 for fp16, 2^-8 for bf16). Rounding the output costs one; an intermediate
#            rounded to 16 bits, such as attention's P, costs up to three over millions of elements.
#   fp32     the rounding of a sum of some 10^4 terms, sqrt(10^4) * 2^-24, at five standard deviations.
#            TF32 is thirty times above it, so a product that is not true fp32 fails.
BOUNDS = {torch.float16: 4 * 2.0**-11, torch.bfloat16: 4 * 2.0**-8, torch.float32: 3e-5}
CHUNK_ELEMENTS = 1 << 22  # compared at a time, to keep the float64 temporaries small


class Mismatch(Exception):
    """The output is wrong, or a study's claim does not hold."""


@dataclass(frozen=True)
class Verdict:
    """The error of an output that passed, and the bound it met."""

    error: float
    bound: float


# verifier(*inputs) works out the answer once. The judge that it returns takes an output and a factor on the
# bound, and raises Mismatch or gives a Verdict.
Judge = Callable[[Any, float], Verdict]
Verifier = Callable[..., Judge]


def close_to(reference: Callable[..., torch.Tensor]) -> Verifier:
    """Holds outputs to a float64 reference(*inputs), within the bound of their dtype."""

    def verifier(*inputs: Any) -> Judge:
        expected = reference(*inputs)
        return lambda out, slack: compare(out, expected, slack * BOUNDS[out.dtype])

    return verifier


def equal_to(reference: Callable[..., torch.Tensor]) -> Verifier:
    """Holds outputs to reference(*inputs) exactly: for integers."""

    def verifier(*inputs: Any) -> Judge:
        expected = reference(*inputs)
        return lambda out, slack: compare(out, expected, 0.0)

    return verifier


def compare(out: torch.Tensor, expected: torch.Tensor, bound: float | None = None) -> Verdict:
    """Raises Mismatch unless `out` is within `bound` of `expected`: by default its dtype's, 0 for integers."""
    if bound is None:
        bound = BOUNDS[out.dtype] if out.is_floating_point() else 0.0
    if out.shape != expected.shape:
        raise Mismatch(f"shape {list(out.shape)}, expected {list(expected.shape)}")
    if out.numel() == 0:
        return Verdict(0.0, bound)
    width = out.shape[-1] if out.dim() else 1
    step = max(1, CHUNK_ELEMENTS // width)
    got_chunks = out.reshape(-1, width).split(step)
    want_chunks = expected.to(out.device).reshape(-1, width).split(step)
    if not all(bool(want.isfinite().all()) for want in want_chunks):
        raise Mismatch("the reference holds NaN or infinity, so it proves nothing")
    if not out.any() and any(bool(want.to(out.dtype).any()) for want in want_chunks):
        raise Mismatch("the output is all zeros")
    overall = (sum(float(want.double().square().sum()) for want in want_chunks) / out.numel()) ** 0.5
    # Near zero a format's values are evenly spaced, and no kernel can do better than that spacing.
    spacing = torch.finfo(out.dtype).tiny * torch.finfo(out.dtype).eps if out.is_floating_point() and bound else 0

    worst = 0.0
    for chunk, (got, want) in enumerate(zip(got_chunks, want_chunks)):
        got, want = got.double(), want.double()
        typical = want.square().mean(-1, keepdim=True).sqrt().clamp(min=max(overall, 1e-300))
        errors = ((got - want).abs() - spacing).clamp(min=0) / (want.abs() + typical)
        errors = errors.nan_to_num(nan=torch.inf, posinf=torch.inf).flatten()
        at = int(errors.argmax())
        worst = max(worst, float(errors[at]))
        if worst > bound:
            index = [int(i) for i in torch.unravel_index(torch.tensor(chunk * step * width + at), out.shape)]
            raise Mismatch(
                f"element {index} is {got.flatten()[at]:.6g}, expected {want.flatten()[at]:.6g}"
                f" (error {worst:.1e}, bound {bound:.1e})"
            )
    return Verdict(worst, bound)


def run_guarded(run: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """Calls a rung with its outputs poisoned beforehand; raises Mismatch if it wrote outside them."""
    with guarded() as guards:
        out = run(*inputs, **options)
    if not guards.intact():
        raise Mismatch("it wrote outside its output")
    return out
