"""The one form in which the kernels see every call.

    out[g] = c[g] + alpha[g] · a[g] @ b[g].T        a [·, M, K], b [·, N, K], out and c [·, M, N]

The grouping says which part of each tensor belongs to group g:

| grouping | a                  | b                  | out               |
|----------|--------------------|--------------------|-------------------|
| batch    | a[g]               | b[g]               | out[g]            |
| masked   | a[g, :bounds[g]]   | b[g]               | the same rows     |
| ends     | a[0, span]         | b[g]               | the same rows     |
| ids      | a[0, bounds == g]  | b[g]               | the same rows     |
| depth    | a[0, :, span]      | b[0, :, span]      | out[g]            |

Group g's span ends at `bounds[g]`, and starts where the last ended, rounded up to ALIGNMENT.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tirx_kernels.launch import ceil_div

Grouping = Literal["batch", "masked", "ends", "ids", "depth"]
Format = Literal["plain", "fp8", "mxfp8", "mxfp4", "nvfp4"]

ALIGNMENT = 128  # no tile is taller, so none straddles two groups
E4M3 = torch.float8_e4m3fn

# By the types of an operand's codes and of its scales.
FORMATS: dict[tuple[torch.dtype, torch.dtype], Format] = {
    (E4M3, torch.float32): "fp8",
    (E4M3, torch.uint8): "mxfp8",
    (torch.uint8, torch.uint8): "mxfp4",
    (torch.uint8, E4M3): "nvfp4",
}
SCALE_BLOCK = {"fp8": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}  # values along K to a scale


class Problem(NamedTuple):
    """Scales are [·, rows, blocks of K]; b's may have one row for each 128 of its own."""

    a: Tensor
    b: Tensor
    out: Tensor
    a_scales: Tensor | None
    b_scales: Tensor | None
    c: Tensor | None
    alpha: Tensor | None
    bounds: Tensor | None

    @classmethod
    def of(cls, grouping: Grouping, a: Tensor, b: Tensor, out: Tensor, *others: Any) -> "Problem":
        """From the tensors as the caller gave them. Every view starts where its tensor does."""
        a_scales, b_scales, c, alpha, bounds = others
        if grouping == "depth":
            a, b = a.T, b.T
            a_scales, b_scales = (x if x is None else x.T for x in (a_scales, b_scales))
        a, b, out = _batched(a), _batched(b), _batched(out)
        if a_scales is not None:
            blocks = ceil_div(depth_of(a), SCALE_BLOCK["fp8"])
            a_scales = _spread(a_scales, (len(a), a.shape[1], blocks))
            b_scales = _spread(b_scales, (len(b), ceil_div(b.shape[1], 128), blocks))
        return cls(a, b, out, a_scales, b_scales, c if c is None else _batched(c), alpha, bounds)

    @property
    def formats(self) -> tuple[Format, Format]:
        return format_of(self.a, self.a_scales), format_of(self.b, self.b_scales)

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.a.shape[1], self.b.shape[1], depth_of(self.a)

    @property
    def groups(self) -> int:
        return max(len(self.b), len(self.out))

    @property
    def b_rows_per_scale(self) -> int:
        return 1 if self.b_scales is None or self.b_scales.shape[1] == self.b.shape[1] else 128


def _batched(x: Tensor) -> Tensor:
    return x[None] if x.dim() == 2 else x


def _spread(scales: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """One scale for a whole tensor is the same scale for every block."""
    return scales.as_strided(shape, (0, 0, 0)) if scales.numel() == 1 else _batched(scales)


def format_of(codes: Tensor, scales: Tensor | None) -> Format:
    return "plain" if scales is None else FORMATS[codes.dtype, scales.dtype]


def depth_of(codes: Tensor) -> int:
    """K, of which a byte of 4-bit codes holds two."""
    return codes.shape[-1] * (2 if codes.dtype == torch.uint8 else 1)
