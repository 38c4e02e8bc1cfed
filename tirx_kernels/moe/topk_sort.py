"""Put each row's k winners in descending order. Equal ones keep the order that they had.

An entry's place is the number of entries that beat it, and every entry can work that out alone.
Within a short run it compares itself with all the others. Sorted runs are then merged in pairs,
where a binary search in the other run finds that number.
"""

import functools
from typing import no_type_check

import torch
import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.launch import ceil_div
from tirx_kernels.moe.kernels.chain import await_previous
from tirx_kernels.moe.topk_keys import to_keys

# By the length of a run: the entries that a program places, and its warps.
RUNS = {16: (16, 1), 128: (16, 1), 512: (8, 1)}
MERGE_BLOCK = 128  # one search to a thread


@triton.jit(do_not_specialize=["pieces", "k"])
@no_type_check
def topk_sort_runs(
    values, indices, new_values, new_indices, pieces, k,
    RUN: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    await_previous(CHAINED)
    start = (tl.program_id(0) // pieces).to(tl.int64) * k
    first = tl.program_id(0) % pieces * BLOCK
    slots, run_start = first + tl.arange(0, BLOCK), first // RUN * RUN
    own = tl.load(values + start + slots, slots < k)
    index = tl.load(indices + start + slots, slots < k)
    rivals = run_start + tl.arange(0, RUN)
    keys = to_keys(tl.load(values + start + rivals, rivals < k, other=float("-inf")))
    earlier = (rivals[None, :] < slots[:, None]).to(tl.uint32)  # wins a tie
    beaten = keys[None, :] + earlier > to_keys(own)[:, None]
    places = start + run_start + tl.sum(beaten.to(tl.int32), 1)
    tl.store(new_values + places, own, slots < k)
    tl.store(new_indices + places, index, slots < k)


@triton.jit(do_not_specialize=["pieces", "k", "log_run"])
@no_type_check
def topk_merge_runs(
    values, indices, new_values, new_indices, pieces, k, log_run,
    BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    await_previous(CHAINED)
    start = (tl.program_id(0) // pieces).to(tl.int64) * k
    slots = tl.program_id(0) % pieces * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(values + start + slots, slots < k)
    index = tl.load(indices + start + slots, slots < k)
    run = 1 << log_run
    other = (slots & -run) ^ run
    size = tl.minimum(run, k - other)
    bar = to_keys(own) + (other > slots).to(tl.uint32)  # the earlier run wins a tie
    ahead = tl.zeros((BLOCK,), tl.int32)
    for halvings in range(log_run + 1):
        step = run >> halvings
        inside = step <= size - ahead
        rival = tl.load(values + start + other + ahead + (step - 1), inside)
        ahead += tl.where(inside & (to_keys(rival) >= bar), step, 0)
    places = start + (slots & ~run) + ahead
    tl.store(new_values + places, own, slots < k)
    tl.store(new_indices + places, index, slots < k)


def prepare(rows: int, k: int, select: launch.Launcher, chained: bool) -> launch.Launcher:
    """Make a launcher that sorts of one that selects."""
    run = min((run for run in RUNS if run >= k), default=max(RUNS))
    block, warps = RUNS[run]
    pieces = ceil_div(k, block)
    launcher = functools.partial(launch.triton_launcher, launch_pdl=chained)
    passes = [
        launcher(topk_sort_runs, (rows * pieces,), pieces, k, run, block, chained, num_warps=warps)
    ]
    pieces = ceil_div(k, MERGE_BLOCK)
    passes += [
        launcher(topk_merge_runs, (rows * pieces,), pieces, k, log_run, MERGE_BLOCK, chained)
        for log_run in range(run.bit_length() - 1, (k - 1).bit_length())
    ]

    def select_and_sort(x: Tensor, lengths: None, values: Tensor, indices: Tensor) -> None:
        source, target = (values, indices), (torch.empty_like(values), torch.empty_like(indices))
        if len(passes) % 2:  # the last pass must write the results
            source, target = target, source
        select(x, lengths, *source)
        for one_pass in passes:
            one_pass(*source, *target)
            source, target = target, source

    return select_and_sort
