"""A stable counting sort of token-expert pairs, by expert, into groups that start on whole tiles.

Handing out rows with an atomic counter would order them differently on every run. Here the pairs
are cut into chunks, one a program, and `count` makes a histogram of each. From all of those,
`place` works out its chunk's first row in every group, and a pair goes as many rows further as
there are equal ids before it. No program waits for another.
"""

from typing import no_type_check

import torch
import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.launch import ceil_div

BLOCK = 256  # pairs at a time, one a thread. If they are all, `place` counts them itself
CHUNKS = 128  # at most, since every program of `place` reads all their histograms
SLAB = tl.constexpr(8192)  # counts read at a time


@triton.jit
@no_type_check
def experts_of(ids, strides, P, E, pairs, K: tl.constexpr):
    """Each pair's expert, or -1 for a pair from P on, or an id that names none."""
    offsets = (pairs // K).to(tl.int64) * strides[0] + (pairs % K).to(tl.int64) * strides[1]
    found = tl.load(ids + offsets, pairs < P, -1)
    return tl.where((found >= 0) & (found < E), found, -1).to(tl.int32)


@triton.jit
@no_type_check
def _own_pairs(ids, P, E, strides, steps, step, K: tl.constexpr, BLOCK: tl.constexpr):
    pairs = (tl.program_id(0) * steps + step) * BLOCK + tl.arange(0, BLOCK)
    return pairs, experts_of(ids, strides, P, E, pairs, K)


@triton.jit
@no_type_check
def _histogram(experts, BINS: tl.constexpr):
    return tl.histogram(tl.maximum(experts, 0), BINS, experts >= 0)


@triton.jit
@no_type_check
def _mark_as_padding(tokens, R, BLOCK: tl.constexpr):
    """All rows, before any gets its token."""
    for first in range(tl.program_id(0) * 4 * BLOCK, R, tl.num_programs(0) * 4 * BLOCK):
        rows = first + tl.arange(0, 4 * BLOCK)
        tl.store(tokens + rows, -1, rows < R)


@triton.jit(do_not_specialize=["P", "R", "steps"])
@no_type_check
def count(
    ids, counts, tokens, P, R, E, strides, steps,
    K: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sizes = tl.zeros((BINS,), tl.int32)
    for step in range(steps):
        sizes += _histogram(_own_pairs(ids, P, E, strides, steps, step, K, BLOCK)[1], BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), sizes)
    _mark_as_padding(tokens, R, BLOCK)


@triton.jit
@no_type_check
def _sum_counts(counts, BINS: tl.constexpr):
    """Each expert's pairs in all chunks, and in those before this program's."""
    sizes, earlier = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for first in range(0, tl.num_programs(0), SLAB // BINS):
        chunks = first + tl.arange(0, SLAB // BINS)[:, None]
        ptrs = counts + chunks * BINS + tl.arange(0, BINS)[None, :]
        slab = tl.load(ptrs, chunks < tl.num_programs(0), 0)
        sizes += tl.sum(slab, 0)
        earlier += tl.sum(tl.where(chunks < tl.program_id(0), slab, 0), 0)
    return sizes, earlier


@triton.jit(do_not_specialize=["P", "R", "steps", "align"])
@no_type_check
def place(
    ids, counts, rows, tokens, ends, P, R, E, strides, steps, align,
    K: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pairs, experts = _own_pairs(ids, P, E, strides, steps, 0, K, BLOCK)
    if counts is None:
        _mark_as_padding(tokens, R, BLOCK)
        sizes, earlier = _histogram(experts, BINS), 0
        tl.debug_barrier()  # another thread may write the token over the mark
    else:
        sizes, earlier = _sum_counts(counts, BINS)
    padded = (sizes + align - 1) & -align  # a power of two
    starts, bins = tl.cumsum(padded) - padded, tl.arange(0, BINS)
    tl.store(ends + bins, starts + sizes, (bins < E) & (tl.program_id(0) == 0))

    next_rows, order = starts + earlier, tl.arange(0, BLOCK)
    for step in range(steps):
        if step > 0:
            next_rows += _histogram(experts, BINS)
            pairs, experts = _own_pairs(ids, P, E, strides, steps, step, K, BLOCK)
        ahead = (experts[:, None] == experts[None, :]) & (order[:, None] < order[None, :])
        places = tl.gather(next_rows, tl.maximum(experts, 0), 0) + tl.sum(ahead.to(tl.int32), 0)
        tl.store(rows + pairs, tl.where(experts >= 0, places, -1), pairs < P)
        tl.store(tokens + places, pairs // K, experts >= 0)


def prepare(ids: Tensor, rows: Tensor, tokens: Tensor, ends: Tensor, align: int) -> launch.Launcher:
    pairs, k, experts = ids.numel(), ids.shape[1], len(ends)
    bins = max(triton.next_power_of_2(experts), 32)  # a histogram gives each lane a bin at least
    steps = max(1, ceil_div(pairs, CHUNKS * BLOCK))
    chunks = max(1, ceil_div(pairs, steps * BLOCK))
    sizes, warps = (pairs, len(tokens), experts, ids.stride(), steps), BLOCK // 32
    first = launch.triton_launcher(count, (chunks,), *sizes, k, bins, BLOCK, num_warps=warps)
    second = launch.triton_launcher(
        place, (chunks,), *sizes, align, k, bins, BLOCK, num_warps=warps
    )

    def run(ids: Tensor, rows: Tensor, tokens: Tensor, ends: Tensor) -> None:
        counts = None
        if chunks > 1:
            counts = ids.new_empty((chunks, bins), dtype=torch.int32)
            first(ids, counts, tokens)
        second(ids, counts, rows, tokens, ends)

    return run
