"""`make_plan`, `permute` and `combine`: their checks, gradients and registration with PyTorch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.moe import arguments, dispatch
from tirx_kernels.moe.tilings import ALIGN

ALIGNMENTS = tuple(2**power for power in range(9))
INDEX = (torch.int32,)


class Plan(NamedTuple):
    """Where each token-expert pair lies among R rows that are grouped by expert. All are int32."""

    rows: Tensor  # [M, k]: each pair's row, or -1 if it was dropped
    tokens: Tensor  # [R]: each row's token, or -1 for padding
    ends: Tensor  # [E]: group e runs from ends[e - 1], rounded up to the alignment, to ends[e]


def make_plan(ids: Tensor, experts: int, *, align: int = ALIGN) -> Plan:
    """Sort the pairs of `ids` [M, k] by expert, in groups that start on multiples of `align`.

    Within a group the tokens keep their order. An id outside 0 to `experts` - 1 drops its pair.
    The number of rows is the most that any ids could need, so the host never waits to learn it.
    """
    arguments.check_ids(ids)
    arguments.check_int("experts", experts, arguments.MAX_EXPERTS)
    if align not in ALIGNMENTS:
        raise ValueError(f"align must be a power of two up to {ALIGNMENTS[-1]}, got {align!r}")
    return Plan(*_make_plan(ids, experts, align))


def permute(x: Tensor, plan: Plan) -> Tensor:
    """Return [R, H], with each pair's row of `x` [M, H] where `plan` puts it, and zeros between."""
    launch.check_tensor("x", x, 2, arguments.FLOATS)
    _check_plan(plan, x.shape[0], None, "x", x)
    y: Tensor = _permute(x, plan.tokens, plan.rows, None)
    return y


def combine(z: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Return [M, H]: for each token, the sum of its rows of `z` [R, H] times `weights` [M, k].

    The sum is fp32, in the order of the token's ids. Padding rows are not read, and a dropped pair
    adds nothing whatever its weight.
    """
    launch.check_tensor("z", z, 2, arguments.FLOATS)
    _check_plan(plan, None, z.shape[0], "z", z)
    if weights is not None:
        rows = plan.rows
        arguments.check_beside("weights", weights, rows.shape, arguments.FLOATS, "plan.rows", rows)
    y: Tensor = _combine(z, plan.tokens, plan.rows, weights)
    return y


def _check_plan(plan: Plan, tokens: int | None, rows: int | None, name: str, x: Tensor) -> None:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a Plan from make_plan, got {type(plan).__name__}")
    arguments.check_beside("plan.rows", plan.rows, (tokens, None), INDEX, name, x)
    arguments.check_beside("plan.tokens", plan.tokens, (rows,), INDEX, name, x)
    if not (plan.rows.is_contiguous() and plan.tokens.is_contiguous()):
        raise ValueError("plan must hold contiguous tensors, as from make_plan, got strided views")


def _allocate_plan(ids: Tensor, experts: int, align: int) -> tuple[Tensor, Tensor, Tensor]:
    """At worst, each expert's first pair opens a tile, and the other pairs fill whole ones."""
    pairs = ids.numel()
    busy = min(pairs, experts) if isinstance(pairs, int) else torch.sym_min(pairs, experts)
    rows = (busy + (pairs - busy) // align) * align
    return (
        ids.new_empty(ids.shape, dtype=torch.int32),
        ids.new_empty(rows, dtype=torch.int32),
        ids.new_empty(experts, dtype=torch.int32),
    )


def run_plan(ids: Tensor, experts: int, align: int) -> tuple[Tensor, Tensor, Tensor]:
    plan = _allocate_plan(ids, experts, align)
    dispatch.plan(ids, *plan, align=align)
    return plan


def _allocate_permuted(x: Tensor, tokens: Tensor, *_: Any) -> Tensor:
    return x.new_empty((tokens.shape[0], x.shape[1]))


def _run_permute(x: Tensor, tokens: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    y = _allocate_permuted(x, tokens)
    dispatch.permute(x, tokens, rows, weights, y)
    return y


def _allocate_combined(z: Tensor, tokens: Tensor, rows: Tensor, *_: Any) -> Tensor:
    return z.new_empty((rows.shape[0], z.shape[1]))


def _run_combine(z: Tensor, tokens: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    y = _allocate_combined(z, tokens, rows)
    dispatch.combine(z, rows, weights, y, scale=1.0)
    return y


def _allocate_dweights(z: Tensor, rows: Tensor, dy: Tensor, dtype: torch.dtype) -> Tensor:
    return z.new_empty(rows.shape, dtype=dtype)


def _run_dweights(z: Tensor, rows: Tensor, dy: Tensor, dtype: torch.dtype) -> Tensor:
    dweights = _allocate_dweights(z, rows, dy, dtype)
    dispatch.weights_gradient(z, rows, dy, dweights)
    return dweights


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    source, tokens, rows, weights = inputs
    wanted = weights is not None and weights.requires_grad
    ctx.save_for_backward(source if wanted else None, tokens, rows, weights)


def _permute_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return _combine(dy, *ctx.saved_tensors[1:]), None, None, None


def _combine_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    z, tokens, rows, weights = ctx.saved_tensors
    dweights = None if z is None else _dweights(z, rows, dy, weights.dtype)
    return _permute(dy, tokens, rows, weights), None, None, dweights


_make_plan = launch.register(
    "make_plan(Tensor ids, int experts, int align) -> (Tensor, Tensor, Tensor)",
    run_plan, _allocate_plan,
)  # fmt: skip
_permute = launch.register(
    "permute(Tensor x, Tensor tokens, Tensor rows, Tensor? weights) -> Tensor",
    _run_permute, _allocate_permuted, _permute_backward, _save,
)  # fmt: skip
_combine = launch.register(
    "combine(Tensor z, Tensor tokens, Tensor rows, Tensor? weights) -> Tensor",
    _run_combine, _allocate_combined, _combine_backward, _save,
)  # fmt: skip
_dweights = launch.register(
    "combine_weights_gradient(Tensor z, Tensor rows, Tensor dy, ScalarType dtype) -> Tensor",
    _run_dweights, _allocate_dweights,
)  # fmt: skip
