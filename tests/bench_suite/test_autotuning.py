import threading
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import jit
from triton.runtime.autotuner import Autotuner

from tirx_kernels.bench_suite.autotuning import candidates_together


def clear(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 0.0)


@pytest.mark.parametrize("broken", [None, 64])
def test_candidates_compile_in_threads_and_the_choice_is_not_stored(monkeypatch, broken):
    compiled, launched, usual = [], [], Autotuner.run

    def compile_(source, **_):
        block = source.constants[1,]
        compiled.append((block, threading.current_thread() is threading.main_thread()))
        if block == broken:
            raise triton.OutOfResources(2, 1, "shared memory")
        return SimpleNamespace(
            run=lambda *args: launched.append(block),
            function=None,
            packed_metadata=None,
            launch_metadata=lambda *args: None,
        )

    def time(call, quantiles):
        call()
        return [1 / launched[-1]]

    gpu = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=gpu))
    monkeypatch.setattr(triton.compiler, "compile", compile_)
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda *args: pytest.fail("stored"))
    configs = [triton.Config({"BLOCK": block}) for block in (32, 64, 128)]
    tuner = triton.autotune(configs, key=[], cache_results=True)(jit.JITFunction(clear))
    tuner.do_bench = time

    with candidates_together():
        tuner[(1,)](torch.empty(128))

    assert sorted(block for block, in_main in compiled if not in_main) == [32, 64, 128]
    assert {block for block, in_main in compiled if in_main} <= {broken}
    assert launched[-1] == 128
    assert tuner.cache_results and Autotuner.run is usual
