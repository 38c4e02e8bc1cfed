"""What a patched module becomes. It keeps its parameters, children and hooks, and changes class."""

import torch
from torch import Tensor, nn
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from tirx_kernels.gemm import linear
from tirx_kernels.moe import moe_experts, route, router_logits
from tirx_kernels.norm import act_and_mul, rmsnorm


def autocast(x: Tensor) -> Tensor:
    """Round `x` as `torch.autocast` would for one of PyTorch's own products."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else autocast(self.bias)
        return linear(autocast(input), autocast(self.weight), bias)


class RMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight = hidden_states, self.weight
        if x.dtype != weight.dtype:  # mixed precision: Transformers returns the wider type
            wider = torch.promote_types(x.dtype, weight.dtype)
            x, weight = x.to(wider), weight.to(wider)
        y: Tensor = rmsnorm(x, weight, self.variance_epsilon)
        return y

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, eps={self.variance_epsilon}"


class GatedMLP(nn.Module):
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module
    activation: str

    def forward(self, x: Tensor) -> Tensor:
        gated = act_and_mul(self.gate_proj(x), self.activation, up=self.up_proj(x))
        y: Tensor = self.down_proj(gated)
        return y


class Router(Qwen3MoeTopKRouter):
    """Transformers finds the logits for its balancing loss by looking for the stock class."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = router_logits(autocast(hidden_states).flatten(0, -2), autocast(self.weight))
        return logits, *route(logits, self.top_k, renormalize=self.norm_topk_prob)


class Experts(nn.Module):
    gate_up_proj: Tensor
    down_proj: Tensor

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, w1, w2 = map(autocast, (hidden_states, self.gate_up_proj, self.down_proj))
        return moe_experts(x, top_k_index, top_k_weights, w1, w2).to(hidden_states.dtype)
