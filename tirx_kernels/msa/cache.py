"""Tiles of K and V, packed or paged, in any of their formats.

All are [pages, rows, Hkv, features] here, and a packed tensor is one long page. e4m3 and nvfp4
travel as uint8, and nvfp4 is known by its scales. Both are widened in registers: 16 bits hold
exactly every code, and every product of an e2m1 code and its scale.
"""

from typing import no_type_check

import triton
import triton.language as tl

from tirx_kernels.attention.addressing import load_rows, seek
from tirx_kernels.msa import tilings
from tirx_kernels.quant import formats

BLOCK, WIDTH = tl.constexpr(tilings.BLOCK), tl.constexpr(tilings.WIDTH)
RUN = tl.constexpr(16)  # features that share an nvfp4 scale


@triton.jit
@no_type_check
def locate(page_table, sequence, block, k_start, Lk, pages):
    """The page and the first row of a sequence's block, which lies within its page table."""
    page, first = 0, k_start + block * BLOCK
    if page_table is not None:
        page = tl.load(page_table + sequence.to(tl.int64) * (Lk // BLOCK) + block)
        page, first = tl.minimum(tl.maximum(page, 0), pages - 1), 0
    return page, first


@triton.jit
@no_type_check
def load_keys(
    x, scales, strides, page, first, head, live, Hkv, PAGED: tl.constexpr, NATIVE: tl.constexpr
):
    """The rows of K or V from `first`, in 16 bits. Those that are not `live` are zero."""
    ROWS: tl.constexpr = live.shape[0]
    x = seek(x, strides, page, 0, head)
    if scales is None:
        tile = load_rows(x, strides, first, live, ROWS, WIDTH, WIDTH)
        if x.dtype.element_ty == tl.uint8:
            tile = formats.decode_e4m3(tile, NATIVE)
    else:
        codes = load_rows(x, strides, first, live, ROWS, WIDTH // 2, WIDTH // 2)
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        rows = (page.to(tl.int64) * Hkv + head) * BLOCK + rows if PAGED else rows * Hkv + head
        places = formats.offset_128x4(rows, tl.arange(0, WIDTH // RUN)[None, :], WIDTH // RUN)
        steps = formats.decode_e4m3(tl.load(scales + places, live[:, None], other=0), NATIVE)
        runs = tl.reshape(formats.unpack_e2m1(codes), (ROWS, WIDTH // RUN, RUN))
        tile = tl.reshape(runs * steps[:, :, None], (ROWS, WIDTH))
    return tile


@triton.jit
@no_type_check
def load_queries(q, strides, tokens, heads, real, NATIVE: tl.constexpr):
    """The tile whose row i is q[0, tokens[i], heads[i]]. e4m3 becomes bf16."""
    cols = tl.arange(0, WIDTH).to(tl.int64)[None, :] * strides[3]
    tile = tl.load(seek(q, strides, 0, tokens, heads)[:, None] + cols, real[:, None], other=0)
    if q.dtype.element_ty == tl.uint8:
        tile = formats.decode_e4m3(tile, NATIVE).to(tl.bfloat16)
    return tile
