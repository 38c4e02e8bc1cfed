"""fast.cu's nvfp4 product. That project has no Python interface, so this signature is ours."""

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm import gemm_blockscaled

__all__ = ["nvfp4_gemm"]

E4M3 = torch.float8_e4m3fn


def nvfp4_gemm(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, out: Tensor | None = None) -> Tensor:
    """`A @ B.T` in fp16, for codes `a` [M, K/2] and `b` [N, K/2].

    The scales are e4m3, or its bytes as uint8: [rows, K/16], or flat in the 128x4 layout.
    """
    for name, codes in (("a", a), ("b", b)):
        launch.check_tensor(name, codes, 2, (torch.uint8, torch.float4_e2m1fn_x2))
    if out is not None:
        launch.check_tensor("out", out, 2, (torch.float16,))
    scales = _e4m3("sfa", sfa), _e4m3("sfb", sfb)
    return gemm_blockscaled(a, b, *scales, out_dtype=torch.float16, out=out)


def _e4m3(name: str, scales: Tensor) -> Tensor:
    """Left as uint8, they would be taken for mxfp4's powers of two."""
    rank = 1 if isinstance(scales, Tensor) and scales.dim() == 1 else 2
    launch.check_tensor(name, scales, rank, (E4M3, torch.uint8))
    return scales.view(E4M3)
