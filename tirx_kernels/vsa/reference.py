"""The maths of this family in plain PyTorch. Give it float64 for the truth.

With `operands`, it rounds to that type what any tensor-core kernel must, as attention's reference
does. Each block of queries gathers its own keys, for a few blocks at a time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tirx_kernels.attention.reference import rounded
from tirx_kernels.launch import ceil_div
from tirx_kernels.vsa.tilings import CUBE, SIDE

MAX_SCORES = 2**26  # at a time: half a gigabyte of float64


@dataclass(frozen=True)
class Options:
    """The arguments of `block_sparse_attention` after v."""

    indices: Tensor
    block: int = 64
    counts: Tensor | None = None
    block_lens: Tensor | None = None
    scale: float | None = None
    operands: torch.dtype | None = None

    def scale_for(self, q: Tensor) -> float:
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale


def _blocks(x: Tensor, block: int, padding: float = 0) -> Tensor:
    """[L, H, D] as [H, blocks, block, D]."""
    x = functional.pad(x.transpose(0, 1), (0, 0, 0, -len(x) % block), value=padding)
    return torch.unflatten(x, 1, (x.shape[1] // block, block))


def _tokens(blocks: Tensor, length: int) -> Tensor:
    """The inverse of `_blocks`."""
    return blocks.flatten(1, 2).transpose(0, 1)[:length]


def _gathered(
    k: Tensor, v: Tensor, how: Options
) -> Iterator[tuple[Any, Any, Tensor, Tensor, Tensor]]:
    """For a few query blocks: their index, their keys' index, which keys count, K and V."""
    (heads, q_blocks, topk), length = how.indices.shape, len(k)
    if not (topk and length):
        return
    within, slots = (torch.arange(n, device=k.device) for n in (how.block, topk))
    step = max(MAX_SCORES // (topk * how.block * max(how.block, k.shape[2])), 1)
    for head in range(heads):
        for first in range(0, q_blocks, step):
            own = head, slice(first, first + step)
            ids = how.indices[own].long()[..., None]
            rows = ids * how.block + within
            seen = (rows >= 0) & (rows < length)
            if how.counts is not None:
                seen &= (slots < how.counts[own][:, None])[..., None]
            if how.block_lens is not None:
                seen &= within < how.block_lens[ids.clamp(0, len(how.block_lens) - 1)]
            keys, seen = (rows.where(seen, 0).flatten(1), head), seen.flatten(1)[..., None]
            yield own, keys, seen.mT, k[keys].where(seen, 0), v[keys].where(seen, 0)


def _forward(q: Tensor, k: Tensor, v: Tensor, how: Options) -> tuple[Tensor, Tensor]:
    queries = _blocks(q, how.block) * how.scale_for(q)
    o, lse = torch.zeros_like(queries), torch.full_like(queries[..., :1], -math.inf)
    for own, _, seen, keys, values in _gathered(k, v, how):
        live = seen.any(-1, keepdim=True)
        scores = (queries[own] @ keys.mT).where(seen, -math.inf)
        peak = scores.detach().amax(-1, keepdim=True).where(live, 0)
        weights = (scores - peak).exp()
        total = weights.sum(-1, keepdim=True).where(live, 1)
        o[own] = rounded(weights, how.operands) @ values / total
        lse[own] = (peak + total.log()).where(live, -math.inf)
    return _tokens(o, len(q)), _tokens(lse, len(q))[..., 0].T


class _WithRoundedOperands(torch.autograd.Function):
    """Autograd would not know where the backward pass rounds. Only O has a gradient here."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, how: Options) -> tuple[Tensor, Tensor]:
        o, lse = _forward(q, k, v, how)
        ctx.save_for_backward(q, k, v, o, lse)
        ctx.mark_non_differentiable(lse)
        ctx.how = how
        return o, lse

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, o, lse = ctx.saved_tensors
        return *block_sparse_attention_bwd(upstream[0], q, k, v, o, lse, **vars(ctx.how)), None


def block_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *, return_lse: bool = False, **options: Any
) -> Any:
    """S = scale · Q Kᵀ over the listed keys; LSE = ln Σ e^S; O = e^(S - LSE) V"""
    how = Options(indices, **options)
    function: Any = _forward if how.operands is None else _WithRoundedOperands.apply
    o, lse = function(q, k, v, how)
    return (o, lse) if return_lse else o


def block_sparse_attention_bwd(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, indices: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """dS = P∘(dO Vᵀ - Δ), Δ = Σ dO∘O; dQ = scale dS K, dK = scale dSᵀ Q, dV = Pᵀ dO"""
    how, length = Options(indices, **options), len(q)
    scale, delta = how.scale_for(q), (do * rounded(o, how.operands)).sum(-1, keepdim=True)
    q, do, delta = (_blocks(x, how.block) for x in (q, do, delta))
    lse = _blocks(lse.T[..., None], how.block, math.inf)
    dq, dk, dv = torch.zeros_like(q), k.new_zeros(k.shape), v.new_zeros(v.shape)
    for own, (rows, head), seen, keys, values in _gathered(k, v, how):
        p = (scale * q[own] @ keys.mT - lse[own]).exp().where(seen, 0)
        ds = p * (do[own] @ values.mT - delta[own])
        p, ds = rounded(p, how.operands), rounded(ds, how.operands)
        dq[own] = scale * (ds @ keys)
        dk[:, head].index_add_(0, rows.flatten(), (ds.mT @ q[own]).flatten(0, 1), alpha=scale)
        dv[:, head].index_add_(0, rows.flatten(), (p.mT @ do[own]).flatten(0, 1))
    return _tokens(dq, length), dk, dv


def cube_order(grid: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each token's row among the cubes' blocks, and how many tokens each cube has."""
    t, h, w = torch.meshgrid(*(torch.arange(n, device=device) for n in grid), indexing="ij")
    frames, down, across = (ceil_div(size, SIDE) for size in grid)
    cube = ((t // SIDE * down + h // SIDE) * across + w // SIDE).flatten()
    sizes = cube.bincount(minlength=frames * down * across)
    rank = cube.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[cube]
    return cube * CUBE + rank, sizes


def vsa(
    q: Tensor, k: Tensor, v: Tensor, grid: Sequence[int], topk: int, *,
    gate: Tensor | None = None, scale: float | None = None, operands: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """O_s + gate · O_c. Among equal coarse scores, the earlier cube is chosen."""
    rows, sizes = cube_order(grid, q.device)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q, k, v = (
        x.new_zeros(len(sizes) * CUBE, *x.shape[1:]).index_copy(0, rows, x) for x in (q, k, v)
    )
    q_mean, k_mean, v_mean = (_blocks(x, CUBE).sum(2) / sizes[:, None] for x in (q, k, v))
    scores = scale * (q_mean @ k_mean.mT)
    coarse = (rounded(scores.softmax(-1), operands) @ rounded(v_mean, operands)).transpose(0, 1)
    indices = scores.argsort(dim=-1, descending=True, stable=True)[..., :topk]
    fine, _ = _forward(q, k, v, Options(indices, block_lens=sizes, scale=scale, operands=operands))
    return rounded(fine[rows], operands) + (1 if gate is None else gate) * coarse[rows // CUBE]
