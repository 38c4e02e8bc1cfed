"""Pool a block of tokens into one row: out[j] = Σ_t softmax_t(score[t, j] + ape[t, j]) · kv[t, j].

Each byte is read once, and at four tokens a block a thread holds whole columns, so the softmax
needs no other thread. A program finds its own block from `cu_seqlens`: a pass to prepare that would
take about as long as the pooling.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.online_softmax import INF

SEQUENCES = tl.constexpr(32)  # searched at a time, one by each thread of a warp
WARP_ELEMENTS = 1024  # of a tile: at four tokens a block, one 16-byte vector a row for each thread
MIN_COLUMNS = 16  # a 32-byte sector


@triton.jit
@no_type_check
def _find_block(cu_seqlens, step, sequences, T, row, RATIO: tl.constexpr):
    """The first token of an output row, and its block's number in the sequence: -1 if none."""
    token, place, before = 0, -1, 0
    for first in range(0, sequences, SEQUENCES):
        sequence = first + tl.arange(0, SEQUENCES)
        bounds, real = cu_seqlens + sequence.to(tl.int64) * step, sequence < sequences
        start = tl.maximum(tl.load(bounds, real, other=0), 0)
        end = tl.maximum(tl.minimum(tl.load(bounds + step, real, other=0), T), start)
        blocks = (end - start) // RATIO
        block = row - (before + tl.cumsum(blocks, 0) - blocks)
        mine = (block >= 0) & (block < blocks)
        token = tl.maximum(token, tl.max(tl.where(mine, start + block * RATIO, 0), 0))
        place = tl.maximum(place, tl.max(tl.where(mine, block, -1), 0))
        before += tl.sum(blocks, 0)
    return token, place


@triton.jit
@no_type_check
def _tile(x, steps, rows, cols, mask, other):
    return tl.load(x + rows * steps[0] + cols * steps[1], mask, other).to(tl.float32)


@triton.jit(do_not_specialize=["cu_seqlens", "step", "sequences", "T"])
@no_type_check
def compress_blocks(
    kv, score, ape, cu_seqlens, out, kv_steps, score_steps, ape_steps, step, sequences, T,
    D: tl.constexpr, RATIO: tl.constexpr, OVERLAP: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Writes BLOCK_D columns of one row of `out` [T // RATIO, D]."""
    row = tl.program_id(0)
    token, place = _find_block(cu_seqlens, step, sequences, T, row, RATIO)
    within = tl.arange(0, BLOCK_R).to(tl.int64)[:, None]
    cols = tl.program_id(1).to(tl.int64) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    tokens, inside = token + within, (within < RATIO) & (cols < D)

    own, mask = cols + D * OVERLAP, inside & (place >= 0)
    values = _tile(kv, kv_steps, tokens, own, mask, 0.0)
    logits = _tile(score, score_steps, tokens, own, mask, -INF)
    logits += _tile(ape, ape_steps, within, own, inside, 0.0)
    larger = logits
    if OVERLAP:
        mask = inside & (place > 0)
        old_values = _tile(kv, kv_steps, tokens - RATIO, cols, mask, 0.0)
        old_logits = _tile(score, score_steps, tokens - RATIO, cols, mask, -INF)
        old_logits += _tile(ape, ape_steps, within, cols, inside, 0.0)
        larger = tl.maximum(logits, old_logits)
    peak = tl.max(larger, 0, keep_dims=True)
    peak = tl.where(peak == -INF, 0.0, peak)  # -inf - -inf is NaN
    weights = tl.exp(logits - peak)
    terms = weights * values
    if OVERLAP:
        old_weights = tl.exp(old_logits - peak)
        weights, terms = weights + old_weights, terms + old_weights * old_values
    total = tl.sum(weights, 0, keep_dims=True)
    pooled = tl.sum(terms, 0, keep_dims=True) / tl.where(total == 0, 1.0, total)
    tl.store(out + row.to(tl.int64) * D + cols, pooled, cols < D)


def prepare(
    kv: Tensor, score: Tensor, ape: Tensor, cu_seqlens: Tensor, out: Tensor, *, overlap: bool
) -> launch.Launcher:
    (rows, width), ratio = out.shape, len(ape)
    block_r = triton.next_power_of_2(ratio)
    block_d = max(MIN_COLUMNS, min(triton.next_power_of_2(width), WARP_ELEMENTS // block_r))
    return launch.triton_launcher(
        compress_blocks, (rows, launch.ceil_div(width, block_d)),
        kv.stride(), score.stride(), ape.stride(), cu_seqlens.stride(0), len(cu_seqlens) - 1,
        min(len(kv), 2**31 - 1), width, ratio, int(overlap), block_r, block_d,
        num_warps=max(1, block_r * block_d // WARP_ELEMENTS), num_stages=1,
    )  # fmt: skip
