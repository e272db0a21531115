"""`make sanitize`: each recipe's small checks under NVIDIA's compute-sanitizer."""

import os
import shutil
import sys
from collections.abc import Sequence
from itertools import count, product
from pathlib import Path

import torch

from . import display
from .processes import Job, run_jobs

TOOLS = ("memcheck", "racecheck")
# Our kernels are extern "C". Those with mangled or cuBLAS's names are torch's, computing the references.
LIBRARY_KERNELS = ("_Z", "nvjet", "xmma", "ampere_", "turing_", "volta_", "cutlass")
FIRST_PORT, PORTS_A_JOB = (
    49152,
    10,
)  # on which the tool talks to its process; jobs that start together need their own
# torch's own allocator carves tensors out of large blocks, inside which memcheck would see no overrun.
EXACT_ALLOCATIONS = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}


def sanitize(recipes: Sequence[Path], out: Path) -> int:
    """Returns 1 if a tool found anything, or a check failed under it."""
    if not torch.cuda.is_available():
        raise ValueError("compute-sanitizer needs a GPU; without one, `make check` looks for the same faults")
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        raise ValueError("compute-sanitizer is not on the PATH; it comes with NVIDIA's CUDA toolkit")
    options = ["--error-exitcode", "1", "--report-api-errors", "no", "--show-backtrace", "device"]
    options += ["--target-processes", "application-only", "--launch-timeout", "300"]  # importing torch is slow
    options += [word for name in LIBRARY_KERNELS for word in ("--kernel-name-exclude", f"kernel_substring={name}")]
    jobs = [
        Job(
            f"{path.stem} {tool}",
            [program, "--tool", tool, "--port", str(port), *options, sys.executable, str(path), "--check"],
            out / f"{path.stem}.{tool}.txt",
            EXACT_ALLOCATIONS if tool == "memcheck" else {},
        )
        for (path, tool), port in zip(product(recipes, TOOLS), count(FIRST_PORT, PORTS_A_JOB))
    ]
    console = display.make_console()
    for job in run_jobs(jobs, console, parallel=True):
        verdict = f"FAILED, see {job.log}" if job.status else "".join(job.last_lines(1)).strip("= ")
        console.print(f"{job.name:36}{verdict}", style="red" if job.status else "green")
    return 1 if any(job.status for job in jobs) else 0
