"""O = softmax(scale · Q Kᵀ) V, each block of queries over the blocks of keys in its list.

This is dense attention's loop, but for where the next keys come from. Programs go head by head,
so those that run together draw on the same K and V, and find much of it in L2.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import online_softmax
from tirx_kernels.attention.addressing import load_rows, seek, store_rows, strides
from tirx_kernels.attention.online_softmax import INF
from tirx_kernels.attention.tilings import Tiling, padded_width
from tirx_kernels.launch import ceil_div
from tirx_kernels.vsa.lists import keys_of_step, step_range

DYNAMIC = ("Lq", "Lk", "topk")  # a new value of one of these must not cost a compile


@triton.jit
@no_type_check
def find_tile(length, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """This program's head, its first row, and its block's number among those of all heads."""
    tiles = tl.cdiv(length, ROWS)
    head, first = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * ROWS
    return head, first, head * tl.cdiv(length, BLOCK) + first // BLOCK


@triton.jit(do_not_specialize=DYNAMIC)
@no_type_check
def block_sparse_forward(
    q, k, v, lists, ends, block_lens, o, lse, q_strides, k_strides, v_strides, o_strides,
    Lq, Lk, topk, scale, D: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head, first, own = find_tile(Lq, BLOCK, BLOCK_M)
    rows = first + tl.arange(0, BLOCK_M)
    lists, ends = lists + own * topk, ends + own * 2
    k, v = seek(k, k_strides, 0, 0, head), seek(v, v_strides, 0, 0, head)
    q = seek(q, q_strides, 0, 0, head)
    q_tile = load_rows(q, q_strides, first, rows < Lq, BLOCK_M, D, WIDTH)

    acc, peak, total = online_softmax.start(BLOCK_M, WIDTH)
    for EDGE in tl.static_range(2):
        begin, end = step_range(ends, EDGE, BLOCK // BLOCK_N)
        for step in range(begin, end):
            key, live = keys_of_step(lists, block_lens, step, Lk, EDGE, BLOCK, BLOCK_N)
            k_tile = load_rows(k, k_strides, key, live, BLOCK_N, D, WIDTH)
            v_tile = load_rows(v, v_strides, key, live, BLOCK_N, D, WIDTH)
            scores = online_softmax.logits(tl.dot(q_tile, k_tile.T), scale, None)
            if EDGE:
                scores = tl.where(live[None, :], scores, -INF)
            acc, peak, total = online_softmax.update(acc, peak, total, scores, v_tile)

    o_tile, row_lse = online_softmax.finish(acc, peak, total, None)
    store_rows(seek(o, o_strides, 0, 0, head), o_strides, first, rows < Lq, o_tile, D)
    tl.store(lse + head * Lq + rows, row_lse, rows < Lq)


def prepare(
    q: Tensor, k: Tensor, v: Tensor, o: Tensor, topk: int, block: int, scale: float, tile: Tiling
) -> launch.Launcher:
    """For tensors [1, L, H, D]. The launcher takes (q, k, v, lists, ends, block_lens, o, lse)."""
    _, length, heads, width = q.shape
    return launch.triton_launcher(
        block_sparse_forward, (heads * ceil_div(length, tile.queries),),
        *map(strides, (q, k, v, o)), length, k.shape[1], topk, scale, width, padded_width(width),
        block, tile.queries, tile.keys, num_warps=tile.warps, num_stages=tile.stages,
        # Fused, product · scale - peak is the peak's rounding error, which a huge scale blows up.
        enable_fp_fusion=False,
    )  # fmt: skip
