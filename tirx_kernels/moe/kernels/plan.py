"""A stable counting sort of token-expert pairs, by expert, into groups that start on whole tiles.

Handing out rows with an atomic counter would order them differently on every run. Here the pairs
are cut into chunks, and `count` makes a histogram of each. Program (expert, chunk) of `place` sums
the histograms to learn its first row, and a prefix sum over its chunk gives the rest. No program
waits for another, and each row has one writer.
"""

from typing import no_type_check

import torch
import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.launch import ceil_div

BLOCK = 512  # pairs at a time. So few that fit in one block are counted without a launch for it
CHUNKS = 16  # at most, since every program of `place` reads all their histograms


@triton.jit
@no_type_check
def _experts_of(ids, pairs, P, E, strides, K: tl.constexpr):
    """Each pair's expert, or -1 if it has none that exists."""
    offsets = (pairs // K).to(tl.int64) * strides[0] + (pairs % K).to(tl.int64) * strides[1]
    found = tl.load(ids + offsets, pairs < P, -1)
    return tl.where((found >= 0) & (found < E), found, -1).to(tl.int32)


@triton.jit
@no_type_check
def _histogram(ids, P, E, strides, steps, K: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr):
    sizes = tl.zeros((BINS,), tl.int32)
    for step in range(steps):
        pairs = (tl.program_id(1) * steps + step) * BLOCK + tl.arange(0, BLOCK)
        experts = _experts_of(ids, pairs, P, E, strides, K)
        sizes += tl.histogram(tl.maximum(experts, 0), BINS, experts >= 0)
    return sizes


@triton.jit(do_not_specialize=["P", "steps"])
@no_type_check
def count(
    ids, counts, P, E, strides, steps, K: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr
):
    sizes = _histogram(ids, P, E, strides, steps, K, BINS, BLOCK)
    tl.store(counts + tl.program_id(1) * BINS + tl.arange(0, BINS), sizes)


@triton.jit
@no_type_check
def _fill_unused(tokens, start, stop, stride, BLOCK: tl.constexpr):
    for first in range(start, stop, stride):
        rows = first + tl.arange(0, BLOCK)
        tl.store(tokens + rows, -1, rows < stop)


@triton.jit(do_not_specialize=["P", "steps", "R", "align"])
@no_type_check
def place(
    ids, counts, rows, tokens, ends, P, E, strides, steps, R, align,
    K: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    expert, chunk, bins = tl.program_id(0), tl.program_id(1), tl.arange(0, BINS)
    if counts is None:
        sizes, earlier = _histogram(ids, P, E, strides, steps, K, BINS, BLOCK), 0
    else:
        chunks, n_chunks = tl.arange(0, CHUNKS), tl.num_programs(1)
        table = counts + chunks * BINS
        sizes = tl.sum(tl.load(table[:, None] + bins[None, :], chunks[:, None] < n_chunks, 0), 0)
        earlier = tl.sum(tl.load(table + expert, chunks < chunk, 0))
    padded = (sizes + align - 1) & -align  # a power of two
    start = tl.sum(tl.where(bins < expert, padded, 0))

    next_row = start + earlier
    for step in range(steps):
        pairs = (chunk * steps + step) * BLOCK + tl.arange(0, BLOCK)
        experts = _experts_of(ids, pairs, P, E, strides, K)
        mine = experts == expert
        places = next_row + tl.cumsum(mine.to(tl.int32)) - 1
        dropped = (expert == 0) & (experts < 0) & (pairs < P)  # somebody must write these too
        tl.store(rows + pairs, tl.where(mine, places, -1), mine | dropped)
        tl.store(tokens + places, pairs // K, mine)
        next_row += tl.sum(mine.to(tl.int32))

    if chunk == tl.num_programs(1) - 1:
        tl.store(ends + expert, next_row)
        _fill_unused(tokens, next_row, (next_row + align - 1) & -align, BLOCK, BLOCK)
        _fill_unused(tokens, tl.sum(padded) + expert * BLOCK, R, E * BLOCK, BLOCK)


def prepare(ids: Tensor, rows: Tensor, tokens: Tensor, ends: Tensor, align: int) -> launch.Launcher:
    pairs, k, experts = ids.numel(), ids.shape[1], len(ends)
    bins = max(triton.next_power_of_2(experts), 32)  # a histogram gives each lane a bin at least
    most = max(2, min(CHUNKS, CHUNKS * 128 // bins))  # the tables' traffic grows with experts²
    steps = max(1, ceil_div(pairs, most * BLOCK))
    chunks = max(1, ceil_div(pairs, steps * BLOCK))
    sizes = pairs, experts, ids.stride(), steps
    first = launch.triton_launcher(count, (1, chunks), *sizes, k, bins, BLOCK)
    second = launch.triton_launcher(
        place, (experts, chunks), *sizes, len(tokens), align, k, bins, BLOCK, most
    )

    def run(ids: Tensor, *plan: Tensor) -> None:
        counts = None
        if chunks > 1:
            counts = ids.new_empty((chunks, bins), dtype=torch.int32)
            first(ids, counts)
        second(ids, counts, *plan)

    return run
