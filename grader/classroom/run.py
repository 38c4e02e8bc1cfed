"""One `tirx-lab grade`, from the submissions to the gradebook."""

import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from grader import catalogue, display
from grader.classroom import cluster, layouts, marks, pool, publishing, roster, uploads
from grader.classroom.store import Store
from grader.course import Course
from grader.declarations import Lab
from grader.errors import UsageError

MOST_LISTED = 20  # students with notes; the class page has them all


@dataclass(frozen=True)
class Options:
    timeout: float
    jobs: int | None = None
    seed: int | None = None
    roster: Path | None = None
    solutions: Path | None = None
    regrade: tuple[str, ...] = ()
    sbatch: str | None = None  # None: grade here
    require_gpu: bool = False
    require_isolation: bool = False


class Run:
    def __init__(self, course: Course, lab: Lab, out: Path, options: Options, console: Console):
        self.course, self.lab, self.out, self.options = course, lab, out, options
        self.store, self.console = Store(out.resolve()), console

    def say(self, text: str) -> None:
        self.console.print(display.plain(text), soft_wrap=True)

    def grade(self, source: Path) -> None:
        options, store = self.options, self.store
        if options.sbatch is not None and options.timeout > cluster.MAX_TIMEOUT:
            raise UsageError(f"--timeout must be at most {cluster.MAX_TIMEOUT} to fit a Slurm job")
        enrolled = roster.read(options.roster) if options.roster else []
        with uploads.opened(source, self.out) as handed_in:
            students, ignored = layouts.students_of(handed_in, self.lab)
            if not any(student.uploads for student in students):
                raise UsageError(f"{source} holds no submissions")
            with store.locked():
                with self._bar("Waiting for earlier jobs", None) as (_, describe):
                    cluster.wait_for_earlier_jobs(store, describe)
                self._begin(source)
                for student in students:
                    store.stage(student)
                self._forget(options.regrade)
                try:
                    self._here() if options.sbatch is None else self._on_cluster(options.sbatch)
                finally:  # what there is so far
                    if store.read("machine"):
                        self._publish(enrolled, {student.slug for student in students}, ignored)

    def _begin(self, source: Path) -> None:
        lab, options, before = self.lab, self.options, self.store.read("run")
        if before.get("lab", lab.name) != lab.name:
            raise UsageError(f"{self.out} holds the grades of {before['lab']}; name another --out")
        seed = before.get(
            "seed", secrets.randbelow(10**9) if options.seed is None else options.seed
        )
        if options.seed not in (None, seed):
            raise UsageError(f"{self.out} was begun with --seed {seed}; name another --out")
        solution = catalogue.solution_of(lab, options.solutions)
        private = [source, self.out, *([solution.parent] if solution else [])]
        self.store.write("run", {
            "lab": lab.name, "seed": seed, "timeout": options.timeout, "ratios": self.course.ratios,
            "exercises": [exercise.name for exercise in lab.exercises],
            "timed": [exercise.name for exercise in lab.exercises if exercise.points.speed],
            "solutions": solution and str(solution.parent.resolve()),
            "secrets": [str(path.resolve()) for path in private],
            "require_isolation": options.require_isolation,
        })  # fmt: skip

    def _forget(self, names: tuple[str, ...]) -> None:
        known = {slug: self.store.student(slug) for slug in self.store.slugs()}
        chosen = [
            [s for s, who in known.items() if name in ("all", s, who["name"], who["id"])]
            for name in names
        ]
        if not all(chosen):
            raise UsageError(f"--regrade: nobody has the name or id {names[chosen.index([])]!r}")
        for slug in (slug for slugs in chosen for slug in slugs):
            self.store.forget_result(slug)

    @contextmanager
    def _bar(self, label: str, total: int | None) -> Iterator[tuple[partial[None], partial[None]]]:
        """Yields ways to count a student and to describe the state. A log gets plain lines."""
        live, shown = self.console.is_terminal, ""
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=self.console, transient=True, disable=not live) as bar:
            task = bar.add_task(label, total=total)

            def update(state: str = "", done: int | None = None, advance: int = 0) -> None:
                nonlocal shown
                text = f"{label} ({state})" if state else label
                bar.update(task, description=text, completed=done, advance=advance)
                line = f"{text}: {bar.tasks[0].completed:g} of {total}" if total else text
                if not live and line != shown:
                    self.say(shown := line)

            yield partial(update, advance=1), partial(update)

    def _announce(self) -> None:
        machine, slugs = self.store.read("machine"), self.store.slugs()
        if self.options.require_gpu and not machine["gpu"]:
            if not any(map(self.store.result, slugs)):
                (self.store.work / "machine.json").unlink()  # so that a GPU may still take this on
            raise UsageError("--require-gpu, and no GPU is visible")
        done = sum(not self.store.pending(slug) for slug in slugs)
        where = f"on {machine['gpu']['name']}" if machine["gpu"] else "without a GPU"
        resumed = f"; {done} were done before" if done else ""
        self.say(f"Grading {len(slugs)} students' {self.lab.name} {where}{resumed}.")
        self.say(
            "Submissions run isolated, under bubblewrap."
            if machine["isolated"]
            else "Submissions are NOT ISOLATED: they can use the network, and read and change your "
            f"files. Bubblewrap (bwrap) does not work here: {machine['exposed']}."
        )

    def _here(self) -> None:
        with pool.Pool(self.store) as workers:
            with self._bar("Trying out this machine", None):
                workers.survey()
            self._announce()
            jobs = self.options.jobs or pool.default_jobs(bool(self.store.read("machine")["gpu"]))
            for label, timing in (("Checking", False), ("Timing", True)):
                slugs = [slug for slug in self.store.slugs() if self.store.pending(slug, timing)]
                with self._bar(label, len(slugs)) as (advance, _):
                    workers.grade(slugs, timing, jobs, advance)

    def _on_cluster(self, sbatch: str) -> None:
        store, slugs = self.store, self.store.slugs()
        with self._bar("Trying out the cluster", None) as (_, describe):
            cluster.survey(store, sbatch, describe)
        self._announce()
        with self._bar("Grading", len(slugs)) as (_, describe):
            cluster.grade(
                store,
                sbatch,
                lambda state: describe(state, sum(not store.pending(s) for s in slugs)),
            )

    def _publish(
        self, enrolled: list[layouts.Student], present: set[str], ignored: list[str]
    ) -> None:
        lab = marks.measurable(self.lab, self.store.read("machine"))
        every = marks.of_class(lab, self.store, enrolled, present)
        most, whole = marks.maximum(lab), marks.maximum(self.lab)
        summary, kept = publishing.publish(
            self.store, self.course.title, lab, whole, every, ignored
        )
        noted = [s for s in summary.students if s["notes"] or s["status"] == "nothing handed in"]
        for student in noted[:MOST_LISTED]:
            self.say(f"  {student['name']}: {' '.join(student['notes']) or student['status']}")
        if len(noted) > MOST_LISTED:
            self.say(f"  … and {len(noted) - MOST_LISTED} more with notes.")
        if ignored:
            self.say(f"  Nobody's, and ignored: {', '.join(ignored[:MOST_LISTED])}")
        counts = Counter(student["status"] for student in summary.students)
        self.say(", ".join(f"{count} {status}" for status, count in counts.most_common()) + ".")
        if most < whole:
            self.say(f"The maximum is {most:g}: speed worth {whole - most:g} could not be marked.")
        if kept:
            self.say(f"The gradebook had been edited, and that version is now {kept.name}.")
        self.say(f"Wrote gradebook.csv, index.html, results.json and reports/ into {self.out}.")
