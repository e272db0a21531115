"""Compiles CUDA source with NVRTC, which needs no GPU, and keeps the results in a cache on disk."""

import functools
import hashlib
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .environment import load_nvrtc

OPTIONS = ("--std=c++17", "-lineinfo", "--ptxas-options=-v")


class CompileError(RuntimeError):
    """NVRTC refused a kernel. The message is its log, which names the line of the recipe."""


@dataclass(frozen=True)
class Binary:
    """A compiled kernel: machine code for the GPU, PTX for the simulator, and the assembler's report."""

    cubin: Path
    ptx: str
    log: str

    def _figure(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)

    @property
    def registers(self) -> int:
        return self._figure(r"Used (\d+) registers")

    @property
    def static_shared_bytes(self) -> int:
        return self._figure(r"(\d+) bytes smem")

    @property
    def spilled_bytes(self) -> int:
        return self._figure(r"(\d+) bytes spill stores")

    @property
    def slowdowns(self) -> list[str]:
        """The assembler reports a serialised wgmma or an ignored setmaxnreg as a mere note."""
        return re.findall(r"\(C75\d\d\).*", self.log)

    @property
    def stack_bytes(self) -> int:
        return self._figure(r"(\d+) bytes stack frame")


@functools.cache
def cache_folder() -> Path:
    """$KERNEL_COOKBOOK_CACHE, else the user's cache folder; a temporary one if that cannot be written."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("KERNEL_COOKBOOK_CACHE") or Path(user_cache, "kernel_cookbook"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return Path(tempfile.mkdtemp(prefix="kernel_cookbook_"))
    return folder


def nvrtc_version() -> str:
    _, major, minor = load_nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


@functools.cache
def compile_cuda(source: str, arch: int) -> Binary:
    # sm_XX rather than compute_XX: only then does the assembler run and check the inline PTX.
    # Hopper's own instructions need the target sm_90a.
    options = (f"-arch=sm_{arch}{'a' if arch == 90 else ''}", *OPTIONS)
    key = hashlib.sha256(repr((source, options, nvrtc_version())).encode()).hexdigest()[:32]
    paths = [cache_folder() / f"{key}.{suffix}" for suffix in ("cubin", "ptx", "log")]
    if not all(path.exists() for path in paths):
        for path, content in zip(paths, _run_nvrtc(source, options)):
            _write_whole(path, content)
    cubin, ptx, log = paths
    return Binary(cubin, ptx.read_text("utf-8"), log.read_text("utf-8"))


def _run_nvrtc(source: str, options: tuple[str, ...]) -> tuple[bytes, bytes, bytes]:
    nvrtc = load_nvrtc()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _fetch(program, "ProgramLog").rstrip(b"\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC failed with {options[0]}:\n{log.decode(errors='replace')}")
        return _fetch(program, "CUBIN"), _fetch(program, "PTX").rstrip(b"\0"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, product: str) -> bytes:
    nvrtc = load_nvrtc()
    _, size = getattr(nvrtc, f"nvrtcGet{product}Size")(program)
    content = bytearray(size)
    getattr(nvrtc, f"nvrtcGet{product}")(program, content)
    return bytes(content)


def _write_whole(path: Path, content: bytes) -> None:
    """Writes under another name and renames, so that no other run ever sees half a file."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)
