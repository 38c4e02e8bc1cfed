"""Sparse attention of many tokens, by KV block: the keys stay, and the queries stream past.

A token brings at most 16 rows, its KV head's query heads. Were it to fetch its own blocks, each
byte from L2 would feed 16 FLOPs, a tenth of what the tensor cores need. So the lists are inverted.
A program loads one block once, and gathers the tokens that chose it into full tiles. Each pair of
token and block leaves a partial result in the slot where the token listed that block, and
`merge.py` puts a token's slots together.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import online_softmax
from tirx_kernels.attention.online_softmax import INF
from tirx_kernels.msa import partials
from tirx_kernels.msa.cache import BLOCK, WIDTH, load_keys, load_queries
from tirx_kernels.msa.items import find_keys, find_pairs
from tirx_kernels.msa.sequences import last_key
from tirx_kernels.msa.tilings import ITEM_ROWS, Tiling

DYNAMIC = ("sequences", "T", "Lk", "pages", "Hkv", "right")  # a new value must not cost a compile


@triton.jit(do_not_specialize=(*DYNAMIC, "R", "items"))
@no_type_check
def msa_prefill(
    q, k, v, q2k, cu_q, cu_k, page_table, seqused, k_scales, v_scales, k_factor, v_factor,
    part_o, part_units, part_lse, part_cooled, row_ptr, entries,
    q_strides, k_strides, v_strides, sequences, T, Lk, pages, Hkv, right, scale, coolness,
    PAGED: tl.constexpr, NATIVE: tl.constexpr, R, items,
    GROUP: tl.constexpr, TOPK: tl.constexpr, ITEM: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """A program takes up to ITEM pairs of one row of the schedule. `part_o` is [TOPK, T, Hq, D]."""
    kv_head, first, count = find_pairs(row_ptr, R, items, T * TOPK, ITEM)
    if count <= 0:
        return
    plane = kv_head.to(tl.int64) * T * TOPK
    entries += plane + first
    pair = tl.load(entries)  # any of the row's names its sequence and its block
    page, key, length, q_end = find_keys(
        q2k + plane, pair, cu_q, cu_k, page_table, seqused, sequences, T, Lk, pages, TOPK
    )
    within = tl.arange(0, BLOCK)
    live = within < length
    k_tile = load_keys(k, k_scales, k_strides, page, key, kv_head, live, Hkv, PAGED, NATIVE)
    v_tile = load_keys(v, v_scales, v_strides, page, key, kv_head, live, Hkv, PAGED, NATIVE)
    WIDE: tl.constexpr = tl.float16 if q.dtype.element_ty == tl.float16 else tl.bfloat16
    k_tile, v_tile = k_tile.to(WIDE), v_tile.to(WIDE)
    if k_factor is not None:
        scale *= tl.load(k_factor)

    for step in range(0, count * GROUP, BLOCK_M):
        rows = step + tl.arange(0, BLOCK_M)
        real = rows < count * GROUP
        pairs = tl.load(entries + rows // GROUP, real, other=0)
        tokens, heads = pairs // TOPK, kv_head * GROUP + rows % GROUP
        q_tile = load_queries(q, q_strides, tokens, heads, real, NATIVE)
        scores = online_softmax.logits(tl.dot(q_tile, k_tile.T), scale, None)
        last = last_key(tokens, q_end, length, right)
        scores = tl.where(within[None, :] <= last[:, None], scores, -INF)
        acc, peak, total = online_softmax.start(BLOCK_M, WIDTH)
        acc, peak, total, cooled = partials.update(
            acc, peak, total, total, scores, v_tile, coolness
        )
        places = (pairs % TOPK * T + tokens).to(tl.int64) * (Hkv * GROUP) + heads
        partials.store(
            part_o, part_units, part_lse, part_cooled, places, real,
            acc, peak, total, cooled, v_factor, coolness,
        )  # fmt: skip


def prepare(
    q2k: Tensor, problem: tuple[object, ...], group: int, rows: int, tile: Tiling
) -> launch.Launcher:
    """`problem` is the arguments from q_strides to NATIVE. The launcher takes those before."""
    (kv_heads, tokens, topk), item = q2k.shape, ITEM_ROWS // group
    items = tokens * topk // item + rows
    return launch.triton_launcher(
        msa_prefill, (kv_heads * items,), *problem, rows, items, group, topk, item, tile.step,
        num_warps=tile.warps, num_stages=tile.stages,
        # Fused, product · scale - peak is the peak's rounding error, which a huge scale blows up.
        enable_fp_fusion=False,
    )  # fmt: skip
