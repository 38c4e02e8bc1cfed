"""The maths of this family in plain PyTorch. Give it float64 for the truth.

With `operands`, it rounds to that type what any tensor-core kernel must: decoded cache rows, and P
and dS before they are multiplied. Rows are gathered for a few tokens at a time.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tirx_kernels.mla import caches
from tirx_kernels.mla.caches import E4M3, LATENT, ROPE, WINDOW
from tirx_kernels.quant.reference import decode_e2m1, decode_ue8m0

MAX_ELEMENTS = 2**26  # at a time: half a gigabyte of float64

Maybe = Tensor | None
Operands = torch.dtype | None
Selection = tuple[Tensor, Tensor]  # a cache [pages, page size, 1, ·] and indices [T, slots]


def _rounded(x: Tensor, operands: Operands) -> Tensor:
    return x if operands is None else x.to(operands).to(x.dtype)


def _pieces(tokens: int, elements_each: int) -> Iterator[slice]:
    step = max(MAX_ELEMENTS // max(elements_each, 1), 1)
    return (slice(first, first + step) for first in range(0, tokens, step))


def _as(octets: Tensor, dtype: torch.dtype) -> Tensor:
    return octets.clone(memory_format=torch.contiguous_format).view(dtype)


def cache_rows(cache: Tensor, index: Tensor, dtype: torch.dtype) -> Tensor:
    """The values [N, D] of the rows `index` [N]."""
    pages, page_size = cache.shape[:2]
    page, row = index // page_size, index % page_size
    if cache.is_floating_point():
        return cache[page, row, 0].to(dtype)
    if cache.shape[3] == caches.V32_BYTES:
        codes, words, last = cache[page, row, 0].tensor_split([LATENT, -2 * ROPE], 1)
        scales = _as(words, torch.float32).repeat_interleave(caches.V32_RUN, 1)
    else:
        rows, octets = cache.flatten(1).tensor_split([page_size * caches.V4_ROW_BYTES], 1)
        codes, last = rows.view(pages, page_size, -1)[page, row].tensor_split([-2 * ROPE], 1)
        scales = decode_ue8m0(octets.view(pages, page_size, -1)[page, row][:, :-1])
        scales = scales.repeat_interleave(caches.V4_RUN, 1)
    values = _as(codes, E4M3).to(dtype) * scales.to(dtype)
    return torch.cat([values, _as(last, torch.bfloat16).to(dtype)], 1)


def _gathered(q: Tensor, cache: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Rows [T, slots, D], zero where an index is outside the cache, and which are not."""
    live = (indices >= 0) & (indices < cache.shape[0] * cache.shape[1])
    rows = q.new_zeros((*indices.shape, q.shape[-1]))
    if live.any():
        rows[live] = cache_rows(cache, indices[live].long(), q.dtype)
    return rows, live


def _shortened(indices: Tensor, lengths: Maybe) -> Tensor:
    """[B, Lq, slots] as [B · Lq, slots], with -1 in the slots from `lengths` [B] on."""
    if lengths is not None:
        slots = torch.arange(indices.shape[2], device=indices.device)
        indices = indices.where(slots < lengths[:, None, None], -1)
    return indices.flatten(0, 1)


def _attend(
    q: Tensor,
    selections: Sequence[Selection],
    scale: float | None,
    sinks: Maybe,
    operands: Operands,
) -> tuple[Tensor, Tensor, Tensor]:
    """S = scale · Q KVᵀ; LSE = ln Σ e^S; O = e^S KV[:, :512] / (e^LSE + e^sink)"""
    tokens, heads, width = q.shape
    scale = width**-0.5 if scale is None else scale
    o = q.new_zeros((tokens, heads, LATENT))
    peaks, lse = q.new_full((tokens, heads), -math.inf), q.new_full((tokens, heads), math.inf)
    slots = sum(indices.shape[1] for _, indices in selections)
    for piece in _pieces(tokens if slots else 0, slots * width):
        parts = [_gathered(q, cache, indices[piece]) for cache, indices in selections]
        rows, live = (torch.cat(each, 1) for each in zip(*parts, strict=True))
        rows, some = _rounded(rows, operands), live.any(1)[:, None, None]
        scores = (scale * q[piece] @ rows.mT).where(live[:, None], -math.inf)
        peak = scores.detach().amax(2, keepdim=True)
        weights = (scores - peak.where(some, 0)).exp()
        total = weights.sum(2, keepdim=True).where(some, 1)
        logs = peak.where(some, 0) + total.log()
        block = _rounded(weights, operands) @ rows[..., :LATENT] / total
        o[piece] = block if sinks is None else block * torch.sigmoid(logs - sinks[:, None])
        peaks[piece], lse[piece] = peak[..., 0], logs.where(some, math.inf)[..., 0]
    return o, peaks, lse


