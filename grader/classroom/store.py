"""The output folder. Each step of a run is saved here, so that any process can take up the next.

.work/run.json                     the lab, the seed, the limits
.work/machine.json                 what the class is measured on, and its targets
.work/students/SLUG/student.json   who it is, and what they handed in
                   /files/         those files
                   /result.json    the verdicts so far
"""

import contextlib
import fcntl
import hashlib
import io
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from grader import files, reading
from grader.classroom import uploads
from grader.classroom.layouts import Student
from grader.errors import UsageError

Record = dict[str, Any]
READABLE = (".ipynb", ".py", ".txt", ".json")  # a browser may add either of the last two
OURS = {"grader", "tirx_kernels", "solutions", "tests", "updates"}  # in a whole checkout
MAX_STUDENT_FILES, MAX_DEPTH = 100, 8


@dataclass(frozen=True)
class Store:
    folder: Path

    @property
    def work(self) -> Path:
        return self.folder / ".work"

    def read(self, name: str) -> Record:
        return files.read_json(self.work / f"{name}.json")

    def write(self, name: str, record: Record) -> None:
        files.write_json(self.work / f"{name}.json", record)

    def slugs(self) -> list[str]:
        return sorted(path.parent.name for path in self.work.glob("students/*/student.json"))

    def student(self, slug: str) -> Record:
        return self.read(f"students/{slug}/student")

    def files_of(self, slug: str) -> Path:
        return self.work / "students" / slug / "files"

    def result(self, slug: str) -> Record:
        return self.read(f"students/{slug}/result")

    def save_result(self, slug: str, result: Record) -> None:
        self.write(f"students/{slug}/result", result)

    def forget_result(self, slug: str) -> None:
        (self.files_of(slug).parent / "result.json").unlink(missing_ok=True)

    def pending(self, slug: str, timing: bool | None = None) -> list[str]:
        """What is left to examine, to time, or either. "" is the choice of the student's file."""
        result = self.result(slug)
        if not result.get("file"):
            return [] if result or timing else [""]
        run, found = self.read("run"), result["exercises"]
        untimed = [name for name in run["timed"] if found.get(name, {}).get("awaits_timing")]
        unseen = [name for name in run["exercises"] if name not in found]
        return untimed if timing else unseen if timing is False else unseen + untimed

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if not self.work.is_dir() and self.folder.exists():
            if not self.folder.is_dir() or any(self.folder.iterdir()):
                raise UsageError(f"{self.folder} exists, and is not `grade`'s; name another --out")
        self.work.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.work / "lock").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another `grade` is writing into {self.folder}") from None
            except OSError:  # some network file systems have no locks
                pass
            yield

    def stage(self, student: Student) -> None:
        """Take a student's files in. If they differ from last time's, the verdicts go."""
        contents, described, notes = _contents(student.uploads)
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
        slug, folder = student.slug, self.files_of(student.slug)
        before = self.student(slug)
        if before and not student.uploads:
            return
        if before.get("digests") != digests:
            self.forget_result(slug)
            (folder.parent / "student.json").unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            for name, data in contents.items():
                try:
                    files.write(folder / name, data)
                except (FileExistsError, NotADirectoryError, IsADirectoryError):
                    notes.append(f"{name} is both a file and a folder.")
        record = {"name": student.name, "id": student.id, "late": student.late, "notes": notes}
        self.write(f"students/{slug}/student", record | {"files": described, "digests": digests})


def _expanded(handed_in: list[uploads.Upload], notes: list[str]) -> Iterator[uploads.Upload]:
    """A student's own zip is opened. One inside that is not."""
    for upload in handed_in:
        if upload.path.suffix.lower() != ".zip":
            yield upload
            continue
        try:
            if upload.size > uploads.MAX_STUDENT_BYTES:
                raise UsageError(f"is over {uploads.MAX_STUDENT_BYTES >> 20} MB")
            for inner in uploads.in_zip(io.BytesIO(upload.read()), uploads.MAX_STUDENT_BYTES):
                if inner.path.name != ".folder":
                    path = PurePosixPath(upload.path.stem) / inner.path
                    yield uploads.Upload(path, inner.size, upload.time, inner.read)
        except UsageError as error:
            notes.append(f"{upload.path} {error}.")


def _safe(path: PurePosixPath) -> PurePosixPath:
    parts = (re.sub(r"[^\w .()-]|^\.", "_", part)[-60:] for part in path.parts[-MAX_DEPTH:])
    return PurePosixPath(*(part if part.strip(".") else "_" for part in parts))


def _contents(handed_in: list[uploads.Upload]) -> tuple[dict[str, bytes], Record, list[str]]:
    """By safe name: the bytes, and the given name and time. Then what was left out, and why."""
    contents: dict[str, bytes] = {}
    described: Record = {}
    notes: list[str] = []
    others, room = [], uploads.MAX_STUDENT_BYTES
    newest_first = sorted(handed_in, key=lambda u: (u.path.suffix != ".ipynb", -u.time))
    for upload in _expanded(newest_first, notes):
        if OURS.intersection(upload.path.parts[:-1]):
            continue
        if upload.path.suffix.lower() not in READABLE and upload.path.name[0] != ".":
            others.append(str(upload.path))
        elif len(contents) == MAX_STUDENT_FILES or upload.size > min(room, reading.MAX_BYTES):
            notes.append(
                f"{upload.path} ({upload.size >> 20} MB) was not read. The limits are "
                f"{reading.MAX_BYTES >> 20} MB a file, and {MAX_STUDENT_FILES} files or "
                f"{uploads.MAX_STUDENT_BYTES >> 20} MB a student."
            )
        else:
            name = _safe(upload.path)
            name = name.with_name(f"{len(contents)} {name.name}") if str(name) in contents else name
            try:
                contents[str(name)], room = upload.read(), room - upload.size
                described[str(name)] = {"name": str(upload.path), "time": upload.time}
            except UsageError as error:
                notes.append(f"{upload.path} {error}.")
    if others and not any(name.endswith((".ipynb", ".py")) for name in contents):
        notes.append(f"No notebook or script is among the files: {', '.join(others[:5])}.")
    return contents, described, notes[:10]
