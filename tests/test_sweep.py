"""The sweep's cases are sound, and its figures reach the report and the manual with their losses."""

from kernel_cookbook import cli
from kernel_cookbook.bench import Case, Row, Table, measure, record
from kernel_cookbook.bench.results import RecipeResult
from kernel_cookbook.book import find_recipe

import measurements
import publish
import pytest
import sweep_ladders
import torch

GRIDS = [ladder for ladder in sweep_ladders.ladders(0) if not ladder.name.endswith(sweep_ladders.RANDOM)]
SMALL = {"M": 3, "N": 32, "K": 128, "B": 1, "Hq": 2, "Hkv": 1, "Nq": 2, "Nk": 32, "d": 64, "window": 5}
SMALL |= {"sequences": 3, "tokens": 20, "rows": 4}


@pytest.mark.parametrize("ladder", GRIDS, ids=lambda ladder: ladder.name)
def test_each_function_agrees_with_its_reference(ladder, device):
    first = ladder.full[0]
    case = Case(first.dtype, **{name: SMALL.get(name, size) for name, size in first.sizes.items()})
    (row,) = measure.check(ladder, ladder.rungs, case, device).rows
    assert row.status == "ok", row.reason
    assert ladder.work(*ladder.draw(case, device)).amount > 0


def test_only_the_random_shapes_follow_the_seed():
    first, again, other = ([repr(one.full) for one in sweep_ladders.ladders(seed)] for seed in (0, 0, 1))
    assert first == again
    changed = [a != b for a, b in zip(first, other)]
    assert changed == [ladder.name.endswith(sweep_ladders.RANDOM) for ladder in sweep_ladders.ladders(0)]


def test_the_mean_and_the_worst_case_are_published_and_drawn(tmp_path):
    peers = [Row("slow", role="peer", microseconds=80.0), Row("fast", role="peer", microseconds=20.0)]
    tables = [
        Table("linear", f"bf16 M={M} N=<8>", [Row("ours", microseconds=time), *peers], "GB/s")
        for M, time in ((1, 5.0), (2, 40.0))
    ]
    entry = record.make_entry(find_recipe("05"), RecipeResult(tables), torch.device("cpu"), full=True)
    entry |= {"simulated": False, "source_hash": measurements.source_hash("sweep")}
    entry["versions"]["cupy"] = "14"
    record.write_results(tmp_path / "sweep.json", {"sweep": entry})
    record.write_results(tmp_path / "results.json", {})
    (tmp_path / "docs").mkdir()
    for page, blocks in publish.PAGES.items():
        (tmp_path / page).write_text(f"{publish.BEGIN}{publish.END}" * len(blocks))

    publish.publish([tmp_path / "sweep.json"], tmp_path)
    publish.publish([], tmp_path)
    manual = (tmp_path / "docs/benchmarks.md").read_text("utf-8")
    assert "| linear | the fastest | bf16 M=2 N=<8> | 2 | 1.41x | 0.50x |" in manual
    assert "|  | slow | bf16 M=2 N=<8> | 2 | 5.66x | 2.00x |" in manual

    assert cli.main(["report", "--out", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(part in page for part in ("<th>M=1</th><th>M=2</th>", ">4.00<", ">0.50<", "N=&lt;8&gt;"))
