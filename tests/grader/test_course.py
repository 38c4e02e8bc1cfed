import json

import pytest
from typer.testing import CliRunner

from grader import catalogue, cli, course
from grader.declarations import Points
from grader.errors import UsageError

TEXT = """\
title = "Noyaux GPU, été"

[labs.lab3]
exercises = ["matmul_triton", "swizzle", "gram"]
weights.swizzle = 0.1
weights.matmul_triton = { correct = 5, speed = 0 }

[labs.lab0]
"""


def load(tmp_path, content):
    path = tmp_path / "course.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return course.load(path)


@pytest.mark.parametrize("content", [TEXT, TEXT.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_course_chooses_exercises_and_weights(tmp_path, content):
    chosen = load(tmp_path, content)
    lab0, lab3 = chosen.labs
    assert chosen.title == "Noyaux GPU, été"
    assert list(lab0.exercises) == list(catalogue.find_labs("lab0")[0].exercises)
    assert {exercise.name: exercise.points for exercise in lab3.exercises} == {
        "swizzle": Points(0.2, 0, 0),
        "matmul_triton": Points(5, 1, 0),
        "gram": Points(2, 1, 0),
    }


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[labs.lab33]", "has no 'lab33'"),
        ("[lab3]", "has no 'lab3'; there is title, install, labs"),
        ("[labs]", "is empty"),
        ("[labs.lab3]\nexercises = ['swizle']", "has no 'swizle'"),
        ("[labs.lab3]\nexercises = 'swizzle'", "must be a list"),
        ("[labs.lab3]\nexercises = ['gram']\nweights.swizzle = 2", "has no 'swizzle'"),
        ("[labs.lab3]\nweights.swizzle = -1", "from 0 to"),
        ("[labs.lab3]\nweights.swizzle = nan", "from 0 to"),
        ("[labs.lab3]\nweights.swizzle = '2'", "must be a number"),
        ("[labs.lab3]\nweights.swizzle = 0", "leave it out"),
        ("[labs.lab3]\nweights.swizzle = { speed = 1 }", "has no 'speed'"),
        ("title = \u201cKernels\u201d", "line 1"),
        ("title = 3", "one line of text"),
        ("title = 'é'".encode("utf-16"), "not UTF-8"),
        ("title = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_course_gets_its_cause(tmp_path, content, words):
    with pytest.raises(UsageError, match=words):
        load(tmp_path, content)


def test_the_calibration_beside_a_course_is_part_of_it(tmp_path):
    beside = tmp_path / "calibration.json"
    beside.write_text(json.dumps({"format": 1, "ratios": {"A card": {"matmul_triton": 0.5}}}))
    assert load(tmp_path, TEXT).ratios == {"A card": {"matmul_triton": 0.5}}
    beside.write_text(json.dumps({"format": 1, "ratios": {"A card": {"matmul_triton": 0}}}))
    with pytest.raises(UsageError, match="positive `ratios`"):
        load(tmp_path, TEXT)


def test_check_counts_the_courses_points_and_still_reaches_the_rest(tmp_path):
    load(tmp_path, "[labs.lab3]\nexercises = ['swizzle']\nweights.swizzle = 0.1")

    def check(*args):
        options = ["--solution", "--course", str(tmp_path / "course.toml")]
        return CliRunner().invoke(cli.main, ["check", *args, *options]).output

    assert "Score: 0.2 of 0.2. 0 lost" in check("lab3")
    assert "Score: 1 of 1." in check("lab3", "--only", "tile_intensity")
    assert "lab2 is not part of this course" in check("lab2")
