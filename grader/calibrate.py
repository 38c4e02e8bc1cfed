"""Measure the solutions on this GPU, for targets and the ladder: `python -m grader.calibrate`."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from grader import catalogue, judge, ladder, reading, speed
from grader.declarations import Kernel
from grader.errors import Failed
from grader.submission import Submission
from tirx_kernels.bench_suite import results


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Labs; all if none.")] = None,
    output: Annotated[Path, typer.Option("--json", help="Where to write.")] = speed.SHIPPED,
    plot: Annotated[Path | None, typer.Option(help="Only draw the shipped ladder, here.")] = None,
) -> None:
    """Add this card's ratios to the shipped calibration. The GPU must be otherwise idle."""
    if plot:
        ladder.ladder().savefig(plot, facecolor="white")
        return
    if not (gpu := judge.find_gpu()):
        typer.echo("error: there is no GPU to measure", err=True)
        raise typer.Exit(2)
    rungs = {name for flight in ladder.RUNGS.values() for _, name, _ in flight}
    attempts = [
        judge.Attempt(lab, kernel, Submission(reading.read(path)), judge.Settings(0, gpu))
        for name in names or ["all"]
        for lab in catalogue.find_labs(name)
        if (path := catalogue.solution_of(lab, None))
        for kernel in lab.exercises
        if isinstance(kernel, Kernel) and (kernel.points.speed or kernel.name in rungs)
        if kernel.runs_on(gpu.capability)
    ]
    calibration, failures = results.load(speed.SHIPPED), 0
    ratios = calibration["ratios"].setdefault(gpu.name, {})
    calibration.setdefault("measured", {})[gpu.name] = results.provenance()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda attempt: attempt.examine(keep=True), attempts))
    for attempt in attempts:
        name = attempt.exercise.name
        try:
            if not attempt.verdict:
                raise Failed("\n".join(attempt.verdict.messages))
            measured = attempt.measure()
            ratios[name] = round(measured.ratio, 4)
            typer.echo(f"{name}: {measured.microseconds:.1f} µs, {measured.ratio:.3f} of its peer")
        except Failed as failure:
            failures += 1
            typer.echo(f"{name} failed: {failure}", err=True)
        finally:
            attempt.close()
    if not (failures and output == speed.SHIPPED):
        output.write_text(json.dumps(calibration, indent=1) + "\n")
    raise typer.Exit(1 if failures else 0)


if __name__ == "__main__":
    typer.run(main)
