"""`rmsnorm`, with y quantised on its way out of the registers.

y never reaches memory, which spares more than half of what two kernels would move. So few bytes
leave little time for each element, and `rstd` is applied to the blocks' scales instead of to y.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.norm.kernels.addressing import launcher, sizes, store
from tirx_kernels.norm.kernels.rmsnorm import hold, read
from tirx_kernels.quant import formats, tilings
from tirx_kernels.quant.kernels import blocks


@triton.jit
@no_type_check
def _weigh(values, weight, total, shape, rows, cols, GEMMA: tl.constexpr):
    gain = blocks.load(weight, shape, rows, cols)
    if total is not None:
        store(total, shape, rows, cols, values)
    return values * gain + values if GEMMA else values * gain


@triton.jit
@no_type_check
def rmsnorm_quant(
    x, weight, residual, total, global_scale, codes, scales, shape, geometry, eps,
    GEMMA: tl.constexpr, FORMAT: tl.constexpr, LAYOUT: tl.constexpr, NATIVE: tl.constexpr,
    WIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    _, width = sizes(shape)
    place, shape = blocks.locate(tl.program_id(0), shape, geometry, ROWS)
    rows, cols = place[2], tl.arange(0, BLOCK)[None, :]
    g = blocks.load_global_scale(global_scale, geometry, place)

    held, rstd = hold(x, residual, shape, rows, cols, eps, WIDE, BLOCK)
    y = _weigh(held, weight, total, shape, rows, cols, GEMMA)
    blocks.store_quantised(
        y, codes, scales, g, shape, geometry, place, 0, FORMAT, LAYOUT, NATIVE, rstd, EXACT=False
    )
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            piece = read(x, residual, shape, rows, start + cols)
            y = _weigh(piece, weight, total, shape, rows, start + cols, GEMMA)
            blocks.store_quantised(
                y, codes, scales, g, shape, geometry, place, start, FORMAT, LAYOUT, NATIVE, rstd,
                EXACT=False,
            )  # fmt: skip


def prepare(
    x: Tensor, weight: Tensor, residual: Tensor | None, total: Tensor | None,
    global_scale: Tensor | None, codes: Tensor, scales: Tensor | None,
    *, eps: float, gemma: bool, format: str, layout: str,
) -> launch.Launcher:  # fmt: skip
    tiling, native = tilings.whole_rows(x.shape[-1], format), formats.encodes_e4m3(launch.target(x))
    tiles, geometry = blocks.plan(x.shape, scales, global_scale, layout, tiling)
    scalars = geometry, eps, gemma, format, layout, native, x.shape[-1] > tiling.block
    return launcher(rmsnorm_quant, (tiles,), (x, weight, residual, total), *scalars, tiling=tiling)
