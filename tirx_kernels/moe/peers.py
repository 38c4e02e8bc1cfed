"""The same maths as a careful PyTorch user would write it, for `torch.compile` to fuse."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from tirx_kernels.moe.tilings import ALIGN, RUN


def route(logits: Tensor, k: int, *, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    weights, ids = logits.float().softmax(1).topk(k, sorted=False)
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids


def sort_pairs(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """(sorted ids, pairs in that order, the groups' ends). Short keys take fewer radix passes."""
    key = torch.uint8 if experts <= 256 else torch.int16
    keys, order = ids.flatten().to(key).sort(stable=True)
    bins = torch.arange(experts, device=ids.device).to(key)
    return keys, order, torch.searchsorted(keys, bins, right=True, out_int32=True)


def make_plan(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    keys, order, ends = sort_pairs(ids, experts)
    padding = -ends.diff(prepend=ends.new_zeros(1)) % ALIGN
    shifts = padding.cumsum(0) - padding
    places = torch.arange(len(order), device=ids.device) + shifts[keys.int()]
    rows = torch.empty_like(order, dtype=torch.int32).scatter(0, order, places.int())
    tokens = rows.new_full((len(order) + experts * ALIGN,), -1)
    return rows, tokens.scatter(0, places, (order // ids.shape[1]).int()), ends + shifts


def permute(x: Tensor, rows: Tensor, tokens: Tensor, ends: Tensor) -> Tensor:
    return torch.where(tokens[:, None] >= 0, x[tokens], 0)


def weighted_sum(z: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Written out, the sum becomes one elementwise kernel, which beats a reduction over so few."""
    parts = [z[rows[:, j]] * weights[:, j, None] for j in range(rows.shape[1])]
    return functools.reduce(torch.add, parts).to(z.dtype)


def combine(z: Tensor, rows: Tensor, tokens: Tensor, ends: Tensor, weights: Tensor) -> Tensor:
    return weighted_sum(z, rows, weights)


def moe_experts(x: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    """The groups are not padded, since `torch._grouped_mm` starts one on any row."""
    _, order, ends = sort_pairs(ids, len(w1))
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], w1.mT, ends).chunk(2, 1)
    z = torch._grouped_mm(functional.silu(gate) * up, w2.mT, ends)
    rows = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return weighted_sum(z, rows.view(ids.shape), weights)


def moe(
    x: Tensor, router: Tensor, w1: Tensor, w2: Tensor, k: int, *, renormalize: bool = False
) -> Tensor:
    weights, ids = route(x @ router.T, k, renormalize=renormalize)
    return moe_experts(x, ids, weights, w1, w2)


def moe_gather_swiglu(x: Tensor, w: Tensor, tokens: Tensor, ends: Tensor) -> Tensor:
    """`tokens` and `ends` are without padding."""
    up, gate = torch._grouped_mm(x[tokens], w.mT, ends).unflatten(1, (-1, 2, RUN)).unbind(2)
    return torch.flatten(up * functional.silu(gate), 1)
