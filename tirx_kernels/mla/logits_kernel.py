"""The indexer's scores of one token, over one stretch of keys.

    out[j] = Σ_h weights[h] · relu(q[h] · k[j]) · scale[j]

The products are [keys, heads], 64 times the size of the result, and never leave the registers. With
heads along a row of the tile, each thread holds a quarter of a key's terms, so their sum needs no
shared memory.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.addressing import seek, strides
from tirx_kernels.attention.online_softmax import INF
from tirx_kernels.launch import ceil_div
from tirx_kernels.mla import caches, gathering
from tirx_kernels.quant import formats
from tirx_kernels.toolchain import Architecture

WIDTH = tl.constexpr(caches.INDEXER_WIDTH)
MX_RUN = tl.constexpr(32)  # features that share a scale
BLOCK_H, BLOCK_N = tl.constexpr(caches.INDEXER_HEADS), tl.constexpr(128)
SHORT, LONG = tl.constexpr(512), 4096  # columns of a program: LONG where that fills the card
PROGRAMS_PER_SM = 16  # a few waves

# A new value of one of these must not cost a compile.
DYNAMIC = (
    *("weights", "table", "start", "end", "weight_token", "weight_head", "table_row", "table_col"),
    *("start_step", "end_batch", "end_token", "T", "n", "H", "pages", "capacity", "columns"),
    *("stretch", "clean", "shifted"),
)


@triton.jit
@no_type_check
def _operand(codes, steps, scales, scale_steps, outer, inner, head, live, FORMAT: tl.constexpr):
    """The rows [outer, inner, head], as a tile that `tl.dot` takes."""
    rows = seek(codes, steps, outer, inner, head)
    if FORMAT == "mxfp4":
        values = formats.unpack_e2m1(gathering.load(rows, steps[3], live, 0, WIDTH // 2))
        rows = seek(scales, scale_steps, outer, inner, head)
        powers = formats.decode_ue8m0(
            gathering.load(rows, scale_steps[3], live, 0, WIDTH // MX_RUN)
        )
        runs = tl.reshape(values.to(tl.float32), (live.shape[0], WIDTH // MX_RUN, MX_RUN))
        tile = tl.reshape(runs * powers[:, :, None], values.shape).to(tl.bfloat16)  # exact
    elif FORMAT == "native":
        tile = gathering.load(rows, steps[3], live, 0, WIDTH).to(tl.float8e4nv, bitcast=True)
    else:
        tile = formats.decode_e4m3(gathering.load(rows, steps[3], live, 0, WIDTH), False)
    return tile


@triton.jit(do_not_specialize=DYNAMIC)
@no_type_check
def mqa_scores(
    q, q_scales, weights, k, k_scales, table, start, end, out,
    q_steps, q_scale_steps, k_steps, k_scale_steps, weight_token, weight_head, table_row, table_col,
    start_step, end_batch, end_token, T, n, H, pages, capacity, columns, stretch, clean, shifted,
    PAGE: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    """Writes `stretch` columns of a row of `out` [T, columns]. With no `table`, page j is key j."""
    # Neighbouring programs read the same keys, which the later ones then find in L2.
    token, left = (tl.program_id(0) % T).to(tl.int64), tl.program_id(0) // T * stretch
    batch, right = token // n, tl.minimum(left + stretch, columns)
    low = 0
    if start is not None:
        low = tl.minimum(tl.maximum(tl.load(start + token * start_step), 0), capacity)
    high = tl.load(end + batch * end_batch + token % n * end_token)
    high = tl.minimum(tl.maximum(high, 0), capacity)
    origin = low * shifted  # the key of column 0
    low, high = tl.maximum(low - origin, left), tl.minimum(high - origin, right)
    out += token * columns

    if clean != 0:
        for first in range(left, right, SHORT):
            cols = first + tl.arange(0, SHORT)
            tl.store(out + cols, -INF, (cols < right) & ((cols < low) | (cols >= high)))

    heads = tl.arange(0, BLOCK_H)
    real = (heads < H) & (low < high)
    q_tile = _operand(q, q_steps, q_scales, q_scale_steps, batch, token % n, heads, real, FORMAT)
    weight = tl.load(weights + token * weight_token + heads.to(tl.int64) * weight_head, real, 0.0)
    for block in range(low, high, BLOCK_N):
        column = block + tl.arange(0, BLOCK_N)
        live, page, row = column < high, origin + column, column % PAGE
        if table is not None:
            entry = table + batch * table_row + (column // PAGE).to(tl.int64) * table_col
            page = tl.load(entry, live, other=0)
            live &= (page >= 0) & (page < pages)
        k_tile = _operand(k, k_steps, k_scales, k_scale_steps, page, row, 0, live, FORMAT)
        scores = tl.sum(tl.maximum(tl.dot(k_tile, q_tile.T), 0.0) * weight[None, :], 1)
        if FORMAT != "mxfp4":
            scores *= tl.load(seek(k_scales, k_scale_steps, page, row, 0), live, other=0.0)
        tl.store(out + column, tl.where(live, scores, -INF), column < high)


def prepare(
    q: Tensor, q_scales: Tensor | None, weights: Tensor, k: Tensor, k_scales: Tensor,
    table: Tensor | None, start: Tensor | None, end: Tensor, out: Tensor,
    *, arch: Architecture, clean: bool, shifted: bool,
) -> launch.Launcher:  # fmt: skip
    """With their scales, q is [B, n, H, ·] and k [pages, page size, 1, ·]. `end` is [B, n]."""
    (tokens, columns), (pages, page_size) = out.shape, k.shape[:2]
    capacity = pages if table is None else min(table.shape[1] * page_size, columns)
    fills = tokens * ceil_div(columns, LONG) >= PROGRAMS_PER_SM * arch.sms
    stretch = LONG if fills else SHORT.value
    fp8 = "native" if formats.has_e4m3(arch) else "widened"
    return launch.triton_launcher(
        mqa_scores, (tokens * ceil_div(columns, stretch),),
        strides(q), 0 if q_scales is None else strides(q_scales), strides(k), strides(k_scales),
        *weights.stride(), *((0, 0) if table is None else table.stride()),
        0 if start is None else start.stride(0), *end.stride(), tokens, *q.shape[1:3],
        pages, capacity, columns, stretch, int(clean), int(shifted),
        max(page_size, 1), fp8 if q_scales is None else "mxfp4",
        num_warps=4, num_stages=3,
    )  # fmt: skip
