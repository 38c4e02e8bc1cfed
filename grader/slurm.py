"""Send work to a Slurm cluster, whose nodes must see this Python and the job's folder."""

import re
import shlex
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from grader.errors import UsageError

MINUTES = 15
REQUEST = (f"--time={MINUTES}", "--nodes=1", "--ntasks=1", "--cpus-per-task=2", "--export=ALL")
MEMORY, ONE_GPU = "--mem=16G", "--gres=gpu:1"
MAX_TASKS = 1000  # Slurm's default limit on an array
POLL_SECONDS = 1, 15  # at first, and at most: the controller serves the whole cluster
PATIENCE_SECONDS = 300  # with a controller that does not answer


def _run(*command: str, script: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, input=script, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise UsageError(
            f"--slurm needs `{command[0]}`, which is not on PATH; use a cluster's login node"
        ) from None


def submit(name: str, commands: Sequence[Sequence[str]], folder: Path, options: str) -> str:
    """Start an array whose task i runs `commands[i]` here and prints into `log_of(folder, i)`.

    `options` are for sbatch, and override ours. Returns the job's number.
    """
    try:
        own = shlex.split(options)
    except ValueError as error:
        raise UsageError(f"--sbatch {options!r} cannot be split into options: {error}") from None
    request = [*REQUEST, f"--job-name={name}", f"--array=0-{len(commands) - 1}"]
    request += [] if any(re.match("--mem", word) for word in own) else [MEMORY]
    request += [] if any(re.match("--gres|--gpus|-G", word) for word in own) else [ONE_GPU]
    cases = "".join(f"{i}) exec {shlex.join(command)} ;;\n" for i, command in enumerate(commands))
    script = f"#!/bin/sh\ncd {shlex.quote(str(Path.cwd()))} || exit\n"
    script += f'case "$SLURM_ARRAY_TASK_ID" in\n{cases}esac\n'
    folder.mkdir(parents=True, exist_ok=True)
    places = f"--chdir={folder.resolve()}", "--output=%a.log"
    done = _run("sbatch", "--parsable", *request, *own, *places, script=script)
    if done.returncode or not (job := re.search(r"^(\d+)(;.*)?$", done.stdout, re.M)):
        raise UsageError(
            f"Slurm refused the job: {done.stderr.strip()}\nIt asked for {' '.join(request)}. Add "
            'or change options as in --sbatch="--partition=gpu"; --gres=none asks for no GPU'
        )
    return job[1]


def log_of(folder: Path, task: int) -> str:
    try:
        return (folder / f"{task}.log").read_text(errors="replace")
    except OSError:
        return f"it left no log in {folder}: was it cancelled, or can the nodes not see the folder?"


def wait(job: str, watch: Callable[[str], None]) -> None:
    """Return when no task is left. `watch` hears how they stand, such as "2 running"."""
    pause, answered = float(POLL_SECONDS[0]), time.monotonic()
    while True:
        done = _run("squeue", "--noheader", "--array", f"--jobs={job}", "--format=%T|%r")
        if done.returncode == 0 or "Invalid job id" in done.stderr:
            if not (tasks := [line.partition("|") for line in done.stdout.splitlines()]):
                return
            running = sum(state != "PENDING" for state, _, _ in tasks)
            reasons = ", ".join(sorted({why for state, _, why in tasks if state == "PENDING"}))
            waiting = f", {len(tasks) - running} waiting ({reasons})" if reasons else ""
            watch(f"job {job}: {running} running{waiting}")
            answered = time.monotonic()
        elif time.monotonic() - answered > PATIENCE_SECONDS:
            raise UsageError(f"squeue cannot say how job {job} stands: {done.stderr.strip()}")
        time.sleep(pause)
        pause = min(1.2 * pause, POLL_SECONDS[1])


def cancel(job: str) -> None:
    _run("scancel", job)
