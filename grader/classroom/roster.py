"""Who is enrolled, so that those who handed in nothing appear in the gradebook."""

import csv
import io
import re
import unicodedata
from pathlib import Path

from grader import reading
from grader.classroom.layouts import Student
from grader.errors import UsageError

MAX_BYTES = 10 * 2**20
# Headings as Canvas's gradebook, Moodle's grading worksheet and people write them.
NAMES, IDS = ("student", "full name", "name", "student name"), ("id", "identifier", "student id")
FIRST, LAST = ("first name", "given name"), ("last name", "surname", "family name")
NOT_STUDENTS = ("points possible", "student, test", "test student")


def read(path: Path) -> list[Student]:
    """A CSV with a column of names, or a list with one name on each line."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise UsageError(
            f"--roster needs a text or CSV file under {MAX_BYTES >> 20} MB, got {path}"
        )
    if "\0" in (text := reading.decode(path.read_bytes())):
        raise UsageError(f"{path} is a binary file; save the roster as CSV")
    try:
        people = _from_table(text)
    except csv.Error as error:
        raise UsageError(f"{path} is no CSV: {error}") from None
    if people is None:
        lines = [line.strip().strip('"') for line in text.split("\n")]
        if wide := next((line for line in lines if re.search(r",.*[,\d]|\d.*,|[;\t]", line)), None):
            raise UsageError(
                f"{path} has columns, as in {wide[:60]!r}, but none is headed Name, Student, or "
                "First name and Last name"
            )
        people = [Student(line) for line in lines]
    people = [p for p in people if p.name and p.name.lower() not in NOT_STUDENTS]
    if not people:
        raise UsageError(f"{path} names no student")
    return people


def _from_table(text: str) -> list[Student] | None:
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter)
        for row in rows:  # a title may stand above the headings
            headings = [" ".join(re.split(r"[\s_]+", cell.strip().lower())) for cell in row]
            if {*headings} & {*NAMES} or ({*headings} & {*FIRST} and {*headings} & {*LAST}):
                return [_person(dict(zip(headings, cells, strict=False))) for cells in rows]
    return None


def _person(row: dict[str, str]) -> Student:
    def cell(headings: tuple[str, ...]) -> str:
        return next((" ".join(row[h].split()) for h in headings if h in row), "")

    name = cell(NAMES) or f"{cell(FIRST)} {cell(LAST)}".strip()
    number = cell(IDS).removeprefix("Participant ").removesuffix(".0")
    return Student(unicodedata.normalize("NFC", name), number)


def _spellings(name: str) -> set[str]:
    """`Doe, Jane` is also Jane Doe, jane_doe and Canvas's doejane."""
    bare = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    words = re.findall(r"[^\W_]+", bare.casefold())
    return {"".join(words[turn:] + words[:turn]) for turn in range(len(words))} or {name}


def match(enrolled: list[Student], students: list[Student]) -> dict[str, Student]:
    """Each student's entry in the roster, by slug: by number, or by a name that only one has."""
    found, left = {}, list(enrolled)
    spellings = {name: _spellings(name) for name in (x.name for x in (*enrolled, *students))}

    def by_number(student: Student, person: Student) -> bool:
        return bool(person.id) and person.id == (student.id or student.name)

    def by_name(student: Student, person: Student) -> bool:
        return bool(spellings[student.name] & spellings[person.name])

    for same in (by_number, by_name):
        for student in (s for s in students if s.slug not in found):
            if len(people := [person for person in left if same(student, person)]) == 1:
                found[student.slug] = people[0]
                left.remove(people[0])
    return found
