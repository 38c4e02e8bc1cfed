"""From a tile of fp32 values to codes and scales in memory: the end of any kernel that quantises.

Scales are laid out matrix by matrix, so a tile keeps within one. Its `place` is the matrix, its
first row there, and its rows as `addressing` numbers them. A launch's `geometry` is the height of
a matrix, the scales' three strides and the global scale's one, all coded as counts of rows are.
"""

import math
from collections.abc import Sequence
from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels.quant import formats
from tirx_kernels.quant.kernels.addressing import addresses, ending_at, inside, sizes
from tirx_kernels.quant.tilings import Tiling


@triton.jit
@no_type_check
def locate(index, shape, geometry, ROWS: tl.constexpr):
    """The place of tile `index`, and `shape` cut short where the tile's matrix ends."""
    height = geometry[0] // 2
    tiles = tl.cdiv(height, ROWS)
    matrix, first = tl.cast(index // tiles, tl.int64), tl.cast(index % tiles, tl.int64) * ROWS
    rows = matrix * height + first + tl.arange(0, ROWS)[:, None]
    return (matrix, first, rows), ending_at(shape, (matrix + 1) * height)


@triton.jit
@no_type_check
def own_tile(shape, geometry, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """As `locate`, with the first column. Neighbours in the grid are neighbours in a row."""
    _, width = sizes(shape)
    pieces = tl.cdiv(width, BLOCK)
    place, shape = locate(tl.program_id(0) // pieces, shape, geometry, ROWS)
    return place, shape, tl.cast(tl.program_id(0) % pieces, width.dtype) * BLOCK


@triton.jit
@no_type_check
def load(operand, shape, rows, cols, OTHER: tl.constexpr = 0.0):
    """As `addressing.load`. A shift widens bf16 in fewer instructions than Triton's own cast."""
    values = tl.load(addresses(operand, shape, rows, cols), inside(shape, rows, cols), other=OTHER)
    if values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
@no_type_check
def in_blocks(values, FORMAT: tl.constexpr):
    """[rows, columns] as [rows, blocks, the columns of a block]."""
    MX: tl.constexpr = FORMAT == "mxfp8" or FORMAT == "mxfp4"
    FP8_WIDTH: tl.constexpr = 1 if FORMAT == "fp8_128x1" else 128
    WIDTH: tl.constexpr = 16 if FORMAT == "nvfp4" else 32 if MX else FP8_WIDTH
    return tl.reshape(values, (values.shape[0], values.shape[1] // WIDTH, WIDTH))


@triton.jit
@no_type_check
def scale_offsets(
    shape, geometry, place, start, blocks, FORMAT: tl.constexpr, LAYOUT: tl.constexpr
):
    """For the scales of `blocks`: offsets (in bytes, if packed), and which of them exist."""
    matrix, first, rows = place
    _, width = sizes(shape)
    n_columns = tl.cdiv(width, blocks.shape[2])
    column = start // blocks.shape[2] + tl.arange(0, blocks.shape[1])[None, :]
    if FORMAT == "fp8_128x128" or FORMAT == "fp8_128x1":
        row = first // 128 + tl.arange(0, 1)[:, None]
        exists = column < n_columns
    else:
        row = first + tl.arange(0, blocks.shape[0])[:, None]
        exists = inside(shape, rows, 0) & (column < n_columns)
    offsets, column = matrix * (geometry[1] // 2), column.to(tl.int64)
    if LAYOUT == "128x4":
        offsets += formats.offset_128x4(row, column, n_columns)
    elif LAYOUT == "packed":
        offsets += row * (geometry[2] // 2) + column // 4 * (geometry[3] // 2)
        offsets = 4 * offsets + column % 4
    else:
        offsets += row * (geometry[2] // 2) + column * (geometry[3] // 2)
    return offsets, exists


@triton.jit
@no_type_check
def load_global_scale(global_scale, geometry, place):
    if global_scale is None:
        value = tl.full((), 1.0, tl.float32)
    else:
        value = tl.load(global_scale + place[0] * (geometry[4] // 2))
    return value


@triton.jit
@no_type_check
def _store_e4m3(scaled, codes, shape, rows, start, NATIVE: tl.constexpr):
    _, width = sizes(shape)
    cols = start + tl.arange(0, scaled.shape[1])[None, :]
    wanted = inside(shape, rows, cols)
    tl.store(codes + rows * width + cols, formats.encode_e4m3(scaled, NATIVE), wanted)


@triton.jit
@no_type_check
def _store_e2m1(blocks, factors, codes, shape, rows, start, EXACT: tl.constexpr):
    _, width = sizes(shape)
    packed = formats.encode_packed_e2m1(blocks, factors, EXACT)
    pairs = start // 2 + tl.arange(0, packed.shape[1])[None, :]
    wanted = inside(shape, rows, 0) & (pairs < width // 2)
    tl.store(codes + rows * (width // 2) + pairs, packed, wanted)


@triton.jit
@no_type_check
def _block_scales(amax, g, FORMAT: tl.constexpr, LAYOUT: tl.constexpr, NATIVE: tl.constexpr):
    """Each block's scale as it is stored, and the factor for its values."""
    if FORMAT == "nvfp4":
        scale, factor = formats.nvfp4_scale(amax, g, NATIVE)
    elif FORMAT == "mxfp4":
        scale, factor = formats.mx_scale(amax, formats.E2M1_MAX)
    elif FORMAT == "mxfp8":
        scale, factor = formats.mx_scale(amax, formats.E4M3_MAX)
    else:
        scale, factor = formats.fp8_block_scale(amax, LAYOUT != "linear")
        if LAYOUT == "packed":
            scale = formats.encode_ue8m0(scale)
    return scale, factor


@triton.jit
@no_type_check
def store_quantised(
    values, codes, scales, g, shape, geometry, place, start,
    FORMAT: tl.constexpr, LAYOUT: tl.constexpr, NATIVE: tl.constexpr, common=None,
    EXACT: tl.constexpr = True,
):  # fmt: skip
    """`values` begin at column `start`, and are zero beyond the edges.

    `g` is NVFP4's global scale, or for "fp8", which has no blocks, the tensor's only scale.
    With a positive `common` [rows, 1], it is `values * common` that is quantised, at the price of
    two products a block instead of one an element. `EXACT` is as in `formats.encode_packed_e2m1`.
    """
    if FORMAT == "fp8":
        scaled = values * formats.finite(tl.div_rn(1.0 if common is None else common, g))
        _store_e4m3(scaled, codes, shape, place[2], start, NATIVE)
    else:
        blocks = in_blocks(values, FORMAT)
        if FORMAT == "fp8_128x1":
            amax = formats.amax(values, 0)[None, :]
        elif FORMAT == "fp8_128x128":
            amax = formats.amax(formats.amax_of_blocks(blocks), 0)[None, :]
        else:
            amax = formats.amax_of_blocks(blocks)
        if common is not None:
            amax *= common
        scale, factor = _block_scales(amax, g, FORMAT, LAYOUT, NATIVE)
        if common is not None:
            factor = formats.finite(factor * common)
        offsets, exists = scale_offsets(shape, geometry, place, start, blocks, FORMAT, LAYOUT)
        tl.store(scales.to(tl.pointer_type(scale.dtype)) + offsets, scale, exists)
        if FORMAT == "mxfp4" or FORMAT == "nvfp4":
            _store_e2m1(blocks, factor, codes, shape, place[2], start, EXACT)
        else:
            scaled = tl.reshape(blocks * factor[:, :, None], values.shape)
            _store_e4m3(scaled, codes, shape, place[2], start, NATIVE)


def plan(
    shape: Sequence[int], scales: Tensor | None, global_scale: Tensor | None, layout: str,
    tiling: Tiling, apart: bool = False,
) -> tuple[int, tuple[int, ...]]:  # fmt: skip
    """The number of tiles of rows, and the geometry, for values of `shape`.

    Unless told to keep them `apart`, small matrices share tiles where they can pass for one.
    """
    matrices, height = math.prod(shape[:-2]), shape[-2]
    step = int(global_scale is not None and global_scale.numel() > 1)
    if scales is None:
        strides = (0, 0, 0)
    elif layout == "128x4":
        strides, apart = (scales.view(matrices, scales.shape[-1]).stride(0), 0, 0), True
    else:
        stack = scales.view(matrices, *scales.shape[-2:])
        strides = (stack.stride(0), stack.stride(1), stack.stride(2))
        apart |= stack.shape[1] != height or strides[0] != height * strides[1]
    if not (apart or step):
        matrices, height = 1, matrices * height
    return matrices * tiling.row_tiles(height), tuple(2 * n + 1 for n in (height, *strides, step))
