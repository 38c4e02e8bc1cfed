"""From the tensors of a block-sparse call to its launches.

Operands are [1, L, H, D] here, and all other tensors are contiguous.
"""

import math

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.dispatch import HOPPER_MAX_SCALE, STATS_ROWS, aligned
from tirx_kernels.attention.tilings import padded_width
from tirx_kernels.launch import ceil_div
from tirx_kernels.vsa.tilings import plan

NAME = "block_sparse_attention"


def _new_lists(indices: Tensor) -> tuple[Tensor, Tensor]:
    return indices.new_empty(indices.shape), indices.new_empty((*indices.shape[:2], 2))


def _suits_hopper(q: Tensor, *others: Tensor, scale: float) -> bool:
    return (
        launch.target(q).capability == 90
        and 0 < scale <= HOPPER_MAX_SCALE
        and aligned(q, *others)
        and all(x.stride(axis) or x.shape[axis] == 1 for x in (q, *others) for axis in (1, 2))
    )


@launch.prepared
def forward(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, counts: Tensor | None,
    block_lens: Tensor | None, o: Tensor, lse: Tensor, *, block: int, scale: float,
) -> launch.Launcher:  # fmt: skip
    from tirx_kernels.vsa import forward, lists

    tiles = plan(block, aligned(q, k, v), launch.supported_target(NAME, "q", q))
    if not (indices.numel() and k.numel()):

        def no_keys(*tensors: Tensor) -> None:
            tensors[-2].zero_()
            tensors[-1].fill_(-math.inf)

        return no_keys
    tidy = lists.prepare(indices, k.shape[1], block)
    if k.shape[1] >= block and _suits_hopper(q, k, v, scale=scale):
        from tirx_kernels.vsa import hopper

        attend = hopper.prepare(q, k, v, o, block, scale)
    else:
        attend = forward.prepare(q, k, v, o, indices.shape[2], block, scale, tiles.forward)

    def run(
        q: Tensor, k: Tensor, v: Tensor, indices: Tensor, counts: Tensor | None,
        block_lens: Tensor | None, o: Tensor, lse: Tensor,
    ) -> None:  # fmt: skip
        tidied = _new_lists(indices)
        tidy(indices, counts, block_lens, *tidied)
        attend(q, k, v, *tidied, block_lens, o, lse)

    return run


@launch.prepared
def backward(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, dlse: Tensor | None,
    indices: Tensor, counts: Tensor | None, block_lens: Tensor | None,
    dq: Tensor, dk: Tensor, dv: Tensor, *, block: int, scale: float, deterministic: bool,
) -> launch.Launcher:  # fmt: skip
    from tirx_kernels.attention import inversion, row_passes
    from tirx_kernels.vsa import backward, lists

    tiles = plan(block, aligned(do, q, k, v), launch.supported_target(NAME, "q", q))
    if not (indices.numel() and k.numel()):

        def no_keys(*tensors: Tensor) -> None:
            for gradient in tensors[-3:]:
                gradient.zero_()

        return no_keys
    (heads, q_blocks, topk), k_blocks = indices.shape, ceil_div(k.shape[1], block)
    padded = ceil_div(q.shape[1], STATS_ROWS) * STATS_ROWS
    write_stats, _ = row_passes.prepare_stats(do, o, padded)
    tidy = lists.prepare(indices, k.shape[1], block)
    invert = inversion.prepare(heads, q_blocks, topk, k_blocks)
    write_dq, write_dkv = backward.prepare(do, q, k, v, dq, dk, padded, topk, block, scale, tiles)
    adds_dq, sum_shape = False, (1, heads, padded, padded_width(q.shape[3]))
    if _suits_hopper(q, k, v, do, scale=scale):
        from tirx_kernels.vsa import hopper_bwd

        adds_dq = block == 128 and block_lens is None and not deterministic
        write_dkv = hopper_bwd.prepare(do, q, k, v, dk, block, scale, adds_dq)
    round_dq = row_passes.prepare_dq(dq, padded, scale)

    def run(
        do: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, dlse: Tensor | None,
        indices: Tensor, counts: Tensor | None, block_lens: Tensor | None,
        dq: Tensor, dk: Tensor, dv: Tensor,
    ) -> None:  # fmt: skip
        stats, (chosen, ends) = lse.new_empty((1, heads, 2, padded)), _new_lists(indices)
        starts, readers = indices.new_empty((heads, k_blocks + 1)), torch.empty_like(chosen)
        dq_sum = lse.new_empty(sum_shape) if adds_dq else None
        write_stats(do, o, lse, dlse, None, stats, None, dq_sum)
        tidy(indices, counts, block_lens, chosen, ends)
        invert(chosen, torch.arange(q_blocks, dtype=torch.int32, device=q.device), starts, readers)
        if adds_dq:
            write_dkv(do, q, k, v, stats, starts, readers, None, dk, dv, dq_sum)
            round_dq(dq_sum, dq)
        else:
            write_dkv(do, q, k, v, stats, starts, readers, block_lens, dk, dv)
            write_dq(do, q, k, v, stats, chosen, ends, block_lens, dq)

    return run
