"""Kernel with source that was not written for it: what it accepts, and what it says about mistakes."""

import linecache
import re
import textwrap
from pathlib import Path

from kernel_cookbook import Kernel, KernelFault
from kernel_cookbook.kernel import planning
from kernel_cookbook.system import compiler

import numpy as np
import pytest
import torch


def twice(
    body="y[i] = 2 * x[i];", parameters="const float* x, float* y", before="", start="__global__ void twice"
):
    return f"{before}\n{start}({parameters}) {{ int i = threadIdx.x; {body} }}"


DOUBLERS = {
    "comments": twice(parameters="const float *x /* in, (unchanged) */, // why not\n float * __restrict__ y"),
    "a block of C": 'extern "C" {' + twice() + "}",
    "an unnamed namespace": "namespace {" + twice(start="static __global__ void twice") + "}",
    "the name of a maths function": twice(start="__global__ void norm"),
    "the name of a helper": twice(start="__global__ void clamp"),
    "prose in #if 0": twice(before="#if 0\nit's old: __global__ void old() {\n#endif"),
    "two heads": "#if 1\n__global__ void k(float* x, float* y) {\n#else\n__global__ void k(int* x) {\n#endif\n"
    "y[threadIdx.x] = 2 * x[threadIdx.x]; }",
    "Windows' line ends": "\ufeff"
    + twice("y[i] = TWO * x[i];", before="#define TWO \\\n 2").replace("\n", "\r\n"),
    "C's names": twice("uint j = uint8_t(i); y[j] = fminf(2 * x[j], x != NULL ? FLT_MAX : NAN + M_PI);"),
    "its own C names": twice(
        "y[i] = M_PI * x[uint64_t(i)];", before="typedef size_t uint64_t; const int M_PI = 2;"
    ),
    "names for another system": twice(
        "y[i] = 2 * x[uint(i)];", before="#ifdef _WIN64X\ntypedef int uint;\n#endif"
    ),
    "a test of the version": twice(
        "y[i] = BY * x[i];", before="#if CUDART_VERSION >= 11000\n#define BY 2\n#endif"
    ),
    "its own helpers": twice(
        "y[i] = warp_sum(x[i]) * WARP_SIZE * Vec{1}.half;",
        before="enum { WARP_SIZE = 2 }; struct Vec { u32 half; };__device__ float warp_sum(float x) { return x; }",
    ),
    "an overload of a helper": twice(
        "y[i] = x[i] * warp_sum(make_float2(0.25f, 0.25f));",
        before="__device__ float warp_sum(float2 x) { return warp_sum<4>(x.x + x.y); }",
    ),
    "our half": twice("y[i] = half(2 * x[i]) + (half(0.0f).bits);"),
    "NVIDIA's half, not included": twice("half h = x[i]; h += h; y[i] = h;"),
    "NVIDIA's half with our helpers": twice(
        "y[i] = unpack<half>(pack2<half>(0, x[global_thread_id()]), 1) * __half2float(2);",
        before="#include <cuda_fp16.h>",
    ),
    "namespace std": twice(
        "constexpr int by = std::max(1, 2); y[i] = std::clamp(by * std::abs(x[std::size_t(i)]), 0.0f, 99.0f);",
        before="#include <algorithm>\nusing std::cout; using namespace std::chrono;",
    ),
    "a question about a pointer": twice(
        "__shared__ int s; const void* volatile p = &s; y[i] = x[i] * (__isShared(p) * 2 + __isGlobal(p));"
    ),
    "shuffles from before Volta": twice("y[i] = x[i] + __shfl_xor(x[i ^ 1], 1);"),
    "a managed variable": twice("y[i] = by * x[i];", before="__managed__ int by = 2;"),
    "a notebook's cell, pasted from a web page": "%%writefile twice.cu\n" + twice("y[i]\xa0=\u200b 2 * x[i];"),
    "integers and doubles in maths functions": twice(
        "register int four = blockDim.x / 8; int64_t n = four;"
        "y[i] = rint(sqrt(pow(x[i], 2.0)) * std::sqrt(four)) * MIN(1, pow(four, 2)) * std::min(n, 1L);"
    ),
    "a typedef": twice(parameters="const real* x, real* y", before="typedef float real;"),
}


@pytest.mark.parametrize("source", DOUBLERS.values(), ids=DOUBLERS)
def test_sources_that_double(source, device):
    x = torch.arange(32.0, device=device)
    Kernel(source)(1, 32, (x, y := torch.zeros_like(x)))
    assert y.tolist() == (2 * x).tolist()


