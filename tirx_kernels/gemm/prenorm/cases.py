"""What the runner tests and times for `hc_prenorm_gemm`."""

from collections.abc import Callable
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.accuracy import FP32_ROUNDING, dot_noise
from tirx_kernels.bench_suite.drawing import any_row, any_size, flags, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Draw, Operator, Staged
from tirx_kernels.gemm.prenorm import hc_prenorm_gemm, reference


def case(
    m: int, n: int, k: int, splits: int | None = None, views: bool = False, **more: Any
) -> Case:
    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        if views:
            return draw((m, 2 * k), torch.bfloat16)[:, 1::2], draw((k, n), torch.float32).T
        return draw((m, k), torch.bfloat16), draw((n, k), torch.float32)

    name = f"{m}x{n}x{k}" + (f" in {splits}" if splits else "") + " views" * views
    moved = 2 * m * k + 4 * n * k + 4 * (splits or 1) * m * (n + 1)
    return Case(
        name, inputs, 2 * m * (n + 1) * k, moved, {"splits": splits},
        dtypes=[torch.float32] * 2, **more,
    )  # fmt: skip


def _summed(results: list[Tensor], a: Tensor, b: Tensor, splits: int | None) -> list[Tensor]:
    """Where K is cut is the kernel's choice."""
    return results if splits is None else [x.sum(0) for x in results]


def _noise(a: Tensor, b: Tensor, splits: int | None) -> list[Any]:
    """Squares are all positive, so their running sum rounds by a share of the whole."""
    k = a.shape[1]
    return [dot_noise(a, b, k), 0.5 * FP32_ROUNDING * (k / 3) ** 0.5 * a.double().square().sum(1)]


def _stage_compiled(a: Tensor, b: Tensor, splits: int | None) -> Callable[[], object]:
    fused = torch.compile(lambda a, b: reference.hc_prenorm_gemm(a.float(), b), dynamic=False)

    def in_tf32() -> object:
        before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
        try:
            return fused(a, b)
        finally:
            torch.backends.cuda.matmul.allow_tf32 = before

    return in_tf32


def drawn(rng: Random) -> Case:
    m, n, k = any_size(rng, 140), rng.choice((0, 1, 24, 24, 37, 70)), any_row(rng, 1200)
    return case(m, n, k, **flags(rng, "views"), **some(rng, splits=(1, 3, 16)))


TESTS = (
    case(130, 24, 200),
    case(5, 24, 1160),  # splits K by itself, the last piece short
    case(5, 37, 300, splits=4, views=True),  # the last split is empty
    case(3, 4, 8, thorough=True),
    case(0, 24, 8),
    case(5, 0, 8, splits=1),
    case(5, 24, 0),
    case(4099, 24, 7176, gpu_only=True, thorough=True),
    case(13, 24, 28672, splits=16, gpu_only=True),
    case(2051, 70, 1031, views=True, gpu_only=True),
)

OPERATORS = (
    Operator(
        name="hc_prenorm_gemm",
        family="gemm",
        function=hc_prenorm_gemm,
        reference=reference.hc_prenorm_gemm,
        rounds_operands=True,
        noise=_noise,
        canonical=_summed,
        peers={"torch.compile": Staged(_stage_compiled)},
        tests=TESTS,
        drawn=drawn,
        benchmarks=[Benchmark("4096 tokens", [case(4096, 24, 28672)], target=1.0)],
    ),
)
