"""Video sparse attention: blocks of queries that each read a few blocks of keys."""

from tirx_kernels.vsa.block_sparse import block_sparse_attention, block_sparse_attention_bwd
from tirx_kernels.vsa.video import vsa

__all__ = ["block_sparse_attention", "block_sparse_attention_bwd", "vsa"]
