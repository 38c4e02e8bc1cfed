"""`kda`, `gdn`, `gdn2` and `delta_bwd`: their signatures, and their registration with PyTorch."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.arguments import check_beside
from tirx_kernels.kda import arguments, dispatch
from tirx_kernels.kda.dispatch import FIELDS
from tirx_kernels.kda.settings import Inputs, Settings


def kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *,
    initial_state: Tensor | None = None, cu_seqlens: Tensor | None = None,
    scale: float | None = None, normalize_qk: bool = False, beta_is_logit: bool = False,
    A_log: Tensor | None = None, dt_bias: Tensor | None = None, lower_bound: float | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Kimi Delta Attention: the delta rule with a decay for each channel. Returns (o, state).

        S ← diag(e^g) S;   S ← S + β k (v − Sᵀ k)ᵀ;   o = scale · Sᵀ q

    q and k are [B, T, H, K] and v is [B, T, Hv, V], in bf16 or fp16. g [B, T, Hv, K] is at most 0,
    `beta` [B, T, Hv] lies in (0, 1), and k has unit length. States are Sᵀ, [N, Hv, V, K]; the final
    one is fp32. N is B, unless B is 1 and the int32 `cu_seqlens` [N + 1] packs sequences.

    The kernels can map raw inputs as they load them. `normalize_qk` scales q and k to unit length,
    and `beta_is_logit` applies a sigmoid. With `A_log` [H] and optionally `dt_bias` [H · K], g
    becomes −e^A_log · softplus(g + dt_bias), or `lower_bound` · sigmoid(e^A_log · (g + dt_bias)).
    """
    x = Inputs(q, k, v, g, beta, None, A_log, dt_bias, initial_state)
    return _forward(x, True, cu_seqlens, scale, lower_bound, normalize_qk, beta_is_logit)


