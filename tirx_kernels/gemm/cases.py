"""What the runner tests and times for this family."""

from collections.abc import Callable
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.accuracy import dot_noise
from tirx_kernels.bench_suite.drawing import any_row
from tirx_kernels.bench_suite.spec import Benchmark, Case, Draw, Operator
from tirx_kernels.gemm import gemm, reference
from tirx_kernels.gemm.blockscaled import cases as blockscaled
from tirx_kernels.gemm.emulated import cases as emulated
from tirx_kernels.gemm.fused import cases_dglu, cases_epilogue, cases_rope
from tirx_kernels.gemm.grouped import cases_fp8, cases_grouped
from tirx_kernels.gemm.prenorm import cases as prenorm

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Ways to lay out a [rows, cols] operand, given `make(rows, cols)` for a contiguous one.
LAYOUTS: dict[str, Callable[[Callable[[int, int], Tensor], int, int], Tensor]] = {
    "row": lambda make, rows, cols: make(rows, cols),
    "col": lambda make, rows, cols: make(cols, rows).T,
    "slice": lambda make, rows, cols: make(rows + 2, cols + 24)[1:-1, 8:-16],
    "misaligned": lambda make, rows, cols: make(1, rows * cols + 1)[0, 1:].view(rows, cols),
    "stepped": lambda make, rows, cols: make(2 * rows, 3 * cols)[::2, ::3],
    "broadcast": lambda make, rows, cols: make(1, cols).expand(rows, cols),
}


def case(m: int, n: int, k: int, dtype: str = "bf16", lay: str = "row row", **more: Any) -> Case:
    a_layout, b_layout = (LAYOUTS[name] for name in lay.split())

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        def make(rows: int, cols: int) -> Tensor:
            return draw((rows, cols), DTYPES[dtype])

        return a_layout(make, m, k), b_layout(make, k, n)

    name = f"{m}x{n}x{k} {dtype}" + ("" if lay == "row row" else f" {lay.replace(' ', '-')}")
    moved = (m * k + k * n + m * n) * DTYPES[dtype].itemsize
    gradients = (0, 1) if more.get("thorough") else ()
    return Case(name, inputs, 2 * m * n * k, moved, gradients=gradients, **more)


def drawn(rng: Random) -> Case:
    lay = " ".join(rng.choice(("row", "col", rng.choice(list(LAYOUTS)))) for _ in "ab")
    m, n, k = (any_row(rng, most) for most in rng.choice(((270, 270, 200), (40, 72, 2200))))
    return case(m, n, k, rng.choice(list(DTYPES)), lay)


TESTS = (
    # Every Hopper tiling and operand order: ragged edges, several waves, laps of the ring.
    case(500, 1000, 328, sms=2),
    case(504, 1008, 200, "fp16", "col col", sms=4),
    case(376, 248, 328, lay="row col", sms=2),
    case(120, 376, 456, lay="col row", sms=3),
    case(376, 56, 584, sms=3),
    case(50, 376, 584, "fp16", "slice slice", sms=3),
    case(72, 136, 40, thorough=True),
    # Split-K, the last piece short.
    case(72, 136, 2120, thorough=True),
    case(250, 504, 4168, lay="row col", sms=8),
    case(3, 72, 2120),
    case(35, 37, 1601, "fp16"),
    case(35, 36, 1604, "fp32"),
    # Skinny.
    case(1, 200, 264, lay="row col"),
    case(16, 200, 264, "fp16"),
    case(200, 8, 264),
    case(200, 1, 263),
    # What TMA cannot address.
    case(1, 1, 1),
    case(37, 41, 43, thorough=True),
    case(257, 129, 65, sms=2),
    case(72, 131, 64, lay="row col"),
    case(72, 136, 64, lay="misaligned misaligned"),
    case(72, 136, 64, "fp16", "stepped col"),
    case(72, 136, 64, lay="broadcast row"),
    # fp32.
    case(130, 132, 20, "fp32", sms=2),
    case(132, 136, 12, "fp32", "col col", sms=2),
    case(132, 136, 11, "fp32", "col row", sms=2),
    case(72, 68, 100, "fp32", "row col", thorough=True),
    case(37, 41, 43, "fp32", "misaligned stepped"),
    # Nothing to do, or nothing to add.
    case(0, 8, 8),
    case(8, 0, 8),
    case(24, 40, 0),
    # Every SM busy.
    case(4099, 4104, 4104, gpu_only=True),
    case(4104, 2056, 1032, "fp16", "col col", gpu_only=True),
    case(2049, 2051, 2053, gpu_only=True),
    case(2052, 2060, 1028, "fp32", "row col", gpu_only=True),
    case(2052, 2060, 1028, "fp32", "col row", gpu_only=True),
)

LARGE = ((4096, 4096, 4096), (8192, 8192, 8192), (4096, 14336, 4096), (4096, 4096, 14336))
AWKWARD = (
    *((1024, 1024, 1024), (2048, 2048, 2048), (5000, 4096, 4096), (3001, 1000, 520)),
    *((1, 8192, 8192), (16, 8192, 8192), (128, 8192, 8192)),
)
BENCHMARKS = (
    Benchmark("bf16, large", [case(*shape) for shape in LARGE], target=0.98),
    Benchmark("bf16, awkward", [case(*shape) for shape in AWKWARD], target=0.85),
    Benchmark("fp32", [case(4096, 4096, 4096, "fp32")], target=0.85),
    Benchmark(
        "other layouts and sizes",
        [
            case(4096, 4096, 4096, lay="row col"),  # a linear layer
            case(4096, 4096, 4096, lay="col row"),  # its weight's gradient
            case(4096, 4096, 4096, "fp16"),
            case(4096, 4096, 4096, "fp32", "row col"),
            case(16, 1024, 8192, lay="row col"),  # split-K
            case(1024, 1024, 16384),  # split-K
            case(3000, 3000, 3000),  # rows that straddle cache lines
            case(4096, 4097, 4095),  # rows that TMA cannot address
        ],
    ),
)

OPERATORS = (
    Operator(
        name="gemm",
        family="gemm",
        function=gemm,
        reference=reference.gemm,
        noise=lambda a, b: dot_noise(a, b, a.shape[1]),
        peers={"cuBLAS": torch.mm},
        tests=TESTS,
        drawn=drawn,
        benchmarks=BENCHMARKS,
    ),
    *cases_fp8.OPERATORS,
    *cases_grouped.OPERATORS,
    *blockscaled.OPERATORS,
    *emulated.OPERATORS,
    *cases_epilogue.OPERATORS,
    *cases_dglu.OPERATORS,
    *cases_rope.OPERATORS,
    *prenorm.OPERATORS,
)
