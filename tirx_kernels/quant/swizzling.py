"""One-byte scales between the linear layout and 128x4, which Blackwell's tensor cores read."""

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.quant import arguments, dispatch
from tirx_kernels.quant.storage import E4M3, as_bytes, swizzled_size

DTYPES = (torch.uint8, E4M3, torch.float8_e8m0fnu)


def swizzle_scales(scales: Tensor) -> Tensor:
    """Return `scales` [..., M, C] in the 128x4 layout: flat for each matrix, padded with zeros."""
    arguments.check_rank("scales", scales, 2, DTYPES)
    swizzled: Tensor = _swizzle(scales)
    return swizzled


def unswizzle_scales(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Return the [..., rows, columns] that `scales` hold in the 128x4 layout."""
    arguments.check_rank("scales", scales, 1, DTYPES)
    for name, size in (("rows", rows), ("columns", columns)):
        if not isinstance(size, (int, torch.SymInt)):
            raise TypeError(f"{name} must be an int, got {type(size).__name__}")
        if size < 0:
            raise ValueError(f"{name} must be at least 0, got {size}")
    expected = (*scales.shape[:-1], swizzled_size(rows, columns))
    arguments.check_shape("scales", scales, expected, "for these rows and columns")
    linear: Tensor = _unswizzle(scales, rows, columns)
    return linear


def _allocate_swizzled(scales: Tensor) -> Tensor:
    return scales.new_empty((*scales.shape[:-2], swizzled_size(*scales.shape[-2:])))


def _run_swizzle(scales: Tensor) -> Tensor:
    swizzled = _allocate_swizzled(scales)
    dispatch.swizzle(as_bytes(scales), as_bytes(swizzled), back=False)
    return swizzled


def _allocate_linear(scales: Tensor, rows: int, columns: int) -> Tensor:
    return scales.new_empty((*scales.shape[:-1], rows, columns))


def _run_unswizzle(scales: Tensor, rows: int, columns: int) -> Tensor:
    linear = _allocate_linear(scales, rows, columns)
    dispatch.swizzle(as_bytes(linear), as_bytes(scales).contiguous(), back=True)
    return linear


_swizzle = launch.register(
    "swizzle_scales(Tensor scales) -> Tensor", _run_swizzle, _allocate_swizzled
)
_unswizzle = launch.register(
    "unswizzle_scales(Tensor scales, SymInt rows, SymInt columns) -> Tensor",
    _run_unswizzle, _allocate_linear,
)  # fmt: skip
