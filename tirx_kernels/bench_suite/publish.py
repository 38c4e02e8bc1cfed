"""Make a run of `bench` the recorded one, and redo the manual's pictures and figures from it."""

import json
import re
from pathlib import Path
from typing import Any

import typer

from tirx_kernels import viz
from tirx_kernels.bench_suite import changes, results
from tirx_kernels.bench_suite.benchmark import summarise
from tirx_kernels.bench_suite.jobs import operators
from tirx_kernels.bench_suite.spec import Operator

PAGES = ("README.md", "docs/performance.md")
QUOTE = re.compile(r"^(\| `(\w+)` \|.*\| )(\d+\.\d{3})(?= \|$)", re.M)  # an operator and its speed

Run = dict[str, Any]


def by_family(run: Run, partial: bool = False) -> dict[str, Run]:
    """A family is recorded whole, unless a `partial` run is to replace just the cases it has."""
    known = operators()
    timed = {(row["operator"], case["case"]) for row in run["benchmarks"] for case in row["cases"]}
    if strangers := sorted({name for name, _ in timed} - known.keys()):
        raise ValueError(f"{', '.join(strangers)} is not the library's")
    source = {key: value for key, value in run.items() if key != "failures"}
    parts = {}
    for family in sorted({known[name].family for name, _ in timed}):
        own = [op for op in known.values() if op.family == family]
        wanted = {(op.name, c.name) for op in own for row in op.benchmarks for c in row.cases}
        rows = [row for row in run["benchmarks"] if known[row["operator"]].family == family]
        if partial:
            rows = _completed(own, rows, results.recorded(family))
        elif missing := sorted(wanted - timed):
            raise ValueError(
                f"the run lacks {len(missing)} of {family}'s cases, such as {missing[0]}; "
                "--partial keeps their recorded figures"
            )
        parts[family] = source | {"benchmarks": rows}
    return parts


def _completed(own: list[Operator], rows: list[Run], old: Run) -> list[Run]:
    """A case that is kept names its own commit. A row that still lacks a case is left out."""
    cases: dict[tuple[str, str], Run] = {}
    targets = {}
    for part, origin in ((old["benchmarks"], {"commit": old["commit"]}), (rows, {})):
        for row in part:
            cases |= {(row["operator"], case["case"]): origin | case for case in row["cases"]}
            if row["target"]:
                targets[row["operator"], row["name"]] = row["target"]
    whole = []
    for op, declared in ((each, row) for each in own for row in each.benchmarks):
        keys = [(op.name, case.name) for case in declared.cases]
        if all(key in cases for key in keys):
            target = declared.target or targets.get((op.name, declared.name))
            whole.append(summarise(op, declared, [cases[key] for key in keys]) | {"target": target})
    return whole


def requoted(page: str, old: Run, new: Run) -> str:
    """A table's line belongs to the recorded row whose speed it quotes."""
    speeds = {(row["operator"], row["name"]): row["speed"] for row in new["benchmarks"]}
    successors: dict[tuple[str, str], list[float]] = {}
    for row in old["benchmarks"]:
        if row["target"] and (speed := speeds.get((row["operator"], row["name"]))):
            successors.setdefault((row["operator"], f"{row['speed']:.3f}"), []).append(speed)

    def replace(line: re.Match[str]) -> str:
        waiting = successors.get((line[2], line[3]))  # rows that tie stand in the recorded order
        return f"{line[1]}{waiting.pop(0):.3f}" if waiting else line[0]

    return QUOTE.sub(replace, page)


def publish(path: Path, checkout: Path, partial: bool = False) -> list[str]:
    """Returns the families. Nothing is written if the run is refused."""
    gpu, _ = changes.read(path)
    if gpu != (usual := changes.recorded()[0]):
        raise ValueError(f"the recorded runs are from an {usual}, and this one from {gpu}")
    pages = {checkout / name: (checkout / name).read_text(encoding="utf-8") for name in PAGES}
    parts = by_family(results.load(path), partial)
    for family, run in parts.items():
        old = results.recorded(family)
        pages = {page: requoted(text, old, run) for page, text in pages.items()}
        viz.benchmark(run).savefig(checkout / "docs" / f"{family}.png")
    for family, run in parts.items():
        (results.RECORDED / f"{family}.json").write_text(json.dumps(run, indent=1) + "\n")
    for page, text in pages.items():
        page.write_text(text, encoding="utf-8")
    return list(parts)


def main(run: Path, partial: bool = False) -> None:
    """Record RUN, which `bench --json` wrote for whole families. Use it in a checkout's root.

    With --partial, cases that RUN lacks keep their recorded figures.
    """
    try:
        families = publish(run, Path.cwd(), partial)
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None
    print(f"Recorded {', '.join(families)}. New rows, missed targets and prose are yours to edit.")


if __name__ == "__main__":
    typer.run(main)
