"""Have the GPU to ourselves while timing."""

import contextlib
import fcntl
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from grader.errors import UsageError

IDLE_PERCENT, IDLE_SECONDS = 5, 30


def _ask_gpu(fact: str) -> str:
    card = f"GPU-{torch.cuda.get_device_properties().uuid}"
    query = ["nvidia-smi", f"--id={card}", f"--query-gpu={fact}", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    return ""


@contextlib.contextmanager
def gpu_to_itself() -> Iterator[None]:
    """Wait for other runs' timing to end, and refuse a card that something else keeps busy."""
    lock = Path(tempfile.gettempdir(), f"tirx-gpu-{torch.cuda.get_device_properties().uuid}.lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # it is another user's
            fcntl.flock(stack.enter_context(lock.open("a")), fcntl.LOCK_EX)
        deadline = time.monotonic() + IDLE_SECONDS
        while (busy := _ask_gpu("utilization.gpu").strip()).isdigit() and int(busy) > IDLE_PERCENT:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"something else keeps the GPU {busy}% busy, so nothing can be timed. "
                    "Run this again when it is idle; all that was found so far is kept"
                )
            time.sleep(0.5)
        yield
