"""y = x · rsqrt(mean(x²) + ε) · w along rows, after adding a residual to x if there is one.

A row waits in registers while its squares are summed, so each byte crosses the memory bus once.
Of a row wider than BLOCK only the first piece can wait, and the others are read twice.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.norm import tilings
from tirx_kernels.norm.kernels.addressing import (
    count_rows,
    launcher,
    load,
    row_sum,
    sizes,
    store,
    tile,
)
from tirx_kernels.quant.kernels import blocks


@triton.jit
@no_type_check
def read(x, residual, shape, rows, cols):
    values = blocks.load(x, shape, rows, cols)
    if residual is not None:
        values += blocks.load(residual, shape, rows, cols)
    return values


@triton.jit
@no_type_check
def hold(x, residual, shape, rows, cols, eps, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    """The rows' first piece, and rsqrt(mean(x²) + ε) over all their pieces."""
    _, width = sizes(shape)
    held = read(x, residual, shape, rows, cols)
    squares = row_sum(held * held)
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            piece = read(x, residual, shape, rows, start + cols)
            squares += row_sum(piece * piece)
    return held, tl.rsqrt(squares / width + eps)


@triton.jit
@no_type_check
def _write(values, rstd, weight, offset, y, total, shape, rows, cols):
    gain = load(weight, shape, rows, cols) + offset
    if total is not None:
        store(total, shape, rows, cols, values)
    store(y, shape, rows, cols, values * rstd * gain)


@triton.jit
@no_type_check
def rmsnorm(
    x, weight, residual, y, total, shape, eps, offset,
    WIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`total` receives x + residual. `offset` is added to the weights: 1 for Gemma."""
    _, width = sizes(shape)
    rows, cols = tile(tl.program_id(0), ROWS, BLOCK)

    held, rstd = hold(x, residual, shape, rows, cols, eps, WIDE, BLOCK)
    _write(held, rstd, weight, offset, y, total, shape, rows, cols)
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            piece = read(x, residual, shape, rows, start + cols)
            _write(piece, rstd, weight, offset, y, total, shape, rows, start + cols)


def prepare(x: Tensor, *others: Tensor | None, eps: float, gemma: bool) -> launch.Launcher:
    tiling = tilings.norm(x.shape[-1])
    grid, wide = (tiling.row_tiles(count_rows(x)),), x.shape[-1] > tiling.block
    return launcher(rmsnorm, grid, (x, *others), eps, float(gemma), wide, tiling=tiling)
