"""Random operands in each format, for the cases."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tirx_kernels.bench_suite.accuracy import dot_noise
from tirx_kernels.bench_suite.spec import Draw
from tirx_kernels.gemm.grouped import reference
from tirx_kernels.gemm.grouped.problem import E4M3
from tirx_kernels.launch import ceil_div

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FP8_ROUNDING = 2.0**-13  # of the 14 bits in which Hopper's tensor cores sum FP8 products


def by_columns(x: Tensor) -> Tensor:
    return x.mT.contiguous().mT


def operand(draw: Draw, shape: Sequence[int], kind: str) -> tuple[Tensor, Tensor]:
    """(codes, scales) for values [..., rows, K].

    `kind` is "1x128", "128x128", "tensor", "mxfp8", "mxfp4" or "nvfp4".
    """
    *batch, rows, depth = shape

    def positive(*sizes: int) -> Tensor:
        return draw(sizes, torch.float32).abs() + 0.25

    if kind.endswith("fp4"):
        codes = draw((*batch, rows, depth // 2), torch.float32).view(torch.uint8)[..., 1::4].clone()
    else:
        codes = draw(shape, E4M3)
    if kind == "tensor":
        return codes, positive(1)
    if kind == "nvfp4":
        return codes, positive(*batch, rows, ceil_div(depth, 16)).to(E4M3)
    if kind.startswith("mx"):
        return codes, (positive(*batch, rows, ceil_div(depth, 32)) + 125).to(torch.uint8)
    if kind == "128x128":
        return codes, positive(*batch, ceil_div(rows, 128), ceil_div(depth, 128))
    return codes, positive(*batch, ceil_div(depth, 128), rows).mT


def noise(a: Tensor, b: Tensor, a_scales: Tensor | None, b_scales: Tensor | None) -> float:
    """What summing along the last axis may add to an element's error."""
    x, y = (
        reference.values_of(codes, scales, torch.float32).nan_to_num()
        for codes, scales in ((a, a_scales), (b, b_scales))
    )
    in_fp32 = dot_noise(x, y, x.shape[-1])
    if not (a.is_cuda and a.dtype == b.dtype == E4M3 and in_fp32):
        return in_fp32
    typical = (x.shape[-1] * x.square().mean() * y.square().mean()).sqrt()
    return max(in_fp32, FP8_ROUNDING * float(typical))
