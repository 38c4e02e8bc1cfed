"""This family's routing and layers in plain PyTorch, in whatever precision they are given.

With `operands`, a layer rounds to that type what passes between its products, both ways.
"""

import torch
from torch import Tensor
from torch.nn import functional

from tirx_kernels.moe.permutation import Plan
from tirx_kernels.moe.tilings import ALIGN, FP8_BLOCK, RUN
from tirx_kernels.quant import reference as quantisers


def route(logits: Tensor, k: int, *, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    ids = logits.sort(dim=1, descending=True, stable=True).indices[:, :k]
    weights = logits.softmax(1).gather(1, ids)
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids.int()


def make_plan(ids: Tensor, experts: int, *, align: int = ALIGN) -> Plan:
    flat, busy = ids.flatten(), min(ids.numel(), experts)
    rows = torch.full_like(flat, -1, dtype=torch.int32)
    tokens = rows.new_full(((busy + (len(flat) - busy) // align) * align,), -1)
    ends, end = [], 0
    for expert in range(experts):
        pairs, start = (flat == expert).nonzero()[:, 0], end + -end % align
        ends.append(end := start + len(pairs))
        rows[pairs] = torch.arange(start, end, dtype=torch.int32, device=ids.device)
        tokens[start:end] = pairs // ids.shape[1]
    return Plan(rows.view(ids.shape), tokens, rows.new_tensor(ends))


def _gather(x: Tensor, index: Tensor) -> Tensor:
    """x[index], with zeros where there is no such row."""
    inside = (index >= 0) & (index < len(x))
    return functional.pad(x, (0, 0, 0, 1))[torch.where(inside, index, len(x))]


def permute(x: Tensor, plan: Plan) -> Tensor:
    return _gather(x, plan.tokens)


def combine(z: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    parts = _gather(z, plan.rows)
    return (parts if weights is None else parts * weights[..., None]).sum(1)


def _rounded(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x if dtype is None else x.to(dtype).to(x.dtype)


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.tensor_split(2, -1)
    return functional.silu(gate) * up


def moe_experts(
    x: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, *,
    operands: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    y = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(w1, w2, strict=True)):
        tokens, slots = (ids == expert).nonzero().T
        gate_up = _rounded(_rounded(x[tokens], operands) @ first.T, operands)
        z = _rounded(_rounded(_swiglu(gate_up), operands) @ second.T, operands)
        y = y.index_add(0, tokens, weights[tokens, slots, None] * z)
    return y


def moe(
    x: Tensor, router: Tensor, w1: Tensor, w2: Tensor, k: int, *, renormalize: bool = False,
    operands: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    logits = x @ router.T
    if logits.requires_grad:  # only its gradient is rounded
        logits.register_hook(lambda dlogits: _rounded(dlogits, operands))
    weights, ids = route(logits, k, renormalize=renormalize)
    return moe_experts(x, ids, weights, w1, w2, operands=operands)


def through_fp8(x: Tensor) -> Tensor:
    """Quantise in 1x128 blocks, in fp32, and dequantise."""
    blocks = functional.pad(x.float(), (0, -x.shape[1] % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
    top = blocks.abs().amax(2, keepdim=True).clamp(min=1e-8)
    scales = top / torch.full_like(top, quantisers.E4M3_MAX)
    codes = quantisers.encode_e4m3(blocks * scales.reciprocal())
    return torch.flatten(codes.to(x.dtype) * scales, 1)[:, : x.shape[1]]


def moe_fp8(
    x: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor,
    w1_scales: Tensor, w2_scales: Tensor, *, routed_scale: float = 1.0,
    operands: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    y, block = torch.zeros_like(x), (FP8_BLOCK, FP8_BLOCK)
    for expert in set(ids.flatten().tolist()).intersection(range(len(w1))):
        tokens, slots = (ids == expert).nonzero().T
        first = quantisers.dequant_fp8_block(w1[expert], w1_scales[expert], block, dtype=x.dtype)
        second = quantisers.dequant_fp8_block(w2[expert], w2_scales[expert], block, dtype=x.dtype)
        z = through_fp8(_swiglu(through_fp8(x[tokens]) @ first.T)) @ second.T
        y.index_add_(0, tokens, weights[tokens, slots, None] * _rounded(z, operands))
    return routed_scale * y


def moe_gather_swiglu(
    x: Tensor, w: Tensor, tokens: Tensor, ends: Tensor, *,
    quant: str | None = None, global_scale: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:  # fmt: skip
    """Rows outside the groups are zeros."""
    y, start = x.new_zeros((len(tokens), w.shape[1] // 2)), 0
    for expert, end in zip(w, ends.tolist(), strict=True):
        product = _gather(x, tokens[start:end]) @ expert.T
        up, gate = product.unflatten(1, (-1, 2, RUN)).unbind(2)
        y[start:end] = (up * functional.silu(gate)).flatten(1)
        start = end + -end % ALIGN
    return quantisers.quant_nvfp4(y, global_scale) if quant else y
