"""`mega_moe`: a whole expert-parallel layer in one call."""

import math

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.comm import dispatch, streams
from tirx_kernels.comm.calls import TIMEOUT, Call, Group
from tirx_kernels.comm.experts import (
    Dispatched,
    check_routing,
    check_tokens,
    ep_combine,
    ep_dispatch,
)
from tirx_kernels.gemm import grouped_gemm
from tirx_kernels.moe import Plan, combine, make_plan
from tirx_kernels.moe.arguments import check_beside, check_experts
from tirx_kernels.moe.tilings import ALIGN, suits_hopper
from tirx_kernels.quant import dequant_mx, quant_mx
from tirx_kernels.quant.reference import E4M3, MX_BLOCK

CODES = (torch.uint8, torch.float4_e2m1fn_x2)
UE8M0 = (torch.uint8, torch.float8_e8m0fnu)

Operand = list[Tensor]  # codes and their scales, or the values in bf16, which holds them exactly


def mega_moe(
    x: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor,
    w1_scales: Tensor, w2_scales: Tensor, *,
    x_scales: Tensor | None = None, clamp: float | None = None, counts: Tensor | None = None,
    group: Group = None, transport: str = "collectives", timeout: float = TIMEOUT,
) -> Tensor:  # fmt: skip
    """Return Σ_j weights[:, j] · expert ids[:, j] of `x` [T, H], for experts spread over ranks.

    This rank's E / R experts are `w1` [E/R, 2I, H] (gate rows, then up) and `w2` [E/R, H, I], in
    mxfp4 as `quant_mx` makes it. `x` is 16-bit and is quantised to mxfp8 before it travels, or is
    mxfp8 already, with `x_scales`. An expert computes weight · silu(min(g, clamp)) · u, with u kept
    within ±clamp, and quantises that to mxfp8 for `w2`. The result has x's 16-bit type, or is bf16.
    To int32 `counts` [E/R] is added how many tokens each of this rank's experts got.
    """
    call = Call(group, transport, timeout)
    with call.checking("mega_moe", x, weights):
        _check_activations(x, x_scales)
        launch.check_tensor("weights", weights, 2, (torch.float32,))
        check_routing(x, ids, weights)
        _check_experts(x, w1, w2, w1_scales, w2_scales)
        if counts is not None:
            check_beside("counts", counts, (len(w1),), (torch.int32,), "w1", w1)
        if clamp is not None and (isinstance(clamp, bool) or not isinstance(clamp, int | float)):
            raise TypeError(f"clamp must be a number or None, got {type(clamp).__name__}")
        if clamp is not None and not clamp > 0:
            raise ValueError(f"clamp must be above 0, got {clamp}")
    dtype = torch.bfloat16 if x.dtype == E4M3 else x.dtype
    # Once there is a tile of rows for each expert, decoding the weights once for all tiles pays.
    # A rank gets about as many pairs as it sends, so it can start on that while they travel.
    early = ids.numel() >= ALIGN * len(w1)
    with launch.running_on(x), streams.fork(x.device if early else None) as urgently:
        first = [dequant_mx(w1, w1_scales)] if early else [w1, w1_scales]
        with urgently():
            codes, scales = quant_mx(x) if x_scales is None else (x, x_scales.view(torch.uint8))
            came = ep_dispatch(
                codes, ids, len(w1) * call.team.size, weights=weights, scales=scales,
                group=group, transport=transport, timeout=timeout,
            )  # fmt: skip
            plan, row_weights = _sort(came, len(w1))
        if counts is not None:
            ids = came.ids.flatten()  # -1 for other ranks' experts
            counts.index_add_(0, ids.clamp(min=0), (ids >= 0).int())
        if len(plan.tokens):
            widen = early or launch.ceil_div(len(plan.tokens), ALIGN) >= len(w1)
            h = _first_half(came, first, plan, row_weights, float(clamp or math.inf), widen)
            del first  # so that the workspace holds one decoded matrix at a time
            y = combine(_product(h, _operand([w2, w2_scales], widen), plan, dtype), plan)
        else:
            y = came.x.new_zeros(came.x.shape, dtype=dtype)
        return ep_combine(y, came.handle)[0]


def _sort(came: Dispatched, experts: int) -> tuple[Plan, Tensor]:
    """The plan of the pairs that are this rank's, and the weight of each of its rows."""
    assert came.weights is not None
    rows, tokens, ends = make_plan(came.ids, experts)
    tokens = tokens[: int(ends[-1])]  # most pairs are other ranks', and need no rows here
    weights = came.weights.new_zeros(len(tokens) + 1)  # the last takes what row -1 is given
    weights[rows] = came.weights
    return Plan(rows, tokens, ends), weights


def _operand(parts: Operand, widen: bool) -> Operand:
    return [dequant_mx(*parts)] if widen and len(parts) > 1 else parts


def _product(a: Operand, b: Operand, plan: Plan, dtype: torch.dtype) -> Tensor:
    scales = {"a_scales": a[1], "b_scales": b[1]} if len(a) > 1 else {}
    return grouped_gemm(a[0], b[0], ends=plan.ends, out_dtype=dtype, **scales)


def _first_half(
    came: Dispatched, w: Operand, plan: Plan, weights: Tensor, limit: float, widen: bool
) -> Operand:
    """Each row's activations, in mxfp8."""
    assert came.scales is not None
    x, w = _operand([came.x, came.scales], widen), _operand(w, widen)
    shape = len(plan.tokens), w[0].shape[1] // 2
    if widen and suits_hopper(
        x[0], w[0], x[0].new_empty(shape, device="meta"), launch.target(w[0])
    ):
        h = x[0].new_empty(shape)
        dispatch.multiply_and_activate(*x, *w, plan.tokens, plan.ends, h, weights, limit=limit)
        return [h]
    x = [dispatch.gathered(each, plan.tokens) for each in x]
    gate_up = _product(x, w, plan, torch.float32)  # rounding it first would move some of h's codes
    h = gate_up.new_empty(shape)
    dispatch.activate(gate_up, weights, h, limit=limit)
    return _operand(list(quant_mx(h)), widen)


def _check_activations(x: Tensor, scales: Tensor | None) -> None:
    check_tokens(x, None)
    if (x.dtype == E4M3) != (scales is not None):
        raise ValueError(
            f"x_scales must be given for e4m3 x and only then, got x in {x.dtype} "
            f"with{'out' * (scales is None)} them"
        )
    if not x.shape[1] or x.shape[1] % MX_BLOCK:
        raise ValueError(f"x must have whole blocks of {MX_BLOCK} features, got {x.shape[1]}")
    if scales is not None:
        check_beside("x_scales", scales, (len(x), x.shape[1] // MX_BLOCK), UE8M0, "x", x)


def _check_experts(x: Tensor, w1: Tensor, w2: Tensor, w1_scales: Tensor, w2_scales: Tensor) -> None:
    hidden = x.shape[1]
    check_beside("w1", w1, (None, None, hidden // 2), CODES, "x", x)
    experts, both = w1.shape[:2]
    check_experts("w1", experts)
    if not both or both % (2 * MX_BLOCK):
        raise ValueError(
            f"w1 must hold whole blocks of {MX_BLOCK} gate rows and as many up rows, "
            f"got shape {tuple(w1.shape)}"
        )
    check_beside("w2", w2, (experts, hidden, both // 4), CODES, "w1", w1)
    for name, scales, w in (("w1", w1_scales, w1), ("w2", w2_scales, w2)):
        shape = *w.shape[:2], 2 * w.shape[2] // MX_BLOCK
        check_beside(f"{name}_scales", scales, shape, UE8M0, name, w)
