"""`block_sparse_attention` and its backward: signatures, and registration with PyTorch."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.arguments import check_beside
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

    `o` and `lse` are what the forward pass returned. Autograd calls this by itself.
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


def _batched(*operands: Tensor) -> list[Tensor]:
    return [x[None] for x in operands]


def _compact(*small: Tensor | None) -> list[Tensor | None]:
    """The kernels take strides only for tensors with an axis D."""
    return [x if x is None else x.contiguous() for x in small]


def _allocate(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


def _run(*args: Any) -> tuple[Tensor, Tensor]:
    o, lse = _allocate(*args)
    tensors = *_batched(*args[:3]), *_compact(*args[3:6]), o[None], lse
    dispatch.forward(*tensors, block=args[6], scale=args[7])
    return o, lse


def _allocate_bwd(do: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _run_bwd(*args: Any) -> tuple[Tensor, ...]:
    gradients = _allocate_bwd(*args)
    tensors = *_batched(*args[:5]), *_compact(*args[5:10]), *_batched(*gradients)
    dispatch.backward(*tensors, block=args[10], scale=args[11])
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.scalars = inputs[6:]
    ctx.set_materialize_grads(False)  # LSE seldom has a gradient


def _gradients(ctx: Any, do: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, *lists, o, lse = ctx.saved_tensors
    do = torch.zeros_like(o) if do is None else do
    return *_backward(do, q, k, v, o, lse, dlse, *lists, *ctx.scalars), *[None] * 5


_OPTIONS = "Tensor indices, Tensor? counts, Tensor? block_lens, int block, float scale"
_forward = launch.register(
    f"block_sparse_attention(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)",
    _run, _allocate, _gradients, _save,
)  # fmt: skip
_backward = launch.register(
    "block_sparse_attention_bwd(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor o, Tensor lse, "
    f"Tensor? dlse, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _run_bwd, _allocate_bwd,
)  # fmt: skip
