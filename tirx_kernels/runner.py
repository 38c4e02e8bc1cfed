"""The command line: `python -m tirx_kernels list|test|bench|compare|inspect|new|crosscheck|doctor`.

Exit codes: 0 if all passed, 1 if something failed or missed its target, 2 for a wrong command.
"""

import contextlib
import json
import os
import shlex
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.progress import track

from tirx_kernels.bench_suite import changes, results, tables, upstream
from tirx_kernels.toolchain import Architecture, architecture

if TYPE_CHECKING:
    from tirx_kernels.bench_suite.spec import Case, Operator
    from tirx_kernels.bench_suite.workers import Task

app = typer.Typer(
    help="List, test, time and inspect the library's operators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
console = Console(highlight=False, markup=False)
errors = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

MAX_JOBS = 16  # each holds a compiler, and on a GPU a context
DEFAULT_JOBS = min(len(os.sched_getaffinity(0)), MAX_JOBS)
DEFAULT_TIMEOUT = 600  # seconds; the slowest case compiles in a fifth of that
STANDARD_VARIANTS = ("sm_90a", "sm_80", "sm_86")  # Hopper, and portable in 163 KB and in 99 KB

Rows = list[dict[str, Any]]
Names = Annotated[
    list[str] | None,
    typer.Argument(help="Operators, families or .py files of your own; all if none."),
]
JsonFile = Annotated[Path | None, typer.Option("--json", help="Also write the results here.")]
Archs = Annotated[list[str] | None, typer.Option("--arch", help="Such as sm_80; may be repeated.")]
Match = Annotated[str, typer.Option("--case", help="Only cases whose name contains this.")]
Jobs = Annotated[int, typer.Option(min=1, help="Processes to work in.")]
Timeout = Annotated[
    int, typer.Option(min=1, max=10**6, help="Seconds for a case, unless --jobs 1.")
]


def _refuse(reason: object) -> NoReturn:
    errors.print(f"error: {reason}")
    raise typer.Exit(2)


def _check_writable(*paths: Path | None) -> None:
    """Before the work, not after it."""
    for path in filter(None, paths):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            _refuse(f"cannot write {path}: it is a folder, or its folder is missing or read-only")


def _write(path: Path | None, content: object) -> None:
    if path:
        path.write_text(json.dumps(content, indent=1) + "\n")


def _select(names: list[str] | None) -> "list[Operator]":
    from tirx_kernels.bench_suite import own
    from tirx_kernels.bench_suite.jobs import operators

    known = operators().values()
    from_files: list[Operator] = []
    for name in dict.fromkeys(names or ()):
        if name.endswith(".py"):
            try:
                from_files += own.load(Path(name))
            except ValueError as error:
                _refuse(error)
        elif not any(name in (operator.name, operator.family) for operator in known):
            _refuse(
                f"no operator or family {name!r}; give the path of a .py file of your own, "
                f"or one of {', '.join(operators())}"
            )
    return [op for op in known if not names or op.name in names or op.family in names] + from_files


def _matching(cases: "Sequence[Case]", text: str) -> "list[Case]":
    return [case for case in cases if text in case.name]


def _seeds(operator: "Operator", seeds: range, text: str) -> list[int]:
    """Those whose drawn cases match."""
    try:
        return [seed for seed in seeds if text in operator.draw(seed).name]
    except ValueError as error:
        _refuse(error)


def _architectures(names: Sequence[str], operator: "Operator") -> list[Architecture]:
    try:
        chosen = [architecture(name) for name in names]
    except ValueError as error:
        _refuse(error)
    for arch in chosen:
        if arch.name not in operator.architectures:
            _refuse(f"{operator.name} is for {', '.join(operator.architectures)}, not {arch.name}")
    return chosen


def _tell(rows: Rows) -> None:
    for row in (row for row in rows if row["status"] == "failed"):
        console.print(f"{row['operator']} {row['case']} as {row['arch']}: {row['message']}")
        if "repeat" in row:
            console.print(f"  Repeat it with: {row['repeat']}", soft_wrap=True)


def _spread(
    tasks: "Sequence[Task]", jobs: int, seconds: float, label: str,
    keep: Callable[[Rows], None] = lambda rows: None,
) -> Rows:  # fmt: skip
    """All tasks' rows. Failures are told at once, and `keep` gets what there is, come what may."""
    from tirx_kernels.bench_suite import workers

    if not tasks:
        _refuse("no case matches; `list --json FILE` names them all")
    done: list[Rows] = [[] for _ in tasks]
    try:
        with contextlib.closing(workers.spread(tasks, jobs, seconds)) as ended:
            for index, rows in track(ended, label, len(tasks), console=errors, transient=True):
                done[index] = rows
                _tell(rows)
    finally:
        everything = [row for rows in done for row in rows]
        if everything:
            keep(everything)
    return everything


def _conclude(rows: Rows, where: str) -> None:
    failed = sum(row["status"] == "failed" for row in rows)
    console.print(f"{len(rows) - failed} passed, {failed} failed ({where})")
    raise typer.Exit(1 if failed else 0)


def _room(jobs: int, gigabytes: int = 4) -> int:
    """As many of these processes as the GPU has memory for."""
    import torch

    return max(1, min(jobs, torch.cuda.get_device_properties(0).total_memory // (gigabytes << 30)))


@app.command("list")
def list_operators(names: Names = None, json_file: JsonFile = None) -> None:
    """Show the operators, and the modules of mlc-ai/tirx-kernels that they stand for."""
    _check_writable(json_file)
    rows = [
        {
            "name": operator.name,
            "family": operator.family,
            "summary": operator.summary,
            "architectures": list(operator.architectures),
            "has_run": operator.has_run,
            "upstream": list(upstream.MODULES.get(operator.name, ())),
            "peers": list(operator.peers),
            "cases": list(operator.cases),
        }
        for operator in _select(names)
    ]
    console.print(tables.operators(rows))
    if any(row["upstream"] for row in rows):
        console.print(tables.upstream(rows))
    _write(json_file, rows)


@app.command()
def test(
    names: Names = None,
    json_file: JsonFile = None,
    archs: Archs = None,
    match: Match = "",
    simulate: Annotated[bool, typer.Option("--simulate", help="Even if there is a GPU.")] = False,
    stress: Annotated[
        bool,
        typer.Option(
            "--stress", help="Also odd and vast layouts, threads, a stream, 1,000 repeats."
        ),
    ] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Of the inputs and the draws.")] = 0,
    draws: Annotated[
        int, typer.Option(min=0, help="Also this many drawn shapes and options for each operator.")
    ] = 0,
    jobs: Jobs = DEFAULT_JOBS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Check operators against float64, on the GPU if there is one, else in the simulator."""
    import torch

    from tirx_kernels.bench_suite import jobs as work
    from tirx_kernels.bench_suite.stress import GPU_GIGABYTES
    from tirx_kernels.launch.targets import gpu_architecture

    _check_writable(json_file)
    gpu = gpu_architecture(0) if torch.cuda.is_available() and not simulate else None
    tasks = []
    for operator in _select(names):
        variants = _architectures(archs or STANDARD_VARIANTS, operator)
        if gpu and gpu.capability < min(arch.capability for arch in variants):
            _refuse(f"{gpu.card} ({gpu.name}) is too old for these kernels; add --simulate")
        if gpu:  # it can also run the portable kernels of any older card with less shared memory
            older = [arch for arch in variants if arch.capability < min(gpu.capability, 90)]
            runnable = [gpu, *(arch for arch in older if arch.shared_bytes <= gpu.shared_bytes)]
            if archs and not {arch.name for arch in variants} <= {arch.name for arch in runnable}:
                _refuse(f"{gpu.card} cannot run the kernels of {', '.join(archs)}; add --simulate")
            variants = [a for a in runnable if not archs or a.name in {v.name for v in variants}]
        cases: list[tuple[str | None, int]] = [
            (case.name, seed)
            for case in _matching(operator.tests, match)
            if gpu or not case.gpu_only
        ]
        cases += [(None, each) for each in _seeds(operator, range(seed, seed + draws), match)]
        device = "cuda" if gpu else "cpu"
        tasks += [
            work.Test(work.address(operator), case, arch, device, its_seed, stress)
            for arch in variants
            for case, its_seed in cases
        ]
    run = {"format": results.FORMAT, "device": gpu.card if gpu else "cpu", "planned": len(tasks)}
    if gpu:
        jobs = _room(jobs, GPU_GIGABYTES) if stress else _room(jobs)
    rows = _spread(
        tasks, jobs, timeout, "Testing",
        keep=lambda rows: _write(json_file, run | {"tests": rows}),
    )  # fmt: skip
    _conclude(rows, f"on {gpu.card}" if gpu else "simulated")


@app.command()
def bench(
    names: Names = None,
    json_file: JsonFile = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the results into this PNG or SVG.")
    ] = None,
    match: Match = "",
    jobs: Jobs = DEFAULT_JOBS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Time operators beside their peers. Needs a GPU; the targets are set for Hopper."""
    import torch

    from tirx_kernels.bench_suite import benchmark
    from tirx_kernels.bench_suite import jobs as work
    from tirx_kernels.launch.targets import gpu_architecture

    _check_writable(json_file, plot)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        _refuse(f"--plot must end in .png, .svg or .pdf, got {plot.name}")
    chosen = [
        (op, row, _matching(row.cases, match)) for op in _select(names) for row in op.benchmarks
    ]
    if not torch.cuda.is_available():
        _refuse(f"bench needs a GPU. A recorded run is in {results.RECORDED}")
    gpu = gpu_architecture(0)
    tasks = [work.Warm(work.address(op), c.name, gpu) for op, _, cases in chosen for c in cases]
    failures = _spread(tasks, _room(jobs), timeout, "Compiling")
    rows: Rows = []
    run = {"format": results.FORMAT, **results.provenance(), "benchmarks": rows}
    for operator, row, cases in chosen:
        broken = {each["case"] for each in failures if each["operator"] == operator.name}
        timed = []
        for case in track(cases, f"Timing {row.name}", console=errors, transient=True):
            try:
                timed += [] if case.name in broken else [benchmark.measure(operator, case)]
            except Exception as error:
                failures += work.Warm(work.address(operator), case.name, gpu).failed(error)
                _tell(failures[-1:])
        if timed:
            rows.append(benchmark.summarise(operator, row, timed))
            if len(timed) < len(row.cases) or gpu.capability != 90:
                rows[-1]["target"] = None
            console.print(tables.benchmark(rows[-1]))
        if rows:  # row by row, so that a run that is stopped leaves what it has measured
            _write(json_file, run | {"failures": failures})
    console.print(f"Measured on {run['gpu']}. Cases that failed: {len(failures)}.")
    if plot and rows:
        from tirx_kernels import viz

        viz.benchmark(run).savefig(plot)
    raise typer.Exit(int(bool(failures) or any(x["speed"] < (x["target"] or 0) for x in rows)))


@app.command()
def compare(
    after: Annotated[Path, typer.Argument(help="What `bench --json` wrote.")],
    before: Annotated[
        Path | None, typer.Option(help="An earlier run; by default the recorded one.")
    ] = None,
    margin: Annotated[
        float, typer.Option(min=0, max=1, help="A change that is ignored, besides the noise.")
    ] = 0.02,
    json_file: JsonFile = None,
) -> None:
    """Compare two runs of bench, and flag each loss beyond the noise."""
    _check_writable(json_file)
    if json_file and json_file.resolve() in {run.resolve() for run in (before, after) if run}:
        _refuse(f"--json would overwrite the run in {json_file}")
    try:
        earlier = changes.read(before) if before else changes.recorded()
        rows = changes.compare(earlier, changes.read(after), margin)
    except ValueError as error:
        _refuse(error)
    console.print(tables.changes(rows))
    _write(json_file, {"format": results.FORMAT, "gpu": earlier[0], "changes": rows})
    verdicts = Counter(row["verdict"] for row in rows)
    console.print(", ".join(f"{verdict}: {n}" for verdict, n in verdicts.most_common()))
    raise typer.Exit(1 if verdicts["loss"] else 0)


@app.command()
def inspect(
    names: Names = None,
    json_file: JsonFile = None,
    archs: Archs = None,
    match: Match = "",
    everything: Annotated[
        bool, typer.Option("--all", help="Every case, for every architecture that is claimed.")
    ] = False,
    jobs: Jobs = DEFAULT_JOBS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Compile without a GPU, and show instructions, registers, spills and shared memory."""
    from tirx_kernels.bench_suite import jobs as work

    _check_writable(json_file)
    tasks = []
    for operator in _select(names):
        cases = _matching(list(operator.cases.values()), match)
        if not (everything or match):
            cases = [row.cases[0] for row in operator.benchmarks if row.target] or cases[:1]
        default = operator.architectures if everything else STANDARD_VARIANTS[:1]
        variants = _architectures(archs or default, operator)
        address = work.address(operator)
        tasks += [work.Inspect(address, case.name, arch) for arch in variants for case in cases]
    rows = _spread(
        tasks, jobs, timeout, "Compiling",
        keep=lambda rows: _write(json_file, {"format": results.FORMAT, "kernels": rows}),
    )  # fmt: skip
    console.print(tables.kernels(rows))
    _conclude(rows, "compiled, not run")


@app.command()
def new(name: Annotated[Path, typer.Argument(help="Such as swish, or kernels/swish.py.")]) -> None:
    """Write a working operator into NAME.py, for you to change."""
    from tirx_kernels.bench_suite import own

    _select(None)  # registers the library's names
    try:
        path = own.create(name)
    except ValueError as error:
        _refuse(error)
    command = f"python -m tirx_kernels test {shlex.quote(str(path))}"
    console.print(f"Wrote {path}. Try it with: {command}", soft_wrap=True)


@app.command()
def crosscheck(
    json_file: JsonFile = None,
    recorded: Annotated[bool, typer.Option("--recorded", help="Even if there is a GPU.")] = False,
    keep: Annotated[Path | None, typer.Option(help="A folder for the tools' raw reports.")] = None,
    jobs: Jobs = DEFAULT_JOBS,
) -> None:
    """Compare the simulator with Nsight Compute and racecheck; without a GPU, as recorded."""
    import torch

    from tirx_kernels.bench_suite.crosscheck import comparison

    _check_writable(json_file)
    if keep and not (keep.is_dir() and os.access(keep, os.W_OK)):
        _refuse(f"--keep needs a folder that exists and can be written, got {keep}")
    recorded = recorded or not torch.cuda.is_available()
    run = results.recorded("crosscheck") if recorded else _ask_the_hardware(keep, jobs)
    run |= comparison.compare(run)
    console.print(*(tables.counts(run["accesses"], space) for space in ("global", "shared")))
    console.print(tables.races(run["races"]))
    _write(json_file, run)
    rows = run["accesses"] + run["races"]
    for row in (row for row in rows if row["message"]):
        what = [row[key] for key in ("case", "space", "direction") if key in row]
        console.print(f"{', '.join(what)}: {row['message']}")
    where = f"{'not run here: recorded' if recorded else 'measured'} on {run['gpu']}"
    n = Counter(row["status"] for row in rows)
    console.print(
        f"{n['passed']} agree, {n['disputed']} disputed, {n['failed']} disagree ({where})"
    )
    raise typer.Exit(1 if n["failed"] else 0)


def _ask_the_hardware(keep: Path | None, jobs: int) -> dict[str, Any]:
    from tirx_kernels.bench_suite.crosscheck import hardware
    from tirx_kernels.launch.targets import gpu_architecture
    from tirx_kernels.toolchain import inspectors

    with tempfile.TemporaryDirectory() as temporary:
        folder = (keep or Path(temporary)).resolve()
        try:
            versions = {tool: inspectors.version(tool) for tool in ("ncu", "compute-sanitizer")}
            run = {"format": results.FORMAT, **results.provenance()}
            run["versions"] |= versions
            (folder / "provenance.json").write_text(json.dumps(run))
            with errors.status("Compiling, and running Nsight Compute and racecheck"):
                hardware.collect(gpu_architecture(0), folder, jobs)
                return run | hardware.read(folder)
        except inspectors.InspectionError as error:
            _refuse(f"{error}. Add --recorded to compare with the recorded figures")


@app.command()
def doctor(json_file: JsonFile = None) -> None:
    """Say what this machine can check, and how to mend what is missing."""
    from tirx_kernels.bench_suite.doctor import examine

    _check_writable(json_file)
    with errors.status("Trying the compilers"):
        findings = examine()
    console.print(tables.findings(findings))
    _write(json_file, {"format": results.FORMAT, "findings": findings})
    raise typer.Exit(int(any(finding["status"] == "missing" for finding in findings)))
