"""x [..., M, K] to codes and scales, in any of the formats.

A block waits in registers while its largest magnitude is found, so x is read once. NVFP4's
per-token form does the same with a whole row, or with the first piece of one too wide to hold.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.quant import formats, storage, tilings
from tirx_kernels.quant.kernels import blocks
from tirx_kernels.quant.kernels.addressing import inside, launcher, sizes


@triton.jit
@no_type_check
def quantise(
    x, global_scale, codes, scales, shape, geometry,
    FORMAT: tl.constexpr, LAYOUT: tl.constexpr, NATIVE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    place, shape, start = blocks.own_tile(shape, geometry, ROWS, BLOCK)
    values = blocks.load(x, shape, place[2], start + tl.arange(0, BLOCK)[None, :])
    g = blocks.load_global_scale(global_scale, geometry, place)
    blocks.store_quantised(
        values, codes, scales, g, shape, geometry, place, start, FORMAT, LAYOUT, NATIVE
    )


@triton.jit
@no_type_check
def quantise_per_token(
    x, codes, scales, token_scales, shape, geometry,
    LAYOUT: tl.constexpr, NATIVE: tl.constexpr, HELD: tl.constexpr, WIDE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`HELD` pieces stay in registers. In one piece, a row would be padded to a power of two."""
    _, width = sizes(shape)
    place, shape = blocks.locate(tl.program_id(0), shape, geometry, ROWS)
    rows, cols = place[2], tl.arange(0, BLOCK)[None, :]

    held = ()
    for i in tl.static_range(HELD):
        held += (blocks.load(x, shape, rows, i * BLOCK + cols),)
    peaks = formats.amax_of_blocks(blocks.in_blocks(held[0], "nvfp4"))
    for i in tl.static_range(1, HELD):
        others = formats.amax_of_blocks(blocks.in_blocks(held[i], "nvfp4"))
        peaks = tl.maximum(peaks, others, propagate_nan=tl.PropagateNan.ALL)
    amax = formats.amax(peaks, 1)
    if WIDE:
        for start in range(HELD * BLOCK, width, BLOCK):
            more = formats.amax(blocks.load(x, shape, rows, start + cols), 1)
            amax = tl.maximum(amax, more, propagate_nan=tl.PropagateNan.ALL)
    t = tl.div_rn(amax[:, None], formats.E4M3_MAX * formats.E2M1_MAX)
    tl.store(token_scales + rows, t, inside(shape, rows, 0))
    g = formats.finite(tl.div_rn(1.0, t))

    for i in tl.static_range(HELD):
        blocks.store_quantised(
            held[i], codes, scales, g, shape, geometry, place, i * BLOCK, "nvfp4", LAYOUT, NATIVE
        )
    if WIDE:
        for start in range(HELD * BLOCK, width, BLOCK):
            piece = blocks.load(x, shape, rows, start + cols)
            blocks.store_quantised(
                piece, codes, scales, g, shape, geometry, place, start, "nvfp4", LAYOUT, NATIVE
            )


def prepare(
    x: Tensor, global_scale: Tensor | None, codes: Tensor, scales: Tensor, *, format: str,
    layout: str,
) -> launch.Launcher:  # fmt: skip
    width, block = x.shape[-1], storage.FORMATS[format].block
    tiling, native = tilings.quantise(width, format), formats.encodes_e4m3(launch.target(x))
    tiles, geometry = blocks.plan(x.shape, scales, global_scale, layout, tiling, block[0] > 1)
    grid = (tiles * tiling.pieces(width),)
    return launcher(quantise, grid, (x,), geometry, format, layout, native, tiling=tiling)


def prepare_per_token(
    x: Tensor, codes: Tensor, scales: Tensor, token_scales: Tensor, *, layout: str
) -> launch.Launcher:
    width, native = x.shape[-1], formats.encodes_e4m3(launch.target(x))
    tiling, held = tilings.row_pieces(width)
    tiles, geometry = blocks.plan(x.shape, scales, None, layout, tiling)
    scalars = geometry, layout, native, held, width > held * tiling.block
    return launcher(quantise_per_token, (tiles,), (x,), *scalars, tiling=tiling)
