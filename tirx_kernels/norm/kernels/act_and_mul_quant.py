"""`act_and_mul`, with y quantised on its way out of the registers.

With `masked_m`, each matrix is an expert's, and a program whose rows hold no tokens leaves at once.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.norm.kernels.act_and_mul import load_both, phi_and_slope
from tirx_kernels.quant import formats, tilings
from tirx_kernels.quant.kernels import blocks
from tirx_kernels.quant.kernels.addressing import ending_at, launcher, sizes

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
@no_type_check
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":  # `tl.sigmoid` spends as much again on guarding against subnormals
        root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
        phi = root * root
    else:
        phi, _ = phi_and_slope(x, ACTIVATION)
    return x * phi


@triton.jit
@no_type_check
def act_and_mul_quant(
    gate, up, masked_m, global_scale, codes, scales, shape, geometry, ACTIVATION: tl.constexpr,
    FORMAT: tl.constexpr, LAYOUT: tl.constexpr, NATIVE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    place, shape, start = blocks.own_tile(shape, geometry, ROWS, BLOCK)
    matrix, first, rows = place
    if masked_m is not None:
        tokens = tl.load(masked_m + matrix)
        if first >= tokens:
            return
        end, _ = sizes(shape)
        shape = ending_at(shape, tl.minimum(matrix * (geometry[0] // 2) + tokens, end))
    g, u = load_both(gate, up, shape, rows, start + tl.arange(0, BLOCK)[None, :])
    outer = blocks.load_global_scale(global_scale, geometry, place)
    y = _activate(g, ACTIVATION) * u
    blocks.store_quantised(
        y, codes, scales, outer, shape, geometry, place, start, FORMAT, LAYOUT, NATIVE, EXACT=False
    )


def prepare(
    x: Tensor, up: Tensor | None, masked_m: Tensor | None, global_scale: Tensor | None,
    codes: Tensor, scales: Tensor | None, *, activation: str, format: str, layout: str,
) -> launch.Launcher:  # fmt: skip
    gate = x[..., : x.shape[-1] // 2] if up is None else x
    width, native = gate.shape[-1], formats.encodes_e4m3(launch.target(x))
    tiling = tilings.gated(width, format)
    apart = masked_m is not None
    tiles, geometry = blocks.plan(gate.shape, scales, global_scale, layout, tiling, apart)
    grid, scalars = (tiles * tiling.pieces(width),), (geometry, activation, format, layout, native)
    return launcher(act_and_mul_quant, grid, (gate, up), *scalars, tiling=tiling)
