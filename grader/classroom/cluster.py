"""Spread a class over Slurm: arrays of short jobs, one after another, until nobody is left."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from grader import slurm
from grader.classroom import pool
from grader.classroom.store import Store
from grader.errors import UsageError
from grader.processes import python_command

STUDENTS_PER_JOB = 8
MAX_TIMEOUT = 600  # seconds: one exercise must fit into a job, beside its start


def job() -> None:
    """One task. It begins no exercise that might not end within the job's limit."""
    start, (folder, *slugs) = time.monotonic(), sys.argv[1:]
    store = Store(Path(folder))
    latest = start + 60 * slurm.MINUTES - store.read("run")["timeout"] - pool.GRACE_SECONDS
    try:
        with pool.Pool(store, latest) as workers:
            workers.survey()
            jobs = pool.default_jobs(bool(store.read("machine")["gpu"]))
            for first in range(0, len(slugs), jobs):  # so that those examined are timed here too
                for timing in (False, True):
                    workers.grade(slugs[first : first + jobs], timing, jobs, lambda: None)
    except UsageError as error:
        sys.exit(f"error: {error}")


def wait_for_earlier_jobs(store: Store, watch: Callable[[str], None]) -> None:
    """Those of a run that was interrupted may still be at work."""
    if number := store.read("slurm").get("job"):
        slurm.wait(number, watch)
        store.write("slurm", {})


def _round(
    store: Store, batches: list[list[str]], options: str, watch: Callable[[str], None]
) -> str:
    """Returns the end of a task's log, for when nothing came of it."""
    code = "from grader.classroom import cluster; cluster.job()"
    commands = [[*python_command(code), str(store.folder), *batch] for batch in batches]
    logs = store.work / "slurm" / str(len(list(store.work.glob("slurm/*"))))
    name = f"tirx-{store.read('run')['lab']}"
    store.write("slurm", {"job": slurm.submit(name, commands, logs, options)})
    wait_for_earlier_jobs(store, watch)
    return f"The first one's log is in {logs}:\n{slurm.log_of(logs, 0).strip()[-1000:]}"


def survey(store: Store, options: str, watch: Callable[[str], None]) -> None:
    """One job goes ahead, to fix the GPU model and the targets for all."""
    timed, known = store.read("run")["timed"], store.read("machine")
    if not known or (known["gpu"] and set(timed) - set(known["targets"])):
        log = _round(store, [[]], options, watch)
        if not store.read("machine"):
            raise UsageError(f"the job that tries out the cluster failed. {log}")


def grade(store: Store, options: str, watch: Callable[[str], None]) -> None:
    def left() -> dict[str, list[str]]:
        return {slug: names for slug in store.slugs() if (names := store.pending(slug))}

    while before := left():
        slugs = list(before)[: STUDENTS_PER_JOB * slurm.MAX_TASKS]
        batches = [slugs[i : i + STUDENTS_PER_JOB] for i in range(0, len(slugs), STUDENTS_PER_JOB)]
        log = _round(store, batches, options, watch)
        if left() == before:
            raise UsageError(f"a whole round of jobs graded nothing. {log}")
