"""The gradient of latent attention, for one token's heads.

    P = e^(S − L)      dS = scale · P∘(dO Vᵀ − Δ)      dQ = dS KV      dKV = dSᵀ Q + Pᵀ dO

L is LSE with the sink, Δ = Σ dO∘O, and V is the first 512 features of KV. dQ stays in registers.
Any token may pick any row, so dKV is added to an fp32 tensor with atomics. The products have summed
over the heads, and over key and value, by then: one addition for each feature that was gathered.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import online_softmax
from tirx_kernels.attention.addressing import seek, strides
from tirx_kernels.attention.online_softmax import INF, LOG2E
from tirx_kernels.launch import ceil_div
from tirx_kernels.mla import gathering
from tirx_kernels.mla.gathering import LATENT, ROPE
from tirx_kernels.mla.tilings import Tiling

# A new value of one of these must not cost a compile.
DYNAMIC = (
    *("lse", "indices", "lengths", "sinks", "lse_token", "lse_head"),
    *("by_token", "by_slot", "by_length", "sink_step", "slots", "S", "H"),
)


@triton.jit
@no_type_check
def _scatter(rows, tile, live):
    cols = tl.arange(0, tile.shape[1])
    tl.atomic_add(rows[:, None] + cols[None, :], tile, live[:, None], sem="relaxed")


@triton.jit(do_not_specialize=DYNAMIC)
@no_type_check
def mla_backward(
    do, o, lse, q, kv, indices, lengths, sinks, dq, dkv, dsinks,
    do_strides, o_strides, q_strides, kv_strides, lse_token, lse_head,
    by_token, by_slot, by_length, sink_step, slots, S, H, scale,
    D: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Writes a tile of `dq` [T, H, D] and of `dsinks` [T, H], and adds to `dkv` [S, D]."""
    program, tiles = tl.program_id(0), tl.cdiv(H, BLOCK_H)
    token = (program // tiles).to(tl.int64)
    heads = (program % tiles * BLOCK_H + tl.arange(0, BLOCK_H)).to(tl.int64)
    real, places = heads < H, token * H + heads

    q_rows = seek(q, q_strides, 0, token, heads)
    q_latent = gathering.load(q_rows, q_strides[3], real, 0, LATENT)
    do_tile = gathering.load(seek(do, do_strides, 0, token, heads), do_strides[3], real, 0, LATENT)
    o_tile = gathering.load(seek(o, o_strides, 0, token, heads), o_strides[3], real, 0, LATENT)
    delta = tl.sum(do_tile.to(tl.float32) * o_tile.to(tl.float32), 1)
    logs = tl.load(lse + token * lse_token + heads * lse_head, real, other=0.0)
    logs = tl.where(tl.abs(logs) == INF, 0.0, logs)  # a token without keys, whose Δ is 0
    dsink = tl.zeros_like(delta)
    if sinks is not None:
        sink = tl.load(sinks + heads * sink_step, real, other=0.0)
        dsink -= delta / (1 + tl.exp(logs - sink))
        logs = tl.maximum(logs, sink) + tl.log(1 + tl.exp(-tl.abs(logs - sink)))
    tl.store(dsinks + places, dsink, real)

    dq_latent = tl.zeros((BLOCK_H, LATENT), tl.float32)
    if D > LATENT:
        q_rope = gathering.load(q_rows, q_strides[3], real, LATENT, ROPE)
        dq_rope = tl.zeros((BLOCK_H, ROPE), tl.float32)
    used = gathering.count(lengths, by_length, token, 0, slots)
    for first in range(0, used, BLOCK_N):
        slot = first + tl.arange(0, BLOCK_N)
        entry = indices + token * by_token + slot.to(tl.int64) * by_slot
        index = tl.load(entry, slot < used, other=-1)
        live = (index >= 0) & (index < S)
        rows, sums = seek(kv, kv_strides, 0, index, 0), dkv + index.to(tl.int64) * D
        latent = gathering.load(rows, kv_strides[3], live, 0, LATENT)
        scores = online_softmax.logits(tl.dot(q_latent, latent.T), scale, None)
        if D > LATENT:
            rope = gathering.load(rows, kv_strides[3], live, LATENT, ROPE)
            scores += online_softmax.logits(tl.dot(q_rope, rope.T), scale, None)
        p = tl.where(live[None, :], tl.exp2(scores - (logs * LOG2E)[:, None]), 0.0)
        ds = (p * (tl.dot(do_tile, latent.T) - delta[:, None])).to(latent.dtype)
        if D > LATENT:
            dq_rope = tl.dot(ds, rope, dq_rope)
            _scatter(sums + LATENT, tl.dot(ds.T, q_rope) * scale, live)
        dq_latent = tl.dot(ds, latent, dq_latent)
        as_key = tl.dot(ds.T, q_latent) * scale
        _scatter(sums, tl.dot(p.to(latent.dtype).T, do_tile, as_key), live)

    dq += places[:, None] * D
    tl.store(dq + tl.arange(0, LATENT)[None, :], dq_latent * scale, real[:, None])
    if D > LATENT:
        tl.store(dq + LATENT + tl.arange(0, ROPE)[None, :], dq_rope * scale, real[:, None])


def prepare(
    do: Tensor, o: Tensor, lse: Tensor, q: Tensor, kv: Tensor, indices: Tensor,
    lengths: Tensor | None, sinks: Tensor | None, *, scale: float, tiling: Tiling,
) -> launch.Launcher:  # fmt: skip
    """The launcher takes these eight tensors, and then the contiguous `dq`, `dkv` and `dsinks`."""
    tokens, heads, width = q.shape
    return launch.triton_launcher(
        mla_backward, (tokens * ceil_div(heads, tiling.heads),),
        *(strides(x[None]) for x in (do, o, q, kv)), *lse.stride(),
        indices.stride(0), indices.stride(2),
        *(0 if x is None else x.stride(0) for x in (lengths, sinks)),
        indices.shape[2], len(kv), heads, scale, width, tiling.heads, tiling.keys,
        num_warps=tiling.warps, num_stages=tiling.stages,
        enable_fp_fusion=False,  # so that the scores are the forward's, bit for bit
    )  # fmt: skip
