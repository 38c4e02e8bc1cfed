"""What the runner tests and times for `gemm_fp8` and `bmm_fp8`."""

import functools
from collections.abc import Callable
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.drawing import any_row, any_size, flags, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Draw, Operator, Staged
from tirx_kernels.gemm import bmm_fp8, gemm_fp8
from tirx_kernels.gemm.grouped import reference, samples

# Ways to lay out codes or scales that hold the same values.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "drawn": lambda x: x,
    "rows": lambda x: x.contiguous(),
    "columns": samples.by_columns,
    "inner-batch": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "outer-k": lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "misaligned": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
}


def case(
    *sizes: int, scales: str = "1x128 128x128", lay: str = "drawn drawn", out: str = "bf16",
    adds: bool = False, **more: Any,
) -> Case:  # fmt: skip
    *batch, m, n, k = sizes
    dtype = samples.DTYPES[out]

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        a, b = (
            [x if x.dim() == 1 else LAYOUTS[layout](x) for x in samples.operand(draw, shape, kind)]
            for shape, kind, layout in zip(
                ((*batch, m, k), (*batch, n, k)), scales.split(), lay.split(), strict=True
            )
        )
        return a[0], b[0], a[1], b[1], *([draw((*batch, m, n), dtype)] if adds else [])

    words = ["x".join(map(str, sizes)), scales.replace(" ", "/"), lay.replace(" ", "/"), out]
    usual = "1x128/128x128", "drawn/drawn", "bf16"
    name = " ".join(word for word in words if word not in usual) + " + c" * adds
    count = batch[0] if batch else 1
    return Case(
        name, inputs, 2 * count * m * n * k, count * ((m + n) * k + m * n * dtype.itemsize),
        {"out_dtype": dtype}, ("c",) * adds, (dtype,), **more,
    )  # fmt: skip


def _noise(*inputs: Tensor, **_: object) -> Tensor:
    return samples.noise(lambda x, y: x @ y.mT, *inputs)


def _cublas(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, **options: Any) -> Tensor:
    return torch._scaled_mm(a, b.T, a_scales, b_scales.T, **options)


def _compiled(*inputs: Tensor, out_dtype: torch.dtype) -> Callable[[], object]:
    def dequantised(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
        x = reference.values_of(a, a_scales, torch.float32).bfloat16()
        y = reference.values_of(b, b_scales, torch.float32).bfloat16()
        return (x @ y.mT).to(out_dtype)

    return functools.partial(torch.compile(dequantised, dynamic=False), *inputs)


def drawn(rng: Random, *batch: int) -> Case:
    scales = rng.choice(
        ("1x128 128x128", "1x128 1x128", "tensor tensor" if batch else "1x128 mxfp4")
    )
    layouts = [name for name in LAYOUTS if batch or name != "outer-k"]
    how = flags(rng, "adds") | some(
        rng, out=("fp16", "fp32"), lay=[" ".join(rng.choices(layouts, k=2))]
    )
    k = any_size(rng, 400, step=32) if "mxfp4" in scales else any_row(rng, 400, step=16)
    return case(*batch, any_size(rng, 140), any_row(rng, 260), k, scales=scales, **how)


GEMM_FP8 = Operator(
    name="gemm_fp8",
    family="gemm",
    function=gemm_fp8,
    reference=reference.gemm_fp8,
    noise=_noise,
    peers={"cuBLAS": _cublas},
    tests=(
        case(260, 456, 656, sms=2),  # wide tiles, ragged, and laps of the ring
        case(72, 504, 2320, sms=2),  # more steps than one load of scales serves
        case(72, 120, 144, thorough=True),
        case(133, 136, 131, lay="misaligned columns"),  # all but b's scales are copied first
        case(136, 248, 272, scales="1x128 1x128", lay="rows rows", out="fp32", adds=True, sms=1),
        case(3, 136, 272),
        case(50, 264, 1168, sms=2),
        case(37, 41, 43, out="fp16", adds=True),
        case(40, 72, 160, scales="1x128 mxfp4"),
        case(0, 8, 16),
        case(8, 8, 0, adds=True),
        case(4100, 4104, 4112, gpu_only=True),
        case(2048, 2048, 16384, out="fp32", gpu_only=True),  # too long a sum for 14 bits
        case(64, 2112, 7168, gpu_only=True),
    ),
    drawn=drawn,
    benchmarks=(
        Benchmark("large", [case(4096, 4096, 4096), case(4096, 7168, 16384)], target=0.95),
        Benchmark("narrow and short", [case(4096, 576, 7168), case(64, 7168, 16384)]),
    ),
)

BMM_FP8 = Operator(
    name="bmm_fp8",
    family="gemm",
    function=bmm_fp8,
    reference=reference.gemm_fp8,
    noise=_noise,
    peers={"torch.compile": Staged(_compiled)},
    tests=(
        case(3, 136, 120, 144, scales="tensor tensor", sms=2),
        case(2, 72, 104, 272, lay="inner-batch columns"),
        case(2, 80, 96, 136, scales="1x128 1x128", lay="outer-k outer-k", out="fp32", adds=True),
        case(3, 5, 40, 48, scales="tensor 128x128", thorough=True),
        case(0, 8, 8, 16),
        case(
            70000, 2, 8, 16, gpu_only=True
        ),  # more matrices than a grid's second axis has room for
    ),
    drawn=lambda rng: drawn(rng, any_size(rng, 3)),
    benchmarks=(
        Benchmark(
            "per tensor, and three einsums",
            [
                case(8, 4096, 1024, 4096, scales="tensor tensor"),
                case(8, 4096, 1024, 4096, lay="inner-batch drawn"),  # bhr,hdr->bhd
                case(8, 4096, 4096, 1024, lay="inner-batch columns"),  # bhd,hdr->bhr
                case(
                    8, 1024, 4096, 4096, scales="1x128 1x128", lay="outer-k outer-k"
                ),  # bhd,bhr->hdr
            ],
            target=1.0,
        ),
    ),
)

OPERATORS = (GEMM_FP8, BMM_FP8)
