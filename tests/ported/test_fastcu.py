"""The port of fast.cu's nvfp4 product."""

import pytest
import torch

from tirx_kernels.ported.fastcu import nvfp4_gemm
from tirx_kernels.quant import reference as quant


def operands():
    generator = torch.Generator().manual_seed(0)
    (a, sfa), (b, sfb) = (
        quant.quant_nvfp4(torch.randn(rows, 48, generator=generator)) for rows in (5, 9)
    )
    return a, b, sfa, sfb


def test_the_product_is_fp16_whether_scales_come_as_e4m3_or_as_swizzled_bytes():
    a, b, sfa, sfb = operands()
    x, y = (quant.dequant_nvfp4(*pair, dtype=torch.float64) for pair in ((a, sfa), (b, sfb)))
    torch.testing.assert_close(nvfp4_gemm(a, b, sfa, sfb), (x @ y.T).half())
    out = torch.empty(5, 9, dtype=torch.float16)
    as_bytes = (quant.swizzle_scales(scales).view(torch.uint8) for scales in (sfa, sfb))
    assert nvfp4_gemm(a, b, *as_bytes, out) is out
    torch.testing.assert_close(out, (x @ y.T).half())


def test_other_types_are_refused_by_name():
    a, b, sfa, sfb = operands()
    with pytest.raises(TypeError, match="sfb must be"):
        nvfp4_gemm(a, b, sfa, sfb.float())
    with pytest.raises(TypeError, match=r"out must be torch\.float16"):
        nvfp4_gemm(a, b, sfa, sfb, torch.empty(5, 9))
