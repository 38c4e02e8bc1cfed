"""Top-k for any width and any k, by radix selection with each row cut across programs.

Each pass counts one more byte of the keys that agree with the k-th largest so far, and so learns
that byte of it. A launch is the only barrier between programs, hence one launch to a pass. With
the threshold known, every piece counts its winners, and then writes them behind those of the
pieces before it. Only integers are added atomically, so every run gives the same bits.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.moe.topk_keys import ABSENT, length_of, list_winners, load_keys

PIECE = 4096  # entries to a program
BINS = tl.constexpr(256)
TALLIES = tl.constexpr(256)  # read at once


@triton.jit
@no_type_check
def _leading_bytes(histograms, known, k):
    """The first `known` bytes of the k-th largest key, and its rank among keys that share them."""
    prefix = tl.zeros((), tl.uint32)
    for byte in range(known):
        counts = tl.load(histograms + byte * BINS + tl.arange(0, BINS))
        reached = tl.sum(counts, 0) - tl.cumsum(counts, 0) + counts >= k  # by this bin and above
        prefix = prefix * BINS + (tl.sum(reached.to(tl.int32), 0) - 1).to(tl.uint32)
        k -= tl.sum(tl.where(reached, 0, counts), 0)
    return prefix, k


@triton.jit(do_not_specialize=["known", "pieces", "k"])
@no_type_check
def topk_count(
    x, lengths, histograms, tallies, known, pieces, k, width, row_stride, col_stride,
    PIECE: tl.constexpr,
):  # fmt: skip
    """Count the byte after the `known` ones. Once all are known, tally the piece's winners."""
    BYTES: tl.constexpr = x.dtype.element_ty.primitive_bitwidth // 8
    program = tl.program_id(0).to(tl.int64)
    row, cols = program // pieces, tl.program_id(0) % pieces * PIECE + tl.arange(0, PIECE)
    length = length_of(lengths, row, width)
    _, keys = load_keys(x + row * row_stride, cols, col_stride, width, length)
    histograms += row * BYTES * BINS
    prefix, _rank = _leading_bytes(histograms, known, tl.minimum(k, length))
    if known < BYTES:
        leading = keys >> (8 * (BYTES - 1 - known)).to(tl.uint32)
        agrees = (leading // BINS == prefix) & (keys != ABSENT)
        if tl.max(agrees.to(tl.int32), 0) > 0:  # in the later passes, most pieces have none
            counts = tl.histogram((leading % BINS).to(tl.int32), BINS, agrees)
            bins = histograms + known * BINS + tl.arange(0, BINS)
            tl.atomic_add(bins, counts, counts > 0, sem="relaxed")
    else:
        tl.store(tallies + 2 * program, tl.sum((keys > prefix).to(tl.int32), 0))
        tl.store(tallies + 2 * program + 1, tl.sum((keys == prefix).to(tl.int32), 0))


@triton.jit(do_not_specialize=["pieces", "k"])
@no_type_check
def topk_collect(
    x, lengths, histograms, tallies, top_values, top_indices, pieces, k,
    width, row_stride, col_stride, PIECE: tl.constexpr,
):  # fmt: skip
    BYTES: tl.constexpr = x.dtype.element_ty.primitive_bitwidth // 8
    row, piece = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces
    cols = piece * PIECE + tl.arange(0, PIECE)
    length = length_of(lengths, row, width)
    values, keys = load_keys(x + row * row_stride, cols, col_stride, width, length)
    threshold, ties = _leading_bytes(histograms + row * BYTES * BINS, BYTES, tl.minimum(k, length))
    above, equal = 0, 0  # in the pieces before this one
    for first in range(0, piece, TALLIES):
        others = first + tl.arange(0, TALLIES)
        pairs = tallies + 2 * (row * pieces + others)
        above += tl.sum(tl.load(pairs, others < piece, other=0), 0)
        equal += tl.sum(tl.load(pairs + 1, others < piece, other=0), 0)
    equal = tl.minimum(equal, ties)
    start = row * k + above + equal
    slots, wins = list_winners(top_indices + start, cols, keys, threshold, ties - equal)
    if top_values is not None:
        tl.store(top_values + start + slots, values, wins)


def prepare(x: Tensor, k: int) -> launch.Launcher:
    """The launcher takes `x`, `lengths`, and the values and indices to fill."""
    rows, width = x.shape
    pieces = launch.ceil_div(width, PIECE)
    grid, scalars = (rows * pieces,), (pieces, k, width, *x.stride(), PIECE)
    passes = [
        launch.triton_launcher(topk_count, grid, known, *scalars, num_warps=8)
        for known in range(x.itemsize + 1)
    ]
    collect = launch.triton_launcher(topk_collect, grid, *scalars, num_warps=8)

    def by_bytes(x: Tensor, lengths: Tensor | None, values: Tensor, indices: Tensor) -> None:
        histograms = indices.new_zeros((rows, x.itemsize, BINS.value))
        tallies = indices.new_empty((rows, pieces, 2))
        for count in passes:
            count(x, lengths, histograms, tallies)
        collect(x, lengths, histograms, tallies, values, indices)

    return by_bytes
