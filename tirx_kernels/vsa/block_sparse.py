"""`block_sparse_attention` and its backward: signatures, and registration with PyTorch."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels.attention.arguments import check_beside
from tirx_kernels.attention.operator import batched, compact, must_repeat
from tirx_kernels.attention.registration import allocate_gradients, register_with_backward
from tirx_kernels.vsa import arguments, dispatch


def block_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *, block: int = 64,
    counts: Tensor | None = None, block_lens: Tensor | None = None, scale: float | None = None,
    return_lse: bool = False,
) -> Any:  # fmt: skip
    """Attention of each block of queries over the blocks of keys that `indices` lists for it.

    q is [Lq, H, D], and k and v are [Lk, H, D], in bf16 or fp16. `block` is 64 or 128 tokens, and
    `indices` is int32 [H, ⌈Lq / block⌉, topk]. An id that names no block is skipped, and a repeated
    one counts twice. `counts` [H, ⌈Lq / block⌉] shortens the lists, and `block_lens` [⌈Lk / block⌉]
    keeps only each key block's leading tokens. A query that sees no key gives zeros.

    With `return_lse`, returns (o, lse), where lse is fp32 [H, Lq]. Gradients flow from both.
    """
    arguments.check_operands(q, k, v)
    arguments.check_lists(q, k, indices, counts, block_lens, block)
    o, lse = _forward(q, k, v, indices, counts, block_lens, block, arguments.scale_for(q, scale))
    return (o, lse) if return_lse else o


def block_sparse_attention_bwd(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, indices: Tensor, *,
    block: int = 64, counts: Tensor | None = None, block_lens: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return (dq, dk, dv) from `do`, the gradient of block-sparse attention's output.

    `o` and `lse` are what the forward pass returned. Autograd calls this by itself. On Hopper,
    with blocks of 128, dq is summed by atomics unless `torch.use_deterministic_algorithms(True)`
    is set.
    """
    arguments.check_operands(q, k, v)
    arguments.check_lists(q, k, indices, counts, block_lens, block)
    check_beside("do", do, q.shape, (q.dtype,), q)
    check_beside("o", o, q.shape, (q.dtype,), q)
    check_beside("lse", lse, (q.shape[1], q.shape[0]), (torch.float32,), q)
    dq, dk, dv = _backward(
        do, q, k, v, o, lse, None, indices, counts, block_lens, block, arguments.scale_for(q, scale)
    )
    return dq, dk, dv


def _allocate(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


def _run(*args: Any) -> tuple[Tensor, Tensor]:
    o, lse = _allocate(*args)
    tensors = *batched(*args[:3]), *compact(*args[3:6]), o[None], lse
    dispatch.forward(*tensors, block=args[6], scale=args[7])
    return o, lse


def _run_bwd(*args: Any) -> tuple[Tensor, ...]:
    gradients = allocate_gradients(*args)
    tensors = *batched(*args[:5]), *compact(*args[5:10]), *batched(*gradients)
    dispatch.backward(*tensors, block=args[10], scale=args[11], deterministic=must_repeat())
    return gradients


_OPTIONS = "Tensor indices, Tensor? counts, Tensor? block_lens, int block, float scale"
_forward, _backward = register_with_backward(
    "block_sparse_attention", _OPTIONS, _run, _allocate, _run_bwd
)
