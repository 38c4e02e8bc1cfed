import re
from pathlib import Path

import pytest

from tirx_kernels import FAMILIES
from tirx_kernels.bench_suite import results
from tirx_kernels.bench_suite.jobs import operators

ROWS = [row for name in FAMILIES for row in results.recorded(name)["benchmarks"]]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_recorded_run_says_where_it_came_from(name):
    run = results.recorded(name)
    assert "H100" in run["gpu"] and run["driver"] and run["commit"] and run["versions"]["triton"]


def test_each_benchmark_is_recorded_once_and_whole():
    declared = [
        (op.name, row.name, case.name)
        for op in operators().values()
        for row in op.benchmarks
        for case in row.cases
        if op.has_run
    ]
    timed = [(row["operator"], row["name"], case["case"]) for row in ROWS for case in row["cases"]]
    assert sorted(timed) == sorted(declared)


def test_the_docs_quote_the_recorded_runs():
    targeted = {(row["operator"], f"{row['speed']:.3f}") for row in ROWS if row["target"]}

    def quoted(page):
        text = (Path(__file__).parents[2] / page).read_text()
        return set(re.findall(r"^\| `(\w+)` \|.*\| (\d\.\d{3}) \|$", text, re.M))

    assert quoted("docs/performance.md") == targeted
    assert set() < quoted("README.md") <= targeted


@pytest.mark.parametrize(("text", "words"), [('{"format": 2}', "has format 2"), ("{", "not JSON")])
def test_another_format_is_refused(tmp_path, text, words):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match=words):
        results.load(tmp_path / "run.json")
