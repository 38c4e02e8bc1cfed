"""Each query block's list of key blocks, tidied so that the long loop needs no mask.

`lists` [H, query blocks, topk] holds the whole blocks first, then the *edges*, which have fewer
keys, then -1. Ids that name no key are dropped. `ends` [H, query blocks, 2] says where the whole
blocks end, and where the edges do.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch

SLOTS = tl.constexpr(128)  # of a list, at a time


@triton.jit
@no_type_check
def block_length(block_lens, block, Lk, BLOCK: tl.constexpr):
    """How many leading keys count, of a block that exists."""
    length = tl.minimum(Lk - block * BLOCK, BLOCK)
    if block_lens is not None:
        length = tl.minimum(length, tl.load(block_lens + block))
    return length


@triton.jit
@no_type_check
def step_range(ends, EDGE: tl.constexpr, STEPS: tl.constexpr):
    """The steps through a list's edges or its whole blocks, at STEPS to a block."""
    begin = 0
    if EDGE:
        begin = tl.load(ends) * STEPS
    return begin, tl.load(ends + EDGE) * STEPS


@triton.jit
@no_type_check
def keys_of_step(
    lists, block_lens, step, Lk, EDGE: tl.constexpr, BLOCK: tl.constexpr, BLOCK_N: tl.constexpr
):
    """The first of a step's BLOCK_N keys, and which of them count."""
    block, offset = tl.load(lists + step // (BLOCK // BLOCK_N)), step % (BLOCK // BLOCK_N) * BLOCK_N
    live = tl.full((BLOCK_N,), True, tl.int1)
    if EDGE:
        live = offset + tl.arange(0, BLOCK_N) < block_length(block_lens, block, Lk, BLOCK)
    return block * BLOCK + offset, live


@triton.jit(do_not_specialize=["Lk", "topk"])
@no_type_check
def tidy_lists(indices, counts, block_lens, lists, ends, Lk, topk, BLOCK: tl.constexpr):
    row, count, used = tl.program_id(0).to(tl.int64), topk, 0
    if counts is not None:
        count = tl.minimum(tl.load(counts + row), topk)
    indices, lists = indices + row * topk, lists + row * topk
    for EDGE in tl.static_range(2):
        for first in range(0, count, SLOTS):
            slots = first + tl.arange(0, SLOTS)
            blocks = tl.load(indices + slots, slots < count, other=-1)
            exists = (blocks >= 0) & (blocks < tl.cdiv(Lk, BLOCK))
            length = block_length(block_lens, tl.where(exists, blocks, 0), Lk, BLOCK)
            taken = exists & (length > 0) & ((length < BLOCK) if EDGE else (length == BLOCK))
            tl.store(lists + used + tl.cumsum(taken.to(tl.int32)) - 1, blocks, taken)
            used += tl.sum(taken.to(tl.int32))
        tl.store(ends + 2 * row + EDGE, used)
    for first in range(used, topk, SLOTS):
        slots = first + tl.arange(0, SLOTS)
        tl.store(lists + slots, -1, slots < topk)


def prepare(indices: Tensor, k_length: int, block: int) -> launch.Launcher:
    """The launcher takes (indices, counts, block_lens, lists, ends), all contiguous."""
    heads, q_blocks, topk = indices.shape
    return launch.triton_launcher(
        tidy_lists, (heads * q_blocks,), k_length, topk, block, num_warps=1
    )
