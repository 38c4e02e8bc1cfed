"""What a lesson takes from the grader besides verdicts: recordings, the ladder and symptoms."""

import json
import re

import pytest

from grader import catalogue, handouts, judge, ladder, recordings, speed
from grader.errors import UsageError
from grader.submission import Submission
from tirx_kernels.bench_suite import results

LESSONS = "".join(path.read_text() for path in (catalogue.CHECKOUT / "solutions").rglob("*.py"))


def gpu_is(monkeypatch, gpu):
    monkeypatch.setattr(judge, "find_gpu", lambda: gpu)
    monkeypatch.setattr(results, "provenance", lambda: {"gpu": gpu.name})


def test_a_measurement_can_be_recorded_and_is_replayed_as_such(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TIRX_RECORD", str(tmp_path))
    monkeypatch.setenv("TIRX_RECORDED", str(tmp_path))
    gpu_is(monkeypatch, judge.Gpu("New card", 90))
    assert recordings.measured("x", lambda: {4: (1, 2)}, oldest_gpu=90) == {"4": [1, 2]}
    assert "Measured now, on New card" in capsys.readouterr().out

    gpu_is(monkeypatch, judge.Gpu("Old card", 80))
    assert recordings.measured("x", pytest.fail, oldest_gpu=90) == {"4": [1, 2]}
    said = capsys.readouterr().out
    assert "Old card cannot run this: these figures were recorded on New card" in said
    with pytest.raises(UsageError, match="no recording named 'y'"):
        recordings.measured("y", pytest.fail, oldest_gpu=90)


def test_the_recordings_that_ship_are_those_that_the_lessons_ask_for():
    asked = {f"{name}.json" for name in re.findall(r'measured\("([\w.]+)"', LESSONS)}
    asked |= {f"profiles/{name}.json" for name in re.findall(r"(?m)^profile\((\w+)", LESSONS)}
    for lesson in (catalogue.CHECKOUT / "solutions/project").glob("project*.py"):
        reported = re.findall(r'report\("(\w+)"', lesson.read_text())
        asked |= {f"{lesson.name.partition('_')[0]}.{name}.json" for name in reported}
    files = list(recordings.SHIPPED.rglob("*.json"))
    shipped = {str(path.relative_to(recordings.SHIPPED)) for path in files}
    assert shipped == asked
    on_h200 = ("lab8.kernels", "lab8.prefill", "project")  # the prose names the card
    for path in files:
        card = "NVIDIA H200" if path.name.startswith(on_h200) else ladder.CARD
        assert results.load(path)["gpu"] == card, path.name


def test_every_rung_is_an_exercise_with_a_recorded_speed():
    ratios = json.loads(speed.SHIPPED.read_text())["ratios"][ladder.CARD]
    for lab, name, _ in (rung for flight in ladder.RUNGS.values() for rung in flight):
        assert catalogue.find_exercise(name)[0].name == lab
        assert 0 < ratios[name] < 1.2


def test_a_ladder_stops_at_its_lab():
    (axes,) = ladder.ladder("lab1").axes
    labels = {label.get_text().partition(":")[0] for label in axes.get_yticklabels()}
    assert labels == {"lab 1", "tirx_kernels.gemm"}
    with pytest.raises(UsageError, match="climbs through lab1"):
        ladder.ladder("lab0")


def test_an_untouched_debug_exercise_shows_its_symptom_and_stays_not_started():
    lab, exercise = catalogue.find_exercise("gram_chosen")
    given = Submission(handouts.handout(catalogue.solution_of(lab, None))[1])
    settings = judge.Settings(1, None)
    (verdict,) = judge.grade(lab, [exercise], given, settings)
    judge.show_given_bug(lab, verdict, given, settings)
    assert verdict.status == "not_started"
    assert (
        verdict.messages[0].startswith("The given code fails") and "deadlock" in verdict.messages[0]
    )
