"""Mistakes in a launch that a GPU would answer with wrong numbers, or with a fault that names no cause."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from .variant import Variant

STRIDE_NAME = re.compile(r"stride|pitch|step|^ld(_?\w|_\w+)?$|_ld$|^inc[a-z]$", re.I)


def flattened(arguments: Iterable[object]) -> Iterator[object]:
    for argument in arguments:
        if isinstance(argument, (tuple, list)):
            yield from flattened(argument)
        else:
            yield argument


def check_strides(variant: Variant, arguments: Sequence[object], defines: Mapping[str, object]) -> None:
    """A kernel gets only a view's first address. It can follow the view only if it is also told the strides."""
    pairs = zip(variant.signature.parameters, arguments)
    for parameter, x in [(parameter, x) for parameter, argument in pairs for x in flattened([argument])]:
        if isinstance(x, torch.Tensor) and not x.is_contiguous():
            declared = variant.code.parameters
            if any(map(STRIDE_NAME.search, [*defines, *(word for words in declared for word in words)])):
                return
            given = {n for n in flattened([*arguments, *defines.values()]) if isinstance(n, int)}
            dense = torch.empty(x.shape, device="meta").stride()
            if any(
                n > 1 and own != usual and own not in given for n, own, usual in zip(x.shape, x.stride(), dense)
            ):
                raise ValueError(
                    f"kernel {variant.name}: {parameter.name} is not contiguous (shape {tuple(x.shape)}, strides"
                    f" {x.stride()}), and the kernel takes no strides, so it would use the wrong elements."
                    f" Pass {parameter.name}.contiguous(), or give the kernel a parameter for each stride"
                )


@functools.cache
def check_options(
    variant: Variant, arch: int, block: tuple[int, ...], has_shared: bool, cooperative: bool, *variables: str
) -> None:
    """Whether the launch gives the kernel what it needs. Its PTX is read only if its source suggests a need."""
    name, words = variant.name, variant.code.mentioned
    if not has_shared and {"extern", "__shared__"} <= words and ".extern .shared" in variant.compile(arch).ptx:
        raise ValueError(
            f"kernel {name} has an `extern __shared__` array, whose size is set by the launch:"
            " pass it in bytes, as in shared=4 * threads"
        )
    # Only a cooperative launch fills the registers that lead to the grid's barrier.
    if (
        not cooperative
        and "this_grid" in words
        and re.search(r"%envreg.*\btrap;", variant.compile(arch).ptx, re.S)
    ):
        raise ValueError(f"kernel {name} synchronises its whole grid: launch it with cooperative=True")
    bound = re.search(r"\.maxntid (\d+)", variant.compile(arch).ptx) if "__launch_bounds__" in words else None
    if bound and math.prod(block) > int(bound[1]):
        raise ValueError(f"kernel {name}: block {block} has more threads than its __launch_bounds__, {bound[1]}")
    for constant in variant.code.unset_constants:
        if constant not in variables:
            raise ValueError(
                f"kernel {name} reads __constant__ {constant}, which has no value."
                f' In place of cudaMemcpyToSymbol, pass variables={{"{constant}": tensor}} to the launch'
            )
