"""Finds the packages that the cookbook needs, and names the command that installs a missing one."""

import functools
import importlib
import importlib.util
import shlex
import sys
from pathlib import Path
from types import ModuleType

NO_NVRTC_ON_MACOS = (
    "macOS has no NVRTC, so the kernels cannot be compiled here. Use a Linux container:"
    ' docker run --rm -it -v "$PWD":/cookbook -w /cookbook python:3.12 make run-all'
)


def _pip_install(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def _missing(what: str, command: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(f"{what} is not installed. Run: {command}")


def _cuda_major() -> int:
    import torch

    return int((torch.version.cuda or "13").split(".")[0])


def require_packages(*names: str) -> None:
    if sys.platform == "darwin":
        raise ModuleNotFoundError(NO_NVRTC_ON_MACOS)
    requirements = Path(__file__).resolve().parents[1] / "requirements.txt"
    missing = [name for name in names if importlib.util.find_spec(name) is None]
    if missing:
        arguments = ["-r", str(requirements)] if requirements.exists() else missing
        raise _missing(missing[0], _pip_install(*arguments))


@functools.cache
def load_nvrtc() -> ModuleType:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # the first call is what loads the library
    except (ImportError, RuntimeError) as error:
        major = _cuda_major()
        library = "nvidia-cuda-nvrtc-cu12" if major == 12 else f"nvidia-cuda-nvrtc=={major}.*"
        raise _missing("NVRTC", _pip_install(f"cuda-bindings=={major}.*", library)) from error
    return nvrtc


@functools.cache
def load_cupy() -> ModuleType:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise _missing("CuPy", _pip_install(f"cupy-cuda{_cuda_major()}x")) from error
