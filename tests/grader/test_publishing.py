"""From stored verdicts to marks and pages, for what only a GPU would produce."""

import csv
import json

import pytest

from grader import catalogue
from grader.classroom import faults, machine, marks, publishing
from grader.classroom.layouts import Student
from grader.classroom.store import Store
from grader.errors import UsageError

(LAB,) = catalogue.find_labs("lab3")
TIMED = ("matmul_triton", "linear_relu")


def timed(microseconds, speed):
    timing = {"microseconds": microseconds, "floor_microseconds": 100, "target": 0.9}
    checks = {"correct": "passed", "technique": "passed", "speed": speed}
    found = {"started": True, "checks": checks, "message": "", "notices": []}
    return found | {"timing": timing | {"ratio": 180 / microseconds}}


@pytest.fixture
def store(tmp_path):
    """A class on a card that has a target for one of two timed exercises."""
    store = Store(tmp_path)
    store.write("run", {"lab": "lab3", "seed": 1, "exercises": TIMED, "timed": TIMED})
    gpu, targets = {"name": "A card", "capability": 80}, {TIMED[0]: 0.9, TIMED[1]: None}
    store.write("machine", {"gpu": gpu, "targets": targets})
    results = {
        "slow": timed(900, "failed"),
        "fast": timed(200, "passed"),
        "close": timed(250, "not_measured"),
        "impossible": timed(5, "failed"),
        "waiting": timed(1, "not_measured") | {"awaits_timing": True, "timing": None},
    }
    for name, result in results.items():
        slug, files = Student(name).slug, {"a.py": {"name": "a.py"}}
        store.write(f"students/{slug}/student", {"name": name, "id": "", "files": files})
        store.save_result(slug, {"file": "a.py", "exercises": dict.fromkeys(TIMED, result)})
    return store


def test_speed_counts_only_where_there_is_a_target(store):
    lab = marks.measurable(LAB, store.read("machine"))
    every = marks.of_class(lab, store, [], set(store.slugs()))
    publishing.publish(store, "", lab, marks.maximum(LAB), every, [])
    with (store.folder / "gradebook.csv").open(encoding="utf-8-sig") as file:
        book = {row["student"]: row for row in csv.DictReader(file)}
    scores = {name: row["score"] for name, row in book.items()}
    assert scores == {"fast": "7", "slow": "6", "close": "6", "impossible": "6", "waiting": ""}
    assert book["fast"]["max_score"] == "18"
    assert "matmul_triton is undecided" in book["close"]["notes"]
    assert json.loads((store.folder / "results.json").read_text())["unmeasured_score"] == 2
    page = (store.folder / "index.html").read_text()
    board = page[page.index("Speed leaderboard") : page.index("<h2>Students")]
    assert board.index(">fast<") < board.index(">close<") < board.index(">slow<")
    assert "impossible" not in board


def test_a_class_stays_on_one_gpu_model(store):
    with pytest.raises(UsageError, match="being graded on A card"):
        machine.survey(store)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " \r\n=1"])
def test_a_formula_stays_text(name):
    assert publishing.as_text(name)[0] not in "=+-@\t\r\n "


def test_one_fault_is_counted_as_one_whatever_its_particulars():
    wrong = "at M={}, N=8, K=8: {} of 64 elements are wrong; [0, 1] is {}, and should be 2. {}"
    edge = "Only the last {} columns are wrong."
    first, second, other = (
        faults.kind(wrong.format(*particulars))
        for particulars in [
            (1, 5, 0.5, edge.format(5)),
            (9, 7, "nan", edge.format(7)),
            (1, 5, 0, ""),
        ]
    )
    assert first == second == "Wrong values. Only the last N columns are wrong." != other
