import json
import shutil
from pathlib import Path

import pytest

from tirx_kernels.bench_suite import publish, results

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    for page in publish.PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    monkeypatch.setattr(results, "RECORDED", shutil.copytree(results.RECORDED, tmp_path / "kept"))
    return tmp_path


def stored(run, folder):
    (folder / "run.json").write_text(json.dumps(run))
    return folder / "run.json"


def test_a_family_replaces_its_recording_its_picture_and_its_figures(checkout):
    run = results.recorded("norm")
    next(row for row in run["benchmarks"] if row["operator"] == "rmsnorm")["speed"] = 7.6543
    assert publish.publish(stored(run | {"failures": []}, checkout), checkout) == ["norm"]
    assert results.recorded("norm") == run
    assert (checkout / "docs" / "norm.png").read_bytes().startswith(b"\x89PNG")
    for page in publish.PAGES:
        before, after = ((folder / page).read_text().splitlines() for folder in (ROOT, checkout))
        (changed,) = (new for old, new in zip(before, after, strict=True) if old != new)
        assert changed.startswith("| `rmsnorm` |") and changed.endswith("| 7.654 |")


def test_rows_that_tied_part_in_order():
    def run(*speeds):
        rows = [{"operator": "f", "name": n, "target": 1, "speed": s} for n, s in enumerate(speeds)]
        return {"benchmarks": rows}

    page = "| `f` | a | 1.000 |\n| `f` | b | 1.000 |\n"
    assert (
        publish.requoted(page, run(1, 1), run(2, 3)) == "| `f` | a | 2.000 |\n| `f` | b | 3.000 |\n"
    )


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda run: run["benchmarks"][0]["cases"].pop(), "lacks 1 of norm's cases"),
        (lambda run: run.update(gpu="Another card"), "this one from Another card"),
        (lambda run: run["benchmarks"][0].update(operator="mine"), "mine is not the library's"),
    ],
)
def test_a_run_that_cannot_stand_for_a_family_changes_nothing(checkout, spoil, words):
    run, before = results.recorded("norm"), results.recorded("norm")
    spoil(run)
    with pytest.raises(ValueError, match=words):
        publish.publish(stored(run, checkout), checkout)
    assert results.recorded("norm") == before


def test_a_partial_run_keeps_the_other_cases_under_their_own_commit(checkout):
    before = results.recorded("norm")
    row = next(row for row in before["benchmarks"] if row["operator"] == "layernorm")
    fresh, kept = row["cases"]
    fresh = {key: value for key, value in fresh.items() if key != "commit"} | {"speed": 4.0}
    run = before | {"commit": "new", "benchmarks": [row | {"cases": [fresh], "target": None}]}
    publish.publish(stored(run, checkout), checkout, partial=True)

    after = results.recorded("norm")
    mended = after["benchmarks"][before["benchmarks"].index(row)]
    assert after["commit"] == "new" and len(after["benchmarks"]) == len(before["benchmarks"])
    assert mended["cases"] == [fresh, {"commit": before["commit"]} | kept]
    assert mended["target"] == row["target"]
    assert mended["speed"] == pytest.approx(2 * kept["speed"] ** 0.5, abs=1e-4)