def gdn(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *,
    initial_state: Tensor | None = None, cu_seqlens: Tensor | None = None,
    scale: float | None = None, normalize_qk: bool = False, beta_is_logit: bool = False,
    A_log: Tensor | None = None, dt_bias: Tensor | None = None, lower_bound: float | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Gated DeltaNet: `kda` with one decay for each head. Returns (o, state).

    g is [B, T, Hv], and `A_log` and `dt_bias` are [Hv].
    """
    x = Inputs(q, k, v, g, beta, None, A_log, dt_bias, initial_state)
    return _forward(x, False, cu_seqlens, scale, lower_bound, normalize_qk, beta_is_logit)


def gdn2(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, b: Tensor, w: Tensor, *,
    initial_state: Tensor | None = None, cu_seqlens: Tensor | None = None,
    scale: float | None = None, normalize_qk: bool = False, beta_is_logit: bool = False,
    A_log: Tensor | None = None, dt_bias: Tensor | None = None, lower_bound: float | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Gated DeltaNet 2: `kda` that erases and writes channel by channel. Returns (o, state).

    The update is S ← S + k (w ∘ v − Sᵀ (b ∘ k))ᵀ, with b [B, T, Hv, K] and w [B, T, Hv, V].
    `beta_is_logit` applies to both.
    """
    launch.check_tensor("w", w, 4, arguments.FLOATS)
    x = Inputs(q, k, v, g, b, w, A_log, dt_bias, initial_state)
    return _forward(x, True, cu_seqlens, scale, lower_bound, normalize_qk, beta_is_logit)


def delta_bwd(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    w: Tensor | None = None, *, dstate: Tensor | None = None,
    initial_state: Tensor | None = None, cu_seqlens: Tensor | None = None,
    scale: float | None = None, normalize_qk: bool = False, beta_is_logit: bool = False,
    A_log: Tensor | None = None, dt_bias: Tensor | None = None, lower_bound: float | None = None,
) -> Inputs:  # fmt: skip
    """The gradients of `kda`, `gdn` or `gdn2`, from those of o and of the final state.

    The other arguments are the forward's; g's shape and `w` tell which it was. Returns a named
    tuple (q, k, v, g, beta, w, A_log, dt_bias, initial_state), with None for an absent input.
    The states are recomputed. Autograd calls this by itself.
    """
    x = Inputs(q, k, v, g, beta, w, A_log, dt_bias, initial_state)
    arguments.check_tokens(x, w is not None or arguments.has_channels(g))
    arguments.check_sequences(x, cu_seqlens)
    check_beside("do", do, v.shape, (q.dtype,), q)
    if dstate is not None:
        check_beside("dstate", dstate, arguments.state_shape(q, v, cu_seqlens), arguments.FLOATS, q)
    settings = arguments.settings(x, scale, lower_bound, normalize_qk, beta_is_logit)
    return Inputs(*_where_given(_delta_bwd(*x, cu_seqlens, do, dstate, *settings), x))


def _forward(
    x: Inputs, channels: bool, cu_seqlens: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    arguments.check_tokens(x, channels)
    arguments.check_sequences(x, cu_seqlens)
    o, state = _delta_rule(*x, cu_seqlens, *arguments.settings(x, *options))
    return o, state


def _where_given(gradients: Any, inputs: Any) -> list[Any]:
    """An operator cannot return None, so an absent input's gradient is an empty tensor."""
    return [None if x is None else gradients[index] for index, x in enumerate(inputs)]


def _compact(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The inputs and `cu_seqlens`. The kernels take no strides for vectors."""
    return tuple(x if x is None or x.dim() > 1 else x.contiguous() for x in args[: FIELDS + 1])


def _allocate(*args: Any) -> tuple[Tensor, Tensor]:
    q, _, v = args[:3]
    shape = arguments.state_shape(q, v, args[FIELDS])
    return v.new_empty(v.shape), v.new_empty(shape, dtype=torch.float32)


def _run(*args: Any) -> tuple[Tensor, Tensor]:
    (o, state), initial = _allocate(*args), args[FIELDS - 1]
    if o.numel() and state.numel():
        dispatch.forward(*_compact(args), o, state, settings=Settings(*args[FIELDS + 1 :]))
        return o, state
    return o.zero_(), state.zero_() if initial is None else state.copy_(initial)


def _allocate_bwd(*args: Any) -> tuple[Tensor, ...]:
    return tuple(args[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in args[:FIELDS])


def _run_bwd(*args: Any) -> tuple[Tensor, ...]:
    gradients, (bounds, do, dfinal) = _allocate_bwd(*args), args[FIELDS : FIELDS + 3]
    if do.numel() and (bounds is None or len(bounds) > 1):
        dispatch.backward(
            *_compact(args), do, dfinal, *_where_given(gradients, args[:FIELDS]),
            settings=Settings(*args[FIELDS + 3 :]),
        )  # fmt: skip
        return gradients
    for gradient in gradients:
        gradient.zero_()
    if dfinal is not None and gradients[-1].numel():  # no token stands between the two states
        gradients[-1].copy_(dfinal)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[: FIELDS + 1])
    ctx.settings = inputs[FIELDS + 1 :]
    ctx.set_materialize_grads(False)  # the final state seldom has a gradient


def _backward(ctx: Any, do: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
    *inputs, bounds = ctx.saved_tensors
    do = torch.zeros_like(inputs[2]) if do is None else do
    gradients = _delta_bwd(*inputs, bounds, do, dfinal, *ctx.settings)
    return *_where_given(gradients, inputs), *[None] * (1 + len(ctx.settings))


TOKENS_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? w, Tensor? A_log, Tensor? dt_bias"
)
SETTINGS_SCHEMA = "float scale, float? lower_bound, bool normalize_qk, bool beta_is_logit"
_INPUTS = f"{TOKENS_SCHEMA}, Tensor? initial_state, Tensor? cu_seqlens"
_delta_rule = launch.register(
    f"delta_rule({_INPUTS}, {SETTINGS_SCHEMA}) -> (Tensor, Tensor)",
    _run, _allocate, _backward, _save,
)  # fmt: skip
_delta_bwd = launch.register(
    f"delta_bwd({_INPUTS}, Tensor grad, Tensor? dstate, {SETTINGS_SCHEMA}) "
    f"-> ({', '.join(['Tensor'] * FIELDS)})",
    _run_bwd, _allocate_bwd,
)  # fmt: skip
