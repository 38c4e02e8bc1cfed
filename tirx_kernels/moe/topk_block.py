"""Top-k by one program to a row, which holds all the candidates in registers.

It searches for the k-th largest key by cutting a range in three: a step is two comparisons for each
key and one sum, and touches no memory. The sum's barriers are its cost, and two counts share them.

A long row is first cut into groups of neighbours. The k largest entries lie in the k groups with
the largest maxima, so one pass by the whole card and two small selections do. For 512 of 32768 in
groups of 8, each selection sees 4096 keys, whatever the data.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.launch import ceil_div
from tirx_kernels.moe.kernels.chain import await_previous
from tirx_kernels.moe.topk_keys import ABSENT, from_keys, length_of, list_winners, load_keys
from tirx_kernels.moe.topk_tilings import WARPS, block_for

MAXIMA_BLOCK = 2048  # entries that a program reduces: all its loads are in flight at once


@triton.jit
@no_type_check
def _threshold(keys, k, BINADE: tl.constexpr):
    """A key that parts the k largest from the rest, and how many that equal it may be taken."""
    low, high = tl.full((), ABSENT + 1, tl.uint32), tl.max(keys, 0).to(tl.uint32)
    # Most keys stand for tiny or huge floats, so look near the maximum first, then ever farther.
    step = tl.full((), BINADE, tl.uint32)
    above = 0
    while low < high:  # k or more keys reach `low`, and `above` of them exceed `high`
        step = tl.minimum(2 * step, (high - low) // 3)
        upper = high - step
        lower = tl.maximum(upper - step, low + 1)
        both = tl.sum(tl.where(keys >= upper, 0x10001, (keys >= lower).to(tl.int32)), 0)
        few, more = both >> 16, both & 0xFFFF  # keys that reach `upper`, and `lower`
        low = tl.where(few >= k, upper, tl.where(more >= k, lower, low))
        # A count of exactly k ends the search.
        high = tl.where(few > k, high, tl.where((few == k) | (more > k), upper - 1, lower - 1))
        above = tl.where(few >= k, above, tl.where(more >= k, few, more))
    return low, k - above


@triton.jit(do_not_specialize=["k"])
@no_type_check
def topk_select(
    x, lengths, groups, top_values, top_indices, k, width, row_stride, col_stride,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Select from a whole row, or from those of its groups that `groups` [rows, k] lists."""
    await_previous(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    length = length_of(lengths, row, width)
    x, top_indices = x + row * row_stride, top_indices + row * k
    places = tl.arange(0, BLOCK)
    cols = places
    if groups is not None:
        groups += row * k
        listed = places // GROUP < tl.minimum(k, tl.cdiv(length, GROUP))
        group = tl.load(groups + places // GROUP, listed, other=tl.cdiv(width, GROUP))
        cols = tl.max_contiguous(tl.multiple_of(group * GROUP + places % GROUP, GROUP), GROUP)
    _values, keys = load_keys(x, cols, col_stride, width, length)
    count = tl.minimum(k, length)
    threshold, ties = _threshold(keys, count, 1 << x.dtype.element_ty.fp_mantissa_width)
    list_winners(top_indices, places, keys, threshold, ties)

    # Reading the few winners again is cheaper than keeping every column and value in registers.
    if groups is not None or top_values is not None:
        for first in range(0, count, BLOCK // 8):
            slots = first + tl.arange(0, BLOCK // 8)
            tl.debug_barrier()  # other threads wrote these slots
            winners = tl.load(top_indices + slots, slots < count, other=0)
            if groups is not None:
                winners = tl.load(groups + winners // GROUP) * GROUP + winners % GROUP
                tl.debug_barrier()
                tl.store(top_indices + slots, winners, slots < count)
            if top_values is not None:
                top = tl.load(x + winners.to(tl.int64) * col_stride, slots < count)
                tl.store(top_values + row * k + slots, top, slots < count)


@triton.jit(do_not_specialize=["k"])
@no_type_check
def topk_select_twice(
    x, lengths, maxima, groups, top_values, top_indices, k, width, row_stride, col_stride, n_groups,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """The best groups, and then their best entries. A row has one program, so one launch does."""
    topk_select(maxima, None, None, None, groups, k, n_groups, n_groups, 1, 1, BLOCK, CHAINED)
    tl.debug_barrier()  # other threads listed the groups
    topk_select(
        x, lengths, groups, top_values, top_indices, k, width, row_stride, col_stride,
        GROUP, BLOCK, False,
    )  # fmt: skip


@triton.jit(do_not_specialize=["pieces"])
@no_type_check
def topk_maxima(
    x, lengths, maxima, pieces, n_groups, width, row_stride, col_stride,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A group past the row's end gets -inf. It comes last, so it also loses every tie."""
    await_previous(CHAINED)
    row, piece = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces
    group = piece * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    cols = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    length = length_of(lengths, row, width)
    values, keys = load_keys(x + row * row_stride, cols, col_stride, width, length)
    largest = from_keys(tl.max(keys, 1).to(tl.uint32), values.dtype)
    largest = tl.where(group * GROUP < length, largest, float("-inf"))
    tl.store(maxima + row * n_groups + group, largest, group < n_groups)


def prepare(x: Tensor, k: int, group_sizes: tuple[int, ...], chained: bool) -> launch.Launcher:
    """The launcher takes `x`, `lengths`, and the values and indices to fill.

    Selecting the best groups is a top-k too, which may use the next size of group in its turn.
    """
    (rows, width), group = x.shape, group_sizes[0] if group_sizes else 1
    block = block_for(k * group if group_sizes else width)
    select = launch.triton_launcher(
        topk_select, (rows,), k, width, *x.stride(), group, block, chained,
        num_warps=WARPS[block], launch_pdl=chained,
    )  # fmt: skip
    if not group_sizes:
        return lambda x, lengths, values, indices: select(x, lengths, None, values, indices)

    n_groups = ceil_div(width, 16 * group) * 16  # rows of whole vectors
    pieces = ceil_div(width, MAXIMA_BLOCK)
    find_maxima = launch.triton_launcher(
        topk_maxima, (rows * pieces,), pieces, n_groups, width, *x.stride(), group, MAXIMA_BLOCK,
        chained, launch_pdl=chained,
    )  # fmt: skip
    like = x.new_empty((rows, n_groups), device="meta")
    select_groups = prepare(like, k, group_sizes[1:], chained)
    select_twice = launch.triton_launcher(
        topk_select_twice, (rows,), k, width, *x.stride(), n_groups, group, block, chained,
        num_warps=WARPS[block], launch_pdl=chained,
    )  # fmt: skip
    same_block = len(group_sizes) == 1 and block_for(n_groups) == block

    def by_groups(x: Tensor, lengths: Tensor | None, values: Tensor, indices: Tensor) -> None:
        maxima, groups = x.new_empty((rows, n_groups)), indices.new_empty((rows, k))
        find_maxima(x, lengths, maxima)
        if same_block:
            select_twice(x, lengths, maxima, groups, values, indices)
        else:
            select_groups(maxima, None, None, groups)
            select(x, lengths, groups, values, indices)

    return by_groups
