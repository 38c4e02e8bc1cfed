"""Worker processes from the judge's side: starting them, limiting them, ending them.

Importing the compilers takes seconds. One nursery process does it once and forks a fresh worker
for each exercise, so that a check starts warm and still shares nothing with the last.
"""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from torch import Tensor

from grader import wire
from grader.errors import Failed, NotStarted, UsageError

POLL_SECONDS = 0.1
SHOWN_OUTPUT_BYTES = 2000
_START = "from grader.worker import nursery; nursery.serve()"


@dataclass(frozen=True)
class Limits:
    seconds: float = 300
    memory_bytes: int = 8 * 2**30
    output_bytes: int = 16 * 2**20
    processes: int = 256  # an autotuner may run a compiler on every core


def python_command(code: str) -> list[str]:
    """Run `code` with this very grader and library, wherever they are installed."""
    prelude = "import sys; sys.path[0] = sys.argv.pop(1); "
    return [sys.executable, "-u", "-c", prelude + code, str(Path(__file__).parents[1])]


class _Nursery:
    def __init__(self) -> None:
        self.sandbox: Sequence[str] = ()  # a command that runs the rest of its arguments
        self.environment: Mapping[str, str] = os.environ
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None
        atexit.register(self.close)

    def start(self) -> None:
        """Returns at once; the imports go on meanwhile."""
        with self.lock:
            if self.process and self.process.poll() is None:
                return
            self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self.log = tempfile.TemporaryFile()  # noqa: SIM115  open as long as the process lives
            environment = dict(self.environment) | {
                "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking CUDA itself would forbid forking
                "OMP_NUM_THREADS": "1",  # nor do thread pools survive a fork
                "OPENBLAS_NUM_THREADS": "1",
                "MPLBACKEND": "agg",
                "TRITON_INTERPRET": "0",
            }
            with theirs:
                self.process = subprocess.Popen(
                    [*self.sandbox, *python_command(_START)],
                    stdin=theirs.fileno(),
                    stdout=self.log,
                    stderr=self.log,
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for the judge, which then ends the rest
                )

    def ask(self, request: str, descriptors: Sequence[int] = ()) -> int:
        with self.lock:
            try:
                socket.send_fds(self.control, [request.encode()], descriptors)
                return int(self.control.recv(64))
            except (OSError, ValueError):
                self.log.seek(0)
                reason = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
                self.close()
                raise UsageError(
                    f"the grader's worker stopped ({reason or 'it was killed'}); "
                    "`python -m tirx_kernels doctor` checks this installation"
                ) from None
            except KeyboardInterrupt:
                self.close()  # or its late reply would be taken for the next one
                raise

    def find(self, pid: int) -> psutil.Process | None:
        """The worker that the nursery knows as `pid`. A sandbox numbers processes its own way."""
        with contextlib.suppress(psutil.Error):
            if not self.sandbox:
                return psutil.Process(pid)
            depth = len(_numbers_of(os.getpid()))
            inside = psutil.Process(self.process.pid).children(True) if self.process else []
            return next((p for p in inside if _numbers_of(p.pid)[depth:] == [pid]), None)
        return None

    def demolish(self) -> None:
        """The kernel ends all of a sandbox's processes at once, however fast they multiply."""
        if self.sandbox and self.process:
            self.process.kill()
            self.process.wait()
            self.close()

    def close(self) -> None:
        if self.process:
            self.control.close()  # at which it ends its workers and itself
            self.process = None


def _numbers_of(pid: int) -> list[int]:
    """A process's number in each namespace that it is in, from the outermost on."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith("NSpid:"):
                return [int(number) for number in line.split()[1:]]
    return []


NURSERY = _Nursery()


class Worker:
    """One process of student code. Time counts only while the judge waits for it."""

    def __init__(self, limits: Limits) -> None:
        NURSERY.start()
        self._nursery = NURSERY.process
        self.limits, self.seconds_left = limits, limits.seconds
        self.exit_code: int | None = None
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(POLL_SECONDS)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  closed with the worker
        with theirs:
            self.pid = NURSERY.ask("fork", [theirs.fileno(), self._output.fileno()])
        self._leader = NURSERY.find(self.pid)

    def ask(
        self, request: wire.Message, tensors: Sequence[Tensor] = ()
    ) -> tuple[wire.Message, list[Tensor]]:
        deadline = time.monotonic() + self.seconds_left
        try:
            wire.send(self._channel, request, tensors, lambda: self._enforce(deadline))
            reply, results = wire.receive(self._channel, lambda: self._enforce(deadline))
        except (EOFError, OSError):
            raise Failed(self._obituary()) from None
        except (ValueError, TypeError, RecursionError) as error:
            raise Failed(f"the result could not be read: {error}") from None
        self.seconds_left = deadline - time.monotonic()
        if "not_started" in reply:
            raise NotStarted(reply["not_started"])
        if "error" in reply:
            raise Failed(str(reply["error"]))
        return reply, results

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if (leader := self._leader) and leader.status() != psutil.STATUS_ZOMBIE:
                return [leader, *leader.children(recursive=True)]
        return []

    def _enforce(self, deadline: float) -> None:
        if not (family := self._family()):
            raise EOFError  # though a child of its own may still hold the socket
        if len(family) > self.limits.processes:
            NURSERY.demolish()
            raise Failed(f"stopped for starting over {self.limits.processes} processes")
        if time.monotonic() > deadline:
            raise Failed(
                f"stopped after {self.limits.seconds:g} s: is there an endless loop, or a barrier "
                "that never opens? (--timeout gives more time)"
            )
        if os.fstat(self._output.fileno()).st_size > self.limits.output_bytes:
            raise Failed(f"stopped after printing over {self.limits.output_bytes >> 20} MB")
        used = 0
        for process in family:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                used += memory.rss - memory.shared
        if used > self.limits.memory_bytes:
            raise Failed(
                f"stopped for using over {self.limits.memory_bytes / 2**30:g} GB of memory"
            )

    def _obituary(self) -> str:
        code = self.end()
        if code < 0:
            return f"the code crashed its process ({signal.strsignal(-code)})"
        return f"the code ended its process, with exit code {code}, instead of returning"

    def printed(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        start = max(0, size - SHOWN_OUTPUT_BYTES)
        tail = os.pread(self._output.fileno(), SHOWN_OUTPUT_BYTES, start).decode(errors="replace")
        return ("…" if start else "") + tail.strip()

    def end(self) -> int:
        """Kill the process and all that it started."""
        if self.exit_code is None:
            self.exit_code = -signal.SIGKILL  # should its nursery have gone
            if NURSERY.process is not self._nursery:
                return self.exit_code
            self.exit_code = NURSERY.ask(f"end {self.pid}")
        return self.exit_code

    def close(self) -> None:
        with contextlib.suppress(UsageError):
            self.end()
        self._channel.close()
        self._output.close()
