"""Measures the host's time for one call of each tensor function, and of the same in torch, for out/host_cost.json.

The inputs are so small that the GPU never holds the host back. A first call is one that cannot be replayed yet.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import kernel_cookbook as kc
from kernel_cookbook.bench import Finding, display
from kernel_cookbook.bench.results import RecipeResult
from kernel_cookbook.kernel import replay
from kernel_cookbook.system.cards import default_device

import measurements
import torch
import torch.nn.functional as F

CALLS = 100  # few enough to fit in the launch queue
ROUNDS = 7

Call = Callable[[], object]


def pairs(device: str) -> dict[str, tuple[Call, Call | None]]:
    """Ours and torch's, by name. Where torch has no single op, it gets the shortest sequence, or nothing."""

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float16, device=device)

    x, w, gamma, qkv, pages = (
        randn(64, 256),
        randn(256, 256),
        randn(256),
        randn(2, 4, 128, 64),
        randn(2, 16, 4, 64),
    )
    q, one_query = randn(2, 4, 64), randn(2, 4, 1, 64)
    lengths, table = torch.tensor([9, 16], device=device), torch.tensor([[0], [1]], device=device)
    x_q, w_q, packed = kc.quantize_int8(x), kc.quantize_int8(w), kc.quantize_weight(w, bits=4)
    row, many_rows, sdpa = x[:1], randn(1024, 256), F.scaled_dot_product_attention
    trained = qkv.clone().requires_grad_()
    return {
        "flash_attention": (partial(kc.flash_attention, qkv, qkv, qkv), partial(sdpa, qkv, qkv, qkv)),
        "flash_attention (saving for backward)": (
            partial(kc.flash_attention, trained, qkv, qkv),
            partial(sdpa, trained, qkv, qkv),
        ),
        "decode_attention": (
            partial(kc.decode_attention, q, qkv, qkv, lengths),
            partial(sdpa, one_query, qkv, qkv),
        ),
        "paged_attention": (partial(kc.paged_attention, q, pages, pages, table, lengths), None),
        "matmul": (partial(kc.matmul, x, w), partial(torch.matmul, x, w)),
        "linear": (partial(kc.linear, x, w, gamma), partial(F.linear, x, w, gamma)),
        "linear (by TMA on Hopper)": (partial(kc.linear, many_rows, w), partial(F.linear, many_rows, w)),
        "softmax": (partial(kc.softmax, x), partial(torch.softmax, x, -1)),
        "layer_norm": (partial(kc.layer_norm, x, gamma, gamma), partial(F.layer_norm, x, (256,), gamma, gamma)),
        "rms_norm": (partial(kc.rms_norm, x, gamma), partial(F.rms_norm, x, (256,), gamma)),
        "layer_norm_linear": (
            partial(kc.layer_norm_linear, many_rows, gamma, gamma, w),
            lambda: F.linear(F.layer_norm(many_rows, (256,), gamma, gamma), w),
        ),
        "rms_norm_linear": (
            partial(kc.rms_norm_linear, many_rows, gamma, w),
            lambda: F.linear(F.rms_norm(many_rows, (256,), gamma), w),
        ),
        "quantize_int8": (partial(kc.quantize_int8, x), None),
        "quantize_fp8": (partial(kc.quantize_fp8, x), None),
        "scaled_linear": (partial(kc.scaled_linear, *x_q, *w_q), partial(torch._int_mm, x_q[0], w_q[0].T)),
        "quantized_linear": (partial(kc.quantized_linear, row, packed), partial(F.linear, row, w)),
        "sample": (partial(kc.sample, x), lambda: torch.multinomial(x.softmax(-1), 1)),
    }


def microseconds(call: Call) -> float:
    call()  # compiles
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


def as_first(call: Call) -> object:
    replay.forget()
    return call()


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("host_cost.py times launches on a GPU, and torch finds none")
    rows: list[list[str | int]] = []
    for name, (ours, theirs) in pairs("cuda").items():
        calls = ours, theirs, partial(as_first, ours)
        rows.append([name, *(round(microseconds(call)) if call else "" for call in calls)])
    found = Finding("The host's microseconds per call", ["function", "ours", "torch", "ours, first call"], rows)
    display.show_finding(display.make_console(), found)
    file = measurements.new_file("host_cost", Path("out"))
    measurements.save("host_cost", RecipeResult(findings=[found]), default_device(), file)


if __name__ == "__main__":
    main()
