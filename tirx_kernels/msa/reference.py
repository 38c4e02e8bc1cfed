"""The maths of this family in plain PyTorch. Give it float64 for the truth.

With `operands`, it rounds P as any tensor-core kernel must. Each token gathers its own keys, for a
few tokens at a time.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.attention.reference import rounded
from tirx_kernels.msa.tilings import BLOCK, WIDTH
from tirx_kernels.quant.reference import E4M3, NVFP4_BLOCK, decode_e2m1, unswizzle_scales

MAX_GATHERED = 2**27  # elements at a time: a gigabyte of float64


def owners(cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's sequence, its position there, and whether it lies in one at all."""
    token = torch.arange(tokens, dtype=torch.int32, device=cu_seqlens.device)
    sequence = (token[:, None] >= cu_seqlens[1:-1]).sum(1)
    return (
        sequence,
        token - cu_seqlens[sequence],
        (token >= cu_seqlens[0]) & (token < cu_seqlens[-1]),
    )


def msa_schedule(
    q2k: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, rows: int
) -> tuple[Tensor, Tensor]:
    """A stable sort of all pairs by row. Those that name no block go last."""
    heads, tokens, topk = q2k.shape
    sequence, position, real = owners(cu_seqlens_q, tokens)
    blocks = (cu_seqlens_k.diff() + BLOCK - 1) // BLOCK
    numbers = torch.arange(rows + 1, dtype=torch.int32, device=q2k.device)
    exists = numbers[:, None] < blocks  # [block, sequence]
    row_of = exists.flatten().cumsum(0).view_as(exists) - 1
    named = real[:, None] & (q2k >= 0) & (q2k < blocks[sequence, None])
    row = row_of[q2k.clamp(0, rows), sequence[:, None]].where(named, rows).clamp(max=rows).int()
    ordered, pairs = row.flatten(1).sort(stable=True)
    row_ptr = torch.searchsorted(ordered, numbers.repeat(heads, 1), out_int32=True)
    return row_ptr, position[pairs // topk].where(ordered < rows, -1)


def _values(x: Tensor, scales: Tensor | None, factor: Tensor | None, like: Tensor) -> Tensor:
    """The rows of k or v in storage order, decoded."""
    rows = x.flatten(0, -2)
    if scales is not None:
        steps = unswizzle_scales(scales, len(rows), WIDTH // NVFP4_BLOCK).to(like.dtype)
        rows = decode_e2m1(rows) * steps.repeat_interleave(NVFP4_BLOCK, 1)
    return rows if factor is None else rows * factor


def msa_attention(
    q: Tensor, k: Tensor, v: Tensor, q2k: Tensor, *,
    cu_seqlens_q: Tensor, cu_seqlens_k: Any = None, page_table: Any = None, seqused_k: Any = None,
    k_scales: Tensor | None = None, v_scales: Tensor | None = None,
    k_factor: Tensor | None = None, v_factor: Tensor | None = None,
    causal: bool = True, scale: float | None = None,
    return_lse: bool = False, temperature: float | None = None, operands: torch.dtype | None = None,
) -> Any:  # fmt: skip
    """S = scale · Q Kᵀ over the listed, unmasked keys; LSE = ln Σ e^S; O = e^(S - LSE) V"""
    (kv_heads, tokens, topk), operands = q2k.shape, torch.bfloat16 if operands == E4M3 else operands
    k, v = _values(k, k_scales, k_factor, q), _values(v, v_scales, v_factor, q)
    o, lse = q.new_zeros(q.shape), q.new_full(q.shape[:2], -math.inf)
    cooled = lse.clone()

    sequence, position, real = owners(cu_seqlens_q, tokens)
    stop = (cu_seqlens_k.diff() if page_table is None else seqused_k)[sequence]
    if causal:
        stop = stop - cu_seqlens_q.diff()[sequence] + position + 1
    stop, queries = stop.where(real, 0), q * (WIDTH**-0.5 if scale is None else scale)
    head, within = (torch.arange(n, device=q.device) for n in (kv_heads, BLOCK))
    step = max(MAX_GATHERED // max(kv_heads * topk * BLOCK * WIDTH, 1), 1)
    for first in range(0, tokens if topk and len(k) else 0, step):
        own = slice(first, first + step)
        keys = (q2k[:, own].transpose(0, 1).long()[..., None] * BLOCK + within).flatten(2)
        seen = (keys >= 0) & (keys < stop[own, None, None])  # [tokens, Hkv, keys]
        owner, keys = sequence[own, None, None], keys.where(seen, 0)
        if page_table is None:
            rows = (cu_seqlens_k[owner] + keys) * kv_heads + head[:, None]
        else:
            pages = page_table[owner, keys // BLOCK].long()
            rows = (pages * kv_heads + head[:, None]) * BLOCK + keys % BLOCK
        rows, seen = rows.where(seen, 0), seen[:, :, None]
        scores = torch.unflatten(queries[own], 1, (kv_heads, -1)) @ k[rows].mT
        scores = scores.where(seen, -math.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp().where(seen, 0)
        sums = rounded(weights, operands) @ v[rows].where(seen.mT, 0)
        o[own] = (sums / weights.sum(-1, keepdim=True).clamp(min=1)).flatten(1, 2)
        lse[own] = scores.logsumexp(-1).flatten(1)
        if temperature is not None:
            cooled[own] = (scores / temperature).logsumexp(-1).flatten(1)
    return o if not return_lse else (o, lse) if temperature is None else (o, lse, cooled)
