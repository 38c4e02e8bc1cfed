"""From "which blocks does each query read" to "which queries read each block".

`lists` [H, N, K] names up to K of R blocks for each of N queries. A *pair* is one of its places,
n · K + j. The inverse is in CSR form: the pairs that name block r of head h are, in ascending
order, `entries[h, starts[h, r] : starts[h, r + 1]]`, and -1 follows the last block's.

This is a stable counting sort. Pairs are cut into chunks, one a program. Each chunk counts its
pairs for every block, prefix sums turn those counts into cursors, and each chunk then deals out
its pairs in order. No place depends on which program runs first, so the result always repeats.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.launch import ceil_div

STEP = tl.constexpr(128)  # pairs at a time, one a thread; each is compared with all the others
CHUNKS = tl.constexpr(256)  # at most, since each has a counter for every block
COLUMNS = tl.constexpr(16)  # blocks whose counters one program sums: two sectors
SPAN = tl.constexpr(1024)  # totals summed at a time


@triton.jit
@no_type_check
def _own_pairs(lists, P, R, chunks, steps, step):
    """This program's next pairs, their blocks, and which of those exist."""
    head, chunk = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    pairs = (chunk * steps + step) * STEP + tl.arange(0, STEP)
    blocks = tl.load(lists + head * P + pairs, pairs < P, other=-1)
    return pairs, blocks, (blocks >= 0) & (blocks < R)


@triton.jit(do_not_specialize=["P", "R", "chunks", "steps"])
@no_type_check
def invert_count(lists, counts, P, R, chunks, steps):
    counts += tl.program_id(0).to(tl.int64) * R
    for step in range(steps):
        _pairs, blocks, real = _own_pairs(lists, P, R, chunks, steps, step)
        tl.atomic_add(counts + blocks, 1, real, sem="relaxed")


@triton.jit(do_not_specialize=["R", "chunks"])
@no_type_check
def invert_sum_chunks(counts, cursors, totals, R, chunks):
    """A chunk's cursor for a block starts after the pairs of all earlier chunks."""
    tiles = tl.cdiv(R, COLUMNS)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    blocks = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    chunk = tl.arange(0, CHUNKS)[:, None]
    offsets, inside = (head * chunks + chunk) * R + blocks[None, :], chunk < chunks
    inside &= (blocks < R)[None, :]
    sizes = tl.load(counts + offsets, inside, other=0)
    tl.store(cursors + offsets, tl.cumsum(sizes, 0) - sizes, inside)
    tl.store(totals + head * R + blocks, tl.sum(sizes, 0), blocks < R)


@triton.jit(do_not_specialize=["R"])
@no_type_check
def invert_sum_blocks(totals, starts, R):
    head, earlier = tl.program_id(0).to(tl.int64), 0
    for first in range(0, R + 1, SPAN):
        blocks = first + tl.arange(0, SPAN)
        sizes = tl.load(totals + head * R + blocks, blocks < R, other=0)
        tl.store(starts + head * (R + 1) + blocks, earlier + tl.cumsum(sizes) - sizes, blocks <= R)
        earlier += tl.sum(sizes)


@triton.jit(do_not_specialize=["P", "R", "K", "chunks", "steps"])
@no_type_check
def invert_place(lists, labels, cursors, starts, entries, P, R, K, chunks, steps):
    head, order = (tl.program_id(0) // chunks).to(tl.int64), tl.arange(0, STEP)
    cursors += tl.program_id(0).to(tl.int64) * R
    starts, entries = starts + head * (R + 1), entries + head * P
    used = tl.load(starts + R)
    for step in range(steps):
        pairs, blocks, real = _own_pairs(lists, P, R, chunks, steps, step)
        places = tl.load(starts + blocks, real) + tl.load(cursors + blocks, real, volatile=True)
        tl.debug_barrier()  # all have read their cursors before any is moved
        tl.atomic_add(cursors + blocks, 1, real, sem="relaxed")
        ahead = (blocks[:, None] == blocks[None, :]) & (order[:, None] < order[None, :])
        places += tl.sum(ahead.to(tl.int32), 0)
        names = pairs
        if labels is not None:
            names = tl.load(labels + pairs // K, real)
        tl.store(entries + places, names, real)
        tl.store(entries + pairs, -1, (pairs >= used) & (pairs < P))
        tl.debug_barrier()


def prepare(heads: int, queries: int, width: int, blocks: int) -> launch.Launcher:
    """The launcher takes (lists, labels, starts, entries), all contiguous int32, none empty.

    An id outside [0, blocks) names nothing. With `labels` [N], an entry is its query's label.
    """
    pairs = queries * width
    steps = ceil_div(pairs, CHUNKS.value * STEP.value)
    chunks = ceil_div(pairs, steps * STEP.value)
    tiles = ceil_div(blocks, COLUMNS.value)
    count = launch.triton_launcher(invert_count, (heads * chunks,), pairs, blocks, chunks, steps)
    sum_chunks = launch.triton_launcher(invert_sum_chunks, (heads * tiles,), blocks, chunks)
    sum_blocks = launch.triton_launcher(invert_sum_blocks, (heads,), blocks)
    place = launch.triton_launcher(
        invert_place, (heads * chunks,), pairs, blocks, width, chunks, steps
    )

    def run(lists: Tensor, labels: Tensor | None, starts: Tensor, entries: Tensor) -> None:
        counts, totals = lists.new_zeros((heads, chunks, blocks)), lists.new_empty((heads, blocks))
        cursors = lists.new_empty(counts.shape)
        count(lists, counts)
        sum_chunks(counts, cursors, totals)
        sum_blocks(totals, starts)
        place(lists, labels, cursors, starts, entries)

    return run
