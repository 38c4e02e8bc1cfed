"""`delta_decode`: its checks, and its registration with PyTorch."""

from typing import Any

from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.arguments import check_beside
from tirx_kernels.kda import arguments
from tirx_kernels.kda.arguments import FLOATS, INDEX
from tirx_kernels.kda.operator import SETTINGS_SCHEMA, TOKENS_SCHEMA
from tirx_kernels.kda.settings import Inputs, Settings


def delta_decode(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, slots: Tensor, *,
    w: Tensor | None = None, accepted: Tensor | None = None,
    scale: float | None = None, normalize_qk: bool = False, beta_is_logit: bool = False,
    A_log: Tensor | None = None, dt_bias: Tensor | None = None, lower_bound: float | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A few tokens of `kda`, `gdn` or `gdn2` on a pool of states, in place. Returns (o, state).

    The inputs [N, T, …] and the options are as there; g's shape and `w` tell which rule it is.
    `state` is [pool size, Hv, V, K]. Sequence n reads the state `slots[n]`, and writes it after its
    last token. With `slots` [N, T], it starts from `slots[n, accepted[n] - 1]` and writes the state
    after token t to `slots[n, t]`; `accepted` is clamped to 1..T, and 1 by default. Both are int32.

    A slot outside the pool, such as -1, marks padding: the pool is left alone and o is zero.
    No two sequences may share a slot. There is no gradient.
    """
    x = Inputs(q, k, v, g, beta, w, A_log, dt_bias, None)
    arguments.check_tokens(x, w is not None or arguments.has_channels(g))
    launch.check_tensor("state", state, 4, FLOATS)
    shape = (state.shape[0], *arguments.state_shape(q, v, None)[1:])
    check_beside("state", state, shape, FLOATS, q)
    launch.check_writable("state", state, shape)
    speculative = isinstance(slots, Tensor) and slots.dim() == 2
    check_beside("slots", slots, q.shape[: 1 + speculative], INDEX, q)
    if accepted is not None:
        if not speculative:
            raise ValueError(
                f"accepted needs a slot for each token, {tuple(q.shape[:2])}, "
                f"but slots has shape {tuple(slots.shape)}"
            )
        check_beside("accepted", accepted, q.shape[:1], INDEX, q)
    settings = arguments.settings(x, scale, lower_bound, normalize_qk, beta_is_logit)
    return _delta_decode(*x[:8], state, slots, accepted, *settings), state


@launch.prepared
def _decode(*tensors: Any, settings: Settings) -> launch.Launcher:
    from tirx_kernels.kda import decode_kernel

    launch.supported_target("delta_decode", "q", tensors[0])
    return decode_kernel.prepare(Inputs(*tensors[:9]), tensors[8], tensors[9], settings)


def _allocate(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return v.new_empty(v.shape)


def _run(*args: Any) -> Tensor:
    o = _allocate(*args)
    if o.numel():  # the kernel takes no strides for parameters and indices
        tensors = (x if x is None or x.dim() > 2 else x.contiguous() for x in args[:11])
        _decode(*tensors, o, settings=Settings(*args[11:]))
    return o


_delta_decode = launch.register(
    f"delta_decode({TOKENS_SCHEMA}, Tensor(a!) state, Tensor slots, Tensor? accepted, "
    f"{SETTINGS_SCHEMA}) -> Tensor",
    _run, _allocate,
)  # fmt: skip
