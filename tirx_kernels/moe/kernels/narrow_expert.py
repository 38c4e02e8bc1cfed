"""All of an FP8 expert in one program, for few tokens and an inner size of at most 128.

A token's activations are then a single block of the quantiser, and stay on the SM. The program
streams w1 and then w2, with no launch between to drain the card. Nor is there a launch for a plan:
every pair gets a program, the first of each 16 with one expert works for them all, and the others
leave. A pair's row of z is its own number.
"""

from typing import no_type_check

import torch
import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.moe import tilings
from tirx_kernels.moe.kernels import products
from tirx_kernels.moe.kernels.experts import store_tile, swiglu, weight_rows
from tirx_kernels.moe.kernels.plan import experts_of
from tirx_kernels.moe.kernels.products import FP8_BLOCK
from tirx_kernels.quant.formats import has_e4m3

SCAN = tl.constexpr(512)  # ids looked at in one go


@triton.jit
@no_type_check
def _count_earlier(ids, strides, E, pair, expert, K: tl.constexpr):
    equal = tl.zeros((SCAN,), tl.int32)
    for first in range(0, pair, SCAN):
        equal += experts_of(ids, strides, pair, E, first + tl.arange(0, SCAN), K) == expert
    return tl.sum(equal)


@triton.jit
@no_type_check
def _next_pairs(ids, strides, P, E, pair, expert, K: tl.constexpr, ROWS: tl.constexpr):
    """The first ROWS pairs from `pair` on that have this expert, then -1."""
    found, seen = tl.full((ROWS,), -1, tl.int32), 0
    for first in range(pair, P, SCAN):
        pairs = first + tl.arange(0, SCAN)
        equal = (experts_of(ids, strides, P, E, pairs, K) == expert).to(tl.int32)
        slots = tl.where(equal > 0, seen + tl.cumsum(equal) - 1, ROWS)
        hits = tl.where(slots[None, :] == tl.arange(0, ROWS)[:, None], pairs[None, :], -1)
        found, seen = tl.maximum(found, tl.max(hits, 1)), seen + tl.sum(equal)
    return found


@triton.jit(do_not_specialize=["P"])
@no_type_check
def narrow_expert(
    x, ids, w1, w2, w1_scales, w2_scales, rows, z, P, E, H, INNER,
    x_strides, ids_strides, w1_strides, w2_strides, s1_strides, s2_strides,
    K: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
    NATIVE: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(0)
    expert = experts_of(ids, ids_strides, P, E, pair, K)
    tl.store(rows + pair, tl.where(expert >= 0, pair, -1))
    if (expert < 0) | (_count_earlier(ids, ids_strides, E, pair, expert, K) % ROWS != 0):
        return
    pairs = _next_pairs(ids, ids_strides, P, E, pair, expert, K, ROWS)
    live, expert = pairs >= 0, expert.to(tl.int64)

    both = weight_rows(0, INNER, "halves", 2 * FP8_BLOCK)
    x += (pairs // K).to(tl.int64) * x_strides[0]
    w1 += expert * w1_strides[0] + both * w1_strides[1]
    w1_scales += expert * s1_strides[0] + both // FP8_BLOCK * s1_strides[1]
    gate_up = products.fp8(
        x, x_strides[1], live, w1, w1_strides[2], w1_scales, s1_strides[2], H, STAGES, NATIVE
    )
    h = tl.where(tl.arange(0, FP8_BLOCK)[None, :] < INNER, swiglu(gate_up), 0.0)
    h_operand, h_scale = products.quantise(h, NATIVE)

    w2, w2_scales = w2 + expert * w2_strides[0], w2_scales + expert * s2_strides[0]
    for tile in tl.range(tl.cdiv(H, COLS), num_stages=STAGES):
        w_rows = weight_rows(tile, H, "none", COLS)
        starts = w2 + w_rows * w2_strides[1]
        w_tile = products.load(starts, w2_strides[2], True, 0, INNER, FP8_BLOCK)
        w_scale = tl.load(w2_scales + w_rows // FP8_BLOCK * s2_strides[1])
        product = products.scaled_dot(w_tile, w_scale, h_operand, h_scale, NATIVE)
        store_tile(z, product.T, pairs, live, tile, H)


def prepare(
    x: Tensor, ids: Tensor, w1: Tensor, w2: Tensor, w1_scales: Tensor, w2_scales: Tensor,
    rows: Tensor, z: Tensor,
) -> launch.Launcher:  # fmt: skip
    arch = launch.target(x)
    tile, native = tilings.narrow(ids.numel(), len(w1), arch), has_e4m3(arch)
    strides = [each.stride() for each in (x, ids, w1, w2, w1_scales, w2_scales)]
    launcher = launch.triton_launcher(
        narrow_expert, (ids.numel(),), ids.numel(), *w2.shape, *strides,
        ids.shape[1], tile.rows, tile.cols, tile.stages, native, num_warps=tile.warps,
    )  # fmt: skip
    if native:
        return launcher
    return lambda x, ids, w1, w2, *others: launcher(
        x, ids, w1.view(torch.uint8), w2.view(torch.uint8), *others
    )
