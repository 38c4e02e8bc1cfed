"""`act_and_mul` and `softmax`: their checks, gradients and registration with PyTorch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.norm import arguments, dispatch
from tirx_kernels.norm.dispatch import deliver, dense_like, destination

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


def act_and_mul(
    x: Tensor, activation: str = "silu", *, up: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Return `act(x[..., :d]) * x[..., d:]` for `x` [..., 2d], computed in fp32.

    `activation` is "silu", "gelu" (by erf) or "gelu_tanh". With `up` of x's shape, the result is
    `act(x) * up`. Tensors are bf16, fp16 or fp32, of any rank and strides. With `out`, the result
    goes there and has no gradient.
    """
    arguments.check_rows("x", x)
    check_gate(x, up, activation)
    if out is None:
        y: Tensor = _act_and_mul(x, up, activation)
        return y
    arguments.check_out(out, x, product_shape(x, up))
    _act_and_mul_out(x, up, activation, out)
    return out


def softmax(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return the softmax of `x` over its last axis, computed in fp32.

    `x` is bf16, fp16 or fp32, of any rank and strides. An entry of -inf gives 0, and so does a
    whole row of them. With `out`, the result goes there and has no gradient.
    """
    arguments.check_rows("x", x)
    if out is None:
        y: Tensor = _softmax(x)
        return y
    arguments.check_out(out, x, x.shape)
    _softmax_out(x, out)
    return out


def check_gate(x: Tensor, up: Tensor | None, activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
    if up is not None:
        arguments.check_like("up", up, x)
    elif x.shape[-1] % 2:
        raise ValueError(
            f"x must have an even width to hold gate and up, got shape {tuple(x.shape)}"
        )


def product_shape(x: Tensor, up: Tensor | None) -> Sequence[int]:
    return (*x.shape[:-1], x.shape[-1] // 2) if up is None else x.shape


def _allocate_product(x: Tensor, up: Tensor | None, activation: str) -> Tensor:
    return x.new_empty(product_shape(x, up))


def _run_act_and_mul(x: Tensor, up: Tensor | None, activation: str) -> Tensor:
    y = _allocate_product(x, up, activation)
    dispatch.act_and_mul(x, up, y, activation=activation)
    return y


def _run_act_and_mul_out(x: Tensor, up: Tensor | None, activation: str, out: Tensor) -> None:
    y = destination(out, (x, up))
    dispatch.act_and_mul(x, up, y, activation=activation)
    deliver(y, out)


def _allocate_gradients(x: Tensor, up: Tensor | None, *_: Any) -> list[Tensor]:
    return [dense_like(each) for each in (x, up) if each is not None]


def _run_gradients(x: Tensor, up: Tensor | None, dy: Tensor, activation: str) -> list[Tensor]:
    gradients = _allocate_gradients(x, up)
    dup = None if up is None else gradients[1]
    dispatch.act_and_mul(x, up, dy, gradients[0], dup, activation=activation)
    return gradients


def _save_act_and_mul(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, up, ctx.activation = inputs
    ctx.save_for_backward(x, up)


def _act_and_mul_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, up = ctx.saved_tensors
    gradients = _act_and_mul_gradients(x, up, dy, ctx.activation)
    return gradients[0], None if up is None else gradients[1], None


def _run_softmax(x: Tensor) -> Tensor:
    y = dense_like(x)
    dispatch.softmax(x, y)
    return y


def _run_softmax_out(x: Tensor, out: Tensor) -> None:
    y = destination(out, (x,))
    dispatch.softmax(x, y)
    deliver(y, out)


def _run_softmax_gradient(x: Tensor, dy: Tensor) -> Tensor:
    dx = dense_like(x)
    dispatch.softmax(x, dy, dx, backward=True)
    return dx


def _save_softmax(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _softmax_backward(ctx: Any, dy: Tensor) -> Any:
    return _softmax_gradient(*ctx.saved_tensors, dy)


_act_and_mul = launch.register(
    "act_and_mul(Tensor x, Tensor? up, str activation) -> Tensor",
    _run_act_and_mul, _allocate_product, _act_and_mul_backward, _save_act_and_mul,
)  # fmt: skip
_act_and_mul_out = launch.register(
    "act_and_mul_out(Tensor x, Tensor? up, str activation, Tensor(a!) out) -> ()",
    _run_act_and_mul_out, lambda *_: None,
)  # fmt: skip
_act_and_mul_gradients = launch.register(
    "act_and_mul_gradients(Tensor x, Tensor? up, Tensor dy, str activation) -> Tensor[]",
    _run_gradients, _allocate_gradients,
)  # fmt: skip
_softmax = launch.register(
    "softmax(Tensor x) -> Tensor", _run_softmax, dense_like, _softmax_backward, _save_softmax
)
_softmax_out = launch.register(
    "softmax_out(Tensor x, Tensor(a!) out) -> ()", _run_softmax_out, lambda *_: None
)
_softmax_gradient = launch.register(
    "softmax_gradient(Tensor x, Tensor dy) -> Tensor",
    _run_softmax_gradient, lambda x, dy: dense_like(x),
)  # fmt: skip
