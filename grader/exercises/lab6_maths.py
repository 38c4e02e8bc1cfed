"""What lab 6's kernels must compute, in plain PyTorch, and the vendor's kernels that they race.

A problem's inputs are all tensors, so a number such as k travels as a tensor of that length.
"""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from grader.exercises.lab5_maths import BF16_RMS

# What rounding the gate and the up projection adds to a hidden value, in roundings of that value.
UNFUSED_ROUNDINGS = 2.0

Activation = Callable[[Tensor, Tensor], Tensor]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def route(logits: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    weights, ids = logits.softmax(-1).topk(len(k))
    return ids, weights


def offsets_of(ids: Tensor, experts: int) -> Tensor:
    return pad(ids.flatten().bincount(minlength=experts).cumsum(0), (1, 0)).int()


def order_of(ids: Tensor) -> Tensor:
    return ids.flatten().argsort(stable=True).int()


def groups(offsets: Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(offsets.long().tolist()))


def grouped(a: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    return torch.cat([a[rows] @ own.T for rows, own in zip(groups(offsets), w, strict=True)])


def gradients(dc: Tensor, a: Tensor, offsets: Tensor) -> Tensor:
    return torch.stack([dc[rows].T @ a[rows] for rows in groups(offsets)])


def hidden(
    x: Tensor, w1: Tensor, order: Tensor, offsets: Tensor, act: Activation = swiglu
) -> Tensor:
    tokens = order.long() // (len(order) // len(x))
    return act(*grouped(x[tokens], w1, offsets).chunk(2, -1))


def hidden_error(x: Tensor, w1: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    """Rounding between the product and the activation is right, though it is not the technique."""
    return UNFUSED_ROUNDINGS * BF16_RMS * hidden(x, w1, order, offsets).abs()


def outputs(x: Tensor, ids: Tensor, w1: Tensor, w2: Tensor, power: int = 1) -> Tensor:
    """Each pick's result before it is weighed, [T, k, H]. With `power` 2, its terms' squares."""
    order, offsets = order_of(ids), offsets_of(ids, len(w1))
    rows = grouped(hidden(x, w1, order, offsets) ** power, w2**power, offsets)
    return rows[order.argsort()].view(*ids.shape, -1)


def layer(x: Tensor, logits: Tensor, w1: Tensor, w2: Tensor, k: Tensor) -> Tensor:
    ids, weights = route(logits, k)
    return (weights[..., None] * outputs(x, ids, w1, w2)).sum(1)


def layer_error(x: Tensor, logits: Tensor, w1: Tensor, w2: Tensor, k: Tensor) -> Tensor:
    """The hidden values are rounded to bf16, and so may be each pick's result."""
    ids, weights = route(logits, k)
    squares = (weights[..., None].square() * outputs(x, ids, w1, w2, power=2)).sum(1)
    return BF16_RMS * (2 * squares).sqrt()


def vendor_grouped(a: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(a, w.mT, offsets[1:])


def sorted_layer(x: Tensor, logits: Tensor, w1: Tensor, w2: Tensor, k: int) -> Tensor:
    """The layer on PyTorch's own sort and grouped GEMM."""
    weights, ids = logits.softmax(-1).topk(k)
    experts, order = ids.flatten().sort()
    offsets = torch.searchsorted(
        experts, torch.arange(len(w1) + 1, device=x.device), out_int32=True
    )
    gate, up = vendor_grouped(x.index_select(0, order // k), w1, offsets).chunk(2, -1)
    rows = vendor_grouped(swiglu(gate, up), w2, offsets)
    row_of = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    results = rows.index_select(0, row_of).view(len(x), k, -1)
    return (weights[:, None].to(x.dtype) @ results).squeeze(1)


def vendor_layer(x: Tensor, logits: Tensor, w1: Tensor, w2: Tensor, k: Tensor) -> Tensor:
    return sorted_layer(x, logits, w1, w2, len(k))
