"""What the kernels need to know of an operand: its format, and where its scales lie."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tirx_kernels.launch import ceil_div

E4M3 = torch.float8_e4m3fn
RUN = 32  # elements of a row that one thread decodes: whole 16-byte vectors, and whole blocks


@dataclass(frozen=True)
class Format:
    name: str
    per_byte: int  # codes
    block: int  # elements that share a scale
    shortfall: int = 1  # decoded in registers, values come out this many times too small


# A nibble in bf16's fields is 2^-126 of its value, and 448 * 2^126 would overflow: 2^118 must do.
NVFP4 = Format("nvfp4", per_byte=2, block=16, shortfall=2**8)
MXFP4 = Format("mxfp4", per_byte=2, block=32)
MXFP8 = Format("mxfp8", per_byte=1, block=32)


def format_of(codes: Tensor, scales: Tensor) -> Format:
    if codes.dtype == E4M3:
        return MXFP8
    return NVFP4 if scales.dtype == E4M3 else MXFP4


class ScaleStrides(NamedTuple):
    """One formula serves both layouts, so neither costs a kernel. Scale (r, c) lies at

    r // 128 * rows_128 + r % 128 // 32 * rows_32 + r % 32 * row
    + c // 4 * columns_4 + c % 4 * column
    """

    rows_128: int
    rows_32: int
    row: int
    columns_4: int
    column: int


def scale_strides(scales: Tensor, columns: int) -> ScaleStrides:
    if scales.dim() == 2:
        row, column = scales.stride()
        return ScaleStrides(128 * row, 32 * row, row, 4 * column, column)
    step = scales.stride(0)
    return ScaleStrides(512 * ceil_div(columns, 4) * step, 4 * step, 16 * step, 512 * step, step)


def span(x: Tensor) -> int:
    """Elements from the first of `x` to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))


@dataclass(frozen=True)
class Problem:
    """D [m, n] = alpha * A [m, k] @ B [n, k]ᵀ"""

    m: int
    n: int
    k: int
    a: Format
    b: Format
    a_scales: ScaleStrides
    b_scales: ScaleStrides
    alpha: float  # a tensor may multiply it further
