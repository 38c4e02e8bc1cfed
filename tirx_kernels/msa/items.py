"""An *item* is what one program of prefill takes: up to ITEM pairs of one row of the schedule."""

from typing import no_type_check

import triton
import triton.language as tl

from tirx_kernels.attention.sequences import find_tile, span
from tirx_kernels.msa.cache import BLOCK, locate
from tirx_kernels.msa.sequences import find_sequence, key_span

FIELDS = tl.constexpr(6)  # of an item, in the table


@triton.jit
@no_type_check
def find_pairs(row_ptr, R, items, pairs, ITEM: tl.constexpr):
    """This program's KV head, its first place in that head's entries, and how many it has."""
    # Rows are as uneven as packed sequences, and are cut into items as those are into tiles.
    kv_head, item = tl.program_id(0) // items, tl.program_id(0) % items
    row_ptr += kv_head.to(tl.int64) * (R + 1)
    _, row, _, first, _ = find_tile(item, row_ptr, R, pairs, 1, items, True, ITEM)
    return kv_head, first, tl.minimum(tl.load(row_ptr + row + 1) - first, ITEM)


@triton.jit
@no_type_check
def find_keys(q2k, pair, cu_q, cu_k, page_table, seqused, sequences, T, Lk, pages, TOPK):
    """The page and first row of a pair's block, the keys from there on, and its sequence's end."""
    block = tl.load(q2k + pair)
    sequence = find_sequence(cu_q, sequences, pair // TOPK)
    q_start, q_length = span(cu_q, sequence, T, True)
    k_start, k_length = key_span(cu_k, seqused, sequence, Lk)
    page, key = locate(page_table, sequence, block, k_start, Lk, pages)
    return page, key, k_length - block * BLOCK, q_start + q_length


@triton.jit(do_not_specialize=["sequences", "T", "Lk", "pages", "right", "R", "items"])
@no_type_check
def msa_items(
    q2k, cu_q, cu_k, page_table, seqused, row_ptr, entries, table,
    sequences, T, Lk, pages, right, R, items, TOPK: tl.constexpr, ITEM: tl.constexpr,
):  # fmt: skip
    """Writes `table` [Hkv, items, FIELDS]. Token t sees the block's keys up to t + the last."""
    kv_head, first, count = find_pairs(row_ptr, R, items, T * TOPK, ITEM)
    table += tl.program_id(0).to(tl.int64) * FIELDS
    tl.store(table, count)
    if count > 0:
        plane = kv_head.to(tl.int64) * T * TOPK
        pair = tl.load(entries + plane + first)
        page, key, length, q_end = find_keys(
            q2k + plane, pair, cu_q, cu_k, page_table, seqused, sequences, T, Lk, pages, TOPK
        )
        fields = first, page, key, length, length + right - q_end
        for field in tl.static_range(1, FIELDS):
            tl.store(table + field, fields[field - 1])
