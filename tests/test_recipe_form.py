"""Every recipe has the form that docs/extending.md describes. These tests read the source and run nothing."""

import ast
import re
import sys
from pathlib import Path

from kernel_cookbook import book

import pytest

PATHS = sorted((Path(__file__).parents[1] / "recipes").glob("[0-9][0-9]_*.py"))
MOST_LINES = 900
MARKER_WIDTH = 111
HEADER = ["Problem", "Cost", "Idea", "Paper", "Borrows", "Limits", "Try"]
ORDER = [
    r"Reference: ",
    r"(.+, r|R)ungs? \d[^:]*: ",
    r"The recipe's functions?(: |$)",
    r"Stud(y|ies): ",
    r"(Peers, cases, and the|The recipe's functions?, and the|The) run$",
]


@pytest.fixture(params=[pytest.param(path, id=path.stem, marks=pytest.mark.recipe(path.stem)) for path in PATHS])
def path(request):
    return request.param


@pytest.fixture
def source(path):
    return path.read_text("ascii")


def sections_of(source):
    """The header's sections by name, and the code after it."""
    _, header, code = source.split('"""', 2)
    parts = re.split(r"^([A-Z]\w+) +", header, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2])), code


def test_header(path, source):
    assert re.match(rf'"""{path.stem[:2]} [A-Z].+: .+\.\n\n', source)
    sections, code = sections_of(source)
    borrows = bool(re.search(r"\bbook\.\w+|\bdispatch\.\w+\(|^import kernel_cookbook", code, re.MULTILINE))
    assert list(sections) == [name for name in HEADER if borrows or name != "Borrows"]
    assert all(f"\n{name:10}" in source for name in sections)
    assert sections["Paper"].startswith("[1] ")
    if borrows:
        assert sections["Borrows"].startswith("From recipe")
        numbers = {book.chapter_named(topic)[:2] for topic in re.findall(r"\bbook\.(\w+)", code)}
        assert numbers <= set(re.findall(r"\d\d", sections["Borrows"]))


def test_things_to_try_name_real_code(source):
    sections, code = sections_of(source)
    assert re.findall(r"^ *(\d)\. ", sections["Try"], re.MULTILINE) in (["1", "2"], ["1", "2", "3"])
    places = " ".join(re.findall(r"\b[Ii]n\s+`(.+?)`", sections["Try"]))
    assert set(re.findall(r"\w+", places)) <= set(re.findall(r"\w+", code))


def test_sections_are_in_order(source):
    markers = re.findall(r"^# ---- .*", source, re.MULTILINE)
    assert [marker for marker in markers if len(marker) != MARKER_WIDTH] == []
    titles = [marker.strip("# -") for marker in markers]
    ranks = [rank for title in titles for rank, pattern in enumerate(ORDER) if re.match(pattern, title)]
    assert ranks == sorted(ranks), titles
    assert re.match(ORDER[-1], titles[-1])
    if "Rung(" in source:
        assert any(title.startswith("The recipe's function") for title in titles), "no marker for the function"
    if reference := re.search(r"^(def reference\(|reference = )", source, re.MULTILINE):
        assert source[: reference.start()].rpartition("# ---- ")[2].startswith("Reference: ")
    if re.search(r"^RECIPE = Recipe\(.*Study\(", source, re.MULTILINE):
        assert any(re.match(ORDER[-2], title) for title in titles), "no marker for the study"
    assert re.search(r'\n\nif __name__ == "__main__":\n    main\(\w+\)\n$', source)


def test_is_short_and_stands_alone(path, source):
    assert len(source.partition("# ---- The recipe's function")[0].splitlines()) <= MOST_LINES
    assert "sys.path" not in source
    nodes = list(ast.walk(ast.parse(source)))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    others = {name.split(".")[0] for name in imported} - {*sys.stdlib_module_names, "torch", "kernel_cookbook"}
    assert not others
    borrowed = [r"book\.\w+", *re.findall(r"^(\w+) = book\.\w+$", source, re.MULTILINE)]
    assert [name for name in borrowed if re.search(rf"\b{name}\._[a-z]", source)] == []


def test_code_follows_the_conventions(source):
    assert not re.search(r'\b(Kernel|Snippet)\((?!\s*r""")', source), "CUDA goes in one raw string"
    assert re.findall(r"^ *__sync(?:threads|warp)\(\);$", source, re.MULTILINE) == [], "a barrier gives its reason"
    assert set(re.findall(r"^def why_not\w*\(.*\) -> (.*):", source, re.MULTILINE)) <= {"str | None"}
    unshared = re.findall(r"\.init\(.*\n *\S+\.arrive", source)
    assert unshared == [], "racecheck reports an arrival straight after init: put a barrier between them"