def test_a_struct_with_a_constructor(device):
    view = "struct View { float* p; int n, m; __host__ __device__ View(float* p) : p(p), n(0), m(0) {} };"
    Kernel(twice("v.p[i] = v.m;", "View v", view))(1, 2, ((x := torch.zeros(2, device=device), 3, 4),))
    assert x.tolist() == [4, 4]


def test_a_keyword_overrides_only_a_default():
    with pytest.raises(ValueError, match="sets BY to 3, and the source defines it as 2"):
        Kernel(twice("*y = BY;", before="#define BY 2 // two"))(1, 1, (None, y := torch.zeros(1)), BY=3)
    Kernel(twice("*y = BY;", before="#ifndef BY\n#define BY 2\n#endif"))(1, 1, (None, y), BY=3)
    assert y == 3


def test_a_kernel_with_no_tensor(device, capfd):
    Kernel('__global__ void greet(int n) { printf("%d of %d\\n", threadIdx.x, n); }')(1, 1, (7,), device=device)
    assert capfd.readouterr().out == "0 of 7\n"


def test_a_simple_kernel_is_planned_without_compiling_and_any_other_is_compiled_once(monkeypatch, tmp_path):
    runs, run = [], compiler._run_nvrtc
    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *arguments: runs.append(1) or run(*arguments))
    with planning() as launches:
        Kernel(twice("/* planned */"))(1, 1, (torch.zeros(1), torch.zeros(1)))
    assert (len(launches), len(runs)) == (1, 0)
    Kernel(twice("/* compiled */", "float x[], size_t n"))(1, 1, (torch.zeros(1), 1))
    assert len(runs) == 1


X = torch.zeros(4, 8)
TWO_KERNELS = twice() + twice(start="__global__ void other")


