"""Merge S partial attention results, each over its own keys, into the result over all of them.

    L = log Σ exp(L_s)        O = Σ exp(L_s − L) O_s

This is the online softmax once more, with a whole part in the place of a key, so every part is read
once. Where rows are many, a program takes several and walks through the parts in turn. Where
they are few, as in decoding, it takes one and loads many parts at once, to wait for memory once.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import online_softmax
from tirx_kernels.attention.online_softmax import INF

WARP_BYTES = 1024  # of a tile: two 16-byte vectors for each thread
MAX_COLUMNS = 256
FEW_ROWS_PER_SM = 8  # below this, tiles of several rows would leave multiprocessors idle
FEW_ROWS_TILE = 64, 32  # parts and columns: one step for most calls, and several programs a row


@triton.jit
@no_type_check
def _share(log, peak):
    """e^(log - peak), and 0 where both are -inf."""
    return tl.exp(log - tl.where(peak == -INF, 0.0, peak))


@triton.jit(do_not_specialize=["parts", "n_rows", "heads", "lse_part", "lse_token", "lse_head"])
@no_type_check
def merge_parts(
    o, lse, sinks, merged_o, merged_lse, parts, n_rows, heads,
    o_part, o_token, o_head, o_col, lse_part, lse_token, lse_head, sink_stride,
    D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. Either BLOCK_S or BLOCK_R is 1."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    cols = tl.program_id(1).to(tl.int64) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    token, head, real = rows // heads, rows % heads, rows < n_rows
    o += (token * o_token + head * o_head)[:, None] + cols * o_col
    lse += token * lse_token + head * lse_head

    # Each line of the tile keeps a softmax of its own, so no thread waits for another in the loop.
    LINES: tl.constexpr = BLOCK_S * BLOCK_R
    acc, peak, total = online_softmax.start(LINES, BLOCK_D)
    for first in range(0, parts, BLOCK_S):
        part = first + tl.arange(0, LINES).to(tl.int64) % BLOCK_S
        inside = (part < parts) & real
        values = tl.load(o + part[:, None] * o_part, inside[:, None] & (cols < D))
        logs = tl.load(lse + part * lse_part, inside, other=-INF)
        new_peak = tl.maximum(peak, logs)
        weight, shrink = _share(logs, new_peak), _share(peak, new_peak)
        values = tl.where(logs[:, None] == -INF, 0.0, values.to(tl.float32))  # may hold NaN
        acc = acc * shrink[:, None] + weight[:, None] * values
        peak, total = new_peak, total * shrink + weight
    if BLOCK_S > 1:  # all lines belong to the same row
        row_peak = tl.max(peak, 0, keep_dims=True)
        shrink = _share(peak, row_peak)
        acc = tl.sum(acc * shrink[:, None], 0, keep_dims=True)
        peak, total = row_peak, tl.sum(total * shrink, 0, keep_dims=True)

    tl.store(merged_lse + rows, peak + tl.log(total), real & (tl.program_id(1) == 0))
    divisor = total
    if sinks is not None:  # one more term of the softmax, which brings no value
        divisor += tl.exp(tl.load(sinks + head * sink_stride) - peak)
    acc *= tl.where(total == 0, 0.0, 1 / divisor)[:, None]
    merged_o += rows[:, None] * D + cols
    tl.store(merged_o, acc.to(merged_o.dtype.element_ty), real[:, None] & (cols < D))


def prepare(o: Tensor, lse: Tensor, sinks: Tensor | None, sms: int) -> launch.Launcher:
    """The launcher takes `o`, `lse`, `sinks`, and the two results, which are contiguous."""
    parts, tokens, heads, width = o.shape
    rows, block_d = tokens * heads, min(triton.next_power_of_2(max(width, 1)), MAX_COLUMNS)
    few = rows < FEW_ROWS_PER_SM * sms
    # A lone warp needs no barrier to spread the weights over its tile, which pays for short rows.
    warps = 1 if o.itemsize == 2 and not few else 4
    lines = warps * WARP_BYTES // (block_d * o.itemsize)
    block_s, block_r = 1, lines
    if few:
        block_s, block_r, block_d = FEW_ROWS_TILE[0], 1, min(block_d, FEW_ROWS_TILE[1])
    grid = triton.cdiv(rows, block_r), triton.cdiv(max(width, 1), block_d)
    return launch.triton_launcher(
        merge_parts, grid, parts, rows, heads, *o.stride(), *lse.stride(),
        1 if sinks is None else sinks.stride(0), width, block_s, block_r, block_d,
        num_warps=warps,
    )  # fmt: skip
