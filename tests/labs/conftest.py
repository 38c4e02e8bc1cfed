"""Grade a lesson's own answers, edited into the mistakes that students make."""

import dataclasses

import pytest

from grader import catalogue, handouts, judge, reading
from grader.submission import Submission


@pytest.fixture
def grade_lesson():
    """grade_lesson(name, (old, new), ...) edits that exercise's solution and grades it.

    With `given=True` it starts from the code that the student is given. No GPU is used.
    """

    def run(name, *edits, given=False):
        lab, exercise = catalogue.find_exercise(name)
        path = catalogue.solution_of(lab, None)
        cells = handouts.handout(path)[1] if given else reading.read(path)
        source = Submission(cells).extract(name).text
        for old, new in edits:
            assert old in source, f"the test's edit does not apply: {old}"
            source = source.replace(old, new)
        submission = Submission(reading.script_cells(source, "answers.py"))
        settings = judge.Settings(1, None, run_given=True)
        (verdict,) = judge.grade(lab, [exercise], submission, settings)
        verdict.text = "\n".join(verdict.messages)
        return verdict

    return run


@pytest.fixture
def grade_at(grade_lesson, monkeypatch):
    """Grade an edited solution on one of its exercise's sizes, since all of them take seconds."""

    def run(name, index, *edits, **options):
        lab, kernel = catalogue.find_exercise(name)
        problem = dataclasses.replace(kernel.problem, sizes=[kernel.problem.sizes[index]])
        found = lab, dataclasses.replace(kernel, problem=problem)
        monkeypatch.setattr(catalogue, "find_exercise", lambda _: found)
        return grade_lesson(name, *edits, **options)

    return run
