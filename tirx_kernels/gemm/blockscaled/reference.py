"""The block-scaled product in plain PyTorch."""

import torch
from torch import Tensor

from tirx_kernels.quant.reference import E4M3, dequant_mx, dequant_nvfp4


def dequantise(codes: Tensor, scales: Tensor) -> Tensor:
    """To float64. Either may have been widened from e4m3 already."""
    if scales.is_floating_point():
        return dequant_nvfp4(codes, scales.to(E4M3), dtype=torch.float64)
    codes = codes.to(E4M3) if codes.is_floating_point() else codes
    return dequant_mx(codes, scales, dtype=torch.float64)


def gemm_blockscaled(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, *,
    alpha: Tensor | float | None = None, out_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """D[m, n] = alpha · Σ_k A[m, k] · B[n, k], in float64 whatever `out_dtype` is."""
    product = dequantise(a, a_scales) @ dequantise(b, b_scales).T
    return product if alpha is None else product * alpha
