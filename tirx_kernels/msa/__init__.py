"""MiniMax sparse attention: every token reads its own choice of 128-token blocks."""

from tirx_kernels.msa.operator import msa_attention
from tirx_kernels.msa.schedule import msa_schedule

__all__ = ["msa_attention", "msa_schedule"]
