"""The same work for PyTorch's FlexAttention. Its block mask is built off the clock."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tirx_kernels.attention.flex.problems import PREFIX_PART, SINK_KEYS, WINDOW_PART, document_start
from tirx_kernels.bench_suite.spec import Peers, Staged

TUNED = "max-autotune-no-cudagraphs"


def mask_function(mask: str | int, length: int, device: torch.device) -> Callable[..., Tensor]:
    """A named mask as its users would write it: a formula, which is faster than our table."""
    prefix, window = length // PREFIX_PART, length // WINDOW_PART
    starts = document_start(torch.arange(length, device=device), length).int()
    functions: dict[str | int, Callable[..., Tensor]] = {
        "causal": lambda b, h, i, j: j <= i,
        "prefix": lambda b, h, i, j: (j <= i) | (j < prefix),
        "streaming": lambda b, h, i, j: (j <= i) & ((j < SINK_KEYS) | (i - j < window)),
        "documents": lambda b, h, i, j: (j <= i) & (starts[i] <= j),
    }
    return functions[mask]


def _compiled(mask: str | int, q: Tensor, k: Tensor) -> Callable[..., Any]:
    sees = mask_function(mask, k.shape[1], q.device)
    blocks = create_block_mask(sees, None, None, q.shape[1], k.shape[1], q.device)
    attend = torch.compile(flex_attention, fullgraph=True, dynamic=False, mode=TUNED)
    return functools.partial(attend, block_mask=blocks, enable_gqa=q.shape[2] != k.shape[2])


def forward(mask: str | int) -> Peers:
    def stage(q: Tensor, k: Tensor, v: Tensor, intervals: Tensor) -> Callable[[], object]:
        return functools.partial(_compiled(mask, q, k), *(x.transpose(1, 2) for x in (q, k, v)))

    return {"FlexAttention": Staged(stage)}


def backward(mask: str | int) -> Peers:
    def stage(do: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Callable[[], object]:
        leaves = [x.transpose(1, 2).detach().requires_grad_() for x in (q, k, v)]
        result, upstream = _compiled(mask, q, k)(*leaves), do.transpose(1, 2)
        return lambda: torch.autograd.grad(result, leaves, upstream, retain_graph=True)

    return {"FlexAttention": Staged(stage)}
