"""`sparse_mla_prefill` and its gradient: their checks, and their registration with PyTorch."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.arguments import DTYPES, check_beside, sink_logits
from tirx_kernels.mla import arguments, dispatch, tilings
from tirx_kernels.mla.caches import LATENT
from tirx_kernels.mla.settings import Settings

Maybe = Tensor | None


def sparse_mla_prefill(
    q: Tensor, kv: Tensor, indices: Tensor, *,
    scale: float | None = None, sinks: Maybe = None, topk_length: Maybe = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Attention of q [T, H, D] over the rows of kv [S, 1, D] that `indices` [T, 1, topk] picks.

    D is 512 or 576, and a row's first 512 features are also its value. An index outside kv is
    skipped, as are a token's slots from `topk_length[t]` on. A repeated index counts twice.

    Returns O [T, H, 512], and the largest score and LSE, both fp32 [T, H] and without the sink.
    A token with no key gives 0, -inf and +inf. Gradients flow from O to q, kv and `sinks`.
    """
    results: tuple[Tensor, Tensor, Tensor] = _prefill(
        *_checked(q, kv, indices, scale, sinks, topk_length)
    )
    return results


def sparse_mla_bwd(
    do: Tensor, q: Tensor, kv: Tensor, indices: Tensor, o: Tensor, lse: Tensor, *,
    scale: float | None = None, sinks: Maybe = None, topk_length: Maybe = None,
) -> tuple[Tensor, Tensor, Maybe]:  # fmt: skip
    """The gradients (dq, dkv, dsinks) of `sparse_mla_prefill`, from its O and LSE.

    Each row of dkv sums its uses as key and as value, in fp32 and in an order that varies from
    call to call. dsinks is fp32, or None without sinks.
    """
    checked = _checked(q, kv, indices, scale, sinks, topk_length)
    for name, x in (("do", do), ("o", o)):
        check_beside(name, x, (*q.shape[:2], LATENT), (q.dtype,), q)
    check_beside("lse", lse, tuple(q.shape[:2]), (torch.float32,), q)
    dq, dkv, dsinks = _bwd(do, o, lse, *checked)
    return dq, dkv, None if sinks is None else dsinks


def _checked(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float | None, sinks: Maybe, topk_length: Maybe
) -> tuple[Any, ...]:
    arguments.check_queries(q, 3, DTYPES)
    arguments.check_shape("kv", kv, ("S", 1, q.shape[2]), (q.dtype,), q)
    arguments.check_shape("indices", indices, (q.shape[0], 1, "topk"), arguments.INDEX, q)
    arguments.check_lengths("topk_length", topk_length, q)
    scale = arguments.factor("scale", scale, q.shape[2] ** -0.5)
    return q, kv, indices, topk_length, sink_logits(sinks, q), scale


def _allocate(q: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    peaks, lse = (q.new_empty(q.shape[:2], dtype=torch.float32) for _ in range(2))
    return q.new_empty((*q.shape[:2], LATENT)), peaks, lse


def _run(
    q: Tensor, kv: Tensor, indices: Tensor, lengths: Maybe, sinks: Maybe, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    o, peaks, lse = _allocate(q)
    if o.numel():  # each token is a sequence, and each row a page
        dispatch.forward(
            q.unsqueeze(1), kv.unsqueeze(1), indices, lengths, None, None, None, sinks,
            o, lse, peaks, settings=Settings(scale),
        )  # fmt: skip
    return o, peaks, lse


@launch.prepared
def _differentiate(*tensors: Any, scale: float) -> launch.Launcher:
    from tirx_kernels.mla import backward_kernel

    arch = launch.supported_target("sparse_mla_bwd", "do", tensors[0])
    return backward_kernel.prepare(*tensors[:8], scale=scale, tiling=tilings.backward(arch))


def _allocate_bwd(
    do: Tensor, o: Tensor, lse: Tensor, q: Tensor, kv: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), kv.new_empty(kv.shape), lse.new_empty(q.shape[1])


def _run_bwd(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    if torch.are_deterministic_algorithms_enabled() and not warns:
        raise RuntimeError(
            "sparse_mla_bwd adds to dkv with atomics, so it has no deterministic form; "
            "pass warn_only=True to torch.use_deterministic_algorithms"
        )
    lse, q, kv = args[2:5]
    dq, dkv, by_token = q.new_empty(q.shape), lse.new_zeros(kv.shape), lse.new_empty(lse.shape)
    if dq.numel():
        _differentiate(*args[:8], dq, dkv, by_token, scale=args[8])
    return dq, dkv.to(kv.dtype), by_token.sum(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    o, peaks, lse = output
    ctx.save_for_backward(o, lse, *inputs[:5])
    ctx.scale = inputs[5]
    ctx.mark_non_differentiable(peaks, lse)


def _backward(ctx: Any, do: Tensor, *_: Tensor) -> tuple[Maybe, ...]:
    saved = ctx.saved_tensors
    dq, dkv, dsinks = _bwd(do, *saved, ctx.scale)
    return dq, dkv, None, None, None if saved[-1] is None else dsinks, None


_SCHEMA = (
    "Tensor q, Tensor kv, Tensor indices, Tensor? topk_length, Tensor? sinks, float scale) "
    "-> (Tensor, Tensor, Tensor)"
)
_prefill = launch.register(f"sparse_mla_prefill({_SCHEMA}", _run, _allocate, _backward, _save)
_bwd = launch.register(
    f"sparse_mla_bwd(Tensor grad, Tensor o, Tensor lse, {_SCHEMA}", _run_bwd, _allocate_bwd
)
