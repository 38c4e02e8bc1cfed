"""fp32 products on tensor cores, by splitting each operand into narrower parts."""

from tirx_kernels.gemm.emulated.operator import gemm_emulated

__all__ = ["gemm_emulated"]
