"""Grade students side by side, and then time them one at a time.

Each student gets a fresh judging process, forked from one that has PyTorch loaded. So memory does
not grow with the class, and a process that sticks or dies is replaced at nobody else's cost.
"""

import contextlib
import math
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from grader.classroom import machine, marking
from grader.classroom.store import Store
from grader.errors import UsageError

GRACE_SECONDS = 120  # for the judge's own work on an exercise, and a wait for the GPU
MAX_SCRATCH_BYTES = 2 * 2**30
MEMORY_PER_JOB, MAX_GPU_JOBS = 2 * 2**30, 8
TRIES = 2  # one death may be the machine's fault

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([marking.__name__, "IPython.core.inputtransformer2"])


def default_jobs(gpu: bool) -> int:
    most = min(len(os.sched_getaffinity(0)), psutil.virtual_memory().total // MEMORY_PER_JOB)
    return int(max(1, min(most, MAX_GPU_JOBS) if gpu else most))


def _child(errors: Connection, scratch: Path, work: Callable[..., None], *args: object) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        _kill(psutil.Process().children(recursive=True))
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    threading.Thread(target=end_with_parent, daemon=True).start()
    import torch

    torch.set_num_threads(1)
    try:
        work(*args)
    except (UsageError, OSError) as error:  # a full disk is nobody's wrong answer
        errors.send(str(error))


def _kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += max(os.lstat(os.path.join(parent, name)).st_blocks * 512, 4096)
    return total


class Pool:
    """No exercise is begun after `deadline`, on the clock of `time.monotonic`."""

    def __init__(self, store: Store, deadline: float = math.inf) -> None:
        self.store, self.deadline = store, deadline
        self.patience: float = store.read("run")["timeout"] + GRACE_SECONDS
        self.stopping = threading.Event()
        self.scratch = Path(tempfile.mkdtemp(prefix="tirx-class-")).resolve()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _run(self, watch: Callable[[], str], work: Callable[..., None], *args: object) -> str:
        """Do `work` in a process, until `watch` gives a reason to end it. Return why it ended."""
        ours, theirs = _CONTEXT.Pipe(duplex=False)
        process = _CONTEXT.Process(target=_child, args=(theirs, self.scratch, work, *args))
        process.start()
        reason = ""
        try:
            while process.is_alive() and not reason:
                process.join(0.5)
                reason = "interrupted" if self.stopping.is_set() else watch()
        finally:
            if process.is_alive():
                with contextlib.suppress(psutil.Error):
                    _kill([*(own := psutil.Process(process.pid)).children(recursive=True), own])
            process.join()
        if ours.poll():
            raise UsageError(ours.recv())
        return reason or (f"its judge ended with code {process.exitcode}" * bool(process.exitcode))

    def survey(self) -> None:
        if reason := self._run(str, machine.survey, self.store):
            raise UsageError(f"this machine could not be tried out: {reason}")

    def _student(self, slug: str, timing: bool) -> None:
        (scratch := self.scratch / slug).mkdir(exist_ok=True)
        deaths: list[str] = []
        while (left := self.store.pending(slug, timing)) and not self._over():
            watch = self._watch(slug, left, timing)
            reason = self._run(watch, marking.mark, self.store, slug, timing, scratch)
            if self._over() or not (left := self.store.pending(slug, timing)):
                break
            deaths.append(left[0])
            if deaths.count(left[0]) == TRIES:
                self._give_up(slug, left[0], f"stopped twice: {reason}")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(exist_ok=True)
        if timing or not self.store.pending(slug, timing=True):  # else its compiled kernels stay
            shutil.rmtree(scratch, ignore_errors=True)

    def _over(self) -> bool:
        return self.stopping.is_set() or time.monotonic() > self.deadline

    def _watch(self, slug: str, left: list[str], timing: bool) -> Callable[[], str]:
        since = time.monotonic()

        def watch() -> str:
            nonlocal left, since
            if (now := self.store.pending(slug, timing)) != left:
                left, since = now, time.monotonic()
                return "out of time" * self._over()
            if _size(self.scratch / slug) > MAX_SCRATCH_BYTES:
                return f"it wrote over {MAX_SCRATCH_BYTES >> 30} GB of files"
            stuck = time.monotonic() - since > self.patience
            return f"no verdict came in {self.patience:g} s" * stuck

        return watch

    def _give_up(self, slug: str, exercise: str, reason: str) -> None:
        result = self.store.result(slug)
        if exercise:
            result["exercises"][exercise] = marking.stopped(reason)
        else:
            result = {"file": None, "notes": [f"Reading the files was {reason}."], "exercises": {}}
        self.store.save_result(slug, result)

    def grade(
        self, slugs: Sequence[str], timing: bool, jobs: int, advance: Callable[[], None]
    ) -> None:
        def one(slug: str) -> None:
            try:
                self._student(slug, timing)
            except BaseException:
                self.stopping.set()
                raise
            advance()

        with ThreadPoolExecutor(1 if timing else jobs) as threads:
            try:
                list(threads.map(one, slugs))
            except BaseException:
                self.stopping.set()
                raise
