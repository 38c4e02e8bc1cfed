"""The gradients of block-sparse attention.

    P = 2^(S - divisor)    dS = P∘(dO Vᵀ - Δ)    dV = Pᵀ dO    dK = scale dSᵀ Q    dQ = scale dS K

dQ walks each query block's list, as the forward pass does. dK and dV walk the inverse: for each
key block, the query blocks that chose it. So every sum stays in one program's registers, without
atomics, and the bits repeat. Attention's `row_passes.py` supplies the divisor and Δ.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.addressing import load_rows, seek, store_rows, strides
from tirx_kernels.attention.online_softmax import logits
from tirx_kernels.attention.tilings import Plan, padded_width
from tirx_kernels.launch import ceil_div
from tirx_kernels.vsa.forward import DYNAMIC, find_tile
from tirx_kernels.vsa.lists import block_length, keys_of_step, step_range


@triton.jit(do_not_specialize=DYNAMIC)
@no_type_check
def block_sparse_dq(
    do, q, k, v, stats, lists, ends, block_lens, dq,
    do_strides, q_strides, k_strides, v_strides, dq_strides, padded, Lq, Lk, topk, scale,
    D: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head, first, own = find_tile(Lq, BLOCK, BLOCK_M)
    rows = first + tl.arange(0, BLOCK_M)
    lists, ends = lists + own * topk, ends + own * 2
    q, do = seek(q, q_strides, 0, 0, head), seek(do, do_strides, 0, 0, head)
    k, v = seek(k, k_strides, 0, 0, head), seek(v, v_strides, 0, 0, head)
    q_tile = load_rows(q, q_strides, first, rows < Lq, BLOCK_M, D, WIDTH)
    do_tile = load_rows(do, do_strides, first, rows < Lq, BLOCK_M, D, WIDTH)
    stats += head * 2 * padded
    divisor, delta = tl.load(stats + rows), tl.load(stats + padded + rows)

    acc = tl.zeros((BLOCK_M, WIDTH), tl.float32)
    for EDGE in tl.static_range(2):
        begin, end = step_range(ends, EDGE, BLOCK // BLOCK_N)
        for step in range(begin, end):
            key, live = keys_of_step(lists, block_lens, step, Lk, EDGE, BLOCK, BLOCK_N)
            k_tile = load_rows(k, k_strides, key, live, BLOCK_N, D, WIDTH)
            v_tile = load_rows(v, v_strides, key, live, BLOCK_N, D, WIDTH)
            p = tl.exp2(logits(tl.dot(q_tile, k_tile.T), scale, None) - divisor[:, None])
            if EDGE:
                p = tl.where(live[None, :], p, 0.0)
            ds = p * (tl.dot(do_tile, v_tile.T) - delta[:, None])
            acc = tl.dot(ds.to(k_tile.dtype), k_tile, acc)

    store_rows(seek(dq, dq_strides, 0, 0, head), dq_strides, first, rows < Lq, acc * scale, D)


@triton.jit(do_not_specialize=DYNAMIC)
@no_type_check
def block_sparse_dkv(
    do, q, k, v, stats, starts, readers, block_lens, dk, dv,
    do_strides, q_strides, k_strides, v_strides, dk_strides, padded, Lq, Lk, topk, scale,
    D: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """It computes Sᵀ, not S: then Pᵀ and dSᵀ are left operands, which can stay in registers.

    The loop has no mask. Queries past the end have a divisor of +inf, and a key that does not
    count spoils only its own row, which is cleared at the end.
    """
    head, first, own = find_tile(Lk, BLOCK, BLOCK_N)
    rows = first + tl.arange(0, BLOCK_N)
    live = rows % BLOCK < block_length(block_lens, first // BLOCK, Lk, BLOCK)
    starts += own + head  # each head has one start more than it has blocks
    readers += head * tl.cdiv(Lq, BLOCK) * topk
    q, do = seek(q, q_strides, 0, 0, head), seek(do, do_strides, 0, 0, head)
    k, v = seek(k, k_strides, 0, 0, head), seek(v, v_strides, 0, 0, head)
    k_tile = load_rows(k, k_strides, first, live, BLOCK_N, D, WIDTH)
    v_tile = load_rows(v, v_strides, first, live, BLOCK_N, D, WIDTH)
    stats += head * 2 * padded

    STEPS: tl.constexpr = BLOCK // BLOCK_M
    begin = tl.load(starts)
    readers += begin
    dk_acc = tl.zeros((BLOCK_N, WIDTH), tl.float32)
    dv_acc = tl.zeros((BLOCK_N, WIDTH), tl.float32)
    for step in range((tl.load(starts + 1) - begin) * STEPS):
        query = tl.load(readers + step // STEPS) * BLOCK + step % STEPS * BLOCK_M
        queries = query + tl.arange(0, BLOCK_M)
        q_tile = load_rows(q, q_strides, query, queries < Lq, BLOCK_M, D, WIDTH)
        do_tile = load_rows(do, do_strides, query, queries < Lq, BLOCK_M, D, WIDTH)
        divisor, delta = tl.load(stats + queries), tl.load(stats + padded + queries)
        p = tl.exp2(logits(tl.dot(k_tile, q_tile.T), scale, None) - divisor[None, :])
        dv_acc = tl.dot(p.to(do_tile.dtype), do_tile, dv_acc)
        ds = p * (tl.dot(v_tile, do_tile.T) - delta[None, :])
        dk_acc = tl.dot(ds.to(q_tile.dtype), q_tile, dk_acc)

    dk, dv = seek(dk, dk_strides, 0, 0, head), seek(dv, dk_strides, 0, 0, head)
    store_rows(dk, dk_strides, first, rows < Lk, tl.where(live[:, None], dk_acc * scale, 0.0), D)
    store_rows(dv, dk_strides, first, rows < Lk, tl.where(live[:, None], dv_acc, 0.0), D)


def prepare(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, dq: Tensor, dk: Tensor,
    padded: int, topk: int, block: int, scale: float, plan: Plan,
) -> list[launch.Launcher]:  # fmt: skip
    """The two kernels' launchers, for tensors [1, L, H, D]. Each takes its kernel's tensors."""
    (_, q_length, heads, width), k_length = q.shape, k.shape[1]
    return [
        launch.triton_launcher(
            kernel, (heads * tiles,), *map(strides, (do, q, k, v, out)),
            padded, q_length, k_length, topk, scale, width, padded_width(width),
            block, tile.queries, tile.keys, num_warps=tile.warps, num_stages=tile.stages,
        )
        for kernel, out, tile, tiles in (
            (block_sparse_dq, dq, plan.dq, ceil_div(q_length, plan.dq.queries)),
            (block_sparse_dkv, dk, plan.dkv, ceil_div(k_length, plan.dkv.keys)),
        )
    ]  # fmt: skip
