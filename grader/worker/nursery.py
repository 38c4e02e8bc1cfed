"""Import everything once, then fork a worker whenever the judge asks for one."""

import contextlib
import ctypes
import logging
import os
import resource
import signal
import socket
import warnings
from pathlib import Path

import psutil

import tirx_kernels.sim.evaluator
import tirx_kernels.sim.triton_interpreter
import tirx_kernels.toolchain.tilelang_backend
import tirx_kernels.toolchain.triton_backend  # noqa: F401
from grader.worker import requests

PR_SET_CHILD_SUBREAPER = 36
MAX_FILE_BYTES = 2**30


def serve() -> None:
    """The judge's socket is standard input. Student code gets an empty one instead."""
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    logging.getLogger("tilelang").setLevel(logging.CRITICAL + 1)  # it logs what it also raises
    warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
    _adopt_orphans()
    workers: set[int] = set()
    try:
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, 64, 2)
            if request == b"fork":
                reply = _fork(control, *descriptors)
                workers.add(reply)
            elif request:
                workers.discard(pid := int(request.split()[1]))
                reply = _end(pid)
                _end_strays(workers)
            else:
                break
            control.send(str(reply).encode())
    finally:  # the judge has gone, perhaps killed
        for pid in workers:
            _end(pid)
        _end_strays(set())
        os._exit(0)


def _fork(control: socket.socket, channel: int, output: int) -> int:
    if pid := os.fork():
        os.close(channel)
        os.close(output)
        return pid
    try:
        os.setsid()
        control.close()
        _adopt_orphans()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))
        with contextlib.suppress(OSError):  # short of memory, the kernel kills a worker first
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.dup2(output, 1)
        os.dup2(output, 2)
        requests.serve(socket.socket(fileno=channel))
    finally:
        os._exit(1)


def _end(pid: int) -> int:
    for kill in (os.killpg, os.kill):  # it has no group until it has called setsid
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _adopt_orphans() -> None:
    """So that no process leaves the family, and its limits, by outliving its parent."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _end_strays(workers: set[int]) -> None:
    """What an ended worker left behind has become ours. So do the children of those, in turn."""
    while strays := [child for child in psutil.Process().children() if child.pid not in workers]:
        for stray in strays:
            stray.kill()
        for stray in strays:
            os.waitpid(stray.pid, 0)
