"""Norms and activations: a few operations for each byte, so memory sets their speed."""

from tirx_kernels.norm.activations import act_and_mul, softmax
from tirx_kernels.norm.norms import layernorm, rmsnorm
from tirx_kernels.norm.quantised import act_and_mul_quant, rmsnorm_quant

__all__ = ["act_and_mul", "act_and_mul_quant", "layernorm", "rmsnorm", "rmsnorm_quant", "softmax"]
