"""From stored verdicts to marks, at the course's present weights."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from grader import copies
from grader.classroom import roster
from grader.classroom.layouts import Student
from grader.classroom.store import Record, Store
from grader.declarations import Lab
from grader.verdicts import Verdict, total


@dataclass(frozen=True)
class Mark:
    slug: str
    name: str
    id: str
    late: bool
    file: str
    status: str  # graded, nothing handed in, unreadable, or unfinished
    verdicts: list[Verdict]  # whose `details` are the stored records
    notes: list[str]  # for the student
    flags: list[str]  # for the instructor alone

    @property
    def score(self) -> float:
        return total(verdict.score for verdict in self.verdicts)


def measurable(lab: Lab, machine: Record) -> Lab:
    """Speed that has no GPU or no target leaves everybody's maximum."""
    exercises = [
        exercise
        if machine.get("targets", {}).get(exercise.name)
        else dataclasses.replace(exercise, points=dataclasses.replace(exercise.points, speed=0))
        for exercise in lab.exercises
    ]
    return dataclasses.replace(lab, exercises=exercises)


def maximum(lab: Lab) -> float:
    return total(points for e in lab.exercises for points in vars(e.points).values())


def _verdicts(lab: Lab, records: Record) -> Iterator[Verdict]:
    for exercise in lab.exercises:
        verdict = Verdict(lab.name, exercise, started=False)
        if record := records.get(exercise.name):
            verdict.started, verdict.checks = record["started"], record["checks"]
            verdict.messages = [record["message"]] if record["message"] else []
            verdict.notices, verdict.printed = record["notices"], record.get("printed", "")
            verdict.details = record
        yield verdict


def _flags(verdicts: list[Verdict]) -> Iterator[str]:
    alike = (
        f"{verdict.exercise.name} ({share:.0%})"
        for verdict in verdicts
        if (share := verdict.details.get("likeness", 0)) >= copies.COPIED
    )
    if listed := ", ".join(alike):
        yield f"Looks copied from the public solution: {listed}."
    for verdict in verdicts:
        if verdict.unmeasured and not verdict.details.get("awaits_timing"):
            name, points = verdict.exercise.name, verdict.unmeasured
            yield f"The speed of {name} is undecided, and its {points:g} points are not given."


def of_class(lab: Lab, store: Store, enrolled: list[Student], present: set[str]) -> Iterator[Mark]:
    """One at a time, by name, since each may hold pictures. `present` are today's submissions."""
    known = {slug: store.student(slug) for slug in store.slugs()}
    students = [Student(facts["name"], facts["id"]) for facts in known.values()]
    entries = roster.match(enrolled, students)
    absent = [person for person in enrolled if not any(person is e for e in entries.values())]
    rows = [(entries.get(s.slug, s), s.slug) for s in students] + [(p, "") for p in absent]
    for person, slug in sorted(rows, key=lambda row: row[0].key):
        facts, result = known.get(slug, {}), store.result(slug) if slug else {}
        notes = facts.get("notes", []) + result.get("notes", [])
        verdicts = list(_verdicts(lab, result.get("exercises", {})))
        flags = list(_flags(verdicts))
        if slug and enrolled and slug not in entries:
            flags.append("Matches nobody in the roster.")
        if slug and slug not in present:
            flags.append("From an earlier run: not among these submissions.")
        file = facts["files"][result["file"]]["name"] if result.get("file") else ""
        status = "graded" if file else "unreadable" if notes else "nothing handed in"
        status = "unfinished" if slug and store.pending(slug) else status
        yield Mark(
            slug or f"absent-{person.slug}", person.name, facts.get("id") or person.id,
            facts.get("late", False), file, status, verdicts, notes, flags,
        )  # fmt: skip
