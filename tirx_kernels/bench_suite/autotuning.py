"""Warm up a peer whose Triton kernels tune themselves.

Triton compiles their candidates one after another, which for flash-linear-attention's backward
takes longer than all the rest of a benchmark.
"""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock


@contextlib.contextmanager
def candidates_together() -> Iterator[None]:
    """Compile them on all cores. No choice is stored, since others are using the GPU meanwhile."""
    import triton
    from triton.runtime.autotuner import Autotuner

    usual = Autotuner.run

    def run(tuner: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        with pool, triton.AsyncCompileMode(pool, ignore_errors=True):  # the tuner meets them again
            tuner.warmup(*args, **options)
        with mock.patch.object(tuner, "cache_results", False):
            return usual(tuner, *args, warmup=warmup, **options)

    with mock.patch.object(Autotuner, "run", run):
        yield
