"""Quantisers: FP8 in blocks, the MX formats and NVFP4, and their inverses."""

from tirx_kernels.quant.dequantisers import dequant_fp8_block, dequant_mx, dequant_nvfp4
from tirx_kernels.quant.quantisers import nvfp4_global_scale, quant_fp8_block, quant_mx, quant_nvfp4
from tirx_kernels.quant.swizzling import swizzle_scales, unswizzle_scales

__all__ = [
    "dequant_fp8_block",
    "dequant_mx",
    "dequant_nvfp4",
    "nvfp4_global_scale",
    "quant_fp8_block",
    "quant_mx",
    "quant_nvfp4",
    "swizzle_scales",
    "unswizzle_scales",
]
