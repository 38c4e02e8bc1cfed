"""The same maths as a careful PyTorch user would write it, around cuBLAS, for `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels.gemm.fused import reference
from tirx_kernels.gemm.fused.tilings import HEAD, MX_BLOCK
from tirx_kernels.quant import reference as quant


def _values(x: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return x
    return (quant.dequant_nvfp4 if scales.dtype == quant.E4M3 else quant.dequant_mx)(x, scales)


def _mxfp8(blocks: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    scales = quant.encode_ue8m0(blocks.abs().amax(axis, keepdim=True) * (1 / quant.E4M3_MAX))
    return (blocks * quant.decode_ue8m0(254 - scales)).to(quant.E4M3), scales


def gemm_epilogue(
    a: Tensor, b: Tensor, epilogue: str, a_scales: Tensor | None = None,
    b_scales: Tensor | None = None, alpha: Tensor | None = None,
    y_dtype: torch.dtype | None = None, **options: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """Without `alpha`, cuBLAS's own result is X, and is not written twice."""
    x = _values(a, a_scales) @ _values(b, b_scales).mT
    x = x if alpha is None else (x * alpha).to(x.dtype)
    _, y, _, dp, amax = reference.epilogue_ending(x.float(), epilogue, **options)
    if y is None:
        return x, amax
    stored = _mxfp8(y.unflatten(-1, (-1, MX_BLOCK)), -1) if y_dtype == quant.E4M3 else y.to(x.dtype)
    return None if epilogue == "dsrelu" else x, stored, dp, amax


def grouped_dglu(
    a: Tensor, b: Tensor, c: Tensor, ends: Tensor, p: Tensor, alpha: Tensor, beta: Tensor,
    a_scales: Tensor | None = None, b_scales: Tensor | None = None, dbias: bool = False,
    **options: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """For groups of one size, which lets it take views where a general one would gather."""
    product = torch._grouped_mm(_values(a, a_scales), _values(b, b_scales).mT, offs=ends)

    def times(x: Tensor, factors: Tensor) -> Tensor:
        return torch.flatten(x.unflatten(0, (len(b), -1)) * factors[:, None, None], 0, 1)

    d, dp = reference.dglu_gradients(times(product, alpha**2), times(c, beta), p, **options)
    d = d.to(c.dtype)
    return d, dp, d.unflatten(0, (len(b), -1)).sum(1) if dbias else None


def proj_rope_mxfp8(
    x: Tensor, w: Tensor, cos: Tensor, sin: Tensor, x_scales: Tensor | None = None,
    w_scales: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """For whole blocks of tokens."""
    y = reference.turn((_values(x, x_scales) @ _values(w, w_scales).T).float(), cos, sin)
    by_rows = _mxfp8(y.view(len(y), -1, HEAD // MX_BLOCK, MX_BLOCK), -1)
    return *by_rows, *_mxfp8(y.unflatten(0, (-1, MX_BLOCK)), 1)
