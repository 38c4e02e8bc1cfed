"""The registered operator behind the grouped and scaled products, and its gradient."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.grouped import rows
from tirx_kernels.gemm.grouped.dispatch import multiply
from tirx_kernels.gemm.grouped.problem import Grouping


def result_shape(grouping: Grouping, a: Tensor, b: Tensor, bounds: Any) -> tuple[int, ...]:
    if grouping == "depth":
        return bounds.shape[0], a.shape[1], b.shape[1]
    return *a.shape[:-1], b.shape[-2]


def product(
    a: Tensor, b: Tensor, a_scales: Tensor | None, b_scales: Tensor | None, c: Tensor | None,
    alpha: Tensor | None, bounds: Tensor | None, grouping: Grouping, dtype: torch.dtype,
    out: Tensor | None,
) -> Tensor:  # fmt: skip
    """Call the form that fits, with arguments that have been checked."""
    tensors = a, b, a_scales, b_scales, c, alpha, bounds
    if out is not None:
        adds_to_out = c is out  # an operator's arguments may not alias what it writes
        _into(*tensors[:4], None if adds_to_out else c, alpha, bounds, grouping, out, adds_to_out)
        return out
    differentiable = a_scales is None and alpha is None
    result: Tensor = (_plain if differentiable else _scaled)(*tensors, grouping, dtype)
    return result


def _allocate(a: Tensor, b: Tensor, *others: Any) -> Tensor:
    *_, bounds, grouping, dtype = others
    return a.new_empty(result_shape(grouping, a, b, bounds), dtype=dtype)


def _run(a: Tensor, b: Tensor, *others: Any) -> Tensor:
    out = _allocate(a, b, *others)
    multiply(a, b, out, *others[:5], grouping=others[5])
    return out


def _run_into(a: Tensor, b: Tensor, *others: Any) -> None:
    a_scales, b_scales, c, alpha, bounds, grouping, out, adds_to_out = others
    tensors = a_scales, b_scales, out if adds_to_out else c, alpha, bounds
    home = out.untyped_storage().data_ptr()
    if any(x is not None and x.untyped_storage().data_ptr() == home for x in (a, b, *others[:5])):
        out.copy_(_run(a, b, *tensors, grouping, out.dtype))  # a block may write another's input
    else:
        multiply(a, b, out, *tensors, grouping=grouping)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _, _, _, _, bounds, ctx.grouping, _ = inputs
    ctx.save_for_backward(a, b, bounds)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Each form's gradients are products of the other forms. Padding gets zeros."""
    (a, b, bounds), grouping = ctx.saved_tensors, ctx.grouping
    dy, (wants_a, wants_b, _, _, wants_c, *_) = grad.to(a.dtype), ctx.needs_input_grad

    def times(x: Tensor, y: Tensor, bounds: Tensor | None, grouping: Grouping) -> Tensor:
        result: Tensor = _plain(x, y, None, None, None, None, bounds, grouping, a.dtype)
        return result

    def in_groups(x: Tensor) -> Tensor:
        return torch.where(rows.in_a_group(grouping, bounds, a.shape[-2], len(b))[..., None], x, 0)

    def weights_gradient() -> Tensor:
        if grouping == "ends":
            return times(dy, a, bounds, "depth")
        if grouping == "masked":
            return times(in_groups(dy).mT, in_groups(a).mT, None, "batch")
        ends, order = rows.ends_of(bounds, len(b)).sort()
        return times(in_groups(dy), in_groups(a), ends, "depth")[order.argsort()]

    if grouping == "depth":
        da = in_groups(times(b, dy, bounds, "ends")) if wants_a else None
        db = in_groups(times(a, dy.mT, bounds, "ends")) if wants_b else None
        dc = grad if wants_c else None
    else:
        da = in_groups(times(dy, b.mT, bounds, grouping)) if wants_a else None
        db = weights_gradient() if wants_b else None
        dc = in_groups(grad) if wants_c else None
    return da, db, None, None, dc, None, None, None, None


_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? a_scales, Tensor? b_scales, Tensor? c, Tensor? alpha, "
    "Tensor? bounds, str grouping"
)
_plain = launch.register(
    f"grouped_gemm({_ARGUMENTS}, ScalarType dtype) -> Tensor", _run, _allocate, _backward, _save
)
_scaled = launch.register(f"scaled_gemm({_ARGUMENTS}, ScalarType dtype) -> Tensor", _run, _allocate)
_into = launch.register(
    f"grouped_gemm_out({_ARGUMENTS}, Tensor(a!) out, bool adds_to_out) -> ()",
    _run_into,
    lambda *_: None,
)
