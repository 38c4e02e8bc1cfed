"""`route` and the router's product: their checks, gradients and registration with PyTorch."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm import gemm
from tirx_kernels.gemm.dispatch import multiply
from tirx_kernels.moe import arguments, dispatch


def route(logits: Tensor, k: int, *, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    """Return each token's `k` largest of softmax(`logits`) in fp32, and their experts' ids.

    `logits` [M, E] is bf16, fp16 or fp32. Both results are [M, k], largest first; among equals the
    lower id wins. With `renormalize`, a token's weights are divided by their sum. The gradient
    passes through the weights, not the choice.
    """
    launch.check_tensor("logits", logits, 2, arguments.FLOATS)
    arguments.check_experts("logits", logits.shape[1])
    arguments.check_int("k", k, min(logits.shape[1], arguments.MAX_K))
    weights, ids = _route(logits, k, renormalize)
    return weights, ids


def router_logits(x: Tensor, router: Tensor) -> Tensor:
    """Return `x @ router.T` in fp32, for `x` [M, H] and `router` [E, H] in bf16 or fp16.

    Rounded to bf16, close logits would tie, and some tokens would go to other experts.
    """
    launch.check_tensor("x", x, 2, arguments.HALVES)
    arguments.check_beside("router", router, (None, x.shape[1]), (x.dtype,), "x", x)
    logits: Tensor = _router_logits(x, router)
    return logits


def _allocate(logits: Tensor, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _run(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    weights, ids = _allocate(logits, k)
    dispatch.route(logits, weights, ids, renormalize=renormalize)
    return weights, ids


def _allocate_gradient(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _run_gradient(logits: Tensor, ids: Tensor, dweights: Tensor, renormalize: bool) -> Tensor:
    dlogits = _allocate_gradient(logits)
    dispatch.route_gradient(logits, ids, dweights, dlogits, renormalize=renormalize)
    return dlogits


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, ctx.renormalize = inputs
    ctx.save_for_backward(logits, output[1])


def _backward(ctx: Any, dweights: Tensor, dids: Tensor | None) -> tuple[Tensor | None, ...]:
    return _route_gradient(*ctx.saved_tensors, dweights, ctx.renormalize), None, None


def _allocate_logits(x: Tensor, router: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], router.shape[0]), dtype=torch.float32)


def _run_logits(x: Tensor, router: Tensor) -> Tensor:
    logits = _allocate_logits(x, router)
    multiply(x, router.T, logits)
    return logits


def _save_logits(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _logits_backward(ctx: Any, dlogits: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (x, router), (wants_x, wants_router) = ctx.saved_tensors, ctx.needs_input_grad
    narrow = dlogits.to(x.dtype)
    return gemm(narrow, router) if wants_x else None, gemm(narrow.T, x) if wants_router else None


_route = launch.register(
    "route(Tensor logits, int k, bool renormalize) -> (Tensor, Tensor)",
    _run, _allocate, _backward, _save,
)  # fmt: skip
_route_gradient = launch.register(
    "route_gradient(Tensor logits, Tensor ids, Tensor dweights, bool renormalize) -> Tensor",
    _run_gradient, _allocate_gradient,
)  # fmt: skip
_router_logits = launch.register(
    "router_logits(Tensor x, Tensor router) -> Tensor",
    _run_logits, _allocate_logits, _logits_backward, _save_logits,
)  # fmt: skip