@pytest.mark.parametrize(
    ("source", "launch", "error", "message"),
    [
        (twice(), (100 / 32, 32, (X, X)), TypeError, r"grid is 3\.125.*\(n \+ threads - 1\) // threads"),
        (twice(), ((1, 2.0), 32, (X, X)), TypeError, r"grid is \(1, 2\.0\)"),
        (twice(), (1, (1, 1, 1, 2), (X, X)), TypeError, "block is .* up to three"),
        (twice(), (1, (-1, -1), (X, X)), ValueError, "block"),
        (twice(), (1, 32, X), TypeError, "one tuple"),
        (twice(), (1, 32, (X.numpy(), X)), TypeError, "x is a pointer: pass a tensor"),
        (twice(), (1, 32, (X.T, X)), ValueError, r"x is not contiguous.*x\.contiguous\(\)"),
        (twice(), (1, 16, (X, X[:, :4])), ValueError, "y is not contiguous"),
        (
            twice(parameters="float* x, float* y, int m, int n"),
            (1, 1, (X.T, X, 8, 4)),
            ValueError,
            "not contiguous",
        ),
        (twice(parameters="const T* x, T* y"), (1, 32, (X, X)), compiler.CompileError, r"T=x\.dtype"),
        (twice("y[i] = TILE;"), (1, 32, (X, X)), compiler.CompileError, "TILE=..."),
        (twice(before="template <int BY>"), (1, 32, (X, X)), TypeError, "template: pass its BY"),
        (twice("extern __shared__ float s[]; y[i] = s[i];"), (1, 32, (X, X)), ValueError, "shared="),
        (twice(before="__launch_bounds__(16)"), (1, 32, (X, X)), ValueError, "__launch_bounds__, 16"),
        (twice("*y = f();", before="int f() { return 1; }"), (1, 1, (X, X)), compiler.CompileError, "f is a host"),
        (twice("*y = n;", before="int n = 1;"), (1, 1, (X, X)), compiler.CompileError, "n is in the host's"),
        (twice("*y = g();", before='#include "g.h"'), (1, 1, (X, X)), compiler.CompileError, r"To use g\.h"),
        (twice('printf("a\n");'), (1, 1, (X, X)), compiler.CompileError, "raw string"),
        (twice("", "at::Half* x"), (1, 1, (X,)), compiler.CompileError, r"torch's C\+\+ types"),
        (twice("curandState state;"), (1, 1, (X, X)), compiler.CompileError, "Draw the numbers with torch"),
        (twice("", "float4* x, size_t n"), (1, 1, (X.half(), 1)), TypeError, r"x points to torch\.float32"),
        (twice("", "float4* x, size_t n"), (1, 1, (X, -1)), ValueError, "wrong sign"),
        (twice("", "S s", "struct S { float** p; };"), (1, 1, (([X],),)), TypeError, r"points to torch\.int64"),
        (twice("", "float*** p"), (1, 1, ([X],)), TypeError, r"p\[0\] points to torch\.int64"),
        (twice("", "U u", "union U { int a; float b; };"), (1, 1, (1,)), TypeError, "pass its 4 bytes"),
        (twice() + twice("", "int* x"), (1, 1, (X, X)), compiler.CompileError, "Give each its own name"),
        (
            twice("", "D d", "struct B { int a; }; struct D : B { int b; };"),
            (1, 1, ((1, 2),)),
            TypeError,
            "its 8 bytes",
        ),
        (
            twice("", "S s", "struct S { char c; alignas(4) short h; i64 n; };"),
            (1, 1, ((1, 2, 3),)),
            TypeError,
            "its 16",
        ),
        (TWO_KERNELS, (1, 1, (X, X)), ValueError, 'one of twice, other, as in .*name="twice"'),
        ("int main() {}", (1, 1), ValueError, "no kernel"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_mistakes_are_named(source, launch, error, message):
    with pytest.raises(error, match=message):
        Kernel(source)(*launch)


@pytest.mark.parametrize(
    ("parameters", "view", "numbers"),
    [
        ("int lda", X.T, (8,)),
        ("int row_stride", X.T, (8,)),
        ("int s", X[:, :4], (8,)),
        ("int a, int b", X.T, (1, 8)),
    ],
)
def test_a_kernel_that_is_told_the_strides_takes_a_view(parameters, view, numbers):
    with planning() as launches:
        Kernel(twice("", f"float* x, {parameters}"))(np.int64(1), [1, 1], (view, *numbers))
    assert len(launches) == 1


STRAY = """
__global__ void stray(float* x) {
    printf("%s", "\\n");
    x[99] = VALUE;
}
"""


def lines_blamed(kernel):
    """By the simulator, and by the compiler."""
    with pytest.raises(KernelFault) as fault:
        kernel(1, 1, (X,), VALUE=1)
    with pytest.raises(compiler.CompileError) as error:
        kernel(1, 1, (X,))
    file, line = re.search(r"(.*)\((\d+)\): error", str(error.value)).groups()
    assert (file, int(line)) == (fault.value.file, fault.value.line)
    return file, int(line)


@pytest.mark.parametrize("change", [str, lambda text: textwrap.indent(text, "  ")])
def test_errors_name_the_line_of_a_variable(change):
    file, line = lines_blamed(Kernel(change(STRAY)))
    assert (file, linecache.getline(file, line).strip()) == (Path(__file__).as_posix(), "x[99] = VALUE;")


def test_errors_name_the_line_of_a_file(tmp_path):
    (tmp_path / "empty.h").write_text("\n\n\n")
    (path := tmp_path / "stray.cu").write_text(f'#include "empty.h"\n{STRAY}'.replace("99", "98"), "utf-8-sig")
    assert lines_blamed(Kernel(path)) == lines_blamed(Kernel(str(path))) == (path.as_posix(), 5)
    (wide := tmp_path / "stray.cpp").write_text(path.read_text("utf-8-sig"), "utf-16", newline="\r\n")
    assert lines_blamed(Kernel(str(wide))) == (wide.as_posix(), 5)
    path.write_text("\n__global__ void elsewhere(float* z) {\n z[98] = VALUE; }")
    assert lines_blamed(Kernel(path.read_text())) == ("<source>", 3)


def test_errors_name_the_line_of_an_earlier_cell(monkeypatch):
    cells, names = (
        [f'n = 1\nsource = r"""{STRAY.replace("x", "cell")}"""\n', "kernel = Kernel(source)\n"],
        {"Kernel": Kernel},
    )
    for number, cell in enumerate(cells):
        monkeypatch.setitem(
            linecache.cache, name := f"<cell {number}>", (len(cell), None, cell.splitlines(True), name)
        )
        exec(compile(cell, name, "exec"), names)
    assert lines_blamed(names["kernel"]) == ("<cell 0>", 5)


@pytest.mark.parametrize(("line", "launches"), [("child<<<1, 1>>>(x);", True), ("*x = newer(*x);", False)])
def test_only_a_launch_is_blamed_for_launching_a_kernel(line, launches):
    source = f"""
    template <class T> requires true __device__ T newer(T v) {{ return v; }}
    __global__ void child(float* x) {{}}
    __global__ void parent(float* x) {{ {line} }}"""
    with pytest.raises(compiler.CompileError) as error:
        Kernel(source, name="parent")(1, 1, (X,))
    assert ("cannot launch another" in str(error.value)) == launches
