"""Products of matrices in nvfp4, mxfp4 and mxfp8."""

from tirx_kernels.gemm.blockscaled.operator import gemm_blockscaled

__all__ = ["gemm_blockscaled"]
