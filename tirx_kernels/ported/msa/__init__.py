"""The calls of MiniMax's `fmha_sm100`."""

from tirx_kernels.ported.msa.csr import build_k2q_csr
from tirx_kernels.ported.msa.interface import (
    sparse_atten_func,
    sparse_atten_nvfp4_kv_func,
    sparse_decode_atten_func,
)

__all__ = [
    "build_k2q_csr",
    "sparse_atten_func",
    "sparse_atten_nvfp4_kv_func",
    "sparse_decode_atten_func",
]
