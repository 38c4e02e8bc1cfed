"""y = code · scale, in fp32 and then rounded to y's type, for any of the formats.

A scale is fetched and decoded once for its block, and meets the codes in registers.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.quant import formats, storage, tilings
from tirx_kernels.quant.kernels import blocks
from tirx_kernels.quant.kernels.addressing import addresses, inside, launcher, sizes


@triton.jit
@no_type_check
def _load_codes(
    codes, shape, rows, start, FORMAT: tl.constexpr, NATIVE: tl.constexpr, BLOCK: tl.constexpr
):
    _, width = sizes(shape)
    if FORMAT == "mxfp4" or FORMAT == "nvfp4":
        pairs = start // 2 + tl.arange(0, BLOCK // 2)[None, :]
        wanted = inside(shape, rows, 0) & (pairs < width // 2)
        values = formats.unpack_e2m1(tl.load(addresses(codes, shape, rows, pairs), wanted))
    else:
        cols = start + tl.arange(0, BLOCK)[None, :]
        narrow = tl.load(addresses(codes, shape, rows, cols), inside(shape, rows, cols))
        values = formats.decode_e4m3(narrow, NATIVE)
    return values.to(tl.float32)


@triton.jit
@no_type_check
def dequantise(
    codes, scales, global_scale, token_scales, y, shape, geometry,
    FORMAT: tl.constexpr, LAYOUT: tl.constexpr, NATIVE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`shape` is y's, which is twice as wide as packed codes."""
    _, width = sizes(shape)
    place, shape, start = blocks.own_tile(shape, geometry, ROWS, BLOCK)
    rows, cols = place[2], start + tl.arange(0, BLOCK)[None, :]
    values = blocks.in_blocks(_load_codes(codes, shape, rows, start, FORMAT, NATIVE, BLOCK), FORMAT)

    offsets, exists = blocks.scale_offsets(shape, geometry, place, start, values, FORMAT, LAYOUT)
    if LAYOUT == "packed":
        scales = scales.to(tl.pointer_type(tl.uint8))
    scale = tl.load(scales + offsets, exists)
    if FORMAT == "nvfp4":
        scale = formats.decode_e4m3(scale, NATIVE).to(tl.float32)
    elif scale.dtype == tl.uint8:
        scale = formats.decode_ue8m0(scale)
    if global_scale is not None:
        scale = tl.div_rn(scale, blocks.load_global_scale(global_scale, geometry, place))
    if token_scales is not None:
        scale *= tl.load(token_scales + rows, inside(shape, rows, 0))

    result = tl.reshape(values * scale[:, :, None], (ROWS, BLOCK)).to(y.dtype.element_ty)
    tl.store(y + rows * width + cols, result, inside(shape, rows, cols))


def prepare(
    codes: Tensor, scales: Tensor, global_scale: Tensor | None, token_scales: Tensor | None,
    y: Tensor, *, format: str, layout: str,
) -> launch.Launcher:  # fmt: skip
    width, block_rows = y.shape[-1], storage.FORMATS[format].block[0]
    tiling, native = tilings.long_rows(width), formats.has_e4m3(launch.target(y))
    tiles, geometry = blocks.plan(y.shape, scales, global_scale, layout, tiling, block_rows > 1)
    grid, scalars = (tiles * tiling.pieces(width),), (geometry, format, layout, native)
    return launcher(dequantise, grid, (codes,), *scalars, tiling=tiling, width=width)
