"""Publishing a run, and what must hold for the published one."""

from pathlib import Path

from kernel_cookbook.bench import Finding, Row, Table, record
from kernel_cookbook.bench.results import RecipeResult
from kernel_cookbook.book import find_recipe

import measurements
import publish
import pytest
import serving
import torch

# NVIDIA's data sheets, without sparsity. FP8 has the rate of INT8.
PEAKS = {card: {"GB/s": rate, "TFLOP/s": 989, "TOP/s": 1979} for card, rate in (("H100", 3350), ("H200", 4800))}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    for page, blocks in publish.PAGES.items():
        (tmp_path / page).write_text(f"before\n{publish.BEGIN}\nold\n{publish.END}\nafter\n" * len(blocks))
    return tmp_path


def run_of(folder, name, times=(10.0, 40.0), spread=0.2, **changes):
    """A results file in which the peer takes 20 us on every case."""
    tables = [
        Table(
            "toy",
            f"case {i}",
            [
                Row("naive", microseconds=900.0, rate=1.0),
                Row("tuned", microseconds=time, rate=1000 / time),
                Row("slow library", role="peer", microseconds=500.0),
                Row("library", role="peer", microseconds=20.0, spread=spread),
                Row("other work", role="yardstick", microseconds=1.0),
            ],
            "GB/s",
        )
        for i, time in enumerate(times)
    ]
    path = find_recipe(name)
    result = RecipeResult(tables, [Finding("A study", ["what", "value"], [["a|b", 0.25]], "How to read it.")])
    entry = record.make_entry(path, result, torch.device("cpu"), full=True) | {"simulated": False} | changes
    entry["versions"]["cupy"] = "14"
    record.write_results(folder / f"{name}.json", {path.stem: entry})
    return folder / f"{name}.json"


def test_the_headline_is_over_the_fastest_peer_and_counts_losses(root):
    publish.publish([run_of(root, "05")], root)
    readme, benchmarks = ((root / page).read_text("utf-8") for page in publish.PAGES)
    assert "| toy | 100 GB/s | library | **1.00x** | 0.50 to 2.00 in 2 cases |" in readme
    assert "No published figures yet: [00_first_kernel]" in readme
    assert "| case 1 | 900.0 us | **40.0 us** | 500.0 us | 20.0 us | 1.0 us | 25 GB/s | **0.50x** |" in benchmarks
    assert r"| a\|b | 0.25 |" in benchmarks
    assert all(text.startswith("before\n") and text.endswith("after\n") for text in (readme, benchmarks))


def test_pictures_are_redrawn_and_depend_on_the_results_alone(root):
    picture = root / "docs/results/speedups.svg"
    publish.publish([run_of(root, "05", times=[5.0])], root)
    first = picture.read_text("utf-8")
    assert ">4.00x<" in first
    publish.publish([], root)
    assert picture.read_text("utf-8") == first


def test_ceilings_may_come_in_a_file_of_their_own(root):
    record.write_results(
        root / "roofs.json", {}, {"read_gb_s": 300.0, "fp32_tflop_s": 8.0, "eight_bit_top_s": None}
    )
    publish.publish([root / "roofs.json", run_of(root, "05")], root)
    assert "ceilings: read 300 GB/s, fp32 cuBLAS 8.0 TFLOP/s." in (root / "docs/benchmarks.md").read_text("utf-8")


def test_runs_merge_recipe_by_recipe(root):
    publish.publish([run_of(root, "05"), run_of(root, "01")], root)
    publish.publish([run_of(root, "05", times=[5.0])], root)
    recipes = publish.published(root)["recipes"]
    assert {name: len(entry["tables"]) for name, entry in recipes.items()} == {
        "01_flash_attention": 2,
        "05_softmax": 1,
    }


def test_the_engine_s_figures_are_published_with_their_losses_and_never_overwritten(root):
    figures = {"ours": {"one prompt": 200.0, "50% load": 7}, "vLLM": {"one prompt": 400.0, "50% load": 9}}
    result = RecipeResult(findings=[serving.table("Tiny, bf16", figures)])
    measurements.save("serving", result, torch.device("cpu"), file := root / "serving.json")
    (entry,) = record.read_results(file)["recipes"].values()
    entry["versions"]["cupy"] = "14"
    record.write_results(file, {"serving": entry | {"simulated": False}})
    publish.publish([file], root)
    publish.publish([], root)
    readme, benchmarks = ((root / page).read_text("utf-8") for page in publish.PAGES)
    assert "| Shape | one prompt |\n| --- | --- |\n| Tiny, bf16 | 200 (**0.50x**) |" in readme
    assert "| 50% load | 7 | 9 |  |" in benchmarks and "†" not in readme + benchmarks
    assert not measurements.new_file("serving", root).exists() and (root / "serving.1.json").exists()


def test_a_figure_is_marked_once_its_code_changes(root, monkeypatch):
    publish.publish([run_of(root, "05")], root)
    assert not any("†" in (root / page).read_text("utf-8") for page in publish.PAGES)
    monkeypatch.setattr(record, "source_hash", lambda path: "edited")
    publish.publish([], root)
    assert all("†" in (root / page).read_text("utf-8") for page in publish.PAGES)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"simulated": True}, "not run on a GPU"),
        ({"full": False}, "--full"),
        ({"errors": ["a study broke"]}, "a study broke"),
        ({"spread": 0.7}, "case 0 vary as if another program"),
        ({"source_hash": "older"}, "changed since the run"),
    ],
)
def test_an_unfit_run_is_refused_and_nothing_is_written(root, change, reason):
    with pytest.raises(ValueError, match=reason):
        publish.publish([run_of(root, "01"), run_of(root, "05", **change)], root)
    assert not (root / publish.RESULTS).exists()
    assert "old" in (root / "README.md").read_text()


def test_the_docs_show_the_published_run_and_mark_what_is_stale():
    for page, text in publish.pages_for(publish.published(publish.ROOT), publish.ROOT).items():
        assert Path(page).read_text("utf-8") == text, "run `make publish`"


def test_no_published_rate_is_above_the_hardware_peak():
    entries = record.read_results(publish.ROOT / publish.RESULTS)["recipes"]
    assert len({entry["gpu"] for entry in entries.values()}) == 1
    for name, entry in entries.items():
        result = record.result_of(entry)
        peaks = PEAKS[entry["gpu"].split()[1]]
        assert result.failures() == []
        for table in result.tables:
            unit = "TOP/s" if table.unit == "TFLOP/s" and "FP8" in table.ladder.upper() else table.unit
            rates = [row.rate for row in table.rows if row.rate and row.role != "yardstick"]
            assert max(rates, default=0) <= peaks.get(unit, float("inf")), (name, table.case)
