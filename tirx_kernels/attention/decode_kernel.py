"""Attention of a few new tokens over a paged cache, one range of keys to a program.

Decoding does little but read the cache, so two things matter. Each byte is read once: all the query
heads that share a KV head, for all the new tokens, are the rows of one tile. And every
multiprocessor reads, even for a single sequence: its keys are split into ranges, whose results
`merge_kernel.py` puts together.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import masks, online_softmax
from tirx_kernels.attention.addressing import seek, strides
from tirx_kernels.attention.decode_tilings import Plan
from tirx_kernels.attention.online_softmax import INF
from tirx_kernels.attention.settings import UNBOUNDED, Settings
from tirx_kernels.attention.tilings import padded_width
from tirx_kernels.launch import ceil_div

# A new value of one of these must not cost a compile.
DYNAMIC = (
    *("page_table", "seqused", "leftpad", "table_row", "table_col", "used_step", "pad_step"),
    *("B", "Lq", "Hkv", "group", "pages", "capacity", "splits", "left", "right"),
)


@triton.jit
@no_type_check
def _gather(ptr, strides, outer, inner, head, wanted, D: tl.constexpr, WIDTH: tl.constexpr):
    """The tile whose row i is x[outer[i], inner[i], head]: zero past D, and unless `wanted`."""
    cols = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    rows = seek(ptr, strides, outer, inner, head)[:, None]
    return tl.load(rows + cols * strides[3], wanted[:, None] & (cols < D), other=0.0)


@triton.jit(do_not_specialize=DYNAMIC)
@no_type_check
def decode_split(
    q, k, v, page_table, seqused, leftpad, part_o, part_lse,
    q_strides, k_strides, v_strides, table_row, table_col, used_step, pad_step,
    B, Lq, Hkv, group, pages, capacity, splits, left, right, scale, softcap,
    PAGE: tl.constexpr,  # a thread divides by it for each of its keys
    D: tl.constexpr, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Writes one tile of `part_o` [splits, B, Lq, Hq, D] and of `part_lse` [splits, B, Lq, Hq]."""
    # Neighbouring programs take the heads of the same keys, which are neighbours in memory.
    program, tiles = tl.program_id(0), tl.cdiv(Lq * group, BLOCK_M)
    first_row, kv_head = program % tiles * BLOCK_M, program // tiles % Hkv
    split, batch = (
        program // tiles // Hkv % splits,
        (program // tiles // Hkv // splits).to(tl.int64),
    )
    rows = first_row + tl.arange(0, BLOCK_M)
    tokens, heads = rows // group, kv_head * group + rows % group

    # The keys [start, stop) that this tile sees, and this split's share of their blocks.
    length = tl.minimum(tl.maximum(tl.load(seqused + batch * used_step), 0), capacity)
    low, high = masks.band(Lq, length, left, right)
    start = tl.maximum(first_row // group + low, 0)
    if leftpad is not None:
        start = tl.maximum(start, tl.minimum(tl.load(leftpad + batch * pad_step), length))
    stop = tl.minimum((first_row + BLOCK_M - 1) // group + high + 1, length)
    share = tl.cdiv(tl.cdiv(tl.maximum(stop - start, 0), BLOCK_N), splits) * BLOCK_N
    start += split * share
    stop = tl.minimum(stop, start + share)

    q_tile = _gather(q, q_strides, batch, tokens, heads, tokens < Lq, D, WIDTH)
    page_table += batch * table_row
    acc, peak, total = online_softmax.start(BLOCK_M, WIDTH)
    for first in range(start, stop, BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        live = keys < stop  # other slots may hold NaN, and 0 · NaN would spoil the sum
        page = tl.load(page_table + (keys // PAGE).to(tl.int64) * table_col, live, other=0)
        page = tl.minimum(tl.maximum(page, 0), pages - 1)  # a wrong entry must not leave the cache
        k_tile = _gather(k, k_strides, page, keys % PAGE, kv_head, live, D, WIDTH)
        v_tile = _gather(v, v_strides, page, keys % PAGE, kv_head, live, D, WIDTH)
        scores = online_softmax.logits(tl.dot(q_tile, k_tile.T), scale, softcap)
        scores = tl.where(masks.visible(tokens, keys, stop, low, high), scores, -INF)
        acc, peak, total = online_softmax.update(acc, peak, total, scores, v_tile)

    o, lse = online_softmax.finish(acc, peak, total, None)
    places = ((split * B + batch) * Lq + tokens) * (Hkv * group) + heads
    cols = tl.arange(0, WIDTH)[None, :]
    tl.store(part_o + places[:, None] * D + cols, o, (tokens < Lq)[:, None] & (cols < D))
    tl.store(part_lse + places, lse, tokens < Lq)


def prepare(
    q: Tensor, k: Tensor, v: Tensor, page_table: Tensor, seqused: Tensor, leftpad: Tensor | None,
    settings: Settings, plan: Plan,
) -> launch.Launcher:  # fmt: skip
    """The launcher takes these six tensors, and then the contiguous `part_o` and `part_lse`."""
    (batch, q_length, heads, width), (pages, page_size, kv_heads, _) = q.shape, k.shape
    group = heads // kv_heads
    capacity = min(page_table.shape[1] * page_size, UNBOUNDED) if pages else 0
    programs = batch * plan.splits * kv_heads * ceil_div(q_length * group, plan.rows)
    return launch.triton_launcher(
        decode_split, (programs,), strides(q), strides(k), strides(v),
        *page_table.stride(), seqused.stride(0), 0 if leftpad is None else leftpad.stride(0),
        batch, q_length, kv_heads, group, pages, capacity, plan.splits,
        settings.left, settings.right, settings.scale, settings.softcap or None,
        page_size, width, padded_width(width), plan.rows, plan.keys,
        num_warps=plan.warps, num_stages=plan.stages,
        # Fused, product · scale - peak is the peak's rounding error, which a huge scale blows up.
        enable_fp_fusion=False,
    )  # fmt: skip
