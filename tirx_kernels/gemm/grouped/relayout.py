"""Copy a batch of matrices into aligned rows.

Hopper's tensor cores take FP8 only with K innermost, and TMA fetches a tile's scales only if they
lie side by side. This one pass over an operand is cheap beside the many that a product makes.
"""

from collections.abc import Callable
from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.grouped.layouts import VECTOR_BYTES, order_of
from tirx_kernels.gemm.grouped.portable import as_bytes, load_tile, select_matrix
from tirx_kernels.gemm.portable import view
from tirx_kernels.launch import ceil_div

LINE_BYTES = 128  # a tile's side, so that both its rows and its columns are whole cache lines


@triton.jit(do_not_specialize=["R", "C", "width", "batch_stride"])
@no_type_check
def relayout(
    x, y, R, C, width, batch_stride, row_stride, col_stride, ORDER: tl.constexpr, SIDE: tl.constexpr
):
    across, down = tl.cdiv(C, SIDE), tl.cdiv(R, SIDE)
    left, below = tl.program_id(0) % across * SIDE, tl.program_id(0) // across
    batch, rows = below // down, below % down * SIDE + tl.arange(0, SIDE)
    source = select_matrix(x, batch, batch_stride, ORDER), R, row_stride, col_stride
    tile = load_tile(source, rows, left, C, SIDE, ORDER)
    cols, y = left + tl.arange(0, SIDE), select_matrix(y, batch.to(tl.int64) * R, width, "row")
    ptrs, _, width = view(y, rows, cols, R, width, width, 1, "row")
    tl.store(ptrs, tile, (rows < R)[:, None] & (cols < width)[None, :])


def prepare(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """A tensor laid out as the copies of `x` [B, R, C] will be, and what makes one."""
    (batch, rows, cols), vector, side = (
        x.shape,
        VECTOR_BYTES // x.itemsize,
        LINE_BYTES // x.itemsize,
    )
    width = ceil_div(cols, vector) * vector
    grid = (batch * ceil_div(rows, side) * ceil_div(cols, side),)
    run = launch.triton_launcher(relayout, grid, rows, cols, width, *x.stride(), order_of(x), side)

    def copy(x: Tensor) -> Tensor:
        y = x.new_empty((batch, rows, width))
        run(as_bytes(x), as_bytes(y))
        return y

    return x.new_empty((batch, rows, width), device="meta")[..., :cols], copy
