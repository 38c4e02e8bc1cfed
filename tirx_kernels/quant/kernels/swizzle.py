"""One-byte scales from [..., M, C] to the 128x4 layout, and back.

A program moves 128 rows of 32 scales: whole sectors on one side, 4096 bytes in a run on the other.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.quant import formats
from tirx_kernels.quant.kernels import blocks
from tirx_kernels.quant.kernels.addressing import addresses, inside, launcher, sizes
from tirx_kernels.quant.tilings import Tiling

TILING = Tiling(128, 32, warps=4)


@triton.jit
@no_type_check
def swizzle(
    linear, swizzled, shape, geometry, BACK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    _, n_columns = sizes(shape)
    place, shape, start = blocks.own_tile(shape, geometry, ROWS, BLOCK)
    matrix, first, rows = place
    cols = start + tl.arange(0, BLOCK)[None, :]
    plain, exists = addresses(linear, shape, rows, cols), inside(shape, rows, cols)
    offsets = formats.offset_128x4(first + tl.arange(0, ROWS)[:, None], cols, n_columns)
    tiled = swizzled + matrix * (geometry[1] // 2) + offsets
    if BACK:
        tl.store(plain, tl.load(tiled, exists), exists)
    else:  # the padding gets its zeros here
        tl.store(tiled, tl.load(plain, exists, other=0), cols < tl.cdiv(n_columns, 4) * 4)


def prepare(linear: Tensor, swizzled: Tensor, *, back: bool) -> launch.Launcher:
    tiles, geometry = blocks.plan(linear.shape, swizzled, None, "128x4", TILING)
    grid = (tiles * TILING.pieces(linear.shape[-1]),)
    return launcher(swizzle, grid, (linear,), geometry, back, tiling=TILING)
