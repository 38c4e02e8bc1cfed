"""The operators in plain PyTorch, in whatever precision they are given."""

import math
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.quant import reference as quant


def rmsnorm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    gemma: bool = False,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    y = total / (total.square().mean(-1, keepdim=True) + eps).sqrt()
    y = y * (1 + weight if gemma else weight)
    return y if residual is None else (y, total)


def layernorm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    gate: Tensor | float = 1,
    gate_bias: Tensor | float = 0,
    scale: Tensor | float = 0,
    scale_bias: Tensor | float = 0,
    shift: Tensor | float = 0,
    shift_bias: Tensor | float = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    total = x if residual is None else residual + x * (gate + gate_bias)
    centred = total - total.mean(-1, keepdim=True)
    y = centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()
    y = y * (1 + scale + scale_bias if weight is None else weight)
    y = y + (shift + shift_bias if bias is None else bias)
    return y if residual is None else (y, total)


def act_and_mul(x: Tensor, activation: str = "silu", *, up: Tensor | None = None) -> Tensor:
    if up is None:
        x, up = x.tensor_split(2, -1)
    if activation == "silu":
        return x * x.sigmoid() * up
    if activation == "gelu":
        return x * (1 + torch.erf(x / math.sqrt(2))) / 2 * up
    return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2 * up


def softmax(x: Tensor) -> Tensor:
    if not x.numel():
        return x.clone()
    peak = x.detach().amax(-1, keepdim=True)
    weights = (x - peak.masked_fill(peak == -math.inf, 0)).exp()
    total = weights.sum(-1, keepdim=True)
    return weights / total.masked_fill(total == 0, 1)


def quantise(
    y: Tensor,
    format: str,
    scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    layout: str = "linear",
) -> tuple[Tensor, ...]:
    if format == "fp8":
        assert scale is not None
        return quant.encode_e4m3(y.float() / quant.per_matrix(scale, y.float())), scale.float()
    if format == "fp8_1x128":
        return quant.quant_fp8_block(y)
    if format == "nvfp4":
        return quant.quant_nvfp4(y, global_scale, layout=layout)
    return quant.quant_mx(y, format, layout=layout)


def rmsnorm_quant(
    x: Tensor, weight: Tensor, format: str, eps: float = 1e-6, *, gemma: bool = False,
    residual: Tensor | None = None, **options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    results = rmsnorm(x, weight, eps, gemma=gemma, residual=residual)
    y, *total = (results,) if isinstance(results, Tensor) else results
    return *quantise(y, format, **options), *total


def act_and_mul_quant(
    x: Tensor, format: str, activation: str = "silu", *, up: Tensor | None = None,
    masked_m: Tensor | None = None, **options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Rows that `masked_m` leaves unspecified are computed like the others."""
    return quantise(act_and_mul(x, activation, up=up), format, **options)
