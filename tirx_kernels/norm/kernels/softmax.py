"""y = e^(x − m) / Σ e^(x − m) along rows, m the row's maximum, and its gradient.

A row that fits in registers is read once. A wider one, such as a vocabulary, is read twice: the
first pass finds m and the sum together, rescaling the sum whenever m grows. The second runs
backwards, so that it starts with what is most likely still in L2.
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

MASKED = tl.constexpr(float("-inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
@no_type_check
def _exp_below(x, peak):
    """e^(x − peak). Where all is masked, −inf − −inf would be NaN and 0 is wanted."""
    return tl.exp2((x - tl.where(peak == MASKED, 0.0, peak)) * LOG2_E)


@triton.jit
@no_type_check
def _reciprocal(total):
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
@no_type_check
def _whole_rows(x, y, shape, index, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, cols = tile(index, ROWS, BLOCK)
    held = load(x, shape, rows, cols, MASKED)
    weights = _exp_below(held, tl.max(held, 1, keep_dims=True))
    store(y, shape, rows, cols, weights * _reciprocal(row_sum(weights)))


@triton.jit
@no_type_check
def softmax(x, y, shape, STAGES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """With several stages, programs are persistent, and have their next rows under way."""
    if STAGES == 1:
        _whole_rows(x, y, shape, tl.program_id(0), ROWS, BLOCK)
    else:
        tiles = tl.cdiv(sizes(shape)[0], ROWS)
        for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
            _whole_rows(x, y, shape, index, ROWS, BLOCK)


@triton.jit
@no_type_check
def softmax_wide(x, y, shape, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Persistent, one to an SM: with more rows under way, L2 would lose them between the passes."""
    n_rows, width = sizes(shape)
    pieces = tl.cdiv(width, BLOCK)
    for index in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows, cols = tile(index, ROWS, BLOCK)
        peak, total = tl.full((ROWS, 1), MASKED, tl.float32), tl.zeros((ROWS, 1), tl.float32)
        for step in range(pieces):
            piece = load(x, shape, rows, step * BLOCK + cols, MASKED, EVICT="evict_last")
            new_peak = tl.maximum(peak, tl.max(piece, 1, keep_dims=True))
            total = total * _exp_below(peak, new_peak) + row_sum(_exp_below(piece, new_peak))
            peak = new_peak
        share = _reciprocal(total)

        for step in range(pieces):
            place = (pieces - 1 - step) * BLOCK + cols
            weights = _exp_below(load(x, shape, rows, place, EVICT="evict_first"), peak)
            store(y, shape, rows, place, weights * share, "evict_first")  # L2 is better spent on x


@triton.jit
@no_type_check
def softmax_gradient(x, dy, dx, shape, WIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """dx = y · (dy − Σ y · dy). Reading x costs no more than reading y, which has been rounded."""
    _, width = sizes(shape)
    rows, cols = tile(tl.program_id(0), ROWS, BLOCK)

    held, upstream = load(x, shape, rows, cols, MASKED), load(dy, shape, rows, cols)
    peak = tl.max(held, 1, keep_dims=True)
    weights = _exp_below(held, peak)
    total, products = row_sum(weights), row_sum(weights * upstream)
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            piece = load(x, shape, rows, start + cols, MASKED)
            new_peak = tl.maximum(peak, tl.max(piece, 1, keep_dims=True))
            fade, piece = _exp_below(peak, new_peak), _exp_below(piece, new_peak)
            total = total * fade + row_sum(piece)
            products = products * fade + row_sum(piece * load(dy, shape, rows, start + cols))
            peak = new_peak
        weights = _exp_below(held, peak)
    share = _reciprocal(total)
    expected = products * share

    store(dx, shape, rows, cols, weights * share * (upstream - expected))
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            place = start + cols
            y = _exp_below(load(x, shape, rows, place), peak) * share
            store(dx, shape, rows, place, y * (load(dy, shape, rows, place) - expected))


def prepare(*operands: Tensor, backward: bool = False) -> launch.Launcher:
    x = operands[0]
    width, arch = x.shape[-1], launch.target(x)
    tiling = tilings.norm(width) if backward else tilings.softmax(width, x.itemsize, arch)
    grid, wide = (tiling.row_tiles(count_rows(x)),), width > tiling.block
    if backward:
        return launcher(softmax_gradient, grid, operands, wide, tiling=tiling)
    persistent = (min(*grid, arch.sms),)
    if wide:
        return launcher(softmax_wide, persistent, operands, tiling=tiling)
    grid = persistent if tiling.stages > 1 else grid
    return launcher(softmax, grid, operands, tiling.stages, tiling=tiling)
