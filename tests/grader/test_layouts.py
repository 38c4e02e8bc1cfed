"""From a folder or a zip to students, their files and their entries in a roster."""

import io
import stat
import zipfile

import pytest

from grader import catalogue
from grader.classroom import layouts, roster, uploads
from grader.classroom.store import Store
from grader.errors import UsageError

(LAB,) = catalogue.find_labs("lab3")


def zipped(entries):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return data.getvalue()


def staged(tmp_path, entries, as_zip=True):
    """{name: their record} once these entries are taken in."""
    source, store = tmp_path / "in", Store(tmp_path / "out")
    if as_zip:
        source.write_bytes(zipped(entries))
    for name, content in {} if as_zip else entries.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).mkdir() if name.endswith("/") else (source / name).write_bytes(content)
    with uploads.opened(source, store.folder) as found:
        for student in layouts.students_of(found, LAB)[0]:
            store.stage(student)
    return {record["name"]: record for record in map(store.student, store.slugs())}


LAYOUTS = {
    "Canvas": (
        ["doejane_12_345_lab3_tensor_cores.ipynb", "li_LATE_13_346_a_1_2_b-1.ipynb"],
        {"doejane": ("12", False, 1), "li": ("13", True, 1)},
    ),
    "Moodle": (
        ["Zoë O'Neil_7_assignsubmission_file_/lab3.ipynb", "李 明_8_assignsubmission_file/a.py"],
        {"Zoë O'Neil": ("7", False, 1), "李 明": ("8", False, 1)},
    ),
    "Moodle, flat": (["Al B_7_assignsubmission_file_lab3.ipynb"], {"Al B": ("7", False, 1)}),
    "a file each": (
        ["ann.ipynb", "bo_lab3.ipynb", "bo_lab3 (1).ipynb", "lab3_tensor_cores-cy.py", "notes.md"],
        {"ann": ("", False, 1), "bo": ("", False, 2), "cy": ("", False, 1)},
    ),
    "a folder each, in a folder, from a Mac": (
        [
            *("week 3/ann/labs/lab3.ipynb", "week 3/ann/.ipynb_checkpoints/lab3.ipynb"),
            *("week 3/Rene\u0301/lab3.ipynb", "week 3/bo/", "week 3/.DS_Store", "__MACOSX/._x"),
        ],
        {"ann": ("", False, 1), "René": ("", False, 1), "bo": ("", False, 0)},
    ),
    "one student's folder": (["ann/lab3_tensor_cores.ipynb"], {"ann": ("", False, 1)}),
}


@pytest.mark.parametrize("as_zip", [False, True], ids=["folder", "zip"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_file_finds_its_owner(tmp_path, layout, as_zip):
    names, wanted = LAYOUTS[layout]
    found = staged(tmp_path, dict.fromkeys(names, b""), as_zip)
    assert {n: (r["id"], r["late"], len(r["files"])) for n, r in found.items()} == wanted


def test_namesakes_stay_apart(tmp_path):
    names = ["doejane_12_345_lab3.ipynb", "doejane_12_399_lab3-1.ipynb", "doejane_77_400_lab3.py"]
    staged(tmp_path, dict.fromkeys(names, b""))
    store = Store(tmp_path / "out")
    records = map(store.student, store.slugs())
    assert {record["id"]: len(record["files"]) for record in records} == {"12": 2, "77": 1}


def test_a_students_own_zip_is_opened(tmp_path):
    found = staged(tmp_path, {"ann.zip": zipped({"a/lab3.ipynb": "x"}), "bo.zip": "junk"})
    assert list(found["ann"]["files"]) == ["ann/a/lab3.ipynb"]
    assert found["bo"]["notes"] == ["bo.zip is no zip archive, or is damaged or truncated."]


def test_no_entry_leaves_its_folder(tmp_path):
    (room := tmp_path / "a" / "b").mkdir(parents=True)
    link = zipfile.ZipInfo("ann/link.py")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    names = ["ann/../bo/lab3.py", "ann/../../../x.py", "..\\..\\x.py", f"{tmp_path}/x.py", link]
    entries = dict.fromkeys(names, "escaped") | {"bo/lab3.py": "own"}
    found = staged(room, entries | {"cy/a.zip": zipped({"../../bo/lab3.py": "escaped"})})
    written = [path for path in tmp_path.rglob("*") if path.suffix == ".py"]
    assert [path.read_text() for path in written] == ["own"]
    assert sum("points outside its folder" in note for note in found["ann"]["notes"]) == 2
    assert any("is a link" in note for note in found["ann"]["notes"])
    assert "points outside its folder" in found["cy"]["notes"][0]


def test_a_link_in_a_folder_is_not_followed(tmp_path):
    (tmp_path / "in" / "ann").mkdir(parents=True)
    (tmp_path / "in" / "ann" / "lab3.py").symlink_to("../bo/lab3.py")
    found = staged(tmp_path, {"bo/lab3.py": b"own"}, as_zip=False)
    assert not found["ann"]["files"] and "is a link" in found["ann"]["notes"][0]


def test_an_oversized_archive_is_refused_and_a_students_costs_only_them(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_CLASS_BYTES", 2 << 20)
    monkeypatch.setattr(uploads, "MAX_STUDENT_BYTES", 1 << 20)
    large = {"lab3.py": bytes(3 << 20)}
    with pytest.raises(UsageError, match="unpacks to 3 MB, and the limit is 2"):
        staged(tmp_path, large)
    found = staged(tmp_path, {"ann.zip": zipped(large), "bo.py": "x"})
    assert found["ann"]["notes"] == ["ann.zip unpacks to 3 MB, and the limit is 1."]
    assert list(found["bo"]["files"]) == ["bo.py"]


ROSTERS = {
    "Canvas": 'Student,ID,Section\n    Points Possible,,\n"Doe, Jane",12,A\n"Müller, Zoë",13,A\n'
    '"Student, Test",14,A\n',
    "Moodle": "Identifier,Full name,Grade\nParticipant 12,Jane Doe,\nParticipant 13,Zoë Müller,\n",
    "a title and semicolons": "Term 1;\n\nFirst name;Last name\nJane;Doe\n;\nZoë;Müller\n",
    "a list": "Doe, Jane\n\nZoë Müller\n",
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("form", ROSTERS)
def test_a_roster_finds_its_students_however_they_are_spelled(tmp_path, form, encoding):
    (path := tmp_path / "roster.csv").write_text(ROSTERS[form], encoding, newline="\r\n")
    jane, zoe = enrolled = roster.read(path)
    students = [layouts.Student(name) for name in ("doejane", "zoe_muller", "stranger")]
    assert roster.match(enrolled, students) == {students[0].slug: jane, students[1].slug: zoe}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"PK\3\4\0", "save the roster as CSV"),
        (b"ID,B\n1,2", "none is headed"),
        (b"", "no student"),
    ],
)
def test_a_wrong_roster_gets_its_cause(tmp_path, content, words):
    (path := tmp_path / "roster.csv").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        roster.read(path)
