"""Random operands in each format, for the cases."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.accuracy import FP32_ROUNDING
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


def noise(
    product: Callable[..., Tensor], a: Tensor, b: Tensor, a_scales: Any = None,
    b_scales: Any = None, *, by_depth: bool = False, alpha: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The error that summing may add to each element of `product(a, b)`.

    It goes with the size of that element's terms, which the scales make uneven.
    """

    def squares(codes: Tensor, scales: Any) -> Tensor:
        if by_depth and scales is not None:
            return reference.values_of(codes.T, scales.T, torch.float32).T.square()
        return reference.values_of(codes, scales, torch.float32).float().square()

    x, y = squares(a, a_scales), squares(b, b_scales)
    depth = len(x) if by_depth else x.shape[-1]
    rounding = 0.5 * FP32_ROUNDING * depth**0.5  # adding one by one, as in `dot_noise`
    if a.is_cuda and a.dtype == b.dtype == E4M3:
        rounding = max(rounding, FP8_ROUNDING)
    sizes = product(x, y) if alpha is None else product(x, y, alpha=alpha.square())
    return sizes.sqrt().double().mul(rounding)
