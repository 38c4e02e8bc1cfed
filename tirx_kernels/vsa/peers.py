"""The same work for PyTorch's FlexAttention. Its block mask is built off the clock if it can be."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tirx_kernels.vsa.tilings import CUBE, SIDE

# Only by tuning does it consider tiles that fit blocks of 64.
TUNED = "max-autotune-no-cudagraphs"


def _mask(indices: Tensor, block: int, backward: bool) -> BlockMask:
    """Every listed block is declared full, so that no mask function runs."""
    heads, blocks, topk = indices.shape
    lists = functional.pad(indices, (0, blocks - topk))[None]
    counts = indices.new_full((1, heads, blocks), topk)
    return BlockMask.from_kv_blocks(
        torch.zeros_like(counts), torch.zeros_like(lists), counts, lists,
        BLOCK_SIZE=block, compute_q_blocks=backward,
    )  # fmt: skip


def _heads_first(*operands: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1)[None] for x in operands]


def _compiled(function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, mode=mode)


def stage_forward(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, block: int
) -> Callable[[], object]:
    attend, mask = _compiled(flex_attention, TUNED), _mask(indices, block, False)
    return functools.partial(attend, *_heads_first(q, k, v), block_mask=mask)


def stage_backward(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, indices: Tensor, block: int
) -> Callable[[], object]:
    """For blocks of 128, tuning would only add tiles smaller than Hopper's default."""
    attend = _compiled(flex_attention, TUNED if block == 64 else None)
    leaves = [x.detach().requires_grad_() for x in _heads_first(q, k, v)]
    result, upstream = attend(*leaves, block_mask=_mask(indices, block, True)), _heads_first(do)
    return lambda: torch.autograd.grad(result, leaves, upstream, retain_graph=True)


def _coarse(q: Tensor, k: Tensor, v: Tensor, grid: Sequence[int], topk: int) -> tuple[Tensor, ...]:
    split = [n for size in grid for n in (size // SIDE, SIDE)]
    q, k, v = (
        x.view(*split, *x.shape[1:]).permute(6, 0, 2, 4, 1, 3, 5, 7).flatten(4, 6).flatten(1, 3)
        for x in (q, k, v)
    )
    q_mean, k_mean, v_mean = (x.float().mean(2) for x in (q, k, v))
    scores = q_mean @ k_mean.mT * q.shape[-1] ** -0.5
    coarse = scores.softmax(-1).to(v.dtype) @ v_mean.to(v.dtype)
    indices = scores.topk(topk, sorted=False).indices.int()
    return coarse, indices, *(x.flatten(1, 2)[None] for x in (q, k, v))


def _sum(fine: Tensor, coarse: Tensor, gate: Tensor, grid: Sequence[int]) -> Tensor:
    def tokens(x: Tensor) -> Tensor:
        cubes = x.reshape(len(coarse), *(size // SIDE for size in grid), SIDE, SIDE, SIDE, -1)
        return cubes.permute(1, 4, 2, 5, 3, 6, 0, 7).reshape(gate.shape)

    return tokens(fine) + gate * tokens(coarse[:, :, None].expand(-1, -1, CUBE, -1))


def stage_vsa(
    q: Tensor, k: Tensor, v: Tensor, grid: Sequence[int], topk: int, gate: Tensor
) -> Callable[[], object]:
    """For a grid of whole cubes."""
    select, attend, add = _compiled(_coarse), _compiled(flex_attention, TUNED), _compiled(_sum)

    def run() -> object:
        coarse, indices, *cubes = select(q, k, v, grid, topk)
        fine = attend(*cubes, block_mask=_mask(indices, CUBE, False))
        return add(fine, coarse, gate, grid)

    return run
