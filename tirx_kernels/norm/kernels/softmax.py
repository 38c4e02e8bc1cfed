"""y = e^(x − m) / Σ e^(x − m) along rows, m the row's maximum, and its gradient.

A row that fits in a program's registers is read once. So is a wider one, such as a vocabulary,
which several programs hold between them. The very widest are read twice: the first pass finds m and
the sum together, rescaling the sum whenever m grows. The second runs backwards, so that it starts
with what is most likely still in L2.
"""

from typing import no_type_check

import torch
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

MASKED = tl.constexpr(float("-inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
PATIENCE = tl.constexpr(64)  # trips to L2, which outlast several programs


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
def softmax(x, y, shape, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, cols = tile(tl.program_id(0), ROWS, BLOCK)
    held = load(x, shape, rows, cols, MASKED)
    weights = _exp_below(held, tl.max(held, 1, keep_dims=True))
    store(y, shape, rows, cols, weights * _reciprocal(row_sum(weights)))


@triton.jit
@no_type_check
def _summarise(x, shape, rows, cols):
    """A piece's weights below its own peak, that peak, and a note of the peak and the sum.

    No note is 0: a piece whose peak is 0 has a sum of at least 1.
    """
    piece = blocks.load(x, shape, rows, cols, MASKED)
    peak = tl.max(piece)
    weights = _exp_below(piece, peak)
    high, low = peak.to(tl.uint32, bitcast=True), tl.sum(weights).to(tl.uint32, bitcast=True)
    return weights, peak, high.to(tl.int64) << 32 | low.to(tl.int64)


@triton.jit
@no_type_check
def _read_notes(board, posted):
    """The notes, and whether any is missing. With one to a thread, all threads agree on that."""
    notes = tl.load(board, posted, other=1, volatile=True)
    return notes, tl.max((notes == 0).to(tl.int32)) > 0


@triton.jit
@no_type_check
def softmax_shared(
    x, y, board, shape, THREADS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """Each program holds a piece of a row, posts its note on the zeroed `board`, and reads all.

    Nothing promises that a row's programs run together, so one that has waited long writes the
    missing notes itself. A piece is overwritten in place only after its own note, which then stays.
    """
    pieces = tl.cdiv(sizes(shape)[1], BLOCK)
    row, part = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    rows, cols = tile(row, ROWS, BLOCK)
    parts = tl.arange(0, THREADS)
    board += row * pieces
    weights, own_peak, note = _summarise(x, shape, rows, part * BLOCK + cols)
    tl.atomic_xchg(board + part, note, sem="relaxed")

    notes, missing = _read_notes(board + parts, parts < pieces)
    polls = 1
    while missing & (polls < PATIENCE):
        notes, missing = _read_notes(board + parts, parts < pieces)
        polls += 1
    if missing:
        for other in range(pieces):
            note = _summarise(x, shape, rows, other * BLOCK + cols)[2]
            tl.atomic_cas(board + other, tl.zeros_like(note), note, sem="relaxed")
        # Again: kept through that loop, the weights would double every program's registers.
        weights, own_peak, note = _summarise(x, shape, rows, part * BLOCK + cols)
        notes, missing = _read_notes(board + parts, parts < pieces)

    peaks = tl.where(
        parts < pieces, (notes >> 32).to(tl.int32).to(tl.float32, bitcast=True), MASKED
    )
    sums, peak = notes.to(tl.int32).to(tl.float32, bitcast=True), tl.max(peaks)
    share = _exp_below(own_peak, peak) * _reciprocal(tl.sum(sums * _exp_below(peaks, peak)))
    store(y, shape, rows, part * BLOCK + cols, weights * share)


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
    tiling = tilings.norm(width) if backward else tilings.softmax(width)
    grid, wide = (tiling.row_tiles(count_rows(x)),), width > tiling.block
    if backward:
        return launcher(softmax_gradient, grid, operands, wide, tiling=tiling)
    if not wide:
        return launcher(softmax, grid, operands, tiling=tiling)
    if width > tilings.WIDEST_SHARED:
        return launcher(softmax_wide, (min(*grid, arch.sms),), operands, tiling=tiling)
    programs = count_rows(x) * tiling.pieces(width)
    run = launcher(softmax_shared, (programs,), operands, 32 * tiling.warps, tiling=tiling)
    return lambda x, y: run(x, y, x.new_zeros(programs, dtype=torch.int64))
