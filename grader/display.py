"""Verdicts for people. What came from a submission is shown as text, never as markup."""

import re

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from grader.verdicts import CHECKS, Report, Verdict, total

MARKS = {
    "passed": ("✓ passed", "green"),
    "failed": ("✗ failed", "bold red"),
    "not_measured": ("not measured", "dim"),
    "not_started": ("not started", "yellow"),
}
TITLES = {"correct": "correct", "technique": "uses the technique", "speed": "fast enough"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _mark(verdict: Verdict, check: str) -> Text:
    if not verdict.started:
        return Text(*MARKS["not_started"]) if check == "correct" else Text("")
    return Text(*MARKS[verdict.checks[check]]) if verdict.points[check] else Text("–", "dim")


def plain(text: str) -> str:
    """Without the control characters that would steer a terminal."""
    return _CONTROL.sub("?", text)


def remarks(verdict: Verdict) -> list[str]:
    printed = [f"It printed:\n{verdict.printed}"] if verdict.printed else []
    return [plain(text) for text in (*verdict.messages, *verdict.notices, *printed)]


def headline(verdict: Verdict) -> str:
    name = verdict.exercise.name
    if not verdict.started:
        return f"○ {name}: not started"
    findings = (
        f"{TITLES[check]}: {verdict.checks[check].replace('_', ' ')}"
        for check in CHECKS
        if verdict.points[check]
    )
    return f"{'✓' if verdict else '✗'} {name}  ({' · '.join(findings)})"


def show_lab(console: Console, title: str, verdicts: list[Verdict]) -> None:
    console.print(Text(title, "bold"), soft_wrap=True)
    table = Table("exercise", *TITLES.values(), "points", box=box.SIMPLE_HEAD, pad_edge=False)
    for verdict in verdicts:
        points = f"{verdict.score:g}/{sum(verdict.points.values()):g}"
        table.add_row(verdict.exercise.name, *(_mark(verdict, c) for c in CHECKS), points)
    console.print(table)
    for verdict in filter(remarks, verdicts):
        console.print(Text(verdict.exercise.name, MARKS[verdict.status][1]))
        console.print(Padding(Text("\n".join(remarks(verdict))), (0, 0, 1, 2), expand=False))


def show_total(console: Console, report: Report) -> None:
    totals = report.as_json()
    score, most, unmeasured = totals["score"], totals["max_score"], totals["unmeasured_score"]
    lost = abs(total([most, -score, -unmeasured]))  # never "-0"
    summary = f"Score: {score:g} of {most:g}. {lost:g} lost or not started"
    console.print(
        Text(summary + (f", {unmeasured:g} not measured." if unmeasured else "."), "bold")
    )
    where = f"Run on {report.gpu}." if report.gpu else "No GPU: simulated and compiled, not timed."
    console.print(
        Text(f"{where} To repeat these inputs: --seed {report.seed}", "dim"), soft_wrap=True
    )
