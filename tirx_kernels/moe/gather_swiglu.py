"""`moe_gather_swiglu`: its checks and its registration with PyTorch."""

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.moe import arguments, dispatch
from tirx_kernels.moe.arguments import check_beside
from tirx_kernels.moe.tilings import ALIGN, RUN
from tirx_kernels.quant.reference import E4M3, NVFP4_BLOCK


def moe_gather_swiglu(
    x: Tensor, w: Tensor, tokens: Tensor, ends: Tensor, *,
    quant: str | None = None, global_scale: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Return [R, I]: up · silu(gate) of each row's token and expert, the first half of a layer.

    `x` [M, H] and `w` [E, 2I, H] are bf16 or fp16; the rows of `w` alternate between up and gate in
    runs of 64, up first. `tokens` [R] and `ends` [E] are as in a `Plan` aligned to 128. Rows
    outside the groups may hold anything. With `quant="nvfp4"` the result is `quant_nvfp4`'s codes
    and linear scales, made from the fp32 values. There is no gradient.
    """
    launch.check_tensor("x", x, 2, arguments.HALVES)
    check_beside("w", w, (None, None, x.shape[1]), (x.dtype,), "x", x)
    arguments.check_experts("w", w.shape[0])
    if w.shape[1] % (2 * RUN):
        raise ValueError(
            f"w must hold whole runs of {RUN} up and {RUN} gate rows, got shape {tuple(w.shape)}"
        )
    check_beside("tokens", tokens, (None,), (torch.int32,), "x", x)
    check_beside("ends", ends, w.shape[:1], (torch.int32,), "w", w)
    if quant not in (None, "nvfp4"):
        raise ValueError(f'quant must be None or "nvfp4", got {quant!r}')
    if global_scale is not None:
        if quant is None:
            raise ValueError('global_scale needs quant="nvfp4", got quant=None')
        rank = global_scale.dim() if isinstance(global_scale, Tensor) else 0
        check_beside("global_scale", global_scale, (1,) * rank, (torch.float32,), "x", x)
    results = _gather_swiglu(x, w, tokens, ends, quant is not None, global_scale)
    return results[0] if quant is None else (results[0], results[1].view(E4M3))


def _allocate(
    x: Tensor, w: Tensor, tokens: Tensor, ends: Tensor, nvfp4: bool, *_: object
) -> list[Tensor]:
    rows, inner = tokens.shape[0], w.shape[1] // 2
    if nvfp4:
        return [x.new_empty((rows, inner // n), dtype=torch.uint8) for n in (2, NVFP4_BLOCK)]
    return [x.new_empty((rows, inner))]


def _run(
    x: Tensor, w: Tensor, tokens: Tensor, ends: Tensor, nvfp4: bool, global_scale: Tensor | None
) -> list[Tensor]:
    launch.supported_target("moe_gather_swiglu", "x", x)
    results = _allocate(x, w, tokens, ends, nvfp4)
    plan = tokens.contiguous(), ends.contiguous()  # a few bytes a row, and a Plan's are already
    if nvfp4:
        dispatch.experts(x, w, None, *plan, *results, global_scale, gating="runs", rows=ALIGN)
    else:
        dispatch.gather_swiglu(x, w, *plan, *results, gating="runs")
    return results


_gather_swiglu = launch.register(
    "moe_gather_swiglu(Tensor x, Tensor w, Tensor tokens, Tensor ends, bool nvfp4, "
    "Tensor? global_scale) -> Tensor[]",
    _run, _allocate,
)  # fmt: skip
