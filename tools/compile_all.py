"""Compiles every kernel, and lists those that fail, spill registers or have their wgmma serialised.

It uses the NVRTC that the cookbook would: set KERNEL_COOKBOOK_NVRTC=12 or 13 to choose one. No GPU is needed.
"""

import argparse
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

import kernel_cookbook as kc
from kernel_cookbook import book
from kernel_cookbook.bench import Unsupported, runner
from kernel_cookbook.book import find_recipes
from kernel_cookbook.kernel import Kernel, planning
from kernel_cookbook.models import Norm, Pages
from kernel_cookbook.system.cards import SIMULATED_CARDS, simulating
from kernel_cookbook.system.compiler import CompileError, compile_cuda, nvrtc_version

import torch

CPU = torch.device("cpu")
PRECISIONS = ("fp16", "int4", "int8", "bf16", "fp32")


class Job(NamedTuple):
    name: str
    arch: int
    source: str


def sources_of_ladders(path: Path, arch: str) -> Iterator[str]:
    with simulating(arch), planning() as launches:
        for ladder in book.load(path).RECIPE.ladders:
            for case in [*ladder.counted, *ladder.checks]:
                inputs = ladder.draw(case, CPU)
                for rung in ladder.rungs:
                    with suppress(Unsupported):
                        rung.run(*inputs)
    return (launch.variant.source for launch in launches)


def sources_of_model(path: Path, arch: str) -> Iterator[str]:
    """A model recipe has no ladder, but it can write out what it launches."""
    module = book.load(path)
    precisions = [name for name in PRECISIONS if name != "int4" or not path.stem.startswith("16")]
    flags = [["--precision", precision] for precision in precisions] if module.RECIPE.add_flags else [[]]
    for further in flags:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            runner.run(module.RECIPE, path, "", ["--arch", arch, "--emit-cuda", folder, *further])
            yield from [file.read_text("utf-8") for file in sorted(Path(folder).iterdir())]


def sources_of_the_rest(path: Path, arch: str) -> Iterator[str]:
    """The few kernels that only a study, a model, a long context or several ranks would launch."""
    recipe, number = book.load(path), path.stem[:2]
    x, sums, ids = torch.zeros(1, 1, 64, dtype=torch.float16), torch.zeros(1), torch.ones(1, dtype=torch.int64)
    table = ids.int()
    with simulating(arch), planning() as launches:
        if number == "02":
            recipe.append_and_attend(x, x, x, x[None], x[None], ids)
        elif number == "03":
            kc.PagedKVCache(1, 16, 1, 64, device=CPU).add(x, x)
        elif number == "09":
            recipe.PENALIZE(1, 256, (sums, 1, 1, sums, ids, 1, table, 1, ids), SLICE=recipe.SLICE)
        elif number == "13":
            kc.quantize_weight(x[0], bits=4).dequantize()
        elif number == "14":
            recipe.MERGE(1, 64, (sums, x), T=x.dtype, D=64, SPLITS=8)
            recipe.norm_and_add(x[0].float(), x[0].float(), Norm(x.float(), None, 0.0), 1.0, early=False)
        elif number == "15":
            recipe.LOG_PROBABILITIES(1, 32, (sums, ids, ids, sums, table, 1, 1))
        elif number == "19":
            recipe.EMBED_MINE(1, 1, (ids, x, sums, 1, 0, 1), T=x.dtype)
        elif number == "20":
            recipe.EMBED(1, 32, (ids, x, ids, sums, sums, 1.0, 1, 0, 1, 1), T=x.dtype)
            recipe.TIMES_GATE(1, 32, (x, x, sums, 1, 1), T=x.dtype)
            recipe.MOVE_COLUMNS(1, 32, (x, table, x, table, 1, 1, 1), T=x.dtype)
            recipe.shift_logits(sums[None], sums, sums)
            recipe.cap_logits(sums, 30.0)
            recipe.advance(ids, ids, ids, Pages(x, table, ids, table), ids)
        elif number == "24":
            recipe.ADD_PARTS(1, 256, (sums, sums, x, x, 1, 1, 2), T=x.dtype)
        elif number == "28":
            pool = x[None].to(recipe.FP8)
            recipe.write_slots(x, x, ids, pool, pool, sums, None)
        elif number == "27":
            for T in (torch.float16, torch.float32):
                q, W = x.to(T), torch.zeros(64, 32, dtype=T)
                tokens = recipe.Tokens(q, q[0], ids, torch.zeros(1, 16, 2), True)
                recipe.absorb(tokens, recipe.Projections(W, 32, torch.ones(32), 0.0), ids, q[0])
    return (launch.variant.source for launch in launches)


def sources_of(path: Path, arch: str) -> Iterator[str]:
    if book.load(path).RECIPE.ladders:
        yield from sources_of_ladders(path, arch)
    elif not path.stem.startswith("19"):  # it runs only on ranks, and borrows all kernels but one
        yield from sources_of_model(path, arch)
    yield from sources_of_the_rest(path, arch)


def jobs_of(path: Path, archs: list[str], once: bool) -> tuple[list[Job], list[str]]:
    """The variants of the recipe's own kernels, and the names of any kernels that nothing launched."""
    module = book.load(path)
    kernels = {name: value.located() for name, value in vars(module).items() if isinstance(value, Kernel)}
    if not kernels:
        return [], []
    jobs: list[Job] = []
    waiting = dict.fromkeys(kernels)
    for arch in archs:
        for source in dict.fromkeys(source[source.index("#line") :] for source in sources_of(path, arch)):
            for name, text in kernels.items():
                if source.endswith(text) and (name in waiting or not once):
                    jobs.append(Job(f"{path.stem} {name}", SIMULATED_CARDS[arch].arch, source))
                    waiting.pop(name, None)
        if once and not waiting:
            break
    return jobs, [f"{path.stem} {name}" for name in waiting]


def complaints_about(job: Job) -> tuple[bool, str]:
    """Whether the kernel is unfit, and why. A spill beside wgmma is, since it stalls the tensor cores."""
    try:
        binary = compile_cuda(job.source, job.arch)
    except CompileError as error:
        return True, str(error)
    remarks = [f"spills {binary.spilled_bytes} bytes"] * bool(binary.spilled_bytes) + binary.slowdowns
    return bool(remarks) and "wgmma" in binary.ptx, "; ".join(remarks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", default="", metavar="01,05", help="only these (default: all)")
    parser.add_argument("--arch", action="append", choices=SIMULATED_CARDS, help="default: sm_90 and sm_75")
    parser.add_argument("--once", action="store_true", help="one variant of each kernel, on the first card for it")
    flags = parser.parse_args()
    jobs: list[Job] = []
    unreached: list[str] = []
    for path in find_recipes(flags.recipes):
        found, missed = jobs_of(path, flags.arch or ["sm_90", "sm_75"], flags.once)
        jobs, unreached = jobs + found, unreached + missed
    failures = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for job, (unfit, remarks) in zip(jobs, pool.map(complaints_about, jobs)):
            failures += unfit
            if remarks:
                print(f"{'FAILED: ' * unfit}{job.name} on sm_{job.arch}: {remarks}", flush=True)
    if unreached:
        print(f"Not launched on these cards: {', '.join(unreached)}")
    print(f"NVRTC {nvrtc_version()} compiled {len(jobs) - failures} of {len(jobs)} variants well.")
    return 1 if failures or (unreached and not flags.arch) else 0


if __name__ == "__main__":
    sys.exit(main())
