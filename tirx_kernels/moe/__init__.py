"""Mixtures of experts: routing, permutation and whole layers."""

from tirx_kernels.moe.gather_swiglu import moe_gather_swiglu
from tirx_kernels.moe.layers import moe, moe_experts, moe_fp8
from tirx_kernels.moe.permutation import Plan, combine, make_plan, permute
from tirx_kernels.moe.routing import route, router_logits
from tirx_kernels.moe.topk_operator import topk, topk_paged, topk_ragged

__all__ = [
    "Plan",
    "combine",
    "make_plan",
    "moe",
    "moe_experts",
    "moe_fp8",
    "moe_gather_swiglu",
    "permute",
    "route",
    "router_logits",
    "topk",
    "topk_paged",
    "topk_ragged",
]
