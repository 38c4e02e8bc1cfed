"""The checks that this family's operators make before they launch anything."""

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import arguments
from tirx_kernels.launch import ceil_div

BLOCKS = (64, 128)
MAX_WIDTH = 128  # dK and dV must fit the registers together
MAX_PAIRS = 2**30  # of one head, which are numbered in 32 bits
INDEX = (torch.int32,)


def check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    launch.check_tensor("q", q, 3, arguments.DTYPES)
    if q.shape[2] % arguments.VECTOR or not 0 < q.shape[2] <= MAX_WIDTH:
        raise ValueError(
            f"q's head size must be a multiple of {arguments.VECTOR} up to {MAX_WIDTH}, "
            f"got shape {tuple(q.shape)}"
        )
    launch.check_tensor("k", k, 3, arguments.DTYPES)
    if k.shape[1:] != q.shape[1:]:
        raise ValueError(
            f"k must have the heads and head size of q {tuple(q.shape)}, got shape {tuple(k.shape)}"
        )
    arguments.check_operands(q, k, v, packed=True)


def check_lists(
    q: Tensor, k: Tensor, indices: Tensor, counts: Tensor | None, block_lens: Tensor | None,
    block: int,
) -> None:  # fmt: skip
    if not isinstance(block, int) or block not in BLOCKS:
        raise ValueError(f"block must be 64 or 128, got {block!r}")
    launch.check_tensor("indices", indices, 3, INDEX)
    rows, topk = (q.shape[1], ceil_div(q.shape[0], block)), indices.shape[2]
    if indices.shape[:2] != rows:
        raise ValueError(
            f"indices must have shape {(*rows, topk)}, a list for each head and each block of "
            f"{block} queries, got {tuple(indices.shape)}"
        )
    if rows[1] * topk > MAX_PAIRS:
        raise ValueError(
            f"indices must hold at most {MAX_PAIRS} ids a head, got shape {tuple(indices.shape)}"
        )
    arguments.check_beside("indices", indices, indices.shape, INDEX, q)
    if counts is not None:
        arguments.check_beside("counts", counts, rows, INDEX, q)
    if block_lens is not None:
        arguments.check_beside("block_lens", block_lens, (ceil_div(k.shape[0], block),), INDEX, q)


def scale_for(q: Tensor, scale: float | None) -> float:
    return arguments.scalars(q.shape[2], False, scale, (None, None), 0.0)[0]
