"""Write the gradebook, a report for each student, and the class's page."""

import csv
import hashlib
import io
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from grader import copies, display, files
from grader.classroom import faults, marks
from grader.classroom.store import Record, Store
from grader.declarations import Lab
from grader.verdicts import CHECKS

MOST_FAULTS, MOST_LEADERS = 15, 10
_PAGES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True,
    finalize=lambda value: f"{value:g}" if isinstance(value, float) else value,
)  # fmt: skip


@dataclass
class Summary:
    """What is kept of the students once their reports are written."""

    students: list[Record] = field(default_factory=list)
    statuses: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    faults: dict[tuple[str, str], list[Record]] = field(default_factory=lambda: defaultdict(list))
    speeds: dict[str, list[Record]] = field(default_factory=lambda: defaultdict(list))

    def add(self, mark: marks.Mark) -> None:
        who = {"name": mark.name, "report": f"reports/{mark.slug}.html"}
        exercises = {}
        for verdict in mark.verdicts:
            name, message = verdict.exercise.name, "\n".join(verdict.messages)
            exercises[name] = {"status": verdict.status, "score": verdict.score}
            exercises[name]["checks"] = verdict.checks
            self.statuses[name][verdict.status] += mark.status == "graded"
            if verdict.status == "failed":
                self.faults[name, faults.kind(message)].append(who)
            timing = verdict.details.get("timing")
            if timing and timing["microseconds"] >= timing["floor_microseconds"]:
                copied = verdict.details.get("likeness", 0) >= copies.COPIED
                self.speeds[name].append(who | timing | {"copied": copied})
        facts = {key: getattr(mark, key) for key in ("id", "status", "score", "late", "file")}
        self.students.append(
            who | facts | {"notes": mark.notes + mark.flags, "exercises": exercises}
        )


def as_text(cell: str) -> str:
    """A spreadsheet takes some beginnings for a formula. An apostrophe says that it is text."""
    cell = " ".join(display.plain(cell).split())
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell


def _gradebook(lab: Lab, students: list[Record]) -> bytes:
    names, most = [exercise.name for exercise in lab.exercises], marks.maximum(lab)
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(
        ["student", "id", "score", "max_score", *names, "status", "late", "file", "notes"]
    )
    for student in students:
        scores = [student["score"], most, *(student["exercises"][n]["score"] for n in names)]
        if student["status"] == "unfinished":  # a blank, which nobody can mistake for a mark
            scores[0] = ""
        before = [as_text(student[key]) for key in ("name", "id")]
        after = student["status"], "late" * student["late"], student["file"], *student["notes"]
        writer.writerow([*before, *scores, *map(as_text, (*after[:3], " ".join(after[3:])))])
    return text.getvalue().encode("utf-8-sig", errors="replace")  # Excel needs the mark


def _keep_if_edited(store: Store, path: Path, content: bytes) -> Path | None:
    """An instructor may have typed into the last gradebook. Returns where that now is."""
    ours, kept = store.read("gradebook").get("digests", []), None
    if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() not in ours:
        spare = (path.with_stem(f"{path.stem}.edited-{n}") for n in itertools.count(1))
        kept = path.rename(next(name for name in spare if not name.exists()))
    store.write("gradebook", {"digests": [*ours[-1:], hashlib.sha256(content).hexdigest()]})
    files.write(path, content)
    return kept


def publish(
    store: Store, title: str, lab: Lab, whole_maximum: float, every: Iterable[marks.Mark],
    ignored: list[str],
) -> tuple[Summary, Path | None]:  # fmt: skip
    """`lab` has the points that could be measured, and `whole_maximum` counts the others too."""
    run, machine, summary = store.read("run"), store.read("machine"), Summary()
    gpu = (machine.get("gpu") or {}).get("name")
    common: dict[str, Any] = {"title": title, "lab": lab, "gpu": gpu, "seed": run["seed"]}
    common |= {"most": marks.maximum(lab), "left_out": round(whole_maximum - marks.maximum(lab), 6)}
    words = {"checks": CHECKS, "titles": display.TITLES, "remarks": display.remarks}
    for mark in every:
        page = _PAGES.get_template("student.html").render(common, mark=mark, **words)
        files.write(store.folder / "reports" / f"{mark.slug}.html", page)
        summary.add(mark)

    scores = [student["score"] for student in summary.students if student["status"] == "graded"]
    commonest = sorted(summary.faults.items(), key=lambda item: -len(item[1]))[:MOST_FAULTS]
    leaders = {
        name: sorted(summary.speeds[name], key=lambda entry: -entry["ratio"])[:MOST_LEADERS]
        for name in (exercise.name for exercise in lab.exercises)
        if name in summary.speeds
    }
    page = _PAGES.get_template("class.html").render(
        common, students=summary.students, statuses=summary.statuses, faults=commonest,
        leaders=leaders, graded=len(scores), median=statistics.median(scores or [0]),
        exposed=machine.get("exposed"), ignored=ignored,
    )  # fmt: skip
    files.write(store.folder / "index.html", page)
    facts = {"lab": lab.name, "gpu": gpu, "seed": run["seed"], "max_score": common["most"]}
    facts |= {"unmeasured_score": common["left_out"], "isolated": not machine.get("exposed")}
    files.write_json(store.folder / "results.json", facts | {"students": summary.students})
    book = _gradebook(lab, summary.students)
    return summary, _keep_if_edited(store, store.folder / "gradebook.csv", book)
