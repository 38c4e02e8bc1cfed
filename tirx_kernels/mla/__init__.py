"""DeepSeek's latent attention over chosen keys, and the operators that choose and compress them."""

from tirx_kernels.mla.compress import csa_compress
from tirx_kernels.mla.decode import dense_mla_decode, mla_dsv4, sparse_mla_decode
from tirx_kernels.mla.logits import mqa_logits, mqa_logits_paged
from tirx_kernels.mla.prefill import sparse_mla_bwd, sparse_mla_prefill

__all__ = [
    "csa_compress",
    "dense_mla_decode",
    "mla_dsv4",
    "mqa_logits",
    "mqa_logits_paged",
    "sparse_mla_bwd",
    "sparse_mla_decode",
    "sparse_mla_prefill",
]
