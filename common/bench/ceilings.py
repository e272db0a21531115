"""Measures what the card can do at best: the roofs that the rates in a report stand under."""

import functools
from dataclasses import dataclass

import torch

from .timing import Race

COPY_BYTES = 64 << 20
READ_BYTES = 1 << 30
GEMM_SIZE = 4096


@dataclass(frozen=True)
class Ceilings:
    copy_gb_s: float  # bytes read plus bytes written
    read_gb_s: float
    tensor_tflop_s: float  # cuBLAS in fp16


@functools.cache
def measure_ceilings(device: torch.device) -> Ceilings:
    stream = torch.randn(READ_BYTES // 4, device=device)
    pieces = stream.split(COPY_BYTES // 4)
    matrices = torch.randn(4, GEMM_SIZE, GEMM_SIZE, dtype=torch.float16, device=device)
    race = Race()
    race.enter([functools.partial(to.copy_, source) for source, to in zip(pieces[::2], pieces[1::2])])
    race.enter([stream.sum])
    race.enter([functools.partial(torch.mm, a, b) for a, b in zip(matrices[::2], matrices[1::2])])
    copy, read, gemm = (timing.microseconds for timing in race.run())
    return Ceilings(2 * COPY_BYTES / copy / 1e3, READ_BYTES / read / 1e3, 2 * GEMM_SIZE**3 / gemm / 1e6)
