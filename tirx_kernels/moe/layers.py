"""Whole layers: `moe`, `moe_experts` and `moe_fp8`."""

import torch
from torch import Tensor

from tirx_kernels import gemm, launch
from tirx_kernels.launch import ceil_div
from tirx_kernels.moe import arguments, dispatch, tilings
from tirx_kernels.moe.arguments import FLOATS, HALVES, check_beside
from tirx_kernels.moe.permutation import combine, make_plan, permute, run_plan
from tirx_kernels.moe.routing import route, router_logits
from tirx_kernels.norm import act_and_mul


def moe(
    x: Tensor, router: Tensor, w1: Tensor, w2: Tensor, k: int, *, renormalize: bool = False
) -> Tensor:
    """Return a mixture-of-experts layer's output, with each token sent to `k` SwiGLU experts.

    `x` is [M, H], `router` [E, H], `w1` [E, 2I, H] (gate rows, then up) and `w2` [E, H, I], all
    bf16 or all fp16, and all have gradients. It is `moe_experts` on what `route` makes of
    `router_logits(x, router)`. The same inputs give the same bits.
    """
    launch.check_tensor("x", x, 2, HALVES)
    _check_weights(x, w1, w2, x.dtype)
    check_beside("router", router, (w1.shape[0], x.shape[1]), (x.dtype,), "w1", w1)
    arguments.check_int("k", k, min(w1.shape[0], arguments.MAX_K))
    weights, ids = route(router_logits(x, router), k, renormalize=renormalize)
    return _experts(x, ids, weights, w1, w2)


def moe_experts(x: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    """Return Σ_j weights[:, j] · expert ids[:, j] of `x`: `moe`, with the routing given.

    `ids` and `weights` are [M, k]. An id that names no expert, such as -1, is skipped.
    """
    launch.check_tensor("x", x, 2, HALVES)
    _check_routing(x, ids, weights)
    _check_weights(x, w1, w2, x.dtype)
    return _experts(x, ids, weights, w1, w2)


def moe_fp8(
    x: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor,
    w1_scales: Tensor, w2_scales: Tensor, *, routed_scale: float = 1.0,
) -> Tensor:  # fmt: skip
    """Return `routed_scale` times `moe_experts`, for e4m3 weights with 128x128 fp32 scales.

    `x` and the experts' activations are quantised to e4m3 in 1x128 blocks on their way into the
    products. Each expert's output is rounded to x's type. There is no gradient.
    """
    launch.check_tensor("x", x, 2, HALVES)
    _check_routing(x, ids, weights)
    _check_weights(x, w1, w2, torch.float8_e4m3fn)
    for name, w, scales in (("w1", w1, w1_scales), ("w2", w2, w2_scales)):
        (experts, n, k), block = w.shape, tilings.FP8_BLOCK
        shape = experts, ceil_div(n, block), ceil_div(k, block)
        check_beside(f"{name}_scales", scales, shape, (torch.float32,), name, w)
    if not isinstance(routed_scale, int | float):
        raise TypeError(f"routed_scale must be a number, got {type(routed_scale).__name__}")
    y: Tensor = _moe_fp8(x, ids, weights, w1, w2, w1_scales, w2_scales, float(routed_scale))
    return y


def _check_routing(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    arguments.check_ids(ids)
    check_beside("ids", ids, (x.shape[0], None), (ids.dtype,), "x", x)
    check_beside("weights", weights, ids.shape, FLOATS, "ids", ids)


def _check_weights(x: Tensor, w1: Tensor, w2: Tensor, dtype: torch.dtype) -> None:
    check_beside("w1", w1, (None, None, x.shape[1]), (dtype,), "x", x)
    experts, both, hidden = w1.shape
    arguments.check_experts("w1", experts)
    if both % 2:
        raise ValueError(f"w1 must have as many up rows as gate rows, got shape {tuple(w1.shape)}")
    check_beside("w2", w2, (experts, hidden, both // 2), (dtype,), "w1", w1)


def _experts(x: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    """The backward pass needs what fusing never stores, so training takes the steps one by one."""
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in (x, weights, w1, w2))):
        y: Tensor = _moe_experts(x, ids, weights, w1, w2)
        return y
    plan = make_plan(ids, w1.shape[0])
    gate_up = gemm.grouped_gemm(permute(x, plan), w1, ends=plan.ends)
    return combine(gemm.grouped_gemm(act_and_mul(gate_up), w2, ends=plan.ends), plan, weights)


def _allocate(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _run_fused(
    x: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor,
    w1_scales: Tensor | None = None, w2_scales: Tensor | None = None, scale: float = 1.0,
) -> Tensor:  # fmt: skip
    launch.supported_target("a mixture of experts", "x", x)
    rows, z = _both_products(x, ids, w1, w2, w1_scales, w2_scales)
    y = _allocate(x)
    dispatch.combine(z, rows, weights, y, scale=scale)
    return y


def _both_products(
    x: Tensor, ids: Tensor, w1: Tensor, w2: Tensor,
    w1_scales: Tensor | None, w2_scales: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each pair's row, and the experts' outputs. Few tokens get low tiles, and a plan to match."""
    (experts, hidden, inner), fp8 = w2.shape, w1_scales is not None
    height = tilings.height(ids.numel(), experts, fp8)
    if fp8 and tilings.is_narrow(height, x, w1, w2):
        rows, z = ids.new_empty(ids.shape, dtype=torch.int32), x.new_empty((ids.numel(), hidden))
        dispatch.narrow_expert(x, ids, w1, w2, w1_scales, w2_scales, rows, z)
        return rows, z

    rows, tokens, ends = run_plan(ids, experts, height)
    # FP8 codes are made from fp32: rounding twice would move some of them.
    h = x.new_empty((tokens.shape[0], inner), dtype=torch.float32 if fp8 else x.dtype)
    if height == tilings.ALIGN:
        dispatch.gather_swiglu(x, w1, tokens, ends, h, gating="halves")
        return rows, gemm.grouped_gemm(h, w2, ends=ends)
    dispatch.experts(x, w1, w1_scales, tokens, ends, h, None, None, gating="halves", rows=height)
    z = x.new_empty((tokens.shape[0], hidden))
    dispatch.experts(h, w2, w2_scales, None, ends, z, None, None, gating="none", rows=height)
    return rows, z


_moe_experts = launch.register(
    "moe_experts(Tensor x, Tensor ids, Tensor weights, Tensor w1, Tensor w2) -> Tensor",
    _run_fused, _allocate,
)  # fmt: skip
_moe_fp8 = launch.register(
    "moe_fp8(Tensor x, Tensor ids, Tensor weights, Tensor w1, Tensor w2, Tensor w1_scales, "
    "Tensor w2_scales, float routed_scale) -> Tensor",
    _run_fused, _allocate,
)  # fmt: skip
