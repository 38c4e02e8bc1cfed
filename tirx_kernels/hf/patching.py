"""Decide, module by module, what can move onto our kernels, and move it."""

import copy
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, activations
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention, Qwen2MLP, Qwen2RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention, Qwen3MLP, Qwen3RMSNorm
from transformers.models.qwen3_moe import modeling_qwen3_moe as moe

from tirx_kernels.hf import layers
from tirx_kernels.hf.attend import attend
from tirx_kernels.hf.masks import MODEL_TYPES, describe

IMPLEMENTATION = "tirx"
HALVES = (torch.bfloat16, torch.float16)
ATTENTIONS = (LlamaAttention, Qwen2Attention, Qwen3Attention, moe.Qwen3MoeAttention)
NORMS = (LlamaRMSNorm, Qwen2RMSNorm, Qwen3RMSNorm, moe.Qwen3MoeRMSNorm, layers.RMSNorm)
MLPS = (LlamaMLP, Qwen2MLP, Qwen3MLP, moe.Qwen3MoeMLP, layers.GatedMLP)
ROUTERS = (moe.Qwen3MoeTopKRouter, layers.Router)
EXPERTS = (moe.Qwen3MoeExperts, layers.Experts)
LINEARS = (nn.Linear, layers.Linear)
ACTIVATIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


@dataclass(frozen=True)
class Report:
    """By module name: the operator that it now calls, or why it was left alone."""

    changed: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for title, entries in (("Changed", self.changed), ("Left alone", self.left)):
            lines.append(f"{title}:" if entries else f"{title}: nothing")
            alike = Counter((re.sub(r"\.\d+\b", ".*", n), text) for n, text in entries.items())
            lines += [f"  {count:3} × {name}: {text}" for (name, text), count in alike.items()]
        return "\n".join(lines)


def patch(model: nn.Module) -> Report:
    """Move a Llama, Qwen2, Qwen3 or Qwen3-MoE onto the library's kernels, in place.

    Parameters, hooks and `state_dict` keys stay as they are. Whatever might compute something else
    than the stock module is left alone, and the report says why. A second call changes nothing.
    """
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise TypeError(f"model must be a Transformers model, got {type(model).__name__}")
    if (model_type := getattr(model.config, "model_type", None)) not in MODEL_TYPES:
        raise ValueError(f"model must be of type {' or '.join(MODEL_TYPES)}, got {model_type!r}")

    report = Report()
    _patch_attention(model, report)
    for name, module in model.named_modules():
        role = name.rpartition(".")[2]
        new_class: type[nn.Module]
        if isinstance(module, nn.Linear) or role.endswith("_proj") or role == "lm_head":
            operator, new_class = "linear", layers.Linear
            reason = _not_stock(module, LINEARS) or _odd_weights(module)
        elif isinstance(module, NORMS) or role.endswith("norm"):
            operator, new_class = "rmsnorm", layers.RMSNorm
            reason = _not_stock(module, NORMS) or _odd_weights(module)
        elif isinstance(module, ROUTERS):
            operator, new_class = "route", layers.Router
            reason = (
                _not_stock(module, ROUTERS) or _odd_weights(module) or _odd_dtype(module, HALVES)
            )
        elif isinstance(module, EXPERTS) or role == "experts":
            operator, new_class = "moe_experts", layers.Experts
            reason = _not_stock(module, EXPERTS) or _odd_weights(module) or _odd_experts(module)
        elif isinstance(module, moe.Qwen3MoeSparseMoeBlock):
            continue  # it only calls its router and its experts
        elif isinstance(module, MLPS) or role == "mlp":
            operator, new_class = "act_and_mul", layers.GatedMLP
            reason = _not_stock(module, MLPS) or _odd_activation(module)
        elif role == "rotary_emb":
            reason = "Transformers turns q and k itself, with the model's own scaling"
        elif isinstance(module, nn.Embedding):
            reason = "the library has no operator for a lookup"
        else:
            continue
        if reason:
            report.left[name] = reason
            continue
        if new_class is layers.GatedMLP:
            vars(module)["activation"] = ACTIVATIONS[type(module.act_fn)]
        module.__class__ = new_class
        report.changed[name] = operator
    return report


def _patch_attention(model: Any, report: Report) -> None:
    """The config names one attention for all layers, so either all of them move or none does."""
    found = {name: x for name, x in model.named_modules() if name.endswith("self_attn")}
    if reason := next(filter(None, map(_odd_attention, found.values())), None):
        report.left.update(dict.fromkeys(found, reason))
        return
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, describe)
    shared, own = model.config, copy.deepcopy(model.config)  # other models may hold the same one
    own._attn_implementation = IMPLEMENTATION
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own
    report.changed.update(dict.fromkeys(found, "attention"))


def _not_stock(module: nn.Module, stock: tuple[type, ...]) -> str | None:
    if (kind := type(module)) not in stock:
        return f"{kind.__module__}.{kind.__name__} is not the stock class"
    if "forward" in vars(module):
        return "its forward has been replaced, as by offloading or another patch"
    return None


def _odd_weights(module: nn.Module) -> str | None:
    for weight in module.parameters(recurse=False):
        if type(weight) is not nn.Parameter:
            return f"its weight is a {type(weight).__name__}, as when quantised or sharded"
    return _odd_dtype(module, (*HALVES, torch.float32))


def _odd_dtype(module: nn.Module, dtypes: tuple[torch.dtype, ...]) -> str | None:
    """An adapter may be wider than what it adapts, so one weight of a fitting type will do."""
    found = {weight.dtype for weight in module.parameters() if weight.is_floating_point()}
    if found.isdisjoint(dtypes):
        have = " and ".join(sorted(map(str, found))) or "integers"
        return f"its weights are {have}, and the kernel takes {' or '.join(map(str, dtypes))}"
    return None


def _odd_activation(mlp: nn.Module) -> str | None:
    act = mlp.act_fn
    if not isinstance(act, nn.Module) or type(act) not in ACTIVATIONS or "forward" in vars(act):
        return f"act_and_mul does not know its activation, {type(act).__name__}"
    if (
        act._forward_hooks
        or act._forward_pre_hooks
        or act._backward_hooks
        or act._backward_pre_hooks
    ):
        return "its activation has hooks, which a fused kernel would never call"
    return _odd_dtype(mlp, (*HALVES, torch.float32))


def _odd_experts(experts: Any) -> str | None:
    if ACTIVATIONS.get(type(experts.act_fn)) != "silu":
        return f"moe_experts computes SiLU, not {type(experts.act_fn).__name__}"
    return _odd_activation(experts) or _odd_dtype(experts, HALVES)


def _odd_attention(layer: Any) -> str | None:
    if reason := _not_stock(layer, ATTENTIONS) or _odd_dtype(layer, HALVES):
        return reason
    if layer.attention_dropout:
        return f"attention_dropout is {layer.attention_dropout}, and the kernel has no dropout"
    if layer.head_dim % 8 or layer.head_dim > 256:
        return f"head_dim is {layer.head_dim}, and the kernel takes multiples of 8 up to 256"
    if layer.config.output_attentions:
        return "the config asks for output_attentions, which the kernel never stores"
    if not (layer.is_causal and getattr(layer.config, "is_causal", True)):
        return "it is not causal"
    return None