def sparse_mla_prefill(
    q: Tensor, kv: Tensor, indices: Tensor, *, scale: float | None = None, sinks: Maybe = None,
    topk_length: Maybe = None, operands: Operands = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return _attend(q, [(kv[:, None], _shortened(indices, topk_length))], scale, sinks, operands)


def sparse_mla_bwd(
    do: Tensor, q: Tensor, kv: Tensor, indices: Tensor, o: Tensor, lse: Tensor, *,
    scale: float | None = None, sinks: Maybe = None, topk_length: Maybe = None,
    operands: Operands = None,
) -> tuple[Tensor, Tensor, Maybe]:  # fmt: skip
    """dS = P∘(dO Vᵀ - Δ), Δ = Σ dO∘O; dQ = scale dS KV; dKV = scale dSᵀ Q + Pᵀ dO"""
    scale = q.shape[2] ** -0.5 if scale is None else scale
    indices, delta = _shortened(indices, topk_length), (do * o).sum(2)
    divisor = lse if sinks is None else torch.logaddexp(lse, sinks)
    dq, dkv = q.new_zeros(q.shape), kv.new_zeros(kv.shape)
    for piece in _pieces(len(q), indices.shape[1] * q.shape[2]):
        rows, live = _gathered(q, kv[:, None], indices[piece])
        p = (scale * q[piece] @ rows.mT - divisor[piece, :, None]).exp().where(live[:, None], 0)
        ds = _rounded(p * (do[piece] @ rows[..., :LATENT].mT - delta[piece, :, None]), operands)
        dq[piece] = scale * (ds @ rows)
        drows = scale * (ds.mT @ q[piece])
        drows[..., :LATENT] += _rounded(p, operands).mT @ do[piece]
        dkv[:, 0].index_add_(0, indices[piece][live], drows[live])
    return dq, dkv, None if sinks is None else -((sinks - divisor).exp() * delta).sum(0)


def sparse_mla_decode(
    q: Tensor, cache: Tensor, indices: Tensor, *, scale: float | None = None, sinks: Maybe = None,
    topk_length: Maybe = None, extra_cache: Maybe = None, extra_indices: Maybe = None,
    extra_topk_length: Maybe = None, operands: Operands = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    selections = [(cache, _shortened(indices, topk_length))]
    if extra_cache is not None and extra_indices is not None:
        selections.append((extra_cache, _shortened(extra_indices, extra_topk_length)))
    o, _, lse = _attend(q.flatten(0, 1), selections, scale, sinks, operands)
    return o.view(*q.shape[:3], LATENT), lse.view(q.shape[:3]).mT


def dense_mla_decode(
    q: Tensor, cache: Tensor, page_table: Tensor, seqused_k: Tensor, *, causal: bool = True,
    scale: float | None = None, sinks: Maybe = None, operands: Operands = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`sparse_mla_decode`, with every key that a token sees as its indices."""
    tokens, page_size = q.shape[1], cache.shape[1]
    keys = torch.arange(page_table.shape[1] * page_size, device=q.device)
    rows = page_table.long()[:, keys // page_size] * page_size + keys % page_size
    later = torch.arange(tokens, device=q.device).flip(0) * causal
    indices = rows[:, None].where(keys < (seqused_k[:, None] - later)[..., None], -1)
    return sparse_mla_decode(q, cache, indices, scale=scale, sinks=sinks, operands=operands)


def mla_dsv4(
    q: Tensor, window_pool: Tensor, indices: Tensor, lens: Tensor, *, compressed_pool: Maybe = None,
    bmm1: float | None = None, bmm2: float = 1.0, sinks: Maybe = None, operands: Operands = None,
) -> Tensor:  # fmt: skip
    """P is rounded to bf16, even where the inputs are e4m3."""
    pools = window_pool, window_pool if compressed_pool is None else compressed_pool
    columns = _shortened(indices[:, None], lens).tensor_split([WINDOW], 1)
    selections = [(x.reshape(-1, 1, 1, LATENT), i) for x, i in zip(pools, columns, strict=True)]
    return bmm2 * _attend(q, selections, bmm1, sinks, operands and torch.bfloat16)[0]


def _mx_values(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return decode_e2m1(codes).to(dtype) * decode_ue8m0(scales).to(dtype).repeat_interleave(32, -1)


def mqa_logits(
    q: Tensor, k: Tensor, k_scales: Tensor, weights: Tensor, start: Tensor, end: Tensor, *,
    q_scales: Maybe = None, clean_logits: bool = True, max_keys: int | None = None,
) -> Tensor:  # fmt: skip
    """out[i, j] = Σ_h weights[i, h] · relu(q[i, h] · k[j]) · k_scales[j], always clean"""
    if q_scales is not None:
        q, k = _mx_values(q, q_scales, weights.dtype), _mx_values(k, k_scales, weights.dtype)
        k_scales = k.new_ones(len(k))
    out = weights.new_empty((len(q), len(k)))
    for piece in _pieces(len(q), q.shape[1] * len(k)):
        out[piece] = (weights[piece, :, None] * (q[piece] @ k.T).relu()).sum(1) * k_scales
    keys = torch.arange(len(k), device=q.device)
    out = out.where((start[:, None] <= keys) & (keys < end[:, None]), -math.inf)
    if max_keys is None:
        return out
    keys = start.clamp(0, len(k))[:, None] + torch.arange(max_keys, device=q.device)
    return torch.nn.functional.pad(out, (0, max_keys), value=-math.inf).gather(1, keys)


def mqa_logits_paged(
    q: Tensor, cache: Tensor, weights: Tensor, context_lens: Tensor, page_table: Tensor,
    max_len: int, *, q_scales: Maybe = None, clean_logits: bool = True,
) -> Tensor:  # fmt: skip
    """`mqa_logits` of each sequence over its own keys, gathered from their pages."""
    (batch, tokens, heads, width), page_size = q.shape, cache.shape[1]
    out, weights = weights.new_empty((batch, tokens, max_len)), weights.view(batch, tokens, heads)
    for entry, ends in enumerate(context_lens):
        pages = cache[page_table[entry, : -(-int(ends.max()) // page_size)]].flatten(1)
        k, scales = pages.tensor_split([page_size * width], 1)
        k, scales = k.reshape(-1, width), scales.reshape(-1, caches.INDEXER_SCALE_BYTES)
        if q_scales is None:
            k, scales = _as(k, E4M3).to(q.dtype), _as(scales, torch.float32)[:, 0].to(q.dtype)
        out[entry] = mqa_logits(
            q[entry], k, scales, weights[entry], torch.zeros_like(ends), ends,
            q_scales=None if q_scales is None else q_scales[entry], max_keys=max_len,
        )  # fmt: skip
    return out.flatten(0, 1)


def csa_compress(
    kv: Tensor, score: Tensor, ape: Tensor, cu_seqlens: Tensor, *, overlap: bool = True
) -> Tensor:
    """out[j] = Σ_t softmax_t(score[t, j] + ape[t % r, j]) · kv[t, j]"""
    ratio, width = len(ape), kv.shape[1] // (1 + overlap)
    out, row = kv.new_zeros((len(kv) // ratio, width)), 0

    def with_previous(x: Tensor, missing: float) -> Tensor:
        previous = x[..., :width].roll(1, 0)
        previous[:1] = missing
        return torch.cat([previous, x[..., width:]], 1)

    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        shape = (end - start) // ratio, ratio, kv.shape[1]
        tokens = slice(start, start + shape[0] * ratio)
        values, logits = kv[tokens].reshape(shape), score[tokens].reshape(shape) + ape
        if overlap:
            values, logits = with_previous(values, 0), with_previous(logits, -math.inf)
        out[row : row + shape[0]] = (logits.softmax(1) * values).sum(1)
        row += shape[0]
    return out
