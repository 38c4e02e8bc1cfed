"""What the benchmarks race against."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.spec import Peers, Staged
from tirx_kernels.mla.caches import E4M3, LATENT, WINDOW

SIDE = 4096  # of the square operand of `dense_product`
TOKENS = 512  # at a time, where all at once would gather tens of gigabytes
CUBLAS_TFLOPS = 776  # on an H100, at 4096³ in bf16


def share_of_cublas(tflops: float) -> float:
    """A target that is set in TFLOP/s on an H100, as a multiple of `dense_product`'s speed."""
    return math.ceil(100 * tflops / CUBLAS_TFLOPS) / 100


def dense_product(flops: int) -> Peers:
    """cuBLAS on a bf16 product of as many FLOPs: a yardstick for the card, not the same maths."""

    def stage(q: Tensor, *_: Tensor, **__: object) -> Callable[[], object]:
        a, b = (
            torch.randn(rows, SIDE, dtype=torch.bfloat16, device=q.device)
            for rows in (flops // (2 * SIDE**2), SIDE)
        )
        return functools.partial(torch.mm, a, b.T)

    return {"cuBLAS, as many FLOPs": Staged(stage)}


def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def dense_mla_decode(q: Tensor, cache: Tensor, page_table: Tensor, seqused_k: Tensor) -> Any:
    batch, tokens, heads, width = q.shape
    rows = cache[page_table].view(batch, -1, width)
    scores = (q.flatten(1, 2) @ rows.mT).view(batch, tokens, heads, -1).float() * width**-0.5
    ends = seqused_k[:, None] - (tokens - 1) + torch.arange(tokens, device=q.device)
    seen = torch.arange(rows.shape[1], device=q.device) < ends[..., None, None]
    scores = scores.where(seen, -math.inf)
    return scores.softmax(3).to(q.dtype).flatten(1, 2) @ rows[..., :LATENT], scores.logsumexp(3)


def mla_dsv4(
    q: Tensor, window_pool: Tensor, indices: Tensor, lens: Tensor, *,
    compressed_pool: Tensor, sinks: Tensor,
) -> Tensor:  # fmt: skip
    near, far = window_pool[indices[:, :WINDOW]], compressed_pool[indices[:, WINDOW:]]
    rows = torch.cat([near.bfloat16(), far.bfloat16()], 1)
    live = (indices >= 0) & (torch.arange(indices.shape[1], device=q.device) < lens[:, None])
    scores = ((q.bfloat16() @ rows.mT).float() * LATENT**-0.5).where(live[:, None], -math.inf)
    divisor = torch.logaddexp(scores.logsumexp(2), sinks)
    return torch.exp(scores - divisor[..., None]).bfloat16() @ rows


def _some_gradients(
    do: Tensor, q: Tensor, indices: Tensor, o: Tensor, lse: Tensor,
    kv: Tensor, sinks: Tensor, dkv: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    scale, rows = q.shape[2] ** -0.5, kv[indices[:, 0]]
    delta, divisor = (do.float() * o).sum(2), torch.logaddexp(lse, sinks)
    p = ((q @ rows.mT).float() * scale - divisor[..., None]).exp().where(indices >= 0, 0)
    ds = (scale * p * (do @ rows[..., :LATENT].mT - delta[..., None])).to(q.dtype)
    wide = torch.nn.functional.pad(do, (0, q.shape[2] - LATENT))
    drows = torch.cat([ds, p.to(q.dtype)], 1).mT @ torch.cat([q, wide], 1)
    dkv = dkv.index_put((indices.flatten(),), drows.flatten(0, 1).float(), accumulate=True)
    return ds @ rows, dkv, -((sinks - divisor).exp() * delta).sum(0)


def stage_bwd(
    do: Tensor, q: Tensor, kv: Tensor, indices: Tensor, o: Tensor, lse: Tensor, *, sinks: Tensor
) -> Callable[[], object]:
    some_gradients = _fused(_some_gradients)

    def work() -> object:
        dkv, parts = lse.new_zeros(kv[:, 0].shape), []
        for piece in zip(*(x.split(TOKENS) for x in (do, q, indices, o, lse)), strict=True):
            dq, dkv, dsinks = some_gradients(*piece, kv[:, 0], sinks, dkv)
            parts.append((dq, dsinks))
        dq_parts, dsinks_parts = zip(*parts, strict=True)
        return torch.cat(dq_parts), dkv.to(kv.dtype), sum(dsinks_parts)

    return work


def _some_logits(
    q: Tensor, weights: Tensor, start: Tensor, end: Tensor, k: Tensor, k_scales: Tensor
) -> Tensor:
    products = q.bfloat16() @ k.bfloat16().T
    out = (products.relu() * weights[..., None]).sum(1) * k_scales
    keys = torch.arange(k.shape[0], device=q.device)
    return out.where((start[:, None] <= keys) & (keys < end[:, None]), -math.inf)


def stage_logits(
    q: Tensor, k: Tensor, k_scales: Tensor, weights: Tensor, start: Tensor, end: Tensor
) -> Callable[[], object]:
    some_logits = _fused(_some_logits)
    pieces = list(zip(*(x.split(TOKENS) for x in (q, weights, start, end)), strict=True))
    return lambda: torch.cat([some_logits(*piece, k, k_scales) for piece in pieces])


def _paged_logits(
    q: Tensor, codes: Tensor, scales: Tensor, weights: Tensor, lens: Tensor, page_table: Tensor
) -> Tensor:
    batch, tokens, heads, width = q.shape
    k = codes[page_table].bfloat16().view(batch, -1, width)
    products = (q.bfloat16().flatten(1, 2) @ k.mT).view(batch, tokens, heads, -1)
    out = (products.relu() * weights.view(batch, tokens, heads, 1)).sum(2)
    out = out * scales[page_table].view(batch, 1, -1)
    return out.where(torch.arange(k.shape[1], device=q.device) < lens[..., None], -math.inf)


def stage_paged_logits(
    q: Tensor, cache: Tensor, *rest: Tensor, max_len: int
) -> Callable[[], object]:
    codes, scales = cache.flatten(1).tensor_split([cache.shape[1] * q.shape[3]], 1)
    apart = codes.contiguous().view(E4M3), scales.contiguous().view(torch.float32)
    return functools.partial(_fused(_paged_logits), q, *apart, *rest)


def csa_compress(
    kv: Tensor, score: Tensor, ape: Tensor, cu_seqlens: Tensor, *, overlap: bool
) -> Tensor:
    ratio, width = ape.shape[0], kv.shape[1] // (1 + overlap)
    blocks = (cu_seqlens[1:] - cu_seqlens[:-1]) // ratio
    rows = torch.arange(kv.shape[0] // ratio, device=kv.device)
    block = rows[:, None] - (blocks.cumsum(0) - blocks)
    mine = (block >= 0) & (block < blocks)
    first = (cu_seqlens[:-1] + block * ratio).where(mine, 0).sum(1)
    tokens = first[:, None] + torch.arange(ratio, device=kv.device)
    values, logits = kv[:, -width:][tokens], score[:, -width:][tokens] + ape[:, -width:]
    if overlap:
        earlier, exists = (tokens - ratio).clamp(min=0), (mine & (block > 0)).any(1)
        old = (score[:, :width][earlier] + ape[:, :width]).where(exists[:, None, None], -math.inf)
        values, logits = torch.cat([kv[:, :width][earlier], values], 1), torch.cat([old, logits], 1)
    return (logits.softmax(1) * values).sum(1).where(mine.any(1)[:, None], 0).to(kv.dtype)
